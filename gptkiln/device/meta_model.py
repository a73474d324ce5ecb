"""Builds models on PyTorch's meta device, where weights have shapes but no memory, to measure or to load them."""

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
    """Returns HFConfig or GPTConfig, whichever belongs to a model whose config has fields with these names."""
    return HFConfig if "transformers" in settings else GPTConfig


def internal_settings(settings: Container[str]) -> list[str]:
    """Returns the fields that the model's config class adds to GPTConfig. No command-line flag can set them.

    `settings` holds the names of the fields in the model's config.
    """
    in_config_py = {field.name for field in fields(GPTConfig)}
    return [field.name for field in fields(config_class(settings)) if field.name not in in_config_py]


class WithoutStorage(TorchFunctionMode):
    """Puts `torch.empty` on the meta device, so that weights get a shape but no memory. Buffers keep their values."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", "") == nn.init.__name__ and kwargs["tensor"].is_meta:
            # Initialising a meta tensor is skipped, since it would import torch._dynamo, which takes a second.
            return kwargs["tensor"]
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
    # In an HFModel most tensors have two names, an alias and transformers' name. Only the first name is stored.
    if unwrapped(model) is not model:
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        tensors = {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}
    if tensors.get("head.weight") is tensors.get("embed.weight"):
        tensors.pop("head.weight", None)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def shapes_of(config: GPTConfig) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint of this config holds, with shapes but no values."""
    return stored_tensors(build_on_meta(config))


def weightless_copy(model: LanguageModel, device: str) -> Any:
    """Returns a copy of the model whose weights take no memory. `device` is "meta" or "cpu".

    Every weight of the copy is a single zero that is expanded to the weight's shape.
    """
    zero = torch.zeros((), device=device)
    replacements: dict[int, Tensor] = {}  # deepcopy's `memo`: maps an object's id to what the copy gets in its place
    for p in model.parameters():
        value = zero.to(p.dtype) if zero.is_meta else zero
        replacements[id(p)] = nn.Parameter(value.expand(p.shape), p.requires_grad)

    # deepcopy refuses a tensor that is part of an autograd graph, such as an auxiliary loss that a module has kept.
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if getattr(value, "grad_fn", None):
                replacements[id(value)] = value.detach()
    return copy.deepcopy(model, replacements)
