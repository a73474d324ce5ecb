"""The GPT model. Depending on its config, it is a GPT-2, a Llama, a Qwen3 or anything in between.

    model = GPT(GPTConfig(n_layer=4))
    logits, loss = model(x, y)

Shapes: B sequences, T tokens, C = n_embed, H heads, D = a head's width, V = vocab_size.
Edit it freely: docs/experiments.md says where each kind of change goes. The loss is `GPT.token_losses`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from config import GPTConfig
from ops import (
    IGNORE,
    Linear,
    RMSNorm,
    additive_mask,
    attention,
    autocast_dtype,
    cast_once,
    cross_entropy,
    embedding,
    gated,
    linear,
    rotate_pairs,
)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
Rotation = tuple[Tensor, Tensor]


class KVCache:
    """A key and a value buffer for each layer, allocated once. If you reuse a layer, each use gets its own."""

    def __init__(self, c: GPTConfig, batch: int, length: int, device: torch.device, dtype: torch.dtype) -> None:
        self.batch, self.length, self.dtype = batch, length, dtype
        self.span = length  # attention reads this many slots: lower it to save work, or keep it for static shapes
        self.stores: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        self.visited: list[int] = []  # the layers that this forward pass has run so far

    def extend(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        use = (layer, self.visited.count(layer))
        self.visited.append(layer)
        if use not in self.stores:
            self.stores[use] = tuple(
                t.new_zeros(self.batch, t.size(1), self.length, t.size(3), dtype=self.dtype) for t in (k, v)
            )
        keys, values = self.stores[use]  # (B, H, length, D)
        for store, new in ((keys, k), (values, v)):
            new = new.to(self.dtype).expand(self.batch, -1, -1, -1)  # one row may stand for all, if they start alike
            if positions.dim() == 1:
                store.index_copy_(2, positions, new)
            else:  # each row is at its own position
                store.scatter_(2, positions[:, None, :, None].expand_as(new), new)
        return keys[: len(k), :, : self.span], values[: len(k), :, : self.span]


def input_std(config: GPTConfig) -> float:
    """The initial standard deviation of a matrix that reads from the residual stream."""
    return 0.02 if config.init == "gpt2" else 0.5 / math.sqrt(config.n_embed)


def output_std(config: GPTConfig) -> float:
    """The initial standard deviation of a matrix that adds to the residual stream. At 0, a block is the identity."""
    return 0.02 / math.sqrt(2 * config.n_layer) if config.init == "gpt2" else 0.0


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return RMSNorm(config.n_embed, config.norm_eps)
    return nn.LayerNorm(config.n_embed, config.norm_eps, bias=config.bias)


def rope_frequencies(config: GPTConfig, device: torch.device) -> Tensor:
    """RoPE's inverse frequencies: the angle by which each pair of channels rotates from one position to the next."""
    frequencies = 1.0 / config.rope_base ** (torch.arange(0, config.head_width, 2, device=device) / config.head_width)
    if config.rope_scaling:  # Llama 3.1 lowers the frequencies that made few turns in its original context
        factor, low, high, context = config.rope_scaling
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    return frequencies


def rotation(c: GPTConfig, positions: Tensor) -> Rotation:
    """RoPE's cosines and sines at these positions. Channel i is paired with channel i + D/2."""
    angles = positions[..., None, None] * rope_frequencies(c, positions.device)  # (T, 1, D/2), or (B, T, 1, D/2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rope: Rotation) -> Tensor:
    cos, sin = rope
    return rotate_pairs(x, cos, sin)  # x * cos + (x with its two halves exchanged) * sin


def attention_mask(config: GPTConfig, positions: Tensor, cache: KVCache | None) -> Tensor | None:
    """Returns the attention mask, or None where plain causal attention will do.

    Positions are (T,), or (B, T) if each row has its own. In a packed row they go back: to 0 for a new conversation, or
    to the end of a shared prompt for a second reply. What stood from that position on is then out of sight.
    """
    T, is_packed = positions.size(-1), positions.dim() == 2
    if cache is None and not is_packed and (config.sliding_window or config.block_size) >= T:
        return None
    queries, slots = positions[..., None], torch.arange(T if cache is None else cache.span, device=positions.device)
    keys = positions[..., None, :] if cache is None else slots
    visible = queries >= keys  # (T, keys), or (B, T, keys)
    if cache is None:
        hides = (queries <= keys) & (slots[:, None] > slots)
        hidden_from = torch.where(hides.any(-2), hides.byte().argmax(-2), T)[..., None, :]
        visible = (slots[:, None] >= slots) & (slots[:, None] < hidden_from)
    if config.sliding_window:
        visible &= queries - config.sliding_window < keys
    return visible[:, None] if is_packed else visible


