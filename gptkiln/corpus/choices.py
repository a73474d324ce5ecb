"""Multiple-choice questions: reads the choices from a dataset's row, and finds which choice the row's answer means."""

import re
import string
from typing import Any

from gptkiln.corpus import fields

Choices = dict[str, str]  # maps each choice's label, such as A, to its text
CHOICE_COLUMN = re.compile(r"(choice|option)[ _]?[a-j]", re.IGNORECASE)
LETTERS = tuple("ABCDEFGHIJ")
USE_LETTERS_ADVICE = "write every answer as its choice's letter"


class NumericChoices(Choices):
    """Choices that are numbers in the file. A numeric answer is then matched to a choice's value before its index."""


class AmbiguousAnswer(Exception):
    """Raised when it is unclear which choice an answer means. The file's other answers are then in doubt too."""


def has_label_and_text(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"label", "text"}


def choices_in(value: Any) -> Choices:
    """Reads choices from a list of texts, a dict from labels to texts, or the ARC dataset's `label` and `text` fields.

    Returns an empty dict for any other value.
    """
    value = fields.parse_if_json(value)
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
        return NumericChoices(texts)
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
    """Reads one choice from each of these fields. The last letter of a field's name is the label, as in `option_a`."""
    by_label = {key.strip()[-1].upper(): record.unused[key] for key in keys if key in record.unused}
    if "A" not in by_label or "B" not in by_label:
        return {}
    return choices_in(dict(sorted(by_label.items())))


def take_choices(record: fields.Fields) -> Choices:
    """Returns a record's choices, and marks their fields as used. They are in one field, or in one column each."""
    found = choices_in(record.peek("choices"))
    if found:
        record.take("choices")
        return found
    columns = [key for key in record.unused if CHOICE_COLUMN.fullmatch(key.strip())] or record.keys["lettered_choices"]
    found = choices_in_columns(record, columns)
    if found:
        record.unused = {key: value for key, value in record.unused.items() if key not in columns}
    return found


def choices_in_lettered_columns(record: fields.Fields) -> Choices:
    """Reads the record's columns named A, B and so on as choices, without checking that they really are choices."""
    return choices_in_columns(record, [key for key in record.unused if key.strip().upper() in LETTERS])


def lettered_columns_are_choices(some_records: list[fields.Fields]) -> bool:
    """Whether most of the records' answers are the letter or the text of one of the columns A, B and so on.

    If they are not, those columns hold something else, such as two operands or two sentences to compare.
    """
    answered = [
        record for record in some_records if record.peek("reply") is not None and choices_in_lettered_columns(record)
    ]
    matching_answers = 0
    for record in answered:
        answer = str(record.peek("reply")).strip().lower()
        for label, text in choices_in_lettered_columns(record).items():
            if answer.strip("().") == label.lower() or answer in (text.lower(), f"{label}. {text}".lower()):
                matching_answers += 1
                break
    return matching_answers > len(answered) / 2


def as_lines(choices: Choices) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def label_of(answer: Any, choices: Choices) -> str | None:
    """Returns the label of the choice that an answer refers to, or None if the answer refers to no choice.

    An answer may give the choice's label, its text, or its index counted from 0.
    """
    answer_text = str(answer).strip()
    labels = list(choices)
    by_label = [label for label in labels if answer_text.strip("().").upper() == label.upper()]
    by_text = []
    for label, text in choices.items():
        if answer_text.lower() in (text.lower(), f"{label}. {text}".lower()):
            by_text.append(label)
    may_be_index = answer_text.isdecimal() and not by_label and (type(answer) is int or not by_text)
    by_index = labels[int(answer_text) : int(answer_text) + 1] if may_be_index else []

    if may_be_index and not (by_index or by_text):
        raise AmbiguousAnswer(
            f"the answer is {answer_text}, and the choices count from 0 to {len(labels) - 1}; {USE_LETTERS_ADVICE}"
        )
    if by_label and by_text and by_label[0] not in by_text:
        raise AmbiguousAnswer(
            f"the answer {answer_text} is one choice's label and another's text; "
            f"write both, as in A. {choices[labels[0]]}"
        )

    # When the choices are strings, an answer that is a JSON number is an index, even if some choice's text is that same
    # number. MMLU has such questions.
    candidates = by_label + by_text + by_index if isinstance(choices, NumericChoices) else by_label + by_index + by_text
    return candidates[0] if candidates else None
