"""Triton kernels for the three parts of an eager training step that move the most memory: the loss, RoPE and SwiGLU.

Each kernel computes the same as a reference function in fused_ops.py or chunks.py, but with fewer passes over memory.
When a run starts, kernel_checks.py compares the kernels with their references on the GPU, and the kernels are used only
if they agree. The arithmetic is float32.

Shapes: B sequences, T tokens, H heads, D = a head's width.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gptkiln.device import chunks, fused_ops, runtime
from gptkiln.device.cpu import first_order

ELEMENTS_PER_PROGRAM = 1024  # the block size of the element-wise kernels


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores one token's loss and, if WITH_GRADIENT is set, overwrites the token's logits with their gradient.

    Each token has WIDTH logits, of which those from VOCAB_SIZE on are padding. A negative target is ignored.
    """
    row = tl.program_id(0).to(tl.int64)  # a chunk can have over 2^31 logits
    logits += row * WIDTH
    target = tl.load(targets + row)
    is_target = target >= 0

    # One pass finds both the largest logit and the sum of exponentials, by rescaling the sum as the largest grows.
    largest = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < VOCAB_SIZE, float("-inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(x, 0))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(x - new_largest), 0)
        largest = new_largest
    target_logit = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)
    tl.store(losses + row, tl.where(is_target, largest - target_logit + tl.log(total), 0.0))

    if WITH_GRADIENT:
        tl.debug_barrier()  # every thread must have read the target's logit before any thread overwrites it
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(logits + columns, columns < VOCAB_SIZE, float("-inf")).to(tl.float32)
            gradient = tl.exp(x - largest) / total - (columns == target).to(tl.float32)
            tl.store(logits + columns, tl.where(is_target, gradient, 0.0), columns < WIDTH)


