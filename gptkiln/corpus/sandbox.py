"""Runs a chat template safely, for chat.py.

A template is untrusted code that comes with a downloaded model, so it runs only in Jinja's sandbox, in a worker process
with limited time and memory.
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

MAX_RENDERED_CHARACTERS = 2**27
MAX_SECONDS = 3  # of CPU time, for one rendering
# The bytes by which a worker may grow during a request. It also gets 500 bytes for each byte of the request.
MAX_MEMORY = 2**29
BAD_TEMPLATE_MESSAGE = "the model's chat template cannot be used: {}.\nMend the template, or choose another model."


class ConversationRefused(Exception):
    """The template does not accept this conversation."""


def refuse(reason: str) -> NoReturn:
    """Implements `raise_exception`, which templates call to reject a conversation."""
    raise ConversationRefused(reason)


class GenerationTag(jinja2.ext.Extension):
    """Accepts transformers' `{% generation %}` tag and ignores it, since chat.py finds the replies without the tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a faster check of loop variables, and an immediate error for any unsafe attribute."""

    def is_safe_attribute(self, obj: Any, name: str, value: Any) -> bool:
        # Jinja's own check would take much of a simple template's running time. We skip it for attributes such as
        # `loop.first`, which it would allow anyway.
        is_loop_variable = type(obj) is jinja2.runtime.LoopContext and not name.startswith("_")
        return is_loop_variable or super().is_safe_attribute(obj, name, value)

    def unsafe_undefined(self, obj: Any, name: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it accesses the unsafe Python attribute {name}")


@cache
def compile_template(source: str) -> jinja2.Template:
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": refuse}
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # each rendering copies the globals, and Jinja's ChainMap is slow to copy
    return template


def render_template(source: str, messages: list[Any], date: str | None, **variables: Any) -> str:
    """Runs a chat template as transformers does, but stops a template that takes too much time or memory.

    If `date` is given, the template's `strftime_now` uses it in place of today's date.
    """
    if not is_worker:
        return in_worker(None, render_template, source, messages, date, **variables)

    def strftime_now(date_format: str) -> str:
        now = datetime.fromisoformat(date) if date else datetime.now()
        return now.strftime(date_format)

    variables["strftime_now"] = strftime_now
    try:
        limit_time(MAX_SECONDS)
        text = compile_template(source).render({"messages": messages, "tools": None, "documents": None} | variables)
    except (ConversationRefused, TypeError, jinja2.UndefinedError) as error:
        # A TypeError or an UndefinedError means that a message lacks something that the template expects.
        raise ConversationRefused(first_line(error)) from None
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        raise UserError(BAD_TEMPLATE_MESSAGE.format(first_line(error))) from None
    finally:
        limit_time(0)
    if len(text) > MAX_RENDERED_CHARACTERS:
        raise MemoryError
    return text


is_worker = False  # whether this process is one of the workers
# Each worker process, with the object that the worker holds a copy of (see `instance` in `in_worker`).
idle_workers: list[tuple[subprocess.Popen, Any]] = []


def start_worker() -> subprocess.Popen:
    # We avoid multiprocessing: it would import the caller's script again, and its workers outlive a killed parent.
    program = f"import sys; sys.path[:0] = sys.argv[1:]; from {__name__} import serve; serve()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program, project.ROOT, project.PACKAGE.parent],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # so that Ctrl-C reaches only the parent
    )


def in_worker(instance: Any, function: Callable, *arguments: Any, **keywords: Any) -> Any:
    """Calls a function in a worker process, and returns its result. Several threads may call this at once.

    If `instance` is not None, `function` is a method, and is called on the worker's copy of `instance`. The worker
    keeps that copy, so the object is sent to each worker only once.
    """
    try:
        worker, cached_instance = idle_workers.pop()
    except IndexError:
        worker = start_worker()
        cached_instance = None
    assert worker.stdin and worker.stdout

    pickled_instance = pickle.dumps(instance) if instance and instance is not cached_instance else None
    request = pickle.dumps((function, arguments, keywords))
    try:
        pickle.dump((pickled_instance, bool(instance), request), worker.stdin)
        worker.stdin.flush()
        result = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):  # the worker was killed for exceeding its time or memory
        result = MemoryError()

    if isinstance(result, MemoryError):
        worker.kill()
        worker.communicate()
        raise UserError(BAD_TEMPLATE_MESSAGE.format(f"it needs over {MAX_SECONDS} seconds or {MAX_MEMORY >> 20} MB"))
    idle_workers.append((worker, instance or cached_instance))
    if isinstance(result, Exception):
        raise result
    return result


def serve() -> NoReturn:
    """The worker's main loop: it answers requests until the parent process exits, which closes the pipes."""
    global is_worker
    is_worker = True
    instance = None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickled_instance, is_method, request = pickle.load(sys.stdin.buffer)
            try:
                if pickled_instance:
                    instance = pickle.loads(pickled_instance)  # before the limit is set, since a tokenizer can be large
                limit_memory(MAX_MEMORY + 500 * len(request))
                function, arguments, keywords = pickle.loads(request)
                if is_method:
                    arguments = (instance, *arguments)
                result = function(*arguments, **keywords)
            except Exception as error:
                result = error
            limit_memory(2**36)  # in effect no limit, until the next request has been read
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # quietly, and without waiting for a large tokenizer to be freed


def limit_time(seconds: float) -> None:
    """Kills this process after `seconds` of CPU time, even in the middle of a long call into C. 0 lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(growth: int) -> None:
    """Lets this process's address space grow by at most `growth` bytes."""
    if sys.platform == "linux":  # other systems do not enforce it
        import resource

        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(resource.RLIMIT_AS, (size + growth, resource.getrlimit(resource.RLIMIT_AS)[1]))
