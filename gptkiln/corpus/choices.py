"""Multiple-choice questions: puts a record's choices into its prompt, and finds which of them its answer names."""

import re
import string
from typing import Any

from gptkiln.corpus import fields

Choices = dict[str, str]  # each one's label, such as A, and its text
IN_COLUMNS = re.compile(r"(?i:(?:choice|option)[ _]?[a-j])|[A-J]")  # a bare `a` and `b` are more likely operands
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


def take_choices(record: fields.Fields) -> Choices:
    """Takes the choices out of a record. A table has them in one cell, or in columns such as A, B, C and D."""
    if found := choices_in(record.peek("choices")):
        record.take("choices")
        return found
    columns = {key.strip()[-1].upper(): key for key in record.left if IN_COLUMNS.fullmatch(key.strip())}
    if columns.keys() >= {"A", "B"} and (found := choices_in({x: record.left[columns[x]] for x in sorted(columns)})):
        record.left = {key: value for key, value in record.left.items() if key not in columns.values()}
    return found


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
