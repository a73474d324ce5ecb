"""Turn text into token shards for train.py.

    python prepare.py book.txt notes/ "logs/**/*.jsonl.gz"    # trains a BPE on the text
    python prepare.py shakespeare --tokenizer char
    python prepare.py fineweb-edu --tokenizer gpt2 --max_tokens 1e9
    python prepare.py chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

A source is a file (text, JSON, JSONL, CSV, TSV, Parquet or a notebook; also compressed), a folder, a glob,
hf:OWNER/NAME, or one of: stdlib, shakespeare, tinystories, openwebtext, minipile, fineweb-edu, codeparrot.
"""

import contextlib
import datetime
import hashlib
import itertools
import json
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln import VERSION
from gptkiln.common import flags, project, storage
from gptkiln.common.messages import command, program, say, shell_join
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import chat, chat_files, conversations, records, shards, sources, tokenize, unused_fields
from gptkiln.corpus.sources import File, what_was_skipped
from gptkiln.corpus.tokenizer import MAX_VOCAB, Tokenizer

VALIDATION_BYTES = 20_000_000  # by default, about the most that is held out
# The options that were added since version 0.1
NEWER_OPTIONS = (
    "template", "tsv_quotes", "val", "val_from", "format", "prompt_field", "reply_field", "shuffle", "seed", "date",
    "named_splits", "system",
)  # fmt: skip


def find_tokenizer(name: str) -> Tokenizer:
    """Returns a tiktoken encoding by name, or the tokenizer of a prepared folder or of a model."""
    tokenizer = shards.known_tokenizer(name)
    if tokenizer:
        return tokenizer
    from gptkiln.weights import loading  # this imports torch, which is slow, and nothing else here needs it

    return loading.load_tokenizer(name)


def check(options: PrepareOptions) -> None:
    """Refuses flags that are out of range, or that contradict each other."""
    if not options.sources:
        raise UserError("name what to prepare, as in: python prepare.py book.txt (--help lists the kinds of source)")
    if options.vocab_size is not None and options.tokenizer != "bpe":
        raise UserError(f"--vocab_size is for --tokenizer bpe; {options.tokenizer} has its own size")
    if options.vocab_size is not None and not 257 <= options.vocab_size <= MAX_VOCAB:
        raise UserError(f"--vocab_size must be from 257 (the bytes and end-of-text) to {MAX_VOCAB:,}")
    if options.val_fraction is not None and not 0 <= options.val_fraction < 1:
        raise UserError(f"--val_fraction is {options.val_fraction}; it must be 0 or more and below 1, such as 0.1")
    for_conversations = options.prompt_field or options.reply_field
    if options.format == "text" and for_conversations:
        raise UserError("--prompt_field and --reply_field are for conversations, so leave out --format text")
    if options.separator and (for_conversations or options.format not in ("auto", "text")):
        raise UserError("--separator splits plain text, so leave it out for conversations and prompts")
    if options.prompt_field and (options.text_field or options.template):
        raise UserError("--prompt_field, --text_field and --template each say what the prompt is; give only one")
    if options.format == "prompts" and options.tokenizer in ("bpe", "char"):
        raise UserError("prompts are for a model that has been trained; name it with --tokenizer")
    if options.val and options.val_fraction is not None:
        raise UserError("--val names the validation text, so leave --val_fraction out")
    if options.max_tokens is not None and options.max_tokens < 4:
        raise UserError("--max_tokens must be 4 or more: two tokens for each split")
    if options.workers is not None and not 1 <= options.workers <= 1024:
        raise UserError("--workers must be from 1 to 1024")
    records.check_encoding(options)


def find_files(options: PrepareOptions, folder: Path, skipped: Counter[str]) -> list[File]:
    """Returns the files to read, with the validation files first, so that --max_tokens cannot end the job early."""

    def find(names: list[str]) -> list[File]:
        found = sources.find(names, options, skipped)
        return [file for file in found if file.remote or not is_output(Path(file.name), folder)]

    # A file that --val names is for validation, whatever its name may say.
    validation = find(options.val)
    named_by_val = {sources.identity(file) for file in validation}
    files = [file for file in find(options.sources) if sources.identity(file) not in named_by_val]
    if options.named_splits:
        files = sources.with_named_splits(files, skipped)
    if options.val or options.val_fraction == 0:  # then a dataset's own validation split has no use
        skipped += Counter({"files of a validation split": sum(file.split == "val" for file in files)})
        files = sources.with_validation(files, validation)
    return sorted(files, key=lambda file: file.split != "val")


