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
    """Runs work on the stream for capture, which cannot be the default one. Warm-up must use the same stream."""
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
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def record_graph(step: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Records `step`, which has already run on the side stream. Each replay overwrites the tensors that it returns."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    # cuBLAS's workspace must come from the graph's own memory. A shared one is freed when any other graph is dropped.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.graph(graph, pool, recording_stream(device)):
            output = step()
    except RuntimeError:
        # A broken recording leaves torch's allocator and its random generator as if it were still going on.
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
    """On CUDA, captures `step` as a graph. It must use the same tensors each time, and be safe to run repeatedly."""
    if device.type != "cuda":
        return step
    with side_stream(device):
        step()  # libraries set themselves up on first use, which must not be recorded
        with forbidding_syncs(device):  # a sync cannot be recorded
            step()
        return record_graph(step, device)
