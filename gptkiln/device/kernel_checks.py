"""As a run starts, compares our kernels and cuDNN's attention with plain PyTorch, on this device at these widths."""

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from config import GPTConfig
from gptkiln.common.messages import first_line, say
from gptkiln.device import fused_ops, packing, runtime
from gptkiln.device.model_checks import differs
from model import IGNORE


class Results(dict[str, Tensor]):
    """Values and gradients, by name. The inputs are random, and are the same each time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype).requires_grad_()

    def add(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self[name] = value = function(*inputs)
        grads = torch.autograd.grad((value * self.random(*value.shape, dtype=value.dtype)).sum(), inputs)
        self.update({f"gradient of {name}'s input {number}": grad for number, grad in enumerate(grads)})

    def add_attention(self, function: Callable[..., Tensor], config: GPTConfig, length: int) -> None:
        heads = (config.n_head, config.kv_heads, config.kv_heads)
        self.add("attention", function, *(self.random(2, length, n, config.head_width).transpose(1, 2) for n in heads))


def fault_of(results: Callable[[], Results], expected: Results) -> str | None:
    try:
        found = results()
    except Exception as error:  # compilers and drivers raise many kinds
        return first_line(error)
    wrong = (x for x in found if differs(found[x].nan_to_num(1e30), expected[x], 0.02 if found[x].dim() else 1e-3))
    return next((f"PyTorch disagrees on {name}" for name in wrong), None)


def kernel_results(
    kernels: Any, config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype
) -> Results:
    """With None for the kernels, it gives plain PyTorch's."""
    results = Results(device, dtype)
    random = results.random

    def loss(hidden: Tensor, weight: Tensor, scored: int | None = None) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if kernels:
                return kernels.head_loss(hidden, weight, targets, 16, scored)
            logits = F.linear(hidden, weight)[:, :scored].float()
            return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return kernels.RMSNorm.apply(x, weight, 0.01) if kernels else F.rms_norm(x, weight.shape, weight, 0.01)

    targets = torch.randint(known_ids, (40,), generator=results.generator)
    targets = targets.index_fill(0, torch.arange(3), IGNORE).to(device)
    head = random(40, 16), random(config.vocab_size, 16, dtype=torch.float32)
    results.add("the loss", loss, *head)
    with torch.no_grad():
        results["the validation loss"] = loss(*head, known_ids)
    cos, sin = random(2, 8, 1, config.head_width // 2 * 2, dtype=torch.float32).detach()
    rotate = kernels.Rotate.apply if kernels else fused_ops.rotate_pairs
    for heads in {config.n_head, config.kv_heads}:
        results.add(f"RoPE on {heads} heads", lambda x: rotate(x, cos, sin), random(2, 8, heads, cos.size(-1)))
    results.add("SwiGLU", kernels.SwiGLU.apply if kernels else fused_ops.swiglu, random(1600), random(1600))
    if device.type == "cpu" and (kernels is None or hasattr(kernels, "RMSNorm")):
        results.add("RMSNorm", norm, random(9, config.n_embed), random(config.n_embed))
        attend = partial(
            fused_ops.attention, is_causal=True, enable_gqa=True, kernel=kernels and kernels.CausalAttention
        )
        results.add_attention(attend, config, 40)
    return results


def kernel_module(device: torch.device) -> ModuleType:
    """It is imported only now, since a GPU's needs Triton."""
    return importlib.import_module(f"gptkiln.device.{'cpu' if device.type == 'cpu' else 'gpu'}_kernels")


def kernels(config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype) -> ModuleType | None:
    """Returns this device's kernels if they compile, and give the results of plain PyTorch."""
    sizes = (config, known_ids, device, dtype)
    if fault := fault_of(lambda: kernel_results(kernel_module(device), *sizes), kernel_results(None, *sizes)):
        kind = "CPU" if device.type == "cpu" else "GPU"
        say(f"training without our {kind} kernels, which is slower but gives the same model: {fault}")
        return None
    return kernel_module(device)


def attention_results(
    function: Callable[..., Tensor], config: GPTConfig, length: int, device: torch.device, dtype: torch.dtype
) -> Results:
    results = Results(device, dtype)
    results.add_attention(function, config, length)
    return results


def check_cudnn_attention(config: GPTConfig, is_packed: bool, device: torch.device, dtype: torch.dtype) -> None:
    """On an H100, PyTorch chooses cuDNN's attention. If that fails or is wrong here, it is turned off."""
    length = min(config.block_size, 1024)
    mask = torch.ones(2, 1, length, length, dtype=torch.bool, device=device).tril() if is_packed else None
    attend = partial(
        fused_ops.attention, attn_mask=mask, is_causal=mask is None, enable_gqa=config.kv_heads < config.n_head
    )
    results = partial(attention_results, attend, config, length, device, dtype)
    with runtime.without_cudnn_attention():
        expected = results()
    if fault := fault_of(results, expected):
        say(f"training without cuDNN's attention, which is slower but gives the same model: {fault}")
        torch.backends.cuda.enable_cudnn_sdp(False)


def has_packed_attention(config: GPTConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has variable-length attention for this card and these heads, and it gives what a mask does."""
    positions = torch.cat([torch.arange(length) for length in (20, 9, 3, 32)]).view(2, 32).to(device)
    packed = packing.Packing(positions, most_examples=3)
    masked = partial(fused_ops.attention, attn_mask=packed.visible(), enable_gqa=config.kv_heads < config.n_head)
    sizes = (config, positions.size(1), device, dtype)
    return not fault_of(partial(attention_results, packed.attend, *sizes), attention_results(masked, *sizes))
