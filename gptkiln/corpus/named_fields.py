"""Applies the flags that say which fields of a dataset's row (a "record") hold the prompt and the reply.

The flags are --prompt_field, --reply_field, --text_field and --template, and `ReadOptions` holds their values. The
value that a flag selects is moved to the standard key PROMPT_KEY or REPLY_KEY. The rest of the code then looks it up
like any other field. A "path" is a field's name, or a dotted path into nested objects, such as `doc.body`.
"""

from typing import Any

from gptkiln.common.options import ReadOptions, unescaped
from gptkiln.corpus import fields
from gptkiln.corpus.chat_names import RECORD_FIELDS
from gptkiln.corpus.fields import FieldNames

PROMPT_KEY = "<prompt>"
REPLY_KEY = "<reply>"


def prompt_paths(read_options: ReadOptions) -> list[str]:
    """Returns the paths of the fields from which the flags build the prompt."""
    if read_options.template or read_options.text_field:
        return fields.wanted_names(read_options)
    return [read_options.prompt_field] if read_options.prompt_field else []


def prompt_and_reply_paths(read_options: ReadOptions) -> list[str]:
    return prompt_paths(read_options) + ([read_options.reply_field] if read_options.reply_field else [])


def field_names_for(read_options: ReadOptions, as_pairs: bool = False, as_prompts: bool = False) -> FieldNames:
    """Returns the table of field names, adjusted for the flags.

    If a flag names the prompt or the reply, no other field adds to that prompt or reply. `as_pairs` is for reading
    preference pairs, and `as_prompts` is for reading prompts that need no reply.
    """
    changes: dict[str, tuple[str, ...]] = {}
    if prompt_paths(read_options):
        changes |= {"prompt": (PROMPT_KEY,), "context": (), "turns": ()}
    elif as_prompts or read_options.reply_field:  # in these cases a `text` field must be the prompt
        changes["prompt"] = (*RECORD_FIELDS.table["prompt"], "text", "content")
        changes["context"] = RECORD_FIELDS.table["context"]  # `input` is in both lists, and must keep both meanings
    if read_options.reply_field:
        changes |= {"chosen": (), "reply": ()}
        changes["chosen" if as_pairs else "reply"] = (REPLY_KEY,)
    if as_prompts:  # a prompt's media fields are stored like any other field, and the model sees only the text
        changes |= {"images": (), "recordings": ()}
    return RECORD_FIELDS.replaced(changes)


def values_at(record: Any, path: str) -> list[Any]:
    """Returns the values at a field's name or a dotted path. A table's cell may hold the rest of the path as JSON."""
    values = fields.values_at(record, path)
    first, dot, rest = path.partition(".")
    if dot and not values:
        values = fields.values_at([fields.parse_if_json(value) for value in fields.values_at(record, first)], rest)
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
        return ""  # the template's fixed text alone is not a prompt

    def fill(match: Any) -> str:
        if not match[1]:  # a doubled brace
            return match[0][0]
        return fields.as_text_or_json(values[match[1]])

    return fields.PLACEHOLDER.sub(fill, template)


def with_standard_keys(record: Any, read_options: ReadOptions) -> Any:
    """Returns a copy of the record in which the fields that the flags name have moved to PROMPT_KEY and REPLY_KEY."""
    paths = prompt_and_reply_paths(read_options)
    if not paths or not isinstance(record, dict) or fields.is_blank(record):
        return record
    result = fields.without_paths(record, paths)
    if read_options.template:
        result[PROMPT_KEY] = filled_template(record, unescaped(read_options.template))
    elif prompt_paths(read_options):
        result[PROMPT_KEY] = value_at(record, prompt_paths(read_options)[0])
    if read_options.reply_field:
        result[REPLY_KEY] = value_at(record, read_options.reply_field)
    return result


def missing_path(some_records: list[Any], read_options: ReadOptions) -> str | None:
    """Returns a path that a flag names and that none of these records has, such as a misspelt path, or else None."""
    for path in prompt_and_reply_paths(read_options):
        if some_records and not any(values_at(record, path) for record in some_records):
            return path
    return None
