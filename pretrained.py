"""Loads any model that a user can name: a run, a checkpoint of ours or nanoGPT's, or a Hugging Face model or adapter.

Every command that takes a model calls `load`. checkpoint.py reads our own format, and families.py translates
transformers' names for settings and weights. Until `load` has read them, weights are `OnDemand`, so that an export can
go through a model that is larger than the memory.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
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
from checkpoint import Base, OnDemand, Saved
from config import GPTConfig
from messages import UserError, first_line, import_extra, say
from model import skeleton
from options import ModelOptions
from presets import GPT2, GPT2_SIZES
from storage import check_version, read_json, read_json_if_there
from tokenizer import Tokenizer, from_spec, gpt2, with_listed_tokens

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's files
SMALL_FILES = [
    ADAPTER_CONFIG,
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
    if any(any(path.glob(file)) for file in ("tokenizer.json", ADAPTER_CONFIG, "*.safetensors", "pytorch_model*.bin")):
        return path
    repo = f"openai-community/{name}" if name in GPT2_SIZES else name
    is_local = path.exists() or path.suffix == ".pt" or Path(repo).parent.exists()
    if is_local or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo):
        raise UserError(f"there is no model at {name}; train one with `python train.py`, or name another")
    folder = hub.download_model(repo, SMALL_FILES, revision)
    if with_weights:
        if not (folder / ADAPTER_CONFIG).exists():
            hf_config(folder)  # refuses an unknown architecture before its weights are downloaded
        hub.download_model(repo, ["model*.safetensors", "model.safetensors.index.json", ADAPTER_WEIGHTS], folder.name)
    return folder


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

    for name in skeleton(config).state_dict():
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


def with_full_context(saved: Saved, path: Path) -> Saved:
    """Gives a model that was tuned on short rows its whole context back."""
    if saved.later_positions is not None and "pe.weight" in saved.weights:
        saved.weights["pe.weight"] = torch.cat([saved.weights["pe.weight"], saved.later_positions])
    can_grow = saved.config.positions == "rope" or saved.later_positions is not None
    if can_grow and (saved.context or 0) > saved.config.block_size:
        saved.config = checkpoint.checked_config(vars(saved.config) | {"block_size": saved.context}, path)
    return saved


def unpack_whole(path: Path, content: dict[str, Any] | None, may_lack: bool) -> Saved:
    if content is None:
        return from_hf(path, may_lack)
    unpack = from_nanogpt if "model_args" in content else checkpoint.unpack
    return with_full_context(unpack(content, path, may_lack), path)


def origin_of(name: str, path: Path) -> tuple[str, str | None]:
    """Returns the absolute path of a model on this machine, or else its hub id and its revision."""
    return (os.path.abspath(path), None) if Path(name).expanduser().exists() else (name, path.name)


def read_model(name: str, revision: str | None, in_parts: bool) -> tuple[Path, dict[str, Any] | None, dict[Path, int]]:
    """Returns a model's path, its content if it is a checkpoint, and what `Base.own_files` says of it."""
    path = locate(name, revision=revision)
    if path.is_dir():
        is_export = (path / checkpoint.MANIFEST).exists() and Path(name).expanduser().exists()
        files = [path / file for file in ("model.safetensors", checkpoint.MANIFEST, *SMALL_FILES) if is_export]
        return path, None, {file: file.stat().st_mtime_ns for file in files if file.exists()}
    modified, content = path.stat().st_mtime_ns, checkpoint.read(path)
    if in_parts and "format_version" in content and "adapter" not in content:
        checkpoint.map_in_parts(content, path, modified)
    return path, content, {Path(os.path.abspath(path)): modified} if "format_version" in content else {}


def find_base(places: list[str], revision: str | None, sha256: str | None, path: Path) -> Saved:
    """Opens the base of the adapter in `path`: the first of these models whose weights have this hash, if it is known.

    The first place is where the adapter says that it is, and the only one that may be on the hub.
    """
    name, problem = places[0], ""
    for place in dict.fromkeys([name, *filter(os.path.exists, places)]):
        try:
            found, content, own_files = read_model(place, revision, in_parts=True)
            if "adapter" in content if content else not (found / "config.json").exists():
                raise UserError("it is not a whole model")
            saved = unpack_whole(found, content, may_lack=False)
        except (UserError, OSError) as error:
            problem = problem or (
                f"{path} is an adapter for {name}, which cannot be opened ({first_line(error)}).\n"
                "Put that model back in its place."
            )
            continue
        saved.base = Base(*origin_of(place, found), saved.config, lora.weights_hash(saved.weights), own_files)
        if sha256 in (None, saved.base.sha256):
            return saved
        problem = f"{name} has changed since the adapter in {path} was trained on it; put the old one back"
    raise UserError(problem)


