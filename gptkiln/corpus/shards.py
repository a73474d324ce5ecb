"""Writes a prepared folder: its shards, its tokenizer and its meta.json. dataset.py reads the shards.

Nothing here imports torch, so that prepare.py starts quickly.
"""

import contextlib
import json
import os
import random
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from config import UserError
from gptkiln import VERSION
from gptkiln.common import flags, storage
from gptkiln.corpus.tokenizer import Tokenizer, from_spec, named

FORMAT_VERSION = 3
PROMPTS_VERSION = 4  # only for --format prompts, which an earlier release would take for conversations
SPLITS = ("train", "val")
SHARD_TOKENS = 10**8
HEADER_BYTES = 1024
HEADERS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # magic, version
MANY_DOCUMENTS = 100  # a model that has seen so many expects a prompt to start as they did
BUILDING, BUILT = ".gptkiln-building", ".gptkiln-built"


class ShardWriter:
    """Appends ids to one split, up to `limit` of them, and starts a new shard when one is full."""

    def __init__(self, folder: Path, split: str, vocab_size: int, limit: int, is_chat: bool = False) -> None:
        self.folder, self.split, self.limit = folder, split, limit
        self.dtype = "uint16" if vocab_size <= 2**16 else "uint32"
        self.shards: dict[str, int] = {}  # name -> tokens
        self.file: BinaryIO | None = None
        self.written = self.bytes = self.documents = 0
        self.held: list[bytes] = []  # documents, as uint32, that wait to be shuffled
        self.held_tokens = 0
        self.chat_files = [(folder / name).open("wb") for name in chat_files(split) if is_chat]  # masks, and ends

    @property
    def tokens(self) -> int:
        return self.written + self.held_tokens

    def hold(self, document: bytes) -> None:
        self.held.append(document)
        self.held_tokens += len(document) // 4

    def write_held(self, order: random.Random) -> None:
        order.shuffle(self.held)
        self.write(np.frombuffer(b"".join(self.held), np.uint32))
        self.held, self.held_tokens = [], 0

    @property
    def full(self) -> bool:
        return self.tokens >= self.limit

    def write(self, ids: np.ndarray) -> None:
        while len(ids):
            number, used = divmod(self.written, SHARD_TOKENS)
            if self.file is None:
                self.file = (self.folder / f"{self.split}_{number:06d}.bin").open("wb")
                self.file.seek(HEADER_BYTES)
            part, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            self.file.write(part.astype(self.dtype).tobytes())
            self.written += len(part)
            if self.written % SHARD_TOKENS == 0:
                self.close_shard()

    def write_example(self, ids: np.ndarray, is_target: np.ndarray) -> None:
        masks, ends = self.chat_files[:2]
        self.write(ids)
        masks.write(is_target.tobytes())
        ends.write(self.tokens.to_bytes(8, "little"))

    def write_record(self, record: dict[str, Any]) -> None:
        if len(self.chat_files) == 2:
            self.chat_files.append((self.folder / records_file(self.split)).open("wb"))
        self.chat_files[2].write(json.dumps(record, default=str).encode() + b"\n")

    def close(self) -> None:
        self.close_shard()
        while self.chat_files:
            (file := self.chat_files.pop()).close()
            storage.sync(Path(file.name))

    def close_shard(self) -> None:
        if self.file:
            path, count = Path(self.file.name), self.written - sum(self.shards.values())
            self.file.seek(0)
            self.file.write(np.array([*HEADERS[self.dtype], count], "<i4").tobytes())
            self.file.close()
            storage.sync(path)
            self.file, self.shards[path.name] = None, count


def read_meta(folder: Path) -> dict[str, Any]:
    path = folder / "meta.json"
    meta = storage.read_json(path)
    storage.check_version(path, meta.get("format_version"), PROMPTS_VERSION)
    for split in SPLITS:
        shards = meta[split].get("shards") if isinstance(meta.get(split), dict) else None
        is_listed = isinstance(shards, dict) and all(re.fullmatch(rf"{split}_\d{{6}}\.bin", name) for name in shards)
        if not is_listed or not (shards or (split == "val" and meta["format_version"] >= 3)):
            raise UserError(f"{path} does not list its {split} shards; prepare the data again, into a new folder")
    return meta


def chat_files(split: str) -> tuple[str, str]:
    """Names a split's files for conversations: a byte for each token (1 for a target), and examples' int64 ends."""
    return f"{split}.mask", f"{split}.ends"


def records_file(split: str) -> str:
    """For --format prompts: a line of JSON for each example, with its record and the answers that are right."""
    return f"{split}.records"


