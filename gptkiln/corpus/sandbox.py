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
    """This is what a template calls as `raise_exception`."""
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
        is_loop_variable = type(holder) is jinja2.runtime.LoopContext and not name.startswith("_")
        return is_loop_variable or super().is_safe_attribute(holder, name, value)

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

    def strftime_now(form: str) -> str:
        now = datetime.fromisoformat(date) if date else datetime.now()
        return now.strftime(form)

    variables["strftime_now"] = strftime_now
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


is_worker = False  # whether this process is one of the workers
idle_workers: list[tuple[subprocess.Popen, Any]] = []  # each with the `owner` object that it has a copy of


def start_worker() -> subprocess.Popen:
    # Not multiprocessing: it would import the caller's script again, and its workers outlive a killed parent.
    program = f"import sys; sys.path[:0] = sys.argv[1:]; from {__name__} import serve; serve()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program, project.ROOT, project.PACKAGE.parent],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # so that Ctrl-C reaches only the parent
    )


def in_worker(owner: Any, function: Callable, *arguments: Any, **keywords: Any) -> Any:
    """Calls a function in a worker process, and returns its result. Several threads may do so at once.

    With an `owner`, the function is a method, and is called on the worker's copy of that object. The worker keeps the
    copy, so it is sent only once.
    """
    try:
        worker, loaded_owner = idle_workers.pop()
    except IndexError:
        worker = start_worker()
        loaded_owner = None
    assert worker.stdin and worker.stdout

    new_owner = pickle.dumps(owner) if owner and owner is not loaded_owner else None
    request = pickle.dumps((function, arguments, keywords))
    try:
        pickle.dump((new_owner, bool(owner), request), worker.stdin)
        worker.stdin.flush()
        result = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):  # the system ended the worker, for its time or its memory
        result = MemoryError()

    if isinstance(result, MemoryError):
        worker.kill()
        worker.communicate()
        raise UserError(CANNOT_BE_USED.format(f"it needs over {MAX_SECONDS} seconds or {MAX_MEMORY >> 20} MB"))
    idle_workers.append((worker, owner or loaded_owner))
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> NoReturn:
    """The worker's loop: it answers requests until its parent exits, which closes the pipes."""
    global is_worker
    is_worker = True
    owner = None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            new_owner, is_method, request = pickle.load(sys.stdin.buffer)
            try:
                if new_owner:
                    owner = pickle.loads(new_owner)  # before the limit is set, since a tokenizer can be large
                limit_memory(MAX_MEMORY + 500 * len(request))
                function, arguments, keywords = pickle.loads(request)
                if is_method:
                    arguments = (owner, *arguments)
                result = function(*arguments, **keywords)
            except Exception as error:
                result = error
            limit_memory(2**36)  # in effect no limit, until the next request has been read
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # quietly, and without waiting for a large tokenizer to be freed


def limit_time(seconds: float) -> None:
    """Ends this process after so much CPU time, even in the middle of a long call into C. 0 lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(growth: int) -> None:
    """Lets this process's address space grow by at most so many bytes."""
    if sys.platform == "linux":  # other systems do not enforce it
        import resource

        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_AS, (size + growth, resource.getrlimit(resource.RLIMIT_AS)[1]))
