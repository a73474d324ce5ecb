"""Messages to the user: notices go to standard error, and a user's mistake is reported without a traceback."""

import contextlib
import errno
import functools
import importlib
import io
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, TextIO

from config import UserError

# Exit statuses. 0 is success.
USER_ERROR = 1  # the default for a UserError
DIVERGED = 3  # training diverged
STOPPED = 75  # EX_TEMPFAIL in sysexits.h: the run was stopped and saved, and should be started again to resume
ABORTED = 130  # by Ctrl-C

IS_WINDOWS = os.name == "nt"
SLOW_SECONDS = 3  # how long `say_if_slow` waits before it prints
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def without_password(value: Any) -> Any:
    """Removes the user name and password from any URL in a text, before it is shown or saved."""
    return re.sub(r"(?<=://)[^/\s:]*:[^/\s]*@", "", value) if isinstance(value, str) else value


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a notice to standard error, above any progress bar."""
    from tqdm import tqdm  # imported here, so that --help does not wait for the import

    with contextlib.suppress(OSError):  # a terminal that has hung up must not keep a run from saving
        tqdm.write(without_password(text), file=stream or sys.stderr)


say_once = functools.cache(say)  # like `say`, but prints each distinct text only once


@contextlib.contextmanager
def say_if_slow(activity: str) -> Iterator[None]:
    """Prints `activity` as a notice if the body of the `with` statement takes more than a few seconds."""
    timer = threading.Timer(SLOW_SECONDS, say, [f"{activity}...", sys.stderr])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def program(script: str) -> list[str]:
    """Returns the words with which this user starts a command: `python train.py`, or the installed `gptkiln train`."""
    return ["gptkiln", script] if os.environ.get("GPTKILN_COMMAND") else ["python", f"{script}.py"]


def shell_quote(word: str) -> str:
    """Quotes a word for the user's shell. On Windows, only double quotes work in both cmd and PowerShell."""
    if not IS_WINDOWS:
        return shlex.quote(word)
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    # On Windows a backslash is an escape only before a double quote, and that includes the closing quote added here.
    backslashes_doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + backslashes_doubled.replace('"', '\\"') + '"'


def shell_join(words: Iterable[str]) -> str:
    """Returns a command that the user can paste."""
    return " ".join(shell_quote(word) for word in words)


def shell_split(text: str) -> list[str]:
    """Splits flags that were given as one argument. On Windows a backslash is part of a path, and not an escape."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if IS_WINDOWS:
        lexer.escape = ""
    return list(lexer)


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, to be quoted in a UserError."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Wraps each `main`, and turns a user's mistake into a message. Any other error keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Generated text may hold any character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    if sys.stderr is None:  # standard error was closed, and libraries would then print their notices to standard output
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    say_once.cache_clear()
    try:
        yield
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:  # as in `sample.py | head`
        sys.stdout = None  # or the interpreter fails again when it flushes on exit
        sys.exit(USER_ERROR)
    except (UserError, OSError) as error:
        # Our own writes name their file, so a full disk with no file name means a redirected standard output.
        if isinstance(error, OSError) and error.errno in DISK_FULL and not error.filename:
            error = UserError(f"cannot write to standard output: {error.strerror}")
            sys.stdout = None
        say(f"error: {error}")
        sys.exit(getattr(error, "status", USER_ERROR))
    except KeyboardInterrupt:
        sys.exit(ABORTED)


def import_extra(module: str, packages: str = "") -> ModuleType:
    """Imports an optional dependency, or tells the user how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        packages = packages or module.partition(".")[0]
        raise UserError(f"this needs an optional package: pip install {packages}") from None
