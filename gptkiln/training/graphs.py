"""Records train.py's `update` as one CUDA graph, so that the GPU never waits for Python to launch a kernel.

A graph repeats its kernels on the same tensors, and runs none of the Python around them. That is right only if all
that changes from step to step is held in those tensors, which an edit to the model can undo. So a graph is used only
if the update does not look at the step's number, and has matched eager updates on this GPU, with this model.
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
from gptkiln.planning.resumed import Progress
from gptkiln.training import metrics, python_values
from gptkiln.training.state import State
from optim import Optimizer

Update = Callable[[State, Batch], tuple[Tensor, Tensor]]  # train.update, which returns the loss and the gradient's norm
Samples = dict[str, Tensor]  # for each kind of tensor, some of its elements
RATE_FACTORS = (0.5, 0.125, 0.25, 0.75)  # one for each trial update, so that even a constant schedule's rates differ
TRIAL_MICRO_BATCHES = 2  # in each trial update; more would only repeat the same code
TOLERANCE = 0.05  # of how far the trial moved a tensor. A stale input or rate is wrong by about all of that distance.
TIMED_SECONDS = 0.25  # how long updates are timed for, under --train_minutes
SAMPLED_ELEMENTS = 4096  # of each tensor


class UnsafeGraph(Exception):
    """A replay would not do what an eager update does."""


def graphed(update: Update, set_learning_rates: Callable[[State], None], state: State) -> Update:
    """Returns a function that does what `update` does: a graph's replay if that proves right, or else `update`."""
    if not state.runtime.cuda_graphs or state.progress.step >= state.last_step:
        return update
    try:
        with said_if_slow("recording a step as a CUDA graph, and checking it"):
            return proven_replay(update, set_learning_rates, state)
    except (UnsafeGraph, RuntimeError) as error:  # if it is the model's own error, the first real update raises it
        say(f"training without CUDA graphs, which is slower but gives the same model: {first_line(error)}")
    state.runtime.cuda_graphs = False
    scaling = state.scaler.state_dict()
    state.scaler = state.runtime.scaler()  # the old one may be half-way through a step
    state.scaler.load_state_dict(scaling)
    torch.cuda.empty_cache()
    return update


def step_seconds(update: Update, set_learning_rates: Callable[[State], None], state: State) -> float:
    """Times updates by the route that training will take, as a graph if it will be one, and restores the state."""
    fast_update, batch, times = graphed(update, set_learning_rates, state), state.trial_batch(), list[float]()
    with restoring(state, update):
        state.progress.step += 1
        while state.ranks.any(len(times) < 2 or sum(times[1:]) < TIMED_SECONDS)[0]:  # the first is a warm-up
            start = time.perf_counter()
            fast_update(state, batch)
            runtime.synchronize(state.device)
            times.append(time.perf_counter() - start)
    return min(times)


def proven_replay(update: Update, set_learning_rates: Callable[[State], None], state: State) -> Update:
    """Records the graph, compares it with eager updates, and restores the state. It may raise UnsafeGraph."""
    if not isinstance(state.optimizer, Optimizer):
        raise UnsafeGraph(f"a graph would keep the first learning rate of {type(state.optimizer).__name__}")
    if held := python_values.unwatchable(state, update):
        raise UnsafeGraph(f"your code holds {held}, and a replay would not see it change")
    rows = min(state.cfg.global_batch, TRIAL_MICRO_BATCHES * state.cfg.batch_size)
    recorded_batch, *batches = (state.trial_batch(number, rows) for number in range(1 + len(RATE_FACTORS)))
    torch.cuda.empty_cache()  # memory that the default stream has used is of no use to another
    with restoring(state, update) as rewind, cuda_graph.side_stream(state.device):
        start = sample_tensors(state)
        python_state = python_values.current(state, update), host_randomness(state.device)
        eager = trial(update, state, batches, rewind)
        if (python_values.current(state, update), host_randomness(state.device)) != python_state:
            raise UnsafeGraph("the update changes Python values as it runs, and a replay would not")
        # An update that reads a value from the GPU, as `.item()` does, cannot be recorded.
        eager_again = trial(cuda_graph.forbidding_waits(state.device)(update), state, batches, rewind)
        replay = record(update, set_learning_rates, state, recorded_batch)
        compare(start, eager, eager_again, trial(replay, state, batches, rewind))
        if rows < state.cfg.global_batch:  # the same code is recorded with all its micro-batches, which runs none
            del replay
            replay = record(update, set_learning_rates, state, state.trial_batch())
        # The graph keeps its memory, so evaluation must fit in what is left.
        (metrics.at_evaluation if state.cfg.log_sharpness else metrics.is_sound)(state)
    return replay


def record(update: Update, set_learning_rates: Callable[[State], None], state: State, fixed_batch: Batch) -> Update:
    """Records the graph. It reads `fixed_batch` and the learning rates' tensor, so each replay fills those first."""

    def send_learning_rates() -> None:
        set_learning_rates(state)
        state.optimizer.send_learning_rates()

    with watching(state) as read_for_rates:
        send_learning_rates()  # now the recorded update finds them unchanged, and records no copy of them
    addresses = python_values.tensor_addresses(state, update)
    with watching(state) as read:
        graphs = [cuda_graph.record_graph(lambda: update(state, fixed_batch), state.device)]
    if read != read_for_rates:
        raise UnsafeGraph("the update depends on the step's number or its rate, and a replay would repeat one step")
    has_changed = python_values.watch(state, update, addresses)

    def replay(state: State, batch: Batch) -> tuple[Tensor, Tensor]:
        send_learning_rates()
        if graphs and has_changed():
            say("going on without CUDA graphs, since a setting has changed or a tensor has been replaced")
            graphs.clear()  # which frees the graph's memory
        if not graphs:
            return update(state, batch)
        for fixed, new in zip(fixed_batch, batch, strict=True):
            fixed.copy_(new)
        return graphs[0]()

    return replay


