"""Builds everything that training changes (model, optimizer, loss scaler, step count), or restores it from latest.pt.

train.py calls `set_up` with the plan from plan.py. The `State` is what a run holds in memory; run.py looks after what
it writes to disk.
"""

import copy
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
import dataset
import estimate
import flags
import lora
import memory
import ops
import packing
import pretrained
import probes
import runtime
import stock
from config import Settings, TrainingConfig
from messages import UserError, say
from model import GPT, skeleton
from optim import Optimizer, make_optimizer
from plan import Plan, Resumed, micro_batches, with_micro_batch
from ranks import Ranks
from runtime import Runtime
from token_data import SPLITS, Data

COMPILE_SECONDS = 30  # about what compiling for a GPU takes
COMPILE_SAVING = 1 / 3  # the share of an eager step's time that compiling is expected to save on a GPU


@dataclass
class Progress:
    step: int = 0  # finished updates
    sequences: int = 0  # training sequences seen, which is the position in the data order
    seconds: float = 0.0  # of training, added up over every time that the run was resumed
    best_step: int = 0
    best_val_loss: float | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # lets a tracker continue its own run


@dataclass
class State:
    cfg: TrainingConfig
    rt: Runtime
    data: Data
    model: GPT
    wrapped: nn.Module  # the same model, inside DDP if there are several ranks
    optimizer: Any  # optim.Optimizer, or any other PyTorch optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    skipped: Tensor  # non-finite updates in a row
    derived: list[str]  # the settings that were worked out
    asked: Settings = field(default_factory=dict)  # the settings that were given
    skipped_total: Tensor = field(default_factory=lambda: torch.zeros(()))
    seconds_left: float | None = None  # of --train_minutes, when this process began
    adapter: lora.Adapter | None = None
    context: int | None = None  # the model's full context, if it is tuned on conversations in shorter rows
    initial_val_loss: float | None = None  # before the first update
    evaluation_chunk: int = 0  # `loss_chunk` for evaluation, which is eager even if training is compiled

    def __post_init__(self) -> None:
        self.skipped_total = self.skipped_total.to(self.device)

    @property
    def runtime(self) -> Runtime:
        return self.rt

    @property
    def device(self) -> torch.device:
        return self.rt.device

    @property
    def ranks(self) -> Ranks:
        return self.rt.ranks

    @property
    def tokens(self) -> int:
        return self.progress.sequences * self.model.config.block_size

    def batches(self) -> Iterator[Tensor]:
        """Yields this rank's inputs and targets for each remaining step. It also counts the step and seeds dropout."""
        cfg, progress, ranks = self.cfg, self.progress, self.ranks
        share, context = cfg.global_batch // ranks.size, self.model.config.block_size
        first = progress.sequences + ranks.rank * share
        windows = dataset.batches(self.data, "train", context, cfg.seed, share, first, cfg.global_batch)
        coming = runtime.feed(windows, self.device)
        while progress.step < self.cfg.steps:  # which --train_minutes may change
            progress.step, progress.sequences = progress.step + 1, progress.sequences + cfg.global_batch
            runtime.seed_dropout(self.device, dataset.derive_seed(cfg.seed, progress.step, ranks.rank))
            yield next(coming)

    def count_skipped(self, finite: Tensor) -> None:
        """Counts a step whose gradient was not finite. It works in place, so that a CUDA graph's replays count too."""
        self.skipped.add_(1).mul_(~finite)
        self.skipped_total.add_(~finite)

    def for_resuming(self) -> dict[str, Any]:
        """Returns what latest.pt holds besides the model."""
        is_ours = isinstance(self.optimizer, Optimizer)
        return {
            "settings": stock.to_store(vars(self.cfg)),
            "derived": self.derived,
            "progress": vars(self.progress),
            "skipped_total": int(self.skipped_total),
            "initial_val_loss": self.initial_val_loss,
            "optimizer": self.optimizer.named_state() if is_ours else self.optimizer.state_dict(),
            "optimizer_class": type(self.optimizer).__name__,
            "scaler": self.scaler.state_dict(),
            "data_fingerprint": self.data.fingerprint,
            "data_checksum": self.data.checksum.to_store(),
            "data_origin": self.data.origin,
            "data_from_run": os.path.relpath(self.data.path, self.cfg.out_dir),
        }


