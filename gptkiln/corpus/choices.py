"""Multiple-choice questions: puts a record's choices into its prompt, and finds which of them its answer names."""

import re
import string
from typing import Any

from gptkiln.corpus import fields

Choices = dict[str, str]  # each one's label, such as A, and its text
CHOICE_COLUMN = re.compile(r"(choice|option)[ _]?[a-j]", re.IGNORECASE)
LETTERS = tuple("ABCDEFGHIJ")
AS_A_LETTER = "write every answer as its choice's letter"


class Numbers(Choices):
    """Choices that the file has as numbers, so that an answer which is a number is one of them."""


class Ambiguous(Exception):
    """An answer that could mean two choices. Its file's other answers are then in doubt too."""


def has_label_and_text(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"label", "text"}


def choices_in(value: Any) -> Choices:
    """Reads a list of texts, an object from labels to texts, or ARC's labels and texts. Anything else has none."""
    value = fields.parsed(value)
    if has_label_and_text(value) and isinstance(value["label"], list) and isinstance(value["text"], list):
        value = dict(zip(map(str, value["label"]), value["text"], strict=False))
    elif isinstance(value, list) and all(map(has_label_and_text, value)):
        value = {str(choice["label"]): choice["text"] for choice in value}
    elif isinstance(value, list) and len(value) <= len(string.ascii_uppercase):
        value = dict(zip(string.ascii_uppercase, value, strict=False))

    if not isinstance(value, dict) or len(value) < 2:
        return {}
    if not all(isinstance(choice, str | int | float) for choice in value.values()):
        return {}
    texts = {label: str(text).strip() for label, text in value.items()}
    if not any(isinstance(choice, str) for choice in value.values()):
        return Numbers(texts)
    return without_repeated_labels(texts)


def without_repeated_labels(choices: Choices) -> Choices:
    """If every choice's text starts with its own label, as "A) Paris" does, takes those labels off."""
    stripped = {}
    for label, text in choices.items():
        own_label = re.match(rf"\(?{re.escape(label)}[.):] ?", text)
        if not own_label:
            return choices
        stripped[label] = text[own_label.end() :]
    return stripped


def choices_in_columns(record: fields.Fields, keys: list[str]) -> Choices:
    """Reads one choice from each of these fields, whose names end with their labels."""
    by_label = {key.strip()[-1].upper(): record.left[key] for key in keys if key in record.left}
    if "A" not in by_label or "B" not in by_label:
        return {}
    return choices_in(dict(sorted(by_label.items())))


def take_choices(record: fields.Fields) -> Choices:
    """Takes the choices out of a record. They are in one field, or each has a column of its own."""
    found = choices_in(record.peek("choices"))
    if found:
        record.take("choices")
        return found
    columns = [key for key in record.left if CHOICE_COLUMN.fullmatch(key.strip())] or record.keys["lettered_choices"]
    found = choices_in_columns(record, columns)
    if found:
        record.left = {key: value for key, value in record.left.items() if key not in columns}
    return found


def lettered_columns(record: fields.Fields) -> Choices:
    """Returns what the record's columns A, B and so on would offer, if they were choices."""
    return choices_in_columns(record, [key for key in record.left if key.strip().upper() in LETTERS])


def answers_name_the_columns(some_records: list[fields.Fields]) -> bool:
    """Whether most answers are the letter or the text of one of the columns A, B and so on.

    Otherwise those columns are something else, such as two operands or two sentences to compare.
    """
    answered = [record for record in some_records if record.peek("reply") is not None and lettered_columns(record)]
    naming = 0
    for record in answered:
        answer = str(record.peek("reply")).strip().lower()
        for label, text in lettered_columns(record).items():
            if answer.strip("().") == label.lower() or answer in (text.lower(), f"{label}. {text}".lower()):
                naming += 1
                break
    return naming > len(answered) / 2


def as_lines(choices: Choices) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def label_of(answer: Any, choices: Choices) -> str | None:
    """Returns the label of the choice that an answer names: by its label, its text or its index from 0.

    It returns None if the answer names no choice.
    """
    written = str(answer).strip()
    labels = list(choices)
    by_label = [label for label in labels if written.strip("().").upper() == label.upper()]
    by_text = []
    for label, text in choices.items():
        if written.lower() in (text.lower(), f"{label}. {text}".lower()):
            by_text.append(label)
    may_be_index = written.isdecimal() and not by_label and (type(answer) is int or not by_text)
    by_index = labels[int(written) : int(written) + 1] if may_be_index else []

    if may_be_index and not (by_index or by_text):
        raise Ambiguous(f"the answer is {written}, and the choices count from 0 to {len(labels) - 1}; {AS_A_LETTER}")
    if by_label and by_text and by_label[0] not in by_text:
        raise Ambiguous(
            f"the answer {written} is one choice's label and another's text; write both, as in A. {choices[labels[0]]}"
        )

    # Among choices that are texts, a JSON number is an index even if one of them spells it, as in MMLU.
    found = by_label + by_text + by_index if isinstance(choices, Numbers) else by_label + by_index + by_text
    return found[0] if found else None
