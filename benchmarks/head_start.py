"""What --head_start saves: whole runs of several lengths, with it and without, at the CPU's default size.

python -m benchmarks.head_start code/ book.txt --steps 200 1000
"""

import argparse
from pathlib import Path

from benchmarks.harness import ours
from benchmarks.recipe import sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("bench-results/head-start"), help="the same folder continues")
    args, flags = parser.parse_known_args()
    for text in args.texts:
        folder = args.out.resolve() / text.stem
        if not (folder / "data").exists():
            ours("prepare", text.resolve(), "--out", folder / "data")
        for steps in args.steps:
            sweep(
                folder, f"{steps}-steps", f"--max_iters {steps} {' '.join(flags)}", "head_start=False,True", args.seeds
            )


if __name__ == "__main__":
    main()
