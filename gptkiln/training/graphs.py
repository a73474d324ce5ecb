"""Records train.py's `update` as one CUDA graph, so that the GPU never waits for Python to launch a kernel.

A replay launches the recorded kernels on the same tensors, and runs none of the Python around them. Before each replay
we fill in the batch and the learning rates; every other Python value stays as it was when recorded. A user's edit
of train.py or model.py could depend on such a value, so a graph is the default only if those scripts are unedited (see
device/shipped.py). A graph is used only after a few replays have given the same results as eager updates.
"""

import contextlib
import copy
import pickle
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataset import Batch
from gptkiln.common.messages import first_line, say, say_if_slow
from gptkiln.device import cuda_graph, runtime
from gptkiln.training import logged, metrics
from gptkiln.training.state import State
from optim import Optimizer

Update = Callable[[State, Batch], tuple[Tensor, Tensor]]  # train.update, which returns the loss and the gradient's norm
SetLearningRates = Callable[[State], None]  # train.set_learning_rates
Samples = dict[str, Tensor]  # a subset of the elements of each tensor that is compared, by the tensor's name

# These are the settings of the check, which compares a few replays with eager updates.
# Each update in the check multiplies the learning rate by one of these, so the rate varies under any schedule.
RATE_FACTORS = (0.5, 0.125, 0.25, 0.75)
MICRO_BATCHES_PER_CHECKED_UPDATE = 2  # more micro-batches would only repeat the same code
SAMPLED_ELEMENTS = 4096  # about this many elements of each tensor are compared
# The allowed error, as a fraction of how far the updates changed a tensor. A replay that used a stale batch or learning
# rate would have an error near 1.
TOLERANCE = 0.05

TIMED_SECONDS = 0.25  # how long updates are timed for, under --train_minutes


class UnsafeGraph(Exception):
    """A replay would not do what an eager update does."""


def graphed(update: Update, set_learning_rates: SetLearningRates, state: State) -> Update:
    """Returns a function that replays `update` as a CUDA graph, or `update` itself if the run is to be eager."""
    if not state.runtime.cuda_graphs or state.progress.step >= state.last_step:
        return update
    try:
        with say_if_slow("recording a step as a CUDA graph, and checking it"):
            return record_and_check(update, set_learning_rates, state)
    except (UnsafeGraph, RuntimeError) as error:  # if the model itself is at fault, eager training raises again
        say(f"training without CUDA graphs, which is slower but gives the same model: {first_line(error)}")

    state.runtime.cuda_graphs = False
    scaler_state = state.scaler.state_dict()
    state.scaler = state.runtime.scaler()  # the old GradScaler may have been interrupted half-way through a step
    state.scaler.load_state_dict(scaler_state)
    torch.cuda.empty_cache()
    return update


def step_seconds(update: Update, set_learning_rates: SetLearningRates, state: State) -> float:
    """Times an update as training will run it, eagerly or as a graph, and then restores the state."""
    fast_update = graphed(update, set_learning_rates, state)
    batch = state.sample_batch()
    times: list[float] = []
    with temporary_changes(state):
        state.progress.step += 1
        # The first timing is a warm-up, and does not count toward TIMED_SECONDS.
        while state.ranks.any(len(times) < 2 or sum(times[1:]) < TIMED_SECONDS)[0]:
            start = time.perf_counter()
            fast_update(state, batch)
            runtime.synchronize(state.device)
            times.append(time.perf_counter() - start)
    return min(times)


