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

import chat
import conversations
import flags
import provenance
import records
import shards
import sources
from holdout import WHOLE, Holdout, Piece, conversation_holdout, is_chat, key_of, plan_holdout
from messages import UserError, command, program, say, say_once
from options import PrepareOptions
from shards import ShardWriter
from sources import File, count_skipped, what_was_skipped
from tokenizer import MAX_VOCAB, Tokenizer, default_vocabulary, from_chars, train_bpe

JOB_CHARS = 2**18  # text for one thread at a time
SAMPLE_CHARS = 20_000_000  # the most text that a vocabulary is trained on
VALIDATION_BYTES = 20_000_000  # by default, about the most that is held out
CHARS_PER_TOKEN = 3  # a low guess, for deciding how much to read before there is a tokenizer to ask
# The options that were added since version 0.1
NEWER_OPTIONS = ("template", "tsv_quotes", "val", "val_from", "format", "prompt_field", "reply_field")
# How a text starts that a chat template has written
RENDERED = re.compile(
    r"\s*(<s>|<bos>)?\s*(<\|(im_start|begin_of_text\|><\|start_header_id|system|user)\|>|<start_of_turn>|\[INST])"
)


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
    alphabet = set("system user assistant\n" if is_chat(options) else "")  # a template writes the roles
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
    if is_chat(options):
        say("this vocabulary is for a new model; to tune an existing one, name it with --tokenizer")
    say(f"training a BPE of {wanted:,} tokens on {sum(map(len, sample)):,} characters")
    tokenizer = train_bpe(sample, wanted)
    if tokenizer.vocab_size < (options.vocab_size or 0):
        say(f"the text is too small for a vocabulary of {wanted:,}, so it has {tokenizer.vocab_size:,}")
    return tokenizer


