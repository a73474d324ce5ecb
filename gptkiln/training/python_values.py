"""Watches the Python values that an edit keeps between steps. A CUDA graph would hold each at its recorded value."""

import collections
import contextlib
import inspect
import io
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptkiln.training.holders import Attributes, Holder, entries, holders
from gptkiln.training.state import State

Values = dict[Any, Any]
Address = tuple[Holder, Any, int]  # where a tensor is held, under which name, and where its memory is
# These change inside themselves, where a change can be neither seen cheaply nor undone after a trial.
OPAQUE = (Iterator, collections.deque, np.ndarray, random.Random, np.random.Generator, np.random.RandomState)


def unwatchable(state: State, update: Callable[..., Any]) -> str | None:
    """Names something that the user's code holds in the CPU's memory, and whose changes would not be seen here."""
    for holder in holders(state, update):
        for name, value in entries(holder):
            is_on_the_cpu = isinstance(value, Tensor | torch.Generator) and value.device.type != state.device.type
            if is_on_the_cpu or (isinstance(value, OPAQUE) and not isinstance(value, io.IOBase)):  # a file iterates too
                where = "in a closure" if name == "cell_contents" else f"as {name!r:.40}"
                return f"an object of type {type(value).__name__} on the CPU, {where}"
    return None


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | np.number)


def values_in(holder: Holder) -> Values:
    values = {name: value for name, value in entries(holder) if is_plain(value)}
    return values | {"length": len(holder)} if isinstance(holder, list) else values


def current(state: State, update: Callable[..., Any]) -> list[Values]:
    return [values for holder in holders(state, update) if (values := values_in(holder))]


def without_tensors(holder: Holder) -> Values:
    """A tensor that is kept here would hold on to its memory after the update has replaced it."""
    return {name: value for name, value in entries(holder) if not isinstance(value, Tensor)}


def still_the_same(found: list[Holder]) -> Callable[[], bool]:
    """Returns a quick test of whether these all still hold the very same objects, apart from tensors and functions."""
    sized = [vars(x.owner) if isinstance(x, Attributes) and isinstance(x.owner, type) else x for x in found]
    lengths = list(map(len, sized))  # a class's own table is far quicker to count than our view of it
    held = ((holder, name, x) for holder in found for name, x in without_tensors(holder).items())
    kept = [(holder, name, x) for holder, name, x in held if not inspect.isroutine(x)]

    def is_same() -> bool:
        with contextlib.suppress(KeyError):
            return list(map(len, sized)) == lengths and all(holder[name] is x for holder, name, x in kept)
        return False

    return is_same


def tensor_addresses(state: State, update: Callable[..., Any]) -> list[Address]:
    held = ((holder, name, x) for holder in holders(state, update) for name, x in entries(holder))
    return [(holder, name, x.data_ptr()) for holder, name, x in held if isinstance(x, Tensor)]


def is_still_at(holder: Holder, name: Any, address: int) -> bool:
    try:
        return holder[name].data_ptr() == address
    except (LookupError, AttributeError):
        return False


def watch(state: State, update: Callable[..., Any], before_recording: list[Address]) -> Callable[[], bool]:
    """Returns a function that tells whether a value has changed. It is called before every step, so it is quick."""
    recorded, is_untouched = current(state, update), still_the_same(holders(state, update))
    # A graph reads each tensor at its recorded address. One that the update itself replaces is only an output.
    inputs = [address for address in before_recording if is_still_at(*address)]

    def has_changed() -> bool:
        nonlocal is_untouched
        if not all(is_still_at(*address) for address in inputs):
            return True
        if is_untouched():
            return False
        is_untouched = still_the_same(holders(state, update))
        return current(state, update) != recorded

    return has_changed


def keep(state: State, update: Callable[..., Any]) -> Callable[[], None]:
    """Returns a function that puts the values back as they are now."""
    kept = [(x, x.copy() if isinstance(x, list) else without_tensors(x)) for x in holders(state, update)]

    def put_back() -> None:
        for holder, as_it_was in kept:
            if isinstance(holder, list):
                holder[:] = as_it_was
                continue
            for name in values_in(holder).keys() | values_in(as_it_was):
                if name not in as_it_was:
                    del holder[name]
                elif holder.get(name) is not as_it_was[name]:
                    holder[name] = as_it_was[name]

    return put_back
