"""Finds the files that prepare.py's sources (paths, folders, globs, named corpora) refer to, and yields documents.

A record is one JSON object or table row. Throughout, `skipped` counts the files and records that are left out, by
reason, for the summary that prepare.py prints.
"""

import fnmatch
import glob
import hashlib
import os
import re
import sysconfig
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import huggingface_hub

from config import UserError
from gptkiln.common import flags, hub, storage
from gptkiln.common.messages import first_line, say
from gptkiln.common.options import ReadOptions, unescaped
from gptkiln.corpus import fields, records, text_files, tokenizer
from gptkiln.corpus.named_splits import HELD_OUT_SPLITS, has_record_format, is_data, is_note, named_splits, splits_of

# The corpora that can be given by name. Each is one or more datasets on the Hugging Face hub, as OWNER/NAME/FILES. A
# file is for validation if its path says so.
HUB_CORPORA = {
    "tinystories": ["roneneldan/TinyStories/data/*.parquet"],
    "openwebtext": ["Skylion007/openwebtext/plain_text/*.parquet"],
    "minipile": ["JeanKaddour/minipile/data/*.parquet"],
    "fineweb-edu": ["HuggingFaceFW/fineweb-edu/sample/10BT/*.parquet"],
    "codeparrot": ["codeparrot/codeparrot-train-v2-near-dedup", "codeparrot/codeparrot-valid-v2-near-dedup"],
}
# The hub's karpathy/tiny_shakespeare holds only a script that fetches this file.
SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_BYTES = 1_115_394
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
# The folders of Python's standard library that the `stdlib` corpus leaves out. `encodings` is mostly generated tables.
SKIPPED_STDLIB_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
TEXT_SUFFIXES = (".txt", ".md")
VALIDATION_REPO = re.compile(r"/(.*[-_.])?(val|valid|validation)([-_.]|$)", re.IGNORECASE)
# The splits whose files are not read at all, and what the summary calls those files. "other" is for files that name no
# split, in a dataset that has a training split.
LEFT_OUT = {"test": "files of a test split", "other": "files beside the splits"}
LOCATION_SEPARATOR = ", first at "  # in a key of `skipped`: between the reason and where it first occurred
IMAGE_AND_MARKUP_SUFFIXES = (".svg", ".eps", ".ps", ".rtf", ".png", ".jpg", ".jpeg", ".gif")
ARCHIVE_AND_OFFICE_SUFFIXES = (
    ".zip",
    ".tar",
    ".tgz",
    ".7z",
    ".rar",
    ".pdf",
    ".epub",
    ".doc",
    ".docx",
    ".odt",
    ".xls",
    ".xlsx",
    ".ods",
)


@dataclass
class File:
    """One input file, on this disk or on the hub."""

    name: str  # a path, or a hub file with its revision
    size: int
    fetch: Callable[[], Path]  # returns the local path, after downloading the file if it is remote
    modified: int = 0  # the modification time, in nanoseconds
    split: str | None = None  # "train" or "val" if the whole file belongs to that split; None lets holdout.py divide it
    remote: bool = False
    in_folder: bool = False  # found by walking a folder, so it is skipped without an error if it holds no text


def count_skipped(skipped: Counter[str], reason: str, location: str) -> None:
    """Counts a skipped record under its reason. The counter's key also holds the location of the first such record.

    A reason may end with a detail in brackets, and only the first record's detail is kept.
    """
    summary, bracket, detail = reason.partition(" (")
    for key in skipped:
        if key.startswith(summary + LOCATION_SEPARATOR):
            skipped[key] += 1
            return
    skipped[f"{summary}{LOCATION_SEPARATOR}{location}{bracket}{' '.join(detail.split())}"] += 1


def what_was_skipped(skipped: dict[str, int]) -> list[str]:
    """Returns a line of the summary for each reason for which something was skipped."""
    lines = []
    for key, count in skipped.items():
        reason, separator, location = key.partition(LOCATION_SEPARATOR)
        lines.append(f"skipped {reason}: {count:,}{separator}{location}")
    return lines


