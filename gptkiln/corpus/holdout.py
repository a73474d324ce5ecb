"""Splits the documents into training and validation, for prepare.py. A conversation is a document that is never cut.

`plan_holdout` first surveys the documents' lengths, so that validation gets close to the fraction that was asked for.
Documents are placed by a hash of their text, and conversations by a hash of what they ask. So copies of a document, or
several answers to one question, always land on the same side.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import PrepareOptions, Reading
from gptkiln.corpus.chat_files import read_conversations
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.shards import SPLITS
from gptkiln.corpus.sources import File, documents, what_was_skipped

SURVEY_DOCUMENTS = 10_000  # these are measured and placed one by one; any further ones are placed by their hash
WHOLE = 2**63  # a number of characters that is more than any document has
PASSAGE_CHARS = 2000  # the shortest passage: several contexts, so that few windows span two passages
MAX_PASSAGES = 64
SHORT_CHARS = 1000  # several documents of this length share one training sequence
MANY_ANSWERS = 10  # a prompt with up to so many records is always kept in one split


class Piece(NamedTuple):
    """A chunk of a document, or a whole conversation, with the split that it goes to."""

    text: str
    split: str
    starts_document: bool
    surveyed: bool  # its document was placed by the survey, which keeps both splits from being empty
    conversation: Conversation | None = None  # if the piece is one; `text` then only stands for it
    is_short: bool = False  # it is the whole of a short document


def is_chat(reading: Reading) -> bool:
    """Whether the files are read as conversations, pairs or prompts, and not as plain text."""
    return isinstance(reading, PrepareOptions) and reading.format in ("chat", "preference", "prompts")


def documents_in(
    files: Iterable[File], reading: Reading, skipped: Counter[str]
) -> Iterator[tuple[File, str, Iterable[str], Conversation | None]]:
    """Yields each document's file, its first chunk, its further chunks, and the conversation that it stands for."""
    if isinstance(reading, PrepareOptions) and is_chat(reading):
        found = read_conversations(files, reading, skipped, as_pairs=reading.format == "preference")
        return ((file, conversation.text, (), conversation) for file, conversation in found)
    return ((file, first, rest, None) for file, first, rest in documents(files, reading, skipped))


def key_of(first_chunk: str) -> int:
    """Returns the 64-bit hash by which a document is known."""
    return int.from_bytes(hashlib.blake2b(first_chunk.encode(), digest_size=8).digest())


@dataclass
class Holdout:
    """Which split each document goes to. The surveyed documents are listed here by their keys."""

    fraction: float
    training_chars: dict[int, int]  # how much of each is for training: 0, WHOLE, or the length of its first part
    one_document: bool  # the whole corpus is a single text
    passages: dict[int, list[int]] = field(default_factory=dict)  # or where its validation passages start and end
    copies: Counter[int] = field(default_factory=Counter)  # how many surveyed documents have each key

    # Prompts such as "Write a poem", which so many records share that their replies must tell them apart
    common_prompts: set[int] = field(default_factory=set)

    def key(self, first_chunk: str, conversation: Conversation | None) -> int:
        if not conversation:
            return key_of(first_chunk)
        prompt_key = key_of(conversation.asks)
        if prompt_key in self.common_prompts:
            return key_of(conversation.asks + conversation.answers)
        return prompt_key

    def cuts(self, file: File, key: int) -> list[int]:
        """Returns the offsets at which a document switches between the splits. It starts in the training split."""
        if file.split:
            is_held_out = file.split == "val"
        elif key in self.training_chars:
            return self.passages.get(key, [self.training_chars[key]])
        else:
            is_held_out = key < self.fraction * 2**64
        return [0] if is_held_out else [WHOLE]

    def pieces(self, files: Iterable[File], reading: Reading, skipped: Counter[str]) -> Iterator[Piece]:
        """Reads the files, and yields their text with its split."""
        for file, first, rest, conversation in documents_in(files, reading, skipped):
            key = self.key(first, conversation)
            surveyed = not file.split and key in self.training_chars
            starts_document = True
            for split, text in cut_up(itertools.chain([first], rest), self.cuts(file, key)):
                is_short = len(first) < SHORT_CHARS and len(text) == len(first)
                yield Piece(text, split, starts_document, surveyed, conversation, is_short)
                starts_document = False


def cut_up(chunks: Iterable[str], cuts: list[int]) -> Iterator[tuple[str, str]]:
    """Yields a document's text with its split, which starts as "train" and switches at each of the `cuts`.

    The ends of a passage move on to the next line end, or else the next space, if one is near.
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


def passages_in(length: int, fraction: float) -> list[int]:
    """Returns the starts and ends of evenly spaced passages that make up this fraction, or a short document's end."""
    count = min(MAX_PASSAGES, int(length * fraction / PASSAGE_CHARS))
    if count < 2:
        return [max(1, int(length * (1 - fraction)))]
    cuts = []
    for number in range(count):
        middle = number + 0.5  # of the passage, in units of length / count
        cuts.append(int(length * (middle - fraction / 2) / count))
        cuts.append(int(length * (middle + fraction / 2) / count))
    return cuts


