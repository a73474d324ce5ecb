"""Computes a model's loss a chunk of tokens at a time, so that the logits of a whole batch are never in memory.

`GPT.forward` itself is not changed. It calls the model's `head_and_loss` method, and a `ChunkedLoss` replaces that
method with a version that calls the original method on each chunk.

The head and the loss are called "plain" if they are one matmul followed by cross-entropy, as in an unedited model.py.
In that case a fused kernel, `head_loss` in cpu_kernels.py or gpu_kernels.py, can compute both.

In this file, `rows` is always the number of tokens in a chunk: each token is one row of the matrix of logits.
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
    """Shortens each sequence to `count` tokens, with the tokens whose target is not IGNORE moved to the front.

    `count` must be at least the number of such tokens in any sequence. The shapes of the results do not depend on the
    data, as a CUDA graph requires.
    """
    order = (targets == IGNORE).to(torch.uint8).argsort(dim=1, stable=True)[:, :count]
    return hidden.take_along_dim(order[..., None], 1), targets.gather(1, order)


def sum_in_chunks(
    loss_of: Callable[..., Tensor], hidden: Tensor, targets: Tensor, rows: int, params: Iterable[Tensor], *more: Tensor
) -> Tensor:
    """Computes `loss_of(hidden, targets, *more)`, a sum over tokens, with `rows` tokens' logits in memory at a time.

    For each chunk, `loss_of` is given (1, rows, C) hidden states and (1, rows) targets. `more` holds any further
    tensors that have a value for each token, such as another model's hidden states. They get the same chunks.
    `params` are all the parameters that `loss_of` may use. If `rows` is 0, all the tokens form one chunk.
    """
    per_token = [t.flatten(0, targets.dim() - 1) for t in (hidden, targets, *more)]
    if hidden.is_cpu and (targets == IGNORE).any():  # on a GPU, dropping the ignored tokens would force a sync
        per_token = [t[targets.flatten() != IGNORE] for t in per_token]
    hidden = per_token[0]

    rows = rows or targets.numel()
    # In float16, a gradient that is summed over more than 4,096 tokens can overflow, at any loss scale.
    if autocast_dtype(hidden.device) == torch.float16:
        rows = min(rows, 4096)
    chunks = zip(*(t[None].split(rows, 1) for t in per_token), strict=True)
    if not torch.is_grad_enabled():
        return torch.stack([loss_of(*chunk) for chunk in chunks]).sum()

    # Each chunk's gradients are computed while its logits exist, so nothing is stored or computed twice.
    params = [p for p in params if p.requires_grad]
    losses = []
    hidden_grads = []
    param_grads: dict[Tensor, Tensor] = {}
    for hidden_chunk, *other_inputs in chunks:
        hidden_chunk = hidden_chunk.detach().requires_grad_()
        loss = loss_of(hidden_chunk, *other_inputs)
        # The graph is retained in case `loss_of` also uses a tensor from the transformer blocks' forward pass.
        with without_autocast(hidden_chunk.device):
            hidden_grad, *grads = torch.autograd.grad(
                loss, [hidden_chunk, *params], retain_graph=True, allow_unused=True
            )
        for p, grad in zip(params, grads, strict=True):
            if grad is not None:
                param_grads[p] = param_grads[p] + grad if p in param_grads else grad
        hidden_grads.append(hidden_grad[0])
        loss = loss.detach()  # dropping the autograd graph frees this chunk's logits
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
    """A placeholder for the logits, which computes the real logits the first time that a torch function is given it.

    Training needs only the loss, but an edited `GPT.forward` or a hook on the model may use the logits too.
    """

    compute_once: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor]) -> "LazyLogits":
        placeholder = torch.empty(0, requires_grad=True).as_subclass(cls)
        placeholder.compute_once = functools.cache(compute)
        return placeholder

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.compute_once(), (args, kwargs or {}))
        return function(*args, **kwargs)


def plain_head_and_loss(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The reference for what the fused `head_loss` kernel computes.

    It is never run on real data: tracing.py only records its operations. So an empty tensor will do for the weight.
    """
    logits = F.linear(hidden, torch.empty(0), None)
    losses = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE, reduction="none")
    return logits, losses.sum()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook, be it on the module, on a submodule, or registered globally."""
    for kind in ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"):
        global_hooks = getattr(nn.modules.module, f"_global{kind}")
        if global_hooks or any(getattr(submodule, kind) for submodule in module.modules()):
            return True
    return False


def plain_head_weight(model: LanguageModel, head_and_loss: HeadAndLoss | None = None) -> Tensor | None:
    """Returns the head's weight if the loss is a matmul with that weight followed by cross-entropy, or else None."""
    if has_hooks(model.head):
        return None
    weights = tracing.match(head_and_loss or model.head_and_loss, plain_head_and_loss, input_count=2)
    return weights[0] if weights else None


def fast_cross_entropy(logits: Tensor, target: Tensor, **kwargs: Any) -> Tensor:
    """`F.cross_entropy`, with a faster backward pass on a CPU if the arguments are those of an unedited model.py."""
    plain_kwargs = {"ignore_index": IGNORE, "reduction": "none", "label_smoothing": 0.0}
    is_plain = all(value is None or plain_kwargs.get(name) == value for name, value in kwargs.items())
    if is_plain and logits.dim() == 2 and target.dim() == 1:
        return cpu.FastCrossEntropy.apply(logits, target)
    return F.cross_entropy(logits, target, **kwargs)


