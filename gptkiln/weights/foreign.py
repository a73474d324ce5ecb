"""Reads other people's models: a Hugging Face folder, or a checkpoint of nanoGPT. loading.py calls this."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import GPTConfig, UserError
from gptkiln.common.messages import first_line, import_extra
from gptkiln.common.storage import read_json, read_json_if_there
from gptkiln.corpus import opening
from gptkiln.corpus.tokenizer import Tokenizer, from_spec, gpt2, with_listed_tokens
from gptkiln.device.outline import shapes_of
from gptkiln.weights import checkpoint, families
from gptkiln.weights.checkpoint import OnDemand, Saved
from gptkiln.weights.families import GPT2

NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # buffers that older versions of transformers saved


def hf_config(folder: Path) -> GPTConfig:
    path = folder / "config.json"
    return checkpoint.checked_config(families.settings_from(read_json(path), path), path)


def chat_settings(folder: Path) -> dict[str, Any]:
    """Returns the chat template of a Hugging Face folder, and its named special tokens, such as `bos_token`."""
    settings = read_json_if_there(folder / "tokenizer_config.json")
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


def hf_tokenizer(path: Path) -> Tokenizer:
    """Loads a tokenizer.json, with the stop tokens and chat template from the files beside it."""
    if not path.exists():
        raise UserError(f"{path} is missing; transformers' `tokenizer.save_pretrained` writes it")
    content = read_json(path)
    if "kind" in content:  # ours, from a prepared folder
        return from_spec(content, path)
    folder = path.parent
    content = with_listed_tokens(content, read_json_if_there(folder / "tokenizer_config.json"))
    settings = read_json_if_there(folder / "config.json") | read_json_if_there(folder / "generation_config.json")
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

    for name in shapes_of(config):
        if not families.has_name(name, family) or not (theirs := find(name)):
            continue
        weights[name] = partial(take, name, theirs)
        if family != "gpt2" and config.mlp == "relu2" and ".up." in name:
            gate = find(name.replace(".up.", ".gate."))
            if not gate or not torch.equal(read(gate), weights[name]):
                raise UserError(
                    f"{origin} has hidden_act = 'relu' with a gate of its own, which gptkiln cannot reproduce"
                )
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


def from_hf(folder: Path, may_lack: bool = False) -> Saved:
    config, family = hf_config(folder), read_json(folder / "config.json")["model_type"]
    files = sorted(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
    if not files:
        raise UserError(
            f"{folder} has no model.safetensors; pickled weights are not read, so save it with transformers"
        )
    file_of = {name: path for path in files for name in open_safetensors(path).keys()}  # noqa: SIM118

    def read(name: str) -> Tensor:
        # Opened anew for each tensor, so that the file's pages stay mapped only while that tensor is in use.
        return open_safetensors(file_of[name]).get_tensor(name)

    weights = renamed(config, family, file_of, read, family == "gpt2", folder)
    saved = checkpoint.checked(Saved(config, weights, hf_tokenizer(folder / "tokenizer.json")), folder, may_lack)
    saved.precision = next((name for name, dtype in checkpoint.PRECISIONS.items() if dtype == saved.dtype), "float32")
    saved.sampling = read_json_if_there(folder / "generation_config.json")
    return saved


def nanogpt_tokenizer(content: dict[str, Any], path: Path, vocab_size: int) -> Tokenizer:
    """Finds a nanoGPT model's tokenizer. Its characters are in the data's folder, which the checkpoint only names."""
    dataset = str(content["config"].get("dataset")) if isinstance(content.get("config"), dict) else ""
    places = [path.parent, path.resolve().parent.parent / "data" / dataset, Path("data") / dataset]
    if found := next((place / "meta.pkl" for place in places if (place / "meta.pkl").exists()), None):
        return opening.nanogpt_characters(found)
    if vocab_size in (50257, 50304):
        return gpt2()
    raise UserError(f"{path} does not hold its {vocab_size} characters; copy its data's meta.pkl beside it")


def from_nanogpt(content: dict[str, Any], path: Path, may_lack: bool = False) -> Saved:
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
    return checkpoint.checked(Saved(config, weights, tokenizer), path, may_lack)
