"""Checks that gptkiln's custom kernels (cpu_kernels.py, gpu_kernels.py) give the same results as ordinary PyTorch.

The checks run when training starts, on the run's device and with the model's own head sizes and vocabulary size.
"""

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
    """The outputs and gradients of the functions under test, by name.

    Every instance generates the same random inputs, so the kernels' Results can be compared with PyTorch's Results.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype).requires_grad_()

    def add(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        """Stores the function's output, and each input's gradient for a randomly weighted sum of that output."""
        output = function(*inputs)
        self[name] = output
        weighted_sum = (output * self.random(*output.shape, dtype=output.dtype)).sum()
        for number, grad in enumerate(torch.autograd.grad(weighted_sum, inputs)):
            self[f"gradient of {name}'s input {number}"] = grad

    def add_attention(self, function: Callable[..., Tensor], config: GPTConfig, length: int) -> None:
        head_counts = (config.n_head, config.kv_heads, config.kv_heads)
        q, k, v = (self.random(2, length, heads, config.head_width).transpose(1, 2) for heads in head_counts)
        self.add("attention", function, q, k, v)
        if config.copy_attention:
            shape = (2, length, config.copy_heads, config.n_embed // config.copy_heads)
            self.add("copy attention", function, *(self.random(*shape).transpose(1, 2) for _ in "qkv"))


def find_problem(compute: Callable[[], Results], expected: Results) -> str | None:
    """Returns a description of the problem if `compute` raises an error or differs from `expected`, or else None."""
    try:
        actual = compute()
    except Exception as error:  # compilers and drivers raise many types of exception
        return first_line(error)
    for name, tensor in actual.items():
        tolerance = 0.02 if tensor.dim() else 1e-3  # a scalar is a loss, which is summed in float32
        if differs(tensor.nan_to_num(1e30), expected[name], tolerance):
            return f"PyTorch disagrees on {name}"
    return None


def kernel_results(
    kernels: Any, config: GPTConfig, tokenizer_vocab_size: int, device: torch.device, dtype: torch.dtype
) -> Results:
    """Runs each kernel of the module `kernels` on random inputs. If `kernels` is None, runs PyTorch's equivalents."""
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

    targets = torch.randint(tokenizer_vocab_size, (40,), generator=results.generator)
    targets[:3] = IGNORE
    targets = targets.to(device)
    hidden = random(40, 16)
    head_weight = random(config.vocab_size, 16, dtype=torch.float32)
    results.add("the loss", loss, hidden, head_weight)
    with torch.no_grad():
        results["the validation loss"] = loss(hidden, head_weight, tokenizer_vocab_size)

    cos, sin = random(2, 8, 1, config.head_width // 2 * 2, dtype=torch.float32).detach()
    rotate = kernels.Rotate.apply if kernels else fused_ops.rotate_pairs
    for heads in {config.n_head, config.kv_heads}:
        results.add(f"RoPE on {heads} heads", lambda x: rotate(x, cos, sin), random(2, 8, heads, cos.size(-1)))

    results.add("SwiGLU", kernels.SwiGLU.apply if kernels else fused_ops.swiglu, random(1600), random(1600))

    # Only the CPU has kernels for RMSNorm and attention.
    if device.type == "cpu" and (kernels is None or hasattr(kernels, "RMSNorm")):
        results.add("RMSNorm", norm, random(9, config.n_embed), random(config.n_embed))
        kernel = kernels.CausalAttention if kernels else None
        results.add_attention(partial(fused_ops.attention, is_causal=True, enable_gqa=True, kernel=kernel), config, 40)
    return results


def kernel_module(device: torch.device) -> ModuleType:
    """Imports and returns this device's kernels. The import is deferred, since gpu_kernels.py needs Triton."""
    name = "cpu_kernels" if device.type == "cpu" else "gpu_kernels"
    return importlib.import_module(f"gptkiln.device.{name}")


def checked_kernels(
    config: GPTConfig, tokenizer_vocab_size: int, device: torch.device, dtype: torch.dtype
) -> ModuleType | None:
    """Returns this device's module of kernels if they compile and agree with PyTorch, or else warns and gives None."""
    expected = kernel_results(None, config, tokenizer_vocab_size, device, dtype)
    problem = find_problem(
        lambda: kernel_results(kernel_module(device), config, tokenizer_vocab_size, device, dtype), expected
    )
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
    """Whether torch's variable-length attention runs on this GPU with these heads, and matches masked attention."""
    length = 32
    # The first row holds three packed conversations, and the second row holds one.
    positions = torch.cat([torch.arange(size) for size in (20, 9, 3, 32)]).view(2, length).to(device)
    packed = packing.Packing(positions, max_examples=3)
    masked = partial(fused_ops.attention, attn_mask=packed.visible(), enable_gqa=config.kv_heads < config.n_head)
    expected = attention_results(masked, config, length, device, dtype)
    return not find_problem(lambda: attention_results(packed.attend, config, length, device, dtype), expected)
