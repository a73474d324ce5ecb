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
NORM_PARTS = 64  # whose sums make the gradient of a norm's weight


class Array(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("is_bfloat16", ctypes.c_long))


class Sizes(ctypes.Structure):
    _fields_ = (("values", ctypes.c_long * 7),)


@cache
def library() -> ctypes.CDLL:
    """Compiles for this very CPU. The threads are PyTorch's, whose OpenMP library is loaded already."""
    options = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), Path(folder, "cpu_kernels.so")
        command = [*shlex.split(os.environ.get("CC", "gcc")), *options, str(source), "-o", str(built), "-lm"]
        if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
            raise RuntimeError("they are built with gcc and OpenMP, which do not work here")
        return ctypes.CDLL(str(built))


def call(name: str, *arguments: Any) -> None:
    def for_c(value: Any) -> Any:
        if isinstance(value, Tensor):
            assert value.is_cpu and value.is_contiguous() and value.dtype in (*runtime.CPU_KERNEL_DTYPES, torch.int64)
            return Array(value.data_ptr(), value.dtype == torch.bfloat16)
        if isinstance(value, float):
            return ctypes.c_double(value)
        return ctypes.c_long(value) if isinstance(value, int) else value

    getattr(library(), name)(*map(for_c, (torch.get_num_threads(), *arguments)))


def scratch(floats: int) -> Tensor:
    """Working memory of this size for each thread."""
    return torch.empty(torch.get_num_threads(), floats, dtype=torch.float32)


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, rows: int, vocab_size: int | None = None) -> Tensor:
    """The summed cross-entropy of `linear(hidden, weight)[..., :vocab_size]`, taken `rows` tokens at a time.

    A chunk's logits are overwritten by their gradient while they are in the cache, and then go into the backward pass.
    """
    hidden, targets, width = hidden.flatten(0, -2), targets.flatten().long(), len(weight)
    if not (is_target := targets != IGNORE).all():
        hidden, targets = hidden[is_target], targets[is_target]
    if ((targets < 0) | (targets >= (vocab_size or width))).any():
        raise IndexError("a target is outside of the vocabulary")
    dtype = runtime.autocast_dtype(hidden.device) or weight.dtype
    learning = [t for t in (hidden, weight) if t.requires_grad and torch.is_grad_enabled()]
    with torch.no_grad(), runtime.without_autocast(hidden.device):
        x, head, targets = hidden.to(dtype), fused_ops.cast_if_constant(weight, dtype).to(dtype), targets.contiguous()
        losses, grads = torch.empty(len(x), dtype=torch.float32), {t: torch.zeros_like(t) for t in learning}
        for chunk in (slice(first, first + rows) for first in range(0, len(x), rows)):
            logits = cpu.linear(x[chunk], head, None).contiguous()
            sizes = (len(logits), width, vocab_size or width, bool(learning))
            call("cross_entropy", logits, targets[chunk], losses[chunk], scratch(width + BLOCK), *sizes)
            if hidden in grads:
                grads[hidden][chunk] = cpu.linear(logits, head.T, None)
            if weight in grads:
                grads[weight] += cpu.weight_gradient(logits, x[chunk])
    return chunks.WithKnownGradients.apply(losses.sum(), list(grads.values()), *grads)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight, rows = x.contiguous(), weight.contiguous(), x.shape[:-1].numel()
        out, scales = torch.empty_like(x), torch.empty(rows, dtype=torch.float32)
        call("rms_norm", x, weight, out, scales, rows, x.size(-1), float(eps))
        ctx.save_for_backward(x, weight, scales)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        x_grad, parts = torch.empty_like(x), scales.new_zeros(NORM_PARTS, len(weight))
        sizes = (len(scales), len(weight), NORM_PARTS)
        call("rms_norm_backward", grad.contiguous(), x, weight, scales, x_grad, parts, *sizes)
        return x_grad, parts.sum(0), None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
    x, (B, T, H, D) = x.contiguous(), x.shape
    call("rotate", x, cos, sin, out := torch.empty_like(x), B * T, cos.numel() // D, H, D // 2, is_backward)
    return out


class Rotate(torch.autograd.Function):
    """`fused_ops.rotate_pairs` for (B, T, H, D) inputs, with constant tables of (T, 1, D) or (B, T, 1, D)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(*(tables := (cos.float().contiguous(), sin.float().contiguous())))
        return rotated(x, *tables, is_backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotated(grad, cos, sin, is_backward=True), None, None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate := gate.contiguous(), up := up.contiguous())
        call("swiglu", gate, up, out := torch.empty_like(gate), gate.numel())
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        call("swiglu_backward", grad.contiguous(), gate, up, *grads, gate.numel())
        return grads


def attention_memory(q: Tensor, k: Tensor) -> tuple[Tensor, int, Sizes]:
    """The last arguments of both passes. The backward one holds six copies of a head, and two blocks of scores."""
    B, T, H, D = q.shape
    length, width = (BLOCK * math.ceil(size / BLOCK) for size in (T, D))
    floats = length * (6 * width + 2 * BLOCK)
    return scratch(floats), floats, Sizes((B, T, H, k.size(2), D, length, width))


class CausalAttention(torch.autograd.Function):
    """Attention with no mask but the causal one, on (B, H, T, D) tensors. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2).contiguous() for t in (q, k, v))  # as they already lie in memory
        ctx.save_for_backward(q, k, v)
        call("attention", q, k, v, out := torch.empty_like(q), *attention_memory(q, k))
        return out.transpose(1, 2)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        grads = [torch.empty_like(t) for t in (q, k, v)]
        call("attention_backward", grad.transpose(1, 2).contiguous(), q, k, v, *grads, *attention_memory(q, k))
        return tuple(t.transpose(1, 2) for t in grads)
