"""Train a GPT. Every field in config.py is a flag.

python train.py                                  # on the data prepared last, or the built-in corpus
python train.py --preset tinystories --max_iters 5000
python train.py --out_dir out --resume           # continue exactly where it stopped
python train.py --init_from gpt2                 # fine-tune; add --lora_rank 16 for LoRA
torchrun --nproc_per_node=8 train.py             # on several GPUs
"""

import os
import time

import flags
import presets
from config import GPTConfig, Settings, TrainingConfig
from options import TrainOptions

FLAG_CLASSES = (TrainOptions, GPTConfig, TrainingConfig)
IMPORTED_AT = time.perf_counter()
if __name__ == "__main__":
    flags.answer_early(__doc__, *FLAG_CLASSES, epilog=presets.HELP)
    # Set before torch loads. Idle threads then soon give up their core, which matters when another program is busy.
    # With a much lower count they also sleep between operations, and that slows a quiet machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "2500")

import math
import signal
import sys
from typing import Any

import torch
from torch import Tensor

import cpu
import estimate
import graphs
import memory
from clock import Clock
from dataset import Batch
from messages import STOPPED, UserError, command
from metrics import Result
from model import GPT
from objectives import Objective, chosen_objective
from optim import SCHEDULES, peak_learning_rate, step_if_finite
from plan import dry_run_report, make_plan, memory_advice
from ranks import joined_ranks
from run import Run, lock_run_folder
from state import Parts, State, set_up


def make_objective(state: State) -> Objective:
    """What is minimised: a function of the model and a batch, which returns a summed loss and the count of its terms.

    Training, validation, timing and the check of a CUDA graph all call it. `model.training` tells them apart.
    """
    return chosen_objective(state.cfg, state.references, lambda: state.route)  # the next token's loss, or DPO's


def extra_state(model: GPT, cfg: TrainingConfig) -> dict[str, Tensor]:
    """Tensors of your own, which become `state.extra`. Change them in place, and they are saved and resumed."""
    return {}


def learning_rate(state: State, lr_group: str | None = None) -> float:
    """A linear warm-up, and then cosine decay to min_lr, unless --schedule names another curve."""
    cfg, step = state.cfg, state.progress.step
    peak, warmup = peak_learning_rate(cfg, lr_group), state.warmup(lr_group)
    if not cfg.decay_lr:
        return peak
    if step <= warmup:
        return peak * step / warmup
    done = state.progress.decay_done(warmup, state.decay_end)  # from 0 to 1
    height = (1 + math.cos(math.pi * done)) / 2 if cfg.schedule == "cosine" else SCHEDULES[cfg.schedule](done, cfg)
    floor = min(cfg.min_lr or 0.0, peak)
    return floor + (peak - floor) * height


def set_learning_rates(state: State) -> None:
    state.learning_rate = learning_rate(state)  # for the log
    for group in state.optimizer.param_groups:
        group["lr"] = group["gain"] * learning_rate(state, group["lr_group"])


def update(
    state: State, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, *more: Tensor
) -> tuple[Tensor, Tensor]:
    """One optimizer step on this rank's part of the batch. Returns the loss and the gradient norm, on the device."""
    cfg, runtime, optimizer, scaler = state.cfg, state.runtime, state.optimizer, state.scaler
    batch = Batch(inputs, targets, positions, *more)
    micro_batches = batch.split(cfg.batch_size)
    set_learning_rates(state)

    # Gradient accumulation. The loss is the mean over the global batch, in all micro-batches and ranks.
    count_per_rank = state.ranks.sum(batch.count()).clamp(min=1) / state.ranks.size  # DDP averages the ranks
    mean_loss = torch.zeros((), device=state.device)
    for micro_batch in micro_batches:
        # `wrapped` calls the objective, inside DDP if there are several GPUs. DDP syncs on the last micro-batch.
        with runtime.micro_step(state.wrapped, is_last=micro_batch is micro_batches[-1]):
            with runtime.autocast():
                total, count = state.wrapped(micro_batch)
            loss = total / count.clamp(min=1) * (micro_batch.count() / count_per_rank)
            scaler.scale(loss).backward()
        mean_loss += loss.detach()

    # Clip the gradient, and take the optimizer's step. If the gradient is inf or NaN, all ranks skip the step.
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(state.model.parameters(), cfg.grad_clip or math.inf)
    finite = norm.isfinite()
    step_if_finite(optimizer, finite)
    optimizer.zero_grad()
    scaler.update()
    state.count_skipped(finite)
    return mean_loss, norm


