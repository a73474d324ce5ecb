"""Opens any model that a user can name: a run, a gptkiln or nanoGPT checkpoint, or a Hugging Face model or adapter.

`open_model` leaves the weights `OnDemand` (read from disk at each use), so that an export can handle a model larger
than the memory. `load` reads them all.

A "whole" model has all of its weights, whereas an adapter needs a base model. When a new run starts in the folder of an
old run, the old run's files are moved to a subfolder of previous/. Wherever `allow_missing` is true, the weights may
lack parameters that model.py has gained since they were saved.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from config import UserError
from gptkiln.common import flags, hub
from gptkiln.common.messages import first_line, say, say_once
from gptkiln.common.storage import check_version, read_json_if_there
from gptkiln.corpus.tokenizer import Tokenizer, from_spec
from gptkiln.device.hf_model import HFConfig
from gptkiln.device.meta_model import build_on_meta, shapes_of
from gptkiln.weights import checkpoint, families, import_hf, import_peft, inheritance, lora, precision
from gptkiln.weights.checkpoint import Base, Checkpoint, OnDemand
from gptkiln.weights.import_peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftAdapter
from gptkiln.weights.inheritance import changed_weights

RUN_CHECKPOINTS = ("ckpt.pt", "latest.pt")  # the checkpoint with the best validation score, and the latest checkpoint
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
SMALL_FILES = [ADAPTER_CONFIG, "config.json", "generation_config.json", *TOKENIZER_FILES]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json", ADAPTER_WEIGHTS]
SIGNS_OF_HF_FOLDER = ("tokenizer.json", ADAPTER_CONFIG, "*.safetensors", "pytorch_model*.bin")
# An adapter is applied only to the base model that it names, and never to weights in its own folder, because torchtune
# saves weights there that already include the adapter.
AMBIGUOUS_WEIGHTS = (
    "{folder} has whole weights, and an adapter that {why}. The weights may or may not include the adapter.\n"
    f'If they do, move {ADAPTER_CONFIG} away. If they are its base, write "." as base_model_name_or_path there.'
)


@dataclass
class Source:
    """Where a named model was found, with the content of its file if it is a checkpoint."""

    path: Path  # a checkpoint, or a Hugging Face folder
    origin: tuple[str, str | None]  # (absolute path, None) or (hub id, revision)
    content: dict[str, Any] | None  # None for a folder
    # The modification times of the model's files, if gptkiln wrote them; see `Base`.
    overwritable_files: dict[Path, int]

    @property
    def is_lora_checkpoint(self) -> bool:
        return self.content is not None and "adapter" in self.content

    @property
    def is_peft_folder(self) -> bool:
        return (self.path / ADAPTER_CONFIG).exists()


# Finding a model


def previous_model(path: Path) -> Path | None:
    """Returns the previous run's checkpoint, if a new run in the same folder has not saved a checkpoint of its own."""
    is_file = path.suffix == ".pt"
    folder = path.parent if is_file else path
    if (folder / "latest.pt").exists():
        return None
    for run in sorted(folder.glob("previous/*"), reverse=True):
        for name in [path.name] if is_file else RUN_CHECKPOINTS:
            if (run / name).exists():
                say(
                    f"the run in {folder} has saved nothing yet, so using the model that was there before: {run / name}"
                )
                return run / name
    return None