class ReplacementMethod(partial):
    """A method of ChunkedLoss that is set on a model in place of the model's method of the same name.

    Its first two arguments are the model and the original method. `original_method` recognises it by this class.
    """


def original_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the model's original method, even if `method` is a replacement, so that chunks are not split twice."""
    return method.args[1] if isinstance(method, ReplacementMethod) else method


@dataclass(frozen=True)
class ChunkedLoss:
    """The settings for computing a model's head and loss in chunks, and the methods that apply them to a model.

    routes.py chooses the settings for the device. The chunk size and the kernel affect only speed and memory.
    """

    rows: int = 0  # the number of tokens in a chunk during training; 0 means the whole batch
    eval_chunk_size: int = 0  # the number of tokens in a chunk during evaluation, which is never compiled
    kernel: Callable[..., Tensor] | None = None  # the fused `head_loss` kernel, if the head and the loss are plain
    # The largest number of targets other than IGNORE in any sequence of the dataset. If it is set, the head runs on
    # only that many tokens of each sequence.
    max_targets: int | None = None
    # The largest number of conversations that are packed into one sequence. If it is set, attention may use the
    # variable-length kernel (see packing.py) in place of a mask.
    max_examples: int | None = None
    # The size of the tokenizer's vocabulary. The model's may be padded beyond it; evaluation drops those logits.
    known_ids: int | None = None
    # The function `routes.summed_loss` under torch.compile, if training is compiled.
    compiled: Callable[..., Tensor] | None = None
    kernel_memory_ratio: int = 1  # a logit's memory without the kernel, divided by its memory with the kernel

    def unfused_chunk_size(self, rows: int) -> int:
        """Converts a chunk size that was chosen for the fused kernel into one that takes as much memory without it."""
        return math.ceil(rows / self.kernel_memory_ratio)

    def token_losses(
        self, model: LanguageModel, original: Callable[..., Tensor], logits: Tensor, targets: Tensor
    ) -> Tensor:
        """Replaces the model's `token_losses`: drops padding logits in evaluation, and speeds up a CPU's backward."""
        if isinstance(logits, tracing.Symbol) or torch.compiler.is_compiling():
            return original(logits, targets)
        if not model.training:
            logits = logits[:, : self.known_ids]
        if logits.requires_grad and logits.is_cpu:
            with fused_ops.ReplaceTorchFunction(F.cross_entropy, fast_cross_entropy):
                return original(logits, targets)
        return original(logits, targets)

    def head_and_loss(
        self,
        model: LanguageModel,
        original: HeadAndLoss,
        batch_targets: Tensor | None,
        hidden: Tensor,
        targets: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Replaces the model's `head_and_loss`. Returns lazy logits and the summed loss, computed in chunks."""
        rows = self.rows if model.training else self.eval_chunk_size
        compiled = self.compiled if model.training else None
        # `max_targets` was counted in the dataset, so it does not hold if an edited `forward` passes other targets.
        max_targets = self.max_targets if targets is batch_targets else None
        if not (rows or max_targets or compiled):
            return original(hidden, targets)

        def summed_loss(x: Tensor, y: Tensor) -> Tensor:
            return compiled(model, x, y) if compiled else original(x, y)[1]

        x, y = gather_targets(hidden, targets, max_targets) if max_targets else (hidden, targets)
        # A gradient hook on the head's parameters would fire more than once if the loss were computed in chunks.
        if not rows or any(p._backward_hooks for p in model.head.parameters()):
            total = summed_loss(x, y)
        elif self.kernel and (weight := plain_head_weight(model, original)) is not None:
            total = self.kernel(x, weight, y, rows, None if model.training else self.known_ids)
        else:
            total = sum_in_chunks(summed_loss, x, y, self.unfused_chunk_size(rows), model.parameters())
        return LazyLogits.of(lambda: original(hidden, targets)[0]), total

    def methods(self, model: LanguageModel, batch_targets: Tensor | None = None) -> dict[str, Callable[..., Any]]:
        """Returns the replacements for the model's `head_and_loss` and `token_losses`, by name."""
        head_and_loss = original_method(model.head_and_loss)
        token_losses = original_method(model.token_losses)
        return {
            "head_and_loss": ReplacementMethod(self.head_and_loss, model, head_and_loss, batch_targets),
            "token_losses": ReplacementMethod(self.token_losses, model, token_losses),
        }

    @contextlib.contextmanager
    def applied(self, model: LanguageModel, batch: Batch) -> Iterator[None]:
        """Inside this context, `model(batch.inputs, batch.targets, batch.positions)` computes its loss in chunks.

        The logits that the model returns are computed only if they are used. If these contexts are nested, the
        innermost one applies.
        """
        methods = self.methods(model, batch.targets)
        outer_replacements = {name: vars(model)[name] for name in methods if name in vars(model)}
        batch_packing = None
        if batch.positions is not None and self.max_examples:
            batch_packing = packing.Packing(batch.positions, self.max_examples)

        vars(model).update(methods)
        try:
            with packing.using(batch_packing):
                yield
        finally:
            for name in methods:
                del vars(model)[name]
            vars(model).update(outer_replacements)

    def loss(self, model: LanguageModel, batch: Batch) -> Tensor:
        """Returns the mean loss of `model(inputs, targets)`, computed in chunks."""
        with self.applied(model, batch):
            if batch.positions is None:  # an edited `forward` need not take positions
                return model(batch.inputs, batch.targets)[1]
            return model(batch.inputs, batch.targets, positions=batch.positions)[1]
