"""Puts the fast routes into a plain model from outside: its leaves, our kernels, a chunked loss, and compilation."""

import contextlib
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from config import GPTConfig
from dataset import Batch
from gptkiln.common.messages import first_line, say
from gptkiln.device import chunks, leaves, probes, runtime
from gptkiln.device.chunks import Route
from gptkiln.device.probes import differs
from gptkiln.device.runtime import PLAIN_LOGIT_BYTES
from model import GPT, IGNORE


def speed_up(model: GPT, dtype: torch.dtype = torch.float32) -> GPT:
    """Gives a model, once it is on its device, the routes that train.py takes. `dtype` is that of your autocast.

    The logits of a batch are then never all in memory, so `model(x, y)` returns None and the loss.
    """
    vars(model).update(choose_route(model, dtype, model.config.vocab_size).methods(model))
    model.register_forward_hook(without_logits)
    return model


def without_logits(model: GPT, inputs: Any, output: Any) -> Any:
    """Deferred logits must not leave the model: by the time they were used, its weights might have changed."""
    return output if output[1] is None else (None, *output[1:])


def choose_route(
    model: GPT, dtype: torch.dtype, known_ids: int, use_kernels: bool = True, rows: int | None = None
) -> chunks.Route:
    """Swaps the leaves, and decides how the head and the loss are run. `rows` sets the size of a chunk."""
    device, kernel, is_plain = leaves.swap(model).device, None, chunks.plain_head_weight(model) is not None
    if (
        use_kernels
        and runtime.has_kernels(device)
        and (kernels := proven_kernels(model.config, known_ids, device, dtype))
    ):
        for module in model.modules():
            if isinstance(module, leaves.WithKernel):
                module.kernel = kernels.Rotate if isinstance(module, leaves.RoPE) else kernels.SwiGLU
                module.proven_for = (device.type, dtype)
        kernel = kernels.head_loss if is_plain else None
    if rows is None:
        rows = runtime.loss_rows(device, model.config.vocab_size, dtype.itemsize if kernel else PLAIN_LOGIT_BYTES)
    if rows and not is_plain and not survives_chunks(model):
        say("model.py's loss is not a sum over the targets, so it has all the logits at once, which takes more memory")
        rows = 0
    return chunks.Route(rows, rows, kernel, known_ids=known_ids)


def survives_chunks(model: GPT) -> bool:
    """Whether an edited head and loss give the same loss and gradient in chunks, with some targets ignored."""
    ids = probes.fixed_ids(model, 32).expand(2, -1).cumsum(0) % model.config.vocab_size
    batch = Batch(ids, torch.where(ids % 5 == 0, IGNORE, ids.flip(1)))
    last, found = [p for p in model.blocks.parameters() if p.requires_grad][-1:], []
    with probes.with_random_weights(model), torch.enable_grad(), contextlib.suppress(RuntimeError, IndexError):
        for rows in (0, 7):
            with probes.trial(model):
                loss = Route(rows, rows).loss(model, batch)
                found.append([loss, *(torch.autograd.grad(loss, last, materialize_grads=True) if last else ())])
    tolerance = probes.rounding(model)
    return len(found) == 2 and all(
        x.cpu().isfinite().all() and not differs(x, y, tolerance) for x, y in zip(*found, strict=True)
    )


def kernel_results(kernels: Any, config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns the values and gradients that the kernels give at the model's own widths. None is plain PyTorch."""
    generator, results = torch.Generator().manual_seed(0), dict[str, Tensor]()

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    def run(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        results[name] = function(*inputs)
        grads = torch.autograd.grad(results[name], inputs, random(*results[name].shape, dtype=results[name].dtype))
        results.update({f"gradient of {name}'s input {number}": grad for number, grad in enumerate(grads)})

    def loss(hidden: Tensor, weight: Tensor, scored: int | None = None) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if kernels:
                return kernels.head_loss(hidden, weight, targets, 16, scored)
            logits = F.linear(hidden, weight)[:, :scored].float()
            return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")

    targets = torch.randint(known_ids, (40,), generator=generator).index_fill(0, torch.arange(3), IGNORE).to(device)
    head = random(40, 16), random(config.vocab_size, 16, dtype=torch.float32)
    run("the loss", loss, *head)
    with torch.no_grad():
        results["the validation loss"] = loss(*head, known_ids)
    cos, sin = random(2, 8, 1, config.head_width // 2 * 2, dtype=torch.float32).detach()
    rotate = kernels.Rotate.apply if kernels else leaves.rotate_pairs
    for heads in {config.n_head, config.kv_heads}:
        run(f"RoPE on {heads} heads", lambda x: rotate(x, cos, sin), random(2, 8, heads, cos.size(-1)))
    run("SwiGLU", kernels.SwiGLU.apply if kernels else leaves.swiglu, random(1600), random(1600))
    return results


def proven_kernels(config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns the module gpu_kernels if they compile, and give the results of plain PyTorch on this device."""
    expected = kernel_results(None, config, known_ids, device, dtype)
    try:
        from gptkiln.device import gpu_kernels  # which needs Triton

        found = kernel_results(gpu_kernels, config, known_ids, device, dtype)
    except Exception as error:  # Triton raises many kinds, as when there is no C compiler
        say(f"training without our GPU kernels, which is slower but gives the same model: {first_line(error)}")
        return None
    for name, value in found.items():
        if differs(value.nan_to_num(1e30), expected[name], 0.02 if value.dim() else 1e-3):
            say(f"training without our GPU kernels, since they and PyTorch disagree on {name}")
            return None
    return gpu_kernels


def wrap_blocks(model: GPT, compiled: bool, recompute: bool) -> None:
    """Compiles the blocks, or has them run again in the backward pass, or both. Evaluation and sampling stay plain.

    All the blocks share one compiled function, which takes a fraction of the time that the whole model would.
    """

    def wrap(block: nn.Module) -> None:
        plain = type(block).forward
        fast = torch.compile(plain, dynamic=False) if compiled else plain
        in_training = partial(checkpoint, fast, use_reentrant=False) if recompute else fast

        def forward(self: nn.Module, *arguments: Any, **named: Any) -> Tensor:
            return (in_training if self.training else plain)(self, *arguments, **named)

        block.forward = MethodType(forward, block)

    for block in model.blocks if compiled or recompute else ():
        wrap(block)


def compile_head_and_loss(model: GPT) -> Callable[..., tuple[Tensor, Tensor]]:
    # An edit may make each layer differ, and DDP needs no help to overlap its work with functions this small.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 8 * len(model.blocks))
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(type(model).head_and_loss, dynamic=False)
