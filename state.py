"""Everything that training changes: built for a new run, or restored from latest.pt."""

import copy
import os
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
import dataset
import estimate
import flags
import lora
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
from runtime import Ranks, Runtime
from shards import SPLITS, Data


@dataclass
class Progress:
    step: int = 0  # finished updates
    sequences: int = 0  # how far the run is into its order of windows
    seconds: float = 0.0  # on the clock, over all the processes that have trained it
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
    optimizer: Any  # ours, or any other of PyTorch's kind
    scaler: torch.amp.GradScaler
    progress: Progress
    skipped: Tensor  # non-finite updates in a row
    derived: list[str]  # the settings that were worked out
    asked: Settings = field(default_factory=dict)  # the settings that were given
    skipped_total: Tensor = field(default_factory=lambda: torch.zeros(()))
    seconds_left: float | None = None  # of --train_minutes, when this process began
    adapter: lora.Adapter | None = None
    context: int | None = None  # what a model that is tuned on conversations can read, beyond the length of their rows
    initial_val_loss: float | None = None  # before the first update
    evaluation_chunk: int = 0  # the loss's chunk in evaluation, which is eager even where training is compiled

    def __post_init__(self) -> None:
        self.skipped_total = self.skipped_total.to(self.rt.device)

    @property
    def tokens(self) -> int:
        return self.progress.sequences * self.model.config.block_size

    def batches(self) -> Iterator[Tensor]:
        """This rank's inputs and targets for each step that is left. Taking one counts the step and seeds dropout."""
        cfg, progress, ranks = self.cfg, self.progress, self.rt.ranks
        share, context = cfg.global_batch // ranks.size, self.model.config.block_size
        first = progress.sequences + ranks.rank * share
        windows = dataset.batches(self.data, "train", context, cfg.seed, share, first, cfg.global_batch)
        coming = runtime.feed(windows, self.rt.device)
        while progress.step < self.cfg.steps:  # which --train_minutes may change
            progress.step, progress.sequences = progress.step + 1, progress.sequences + cfg.global_batch
            runtime.seed_dropout(self.rt.device, dataset.mixed(cfg.seed, progress.step, ranks.rank))
            yield next(coming)

    def count_skipped(self, finite: Tensor) -> None:
        """In place, so that a CUDA graph's replays go on counting."""
        self.skipped.add_(1).mul_(~finite)
        self.skipped_total.add_(~finite)

    def for_resuming(self) -> dict[str, Any]:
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
    stored = resumed.training.pop("optimizer", None)  # popped, to let go of the file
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
    """Drawn on the CPU, so that every device starts from the same weights."""
    layers = [module for module in skeleton(plan.shape).modules() if isinstance(module, nn.Linear)]
    torch.manual_seed(plan.cfg.seed)
    # The weights follow the numbers that nn.Linear's own initialisation would draw, so a stored seed repeats its run.
    for p in (p for layer in layers for p in layer.parameters()):
        torch.rand(p.shape)
    return GPT(plan.shape)


def starting_model(plan: Plan, rt: Runtime) -> GPT:
    if not plan.start:
        return new_model(plan).to(rt.device)
    assert plan.data
    weights = pretrained.weights_for(plan.start, plan.shape, plan.data.tokenizer)
    outline = skeleton(plan.shape).state_dict()
    if added := [name for name in outline if name not in weights]:
        names = ", ".join(added[:4]) + ", ..." * (len(added) > 4)
        say(f"{plan.cfg.init_from} was saved without these, which keep their initial values: {names}")
        weights |= {name: tensor for name, tensor in new_model(plan).state_dict().items() if name in added}
    checkpoint.check_tensors(weights, outline, plan.cfg.init_from)
    # Copies, which replace the originals, since those may be mapped from a file that is about to be replaced.
    dtype = rt.dtype if plan.adapter and rt.device.type == "cuda" else torch.float32  # frozen weights need only 16 bits
    for name, weight in weights.items():
        weights[name] = weight.to(rt.device, dtype if weight.is_floating_point() else None, copy=True)
    model = replace(plan.start, config=plan.shape, weights=weights).model(rt.device, dtype).train()
    if plan.adapter:
        torch.manual_seed(plan.cfg.seed)
        lora.adapt(model, plan.adapter).load_state_dict(plan.start.adapter_weights, strict=False)
        plan.start.adapter_weights = {}
    return model


def trial_pass(state: State, sequences: int) -> None:
    """A forward and backward pass as training will run it, which changes nothing."""
    shape, device = (sequences, state.model.config.block_size), state.rt.device
    inputs, targets, positions = (torch.zeros(shape, dtype=torch.long, device=device) for _ in range(3))
    with probes.leaving_no_trace(state.model):
        with state.rt.autocast():
            _, loss = state.model(
                inputs, targets, loss_only=True, positions=positions if state.data.chat_sets else None
            )
        loss.backward()


