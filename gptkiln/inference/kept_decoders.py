"""Reuses decoders across training steps, so that the CUDA graph for each batch shape is captured only once.

This is for training that generates text at every step, as GRPO does.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptkiln.device import fused_ops, memory, runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.inference.decoder import Decoder

LENGTH_MULTIPLE = 128  # a decoder's length is rounded up to this, so that most steps have the same shape
MEMORY_SHARE = 1 / 16  # the fraction of the device's memory that all the decoders' KV caches may take


class CastWeights:
    """Persistent 16-bit copies of the weights, for a CUDA graph to read.

    A graph cannot read autocast's own copies, which are freed when the autocast block ends and are not refreshed after
    an optimizer step.
    """

    def __init__(self) -> None:
        self.copies: dict[Tensor, Tensor] = {}  # by the parameter

    @contextlib.contextmanager
    def in_use(self, device: torch.device) -> Iterator[None]:
        """Inside this block, linear layers read the copies. Any other weight is cast each time that it is used."""
        dtype = runtime.autocast_dtype(device)
        uncached = torch.autocast(device.type, dtype, enabled=bool(dtype), cache_enabled=False)
        with uncached, fused_ops.ReplaceTorchFunction(F.linear, self.linear):
            yield

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = runtime.autocast_dtype(input.device)
        if dtype and isinstance(weight, nn.Parameter) and weight.dtype != dtype:
            if weight not in self.copies:
                self.copies[weight] = weight.detach().to(dtype)
            weight = self.copies[weight]
        return F.linear(input, weight, bias)

    def refresh(self) -> None:
        """Updates the copies in place from the current weights."""
        for weight, copy in self.copies.items():
            copy.copy_(weight.detach())


class KeptDecoder(Decoder):
    """A decoder whose CUDA graph stays valid during training, provided that `casts` is refreshed after each update."""

    def __init__(self, model: LanguageModel, batch: int, length: int, casts: CastWeights) -> None:
        self.casts = casts
        super().__init__(model, batch, length, graphed=True, ragged=batch > 1)

    def eager_step(self) -> Tensor:
        with self.casts.in_use(self.token.device):
            return super().eager_step()

    def buffers(self) -> list[Tensor]:
        return [buffer for buffers in self.cache.stores for buffer in buffers]


class KeptDecoders:
    """A cache of decoders, with one for each (batch size, length) that has been needed, as far as memory allows."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.casts = CastWeights()
        self.by_shape: dict[tuple[int, int], KeptDecoder] = {}

    def get(self, batch: int, length: int) -> Decoder:
        """Returns a decoder for at least this length, with an empty cache and the model's weights as they are now."""
        self.casts.refresh()
        length = min(self.model.config.block_size, LENGTH_MULTIPLE * math.ceil(length / LENGTH_MULTIPLE))
        if (batch, length) not in self.by_shape:
            self.make_room(batch * length)
            self.by_shape[batch, length] = KeptDecoder(self.model, batch, length, self.casts)

        decoder = self.by_shape[batch, length]
        for buffer in decoder.buffers():
            buffer.zero_()  # masking does not hide a stale key or value that is inf or NaN
        return decoder

    def make_room(self, tokens: int) -> None:
        """Drops all the decoders if a new KV cache of this many tokens would take their total over the memory limit."""
        kept_tokens = sum(batch * length for batch, length in self.by_shape)
        kept_bytes = sum(buffer.nbytes for decoder in self.by_shape.values() for buffer in decoder.buffers())
        needed = kept_bytes + tokens * kept_bytes / max(1, kept_tokens)
        if needed > MEMORY_SHARE * memory.total_memory(self.model.device):
            self.by_shape.clear()


def max_kept_bytes(model: LanguageModel, device: torch.device) -> float:
    """Returns the most memory that the decoders hold during training: their KV caches and 16-bit weight copies."""
    trainable_parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return MEMORY_SHARE * memory.total_memory(device) + 2 * trainable_parameters
