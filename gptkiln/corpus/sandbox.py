"""Runs a chat template safely, for chat.py.

A template is code from a stranger, so it runs only in Jinja's sandbox, in a worker process with limited time and
memory.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.runtime
import jinja2.sandbox

from config import UserError
from gptkiln.common import project
from gptkiln.common.messages import first_line

MAX_SIZE = 2**27  # characters that one rendering may write
MAX_SECONDS = 3  # of the CPU's time, for one rendering
MAX_MEMORY = 2**29  # bytes by which a worker may grow during a request, and 500 more for each byte of the request
CANNOT_BE_USED = "the model's chat template cannot be used: {}.\nMend the template, or choose another model."


class Refused(Exception):
    """The template does not accept this conversation."""


def refuse(reason: str) -> NoReturn:
    raise Refused(reason)


class Generation(jinja2.ext.Extension):
    """Accepts transformers' `{% generation %}` tag, and ignores it: the replies are found without its help."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, holder: Any, name: str, value: Any) -> bool:
        # Jinja's own check would be much of a simple template's time, and allows `loop.first` and the like anyway.
        is_of_loop = type(holder) is jinja2.runtime.LoopContext and not name.startswith("_")
        return is_of_loop or super().is_safe_attribute(holder, name, value)

    def unsafe_undefined(self, holder: Any, name: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it reaches for Python's {name}")


@cache
def compile_template(source: str) -> jinja2.Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": refuse}
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies these, which is slow for Jinja's ChainMap
    return template


def render_template(source: str, messages: list[Any], date: str | None, **variables: Any) -> str:
    """Runs a chat template as transformers does, but stops one that takes too much time or memory.

    `date` is what the template is told that today is.
    """
    if not is_worker:
        return in_worker(None, render_template, source, messages, date, **variables)
    variables["strftime_now"] = lambda form: (datetime.fromisoformat(date) if date else datetime.now()).strftime(form)
    try:
        limit_time(MAX_SECONDS)
        text = compile_template(source).render({"messages": messages, "tools": None, "documents": None} | variables)
    except (Refused, TypeError, jinja2.UndefinedError) as error:  # the last two: a message lacks what it expects
        raise Refused(first_line(error)) from None
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        raise UserError(CANNOT_BE_USED.format(first_line(error))) from None
    finally:
        limit_time(0)
    if len(text) > MAX_SIZE:
        raise MemoryError
    return text


is_worker = False
idle_workers: list[tuple[subprocess.Popen, Any]] = []  # each with the owner that it has a copy of


def in_worker(owner: Any, function: Callable, *arguments: Any, **named: Any) -> Any:
    """Calls a function in a worker process, or a method of that worker's copy of `owner`. Threads may share it."""
    try:
        worker, loaded = idle_workers.pop()
    except IndexError:
        # Not multiprocessing: it would import the caller's script again, and its workers outlive a killed parent.
        program = f"import sys; sys.path[:0] = sys.argv[1:]; from {__name__} import serve; serve()"
        worker, loaded = subprocess.Popen(
            [sys.executable, "-P", "-c", program, project.ROOT, project.PACKAGE.parent],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that Ctrl-C reaches only the parent
        ), None  # fmt: skip
    assert worker.stdin and worker.stdout
    new_owner = pickle.dumps(owner) if owner and owner is not loaded else None
    try:
        pickle.dump((new_owner, bool(owner), pickle.dumps((function, arguments, named))), worker.stdin)
        worker.stdin.flush()
        result = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):  # the system has ended it
        result = MemoryError()
    if isinstance(result, MemoryError):
        worker.kill()
        worker.communicate()
        raise UserError(CANNOT_BE_USED.format(f"it needs over {MAX_SECONDS} seconds or {MAX_MEMORY >> 20} MB"))
    idle_workers.append((worker, owner or loaded))
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> NoReturn:
    """The worker's loop. It ends with its parent, whose end closes the pipes."""
    global is_worker
    is_worker, owner = True, None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            new_owner, is_method, request = pickle.load(sys.stdin.buffer)
            try:
                owner = pickle.loads(new_owner) if new_owner else owner  # which is set up while there is no limit
                limit_memory(MAX_MEMORY + 500 * len(request))
                function, arguments, named = pickle.loads(request)
                result = function(owner, *arguments, **named) if is_method else function(*arguments, **named)
            except Exception as error:
                result = error
            limit_memory(2**36)  # that is, none until the next request has been read
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # quietly, and without the wait for a tokenizer to be taken apart


def limit_time(seconds: float) -> None:
    """The timer's signal ends the process, even in the middle of a long call into C. 0 lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(growth: int) -> None:
    if sys.platform == "linux":  # other systems do not enforce it
        import resource

        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_AS, (size + growth, resource.getrlimit(resource.RLIMIT_AS)[1]))
