"""Renders a model's chat template as transformers does. chat.py calls this.

A template is a program that came with a download. Jinja's sandbox keeps it from Python's internals, and the limits
here keep it from running or growing without end.
"""

import json
import sys
from collections.abc import Sized
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from messages import UserError, first_line

MAX_SIZE = 2**26  # of any text or list that a template makes
LINES_PER_MESSAGE = 20_000  # that a template may run; real ones take about a hundred


class Refused(Exception):
    """The template does not accept this conversation, and says so with `raise_exception`."""


def refuse(reason: str) -> NoReturn:
    raise Refused(reason)


def within_limit(value: Any) -> Any:
    size = len(value) if isinstance(value, str | list | tuple) else value if isinstance(value, int) else 0
    if abs(size) > MAX_SIZE:
        raise OverflowError("it makes a value that is too large")
    return value


class Generation(jinja2.ext.Extension):
    """transformers' `{% generation %}` marks a reply. chat.py finds the replies without it, so it does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        first, second = (len(x) if isinstance(x, Sized) else x for x in (left, right))
        within_limit(int(first * second if operator == "*" else float(first) ** second))
        return super().call_binop(context, operator, left, right)

    def getattr(self, holder: Any, name: str) -> Any:
        return within_limit(super().getattr(holder, name))

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        for value in (*arguments, *named.values()):
            within_limit(value)
        return super().call(context, function, *arguments, **named)

    def unsafe_undefined(self, holder: Any, name: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it reaches for Python's {name}")


@cache
def compiled(source: str) -> jinja2.Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source)


def render(source: str, messages: list[dict[str, str]], **variables: Any) -> str:
    lines_left = LINES_PER_MESSAGE * (5 + len(messages))

    def count_line(frame: Any, event: str, argument: Any) -> Any:
        nonlocal lines_left
        if (lines_left := lines_left - 1) < 0:
            raise TimeoutError("it does not end")
        return count_line

    other_tracer, pieces, size = sys.gettrace(), [], 0
    try:
        template = compiled(source)
        sys.settrace(lambda frame, *_: count_line if frame.f_code.co_filename == "<template>" else None)
        for piece in template.generate(messages=messages, tools=None, documents=None, **variables):
            pieces.append(piece)
            size = within_limit(size + len(piece))
    except Refused:
        raise
    except Exception as error:  # a template can raise anything
        raise UserError(f"the model's chat template cannot be used: {first_line(error)}") from None
    finally:
        sys.settrace(other_tracer)
    return "".join(pieces)
