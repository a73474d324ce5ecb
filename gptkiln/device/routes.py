"""Adds the fast paths to a plain model from outside: faster modules, our kernels, a chunked loss, and compilation."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dataset import Batch
from gptkiln.common.messages import say
from gptkiln.device import chunks, fused_ops, kernel_checks, model_checks, runtime
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.device.interface import LanguageModel
from model import IGNORE

Model = TypeVar("Model", bound=LanguageModel)

# The kernel that each module may use. The GPU's kernels lack the last two, since PyTorch has fused ones there.
KERNEL_NAMES = {
    fused_ops.RoPE: "Rotate",
    fused_ops.Activation: "SwiGLU",
    fused_ops.RMSNorm: "RMSNorm",
    fused_ops.Attention: "CausalAttention",
}


def speed_up(model: Model, dtype: torch.dtype = torch.float32) -> Model:
    """Gives a model, once it is on its device, the fast paths that train.py uses. `dtype` is that of your autocast.

    The logits of a batch are then never all in memory, so `model(x, y)` returns None and the loss.
    """
    runtime.turn_off_cudnn_attention()
    chunked_loss = choose_fast_paths(model, dtype, model.config.vocab_size)
    vars(model).update(chunked_loss.methods(model))
    model.register_forward_hook(without_logits)
    return model


def without_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    """Lazy logits must not leave the model: by the time they were used, its weights might have changed."""
    return output if output[1] is None else (None, *output[1:])


def choose_fast_paths(
    model: LanguageModel, dtype: torch.dtype, known_ids: int, use_kernels: bool = True, rows: int | None = None
) -> ChunkedLoss:
    """Swaps in the faster modules and their kernels, and returns how the head and the loss are to be computed.

    `known_ids` is the vocabulary's size without padding. `rows` is the number of tokens in a chunk, if it was given.
    """
    fused_ops.swap(model)
    device = model.device
    has_plain_loss = chunks.plain_head_weight(model) is not None

    loss_kernel = None
    if use_kernels and runtime.has_kernels(device, dtype):
        kernels = kernel_checks.checked_kernels(model.config, known_ids, device, dtype)
        if kernels:
            attach_kernels(model, kernels, dtype)
            loss_kernel = kernels.head_loss if has_plain_loss else None

    if rows is None:
        logit_bytes = dtype.itemsize if loss_kernel else runtime.PLAIN_LOGIT_BYTES
        rows = runtime.loss_rows(device, model.config.vocab_size, logit_bytes)
    if rows and not has_plain_loss and not is_same_in_chunks(model):
        say("model.py's loss is not a sum over the targets, so it has all the logits at once, which takes more memory")
        rows = 0

    kernel_saving = 8 if loss_kernel and device.type == "cuda" else 1
    return ChunkedLoss(rows, rows, loss_kernel, known_ids=known_ids, kernel_saving=kernel_saving)


def is_same_in_chunks(model: LanguageModel) -> bool:
    """Whether an edited head and loss give the same loss and gradient in chunks, with some targets ignored."""
    ids = model_checks.fixed_ids(model, 32).expand(2, -1).cumsum(0) % model.config.vocab_size
    batch = Batch(ids, torch.where(ids % 5 == 0, IGNORE, ids.flip(1)))
    last_parameter = [p for p in model.blocks.parameters() if p.requires_grad][-1:]

    def loss_and_gradient(rows: int) -> list[Tensor]:
        with model_checks.repeatable(model):
            loss = ChunkedLoss(rows, rows).loss(model, batch)
            gradient = torch.autograd.grad(loss, last_parameter, materialize_grads=True) if last_parameter else ()
        return [loss, *gradient]

    with model_checks.with_random_weights(model), torch.enable_grad():
        try:
            at_once = loss_and_gradient(rows=0)
            in_chunks = loss_and_gradient(rows=7)
        except (RuntimeError, IndexError):  # as when the edit relies on the batch's shape
            return False

    tolerance = model_checks.rounding_tolerance(model)
    for x, y in zip(at_once, in_chunks, strict=True):
        if not x.cpu().isfinite().all() or model_checks.differs(x, y, tolerance):
            return False
    return True


def attach_kernels(model: LanguageModel, kernels: ModuleType, dtype: torch.dtype) -> None:
    for module in model.modules():
        if type(module) in KERNEL_NAMES:
            module.kernel = getattr(kernels, KERNEL_NAMES[type(module)], None)
            module.checked_for = (model.device.type, dtype)


def has_kernels(model: LanguageModel) -> bool:
    return any("checked_for" in vars(module) for module in model.modules())


def cloned_buffers(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}


def recomputed(forward: Callable[..., Tensor], block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a block under activation checkpointing, so that it runs again in the backward pass.

    The second run sees the buffers as the first did, and changes only copies, so a buffer is updated once in a step.
    """
    snapshots = [(module._buffers, cloned_buffers(module._buffers)) for module in block.modules() if module._buffers]
    has_run = False

    def run(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal has_run
        with contextlib.ExitStack() as on_exit:
            if has_run:
                for buffers, snapshot in snapshots:
                    on_exit.callback(buffers.update, dict(buffers))
                    buffers.update(cloned_buffers(snapshot))
            has_run = True
            return forward(block, *args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def wrap_blocks(model: LanguageModel, compiled: bool, recompute: bool) -> None:
    """Compiles the blocks, or adds activation checkpointing, or both. Evaluation and sampling stay eager.

    All the blocks share one compiled function, which takes a fraction of the time that the whole model would.
    """

    def wrap(block: nn.Module) -> None:
        plain = type(block).forward
        fast = torch.compile(plain, dynamic=False) if compiled else plain
        in_training = partial(recomputed, fast) if recompute else fast

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
            function = in_training if self.training else plain
            return function(self, *args, **kwargs)

        block.forward = MethodType(forward, block)

    if compiled or recompute:
        for block in model.blocks:
            wrap(block)


def summed_loss(model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns only the loss. If compiled code returned the logits too, backward would make zeros of their size."""
    return type(model).head_and_loss(model, hidden, targets)[1]


def compile_loss(model: LanguageModel) -> Callable[..., Tensor]:
    """Returns the compiled head and loss, and sets the compiler up for this model."""
    # An edit may make each layer differ, and DDP needs no help to overlap its work with functions this small.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 8 * len(model.blocks))
    torch._dynamo.config.optimize_ddp = False
    # Our backward pass runs outside of autocast. The compiler would assume that it runs inside, like the forward one.
    torch._functorch.config.backward_pass_autocast = "off"
    return torch.compile(summed_loss, dynamic=False)