def whole_documents(sizes: dict[int, int], room: float) -> set[int]:
    """Picks documents in the order of their hashes, which is random, for as long as they fit in `room`."""
    held_out = set()
    for key in sorted(sizes):
        if sizes[key] <= room:
            held_out.add(key)
            room -= sizes[key]
    return held_out


def spread_holdout(holdout: Holdout, lengths: dict[int, int], copies: Counter[int]) -> None:
    """Holds out short documents whole. From one that would dominate the validation text, it takes passages."""
    fraction = holdout.fraction
    sizes = {key: length * copies[key] for key, length in lengths.items()}
    room = sum(sizes.values()) * fraction  # the characters that validation should get

    long = {key for key in sizes if sizes[key] > room / 5 and lengths[key] * fraction >= 200}
    in_passages = fraction * sum(sizes[key] for key in long)
    whole = whole_documents({key: sizes[key] for key in sizes if key not in long}, room - in_passages)
    if in_passages + sum(sizes[key] for key in whole) < room / 2:
        # There are only a few documents, and each is too large to hold out whole.
        long = set(sizes)
        whole = set()

    holdout.training_chars |= dict.fromkeys(whole, 0)
    holdout.passages = {key: passages_in(lengths[key], fraction) for key in long}


def end_holdout(holdout: Holdout, lengths: dict[int, int], has_own_split: bool) -> None:
    """For --val_from end: holds out whole documents if they come near the fraction, or else the end of one."""
    total = sum(lengths.values())
    training_chars = holdout.training_chars
    whole = whole_documents(lengths, total * holdout.fraction)
    training_chars |= dict.fromkeys(whole, 0)
    room = total * holdout.fraction - sum(lengths[key] for key in whole)
    if room > 0.75 * total * holdout.fraction and not has_own_split:  # few documents, and most too long to fit
        for_training = [key for key in lengths if training_chars[key]]
        shortest = min(for_training, key=lambda key: lengths[key])
        if lengths[shortest] <= total / 2 and len(for_training) > 1:
            training_chars[shortest] = 0
        else:
            training_chars[shortest] = max(1, int(lengths[shortest] - room))
            if len(lengths) > 1:
                say("one document is most of the text, so its last part goes to validation")


def group_by_prompt(holdout: Holdout, prompt_keys: dict[int, int]) -> None:
    """Makes one document of the surveyed conversations that ask the same thing, unless it could never be held out."""
    answers = Counter(prompt_keys.values())  # how many distinct conversations each prompt has
    largest_group = max(MANY_ANSWERS, len(prompt_keys) * holdout.fraction) if len(answers) > 1 else 0
    holdout.common_prompts = {prompt for prompt, count in answers.items() if count > largest_group}

    copies: Counter[int] = Counter()
    for key, prompt in prompt_keys.items():
        group = key if prompt in holdout.common_prompts else prompt
        copies[group] += holdout.copies[key]
    holdout.copies = copies
    holdout.training_chars = dict.fromkeys(copies, WHOLE)


def conversation_holdout(holdout: Holdout) -> None:
    """Holds out the fraction by count, and at least one. The last always stays, so that training is never empty."""
    copies = holdout.copies
    candidates = {key: copies[key] for key in sorted(copies)[:-1]}
    held_out = whole_documents(candidates, max(1, round(copies.total() * holdout.fraction)))
    if not held_out and len(copies) > 1:
        held_out = {min(copies, key=copies.__getitem__)}
    holdout.training_chars |= dict.fromkeys(held_out, 0)


def plan_holdout(
    files: list[File], reading: Reading, fraction: float, max_chars: int, skipped: Counter[str], spread: bool = False
) -> Holdout:
    """Surveys the first documents of the files that have no split yet, and decides which of them are held out."""
    lengths: dict[int, int] = {}
    copies: Counter[int] = Counter()
    prompt_keys: dict[int, int] = {}  # for each distinct conversation, the key of its prompt
    count = 0
    total = 0
    passed_over = skipped.copy()  # the files are read again for encoding, and only that pass counts what it skips
    unassigned = [file for file in files if not file.split]
    for _, first, rest, conversation in documents_in(unassigned, reading, passed_over):
        count += 1
        if len(lengths) == SURVEY_DOCUMENTS or total > max_chars:
            break
        if conversation:
            key = key_of(conversation.asks + conversation.answers)
            prompt_keys[key] = key_of(conversation.asks)
        else:
            key = key_of(first)
        length = len(first) + sum(map(len, rest))
        lengths.setdefault(key, length)
        copies[key] += 1
        total += length

    has_own_split = any(file.split for file in files)
    if not lengths and not has_own_split:
        nothing = f"there is no {'usable conversation' if is_chat(reading) else 'text'} in those sources"
        raise UserError("; ".join([nothing, *what_was_skipped(passed_over)]))

    one_document = count == 1 and not has_own_split and not is_chat(reading)
    holdout = Holdout(fraction, dict.fromkeys(lengths, WHOLE), one_document, copies=copies)
    if prompt_keys:
        group_by_prompt(holdout, prompt_keys)
    if not fraction:
        return holdout
    if is_chat(reading):
        conversation_holdout(holdout)
    elif spread:
        spread_holdout(holdout, lengths, copies)
    else:
        end_holdout(holdout, lengths, has_own_split)
    return holdout
