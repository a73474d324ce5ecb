"""Runs a model on a small fixed input, to detect edits of model.py that would break training, scoring or loading."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from gptkiln.device import runtime
from gptkiln.device.interface import LanguageModel

SIGNATURE_TOKENS = 96  # the length of the input that `signature` runs the model on

OPTIONAL_MODULES = {"ngram_embeddings": "ngram_embed", "copy_attention": "copy_attn"}  # by the setting that adds each


def fixed_ids(model: LanguageModel, length: int) -> Tensor:
    """Returns (1, length) pseudo-random token ids, or fewer if the context is shorter. Every machine gets the same."""
    positions = torch.arange(1, min(length, model.config.block_size) + 1)
    ids = (positions**2 * 7919 + 13) % 65537 % model.config.vocab_size
    return runtime.to_device(ids[None], model.device)


def differs(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the relative difference between two results is above the tolerance."""
    actual = actual.detach().cpu().double()
    expected = expected.detach().cpu().double()
    return actual.shape != expected.shape or bool((actual - expected).norm() > tolerance * expected.norm())


def rounding_tolerance(model: LanguageModel) -> float:
    """Returns the relative difference that rounding alone can cause. LoRA's frozen weights may have 16 bits."""
    return 1e-4 if all(p.dtype == torch.float32 for p in model.parameters()) else 0.02


@torch.no_grad()
def signature(model: LanguageModel, max_positions: int | None = None) -> Tensor:
    """Returns the model's fingerprint: a few of its logits on a fixed input.

    A checkpoint stores these logits, so that loading can detect that model.py has since been edited. They are the first
    32 logits at every fourth position, for up to `max_positions` positions. In float32, different devices agree on them
    to about 1e-5.
    """
    with runtime.evaluating(model), runtime.full_float32():
        logits = model(fixed_ids(model, SIGNATURE_TOKENS))[0][0]  # (T, V)
    return logits[::4, :32][:max_positions].to("cpu", copy=True).contiguous()


@contextlib.contextmanager
def repeatable(model: LanguageModel) -> Iterator[None]:
    """Runs the enclosed code with a fixed seed, then restores the random number generators and the model's buffers."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    device = model.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        runtime.seed_dropout(device, 0)
        try:
            yield
        finally:
            for name, buffer in model.named_buffers():
                buffer.detach().copy_(buffers[name])


def repeatable_forward(model: LanguageModel, *inputs: Tensor) -> tuple[Any, Any]:
    with repeatable(model):
        return model(*inputs)


@contextlib.contextmanager
def with_random_weights(model: LanguageModel) -> Iterator[None]:
    """Gives the model large random weights inside this context, with TF32 off.

    A newly initialised model has small or zero weights, with which most edits would barely change the output.
    """
    originals = {p: p.data for p in model.parameters() if p.requires_grad}
    try:
        with runtime.full_float32():
            with repeatable(model):
                for p in originals:
                    if p.dim() > 1:
                        p.data = torch.randn_like(p) / p.size(-1) ** 0.5
                    else:  # a vector gets positive values, since it may be a norm's scale or go under a square root
                        p.data = torch.rand_like(p) + 0.5
            yield
    finally:
        for p, data in originals.items():
            p.data = data


@torch.no_grad()
def check_logits(model: LanguageModel) -> None:
    """Raises a UserError if `model.forward` gives other logits than `model.logits(model.hidden(ids))`.

    Sampling and scoring call `hidden` and `logits` directly, so they would miss an edit that is only in `forward`.
    """
    ids = fixed_ids(model, 4)
    with runtime.evaluating(model), runtime.full_float32():
        with repeatable(model):
            from_methods = model.logits(model.hidden(ids))
        from_forward = repeatable_forward(model, ids)[0]
    if differs(from_methods, from_forward, 1e-3):
        raise UserError(
            "GPT.forward changes the logits, and sampling and scoring would not see that.\n"
            "Make the change in GPT.hidden or GPT.logits, which they all call."
        )


def sees_later_tokens(model: LanguageModel, ids: Tensor, logits: Tensor) -> bool:
    """Whether the logits for the first half of `ids` change when the second half does."""
    # The cut is at an odd index, so that it also catches an edit that pools each two neighbouring tokens.
    cut = (ids.size(1) // 2) | 1
    changed_ids = torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % model.config.vocab_size], 1)
    changed_logits = repeatable_forward(model, changed_ids)[0]
    return differs(changed_logits[:, :cut], logits[:, :cut], rounding_tolerance(model))


@torch.no_grad()
def check_model(model: LanguageModel, allow_lookahead: bool) -> bool:
    """Raises a UserError for a model that would be trained or scored wrongly, such as one that is not causal.

    Returns whether the model's loss in eval mode is the ordinary cross-entropy, with no added terms.
    """
    for setting, module in OPTIONAL_MODULES.items():
        if getattr(model.config, setting) and getattr(model, module, None) is None:
            raise UserError(f"{setting} is on, but model.py's GPT has no `{module}`; restore it, or turn that off")

    ids = fixed_ids(model, 32)
    targets = ids.flip(1)
    with with_random_weights(model), runtime.evaluating(model):
        check_logits(model)
        logits = repeatable_forward(model, ids)[0]
        loss = repeatable_forward(model, ids, targets)[1]
        looks_ahead = sees_later_tokens(model, ids, logits)
        # Check the blocks in training mode too. The top-level module stays in eval mode, since in training its
        # `token_noise` option replaces input tokens with random ones from the batch, which include later tokens.
        model.blocks.train()
        looks_ahead |= sees_later_tokens(model, ids, repeatable_forward(model, ids)[0])

    if looks_ahead and not allow_lookahead:
        raise UserError(
            "model.py lets a position see later tokens, so its loss would be low only because it reads its targets.\n"
            "Make the edit causal or, if you mean it, pass --allow_lookahead."
        )
    cross_entropy = F.cross_entropy(logits[0].float(), targets[0])
    return not differs(loss, cross_entropy, rounding_tolerance(model) / 10)
