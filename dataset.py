"""Batches. Each is a pure function of the seed and its position, so there is no loader state to save."""

import itertools
import subprocess
import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import packing
import runtime
import shards
from config import TrainingConfig
from messages import UserError, say, say_once
from mixing import Mixture
from shards import Data

SPAN = 4096  # positions that are shuffled in one go


def scramble(values: np.ndarray, *keys: int) -> np.ndarray:
    """SplitMix64's finaliser. Written out, because NumPy's generators may change between releases."""
    for key in keys:
        values = values + np.uint64((key + 0x9E3779B97F4A7C15) % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def mixed(*keys: int) -> int:
    return int(scramble(np.zeros(1, np.uint64), *keys)[0])


@lru_cache(maxsize=8)
def shuffled(count: int, key: int, span: int) -> np.ndarray:
    """One span of a permutation of range(count), with no table of it: a Feistel network, walked until in range."""
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = np.arange(span * SPAN, min((span + 1) * SPAN, count), dtype=np.uint64)
    todo = np.ones(len(values), bool)
    while todo.any():
        left, right = values[todo] >> half, values[todo] & mask
        for turn in range(6):
            left, right = right, left ^ (scramble(right, key + turn) & mask)
        values[todo] = (left << half) | right
        todo = values >= count
    return values.astype(np.int64)


def passes(items: int, seed: int, first: int, count: int) -> Iterator[tuple[np.ndarray, int]]:
    """Which items the run takes at positions `first` to `first + count`, in parts, each with the key of its pass."""
    position = first
    while position < first + count:
        lap, place = divmod(position, items)
        key = mixed(seed, lap)
        order = shuffled(items, key, place // SPAN)[place % SPAN :][: first + count - position]
        yield order, key
        position += len(order)


def window_starts(tokens: int, context: int, seed: int, first: int, count: int) -> np.ndarray:
    """Where the run's windows `first` to `first + count` start. Each pass has its own offset and order."""
    windows = max(1, tokens // context - 1)  # one is given up, to leave room for the offset
    offsets = min(context, tokens - windows * context)
    return np.concatenate([order * context + key % offsets for order, key in passes(windows, seed, first, count)])


def windows_at(data: Data, split: str, starts: np.ndarray, context: int) -> np.ndarray:
    """(2, len(starts), context): the inputs, and the targets one token later."""
    rows = data.check_ids(data.splits[split].read(starts, context + 1))
    return np.stack([rows[:, :-1], rows[:, 1:]])


def batches(
    data: Data, split: str, context: int, seed: int, count: int, first: int = 0, stride: int | None = None
) -> Iterator[np.ndarray]:
    """Without end, `count` shuffled windows from every `stride`. A rank takes its own slice of each global batch."""
    for position in itertools.count(first, stride or count):
        yield rows_from(data, split, context, seed, position, count)


def rows_from(data: Data, split: str, context: int, seed: int, first: int, count: int) -> np.ndarray:
    """The run's sequences `first` to `first + count`."""
    if isinstance(data, Mixture):
        return mixed_rows(data, split, context, seed, first, count)
    if data.masks:
        order = passes(len(packing.pack(data, split, context).rows), seed, first, count)
        return packing.batch_of(data, split, np.concatenate([numbers for numbers, _ in order]), context)
    return windows_at(data, split, window_starts(len(data.splits[split]), context, seed, first, count), context)


def mixed_rows(data: Mixture, split: str, context: int, seed: int, first: int, count: int) -> np.ndarray:
    """Each set takes its share of the positions that the sets before it have left, at even intervals.

    So at any position, the sequences that a set has given so far are known without going through them.
    """
    places, parts, owners = list(range(count)), [], []
    shares = [max(1, round(weight * 2**20)) for weight in data.weights]
    for number, (one, share) in enumerate(zip(data.sets.values(), shares, strict=True)):
        # given[i] is how many sequences this set has given before the ith of the places.
        given = [(first + i) * share // sum(shares[number:]) for i in range(len(places) + 1)]
        if given[-1] > given[0]:
            parts.append(rows_from(one, split, context, mixed(seed, number), given[0], given[-1] - given[0]))
        owners += [place for i, place in enumerate(places) if given[i + 1] > given[i]]
        places, first = [place for i, place in enumerate(places) if given[i + 1] == given[i]], first - given[0]
    if data.chat_sets:  # then a row of plain text needs positions too
        parts = [np.stack([*part, np.indices(part[0].shape)[1]][:3]) for part in parts]
    return np.concatenate(parts, 1)[:, np.argsort(owners)]


def fixed_starts(tokens: int, context: int, count: int) -> np.ndarray:
    """For evaluation: up to `count` windows that never overlap, spread evenly over a split."""
    windows = (tokens - 1) // context
    count = min(count, windows)
    return np.arange(count) * windows // count * context


def fixed_rows(data: Data, split: str, context: int, count: int) -> np.ndarray:
    """The same for text or for conversations. `rows_at` takes any of them."""
    if data.masks:
        return fixed_starts(len(packing.pack(data, split, context).rows) + 1, 1, count)
    return fixed_starts(len(data.splits[split]), context, count)


def rows_at(data: Data, split: str, rows: np.ndarray, context: int) -> np.ndarray:
    return (packing.batch_of if data.masks else windows_at)(data, split, rows, context)


def default_data() -> Path:
    """The set prepared last. With none, the built-in corpus, prepared by a process whose memory is then returned."""
    if not shards.last_prepared():
        say("no data under data/, so preparing the built-in corpus: Python's standard library")
        subprocess.run([sys.executable, Path(__file__).with_name("prepare.py"), "stdlib"], stdout=2, check=False)
    if path := shards.last_prepared():
        say_once(f"using {path}, the newest set under data/; --data names any other")
        return path
    raise UserError("there is no data; make some with `python prepare.py SOURCE`")


class Task:
    """For a loop of your own: `for x, y in Task.iter_batches(split="train", batch_size=8, max_seq_len=128)`."""

    @staticmethod
    def iter_batches(
        split: str = "train",
        batch_size: int = TrainingConfig.batch_size,
        max_seq_len: int = 512,
        device: str | torch.device = "cpu",
        num_workers: int = 0,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """(B, T) inputs and targets from the default data, without end. One thread is enough for any `num_workers`."""
        if split not in shards.SPLITS:
            raise UserError(f"split is {split!r}; it must be 'train' or 'val'")
        data = shards.open_data(default_data())
        if data.masks:
            raise UserError(f"{data.path} holds conversations; dataset.batches gives them with their positions")
        data.check_length(max_seq_len, (split,))
        windows = batches(data, split, max_seq_len, TrainingConfig.seed, batch_size)
        for pair in runtime.feed(windows, torch.device(device)):
            yield pair[0], pair[1]
