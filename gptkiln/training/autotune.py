"""Checks the model before training, and chooses what makes it train fast on this machine by trying it.

It chooses the fast paths (fused kernels, and a loss that is computed a chunk of tokens at a time), the micro-batch
size, and whether to use torch.compile. train.py's `set_up` calls these functions.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch

import dataset
from config import UserError
from dataset import SPLITS
from gptkiln.common.messages import say, say_if_slow
from gptkiln.device import chunks, kernel_checks, memory, model_checks, packing, routes, runtime, shipped
from gptkiln.device.interface import capabilities
from gptkiln.planning import estimate
from gptkiln.planning.fitting import micro_batches, with_micro_batch
from gptkiln.training import logged
from gptkiln.training.state import State

COMPILE_SECONDS = 30  # about what compiling for a GPU takes
COMPILE_TIME_SAVED_FRACTION = 1 / 3  # the fraction of an eager step's time that compiling should save on a GPU


def say_val_loss_differs(edited_file: str, is_training: str) -> None:
    say(
        f"{edited_file} changes the loss in evaluation too, so val_loss is not the cross-entropy of other runs. "
        f"To compare them, put the change under `if {is_training}:`"
    )


def check_model(state: State) -> None:
    """Raises an error if the ranks have different data or checkpoints, or if an edit has broken model.py.

    It also sets `state.has_plain_loss`: whether the model's loss in eval mode is still the ordinary cross-entropy.
    """
    step_and_data_hash = [state.progress.step, int(state.data.fingerprint[:15], 16)]
    if state.ranks.minimum(*step_and_data_hash) != step_and_data_hash:
        raise UserError("the ranks see different data or checkpoints; every node needs the same data and out_dir")
    with say_if_slow("checking the model"):
        state.has_plain_loss = model_checks.check_model(state.model, state.cfg.allow_lookahead)
    if not state.has_plain_loss:
        say_val_loss_differs("model.py", "self.training")


@torch.no_grad()
def check_loss(state: State) -> None:
    """Tells the user if an edit of train.py has changed the validation loss, which makes runs incomparable."""
    is_next_token = not (state.data.is_pairs or state.objective.generates_batches)  # neither DPO nor GRPO
    # The check is needed only if the scripts differ from the released ones, which `why_code_may_differ` reports.
    if not (is_next_token and state.has_plain_loss and shipped.edited_scripts()):
        return
    model = state.model
    batch = state.sample_batch(sequences=1)
    with model_checks.with_random_weights(model), runtime.evaluating(model), state.runtime.autocast():
        # Both losses are computed with the same seed. Any numbers that the user's code logs here are discarded.
        with model_checks.repeatable(model), logged.collecting():
            total, count = state.loss_function(model, batch)
        with model_checks.repeatable(model):
            cross_entropy = state.route.loss(model, batch)  # `state.route` is the ChunkedLoss, which bypasses train.py
    if model_checks.differs(total / count, cross_entropy, 1e-3):
        state.has_plain_loss = False
        say_val_loss_differs("train.py", "model.training")


def add_fast_paths(state: State) -> None:
    """Enables the fused kernels that pass their checks, the chunked loss, and any activation checkpointing."""
    with say_if_slow("checking the speed-ups that suit the model"):
        state.route = chunked_loss_for(state)  # `state.route` is the run's ChunkedLoss
    routes.wrap_blocks(state.model, compiled=False, recompute=state.cfg.recompute)


def size_and_compile(state: State) -> None:
    """Finds the micro-batch size for --batch_size auto, and compiles the model if that is worthwhile.

    The two are done together, since the micro-batch size affects the speed, and compiling affects the memory use.
    """
    hardware = state.runtime
    hardware.has_unused_parameters = state.ranks.size > 1 and not trial_pass(state, 1)
    if state.cfg.fit_batch:
        fit_batch(state, at_most=state.cfg.global_batch)
    hardware.compiled = state.progress.step < state.cfg.steps and (hardware.compiled or should_compile(state))
    if hardware.compiled:
        compile_now(state)
    hardware.loss_chunk = state.route.rows  # the number of tokens whose logits are in memory at a time
    # Record in config.json that these settings were chosen automatically, unless the user gave them.
    state.sources |= {name: "automatic" for name in hardware.settings if state.sources.get(name) == "default"}
    if state.cfg.fit_batch:
        accumulation = state.cfg.gradient_accumulation_steps
        say(f"the largest micro-batch that fits is {state.cfg.batch_size}, accumulated {accumulation} times")


def trial_pass(state: State, batch_size: int) -> bool:
    """Runs a forward and backward pass without an update. Returns whether every trainable parameter got a gradient."""
    with model_checks.repeatable(state.model), contextlib.ExitStack() as cleanup:
        cleanup.callback(state.model.zero_grad)
        with state.runtime.autocast():
            loss, _ = state.training_loss(state.sample_batch(sequences=batch_size))
        loss.backward()
        return all(p.grad is not None for p in state.model.parameters() if p.requires_grad)


def fit_batch(state: State, at_most: int) -> None:
    """For --batch_size auto: sets `state.cfg` to the largest micro-batch size, up to `at_most`, that fits in memory."""
    model = state.model
    cfg = state.cfg
    state_bytes = estimate.state_bytes(model, cfg)  # of the weights, the gradients and the optimizer's state

    def fits(size: int) -> bool:
        torch.cuda.empty_cache()
        try:
            _reserved_for_optimizer_step = torch.empty(state_bytes // 2, dtype=torch.uint8, device=state.device)
            trial_pass(state, size)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_out_of_memory(error):
                raise
            return False
        return True

    sizes = micro_batches(cfg, state.ranks.size, at_most)
    # Running out of host memory kills the process without an exception, so sizes that may not fit are not tried.
    if state.device.type != "cuda":
        free_bytes = memory.memory_for_training(state.device) - state_bytes
        sizes = [size for size in sizes if size == 1 or estimate.activation_bytes(model, cfg, size) < free_bytes]
    with say_if_slow("trying which micro-batches fit"):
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
    """Whether compiling would save more time over this many steps than it takes."""
    return step_seconds * steps * COMPILE_TIME_SAVED_FRACTION > COMPILE_SECONDS


def has_changing_shapes(state: State) -> bool:
    """Whether batches differ in shape, in which case torch.compile would recompile for each new shape."""
    # A model that cannot mask attention between packed conversations gets batches of varying length.
    is_unpacked = state.data.chat_datasets and not capabilities(state.model.config).masks_packed_sequences
    return bool(is_unpacked) or not state.plan.has_static_shapes


def should_compile(state: State) -> bool:
    """Whether torch.compile would save time on a GPU, judged from an eager micro-batch and the steps that are left."""
    cfg = state.cfg
    if cfg.compile is not None or state.device.type != "cuda" or has_changing_shapes(state):
        return False
    seconds = gpu_seconds(lambda: trial_pass(state, cfg.batch_size)) * cfg.gradient_accumulation_steps
    steps = cfg.steps - state.progress.step if state.seconds_left is None else int(state.seconds_left / seconds)
    saves_time = state.ranks.any(compile_repays(seconds, steps))[0]
    return saves_time and runtime.can_compile(state.device)


def compile_now(state: State) -> None:
    """Compiles before the first step, so that compilation does not count toward tokens per second."""
    cfg = state.cfg
    start = perf_counter()
    if state.ranks.rank == 0:
        say("compiling the model, which takes about half a minute the first time; --compile False skips it")
    # Without a fused loss kernel, turn chunking off (a chunk size of 0): compiled code makes no float32 copy of the
    # logits, so it needs no chunks to save that memory.
    if cfg.loss_chunk is None and not state.route.kernel:
        state.route = replace(state.route, rows=0)
    routes.wrap_blocks(state.model, compiled=True, recompute=cfg.recompute)
    state.route = replace(state.route, compiled=routes.compile_loss(state.model))
    # A compiled model needs less memory per sequence, though at least a third as much, so a larger micro-batch may now
    # fit. The search is limited because every size that is tried must be compiled.
    if cfg.fit_batch:
        fit_batch(state, at_most=3 * cfg.batch_size)
    trial_pass(state, state.cfg.batch_size)
    if state.ranks.rank == 0:
        say(f"compiled in {perf_counter() - start:.0f} s")


def chunked_loss_for(state: State) -> chunks.ChunkedLoss:
    """Decides how the output head and the loss are computed: with which kernel, and how many tokens per chunk."""
    cfg = state.cfg
    use_kernels = cfg.gpu_kernels if state.device.type == "cuda" else state.runtime.cpu_kernels
    tokenizer_vocab_size = state.data.tokenizer.vocab_size
    chunked_loss = routes.choose_fast_paths(
        state.model, state.runtime.dtype, tokenizer_vocab_size, use_kernels, cfg.loss_chunk
    )
    state.runtime.cpu_kernels &= routes.has_kernels(state.model)

    # The chunk size (`rows`, in tokens) sets the order of floating-point sums. So a resumed run keeps its saved chunk
    # size, to stay exactly reproducible, unless this device has far less memory.
    saved_chunk_size = state.route.rows
    if cfg.loss_chunk is None and 0 < saved_chunk_size <= 4 * chunked_loss.rows:
        chunked_loss = replace(chunked_loss, rows=saved_chunk_size, eval_chunk_size=saved_chunk_size)

    # The head need not be applied to tokens that are not targets, such as prompts. A GPU needs static shapes, so it
    # keeps the same number of tokens from every sequence: the most targets that any sequence has. A CPU needs no such
    # limit, since it drops every token that is not a target.
    max_targets_per_sequence = max(state.sequences(split).max_targets() for split in SPLITS)
    can_skip_non_targets = (
        chunked_loss.rows and max_targets_per_sequence < state.block_size and state.device.type != "cpu"
    )
    return replace(
        chunked_loss,
        max_targets=max_targets_per_sequence if can_skip_non_targets else None,
        max_examples=max_conversations_per_sequence(state),
    )


def max_conversations_per_sequence(state: State) -> int | None:
    """Returns the most conversations that are packed into one sequence, which variable-length attention needs.

    Returns None if flash attention's variable-length kernel cannot replace the model's own attention mask.
    """
    data = state.data
    model = state.model
    dtype = state.runtime.dtype
    # Only conversations have `masks`. The two replies of a preference pair share a prompt, which the kernel cannot do.
    if not data.masks or data.is_pairs or not capabilities(model.config).masks_packed_sequences:
        return None
    if not (state.cfg.gpu_kernels and packing.has_kernel(state.device, dtype)):
        return None
    # Each packed sequence is a list of the (start, length) of its conversations.
    sequences = [sequence for split in SPLITS for sequence in dataset.pack(data, split, state.block_size).rows]
    # A conversation of under 3 tokens has at most one input position, which cannot be told from padding.
    if min(length for sequence in sequences for _, length in sequence) < 3:
        return None
    if not kernel_checks.has_packed_attention(model.config, state.device, dtype):
        return None

    # Check that the model's mask is the standard one, on two trial sequences. The first is one long conversation, which
    # would reveal a sliding window. The second holds three conversations. Each attention call appends to `mismatches`
    # whether its mask differs from the kernel's.
    indices = torch.arange(state.block_size)
    positions = runtime.to_device(torch.stack([indices, indices % math.ceil(len(indices) / 3)]), state.device)
    trial = packing.Packing(positions, max_examples=3, mismatches=[])
    with torch.no_grad(), model_checks.repeatable(model), state.runtime.autocast(), packing.using(trial):
        model.hidden(torch.zeros_like(positions), positions)
    return max(map(len, sequences)) if trial.mismatches and not any(trial.mismatches) else None
