"""Token files on disk: writing and opening a prepared folder, and opening other trainers' .bin files unconverted.

prepare.py writes the shards, and `open_data` memory-maps them as a `Data`, which token_data.py defines. A shard has
llm.c's format: 256 little-endian int32 (magic, version, token count, zeros), then the tokens.
"""

import contextlib
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from flags import did_you_mean
from messages import UserError, first_line, say
from storage import check_version, locked, read_json, sync, write_json
from token_data import SPLITS, Checksum, Data, Tokens, prepare_command
from tokenizer import Tokenizer, from_chars, from_spec, gpt2, named

FORMAT_VERSION = 3  # a dataset is written in the oldest format that holds it, so that older releases can open it
SHARD_TOKENS = 10**8
HEADER_BYTES = 1024
HEADERS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # magic, version
MAPPED_SHARDS = 100  # of each split. macOS allows a process 256 open files.
MANY_DOCUMENTS = 100  # a model that has seen so many expects a prompt to start as they did
BUILDING, BUILT = ".gptkiln-building", ".gptkiln-built"


class ShardWriter:
    """Appends ids to one split, up to `limit` of them, and starts a new shard when one is full."""

    def __init__(self, folder: Path, split: str, vocab_size: int, limit: int) -> None:
        self.folder, self.split, self.limit = folder, split, limit
        self.dtype = "uint16" if vocab_size <= 2**16 else "uint32"
        self.shards: dict[str, int] = {}  # name -> tokens
        self.file: BinaryIO | None = None
        self.tokens = self.bytes = self.documents = 0
        self.chat_files: list[BinaryIO] = []  # the masks and the ends

    @property
    def full(self) -> bool:
        return self.tokens >= self.limit

    def write(self, ids: np.ndarray) -> None:
        while len(ids):
            number, used = divmod(self.tokens, SHARD_TOKENS)
            if self.file is None:
                self.file = (self.folder / f"{self.split}_{number:06d}.bin").open("wb")
                self.file.seek(HEADER_BYTES)
            part, ids = ids[: SHARD_TOKENS - used], ids[SHARD_TOKENS - used :]
            self.file.write(part.astype(self.dtype).tobytes())
            self.tokens += len(part)
            if self.tokens % SHARD_TOKENS == 0:
                self.close_shard()

    def open_chat_files(self) -> None:
        self.chat_files = [(self.folder / name).open("wb") for name in chat_files(self.split)]

    def write_example(self, ids: np.ndarray, is_target: np.ndarray) -> None:
        masks, ends = self.chat_files
        self.write(ids)
        masks.write(is_target.tobytes())
        ends.write(self.tokens.to_bytes(8, "little"))

    def close(self) -> None:
        self.close_shard()
        while self.chat_files:
            (file := self.chat_files.pop()).close()
            sync(Path(file.name))

    def close_shard(self) -> None:
        if self.file:
            path, count = Path(self.file.name), self.tokens - sum(self.shards.values())
            self.file.seek(0)
            self.file.write(np.array([*HEADERS[self.dtype], count], "<i4").tobytes())
            self.file.close()
            sync(path)
            self.file, self.shards[path.name] = None, count


def read_meta(folder: Path) -> dict[str, Any]:
    path = folder / "meta.json"
    meta = read_json(path)
    check_version(path, meta.get("format_version"), FORMAT_VERSION)
    for split in SPLITS:
        shards = meta[split].get("shards") if isinstance(meta.get(split), dict) else None
        if not isinstance(shards, dict) or not all(re.fullmatch(rf"{split}_\d{{6}}\.bin", name) for name in shards):
            raise UserError(f"{path} does not list its {split} shards; prepare the data again, into a new folder")
    return meta


def chat_files(split: str) -> tuple[str, str]:
    """Names a split's files for conversations: a byte for each token (1 for a target), and examples' int64 ends."""
    return f"{split}.mask", f"{split}.ends"


def own_files(folder: Path) -> set[str]:
    if not (folder / "meta.json").exists():
        return set()
    meta = read_meta(folder)
    for_chat = [name for split in SPLITS for name in chat_files(split)] if meta.get("chat") else []
    return {"meta.json", "tokenizer.json", *meta["train"]["shards"], *meta["val"]["shards"], *for_chat}


def move_in(folder: Path) -> None:
    """Replaces the old dataset with a finished new one. After a kill, whoever opens the folder next completes this."""
    built = folder / BUILT
    if (built / "meta.json").exists():
        for name in own_files(folder) - own_files(built):
            (folder / name).unlink(missing_ok=True)
        for path in sorted(built.iterdir(), key=lambda path: path.name == "meta.json"):  # meta.json goes last
            path.replace(folder / path.name)
        sync(folder)
    shutil.rmtree(built, ignore_errors=True)


