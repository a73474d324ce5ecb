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
from gptkiln.corpus.sources import File, documents, what_was_skipped

SURVEY_DOCUMENTS = 10_000  # these are measured and placed one by one; any further ones are placed by their hash
WHOLE = 2**63
PASSAGE_CHARS = 2000  # the shortest passage: several contexts, so that few windows span two passages
MAX_PASSAGES = 64
SHORT_CHARS = 1000  # several documents of this length share a row
MANY_ANSWERS = 10


class Piece(NamedTuple):
    text: str
    split: str
    starts_document: bool
    surveyed: bool  # its document was placed by the survey, which keeps both splits from being empty
    conversation: Conversation | None = None  # if the piece is one; `text` then only stands for it
    is_short: bool = False  # it is the whole of a short document


def is_chat(reading: Reading) -> bool:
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
    return int.from_bytes(hashlib.blake2b(first_chunk.encode(), digest_size=8).digest())


@dataclass
class Holdout:
    fraction: float
    training_chars: dict[int, int]  # a surveyed document's key -> how much of it is for training: 0, WHOLE or a part
    one_document: bool
    passages: dict[int, list[int]] = field(default_factory=dict)  # or where its validation passages start and end
    copies: Counter[int] = field(default_factory=Counter)  # how many surveyed documents have each key

    # Prompts such as "Write a poem", which so many records share that their replies must tell them apart
    common_prompts: set[int] = field(default_factory=set)

    def key(self, first_chunk: str, conversation: Conversation | None) -> int:
        if not conversation:
            return key_of(first_chunk)
        asked = key_of(conversation.asks)
        return key_of(conversation.asks + conversation.answers) if asked in self.common_prompts else asked

    def pieces(self, files: Iterable[File], reading: Reading, skipped: Counter[str]) -> Iterator[Piece]:
        for file, first, rest, conversation in documents_in(files, reading, skipped):
            key = self.key(first, conversation)
            held_out = file.split == "val" if file.split else key < self.fraction * 2**64
            surveyed = not file.split and key in self.training_chars
            cuts = [self.training_chars[key] if surveyed else 0 if held_out else WHOLE]
            if surveyed and key in self.passages:
                cuts = self.passages[key]
            starts, is_short = True, len(first) < SHORT_CHARS
            for split, text in cut_up(itertools.chain([first], rest), cuts):
                yield Piece(text, split, starts, surveyed, conversation, is_short and len(text) == len(first))
                starts = False


def cut_up(chunks: Iterable[str], cuts: list[int]) -> Iterator[tuple[str, str]]:
    """Yields a document's text with its split, which starts as "train" and switches at each of the `cuts`.

    The ends of a passage move on to the next line end, or else the next space, if one is near.
    """
    done, passed = 0, 0  # characters and cuts so far
    for chunk in chunks:
        start = 0
        while passed < len(cuts) and (end := cuts[passed] - done) < len(chunk):
            if len(cuts) > 1:
                near = chunk[end : end + 100]
                end = max(start, end + (near.find("\n") + 1 or max(0, near.find(" "))))
            if end > start:
                yield ("train", "val")[passed % 2], chunk[start:end]
            start, passed = end, passed + 1
        if start < len(chunk):
            yield ("train", "val")[passed % 2], chunk[start:]
        done += len(chunk)


def passages_in(length: int, fraction: float) -> list[int]:
    """Returns the starts and ends of evenly spaced passages that make up this fraction, or a short document's end."""
    count = min(MAX_PASSAGES, int(length * fraction / PASSAGE_CHARS))
    if count < 2:
        return [max(1, int(length * (1 - fraction)))]
    return [int(length * (n + 0.5 + side * fraction / 2) / count) for n in range(count) for side in (-1, 1)]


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
    sizes, fraction = {key: length * copies[key] for key, length in lengths.items()}, holdout.fraction
    room = sum(sizes.values()) * fraction
    long = {key for key in sizes if sizes[key] > room / 5 and lengths[key] * fraction >= 200}
    in_passages = fraction * sum(sizes[key] for key in long)
    whole = whole_documents({key: sizes[key] for key in sizes if key not in long}, room - in_passages)
    if in_passages + sum(sizes[key] for key in whole) < room / 2:
        long, whole = set(sizes), set()  # there are only a few, and each is too much
    holdout.training_chars |= dict.fromkeys(whole, 0)
    holdout.passages = {key: passages_in(lengths[key], fraction) for key in long}


def end_holdout(holdout: Holdout, lengths: dict[int, int], has_own_split: bool) -> None:
    """For --val_from end: holds out whole documents if they come near the fraction, or else the end of one."""
    total, training_chars = sum(lengths.values()), holdout.training_chars
    whole = whole_documents(lengths, total * holdout.fraction)
    training_chars |= dict.fromkeys(whole, 0)
    room = total * holdout.fraction - sum(lengths[key] for key in whole)
    if room > 0.75 * total * holdout.fraction and not has_own_split:  # few documents, and most too long to fit
        key = min((key for key in lengths if training_chars[key]), key=lengths.__getitem__)
        if lengths[key] <= total / 2 and sum(map(bool, training_chars.values())) > 1:
            training_chars[key] = 0
        else:
            training_chars[key] = max(1, int(lengths[key] - room))
            if len(lengths) > 1:
                say("one document is most of the text, so its last part goes to validation")


def group_by_prompt(holdout: Holdout, asked: dict[int, int]) -> None:
    """Makes one document of the surveyed conversations that ask the same thing, unless it could never be held out."""
    answers = Counter(asked.values())
    most = max(MANY_ANSWERS, len(asked) * holdout.fraction) if len(answers) > 1 else 0
    holdout.common_prompts = {prompt for prompt, count in answers.items() if count > most}
    copies: Counter[int] = Counter()
    for key, prompt in asked.items():
        copies[key if prompt in holdout.common_prompts else prompt] += holdout.copies[key]
    holdout.copies, holdout.training_chars = copies, dict.fromkeys(copies, WHOLE)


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
    lengths: dict[int, int] = {}
    copies: Counter[int] = Counter()
    asked: dict[int, int] = {}  # for each distinct conversation, the key of its prompt
    count, total, passed_over = 0, 0, skipped.copy()
    for _, first, rest, conversation in documents_in((file for file in files if not file.split), reading, passed_over):
        count += 1
        if len(lengths) == SURVEY_DOCUMENTS or total > max_chars:
            break
        key = key_of(conversation.asks + conversation.answers if conversation else first)
        length = len(first) + sum(map(len, rest))
        asked |= {key: key_of(conversation.asks)} if conversation else {}
        lengths.setdefault(key, length)
        copies[key] += 1
        total += length
    has_own_split = any(file.split for file in files)
    if not lengths and not has_own_split:
        nothing = f"there is no {'usable conversation' if is_chat(reading) else 'text'} in those sources"
        raise UserError("; ".join([nothing, *what_was_skipped(passed_over)]))

    one_document = count == 1 and not has_own_split and not is_chat(reading)
    holdout = Holdout(fraction, dict.fromkeys(lengths, WHOLE), one_document, copies=copies)
    if asked:
        group_by_prompt(holdout, asked)
    if not fraction:
        return holdout
    if is_chat(reading):
        conversation_holdout(holdout)
    elif spread:
        spread_holdout(holdout, lengths, copies)
    else:
        end_holdout(holdout, lengths, has_own_split)
    return holdout
