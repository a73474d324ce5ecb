"""Keeps time for the training loop: when to stop or save, and how fast it goes between evaluations and saves."""

import contextlib
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from statistics import median_low
from types import FrameType
from typing import Any

import torch

from config import TrainingConfig
from gptkiln.device import runtime
from gptkiln.device.distributed import Ranks

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
START_AND_EXIT = 2  # seconds of --max_minutes for what happens before and after this clock runs
EXIT_SECONDS = 0.7  # of --train_minutes, for ending the process
SAMPLE_SECONDS = 60  # between the samples of a run that did not ask for them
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
    def __init__(
        self, cfg: TrainingConfig, started: float, save_bytes: int, budget: float | None, step_seconds: float
    ) -> None:
        """`budget` is the seconds that --train_minutes had left when `started`, and `step_seconds` a first timing."""
        self.cfg, self.signalled, self.started, self.budget = cfg, False, started, budget
        self.deadline = started + 60 * (cfg.max_minutes or math.inf) - START_AND_EXIT - save_bytes / DISK_SPEED
        self.last_save = self.last_tick = self.last_log = self.last_estimate = time.perf_counter()
        self.last_sample, self.last_step_seconds, self.paused_seconds = self.last_tick, 0.0, 0.0
        self.slowest = 0.0  # of the iterations so far, with their evaluations and saves
        # The last three timings of each kind. Their median is not moved when the machine stalls in one of them.
        self.step_times = deque([step_seconds] * 2 * bool(step_seconds), maxlen=3)
        self.evaluation_times, self.save_times = deque([0.0], maxlen=3), deque([0.0], maxlen=3)
        self.unmeasured_steps, self.steps_to_measure = 0, 1

    def ask_to_stop(self) -> None:
        self.signalled = True

    def start(self) -> None:
        """Called just before the first step, so that start-up does not count toward the speed."""
        self.last_tick = self.last_log = self.last_estimate = time.perf_counter()
        self.paused_seconds = 0.0

    def tick(self, is_first: bool) -> float:
        """Called after each step. Returns the seconds since the last one."""
        was, self.last_tick = self.last_tick, time.perf_counter()
        self.last_step_seconds, self.paused_seconds = self.last_tick - was - self.paused_seconds, 0.0
        self.unmeasured_steps += 1
        if not is_first:  # the first step is slow, since libraries warm up in it
            self.slowest = max(self.slowest, self.last_tick - was)
        return self.last_tick - was

    def seconds_left(self) -> float | None:
        return None if self.budget is None else self.budget - (time.perf_counter() - self.started)

    def steps_that_fit(self, seconds_left: float, steps: int) -> int:
        """How many more steps fit in the time left, given that `steps` were made since it was last asked."""
        was, self.last_estimate = self.last_estimate, time.perf_counter()
        self.step_times.append((self.last_estimate - was) / steps)
        to_finish = 1.5 * (median_low(self.evaluation_times) + median_low(self.save_times)) + EXIT_SECONDS
        return int((seconds_left - to_finish) / median_low(self.step_times))

    def steps_left(self, device: torch.device, ranks: Ranks) -> int | None:
        """Under --train_minutes, gives a new estimate now and then. It is the same on every rank."""
        if self.budget is None or self.unmeasured_steps < self.steps_to_measure:
            return None
        runtime.synchronize(device)
        more = max(1, ranks.minimum(self.steps_that_fit(self.seconds_left() or 0, self.unmeasured_steps))[0])
        # The next few estimates come well before the end, even if the machine slows down meanwhile.
        self.unmeasured_steps, self.steps_to_measure = 0, max(1, min(2 * self.steps_to_measure, more // 32, 50))
        return more

    def must_stop(self) -> bool:
        return self.signalled or time.perf_counter() + 2 * self.slowest > self.deadline

    def save_is_due(self) -> bool:
        return 0 < 60 * self.cfg.save_minutes <= time.perf_counter() - self.last_save

    def sample_is_due(self) -> bool:
        if is_due := time.perf_counter() - self.last_sample >= SAMPLE_SECONDS:
            self.last_sample = time.perf_counter()
        return is_due

    def seconds_to_finish(self, step: int, last_step: int, step_seconds: float) -> float:
        """With the evaluations that are still to come, each of which may bring a save."""
        evaluations = math.ceil(last_step / self.cfg.eval_interval) - step // self.cfg.eval_interval
        pauses = evaluations * (self.evaluation_times[-1] + self.save_times[-1])
        return (last_step - step) * step_seconds + pauses if step < last_step else 0.0

    def lap(self) -> float:
        """Seconds of training since the last lap."""
        was, self.last_log = self.last_log, time.perf_counter()
        return self.last_log - was

    @contextlib.contextmanager
    def paused(self, times: deque[float] | None = None) -> Iterator[None]:
        before = time.perf_counter()
        yield
        seconds = time.perf_counter() - before
        self.last_log, self.last_estimate = self.last_log + seconds, self.last_estimate + seconds
        self.paused_seconds += seconds
        if times is not None:
            times.append(seconds)
