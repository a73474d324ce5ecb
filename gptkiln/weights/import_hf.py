"""Imports models from other programs: a Hugging Face folder with its tokenizer, or a checkpoint of nanoGPT.

import_peft.py handles adapters. A tokenizer's "spec" is the JSON dictionary from which gptkiln builds the tokenizer. A
"family" is transformers' `model_type`, such as "llama".
"""

import contextlib
import re
from collections.abc import Mapping, MutableMapping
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

NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # buffers that older versions of transformers saved
# What torch.compile, DistributedDataParallel and transformers may put before the name of a tensor
NAME_PREFIXES = re.compile(r"^(_orig_mod\.|module\.)*(transformer\.|model\.)?")
SPACE_MARK = "\u2581"  # SentencePiece writes a space as this


# The tokenizer


def chat_settings(folder: Path) -> dict[str, Any]:
    """Returns the chat template of a Hugging Face folder, and its named special tokens, such as `bos_token`."""
    settings = read_json_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # only then does transformers read the older special_tokens_map.json
        settings |= read_json_if_there(folder / "special_tokens_map.json")

    named_tokens = {}
    for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = settings.get(role)
        if token:
            named_tokens[role] = token.get("content") if isinstance(token, dict) else token

    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8-sig", "replace")
    elif isinstance(template, list):  # a list of named templates; the non-default ones are for tools or documents
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return {"named_tokens": named_tokens} | ({"chat_template": template} if template else {})


def without_tokens_beyond(content: dict[str, Any], vocab_size: Any) -> dict[str, Any]:
    """Drops the added tokens that the model has no embedding for, such as the image token of its multimodal version."""
    added = content.get("added_tokens")
    if not (isinstance(vocab_size, int) and isinstance(added, list)):
        return content
    with contextlib.suppress(LookupError, TypeError):  # a damaged file is reported when it is used
        return content | {"added_tokens": [token for token in added if token["id"] < vocab_size]}
    return content


def text_settings(folder: Path) -> dict[str, Any]:
    """Returns config.json. If the model has a vision tower, its text model's settings are moved to the top level."""
    settings = read_json_if_there(folder / "config.json")
    if not isinstance(settings.get("text_config"), dict):
        return settings
    return settings["text_config"] | {key: value for key, value in settings.items() if value is not None}


def has_added_spaces(content: dict[str, Any], added_tokens: list[dict[str, Any]]) -> bool:
    """Whether the tokenizer has added tokens that represent runs of spaces, as Gemma's does."""
    if SPACE_MARK not in str(content.get("decoder")):
        return False
    return any(SPACE_MARK in str(token.get("content")) and not token.get("special") for token in added_tokens)


def char_spec(content: dict[str, Any], stop_ids: list[int]) -> dict[str, Any]:
    """Returns the spec that turns an exported character-level tokenizer back into gptkiln's `char` tokenizer."""
    vocab = content["model"]["vocab"]
    chars = [name for name in sorted(vocab, key=vocab.get) if len(name) == 1]
    spec: dict[str, Any] = {"kind": "char", "name": "char", "json": None, "chars": chars}
    if content.get("post_processor"):
        spec["prefix"] = stop_ids[:1]
    special_tokens = {name: i for name, i in vocab.items() if len(name) > 1 and name != "<|endoftext|>"}
    if special_tokens:
        spec |= {"markers": special_tokens, "eot": vocab.get("<|endoftext|>")}
    return spec


def hf_tokenizer(path: Path) -> Tokenizer:
    """Loads a tokenizer.json, with the stop tokens and chat template from the files beside it."""
    if not path.exists():
        raise UserError(f"{path} is missing; transformers' `tokenizer.save_pretrained` writes it")
    content = read_json(path)
    if "kind" in content:  # this is gptkiln's own spec, from a folder that prepare.py wrote
        return from_spec(content, path)

    folder = path.parent
    content = with_listed_tokens(content, read_json_if_there(folder / "tokenizer_config.json"))
    settings = text_settings(folder)
    content = without_tokens_beyond(content, settings.get("vocab_size"))
    added_tokens = [token for token in content.get("added_tokens") or [] if isinstance(token, dict)]

    settings |= read_json_if_there(folder / "generation_config.json")
    stop_ids: Any = settings.get("eos_token_id")
    if not isinstance(stop_ids, list):
        stop_ids = [] if stop_ids is None else [stop_ids]
    spec: dict[str, Any] = {
        "kind": "hf",
        "name": "pretrained",
        "json": content,
        "eot": stop_ids[0] if stop_ids else None,
        "stops": stop_ids,
        "bos": settings.get("bos_token_id"),
    }
    spec |= chat_settings(folder)

    if has_added_spaces(content, added_tokens):
        # This is stored rather than detected on loading, because data that was prepared before version 0.4 must go on
        # decoding these tokens literally.
        spec["has_added_spaces"] = True
    if stop_ids and spec.get("chat_template") and not (folder / "generation_config.json").exists():
        # config.json may list only the token that ends a document, and not the token that ends a chat reply.
        eos_token = spec["named_tokens"].get("eos_token")
        eos_ids = [token.get("id") for token in added_tokens if token.get("content") == eos_token]
        spec["stops"] = list(dict.fromkeys(stop_ids + eos_ids))
    if content.get("decoder") == {"type": "Fuse"} and not content.get("pre_tokenizer"):  # as convert.py writes `char`
        spec |= char_spec(content, stop_ids)
    return from_spec(spec, path)


