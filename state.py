"""Builds everything that training changes (model, optimizer, loss scaler, step count), or restores it from latest.pt.

train.py calls `set_up` with the plan from plan.py. That also tunes the run: it decides what needs the device.
The `State` is what a run holds in memory; run.py looks after what it writes to disk.
"""

import contextlib
import copy
import gc
import io
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import checkpoint
import dataset
import estimate
import lora
import memory
import objectives
import ops
import pretrained
import probes
import runtime
import stock
from config import LR_GROUPS, Settings, TrainingConfig
from dataset import Batch
from messages import UserError, say
from model import GPT, skeleton
from objectives import Objective, Route, WithObjective, chosen_objective, has_stock_head
from optim import Optimizer, make_optimizer, warmup_steps
from plan import Plan, announce, check_memory, decided, micro_batches, with_micro_batch
from ranks import Ranks
from runtime import Runtime
from settings import Progress, Resumed
from token_data import SPLITS, Data

COMPILE_SECONDS = 30  # about what compiling for a GPU takes
COMPILE_SAVING = 1 / 3  # the share of an eager step's time that compiling is expected to save on a GPU


@dataclass
class State:
    cfg: TrainingConfig
    rt: Runtime
    data: Data
    model: GPT
    wrapped: nn.Module  # calls the objective on the model, inside DDP if there are several ranks
    optimizer: Any  # optim.Optimizer, or any other PyTorch optimizer
    scaler: torch.amp.GradScaler
    progress: Progress
    skipped: Tensor  # non-finite updates in a row
    derived: list[str]  # the settings that follow from others
    asked: Settings = field(default_factory=dict)  # the settings that were given
    skipped_total: Tensor = field(default_factory=lambda: torch.zeros(()))
    seconds_left: float | None = None  # of --train_minutes, when this process began
    adapter: lora.Adapter | None = None
    context: int | None = None  # the model's full context, if it is tuned in shorter rows
    initial_val_loss: float | None = None  # before the first update
    evaluation_chunk: int = 0  # kept for older programs
    inherited: dict[str, Any] = field(default_factory=dict)  # from the starting model, for every checkpoint to keep
    sources: dict[str, str] = field(default_factory=dict)  # of each setting
    route: Route = field(default_factory=Route)
    objective: Any = None
    extra: dict[str, Tensor] = field(default_factory=dict)  # the user's own: see train.extra_state
    references: dict[str, Tensor] = field(default_factory=dict)  # what objectives.py keeps of the first model
    tunes_chat_model: bool = False
    watched: dict[str, Data] = field(default_factory=dict)  # by their names in the log
    learning_rate: float = 0.0  # the base rate of the last update
    flops_per_token: int = 0
    step_seconds: float = 0.0  # as timed before training, for --train_minutes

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
        return self.progress.earlier_tokens + self.progress.sequences * self.model.config.block_size

    @property
    def last_step(self) -> int:
        return self.progress.last_step or self.cfg.steps

    @property
    def decay_end(self) -> int:
        """A decay that was to end on the last step follows it when it moves."""
        return self.last_step if self.cfg.lr_decay_iters == self.cfg.max_iters else self.cfg.lr_decay_iters or 0

    def warmup(self, lr_group: str | None = None) -> float:
        """A group's steps of warm-up. If a timed run turns out short, they shrink to leave half of it for the decay."""
        longest = max(warmup_steps(self.cfg, group) for group in (None, *LR_GROUPS))
        is_short = 0 < self.progress.last_step == self.decay_end < 2 * longest
        return warmup_steps(self.cfg, lr_group) * (self.decay_end / 2 / longest if is_short else 1)

    @property
    def settings(self) -> Settings:
        """Every setting as it is in effect."""
        ends = {"max_iters": self.last_step, "lr_decay_iters": self.decay_end, "warmup_iters": int(self.warmup())}
        return vars(self.model.config) | vars(self.cfg) | self.runtime.settings | ends

    def rows(self, split: str) -> dataset.TextRows:
        return dataset.rows_of(self.data, split, self.model.config.block_size)

    def trial_batch(self, number: int = 0, rows: int | None = None) -> Batch:
        """A batch like training's, for a check or a timing."""
        rows = rows or self.cfg.global_batch // self.ranks.size
        return dataset.on_device(self.rows("train").shuffled(0, number * rows, rows), self.device)

    def training_batches(self) -> Iterator[Batch]:
        """Yields this rank's batch for each step. It also keeps the position in the data, and seeds the dropout."""
        cfg, ranks, context = self.cfg, self.ranks, self.model.config.block_size
        share = cfg.global_batch // ranks.size
        first = self.progress.sequences + ranks.rank * share
        rows = dataset.batches(self.data, "train", context, cfg.seed, share, first, cfg.global_batch)
        for stacked in runtime.feed(rows, self.device):
            self.progress.sequences += cfg.global_batch
            runtime.seed_dropout(self.device, dataset.derive_seed(cfg.seed, self.progress.step, ranks.rank))
            yield Batch(*stacked)

    def batches(self) -> Iterator[Tensor]:
        """Kept for older programs: the remaining batches, stacked. It counts the steps too."""
        coming = self.training_batches()
        while self.progress.step < self.last_step:
            self.progress.step += 1
            yield torch.stack([*next(coming)])

    def count_skipped(self, finite: Tensor) -> None:
        """Counts a step whose gradient was not finite. It works in place, so that a CUDA graph's replays count too."""
        self.skipped.add_(1).mul_(~finite)
        self.skipped_total.add_(~finite)

    def for_resuming(self) -> dict[str, Any]:
        """Returns what latest.pt holds besides the model."""
        is_ours, paths = isinstance(self.optimizer, Optimizer), [x.rpartition("=")[0] for x in self.cfg.mix or []]
        return {
            "settings": stock.to_store({name: x for name, x in self.settings.items() if name in vars(self.cfg)}),
            "derived": self.derived,
            "progress": {name: x for name, x in vars(self.progress).items() if x and name != "last_step"},
            "skipped_total": int(self.skipped_total),
            "initial_val_loss": self.initial_val_loss,
            "optimizer": self.optimizer.named_state() if is_ours else self.optimizer.state_dict(),
            "optimizer_class": type(self.optimizer).__name__,
            "scaler": self.scaler.state_dict(),
            "extra": self.extra,
            "references": self.references,
            f"{self.device.type}_loss_chunk": self.route.evaluation_rows,
            "data_fingerprint": self.data.fingerprint,
            "data_checksum": self.data.checksum.to_store(),
            "data_origin": self.data.origin,
            "data_from_run": os.path.relpath(self.data.path, self.cfg.out_dir),
            "mix_from_run": {path: os.path.relpath(path, self.cfg.out_dir) for path in paths} or None,
        }


