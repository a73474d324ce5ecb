"""Divides the documents between the training and validation splits, for prepare.py.

`plan_holdout` first reads the start of the corpus and measures each document there. This pass is called the survey. It
lets validation get close to the requested fraction, even of a small corpus. A document after the survey is held out if
its hash falls in the lowest such fraction of all hashes.

A document is identified by its key: a hash of its first chunk of text or, for a conversation, of its prompt. So copies
of a document, or several replies to one prompt, land in the same split. A long document may be divided, with some spans
(ranges of characters) held out. A conversation counts as a document that is never divided.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import PrepareOptions, ReadOptions
from gptkiln.corpus.chat_files import read_conversations
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.shards import SPLITS
from gptkiln.corpus.sources import File, documents, what_was_skipped

SURVEY_DOCUMENTS = 10_000  # the most distinct documents that the survey measures
ALL_CHARS = 2**63  # an offset beyond the end of any document
MIN_SPAN_CHARS = 2000  # a held-out span is several context lengths long, so that few sequences straddle two spans
MAX_SPANS = 64  # the most spans that are held out from one document
SHORT_DOCUMENT_CHARS = 1000  # documents below this length are short: several share one training sequence
MIN_GROUP_LIMIT = 10  # if up to this many conversations share a prompt, they are few enough to keep in one split


class Piece(NamedTuple):
    """A chunk of a document, or a whole conversation, with the split that it goes to."""

    text: str
    split: str
    starts_document: bool  # whether this is the first piece of its document
    surveyed: bool  # whether the survey chose its document's split; the survey keeps both splits from being empty
    # Set if the piece is a conversation. `text` is then only its messages joined, with no chat template.
    conversation: Conversation | None = None
    is_short: bool = False  # whether the piece is an entire short document


def is_chat(read_options: ReadOptions) -> bool:
    """Whether the files are read as conversations, preference pairs or prompts, and not as plain text."""
    return isinstance(read_options, PrepareOptions) and read_options.format in ("chat", "preference", "prompts")


def documents_in(
    files: Iterable[File], read_options: ReadOptions, skipped: Counter[str]
) -> Iterator[tuple[File, str, Iterable[str], Conversation | None]]:
    """Yields each document's file, its first chunk, its further chunks, and its Conversation (None for plain text)."""
    if isinstance(read_options, PrepareOptions) and is_chat(read_options):
        found = read_conversations(files, read_options, skipped, as_pairs=read_options.format == "preference")
        return ((file, conversation.text, (), conversation) for file, conversation in found)
    return ((file, first, rest, None) for file, first, rest in documents(files, read_options, skipped))


def text_hash(text: str) -> int:
    """Returns a 64-bit hash of the text, for use as a document's key."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@dataclass
class Holdout:
    """The plan of which text goes to which split. Its dicts hold the surveyed documents, by their keys."""

    fraction: float  # the fraction that validation should get
    training_chars: dict[int, int]  # how many leading characters are for training: 0, ALL_CHARS, or a number in between
    is_single_document: bool  # the whole corpus is a single text
    # For documents with held-out spans: the offsets at which the spans start and end. This overrides `training_chars`.
    span_offsets: dict[int, list[int]] = field(default_factory=dict)
    copies: Counter[int] = field(default_factory=Counter)  # how many surveyed documents have each key

    # The hashes of prompts, such as "Write a poem", that too many conversations share to keep them all in one split.
    # The key of such a conversation is a hash of both its prompt and its replies.
    common_prompts: set[int] = field(default_factory=set)

    def key(self, first_chunk: str, conversation: Conversation | None) -> int:
        """Returns the hash that identifies a document. Documents with the same key go to the same split."""
        if not conversation:
            return text_hash(first_chunk)
        prompt_key = text_hash(conversation.prompt_text)  # `prompt_text` is the text of all messages except the replies
        if prompt_key in self.common_prompts:
            return text_hash(conversation.prompt_text + conversation.answers)
        return prompt_key

    def cuts(self, file: File, key: int) -> list[int]:
        """Returns the offsets at which a document switches between the splits. It starts in the training split."""
        if file.split:  # the whole file already belongs to one split
            is_held_out = file.split == "val"
        elif key in self.training_chars:
            return self.span_offsets.get(key, [self.training_chars[key]])
        else:
            is_held_out = key < self.fraction * 2**64
        return [0] if is_held_out else [ALL_CHARS]

    def pieces(self, files: Iterable[File], read_options: ReadOptions, skipped: Counter[str]) -> Iterator[Piece]:
        """Reads the files, and yields their text with its split."""
        for file, first, rest, conversation in documents_in(files, read_options, skipped):
            key = self.key(first, conversation)
            surveyed = not file.split and key in self.training_chars
            starts_document = True
            for split, text in cut_into_splits(itertools.chain([first], rest), self.cuts(file, key)):
                is_short = len(first) < SHORT_DOCUMENT_CHARS and len(text) == len(first)
                yield Piece(text, split, starts_document, surveyed, conversation, is_short)
                starts_document = False


def cut_into_splits(chunks: Iterable[str], cuts: list[int]) -> Iterator[tuple[str, str]]:
    """Yields (split, text) for the parts of a document. The split starts as "train" and switches at each of `cuts`.

    The start and the end of a held-out span are moved forward to the next line end, or else the next space, if there is
    one within 100 characters.
    """
    offset = 0  # of this chunk in the document
    cuts_passed = 0
    for chunk in chunks:
        start = 0
        while cuts_passed < len(cuts) and cuts[cuts_passed] < offset + len(chunk):
            end = cuts[cuts_passed] - offset
            if len(cuts) > 1:
                end = max(start, end + distance_to_a_break(chunk[end : end + 100]))
            if end > start:
                yield SPLITS[cuts_passed % 2], chunk[start:end]
            start = end
            cuts_passed += 1
        if start < len(chunk):
            yield SPLITS[cuts_passed % 2], chunk[start:]
        offset += len(chunk)


def distance_to_a_break(text: str) -> int:
    """Returns the index after the text's first line end, or else that of its first space, or else 0."""
    if "\n" in text:
        return text.index("\n") + 1
    return max(0, text.find(" "))


