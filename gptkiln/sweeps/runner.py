"""Runs each of a sweep's runs (a `Trial`) as a train.py process, with a worker for each GPU or group of CPU cores."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from config import UserError
from gptkiln.common import storage
from gptkiln.common.messages import DIVERGED, STOPPED, say
from gptkiln.device import runtime
from gptkiln.sweeps import results
from gptkiln.sweeps.trials import Trial
from gptkiln.training.signals import StopSignals

# Any other exit code means that the run failed.
EXPECTED_EXIT_CODES = (0, DIVERGED, STOPPED, -signal.SIGTERM, -signal.SIGINT)


def worker_environments(jobs: int | None, device: str | None) -> list[dict[str, str]]:
    """Returns the environment variables of each worker: its GPU, or its share of the CPU's cores."""
    if jobs is not None and not 1 <= jobs <= 1024:
        raise UserError("--jobs must be from 1 to 1024")
    if runtime.device_for(device) == "cuda":
        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
        return [{"CUDA_VISIBLE_DEVICES": gpus[job % count]} for job in range(jobs or count)]
    if not jobs:
        return [{}]
    threads = max(1, torch.get_num_threads() // jobs)
    return [{"OMP_NUM_THREADS": str(threads)}] * jobs


def is_being_trained(trial: Trial) -> bool:
    """Whether another process holds the lock on the run's folder.

    That process may be left over from a sweep that was killed, or may belong to a cluster's job array.
    """
    with contextlib.suppress(UserError), storage.locked(trial.folder, if_busy=""):
        return False
    return True


def start(trial: Trial, script: Path, environment: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, str(script), *trial.arguments]
    with (trial.folder / "output.txt").open("ab") as output:
        return subprocess.Popen(
            command, env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )


def report_exit(trial: Trial, exit_code: int) -> str:
    """Prints how a run ended. Returns the status to use for the run if it wrote no result.json."""
    status = "stopped" if exit_code in EXPECTED_EXIT_CODES else "failed"
    if exit_code < 0:
        with (trial.folder / "output.txt").open("a", encoding="utf-8") as output:
            print(f"ended by signal {-exit_code}: {signal.strsignal(-exit_code)}", file=output)

    row = results.read_run(trial.folder, status)
    column = results.maximized_score([row]) or "val_loss"
    if row["status"] == "finished" and row[column] is not None:
        say(f"{trial.folder}: {column.replace('_', ' ')} {row[column]:.4f}")
    else:
        say(f"{trial.folder}: {row['status']}")
    return status


def run_trials(trials: list[Trial], script: Path, environments: list[dict[str, str]]) -> dict[Path, str]:
    """Keeps every worker busy until all the runs have ended, or until a signal such as SIGTERM stops the sweep.

    Returns, by folder, the status to use for each run if it wrote no result.json.
    """
    waiting = [trial for trial in trials if not trial.has_ended]
    say(f"{len(trials)} runs, of which {len(trials) - len(waiting)} have ended; {len(environments)} at a time")
    running: dict[int, tuple[Trial, subprocess.Popen]] = {}  # by worker
    statuses = {trial.folder: "stopped" for trial in waiting}

    def stop() -> None:
        waiting.clear()
        for _, process in running.values():
            process.terminate()  # train.py saves before it exits

    def start_next(worker: int) -> None:
        for trial in list(waiting):
            if is_being_trained(trial):
                continue
            with contextlib.suppress(ValueError):  # a signal has just emptied the list
                waiting.remove(trial)
                if not trial.has_ended:
                    running[worker] = (trial, start(trial, script, environments[worker]))
            return

    with StopSignals(stop).catching():
        while waiting or running:
            for worker, (trial, process) in list(running.items()):
                exit_code = process.poll()
                if exit_code is not None:
                    del running[worker]
                    statuses[trial.folder] = report_exit(trial, exit_code)
            for worker in range(len(environments)):
                if worker not in running:
                    start_next(worker)
            time.sleep(0.05)
    return statuses