@dataclass(frozen=True)
class Parts:
    """The functions that train.py gives to `set_up`."""

    make_objective: Callable[[State], Objective] = lambda x: chosen_objective(x.cfg, x.references, lambda: x.route)
    extra_state: Callable[[GPT, TrainingConfig], dict[str, Tensor]] = lambda model, cfg: {}
    step_seconds: Callable[[State], float] | None = None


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
    skipped, initial = resumed.training.get("skipped_total", 0), resumed.training.get("initial_val_loss")
    state.route = Route(rows := resumed.training.get(f"{state.device.type}_loss_chunk", 0))
    if not (type(skipped) is type(rows) is int and 0 <= skipped < 2**62 and isinstance(initial, float | None)):
        raise UserError(f"{resumed.path} is damaged: its progress makes no sense")
    state.skipped_total.fill_(skipped)
    if extra := resumed.training.pop("extra", None):
        checkpoint.check_tensors(extra, state.extra, f"the extra state in {resumed.path}")
        torch._foreach_copy_([state.extra[name] for name in extra], list(extra.values()))
    elif state.extra:
        say("the run was saved with no extra state, so that starts afresh")

    stored = resumed.training.pop("references", {})
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise UserError(f"{resumed.path} is damaged: its references make no sense")
    state.references.update({name: tensor.to(state.device, copy=True) for name, tensor in stored.items()})
    if resumed.is_new_task:
        state.references.pop("margins", None)

    was, progress, left = resumed.settings, replace(resumed.progress), resumed.training.get("seconds_left")
    state.progress, state.initial_val_loss = progress, None if resumed.is_new_task else initial
    if resumed.is_new_task:
        progress.earlier_tokens += progress.sequences * was["block_size"]
        progress.sequences = 0
    if state.seconds_left or state.cfg.lr_decay_iters != was["lr_decay_iters"]:
        warmup, end = was["warmup_iters"], was["lr_decay_iters"]
        done = progress.decay_done(warmup, end) if progress.step > warmup else 0
        progress.branch_step = progress.step
        progress.branch_end = warmup + (progress.step - warmup) / done if done else 0
    elif isinstance(left, float) and abs(left) < 1e9 and state.cfg.max_iters == was["max_iters"]:
        state.seconds_left, state.step_seconds = left, max(0, progress.seconds) / progress.step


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


