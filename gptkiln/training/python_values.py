"""Finds the Python numbers that an edit may keep between steps. A CUDA graph would hold each at its recorded value."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

import model
import optim
from gptkiln.training.state import State

Holder = dict[Any, Any] | list[Any]
Numbers = dict[Any, Any]
RATES = {"lr", "gain", "learning_rate", "sent_rates"}  # they reach a graph through a tensor
NOT_IN_AN_UPDATE = {"initial_val_loss", "cache_is_right", "__builtins__", "__warningregistry__"}
PASSED_OVER = {name for name in vars(nn.Module()) if name.startswith("_")} | RATES | NOT_IN_AN_UPDATE
MOST_ITEMS = 1024  # of a list or dict that is looked into


def entries(holder: Holder) -> Iterable[tuple[Any, Any]]:
    pairs = enumerate(holder) if isinstance(holder, list) else holder.items()
    return (pair for pair in pairs if pair[0] not in PASSED_OVER)


def holders(state: State, update: Callable[..., Any]) -> list[Holder]:
    """The state, the modules and the scripts' globals, and the lists, dicts and user's own objects within those."""
    scripts = [update.__globals__, vars(model), vars(optim)]
    own = {"types", "config", *(script["__name__"] for script in scripts)}  # the first is for SimpleNamespace
    found: list[Holder] = [vars(state), *map(vars, state.model.modules()), *state.optimizer.param_groups, *scripts]
    seen = set(map(id, found))
    for holder in found:  # it grows as we go
        for _, value in entries(holder):
            inner = getattr(value, "__dict__", value) if type(value).__module__ in own else value
            if isinstance(inner, list | dict) and len(inner) <= MOST_ITEMS and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def is_numeric(value: Any) -> bool:
    return all(map(is_numeric, value)) if isinstance(value, tuple) else isinstance(value, int | float)


def numbers_in(holder: Holder) -> Numbers:
    numbers = {name: value for name, value in entries(holder) if is_numeric(value)}
    return numbers | {"length": len(holder)} if isinstance(holder, list) else numbers


def current(state: State, update: Callable[..., Any]) -> list[Numbers]:
    return [numbers for holder in holders(state, update) if (numbers := numbers_in(holder))]


def still_the_same(found: list[Holder]) -> Callable[[], bool]:
    """Returns a quick test of whether these all still hold the very same objects, apart from tensors."""
    lengths = list(map(len, found))
    kept = [(holder, name, x) for holder in found for name, x in entries(holder) if not isinstance(x, Tensor)]

    def is_same() -> bool:
        with contextlib.suppress(KeyError):
            return list(map(len, found)) == lengths and all(holder[name] is x for holder, name, x in kept)
        return False

    return is_same


def watch(state: State, update: Callable[..., Any]) -> Callable[[], bool]:
    """Returns a function that tells whether a number has changed. It is called before every step, so it is quick."""
    recorded, is_untouched = current(state, update), still_the_same(holders(state, update))

    def has_changed() -> bool:
        nonlocal is_untouched
        if is_untouched():
            return False
        is_untouched = still_the_same(holders(state, update))
        return current(state, update) != recorded

    return has_changed


def keep(state: State, update: Callable[..., Any]) -> Callable[[], None]:
    """Returns a function that puts the numbers back as they are now."""
    kept = [(x, x.copy() if isinstance(x, list) else numbers_in(x)) for x in holders(state, update)]

    def put_back() -> None:
        for holder, as_it_was in kept:
            if isinstance(holder, list):
                holder[:] = as_it_was
                continue
            for name in numbers_in(holder).keys() - as_it_was:
                del holder[name]
            holder.update(as_it_was)

    return put_back