def validation_span_offsets(length: int, fraction: float) -> list[int]:
    """Returns [start, end, start, end, ...] of evenly spaced spans that add up to `fraction` of a document.

    If the document is too short for two spans, this returns a single offset, from which the rest is held out.
    """
    count = min(MAX_SPANS, int(length * fraction / MIN_SPAN_CHARS))
    if count < 2:
        return [max(1, int(length * (1 - fraction)))]
    cuts = []
    for number in range(count):
        middle = number + 0.5  # of the span, in units of length / count
        cuts.append(int(length * (middle - fraction / 2) / count))
        cuts.append(int(length * (middle + fraction / 2) / count))
    return cuts


def pick_whole_documents(sizes: dict[int, int], val_budget: float) -> set[int]:
    """Returns the keys of documents whose sizes fit in `val_budget` together, tried in hash order, which is random."""
    held_out = set()
    for key in sorted(sizes):
        if sizes[key] <= val_budget:
            held_out.add(key)
            val_budget -= sizes[key]
    return held_out


def hold_out_evenly(holdout: Holdout, lengths: dict[int, int], copies: Counter[int]) -> None:
    """For --val_from spread: holds out short documents whole, and evenly spaced spans of long documents.

    A document counts as long if it would dominate the validation text, were it held out whole.
    """
    fraction = holdout.fraction
    sizes = {key: length * copies[key] for key, length in lengths.items()}
    val_budget = sum(sizes.values()) * fraction  # the characters that validation should get

    long_keys = {key for key in sizes if sizes[key] > val_budget / 5 and lengths[key] * fraction >= 200}
    chars_in_spans = fraction * sum(sizes[key] for key in long_keys)
    short_sizes = {key: sizes[key] for key in sizes if key not in long_keys}
    held_out_whole = pick_whole_documents(short_sizes, val_budget - chars_in_spans)
    if chars_in_spans + sum(sizes[key] for key in held_out_whole) < val_budget / 2:
        # There are only a few documents, and each is too large to hold out whole.
        long_keys = set(sizes)
        held_out_whole = set()

    holdout.training_chars |= dict.fromkeys(held_out_whole, 0)
    holdout.span_offsets = {key: validation_span_offsets(lengths[key], fraction) for key in long_keys}


