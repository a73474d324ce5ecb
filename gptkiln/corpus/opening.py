"""Finds a dataset and opens it with its tokenizer: a prepared folder, or another trainer's .bin files, unconverted."""

import pickle
import re
from pathlib import Path
from typing import NoReturn

import numpy as np

import dataset
from config import UserError
from dataset import Tokens
from gptkiln.common.messages import first_line, say
from gptkiln.corpus.opened import Checksum, Data, prepare_command
from gptkiln.corpus.shards import finish_moving_in, is_prepared, own_files, read_meta, stored_tokenizer
from gptkiln.corpus.tokenizer import Tokenizer, from_chars, gpt2


def open_prepared(folder: Path) -> Data:
    finish_moving_in(folder)
    meta, tokenizer = read_meta(folder), stored_tokenizer(folder)
    if meta.get("vocab_size") != tokenizer.vocab_size:
        raise UserError(f"{folder / 'meta.json'} does not describe the tokenizer beside it; prepare the data again")
    tokens = dataset.open_dataset(folder)
    checksum = Checksum([folder / name for name in sorted(own_files(folder)) if not name.endswith(".json")])
    origin = {key: meta.get(key) for key in ("sources", "flags", "gptkiln")}
    return Data(**vars(tokens), tokenizer=tokenizer, origin=origin, checksum=checksum)


def has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return int.from_bytes(file.read(4), "little") in (magic for magic, _ in dataset.SHARD_DTYPES)


def map_ids(path: Path, number: int, dtype: str | None) -> np.ndarray:
    """Maps a shard of llm.c's, or a file of bare ids of this type."""
    if has_header(path):
        return dataset.map_shard(path, number)
    if not dtype:
        raise UserError(f"{path} has no shard header. If it is bare ids, pass --token_dtype uint16 or uint32")
    if path.stat().st_size % np.dtype(dtype).itemsize:
        raise UserError(f"{path} is cut short or damaged: it does not hold a whole number of {dtype} ids. Get it again")
    ids = dataset.map_file(path, number).view(dtype)
    if dtype == "uint16" and len(ids) >= 64 and not ids[1:4096:2].any():
        raise UserError(f"every other id in {path} is 0, so its ids are wider; pass --token_dtype uint32")
    return ids


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:  # the only way by which a pickle reaches code
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which was not run")


def nanogpt_characters(path: Path) -> Tokenizer:
    try:
        with path.open("rb") as file:
            itos = PlainUnpickler(file).load()["itos"]
        return from_chars([itos[i] for i in range(len(itos))], with_eot=False)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} is not a plain table of characters ({first_line(error)}); pass --tokenizer") from None


def open_foreign(path: Path, tokenizer: Tokenizer | None, token_dtype: str | None) -> Data:
    """nanoGPT's train.bin and val.bin, llm.c's shards, smolGPT's bare shards, or a single file."""
    files = sorted(path.glob("*.bin")) if path.is_dir() else [path]
    if not files or files[0].suffix.lower() != ".bin":
        raise UserError(
            f"{path} holds no token shards. If it is text, run: {prepare_command({'sources': [path], 'gptkiln': True})}"
        )
    from_nanogpt = all(file.name in ("train.bin", "val.bin") for file in files)
    headerless = token_dtype or ("uint16" if from_nanogpt else None)
    mapped = {file: map_ids(file, number, headerless) for number, file in enumerate(files)}
    if len(files) == 1:
        cut = len(mapped[files[0]]) - min(len(mapped[files[0]]) // 10, 5_000_000)
        train, val = [mapped[files[0]][:cut]], [mapped[files[0]][cut:]]
    else:
        held_out = [f for f in files if re.search(r"(?<![a-z])val(id(ation)?)?(?![a-z])", f.name)] or files[:1]
        train = [mapped[f] for f in files if f not in held_out and not re.search(r"(?<![a-z])test(?![a-z])", f.name)]
        val = [mapped[f] for f in held_out]

    if not tokenizer and is_prepared(files[0].parent):
        tokenizer = stored_tokenizer(files[0].parent)
    if not tokenizer and (characters := files[0].with_name("meta.pkl")).exists():
        tokenizer = nanogpt_characters(characters)
    if not tokenizer and mapped[files[0]].itemsize == 2 and (from_nanogpt or has_header(files[0])):
        say(f"taking the ids in {path} for GPT-2's, as nanoGPT and llm.c do; --tokenizer says otherwise")
        tokenizer = gpt2()
    if not tokenizer:
        raise UserError(
            f"{path} does not name its tokenizer; pass --tokenizer NAME, or --tokenizer none --vocab_size N"
        )
    splits = {"train": Tokens(train), "val": Tokens(val)}
    return Data(
        path=path, vocab_size=tokenizer.vocab_size, splits=splits, tokenizer=tokenizer, checksum=Checksum(files)
    )


def find_data(name: str) -> Path:
    path = next((p for p in (Path(name).expanduser(), Path("data") / name) if p.exists()), None)
    if path is None:
        raise UserError(f"there is no data at {name}; make some with `python prepare.py SOURCE`, or correct --data")
    return path


def open_data(path: Path, tokenizer: Tokenizer | None = None, token_dtype: str | None = None) -> Data:
    """Opens a prepared folder or .bin files. `tokenizer` and `token_dtype` are for files that do not record theirs."""
    data = open_prepared(path) if is_prepared(path) else open_foreign(path, tokenizer, token_dtype)
    for split, tokens in data.splits.items():
        is_left_out = split == "val" and not len(tokens) and is_prepared(path)  # by --val_fraction 0
        if len(tokens) < 2 and not is_left_out:
            raise UserError(f"the {split} split of {path} has {len(tokens)} tokens; prepare more text")
    return data