def own_files(folder: Path) -> set[str]:
    if not (folder / "meta.json").exists():
        return set()
    meta = read_meta(folder)
    for_chat = [name for split in SPLITS for name in chat_files(split)] if meta.get("chat") else []
    for_chat += [records_file(x) for x in SPLITS if meta.get("format") == "prompts" and meta[x]["shards"]]
    return {"meta.json", "tokenizer.json", *meta["train"]["shards"], *meta["val"]["shards"], *for_chat}


def move_in(folder: Path) -> None:
    """Replaces the old dataset with a finished new one. After a kill, whoever opens the folder next completes this."""
    built = folder / BUILT
    if (built / "meta.json").exists():
        for name in own_files(folder) - own_files(built):
            (folder / name).unlink(missing_ok=True)
        for path in sorted(built.iterdir(), key=lambda path: path.name == "meta.json"):  # meta.json goes last
            path.replace(folder / path.name)
        storage.sync(folder)
    shutil.rmtree(built, ignore_errors=True)


def lock(folder: Path) -> contextlib.AbstractContextManager[None]:
    return storage.locked(folder, f"another prepare.py is writing {folder}; wait for it to finish")


def finish_moving_in(folder: Path) -> None:
    if (folder / BUILT).exists():
        with lock(folder):
            move_in(folder)


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields an empty folder for a new dataset, which replaces the old one only when it is complete."""
    was_there, staging = folder.exists(), folder / BUILDING
    with lock(folder):
        move_in(folder)
        ours = own_files(folder)
        for path in (path for path in folder.iterdir() if path.name not in ours):
            if re.fullmatch(r"(train|val)(_\d{6}\.bin|\.mask|\.ends|\.records)|tokenizer\.json", path.name):
                raise UserError(f"{path} was not written by prepare.py, and is in the way; choose another --out")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            with storage.writing(folder):
                yield staging
        except BaseException:
            shutil.rmtree(staging)
            if not was_there and [path.name for path in folder.iterdir()] == [".lock"]:
                shutil.rmtree(folder)
            raise
        staging.rename(folder / BUILT)  # the moment at which the new dataset takes over
        move_in(folder)


def write_meta(folder: Path, tokenizer: Tokenizer, writers: dict[str, ShardWriter], **details: Any) -> None:
    storage.write_json(folder / "tokenizer.json", tokenizer.spec)
    meta = {"format_version": FORMAT_VERSION, "tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size}
    meta |= {"format_version": PROMPTS_VERSION} if details.get("format") == "prompts" else {}
    for split, writer in writers.items():
        meta[split] = {name: getattr(writer, name) for name in ("documents", "tokens", "bytes", "shards")}
    storage.write_json(folder / "meta.json", meta | details)


def is_prepared(path: Path) -> bool:
    return (path / "meta.json").exists() or (path / BUILT).exists()


def stored_tokenizer(folder: Path) -> Tokenizer:
    spec, meta = storage.read_json(folder / "tokenizer.json"), read_meta(folder)
    documents = 0 if spec.get("chat_template") else meta["train"].get("documents")  # a template has its own start
    spec.pop("prefix", None)  # it would be that of the set which the tokenizer came from
    if isinstance(documents, int) and documents >= MANY_DOCUMENTS and spec.get("eot") is not None:
        spec["prefix"] = [spec["eot"]]
    return from_spec(spec, folder)


def known_tokenizer(name: str) -> Tokenizer | None:
    """An encoding by name, or a prepared folder's tokenizer. None means that the name may be a model's."""
    if found := named(name):
        return found
    if is_prepared(Path(name)):
        finish_moving_in(Path(name))
        return stored_tokenizer(Path(name))
    if not Path(name).exists() and "/" not in name and not name.startswith("gpt2-"):
        hint = flags.did_you_mean(name, ["bpe", "char", "gpt2", "cl100k_base", "o200k_base"])
        raise UserError(f"--tokenizer {name!r} is not an encoding, a folder or a model{hint or '; see --help'}")
    return None


def default_folder(source: str, may_be_old: bool = True) -> Path:
    """Returns data/NAME, after the source, or NAME-2 and so on if another source of that name is already there.

    Unless it `may_be_old`, it also avoids a dataset that another version made. This one might tokenize or split the
    same files differently, and an old run needs its exact tokens.
    """
    plain = re.split(r"[*?\[]", source.removeprefix("hf:"))[0]
    name = Path(plain).expanduser().resolve().name.lstrip(".").partition(".")[0] or "corpus"
    folder, number = Path("data") / name, 1
    while (folder / "meta.json").exists() and not is_made_from(folder, source, may_be_old):
        number += 1
        folder = Path("data") / f"{name}-{number}"
    return folder


def is_made_from(folder: Path, source: str, may_be_old: bool) -> bool:
    meta = read_meta(folder)
    sources = meta.get("sources") if may_be_old or meta.get("gptkiln") == VERSION else None
    return isinstance(sources, list) and os.path.realpath(str([*sources, ""][0])) == os.path.realpath(source)
