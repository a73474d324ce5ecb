"""The data loader: which sequences go into each batch, and in what order.

A batch is a pure function of the seed and its position in the run, so there is no loader state to save. state.py calls
`batches`; the order is decided in `epoch_order`. The tokens come from token_data.py, and rows of conversations
from packing.py.
"""

import itertools
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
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
from token_data import SPLITS, Checksum, Data, Tokens

SPAN = 4096  # positions that are shuffled in one go


@dataclass
class Mixture(Data):
    """Several datasets with one tokenizer, for --mix. Its own `splits` are theirs joined, and serve only for sizes."""

    sets: dict[str, Data] = field(default_factory=dict)  # by the name that the log has for each
    weights: list[float] = field(default_factory=list)  # their shares of the training sequences, which add up to 1

    @property
    def chat_datasets(self) -> list[Data]:
        return [data for data in self.sets.values() if data.masks]

    def check_length(self, context: int, splits: tuple[str, ...] = SPLITS) -> None:
        for data in self.sets.values():
            data.check_length(context, splits)


def mixture(sets: list[Data], weights: list[float]) -> Mixture:
    names: list[str] = []
    fullest = max(sets, key=lambda data: (data.tokenizer.vocab_size, bool(data.masks)))  # it has any chat tokens
    for data in sets:
        data.check_tokenizer(fullest.tokenizer, str(fullest.path))
        if data.masks and data.tokenizer.chat_template != fullest.tokenizer.chat_template:
            raise UserError(
                f"{data.path} and {fullest.path} have different chat templates; use one --tokenizer for both"
            )
        name = re.sub(r"[^\w.-]", "_", data.path.resolve().name)
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    splits = {split: Tokens([part for data in sets for part in data.splits[split].parts]) for split in SPLITS}
    checksum = Checksum([file for data in sets for file in data.checksum.files])
    shares = [weight / sum(weights) for weight in weights]
    path = Path(" + ".join(names))
    return Mixture(path, fullest.tokenizer, splits, {}, checksum, dict(zip(names, sets, strict=True)), shares)


