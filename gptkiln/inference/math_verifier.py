"""The built-in scorer `math`, which uses the math-verify package to test whether two answers are equal.

The package runs in a subprocess that can be killed, since its own timeouts are not enough. They use SIGALRM, which
works only in the main thread and cannot interrupt arithmetic in C, such as evaluating a generated 9^9^9^9.
"""

import importlib.util
import json
import re
import subprocess
import sys
import threading
import weakref

from config import UserError
from gptkiln.common.messages import say_once
from gptkiln.inference import answers

TIMEOUT_SECONDS = 30  # for one answer. The package's own timeouts are shorter, and end most slow cases first.
WORKER_SCRIPT = """
import functools, json, sys
from math_verify import parse, verify

parse = functools.lru_cache(1024)(parse)
print("ready", flush=True)
for line in sys.stdin:
    expected, answer = json.loads(line)
    print(verify(parse(expected), parse(answer)), flush=True)
"""
# Matches ordinary words, which show that an answer is prose and not a bare formula.
WORDS = re.compile(r"(?<!\S)(?!(?:sin|cos|tan|log|exp)\b)[A-Za-z]{3,}(?![^\s.,:!?])|(?<!\S)[A-Za-z]{2} [A-Za-z]{2}")
DELIMITED_MATH = re.compile(r"(?<!\\)\$|(?<!\\)\\[(\[]")


def for_parser(text: str) -> str:
    """Returns a text's final answer, formatted so that math-verify parses the whole answer.

    The package searches prose for an answer. A bare formula must be boxed, or the package finds only the 1 of `x + 1`.
    """
    marked = answers.marked_answer(text)
    answer = (text if marked is None else marked).strip()
    outside_text_commands = re.sub(r"\\(?:text\w*|mbox)\{[^{}]*\}", "", answer)
    is_prose = "\n" in answer or WORDS.search(outside_text_commands) or DELIMITED_MATH.search(answer)
    was_boxed = any(content == marked for _, content in answers.boxed_answers(text))
    return f"\\boxed{{{answers.without_full_stop(answer)}}}" if was_boxed or not is_prose else answer


def stop(worker: subprocess.Popen) -> None:
    worker.kill()
    worker.communicate()  # this closes its pipes


class MathVerifier:
    """Compares answers by sending them to a math-verify subprocess, which is started on first use."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("math_verify"):
            raise UserError("`math` needs an optional package: pip install math-verify")
        self.worker: subprocess.Popen | None = None

    def start_worker(self) -> subprocess.Popen:
        # With -P, no file in the current folder can shadow a module. `start_new_session` keeps Ctrl-C from reaching the
        # worker.
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", WORKER_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        weakref.finalize(self, stop, worker)
        assert worker.stdout
        if worker.stdout.readline() != "ready\n":
            raise UserError('math-verify cannot be imported; `python -c "import math_verify"` says why')
        return worker

    def verify(self, expected: str, answer: str) -> bool:
        if self.worker is None or self.worker.poll() is not None:
            self.worker = self.start_worker()
        worker = self.worker
        assert worker.stdin and worker.stdout
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            worker.kill()

        timer = threading.Timer(TIMEOUT_SECONDS, give_up)
        timer.start()
        try:
            print(json.dumps([expected, answer]), file=worker.stdin, flush=True)
            verdict = worker.stdout.readline()
        finally:
            timer.cancel()

        if timed_out.is_set():
            self.worker = None
            say_once(f"warning: an answer that math-verify cannot check in {TIMEOUT_SECONDS} s counts as wrong")
        elif not verdict:
            raise UserError("the process that runs math-verify was killed, perhaps for lack of memory")
        return verdict == "True\n"

    def is_right(self, reply: str, accepted: list[str]) -> bool:
        """Whether the reply's final answer equals any accepted answer, either as text or mathematically."""
        if answers.exact(reply, accepted):
            return True
        return any(self.verify(for_parser(expected), for_parser(reply)) for expected in accepted)
