"""Speed-ups for CPUs: matmuls, and the gradients of RMSNorm and cross-entropy.

What is faster on one vendor's cores can be slower on another's: on an Intel Xeon, `single_token_linear` takes twice as
long as `F.linear`. So each kind of matmul is used only on the kind of CPU where it was measured to win.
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
    """On AMD's cores with AVX-512, MKL multiplies float32 matrices at about half of oneDNN's speed."""
    return is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


# These are constants, so that torch.compile can trace the code that reads them.
IS_AMD = is_amd()
HAS_SLOW_BLAS = has_slow_blas()


def has_fast_paths(x: Tensor) -> bool:
    """Whether this file's fast paths apply to an operation on `x`. Under torch.compile, its own are better."""
    return x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling()


def reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which would cause page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1  # these two are the numbers of options, from malloc.h
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it allows
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by whichever matmul is fastest on this CPU."""
    if x.numel() == x.size(-1) and not torch.is_grad_enabled() and IS_AMD and has_fast_paths(x):
        return single_token_linear(x, weight, bias)
    if not suits_onednn(x):
        return F.linear(x, weight, bias)
    # It is reshaped out here, since a view that a Function has made may not be changed in place.
    return OneDNNLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def suits_onednn(x: Tensor) -> bool:
    return x.shape[:-1].numel() >= 512 and x.dtype == torch.float32 and HAS_SLOW_BLAS


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN's `F.linear`, with no gradient. It reads a transposed weight in place, but copies a transposed x."""
    if torch.compiler.is_compiling():  # the compiler knows this operation only for constant weights
        return opaque_linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@torch.library.custom_op("gptkiln::linear", mutates_args=())
def opaque_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


opaque_linear.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Returns a linear layer's weight gradient, from its (N, outputs) output gradient and its (N, inputs) input."""
    if not suits_onednn(x):
        return grad.T @ x
    grad = grad.contiguous()
    x = x.contiguous()
    if grad.size(1) <= x.size(1):  # the first argument is copied, so it should be the smaller one
        return onednn_linear(grad.T, x.T)
    return onednn_linear(x.T, grad.T).T


def single_token_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for one token. That is limited by memory bandwidth, so it is fastest when every core reads weights."""
    if x.dtype != torch.float32:  # PyTorch's own matrix-vector kernel has twice the speed of oneDNN's
        with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            return F.linear(x, weight, bias)
    # MKL gives one such matmul to one core, and spreads a batch of them over all the cores.
    parts = min(torch.get_num_threads(), len(weight))
    rows = len(weight) // parts * parts
    y = torch.bmm(weight[:rows].view(parts, -1, x.size(-1)), x.reshape(1, -1).T.expand(parts, -1, 1)).view(-1)
    if rows < len(weight):
        y = torch.cat([y, weight[rows:] @ x.flatten()])
    return (y if bias is None else y + bias).view(*x.shape[:-1], -1)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a hand-written `backward`, so that asking for a second derivative raises an error."""

    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the fast paths have no second derivative; use create_graph on a plain GPT")
        return backward(*args)

    return checked


class OneDNNLinear(torch.autograd.Function):
    """`F.linear` for an x of (N, inputs)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, None if bias is None else bias.contiguous())

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            onednn_linear(grad, weight.T) if for_x else None,
            weight_gradient(grad, x) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


class FastRMSNorm(torch.autograd.Function):
    """RMSNorm with a hand-written backward pass, which on a CPU takes far fewer operations than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_().to(x.dtype)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        product = grad * normed
        along_x = (product @ weight)[..., None].to(x.dtype)  # the component along x, which the norm cancels
        x_grad = torch.addcmul(grad * weight, normed, along_x, value=-1 / x.size(-1)).mul_(scale)
        return x_grad, product.flatten(0, -2).sum(0), None


class FastCrossEntropy(torch.autograd.Function):
    """Cross-entropy with a hand-written backward pass, so that each logit is exponentiated once and not twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        probs = logits.softmax(-1)
        is_target = targets != IGNORE
        targets = (targets * is_target)[:, None]
        ctx.save_for_backward(probs, is_target, targets)
        # The target's probability may round to zero. The largest cannot, so the logarithm is taken of that one.
        below_largest = logits.amax(-1) - logits.gather(1, targets)[:, 0]
        return torch.where(is_target, below_largest - probs.amax(-1).log(), 0)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        probs, is_target, targets = ctx.saved_tensors
        grad = (grad * is_target)[:, None]
        return (probs * grad).scatter_add_(1, targets, -grad), None  # the softmax, minus the target's one-hot vector
