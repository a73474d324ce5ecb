"""For prepare.py: trains a tokenizer on the text, and encodes text or conversations into shards, on threads.

The input arrives as `Piece`s from holdout.py. A piece is a chunk of a document, or a whole conversation, with the split
that it goes to. A job is a list of pieces that one thread encodes. A piece is "surveyed" if its document is among the
first of the corpus, which holdout.py measures and assigns so that neither split is empty.
"""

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
from gptkiln.corpus.holdout import ALL_CHARS, Holdout, Piece, hold_out_conversations, is_chat, plan_holdout
from gptkiln.corpus.shards import ShardWriter
from gptkiln.corpus.sources import File, what_was_skipped
from gptkiln.corpus.tokenizer import Tokenizer, default_vocabulary, from_chars, train_bpe

JOB_CHARS = 2**18  # the characters in one job
SAMPLE_CHARS = 20_000_000  # the most text that a vocabulary is trained on
CHARS_PER_TOKEN = 3  # a low estimate, for deciding how much text to read before a tokenizer exists
POOL_TOKENS = 2**21  # the size of the buffer in which short documents are shuffled

# The result of encoding a conversation: its training examples, or the reason why it is skipped
ExamplesOrReason = list[chat.Example] | chat.Unusable


@contextlib.contextmanager
def progress(description: str, files: list[File]) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar over the files' bytes. Its callback takes the fraction of --max_tokens that is done."""
    size = sum(file.size for file in files)
    read_before = records.CountedFile.bytes_read
    with tqdm(desc=description, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def report(fraction_done: float) -> None:
            done = records.CountedFile.bytes_read - read_before
            if done > bar.n:
                expected = min(size, done / fraction_done) if fraction_done else size
                bar.total = max(done, expected)
                bar.update(done - bar.n)

        yield report


def bpe_memory_cost(text: str) -> int:
    """Estimates the memory that the BPE trainer needs for a text, in characters of ordinary prose.

    The memory grows with the number of distinct words, and in text without spaces nearly every word is distinct.
    """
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
    alphabet = set("system user assistant\n" if is_chat(options) else "")  # a chat template adds the names of the roles
    for piece in pieces_up_to(limit, files, options, holdout):
        alphabet.update(piece.text)
    return from_chars(sorted(alphabet), with_eot=not holdout.is_single_document)


def learn_bpe(files: list[File], options: PrepareOptions, holdout: Holdout) -> Tokenizer:
    """Trains a BPE on texts that are sampled evenly from across the training split."""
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
            sample_cost += bpe_memory_cost(text)
        if sample_cost > SAMPLE_CHARS:
            sample = sample[::2]
            stride *= 2
            sample_cost = sum(map(bpe_memory_cost, sample))

    vocab_size = options.vocab_size or default_vocabulary(chars)
    if is_chat(options):
        say("this vocabulary is for a new model; to tune an existing one, name it with --tokenizer")
    say(f"training a BPE of {vocab_size:,} tokens on {sum(map(len, sample)):,} characters")
    tokenizer = train_bpe(sample, vocab_size)
    if tokenizer.vocab_size < (options.vocab_size or 0):
        say(f"the text is too small for a vocabulary of {vocab_size:,}, so it has {tokenizer.vocab_size:,}")
    return tokenizer


def looks_like_a_list(text: str) -> bool:
    """Whether a text begins with many short lines and no paragraphs or indentation, as a list of names does."""
    lines = text.count("\n")
    return lines >= 100 and len(text) < 30 * lines and not re.search(r"\n\s+\S", text)


class TextEncoder:
    """Encodes pieces of text, and appends them to a split. Threads are enough, since the tokenizers release the GIL.

    Short documents are shuffled. Several of them share a training sequence, and in a sorted list the model could
    predict most of each document from the one before it.
    """

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.rng = random.Random(options.seed)
        self.separator = [] if tokenizer.eot is None else [tokenizer.eot]  # the ids between two documents
        if has_separate_bos(tokenizer):
            self.separator += tokenizer.prefix

    def encode(self, job: list[Piece]) -> list[np.ndarray]:
        encoded = []
        for piece in job:
            encode = self.tokenizer.encode_chunk if piece.starts_document else self.tokenizer.encode_later_chunk
            encoded.append(encode(piece.text))
        return encoded

    def warn_if_misread(self, text: str, split: str) -> None:
        """Looks at the first text of a split for signs that it was meant to be read in another way."""
        if split == "train" and not self.options.separator and looks_like_a_list(text):
            say("this looks like a list; if each line is a document of its own, add --separator " + shell_quote("\\n"))
        if rendered.is_rendered(text):  # it is the output of a chat template
            say_once("a chat template has written this text, and as plain text its markers are only letters")

    def append(self, writer: ShardWriter, piece: Piece, ids: np.ndarray) -> None:
        leading_ids = self.separator if piece.starts_document else []
        if piece.starts_document and not writer.tokens:
            self.warn_if_misread(piece.text, writer.split)
            if has_separate_bos(self.tokenizer):
                # The first document has a BOS but no EOS before it, so it must not be shuffled.
                leading_ids = self.tokenizer.prefix

        kept = ids[: max(0, writer.limit - writer.tokens - len(leading_ids))]
        if piece.is_short and self.options.shuffle and leading_ids == self.separator:
            writer.buffer(array("I", leading_ids).tobytes() + kept.astype(np.uint32).tobytes())
            if writer.buffered_tokens >= POOL_TOKENS:
                writer.write_buffer(self.rng)
        else:
            writer.write(np.array(leading_ids))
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
            if has_separate_bos(self.tokenizer) and writer.tokens and not writer.full:
                writer.write(np.array([self.tokenizer.eot]))  # the end of the last document


class ChatEncoder:
    """Encodes conversations, and appends them to a split.

    A chat template is code that came with the model, so each thread runs it in a sandboxed worker process.
    """

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions, skipped: Counter[str]) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.skipped = skipped
        self.first_example: chat.Example | None = None  # shown to the user at the end
        # An ordered set of the fields in the input records (JSON objects or table rows) that were not used.
        self.unused_field_names: dict[str, None] = {}
        self.first_record_with_unused: dict[str, Any] = {}  # the first input record that had an unused field
        self.unrenderable: list[Piece] = []  # the surveyed conversations that the template could not render
        if tokenizer.chat_template:
            self.template = chat.Template(tokenizer, options.date)

    def encode(self, job: list[Piece]) -> list[ExamplesOrReason]:
        # A preference pair has two lists of messages: the chosen and the rejected conversation.
        work = [(piece.conversation.message_lists, piece.conversation.tools) for piece in job if piece.conversation]
        results, left_out = sandbox.in_worker(self.template, chat.Template.examples_of_all, work)
        self.template.left_out |= left_out  # what the template dropped, such as "a system message"
        return results

    def append(self, writer: ShardWriter, piece: Piece, examples: ExamplesOrReason) -> None:
        assert piece.conversation
        if isinstance(examples, chat.Unusable):
            sources.count_skipped(self.skipped, str(examples), piece.conversation.place)
            if piece.surveyed:
                self.unrenderable.append(piece)
            return

        for example in examples:
            writer.write_example(example.ids, example.is_target)
            writer.bytes += int(self.tokenizer.token_bytes[example.ids].sum())
            if self.options.format != "preference":
                writer.write_record(self.example_metadata(piece.conversation, is_last=example is examples[-1]))
        writer.documents += 1
        self.first_example = self.first_example or examples[0]
        if piece.conversation.unused and len(self.unused_field_names) < 100:
            self.unused_field_names |= dict.fromkeys(piece.conversation.unused)
            self.first_record_with_unused = self.first_record_with_unused or piece.conversation.record

    def example_metadata(self, conversation: Conversation, is_last: bool) -> dict[str, Any]:
        """Returns the JSON object that is stored with one example, which holds the fields of its input record.

        A template may make several examples of one conversation, and `is_last` says whether this is the last of them.
        """
        metadata: dict[str, Any] = {"record": conversation.record}
        if "answer" in conversation.record and not any(name.split(".")[0] == "answer" for name in conversation.unused):
            # "answer" was used as the reply, so the tokens already hold it.
            metadata["record"] = without(conversation.record, "answer")
        if is_last and conversation.has_prefill:  # the prompt includes the first words of the reply
            metadata["has_prefill"] = True
        return metadata

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        if self.unused_field_names:
            unused_fields.say_for_conversations(
                list(self.unused_field_names), self.first_record_with_unused, self.options
            )
        if self.tokenizer.chat_template and self.template.left_out:
            left_out = " and ".join(sorted(self.template.left_out))
            say_once(f"in some conversations, the model's template leaves out {left_out}")
        if self.first_example:
            self.show(self.first_example)

    def show(self, example: chat.Example) -> None:
        say_once(
            f"The first example. The loss is computed on the tokens between [[ and ]]:\n{self.template.shown(example)}"
        )


