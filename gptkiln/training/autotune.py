"""Fits a run to this machine by trying it: the fast routes, the micro-batch, compilation, and --train_minutes."""

import contextlib
import gc
import io
import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import dataset
from config import UserError
from dataset import SPLITS
from gptkiln.common.messages import said_if_slow, say
from gptkiln.device import chunks, kernel_checks, memory, model_checks, packing, routes, runtime
from gptkiln.device.distributed import Ranks
from gptkiln.device.interface import capabilities
from gptkiln.planning import estimate, rules
from gptkiln.planning.plan import announce, check_memory
from gptkiln.planning.rules import micro_batches, with_micro_batch
from gptkiln.training import objectives
from gptkiln.training.state import State
from optim import make_optimizer

COMPILE_SECONDS = 30  # about what compiling for a GPU takes
COMPILE_SAVING = 1 / 3  # the share of an eager step's time that compiling is expected to save on a GPU
SetUp = Callable[[rules.Plan, Ranks], State]  # train.set_up
StepSeconds = Callable[[State], float]  # train.step_seconds


def trial_pass(state: State, sequences: int) -> bool:
    """Runs a forward and backward pass as training will, and changes nothing. Returns whether it used every weight."""
    with model_checks.repeatable(state.model), contextlib.ExitStack() as on_leaving:
        on_leaving.callback(state.model.zero_grad)
        with state.runtime.autocast():
            loss, _ = state.objective(state.model, state.trial_batch(rows=sequences))
        loss.backward()
        return all(p.grad is not None for p in state.model.parameters() if p.requires_grad)


