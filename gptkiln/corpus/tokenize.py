"""For prepare.py: learns a tokenizer from the text, and encodes text or conversations into shards, on threads."""

import contextlib
import itertools
import os
import random
import re
import sys
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from config import UserError
from gptkiln.common.messages import say, say_once
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import chat, records, rendered, sandbox, sources, turns
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.holdout import WHOLE, Holdout, Piece, conversation_holdout, is_chat, plan_holdout
from gptkiln.corpus.shards import ShardWriter
from gptkiln.corpus.sources import File, what_was_skipped
from gptkiln.corpus.tokenizer import Tokenizer, default_vocabulary, from_chars, train_bpe

JOB_CHARS = 2**18  # text for one thread at a time
SAMPLE_CHARS = 20_000_000  # the most text that a vocabulary is trained on
CHARS_PER_TOKEN = 3  # a low guess, for deciding how much to read before there is a tokenizer to ask
POOL_TOKENS = 2**21  # of short documents, which are shuffled so many at a time


@contextlib.contextmanager
def progress(description: str, files: list[sources.File]) -> Iterator[Callable[[float], None]]:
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


def learn_tokenizer(files: list[sources.File], options: PrepareOptions, holdout: Holdout) -> Tokenizer:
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


def looks_like_a_list(text: str) -> bool:
    """Whether a text begins with many short lines and no paragraphs or indentation, as a list of names does."""
    lines = text.count("\n")
    return lines >= 100 and len(text) < 30 * lines and not re.search(r"\n\s+\S", text)


class TextEncoder:
    """Encodes pieces of text, and appends them to a split. Threads are enough, since the encoders release the GIL.

    Short documents are shuffled. Several share a row, and in a sorted list each would give away most of the next.
    """

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions) -> None:
        self.tokenizer, self.options, self.random = tokenizer, options, random.Random(options.seed)
        # What stands between two documents
        self.between = [] if tokenizer.eot is None else [tokenizer.eot] + tokenizer.prefix * has_own_start(tokenizer)

    def encode(self, job: list[Piece]) -> list[np.ndarray]:
        first, later = self.tokenizer.encode_chunk, self.tokenizer.encode_later_chunk
        return [first(piece.text) if piece.starts_document else later(piece.text) for piece in job]

    def append(self, writer: ShardWriter, piece: Piece, ids: np.ndarray) -> None:
        tokenizer, start = self.tokenizer, self.between * piece.starts_document
        if piece.starts_document and not writer.tokens:
            start = tokenizer.prefix if has_own_start(tokenizer) else start
            if writer.split == "train" and not self.options.separator and looks_like_a_list(piece.text):
                say("this looks like a list; if each line is a document of its own, add --separator '\\n'")
            if rendered.is_rendered(piece.text):
                say_once("a chat template has written this text, and as plain text its markers are only letters")
        kept = ids[: max(0, writer.limit - writer.tokens - len(start))]
        # The first document of a tokenizer with a BOS has no EOS before it, so that one must stay first.
        if piece.is_short and self.options.shuffle and start == self.between:
            writer.hold(array("I", start).tobytes() + kept.astype(np.uint32).tobytes())
            if writer.held_tokens >= POOL_TOKENS:
                writer.write_held(self.random)
        else:
            writer.write(np.array(start))
            writer.write(kept)
        writer.documents += piece.starts_document
        is_whole = len(kept) == len(ids)
        writer.bytes += len(piece.text.encode()) if is_whole else sum(len(tokenizer.tokens[i]) for i in kept)

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        for writer in writers.values():
            writer.write_held(self.random)
            if has_own_start(self.tokenizer) and writer.tokens and not writer.full:
                writer.write(np.array([self.tokenizer.eot]))  # the end of the last document


class ChatEncoder:
    """The same for conversations. Each thread hands its job to a worker process, which runs the template."""

    def __init__(self, tokenizer: Tokenizer, date: str | None, skipped: Counter[str]) -> None:
        if not tokenizer.chat_template:
            say(f"this tokenizer has no chat template, so it gets a simple one, with {chat.START} and {chat.END}")
        self.tokenizer, self.skipped = chat.ready_for_chat(tokenizer), skipped
        self.template = chat.Template(self.tokenizer, date)
        self.first: chat.Example | None = None
        self.unused: dict[str, None] = {}  # the names of fields, in order
        self.refused: list[Piece] = []  # the surveyed conversations that the template had no use for

    def encode(self, job: list[Piece]) -> list[list[chat.Example] | chat.Unusable]:
        work = [(piece.conversation.sides, piece.conversation.tools) for piece in job if piece.conversation]
        results, left_out = sandbox.in_worker(self.template, chat.Template.examples_of_all, work)
        self.template.left_out |= left_out
        return results

    def append(self, writer: ShardWriter, piece: Piece, examples: list[chat.Example] | chat.Unusable) -> None:
        assert piece.conversation
        if isinstance(examples, chat.Unusable):
            sources.count_skipped(self.skipped, str(examples), piece.conversation.place)
            self.refused += [piece] * piece.surveyed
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


