"""Reads other people's whole models: a Hugging Face folder with its tokenizer, or a checkpoint of nanoGPT."""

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
    if "added_tokens_decoder" not in settings:  # as in transformers, the older file then counts
        settings |= read_json_if_there(folder / "special_tokens_map.json")

    named_tokens = {}
    for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = settings.get(role)
        if token:
            named_tokens[role] = token.get("content") if isinstance(token, dict) else token

    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8-sig", "replace")
    elif isinstance(template, list):  # several, of which the others are for tools or documents
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return {"named_tokens": named_tokens} | ({"chat_template": template} if template else {})


def without_tokens_beyond(content: dict[str, Any], vocab_size: Any) -> dict[str, Any]:
    """Drops the added tokens that the model has no embedding for, such as the image token of a larger relative."""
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
    """Whether some added tokens stand for runs of spaces, as in Gemma."""
    if SPACE_MARK not in str(content.get("decoder")):
        return False
    return any(SPACE_MARK in str(token.get("content")) and not token.get("special") for token in added_tokens)


def char_spec(content: dict[str, Any], stops: list[int]) -> dict[str, Any]:
    """Returns the settings that turn an export of our `char` tokenizer back into one."""
    vocab = content["model"]["vocab"]
    chars = [name for name in sorted(vocab, key=vocab.get) if len(name) == 1]
    spec: dict[str, Any] = {"kind": "char", "name": "char", "json": None, "chars": chars}
    if content.get("post_processor"):
        spec["prefix"] = stops[:1]
    markers = {name: i for name, i in vocab.items() if len(name) > 1 and name != "<|endoftext|>"}
    if markers:
        spec |= {"markers": markers, "eot": vocab.get("<|endoftext|>")}
    return spec


def hf_tokenizer(path: Path) -> Tokenizer:
    """Loads a tokenizer.json, with the stop tokens and chat template from the files beside it."""
    if not path.exists():
        raise UserError(f"{path} is missing; transformers' `tokenizer.save_pretrained` writes it")
    content = read_json(path)
    if "kind" in content:  # ours, from a prepared folder
        return from_spec(content, path)

    folder = path.parent
    content = with_listed_tokens(content, read_json_if_there(folder / "tokenizer_config.json"))
    settings = text_settings(folder)
    content = without_tokens_beyond(content, settings.get("vocab_size"))
    added_tokens = [token for token in content.get("added_tokens") or [] if isinstance(token, dict)]

    settings |= read_json_if_there(folder / "generation_config.json")
    stops: Any = settings.get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    spec: dict[str, Any] = {
        "kind": "hf",
        "name": "pretrained",
        "json": content,
        "eot": stops[0] if stops else None,
        "stops": stops,
        "bos": settings.get("bos_token_id"),
    }
    spec |= chat_settings(folder)

    if has_added_spaces(content, added_tokens):
        spec["has_added_spaces"] = True  # a setting, since data from before 0.4 decodes them as they are written
    if stops and spec.get("chat_template") and not (folder / "generation_config.json").exists():
        # config.json may know only the end of a document, and not the end of a reply.
        eos_token = spec["named_tokens"].get("eos_token")
        eos_ids = [token.get("id") for token in added_tokens if token.get("content") == eos_token]
        spec["stops"] = list(dict.fromkeys(stops + eos_ids))
    if content.get("decoder") == {"type": "Fuse"} and not content.get("pre_tokenizer"):  # as convert.py writes `char`
        spec |= char_spec(content, stops)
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
    except families.NotOurs:
        return hf_weights.config_from(content, origin)


def read_config(folder: Path) -> GPTConfig:
    return config_from(read_json(folder / "config.json"), folder / "config.json")


def hf_names(config: GPTConfig) -> tuple[dict[str, str], set[str]]:
    """Returns transformers' name for each of our tensors that it has, and our names of those that it transposes."""
    model = build_on_meta(config)
    if isinstance(model, HFModel):
        return model.their_names(), model.transposed_names()
    family = families.family_of(config)
    names = {name: families.their_name(name, family) for name in model.state_dict() if families.has_name(name, family)}
    return names, {name for name in names if family == "gpt2" and name.startswith("blocks")}


