"""A dataset as a run holds it: dataset.py's tokens with their tokenizer, their identity, and checks of both."""

import contextlib
import hashlib
import math
import shlex
import threading
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from config import UserError
from dataset import SPLITS, Dataset, Packed, Tokens, whole_items
from gptkiln.common.messages import program, say, say_once
from gptkiln.corpus.tokenizer import Tokenizer


def sample_of(tokens: Tokens) -> np.ndarray:
    """Returns all of a small split, or 2M tokens from across a large one, so that any dataset opens quickly."""
    length = min(len(tokens), 2**15)
    count = min(64, math.ceil(len(tokens) / max(1, length)))
    return tokens.read(np.linspace(0, len(tokens) - length, count, dtype=np.int64), length)


class Checksum:
    """A CRC of every byte of a dataset's shards. It is computed on a thread, so that training need not wait for it."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.value: int | None = None
        self.stamp = repr([(file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        self.thread = threading.Thread(target=self.compute, daemon=True)

    def compute(self) -> None:
        value = 0
        with contextlib.suppress(OSError):  # the files are mapped, so training goes on even if they were deleted
            for path in self.files:
                with path.open("rb") as file:
                    while block := file.read(2**22):
                        value = zlib.crc32(block, value)
            self.value = value

    def start(self) -> None:
        if self.value is None and self.thread.ident is None:
            self.thread.start()

    def to_store(self) -> dict[str, Any]:
        """Returns the checksum for a checkpoint. It waits only briefly, so early saves on huge data may lack it."""
        if self.thread.is_alive():
            self.thread.join(0.2)
        return {"crc32": self.value, "stamp": zlib.crc32(self.stamp.encode())}

    def matches(self, stored: Any) -> bool:
        """Compares with a stored checksum. Files whose sizes and times are unchanged are not read again."""
        if not isinstance(stored, dict) or stored.get("crc32") is None:
            return True
        if stored.get("stamp") == self.to_store()["stamp"]:
            self.value = stored["crc32"]
        else:
            self.compute()
        return self.value == stored["crc32"]


@dataclass(kw_only=True)
class Data(Dataset):
    tokenizer: Tokenizer
    origin: dict[str, Any] = field(default_factory=dict)  # the sources and flags that prepare.py was given
    checksum: Checksum = field(default_factory=lambda: Checksum([]))

    @property
    def parts(self) -> dict[str, tuple["Data", float]]:
        """The datasets that are evaluated apart, by name, each with its share of the mean."""
        return {"": (self, 1.0)}

    @property
    def chat_datasets(self) -> list["Data"]:
        return [data for data, _ in self.parts.values() if data.masks]

    def validate_on_training_data_if_need_be(self) -> None:
        if not len(self.splits["val"]):
            say_once(f"{self.path} has no validation split, so its val_loss is measured on the training data")
            for by_split in filter(None, (self.splits, self.masks, self.ends)):
                by_split["val"] = by_split["train"]  # type: ignore[index]

    def join_splits(self) -> None:
        """For --memorize: every conversation is then both trained on and checked."""
        ends = np.concatenate([self.ends["train"], self.ends["val"] + len(self.splits["train"])])
        masks = np.concatenate([self.masks[split] for split in SPLITS])
        self.ends, self.masks = dict.fromkeys(SPLITS, ends), dict.fromkeys(SPLITS, masks)
        self.splits = dict.fromkeys(SPLITS, Tokens([part for split in SPLITS for part in self.splits[split].parts]))

    def check_sample(self) -> None:
        for tokens in self.splits.values():
            self.check_ids(sample_of(tokens))

    def check_tokenizer(self, tokenizer: Tokenizer, model_name: str, may_grow: bool = False) -> None:
        """Refuses data from another tokenizer. With `may_grow`, it may have chat tokens that the model lacks."""
        if not tokenizer.extends(self.tokenizer) and self.tokenizer.extends(tokenizer):
            if not may_grow:
                raise UserError(
                    f"{model_name} has never seen the chat tokens in {self.path}; tune it on that data first"
                )
        elif not tokenizer.extends(self.tokenizer):
            beside = f"{self.path}-{Path(model_name).name}"  # not in its place, since a run may need the old data
            again = prepare_command(self.origin, tokenizer=model_name, vocab_size=None, out=beside)
            raise UserError(
                f"{self.path} was made with another tokenizer than that of {model_name}. Prepare it with:\n{again}"
            )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens themselves, so that it survives a move, a copy, and preparing the same text again."""
        digest = hashlib.sha256(self.tokenizer.fingerprint.encode())
        for tokens in self.splits.values():
            digest.update(b"%d" % len(tokens) + sample_of(tokens).astype("<u4").tobytes())
        return digest.hexdigest()[:16]


def prepare_command(origin: Any, **changes: object) -> str:
    """Returns the command that made a dataset, with some flags changed. `origin` is from a file, so is not trusted."""
    sources, given = (origin.get(key) if isinstance(origin, dict) else None for key in ("sources", "flags"))
    words = [*map(str, sources)] if isinstance(sources, list) else ["YOUR_TEXT"]
    given = given if isinstance(given, dict) else {}
    if isinstance(sources, list) and not origin.get("gptkiln"):  # version 0.1 made it, with other defaults
        given = {"val_from": "end", "vocab_size": None if "tokenizer" in given else 4096} | given
    for name, value in (given | changes).items():
        for item in value if isinstance(value, list) else [] if value is None else [value]:
            words += [f"--{name}", str(item)]
    return shlex.join([*program("prepare"), *words])


def say_what_was_cut(packed: Packed, context: int) -> None:
    if packed.cut or packed.skipped:
        say(
            f"at a context of {context:,}, {packed.cut:,} conversation(s) are cut after an earlier reply, and "
            f"{packed.skipped:,} are skipped, since their first reply does not fit; a larger --block_size keeps more"
        )


def context_for(data: Data, share: float) -> int:
    """Returns the shortest context, in multiples of 64 tokens, that holds this fraction of the examples whole."""
    lengths = [size + 1 for split in data.ends for size, _ in whole_items(data, split)]
    return 64 * int(np.ceil(np.quantile(lengths, share, method="higher") / 64))
