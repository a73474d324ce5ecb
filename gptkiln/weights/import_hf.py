"""Reads other people's models: a Hugging Face folder, a checkpoint of nanoGPT, or an adapter that PEFT saved."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import GPTConfig, UserError
from gptkiln.common.messages import first_line, import_extra
from gptkiln.common.storage import read_json, read_json_if_there
from gptkiln.corpus import load
from gptkiln.corpus.tokenizer import Tokenizer, from_spec, gpt2, with_listed_tokens
from gptkiln.device.hf_model import HFConfig, HFModel
from gptkiln.device.meta_model import build_on_meta, shapes_of
from gptkiln.weights import checkpoint, families, hf_weights
from gptkiln.weights.checkpoint import Checkpoint, OnDemand
from gptkiln.weights.families import GPT2
from gptkiln.weights.lora import Change, Changes, stacked

NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # buffers that older versions of transformers saved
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


def hf_config(folder: Path) -> GPTConfig:
    path = folder / "config.json"
    try:
        return checkpoint.checked_config(families.settings_from(read_json(path)), path)
    except families.NotOurs:
        return hf_weights.config_from(read_json(path), path)


def chat_settings(folder: Path) -> dict[str, Any]:
    """Returns the chat template of a Hugging Face folder, and its named special tokens, such as `bos_token`."""
    settings = read_json_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # as in transformers, the older file then counts
        settings |= read_json_if_there(folder / "special_tokens_map.json")
    named = {
        name: settings[name] for name in ("bos_token", "eos_token", "pad_token", "unk_token") if settings.get(name)
    }
    named = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8-sig", "replace")
    elif isinstance(template, list):  # several, of which the others are for tools or documents
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return {"named_tokens": named} | ({"chat_template": template} if template else {})


def without_tokens_beyond(content: dict[str, Any], embeddings: Any) -> dict[str, Any]:
    """A text model may share its tokenizer with a larger one, whose token for an image it has no embedding for."""
    added = content.get("added_tokens")
    if not (isinstance(embeddings, int) and isinstance(added, list)):
        return content
    with contextlib.suppress(LookupError, TypeError):  # a damaged file is named when it is used
        return content | {"added_tokens": [token for token in added if token["id"] < embeddings]}
    return content


def hf_tokenizer(path: Path) -> Tokenizer:
    """Loads a tokenizer.json, with the stop tokens and chat template from the files beside it."""
    if not path.exists():
        raise UserError(f"{path} is missing; transformers' `tokenizer.save_pretrained` writes it")
    content = read_json(path)
    if "kind" in content:  # ours, from a prepared folder
        return from_spec(content, path)
    folder = path.parent
    content = with_listed_tokens(content, read_json_if_there(folder / "tokenizer_config.json"))
    settings = read_json_if_there(folder / "config.json")
    if isinstance(settings.get("text_config"), dict):  # a model with a vision tower
        settings = settings["text_config"] | {key: value for key, value in settings.items() if value is not None}
    content = without_tokens_beyond(content, settings.get("vocab_size"))
    settings |= read_json_if_there(folder / "generation_config.json")
    ends = settings.get("eos_token_id")
    stops = ends if isinstance(ends, list) else [] if ends is None else [ends]
    spec: dict[str, Any] = {
        "kind": "hf",
        "name": "pretrained",
        "json": content,
        "eot": stops[0] if stops else None,
        "stops": stops,
        "bos": settings.get("bos_token_id"),
    } | chat_settings(folder)
    added = [token for token in content.get("added_tokens") or [] if isinstance(token, dict)]
    decodes_spaces = "\u2581" in str(content.get("decoder"))
    if decodes_spaces and any("\u2581" in str(x.get("content")) and not x.get("special") for x in added):
        spec["has_added_spaces"] = (
            True  # as Gemma's runs of spaces are. Data from before 0.4 spells them as they stand.
        )
    if stops and spec.get("chat_template") and not (folder / "generation_config.json").exists():
        named = [x.get("id") for x in added if x.get("content") == spec["named_tokens"].get("eos_token")]
        spec["stops"] = list(dict.fromkeys(stops + named))  # config.json may know only the end of a document
    if content.get("decoder") == {"type": "Fuse"} and not content.get("pre_tokenizer"):  # as convert.py writes `char`
        vocab = content["model"]["vocab"]
        chars = [name for name in sorted(vocab, key=vocab.get) if len(name) == 1]
        spec |= {"kind": "char", "name": "char", "json": None, "chars": chars}
        spec |= {"prefix": stops[:1]} if content.get("post_processor") else {}
        markers = {name: i for name, i in vocab.items() if len(name) > 1 and name != "<|endoftext|>"}
        spec |= {"markers": markers, "eot": vocab.get("<|endoftext|>")} if markers else {}
    return from_spec(spec, path)


def renamed(
    config: GPTConfig, family: str, names: Iterable[str], read: Callable[[str], Tensor], transposed: bool, origin: Path
) -> OnDemand:
    """Returns another format's weights under our names. Any left over are kept, so that the later check names them."""
    stored = {re.sub(r"^(_orig_mod\.|module\.)*(transformer\.|model\.)?", "", name): name for name in names}
    unused, weights = {name for name in stored if not name.endswith(NOT_WEIGHTS)}, OnDemand()

    def find(ours: str) -> str | None:
        theirs = families.their_name(ours, family).removeprefix("transformer.").removeprefix("model.")
        unused.discard(theirs)
        return stored.get(theirs)

    def take(ours: str, theirs: str) -> Tensor:
        tensor = read(theirs)
        if transposed and ours.startswith("blocks") and tensor.dim() == 2:
            tensor = tensor.T
        if family == "gpt2" and (part := re.search(r"attn\.([qkv])\.", ours)) and tensor.dim():
            tensor = tensor.tensor_split(3)["qkv".index(part[1])]
        return tensor

    if config.tie_embeddings and "lm_head.weight" in stored:  # a file may have the one tensor under either name
        stored.setdefault(families.their_name("embed.weight", family).partition(".")[2], stored["lm_head.weight"])
    for name in shapes_of(config):
        if not families.has_name(name, family) or not (theirs := find(name)):
            continue
        weights[name] = partial(take, name, theirs)
        if family != "gpt2" and config.mlp == "relu2" and ".up." in name:
            gate = find(name.replace(".up.", ".gate."))
            if not gate or not torch.equal(read(gate), weights[name]):
                raise families.NotOurs("a gated ReLU")
    head = find("head.weight") if config.tie_embeddings else None
    if head and "embed.weight" in weights and not torch.equal(read(head), weights["embed.weight"]):
        raise UserError(f"{origin} says tie_word_embeddings, but its lm_head differs from its embedding")
    weights.update({name: partial(torch.empty, 0) for name in unused})
    return weights


