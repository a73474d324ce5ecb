"""Reads files of conversations or prompts, for every command: which kind a file holds, and each of its records."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common.messages import first_line, say
from gptkiln.common.options import PrepareOptions, Reading
from gptkiln.corpus import choices, conversations, fields, records, rendered
from gptkiln.corpus.chat import Message, Tools, Unusable
from gptkiln.corpus.chat_names import RECORD
from gptkiln.corpus.conversations import Conversation, Format, fields_of, format_of
from gptkiln.corpus.fields import Fields, Names
from gptkiln.corpus.sources import File, count_skipped, is_note, what_was_skipped
from gptkiln.corpus.turns import answers_in, is_surely_turn, is_turn

RECORDS_TO_DECIDE = 100  # so many empty or odd records may stand before the one that shows what a file holds
SHAPES = (
    "A record needs a list of `messages`, or a prompt and a reply, which --prompt_field and --reply_field can name."
)


def inner_records(record: Any, names: Names) -> list[Any]:
    """The records that a file keeps under one key, as in {"examples": [...]}, or none if this is itself a record."""
    keys = fields.keys_by_meaning(tuple(record), names) if isinstance(record, dict) else None
    if not keys or keys["turns"] or keys["prompt"] or keys["context"] or keys["system"]:
        return []
    if fields.values_at(record, "text") or fields.values_at(record, "content") or "chosen" in record:
        return []
    lists = [value for value in record.values() if isinstance(value, list) and value]
    lists = [x for x in lists if not is_turn(x[0]) and any(map(Fields(x[0], names).has, ("turns", "prompt", "chosen")))]
    return lists[0] if len(lists) == 1 else []


def records_in(
    path: Path, reading: Reading, names: Names, wanted: list[str], turn_test: records.IsTurn = is_turn
) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in the file. A line of broken JSON yields its error."""
    if records.suffix(path.name) not in records.FORMATS:  # a prompt on each line
        lines = enumerate(records.decoded(path, reading, by_line=True), 1)
        yield from ((f"line {number}", line.removesuffix("\n")) for number, line in lines if line.strip())
        return
    for place, record in records.whole_records(path, reading, wanted, turn_test):
        if inner := inner_records(record, names):
            yield from ((f"record {number}", item) for number, item in enumerate(inner, 1))
        else:
            yield place, record


@contextlib.contextmanager
def reading_a_record(record: Any) -> Iterator[None]:
    """Whatever is wrong with a record comes out as Unusable."""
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


def format_of_file(file: File, options: PrepareOptions) -> Format | None:
    """Returns "text", "chat" or "preference", after the file's first record that is one of them."""
    if records.suffix(file.name.partition("@")[0] if file.remote else file.name) not in records.FORMATS:
        return "text"
    text_names = fields.wanted_names(options)
    for wanted in (text_names, RECORD.all):  # a table's header is found by these names, below any title
        with contextlib.suppress(UserError):  # reading it will say what is wrong
            found = records_in(file.fetch(), options, RECORD, wanted, is_surely_turn)
            for _, (_, record) in zip(range(RECORDS_TO_DECIDE), found, strict=False):
                if isinstance(record, dict) and rendered.is_rendered(record.get("text")):
                    return "preference" if format_of(Fields(record, RECORD)) == "preference" else "chat"
                kind = format_of(fields_of(record, RECORD))
                if isinstance(record, str) or (
                    isinstance(record, dict) and any(fields.values_at(record, name) for name in text_names)
                ):
                    if kind:
                        say(f"{file.name} is read by its text field; --format chat reads its conversations instead")
                    elif is_surely_turn(record):
                        say(f"{file.name} is read as text; for conversations, put each one's messages in a list")
                    return "text"
                if kind:
                    return kind
    return None


def format_of_files(files: list[File], options: PrepareOptions) -> Format:
    """With `--format auto`, the files hold conversations if some file does, and none has what would be read as text."""
    if options.format != "auto" or options.prompt_field or options.reply_field:
        return "chat" if options.format == "auto" else options.format
    if options.text_field or options.template or options.separator:
        return "text"
    found: dict[Format, str] = {}
    for file in files:
        if not (file.in_folder and is_note(file)):
            if (kind := format_of_file(file, options)) == "text":
                return kind
            found |= {kind: file.name} if kind else {}
        if file.remote:  # a dataset's files are alike, and each would have to be downloaded
            break
    if len(found) > 1:
        raise UserError(
            f"{found['preference']} has preference pairs, and {found['chat']} has plain conversations.\n"
            "Prepare them apart, or pass --format chat to take each pair's chosen reply."
        )
    return next(iter(found), "text")


