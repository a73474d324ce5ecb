"""Finds out whether a piece of model.py, as it runs at this moment, is exactly what one of our kernels computes.

The piece is called on symbols in place of tensors, and what it does to them is compared with what a reference function
does. Comparing results would not be enough: a soft cap changes no small value, and a term may start at a later step.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import Tensor


class Trace:
    """The operations that were applied to symbols, in order. With `expected`, any other one raises an error."""

    def __init__(self, expected: list[Any] | None = None) -> None:
        self.steps: list[Any] = []
        self.expected = expected
        self.tensors: list[Tensor] = []  # the real ones that took part, such as a weight
        self.symbols = weakref.WeakSet[Symbol]()

    def described(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.described(item) for item in value]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor
        return (Symbol, value.number) if isinstance(value, Symbol) else value

    def note(self, *step: Any) -> "Symbol":
        self.steps.append(self.described(step))
        if self.expected and self.steps[-1] != self.expected[len(self.steps) - 1]:
            raise LookupError("this is not the reference's operation")
        self.symbols.add(result := Symbol(self, len(self.steps)))
        return result

    def run(self, function: Callable[..., Any], inputs: int) -> "Trace":
        self.note("return", function(*(self.note("input") for _ in range(inputs))))
        return self


class Symbol:
    """Stands for a tensor. It supports only what the references do; anything else raises an error, and so differs."""

    def __init__(self, trace: Trace, number: int) -> None:
        self.trace, self.number = trace, number

    def __getattr__(self, name: str) -> "Symbol":
        return self.trace.note("attribute", self, name)

    def __call__(self, *arguments: Any, **named: Any) -> "Symbol":
        return self.trace.note("call", self, arguments, *named.items())

    def __mul__(self, other: Any) -> "Symbol":
        return self.trace.note("times", self, other)

    def __iter__(self) -> Iterator["Symbol"]:
        return iter([self.trace.note("first", self), self.trace.note("second", self)])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), named: Any = None) -> "Symbol":
        first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
        return first.trace.note(function, arguments, *(named or {}).items())


@cache
def steps_of(reference: Callable[..., Any], inputs: int) -> list[Any]:
    return Trace().run(reference, inputs).steps


def operands_if_same(function: Callable[..., Any], reference: Callable[..., Any], inputs: int) -> list[Tensor] | None:
    """If the function does to its inputs just what the reference does, returns the real tensors that it used."""
    try:
        trace = Trace(steps_of(reference, inputs)).run(function, inputs)
    except Exception:  # whatever the cause, the function is then run for real, and raises any error of its own
        return None
    return None if trace.symbols else trace.tensors  # a symbol that is still alive was kept, to be used later
