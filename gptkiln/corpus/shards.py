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
from gptkiln.common.messages import program, shell_join
from gptkiln.corpus.tokenizer import Tokenizer, from_spec, named

# The "format_version" in meta.json. Each kind of data is written in the oldest version that can hold it, so that older
# code can still read it. Prompts need version 4, and the .records files of conversations need version 5.
FORMAT_VERSIONS = {"text": 3, "preference": 3, "prompts": 4, "chat": 5}
SPLITS = ("train", "val")
SHARD_TOKENS = 10**8
HEADER_BYTES = 1024
# The first two numbers of a shard's header, as in llm.c.
MAGIC_AND_VERSION = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
# A model that is trained on this many documents has learned that text starts after an end-of-text token, so prompts get
# that token too.
MIN_DOCUMENTS_FOR_EOT_PREFIX = 100
# A new dataset is written into the sub-folder BUILDING, which is renamed to BUILT once it is complete.
BUILDING = ".gptkiln-building"
BUILT = ".gptkiln-built"


class ShardWriter:
    """Appends ids to one split, up to `limit` of them, and starts a new shard when one is full."""

    def __init__(self, folder: Path, split: str, vocab_size: int, limit: int, is_chat: bool = False) -> None:
        self.folder = folder
        self.split = split
        self.limit = limit
        self.dtype = "uint16" if vocab_size <= 2**16 else "uint32"
        self.shards: dict[str, int] = {}  # each finished shard's name and number of tokens
        self.file: BinaryIO | None = None  # the shard that is being written
        self.written = 0  # the tokens written to shards so far
        self.bytes = 0  # the UTF-8 bytes of the text that the tokens encode
        self.documents = 0
        self.shuffle_buffer: list[bytes] = []  # short documents, as uint32 ids, that wait to be shuffled
        self.buffered_tokens = 0
        # For conversations: the open .mask, .ends and .records files, by name.
        self.side_files: dict[str, BinaryIO] = {}
        if is_chat:
            for name in chat_files(split):
                self.side_file(name)

    @property
    def tokens(self) -> int:
        return self.written + self.buffered_tokens

    @property
    def full(self) -> bool:
        return self.tokens >= self.limit

    def buffer(self, document: bytes) -> None:
        """Adds a document, given as the bytes of its uint32 ids, to the shuffle buffer."""
        self.shuffle_buffer.append(document)
        self.buffered_tokens += len(document) // 4

    def write_buffer(self, rng: random.Random) -> None:
        """Writes the buffered documents in a random order."""
        rng.shuffle(self.shuffle_buffer)
        self.write(np.frombuffer(b"".join(self.shuffle_buffer), np.uint32))
        self.shuffle_buffer = []
        self.buffered_tokens = 0

    def write(self, ids: np.ndarray) -> None:
        while len(ids):
            number, used = divmod(self.written, SHARD_TOKENS)
            if self.file is None:
                self.file = (self.folder / f"{self.split}_{number:06d}.bin").open("wb")
                self.file.seek(HEADER_BYTES)  # the header has the number of tokens, so it is written last
            part = ids[: SHARD_TOKENS - used]
            self.file.write(part.astype(self.dtype).tobytes())
            self.written += len(part)
            if self.written % SHARD_TOKENS == 0:
                self.close_shard()
            ids = ids[len(part) :]

    def side_file(self, name: str) -> BinaryIO:
        if name not in self.side_files:
            self.side_files[name] = (self.folder / name).open("wb")
        return self.side_files[name]

    def write_example(self, ids: np.ndarray, is_target: np.ndarray) -> None:
        """Appends a conversation's ids, its loss mask, and where it ends."""
        masks, ends = chat_files(self.split)
        self.write(ids)
        self.side_file(masks).write(is_target.tobytes())
        self.side_file(ends).write(self.tokens.to_bytes(8, "little"))

    def write_record(self, record: dict[str, Any]) -> None:
        """Appends one example's metadata to the split's .records file."""
        self.side_file(records_file(self.split)).write(json.dumps(record, default=str).encode() + b"\n")

    def close(self) -> None:
        self.close_shard()
        while self.side_files:
            name, file = self.side_files.popitem()
            file.close()
            storage.sync(self.folder / name)

    def close_shard(self) -> None:
        if not self.file:
            return
        path = Path(self.file.name)
        count = self.written - sum(self.shards.values())
        self.file.seek(0)
        self.file.write(np.array([*MAGIC_AND_VERSION[self.dtype], count], "<i4").tobytes())
        self.file.close()
        storage.sync(path)
        self.shards[path.name] = count
        self.file = None