class Attention(nn.Module):
    lr_group = "vo"  # its parameters' learning-rate group (see LR_GROUPS), unless a layer names another

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.uses_rope, bias = layer not in config.layers_without_rope, config.bias or config.qkv_bias
        width, std = config.n_embed, input_std(config)
        q_width, kv_width = config.n_head * config.head_width, config.kv_heads * config.head_width
        # Three matrices rather than one: Muon orthogonalises each, and V can have its own learning rate.
        self.q = Linear(width, q_width, bias=bias, std=std, lr_group="qk")
        self.k = Linear(width, kv_width, bias=bias, std=std, lr_group="qk")
        self.v = Linear(width, kv_width, bias=bias, std=std)
        self.out = Linear(q_width, width, bias=config.bias, std=output_std(config))
        self.q_norm = RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(
        self, x: Tensor, positions: Tensor, rope: Rotation | None, cache: KVCache | None, mask: Tensor | None = None
    ) -> Tensor:
        config, (B, T, _) = self.config, x.shape
        x = cast_once(x)
        q, k, v = (project(x).view(B, T, -1, config.head_width) for project in (self.q, self.k, self.v))
        q, k = self.q_norm(q), self.k_norm(k)
        if rope is not None and self.uses_rope:
            q, k = rotate(q, rope), rotate(k, rope)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = cache.extend(self.layer, k, v, positions)
        dropout = config.attention_drop_rate if self.training else 0.0
        if mask is None:  # GPT.hidden passes one that all the layers share, unless attention is plainly causal
            mask = attention_mask(config, positions, cache)
        y = attention(q, k, v, mask, dropout)
        return self.out(y.transpose(1, 2).reshape(B, T, -1))  # (B, T, C)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[config.mlp]
        width, std = config.n_embed, input_std(config)
        self.gate = Linear(width, config.mlp_width, bias=config.bias, std=std) if config.gated else None
        self.up = Linear(width, config.mlp_width, bias=config.bias, std=std)
        self.out = Linear(config.mlp_width, config.n_embed, bias=config.bias, std=output_std(config))

    def forward(self, x: Tensor) -> Tensor:
        x = cast_once(x)
        if self.gate is None:
            return self.out(self.activation(self.up(x)))
        return self.out(gated(self.activation, self.gate(x), self.up(x)))  # activation(gate) * up


