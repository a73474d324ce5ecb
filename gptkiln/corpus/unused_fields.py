"""Tells the user which fields of their records prepare.py did not use, and which flags would use them."""

import itertools
from collections.abc import Iterable
from typing import Any

from config import UserError
from gptkiln.common.messages import say_once, shell_join, shell_quote
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import chat_files, fields, named_fields, records, shards
from gptkiln.corpus.chat_names import RECORD
from gptkiln.corpus.fields import Fields
from gptkiln.corpus.sources import HUB_CORPORA, File
from gptkiln.corpus.turns import is_surely_turn


def listed(names: Iterable[str]) -> str:
    shown = (name if name.isprintable() and name.strip() else repr(name) for name in names)
    return "; ".join(name[:50] for name in itertools.islice(shown, 100))


def placeholder(name: str) -> str:
    return "{" + name + "}"


def can_be_named(name: str) -> bool:
    """Whether a flag or a template can refer to a field of this name."""
    return bool(name.strip()) and name.isprintable() and not set(name) & set("{}")


def first_records(file: File, options: PrepareOptions) -> list[dict[str, Any]]:
    """Returns those of a file's first records that have the fields which the text is read from."""
    path = file.fetch()
    if records.suffix(path.name) not in records.FORMATS:
        return []
    wanted = fields.wanted_names(options)
    found = []
    try:
        whole_records = chat_files.whole_records(path, options, wanted, is_surely_turn)
        for _, record in itertools.islice(whole_records, chat_files.RECORDS_TO_DECIDE):
            if isinstance(record, dict) and any(fields.values_at(record, name) for name in wanted):
                found.append(record)
    except UserError:  # a stray file that has been counted as skipped, or one that --max_tokens left unread
        pass
    return found


def say_for_text(files: list[File], options: PrepareOptions, given_flags: dict[str, Any]) -> None:
    """Lists what the first records of each file have besides their text. One such field may well be a label."""
    if all(source in HUB_CORPORA for source in options.sources):
        return
    used: list[str] = []
    unused: dict[str, None] = {}  # an ordered set
    # A hub dataset's files are alike, and any but the first might have to be downloaded.
    for file in files[:1] + [file for file in files[1:] if not file.remote]:
        for record in first_records(file, options):
            paths = [name for name in fields.wanted_names(options) if fields.values_at(record, name)]
            if not options.template:
                paths = paths[:1]  # `content` is not read beside `text`
            others = fields.leaf_paths(fields.without_paths(record, paths))
            unused |= dict.fromkeys(others)
            if others and not used:
                used = paths
    if not unused:
        return
    say_once(f"the records also have these, which are not used: {listed(unused)}")

    candidates = [name for name in unused if can_be_named(name)]
    if not candidates:
        return
    # A table that does not call its label `label` or `answer` usually has it last.
    keys = fields.keys_by_meaning(tuple(candidates), RECORD)
    example = (keys["reply"] + keys["is_good"] + candidates[-1:])[0]
    longer = (options.template or placeholder(used[0])) + "\\n" + placeholder(example)
    command = shards.prepare_command(
        {"sources": options.sources, "flags": given_flags},
        format=None,
        text_field=None,
        separator=None,
        prompt_field=None if options.template else used[0],
        reply_field=example,
        out=options.out,
    )
    instead = ", in place of --text_field," if options.text_field else ""
    say_once(
        f"--template {shell_quote(longer)}{instead} would make {example} a part of each text. "
        f"To train a model to reply with it, as a classifier does:\n{command}"
    )


def say_for_conversations(unused: list[str], record: dict[str, Any], options: PrepareOptions) -> None:
    """Lists what conversations, pairs or prompts had no place for. `record` is the first that had any such field."""
    if options.format == "prompts":
        say_once(f"the records also have these, which are stored but not shown to the model: {listed(unused)}")
    else:
        say_once(f"the records also have these, which are not used: {listed(unused)}")

    texts = {name: fields.spelled(named_fields.value_at(record, name)) for name in unused if can_be_named(name)}
    texts = {name: text for name, text in texts.items() if text}
    if not texts:  # they are all parts of messages, which no flag can name
        return
    example = max(texts, key=lambda name: len(texts[name]))
    for_the_reply = f"--reply_field {shell_quote(example)} would make it the reply"
    prompt = prompt_as_template(record, options)
    if not prompt:
        say_once(f"--prompt_field {shell_quote(example)} would make that field the prompt, and {for_the_reply}")
        return
    flags = shell_join(["--format", options.format, "--template", prompt + "\\n\\n" + placeholder(example)])
    instead = ", in place of the flag that names the prompt," if named_fields.prompt_paths(options) else ""
    say_once(f"{flags}{instead} would add {example} to the prompt, and {for_the_reply}")


def prompt_as_template(record: dict[str, Any], options: PrepareOptions) -> str | None:
    """Returns the --template that gives this record's prompt as it is now, or None if that is a list of messages."""
    if options.template:
        return options.template
    paths = named_fields.prompt_paths(options)
    if not paths:
        names = named_fields.names_for(options, as_prompts=options.format == "prompts")
        found = Fields(fields.without_paths(record, named_fields.all_paths(options)), names)
        if found.peek("turns"):
            return None
        paths = list(dict.fromkeys(found.keys["prompt"][:1] + found.keys["context"]))
    if not paths or isinstance(named_fields.value_at(record, paths[0]), list | dict):
        return None
    return "\\n\\n".join(map(placeholder, paths))