def locate(name: str, with_weights: bool = True, revision: str | None = None) -> Path:
    """Returns the checkpoint file or the Hugging Face folder that a name refers to, downloading it if need be."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    for file in RUN_CHECKPOINTS:
        if (path / file).exists():
            return path / file
    if any(any(path.glob(pattern)) for pattern in SIGNS_OF_HF_FOLDER):
        return path
    previous = previous_model(path)
    if previous:
        return previous

    repo = families.hub_id(name)
    is_local = path.exists() or path.suffix == ".pt" or Path(repo).parent.exists()
    if is_local or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo):
        raise UserError(f"there is no model at {name}; train one with `python train.py`, or name another")
    folder = hub.download_model(repo, SMALL_FILES, revision)
    if with_weights:
        if not (folder / ADAPTER_CONFIG).exists():
            import_hf.read_config(folder)  # refuses a model that cannot be trained, before its weights are downloaded
        hub.download_model(repo, WEIGHT_FILES, folder.name)  # the folder's name is its revision
    return folder


def read_source(name: str, revision: str | None = None, on_demand: bool = True) -> Source:
    """Finds a model. With `on_demand`, the weights of a gptkiln checkpoint are read only when they are used."""
    path = locate(name, revision=revision)
    is_local = path.is_file() or Path(name).expanduser().exists()
    origin = (os.path.abspath(path), None) if is_local else (name, path.name)

    if path.is_dir():
        overwritable_files = {}
        if is_local and (path / checkpoint.MANIFEST).exists():  # convert.py wrote this folder
            files = [path / file for file in ("model.safetensors", checkpoint.MANIFEST, *SMALL_FILES)]
            overwritable_files = {file: file.stat().st_mtime_ns for file in files if file.exists()}
        return Source(path, origin, None, overwritable_files)

    modified = path.stat().st_mtime_ns
    content = checkpoint.read(path)
    if "format_version" not in content:  # this is a checkpoint of nanoGPT
        return Source(path, origin, content, {})
    if on_demand and "adapter" not in content:
        checkpoint.make_weights_on_demand(content, path, modified)
    return Source(path, origin, content, {Path(origin[0]): modified})


# Whole models


def with_full_context(saved: Checkpoint, path: Path) -> Checkpoint:
    """Restores the full context length of a model that was fine-tuned on shorter sequences."""
    if saved.later_positions is not None and "pe.weight" in saved.weights:
        saved.weights["pe.weight"] = torch.cat([saved.weights["pe.weight"], saved.later_positions])
    can_grow = saved.config.positions == "rope" or saved.later_positions is not None
    if can_grow and (saved.context or 0) > saved.config.block_size:
        saved.config = checkpoint.checked_config(vars(saved.config) | {"block_size": saved.context}, path)
    return saved


def open_whole_model(source: Source, allow_missing: bool = False) -> Checkpoint:
    if source.content is None:
        return import_hf.from_hf(source.path, allow_missing)
    unpack = import_hf.from_nanogpt if "model_args" in source.content else checkpoint.unpack
    return with_full_context(unpack(source.content, source.path, allow_missing), source.path)


# Adapters and their bases


def open_base(source: Source) -> Checkpoint:
    """Opens a whole model, and hashes its weights."""
    if source.is_lora_checkpoint or (source.content is None and not (source.path / "config.json").exists()):
        raise UserError("it is not a whole model")
    saved = open_whole_model(source)
    saved.base = Base(*source.origin, saved.config, lora.weights_hash(saved.weights), source.overwritable_files)
    return saved


def find_base(
    candidates: list[str], revision: str | None, sha256: str | None, adapter_path: Path, is_merged: bool = False
) -> Checkpoint:
    """Opens an adapter's base model: the first model in `candidates` whose weights have this hash, if it is known.

    The first candidate is the name that the adapter records, and is the only candidate that may be a hub id. With
    `is_merged`, the base model is itself a PEFT folder, which `peft` merges into a whole model.
    """
    name = candidates[0]
    problem = ""
    for candidate in dict.fromkeys([name, *filter(os.path.exists, candidates)]):
        try:
            source = read_source(candidate, revision)
            saved = open_peft_folder(source) if is_merged else open_base(source)
        except (UserError, OSError) as error:
            problem = problem or (
                f"{adapter_path} is an adapter for {name}, which cannot be opened ({first_line(error)}).\n"
                "Put that model back in its place."
            )
            continue
        assert saved.base
        if sha256 in (None, saved.base.sha256):
            return saved
        problem = f"{name} has changed since the adapter in {adapter_path} was trained on it; put the old one back"
    raise UserError(problem)


def open_base_of_run(adapter: lora.Adapter, path: Path) -> Checkpoint:
    """Opens the base model of a LoRA checkpoint, which must be exactly the one that the adapter was trained on."""
    # A run that was moved into previous/ is two levels below its original folder.
    run_folders = Path(os.path.abspath(path)).parents[:3]
    original_paths = [adapter.base]
    if adapter.from_run:  # the base model's path, relative to the run's folder
        original_paths += [str(folder / adapter.from_run) for folder in run_folders]
    copies = [inheritance.base_copy_folder(folder, adapter.sha256) for folder in run_folders]

    # If the LoRA run kept no copy of its base, a newer run may have moved the base into previous/.
    for original_path in original_paths:
        if original_path.endswith(".pt"):
            copies += sorted(Path(original_path).parent.glob("previous/*/*.pt"))
    is_merged = adapter.sha256.startswith(checkpoint.MERGED_HASH_PREFIX)
    return find_base([*original_paths, *map(str, copies)], adapter.revision, adapter.sha256, path, is_merged)


def open_adapter(content: dict[str, Any], path: Path, merge: bool) -> Checkpoint:
    """Opens a LoRA checkpoint.

    With `merge`, the adapter is merged into the base model's weights. Otherwise it stays separate, for further
    training.
    """
    check_version(path, content.get("format_version"), checkpoint.FORMAT_VERSION)
    try:
        adapter = lora.Adapter(**flags.checked(content["adapter"], str(path), lora.Adapter))
    except TypeError:
        raise UserError(f"{path} is damaged: it does not describe its adapter") from None
    config = checkpoint.checked_config(content.get("config"), path)
    if not 0 < adapter.rank <= 2**16 or not all(0 <= token_id < config.vocab_size for token_id in adapter.trained_rows):
        raise UserError(f"{path} is damaged: its adapter makes no sense")
    tensors = content.get("model")
    checkpoint.check_tensors(tensors, lora.trained_tensors(lora.adapt(build_on_meta(config), adapter)), path)
    assert isinstance(tensors, dict)

    base = open_base_of_run(adapter, path)
    tokenizer = from_spec(content.get("tokenizer"), path)
    if merge:  # the merged model keeps its base's context length, even if it was fine-tuned on shorter sequences
        config = replace(config, block_size=max(config.block_size, base.config.block_size))
    # The updates of any earlier adapters that this adapter was trained on top of.
    changes = content.get("earlier_changes", {})
    lora.check_changes(changes, config, path)
    checkpoint.check_tensors(changed_weights(base, config, tokenizer, {}), shapes_of(config), path)
    if merge:
        changes = lora.stacked(changes, lora.changes_of(tensors, adapter))

    # With the base model's weights filled in, the content can be read like a whole model's checkpoint.
    whole_content = {key: value for key, value in content.items() if key not in ("adapter", "later_positions")}
    whole_content |= {"config": vars(config), "model": changed_weights(base, config, tokenizer, changes)}
    if not merge:
        whole_content["signature"] = None  # the stored logits include the adapter, so they cannot be checked without it
    saved = replace(checkpoint.unpack(whole_content, path), adapter=adapter, adapter_weights=tensors, changes=changes)
    saved.base = base.base
    saved.precision = base.precision
    if saved.sampling is None:
        saved.sampling = base.sampling
    return with_full_context(saved, path) if merge else saved


def open_base_of_peft(adapter: PeftAdapter) -> Checkpoint:
    """Opens the base model that a PEFT folder names.

    A relative path is tried from the working directory, the adapter's folder, and the two folders above that folder.
    """
    folder = adapter.folder
    name = adapter.settings.get("base_model_name_or_path")
    revision = adapter.settings.get("revision")
    has_whole_weights = any(folder.glob("model*.safetensors"))
    if not name and has_whole_weights:
        raise UserError(AMBIGUOUS_WEIGHTS.format(folder=folder, why="names no base"))
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base; write its path or hub id as base_model_name_or_path")

    if Path(name) == Path():
        candidates = [str(folder)]
        revision = None
    else:
        candidates = [name, *(str(root / name) for root in (folder, *folder.resolve().parents[:2]))]
    sha256 = adapter.metadata.get("base_sha256")
    if "kept_base" in adapter.metadata:  # an export of version 0.3 records the path of the run's copy of the base
        candidates.append(adapter.metadata["kept_base"])
    else:
        candidates += inheritance.find_base_copies(folder, sha256)

    try:
        return find_base(candidates, revision, sha256, folder)
    except UserError:
        if has_whole_weights:
            why = f"is for {candidates[0]}, which cannot be opened"
            raise UserError(AMBIGUOUS_WEIGHTS.format(folder=folder, why=why)) from None
        raise


def merged_hash(adapter: PeftAdapter, base: Base) -> str:
    """Hashes a merged model by its base and its adapter, since the merged weights may round differently by machine."""
    settings = {key: value for key, value in adapter.settings.items() if key != "base_model_name_or_path"}
    parts = [base.sha256, lora.weights_hash(adapter.tensors), settings]
    return checkpoint.MERGED_HASH_PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def open_peft_folder(source: Source) -> Checkpoint:
    """Opens an adapter that PEFT or convert.py saved, and applies it to its base."""
    adapter = import_peft.read_adapter(source.path)
    base = open_base_of_peft(adapter)
    assert base.base
    tokenizer = import_peft.adapter_tokenizer(source.path, base.tokenizer)

    if import_peft.is_plain_lora(adapter, base.config):
        saved = import_peft.with_plain_lora(adapter, base, tokenizer)
        saved.base = base.base
    else:
        saved = import_peft.merged_by_peft(adapter, locate(base.base.name, revision=base.base.revision), tokenizer)
        checkpoint.check_weights(saved, source.path)
        saved.base = Base(*source.origin, saved.config, merged_hash(adapter, base.base))
    saved.precision = base.precision
    saved.sampling = read_json_if_there(source.path / "generation_config.json") or base.sampling
    saved.before_tuning = precision.sample_before_tuning(base.weights)
    return saved


# What the commands call


def open_model(name: str | Path, allow_missing: bool = False, on_demand: bool = True) -> Checkpoint:
    """Does what `load` does, but may leave the weights `OnDemand`."""
    source = read_source(str(name), on_demand=on_demand)
    if source.path.name == "latest.pt" and Path(name).is_dir():
        say(f"{name} has not been evaluated yet, so using its latest.pt")

    if source.content and source.is_lora_checkpoint:
        saved = open_adapter(source.content, source.path, merge=True)
    elif source.is_peft_folder:
        saved = open_peft_folder(source)
    else:
        saved = open_whole_model(source, allow_missing)
    saved.origin = source.origin
    saved.base = saved.base or Base(*source.origin, saved.config, overwritable_files=source.overwritable_files)
    return saved


def in_memory(saved: Checkpoint) -> Checkpoint:
    """Reads any weights that are `OnDemand`. They are copied, so that none of them keeps a file mapped."""
    if isinstance(saved.weights, OnDemand):
        weights = saved.weights.items()
        saved.weights = {name: weight.clone(memory_format=torch.contiguous_format) for name, weight in weights}
    return saved


def load(name: str | Path, allow_missing: bool = False) -> Checkpoint:
    """Loads a model. With `allow_missing`, it accepts weights that were saved before model.py gained a parameter."""
    return in_memory(open_model(name, allow_missing, on_demand=False))


def load_to_fine_tune(name: str) -> Checkpoint:
    """Loads the model that a new run starts from, and tells the user if edits to model.py will not affect it."""
    saved = load(name, allow_missing=True)
    if isinstance(saved.config, HFConfig):
        say_once(f"{name} runs in transformers, so edits to model.py do not reach it")
    return saved


def load_tokenizer(name: str) -> Tokenizer:
    """Loads a model's tokenizer, or a tokenizer.json."""
    path = locate(name, with_weights=False)
    if (path / ADAPTER_CONFIG).exists():
        adapter = import_peft.read_adapter(locate(name))
        return import_peft.adapter_tokenizer(adapter.folder, open_base_of_peft(adapter).tokenizer)
    if path.is_dir():
        return import_hf.hf_tokenizer(path / "tokenizer.json")
    if path.suffix == ".json":
        return import_hf.hf_tokenizer(path)
    content = checkpoint.read(path)
    return from_spec(content["tokenizer"], path) if "tokenizer" in content else load(path).tokenizer
