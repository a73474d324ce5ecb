"""Scores a model on prepared data or on text files, for eval.py."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

import dataset
from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import EvalOptions, Reading
from gptkiln.corpus import opening, sources
from gptkiln.corpus.opened import Data, context_for, say_what_was_cut
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device.ranks import Ranks
from gptkiln.inference.scoring import batches_loss, rows_at_a_time, scoring_route, sliding_batches, split_margins
from model import GPT

LONGEST_WINDOW = 4096  # unless --block_size asks for more: a context of 131,072 fits in few machines' memory


def window_for(context: int, options: EvalOptions) -> int:
    """Returns how many tokens the model is given at once."""
    window = options.block_size or min(context, LONGEST_WINDOW)
    if window > context:
        raise UserError(f"--block_size must be at most the model's context, {context}")
    if (options.stride or 0) > window:
        raise UserError(f"--stride must be at most the window, {window}")
    if window < context and not options.block_size:
        say(f"scoring in windows of {window:,} tokens; --block_size sets another, up to the context of {context:,}")
    return window


def validation_loss(
    model: GPT, data: Data, window: int, limit: int | None = None, stride: int | None = None
) -> dict[str, Any]:
    """Scores each target of the validation split once. For conversations, `limit` counts the tokens of whole rows."""
    tokens, token_bytes = data.splits["val"], data.tokenizer.token_bytes
    if data.masks:
        rows = data.rows("val", window)
        places = rows.spread(math.ceil(limit / window) if limit else len(rows))
        return batches_loss(model, rows.in_batches(places, rows_at_a_time(model, window)), None, token_bytes)

    def read(start: int, count: int) -> np.ndarray:
        return data.check_ids(tokens.read(np.array([start]), count)[0])

    length = min(len(tokens), (limit or len(tokens)) + 1)
    return batches_loss(model, sliding_batches(model, read, length, stride or window, window), length - 1, token_bytes)


def score_pairs(model: GPT, data: Data, window: int) -> dict[str, Any]:
    """In how many of the validation pairs the chosen reply is the likelier one."""
    route = scoring_route(model, data.tokenizer.vocab_size)
    margins = split_margins(model, data.rows("val", window), rows_at_a_time(model, window), route, Ranks())
    pairs = len(data.ends["val"]) // 2 - dataset.pack(data, "val", window).skipped
    return {"chosen_likelier": int((margins > 0).sum()) / pairs, "pairs": pairs}


def score_data(model: GPT, tokenizer: Tokenizer, window: int, options: EvalOptions, model_name: str) -> dict[str, Any]:
    path = opening.find_data(options.data or "")
    # Another trainer's ids are taken to be the model's, unless its meta.pkl says what they are.
    data = opening.open_data(path, None if (path / "meta.pkl").exists() else tokenizer, options.token_dtype)
    data.check_tokenizer(tokenizer, model_name)
    if not len(data.splits["val"]):
        raise UserError(f"{path} has no validation split to score; prepare it with --val, or a --val_fraction above 0")
    if data.masks:  # rows need be no longer than holds each conversation whole
        window = min(window, max(256, context_for(data, 1.0)))
        say_what_was_cut(dataset.pack(data, "val", window), window)
    if data.is_pairs:
        return score_pairs(model, data, window)
    return validation_loss(model, data, window, options.limit, options.stride)


def text_ids(tokenizer: Tokenizer, source: str, reading: Reading) -> Iterator[np.ndarray]:
    """Yields each document's ids after a start token, so that its own first token is scored too."""
    skipped: Counter[str] = Counter()
    for _, first, rest in sources.documents(sources.find([source], reading, skipped), reading, skipped):
        yield np.array(tokenizer.prefix or ([] if tokenizer.eot is None else [tokenizer.eot]))
        yield from map(tokenizer.encode_chunk, itertools.chain([first], rest))


def score_text(model: GPT, tokenizer: Tokenizer, window: int, options: EvalOptions, reading: Reading) -> dict[str, Any]:
    parts, length = [], 0
    for part in text_ids(tokenizer, options.text or "", reading):
        parts.append(part.astype(np.int32))
        length += len(part)
        if options.limit and length > options.limit:
            length = options.limit + 1
            break
    if length < 2:
        raise UserError(f"{options.text} has too little text to score")
    ids, stride = np.concatenate(parts), options.stride or max(1, window // 2)
    batches = sliding_batches(model, lambda start, count: ids[start : start + count], length, stride, window)
    return batches_loss(model, batches, length - 1, tokenizer.token_bytes)
