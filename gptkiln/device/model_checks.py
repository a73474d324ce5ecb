"""Runs the model on a small fixed input, to find out what model.py computes after a user has edited it."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from gptkiln.device import runtime
from gptkiln.device.runtime import evaluating
from model import GPT

SIGNATURE_TOKENS = 96


def fixed_ids(model: GPT, length: int) -> Tensor:
    """Returns (1, length) token ids, or as many as the context holds. They are the same on every machine."""
    ids = (torch.arange(1, min(length, model.config.block_size) + 1) ** 2 * 7919 + 13) % 65537
    return runtime.to_device((ids % model.config.vocab_size)[None], model.device)


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the relative difference between two results is above the tolerance."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return found.shape != expected.shape or bool((found - expected).norm() > tolerance * expected.norm())


@torch.no_grad()
def signature(model: GPT, rows: int | None = None) -> Tensor:
    """Returns a few logits for a checkpoint to keep. In float32, they agree between devices to about 1e-5.

    They are taken from every fourth position, up to `rows` of them.
    """
    with runtime.evaluating(model), runtime.full_float32():
        logits = model(fixed_ids(model, SIGNATURE_TOKENS))[0][0]  # (T, V)
    return logits[::4, :32][:rows].to("cpu", copy=True).contiguous()


@contextlib.contextmanager
def repeatable(model: GPT) -> Iterator[None]:
    """For a pass that must be repeatable and leave no trace: it has a fixed seed, and its buffers are put back."""
    buffers, device = {name: buffer.clone() for name, buffer in model.named_buffers()}, model.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        runtime.seed_dropout(device, 0)
        try:
            yield
        finally:
            for name, buffer in model.named_buffers():
                buffer.detach().copy_(buffers[name])


@torch.no_grad()
def check_logits(model: GPT) -> None:
    """Sampling and scoring call `hidden` and `logits`, so `forward` must not compute other logits than those."""
    ids = fixed_ids(model, 4)
    with runtime.evaluating(model), runtime.full_float32():
        in_parts = repeatable(model)(lambda: model.logits(model.hidden(ids)))()
        if differs(in_parts, repeatable(model)(model)(ids)[0], 1e-3):
            raise UserError(
                "GPT.forward changes the logits, and sampling and scoring would not see that.\n"
                "Make the change in GPT.hidden or GPT.logits, which they all call."
            )


@contextlib.contextmanager
def with_random_weights(model: GPT) -> Iterator[None]:
    """Lends the model large random weights. A new one's are small or zero, which would hide most edits."""
    own = {p: p.data for p in model.parameters() if p.requires_grad}
    try:
        with runtime.full_float32():
            with repeatable(model):
                for p in own:  # a vector or a scalar is positive, since it may be a gain or go under a root
                    p.data = torch.randn_like(p) / p.size(-1) ** 0.5 if p.dim() > 1 else torch.rand_like(p) + 0.5
            yield
    finally:
        for p, data in own.items():
            p.data = data


def rounding(model: torch.nn.Module) -> float:
    """The relative difference that rounding can come to. LoRA's frozen weights may have 16 bits."""
    return 1e-4 if all(p.dtype == torch.float32 for p in model.parameters()) else 0.02


@torch.no_grad()
def check_model(model: GPT, allow_lookahead: bool) -> bool:
    """Refuses a model that would be trained or scored wrongly. Returns whether its loss is the plain cross-entropy."""
    ids, run = fixed_ids(model, 32), lambda *inputs: repeatable(model)(model)(*inputs)
    cut, targets = ids.size(1) // 2 | 1, ids.flip(1)  # an odd place, so that it also falls inside any pooled pair
    changed = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % model.config.vocab_size], 1)
    with with_random_weights(model), evaluating(model):
        check_logits(model)
        logits, loss = run(ids)[0], run(ids, targets)[1]
        sees_later = differs(run(changed)[0][:, :cut], logits[:, :cut], rounding(model))
        model.blocks.train()  # but not the model itself, whose token_noise takes tokens from anywhere
        sees_later |= differs(run(changed)[0][:, :cut], run(ids)[0][:, :cut], rounding(model))
    if sees_later and not allow_lookahead:
        raise UserError(
            "model.py lets a position see later tokens, so its loss would be low only because it reads its targets.\n"
            "Make the edit causal or, if you mean it, pass --allow_lookahead."
        )
    return not differs(loss, F.cross_entropy(logits[0].float(), targets[0]), rounding(model) / 10)
