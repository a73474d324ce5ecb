"""The part of plan.py that is for conversations and for LoRA."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import lora
import packing
import runtime
from budget import MAX_PASSES
from checkpoint import Saved
from config import GPTConfig, TrainingConfig
from messages import UserError, say
from model import GPT, skeleton
from request import Request
from shards import Data

LONGEST_CHAT_CONTEXT = 2048  # unless --block_size asks for more
FEWEST_CHAT_STEPS = 100


def with_conversations(
    shape: GPTConfig, cfg: TrainingConfig, request: Request, data: Data
) -> tuple[GPTConfig, TrainingConfig]:
    """A context that holds nearly every conversation, and a batch that leaves a small set enough updates."""
    given, start = request.given, request.start
    if "block_size" not in given:
        needed = min(max(128, *(packing.context_for(one, 0.99) for one in data.chat_sets)), LONGEST_CHAT_CONTEXT)
        if not start:
            shape = replace(shape, block_size=max(needed, shape.block_size))
        elif shape.positions == "rope" or cfg.lora_rank:
            shape = replace(shape, block_size=min(needed, start.config.block_size))
        else:  # a shorter context would cut off the rest of its table of positions
            shape = replace(shape, block_size=start.config.block_size)
        if shape.block_size != request.settings["block_size"]:
            say(f"for these conversations, the context is {shape.block_size:,} tokens")
    if start and not given.keys() & {"batch_size", "target_batch"} and not cfg.target_batch:
        rows = MAX_PASSES * len(data.splits["train"]) // (shape.block_size * FEWEST_CHAT_STEPS)
        cfg = replace(cfg, batch_size=max(1, min(cfg.batch_size, rows)))
    return shape, cfg


def new_adapter(cfg: TrainingConfig, start: Saved | None, data: Data | None) -> lora.Adapter | None:
    if not cfg.lora_rank:
        return None
    if not start or start.adapter:
        raise UserError(
            "--lora_rank adapts a whole model; name one with --init_from, or export a LoRA run as one first"
        )
    name, revision = start.origin
    if not revision and Path(name).resolve().parent in (
        Path(cfg.out_dir).resolve(),
        Path(cfg.out_dir, "checkpoints").resolve(),
    ):
        raise UserError(f"an adapter needs its base, and this run would move {name} aside; choose another --out_dir")
    rows: set[int] = set()
    for one in data.chat_sets if data else []:
        # A model that did not stop at the marker which ends a reply was never taught any of the template's markers.
        if not set(one.tokenizer.stops) <= set(start.tokenizer.stops) or not start.tokenizer.chat_template:
            rows |= one.tokenizer.added_ids & set(np.unique(one.splits["train"].sample()).tolist())
    alpha = cfg.lora_alpha or 2.0 * cfg.lora_rank
    from_run = None if revision else os.path.relpath(name, cfg.out_dir)
    return lora.Adapter(cfg.lora_rank, alpha, name, lora.weights_hash(start.weights), revision, from_run, sorted(rows))


def outline(shape: GPTConfig, cfg: TrainingConfig, adapter: lora.Adapter | None) -> GPT:
    """The model as it will be trained, without storage: for its sizes."""
    if not adapter:
        return skeleton(shape)
    frozen_in_16_bits = runtime.device_for(cfg.device).startswith("cuda") and cfg.dtype != "float32"
    return lora.adapt(skeleton(shape).to(torch.bfloat16 if frozen_in_16_bits else torch.float32), adapter)
