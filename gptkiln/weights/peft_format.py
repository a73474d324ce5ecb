"""Converts an adapter that PEFT saved to the `Changes` of lora.py."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import GPTConfig, UserError
from gptkiln.device.outline import shapes_of
from gptkiln.weights import families
from gptkiln.weights.lora import Change, Changes, stacked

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
    for name in dict.fromkeys([*shapes_of(config), "head.weight"]):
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