def record_and_check(update: Update, set_learning_rates: SetLearningRates, state: State) -> Update:
    """Records the graph, compares it with eager updates, and restores the state. It may raise UnsafeGraph."""
    if not isinstance(state.optimizer, Optimizer):
        raise UnsafeGraph(f"a graph would keep the first learning rate of {type(state.optimizer).__name__}")
    batch_size = min(state.cfg.global_batch, MICRO_BATCHES_PER_CHECKED_UPDATE * state.cfg.batch_size)
    static_batch = state.sample_batch(0, batch_size)
    batches = [state.sample_batch(1 + index, batch_size) for index in range(len(RATE_FACTORS))]
    torch.cuda.empty_cache()  # memory that the default stream has cached is of no use to another stream

    with temporary_changes(state) as rewind, cuda_graph.side_stream(state.device):
        initial = sample_tensors(state)
        rng_states = cpu_rng_states(state.device)
        eager = run_updates(update, state, batches, rewind)
        if cpu_rng_states(state.device) != rng_states:
            raise UnsafeGraph("the update draws random numbers on the CPU, and a replay would repeat them")

        # An update that syncs with the GPU, as `.item()` does, cannot be recorded.
        update_without_syncs = cuda_graph.forbidding_syncs(state.device)(update)
        eager_again = run_updates(update_without_syncs, state, batches, rewind)

        replay = record(update, set_learning_rates, state, static_batch)
        compare(initial, eager, eager_again, run_updates(replay, state, batches, rewind))
        # Record again with the full number of micro-batches. Recording runs no kernels, so this is quick.
        if batch_size < state.cfg.global_batch:
            del replay
            replay = record(update, set_learning_rates, state, state.sample_batch())

        # The graph keeps its memory, so check now that an evaluation fits in the rest. One forward pass shows that,
        # unless evaluations also estimate the Fisher diagonal (--log_sharpness), which needs a backward pass.
        if state.cfg.log_sharpness:
            metrics.compute_eval_metrics(state)
        else:
            metrics.is_model_finite(state)
    return replay


def record(update: Update, set_learning_rates: SetLearningRates, state: State, static_batch: Batch) -> Update:
    """Records `update` as a graph, and returns a function that replays the graph on a new batch.

    The graph reads `static_batch` and the optimizer's tensor of learning rates, so each replay first fills those in.
    """

    def send_learning_rates() -> None:
        set_learning_rates(state)
        state.optimizer.send_learning_rates()

    with logged.collecting() as logged_by_schedule:
        # The optimizer copies the learning rates to the GPU only when they have changed. Copy them before recording,
        # or the graph would record that copy, and restore these same rates in every replay.
        send_learning_rates()
    tokens_before = state.progress.tokens
    # Each replay writes new values into the tensors that the update logged while it was recorded.
    with logged.collecting() as logged_by_update:
        replay_graph = cuda_graph.record_graph(lambda: update(state, static_batch), state.device)
    tokens = state.progress.tokens - tokens_before
    for name in logged_by_schedule.values:  # the schedule runs before each replay, and logs its new values itself
        logged_by_update.values.pop(name, None)

    def replay(state: State, batch: Batch) -> tuple[Tensor, Tensor]:
        send_learning_rates()
        for static, new in zip(static_batch, batch, strict=True):
            static.copy_(new)
        result = replay_graph()
        state.progress.tokens += tokens
        for name, values in logged_by_update.values.items():
            for value in values:
                logged.log(name, value)
        return result

    return replay


def cpu_rng_states(device: torch.device) -> list[Any]:
    """Returns the states of the random number generators that a replay does not advance."""
    states: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state())]
    if device.type != "cpu":
        states.append(torch.get_rng_state().tolist())
    return states