def hold_out_from_end(holdout: Holdout, lengths: dict[int, int], has_assigned_files: bool) -> None:
    """For --val_from end: holds out whole documents, and if they add up to too little, one more document or its end."""
    total = sum(lengths.values())
    training_chars = holdout.training_chars
    held_out_whole = pick_whole_documents(lengths, total * holdout.fraction)
    training_chars |= dict.fromkeys(held_out_whole, 0)
    val_budget = total * holdout.fraction - sum(lengths[key] for key in held_out_whole)
    # If most of the budget is left, then there are few documents, and most of them are too long to fit in it.
    if val_budget > 0.75 * total * holdout.fraction and not has_assigned_files:
        for_training = [key for key in lengths if training_chars[key]]
        shortest = min(for_training, key=lambda key: lengths[key])
        if lengths[shortest] <= total / 2 and len(for_training) > 1:
            training_chars[shortest] = 0
        else:
            training_chars[shortest] = max(1, int(lengths[shortest] - val_budget))
            if len(lengths) > 1:
                say("one document is most of the text, so its last part goes to validation")


def group_by_prompt(holdout: Holdout, prompt_keys: dict[int, int]) -> None:
    """Gives the surveyed conversations that share a prompt one key, so that they stay in the same split.

    A group that is too large ever to be held out is not formed, and its conversations keep their separate keys.
    `prompt_keys` maps each conversation's own key to the hash of its prompt.
    """
    counts = Counter(prompt_keys.values())  # how many distinct conversations each prompt has
    group_limit = max(MIN_GROUP_LIMIT, len(prompt_keys) * holdout.fraction) if len(counts) > 1 else 0
    holdout.common_prompts = {prompt for prompt, count in counts.items() if count > group_limit}

    copies: Counter[int] = Counter()
    for key, prompt in prompt_keys.items():
        group = key if prompt in holdout.common_prompts else prompt
        copies[group] += holdout.copies[key]
    holdout.copies = copies
    holdout.training_chars = dict.fromkeys(copies, ALL_CHARS)


def hold_out_conversations(holdout: Holdout) -> None:
    """Holds out `holdout.fraction` of the conversations by count, and at least one if there are two or more keys.

    The conversations with the highest key are not among the candidates, so that the training split is never empty.
    """
    copies = holdout.copies
    candidates = {key: copies[key] for key in sorted(copies)[:-1]}
    held_out = pick_whole_documents(candidates, max(1, round(copies.total() * holdout.fraction)))
    if not held_out and len(copies) > 1:
        held_out = {min(copies, key=copies.__getitem__)}
    holdout.training_chars |= dict.fromkeys(held_out, 0)


def plan_holdout(
    files: list[File],
    read_options: ReadOptions,
    fraction: float,
    max_chars: int,
    skipped: Counter[str],
    evenly: bool = False,
) -> Holdout:
    """Surveys the first documents of the files that have no split yet, and decides which of them are held out.

    The survey stops after about `max_chars` characters. `evenly` chooses `hold_out_evenly` over `hold_out_from_end`.
    """
    lengths: dict[int, int] = {}
    copies: Counter[int] = Counter()
    prompt_keys: dict[int, int] = {}  # for each distinct conversation, the key of its prompt
    document_count = 0
    total_chars = 0
    # The survey counts into a copy, since the files are read again for encoding, and nothing may be counted twice.
    skipped_in_survey = skipped.copy()
    unassigned = [file for file in files if not file.split]
    for _, first, rest, conversation in documents_in(unassigned, read_options, skipped_in_survey):
        document_count += 1
        if len(lengths) == SURVEY_DOCUMENTS or total_chars > max_chars:
            break
        if conversation:
            key = text_hash(conversation.prompt_text + conversation.answers)
            prompt_keys[key] = text_hash(conversation.prompt_text)
        else:
            key = text_hash(first)
        length = len(first) + sum(map(len, rest))
        lengths.setdefault(key, length)
        copies[key] += 1
        total_chars += length

    has_assigned_files = any(file.split for file in files)
    if not lengths and not has_assigned_files:
        nothing = f"there is no {'usable conversation' if is_chat(read_options) else 'text'} in those sources"
        raise UserError("; ".join([nothing, *what_was_skipped(skipped_in_survey)]))

    is_single_document = document_count == 1 and not has_assigned_files and not is_chat(read_options)
    holdout = Holdout(fraction, dict.fromkeys(lengths, ALL_CHARS), is_single_document, copies=copies)
    if prompt_keys:
        group_by_prompt(holdout, prompt_keys)
    if not fraction:
        return holdout
    if is_chat(read_options):
        hold_out_conversations(holdout)
    elif evenly:
        hold_out_evenly(holdout, lengths, copies)
    else:
        hold_out_from_end(holdout, lengths, has_assigned_files)
    return holdout
