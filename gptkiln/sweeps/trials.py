"""A sweep's runs: listed from --vary and --seeds, all planned first, and then run as processes of train.py."""

import contextlib
import io
import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from config import GPTConfig, Settings, TrainingConfig, UserError
from gptkiln import VERSION
from gptkiln.common import flags, project, storage
from gptkiln.common.messages import DIVERGED, STOPPED, say, without_password
from gptkiln.common.options import SweepOptions, TrainOptions
from gptkiln.corpus.load import Data
from gptkiln.device import distributed, runtime
from gptkiln.planning import request, table
from gptkiln.planning.plan import make_plan
from gptkiln.planning.rules import Plan, decided
from gptkiln.sweeps import comparison
from gptkiln.training.clock import catching_stop_signals
from gptkiln.weights import loading

MAX_RUNS = 10_000
# What a timing has a say in, apart from the run's length
TIMED = ("n_embed", "n_head", "n_layer", "block_size", "target_batch", "rate_scale", "warmup_iters", "eval_interval")


@dataclass
class Trial:
    """One run of the sweep."""

    varied: dict[str, str]  # field -> its value, as typed
    settings: Settings  # all that train.py is given, with the seed
    folder: Path
    in_arm: Settings = field(default_factory=dict)  # what its --arm changes
    plan: Plan | None = None  # which its seeds share

    @property
    def arguments(self) -> list[str]:
        return flags.to_arguments(self.settings | {"out_dir": str(self.folder), "resume": "auto"})

    @property
    def has_ended(self) -> bool:
        return (self.folder / "result.json").exists()


def read_grid(varied: list[str]) -> dict[str, dict[str, Settings]]:
    """Returns, for each field that --vary names, each value as it was typed and the settings that it stands for."""
    grid: dict[str, dict[str, Settings]] = {}
    for item in varied:
        name, _, listed = item.partition("=")
        if not (texts := flags.split_items(listed)):
            raise UserError(f"--vary {item} has no values; write it as in --vary learning_rate=1e-3,2e-3")
        name = flags.field_named(name.lstrip("-"), "--vary", TrainOptions, GPTConfig, TrainingConfig)
        if name in grid:
            raise UserError(f"--vary names {name} twice; list all of its values in one flag")
        if name in ("seed", "out_dir", *vars(TrainOptions())) and name not in ("preset", "config"):
            raise UserError(f"--vary cannot vary {name}" + ("; use --seeds N" if name == "seed" else ""))
        grid[name] = {}
        for text in texts:
            value = text.split("+") if name == "preset" else text
            meaning = flags.checked({name: value}, "--vary", TrainOptions, GPTConfig, TrainingConfig)
            if meaning in grid[name].values():
                raise UserError(f"--vary {name} lists {text} twice")
            grid[name][text] = meaning
    return grid


def read_arms(arms: list[str]) -> dict[str, Settings]:
    """Returns the settings of the baseline, which changes nothing, and of each --arm by its flags."""
    changes: dict[str, Settings] = {comparison.BASELINE: {}}
    for arm in arms:
        try:
            change = flags.parse(shlex.split(arm), "", TrainOptions, GPTConfig, TrainingConfig)
        except ValueError as error:  # a UserError, or an unclosed quotation
            raise UserError(f"in --arm {arm!r}: {error}") from None
        if own := change.keys() & {"seed", "out_dir", *vars(TrainOptions())} - {"preset", "config"}:
            raise UserError(f"--arm cannot change {min(own)}")
        if change in changes.values():
            raise UserError(f"--arm {arm!r} is the same as the baseline or another arm")
        changes[without_password(" ".join(arm.split()))] = change
    return changes


def list_trials(options: SweepOptions, shared: Settings, folder: Path) -> list[Trial]:
    """Lists the runs. Every combination's first seed comes first, so that an unfinished sweep still covers the grid."""
    grid = read_grid(options.vary) | ({comparison.ARM: read_arms(options.arm)} if options.arm else {})
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if not 1 <= len(combinations) * options.seeds <= MAX_RUNS:
        raise UserError(f"a sweep has from 1 to {MAX_RUNS:,} runs; change --seeds, or the values in --vary")
    first_seed = request.from_user(shared.get("config"), shared).get("seed", TrainingConfig.seed)
    trials = []
    for seed, texts in itertools.product(range(first_seed, first_seed + options.seeds), combinations):
        varied, chosen = dict(zip(grid, texts, strict=True)), dict(shared)
        for name, text in varied.items():
            presets = chosen.get("preset", []) + grid[name][text].get("preset", [])  # they stack
            chosen |= grid[name][text] | ({"preset": presets} if presets else {})
        in_arm = grid[comparison.ARM][varied[comparison.ARM]] if options.arm else {}
        trials.append(Trial(varied, chosen | {"seed": seed}, folder / comparison.folder_name(varied, seed), in_arm))
    return trials


def check_trials(trials: list[Trial], record: Settings, dry_run: bool, timed_speed: Callable[[Plan], float]) -> None:
    """Plans every combination, so that a mistake shows before any training, and pins what must not differ by chance.

    Left alone, each run would take the data that was prepared last when it starts, would evaluate on a number of
    tokens that follows its batch size, and would time the machine anew. `record` keeps the first run's choices for all.
    """
    asked = [dict(trial.settings) for trial in trials]
    pin_trials(trials, record, dry_run, timed_speed)
    starts = {trial.plan.cfg.head_start for trial in trials if trial.plan}
    is_open = not any(trial.plan and trial.plan.table["head_start"].source in table.USERS for trial in trials)
    if len(starts) > 1 and is_open and not any(trial.folder.exists() for trial in trials):
        say("some of these runs cannot have the head start, so none has it; --head_start True gives it where it fits")
        record["head_start"] = False
        for trial, settings in zip(trials, asked, strict=True):
            trial.settings = settings
        pin_trials(trials, record, dry_run, timed_speed)


