"""Takes a model's loss a chunk of tokens at a time, so that the logits of a whole batch are never in memory.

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
from gptkiln.device.runtime import autocast_dtype, without_autocast
from model import GPT, IGNORE
from optim import scaled

HeadAndLoss = Callable[..., tuple[Tensor, Tensor]]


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
    @cpu.first_order
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(scaled(gradient, scale, gradient.dtype) for gradient in ctx.saved_tensors)


class Deferred(Tensor):
    """Logits that are computed only if something uses them, as an edit of `GPT.forward` or a hook on the model may."""

    value: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> "Deferred":
        placeholder = torch.empty(0, requires_grad=True).as_subclass(cls)
        placeholder.value = functools.cache(compute)
        return placeholder

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        arguments, named = tree_map_only(cls, lambda deferred: deferred.value(), (arguments, named or {}))
        return function(*arguments, **named)


def plain_head_and_loss(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """What the kernels' `head_loss` computes. It is only ever traced, so any tensor will do for the weight."""
    logits = F.linear(hidden, torch.empty(0), None)
    losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return logits, losses.sum()


def plain_head_weight(model: GPT, own: HeadAndLoss | None = None) -> Tensor | None:
    """Returns the head's weight if the loss is a bare product with it and then cross-entropy, with no hooks."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooks = [getattr(module, kind) for module in model.head.modules() for kind in kinds]
    if any(hooks) or any(getattr(nn.modules.module, f"_global{kind}") for kind in kinds):
        return None
    weights = tracing.operands_if_same(own or model.head_and_loss, plain_head_and_loss, 2)
    return weights[0] if weights else None


def short_cross_entropy(logits: Tensor, target: Tensor, **named: Any) -> Tensor:
    plain = {"ignore_index": IGNORE, "reduction": "none", "label_smoothing": 0.0}
    if logits.dim() == 2 and target.dim() == 1 and all(x is None or plain.get(name) == x for name, x in named.items()):
        return cpu.ShortCrossEntropy.apply(logits, target)
    return F.cross_entropy(logits, target, **named)


class Replacement(partial):
    """A method of ChunkedLoss that is set on a model. Its first two arguments are the model and the original method."""


def original_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the model's own method, even if it has been replaced already, so that no chunk is split again."""
    return method.args[1] if isinstance(method, Replacement) else method


@dataclass(frozen=True)
class ChunkedLoss:
    """How the head and the loss are computed. routes.py chooses it for the device; the result is the same."""

    rows: int = 0  # tokens whose logits are in memory at a time; 0 means all
    evaluation_rows: int = 0  # the same for evaluation, which is eager even if training is compiled
    kernel: Callable[..., Tensor] | None = None  # stands in for a plain head and loss
    most_targets: int | None = None  # in any row of the data, where that lets the head skip the other tokens
    most_examples: int | None = None  # in any row, where that lets attention do without the mask
    known_ids: int | None = None  # the rest are padding, and get no probability in evaluation
    compiled: Callable[..., Tensor] | None = None  # the sum that `GPT.head_and_loss` gives, under torch.compile
    kernel_saving: int = 1  # how many times less memory the kernel's logits take than the plain ones

    def plain_rows(self, rows: int) -> int:
        """The rows of a chunk that is taken without the kernel."""
        return math.ceil(rows / self.kernel_saving)

    def token_losses(self, model: GPT, own: Callable[..., Tensor], logits: Tensor, targets: Tensor) -> Tensor:
        if isinstance(logits, tracing.Symbol) or torch.compiler.is_compiling():
            return own(logits, targets)
        is_short = logits.requires_grad and logits.is_cpu
        with fused_ops.Replacing(F.cross_entropy, short_cross_entropy) if is_short else contextlib.nullcontext():
            return own(logits if model.training else logits[:, : self.known_ids], targets)

    def head_and_loss(
        self, model: GPT, own: HeadAndLoss, targets_of_data: Tensor | None, hidden: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows, known_ids = (self.rows, None) if model.training else (self.evaluation_rows, self.known_ids)
        is_compiled = self.compiled and model.training
        summed = partial(self.compiled, model) if self.compiled and is_compiled else lambda *chunk: own(*chunk)[1]
        most = self.most_targets if targets is targets_of_data else None
        if not (rows or most or is_compiled):
            return own(hidden, targets)
        x, y = targets_first(hidden, targets, most) if most else (hidden, targets)
        if not rows or any(p._backward_hooks for p in model.head.parameters()):  # in chunks, one would fire twice
            total = summed(x, y)
        elif self.kernel and (weight := plain_head_weight(model, own)) is not None:
            total = self.kernel(x, weight, y, rows, known_ids)
        else:
            total = sum_in_chunks(summed, x, y, self.plain_rows(rows), model.parameters())
        return Deferred.of(lambda: own(hidden, targets)[0]), total

    def methods(self, model: GPT, targets_of_data: Tensor | None = None) -> dict[str, Callable[..., Any]]:
        """Returns the replacements for two of the model's methods, by name. Each calls the original."""
        head_and_loss = original_method(model.head_and_loss)
        token_losses = original_method(model.token_losses)
        return {
            "head_and_loss": Replacement(self.head_and_loss, model, head_and_loss, targets_of_data),
            "token_losses": Replacement(self.token_losses, model, token_losses),
        }

    @contextlib.contextmanager
    def applied(self, model: GPT, batch: Batch) -> Iterator[None]:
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

    def loss(self, model: GPT, batch: Batch) -> Tensor:
        """Returns the mean loss of `model(inputs, targets)`, computed in chunks."""
        with self.applied(model, batch):
            if batch.positions is None:  # an edited `forward` need not take positions
                return model(batch.inputs, batch.targets)[1]
            return model(batch.inputs, batch.targets, positions=batch.positions)[1]
