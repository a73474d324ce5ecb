"""Lists a sweep's runs from --vary, --arm and --seeds, and reads sweep.json, which stores what all the runs share.

The runs form a grid. Each --vary is one axis of the grid. The --arm flags together are one more axis: each "arm" is a
set of train.py flags, to be compared with a baseline that has none of them.
"""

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
Axis = dict[str, Settings]  # maps each value on an axis, as the user typed it, to the settings that it applies


@dataclass
class Trial:
    """One run of the sweep."""

    varied: dict[str, str]  # each varied field's value, as it was typed
    settings: Settings  # every setting that is passed to train.py, including the seed
    folder: Path
    arm_settings: Settings = field(default_factory=dict)  # the settings that this run's --arm changes
    plan: Plan | None = None  # the complete settings and data, shared by the runs that differ only in their seed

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
    """Returns the settings with a change applied. Presets are appended, and any other setting is replaced."""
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


def read_sweep_state(folder: Path, shared: Settings, varied: list[str]) -> Settings:
    """Returns the content of the folder's sweep.json, or the content for a new sweep.

    It refuses a command that differs from the sweep's first command by more than its --vary values, arms and seeds.
    """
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

    sweep_state = storage.read_json(folder / "sweep.json")
    for key in ("flags", "config"):  # a sweep.json from an old version may contain passwords
        sweep_state[key] = sorted(without_password(str(argument)) for argument in sweep_state.get(key) or [])
    if any(sweep_state.get(key) != value for key, value in command.items()):
        raise UserError(f"{folder} holds a sweep with other flags, listed in its sweep.json; choose another --out_dir")
    return sweep_state


def how_to_continue(folder: Path) -> str:
    """Returns advice on how to finish a sweep that was started with a different version of the code."""
    code = folder / "code"
    latest_copy = max(code.glob("edit-*"), key=os.path.getmtime, default=code)
    command = shell_join(["python", str(latest_copy / "sweep.py")])
    return f"Choose another --out_dir or, if the sweep is your own, give these flags to its copy of the code: {command}"


def check_same_code(folder: Path) -> None:
    """Refuses to add runs after the scripts were edited, since they would not be comparable with the earlier runs."""
    # `code_folder` names the copy that matches the current scripts, so it does not exist if they were edited.
    if (folder / "code").exists() and not (folder / project.code_folder(folder)).exists():
        raise UserError(f"the scripts have changed since the sweep in {folder} began.\n{how_to_continue(folder)}")
