"""The command-line parser: makes a flag from each dataclass field, and converts values to the field's type."""

import argparse
import ast
import contextlib
import dataclasses
import difflib
import inspect
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache
from types import NoneType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

from config import Settings, UserError
from gptkiln import VERSION
from gptkiln.common.messages import command, program, say_once

# The flags of other training scripts, and the fields here that mean the same. A command accepts such a flag if it has
# one of the listed fields.
ALIASES = {
    "max_lr": ["learning_rate"],
    "steps": ["max_iters"],
    "seq_len": ["block_size"],
    "embed_dim": ["n_embed"],
    "n_embd": ["n_embed"],
    "num_heads": ["n_head"],
    "num_layers": ["n_layer"],
    "grad_micro_steps": ["gradient_accumulation_steps"],
    "total_bs": ["target_batch"],
    "print_every": ["log_interval"],
    "checkpoint_every": ["save_interval"],
    "model_dir": ["out_dir", "model"],
    "out_dir": ["model"],
    "dataset": ["data"],
    "model_name": ["preset"],
    "faster_path": ["compile"],
    "start": ["prompt"],
}
# Hints for other trainers' flags, where suggesting our most similar flag would be misleading.
HINTS = {
    "--lr": "did you mean --learning_rate?",
    "--eval_only": "eval.py scores a model",
    "--always_save_checkpoint": "latest.pt is always saved, and ckpt.pt holds the best model",
    "--backend": "the backend follows the device",
}
# Flags that take only one value, and the hint for a user who passes such a flag twice.
HINTS_IF_REPEATED = {
    "data": "--mix DATA=WEIGHT trains on several datasets",
    "text_field": "--template joins several fields",
}
MAX_FLAGS_IN_SHORT_HELP = 40  # with more flags than this, -h shows only the common ones
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}
NUMBER = re.compile(r"[-+]?(\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})(e[-+]?\d\d?)?")  # such as 3e-4 or 10_000


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns a suggestion to append to an error message, or nothing if no known word is similar."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


