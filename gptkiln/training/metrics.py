"""What a run measures. A number that you add to a row here reaches training_log.csv and every tracker."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import dataset
from gptkiln.common.options import Sampling
from gptkiln.corpus import chat
from gptkiln.device import memory, runtime
from gptkiln.device.chunks import sum_in_chunks
from gptkiln.inference import questions
from gptkiln.inference.decoder import decoder_for
from gptkiln.inference.generate import generate, prompt_ids
from gptkiln.training import anchor, grpo, objectives
from gptkiln.training.objectives import Objective
from gptkiln.training.state import State
from gptkiln.training.trackers import Row
from model import GPT, IGNORE
from optim import parameter_roles

SHORT_SAMPLE = 40  # tokens


def trained_norm(model: GPT) -> float:
    return torch.nn.utils.get_total_norm([p for p in model.parameters() if p.requires_grad]).item()


def at_log(state: State, loss: torch.Tensor, norm: torch.Tensor, tokens_per_second: float) -> Row:
    """Returns the row that is logged every --log_interval steps."""
    step, ranks, model = state.progress.step, state.ranks, state.model
    row = {
        "step": step,
        "loss": ranks.sum(loss).item() / ranks.size,
        "norm": norm.item(),
        "lr": state.learning_rate,
        "tok_per_sec": tokens_per_second,
        "tokens": state.tokens,
        "seconds": state.progress.seconds,
        "param_norm": trained_norm(model),
    } | state.logged
    for group in state.optimizer.param_groups:
        if group["lr_group"]:
            row.setdefault(f"lr_{group['lr_group']}", group["lr"])  # a block's weights come before its biases
        if not model.config.tie_embeddings and any(p is getattr(model.head, "weight", None) for p in group["params"]):
            row["lr_head"] = group["lr"]
    if not state.rewards and (peak := runtime.peak_flops(runtime.device_name(state.device), state.runtime.dtype)):
        row["mfu"] = tokens_per_second * state.flops_per_token / (peak * ranks.size)
    if peak_bytes := memory.peak_memory(state.device):
        row["peak_memory_gb"] = peak_bytes / 1e9
    return row


def at_evaluation(state: State) -> Row:
    """Returns the further numbers that are logged every --eval_interval steps."""
    row = validation(state)
    if state.cfg.eval_train:
        row["train_eval_loss"] = split_loss(state, "train", state.cfg.eval_sequences or 1)["val_loss"]
    if state.cfg.log_sharpness:
        rows = dataset.TextRows(state.data, "train", state.row_length)  # half a micro-batch, since this is in float32
        inputs = runtime.on_device(rows.at(rows.spread(max(1, state.cfg.batch_size // 2))), state.device).inputs
        generator = torch.Generator(state.device).manual_seed(state.progress.step)
        row |= {f"sharpness_{lr_group}": value for lr_group, value in sharpness(state.model, inputs, generator).items()}
    return row


def validation(state: State) -> Row:
    """The validation loss, and whatever else this kind of run is judged by."""
    sequences, references, rows = state.cfg.eval_sequences or 1, state.references, state.rows("val")
    row = grpo.validation(state) if state.rewards else split_loss(state, "val", sequences)
    route = replace(state.route, most_targets=None, most_examples=None)
    if "margins" in references:
        measure = partial(objectives.reward_accuracy, route=route, reference=references["margins"])
        row = {"val_loss": row["val_loss"], "val_reward_accuracy": fixed_loss(state, rows, sequences, measure)[0]}
    if state.cfg.memorize:
        row["recalled"] = fixed_loss(state, rows, len(rows), partial(objectives.recalled, route=route))[0]
    for name, data in state.plan.watched.items():
        watched, loss = data.rows("val", rows.length), partial(objectives.next_token_loss, route=route)
        row[f"val_loss_{name}"] = fixed_loss(state, watched, sequences, loss)[0]
    if "general rows" in references:
        with torch.no_grad(), runtime.evaluating(state.model), state.runtime.autocast():
            answers = (references[f"general {part}"] for part in ("rows", "ids", "probs"))
            row["drift"] = anchor.divergence(state.model, route, *answers).item() if state.progress.step else 0.0
    return row | (quiz(state) if state.questions else {})


def quiz(state: State) -> Row:
    """The share of --questions that are answered rightly. The ranks divide them."""
    assert state.questions
    mine = slice(state.ranks.rank, None, state.ranks.size)
    model, config = state.model, state.model.config
    if config.positions == "rope":  # the model's whole context, as in eval.py, however short the rows of this run
        model.config = replace(config, block_size=state.plan.inherited.get("context", config.block_size))
    try:
        with runtime.evaluating(model), state.runtime.autocast():
            replies = questions.write_replies(model, state.data.tokenizer, state.questions, mine)
    finally:
        model.config = config
    scores = state.questions.scorer.score(replies, state.progress.step, state.cfg.steps)
    table = torch.tensor(list(scores.values()), dtype=torch.float64)  # (metrics, replies), with NaN for no score
    sums, counts = state.ranks.sum(torch.stack([table.nansum(1), table.isfinite().sum(1).double()]))
    return {f"val_{name}": mean for name, mean in zip(scores, (sums / counts).tolist(), strict=True)}


def split_loss(state: State, split: str, sequences: int) -> Row:
    """Returns a split's loss and bits per byte. A mixture gives weighted means, and each dataset's loss."""
    parts, length = state.data.parts, state.row_length
    found = {
        name: fixed_loss(state, x.rows(split, length), sequences, state.objective) for name, (x, _) in parts.items()
    }
    weights = [weight for _, weight in parts.values()]
    loss, bytes_per_token = (float(np.dot(weights, column)) for column in zip(*found.values(), strict=True))
    row = {"val_loss": loss} | ({"bits_per_byte": loss / math.log(2) / bytes_per_token} if bytes_per_token else {})
    return row | {f"val_loss_{name}": set_loss for name, (set_loss, _) in found.items() if name}


@torch.no_grad()
def fixed_loss(state: State, rows: dataset.TextRows, sequences: int, objective: Objective) -> tuple[float, float]:
    """Returns the objective's mean loss, and the mean number of bytes of text in a target token.

    It uses the same sequences each time, divided between the ranks, with no dropout and no randomness.
    """
    ranks = state.ranks
    mine = rows.spread(sequences)[ranks.rank :: ranks.size]
    sums, text = torch.zeros(2, device=state.device), torch.zeros(2, dtype=torch.int64)  # text: targets, and bytes
    with runtime.evaluating(state.model), state.runtime.autocast():
        for stacked in rows.in_batches(mine, state.cfg.batch_size):
            loss, count = objective(state.model, runtime.on_device(stacked, state.device))
            sums += torch.stack([loss, count])
            targets = dataset.Batch(*stacked).targets
            scored = targets[targets != IGNORE]
            text += torch.tensor([len(scored), state.data.tokenizer.token_bytes[scored].sum()])
    (total, count), (target_count, byte_count) = ranks.sum(sums).tolist(), ranks.sum(text).tolist()
    return total / max(1, count), byte_count / target_count


def is_sound(state: State) -> bool:
    """Whether the model is fit to save. Weights can be finite and still give only NaN, so this checks a loss too."""
    loss = split_loss(state, "val", state.cfg.batch_size * state.ranks.size)["val_loss"]
    return math.isfinite(loss + trained_norm(state.model))


def sharpness(model: GPT, inputs: torch.Tensor, generator: torch.Generator) -> dict[str, float]:
    """Returns each learning-rate group's mean of the Fisher matrix's diagonal, as in arXiv 2502.19002.

    With N labels drawn from the model itself, N times the squared gradient of their mean loss estimates it.
    """
    with runtime.evaluating(model):
        hidden = model.hidden(inputs).flatten(0, 1)
        with torch.no_grad():
            probabilities = (model.logits(chunk[None])[0].softmax(-1) for chunk in hidden.split(1024))
            labels = torch.cat([torch.multinomial(chunk, 1, generator=generator)[:, 0] for chunk in probabilities])
        total = sum_in_chunks(lambda x, y: model.head_and_loss(x, y)[1], hidden, labels, 1024, model.parameters())
    roles, trained = parameter_roles(model), {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(total / len(labels), list(trained.values()), materialize_grads=True)
    squares, counts = defaultdict[str, float](float), defaultdict[str, int](int)
    for name, grad in zip(trained, grads, strict=True):
        lr_group, _ = roles[name]
        squares[lr_group] += grad.square().sum().item()
        counts[lr_group] += grad.numel()
    return {lr_group: len(labels) * squares[lr_group] / counts[lr_group] for lr_group in counts}


def sample(state: State) -> str | None:
    """Generates the text that is logged at an evaluation, with a random generator of its own."""
    if state.cfg.sample_tokens == 0 or state.ranks.rank:
        return None
    if state.rewards:  # the evaluation has just judged some
        return state.rewards.examples
    chats, tokenizer = state.data.chat_datasets, state.data.tokenizer
    sampling = Sampling(max_new_tokens=state.cfg.sample_tokens or SHORT_SAMPLE, stop_at_eot=bool(chats))
    generator = torch.Generator(state.device).manual_seed(state.cfg.seed)
    prompt = prompt_ids(tokenizer, "")
    if chats:  # the reply to the first question of the validation split
        prompt = chats[0].splits["val"].read(np.array([0]), max(1, int(chats[0].masks["val"].argmax())))[0].tolist()
        tokenizer = chat.without_healing(tokenizer)
    graphed = runtime.has_graphs(state.device) and state.cfg.cuda_graphs is not False
    with runtime.evaluating(state.model):
        decoder = decoder_for(state.model, 1, len(prompt) + sampling.max_new_tokens, graphed)
        written = "".join(text for _, text, _ in generate(decoder, tokenizer, prompt, sampling, generator))
    return tokenizer.decode(prompt) + written if chats else written
