"""Keeps a few very long conversations from setting the length of every training sequence.

The context must hold the longest conversation. Packed into sequences of that length, the short ones would fill only a
few, and a run would have only a few steps. So the short ones are packed as if they were alone, each long one gets a
sequence to itself, and only a batch that has a long one is as long as the context.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dataset import SPLITS, Dataset, Packed, PackedRows, Span, fitting_length, pack, whole_items

SHORTEST_CONTEXT = 128
GAP = 4  # an example is very long if it is this many times the length that all the usual ones fit in
MOST_LONG = 0.1  # the largest share of the examples that may count as very long


def rounded_context(inputs: int) -> int:
    """Returns the shortest multiple of 64 that holds an example with so many inputs."""
    return 64 * math.ceil((inputs + 1) / 64)


def usable_items(data: Dataset, split: str, context: int) -> Iterator[tuple[int, list[Span]]]:
    """Yields what `whole_items` does, but as this context leaves it: some examples are cut, and some are skipped."""
    for size, spans in whole_items(data, split):
        if size <= context:
            yield size, spans
        elif not data.is_pairs:
            start, length = spans[0]
            length = fitting_length(data.masks[split][start : start + length], context)
            if length > 1:
                yield length - 1, [(start, length)]


def usable_sizes(data: Dataset, context: int) -> list[int]:
    return [size for split in SPLITS for size, _ in usable_items(data, split, context)]


def usual_length(data: Dataset, context: int) -> int:
    """Returns the sequence length that holds all but the very long examples. If there are none, it is the context."""
    sizes = sorted(usable_sizes(data, context), reverse=True)
    for long_count in range(min(math.ceil(MOST_LONG * len(sizes)), len(sizes) - 1), 0, -1):
        usual = max(SHORTEST_CONTEXT, rounded_context(sizes[long_count]))
        if sizes[long_count - 1] > GAP * usual:
            return usual
    return context


def pack_apart(data: Dataset, split: str, context: int, usual: int) -> tuple[Packed, int]:
    """Returns the packed split, with the sequences of the usual length first, and the number of those."""
    items = list(usable_items(data, split, context))
    long_rows = [spans for size, spans in items if size > usual]
    long_starts = {start for spans in long_rows for start, _ in spans}

    short_rows = []
    if len(long_rows) < len(items):
        for row in pack(data, split, usual).rows:  # which would have the first turns of the long examples too
            spans = [(start, length) for start, length in row if start not in long_starts]
            if spans:
                short_rows.append(spans)

    together = pack(data, split, context)
    rows = short_rows + long_rows
    is_target = data.masks[split]
    most_targets = max(sum(int(is_target[start : start + length].sum()) for start, length in row) for row in rows)
    return Packed(rows, together.cut, together.skipped, most_targets), len(short_rows)


@dataclass
class RowsWithLongExamples(PackedRows):
    """Packed conversations whose batches have the `usual` length, unless they hold a very long example."""

    usual: int
    packed_apart: Packed
    short_rows: int

    def packed(self) -> Packed:
        return self.packed_apart

    def at(self, places: np.ndarray) -> np.ndarray:
        batch = super().at(places)
        if (places >= self.short_rows).any():
            return batch
        return np.ascontiguousarray(batch[:, :, : self.usual])