def add_matmul(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Adds `left @ right` to a float32 `total` in place, with no rounding to 16 bits. `is_first` overwrites `total`."""
    dtype_kwargs: dict[str, Any] = {} if left.dtype == torch.float32 else {"out_dtype": torch.float32}
    torch.addmm(total, left, right, beta=0 if is_first else 1, out=total, **dtype_kwargs)


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunk_size: int, vocab_size: int | None = None
) -> Tensor:
    """The summed cross-entropy of `linear(hidden, weight)[..., :vocab_size]`, `chunk_size` tokens at a time.

    The kernel reads a chunk's logits twice and overwrites them with their gradient. The gradients of `hidden` and
    `weight` are computed from that right away, so the logits are never copied or kept for the backward pass.
    """
    hidden = hidden.flatten(0, -2)
    targets = targets.flatten().contiguous()
    vocab_size = vocab_size or len(weight)
    dtype = runtime.autocast_dtype(hidden.device) or weight.dtype
    needs_hidden_grad = hidden.requires_grad and torch.is_grad_enabled()
    needs_weight_grad = weight.requires_grad and torch.is_grad_enabled()

    with torch.no_grad(), runtime.without_autocast(hidden.device):
        x = hidden.to(dtype)
        head_weight = fused_ops.pad_rows(weight.to(dtype))
        padded_vocab_size = len(head_weight)
        block = min(4096, triton.next_power_of_2(padded_vocab_size))
        grads = {}
        if needs_hidden_grad:
            grads[hidden] = torch.empty_like(x)
        if needs_weight_grad:
            grads[weight] = head_weight.new_empty(head_weight.shape, dtype=torch.float32)
        losses = x.new_empty(len(x), dtype=torch.float32)
        logits_buffer = x.new_empty(min(chunk_size, len(x)), padded_vocab_size)

        for start in range(0, len(x), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = torch.mm(x[chunk], head_weight.T, out=logits_buffer[: len(x) - start])
            cross_entropy_kernel[(len(logits),)](
                logits, targets[chunk], losses[chunk], padded_vocab_size, vocab_size, bool(grads), block, num_warps=8
            )
            # `logits` now holds the gradient of the loss with respect to the logits.
            if needs_hidden_grad:
                torch.mm(logits, head_weight, out=grads[hidden][chunk])
            if needs_weight_grad:
                add_matmul(grads[weight], logits.T, x[chunk], is_first=start == 0)

    unpadded_grads = [grad[: len(tensor)] for tensor, grad in grads.items()]
    return chunks.WithKnownGradients.apply(losses.sum(), unpadded_grads, *grads)


@triton.jit(do_not_specialize=["angle_rows", "is_backward"])  # so that one compilation serves every call
def rotate_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    angle_rows: tl.int32,
    is_backward: tl.int32,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Applies RoPE to all the heads of one token. The backward pass only exchanges the two halves of `sin`.

    `cos` and `sin` each have `angle_rows` rows, which is T or B * T. HALF is D / 2: channel i is paired with channel i
    + HALF. HEADS_BLOCK and HALF_BLOCK are HEADS and HALF, rounded up to powers of two.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, HEADS_BLOCK)[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    offsets = (token * HEADS + head) * 2 * HALF + pair
    in_bounds = (head < HEADS) & (pair < HALF)
    angle_offsets = token % angle_rows * 2 * HALF + pair
    for half_index in tl.static_range(2):
        value = tl.load(x + offsets + half_index * HALF, in_bounds).to(tl.float32)
        partner = tl.load(x + offsets + (1 - half_index) * HALF, in_bounds).to(tl.float32)
        cosine = tl.load(cos + angle_offsets + half_index * HALF, pair < HALF)
        sine = tl.load(sin + angle_offsets + (half_index ^ is_backward) * HALF, pair < HALF)
        tl.store(out + offsets + half_index * HALF, value * cosine + partner * sine, in_bounds)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    """Applies RoPE to a (B, T, H, D) tensor or, with `is_backward`, turns the output's gradient into the input's."""
    B, T, H, D = x.shape
    x = x.contiguous()
    out = torch.empty_like(x)
    blocks = (triton.next_power_of_2(H), triton.next_power_of_2(D // 2))
    rotate_kernel[(B * T,)](x, cos, sin, out, cos.numel() // D, int(is_backward), H, D // 2, *blocks)
    return out


class Rotate(torch.autograd.Function):
    """`fused_ops.rotate_pairs` (RoPE) for (B, T, H, D) inputs and constant cos and sin of (T, 1, D) or (B, T, 1, D)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos = cos.contiguous()
        sin = sin.contiguous()
        ctx.save_for_backward(cos, sin)
        return rotated(x, cos, sin, is_backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotated(grad, cos, sin, is_backward=True), None, None


@triton.jit
def swiglu_kernel(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + offsets, offsets < count).to(tl.float32)
    u = tl.load(up + offsets, offsets < count).to(tl.float32)
    tl.store(out + offsets, g * tl.sigmoid(g) * u, offsets < count)


@triton.jit
def swiglu_backward_kernel(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + offsets, offsets < count).to(tl.float32)
    u = tl.load(up + offsets, offsets < count).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    grad_times_sigmoid = tl.load(grad + offsets, offsets < count).to(tl.float32) * sigmoid
    tl.store(gate_grad + offsets, grad_times_sigmoid * u * (1 + g * (1 - sigmoid)), offsets < count)
    tl.store(up_grad + offsets, grad_times_sigmoid * g, offsets < count)


class SwiGLU(torch.autograd.Function):
    """`F.silu(gate) * up`. It keeps only its inputs for the backward pass, which saves memory too."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.contiguous()
        up = up.contiguous()
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        swiglu_kernel[(triton.cdiv(out.numel(), ELEMENTS_PER_PROGRAM),)](
            gate, up, out, out.numel(), ELEMENTS_PER_PROGRAM
        )
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = torch.empty_like(gate)
        up_grad = torch.empty_like(up)
        grid = (triton.cdiv(grad.numel(), ELEMENTS_PER_PROGRAM),)
        swiglu_backward_kernel[grid](
            grad.contiguous(), gate, up, gate_grad, up_grad, grad.numel(), ELEMENTS_PER_PROGRAM
        )
        return gate_grad, up_grad
