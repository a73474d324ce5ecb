"""Loads any model that a user can name: a run, a checkpoint of ours or nanoGPT's, a Hugging Face folder, or a hub id.

Every command that takes a model calls `load`. checkpoint.py reads our own format, and families.py translates
transformers' names for settings and weights.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import checkpoint
import families
import flags
import hub
import lora
import shards
from checkpoint import Saved
from config import GPTConfig
from messages import UserError, first_line, import_extra, say
from model import skeleton
from presets import GPT2, GPT2_SIZES
from storage import check_version, read_json
from tokenizer import Tokenizer, from_spec, gpt2

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
NOT_WEIGHTS = (".attn.bias", ".attn.masked_bias", ".inv_freq")  # buffers that older versions of transformers saved


def locate(name: str, with_weights: bool = True, revision: str | None = None) -> Path:
    """Returns the checkpoint file or the Hugging Face folder that a name stands for, downloading it if need be."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if found := next((path / file for file in ("ckpt.pt", "latest.pt") if (path / file).exists()), None):
        return found
    if (path / "tokenizer.json").exists() or any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin")):
        return path
    repo = f"openai-community/{name}" if name in GPT2_SIZES else name
    if (
        path.exists()
        or path.suffix == ".pt"
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo)
        or Path(repo).parent.exists()
    ):
        raise UserError(f"there is no model at {name}; train one with `python train.py`, or name another")
    folder = hub.download_model(repo, SMALL_FILES, revision)
    if with_weights:
        hf_config(folder)  # refuses an unknown architecture before its weights are downloaded
        hub.download_model(repo, ["model*.safetensors", "model.safetensors.index.json"], folder.name)
    return folder


def hf_config(folder: Path) -> GPTConfig:
    path = folder / "config.json"
    return checkpoint.checked_config(families.settings_from(read_json(path), path), path)


def chat_settings(folder: Path) -> dict[str, Any]:
    """Returns the chat template of a Hugging Face folder, and its named special tokens, such as `bos_token`."""
    settings = read_json(folder / "tokenizer_config.json") if (folder / "tokenizer_config.json").exists() else {}
    named = {
        name: settings[name] for name in ("bos_token", "eos_token", "pad_token", "unk_token") if settings.get(name)
    }
    named = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8-sig", "replace")
    elif isinstance(template, list):  # several, of which the others are for tools or documents
        template = next(
            (x.get("template") for x in template if isinstance(x, dict) and x.get("name") == "default"), None
        )
    return {"named_tokens": named} | ({"chat_template": template} if template else {})


def hf_tokenizer(path: Path) -> Tokenizer:
    """Loads a tokenizer.json, with the stop tokens and chat template from the files beside it."""
    if not path.exists():
        raise UserError(f"{path} is missing; transformers' `tokenizer.save_pretrained` writes it")
    content = read_json(path)
    if "kind" in content:  # ours, from a prepared folder
        return from_spec(content, path)
    settings: dict[str, Any] = {}
    for name in ("config.json", "generation_config.json"):
        settings |= read_json(path.with_name(name)) if path.with_name(name).exists() else {}
    ends = settings.get("eos_token_id")
    stops = ends if isinstance(ends, list) else [] if ends is None else [ends]
    spec: dict[str, Any] = {
        "kind": "hf",
        "name": "pretrained",
        "json": content,
        "eot": stops[0] if stops else None,
        "stops": stops,
        "bos": settings.get("bos_token_id"),
    } | chat_settings(path.parent)
    if content.get("decoder") == {"type": "Fuse"} and not content.get("pre_tokenizer"):  # as convert.py writes `char`
        vocab = content["model"]["vocab"]
        spec |= {
            "kind": "char",
            "name": "char",
            "json": None,
            "chars": [c for c in sorted(vocab, key=vocab.get) if len(c) == 1],
        }
        spec |= {"prefix": stops[:1]} if content.get("post_processor") else {}
        markers = {name: i for name, i in vocab.items() if len(name) > 1 and name != "<|endoftext|>"}
        spec |= {"markers": markers, "eot": vocab.get("<|endoftext|>")} if markers else {}
    return from_spec(spec, path)


