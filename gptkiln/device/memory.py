"""How much memory a device has, how much is in use, and what to do when it runs out."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import torch

from config import UserError


def total_memory(device: torch.device) -> float:
    """Returns the device's memory in bytes, or infinity where that is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if os.name == "posix":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return float("inf")


def memory_for_training(device: torch.device) -> float:
    """Returns the bytes of memory that a run may plan to use.

    On a GPU, CUDA itself needs a small part of the memory. System memory is shared with other programs.
    """
    return total_memory(device) * (0.85 if device.type == "cuda" else 0.5)


@contextlib.contextmanager
def limited_to_free_memory(device: torch.device, enabled: bool) -> Iterator[None]:
    """Inside this context, allocating more than the GPU's free memory raises an out-of-memory error.

    Under Windows and WSL, the driver would otherwise fall back to system memory, which is much slower.
    """
    if device.type != "cuda" or not enabled:
        yield
        return

    free, total = torch.cuda.mem_get_info(device)
    usable_fraction = (free + torch.cuda.memory_reserved(device)) / total
    previous_fraction = torch.cuda.get_per_process_memory_fraction(device.index)
    torch.cuda.set_per_process_memory_fraction(min(previous_fraction, usable_fraction), device.index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(previous_fraction, device.index)


def peak_memory(device: torch.device) -> int | None:
    """Returns the most bytes that this process has used on the device. For a CPU, only Linux reports that."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError), open("/proc/self/status", encoding="utf-8") as status:
        for line in status:
            if line.startswith("VmHWM"):  # the peak resident size, in KiB
                return int(line.split()[1]) * 1024
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error means that memory ran out. For MPS and the CPU, only a RuntimeError's text shows that."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search("out of memory|can't allocate memory", str(error)))


@contextlib.contextmanager
def out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Turns an out-of-memory error inside this context into a UserError that includes the text from `advice()`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"out of memory; {advice()}") from None
