"""Reads files of conversations or prompts, for every command: which kind a file holds, and each of its records."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common.flags import did_you_mean
from gptkiln.common.messages import first_line, say, say_once
from gptkiln.common.options import PrepareOptions, Reading
from gptkiln.corpus import choices, conversations, fields, named_fields, records, rendered, tables
from gptkiln.corpus.chat import Message, Tools, Unusable
from gptkiln.corpus.chat_names import RECORD
from gptkiln.corpus.conversations import Conversation, Format, fields_of, format_of
from gptkiln.corpus.fields import Fields, Names
from gptkiln.corpus.named_splits import is_note
from gptkiln.corpus.sources import File, count_skipped, what_was_skipped
from gptkiln.corpus.turns import answers_in, is_surely_turn, is_turn, text_of, with_system

RECORDS_TO_DECIDE = 100  # so many empty or odd records may stand before the one that shows what a file holds
SHAPES = (
    "A record needs a list of `messages`, or a prompt and a reply, which --prompt_field and --reply_field can name."
)


def without_nulls(value: Any) -> Any:
    """Returns a value from a Parquet file as a JSON file would have it.

    Parquet gives every object in a column the same keys, so a tool call would have the other tools' arguments, as null.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)  # such as a date


def from_cell(cell: str, turn_test: records.IsTurn) -> Any:
    """Returns the messages that a table's cell spells out, or else the cell's text."""
    value = fields.parsed(cell)
    first = value[0] if isinstance(value, list) and value else value
    return value if turn_test(first) else cell


def whole_records(
    path: Path, reading: Reading, wanted: list[str], turn_test: records.IsTurn
) -> Iterator[tuple[str, Any]]:
    """Yields each record of a JSON, CSV or Parquet file with every field, as it would be in a JSON file."""
    kind = records.FORMATS[records.suffix(path.name)]
    if kind == "json":
        yield from records.json_values(path, reading, turn_test)
    elif kind == "parquet":
        for place, row in records.parquet_records(path, reading, wanted, whole=True):
            yield place, {name: without_nulls(value) for name, value in row.items()}
    else:
        for place, row in tables.csv_records(path, reading, wanted, may_trim=True):
            cells = {name.strip(): cell for name, cell in row.items() if name.strip() or cell}
            yield place, {name: from_cell(cell, turn_test) for name, cell in cells.items()}


def inner_records(record: Any, wanted: list[str]) -> list[Any]:
    """Returns the records that a file keeps under one key, as in {"examples": [...]}, or none if this is a record."""
    if not isinstance(record, dict):
        return []
    keys = fields.keys_by_meaning(tuple(record), RECORD)
    if any(fields.values_at(record, name) for name in wanted):
        return []
    if keys["turns"] or keys["prompt"] or keys["context"] or keys["system"]:
        return []
    if fields.values_at(record, "text") or fields.values_at(record, "content") or "chosen" in record:
        return []

    lists_of_records = []
    for value in record.values():
        if isinstance(value, list) and value and not is_turn(value[0]):
            first = Fields(value[0], RECORD)
            has_wanted_field = any(fields.values_at(value[0], name) for name in wanted)
            if has_wanted_field or first.has("turns") or first.has("prompt") or first.has("chosen"):
                lists_of_records.append(value)
    return lists_of_records[0] if len(lists_of_records) == 1 else []


