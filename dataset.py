"""The data loader: it memory-maps the token shards that prepare.py wrote, orders their rows, and makes each batch.

A row is one sequence of a batch. Text is cut into rows of equal length, and conversations are packed several to a row.
`epoch_order` decides the order of the rows. A batch depends only on the seed and on its position in the run, so there
is no loader state to save.
"""

import bisect
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from config import TrainingConfig, UserError
from model import IGNORE

SPLITS = ("train", "val")
# A shard has llm.c's format: a header of 256 int32 (a magic number, a version, the token count, zeros), then the ids.
HEADER_BYTES = 1024
SHARD_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
PAGE = 4096  # an epoch's order is computed this many rows at a time


@dataclass(frozen=True)
class Batch:
    """Tensors that are each (B, T). It unpacks into those that it has: `inputs, targets = batch`."""

    inputs: Tensor
    targets: Tensor  # the token after each input, or IGNORE
    positions: Tensor | None = None  # only where a row holds several examples: they restart at 0 with each
    examples: Tensor | None = None  # only for pairs: each token's example, even if chosen and odd if rejected
    advantages: Tensor | None = None  # only under --reward: how much better each token's reply was than the others

    def tensors(self) -> dict[str, Tensor]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: tensor for name, tensor in values.items() if tensor is not None}

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.tensors().values())

    def split(self, rows: int) -> list["Batch"]:
        parts = {name: tensor.split(rows) for name, tensor in self.tensors().items()}
        return [Batch(**{name: parts[name][number] for name in parts}) for number in range(len(parts["inputs"]))]

    def count(self) -> Tensor:
        """How much it weighs in a mean loss: its number of targets, or of pairs."""
        return self.counted

    @cached_property
    def counted(self) -> Tensor:
        if self.examples is not None:
            return ((self.examples % 2).diff() == 1).sum()  # each step from a chosen to a rejected reply
        return (self.targets != IGNORE).sum()


# The files


def map_file(path: Path, number: int) -> np.ndarray:
    """Returns the bytes of a split's `number`th file as an array. The system reads only the parts that are used."""
    size = path.stat().st_size
    if not size:
        return np.zeros(0, np.uint8)
    if number < 100:
        return np.asarray(np.memmap(path, np.uint8, "r"))
    # NumPy keeps each mapped file open, and a process may be allowed only 256 of those. torch closes it.
    return torch.from_file(str(path), size=size, dtype=torch.uint8).numpy()


def map_shard(path: Path, number: int) -> np.ndarray:
    content = map_file(path, number)
    magic, version, count = np.frombuffer(content[:12].tobytes().ljust(12, b"\0"), "<i4").tolist()
    dtype = SHARD_DTYPES.get((magic, version))
    if not dtype:
        raise UserError(f"{path} is damaged, or a shard of an unknown version; get or prepare it again")
    if count < 0 or len(content) != HEADER_BYTES + count * np.dtype(dtype).itemsize:
        raise UserError(f"{path} is cut short or damaged: {len(content):,} bytes for {count:,} ids. Get it again")
    return content[HEADER_BYTES:].view(dtype)


