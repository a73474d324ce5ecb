"""Judges a finished run from its log: builds its result, a summary of what the model learnt, and any warnings.

`log_rows` is the training log, with one dict of metrics for each logged step. Each check returns the text of a warning,
or None. "Drift" is the KL divergence from the model before fine-tuning, on general questions (see anchor.py).
"""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

import torch

from gptkiln.training.state import State
from gptkiln.training.trackers import LogRow

LARGE_DRIFT = 0.3  # the drift, in nats per token, at which a model begins to answer simple questions wrongly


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
    tokens: int = 0  # the number of tokens trained on
    flops: float = 0.0  # the total FLOPs of training
    # Metrics for which higher is better, such as `val_exact`, the exact-match accuracy on --questions.
    scores: dict[str, float] = field(default_factory=dict)


def best_row(state: State, log_rows: list[LogRow]) -> LogRow:
    """Returns the log's row for the step of the best checkpoint, or {} if there is none."""
    return next((row for row in log_rows if row["step"] == state.progress.best_step), {})


def best_scores(state: State, log_rows: list[LogRow]) -> dict[str, float]:
    """Returns the best checkpoint's values of the objective's scores and of the metrics of --questions."""
    best = best_row(state, log_rows)
    return {name: best[name] for name in (*state.objective.scores, *state.question_columns) if name in best}


def training_loss_at(log_rows: list[LogRow], step: int) -> float:
    """Returns the median of the last few logged losses up to this step, since one batch's loss is noisy."""
    losses = [row["loss"] for row in log_rows if row["step"] <= step and math.isfinite(row.get("loss", math.nan))]
    return statistics.median(losses[-min(5, 1 + len(losses) // 4) :]) if losses else math.nan


def collapse(state: State, log_rows: list[LogRow]) -> str | None:
    """Describes how the loss blew up, if it did: both losses rose, whereas in overfitting the training loss falls."""
    # GRPO's training loss says nothing about how good the model is
    if state.objective.generates_batches:
        return None
    progress = state.progress
    val_loss = log_rows[-1]["val_loss"]
    best_loss = progress.best_val_loss or 0
    train_loss = training_loss_at(log_rows, progress.step)
    uniform_loss = math.log(state.data.tokenizer.vocab_size)
    if min(val_loss, train_loss) > 1.1 * max(uniform_loss, state.initial_val_loss or 0):
        return f"the validation loss is {val_loss:.2f}, where guessing at random gives {uniform_loss:.2f}"
    if val_loss > 1.25 * best_loss + 0.25 and train_loss > 1.25 * training_loss_at(log_rows, progress.best_step) + 0.25:
        return f"the validation loss rose from {best_loss:.2f} at step {progress.best_step:,} to {val_loss:.2f}"
    return None


def overfitting(state: State, log_rows: list[LogRow]) -> str | None:
    progress = state.progress
    val_loss = log_rows[-1]["val_loss"]
    best_loss = progress.best_val_loss or 0
    train_loss = training_loss_at(log_rows, progress.step)
    epochs = progress.sequences / len(state.sequences("train"))  # sequences seen / sequences in the training split
    if epochs > 1 and val_loss > 1.02 * best_loss and train_loss < training_loss_at(log_rows, progress.best_step):
        return (
            f"overfitting: after step {progress.best_step:,} "
            f"the validation loss rose from {best_loss:.4f} to {val_loss:.4f}, "
            "while the training loss fell. Lower --max_iters. Or raise --dropout or --weight_decay, or give more text."
        )
    if epochs > 1.5 and train_loss < min(0.6 * val_loss, val_loss - 0.2):
        return (
            f"overfitting: after {epochs:.1f} epochs, the training loss is {train_loss:.2f} "
            f"and the validation loss {val_loss:.2f}. Raise --dropout or --weight_decay, or give more text."
        )
    return None


def worse_than_the_start(state: State, log_rows: list[LogRow]) -> str | None:
    initial = state.initial_val_loss
    final = log_rows[-1]["val_loss"]
    if initial is None or final <= initial + 0.001 * abs(initial):
        return None
    what = "fine-tuning" if state.cfg.init_from else "training"
    advice = "Lower --learning_rate or --max_iters." if state.cfg.init_from else "Lower --learning_rate."
    return f"{what} made the model worse: the validation loss went from {initial:.4f} to {final:.4f}. {advice}"


def drift_despite_anchor(state: State, log_rows: list[LogRow]) -> str | None:
    """Warns of a large drift in spite of --anchor. Without that flag, the user may not care about general questions."""
    if not state.cfg.anchor or best_row(state, log_rows).get("drift", 0) <= LARGE_DRIFT:
        return None
    remedy = f"Raise --anchor above {state.cfg.anchor:g}, or lower --learning_rate."
    return f"the model now answers general questions very differently, in spite of its anchor. {remedy}"


def skipped_updates(state: State, log_rows: list[LogRow]) -> str | None:
    skipped = int(state.skipped_total)
    steps = state.progress.step
    # In float16 some skipped updates are normal. The GradScaler finds its loss scale by overflowing: a few times at the
    # start, and then about once in 2,000 updates.
    is_float16 = state.runtime.dtype == torch.float16
    if skipped <= (10 + steps / 1000 if is_float16 else 0):
        return None
    advice = "Lower --learning_rate" + (", or pass --dtype float32" if is_float16 else "")
    return f"{skipped:,} of {steps:,} updates were skipped, since their gradients were not finite. {advice}."


def find_warnings(state: State, log_rows: list[LogRow]) -> list[str]:
    """Returns the warnings for the end of a run. `log_rows` is the whole log, including the last evaluation."""
    findings = [
        *state.objective.warnings(log_rows),
        drift_despite_anchor(state, log_rows),
        skipped_updates(state, log_rows),
    ]
    return [finding for finding in findings if finding]


def summary(state: State, log_rows: list[LogRow]) -> list[str]:
    """Returns lines that say how the scores, the drift and the losses on --watch changed up to the best checkpoint."""
    best = best_row(state, log_rows)
    lines = state.objective.summary(best)
    for name, score in best_scores(state, log_rows).items():
        first = next(row[name] for row in log_rows if name in row)
        lines.append(f"{name} went from {first:.4g} to {score:.4g}")
    if "drift" in best:
        lines.append(
            f"drift on built-in general questions: a KL divergence of {best['drift']:.2f} per token "
            f"from the original model; over {LARGE_DRIFT} suggests forgetting"
        )
    for name in state.plan.watched:  # the datasets of --watch, which are evaluated but not trained on
        column = f"val_loss_{name}"
        losses = [row[column] for row in log_rows if column in row and row["step"] <= best.get("step", 0)]
        if losses:
            lines.append(f"the loss on {name} went from {losses[0]:.4f} to {losses[-1]:.4f}")
    return lines
