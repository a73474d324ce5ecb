"""Keeps time for the training loop: when to stop or save, and how fast it goes between evaluations and saves."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator
from statistics import median_low

import torch

from config import TrainingConfig
from gptkiln.device import runtime
from gptkiln.device.distributed import Ranks

START_AND_EXIT = 2  # seconds of --max_minutes for what happens before and after this clock runs
EXIT_SECONDS = 0.7  # of --train_minutes, for ending the process
SAMPLE_SECONDS = 60  # between the samples of a run that did not ask for them
DISK_SPEED = 100e6  # bytes per second: a slow disk, to allow for the last save


class Clock:
    def __init__(
        self, cfg: TrainingConfig, started: float, save_bytes: int, budget: float | None, step_seconds: float
    ) -> None:
        """`budget` is the seconds that --train_minutes had left when `started`, and `step_seconds` a first timing."""
        self.cfg = cfg
        self.started = started
        self.budget = budget
        self.deadline = started + 60 * (cfg.max_minutes or math.inf) - START_AND_EXIT - save_bytes / DISK_SPEED

        # When each of these last happened
        now = time.perf_counter()
        self.last_save = self.last_tick = self.last_log = self.last_estimate = self.last_sample = now

        self.last_step_seconds = 0.0
        self.paused_seconds = 0.0  # since the last step
        self.slowest = 0.0  # of the iterations so far, with their evaluations and saves
        # The last three timings of each kind. Their median is not moved when the machine stalls in one of them.
        self.step_times = deque([step_seconds, step_seconds] if step_seconds else [], maxlen=3)
        self.evaluation_times = deque([0.0], maxlen=3)
        self.save_times = deque([0.0], maxlen=3)
        self.steps_since_estimate = 0
        self.steps_between_estimates = 1

    def start(self) -> None:
        """Called just before the first step, so that start-up does not count toward the speed."""
        self.last_tick = self.last_log = self.last_estimate = time.perf_counter()
        self.paused_seconds = 0.0

    def tick(self, is_first: bool) -> float:
        """Called after each step. Returns the seconds since the last one."""
        now = time.perf_counter()
        seconds = now - self.last_tick
        self.last_tick = now
        self.last_step_seconds = seconds - self.paused_seconds
        self.paused_seconds = 0.0
        self.steps_since_estimate += 1
        if not is_first:  # the first step is slow, since libraries warm up in it
            self.slowest = max(self.slowest, seconds)
        return seconds

    def seconds_left(self) -> float | None:
        return None if self.budget is None else self.budget - (time.perf_counter() - self.started)

    def steps_that_fit(self, seconds_left: float, steps: int) -> int:
        """Returns how many more steps fit in the time left, given that `steps` were made since it was last asked."""
        now = time.perf_counter()
        self.step_times.append((now - self.last_estimate) / steps)
        self.last_estimate = now
        to_finish = 1.5 * (median_low(self.evaluation_times) + median_low(self.save_times)) + EXIT_SECONDS
        return int((seconds_left - to_finish) / median_low(self.step_times))

    def steps_left(self, device: torch.device, ranks: Ranks) -> int | None:
        """Under --train_minutes, gives a new estimate now and then. It is the same on every rank."""
        if self.budget is None or self.steps_since_estimate < self.steps_between_estimates:
            return None
        runtime.synchronize(device)
        more = max(1, ranks.minimum(self.steps_that_fit(self.seconds_left() or 0, self.steps_since_estimate))[0])
        self.steps_since_estimate = 0
        # The next few estimates come well before the end, even if the machine slows down meanwhile.
        self.steps_between_estimates = max(1, min(2 * self.steps_between_estimates, more // 32, 50))
        return more

    def is_out_of_time(self) -> bool:
        """Whether another step might pass --max_minutes."""
        return time.perf_counter() + 2 * self.slowest > self.deadline

    def save_is_due(self) -> bool:
        return 0 < 60 * self.cfg.save_minutes <= time.perf_counter() - self.last_save

    def sample_is_due(self) -> bool:
        is_due = time.perf_counter() - self.last_sample >= SAMPLE_SECONDS
        if is_due:
            self.last_sample = time.perf_counter()
        return is_due

    def seconds_to_finish(self, step: int, last_step: int, step_seconds: float) -> float:
        """Includes the evaluations that are still to come, each of which may bring a save."""
        evaluations = math.ceil(last_step / self.cfg.eval_interval) - step // self.cfg.eval_interval
        pauses = evaluations * (self.evaluation_times[-1] + self.save_times[-1])
        return (last_step - step) * step_seconds + pauses if step < last_step else 0.0

    def lap(self) -> float:
        """Returns the seconds of training since the last lap."""
        now = time.perf_counter()
        seconds = now - self.last_log
        self.last_log = now
        return seconds

    @contextlib.contextmanager
    def paused(self, times: deque[float] | None = None) -> Iterator[None]:
        """The time in this block does not count as training. It is added to `times`."""
        before = time.perf_counter()
        yield
        seconds = time.perf_counter() - before
        self.last_log += seconds
        self.last_estimate += seconds
        self.paused_seconds += seconds
        if times is not None:
            times.append(seconds)
