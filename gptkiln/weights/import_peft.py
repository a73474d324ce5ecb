"""Reads an adapter that Hugging Face's PEFT library saved, and applies it to its base model.

"Plain" LoRA has only low-rank updates of linear layers, all scaled by alpha / rank. It is converted here to
`lora.Changes`, gptkiln's description of an adapter. Any other kind, such as DoRA, is merged by `peft` itself.
"""

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from config import GPTConfig, UserError
from gptkiln.common.messages import first_line, import_extra
from gptkiln.common.storage import read_json
from gptkiln.corpus.tokenizer import Tokenizer, from_spec
from gptkiln.device import hf_model, memory, model_checks
from gptkiln.device.meta_model import shapes_of
from gptkiln.weights import hf_weights, import_hf, lora
from gptkiln.weights.checkpoint import Checkpoint
from gptkiln.weights.inheritance import changed_weights

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PLAIN_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<layer>.+)\.(?:lora_(?P<factor>[AB])\.weight|token_adapter\.trainable_tokens_delta)"
)
# The keys of adapter_config.json that a plain LoRA adapter may set to any value. Setting an unlisted key, such as one
# that PEFT adds in future, makes an adapter not plain.
PLAIN_SETTINGS = {
    "auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "r",
    "revision", "target_modules", "task_type",
}  # fmt: skip
# The keys that a plain adapter may set only to these values. Other initialisations, such as PiSSA, alter the base
# model.
PLAIN_VALUES: dict[str, list[Any]] = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": [True, "gaussian"]}


@dataclass
class PeftAdapter:
    """The content of an adapter's folder."""

    folder: Path
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # the safetensors file's metadata, in which convert.py writes base_sha256


def read_adapter(folder: Path) -> PeftAdapter:
    settings = read_json(folder / ADAPTER_CONFIG)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}; pickled weights are not read, so save it with PEFT again")
    file = import_hf.open_safetensors(folder / ADAPTER_WEIGHTS)
    tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    return PeftAdapter(folder, settings, tensors, file.metadata() or {})


def cannot_be_applied(adapter: PeftAdapter, error: Exception) -> UserError:
    base_name = adapter.settings["base_model_name_or_path"]
    return UserError(
        f"the adapter in {adapter.folder} cannot be applied to {base_name} ({first_line(error)}).\n"
        f"Check base_model_name_or_path in its {ADAPTER_CONFIG}, or merge it with PEFT and name the result."
    )