def lock(folder: Path) -> contextlib.AbstractContextManager[None]:
    return locked(folder, f"another prepare.py is writing {folder}; wait for it to finish")


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yields an empty folder for a new dataset, which replaces the old one only when it is complete."""
    was_there, staging = folder.exists(), folder / BUILDING
    with lock(folder):
        move_in(folder)
        ours = own_files(folder)
        for path in (path for path in folder.iterdir() if path.name not in ours):
            if re.fullmatch(r"(train|val)(_\d{6}\.bin|\.mask|\.ends)|tokenizer\.json", path.name):
                raise UserError(f"{path} was not written by prepare.py, and is in the way; choose another --out")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging)
            if not was_there and [path.name for path in folder.iterdir()] == [".lock"]:
                shutil.rmtree(folder)
            raise
        staging.rename(folder / BUILT)  # the moment at which the new dataset takes over
        move_in(folder)


def write_meta(folder: Path, tokenizer: Tokenizer, writers: dict[str, ShardWriter], **details: Any) -> None:
    write_json(folder / "tokenizer.json", tokenizer.spec)
    version = 2 if details.get("chat") or "markers" in tokenizer.spec else 1
    if details.get("format") == "preference" or not writers["val"].tokens:
        version = 3
    meta = {"format_version": version, "tokenizer": tokenizer.name, "vocab_size": tokenizer.vocab_size}
    for split, writer in writers.items():
        meta[split] = {
            "documents": writer.documents,
            "tokens": writer.tokens,
            "bytes": writer.bytes,
            "shards": writer.shards,
        }
    write_json(folder / "meta.json", meta | details)


def header_of(path: Path) -> tuple[str, int] | None:
    """Returns a shard's dtype and token count, or None if the file has no header."""
    with path.open("rb") as file:
        magic, version, count = np.frombuffer(file.read(12).ljust(12, b"\0"), "<i4").tolist()
    for dtype, (known_magic, known_version) in HEADERS.items():
        if magic == known_magic:
            if version != known_version:
                raise UserError(f"{path} is a shard of version {version}, and only {known_version} is known")
            return dtype, count
    return None


def map_tokens(path: Path, headerless: str | None = None) -> np.ndarray:
    size, offset = path.stat().st_size, HEADER_BYTES
    if header := header_of(path):
        dtype, count = header
    elif headerless:
        dtype, count, offset = headerless, size // np.dtype(headerless).itemsize, 0
    else:
        raise UserError(f"{path} has no shard header. If it is bare ids, pass --token_dtype uint16 or uint32")
    if count < 0 or size != offset + count * np.dtype(dtype).itemsize:
        raise UserError(
            f"{path} is cut short or damaged: {size:,} bytes do not hold {count:,} {dtype} ids. Get it again"
        )
    tokens = np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)
    if not header and dtype == "uint16" and count >= 64 and not tokens[1:4096:2].any():
        raise UserError(f"every other id in {path} is 0, so its ids are wider; pass --token_dtype uint32")
    return tokens


class UnmappedShard:
    """A shard that is read on demand, because a process may keep only so many memory-mapped files open."""

    def __init__(self, path: Path, mapped: np.ndarray) -> None:
        self.path, self.dtype, self.count, self.modified = path, mapped.dtype, len(mapped), path.stat().st_mtime_ns
        self.offset = path.stat().st_size - mapped.nbytes

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, where: slice) -> np.ndarray:
        if self.path.stat().st_mtime_ns != self.modified:
            raise UserError(f"{self.path} has changed while it was in use")
        start, stop, _ = where.indices(self.count)
        return np.fromfile(self.path, self.dtype, stop - start, offset=self.offset + start * self.dtype.itemsize)

    def __array__(self, *arguments: Any, **named: Any) -> np.ndarray:
        return self[:]


def open_shard(path: Path, number: int, headerless: str | None = None) -> Any:
    tokens = map_tokens(path, headerless)
    return tokens if number < MAPPED_SHARDS else UnmappedShard(path, tokens)


def is_prepared(path: Path) -> bool:
    return (path / "meta.json").exists() or (path / BUILT).exists()


def stored_tokenizer(folder: Path) -> Tokenizer:
    spec, meta = read_json(folder / "tokenizer.json"), read_meta(folder)
    documents = 0 if spec.get("chat_template") else meta["train"].get("documents")  # a template has its own start
    spec.pop("prefix", None)  # it would be that of the set which the tokenizer came from
    if isinstance(documents, int) and documents >= MANY_DOCUMENTS and spec.get("eot") is not None:
        spec["prefix"] = [spec["eot"]]
    return from_spec(spec, folder)


