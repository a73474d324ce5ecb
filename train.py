"""Train a GPT. Every field in config.py is a flag.

python train.py                                  # on the data prepared last, or the built-in corpus
python train.py --preset speedrun                # the lowest loss in the time, with extra parts in the model
python train.py --out_dir out --resume           # continue exactly where it stopped
python train.py --init_from gpt2                 # fine-tune; add --lora_rank 16 for LoRA
torchrun --nproc_per_node=8 train.py             # on several GPUs
"""

import time

from gptkiln.planning import train_flags

IMPORTED_AT = time.perf_counter()
if __name__ == "__main__":
    train_flags.handle_help_early(__doc__)  # so that --help does not wait for torch

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import dataset
from config import TrainingConfig
from dataset import Batch
from gptkiln.device import runtime, sparse_gradients
from gptkiln.planning.plan import Plan
from gptkiln.training import autotune, graphs, objectives, restoring
from gptkiln.training.driver import Driver
from gptkiln.training.logged import log
from gptkiln.training.run import Run
from gptkiln.training.state import State
from gptkiln.training.verdict import Result
from gptkiln.weights import head_start
from model import GPT
from optim import make_optimizer, peak_learning_rate, step_if_finite

# The data


def training_batches(state: State) -> Iterator[Batch]:
    """Yields this rank's slice of each global batch, from wherever the run has got to in the data's order."""
    cfg = state.cfg
    per_rank = cfg.global_batch // state.ranks.size
    first = state.progress.sequences + state.ranks.rank * per_rank
    arrays = dataset.batches(state.sequences("train"), cfg.seed, per_rank, first, stride=cfg.global_batch)
    return state.objective.batches(map(state.on_device, arrays))  # in GRPO, the model writes its own instead


# The forward pass and the evaluation


def next_token_loss(model: GPT, batch: Batch) -> tuple[Tensor, Tensor]:
    """The forward pass. It returns the summed loss and the number of targets, for training and for validation.

    To log a number of your own, add a line such as `log("max_logit", logits.max())`.
    """
    x, y = batch.inputs, batch.targets  # each (B, T)
    if batch.positions is None:
        logits, loss = model(x, y)
    else:  # several conversations are packed into each sequence
        logits, loss = model(x, y, positions=batch.positions)
    count = batch.count()
    return loss * count, count


def make_objective(state: State) -> objectives.LossFunction:
    """Returns what is minimised: a function of the model and a batch, which gives a summed loss and a count.

    That is `next_token_loss`, unless the flags or the data ask for DPO, GRPO or distillation. Return a function of your
    own to replace it. `model.training` tells training from validation.
    """
    return state.objective.loss


@torch.no_grad()
def estimate_loss(state: State, batches: Iterable[Batch], loss_function: objectives.LossFunction) -> float:
    """Returns the mean loss over this rank's batches and those of the other ranks, without dropout."""
    sums = torch.zeros(2, device=state.device)
    with runtime.evaluating(state.model), state.runtime.autocast():  # model.eval(), and afterwards its modes are back
        for batch in batches:
            total, count = loss_function(state.model, batch)
            sums += torch.stack([total, count])
    total, count = state.ranks.sum(sums).tolist()
    return total / max(1, count)


# The model and the optimizer


def new_model(plan: Plan) -> GPT:
    """The weights are drawn on the CPU, so that they are the same for every device."""
    model = GPT(plan.model_config)
    if plan.cfg.head_start and plan.data:
        head_start.initialize(model, plan.data.rows("train", plan.model_config.block_size))
    return model


def extra_state(model: GPT, cfg: TrainingConfig) -> dict[str, Tensor]:
    """Tensors of your own, which become `state.extra`. Change them in place, and they are saved and resumed."""
    return {}


def set_up(plan: Plan, ranks: Any) -> State:
    """Builds all that training changes. The plan is config.py and the flags, with every open setting worked out."""
    cfg = plan.cfg
    hardware = runtime.set_up(cfg, plan.step_flops() / ranks.size, ranks, plan.has_static_shapes)  # device and dtype
    torch.manual_seed(cfg.seed)
    # The plan has a checkpoint if the run fine-tunes a model, or is resumed.
    model = restoring.starting_model(plan, hardware) if plan.checkpoint else new_model(plan).to(hardware.device)
    optimizer = make_optimizer(model, cfg, hardware.muon_dtype)

    state = State(plan, hardware, model, optimizer, extra_state(model, cfg), estimate_loss)
    state.objective = plan.objective(state, next_token_loss)
    if plan.resumed:
        restoring.restore(plan.resumed, state)
    state.loss_function = make_objective(state)

    autotune.check_model(state)  # refuses an edit that lets a position see later tokens
    autotune.add_fast_paths(state)  # fused kernels, and a loss that is computed in chunks
    sparse_gradients.turn_on(model, optimizer, cfg)  # for the speedrun's large embedding
    state.prepare_objective()
    autotune.check_loss(state)  # says so if an edit of the loss also changes val_loss
    autotune.size_and_compile(state)  # --batch_size auto, and torch.compile if the run is long enough to repay it
    state.wrap_in_ddp()
    return state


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
    cfg = state.cfg
    step = state.progress.step
    peak = peak_learning_rate(cfg, lr_group)
    warmup = state.warmup(lr_group)
    if not cfg.decay_lr:
        return peak
    if step <= warmup:
        return peak * step / warmup
    done = state.progress.decay_done(warmup, state.decay_end)  # from 0 to 1
    floor = min(cfg.min_lr or 0.0, peak)
    return floor + (peak - floor) * SCHEDULES[cfg.schedule](done, cfg)