def renamed(
    config: GPTConfig, family: str, names: Iterable[str], read: Callable[[str], Tensor], transposed: bool, origin: Path
) -> dict[str, Tensor]:
    """Returns another format's weights under our names. Any left over are kept, so that the later check names them."""
    stored = {re.sub(r"^(_orig_mod\.|module\.)*(transformer\.|model\.)?", "", name): name for name in names}
    unused, weights = {name for name in stored if not name.endswith(NOT_WEIGHTS)}, {}

    def take(ours: str) -> Tensor | None:
        theirs = families.their_name(ours, family).removeprefix("transformer.").removeprefix("model.")
        unused.discard(theirs)
        return read(stored[theirs]) if theirs in stored else None

    for name in skeleton(config).state_dict():
        if not families.has_name(name, family) or (tensor := take(name)) is None:
            continue
        if transposed and name.startswith("blocks") and tensor.dim() == 2:
            tensor = tensor.T
        if family == "gpt2" and (part := re.search(r"attn\.([qkv])\.", name)) and tensor.dim():
            tensor = tensor.tensor_split(3)["qkv".index(part[1])]
        if family != "gpt2" and config.mlp == "relu2" and ".up." in name:
            gate = take(name.replace(".up.", ".gate."))
            if gate is None or not torch.equal(gate, tensor):
                raise UserError(
                    f"{origin} has hidden_act = 'relu' with a gate of its own, which gptkiln cannot reproduce"
                )
        weights[name] = tensor.contiguous()
    head = take("head.weight") if config.tie_embeddings else None
    if head is not None and not torch.equal(head, weights.get("embed.weight", head)):
        raise UserError(f"{origin} says tie_word_embeddings, but its lm_head differs from its embedding")
    return weights | {name: torch.empty(0) for name in unused}


def from_hf(folder: Path, may_lack: bool = False) -> Saved:
    config, family = hf_config(folder), read_json(folder / "config.json")["model_type"]
    safetensors = import_extra("safetensors")
    files = (
        [folder / "model.safetensors"]
        if (folder / "model.safetensors").exists()
        else sorted(folder.glob("model-*.safetensors"))
    )
    if not files:
        raise UserError(
            f"{folder} has no model.safetensors; pickled weights are not read, so save it with transformers"
        )

    def read(name: str) -> Tensor:
        # Opened anew for each tensor, so that the file's pages do not stay mapped beside the copies.
        with safetensors.safe_open(file_of[name], "pt") as file:
            return file.get_tensor(name).clone()

    try:
        file_of = {name: path for path in files for name in safetensors.safe_open(path, "pt").keys()}  # noqa: SIM118
        weights = renamed(config, family, file_of, read, family == "gpt2", folder)
    except safetensors.SafetensorError as error:
        raise UserError(f"the weights in {folder} are cut short or damaged ({first_line(error)})") from None
    return checkpoint.checked(Saved(config, weights, hf_tokenizer(folder / "tokenizer.json")), folder, may_lack)


def nanogpt_tokenizer(content: dict[str, Any], path: Path, vocab_size: int) -> Tokenizer:
    """Finds a nanoGPT model's tokenizer. Its characters are in the data's folder, which the checkpoint only names."""
    dataset = str(content["config"].get("dataset")) if isinstance(content.get("config"), dict) else ""
    places = [path.parent, path.resolve().parent.parent / "data" / dataset, Path("data") / dataset]
    if found := next((place / "meta.pkl" for place in places if (place / "meta.pkl").exists()), None):
        return shards.nanogpt_characters(found)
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
    config = checkpoint.checked_config(GPT2 | {"qk_norm": False} | families.IMPORTED | arguments, path)
    weights = renamed(config, "gpt2", stored, stored.__getitem__, False, path)
    tokenizer = nanogpt_tokenizer(content, path, config.vocab_size)
    return checkpoint.checked(Saved(config, weights, tokenizer), path, may_lack)