# The config and the weights


def config_from(content: dict[str, Any], origin: Path) -> GPTConfig:
    """Converts a config.json: to a GPTConfig if model.py can run the model, or else to an HFConfig."""
    if content.get("model_type") == families.OWN_CODE_MODEL_TYPE:
        raise UserError(
            f"{origin.parent} is an export with its own code, and gptkiln never runs code from a model's folder.\n"
            "Name the run that it was exported from, or load it in transformers with trust_remote_code=True."
        )
    try:
        return checkpoint.checked_config(families.settings_from(content), origin)
    except families.NeedsTransformers:
        return hf_weights.config_from(content, origin)


def read_config(folder: Path) -> GPTConfig:
    return config_from(read_json(folder / "config.json"), folder / "config.json")


def hf_names(config: GPTConfig) -> tuple[dict[str, str], set[str]]:
    """Returns a map from gptkiln's tensor names to transformers' names, and the tensors that transformers transposes.

    The transposed tensors are given by their names in gptkiln.
    """
    model = build_on_meta(config)
    if isinstance(model, HFModel):
        return model.hf_tensor_names(), model.transposed_names()
    family = families.family_of(config)
    names = {
        name: families.to_hf_name(name, family) for name in model.state_dict() if families.has_hf_name(name, family)
    }
    return names, {name for name in names if family == "gpt2" and name.startswith("blocks")}


def rename_weights(
    config: GPTConfig, family: str, tensors: Mapping[str, Tensor], is_transposed: bool, origin: Path
) -> OnDemand:
    """Returns the weights of a transformers or nanoGPT model under the names that model.py uses.

    A stored tensor that model.py has no place for is kept as an empty tensor, so that `check_weights` reports it.
    """
    stored_names = {NAME_PREFIXES.sub("", name): name for name in tensors}
    unused = {name for name in stored_names if not name.endswith(NOT_WEIGHTS)}

    def short_hf_name(name: str) -> str:
        return NAME_PREFIXES.sub("", families.to_hf_name(name, family))

    def find(name: str) -> str | None:
        """Returns the name that a tensor of model.py has in the file, and marks the tensor as used."""
        unused.discard(short_hf_name(name))
        return stored_names.get(short_hf_name(name))

    def read(name: str, stored_name: str) -> Tensor:
        tensor = tensors[stored_name]
        if is_transposed and name.startswith("blocks") and tensor.dim() == 2:
            tensor = tensor.T
        qkv = re.search(r"attn\.([qkv])\.", name)
        if family == "gpt2" and qkv and tensor.dim():
            tensor = tensor.tensor_split(3)["qkv".index(qkv[1])]
        return tensor

    if config.tie_embeddings and "lm_head.weight" in stored_names:  # a file may store the tied tensor under either name
        stored_names.setdefault(short_hf_name("embed.weight"), stored_names["lm_head.weight"])

    weights = OnDemand()
    for name in shapes_of(config):
        stored_name = find(name) if families.has_hf_name(name, family) else None
        if not stored_name:
            continue
        weights[name] = partial(read, name, stored_name)
        if families.is_also_gate(name, config, family):
            gate = find(name.replace(".up.", ".gate."))
            if not gate or not torch.equal(tensors[gate], weights[name]):
                raise families.NeedsTransformers("a gated ReLU")

    head = find("head.weight") if config.tie_embeddings else None
    if head and "embed.weight" in weights and not torch.equal(tensors[head], weights["embed.weight"]):
        raise UserError(f"{origin} says tie_word_embeddings, but its lm_head differs from its embedding")
    weights.update({name: partial(torch.empty, 0) for name in unused})
    return weights