def pin_trials(trials: list[Trial], record: Settings, dry_run: bool, timed_speed: Callable[[Plan], float]) -> None:
    pinned: dict[tuple[str, ...], tuple[Settings, Plan]] = {}
    asked_of_all = [dict(trial.settings) for trial in trials]
    for trial in trials:
        if (combination := tuple(trial.varied.values())) not in pinned:
            asked = request.from_user(trial.settings.get("config"), trial.settings)
            has_default_data = record.get("data") and not (asked.get("data") or asked.get("mix"))
            trial.settings = {name: record[name] for name in record.keys() & {"head_start"}} | trial.settings
            given = ({"data": record["data"]} if has_default_data else {}) | trial.settings
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # each run's own output has these notices
                    plan = make_plan(
                        flags.build(TrainOptions, given | {"dry_run": dry_run}), given, distributed.Ranks()
                    )
                    if plan.minutes and not dry_run:
                        record["speed"] = record.get("speed") or timed_speed(plan)
                        plan = decided(plan, record["speed"])
            except UserError as error:
                raise UserError(f"with {comparison.label(trial.varied)}: {error}") from None
            if any(data.splits["val"] is data.splits["train"] for data, _ in validation_sets(plan)):
                raise UserError("a sweep compares runs on held-out data; prepare it with a --val_fraction above 0")
            record.setdefault("data", plan.cfg.data)
            pins: Settings = {"data": plan.cfg.data} if plan.cfg.data else {}
            pins |= {"head_start": plan.cfg.head_start} if "head_start" in record else {}
            if plan.minutes:
                pins |= {name: plan.table[name].value for name in (*TIMED, *table.OF_THE_START, *table.REGULARISATION)}
                pins |= {} if plan.cfg.fit_batch else {"batch_size": plan.cfg.batch_size}
            if not any(len({x.get(name) for x in asked_of_all}) > 1 for name in ("eval_iters", "eval_sequences")):
                tokens_each = 1 if plan.cfg.reward else plan.shape.block_size  # with a reward, they are prompts
                record.setdefault("eval_tokens", (plan.cfg.eval_sequences or 1) * tokens_each)
                pins["eval_sequences"] = max(1, record["eval_tokens"] // tokens_each)
            pinned[combination] = pins, replace(plan, start=None)  # which frees a base model's weights
        pins, trial.plan = pinned[combination]
        trial.settings |= pins


def validation_sets(plan: Plan) -> list[tuple[Data, float]]:
    return list(plan.data.parts.values()) if plan.data else []


def read_record(folder: Path, shared: Settings, varied: list[str]) -> Settings:
    """Returns what all the runs in a sweep's folder share. Only more values or seeds may be added later."""
    given = {"flags": shared, "config": request.from_user(shared.get("config"), {})}
    ours = {key: sorted(map(without_password, flags.to_arguments(x))) for key, x in given.items()} | {"varied": varied}
    if not (folder / "sweep.json").exists():
        if any((folder / name).exists() for name in ("results.csv", "code", "training_log.csv")):
            raise UserError(f"{folder} holds files that are not a sweep's; choose another --out_dir")
        return ours | {"gptkiln": VERSION}
    record = storage.read_json(folder / "sweep.json")
    record |= {key: sorted(without_password(str(x)) for x in record.get(key) or []) for key in ("flags", "config")}
    if any(record.get(key) != value for key, value in ours.items()):
        raise UserError(f"{folder} holds a sweep with other flags, listed in its sweep.json; choose another --out_dir")
    code = folder / "code"
    if record.get("gptkiln") != VERSION:  # every file differs then, so only the model's results can be compared
        has_changed = any(loading.open_model(path).code_differs for path in list(folder.glob("*/ckpt.pt"))[:1])
        if record.get("gptkiln", "0") < "0.4":  # its later runs must start as its first ones did
            record["head_start"] = False
        record["gptkiln"] = VERSION
        say(f"another version of gptkiln began this sweep, with the code in {code}")
    else:
        has_changed = code.exists() and not (folder / project.code_folder(folder)).exists()
        code = max(code.glob("edit-*"), key=os.path.getmtime, default=code)
    if has_changed:
        raise UserError(
            f"the scripts have changed since the sweep in {folder} began. Choose another --out_dir or, if the sweep "
            f"is your own, run its copy of them: {shlex.join(['python', str(code / 'sweep.py')])}"
        )
    return record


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
    with contextlib.suppress(UserError), storage.locked(trial.folder, if_busy=""):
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
                    if status not in (0, DIVERGED, STOPPED, -signal.SIGTERM, -signal.SIGINT):
                        statuses[trial.folder] = "failed"
                    if status < 0:
                        with (trial.folder / "output.txt").open("a", encoding="utf-8") as output:
                            print(f"ended by signal {-status}: {signal.strsignal(-status)}", file=output)
                    row = comparison.read_result(trial.folder, statuses[trial.folder])
                    column = "val_reward" if "val_reward" in row else "val_loss"
                    is_finished = row["status"] == "finished"
                    outcome = f"{column.replace('_', ' ')} {row[column]:.4f}" if is_finished else row["status"]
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
