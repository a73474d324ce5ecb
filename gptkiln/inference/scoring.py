"""Computes a model's loss and log-probabilities on tokens, on text, or on data that prepare.py has tokenized.

The loss here is always the plain cross-entropy of the model's logits, even if the user has added terms to the training
loss. The "window" is the number of tokens that the model sees at once. A longer sequence is scored with a sliding
window. A "target" is a token that counts in the loss, so its label is not IGNORE. B is the batch size, T the sequence
length and V the vocabulary size.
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
from gptkiln.common.options import EvalOptions, ReadOptions
from gptkiln.corpus import chat, load, sources
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import runtime
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.device.interface import LanguageModel
from model import IGNORE

MAX_DEFAULT_WINDOW = 4096  # the default limit on the window, since a context such as 131,072 rarely fits in memory


def map_over_targets(
    model: LanguageModel, batch: Batch, chunking: ChunkedLoss, function: Callable[..., Tensor], *extras: Tensor
) -> tuple[Tensor, ...]:
    """Applies `function(log_probs, targets, *extras)` to the batch's tokens, a chunk at a time, to save memory.

    Each of `extras` is a (B, T) tensor with a value for each token. Tokens that are not targets are dropped if that is
    cheap, which leaves N tokens. The first item of the returned tuple is the function's result for those N tokens, with
    0 for a token that is not a target. The remaining items are the `extras` at the same N tokens.

    `chunking` gives the number of tokens in a chunk, and `chunking.known_ids` the vocabulary size without padding.
    """

    def on_chunk(hidden: Tensor, targets: Tensor, *chunk_extras: Tensor) -> Tensor:
        logits = model.logits(hidden[None])[0, :, : chunking.known_ids]
        result = function(logits.float().log_softmax(-1), targets.clamp(min=0), *chunk_extras)
        is_target = (targets != IGNORE).view(-1, *[1] * (result.dim() - 1))
        return torch.where(is_target, result, 0)

    per_token = [model.hidden(batch.inputs, batch.positions), batch.targets, *extras]
    if batch.targets.is_cpu or not torch.is_grad_enabled():
        per_token = [tensor[batch.targets != IGNORE] for tensor in per_token]
    else:  # indexing by a mask would sync with the GPU, which a training step must not do
        per_token = [tensor.flatten(0, 1) for tensor in per_token]

    chunk_size = chunking.unfused_chunk_size(chunking.eval_chunk_size) or batch.targets.numel()
    chunks = list(zip(*(tensor.split(chunk_size) for tensor in per_token), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled():  # the backward pass recomputes the logits, so they are not all kept
        results = [checkpoint(on_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    else:
        results = [on_chunk(*chunk) for chunk in chunks]
    return torch.cat(results), *per_token[2:]


def log_prob_of(log_probs: Tensor, targets: Tensor, *_: Tensor) -> Tensor:
    """Returns the log-probability of each of the (N,) targets, given (N, V) log-probabilities."""
    return log_probs.gather(1, targets[:, None])[:, 0]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # a larger exponent would overflow


def chunking_for(model: LanguageModel, vocab_size: int) -> ChunkedLoss:
    """Returns the chunking for `map_over_targets`. Ids from `vocab_size` on are padding, and are left out."""
    return ChunkedLoss(
        eval_chunk_size=runtime.default_loss_chunk(model.device, model.config.vocab_size), known_ids=vocab_size
    )


@torch.no_grad()
def token_scores(model: LanguageModel, stacked: np.ndarray, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Scores stacked (2, B, T) inputs and targets. Returns each target's loss, and whether the model missed it.

    A miss is 1 where the target is not the likeliest token. Both results are (B, T), with 0 where the target is IGNORE.
    """

    def loss_and_miss(log_probs: Tensor, targets: Tensor, _: Tensor) -> Tensor:
        return torch.stack([-log_prob_of(log_probs, targets), log_probs.argmax(-1) != targets], 1)

    batch = runtime.on_device(stacked, model.device)
    indices = torch.arange(batch.targets.numel(), device=model.device).view_as(batch.targets)
    scores, scored_indices = map_over_targets(model, batch, chunking_for(model, vocab_size), loss_and_miss, indices)
    all_scores = scores.new_zeros(indices.numel(), 2).index_copy(0, scored_indices, scores)
    losses, misses = all_scores.view(*indices.shape, 2).unbind(-1)
    return losses, misses