def load_base(adapter: lora.Adapter, path: Path) -> Saved:
    """Loads the base model of a LoRA adapter, and checks that it is exactly the one that the adapter was trained on."""
    places = [adapter.base, *(str(folder / adapter.from_run) for folder in path.parents[:2] if adapter.from_run)]
    try:
        found = locate(
            next((place for place in places if os.path.exists(place)), adapter.base), revision=adapter.revision
        )
        content = None if found.is_dir() else checkpoint.read(found)
    except (UserError, OSError) as error:
        raise UserError(
            f"{path} is an adapter for {adapter.base}, which cannot be opened ({first_line(error)}).\n"
            "Put that model back in its place."
        ) from None
    base = None if content and "adapter" in content else unpack_any(found, content, may_lack=False)
    if not base or lora.weights_hash(base.weights) != adapter.sha256:
        raise UserError(
            f"{adapter.base} has changed since the adapter in {path} was trained on it; put the old one back"
        )
    return base


def from_adapter(content: dict[str, Any], path: Path, merge: bool) -> Saved:
    """Loads a LoRA checkpoint. With `merge` the adapter is merged into the base; without, it can be trained further."""
    check_version(path, content.get("format_version"), checkpoint.FORMAT_VERSION)
    try:
        adapter = lora.Adapter(**flags.checked(content["adapter"], str(path), lora.Adapter))
    except TypeError:
        raise UserError(f"{path} is damaged: it does not describe its adapter") from None
    config, tensors = checkpoint.checked_config(content.get("config"), path), content.get("model")
    if not 0 < adapter.rank <= 2**16 or not all(0 <= row < config.vocab_size for row in adapter.trained_rows):
        raise UserError(f"{path} is damaged: its adapter makes no sense")
    checkpoint.check_tensors(tensors, lora.trained_tensors(lora.adapt(skeleton(config), adapter)), path)
    assert isinstance(tensors, dict)

    base, tokenizer = load_base(adapter, path), from_spec(content.get("tokenizer"), path)
    if merge:  # it keeps its base's context, however short the rows that it was tuned on
        config = replace(config, block_size=max(config.block_size, base.config.block_size))
    weights = weights_for(base, config, tokenizer)
    plain = {name: value for name, value in content.items() if name != "adapter"} | {"config": vars(config)}
    if merge:
        plain["model"] = lora.merged(weights, tensors, adapter)
    else:
        plain |= {"model": weights, "signature": None}
    return replace(checkpoint.unpack(plain, path), adapter=adapter, adapter_weights=tensors)


def weights_for(saved: Saved, config: GPTConfig, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """Returns a model's weights, fitted to the config and tokenizer that it will be tuned with. Empties `saved`."""
    has_new_ids = tokenizer.vocab_size > saved.tokenizer.vocab_size
    weights = checkpoint.resized(
        saved.weights, config, saved.tokenizer.vocab_size if has_new_ids else config.vocab_size
    )
    saved.weights.clear()
    return weights


def unpack_any(path: Path, content: dict[str, Any] | None, may_lack: bool) -> Saved:
    if content is None:
        return from_hf(path, may_lack)
    if "adapter" in content:
        return from_adapter(content, path, merge=True)
    saved = (from_nanogpt if "model_args" in content else checkpoint.unpack)(content, path, may_lack)
    if saved.context and saved.config.positions == "rope":
        saved.config = checkpoint.checked_config(vars(saved.config) | {"block_size": saved.context}, path)
    return saved


def load(name: str | Path, may_lack: bool = False) -> Saved:
    """Loads a model. `may_lack` is for fine-tuning: it accepts weights saved before model.py gained a parameter."""
    path = locate(str(name))
    if path.name == "latest.pt" and Path(name).is_dir():
        say(f"{name} has not been evaluated yet, so using its latest.pt")
    saved = unpack_any(path, None if path.is_dir() else checkpoint.read(path), may_lack)
    is_from_hub = not Path(name).expanduser().exists()
    saved.origin = (str(name), path.name) if is_from_hub else (os.path.abspath(path), None)
    return saved


def load_tokenizer(name: str) -> Tokenizer:
    path = locate(name, with_weights=False)
    if path.is_dir() or path.suffix == ".json":
        return hf_tokenizer(path / "tokenizer.json" if path.is_dir() else path)
    content = checkpoint.read(path)
    return from_spec(content["tokenizer"], path) if "tokenizer" in content else load(path).tokenizer
