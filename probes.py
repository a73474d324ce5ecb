"""Runs the model on a small fixed input, to find out what model.py computes after a user has edited it.

state.py and generate.py use this to check that a fast code path gives the same result as the plain one. checkpoint.py
uses it to notice that a model is being loaded by different code than trained it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

import ops
import runtime
from config import GPTConfig
from messages import UserError, first_line, say
from model import GPT

SIGNATURE_TOKENS = 96


def fixed_ids(model: GPT, length: int) -> Tensor:
    """Returns (1, length) token ids, or as many as the context holds. They are the same on every machine."""
    ids = (torch.arange(1, min(length, model.config.block_size) + 1) ** 2 * 7919 + 13) % 65537
    return runtime.to_device((ids % model.config.vocab_size)[None], model.head_weight.device)


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the relative difference between two results is above the tolerance."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return found.shape != expected.shape or bool((found - expected).norm() > tolerance * expected.norm())


@torch.no_grad()
def signature(model: GPT, rows: int | None = None) -> Tensor:
    """Returns a few logits for a checkpoint to keep. In float32, they agree between devices to about 1e-5.

    They are taken from every fourth position, up to `rows` of them.
    """
    with model.evaluating(), runtime.full_float32():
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
    with model.evaluating(), runtime.full_float32():
        if differs(model.logits(model.hidden(ids)), model(ids)[0], 1e-3):
            raise UserError(
                "GPT.forward changes the logits, and sampling and scoring would not see that.\n"
                "Make the change in GPT.hidden or GPT.logits, which they all call."
            )


@torch.no_grad()
def has_plain_loss(model: GPT) -> bool:
    """Whether the loss in evaluation is the cross-entropy of the logits."""
    ids, head = fixed_ids(model, 4), model.head_weight
    # The head starts at zero, and logits of zero would hide most edits.
    large_head = torch.randn(257, head.size(1), generator=torch.Generator().manual_seed(0)).to(head)
    large_head = large_head[torch.arange(len(head), device=head.device) % 257] if not head.any() else head
    weights = {name: large_head for name, p in model.named_parameters() if p is head}
    with model.evaluating(), leaving_no_trace(model), runtime.full_float32():
        logits, loss = functional_call(model, weights, (ids, ids.flip(1)))
    expected = F.cross_entropy(logits[0].float(), ids.flip(1)[0])
    return not differs(loss, expected, 1e-5 if head.dtype == torch.float32 else 0.02)


def kernel_results(kernels: Any, config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns the values and gradients that the kernels give at the model's own widths. None is plain PyTorch."""
    generator, results = torch.Generator().manual_seed(0), dict[str, Tensor]()

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    def run(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        results[name] = function(*inputs)
        grads = torch.autograd.grad(results[name], inputs, random(*results[name].shape, dtype=results[name].dtype))
        results.update({f"gradient of {name}'s input {number}": grad for number, grad in enumerate(grads)})

    def loss(hidden: Tensor, weight: Tensor, scored: int | None = None) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if kernels:
                return kernels.head_loss(hidden, weight, targets, 16, scored)
            return ops.cross_entropy(F.linear(hidden, weight)[:, :scored].float(), targets).sum()

    targets = torch.randint(known_ids, (40,), generator=generator).index_fill(0, torch.arange(3), ops.IGNORE).to(device)
    head = random(40, 16), random(config.vocab_size, 16, dtype=torch.float32)
    run("the loss", loss, *head)
    with torch.no_grad():
        results["the validation loss"] = loss(*head, known_ids)
    cos, sin = random(2, 8, 1, config.head_width // 2 * 2, dtype=torch.float32).detach()
    rotate = kernels.Rotate.apply if kernels else ops.rotate_pairs
    for heads in {config.n_head, config.kv_heads}:
        run(f"RoPE on {heads} heads", lambda x: rotate(x, cos, sin), random(2, 8, heads, cos.size(-1)))
    run("SwiGLU", kernels.SwiGLU.apply if kernels else lambda g, u: F.silu(g) * u, random(1600), random(1600))
    return results


def prove_kernels(config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Lets ops.py use our GPU kernels if they compile, and give the results of plain PyTorch on this device."""
    expected = kernel_results(None, config, known_ids, device, dtype)
    try:
        import gpu_kernels  # which needs Triton

        found = kernel_results(gpu_kernels, config, known_ids, device, dtype)
    except Exception as error:  # Triton raises many kinds, as when there is no C compiler
        say(f"training without our GPU kernels, which is slower but gives the same model: {first_line(error)}")
        return False
    for name, value in found.items():
        if differs(value.nan_to_num(1e30), expected[name], 0.02 if value.dim() else 1e-3):
            say(f"training without our GPU kernels, since they and PyTorch disagree on {name}")
            return False
    ops.PROVEN_KERNELS[device.type, dtype] = gpu_kernels
    return True


# Kept for programs that were written against an earlier version.


def has_unused_parameters(model: GPT) -> bool:
    ids = fixed_ids(model, 8)
    with leaving_no_trace(model):
        model(ids, ids)[1].backward()
        return any(p.requires_grad and p.grad is None for p in model.parameters())


def set_loss_chunk(model: GPT, tokens: int) -> None:
    model.loss_chunk = tokens
