"""Kills a run with SIGKILL again and again, restarts the same command, and compares the end with an unbroken run's."""

import argparse
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.harness import ROOT, ours, torchrun
from gptkiln.common.storage import PARTIAL
from gptkiln.training.trackers import read_log
from gptkiln.weights import checkpoint

SAVE_INTERVAL = 3
FLAGS = (
    "--device cpu --n_layer 2 --n_head 2 --n_embed 128 --block_size 16 --batch_size 4 --dropout 0.1 --log_interval 1 "
    f"--eval_interval 5 --eval_iters 1 --sample_tokens 4 --save_interval {SAVE_INTERVAL} --resume auto"
)


def start_training(ranks: int, *arguments: object) -> subprocess.Popen:
    line = [sys.executable, *torchrun(ranks), str(ROOT / "train.py"), *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def kill_once(process: subprocess.Popen, out: Path, rng: random.Random) -> None:
    """After a seeded number of steps: three times in four inside the next save, and otherwise after a pause."""
    steps, in_a_save, pause = rng.randrange(1, 6), rng.random() < 0.75, rng.random()
    for line in process.stderr:
        steps -= line.startswith("step") and "/" in line
        if not steps:
            break
    victim = rng.choice(psutil.Process(process.pid).children() or [process])
    while in_a_save and process.poll() is None and not any(out.glob(f"*.pt{PARTIAL}")):
        time.sleep(0.0002)
    time.sleep(pause * (0.002 if in_a_save else 0.04))
    victim.kill()
    process.communicate(timeout=60)
    assert process.returncode != 0, "the job did not notice the kill"


def check_folder(out: Path) -> None:
    """After a kill, every checkpoint loads, and none is ahead of the log or far behind it."""
    saved = {path.name: checkpoint.unpack(checkpoint.read(path), path).figures["step"] for path in out.glob("*.pt")}
    logged, latest = [row["step"] for row in read_log(out / "training_log.csv")], saved.get("latest.pt", 0)
    assert logged == list(range(1, len(logged) + 1))
    assert saved.get("ckpt.pt", 0) <= latest <= len(logged) <= latest + SAVE_INTERVAL


def drill(start: Callable[..., subprocess.Popen], data: Path, kills: int, seed: int = 0) -> str:
    """`start` begins train.py with the flags that it is given."""
    rng, steps, in_saves = random.Random(seed), 8 * kills + 20, 0
    flags = [*FLAGS.split(), "--data", data, "--max_iters", steps, "--out_dir"]
    with tempfile.TemporaryDirectory() as folder:
        runs = broken, _ = Path(folder, "broken"), Path(folder, "whole")
        for _ in range(kills):
            with start(*flags, broken) as process:
                kill_once(process, broken, rng)
            in_saves += any(broken.glob(f"*.pt{PARTIAL}"))
            check_folder(broken)
        for out in runs:
            with start(*flags, out) as process:
                notices = process.communicate()[1]
            assert process.returncode == 0, notices

        logs = [read_log(out / "training_log.csv") for out in runs]
        losses = [[(row["step"], row["loss"], row.get("val_loss")) for row in log] for log in logs]
        board = [event.step for event in EventAccumulator(str(broken / "logs")).Reload().Scalars("train_loss")]
        assert losses[0] == losses[1] and board == list(range(1, steps + 1)) and not any(broken.glob(f"*{PARTIAL}"))
        for file in ("latest.pt", "ckpt.pt"):
            torch.testing.assert_close(*(checkpoint.read(out / file)["model"] for out in runs), rtol=0, atol=0)
    return (
        f"{kills} kills, {in_saves} of them inside a checkpoint's write: every checkpoint loaded, "
        f"the CSV and TensorBoard have each of {steps} steps once, and the weights are bit-identical"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it remarks on every restart
    with tempfile.TemporaryDirectory() as data:
        ours("prepare", random.__file__, "--tokenizer", "char", "--out", data)
        print(drill(partial(start_training, args.ranks), Path(data), args.kills, args.seed))


if __name__ == "__main__":
    main()
