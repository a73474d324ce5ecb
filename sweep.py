"""Train once for each combination of settings and each seed, then say which did best.

python sweep.py --vary learning_rate=1e-3,2e-3,4e-3 --seeds 3 --out_dir out/rates
python sweep.py --vary preset=cpu,gpt2+cpu --vary dropout=0,0.1 --max_iters 200 --out_dir out/grid

Every other flag goes to train.py. After a stop or a kill, the same command continues the sweep.
"""

import flags
from config import GPTConfig, TrainingConfig
from options import SweepOptions, TrainOptions

FLAG_CLASSES = (SweepOptions, TrainOptions, GPTConfig, TrainingConfig)
if __name__ == "__main__":
    flags.answer_early(__doc__, *FLAG_CLASSES)

import contextlib
import io
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import comparison
import dataset
import packing
import pretrained
import provenance
import runtime
import scoring
import settings
import stock
import train
from clock import catching_stop_signals
from config import Settings
from messages import DIVERGED, MISTAKE, STOPPED, UserError, command, program, say
from model import GPT
from plan import Plan, decided, make_plan
from ranks import Ranks
from state import first_speed
from storage import locked, read_json, read_json_if_there, write_json
from token_data import Data

MAX_RUNS = 10_000
# What a timing has a say in, apart from the run's length
TIMED = ("n_embed", "n_head", "n_layer", "block_size", "target_batch", "rate_scale", "warmup_iters", "eval_interval")


@dataclass
class Trial:
    """One run of the sweep."""

    varied: dict[str, str]  # field -> its value, as typed
    settings: Settings  # all that train.py is given, with the seed
    folder: Path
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


def list_trials(options: SweepOptions, shared: Settings, folder: Path) -> list[Trial]:
    """Lists the runs. Every combination's first seed comes first, so that an unfinished sweep still covers the grid."""
    grid = read_grid(options.vary)
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if not 1 <= len(combinations) * options.seeds <= MAX_RUNS:
        raise UserError(f"a sweep has from 1 to {MAX_RUNS:,} runs; change --seeds, or the values in --vary")
    first_seed = settings.from_user(shared.get("config"), shared).get("seed", TrainingConfig.seed)
    trials = []
    for seed, texts in itertools.product(range(first_seed, first_seed + options.seeds), combinations):
        varied, chosen = dict(zip(grid, texts, strict=True)), dict(shared)
        for name, text in varied.items():
            chosen |= grid[name][text]
        if "preset" in varied:  # it is stacked on any preset that all the runs share
            chosen["preset"] = shared.get("preset", []) + chosen["preset"]
        trials.append(Trial(varied, chosen | {"seed": seed}, folder / comparison.folder_name(varied, seed)))
    return trials


