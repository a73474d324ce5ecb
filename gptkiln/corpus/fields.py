"""Finds things in one record of a JSON, CSV or Parquet file: by a field's name, a dotted path, or a template."""

import ast
import contextlib
import json
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common.messages import program, shell_join, shell_quote
from gptkiln.common.options import Reading, unescaped

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # as in Python, a doubled brace stands for itself
# NumPy prints an array of objects with no commas between them. This finds those gaps; its group skips over a string.
BETWEEN_OBJECTS = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""")


class NotRecords(UserError):
    """A record has no text. If it is the first in a file that was found in a folder, the file is simply skipped."""


def wanted_names(reading: Reading) -> list[str]:
    """Returns the names of the fields that a document's text may come from."""
    if reading.template:
        return [name for name in PLACEHOLDER.findall(reading.template) if name]
    return [reading.text_field] if reading.text_field else ["text", "content"]


def matching(keys: Iterable[str], name: str) -> list[str]:
    """Returns the keys that match this name: exactly if any does, and otherwise in any letter case."""
    keys = list(keys)
    return [key for key in keys if key == name] or [key for key in keys if key.strip().lower() == name.lower()]


def wanted_columns(names: list[str], wanted: list[str]) -> list[str]:
    """Returns the columns that have a wanted name, or that a wanted dotted path starts with."""
    columns = []
    for name in wanted:
        columns += matching(names, name) or matching(names, name.partition(".")[0])
    return columns


def values_at(value: Any, path: str) -> list[Any]:
    """Returns the values at a dotted path such as `doc.body`. A list of objects gives a value for each."""
    if isinstance(value, list):
        return [found for item in value for found in values_at(item, path)]
    if not isinstance(value, dict):
        return []
    if path in value:
        return [value[path]]
    keys = matching(value, path)
    if keys:
        return [value[keys[0]]]

    first, dot, rest = path.partition(".")
    keys = matching(value, first) if dot else []
    if not keys:
        return []
    inner = value[keys[0]]
    return [None] if inner in (None, []) else values_at(inner, rest)


