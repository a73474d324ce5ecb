"""Speed-ups for CPUs: faster matmuls, and faster backward passes for RMSNorm and cross-entropy.

PyTorch has two libraries for matmuls on a CPU: MKL, which is the default for float32, and oneDNN, which it calls
`mkldnn`. What is faster on one vendor's cores can be slower on another's: on an Intel Xeon, `single_token_linear` takes
twice as long as `F.linear`. So each matmul in this file is used only on the kind of CPU where it was measured to be
faster.
"""

import ctypes
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model import IGNORE


def is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return "AuthenticAMD" in platform.processor()
    with info.open("rb") as file:
        return b"AuthenticAMD" in file.read(1000)


def has_slow_blas() -> bool:
    """Whether this is an AMD CPU with AVX-512, where MKL's float32 matmuls have about half of oneDNN's speed."""
    return is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


# These are constants, so that torch.compile can trace the code that reads them.
IS_AMD = is_amd()
HAS_SLOW_BLAS = has_slow_blas()


def has_fast_paths(x: Tensor) -> bool:
    """Whether this file's fast paths apply to `x`. They do not under torch.compile, which generates faster code."""
    return x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling()


def reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which would cause page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold_option = -1  # M_TRIM_THRESHOLD in malloc.h
        mmap_threshold_option = -3  # M_MMAP_THRESHOLD in malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold_option, 2**25)  # the largest value that glibc allows
        ctypes.CDLL(None).mallopt(trim_threshold_option, 2**30)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by whichever matmul is fastest on this CPU."""
    is_single_token = x.numel() == x.size(-1)
    if is_single_token and not torch.is_grad_enabled() and IS_AMD and has_fast_paths(x):
        return single_token_linear(x, weight, bias)
    if not is_onednn_faster(x):
        return F.linear(x, weight, bias)
    # The reshaping is outside of OneDNNLinear, since autograd forbids in-place changes to a view that a custom Function
    # returns.
    return OneDNNLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def is_onednn_faster(x: Tensor) -> bool:
    """Whether oneDNN is faster than `F.linear` for this input. That takes at least 512 tokens."""
    return x.shape[:-1].numel() >= 512 and x.dtype == torch.float32 and HAS_SLOW_BLAS


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN's `F.linear`, with no gradient. It reads a transposed weight in place, but copies a transposed x."""
    if torch.compiler.is_compiling():  # torch.compile supports `_linear_pointwise` only with constant weights
        return onednn_linear_op(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@torch.library.custom_op("gptkiln::linear", mutates_args=())
def onednn_linear_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's linear as a custom operator, which torch.compile calls without looking inside."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


onednn_linear_op.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Returns a linear layer's weight gradient, from its (N, outputs) output gradient and its (N, inputs) input."""
    if not is_onednn_faster(x):
        return grad.T @ x
    grad = grad.contiguous()
    x = x.contiguous()
    if grad.size(1) <= x.size(1):  # oneDNN copies its first argument, so the smaller matrix goes first
        return onednn_linear(grad.T, x.T)
    return onednn_linear(x.T, grad.T).T


def single_token_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for one token. Memory bandwidth limits its speed, so every core should read a part of the weight."""
    if x.dtype != torch.float32:  # PyTorch's own matrix-vector kernel has twice the speed of oneDNN's
        with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            return F.linear(x, weight, bias)
    # MKL runs a single matrix-vector product on one core, but runs a batch of products on all the cores. So the
    # weight's rows are split into a batch, with one equal part for each thread.
    part_count = min(torch.get_num_threads(), len(weight))
    batched_rows = len(weight) // part_count * part_count
    weight_parts = weight[:batched_rows].view(part_count, -1, x.size(-1))
    y = torch.bmm(weight_parts, x.reshape(1, -1).T.expand(part_count, -1, 1)).view(-1)
    if batched_rows < len(weight):
        y = torch.cat([y, weight[batched_rows:] @ x.flatten()])
    return (y if bias is None else y + bias).view(*x.shape[:-1], -1)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a hand-written `backward`, so that an attempt to take a second derivative raises an error."""

    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the fast paths have no second derivative; use create_graph on a plain GPT")
        return backward(*args)

    return checked


class OneDNNLinear(torch.autograd.Function):
    """`F.linear` for an x of shape (N, in_features), with oneDNN's matmuls in the forward and backward passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, None if bias is None else bias.contiguous())

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        return (
            onednn_linear(grad, weight.T) if needs_x_grad else None,
            weight_gradient(grad, x) if needs_weight_grad else None,
            grad.sum(0) if needs_bias_grad else None,
        )


class FastRMSNorm(torch.autograd.Function):
    """RMSNorm with a hand-written backward pass, which on a CPU takes far fewer operations than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        l2_norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse_rms = l2_norm.square_().div_(x.size(-1)).add_(eps).rsqrt_().to(x.dtype)
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = x * inverse_rms
        grad_times_normed = grad * normed
        # Scaling x does not change the output, so the gradient's component in the direction of x is subtracted.
        along_x = (grad_times_normed @ weight)[..., None].to(x.dtype)
        x_grad = torch.addcmul(grad * weight, normed, along_x, value=-1 / x.size(-1)).mul_(inverse_rms)
        return x_grad, grad_times_normed.flatten(0, -2).sum(0), None


class FastCrossEntropy(torch.autograd.Function):
    """Cross-entropy with a hand-written backward pass, so that each logit is exponentiated once and not twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        probs = logits.softmax(-1)
        is_target = targets != IGNORE
        targets = (targets * is_target)[:, None]
        ctx.save_for_backward(probs, is_target, targets)
        # The target's probability may round to zero, but the largest probability cannot. So the loss is computed as
        # (largest logit - target's logit) - log(largest probability), which equals -log(target's probability).
        logit_gap = logits.amax(-1) - logits.gather(1, targets)[:, 0]
        return torch.where(is_target, logit_gap - probs.amax(-1).log(), 0)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        probs, is_target, targets = ctx.saved_tensors
        grad = (grad * is_target)[:, None]
        return (probs * grad).scatter_add_(1, targets, -grad), None  # the softmax, minus the target's one-hot vector
