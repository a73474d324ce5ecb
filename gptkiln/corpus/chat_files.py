"""Reads files of conversations or prompts: detects which format a file holds, and yields its contents.

A "record" is one JSON value or one row of a table, and its "place" is its position for messages, such as "line 3".
`ReadOptions` holds the flags that say how to read files, such as --encoding and --prompt_field. `Fields` looks up a
record's fields by meaning, using the tables in chat_names.py. `file.in_folder` means that a file was found by searching
a folder, and not named by the user; such a file is skipped if it has no usable conversations.
"""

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
from gptkiln.common.options import PrepareOptions, ReadOptions
from gptkiln.corpus import choices, conversations, fields, named_fields, records, rendered, tables
from gptkiln.corpus.chat import Message, Tools, Unusable
from gptkiln.corpus.chat_names import RECORD_FIELDS
from gptkiln.corpus.conversations import Conversation, Format, fields_of, format_of
from gptkiln.corpus.fields import FieldNames, Fields
from gptkiln.corpus.named_splits import is_note
from gptkiln.corpus.sources import File, count_skipped, what_was_skipped
from gptkiln.corpus.turns import answers_in, is_certainly_message, is_turn, text_of, with_system

RECORDS_TO_INSPECT = 100  # how many of a file's first records are inspected to detect its format and fields
RECORD_LAYOUT_ADVICE = (
    "A record needs a list of `messages`, or a prompt and a reply, which --prompt_field and --reply_field can name."
)


def without_nulls(value: Any) -> Any:
    """Converts a value from a Parquet file to JSON's types, and drops the keys whose values are null.

    Parquet gives every object in a column the same keys. A call to one tool would therefore also have the arguments of
    all the other tools, set to null.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)  # such as a date


def parse_cell(cell: str, is_message: records.IsTurn) -> Any:
    """Returns the parsed messages if a table's cell holds messages as JSON, and otherwise the cell's text."""
    value = fields.parse_if_json(cell)
    first = value[0] if isinstance(value, list) and value else value
    return value if is_message(first) else cell


def records_with_all_fields(
    path: Path, read_options: ReadOptions, wanted_fields: list[str], is_message: records.IsTurn
) -> Iterator[tuple[str, Any]]:
    """Yields the place and all the fields of each record in a JSON, CSV or Parquet file, as JSON values.

    `wanted_fields` helps to find a table's header row. `is_message` tells whether a JSON value is one chat message.
    """
    kind = records.FORMATS[records.suffix(path.name)]
    if kind == "json":
        yield from records.json_values(path, read_options, is_message)
    elif kind == "parquet":
        for place, row in records.parquet_records(path, read_options, wanted_fields, whole=True):
            yield place, {name: without_nulls(value) for name, value in row.items()}
    else:
        for place, row in tables.csv_records(path, read_options, wanted_fields, strip_leading_spaces=True):
            cells = {name.strip(): cell for name, cell in row.items() if name.strip() or cell}
            yield place, {name: parse_cell(cell, is_message) for name, cell in cells.items()}


def nested_records(record: Any, wanted_fields: list[str]) -> list[Any]:
    """Returns the records inside a wrapper such as {"examples": [...]}, or [] if the value is itself a record."""
    if not isinstance(record, dict):
        return []
    keys = fields.keys_by_meaning(tuple(record), RECORD_FIELDS)
    if any(fields.values_at(record, name) for name in wanted_fields):
        return []
    if keys["turns"] or keys["prompt"] or keys["context"] or keys["system"]:
        return []
    if fields.values_at(record, "text") or fields.values_at(record, "content") or "chosen" in record:
        return []

    lists_of_records = []
    for value in record.values():
        if isinstance(value, list) and value and not is_turn(value[0]):
            first = Fields(value[0], RECORD_FIELDS)
            has_wanted_field = any(fields.values_at(value[0], name) for name in wanted_fields)
            if has_wanted_field or first.has("turns") or first.has("prompt") or first.has("chosen"):
                lists_of_records.append(value)
    return lists_of_records[0] if len(lists_of_records) == 1 else []


def records_in(
    path: Path, read_options: ReadOptions, wanted_fields: list[str], is_message: records.IsTurn = is_turn
) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in the file. A line of broken JSON yields its error."""
    if records.suffix(path.name) not in records.FORMATS:  # a plain text file has one prompt on each line
        for number, line in enumerate(records.decoded(path, read_options, by_line=True), 1):
            if line.strip():
                yield f"line {number}", line.removesuffix("\n")
        return
    for place, record in records_with_all_fields(path, read_options, wanted_fields, is_message):
        inner = nested_records(record, named_fields.prompt_and_reply_paths(read_options))
        if not inner:
            yield place, record
        for number, item in enumerate(inner, 1):
            yield f"record {number}", item


