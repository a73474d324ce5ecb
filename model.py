"""One GPT. Its config makes it a GPT-2, a Llama, a Qwen3 or anything in between.

    model = GPT(GPTConfig(n_layer=4))
    logits, loss = model(x, y)

Shapes: B sequences, T tokens, C = n_embed, H heads, D = a head's width, V = vocab_size.
Edit it freely: docs/experiments.md says where each kind of change goes.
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
from ops import IGNORE, Linear, RMSNorm, attention, cross_entropy, linear, sum_in_chunks, table, targets_first
from runtime import autocast_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
Rotation = tuple[Tensor, Tensor]


class KVCache:
    """The keys and values of the tokens so far. Each use of an attention layer has its own, allocated once."""

    def __init__(self, c: GPTConfig, batch: int, length: int, device: torch.device, dtype: torch.dtype) -> None:
        self.length, self.dtype = length, dtype
        self.span = length  # the slots that attention reads: lower it to save work, or leave it to fix the shapes
        self.stores: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        self.visited: list[int] = []  # the layers that this forward pass has run; a shared layer runs several times

    def extend(self, layer: int, k: Tensor, v: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        use = (layer, self.visited.count(layer))
        self.visited.append(layer)
        if use not in self.stores:
            self.stores[use] = tuple(
                t.new_zeros(*t.shape[:2], self.length, t.size(3), dtype=self.dtype) for t in (k, v)
            )
        keys, values = self.stores[use]  # (B, H, length, D)
        keys.index_copy_(2, positions, k.to(self.dtype))
        values.index_copy_(2, positions, v.to(self.dtype))
        return keys[:, :, : self.span], values[:, :, : self.span]


def input_std(c: GPTConfig) -> float:
    """The initial standard deviation of a matrix that reads from the residual stream."""
    return 0.02 if c.init == "gpt2" else 0.5 / math.sqrt(c.n_embed)


def output_std(c: GPTConfig) -> float:
    """The same for a matrix that adds to the stream. At zero, each block starts as the identity."""
    return 0.02 / math.sqrt(2 * c.n_layer) if c.init == "gpt2" else 0.0


def make_norm(c: GPTConfig) -> nn.Module:
    if c.norm == "rmsnorm":
        return RMSNorm(c.n_embed, c.norm_eps)
    return nn.LayerNorm(c.n_embed, c.norm_eps, bias=c.bias)


def rope_speeds(c: GPTConfig, device: torch.device) -> Tensor:
    """The angle by which each pair of channels turns from one position to the next."""
    speeds = 1.0 / c.rope_base ** (torch.arange(0, c.head_width, 2, device=device) / c.head_width)
    if c.rope_scaling:  # Llama 3.1 slows the pairs that made few turns in its original context
        factor, low, high, context = c.rope_scaling
        kept = ((context * speeds / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / factor)
    return speeds


def rotation(c: GPTConfig, positions: Tensor) -> Rotation:
    """RoPE pairs channel i with channel i + D/2, and turns each pair at a speed of its own."""
    angles = positions[..., None, None] * rope_speeds(c, positions.device)  # (T, 1, D/2), or (B, T, 1, D/2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rope: Rotation) -> Tensor:
    cos, sin = rope
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos.to(x.dtype), torch.cat([second, first], -1), sin.to(x.dtype))


def visible_keys(c: GPTConfig, positions: Tensor, cache: KVCache | None) -> Tensor | None:
    """Which keys each query may attend to, or None where that is simply all up to itself.

    Positions are (T,), or (B, T) for rows of packed conversations, in which they start again at each conversation.
    """
    is_packed = positions.dim() == 2
    if cache is None and not is_packed and positions.size(-1) <= (c.sliding_window or c.block_size):
        return None
    keys = torch.arange(positions.size(-1) if cache is None else cache.span, device=positions.device)
    distance = (keys if cache is None else positions)[:, None] - keys  # (T, keys)
    visible = (distance >= 0) & (distance < c.sliding_window) if c.sliding_window else distance >= 0
    return visible & (distance <= positions[:, None, :, None]) if is_packed else visible


class Attention(nn.Module):
    lr_group = "vo"  # the group of learning rates, for each parameter inside that names no other

    def __init__(self, c: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = c, layer
        self.uses_rope, bias = layer not in c.layers_without_rope, c.bias or c.qkv_bias
        # Three matrices rather than one: Muon orthogonalises each, and V has a rate apart from Q and K.
        self.q = Linear(c.n_embed, c.n_head * c.head_width, bias=bias, std=input_std(c), lr_group="qk")
        self.k = Linear(c.n_embed, c.kv_heads * c.head_width, bias=bias, std=input_std(c), lr_group="qk")
        self.v = Linear(c.n_embed, c.kv_heads * c.head_width, bias=bias, std=input_std(c))
        self.out = Linear(c.n_head * c.head_width, c.n_embed, bias=c.bias, std=output_std(c))
        self.q_norm = RMSNorm(c.head_width, c.norm_eps) if c.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(c.head_width, c.norm_eps) if c.qk_norm else nn.Identity()

    def forward(self, x: Tensor, positions: Tensor, rope: Rotation | None, cache: KVCache | None) -> Tensor:
        c, (B, T, _) = self.config, x.shape
        q, k, v = (project(x).view(B, T, -1, c.head_width) for project in (self.q, self.k, self.v))
        q, k = self.q_norm(q), self.k_norm(k)
        if rope is not None and self.uses_rope:
            q, k = rotate(q, rope), rotate(k, rope)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = cache.extend(self.layer, k, v, positions)
        y = attention(q, k, v, visible_keys(c, positions, cache), c.dropout if self.training else 0.0)
        return self.out(y.transpose(1, 2).reshape(B, T, -1))  # (B, T, C)


class MLP(nn.Module):
    def __init__(self, c: GPTConfig) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[c.mlp]
        self.gate = Linear(c.n_embed, c.mlp_width, bias=c.bias, std=input_std(c)) if c.gated else None
        self.up = Linear(c.n_embed, c.mlp_width, bias=c.bias, std=input_std(c))
        self.out = Linear(c.mlp_width, c.n_embed, bias=c.bias, std=output_std(c))

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.out(self.activation(self.up(x)))
        return self.out(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    lr_group = "mlp"

    def __init__(self, c: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attn_norm, self.attn = make_norm(c), Attention(c, layer)
        self.mlp_norm, self.mlp = make_norm(c), MLP(c)
        self.drop = nn.Dropout(c.dropout)

    def forward(self, x: Tensor, positions: Tensor, rope: Rotation | None, cache: KVCache | None) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), positions, rope, cache))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = c = config
        self.recompute = False  # keep only each block's input, and run the block again in the backward pass
        self.loss_chunk = 0  # tokens whose logits exist at once; 0 is all of them
        self.most_targets = 0  # in a row of conversations, so that the head can leave out the rest; 0: unknown
        table_std = 0.02 if c.init == "gpt2" or c.tie_embeddings else 1.0  # as the head, a table must start small
        self.embed = table(c.vocab_size, c.n_embed, table_std)
        self.pe = table(c.block_size, c.n_embed, table_std) if c.positions == "learned" else None
        self.drop = nn.Dropout(c.dropout)
        self.blocks = nn.ModuleList(Block(c, layer) for layer in range(c.n_layer))
        self.final_norm = make_norm(c)
        head_std = 0.02 if c.init == "gpt2" else 0.0
        self.head = None if c.tie_embeddings else Linear(c.n_embed, c.vocab_size, bias=False, std=head_std)

    def initialise(self) -> None:
        """Draws new initial weights. Each module sets its own when it is built, so this builds them again."""
        self.load_state_dict(GPT(self.config).state_dict())

    @property
    def head_weight(self) -> Tensor:
        return self.embed.weight if self.head is None else self.head.weight  # (V, C)

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """(B, T) ids to the (B, T, C) states that the head reads."""
        if positions is None:
            if ids.size(1) > self.config.block_size:
                raise ValueError(f"{ids.size(1)} tokens do not fit a block_size of {self.config.block_size}")
            positions = torch.arange(ids.size(1), device=ids.device)
        if cache is not None:
            cache.visited = []
        x, rope = self.embed(ids), None  # (B, T, C)
        if self.pe is None:
            rope = rotation(self.config, positions)
        else:
            x = x + self.pe(positions)
        x = self.drop(x)
        if dtype := autocast_dtype(x.device):
            x = x.bfloat16() if self.config.bf16_stream and dtype == torch.bfloat16 else x.float()
        for block in self.blocks:
            if self.recompute and self.training:
                x = checkpoint(block, x, positions, rope, cache, use_reentrant=False)
            else:
                x = block(x, positions, rope, cache)
        return self.final_norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Training, evaluation and sampling all get their logits here."""
        return linear(hidden, self.head_weight)

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The one loss: (N, V) float32 logits and (N,) targets to each target's loss, which is 0 for IGNORE."""
        return cross_entropy(logits, targets)

    def head_and_loss(self, hidden: Tensor, targets: Tensor, vocab_size: int | None) -> tuple[Tensor, Tensor]:
        """The logits, and the loss summed over the targets."""
        logits = self.logits(hidden)
        scored = logits if vocab_size is None else logits[..., :vocab_size]
        return logits, self.token_losses(scored.flatten(0, -2).float(), targets.flatten()).sum()

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, loss_only: bool = False, vocab_size: int | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Any, Any]:  # fmt: skip
        """The (B, T, V) logits and, if there are targets, the mean loss over those that are not IGNORE.

        `loss_only` saves memory by returning no logits. Evaluation passes `vocab_size` to leave out the padding ids.
        """
        hidden = self.hidden(ids, positions)
        if targets is None:
            return self.logits(hidden), None
        if loss_only and self.most_targets:
            hidden, targets = targets_first(hidden, targets, self.most_targets)
        if loss_only and self.loss_chunk:
            logits = None
            total = sum_in_chunks(
                lambda x, y: self.head_and_loss(x, y, vocab_size)[1],
                hidden,
                targets,
                self.loss_chunk,
                self.parameters(),
            )
        else:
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
        """A stock AdamW that decays the matrices only, for a loop of your own."""
        groups = [
            {"params": [p for p in self.parameters() if p.dim() > 1], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, learning_rate, betas, fused=torch.device(device).type in ("cuda", "cpu"))

    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def flops_per_token(self) -> int:
        """Forward and backward, counted as in appendix B of the PaLM paper. Table look-ups are free.

        A frozen weight needs no gradient, which saves a third of its cost.
        """
        c = self.config
        multiplied = [
            module for block in self.blocks for module in block.modules() if not isinstance(module, nn.Embedding)
        ]
        weights = [p for module in multiplied for p in module.parameters(recurse=False)] + [self.head_weight]
        in_attention = 12 * c.n_layer * c.n_head * c.head_width * c.block_size
        return sum((6 if p.requires_grad else 4) * p.numel() for p in weights) + in_attention


class WithoutStorage(TorchFunctionMode):
    """Layers allocate their weights with `torch.empty`, which gives only a shape here. Other tensors keep values."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return function(*arguments, **(named or {}) | ({"device": "meta"} if function is torch.empty else {}))


def skeleton(config: GPTConfig) -> GPT:
    """The model with no storage for its weights: to count its parameters, or to be given weights."""
    with WithoutStorage():
        return GPT(config)
