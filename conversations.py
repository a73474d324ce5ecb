"""Prepares chat data: recognises conversations in the usual dataset formats, and writes their tokens and masks.

prepare.py calls this in place of its path for plain text. records.py reads the records, and chat.py applies the chat
template to each conversation.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import chat
import fields
import records
import shards
from chat import Message, Unusable
from holdout import key_of
from messages import UserError, say
from options import PrepareOptions
from shards import ShardWriter
from sources import ABOUT_THE_SET, File
from storage import sync
from tokenizer import Tokenizer, default_vocabulary, from_chars, train_bpe, without_surrogates

LISTS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("prompt", "completion"), ("prompt", "response"), ("question", "answer"))
OTHER_FIELDS = ("input", "context", "history", "system", "tools", "images")
FIELDS = [*LISTS, *dict.fromkeys(name for pair in PAIRS for name in pair), *OTHER_FIELDS]
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
TOOL_ROLES = ("tool", "function", "function_call", "observation", "ipython")
SAMPLE_CHARS = 4_000_000  # the most text that a vocabulary is trained on
MAX_TURNS = 1000  # finding the targets renders a conversation again for each turn


def field_value(record: dict[str, Any], name: str) -> Any:
    """Returns a field of the record. In a CSV file, a list of messages is stored as JSON, so that is parsed."""
    value = next((record[key] for key in fields.matching(record, name)), None)
    if isinstance(value, str) and name in (*LISTS, "history", "tools", "images"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_conversation(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    has_pair = any(all(fields.matching(record, name) for name in pair) for pair in PAIRS)
    return has_pair or any(isinstance(field_value(record, name), list) for name in LISTS)


def text_of(content: Any, place: str) -> str:
    """A message's content is a string, or a list of parts."""
    if isinstance(content, list):
        between = "\n" if all(isinstance(part, str) for part in content) else ""  # bare strings are lines
        return between.join(text_of(part, place) for part in content)
    if isinstance(content, dict) and content.get("type", "text") == "text" and "text" in content:
        return text_of(content["text"], place)
    if isinstance(content, dict):
        kind = content.get("type", "object")
        raise UserError(f"{place} has content of the type {kind!r:.40}, and gptkiln trains on text alone; remove it")
    return "" if content is None else without_surrogates(str(content)).replace("\r\n", "\n")


def turns_of(record: dict[str, Any], place: str) -> list[Any]:
    """Returns a record's list of turns, building one if it is in the Alpaca or the prompt/completion format."""
    for name in LISTS:
        if isinstance(turns := field_value(record, name), list):
            return turns
    asked, answered = next(pair for pair in PAIRS if all(fields.matching(record, name) for name in pair))
    prompt, reply = field_value(record, asked), field_value(record, answered)
    if all(
        isinstance(part, list) and part and isinstance(part[0], dict) and "role" in part[0] for part in (prompt, reply)
    ):
        return prompt + reply
    if isinstance(reply, list) and len(reply) > 1 and answered == "answer":
        raise UserError(f"{place} has several answers; keep the one that the model should give")
    parts = (text_of(field_value(record, name), place) for name in (asked, "input", "context"))
    prompt, history = "\n\n".join(part for part in parts if part.strip()), field_value(record, "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"{place} has a history that is not a list of [question, reply] pairs")
    pairs = [*history, [prompt, reply]]
    return [{"role": role, "content": x} for pair in pairs for role, x in zip(("user", "assistant"), pair, strict=True)]


def messages_in(record: Any, place: str) -> list[Message]:
    """Returns the messages up to the assistant's last reply. `place` is the record's file and line, for errors."""
    if not is_conversation(record):
        raise UserError(
            f"{place} is not a conversation.\nA record needs `messages`, `conversations`, `instruction` and `output`, "
            "`prompt` and `completion`, or `question` and `answer`."
        )
    if extra := next((name for name in ("tools", "images") if field_value(record, name)), None):
        raise UserError(f"{place} has {extra}, and gptkiln trains on text alone; remove those conversations")
    messages = []
    for turn in turns_of(record, place):
        if not isinstance(turn, dict):
            raise UserError(f"{place} has a message that is not an object with a `role` and a `content`")
        role = str(turn.get("role") or turn.get("from")).strip().lower()
        if role in TOOL_ROLES or turn.get("tool_calls") or turn.get("function_call"):
            raise UserError(f"{place} has a tool call, and gptkiln trains on text alone; remove those conversations")
        if role not in ROLES:
            raise Unusable("conversations with an unknown role")
        if ROLES[role] == "assistant" and turn.get("weight") == 0:
            raise Unusable("conversations with a reply of weight 0")
        content = text_of(turn.get("content", turn.get("value")), place)
        if thinking := text_of(turn.get("reasoning_content"), place):
            content = f"<think>\n{thinking.strip()}\n</think>\n\n{content}"
        messages.append({"role": ROLES[role], "content": content})
    if (system := text_of(field_value(record, "system"), place)) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})

    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies or replies == [0]:
        raise Unusable("conversations with no reply")
    if any(not messages[number]["content"].strip() for number in replies):
        raise Unusable("conversations with an empty reply")
    if any(message["role"] == "user" and not message["content"].strip() for message in messages[: replies[-1]]):
        raise Unusable("conversations with an empty question")
    if replies[-1] >= MAX_TURNS:
        raise Unusable(f"conversations of more than {MAX_TURNS:,} turns")
    return messages[: replies[-1] + 1]