def local(path: Path, in_folder: bool = False) -> File:
    status = path.stat()
    return File(str(path), status.st_size, lambda: path, status.st_mtime_ns, in_folder=in_folder)


def walk(folder: Path, skipped: Counter[str], visited: set[Path], ignore: Iterable[str] = ()) -> Iterator[Path]:
    """Yields the files below a folder, sorted by name. Links are followed, and nothing is visited twice."""
    for path in sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name)):
        if path.name.startswith(".") or path.name in ("__pycache__", "__MACOSX", *ignore):
            skipped["hidden files and folders"] += 1
        elif not (path.is_file() or path.is_dir()) or path.resolve() in visited:
            skipped["links that repeat or lead nowhere"] += 1
        elif all((path / name).exists() for name in ("training_log.csv", "config.json")):
            skipped["folders of runs"] += 1
        else:
            visited.add(path.resolve())
            yield from walk(path, skipped, visited, ignore) if path.is_dir() else [path]


def holds_text(path: Path, read_options: ReadOptions) -> bool:
    """Whether a file is text, by its extension or else by git's rule: a binary file has a NUL near its start."""
    suffix = records.suffix(path.name)
    if suffix in (*TEXT_SUFFIXES, *records.FORMATS, ".ipynb"):
        return True
    if suffix in (*ARCHIVE_AND_OFFICE_SUFFIXES, *IMAGE_AND_MARKUP_SUFFIXES):
        return False
    with records.opened(path) as file:
        return "\0" not in file.read(8000).decode(read_options.encoding, "ignore")


def files_in_folder(folder: Path, read_options: ReadOptions, skipped: Counter[str]) -> Iterator[File]:
    """Yields the files below a folder that hold text."""
    for path in walk(folder, skipped, {folder.resolve()}):
        if holds_text(path, read_options):
            yield local(path, in_folder=True)
        else:
            skipped["files that are not text"] += 1


def in_stdlib() -> list[File]:
    """Returns the `stdlib` corpus: the source files of Python's standard library, silently leaving out empty ones."""
    paths = walk(Path(sysconfig.get_path("stdlib")), Counter(), set(), SKIPPED_STDLIB_FOLDERS)
    return [local(path) for path in paths if path.suffix == ".py" and has_any_text(path)]


def has_any_text(path: Path) -> bool:
    return path.stat().st_size > 100 or bool(path.read_bytes().strip())


def shakespeare() -> Path:
    """Returns the path of Tiny Shakespeare, and downloads it the first time."""
    path = huggingface_hub.cached_assets_path("gptkiln") / "tinyshakespeare.txt"
    if not path.exists():
        try:
            with urllib.request.urlopen(SHAKESPEARE_URL, timeout=10) as response:
                text = response.read()
        except OSError as error:
            raise UserError(f"cannot get {SHAKESPEARE_URL} ({first_line(error)}); give the path of a copy") from None
        if hashlib.sha256(text).hexdigest() != SHAKESPEARE_SHA256:
            raise UserError(f"{SHAKESPEARE_URL} is no longer Tiny Shakespeare; give the path of a copy")
        with storage.replacing(path) as temporary:
            temporary.write_bytes(text)
    return path


def is_shakespeare(files: list[File]) -> bool:
    """Whether this is Tiny Shakespeare, whose validation split must be its last tenth, as in nanoGPT."""
    if len(files) != 1 or files[0].size != SHAKESPEARE_BYTES:
        return False
    return hashlib.sha256(files[0].fetch().read_bytes()).hexdigest() == SHAKESPEARE_SHA256


def first_few(names: list[str]) -> str:
    """Lists up to ten names, for a message."""
    more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
    return ", ".join(names[:10]) + more