def train(state: State, run: Run, clock: Clock) -> None:
    """The training loop. It runs to the last step, or until a signal or --max_minutes stops it, and then saves."""
    cfg, progress, batches = state.cfg, state.progress, state.training_batches()
    fast_update = graphs.graphed(update, set_learning_rates, state)  # on a GPU, `update` recorded as a CUDA graph
    run.evaluate_start(clock)

    while progress.step < state.last_step:
        progress.step += 1
        loss, norm = fast_update(state, *next(batches))
        run.time_step(clock)  # under --train_minutes, this moves the last step to follow the machine's speed
        is_last = progress.step == state.last_step

        if progress.step % cfg.eval_interval == 0 or is_last:
            val_loss = run.evaluate_and_log(loss, norm, clock)
            if progress.best_val_loss is None or val_loss < progress.best_val_loss:
                progress.best_val_loss, progress.best_step = val_loss, progress.step
        elif progress.step % cfg.log_interval == 0:
            run.log(run.measure(loss, norm, clock), sample=None)

        stop, save_is_due = state.ranks.any(clock.must_stop(), clock.save_is_due() or run.is_unsaved_branch)
        is_best = progress.step == progress.best_step
        if is_best or is_last or stop or save_is_due or progress.step % cfg.save_interval == 0:
            run.save(clock)  # latest.pt, and ckpt.pt too if this step has the best validation loss
        if stop:
            return


# What state.py needs from this file to set a run up.
PARTS = Parts(make_objective, extra_state, lambda state: graphs.step_seconds(update, set_learning_rates, state))


def plan_and_train(given: Settings, on_second_ctrl_c: Any) -> Result | None:
    """Plans the run, builds the model and trains it. A dry run prints the plan and returns None."""
    started = IMPORTED_AT if __name__ == "__main__" else time.perf_counter()  # time limits include the imports
    options = flags.build(TrainOptions, given)
    with joined_ranks() as ranks:
        with ranks.leader_speaks():
            plan = make_plan(options, given, ranks)
        if options.dry_run:
            print(dry_run_report(plan))
            return None
        with lock_run_folder(plan.cfg, ranks), memory.out_of_memory(lambda: memory_advice(plan.cfg, ranks.size)):
            state = set_up(plan, ranks, PARTS)
            save_bytes = estimate.state_bytes(state.model, state.cfg)
            clock = Clock(state.cfg, started, save_bytes, state.seconds_left, state.step_seconds)
            with clock.catching_signals(on_second_ctrl_c), Run(state, plan.resumed) as run:
                train(state, run, clock)
                return run.conclude()


def fit(**settings: Any) -> Result:
    """Trains from a script or a notebook. Each flag is a keyword: `fit(data="data/book", max_iters=200)`.

    A mistake, or a run that diverges, raises UserError. Ctrl-C saves the run and returns a result that says "stopped".
    """
    if isinstance(settings.get("resume"), bool):  # as a flag it takes a word, which may also be `auto`
        settings["resume"] = str(settings["resume"])
    given = flags.checked(settings, "fit()", *FLAG_CLASSES)
    if given.get("dry_run"):
        raise UserError("a dry run has no result for fit() to return; call train.main(['--dry_run', ...])")
    result = plan_and_train(given, on_second_ctrl_c=signal.default_int_handler)
    assert result
    return result


def main(argv: list[str] | None = None) -> None:
    cpu.reuse_freed_memory()
    with command():
        result = plan_and_train(flags.parse(argv, __doc__, *FLAG_CLASSES, epilog=presets.HELP), signal.SIG_DFL)
    if result and result.status == "stopped":
        sys.exit(STOPPED)


if __name__ == "__main__":
    main()
