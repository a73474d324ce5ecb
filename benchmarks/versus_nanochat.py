"""How many steps --preset speedrun needs to reach nanochat's loss, and another checkout's, on the same tokens.

python -m benchmarks.versus_nanochat NANOCHAT TEXT --release OTHER_CHECKOUT --layers 3 --width 96 --tokens 7e6

loss   nanochat trains at each of --rates, and its best rate is repeated on the other seeds. Ours trains for --shares of
       its steps. Nothing here is a timing, so on a CPU the runs go one to a core. The same --out goes on from the runs
       that have finished.
speed  times a step of each trainer in turn, with nothing else running. With both parts, the ratio is also in seconds.

On a CPU nanochat uses float32, unless NANOCHAT_DTYPE=bfloat16 is set. That is faster on AMD, at the same loss.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import ROOT, alternate, heading, ours, python
from gptkiln.training.trackers import read_log

TIMED_STEPS = 60


@dataclass(frozen=True)
class Job:
    trainer: str  # nanochat, speedrun, default or release
    steps: int
    seed: int
    rate: float = 0.0  # only for nanochat

    @property
    def name(self) -> str:
        return f"{self.trainer}-{self.steps}-seed{self.seed}" + (f"-rate{self.rate:g}" if self.rate else "")


def train(args: argparse.Namespace, job: Job, folder: Path, eval_sequences: int, env: dict[str, str]) -> None:
    flags = f"--n_layer {args.layers} --n_head {args.width // args.head_size} --n_embed {args.width}"
    flags += f" --block_size {args.context} --batch_size {args.batch} --max_iters {job.steps} --seed {job.seed}"
    flags += f" --eval_sequences {eval_sequences} --device {args.device}"
    line = [*flags.split(), "--data", args.out / "data", "--out_dir", folder]
    if job.trainer == "nanochat":
        env = env | {"PYTHONPATH": str(args.nanochat)}
        python("-m", "benchmarks.nanochat_run", *line, "--rate", job.rate, env=env)
        return
    script = (args.release if job.trainer == "release" else ROOT) / "train.py"
    preset = "speedrun" if job.trainer == "speedrun" else "none"
    quiet = ["--eval_interval", job.steps, "--sample_tokens", 0]
    python(script, "--preset", preset, *line, *quiet, "--resume", "auto", env=env)


def losses(args: argparse.Namespace, jobs: list[Job]) -> dict[Job, float]:
    """Returns each job's loss on the whole validation split, and trains those that have not yet finished."""

    def loss(job: Job) -> float:
        folder = args.out / f"{args.layers}x{args.width}" / job.name
        if not (folder / "result.json").exists():
            train(args, job, folder, 10**6, {"OMP_NUM_THREADS": "1"} if args.jobs > 1 else {})
        found = json.loads((folder / "result.json").read_text())["best_val_loss"]
        print(f"  {job.name}: {found:.4f}", flush=True)
        return found if math.isfinite(found) else math.inf

    with ThreadPoolExecutor(args.jobs) as pool:
        return dict(zip(jobs, pool.map(loss, jobs), strict=True))


def steps_to_reach(target: float, curve: dict[int, float]) -> tuple[float, str]:
    """Interpolates between whole runs, in the logarithm of their steps. Outside their range, it gives only a bound."""
    points = sorted(curve.items())
    if points[0][1] <= target:
        return points[0][0], "at most "
    for (short, short_loss), (long, long_loss) in itertools.pairwise(points):
        if long_loss <= target:
            return short * (long / short) ** ((short_loss - target) / (short_loss - long_loss)), ""
    return points[-1][0], "more than "


