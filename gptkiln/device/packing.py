"""Runs attention on packed conversations with torch's variable-length flash attention, in place of a mask.

In a packed batch, each row holds several conversations one after another, and the positions restart at 0 for each
conversation. A mask keeps the conversations from attending to each other. The variable-length kernel is faster, since
it never computes the scores that the mask would hide.

model.py still builds its mask, and the user may have edited how. The kernel is used only if that mask is causal within
each conversation and hides all other conversations. This is checked when the run starts, and is asserted on the GPU in
every step.

Shapes: B rows, T tokens in a row, H heads, D = a head's width.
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

MASK_CHANGED_MESSAGE = "model.py's attention mask has changed during the run; resume it with --gpu_kernels False"


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention is available, which needs a 16-bit dtype and an Ampere or later GPU."""
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


def variable_length_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, max_length: int) -> Tensor:
    """Causal attention within each sequence, on (tokens, H, D) tensors. `starts` is flash attention's `cu_seqlens`."""
    # This is the operator behind torch.nn.attention.varlen. That public wrapper is avoided because it imports
    # torch._dynamo, which is slow, and because its arguments differ between versions of torch.
    return torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, max_length, max_length, 0.0, True, False)[0]


@dataclass
class Packing:
    """Describes where each conversation lies in a packed batch. All shapes are static, as a CUDA graph requires."""

    positions: Tensor  # (B, T): each token's position within its conversation
    max_examples: int  # the largest number of conversations in any row of the dataset
    # If this is a list, `check` asserts nothing, and instead appends whether each mask differs from the expected mask.
    mismatches: list[Tensor] | None = None

    @cached_property
    def starts(self) -> Tensor:
        """The index of each sequence's first token in the flattened batch: flash attention's `cu_seqlens`.

        Empty sequences are added at the end, so that the result has the same length for every batch.
        """
        continues = self.positions > 0
        previous_continues = F.pad(continues[:, :-1], (1, 0), value=True)
        next_continues = F.pad(continues[:, 1:], (0, 1))
        # The padding tokens at the end of a row all have position 0. Together they count as one sequence.
        is_start = ~continues & (previous_continues | next_continues)

        sequence_numbers = is_start.flatten().cumsum(0)  # for each token, the number of its sequence, counted from 1
        max_sequences = len(continues) * (self.max_examples + 1)  # the 1 is for a row's padding
        all_numbers = torch.arange(1, max_sequences + 2, device=sequence_numbers.device)
        return torch.searchsorted(sequence_numbers, all_numbers, out_int32=True)

    def visible(self) -> Tensor:
        """Returns the (B, 1, T, T) mask that the kernel is equivalent to, which is True where a query sees a key."""
        indices = torch.arange(self.positions.size(1), device=self.positions.device)
        distance = indices[:, None] - indices  # from each query back to each key
        return (distance >= 0) & (distance <= self.positions[:, None, :, None])

    def check(self, mask: Tensor) -> None:
        """Asserts that model.py's additive mask is equivalent to `visible()`, without a CPU-GPU sync."""
        differs = torch.where(self.visible(), mask != 0, ~mask.isneginf()).any()
        if self.mismatches is None:
            torch._assert_async(~differs, MASK_CHANGED_MESSAGE)
        else:
            self.mismatches.append(differs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention within each conversation, on (B, H, T, D) tensors."""
        B, H, T, D = q.shape
        q, k, v = (t.transpose(1, 2).reshape(B * T, -1, D) for t in (q, k, v))
        return variable_length_attention(q, k, v, self.starts, T).view(B, T, H, D).transpose(1, 2)


ACTIVE_PACKING = ContextVar[Packing | None]("packing", default=None)


@contextlib.contextmanager
def using(packing: Packing | None) -> Iterator[None]:
    """Inside this context, attention may use this packing in place of a mask."""
    token = ACTIVE_PACKING.set(packing)
    try:
        yield
    finally:
        ACTIVE_PACKING.reset(token)


def may_apply(*args: Any) -> bool:
    """Whether a call of an attention module with these arguments could use the variable-length kernel.

    It could if a packing is active, or if one of the arguments is a mask on which `for_mask` has cached a packing.
    """
    return bool(ACTIVE_PACKING.get()) or any(isinstance(x, Tensor) and "packing" in vars(x) for x in args)


def for_mask(mask: Tensor | None, query: Tensor) -> Packing | None:
    """Returns the packing that can replace this mask, or None.

    The packing is cached on the mask. Later layers then skip the check, and activation checkpointing (--recompute)
    still finds the packing in the backward pass, when the `using` context has ended.
    """
    if mask is None or torch.compiler.is_compiling() or mask.requires_grad or not mask.is_floating_point():
        return None
    if mask.is_inference():  # an inference-mode tensor has no version counter to show that it was modified
        return None

    B, _, T, _ = query.shape
    if vars(mask).get("checked_version") != mask._version:
        packing = ACTIVE_PACKING.get()
        if not packing or packing.positions.shape != (B, T) or mask.shape != (B, 1, T, T):
            return None
        packing.check(mask)
        vars(mask).update(packing=packing, checked_version=mask._version)
    return vars(mask)["packing"]