def restore_optimizer(resumed: Resumed, optimizer: Any) -> None:
    stored = resumed.training.pop("optimizer", None)  # popped, so that the memory-mapped file can close
    if (was := resumed.training.get("optimizer_class", "Optimizer")) != type(optimizer).__name__:
        raise UserError(f"the saved run's optimizer is {was!r:.40}; to change it, start anew with --init_from")
    if isinstance(optimizer, Optimizer):
        live = optimizer.named_state()
        checkpoint.check_tensors(stored, live, resumed.path)
        for name, tensor in live.items():
            tensor.copy_(stored[name])  # in place: resuming needs no more of the device's memory than starting
    else:
        gains = [group["gain"] for group in optimizer.param_groups]  # these follow this run's settings
        optimizer.load_state_dict(copy.deepcopy(stored))
        for group, gain in zip(optimizer.param_groups, gains, strict=True):
            group["gain"] = gain


def restore(resumed: Resumed, state: State) -> None:
    restore_optimizer(resumed, state.optimizer)
    if state.scaler.is_enabled() and (scaling := resumed.training.get("scaler")):
        fresh = state.scaler.state_dict()
        if not isinstance(scaling, dict) or not all(
            type(scaling.get(k)) is type(x) and 0 <= scaling[k] < (2**31 if type(x) is int else 1e38)
            for k, x in fresh.items()
        ):
            raise UserError(f"{resumed.path} is damaged: its loss scale makes no sense")
        state.scaler.load_state_dict(scaling)
    progress = Progress(**flags.checked(resumed.training.get("progress"), str(resumed.path), Progress))
    skipped, initial = resumed.training.get("skipped_total", 0), resumed.training.get("initial_val_loss")
    if not (
        re.fullmatch(r"[0-9a-f]{32}", progress.run_id)
        and 0 < progress.step <= progress.sequences < 2**62
        and isinstance(skipped, int)
        and 0 <= skipped < 2**62
        and isinstance(initial, float | None)
    ):
        raise UserError(f"{resumed.path} is damaged: its progress makes no sense")
    state.progress, state.initial_val_loss = progress, initial
    state.skipped_total.fill_(skipped)
    left = resumed.training.get("seconds_left")
    if isinstance(left, float) and abs(left) < 1e9 and state.cfg.max_iters == resumed.settings["max_iters"]:
        state.seconds_left = left  # a --max_iters that was given since takes the place of the budget


def new_model(plan: Plan) -> GPT:
    """Initialises the weights on the CPU, so that every device starts from the same ones."""
    layers = [module for module in skeleton(plan.shape).modules() if isinstance(module, nn.Linear)]
    torch.manual_seed(plan.cfg.seed)
    # Skip the random numbers that nn.Linear's own initialisation draws, so that a seed gives version 0.1's weights.
    for p in (p for layer in layers for p in layer.parameters()):
        torch.rand(p.shape)
    return GPT(plan.shape)