class TextEncoder:
    """Encodes pieces of text, and appends them to a split. Threads are enough, since the encoders release the GIL."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def encode(self, job: list[Piece]) -> list[np.ndarray]:
        return [self.tokenizer.encode_chunk(piece.text) for piece in job]

    def append(self, writer: ShardWriter, piece: Piece, ids: np.ndarray) -> None:
        tokenizer = self.tokenizer
        if piece.starts_document and RENDERED.match(piece.text):
            say_once(
                "a chat template has already written this text, and its special tokens will be spelled out as "
                "characters; to tune for chat, give each conversation as a list of `messages` instead"
            )
        if piece.starts_document and has_own_start(tokenizer):
            writer.write(np.array([tokenizer.eot] * bool(writer.tokens) + tokenizer.prefix))
        elif piece.starts_document and tokenizer.eot is not None:
            writer.write(np.array([tokenizer.eot]))
        kept = ids[: max(0, writer.limit - writer.tokens)]
        writer.write(kept)
        writer.documents += piece.starts_document
        is_whole = len(kept) == len(ids)
        writer.bytes += len(piece.text.encode()) if is_whole else sum(len(tokenizer.tokens[i]) for i in kept)

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        for writer in writers.values():
            if has_own_start(self.tokenizer) and writer.tokens and not writer.full:
                writer.write(np.array([self.tokenizer.eot]))  # the end of the last document


class ChatEncoder:
    """The same for conversations. Each thread hands its job to a worker process, which runs the template."""

    def __init__(self, tokenizer: Tokenizer, skipped: Counter[str]) -> None:
        if not tokenizer.chat_template:
            say(f"this tokenizer has no chat template, so it gets a simple one, with {chat.START} and {chat.END}")
        self.tokenizer, self.skipped = chat.ready_for_chat(tokenizer), skipped
        self.template = chat.Template(self.tokenizer)
        self.first: chat.Example | None = None
        self.unused: dict[str, None] = {}  # the names of fields, in order
        self.refused: set[int] = set()  # the keys of surveyed conversations that the template had no use for

    def encode(self, job: list[Piece]) -> list[list[chat.Example] | chat.Unusable]:
        work = [(piece.conversation.sides, piece.conversation.tools) for piece in job if piece.conversation]
        results, left_out = chat.in_worker(self.template, chat.Template.examples_of_all, work)
        self.template.left_out |= left_out
        return results

    def append(self, writer: ShardWriter, piece: Piece, examples: list[chat.Example] | chat.Unusable) -> None:
        assert piece.conversation
        if isinstance(examples, chat.Unusable):
            count_skipped(self.skipped, str(examples), piece.conversation.place)
            self.refused |= {key_of(piece.text)} if piece.surveyed else set()
            return
        for example in examples:
            writer.write_example(example.ids, example.is_target)
            writer.bytes += int(self.tokenizer.token_bytes[example.ids].sum())
        writer.documents += 1
        self.first = self.first or examples[0]
        if len(self.unused) < 100:
            self.unused |= dict.fromkeys(piece.conversation.unused)

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        if self.unused:
            names = (name if name.isprintable() and name.strip() else repr(name) for name in self.unused)
            say_once(f"the records also have these, which are not used: {'; '.join(name[:50] for name in names)}")
        if left_out := " and ".join(sorted(self.template.left_out)):
            say_once(f"in some conversations, the model's template leaves out {left_out}")
        if self.first:
            shown = self.template.shown(self.first)
            say_once(f"The first example. Its targets are what stands between [[ and ]]:\n{shown}")


def encoded(pieces: Iterable[Piece], encoder: TextEncoder | ChatEncoder, workers: int) -> Iterator[tuple[Piece, Any]]:
    """Yields each piece with what the encoder makes of it, in order."""

    def encode(job: list[Piece]) -> list[tuple[Piece, Any]]:
        return list(zip(job, encoder.encode(job), strict=True)) if job else []

    with ThreadPoolExecutor(workers) as pool, contextlib.ExitStack() as on_leaving:
        on_leaving.callback(pool.shutdown, cancel_futures=True)  # an error does not wait for the queued jobs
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
    files: list[File], holdout: Holdout, encoder: TextEncoder | ChatEncoder, writers: dict[str, ShardWriter],
    options: PrepareOptions, skipped: Counter[str],
) -> None:  # fmt: skip
    """Encodes the files in order, until they end or the splits are full."""
    train, val = writers["train"], writers["val"]
    # Each remote file is finished before the next is fetched, so that none is downloaded in vain.
    groups = [list(group) for _, group in itertools.groupby(files, lambda file: file.remote and file.name)]
    with progress("encoding", files) as report:
        for group in groups:
            own_split = group[0].split
            if writers[own_split or "train"].full and (own_split or val.tokens or val.full):
                continue
            pieces = holdout.pieces(group, options, skipped)
            wanted = (piece for piece in pieces if not (writers[piece.split].full and piece.surveyed))
            for piece, ids in encoded(wanted, encoder, options.workers or os.cpu_count() or 1):
                writer = writers[piece.split]
                if not writer.full:
                    encoder.append(writer, piece, ids)
                    report((train.tokens + val.tokens) / (options.max_tokens or sys.maxsize))
                if writers[own_split or "train"].full and (own_split or val.full or not piece.surveyed):
                    break
    encoder.finish(writers)
    for writer in writers.values():
        writer.close()


def has_own_start(tokenizer: Tokenizer) -> bool:
    """Whether documents have separate BOS and EOS tokens, as Llama's do. Most tokenizers have a single separator."""
    return tokenizer.eot is not None and tokenizer.prefix not in ([], [tokenizer.eot])


