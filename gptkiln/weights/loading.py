"""Opens any model that a user can name: a run, a checkpoint of ours or nanoGPT's, or a Hugging Face model or adapter.

Until `load` has read them, weights are `OnDemand`, so that an export can go through a model larger than the memory.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from config import UserError
from gptkiln.common import flags, hub
from gptkiln.common.messages import first_line, say, say_once
from gptkiln.common.storage import check_version, read_json, read_json_if_there
from gptkiln.corpus.tokenizer import Tokenizer, from_spec
from gptkiln.device.hf_model import HFConfig
from gptkiln.device.meta_model import build_on_meta, shapes_of
from gptkiln.weights import checkpoint, import_hf, inheritance, lora, precision
from gptkiln.weights.checkpoint import Base, Checkpoint, OnDemand
from gptkiln.weights.families import GPT2_SIZES
from gptkiln.weights.import_hf import chat_settings, from_hf, from_nanogpt, hf_config, hf_tokenizer, open_safetensors
from gptkiln.weights.inheritance import changed_weights

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's files
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
SMALL_FILES = [ADAPTER_CONFIG, "config.json", "generation_config.json", *TOKENIZER_FILES]
# An adapter is applied to the base that it names, never to weights beside it, which torchtune has merged it into.
WHICH_WEIGHTS = (
    "{folder} has whole weights, and an adapter that {why}. The weights may or may not include the adapter.\n"
    f'If they do, move {ADAPTER_CONFIG} away. If they are its base, write "." as base_model_name_or_path there.'
)


def moved_aside(path: Path) -> Path | None:
    """The model that a run's folder held before, if a new run there was killed before it saved one of its own."""
    folder, names = (path.parent, [path.name]) if path.suffix == ".pt" else (path, ["ckpt.pt", "latest.pt"])
    if (folder / "latest.pt").exists():
        return None
    earlier = sorted(folder.glob("previous/*"), reverse=True)
    if found := next((run / name for run in earlier for name in names if (run / name).exists()), None):
        say(f"the run in {folder} has saved nothing yet, so using the model that was there before: {found}")
    return found


