"""Faster versions of a model's smallest modules: the linear layer, RMSNorm, RoPE, the MLP's activation and attention.

`swap` changes the class of each such module to a faster subclass, so the module keeps its weights and its hooks. Each
subclass computes the same as its base class, up to rounding. The rest of model.py always runs unchanged.

A `kernel` in this file is an autograd Function from cpu_kernels.py (C) or gpu_kernels.py (Triton). routes.py sets it on
a module after kernel_checks.py has verified it. Shapes: B sequences, T tokens, H heads, D = a head's width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import model as model_py
from gptkiln.device import cpu, packing, runtime, tracing
from gptkiln.device.interface import LanguageModel

Model = TypeVar("Model", bound=LanguageModel)


def class_in_model_py(name: str) -> type:
    """Returns the class of this name in model.py or, if the user has removed it, a dummy that matches no module."""
    return getattr(model_py, name, type(name, (nn.Module,), {}))


# Linear layers


def cast_once(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, cached on `x`. When several layers read one tensor, autocast would make a copy for each layer."""
    if x.dtype == dtype or torch.compiler.is_compiling() or x.is_inference() or (x.is_leaf and x.requires_grad):
        return x.to(dtype)
    key = (dtype, x._version, x.data_ptr(), x.requires_grad and torch.is_grad_enabled())
    if vars(x).get("cast_key") != key:
        vars(x).update(cast_key=key, cast=x.to(dtype))
    return vars(x)["cast"]


def make_constant(model: LanguageModel | nn.Module) -> None:
    """Freezes a model whose weights will never change, such as LoRA's base model, so that their casts are cached."""
    for p in model.parameters():
        p.requires_grad_(False)
        vars(p)["is_constant"] = True


def cast_if_constant(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """On a CPU, returns a cached cast of a weight that `make_constant` has frozen. Other weights are not cast.

    Autocast would cast a frozen weight again at each use. A GPU needs no cache, as it stores frozen weights in 16 bits.
    """
    is_constant = not torch.compiler.is_compiling() and weight.is_cpu and "is_constant" in vars(weight)
    return cast_once(weight, dtype) if is_constant else weight


def pad_rows(weight: Tensor) -> Tensor:
    """Pads a weight with rows of zeros to a multiple of 64, unless its number of rows is a multiple of 8.

    A GPU's fast matmuls need a multiple of 8 output features, and GPT-2's vocabulary of 50,257 is not such a multiple.
    """
    return F.pad(weight, (0, 0, 0, -len(weight) % 64)) if len(weight) % 8 else weight


class Linear(nn.Linear):
    """Casts its input only once under autocast, and picks the fastest matmul for the device."""

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, tracing.Symbol):  # tracing.py is recording the operations, and `x` is no real tensor
            return super().forward(x)
        weight = self.weight
        dtype = runtime.autocast_dtype(x.device)
        if not dtype:
            return cpu.linear(x, weight, self.bias) if x.is_cpu else F.linear(x, weight, self.bias)

        weight = cast_if_constant(weight, dtype)
        if x.is_cuda and len(weight) % 8 and self.bias is None and x.shape[:-1].numel() >= 256:
            return F.linear(cast_once(x, dtype), pad_rows(weight.to(dtype)))[..., : len(weight)]
        return F.linear(cast_once(x, dtype), weight, self.bias)


class CentredHead(nn.Linear):
    """An output head for inference that has 16-bit weights but gives float32 logits.

    GPT-2's logits lie near -100, where neighbouring bfloat16 values are 0.5 apart, so the likeliest tokens often tie.
    This head therefore subtracts the weight's mean row from every row, which leaves logits near zero. The offset that
    all the logits share, `x @ mean_row`, is computed separately in float32 and added back.
    """

    centred_weight: Tensor
    mean_row: Tensor
    centred_from: tuple[int, int]  # the weight's version counter and address when the two tensors above were computed

    def centre(self, exact_weight: Tensor) -> None:
        mean_row = exact_weight.mean(0, dtype=torch.float32)
        self.centred_weight = torch.cat([(rows - mean_row).to(self.weight) for rows in exact_weight.split(4096)])
        self.mean_row = mean_row.to(self.weight.device)
        self.centred_from = (self.weight._version, self.weight.data_ptr())

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.weight.requires_grad:  # the user is training the loaded model
            # Mark `centred_weight` as stale, since a fused optimizer updates a weight without raising its version.
            self.centred_from = (-1, 0)
            return super().forward(x).float()
        if not torch.compiler.is_compiling() and self.centred_from != (self.weight._version, self.weight.data_ptr()):
            self.centre(self.weight.detach())
        return F.linear(x, self.centred_weight, self.bias) + x.float() @ self.mean_row[:, None]


