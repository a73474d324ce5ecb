"""Finds the text in one record of a JSON, CSV or Parquet file: by a field's name, a dotted path, or a template.

records.py reads the records, and calls `texts_in` for each.
"""

import re
import reprlib
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from messages import UserError, program
from options import Reading, unescaped

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # as in Python, a doubled brace stands for itself


class NotRecords(UserError):
    """A record has no text. If it is the first in a file that was found in a folder, the file is simply skipped."""


def wanted_names(reading: Reading) -> list[str]:
    """The fields that the text may come from."""
    if reading.template:
        return [name for name in PLACEHOLDER.findall(reading.template) if name]
    return [reading.text_field] if reading.text_field else ["text", "content"]


def matching(keys: Iterable[str], name: str) -> list[str]:
    """Returns the keys that match this name: exactly if any does, and otherwise in any letter case."""
    keys = list(keys)
    return [key for key in keys if key == name] or [key for key in keys if key.strip().lower() == name.lower()]


def values_at(value: Any, path: str) -> list[Any]:
    """Returns the values at a dotted path such as `doc.body`. A list of objects gives a value for each."""
    if isinstance(value, list):
        return [found for item in value for found in values_at(item, path)]
    if not isinstance(value, dict):
        return []
    if path in value:
        return [value[path]]
    if keys := matching(value, path):
        return [value[keys[0]]]
    first, dot, rest = path.partition(".")
    keys = matching(value, first) if dot else []
    if keys and value[keys[0]] in (None, []):
        return [None]
    return values_at(value[keys[0]], rest) if keys else []


def as_text(value: Any) -> str | None:
    """Returns a string as it is, joins a list of strings as lines, and returns None for anything else."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(line.removesuffix("\n") for line in value)
    return value or "" if isinstance(value, str | None) else None


def paths_to_text(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if text := as_text(value):
        yield path, text
    elif isinstance(value, list) and value:
        yield from paths_to_text(value[0], path)
    elif isinstance(value, dict) and path.count(".") < 8:
        for key, item in value.items():
            yield from paths_to_text(item, f"{path}.{key}" if path else key)


def advice(record: Any, path: Path) -> str:
    """Suggests the command that would read this record: its longest text, or all of its texts together."""
    texts = {name: text for name, text in paths_to_text(record) if name and len(name) < 100}
    if not texts:
        return "Choose another field with --text_field, or write each document as one string."
    longest = max(texts, key=lambda name: len(texts[name]))
    line = f"Try: {shlex.join([*program('prepare'), str(path), '--text_field', longest])}"
    template = "\\n".join(f"{{{name}}}" for name in list(texts)[:6])
    return line + (f"  # or, for several fields: --template {shlex.quote(template)}" if len(texts) > 1 else "")


def missing(record: dict[str, Any], names: list[str], path: Path, place: str) -> NotRecords:
    there = ", ".join(repr(key[:40]) for key in list(record)[:20])
    wanted = " or ".join(map(repr, names))
    return NotRecords(f"{path}, {place} has no field {wanted}. Its fields are: {there}.\n{advice(record, path)}")


def filled_template(record: dict[str, Any], template: str, path: Path, place: str) -> str:
    def fill(found: re.Match) -> str:
        if not found[1]:
            return found[0][0]
        if not (values := values_at(record, found[1])):
            raise missing(record, [found[1]], path, place)
        texts = [str(value) if isinstance(value, int | float) else as_text(value) for value in values]
        if None in texts:
            raise NotRecords(f"{path}, {place}: the field {found[1]!r} is not text.\n{advice(record, path)}")
        return "\n".join(map(str, texts))

    return PLACEHOLDER.sub(fill, unescaped(template))


def texts_in(record: Any, reading: Reading, path: Path, place: str) -> list[str]:
    """Returns the documents in one record. There are several if a dotted path goes through a list of objects."""
    values = [record]
    if isinstance(record, dict):
        if reading.template:
            return [filled_template(record, reading.template, path, place)]
        for name in (names := wanted_names(reading)):
            if values := values_at(record, name):
                break
        else:
            raise missing(record, names, path, place)
    texts = [as_text(value) for value in values]
    if None in texts:
        shown = reprlib.repr(values[texts.index(None)])
        raise NotRecords(f"{path}, {place}: {shown:.80} is not text.\n{advice(record, path)}")
    return [text or "" for text in texts]
