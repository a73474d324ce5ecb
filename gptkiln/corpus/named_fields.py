"""Carries out the flags that say where a record's prompt and reply are, for conversations, pairs and prompts.

The value that a flag names, even by a dotted path or a template, is moved to a key of its own. The rest of the code
then finds it as it finds any other field.
"""

from typing import Any

from gptkiln.common.options import Reading, unescaped
from gptkiln.corpus import fields
from gptkiln.corpus.chat_names import RECORD
from gptkiln.corpus.fields import Names

PROMPT_KEY = "<prompt>"
REPLY_KEY = "<reply>"


def prompt_paths(reading: Reading) -> list[str]:
    """Returns the fields that the flags make the prompt from."""
    if reading.template or reading.text_field:
        return fields.wanted_names(reading)
    return [reading.prompt_field] if reading.prompt_field else []


def all_paths(reading: Reading) -> list[str]:
    return prompt_paths(reading) + ([reading.reply_field] if reading.reply_field else [])


def names_for(reading: Reading, as_pairs: bool = False, as_prompts: bool = False) -> Names:
    """Returns the table of field names. What the user has named is the whole prompt, or the whole reply."""
    changes: dict[str, tuple[str, ...]] = {}
    if prompt_paths(reading):
        changes |= {"prompt": (PROMPT_KEY,), "context": (), "turns": ()}
    elif as_prompts or reading.reply_field:  # a `text` is then no document, and can only be the prompt
        changes["prompt"] = (*RECORD.table["prompt"], "text", "content")
        changes["context"] = RECORD.table["context"]  # `input` is in both lists, and must keep both meanings
    if reading.reply_field:
        changes |= {"chosen": (), "reply": ()}
        changes["chosen" if as_pairs else "reply"] = (REPLY_KEY,)
    if as_prompts:  # the model is shown only text, and such a field is stored like any other
        changes |= {"images": (), "recordings": ()}
    return RECORD.replaced(changes)


def values_at(record: Any, path: str) -> list[Any]:
    """Returns the values at a field's name or a dotted path. A table's cell may hold the rest of the path as JSON."""
    values = fields.values_at(record, path)
    first, dot, rest = path.partition(".")
    if dot and not values:
        values = fields.values_at([fields.parsed(value) for value in fields.values_at(record, first)], rest)
    return values


def value_at(record: Any, path: str) -> Any:
    """Returns the value at a path, a list if there are several, and None if there is none."""
    values = values_at(record, path)
    if len(values) > 1:
        return values
    return values[0] if values else None


def filled_template(record: dict[str, Any], template: str) -> str:
    """Returns the prompt that --template makes. A field that this record lacks is left empty."""
    values = {name: value_at(record, name) for name in fields.PLACEHOLDER.findall(template) if name}
    if all(map(fields.is_empty, values.values())):
        return ""  # the template's own words are no question

    def fill(found: Any) -> str:
        if not found[1]:  # a doubled brace
            return found[0][0]
        return fields.spelled(values[found[1]])

    return fields.PLACEHOLDER.sub(fill, template)


def with_named_fields(record: Any, reading: Reading) -> Any:
    """Returns the record with what the flags name under PROMPT_KEY and REPLY_KEY, in place of the named fields."""
    paths = all_paths(reading)
    if not paths or not isinstance(record, dict) or fields.is_blank(record):
        return record
    result = fields.without_paths(record, paths)
    if reading.template:
        result[PROMPT_KEY] = filled_template(record, unescaped(reading.template))
    elif prompt_paths(reading):
        result[PROMPT_KEY] = value_at(record, prompt_paths(reading)[0])
    if reading.reply_field:
        result[REPLY_KEY] = value_at(record, reading.reply_field)
    return result


def missing_path(some_records: list[Any], reading: Reading) -> str | None:
    """Returns a field that a flag names and that none of these records has, such as a misspelt one."""
    for path in all_paths(reading):
        if some_records and not any(values_at(record, path) for record in some_records):
            return path
    return None
