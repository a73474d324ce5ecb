"""LoRA (Hu et al., arXiv 2106.09685): the model stays frozen, and each block matrix W gains a low-rank update, B A.

state.py adapts a model for `--lora_rank`. A checkpoint holds only the adapter, which pretrained.py merges on loading.
"""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from model import GPT

ROWS = ".parametrizations.weight.0.rows"  # the end of the parameter name of `TrainedRows.rows`


@dataclass
class Adapter:
    """All that a checkpoint says about an adapter, apart from its tensors."""

    rank: int
    alpha: float  # the update is scaled by alpha / rank
    base: str  # a hub id, or an absolute path
    sha256: str  # of the base's weights
    revision: str | None = None  # its commit on the hub
    from_run: str | None = None  # the path to a local base from the run's folder, in case both are moved
    trained_rows: list[int] = field(default_factory=list)  # ids of special tokens that the base has not learnt


class TrainedRows(nn.Module):
    """Makes a few rows of a frozen embedding or head trainable: those of newly added special tokens."""

    ids: Tensor

    def __init__(self, table: Tensor, ids: list[int]) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids, device=table.device), persistent=False)
        self.rows = nn.Parameter(table[self.ids].float())

    def forward(self, table: Tensor) -> Tensor:
        return table.index_copy(0, self.ids, self.rows.to(table.dtype))


def add_update(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    x = inputs[0].to(output.dtype)
    return output + F.linear(F.linear(x, layer.lora_A.to(x.dtype)) * layer.lora_scale, layer.lora_B.to(x.dtype))


def adapt(model: GPT, adapter: Adapter) -> GPT:
    """Freezes the model and gives it the adapter's float32 parameters. B starts at zero, so nothing changes yet."""
    model.requires_grad_(False)
    layer: Any
    for layer in [module for module in model.blocks.modules() if isinstance(module, nn.Linear)]:
        bound, device = 1 / math.sqrt(layer.in_features), layer.weight.device
        start = (2 * torch.rand(adapter.rank, layer.in_features) - 1) * bound  # drawn on the CPU, as all weights are
        layer.lora_A = nn.Parameter(start.to(device))
        layer.lora_B = nn.Parameter(torch.zeros(layer.out_features, adapter.rank, device=device))
        layer.lora_scale = adapter.alpha / adapter.rank
        layer.register_forward_hook(add_update)
    for table in (model.embed, model.head):
        if table is not None and adapter.trained_rows:
            parametrize.register_parametrization(table, "weight", TrainedRows(table.weight, adapter.trained_rows))
    return model


def trained_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def merged(base: dict[str, Tensor], tensors: dict[str, Tensor], adapter: Adapter) -> dict[str, Tensor]:
    """Returns the float32 weights of a plain model that computes what the adapted one does. Empties `base`."""
    weights = {}
    for name in list(base):
        layer, weight = name.removesuffix(".weight"), base.pop(name)
        weight = weight.float() if weight.is_floating_point() else weight
        if f"{layer}.lora_A" in tensors:
            weight = weight.addmm(
                tensors[f"{layer}.lora_B"], tensors[f"{layer}.lora_A"], alpha=adapter.alpha / adapter.rank
            )
        if layer + ROWS in tensors:
            weight = weight.index_copy(0, torch.tensor(adapter.trained_rows), tensors[layer + ROWS])
        weights[name] = weight
    return weights


def weights_hash(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
