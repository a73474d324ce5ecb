"""How the commands speak: notices on standard error, and a user's mistake as a message with no traceback."""

import contextlib
import functools
import importlib
import io
import os
import sys
from collections.abc import Iterator
from types import ModuleType

# Exit statuses. 0 is success.
MISTAKE = 1
DIVERGED = 3
STOPPED = 75  # EX_TEMPFAIL in sysexits.h: the run is saved and wants to be started again
ABORTED = 130


class UserError(ValueError):
    """Something the user can fix. The text names the cause and the fix."""

    def __init__(self, text: str, status: int = MISTAKE) -> None:
        super().__init__(text)
        self.status = status


def say(text: str) -> None:
    from tqdm import tqdm  # here, so that --help does not wait for it

    with contextlib.suppress(OSError):  # a terminal that has hung up must not keep a run from saving
        tqdm.write(text, file=sys.stderr)


@functools.cache
def say_once(text: str) -> None:
    say(text)


def program(script: str) -> list[str]:
    """How this user starts a command: as a script, or through the installed `gptkiln`."""
    return ["gptkiln", script] if os.environ.get("GPTKILN_COMMAND") else ["python", f"{script}.py"]


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Wraps each `main`. Any error but these is a bug, and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # a model's text, whatever the locale
    if sys.stderr is None:  # it was closed, and libraries would write their notices among the results
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    say_once.cache_clear()
    try:
        yield
    except BrokenPipeError:  # as in `sample.py | head`
        sys.stdout = None  # or the interpreter fails again when it flushes on exit
        sys.exit(MISTAKE)
    except (UserError, OSError) as error:
        say(f"error: {error}")
        sys.exit(getattr(error, "status", MISTAKE))
    except KeyboardInterrupt:
        sys.exit(ABORTED)


def import_extra(module: str, packages: str = "") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        packages = packages or module.partition(".")[0]
        raise UserError(f"this needs an optional package: pip install {packages}") from None