@cache
def field_types(*classes: type) -> dict[str, Any]:
    """Returns the type of each field of these dataclasses."""
    hints = {cls: get_type_hints(cls) for cls in classes}
    return {field.name: hints[cls][field.name] for cls in classes for field in dataclasses.fields(cls)}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Returns the members of a union such as `int | None`, or the type itself."""
    return get_args(annotation) if get_origin(annotation) in (Union, type(int | None)) else (annotation,)


def split_items(text: str) -> list[str]:
    """Splits at the commas that are not inside brackets."""
    items = [""]
    depth = 0
    for char in text:
        depth += (char in "([{") - (char in ")]}")
        if char == "," and depth == 0:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items if item.strip()]


def convert(name: str, annotation: Any, value: Any) -> Any:
    """Converts a flag's text, or a value from a file, to the field's type."""
    allowed_types = [candidate for candidate in alternatives(annotation) if candidate is not NoneType]
    is_none = value is None or (str(value).strip().lower() == "none" and allowed_types != [str])
    if is_none and NoneType in alternatives(annotation):
        return None

    # Str is tried last, since it accepts any text.
    *first_types, last_type = sorted(allowed_types, key=lambda candidate: candidate is str)
    for candidate in first_types:
        with contextlib.suppress(UserError):
            return convert(name, candidate, value)
    if (get_origin(last_type) or last_type) in (list, tuple, dict):
        return convert_container(name, last_type, value)
    return convert_scalar(name, last_type, value)


def convert_scalar(name: str, annotation: Any, value: Any) -> Any:
    if annotation is Any:
        return value
    text = str(value).strip().lower()
    if get_origin(annotation) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(annotation)}
        if text not in choices:
            raise UserError(f"--{name} is {value!r:.60}; it must be one of {', '.join(choices)}")
        return choices[text]
    if annotation not in TYPE_NAMES:
        raise UserError(
            f"the field {name} has the type {annotation}; use numbers, bool, str, or a list, tuple or dict of them"
        )

    if annotation is float and type(value) is float and not math.isnan(value):
        return value
    if annotation is str and isinstance(value, str | os.PathLike) and "\0" not in str(value):
        return os.fspath(value)
    if annotation is bool and text in BOOLEANS:
        return BOOLEANS[text]
    if annotation in (int, float) and NUMBER.fullmatch(text):
        number = Decimal(text)  # this is exact, so 2e9 can be a whole number
        if annotation is float or number == int(number):
            return annotation(number)
    raise UserError(f"--{name} is {value!r:.60}; it must be {TYPE_NAMES[annotation]}")


def parse_container(text: str) -> Any:
    """Reads a list or a tuple that is written as `1,2` or `[1, 2]`, or a dict that is written as in JSON or Python."""
    for parse_literal in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse_literal(text)
            return value if isinstance(value, list | tuple | dict) else [value]
    return split_items(text.strip().strip("[]()"))


def convert_container(name: str, annotation: Any, value: Any) -> Any:
    container = get_origin(annotation) or annotation
    item_types = get_args(annotation)
    if isinstance(value, str):
        if annotation == list[str]:  # a comma may be part of a path or of a stop string
            return [value]
        value = parse_container(value)

    if container is dict and isinstance(value, dict):
        key_type, value_type = item_types or (Any, Any)
        return {convert(name, key_type, key): convert(name, value_type, item) for key, item in value.items()}
    if container is dict or not isinstance(value, list | tuple):
        raise UserError(f"--{name} is {value!r:.60}; it must be a {container.__name__}")

    if not item_types:
        item_types = (Any,) * len(value)
    elif container is list or item_types[-1] is ...:  # these may have any length
        item_types = item_types[:1] * len(value)
    if len(item_types) != len(value):
        raise UserError(f"--{name} has {len(value)} value(s); it needs {len(item_types)}, with commas between them")
    return container(convert(name, item_type, item) for item_type, item in zip(item_types, value, strict=True))


def field_named(key: object, source_name: str, *classes: type) -> str:
    """Returns the name of the field that a key means, even if the key has hyphens or is one of the ALIASES.

    `source_name` says where the key came from, for the error message.
    """
    types = field_types(*classes)
    name = str(key).replace("-", "_")
    for candidate in (name, *ALIASES.get(name, [])):
        if candidate in types:
            return candidate
    raise UserError(f"{source_name} has an unknown setting {key!r:.60}{did_you_mean(name, types)}")


def checked(values: Any, source_name: str, *classes: type) -> Settings:
    """Returns settings from a file or a function call, checked and converted as flags would be.

    `source_name` says where the settings came from, for error messages.
    """
    if not isinstance(values, dict):
        raise UserError(f"{source_name} must hold a table of settings, as a run's config.json does")
    settings = Settings()
    for key, value in values.items():
        name = field_named(key, source_name, *classes)
        try:
            settings |= setting(name, field_types(*classes)[name], value)
        except UserError as error:
            raise UserError(f"in {source_name}, {str(error).removeprefix('--')}") from None
    return settings


def setting(name: str, annotation: Any, value: Any) -> Settings:
    """Returns {name: converted value}. `--batch_size auto` is another way to write `--fit_batch`."""
    if (name, value) == ("batch_size", "auto"):
        return {"fit_batch": True}
    return {name: convert(name, annotation, value)}


def to_arguments(settings: Settings) -> list[str]:
    """Returns the command-line arguments that `parse` would read as these settings."""
    words = []
    for name, value in settings.items():
        is_repeated = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
        items = value if is_repeated else [value]
        words += [f"--{name}={item}" for item in items]
    return words


def build(cls: type, settings: Settings) -> Any:
    """Makes an instance of a dataclass from those of the settings that are its fields."""
    return cls(**{name: value for name, value in settings.items() if name in field_types(cls)})


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that raises a UserError, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


class JoinValues(argparse.Action):
    """Makes `--betas 0.9 0.95` mean `--betas 0.9,0.95`. A list's flag may also be repeated, to add to it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        may_repeat = self.const  # set by `argparse_options`
        earlier = [getattr(namespace, self.dest)] if may_repeat and self.dest in namespace else []
        setattr(namespace, self.dest, ",".join([*earlier, *values]))


class LastValue(argparse.Action):
    """Keeps a flag's last value, as argparse does, but prints a hint if the flag was given two different values."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            say_once(f"{flag} was given twice, so only {value} counts; {HINTS_IF_REPEATED[self.dest]}")
        setattr(namespace, self.dest, value)


@cache
def field_comments(cls: type) -> dict[str, tuple[str, str]]:
    """Reads a dataclass's source, and returns (heading, comment) for each field, for --help.

    The heading is the nearest comment above the field that has a line to itself. The comment is the one beside the
    field.
    """
    base_classes_first = cls.__mro__[-2::-1]  # without `object`
    source = "".join(map(inspect.getsource, base_classes_first))
    comments = {}
    heading = ""
    for line in source.splitlines():
        if match := re.match(r"\s+# (.*)", line):
            heading = match[1].rstrip(".")
        elif match := re.match(r"\s+(\w+)\s*:.*?(?:\s#\s*(.*))?$", line):
            comments[match[1]] = (heading, match[2] or "")
    return comments


def help_for(field: dataclasses.Field, comment: str) -> str:
    """Returns a flag's help, which is its field's comment and then its default."""
    if field.default not in (None, dataclasses.MISSING):
        on_a_cpu = f"; {field.metadata['cpu']} on a CPU" if "cpu" in field.metadata else ""
        comment += f" (default: {field.default!r}{on_a_cpu})"
    return comment.replace("%", "%%")  # argparse applies %-formatting to help texts


def argparse_options(field: dataclasses.Field, annotation: Any) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that say how a flag takes its values."""
    options: dict[str, Any] = {"metavar": "X"}
    if get_origin(annotation) is Literal:
        options["metavar"] = "{" + ",".join(map(str, get_args(annotation))) + "}"
    # The flag may be given without a value; metadata["bare"] is the value that it then gets.
    if annotation is bool or "bare" in field.metadata:
        options |= {"nargs": "?", "const": field.metadata.get("bare", "true")}
    if annotation == list[str]:
        options["action"] = "append"
    elif field.name in HINTS_IF_REPEATED:
        options["action"] = LastValue
    elif (get_origin(annotation) or annotation) in (list, tuple):
        may_repeat = get_origin(annotation) is list
        options |= {"action": JoinValues, "nargs": "+", "metavar": "X,Y", "const": may_repeat}
    return options


