"""Several sets of data as one, for --mix. dataset.py takes each batch's rows from them in turns."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from checksum import Checksum
from messages import UserError
from shards import SPLITS, Data, Tokens


@dataclass
class Mixture(Data):
    """Several sets with one tokenizer, for --mix. Its own splits are theirs end to end, and serve only for sizes."""

    sets: dict[str, Data] = field(default_factory=dict)  # by the name that the log has for each
    weights: list[float] = field(default_factory=list)  # their shares of the training sequences, which add up to 1

    @property
    def chat_sets(self) -> list[Data]:
        return [data for data in self.sets.values() if data.masks]

    def check_length(self, context: int, splits: tuple[str, ...] = SPLITS) -> None:
        for data in self.sets.values():
            data.check_length(context, splits)


def mixture(sets: list[Data], weights: list[float]) -> Mixture:
    names: list[str] = []
    fullest = max(sets, key=lambda data: (data.tokenizer.vocab_size, bool(data.masks)))  # it has any chat markers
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
