"""What a run measures: the log's rows, the validation loss and samples; and the warnings that it draws from them.

run.py calls these. A number that you add to a row here reaches training_log.csv and every tracker.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np
import torch

import dataset
import memory
import objectives
import packing
import runtime
from generate import Decoder, generate, prompt_ids
from model import GPT
from objectives import Objective
from ops import IGNORE, sum_in_chunks
from optim import parameter_roles
from options import Sampling
from state import State
from trackers import Row

FAR = 0.3  # a drift, in nats a token, at which simple questions begin to be answered wrongly
FEW_CONVERSATIONS = 1000
TO_MEMORIZE = "If these are facts that the model should recall, and not a manner to learn, train with --memorize."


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
    }
    for group in state.optimizer.param_groups:
        if group["lr_group"]:
            row.setdefault(f"lr_{group['lr_group']}", group["lr"])  # a block's weights come before its biases
        if model.head is not None and any(p is model.head_weight for p in group["params"]):
            row["lr_head"] = group["lr"]
    if peak := runtime.peak_flops(runtime.device_name(state.device), state.runtime.dtype):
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
        context = state.model.config.block_size  # half a micro-batch, since this runs in float32
        starts = dataset.fixed_starts(len(state.data.splits["train"]), context, max(1, state.cfg.batch_size // 2))
        inputs = torch.from_numpy(dataset.windows_at(state.data, "train", starts, context)[0]).to(state.device)
        generator = torch.Generator(state.device).manual_seed(state.progress.step)
        row |= {f"sharpness_{lr_group}": value for lr_group, value in sharpness(state.model, inputs, generator).items()}
    return row


def validation(state: State) -> Row:
    """The validation loss, and whatever else this kind of run is judged by."""
    sequences, references, rows = state.cfg.eval_sequences or 1, state.references, state.rows("val")
    row, route = split_loss(state, "val", sequences), replace(state.route, most_targets=None)
    if "margins" in references:
        measure = partial(objectives.reward_accuracy, route=route, reference=references["margins"])
        row = {"val_loss": row["val_loss"], "val_reward_accuracy": fixed_loss(state, rows, sequences, measure)[0]}
    if state.cfg.memorize:
        row["recalled"] = fixed_loss(state, rows, len(rows), partial(objectives.recalled, route=route))[0]
    for name, data in state.watched.items():
        watched, loss = dataset.rows_of(data, "val", rows.context), partial(objectives.next_token_loss, route=route)
        row[f"val_loss_{name}"] = fixed_loss(state, watched, sequences, loss)[0]
    if "general rows" in references:
        with torch.no_grad(), state.model.evaluating(), state.runtime.autocast():
            answers = (references[f"general {part}"] for part in ("rows", "ids", "probs"))
            row["drift"] = objectives.divergence(state.model, route, *answers).item() if state.progress.step else 0.0
    return row


def split_loss(state: State, split: str, sequences: int) -> Row:
    """Returns a split's loss and bits per byte. A mixture gives weighted means, and each dataset's loss."""
    parts = state.rows(split).parts()
    found = {name: fixed_loss(state, rows, sequences, state.objective) for name, (rows, _) in parts.items()}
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
    with state.model.evaluating(), state.runtime.autocast():
        for stacked in rows.in_batches(mine, state.cfg.batch_size):
            loss, count = objective(state.model, dataset.on_device(stacked, state.device))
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
    with model.evaluating():
        hidden = model.hidden(inputs).flatten(0, 1)
        with torch.no_grad():
            probabilities = (model.logits(chunk[None])[0].softmax(-1) for chunk in hidden.split(1024))
            labels = torch.cat([torch.multinomial(chunk, 1, generator=generator)[:, 0] for chunk in probabilities])
        total = sum_in_chunks(lambda x, y: model.head_and_loss(x, y, None)[1], hidden, labels, 1024, model.parameters())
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
    if not state.cfg.sample_tokens or state.ranks.rank:
        return None
    chats, tokenizer = state.data.chat_datasets, state.data.tokenizer
    sampling = Sampling(max_new_tokens=state.cfg.sample_tokens, stop_at_eot=bool(chats))
    generator = torch.Generator(state.device).manual_seed(state.cfg.seed)
    prompt = prompt_ids(tokenizer, "")
    if chats:  # the reply to the first question of the validation split
        prompt = chats[0].splits["val"].read(np.array([0]), max(1, int(chats[0].masks["val"].argmax())))[0].tolist()
    graphed = runtime.has_graphs(state.device) and state.cfg.cuda_graphs is not False
    with state.model.evaluating():
        decoder = Decoder(state.model, 1, len(prompt) + sampling.max_new_tokens, graphed)
        written = "".join(text for _, text in generate(decoder, tokenizer, prompt, sampling, generator))
    return tokenizer.decode(prompt) + written if chats else written


@dataclass
class Result:
    """What `train.fit` returns. The losses are those of the best checkpoint."""

    status: Literal["finished", "stopped", "diverged"]
    out_dir: str
    step: int
    seconds: float  # spent in the training loop, added up over every time that the run was resumed
    best_step: int
    best_val_loss: float | None
    bits_per_byte: float | None
    warnings: list[str] = field(default_factory=list)
    parameters: int = 0
    tokens: int = 0  # trained on
    flops: float = 0.0  # of training


def training_loss_at(rows: list[Row], step: int) -> float:
    """The median of the last few logged losses up to this step, since one batch's loss is noisy."""
    losses = [row["loss"] for row in rows if row["step"] <= step and math.isfinite(row.get("loss", math.nan))]
    return statistics.median(losses[-min(5, 1 + len(losses) // 4) :]) if losses else math.nan


def collapse(state: State, rows: list[Row]) -> str | None:
    """Describes any collapse. Unlike in overfitting, the training loss then rises with the validation loss."""
    progress, final = state.progress, rows[-1]["val_loss"]
    best, training = progress.best_val_loss or 0, training_loss_at(rows, progress.step)
    guessing = math.log(state.data.tokenizer.vocab_size)
    if min(final, training) > 1.1 * max(guessing, state.initial_val_loss or 0):
        return f"the validation loss is {final:.2f}, where guessing at random gives {guessing:.2f}"
    if final > 1.25 * best + 0.25 and training > 1.25 * training_loss_at(rows, progress.best_step) + 0.25:
        return f"the validation loss rose from {best:.2f} at step {progress.best_step:,} to {final:.2f}"
    return None


def may_be_facts(state: State) -> bool:
    data = state.data
    is_few = bool(data.ends) and len(data.ends["train"]) <= FEW_CONVERSATIONS
    return is_few and bool(state.cfg.init_from) and not (data.is_pairs or state.cfg.memorize)


def overfitting(state: State, rows: list[Row]) -> str | None:
    progress, final = state.progress, rows[-1]["val_loss"]
    best, training = progress.best_val_loss or 0, training_loss_at(rows, progress.step)
    epochs = progress.sequences / len(state.rows("train"))
    advice = "Raise --dropout or --weight_decay, or give more text." + f" {TO_MEMORIZE}" * may_be_facts(state)
    if epochs > 1 and final > 1.02 * best and training < training_loss_at(rows, progress.best_step):
        return (
            f"overfitting: after step {progress.best_step:,} the validation loss rose from {best:.4f} to {final:.4f}, "
            f"while the training loss fell. Lower --max_iters. {advice.replace('Raise', 'Or raise')}"
        )
    if epochs > 1.5 and training < min(0.6 * final, final - 0.2):
        return (
            f"overfitting: after {epochs:.1f} epochs, the training loss is {training:.2f} "
            f"and the validation loss {final:.2f}. {advice}"
        )
    return None


def worse_than_the_start(state: State, rows: list[Row]) -> str | None:
    start, final = state.initial_val_loss, rows[-1]["val_loss"]
    if state.cfg.init_from and start is not None and final > 1.001 * start:
        return (
            f"fine-tuning made the model worse: the validation loss went from {start:.4f} to {final:.4f}. "
            "Lower --learning_rate or --max_iters."
        )
    return None


def skipped_updates(state: State, rows: list[Row]) -> str | None:
    skipped, steps = int(state.skipped_total), state.progress.step
    # float16's loss scale finds its level by overflowing: a few times at the start, and then once in 2,000 updates.
    is_float16 = state.runtime.dtype == torch.float16
    if skipped > (10 + steps / 1000 if is_float16 else 0):
        advice = "Lower --learning_rate" + (", or pass --dtype float32" if is_float16 else "")
        return f"{skipped:,} of {steps:,} updates were skipped, since their gradients were not finite. {advice}."
    return None


def best_row(state: State, rows: list[Row]) -> Row:
    return next((row for row in rows if row["step"] == state.progress.best_step), {})


def forgetting(state: State, rows: list[Row]) -> str | None:
    if best_row(state, rows).get("drift", 0) <= FAR:
        return None
    remedy = f"raise --anchor above {state.cfg.anchor:g}" if state.cfg.anchor else "train anew and add --anchor 2"
    return (
        "the model now answers general questions very differently. Unless that is the manner that you are teaching, "
        f"{remedy}, or lower --learning_rate."
    )


def unrecalled(state: State, rows: list[Row]) -> str | None:
    if state.cfg.memorize and best_row(state, rows).get("recalled", 1) < 1:
        return "some are not recalled. Look for a question with two answers, or resume with more --epochs."
    return None


def find_warnings(state: State, rows: list[Row]) -> list[str]:
    """Returns the warnings for the end of a run. `rows` is its whole log, including the last evaluation."""
    checks = (worse_than_the_start, overfitting, forgetting, unrecalled, skipped_updates)
    return [finding for check in checks if (finding := check(state, rows))]


def summary(state: State, rows: list[Row]) -> list[str]:
    """Says what the best checkpoint has learnt, and what that cost."""
    best, lines = best_row(state, rows), []
    if "recalled" in best:
        count = len(state.data.ends["val"])
        fitting = count - packing.pack(state.data, "val", state.model.config.block_size).skipped
        lines.append(f"recalled {round(best['recalled'] * fitting):,} of {count:,} conversations, word for word")
    if "val_reward_accuracy" in best:
        lines.append(f"the chosen reply has gained in {best['val_reward_accuracy']:.0%} of the validation pairs")
    if "drift" in best:
        lines.append(f"answers to general questions moved by {best['drift']:.2f} nats a token; over {FAR} is far")
    for name in state.watched:
        column = f"val_loss_{name}"
        if losses := [row[column] for row in rows if column in row and row["step"] <= best.get("step", 0)]:
            lines.append(f"the loss on {name} went from {losses[0]:.4f} to {losses[-1]:.4f}")
    if may_be_facts(state) and best.get("val_loss", 0) > 1 and not overfitting(state, rows):
        lines.append(f"the held-out replies remain hard to predict. {TO_MEMORIZE}")
    return lines
