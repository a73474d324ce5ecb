"""Speed-ups for particular CPUs, mostly of matrix products. ops.py calls `linear` here in place of `F.linear`.

What is faster on one vendor's cores can be slower on another's: on an Intel Xeon, `one_row` takes twice as long as
`F.linear`. So each speed-up is used only on the kind of CPU where it was measured to win.
"""

import ctypes
import platform
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor


@cache
def is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text("utf-8", "replace") if info.exists() else platform.processor())


def has_slow_blas() -> bool:
    """On AMD's cores with AVX-512, MKL multiplies float32 matrices at about half of oneDNN's speed."""
    return is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def reuse_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which would cause page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it allows
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.numel() // x.size(-1)
    if rows == 1 and not torch.is_grad_enabled() and is_amd():
        return one_row(x, weight, bias)
    if rows >= 512 and x.dtype == torch.float32 and has_slow_blas():
        return as_convolution(x, weight, bias)
    return F.linear(x, weight, bias)


def as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes the product as a 1 x 1 convolution, which PyTorch hands to oneDNN."""
    image = x.reshape(1, -1, 1, x.size(-1)).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def one_row(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for one token. That is limited by memory bandwidth, so it is fastest when every core reads weights."""
    if x.dtype != torch.float32:  # PyTorch's own matrix-vector kernel has twice the speed of oneDNN's
        with torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            return F.linear(x, weight, bias)
    # MKL gives one such product to one core, and spreads a batch of them over all the cores.
    parts = min(torch.get_num_threads(), len(weight))
    rows = len(weight) // parts * parts
    y = torch.bmm(weight[:rows].view(parts, -1, x.size(-1)), x.reshape(1, -1).T.expand(parts, -1, 1)).view(-1)
    if rows < len(weight):
        y = torch.cat([y, weight[rows:] @ x.flatten()])
    return (y if bias is None else y + bias).view(*x.shape[:-1], -1)
