"""Keeps PyTorch's CPU threads from slowing down badly when another program uses the same cores.

Between operations, OpenMP's worker threads spin (busy-wait), since waking a sleeping thread is slow. That is best on an
idle machine. But when another program takes one worker's core, the remaining workers spin on the cores that the
displaced worker could have used, and a run can slow down tenfold.

OpenMP's spin count cannot be changed once torch has loaded. However, GNU OpenMP hardly spins while it has more threads
than there are cores. So, for as long as the machine is busy, this file makes OpenMP keep some extra threads that do
nothing. The real work is divided among the same workers either way, so the results are bit-identical.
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

WATCH_SECONDS = 0.25  # the interval between measurements of the machine's load
# The machine counts as busy if other programs use more than this many cores beyond those that PyTorch leaves free.
BUSY_THRESHOLD_CORES = 0.3


def others_seconds(cores: set[int]) -> float:
    """Returns the seconds of CPU time that other programs have used on these cores since the machine booted."""
    names = {f"cpu{core}" for core in cores}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in names:
            ticks += sum(int(count) for count in counts[:3])  # user, nice, system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def wait_until(busy: bool, threads: int, stop: threading.Event) -> None:
    """Waits until the machine is busy or, if `busy` is False, until it no longer is. Setting `stop` ends the wait."""
    cores = os.sched_getaffinity(0)
    spare_cores = len(cores) - threads
    while True:
        seconds_before = others_seconds(cores)
        started = time.monotonic()
        if stop.wait(WATCH_SECONDS):
            return
        cores_used_by_others = (others_seconds(cores) - seconds_before) / (time.monotonic() - started)
        if (cores_used_by_others > spare_cores + BUSY_THRESHOLD_CORES) == busy:
            return


def watch(openmp: ctypes.CDLL, threads: int, stop: threading.Event) -> None:
    """Gives OpenMP more threads than there are cores, for as long as the machine is busy."""

    def hold_idle_threads() -> None:
        # Running a harmless function in parallel makes OpenMP start a new group ("team") of threads, which it keeps
        # until the calling thread ends. The team is just large enough to bring the threads above the number of cores.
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
    """Inside this context, PyTorch's threads stop spinning whenever other programs need their cores.

    A background thread watches the machine's load. Without Linux and GNU OpenMP, this does nothing.
    """
    stop = threading.Event()
    threads = torch.get_num_threads()
    if device == "cpu" and sys.platform == "linux" and 1 < threads <= len(os.sched_getaffinity(0)):
        # A symbol lookup in torch's extension also searches the libraries that it links to, which include OpenMP.
        openmp = ctypes.CDLL(torch._C.__file__)
        if hasattr(openmp, "GOMP_parallel"):
            threading.Thread(target=watch, args=(openmp, threads, stop), daemon=True).start()
    try:
        yield
    finally:
        stop.set()
