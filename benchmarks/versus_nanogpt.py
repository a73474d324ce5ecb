"""gptkiln beside an unedited checkout of nanoGPT, in turns.

time-to-loss   whole-process time for its README's Tiny Shakespeare recipe or a --tuned one, and for our preset
same-shape     our default recipe at the shape and length of its CPU recipe
time-on-code   the same on --code with a BPE: its --tuned_on_code recipe, and --head_start for --steps_on_code
equal          tokens/s and peak memory with its architecture, optimizer and precision, both eager and both compiled
throughput     tokens/s with each side's own defaults
"""

import argparse
import json
import pickle
import re
import shutil
import statistics
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Measured, alternate, evaluated, heading, python
from gptkiln.training.trackers import read_log

README_CPU = "--eval_iters=20 --log_interval=1 --max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
SMALL = "--n_layer=4 --n_head=4 --n_embd=128 --block_size=64 --batch_size=12 --gradient_accumulation_steps=1"
MEDIUM = "--n_layer=6 --n_head=6 --n_embd=384 --block_size=256"
GPT2 = "--n_layer=12 --n_head=12 --n_embd=768 --block_size=1024 --batch_size=32 --gradient_accumulation_steps=4"
TINY = "--n_layer=1 --n_head=2 --n_embd=32 --block_size=16 --batch_size=4 --gradient_accumulation_steps=2"


@dataclass
class Bench:
    peer: Path
    folder: Path  # nanoGPT's working directory, and where both sides find the same data
    device: str
    runs: int
    rehearsal: bool
    plot: Path | None
    tuned: str | None
    our_flags: str = ""
    code: Path | None = None
    tuned_on_code: str = ""
    steps_on_code: int = 100
    keeps_cache: bool = False  # where only the steps are timed

    def nanogpt(self, flags: str, config: bool = False) -> Measured:
        files = [self.peer / "config" / "train_shakespeare_char.py"] * config
        machine = [f"--device={self.device}", f"--compile={self.device != 'cpu'}", "--out_dir=theirs"]
        return python(self.peer / "train.py", *files, *machine, *flags.split(), cwd=self.folder, env=self.cold())

    def gptkiln(self, flags: str, data: str = "shakespeare_char") -> Measured:
        shutil.rmtree(self.folder / "ours", ignore_errors=True)
        places = ["--data", self.folder / "data" / data, "--out_dir", self.folder / "ours", "--device", self.device]
        return python("train.py", *flags.split(), *places, env=self.cold())

    def cold(self) -> dict[str, str]:
        """Every process compiles from nothing, as a user's first run does."""
        cache = self.folder / "cache" if self.keeps_cache else tempfile.mkdtemp(dir=self.folder)
        return {"TORCHINDUCTOR_CACHE_DIR": str(cache)}

    def loss(self, run: str, data: str = "shakespeare_char") -> float:
        return evaluated("--model", self.folder / run, "--data", self.folder / "data" / data)["loss"]


def how_much_sooner(mine: dict[str, float], theirs: dict[str, float]) -> str:
    verdict = "sooner" if mine["loss"] <= theirs["loss"] else "less time, but a higher loss"
    return f"{theirs['seconds'] / mine['seconds']:.1f}x {verdict}"


def time_to_loss(b: Bench) -> None:
    on_cpu = b.device == "cpu"
    theirs, preset = (f"{README_CPU} {SMALL}", "shakespeare-cpu") if on_cpu else ("", "shakespeare")
    shrink = f" {TINY} --max_iters=4 --eval_interval=4 --eval_iters=1" if b.rehearsal else ""
    heading(f"Whole-process time on the text: nanoGPT's recipe, and --preset {preset} on new seeds")
    curves: dict[str, tuple[np.ndarray, dict[str, float]]] = {}

    def nanogpt(name: str, flags: str, run: int) -> dict[str, float]:
        process = b.nanogpt(flags + shrink, config=True)
        losses, ms = np.array(re.findall(r"iter \d+: loss ([\d.]+), time ([\d.]+)ms", process.output), float).T
        curves[name] = np.stack([ms.cumsum() / 1000, losses]), {"seconds": process.seconds, "loss": b.loss("theirs")}
        return curves[name][1]

    def gptkiln(run: int) -> dict[str, float]:
        process = b.gptkiln(f"--preset {preset} --seed {900 + run} {b.our_flags}{shrink}")
        log = np.array([(row["seconds"], row["loss"]) for row in read_log(b.folder / "ours" / "training_log.csv")])
        curves["gptkiln"] = log.T, {"seconds": process.seconds, "loss": b.loss("ours")}
        return curves["gptkiln"][1]

    recipes = {"nanoGPT, tuned": f"{theirs} {b.tuned}"} if b.tuned else {"nanoGPT": theirs}
    peers = {name: partial(nanogpt, name, flags) for name, flags in recipes.items()}
    medians = alternate({**peers, "gptkiln": gptkiln}, b.runs)
    for name in peers:
        print(f"  beside {name}: {how_much_sooner(medians['gptkiln'], medians[name])}")
    if b.plot:
        draw(curves, b.plot)