def compare_losses(args: argparse.Namespace) -> dict[str, tuple[float, str]]:
    """Returns, for each peer, the share of its steps that the speedrun needs, and whether that is only a bound."""
    steps = round(args.tokens / args.batch / args.context)
    seeds = range(1, args.seeds + 1)
    heading(
        f"{args.layers} layers of width {args.width}, against {steps:,} steps of {args.batch * args.context:,} tokens"
    )
    lengths = [round(share * steps) for share in args.shares]
    jobs = [Job("nanochat", steps, 1, rate) for rate in args.rates]
    jobs += [Job("release", steps, seed) for seed in seeds if args.release]
    jobs += [Job("speedrun", length, seed) for seed in seeds for length in lengths]
    found = losses(args, jobs)
    rate = min(args.rates, key=lambda rate: found[Job("nanochat", steps, 1, rate)])
    if rate in (min(args.rates), max(args.rates)):
        print(f"  nanochat's best rate, {rate:g}, is at the edge of --rates, so it may do better")
    found |= losses(args, [Job("nanochat", steps, seed, rate) for seed in seeds[1:]])

    targets = {"nanochat": statistics.mean(found[Job("nanochat", steps, seed, rate)] for seed in seeds)}
    if args.release:
        targets["release"] = statistics.mean(found[Job("release", steps, seed)] for seed in seeds)
    curve = {length: statistics.mean(found[Job("speedrun", length, seed)] for seed in seeds) for length in lengths}
    shares = {}
    for peer, target in targets.items():
        needed, bound = steps_to_reach(target, curve)
        shares[peer] = (needed / steps, bound)
        print(f"  {peer} ends at {target:.4f}; the speedrun needs {bound}{needed / steps:.2f} of its steps")
    return shares


def compare_speeds(args: argparse.Namespace) -> dict[str, float]:
    """Returns the median seconds of a step, after start-up and compilation."""

    def step_time(trainer: str) -> dict[str, float]:
        folder = args.out / "timed"
        shutil.rmtree(folder, ignore_errors=True)
        train(args, Job(trainer, TIMED_STEPS, 1, args.rates[0]), folder, 1, {})
        if trainer == "nanochat":
            return {"seconds": json.loads((folder / "result.json").read_text())["step_seconds"]}
        rows = [row for row in read_log(folder / "training_log.csv") if row["step"] > TIMED_STEPS // 3]
        return {"seconds": args.batch * args.context / statistics.median(row["tok_per_sec"] for row in rows)}

    heading(f"One step at {args.layers} layers of width {args.width}")
    trainers = ["speedrun", "default", "nanochat", *(["release"] if args.release else [])]
    medians = alternate({name: lambda _, name=name: step_time(name) for name in trainers}, args.runs)
    seconds = {name: figures["seconds"] for name, figures in medians.items()}
    print(f"  a speedrun's step takes {seconds['speedrun'] / seconds['default']:.2f}x the default's time")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nanochat", type=Path, help="a checkout of nanochat")
    parser.add_argument("text", type=Path, help="a file or a folder, with more tokens than --tokens")
    parser.add_argument("--release", type=Path, help="a checkout of another version of gptkiln, run with its defaults")
    parser.add_argument("--parts", nargs="+", choices=["loss", "speed"], default=["loss", "speed"])
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--head_size", type=int, default=32)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--batch", type=int, default=12, help="sequences in a step")
    parser.add_argument("--vocab_size", type=int, default=2048)
    parser.add_argument("--tokens", type=float, default=7e6, help="that the peers train on")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[0.125, 0.25, 0.5], help="multiples of nanochat's own"
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[1 / 3, 1 / 2, 2 / 3])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="of each timing")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, help="runs at a time; default: one for each core, or one on a GPU")
    parser.add_argument("--out", type=Path, help="default: a folder in bench-results/, named after the text")
    args = parser.parse_args()
    args.jobs = args.jobs or (os.cpu_count() if args.device == "cpu" else 1)
    args.out = (args.out or Path("bench-results", "nanochat", args.text.stem)).resolve()
    args.nanochat = args.nanochat.resolve()
    args.release = args.release and args.release.resolve()

    if not (args.out / "data" / "meta.json").exists():
        corpus = [args.text.resolve(), "--vocab_size", args.vocab_size, "--val_fraction", 0.015]
        ours("prepare", *corpus, "--out", args.out / "data")
    tokens = sum(json.loads((args.out / "data" / "meta.json").read_text())["train"]["shards"].values())
    if tokens < args.tokens:
        parser.error(f"the text has {tokens:,} tokens, so the peers would see some of it twice")

    shares = compare_losses(args) if "loss" in args.parts else {}
    seconds = compare_speeds(args) if "speed" in args.parts else {}
    for peer in shares.keys() & seconds.keys():
        share_of_steps, bound = shares[peer]
        share = share_of_steps * seconds["speedrun"] / seconds[peer]
        print(f"  it reaches the loss of {peer} in {bound}{share:.2f} of the seconds, without start-up and compilation")


if __name__ == "__main__":
    main()
