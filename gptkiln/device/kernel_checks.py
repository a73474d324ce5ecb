"""As a run starts, compares our kernels with plain PyTorch, on this device and at this model's widths."""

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
from gptkiln.device import fused_ops, packing
from gptkiln.device.model_checks import differs
from model import IGNORE


class Results(dict[str, Tensor]):
    """Outputs and gradients, by name. The inputs are random, but are the same for every instance."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype).requires_grad_()

    def add(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        """Stores the function's output, and the gradient of a random projection of it for each input."""
        output = function(*inputs)
        self[name] = output
        projection = (output * self.random(*output.shape, dtype=output.dtype)).sum()
        for number, grad in enumerate(torch.autograd.grad(projection, inputs)):
            self[f"gradient of {name}'s input {number}"] = grad

    def add_attention(self, function: Callable[..., Tensor], config: GPTConfig, length: int) -> None:
        head_counts = (config.n_head, config.kv_heads, config.kv_heads)
        q, k, v = (self.random(2, length, heads, config.head_width).transpose(1, 2) for heads in head_counts)
        self.add("attention", function, q, k, v)


def find_problem(compute: Callable[[], Results], expected: Results) -> str | None:
    """Returns what went wrong, if `compute` raises an error or gives other results than the expected ones."""
    try:
        found = compute()
    except Exception as error:  # compilers and drivers raise many kinds
        return first_line(error)
    for name, tensor in found.items():
        tolerance = 0.02 if tensor.dim() else 1e-3  # a scalar is a loss, which is summed in float32
        if differs(tensor.nan_to_num(1e30), expected[name], tolerance):
            return f"PyTorch disagrees on {name}"
    return None


def kernel_results(
    kernels: Any, config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype
) -> Results:
    """Runs each kernel of the module `kernels`. If that is None, it runs the same functions in plain PyTorch."""
    results = Results(device, dtype)
    random = results.random

    def loss(hidden: Tensor, weight: Tensor, vocab_size: int | None = None) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if kernels:
                return kernels.head_loss(hidden, weight, targets, 16, vocab_size)
            logits = F.linear(hidden, weight)[:, :vocab_size].float()
            return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return kernels.RMSNorm.apply(x, weight, 0.01) if kernels else F.rms_norm(x, weight.shape, weight, 0.01)

    targets = torch.randint(known_ids, (40,), generator=results.generator)
    targets[:3] = IGNORE
    targets = targets.to(device)
    hidden = random(40, 16)
    head_weight = random(config.vocab_size, 16, dtype=torch.float32)
    results.add("the loss", loss, hidden, head_weight)
    with torch.no_grad():
        results["the validation loss"] = loss(hidden, head_weight, known_ids)

    cos, sin = random(2, 8, 1, config.head_width // 2 * 2, dtype=torch.float32).detach()
    rotate = kernels.Rotate.apply if kernels else fused_ops.rotate_pairs
    for heads in {config.n_head, config.kv_heads}:
        results.add(f"RoPE on {heads} heads", lambda x: rotate(x, cos, sin), random(2, 8, heads, cos.size(-1)))

    results.add("SwiGLU", kernels.SwiGLU.apply if kernels else fused_ops.swiglu, random(1600), random(1600))

    if device.type == "cpu" and (kernels is None or hasattr(kernels, "RMSNorm")):  # only the C kernels have these two
        results.add("RMSNorm", norm, random(9, config.n_embed), random(config.n_embed))
        kernel = kernels.CausalAttention if kernels else None
        results.add_attention(partial(fused_ops.attention, is_causal=True, enable_gqa=True, kernel=kernel), config, 40)
    return results


def kernel_module(device: torch.device) -> ModuleType:
    """Imports this device's kernels. That is not done at the top of the file, since the GPU's need Triton."""
    name = "cpu_kernels" if device.type == "cpu" else "gpu_kernels"
    return importlib.import_module(f"gptkiln.device.{name}")


def checked_kernels(config: GPTConfig, known_ids: int, device: torch.device, dtype: torch.dtype) -> ModuleType | None:
    """Returns this device's kernels if they compile, and give the results of plain PyTorch."""
    expected = kernel_results(None, config, known_ids, device, dtype)
    problem = find_problem(lambda: kernel_results(kernel_module(device), config, known_ids, device, dtype), expected)
    if problem:
        kind = "CPU" if device.type == "cpu" else "GPU"
        say(f"training without our {kind} kernels, which is slower but gives the same model: {problem}")
        return None
    return kernel_module(device)


def attention_results(
    function: Callable[..., Tensor], config: GPTConfig, length: int, device: torch.device, dtype: torch.dtype
) -> Results:
    results = Results(device, dtype)
    results.add_attention(function, config, length)
    return results


def has_packed_attention(config: GPTConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has variable-length attention for this GPU and these heads, and it gives what a mask does."""
    length = 32
    positions = torch.cat([torch.arange(size) for size in (20, 9, 3, 32)]).view(2, length).to(device)
    packed = packing.Packing(positions, most_examples=3)
    masked = partial(fused_ops.attention, attn_mask=packed.visible(), enable_gqa=config.kv_heads < config.n_head)
    expected = attention_results(masked, config, length, device, dtype)
    return not find_problem(lambda: attention_results(packed.attend, config, length, device, dtype), expected)
