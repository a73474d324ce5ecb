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
from gptkiln.corpus import (
    chat,
    chat_files,
    conversations,
    encoders,
    records,
    shards,
    sources,
    tokenize,
    unused_fields,
    vocabulary,
)
from gptkiln.corpus.sources import File, what_was_skipped
from gptkiln.corpus.tokenizer import MAX_VOCAB, Tokenizer

MAX_VALIDATION_BYTES = 20_000_000  # the default --val_fraction holds out at most about this much text
# These options enter the fingerprint only when they differ from their defaults. Version 0.1 did not have them, and the
# fingerprints of data that it prepared must still match.
RECORDED_ONLY_IF_GIVEN = (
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


def check_options(options: PrepareOptions) -> None:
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
    """Returns the files to read, and counts the others in `skipped`, by reason.

    The validation files come first, so that they have been read before --max_tokens stops the encoding.
    """

    def find(names: list[str]) -> list[File]:
        found = sources.find(names, options, skipped)
        return [file for file in found if file.remote or not is_output_file(Path(file.name), folder)]

    # A file that --val names is for validation, whatever its name may say.
    validation = find(options.val)
    named_by_val = {sources.identity(file) for file in validation}
    files = [file for file in find(options.sources) if sources.identity(file) not in named_by_val]
    if options.named_splits:
        files = sources.with_named_splits(files, skipped)
    if options.val or options.val_fraction == 0:  # then a validation split that came with the dataset is not used
        skipped += Counter({"files of a validation split": sum(file.split == "val" for file in files)})
        files = sources.with_validation_files(files, validation)
    return sorted(files, key=lambda file: file.split != "val")


def report_fraction_kept(files: list[File], options: PrepareOptions, kept_bytes: int) -> None:
    """Prints what fraction of the text --max_tokens kept. The total is estimated from the first few megabytes."""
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
    """Returns the options that affect the tokens, and that therefore belong in the fingerprint."""
    values = vars(replace(options, sources=[], out=None, workers=None))
    defaults = vars(PrepareOptions())
    # The hash depends on the order of the keys, and stored fingerprints have these two keys last.
    names = sorted(values, key=lambda name: name in ("prompt_field", "reply_field"))
    return {
        name: values[name] for name in names if name not in RECORDED_ONLY_IF_GIVEN or values[name] != defaults[name]
    }


def given_flags(options: PrepareOptions) -> dict[str, Any]:
    """Returns those of the recorded options that are not at their defaults."""
    defaults = vars(PrepareOptions())
    return {name: value for name, value in recorded_options(options).items() if value != defaults[name]}


def template_date(options: PrepareOptions, folder: Path) -> str:
    """Returns the date for a chat template that includes today's date, as Llama 3's does.

    The date is stored in meta.json and reused, so that preparing the data on another day gives the same tokens.
    """
    date = options.date
    with contextlib.suppress(UserError, OSError, LookupError, TypeError):
        date = date or str(shards.read_meta(folder)["flags"]["date"])
    try:
        return str(datetime.date.fromisoformat(date) if date else datetime.date.today())
    except ValueError:
        raise UserError(f"--date is {date!r}; write it as YYYY-MM-DD") from None


def input_fingerprint(files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, data_format: str) -> str:
    """Hashes all that affects the output: the files' names, sizes and times, the options and the tokenizer."""
    inputs = [[file.name if file.remote else os.path.abspath(file.name), file.size, file.modified] for file in files]
    to_hash: list[Any] = [inputs, recorded_options(options), tokenizer and tokenizer.fingerprint]
    if tokenizer and (tokenizer.chat_template or encoders.has_separate_bos(tokenizer)):
        to_hash += [tokenizer.chat_template, tokenizer.named_tokens, tokenizer.stops, tokenizer.prefix]
    if data_format != "text":
        to_hash.append(data_format)
    return hashlib.sha256(json.dumps(to_hash).encode()).hexdigest()


def code_hash() -> str:
    """Hashes the code that prepares data, so that the data is prepared again after that code is edited."""
    code = (content for name, content in project.CONTENTS.items() if name == "prepare.py" or "/corpus/" in name)
    return hashlib.sha256(b"".join(code)).hexdigest()[:16]


def is_up_to_date(folder: Path, fingerprint: str, tokenizer: Tokenizer | None) -> bool:
    """Whether a folder holds a complete dataset that was made from these inputs by this code.

    Data that another version of gptkiln made also counts as up to date, since a run can resume only on exactly the same
    tokens. The exception is data whose chat template was gptkiln's built-in one, if that template has since been
    edited.
    """
    try:
        shards.finish_interrupted_install(folder)
        meta = shards.read_meta(folder)
        code_was_edited = meta.get("gptkiln") == VERSION and meta.get("code") != code_hash()
        if meta.get("fingerprint") != fingerprint or code_was_edited:
            return False
        from gptkiln.corpus import load  # imported only here, because it imports torch, which is slow

        template = load.open_prepared(folder).tokenizer.chat_template or ""
    except (UserError, OSError):
        return False

    has_conversations = meta.get("chat") and meta.get("format") != "prompts"
    # Then they were rendered with the built-in template.
    if has_conversations and not (tokenizer and tokenizer.chat_template):
        return template.removeprefix("{{ bos_token }}") == chat.SIMPLE_TEMPLATE
    return True


def split_sizes(files: list[File], options: PrepareOptions) -> tuple[float, dict[str, int]]:
    """Returns the fraction to hold out, and the most tokens that each split may have."""
    max_tokens = options.max_tokens or sys.maxsize
    size = min(sum(file.size for file in files), max_tokens * vocabulary.CHARS_PER_TOKEN)
    fraction = min(0.1, MAX_VALIDATION_BYTES / max(size, 1)) if options.val_fraction is None else options.val_fraction
    val_limit = min(max(2, round(max_tokens * fraction)), max_tokens - 2) if fraction else 0
    return fraction, {"train": max_tokens - val_limit, "val": val_limit}


def prepare(options: PrepareOptions) -> Path:
    """Prepares the sources, unless their folder is already up to date, and returns that folder."""
    check_options(options)
    folder = Path(options.out) if options.out else shards.default_folder(options.sources[0])
    tokenizer = None if options.tokenizer in ("bpe", "char") else find_tokenizer(options.tokenizer)
    skipped: Counter[str] = Counter()
    files = find_files(options, folder, skipped)
    has_validation_files = any(file.split == "val" for file in files)

    # Detecting a remote file's format would download the file. So first check whether it is already prepared as text.
    is_remote = any(file.remote for file in files)
    is_prepared_as_text = is_remote and is_up_to_date(
        folder, input_fingerprint(files, options, tokenizer, "text"), tokenizer
    )
    data_format: conversations.Format = "text" if is_prepared_as_text else chat_files.format_of_files(files, options)
    if options.system and data_format == "text":
        raise UserError(
            "--system is for conversations and prompts, and these files are read as plain text.\n"
            "Leave it out, or add --format prompts, or name two fields with --prompt_field and --reply_field."
        )
    fingerprint = input_fingerprint(files, options, tokenizer, data_format)
    if not options.out and not is_up_to_date(folder, fingerprint, tokenizer):
        folder = shards.default_folder(options.sources[0], allow_other_version=False)
    if is_up_to_date(folder, fingerprint, tokenizer):
        # Rewrite meta.json, so that train.py sees this as the newest dataset. Data from before version 0.4 lacks the
        # key "own_validation", which says whether the sources came with validation files.
        storage.write_json(folder / "meta.json", shards.read_meta(folder) | {"own_validation": has_validation_files})
        say(f"{folder} is up to date")
        return folder

    with shards.building(folder) as staging:
        if shards.is_prepared(folder):
            say(f"replacing the dataset in {folder}; a run on the old one resumes only if the tokens come out the same")
        if data_format != "text" and tokenizer and "strftime_now" in (tokenizer.chat_template or ""):
            options = replace(options, date=template_date(options, folder))
        resolved_options = replace(options, format=data_format)
        val_fraction, token_limits = split_sizes(files, options)
        tokenizer, writers = tokenize.write_splits(
            files, resolved_options, tokenizer, val_fraction, token_limits, staging, skipped
        )
        if data_format == "text":
            unused_fields.say_for_text(files, options, given_flags(options))
        if writers["train"].full and data_format == "text" and not any(file.remote for file in files):
            report_fraction_kept(files, options, sum(writer.bytes for writer in writers.values()))

        details: dict[str, Any] = {
            "sources": options.sources,
            "flags": given_flags(options),
            "gptkiln": VERSION,
            "format": data_format,
        }
        if data_format != "text":
            details["chat"] = True
        details |= {"own_validation": has_validation_files, "skipped": skipped}
        shards.write_meta(staging, tokenizer, writers, **details, fingerprint=fingerprint, code=code_hash())
    return folder


def is_output_file(path: Path, folder: Path) -> bool:
    """Whether prepare.py itself wrote this file, which can happen if --out is also a source folder."""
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
        count = {0: f"held out from the same {unit}s", 1: f"1 {unit}"}.get(documents, f"{documents:,} {unit}s")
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
