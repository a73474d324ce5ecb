"""Combines several datasets into one for --mix, whose batches draw on each dataset in proportion to its weight.

A "row" is one training sequence, that is, one row of a batch.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from config import UserError
from dataset import SPLITS, TextRows, Tokens, derive_seed
from gptkiln.corpus.load import Checksum, Data


@dataclass(kw_only=True)
class Mixture(Data):
    """Several datasets with one tokenizer, for --mix.

    The mixture's `splits` are the datasets' splits concatenated. They serve only to count tokens, since batches come
    from `MixedRows`.
    """

    sets: dict[str, tuple[Data, float]]  # each dataset and its fraction of the sequences, by its name in the log

    @property
    def weighted_datasets(self) -> dict[str, tuple[Data, float]]:
        return self.sets

    def rows(self, split: str, length: int) -> TextRows:
        return MixedRows(self, split, length)

    def check_length(self, row_length: int, splits: tuple[str, ...] = SPLITS) -> None:
        for data, _ in self.sets.values():
            data.check_length(row_length, splits)


def log_name(data: Data, taken: Collection[str]) -> str:
    """Returns the name of a dataset in the log's columns, as in val_loss_NAME."""
    name = re.sub(r"[^\w.-]", "_", data.path.resolve().name)
    return f"{name}_{len(taken) + 1}" if name in taken else name


def mixture(datasets: list[Data], weights: list[float]) -> Mixture:
    """Mixes datasets that share a tokenizer."""
    names: list[str] = []
    # If any dataset has special tokens for chat, this one has them.
    with_largest_vocab = max(datasets, key=lambda data: (data.tokenizer.vocab_size, bool(data.masks)))
    for data in datasets:
        data.check_tokenizer(with_largest_vocab.tokenizer, str(with_largest_vocab.path))
        if data.is_pairs:
            raise UserError(
                f"{data.path} holds preference pairs, which cannot be mixed; prepare all the pairs together"
            )
        if data.masks and data.tokenizer.chat_template != with_largest_vocab.tokenizer.chat_template:
            raise UserError(
                f"{data.path} and {with_largest_vocab.path} have different chat templates; use one --tokenizer for both"
            )
        names.append(log_name(data, names))

    splits = {}
    for split in SPLITS:
        splits[split] = Tokens([part for data in datasets for part in data.splits[split].parts])
    checksum = Checksum([file for data in datasets for file in data.checksum.files])
    parts = {name: (data, weight / sum(weights)) for name, data, weight in zip(names, datasets, weights, strict=True)}
    path = Path(" + ".join(names))
    tokenizer = with_largest_vocab.tokenizer
    return Mixture(
        path=path, vocab_size=tokenizer.vocab_size, splits=splits, tokenizer=tokenizer, checksum=checksum, sets=parts
    )


class MixedRows(TextRows):
    """The sequences of several datasets, interleaved."""

    data: Mixture

    def per_dataset(self) -> list[TextRows]:
        return [data.rows(self.split, self.length) for data, _ in self.data.sets.values()]

    def __len__(self) -> int:
        return sum(map(len, self.per_dataset()))

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        """Returns `count` sequences, starting at position `first` in the order in which the run sees its sequences.

        Each position in that order is a slot. The first dataset takes evenly spaced slots, in proportion to its weight.
        The next dataset does the same with the slots that remain, and so on. So the number of sequences that a dataset
        has supplied by any point is known without replaying the run.
        """
        weights = [max(1, round(weight * 2**20)) for _, weight in self.data.sets.values()]
        free_slots = list(range(count))  # of this batch
        filled_slots = []  # in the order of the sequences in `sub_batches`
        sub_batches = []
        for index, sequences in enumerate(self.per_dataset()):
            # supplied[i] is how many sequences this dataset has supplied before the ith free slot.
            remaining_weight = sum(weights[index:])
            supplied = [(first + i) * weights[index] // remaining_weight for i in range(len(free_slots) + 1)]
            if supplied[-1] > supplied[0]:
                sub_batches.append(
                    sequences.shuffled(derive_seed(seed, index), supplied[0], supplied[-1] - supplied[0])
                )
            filled_slots += [slot for i, slot in enumerate(free_slots) if supplied[i + 1] > supplied[i]]
            free_slots = [slot for i, slot in enumerate(free_slots) if supplied[i + 1] == supplied[i]]
            first -= supplied[0]  # the next dataset counts only the slots that this one left

        if self.data.chat_datasets:
            sub_batches = [with_positions(sub_batch) for sub_batch in sub_batches]
        return np.concatenate(sub_batches, 1)[:, np.argsort(filled_slots)]

    def max_targets(self) -> int:
        return max(rows.max_targets() for rows in self.per_dataset())


def with_positions(batch: np.ndarray) -> np.ndarray:
    """Adds position ids to a batch of plain text, so that it can be joined with a batch of packed conversations.

    A (2, B, T) array of inputs and targets becomes (3, B, T). A batch that already has positions is unchanged.
    """
    if len(batch) == 3:
        return batch
    inputs, targets = batch
    return np.stack([inputs, targets, np.indices(inputs.shape)[1]])