def open_safetensors(path: Path) -> Any:
    safetensors = import_extra("safetensors")
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights in {path.parent} are cut short or damaged ({first_line(error)})") from None


def weight_files(folder: Path) -> list[Path]:
    """The one file, or else the shards that the index lists, as in transformers. Others may be from an earlier save."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not isinstance(listed := read_json_if_there(folder / "model.safetensors.index.json").get("weight_map"), dict):
        return sorted(folder.glob("model-*.safetensors"))
    files = sorted({folder / Path(str(name)).name for name in listed.values()})
    if missing := next((file for file in files if not file.exists()), None):
        raise UserError(f"{missing} is in the model's index, and is missing; get the model again")
    return files


def from_hf(folder: Path, may_lack: bool = False) -> Checkpoint:
    config, family = hf_config(folder), read_json(folder / "config.json")["model_type"]
    if not (files := weight_files(folder)):
        raise UserError(
            f"{folder} has no model.safetensors; pickled weights are not read, so save it with transformers"
        )
    file_of = {name: path for path in files for name in open_safetensors(path).keys()}  # noqa: SIM118

    def read(name: str) -> Tensor:
        # Opened anew for each tensor, so that the file's pages stay mapped only while that tensor is in use.
        return open_safetensors(file_of[name]).get_tensor(name)

    weights: MutableMapping[str, Tensor] = {}
    if not isinstance(config, HFConfig):
        try:
            weights = renamed(config, family, file_of, read, family == "gpt2", folder)
        except families.NotOurs:
            config = hf_weights.config_from(read_json(folder / "config.json"), folder)
    if isinstance(config, HFConfig):
        opened = {path: open_safetensors(path) for path in files}
        config, weights = hf_weights.read(
            config, {name: opened[file_of[name]].get_tensor(name) for name in file_of}, folder
        )
    saved = checkpoint.checked(Checkpoint(config, weights, hf_tokenizer(folder / "tokenizer.json")), folder, may_lack)
    saved.precision = next((name for name, dtype in checkpoint.PRECISIONS.items() if dtype == saved.dtype), "float32")
    saved.sampling = read_json_if_there(folder / "generation_config.json")
    return saved


def nanogpt_tokenizer(content: dict[str, Any], path: Path, vocab_size: int) -> Tokenizer:
    """Finds a nanoGPT model's tokenizer. Its characters are in the data's folder, which the checkpoint only names."""
    dataset = str(content["config"].get("dataset")) if isinstance(content.get("config"), dict) else ""
    places = [path.parent, path.resolve().parent.parent / "data" / dataset, Path("data") / dataset]
    if found := next((place / "meta.pkl" for place in places if (place / "meta.pkl").exists()), None):
        return load.nanogpt_characters(found)
    if vocab_size in (50257, 50304):
        return gpt2()
    raise UserError(f"{path} does not hold its {vocab_size} characters; copy its data's meta.pkl beside it")


def from_nanogpt(content: dict[str, Any], path: Path, may_lack: bool = False) -> Checkpoint:
    arguments, stored = content["model_args"], content.get("model")
    if isinstance(arguments, dict) and {"dim", "n_layers"} <= arguments.keys():
        raise UserError(f"{path} is a checkpoint of llama2.c.\n{checkpoint.READABLE}")
    if not (isinstance(arguments, dict) and isinstance(stored, dict)) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.nbytes <= path.stat().st_size
        for name, tensor in stored.items()
    ):
        raise UserError(f"{path} is damaged: it has no model")
    config = checkpoint.checked_config(families.IMPORTED | GPT2 | {"qk_norm": False, "bias": False} | arguments, path)
    weights = renamed(config, "gpt2", stored, stored.__getitem__, False, path)
    tokenizer = nanogpt_tokenizer(content, path, config.vocab_size)
    return checkpoint.checked(Checkpoint(config, weights, tokenizer), path, may_lack)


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


def their_names(config: GPTConfig) -> tuple[dict[str, str], set[str]]:
    """transformers' name for each of our tensors that it has a place for, and which of them it stores transposed."""
    if isinstance(model := build_on_meta(config), HFModel):
        return model.their_names(), model.transposed_names()
    family = families.family_of(config)
    names = {x: families.their_name(x, family) for x in model.state_dict() if families.has_name(x, family)}
    return names, {name for name in names if family == "gpt2" and name.startswith("blocks")}