def check(options: PrepareOptions) -> None:
    if not options.sources:
        raise UserError("name what to prepare, as in: python prepare.py book.txt (--help lists the kinds of source)")
    if options.vocab_size is not None and options.tokenizer != "bpe":
        raise UserError(f"--vocab_size is for --tokenizer bpe; {options.tokenizer} has its own size")
    if options.vocab_size is not None and not 257 <= options.vocab_size <= MAX_VOCAB:
        raise UserError(f"--vocab_size must be from 257 (the bytes and end-of-text) to {MAX_VOCAB:,}")
    if options.val_fraction is not None and not 0 <= options.val_fraction < 1:
        raise UserError(f"--val_fraction is {options.val_fraction}; it must be 0 or more and below 1, such as 0.1")
    for_text = options.format == "text" or options.text_field or options.template or options.separator
    if for_text and (options.prompt_field or options.reply_field):
        raise UserError("--prompt_field and --reply_field are for conversations, so leave out the flags for plain text")
    if options.val and options.val_fraction is not None:
        raise UserError("--val names the validation text, so leave --val_fraction out")
    if options.max_tokens is not None and options.max_tokens < 4:
        raise UserError("--max_tokens must be 4 or more: two tokens for each split")
    if options.workers is not None and not 1 <= options.workers <= 1024:
        raise UserError("--workers must be from 1 to 1024")
    records.check_encoding(options)


def find_files(options: PrepareOptions, folder: Path, skipped: Counter[str]) -> list[File]:
    def find(names: list[str]) -> list[File]:
        found = sources.find(names, options, skipped)
        return [file for file in found if file.remote or not is_output(Path(file.name), folder)]

    files = sources.with_named_splits(find(options.sources), skipped)
    if options.val or options.val_fraction == 0:  # then a dataset's own validation split has no use
        validation = find(options.val)
        own = {sources.identity(file) for file in files if file.split == "val"}
        unused = own - set(map(sources.identity, validation))
        skipped += Counter({"files of a validation split": len(unused)})
        files = sources.with_validation(files, validation)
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


def input_fingerprint(files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, kind: str) -> str:
    """A hash of the files' names, sizes and times, the options and the tokenizer. It changes if the output could."""
    inputs = [[file.name if file.remote else os.path.abspath(file.name), file.size, file.modified] for file in files]
    described: list[Any] = [inputs, recorded_options(options), tokenizer and tokenizer.fingerprint]
    if tokenizer and (tokenizer.chat_template or has_own_start(tokenizer)):
        described += [tokenizer.chat_template, tokenizer.named_tokens, tokenizer.stops, tokenizer.prefix]
    described += [] if kind == "text" else [kind]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def split_sizes(files: list[File], options: PrepareOptions) -> tuple[float, dict[str, int]]:
    """Returns the fraction to hold out, and the most tokens that each split may have."""
    max_tokens = options.max_tokens or sys.maxsize
    size = min(sum(file.size for file in files), max_tokens * CHARS_PER_TOKEN)
    fraction = min(0.1, VALIDATION_BYTES / max(size, 1)) if options.val_fraction is None else options.val_fraction
    val_limit = min(max(2, round(max_tokens * fraction)), max_tokens - 2) if fraction else 0
    return fraction, {"train": max_tokens - val_limit, "val": val_limit}


def write_splits(
    files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, fraction: float, limits: dict[str, int],
    folder: Path, skipped: Counter[str],
) -> tuple[Tokenizer, dict[str, ShardWriter]]:  # fmt: skip
    """Splits the files into training and validation, trains a tokenizer if none is given, and writes the shards."""
    spread = options.val_from == "spread" and not sources.is_shakespeare(files)
    max_chars = (options.max_tokens or sys.maxsize) * CHARS_PER_TOKEN
    holdout = plan_holdout(files, options, fraction, max_chars, skipped, spread)
    tokenizer = tokenizer or learn_tokenizer(files, options, holdout)
    encoder = ChatEncoder(tokenizer, skipped) if is_chat(options) else TextEncoder(tokenizer)

    def write() -> dict[str, ShardWriter]:
        writers = {split: ShardWriter(folder, split, encoder.tokenizer.vocab_size, limits[split]) for split in limits}
        for writer in writers.values() if is_chat(options) else ():
            writer.open_chat_files()
        write_shards(files, holdout, encoder, writers, options, skipped)
        return writers

    def lacking() -> list[str]:
        return [split for split, writer in writers.items() if writer.tokens < min(2, writer.limit)]

    skipped_before, writers = skipped.copy(), write()
    if isinstance(encoder, ChatEncoder) and encoder.first and encoder.refused and lacking():
        # The template refused all that one split was given, so the split is made again from what it takes.
        usable = Counter({key: count for key, count in holdout.copies.items() if key not in encoder.refused})
        holdout = replace(holdout, copies=usable, training_chars=dict.fromkeys(holdout.copies, WHOLE))
        conversation_holdout(holdout)
        skipped.clear()
        skipped.update(skipped_before)
        writers = write()
    if is_chat(options) and lacking():
        cause = f"the {lacking()[0]} split would have no conversation"
        fix = "Give more, or pass --val_fraction 0 to train on all of them."
        if not any(writer.tokens for writer in writers.values()):
            cause, fix = "no conversation suits this model's template", "Name another model with --tokenizer."
        raise UserError("; ".join([cause, *what_was_skipped(skipped)]) + f".\n{fix}")
    for split in lacking():
        tokens = writers[split].tokens
        raise UserError(f"the {split} split would have {tokens} tokens; give more text, or change --val_fraction")
    return encoder.tokenizer, writers


