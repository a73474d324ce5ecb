"""A program that follows the last release's manual keeps working, and so does one that follows today's."""

import importlib
import operator
import re
import shutil

import pytest
from chat_support import animal_chats, write_chats
from editing import as_field, edited
from support import ROOT, run

from gptkiln.planning import presets

MANUAL = (ROOT / "docs" / "experiments.md").read_text()
# The last release's two examples, word for word
FROM_PYTHON = """
import pretrained, train

result = train.fit(data="data/book", max_iters=200)  # every flag of train.py is a keyword
print(result.best_val_loss, result.bits_per_byte, result.warnings)

lm = pretrained.load(result.out_dir)
lm.generate("Once", max_new_tokens=40, temperature=0)  # the continuation, as a str
lm.generate(["Once", "Twice"])  # a list gives a list, decoded together
lm.chat(["Who are you?", "Why?"], system="Be brief.")  # for a chat model; a list of messages may stand for any str
lm.logprobs("Once upon a time")  # a float for each token
"""
OWN_LOOP = """
from config import GPTConfig, TrainingConfig
from dataset import Task
from model import GPT
from optim import Optimizer

cfg = TrainingConfig()
model = GPT(GPTConfig(n_layer=2, n_head=2, n_embed=64)).to(cfg.device)
optimizer = Optimizer(model, cfg)
batches = Task.iter_batches(split="train", batch_size=8, max_seq_len=64, device=cfg.device)
for step, (x, y) in zip(range(100), batches):
    logits, loss = model(x, y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
RELEASED_FLAGS = {
    "prepare": """
        out tokenizer vocab_size val_fraction max_tokens workers text_field separator encoding encoding_errors
    """,
    "train": """
        preset model_name config resume resume_from_checkpoint dry_run switch_iters block_size seq_len vocab_size
        n_layer num_layers n_head num_heads n_embed embed_dim n_embd n_kv_head head_size mlp_ratio mlp_size norm
        norm_eps positions rope_base mlp qk_norm bias tie_embeddings dropout bf16_stream init data dataset out_dir
        model_dir init_from tokenizer token_dtype max_iters steps train_tokens train_flops batch_size
        gradient_accumulation_steps grad_micro_steps target_batch total_bs fit_batch optimizer learning_rate max_lr
        weight_decay beta1 beta2 adam_eps grad_clip rate_scale matrix_gain table_gain head_gain vector_gain
        muon_momentum schedule decay_lr warmup_iters lr_decay_iters min_lr decay_fraction max_embed_lr max_pe_lr
        max_ln_lr max_qk_lr max_vo_lr max_mlp_lr embed_alpha pe_alpha ln_alpha qk_alpha vo_alpha mlp_alpha
        eval_interval eval_iters eval_sequences eval_train sample_tokens log_interval print_every log_sharpness
        wandb_log wandb_project wandb_run_name mlflow_tracking_uri mlflow_experiment save_interval checkpoint_every
        save_minutes keep_checkpoints max_minutes max_skipped seed device dtype compile faster_path cuda_graphs
        recompute loss_chunk
    """,
    "sample": """
        prompt start interactive init_from max_new_tokens num_samples temperature top_k top_p min_p stop stop_at_eot
        seed compile faster_path model model_dir out_dir device dtype
    """,
    "eval": """
        data dataset text task task_file limit stride token_dtype encoding encoding_errors json model model_dir
        out_dir device dtype
    """,
    "convert": """
        to out
    """,
    "plot": """
        out x
    """,
}
RELEASED_PRESETS = """
    none cpu shakespeare-cpu shakespeare tinystories blockwise minipile python-90m codeparrot gpt2 gpt2-medium
    gpt2-large gpt2-xl llama-90m llama-134m llama-0.23b llama-0.25b llama-0.5b llama-0.75b llama-0.9b
"""


def test_the_last_releases_example_from_python_runs():
    """It chats, so its data is conversations. Only config.py is edited, to make the model small."""
    run("prepare", write_chats("book.jsonl", animal_chats(60)), "--vocab_size", 300)
    small = {"n_layer": 1, "n_head": 1, "n_embed": 16, "batch_size": 2}
    names = {}
    with edited(
        *(
            as_field("config.py", "GPTConfig" if x[0] == "n" else "TrainingConfig", f"{x}: int = {n}")
            for x, n in small.items()
        )
    ):
        exec(FROM_PYTHON, names)
    assert names["result"].step == 200 and names["result"].best_val_loss < 3
    assert len(names["lm"].generate(["Once", "Twice"], max_new_tokens=2)) == 2


@pytest.mark.parametrize(
    "program",
    [OWN_LOOP, re.search(r"## Your own loop\n.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1]],
    ids=["released", "today"],
)
def test_a_loop_of_ones_own_learns(data, program):
    shutil.copytree(data, "data/mine")
    names = {}
    exec(program, names)
    assert names["step"] == 99 and names["loss"] < 1.5


@pytest.mark.parametrize("script", RELEASED_FLAGS)
def test_every_released_flag_is_there(script):
    assert set(RELEASED_FLAGS[script].split()) <= set(re.findall(r"--(\w+)", run(script, "--help").stdout))


def test_every_released_preset_is_there():
    assert set(RELEASED_PRESETS.split()) <= presets.PRESETS.keys()


def test_every_name_that_the_manual_offers_is_there():
    table = MANUAL.partition("## What programs may rely on")[2]
    rows = re.findall(r"^\| (`.*) \| (`.*) \|$", table, re.MULTILINE)
    assert len(rows) > 10
    for modules, names in ([re.findall(r"`([\w.]+)`", cell) for cell in row] for row in rows):
        for module in modules:
            operator.attrgetter(*names)(importlib.import_module(module))


def test_every_new_import_in_the_changelog_works():
    imports = re.findall(r"`(from [\w.]+ import \w+)` \|$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert len(imports) >= 6
    exec("\n".join(imports), {})
