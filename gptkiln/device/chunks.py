"""Computes a model's loss a chunk of tokens at a time, so that the logits of a whole batch are never in memory.

`GPT.forward` runs as it is written. A `ChunkedLoss` replaces the `head_and_loss` method that it calls with one that
calls the original on each chunk. If the head and the loss are the plain ones, a fused kernel does that work instead.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dataset import Batch
from gptkiln.device import cpu, fused_ops, packing, tracing
from gptkiln.device.interface import LanguageModel
from gptkiln.device.runtime import autocast_dtype, without_autocast
from model import IGNORE
from optim import scaled

HeadAndLoss = Callable[..., tuple[Tensor, Tensor]]


def gather_targets(hidden: Tensor, targets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Keeps `count` tokens of each sequence, including all of its targets. The shapes are static, for CUDA graphs."""
    order = (targets == IGNORE).to(torch.uint8).argsort(dim=1, stable=True)[:, :count]
    return hidden.take_along_dim(order[..., None], 1), targets.gather(1, order)


def sum_in_chunks(
    loss_of: Callable[..., Tensor], hidden: Tensor, targets: Tensor, rows: int, params: Iterable[Tensor], *more: Tensor
) -> Tensor:
    """Computes `loss_of(hidden, targets, *more)`, a sum over tokens, with `rows` tokens' logits in memory at a time.

    `loss_of` is given (1, rows, C) hidden states, (1, rows) targets, and the same rows of anything `more` that has a
    value for each token. `params` are all the parameters that it may use. With `rows` of 0, there is one chunk.
    """
    per_token = [t.flatten(0, targets.dim() - 1) for t in (hidden, targets, *more)]
    if hidden.is_cpu and (targets == IGNORE).any():  # on a GPU, dropping the ignored tokens would force a sync
        per_token = [t[targets.flatten() != IGNORE] for t in per_token]
    hidden = per_token[0]

    rows = rows or targets.numel()
    if autocast_dtype(hidden.device) == torch.float16:  # a longer sum of gradients can overflow, at any loss scale
        rows = min(rows, 4096)
    chunks = zip(*(t[None].split(rows, 1) for t in per_token), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([loss_of(*chunk) for chunk in chunks]).sum()

    # Each chunk's gradients are computed while its logits exist, so nothing is stored or computed twice.
    params = [p for p in params if p.requires_grad]
    losses = []
    hidden_grads = []
    param_grads: dict[Tensor, Tensor] = {}
    for x, *rest in chunks:
        x = x.detach().requires_grad_()
        loss = loss_of(x, *rest)
        with without_autocast(x.device):  # the graph is retained in case `loss_of` uses a tensor that the blocks made
            x_grad, *grads = torch.autograd.grad(loss, [x, *params], retain_graph=True, allow_unused=True)
        for p, grad in zip(params, grads, strict=True):
            if grad is not None:
                param_grads[p] = param_grads[p] + grad if p in param_grads else grad
        hidden_grads.append(x_grad[0])
        loss = loss.detach()  # which frees this chunk's logits
        losses.append(loss)

    gradients = [torch.cat(hidden_grads), *param_grads.values()]
    return WithKnownGradients.apply(torch.stack(losses).sum(), gradients, hidden, *param_grads)


class WithKnownGradients(torch.autograd.Function):
    """Attaches a loss to the autograd graph, given its gradient with respect to each of `inputs`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @cpu.first_order
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(scaled(gradient, scale, gradient.dtype) for gradient in ctx.saved_tensors)


class LazyLogits(Tensor):
    """Logits that are computed only if something uses them, as an edit of `GPT.forward` or a hook on the model may."""

    value: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> "LazyLogits":
        placeholder = torch.empty(0, requires_grad=True).as_subclass(cls)
        placeholder.value = functools.cache(compute)
        return placeholder

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.value(), (args, kwargs or {}))
        return function(*args, **kwargs)


def plain_head_and_loss(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """What the kernels' `head_loss` computes. It is only ever traced, so any tensor will do for the weight."""
    logits = F.linear(hidden, torch.empty(0), None)
    losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return logits, losses.sum()


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module would run any hook: its own, a submodule's, or a global one."""
    for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        if getattr(nn.modules.module, f"_global{kind}") or any(getattr(part, kind) for part in module.modules()):
            return True
    return False


def plain_head_weight(model: LanguageModel, head_and_loss: HeadAndLoss | None = None) -> Tensor | None:
    """Returns the head's weight if the loss is one matmul with it and then cross-entropy, or else None."""
    if has_hooks(model.head):
        return None
    weights = tracing.match(head_and_loss or model.head_and_loss, plain_head_and_loss, 2)
    return weights[0] if weights else None


def fast_cross_entropy(logits: Tensor, target: Tensor, **kwargs: Any) -> Tensor:
    """`F.cross_entropy`, with a faster backward pass on a CPU if it is called as the shipped model.py calls it."""
    plain = {"ignore_index": IGNORE, "reduction": "none", "label_smoothing": 0.0}
    is_plain = all(value is None or plain.get(name) == value for name, value in kwargs.items())
    if is_plain and logits.dim() == 2 and target.dim() == 1:
        return cpu.FastCrossEntropy.apply(logits, target)
    return F.cross_entropy(logits, target, **kwargs)


class Replacement(partial):
    """A method of ChunkedLoss that is set on a model. Its first two arguments are the model and the original method."""


def original_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the model's own method, even if it has been replaced already, so that no chunk is split again."""
    return method.args[1] if isinstance(method, Replacement) else method


@dataclass(frozen=True)
class ChunkedLoss:
    """How the head and the loss are computed. routes.py chooses it for the device; the result is the same."""

    rows: int = 0  # the tokens whose logits are in memory at a time; 0 means all
    evaluation_rows: int = 0  # the same for evaluation, which is eager even if training is compiled
    kernel: Callable[..., Tensor] | None = None  # a fused head and loss, for a model that has the plain ones
    most_targets: int | None = None  # the most targets in any sequence of the data, if the head may skip other tokens
    most_examples: int | None = None  # the most conversations in any sequence, if attention may skip the mask
    known_ids: int | None = None  # the tokenizer's ids. Higher ones are padding, and get no probability in evaluation.
    compiled: Callable[..., Tensor] | None = None  # the summed loss of `head_and_loss`, under torch.compile
    kernel_saving: int = 1  # how many times less memory the kernel's logits take than the plain ones

    def plain_rows(self, rows: int) -> int:
        """Returns the size of a chunk that takes as much memory without the kernel as `rows` do with it."""
        return math.ceil(rows / self.kernel_saving)

    def token_losses(
        self, model: LanguageModel, original: Callable[..., Tensor], logits: Tensor, targets: Tensor
    ) -> Tensor:
        """Replaces the model's `token_losses`."""
        if isinstance(logits, tracing.Symbol) or torch.compiler.is_compiling():
            return original(logits, targets)
        if not model.training:
            logits = logits[:, : self.known_ids]
        if logits.requires_grad and logits.is_cpu:
            with fused_ops.Replacing(F.cross_entropy, fast_cross_entropy):
                return original(logits, targets)
        return original(logits, targets)

    def head_and_loss(
        self,
        model: LanguageModel,
        original: HeadAndLoss,
        targets_of_data: Tensor | None,
        hidden: Tensor,
        targets: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Replaces the model's `head_and_loss`."""
        rows = self.rows if model.training else self.evaluation_rows
        compiled = self.compiled if model.training else None
        most_targets = self.most_targets if targets is targets_of_data else None  # an edit may pass other targets
        if not (rows or most_targets or compiled):
            return original(hidden, targets)

        def summed_loss(x: Tensor, y: Tensor) -> Tensor:
            return compiled(model, x, y) if compiled else original(x, y)[1]

        x, y = gather_targets(hidden, targets, most_targets) if most_targets else (hidden, targets)
        if not rows or any(p._backward_hooks for p in model.head.parameters()):  # in chunks, a hook would fire twice
            total = summed_loss(x, y)
        elif self.kernel and (weight := plain_head_weight(model, original)) is not None:
            total = self.kernel(x, weight, y, rows, None if model.training else self.known_ids)
        else:
            total = sum_in_chunks(summed_loss, x, y, self.plain_rows(rows), model.parameters())
        return LazyLogits.of(lambda: original(hidden, targets)[0]), total

    def methods(self, model: LanguageModel, targets_of_data: Tensor | None = None) -> dict[str, Callable[..., Any]]:
        """Returns the replacements for two of the model's methods, by name. Each calls the original."""
        head_and_loss = original_method(model.head_and_loss)
        token_losses = original_method(model.token_losses)
        return {
            "head_and_loss": Replacement(self.head_and_loss, model, head_and_loss, targets_of_data),
            "token_losses": Replacement(self.token_losses, model, token_losses),
        }

    @contextlib.contextmanager
    def applied(self, model: LanguageModel, batch: Batch) -> Iterator[None]:
        """Inside this block, `model(batch.inputs, batch.targets, batch.positions)` computes its loss in chunks.

        The logits that it returns are computed only if they are used. Blocks may be nested, and the innermost counts.
        """
        methods = self.methods(model, batch.targets)
        previous = {name: vars(model)[name] for name in methods if name in vars(model)}
        layout = None
        if batch.positions is not None and self.most_examples:
            layout = packing.Packing(batch.positions, self.most_examples)

        vars(model).update(methods)
        try:
            with packing.using(layout):
                yield
        finally:
            for name in methods:
                del vars(model)[name]
            vars(model).update(previous)

    def loss(self, model: LanguageModel, batch: Batch) -> Tensor:
        """Returns the mean loss of `model(inputs, targets)`, computed in chunks."""
        with self.applied(model, batch):
            if batch.positions is None:  # an edited `forward` need not take positions
                return model(batch.inputs, batch.targets)[1]
            return model(batch.inputs, batch.targets, positions=batch.positions)[1]
