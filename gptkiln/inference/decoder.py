"""Runs a model one token at a time with a KV cache: `prefill` reads the prompts, and `advance` adds a token to each.

Each decoder is checked against the "plain model", which means one ordinary forward pass over the whole sequence,
without a cache. B is the batch size, T the sequence length and V the vocabulary size.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gptkiln.common.messages import first_line, say_once
from gptkiln.device import cuda_graph, fused_ops, memory, model_checks, runtime
from gptkiln.device.interface import LanguageModel, capabilities
from model import KVCache

CHECKED_TOKENS = 6  # the length of the text on which a decoder is compared with the plain model
CUDA_GRAPHS_ALLOWED = ContextVar("may_record", default=True)  # False under --cuda_graphs False


class Decoder:
    """Decodes a batch of sequences of up to `length` tokens, with model.py's KVCache.

    An edit to model.py can break the KV cache or a CUDA graph. So the decoder first checks both against the plain
    model, and does not use one that gives different logits. `graphed` captures the decoding step as a CUDA graph, and
    `compiled` runs it through torch.compile. If `ragged`, the sequences may differ in length.
    """

    ids: Tensor  # the prompts; when no cache is used, the generated tokens are appended too

    def __init__(
        self,
        model: LanguageModel,
        batch: int,
        length: int,
        graphed: bool = False,
        compiled: bool = False,
        ragged: bool = False,
    ) -> None:
        self.model = fused_ops.swap(model)  # replaces its modules with faster equivalents, in place
        self.batch = batch
        self.length = min(length, model.config.block_size)
        self.ragged = ragged
        self.fixed_shapes = graphed or compiled
        self.filled = 0  # the length of the longest sequence so far
        self.uses_cache = True
        self.fast_step: Callable[[], Tensor] | None = None  # the compiled step, or a CUDA graph's replay
        self.allocate(batch)

        with torch.no_grad(), runtime.evaluating(model):
            if not self.matches_plain_model():
                say_once("with a KV cache this model gives other logits, so decoding without one, which is slower")
                self.uses_cache = False
            elif self.fixed_shapes:
                self.speed_up(graphed, compiled)

    def allocate(self, batch: int) -> None:
        """Makes the cache and the inputs of a step, for this many sequences."""
        device = self.model.device
        self.dtype = runtime.autocast_dtype(device) or self.model.embed.weight.dtype  # of the matmuls
        self.cache = KVCache(batch, self.length, fused_ops.attention_dtype(device, self.dtype))
        # A step's only inputs are `token` and `position`. They are updated in place, so the step needs to be compiled
        # or captured as a CUDA graph only once.
        self.token = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self.position = torch.zeros((batch, 1) if self.ragged else 1, dtype=torch.long, device=device)
        self.padding = torch.zeros_like(self.position)  # how much shorter each sequence is than the longest

    def select(self, indices: Tensor) -> None:
        """Keeps only the sequences at these batch indices, which may repeat. The decoder must not have fixed shapes."""
        self.cache.batch = len(indices)
        self.cache.stores = [[buffer[indices] for buffer in buffers] for buffers in self.cache.stores]
        self.ids = self.ids[indices]
        self.token = self.token[indices]
        if self.ragged:
            self.position = self.position[indices]
            self.padding = self.padding[indices]

    def speed_up(self, graphed: bool, compiled: bool) -> None:
        """Compiles the step, or captures it as a CUDA graph, or both. If that fails, decoding stays eager."""
        self.cache.span = self.length  # the number of cache slots that attention reads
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

    def matches_plain_model(self) -> bool:
        """Whether a prefill and a few steps give the first sequence the logits of one plain forward pass."""
        ids = model_checks.fixed_ids(self.model, min(self.length, CHECKED_TOKENS))
        expected = self.model(ids)[0][0]  # (T, V)

        batch = self.batch if self.fixed_shapes else min(self.batch, 2)
        prompt_length = max(1, ids.size(1) - 2)
        steps = ids.size(1) - prompt_length
        first_length = max(1, prompt_length - 1) if self.ragged else prompt_length  # shorter, so that it is padded
        lengths = [first_length] + [prompt_length] * (batch - 1)
        try:
            prompts = ids[:, :prompt_length].expand(batch, -1)
            step_logits = [self.prefill(prompts, lengths, first_length // 2)[0]]
            for token in ids[0, first_length : first_length + steps]:
                step_logits.append(self.advance(token.expand(batch))[0].clone())
        except (RuntimeError, IndexError) as error:  # an edited model may assume that it gets the whole sequence
            if memory.is_out_of_memory(error):
                raise
            return False

        tolerance = 0.005 if self.dtype == torch.float32 else 0.1  # what TF32 and 16-bit rounding can cause
        expected = expected[first_length - 1 : first_length + steps]
        return not model_checks.differs(torch.stack(step_logits), expected, tolerance)

    def prefill(self, ids: Tensor, lengths: list[int] | None = None, shared: int = 0) -> Tensor:
        """Returns the (B, V) logits that follow the prompts. If `lengths` is given, `ids` is padded on the right.

        The first `shared` tokens, such as a system prompt, are the same in every prompt, and are computed once.
        """
        batch, longest = ids.shape
        if batch != len(self.token):
            self.allocate(batch)
        self.ids = ids
        self.filled = longest
        self.cache.span = longest
        if self.ragged:
            self.padding = longest - torch.tensor(lengths or [longest] * batch, device=ids.device)[:, None]

        if shared and self.uses_cache and batch > 1:
            self.model.hidden(ids[:1, :shared], torch.arange(shared, device=ids.device), self.cache)
            return self.last_logits(shared)
        return self.last_logits(0)

    def last_logits(self, start: int) -> Tensor:
        """Runs `ids` from position `start` on, and returns the logits at the last token of each sequence."""
        positions = torch.arange(start, self.filled, device=self.ids.device)
        hidden = self.model.hidden(self.ids[:, start:], positions, self.cache if self.uses_cache else None)
        last = self.filled - 1 - start - self.padding
        return self.model.logits(hidden.take_along_dim(last.view(-1, 1, 1), 1))[:, 0]

    def advance(self, token: Tensor) -> Tensor:
        """Appends one token to each sequence, and returns the (B, V) logits for the next."""
        self.set_next_input(token)
        if not self.uses_cache:
            self.extend_ids()
            return self.last_logits(0)

        self.cache.span = self.length if self.fixed_shapes else self.filled
        return self.fast_step() if self.fast_step else self.eager_step()

    def set_next_input(self, token: Tensor) -> None:
        """Makes these tokens the input of the next step."""
        self.token.copy_(token[:, None])
        torch.sub(self.filled, self.padding, out=self.position)
        self.filled += 1

    def extend_ids(self) -> None:
        longer = torch.cat([self.ids, self.token], 1)
        self.ids = longer.scatter(1, self.position.expand_as(self.token), self.token)

    def eager_step(self) -> Tensor:
        return self.forward(self.token, self.position)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.model.logits(self.model.hidden(ids, positions, self.cache)[:, -1:])[:, 0]


class GrowingCacheDecoder(Decoder):
    """A decoder for transformers models, whose `run` method creates a cache that grows. Prompts are left-padded."""

    past: Any = None  # the model's cache
    attention_mask: Tensor  # (B, T): True for each cached token that is not padding
    pad_id = 0

    def select(self, indices: Tensor) -> None:
        super().select(indices)
        if self.past is not None:
            self.past.reorder_cache(indices)
            self.attention_mask = self.attention_mask[indices]

    def matches_plain_model(self) -> bool:
        # The result of the check is cached on the model, so that it runs once for each kind of decoder.
        check_key = (self.ragged, self.dtype, min(self.length, CHECKED_TOKENS))
        if check_key not in self.model.cache_matches_full_forward:
            self.model.cache_matches_full_forward[check_key] = self.ignores_padding() and super().matches_plain_model()
        return self.model.cache_matches_full_forward[check_key]

    def ignores_padding(self) -> bool:
        """Whether the logits are the same whichever token is used as padding.

        The tolerance is tight, since padding that leaks through a convolution layer may change the logits only
        slightly.
        """
        ids = model_checks.fixed_ids(self.model, min(self.length, CHECKED_TOKENS)).expand(2, -1)
        lengths = [1 if self.ragged else ids.size(1), ids.size(1)]
        logits_by_pad_id = []
        try:
            for pad_id in (1, 0):
                self.pad_id = pad_id
                self.prefill(ids, lengths)
                self.select(torch.tensor([0, 0, 1], device=ids.device))
                logits_by_pad_id.append(self.advance(ids[0, :1].expand(3)))
        except Exception as error:  # a model with another kind of cache may raise anything
            if memory.is_out_of_memory(error):
                raise
            return False
        return not model_checks.differs(logits_by_pad_id[0], logits_by_pad_id[1], 1e-6)

    def prefill(self, ids: Tensor, lengths: list[int] | None = None, shared: int = 0) -> Tensor:
        self.past = None
        # Left padding puts the shared prefix at different offsets, so it is computed for each prompt.
        return super().prefill(ids, lengths)

    def last_logits(self, start: int) -> Tensor:
        if not self.uses_cache:
            return super().last_logits(start)
        # Shift each sequence to the right, so that its padding comes first.
        positions = torch.arange(self.filled, device=self.ids.device).expand_as(self.ids) - self.padding
        self.attention_mask = positions >= 0
        positions = positions.clamp(min=0)
        ids = torch.where(self.attention_mask, self.ids.gather(1, positions), self.pad_id)

        mask = self.attention_mask.long()
        hidden, self.past = self.model.run(ids, use_cache=True, attention_mask=mask, position_ids=positions)
        return self.model.logits(hidden[:, -1:])[:, 0]

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        self.attention_mask = torch.cat([self.attention_mask, torch.ones_like(ids, dtype=torch.bool)], 1)
        mask = self.attention_mask.long()
        positions = positions.expand_as(ids)
        hidden, _ = self.model.run(ids, use_cache=True, attention_mask=mask, position_ids=positions, cache=self.past)
        return self.model.logits(hidden)[:, 0]


class LongRopeDecoder(GrowingCacheDecoder):
    """A decoder for a model whose RoPE frequencies all change once a sequence exceeds `model.rope_switch` tokens.

    At that length the cached keys become stale, so the cache is rebuilt. The model chooses one set of frequencies for a
    whole batch. So while only some of the sequences exceed that length, the long sequences and the short ones run as
    two separate batches, without a cache.
    """

    cache_is_long = False  # whether the cache was built with the RoPE frequencies for long sequences

    def lengths(self) -> Tensor:
        return (self.filled - self.padding).flatten().expand(len(self.ids))

    def advance(self, token: Tensor) -> Tensor:
        self.set_next_input(token)
        self.extend_ids()
        is_long = self.lengths() > self.model.rope_switch
        if self.past is not None and (is_long == self.cache_is_long).all():
            return self.eager_step()
        return self.last_logits(0)

    def last_logits(self, start: int) -> Tensor:
        lengths = self.lengths()
        is_long = lengths > self.model.rope_switch
        if self.uses_cache and (is_long == is_long[0]).all():
            self.cache_is_long = bool(is_long[0])
            return super().last_logits(start)

        self.past = None
        groups = [indices for indices in (is_long.nonzero()[:, 0], (~is_long).nonzero()[:, 0]) if len(indices)]
        logits = []
        for indices in groups:
            hidden = self.model.hidden(self.ids[indices, : int(lengths[indices].max())])
            logits.append(self.model.logits(hidden.take_along_dim(lengths[indices, None, None] - 1, 1))[:, 0])
        return torch.cat(logits)[torch.cat(groups).argsort()]


def decoder_for(
    model: LanguageModel, batch: int, length: int, graphed: bool = False, compiled: bool = False, ragged: bool = False
) -> Decoder:
    """Returns the decoder that suits the model. A cache that grows rules out CUDA graphs and compilation."""
    if capabilities(model.config).takes_kv_cache:
        return Decoder(model, batch, length, graphed and CUDA_GRAPHS_ALLOWED.get(), compiled, ragged)
    if model.rope_switch and model.rope_switch < length:
        return LongRopeDecoder(model, batch, length, ragged=ragged)
    return GrowingCacheDecoder(model, batch, length, ragged=ragged)


@contextlib.contextmanager
def allowing_graphs(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids CUDA graphs for every decoder that `decoder_for` makes inside this block."""
    token = CUDA_GRAPHS_ALLOWED.set(is_allowed)
    try:
        yield
    finally:
        CUDA_GRAPHS_ALLOWED.reset(token)
