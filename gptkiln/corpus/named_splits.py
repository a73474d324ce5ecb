"""The one rule for which files a dataset has held out itself, such as test.jsonl. It goes by their names alone."""

import itertools
import re
import shlex
from pathlib import PurePosixPath

from config import UserError
from gptkiln.corpus import records

SPLIT_WORDS = {
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    "test": "test",
    **dict.fromkeys(["train", "training"], "train"),
}
PROSE = (".txt", ".md", ".tokens", ".raw")
# The notes that come with a dataset or a program
ABOUT_THE_SET = re.compile(r"(readme|licen[cs]e|dataset_\w+|state)(\.\w+)?|.*requirements.*\.txt", re.IGNORECASE)


def is_records(name: str) -> bool:
    return records.suffix(name) in records.FORMATS


def is_data(name: str) -> bool:
    """Whether a file may belong to a split. Source code never does, so a program's test_*.py is text like the rest."""
    return (is_records(name) or records.suffix(name) in PROSE) and not ABOUT_THE_SET.fullmatch(PurePosixPath(name).name)


def words_of(name: str) -> list[list[str]]:
    """The words of each part of a path, without extensions or shard numbers: a/test-00001-of-00009.gz has a, test."""
    plain = name.lower().rpartition(records.suffix(name))[0]
    return [re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+.*", "", part)) for part in plain.split("/")]


def split_among(words: list[str]) -> str | None:
    found = {SPLIT_WORDS.get(word) for word in words}
    return next((split for split in ("val", "test", "train") if split in found), None)


def may_be_held_out(name: str) -> bool:
    return split_among([word for part in words_of(name) for word in part]) in ("val", "test")


def splits_of(names: list[str]) -> list[str]:
    """Returns "train", "val" or "test" for each of a dataset's data files, from their paths within it.

    A title may have one of these words by chance, as "The Acid Test.txt" does. So the word counts where it stands
    alone (test.txt, test/a.txt), where it tells the file from another (faq_test.txt beside faq.txt), where it begins or
    ends the name of a file of records, or where every file has one.
    """
    parts = [words_of(name) for name in names]
    named = [split_among([word for part in path for word in part]) for path in parts]
    rest = [tuple(word for part in path for word in part if word not in SPLIT_WORDS) for path in parts]
    of_training = {words for words, split in zip(rest, named, strict=True) if split in (None, "train")}
    all_are_named = None not in named and "train" in named

    def is_meant(name: str, path: list[list[str]], other_words: tuple[str, ...]) -> bool:
        alone = [part[0] for part in path if len(part) == 1 and records.suffix(name) != ".md"]  # docs/validation.md
        at_an_end = [word for part in path if is_records(name) for word in part[:1] + part[-1:]]
        before = tuple(itertools.takewhile(lambda word: word not in SPLIT_WORDS, itertools.chain(*path)))
        tells_apart = other_words in of_training or (bool(before) and before in of_training)
        return all_are_named or tells_apart or split_among(alone + at_an_end) in ("val", "test")

    return [
        split if split in ("val", "test") and is_meant(name, path, other_words) else "train"
        for name, path, other_words, split in zip(names, parts, rest, named, strict=True)
    ]


def check_one_training_split(names: list[str]) -> None:
    """Refuses a dataset with several training splits, such as train_sft and train_gen, which are for different ends."""
    found = [re.match(r"(.*/)?(train(_[a-z]{2,})?)([.]|-\d)", name, re.IGNORECASE) for name in names]
    splits = {match[2]: f"{match[1] or ''}{match[2]}{match[4][0]}*" for match in found if match}
    if len(splits) > 1:
        raise UserError(
            f"there are several training splits: {', '.join(splits)}.\n"
            f"Name each that you want as a source, as in: {shlex.quote(list(splits.values())[-1])}"
        )
