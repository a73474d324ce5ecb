"""The data loader: which sequences go into each batch, and in what order.

A batch is a pure function of the seed and its position in the run, so there is no loader state to save. `rows_of` gives
text, conversations and mixtures the same few methods, and the order is decided in `epoch_order`. The tokens come from
token_data.py, and rows of conversations from packing.py.
"""

import itertools
import re
import subprocess
import sys
from collections.abc import Collection, Iterator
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
from ops import IGNORE
from token_data import SPLITS, Checksum, Data, Tokens

SPAN = 4096  # positions that are shuffled in one go


@dataclass(frozen=True)
class Batch:
    """Some rows of tokens, each (B, T). It unpacks into the tensors that it has: `inputs, targets = batch`."""

    inputs: Tensor
    targets: Tensor  # the token after each input, or IGNORE
    positions: Tensor | None = None  # only where a row holds several examples: they restart at 0 with each
    examples: Tensor | None = None  # only for pairs: each token's example, even if chosen and odd if rejected

    def __iter__(self) -> Iterator[Tensor]:
        return (tensor for tensor in vars(self).values() if tensor is not None)

    def split(self, rows: int) -> list["Batch"]:
        return [Batch(*parts) for parts in zip(*(tensor.split(rows) for tensor in self), strict=True)]

    def count(self) -> Tensor:
        """How much it weighs in a mean loss: its number of targets, or of pairs."""
        if self.examples is not None:
            return ((self.examples % 2).diff() == 1).sum()
        return (self.targets != IGNORE).sum()


def on_device(rows: np.ndarray, device: torch.device) -> Batch:
    """Rows travel as one array, with a batch's tensors stacked in order, so that they take one copy."""
    return Batch(*runtime.to_device(torch.from_numpy(rows), device))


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


def log_name(data: Data, taken: Collection[str]) -> str:
    name = re.sub(r"[^\w.-]", "_", data.path.resolve().name)
    return f"{name}_{len(taken) + 1}" if name in taken else name


def mixture(sets: list[Data], weights: list[float]) -> Mixture:
    names: list[str] = []
    fullest = max(sets, key=lambda data: (data.tokenizer.vocab_size, bool(data.masks)))  # it has any chat tokens
    for data in sets:
        data.check_tokenizer(fullest.tokenizer, str(fullest.path))
        if data.is_pairs:
            raise UserError(
                f"{data.path} holds preference pairs, which cannot be mixed; prepare all the pairs together"
            )
        if data.masks and data.tokenizer.chat_template != fullest.tokenizer.chat_template:
            raise UserError(
                f"{data.path} and {fullest.path} have different chat templates; use one --tokenizer for both"
            )
        names.append(log_name(data, names))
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


def fixed_starts(tokens: int, context: int, count: int) -> np.ndarray:
    """For evaluation: returns the starts of up to `count` sequences, spread evenly over a split with no overlap."""
    windows = (tokens - 1) // context
    count = min(count, windows)
    return np.arange(count) * windows // count * context


@dataclass
class TextRows:
    """A split as rows of `context` tokens. Its methods are all that training asks of any kind of data."""

    data: Data
    split: str
    context: int

    def __len__(self) -> int:
        """The rows in one epoch."""
        return max(1, len(self.data.splits[self.split]) // self.context - 1)

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        """Returns the run's rows `first` to `first + count`."""
        return self.at(window_starts(len(self.data.splits[self.split]), self.context, seed, first, count))

    def spread(self, count: int) -> np.ndarray:
        """For evaluation: chooses up to `count` rows, always the same ones, for `at` to read."""
        return fixed_starts(len(self.data.splits[self.split]), self.context, count)

    def at(self, places: np.ndarray) -> np.ndarray:
        return windows_at(self.data, self.split, places, self.context)

    def in_batches(self, places: np.ndarray, size: int) -> Iterator[np.ndarray]:
        return (self.at(places[first : first + size]) for first in range(0, len(places), size))

    def most_targets(self) -> int:
        """The most targets in any one row."""
        return self.context

    def parts(self) -> dict[str, tuple["TextRows", float]]:
        """What is evaluated apart, by name, each with its share of the mean."""
        return {"": (self, 1.0)}


class PackedRows(TextRows):
    """Conversations, several to a row."""

    def __len__(self) -> int:
        return len(packing.pack(self.data, self.split, self.context).rows)

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        return self.at(np.concatenate([numbers for numbers, _ in epoch_order(len(self), seed, first, count)]))

    def spread(self, count: int) -> np.ndarray:
        return fixed_starts(len(self) + 1, 1, count)

    def at(self, places: np.ndarray) -> np.ndarray:
        return packing.batch_of(self.data, self.split, places, self.context)

    def most_targets(self) -> int:
        return packing.pack(self.data, self.split, self.context).max_targets_per_row


class MixedRows(TextRows):
    """The rows of several datasets, interleaved."""

    data: Mixture

    def __len__(self) -> int:
        return sum(len(rows) for rows, _ in self.parts().values())

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        """The first dataset takes evenly spaced slots in the order, in proportion to its weight.

        The next does the same with the slots that remain. So the number of sequences that a dataset has supplied by any
        point is known without replaying the run.
        """
        places, pieces, owners = list(range(count)), [], []
        shares = [max(1, round(weight * 2**20)) for weight in self.data.weights]
        for number, (rows, _) in enumerate(self.parts().values()):
            # given[i] is how many sequences this dataset has supplied before the ith of the places.
            given = [(first + i) * shares[number] // sum(shares[number:]) for i in range(len(places) + 1)]
            if given[-1] > given[0]:
                pieces.append(rows.shuffled(derive_seed(seed, number), given[0], given[-1] - given[0]))
            owners += [place for i, place in enumerate(places) if given[i + 1] > given[i]]
            places, first = [place for i, place in enumerate(places) if given[i + 1] == given[i]], first - given[0]
        if self.data.chat_datasets:  # then a row of plain text needs positions too
            pieces = [np.stack([*piece, np.indices(piece[0].shape)[1]][:3]) for piece in pieces]
        return np.concatenate(pieces, 1)[:, np.argsort(owners)]

    def most_targets(self) -> int:
        return max(rows.most_targets() for rows, _ in self.parts().values())

    def parts(self) -> dict[str, tuple[TextRows, float]]:
        weighted = zip(self.data.sets.items(), self.data.weights, strict=True)
        return {name: (rows_of(data, self.split, self.context), weight) for (name, data), weight in weighted}


def rows_of(data: Data, split: str, context: int) -> TextRows:
    return (MixedRows if isinstance(data, Mixture) else PackedRows if data.masks else TextRows)(data, split, context)


def batches(
    data: Data, split: str, context: int, seed: int, count: int, first: int = 0, stride: int | None = None
) -> Iterator[np.ndarray]:
    """Yields batches of `count` shuffled sequences forever. With `stride`, each is a rank's slice of a global batch."""
    rows = rows_of(data, split, context)
    return (rows.shuffled(seed, position, count) for position in itertools.count(first, stride or count))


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


# Kept for programs that were written against an earlier version.


def rows_from(data: Data, split: str, context: int, seed: int, first: int, count: int) -> np.ndarray:
    return rows_of(data, split, context).shuffled(seed, first, count)


def fixed_rows(data: Data, split: str, context: int, count: int) -> np.ndarray:
    return rows_of(data, split, context).spread(count)


def rows_at(data: Data, split: str, rows: np.ndarray, context: int) -> np.ndarray:
    return rows_of(data, split, context).at(rows)
