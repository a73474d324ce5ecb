"""Whether another checkout gives the same losses and weights, for every preset and way of training, shrunk."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import ROOT, ours, python
from gptkiln.training.trackers import read_log

# Both checkouts are given the settings whose defaults may differ between versions.
SHARED = "--device cpu --max_iters 8 --eval_iters 1 --log_interval 1 --rate_scale 1"
TINY = "--n_layer 2 --n_head 2 --n_embed 32 --block_size 16 --batch_size 4 --gradient_accumulation_steps 2"
LIST_PRESETS = "from gptkiln.planning import presets; print(*presets.PRESETS)"
RUN_ALL = """
import json, sys, train
for arguments in json.loads(sys.argv[1]):
    train.main(arguments)
"""
REWARD = "def uneven(completion_ids):\n    return [sum(ids) % 3 for ids in completion_ids]\n"


def ways_of_training(other: Path, folder: Path) -> dict[str, str]:
    """Prepares data and a base model with the other checkout, and returns the flags of each way of training."""
    records = {
        "chats": [{"question": f"{n} + 1?", "answer": f"It is {n + 1}."} for n in range(60)],
        "pairs": [{"prompt": f"{n} + 1?", "chosen": f"{n + 1}!", "rejected": f"It is {n}."} for n in range(60)],
    }
    for name, lines in records.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "reward.py").write_text(REWARD)
    python(other / "prepare.py", "chats.jsonl", "--vocab_size", 300, cwd=folder)
    base = f"{TINY} --block_size 128 --max_iters 40 --device cpu --data chats --out_dir base"
    python(other / "train.py", *base.split(), cwd=folder)
    python(other / "prepare.py", "pairs.jsonl", "--tokenizer", "base", cwd=folder)

    tune = f"--init_from {folder}/base --batch_size 2 --data {folder}/data/chats"
    return {
        "head start": f"{TINY} --n_embed 64 --data {folder}/text --head_start True",
        "fine-tune": tune,
        "LoRA": f"{tune} --lora_rank 2",
        "memorize": f"{tune} --memorize --eval_interval 2",
        "DPO": f"{tune} --data {folder}/data/pairs",
        "GRPO": f"{tune} --reward {folder}/reward.py:uneven --reply_tokens 6",
        "distillation": f"{tune} --teacher {folder}/base",
    }


def gap(first_run: Path, second_run: Path) -> float:
    """The largest relative difference: in a training loss, in the last validation loss, or in the weights."""

    def figures(run: Path) -> list[torch.Tensor]:
        rows, weights = read_log(run / "training_log.csv"), torch.load(run / "latest.pt")["model"].values()
        losses = torch.tensor([*(row["loss"] for row in rows), rows[-1]["val_loss"]])
        return [*losses, torch.cat([weight.flatten() for weight in weights])]

    return max(
        ((a - b).norm() / b.norm().clamp(min=1e-30)).item()
        for a, b in zip(figures(first_run), figures(second_run), strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to train.py.")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--tolerance", type=float, default=0, help="a relative difference; 0 demands the same bits")
    args, flags = parser.parse_known_args()
    other = args.checkout.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours("prepare", random.__file__, "--vocab_size", 400, "--out", folder / "text")
        presets = python("-c", LIST_PRESETS, cwd=other).output.split()
        runs = {name: f"{TINY} --preset {name} --data {folder}/text --head_start False" for name in presets}
        runs |= ways_of_training(other, folder)
        for side, checkout in (("there", other), ("here", ROOT)):
            lines = [
                [*f"{SHARED} {x}".split(), *flags, "--out_dir", f"{folder}/{side}/{name}"] for name, x in runs.items()
            ]
            python("-c", RUN_ALL, json.dumps(lines), cwd=checkout)
        gaps = {name: gap(folder / "here" / name, folder / "there" / name) for name in runs}

    differing = [f"{name} by {size:.1e}" for name, size in gaps.items() if not size <= args.tolerance]
    if differing:
        sys.exit(f"these differ: {', '.join(differing)}")
    largest = max(gaps.values())
    outcome = f"differ by at most {largest:.1e}" if largest else "are bit-identical"
    print(f"{len(presets)} presets and {len(runs) - len(presets)} ways of training {outcome}")


if __name__ == "__main__":
    main()
