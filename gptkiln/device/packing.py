"""Runs attention on packed conversations with torch's variable-length kernel, which skips all that a mask would hide.

model.py still makes its mask. The kernel stands in only for a mask that is causal within each conversation and hides
the others: that is tried as the run starts, and asserted on the device in every step.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MASK_CHANGED = "model.py's attention mask has changed during the run; resume it with --gpu_kernels False"


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


def variable_length_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int) -> Tensor:
    """Causal attention on (tokens, H, D), within each sequence."""
    # What torch.nn.attention.varlen calls. That wrapper imports the compiler, and its arguments vary by version.
    return torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, longest, longest, 0.0, True, False)[0]


@dataclass
class Packing:
    """Where the conversations of a batch lie. Every shape is static, for CUDA graphs."""

    positions: Tensor  # (B, T)
    most_examples: int  # in any row of the data
    mismatches: list[Tensor] | None = None  # in a trial, each mask's verdict is put here, and is not asserted

    @cached_property
    def starts(self) -> Tensor:
        """Where each sequence starts among the B x T tokens. The list is filled up with empty ones at the end."""
        is_later = self.positions > 0
        is_beside_later = F.pad(is_later[:, :-1], (1, 0), value=True) | F.pad(is_later[:, 1:], (0, 1))
        numbers = (~is_later & is_beside_later).flatten().cumsum(0)  # a row's padding, all at position 0, counts as one
        wanted = torch.arange(1, len(is_later) * (self.most_examples + 1) + 2, device=numbers.device)
        return torch.searchsorted(numbers, wanted, out_int32=True)

    def visible(self) -> Tensor:
        """The (B, 1, T, T) mask that the kernel stands for."""
        slots = torch.arange(self.positions.size(1), device=self.positions.device)
        back = slots[:, None] - slots
        return (back >= 0) & (back <= self.positions[:, None, :, None])

    def check(self, mask: Tensor) -> None:
        differs = torch.where(self.visible(), mask != 0, ~mask.isneginf()).any()
        if self.mismatches is None:
            torch._assert_async(~differs, MASK_CHANGED)
        else:
            self.mismatches.append(differs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        B, H, T, D = q.shape
        q, k, v = (t.transpose(1, 2).reshape(B * T, -1, D) for t in (q, k, v))
        return variable_length_attention(q, k, v, self.starts, T).view(B, T, H, D).transpose(1, 2)


CURRENT = ContextVar[Packing | None]("packing", default=None)


@contextlib.contextmanager
def using(packing: Packing | None) -> Iterator[None]:
    token = CURRENT.set(packing)
    try:
        yield
    finally:
        CURRENT.reset(token)


def may_apply(*arguments: Any) -> bool:
    return bool(CURRENT.get()) or any(isinstance(x, Tensor) and "packing" in vars(x) for x in arguments)


def of(mask: Tensor | None, query: Tensor) -> Packing | None:
    """The packing that stands for this mask. The mask keeps it, for the other layers and for --recompute."""
    if mask is None or torch.compiler.is_compiling() or mask.requires_grad or not mask.is_floating_point():
        return None
    if mask.is_inference():  # which has no version
        return None
    B, _, T, _ = query.shape
    if vars(mask).get("checked_version") != mask._version:
        if not (packing := CURRENT.get()) or packing.positions.shape != (B, T) or mask.shape != (B, 1, T, T):
            return None
        packing.check(mask)
        vars(mask).update(packing=packing, checked_version=mask._version)
    return vars(mask)["packing"]
