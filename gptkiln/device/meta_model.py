"""Builds a model that has shapes but no memory for its weights, to measure it or to load weights into it."""

import copy
from collections.abc import Container
from dataclasses import fields
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from config import GPTConfig
from gptkiln.device.hf_model import HFConfig, HFModel
from gptkiln.device.interface import LanguageModel, unwrapped
from model import GPT


def config_class(settings: Container[str]) -> type[GPTConfig]:
    """Returns the class of the config that a model with these settings has."""
    return HFConfig if "transformers" in settings else GPTConfig


def internal_settings(settings: Container[str]) -> list[str]:
    """Returns the names of those of a model's settings that config.py does not have, and that no flag can set."""
    in_config_py = {field.name for field in fields(GPTConfig)}
    return [field.name for field in fields(config_class(settings)) if field.name not in in_config_py]


class WithoutStorage(TorchFunctionMode):
    """Puts `torch.empty` on the meta device, so that weights get a shape but no memory. Buffers keep their values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", "") == nn.init.__name__ and kwargs["tensor"].is_meta:
            return kwargs["tensor"]  # initialising a meta tensor would import the compiler, which takes a second
        if function is torch.empty:
            kwargs = kwargs | {"device": "meta"}
        return function(*args, **kwargs)


def build_on_meta(config: GPTConfig) -> GPT:
    """Builds the model with no memory for its weights, in order to count its parameters or to load weights into it."""
    with WithoutStorage():
        return cast(GPT, HFModel(config)) if isinstance(config, HFConfig) else GPT(config)


def stored_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint holds: the `state_dict`, without a head that is tied to the embedding."""
    tensors = model.state_dict(keep_vars=True)
    if unwrapped(model) is not model:  # most tensors then have two names, and are stored under the first
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        tensors = {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}
    if tensors.get("head.weight") is tensors.get("embed.weight"):
        tensors.pop("head.weight", None)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def shapes_of(config: GPTConfig) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint of this config holds, with shapes but no values."""
    return stored_tensors(build_on_meta(config))


def weightless_copy(model: LanguageModel, device: str) -> Any:
    """Returns a copy of the model that needs no memory for its weights. On the CPU they are all views of one zero."""
    zero = torch.zeros((), device=device)
    replacements: dict[int, Tensor] = {}  # deepcopy's memo
    for p in model.parameters():
        value = zero.to(p.dtype) if zero.is_meta else zero
        replacements[id(p)] = nn.Parameter(value.expand(p.shape), p.requires_grad)

    # deepcopy refuses a tensor that is part of an autograd graph, such as an auxiliary loss that a module has kept.
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if getattr(value, "grad_fn", None):
                replacements[id(value)] = value.detach()
    return copy.deepcopy(model, replacements)