class MissingField(UserError):
    """A file lacks a field that a flag names."""


def open_records(
    path: Path, read_options: ReadOptions, names: FieldNames
) -> tuple[Iterator[tuple[str, Any]], FieldNames]:
    """Returns an iterator over a file's places and records, and the table of field names to read the records with.

    The first records are inspected to check that the fields which the flags name exist, and to decide whether columns
    named A, B and so on are the choices of a multiple-choice question.
    """
    all_records = records_in(path, read_options, [*named_fields.prompt_and_reply_paths(read_options), *names.all])
    inspected = list(itertools.islice(all_records, RECORDS_TO_INSPECT))
    first_records = [
        record for _, record in inspected if not (fields.is_blank(record) or isinstance(record, Exception))
    ]

    missing = named_fields.missing_path(first_records, read_options)
    if missing:
        existing = fields.non_empty_paths(first_records[0]) if isinstance(first_records[0], dict) else []
        description = (
            f"it has {', '.join(existing):.200}" if existing else "it has no fields at all, so leave out that flag"
        )
        fix = fields.header_advice(first_records[0], path)
        raise MissingField(
            f"{path} has no field {missing!r}; {description}{did_you_mean(missing, existing)}\n{fix or ''}".strip()
        )

    first_fields = [Fields(named_fields.with_standard_keys(record, read_options), names) for record in first_records]
    if choices.lettered_columns_are_choices(first_fields):
        names = names.replaced({"lettered_choices": choices.LETTERS})
    elif any(map(choices.choices_in_lettered_columns, first_fields)):
        say_once(
            f"{path}: the answers do not name the columns A and B, so those are not read as choices. "
            "If they are choices, call them option_a, option_b and so on"
        )
    return itertools.chain(inspected, all_records), names


@contextlib.contextmanager
def record_errors_as_unusable(record: Any) -> Iterator[None]:
    """Raises Unusable if the record is broken JSON, or if it is nested too deeply for the `with` block to read."""
    if isinstance(record, json.JSONDecodeError):
        raise Unusable(f"records with broken JSON ({record.msg.removesuffix(' at')})")
    try:
        yield
    except RecursionError:
        raise Unusable("records that are nested too deeply") from None


def split_by_rejected_reply(record: Any, names: FieldNames) -> list[Any]:
    """Splits a record that lists several rejected replies into one preference pair for each rejected reply."""
    keys = Fields(record, names).keys["rejected"]
    rejected_replies = answers_in(record[keys[0]]) if keys and isinstance(record[keys[0]], list) else []
    return [record | {keys[0]: reply} for reply in rejected_replies] or [record]


def format_of_record(record: Any, file: File, text_names: list[str]) -> Format | None:
    """Returns "text", "chat" or "preference", or None if the record does not show which it is."""
    if isinstance(record, dict) and rendered.is_rendered(record.get("text")):
        return "preference" if format_of(Fields(record, RECORD_FIELDS)) == "preference" else "chat"
    kind = format_of(fields_of(record, RECORD_FIELDS))
    has_text_field = isinstance(record, dict) and any(fields.values_at(record, name) for name in text_names)
    if not (has_text_field or isinstance(record, str)):
        return kind
    if kind:
        say(f"{file.name} is read by its text field; --format chat reads its conversations instead")
    elif is_certainly_message(record):
        say(f"{file.name} is read as text; for conversations, put each one's messages in a list")
    return "text"


