"""Times the training loop: it measures the speed, and says when to save, to generate a sample, or to stop.

There are two time limits. --max_minutes stops a run early, wherever it has got to. --train_minutes is a time budget:
the number of steps is adjusted during the run, so that the learning-rate schedule ends just as the time is up.
"""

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

START_AND_EXIT_SECONDS = 2  # reserved from --max_minutes, for starting and ending the process
EXIT_SECONDS = 0.7  # reserved from --train_minutes, for ending the process
SECONDS_BETWEEN_SAMPLES = 60  # the least time between generated text samples, unless --sample_tokens is given
DISK_BYTES_PER_SECOND = 100e6  # assumes a slow disk, when reserving time for the last save


class Clock:
    """Holds the timings of steps, evaluations and saves, and checks them against the run's time limits."""

    def __init__(
        self, cfg: TrainingConfig, started: float, save_bytes: int, budget: float | None, step_seconds: float
    ) -> None:
        """`started` is the `time.perf_counter()` at which the command began, and `save_bytes` a checkpoint's size.

        `budget` is the seconds of --train_minutes that were left at `started`, or None without that flag.
        `step_seconds` is the time of a step as measured before training, or 0 if it was not measured.
        """
        self.cfg = cfg
        self.started = started
        self.budget = budget
        assumed_save_seconds = save_bytes / DISK_BYTES_PER_SECOND
        self.deadline = started + 60 * (cfg.max_minutes or math.inf) - START_AND_EXIT_SECONDS - assumed_save_seconds

        # The times of the latest save, step, log row, estimate of the remaining steps, and text sample
        now = time.perf_counter()
        self.last_save = self.last_tick = self.last_log = self.last_estimate = self.last_sample = now

        self.last_step_seconds = 0.0
        self.paused_seconds = 0.0  # since the last step
        self.slowest_iteration_seconds = 0.0  # an iteration is a step together with any evaluation and save after it
        # The last three timings of each kind. Their median is robust to a single stall of the machine.
        self.step_times = deque([step_seconds, step_seconds] if step_seconds else [], maxlen=3)
        self.evaluation_times: deque[float] = deque(maxlen=3)
        self.save_times = deque([assumed_save_seconds], maxlen=3)
        self.steps_since_estimate = 0
        self.steps_between_estimates = 1

    def start(self) -> None:
        """Called just before the first step, so that start-up does not count toward the speed."""
        self.last_tick = self.last_log = self.last_estimate = time.perf_counter()
        self.paused_seconds = 0.0

    def tick(self, is_first: bool) -> float:
        """Called after each step. Returns the seconds since the previous step ended, including any pauses."""
        now = time.perf_counter()
        seconds = now - self.last_tick
        self.last_tick = now
        self.last_step_seconds = seconds - self.paused_seconds
        self.paused_seconds = 0.0
        self.steps_since_estimate += 1
        if not is_first:  # the first step is slow, since libraries warm up in it
            self.slowest_iteration_seconds = max(self.slowest_iteration_seconds, seconds)
        return seconds

    def seconds_left(self) -> float | None:
        """Returns the seconds that remain of --train_minutes, or None if the run has no such budget."""
        return None if self.budget is None else self.budget - (time.perf_counter() - self.started)

    def evaluation_and_save_seconds(self) -> float:
        """Estimates the time of an evaluation and the save after it. A resumed run may not have evaluated yet."""
        return median_low(self.evaluation_times or [0.0]) + median_low(self.save_times)

    def steps_that_fit(self, seconds_left: float, steps: int) -> int:
        """Returns how many more steps fit in the time left. `steps` is the number taken since the previous call."""
        now = time.perf_counter()
        self.step_times.append((now - self.last_estimate) / steps)
        self.last_estimate = now
        # Leave time for the final evaluation and save, with a safety margin.
        reserved_seconds = 1.5 * self.evaluation_and_save_seconds() + EXIT_SECONDS
        return int((seconds_left - reserved_seconds) / median_low(self.step_times))

    def steps_left(self, device: torch.device, ranks: Ranks) -> int | None:
        """Estimates how many more steps fit in --train_minutes. Every rank gets the same number.

        Returns None if the run has no time budget, or if no new estimate is due: each estimate syncs with the device.
        """
        if self.budget is None or self.steps_since_estimate < self.steps_between_estimates:
            return None
        runtime.synchronize(device)
        this_rank_estimate = self.steps_that_fit(self.seconds_left() or 0, self.steps_since_estimate)
        remaining_steps = max(1, ranks.minimum(this_rank_estimate)[0])
        self.steps_since_estimate = 0
        # The interval doubles, up to 50 steps. It stays a small fraction of the remaining steps, so that there is time
        # to correct the estimate if the machine slows down.
        self.steps_between_estimates = max(1, min(2 * self.steps_between_estimates, remaining_steps // 32, 50))
        return remaining_steps

    def is_out_of_time(self) -> bool:
        """Whether another step might overrun --max_minutes."""
        return time.perf_counter() + 2 * self.slowest_iteration_seconds > self.deadline

    def save_is_due(self) -> bool:
        return 0 < 60 * self.cfg.save_minutes <= time.perf_counter() - self.last_save

    def sample_is_due(self) -> bool:
        is_due = time.perf_counter() - self.last_sample >= SECONDS_BETWEEN_SAMPLES
        if is_due:
            self.last_sample = time.perf_counter()
        return is_due

    def seconds_to_finish(self, step: int, last_step: int, step_seconds: float) -> float:
        """Estimates the time until the run ends, including the remaining evaluations and a save after each."""
        evaluations = math.ceil(last_step / self.cfg.eval_interval) - step // self.cfg.eval_interval
        pauses = evaluations * self.evaluation_and_save_seconds()
        return (last_step - step) * step_seconds + pauses if step < last_step else 0.0

    def lap(self) -> float:
        """Returns the seconds of training, without pauses, since the previous call."""
        now = time.perf_counter()
        seconds = now - self.last_log
        self.last_log = now
        return seconds

    @contextlib.contextmanager
    def paused(self, times: deque[float] | None = None) -> Iterator[None]:
        """Excludes the time spent in this block from the training speed, and appends that time to `times`."""
        before = time.perf_counter()
        yield
        seconds = time.perf_counter() - before
        self.last_log += seconds
        self.last_estimate += seconds
        self.paused_seconds += seconds
        if times is not None:
            times.append(seconds)