def time_on_code(b: Bench) -> None:
    """Both sides get the same ids. nanoGPT is told that each is a character, which is all that its meta.pkl can say."""
    if not b.code:
        return
    prepared, ids = b.folder / "data" / "code", b.folder / "data" / "code_ids"
    python("prepare.py", b.code.resolve(), "--out", prepared)
    about = json.loads((prepared / "meta.json").read_text())
    vocab_size = about["vocab_size"]
    ids.mkdir()
    for split in ("train", "val"):
        shards = [np.fromfile(prepared / name, np.uint16, offset=1024) for name in about[split]["shards"]]
        np.concatenate(shards).tofile(ids / f"{split}.bin")
    characters = {number: chr(0x4E00 + number) for number in range(vocab_size)}
    meta = {"vocab_size": vocab_size, "itos": characters, "stoi": {x: i for i, x in characters.items()}}
    (ids / "meta.pkl").write_bytes(pickle.dumps(meta))

    def nanogpt(run: int) -> dict[str, float]:
        seconds = b.nanogpt(f"{README_CPU} {SMALL} --dataset=code_ids {b.tuned_on_code}", config=True).seconds
        return {"seconds": seconds, "loss": b.loss("theirs", "code_ids")}

    def gptkiln(run: int) -> dict[str, float]:
        seconds = b.gptkiln(f"--head_start --max_iters {b.steps_on_code} --seed {900 + run}", "code").seconds
        return {"seconds": seconds, "loss": b.loss("ours", "code")}

    heading(f"Whole-process time on {b.code}, with a BPE of {vocab_size:,}. nanoGPT runs once")
    theirs, mine = alternate({"nanoGPT": nanogpt}, 1)["nanoGPT"], alternate({"gptkiln": gptkiln}, b.runs)["gptkiln"]
    print(f"  {how_much_sooner(mine, theirs)}")