def load_base(adapter: lora.Adapter, path: Path) -> Saved:
    """Opens the base model of a LoRA checkpoint, which must be exactly the one that the adapter was trained on."""
    folders = Path(os.path.abspath(path)).parents[:3]  # a run that was moved aside is two below its old place
    was = [adapter.base, *(str(folder / adapter.from_run) for folder in folders if adapter.from_run)]
    kept = [place for folder in folders if os.path.exists(place := checkpoint.kept_base(folder, adapter.sha256))]
    # For a run that kept no copy: its base's own run may have been moved aside for a new one.
    files = [Path(place) for place in was if place.endswith(".pt")]
    moved_aside = [found for file in files for found in sorted(file.parent.glob("previous/*/*.pt"))]
    base = find_base([*was, *map(str, kept + moved_aside)], adapter.revision, adapter.sha256, path)
    assert base.base
    base.base.kept = next(iter(kept), None)
    return base


def known_ids(saved: Saved, config: GPTConfig, tokenizer: Tokenizer) -> int:
    """Returns how many rows of its embedding a model keeps, when it is given this config and tokenizer."""
    return saved.tokenizer.vocab_size if tokenizer.vocab_size > saved.tokenizer.vocab_size else config.vocab_size


def weights_for(saved: Saved, config: GPTConfig, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """Returns a model's weights, fitted to the config and tokenizer that it will be tuned with. Empties `saved`."""
    weights = checkpoint.resized(saved.weights, config, known_ids(saved, config, tokenizer))
    saved.weights.clear()
    return weights


def changed_weights(base: Saved, config: GPTConfig, tokenizer: Tokenizer, changes: lora.Changes) -> OnDemand:
    """Returns a base's weights, fitted as by `weights_for`, with adapters merged in. Changed ones are float32."""
    weights, known = base.weights, known_ids(base, config, tokenizer)

    def changed(name: str) -> Tensor:
        original = weights[name if name in weights else "embed.weight"]  # an adapter may untie the head
        weight = checkpoint.resized({name: original}, config, known)[name]
        if name not in changes:
            return weight
        is_original = weight.data_ptr() == original.data_ptr()
        del original  # so that the pages of a large embedding are not kept beside two copies of it
        return lora.apply_change(weight.to(torch.float32, copy=is_original), changes[name])

    names = [*weights, *["head.weight"] * (not config.tie_embeddings)]
    return OnDemand({name: partial(changed, name) for name in names})


def open_adapter(content: dict[str, Any], path: Path, merge: bool) -> Saved:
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
    changes = content.get("earlier_changes", {})
    if merge:  # it keeps its base's context, however short the rows that it was tuned on
        config = replace(config, block_size=max(config.block_size, base.config.block_size))
    lora.check_changes(changes, config, path)
    checkpoint.check_tensors(changed_weights(base, config, tokenizer, {}), skeleton(config).state_dict(), path)
    if merge:
        changes = lora.stacked(changes, lora.changes_of(tensors, adapter))
    weights = changed_weights(base, config, tokenizer, changes)
    plain = {name: value for name, value in content.items() if name not in ("adapter", "later_positions")}
    plain |= {"config": vars(config), "model": weights} | ({} if merge else {"signature": None})
    saved = replace(checkpoint.unpack(plain, path), adapter=adapter, adapter_weights=tensors, changes=changes)
    saved.base, saved.precision = base.base, base.precision
    saved.sampling = base.sampling if saved.sampling is None else saved.sampling
    return with_full_context(saved, path) if merge else saved


def from_adapter(content: dict[str, Any], path: Path, merge: bool) -> Saved:
    """Loads a LoRA checkpoint. With `merge` the adapter is merged into the base; without, it can be trained further."""
    return in_memory(open_adapter(content, path, merge))


def peft_bases(folder: Path) -> tuple[list[str], str | None]:
    """Returns the places where the base of a PEFT adapter may be, and its revision on the hub."""
    settings = read_json(folder / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if (folder / "config.json").exists():  # the base is in the same folder
        return [str(folder)], None
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base; write its path or hub id as base_model_name_or_path")
    return [name, *(str(start / name) for start in (folder, *folder.resolve().parents[:2]))], revision


def peft_tokenizer(folder: Path, of_base: Tokenizer) -> Tokenizer:
    """Returns the tokenizer that was saved with a PEFT adapter. Whatever was not saved comes from its base."""
    chat = {name: value for name, value in chat_settings(folder).items() if value}
    own = hf_tokenizer(folder / "tokenizer.json") if (folder / "tokenizer.json").exists() else of_base
    spec: dict[str, Any] = {
        name: of_base.spec[name] for name in ("chat_template", "named_tokens") if name in of_base.spec
    }
    spec |= {name: value for name, value in own.spec.items() if value or name not in spec} | chat
    if own is of_base or not own.stops:  # a trainer that changes the end token says so only in tokenizer_config.json
        end = own.markers.get(spec.get("named_tokens", {}).get("eos_token"))
        stops = list(dict.fromkeys([*of_base.stops, *([] if end is None else [end])]))
        spec |= {"eot": of_base.eot, "stops": stops, "bos": of_base.spec.get("bos")}
    return from_spec(spec, folder)


def from_peft(folder: Path) -> Saved:
    settings = read_json(folder / ADAPTER_CONFIG)
    lora.check_peft_settings(settings, folder)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}; pickled weights are not read, so save it with PEFT again")
    file = open_safetensors(folder / ADAPTER_WEIGHTS)
    tensors, notes = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    places, revision = peft_bases(folder)
    places += [notes["kept_base"]] if "kept_base" in notes else []  # convert.py writes these notes
    base = find_base(places, revision, notes.get("base_sha256"), folder)
    tokenizer = peft_tokenizer(folder, base.tokenizer)
    try:
        changes = lora.changes_from_peft(settings, tensors, base.config)
    except (AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError, re.error) as error:
        raise UserError(
            f"the adapter in {folder} cannot be applied to {places[0]} ({first_line(error)}).\n"
            f"Check base_model_name_or_path in its {ADAPTER_CONFIG}, or merge it with PEFT and name the result."
        ) from None
    config, changes = lora.with_tables_fitted(base.config, changes, tokenizer.vocab_size)
    lora.check_changes(changes, config, folder)
    spare_ids = range(base.tokenizer.vocab_size, min(tokenizer.vocab_size, base.config.vocab_size))
    changes = lora.stacked(lora.spare_rows(config, base.weights, spare_ids), changes)
    weights = changed_weights(base, config, tokenizer, changes)
    sampling = read_json_if_there(folder / "generation_config.json") or base.sampling
    return Saved(
        config, weights, tokenizer, precision=base.precision, sampling=sampling, base=base.base, changes=changes
    )


def open_model(name: str | Path, may_lack: bool = False, in_parts: bool = True) -> Saved:
    """As `load`, except that the weights may be `OnDemand`. Without `in_parts`, a whole checkpoint's are not."""
    path, content, own_files = read_model(str(name), None, in_parts)
    if path.name == "latest.pt" and Path(name).is_dir():
        say(f"{name} has not been evaluated yet, so using its latest.pt")
    if content and "adapter" in content:
        saved = open_adapter(content, path, merge=True)
    elif (path / ADAPTER_CONFIG).exists():
        saved = from_peft(path)
    else:
        saved = unpack_whole(path, content, may_lack)
    saved.origin = origin_of(str(name), path)
    saved.base = saved.base or Base(*saved.origin, saved.config, own_files=own_files)
    return saved


def in_memory(saved: Saved) -> Saved:
    if isinstance(saved.weights, OnDemand):  # copied, so that none of them keeps a file mapped
        saved.weights = {name: w.clone(memory_format=torch.contiguous_format) for name, w in saved.weights.items()}
    return saved


def load(name: str | Path, may_lack: bool = False, device: str | None = None, dtype: str = "float32") -> Saved:
    """Loads a model, which will run on that device and in that type, as with sample.py's flags.

    `may_lack` is for fine-tuning: it accepts weights saved before model.py gained a parameter.
    """
    dtype = flags.checked({"dtype": str(dtype).removeprefix("torch.")}, "load()", ModelOptions)["dtype"]
    saved = in_memory(open_model(name, may_lack, in_parts=False))
    saved.device, saved.running_dtype = device, dtype
    return saved


def load_tokenizer(name: str) -> Tokenizer:
    path = locate(name, with_weights=False)
    if (path / ADAPTER_CONFIG).exists():
        return open_model(name).tokenizer
    if path.is_dir() or path.suffix == ".json":
        return hf_tokenizer(path / "tokenizer.json" if path.is_dir() else path)
    content = checkpoint.read(path)
    return from_spec(content["tokenizer"], path) if "tokenizer" in content else load(path).tokenizer