def scramble(values: np.ndarray, *keys: int) -> np.ndarray:
    """Hashes integers with SplitMix64's finaliser, since NumPy's generators may change between releases."""
    for key in keys:
        values = values + np.uint64((key + 0x9E3779B97F4A7C15) % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def derive_seed(*keys: int) -> int:
    return int(scramble(np.zeros(1, np.uint64), *keys)[0])


mixed = derive_seed  # its name in version 0.1


@lru_cache(maxsize=8)
def shuffled(count: int, key: int, span: int) -> np.ndarray:
    """Returns one span of a random permutation of range(count), without ever holding the whole permutation.

    It is a Feistel network, applied again to each value until that falls within the range.
    """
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


def epoch_order(items: int, seed: int, first: int, count: int) -> Iterator[tuple[np.ndarray, int]]:
    """The data order. Each epoch is a permutation of range(items), and the epochs follow one another without end.

    Yields (indices, the epoch's seed) in chunks, which together cover `count` sequences of that order from `first`.
    """
    position = first
    while position < first + count:
        epoch, index = divmod(position, items)
        key = derive_seed(seed, epoch)
        order = shuffled(items, key, index // SPAN)[index % SPAN :][: first + count - position]
        yield order, key
        position += len(order)


def window_starts(tokens: int, context: int, seed: int, first: int, count: int) -> np.ndarray:
    """Returns where the run's sequences `first` to `first + count` start. Each epoch has its own offset and order."""
    windows = max(1, tokens // context - 1)  # one is given up, to leave room for the offset
    offsets = min(context, tokens - windows * context)
    return np.concatenate([order * context + key % offsets for order, key in epoch_order(windows, seed, first, count)])


def windows_at(data: Data, split: str, starts: np.ndarray, context: int) -> np.ndarray:
    """Returns a (2, len(starts), context) array: the inputs, and the targets, which are one token later."""
    rows = data.check_ids(data.splits[split].read(starts, context + 1))
    return np.stack([rows[:, :-1], rows[:, 1:]])


def batches(
    data: Data, split: str, context: int, seed: int, count: int, first: int = 0, stride: int | None = None
) -> Iterator[np.ndarray]:
    """Yields batches of `count` shuffled sequences forever. With `stride`, each is a rank's slice of a global batch."""
    for position in itertools.count(first, stride or count):
        yield rows_from(data, split, context, seed, position, count)


def rows_from(data: Data, split: str, context: int, seed: int, first: int, count: int) -> np.ndarray:
    """Returns the run's sequences `first` to `first + count`."""
    if isinstance(data, Mixture):
        return mixed_rows(data, split, context, seed, first, count)
    if data.masks:
        order = epoch_order(len(packing.pack(data, split, context).rows), seed, first, count)
        return packing.batch_of(data, split, np.concatenate([numbers for numbers, _ in order]), context)
    return windows_at(data, split, window_starts(len(data.splits[split]), context, seed, first, count), context)


def mixed_rows(data: Mixture, split: str, context: int, seed: int, first: int, count: int) -> np.ndarray:
    """Interleaves the datasets. The first takes evenly spaced slots in the order, in proportion to its weight.

    The next does the same with the slots that remain. So the number of sequences that a dataset has supplied by any
    point is known without replaying the run.
    """
    places, parts, owners = list(range(count)), [], []
    shares = [max(1, round(weight * 2**20)) for weight in data.weights]
    for number, (member, share) in enumerate(zip(data.sets.values(), shares, strict=True)):
        # given[i] is how many sequences this dataset has supplied before the ith of the places.
        given = [(first + i) * share // sum(shares[number:]) for i in range(len(places) + 1)]
        if given[-1] > given[0]:
            parts.append(rows_from(member, split, context, derive_seed(seed, number), given[0], given[-1] - given[0]))
        owners += [place for i, place in enumerate(places) if given[i + 1] > given[i]]
        places, first = [place for i, place in enumerate(places) if given[i + 1] == given[i]], first - given[0]
    if data.chat_datasets:  # then a row of plain text needs positions too
        parts = [np.stack([*part, np.indices(part[0].shape)[1]][:3]) for part in parts]
    return np.concatenate(parts, 1)[:, np.argsort(owners)]


def fixed_starts(tokens: int, context: int, count: int) -> np.ndarray:
    """For evaluation: returns the starts of up to `count` sequences, spread evenly over a split with no overlap."""
    windows = (tokens - 1) // context
    count = min(count, windows)
    return np.arange(count) * windows // count * context


def fixed_rows(data: Data, split: str, context: int, count: int) -> np.ndarray:
    """For evaluation: chooses up to `count` rows of text or of conversations, which `rows_at` then reads."""
    if data.masks:
        return fixed_starts(len(packing.pack(data, split, context).rows) + 1, 1, count)
    return fixed_starts(len(data.splits[split]), context, count)


def rows_at(data: Data, split: str, rows: np.ndarray, context: int) -> np.ndarray:
    return (packing.batch_of if data.masks else windows_at)(data, split, rows, context)


def default_data() -> Path:
    """Returns the dataset that was prepared last. If there is none, it first prepares the built-in corpus."""
    if not shards.last_prepared():
        say("no data under data/, so preparing the built-in corpus: Python's standard library")
        subprocess.run([sys.executable, Path(__file__).with_name("prepare.py"), "stdlib"], stdout=2, check=False)
    if path := shards.last_prepared():
        say_once(f"using {path}, the newest dataset under data/; --data names any other")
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
        """Yields (B, T) inputs and targets from the default data forever. `num_workers` is accepted and ignored."""
        if split not in SPLITS:
            raise UserError(f"split is {split!r}; it must be 'train' or 'val'")
        data = shards.open_data(default_data())
        if data.masks:
            raise UserError(f"{data.path} holds conversations; dataset.batches gives them with their positions")
        data.check_length(max_seq_len, (split,))
        windows = batches(data, split, max_seq_len, TrainingConfig.seed, batch_size)
        for pair in runtime.feed(windows, torch.device(device)):
            yield pair[0], pair[1]