def read_meta(folder: Path) -> dict[str, Any]:
    """Returns a prepared folder's meta.json, after checking its version and its lists of shards."""
    path = folder / "meta.json"
    meta = storage.read_json(path)
    storage.check_version(path, meta.get("format_version"), max(FORMAT_VERSIONS.values()))
    for split in SPLITS:
        shards = meta[split].get("shards") if isinstance(meta.get(split), dict) else None
        is_listed = isinstance(shards, dict) and all(re.fullmatch(rf"{split}_\d{{6}}\.bin", name) for name in shards)
        may_be_empty = split == "val" and meta["format_version"] >= 3
        if not is_listed or not (shards or may_be_empty):
            raise UserError(f"{path} does not list its {split} shards; prepare the data again, into a new folder")
    return meta


def chat_files(split: str) -> tuple[str, str]:
    """Returns the names of the two files that a split of conversations has beside its shards.

    The .mask file has one byte for each token, which is 1 if the loss is computed on that token. The .ends file has, as
    int64, the token offset at which each example ends.
    """
    return f"{split}.mask", f"{split}.ends"


def records_file(split: str) -> str:
    """Returns the name of the file that has a line of JSON for each example, which prompts.py reads.

    The line holds the example's record: the fields of the JSON object or table row that the example was made from.
    """
    return f"{split}.records"


def has_records(meta: dict[str, Any], split: str) -> bool:
    return bool(meta.get("chat") and meta["format_version"] >= 4 and meta[split]["shards"])


def own_files(folder: Path) -> set[str]:
    """Returns the names of the files that prepare.py wrote in this folder. It never changes any other file there."""
    if not (folder / "meta.json").exists():
        return set()
    meta = read_meta(folder)
    names = {"meta.json", "tokenizer.json"}
    for split in SPLITS:
        names.update(meta[split]["shards"])
        if meta.get("chat"):
            names.update(chat_files(split))
        if has_records(meta, split):
            names.add(records_file(split))
    return names


def install_built_dataset(folder: Path) -> None:
    """Replaces the folder's dataset with the complete one in its BUILT sub-folder, if there is one.

    If the process is killed midway, the next process that opens the folder finishes the move.
    """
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


