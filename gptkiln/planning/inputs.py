"""Opens the data that a run's settings name, and checks that it suits the model and any run that is resumed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import dataset
from config import UserError
from gptkiln import VERSION
from gptkiln.common import flags
from gptkiln.corpus import load, shards
from gptkiln.corpus.load import Data
from gptkiln.corpus.tokenizer import from_size
from gptkiln.planning.resumed import Resumed, run_of
from gptkiln.planning.table import OPEN, POSITIONS, Table
from gptkiln.weights import checkpoint, loading


def datasets_named(table: Table, resumed: Resumed | None, dry_run: bool) -> dict[Path, float]:
    """Returns each dataset's path and weight. A resumed run's are looked for wherever they may have moved."""
    cfg, weights = table.cfg, {}
    if cfg.data and cfg.mix:
        raise UserError("--mix takes the place of --data; give each dataset as --mix DATA=WEIGHT")
    if not cfg.data and not cfg.mix:
        path = dataset.last_prepared() if dry_run else dataset.default_data()
        return {path: 1.0} if path else {}
    for item in cfg.mix or [f"{cfg.data}=1"]:
        name, equals, weight = item.rpartition("=")
        if not equals or not 0 < flags.convert("mix", float, weight) < 1e12:
            raise UserError(f"--mix {item} needs a weight above 0, as in --mix data/books=3 --mix data/code=1")
        if resumed and table[flag := "mix" if cfg.mix else "data"].source == "saved":
            # Where it was, where it would be if it moved along with the run, or under data/ by its name.
            moved = resumed.training.get("mix_from_run")
            moved = moved.get(name) if isinstance(moved, dict) else resumed.training.get("data_from_run")
            places = (name, f"{run_of(resumed.path)}/{moved}", f"data/{Path(name).name}")
            if not any(map(os.path.exists, places)):
                raise UserError(f"the run's data is no longer at {name}; say where it is with --{flag}")
            name = next(filter(os.path.exists, places))
        weights[load.find_data(name)] = float(weight)
    if len({path.resolve() for path in weights}) < len(cfg.mix or []):
        raise UserError("--mix names a dataset twice; give each once, with its whole weight")
    return weights


def open_dataset(path: Path, table: Table, start: checkpoint.Checkpoint | None, resumed: Resumed | None) -> Data:
    cfg, tokenizer = table.cfg, None
    if shards.is_prepared(path):
        if cfg.tokenizer and not resumed:
            raise UserError(f"{path} has its own tokenizer; give --tokenizer to prepare.py instead")
    elif resumed and start:
        tokenizer = start.tokenizer
    elif cfg.tokenizer == "none":
        if not table.is_users("vocab_size"):
            raise UserError("--tokenizer none needs --vocab_size, to say how many ids there are")
        tokenizer = from_size(table.shape.vocab_size)
    elif cfg.tokenizer:
        tokenizer = shards.known_tokenizer(cfg.tokenizer) or loading.load_tokenizer(cfg.tokenizer)
    data = load.open_data(path, tokenizer, cfg.token_dtype, cfg.init_from, may_be_prompts=bool(cfg.reward))
    if start and cfg.init_from and not resumed:
        data.check_tokenizer(start.tokenizer, cfg.init_from, may_grow=True)
    if cfg.memorize and (cfg.mix or data.is_pairs or not data.masks):
        raise UserError("--memorize is for one dataset of conversations, such as questions with their answers")
    if cfg.memorize:
        data.train_and_validate_on_all(bool(resumed and resumed.training.get("memorizes_given_validation", True)))
    data.packs_long_examples_apart = (
        resumed.training.get("packs_long_examples_apart", False) if resumed else not cfg.mix
    )
    data.validate_on_training_data_if_need_be()
    data.check_sample()
    return data


def how_to_make_again(origin: Any, path: Path) -> str:
    if not (isinstance(origin, dict) and origin):
        return ""
    version = origin.get("gptkiln") or "0.1"  # another may tokenize or split the same text differently
    where = "" if version == VERSION else f" in gptkiln {version}, which is in the run's code/ if it trained the run"
    return f"\nThe same text gives it again{where}, with: {shards.prepare_command(origin, out=f'{path}-old')}"


def open_data(table: Table, start: checkpoint.Checkpoint | None, resumed: Resumed | None, dry_run: bool) -> Data | None:
    """Opens the data, and puts its full path in the table. A resumed run's must be the same, unless it is named."""
    if not (weights := datasets_named(table, resumed, dry_run)):
        return None
    sets, mix = [open_dataset(path, table, start, resumed) for path in weights], table.cfg.mix
    data = load.mixture(sets, list(weights.values())) if mix else sets[0]
    found = [f"{os.path.abspath(one.path)}={weight}" for one, weight in zip(sets, weights.values(), strict=True)]
    name, value = ("mix", found) if mix else ("data", os.path.abspath(data.path))
    table.fill("prepared last", OPEN, **{name: value})
    table[name] = replace(table[name], value=value)
    if start and start.tokenizer.chat_template and not data.chat_datasets and start.tokenizer.extends(data.tokenizer):
        data.tokenizer = start.tokenizer  # so that the model keeps its chat template and special tokens
    if start and data.is_prompts and not data.tokenizer.chat_template:
        if start.tokenizer.chat_template:
            again = shards.prepare_command(data.origin, tokenizer=table.cfg.init_from, out=f"{data.path}-chat")
            raise UserError(f"this model has a chat template, and {data.path} was prepared without one. Run:\n{again}")
        data.tokenizer = start.tokenizer  # which knows how the model's documents began
    if not (resumed and start):
        return data
    stored, was = resumed.training, resumed.settings
    is_same = data.fingerprint == stored.get("data_fingerprint") and data.checksum.matches(stored.get("data_checksum"))
    if not is_same and (value == was[name] or not table.is_users(name)):
        raise UserError(
            f"{data.path} is not the data that this run trained on; to go on with other data, give it another path"
            + how_to_make_again(stored.get("data_origin"), data.path)
        )
    if not is_same:
        data.check_tokenizer(start.tokenizer, str(run_of(resumed.path)))
    shares = [[item.rpartition("=")[2] for item in items or []] for items in (table.cfg.mix, was["mix"])]
    resumed.is_new_task = not is_same or shares[0] != shares[1] or any(table[x].value != was[x] for x in POSITIONS)
    return data


def open_watched(table: Table, data: Data | None) -> dict[str, Data]:
    watched: dict[str, Data] = {}
    for name in table.cfg.watch or [] if data else []:
        assert data
        path = load.find_data(name if os.path.exists(name) or table.is_users("watch") else Path(name).name)
        model = table.cfg.init_from or str(data.path)
        one = load.open_data(path, None if shards.is_prepared(path) else data.tokenizer, table.cfg.token_dtype, model)
        one.check_tokenizer(data.tokenizer, model)
        if one.is_pairs:
            raise UserError(f"--watch takes text or conversations, and {path} holds preference pairs")
        one.validate_on_training_data_if_need_be()
        watched[load.log_name(one, [*data.parts, *watched])] = one
    if watched:
        table["watch"] = replace(table["watch"], value=[os.path.abspath(one.path) for one in watched.values()])
    return watched
