"""Turn text into token shards for train.py.

    python prepare.py book.txt notes/ "logs/**/*.jsonl.gz"    # trains a BPE on the text
    python prepare.py shakespeare --tokenizer char
    python prepare.py fineweb-edu --tokenizer gpt2 --max_tokens 1e9
    python prepare.py chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

A source is a file (text, JSON, JSONL, CSV, TSV, Parquet or a notebook; also compressed), a folder, a glob,
hf:OWNER/NAME, or one of: stdlib, shakespeare, tinystories, openwebtext, minipile, fineweb-edu, codeparrot.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shlex
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import conversations
import flags
import provenance
import records
import shards
import sources
from holdout import Holdout, Piece, plan_holdout
from messages import UserError, command, program, say
from options import PrepareOptions
from shards import ShardWriter
from sources import File
from tokenizer import MAX_VOCAB, Tokenizer, default_vocabulary, from_chars, train_bpe

JOB_CHARS = 2**18  # text for one thread at a time
SAMPLE_CHARS = 20_000_000  # the most text that a vocabulary is trained on
VALIDATION_BYTES = 20_000_000  # by default, about the most that is held out
CHARS_PER_TOKEN = 3  # a low guess, for deciding how much to read before there is a tokenizer to ask
# The options that were added since version 0.1
NEWER_OPTIONS = ("template", "tsv_quotes", "val", "val_from", "format", "prompt_field", "reply_field")


def find_tokenizer(name: str) -> Tokenizer:
    """Returns a tiktoken encoding by name, or the tokenizer of a prepared folder or of a model."""
    if found := shards.known_tokenizer(name):
        return found
    import pretrained  # brings torch, which nothing else here needs

    return pretrained.load_tokenizer(name)


@contextlib.contextmanager
def progress(description: str, files: list[File]) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar over the files' bytes. Its callback takes the fraction of --max_tokens that is done."""
    size, before = sum(file.size for file in files), records.CountedFile.bytes_read
    with tqdm(desc=description, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def report(share: float) -> None:
            if (done := records.CountedFile.bytes_read - before) > bar.n:
                bar.total = max(done, min(size, done / share) if share else size)
                bar.update(done - bar.n)

        yield report


def training_cost(text: str) -> int:
    """Estimates the BPE trainer's memory. It grows with the distinct words, which text without spaces is full of."""
    return len(text) if text.count(" ") * 20 > len(text) else 5 * len(text.encode())


def learn_tokenizer(files: list[File], options: PrepareOptions, holdout: Holdout) -> Tokenizer:
    """Trains a BPE on an even sample of the training split, or collects the characters of both splits for `char`."""
    max_tokens = options.max_tokens or sys.maxsize
    if options.tokenizer == "char":
        enough = max_tokens + 2 * JOB_CHARS  # a job is encoded whole, even where the limit falls inside it
    else:
        enough, files = max_tokens * CHARS_PER_TOKEN, [file for file in files if file.split != "val"]
    alphabet: set[str] = set()
    sample: list[str] = []
    stride, seen, held, read = 1, 0, 0, 0
    with progress("reading", files) as report:
        for piece in holdout.pieces(files, options, Counter()):
            report(read / enough)
            if options.tokenizer == "char":
                alphabet.update(piece.text)
            elif piece.split == "train":
                if seen % stride == 0:
                    sample.append(piece.text)
                    held += training_cost(piece.text)
                if held > SAMPLE_CHARS:
                    sample, stride = sample[::2], stride * 2
                    held = sum(map(training_cost, sample))
                seen += 1
            read += len(piece.text) * (piece.split == "train")
            if read > enough and not piece.surveyed:
                break
    if options.tokenizer == "char":
        return from_chars(sorted(alphabet), with_eot=not holdout.one_document)
    wanted = options.vocab_size or default_vocabulary(read)
    say(f"training a BPE of {wanted:,} tokens on {sum(map(len, sample)):,} characters")
    tokenizer = train_bpe(sample, wanted)
    if tokenizer.vocab_size < (options.vocab_size or 0):
        say(f"the text is too small for a vocabulary of {wanted:,}, so it has {tokenizer.vocab_size:,}")
    return tokenizer


def encoded(pieces: Iterable[Piece], tokenizer: Tokenizer, workers: int) -> Iterator[tuple[Piece, np.ndarray]]:
    """Yields each piece with its ids, in order. Threads are enough, since the encoders release the GIL."""

    def encode(job: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
        return [(piece, tokenizer.encode_chunk(piece.text)) for piece in job]

    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future] = deque()
        job: list[Piece] = []
        size = 0
        for piece in pieces:
            job.append(piece)
            size += len(piece.text) + 100  # a piece has a cost of its own, however short
            if size >= JOB_CHARS:
                running.append(pool.submit(encode, job))
                job, size = [], 0
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        running.append(pool.submit(encode, job))
        for future in running:
            yield from future.result()


def write_shards(
    files: list[File], holdout: Holdout, tokenizer: Tokenizer, writers: dict[str, ShardWriter],
    options: PrepareOptions, skipped: Counter[str],
) -> None:  # fmt: skip
    """Encodes the files in order, until they end or the splits are full."""
    train, val = writers["train"], writers["val"]
    # Each remote file is finished before the next is fetched, so that none is downloaded in vain.
    groups = [list(group) for _, group in itertools.groupby(files, lambda file: file.remote and file.name)]
    with progress("encoding", files) as report:
        for group in groups:
            own_split = group[0].split
            if writers[own_split or "train"].full and (own_split or val.tokens):
                continue
            pieces = holdout.pieces(group, options, skipped)
            wanted = (piece for piece in pieces if not (writers[piece.split].full and piece.surveyed))
            for piece, ids in encoded(wanted, tokenizer, options.workers or os.cpu_count() or 1):
                writer = writers[piece.split]
                if not writer.full:
                    append(writer, piece, ids, tokenizer)
                    report((train.tokens + val.tokens) / (options.max_tokens or sys.maxsize))
                if writers[own_split or "train"].full and (own_split or val.full or not piece.surveyed):
                    break
    for writer in writers.values():
        if has_own_start(tokenizer) and writer.tokens and not writer.full:
            writer.write(np.array([tokenizer.eot]))  # the end of the last document


def has_own_start(tokenizer: Tokenizer) -> bool:
    """Whether documents have separate BOS and EOS tokens, as Llama's do. Most tokenizers have a single separator."""
    return tokenizer.eot is not None and tokenizer.prefix not in ([], [tokenizer.eot])


def append(writer: ShardWriter, piece: Piece, ids: np.ndarray, tokenizer: Tokenizer) -> None:
    if piece.starts_document and has_own_start(tokenizer):
        writer.write(np.array([tokenizer.eot] * bool(writer.tokens) + tokenizer.prefix))
    elif piece.starts_document and tokenizer.eot is not None:
        writer.write(np.array([tokenizer.eot]))
    kept = ids[: max(0, writer.limit - writer.tokens)]
    writer.write(kept)
    writer.documents += piece.starts_document
    writer.bytes += len(piece.text.encode()) if len(kept) == len(ids) else sum(len(tokenizer.tokens[i]) for i in kept)


def check(options: PrepareOptions) -> None:
    if not options.sources:
        raise UserError("name what to prepare, as in: python prepare.py book.txt (--help lists the kinds of source)")
    if options.vocab_size is not None and options.tokenizer != "bpe":
        raise UserError(f"--vocab_size is for --tokenizer bpe; {options.tokenizer} has its own size")
    if options.vocab_size is not None and not 257 <= options.vocab_size <= MAX_VOCAB:
        raise UserError(f"--vocab_size must be from 257 (the bytes and end-of-text) to {MAX_VOCAB:,}")
    if options.val_fraction is not None and not 0 < options.val_fraction < 1:
        raise UserError(f"--val_fraction is {options.val_fraction}; it must be between 0 and 1, such as 0.1")
    if options.val and options.val_fraction is not None:
        raise UserError("--val names the validation text, so leave --val_fraction out")
    if options.max_tokens is not None and options.max_tokens < 4:
        raise UserError("--max_tokens must be 4 or more: two tokens for each split")
    if options.workers is not None and not 1 <= options.workers <= 1024:
        raise UserError("--workers must be from 1 to 1024")
    records.check_encoding(options)


def default_folder(source: str, spare_old: bool = False) -> Path:
    """Returns data/NAME, after the source, or NAME-2 and so on if another source of that name is already there.

    With `spare_old`, it also avoids a dataset that version 0.1 made. That version read some files differently, and an
    old run may need its exact tokens.
    """
    plain = re.split(r"[*?\[]", source.removeprefix("hf:"))[0]
    name = Path(plain).expanduser().resolve().name.lstrip(".").partition(".")[0] or "corpus"
    folder, number = Path("data") / name, 1
    while (folder / "meta.json").exists() and not is_made_from(folder, source, spare_old):
        number += 1
        folder = Path("data") / f"{name}-{number}"
    return folder


def is_made_from(folder: Path, source: str, spare_old: bool) -> bool:
    meta = shards.read_meta(folder)
    sources = None if spare_old and "gptkiln" not in meta else meta.get("sources")
    return isinstance(sources, list) and os.path.realpath(str([*sources, ""][0])) == os.path.realpath(source)


def is_current(folder: Path, fingerprint: str) -> bool:
    try:
        return bool(shards.open_prepared(folder)) and shards.read_meta(folder).get("fingerprint") == fingerprint
    except (UserError, OSError):
        return False


def find_files(options: PrepareOptions, folder: Path, skipped: Counter[str]) -> list[File]:
    def find(names: list[str]) -> list[File]:
        found = sources.find(names, options, skipped)
        return [file for file in found if file.remote or not is_output(Path(file.name), folder)]

    files = find(options.sources)
    files = (
        sources.with_validation(files, find(options.val)) if options.val else sources.with_named_splits(files, skipped)
    )
    return sorted(files, key=lambda file: file.split != "val")  # so that --max_tokens cannot end the job before them


def say_share_read(files: list[File], options: PrepareOptions, kept_bytes: int) -> None:
    """Says how much of the text --max_tokens kept. The total is estimated from the first few megabytes."""
    text_bytes, before = 0, records.CountedFile.bytes_read
    documents = sources.documents(files, options, Counter())
    for chunk in (chunk for _, first, rest in documents for chunk in itertools.chain([first], rest)):
        if (text_bytes := text_bytes + len(chunk.encode())) > 2**23:
            break
    whole = text_bytes * max(1, sum(file.size for file in files) / max(1, records.CountedFile.bytes_read - before))
    if kept_bytes < 0.95 * whole:
        say(
            f"--max_tokens took about {100 * kept_bytes / whole:.2g}% of the text, from its beginning. "
            "If the text is sorted, as by language or date, shuffle it first."
        )


def recorded_options(options: PrepareOptions) -> dict[str, Any]:
    """The options that affect the tokens. Those newer than version 0.1 count only if given, so old data stays valid."""
    values, defaults = vars(replace(options, sources=[], out=None, workers=None)), vars(PrepareOptions())
    return {name: value for name, value in values.items() if name not in NEWER_OPTIONS or value != defaults[name]}


def input_fingerprint(files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None) -> str:
    """A hash of the files' names, sizes and times, the options and the tokenizer. It changes if the output could."""
    inputs = [[file.name if file.remote else os.path.abspath(file.name), file.size, file.modified] for file in files]
    described: list[Any] = [inputs, recorded_options(options), tokenizer and tokenizer.fingerprint]
    if tokenizer and (tokenizer.chat_template or has_own_start(tokenizer)):
        described += [tokenizer.chat_template, tokenizer.named_tokens, tokenizer.stops, tokenizer.prefix]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def write_splits(
    files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, is_chat: bool, folder: Path,
    skipped: Counter[str],
) -> tuple[Tokenizer, dict[str, ShardWriter]]:  # fmt: skip
    """Splits the files into training and validation, trains a tokenizer if none is given, and writes the shards."""
    max_tokens = options.max_tokens or sys.maxsize
    size = min(sum(file.size for file in files), max_tokens * CHARS_PER_TOKEN)
    fraction = options.val_fraction or min(0.1, VALIDATION_BYTES / max(size, 1))
    val_limit = min(max(2, round(max_tokens * fraction)), max_tokens - 2)
    limits = {"train": max_tokens - val_limit, "val": val_limit}
    if is_chat:
        tokenizer, writers = conversations.write_conversations(
            files, options, tokenizer, fraction, limits, folder, skipped
        )
    else:
        spread = options.val_from == "spread" and not sources.is_shakespeare(files)
        holdout = plan_holdout(files, options, fraction, max_tokens * CHARS_PER_TOKEN, skipped, spread)
        tokenizer = tokenizer or learn_tokenizer(files, options, holdout)
        writers = {split: ShardWriter(folder, split, tokenizer.vocab_size, limit) for split, limit in limits.items()}
        write_shards(files, holdout, tokenizer, writers, options, skipped)
    for split, writer in writers.items():
        writer.close()
        if writer.tokens < 2:
            raise UserError(
                f"the {split} split would have {writer.tokens} tokens; give more text, or change --val_fraction"
            )
    return tokenizer, writers


def prepare(options: PrepareOptions) -> Path:
    """Prepares the sources, unless their folder is already up to date, and returns that folder."""
    check(options)
    folder = Path(options.out) if options.out else default_folder(options.sources[0])
    tokenizer = None if options.tokenizer in ("bpe", "char") else find_tokenizer(options.tokenizer)
    skipped: Counter[str] = Counter()
    files = find_files(options, folder, skipped)

    fingerprint = input_fingerprint(files, options, tokenizer)
    if not options.out and not is_current(folder, fingerprint):
        folder = default_folder(options.sources[0], spare_old=True)
    if is_current(folder, fingerprint):
        (folder / "meta.json").touch()  # so that train.py takes it as the newest dataset
        say(f"{folder} is up to date")
        return folder

    with shards.building(folder) as staging:
        if shards.is_prepared(folder):
            say(f"replacing the dataset in {folder}; a run on the old one resumes only if the tokens come out the same")
        is_chat = conversations.holds_conversations(files, options)
        tokenizer, writers = write_splits(files, options, tokenizer, is_chat, staging, skipped)
        if writers["train"].full and not is_chat and not any(file.remote for file in files):
            say_share_read(files, options, sum(writer.bytes for writer in writers.values()))
        defaults = vars(PrepareOptions())
        given = {name: value for name, value in recorded_options(options).items() if value != defaults[name]}
        origin: dict[str, Any] = {"sources": options.sources, "flags": given, "gptkiln": provenance.VERSION}
        origin |= {"chat": True} if is_chat else {}
        shards.write_meta(staging, tokenizer, writers, **origin, skipped=skipped, fingerprint=fingerprint)
    return folder


def is_output(path: Path, folder: Path) -> bool:
    """Whether this is one of our own output files, which can happen when --out is also a source folder."""
    return path.name in ("meta.json", "tokenizer.json") and path.parent.resolve() == folder.resolve()


def summary(folder: Path) -> str:
    meta = shards.read_meta(folder)
    lines = [f"{folder}: {meta['tokenizer']} tokenizer, vocabulary {meta['vocab_size']:,}"]
    for split in shards.SPLITS:
        documents, tokens, size = (meta[split][key] for key in ("documents", "tokens", "bytes"))
        count = {0: "parts of the training documents", 1: "1 document"}.get(documents, f"{documents:,} documents")
        count = count.replace("document", "conversation") if meta.get("chat") else count
        lines.append(f"  {split:5} {count}, {tokens:,} tokens, {size / tokens:.2f} bytes per token")
    return "\n".join(lines + [f"  skipped {what}: {count:,}" for what, count in meta["skipped"].items()])


def main(argv: list[str] | None = None) -> None:
    with command():
        folder = prepare(PrepareOptions(**flags.parse(argv, __doc__, PrepareOptions)))
        print(summary(folder))
        if folder.resolve().parent != Path("data").resolve():
            say(f"train.py looks under data/, so name it: {shlex.join([*program('train'), '--data', str(folder)])}")


if __name__ == "__main__":
    main()
