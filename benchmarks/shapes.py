"""The model that --train_minutes chooses, beside a sweep over widths and depths with the same budget.

The chosen model is trained on three seeds, and each shape of the sweep on one.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import evaluated, heading, ours


def sweep_and_score(folder: Path, data: Path, *flags: object) -> list[float]:
    """Runs a sweep, and returns each run's bits per byte on the whole validation split."""
    ours("sweep", "--data", data, "--out_dir", folder, *flags)
    scores = []
    for result in sorted(folder.glob("*/result.json")):
        run = result.parent
        scores.append(evaluated("--model", run, "--data", data)["bits_per_byte"])
        config, seconds = json.loads((run / "config.json").read_text()), json.loads(result.read_text())["seconds"]
        shape = f"depth {config['n_layer']}, width {config['n_embed']}, {config['max_iters']} steps"
        print(f"  {run.name}: {shape}; {seconds:.1f} s; bits per byte {scores[-1]:.4f}", flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--widths", default="64,96,128")
    parser.add_argument("--depths", default="2,3")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which then share the cores")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data")
        ours("prepare", args.text.resolve(), "--out", data)
        heading(f"{args.text.name}, with --train_minutes {args.minutes:g}")
        shared = ["--vary", f"train_minutes={args.minutes:g}", "--jobs", args.jobs]
        grid = ["--vary", f"n_embed={args.widths}", "--vary", f"n_layer={args.depths}"]
        chosen = statistics.median(sweep_and_score(Path(folder, "chosen"), data, *shared, "--seeds", 3))
        best = min(sweep_and_score(Path(folder, "grid"), data, *shared, *grid))
        print(f"  the chosen model's median is {chosen:.4f}, and the sweep's best is {best:.4f}")
        print(f"  the chosen model is {chosen / best - 1:+.1%} from the best")


if __name__ == "__main__":
    main()