def open_prepared(folder: Path) -> Data:
    if (folder / BUILT).exists():
        with lock(folder):
            move_in(folder)
    meta, splits = read_meta(folder), {}
    for split in SPLITS:
        parts: list[np.ndarray] = []
        for name, count in meta[split]["shards"].items():
            if not (folder / name).exists() or not header_of(folder / name):
                raise UserError(f"{folder / name} is missing or damaged; prepare the data again")
            parts.append(open_shard(folder / name, len(parts)))
            if len(parts[-1]) != count:
                raise UserError(
                    f"{folder / name} has {len(parts[-1]):,} tokens, not the {count} in meta.json; prepare again"
                )
        if not parts and (split == "train" or meta["format_version"] < 3):
            raise UserError(f"{folder / 'meta.json'} lists no {split} shards; prepare the data again")
        splits[split] = Tokens(parts or [np.zeros(0, np.uint16)])
    checksum = Checksum([folder / name for name in sorted(own_files(folder)) if not name.endswith(".json")])
    origin = {key: meta.get(key) for key in ("sources", "flags", "gptkiln")}
    data = Data(folder, stored_tokenizer(folder), splits, origin, checksum, is_pairs=meta.get("format") == "preference")
    for split in SPLITS if meta.get("chat") else ():
        masks, ends = (folder / name for name in chat_files(split))
        data.ends[split] = np.fromfile(ends, "<i8")
        lengths = np.diff(data.ends[split], prepend=0)
        is_whole = (lengths > 0).all() and lengths.sum() == len(splits[split]) == masks.stat().st_size
        if not is_whole or (data.is_pairs and len(lengths) % 2):
            raise UserError(f"{masks} or {ends} is damaged; prepare the data again")
        data.masks[split] = np.asarray(np.memmap(masks, bool, "r")) if len(lengths) else np.zeros(0, bool)
    return data


def known_tokenizer(name: str) -> Tokenizer | None:
    """An encoding by name, or a prepared folder's tokenizer. None means that the name may be a model's."""
    if found := named(name):
        return found
    if is_prepared(Path(name)):
        return open_prepared(Path(name)).tokenizer
    if not Path(name).exists() and "/" not in name and not name.startswith("gpt2-"):
        hint = did_you_mean(name, ["bpe", "char", "gpt2", "cl100k_base", "o200k_base"])
        raise UserError(f"--tokenizer {name!r} is not an encoding, a folder or a model{hint or '; see --help'}")
    return None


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
    mapped = {file: open_shard(file, number, headerless) for number, file in enumerate(files)}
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
    if not tokenizer and mapped[files[0]].itemsize == 2 and (from_nanogpt or header_of(files[0])):
        say(f"taking the ids in {path} for GPT-2's, as nanoGPT and llm.c do; --tokenizer says otherwise")
        tokenizer = gpt2()
    if not tokenizer:
        raise UserError(
            f"{path} does not name its tokenizer; pass --tokenizer NAME, or --tokenizer none --vocab_size N"
        )
    return Data(path, tokenizer, {"train": Tokens(train), "val": Tokens(val)}, checksum=Checksum(files))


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


def default_folder(source: str, spare_without: str | None = None) -> Path:
    """Returns data/NAME, after the source, or NAME-2 and so on if another source of that name is already there.

    It also avoids a dataset whose meta.json lacks the key `spare_without`. An earlier version made that one, which read
    some files differently, and an old run may need its exact tokens.
    """
    plain = re.split(r"[*?\[]", source.removeprefix("hf:"))[0]
    name = Path(plain).expanduser().resolve().name.lstrip(".").partition(".")[0] or "corpus"
    folder, number = Path("data") / name, 1
    while (folder / "meta.json").exists() and not is_made_from(folder, source, spare_without):
        number += 1
        folder = Path("data") / f"{name}-{number}"
    return folder


def is_made_from(folder: Path, source: str, spare_without: str | None) -> bool:
    meta = read_meta(folder)
    sources = None if spare_without and spare_without not in meta else meta.get("sources")
    return isinstance(sources, list) and os.path.realpath(str([*sources, ""][0])) == os.path.realpath(source)


def is_current(folder: Path, fingerprint: str) -> bool:
    try:
        return bool(open_prepared(folder)) and read_meta(folder).get("fingerprint") == fingerprint
    except (UserError, OSError):
        return False


def last_prepared() -> Path | None:
    found = max(Path("data").glob("*/meta.json"), key=lambda meta: meta.stat().st_mtime_ns, default=None)
    return found.parent if found else None
