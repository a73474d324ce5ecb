"""Faster versions of a model's smallest parts: a product, a norm, RoPE, the gate, and attention's one kernel.

`swap` changes each such module's class to a subclass, so its weights and its hooks stay as they are. Each computes what
the plain one does, within rounding. Whatever lies between the leaves is always run as model.py has it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import model
from gptkiln.device import cpu, runtime, tracing


def own(name: str) -> type:
    """One of model.py's classes. If you have removed it, this is a class that no module has."""
    return getattr(model, name, type(name, (nn.Module,), {}))


def cast_once(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. When several layers read one tensor, autocast would make and keep a copy of it for each."""
    if x.dtype == dtype or torch.compiler.is_compiling() or x.is_inference() or (x.is_leaf and x.requires_grad):
        return x.to(dtype)
    key = (dtype, x._version, torch.is_grad_enabled())
    if vars(x).get("cast_for") != key:
        vars(x).update(cast_for=key, cast=x.to(dtype))
    return vars(x)["cast"]


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, tracing.Symbol):
            return super().forward(x)
        if dtype := runtime.autocast_dtype(x.device):
            return super().forward(cast_once(x, dtype) if x.is_cuda else x)
        return cpu.linear(x, self.weight, self.bias) if cpu.is_eager(x) else super().forward(x)


class CentredHead(nn.Linear):
    """A 16-bit head for inference, which gives float32 logits.

    GPT-2's logits lie near -100, where bfloat16 steps by 0.5 and the likeliest tokens often tie. What they all share,
    the product with the head's mean row, is therefore taken apart and added in float32.
    """

    centred: Tensor
    mean_row: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.centred, self.bias) + x.float() @ self.mean_row[:, None]


def centre_head(whole: model.GPT, exact: Tensor) -> None:
    """`exact` is the head's weight before any rounding. The parameter stays as it is: it may be the embedding too."""
    head: Any = whole.head
    if type(head) is Linear and exact.shape == head.weight.shape:
        head.__class__ = CentredHead  # type: ignore[assignment]
        mean_row = exact.mean(0, dtype=torch.float32)
        head.centred = torch.cat([(rows - mean_row).to(head.weight) for rows in exact.split(4096)])
        head.mean_row = mean_row.to(head.weight.device)


class RMSNorm(nn.RMSNorm):
    """Computed in its input's dtype, and with a shorter backward pass on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None or self.weight.dim() != 1 or self.eps is None:
            return super().forward(x)
        weight = self.weight.to(x.dtype)
        with runtime.without_autocast(x.device):
            if x.requires_grad and cpu.is_eager(x):
                return cpu.ShortRMSNorm.apply(x, weight, self.eps)
            return F.rms_norm(x, weight.shape, weight, self.eps)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """What gpu_kernels.Rotate computes."""
    first, second = x.chunk(2, -1)
    partners = torch.cat([second, first], -1)
    return torch.addcmul(x * cos.to(x.dtype), partners, sin.to(x.dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """What gpu_kernels.SwiGLU computes."""
    return F.silu(gate) * up


class WithKernel(nn.Module):
    """In an eager training step, runs a kernel in place of `forward`, for as long as that is seen to be `reference`."""

    reference: Callable[..., Tensor]
    fits: Callable[..., bool]  # whether the kernel takes these inputs
    kernel: Any = None  # routes.py sets these two, once the kernel has been checked
    proven_for: tuple[str, torch.dtype] | None = None

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        if not torch.compiler.is_compiling() and self.kernel and not named and inputs[0].requires_grad:
            if tracing.operands_if_same(super().forward, self.reference, len(inputs)) is None:
                self.kernel = None
            elif (inputs[0].device.type, inputs[0].dtype) == self.proven_for and self.fits(*inputs):
                return self.kernel.apply(*inputs)
        return super().forward(*inputs, **named)


class RoPE(WithKernel, own("RoPE")):  # type: ignore[misc]
    reference = staticmethod(rotate_pairs)

    def fits(self, x: Tensor, *tables: Tensor) -> bool:
        shapes = ((x.size(1), 1, x.size(3)), (*x.shape[:2], 1, x.size(3))) if x.dim() == 4 else ()
        return tables[0].shape == tables[1].shape in shapes and not any(table.requires_grad for table in tables)


class Activation(WithKernel, own("Activation")):  # type: ignore[misc]
    reference = staticmethod(swiglu)

    def fits(self, x: Tensor, *more: Tensor) -> bool:
        return (x.shape, x.dtype) == (more[0].shape, more[0].dtype)


class Replacing(TorchFunctionMode):
    """While it lasts, a call of one of PyTorch's functions goes to a stand-in that takes the same arguments."""

    def __init__(self, function: Callable[..., Tensor], stand_in: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function, self.stand_in = function, stand_in

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return (self.stand_in if function is self.function else function)(*arguments, **named or {})


def attention_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns float32 on a CPU, whose fused attention is slower in 16 bits."""
    return torch.float32 if device.type == "cpu" else dtype


def fuses_shared_heads(q: Tensor, masked: bool) -> bool:
    """Whether a fused kernel takes grouped-query attention. On CUDA, only the flash kernel is sure to."""
    if not q.is_cuda or masked:
        return not q.is_cuda
    shared = q[:, :1]
    return torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(q, shared, shared, None, 0.0, True, True)
    )


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any, **named: Any) -> Tensor:
    """`F.scaled_dot_product_attention`, with its inputs in the form for which this device has a fast kernel."""
    given = runtime.autocast_dtype(query.device) or query.dtype
    dtype = attention_dtype(query.device, given)
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = cast_once(attn_mask, dtype)
    if named.get("enable_gqa") and not fuses_shared_heads(q, masked=attn_mask is not None):
        k, v = (t.repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (k, v))
        named["enable_gqa"] = False
    with runtime.without_autocast(q.device):
        return F.scaled_dot_product_attention(q, k, v, attn_mask, *more, **named).to(given)


class Attention(own("Attention")):  # type: ignore[misc]
    """Runs model.py's own `forward`, and changes only how its call of fused attention is made, where that matters."""

    def forward(self, x: Tensor, *more: Any, **named: Any) -> Tensor:
        dtype = runtime.autocast_dtype(x.device) or x.dtype
        may_not_fuse = x.is_cuda and self.config.kv_heads < self.config.n_head
        if dtype == attention_dtype(x.device, dtype) and not may_not_fuse:
            return super().forward(x, *more, **named)
        with Replacing(F.scaled_dot_product_attention, attention):
            return super().forward(x, *more, **named)


FASTER = {leaf.__bases__[-1]: leaf for leaf in (Linear, RMSNorm, RoPE, Activation, Attention)}


def swap(whole: model.GPT) -> model.GPT:
    """Puts the faster leaves into a model. A subclass of your own is left as it is."""
    for module in whole.modules():
        module.__class__ = FASTER.get(type(module), type(module))
    return whole