def starting_model(plan: Plan, device: torch.device, compute_dtype: torch.dtype) -> GPT:
    """Returns the model on the device: a new one, or one with the weights to resume or fine-tune."""
    if not plan.start:
        return new_model(plan).to(device)
    assert plan.data
    weights = pretrained.weights_for(plan.start, plan.shape, plan.data.tokenizer)
    outline = skeleton(plan.shape).state_dict()
    if added := [name for name in outline if name not in weights]:
        names = ", ".join(added[:4]) + ", ..." * (len(added) > 4)
        say(f"{plan.cfg.init_from} was saved without these, which keep their initial values: {names}")
        weights |= {name: tensor for name, tensor in new_model(plan).state_dict().items() if name in added}
    checkpoint.check_tensors(weights, outline, plan.cfg.init_from)
    dtype = compute_dtype if plan.adapter and device.type == "cuda" else torch.float32  # LoRA's frozen base is 16-bit
    # The weights are copied, since the originals may be memory-mapped from a file that is about to be replaced.
    for name, weight in weights.items():
        weights[name] = weight.to(device, dtype if weight.is_floating_point() else None, copy=True)
    model = replace(plan.start, config=plan.shape, weights=weights).model(device, dtype).train()
    if plan.adapter:
        torch.manual_seed(plan.cfg.seed)
        lora.adapt(model, plan.adapter).load_state_dict(plan.start.adapter_weights, strict=False)
        plan.start.adapter_weights = {}
    return model


def trial_pass(state: State, sequences: int) -> None:
    """Runs a forward and backward pass as training will, without changing anything."""
    shape, device = (sequences, state.model.config.block_size), state.device
    inputs, targets, positions = (torch.zeros(shape, dtype=torch.long, device=device) for _ in range(3))
    is_packed = bool(state.data.chat_datasets)
    with probes.leaving_no_trace(state.model):
        with state.runtime.autocast():
            _, loss = state.model(inputs, targets, loss_only=True, positions=positions if is_packed else None)
        loss.backward()