def centre_head(model: LanguageModel, exact_weight: Tensor) -> None:
    """Turns the model's head into a CentredHead. `exact_weight` is the head's weight before its cast to 16 bits.

    The head keeps its original parameter as well, since that may be tied to the embedding.
    """
    head: Any = model.head
    if type(head) is Linear and exact_weight.shape == head.weight.shape:
        head.__class__ = CentredHead  # type: ignore[assignment]
        head.centre(exact_weight)  # type: ignore[operator]


# RMSNorm, RoPE and SwiGLU


def cpu_kernels_accept(*tensors: Tensor) -> bool:
    return all(cpu.has_fast_paths(x) and x.dtype in runtime.CPU_KERNEL_DTYPES and x.numel() for x in tensors)


class RMSNorm(nn.RMSNorm):
    """An RMSNorm that runs in its input's dtype even under autocast, and has a faster backward pass on a CPU."""

    kernel: Any = None  # routes.py sets this, once the kernel has been checked

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None or self.weight.shape != x.shape[-1:] or self.eps is None:
            return super().forward(x)
        if self.kernel and cpu_kernels_accept(x, self.weight):
            return self.kernel.apply(x, self.weight, self.eps)

        weight = self.weight.to(x.dtype)
        with runtime.without_autocast(x.device):
            if x.requires_grad and cpu.has_fast_paths(x):
                return cpu.FastRMSNorm.apply(x, weight, self.eps)
            return F.rms_norm(x, weight.shape, weight, self.eps)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE in ordinary PyTorch: the reference for `Rotate` in cpu_kernels.py and gpu_kernels.py."""
    first, second = x.chunk(2, -1)
    partners = torch.cat([second, first], -1)
    return torch.addcmul(x * cos.to(x.dtype), partners, sin.to(x.dtype))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The reference for `SwiGLU` in cpu_kernels.py and gpu_kernels.py."""
    return F.silu(gate) * up