def trial_pass(state: State, sequences: int) -> bool:
    """Runs a forward and backward pass as training will, and changes nothing. Returns whether it used every weight."""
    with probes.leaving_no_trace(state.model):
        with state.runtime.autocast():
            loss, _ = state.objective(state.model, state.trial_batch(rows=sequences))
        loss.backward()
        return all(p.grad is not None for p in state.model.parameters() if p.requires_grad)


def fit_batch(state: State, at_most: int) -> None:
    """For --batch_size auto: tries micro-batches, largest first, with memory held back for the optimizer's step."""
    model, cfg, state_bytes = state.model, state.cfg, estimate.state_bytes(state.model, state.cfg)

    def attempt(size: int) -> None:
        spare = torch.empty(state_bytes // 2, dtype=torch.uint8, device=state.device)
        trial_pass(state, size)
        del spare

    sizes = micro_batches(cfg, state.ranks.size, at_most)
    if state.device.type != "cuda":  # without a GPU's own memory, too large a trial gets the process killed
        room = memory.memory_for_training(state.device) - state_bytes
        sizes = [size for size in sizes if size == 1 or estimate.activation_bytes(model, cfg, size) < room]
    size = memory.largest_fitting(sizes, attempt) or 1
    state.cfg = with_micro_batch(cfg, state.ranks.size, state.ranks.minimum(size)[0])


def gpu_seconds(work: Callable[[], object]) -> float:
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


def choose_route(state: State) -> Route:
    """Decides how the head and the loss are run, and with that `loss_chunk`."""
    model, cfg, device, dtype = state.model, state.cfg, state.device, state.runtime.dtype
    known_ids, is_plain = state.data.tokenizer.vocab_size, probes.has_plain_loss(model)
    if not is_plain:
        say(
            "model.py changes the loss in evaluation too, so val_loss is not the cross-entropy of other runs. "
            "To compare them, put the change under `if self.training:`"
        )
    ops.PROVEN_KERNELS.clear()
    kernel = None
    if cfg.gpu_kernels and runtime.has_kernels(device) and probes.prove_kernels(model.config, known_ids, device, dtype):
        kernel = ops.PROVEN_KERNELS[device.type, dtype].head_loss if is_plain and has_stock_head(model) else None
    rows = runtime.loss_rows(device, model.config.vocab_size, dtype.itemsize if kernel else runtime.PLAIN_LOGIT_BYTES)
    # The size sets the order of the sums, so a resumed run keeps it, unless this device has far less memory.
    rows = state.route.rows if 0 < state.route.rows <= 4 * rows else rows
    rows = rows if cfg.loss_chunk is None else cfg.loss_chunk
    if rows and not stock.is_unedited(model.forward):
        say("GPT.forward has been edited, so it is run whole, with all the logits at once, which takes more memory")
        rows = 0
    most = max(state.rows(split).most_targets() for split in SPLITS)  # a CPU picks out each batch's targets exactly
    can_skip = most < model.config.block_size and device.type != "cpu"
    return Route(rows, rows, kernel, most if can_skip else None, known_ids)


def choose_code_paths(state: State) -> None:
    """The tuning that needs the real model: the loss's route, the micro-batch, and compilation."""
    hardware = state.runtime
    probes.check_logits(state.model)
    state.route = choose_route(state)
    with state.model.evaluating(), hardware.autocast(), state.ranks.leader_speaks():
        objectives.add_references(state.references, state.model, state.data, state.cfg, state.route, state.ranks)
        if state.tunes_chat_model and not state.progress.step:
            state.references |= objectives.general_answers(state.model, state.data.tokenizer)
    hardware.has_unused_parameters = state.ranks.size > 1 and not trial_pass(state, 1)
    if state.cfg.fit_batch:
        fit_batch(state, at_most=state.cfg.global_batch)
    hardware.compiled = state.progress.step < state.cfg.steps and (hardware.compiled or compiling_repays(state))
    if hardware.compiled:
        if state.cfg.loss_chunk is None and not state.route.kernel:  # the compiler makes no float32 copy of the logits
            state.route = replace(state.route, rows=0)
        compile_now(state)
    hardware.loss_chunk, state.evaluation_chunk = state.route.rows, state.route.evaluation_rows
    state.sources |= {name: "automatic" for name in hardware.settings if state.sources.get(name) == "default"}
    if state.cfg.fit_batch:
        size, count = state.cfg.batch_size, state.cfg.gradient_accumulation_steps
        say(f"the largest micro-batch that fits is {size}, accumulated {count} times")


def new_optimizer(model: GPT, cfg: TrainingConfig, hardware: Runtime) -> Any:
    optimizer = make_optimizer(model, cfg, hardware.muon_dtype)
    for group in optimizer.param_groups:  # in an optimizer of your own, each group's `lr` is its peak
        group.setdefault("gain", group["lr"] / (cfg.learning_rate or 1))
        group.setdefault("lr_group", None)
    return optimizer


def build(plan: Plan, ranks: Ranks, parts: Parts) -> State:
    assert plan.data
    cfg, context = plan.cfg, plan.shape.block_size
    plan.data.checksum.start()
    step_flops = skeleton(plan.shape).flops_per_token() * context * cfg.global_batch / ranks.size
    hardware = runtime.set_up(cfg, plan.shape.vocab_size, step_flops, ranks)
    inherited = checkpoint.inherited(plan.start, plan.shape, plan.adapter)
    if ranks.rank == 0:
        checkpoint.keep_base(plan.start, plan.adapter, cfg.out_dir)
    model = starting_model(plan, hardware.device, hardware.dtype)
    model.recompute, skipped = cfg.recompute, torch.zeros((), device=hardware.device)
    state = State(
        cfg, hardware, plan.data, model, model, new_optimizer(model, cfg, hardware), hardware.scaler(), Progress(),
        skipped, plan.derived, dict(plan.asked), seconds_left=plan.minutes and 60.0 * plan.minutes,
        adapter=plan.adapter, sources={name: entry.source for name, entry in plan.table.items()},
        extra=parts.extra_state(model, cfg), flops_per_token=estimate.flops_per_token(model), watched=plan.watched,
        tunes_chat_model=bool(plan.start and plan.start.tokenizer.chat_template),
    )  # fmt: skip
    state.inherited, state.context = inherited, inherited.get("context")
    if plan.resumed:
        restore(plan.resumed, state)
    mine = [state.progress.step, int(plan.data.fingerprint[:15], 16)]
    if ranks.minimum(*mine) != mine:
        raise UserError("the ranks see different data or checkpoints; every node needs the same data and out_dir")
    state.objective = parts.make_objective(state)
    choose_code_paths(state)
    state.wrapped = hardware.wrap(WithObjective(model, state.objective))
    return state


def measured_speed(state: State, parts: Parts) -> float:
    """FLOPs a second over all the ranks, in real updates."""
    assert parts.step_seconds
    state.step_seconds = parts.step_seconds(state)
    step_flops = state.flops_per_token * state.model.config.block_size * state.cfg.global_batch
    return state.ranks.minimum(int(step_flops / state.step_seconds))[0]


def first_speed(plan: Plan, ranks: Ranks, parts: Parts) -> float:
    """Times a run that is then thrown away, to choose the size by. Compiling it would cost more than it tells."""
    with contextlib.redirect_stderr(io.StringIO()):  # the real run gives the same notices
        speed = measured_speed(build(replace(plan, cfg=replace(plan.cfg, compile=False)), ranks, parts), parts)
    gc.collect()  # a state and its objective refer to each other, so it holds its memory until then
    return speed


def set_up(plan: Plan, ranks: Ranks, parts: Parts = Parts()) -> State:
    """Builds and tunes a run. Under --train_minutes, its size and then its length follow from timing it."""
    if not (plan.minutes and parts.step_seconds):
        return build(plan, ranks, parts)
    if not plan.start:
        plan = decided(plan, first_speed(plan, ranks, parts))
        check_memory(plan)
    state = build(plan, ranks, parts)
    batch = ("batch_size", "gradient_accumulation_steps", "target_batch", "eval_sequences", "recompute")
    plan = decided(plan, measured_speed(state, parts), keep=(*vars(plan.shape), *batch))
    state.cfg = with_micro_batch(plan.cfg, ranks.size, state.cfg.batch_size)
    state.sources |= {name: entry.source for name, entry in plan.table.items() if entry.source != "default"}
    if not plan.resumed:  # its rates and decays follow the length
        state.optimizer = new_optimizer(state.model, state.cfg, state.runtime)
    with ranks.leader_speaks():
        announce(plan)
    return state
