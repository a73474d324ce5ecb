"""`log("name", value)` reports a number from training or from validation, with no other change to the code."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from torch import Tensor

from config import UserError
from gptkiln.device.distributed import Ranks


class Logged:
    """The numbers that were logged since the last row of the log. A tensor stays on its device until that row."""

    def __init__(self) -> None:
        self.values: dict[str, list[Any]] = {}
        self.from_earlier_step: set[str] = set()

    def add(self, name: str, value: Any) -> None:
        if name in self.from_earlier_step:
            self.from_earlier_step.remove(name)
            del self.values[name]
        self.values.setdefault(name, []).append(value)

    def end_step(self) -> None:
        """A row has the latest step's values, so the next step replaces these."""
        self.from_earlier_step = set(self.values)

    def take_means(self, ranks: Ranks) -> dict[str, float]:
        """Returns each name's mean over its calls and the ranks, and forgets them. Every rank must call this."""
        mine = {name: fmean(map(float, values)) for name, values in self.values.items()}
        self.values = {}
        self.from_earlier_step = set()
        by_name = defaultdict(list)
        for means in ranks.gather(mine):
            for name, mean in means.items():
                by_name[name].append(mean)
        return {name: fmean(means) for name, means in by_name.items()}


stack = [Logged()]  # `log` adds to the last one


def log(name: str, value: Tensor | float) -> None:
    """Shows a number in the terminal, and gives it a column in training_log.csv and every tracker.

    Call it anywhere in train.py. Several calls in one step are averaged. During validation, the column is `val_NAME`,
    and the mean is over the batches. Passing a tensor does not sync with the GPU.
    """
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise UserError(f"log({name!r}, ...) takes one number, and got {value.numel():,}; pass their .mean()")
        value = value.detach().clone()  # a parameter would change before it is read
    stack[-1].add(name, value)


@contextlib.contextmanager
def collecting() -> Iterator[Logged]:
    """Keeps what is logged inside this block apart from what is logged around it."""
    stack.append(Logged())
    try:
        yield stack[-1]
    finally:
        stack.pop()
