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

# Other trainers' flags, and our fields for them. A command accepts an alias if it has one of the fields.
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
INSTEAD = {
    "--lr": "did you mean --learning_rate?",
    "--eval_only": "eval.py scores a model",
    "--always_save_checkpoint": "latest.pt is always saved, and ckpt.pt holds the best model",
    "--backend": "the backend follows the device",
}
# Flags that take one value, and what someone who gives two probably wants.
MEANT_AS_LIST = {
    "data": "--mix DATA=WEIGHT trains on several datasets",
    "text_field": "--template joins several fields",
}
BRIEF_ABOVE = 40  # with more flags than this, -h shows only the common ones
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


@cache
def field_types(*classes: type) -> dict[str, Any]:
    hints = {cls: get_type_hints(cls) for cls in classes}
    return {field.name: hints[cls][field.name] for cls in classes for field in dataclasses.fields(cls)}


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union such as `int | None`, or the type itself."""
    return get_args(kind) if get_origin(kind) in (Union, type(int | None)) else (kind,)


def split_items(text: str) -> list[str]:
    """Splits at the commas that are not inside brackets."""
    items, depth = [""], 0
    for char in text:
        depth += (char in "([{") - (char in ")]}")
        if char == "," and depth == 0:
            items.append("")
        else:
            items[-1] += char
    return [item.strip() for item in items if item.strip()]


def convert(name: str, kind: Any, value: Any) -> Any:
    """Converts a flag's text, or a value from a file, to the field's type."""
    options = [option for option in alternatives(kind) if option is not NoneType]
    is_none = value is None or (str(value).strip().lower() == "none" and options != [str])
    if is_none and NoneType in alternatives(kind):
        return None
    options.sort(key=lambda option: option is str)  # any text is a str, so that is tried last
    for option in options[:-1]:
        with contextlib.suppress(UserError):
            return convert(name, option, value)
    if (get_origin(options[-1]) or options[-1]) in (list, tuple, dict):
        return convert_container(name, options[-1], value)
    return convert_scalar(name, options[-1], value)


def convert_scalar(name: str, kind: Any, value: Any) -> Any:
    text = str(value).strip().lower()
    if kind is Any or (kind is float and type(value) is float and not math.isnan(value)):
        return value
    if kind is str and isinstance(value, str | os.PathLike) and "\0" not in str(value):
        return os.fspath(value)
    if kind is bool and text in BOOLEANS:
        return BOOLEANS[text]
    choices = {str(choice).lower(): choice for choice in get_args(kind)} if get_origin(kind) is Literal else {}
    if text in choices:
        return choices[text]
    if kind in (int, float) and re.fullmatch(r"[-+]?(\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})(e[-+]?\d\d?)?", text):
        number = Decimal(text)
        if kind is float or number == int(number):
            return kind(number)
    wanted = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}.get(kind)
    if not (wanted or choices):
        raise UserError(
            f"the field {name} has the type {kind}; use numbers, bool, str, or a list, tuple or dict of them"
        )
    raise UserError(f"--{name} is {value!r:.60}; it must be {wanted or 'one of ' + ', '.join(choices)}")


def convert_container(name: str, kind: Any, value: Any) -> Any:
    """As text, a list or tuple is `1,2` or `[1, 2]`, and a dict is written as in Python or JSON."""
    container, item_types = get_origin(kind) or kind, get_args(kind)
    if kind == list[str] and isinstance(value, str):  # a comma may be part of a path or of a stop string
        return [value]
    if isinstance(value, str):
        text, value = value, split_items(value.strip().strip("[]()"))
        for read in (ast.literal_eval, json.loads):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                value = parsed if isinstance(parsed := read(text), list | tuple | dict) else [parsed]
    if container is dict and isinstance(value, dict):
        key_type, value_type = item_types or (Any, Any)
        return {convert(name, key_type, key): convert(name, value_type, item) for key, item in value.items()}
    if container is dict or not isinstance(value, list | tuple):
        raise UserError(f"--{name} is {value!r:.60}; it must be a {container.__name__}")
    if container is list or not item_types or item_types[-1] is ...:
        item_types = (item_types[0] if item_types else Any,) * len(value)
    if len(item_types) != len(value):
        raise UserError(f"--{name} has {len(value)} value(s); it needs {len(item_types)}, with commas between them")
    return container(convert(name, item_type, item) for item_type, item in zip(item_types, value, strict=True))


def field_named(key: object, origin: str, *classes: type) -> str:
    """Returns the field that a key stands for, even if it is spelled with hyphens or is another trainer's name."""
    types, name = field_types(*classes), str(key).replace("-", "_")
    name = next((field for field in ALIASES.get(name, []) if field in types and name not in types), name)
    if name not in types:
        raise UserError(f"{origin} has an unknown setting {key!r:.60}{did_you_mean(name, types)}")
    return name


