"""Finds each place where the user's code can keep a value from one step to the next. python_values.py watches them."""

import functools
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

import model
import optim
from gptkiln.common.project import PACKAGE
from gptkiln.training.state import State

Holder = MutableMapping[Any, Any] | list[Any]
RATES = {"lr", "gain", "learning_rate", "sent_rates"}  # they reach a graph through a tensor
NOT_IN_AN_UPDATE = {"initial_val_loss", "cache_is_right", "__builtins__", "__warningregistry__"}
TORCHS_OWN = {name for name in vars(nn.Module()) if name.startswith("_")} - {"_parameters", "_buffers"}
HOOKS = [name for name in TORCHS_OWN if name.endswith("_hooks")]
PASSED_OVER = TORCHS_OWN | RATES | NOT_IN_AN_UPDATE
INSTALLED = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
LIBRARIES = [Path(folder) for folder in (*INSTALLED, *torch.__path__, *np.__path__)] + [PACKAGE]
MOST_ITEMS = 1024  # of a list or dict that is looked into


class Attributes(MutableMapping):
    """Some attributes of a class, a module, a closure's cell or an object with slots, read and written as a dict."""

    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner, self.names = owner, names

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # an empty cell raises the second
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if not name.startswith("__") and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.cache
def is_users(module_name: str) -> bool:
    """Whether a module is one that the user edits or wrote. dataset.py is left out, since it runs outside the graph."""
    if module_name in ("__main__", "config", "model", "optim", "train"):
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return module_name != "dataset" and bool(file) and not any(map(Path(str(file)).is_relative_to, LIBRARIES))


def names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def contents(value: Any, scripts: list[dict[str, Any]]) -> list[Any]:
    """Where a function, a class or an object can keep something. Nothing in a library's is looked into."""
    match value:
        case tuple():
            return list(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case FunctionType() if is_users(name := value.__globals__.get("__name__", "")):
            cells = [Attributes(cell, ["cell_contents"]) for cell in value.__closure__ or ()]
            kept = [*cells, vars(value), value.__defaults__, value.__kwdefaults__]
            is_script = any(value.__globals__ is script for script in scripts)  # all of whose globals are watched
            return kept if is_script else [*kept, Attributes(sys.modules.get(name), names_in(value.__code__))]
        case FunctionType():
            return [getattr(value, "__wrapped__", None)]  # a library's decorator may hold a function of the user's
        case ModuleType():
            return [vars(value)] if is_users(value.__name__) else []
        case type():
            own = [Attributes(value, vars(value)), *(x for x in vars(value).values() if isinstance(x, FunctionType))]
            return [*own, *value.__bases__] if is_users(value.__module__) else []
        case nn.Module():
            return [vars(value), type(value), *(hook for name in HOOKS for hook in getattr(value, name).values())]
        case _ if isinstance(value, SimpleNamespace) or is_users(type(value).__module__):
            slots = getattr(value, "__slots__", None)
            return [getattr(value, "__dict__", None), type(value), slots and Attributes(value, slots)]
    return []


def entries(holder: Holder) -> Iterable[tuple[Any, Any]]:
    pairs = enumerate(holder) if isinstance(holder, list) else holder.items()
    return (pair for pair in pairs if pair[0] not in PASSED_OVER)


def holders(state: State, update: Callable[..., Any]) -> list[Holder]:
    """The state, the model, the optimizer's groups and the scripts' globals, and all of the user's that those reach."""
    scripts = [update.__globals__, vars(model), vars(optim)]
    reached = [vars(state), update, *state.model.modules(), *state.optimizer.param_groups, *scripts]
    found: list[Holder] = []
    seen = set()
    for value in reached:  # it grows as we go
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, list | dict | Attributes):
            reached += contents(value, scripts)
        elif len(value) <= MOST_ITEMS:
            found.append(value)
            reached += [inner for _, inner in entries(value)]
    return found