def locate(name: str, with_weights: bool = True, revision: str | None = None) -> Path:
    """Returns the checkpoint file or the Hugging Face folder that a name stands for, downloading it if need be."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if found := next((path / file for file in ("ckpt.pt", "latest.pt") if (path / file).exists()), None):
        return found
    if any(any(path.glob(file)) for file in ("tokenizer.json", ADAPTER_CONFIG, "*.safetensors", "pytorch_model*.bin")):
        return path
    if found := moved_aside(path):
        return found
    repo = f"openai-community/{name}" if name in GPT2_SIZES else name
    is_local = path.exists() or path.suffix == ".pt" or Path(repo).parent.exists()
    if is_local or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo):
        raise UserError(f"there is no model at {name}; train one with `python train.py`, or name another")
    folder = hub.download_model(repo, SMALL_FILES, revision)
    if with_weights:
        if not (folder / ADAPTER_CONFIG).exists():
            hf_config(folder)  # refuses a model that cannot be trained, before its weights are downloaded
        hub.download_model(repo, ["model*.safetensors", "model.safetensors.index.json", ADAPTER_WEIGHTS], folder.name)
    return folder


def with_full_context(saved: Checkpoint, path: Path) -> Checkpoint:
    """Gives a model that was tuned on short rows its whole context back."""
    if saved.later_positions is not None and "pe.weight" in saved.weights:
        saved.weights["pe.weight"] = torch.cat([saved.weights["pe.weight"], saved.later_positions])
    can_grow = saved.config.positions == "rope" or saved.later_positions is not None
    if can_grow and (saved.context or 0) > saved.config.block_size:
        saved.config = checkpoint.checked_config(vars(saved.config) | {"block_size": saved.context}, path)
    return saved


def unpack_whole(path: Path, content: dict[str, Any] | None, may_lack: bool) -> Checkpoint:
    if content is None:
        return from_hf(path, may_lack)
    unpack = from_nanogpt if "model_args" in content else checkpoint.unpack
    return with_full_context(unpack(content, path, may_lack), path)


def origin_of(name: str, path: Path) -> tuple[str, str | None]:
    """Returns the absolute path of a model on this machine, or else its hub id and its revision."""
    return (os.path.abspath(path), None) if path.is_file() or Path(name).expanduser().exists() else (name, path.name)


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


def find_base(places: list[str], revision: str | None, sha256: str | None, path: Path) -> Checkpoint:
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


def load_base(adapter: lora.Adapter, path: Path) -> Checkpoint:
    """Opens the base model of a LoRA checkpoint, which must be exactly the one that the adapter was trained on."""
    folders = Path(os.path.abspath(path)).parents[:3]  # a run that was moved aside is two below its old place
    was = [adapter.base, *(str(folder / adapter.from_run) for folder in folders if adapter.from_run)]
    kept = [place for folder in folders if os.path.exists(place := inheritance.kept_base(folder, adapter.sha256))]
    # For a run that kept no copy: its base's own run may have been moved aside for a new one.
    files = [Path(place) for place in was if place.endswith(".pt")]
    aside = [found for file in files for found in sorted(file.parent.glob("previous/*/*.pt"))]
    return find_base([*was, *map(str, kept + aside)], adapter.revision, adapter.sha256, path)


def open_adapter(content: dict[str, Any], path: Path, merge: bool) -> Checkpoint:
    """Opens a LoRA checkpoint. With `merge` the adapter is merged into the base; without, it can be trained further."""
    check_version(path, content.get("format_version"), checkpoint.FORMAT_VERSION)
    try:
        adapter = lora.Adapter(**flags.checked(content["adapter"], str(path), lora.Adapter))
    except TypeError:
        raise UserError(f"{path} is damaged: it does not describe its adapter") from None
    config, tensors = checkpoint.checked_config(content.get("config"), path), content.get("model")
    if not 0 < adapter.rank <= 2**16 or not all(0 <= row < config.vocab_size for row in adapter.trained_rows):
        raise UserError(f"{path} is damaged: its adapter makes no sense")
    checkpoint.check_tensors(tensors, lora.trained_tensors(lora.adapt(build_on_meta(config), adapter)), path)
    assert isinstance(tensors, dict)

    base, tokenizer = load_base(adapter, path), from_spec(content.get("tokenizer"), path)
    changes = content.get("earlier_changes", {})
    if merge:  # it keeps its base's context, however short the rows that it was tuned on
        config = replace(config, block_size=max(config.block_size, base.config.block_size))
    lora.check_changes(changes, config, path)
    checkpoint.check_tensors(changed_weights(base, config, tokenizer, {}), shapes_of(config), path)
    if merge:
        changes = lora.stacked(changes, lora.changes_of(tensors, adapter))
    weights = changed_weights(base, config, tokenizer, changes)
    plain = {name: value for name, value in content.items() if name not in ("adapter", "later_positions")}
    plain |= {"config": vars(config), "model": weights} | ({} if merge else {"signature": None})
    saved = replace(checkpoint.unpack(plain, path), adapter=adapter, adapter_weights=tensors, changes=changes)
    saved.base, saved.precision = base.base, base.precision
    saved.sampling = base.sampling if saved.sampling is None else saved.sampling
    return with_full_context(saved, path) if merge else saved


def peft_bases(folder: Path) -> tuple[list[str], str | None]:
    """Returns the places where the base of a PEFT adapter may be, and its revision on the hub."""
    settings = read_json(folder / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not name and any(folder.glob("model*.safetensors")):
        raise UserError(WHICH_WEIGHTS.format(folder=folder, why="names no base"))
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base; write its path or hub id as base_model_name_or_path")
    if Path(name) == Path():
        return [str(folder)], None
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


def from_peft(folder: Path) -> Checkpoint:
    settings = read_json(folder / ADAPTER_CONFIG)
    import_hf.check_peft_settings(settings, folder)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}; pickled weights are not read, so save it with PEFT again")
    file = open_safetensors(folder / ADAPTER_WEIGHTS)
    tensors, notes = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    places, revision = peft_bases(folder)
    sha256 = notes.get("base_sha256")  # convert.py writes this, and version 0.3 also wrote where the run kept its base
    places += [notes["kept_base"]] if "kept_base" in notes else inheritance.kept_bases_near(folder, sha256)
    try:
        base = find_base(places, revision, sha256, folder)
    except UserError:
        if any(folder.glob("model*.safetensors")):
            raise UserError(
                WHICH_WEIGHTS.format(folder=folder, why=f"is for {places[0]}, which cannot be opened")
            ) from None
        raise
    tokenizer = peft_tokenizer(folder, base.tokenizer)
    try:
        changes = import_hf.changes_from_peft(settings, tensors, base.config)
    except (AttributeError, LookupError, RuntimeError, StopIteration, TypeError, ValueError, re.error) as error:
        raise UserError(
            f"the adapter in {folder} cannot be applied to {places[0]} ({first_line(error)}).\n"
            f"Check base_model_name_or_path in its {ADAPTER_CONFIG}, or merge it with PEFT and name the result."
        ) from None
    config, changes = import_hf.with_tables_fitted(base.config, changes, tokenizer.vocab_size)
    lora.check_changes(changes, config, folder)
    spare_ids = range(base.tokenizer.vocab_size, min(tokenizer.vocab_size, base.config.vocab_size))
    changes = lora.stacked(import_hf.spare_rows(config, base.weights, spare_ids), changes)
    weights = changed_weights(base, config, tokenizer, changes)
    sampling = read_json_if_there(folder / "generation_config.json") or base.sampling
    saved = Checkpoint(config, weights, tokenizer, precision=base.precision, sampling=sampling, base=base.base)
    return replace(saved, changes=changes, before_tuning=precision.sample_before_tuning(base.weights))


def open_model(name: str | Path, may_lack: bool = False, in_parts: bool = True) -> Checkpoint:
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
    if isinstance(saved.config, HFConfig):
        say_once(f"{name} runs in transformers, so edits to model.py do not reach it")
    saved.base = saved.base or Base(*saved.origin, saved.config, own_files=own_files)
    return saved


def in_memory(saved: Checkpoint) -> Checkpoint:
    if isinstance(saved.weights, OnDemand):  # copied, so that none of them keeps a file mapped
        saved.weights = {name: w.clone(memory_format=torch.contiguous_format) for name, w in saved.weights.items()}
    return saved


def load(name: str | Path, may_lack: bool = False) -> Checkpoint:
    """`may_lack` is for fine-tuning: it accepts weights that were saved before model.py gained a parameter."""
    return in_memory(open_model(name, may_lack, in_parts=False))


def load_tokenizer(name: str) -> Tokenizer:
    path = locate(name, with_weights=False)
    if (path / ADAPTER_CONFIG).exists():
        return open_model(name).tokenizer
    if path.is_dir() or path.suffix == ".json":
        return hf_tokenizer(path / "tokenizer.json" if path.is_dir() else path)
    content = checkpoint.read(path)
    return from_spec(content["tokenizer"], path) if "tokenizer" in content else load(path).tokenizer
