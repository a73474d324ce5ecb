"""Opens the datasets that a run's settings name, and checks that they suit the model and the run being resumed.

Throughout, `table` holds the settings with the source of each, `start` is the checkpoint that the run fine-tunes or
resumes (None when it trains from scratch), and `resumed` is the saved state of the run that --resume continues.
"Prepared" data is a folder of tokens that prepare.py wrote.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import dataset
from config import UserError
from gptkiln import VERSION
from gptkiln.common import flags
from gptkiln.corpus import load, mixing, shards
from gptkiln.corpus.load import Data
from gptkiln.corpus.tokenizer import from_size
from gptkiln.planning.resumed import Resumed, run_of
from gptkiln.planning.table import OPEN, POSITION_SETTINGS, SettingsTable
from gptkiln.weights import loading
from gptkiln.weights.checkpoint import Checkpoint

WeightedDatasets = list[tuple[Data, float]]  # each dataset, with its weight in a mixture


def find_moved_data(path: str, flag: str, resumed: Resumed) -> str:
    """Finds a resumed run's data: at its saved path, at its saved path relative to the run's folder, or in data/."""
    relative_path = resumed.training.get("mix_from_run")
    relative_path = (
        relative_path.get(path) if isinstance(relative_path, dict) else resumed.training.get("data_from_run")
    )
    for candidate in (path, f"{run_of(resumed.path)}/{relative_path}", f"data/{Path(path).name}"):
        if os.path.exists(candidate):
            return candidate
    raise UserError(f"the run's data is no longer at {path}; say where it is with --{flag}")


def dataset_weights(table: SettingsTable, resumed: Resumed | None, dry_run: bool) -> dict[Path, float]:
    """Returns the path of each dataset, with its weight in the mixture."""
    cfg = table.cfg
    if cfg.data and cfg.mix:
        raise UserError("--mix takes the place of --data; give each dataset as --mix DATA=WEIGHT")
    if not cfg.data and not cfg.mix:
        path = dataset.last_prepared() if dry_run else dataset.default_data()
        return {path: 1.0} if path else {}

    flag = "mix" if cfg.mix else "data"
    weights = {}
    for item in cfg.mix or [f"{cfg.data}=1"]:
        name, equals, weight = item.rpartition("=")
        if not equals or not 0 < flags.convert("mix", float, weight) < 1e12:
            raise UserError(f"--mix {item} needs a weight above 0, as in --mix data/books=3 --mix data/code=1")
        if resumed and table[flag].source == "saved":
            name = find_moved_data(name, flag, resumed)
        weights[load.find_data(name)] = float(weight)
    if len({path.resolve() for path in weights}) < len(cfg.mix or []):
        raise UserError("--mix names a dataset twice; give each once, with its whole weight")
    return weights


def open_dataset(path: Path, table: SettingsTable, start: Checkpoint | None, resumed: Resumed | None) -> Data:
    """Opens one dataset. Token files that prepare.py did not write need a tokenizer from a flag or a checkpoint."""
    cfg = table.cfg
    tokenizer = None
    if shards.is_prepared(path):
        if cfg.tokenizer and not resumed:
            raise UserError(f"{path} has its own tokenizer; give --tokenizer to prepare.py instead")
    elif resumed and start:
        tokenizer = start.tokenizer
    elif cfg.tokenizer == "none":
        if not table.is_set_by_user("vocab_size"):
            raise UserError("--tokenizer none needs --vocab_size, to say how many ids there are")
        tokenizer = from_size(table["vocab_size"].value)
    elif cfg.tokenizer:
        tokenizer = shards.known_tokenizer(cfg.tokenizer) or loading.load_tokenizer(cfg.tokenizer)
    data = load.open_data(path, tokenizer, cfg.token_dtype, cfg.init_from, may_be_prompts=True)
    if start and cfg.init_from and not resumed:
        data.check_tokenizer(start.tokenizer, cfg.init_from, may_grow=True)
    # Whether unusually long conversations get batches of their own. A resumed run keeps the choice that it began with.
    data.packs_long_examples_apart = (
        resumed.training.get("packs_long_examples_apart", False) if resumed else not cfg.mix
    )
    return data


def open_datasets(
    table: SettingsTable, start: Checkpoint | None, resumed: Resumed | None, dry_run: bool
) -> WeightedDatasets:
    """Opens what --data or --mix names. In a dry run, there may be no data at all."""
    weights = dataset_weights(table, resumed, dry_run)
    return [(open_dataset(path, table, start, resumed), weight) for path, weight in weights.items()]


def advice_to_prepare_again(origin: Any, path: Path) -> str:
    """Returns a line with the prepare.py command that made a run's data, or "" if the command is not known.

    `origin` holds the sources, the flags and the gptkiln version that the data was prepared with.
    """
    if not (isinstance(origin, dict) and origin):
        return ""
    version = origin.get("gptkiln") or "0.1"  # another version may tokenize or split the same text differently
    where = "" if version == VERSION else f" in gptkiln {version}, which is in the run's code/ if it trained the run"
    return f"\nThe same text gives it again{where}, with: {shards.prepare_command(origin, out=f'{path}-old')}"


def use_models_tokenizer(data: Data, start: Checkpoint, init_from: str | None) -> None:
    """Replaces the data's tokenizer with the checkpoint's, if that has the same ids and adds useful information."""
    if start.tokenizer.chat_template and not data.chat_datasets and start.tokenizer.extends(data.tokenizer):
        data.tokenizer = start.tokenizer  # so that the model keeps its chat template and special tokens
    if data.is_prompts and not data.tokenizer.chat_template:
        if start.tokenizer.chat_template:
            prepare_command = shards.prepare_command(data.origin, tokenizer=init_from, out=f"{data.path}-chat")
            raise UserError(
                f"this model has a chat template, and {data.path} was prepared without one. Run:\n{prepare_command}"
            )
        data.tokenizer = start.tokenizer  # it knows which token the model expects at the start of a document


def compare_with_saved_run(data: Data, table: SettingsTable, start: Checkpoint, resumed: Resumed) -> None:
    """Refuses to resume on changed data, unless the user named other data on purpose.

    It also sets `resumed.is_new_task` if the data, the mixture's weights, the context length or RoPE has changed.
    """
    stored = resumed.training
    old_settings = resumed.settings
    flag = "mix" if table.cfg.mix else "data"
    is_same_data = data.fingerprint == stored.get("data_fingerprint") and data.checksum.matches(
        stored.get("data_checksum")
    )
    if not is_same_data:
        if table[flag].value == old_settings[flag] or not table.is_set_by_user(flag):
            raise UserError(
                f"{data.path} is not the data that this run trained on; to go on with other data, give it another path"
                + advice_to_prepare_again(stored.get("data_origin"), data.path)
            )
        data.check_tokenizer(start.tokenizer, str(run_of(resumed.path)))

    def weights(mix: list[str] | None) -> list[str]:
        return [item.rpartition("=")[2] for item in mix or []]

    has_new_positions = any(table[name].value != old_settings[name] for name in POSITION_SETTINGS)
    resumed.is_new_task = (
        not is_same_data or weights(table.cfg.mix) != weights(old_settings["mix"]) or has_new_positions
    )


def training_data(
    datasets: WeightedDatasets, table: SettingsTable, start: Checkpoint | None, resumed: Resumed | None
) -> Data:
    """Checks the datasets, mixes them if there are several, and puts their absolute paths in the table."""
    for data, _ in datasets:
        data.use_train_if_val_is_empty()
        data.check_sample()
    value: str | list[str]
    if table.cfg.mix:
        flag = "mix"
        data = mixing.mixture([data for data, _ in datasets], [weight for _, weight in datasets])
        value = [f"{os.path.abspath(part.path)}={weight}" for part, weight in datasets]
    else:
        flag = "data"
        data = datasets[0][0]
        value = os.path.abspath(data.path)
    table.fill("prepared last", OPEN, **{flag: value})
    table[flag] = replace(table[flag], value=value)

    if start:
        use_models_tokenizer(data, start, table.cfg.init_from)
    if start and resumed:
        compare_with_saved_run(data, table, start, resumed)
    return data


def open_watched(table: SettingsTable, data: Data) -> dict[str, Data]:
    """Opens the extra validation datasets that --watch names. Returns each under the name that it has in the log."""
    watched: dict[str, Data] = {}
    model_name = table.cfg.init_from or str(data.path)
    for name in table.cfg.watch or []:
        path = load.find_data(name if os.path.exists(name) or table.is_set_by_user("watch") else Path(name).name)
        tokenizer = None if shards.is_prepared(path) else data.tokenizer
        watched_data = load.open_data(path, tokenizer, table.cfg.token_dtype, model_name)
        watched_data.check_tokenizer(data.tokenizer, model_name)
        if watched_data.is_pairs:
            raise UserError(f"--watch takes text or conversations, and {path} holds preference pairs")
        watched_data.use_train_if_val_is_empty()
        watched[mixing.log_name(watched_data, [*data.weighted_datasets, *watched])] = watched_data
    if watched:
        table["watch"] = replace(
            table["watch"], value=[os.path.abspath(watched_data.path) for watched_data in watched.values()]
        )
    return watched