def timed_speed(plan: Plan, jobs: int | None) -> float:
    """Times the machine once for all the runs, so that noise in a timing gives no two of them different plans."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // max(1, jobs or 1)))
    try:
        with tempfile.TemporaryDirectory() as folder:
            return first_speed(replace(plan, cfg=replace(plan.cfg, out_dir=folder)), Ranks(), train.PARTS)
    finally:
        torch.set_num_threads(threads)
        torch.cuda.empty_cache()


def check_trials(trials: list[Trial], record: Settings, dry_run: bool, jobs: int | None = None) -> None:
    """Plans every combination, so that a mistake shows before any training, and pins what must not differ by chance.

    Left alone, each run would take the data that was prepared last when it starts, would evaluate on a number of
    tokens that follows its batch size, and would time the machine anew. `record` keeps the first run's choices for all.
    """
    pinned: dict[tuple[str, ...], tuple[Settings, Plan]] = {}
    for trial in trials:
        if (combination := tuple(trial.varied.values())) not in pinned:
            asked = settings.from_user(trial.settings.get("config"), trial.settings)
            has_default_data = record.get("data") and not (asked.get("data") or asked.get("mix"))
            given = ({"data": record["data"]} if has_default_data else {}) | trial.settings
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # each run's own output has these notices
                    plan = make_plan(flags.build(TrainOptions, given | {"dry_run": dry_run}), given, Ranks())
                    if plan.minutes and not dry_run:
                        record["speed"] = record.get("speed") or timed_speed(plan, jobs)
                        plan = decided(plan, record["speed"])
            except UserError as error:
                raise UserError(f"with {comparison.label(trial.varied)}: {error}") from None
            if any(data.splits["val"] is data.splits["train"] for data, _ in validation_sets(plan)):
                raise UserError("a sweep compares runs on held-out data; prepare it with a --val_fraction above 0")
            record.setdefault("data", plan.cfg.data)
            record.setdefault("eval_tokens", (plan.cfg.eval_sequences or 1) * plan.shape.block_size)
            pins: Settings = {"data": plan.cfg.data} if plan.cfg.data else {}
            if plan.minutes:
                pins |= {name: plan.table[name].value for name in (*TIMED, *settings.REGULARISATION)}
                pins |= {} if plan.cfg.fit_batch else {"batch_size": plan.cfg.batch_size}
            if not trial.varied.keys() & {"eval_iters", "eval_sequences"}:
                pins["eval_sequences"] = max(1, record["eval_tokens"] // plan.shape.block_size)
            pinned[combination] = pins, replace(plan, start=None)  # which frees a base model's weights
        pins, trial.plan = pinned[combination]
        trial.settings |= pins


def validation_sets(plan: Plan) -> list[tuple[Data, float]]:
    parts = dataset.rows_of(plan.data, "val", plan.shape.block_size).parts() if plan.data else {}
    return [(rows.data, weight) for rows, weight in parts.values()]


def validation_text(data: Data, context: int) -> tuple[int, int]:
    """Identifies the text of the targets that a model with this context is scored on, whatever the tokenizer."""
    digest = 0
    for start in range(0, len(tokens := data.splits["val"]), 2**20):
        ids = tokens.read(np.array([start]), min(2**20, len(tokens) - start))[0]
        ids = ids[data.masks["val"][start : start + len(ids)]] if data.masks else ids
        pieces = data.tokenizer.tokens
        digest = zlib.crc32(b"".join(pieces[i] for i in ids.tolist()), digest)
    if not data.masks:
        return digest, 0
    packed = packing.pack(data, "val", context)
    return digest, sum(length for row in packed.rows for _, length in row) if packed.cut or packed.skipped else 0


def common_weights(trials: list[Trial]) -> dict[tuple[int, int], float]:
    """Refuses runs that cannot be scored on the same targets.

    Returns nothing if their own validation losses compare. Otherwise they are to be scored again, on the whole of each
    validation text, and this returns the weight of each text: the mean of its weights in the runs' mixtures.
    """
    plans = {comparison.label(trial.varied): trial.plan for trial in trials if trial.plan}
    own = set()  # what each run's own validation loss depends on
    for trial in trials:
        if plan := trial.plan:
            sets = [(data.fingerprint, weight) for data, weight in validation_sets(plan)]
            sequences = trial.settings.get("eval_sequences", plan.cfg.eval_sequences)
            own.add((plan.shape.block_size, sequences, plan.cfg.dpo_beta, *sets))
    has_pairs = any(plan.data and plan.data.is_pairs for plan in plans.values())
    if len(own) == 1 and (has_pairs or stock.is_unedited(GPT.token_losses, GPT.head_and_loss, GPT.forward)):
        return {}
    if has_pairs:
        raise UserError(
            "DPO's loss depends on dpo_beta and on which pairs are scored, so it cannot rank these runs.\n"
            "Train each with train.py, and compare them with eval.py --data."
        )
    weights: dict[tuple[int, int], float] = {}
    for name, plan in plans.items():
        texts = [(validation_text(data, plan.shape.block_size), weight) for data, weight in validation_sets(plan)]
        if weights and weights.keys() != dict(texts).keys():
            advice = "their validation text differs, so prepare each dataset with the same --val"
            if {text for text, _ in weights} == {text for text, _ in dict(texts)}:
                advice = "they hold other conversations whole, so raise the smaller --block_size"
            raise UserError(f"{name} and {next(iter(plans))} would not be scored on the same targets: {advice}")
        for text, weight in texts:
            weights[text] = weights.get(text, 0) + weight / len(plans)
    return weights


def scored_again(trial: Trial, weights: dict[tuple[int, int], float]) -> Settings:
    """Returns the plain cross-entropy of a run's best checkpoint, on every target of the validation texts."""
    assert trial.plan
    saved, context = pretrained.load(trial.folder / "ckpt.pt"), trial.plan.shape.block_size
    model, loss, bits, total = saved.model(runtime.pick_device(trial.plan.cfg.device)), 0.0, 0.0, 0.0
    for data, _ in validation_sets(trial.plan):
        weight = weights[validation_text(data, context)]
        score = scoring.validation_loss(model, data, context, saved.tokenizer.token_bytes)
        loss, bits, total = loss + weight * score["loss"], bits + weight * (score["bits_per_byte"] or 0), total + weight
    return {"val_loss": loss / total, "bits_per_byte": bits / total or None}