def records_in(
    path: Path, reading: Reading, wanted: list[str], turn_test: records.IsTurn = is_turn
) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in the file. A line of broken JSON yields its error."""
    if records.suffix(path.name) not in records.FORMATS:  # a prompt on each line
        for number, line in enumerate(records.decoded(path, reading, by_line=True), 1):
            if line.strip():
                yield f"line {number}", line.removesuffix("\n")
        return
    for place, record in whole_records(path, reading, wanted, turn_test):
        inner = inner_records(record, named_fields.all_paths(reading))
        if not inner:
            yield place, record
        for number, item in enumerate(inner, 1):
            yield f"record {number}", item


class MissingField(UserError):
    """A file lacks a field that a flag names."""


def open_records(path: Path, reading: Reading, names: Names) -> tuple[Iterator[tuple[str, Any]], Names]:
    """Returns a file's records with their places, and the table of names to read them by.

    The first records show whether the fields that the flags name exist, and whether columns A and B are choices.
    """
    found = records_in(path, reading, [*named_fields.all_paths(reading), *names.all])
    start = list(itertools.islice(found, RECORDS_TO_DECIDE))
    first_records = [record for _, record in start if not (fields.is_blank(record) or isinstance(record, Exception))]

    missing = named_fields.missing_path(first_records, reading)
    if missing:
        there = fields.leaf_paths(first_records[0]) if isinstance(first_records[0], dict) else []
        has = f"it has {', '.join(there):.200}" if there else "it has no fields at all, so leave out that flag"
        fix = fields.header_advice(first_records[0], path)
        raise MissingField(f"{path} has no field {missing!r}; {has}{did_you_mean(missing, there)}\n{fix or ''}".strip())

    first_fields = [Fields(named_fields.with_named_fields(record, reading), names) for record in first_records]
    if choices.answers_name_the_columns(first_fields):
        names = names.replaced({"lettered_choices": choices.LETTERS})
    elif any(map(choices.lettered_columns, first_fields)):
        say_once(
            f"{path}: the answers do not name the columns A and B, so those are not read as choices. "
            "If they are choices, call them option_a, option_b and so on"
        )
    return itertools.chain(start, found), names


@contextlib.contextmanager
def reading_a_record(record: Any) -> Iterator[None]:
    """Turns whatever is wrong with a record into Unusable."""
    if isinstance(record, json.JSONDecodeError):
        raise Unusable(f"records with broken JSON ({record.msg.removesuffix(' at')})")
    try:
        yield
    except RecursionError:
        raise Unusable("records that are nested too deeply") from None


def with_one_rejected_reply(record: Any, names: Names) -> list[Any]:
    """A record that lists several rejected replies stands for a pair with each."""
    keys = Fields(record, names).keys["rejected"]
    worse = answers_in(record[keys[0]]) if keys and isinstance(record[keys[0]], list) else []
    return [record | {keys[0]: reply} for reply in worse] or [record]


def format_of_record(record: Any, file: File, text_names: list[str]) -> Format | None:
    """Returns "text", "chat" or "preference", or None if the record does not show which it is."""
    if isinstance(record, dict) and rendered.is_rendered(record.get("text")):
        return "preference" if format_of(Fields(record, RECORD)) == "preference" else "chat"
    kind = format_of(fields_of(record, RECORD))
    has_text_field = isinstance(record, dict) and any(fields.values_at(record, name) for name in text_names)
    if not (has_text_field or isinstance(record, str)):
        return kind
    if kind:
        say(f"{file.name} is read by its text field; --format chat reads its conversations instead")
    elif is_surely_turn(record):
        say(f"{file.name} is read as text; for conversations, put each one's messages in a list")
    return "text"


def format_of_file(file: File, options: PrepareOptions) -> Format | None:
    """Returns "text", "chat" or "preference", after the file's first record that is one of them."""
    name = file.name.partition("@")[0] if file.remote else file.name
    if records.suffix(name) not in records.FORMATS:
        return "text"
    text_names = fields.wanted_names(options)
    for wanted in (text_names, RECORD.all):  # a table's header is found by these names, below any title
        with contextlib.suppress(UserError):  # reading it will say what is wrong
            found = records_in(file.fetch(), options, wanted, is_surely_turn)
            for _, record in itertools.islice(found, RECORDS_TO_DECIDE):
                kind = format_of_record(record, file, text_names)
                if kind:
                    return kind
    return None


def format_of_files(files: list[File], options: PrepareOptions) -> Format:
    """With `--format auto`, the files hold conversations if some file does, and none has what would be read as text."""
    if options.format != "auto" or options.prompt_field or options.reply_field:
        return "chat" if options.format == "auto" else options.format
    if options.text_field or options.template or options.separator:
        return "text"

    found: dict[Format, str] = {}  # a file of each format
    for file in files:
        if not (file.in_folder and is_note(file.name)):
            kind = format_of_file(file, options)
            if kind == "text":
                return kind
            if kind:
                found[kind] = file.name
        if file.remote:  # a dataset's files are alike, and each would have to be downloaded
            break
    if len(found) > 1:
        raise UserError(
            f"{found['preference']} has preference pairs, and {found['chat']} has plain conversations.\n"
            "Prepare them apart, or pass --format chat to take each pair's chosen reply."
        )
    return next(iter(found), "text")


def why_nothing_is_usable(path: Path, first: Any, reasons: Counter[str]) -> UserError:
    """Returns the error for a file whose every record was skipped. `first` is its first record."""
    if first is None or all(reason.startswith("empty records") for reason in reasons):
        return UserError(f"{path} has no records; give another file")
    fix = "Mend its records, or leave it out."
    if any(reason.startswith(rendered.BY_ANOTHER_TEMPLATE) for reason in reasons):
        fix = "Give each conversation as a list of `messages`, or pass --format text to learn the markers' letters."
    elif any(reason.startswith("records that are not") for reason in reasons):
        fix = fields.header_advice(first, path) or SHAPES
    return UserError("; ".join([f"{path} has no usable conversation", *what_was_skipped(reasons)]) + f".\n{fix}")


