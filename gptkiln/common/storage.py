"""Folder locks, JSON files, and atomic writes, which leave a file complete or unchanged if the process is killed."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common import messages
from gptkiln.common.messages import first_line

PARTIAL = ".gptkiln-partial"  # ends the name of a file that is still being written
MAX_JSON_BYTES = 2**27  # the largest tokenizer files are about a quarter of this
READER_SECONDS = 60  # how long a save waits, on Windows, for another program to close the file


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's entries, are on the disk."""
    if messages.IS_WINDOWS and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path, outcome: str = "") -> Iterator[None]:
    """Turns an OSError into a UserError that names the path, since the error for a full disk names no file.

    `outcome` is appended to the message, to say what state the file was left in.
    """
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}{outcome}") from None


def rename_over(new: Path, path: Path) -> None:
    """Renames `new` to `path`, replacing any file there.

    Windows cannot replace a file that is open, as ckpt.pt is while sample.py reads it. So on Windows this retries for a
    while.
    """
    deadline = time.monotonic() + READER_SECONDS
    while True:
        try:
            new.replace(path)
            return
        except PermissionError:
            if not messages.IS_WINDOWS or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. Once that is safely on the disk, it is renamed to `path`."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(path, "; what was there is unchanged"):
            yield partial
            sync(partial)
            rename_over(partial, path)
            sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, if_busy: str, name: str = ".lock") -> Iterator[None]:
    """Locks a folder, or raises a UserError with the message `if_busy` if another process holds the lock.

    The system releases the lock when the process ends, so a killed run leaves no stale lock.
    """
    import filelock

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder / name).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(if_busy) from None
    with lock:
        yield


@contextlib.contextmanager
def exporting_to(path: Path, shown_as: Path | None = None) -> Iterator[None]:
    """Locks an output file, so that two exports cannot write it at once. `shown_as` is its name in the error.

    The lock file is deleted afterwards, so that nothing extra is left in the user's folder.
    """
    lock = path.with_name(f".{path.name}.lock")
    if_busy = f"another export is writing {shown_as or path}; wait for it, or choose another --out"
    with locked(path.parent, if_busy, lock.name):
        try:
            yield
        finally:
            # Windows cannot remove an open file, but there filelock removes it on release.
            with contextlib.suppress(OSError):
                lock.unlink()


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MB, so it is not the file that belongs there")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({first_line(error)}); mend or replace it") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object; mend or replace it")
    return value


def read_json_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def check_version(path: Path, version: Any, newest: int) -> None:
    """Checks that a stored file's format version is one that this code reads."""
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has no gptkiln format version, so it is damaged or from another program")
    if version > newest:
        raise UserError(f"{path} has format {version}, and this gptkiln reads up to {newest}; upgrade gptkiln")
