"""Puts the fast routes into a plain model from outside: its leaves, our kernels, a chunked loss, and compilation."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dataset import Batch
from gptkiln.common.messages import say
from gptkiln.device import chunks, fused_ops, kernel_checks, model_checks, runtime
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.device.model_checks import differs
from gptkiln.device.runtime import PLAIN_LOGIT_BYTES
from model import GPT, IGNORE


def speed_up(model: GPT, dtype: torch.dtype = torch.float32) -> GPT:
    """Gives a model, once it is on its device, the routes that train.py takes. `dtype` is that of your autocast.

    The logits of a batch are then never all in memory, so `model(x, y)` returns None and the loss.
    """
    vars(model).update(choose_fast_paths(model, dtype, model.config.vocab_size).methods(model))
    model.register_forward_hook(without_logits)
    return model


def without_logits(model: GPT, inputs: Any, output: Any) -> Any:
    """Deferred logits must not leave the model: by the time they were used, its weights might have changed."""
    return output if output[1] is None else (None, *output[1:])


def choose_fast_paths(
    model: GPT, dtype: torch.dtype, known_ids: int, use_kernels: bool = True, rows: int | None = None
) -> chunks.ChunkedLoss:
    """Swaps the leaves, and decides how the head and the loss are run. `rows` sets the size of a chunk."""
    device, kernel, is_plain = fused_ops.swap(model).device, None, chunks.plain_head_weight(model) is not None
    if (
        use_kernels
        and runtime.has_kernels(device, dtype)
        and (kernels := kernel_checks.kernels(model.config, known_ids, device, dtype))
    ):
        give_kernels(model, kernels, dtype)
        kernel = kernels.head_loss if is_plain else None
    if rows is None:
        rows = runtime.loss_rows(device, model.config.vocab_size, dtype.itemsize if kernel else PLAIN_LOGIT_BYTES)
    if rows and not is_plain and not survives_chunks(model):
        say("model.py's loss is not a sum over the targets, so it has all the logits at once, which takes more memory")
        rows = 0
    return chunks.ChunkedLoss(
        rows, rows, kernel, known_ids=known_ids, kernel_saving=8 if kernel and device.type == "cuda" else 1
    )


def survives_chunks(model: GPT) -> bool:
    """Whether an edited head and loss give the same loss and gradient in chunks, with some targets ignored."""
    ids = model_checks.fixed_ids(model, 32).expand(2, -1).cumsum(0) % model.config.vocab_size
    batch = Batch(ids, torch.where(ids % 5 == 0, IGNORE, ids.flip(1)))
    last, found = [p for p in model.blocks.parameters() if p.requires_grad][-1:], []
    with model_checks.with_random_weights(model), torch.enable_grad(), contextlib.suppress(RuntimeError, IndexError):
        for rows in (0, 7):
            with model_checks.repeatable(model):
                loss = ChunkedLoss(rows, rows).loss(model, batch)
                found.append([loss, *(torch.autograd.grad(loss, last, materialize_grads=True) if last else ())])
    tolerance = model_checks.rounding(model)
    return len(found) == 2 and all(
        x.cpu().isfinite().all() and not differs(x, y, tolerance) for x, y in zip(*found, strict=True)
    )


def give_kernels(model: GPT, kernels: ModuleType, dtype: torch.dtype) -> None:
    """A GPU has no kernel of ours for RMSNorm or attention, since PyTorch has fused ones."""
    names = {
        fused_ops.RoPE: "Rotate",
        fused_ops.Activation: "SwiGLU",
        fused_ops.RMSNorm: "RMSNorm",
        fused_ops.Attention: "CausalAttention",
    }
    for module in model.modules():
        if type(module) in names:
            module.kernel = getattr(kernels, names[type(module)], None)  # type: ignore[assignment]
            module.proven_for = (model.device.type, dtype)  # type: ignore[assignment]


def has_kernels(model: GPT) -> bool:
    return any("proven_for" in vars(module) for module in model.modules())


def recomputed(forward: Callable[..., Tensor], block: nn.Module, *arguments: Any, **named: Any) -> Tensor:
    """Activation checkpointing. The second run finds the buffers as the first did, and changes only copies of them."""

    def copied(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}

    def run(*arguments: Any, **named: Any) -> Tensor:
        with contextlib.ExitStack() as on_leaving:
            for buffers, as_they_were in before if next(runs) else ():
                on_leaving.callback(buffers.update, dict(buffers))
                buffers.update(copied(as_they_were))
            return forward(block, *arguments, **named)

    before, runs = [(x._buffers, copied(x._buffers)) for x in block.modules() if x._buffers], itertools.count()
    return checkpoint(run, *arguments, use_reentrant=False, **named)


def wrap_blocks(model: GPT, compiled: bool, recompute: bool) -> None:
    """Compiles the blocks, or has them run again in the backward pass, or both. Evaluation and sampling stay plain.

    All the blocks share one compiled function, which takes a fraction of the time that the whole model would.
    """

    def wrap(block: nn.Module) -> None:
        plain = type(block).forward
        fast = torch.compile(plain, dynamic=False) if compiled else plain
        in_training = partial(recomputed, fast) if recompute else fast

        def forward(self: nn.Module, *arguments: Any, **named: Any) -> Tensor:
            return (in_training if self.training else plain)(self, *arguments, **named)

        block.forward = MethodType(forward, block)

    for block in model.blocks if compiled or recompute else ():
        wrap(block)


def summed_loss(model: GPT, hidden: Tensor, targets: Tensor) -> Tensor:
    """If a compiled function returned the logits too, its backward pass would be handed zeros of their size."""
    return type(model).head_and_loss(model, hidden, targets)[1]


def compile_loss(model: GPT) -> Callable[..., Tensor]:
    # An edit may make each layer differ, and DDP needs no help to overlap its work with functions this small.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 8 * len(model.blocks))
    torch._dynamo.config.optimize_ddp = False
    # Our backward pass runs outside of autocast. The compiler would assume that it runs inside, like the forward one.
    torch._functorch.config.backward_pass_autocast = "off"
    return torch.compile(summed_loss, dynamic=False)
