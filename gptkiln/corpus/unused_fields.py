"""Tells the user which fields of their dataset's records prepare.py ignored, and which flags would use them."""

import itertools
from collections.abc import Iterable
from typing import Any

from config import UserError
from gptkiln.common.messages import say_once, shell_join, shell_quote
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import chat_files, fields, named_fields, records, shards
from gptkiln.corpus.chat_names import RECORD_FIELDS
from gptkiln.corpus.fields import Fields
from gptkiln.corpus.sources import HUB_CORPORA, File
from gptkiln.corpus.turns import is_certainly_message


def format_names(names: Iterable[str]) -> str:
    """Joins field names for a message, and shortens the list and any long name."""
    shown = (name if name.isprintable() and name.strip() else repr(name) for name in names)
    return "; ".join(name[:50] for name in itertools.islice(shown, 100))


def placeholder(name: str) -> str:
    return "{" + name + "}"


def can_be_named(name: str) -> bool:
    """Whether a flag or a template can refer to a field of this name."""
    return bool(name.strip()) and name.isprintable() and not set(name) & set("{}")


def first_records_with_text(file: File, options: PrepareOptions) -> list[dict[str, Any]]:
    """Returns the records, among the first few of a file, that have a field from which the text is read."""
    path = file.fetch()
    if records.suffix(path.name) not in records.FORMATS:
        return []
    wanted = fields.wanted_names(options)
    found = []
    try:
        all_records = chat_files.records_with_all_fields(path, options, wanted, is_certainly_message)
        for _, record in itertools.islice(all_records, chat_files.RECORDS_TO_INSPECT):
            if isinstance(record, dict) and any(fields.values_at(record, name) for name in wanted):
                found.append(record)
    except UserError:  # the file is unreadable: it was already reported as skipped, or --max_tokens stopped before it
        pass
    return found


def say_for_text(files: list[File], options: PrepareOptions, given_flags: dict[str, Any]) -> None:
    """For plain-text data, prints the fields that each file's first records have besides their text.

    Such a field may be a class label, so this also prints how to train on it.
    """
    if all(source in HUB_CORPORA for source in options.sources):
        return
    used: list[str] = []
    unused: dict[str, None] = {}  # an ordered set
    # A Hugging Face dataset's files all have the same fields, so we avoid downloading any but the first.
    for file in files[:1] + [file for file in files[1:] if not file.remote]:
        for record in first_records_with_text(file, options):
            paths = [name for name in fields.wanted_names(options) if fields.values_at(record, name)]
            if not options.template:
                paths = paths[:1]  # if a record has both `text` and `content`, only `text` is read
            other_paths = fields.non_empty_paths(fields.without_paths(record, paths))
            unused |= dict.fromkeys(other_paths)
            if other_paths and not used:
                used = paths
    if not unused:
        return
    say_once(f"the records also have these, which are not used: {format_names(unused)}")

    candidates = [name for name in unused if can_be_named(name)]
    if not candidates:
        return
    # Guess which field is the class label. If none has a name such as `answer` or `label`, it is usually the last.
    keys = fields.keys_by_meaning(tuple(candidates), RECORD_FIELDS)
    label_field = (keys["reply"] + keys["is_good"] + candidates[-1:])[0]
    extended_template = (options.template or placeholder(used[0])) + "\\n" + placeholder(label_field)
    command = shards.prepare_command(
        {"sources": options.sources, "flags": given_flags},
        format=None,
        text_field=None,
        separator=None,
        prompt_field=None if options.template else used[0],
        reply_field=label_field,
        out=options.out,
    )
    instead = ", in place of --text_field," if options.text_field else ""
    say_once(
        f"--template {shell_quote(extended_template)}{instead} would make {label_field} a part of each text. "
        f"To train a model to reply with it, as a classifier does:\n{command}"
    )


def say_for_conversations(unused: list[str], record: dict[str, Any], options: PrepareOptions) -> None:
    """For conversations, preference pairs or prompts, prints the unused fields and the flags that would use them.

    `record` is the first record that had an unused field.
    """
    if options.format == "prompts":
        say_once(f"the records also have these, which are stored but not shown to the model: {format_names(unused)}")
    else:
        say_once(f"the records also have these, which are not used: {format_names(unused)}")

    texts = {name: fields.as_text_or_json(named_fields.value_at(record, name)) for name in unused if can_be_named(name)}
    texts = {name: text for name, text in texts.items() if text}
    if not texts:  # every unused field is inside a message, where no flag can select it
        return
    longest_field = max(texts, key=lambda name: len(texts[name]))
    reply_advice = f"--reply_field {shell_quote(longest_field)} would make it the reply"
    prompt = prompt_as_template(record, options)
    if not prompt:
        say_once(f"--prompt_field {shell_quote(longest_field)} would make that field the prompt, and {reply_advice}")
        return
    flags = shell_join(["--format", options.format, "--template", prompt + "\\n\\n" + placeholder(longest_field)])
    instead = ", in place of the flag that names the prompt," if named_fields.prompt_paths(options) else ""
    say_once(f"{flags}{instead} would add {longest_field} to the prompt, and {reply_advice}")


def prompt_as_template(record: dict[str, Any], options: PrepareOptions) -> str | None:
    """Returns a --template that reproduces this record's prompt, or None if the prompt is a list of messages."""
    if options.template:
        return options.template
    paths = named_fields.prompt_paths(options)
    if not paths:
        names = named_fields.field_names_for(options, as_prompts=options.format == "prompts")
        record_fields = Fields(fields.without_paths(record, named_fields.prompt_and_reply_paths(options)), names)
        if record_fields.peek("turns"):
            return None
        paths = list(dict.fromkeys(record_fields.keys["prompt"][:1] + record_fields.keys["context"]))
    if not paths or isinstance(named_fields.value_at(record, paths[0]), list | dict):
        return None
    return "\\n\\n".join(map(placeholder, paths))