class PromptEncoder(ChatEncoder):
    """Encodes the prompts of --format prompts, and stores their expected answers too.

    Each example is the prompt followed by one placeholder token in place of a reply, so that prompts can be stored in
    the same format as conversations. A model with no chat template is given the prompt as plain text.
    """

    def __init__(self, tokenizer: Tokenizer, options: PrepareOptions, skipped: Counter[str]) -> None:
        super().__init__(tokenizer, options, skipped)
        self.unanswered_count = 0
        self.first_unanswered: Conversation | None = None

    def encode(self, job: list[Piece]) -> list[ExamplesOrReason]:
        return [self.example_of(piece.conversation) for piece in job if piece.conversation]

    def example_of(self, conversation: Conversation) -> ExamplesOrReason:
        messages = conversation.messages[:-1]
        try:
            if self.tokenizer.chat_template:
                text = self.template.prompt_text(messages, conversation.tools)
                self.template.check_renders_system_message(self.template.escaped(messages[:1]), text)
                ids = self.template.ids_of(text).tolist()
            else:
                ids = self.tokenizer.prefix + self.tokenizer.encode(turns.as_plain_text(messages))
        except chat.Unusable as reason:
            return reason
        is_target = np.arange(len(ids) + 1) == len(ids)
        return [chat.Example(np.array([*ids, 0]), is_target)]

    def example_metadata(self, conversation: Conversation, is_last: bool) -> dict[str, Any]:
        if not conversation.accepted:  # `accepted` lists the answers that count as correct
            self.unanswered_count += 1
            self.first_unanswered = self.first_unanswered or conversation
        metadata = super().example_metadata(conversation, is_last)
        metadata["record"] = conversation.record | {"prompt": conversation.stored_prompt}
        return metadata | {"answers": conversation.accepted, "choices": conversation.choices}

    def finish(self, writers: dict[str, ShardWriter]) -> None:
        if self.first_unanswered:
            first = self.first_unanswered
            count = f"{self.unanswered_count:,} prompt(s) have no expected answer"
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


