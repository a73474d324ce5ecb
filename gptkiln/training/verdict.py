"""What a run's log says about it in the end: its result, what it has learnt, and any warnings."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

import torch

import dataset
from gptkiln.planning.rules import FEW_CONVERSATIONS
from gptkiln.training.state import State
from gptkiln.training.trackers import SCORES, Row

FAR = 0.3  # a drift, in nats a token, at which simple questions begin to be answered wrongly
TO_MEMORIZE = "If these are facts that the model should recall, and not a manner to learn, train with --memorize."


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
    scores: dict[str, float] = field(default_factory=dict)  # those of SCORES that the run logs


def measure(state: State, val_loss: float) -> str:
    return f"reward {0.0 - val_loss:.4f}" if state.rewards else f"loss {val_loss:.4f}"


def training_loss_at(rows: list[Row], step: int) -> float:
    """The median of the last few logged losses up to this step, since one batch's loss is noisy."""
    losses = [row["loss"] for row in rows if row["step"] <= step and math.isfinite(row.get("loss", math.nan))]
    return statistics.median(losses[-min(5, 1 + len(losses) // 4) :]) if losses else math.nan


def collapse(state: State, rows: list[Row]) -> str | None:
    """Describes any collapse. Unlike in overfitting, the training loss then rises with the validation loss."""
    if state.rewards:  # its losses are not those of any text
        return None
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
    return is_few and bool(state.cfg.init_from) and not (data.is_pairs or state.cfg.memorize or state.rewards)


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


def no_more_reward(state: State, rows: list[Row]) -> str | None:
    start, best = state.initial_val_loss, state.progress.best_val_loss
    if start is not None and best is not None and best >= start:
        return f"the held-out reward never rose above its first {0.0 - start:.4f}. Read the replies in samples/."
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
    of_the_loss = (no_more_reward,) if state.rewards else (worse_than_the_start, overfitting)
    checks = (*of_the_loss, forgetting, unrecalled, skipped_updates)
    return [finding for check in checks if (finding := check(state, rows))]


def summary(state: State, rows: list[Row]) -> list[str]:
    """Says what the best checkpoint has learnt, and what that cost."""
    best, lines = best_row(state, rows), []
    if "recalled" in best:
        count = len(state.data.ends["val"])
        fitting = count - dataset.pack(state.data, "val", state.row_length).skipped
        lines.append(f"recalled {round(best['recalled'] * fitting):,} of {count:,} conversations, word for word")
    if "val_reward_accuracy" in best:
        lines.append(f"the chosen reply has gained in {best['val_reward_accuracy']:.0%} of the validation pairs")
    for name in filter(best.__contains__, SCORES):
        lines.append(f"{name} went from {next(row[name] for row in rows if name in row):.4g} to {best[name]:.4g}")
    if "drift" in best:
        lines.append(f"answers to general questions moved by {best['drift']:.2f} nats a token; over {FAR} is far")
    for name in state.plan.watched:
        column = f"val_loss_{name}"
        if losses := [row[column] for row in rows if column in row and row["step"] <= best.get("step", 0)]:
            lines.append(f"the loss on {name} went from {losses[0]:.4f} to {losses[-1]:.4f}")
    if may_be_facts(state) and best.get("val_loss", 0) > 1 and not overfitting(state, rows):
        lines.append(f"the held-out replies remain hard to predict. {TO_MEMORIZE}")
    return lines
