"""Keeps time for the training loop: when to stop (on a signal or a deadline), when to save, and how fast it is going.

train.py and run.py share one `Clock`. Evaluations and saves pause it, so that tokens per second counts training alone.
"""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from config import TrainingConfig

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
START_AND_EXIT = 2  # seconds of --max_minutes for what happens before and after this clock runs
EXIT_SECONDS = 0.7  # of --train_minutes, for ending the process
DISK_SPEED = 100e6  # bytes a second: a slow disk, to allow for the last save


@contextlib.contextmanager
def catching_stop_signals(on_stop: Callable[[], None], on_second_ctrl_c: Any = signal.SIG_DFL) -> Iterator[None]:
    """Calls `on_stop` at a signal to stop. By default a second Ctrl-C ends the process, even inside a long kernel."""

    def on_signal(number: int, frame: FrameType | None) -> None:
        on_stop()
        signal.signal(signal.SIGINT, on_second_ctrl_c)
        with contextlib.suppress(OSError):  # unbuffered, since this may interrupt another write
            os.write(2, b"\nfinishing this step and saving; Ctrl-C again exits at once\n")

    catchable = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    under_nohup = [kind for kind in catchable if kind.name == "SIGHUP" and signal.getsignal(kind) == signal.SIG_IGN]
    before = {number: signal.signal(number, on_signal) for number in catchable if number not in under_nohup}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Clock:
    def __init__(self, cfg: TrainingConfig, started: float, save_bytes: int) -> None:
        self.cfg, self.signalled = cfg, False
        self.deadline = started + 60 * (cfg.max_minutes or math.inf) - START_AND_EXIT - save_bytes / DISK_SPEED
        self.last_save = self.last_tick = self.last_log = time.perf_counter()
        self.slowest = 0.0  # of the iterations so far, with their evaluations and saves
        # For --train_minutes
        self.started, self.last_estimate = started, self.last_tick
        self.step_seconds = self.paused_seconds = self.paused_at_estimate = self.longest_pause = 0.0

    def catching_signals(self, on_second_ctrl_c: Any = signal.SIG_DFL) -> contextlib.AbstractContextManager[None]:
        return catching_stop_signals(lambda: setattr(self, "signalled", True), on_second_ctrl_c)

    def start(self) -> None:
        """Called just before the first step, so that start-up does not count toward the speed."""
        self.last_tick = self.last_log = self.last_estimate = time.perf_counter()
        self.paused_at_estimate = self.paused_seconds

    def tick(self, is_first: bool) -> float:
        """Called after each step. Returns the seconds since the last one."""
        was, self.last_tick = self.last_tick, time.perf_counter()
        if not is_first:  # the first step is slow, since libraries warm up in it
            self.slowest = max(self.slowest, self.last_tick - was)
        return self.last_tick - was

    def steps_that_fit(self, seconds_left: float, steps: int) -> int:
        """How many more steps fit in the time left, at the speed of the last `steps`, leaving time to evaluate."""
        now = time.perf_counter()
        per_step = (now - self.last_estimate - (self.paused_seconds - self.paused_at_estimate)) / steps
        self.last_estimate, self.paused_at_estimate = now, self.paused_seconds
        self.step_seconds = (self.step_seconds + per_step) / 2 if self.step_seconds else per_step
        return int((seconds_left - 1.5 * self.longest_pause - EXIT_SECONDS) / self.step_seconds)

    def must_stop(self) -> bool:
        return self.signalled or time.perf_counter() + 2 * self.slowest > self.deadline

    def save_is_due(self) -> bool:
        return 0 < 60 * self.cfg.save_minutes <= time.perf_counter() - self.last_save

    def lap(self) -> float:
        """Seconds of training since the last lap."""
        was, self.last_log = self.last_log, time.perf_counter()
        return self.last_log - was

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        seconds = time.perf_counter() - before
        self.last_log, self.paused_seconds = self.last_log + seconds, self.paused_seconds + seconds
        self.longest_pause = max(self.longest_pause, seconds)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with self.paused():
            yield
        self.last_save = time.perf_counter()