def encode_in_parallel(pieces: Iterable[Piece], encoder: Encoder, workers: int) -> Iterator[tuple[Piece, Any]]:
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
    # The local files are one group. Each remote file is a group of its own, so that it is not downloaded if the splits
    # are already full.
    groups = [list(group) for _, group in itertools.groupby(files, lambda file: file.remote and file.name)]

    with progress("encoding", files) as report:
        for group in groups:
            given_split = group[0].split  # None if the holdout divides these files between the splits
            main_writer = writers[given_split or "train"]
            if main_writer.full and (given_split or val.tokens or val.full):
                continue
            pieces = holdout.pieces(group, options, skipped)
            needed_pieces = (piece for piece in pieces if not (writers[piece.split].full and piece.surveyed))
            for piece, ids in encode_in_parallel(needed_pieces, encoder, workers):
                writer = writers[piece.split]
                if not writer.full:
                    encoder.append(writer, piece, ids)
                    report((train.tokens + val.tokens) / (options.max_tokens or sys.maxsize))
                # Once the training split is full, we read on only for surveyed documents that validation still needs.
                if main_writer.full and (given_split or val.full or not piece.surveyed):
                    break

    encoder.finish(writers)
    for writer in writers.values():
        writer.close()


def has_separate_bos(tokenizer: Tokenizer) -> bool:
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
    split_files = [file.name for file in files if file.split == split]
    if not is_chat(options):
        if split_files:
            raise UserError(f"{split_files[0]} has no text, so the {split} split would be empty; give another file")
        tokens = writers[split].tokens
        raise UserError(f"the {split} split would have {tokens} tokens; give more text, or change --val_fraction")

    cause = f"the {split} split would have no conversation"
    fix = "Give more, or pass --val_fraction 0 to train on all of them."
    if not any(writer.tokens for writer in writers.values()):
        cause = "no conversation suits this model's template"
        fix = "Name another model with --tokenizer."
    elif split_files:
        fix = f"Put some in {split_files[0]}, or leave that file out."
    raise UserError("; ".join([cause, *what_was_skipped(skipped)]) + f".\n{fix}")


def write_splits(
    files: list[File],
    options: PrepareOptions,
    tokenizer: Tokenizer | None,
    val_fraction: float,
    limits: dict[str, int],
    folder: Path,
    skipped: Counter[str],
) -> tuple[Tokenizer, dict[str, ShardWriter]]:
    """Divides the files into training and validation, trains a tokenizer if none is given, and writes the shards.

    `limits` holds the most tokens for each split. What is skipped is counted in `skipped`, by reason.
    """
    hold_out_evenly = options.val_from == "spread" and not sources.is_shakespeare(files)
    max_chars = (options.max_tokens or sys.maxsize) * CHARS_PER_TOKEN
    holdout = plan_holdout(files, options, val_fraction, max_chars, skipped, hold_out_evenly)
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
    if isinstance(encoder, ChatEncoder) and encoder.first_example and encoder.unrenderable and empty_splits(writers):
        # The chat template could render none of the conversations in one of the splits. So the splits are chosen again,
        # from only the conversations that it can render.
        unrenderable_copies = Counter(holdout.key(piece.text, piece.conversation) for piece in encoder.unrenderable)
        all_for_training = dict.fromkeys(holdout.copies, ALL_CHARS)
        holdout = replace(holdout, copies=holdout.copies - unrenderable_copies, training_chars=all_for_training)
        hold_out_conversations(holdout)
        skipped.clear()
        skipped.update(skipped_before)
        writers = write()

    check_splits(writers, files, options, skipped)
    return encoder.tokenizer, writers
