"""Multiple-choice questions: puts a record's choices into its prompt, and finds which of them its answer names."""

import re
import string
from typing import Any

from gptkiln.corpus import fields
from gptkiln.corpus.chat import Unusable

Choices = dict[str, str]  # each one's label, such as A, and its text
IN_COLUMNS = re.compile(r"(?:(?:choice|option)[ _]?)?([a-h])", re.IGNORECASE)


def choices_in(value: Any) -> Choices:
    """Reads a list of texts, an object from labels to texts, or ARC's labels and texts. Anything else has none."""
    value = fields.parsed(value)
    if isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(map(str, value["label"]), value["text"], strict=False))
    elif isinstance(value, list) and all(isinstance(x, dict) and x.keys() >= {"label", "text"} for x in value):
        value = {str(x["label"]): x["text"] for x in value}
    elif isinstance(value, list) and len(value) <= len(string.ascii_uppercase):
        value = dict(zip(string.ascii_uppercase, value, strict=False))
    if (
        not isinstance(value, dict)
        or len(value) < 2
        or not all(isinstance(x, str | int | float) for x in value.values())
    ):
        return {}
    texts = {label: str(text).strip() for label, text in value.items()}
    own_labels = {label: re.match(rf"\(?{re.escape(label)}[.):] ?", text) for label, text in texts.items()}
    return (
        {x: texts[x][found.end() :] for x, found in own_labels.items() if found} if all(own_labels.values()) else texts
    )


def take_choices(record: fields.Fields) -> Choices:
    """Takes the choices out of a record. A table has them in one cell, or in columns such as A, B, C and D."""
    if found := choices_in(record.peek("choices")):
        record.take("choices")
        return found
    columns = {named[1].upper(): key for key in record.left if (named := IN_COLUMNS.fullmatch(key.strip()))}
    if columns.keys() >= {"A", "B"} and (found := choices_in({x: record.left[columns[x]] for x in sorted(columns)})):
        record.left = {key: value for key, value in record.left.items() if key not in columns.values()}
    return found


def as_lines(choices: Choices) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def label_of(answer: Any, choices: Choices) -> str | None:
    """The choice that an answer names by its label, its text or its index from 0, or None if it is other words."""
    said = str(answer).strip()
    by_label = [label for label in choices if said.strip("().").upper() == label.upper()]
    by_text = [label for label, text in choices.items() if said.lower() in (text.lower(), f"{label}. {text}".lower())]
    if not said.isdecimal() or by_label or (by_text and type(answer) is not int):
        return next(iter(by_label + by_text), None)
    if int(said) < len(choices):  # a number in JSON is an index, as in MMLU, even where the choices are numbers
        return list(choices)[int(said)]
    if not by_text:
        raise Unusable(f"questions whose answer is none of their choices ({said}, where the first counts as 0)")
    return by_text[0]