def read_configs(trials: list[Trial]) -> list[Settings]:
    """Returns each run's config.json, if it has begun. It must have trained on the data as that is now."""
    configs = [read_json_if_there(trial.folder / "config.json") for trial in trials]
    for trial, config in zip(trials, configs, strict=True):
        data, about = trial.plan and trial.plan.data, config.get("about")
        if data and isinstance(about, dict) and about.get("data_fingerprint") != data.fingerprint:
            raise UserError(
                f"{data.path} has been prepared again since the sweep began, so {trial.folder} trained on other data.\n"
                "Prepare the old text again, or choose another --out_dir."
            )
    return configs


def results(trials: list[Trial], statuses: dict[Path, str], weights: dict[tuple[int, int], float]) -> list[Settings]:
    rows, differing = [], comparison.differing_settings(read_configs(trials), trials[0].varied)
    for trial, others in zip(trials, differing, strict=True):
        result = comparison.read_result(trial.folder, statuses.get(trial.folder, "stopped"))
        result |= scored_again(trial, weights) if weights and result["status"] == "finished" else {}
        rows.append(trial.varied | {"seed": trial.settings["seed"]} | result | others)
    return rows


def read_record(folder: Path, shared: Settings, varied: list[str]) -> Settings:
    """Returns what all the runs in a sweep's folder share. Only more values or seeds may be added later."""
    config_file = settings.from_user(shared.get("config"), {})
    ours = {"flags": sorted(flags.to_arguments(shared)), "config": flags.to_arguments(config_file), "varied": varied}
    if not (folder / "sweep.json").exists():
        if any((folder / name).exists() for name in ("results.csv", "code", "training_log.csv")):
            raise UserError(f"{folder} holds files that are not a sweep's; choose another --out_dir")
        return ours
    record = read_json(folder / "sweep.json")
    if any(record.get(key) != value for key, value in ours.items()):
        raise UserError(f"{folder} holds a sweep with other flags, listed in its sweep.json; choose another --out_dir")
    if (folder / "code").exists() and provenance.read_scripts(folder / "code") != provenance.SCRIPTS:
        raise UserError(
            f"the scripts have changed since the sweep in {folder} began. Choose another --out_dir or, if the sweep "
            f"is your own, run its copy of them: {shlex.join(['python', str(folder / 'code' / 'sweep.py')])}"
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


def main(argv: list[str] | None = None) -> None:
    with command():
        given = flags.parse(argv, __doc__, *FLAG_CLASSES)
        options = flags.build(SweepOptions, given)
        if not options.vary or "out_dir" not in given:
            raise UserError("say what to vary and where to write, as in: --vary dropout=0,0.1 --out_dir out/dropout")
        if "resume_from_checkpoint" in given:
            raise UserError("a sweep's runs start anew; to start them all from one model, use --init_from")
        folder, dry_run = Path(given["out_dir"]), given.get("dry_run", False)
        own_flags = (*vars(options), "out_dir", "dry_run", "resume")
        shared = {name: value for name, value in given.items() if name not in own_flags}
        trials = list_trials(options, shared, folder)
        record = read_record(folder, shared, list(trials[0].varied))
        check_trials(trials, record, dry_run, options.jobs)
        read_configs(trials)
        weights = common_weights(trials)
        if dry_run:
            print("\n".join(shlex.join([*program("train"), *trial.arguments]) for trial in trials))
            return

        environments = worker_environments(options.jobs, shared.get("device"))
        with locked(folder, f"another sweep is running in {folder}; stop it, or choose another --out_dir"):
            write_json(folder / "sweep.json", record)
            if not (folder / "code").exists():
                provenance.write_scripts(folder / "code", provenance.SCRIPTS, provenance.git_origin())
            # The runs use a private copy. Editing the scripts then spoils none, and nothing in the folder is ever run.
            with tempfile.TemporaryDirectory() as private:
                provenance.write_scripts(Path(private, "code"), provenance.SCRIPTS, provenance.git_origin())
                statuses = run_trials(trials, Path(private, "code", "train.py"), environments)
            rows = results(trials, statuses, weights)
            comparison.write_results(folder / "results.csv", rows)
        print(comparison.report(rows))
        if weights:
            print(
                "The runs' own validation losses would not compare, so each was scored on the whole validation split."
            )
        if failed := [trial for trial, row in zip(trials, rows, strict=True) if row["status"] == "failed"]:
            raise UserError(f"{len(failed)} run(s) failed; {failed[0].folder / 'output.txt'} says why", MISTAKE)
        if any(row["status"] == "stopped" for row in rows):
            say("the sweep is not finished; the same command continues it")
            sys.exit(STOPPED)


if __name__ == "__main__":
    main()
