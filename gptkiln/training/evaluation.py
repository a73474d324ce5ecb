"""Evaluates a run's model on fixed sequences, by way of train.py's `estimate_loss`, and has it write a sample."""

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
from gptkiln.training.trackers import Row
from model import IGNORE

SHORT_SAMPLE = 40  # tokens


def fixed_batches(state: State, rows: TextRows, sequences: int | None = None) -> Iterator[np.ndarray]:
    """Yields this rank's share of --eval_sequences sequences, which are the same ones each time."""
    everyones = rows.spread(sequences or state.cfg.eval_sequences or 1)
    return rows.in_batches(everyones[state.ranks.rank :: state.ranks.size], state.cfg.batch_size)


def estimated(function: LossFunction, state: State, rows: TextRows, sequences: int | None) -> float:
    batches = (runtime.on_device(stacked, state.device) for stacked in fixed_batches(state, rows, sequences))
    return state.estimate_loss(state, batches, function)


def mean_of(function: LossFunction, state: State, rows: TextRows, sequences: int | None = None) -> float:
    """Returns the mean of anything that `function` sums. What is logged meanwhile is not kept."""
    with logged.collecting():
        return estimated(function, state, rows, sequences)


def bytes_per_token(state: State, rows: TextRows, sequences: int | None) -> float:
    """Returns the mean number of bytes of text in the targets that are evaluated."""
    sums = torch.zeros(2, dtype=torch.int64)
    for stacked in fixed_batches(state, rows, sequences):
        targets = Batch(*stacked).targets
        scored = targets[targets != IGNORE]
        sums += torch.tensor([state.data.tokenizer.token_bytes[scored].sum(), len(scored)])
    byte_count, target_count = state.ranks.sum(sums).tolist()
    return byte_count / target_count


def split_loss(state: State, split: str, sequences: int | None = None) -> Row:
    """Returns a split's loss and bits per byte. A mixture gives weighted means, and also each dataset's loss."""
    loss = 0.0
    token_bytes = 0.0
    by_dataset = {}
    for name, (data, weight) in state.data.parts.items():
        rows = data.rows(split, state.block_size)
        dataset_loss = estimated(state.loss_function, state, rows, sequences)
        loss += weight * dataset_loss
        token_bytes += weight * bytes_per_token(state, rows, sequences)
        if name:
            by_dataset[f"val_loss_{name}"] = dataset_loss
    row = {"val_loss": loss}
    if token_bytes:  # there are none if the ids have no tokenizer
        row["bits_per_byte"] = loss / math.log(2) / token_bytes
    return row | by_dataset


def watched_losses(state: State) -> Row:
    """Returns the next-token loss on each dataset of --watch."""

    def next_token_loss(model: LanguageModel, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return route.loss(model, batch) * batch.count(), batch.count()

    route = replace(state.route, most_targets=None, most_examples=None)  # those were counted in the training data
    return {
        f"val_loss_{name}": mean_of(next_token_loss, state, data.rows("val", state.block_size))
        for name, data in state.plan.watched.items()
    }


def question_scores(state: State) -> Row:
    """Returns the mean of each metric over the replies to --questions. The ranks divide the questions."""
    quiz = state.questions
    if not quiz:
        return {}
    mine = slice(state.ranks.rank, None, state.ranks.size)
    model = state.model
    config = model.config
    if config.positions == "rope":  # the model's whole context, as in eval.py, however short this run's sequences are
        model.config = replace(config, block_size=state.plan.inherited.get("context", config.block_size))
    try:
        with runtime.evaluating(model), state.runtime.autocast():
            replies = questions.write_replies(model, state.data.tokenizer, quiz, mine)
    finally:
        model.config = config
    scores = state.run_users_code(lambda: quiz.scorer.score(replies, state.progress.step, state.cfg.steps))
    return means_over_ranks(state, {f"val_{name}": values for name, values in scores.items()})


def means_over_ranks(state: State, columns: dict[str, list[float]]) -> dict[str, float]:
    """Returns the mean of each of these lists, which are equally long. NaN stands for no value, and is left out."""
    table = torch.tensor(list(columns.values()), dtype=torch.float64)
    sums, counts = state.ranks.sum(torch.stack([table.nansum(1), table.isfinite().sum(1).double()]))
    return dict(zip(columns, (sums / counts).tolist(), strict=True))


def sample(state: State) -> str:
    """Generates the text that is logged at an evaluation, with a random generator of its own."""
    chats = state.data.chat_datasets
    tokenizer = state.data.tokenizer
    sampling = Sampling(max_new_tokens=state.cfg.sample_tokens or SHORT_SAMPLE, stop_at_eot=bool(chats))
    generator = torch.Generator(state.device).manual_seed(state.cfg.seed)
    prompt = prompt_ids(tokenizer, "")
    if chats:  # the first question of the validation split
        prompt_length = max(1, int(chats[0].masks["val"].argmax()))
        prompt = chats[0].splits["val"].read(np.array([0]), prompt_length)[0].tolist()
        tokenizer = chat.without_healing(tokenizer)
    graphed = runtime.has_graphs(state.device)
    with runtime.evaluating(state.model):
        decoder = decoder_for(state.model, 1, len(prompt) + sampling.max_new_tokens, graphed)
        written = "".join(text for _, text, _ in generate(decoder, tokenizer, prompt, sampling, generator))
    return tokenizer.decode(prompt) + written if chats else written
