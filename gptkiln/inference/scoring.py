"""Scores a model on tokens, text or prepared data. `at_targets` is the one loop over a batch's logits.

A score is always the plain cross-entropy of the model's logits, whatever terms an edit has added to the loss that
training uses. A sequence that is longer than the window is scored through a sliding one.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import dataset
from config import UserError
from dataset import Batch
from gptkiln.common.messages import say
from gptkiln.common.options import EvalOptions, Reading
from gptkiln.corpus import chat, load, sources
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import runtime
from gptkiln.device.chunks import ChunkedLoss
from model import GPT, IGNORE

LONGEST_WINDOW = 4096  # unless --block_size asks for more: a context of 131,072 fits in few machines' memory


def at_targets(
    model: GPT, batch: Batch, route: ChunkedLoss, function: Callable[..., Tensor], *more: Tensor
) -> tuple[Tensor, ...]:
    """Applies `function(log_probs, targets, *more)` a chunk of tokens at a time, skipping what tokens it can.

    Returns its result for each of the N tokens, which is 0 unless it is a target, and those N rows of `more`.
    """

    def on_chunk(hidden: Tensor, targets: Tensor, *rest: Tensor) -> Tensor:
        log_probs = model.logits(hidden[None])[0, :, : route.known_ids].float().log_softmax(-1)
        result = function(log_probs, targets.clamp(min=0), *rest)
        return torch.where((targets != IGNORE).view(-1, *[1] * (result.dim() - 1)), result, 0)

    by_token = [model.hidden(batch.inputs, batch.positions), batch.targets, *more]
    if batch.targets.is_cpu or not torch.is_grad_enabled():  # this waits for a GPU, which a training step must not
        by_token = [t[batch.targets != IGNORE] for t in by_token]
    else:
        by_token = [t.flatten(0, 1) for t in by_token]
    rows = route.plain_rows(route.evaluation_rows)
    chunks = list(zip(*(t.split(rows or batch.targets.numel()) for t in by_token), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled():  # their logits are computed again, rather than all kept
        results = [checkpoint(on_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    else:
        results = [on_chunk(*chunk) for chunk in chunks]
    return torch.cat(results), *by_token[2:]


def log_prob_of(log_probs: Tensor, targets: Tensor, *_: Tensor) -> Tensor:
    return log_probs.gather(1, targets[:, None])[:, 0]


def scoring_route(model: GPT, known_ids: int) -> ChunkedLoss:
    """Ids from `known_ids` on are padding. They get no probability, as in sampling and in an export."""
    return ChunkedLoss(evaluation_rows=runtime.loss_rows(model.device, model.config.vocab_size), known_ids=known_ids)


@torch.no_grad()
@runtime.without_cudnn_attention()
def token_scores(model: GPT, rows: np.ndarray, known_ids: int) -> tuple[Tensor, Tensor]:
    """Returns the loss of each of a batch's (B, T) targets, and whether it is not the likeliest. IGNORE gets zeros."""

    def loss_and_miss(log_probs: Tensor, targets: Tensor, _: Tensor) -> Tensor:
        return torch.stack([-log_prob_of(log_probs, targets), log_probs.argmax(-1) != targets], 1)

    batch = runtime.on_device(rows, model.device)
    places = torch.arange(batch.targets.numel(), device=model.device).view_as(batch.targets)
    found, at = at_targets(model, batch, scoring_route(model, known_ids), loss_and_miss, places)
    losses, misses = found.new_zeros(places.numel(), 2).index_copy(0, at, found).view(*places.shape, 2).unbind(-1)
    return losses, misses


def rows_at_a_time(model: GPT, length: int) -> int:
    tokens = 2048 if model.device.type == "cpu" else 32768  # a CPU is fastest when they fit its cache
    return max(1, tokens // max(1, length))


def padded_batches(model: GPT, examples: list[chat.Example]) -> Iterator[tuple[list[int], np.ndarray]]:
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
    model: GPT, read: Callable[[int, int], np.ndarray], length: int, stride: int, window: int
) -> Iterator[np.ndarray]:
    """Yields (2, B, T) inputs and targets, in which every token after the first is a target exactly once.

    `read(start, count)` gives the sequence's ids. The window moves by `stride`, and each window but the first scores
    only its last `stride` tokens.
    """
    window = min(window, length - 1)

    def windows() -> Iterator[np.ndarray]:
        done = 0  # targets scored so far
        for start in range(0, length - 1 - window + stride, stride):
            ids = read(start, min(window + 1, length - start))
            pair = np.stack([np.zeros(window, np.int64), np.full(window, IGNORE)])
            pair[0, : len(ids) - 1], pair[1, done - start : len(ids) - 1] = ids[:-1], ids[done - start + 1 :]
            done = start + len(ids) - 1
            yield pair

    coming = windows()
    while group := list(itertools.islice(coming, rows_at_a_time(model, window))):
        yield np.stack(group, 1)


def batches_loss(
    model: GPT, batches: Iterable[np.ndarray], target_count: int | None, token_bytes: np.ndarray
) -> dict[str, float | None]:
    """Returns the mean loss over all the targets of these batches. `target_count` is for the progress bar."""
    total, tokens, size = 0.0, 0, 0
    with tqdm(total=target_count, unit=" tokens", unit_scale=True, leave=False, disable=None) as bar:
        for batch in batches:
            total += token_scores(model, batch, len(token_bytes))[0].sum().item()
            scored = batch[1][batch[1] != IGNORE]
            tokens, size = tokens + len(scored), size + int(token_bytes[scored].sum())
            bar.update(len(scored))
    return {
        "loss": total / tokens,
        "perplexity": math.exp(min(total / tokens, 700)),
        "bits_per_byte": total / math.log(2) / size if size else None,
        "tokens": tokens,
    }