def checked(values: Any, origin: str, *classes: type) -> Settings:
    """Checks settings that come from a file or a function call against the same names and types as flags."""
    if not isinstance(values, dict):
        raise UserError(f"{origin} must hold a table of settings, as a run's config.json does")
    settings = Settings()
    for key, value in values.items():
        name = field_named(key, origin, *classes)
        try:
            settings |= setting(name, field_types(*classes)[name], value)
        except UserError as error:
            raise UserError(f"in {origin}, {str(error).removeprefix('--')}") from None
    return settings


def setting(name: str, kind: Any, value: Any) -> Settings:
    if (name, value) == ("batch_size", "auto"):
        return {"fit_batch": True}
    return {name: convert(name, kind, value)}


def to_arguments(settings: Settings) -> list[str]:
    """Returns the command-line arguments that `parse` would read as these settings."""
    words = []
    for name, value in settings.items():
        is_repeated = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
        words += [f"--{name}={item}" for item in (value if is_repeated else [value])]
    return words


def build(cls: type, settings: Settings) -> Any:
    """Makes an instance of a dataclass from those of the settings that are its fields."""
    return cls(**{name: value for name, value in settings.items() if name in field_types(cls)})


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


class JoinValues(argparse.Action):
    """Makes `--betas 0.9 0.95` mean `--betas 0.9,0.95`. A list's flag may also be repeated, to add to it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        earlier = [getattr(namespace, self.dest)] if self.const and self.dest in namespace else []
        setattr(namespace, self.dest, ",".join([*earlier, *values]))


class LastValue(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            say_once(f"{flag} was given twice, so only {value} counts; {MEANT_AS_LIST[self.dest]}")
        setattr(namespace, self.dest, value)


@cache
def comments_of(cls: type) -> dict[str, tuple[str, str]]:
    """Returns each field's heading, which is the last comment on a line of its own, and the comment beside it."""
    comments, heading = {}, ""
    for line in "".join(map(inspect.getsource, cls.__mro__[-2::-1])).splitlines():
        if found := re.match(r"\s+# (.*)", line):
            heading = found[1].rstrip(".")
        elif found := re.match(r"\s+(\w+)\s*:.*?(?:\s#\s*(.*))?$", line):
            comments[found[1]] = (heading, found[2] or "")
    return comments