@contextlib.contextmanager
def watching(state: State) -> Iterator[list[str]]:
    """Yields a list, which gets a name for each reading of the progress, such as `step`, or of a learning rate."""
    names, groups = [], state.optimizer.param_groups

    class WatchedProgress(Progress):
        def __getattribute__(self, name: str) -> Any:
            names.append(name)
            return super().__getattribute__(name)

    class WatchedState(State):
        def __getattribute__(self, name: str) -> Any:
            names.extend([name] * (name == "learning_rate"))
            return super().__getattribute__(name)

    class WatchedGroup(dict):
        def __getitem__(self, name: str) -> Any:
            names.extend([name] * (name == "lr"))
            return super().__getitem__(name)

    state.progress.__class__, state.__class__ = WatchedProgress, WatchedState
    state.optimizer.param_groups = [WatchedGroup(group) for group in groups]
    try:
        yield names
    finally:
        for group, watched in zip(groups, state.optimizer.param_groups, strict=True):
            group.update(watched)
        state.progress.__class__, state.__class__, state.optimizer.param_groups = Progress, State, groups


def host_randomness(device: torch.device) -> list[Any]:
    """The states of the random generators that a graph does not advance."""
    of_torch = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return [random.getstate(), pickle.dumps(np.random.get_state()), of_torch]


def trial(update: Update, state: State, batches: list[Batch], rewind: Callable[[], None]) -> Samples:
    """Runs a few updates from the starting state, each with its own batch, dropout, learning rate and step number."""
    rewind()
    if state.scaler.is_enabled():  # at its first scale, float16 overflows, and skipped updates would prove nothing
        state.scaler.load_state_dict(state.scaler.state_dict() | {"scale": 256.0})
    groups, results = state.optimizer.param_groups, []
    gains = [group["gain"] for group in groups]
    for number, (batch, factor) in enumerate(zip(batches, RATE_FACTORS, strict=True)):
        state.progress.step = max(1, state.cfg.steps * number // (len(batches) - 1))
        for group, gain in zip(groups, gains, strict=True):
            group["gain"] = gain * factor
        runtime.seed_dropout(state.device, number)
        results.append(torch.stack(update(state, batch)))  # a copy, since the next replay overwrites its outputs
    losses, norms = torch.stack(results).cpu().T
    scaling = torch.tensor([float(value) for value in state.scaler.state_dict().values()]).log1p()
    return {"loss": losses, "gradient norm": norms, "loss scale": scaling} | sample_tensors(state)


def changing_tensors(state: State) -> dict[str, Tensor]:
    """Returns every tensor that an update may write to, apart from the loss scale."""
    trained = {name: p.detach() for name, p in state.model.named_parameters() if p.requires_grad}
    counters = {"count of skipped updates": state.skipped, "total of skipped updates": state.skipped_total}
    moments = state.optimizer.named_state() if isinstance(state.optimizer, Optimizer) else {}
    extra = {f"extra state {name}": tensor for name, tensor in state.extra.items()}
    return trained | dict(state.model.named_buffers()) | moments | extra | counters


def sample_tensors(state: State) -> Samples:
    """Copies evenly spaced elements of each tensor to the CPU, and joins those of all the layers."""
    parts = defaultdict(list)
    for name, tensor in changing_tensors(state).items():
        stride = tensor.numel() // SAMPLED_ELEMENTS | 1  # odd, so that it does not keep to a few columns
        parts[re.sub(r"\.\d+\.", ".N.", name)].append(tensor.flatten()[::stride].float())
    return {kind: torch.cat(tensors).cpu() for kind, tensors in parts.items()}


@contextlib.contextmanager
def restoring(state: State, update: Update) -> Iterator[Callable[[], None]]:
    """Yields a function that puts the state back as it is now, and calls it at the end. The copy is on the CPU."""
    put_values_back = python_values.keep(state, update)
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in changing_tensors(state).items()}
    scaling, progress = state.scaler.state_dict(), dict(vars(state.progress))
    groups = [dict(group) for group in state.optimizer.param_groups]
    own_optimizer = None if isinstance(state.optimizer, Optimizer) else copy.deepcopy(state.optimizer.state_dict())

    def rewind() -> None:
        if own_optimizer:
            state.optimizer.load_state_dict(copy.deepcopy(own_optimizer))
        for name, tensor in changing_tensors(state).items():
            tensor.copy_(tensors[name])
        for group, as_it_was in zip(state.optimizer.param_groups, groups, strict=True):
            group.update(as_it_was)
        put_values_back()
        state.scaler.load_state_dict(scaling)
        vars(state.progress).update(progress)
        state.model.zero_grad()

    try:
        yield rewind
    finally:
        rewind()


def compare(start: Samples, eager: Samples, eager_again: Samples, replayed: Samples) -> None:
    """Raises UnsafeGraph if the replay differs. Kernels are not deterministic, so two eager trials set the margin."""

    def distance(a: Tensor, b: Tensor) -> float:
        return (a.nan_to_num(0, 0, 0) - b.nan_to_num(0, 0, 0)).double().norm().item()

    for kind, expected in eager.items():
        moved = distance(expected, start.get(kind, torch.zeros_like(expected)))
        allowed = TOLERANCE * moved + 3 * distance(expected, eager_again[kind])
        if distance(expected, replayed[kind]) > allowed:
            raise UnsafeGraph(f"replayed and eager updates disagree on the {kind}")
