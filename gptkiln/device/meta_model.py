"""Builds a model that has shapes but no memory for its weights, to measure it or to load weights into it."""

import copy
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from config import GPTConfig
from gptkiln.device.hf_model import HFConfig, HFModel
from model import GPT


class WithoutStorage(TorchFunctionMode):
    """Puts `torch.empty` on the meta device, so that weights get a shape but no memory. Buffers keep their values."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        if getattr(function, "__module__", "") == nn.init.__name__ and named["tensor"].is_meta:
            return named["tensor"]  # it has no values, and drawing them would import the compiler, which takes a second
        return function(*arguments, **named | ({"device": "meta"} if function is torch.empty else {}))


def build_on_meta(config: GPTConfig) -> GPT:
    """Builds the model with no memory for its weights, in order to count its parameters or to load weights into it."""
    with WithoutStorage():
        return cast(GPT, HFModel(config)) if isinstance(config, HFConfig) else GPT(config)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that a checkpoint holds: the model's `state_dict`, without a head that is the embedding."""
    tensors = model.state_dict(keep_vars=True)
    if isinstance(model, HFModel):  # most of its tensors have a second name, which is transformers'
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        tensors = {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}
    if tensors.get("head.weight") is tensors.get("embed.weight"):
        tensors.pop("head.weight", None)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def shapes_of(config: GPTConfig) -> dict[str, Tensor]:
    """The same for any model of this config, with shapes but no values."""
    return stored_tensors(build_on_meta(config))


def stand_in(model: GPT, device: str) -> GPT:
    """A copy of the model that needs no memory for its weights. On the CPU they are all one and the same zero."""
    zero = torch.zeros((), device=device)
    weights = {
        id(p): nn.Parameter(zero.to(p.dtype if zero.is_meta else None).expand(p.shape), p.requires_grad)
        for p in model.parameters()
    }
    kept = (value for module in model.modules() for value in tree_leaves(vars(module)))  # such as an auxiliary loss
    return copy.deepcopy(model, weights | {id(x): x.detach() for x in kept if getattr(x, "grad_fn", None)})
