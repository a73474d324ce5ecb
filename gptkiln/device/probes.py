"""Runs the model on a small fixed input, to find out what model.py computes after a user has edited it."""

import contextlib
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from gptkiln.device import runtime
from model import GPT, IGNORE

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
def leaving_no_trace(model: GPT) -> Iterator[None]:
    """Undoes the effects of a trial pass in training mode: changes to buffers, and gradients."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        model.zero_grad()
        for name, buffer in model.named_buffers():
            buffer.detach().copy_(buffers[name])


@torch.no_grad()
def check_logits(model: GPT) -> None:
    """Sampling and scoring call `hidden` and `logits`, so `forward` must not compute other logits than those."""
    ids = fixed_ids(model, 4)
    with runtime.evaluating(model), runtime.full_float32():
        if differs(model.logits(model.hidden(ids)), model(ids)[0], 1e-3):
            raise UserError(
                "GPT.forward changes the logits, and sampling and scoring would not see that.\n"
                "Make the change in GPT.hidden or GPT.logits, which they all call."
            )


@contextlib.contextmanager
def with_random_weights(model: GPT) -> Iterator[None]:
    """Lends the model large random weights. A new one's are small or zero, which would hide most edits.

    Each is a view of one short vector, in which every row starts a place later, so they take no memory.
    """
    trained = [p for p in model.parameters() if p.requires_grad]
    noise = torch.randn(max(sum(p.shape) for p in trained) + 1, generator=torch.Generator().manual_seed(0))
    noise, own = runtime.to_device(noise + noise.sign() / 2, model.device), [p.data for p in trained]
    scaled = {width: noise / math.sqrt(width) for width in {p.size(-1) if p.dim() > 1 else 1 for p in trained}}
    try:
        for p in trained:
            p.data = scaled[p.size(-1) if p.dim() > 1 else 1].to(p.dtype).as_strided(p.shape, [1] * p.dim())
        with torch.no_grad(), runtime.evaluating(model), leaving_no_trace(model), runtime.full_float32():
            yield
    finally:
        for p, data in zip(trained, own, strict=True):
            p.data = data


def rounding(model: GPT) -> float:
    """The relative difference that rounding can come to. LoRA's frozen weights may have 16 bits."""
    return 1e-4 if all(p.dtype == torch.float32 for p in model.parameters()) else 0.02


def check_model(model: GPT, allow_lookahead: bool) -> bool:
    """Refuses a model that would be trained or scored wrongly. Returns whether its loss is the plain cross-entropy."""
    ids = fixed_ids(model, 32)
    cut, targets = ids.size(1) // 2 | 1, ids.flip(1)  # an odd place, so that it also falls inside any pooled pair
    with with_random_weights(model):
        check_logits(model)
        logits, loss = model(ids, targets)
        others = model(torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % model.config.vocab_size], 1))[0]
    if not allow_lookahead and differs(others[:, :cut], logits[:, :cut], rounding(model)):
        raise UserError(
            "model.py lets a position see later tokens, so its loss would be low only because it reads its targets.\n"
            "Make the edit causal or, if you mean it, pass --allow_lookahead."
        )
    return not differs(loss, F.cross_entropy(logits[0].float(), targets[0]), rounding(model) / 10)


def is_sum_over_targets(model: GPT) -> bool:
    """Whether `head_and_loss` gives the same in training for four tokens as for their three targets in two chunks."""
    hidden = torch.randn(1, 4, model.config.n_embed, generator=torch.Generator().manual_seed(0)).to(model.embed.weight)
    targets, places = torch.tensor([[IGNORE, 0, 1, 0]]).to(model.device), (slice(4), slice(1, 2), slice(2, 4))
    with with_random_weights(model):
        whole, first, second = (model.train().head_and_loss(hidden[:, at], targets[:, at])[1] for at in places)
    return not differs(first + second, whole, rounding(model))
