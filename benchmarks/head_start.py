"""What the head start saves, beside a checkout that has none. Both sides train on the same prepared data.

python -m benchmarks.head_start OTHER_CHECKOUT code/ book.txt --plot docs/head-start.png

steps    how many steps the other side needs to reach our loss, over three seeds, at the CPU's default shape
longer   a run of five times the length
larger   twice the width and depth
minutes  our --train_minutes 1 beside its --train_minutes 2; this is a timing
"""

import argparse
import csv
import json
import os
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import ROOT, evaluated, heading, ours, python
from benchmarks.recipe import steps_to_reach


def losses(
    checkout: Path, data: Path, name: str, lengths: list[int], seeds: int = 1, shape: str = ""
) -> dict[int, float]:
    """The mean validation loss of whole runs of each length. A second call continues the sweep."""
    folder = data.parent / f"{name}-{'ours' if checkout == ROOT else 'other'}"
    line = f"--vary max_iters={','.join(map(str, lengths))} --seeds {seeds} --seed 1 --jobs {os.cpu_count()} {shape}"
    line += " --device cpu --compile False --eval_interval 1e9 --eval_sequences 400 --sample_tokens 0"
    python(checkout / "sweep.py", *line.split(), "--data", data, "--out_dir", folder)
    found = defaultdict(list)
    with (folder / "results.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            found[int(row["max_iters"])].append(float(row["val_loss"]))
    for steps, each in found.items():
        print(
            f"  {folder.name}, {steps} steps: {statistics.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})",
            flush=True,
        )
    return {steps: statistics.mean(each) for steps, each in found.items()}


def steps(data: Path, args: argparse.Namespace) -> None:
    (target,) = losses(ROOT, data, "steps", [args.steps], seeds=3).values()
    lengths = [round(args.steps * multiple) for multiple in args.multiples]
    theirs = losses(args.other, data, "steps", lengths, seeds=3)
    needed = steps_to_reach(target, {str(length): theirs[length] for length in lengths})
    print(f"  the other side needs {needed / args.steps:.2f}x our steps")


def longer(data: Path, args: argparse.Namespace) -> None:
    for checkout in (ROOT, args.other):
        losses(checkout, data, "longer", [5 * args.steps])


def larger(data: Path, args: argparse.Namespace) -> None:
    for checkout in (ROOT, args.other):
        losses(checkout, data, "larger", [args.steps], shape="--n_layer 8 --n_embed 256")


def minutes(data: Path, args: argparse.Namespace) -> None:
    for checkout, budget in ((ROOT, 1), (args.other, 2)):
        out = data.parent / f"minutes-{budget}"
        process = python(checkout / "train.py", "--train_minutes", budget, "--data", data, "--out_dir", out)
        size = {
            name: json.loads((out / "config.json").read_text())[name] for name in ("n_layer", "n_embed", "max_iters")
        }
        bits = evaluated("--model", out, "--data", data)["bits_per_byte"]
        print(f"  {checkout.name}: {bits:.4f} bits per byte in {process.seconds:.0f} s, with {size}", flush=True)


def plot(folders: list[Path], path: Path) -> None:
    """Each point is the end of a whole run of that length."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(folders), 3), layout="constrained")
    for axes, folder in zip(figure.subplots(1, len(folders), squeeze=False)[0], folders, strict=True):
        for side, label in (("other", "without a head start"), ("ours", "with one")):
            found = defaultdict(list)
            for table in (folder / f"{part}-{side}" / "results.csv" for part in ("steps", "longer")):
                for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines()):
                    found[int(row["max_iters"])].append(float(row["val_loss"]))
            axes.plot(sorted(found), [statistics.mean(found[x]) for x in sorted(found)], "o-", label=label)
        axes.set(title=folder.name, xlabel="steps in the run", ylabel="validation loss", xscale="log")
        axes.set_xticks([200, 300, 500, 1000], ["200", "300", "500", "1,000"])
        axes.minorticks_off()
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parts = {part.__name__: part for part in (steps, longer, larger, minutes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=lambda name: Path(name).resolve())
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--multiples", type=float, nargs=2, default=[1.5, 4], help="of our steps, for the other side")
    parser.add_argument("--plot", type=Path, help="draws the parts `steps` and `longer` to this file")
    parser.add_argument("--out", type=Path, default=Path("bench-results/head-start"), help="the same folder continues")
    args = parser.parse_args()
    folders = [args.out.resolve() / text.stem for text in args.texts]
    for text, folder in zip(args.texts, folders, strict=True):
        if not (folder / "data").exists():
            ours("prepare", text.resolve(), "--out", folder / "data")
        for part in args.parts:
            heading(f"{text.name}: {part}")
            parts[part](folder / "data", args)
    if args.plot:
        plot(folders, args.plot)


if __name__ == "__main__":
    main()
