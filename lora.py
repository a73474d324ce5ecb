"""LoRA (Hu et al., arXiv 2106.09685): the model stays frozen, and each block matrix W gains a low-rank update, B A.

state.py adapts a model for `--lora_rank`. A checkpoint holds only the adapter, which pretrained.py merges on loading.
Every adapter, ours or PEFT's, is first put in one form, `Changes`, in which adapters can be stacked and merged.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

import families
from config import GPTConfig
from messages import UserError
from model import GPT, skeleton

ROWS = ".parametrizations.weight.0.rows"  # the end of the parameter name of `TrainedRows.rows`
# What adapters do to each weight, by its name: its rows at "ids" become "rows", and then "B" @ "A" is added to it.
Change = dict[str, Tensor]
Changes = dict[str, Change]
# The variants of LoRA in PEFT that compute something else, or that alter the base. Most are `use_...` or `..._config`.
PEFT_VARIANT = re.compile(
    r"use_(?!rslora).*|(?!eva_).*_config|layer_replication|alora_invocation_tokens|target_parameters|lora_bias"
)
PEFT_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others, such as PiSSA, alter the base
# The end of a tensor's name in PEFT -> its part of a change
PEFT_PARTS = {
    "lora_A.weight": "A", "lora_B.weight": "B", "lora_embedding_A": "A", "lora_embedding_B": "B",
    "token_adapter.trainable_tokens_delta": "tokens", "weight": "whole", "bias": "whole",
}  # fmt: skip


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


def changes_of(tensors: dict[str, Tensor], adapter: Adapter) -> Changes:
    """Converts what `trained_tensors` returned."""
    changes, scale = Changes(), adapter.alpha / adapter.rank
    for name, tensor in tensors.items():
        if name.endswith(".lora_A"):
            layer = name.removesuffix(".lora_A")
            changes[f"{layer}.weight"] = {"A": tensor, "B": scale * tensors[f"{layer}.lora_B"]}
        elif name.endswith(ROWS):
            changes[f"{name.removesuffix(ROWS)}.weight"] = {"ids": torch.tensor(adapter.trained_rows), "rows": tensor}
    return changes


def stacked(earlier: Changes, later: Changes) -> Changes:
    """Returns the changes that do what these two do, one after the other. Their ranks add up."""
    changes = dict(earlier)
    for name, new in later.items():
        old = dict(earlier.get(name, {}))
        if "ids" in new and "ids" in old:  # a row that is replaced keeps nothing of what was done to it before
            stays = ~torch.isin(old["ids"], new["ids"])
            old |= {"ids": old["ids"][stays], "rows": old["rows"][stays]}
        if "ids" in new and "B" in old:
            old["B"] = old["B"] * ~torch.isin(torch.arange(len(old["B"])), new["ids"])[:, None]
        both = {part: torch.cat([old[part], new[part]], dim=1 if part == "B" else 0) for part in old.keys() & new}
        changes[name] = old | new | both
    return changes


def apply_change(weight: Tensor, change: Change) -> Tensor:
    """Changes a float32 weight in place."""
    if "ids" in change:
        weight[change["ids"]] = change["rows"].float()
    if "A" in change:  # an embedding may have gained rows since
        weight[: len(change["B"])].addmm_(change["B"].float(), change["A"].float())
    return weight


def merged(base: dict[str, Tensor], tensors: dict[str, Tensor], adapter: Adapter) -> dict[str, Tensor]:
    """For code written against an earlier release: all the merged weights at once, in float32. Empties `base`."""
    changes = changes_of(tensors, adapter)
    return {name: apply_change(base.pop(name).to(torch.float32, copy=True), changes.get(name, {})) for name in [*base]}


def fits(change: Change, shape: torch.Size) -> bool:
    if change.keys() not in ({"ids", "rows"}, {"A", "B"}, {"ids", "rows", "A", "B"}):
        return False
    if "ids" in change:
        ids, rows = change["ids"], change["rows"]
        is_in_range = ids.dtype == torch.long and ids.dim() == 1 and bool(((ids >= 0) & (ids < shape[0])).all())
        if not is_in_range or rows.shape != (len(ids), *shape[1:]):
            return False
    if "A" in change:
        A, B = change["A"], change["B"]
        return A.dim() == B.dim() == 2 and A.shape == (B.size(1), *shape[1:]) and len(B) <= shape[0]
    return True


def check_changes(changes: Any, config: GPTConfig, origin: object) -> None:
    outline = skeleton(config).state_dict()
    if not isinstance(changes, dict):
        raise UserError(f"{origin} is damaged: it does not describe its adapter")
    for name, change in changes.items():
        has_tensors = isinstance(change, dict) and all(isinstance(part, Tensor) for part in change.values())
        if not (name in outline and has_tensors and fits(change, outline[name].shape)):
            raise UserError(
                f"the adapter in {origin} does not fit its base's {name}; it is damaged, or for another base"
            )


def check_peft_settings(settings: dict[str, Any], folder: Path) -> None:
    unmatched = [key for key, value in settings.items() if value and PEFT_VARIANT.fullmatch(key)]
    unmatched += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in PEFT_PLAIN_STARTS)
    unmatched += ["peft_type"] * (settings.get("peft_type") != "LORA")
    if unmatched:
        raise UserError(
            f"{folder} has {unmatched[0]} = {settings.get(unmatched[0])!r:.60}, and gptkiln reads plain LoRA only.\n"
            "Merge it with PEFT's merge_and_unload, save that, and name its folder."
        )


def peft_scale(settings: dict[str, Any], layer: str, rank: int) -> float:
    patterns = settings.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return next(matching, settings.get("lora_alpha", 8)) / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def peft_change(settings: dict[str, Any], layer: str, parts: dict[str, Tensor], is_transposed: bool) -> Change:
    """Converts what PEFT stores for one of transformers' weights, so that it is (outputs, inputs) as ours are."""
    replaced, tokens, update = Change(), Change(), Change()
    if "whole" in parts:
        whole = parts["whole"].t() if is_transposed else parts["whole"]
        replaced = {"ids": torch.arange(len(whole)), "rows": whole}
    if "tokens" in parts:
        ids = settings["trainable_token_indices"]
        if isinstance(ids, dict):
            ids = next(listed for ending, listed in ids.items() if layer.endswith(ending))
        tokens = {"ids": torch.tensor(ids), "rows": parts["tokens"]}
    if "A" in parts or "B" in parts:
        A, B = parts["A"].float(), peft_scale(settings, layer, len(parts["A"])) * parts["B"].float()
        update = {"A": B.T, "B": A.T} if layer.endswith(("embed_tokens", "wte", "wpe")) else {"A": A, "B": B}
    return stacked(stacked({layer: replaced}, {layer: tokens}), {layer: update})[layer]


