"""The cost of trackers, a busy core, saving and SwiGLU; and a long run's memory."""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, alternate, heading, mlflow_server, ours, python
from gptkiln.training.trackers import read_log

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
TIMED_SAVES = """
import sys, time, train
save, spent = train.Run.save, []
def timed(self):
    start = time.perf_counter()
    save(self)
    spent.append(time.perf_counter() - start)
train.Run.save = timed
train.main(sys.argv[1:])
print(f"{len(spent)} saves took {sum(spent)} s")
"""


def speed(folder: Path, flags: list[str], run: int) -> dict[str, float]:
    line = ["--preset", "cpu", "--max_iters", 140, "--data", folder / "data", "--out_dir", folder / "out", *flags]
    python("train.py", *line, env=OFFLINE)
    rows = read_log(folder / "out" / "training_log.csv")[4:]  # by then any tracker has connected
    return {"tokens/s": statistics.harmonic_mean(row["tok_per_sec"] for row in rows)}


def relu2(folder: Path, runs: int) -> None:
    heading("The cpu preset with each MLP")
    alternate({name: partial(speed, folder, ["--mlp", name]) for name in ("swiglu", "relu2")}, runs)


def trackers(folder: Path, runs: int) -> None:
    heading("The cpu preset with and without W&B (offline) and MLflow (a server on this machine)")
    with mlflow_server(folder) as uri:
        sides = {
            "without": partial(speed, folder, []),
            "with": partial(speed, folder, ["--wandb_log", "--mlflow_tracking_uri", uri]),
        }
        medians = alternate(sides, runs)
    print(f"  ratio {medians['with']['tokens/s'] / medians['without']['tokens/s']:.3f}")


def busy_core(folder: Path, runs: int, other: Path | None) -> None:
    def measure(checkout: Path, is_busy: bool, run: int) -> dict[str, float]:
        line = ["--preset", "cpu", "--max_iters", 30, "--log_interval", 5, "--eval_iters", 1, "--eval_interval", 30]
        with subprocess.Popen([sys.executable, "-c", "while True: pass" if is_busy else ""]) as spinner:
            try:
                python("train.py", *line, "--data", folder / "data", "--out_dir", folder / "out", cwd=checkout)
            finally:
                spinner.kill()
        rows = read_log(folder / "out" / "training_log.csv")[1:]
        return {"tokens/s": statistics.harmonic_mean(row["tok_per_sec"] for row in rows)}

    heading("The cpu preset on a quiet machine, and beside a program that keeps one core busy")
    checkouts = {"this checkout": ROOT} | ({"the other": other} if other else {})
    sides = {
        f"{name}, {'busy' if is_busy else 'quiet'}": partial(measure, checkout, is_busy)
        for name, checkout in checkouts.items()
        for is_busy in (False, True)
    }
    alternate(sides, runs)


def busy_sampling(folder: Path, runs: int) -> None:
    def measure(env: dict[str, str], run: int) -> dict[str, float]:
        line = ["--model", folder / "out", "--max_new_tokens", 500, "--device", "cpu", "--stop_at_eot", False]
        output = python("sample.py", *line, env=env).output
        return {"tokens/s": float(re.findall(r"([\d,.]+) tokens/s", output)[-1].replace(",", ""))}

    heading("sample.py on a model of the cpu preset, beside a busy loop for each core")
    ours("train", "--preset", "cpu", "--max_iters", 1, "--data", folder / "data", "--out_dir", folder / "out")
    cores = psutil.cpu_count()
    sides = {f"{threads} thread(s)": partial(measure, {"OMP_NUM_THREADS": str(threads)}) for threads in (cores, 1)}
    with contextlib.ExitStack() as stack:
        for _ in range(cores):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        every_core, one_thread = alternate(sides, runs).values()
    print(f"  ratio {every_core['tokens/s'] / one_thread['tokens/s']:.2f}")


def saving(folder: Path) -> None:
    heading("A whole run of the cpu preset, at the default intervals")
    process = python("-c", TIMED_SAVES, "--preset", "cpu", "--data", folder / "data", "--out_dir", folder / "out")
    saves, seconds = re.findall(r"(\d+) saves took (\S+) s", process.output)[0]
    print(
        f"  {saves} saves took {float(seconds):.2f} s of {process.seconds:.0f}: {float(seconds) / process.seconds:.2%}"
    )


def memory(folder: Path) -> None:
    heading("The process's own memory (resident, less mapped files) over a long run")
    flags = "--n_layer 1 --n_head 2 --n_embed 32 --block_size 16 --batch_size 4 --max_iters 10100 --device cpu"
    line = [sys.executable, ROOT / "train.py", *flags.split(), "--data", folder / "data", "--out_dir", folder / "out"]
    with psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for notice in process.stderr:
            if notice.startswith(("step 1010/", "step 10010/")):
                now = process.memory_info()
                print(f"  {notice.partition('/')[0]}: {(now.rss - now.shared) / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["trackers", "relu2", "busy", "sampling", "saving", "memory"])
    parser.add_argument("--other", type=Path, help="for busy: another checkout to measure as well")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    parts = {
        "trackers": partial(trackers, runs=args.runs),
        "relu2": partial(relu2, runs=args.runs),
        "busy": partial(busy_core, runs=args.runs, other=args.other),
        "sampling": partial(busy_sampling, runs=args.runs),
        "saving": saving,
        "memory": memory,
    }
    with tempfile.TemporaryDirectory() as name:
        ours("prepare", "stdlib", "--out", Path(name, "data"))
        for part in args.parts:
            parts[part](Path(name))


if __name__ == "__main__":
    main()