def log_probabilities(model: GPT, ids: list[int], vocab_size: int) -> list[float]:
    """Returns the log-probability of each id after the first. Beyond the context, the window moves by half of it."""
    sequence, window, found = np.array(ids), model.config.block_size, list[float]()
    for batch in sliding_batches(
        model, lambda at, count: sequence[at : at + count], len(ids), max(1, window // 2), window
    ):
        found += (-token_scores(model, batch, vocab_size)[0].cpu().numpy()[batch[1] != IGNORE]).tolist()
    return found


def margins(model: GPT, batch: Batch, route: ChunkedLoss, pairs: int) -> tuple[Tensor, Tensor]:
    """For each of the data's pairs: the chosen reply's log-probability less the rejected one's, and if it is here."""
    assert batch.examples is not None
    log_probs, examples = at_targets(model, batch, route, log_prob_of, batch.examples)
    found = log_probs.new_zeros(pairs).index_add(0, examples // 2, log_probs * (1 - 2 * (examples % 2)))
    # A pair shows by the step from its chosen to its rejected reply. Across the end of an epoch, it may come twice.
    steps = ((batch.examples % 2).diff() == 1).flatten()
    times = found.new_zeros(pairs).index_add(0, batch.examples[:, 1:].flatten() // 2, steps.float())
    return found / times.clamp(min=1), times > 0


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
    model: GPT, data: load.Data, token_bytes: np.ndarray, window: int, limit: int = 0, stride: int = 0
) -> dict[str, Any]:
    """Scores each target of the validation split once. For conversations, `limit` counts the tokens of whole rows."""
    tokens = data.splits["val"]
    if data.masks:
        rows = data.rows("val", window)
        places = rows.spread(math.ceil(limit / window) if limit else len(rows))
        return batches_loss(model, rows.in_batches(places, rows_at_a_time(model, window)), None, token_bytes)

    def read(start: int, count: int) -> np.ndarray:
        return data.check_ids(tokens.read(np.array([start]), count)[0])

    length = min(len(tokens), (limit or len(tokens)) + 1)
    return batches_loss(model, sliding_batches(model, read, length, stride or window, window), length - 1, token_bytes)


@torch.no_grad()
def score_pairs(model: GPT, data: load.Data, window: int) -> dict[str, Any]:
    """How far the chosen replies of the validation pairs are likelier than the rejected: how often, and by how much."""
    route, rows = scoring_route(model, data.tokenizer.vocab_size), data.rows("val", window)
    found, size = (
        torch.zeros(sum(map(len, data.ends.values())) // 2, device=model.device),
        rows_at_a_time(model, window),
    )
    batches = rows.in_batches(rows.spread(len(rows)), size)
    for stacked in tqdm(batches, total=math.ceil(len(rows) / size), leave=False, disable=None):
        found += margins(model, runtime.on_device(stacked, model.device), route, len(found))[0]
    pairs = len(data.ends["val"]) // 2 - dataset.pack(data, "val", window).skipped
    return {"chosen_likelier": int((found > 0).sum()) / pairs, "margin": found.sum().item() / pairs, "pairs": pairs}


def score_data(model: GPT, tokenizer: Tokenizer, options: EvalOptions, model_name: str) -> dict[str, Any]:
    path = load.find_data(options.data or "")
    # Another trainer's ids are taken to be the model's, unless its meta.pkl says what they are.
    data = load.open_data(path, None if (path / "meta.pkl").exists() else tokenizer, options.token_dtype, model_name)
    data.check_tokenizer(tokenizer, model_name)
    if not len(data.splits["val"]):
        raise UserError(f"{path} has no validation split to score; prepare it with --val, or a --val_fraction above 0")
    if data.is_pairs and options.limit:
        data.ends["val"] = data.ends["val"][: 2 * options.limit]
    if data.masks:  # rows need be no longer than holds each conversation whole
        needed, context = max(256, load.context_for(data, ("val",))), model.config.block_size
        window = min(needed, window_for(context, options) if options.block_size else context)
        load.say_what_was_cut(data, "val", window)
    else:
        window = window_for(model.config.block_size, options)
    if data.is_pairs:
        return score_pairs(model, data, window)
    return validation_loss(model, data, tokenizer.token_bytes, window, options.limit or 0, options.stride or 0)


def text_ids(tokenizer: Tokenizer, source: str, reading: Reading) -> Iterator[np.ndarray]:
    """Yields each document's ids after a start token, so that its own first token is scored too."""
    skipped: Counter[str] = Counter()
    for _, first, rest in sources.documents(sources.find([source], reading, skipped), reading, skipped):
        yield np.array(tokenizer.prefix or ([] if tokenizer.eot is None else [tokenizer.eot]))
        yield from tokenizer.encode_chunks(itertools.chain([first], rest))


def score_text(model: GPT, tokenizer: Tokenizer, options: EvalOptions, reading: Reading) -> dict[str, Any]:
    parts, length, window = [], 0, window_for(model.config.block_size, options)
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