def draw(curves: dict[str, tuple[np.ndarray, dict[str, float]]], path: Path) -> None:
    """The last run of each. All the time outside the loop is drawn as coming before it."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.4), layout="constrained").subplots()
    for name, ((seconds, losses), end) in curves.items():
        (line,) = axes.plot(seconds + end["seconds"] - seconds[-1], losses, linewidth=0.8, alpha=0.6)
        label = f"{name}: {end['loss']:.3f} after {end['seconds']:.1f} s"
        axes.plot(end["seconds"], end["loss"], "o", color=line.get_color(), markeredgecolor="black", label=label)
    axes.set(xlabel="seconds, whole process", ylabel="loss", xlim=0, ylim=(None, 3))
    axes.set_title("Training loss (lines) and final validation loss (dots)", fontsize=10)
    axes.legend(), axes.grid(alpha=0.25)
    axes.figure.savefig(path, dpi=110)


def same_shape(b: Bench) -> None:
    heading(f"The default recipe for 2,000 steps at {SMALL}")
    flags = f"--preset none {SMALL} --max_iters {4 if b.rehearsal else 2000} --eval_interval 2000"
    alternate(
        {"gptkiln": lambda run: {"seconds": b.gptkiln(f"{flags} --seed {900 + run}").seconds, "loss": b.loss("ours")}},
        b.runs,
    )


def compare_speed(b: Bench, shape: str, our_flags: list[str], steps: int, data: str = "shakespeare_char") -> None:
    """Each side's own time for each step, which waits for the device. The first third is warm-up."""
    heading(f"Tokens/s at {shape}")
    size = {name: int(value) for name, value in re.findall(r"--(\w+)=(\d+)", shape)}
    tokens = size["block_size"] * size["batch_size"] * size["gradient_accumulation_steps"]
    shared = f"{shape} --log_interval=1 --eval_iters=1 --eval_interval=100000"

    def figures(process: Measured, speeds: list[float]) -> dict[str, float]:
        return {"tokens/s": statistics.median(speeds[len(speeds) // 3 :]), "host peak MB": process.peak_mb}

    def theirs(run: int) -> dict[str, float]:
        process = b.nanogpt(f"{shared} --max_iters={steps - 1} --dataset={data}")
        return figures(process, [tokens * 1000 / float(ms) for ms in re.findall(r"time ([\d.]+)ms", process.output)])

    def mine(flags: str, run: int) -> dict[str, float]:
        ids = "--tokenizer none --vocab_size 50257" if data == "random" else ""
        process = b.gptkiln(f"{flags} {shared} --max_iters={steps} --sample_tokens 0 {ids}", data)
        return figures(process, [float(x.replace(",", "")) for x in re.findall(r"([\d,]+) tokens/s", process.output)])

    sides = {f"gptkiln {flags}": partial(mine, flags) for flags in our_flags}
    medians = alternate({"nanoGPT": theirs} | sides, b.runs)
    for side in sides:
        ratios = (f"{medians[side][key] / value:.2f}x its {key}" for key, value in medians["nanoGPT"].items())
        print(f"  {side}: {', '.join(ratios)}")


def equal(b: Bench) -> None:
    on_cpu, larger = b.device == "cpu", f"{MEDIUM} --batch_size=8 --gradient_accumulation_steps=1"
    flags = [f"--preset gpt2 --dtype float32 --cpu_kernels {x}" for x in (True, False)] if on_cpu else ["--preset gpt2"]
    for shape, steps in [(TINY, 4)] if b.rehearsal else [(SMALL, 300), (larger, 6)]:
        compare_speed(b, shape, flags, steps)
        if on_cpu and not b.rehearsal:
            compare_speed(replace(b, keeps_cache=True), f"{shape} --compile=True", flags[:1], steps)


def throughput(b: Bench) -> None:
    if b.device == "cpu" and not b.rehearsal:
        compare_speed(b, f"{MEDIUM} --batch_size=16 --gradient_accumulation_steps=4", ["--preset none"], 4)
        return
    folder = b.folder / "data" / "random"  # speed does not depend on what the ids are
    folder.mkdir()
    for name in ("train.bin", "val.bin"):
        np.random.default_rng(0).integers(50257, size=10**7, dtype=np.uint16).tofile(folder / name)
    flags = "--preset none" + " --compile" * (b.device != "cpu")  # as a run of real length would choose
    compare_speed(b, TINY if b.rehearsal else GPT2, [flags], 4 if b.rehearsal else 24, "random")


PARTS = {
    "time-to-loss": time_to_loss,
    "time-on-code": time_on_code,
    "same-shape": same_shape,
    "equal": equal,
    "throughput": throughput,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nanogpt", type=Path, help="its checkout")
    parser.add_argument(
        "text", type=Path, help="Tiny Shakespeare, which both recipes were tuned on, or a text of its size"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rehearsal", action="store_true", help="a tiny size, to see that everything runs")
    parser.add_argument("--plot", type=Path, help="a picture of loss against time, from time-to-loss")
    parser.add_argument("--tuned", help="for time-to-loss: flags that improve on its recipe, as --tuned='--n_layer=1'")
    parser.add_argument("--ours", default="", help="for time-to-loss: flags to add to our preset")
    parser.add_argument("--code", type=Path, help="for time-on-code: a folder of source code")
    parser.add_argument("--tuned_on_code", default="", help="nanoGPT's flags for it")
    parser.add_argument("--steps_on_code", type=int, default=100, help="our --max_iters for it")
    args = parser.parse_args()
    own = (args.tuned, args.ours, args.code, args.tuned_on_code, args.steps_on_code)
    with tempfile.TemporaryDirectory() as name:
        folder, peer = Path(name), args.nanogpt.resolve()
        (folder / "configurator.py").symlink_to(peer / "configurator.py")
        data = folder / "data" / "shakespeare_char"
        data.mkdir(parents=True)
        shutil.copy(args.text, data / "input.txt")
        python(shutil.copy(peer / "data" / "shakespeare_char" / "prepare.py", data))  # it writes beside itself
        for part in args.parts:
            PARTS[part](Bench(peer, folder, args.device, args.runs, args.rehearsal, args.plot, *own))


if __name__ == "__main__":
    main()
