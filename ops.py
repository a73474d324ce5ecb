"""Faster or leaner versions of PyTorch's attention, linear layer, RMSNorm and cross-entropy, for model.py.

Each computes the same values as the PyTorch operation of its name, so you can read model.py without this file. Tricks
that suit only one make of CPU are in cpu.py, and our own GPU kernels are in gpu_kernels.py.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cpu

IGNORE = -1  # a target that adds nothing to the loss
one_row = cpu.one_row  # where it was in version 0.1
# The module gpu_kernels, for each kind of device and dtype on which probes.py has found it to be right.
PROVEN_KERNELS: dict[tuple[str, torch.dtype], Any] = {}


def kernels_for(x: Tensor) -> Any:
    """Returns our kernels if `x` is part of an eager training step that they suit. The compiler writes its own."""
    is_eager_training = not torch.compiler.is_compiling() and x.requires_grad
    return PROVEN_KERNELS.get((x.device.type, x.dtype)) if is_eager_training else None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else contextlib.nullcontext()


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`(x.float() * factor).to(dtype).contiguous()` in one pass, for a float32 `factor` of one element."""
    return torch.mul(x, factor.view([1] * x.dim()), out=x.new_empty(x.shape, dtype=dtype))


def cast_once(x: Tensor) -> Tensor:
    """For the input of several products on a GPU, where autocast would make and keep a 16-bit copy for each."""
    return x.to(autocast_dtype(x.device) or x.dtype) if x.is_cuda else x


def is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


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


