"""For prepare.py: encodes text, conversations or prompts into token ids, on threads, and appends them to a split.

The input arrives as `Piece`s from holdout.py. A piece is a chunk of a document, or a whole conversation, with the split
that it goes to. A job is a list of pieces that one thread encodes.
"""

import contextlib
import random
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gptkiln.common.messages import say, say_once, shell_quote
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import chat, rendered, sandbox, sources, turns, unused_fields
from gptkiln.corpus.conversations import Conversation, without
from gptkiln.corpus.holdout import Piece, is_chat
from gptkiln.corpus.shards import ShardWriter
from gptkiln.corpus.tokenizer import Tokenizer

JOB_CHARS = 2**18  # the characters in one job
POOL_TOKENS = 2**21  # the size of the buffer in which short documents are shuffled

# The result of encoding a conversation: its training examples, or the reason why it is skipped
ExamplesOrReason = list[chat.Example] | chat.Unusable


def has_separate_bos(tokenizer: Tokenizer) -> bool:
    """Whether documents have separate BOS and EOS tokens, as Llama's do. Most tokenizers have a single separator."""
    return tokenizer.eot is not None and tokenizer.prefix not in ([], [tokenizer.eot])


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
