"""Train a GPT. Every field in config.py is a flag.

python train.py                                  # on the data prepared last, or the built-in corpus
python train.py --preset tinystories --max_iters 5000
python train.py --out_dir out --resume           # continue exactly where it stopped
python train.py --init_from gpt2                 # fine-tune; add --lora_rank 16 for LoRA
torchrun --nproc_per_node=8 train.py             # on several GPUs
"""

import time

from config import GPTConfig, Settings, TrainingConfig, UserError
from gptkiln.common import flags
from gptkiln.common.options import TrainOptions
from gptkiln.planning import presets

FLAG_CLASSES = (TrainOptions, GPTConfig, TrainingConfig)
IMPORTED_AT = time.perf_counter()
if __name__ == "__main__":
    flags.answer_early(__doc__, *FLAG_CLASSES, epilog=presets.HELP)  # so that --help does not wait for torch

import gc
import math
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import dataset
from dataset import Batch
from gptkiln.common.messages import STOPPED, command, said_if_slow
from gptkiln.device import cpu, cpu_threads, memory, runtime
from gptkiln.device.distributed import Ranks, joined_ranks
from gptkiln.planning.plan import dry_run_report, make_plan, memory_advice
from gptkiln.planning.rules import Plan
from gptkiln.training import autotune, graphs, grpo, objectives, restoring
from gptkiln.training.clock import catching_stop_signals
from gptkiln.training.run import Run, lock_run_folder
from gptkiln.training.state import State
from gptkiln.training.verdict import Result
from gptkiln.weights import head_start
from model import GPT
from optim import make_optimizer, peak_learning_rate, step_if_finite

# The data


def training_batches(state: State) -> Iterator[Batch]:
    """This rank's slice of each global batch, on the device, from wherever the run has got to in the data's order."""
    cfg, ranks = state.cfg, state.ranks
    if cfg.reward:  # the model writes its own, by replying to the data's prompts
        return grpo.batches(state)
    rows = state.data.rows("train", state.row_length)
    per_rank = cfg.global_batch // ranks.size
    first = state.progress.sequences + ranks.rank * per_rank
    coming = dataset.batches(rows, cfg.seed, per_rank, first, stride=cfg.global_batch)
    return (runtime.on_device(stacked, state.device) for stacked in coming)


# The model, the optimizer and the objective


def new_model(plan: Plan) -> GPT:
    """The weights are drawn on the CPU, so that they are the same for every device."""
    model = GPT(plan.shape)
    if plan.cfg.head_start and plan.data:  # it can then copy from its context, and knows which token follows which
        head_start.give(model, plan.data.rows("train", plan.shape.block_size))
    return model


def set_up(plan: Plan, ranks: Ranks) -> State:
    """Builds all that training changes. The plan is config.py and the flags, with every open setting worked out."""
    cfg = plan.cfg
    hardware = runtime.set_up(
        cfg, plan.step_flops() / ranks.size, ranks, plan.has_static_shapes
    )  # device and precision
    torch.manual_seed(cfg.seed)
    # There is a `start` if the run fine-tunes a model, or is resumed.
    model = restoring.starting_model(plan, hardware) if plan.start else new_model(plan).to(hardware.device)
    optimizer = make_optimizer(model, cfg, hardware.muon_dtype)
    scaler = hardware.scaler()  # a GradScaler, which does nothing except in float16

    state = State(plan, hardware, model, optimizer, scaler, extra_state(model, cfg))
    if plan.resumed:
        restoring.restore(plan.resumed, state)
    state.objective = make_objective(state)
    autotune.fit_to_device(state)  # checks the model, and adds whichever speed-ups suit it, and DDP
    return state


def make_objective(state: State) -> objectives.Objective:
    """What is minimised: a function of the model and a batch, which returns a summed loss and the count of its terms.

    Training, validation, timing and the check of a CUDA graph all call it. `model.training` tells them apart.
    """
    return objectives.chosen_objective(state)  # the loss of `model(inputs, targets)`, or DPO's, GRPO's or a teacher's


def extra_state(model: GPT, cfg: TrainingConfig) -> dict[str, Tensor]:
    """Tensors of your own, which become `state.extra`. Change them in place, and they are saved and resumed."""
    return {}


# The learning rate

# Each maps the fraction of the decay that is done to the learning rate, on a scale from min_lr (0) to the peak (1).
SCHEDULES: dict[str, Callable[[float, TrainingConfig], float]] = {
    "cosine": lambda done, cfg: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done, cfg: 1 - done,
    "constant": lambda done, cfg: 1.0,
    "wsd": lambda done, cfg: min(1.0, (1 - done) / cfg.decay_fraction),
}


def learning_rate(state: State, lr_group: str | None = None) -> float:
    """A linear warm-up, and then a decay to min_lr. Each of config.py's LR_GROUPS may have a peak of its own."""
    cfg, step = state.cfg, state.progress.step
    peak, warmup = peak_learning_rate(cfg, lr_group), state.warmup(lr_group)
    if not cfg.decay_lr:
        return peak
    if step <= warmup:
        return peak * step / warmup
    done = state.progress.decay_done(warmup, state.decay_end)  # from 0 to 1
    floor = min(cfg.min_lr or 0.0, peak)
    return floor + (peak - floor) * SCHEDULES[cfg.schedule](done, cfg)


