"""Runs a sweep's trials as processes of train.py, one for each GPU or each share of the CPU."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from config import UserError
from gptkiln.common.messages import DIVERGED, STOPPED, say
from gptkiln.common.storage import locked
from gptkiln.device import runtime
from gptkiln.sweeps import comparison
from gptkiln.sweeps.trials import Trial
from gptkiln.training.clock import catching_stop_signals


def worker_environments(jobs: int | None, device: str | None) -> list[dict[str, str]]:
    """Returns the environment variables of each parallel job: its GPU, or its share of the CPU's cores."""
    if jobs is not None and not 1 <= jobs <= 1024:
        raise UserError("--jobs must be from 1 to 1024")
    if runtime.device_for(device) == "cuda":
        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
        return [{"CUDA_VISIBLE_DEVICES": gpus[job % count]} for job in range(jobs or count)]
    return [{"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))}] * jobs if jobs else [{}]


def is_being_trained(trial: Trial) -> bool:
    """Whether another process has the run's lock. A run outlives a killed sweep, and a job array may have it too."""
    with contextlib.suppress(UserError), locked(trial.folder, if_busy=""):
        return False
    return True


def run_trials(trials: list[Trial], script: Path, environments: list[dict[str, str]]) -> dict[Path, str]:
    """Keeps every worker busy until the runs end or a signal comes. Returns the status of each that left no result."""
    waiting = [trial for trial in trials if not trial.has_ended]
    say(f"{len(trials)} runs, of which {len(trials) - len(waiting)} have ended; {len(environments)} at a time")
    running: dict[int, tuple[Trial, subprocess.Popen]] = {}  # by worker
    statuses = {trial.folder: "stopped" for trial in waiting}

    def stop() -> None:
        waiting.clear()
        for _, process in running.values():
            process.terminate()  # it saves first

    with catching_stop_signals(stop):
        while waiting or running:
            for worker, (trial, process) in list(running.items()):
                if (status := process.poll()) is not None:
                    del running[worker]
                    if status not in (0, DIVERGED, STOPPED) and status > 0:
                        statuses[trial.folder] = "failed"
                    row = comparison.read_result(trial.folder, statuses[trial.folder])
                    outcome = f"val loss {row['val_loss']:.4f}" if row["status"] == "finished" else row["status"]
                    say(f"{trial.folder}: {outcome}")
            for worker in sorted({*range(len(environments))} - running.keys()):
                if free := next((trial for trial in list(waiting) if not is_being_trained(trial)), None):
                    with contextlib.suppress(ValueError):  # a signal has just emptied the list
                        waiting.remove(free)
                        if not free.has_ended:
                            running[worker] = free, start(free, script, environments[worker])
            time.sleep(0.05)
    return statuses


def start(trial: Trial, script: Path, environment: dict[str, str]) -> subprocess.Popen:
    with (trial.folder / "output.txt").open("ab") as output:
        line = [sys.executable, str(script), *trial.arguments]
        return subprocess.Popen(
            line, env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
