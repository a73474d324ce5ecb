"""Packs several conversations into each row of a batch, so that little of the batch is padding.

dataset.py takes its rows of conversations from here. Positions restart at 0 with each conversation, and model.py builds
the attention mask from them, so that conversations cannot attend to one another.
"""

import bisect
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


def pack(data: Data, split: str, context: int) -> Packed:
    """Best-fit decreasing: longest first, each example goes into the fullest row that has room for it."""
    if (split, context) in data.packed:
        return data.packed[split, context]
    is_target, ends = data.masks[split], data.ends[split].tolist()
    spans, cut = list[Span](), 0
    for start, end in zip([0, *ends], ends, strict=False):
        if (length := fitting_length(is_target[start:end], context)) > 1:
            spans.append((start, length))
            cut += bool(is_target[start + length : end].any())
    if not spans:
        raise UserError(
            f"no reply in the {split} split of {data.path} ends within {context:,} tokens; raise --block_size"
        )

    rows: list[list[Span]] = []
    rows_with_room: dict[int, list[int]] = {}  # by how much room they have
    rooms: list[int] = []  # that table's keys, in order
    for start, length in sorted(spans, key=lambda span: -span[1]):
        if (at := bisect.bisect_left(rooms, length - 1)) < len(rooms):
            room, number = rooms[at], rows_with_room[rooms[at]].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        else:
            room, number = context, len(rows)
            rows.append([])
        rows[number].append((start, length))
        if (room := room - (length - 1)) not in rows_with_room:
            bisect.insort(rooms, room)
        rows_with_room.setdefault(room, []).append(number)
    max_targets_per_row = max(
        sum(int(is_target[start + 1 : start + length].sum()) for start, length in row) for row in rows
    )
    data.packed[split, context] = Packed(rows, cut, len(ends) - len(spans), max_targets_per_row)
    return data.packed[split, context]


def say_what_was_cut(packed: Packed, context: int) -> None:
    if packed.cut or packed.skipped:
        say(
            f"at a context of {context:,}, {packed.cut:,} conversation(s) are cut after an earlier reply, and "
            f"{packed.skipped:,} are skipped, since their first reply does not fit; a larger --block_size keeps more"
        )


def batch_of(data: Data, split: str, numbers: np.ndarray, context: int) -> np.ndarray:
    """Returns a (3, len(numbers), context) array: the inputs, the targets and the positions of these rows."""
    batch, rows = np.zeros((3, len(numbers), context), np.int64), pack(data, split, context).rows
    batch[1] = IGNORE
    for (inputs, targets, positions), number in zip(batch.transpose(1, 0, 2), numbers.tolist(), strict=True):
        filled = 0
        for start, length in rows[number]:
            ids = data.check_ids(data.splits[split].read(np.array([start]), length)[0])
            place = slice(filled, filled := filled + length - 1)
            inputs[place], positions[place] = ids[:-1], np.arange(length - 1)
            targets[place] = np.where(data.masks[split][start + 1 : start + length], ids[1:], IGNORE)
    return batch


def context_for(data: Data, share: float) -> int:
    """Returns the shortest context, in multiples of 64 tokens, that holds this fraction of the examples whole."""
    lengths = np.concatenate([np.diff(ends, prepend=0) for ends in data.ends.values()])
    return 64 * int(np.ceil(np.quantile(lengths, share, method="higher") / 64))
