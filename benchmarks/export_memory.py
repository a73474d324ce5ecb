"""Peak memory and time of merging a LoRA run and exporting it, beside the size of its base's file."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import heading, ours, python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_BYTES = """
import sys
from gptkiln.weights import loading
path = loading.locate(sys.argv[1])
print(sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path])))
"""


def tune(base: str, folder: Path) -> Path:
    """Trains an adapter for one step. What it has learnt makes no difference to an export's memory."""
    chats = ({"prompt": f"What follows {number}?", "completion": f"{number + 1}."} for number in range(40))
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    ours("prepare", folder / "chats.jsonl", "--tokenizer", base, "--out", folder / "data")
    one_step = ["--max_iters", 1, "--batch_size", 1, "--eval_iters", 1, "--sample_tokens", 0, "--device", "cpu"]
    adapter = ["--init_from", base, "--lora_rank", 16, "--block_size", 128]
    ours("train", *adapter, *one_step, "--data", folder / "data", "--out_dir", folder / "run")
    return folder / "run"


def measure(base: str, folder: Path) -> None:
    file_mb = int(python("-c", FILE_BYTES, base).output.split()[-1]) / 1e6
    bare_mb = python("-c", "import torch").peak_mb * 2**20 / 1e6
    heading(f"A LoRA run on {base}, whose file is {file_mb:.0f} MB; importing torch takes {bare_mb:.0f} MB")
    run, out = tune(base, folder), folder / "exports" / "export"
    for flags in (["hf"], ["peft"], ["gguf"], ["gguf", "--quantize", "q8_0"]):
        process = ours("convert", run, "--out", out, "--to", *flags)
        above = process.peak_mb * 2**20 / 1e6 - bare_mb
        written = sum(file.stat().st_size for file in out.parent.rglob("*") if file.is_file()) / 1e6
        print(
            f"  --to {' '.join(flags)}: {above:.0f} MB above torch, {above / file_mb:.2f}x the file; "
            f"{written:.0f} MB written in {process.seconds:.0f} s",
            flush=True,
        )
        shutil.rmtree(out.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bases", nargs="*", default=[SMOL, "gpt2"], help="hub ids, or absolute paths")
    for base in parser.parse_args().bases:
        with tempfile.TemporaryDirectory() as folder:
            measure(base, Path(folder))


if __name__ == "__main__":
    main()
