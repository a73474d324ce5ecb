"""Finds the checkpoint that --resume means, and reads the settings and the progress of its run."""

import re
import uuid
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from config import Settings, TrainingConfig, UserError
from gptkiln.common import flags
from gptkiln.common.messages import say
from gptkiln.common.options import TrainOptions
from gptkiln.device import runtime
from gptkiln.planning.table import BUDGETS, DERIVED, MACHINE_SETTINGS
from gptkiln.weights import checkpoint, loading, old_formats


@dataclass
class Progress:
    """A run's counters, which are saved with it: everything that changes during training, apart from tensors."""

    step: int = 0  # the number of finished optimizer steps
    sequences: int = 0  # training sequences seen, which is the position in the data order
    seconds: float = 0.0  # training time, added up over every time that the run was resumed
    best_step: int = 0
    best_val_loss: float | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # lets W&B or MLflow continue the same run
    last_step: int = 0  # where --train_minutes now expects the run to end
    tokens: int = 0  # training tokens seen, over all ranks
    branch_step: int = 0  # the step at which the run was resumed with a different length
    branch_end: float = 0.0  # the step at which the learning-rate decay would have ended before that change

    def decay_done(self, warmup: float, end: int) -> float:
        """Returns the completed fraction of the learning-rate decay, which runs from step `warmup` to step `end`.

        If the run was shortened on resuming, the decay continues from the fraction that it had reached, without a jump.
        """
        if self.step >= end:
            return 1.0
        start = max(warmup, self.branch_step) if self.branch_end > end else warmup
        done_at_start = (start - warmup) / (self.branch_end - warmup) if start > warmup else 0.0
        return done_at_start + (1 - done_at_start) * (self.step - start) / (end - start)


@dataclass
class Resumed:
    """The checkpoint that a run continues from."""

    path: Path
    modified: int  # the file's time when it was read, in nanoseconds
    settings: Settings
    training: dict[str, Any]  # the checkpoint's progress, optimizer and scaler
    progress: Progress = field(default_factory=Progress)
    is_restart: bool = False  # whether `--resume auto` is repeating the command that began the run
    is_new_task: bool = False  # whether the data or the context changed, so earlier losses are not comparable

    def continues_in(self, folder: Path) -> bool:
        """Whether training into `folder` continues the saved run, and does not start a new run from its checkpoint."""
        return self.path.resolve() == (folder / "latest.pt").resolve() and not self.is_new_task


def resume_point(options: TrainOptions, given: Settings) -> Path | None:
    """Returns the checkpoint to continue from, or None for a new run."""
    if options.resume_from_checkpoint:
        path = Path(options.resume_from_checkpoint)
        path = path / "latest.pt" if path.is_dir() else path
        own_checkpoint = Path(given.get("out_dir", run_of(path))) / "latest.pt"
        if options.resume == "auto" and own_checkpoint.exists():  # the new run has saved its own checkpoint by now
            return own_checkpoint
    elif options.resume in (None, "false", "False"):
        return None
    elif options.resume not in ("true", "True", "auto"):
        raise UserError(f"--resume takes nothing or `auto`; to name a run, write --out_dir {options.resume} --resume")
    else:
        path = Path(given.get("out_dir", TrainingConfig.out_dir)) / "latest.pt"
    if not path.exists() and options.resume != "auto":
        raise UserError(f"there is no {path} to resume; correct --out_dir, or use --resume auto to start afresh")
    return path if path.exists() else None


def run_of(checkpoint_path: Path) -> Path:
    """Returns the folder of the run that a checkpoint belongs to."""
    return checkpoint_path.parent.parent if checkpoint_path.parent.name == "checkpoints" else checkpoint_path.parent


def saved_settings(training: dict[str, Any], path: Path) -> Settings:
    """Returns the saved run's TrainingConfig values. Those chosen automatically for its machine are reset."""
    stored = flags.checked(training.get("settings"), str(path), TrainingConfig)
    stored = {
        name: value for name, value in stored.items() if name not in MACHINE_SETTINGS or name not in training["derived"]
    }
    if stored.get("device") and not runtime.is_available(runtime.device_for(stored["device"])):
        say(f"the run was on {stored.pop('device')}, which is not here")
    needed = ("max_iters", "target_batch", "warmup_iters", "lr_decay_iters")
    if not (stored.get("data") or stored.get("mix")) or None in map(stored.get, needed):
        raise UserError(f"{path} is damaged: it lacks its run's settings")
    undecided = dict.fromkeys(MACHINE_SETTINGS) | {"dtype": "auto"}
    return vars(TrainingConfig()) | old_formats.TRAINING_SETTINGS | undecided | stored | dict.fromkeys(BUDGETS)


def saved_progress(training: dict[str, Any], block_size: int, path: Path) -> Progress:
    """Returns the checkpoint's counters, and refuses values that no run could have saved."""
    stored = old_formats.progress_with_tokens(training.get("progress"), block_size)
    progress = Progress(**flags.checked(stored, str(path), Progress))
    counts = (progress.sequences, progress.tokens, progress.step - 1, progress.step - progress.branch_step)
    if not re.fullmatch(r"[0-9a-f]{32}", progress.run_id) or not all(0 <= count < 2**62 for count in counts):
        raise UserError(f"{path} is damaged: its progress makes no sense")
    return progress


def read_resumed(path: Path) -> tuple[checkpoint.Checkpoint, Resumed]:
    """Reads a training checkpoint. Returns the model in it, and the saved state of its run."""
    modified = path.stat().st_mtime_ns
    content = checkpoint.read(path)
    training = content.get("training")
    if not isinstance(training, dict):
        raise UserError(f"{path} has no optimizer state of ours; resume from a latest.pt, or use --init_from {path}")
    unpack = partial(loading.open_adapter, merge=False) if "adapter" in content else checkpoint.unpack
    saved = loading.in_memory(unpack(content, path))

    derived = training.get("derived")
    training["derived"] = [name for name in DERIVED if isinstance(derived, list) and name in derived]
    settings = vars(saved.config) | saved_settings(training, path) | {"out_dir": str(run_of(path))}
    return saved, Resumed(path, modified, settings, training, saved_progress(training, saved.config.block_size, path))