def format_of_file(file: File, options: PrepareOptions) -> Format | None:
    """Returns "text", "chat" or "preference", according to the first record whose format is clear, or else None."""
    name = file.name.partition("@")[0] if file.remote else file.name  # a remote file's name ends with @revision
    if records.suffix(name) not in records.FORMATS:
        return "text"
    text_names = fields.wanted_names(options)
    # These names identify a table's header row, which may be below a title.
    for wanted_fields in (text_names, RECORD_FIELDS.all):
        with contextlib.suppress(UserError):  # the error is reported later, when the file is read in full
            found = records_in(file.fetch(), options, wanted_fields, is_certainly_message)
            for _, record in itertools.islice(found, RECORDS_TO_INSPECT):
                kind = format_of_record(record, file, text_names)
                if kind:
                    return kind
    return None


def format_of_files(files: list[File], options: PrepareOptions) -> Format:
    """Returns the format of the files, which the flags may dictate.

    With `--format auto`, it is "chat" or "preference" if some file has that format and no file has plain text.
    """
    if options.format != "auto" or options.prompt_field or options.reply_field:
        return "chat" if options.format == "auto" else options.format
    if options.text_field or options.template or options.separator:
        return "text"

    file_by_format: dict[Format, str] = {}  # the name of one file of each format
    for file in files:
        if not (file.in_folder and is_note(file.name)):  # a note is a file such as a README
            kind = format_of_file(file, options)
            if kind == "text":
                return kind
            if kind:
                file_by_format[kind] = file.name
        if file.remote:  # a Hugging Face dataset's files share one format, so we avoid downloading the rest
            break
    if len(file_by_format) > 1:
        raise UserError(
            f"{file_by_format['preference']} has preference pairs, "
            f"and {file_by_format['chat']} has plain conversations.\n"
            "Prepare them separately, or pass --format chat to take each pair's chosen reply."
        )
    return next(iter(file_by_format), "text")


def nothing_usable_error(path: Path, first_record: Any, reasons: Counter[str]) -> UserError:
    """Returns the error for a file in which every record was skipped. `reasons` counts why they were skipped."""
    if first_record is None or all(reason.startswith("empty records") for reason in reasons):
        return UserError(f"{path} has no records; give another file")
    fix = "Mend its records, or leave it out."
    if any(reason.startswith(rendered.ALREADY_RENDERED_REASON) for reason in reasons):
        fix = "Give each conversation as a list of `messages`, or pass --format text to train on it as plain text."
    elif any(reason.startswith("records that are not") for reason in reasons):
        fix = fields.header_advice(first_record, path) or RECORD_LAYOUT_ADVICE
    return UserError("; ".join([f"{path} has no usable conversation", *what_was_skipped(reasons)]) + f".\n{fix}")


def conversation_from(
    record: Any, read_options: ReadOptions, names: FieldNames, as_pair: bool, is_quiz: bool
) -> Conversation:
    """Converts one record to a Conversation as the flags say, and attaches the record's original fields."""
    system = read_options.system if isinstance(read_options, PrepareOptions) else None
    standardized = named_fields.with_standard_keys(record, read_options)
    if is_prompts_format(read_options):
        conversation = conversations.prompt_with_answers(standardized, names, system)
    else:
        conversation = conversations.conversation_in(standardized, names, as_pair, is_quiz)
        conversation.messages = with_system(conversation.messages, system)
    if isinstance(record, dict):
        conversation.record = record
    return conversation


def is_prompts_format(read_options: ReadOptions) -> bool:
    return isinstance(read_options, PrepareOptions) and read_options.format == "prompts"


