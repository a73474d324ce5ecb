"""What a command asks for: its settings from every layer, and the run to resume or the model to fine-tune.

plan.py then works out whatever the request leaves open.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
import flags
import presets
import pretrained
import runtime
import settings
import stock
from checkpoint import Saved
from config import Settings, TrainingConfig, best_device, check_ranges
from messages import UserError, say
from options import TrainOptions


@dataclass
class Resumed:
    path: Path
    modified: int
    settings: Settings
    training: dict[str, Any]  # the checkpoint's progress, optimizer and scaler


@dataclass(frozen=True)
class Request:
    """What was asked for, before anything is worked out."""

    given: Settings  # by the user: edits to config.py, the config file and the flags
    chosen: Settings  # the same, over the presets or over the saved run
    derived: list[str]  # what is left to work out
    start: Saved | None
    resumed: Resumed | None

    @property
    def settings(self) -> Settings:
        return stock.DEFAULTS | {"device": best_device()} | self.chosen


def resume_point(options: TrainOptions, given: Settings) -> Path | None:
    """The checkpoint to continue, if any."""
    if options.resume_from_checkpoint:
        path = Path(options.resume_from_checkpoint)
        path = path / "latest.pt" if path.is_dir() else path
        own = Path(given.get("out_dir", run_of(path))) / "latest.pt"
        if options.resume == "auto" and own.exists():  # the branch has a save of its own by now
            return own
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
    return checkpoint_path.parent.parent if checkpoint_path.parent.name == "checkpoints" else checkpoint_path.parent


def read_resumed(path: Path) -> tuple[Saved, Resumed]:
    modified, content = path.stat().st_mtime_ns, checkpoint.read(path)
    if not isinstance(training := content.get("training"), dict):
        raise UserError(f"{path} has no optimizer state of ours; resume from a latest.pt, or use --init_from {path}")
    saved = (
        pretrained.from_adapter(content, path, merge=False)
        if "adapter" in content
        else checkpoint.unpack(content, path)
    )
    stored = flags.checked(training.get("settings"), str(path), TrainingConfig)
    check_ranges(stored)
    derived = training.get("derived")
    training["derived"] = [name for name in settings.DERIVED if isinstance(derived, list) and name in derived]
    if "device" in training["derived"]:  # chosen for the user then, so chosen again now
        stored.pop("device", None)
    elif not runtime.is_available(runtime.device_for(stored.get("device"))):
        say(f"the run was on {stored.pop('device')}, which is not here")
    if not (stored.get("data") or stored.get("mix")) or not (stored.get("max_iters") and stored.get("target_batch")):
        raise UserError(f"{path} is damaged: it lacks its run's settings")
    shipped = vars(TrainingConfig()) | {name: x for name, x in stock.TRAINING_DEFAULTS.items() if name != "device"}
    return saved, Resumed(path, modified, shipped | vars(saved.config) | stored, training)


def read_request(options: TrainOptions, flagged: Settings) -> Request:
    given = settings.from_user(options.config, flagged)
    if given.get("init_from") in ("resume", "scratch") and given.pop("init_from") == "resume":  # nanoGPT's words
        options = replace(options, resume="true")

    if path := resume_point(options, given):
        start, resumed = read_resumed(path)
        saved = {name: value for name, value in resumed.settings.items() if name != "out_dir"}
        settings.surviving_edits(given, {"the saved run": saved})
        asked = settings.for_resumed_run(options, given, resumed.settings)
        asked["out_dir"] = given.get("out_dir", str(run_of(path)))
        derived = [name for name in resumed.training["derived"] if name not in given]
        return Request(given, asked, derived, start, resumed)

    if options.resume_from_checkpoint:  # with `--resume auto`, and nothing there yet
        named = Path(options.resume_from_checkpoint)
        given = {"out_dir": str(named if named.is_dir() else run_of(named))} | given
    init_from = given.get("init_from", TrainingConfig.init_from)
    inherited = pretrained.load(init_from, may_lack=True) if init_from else None
    layers = {f"--config {options.config}": given} if options.config else {}
    layers |= {f"--preset {name}": presets.find(name).base | presets.find(name).settings for name in options.preset}
    if inherited:
        fixed_shape = settings.shape_of(vars(inherited.config))
        layers["the model to fine-tune"] = {name: x for name, x in fixed_shape.items() if name != "block_size"}
    given = settings.stack(settings.surviving_edits(flagged, layers), given)
    asked = settings.for_new_run(options, given, *((inherited.config, inherited.recipe) if inherited else (None, None)))
    derived = [name for name in settings.DERIVED if asked.get(name) in (None, "auto")]
    if any(map(asked.get, settings.BUDGETS)):
        derived = [name for name in derived if name != "max_iters"]  # it is all that is kept of the budget
    if asked.get("train_minutes"):  # config.json then repeats what was chosen for this machine
        for_this_machine = ("min_lr", "weight_decay", "dropout", "tie_embeddings", "rate_scale")
        derived = [name for name in derived if name not in for_this_machine]
    return Request(given, asked, derived, inherited, None)