def add_flags(parser: Parser, cls: Any, types: dict[str, Any], is_brief: bool) -> None:
    """Adds a flag for each field, with the field's comment as its help.

    With `is_brief`, which is for -h, the help shows only the flags under the dataclass's first heading.
    """
    groups: dict[str, Any] = {"": parser}
    fields = dataclasses.fields(cls)
    comments = field_comments(cls)
    for field in fields:
        name = field.name
        annotation = alternatives(types[name])[0]
        heading, comment = comments.get(name, ("", ""))
        if heading not in groups:  # argparse hides a heading with no flags under it
            groups[heading] = parser.add_argument_group(heading)
        is_hidden = is_brief and heading != comments[fields[0].name][0]
        help_text = argparse.SUPPRESS if is_hidden else help_for(field, comment)

        if field.metadata.get("positional"):
            groups[heading].add_argument(name, nargs="*" if get_origin(annotation) is list else "?", help=help_text)
            continue
        flag_names = [f"--{name}"]
        if not is_brief:
            flag_names += [f"--{alias}" for alias, targets in ALIASES.items() if name in targets and alias not in types]
        groups[heading].add_argument(*flag_names, dest=name, help=help_text, **argparse_options(field, annotation))


def normalize_arguments(arguments: Sequence[str]) -> list[str]:
    """Spells flags with underscores, and joins a flag to any value that argparse would take for another flag."""
    words: list[str] = []
    for word in arguments:
        previous = words[-1] if words else ""
        flag, equals, value = word.partition("=")
        if previous == "--arm":  # this flag of sweep.py takes a string of other flags as its value
            words[-1] = f"{previous}={word}"
        elif re.fullmatch(r"--[a-zA-Z][\w-]*", flag):
            words.append("--" + flag[2:].replace("-", "_") + equals + value)
        elif word.startswith("-") and word != "-h" and re.fullmatch(r"--\w+", previous):  # such as -1e-3 or ---
            words[-1] = f"{previous}={word}"
        else:
            words.append(word)
    return words


def unknown_argument(argument: str, types: dict[str, Any]) -> UserError:
    """Returns the error for an argument that no flag takes."""
    if argument.startswith("-"):
        flag = argument.partition("=")[0]
        known = [*types, *(alias for alias, fields in ALIASES.items() if types.keys() & fields)]
        hint = f"; {HINTS[flag]}" if flag in HINTS else did_you_mean(flag.lstrip("-"), known, "--")
        return UserError(f"unknown flag {flag}{hint or '; see --help'}")
    if "preset" in types:  # this is train.py or sweep.py
        return UserError(
            f"unexpected argument {argument!r}; text goes to prepare.py, and settings follow a flag, "
            "--preset or --config (JSON or TOML)"
        )
    return UserError(f"unexpected argument {argument!r}; values follow a flag, and --help lists the flags")


def parse(argv: Sequence[str] | None, description: str | None, *classes: type, epilog: str = "") -> Settings:
    """Returns only the settings that the command line gives, without any defaults."""
    arguments = sys.argv[1:] if argv is None else argv
    types = field_types(*classes)
    is_brief = "-h" in arguments and len(types) > MAX_FLAGS_IN_SHORT_HELP
    parser = Parser(
        usage=argparse.SUPPRESS,
        description=re.sub(r"python (\w+)\.py", lambda match: " ".join(program(match[1])), description or ""),
        epilog=f"These are the common flags; --help has all {len(types)}." if is_brief else epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gptkiln {VERSION}")
    for cls in classes:
        add_flags(parser, cls, types, is_brief)

    given, unknown = parser.parse_known_args(normalize_arguments(arguments))
    if unknown:
        raise unknown_argument(unknown[0], types)
    settings: Settings = {}
    for name, value in vars(given).items():
        settings |= setting(name, types[name], value)
    return settings


def handle_help_early(description: str | None, *classes: type, epilog: str = "") -> None:
    """Handles --help and mistyped flags at once. A script calls this before its slow import of torch."""
    # `main` parses the flags again, and prints any notices then.
    with command(), contextlib.redirect_stderr(io.StringIO()):
        parse(None, description, *classes, epilog=epilog)
