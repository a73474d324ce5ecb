"""Tells from their names which of a dataset's files are for training, and which it has held out itself.

A word such as `test` names a split in only two places: as the whole name of a file or a folder (test.jsonl,
test/a.txt), or as all that tells two files apart (faq_test.txt beside faq.txt). Anywhere else it may be there by
chance, as in blood_test.csv.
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
HELD_OUT = ("val", "test")
PROSE = (".txt", ".md", ".tokens", ".raw")
# The notes that come with a dataset or a program
NOTES = re.compile(r"(readme|licen[cs]e|dataset_\w+|state)(\.\w+)?|.*requirements.*\.txt", re.IGNORECASE)


def is_records(name: str) -> bool:
    return records.suffix(name) in records.FORMATS


def is_note(name: str) -> bool:
    return bool(NOTES.fullmatch(PurePosixPath(name).name))


def is_data(name: str) -> bool:
    """Whether a file may belong to a split. Source code never does, so a program's test_*.py is text like the rest."""
    return (is_records(name) or records.suffix(name) in PROSE) and not is_note(name)


def words_by_part(name: str) -> list[list[str]]:
    """Returns the words in each part of a path. Extensions and numbers, such as -00001-of-00009, do not count."""
    without_extension = name.lower().rpartition(records.suffix(name))[0]
    parts = [re.sub(r"\d+-of-\d+.*", "", part) for part in without_extension.split("/")]
    return [re.findall(r"[^\W\d_]+", part) for part in parts]


def split_among(words: list[str]) -> str | None:
    """Returns the split that one of these words stands for. A held-out split wins over training."""
    found = {SPLIT_WORDS.get(word) for word in words}
    return next((split for split in (*HELD_OUT, "train") if split in found), None)


def split_mentioned(name: str) -> str | None:
    return split_among([word for part in words_by_part(name) for word in part])


def split_by_whole_name(name: str) -> str | None:
    parts = words_by_part(name)
    if records.suffix(name) == ".md":  # docs/training.md is a page about training
        parts = parts[:-1]
    return split_among([part[0] for part in parts if len(part) == 1])


def other_words(name: str) -> tuple[str, ...]:
    return tuple(word for part in words_by_part(name) for word in part if word not in SPLIT_WORDS)


def named_splits(names: list[str]) -> dict[str, str]:
    """Returns "train", "val" or "test" for each of these paths that is named as a split."""
    splits = {}
    for name in names:
        split = split_by_whole_name(name)
        if split:
            splits[name] = split
    has_plain_training_split = "train" in splits.values()  # as train.jsonl is, beside train_socratic.jsonl

    held_out = {other_words(name) for name in names if split_mentioned(name) in HELD_OUT}
    not_held_out = {other_words(name) for name in names if split_mentioned(name) not in HELD_OUT}
    twins = held_out & not_held_out
    for name in names:
        split = split_mentioned(name)
        is_beside_other_words = any(len(part) > 1 and split_among(part) for part in words_by_part(name))
        is_twin = is_beside_other_words and other_words(name) in twins
        if split and is_twin and name not in splits and not (split == "train" and has_plain_training_split):
            splits[name] = split
    return splits


def splits_of(names: list[str], prefix: str) -> dict[str, str]:
    """Returns "train", "val", "test" or "other" for each of a dataset's data files, from their paths within it.

    "other" is for a file beside a training split. It may be a quiz, so it must not be trained on. `prefix` makes a path
    into a source that the user can type.
    """
    splits = named_splits(names)
    rest = [name for name in names if splits.get(name) not in HELD_OUT]
    if not rest:  # the user has asked for nothing but held-out files, and so means to train on them
        return dict.fromkeys(names, "train")
    if not any(split_by_whole_name(name) == "train" for name in rest):
        check_one_training_split([prefix + name for name in rest if is_records(name)])
    if "train" in splits.values():
        return {name: splits.get(name, "other") for name in names}
    check_no_name_is_ambiguous(rest, prefix)
    return {name: splits.get(name, "train") for name in names}


def check_no_name_is_ambiguous(names: list[str], prefix: str) -> None:
    """Refuses files of records whose names may or may not mean a split. In the title of a text, the word means none."""
    mentions = {name: split_mentioned(name) if is_records(name) else None for name in names}
    held_out = [prefix + name for name in names if mentions[name] in HELD_OUT]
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
    """Refuses a dataset with several training splits, such as train_sft and train_gen, which are for different ends."""
    globs = {}  # for each split, one that matches its files
    for name in names:
        found = re.fullmatch(r"((?:.*/)?(train_[a-z]{2,})([.]|-(?=\d)))[^/]*", name, re.IGNORECASE)
        if found:
            globs[found[2]] = found[1] + "*"
    if len(globs) > 1:
        raise UserError(
            f"there are several training splits: {', '.join(globs)}.\n"
            f"Name the one that you want as the source, as in: {shell_quote(list(globs.values())[-1])}"
        )