def conversations_in(
    file: File, read_options: ReadOptions, skipped: Counter[str], as_pairs: bool, is_quiz: bool
) -> Iterator[Conversation]:
    """Yields the usable conversations of one file, and counts the others in `skipped`."""
    path = file.fetch()
    if records.suffix(path.name) not in records.FORMATS:
        if file.in_folder:
            skipped["files without conversations"] += 1
            return
        if not is_prompts_format(read_options):
            raise UserError(f"{path} has no records; conversations come in JSON, JSONL, CSV, TSV or Parquet")
    try:
        all_records, names = open_records(
            path, read_options, named_fields.field_names_for(read_options, as_pairs, is_prompts_format(read_options))
        )
    except MissingField as error:
        if not file.in_folder:
            raise
        count_skipped(skipped, f"files without a field that a flag names ({first_line(error)})", str(path))
        return

    first_record = None
    any_usable = False
    skipped_in_file: Counter[str] = Counter()
    for line, original_record in all_records:
        place = f"{path}, {line}"
        if first_record is None:
            first_record = original_record
        for record in split_by_rejected_reply(original_record, names) if as_pairs else [original_record]:
            try:
                with record_errors_as_unusable(record):
                    conversation = conversation_from(record, read_options, names, as_pairs, is_quiz)
            except choices.AmbiguousAnswer as reason:
                raise UserError(f"{place}: {reason}") from None
            except Unusable as reason:
                count_skipped(skipped, str(reason), place)
                count_skipped(skipped_in_file, str(reason), place)
                continue
            conversation.place = place
            any_usable = True
            yield conversation
    if not any_usable and not file.in_folder:
        raise nothing_usable_error(path, first_record, skipped_in_file)


def read_conversations(
    files: Iterable[File],
    read_options: ReadOptions,
    skipped: Counter[str],
    as_pairs: bool = False,
    is_quiz: bool = False,
) -> Iterator[tuple[File, Conversation]]:
    """Yields each usable conversation with its file, and counts the unusable ones in `skipped`, by reason.

    `as_pairs` reads preference pairs. `is_quiz` reads questions for evaluation, which may have several correct answers.
    """
    for file in files:
        for conversation in conversations_in(file, read_options, skipped, as_pairs, is_quiz):
            yield file, conversation


@dataclass
class Prompt:
    """One record of sample.py's --prompts."""

    place: str
    record: dict[str, Any]
    messages: list[Message]
    tools: Tools = None
    problem: str | None = None  # why the record has no usable prompt, if it has none


def rendered_text(record: Any, names: FieldNames) -> str | None:
    """Returns the record's prompt or text if it is the output of a chat template, and otherwise None."""
    candidates = [record, Fields(record, names).peek("prompt"), *fields.values_at(record, "text")]
    return next(filter(rendered.is_rendered, candidates), None)


def read_prompts(path: Path, read_options: ReadOptions, is_chat: bool) -> Iterator[Prompt]:
    """Yields a Prompt for each line or record: its messages without a final reply, or its text as a user's message."""
    all_records, names = open_records(path, read_options, named_fields.field_names_for(read_options, as_prompts=True))
    for place, record in all_records:
        if fields.is_blank(record):
            continue
        prompt = Prompt(place, record={}, messages=[])
        if isinstance(record, dict):
            prompt.record = record
        elif not isinstance(record, Exception):
            prompt.record = {"prompt": record}

        try:
            with record_errors_as_unusable(record):
                standardized = named_fields.with_standard_keys(record, read_options)
                text = None if is_chat else rendered_text(standardized, names)
                if text:  # without --chat, already rendered text is continued unchanged
                    prompt.messages = [{"role": "user", "content": text_of(text)}]
                else:
                    prompt.messages, prompt.tools = conversations.prompt_in(standardized, names, unused=[])
        except Unusable as reason:
            prompt.problem = f"it is one of the {reason}"
            missing = named_fields.missing_path([record], read_options) if isinstance(record, dict) else None
            if missing in named_fields.prompt_paths(read_options):
                prompt.problem = f"it has no field {missing!r}"
        yield prompt