def adapter_tokenizer(folder: Path, base_tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer that was saved with an adapter. Anything missing comes from the base model's tokenizer."""
    tokenizer = (
        import_hf.hf_tokenizer(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else base_tokenizer
    )
    spec = dict(tokenizer.spec)
    for key in ("chat_template", "named_tokens"):
        if not spec.get(key) and key in base_tokenizer.spec:
            spec[key] = base_tokenizer.spec[key]
    spec |= {key: value for key, value in import_hf.chat_settings(folder).items() if value}

    if (
        tokenizer is base_tokenizer or not tokenizer.stops
    ):  # a trainer that changes the end token says so only in tokenizer_config.json
        stop_ids = list(base_tokenizer.stops)
        eos_id = tokenizer.markers.get(spec.get("named_tokens", {}).get("eos_token"))
        if eos_id is not None and eos_id not in stop_ids:
            stop_ids.append(eos_id)
        spec |= {"eot": base_tokenizer.eot, "stops": stop_ids, "bos": base_tokenizer.spec.get("bos")}
    return from_spec(spec, folder)


def is_plain_lora(adapter: PeftAdapter, base_config: GPTConfig) -> bool:
    """Whether the adapter is plain LoRA. One that convert.py wrote may also have trained embeddings for new tokens."""
    allowed_keys = PLAIN_SETTINGS
    # convert.py wrote this adapter. It may have new chat tokens, and its rank and alpha patterns do not change the
    # ratio alpha / rank.
    if "base_sha256" in adapter.metadata:
        allowed_keys = allowed_keys | {"trainable_token_indices", "rank_pattern", "alpha_pattern"}
    for key, value in adapter.settings.items():
        if value and key not in allowed_keys and value not in PLAIN_VALUES.get(key, []):
            return False

    hf_names, _ = import_hf.hf_names(base_config)
    head_prefix = hf_names["head.weight"].removesuffix("weight")
    # An adapted output head does not count as plain, because the head may be tied to the embedding.
    adapts_head = any(name.endswith(f"{head_prefix}lora_A.weight") for name in adapter.tensors)
    return not adapts_head and all(PLAIN_TENSOR.fullmatch(name) for name in adapter.tensors)


def plain_changes(adapter: PeftAdapter, base_config: GPTConfig) -> lora.Changes:
    """Converts a plain LoRA adapter to `lora.Changes`, keyed by gptkiln's names for the weights."""
    scale = adapter.settings.get("lora_alpha", 8) / adapter.settings.get("r", 8)
    by_hf_name = lora.Changes()
    for name, tensor in adapter.tensors.items():
        match = PLAIN_TENSOR.fullmatch(name)
        assert match
        change = by_hf_name.setdefault(f"{match['layer']}.weight", {})
        if match["factor"] == "A":
            change["A"] = tensor.float()
        elif match["factor"] == "B":
            change["B"] = scale * tensor.float()
        else:
            ids = adapter.settings["trainable_token_indices"][match["layer"].rpartition(".")[2]]
            change |= {"ids": torch.tensor(ids), "rows": tensor}

    hf_names, _ = import_hf.hf_names(base_config)
    unknown = by_hf_name.keys() - hf_names.values()
    if unknown:
        raise ValueError(f"its base has no place for {min(unknown)}")

    changes = lora.Changes()
    for name in shapes_of(base_config):
        hf_name = hf_names.get(name)
        if hf_name not in by_hf_name:
            continue
        changes[name] = dict(by_hf_name[hf_name])
        qkv = re.search(r"attn\.([qkv])\.", name)
        if qkv and ".c_attn." in hf_name:  # GPT-2's q, k and v are one layer in transformers
            changes[name]["B"] = changes[name]["B"].chunk(3)["qkv".index(qkv[1])]
    return changes


def preserve_embedding_rows(weights: Mapping[str, Tensor], ids: range) -> lora.Changes:
    """Returns changes that keep these rows of the embedding and the output head at their present values.

    A base model's embedding may have more rows than its tokenizer has tokens. PEFT gives a new token the existing row,
    whereas gptkiln would otherwise reset that row to the mean embedding.
    """
    if not ids:
        return {}
    names = [name for name in ("embed.weight", "head.weight") if name in weights]
    return {name: {"ids": torch.tensor(ids), "rows": weights[name][list(ids)]} for name in names}


def with_plain_lora(adapter: PeftAdapter, base: Checkpoint, tokenizer: Tokenizer) -> Checkpoint:
    """Returns the base model with a plain adapter applied.

    The result keeps the adapter in `changes`, so that another adapter can be trained on top of it.
    """
    try:
        changes = plain_changes(adapter, base.config)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise cannot_be_applied(adapter, error) from None
    config = replace(base.config, vocab_size=max(base.config.vocab_size, tokenizer.vocab_size))
    lora.check_changes(changes, config, adapter.folder)

    new_ids = range(base.tokenizer.vocab_size, min(tokenizer.vocab_size, base.config.vocab_size))
    changes = lora.stacked(preserve_embedding_rows(base.weights, new_ids), changes)
    return Checkpoint(config, changed_weights(base, config, tokenizer, changes), tokenizer, changes=changes)


def adapter_vocab_size(adapter: PeftAdapter, model: Any) -> int:
    """Returns the size of the vocabulary that the adapter was trained with, if it saved its embedding or its head."""
    vocab_size = len(model.get_input_embeddings().weight)
    for name, module in model.named_modules():
        if module in (model.get_input_embeddings(), model.get_output_embeddings()):
            for key in (f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight"):
                vocab_size = max(vocab_size, len(adapter.tensors.get(key, [])))
    return vocab_size


@torch.no_grad()
def merge(peft: Any, adapter: PeftAdapter, model: Any, vocab_size: int) -> Any:
    """Returns transformers' `model` with the adapter merged in, after checking that merging kept its logits."""
    needed_vocab_size = max(vocab_size, adapter_vocab_size(adapter, model))
    if needed_vocab_size > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(needed_vocab_size)

    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.megatron_config = None  # with this setting, peft would import a module that the folder names
    adapted = peft.get_peft_model(model, config).eval()
    load_result = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    if load_result.unexpected_keys:
        raise ValueError(f"its base has no place for {load_result.unexpected_keys[0]}")
    if load_result.missing_keys:
        raise ValueError(f"it lacks {load_result.missing_keys[0]}")
    ids = torch.arange(vocab_size - 8, vocab_size)[None]
    expected = adapted(input_ids=ids).logits

    # An adapter may change only one of a tied embedding and head, so the head gets a weight of its own to merge into.
    for module in model.get_output_embeddings().modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.clone()))
    merged = adapted.merge_and_unload()
    if model_checks.differs(merged(input_ids=ids).logits, expected, 1e-3):
        raise ValueError("merging it changes its logits")

    can_stay_tied = torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight)
    for part in (merged.config, merged.config.get_text_config()):
        part.tie_word_embeddings = can_stay_tied
    return merged


def merged_by_peft(adapter: PeftAdapter, base_folder: Path, tokenizer: Tokenizer) -> Checkpoint:
    """Returns the base with an adapter of any kind merged in, in float32. No code from either folder is run."""
    if not base_folder.is_dir():
        raise UserError(
            f"{adapter.folder} is not plain LoRA, so PEFT must merge it, and PEFT cannot read {base_folder}.\n"
            f"Export that --to hf, and write the export's path as base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    peft = import_extra("peft")
    model_class, hf_config = hf_model.class_and_config(read_json(base_folder / "config.json"), base_folder)
    tensors = {name: tensor.clone() for name, tensor in import_hf.stored_tensors(base_folder).items()}
    try:
        with hf_weights.quietly(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            torch.manual_seed(0)  # new embeddings, and some kinds of adapter, start from random numbers
            model = model_class.from_pretrained(None, config=hf_config, state_dict=tensors, dtype=torch.float32)
            del tensors
            merged = merge(peft, adapter, model, tokenizer.vocab_size)
    except Exception as error:  # peft raises many kinds
        if memory.is_out_of_memory(error):
            raise
        raise cannot_be_applied(adapter, error) from None

    content = json.loads(merged.config.to_json_string())
    config, weights = import_hf.convert_model(content, merged.state_dict(), adapter.folder)
    return Checkpoint(config, weights, tokenizer)