def convert_model(
    content: dict[str, Any], tensors: Mapping[str, Tensor], folder: Path
) -> tuple[GPTConfig, MutableMapping[str, Tensor]]:
    """Converts a config.json and its tensors to gptkiln's config and weights.

    The config is a GPTConfig if model.py can run the model, and an HFConfig if transformers must run it.
    """
    config = config_from(content, folder / "config.json")
    if not isinstance(config, HFConfig):
        family = content["model_type"]
        try:
            return config, rename_weights(config, family, tensors, is_transposed=family == "gpt2", origin=folder)
        except families.NeedsTransformers:
            config = hf_weights.config_from(content, folder)
    return hf_weights.read(config, tensors, folder)


def open_safetensors(path: Path) -> Any:
    safetensors = import_extra("safetensors")
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights in {path.parent} are cut short or damaged ({first_line(error)})") from None


def weight_files(folder: Path) -> list[Path]:
    """Returns model.safetensors, or else the shards that the index lists. Unlisted shards may be stale."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    weight_map = read_json_if_there(folder / "model.safetensors.index.json").get("weight_map")
    if not isinstance(weight_map, dict):
        return sorted(folder.glob("model-*.safetensors"))

    files = sorted({folder / Path(str(name)).name for name in weight_map.values()})
    for file in files:
        if not file.exists():
            raise UserError(f"{file} is in the model's index, and is missing; get the model again")
    return files


def stored_tensors(folder: Path, keep_open: bool = True) -> OnDemand:
    """Returns a folder's tensors under the names that they have there.

    Without `keep_open`, a file is opened anew for each tensor, so that the file's pages stay mapped only while that
    tensor is in use.
    """
    files = weight_files(folder)
    if not files:
        raise UserError(
            f"{folder} has no model.safetensors; pickled weights are not read, so save it with transformers"
        )

    def read_anew(path: Path, name: str) -> Tensor:
        return open_safetensors(path).get_tensor(name)

    tensors = OnDemand()
    for path in files:
        file = open_safetensors(path)
        for name in file.keys():  # noqa: SIM118
            tensors[name] = partial(file.get_tensor, name) if keep_open else partial(read_anew, path, name)
    return tensors


def from_hf(folder: Path, allow_missing: bool = False) -> Checkpoint:
    """Opens a Hugging Face folder that has a whole model. `check_weights` explains `allow_missing`."""
    needs_all_at_once = isinstance(read_config(folder), HFConfig)
    tensors = stored_tensors(folder, keep_open=needs_all_at_once)
    config, weights = convert_model(read_json(folder / "config.json"), tensors, folder)

    saved = Checkpoint(config, weights, hf_tokenizer(folder / "tokenizer.json"))
    checkpoint.check_weights(saved, folder, allow_missing)
    saved.precision = next((name for name, dtype in checkpoint.PRECISIONS.items() if dtype == saved.dtype), "float32")
    saved.sampling = read_json_if_there(folder / "generation_config.json")
    return saved


# nanoGPT


def nanogpt_tokenizer(content: dict[str, Any], path: Path, vocab_size: int) -> Tokenizer:
    """Finds a nanoGPT model's tokenizer.

    A character-level vocabulary is not in the checkpoint, but in meta.pkl in the folder of the dataset that it names.
    """
    dataset = str(content["config"].get("dataset")) if isinstance(content.get("config"), dict) else ""
    for folder in (path.parent, path.resolve().parent.parent / "data" / dataset, Path("data") / dataset):
        if (folder / "meta.pkl").exists():
            return load.nanogpt_characters(folder / "meta.pkl")
    if vocab_size in (50257, 50304):
        return gpt2()
    raise UserError(f"{path} does not hold its {vocab_size} characters; copy its data's meta.pkl beside it")


def is_state_dict(tensors: Any, file_size: int) -> bool:
    """Whether this maps names to tensors, none of which claims to be larger than its file."""
    return isinstance(tensors, dict) and all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.nbytes <= file_size
        for name, tensor in tensors.items()
    )


def from_nanogpt(content: dict[str, Any], path: Path, allow_missing: bool = False) -> Checkpoint:
    """Converts the content of nanoGPT's ckpt.pt."""
    arguments = content["model_args"]
    if isinstance(arguments, dict) and {"dim", "n_layers"} <= arguments.keys():
        raise UserError(f"{path} is a checkpoint of llama2.c.\n{checkpoint.SUPPORTED_FORMATS_HINT}")
    if not (isinstance(arguments, dict) and is_state_dict(content.get("model"), path.stat().st_size)):
        raise UserError(f"{path} is damaged: it has no model")

    defaults = families.IMPORTED | families.GPT2 | {"qk_norm": False, "bias": False}
    config = checkpoint.checked_config(defaults | arguments, path)
    weights = rename_weights(config, "gpt2", content["model"], is_transposed=False, origin=path)
    saved = Checkpoint(config, weights, nanogpt_tokenizer(content, path, config.vocab_size))
    checkpoint.check_weights(saved, path, allow_missing)
    return saved
