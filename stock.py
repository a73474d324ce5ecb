"""A record of the defaults that config.py is shipped with. To experiment, edit config.py and leave this file alone.

settings.py compares the two to learn which defaults you have edited and which fields you have added. A checkpoint that
lacks a setting also gets its value from here, so that editing config.py cannot change an old model.
"""

import ast
import inspect
import re
import textwrap
import zlib
from functools import cache
from types import CodeType
from typing import Any

# fmt: off
MODEL_DEFAULTS: dict[str, Any] = dict(
    block_size=512, vocab_size=4096, n_layer=8, n_head=8, n_embed=512, n_kv_head=None, head_size=None, mlp_ratio=None,
    mlp_size=None, norm="rmsnorm", norm_eps=1e-5, positions="rope", rope_base=10_000.0, mlp="swiglu", qk_norm=True,
    bias=False, tie_embeddings=False, dropout=0.0, bf16_stream=True, init="zero",
    qkv_bias=False, sliding_window=None, rope_scaling=None, layers_without_rope=(), attention_dropout=None,
    token_noise=0.0,
)
TRAINING_DEFAULTS: dict[str, Any] = dict(
    data=None, out_dir="out", init_from=None, tokenizer=None, token_dtype=None, max_iters=None, iters_cap=None,
    train_tokens=None, train_flops=None, batch_size=32, gradient_accumulation_steps=1, target_batch=None,
    fit_batch=False, optimizer="muon", learning_rate=2e-3, weight_decay=0.1, beta1=0.9, beta2=0.99, adam_eps=1e-8,
    grad_clip=1.0, rate_scale=None, matrix_gain=20.0, table_gain=50.0, head_gain=3.0, vector_gain=3.0,
    muon_momentum=0.9, schedule="cosine", decay_lr=True, warmup_iters=None, lr_decay_iters=None, min_lr=None,
    decay_fraction=0.5, max_embed_lr=None, max_pe_lr=None, max_ln_lr=None, max_qk_lr=None, max_vo_lr=None,
    max_mlp_lr=None, embed_alpha=1.0, pe_alpha=1.0, ln_alpha=1.0, qk_alpha=1.0, vo_alpha=1.0, mlp_alpha=1.0,
    eval_interval=250, eval_iters=20, eval_sequences=None, eval_train=False, sample_tokens=128, log_interval=10,
    log_sharpness=False, wandb_log=False, wandb_project="gptkiln", wandb_run_name=None, mlflow_tracking_uri=None,
    mlflow_experiment="gptkiln", save_interval=1000, save_minutes=5.0, keep_checkpoints=0, max_minutes=None,
    max_skipped=20, seed=1337, device=None, dtype="auto", compile=None, cuda_graphs=None, recompute=False,
    loss_chunk=None, mix=None, train_minutes=None, lora_rank=None, lora_alpha=None, embed_weight_decay=0.0,
    gpu_kernels=True, epochs=None, memorize=False, anchor=0.0, dpo_beta=0.1, watch=None,
)
# fmt: on
DEFAULTS = MODEL_DEFAULTS | TRAINING_DEFAULTS
# The fields that format 1 does not have. They are stored only when set, so that other runs stay readable as format 1.
NEWER_FIELDS = (
    "mix", "train_minutes", "lora_rank", "lora_alpha", "embed_weight_decay", "attention_dropout",
    "qkv_bias", "sliding_window", "rope_scaling", "layers_without_rope", "gpu_kernels", "epochs", "token_noise",
    "memorize", "anchor", "dpo_beta", "watch",
)  # fmt: skip
# The `checksum` of the code that a kernel or a formula may stand in for.
CODE = {
    "GPT.logits": 603032256, "GPT.token_losses": 49370121, "GPT.head_and_loss": 2188531942,
    "GPT.forward": 3433026155, "GPT.hidden": 1789970768, "GPT.flops_per_token": 3611686148,
    "Block.forward": 1490613920, "Attention.forward": 548013823, "MLP.forward": 266410466,
}  # fmt: skip


@cache
def checksum(code: CodeType) -> int | None:
    """Identifies a function's code. Comments, a docstring and the layout make no difference."""
    try:
        node: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
        statements = node.body[ast.get_docstring(node) is not None :]
    except (OSError, SyntaxError, AttributeError, TypeError):  # as for a lambda, which is not ours
        return None
    return zlib.crc32("\n".join(map(ast.unparse, statements)).encode())


def is_unedited(*methods: Any) -> bool:
    """Judges by the code and not by its results, since an edit may take effect only later, or on large values."""
    return all(hasattr(f, "__code__") and checksum(f.__code__) == CODE.get(f.__qualname__, 0) for f in methods)


def to_store(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings to save, without those newer than format 1 that still have their default."""
    return {name: value for name, value in settings.items() if name not in NEWER_FIELDS or value != DEFAULTS[name]}


def format_version(settings: dict[str, Any]) -> int:
    return 2 if to_store(settings).keys() & NEWER_FIELDS else 1


def has_tensor(name: str) -> bool:
    """Whether the unedited model.py can have a tensor of this name."""
    in_block = r"blocks\.\d+\.(attn_norm|mlp_norm|attn\.(q|k|v|out|q_norm|k_norm)|mlp\.(gate|up|out))"
    return bool(re.fullmatch(rf"(embed|pe|final_norm|head|{in_block})\.(weight|bias)", name))