class Tokens:
    """A split's memory-mapped shards, read as one sequence."""

    def __init__(self, parts: list[np.ndarray]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Returns (len(starts), length) ids. A row may run from one shard into the next."""
        rows = np.empty((len(starts), length), np.int64)
        shards = np.searchsorted(self.starts, starts, "right") - 1
        offsets = starts - self.starts[shards]
        for unfilled, shard, offset in zip(rows, shards.tolist(), offsets.tolist(), strict=True):
            while len(unfilled):
                piece = self.parts[shard][offset : offset + len(unfilled)]
                unfilled[: len(piece)] = piece
                unfilled = unfilled[len(piece) :]
                shard += 1
                offset = 0
        return rows


@dataclass(kw_only=True)
class Dataset:
    """The tokens of a "train" and a "val" split."""

    path: Path
    vocab_size: int
    splits: dict[str, Tokens]
    # Only for conversations, by split:
    masks: dict[str, np.ndarray] = field(default_factory=dict)  # whether each token is a target
    ends: dict[str, np.ndarray] = field(default_factory=dict)  # where each example ends
    is_pairs: bool = False  # the examples alternate: a chosen reply, then a rejected one
    packed: dict[tuple[str, int], "Packed"] = field(default_factory=dict)  # what `pack` has worked out so far

    def rows(self, split: str, length: int) -> "TextRows":
        return (PackedRows if self.masks else TextRows)(self, split, length)

    def check_ids(self, ids: np.ndarray) -> np.ndarray:
        """Checks the ids on the CPU, where a bad one gives a message. On a GPU it would trip a device-side assert."""
        if ids.size and ids.max() >= self.vocab_size:
            raise UserError(
                f"{self.path} holds id {ids.max():,}, and its vocabulary has only {self.vocab_size:,}. "
                "Prepare it again, or correct --tokenizer or --token_dtype"
            )
        return ids

    def check_length(self, row_length: int, splits: tuple[str, ...] = SPLITS) -> None:
        tokens, split = min((len(self.splits[split]), split) for split in splits)
        if tokens <= row_length and not self.masks:
            raise UserError(
                f"the {split} split of {self.path} has {tokens:,} tokens, and a context of {row_length:,} needs "
                f"{row_length + 1:,}. Lower --block_size, or prepare more text"
            )


def open_dataset(folder: Path) -> Dataset:
    """Opens a folder that prepare.py wrote. Its meta.json lists each split's shards, with their numbers of tokens."""
    meta = json.loads((folder / "meta.json").read_bytes())
    data = Dataset(path=folder, vocab_size=meta["vocab_size"], splits={}, is_pairs=meta.get("format") == "preference")
    for split in SPLITS:
        parts: list[np.ndarray] = []
        for name, count in meta[split]["shards"].items():
            path = folder / name
            shard = map_shard(path, len(parts)) if path.exists() else None
            if shard is None or len(shard) != count:
                raise UserError(f"{path} is missing, or is not the shard in meta.json; prepare the data again")
            parts.append(shard)
        data.splits[split] = Tokens(parts or [np.zeros(0, np.uint16)])
        if meta.get("chat"):
            masks = folder / f"{split}.mask"
            ends = folder / f"{split}.ends"
            data.ends[split] = np.fromfile(ends, "<i8")
            lengths = np.diff(data.ends[split], prepend=0)
            is_whole = (lengths > 0).all() and lengths.sum() == len(data.splits[split]) == masks.stat().st_size
            if not is_whole or (data.is_pairs and len(lengths) % 2):
                raise UserError(f"{masks} or {ends} is damaged; prepare the data again")
            data.masks[split] = map_file(masks, 0).view(bool)
    return data


# Rows of text, and their order


@dataclass
class TextRows:
    """A split as rows of `length` tokens. Its methods are all that training asks of any kind of data.

    They return rows as one array, with the tensors of a `Batch` stacked in order, so that it takes one copy to a GPU.
    """

    data: Dataset
    split: str
    length: int

    def __len__(self) -> int:
        """The rows in one epoch. One is given up, to leave room for the epoch's offset."""
        return max(1, len(self.data.splits[self.split]) // self.length - 1)

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        """Returns the run's rows `first` to `first + count`. Each epoch cuts the text at an offset of its own."""
        offsets = min(self.length, len(self.data.splits[self.split]) - len(self) * self.length)
        order = epoch_order(len(self), seed, first, count)
        return self.at(np.concatenate([numbers * self.length + key % offsets for numbers, key in order]))

    def evenly_spaced(self, count: int) -> np.ndarray:
        """For evaluation: where up to `count` rows from all over the split begin. They are always the same ones."""
        whole_rows = (len(self.data.splits[self.split]) - 1) // self.length
        return evenly(whole_rows, count) * self.length

    def at(self, places: np.ndarray) -> np.ndarray:
        """Returns a (2, len(places), length) array: the inputs, and the targets, which are one token later."""
        rows = self.data.check_ids(self.data.splits[self.split].read(places, self.length + 1))
        return np.stack([rows[:, :-1], rows[:, 1:]])

    def in_batches(self, places: np.ndarray, size: int) -> Iterator[np.ndarray]:
        return (self.at(places[first : first + size]) for first in range(0, len(places), size))

    def max_targets(self) -> int:
        """The most targets in any one row."""
        return self.length


def batches(rows: TextRows, seed: int, count: int, first: int = 0, stride: int | None = None) -> Iterator[np.ndarray]:
    """Yields batches of `count` shuffled rows forever. With `stride`, each is a rank's slice of a global batch."""
    return (rows.shuffled(seed, position, count) for position in itertools.count(first, stride or count))


def evenly(items: int, count: int) -> np.ndarray:
    """Returns up to `count` evenly spaced indices below `items`."""
    count = min(count, items)
    return np.arange(count) * items // count


def epoch_order(items: int, seed: int, first: int, count: int) -> Iterator[tuple[np.ndarray, int]]:
    """The data order. Each epoch is a permutation of range(items), and the epochs follow one another without end.

    Yields (indices, the epoch's seed) in chunks, which together cover `count` sequences of that order from `first`.
    """
    position = first
    while position < first + count:
        epoch, index = divmod(position, items)
        key = derive_seed(seed, epoch)
        page, start = divmod(index, PAGE)
        still_needed = first + count - position
        order = permuted(items, key, page)[start : start + still_needed]
        yield order, key
        position += len(order)


@lru_cache(maxsize=8)
def permuted(count: int, key: int, page: int) -> np.ndarray:
    """Returns one page of a random permutation of range(count), without ever holding the whole permutation.

    It is a Feistel network, applied again to each value until that falls within the range.
    """
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = np.arange(page * PAGE, min((page + 1) * PAGE, count), dtype=np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left = values[outside] >> half
        right = values[outside] & mask
        for turn in range(6):
            left, right = right, left ^ (scramble(right, key + turn) & mask)
        values[outside] = (left << half) | right
        outside = values >= count
    return values.astype(np.int64)


def scramble(values: np.ndarray, *keys: int) -> np.ndarray:
    """Hashes integers with SplitMix64's finaliser, since NumPy's generators may change between releases."""
    for key in keys:
        values = values + np.uint64((key + 0x9E3779B97F4A7C15) % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def derive_seed(*keys: int) -> int:
    return int(scramble(np.zeros(1, np.uint64), *keys)[0])


# Rows of conversations


class PackedRows(TextRows):
    """Conversations, several to a row, so that little of a batch is padding.

    Positions restart at 0 with each, and model.py makes the attention mask from them, so that none sees another. A
    preference pair stays in one row, where its two replies share one copy of the prompt.
    """

    def packed(self) -> "Packed":
        return pack(self.data, self.split, self.length)

    def __len__(self) -> int:
        return len(self.packed().rows)

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        return self.at(np.concatenate([numbers for numbers, _ in epoch_order(len(self), seed, first, count)]))

    def evenly_spaced(self, count: int) -> np.ndarray:
        return evenly(len(self), count)

    def at(self, places: np.ndarray) -> np.ndarray:
        """Returns (3, len(places), length) inputs, targets and positions. For pairs, the examples are a fourth."""
        data = self.data
        rows = self.packed().rows
        tokens = data.splits[self.split]
        is_target = data.masks[self.split]
        first_example = len(data.ends["train"]) if self.split == "val" else 0  # the splits share one numbering
        batch = np.zeros((4, len(places), self.length), np.int64)
        inputs, targets, positions, examples = batch
        targets[:] = IGNORE  # which is what the padding keeps

        for row, place in enumerate(places.tolist()):
            filled = 0
            for order, (start, length) in enumerate(rows[place]):
                is_rejected_reply = data.is_pairs and order % 2 == 1
                skip = shared_inputs(is_target, start, length) if is_rejected_reply else 0
                ids = data.check_ids(tokens.read(np.array([start + skip]), length - skip)[0])
                columns = slice(filled, filled + len(ids) - 1)
                filled = columns.stop
                inputs[row, columns] = ids[:-1]
                targets[row, columns] = np.where(is_target[start + skip + 1 : start + length], ids[1:], IGNORE)
                positions[row, columns] = np.arange(skip, length - 1)
                if data.is_pairs:
                    examples[row, columns] = first_example + np.searchsorted(data.ends[self.split], start, "right")
        return batch if data.is_pairs else batch[:3]

    def max_targets(self) -> int:
        return self.packed().max_targets


Span = tuple[int, int]  # where an example starts in its split, and how many of its tokens are used
Item = tuple[int, list[Span]]  # an example, or a pair that must share a row, with the number of its inputs


@dataclass
class Packed:
    rows: list[list[Span]]
    cut: int  # examples that lost their later turns to the row's length
    skipped: int  # examples whose first reply ends beyond the row
    max_targets: int  # in any one row


def fitting_length(is_target: np.ndarray, row_length: int) -> int:
    """Returns the number of tokens up to the end of the last reply that fits in a row whole, or 0 if none does."""
    following = np.append(is_target[1 : row_length + 2], False)[: row_length + 1]
    reply_ends = np.flatnonzero(is_target[: row_length + 1] & ~following)
    return int(reply_ends[-1]) + 1 if len(reply_ends) else 0


def shared_inputs(is_target: np.ndarray, start: int, length: int) -> int:
    """What a pair's second example need not repeat: its prompt but for the last token, whose target differs."""
    return max(0, int(is_target[start : start + length].argmax()) - 1)


def whole_items(data: Dataset, split: str) -> Iterator[Item]:
    """Yields each example, or each pair of them, before any is cut to fit a row."""
    bounds = [0, *data.ends[split].tolist()]
    spans = [(start, end - start) for start, end in itertools.pairwise(bounds)]
    if not data.is_pairs:
        for start, length in spans:
            yield length - 1, [(start, length)]  # the last token is only a target
        return
    for chosen, rejected in zip(spans[::2], spans[1::2], strict=True):
        inputs = (chosen[1] - 1) + (rejected[1] - 1) - shared_inputs(data.masks[split], *rejected)
        yield inputs, [chosen, rejected]


def best_fit_decreasing(items: list[Item], row_length: int) -> list[list[Span]]:
    """Packs items into rows. Longest first, each goes into the fullest row that has room for it."""
    rows: list[list[Span]] = []
    rows_with_room: dict[int, list[int]] = {}  # the rows' numbers, by how much room they have
    rooms: list[int] = []  # that dictionary's keys, in order
    for size, spans in sorted(items, key=lambda item: -item[0]):
        tightest = bisect.bisect_left(rooms, size)
        if tightest < len(rooms):
            room = rooms[tightest]
            number = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room]
                del rooms[tightest]
        else:
            room = row_length
            number = len(rows)
            rows.append([])
        rows[number] += spans
        room -= size
        if room not in rows_with_room:
            bisect.insort(rooms, room)
            rows_with_room[room] = []
        rows_with_room[room].append(number)
    return rows


def pack(data: Dataset, split: str, row_length: int) -> Packed:
    """Packs a split into rows. A conversation that is too long loses its later turns, and such a pair is skipped."""
    if (split, row_length) in data.packed:
        return data.packed[split, row_length]
    is_target = data.masks[split]
    items: list[Item] = []
    cut = 0
    skipped = 0
    for size, spans in whole_items(data, split):
        if data.is_pairs:
            if size <= row_length:
                items.append((size, spans))
            else:
                skipped += 1
            continue
        start, whole_length = spans[0]
        length = fitting_length(is_target[start : start + whole_length], row_length)
        if length <= 1:
            skipped += 1
            continue
        items.append((length - 1, [(start, length)]))
        if is_target[start + length : start + whole_length].any():
            cut += 1
    if not items:
        raise UserError(
            f"no reply in the {split} split of {data.path} ends within {row_length:,} tokens; raise --block_size"
        )

    def count_targets(row: list[Span]) -> int:
        return sum(int(is_target[start + 1 : start + length].sum()) for start, length in row)

    rows = best_fit_decreasing(items, row_length)
    data.packed[split, row_length] = Packed(rows, cut, skipped, max(map(count_targets, rows)))
    return data.packed[split, row_length]


# The default data


def last_prepared() -> Path | None:
    found = max(Path("data").glob("*/meta.json"), key=lambda meta: meta.stat().st_mtime_ns, default=None)
    return found.parent if found else None


def default_data() -> Path:
    """Returns the dataset that was prepared last. If there is none, it first prepares the built-in corpus."""
    if not last_prepared():
        print("no data under data/, so preparing the built-in corpus: Python's standard library", file=sys.stderr)
        subprocess.run([sys.executable, Path(__file__).with_name("prepare.py"), "stdlib"], stdout=2, check=False)
    path = last_prepared()
    if not path:
        raise UserError("there is no data; make some with `python prepare.py SOURCE`")
    print(f"using {path}, the newest dataset under data/; --data names any other", file=sys.stderr)
    return path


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
        """Yields (B, T) inputs and targets from the default data forever. A memory map needs no `num_workers`."""
        if split not in SPLITS:
            raise UserError(f"split is {split!r}; it must be 'train' or 'val'")
        data = open_dataset(default_data())
        if data.masks:
            raise UserError(f"{data.path} holds conversations; dataset.batches gives them with their positions")
        data.check_length(max_seq_len, (split,))
        for rows in batches(data.rows(split, max_seq_len), TrainingConfig.seed, batch_size):
            inputs, targets = torch.from_numpy(rows).to(device)
            yield inputs, targets