def additive_mask(visible: Tensor | None, x: Tensor) -> Tensor | None:
    """Turns a boolean mask into the 0 and -inf that attention over `x` adds to its scores.

    Given booleans, PyTorch would do this again in every layer, and keep each layer's copy for the backward pass.
    """
    if visible is None or visible.is_floating_point():
        return visible
    dtype = attention_dtype(x.device, autocast_dtype(x.device) or x.dtype)
    return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout: float) -> Tensor:
    """Fused attention over (B, H, T, D), causal unless `visible` is given. k and v may have fewer heads than q."""
    given, dtype = q.dtype, attention_dtype(q.device, q.dtype)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if visible is not None and visible.is_floating_point():
        visible = visible.to(dtype)
    if k.size(1) < q.size(1) and not fuses_shared_heads(q, masked=visible is not None):
        k, v = (t.repeat_interleave(q.size(1) // t.size(1), dim=1) for t in (k, v))
    with without_autocast(q.device):
        y = F.scaled_dot_product_attention(
            q, k, v, visible, dropout, is_causal=visible is None, enable_gqa=k.size(1) < q.size(1)
        )
    return y.to(given)


def rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: `x * cos + y * sin`, where y is x with the two halves of its last dimension exchanged."""
    if (kernels := kernels_for(x)) and x.dim() == 4 and not (cos.requires_grad or sin.requires_grad):
        B, T, _, D = x.shape
        if cos.shape == sin.shape and cos.shape in ((T, 1, D), (B, T, 1, D)):
            return kernels.Rotate.apply(x, cos, sin)
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos.to(x.dtype), torch.cat([second, first], -1), sin.to(x.dtype))


def gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    """`activation(gate) * up`."""
    if activation is F.silu and (kernels := kernels_for(gate)) and (gate.shape, gate.dtype) == (up.shape, up.dtype):
        return kernels.SwiGLU.apply(gate, up)
    return activation(gate) * up


def normal_(weight: Tensor, std: float) -> None:
    """Draws the weight's initial values. A standard deviation of 0 draws nothing, and makes it zero."""
    if weight.is_meta:  # it has no values, and drawing would import the compiler, which takes a second
        return
    if std:
        nn.init.normal_(weight, std=std)
    else:
        nn.init.zeros_(weight)


def embedding(rows: int, width: int, std: float = 1.0) -> nn.Embedding:
    """Returns an `nn.Embedding` that is initialised with this standard deviation."""
    layer = nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
    normal_(layer.weight, std)
    return layer


table = embedding  # its name in version 0.1


class Linear(nn.Linear):
    """`nn.Linear`. With `std`, the weight is initialised with that standard deviation, and the bias with zeros.

    `lr_group` names its learning-rate group, if that differs from the group of the module that holds it.
    """

    def __init__(self, *arguments: Any, std: float | None = None, lr_group: str | None = None, **named: Any) -> None:
        self.std, self.lr_group = std, lr_group
        super().__init__(*arguments, **named)

    def reset_parameters(self) -> None:
        if self.std is None:
            super().reset_parameters()
            return
        normal_(self.weight, self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_eager_cpu(x) and not autocast_dtype(x.device):
        return cpu.linear(x, weight, bias)
    return F.linear(x, weight, bias)


class RMSNorm(nn.Module):
    """`nn.RMSNorm`, computed in its input's dtype, and with a faster backward pass on a CPU."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width).fill_(1)), eps

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        with without_autocast(x.device):
            if x.requires_grad and is_eager_cpu(x):
                return ShortRMSNorm.apply(x, weight, self.eps)
            return F.rms_norm(x, weight.shape, weight, self.eps)


class ShortRMSNorm(torch.autograd.Function):
    """RMSNorm with its gradient written out, which on a CPU takes far fewer operations than autograd's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_().to(x.dtype)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        product = grad * normed
        along_x = (product @ weight)[..., None].to(x.dtype)  # the component along x, which the norm cancels
        x_grad = torch.addcmul(grad * weight, normed, along_x, value=-1 / x.size(-1)).mul_(scale)
        return x_grad, product.flatten(0, -2).sum(0), None


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns each target's loss, which is 0 for IGNORE."""
    if logits.requires_grad and is_eager_cpu(logits):
        return ShortCrossEntropy.apply(logits, targets)
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")


class ShortCrossEntropy(torch.autograd.Function):
    """Cross-entropy with its gradient written out, so that on a CPU each logit is exponentiated once and not twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        probs, is_target, targets = logits.softmax(-1), targets != IGNORE, targets.clamp(min=0)[:, None]
        ctx.save_for_backward(probs, is_target, targets)
        # The target's probability may round to zero. The largest cannot, so the logarithm is taken of that one.
        below_largest = logits.amax(-1) - logits.gather(1, targets)[:, 0]
        return torch.where(is_target, below_largest - probs.amax(-1).log(), 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        probs, is_target, targets = ctx.saved_tensors
        grad = (grad * is_target)[:, None]
        return (probs * grad).scatter_add_(1, targets, -grad), None  # the softmax, less the target's one-hot vector


def targets_first(hidden: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Keeps `count` tokens of each row, including all of its targets. The shapes are static, for CUDA graphs."""
    order = (targets == IGNORE).to(torch.uint8).argsort(dim=1, stable=True)[:, :count]
    return hidden.take_along_dim(order[..., None], 1), targets.gather(1, order)


def sum_in_chunks(
    loss_of: Callable[..., Tensor], hidden: Tensor, targets: Tensor, rows: int, params: Iterable[Tensor], *more: Tensor
) -> Tensor:
    """Computes `loss_of(hidden, targets, *more)`, a sum over tokens, with `rows` tokens' logits in memory at a time.

    `loss_of` is given (1, rows, C) hidden states, (1, rows) targets, and the same rows of anything `more` that has a
    value for each token. `params` are all the parameters that it may use. With `rows` of 0, there is one chunk.
    """
    by_token = [t.flatten(0, targets.dim() - 1) for t in (hidden, targets, *more)]
    if hidden.is_cpu and (targets == IGNORE).any():  # on a GPU, this would force a synchronisation
        by_token = [t[targets.flatten() != IGNORE] for t in by_token]
    hidden, rows = by_token[0], rows or targets.numel()
    if autocast_dtype(hidden.device) == torch.float16:  # a longer sum of gradients can overflow, at any loss scale
        rows = min(rows, 4096)
    chunks = zip(*(t[None].split(rows, 1) for t in by_token), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([loss_of(*chunk) for chunk in chunks]).sum()

    # Each chunk's gradients are taken while its logits exist, so nothing is stored or computed twice.
    params = [p for p in params if p.requires_grad]
    losses, hidden_grads, param_grads = [], [], dict[Tensor, Tensor]()
    for x, *rest in chunks:
        x = x.detach().requires_grad_()
        loss = loss_of(x, *rest)
        with without_autocast(x.device):  # the graph is kept in case `loss_of` uses a part that the blocks made
            x_grad, *grads = torch.autograd.grad(loss, [x, *params], retain_graph=True, allow_unused=True)
        for p, grad in zip(params, grads, strict=True):
            if grad is not None:
                param_grads[p] = param_grads[p] + grad if p in param_grads else grad
        hidden_grads.append(x_grad[0])
        loss = loss.detach()  # which frees this chunk's logits
        losses.append(loss)
    known = [torch.cat(hidden_grads), *param_grads.values()]
    return WithKnownGradients.apply(torch.stack(losses).sum(), known, hidden, *param_grads)


class WithKnownGradients(torch.autograd.Function):
    """Attaches a loss to the autograd graph, given its gradient with respect to each of `inputs`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(scaled(gradient, scale, gradient.dtype) for gradient in ctx.saved_tensors)


def chunked_loss(hidden: Tensor, weight: Tensor, targets: Tensor, rows: int) -> Tensor:
    """`F.cross_entropy(hidden @ weight.T, targets)` in chunks, for a plain head in a model of your own."""

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy((x[0] @ weight.T).float(), y[0], reduction="sum")

    return sum_in_chunks(loss_of, hidden, targets, rows, [weight]) / (targets != IGNORE).sum()