class PromptEncoder(ChatEncoder):
    """For --format prompts. An example is a prompt and one token in place of a reply, and its record is kept too.

    A model with no chat template is given the prompt as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, date: str | None, skipped: Counter[str]) -> None:
        self.tokenizer, self.skipped, self.first, self.unused, self.refused = tokenizer, skipped, None, {}, []
        if tokenizer.chat_template:
            super().__init__(tokenizer, date, skipped)

    def encode(self, job: list[Piece]) -> list[list[chat.Example] | chat.Unusable]:
        return [self.example_of(piece.conversation) for piece in job if piece.conversation]

    def example_of(self, conversation: Conversation) -> list[chat.Example] | chat.Unusable:
        asked = conversation.messages[:-1]
        try:
            if self.tokenizer.chat_template:
                ids = self.template.ids_of(self.template.render(asked, True, conversation.tools)).tolist()
            else:
                ids = self.tokenizer.prefix + self.tokenizer.encode(turns.as_plain_text(asked))
        except chat.Unusable as reason:
            return reason
        return [chat.Example(np.array([*ids, 0]), np.arange(len(ids) + 1) == len(ids))]

    def append(self, writer: ShardWriter, piece: Piece, examples: list[chat.Example] | chat.Unusable) -> None:
        super().append(writer, piece, examples)
        if piece.conversation and not isinstance(examples, chat.Unusable):
            asked = piece.conversation
            writer.write_record({"record": asked.record, "answers": asked.accepted, "choices": asked.choices})

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        if self.first and self.tokenizer.chat_template:
            prompt = chat.Example(self.first.ids[:-1], self.first.is_target[:-1])
            say_once(f"The first prompt:\n{self.template.shown(prompt)}")
        elif self.first:
            say_once("this tokenizer has no chat template, so the model will continue each prompt as plain text")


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
    files: list[sources.File], holdout: Holdout, encoder: TextEncoder | ChatEncoder, writers: dict[str, ShardWriter],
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


def write_splits(
    files: list[File], options: PrepareOptions, tokenizer: Tokenizer | None, fraction: float, limits: dict[str, int],
    folder: Path, skipped: Counter[str],
) -> tuple[Tokenizer, dict[str, ShardWriter]]:  # fmt: skip
    """Splits the files into training and validation, trains a tokenizer if none is given, and writes the shards."""
    spread = options.val_from == "spread" and not sources.is_shakespeare(files)
    max_chars = (options.max_tokens or sys.maxsize) * CHARS_PER_TOKEN
    holdout = plan_holdout(files, options, fraction, max_chars, skipped, spread)
    tokenizer = tokenizer or learn_tokenizer(files, options, holdout)
    for_records = PromptEncoder if options.format == "prompts" else ChatEncoder
    encoder = for_records(tokenizer, options.date, skipped) if is_chat(options) else TextEncoder(tokenizer, options)

    def write() -> dict[str, ShardWriter]:
        vocab_size = encoder.tokenizer.vocab_size
        writers = {split: ShardWriter(folder, split, vocab_size, limits[split], is_chat(options)) for split in limits}
        write_shards(files, holdout, encoder, writers, options, skipped)
        return writers

    def lacking() -> list[str]:
        return [split for split, writer in writers.items() if writer.tokens < min(2, writer.limit)]

    skipped_before, writers = skipped.copy(), write()
    if isinstance(encoder, ChatEncoder) and encoder.first and encoder.refused and lacking():
        # The template refused all that one split was given, so the split is made again from what it takes.
        usable = holdout.copies - Counter(holdout.key(piece.text, piece.conversation) for piece in encoder.refused)
        holdout = replace(holdout, copies=usable, training_chars=dict.fromkeys(holdout.copies, WHOLE))
        conversation_holdout(holdout)
        skipped.clear()
        skipped.update(skipped_before)
        writers = write()
    if is_chat(options) and lacking():
        cause = f"the {lacking()[0]} split would have no conversation"
        fix = "Give more, or pass --val_fraction 0 to train on all of them."
        if own := [file.name for file in files if file.split == lacking()[0]]:
            fix = f"Put some in {own[0]}, or leave that file out."
        if not any(writer.tokens for writer in writers.values()):
            cause, fix = "no conversation suits this model's template", "Name another model with --tokenizer."
        raise UserError("; ".join([cause, *what_was_skipped(skipped)]) + f".\n{fix}")
    for split in lacking():
        tokens = writers[split].tokens
        if own := [file.name for file in files if file.split == split]:
            raise UserError(f"{own[0]} has no text, so the {split} split would be empty; give another file")
        raise UserError(f"the {split} split would have {tokens} tokens; give more text, or change --val_fraction")
    return encoder.tokenizer, writers
