"""Writes a LoRA run's adapter, without its base model, as a folder for Hugging Face's PEFT library.

`Checkpoint.changes` holds the adapter. It maps a weight's name to a low-rank update ("A" and "B"), to the trained
embeddings of special tokens ("ids" and "rows"), or to both.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from gptkiln.common.messages import program, say, shell_join
from gptkiln.device.hf_model import HFConfig, hf_class_and_config
from gptkiln.weights import export_files, families, import_hf, lora, stock
from gptkiln.weights.checkpoint import EMBED_AND_HEAD, Base, Checkpoint
from gptkiln.weights.import_peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def check_fits_peft(saved: Checkpoint, base: Base) -> None:
    """Raises a UserError unless the model can be expressed as its base model plus a plain LoRA adapter."""
    config = saved.config
    if base.is_merged:  # the base is another kind of adapter, such as DoRA, which peft merged as it was loaded
        raise UserError(f"this adapter was trained on top of {base.name}, which is not plain LoRA; use --to hf")
    if config.mlp == "relu2" and config.positions == "rope":
        raise UserError(
            "mlp=relu2 is exported with one weight as both gate_proj and up_proj, so merge the adapter with --to hf"
        )
    for name in ("rope_base", "rope_scaling", "tie_embeddings"):
        if getattr(config, name) != getattr(base.config, name):
            raise UserError(f"this model's {name} is not its base's, and an adapter cannot say so; use --to hf")
    for name, change in saved.changes.items():
        is_trained_tokens = name in EMBED_AND_HEAD and "A" not in change
        is_block_update = name.startswith("blocks.") and "ids" not in change
        if not (is_trained_tokens or is_block_update):
            raise UserError(f"an adapter from another trainer has changed {name} here, so merge it with --to hf")
    if not isinstance(config, HFConfig):
        # This raises an error if transformers' version of the architecture gives other logits than model.py.
        stock.checked_weights(saved, families.config_for(config))


def lora_factors(updates: lora.Changes, hf_layer_of: dict[str, str], rank: int, scale: float) -> dict[str, Tensor]:
    """Returns PEFT's lora_A and lora_B for each layer. A layer whose rank is below `rank` is padded with zeros."""
    a_factors = defaultdict[str, list[Tensor]](list)
    b_factors = defaultdict[str, list[Tensor]](list)
    for name, update in updates.items():
        padding = rank - len(update["A"])
        a_factors[hf_layer_of[name]].append(F.pad(update["A"], (0, 0, 0, padding)))
        b_factors[hf_layer_of[name]].append(F.pad(update["B"] / scale, (0, padding)))

    factors = {}
    # In transformers, GPT-2's q, k and v are one layer, whose rank is the sum of their three ranks.
    for layer in a_factors:
        factors[f"{layer}.lora_A.weight"] = torch.cat(a_factors[layer])
        factors[f"{layer}.lora_B.weight"] = torch.block_diag(*b_factors[layer])
    return factors


def say_how_to_load(saved: Checkpoint, base: Base, out: Path) -> None:
    """Prints any extra steps that PEFT or vLLM needs in order to load this adapter."""
    if Path(base.name).is_file():
        export_base_command = shell_join([*program("convert"), base.name, "--to", "hf", "--out", f"{out}-base"])
        say(
            "PEFT cannot read this adapter's base, which is a checkpoint. Export the base too, load that, "
            f"and pass it to PeftModel.from_pretrained:\n{export_base_command}"
        )
    if isinstance(saved.config, HFConfig):
        model_class = hf_class_and_config(saved.config)[0]
        say(f"this adapter's layers are those of transformers' {model_class.__name__}")
    if saved.changes.keys() & EMBED_AND_HEAD:
        say(
            f"this adapter has new chat tokens: give its base resize_token_embeddings({saved.config.vocab_size}), "
            f"and eos_token_id={saved.tokenizer.stops}"
        )
        model_name = saved.origin[0]
        merge_command = shell_join([*program("convert"), model_name, "--to", "hf", "--out", f"{out}-merged"])
        say(f"vLLM refuses an adapter with trained tokens, so give it the merged model:\n{merge_command}")


def to_peft(saved: Checkpoint, out: Path) -> None:
    base = saved.base
    updates = {name: change for name, change in saved.changes.items() if "A" in change}
    if not (base and base.sha256 and updates):
        raise UserError("--to peft writes the adapter of a run that was trained with --lora_rank; use --to hf")
    check_fits_peft(saved, base)

    hf_names, transposed = import_hf.hf_names(saved.config)
    hf_layer_of = {name: hf_name.removesuffix(".weight") for name, hf_name in hf_names.items()}
    # Adapters that were trained on top of each other are combined into one, whose rank is the sum of theirs.
    rank = max(len(update["A"]) for update in updates.values())
    scale = (saved.adapter and saved.adapter.alpha / saved.adapter.rank) or 1.0
    weights = lora_factors(updates, hf_layer_of, rank, scale)

    token_ids = {}
    for name in EMBED_AND_HEAD:
        if name in saved.changes:
            weights[f"{hf_layer_of[name]}.token_adapter.trainable_tokens_delta"] = saved.changes[name]["rows"]
            token_ids[hf_layer_of[name].rpartition(".")[2]] = saved.changes[name]["ids"].tolist()

    layers = {hf_layer_of[name] for name in updates}
    has_fused_qkv = len(layers) < len(updates)
    # PEFT matches layers by the ends of their names. A model that runs in transformers keeps the full names, since the
    # layers of its vision tower may end in the same way.
    if not isinstance(saved.config, HFConfig):
        layers = {layer.rpartition(".")[2] for layer in layers}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": families.hub_id(base.name),
        "revision": base.revision,
        "r": rank,
        "lora_alpha": scale * rank,
        "target_modules": sorted(layers),
        "fan_in_fan_out": bool(transposed),
        "rank_pattern": {"c_attn": 3 * rank} if has_fused_qkv else {},
        "alpha_pattern": {"c_attn": 3 * scale * rank} if has_fused_qkv else {},
        "trainable_token_indices": token_ids or None,
    }

    small_files = export_files.tokenizer_files(saved)
    small_files[ADAPTER_CONFIG] = settings
    small_files["generation_config.json"] = export_files.generation_settings(saved)
    weights = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    metadata = {"base_sha256": base.sha256}
    write_weights = partial(export_files.write_safetensors, weights, torch.float32, metadata=metadata)
    export_files.write_folder(out, small_files, ADAPTER_WEIGHTS, write_weights)
    say_how_to_load(saved, base, out)
