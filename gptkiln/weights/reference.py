"""A second, minimal implementation of transformers' GPT-2 and Llama-like models, with which stock.py checks an export.

It computes what transformers would, from transformers' own config keys and weight names. It shares no code with
model.py on purpose: model.py is yours to edit, whereas these standard ("stock") architectures stay as they are.

Shapes: T tokens, C = the model's width, H heads, D = a head's width.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": lambda x: F.gelu(x, approximate="tanh"),
}


class StockModel:
    """Computes logits from a transformers config and weights. A missing weight raises a KeyError.

    Every matrix is (outputs, inputs), even for GPT-2.
    """

    def __init__(self, config: dict[str, Any], weights: Mapping[str, Tensor]) -> None:
        self.config = config
        self.weights = weights

    def bias(self, layer: str) -> Tensor | None:
        return self.weights[f"{layer}.bias"].float() if f"{layer}.bias" in self.weights else None

    def linear(self, layer: str, x: Tensor, out_features: int) -> Tensor:
        return F.linear(x, self.weights[f"{layer}.weight"].float(), self.bias(layer)).view(len(x), out_features)

    def norm(self, layer: str, x: Tensor) -> Tensor:
        weight = self.weights[f"{layer}.weight"].float()
        if self.config["model_type"] == "gpt2":
            return F.layer_norm(x, weight.shape, weight, self.bias(layer), self.config["layer_norm_epsilon"])
        return F.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])

    def gpt2_hidden(self, ids: Tensor) -> Tensor:
        config = self.config
        width = config["n_embd"]
        x = self.weights["transformer.wte.weight"][ids].float() + self.weights["transformer.wpe.weight"][: len(ids)]
        for layer_index in range(config["n_layer"]):
            block = f"transformer.h.{layer_index}"
            qkv = self.linear(f"{block}.attn.c_attn", self.norm(f"{block}.ln_1", x), 3 * width)
            q, k, v = qkv.view(len(x), 3, config["n_head"], -1).unbind(1)
            x = x + self.linear(f"{block}.attn.c_proj", attend(q, k, v), width)

            inner = self.linear(f"{block}.mlp.c_fc", self.norm(f"{block}.ln_2", x), config["n_inner"])
            x = x + self.linear(f"{block}.mlp.c_proj", ACTIVATIONS[config["activation_function"]](inner), width)
        return self.norm("transformer.ln_f", x)

    def heads(self, layer: str, x: Tensor, count: int) -> Tensor:
        """Projects (T, C) to (T, count, D)."""
        return self.linear(layer, x, count * self.config["head_dim"]).view(len(x), count, -1)

    def llama_hidden(self, ids: Tensor) -> Tensor:
        config = self.config
        width = config["hidden_size"]
        x = self.weights["model.embed_tokens.weight"][ids].float()
        for layer_index in range(config["num_hidden_layers"]):
            block = f"model.layers.{layer_index}"
            normed = self.norm(f"{block}.input_layernorm", x)
            q = self.heads(f"{block}.self_attn.q_proj", normed, config["num_attention_heads"])
            k = self.heads(f"{block}.self_attn.k_proj", normed, config["num_key_value_heads"])
            v = self.heads(f"{block}.self_attn.v_proj", normed, config["num_key_value_heads"])
            if config["model_type"] == "qwen3":
                q = self.norm(f"{block}.self_attn.q_norm", q)
                k = self.norm(f"{block}.self_attn.k_norm", k)
            if "no_rope_layers" not in config or config["no_rope_layers"][layer_index]:
                q, k = self.rotate(q), self.rotate(k)
            x = x + self.linear(f"{block}.self_attn.o_proj", attend(q, k, v, config.get("sliding_window")), width)

            normed = self.norm(f"{block}.post_attention_layernorm", x)
            gate = self.linear(f"{block}.mlp.gate_proj", normed, config["intermediate_size"])
            up = self.linear(f"{block}.mlp.up_proj", normed, config["intermediate_size"])
            x = x + self.linear(f"{block}.mlp.down_proj", ACTIVATIONS[config["hidden_act"]](gate) * up, width)
        return self.norm("model.norm", x)

    def rotate(self, x: Tensor) -> Tensor:
        """Applies RoPE to (T, H, D), as a multiplication of complex numbers."""
        frequencies = 1.0 / self.config["rope_theta"] ** (torch.arange(0, x.size(-1), 2) / x.size(-1))
        scaling = self.config.get("rope_scaling")
        if scaling:  # Llama 3's scaling slows the low frequencies, and leaves the high frequencies as they are
            rotations_per_context = scaling["original_max_position_embeddings"] * frequencies / (2 * torch.pi)
            ramp = (rotations_per_context - scaling["low_freq_factor"]) / (
                scaling["high_freq_factor"] - scaling["low_freq_factor"]
            )
            frequencies = torch.lerp(frequencies / scaling["factor"], frequencies, ramp.clamp(0, 1))
        angles = torch.arange(len(x))[:, None, None] * frequencies
        rotated = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([rotated.real, rotated.imag], -1)

    def logits(self, ids: Tensor, positions: slice) -> Tensor:
        """Returns the logits of (T,) ids at these positions."""
        is_gpt2 = self.config["model_type"] == "gpt2"
        hidden = self.gpt2_hidden(ids) if is_gpt2 else self.llama_hidden(ids)
        embedding = "transformer.wte" if is_gpt2 else "model.embed_tokens"
        head = f"{embedding if self.config['tie_word_embeddings'] else 'lm_head'}.weight"
        return hidden[positions] @ self.weights[head].float().T


def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    """Computes causal attention, from (T, H, D) to (T, H x D)."""
    visible = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (window or len(q)))
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1).flatten(1)
