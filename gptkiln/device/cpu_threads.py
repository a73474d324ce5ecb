"""Lets a CPU's threads spin while the machine is quiet, and sleep while another program wants its cores.

Between operations, OpenMP's threads spin, since waking up is slow. But a thread that spins keeps its core from a
partner that has lost its own, and a run can slow down tenfold. The spin count cannot be changed once torch has loaded.
However, GNU OpenMP hardly spins while it has more threads than there are cores, so we give it some idle ones. The work
is divided as before, and so the results are the same to the bit.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

WATCH_SECONDS = 0.25
CROWDED = 0.3  # of a core, that other programs take from those which we would use


def others_seconds(cores: set[int]) -> float:
    """The time that other programs have had on these cores."""
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    names = {f"cpu{core}" for core in cores}
    ticks = sum(int(count) for name, *counts in lines if name in names for count in counts[:3])  # user, nice, system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def wait_until(is_crowded: bool, threads: int, stop: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    while True:
        before, started = others_seconds(cores), time.monotonic()
        if stop.wait(WATCH_SECONDS):
            return
        taken = (others_seconds(cores) - before) / (time.monotonic() - started)
        if (taken > len(cores) - threads + CROWDED) == is_crowded:
            return


def watch(openmp: ctypes.CDLL, threads: int, stop: threading.Event) -> None:
    def hold_idle_threads() -> None:
        """OpenMP keeps the team that ran this function, which does nothing, until the thread that asked for it ends."""
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, len(os.sched_getaffinity(0)) - threads + 2, 0)
        wait_until(False, threads, stop)

    while not stop.is_set():
        wait_until(True, threads, stop)
        if not stop.is_set():
            holder = threading.Thread(target=hold_idle_threads, daemon=True)
            holder.start()
            holder.join()


@contextlib.contextmanager
def sharing_cores(device: str) -> Iterator[None]:
    stop, threads = threading.Event(), torch.get_num_threads()
    if device == "cpu" and sys.platform == "linux" and 1 < threads <= len(os.sched_getaffinity(0)):
        openmp = ctypes.CDLL(torch._C.__file__)  # its functions are found among the libraries that torch has loaded
        if hasattr(openmp, "GOMP_parallel"):
            threading.Thread(target=watch, args=(openmp, threads, stop), daemon=True).start()
    try:
        yield
    finally:
        stop.set()