def fit_batch(state: State, at_most: int) -> None:
    """For --batch_size auto: tries micro-batches, largest first, with memory held back for the optimizer's step."""
    model, cfg, state_bytes = state.model, state.cfg, estimate.state_bytes(state.model, state.cfg)

    def fits(size: int) -> bool:
        torch.cuda.empty_cache()
        try:
            _spare = torch.empty(state_bytes // 2, dtype=torch.uint8, device=state.device)
            trial_pass(state, size)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
            return False
        return True

    sizes = micro_batches(cfg, state.ranks.size, at_most)
    if state.device.type != "cuda":  # without a GPU's own memory, too large a trial gets the process killed
        room = memory.memory_for_training(state.device) - state_bytes
        sizes = [size for size in sizes if size == 1 or estimate.activation_bytes(model, cfg, size) < room]
    with said_if_slow("trying which micro-batches fit"):
        size = next(filter(fits, sizes), 1)
    torch.cuda.empty_cache()  # NCCL and Triton allocate outside of torch's cache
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


def has_changing_shapes(state: State) -> bool:
    """Each new shape would be compiled again."""
    is_unpacked = state.data.chat_datasets and not capabilities(state.model.config).masks_packed_sequences
    return bool(is_unpacked) or not state.plan.has_static_shapes


def compiling_repays(state: State) -> bool:
    """Whether torch.compile would save time on a GPU, judged from an eager micro-batch and the steps that are left."""
    cfg = state.cfg
    if cfg.compile is not None or state.device.type != "cuda" or has_changing_shapes(state):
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
    routes.wrap_blocks(state.model, compiled=True, recompute=cfg.recompute)
    state.route = replace(state.route, compiled=routes.compile_loss(state.model))
    if cfg.fit_batch:  # compiled, a sequence takes less memory, though no less than a third. Each size is compiled.
        fit_batch(state, at_most=3 * cfg.batch_size)
    trial_pass(state, state.cfg.batch_size)
    if state.ranks.rank == 0:
        say(f"compiled in {time.perf_counter() - start:.0f} s")


def route_for(state: State) -> chunks.ChunkedLoss:
    """Decides how the head and the loss are run, and with that `loss_chunk`."""
    cfg, known_ids, earlier_rows = state.cfg, state.data.tokenizer.vocab_size, state.route.rows
    use_kernels = cfg.gpu_kernels if state.device.type == "cuda" else state.runtime.cpu_kernels
    route = routes.choose_fast_paths(state.model, state.runtime.dtype, known_ids, use_kernels, cfg.loss_chunk)
    state.runtime.cpu_kernels &= routes.has_kernels(state.model)
    # The size sets the order of the sums, so a resumed run keeps it, unless this device has far less memory.
    if cfg.loss_chunk is None and 0 < earlier_rows <= 4 * route.rows:
        route = replace(route, rows=earlier_rows, evaluation_rows=earlier_rows)
    most = max(state.rows(split).most_targets() for split in SPLITS)  # a CPU picks out each batch's targets exactly
    can_skip = route.rows and most < state.row_length and state.device.type != "cpu"
    return replace(route, most_targets=most if can_skip else None, most_examples=most_examples(state))


def most_examples(state: State) -> int | None:
    """The most conversations in a row, if variable-length attention can stand in for this model's mask."""
    data, model, hardware = state.data, state.model, state.runtime
    if not (
        data.masks and not data.is_pairs and state.cfg.gpu_kernels and packing.has_kernel(state.device, hardware.dtype)
    ):
        return None
    if not capabilities(model.config).masks_packed_sequences:
        return None
    rows = [row for split in SPLITS for row in dataset.pack(data, split, state.row_length).rows]
    if min(length for row in rows for _, length in row) < 3:  # one of a single input would look like padding
        return None
    # One row is a single conversation, which shows a sliding window, and the other has three.
    slots = torch.arange(state.row_length)
    positions = runtime.to_device(torch.stack([slots, slots % math.ceil(len(slots) / 3)]), state.device)
    if not kernel_checks.has_packed_attention(model.config, state.device, hardware.dtype):
        return None
    trial = packing.Packing(positions, most_examples=3, mismatches=[])
    with torch.no_grad(), model_checks.repeatable(model), hardware.autocast(), packing.using(trial):
        model.hidden(torch.zeros_like(positions), positions)
    return max(map(len, rows)) if trial.mismatches and not any(trial.mismatches) else None


def fit_to_device(state: State) -> None:
    """Checks the model, and decides what needs the real one: the fast routes, the micro-batch, and compilation."""
    hardware, mine = state.runtime, [state.progress.step, int(state.data.fingerprint[:15], 16)]
    if state.ranks.minimum(*mine) != mine:
        raise UserError("the ranks see different data or checkpoints; every node needs the same data and out_dir")
    if state.device.type == "cuda" and hardware.dtype != torch.float32:
        kernel_checks.check_cudnn_attention(
            state.model.config, bool(state.data.chat_datasets), state.device, hardware.dtype
        )
    with said_if_slow("checking the model, and the speed-ups that suit it"):
        state.has_plain_loss = model_checks.check_model(state.model, state.cfg.allow_lookahead)
        state.route = route_for(state)
    if not state.has_plain_loss:
        say(
            "model.py changes the loss in evaluation too, so val_loss is not the cross-entropy of other runs. "
            "To compare them, put the change under `if self.training:`"
        )
    routes.wrap_blocks(state.model, compiled=False, recompute=state.cfg.recompute)
    with runtime.evaluating(state.model), hardware.autocast(), state.ranks.only_rank_0_prints():
        objectives.add_references(state)
    hardware.has_unused_parameters = state.ranks.size > 1 and not trial_pass(state, 1)
    if state.cfg.fit_batch:
        fit_batch(state, at_most=state.cfg.global_batch)
    hardware.compiled = state.progress.step < state.cfg.steps and (hardware.compiled or compiling_repays(state))
    if hardware.compiled:
        if state.cfg.loss_chunk is None and not state.route.kernel:  # the compiler makes no float32 copy of the logits
            state.route = replace(state.route, rows=0)
        compile_now(state)
    hardware.loss_chunk = state.route.rows
    state.sources |= {name: "automatic" for name in hardware.settings if state.sources.get(name) == "default"}
    if state.cfg.fit_batch:
        size, count = state.cfg.batch_size, state.cfg.gradient_accumulation_steps
        say(f"the largest micro-batch that fits is {size}, accumulated {count} times")
    state.wrapped = hardware.wrap(objectives.WithObjective(state.model, state.objective))


def measured_speed(state: State, step_seconds: StepSeconds) -> float:
    """FLOPs a second over all the ranks, in real updates."""
    state.step_seconds = step_seconds(state)
    step_flops = state.flops_per_token * state.row_length * state.cfg.global_batch
    return state.ranks.minimum(int(step_flops / state.step_seconds))[0]


def first_speed(plan: rules.Plan, ranks: Ranks, set_up: SetUp, step_seconds: StepSeconds) -> float:
    """Times a run that is then thrown away, to choose the size by. Compiling it would cost more than it tells."""
    unheard = io.StringIO()  # the real run gives the same notices
    with said_if_slow("timing this machine"), contextlib.redirect_stderr(unheard):
        speed = measured_speed(
            set_up(replace(plan, cfg=replace(plan.cfg, compile=False, head_start=False)), ranks), step_seconds
        )
    gc.collect()  # a state and its objective refer to each other, so it holds its memory until then
    return speed


def set_up_in_time(plan: rules.Plan, ranks: Ranks, set_up: SetUp, step_seconds: StepSeconds) -> State:
    if not plan.start:
        plan = rules.decided(plan, first_speed(plan, ranks, set_up, step_seconds))
        check_memory(plan)
    state = set_up(plan, ranks)
    batch = ("batch_size", "gradient_accumulation_steps", "target_batch", "eval_sequences", "recompute")
    plan = rules.decided(plan, measured_speed(state, step_seconds), keep=(*vars(plan.shape), *batch, "head_start"))
    state.cfg = rules.with_micro_batch(plan.cfg, ranks.size, state.cfg.batch_size)
    state.sources |= {name: entry.source for name, entry in plan.table.items() if entry.source != "default"}
    if not plan.resumed:  # its rates and decays follow the length
        state.use_optimizer(make_optimizer(state.model, state.cfg, state.runtime.muon_dtype))
    with ranks.only_rank_0_prints():
        announce(plan)
    return state
