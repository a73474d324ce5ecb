"""Evaluates a run's model on a fixed set of sequences, using train.py's `estimate_loss`, and generates text samples.

In this file a `TextRows`, which `data.rows(split, block_size)` returns, is a split of the data viewed as a list of
sequences. A `LogRow` is a row of the training log: a dict of metrics by name.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from dataset import Batch, TextRows
from gptkiln.common.options import Sampling
from gptkiln.corpus import chat
from gptkiln.device import runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.inference import questions
from gptkiln.inference.decoder import decoder_for
from gptkiln.inference.generate import generate, prompt_ids
from gptkiln.training import logged
from gptkiln.training.state import LossFunction, State
from gptkiln.training.trackers import LogRow
from model import IGNORE

DEFAULT_SAMPLE_TOKENS = 40  # the length of a generated sample, unless --sample_tokens is given


def fixed_batches(state: State, split_sequences: TextRows, count: int | None = None) -> Iterator[np.ndarray]:
    """Yields this rank's share of `count` sequences (by default --eval_sequences), the same ones on every call.

    Each batch is one NumPy array, in which the fields of a `Batch` (inputs, targets, ...) are stacked.
    """
    # Pick sequences at evenly spaced locations across the whole split.
    locations = split_sequences.evenly_spaced(count or state.cfg.eval_sequences or 1)
    return split_sequences.in_batches(locations[state.ranks.rank :: state.ranks.size], state.cfg.batch_size)


def estimate_mean(function: LossFunction, state: State, split_sequences: TextRows, count: int | None) -> float:
    """Returns the mean of `function` over the fixed batches of all ranks. `function` returns a sum and a count."""
    batches = (runtime.on_device(arrays, state.device) for arrays in fixed_batches(state, split_sequences, count))
    return state.estimate_loss(state, batches, function)


def mean_of(function: LossFunction, state: State, split_sequences: TextRows, count: int | None = None) -> float:
    """Like `estimate_mean`, but discards any numbers that `function` passes to `log`."""
    with logged.collecting():
        return estimate_mean(function, state, split_sequences, count)


def bytes_per_token(state: State, split_sequences: TextRows, count: int | None) -> float:
    """Returns the mean number of bytes of text per target token, over the fixed batches."""
    sums = torch.zeros(2, dtype=torch.int64)
    for arrays in fixed_batches(state, split_sequences, count):
        targets = Batch(*arrays).targets
        scored = targets[targets != IGNORE]
        sums += torch.tensor([state.data.tokenizer.token_bytes[scored].sum(), len(scored)])
    byte_count, target_count = state.ranks.sum(sums).tolist()
    return byte_count / target_count


def split_loss(state: State, split: str, sequences: int | None = None) -> LogRow:
    """Returns a split's loss and bits per byte, on up to `sequences` sequences.

    For a mixture of datasets (--mix), these are weighted means, and each dataset's own loss is returned too.
    """
    loss = 0.0
    token_bytes = 0.0
    by_dataset = {}
    for name, (data, weight) in state.data.weighted_datasets.items():  # a single dataset is one part, whose name is ""
        split_sequences = data.rows(split, state.block_size)
        dataset_loss = estimate_mean(state.loss_function, state, split_sequences, sequences)
        loss += weight * dataset_loss
        token_bytes += weight * bytes_per_token(state, split_sequences, sequences)
        if name:
            by_dataset[f"val_loss_{name}"] = dataset_loss
    row = {"val_loss": loss}
    if token_bytes:  # the byte count is 0 if the data is bare token ids, without a tokenizer
        row["bits_per_byte"] = loss / math.log(2) / token_bytes
    return row | by_dataset


def watched_losses(state: State) -> LogRow:
    """Returns the next-token loss on each dataset of --watch, which the run evaluates but does not train on."""

    def next_token_loss(model: LanguageModel, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return chunked_loss.loss(model, batch) * batch.count(), batch.count()

    # The run's ChunkedLoss has limits on the targets and conversations per sequence. Those limits were measured on the
    # training data, so they do not hold for other datasets.
    chunked_loss = replace(state.route, max_targets=None, max_examples=None)
    return {
        f"val_loss_{name}": mean_of(next_token_loss, state, data.rows("val", state.block_size))
        for name, data in state.plan.watched.items()
    }


def question_scores(state: State) -> LogRow:
    """Generates replies to the --questions, and returns the mean of each metric. The ranks share the questions."""
    question_set = state.questions
    if not question_set:
        return {}
    this_rank_slice = slice(state.ranks.rank, None, state.ranks.size)
    model = state.model
    config = model.config
    # With RoPE, use the pretrained model's full context, as eval.py does, even if this run trains on shorter sequences.
    if config.positions == "rope":
        model.config = replace(config, block_size=state.plan.inherited.get("context", config.block_size))
    try:
        with runtime.evaluating(model), state.runtime.autocast():
            replies = questions.generate_replies(model, state.data.tokenizer, question_set, this_rank_slice)
    finally:
        model.config = config
    scores = state.run_users_code(lambda: question_set.scorer.score(replies, state.progress.step, state.cfg.steps))
    return means_over_ranks(state, {f"val_{name}": values for name, values in scores.items()})


def means_over_ranks(state: State, columns: dict[str, list[float]]) -> dict[str, float]:
    """Returns each list's mean over all ranks, ignoring NaNs. On any one rank, the lists must be equally long."""
    table = torch.tensor(list(columns.values()), dtype=torch.float64)
    sums, counts = state.ranks.sum(torch.stack([table.nansum(1), table.isfinite().sum(1).double()]))
    return dict(zip(columns, (sums / counts).tolist(), strict=True))


def sample(state: State) -> str:
    """Generates the text sample that is logged at an evaluation, without touching training's random generator."""
    chat_datasets = state.data.chat_datasets
    tokenizer = state.data.tokenizer
    sampling = Sampling(
        max_new_tokens=state.cfg.sample_tokens or DEFAULT_SAMPLE_TOKENS, stop_at_eot=bool(chat_datasets)
    )
    generator = torch.Generator(state.device).manual_seed(state.cfg.seed)
    prompt = prompt_ids(tokenizer, "")
    if chat_datasets:  # prompt with the first validation conversation, up to where its mask marks the first reply
        prompt_length = max(1, int(chat_datasets[0].masks["val"].argmax()))
        prompt = chat_datasets[0].splits["val"].read(np.array([0]), prompt_length)[0].tolist()
        tokenizer = chat.without_token_healing(tokenizer)  # token healing would change the prompt's last token
    use_cuda_graph = runtime.has_graphs(state.device)
    with runtime.evaluating(state.model):
        decoder = decoder_for(state.model, 1, len(prompt) + sampling.max_new_tokens, use_cuda_graph)
        generated = "".join(text for _, text, _ in generate(decoder, tokenizer, prompt, sampling, generator))
    return tokenizer.decode(prompt) + generated if chat_datasets else generated
