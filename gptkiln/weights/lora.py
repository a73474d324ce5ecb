"""LoRA (Hu et al., arXiv 2106.09685): the model stays frozen, and each block matrix W gains a low-rank update, B A.

A LoRA checkpoint holds only the adapter. gptkiln's adapters and PEFT's are both converted to `Changes`, in which they
can be combined with each other or merged into the base model's weights.
"""

import contextlib
import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from config import GPTConfig, UserError
from gptkiln.device import fused_ops, model_checks
from gptkiln.device.fused_ops import Model
from gptkiln.device.interface import LanguageModel, unwrapped
from gptkiln.device.meta_model import shapes_of

TRAINED_ROWS_SUFFIX = ".parametrizations.weight.0.rows"  # the end of the parameter name of `TrainedRows.rows`
# What adapters do to one weight: first `weight[ids] = rows`, and then `weight += B @ A`. Either pair may be absent.
Change = dict[str, Tensor]
Changes = dict[str, Change]  # by the weight's name


@dataclass
class Adapter:
    """All that a checkpoint says about an adapter, apart from its tensors."""

    rank: int
    alpha: float  # the update is scaled by alpha / rank
    base: str  # a hub id, or an absolute path
    sha256: str  # the hash of the base model's weights; for a merged base, see `loading.merged_hash`
    revision: str | None = None  # the base model's commit on the Hugging Face hub
    from_run: str | None = None  # the path to a local base from the run's folder, in case both are moved
    trained_rows: list[int] = field(default_factory=list)  # ids of special tokens that the base has not learnt
    # Linear layers that get no adapter; see `layers_without_gradient`.
    left_out: list[str] = field(default_factory=list)


class TrainedRows(nn.Module):
    """Makes a few rows of a frozen embedding or head trainable: those of newly added special tokens."""

    ids: Tensor

    def __init__(self, weight: Tensor, ids: list[int]) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids, device=weight.device), persistent=False)
        self.rows = nn.Parameter(weight[self.ids].float())

    def forward(self, weight: Tensor) -> Tensor:
        return weight.index_copy(0, self.ids, self.rows.to(weight.dtype))


