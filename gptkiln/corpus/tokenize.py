"""For prepare.py: turns the files into the token shards of a training and a validation split.

holdout.py decides which text goes to which split, vocabulary.py learns a tokenizer, and encoders.py applies it. A piece
of text is "surveyed" if its document is among the first of the corpus, which holdout.py assigns so that neither split
is empty.
"""

import itertools
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from config import UserError
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import sources
from gptkiln.corpus.encoders import ChatEncoder, Encoder, encode_in_parallel, encoder_for
from gptkiln.corpus.holdout import ALL_CHARS, Holdout, hold_out_conversations, is_chat, plan_holdout
from gptkiln.corpus.progress_bar import progress
from gptkiln.corpus.shards import ShardWriter
from gptkiln.corpus.sources import File, what_was_skipped
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.corpus.vocabulary import CHARS_PER_TOKEN, learn_bpe, learn_characters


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
