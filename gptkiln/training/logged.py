"""Provides `log("name", value)`, with which train.py adds a number to the terminal, the CSV log and the trackers."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from torch import Tensor

from config import UserError
from gptkiln.device.distributed import Ranks

LOGGED_BY_THE_LOOP = ("loss", "norm")  # train.py logs each of these once in a step


class Logged:
    """Collects the values passed to `log` until the next row of the training log is written.

    A tensor stays on its device until then, so logging does not sync with the GPU.
    """

    def __init__(self) -> None:
        self.values: dict[str, list[Any]] = {}
        self.stale_names: set[str] = set()  # names whose values are from a step that has already ended

    def add(self, name: str, value: Any) -> None:
        if name in self.stale_names:
            self.stale_names.remove(name)
            del self.values[name]
        self.values.setdefault(name, []).append(value)

    def end_step(self) -> None:
        """Marks the values as stale. A row reports only the latest step, so a new value replaces the stale ones."""
        for name in LOGGED_BY_THE_LOOP:
            if len(self.values.get(name, [])) > 1:
                raise UserError(f"log({name!r}, ...) would be averaged with the loop's own; choose another name")
        self.stale_names = set(self.values)

    def take_means(self, ranks: Ranks) -> dict[str, float]:
        """Returns each name's mean over all calls and ranks, and clears the values. Every rank must call this."""
        local_means = {name: fmean(map(float, values)) for name, values in self.values.items()}
        self.values = {}
        self.stale_names = set()
        by_name = defaultdict(list)
        for means in ranks.gather(local_means):
            for name, mean in means.items():
                by_name[name].append(mean)
        return {name: fmean(means) for name, means in by_name.items()}


stack = [Logged()]  # `log` adds to the collector on top of this stack; `collecting` pushes a new collector


def log(name: str, value: Tensor | float) -> None:
    """Shows a number in the terminal, and gives it a column in training_log.csv and every tracker.

    Call it anywhere in train.py. Several calls in one step are averaged. During validation, the column is `val_NAME`,
    and the mean is over the batches. Passing a tensor does not sync with the GPU.
    """
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise UserError(f"log({name!r}, ...) takes one number, and got {value.numel():,}; pass their .mean()")
        value = value.detach().clone()  # a copy, since a parameter could be updated before the row is written
    stack[-1].add(name, value)


@contextlib.contextmanager
def collecting() -> Iterator[Logged]:
    """Yields a new collector, which receives every call of `log` inside this block instead of the training log."""
    stack.append(Logged())
    try:
        yield stack[-1]
    finally:
        stack.pop()
