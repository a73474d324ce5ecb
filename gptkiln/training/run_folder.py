"""A run's folder as a whole: its lock, its config.json, and moving an earlier run out of the way."""

import contextlib
import platform
import time
from pathlib import Path

import numpy
import torch

from config import Settings, TrainingConfig, UserError
from gptkiln import VERSION
from gptkiln.common import project, storage
from gptkiln.common.messages import say, without_password
from gptkiln.device.distributed import Ranks
from gptkiln.planning import request
from gptkiln.training import trackers
from gptkiln.training.state import State

# The files and folders that a run writes. `move_aside` moves them in this order, so that if the process is killed
# half-way, what remains is still recognised as a run's folder but can no longer be resumed.
RUN_FILES = (
    "result.json", "latest.pt", "ckpt.pt", "checkpoints", "logs", "samples", "code", "training_log.csv", "config.json",
)  # fmt: skip


def locked(cfg: TrainingConfig, ranks: Ranks) -> contextlib.AbstractContextManager:
    """Locks the folder against a second train.py. Call it before using the GPU, which another run may be using.

    It also refuses a folder in which the user's own files have the names of a run's files.
    """
    if ranks.rank > 0:
        return contextlib.nullcontext()
    trackers.check_installed(cfg)
    folder = Path(cfg.out_dir)
    present = {name for name in RUN_FILES if (folder / name).exists()}
    if present and not present & {"latest.pt", "ckpt.pt", "training_log.csv"}:
        config = (folder / "config.json").read_bytes() if "config.json" in present else b""
        if b'"data_fingerprint"' not in config:  # every config.json that a run writes has this key
            raise UserError(f"{folder / min(present)} is not a run's, and is in the way; choose another --out_dir")
    return storage.locked(folder, f"another train.py is running in {folder}; stop it, or choose another --out_dir")


def move_aside(folder: Path) -> None:
    """Moves an earlier run's files into previous/, so that a new run overwrites nothing."""
    names = [name for name in RUN_FILES if (folder / name).exists()]
    if not names:
        return
    # The user's edit of train.py may have saved other models, such as an average of the weights.
    other_models = [path.name for path in folder.glob("*.pt") if path.name not in names]
    timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    same_timestamp_count = len([*folder.glob(f"previous/{timestamp}*")])
    previous = folder / "previous" / (f"{timestamp}_{same_timestamp_count}" if same_timestamp_count else timestamp)
    previous.mkdir(parents=True)
    for name in other_models + names:
        (folder / name).rename(previous / name)
    say(f"{folder} held a run, which is now in {previous}")


def write_config(state: State, folder: Path) -> Settings:
    """Writes config.json, with every setting and an "about" section on the run's origin. Returns the settings."""
    settings = state.settings
    derived = {name: settings[name] for name in state.plan.derived}  # the settings that were computed from others
    # If the micro-batch size was changed to fit in memory, eval_sequences no longer follows from the other settings.
    if state.cfg.eval_sequences != state.cfg.eval_iters * state.cfg.batch_size:
        derived.pop("eval_sequences", None)
    about = {
        "format_version": request.FORMAT_VERSION,
        # The settings that the user gave explicitly.
        "asked": {name: without_password(value) for name, value in state.plan.user_settings.items()},
        # where each setting's value came from: a flag, a preset, a default, ...
        "sources": state.sources,
        "derived": derived,
        "data_fingerprint": state.data.fingerprint,
        "stood_on": state.plan.origins,  # the base model and the data that the run started from
        "has_plain_loss": state.has_plain_loss,  # whether val_loss is the ordinary cross-entropy
        "ranks": state.ranks.size,
        **state.objective.to_save(),
        "git": project.git_origin(),
        "versions": {
            "gptkiln": VERSION,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": numpy.__version__,
        },
    }
    storage.write_json(folder / "config.json", settings | {"about": about})
    return settings