def add_flags(parser: Parser, cls: Any, types: dict[str, Any], is_brief: bool) -> None:
    """Adds a flag for each field, with its comment as help. Brief help shows only those under the first heading."""
    groups: dict[str, Any] = {"": parser}
    fields = dataclasses.fields(cls)
    for field in fields:
        name, (heading, comment) = field.name, comments_of(cls).get(field.name, ("", ""))
        if heading not in groups:  # argparse hides a heading with no flags under it
            groups[heading] = parser.add_argument_group(heading)
        group, kind = groups[heading], alternatives(types[name])[0]
        default = "" if field.default in (None, dataclasses.MISSING) else f" (default: {field.default!r})"
        default = (
            f"{default[:-1]}; {field.metadata['cpu']} on a CPU)" if default and "cpu" in field.metadata else default
        )
        is_hidden = is_brief and heading != comments_of(cls)[fields[0].name][0]
        options: dict[str, Any] = {"help": argparse.SUPPRESS if is_hidden else (comment + default).replace("%", "%%")}
        options["metavar"] = "X"
        if get_origin(kind) is Literal:
            options["metavar"] = "{" + ",".join(map(str, get_args(kind))) + "}"
        if field.metadata.get("positional"):
            group.add_argument(name, nargs="*" if get_origin(kind) is list else "?", help=options["help"])
            continue
        if kind is bool or "bare" in field.metadata:
            options |= {"nargs": "?", "const": field.metadata.get("bare", "true")}
        if kind == list[str]:
            options["action"] = "append"
        elif name in MEANT_AS_LIST:
            options["action"] = LastValue
        elif (get_origin(kind) or kind) in (list, tuple):
            options |= {"action": JoinValues, "nargs": "+", "metavar": "X,Y", "const": get_origin(kind) is list}
        aliases = [alias for alias, meant in ALIASES.items() if name in meant and alias not in types and not is_brief]
        group.add_argument(*(f"--{flag}" for flag in (name, *aliases)), dest=name, **options)


def parse(argv: Sequence[str] | None, description: str | None, *classes: type, epilog: str = "") -> Settings:
    """Returns only the settings that the command line gives, without any defaults."""
    given_words, types = sys.argv[1:] if argv is None else argv, field_types(*classes)
    is_brief = "-h" in given_words and len(types) > BRIEF_ABOVE
    parser = Parser(
        usage=argparse.SUPPRESS,
        description=re.sub(r"python (\w+)\.py", lambda found: " ".join(program(found[1])), description or ""),
        epilog=f"These are the common flags; --help has all {len(types)}." if is_brief else epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gptkiln {VERSION}")
    for cls in classes:
        add_flags(parser, cls, types, is_brief)

    known = [*types, *(alias for alias, fields in ALIASES.items() if types.keys() & fields)]
    words: list[str] = []
    for word in given_words:
        flag, equals, value = word.partition("=")
        if words[-1:] == ["--arm"]:  # its value is flags
            word = f"{words.pop()}={word}"
        elif re.fullmatch(r"--[a-zA-Z][\w-]*", flag):
            word = "--" + flag[2:].replace("-", "_") + equals + value
        elif word.startswith("-") and word != "-h" and words and re.fullmatch(r"--\w+", words[-1]):
            word = f"{words.pop()}={word}"  # a value such as -1e-3 or ---, which argparse would take for a flag
        words.append(word)
    given, rest = parser.parse_known_args(words)
    if rest and rest[0].startswith("-"):
        flag = rest[0].partition("=")[0]
        hint = f"; {INSTEAD[flag]}" if flag in INSTEAD else did_you_mean(flag.lstrip("-"), known, "--")
        raise UserError(f"unknown flag {flag}{hint or '; see --help'}")
    if rest and "preset" in types:
        raise UserError(
            f"unexpected argument {rest[0]!r}; text goes to prepare.py, and settings follow a flag, "
            "--preset or --config (JSON or TOML)"
        )
    if rest:
        raise UserError(f"unexpected argument {rest[0]!r}; values follow a flag, and --help lists the flags")
    settings: Settings = {}
    for name, value in vars(given).items():
        settings |= setting(name, types[name], value)
    return settings


def answer_early(description: str | None, *classes: type, epilog: str = "") -> None:
    """A script calls this before it imports torch, so that --help and a mistyped flag are answered at once."""
    with command(), contextlib.redirect_stderr(io.StringIO()):  # `main` parses again, and gives any notices then
        parse(None, description, *classes, epilog=epilog)
