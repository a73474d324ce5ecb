"""Records train.py's `update` as one CUDA graph, so that the GPU never waits for Python to launch a kernel.

A replay launches the recorded kernels on the same tensors, and runs none of the Python around them. Before each replay
we fill in the batch and the learning rates; every other Python value stays as it was recorded. That is why a graph is
the default only for the shipped code (see device/shipped.py). Either way, it must first match a few eager updates.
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
from gptkiln.common.messages import first_line, said_if_slow, say
from gptkiln.device import cuda_graph, runtime
from gptkiln.training import logged, metrics
from gptkiln.training.state import State
from optim import Optimizer

Update = Callable[[State, Batch], tuple[Tensor, Tensor]]  # train.update, which returns the loss and the gradient's norm
SetLearningRates = Callable[[State], None]  # train.set_learning_rates
Samples = dict[str, Tensor]  # for each kind of tensor, some of its elements

# The check compares a few replays with eager updates.
RATE_FACTORS = (0.5, 0.125, 0.25, 0.75)  # one for each update, so that the rates differ even under a constant schedule
CHECKED_MICRO_BATCHES = 2  # in each update; more would only repeat the same code
SAMPLED_ELEMENTS = 4096  # of each tensor
TOLERANCE = 0.05  # as a share of how far the updates moved a tensor. A stale input or rate is off by about all of it.

TIMED_SECONDS = 0.25  # how long updates are timed for, under --train_minutes


class UnsafeGraph(Exception):
    """A replay would not do what an eager update does."""


def graphed(update: Update, set_learning_rates: SetLearningRates, state: State) -> Update:
    """Returns a function that replays `update` as a CUDA graph, or `update` itself if the run is to be eager."""
    if not state.runtime.cuda_graphs or state.progress.step >= state.last_step:
        return update
    try:
        with said_if_slow("recording a step as a CUDA graph, and checking it"):
            return record_and_check(update, set_learning_rates, state)
    except (UnsafeGraph, RuntimeError) as error:  # if it is the model's own error, the first real update raises it
        say(f"training without CUDA graphs, which is slower but gives the same model: {first_line(error)}")

    state.runtime.cuda_graphs = False
    scaler_state = state.scaler.state_dict()
    state.scaler = state.runtime.scaler()  # the old one may be half-way through a step
    state.scaler.load_state_dict(scaler_state)
    torch.cuda.empty_cache()
    return update


def step_seconds(update: Update, set_learning_rates: SetLearningRates, state: State) -> float:
    """Times an update as training will run it, eagerly or as a graph, and then restores the state."""
    fast_update = graphed(update, set_learning_rates, state)
    batch = state.trial_batch()
    times: list[float] = []
    with restoring(state):
        state.progress.step += 1
        while state.ranks.any(len(times) < 2 or sum(times[1:]) < TIMED_SECONDS)[0]:  # the first is a warm-up
            start = time.perf_counter()
            fast_update(state, batch)
            runtime.synchronize(state.device)
            times.append(time.perf_counter() - start)
    return min(times)


def record_and_check(update: Update, set_learning_rates: SetLearningRates, state: State) -> Update:
    """Records the graph, compares it with eager updates, and restores the state. It may raise UnsafeGraph."""
    if not isinstance(state.optimizer, Optimizer):
        raise UnsafeGraph(f"a graph would keep the first learning rate of {type(state.optimizer).__name__}")
    sequences = min(state.cfg.global_batch, CHECKED_MICRO_BATCHES * state.cfg.batch_size)
    static_batch = state.trial_batch(0, sequences)
    batches = [state.trial_batch(1 + number, sequences) for number in range(len(RATE_FACTORS))]
    torch.cuda.empty_cache()  # memory that the default stream has cached is of no use to another stream

    with restoring(state) as rewind, cuda_graph.side_stream(state.device):
        start = sample_tensors(state)
        rng_states = cpu_rng_states(state.device)
        eager = run_updates(update, state, batches, rewind)
        if cpu_rng_states(state.device) != rng_states:
            raise UnsafeGraph("the update draws random numbers on the CPU, and a replay would repeat them")

        # An update that syncs with the GPU, as `.item()` does, cannot be recorded.
        update_without_syncs = cuda_graph.forbidding_syncs(state.device)(update)
        eager_again = run_updates(update_without_syncs, state, batches, rewind)

        replay = record(update, set_learning_rates, state, static_batch)
        compare(start, eager, eager_again, run_updates(replay, state, batches, rewind))
        if sequences < state.cfg.global_batch:  # record the same code with all its micro-batches, which runs none
            del replay
            replay = record(update, set_learning_rates, state, state.trial_batch())

        # The graph keeps its memory, so evaluation must fit in what is left.
        (metrics.at_evaluation if state.cfg.log_sharpness else metrics.is_sound)(state)
    return replay


def record(update: Update, set_learning_rates: SetLearningRates, state: State, static_batch: Batch) -> Update:
    """Records the graph. It reads `static_batch` and the tensor of learning rates, so each replay fills those first."""

    def send_learning_rates() -> None:
        set_learning_rates(state)
        state.optimizer.send_learning_rates()

    with logged.collecting() as by_schedule:
        send_learning_rates()  # now the recorded update finds them unchanged, and records no copy of them
    tokens_before = state.progress.tokens
    with logged.collecting() as recorded:  # each replay writes new values into the tensors that the update logged
        replay_graph = cuda_graph.record_graph(lambda: update(state, static_batch), state.device)
    tokens = state.progress.tokens - tokens_before
    for name in by_schedule.values:  # the schedule runs before each replay, and logs its new values itself
        recorded.values.pop(name, None)

    def replay(state: State, batch: Batch) -> tuple[Tensor, Tensor]:
        send_learning_rates()
        for static, new in zip(static_batch, batch, strict=True):
            static.copy_(new)
        result = replay_graph()
        state.progress.tokens += tokens
        for name, values in recorded.values.items():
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
    multipliers = [group["gain"] for group in groups]

    results = []
    logs: Samples = defaultdict(lambda: torch.zeros(len(batches)))
    for number, (batch, factor) in enumerate(zip(batches, RATE_FACTORS, strict=True)):
        state.progress.step = max(1, state.cfg.steps * number // (len(batches) - 1))  # from the first to the last
        for group, multiplier in zip(groups, multipliers, strict=True):
            group["gain"] = multiplier * factor
        runtime.seed_dropout(state.device, number)
        with logged.collecting() as given:
            results.append(torch.stack(update(state, batch)))  # a copy, since the next replay overwrites its outputs
        for name, mean in given.take_means(state.ranks).items():
            logs[f"logged number {name}"][number] = mean

    losses, norms = torch.stack(results).cpu().T
    scaler_state = torch.tensor([float(value) for value in state.scaler.state_dict().values()]).log1p()
    return {"loss": losses, "gradient norm": norms, "loss scale": scaler_state} | sample_tensors(state) | dict(logs)


def changing_tensors(state: State) -> dict[str, Tensor]:
    """Returns every tensor that an update may write to, apart from the loss scale."""
    tensors = {name: p.detach() for name, p in state.model.named_parameters() if p.requires_grad}
    tensors |= dict(state.model.named_buffers())
    if isinstance(state.optimizer, Optimizer):
        tensors |= state.optimizer.named_state()
    tensors |= {f"extra state {name}": tensor for name, tensor in state.extra.items()}
    tensors["count of skipped updates"] = state.skipped
    tensors["total of skipped updates"] = state.skipped_total
    return tensors


def sample_tensors(state: State) -> Samples:
    """Copies evenly spaced elements of each tensor to the CPU, and concatenates those of all the layers."""
    parts = defaultdict(list)
    for name, tensor in changing_tensors(state).items():
        stride = (tensor.numel() // SAMPLED_ELEMENTS) | 1  # odd, so that it does not keep to a few columns
        kind = re.sub(r"\.\d+\.", ".N.", name)  # the name without the layer's number
        parts[kind].append(tensor.flatten()[::stride].float())
    return {kind: torch.cat(tensors).cpu() for kind, tensors in parts.items()}


@contextlib.contextmanager
def restoring(state: State) -> Iterator[Callable[[], None]]:
    """Yields a function that puts the state back as it is now, and calls it at the end. The copy is on the CPU."""
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in changing_tensors(state).items()}
    scaler_state = state.scaler.state_dict()
    progress = dict(vars(state.progress))
    groups = [dict(group) for group in state.optimizer.param_groups]
    optimizer_state = None  # optim.Optimizer's is among the tensors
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


def compare(start: Samples, eager: Samples, eager_again: Samples, replayed: Samples) -> None:
    """Raises UnsafeGraph if the replay differs. Kernels are not deterministic, so two eager runs set the margin."""

    def distance(a: Tensor, b: Tensor) -> float:
        return (a.nan_to_num(0, 0, 0) - b.nan_to_num(0, 0, 0)).double().norm().item()

    for kind, expected in eager.items():
        zeros = torch.zeros_like(expected)  # a number may be logged in only some steps
        moved = distance(expected, start.get(kind, zeros))
        allowed = TOLERANCE * moved + 3 * distance(expected, eager_again.get(kind, zeros))
        if distance(expected, replayed.get(kind, zeros)) > allowed:
            raise UnsafeGraph(f"replayed and eager updates disagree on the {kind}")
