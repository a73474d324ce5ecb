"""What a run's log says about it in the end: its result, what it has learnt, and any warnings."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

import torch

from gptkiln.training.state import State
from gptkiln.training.trackers import Row

FAR = 0.3  # a drift, in nats per token, at which simple questions begin to be answered wrongly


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
    scores: dict[str, float] = field(default_factory=dict)  # such as `val_exact`; for a score, higher is better


def best_row(state: State, rows: list[Row]) -> Row:
    return next((row for row in rows if row["step"] == state.progress.best_step), {})


def best_scores(state: State, rows: list[Row]) -> dict[str, float]:
    best = best_row(state, rows)
    return {name: best[name] for name in (*state.objective.scores, *state.question_columns) if name in best}


def training_loss_at(rows: list[Row], step: int) -> float:
    """Returns the median of the last few logged losses up to this step, since one batch's loss is noisy."""
    losses = [row["loss"] for row in rows if row["step"] <= step and math.isfinite(row.get("loss", math.nan))]
    return statistics.median(losses[-min(5, 1 + len(losses) // 4) :]) if losses else math.nan


def collapse(state: State, rows: list[Row]) -> str | None:
    """Describes any collapse. Unlike in overfitting, the training loss then rises with the validation loss."""
    if state.objective.generates_batches:  # its training loss says nothing about how good the model is
        return None
    progress = state.progress
    final = rows[-1]["val_loss"]
    best = progress.best_val_loss or 0
    training = training_loss_at(rows, progress.step)
    guessing = math.log(state.data.tokenizer.vocab_size)
    if min(final, training) > 1.1 * max(guessing, state.initial_val_loss or 0):
        return f"the validation loss is {final:.2f}, where guessing at random gives {guessing:.2f}"
    if final > 1.25 * best + 0.25 and training > 1.25 * training_loss_at(rows, progress.best_step) + 0.25:
        return f"the validation loss rose from {best:.2f} at step {progress.best_step:,} to {final:.2f}"
    return None


def overfitting(state: State, rows: list[Row]) -> str | None:
    progress = state.progress
    final = rows[-1]["val_loss"]
    best = progress.best_val_loss or 0
    training = training_loss_at(rows, progress.step)
    epochs = progress.sequences / len(state.rows("train"))
    if epochs > 1 and final > 1.02 * best and training < training_loss_at(rows, progress.best_step):
        return (
            f"overfitting: after step {progress.best_step:,} the validation loss rose from {best:.4f} to {final:.4f}, "
            "while the training loss fell. Lower --max_iters. Or raise --dropout or --weight_decay, or give more text."
        )
    if epochs > 1.5 and training < min(0.6 * final, final - 0.2):
        return (
            f"overfitting: after {epochs:.1f} epochs, the training loss is {training:.2f} "
            f"and the validation loss {final:.2f}. Raise --dropout or --weight_decay, or give more text."
        )
    return None


def worse_than_the_start(state: State, rows: list[Row]) -> str | None:
    start = state.initial_val_loss
    final = rows[-1]["val_loss"]
    if start is None or final <= start + 0.001 * abs(start):
        return None
    what = "fine-tuning" if state.cfg.init_from else "training"
    advice = "Lower --learning_rate or --max_iters." if state.cfg.init_from else "Lower --learning_rate."
    return f"{what} made the model worse: the validation loss went from {start:.4f} to {final:.4f}. {advice}"


def weak_anchor(state: State, rows: list[Row]) -> str | None:
    """Without an anchor, drift is only reported, since only the user knows whether general answers matter."""
    if not state.cfg.anchor or best_row(state, rows).get("drift", 0) <= FAR:
        return None
    remedy = f"Raise --anchor above {state.cfg.anchor:g}, or lower --learning_rate."
    return f"the model now answers general questions very differently, in spite of its anchor. {remedy}"


def skipped_updates(state: State, rows: list[Row]) -> str | None:
    skipped = int(state.skipped_total)
    steps = state.progress.step
    # float16's loss scale finds its level by overflowing: a few times at the start, and then once in 2,000 updates.
    is_float16 = state.runtime.dtype == torch.float16
    if skipped <= (10 + steps / 1000 if is_float16 else 0):
        return None
    advice = "Lower --learning_rate" + (", or pass --dtype float32" if is_float16 else "")
    return f"{skipped:,} of {steps:,} updates were skipped, since their gradients were not finite. {advice}."


def find_warnings(state: State, rows: list[Row]) -> list[str]:
    """Returns the warnings for the end of a run. `rows` is its whole log, including the last evaluation."""
    findings = [*state.objective.warnings(rows), weak_anchor(state, rows), skipped_updates(state, rows)]
    return [finding for finding in findings if finding]


def summary(state: State, rows: list[Row]) -> list[str]:
    """Says what the best checkpoint has learnt, and what that cost."""
    best = best_row(state, rows)
    lines = state.objective.summary(best)
    for name, score in best_scores(state, rows).items():
        first = next(row[name] for row in rows if name in row)
        lines.append(f"{name} went from {first:.4g} to {score:.4g}")
    if "drift" in best:
        lines.append(f"answers to general questions moved by {best['drift']:.2f} nats per token; over {FAR} is far")
    for name in state.plan.watched:
        column = f"val_loss_{name}"
        losses = [row[column] for row in rows if column in row and row["step"] <= best.get("step", 0)]
        if losses:
            lines.append(f"the loss on {name} went from {losses[0]:.4f} to {losses[-1]:.4f}")
    return lines
