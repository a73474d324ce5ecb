"""Packs several conversations into each row of a batch, so that little of the batch is padding.

dataset.py takes its rows of conversations from here. Positions restart at 0 with each conversation, and model.py builds
the attention mask from them, so that conversations cannot attend to one another. A preference pair stays in one row,
where its two replies share one copy of the prompt.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from messages import UserError, say
from ops import IGNORE
from token_data import Data

Span = tuple[int, int]  # where an example starts in its split, and how many of its tokens are used


@dataclass
class Packed:
    rows: list[list[Span]]
    cut: int  # examples that lost their later turns to the context
    skipped: int  # examples whose first reply ends beyond the context
    max_targets_per_row: int  # in any one row


def fitting_length(is_target: np.ndarray, context: int) -> int:
    """Returns the number of tokens up to the end of the last reply that fits the context whole, or 0 if none does."""
    following = np.append(is_target[1 : context + 2], False)[: context + 1]
    reply_ends = np.flatnonzero(is_target[: context + 1] & ~following)
    return int(reply_ends[-1]) + 1 if len(reply_ends) else 0


def shared_inputs(is_target: np.ndarray, start: int, length: int) -> int:
    """What a pair's second example need not repeat: its prompt but for the last token, whose target differs."""
    return max(0, int(is_target[start : start + length].argmax()) - 1)


def whole_items(data: Data, split: str) -> Iterator[tuple[int, list[Span]]]:
    """Yields each example, or each pair of them, with the number of inputs that it has."""
    ends = data.ends[split].tolist()
    spans = [(start, end - start) for start, end in zip([0, *ends], ends, strict=False)]
    if not data.is_pairs:
        return ((length - 1, [(start, length)]) for start, length in spans)
    pairs = zip(spans[::2], spans[1::2], strict=True)
    return ((a[1] + b[1] - 2 - shared_inputs(data.masks[split], *b), [a, b]) for a, b in pairs)


def pack(data: Data, split: str, context: int) -> Packed:
    """Best-fit decreasing: longest first, each example goes into the fullest row that has room for it."""
    if (split, context) in data.packed:
        return data.packed[split, context]
    is_target, ends = data.masks[split], data.ends[split].tolist()
    items, cut = list[tuple[int, list[Span]]](), 0  # what stays together, with the room that it takes
    for size, spans in whole_items(data, split):
        if data.is_pairs:
            items += [(size, spans)] * (size <= context)
        elif (length := fitting_length(is_target[(start := spans[0][0]) : start + size + 1], context)) > 1:
            items.append((length - 1, [(start, length)]))
            cut += bool(is_target[start + length : start + size + 1].any())
    if not items:
        raise UserError(
            f"no reply in the {split} split of {data.path} ends within {context:,} tokens; raise --block_size"
        )

    rows: list[list[Span]] = []
    rows_with_room: dict[int, list[int]] = {}  # by how much room they have
    rooms: list[int] = []  # that table's keys, in order
    for size, spans in sorted(items, key=lambda item: -item[0]):
        if (at := bisect.bisect_left(rooms, size)) < len(rooms):
            room, number = rooms[at], rows_with_room[rooms[at]].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        else:
            room, number = context, len(rows)
            rows.append([])
        rows[number] += spans
        if (room := room - size) not in rows_with_room:
            bisect.insort(rooms, room)
        rows_with_room.setdefault(room, []).append(number)
    max_targets_per_row = max(
        sum(int(is_target[start + 1 : start + length].sum()) for start, length in row) for row in rows
    )
    skipped = len(ends) // (1 + data.is_pairs) - len(items)
    data.packed[split, context] = Packed(rows, cut, skipped, max_targets_per_row)
    return data.packed[split, context]


def say_what_was_cut(packed: Packed, context: int) -> None:
    if packed.cut or packed.skipped:
        say(
            f"at a context of {context:,}, {packed.cut:,} conversation(s) are cut after an earlier reply, and "
            f"{packed.skipped:,} are skipped, since their first reply does not fit; a larger --block_size keeps more"
        )


def batch_of(data: Data, split: str, numbers: np.ndarray, context: int) -> np.ndarray:
    """Returns the tensors of a `dataset.Batch` of these rows, stacked: (3, len(numbers), context), or 4 for pairs."""
    batch, rows = np.zeros((4, len(numbers), context), np.int64), pack(data, split, context).rows
    batch[1], first_example = IGNORE, len(data.ends["train"]) * (split == "val")
    for (inputs, targets, positions, examples), number in zip(batch.transpose(1, 0, 2), numbers.tolist(), strict=True):
        filled = 0
        for order, (start, length) in enumerate(rows[number]):
            skip = shared_inputs(data.masks[split], start, length) if data.is_pairs and order % 2 else 0
            ids = data.check_ids(data.splits[split].read(np.array([start + skip]), length - skip)[0])
            place = slice(filled, filled := filled + len(ids) - 1)
            inputs[place], positions[place] = ids[:-1], np.arange(skip, length - 1)
            targets[place] = np.where(data.masks[split][start + skip + 1 : start + length], ids[1:], IGNORE)
            examples[place] = first_example + np.searchsorted(data.ends[split], start, "right") if data.is_pairs else 0
    return batch[: 3 + data.is_pairs]


def context_for(data: Data, share: float) -> int:
    """Returns the shortest context, in multiples of 64 tokens, that holds this fraction of the examples whole."""
    lengths = [size + 1 for split in data.ends for size, _ in whole_items(data, split)]
    return 64 * int(np.ceil(np.quantile(lengths, share, method="higher") / 64))