def local_splits(files: list[File]) -> dict[str, str]:
    """Returns "train", "val", "test" or "other" for each local file, judging by the paths. See named_splits.py."""
    root = os.path.commonpath([os.path.abspath(file.name) for file in files])
    data_files = {Path(os.path.relpath(file.name, root)).as_posix(): file for file in files if is_data(file.name)}
    non_data_files = [file for file in files if not is_data(file.name)]
    result = {file.name: "train" for file in files}

    code_bytes = sum(file.size for file in non_data_files if not is_note(file.name))
    if sum(file.size for file in data_files.values()) <= code_bytes:
        # These files are mostly a program's source code. The names of its few data files say nothing about how to split
        # the code, and those files would be no use for validation. So any that are named as held out are not read.
        for name, split in named_splits(list(data_files)).items():
            if split in HELD_OUT_SPLITS:
                result[data_files[name].name] = "test"
        return result

    # A message shows the files' paths from the current folder, if they are below it.
    prefix = os.path.join(root, "").removeprefix(os.path.join(os.getcwd(), ""))
    splits = splits_of(list(data_files), prefix.replace(os.sep, "/"))
    result |= {data_files[name].name: split for name, split in splits.items()}
    if named_splits(list(data_files)):
        only_records = all(map(has_record_format, data_files))
        for file in non_data_files:
            if file.in_folder and (only_records or is_note(file.name)):  # such as the dataset's README or its load.py
                result[file.name] = "other"
    return result


def with_named_splits(files: list[File], skipped: Counter[str]) -> list[File]:
    """Assigns local files to splits by their names, and drops the files whose split is in LEFT_OUT."""
    local_files = [file for file in files if not file.remote]
    if len(local_files) < 2:
        return files
    splits = local_splits(local_files)
    validation = [name for name, split in splits.items() if split == "val"]
    left_out = [name for name, split in splits.items() if split in LEFT_OUT]
    if validation:
        say(f"held out, as their names say: {first_few(validation)}; --named_splits False trains on them")
    if left_out:
        say(f"left out, going by the files' names: {first_few(left_out)}; --named_splits False trains on them")

    kept = []
    for file in local_files:
        split = splits[file.name]
        if split in LEFT_OUT:
            skipped[LEFT_OUT[split]] += 1
        else:
            kept.append(replace(file, split=split) if validation else file)
    return kept + [file for file in files if file.remote]


def with_validation_files(files: list[File], validation: list[File]) -> list[File]:
    """Assigns the files of --val to validation and the rest to training, and drops a dataset's own validation files."""
    training = [replace(file, split="train") for file in files if file.split != "val"]
    return training + [replace(file, split="val") for file in validation]


def identity(file: File) -> str:
    """Returns a name that is the same however the file was reached."""
    return file.name if file.remote else os.path.realpath(file.name)


def data_files_on_hub(all_names: Iterable[str], pattern: str) -> list[str]:
    """Returns a hub dataset's data files that match a glob, or lie in the folder that it names."""
    names = []
    for name in sorted(all_names):
        matches = fnmatch.fnmatch(name, pattern or "*") or name.startswith(pattern.rstrip("/") + "/")
        is_metadata = re.search(r"(^|/)(\.|dataset_infos?\.json|state\.json)", name)
        if matches and not is_metadata and name != "README.md":
            names.append(name)

    # Many datasets hold the same text in several formats, so only the first format that is there is read.
    for suffix in (*records.FORMATS, *TEXT_SUFFIXES):
        with_this_suffix = [name for name in names if records.suffix(name) == suffix]
        if with_this_suffix:
            return with_this_suffix
    return []


def files_on_hub(addresses: list[str], skipped: Counter[str], has_other_sources: bool = False) -> list[File]:
    """Returns the files of hub datasets. Each address is OWNER/NAME, perhaps with a folder or a glob after it."""
    files = []
    has_validation_repo = False
    for address in addresses:
        parts = re.fullmatch(r"([\w.-]+/[\w.-]+)/?(.*)", address)
        if not parts:
            raise UserError(f"hf:{address} is not a dataset; write hf:OWNER/NAME, or hf:OWNER/NAME/FOLDER")
        repo, pattern = parts.groups()
        revision, sizes = hub.dataset_files(repo)
        names = data_files_on_hub(sizes, pattern)
        if not names:
            raise UserError(f"hf:{address} has no Parquet, JSON, CSV or text files; check the dataset's page")

        # The hub calls a repository's only split "train", even if the repository holds validation data. So a repository
        # name such as codeparrot-valid takes priority over the names of its files.
        if (has_other_sources or len(addresses) > 1) and VALIDATION_REPO.search(repo):
            has_validation_repo = True
            splits = dict.fromkeys(names, "val")
        else:
            splits = splits_of(names, prefix=f"hf:{repo}/")
        left_out = [f"hf:{repo}/{name}" for name, split in splits.items() if split == "other"]
        if left_out:
            say(f"left out, since the dataset has a training split: {first_few(left_out)}; name any that you want")
        for name, split in splits.items():
            if split in LEFT_OUT:
                skipped[LEFT_OUT[split]] += 1
            else:
                fetch = cache(partial(hub.download, repo, name, revision, "dataset"))
                files.append(File(f"{repo}/{name}@{revision}", sizes[name], fetch, split=split, remote=True))

    if not has_validation_repo and {file.split for file in files} != {"train", "val"}:
        for file in files:  # the dataset has no validation split of its own, so one will be held out
            file.split = None
    return files


