"""Adds the fast paths to a model, without any change to model.py.

The fast paths are faster subclasses of small modules (fused_ops.py), custom kernels (cpu_kernels.py and
gpu_kernels.py), computing the loss a chunk of tokens at a time (chunks.py), and torch.compile.
"""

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

# For each class of module, the name of its kernel in cpu_kernels.py or gpu_kernels.py. gpu_kernels.py has no RMSNorm or
# CausalAttention, since PyTorch's own are already fused on a GPU.
KERNEL_NAMES = {
    fused_ops.RoPE: "Rotate",
    fused_ops.Activation: "SwiGLU",
    fused_ops.RMSNorm: "RMSNorm",
    fused_ops.Attention: "CausalAttention",
    fused_ops.CopyAttention: "CausalAttention",
}


def speed_up(model: Model, dtype: torch.dtype = torch.float32) -> Model:
    """Gives a model the fast paths that train.py uses. Call it after moving the model to its device.

    `dtype` is the dtype of the autocast that the model will run under. The logits of a whole batch are no longer
    computed, so `model(x, y)` returns `(None, loss)`.
    """
    runtime.turn_off_cudnn_attention()
    chunked_loss = choose_fast_paths(model, dtype, model.config.vocab_size)
    vars(model).update(chunked_loss.methods(model))
    model.register_forward_hook(without_logits)
    return model


def without_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook that replaces the logits with None whenever the model also returns a loss.

    Those logits are a `chunks.LazyLogits`, which is computed on first use. By the time that the caller used them, the
    weights might have changed.
    """
    return output if output[1] is None else (None, *output[1:])


def choose_fast_paths(
    model: LanguageModel,
    dtype: torch.dtype,
    tokenizer_vocab_size: int,
    use_kernels: bool = True,
    chunk_size: int | None = None,
) -> ChunkedLoss:
    """Swaps in the faster modules and their kernels, and returns how the head and the loss are to be computed.

    `tokenizer_vocab_size` is the vocabulary's size without the model's padding. `chunk_size` is the number of tokens
    whose logits are in memory at a time: 0 means all of them, and None chooses a size for the device.
    """
    fused_ops.swap(model)
    device = model.device
    has_plain_loss = chunks.plain_head_weight(model) is not None  # one matmul and cross-entropy, with no edits

    loss_kernel = None
    if use_kernels and runtime.has_kernels(device, dtype):
        kernels = kernel_checks.checked_kernels(model.config, tokenizer_vocab_size, device, dtype)
        if kernels:
            attach_kernels(model, kernels, dtype)
            loss_kernel = kernels.head_loss if has_plain_loss else None

    if chunk_size is None:
        logit_bytes = dtype.itemsize if loss_kernel else runtime.PLAIN_LOGIT_BYTES
        chunk_size = runtime.default_loss_chunk(device, model.config.vocab_size, logit_bytes)
    if chunk_size and not has_plain_loss and not is_same_in_chunks(model):
        say(
            "model.py's loss is not a sum over the targets, so it is computed on all the logits at once, "
            "which takes more memory"
        )
        chunk_size = 0

    kernel_memory_ratio = 8 if loss_kernel and device.type == "cuda" else 1
    return ChunkedLoss(
        rows=chunk_size,
        eval_chunk_size=chunk_size,
        kernel=loss_kernel,
        known_ids=tokenizer_vocab_size,
        kernel_memory_ratio=kernel_memory_ratio,
    )


def is_same_in_chunks(model: LanguageModel) -> bool:
    """Whether the model's edited head and loss give the same loss and gradient in chunks as on the whole batch."""
    ids = model_checks.fixed_ids(model, 32).expand(2, -1).cumsum(0) % model.config.vocab_size
    targets = torch.where(ids % 5 == 0, IGNORE, ids.flip(1))  # arbitrary targets, of which about a fifth are ignored
    batch = Batch(ids, targets)
    last_parameter = [p for p in model.blocks.parameters() if p.requires_grad][-1:]

    def loss_and_gradient(chunk_size: int) -> list[Tensor]:
        with model_checks.repeatable(model):
            loss = ChunkedLoss(chunk_size, chunk_size).loss(model, batch)
            gradient = torch.autograd.grad(loss, last_parameter, materialize_grads=True) if last_parameter else ()
        return [loss, *gradient]

    with model_checks.with_random_weights(model), torch.enable_grad():
        try:
            at_once = loss_and_gradient(chunk_size=0)
            in_chunks = loss_and_gradient(chunk_size=7)
        except (RuntimeError, IndexError):  # for example, if the edited loss relies on the batch's shape
            return False

    tolerance = model_checks.rounding_tolerance(model)
    for unchunked, chunked in zip(at_once, in_chunks, strict=True):
        if not unchunked.cpu().isfinite().all() or model_checks.differs(unchunked, chunked, tolerance):
            return False
    return True


def attach_kernels(model: LanguageModel, kernels: ModuleType, dtype: torch.dtype) -> None:
    """Gives each module its kernel, and records the device type and dtype that the kernels were checked with."""
    for module in model.modules():
        if type(module) in KERNEL_NAMES:
            module.kernel = getattr(kernels, KERNEL_NAMES[type(module)], None)
            module.checked_for = (model.device.type, dtype)


def has_kernels(model: LanguageModel) -> bool:
    """Whether `attach_kernels` has run on this model."""
    return any("checked_for" in vars(module) for module in model.modules())


def cloned_buffers(buffers: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items() if buffer is not None}


def recomputed(forward: Callable[..., Tensor], block: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a transformer block under activation checkpointing, so that the block runs again in the backward pass.

    The second run works on copies of the buffers as they were before the first run. So both runs compute the same
    result, and a buffer that the block updates, such as a running mean, is updated only once.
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

    All the blocks share one compiled function, so compiling takes a fraction of the time that the whole model would.
    """

    def wrap(block: nn.Module) -> None:
        eager_forward = type(block).forward
        maybe_compiled = torch.compile(eager_forward, dynamic=False) if compiled else eager_forward
        training_forward = partial(recomputed, maybe_compiled) if recompute else maybe_compiled

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
            function = training_forward if self.training else eager_forward
            return function(self, *args, **kwargs)

        block.forward = MethodType(forward, block)

    if compiled or recompute:
        for block in model.blocks:
            wrap(block)


def summed_loss(model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the summed loss without the logits, for torch.compile.

    If the compiled function returned the logits too, its backward pass would allocate a zero gradient of their size.
    """
    return type(model).head_and_loss(model, hidden, targets)[1]


def compile_loss(model: LanguageModel) -> Callable[..., Tensor]:
    """Returns the compiled head and loss, and sets the compiler up for this model."""
    # In an edited model, each block may differ from the others and need a separate compilation.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 8 * len(model.blocks))
    # `optimize_ddp` splits a graph so that DDP can all-reduce during the backward pass. One block is small enough.
    torch._dynamo.config.optimize_ddp = False
    # train.py calls `backward` outside of autocast. By default the compiler assumes the forward pass's autocast.
    torch._functorch.config.backward_pass_autocast = "off"
    return torch.compile(summed_loss, dynamic=False)
