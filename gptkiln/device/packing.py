"""Runs attention on packed conversations with torch's variable-length kernel, which skips all that a mask would hide.

model.py still makes its mask. The kernel replaces only a mask that is causal within each conversation and hides
the others: that is checked as the run starts, and asserted on the device in every step.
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
    most_examples: int  # the most conversations in any row of the data
    mismatches: list[Tensor] | None = None  # if given, whether each mask differs is put here, and is not asserted

    @cached_property
    def starts(self) -> Tensor:
        """Where each sequence starts among the B x T tokens: flash attention's `cu_seqlens`, padded with empty ones."""
        continues = self.positions > 0
        previous_continues = F.pad(continues[:, :-1], (1, 0), value=True)
        next_continues = F.pad(continues[:, 1:], (0, 1))
        is_start = ~continues & (previous_continues | next_continues)  # a row's padding, all at position 0, starts once

        sequence_numbers = is_start.flatten().cumsum(0)  # of each token, counted from 1
        most_sequences = len(continues) * (self.most_examples + 1)
        wanted = torch.arange(1, most_sequences + 2, device=sequence_numbers.device)
        return torch.searchsorted(sequence_numbers, wanted, out_int32=True)

    def visible(self) -> Tensor:
        """Returns the (B, 1, T, T) boolean mask that the kernel is equivalent to."""
        slots = torch.arange(self.positions.size(1), device=self.positions.device)
        distance = slots[:, None] - slots  # from each query back to each key
        return (distance >= 0) & (distance <= self.positions[:, None, :, None])

    def check(self, mask: Tensor) -> None:
        """Asserts, without a sync, that this additive mask is the one that the kernel is equivalent to."""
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
    """Inside this block, attention may use this packing in place of a mask."""
    token = CURRENT.set(packing)
    try:
        yield
    finally:
        CURRENT.reset(token)


def may_apply(*args: Any) -> bool:
    """Whether a call of attention with these arguments could use the variable-length kernel."""
    return bool(CURRENT.get()) or any(isinstance(x, Tensor) and "packing" in vars(x) for x in args)


def for_mask(mask: Tensor | None, query: Tensor) -> Packing | None:
    """Returns the packing that can replace this mask. It is cached on the mask, for other layers and --recompute."""
    if mask is None or torch.compiler.is_compiling() or mask.requires_grad or not mask.is_floating_point():
        return None
    if mask.is_inference():  # such a tensor has no version counter
        return None

    B, _, T, _ = query.shape
    if vars(mask).get("checked_version") != mask._version:
        packing = CURRENT.get()
        if not packing or packing.positions.shape != (B, T) or mask.shape != (B, 1, T, T):
            return None
        packing.check(mask)
        vars(mask).update(packing=packing, checked_version=mask._version)
    return vars(mask)["packing"]
