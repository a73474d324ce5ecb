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
from gptkiln.common.messages import say, say_once, shell_quote
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import chat, records, rendered, sandbox, sources, turns, unused_fields
from gptkiln.corpus.conversations import Conversation, without
from gptkiln.corpus.holdout import WHOLE, Holdout, Piece, conversation_holdout, is_chat, plan_holdout
from gptkiln.corpus.shards import ShardWriter
from gptkiln.corpus.sources import File, what_was_skipped
from gptkiln.corpus.tokenizer import Tokenizer, default_vocabulary, from_chars, train_bpe

JOB_CHARS = 2**18  # text for one thread at a time
SAMPLE_CHARS = 20_000_000  # the most text that a vocabulary is trained on
CHARS_PER_TOKEN = 3  # a low guess, for deciding how much to read before there is a tokenizer to ask
POOL_TOKENS = 2**21  # the size of the buffer in which short documents are shuffled

# What becomes of a conversation: its training examples, or the reason why it is skipped
Encoded = list[chat.Example] | chat.Unusable


@contextlib.contextmanager
def progress(description: str, files: list[File]) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar over the files' bytes. Its callback takes the fraction of --max_tokens that is done."""
    size = sum(file.size for file in files)
    read_before = records.CountedFile.bytes_read
    with tqdm(desc=description, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def report(share: float) -> None:
            done = records.CountedFile.bytes_read - read_before
            if done > bar.n:
                expected = min(size, done / share) if share else size
                bar.total = max(done, expected)
                bar.update(done - bar.n)

        yield report


def training_cost(text: str) -> int:
    """Estimates the BPE trainer's memory. It grows with the distinct words, which text without spaces is full of."""
    return len(text) if text.count(" ") * 20 > len(text) else 5 * len(text.encode())


def pieces_up_to(limit: int, files: list[File], options: PrepareOptions, holdout: Holdout) -> Iterator[Piece]:
    """Yields the pieces of both splits, until the training split has had about `limit` characters."""
    chars = 0
    with progress("reading", files) as report:
        for piece in holdout.pieces(files, options, Counter()):
            report(chars / limit)
            yield piece
            if piece.split == "train":
                chars += len(piece.text)
            if chars > limit and not piece.surveyed:
                break


def learn_characters(files: list[File], options: PrepareOptions, holdout: Holdout) -> Tokenizer:
    """Returns a tokenizer with an id for each character of both splits."""
    # A job is encoded whole, even where --max_tokens falls inside it.
    limit = (options.max_tokens or sys.maxsize) + 2 * JOB_CHARS
    alphabet = set("system user assistant\n" if is_chat(options) else "")  # a template writes the roles
    for piece in pieces_up_to(limit, files, options, holdout):
        alphabet.update(piece.text)
    return from_chars(sorted(alphabet), with_eot=not holdout.one_document)


def learn_bpe(files: list[File], options: PrepareOptions, holdout: Holdout) -> Tokenizer:
    """Trains a BPE on an even sample of the training split."""
    limit = (options.max_tokens or sys.maxsize) * CHARS_PER_TOKEN
    files = [file for file in files if file.split != "val"]
    training_texts = (piece.text for piece in pieces_up_to(limit, files, options, holdout) if piece.split == "train")

    # Every `stride`th text is kept. Whenever the sample grows too large, it is halved and the stride is doubled.
    sample: list[str] = []
    sample_cost = 0
    stride = 1
    chars = 0
    for number, text in enumerate(training_texts):
        chars += len(text)
        if number % stride == 0:
            sample.append(text)
            sample_cost += training_cost(text)
        if sample_cost > SAMPLE_CHARS:
            sample = sample[::2]
            stride *= 2
            sample_cost = sum(map(training_cost, sample))

    wanted = options.vocab_size or default_vocabulary(chars)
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
    """Encodes pieces of text, and appends them to a split. Threads are enough, since the tokenizers release the GIL.

    Short documents are shuffled. Several of them share a training sequence, and in a sorted list each would give away
    most of the next.
    """

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.rng = random.Random(options.seed)
        self.separator = [] if tokenizer.eot is None else [tokenizer.eot]  # the ids between two documents
        if has_own_start(tokenizer):
            self.separator += tokenizer.prefix

    def encode(self, job: list[Piece]) -> list[np.ndarray]:
        encoded = []
        for piece in job:
            encode = self.tokenizer.encode_chunk if piece.starts_document else self.tokenizer.encode_later_chunk
            encoded.append(encode(piece.text))
        return encoded

    def advise_on(self, text: str, split: str) -> None:
        """Looks at the first text of a split for signs that it was meant to be read in another way."""
        if split == "train" and not self.options.separator and looks_like_a_list(text):
            say("this looks like a list; if each line is a document of its own, add --separator " + shell_quote("\\n"))
        if rendered.is_rendered(text):
            say_once("a chat template has written this text, and as plain text its markers are only letters")

    def append(self, writer: ShardWriter, piece: Piece, ids: np.ndarray) -> None:
        start = self.separator if piece.starts_document else []
        if piece.starts_document and not writer.tokens:
            self.advise_on(piece.text, writer.split)
            if has_own_start(self.tokenizer):
                start = self.tokenizer.prefix  # with no EOS before it, so this document must stay first

        kept = ids[: max(0, writer.limit - writer.tokens - len(start))]
        if piece.is_short and self.options.shuffle and start == self.separator:
            writer.buffer(array("I", start).tobytes() + kept.astype(np.uint32).tobytes())
            if writer.buffered_tokens >= POOL_TOKENS:
                writer.write_buffer(self.rng)
        else:
            writer.write(np.array(start))
            writer.write(kept)

        if piece.starts_document:
            writer.documents += 1
        if len(kept) == len(ids):
            writer.bytes += len(piece.text.encode())
        else:
            writer.bytes += sum(len(self.tokenizer.tokens[i]) for i in kept)

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        for writer in writers.values():
            writer.write_buffer(self.rng)
            if has_own_start(self.tokenizer) and writer.tokens and not writer.full:
                writer.write(np.array([self.tokenizer.eot]))  # the end of the last document


class ChatEncoder:
    """Encodes conversations, and appends them to a split. Each thread has a worker process run the template."""

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions, skipped: Counter[str]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.skipped = skipped
        self.first: chat.Example | None = None  # which is shown to the user
        self.unused: dict[str, None] = {}  # the names of the fields that were not used, as an ordered set
        self.record_with_unused: dict[str, Any] = {}  # the first that had any
        self.refused: list[Piece] = []  # the surveyed conversations that the template could not render
        if tokenizer.chat_template:
            self.template = chat.Template(tokenizer, options.date)

    def encode(self, job: list[Piece]) -> list[Encoded]:
        work = [(piece.conversation.sides, piece.conversation.tools) for piece in job if piece.conversation]
        results, left_out = sandbox.in_worker(self.template, chat.Template.examples_of_all, work)
        self.template.left_out |= left_out
        return results

    def append(self, writer: ShardWriter, piece: Piece, examples: Encoded) -> None:
        assert piece.conversation
        if isinstance(examples, chat.Unusable):
            sources.count_skipped(self.skipped, str(examples), piece.conversation.place)
            if piece.surveyed:
                self.refused.append(piece)
            return

        for example in examples:
            writer.write_example(example.ids, example.is_target)
            writer.bytes += int(self.tokenizer.token_bytes[example.ids].sum())
            if self.options.format != "preference":
                writer.write_record(self.stored_line(piece.conversation, is_last=example is examples[-1]))
        writer.documents += 1
        self.first = self.first or examples[0]
        if piece.conversation.unused and len(self.unused) < 100:
            self.unused |= dict.fromkeys(piece.conversation.unused)
            self.record_with_unused = self.record_with_unused or piece.conversation.record

    def stored_line(self, conversation: Conversation, is_last: bool) -> dict[str, Any]:
        """Returns what is stored beside one example. A template may make several examples of one conversation."""
        line: dict[str, Any] = {"record": conversation.record}
        if "answer" in conversation.record and not any(name.split(".")[0] == "answer" for name in conversation.unused):
            line["record"] = without(conversation.record, "answer")  # it is the reply, which the tokens have
        if is_last and conversation.has_prefill:
            line["has_prefill"] = True
        return line

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        if self.unused:
            unused_fields.say_for_conversations(list(self.unused), self.record_with_unused, self.options)
        if self.tokenizer.chat_template and self.template.left_out:
            left_out = " and ".join(sorted(self.template.left_out))
            say_once(f"in some conversations, the model's template leaves out {left_out}")
        if self.first:
            self.show(self.first)

    def show(self, example: chat.Example) -> None:
        say_once(f"The first example. Its targets are what stands between [[ and ]]:\n{self.template.shown(example)}")


class PromptEncoder(ChatEncoder):
    """Encodes the prompts of --format prompts, and stores their right answers too.

    An example is the prompt and one placeholder token where a reply would be, so that it is stored as a conversation
    is. A model with no chat template is given the prompt as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions, skipped: Counter[str]) -> None:
        super().__init__(tokenizer, options, skipped)
        self.unanswered = 0
        self.first_unanswered: Conversation | None = None

    def encode(self, job: list[Piece]) -> list[Encoded]:
        return [self.example_of(piece.conversation) for piece in job if piece.conversation]

    def example_of(self, conversation: Conversation) -> Encoded:
        messages = conversation.messages[:-1]
        try:
            if self.tokenizer.chat_template:
                text = self.template.prompt_text(messages, conversation.tools)
                self.template.check_system_is_shown(self.template.escaped(messages[:1]), text)
                ids = self.template.ids_of(text).tolist()
            else:
                ids = self.tokenizer.prefix + self.tokenizer.encode(turns.as_plain_text(messages))
        except chat.Unusable as reason:
            return reason
        is_target = np.arange(len(ids) + 1) == len(ids)
        return [chat.Example(np.array([*ids, 0]), is_target)]

    def stored_line(self, conversation: Conversation, is_last: bool) -> dict[str, Any]:
        if not conversation.accepted:
            self.unanswered += 1
            self.first_unanswered = self.first_unanswered or conversation
        line = super().stored_line(conversation, is_last)
        line["record"] = conversation.record | {"prompt": conversation.stored_prompt}
        return line | {"answers": conversation.accepted, "choices": conversation.choices}

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        if self.first_unanswered:
            first = self.first_unanswered
            count = f"{self.unanswered:,} prompt(s) have no expected answer"
            say_once(f"{count}. The first is at {first.place}, one of the {first.no_answer}")
        super().finish(writers)

    def show(self, example: chat.Example) -> None:
        if self.tokenizer.chat_template:
            prompt = chat.Example(example.ids[:-1], example.is_target[:-1])
            say_once(f"The first prompt:\n{self.template.shown(prompt)}")
        else:
            say_once("this tokenizer has no chat template, so the model will continue each prompt as plain text")


Encoder = TextEncoder | ChatEncoder


def encoder_for(tokenizer: Tokenizer, options: PrepareOptions, skipped: Counter[str]) -> Encoder:
    if not is_chat(options):
        return TextEncoder(tokenizer, options)
    if options.format == "prompts":
        if tokenizer.chat_template:
            tokenizer = chat.ready_for_chat(tokenizer)
        return PromptEncoder(tokenizer, options, skipped)
    if not tokenizer.chat_template:
        say(f"this tokenizer has no chat template, so it gets a simple one, with {chat.START} and {chat.END}")
    return ChatEncoder(chat.ready_for_chat(tokenizer), options, skipped)


def encode_on_threads(pieces: Iterable[Piece], encoder: Encoder, workers: int) -> Iterator[tuple[Piece, Any]]:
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
                job = []
                size = 0
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        running.append(pool.submit(encode, job))
        for future in running:
            yield from future.result()


def write_shards(
    files: list[File],
    holdout: Holdout,
    encoder: Encoder,
    writers: dict[str, ShardWriter],
    options: PrepareOptions,
    skipped: Counter[str],
) -> None:
    """Encodes the files in order, until they end or the splits are full."""
    train = writers["train"]
    val = writers["val"]
    workers = options.workers or os.cpu_count() or 1
    # The local files are one group. Each remote file is a group of its own, so that none is downloaded in vain.
    groups = [list(group) for _, group in itertools.groupby(files, lambda file: file.remote and file.name)]

    with progress("encoding", files) as report:
        for group in groups:
            given_split = group[0].split  # None if the holdout divides these files between the splits
            main_writer = writers[given_split or "train"]
            if main_writer.full and (given_split or val.tokens or val.full):
                continue
            pieces = holdout.pieces(group, options, skipped)
            wanted = (piece for piece in pieces if not (writers[piece.split].full and piece.surveyed))
            for piece, ids in encode_on_threads(wanted, encoder, workers):
                writer = writers[piece.split]
                if not writer.full:
                    encoder.append(writer, piece, ids)
                    report((train.tokens + val.tokens) / (options.max_tokens or sys.maxsize))
                # With training full, we read on only for surveyed documents that validation still needs.
                if main_writer.full and (given_split or val.full or not piece.surveyed):
                    break

    encoder.finish(writers)
    for writer in writers.values():
        writer.close()


def has_own_start(tokenizer: Tokenizer) -> bool:
    """Whether documents have separate BOS and EOS tokens, as Llama's do. Most tokenizers have a single separator."""
    return tokenizer.eot is not None and tokenizer.prefix not in ([], [tokenizer.eot])


def empty_splits(writers: dict[str, ShardWriter]) -> list[str]:
    """Returns the splits that should have had tokens, and have too few for even one input and its target."""
    return [split for split, writer in writers.items() if writer.tokens < min(2, writer.limit)]


def check_splits(
    writers: dict[str, ShardWriter], files: list[File], options: PrepareOptions, skipped: Counter[str]
) -> None:
    """Refuses data with an empty split, and says why it is empty."""
    if not empty_splits(writers):
        return
    split = empty_splits(writers)[0]
    its_files = [file.name for file in files if file.split == split]
    if not is_chat(options):
        if its_files:
            raise UserError(f"{its_files[0]} has no text, so the {split} split would be empty; give another file")
        tokens = writers[split].tokens
        raise UserError(f"the {split} split would have {tokens} tokens; give more text, or change --val_fraction")

    cause = f"the {split} split would have no conversation"
    fix = "Give more, or pass --val_fraction 0 to train on all of them."
    if not any(writer.tokens for writer in writers.values()):
        cause = "no conversation suits this model's template"
        fix = "Name another model with --tokenizer."
    elif its_files:
        fix = f"Put some in {its_files[0]}, or leave that file out."
    raise UserError("; ".join([cause, *what_was_skipped(skipped)]) + f".\n{fix}")


def write_splits(
    files: list[File],
    options: PrepareOptions,
    tokenizer: Tokenizer | None,
    fraction: float,
    limits: dict[str, int],
    folder: Path,
    skipped: Counter[str],
) -> tuple[Tokenizer, dict[str, ShardWriter]]:
    """Splits the files into training and validation, trains a tokenizer if none is given, and writes the shards."""
    spread = options.val_from == "spread" and not sources.is_shakespeare(files)
    max_chars = (options.max_tokens or sys.maxsize) * CHARS_PER_TOKEN
    holdout = plan_holdout(files, options, fraction, max_chars, skipped, spread)
    if not tokenizer:
        learn = learn_characters if options.tokenizer == "char" else learn_bpe
        tokenizer = learn(files, options, holdout)
    encoder = encoder_for(tokenizer, options, skipped)

    def write() -> dict[str, ShardWriter]:
        vocab_size = encoder.tokenizer.vocab_size
        writers = {split: ShardWriter(folder, split, vocab_size, limits[split], is_chat(options)) for split in limits}
        write_shards(files, holdout, encoder, writers, options, skipped)
        return writers

    skipped_before = skipped.copy()
    writers = write()
    if isinstance(encoder, ChatEncoder) and encoder.first and encoder.refused and empty_splits(writers):
        # The template refused all that one split was given, so we split again, with only the conversations it accepts.
        refused = Counter(holdout.key(piece.text, piece.conversation) for piece in encoder.refused)
        all_for_training = dict.fromkeys(holdout.copies, WHOLE)
        holdout = replace(holdout, copies=holdout.copies - refused, training_chars=all_for_training)
        conversation_holdout(holdout)
        skipped.clear()
        skipped.update(skipped_before)
        writers = write()

    check_splits(writers, files, options, skipped)
    return encoder.tokenizer, writers