def batch_size_for(model: LanguageModel, length: int) -> int:
    """Returns how many sequences of this length to score at once."""
    tokens = 2048 if model.device.type == "cpu" else 32768  # a CPU is fastest when a batch fits its cache
    return max(1, tokens // max(1, length))


def empty_batch(*shape: int) -> np.ndarray:
    """Returns stacked inputs and targets, (2, *shape), that are all padding."""
    return np.stack([np.zeros(shape, np.int64), np.full(shape, IGNORE)])


def padded_batches(model: LanguageModel, examples: list[chat.Example]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Batches examples of similar length. Yields the examples' indices, and their (2, B, T) inputs and targets."""
    waiting = sorted(range(len(examples)), key=lambda index: -len(examples[index].ids))
    while waiting:
        length = len(examples[waiting[0]].ids) - 1
        batch_size = batch_size_for(model, length)
        indices = waiting[:batch_size]
        waiting = waiting[batch_size:]

        batch = empty_batch(len(indices), length)
        for inputs, targets, index in zip(*batch, indices, strict=True):
            example = examples[index]
            ids = example.ids.astype(np.int64)
            inputs[: len(ids) - 1] = ids[:-1]
            targets[: len(ids) - 1] = np.where(example.is_target[1:], ids[1:], IGNORE)
        yield indices, batch


def sliding_batches(
    model: LanguageModel, read: Callable[[int, int], np.ndarray], length: int, stride: int, window: int
) -> Iterator[np.ndarray]:
    """Yields (2, B, T) inputs and targets, in which every token after the first is a target exactly once.

    `read(start, count)` gives the sequence's ids. The window moves by `stride`, and each window but the first scores
    only its last `stride` tokens.
    """
    window = min(window, length - 1)

    def windows() -> Iterator[np.ndarray]:
        targets_scored = 0  # the number of tokens that earlier windows have scored
        for start in range(0, length - 1 - window + stride, stride):
            ids = read(start, min(window + 1, length - start))
            first_new = targets_scored - start
            stacked = empty_batch(window)
            stacked[0, : len(ids) - 1] = ids[:-1]
            stacked[1, first_new : len(ids) - 1] = ids[first_new + 1 :]
            targets_scored = start + len(ids) - 1
            yield stacked

    remaining = windows()
    while group := list(itertools.islice(remaining, batch_size_for(model, window))):
        yield np.stack(group, 1)


def batches_loss(
    model: LanguageModel, batches: Iterable[np.ndarray], target_count: int | None, token_bytes: np.ndarray
) -> dict[str, float | None]:
    """Returns the mean loss over all the targets of these batches. `target_count` is for the progress bar."""
    total_loss = 0.0
    token_count = 0
    byte_count = 0
    with tqdm(total=target_count, unit=" tokens", unit_scale=True, leave=False, disable=None) as bar:
        for batch in batches:
            losses, _ = token_scores(model, batch, len(token_bytes))
            targets = batch[1][batch[1] != IGNORE]
            total_loss += losses.sum().item()
            token_count += len(targets)
            byte_count += int(token_bytes[targets].sum())
            bar.update(len(targets))
    return {
        "loss": total_loss / token_count,
        "perplexity": perplexity(total_loss / token_count),
        "bits_per_byte": total_loss / math.log(2) / byte_count if byte_count else None,
        "tokens": token_count,
    }


def log_probabilities(model: LanguageModel, ids: list[int], vocab_size: int) -> list[float]:
    """Returns the log-probability of each id after the first. Beyond the context, the window moves by half of it."""
    sequence = np.array(ids)
    window = model.config.block_size
    stride = max(1, window // 2)
    log_probs: list[float] = []
    for batch in sliding_batches(model, lambda start, count: sequence[start : start + count], len(ids), stride, window):
        losses, _ = token_scores(model, batch, vocab_size)
        log_probs += (-losses.cpu().numpy()[batch[1] != IGNORE]).tolist()
    return log_probs


def margins(model: LanguageModel, batch: Batch, chunking: ChunkedLoss, pair_count: int) -> tuple[Tensor, Tensor]:
    """Returns each preference pair's margin, and whether the pair is in this batch. Both have the shape (pair_count,).

    The margin is the chosen reply's log-probability minus the rejected reply's. `batch.examples` gives the index of the
    example that each token belongs to. Example 2n is the chosen reply of pair n, and 2n + 1 is the rejected reply.
    """
    assert batch.examples is not None
    log_probs, examples = map_over_targets(model, batch, chunking, log_prob_of, batch.examples)
    signs = 1 - 2 * (examples % 2)
    sums = log_probs.new_zeros(pair_count).index_add(0, examples // 2, log_probs * signs)

    # A batch that spans the end of an epoch may hold a pair twice, so count the starts of its rejected reply.
    starts_rejected = ((batch.examples % 2).diff() == 1).flatten()
    counts = sums.new_zeros(pair_count).index_add(0, batch.examples[:, 1:].flatten() // 2, starts_rejected.float())
    return sums / counts.clamp(min=1), counts > 0


def window_for(context: int, options: EvalOptions) -> int:
    """Returns how many tokens the model is given at once."""
    window = options.block_size or min(context, MAX_DEFAULT_WINDOW)
    if window > context:
        raise UserError(f"--block_size must be at most the model's context, {context}")
    if (options.stride or 0) > window:
        raise UserError(f"--stride must be at most the window, {window}")
    if window < context and not options.block_size:
        say(f"scoring in windows of {window:,} tokens; --block_size sets another, up to the context of {context:,}")
    return window


def validation_loss(
    model: LanguageModel, data: load.Data, token_bytes: np.ndarray, window: int, limit: int = 0, stride: int = 0
) -> dict[str, Any]:
    """Scores each target of the validation split once, or only the first `limit` tokens of plain text.

    For conversations, `limit` is rounded up to whole sequences, which are taken evenly from across the split.
    """
    if data.masks:  # only conversations have loss masks
        sequences = data.rows("val", window)
        count = math.ceil(limit / window) if limit else len(sequences)
        batches = sequences.in_batches(sequences.evenly_spaced(count), batch_size_for(model, window))
        return batches_loss(model, batches, None, token_bytes)

    tokens = data.splits["val"]

    def read(start: int, count: int) -> np.ndarray:
        return data.check_ids(tokens.read(np.array([start]), count)[0])

    length = min(len(tokens), (limit or len(tokens)) + 1)
    return batches_loss(model, sliding_batches(model, read, length, stride or window, window), length - 1, token_bytes)


@torch.no_grad()
def score_pairs(model: LanguageModel, data: load.Data, window: int) -> dict[str, Any]:
    """Scores the validation split's preference pairs: how often the chosen reply is likelier, and the mean margin."""
    chunking = chunking_for(model, data.tokenizer.vocab_size)
    sequences = data.rows("val", window)
    batch_size = batch_size_for(model, window)
    batches = sequences.in_batches(sequences.evenly_spaced(len(sequences)), batch_size)

    # `data.ends` has an entry for each example of each split, and a preference pair is two examples.
    pairs_in_all_splits = sum(map(len, data.ends.values())) // 2
    all_margins = torch.zeros(pairs_in_all_splits, device=model.device)
    for stacked in tqdm(batches, total=math.ceil(len(sequences) / batch_size), leave=False, disable=None):
        batch_margins, _ = margins(model, runtime.on_device(stacked, model.device), chunking, pairs_in_all_splits)
        all_margins += batch_margins

    scored_pairs = len(data.ends["val"]) // 2 - dataset.pack(data, "val", window).skipped
    return {
        "chosen_likelier": int((all_margins > 0).sum()) / scored_pairs,
        "margin": all_margins.sum().item() / scored_pairs,
        "pairs": scored_pairs,
    }


def score_data(model: LanguageModel, tokenizer: Tokenizer, options: EvalOptions, model_name: str) -> dict[str, Any]:
    """Scores the validation split of the prepared data that eval.py's --data names."""
    path = load.find_data(options.data or "")
    # Token files from another trainer are assumed to use the model's tokenizer, unless nanoGPT's meta.pkl defines one.
    assumed_tokenizer = None if (path / "meta.pkl").exists() else tokenizer
    data = load.open_data(path, assumed_tokenizer, options.token_dtype, model_name)
    data.check_tokenizer(tokenizer, model_name)
    if not len(data.splits["val"]):
        raise UserError(f"{path} has no validation split to score; prepare it with --val, or a --val_fraction above 0")
    if data.is_pairs and options.limit:
        data.ends["val"] = data.ends["val"][: 2 * options.limit]

    context = model.config.block_size
    if data.masks:  # the data is conversations, so the window need only hold the longest one
        needed = max(256, load.context_for(data, ("val",)))
        allowed = window_for(context, options) if options.block_size else context
        window = min(needed, allowed)
        load.say_what_was_cut(data, "val", window)
    else:
        window = window_for(context, options)

    if data.is_pairs:
        return score_pairs(model, data, window)
    return validation_loss(model, data, tokenizer.token_bytes, window, options.limit or 0, options.stride or 0)


def text_ids(tokenizer: Tokenizer, source: str, read_options: ReadOptions) -> Iterator[np.ndarray]:
    """Yields each document's ids, preceded by a start token, so that the document's first token is scored too."""
    end_of_text = [] if tokenizer.eot is None else [tokenizer.eot]
    skipped: Counter[str] = Counter()
    for _, first_chunk, later_chunks in sources.documents(
        sources.find([source], read_options, skipped), read_options, skipped
    ):
        yield np.array(tokenizer.prefix or end_of_text)
        yield from tokenizer.encode_chunks(itertools.chain([first_chunk], later_chunks))


def score_text(
    model: LanguageModel, tokenizer: Tokenizer, options: EvalOptions, read_options: ReadOptions
) -> dict[str, Any]:
    """Scores the file or folder that eval.py's --text names, with a sliding window."""
    window = window_for(model.config.block_size, options)
    parts = []
    length = 0
    for part in text_ids(tokenizer, options.text or "", read_options):
        parts.append(part.astype(np.int32))
        length += len(part)
        if options.limit and length > options.limit:
            length = options.limit + 1
            break
    if length < 2:
        raise UserError(f"{options.text} has too little text to score")

    ids = np.concatenate(parts)
    stride = options.stride or max(1, window // 2)
    batches = sliding_batches(model, lambda start, count: ids[start : start + count], length, stride, window)
    return batches_loss(model, batches, length - 1, tokenizer.token_bytes)
