"""Builds cpu_kernels.c, and makes its functions differentiable: the loss, RMSNorm, RoPE, SwiGLU and attention.

Each computes what a plain function in fused_ops.py or chunks.py does. kernel_checks.py compares the two as a run
starts, and only then are these used. The build takes under a second, where torch.compile takes most of a minute for a
slower step.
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

BLOCK = 32  # as in the C file
NORM_PARTS = 64  # a norm's weight gradient is summed in this many parts, whatever the number of threads


class Array(ctypes.Structure):
    """A contiguous tensor, as the C file takes it."""

    _fields_ = (("data", ctypes.c_void_p), ("is_bfloat16", ctypes.c_long))


class Sizes(ctypes.Structure):
    """The sizes of attention, in the order of the C file's struct."""

    _fields_ = (("values", ctypes.c_long * 7),)


@cache
def library() -> ctypes.CDLL:
    """Compiles the C file for this very CPU, and loads it. It shares PyTorch's OpenMP threads."""
    options = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        built = Path(folder, "cpu_kernels.so")
        command = [*shlex.split(os.environ.get("CC", "gcc")), *options, str(source), "-o", str(built), "-lm"]
        if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
            raise RuntimeError("they are built with gcc and OpenMP, which do not work here")
        return ctypes.CDLL(str(built))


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
    """Calls a function of the C file. The first argument of each is the number of threads."""
    function = getattr(library(), name)
    function(*map(to_ctypes, (torch.get_num_threads(), *args)))


def scratch(floats: int) -> Tensor:
    """Returns working memory of this size for each thread."""
    return torch.empty(torch.get_num_threads(), floats, dtype=torch.float32)


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, rows: int, vocab_size: int | None = None) -> Tensor:
    """The summed cross-entropy of `linear(hidden, weight)[..., :vocab_size]`, computed `rows` tokens at a time.

    A chunk's logits are overwritten by their gradient while they are in the cache, and then go into the backward pass.
    """
    hidden = hidden.flatten(0, -2)
    targets = targets.flatten().long()
    width = len(weight)
    vocab_size = vocab_size or width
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
        head = fused_ops.cast_if_constant(weight, dtype).to(dtype)
        targets = targets.contiguous()
        losses = torch.empty(len(x), dtype=torch.float32)
        grads = {t: torch.zeros_like(t) for t in needing_grad}

        for first in range(0, len(x), rows):
            chunk = slice(first, first + rows)
            logits = cpu.linear(x[chunk], head, None).contiguous()
            sizes = (len(logits), width, vocab_size)
            call("cross_entropy", logits, targets[chunk], losses[chunk], scratch(width + BLOCK), *sizes, bool(grads))
            # `logits` now holds their gradient.
            if hidden in grads:
                grads[hidden][chunk] = cpu.linear(logits, head.T, None)
            if weight in grads:
                grads[weight] += cpu.weight_gradient(logits, x[chunk])
    return chunks.WithKnownGradients.apply(losses.sum(), list(grads.values()), *grads)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        weight = weight.contiguous()
        rows = x.shape[:-1].numel()
        out = torch.empty_like(x)
        scales = torch.empty(rows, dtype=torch.float32)
        call("rms_norm", x, weight, out, scales, rows, x.size(-1), float(eps))
        ctx.save_for_backward(x, weight, scales)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        parts = scales.new_zeros(NORM_PARTS, len(weight))
        sizes = (len(scales), len(weight), NORM_PARTS)
        call("rms_norm_backward", grad.contiguous(), x, weight, scales, x_grad, parts, *sizes)
        return x_grad, parts.sum(0), None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    B, T, H, D = x.shape
    x = x.contiguous()
    out = torch.empty_like(x)
    call("rotate", x, cos, sin, out, B * T, cos.numel() // D, H, D // 2, is_backward)
    return out


class Rotate(torch.autograd.Function):
    """`fused_ops.rotate_pairs` for (B, T, H, D) inputs, with a constant cos and sin of (T, 1, D) or (B, T, 1, D)."""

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


def attention_memory(q: Tensor, k: Tensor) -> tuple[Tensor, int, Sizes]:
    """Returns the last arguments of both of attention's passes: the working memory, its size, and the shapes."""
    B, T, H, D = q.shape
    padded_length = BLOCK * math.ceil(T / BLOCK)
    padded_width = BLOCK * math.ceil(D / BLOCK)
    # The backward pass holds six heads and two blocks of scores.
    floats = padded_length * (6 * padded_width + 2 * BLOCK)
    return scratch(floats), floats, Sizes((B, T, H, k.size(2), D, padded_length, padded_width))


class CausalAttention(torch.autograd.Function):
    """Attention with no mask but the causal one, on (B, H, T, D) tensors. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # This is their layout already, so nothing is copied.
        q, k, v = (t.transpose(1, 2).contiguous() for t in (q, k, v))
        ctx.save_for_backward(q, k, v)
        out = torch.empty_like(q)
        call("attention", q, k, v, out, *attention_memory(q, k))
        return out.transpose(1, 2)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        grads = [torch.empty_like(t) for t in (q, k, v)]
        call("attention_backward", grad.transpose(1, 2).contiguous(), q, k, v, *grads, *attention_memory(q, k))
        return tuple(t.transpose(1, 2) for t in grads)
