"""This checkout beside another of gptkiln, in turns, each with its defaults and a cold cache.

tokens   how many a timed run trains on, at the shape of the cpu preset, and our step's share of the products' peak
tune     whole-process time for eight steps of LoRA on SmolLM2, on conversations and on text
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.chat_tuning import MODEL, write_conversations
from benchmarks.harness import ROOT, alternate, heading, python
from gptkiln.training.trackers import read_log

PEAK = """
import sys, timeit, torch
x = torch.randn(2048, 2048).to(getattr(torch, sys.argv[1]))
print(2 * len(x) ** 3 / min(timeit.repeat(lambda: x @ x, number=1, repeat=40)))
"""


def train(checkout: Path, folder: Path, *flags: object) -> tuple[float, Path]:
    out = Path(tempfile.mkdtemp(dir=folder))
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(out / "cache")}
    return python(checkout / "train.py", *flags, "--out_dir", out, cwd=folder, env=cold).seconds, out


def tokens(other: Path, folder: Path, args: argparse.Namespace) -> None:
    python(other / "prepare.py", "stdlib", cwd=folder)

    def side(checkout: Path, run: int) -> dict[str, float]:
        seconds, out = train(checkout, folder, "--data", "stdlib", "--preset", "cpu", "--train_minutes", args.minutes)
        result, config = (json.loads((out / name).read_text()) for name in ("result.json", "config.json"))
        speed = statistics.median(row["tok_per_sec"] for row in read_log(out / "training_log.csv"))
        share = speed * result["flops"] / result["tokens"] / float(python("-c", PEAK, config["dtype"]).output)
        return {"tokens": result["tokens"], "seconds": seconds, "loss": result["best_val_loss"], "of the peak": share}

    heading(f"--preset cpu --train_minutes {args.minutes:g}")
    medians = alternate({"the other": partial(side, other), "this": partial(side, ROOT)}, args.runs)
    print(f"  {medians['this']['tokens'] / medians['the other']['tokens']:.2f}x its tokens")


def tune(other: Path, folder: Path, args: argparse.Namespace) -> None:
    def side(checkout: Path, data: str, run: int) -> dict[str, float]:
        flags = ["--data", data, "--init_from", MODEL, "--lora_rank", 16, "--max_iters", 8]
        return {"seconds": train(checkout, folder, *flags)[0]}

    write_conversations(folder / "chats.jsonl", 40)
    for source in (folder / "chats.jsonl", *args.text):
        python(other / "prepare.py", source.resolve(), "--tokenizer", MODEL, "--out", source.stem, cwd=folder)
        heading(f"Eight steps of LoRA on {source.name}")
        sides = {"the other": partial(side, other, source.stem), "this": partial(side, ROOT, source.stem)}
        medians = alternate(sides, args.runs)
        print(f"  {medians['this']['seconds'] / medians['the other']['seconds']:.2f} of its time")


def main() -> None:
    parts = {"tokens": tokens, "tune": tune}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--text", type=Path, nargs="*", default=[], help="for tune: a text to tune on as well")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            parts[part](args.checkout.resolve(), Path(folder), args)


if __name__ == "__main__":
    main()