def files_on_disk(path: Path, is_explicit: bool, read_options: ReadOptions, skipped: Counter[str]) -> Iterator[File]:
    """Yields the files at a path. `is_explicit` says that the user typed this path, and not a glob that matches it."""
    if path.is_dir():
        yield from files_in_folder(path, read_options, skipped)
    elif not path.is_file():
        raise UserError(f"{path} is not a regular file, and is read more than once; save it to one first")
    elif is_explicit and records.suffix(path.name) in (".npy", ".npz"):
        raise UserError(f"{path} is a NumPy array, not text.\n{fields.token_ids_advice()}")
    elif is_explicit and records.suffix(path.name) in ARCHIVE_AND_OFFICE_SUFFIXES:
        raise UserError(f"{path} is not a text file; unpack it into a folder, or save it as text or CSV")
    elif is_explicit or holds_text(path, read_options):
        yield local(path)
    else:
        skipped["files that are not text"] += 1


def find(sources: list[str], read_options: ReadOptions, skipped: Counter[str]) -> list[File]:
    """Returns the files that the sources name, each once. Nothing is downloaded yet."""
    files: list[File] = []
    for source in sources:
        path = Path(source).expanduser()
        matches = [path] if path.exists() else [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
        if source and matches:
            for match in matches:
                files += files_on_disk(match, match == path, read_options, skipped)
        elif source == "stdlib":
            files += in_stdlib()
        elif source == "shakespeare":
            files.append(File(SHAKESPEARE_URL, SHAKESPEARE_BYTES, shakespeare, remote=True))
        elif source in HUB_CORPORA or source.startswith("hf:"):
            addresses = HUB_CORPORA.get(source, [source.removeprefix("hf:")])
            files += files_on_hub(addresses, skipped, has_other_sources=len(sources) > 1)
        else:
            hint = flags.did_you_mean(source, ["stdlib", "shakespeare", *HUB_CORPORA])
            raise UserError(f"{source!r} is not a file, a folder or a named corpus{hint or '; see --help'}")
    return list({identity(file): file for file in files}.values())


def documents(
    files: Iterable[File], read_options: ReadOptions, skipped: Counter[str]
) -> Iterator[tuple[File, str, Iterator[str]]]:
    """Yields each document's file, its first chunk, and an iterator over its further chunks.

    A document comes in chunks so that it never has to be held in memory whole.
    """
    separator = unescaped(read_options.separator or "")
    for file in files:
        has_yielded_text = False
        try:
            for text in text_files.texts(file.fetch(), read_options):
                has_yielded_text = True
                for blocks in text_files.separated(text, separator) if separator else [text]:
                    chunks = tokenizer.chunks(blocks)
                    first = next(chunks, "")
                    if first.strip() or len(first) >= tokenizer.CHUNK_CHARS // 2:
                        yield file, first, chunks
                    else:
                        skipped["empty texts"] += 1
        except fields.NotRecords as error:
            if has_yielded_text or not file.in_folder:
                raise
            # All such files are counted under one key, which quotes the error of the first file.
            reason = f"files without texts ({first_line(error)})"
            skipped[next((key for key in skipped if key.startswith("files without")), reason)] += 1