def fit_batch(state: State, at_most: int) -> None:
    """Tries real steps, largest first, with the optimizer's state in place and room held back for its work."""
    model, cfg, rt = state.model, state.cfg, state.rt

    def attempt(size: int) -> None:
        spare = torch.empty(estimate.state_bytes(model, cfg) // 2, dtype=torch.uint8, device=rt.device)
        trial_pass(state, size)
        del spare

    sizes = micro_batches(cfg, rt.ranks.size, at_most)
    if rt.device.type != "cuda":  # where memory is the system's, too large a step gets the process killed
        room = runtime.memory_for_training(rt.device) - estimate.state_bytes(model, cfg)
        sizes = [size for size in sizes if size == 1 or estimate.activation_bytes(model, cfg, size) < room]
    size = runtime.largest_fitting(sizes, attempt) or 1
    state.cfg = with_micro_batch(cfg, rt.ranks.size, rt.ranks.minimum(size)[0])


def compiling_repays(state: State) -> bool:
    """On a GPU, from the time that an eager micro-batch takes and the steps that are left."""
    cfg, rt = state.cfg, state.rt
    if cfg.compile is not None or rt.device.type != "cuda":
        return False
    seconds = runtime.gpu_seconds(lambda: trial_pass(state, cfg.batch_size)) * cfg.gradient_accumulation_steps
    steps = cfg.steps - state.progress.step if state.seconds_left is None else int(state.seconds_left / seconds)
    repays = rt.ranks.any(runtime.compile_repays(seconds, steps))[0]
    return repays and runtime.can_compile(rt.device)


def compile_now(state: State) -> None:
    """Before the first step, so that the time which it takes is in no figure of speed."""
    cfg, rt, start = state.cfg, state.rt, time.perf_counter()
    if rt.ranks.rank == 0:
        say("compiling the model, which takes about half a minute the first time; --compile False skips it")
    runtime.compile_for_training(state.model)
    if cfg.fit_batch:  # compiled, a sequence takes less memory, though no less than a third. Each size is compiled.
        fit_batch(state, at_most=3 * cfg.batch_size)
    trial_pass(state, state.cfg.batch_size)
    if rt.ranks.rank == 0:
        say(f"compiled in {time.perf_counter() - start:.0f} s")


def choose_routes(state: State) -> None:
    """Settles what needs the real model to decide: the loss's chunks, the micro-batch, and compilation."""
    model, rt, asked_chunk = state.model, state.rt, state.cfg.loss_chunk
    probes.check_logits(model)
    eager_chunk = runtime.loss_rows(rt.device, model.config.vocab_size) if asked_chunk is None else asked_chunk
    probes.set_loss_chunk(model, eager_chunk)
    if state.data.masks and rt.device.type != "cpu":  # a CPU picks out the targets of each batch exactly
        packings = (packing.pack(state.data, split, model.config.block_size) for split in SPLITS)
        model.most_targets = max(packed.most_targets for packed in packings)
    rt.has_unused_parameters = rt.ranks.size > 1 and probes.has_unused_parameters(model)
    if state.cfg.fit_batch:
        fit_batch(state, at_most=state.cfg.global_batch)
    has_steps_left = state.progress.step < state.cfg.steps
    rt.compiled = has_steps_left and (rt.compiled or compiling_repays(state))
    state.evaluation_chunk = model.loss_chunk
    if rt.compiled:
        model.loss_chunk = 0 if asked_chunk is None else model.loss_chunk
        compile_now(state)
    rt.loss_chunk = model.loss_chunk
    if state.cfg.fit_batch:
        size, count = state.cfg.batch_size, state.cfg.gradient_accumulation_steps
        say(f"the largest micro-batch that fits is {size}, accumulated {count} times")


def set_up(plan: Plan, ranks: Ranks) -> State:
    assert plan.data
    cfg, context = plan.cfg, plan.shape.block_size
    plan.data.checksum.start()
    step_flops = skeleton(plan.shape).flops_per_token() * context * cfg.global_batch / ranks.size
    rt = runtime.set_up(cfg, plan.shape.vocab_size, step_flops, ranks)
    model = starting_model(plan, rt)
    model.recompute = cfg.recompute
    optimizer = make_optimizer(model, cfg, rt.muon_dtype)
    for group in optimizer.param_groups:  # in an optimizer of your own, each group's `lr` is its peak
        group.setdefault("gain", group["lr"] / (cfg.learning_rate or 1))
        group.setdefault("block", None)
    skipped, asked = torch.zeros((), device=rt.device), dict(plan.asked)
    state = State(cfg, rt, plan.data, model, model, optimizer, rt.scaler(), Progress(), skipped, plan.derived, asked)
    state.adapter = plan.adapter
    if plan.start and plan.data.chat_sets:
        state.context = plan.start.context if plan.resumed else max(context, plan.start.config.block_size)
    state.seconds_left = 60.0 * plan.minutes if plan.minutes else None
    if plan.resumed:
        restore(plan.resumed, state)

    mine = [state.progress.step, int(plan.data.fingerprint[:15], 16)]
    if ranks.minimum(*mine) != mine:
        raise UserError("the ranks see different data or checkpoints; every node needs the same data and out_dir")
    choose_routes(state)
    state.wrapped = rt.wrap(model)
    return state
