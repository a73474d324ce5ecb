"""Finds values in a record, by a field's name, by a dotted path such as `doc.body`, or with --template.

A record is one JSON value, or one row of a CSV or Parquet file. `ReadOptions` holds the flags that say how to read
files, such as --text_field and --template. A `place` is a record's position for error messages, such as "line 3".
"""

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
from gptkiln.common.options import ReadOptions, unescaped

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # {name}, or {{ or }} for a literal brace, as in str.format
# NumPy prints an array of dicts with no commas between them. This pattern matches each such gap. Its first alternative
# captures a whole quoted string, so that braces inside a string are not mistaken for a gap.
MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""")


class NotRecords(UserError):
    """Raised when a record has no text to read.

    If the record is the first in its file, and the file was found by searching a folder, the file is skipped instead.
    """


def wanted_names(read_options: ReadOptions) -> list[str]:
    """Returns the names of the fields that a document's text may come from."""
    if read_options.template:
        return [name for name in PLACEHOLDER.findall(read_options.template) if name]
    return [read_options.text_field] if read_options.text_field else ["text", "content"]


def matching(keys: Iterable[str], name: str) -> list[str]:
    """Returns the keys that equal `name`. If there are none, it ignores letter case and outer spaces."""
    keys = list(keys)
    return [key for key in keys if key == name] or [key for key in keys if key.strip().lower() == name.lower()]


def wanted_columns(names: list[str], wanted: list[str]) -> list[str]:
    """Returns the columns that have a wanted name, or that a wanted dotted path starts with."""
    columns = []
    for name in wanted:
        columns += matching(names, name) or matching(names, name.partition(".")[0])
    return columns


def values_at(value: Any, path: str) -> list[Any]:
    """Returns the values at a dotted path such as `doc.body`. If the path crosses a list, each item adds its value."""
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
    remaining = dict(record)
    for path in paths:
        first, _, rest = path.partition(".")
        keys = matching(remaining, path) or matching(remaining, first)
        if not keys:
            continue
        value = remaining.pop(keys[0])
        if rest and not matching(keys, path):
            inner = parse_if_json(value)
            # A list's items have the same keys, so the first item is enough.
            inner = inner[0] if isinstance(inner, list) and inner else inner
            if isinstance(inner, dict):
                remaining[keys[0]] = without_paths(inner, [rest])
    return remaining


def non_empty_paths(record: dict[str, Any]) -> list[str]:
    """Returns the names of a record's non-empty fields. A nested object's fields are listed as `outer.inner`."""
    paths = []
    for key, value in record.items():
        if isinstance(value, dict):
            paths += [f"{key}.{inner_key}" for inner_key, item in value.items() if not is_empty(item)]
        elif not is_empty(value):
            paths.append(key)
    return paths


def as_text_or_json(value: Any) -> str:
    """Converts any value to text. A string stays as it is, a list of strings is joined, and the rest becomes JSON."""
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
    """Yields the dotted path and the text of each field that holds text. Only the first item of a list is searched."""
    text = as_text(value)
    if text:
        yield path, text
    elif isinstance(value, list) and value:
        yield from paths_to_text(value[0], path)
    elif isinstance(value, dict) and path.count(".") < 8:
        for key, item in value.items():
            yield from paths_to_text(item, f"{path}.{key}" if path else key)


def header_advice(record: Any, path: Path) -> str | None:
    """If the column names of a CSV or TSV file look like data, returns advice to add a header row."""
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


def advice_for_record(record: Any, path: Path) -> str:
    """Returns advice for an error message: a command that would read this record's longest text, or all its texts."""
    about_the_header = header_advice(record, path)
    if about_the_header:
        return about_the_header
    if isinstance(record, dict) and "input_ids" in record:
        return token_ids_advice()

    texts = {}
    for name, text in paths_to_text(record):
        # Never suggest a preference pair's rejected reply.
        if name and len(name) < 100 and "rejected" not in name.lower():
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

    prose_fields = [name for name in texts if " " in texts[name] or not texts[name].isascii()]
    names = prose_fields if len(prose_fields) > 1 else list(texts)
    template = "--template " + shell_quote("\\n".join("{" + name + "}" for name in names[:6]))
    chat_advice = "for conversations, name the two fields with --prompt_field and --reply_field"
    if len(prose_fields) > 1:  # a single field might hold only the questions, without their answers
        return f"Try: {command} {template}  # for plain text; {chat_advice}"
    return f"Try: {command} {one_field}  # or, for several fields: {template}; {chat_advice}"


def missing_field_error(record: dict[str, Any], names: list[str], path: Path, place: str) -> NotRecords:
    """Returns the error for a record that has none of these fields."""
    existing = ", ".join(repr(key[:40]) for key in list(record)[:20])
    wanted = " or ".join(map(repr, names))
    return NotRecords(
        f"{path}, {place} has no field {wanted}. Its fields are: {existing}.\n{advice_for_record(record, path)}"
    )


def filled_template(record: dict[str, Any], template: str, path: Path, place: str) -> str:
    """Returns the text of --template, with the record's fields in place of their names."""

    def fill(match: re.Match) -> str:
        if not match[1]:  # a doubled brace
            return match[0][0]
        values = values_at(record, match[1])
        if not values:
            raise missing_field_error(record, [match[1]], path, place)
        texts = [str(value) if isinstance(value, int | float) else as_text(value) for value in values]
        if None in texts:
            raise NotRecords(f"{path}, {place}: the field {match[1]!r} is not text.\n{advice_for_record(record, path)}")
        return "\n".join(map(str, texts))

    return PLACEHOLDER.sub(fill, unescaped(template))


