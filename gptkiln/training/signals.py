"""Catches Ctrl-C and the signals with which a job scheduler ends a job, so that a run is saved before it stops."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
replaced_handlers: dict[int, Any] = {}  # the original handlers, by signal, while `catching` has replaced them


class Interrupted(KeyboardInterrupt):
    """A signal has cut a step short."""


def restore_handlers() -> None:
    while replaced_handlers:
        signal.signal(*replaced_handlers.popitem())


# If the user's code forks, the child process inherits our handlers, but it must exit as usual when it is terminated.
# Python discards a signal that reaches a child while the child is still starting. So the signals are blocked around a
# fork, until the child has restored the original handlers.
signal_masks = threading.local()


def before_fork() -> None:
    signal_masks.original = signal.pthread_sigmask(signal.SIG_BLOCK, list(replaced_handlers))


def after_fork_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_masks.original)


def after_fork_in_child() -> None:
    restore_handlers()
    after_fork_in_parent()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=before_fork, after_in_parent=after_fork_in_parent, after_in_child=after_fork_in_child)


class StopSignals:
    """Records that a stop signal has arrived, so that the training loop can finish its step and save."""

    def __init__(self, on_stop: Callable[[], None] = lambda: None) -> None:
        self.on_stop = on_stop
        self.received = False
        self.is_interruptible = False

    @contextlib.contextmanager
    def catching(self, on_second_ctrl_c: Any = signal.SIG_DFL) -> Iterator[None]:
        """In this block a stop signal only sets `received`. By default, a second Ctrl-C ends the process at once."""

        def on_signal(signum: int, frame: FrameType | None) -> None:
            self.received = True
            self.on_stop()
            signal.signal(signal.SIGINT, on_second_ctrl_c)
            with contextlib.suppress(OSError):  # unbuffered, since the signal may arrive in the middle of a print
                os.write(2, b"\nfinishing this step and saving; Ctrl-C again exits at once\n")
            if self.is_interruptible:
                raise Interrupted

        if threading.current_thread() is threading.main_thread():
            for signum in STOP_SIGNALS:
                is_under_nohup = signum.name == "SIGHUP" and signal.getsignal(signum) == signal.SIG_IGN
                if not is_under_nohup:
                    replaced_handlers[signum] = signal.signal(signum, on_signal)
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread():
                restore_handlers()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """In this block a stop signal raises Interrupted at once.

        It wraps the user's code, such as a scoring function. That code may hang, and its result cannot be trusted after
        Ctrl-C, which also reaches any subprocesses that it has started.
        """
        self.is_interruptible = True
        try:
            if not self.received:
                yield
        finally:
            self.is_interruptible = False
            # Raise even if the user's code caught the first Interrupted, or raised another error because of the signal.
            if self.received:
                raise Interrupted
