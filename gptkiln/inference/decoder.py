"""Runs a model one token at a time with a cache: our own KV cache, or transformers' for a borrowed model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gptkiln.common.messages import first_line, say_once
from gptkiln.device import cuda_graph, fused_ops, memory, model_checks, runtime
from gptkiln.device.interface import capabilities
from model import GPT, KVCache


class Decoder:
    """Runs the model one token at a time with a KV cache, for a batch of sequences of up to `length` tokens.

    It first checks the cache and any CUDA graph against the plain model, and does without either if an edit to the
    model has made it wrong. If it is `ragged`, the sequences may differ in length, and each has its own position.
    """

    ids: Tensor  # the prompts, and without a cache all that has followed them

    def __init__(
        self, model: GPT, batch: int, length: int, graphed: bool = False, compiled: bool = False, ragged: bool = False
    ) -> None:
        self.model, self.length, self.filled = fused_ops.swap(model), min(length, model.config.block_size), 0
        self.batch, self.ragged = batch, ragged
        self.make_room(batch)
        self.fixed_shapes, self.uses_cache = graphed or compiled, True
        self.fast_step: Callable[[], Tensor] | None = None
        with torch.no_grad(), runtime.evaluating(model), runtime.without_cudnn_attention():
            if not self.matches_plain_model():
                say_once("with a KV cache this model gives other logits, so decoding without one, which is slower")
                self.uses_cache = False
            elif graphed or compiled:
                self.speed_up(graphed, compiled)

    def make_room(self, rows: int) -> None:
        device = self.model.device
        self.dtype = runtime.autocast_dtype(device) or self.model.embed.weight.dtype  # of the products
        self.cache = KVCache(rows, self.length, fused_ops.attention_dtype(device, self.dtype))
        # The step reads these two and nothing else changes, so it can be compiled and recorded once.
        self.token = torch.zeros(rows, 1, dtype=torch.long, device=device)
        self.position = torch.zeros((rows, 1) if self.ragged else 1, dtype=torch.long, device=device)
        self.behind = torch.zeros_like(self.position)  # how much shorter each sequence is than the longest

    def select(self, rows: Tensor) -> None:
        """Goes on with these rows only, of which some may repeat. It is not for a decoder with fixed shapes."""
        self.cache.batch, self.cache.stores = len(rows), [[t[rows] for t in pair] for pair in self.cache.stores]
        self.ids, self.token = self.ids[rows], self.token[rows]
        if self.ragged:
            self.position, self.behind = self.position[rows], self.behind[rows]

    def speed_up(self, graphed: bool, compiled: bool) -> None:
        self.cache.span = self.length
        if compiled:
            self.fast_step = partial(torch.compile(self.forward, dynamic=False), self.token, self.position)
        try:
            if graphed:
                self.fast_step = cuda_graph.replayable(self.fast_step or self.eager_step, self.token.device)
            problem = None if self.matches_plain_model() else "its logits differ"
        except RuntimeError as error:
            problem = first_line(error)
        if problem:
            say_once(f"decoding eagerly, since a recorded or compiled step does not work: {problem}")
            self.fast_step = None

    def eager_step(self) -> Tensor:
        return self.forward(self.token, self.position)

    def step(self) -> Tensor:
        return (self.fast_step or self.eager_step)()

    def matches_plain_model(self) -> bool:
        ids = model_checks.fixed_ids(self.model, min(self.length, 6))
        expected, start = self.model(ids)[0][0], max(1, ids.size(1) - 2)
        own = max(1, start - 1) if self.position.dim() == 2 else start  # the first row, which is checked, is shorter
        rows, steps = self.batch if self.fixed_shapes else min(self.batch, 2), ids.size(1) - start
        try:
            found = [self.prefill(ids[:, :start].expand(rows, -1), [own] + [start] * (rows - 1), own // 2)[0]]
            found += [self.advance(token.expand(rows))[0].clone() for token in ids[0, own : own + steps]]
        except (RuntimeError, IndexError) as error:  # as when an edit takes its input to be the whole sequence
            if memory.is_out_of_memory(error):
                raise
            return False
        tolerance = 0.005 if self.dtype == torch.float32 else 0.1  # what TF32 and 16-bit rounding can come to
        return not model_checks.differs(torch.stack(found), expected[own - 1 : own + steps], tolerance)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.model.logits(self.model.hidden(ids, positions, self.cache)[:, -1:])[:, 0]

    @runtime.without_cudnn_attention()
    def prefill(self, ids: Tensor, lengths: list[int] | None = None, shared: int = 0) -> Tensor:
        """Returns the logits after each row. With `lengths`, the rest of a row is padding, to be overwritten.

        The first `shared` tokens, such as a system prompt, are the same in every row, and are computed once.
        """
        if len(ids) != len(self.token):
            self.make_room(len(ids))
        self.ids, self.filled, self.cache.span = ids, ids.size(1), ids.size(1)
        if self.position.dim() == 2:
            self.behind = self.filled - torch.tensor(lengths or [self.filled] * len(ids), device=ids.device)[:, None]
        if not (shared and self.uses_cache and len(ids) > 1):
            return self.last_logits(0)
        self.model.hidden(ids[:1, :shared], torch.arange(shared, device=ids.device), self.cache)
        return self.last_logits(shared)

    def last_logits(self, start: int) -> Tensor:
        positions = torch.arange(start, self.filled, device=self.ids.device)
        hidden = self.model.hidden(self.ids[:, start:], positions, self.cache if self.uses_cache else None)
        return self.model.logits(hidden.take_along_dim((self.filled - 1 - start - self.behind).view(-1, 1, 1), 1))[:, 0]

    @runtime.without_cudnn_attention()
    def advance(self, token: Tensor) -> Tensor:
        self.token.copy_(token[:, None])
        torch.sub(self.filled, self.behind, out=self.position)
        self.filled += 1
        if not self.uses_cache:
            self.ids = torch.cat([self.ids, self.token], 1).scatter(1, self.position.expand_as(self.token), self.token)
            return self.last_logits(0)
        self.cache.span = self.length if self.fixed_shapes else self.filled
        return self.step()


class GrowingCacheDecoder(Decoder):
    """For a model that runs in transformers, whose cache wants the padding on the left."""

    model: Any
    past: Any  # transformers' cache
    is_real: Tensor  # for each slot of that, whether it is not padding
    padding = 0

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        if self.uses_cache:
            self.past.reorder_cache(rows)
            self.is_real = self.is_real[rows]

    def matches_plain_model(self) -> bool:
        if (kind := (self.ragged, self.dtype, min(self.length, 6))) not in self.model.cache_is_right:
            self.model.cache_is_right[kind] = self.ignores_padding() and super().matches_plain_model()
        return self.model.cache_is_right[kind]

    def ignores_padding(self) -> bool:
        """What a layer such as a convolution lets through from the padding may be faint, so that is tried apart."""
        ids, found = model_checks.fixed_ids(self.model, min(self.length, 6)).expand(2, -1), []
        try:
            for self.padding in (1, 0):
                self.prefill(ids, [1 if self.ragged else ids.size(1), ids.size(1)])
                self.select(torch.tensor([0, 0, 1], device=ids.device))
                found.append(self.advance(ids[0, :1].expand(3)))
        except Exception as error:  # a model with another kind of cache may raise anything
            if memory.is_out_of_memory(error):
                raise
            return False
        return not model_checks.differs(found[0], found[1], 1e-6)

    def last_logits(self, start: int) -> Tensor:
        if not self.uses_cache:
            return super().last_logits(start)
        slots = torch.arange(self.filled, device=self.ids.device).expand_as(self.ids) - self.behind
        self.is_real, positions = slots >= 0, slots.clamp(min=0)
        ids = torch.where(self.is_real, self.ids.gather(1, positions), self.padding)
        hidden, self.past = self.model.run(ids, True, attention_mask=self.is_real.long(), position_ids=positions)
        return self.model.logits(hidden[:, -1:])[:, 0]

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        self.is_real = torch.cat([self.is_real, torch.ones_like(ids, dtype=torch.bool)], 1)
        more = dict(attention_mask=self.is_real.long(), position_ids=positions.expand_as(ids), cache=self.past)
        return self.model.logits(self.model.run(ids, True, **more)[0])[:, 0]

    def prefill(self, ids: Tensor, lengths: list[int] | None = None, shared: int = 0) -> Tensor:
        return super().prefill(ids, lengths)


def decoder_for(
    model: GPT, batch: int, length: int, graphed: bool = False, compiled: bool = False, ragged: bool = False
) -> Decoder:
    """transformers' cache grows with each token, so a borrowed model's step cannot be recorded or compiled."""
    if not capabilities(model.config).takes_kv_cache:
        return GrowingCacheDecoder(model, batch, length, ragged=ragged)
    return Decoder(model, batch, length, graphed, compiled, ragged)