def texts_in(record: Any, read_options: ReadOptions, path: Path, place: str) -> list[str]:
    """Returns the documents in one record. There are several if a dotted path goes through a list of objects."""
    values = [None if record == {} else record]
    if isinstance(record, dict) and record:
        if read_options.template:
            return [filled_template(record, read_options.template, path, place)]
        names = wanted_names(read_options)
        for name in names:
            values = values_at(record, name)
            if values:
                break
        else:
            raise missing_field_error(record, names, path, place)
    texts = [as_text(value) for value in values]
    if None in texts:
        shown = reprlib.repr(values[texts.index(None)])
        raise NotRecords(f"{path}, {place}: {shown:.80} is not text.\n{advice_for_record(record, path)}")
    return [text or "" for text in texts]


def is_empty(value: Any) -> bool:
    if isinstance(value, str | list | dict):
        return not value
    return value is None or value != value  # pandas writes NaN for an empty cell


def is_blank(record: Any) -> bool:
    """Whether a record holds nothing at all, as a spreadsheet's empty row does."""
    values = record.values() if isinstance(record, dict) else [record]
    return all(is_empty(value.strip() if isinstance(value, str) else value) for value in values)


def as_bool(value: Any) -> bool | None:
    """Parses true, false, 1 or 0, whether as a JSON value or as a table's cell. Anything else gives None."""
    booleans = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    return booleans.get(str(value).strip().lower())


def is_boolean(value: Any) -> bool:
    """Whether a value is true or false. 0 and 1 do not count, since they may be class labels or scores."""
    return str(value).strip().lower() in ("true", "false")


def parse_if_json(value: Any) -> Any:
    """Parses a string that holds JSON, or a Python literal as pandas saves it in a cell. Other values are unchanged."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Some datasets encode their JSON twice.
        while isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
            try:
                value = json.loads(value)
            except ValueError:
                # Text that is not Python can cause warnings about invalid escape sequences.
                with warnings.catch_warnings(action="ignore"):
                    with_commas = MISSING_COMMA.sub(lambda found: found[1] or "}, {", value.strip())
                    # The round trip through JSON leaves only JSON's types, so that a tuple becomes a list.
                    value = json.loads(json.dumps(ast.literal_eval(with_commas)))
    return value


def depth_of(value: Any) -> int:
    """Returns how deeply a JSON value is nested."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 1
    return 1 + max(map(depth_of, value), default=0)


class FieldNames:
    """A table from each meaning, such as "prompt", to the names that datasets give a field with that meaning.

    Each keyword argument is a meaning. Its value is a tuple of names, or one string of names separated by spaces, in
    order of preference. chat_names.py has the tables.
    """

    def __init__(self, **table: str | tuple[str, ...]) -> None:
        self.table: dict[str, tuple[str, ...]] = {}
        for meaning, names in table.items():
            self.table[meaning] = tuple(names.split()) if isinstance(names, str) else names
        self.all = [name for names in self.table.values() for name in names]

    def replaced(self, changes: dict[str, tuple[str, ...]]) -> "FieldNames":
        """Returns a copy with new names for the meanings in `changes`. Those names lose any other meaning."""
        taken = {normalized(name) for names in changes.values() for name in names}
        table = {}
        for meaning, names in self.table.items():
            table[meaning] = tuple(name for name in names if normalized(name) not in taken)
        return FieldNames(**table | changes)


def normalized(name: str) -> str:
    """Returns a field's name without letter case, spaces, underscores or hyphens."""
    return re.sub(r"[\s_-]", "", name).lower() or name


@lru_cache(maxsize=1024)  # a file's records mostly have the same keys
def keys_by_meaning(keys: tuple[str, ...], names: FieldNames) -> dict[str, list[str]]:
    """Returns, for each meaning, the record's keys that have that meaning, in order of preference."""
    keys_by_name: dict[str, list[str]] = {}
    for key in keys:
        keys_by_name.setdefault(normalized(key), []).append(key)
    found = {}
    for meaning, known_names in names.table.items():
        found[meaning] = [key for name in known_names for key in keys_by_name.get(normalized(name), [])]
    return found


class Fields:
    """Looks up a JSON object's fields by meaning, such as "prompt", whatever the dataset calls them.

    `take` removes a field from `unused`. After a record has been read, `unused` therefore holds the non-empty fields
    that were ignored, which prepare.py reports to the user.
    """

    def __init__(self, value: Any, names: FieldNames) -> None:
        value = value if isinstance(value, dict) else {}
        self.keys = keys_by_meaning(tuple(value), names)
        self.unused = {key: item for key, item in value.items() if not is_empty(item)}

    def has(self, meaning: str) -> bool:
        """Whether the object has a field with this meaning, even an empty one."""
        return bool(self.keys[meaning])

    def peek(self, meaning: str) -> Any:
        """Returns the value of the preferred field with this meaning, or None. Empty and used fields are ignored."""
        for key in self.keys[meaning]:
            if key in self.unused:
                return self.unused[key]
        return None

    def take(self, meaning: str) -> Any:
        """Returns the same value as `peek`, and marks that field as used."""
        for key in self.keys[meaning]:
            if key in self.unused:
                return self.unused.pop(key)
        return None

    def take_all(self, meaning: str) -> list[Any]:
        """Returns the values of all the unused fields with this meaning, and marks those fields as used."""
        return [self.unused.pop(key) for key in self.keys[meaning] if key in self.unused]

    def unknown(self) -> list[str]:
        """Returns the unused keys that have no meaning in the table of names."""
        return [key for key in self.unused if not any(key in keys for keys in self.keys.values())]
