"""Loads and calls a user's scoring function, which has the signature of a reward function for TRL's GRPOTrainer.

Such a function often executes code that the model generated, so it may exit, hang, fork or change directory. None of
those may lose a run's progress, or give a reply a wrong score.
"""

import asyncio
import contextlib
import functools
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from config import UserError
from gptkiln.common.messages import first_line

LARGEST_SCORE = 1e30  # anything larger, such as infinity, would overflow in float32


class ScoringFailed(UserError):
    """Replies could not be scored."""


# Async functions


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the event loop that runs every async scoring function.

    The loop is never closed, so a function can keep a network client between calls. It runs in its own thread, since a
    notebook's main thread already runs an event loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def wait_for(awaitable: Awaitable[Any]) -> Any:
    """Runs an awaitable on the shared event loop, and returns its result or raises its exception."""

    async def result_or_error() -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except BaseException as error:  # SystemExit would end the loop, and CancelledError would lose its traceback
            return None, error

    future = asyncio.run_coroutine_threadsafe(result_or_error(), event_loop())
    try:
        result, error = future.result()
    finally:
        future.cancel()  # if the wait was interrupted
    if error:
        raise error
    return result


# The file and its functions


def describe_error(path: Path, error: BaseException) -> str:
    """Describes an exception, with the last line of the user's file that appears in its traceback."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines.append(error.lineno)
    place = f"{path}, line {lines[-1]}" if lines else path
    return f"{place}: {type(error).__name__}: {first_line(error)}"


class UserFile:
    """A user's Python file, loaded as a module, whose scoring functions can be called by name."""

    def __init__(self, path: Path) -> None:
        """Runs the file. As with a script, it can import from its own folder."""
        self.path = path
        self.source = path.read_bytes()  # read once, so the copy saved with a run is the code that was executed
        self.module = ModuleType("gptkiln_scorer_" + path.stem.replace(".", "_"))
        self.module.__file__ = str(path.resolve())
        sys.modules[self.module.__name__] = self.module  # so that multiprocessing can pickle its functions
        sys.path.append(str(path.resolve().parent))

        with contextlib.chdir(Path.cwd()):  # restores the working directory if the file changes it
            try:
                exec(compile(self.source, path, "exec", dont_inherit=True), vars(self.module))
            except Exception as error:
                raise UserError(describe_error(path, error)) from None
            self.working_directory = Path.cwd()  # every call of a function starts in this directory

    def function(self, name: str) -> Callable[..., Any]:
        function = getattr(self.module, name, None)
        if not callable(function):
            raise UserError(f"{self.path} has no function {name}")
        return function

    def call(self, name: str, available: dict[str, Any]) -> list[float]:
        """Calls a function with those `available` arguments that it accepts. Returns its scores, with NaN for None."""
        arguments = self.arguments_for(name, available)
        try:
            with contextlib.chdir(self.working_directory):
                result = self.function(name)(**arguments)
                if inspect.isawaitable(result):
                    result = wait_for(result)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # such as SystemExit from generated code, or CancelledError
            raise ScoringFailed(f"{name} failed at {describe_error(self.path, error)}") from None
        return self.checked_scores(name, result, len(available["completions"]))

    def arguments_for(self, name: str, available: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function(name)).parameters
        for key, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if key not in available and parameter.default is parameter.empty and not is_variadic:
                raise ScoringFailed(
                    f"{name} in {self.path} takes `{key}`, which is not a field of the data; "
                    f"it can take {', '.join(available)}"
                )
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            return available
        return {key: value for key, value in available.items() if key in parameters}

    def checked_scores(self, name: str, result: Any, count: int) -> list[float]:
        """Converts a function's result to `count` floats, or raises ScoringFailed if the result is not valid."""

        def refuse(returned: str) -> ScoringFailed:
            code = getattr(self.function(name), "__code__", None)
            place = f"{self.path}, line {code.co_firstlineno}," if code else self.path
            return ScoringFailed(
                f"{name} in {place} returned {returned}; "
                f"it must return a number or None for each of the {count} completions"
            )

        values = as_python(result)
        if not isinstance(values, list | tuple):
            raise refuse(f"{result!r:.40}")
        if len(values) != count:
            raise refuse(f"{len(values)} values")

        scores = []
        for value in map(as_python, values):
            if value is None:
                value = math.nan
            if not isinstance(value, int | float) or abs(value) > LARGEST_SCORE:
                raise refuse(f"a list with {value!r:.40} in it")
            scores.append(float(value))
        return scores


def as_python(value: Any) -> Any:
    """Turns a tensor, an array or a NumPy number into a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value
