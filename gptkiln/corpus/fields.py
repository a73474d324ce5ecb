"""Finds things in one record of a JSON, CSV or Parquet file: by a field's name, a dotted path, or a template."""

import ast
import contextlib
import json
import re
import reprlib
import shlex
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common.messages import program
from gptkiln.common.options import Reading, unescaped

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # as in Python, a doubled brace stands for itself
# NumPy prints an array's objects with no commas. The group skips over a string.
BETWEEN_OBJECTS = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""")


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


def header_advice(record: Any, path: Path) -> str | None:
    """If a table's first row looks like data, says how to give it a header. pandas names columns 0, 1 and so on."""
    names = [name.strip() for name in record if name.strip()] if isinstance(record, dict) else []
    is_table = bool({".csv", ".tsv"} & set(map(str.lower, path.suffixes)))
    looks_like_data = any(re.fullmatch(r"[-$]?[\d.,]+|.*[?.!]|(\S+ ){4}.*", name, re.DOTALL) for name in names)
    if not (is_table and looks_like_data) or names == [str(number) for number in range(len(names))]:
        return None
    header = "`text`" if len(names) == 1 else "`question` and `answer`"
    return f"Its first row seems to be data. Put a row above it that names the columns, such as {header}."


def advice(record: Any, path: Path) -> str:
    """Suggests the command that would read this record: its longest text, or all of its texts together."""
    if lacks_header := header_advice(record, path):
        return lacks_header
    texts = {name: text for name, text in paths_to_text(record) if name and len(name) < 100}
    texts = {name: text for name, text in texts.items() if "rejected" not in name.lower()}  # a pair's bad reply
    if not texts:
        return "Choose another field with --text_field, or write each document as one string."
    command = shlex.join([*program("prepare"), str(path)])
    one_field = f"--text_field {shlex.quote(max(texts, key=lambda name: len(texts[name])))}"
    if len(texts) == 1:
        return f"Try: {command} {one_field}"
    if asked := next((name for name in texts if re.fullmatch(r"(?i)(instruction|prompt|question)s?", name)), None):
        reply = max((name for name in texts if name != asked), key=lambda name: len(texts[name]))
        if "." not in reply:
            return f"Try: {command} {shlex.join(['--prompt_field', asked, '--reply_field', reply])}"
    prose = [name for name in texts if " " in texts[name] or not texts[name].isascii()]
    names = prose if len(prose) > 1 else list(texts)
    template = "--template " + shlex.quote("\\n".join(f"{{{name}}}" for name in names[:6]))
    as_chat = "for conversations, name the two fields with --prompt_field and --reply_field"
    if len(prose) > 1:  # one of them alone might be the questions without their answers
        return f"Try: {command} {template}  # for plain text; {as_chat}"
    return f"Try: {command} {one_field}  # or, for several fields: {template}; {as_chat}"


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
    values = [None if record == {} else record]
    if isinstance(record, dict) and record:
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


def is_empty(value: Any) -> bool:
    return not value if isinstance(value, (str, list, dict)) else value is None or value != value  # pandas writes NaN


def is_blank(record: Any) -> bool:
    """Whether a record holds nothing at all, as a spreadsheet's empty row does."""
    values = record.values() if isinstance(record, dict) else [record]
    return all(is_empty(value.strip() if isinstance(value, str) else value) for value in values)


def truth_of(value: Any) -> bool | None:
    """Reads a yes or a no, as JSON or a spreadsheet spells it. Anything else gives None."""
    spellings = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return spellings.get(str(value).strip().lower())


def parsed(value: Any) -> Any:
    """Returns what a string spells in JSON, or as pandas writes a list into a cell. Anything else stays as it is."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        while isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):  # some encode it twice
            try:
                value = json.loads(value)
            except ValueError:
                with warnings.catch_warnings(action="ignore"):  # about escapes, in what is not Python after all
                    with_commas = BETWEEN_OBJECTS.sub(lambda found: found[1] or "}, {", value.strip())
                    value = json.loads(json.dumps(ast.literal_eval(with_commas)))  # so that it has only JSON's types
    return value


def depth_of(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(depth_of, items), default=0)


class Names:
    """A table from each meaning to the names that a field with that meaning may have."""

    def __init__(self, **table: str | tuple[str, ...]) -> None:
        self.table = {meaning: tuple(x.split()) if isinstance(x, str) else x for meaning, x in table.items()}
        self.all = [name for names in self.table.values() for name in names]

    def replaced(self, changes: dict[str, tuple[str, ...]]) -> "Names":
        """Returns the table with these changes. A name in them loses any other meaning."""
        taken = {bare(name) for names in changes.values() for name in names}
        others = {meaning: tuple(x for x in names if bare(x) not in taken) for meaning, names in self.table.items()}
        return Names(**others | changes)


def bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower() or name


@lru_cache(maxsize=1024)  # a file's records mostly have the same keys
def keys_by_meaning(keys: tuple[str, ...], names: Names) -> dict[str, list[str]]:
    bare_keys = [(bare(key), key) for key in keys]
    return {
        meaning: [key for name in map(bare, known) for bare_key, key in bare_keys if bare_key == name]
        for meaning, known in names.table.items()
    }


class Fields:
    """An object's fields, by their meanings. Each is taken at most once, so those that are `left` were not used."""

    def __init__(self, value: Any, names: Names) -> None:
        value = value if isinstance(value, dict) else {}
        self.keys = keys_by_meaning(tuple(value), names)
        self.left = {key: item for key, item in value.items() if not is_empty(item)}

    def has(self, meaning: str) -> bool:
        """Whether there is such a field, even an empty one."""
        return bool(self.keys[meaning])

    def peek(self, meaning: str) -> Any:
        for key in self.keys[meaning]:
            if key in self.left:
                return self.left[key]
        return None

    def take(self, meaning: str) -> Any:
        for key in self.keys[meaning]:
            if key in self.left:
                return self.left.pop(key)
        return None

    def take_all(self, meaning: str) -> list[Any]:
        return [self.left.pop(key) for key in self.keys[meaning] if key in self.left]

    def unknown(self) -> list[str]:
        return [key for key in self.left if not any(key in keys for keys in self.keys.values())]