def without_paths(record: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Returns what is left of a record without the fields at these names or dotted paths."""
    left = dict(record)
    for path in paths:
        first, _, rest = path.partition(".")
        keys = matching(left, path) or matching(left, first)
        if not keys:
            continue
        value = left.pop(keys[0])
        if rest and not matching(keys, path):
            inner = parsed(value)
            inner = inner[0] if isinstance(inner, list) and inner else inner  # the objects of a list are alike
            if isinstance(inner, dict):
                left[keys[0]] = without_paths(inner, [rest])
    return left


def leaf_paths(record: dict[str, Any]) -> list[str]:
    """Returns the names of a record's fields that are not empty. An object stands for the fields directly in it."""
    paths = []
    for key, value in record.items():
        if isinstance(value, dict):
            paths += [f"{key}.{inner_key}" for inner_key, item in value.items() if not is_empty(item)]
        elif not is_empty(value):
            paths.append(key)
    return paths


def spelled(value: Any) -> str:
    """Returns any value as text: a string or a list of lines as it is, and anything else as JSON."""
    if is_empty(value):
        return ""
    text = as_text(value)
    return json.dumps(value, ensure_ascii=False) if text is None else text


def as_text(value: Any) -> str | None:
    """Returns a string as it is, joins a list of strings as lines, and returns None for anything else."""
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(line.removesuffix("\n") for line in value)
    if value is None:
        return ""
    return value if isinstance(value, str) else None


def paths_to_text(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yields the dotted path of each text in a record, with that text."""
    text = as_text(value)
    if text:
        yield path, text
    elif isinstance(value, list) and value:
        yield from paths_to_text(value[0], path)
    elif isinstance(value, dict) and path.count(".") < 8:
        for key, item in value.items():
            yield from paths_to_text(item, f"{path}.{key}" if path else key)


def header_advice(record: Any, path: Path) -> str | None:
    """If a table's first row looks like data, says how to give it a header."""
    is_table = any(suffix.lower() in (".csv", ".tsv") for suffix in path.suffixes)
    if not (is_table and isinstance(record, dict)):
        return None
    names = [name.strip() for name in record if name.strip()]
    if names == [str(number) for number in range(len(names))]:  # pandas names columns 0, 1 and so on
        return None
    number_or_sentence = r"[-$]?[\d.,]+|.*[?.!]|(\S+ ){4}.*"
    if not any(re.fullmatch(number_or_sentence, name, re.DOTALL) for name in names):
        return None
    header = "`text`" if len(names) == 1 else "`question` and `answer`"
    return f"Its first row seems to be data. Put a row above it that names the columns, such as {header}."


def token_ids_advice() -> str:
    """Says how to train on ids that the user has tokenized already."""
    train = [*program("train"), "--data", "ids.bin", "--token_dtype", "uint32", "--tokenizer", "none"]
    return (
        "Token ids need no preparing. Save them end to end with np.array(ids, 'uint32').tofile('ids.bin'), "
        f"and run: {shell_join(train)} --vocab_size N"
    )


def advice(record: Any, path: Path) -> str:
    """Suggests the command that would read this record: its longest text, or all of its texts together."""
    about_the_header = header_advice(record, path)
    if about_the_header:
        return about_the_header
    if isinstance(record, dict) and "input_ids" in record:
        return token_ids_advice()

    texts = {}
    for name, text in paths_to_text(record):
        if name and len(name) < 100 and "rejected" not in name.lower():  # never a preference pair's bad reply
            texts[name] = text
    if not texts:
        return "Choose another field with --text_field, or write each document as one string."

    command = shell_join([*program("prepare"), str(path)])
    longest_first = sorted(texts, key=lambda name: -len(texts[name]))
    one_field = f"--text_field {shell_quote(longest_first[0])}"
    if len(texts) == 1:
        return f"Try: {command} {one_field}"

    prompts = [name for name in texts if re.fullmatch(r"(?i)(instruction|prompt|question)s?", name)]
    if prompts:
        reply = next(name for name in longest_first if name != prompts[0])
        if "." not in reply:
            return f"Try: {command} {shell_join(['--prompt_field', prompts[0], '--reply_field', reply])}"

    prose = [name for name in texts if " " in texts[name] or not texts[name].isascii()]
    names = prose if len(prose) > 1 else list(texts)
    template = "--template " + shell_quote("\\n".join("{" + name + "}" for name in names[:6]))
    as_chat = "for conversations, name the two fields with --prompt_field and --reply_field"
    if len(prose) > 1:  # one of them alone might be the questions without their answers
        return f"Try: {command} {template}  # for plain text; {as_chat}"
    return f"Try: {command} {one_field}  # or, for several fields: {template}; {as_chat}"


def missing(record: dict[str, Any], names: list[str], path: Path, place: str) -> NotRecords:
    """Returns the error for a record that has none of these fields."""
    there = ", ".join(repr(key[:40]) for key in list(record)[:20])
    wanted = " or ".join(map(repr, names))
    return NotRecords(f"{path}, {place} has no field {wanted}. Its fields are: {there}.\n{advice(record, path)}")


def filled_template(record: dict[str, Any], template: str, path: Path, place: str) -> str:
    """Returns the text of --template, with the record's fields in place of their names."""

    def fill(found: re.Match) -> str:
        if not found[1]:  # a doubled brace
            return found[0][0]
        values = values_at(record, found[1])
        if not values:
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
        names = wanted_names(reading)
        for name in names:
            values = values_at(record, name)
            if values:
                break
        else:
            raise missing(record, names, path, place)
    texts = [as_text(value) for value in values]
    if None in texts:
        shown = reprlib.repr(values[texts.index(None)])
        raise NotRecords(f"{path}, {place}: {shown:.80} is not text.\n{advice(record, path)}")
    return [text or "" for text in texts]


def is_empty(value: Any) -> bool:
    if isinstance(value, str | list | dict):
        return not value
    return value is None or value != value  # pandas writes NaN for an empty cell


def is_blank(record: Any) -> bool:
    """Whether a record holds nothing at all, as a spreadsheet's empty row does."""
    values = record.values() if isinstance(record, dict) else [record]
    return all(is_empty(value.strip() if isinstance(value, str) else value) for value in values)


def truth_of(value: Any) -> bool | None:
    """Reads a yes or a no, as JSON or a spreadsheet spells it. Anything else gives None."""
    spellings = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return spellings.get(str(value).strip().lower())


def is_boolean(value: Any) -> bool:
    """Whether a value is true or false. 0 and 1 are not, since they may be classes or scores."""
    return str(value).strip().lower() in ("true", "false")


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
    """Returns how deeply a JSON value is nested."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 1
    return 1 + max(map(depth_of, value), default=0)


class Names:
    """A table from each meaning, such as "prompt", to the names that datasets give a field with that meaning.

    The names are a tuple, or one string with spaces between them.
    """

    def __init__(self, **table: str | tuple[str, ...]) -> None:
        self.table: dict[str, tuple[str, ...]] = {}
        for meaning, names in table.items():
            self.table[meaning] = tuple(names.split()) if isinstance(names, str) else names
        self.all = [name for names in self.table.values() for name in names]

    def replaced(self, changes: dict[str, tuple[str, ...]]) -> "Names":
        """Returns the table with these changes. A name in them loses any other meaning."""
        taken = {normalized(name) for names in changes.values() for name in names}
        table = {}
        for meaning, names in self.table.items():
            table[meaning] = tuple(name for name in names if normalized(name) not in taken)
        return Names(**table | changes)


def normalized(name: str) -> str:
    """Returns a field's name without letter case, spaces, underscores or hyphens."""
    return re.sub(r"[\s_-]", "", name).lower() or name


@lru_cache(maxsize=1024)  # a file's records mostly have the same keys
def keys_by_meaning(keys: tuple[str, ...], names: Names) -> dict[str, list[str]]:
    """Returns, for each meaning, those of a record's keys that have it, best first."""
    keys_by_name: dict[str, list[str]] = {}
    for key in keys:
        keys_by_name.setdefault(normalized(key), []).append(key)
    found = {}
    for meaning, known_names in names.table.items():
        found[meaning] = [key for name in known_names for key in keys_by_name.get(normalized(name), [])]
    return found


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
        """Returns the best field with this meaning that is not empty or taken, or None."""
        for key in self.keys[meaning]:
            if key in self.left:
                return self.left[key]
        return None

    def take(self, meaning: str) -> Any:
        """Returns what `peek` does, and marks that field as used."""
        for key in self.keys[meaning]:
            if key in self.left:
                return self.left.pop(key)
        return None

    def take_all(self, meaning: str) -> list[Any]:
        return [self.left.pop(key) for key in self.keys[meaning] if key in self.left]

    def unknown(self) -> list[str]:
        """Returns the keys that have no meaning in the table."""
        return [key for key in self.left if not any(key in keys for keys in self.keys.values())]