def prepare(options: PrepareOptions) -> Path:
    """Prepares the sources, unless their folder is already up to date, and returns that folder."""
    check(options)
    folder = Path(options.out) if options.out else shards.default_folder(options.sources[0])
    tokenizer = None if options.tokenizer in ("bpe", "char") else find_tokenizer(options.tokenizer)
    skipped: Counter[str] = Counter()
    files = find_files(options, folder, skipped)

    # Looking into a remote file would download it, even for a corpus that is already prepared.
    is_remote = any(file.remote for file in files)
    is_known = is_remote and shards.is_current(folder, input_fingerprint(files, options, tokenizer, "text"))
    kind: conversations.Format = "text" if is_known else conversations.format_of_files(files, options)
    fingerprint = input_fingerprint(files, options, tokenizer, kind)
    if not options.out and not shards.is_current(folder, fingerprint):
        folder = shards.default_folder(options.sources[0], spare_without="gptkiln" if kind == "text" else "format")
    if shards.is_current(folder, fingerprint):
        (folder / "meta.json").touch()  # so that train.py takes it as the newest dataset
        say(f"{folder} is up to date")
        return folder

    with shards.building(folder) as staging:
        if shards.is_prepared(folder):
            say(f"replacing the dataset in {folder}; a run on the old one resumes only if the tokens come out the same")
        reading, (fraction, limits) = replace(options, format=kind), split_sizes(files, options)
        tokenizer, writers = write_splits(files, reading, tokenizer, fraction, limits, staging, skipped)
        if writers["train"].full and kind == "text" and not any(file.remote for file in files):
            say_share_read(files, options, sum(writer.bytes for writer in writers.values()))
        defaults = vars(PrepareOptions())
        given = {name: value for name, value in recorded_options(options).items() if value != defaults[name]}
        origin: dict[str, Any] = {"sources": options.sources, "flags": given, "gptkiln": provenance.VERSION}
        origin |= {"format": kind} if kind == "text" else {"format": kind, "chat": True}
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
        unit = "pair" if meta.get("format") == "preference" else "conversation" if meta.get("chat") else "document"
        figures = f"{count.replace('document', unit)}, {tokens:,} tokens, {size / max(1, tokens):.2f} bytes per token"
        lines.append(f"  {split:5} {figures if tokens else 'nothing is held out'}")
    return "\n".join(lines + [f"  {line}" for line in what_was_skipped(meta["skipped"])])


def main(argv: list[str] | None = None) -> None:
    with command():
        folder = prepare(PrepareOptions(**flags.parse(argv, __doc__, PrepareOptions)))
        print(summary(folder))
        if folder.resolve().parent != Path("data").resolve():
            say(f"train.py looks under data/, so name it: {shlex.join([*program('train'), '--data', str(folder)])}")


if __name__ == "__main__":
    main()
