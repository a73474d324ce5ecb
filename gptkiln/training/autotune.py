"""Fits a run to this machine by trying things on the real model: the fast paths, the micro-batch and compilation."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch

import dataset
from config import UserError
from dataset import SPLITS
from gptkiln.common.messages import said_if_slow, say
from gptkiln.device import chunks, kernel_checks, memory, model_checks, packing, routes, runtime, shipped
from gptkiln.device.interface import capabilities
from gptkiln.planning import estimate
from gptkiln.planning.fitting import micro_batches, with_micro_batch
from gptkiln.training import logged
from gptkiln.training.state import State

COMPILE_SECONDS = 30  # about what compiling for a GPU takes
COMPILE_SAVING = 1 / 3  # the share of an eager step's time that compiling is expected to save on a GPU


def check_model(state: State) -> None:
    """Refuses ranks that disagree, and a model.py that would be trained or scored wrongly."""
    mine = [state.progress.step, int(state.data.fingerprint[:15], 16)]
    if state.ranks.minimum(*mine) != mine:
        raise UserError("the ranks see different data or checkpoints; every node needs the same data and out_dir")
    with said_if_slow("checking the model"):
        state.has_plain_loss = model_checks.check_model(state.model, state.cfg.allow_lookahead)
    if not state.has_plain_loss:
        say(
            "model.py changes the loss in evaluation too, so val_loss is not the cross-entropy of other runs. "
            "To compare them, put the change under `if self.training:`"
        )


@torch.no_grad()
def check_loss(state: State) -> None:
    """Notices a term that an edit of train.py has added to the validation loss, since runs then cannot be compared."""
    is_next_token = not (state.data.is_pairs or state.objective.generates_batches)
    if not (is_next_token and state.has_plain_loss and shipped.why_code_may_differ()):
        return
    model = state.model
    batch = state.trial_batch(sequences=1)
    with model_checks.with_random_weights(model), runtime.evaluating(model), state.runtime.autocast():
        with model_checks.repeatable(model), logged.collecting():
            total, count = state.loss_function(model, batch)
        with model_checks.repeatable(model):
            cross_entropy = state.route.loss(model, batch)
    if model_checks.differs(total / count, cross_entropy, 1e-3):
        state.has_plain_loss = False
        say(
            "train.py changes the loss in evaluation too, so val_loss is not the cross-entropy of other runs. "
            "To compare them, put the change under `if model.training:`"
        )


def add_fast_paths(state: State) -> None:
    """Gives the model the kernels that pass their checks, the chunked loss, and activation checkpointing if asked."""
    with said_if_slow("checking the speed-ups that suit the model"):
        state.route = chunked_loss_for(state)
    routes.wrap_blocks(state.model, compiled=False, recompute=state.cfg.recompute)


def size_and_compile(state: State) -> None:
    """Finds the micro-batch for --batch_size auto, and compiles the model. Each depends on the other's outcome."""
    hardware = state.runtime
    hardware.has_unused_parameters = state.ranks.size > 1 and not trial_pass(state, 1)
    if state.cfg.fit_batch:
        fit_batch(state, at_most=state.cfg.global_batch)
    hardware.compiled = state.progress.step < state.cfg.steps and (hardware.compiled or compiling_repays(state))
    if hardware.compiled:
        compile_now(state)
    hardware.loss_chunk = state.route.rows
    state.sources |= {name: "automatic" for name in hardware.settings if state.sources.get(name) == "default"}
    if state.cfg.fit_batch:
        accumulation = state.cfg.gradient_accumulation_steps
        say(f"the largest micro-batch that fits is {state.cfg.batch_size}, accumulated {accumulation} times")