def say_share_read(files: list[File], options: PrepareOptions, kept_bytes: int) -> None:
    """Says how much of the text --max_tokens kept. The total is estimated from the first few megabytes."""
    read_before = records.CountedFile.bytes_read
    documents = sources.documents(files, options, Counter())
    chunks = (chunk for _, first, rest in documents for chunk in itertools.chain([first], rest))
    text_bytes = 0
    for chunk in chunks:
        text_bytes += len(chunk.encode())
        if text_bytes > 2**23:
            break

    file_bytes = max(1, records.CountedFile.bytes_read - read_before)
    total_text_bytes = text_bytes * max(1, sum(file.size for file in files) / file_bytes)
    if kept_bytes < 0.95 * total_text_bytes:
        say(
            f"--max_tokens took about {100 * kept_bytes / total_text_bytes:.2g}% of the text, from its beginning. "
            "If the text is sorted, as by language or date, shuffle it first."
        )


def recorded_options(options: PrepareOptions) -> dict[str, Any]:
    """Returns the options that affect the tokens. The newer ones count only if given, so that old data stays valid."""
    values = vars(replace(options, sources=[], out=None, workers=None))
    defaults = vars(PrepareOptions())
    names = sorted(values, key=lambda name: name in ("prompt_field", "reply_field"))  # the order in old fingerprints
    return {name: values[name] for name in names if name not in NEWER_OPTIONS or values[name] != defaults[name]}


def given_flags(options: PrepareOptions) -> dict[str, Any]:
    """Returns those of the recorded options that are not at their defaults."""
    defaults = vars(PrepareOptions())
    return {name: value for name, value in recorded_options(options).items() if value != defaults[name]}


def template_date(options: PrepareOptions, folder: Path) -> str:
    """Returns the date for a chat template to write. The data keeps it, so that another day gives the same tokens."""
    date = options.date
    with contextlib.suppress(UserError, OSError, LookupError, TypeError):
        date = date or str(shards.read_meta(folder)["flags"]["date"])
    try:
        return str(datetime.date.fromisoformat(date) if date else datetime.date.today())
    except ValueError:
        raise UserError(f"--date is {date!r}; write it as YYYY-MM-DD") from None


def input_fingerprint(files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, kind: str) -> str:
    """Hashes the files' names, sizes and times, the options and the tokenizer: all that could change the output."""
    inputs = [[file.name if file.remote else os.path.abspath(file.name), file.size, file.modified] for file in files]
    described: list[Any] = [inputs, recorded_options(options), tokenizer and tokenizer.fingerprint]
    if tokenizer and (tokenizer.chat_template or tokenize.has_own_start(tokenizer)):
        described += [tokenizer.chat_template, tokenizer.named_tokens, tokenizer.stops, tokenizer.prefix]
    if kind != "text":
        described.append(kind)
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def code_hash() -> str:
    """Hashes the code that prepares data, so that an edit to it takes effect."""
    ours = (content for name, content in project.CONTENTS.items() if name == "prepare.py" or "/corpus/" in name)
    return hashlib.sha256(b"".join(ours)).hexdigest()[:16]


def is_current(folder: Path, fingerprint: str, tokenizer: Tokenizer | None) -> bool:
    """Whether a folder is whole, and was made from these inputs by this code.

    Data from another version counts, unless its chat template has been edited, since a run may need its very tokens.
    """
    try:
        shards.finish_moving_in(folder)
        meta = shards.read_meta(folder)
        code_was_edited = meta.get("gptkiln") == VERSION and meta.get("code") != code_hash()
        if meta.get("fingerprint") != fingerprint or code_was_edited:
            return False
        from gptkiln.corpus import load  # this too imports torch

        template = load.open_prepared(folder).tokenizer.chat_template or ""
    except (UserError, OSError):
        return False

    has_conversations = meta.get("chat") and meta.get("format") != "prompts"
    if has_conversations and not (tokenizer and tokenizer.chat_template):  # they were written with our own template
        return template.removeprefix("{{ bos_token }}") == chat.SIMPLE_TEMPLATE
    return True


def split_sizes(files: list[File], options: PrepareOptions) -> tuple[float, dict[str, int]]:
    """Returns the fraction to hold out, and the most tokens that each split may have."""
    max_tokens = options.max_tokens or sys.maxsize
    size = min(sum(file.size for file in files), max_tokens * tokenize.CHARS_PER_TOKEN)
    fraction = min(0.1, VALIDATION_BYTES / max(size, 1)) if options.val_fraction is None else options.val_fraction
    val_limit = min(max(2, round(max_tokens * fraction)), max_tokens - 2) if fraction else 0
    return fraction, {"train": max_tokens - val_limit, "val": val_limit}