def changes_from_peft(settings: dict[str, Any], tensors: dict[str, Tensor], config: GPTConfig) -> Changes:
    """Converts a PEFT adapter for a base with this config. For a tied base, it gives the head's change separately."""
    family, stored = families.family_of(config), dict[str, dict[str, Tensor]]()
    ending = re.compile(rf"(.+?)\.({'|'.join(PEFT_PARTS)})")
    for name, tensor in tensors.items():
        found = ending.fullmatch(re.sub(r"^base_model\.model\.|\.base_layer", "", name))
        theirs = f"{found[1]}.{'bias' if found[2] == 'bias' else 'weight'}" if found else name
        stored.setdefault(theirs, {})[PEFT_PARTS[found[2]] if found else "whole"] = tensor

    table = families.their_name("embed.weight", family)
    if config.tie_embeddings and not any(f"{m}.weight" in table for m in settings.get("modules_to_save") or []):
        # New values for the embedding reach a tied head too. An update, or a copy in modules_to_save, does not.
        shared = {part: tensor for part, tensor in stored.get(table, {}).items() if part in ("whole", "tokens")}
        if shared:
            stored["lm_head.weight"] = shared | stored.get("lm_head.weight", {})
        if isinstance(ids := settings.get("trainable_token_indices"), dict):
            settings = settings | {"trainable_token_indices": next(iter(ids.values()))}

    changes, unused = Changes(), set(stored)
    for name in dict.fromkeys([*skeleton(config).state_dict(), "head.weight"]):
        if not families.has_name(name, family) or (theirs := families.their_name(name, family)) not in stored:
            continue
        unused.discard(theirs)
        is_transposed = family == "gpt2" and name.startswith("blocks")
        changes[name] = change = peft_change(settings, theirs.rpartition(".")[0], stored[theirs], is_transposed)
        if family == "gpt2" and (third := re.search(r"attn\.([qkv])\.", name)):  # they are one layer there
            change |= {part: change[part].chunk(3)["qkv".index(third[1])] for part in change.keys() & {"B", "rows"}}
            change |= {"ids": torch.arange(len(change["rows"]))} if "rows" in change else {}
    if unused:
        raise ValueError(f"its base has no place for {min(unused)}")
    return changes


def with_tables_fitted(config: GPTConfig, changes: Changes, tokens: int) -> tuple[GPTConfig, Changes]:
    """Returns a base's config with room for an adapter's tokens. Its head stays tied if both tables change alike."""
    embed, head = changes.get("embed.weight", {}), changes.get("head.weight", {})
    is_alike = embed.keys() == head.keys() and all(torch.equal(embed[part], head[part]) for part in embed)
    if is_tied := config.tie_embeddings and is_alike:
        changes = {name: change for name, change in changes.items() if name != "head.weight"}
    rows = [len(change[part]) for change in (embed, head) for part in change.keys() & {"rows", "B"}]
    return replace(config, vocab_size=max(config.vocab_size, tokens, *rows), tie_embeddings=is_tied), changes


def spare_rows(config: GPTConfig, base: Mapping[str, Tensor], ids: range) -> Changes:
    """In PEFT, a new token that has a spare row in the base's tables keeps that row. We would start it at the mean."""
    tables = ["embed.weight"] if config.tie_embeddings else ["embed.weight", "head.weight"]
    return {
        name: {"ids": torch.tensor(ids), "rows": base[name if name in base else "embed.weight"][list(ids)]}
        for name in tables
        if ids
    }


def weights_hash(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
