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


def inherited(start: Checkpoint | None, config: GPTConfig, adapter: Adapter | None, is_resumed: bool) -> dict[str, Any]:
    """Returns what a run's checkpoints must carry over from the model that it tunes or resumes, as keywords for `save`.

    `config` is the run's own. Call this before `weights_for` empties `start`.
    """
    if not start:
        return {}
    more: dict[str, Any] = {"before_tuning": start.before_tuning if is_resumed else sample_before_tuning(start.weights)}
    if start.precision:
        more["precision"] = start.precision
    if start.sampling is not None:
        more["sampling"] = json.dumps(start.sampling)
    if (context := start.context or start.config.block_size) > config.block_size:
        more["context"] = context
        if config.positions == "learned" and not adapter:  # an adapter's base still has them
            cut_off = start.weights["pe.weight"][config.block_size :]
            more["later_positions"] = cut_off.clone() if len(cut_off) else start.later_positions
    if adapter and start.changes:
        more["earlier_changes"] = {
            name: {part: tensor.clone() for part, tensor in change.items()} for name, change in start.changes.items()
        }
    return more


def new_adapter(cfg: TrainingConfig, start: Checkpoint | None, data: Data | None) -> Adapter | None:
    """Describes the LoRA adapter of a new run, or returns None without --lora_rank.

    If `start` is itself an adapter, the new one goes on top of it and has the same base: see `inherited`.
    """
    if not cfg.lora_rank:
        return None
    if not start or not (base := start.base):
        raise UserError("--lora_rank adapts a model; name one with --init_from")
    run_folders = (Path(cfg.out_dir).resolve(), Path(cfg.out_dir, "checkpoints").resolve())
    if not base.revision and Path(base.name).resolve().parent in run_folders:
        raise UserError(
            f"an adapter needs its base, and this run would move {base.name} aside; choose another --out_dir"
        )
    rows: set[int] = set()
    for chat_data in data.chat_datasets if data else []:
        # A model that does not stop at the end-of-reply token has not learnt any of the template's special tokens.
        if not set(chat_data.tokenizer.stops) <= set(start.tokenizer.stops) or not start.tokenizer.chat_template:
            rows |= chat_data.tokenizer.added_ids & set(np.unique(sample_of(chat_data.splits["train"])).tolist())
    start.adapter_weights = {}  # they are merged into its weights, and the new adapter starts from nothing
    base.sha256 = base.sha256 or weights_hash(start.weights)
    alpha = cfg.lora_alpha or 2.0 * cfg.lora_rank
    from_run = None if base.revision else os.path.relpath(base.name, cfg.out_dir)
    return Adapter(cfg.lora_rank, alpha, base.name, base.sha256, base.revision, from_run, sorted(rows))


def kept_base(run_folder: Path, sha256: str) -> Path:
    return run_folder / KEPT_BASES / sha256[:16]


def kept_bases_near(folder: Path, sha256: str | None) -> list[str]:
    """Where a run near this folder may keep that base. An exported adapter does not say, lest it give away a path."""
    if not (sha256 and sha256.isalnum()):
        return []
    starts, kept = {Path.cwd(), folder.resolve().parent}, f"{KEPT_BASES}/{sha256[:16]}"
    return sorted(str(found) for start in starts for runs in ("", "*/", "*/*/") for found in start.glob(runs + kept))


def keep_base(start: Checkpoint | None, adapter: Adapter | None, out_dir: str) -> None:
    """Gives a LoRA run its own copy of a base that gptkiln may write over: another run's checkpoint, or an export.

    We only ever replace a file by renaming another to it, so a hard link is as good as a copy, and takes no space.
    """
    if not (adapter and start and start.base and start.base.own_files):
        return
    folder = kept_base(Path(out_dir), adapter.sha256)
    folder.mkdir(parents=True, exist_ok=True)
    for source, modified in start.base.own_files.items():
        if (kept := folder / ("ckpt.pt" if str(source) == start.base.name else source.name)).exists():
            continue
        try:
            os.link(source.resolve(), kept)
        except OSError:  # it is on another disk, or on one without links
            with replacing(kept) as unfinished:
                shutil.copyfile(source, unfinished)
        if source.stat().st_mtime_ns != modified:
            kept.unlink()
            raise UserError(f"{source} was saved again while this run started; run the command again")


KEPT_BASES = "lora_bases"  # the folder in which a LoRA run keeps its base


def resized(weights: Mapping[str, Tensor], config: GPTConfig, known_ids: int) -> dict[str, Tensor]:
    """Fits the weights to a shorter context or a larger vocabulary. Ids from `known_ids` on start at the mean."""
    weights = dict(weights)
    if "pe.weight" in weights:
        weights["pe.weight"] = weights["pe.weight"][: config.block_size]
    tables = {"embed.weight", "head.weight", "head.bias"} if known_ids < config.vocab_size else set()
    if tables and isinstance(config, HFConfig) and any(len(x) >= known_ids for x in weights.values() if x.dim()):
        tables |= build_on_meta(config).token_tables()  # type: ignore[operator]
    for name in weights.keys() & tables:
        known = weights[name][:known_ids]
        mean = known.mean(0, dtype=torch.float32).to(known.dtype)
        weights[name] = torch.cat([known, mean.expand(config.vocab_size - known_ids, *mean.shape)])
    return weights


def known_ids(saved: Checkpoint, config: GPTConfig, tokenizer: Tokenizer) -> int:
    """Returns how many rows of its embedding a model keeps, when it is given this config and tokenizer."""
    return saved.tokenizer.vocab_size if tokenizer.vocab_size > saved.tokenizer.vocab_size else config.vocab_size


def weights_for(saved: Checkpoint, config: GPTConfig, tokenizer: Tokenizer) -> dict[str, Tensor]:
    """Returns a model's weights, fitted to the config and tokenizer that it will be tuned with. Empties `saved`."""
    weights = resized(saved.weights, config, known_ids(saved, config, tokenizer))
    saved.weights.clear()
    return weights


def changed_weights(base: Checkpoint, config: GPTConfig, tokenizer: Tokenizer, changes: lora.Changes) -> OnDemand:
    """Returns a base's weights, fitted as by `weights_for`, with adapters merged in. Changed ones are float32."""
    weights, known = base.weights, known_ids(base, config, tokenizer)

    def changed(name: str) -> Tensor:
        original = weights[name if name in weights else "embed.weight"]  # an adapter may untie the head
        weight = resized({name: original}, config, known)[name]
        if name not in changes:
            return weight
        is_original = weight.data_ptr() == original.data_ptr()
        del original  # so that the pages of a large embedding are not kept beside two copies of it
        return lora.apply_change(weight.to(torch.float32, copy=is_original), changes[name])

    names = [*weights, *["head.weight"] * (not config.tie_embeddings)]
    return OnDemand({name: partial(changed, name) for name in names})
