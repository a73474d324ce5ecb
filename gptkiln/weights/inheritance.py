"""What a fine-tuning run takes over from the model that it starts from: weights, context length, and LoRA's base.

Throughout this file, `start` is the checkpoint that the run starts from.
"""

import json
import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import GPTConfig, TrainingConfig, UserError
from gptkiln.common.storage import replacing
from gptkiln.corpus.load import Data, sample_of
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device.hf_model import HFConfig
from gptkiln.device.meta_model import build_on_meta
from gptkiln.weights import lora
from gptkiln.weights.checkpoint import Checkpoint, OnDemand
from gptkiln.weights.lora import Adapter, weights_hash
from gptkiln.weights.precision import sample_before_tuning

BASE_COPIES_FOLDER = "lora_bases"  # the subfolder in which a LoRA run keeps a copy of its base model


def inherited(start: Checkpoint | None, config: GPTConfig, adapter: Adapter | None, is_resumed: bool) -> dict[str, Any]:
    """Returns what a run's checkpoints carry over from the model that it starts from, as keywords for `save`.

    `config` is the config of the run's model. Call this before `weights_for` clears `start.weights`. The fields of
    `Checkpoint` describe the entries, apart from "earlier_changes", which holds the adapters that `start` already has.
    """
    if not start:
        return {}
    extra: dict[str, Any] = {}
    # A small subset of the original weights, by which an export later measures how far fine-tuning moved them
    extra["before_tuning"] = start.before_tuning if is_resumed else sample_before_tuning(start.weights)
    if start.precision:
        extra["precision"] = start.precision
    if start.sampling is not None:
        extra["sampling"] = json.dumps(start.sampling)

    # The longest context that the model supports, which is remembered if it is fine-tuned with a shorter block_size
    context = start.context or start.config.block_size
    if context > config.block_size:
        extra["context"] = context
        if config.positions == "learned" and not adapter:  # with LoRA, the base model keeps all the position embeddings
            later_positions = start.weights["pe.weight"][config.block_size :]
            extra["later_positions"] = later_positions.clone() if len(later_positions) else start.later_positions

    if adapter and start.changes:
        extra["earlier_changes"] = {}
        for name, change in start.changes.items():
            extra["earlier_changes"][name] = {part: tensor.clone() for part, tensor in change.items()}
    return extra


def unlearnt_special_tokens(start: Checkpoint, data: Data | None) -> list[int]:
    """Returns the ids of the special tokens that the chat data uses and that the model has not been trained on."""
    ids: set[int] = set()
    for dataset in data.chat_datasets if data else []:
        # A model that does not stop at the end-of-reply token has not learnt any of the template's special tokens.
        knows_stops = set(dataset.tokenizer.stops) <= set(start.tokenizer.stops)
        if not (knows_stops and start.tokenizer.chat_template):
            used = np.unique(sample_of(dataset.splits["train"])).tolist()
            ids |= dataset.tokenizer.added_ids & set(used)
    return sorted(ids)


def new_adapter(cfg: TrainingConfig, start: Checkpoint | None, data: Data | None) -> Adapter | None:
    """Describes the LoRA adapter of a new run, or returns None without --lora_rank.

    If `start` already has an adapter, the new adapter is trained on top of it, and both share one base model.
    """
    if not cfg.lora_rank:
        return None
    if not (start and start.base):
        raise UserError("--lora_rank adapts a model; name one with --init_from")
    base = start.base
    run_folders = (Path(cfg.out_dir).resolve(), Path(cfg.out_dir, "checkpoints").resolve())
    if not base.revision and Path(base.name).resolve().parent in run_folders:
        raise UserError(
            f"an adapter needs its base, and this run would move {base.name} aside; choose another --out_dir"
        )

    # The earlier adapter is already merged into `start.weights`, and the new adapter starts from scratch.
    start.adapter_weights = {}
    base.sha256 = base.sha256 or weights_hash(start.weights)
    alpha = cfg.lora_alpha or 2.0 * cfg.lora_rank
    relative_base_path = None if base.revision else os.path.relpath(base.name, cfg.out_dir)
    trained_token_ids = unlearnt_special_tokens(start, data)
    return Adapter(cfg.lora_rank, alpha, base.name, base.sha256, base.revision, relative_base_path, trained_token_ids)


def base_copy_folder(run_folder: Path, sha256: str) -> Path:
    """Returns the folder in which a LoRA run keeps its copy of this base."""
    return run_folder / BASE_COPIES_FOLDER / sha256[:16]