def run_updates(update: Update, state: State, batches: list[Batch], rewind: Callable[[], None]) -> Samples:
    """Runs a few updates from the starting state, each with its own batch, dropout, learning rate and step number."""
    rewind()
    if state.scaler.is_enabled():  # float16 overflows at the initial scale, and skipped updates would show nothing
        state.scaler.load_state_dict(state.scaler.state_dict() | {"scale": 256.0})
    groups = state.optimizer.param_groups
    multipliers = [group["gain"] for group in groups]  # "gain" is the group's learning-rate multiplier

    results = []
    logs: Samples = defaultdict(lambda: torch.zeros(len(batches)))
    for index, (batch, factor) in enumerate(zip(batches, RATE_FACTORS, strict=True)):
        # The step numbers are evenly spaced from the run's first step to its last.
        state.progress.step = max(1, state.cfg.steps * index // (len(batches) - 1))
        for group, multiplier in zip(groups, multipliers, strict=True):
            group["gain"] = multiplier * factor
        runtime.seed_dropout(state.device, index)
        with logged.collecting() as logged_in_update:
            results.append(torch.stack(update(state, batch)))  # a copy, since the next replay overwrites its outputs
        for name, mean in logged_in_update.take_means(state.ranks).items():
            logs[f"logged number {name}"][index] = mean

    losses, norms = torch.stack(results).cpu().T
    scaler_state = torch.tensor([float(value) for value in state.scaler.state_dict().values()]).log1p()
    return {"loss": losses, "gradient norm": norms, "loss scale": scaler_state} | sample_tensors(state) | dict(logs)


def changing_tensors(state: State) -> dict[str, Tensor]:
    """Returns every tensor that an update may write to, apart from the loss scale."""
    tensors = {name: p.detach() for name, p in state.model.named_parameters() if p.requires_grad}
    tensors |= dict(state.model.named_buffers())
    if isinstance(state.optimizer, Optimizer):
        tensors |= state.optimizer.named_state()
    tensors |= {f"extra state {name}": tensor for name, tensor in state.extra.items()}  # the user's own tensors
    tensors["count of consecutive skipped updates"] = state.consecutive_skipped
    tensors["total of skipped updates"] = state.skipped_total
    return tensors


def sample_tensors(state: State) -> Samples:
    """Copies evenly spaced elements of each changing tensor to the CPU, and concatenates them across layers."""
    parts = defaultdict(list)
    for name, tensor in changing_tensors(state).items():
        # An odd stride reaches all the columns of a matrix whose width is a power of 2.
        stride = (tensor.numel() // SAMPLED_ELEMENTS) | 1
        kind = re.sub(r"\.\d+\.", ".N.", name)  # the name without the layer's number
        parts[kind].append(tensor.flatten()[::stride].float())
    return {kind: torch.cat(tensors).cpu() for kind, tensors in parts.items()}


@contextlib.contextmanager
def temporary_changes(state: State) -> Iterator[Callable[[], None]]:
    """Undoes the block's changes to the state when the block ends. Yields a function that undoes them at any time.

    The snapshot of the state is kept on the CPU.
    """
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in changing_tensors(state).items()}
    scaler_state = state.scaler.state_dict()
    progress = dict(vars(state.progress))
    groups = [dict(group) for group in state.optimizer.param_groups]
    optimizer_state = None  # the state of our own optim.Optimizer is already in `tensors`
    if not isinstance(state.optimizer, Optimizer):
        optimizer_state = copy.deepcopy(state.optimizer.state_dict())

    def rewind() -> None:
        if optimizer_state:
            state.optimizer.load_state_dict(copy.deepcopy(optimizer_state))
        for name, tensor in changing_tensors(state).items():
            tensor.copy_(tensors[name])
        for group, saved_group in zip(state.optimizer.param_groups, groups, strict=True):
            group.update(saved_group)
        state.scaler.load_state_dict(scaler_state)
        vars(state.progress).update(progress)
        state.model.zero_grad()

    try:
        yield rewind
    finally:
        rewind()


def compare(initial: Samples, eager: Samples, eager_again: Samples, replayed: Samples) -> None:
    """Raises UnsafeGraph if the replayed updates differ from the eager ones. `initial` is from before any update.

    GPU kernels are not deterministic, so the difference between two eager runs is added to the allowed error.
    """

    def distance(a: Tensor, b: Tensor) -> float:
        return (a.nan_to_num(0, 0, 0) - b.nan_to_num(0, 0, 0)).double().norm().item()

    for kind, expected in eager.items():
        zeros = torch.zeros_like(expected)  # a metric might be logged in only some steps
        eager_change = distance(expected, initial.get(kind, zeros))
        allowed_error = TOLERANCE * eager_change + 3 * distance(expected, eager_again.get(kind, zeros))
        if distance(expected, replayed.get(kind, zeros)) > allowed_error:
            raise UnsafeGraph(f"replayed and eager updates disagree on the {kind}")