def set_learning_rates(state: State) -> None:
    state.learning_rate = learning_rate(state)  # for the log
    for group in state.optimizer.param_groups:  # "gain" is the group's learning-rate multiplier: see optim.py
        group["lr"] = group["gain"] * learning_rate(state, group["lr_group"])


# One step, and the loop


def update(state: State, batch: Batch) -> tuple[Tensor, Tensor]:
    """One optimizer step on this rank's part of the batch. Returns the loss and the gradient norm, on the device."""
    cfg = state.cfg
    optimizer = state.optimizer
    scaler = state.scaler
    set_learning_rates(state)

    # Gradient accumulation. Each micro-batch is weighted by its share of the targets, which varies in conversations.
    micro_batches = batch.split(cfg.batch_size)
    counts = torch.stack([micro_batch.count() for micro_batch in micro_batches])
    shares = counts / (state.ranks.sum(counts.sum()).clamp(min=1) / state.ranks.size)  # DDP averages the ranks
    losses = []
    for micro_batch, share in zip(micro_batches, shares, strict=True):
        with state.runtime.micro_step(state.forward, is_last=micro_batch is micro_batches[-1]):  # DDP syncs only once
            with state.runtime.autocast():
                total, count = state.forward(micro_batch)  # calls next_token_loss, above, through DDP if there is one
            loss = total * (share / count.clamp(min=1))
            scaler.scale(loss).backward()
        losses.append(loss.detach())

    # Clip the gradient, and take the optimizer's step. If the gradient is inf or NaN, all ranks skip the step.
    scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(state.parameters_to_clip(), cfg.grad_clip or math.inf)
    finite = norm.isfinite()
    step_if_finite(optimizer, finite)
    optimizer.zero_grad()
    scaler.update()
    state.count_skipped(finite)
    return torch.stack(losses).sum(), norm


def evaluate(state: State, run: Run) -> None:
    """Logs the validation loss, which `estimate_loss` computes on the same batches each time, and keeps the best."""
    progress = state.progress
    val_loss = run.evaluate()
    if state.objective.is_better(val_loss, progress.best_val_loss):  # usually, if it is lower
        progress.best_val_loss = val_loss
        progress.best_step = progress.step


def train(state: State, run: Run) -> None:
    """The training loop. It runs to the last step, or until a signal or --max_minutes stops it, and then saves."""
    cfg = state.cfg
    progress = state.progress
    batches = training_batches(state)
    fast_update = graphs.graphed(update, set_learning_rates, state)  # on a GPU, `update` recorded as a CUDA graph
    run.evaluate_start()

    while progress.step < state.last_step:
        progress.step += 1
        progress.sequences += cfg.global_batch
        state.seed_dropout()  # from the step's number, so that a resumed run repeats it exactly
        batch = next(batches)
        loss, norm = fast_update(state, batch)
        log("loss", loss)
        log("norm", norm)
        run.count_step()
        run.keep_to_time_budget()  # under --train_minutes, this moves the last step

        if progress.step % cfg.eval_interval == 0 or progress.step == state.last_step:
            evaluate(state, run)
        elif progress.step % cfg.log_interval == 0:
            run.write_log()

        must_stop, save_is_due = run.must_stop_or_save()
        is_best = progress.step == progress.best_step
        is_last = progress.step == state.last_step
        if is_best or is_last or must_stop or save_is_due or progress.step % cfg.save_interval == 0:
            run.save()  # latest.pt, and ckpt.pt too if this step has the best validation loss
        if must_stop:
            return


# Running it


def driver() -> Driver:
    """The driver plans the run and locks its folder, and then calls `set_up` and `train`."""
    return Driver(set_up, set_learning_rates, update, train)


def fit(**settings: Any) -> Result:
    """Trains from a script or a notebook. Each flag is a keyword: `fit(data="data/book", max_iters=200)`.

    A mistake, or a run that diverges, raises UserError. Ctrl-C saves the run and returns a result that says "stopped".
    """
    return driver().run_from_python(settings, time.perf_counter())


def main(argv: list[str] | None = None) -> None:
    started = IMPORTED_AT if __name__ == "__main__" else time.perf_counter()  # time limits include the imports
    driver().run_command(argv, __doc__, started)


if __name__ == "__main__":
    gc.freeze()  # or every garbage collection, and the exit, would go through all that torch has imported
    main()
