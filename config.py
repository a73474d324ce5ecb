"""Every setting of a model and a training run. Edit a default here, or pass it as a flag: `train.py --n_layer 12`.

To add a setting, add a field with a comment beside it. It then has a flag and help text, and is saved with the run.

The fifteen that most people change come first. A default that you have neither edited nor passed may be replaced to
suit the data and the machine, by the rules in plan.py. `train.py --dry_run` lists each such choice with its reason.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import stock
from messages import UserError

Settings = dict[str, Any]  # field name -> value, for either dataclass
Precision = Literal["auto", "bfloat16", "float16", "float32"]
LR_GROUPS = ("embed", "pe", "ln", "qk", "vo", "mlp")  # parameter groups that can each have their own learning rate
BLOCKS = LR_GROUPS  # its name in version 0.1


def best_device() -> str:
    import torch  # here, so that --help does not wait for it

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


@dataclass(kw_only=True)
class ModelBasics:
    # The model's size
    n_layer: int = 8  # transformer blocks
    n_head: int = 8  # attention heads
    n_embed: int = 512  # width of the residual stream
    block_size: int = 512  # context length, in tokens
    dropout: float = 0.0  # on the embedding and on each block's outputs


@dataclass(kw_only=True)
class TrainingBasics:
    # What to train on, and for how long
    data: str | None = None  # a prepared folder, a name under data/, or a .bin file; default: the last prepared
    out_dir: str = "out"  # the folder for the run's checkpoints and logs
    init_from: str | None = None  # fine-tune this model: a run, a checkpoint, a Hugging Face folder or hub id
    lora_rank: int | None = None  # LoRA: freeze that model, and train an update of this rank on each block matrix
    train_minutes: float | None = None  # a budget of time; also chooses the size, batch and schedule, if they are unset
    max_iters: int | None = None  # optimizer steps; default: 20 tokens per parameter, or fewer if the data is small
    epochs: float | None = None  # passes over the training data, in place of max_iters
    batch_size: int = 32  # sequences per micro-batch on each rank; `auto` turns on fit_batch
    gradient_accumulation_steps: int = 1  # micro-batches per update on each rank
    learning_rate: float = 2e-3  # the peak learning rate; with muon, a base that the gains below multiply


@dataclass(kw_only=True)
class GPTConfig(ModelBasics):
    # The rest of its shape
    vocab_size: int = 4096  # train.py takes it from the data, rounded up to a multiple of 64
    n_kv_head: int | None = None  # key/value heads, for grouped-query attention; default: n_head
    head_size: int | None = None  # width of one head; default: n_embed / n_head
    mlp_ratio: float | None = None  # MLP width / n_embed; default: 4, or 8/3 rounded up to 32 units if gated
    mlp_size: int | None = None  # the MLP's exact width, in place of mlp_ratio

    # Architecture. The defaults make a stock Qwen3.
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"  # before attention, the MLP and the head
    norm_eps: float = 1e-5  # added to the variance in every norm
    positions: Literal["rope", "learned"] = "rope"  # rotary embeddings (RoPE), or GPT-2's learned embeddings
    rope_base: float = 10_000.0  # RoPE's longest wavelength is about 2 pi times this
    mlp: Literal["swiglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"  # the MLP's activation; swiglu is gated
    qk_norm: bool = True  # RMSNorm on each head's queries and keys
    bias: bool = False  # biases in the blocks' linear layers and in LayerNorm
    qkv_bias: bool = False  # biases on the queries, keys and values alone, as in Qwen2
    sliding_window: int | None = None  # each token attends to only this many recent tokens, as in Mistral 7B
    rope_scaling: tuple[float, float, float, int] | None = None  # Llama 3.1's factor, low, high, original context
    layers_without_rope: tuple[int, ...] = ()  # layers with no RoPE, counted from 0, as in SmolLM3
    tie_embeddings: bool = False  # share the embedding's weights with the head
    attention_dropout: float | None = None  # on the attention weights; default: the same as dropout
    token_noise: float = 0.0  # in training, swap this share of the input tokens for random ones from the batch
    bf16_stream: bool = True  # under bfloat16 autocast, keep the residual stream in bfloat16: faster, less exact
    init: Literal["zero", "gpt2"] = "zero"  # zero: zero-initialise output projections and head; gpt2: std 0.02

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def head_width(self) -> int:
        return self.head_size or self.n_embed // self.n_head

    @property
    def attention_drop_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def gated(self) -> bool:
        return self.mlp.endswith("glu")

    @property
    def mlp_width(self) -> int:
        if self.mlp_size:
            return self.mlp_size
        if self.mlp_ratio:
            return max(1, int(self.mlp_ratio * self.n_embed))
        return 32 * math.ceil(8 * self.n_embed / 3 / 32) if self.gated else 4 * self.n_embed


@dataclass(kw_only=True)
class TrainingConfig(TrainingBasics):
    # Data and fine-tuning
    mix: list[str] | None = None  # DATA=WEIGHT: train on several datasets in these proportions; repeat the flag
    tokenizer: str | None = None  # for other trainers' .bin files: gpt2, cl100k_base, a model's name, or none
    token_dtype: Literal["uint16", "uint32"] | None = None  # the type of the ids in a .bin file with no header
    memorize: bool = False  # train on every conversation until it is recalled, and anchor the rest of the model
    anchor: float = 0.0  # the weight of keeping a chat model's answers to other questions; --memorize makes it 2
    dpo_beta: float = 0.1  # for preference pairs: a higher value keeps the model nearer to where it began
    watch: list[str] | None = None  # also log the validation loss on this data, without training on it; repeatable
    lora_alpha: float | None = None  # LoRA's update is scaled by lora_alpha / lora_rank; default: twice the rank

    # Length and batch
    iters_cap: int | None = None  # an upper limit on the default value of max_iters
    train_tokens: int | None = None  # a budget of tokens, in place of max_iters
    train_flops: float | None = None  # a budget of FLOPs, in place of max_iters
    target_batch: int | None = None  # the global batch, in sequences; sets gradient_accumulation_steps to match
    fit_batch: bool = False  # use the largest micro-batch that fits in memory, and keep the global batch

    # Optimizer
    optimizer: Literal["muon", "adamw", "lion"] = "muon"  # muon: Muon for the blocks' matrices, AdamW for the rest
    weight_decay: float = 0.1  # on every matrix; muon applies weight_decay / 5, and only inside the blocks
    embed_weight_decay: float = 0.0  # with muon: the weight decay of the embedding and the head
    beta1: float = 0.9  # AdamW and Lion: decay rate of the gradient's running mean
    beta2: float = 0.99  # AdamW: decay rate of the squared gradient's running mean; Lion: that of its momentum
    adam_eps: float = 1e-8  # added to AdamW's denominator
    grad_clip: float = 1.0  # the largest gradient norm; 0 turns clipping off

    # The Muon recipe. A gain is a learning-rate multiplier: a parameter's rate is learning_rate x rate_scale x gain.
    rate_scale: float | None = None  # default: higher for a larger batch, and lower for a longer run
    matrix_gain: float = 20.0  # for the weight matrices of the blocks, at any width
    table_gain: float = 50.0  # for the token and position embeddings, when they are initialised with std 1
    head_gain: float = 3.0  # for the head, and embeddings that start at std 0.02; scaled by sqrt(128 / n_embed)
    vector_gain: float = 3.0  # for the weights of norms, and for biases
    muon_momentum: float = 0.9  # Nesterov momentum, before the update is orthogonalised

    # Schedule
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"  # after warm-up; wsd holds, then decays
    decay_lr: bool = True  # False: use the peak learning rate throughout, with no warm-up
    warmup_iters: int | None = None  # steps of linear warm-up; default: 2% of max_iters
    lr_decay_iters: int | None = None  # the step at which the learning rate reaches min_lr; default: max_iters
    min_lr: float | None = None  # what learning_rate decays to; default: learning_rate / 20
    decay_fraction: float = 0.5  # for wsd: the fraction of the steps after warm-up that are spent decaying

    # Blockwise learning rates (arXiv 2502.19002). With muon, the gains above multiply these too.
    max_embed_lr: float | None = None  # replaces learning_rate for the embedding and head
    max_pe_lr: float | None = None  # replaces learning_rate for learned position embeddings
    max_ln_lr: float | None = None  # replaces learning_rate for the norms
    max_qk_lr: float | None = None  # replaces learning_rate for the query and key projections
    max_vo_lr: float | None = None  # replaces learning_rate for the value and output projections
    max_mlp_lr: float | None = None  # replaces learning_rate for the MLP
    embed_alpha: float = 1.0  # multiplies the embedding's and head's learning rate and warm-up; the paper uses 10
    pe_alpha: float = 1.0  # the same for learned position embeddings; the paper uses 10
    ln_alpha: float = 1.0  # the same for the norms; the paper uses 1
    qk_alpha: float = 1.0  # the same for the query and key projections; the paper uses 8
    vo_alpha: float = 1.0  # the same for the value and output projections; the paper uses 4
    mlp_alpha: float = 1.0  # the same for the MLP; the paper uses 6

    # Evaluation and logs
    eval_interval: int = 250  # steps between evaluations; unless you set it, even a short run is evaluated 4 times
    eval_iters: int = 20  # micro-batches in an evaluation
    eval_sequences: int | None = None  # sequences in an evaluation; default: eval_iters x batch_size
    eval_train: bool = False  # also report the loss on that many training sequences, without dropout
    sample_tokens: int = 128  # length of the text written at each evaluation; 0 writes none
    log_interval: int = 10  # steps between log lines
    log_sharpness: bool = False  # at each evaluation, log each group's diagonal Fisher estimate
    wandb_log: bool = False  # log to Weights & Biases
    wandb_project: str = "gptkiln"  # the Weights & Biases project
    wandb_run_name: str | None = None  # this run's name in Weights & Biases
    mlflow_tracking_uri: str | None = None  # log to MLflow at this URI
    mlflow_experiment: str = "gptkiln"  # the MLflow experiment

    # Saving
    save_interval: int = 1000  # steps between saves of latest.pt
    save_minutes: float = 5.0  # also save when this long has passed; 0 turns that off
    keep_checkpoints: int = 0  # also keep this many of the latest saves, as numbered files in checkpoints/
    max_minutes: float | None = None  # stop and save within this many minutes, even if the run is unfinished
    max_skipped: int = 20  # give up after this many consecutive steps with an inf or NaN gradient

    # Machine
    seed: int = 1337  # seeds the initial weights, the order of the data and the dropout
    device: str = field(default_factory=best_device)  # cuda, cuda:1, mps or cpu; default: the best one here
    dtype: Precision = "auto"  # for mixed precision; trained weights stay float32. auto: the fastest on this device
    compile: bool | None = None  # use torch.compile; default: only if the run is long enough to repay the wait
    cuda_graphs: bool | None = None  # replay steps as CUDA graphs; default: on one GPU, where it saves time
    gpu_kernels: bool = True  # on CUDA, use our Triton kernels for the loss, RoPE and SwiGLU, once they pass a check
    recompute: bool = False  # activation checkpointing: far less memory, a third more arithmetic
    loss_chunk: int | None = None  # compute the loss this many tokens at a time, to save memory; 0: all at once

    # For code that runs after plan.py has worked out these two
    @property
    def steps(self) -> int:
        assert self.max_iters is not None
        return self.max_iters

    @property
    def global_batch(self) -> int:
        assert self.target_batch is not None
        return self.target_batch


# Built-in settings must be 0 or more, and within the limits below. A field that you add is checked only if listed.
POSITIVE = {
    *("block_size", "vocab_size", "n_layer", "n_head", "n_embed", "n_kv_head", "head_size", "mlp_ratio", "mlp_size"),
    *("norm_eps", "rope_base", "max_iters", "train_tokens", "train_flops", "batch_size", "target_batch", "adam_eps"),
    *("gradient_accumulation_steps", "eval_interval", "eval_iters", "eval_sequences", "log_interval"),
    *("save_interval", "max_minutes", "iters_cap", "max_skipped", "decay_fraction", "train_minutes"),
    *("lora_rank", "lora_alpha", "sliding_window", "epochs", "dpo_beta"),
}
BELOW_ONE = {"dropout", "token_noise", "attention_dropout", "beta1", "beta2", "muon_momentum"}
AT_MOST = {"n_layer": 1000, "decay_fraction": 1, "mlp_ratio": 1000, "train_flops": 1e30}
AT_MOST |= {"train_minutes": 525_600, "epochs": 10**6}  # those minutes are a year
AT_MOST |= dict.fromkeys(("n_head", "n_embed", "n_kv_head", "head_size", "sample_tokens", "lora_rank"), 2**16)
AT_MOST |= dict.fromkeys(("block_size", "vocab_size", "mlp_size", "batch_size", "target_batch"), 2**24)
AT_MOST |= dict.fromkeys(("gradient_accumulation_steps", "eval_iters"), 2**24)


def check_ranges(settings: Settings) -> None:
    """Raises a UserError for the first number that is outside its limits."""
    for name, value in settings.items():
        is_yours = name not in stock.DEFAULTS and (hasattr(GPTConfig, name) or hasattr(TrainingConfig, name))
        if not isinstance(value, int | float) or (is_yours and name not in {*POSITIVE, *BELOW_ONE, *AT_MOST}):
            continue
        if value < 0 or (value == 0 and name in POSITIVE):
            raise UserError(f"--{name} is {value}; it must be {'above 0' if name in POSITIVE else '0 or more'}")
        if name in BELOW_ONE and value >= 1:
            raise UserError(f"--{name} is {value}; it must be below 1")
        if value > AT_MOST.get(name, 2**63 - 1):
            raise UserError(f"--{name} is {value}; it must be at most {AT_MOST.get(name, 2**63 - 1)}")


def check_shape(c: GPTConfig) -> None:
    """Raises a UserError if no model can be built from these settings."""
    check_ranges(vars(c))
    if not c.head_size and c.n_embed % c.n_head:
        raise UserError(f"--n_embed {c.n_embed} is not divisible by --n_head {c.n_head}; change one of them")
    if c.n_head % c.kv_heads:
        raise UserError(f"--n_head {c.n_head} is not divisible by --n_kv_head {c.kv_heads}; change one of them")
    if c.positions == "rope" and c.head_width % 2:
        raise UserError(
            f"RoPE rotates pairs of channels, and a head is {c.head_width} wide; make n_embed / n_head even"
        )
    if c.rope_scaling and not (min(c.rope_scaling) > 0 and c.rope_scaling[1] < c.rope_scaling[2]):
        raise UserError("--rope_scaling needs numbers above 0, with its low factor below its high one")