class Block(nn.Module):
    lr_group = "mlp"

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attn_norm, self.attn = make_norm(config), Attention(config, layer)
        self.mlp_norm, self.mlp = make_norm(config), MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, positions: Tensor, rope: Rotation | None, cache: KVCache | None, mask: Tensor | None = None
    ) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), positions, rope, cache, mask))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute = False  # activation checkpointing: run each block again in the backward pass
        self.loss_chunk = self.max_targets_per_row = 0  # unused, and kept for older programs: see objectives.Route
        # An embedding that is also the head must start small, or the first logits would be large.
        table_std = 0.02 if config.init == "gpt2" or config.tie_embeddings else 1.0
        self.embed = embedding(config.vocab_size, config.n_embed, table_std)
        self.pe = embedding(config.block_size, config.n_embed, table_std) if config.positions == "learned" else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.final_norm = make_norm(config)
        head_std = 0.02 if config.init == "gpt2" else 0.0
        self.head = None
        if not config.tie_embeddings:
            self.head = Linear(config.n_embed, config.vocab_size, bias=False, std=head_std)

    def initialise(self) -> None:
        """Resets the weights. A new GPT does not need this, since each module initialises itself when it is built."""
        self.load_state_dict(GPT(self.config).state_dict())

    @property
    def head_weight(self) -> Tensor:
        return self.embed.weight if self.head is None else self.head.weight  # (V, C)

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """Runs the transformer: from (B, T) token ids to the (B, T, C) hidden states that the head reads."""
        if positions is None:
            if ids.size(1) > self.config.block_size:
                raise ValueError(f"{ids.size(1)} tokens do not fit a block_size of {self.config.block_size}")
            positions = torch.arange(ids.size(1), device=ids.device)
        if cache is not None:
            cache.visited = []
        if self.training and self.config.token_noise:  # the model then cannot learn a small text by heart
            others = ids.take(torch.randint_like(ids, ids.numel()))
            ids = torch.where(torch.rand(ids.shape, device=ids.device) < self.config.token_noise, others, ids)
        x, rope = self.embed(ids), None  # (B, T, C)
        if self.pe is None:
            rope = rotation(self.config, positions)
        else:
            x = x + self.pe(positions)
        x = self.drop(x)
        if dtype := autocast_dtype(x.device):
            x = x.bfloat16() if self.config.bf16_stream and dtype == torch.bfloat16 else x.float()
        mask = additive_mask(attention_mask(self.config, positions, cache), x)
        for block in self.blocks:
            if self.recompute and self.training:
                x = checkpoint(block, x, positions, rope, cache, mask, use_reentrant=False)
            else:
                x = block(x, positions, rope, cache, mask)
        return self.final_norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Training, evaluation and sampling all get their logits here."""
        return linear(hidden, self.head_weight)

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss function: from (N, V) float32 logits and (N,) targets to (N,) losses, which are 0 for IGNORE.

        Validation uses it too, so put a term that is only for training under `if self.training:`.
        """
        return cross_entropy(logits, targets)

    def head_and_loss(self, hidden: Tensor, targets: Tensor, vocab_size: int | None) -> tuple[Tensor, Tensor]:
        """Returns the logits, and the loss summed over the targets."""
        logits = self.logits(hidden)
        scored = logits if vocab_size is None else logits[..., :vocab_size]
        return logits, self.token_losses(scored.flatten(0, -2).float(), targets.flatten()).sum()

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, loss_only: bool = False, vocab_size: int | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Any, Any]:  # fmt: skip
        """Returns the (B, T, V) logits and, if there are targets, the mean loss over those that are not IGNORE.

        With `loss_only` the logits are left out. Evaluation passes `vocab_size` to leave out the padding ids.
        """
        hidden = self.hidden(ids, positions)
        if targets is None:
            return self.logits(hidden), None
        logits, total = self.head_and_loss(hidden, targets, vocab_size)
        loss = total / (targets != IGNORE).sum().clamp(min=1)
        return None if loss_only else logits, loss

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            yield
        finally:
            self.train(was_training)

    def configure_optimizers(
        self, weight_decay: float, learning_rate: float, betas: tuple[float, float], device: str | torch.device
    ) -> torch.optim.AdamW:
        """Returns PyTorch's AdamW for a loop of your own. train.py does not call this: see `optim.make_optimizer`."""
        groups = [
            {"params": [p for p in self.parameters() if p.dim() > 1], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, learning_rate, betas, fused=torch.device(device).type in ("cuda", "cpu"))

    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def flops_per_token(self) -> int:
        """FLOPs of the forward and backward passes, counted as in appendix B of the PaLM paper.

        Embedding look-ups cost nothing. A frozen weight needs no gradient, which saves a third of its cost. It
        assumes that every token meets every weight once; if you edit the blocks, estimate.py counts instead.
        """
        config = self.config
        multiplied = [
            module for block in self.blocks for module in block.modules() if not isinstance(module, nn.Embedding)
        ]
        weights = [p for module in multiplied for p in module.parameters(recurse=False)] + [self.head_weight]
        in_attention = 12 * config.n_layer * config.n_head * config.head_width * config.block_size
        return sum((6 if p.requires_grad else 4) * p.numel() for p in weights) + in_attention


class WithoutStorage(TorchFunctionMode):
    """Puts `torch.empty` on the meta device, so that weights get a shape but no memory. Buffers keep their values."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return function(*arguments, **(named or {}) | ({"device": "meta"} if function is torch.empty else {}))


def skeleton(config: GPTConfig) -> GPT:
    """Builds the model with no memory for its weights, in order to count its parameters or to load weights into it."""
    with WithoutStorage():
        return GPT(config)