def fit_batch(state: State, at_most: int) -> None:
    """For --batch_size auto: tries micro-batches, largest first, with memory held back for the optimizer's step."""
    model, cfg = state.model, state.cfg

    def attempt(size: int) -> None:
        spare = torch.empty(estimate.state_bytes(model, cfg) // 2, dtype=torch.uint8, device=state.device)
        trial_pass(state, size)
        del spare

    sizes = micro_batches(cfg, state.ranks.size, at_most)
    if state.device.type != "cuda":  # without a GPU's own memory, too large a trial gets the process killed
        room = memory.memory_for_training(state.device) - estimate.state_bytes(model, cfg)
        sizes = [size for size in sizes if size == 1 or estimate.activation_bytes(model, cfg, size) < room]
    size = memory.largest_fitting(sizes, attempt) or 1
    state.cfg = with_micro_batch(cfg, state.ranks.size, state.ranks.minimum(size)[0])


def gpu_seconds(work: Callable[[], None]) -> float:
    """Times `work` on its second call, when its libraries have warmed up."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def compile_repays(step_seconds: float, steps: int) -> bool:
    return step_seconds * steps * COMPILE_SAVING > COMPILE_SECONDS


def compiling_repays(state: State) -> bool:
    """Whether torch.compile would save time on a GPU, judged from an eager micro-batch and the steps that are left."""
    cfg = state.cfg
    if cfg.compile is not None or state.device.type != "cuda":
        return False
    seconds = gpu_seconds(lambda: trial_pass(state, cfg.batch_size)) * cfg.gradient_accumulation_steps
    steps = cfg.steps - state.progress.step if state.seconds_left is None else int(state.seconds_left / seconds)
    repays = state.ranks.any(compile_repays(seconds, steps))[0]
    return repays and runtime.can_compile(state.device)


def compile_now(state: State) -> None:
    """Compiles before the first step, so that compilation does not count toward tokens per second."""
    cfg, start = state.cfg, time.perf_counter()
    if state.ranks.rank == 0:
        say("compiling the model, which takes about half a minute the first time; --compile False skips it")
    runtime.compile_for_training(state.model)
    if cfg.fit_batch:  # compiled, a sequence takes less memory, though no less than a third. Each size is compiled.
        fit_batch(state, at_most=3 * cfg.batch_size)
    trial_pass(state, state.cfg.batch_size)
    if state.ranks.rank == 0:
        say(f"compiled in {time.perf_counter() - start:.0f} s")


def choose_code_paths(state: State) -> None:
    """Makes the decisions that need the real model: the loss's chunk size, the micro-batch, and compilation."""
    model, asked_chunk = state.model, state.cfg.loss_chunk
    probes.check_logits(model)
    ops.PROVEN_KERNELS.clear()
    device, dtype, known_ids = state.device, state.runtime.dtype, state.data.tokenizer.vocab_size
    is_fused = (
        runtime.has_kernels(device)
        and state.cfg.gpu_kernels
        and probes.prove_kernels(model.config, known_ids, device, dtype)
    )
    is_fused = is_fused and stock.is_unedited(model, "logits", "token_losses", "head_and_loss")
    rows = runtime.loss_rows(device, model.config.vocab_size, dtype.itemsize if is_fused else runtime.PLAIN_LOGIT_BYTES)
    probes.set_loss_chunk(model, rows if asked_chunk is None else asked_chunk)
    model.fused_loss = ops.PROVEN_KERNELS[device.type, dtype].head_loss if is_fused else None
    if state.data.masks and state.device.type != "cpu":  # a CPU picks out the targets of each batch exactly
        packings = (packing.pack(state.data, split, model.config.block_size) for split in SPLITS)
        model.max_targets_per_row = max(packed.max_targets_per_row for packed in packings)
    state.runtime.has_unused_parameters = state.ranks.size > 1 and probes.has_unused_parameters(model)
    if state.cfg.fit_batch:
        fit_batch(state, at_most=state.cfg.global_batch)
    has_steps_left = state.progress.step < state.cfg.steps
    state.runtime.compiled = has_steps_left and (state.runtime.compiled or compiling_repays(state))
    state.evaluation_chunk = model.loss_chunk
    if state.runtime.compiled:
        model.loss_chunk = 0 if asked_chunk is None and not model.fused_loss else model.loss_chunk
        compile_now(state)
    state.runtime.loss_chunk = model.loss_chunk
    if state.cfg.fit_batch:
        size, count = state.cfg.batch_size, state.cfg.gradient_accumulation_steps
        say(f"the largest micro-batch that fits is {size}, accumulated {count} times")


def set_up(plan: Plan, ranks: Ranks) -> State:
    assert plan.data
    cfg, context = plan.cfg, plan.shape.block_size
    plan.data.checksum.start()
    step_flops = skeleton(plan.shape).flops_per_token() * context * cfg.global_batch / ranks.size
    hardware = runtime.set_up(cfg, plan.shape.vocab_size, step_flops, ranks)
    model = starting_model(plan, hardware.device, hardware.dtype)
    model.recompute = cfg.recompute
    optimizer = make_optimizer(model, cfg, hardware.muon_dtype)
    for group in optimizer.param_groups:  # in an optimizer of your own, each group's `lr` is its peak
        group.setdefault("gain", group["lr"] / (cfg.learning_rate or 1))
        group.setdefault("lr_group", None)
    skipped, asked = torch.zeros((), device=hardware.device), dict(plan.asked)
    state = State(
        cfg, hardware, plan.data, model, model, optimizer, hardware.scaler(), Progress(), skipped, plan.derived, asked
    )
    state.adapter = plan.adapter
    if plan.start and plan.data.chat_datasets:
        state.context = plan.start.context if plan.resumed else max(context, plan.start.config.block_size)
    state.seconds_left = 60.0 * plan.minutes if plan.minutes else None
    if plan.resumed:
        restore(plan.resumed, state)

    mine = [state.progress.step, int(plan.data.fingerprint[:15], 16)]
    if ranks.minimum(*mine) != mine:
        raise UserError("the ranks see different data or checkpoints; every node needs the same data and out_dir")
    choose_code_paths(state)
    state.wrapped = hardware.wrap(model)
    return state