def prepare(options: PrepareOptions) -> Path:
    """Prepares the sources, unless their folder is already up to date, and returns that folder."""
    check(options)
    folder = Path(options.out) if options.out else shards.default_folder(options.sources[0])
    tokenizer = None if options.tokenizer in ("bpe", "char") else find_tokenizer(options.tokenizer)
    skipped: Counter[str] = Counter()
    files = find_files(options, folder, skipped)
    own_validation = any(file.split == "val" for file in files)

    # Looking into a remote file would download it, even for a corpus that is already prepared.
    is_remote = any(file.remote for file in files)
    is_known = is_remote and is_current(folder, input_fingerprint(files, options, tokenizer, "text"), tokenizer)
    kind: conversations.Format = "text" if is_known else chat_files.format_of_files(files, options)
    if options.system and kind == "text":
        raise UserError(
            "--system is for conversations and prompts, and these files are read as plain text.\n"
            "Leave it out, or add --format prompts, or name two fields with --prompt_field and --reply_field."
        )
    fingerprint = input_fingerprint(files, options, tokenizer, kind)
    if not options.out and not is_current(folder, fingerprint, tokenizer):
        folder = shards.default_folder(options.sources[0], may_be_old=False)
    if is_current(folder, fingerprint, tokenizer):
        # Written again, so that train.py takes it as the newest dataset. Before version 0.4 it lacked this key.
        storage.write_json(folder / "meta.json", shards.read_meta(folder) | {"own_validation": own_validation})
        say(f"{folder} is up to date")
        return folder

    with shards.building(folder) as staging:
        if shards.is_prepared(folder):
            say(f"replacing the dataset in {folder}; a run on the old one resumes only if the tokens come out the same")
        if kind != "text" and tokenizer and "strftime_now" in (tokenizer.chat_template or ""):
            options = replace(options, date=template_date(options, folder))
        reading = replace(options, format=kind)
        fraction, limits = split_sizes(files, options)
        tokenizer, writers = tokenize.write_splits(files, reading, tokenizer, fraction, limits, staging, skipped)
        if kind == "text":
            unused_fields.say_for_text(files, options, given_flags(options))
        if writers["train"].full and kind == "text" and not any(file.remote for file in files):
            say_share_read(files, options, sum(writer.bytes for writer in writers.values()))

        details: dict[str, Any] = {
            "sources": options.sources,
            "flags": given_flags(options),
            "gptkiln": VERSION,
            "format": kind,
        }
        if kind != "text":
            details["chat"] = True
        details |= {"own_validation": own_validation, "skipped": skipped}
        shards.write_meta(staging, tokenizer, writers, **details, fingerprint=fingerprint, code=code_hash())
    return folder


def is_output(path: Path, folder: Path) -> bool:
    """Whether this is one of our own output files, which can happen when --out is also a source folder."""
    return path.name in ("meta.json", "tokenizer.json") and path.parent.resolve() == folder.resolve()


def summary(folder: Path) -> str:
    """Describes a prepared folder: the size of each split, and what was skipped."""
    meta = shards.read_meta(folder)
    unit = "conversation" if meta.get("chat") else "document"
    unit = {"preference": "pair", "prompts": "prompt"}.get(meta.get("format", ""), unit)

    lines = [f"{folder}: {meta['tokenizer']} tokenizer, vocabulary {meta['vocab_size']:,}"]
    for split in shards.SPLITS:
        documents = meta[split]["documents"]
        tokens = meta[split]["tokens"]
        if not tokens:
            lines.append(f"  {split:5} nothing is held out")
            continue
        count = {0: f"parts of the training {unit}s", 1: f"1 {unit}"}.get(documents, f"{documents:,} {unit}s")
        lines.append(f"  {split:5} {count}, {tokens:,} tokens, {meta[split]['bytes'] / tokens:.2f} bytes per token")
    lines += [f"  {line}" for line in what_was_skipped(meta["skipped"])]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    with command():
        folder = prepare(PrepareOptions(**flags.parse(argv, __doc__, PrepareOptions)))
        print(summary(folder))
        if folder.resolve().parent != Path("data").resolve():
            say(f"train.py looks under data/, so name it: {shell_join([*program('train'), '--data', str(folder)])}")


if __name__ == "__main__":
    main()
