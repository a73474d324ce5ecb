"""Builds cpu_kernels.c, and makes its functions differentiable: the loss, RMSNorm, RoPE, SwiGLU and attention.

Each kernel computes the same as a reference in ordinary PyTorch. When a run starts, kernel_checks.py compares the
kernels with their references, and the kernels are used only if they agree. Building the C file takes under a second,
whereas torch.compile takes most of a minute and gives a slower training step.

Shapes: B sequences, T tokens, H heads, D = a head's width.
"""

import ctypes
import math
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptkiln.device import chunks, cpu, fused_ops, runtime
from gptkiln.device.cpu import first_order
from model import IGNORE

BLOCK = 32  # the number of queries that attention handles at a time; it must equal BLOCK in the C file
# RMSNorm's weight gradient is added up from this many partial sums. The number is fixed, so that the rounding does not
# depend on the number of threads.
NORM_PARTIAL_SUMS = 64


class Array(ctypes.Structure):
    """A contiguous tensor, as the C file takes it."""

    _fields_ = (("data", ctypes.c_void_p), ("is_bfloat16", ctypes.c_long))


class Sizes(ctypes.Structure):
    """Attention's `Sizes` struct in the C file: B, T, H, the key/value heads, D, and T and D after padding."""

    _fields_ = (("values", ctypes.c_long * 7),)


@cache
def library() -> ctypes.CDLL:
    """Compiles the C file for this machine's CPU, and loads the library, which shares PyTorch's OpenMP threads."""
    options = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        library_path = Path(folder, "cpu_kernels.so")
        command = [*shlex.split(os.environ.get("CC", "gcc")), *options, str(source), "-o", str(library_path), "-lm"]
        if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
            raise RuntimeError("building them needs gcc with OpenMP, which is missing or failed")
        return ctypes.CDLL(str(library_path))


def to_ctypes(value: Any) -> Any:
    if isinstance(value, Tensor):
        assert value.is_cpu and value.is_contiguous() and value.dtype in (*runtime.CPU_KERNEL_DTYPES, torch.int64)
        return Array(value.data_ptr(), value.dtype == torch.bfloat16)
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, int):
        return ctypes.c_long(value)
    return value


def call(name: str, *args: Any) -> None:
    """Calls a function of the C file, and passes the number of threads as its first argument."""
    function = getattr(library(), name)
    function(*map(to_ctypes, (torch.get_num_threads(), *args)))


