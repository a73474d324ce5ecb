"""What prepare.py does with conversations: it writes their tokens, their target masks, and where each one ends."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

import chat
import conversations
import fields
import records
import shards
from conversations import Message, Unusable
from holdout import key_of
from messages import UserError, say
from options import PrepareOptions
from shards import ShardWriter
from sources import ABOUT_THE_SET, File
from storage import sync
from tokenizer import Tokenizer, default_vocabulary, from_chars, train_bpe

SAMPLE_CHARS = 4_000_000  # the most text that a vocabulary is trained on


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
                if conversations.is_conversation(record):
                    say(f"{file.name} is read by its text field; --format chat reads its conversations instead")
                return False
        with contextlib.suppress(UserError):  # a table's header is found by these names, below any title
            _, record = next(records.records_in(file.fetch(), options, conversations.FIELDS), ("", {}))
            found |= conversations.is_conversation(record)
        if file.remote:  # a set's files are alike, and each would have to be downloaded
            break
    return found


def read(files: list[File], options: PrepareOptions, skipped: Counter[str]) -> Iterator[tuple[File, list[Message]]]:
    for file in files:
        path = file.fetch()
        if records.suffix(path.name) not in records.FORMATS:
            if not file.in_folder:
                raise UserError(f"{path} has no records; conversations come in JSON, JSONL, CSV, TSV or Parquet")
            skipped["files without conversations"] += 1
            continue
        for number, (place, record) in enumerate(records.records_in(path, options, conversations.FIELDS)):
            if number == 0 and file.in_folder and not conversations.is_conversation(record):
                skipped["files without conversations"] += 1
                break
            if isinstance(record, dict) and not any(record.values()):
                skipped["empty records"] += 1
                continue
            try:
                yield file, conversations.messages_in(record, f"{path}, {place}")
            except Unusable as reason:
                skipped[str(reason)] += 1


def opening_key(messages: list[Message]) -> int:
    """Conversations that open with the same question land in the same split."""
    return key_of(next((message["content"] for message in messages if message["role"] == "user"), ""))


def survey(files: list[File], options: PrepareOptions, fraction: float) -> tuple[set[int], list[str], set[str]]:
    """The keys of the openings that are held out, a sample of the training text, and all the characters."""
    keys, sample, alphabet, chars = list[int](), list[tuple[int, str]](), set("system\nuser\nassistant"), 0
    for file, messages in read(files, options, Counter()):
        keys.append(opening_key(messages))
        text = "".join(f"{message['role']}\n{message['content']}\n" for message in messages)
        alphabet.update(text if options.tokenizer == "char" else "")
        if (chars := chars + len(text)) < SAMPLE_CHARS and file.split != "val":
            sample.append((keys[-1] if not file.split else 2**64, text))
        if options.max_tokens and chars > 8 * options.max_tokens:
            break
    # Copies of an opening stay together, so one that is much of the set stays in training, as does the last.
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
        for file, messages in tqdm(read(files, options, skipped), unit=" conversations", leave=False, disable=None):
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
