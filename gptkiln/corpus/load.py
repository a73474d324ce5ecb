"""Opens a prepared folder, or another trainer's .bin files, as `Data`: tokens with a tokenizer.

A prepared folder is one that prepare.py wrote. `context` is the context length in tokens. A "row" is one training
sequence, that is, one row of a batch, and `TextRows` (in dataset.py) serves a split as such sequences. Only
conversations have `masks`, which mark the tokens that the loss is computed on.
"""

import contextlib
import hashlib
import math
import pickle
import re
import threading
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import dataset
from config import UserError
from dataset import SPLITS, Dataset, TextRows, Tokens, whole_items
from gptkiln.common.messages import first_line, say, say_once
from gptkiln.corpus import fields, long_examples, shards
from gptkiln.corpus.shards import (
    finish_interrupted_install,
    is_prepared,
    own_files,
    prepare_command,
    read_meta,
    stored_tokenizer,
)
from gptkiln.corpus.tokenizer import Tokenizer, from_chars, gpt2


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
        # The files' sizes and modification times. While these stay the same, the files need not be read again.
        self.stamp = repr([(file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        self.thread = threading.Thread(target=self.compute, daemon=True)

    def compute(self) -> None:
        value = 0
        with contextlib.suppress(OSError):  # the files are memory-mapped, so training goes on even if they were deleted
            for path in self.files:
                with path.open("rb") as file:
                    while block := file.read(2**22):
                        value = zlib.crc32(block, value)
            self.value = value

    def start(self) -> None:
        if self.value is None and self.thread.ident is None:
            self.thread.start()

    def to_store(self) -> dict[str, Any]:
        """Returns the checksum, to be saved in a checkpoint.

        This waits only briefly for the thread, so in early checkpoints of a run on a huge dataset "crc32" may be None.
        """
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
    """A dataset's tokens, with its tokenizer and where it came from."""

    tokenizer: Tokenizer
    origin: dict[str, Any] = field(default_factory=dict)  # the sources and flags that prepare.py was given
    checksum: Checksum = field(default_factory=lambda: Checksum([]))
    # Whether the user's validation files are trained on too, which is so only when resuming a run from before version
    # 0.4.
    trains_on_val_files: bool = False
    # Whether very long conversations get sequences of their own (see long_examples.py). A resumed run keeps the choice
    # that it began with.
    packs_long_examples_apart: bool = False
    usual_length_cache: dict[int, int] = field(default_factory=dict)  # by context length
    long_example_cache: dict[tuple[str, int], TextRows] = field(default_factory=dict)  # by split and context length

    @property
    def weighted_datasets(self) -> dict[str, tuple["Data", float]]:
        """The datasets in a mixture, by name, each with its weight in the mean loss. A single dataset is one part."""
        return {"": (self, 1.0)}

    @property
    def chat_datasets(self) -> list["Data"]:
        return [data for data, _ in self.weighted_datasets.values() if data.masks]

    @property
    def is_prompts(self) -> bool:
        """Whether the data holds prompts with no replies, for reinforcement learning."""
        return self.origin.get("format") == "prompts"

    def usual_length(self, context: int) -> int:
        """Returns the sequence length of most batches.

        It equals `context`, unless a few conversations are far longer than the rest. Then only the batches that hold
        those conversations are as long as `context`.
        """
        if not (self.masks and self.packs_long_examples_apart):
            return context
        if context not in self.usual_length_cache:
            self.usual_length_cache[context] = long_examples.usual_length(self, context)
        return self.usual_length_cache[context]

    def rows(self, split: str, length: int) -> TextRows:
        """Returns a split as training sequences of up to `length` tokens."""
        usual_length = self.usual_length(length)
        if usual_length == length:
            return super().rows(split, length)
        if (split, length) not in self.long_example_cache:
            packed, short_sequence_count = long_examples.pack_apart(self, split, length, usual_length)
            sequences = long_examples.RowsWithLongExamples(
                self, split, length, usual_length, packed, short_sequence_count
            )
            self.long_example_cache[split, length] = sequences
        return self.long_example_cache[split, length]

    def training_tokens(self, context: int) -> int:
        """Returns the tokens in one epoch, from which the number of training steps is computed.

        Examples that are longer than `usual_length` are not counted.
        """
        total = 0
        for data, _ in self.weighted_datasets.values():
            usual_length = data.usual_length(context)
            if not data.masks or (not data.is_pairs and np.diff(data.ends["train"], prepend=0).max() <= usual_length):
                total += len(data.splits["train"])
                continue
            for size, spans in long_examples.usable_items(data, "train", context):
                if size <= usual_length:
                    total += sum(length for _, length in spans)
        return max(1, total)

    def use_train_if_val_is_empty(self) -> None:
        if not len(self.splits["val"]):
            say_once(f"{self.path} has no validation split, so its val_loss is measured on the training data")
            self.validate_on_training_data()

    def validate_on_training_data(self) -> None:
        self.splits["val"] = self.splits["train"]
        if self.masks:
            self.masks["val"] = self.masks["train"]
            self.ends["val"] = self.ends["train"]

    def train_and_validate_on_all(self, include_validation_files: bool) -> None:
        """Joins the splits of conversations, so that each conversation is both trained on and validated on.

        If the validation split came from files that the user gave, it is left out of both training and validation,
        unless `include_validation_files` is true.
        """
        self.trains_on_val_files = include_validation_files
        flags = self.origin.get("flags")
        has_validation_files = self.origin.get("own_validation") or (isinstance(flags, dict) and flags.get("val"))
        if has_validation_files and not include_validation_files:
            say(f"the validation files of {self.path} are not trained on; eval.py --data scores the model on them")
            self.validate_on_training_data()
            return

        ends = np.concatenate([self.ends["train"], self.ends["val"] + len(self.splits["train"])])
        masks = np.concatenate([self.masks["train"], self.masks["val"]])
        tokens = Tokens(self.splits["train"].parts + self.splits["val"].parts)
        self.ends = dict.fromkeys(SPLITS, ends)
        self.masks = dict.fromkeys(SPLITS, masks)
        self.splits = dict.fromkeys(SPLITS, tokens)

    def refuse_prompts(self) -> None:
        if self.is_prompts:
            raise UserError(f"{self.path} holds prompts with no replies, which are for train.py's --reward")

    def check_sample(self) -> None:
        """Checks that a sample of the ids lies within the vocabulary."""
        for tokens in self.splits.values():
            self.check_ids(sample_of(tokens))

    def check_tokenizer(self, tokenizer: Tokenizer, model_name: str, may_grow: bool = False) -> None:
        """Raises a UserError unless this data was encoded with the model's `tokenizer`.

        With `may_grow`, the data's vocabulary may also have special tokens for chat that the model's lacks, since the
        caller will enlarge the model's embedding.
        """
        if tokenizer.extends(self.tokenizer):
            return
        if self.tokenizer.extends(tokenizer):
            if may_grow:
                return
            raise UserError(f"{model_name} has never seen the chat tokens in {self.path}; tune it on that data first")
        new_folder = f"{self.path}-{Path(model_name).name}"  # a run may still need the old data
        command = prepare_command(self.origin, tokenizer=model_name, vocab_size=None, out=new_folder)
        raise UserError(
            f"{self.path} was made with another tokenizer than that of {model_name}. Prepare it with:\n{command}"
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens themselves, so that it survives a move, a copy, and preparing the same text again."""
        digest = hashlib.sha256(self.tokenizer.fingerprint.encode())
        for tokens in self.splits.values():
            digest.update(b"%d" % len(tokens) + sample_of(tokens).astype("<u4").tobytes())
        return digest.hexdigest()[:16]


def say_what_was_cut(data: Data, split: str, context: int) -> None:
    """Tells the user how many conversations are too long for this context."""
    packed = dataset.pack(data, split, context)
    notices = []
    if packed.cut:
        notices.append(f"{packed.cut:,} conversation(s) are cut after an earlier reply")
    if packed.skipped and data.is_pairs:
        notices.append(
            f"{packed.skipped:,} pair(s) are skipped, since one sequence must hold the prompt and both replies"
        )
    elif packed.skipped:
        notices.append(f"{packed.skipped:,} conversation(s) are skipped, since their first reply does not fit")
    if notices:
        say(f"with a context of {context:,}, {', and '.join(notices)}; all would need {context_for(data, (split,)):,}")


def context_for(data: Data, splits: tuple[str, ...] = SPLITS) -> int:
    """Returns the shortest context, in multiples of 64 tokens, that holds every example whole."""
    longest = max(size for split in splits for size, _ in whole_items(data, split))
    return long_examples.rounded_context(longest)


def context_within(data: Data, limit: int) -> int:
    """Returns the shortest context that loses no more of the conversations than a context of `limit` would.

    An example that would be skipped even at `limit` does not affect the result.
    """
    sizes = [size for chats in data.chat_datasets for size in long_examples.usable_sizes(chats, limit)]
    if not sizes:  # so that the error names the real limit
        return limit
    return min(limit, max(long_examples.SHORTEST_CONTEXT, long_examples.rounded_context(max(sizes))))


def open_prepared(folder: Path) -> Data:
    """Opens a folder that prepare.py wrote."""
    finish_interrupted_install(folder)
    meta = read_meta(folder)
    tokenizer = stored_tokenizer(folder)
    if meta.get("vocab_size") != tokenizer.vocab_size:
        raise UserError(f"{folder / 'meta.json'} does not describe the tokenizer beside it; prepare the data again")
    tokens = dataset.open_dataset(folder)
    # A chat dataset's .records files (its examples' metadata) are left out of the checksum. Older versions did not
    # write them, and the same tokens should count as the same data.
    ignored = (".json", ".records") if meta.get("format") == "chat" else (".json",)
    checksum = Checksum([folder / name for name in sorted(own_files(folder)) if not name.endswith(ignored)])
    origin = {key: meta.get(key) for key in ("sources", "flags", "gptkiln", "own_validation", "format")}
    return Data(**vars(tokens), tokenizer=tokenizer, origin=origin, checksum=checksum)


def memory_map_ids(path: Path, file_index: int, dtype: str | None) -> np.ndarray:
    """Memory-maps a file of token ids: a shard with llm.c's header, or else headerless ids of this dtype.

    `file_index` is the file's position in its dataset. It lets dataset.py limit how many files stay open.
    """
    with path.open("rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    if magic in (known for known, _ in dataset.SHARD_DTYPES):
        return dataset.map_shard(path, file_index)
    if not dtype:
        raise UserError(f"{path} has no shard header. If it is bare ids, pass --token_dtype uint16 or uint32")
    if path.stat().st_size % np.dtype(dtype).itemsize:
        raise UserError(f"{path} is cut short or damaged: it does not hold a whole number of {dtype} ids. Get it again")
    ids = dataset.map_file(path, file_index).view(dtype)
    if dtype == "uint16" and len(ids) >= 64 and not ids[1:4096:2].any():
        raise UserError(f"every other id in {path} is 0, so its ids are wider; pass --token_dtype uint32")
    return ids


class PlainUnpickler(pickle.Unpickler):
    """Reads only plain values, so that a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:  # the only way by which a pickle reaches code
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which was not run")


def nanogpt_characters(path: Path) -> Tokenizer:
    """Reads the character vocabulary in nanoGPT's meta.pkl."""
    try:
        with path.open("rb") as file:
            itos = PlainUnpickler(file).load()["itos"]
        return from_chars([itos[i] for i in range(len(itos))], with_eot=False)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} is not a plain table of characters ({first_line(error)}); pass --tokenizer") from None


def split_bin_files(ids: dict[Path, np.ndarray]) -> dict[str, Tokens]:
    """Divides .bin files into a training and a validation split.

    Of a single file, the end is for validation. Of several, those with "val" in their names are for validation, or the
    first file if there are none such. Files with "test" in their names are not trained on.
    """
    files = list(ids)
    if len(files) == 1:
        only = ids[files[0]]
        cut = len(only) - min(len(only) // 10, 5_000_000)
        return {"train": Tokens([only[:cut]]), "val": Tokens([only[cut:]])}

    val = [file for file in files if re.search(r"(?<![a-z])val(id(ation)?)?(?![a-z])", file.name)]
    if not val:
        val = files[:1]
        say(f"validating on {files[0]}, the first file, since none has `val` in its name")
    test = [file for file in files if re.search(r"(?<![a-z])test(?![a-z])", file.name)]
    train = [file for file in files if file not in val and file not in test]
    return {"train": Tokens([ids[file] for file in train]), "val": Tokens([ids[file] for file in val])}


def open_bin_files(path: Path, tokenizer: Tokenizer | None, token_dtype: str | None) -> Data:
    """Opens nanoGPT's train.bin and val.bin, llm.c's shards, smolGPT's headerless shards, or a single file of ids."""
    files = sorted(path.glob("*.bin")) if path.is_dir() else [path]
    from_nanogpt = all(file.name in ("train.bin", "val.bin") for file in files)
    if from_nanogpt and not token_dtype:
        token_dtype = "uint16"
    ids = {file: memory_map_ids(file, number, token_dtype) for number, file in enumerate(files)}

    first = files[0]
    has_header = ids[first].nbytes < first.stat().st_size  # as llm.c's shards do
    if not tokenizer and shards.is_prepared(first.parent):
        tokenizer = stored_tokenizer(first.parent)
    if not tokenizer and first.with_name("meta.pkl").exists():
        tokenizer = nanogpt_characters(first.with_name("meta.pkl"))
    if not tokenizer and ids[first].itemsize == 2 and (from_nanogpt or has_header):
        say(f"taking the ids in {path} for GPT-2's, as nanoGPT and llm.c do; --tokenizer says otherwise")
        tokenizer = gpt2()
    if not tokenizer:
        raise UserError(
            f"{path} does not name its tokenizer; pass --tokenizer NAME, or --tokenizer none --vocab_size N"
        )
    splits = split_bin_files(ids)
    return Data(
        path=path, vocab_size=tokenizer.vocab_size, splits=splits, tokenizer=tokenizer, checksum=Checksum(files)
    )


def find_data(name: str) -> Path:
    """Returns the path that --data names, either as it stands or under data/."""
    for path in (Path(name).expanduser(), Path("data") / name):
        if path.exists():
            return path
    raise UserError(f"there is no data at {name}; make some with `python prepare.py SOURCE`, or correct --data")


def open_data(
    path: Path,
    tokenizer: Tokenizer | None = None,
    token_dtype: str | None = None,
    model: str | None = None,
    may_be_prompts: bool = False,
) -> Data:
    """Opens a prepared folder or .bin files.

    `tokenizer` and `token_dtype` are for .bin files that do not record their own. `model` names the model that the data
    is for, and is used only to suggest a command in an error message. Prompts with no replies are refused unless
    `may_be_prompts` is true.
    """
    has_bin_files = any(path.glob("*.bin")) if path.is_dir() else path.suffix.lower() == ".bin"
    if not (is_prepared(path) or has_bin_files):
        if path.suffix.lower() in (".npy", ".npz") or any(path.glob("*.np[yz]")):
            raise UserError(f"{path} holds NumPy arrays, which are not read.\n{fields.token_ids_advice()}")
        command = prepare_command({"sources": [path]}, tokenizer=model)
        raise UserError(f"{path} holds no token shards. If it is text or conversations, run: {command}")
    data = open_prepared(path) if is_prepared(path) else open_bin_files(path, tokenizer, token_dtype)
    if not may_be_prompts:
        data.refuse_prompts()
    for split, tokens in data.splits.items():
        is_left_out = split == "val" and not len(tokens) and is_prepared(path)  # by --val_fraction 0
        if len(tokens) < 2 and not is_left_out:
            raise UserError(f"the {split} split of {path} has {len(tokens)} tokens; prepare more text")
    return data