def changes_from_peft(settings: dict[str, Any], tensors: dict[str, Tensor], config: GPTConfig) -> Changes:
    """Converts a PEFT adapter for a base with this config. For a tied base, it gives the head's change separately."""
    (names, transposed), stored = their_names(config), dict[str, dict[str, Tensor]]()
    ending = re.compile(rf"(.+?)\.({'|'.join(PEFT_PARTS)})")
    for name, tensor in tensors.items():
        found = ending.fullmatch(re.sub(r"^base_model\.model\.|\.base_layer", "", name))
        theirs = f"{found[1]}.{'bias' if found[2] == 'bias' else 'weight'}" if found else name
        stored.setdefault(theirs, {})[PEFT_PARTS[found[2]] if found else "whole"] = tensor

    table, head = names["embed.weight"], names["head.weight"]
    if config.tie_embeddings and not any(f"{m}.weight" in table for m in settings.get("modules_to_save") or []):
        # New values for the embedding reach a tied head too. An update, or a copy in modules_to_save, does not.
        shared = {part: tensor for part, tensor in stored.get(table, {}).items() if part in ("whole", "tokens")}
        if shared:
            stored[head] = shared | stored.get(head, {})
        if isinstance(ids := settings.get("trainable_token_indices"), dict):
            settings = settings | {"trainable_token_indices": next(iter(ids.values()))}

    changes, unused = Changes(), set(stored)
    for name in dict.fromkeys([*shapes_of(config), "head.weight"]):
        if (theirs := names.get(name, "")) not in stored:
            continue
        unused.discard(theirs)
        is_transposed = name in transposed
        changes[name] = change = peft_change(settings, theirs.rpartition(".")[0], stored[theirs], is_transposed)
        if ".c_attn." in theirs and (third := re.search(r"attn\.([qkv])\.", name)):  # GPT-2's are one layer there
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