def scratch(float_count: int) -> Tensor:
    """Returns uninitialised working memory, with `float_count` floats for each thread."""
    return torch.empty(torch.get_num_threads(), float_count, dtype=torch.float32)


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, chunk_size: int, vocab_size: int | None = None
) -> Tensor:
    """The summed cross-entropy of `linear(hidden, weight)[..., :vocab_size]`, `chunk_size` tokens at a time.

    The kernel overwrites a chunk's logits with their gradient while they are still in the CPU's cache. The gradients of
    `hidden` and `weight` are computed from that right away, so no logits are kept for the backward pass.
    """
    hidden = hidden.flatten(0, -2)
    targets = targets.flatten().long()
    padded_vocab_size = len(weight)
    vocab_size = vocab_size or padded_vocab_size
    is_target = targets != IGNORE
    if not is_target.all():
        hidden = hidden[is_target]
        targets = targets[is_target]
    if ((targets < 0) | (targets >= vocab_size)).any():
        raise IndexError("a target is outside of the vocabulary")

    dtype = runtime.autocast_dtype(hidden.device) or weight.dtype
    needing_grad = [t for t in (hidden, weight) if t.requires_grad and torch.is_grad_enabled()]
    with torch.no_grad(), runtime.without_autocast(hidden.device):
        x = hidden.to(dtype)
        head_weight = fused_ops.cast_if_constant(weight, dtype).to(dtype)
        targets = targets.contiguous()
        losses = torch.empty(len(x), dtype=torch.float32)
        grads = {t: torch.zeros_like(t) for t in needing_grad}

        for start in range(0, len(x), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = cpu.linear(x[chunk], head_weight, None).contiguous()
            sizes = (len(logits), padded_vocab_size, vocab_size)
            call(
                "cross_entropy",
                logits,
                targets[chunk],
                losses[chunk],
                scratch(padded_vocab_size + BLOCK),
                *sizes,
                bool(grads),
            )
            # `logits` now holds the gradient of the loss with respect to the logits.
            if hidden in grads:
                grads[hidden][chunk] = cpu.linear(logits, head_weight.T, None)
            if weight in grads:
                grads[weight] += cpu.weight_gradient(logits, x[chunk])
    return chunks.WithKnownGradients.apply(losses.sum(), list(grads.values()), *grads)


class RMSNorm(torch.autograd.Function):
    """`F.rms_norm` over the last dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        weight = weight.contiguous()
        row_count = x.shape[:-1].numel()
        out = torch.empty_like(x)
        inverse_rms = torch.empty(row_count, dtype=torch.float32)
        call("rms_norm", x, weight, out, inverse_rms, row_count, x.size(-1), float(eps))
        ctx.save_for_backward(x, weight, inverse_rms)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        partial_sums = inverse_rms.new_zeros(NORM_PARTIAL_SUMS, len(weight))
        sizes = (len(inverse_rms), len(weight), NORM_PARTIAL_SUMS)
        call("rms_norm_backward", grad.contiguous(), x, weight, inverse_rms, x_grad, partial_sums, *sizes)
        return x_grad, partial_sums.sum(0), None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    """Applies RoPE to a (B, T, H, D) tensor or, with `is_backward`, turns the output's gradient into the input's."""
    B, T, H, D = x.shape
    x = x.contiguous()
    out = torch.empty_like(x)
    call("rotate", x, cos, sin, out, B * T, cos.numel() // D, H, D // 2, is_backward)
    return out


class Rotate(torch.autograd.Function):
    """`fused_ops.rotate_pairs` (RoPE) for (B, T, H, D) inputs and constant cos and sin of (T, 1, D) or (B, T, 1, D)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos = cos.float().contiguous()
        sin = sin.float().contiguous()
        ctx.save_for_backward(cos, sin)
        return rotated(x, cos, sin, is_backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotated(grad, cos, sin, is_backward=True), None, None


class SwiGLU(torch.autograd.Function):
    """`F.silu(gate) * up`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.contiguous()
        up = up.contiguous()
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        call("swiglu", gate, up, out, gate.numel())
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = torch.empty_like(gate)
        up_grad = torch.empty_like(up)
        call("swiglu_backward", grad.contiguous(), gate, up, gate_grad, up_grad, gate.numel())
        return gate_grad, up_grad


def attention_scratch_and_sizes(q: Tensor, k: Tensor) -> tuple[Tensor, int, Sizes]:
    """Returns the last three arguments of the C attention functions: scratch memory, its size per thread, and Sizes."""
    B, T, H, D = q.shape
    padded_length = BLOCK * math.ceil(T / BLOCK)
    padded_width = BLOCK * math.ceil(D / BLOCK)
    # The backward pass needs the most: for one head, six (T, D) matrices and two (T, BLOCK) matrices of scores.
    float_count = padded_length * (6 * padded_width + 2 * BLOCK)
    return scratch(float_count), float_count, Sizes((B, T, H, k.size(2), D, padded_length, padded_width))


class CausalAttention(torch.autograd.Function):
    """Causal attention with no further mask, on (B, H, T, D) tensors. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # model.py's q, k and v are already laid out as (B, T, H, D) in memory, so this copies nothing.
        q, k, v = (t.transpose(1, 2).contiguous() for t in (q, k, v))
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        call("attention", q, k, v, out, *attention_scratch_and_sizes(q, k))
        return out.transpose(1, 2)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        grads = [torch.empty_like(t) for t in (q, k, v)]
        call(
            "attention_backward", grad.transpose(1, 2).contiguous(), q, k, v, *grads, *attention_scratch_and_sizes(q, k)
        )
        return tuple(t.transpose(1, 2) for t in grads)
