"""For --mix: several datasets, whose rows are interleaved in given proportions."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from config import UserError
from dataset import SPLITS, TextRows, Tokens, derive_seed
from gptkiln.corpus.opening import Checksum, Data


@dataclass(kw_only=True)
class Mixture(Data):
    """Several datasets with one tokenizer, for --mix. Its own `splits` are theirs joined, and serve only for sizes."""

    sets: dict[str, tuple[Data, float]]  # by its name in the log: each dataset, and its share of the training rows

    @property
    def parts(self) -> dict[str, tuple[Data, float]]:
        return self.sets

    def rows(self, split: str, length: int) -> TextRows:
        return MixedRows(self, split, length)

    def check_length(self, row_length: int, splits: tuple[str, ...] = SPLITS) -> None:
        for data, _ in self.sets.values():
            data.check_length(row_length, splits)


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
    parts = {name: (data, weight / sum(weights)) for name, data, weight in zip(names, sets, weights, strict=True)}
    path, tokenizer = Path(" + ".join(names)), fullest.tokenizer
    return Mixture(
        path=path, vocab_size=tokenizer.vocab_size, splits=splits, tokenizer=tokenizer, checksum=checksum, sets=parts
    )


class MixedRows(TextRows):
    """The rows of several datasets, interleaved."""

    data: Mixture

    def each(self) -> list[TextRows]:
        return [data.rows(self.split, self.length) for data, _ in self.data.sets.values()]

    def __len__(self) -> int:
        return sum(map(len, self.each()))

    def shuffled(self, seed: int, first: int, count: int) -> np.ndarray:
        """The first dataset takes evenly spaced slots in the order, in proportion to its weight.

        The next does the same with the slots that remain. So the number of sequences that a dataset has supplied by any
        point is known without replaying the run.
        """
        places, pieces, owners = list(range(count)), [], []
        shares = [max(1, round(weight * 2**20)) for _, weight in self.data.sets.values()]
        for number, rows in enumerate(self.each()):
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
        return max(rows.most_targets() for rows in self.each())
