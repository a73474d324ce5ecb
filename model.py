"""The GPT model, in plain PyTorch. Depending on its config, it is a GPT-2, a Llama, a Qwen3 or anything in between.

    model = GPT(GPTConfig(n_layer=4))
    logits, loss = model(x, y)

Shapes: B sequences, T tokens, C = n_embed, H heads, D = a head's width, V = vocab_size.

Edit it freely, but keep the names of GPT's methods and modules, and of Attention and KVCache, which other files use.
It needs only config.py. Speed-ups are added from outside, and each falls back to your code if an edit changes it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import GPTConfig

IGNORE = -1  # a target that adds nothing to the loss, such as a token of the user's in a conversation
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}
# For hashing n-grams. Its remainder by the table's size must be large, or many n-grams would share a few rows.
HASH_MULTIPLIER = 794_772_035
Angles = tuple[Tensor, Tensor]  # RoPE's cosines and sines


def make_linear(inputs: int, outputs: int, bias: bool, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def make_embedding(rows: int, config: GPTConfig) -> nn.Embedding:
    layer = nn.Embedding(rows, config.n_embed)
    if config.init == "gpt2" or config.tie_embeddings:  # a tied embedding is the head too, so it must start small
        nn.init.normal_(layer.weight, std=0.02)
    return layer


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return nn.RMSNorm(config.n_embed, config.norm_eps)
    return nn.LayerNorm(config.n_embed, config.norm_eps, bias=config.bias)


def input_std(config: GPTConfig) -> float:
    """The initial standard deviation of a matrix that reads from the residual stream."""
    return 0.02 if config.init == "gpt2" else 0.5 / math.sqrt(config.n_embed)


def output_std(config: GPTConfig) -> float:
    """The initial standard deviation of a matrix that adds to the residual stream. At 0, a block is the identity."""
    return 0.02 / math.sqrt(2 * config.n_layer) if config.init == "gpt2" else 0.0


class RoPE(nn.Module):
    """Rotary position embedding: rotates each pair of channels, i and i + D/2, by an angle that grows with position."""

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        partners = torch.cat([second, first], -1)
        return torch.addcmul(x * cos.to(x.dtype), partners, sin.to(x.dtype))  # x * cos + partners * sin


class NgramEmbedding(nn.Embedding):
    """Embeds the bigram and the trigram that end at each token. They are hashed into one table, so some share a row."""

    update_rule = "rmsprop"  # unlike AdamW, it touches only the rows that a step has used: see optim.py
    lr_multiplier = 1.5  # times the token embedding's learning rate

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def of_ngrams(self, ids: Tensor, positions: Tensor, cache: "KVCache | None") -> Tensor:
        one_back = previous_token(ids[..., None], positions, cache)  # (B, T, 1)
        two_back = previous_token(one_back, positions, cache)
        bigrams = (HASH_MULTIPLIER * ids + one_back[..., 0] + 1) % self.num_embeddings
        trigrams = (HASH_MULTIPLIER * bigrams + two_back[..., 0] + 1) % self.num_embeddings
        of_bigrams, of_trigrams = self(torch.stack([bigrams, trigrams]))  # one lookup, so that there is one gradient
        return torch.add(of_bigrams, of_trigrams, alpha=0.5)  # a trigram is seen less often, so it counts half


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        width = config.n_embed
        bias = config.bias or config.qkv_bias
        std = input_std(config)
        # Three matrices rather than one: Muon orthogonalises each, and V can have its own learning rate.
        self.q = make_linear(width, config.n_head * config.head_width, bias, std)
        self.k = make_linear(width, config.kv_heads * config.head_width, bias, std)
        self.v = make_linear(width, config.kv_heads * config.head_width, bias, std)
        self.out = make_linear(config.n_head * config.head_width, width, config.bias, output_std(config))
        self.q_norm = nn.RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.rope = RoPE() if config.positions == "rope" and layer not in config.layers_without_rope else None

    def forward(self, x: Tensor, angles: Angles, mask: Tensor | None = None, cache: "KVCache | None" = None) -> Tensor:
        B, T, _ = x.shape
        q, k, v = self.q(x), self.k(x), self.v(x)
        q, k, v = (t.view(B, T, -1, self.config.head_width) for t in (q, k, v))  # (B, T, H, D)
        q, k = self.q_norm(q), self.k_norm(k)
        if self.rope is not None:
            q, k = self.rope(q, *angles), self.rope(k, *angles)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = cache.extend(k, v)
        dropout = self.config.attention_drop_rate if self.training else 0.0
        is_grouped = k.size(1) < q.size(1)  # several query heads then share each head of keys and values
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=is_grouped)
        return self.out(y.transpose(1, 2).reshape(B, T, -1))  # (B, T, C)


class Activation(nn.Module):
    """The MLP's activation. In a gated MLP, such as SwiGLU, its result multiplies a second projection."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.function = ACTIVATIONS[config.mlp]

    def forward(self, x: Tensor, times: Tensor | None = None) -> Tensor:
        return self.function(x) if times is None else self.function(x) * times


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        width = config.n_embed
        std = input_std(config)
        self.gate = make_linear(width, config.mlp_width, config.bias, std) if config.gated else None
        self.up = make_linear(width, config.mlp_width, config.bias, std)
        self.activation = Activation(config)
        self.out = make_linear(config.mlp_width, width, config.bias, output_std(config))

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.out(self.activation(self.up(x)))
        return self.out(self.activation(self.gate(x), self.up(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attn_norm = make_norm(config)
        self.attn = Attention(config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, angles: Angles, mask: Tensor | None = None, cache: "KVCache | None" = None) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), angles, mask, cache))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class CopyAttention(nn.Module):
    """Finds earlier hidden states that are like the current one, and raises the logits of the tokens that came next.

    A token's key is the hidden state from which it was predicted. Its value is its own row of the head's weight, and
    adding that row to a hidden state raises that token's logit. So the model can copy a name without having learnt it.
    """

    lr_multiplier = 3.0  # for query_scale and key_bias, times the learning rate of the norms

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.query_scale = nn.Parameter(torch.full((config.n_embed,), 0.5))
        self.key_bias = nn.Parameter(torch.zeros(config.n_embed))
        self.value_norm = nn.RMSNorm(config.n_embed, config.norm_eps)
        nn.init.constant_(self.value_norm.weight, 0.6)
        self.gate = make_linear(config.n_embed, 1, bias=False, std=0)

    def forward(
        self, x: Tensor, head_rows: Tensor, positions: Tensor, mask: Tensor | None, cache: "KVCache | None"
    ) -> Tensor:
        B, T, C = x.shape
        q = x * self.query_scale.to(x.dtype)
        # Position 0 has a key and a value of zero. While it is in view, attention can go there if nothing matches.
        k = previous_token(x + self.key_bias.to(x.dtype), positions, cache)
        v = self.value_norm(head_rows).masked_fill(positions[..., None] == 0, 0)
        q, k, v = (t.view(B, T, self.config.copy_heads, -1).transpose(1, 2) for t in (q, k, v))  # (B, H, T, C / H)
        if cache is not None:
            k, v = cache.extend(k, v)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2).reshape(B, T, C)
        return torch.addcmul(x, y, self.gate(x).sigmoid())


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = make_embedding(config.vocab_size, config)
        self.pe = make_embedding(config.block_size, config) if config.positions == "learned" else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.final_norm = make_norm(config)
        self.head = make_linear(config.n_embed, config.vocab_size, bias=False, std=0.02 if config.init == "gpt2" else 0)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        self.ngram_embed = NgramEmbedding(config.ngram_buckets, config.n_embed) if config.ngram_embeddings else None
        self.copy_attn = CopyAttention(config) if config.copy_attention else None

    def forward(self, ids: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> tuple[Any, Any]:
        """Returns the (B, T, V) logits and, if there are targets, the mean loss over those that are not IGNORE."""
        hidden = self.hidden(ids, positions)
        if targets is None:
            return self.logits(hidden), None
        logits, total = self.head_and_loss(hidden, targets)
        loss = total / (targets != IGNORE).sum().clamp(min=1)
        return logits, loss

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: "KVCache | None" = None) -> Tensor:
        """Runs the transformer: from (B, T) token ids to the (B, T, C) hidden states that the head reads."""
        config = self.config
        device = ids.device
        if positions is None:
            if ids.size(1) > config.block_size:
                raise ValueError(f"{ids.size(1)} tokens do not fit a block_size of {config.block_size}")
            positions = torch.arange(ids.size(1), device=device)
        if cache is not None:
            cache.start_pass(positions)
        if self.training and config.token_noise:  # the model then cannot learn a small text by heart
            others = ids.flatten()[torch.randint_like(ids, ids.numel())]
            ids = torch.where(torch.rand(ids.shape, device=device) < config.token_noise, others, ids)

        x = self.embed(ids)  # (B, T, C)
        if self.pe is not None:
            x = x + self.pe(positions)
        if self.ngram_embed is not None:
            x = x + self.ngram_embed.of_ngrams(ids, positions, cache)
        x = self.drop(x)
        dtype = x.dtype  # of the matmuls
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
            x = x.bfloat16() if config.bf16_stream and dtype == torch.bfloat16 else x.float()

        angles = rope_angles(config, positions) if config.positions == "rope" else None
        mask = attention_mask(config, positions, cache, dtype)
        for block in self.blocks:
            x = block(x, angles, mask, cache)
        x = self.final_norm(x)
        if self.copy_attn is not None:
            x = self.copy_attn(x, F.embedding(ids, self.head.weight).to(dtype), positions, mask, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """Training, evaluation and sampling all get their logits here."""
        return self.head(hidden)

    def token_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss function: from (N, V) float32 logits and (N,) targets to (N,) losses, which are 0 for IGNORE.

        Validation uses it too, so put a term that is only for training under `if self.training:`.
        """
        return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")

    def head_and_loss(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits and the summed loss. To save memory, training calls it on a chunk of tokens at a time."""
        logits = self.logits(hidden)
        return logits, self.token_losses(logits.flatten(0, -2).float(), targets.flatten()).sum()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def parameter_count(self) -> int:
        return sum(p.numel() for p in self.parameters())

    def configure_optimizers(
        self, weight_decay: float, learning_rate: float, betas: tuple[float, float], device: str | torch.device
    ) -> torch.optim.AdamW:
        """Returns PyTorch's AdamW for a loop of your own. train.py does not call this: see `optim.make_optimizer`."""
        groups = [
            {"params": [p for p in self.parameters() if p.dim() > 1], "weight_decay": weight_decay},
            {"params": [p for p in self.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, learning_rate, betas, fused=torch.device(device).type in ("cuda", "cpu"))


# The rest is about positions: RoPE's angles, which tokens may see which, and the cache that sampling uses.


def rope_frequencies(config: GPTConfig, device: torch.device) -> Tensor:
    """RoPE's inverse frequencies: the angle by which each pair of channels rotates from one position to the next."""
    exponents = torch.arange(0, config.head_width, 2, device=device) / config.head_width
    frequencies = (config.rope_base**exponents).reciprocal()
    if config.rope_scaling:  # Llama 3.1 lowers the frequencies that made few turns in its original context
        factor, low, high, context = config.rope_scaling
        kept = ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    return frequencies


def rope_angles(config: GPTConfig, positions: Tensor) -> Angles:
    angles = positions[..., None, None] * rope_frequencies(config, positions.device)  # (T, 1, D/2), or (B, T, 1, D/2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def attention_mask(config: GPTConfig, positions: Tensor, cache: "KVCache | None", dtype: torch.dtype) -> Tensor | None:
    """Returns what attention adds to its scores, which is -inf for a masked key, or None if it is plainly causal.

    Positions are (T,), or (B, T) if each sequence has its own. In a packed sequence they go back: to 0 for a new
    conversation, or to the end of a shared prompt for a second reply. What stood from that position on is then masked.
    """
    T = positions.size(-1)
    has_own_positions = positions.dim() == 2
    if cache is None and not has_own_positions and (config.sliding_window or T) >= T:
        return None
    queries = positions[..., None]  # these and `keys` are positions
    if cache is not None:  # it holds each key in the slot of its position
        keys = torch.arange(cache.span, device=positions.device)
        visible = queries >= keys
    else:
        keys = positions[..., None, :]
        slots = torch.arange(T, device=positions.device)
        hides = (queries <= keys) & (slots[:, None] > slots)  # [i, j]: token i goes back to or before token j
        seen_until = torch.where(hides.any(-2), hides.byte().argmax(-2), T)[..., None, :]
        visible = (slots[:, None] >= slots) & (slots[:, None] < seen_until)
    if config.sliding_window:
        visible &= queries - config.sliding_window < keys
    mask = torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)  # (T, keys), or (B, T, keys)
    return mask[:, None] if has_own_positions else mask


def previous_token(x: Tensor, positions: Tensor, cache: "KVCache | None") -> Tensor:
    """Returns, for each token of the (B, T, C) tensor x, the row of the token before it, or zeros at position 0."""
    if cache is None and positions.dim() == 1:
        return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)
    if cache is not None:  # it holds each token in the slot of its position
        earlier = cache.store(x[:, None])[0][:, 0]
        slots = (positions - 1).clamp(min=0)
    else:  # in a packed sequence, it is the nearest earlier token whose position is one less
        T = positions.size(1)
        keys = positions * T + torch.arange(T, device=x.device)  # which sort by position, and then by slot
        sorted_keys = keys.sort().values
        earlier = x
        slots = sorted_keys.gather(1, (torch.searchsorted(sorted_keys, keys - T) - 1).clamp(min=0)) % T
    previous = earlier.gather(1, slots[..., None].expand_as(x)).to(x.dtype)
    return previous.masked_fill(positions[..., None] == 0, 0)


class KVCache:
    """For sampling: the keys and values of the tokens so far, in buffers that are allocated once.

    Each call of `store` in a forward pass has buffers of its own, so a layer may run twice.
    """

    def __init__(self, batch: int, length: int, dtype: torch.dtype) -> None:
        self.batch = batch
        self.length = length
        self.dtype = dtype
        self.span = length  # attention reads this many slots: lower it to save work, or keep it for static shapes
        self.stores: list[list[Tensor]] = []

    def start_pass(self, positions: Tensor) -> None:
        self.positions = positions
        self.calls = 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new keys and values at their positions, and returns all that there are."""
        keys, values = self.store(k, v)
        return keys, values

    def store(self, *tensors: Tensor) -> list[Tensor]:
        """The same for any (B, H, T, D) tensors. Each result is (B, H, span, D)."""
        if self.calls == len(self.stores):
            self.stores.append([self.new_buffer(new) for new in tensors])
        buffers = self.stores[self.calls]
        self.calls += 1
        for buffer, new in zip(buffers, tensors, strict=True):
            new = new.to(buffer.dtype).expand(self.batch, -1, -1, -1)  # a shared prompt fills every sequence
            if self.positions.dim() == 1:
                buffer.index_copy_(2, self.positions, new)
            else:  # each sequence is at its own position
                buffer.scatter_(2, self.positions[:, None, :, None].expand_as(new), new)
        return [buffer[: len(tensors[0]), :, : self.span] for buffer in buffers]

    def new_buffer(self, like: Tensor) -> Tensor:
        dtype = self.dtype if like.is_floating_point() else like.dtype  # token ids stay integers
        return like.new_zeros(self.batch, like.size(1), self.length, like.size(3), dtype=dtype)
