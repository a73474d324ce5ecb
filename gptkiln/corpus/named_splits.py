"""Tells from their names which of a dataset's files are for training, and which its authors have held out.

A word such as `test` names a split in only two cases: if it is the whole name of a file or a folder (test.jsonl,
test/a.txt), or if it is the only difference between two files' names (faq_test.txt beside faq.txt). Anywhere else the
word may be there by chance, as in blood_test.csv.
"""

import re
from pathlib import PurePosixPath

from config import UserError
from gptkiln.common.messages import shell_join, shell_quote
from gptkiln.corpus import records

SPLIT_WORDS = {
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "eval"], "test"),
    **dict.fromkeys(["train", "training"], "train"),
}
HELD_OUT_SPLITS = ("val", "test")
TEXT_SUFFIXES = (".txt", ".md", ".tokens", ".raw")
# "Notes" are files that accompany a dataset or a program and are not data: a README, a licence, metadata.
NOTE_FILE_NAME = re.compile(r"(readme|licen[cs]e|dataset_\w+|state)(\.\w+)?|.*requirements.*\.txt", re.IGNORECASE)


def has_record_format(name: str) -> bool:
    """Whether a file holds records (JSON objects or table rows), judging by its extension."""
    return records.suffix(name) in records.FORMATS


def is_note(name: str) -> bool:
    return bool(NOTE_FILE_NAME.fullmatch(PurePosixPath(name).name))


def is_data(name: str) -> bool:
    """Whether a file may belong to a split. Source code never does, so a program's test_*.py is not held out."""
    return (has_record_format(name) or records.suffix(name) in TEXT_SUFFIXES) and not is_note(name)


def words_by_part(name: str) -> list[list[str]]:
    """Returns the words in each part of a path. Extensions and numbers, such as -00001-of-00009, do not count."""
    without_extension = name.lower().rpartition(records.suffix(name))[0]
    parts = [re.sub(r"\d+-of-\d+.*", "", part) for part in without_extension.split("/")]
    return [re.findall(r"[^\W\d_]+", part) for part in parts]


def split_among(words: list[str]) -> str | None:
    """Returns the split that one of these words names, if any. "val" and "test" take priority over "train"."""
    found = {SPLIT_WORDS.get(word) for word in words}
    return next((split for split in (*HELD_OUT_SPLITS, "train") if split in found), None)


def split_mentioned(name: str) -> str | None:
    """Returns the split that any word in the path names, if any, even though the word may be there by chance."""
    return split_among([word for part in words_by_part(name) for word in part])


def split_by_whole_name(name: str) -> str | None:
    """Returns the split, if the name of the file or of one of its folders is a single word that names a split."""
    parts = words_by_part(name)
    if records.suffix(name) == ".md":  # docs/training.md is a page about training
        parts = parts[:-1]
    return split_among([part[0] for part in parts if len(part) == 1])


def non_split_words(name: str) -> tuple[str, ...]:
    """Returns the words of a path that name no split: ("faq",) for both faq_test.txt and faq.txt."""
    return tuple(word for part in words_by_part(name) for word in part if word not in SPLIT_WORDS)


def named_splits(names: list[str]) -> dict[str, str]:
    """Returns "train", "val" or "test" for each of these paths that is named as a split."""
    splits = {}
    for name in names:
        split = split_by_whole_name(name)
        if split:
            splits[name] = split
    # Beside train.jsonl, a file such as train_socratic.jsonl is not part of the training split.
    has_file_named_just_train = "train" in splits.values()

    # Find the names that differ only in a split word, such as faq_test.txt and faq.txt.
    held_out = {non_split_words(name) for name in names if split_mentioned(name) in HELD_OUT_SPLITS}
    not_held_out = {non_split_words(name) for name in names if split_mentioned(name) not in HELD_OUT_SPLITS}
    shared_names = held_out & not_held_out
    for name in names:
        split = split_mentioned(name)
        has_split_word_in_longer_name = any(len(part) > 1 and split_among(part) for part in words_by_part(name))
        has_counterpart = has_split_word_in_longer_name and non_split_words(name) in shared_names
        if split and has_counterpart and name not in splits and not (split == "train" and has_file_named_just_train):
            splits[name] = split
    return splits


def splits_of(names: list[str], prefix: str) -> dict[str, str]:
    """Returns "train", "val", "test" or "other" for each of a dataset's data files, from their paths within it.

    "other" is for a file that names no split, in a dataset that does have a training split. Such a file may be an
    evaluation set, so it must not be trained on. `prefix` is put before each path in error messages, to make a source
    that the user can pass to prepare.py.
    """
    splits = named_splits(names)
    not_held_out = [name for name in names if splits.get(name) not in HELD_OUT_SPLITS]
    if not not_held_out:  # the user has asked for nothing but held-out files, and so means to train on them
        return dict.fromkeys(names, "train")
    if not any(split_by_whole_name(name) == "train" for name in not_held_out):
        check_one_training_split([prefix + name for name in not_held_out if has_record_format(name)])
    if "train" in splits.values():
        return {name: splits.get(name, "other") for name in names}
    check_no_name_is_ambiguous(not_held_out, prefix)
    return {name: splits.get(name, "train") for name in names}


def check_no_name_is_ambiguous(names: list[str], prefix: str) -> None:
    """Raises a UserError if some JSON, CSV or Parquet files have a split word that may be there by chance.

    Plain text files are not checked, since a word such as "test" in the title of a text does not mean a split.
    """
    mentions = {name: split_mentioned(name) if has_record_format(name) else None for name in names}
    held_out = [prefix + name for name in names if mentions[name] in HELD_OUT_SPLITS]
    training = [prefix + name for name in names if mentions[name] == "train"]
    train_on_all = "name each file as a source of its own" if prefix.startswith("hf:") else "add --named_splits False"

    if 0 < len(held_out) < len(names):
        flags = shell_join(word for name in held_out for word in ("--val", name))
        raise UserError(
            f"the name of {held_out[0]} may or may not mean that it is held out.\n"
            f"To train on every file, {train_on_all}; to validate on it instead, add {flags}"
        )
    if 0 < len(training) < len(names):
        raise UserError(
            f"the name of {training[0]} may or may not mean that the other files are held out.\n"
            f"To train on every file, {train_on_all}; otherwise give only {shell_join(training)}"
        )


def check_one_training_split(names: list[str]) -> None:
    """Refuses a dataset with several training splits, such as train_sft and train_gen, whose purposes differ."""
    globs = {}  # for each training split, a glob that matches its files
    for name in names:
        found = re.fullmatch(r"((?:.*/)?(train_[a-z]{2,})([.]|-(?=\d)))[^/]*", name, re.IGNORECASE)
        if found:
            globs[found[2]] = found[1] + "*"
    if len(globs) > 1:
        raise UserError(
            f"there are several training splits: {', '.join(globs)}.\n"
            f"Name the one that you want as the source, as in: {shell_quote(list(globs.values())[-1])}"
        )