def renamed(
    config: GPTConfig, family: str, tensors: Mapping[str, Tensor], is_transposed: bool, origin: Path
) -> OnDemand:
    """Returns another format's weights under our names. Any left over are kept, so that the later check names them."""
    stored_names = {NAME_PREFIXES.sub("", name): name for name in tensors}
    unused = {name for name in stored_names if not name.endswith(NOT_WEIGHTS)}

    def short_hf_name(name: str) -> str:
        return NAME_PREFIXES.sub("", families.their_name(name, family))

    def find(name: str) -> str | None:
        """Returns the name that a tensor of ours has in the file, and marks it as used."""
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

    if config.tie_embeddings and "lm_head.weight" in stored_names:  # a file may have the one tensor under either name
        stored_names.setdefault(short_hf_name("embed.weight"), stored_names["lm_head.weight"])

    weights = OnDemand()
    for name in shapes_of(config):
        stored_name = find(name) if families.has_name(name, family) else None
        if not stored_name:
            continue
        weights[name] = partial(read, name, stored_name)
        if families.is_also_gate(name, config, family):
            gate = find(name.replace(".up.", ".gate."))
            if not gate or not torch.equal(tensors[gate], weights[name]):
                raise families.NotOurs("a gated ReLU")

    head = find("head.weight") if config.tie_embeddings else None
    if head and "embed.weight" in weights and not torch.equal(tensors[head], weights["embed.weight"]):
        raise UserError(f"{origin} says tie_word_embeddings, but its lm_head differs from its embedding")
    weights.update({name: partial(torch.empty, 0) for name in unused})
    return weights


def converted(
    content: dict[str, Any], tensors: Mapping[str, Tensor], folder: Path
) -> tuple[GPTConfig, MutableMapping[str, Tensor]]:
    """Converts a config.json and its tensors to our config and weights, for model.py if it can run them."""
    config = config_from(content, folder / "config.json")
    if not isinstance(config, HFConfig):
        family = content["model_type"]
        try:
            return config, renamed(config, family, tensors, is_transposed=family == "gpt2", origin=folder)
        except families.NotOurs:
            config = hf_weights.config_from(content, folder)
    return hf_weights.read(config, tensors, folder)


def open_safetensors(path: Path) -> Any:
    safetensors = import_extra("safetensors")
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights in {path.parent} are cut short or damaged ({first_line(error)})") from None


def weight_files(folder: Path) -> list[Path]:
    """Returns the one file, or else the shards that the index lists. Other shards may be from an earlier save."""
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

    Without `keep_open`, a file is opened anew for each tensor, so that its pages stay mapped only while that is in use.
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


def from_hf(folder: Path, may_lack: bool = False) -> Checkpoint:
    """Opens a Hugging Face folder that has a whole model."""
    needs_all_at_once = isinstance(read_config(folder), HFConfig)
    tensors = stored_tensors(folder, keep_open=needs_all_at_once)
    config, weights = converted(read_json(folder / "config.json"), tensors, folder)

    saved = Checkpoint(config, weights, hf_tokenizer(folder / "tokenizer.json"))
    checkpoint.check_weights(saved, folder, may_lack)
    saved.precision = next((name for name, dtype in checkpoint.PRECISIONS.items() if dtype == saved.dtype), "float32")
    saved.sampling = read_json_if_there(folder / "generation_config.json")
    return saved


# nanoGPT


def nanogpt_tokenizer(content: dict[str, Any], path: Path, vocab_size: int) -> Tokenizer:
    """Finds a nanoGPT model's tokenizer. Its characters are in the data's folder, which the checkpoint only names."""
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


def from_nanogpt(content: dict[str, Any], path: Path, may_lack: bool = False) -> Checkpoint:
    """Converts the content of nanoGPT's ckpt.pt."""
    arguments = content["model_args"]
    if isinstance(arguments, dict) and {"dim", "n_layers"} <= arguments.keys():
        raise UserError(f"{path} is a checkpoint of llama2.c.\n{checkpoint.READABLE}")
    if not (isinstance(arguments, dict) and is_state_dict(content.get("model"), path.stat().st_size)):
        raise UserError(f"{path} is damaged: it has no model")

    defaults = families.IMPORTED | families.GPT2 | {"qk_norm": False, "bias": False}
    config = checkpoint.checked_config(defaults | arguments, path)
    weights = renamed(config, "gpt2", content["model"], is_transposed=False, origin=path)
    saved = Checkpoint(config, weights, nanogpt_tokenizer(content, path, config.vocab_size))
    checkpoint.check_weights(saved, path, may_lack)
    return saved
