"""For prepare.py: learns a new tokenizer from the text, either a BPE or one with a token for each character.

The text arrives as `Piece`s from holdout.py. A piece is a chunk of a document, or a whole conversation, with the split
that it goes to. It is "surveyed" if its document is among the first of the corpus, which holdout.py measures and
assigns so that neither split is empty.
"""

import sys
from collections import Counter
from collections.abc import Iterator

from gptkiln.common.messages import say
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus.encoders import JOB_CHARS
from gptkiln.corpus.holdout import Holdout, Piece, is_chat
from gptkiln.corpus.progress_bar import progress
from gptkiln.corpus.sources import File
from gptkiln.corpus.tokenizer import Tokenizer, default_vocabulary, from_chars, train_bpe

SAMPLE_CHARS = 20_000_000  # the most text that a vocabulary is trained on
CHARS_PER_TOKEN = 3  # a low estimate, for deciding how much text to read before a tokenizer exists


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
