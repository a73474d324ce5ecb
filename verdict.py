"""How a run went. run.py ends each run with these findings, and keeps its result in result.json."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

import torch

from state import State
from trackers import Row


@dataclass
class Result:
    """What `train.fit` returns. The losses are those of the best checkpoint."""

    status: Literal["finished", "stopped", "diverged"]
    out_dir: str
    step: int
    seconds: float  # spent in the training loop, over all the processes that have trained the run
    best_step: int
    best_val_loss: float | None
    bits_per_byte: float | None
    warnings: list[str] = field(default_factory=list)


def training_loss_at(rows: list[Row], step: int) -> float:
    """The median of the last few logged losses up to this step, since one batch's loss is noisy."""
    losses = [row["loss"] for row in rows if row["step"] <= step and math.isfinite(row.get("loss", math.nan))]
    return statistics.median(losses[-min(5, 1 + len(losses) // 4) :]) if losses else math.nan


def collapse(state: State, rows: list[Row]) -> str | None:
    """Overfitting also raises the validation loss. In a collapse, the training loss rises with it."""
    progress, final = state.progress, rows[-1]["val_loss"]
    best, training = progress.best_val_loss or 0, training_loss_at(rows, progress.step)
    guessing = math.log(state.data.tokenizer.vocab_size)
    if min(final, training) > 1.1 * max(guessing, state.initial_val_loss or 0):
        return f"the validation loss is {final:.2f}, where guessing at random gives {guessing:.2f}"
    if final > 1.25 * best + 0.25 and training > 1.25 * training_loss_at(rows, progress.best_step) + 0.25:
        return f"the validation loss rose from {best:.2f} at step {progress.best_step:,} to {final:.2f}"
    return None


def overfitting(state: State, rows: list[Row]) -> str | None:
    progress, final = state.progress, rows[-1]["val_loss"]
    best, training = progress.best_val_loss or 0, training_loss_at(rows, progress.step)
    passes = state.tokens / len(state.data.splits["train"])
    advice = "Raise --dropout or --weight_decay, or give more text."
    if passes > 1 and final > 1.02 * best and training < training_loss_at(rows, progress.best_step):
        return (
            f"overfitting: after step {progress.best_step:,} the validation loss rose from {best:.4f} to {final:.4f}, "
            f"while the training loss fell. Lower --max_iters. {advice.replace('Raise', 'Or raise')}"
        )
    if passes > 1.5 and training < min(0.6 * final, final - 0.2):
        return (
            f"overfitting: after {passes:.1f} passes over the data, the training loss is {training:.2f} "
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
    is_float16 = state.rt.dtype == torch.float16
    if skipped > (10 + steps / 1000 if is_float16 else 0):
        advice = "Lower --learning_rate" + (", or pass --dtype float32" if is_float16 else "")
        return f"{skipped:,} of {steps:,} updates were skipped, since their gradients were not finite. {advice}."
    return None


def warnings(state: State, rows: list[Row]) -> list[str]:
    """`rows` is the whole log of a run that has made its last update and evaluation."""
    findings = (check(state, rows) for check in (worse_than_the_start, overfitting, skipped_updates))
    return [finding for finding in findings if finding]
