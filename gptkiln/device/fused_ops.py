"""Faster versions of a model's smallest parts: a product, a norm, RoPE, the gate, and attention's one kernel.

`swap` changes each such module's class to a subclass, so its weights and its hooks stay as they are. Each computes what
the plain one does, within rounding. Whatever lies between the leaves is always run as model.py has it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import model
from gptkiln.device import cpu, packing, runtime, tracing


def own(name: str) -> type:
    """One of model.py's classes. If you have removed it, this is a class that no module has."""
    return getattr(model, name, type(name, (nn.Module,), {}))


def cast_once(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. When several layers read one tensor, autocast would make and keep a copy of it for each."""
    if x.dtype == dtype or torch.compiler.is_compiling() or x.is_inference() or (x.is_leaf and x.requires_grad):
        return x.to(dtype)
    key = (dtype, x._version, x.data_ptr(), x.requires_grad and torch.is_grad_enabled())
    if vars(x).get("cast_for") != key:
        vars(x).update(cast_for=key, cast=x.to(dtype))
    return vars(x)["cast"]


def make_constant(whole: nn.Module) -> None:
    """Freezes a model whose weights nothing will write to, as LoRA's base or a teacher."""
    for p in whole.parameters():
        vars(p.requires_grad_(False))["is_constant"] = True


def cast_if_constant(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast would cast a frozen weight at each use. On a GPU such a weight is held in 16 bits anyway."""
    is_constant = not torch.compiler.is_compiling() and weight.is_cpu and "is_constant" in vars(weight)
    return cast_once(weight, dtype) if is_constant else weight


def aligned(weight: Tensor) -> Tensor:
    """Adds rows of zeros. A GPU's fast products need a multiple of 8 outputs, which GPT-2's 50,257 logits are not."""
    return F.pad(weight, (0, 0, 0, -len(weight) % 64)) if len(weight) % 8 else weight


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, tracing.Symbol):
            return super().forward(x)
        weight, dtype = self.weight, runtime.autocast_dtype(x.device)
        if not dtype:
            return cpu.linear(x, weight, self.bias) if x.is_cpu else F.linear(x, weight, self.bias)
        weight = cast_if_constant(weight, dtype)
        if x.is_cuda and len(weight) % 8 and self.bias is None and x.shape[:-1].numel() >= 256:
            return F.linear(cast_once(x, dtype), aligned(weight.to(dtype)))[..., : len(weight)]
        return F.linear(cast_once(x, dtype), weight, self.bias)


class CentredHead(nn.Linear):
    """A 16-bit head for inference, which gives float32 logits.

    GPT-2's logits lie near -100, where bfloat16 steps by 0.5 and the likeliest tokens often tie. What they all share,
    the product with the head's mean row, is therefore taken apart and added in float32.
    """

    centred: Tensor
    mean_row: Tensor
    weight_state: tuple[int, int]  # when those two were made

    def centre(self, exact: Tensor) -> None:
        mean_row = exact.mean(0, dtype=torch.float32)
        self.centred = torch.cat([(rows - mean_row).to(self.weight) for rows in exact.split(4096)])
        self.mean_row, self.weight_state = (
            mean_row.to(self.weight.device),
            (self.weight._version, self.weight.data_ptr()),
        )

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.weight.requires_grad:  # in a loop of your own, the weight learns
            self.weight_state = (-1, 0)  # a fused optimizer would change it without a new version
            return super().forward(x).float()
        if not torch.compiler.is_compiling() and self.weight_state != (self.weight._version, self.weight.data_ptr()):
            self.centre(self.weight.detach())
        return F.linear(x, self.centred, self.bias) + x.float() @ self.mean_row[:, None]


def centre_head(whole: model.GPT, exact: Tensor) -> None:
    """`exact` is the head's weight before any rounding. The parameter stays as it is: it may be the embedding too."""
    head: Any = whole.head
    if type(head) is Linear and exact.shape == head.weight.shape:
        head.__class__ = CentredHead  # type: ignore[assignment]
        head.centre(exact)  # type: ignore[operator]


def suit_cpu_kernels(*tensors: Tensor) -> bool:
    return all(cpu.is_eager(x) and x.dtype in runtime.CPU_KERNEL_DTYPES and x.numel() for x in tensors)


class RMSNorm(nn.RMSNorm):
    """Computed in its input's dtype, and with a shorter backward pass on a CPU."""

    kernel: Any = None  # routes.py sets this, once it has been checked

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None or self.weight.shape != x.shape[-1:] or self.eps is None:
            return super().forward(x)
        if self.kernel and suit_cpu_kernels(x, self.weight):
            return self.kernel.apply(x, self.weight, self.eps)
        weight = self.weight.to(x.dtype)
        with runtime.without_autocast(x.device):
            if x.requires_grad and cpu.is_eager(x):
                return cpu.ShortRMSNorm.apply(x, weight, self.eps)
            return F.rms_norm(x, weight.shape, weight, self.eps)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """What the kernels' Rotate computes."""
    first, second = x.chunk(2, -1)
    partners = torch.cat([second, first], -1)
    return torch.addcmul(x * cos.to(x.dtype), partners, sin.to(x.dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """What the kernels' SwiGLU computes."""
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


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False, kernel: Any = None,
) -> Tensor:  # fmt: skip
    """`F.scaled_dot_product_attention`, with its inputs in the form for which this device has a fast kernel."""
    given = runtime.autocast_dtype(query.device) or query.dtype
    if not dropout_p and scale is None and is_self_attention(query, key, value, enable_gqa):
        if kernel and is_causal and attn_mask is None and suit_cpu_kernels(query, key, value):
            return kernel.apply(query, key, value).to(given)
        if not is_causal and (packed := packing.of(attn_mask, query)):
            return packed.attend(query.to(given), key.to(given), value.to(given))

    dtype = attention_dtype(query.device, given)
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = cast_once(attn_mask, dtype)
    shares_mask = attn_mask is not None and attn_mask.shape[-3:-1].numel() == 1 and not is_causal
    if enable_gqa and shares_mask and q.size(-2) == 1:
        # For one new token, the heads that share keys can be several queries of one head, and the cache is not copied.
        q, enable_gqa = q.reshape(*k.shape[:-2], -1, q.size(-1)), False
    elif enable_gqa and not fuses_shared_heads(q, masked=attn_mask is not None):
        k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), dim=-3) for t in (k, v))
        enable_gqa = False
    with runtime.without_autocast(q.device):
        y = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return y.to(given).reshape(*query.shape[:-1], -1)