def add_update(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook that adds the low-rank update to a linear layer's output."""
    if not layer.lora_scale:
        return output
    x = fused_ops.cast_once(inputs[0], output.dtype)
    low_rank = F.linear(x, layer.lora_A.to(x.dtype)) * layer.lora_scale
    return output + F.linear(low_rank, layer.lora_B.to(x.dtype))


def adapted_layers(model: LanguageModel, left_out: Collection[str] = ()) -> dict[str, nn.Linear]:
    """Returns the linear layers of the blocks by their names, apart from those in `left_out`."""
    # In a transformers model, which `unwrapped` takes out of its wrapper, a subclass of nn.Linear with its own
    # `forward`, such as an expert router, may not return a plain matmul.
    plain_forwards = (nn.Linear.forward, fused_ops.Linear.forward)
    layers = {}
    for name, module in model.blocks.named_modules(prefix="blocks"):
        is_matmul = unwrapped(model) is model or type(module).forward in plain_forwards
        if isinstance(module, nn.Linear) and is_matmul and name not in left_out:
            layers[name] = module
    return layers


def layer_kind(name: str) -> str:
    """Returns the name of a layer or a weight without its block and expert numbers, for example "attn.q"."""
    return re.sub(r"^blocks\.\d+\.|^whole\.|\.\d+(?=\.)|\.weight$", "", name)


def layers_without_gradient(model: LanguageModel) -> list[str]:
    """Names the linear layers whose adapters would never get a gradient.

    That happens when the model reads a layer's weight directly instead of calling the layer, for example. Layers are
    judged by their `layer_kind`, since a few test tokens do not reach every expert of a mixture of experts.
    """
    layers = adapted_layers(model)
    called_kinds = set()

    def record_call(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if torch.is_grad_enabled():
            called_kinds.add(layer_kind(name))

    with contextlib.ExitStack() as hooks, torch.enable_grad(), model_checks.repeatable(model):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        model.hidden(model_checks.fixed_ids(model, 8))
    return [name for name in layers if layer_kind(name) not in called_kinds]


def left_out(model: LanguageModel, layers_left_out: Collection[str] = ()) -> list[str]:
    """Names each kind of trainable matrix that LoRA does not adapt, apart from embeddings and the head."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    covered = {
        id(module.weight) for module in (*adapted_layers(model, layers_left_out).values(), *embeddings, model.head)
    }
    kinds = []
    for name, p in model.named_parameters():
        if p.dim() > 1 and p.requires_grad and id(p) not in covered:
            kinds.append(layer_kind(name))
    return list(dict.fromkeys(kinds))


def adapt(model: Model, adapter: Adapter) -> Model:
    """Freezes the model and gives it the adapter's float32 parameters. B starts at zero, so nothing changes yet."""
    fused_ops.make_constant(model)
    layer: Any
    for layer in adapted_layers(model, adapter.left_out).values():
        device = layer.weight.device
        bound = 1 / math.sqrt(layer.in_features)
        # Sampled on the CPU, like all initial weights, so that a seed gives the same values on every device.
        initial_A = (2 * torch.rand(adapter.rank, layer.in_features) - 1) * bound
        layer.lora_A = nn.Parameter(initial_A.to(device))
        layer.lora_B = nn.Parameter(torch.zeros(layer.out_features, adapter.rank, device=device))
        layer.lora_scale = adapter.alpha / adapter.rank
        layer.register_forward_hook(add_update)

    if adapter.trained_rows:
        embed_rows = TrainedRows(model.embed.weight, adapter.trained_rows)
        is_tied = model.head.weight is model.embed.weight
        head_rows = embed_rows if is_tied else TrainedRows(model.head.weight, adapter.trained_rows)
        parametrize.register_parametrization(model.embed, "weight", embed_rows)
        parametrize.register_parametrization(model.head, "weight", head_rows)
    return model


@contextlib.contextmanager
def switched_off(model: LanguageModel | nn.Module) -> Iterator[None]:
    """Runs the model without the low-rank updates. While B is still zero, this gives the same logits faster."""
    scales: dict[Any, Any] = {layer: layer.lora_scale for layer in model.modules() if hasattr(layer, "lora_scale")}
    try:
        for layer in scales:
            layer.lora_scale = 0.0
        yield
    finally:
        for layer, scale in scales.items():
            layer.lora_scale = scale


def trained_tensors(model: LanguageModel) -> dict[str, Tensor]:
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def changes_of(tensors: dict[str, Tensor], adapter: Adapter) -> Changes:
    """Converts an adapter's parameters, as `trained_tensors` returns them, to the changes that they make."""
    changes = Changes()
    scale = adapter.alpha / adapter.rank
    for name, tensor in tensors.items():
        if name.endswith(".lora_A"):
            layer = name.removesuffix(".lora_A")
            changes[f"{layer}.weight"] = {"A": tensor, "B": scale * tensors[f"{layer}.lora_B"]}
        elif name.endswith(TRAINED_ROWS_SUFFIX):
            changes[f"{name.removesuffix(TRAINED_ROWS_SUFFIX)}.weight"] = {
                "ids": torch.tensor(adapter.trained_rows),
                "rows": tensor,
            }
    return changes


def stacked(earlier: Changes, later: Changes) -> Changes:
    """Returns the changes that have the effect of applying `earlier` and then `later`. Their ranks add up."""
    changes = dict(earlier)
    for name, new in later.items():
        old = dict(earlier.get(name, {}))
        if "ids" in new and "ids" in old:  # replacing a row discards all earlier changes to that row
            is_kept = ~torch.isin(old["ids"], new["ids"])
            old |= {"ids": old["ids"][is_kept], "rows": old["rows"][is_kept]}
        if "ids" in new and "B" in old:
            old["B"] = old["B"] * ~torch.isin(torch.arange(len(old["B"])), new["ids"])[:, None]

        changes[name] = old | new
        for part in old.keys() & new.keys():
            changes[name][part] = torch.cat([old[part], new[part]], dim=1 if part == "B" else 0)
    return changes


def apply_change(weight: Tensor, change: Change) -> Tensor:
    """Changes a float32 weight in place."""
    if "ids" in change:
        weight[change["ids"]] = change["rows"].float()
    if "A" in change:  # an embedding may have gained rows since the update was trained
        weight[: len(change["B"])].addmm_(change["B"].float(), change["A"].float())
    return weight


def change_fits(change: Change, shape: torch.Size) -> bool:
    """Whether a change that was read from a file can be applied to a weight of this shape."""
    if change.keys() not in ({"ids", "rows"}, {"A", "B"}, {"ids", "rows", "A", "B"}):
        return False
    if "ids" in change:
        ids = change["ids"]
        is_in_range = ids.dtype == torch.long and ids.dim() == 1 and bool(((ids >= 0) & (ids < shape[0])).all())
        if not is_in_range or change["rows"].shape != (len(ids), *shape[1:]):
            return False
    if "A" in change:
        A, B = change["A"], change["B"]
        return A.dim() == B.dim() == 2 and A.shape == (B.size(1), *shape[1:]) and len(B) <= shape[0]
    return True


def check_changes(changes: Any, config: GPTConfig, origin: object) -> None:
    shapes = shapes_of(config)
    if not isinstance(changes, dict):
        raise UserError(f"{origin} is damaged: it does not describe its adapter")
    for name, change in changes.items():
        has_tensors = isinstance(change, dict) and all(isinstance(part, Tensor) for part in change.values())
        if not (name in shapes and has_tensors and change_fits(change, shapes[name].shape)):
            raise UserError(
                f"the adapter in {origin} does not fit its base's {name}; it is damaged, or for another base"
            )


def weights_hash(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
