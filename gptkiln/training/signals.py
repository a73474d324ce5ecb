"""Catches Ctrl-C and the signals with which a scheduler ends a job, so that a run is saved before it stops."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
replaced_handlers: dict[int, Any] = {}  # those that `catching` has replaced, by signal


class Interrupted(KeyboardInterrupt):
    """A signal has cut a step short."""


def restore_handlers() -> None:
    while replaced_handlers:
        signal.signal(*replaced_handlers.popitem())


# A child that the user's code forks must die as usual when it is terminated. Python discards a signal that reaches a
# child before it has finished starting, so the signals are blocked until it has its usual handlers back.
signal_masks = threading.local()


def before_fork() -> None:
    signal_masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, list(replaced_handlers))


def after_fork_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal_masks.before)


def after_fork_in_child() -> None:
    restore_handlers()
    after_fork_in_parent()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=before_fork, after_in_parent=after_fork_in_parent, after_in_child=after_fork_in_child)


class StopSignals:
    def __init__(self, on_stop: Callable[[], None] = lambda: None) -> None:
        self.on_stop = on_stop
        self.received = False
        self.raises = False

    @contextlib.contextmanager
    def catching(self, on_second_ctrl_c: Any = signal.SIG_DFL) -> Iterator[None]:
        """In this block a signal only sets `received`. By default a second Ctrl-C ends the process at once."""

        def on_signal(number: int, frame: FrameType | None) -> None:
            self.received = True
            self.on_stop()
            signal.signal(signal.SIGINT, on_second_ctrl_c)
            with contextlib.suppress(OSError):  # unbuffered, since this may interrupt another write
                os.write(2, b"\nfinishing this step and saving; Ctrl-C again exits at once\n")
            if self.raises:
                raise Interrupted

        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    replaced_handlers[number] = signal.signal(number, on_signal)
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread():
                restore_handlers()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """In this block a signal raises Interrupted.

        It is for the user's code, which may hang, and whose result cannot be trusted once Ctrl-C has also reached its
        subprocesses.
        """
        self.raises = True
        try:
            if not self.received:
                yield
        finally:
            self.raises = False
            if self.received:  # even if the block has caught the first one, or has failed because of the signal
                raise Interrupted
