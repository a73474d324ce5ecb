"""Finds out whether a function from model.py, which a user may have edited, does exactly what a custom kernel does.

Each kernel has a reference function in ordinary PyTorch. The function from model.py is called with `Symbol` objects in
place of tensors, and the operations that it applies to them are compared with the reference function's operations.

Comparing numerical results would not be enough. For example, a soft cap on the logits leaves small values unchanged,
and an extra term of the loss may be switched on only at a later step.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import Tensor


class Trace:
    """A record of the operations that a function applies to Symbols, in order.

    If `expected` is given, the first operation that differs from that list raises an error.
    """

    def __init__(self, expected: list[Any] | None = None) -> None:
        self.operations: list[Any] = []
        self.expected = expected
        self.tensors: list[Tensor] = []  # the real tensors that the operations used, such as a weight
        self.live_symbols = weakref.WeakSet[Symbol]()  # the Symbols that something still refers to

    def describe(self, value: Any) -> Any:
        """Converts an operation's arguments into values that can be compared with those of another trace."""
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
    """A placeholder for a tensor, which records each operation on it in a Trace.

    It supports only the operations that the reference functions use. Any other operation raises an error, which `match`
    treats as a mismatch.
    """

    def __init__(self, trace: Trace, number: int) -> None:
        self.trace = trace
        self.number = number  # which of the trace's operations produced this Symbol, counted from 1

    def __getattr__(self, name: str) -> "Symbol":
        return self.trace.record("attribute", self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Symbol":
        return self.trace.record("call", self, args, *kwargs.items())

    def __mul__(self, other: Any) -> "Symbol":
        return self.trace.record("times", self, other)

    def __iter__(self) -> Iterator["Symbol"]:
        """Yields two Symbols, since the only unpacking in a reference function is RoPE's split into two halves."""
        return iter([self.trace.record("first", self), self.trace.record("second", self)])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        symbol = args[0][0] if isinstance(args[0], list) else args[0]  # torch.cat takes a list
        return symbol.trace.record(function, args, *(kwargs or {}).items())


@cache
def operations_of(reference: Callable[..., Any], input_count: int) -> list[Any]:
    return Trace().run(reference, input_count).operations


def match(function: Callable[..., Any], reference: Callable[..., Any], input_count: int) -> list[Tensor] | None:
    """Checks whether `function` applies exactly the same operations as `reference` to `input_count` inputs.

    If so, returns the real tensors that `function` used, such as weights; the list may be empty. If not, returns None.
    """
    try:
        trace = Trace(operations_of(reference, input_count)).run(function, input_count)
    # The caller then runs `function` on real tensors, so a genuine error in `function` is not hidden.
    except Exception:
        return None
    # `function` has stored an intermediate value for later use, which the kernel would not do
    if trace.live_symbols:
        return None
    return trace.tensors
