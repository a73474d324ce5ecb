"""Converts a model to a stock architecture, and checks that the converted model gives the same logits.

A stock architecture is one that is built into transformers, such as Qwen3. Its "family" is its `model_type` there.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gptkiln.common.messages import say
from gptkiln.device import memory, model_checks
from gptkiln.device.meta_model import shapes_of
from gptkiln.weights import families, reference
from gptkiln.weights.checkpoint import EMBED_AND_HEAD, Checkpoint, OnDemand
from gptkiln.weights.families import NotStock

TOLERANCE = 1e-4  # the largest relative difference in logits that is put down to float32 rounding


def hf_named_weights(saved: Checkpoint, family: str) -> OnDemand:
    """Returns the weights under transformers' names, without the vocabulary's padding.

    Every matrix is (outputs, inputs), even where transformers stores it transposed.
    """
    config = saved.config
    shapes = shapes_of(replace(config, bias=config.bias or family == "gpt2"))  # GPT-2 always has biases

    # transformers' name -> the names of model.py's tensors that are concatenated to form it (GPT-2's q, k and v)
    source_names = defaultdict[str, list[str]](list)
    for name in shapes:
        if not families.has_hf_name(name, family):
            continue
        source_names[families.to_hf_name(name, family)].append(name)
        if families.is_also_gate(name, config, family):
            source_names[families.to_hf_name(name.replace(".up.", ".gate."), family)] = [name]

    def source_tensor(name: str) -> Tensor:
        weight = saved.weights[name] if name in saved.weights else torch.zeros(shapes[name].shape)
        return weight[: saved.tokenizer.vocab_size] if name in EMBED_AND_HEAD else weight

    def concatenated(names: list[str]) -> Tensor:
        return torch.cat([source_tensor(name) for name in names]) if len(names) > 1 else source_tensor(names[0])

    return OnDemand({hf_name: partial(concatenated, names) for hf_name, names in source_names.items()})


@torch.no_grad()
def probe_logits(saved: Checkpoint) -> tuple[Tensor, slice, Tensor]:
    """Returns fixed (1, T) ids, a slice of their positions, and model.py's logits there, which an export must match."""
    model = saved.model_for_checks()
    model_checks.check_logits(model)
    vocab_size = saved.tokenizer.vocab_size
    length = saved.config.block_size if saved.config.block_size <= 2048 else 512  # a longer sequence would take minutes
    ids = model_checks.fixed_ids(model, length) % vocab_size
    positions = slice((length - 1) % 16, None, 16)
    return ids, positions, model.logits(model.hidden(ids)[:, positions])[0, :, :vocab_size]


def with_noise(saved: Checkpoint, names: list[str]) -> Checkpoint:
    """Returns the checkpoint with noise added to these tensors."""

    def noisy(name: str) -> Tensor:
        weight = saved.weights[name]
        if not weight.is_floating_point():
            return weight
        return weight + torch.rand(weight.shape, generator=torch.Generator().manual_seed(0))

    weights = {name: partial(noisy if name in names else saved.weights.__getitem__, name) for name in saved.weights}
    return replace(saved, weights=OnDemand(weights))


@torch.no_grad()
def checked_weights(saved: Checkpoint, hf_config: dict[str, Any]) -> OnDemand:
    """Returns `hf_named_weights`, or raises NotStock if that architecture gives other logits with them."""
    family = hf_config["model_type"]
    architecture = hf_config["architectures"][0]
    ids, positions, expected = probe_logits(saved)

    # model.py may have extra tensors that the architecture has no place for. A single input reads only a few entries of
    # a tensor such as an n-gram embedding, and those entries may all be zero. So extra tensors are left out only if
    # adding noise to them does not change the logits.
    extra = [name for name in saved.weights if not families.has_hf_name(name, family)]
    if extra:
        _, _, noisy_logits = probe_logits(with_noise(saved, extra))
        if not torch.equal(noisy_logits, expected):
            raise NotStock(f"a stock {architecture} gives other logits, and has no place for {extra[0]}")

    weights = hf_named_weights(saved, family)
    try:
        actual = reference.StockModel(hf_config, weights).logits(ids[0], positions)
    except (KeyError, RuntimeError) as error:  # a layer is missing, or has another shape
        if memory.is_out_of_memory(error):
            raise
        actual = None
    if actual is None or model_checks.differs(actual, expected, TOLERANCE):
        raise NotStock(f"a stock {architecture} gives other logits with these weights")

    if extra:
        say(f"leaving out {len(extra)} tensor(s) that the logits do not depend on, such as {extra[0]}")
    return weights