def conversation_from(record: Any, reading: Reading, names: Names, as_pair: bool, is_quiz: bool) -> Conversation:
    """Reads one record as the flags say, and keeps its fields with it."""
    system = reading.system if isinstance(reading, PrepareOptions) else None
    named = named_fields.with_named_fields(record, reading)
    if are_prompts(reading):
        conversation = conversations.prompt_with_answers(named, names, system)
    else:
        conversation = conversations.conversation_in(named, names, as_pair, is_quiz)
        conversation.messages = with_system(conversation.messages, system)
    if isinstance(record, dict):
        conversation.record = record
    return conversation


def are_prompts(reading: Reading) -> bool:
    return isinstance(reading, PrepareOptions) and reading.format == "prompts"


def conversations_in(
    file: File, reading: Reading, skipped: Counter[str], as_pairs: bool, is_quiz: bool
) -> Iterator[Conversation]:
    """Yields the usable conversations of one file, and counts the others in `skipped`."""
    path = file.fetch()
    if records.suffix(path.name) not in records.FORMATS:
        if file.in_folder:
            skipped["files without conversations"] += 1
            return
        if not are_prompts(reading):
            raise UserError(f"{path} has no records; conversations come in JSON, JSONL, CSV, TSV or Parquet")
    try:
        found, names = open_records(path, reading, named_fields.names_for(reading, as_pairs, are_prompts(reading)))
    except MissingField as error:
        if not file.in_folder:
            raise
        count_skipped(skipped, f"files without a field that a flag names ({first_line(error)})", str(path))
        return

    first = None
    any_usable = False
    skipped_here: Counter[str] = Counter()
    for line, whole in found:
        place = f"{path}, {line}"
        if first is None:
            first = whole
        for record in with_one_rejected_reply(whole, names) if as_pairs else [whole]:
            try:
                with reading_a_record(record):
                    conversation = conversation_from(record, reading, names, as_pairs, is_quiz)
            except choices.Ambiguous as reason:
                raise UserError(f"{place}: {reason}") from None
            except Unusable as reason:
                count_skipped(skipped, str(reason), place)
                count_skipped(skipped_here, str(reason), place)
                continue
            conversation.place = place
            any_usable = True
            yield conversation
    if not any_usable and not file.in_folder:
        raise why_nothing_is_usable(path, first, skipped_here)


def read_conversations(
    files: Iterable[File], reading: Reading, skipped: Counter[str], as_pairs: bool = False, is_quiz: bool = False
) -> Iterator[tuple[File, Conversation]]:
    """Yields each usable conversation with its file. In a quiz, a question may have several right answers."""
    for file in files:
        for conversation in conversations_in(file, reading, skipped, as_pairs, is_quiz):
            yield file, conversation


@dataclass
class Prompt:
    """One record of sample.py's --prompts."""

    place: str
    record: dict[str, Any]
    messages: list[Message]
    tools: Tools = None
    problem: str | None = None  # why it cannot be answered


def rendered_text(record: Any, names: Names) -> str | None:
    """Returns the record's prompt or text, if a chat template has already written it."""
    candidates = [record, Fields(record, names).peek("prompt"), *fields.values_at(record, "text")]
    return next(filter(rendered.is_rendered, candidates), None)


def read_prompts(path: Path, reading: Reading, is_chat: bool) -> Iterator[Prompt]:
    """Yields each line or record with what it asks: its messages but a last reply, or its text as a user's message."""
    found, names = open_records(path, reading, named_fields.names_for(reading, as_prompts=True))
    for place, record in found:
        if fields.is_blank(record):
            continue
        prompt = Prompt(place, record={}, messages=[])
        if isinstance(record, dict):
            prompt.record = record
        elif not isinstance(record, Exception):
            prompt.record = {"prompt": record}

        try:
            with reading_a_record(record):
                asked = named_fields.with_named_fields(record, reading)
                text = None if is_chat else rendered_text(asked, names)
                if text:  # without --chat, it is to be continued as it stands
                    prompt.messages = [{"role": "user", "content": text_of(text)}]
                else:
                    prompt.messages, prompt.tools = conversations.prompt_in(asked, names, unused=[])
        except Unusable as reason:
            prompt.problem = f"it is one of the {reason}"
            missing = named_fields.missing_path([record], reading) if isinstance(record, dict) else None
            if missing in named_fields.prompt_paths(reading):
                prompt.problem = f"it has no field {missing!r}"
        yield prompt