def why_nothing_is_usable(path: Path, first: Any, reasons: Counter[str]) -> UserError:
    if first is None or reasons.total() == sum(count for x, count in reasons.items() if x.startswith("empty rec")):
        return UserError(f"{path} has no records; give another file")
    fix = "Mend its records, or leave it out."
    if any(reason.startswith(rendered.BY_ANOTHER_TEMPLATE) for reason in reasons):
        fix = "Give each conversation as a list of `messages`, or pass --format text to learn the markers' letters."
    elif any("are not" in reason for reason in reasons):
        fix = fields.header_advice(first, path) or SHAPES
    return UserError("; ".join([f"{path} has no usable conversation", *what_was_skipped(reasons)]) + f".\n{fix}")


def read_conversations(
    files: Iterable[File], reading: Reading, skipped: Counter[str], as_pairs: bool = False, is_quiz: bool = False
) -> Iterator[tuple[File, Conversation]]:
    names = conversations.names_for(reading, as_pairs)
    for file in files:
        path, first, any_usable, in_file = file.fetch(), None, False, Counter[str]()
        has_prompts = isinstance(reading, PrepareOptions) and reading.format == "prompts"
        if records.suffix(path.name) not in records.FORMATS and (file.in_folder or not has_prompts):
            if not file.in_folder:
                raise UserError(f"{path} has no records; conversations come in JSON, JSONL, CSV, TSV or Parquet")
            skipped["files without conversations"] += 1
            continue
        for place, whole in records_in(path, reading, names, names.all):
            first = whole if first is None else first
            for record in with_one_rejected_reply(whole, names) if as_pairs else [whole]:
                try:
                    with reading_a_record(record):
                        if has_prompts:
                            conversation = conversations.prompt_with_fields(record, names)
                        else:
                            conversation = conversations.conversation_in(record, names, as_pairs, is_quiz)
                except choices.Ambiguous as reason:
                    raise UserError(f"{path}, {place}: {reason}") from None
                except Unusable as reason:
                    for tally in (skipped, in_file):
                        count_skipped(tally, str(reason), f"{path}, {place}")
                    continue
                conversation.place, any_usable = f"{path}, {place}", True
                yield file, conversation
        if not any_usable and not file.in_folder:
            raise why_nothing_is_usable(path, first, in_file)


@dataclass
class Prompt:
    """One record of sample.py's --prompts."""

    place: str
    record: dict[str, Any]
    messages: list[Message]
    tools: Tools = None
    problem: str | None = None  # why it cannot be answered


def read_prompts(path: Path, reading: Reading, is_chat: bool) -> Iterator[Prompt]:
    """Yields each line or record with what it asks: its messages but a last reply, or its text as a user's message."""
    if records.suffix(path.name) not in records.FORMATS:
        for number, line in enumerate(records.decoded(path, reading, by_line=True), 1):
            if (text := line.removesuffix("\n")).strip():
                yield Prompt(f"line {number}", {"prompt": text}, [{"role": "user", "content": text}])
        return
    names = conversations.names_for(reading)
    for place, record in records_in(path, reading, names, [*names.all, *fields.wanted_names(reading)]):
        if fields.is_blank(record):
            continue
        own = record if isinstance(record, dict) else {} if isinstance(record, Exception) else {"prompt": record}
        try:
            with reading_a_record(record):
                is_named = isinstance(record, dict) and (reading.text_field or reading.template)
                asked = "\n".join(fields.texts_in(record, reading, path, place)) if is_named else record
                prompt = Prompt(place, own, *conversations.prompt_in(asked, names, is_chat))
        except fields.NotRecords as error:
            prompt = Prompt(place, own, [], problem=first_line(error))
        except Unusable as reason:
            prompt = Prompt(place, own, [], problem=f"it is one of the {reason}")
        yield prompt
