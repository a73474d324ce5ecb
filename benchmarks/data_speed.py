"""How preparing scales with the text, and how starting to train and making a batch scale with the shards."""

import argparse
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import alternate, heading, ours, python

ONE_THREAD = """
import sys, time, tiktoken
from gptkiln.corpus import tokenizer
from tiktoken_ext.openai_public import r50k_pat_str
gpt2, text = tokenizer.gpt2(), open(sys.argv[1], encoding="utf-8").read()
stock = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=gpt2.ranks, special_tokens={"<|e|>": 50256})
encoding = stock if sys.argv[2] == "its own" else gpt2.encoding
start = time.perf_counter()
for at in range(0, len(text), 2**16):
    encoding.encode_ordinary(text[at : at + 2**16])
print(time.perf_counter() - start)
"""
MAKE_SHARDS = """
import sys, numpy, pathlib
from gptkiln.corpus import shards, tokenizer
folder, count = pathlib.Path(sys.argv[1]), int(sys.argv[2])
folder.mkdir()
writers = {split: shards.ShardWriter(folder, split, 4096, count) for split in shards.SPLITS}
ids = numpy.random.default_rng(0).integers(4096, size=10**6)
for split, writer in writers.items():
    for _ in range(count // 10**6 if split == "train" else 1):
        writer.write(ids)
    writer.close()
shards.write_meta(folder, tokenizer.from_size(4096), writers)
"""
TIME_BATCHES = """
import sys, time, pathlib, dataset
batches = dataset.batches(dataset.open_dataset(pathlib.Path(sys.argv[1])).rows("train", 512), 0, 32)
start = time.perf_counter()
for _ in range(2000):
    next(batches)
print((time.perf_counter() - start) / 2000)
"""


def repeat_into(path: Path, text: Path, megabytes: int, files: int = 1, one_line: bool = False) -> Path:
    path.mkdir()
    with text.open(encoding="utf-8", errors="ignore") as source:
        for number in range(files):
            with (path / f"{number}.txt").open("w", encoding="utf-8") as file:
                left = megabytes * 10**6 // files - file.write(f"{number} ")
                while left > 0:
                    block = source.read(min(left, 2**20))
                    left -= file.write(block.replace("\n", " ") if one_line else block)
                    if not block:
                        source.seek(0)
    return path


def prepare(source: Path, megabytes: int, run: int) -> dict[str, float]:
    process = ours("prepare", source, "--tokenizer", "gpt2", "--out", source.parent / "out")
    shutil.rmtree(source.parent / "out")
    return {"seconds": process.seconds, "MB/s": megabytes / process.seconds, "peak MB": process.peak_mb}


def one_thread(text: Path, megabytes: int, pattern: str, run: int) -> dict[str, float]:
    return {"MB/s": megabytes / float(python("-c", ONE_THREAD, text, pattern).output)}


def preparing(folder: Path, text: Path, runs: int) -> None:
    heading("prepare.py --tokenizer gpt2, whole process; one tiktoken thread, encoding alone")
    sides = {}
    for megabytes, files in ((30, 1), (300, 1), (30, 1500), (300, 15_000)):
        source = repeat_into(folder / f"{megabytes}-{files}", text, megabytes, files)
        sides[f"{megabytes} MB in {files} file(s)"] = partial(prepare, source, megabytes)
    for pattern in ("its own", "our"):
        sides[f"tiktoken with {pattern} pattern"] = partial(one_thread, folder / "30-1" / "0.txt", 30, pattern)
    alternate(sides, runs)


def one_line(folder: Path, text: Path) -> None:
    heading("prepare.py --tokenizer gpt2 on a file of one line")
    alternate({"1,000 MB": partial(prepare, repeat_into(folder / "line", text, 1000, one_line=True), 1000)}, 1)


def starting(folder: Path, runs: int) -> None:
    def start(data: Path, run: int) -> dict[str, float]:
        flags = "--preset cpu --n_layer 1 --batch_size 1 --max_iters 1 --eval_iters 1 --sample_tokens 0"
        seconds = ours("train", *flags.split(), "--data", data, "--out_dir", folder / "run").seconds
        return {
            "seconds for a one-step run": seconds,
            "ms a batch of 32 x 512": 1000 * float(python("-c", TIME_BATCHES, data).output),
        }

    heading("Starting to train, and making the default model's batch")
    for count in (10**6, 10**9):
        python("-c", MAKE_SHARDS, folder / str(count), count)
    os.sync()
    alternate({f"{count:.0e} tokens": partial(start, folder / str(count)) for count in (10**6, 10**9)}, runs)
    flags = "--preset none --max_iters 2 --log_interval 1 --eval_sequences 1 --sample_tokens 0"
    output = ours("train", *flags.split(), "--data", folder / str(10**9), "--out_dir", folder / "run").output
    print("  the default model:", next(line for line in output.splitlines() if line.startswith("step 2/2")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a large text, which is repeated to each size")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=["preparing", "one-line", "starting"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "preparing" in args.parts:
            preparing(Path(folder), args.text, args.runs)
        if "one-line" in args.parts:
            one_line(Path(folder), args.text)
        if "starting" in args.parts:
            starting(Path(folder), args.runs)


if __name__ == "__main__":
    main()
