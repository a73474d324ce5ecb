"""The low-level steps of capturing any function as a CUDA graph, and of recovering when a capture fails."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@cache
def recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Runs the enclosed work on the stream that graphs are captured on, which cannot be CUDA's default stream.

    The warm-up runs before a capture must use this same stream.
    """
    if device.type != "cuda":
        yield
        return
    stream = recording_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)


@contextlib.contextmanager
def forbidding_syncs(device: torch.device) -> Iterator[None]:
    """Raises a RuntimeError wherever the CPU would sync with the GPU."""
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def record_graph(step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Captures `step` as a CUDA graph, and returns a function that replays the graph and returns `step`'s result.

    `step` must already have run once under `side_stream`. Every replay writes its result into the same tensors.
    """
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    # Clearing cuBLAS's workspaces makes it allocate a new one from this graph's memory pool. A workspace that was
    # shared with another graph would be freed when that graph is deleted.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.graph(graph, pool, recording_stream(device)):
            output = step()
    except RuntimeError:
        # After a failed capture, torch's allocator and random number generator still act as if they were capturing. The
        # private call resets the allocator, and a trivial capture that succeeds resets the generator.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=recording_stream(device)):
            torch.zeros(1, device=device)
        raise
    finally:
        torch._C._cuda_clearCublasWorkspaces()

    def replay() -> Result:
        graph.replay()
        return output

    return replay


def replayable(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """On CUDA, warms `step` up and returns a function that replays it as a graph. Elsewhere, returns `step`.

    `step` must use the same tensors on every call, and be safe to run repeatedly.
    """
    if device.type != "cuda":
        return step
    with side_stream(device):
        step()  # libraries set themselves up on first use, which must not be recorded
        with forbidding_syncs(device):  # a sync cannot be recorded
            step()
        return record_graph(step, device)
