"""Finds out whether a piece of model.py, as it runs at this moment, is exactly what one of our kernels computes.

The piece is called on symbols in place of tensors, and the operations that it applies to them are compared with those
of a reference function. Comparing results would not be enough: a soft cap changes no small value, and a term may start
at a later step.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import Tensor


class Trace:
    """The operations that were applied to symbols, in order. With `expected`, any other operation raises an error."""

    def __init__(self, expected: list[Any] | None = None) -> None:
        self.operations: list[Any] = []
        self.expected = expected
        self.tensors: list[Tensor] = []  # the real ones that took part, such as a weight
        self.live_symbols = weakref.WeakSet[Symbol]()

    def describe(self, value: Any) -> Any:
        """Returns a form of an operation's arguments that can be compared with another trace's."""
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor
        if isinstance(value, Symbol):
            return (Symbol, value.number)
        return value

    def record(self, *operation: Any) -> "Symbol":
        """Appends an operation with its arguments, and returns the symbol for its result."""
        self.operations.append(self.describe(operation))
        if self.expected and self.operations[-1] != self.expected[len(self.operations) - 1]:
            raise LookupError("this is not the reference's operation")
        result = Symbol(self, len(self.operations))
        self.live_symbols.add(result)
        return result

    def run(self, function: Callable[..., Any], input_count: int) -> "Trace":
        inputs = [self.record("input") for _ in range(input_count)]
        self.record("return", function(*inputs))
        return self


class Symbol:
    """Stands for a tensor. It supports only what the references do; anything else raises an error, and so differs."""

    def __init__(self, trace: Trace, number: int) -> None:
        self.trace = trace
        self.number = number

    def __getattr__(self, name: str) -> "Symbol":
        return self.trace.record("attribute", self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Symbol":
        return self.trace.record("call", self, args, *kwargs.items())

    def __mul__(self, other: Any) -> "Symbol":
        return self.trace.record("times", self, other)

    def __iter__(self) -> Iterator["Symbol"]:
        """The only unpacking in a reference is that of RoPE's two halves."""
        return iter([self.trace.record("first", self), self.trace.record("second", self)])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        symbol = args[0][0] if isinstance(args[0], list) else args[0]  # torch.cat takes a list
        return symbol.trace.record(function, args, *(kwargs or {}).items())


@cache
def operations_of(reference: Callable[..., Any], input_count: int) -> list[Any]:
    return Trace().run(reference, input_count).operations


def match(function: Callable[..., Any], reference: Callable[..., Any], input_count: int) -> list[Tensor] | None:
    """If the function applies exactly the reference's operations, returns the real tensors in them, or else None."""
    try:
        trace = Trace(operations_of(reference, input_count)).run(function, input_count)
    except Exception:  # whatever the cause, the function is then run for real, and raises any error of its own
        return None
    if trace.live_symbols:  # the function has kept an intermediate value for later, which a kernel would not
        return None
    return trace.tensors
