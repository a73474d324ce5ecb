"""A timed run with no other flag, beside two file compressors that are given the same training text.

A compressor's cost is the size of the training and validation text together, less that of the training text alone.
Both compressors enlarge their model at each power of two, so no such power may lie between those two sizes.
It needs the programs `7zz` and `zpaq`. Our time is that of prepare.py and train.py together.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import alternate, evaluated, heading, ours
from gptkiln.corpus import load

COMPRESSORS = {  # each is given the best of these settings
    "PPMd": [f"7zz a -m0=PPMd:o={order}:mem=256m packed.7z text" for order in (3, 4, 5, 6, 8, 12, 16, 32)],
    "zpaq": ["zpaq a packed.zpaq text -m5"],
}


def compressed_bytes(command: str, text: bytes) -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_bytes(text)
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        return next(Path(folder).glob("packed.*")).stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--runs", type=int, default=3, help="each has another seed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "data"), Path(folder, "out")
        preparing = ours("prepare", args.text.resolve(), "--out", data).seconds
        heading(f"{args.text.name}, with --train_minutes {args.minutes:g}; preparing took {preparing:.1f} s")
        opened = load.open_data(data)
        train, val = (opened.tokenizer.decode(np.concatenate(opened.splits[s].parts)).encode() for s in opened.splits)
        # The margin is for what zpaq adds to the text before it chooses a size.
        if len(train).bit_length() != (len(train + val) + 4096).bit_length():
            parser.error("the compressors would size their model differently for the training part; shorten the text")
        for name, commands in COMPRESSORS.items():
            cost, best = min((compressed_bytes(x, train + val) - compressed_bytes(x, train), x) for x in commands)
            print(f"  {name}: bits per byte {8 * cost / len(val):.4f}, by {best}", flush=True)

        def gptkiln(run: int) -> dict[str, float]:
            process = ours(
                "train", "--train_minutes", args.minutes, "--seed", 900 + run, "--data", data, "--out_dir", out
            )
            print(f"  {process.output.splitlines()[0]}", flush=True)
            scored = evaluated("--model", out, "--data", data)
            share = process.seconds / 60 / args.minutes
            return {
                "bits per byte": scored["bits_per_byte"],
                "seconds": preparing + process.seconds,
                "of the budget": share,
            }

        if args.runs:
            alternate({"gptkiln": gptkiln}, args.runs)


if __name__ == "__main__":
    main()
