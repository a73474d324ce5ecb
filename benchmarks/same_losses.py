"""Whether another checkout gives the same losses and weights for every preset, each shrunk, from the same start."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import ROOT, ours, python
from gptkiln.planning import presets
from gptkiln.training.trackers import read_log

# The first checkout to run a preset saves its initial weights, and the second loads them.
EVERY_PRESET = """
import pathlib, sys, torch, model, train
data, folder, names, *more = sys.argv[1:]
flags = "--device cpu --n_layer 2 --n_head 2 --n_embed 32 --block_size 16 --batch_size 4 --max_iters 8 --eval_iters 1"
flags += " --gradient_accumulation_steps 2 --log_interval 1"
build = model.GPT.__init__
def build_from_the_same_start(self, config):
    build(self, config)
    if not self.embed.weight.is_meta and start.exists():
        self.load_state_dict(torch.load(start), strict=False)
    elif not self.embed.weight.is_meta:
        torch.save(self.state_dict(), start)
model.GPT.__init__ = build_from_the_same_start
for name in names.split():
    start = pathlib.Path(folder).with_name(f"{name}.pt")
    train.main([*flags.split(), *more, "--preset", name, "--data", data, "--out_dir", f"{folder}/{name}"])
"""


def gap(first_run: Path, second_run: Path) -> float:
    """The largest relative difference: in a training loss, in the last validation loss, or in the weights."""

    def figures(run: Path) -> list[torch.Tensor]:
        rows, weights = read_log(run / "training_log.csv"), torch.load(run / "latest.pt")["model"].values()
        losses = torch.tensor([*(row["loss"] for row in rows), rows[-1]["val_loss"]])
        return [*losses, torch.cat([weight.flatten() for weight in weights])]

    return max(((a - b).norm() / b.norm()).item() for a, b in zip(figures(first_run), figures(second_run), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to train.py.")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--tolerance", type=float, default=0, help="a relative difference; 0 demands the same bits")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        data, here, there = (Path(folder, name) for name in ("data", "here", "there"))
        ours("prepare", random.__file__, "--vocab_size", 400, "--out", data)
        for out, checkout in ((there, args.checkout), (here, ROOT)):
            python("-c", EVERY_PRESET, data, out, " ".join(presets.PRESETS), *flags, cwd=checkout)
        gaps = {run.name: gap(here / run.name, run) for run in sorted(there.iterdir())}
    if differing := [f"{name} by {size:.1e}" for name, size in gaps.items() if not size <= args.tolerance]:
        sys.exit(f"these differ: {', '.join(differing)}")
    largest = max(gaps.values())
    print(f"{len(gaps)} presets " + (f"differ by at most {largest:.1e}" if largest else "are bit-identical"))


if __name__ == "__main__":
    main()