def is_self_attention(q: Tensor, k: Tensor, v: Tensor, may_share: bool) -> bool:
    """Whether these are all (B, H, T, D), apart from keys and values that several heads share."""
    if not (q.dim() == 4 and k.shape == v.shape == (len(q), k.size(1), *q.shape[2:])):
        return False
    return q.size(1) == k.size(1) or (may_share and q.size(1) % k.size(1) == 0)


class Attention(own("Attention")):  # type: ignore[misc]
    """Runs model.py's own `forward`, and changes only how its call of fused attention is made, where that matters."""

    kernel: Any = None  # for a CPU. routes.py sets this, once it has been checked.

    def forward(self, x: Tensor, *more: Any, **named: Any) -> Tensor:
        dtype = runtime.autocast_dtype(x.device) or x.dtype
        may_not_fuse = x.is_cuda and self.config.kv_heads < self.config.n_head
        has_kernel = not torch.compiler.is_compiling() and (self.kernel or packing.may_apply(*more, *named.values()))
        if dtype == attention_dtype(x.device, dtype) and not (may_not_fuse or has_kernel):
            return super().forward(x, *more, **named)
        with Replacing(F.scaled_dot_product_attention, partial(attention, kernel=self.kernel)):
            return super().forward(x, *more, **named)


FASTER = {leaf.__bases__[-1]: leaf for leaf in (Linear, RMSNorm, RoPE, Activation, Attention)}


def swap(whole: model.GPT) -> model.GPT:
    """Puts the faster leaves into a model. A subclass of your own is left as it is."""
    for module in whole.modules():
        module.__class__ = FASTER.get(type(module), type(module))
    return whole
