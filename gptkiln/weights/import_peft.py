"""Reads an adapter that PEFT saved. Plain LoRA is converted here, and any other kind is merged by `peft` itself."""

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
# The settings that leave an adapter plain LoRA, whatever their values. One that PEFT adds later is not taken on trust.
PLAIN_SETTINGS = {
    "auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "r",
    "revision", "target_modules", "task_type",
}  # fmt: skip
# Those that leave it plain with these values. Other ways to initialise it, such as PiSSA, alter the base.
PLAIN_VALUES: dict[str, list[Any]] = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": [True, "gaussian"]}


@dataclass
class PeftAdapter:
    """The content of an adapter's folder."""

    folder: Path
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    metadata: dict[str, str]  # of the tensors' file. convert.py writes base_sha256 there.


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


def adapter_tokenizer(folder: Path, base: Tokenizer) -> Tokenizer:
    """Returns the tokenizer that was saved with an adapter. Whatever was not saved comes from its base's."""
    own = import_hf.hf_tokenizer(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else base
    spec = dict(own.spec)
    for key in ("chat_template", "named_tokens"):
        if not spec.get(key) and key in base.spec:
            spec[key] = base.spec[key]
    spec |= {key: value for key, value in import_hf.chat_settings(folder).items() if value}

    if own is base or not own.stops:  # a trainer that changes the end token says so only in tokenizer_config.json
        stops = list(base.stops)
        end = own.markers.get(spec.get("named_tokens", {}).get("eos_token"))
        if end is not None and end not in stops:
            stops.append(end)
        spec |= {"eot": base.eot, "stops": stops, "bos": base.spec.get("bos")}
    return from_spec(spec, folder)


def is_plain_lora(adapter: PeftAdapter, base: GPTConfig) -> bool:
    """Whether it is what convert.py writes, or only low-rank updates of linear layers, all scaled by alpha / rank."""
    harmless = PLAIN_SETTINGS
    if "base_sha256" in adapter.metadata:  # ours may have new chat tokens. Its patterns keep alpha / rank as it is.
        harmless = harmless | {"trainable_token_indices", "rank_pattern", "alpha_pattern"}
    for key, value in adapter.settings.items():
        if value and key not in harmless and value not in PLAIN_VALUES.get(key, []):
            return False

    head = import_hf.hf_names(base)[0]["head.weight"].removesuffix("weight")
    adapts_head = any(name.endswith(f"{head}lora_A.weight") for name in adapter.tensors)  # which may be tied
    return not adapts_head and all(PLAIN_TENSOR.fullmatch(name) for name in adapter.tensors)


def plain_changes(adapter: PeftAdapter, base: GPTConfig) -> lora.Changes:
    """Converts a plain LoRA adapter to changes of our weights."""
    scale = adapter.settings.get("lora_alpha", 8) / adapter.settings.get("r", 8)
    by_hf_name = lora.Changes()
    for name, tensor in adapter.tensors.items():
        found = PLAIN_TENSOR.fullmatch(name)
        assert found
        change = by_hf_name.setdefault(f"{found['layer']}.weight", {})
        if found["factor"] == "A":
            change["A"] = tensor.float()
        elif found["factor"] == "B":
            change["B"] = scale * tensor.float()
        else:
            ids = adapter.settings["trainable_token_indices"][found["layer"].rpartition(".")[2]]
            change |= {"ids": torch.tensor(ids), "rows": tensor}

    hf_names = import_hf.hf_names(base)[0]
    unknown = by_hf_name.keys() - hf_names.values()
    if unknown:
        raise ValueError(f"its base has no place for {min(unknown)}")

    changes = lora.Changes()
    for name in shapes_of(base):
        hf_name = hf_names.get(name)
        if hf_name not in by_hf_name:
            continue
        changes[name] = dict(by_hf_name[hf_name])
        qkv = re.search(r"attn\.([qkv])\.", name)
        if qkv and ".c_attn." in hf_name:  # GPT-2's q, k and v are one layer there
            changes[name]["B"] = changes[name]["B"].chunk(3)["qkv".index(qkv[1])]
    return changes


def unused_rows(weights: Mapping[str, Tensor], ids: range) -> lora.Changes:
    """Returns changes that keep these rows of the embedding and the head as they are.

    A base may have more rows than tokens. In PEFT a new token keeps the row that it finds, and we would reset it.
    """
    if not ids:
        return {}
    names = [name for name in ("embed.weight", "head.weight") if name in weights]
    return {name: {"ids": torch.tensor(ids), "rows": weights[name][list(ids)]} for name in names}


def with_plain_lora(adapter: PeftAdapter, base: Checkpoint, tokenizer: Tokenizer) -> Checkpoint:
    """Returns the base with a plain adapter applied. Its `changes` are kept, so that another can stack on it."""
    try:
        changes = plain_changes(adapter, base.config)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise cannot_be_applied(adapter, error) from None
    config = replace(base.config, vocab_size=max(base.config.vocab_size, tokenizer.vocab_size))
    lora.check_changes(changes, config, adapter.folder)

    new_ids = range(base.tokenizer.vocab_size, min(tokenizer.vocab_size, base.config.vocab_size))
    changes = lora.stacked(unused_rows(base.weights, new_ids), changes)
    return Checkpoint(config, changed_weights(base, config, tokenizer, changes), tokenizer, changes=changes)


def embedding_rows(adapter: PeftAdapter, model: Any) -> int:
    """Returns the size of the vocabulary that the adapter was trained with, if it saved its embedding or its head."""
    rows = len(model.get_input_embeddings().weight)
    for name, module in model.named_modules():
        if module in (model.get_input_embeddings(), model.get_output_embeddings()):
            for key in (f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight"):
                rows = max(rows, len(adapter.tensors.get(key, [])))
    return rows


@torch.no_grad()
def merge(peft: Any, adapter: PeftAdapter, model: Any, vocab_size: int) -> Any:
    """Returns transformers' `model` with the adapter merged in, after checking that merging kept its logits."""
    rows = max(vocab_size, embedding_rows(adapter, model))
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows)

    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.megatron_config = None  # with it, peft would import a module that the folder names
    adapted = peft.get_peft_model(model, config).eval()
    report = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    if report.unexpected_keys:
        raise ValueError(f"its base has no place for {report.unexpected_keys[0]}")
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    ids = torch.arange(vocab_size - 8, vocab_size)[None]
    expected = adapted(input_ids=ids).logits

    # An adapter may change only one of a tied embedding and head, so the head gets a weight of its own to merge into.
    for module in model.get_output_embeddings().modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.clone()))
    merged = adapted.merge_and_unload()
    if model_checks.differs(merged(input_ids=ids).logits, expected, 1e-3):
        raise ValueError("merging it changes its logits")

    is_same = torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight)
    for part in (merged.config, merged.config.get_text_config()):
        part.tie_word_embeddings = is_same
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
    config, weights = import_hf.converted(content, merged.state_dict(), adapter.folder)
    return Checkpoint(config, weights, tokenizer)