def trial_pass(state: State, sequences: int) -> bool:
    """Runs a forward and backward pass as training will, and changes nothing. Returns whether it used every weight."""
    with model_checks.repeatable(state.model), contextlib.ExitStack() as on_leaving:
        on_leaving.callback(state.model.zero_grad)
        with state.runtime.autocast():
            loss, _ = state.training_loss(state.trial_batch(sequences=sequences))
        loss.backward()
        return all(p.grad is not None for p in state.model.parameters() if p.requires_grad)


def fit_batch(state: State, at_most: int) -> None:
    """For --batch_size auto: tries micro-batches, largest first, with memory held back for the optimizer's step."""
    model = state.model
    cfg = state.cfg
    state_bytes = estimate.state_bytes(model, cfg)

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
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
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
    cfg = state.cfg
    start = perf_counter()
    if state.ranks.rank == 0:
        say("compiling the model, which takes about half a minute the first time; --compile False skips it")
    if cfg.loss_chunk is None and not state.route.kernel:  # the compiler makes no float32 copy of the logits
        state.route = replace(state.route, rows=0)
    routes.wrap_blocks(state.model, compiled=True, recompute=cfg.recompute)
    state.route = replace(state.route, compiled=routes.compile_loss(state.model))
    if cfg.fit_batch:  # compiled, a sequence takes less memory, though no less than a third. Each size is compiled.
        fit_batch(state, at_most=3 * cfg.batch_size)
    trial_pass(state, state.cfg.batch_size)
    if state.ranks.rank == 0:
        say(f"compiled in {perf_counter() - start:.0f} s")


def chunked_loss_for(state: State) -> chunks.ChunkedLoss:
    """Decides how the head and the loss are computed, and with that `loss_chunk`."""
    cfg = state.cfg
    use_kernels = cfg.gpu_kernels if state.device.type == "cuda" else state.runtime.cpu_kernels
    known_ids = state.data.tokenizer.vocab_size
    chosen = routes.choose_fast_paths(state.model, state.runtime.dtype, known_ids, use_kernels, cfg.loss_chunk)
    state.runtime.cpu_kernels &= routes.has_kernels(state.model)

    # The chunk's size sets the order of the sums, so a resumed run keeps it, unless this device has far less memory.
    saved_rows = state.route.rows
    if cfg.loss_chunk is None and 0 < saved_rows <= 4 * chosen.rows:
        chosen = replace(chosen, rows=saved_rows, evaluation_rows=saved_rows)

    # A GPU needs static shapes, so its head skips only as many tokens as every sequence allows. A CPU skips them all.
    most_targets = max(state.rows(split).most_targets() for split in SPLITS)
    can_skip = chosen.rows and most_targets < state.block_size and state.device.type != "cpu"
    return replace(chosen, most_targets=most_targets if can_skip else None, most_examples=most_examples(state))


def most_examples(state: State) -> int | None:
    """Returns the most conversations in a sequence, if variable-length attention can replace the model's mask."""
    data = state.data
    model = state.model
    dtype = state.runtime.dtype
    if not data.masks or data.is_pairs or not capabilities(model.config).masks_packed_sequences:
        return None
    if not (state.cfg.gpu_kernels and packing.has_kernel(state.device, dtype)):
        return None
    sequences = [row for split in SPLITS for row in dataset.pack(data, split, state.block_size).rows]
    if min(length for row in sequences for _, length in row) < 3:  # a conversation of one input looks like padding
        return None
    if not kernel_checks.has_packed_attention(model.config, state.device, dtype):
        return None

    # One trial sequence is a single conversation, which shows a sliding window, and the other has three.
    slots = torch.arange(state.block_size)
    positions = runtime.to_device(torch.stack([slots, slots % math.ceil(len(slots) / 3)]), state.device)
    trial = packing.Packing(positions, most_examples=3, mismatches=[])
    with torch.no_grad(), model_checks.repeatable(model), state.runtime.autocast(), packing.using(trial):
        model.hidden(torch.zeros_like(positions), positions)
    return max(map(len, sequences)) if trial.mismatches and not any(trial.mismatches) else None
