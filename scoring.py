"""Sums a model's loss over given tokens, with a sliding window for a sequence that is longer than the context.

eval.py and `logprobs` call this. A score is always the plain cross-entropy of the model's logits, whatever terms an
edit has added to the loss that training uses, so that it is made of probabilities.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import runtime
from chat import Example
from dataset import Batch, rows_of
from model import GPT
from ops import IGNORE, cross_entropy, sum_in_chunks
from token_data import Data


@torch.no_grad()
def summed_loss(model: GPT, batch: Tensor, vocab_size: int) -> Tensor:
    """Returns the loss summed over the targets of a batch, whose tensors are stacked.

    Ids from `vocab_size` on are padding. They get no probability, as in sampling and in an export.
    """

    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(model.logits(hidden)[0, :, :vocab_size].float(), targets[0]).sum()

    named, rows = Batch(*batch), runtime.loss_rows(batch.device, model.config.vocab_size)
    return sum_in_chunks(loss_of, model.hidden(named.inputs, named.positions), named.targets, rows, [])


@torch.no_grad()
def token_losses(model: GPT, inputs: Tensor, targets: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Returns the loss of each of the (B, T) targets, and whether it was the likeliest. Ignored ones get 0 and True."""
    scored = targets != IGNORE
    rows = runtime.loss_rows(inputs.device, model.config.vocab_size)
    losses, hits = [], []
    for hidden, wanted in zip(model.hidden(inputs)[scored].split(rows), targets[scored].split(rows), strict=True):
        logits = model.logits(hidden[None])[0, :, :vocab_size].float()
        losses.append(cross_entropy(logits, wanted))
        hits.append(logits.gather(1, wanted[:, None])[:, 0] == logits.amax(-1))
    blank = torch.zeros(targets.shape, device=targets.device)
    return blank.masked_scatter(scored, torch.cat(losses)), (~scored).masked_scatter(scored, torch.cat(hits))


def rows_at_a_time(model: GPT, length: int) -> int:
    return max(1, runtime.scoring_tokens(model.head_weight.device) // max(1, length))


def padded_batches(model: GPT, examples: list[Example]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields the numbers of some examples, and their (2, B, T) inputs and targets. Like lengths go together."""
    waiting = sorted(range(len(examples)), key=lambda number: -len(examples[number].ids))
    while waiting:
        length = len(examples[waiting[0]].ids) - 1
        size = rows_at_a_time(model, length)
        numbers, waiting = waiting[:size], waiting[size:]
        batch = np.stack([np.zeros((len(numbers), length), np.int64), np.full((len(numbers), length), IGNORE)])
        for inputs, targets, number in zip(*batch, numbers, strict=True):
            ids, is_target = examples[number].ids.astype(np.int64), examples[number].is_target
            inputs[: len(ids) - 1] = ids[:-1]
            targets[: len(ids) - 1] = np.where(is_target[1:], ids[1:], IGNORE)
        yield numbers, batch


def sliding_batches(
    model: GPT, read: Callable[[int, int], np.ndarray], length: int, stride: int, window: int | None = None
) -> Iterator[np.ndarray]:
    """Yields (2, B, T) inputs and targets, in which every token after the first is a target exactly once.

    `read(start, count)` gives the sequence's ids. The window moves by `stride`, and each window but the first scores
    only its last `stride` tokens.
    """
    context = min(window or model.config.block_size, length - 1)

    def windows() -> Iterator[np.ndarray]:
        done = 0  # targets scored so far
        for start in range(0, length - 1 - context + stride, stride):
            ids = read(start, min(context + 1, length - start))
            pair = np.stack([np.zeros(context, np.int64), np.full(context, IGNORE)])
            pair[0, : len(ids) - 1], pair[1, done - start : len(ids) - 1] = ids[:-1], ids[done - start + 1 :]
            done = start + len(ids) - 1
            yield pair

    coming = windows()
    while group := list(itertools.islice(coming, rows_at_a_time(model, context))):
        yield np.stack(group, 1)


def batches_loss(
    model: GPT, batches: Iterable[np.ndarray], target_count: int | None, token_bytes: np.ndarray
) -> dict[str, float | None]:
    """Returns the mean loss over all the targets of these batches. `target_count` is for the progress bar."""
    device, total, tokens, size = model.head_weight.device, 0.0, 0, 0
    with tqdm(total=target_count, unit=" tokens", unit_scale=True, leave=False, disable=None) as bar:
        for batch in batches:
            total += summed_loss(model, torch.from_numpy(batch).to(device), len(token_bytes)).item()
            scored = batch[1][batch[1] != IGNORE]
            tokens, size = tokens + len(scored), size + int(token_bytes[scored].sum())
            bar.update(len(scored))
    return {
        "loss": total / tokens,
        "perplexity": math.exp(min(total / tokens, 700)),
        "bits_per_byte": total / math.log(2) / size if size else None,
        "tokens": tokens,
    }


def sequence_loss(
    model: GPT, read: Callable[[int, int], np.ndarray], length: int, stride: int, token_bytes: np.ndarray
) -> dict[str, float | None]:
    """Scores every token of a long sequence after its first, through a window that moves by `stride`."""
    return batches_loss(model, sliding_batches(model, read, length, stride), length - 1, token_bytes)


def validation_loss(model: GPT, data: Data, context: int, token_bytes: np.ndarray) -> dict[str, Any]:
    """Scores every target of the validation split once, in rows of this context."""
    tokens, rows = data.splits["val"], rows_of(data, "val", context)
    if data.masks:
        batches = rows.in_batches(rows.spread(len(rows)), rows_at_a_time(model, context))
        return batches_loss(model, batches, None, token_bytes)
    batches = sliding_batches(
        model, lambda at, count: tokens.read(np.array([at]), count)[0], len(tokens), context, context
    )
    return batches_loss(model, batches, len(tokens) - 1, token_bytes)


def log_probabilities(model: GPT, ids: list[int], vocab_size: int) -> list[float]:
    """Returns the log-probability of each id after the first. Beyond the context, the window moves by half of it."""
    sequence, stride, found = np.array(ids), max(1, model.config.block_size // 2), list[float]()
    for batch in sliding_batches(model, lambda start, count: sequence[start : start + count], len(ids), stride):
        inputs, targets = torch.from_numpy(batch).to(model.head_weight.device)
        found += (-token_losses(model, inputs, targets, vocab_size)[0][targets != IGNORE]).tolist()
    return found