def find_base_copies(folder: Path, sha256: str | None) -> list[str]:
    """Finds copies of the base model with this hash in the runs near an adapter's folder or the working directory.

    The search is needed because an exported adapter does not record the path of the copy, which may be private.
    """
    if not (sha256 and sha256.isalnum()):
        return []
    found: list[Path] = []
    for root in {Path.cwd(), folder.resolve().parent}:
        for depth_pattern in ("", "*/", "*/*/"):
            found += root.glob(f"{depth_pattern}{BASE_COPIES_FOLDER}/{sha256[:16]}")
    return sorted(map(str, found))


def keep_base(start: Checkpoint | None, adapter: Adapter | None, out_dir: str) -> None:
    """Gives a LoRA run its own copy of its base model, if gptkiln might later overwrite the original.

    That can happen to another run's checkpoint or to an export. gptkiln only ever replaces a file by renaming a new
    file over it, so a hard link is as good as a copy, and takes no space.
    """
    if not (adapter and start and start.base and start.base.overwritable_files):
        return
    folder = base_copy_folder(Path(out_dir), adapter.sha256)
    folder.mkdir(parents=True, exist_ok=True)
    for source, modified in start.base.overwritable_files.items():
        is_checkpoint = str(source) == start.base.name
        copy = folder / ("ckpt.pt" if is_checkpoint else source.name)
        if copy.exists():
            continue
        try:
            os.link(source.resolve(), copy)
        except OSError:  # the source is on another disk, or the file system has no hard links
            with replacing(copy) as unfinished:
                shutil.copyfile(source, unfinished)
        if source.stat().st_mtime_ns != modified:
            copy.unlink()
            raise UserError(f"{source} was saved again while this run started; run the command again")


def resized(weights: Mapping[str, Tensor], config: GPTConfig, kept_rows: int) -> dict[str, Tensor]:
    """Fits the weights to a shorter context or a larger vocabulary.

    Each weight that has a row per token keeps its first `kept_rows` rows. The other rows are set to their mean.
    """
    weights = dict(weights)
    if "pe.weight" in weights:
        weights["pe.weight"] = weights["pe.weight"][: config.block_size]
    if kept_rows >= config.vocab_size:
        return weights

    per_token = {"embed.weight", "head.weight", "head.bias"}  # these have a row for each token
    may_have_token_table = any(len(weight) >= kept_rows for weight in weights.values() if weight.dim())
    # Building the model is slow, so it is skipped if no weight is large enough to have a row per token.
    if isinstance(config, HFConfig) and may_have_token_table:
        per_token |= build_on_meta(config).token_embeddings()  # type: ignore[operator]
    for name in weights.keys() & per_token:
        kept_weight = weights[name][:kept_rows]
        mean = kept_weight.mean(0, dtype=torch.float32).to(kept_weight.dtype)
        weights[name] = torch.cat([kept_weight, mean.expand(config.vocab_size - kept_rows, *mean.shape)])
    return weights


def kept_row_count(saved: Checkpoint, config: GPTConfig, tokenizer: Tokenizer) -> int:
    """Returns how many rows of its embedding a model keeps, when it is given this config and tokenizer."""
    return saved.tokenizer.vocab_size if tokenizer.vocab_size > saved.tokenizer.vocab_size else config.vocab_size


def weights_for(saved: Checkpoint, config: GPTConfig, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """Returns a model's weights, resized for the config and tokenizer of a fine-tuning run. Clears `saved.weights`."""
    weights = resized(saved.weights, config, kept_row_count(saved, config, tokenizer))
    saved.weights.clear()
    return weights


def changed_weights(base: Checkpoint, config: GPTConfig, tokenizer: Tokenizer, changes: lora.Changes) -> OnDemand:
    """Returns a base model's weights, resized as in `weights_for`, with the adapters in `changes` merged in.

    The weights that an adapter changes are returned in float32.
    """
    weights = base.weights
    kept_rows = kept_row_count(base, config, tokenizer)

    def changed(name: str) -> Tensor:
        original = weights[name if name in weights else "embed.weight"]  # an adapter may untie the head
        weight = resized({name: original}, config, kept_rows)[name]
        if name not in changes:
            return weight
        shares_memory = weight.data_ptr() == original.data_ptr()
        del original  # so that the pages of a large embedding are not kept beside two copies of it
        return lora.apply_change(weight.to(torch.float32, copy=shares_memory), changes[name])

    names = list(weights)
    if not config.tie_embeddings:
        names.append("head.weight")
    return OnDemand({name: partial(changed, name) for name in names})
