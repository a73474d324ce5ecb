"""Keeps a few very long conversations from setting the length of every training sequence.

The context length must be enough for the longest conversation. If the short conversations were packed into sequences of
that length, they would fill only a few sequences, and a training run would have only a few steps.

So the short conversations are packed into shorter sequences, whose length is called the "usual length". Each very long
conversation gets a sequence to itself, and only a batch that contains such a sequence has the full context length.

As in dataset.py, a "row" is one packed sequence, and a "span" is an example's start and length among its split's
tokens. An "item" is what is packed as a unit: one example, or both examples of a preference pair. An item's "size" is
its number of input tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dataset import SPLITS, Dataset, Packed, PackedRows, Span, fitting_length, pack, whole_items

SHORTEST_CONTEXT = 128
VERY_LONG_FACTOR = 4  # an example is very long if it is more than this many times the usual length
MAX_VERY_LONG_FRACTION = 0.1  # the largest share of the examples that may count as very long


def rounded_context(input_tokens: int) -> int:
    """Returns the smallest multiple of 64 that holds an example's input tokens and its last target token."""
    return 64 * math.ceil((input_tokens + 1) / 64)


def usable_items(data: Dataset, split: str, context: int) -> Iterator[tuple[int, list[Span]]]:
    """Yields each item's size and spans, after fitting the item to the context length.

    A conversation that is too long loses its later turns, and is skipped if not even its first reply fits. A preference
    pair that is too long is skipped.
    """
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
    """Returns the sequence length that holds all but the very long examples, or `context` if none is very long."""
    sizes = sorted(usable_sizes(data, context), reverse=True)
    for long_count in range(min(math.ceil(MAX_VERY_LONG_FRACTION * len(sizes)), len(sizes) - 1), 0, -1):
        usual = max(SHORTEST_CONTEXT, rounded_context(sizes[long_count]))
        if sizes[long_count - 1] > VERY_LONG_FACTOR * usual:
            return usual
    return context


def pack_apart(data: Dataset, split: str, context: int, usual: int) -> tuple[Packed, int]:
    """Packs the short examples into rows of the `usual` length, and gives each very long example its own row.

    Returns the packed split, in which the short rows come first, and the number of short rows.
    """
    items = list(usable_items(data, split, context))
    long_rows = [spans for size, spans in items if size > usual]
    long_starts = {start for spans in long_rows for start, _ in spans}

    short_rows = []
    if len(long_rows) < len(items):
        for row in pack(data, split, usual).rows:
            # `pack` also includes the first turns of the very long examples, so those spans are removed here.
            spans = [(start, length) for start, length in row if start not in long_starts]
            if spans:
                short_rows.append(spans)

    packed_at_full_context = pack(data, split, context)
    rows = short_rows + long_rows
    is_target = data.masks[split]
    max_targets = max(sum(int(is_target[start : start + length].sum()) for start, length in row) for row in rows)
    return Packed(rows, packed_at_full_context.cut, packed_at_full_context.skipped, max_targets), len(short_rows)


@dataclass
class RowsWithLongExamples(PackedRows):
    """Packed conversations whose batches have the usual length, unless a batch holds a very long example."""

    usual_length: int
    packed_apart: Packed  # from `pack_apart`: the short rows, and then one row for each very long example
    short_row_count: int

    def packed(self) -> Packed:
        return self.packed_apart

    def at(self, row_indices: np.ndarray) -> np.ndarray:
        """Returns the batch of the rows with these indices. If all of them are short, the excess padding is cut off."""
        batch = super().at(row_indices)
        if (row_indices >= self.short_row_count).any():
            return batch
        return np.ascontiguousarray(batch[:, :, : self.usual_length])
