"""How much memory a device has, how much is in use, and what to do when it runs out."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import torch

from config import UserError


def total_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else float("inf")


def memory_for_training(device: torch.device) -> float:
    """The memory that a run may plan on. A GPU needs a little for itself, and system memory is shared with others."""
    return total_memory(device) * (0.85 if device.type == "cuda" else 0.5)


@contextlib.contextmanager
def limited_to_free_memory(device: torch.device, is_wanted: bool) -> Iterator[None]:
    """Makes running out of a GPU's free memory an error. Under Windows and WSL, the driver would spill to the host."""
    if device.type != "cuda" or not is_wanted:
        yield
        return
    (free, total), before = torch.cuda.mem_get_info(device), torch.cuda.get_per_process_memory_fraction(device.index)
    torch.cuda.set_per_process_memory_fraction(
        min(before, (free + torch.cuda.memory_reserved(device)) / total), device.index
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device.index)


def peak_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError), open("/proc/self/status", encoding="utf-8") as status:
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), None)
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA raises its own exception type. MPS and the CPU's allocator only say so in a RuntimeError's text."""
    says_so = isinstance(error, RuntimeError) and re.search("out of memory|can't allocate memory", str(error))
    return bool(says_so) or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextlib.contextmanager
def out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"out of memory; {advice()}") from None
