"""The peak memory of each usual job, with the micro-batch that the planner chooses for this card.

    python -m benchmarks.gpu_memory
    NULL_SM=86 NULL_MIB=7692 tests/null_gpu/python.sh .null-gpu -m benchmarks.gpu_memory

The second is an 8 GB card, less 500 MiB for the driver. Memory does not depend on any value, so the open models are
only their shapes, with weights of zero. Each job takes two steps, with its CUDA graphs and its evaluation.
"""

import argparse
import contextlib
import gc
import io
import json
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import prepare
import train
from config import GPTConfig, UserError
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import from_chars
from gptkiln.device.meta_model import shapes_of
from gptkiln.training.saving import Saver
from gptkiln.weights import families

SHAPES = {
    "SmolLM2-135M": dict(vocab_size=49_152, n_layer=30, n_embed=576, n_head=9, n_kv_head=3, mlp_size=1536,
                         qk_norm=False),
    "Qwen3-1.7B": dict(vocab_size=151_936, n_layer=28, n_embed=2048, n_head=16, n_kv_head=8, mlp_size=6144),
}  # fmt: skip
TEXT = dict(data="text", tokenizer="none", vocab_size=4096)
GPT2_SIZE = dict(n_layer=12, n_head=12, n_embed=768, block_size=1024, vocab_size=50257)
LORA = dict(lora_rank=16)
PAIRS = dict(data="pairs")
REWARD = dict(data="questions", reward=["reward.py:by_place"], reply_tokens=256)


def jobs() -> dict[str, dict]:
    """Returns the settings of each job, by its name."""
    found = {
        "The default model, without dropout": TEXT,
        "speedrun": TEXT | dict(preset=["speedrun"]),
        "124M": TEXT | GPT2_SIZE,
        "124M, speedrun": TEXT | GPT2_SIZE | dict(preset=["speedrun"]),
    }
    for name in SHAPES:
        base = dict(init_from=f"{name}.pt")
        adapter = {} if name == "SmolLM2-135M" else LORA
        suffix = " with LoRA" if adapter else ""
        found[f"{name}, LoRA"] = base | dict(data="chats") | LORA
        found[f"{name}, full fine-tune"] = base | dict(data="chats")
        found[f"{name}, DPO{suffix}"] = base | PAIRS | adapter
        found[f"{name}, GRPO{suffix}"] = base | REWARD | adapter
    return found


def write_model(name: str) -> None:
    """Writes a checkpoint of this shape, whose tokens are characters."""
    config = GPTConfig(**families.IMPORTED | SHAPES[name], block_size=8192, tie_embeddings=True)
    weights = {key: torch.zeros(x.shape, dtype=torch.bfloat16) for key, x in shapes_of(config).items()}
    tokenizer = chat.ready_for_chat(from_chars(sorted(set(string.printable)), with_eot=True))
    content = dict(format_version=2, model=weights, config=vars(config), tokenizer=json.dumps(tokenizer.spec))
    torch.save(content | {"figures": {}}, f"{name}.pt")


def write_data() -> None:
    """Writes random ids, conversations and pairs of just under 1,024 tokens, and questions of about 100."""
    Path("text").mkdir()
    for split in ("train", "val"):
        np.random.default_rng(0).integers(4096, size=10**6, dtype=np.uint16).tofile(f"text/{split}.bin")
    Path("reward.py").write_text("def by_place(completions):\n    return [n % 3 for n in range(len(completions))]\n")

    tokenizer = next(iter(SHAPES))
    write_model(tokenizer)
    fields = {
        "chats": dict(reply="Yes. " * 170),
        "pairs": dict(chosen="Yes. " * 85, rejected="No! " * 106),
        "questions": dict(reply="Yes."),
    }
    for name, replies in fields.items():
        records = [{"prompt": f"Question {number}: {'why? ' * 14}"} | replies for number in range(300)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        prepare.main([f"{name}.jsonl", "--tokenizer", f"{tokenizer}.pt", "--out", name])


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def measure(settings: dict) -> str:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        with quietly(), patch.object(Saver, "save"):  # a save would take many GB of disk, and none of the GPU's memory
            train.fit(**settings, device="cuda", max_iters=2, cuda_graphs=True, compile=False, eval_iters=1)
    except UserError as error:
        return str(error)

    used = json.loads(Path("out/config.json").read_text())
    batch = f"{used['gradient_accumulation_steps']} x {used['batch_size']} sequences of {used['block_size']:,}"
    notes = ", --recompute" if used["recompute"] else ""
    if not used["cuda_graphs"]:
        notes += ", no CUDA graph"
    return f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB, with {batch}{notes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the jobs whose names have this text")
    args = parser.parse_args()
    card = torch.cuda.get_device_properties()
    print(f"{card.name}, with {card.total_memory / 1e9:.1f} GB")

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with quietly():
            write_data()
        for name, settings in jobs().items():
            if args.only not in name:
                continue
            base = Path(settings.get("init_from", "."))
            if not base.exists():
                write_model(base.stem)
            print(f"  {name}: {measure(settings)}", flush=True)


if __name__ == "__main__":
    main()