def finish_interrupted_install(folder: Path) -> None:
    if (folder / BUILT).exists():
        with lock(folder):
            install_built_dataset(folder)


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields an empty folder for a new dataset, which replaces the old one only when it is complete."""
    was_there = folder.exists()
    staging = folder / BUILDING
    with lock(folder):
        install_built_dataset(folder)
        old_dataset_files = own_files(folder)
        for path in folder.iterdir():
            has_output_name = re.fullmatch(
                r"(train|val)(_\d{6}\.bin|\.mask|\.ends|\.records)|tokenizer\.json", path.name
            )
            if has_output_name and path.name not in old_dataset_files:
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
        install_built_dataset(folder)


def write_meta(folder: Path, tokenizer: Tokenizer, writers: dict[str, ShardWriter], **details: Any) -> None:
    """Writes tokenizer.json and meta.json."""
    storage.write_json(folder / "tokenizer.json", tokenizer.spec)
    version = FORMAT_VERSIONS[details.get("format", "text")]
    meta = {"format_version": version, "tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size}
    for split, writer in writers.items():
        meta[split] = {name: getattr(writer, name) for name in ("documents", "tokens", "bytes", "shards")}
    storage.write_json(folder / "meta.json", meta | details)


def is_prepared(path: Path) -> bool:
    return (path / "meta.json").exists() or (path / BUILT).exists()


def stored_tokenizer(folder: Path) -> Tokenizer:
    """Returns a prepared folder's tokenizer.

    If the data has many documents, the tokenizer's `prefix` is set to the end-of-text token, so that a prompt starts as
    each training document did.
    """
    spec = storage.read_json(folder / "tokenizer.json")
    meta = read_meta(folder)
    # A chat template decides for itself how a prompt starts.
    documents = 0 if spec.get("chat_template") else meta["train"].get("documents")
    spec.pop("prefix", None)  # a stored prefix belongs to the dataset that the tokenizer was copied from
    if isinstance(documents, int) and documents >= MIN_DOCUMENTS_FOR_EOT_PREFIX and spec.get("eot") is not None:
        spec["prefix"] = [spec["eot"]]
    return from_spec(spec, folder)


def known_tokenizer(name: str) -> Tokenizer | None:
    """Returns a tiktoken encoding by name, or a prepared folder's tokenizer, or None if `name` may be a model's."""
    encoding = named(name)
    if encoding:
        return encoding
    if is_prepared(Path(name)):
        finish_interrupted_install(Path(name))
        return stored_tokenizer(Path(name))
    if not Path(name).exists() and "/" not in name and not name.startswith("gpt2-"):
        hint = flags.did_you_mean(name, ["bpe", "char", "gpt2", "cl100k_base", "o200k_base"])
        raise UserError(f"--tokenizer {name!r} is not an encoding, a folder or a model{hint or '; see --help'}")
    return None


def default_folder(source: str, allow_other_version: bool = True) -> Path:
    """Returns data/NAME, after the source, or NAME-2 and so on if another source of that name is already there.

    If `allow_other_version` is false, a folder that another version of gptkiln prepared is avoided too. This version
    might tokenize or split the same files differently, and a run on the old data needs its exact tokens to resume.
    """
    before_any_wildcard = re.split(r"[*?\[]", source.removeprefix("hf:"))[0]
    file_name = Path(before_any_wildcard).expanduser().resolve().name
    name = file_name.lstrip(".").partition(".")[0] or "corpus"
    folder = Path("data") / name
    number = 1
    while (folder / "meta.json").exists() and not is_made_from(folder, source, allow_other_version):
        number += 1
        folder = Path("data") / f"{name}-{number}"
    return folder


def is_made_from(folder: Path, source: str, allow_other_version: bool) -> bool:
    """Whether `source` was the first source of the folder's data. See `default_folder` for `allow_other_version`."""
    meta = read_meta(folder)
    sources = meta.get("sources")
    if not isinstance(sources, list) or not (allow_other_version or meta.get("gptkiln") == VERSION):
        return False
    first = str(sources[0]) if sources else ""
    return os.path.realpath(first) == os.path.realpath(source)


def prepare_command(origin: Any, **changes: object) -> str:
    """Returns the prepare.py command that made a dataset, with the flags in `changes` replaced.

    `origin` holds the dataset's "sources" and "flags". It was read from a file, so its types are checked here.
    """
    if not isinstance(origin, dict):
        origin = {}
    sources = origin["sources"] if isinstance(origin.get("sources"), list) else ["YOUR_TEXT"]
    flags = origin["flags"] if isinstance(origin.get("flags"), dict) else {}

    words = [str(source) for source in sources]
    for name, value in (flags | changes).items():
        if value is None:
            continue
        for item in value if isinstance(value, list) else [value]:
            words += [f"--{name}", str(item)]
    return shell_join([*program("prepare"), *words])
