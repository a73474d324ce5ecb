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
BUSY_CORES = 0.3  # the machine is busy if other programs use this many of the cores that we need


def others_seconds(cores: set[int]) -> float:
    """Returns the CPU time that other programs have had on these cores."""
    names = {f"cpu{core}" for core in cores}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in names:
            ticks += sum(int(count) for count in counts[:3])  # user, nice, system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def wait_until(busy: bool, threads: int, stop: threading.Event) -> None:
    """Returns once the machine is busy, or once it is quiet, or when `stop` is set."""
    cores = os.sched_getaffinity(0)
    spare_cores = len(cores) - threads
    while True:
        seconds_before = others_seconds(cores)
        started = time.monotonic()
        if stop.wait(WATCH_SECONDS):
            return
        cores_taken = (others_seconds(cores) - seconds_before) / (time.monotonic() - started)
        if (cores_taken > spare_cores + BUSY_CORES) == busy:
            return


def watch(openmp: ctypes.CDLL, threads: int, stop: threading.Event) -> None:
    """Gives OpenMP more threads than there are cores, for as long as the machine is busy."""

    def hold_idle_threads() -> None:
        # This runs a function that does nothing on a new team, which OpenMP keeps until the calling thread ends.
        team_size = len(os.sched_getaffinity(0)) - threads + 2
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, team_size, 0)
        wait_until(busy=False, threads=threads, stop=stop)

    while not stop.is_set():
        wait_until(busy=True, threads=threads, stop=stop)
        if not stop.is_set():
            holder = threading.Thread(target=hold_idle_threads, daemon=True)
            holder.start()
            holder.join()


@contextlib.contextmanager
def sharing_cores(device: str) -> Iterator[None]:
    """Inside this block, a background thread watches the machine's load. It needs Linux and GNU OpenMP."""
    stop = threading.Event()
    threads = torch.get_num_threads()
    if device == "cpu" and sys.platform == "linux" and 1 < threads <= len(os.sched_getaffinity(0)):
        openmp = ctypes.CDLL(torch._C.__file__)  # its functions are found among the libraries that torch has loaded
        if hasattr(openmp, "GOMP_parallel"):
            threading.Thread(target=watch, args=(openmp, threads, stop), daemon=True).start()
    try:
        yield
    finally:
        stop.set()