def holds_conversations(files: list[File], options: PrepareOptions) -> bool:
    """With `--format auto`: whether some file has conversations, and none has what would be read as text."""
    if options.format != "auto" or options.text_field or options.template or options.separator:
        return options.format == "chat"
    found = False
    for file in files:
        if file.in_folder and ABOUT_THE_SET.fullmatch(Path(file.name).name):
            continue
        if records.suffix(file.name.partition("@")[0] if file.remote else file.name) not in records.FORMATS:
            return False
        wanted = fields.wanted_names(options)
        with contextlib.suppress(records.NotRecords):
            _, record = next(records.records_in(file.fetch(), options, wanted), ("", {}))
            if not isinstance(record, dict) or any(fields.values_at(record, name) for name in wanted):
                if is_conversation(record):
                    say(f"{file.name} is read by its text field; --format chat reads its conversations instead")
                return False
        with contextlib.suppress(UserError):  # a table's header is found by these names, below any title
            _, record = next(records.records_in(file.fetch(), options, FIELDS), ("", {}))
            found |= is_conversation(record)
        if file.remote:  # a dataset's files are alike, and each would have to be downloaded
            break
    return found


def read_conversations(
    files: list[File], options: PrepareOptions, skipped: Counter[str]
) -> Iterator[tuple[File, list[Message]]]:
    for file in files:
        path = file.fetch()
        if records.suffix(path.name) not in records.FORMATS:
            if not file.in_folder:
                raise UserError(f"{path} has no records; conversations come in JSON, JSONL, CSV, TSV or Parquet")
            skipped["files without conversations"] += 1
            continue
        for number, (place, record) in enumerate(records.records_in(path, options, FIELDS)):
            if number == 0 and file.in_folder and not is_conversation(record):
                skipped["files without conversations"] += 1
                break
            if isinstance(record, dict) and not any(record.values()):
                skipped["empty records"] += 1
                continue
            try:
                yield file, messages_in(record, f"{path}, {place}")
            except Unusable as reason:
                skipped[str(reason)] += 1


def opening_key(messages: list[Message]) -> int:
    """Hashes the first question, so that conversations which open alike land in the same split."""
    return key_of(next((message["content"] for message in messages if message["role"] == "user"), ""))


def survey(files: list[File], options: PrepareOptions, fraction: float) -> tuple[set[int], list[str], set[str]]:
    """Reads the data once. Returns the held-out keys, a sample of the training text, and all the characters."""
    keys, sample, alphabet, chars = list[int](), list[tuple[int, str]](), set("system\nuser\nassistant"), 0
    for file, messages in read_conversations(files, options, Counter()):
        keys.append(opening_key(messages))
        text = "".join(f"{message['role']}\n{message['content']}\n" for message in messages)
        alphabet.update(text if options.tokenizer == "char" else "")
        if (chars := chars + len(text)) < SAMPLE_CHARS and file.split != "val":
            sample.append((keys[-1] if not file.split else 2**64, text))
        if options.max_tokens and chars > 8 * options.max_tokens:
            break
    # Copies of an opening stay together, so a very common one stays in training. The last always does.
    copies, room, held_out = Counter(keys), max(1, round(len(keys) * fraction)), set[int]()
    for key in sorted(copies)[:-1]:
        if copies[key] <= room:
            held_out.add(key)
            room -= copies[key]
    if not held_out and len(copies) > 1:
        held_out.add(min(copies, key=copies.__getitem__))
    return held_out, [text for key, text in sample if key not in held_out], alphabet


def write_conversations(
    files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, fraction: float, limits: dict[str, int],
    folder: Path, skipped: Counter[str],
) -> tuple[Tokenizer, dict[str, ShardWriter]]:  # fmt: skip
    held_out, sample, alphabet = survey(files, options, fraction)
    if options.tokenizer == "char":
        tokenizer = from_chars(sorted(alphabet), with_eot=True)
    elif tokenizer is None:
        say("training a vocabulary, for a new model; to tune an existing one, name it with --tokenizer")
        tokenizer = train_bpe(sample, options.vocab_size or default_vocabulary(sum(map(len, sample))))
    if not tokenizer.chat_template:
        say(f"this tokenizer has no chat template, so it gets a simple one, with {chat.START} and {chat.END}")
    tokenizer = chat.ready_for_chat(tokenizer)
    template, shown = chat.Template(tokenizer), None

    writers = {split: ShardWriter(folder, split, tokenizer.vocab_size, limit) for split, limit in limits.items()}
    paths = [folder / name for split in writers for name in shards.chat_files(split)]
    with contextlib.ExitStack() as stack:
        opened = {path.name: stack.enter_context(path.open("wb")) for path in paths}
        for file, messages in tqdm(
            read_conversations(files, options, skipped), unit=" conversations", leave=False, disable=None
        ):
            writer = writers[file.split or ("val" if opening_key(messages) in held_out else "train")]
            if writers["train"].full and writers["val"].tokens:
                break
            try:
                examples = [] if writer.full else template.examples(messages)
            except Unusable as reason:
                skipped[str(reason)] += 1
                continue
            masks, ends = (opened[name] for name in shards.chat_files(writer.split))
            for example in examples:
                shown = shown or template.shown(example)
                writer.write(example.ids)
                masks.write(example.is_target.tobytes())
                ends.write(np.array(writer.tokens, "<i8").tobytes())
                writer.bytes += int(tokenizer.token_bytes[example.ids].sum())
            writer.documents += bool(examples)
    for path in paths:
        sync(path)
    if not all(writer.tokens for writer in writers.values()):
        reasons = "".join(f"; skipped {what}: {number:,}" for what, number in skipped.items())
        raise UserError(f"training and validation each need a conversation, with different questions{reasons}")
    say(f"The first example. The model learns to write what stands between [[ and ]]:\n{shown}")
    return tokenizer, writers