class WithKernel(nn.Module):
    """A mixin that runs a kernel in place of the module's `forward`, in training steps that are not compiled.

    The user may have edited `forward`, so each call first checks that `forward` applies exactly the same operations as
    `reference`.
    """

    reference: Callable[..., Tensor]  # what the kernel computes, in ordinary PyTorch
    kernel_accepts: Callable[..., bool]  # whether the kernel can take these inputs
    kernel: Any = None  # routes.py sets this and `checked_for`, once the kernel has been checked
    checked_for: tuple[str, torch.dtype] | None = None  # the device type and dtype that the kernel was checked with

    def forward(self, *inputs: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and self.kernel and not kwargs and inputs[0].requires_grad:
            if tracing.match(super().forward, self.reference, len(inputs)) is None:
                # `forward` has been edited, so the kernel is never used again
                self.kernel = None
            elif (inputs[0].device.type, inputs[0].dtype) == self.checked_for and self.kernel_accepts(*inputs):
                return self.kernel.apply(*inputs)
        return super().forward(*inputs, **kwargs)


class RoPE(WithKernel, class_in_model_py("RoPE")):  # type: ignore[misc]
    reference = staticmethod(rotate_pairs)

    def kernel_accepts(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if x.dim() != 4 or cos.requires_grad or sin.requires_grad:
            return False
        B, T, _, D = x.shape
        return cos.shape == sin.shape and cos.shape in ((T, 1, D), (B, T, 1, D))


class Activation(WithKernel, class_in_model_py("Activation")):  # type: ignore[misc]
    reference = staticmethod(swiglu)

    def kernel_accepts(self, gate: Tensor, up: Tensor) -> bool:
        return gate.shape == up.shape and gate.dtype == up.dtype


# Attention


class ReplaceTorchFunction(TorchFunctionMode):
    """A context in which every call of the PyTorch function `function` goes to `replacement`, with its arguments."""

    def __init__(self, function: Callable[..., Tensor], replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function
        self.replacement = replacement

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is self.function:
            function = self.replacement
        return function(*args, **(kwargs or {}))


def attention_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype to compute attention in: float32 on a CPU, whose fused attention is slower in 16 bits."""
    return torch.float32 if device.type == "cpu" else dtype


def has_fused_gqa(q: Tensor, masked: bool) -> bool:
    """Whether PyTorch has a fused kernel for this grouped-query attention. On CUDA, only flash attention counts."""
    if not q.is_cuda:
        return True
    if masked:
        return False
    one_head = q[:, :1]
    params = torch.backends.cuda.SDPAParams(q, one_head, one_head, None, 0.0, True, True)  # is_causal, enable_gqa
    return torch.backends.cuda.can_use_flash_attention(params)


def is_self_attention(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Whether q, k and v all have the shape (B, H, T, D), except that `enable_gqa` lets k and v have fewer heads."""
    if not (q.dim() == 4 and k.shape == v.shape == (len(q), k.size(1), *q.shape[2:])):
        return False
    return q.size(1) == k.size(1) or (enable_gqa and q.size(1) % k.size(1) == 0)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel: Any = None,
) -> Tensor:
    """`F.scaled_dot_product_attention`, with the inputs cast and reshaped to suit this device's fastest kernel."""
    out_dtype = runtime.autocast_dtype(query.device) or query.dtype

    # Self-attention with default options may use the C kernel or, for packed sequences, the variable-length kernel.
    if not dropout_p and scale is None and is_self_attention(query, key, value, enable_gqa):
        if kernel and is_causal and attn_mask is None and cpu_kernels_accept(query, key, value):
            return kernel.apply(query, key, value).to(out_dtype)
        packed = None if is_causal else packing.for_mask(attn_mask, query)
        if packed:
            return packed.attend(query.to(out_dtype), key.to(out_dtype), value.to(out_dtype))

    dtype = attention_dtype(query.device, out_dtype)
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = cast_once(attn_mask, dtype)

    heads_share_mask = attn_mask is not None and attn_mask.shape[-3:-1].numel() == 1 and not is_causal
    if enable_gqa and heads_share_mask and q.size(-2) == 1:
        # When decoding one token, the query heads that share a key/value head can be treated as several queries of a
        # single head. The KV cache then need not be repeated for each query head.
        q = q.reshape(*k.shape[:-2], -1, q.size(-1))
        enable_gqa = False
    elif enable_gqa and not has_fused_gqa(q, masked=attn_mask is not None):
        k, v = (t.repeat_interleave(q.size(-3) // t.size(-3), dim=-3) for t in (k, v))
        enable_gqa = False

    with runtime.without_autocast(q.device):
        y = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return y.to(out_dtype).reshape(*query.shape[:-1], -1)


class WithFastAttention(nn.Module):
    """A mixin that redirects `F.scaled_dot_product_attention`, in the module's `forward`, to `attention` above.

    The redirection has an overhead, so it is skipped when `attention` would change nothing.
    """

    config: Any
    kernel: Any = None  # only on a CPU; routes.py sets this, once the kernel has been checked

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dtype = runtime.autocast_dtype(x.device) or x.dtype
        needs_cast = dtype != attention_dtype(x.device, dtype)
        is_gqa_on_cuda = x.is_cuda and self.config.kv_heads < self.config.n_head
        has_kernel = not torch.compiler.is_compiling() and (self.kernel or packing.may_apply(*args, *kwargs.values()))
        if not (needs_cast or is_gqa_on_cuda or has_kernel):
            return super().forward(x, *args, **kwargs)
        with ReplaceTorchFunction(F.scaled_dot_product_attention, partial(attention, kernel=self.kernel)):
            return super().forward(x, *args, **kwargs)


class Attention(WithFastAttention, class_in_model_py("Attention")):  # type: ignore[misc]
    pass


class CopyAttention(WithFastAttention, class_in_model_py("CopyAttention")):  # type: ignore[misc]
    pass


# Maps each original class to its faster subclass. The original class is always the subclass's last base.
FASTER_SUBCLASSES = {
    faster.__bases__[-1]: faster for faster in (Linear, RMSNorm, RoPE, Activation, Attention, CopyAttention)
}


def swap(model: Model) -> Model:
    """Changes a model's modules to their faster subclasses, in place. A user's own subclasses are left unchanged."""
    for module in model.modules():
        module.__class__ = FASTER_SUBCLASSES.get(type(module), type(module))
    return model
