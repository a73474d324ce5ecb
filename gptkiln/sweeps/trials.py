"""Lists a sweep's runs from --vary, --arm and --seeds, and keeps sweep.json, the record of what they all share."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path

from config import GPTConfig, Settings, TrainingConfig, UserError
from gptkiln import VERSION
from gptkiln.common import flags, project, storage
from gptkiln.common.messages import shell_join, shell_split, without_password
from gptkiln.common.options import SweepOptions, TrainOptions
from gptkiln.planning import request
from gptkiln.planning.plan import Plan
from gptkiln.sweeps import results
from gptkiln.sweeps.comparison import ARM, BASELINE

MAX_RUNS = 10_000
TRAIN_FLAGS = (TrainOptions, GPTConfig, TrainingConfig)
CANNOT_VARY = {"seed", "out_dir", *vars(TrainOptions())} - {"preset", "config"}
Axis = dict[str, Settings]  # for each value of a varied field, as it was typed: the settings that it stands for


@dataclass
class Trial:
    """One run of the sweep."""

    varied: dict[str, str]  # each varied field's value, as it was typed
    settings: Settings  # all that train.py is given, with the seed
    folder: Path
    arm_settings: Settings = field(default_factory=dict)  # what its --arm changes
    plan: Plan | None = None  # shared by all the seeds of its combination

    @property
    def arguments(self) -> list[str]:
        """The command-line arguments with which train.py starts or resumes this run."""
        return flags.to_arguments(self.settings | {"out_dir": str(self.folder), "resume": "auto"})

    @property
    def has_ended(self) -> bool:
        return (self.folder / "result.json").exists()


def read_grid(vary_flags: list[str]) -> dict[str, Axis]:
    """Returns an axis for each field that --vary names."""
    grid: dict[str, Axis] = {}
    for flag in vary_flags:
        key, _, listed = flag.partition("=")
        texts = flags.split_items(listed)
        if not texts:
            raise UserError(f"--vary {flag} has no values; write it as in --vary learning_rate=1e-3,2e-3")
        name = flags.field_named(key.lstrip("-"), "--vary", *TRAIN_FLAGS)
        if name in grid:
            raise UserError(f"--vary names {name} twice; list all of its values in one flag")
        if name in CANNOT_VARY:
            advice = "; use --seeds N" if name == "seed" else ""
            raise UserError(f"--vary cannot vary {name}{advice}")

        grid[name] = {}
        for text in texts:
            value = text.split("+") if name == "preset" else text
            settings = flags.checked({name: value}, "--vary", *TRAIN_FLAGS)
            if settings in grid[name].values():
                raise UserError(f"--vary {name} lists {text} twice")
            grid[name][text] = settings
    return grid


def read_arms(arm_flags: list[str]) -> Axis:
    """Returns the axis whose values are the baseline, which changes nothing, and each --arm."""
    axis: Axis = {BASELINE: {}}
    for arm in arm_flags:
        try:
            settings = flags.parse(shell_split(arm), "", *TRAIN_FLAGS)
        except ValueError as error:  # a UserError, or an unclosed quotation
            raise UserError(f"in --arm {arm!r}: {error}") from None
        if refused := settings.keys() & CANNOT_VARY:
            raise UserError(f"--arm cannot change {min(refused)}")
        if settings in axis.values():
            raise UserError(f"--arm {arm!r} is the same as the baseline or another arm")
        axis[without_password(" ".join(arm.split()))] = settings
    return axis


def with_change(settings: Settings, change: Settings) -> Settings:
    """Returns the settings with a change applied. Presets stack, and any other setting is replaced."""
    changed = settings | change
    if "preset" in change:
        changed["preset"] = settings.get("preset", []) + change["preset"]
    return changed


def list_trials(options: SweepOptions, shared: Settings, folder: Path) -> list[Trial]:
    """Lists the runs. Every combination's first seed comes first, so that an unfinished sweep still covers the grid."""
    grid = read_grid(options.vary)
    if options.arm:
        grid[ARM] = read_arms(options.arm)
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if not 1 <= len(combinations) * options.seeds <= MAX_RUNS:
        raise UserError(f"a sweep has from 1 to {MAX_RUNS:,} runs; change --seeds, or the values in --vary")

    first_seed = request.from_user(shared.get("config"), shared).get("seed", TrainingConfig.seed)
    trials = []
    for seed in range(first_seed, first_seed + options.seeds):
        for texts in combinations:
            varied = dict(zip(grid, texts, strict=True))
            settings = shared
            for name, text in varied.items():
                settings = with_change(settings, grid[name][text])
            trial = Trial(varied, settings | {"seed": seed}, folder / results.folder_name(varied, seed))
            if options.arm:
                trial.arm_settings = grid[ARM][varied[ARM]]
            trials.append(trial)
    return trials


def read_record(folder: Path, shared: Settings, varied: list[str]) -> Settings:
    """Returns the folder's sweep.json, or a new one. A later command may add only values and seeds to a sweep."""
    from_config_file = request.from_user(shared.get("config"), {})
    command = {
        "flags": sorted(map(without_password, flags.to_arguments(shared))),
        "config": sorted(map(without_password, flags.to_arguments(from_config_file))),
        "varied": varied,
    }
    if not (folder / "sweep.json").exists():
        if any((folder / name).exists() for name in ("results.csv", "code", "training_log.csv")):
            raise UserError(f"{folder} holds files that are not a sweep's; choose another --out_dir")
        return command | {"gptkiln": VERSION}

    record = storage.read_json(folder / "sweep.json")
    for key in ("flags", "config"):  # an early release stored passwords
        record[key] = sorted(without_password(str(argument)) for argument in record.get(key) or [])
    if any(record.get(key) != value for key, value in command.items()):
        raise UserError(f"{folder} holds a sweep with other flags, listed in its sweep.json; choose another --out_dir")
    return record


def how_to_continue(folder: Path) -> str:
    """Returns the advice for a sweep that was begun by other code than this."""
    code = folder / "code"
    latest_copy = max(code.glob("edit-*"), key=os.path.getmtime, default=code)
    command = shell_join(["python", str(latest_copy / "sweep.py")])
    return f"Choose another --out_dir or, if the sweep is your own, give these flags to its copy of the code: {command}"


def check_same_code(folder: Path) -> None:
    """Refuses to add runs to a sweep after an edit of the scripts, since they would not compare with its first runs."""
    if (folder / "code").exists() and not (folder / project.code_folder(folder)).exists():
        raise UserError(f"the scripts have changed since the sweep in {folder} began.\n{how_to_continue(folder)}")