def set_learning_rates(state: State) -> None:
    state.learning_rate = learning_rate(state)  # for the log
    for group in state.optimizer.param_groups:  # Muon, the embedding and the head want very different multiples
        group["lr"] = group["gain"] * learning_rate(state, group["lr_group"])


# One step, and the loop


def update(state: State, batch: Batch) -> tuple[Tensor, Tensor]:
    """One optimizer step on this rank's part of the batch. Returns the loss and the gradient norm, on the device."""
    cfg, optimizer, scaler = state.cfg, state.optimizer, state.scaler
    set_learning_rates(state)

    # Gradient accumulation. Each micro-batch weighs as its share of the targets, which varies in conversations.
    micro_batches = batch.split(cfg.batch_size)
    counts = torch.stack([micro_batch.count() for micro_batch in micro_batches])
    shares = counts / (state.ranks.sum(counts.sum()).clamp(min=1) / state.ranks.size)  # DDP averages the ranks
    losses = []
    for micro_batch, share in zip(micro_batches, shares, strict=True):
        with state.runtime.micro_step(state.wrapped, is_last=micro_batch is micro_batches[-1]):  # DDP syncs only once
            with state.runtime.autocast():
                total, count = state.wrapped(micro_batch)  # the objective, inside DDP if there are several GPUs
            loss = total * (share / count.clamp(min=1))
            scaler.scale(loss).backward()
        losses.append(loss.detach())

    # Clip the gradient, and take the optimizer's step. If the gradient is inf or NaN, all ranks skip the step.
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(state.model.parameters(), cfg.grad_clip or math.inf)
    finite = norm.isfinite()
    step_if_finite(optimizer, finite)
    optimizer.zero_grad()
    scaler.update()
    state.count_skipped(finite)
    return torch.stack(losses).sum(), norm


def train(state: State, run: Run) -> None:
    """The training loop. It runs to the last step, or until a signal or --max_minutes stops it, and then saves."""
    cfg, progress, clock, batches = state.cfg, state.progress, run.clock, training_batches(state)
    fast_update = graphs.graphed(update, set_learning_rates, state)  # on a GPU, `update` recorded as a CUDA graph
    run.evaluate_start()

    while progress.step < state.last_step:
        progress.step += 1
        progress.sequences += cfg.global_batch
        # Dropout is seeded by the step, so a resumed run repeats it exactly.
        runtime.seed_dropout(state.device, dataset.derive_seed(cfg.seed, progress.step, state.ranks.rank))
        loss, norm = fast_update(state, next(batches))
        run.time_step()  # under --train_minutes, this moves the last step to follow the machine's speed
        is_last = progress.step == state.last_step

        if progress.step % cfg.eval_interval == 0 or is_last:
            val_loss = run.evaluate_and_log(loss, norm)
            if progress.best_val_loss is None or val_loss < progress.best_val_loss:
                progress.best_val_loss, progress.best_step = val_loss, progress.step
        elif progress.step % cfg.log_interval == 0:
            run.log(run.measure(loss, norm))

        stop, save_is_due = state.ranks.any(clock.must_stop(), clock.save_is_due() or run.is_unsaved_branch)
        is_best = progress.step == progress.best_step
        if is_best or is_last or stop or save_is_due or progress.step % cfg.save_interval == 0:
            run.save()  # latest.pt, and ckpt.pt too if this step has the best validation loss
        if stop:
            return


# From settings to a finished run


def step_seconds(state: State) -> float:
    """For --train_minutes: times `update` on this machine, and leaves the state as it was."""
    if state.cfg.reward:  # writing the batch takes most of the time
        return graphs.step_seconds(lambda state, _: update(state, next(grpo.batches(state))), set_learning_rates, state)
    return graphs.step_seconds(update, set_learning_rates, state)


def plan_and_train(given: Settings, on_second_ctrl_c: Any) -> Result | None:
    """Plans the run, builds the model and trains it. A dry run prints the plan and returns None."""
    started = IMPORTED_AT if __name__ == "__main__" else time.perf_counter()  # time limits include the imports
    options = flags.build(TrainOptions, given)
    with joined_ranks() as ranks:
        with ranks.only_rank_0_prints(), said_if_slow("opening the model and the data"):
            plan = make_plan(options, given, ranks)
        if options.dry_run:
            print(dry_run_report(plan))
            return None
        with (
            lock_run_folder(plan.cfg, ranks),
            memory.out_of_memory(lambda: memory_advice(plan.cfg, ranks.size)),
            memory.limited_to_free_memory(runtime.pick_device(plan.cfg.device), plan.cfg.fit_batch),
            cpu_threads.sharing_cores(plan.cfg.device),
        ):
            state = autotune.set_up_in_time(plan, ranks, set_up, step_seconds) if plan.minutes else set_up(plan, ranks)
            run = Run(state, started)  # its logs, its checkpoints and its clock
            with catching_stop_signals(run.clock.ask_to_stop, on_second_ctrl_c), run:
                train(state, run)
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
    gc.freeze()  # or every collection of garbage, and the exit, would go through all that torch has imported
    main()
