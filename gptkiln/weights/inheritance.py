"""What a fine-tuning run takes over from the model that it starts from: its weights, its context, and LoRA's base."""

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

KEPT_BASES = "lora_bases"  # the folder in which a LoRA run keeps its base


def inherited(start: Checkpoint | None, config: GPTConfig, adapter: Adapter | None, is_resumed: bool) -> dict[str, Any]:
    """Returns what a run's checkpoints carry over from the model that it starts from, as keywords for `save`.

    `config` is the run's own. Call this before `weights_for` empties `start`.
    """
    if not start:
        return {}
    more: dict[str, Any] = {}
    more["before_tuning"] = start.before_tuning if is_resumed else sample_before_tuning(start.weights)
    if start.precision:
        more["precision"] = start.precision
    if start.sampling is not None:
        more["sampling"] = json.dumps(start.sampling)

    context = start.context or start.config.block_size
    if context > config.block_size:
        more["context"] = context
        if config.positions == "learned" and not adapter:  # an adapter's base still has them
            cut_off = start.weights["pe.weight"][config.block_size :]
            more["later_positions"] = cut_off.clone() if len(cut_off) else start.later_positions

    if adapter and start.changes:
        more["earlier_changes"] = {}
        for name, change in start.changes.items():
            more["earlier_changes"][name] = {part: tensor.clone() for part, tensor in change.items()}
    return more


def unlearnt_special_tokens(start: Checkpoint, data: Data | None) -> list[int]:
    """Returns the ids of the special tokens that the conversations use, if the model has not learnt them."""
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

    If `start` is itself an adapter, the new one goes on top of it and has the same base: see `inherited`.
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

    start.adapter_weights = {}  # they are merged into its weights, and the new adapter starts from nothing
    base.sha256 = base.sha256 or weights_hash(start.weights)
    alpha = cfg.lora_alpha or 2.0 * cfg.lora_rank
    from_run = None if base.revision else os.path.relpath(base.name, cfg.out_dir)
    trained_rows = unlearnt_special_tokens(start, data)
    return Adapter(cfg.lora_rank, alpha, base.name, base.sha256, base.revision, from_run, trained_rows)


def kept_base(run_folder: Path, sha256: str) -> Path:
    """Returns the folder in which a LoRA run keeps its copy of this base."""
    return run_folder / KEPT_BASES / sha256[:16]


def kept_bases_near(folder: Path, sha256: str | None) -> list[str]:
    """Finds copies of a base in runs near this folder. An exported adapter leaves out the path, which is private."""
    if not (sha256 and sha256.isalnum()):
        return []
    found: list[Path] = []
    for start in {Path.cwd(), folder.resolve().parent}:
        for run_folders in ("", "*/", "*/*/"):
            found += start.glob(f"{run_folders}{KEPT_BASES}/{sha256[:16]}")
    return sorted(map(str, found))


def keep_base(start: Checkpoint | None, adapter: Adapter | None, out_dir: str) -> None:
    """Gives a LoRA run its own copy of a base that gptkiln may write over: another run's checkpoint, or an export.

    We only ever replace a file by renaming another to it, so a hard link is as good as a copy, and takes no space.
    """
    if not (adapter and start and start.base and start.base.own_files):
        return
    folder = kept_base(Path(out_dir), adapter.sha256)
    folder.mkdir(parents=True, exist_ok=True)
    for source, modified in start.base.own_files.items():
        is_checkpoint = str(source) == start.base.name
        kept = folder / ("ckpt.pt" if is_checkpoint else source.name)
        if kept.exists():
            continue
        try:
            os.link(source.resolve(), kept)
        except OSError:  # it is on another disk, or on one without links
            with replacing(kept) as unfinished:
                shutil.copyfile(source, unfinished)
        if source.stat().st_mtime_ns != modified:
            kept.unlink()
            raise UserError(f"{source} was saved again while this run started; run the command again")


def resized(weights: Mapping[str, Tensor], config: GPTConfig, known_ids: int) -> dict[str, Tensor]:
    """Fits the weights to a shorter context or a larger vocabulary. Ids from `known_ids` on start at the mean."""
    weights = dict(weights)
    if "pe.weight" in weights:
        weights["pe.weight"] = weights["pe.weight"][: config.block_size]
    if known_ids >= config.vocab_size:
        return weights

    per_token = {"embed.weight", "value_embed.weight", "head.weight", "head.bias"}  # these have a row for each token
    is_any_as_long = any(len(weight) >= known_ids for weight in weights.values() if weight.dim())
    if isinstance(config, HFConfig) and is_any_as_long:  # building the model is slow, so only if it may matter
        per_token |= build_on_meta(config).token_tables()  # type: ignore[operator]
    for name in weights.keys() & per_token:
        known = weights[name][:known_ids]
        mean = known.mean(0, dtype=torch.float32).to(known.dtype)
        weights[name] = torch.cat([known, mean.expand(config.vocab_size - known_ids, *mean.shape)])
    return weights


def known_ids(saved: Checkpoint, config: GPTConfig, tokenizer: Tokenizer) -> int:
    """Returns how many rows of its embedding a model keeps, when it is given this config and tokenizer."""
    return saved.tokenizer.vocab_size if tokenizer.vocab_size > saved.tokenizer.vocab_size else config.vocab_size


def weights_for(saved: Checkpoint, config: GPTConfig, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """Returns a model's weights, fitted to the config and tokenizer that it is fine-tuned with. Empties `saved`."""
    weights = resized(saved.weights, config, known_ids(saved, config, tokenizer))
    saved.weights.clear()
    return weights


def changed_weights(base: Checkpoint, config: GPTConfig, tokenizer: Tokenizer, changes: lora.Changes) -> OnDemand:
    """Returns a base's weights, fitted as by `weights_for`, with adapters merged in. Changed ones are float32."""
    weights = base.weights
    known = known_ids(base, config, tokenizer)

    def changed(name: str) -> Tensor:
        original = weights[name if name in weights else "embed.weight"]  # an adapter may untie the head
        weight = resized({name: original}, config, known)[name]
        if name not in changes:
            return weight
        is_original = weight.data_ptr() == original.data_ptr()
        del original  # so that the pages of a large embedding are not kept beside two copies of it
        return lora.apply_change(weight.to(torch.float32, copy=is_original), changes[name])

    names = list(weights)
    if not config.tie_embeddings:
        names.append("head.weight")
    return OnDemand({name: partial(changed, name) for name in names})
