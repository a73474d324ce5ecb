"""Translates settings and weight names between our GPT and transformers' GPT-2, Llama, Qwen and others."""

import re
from typing import Any

from config import GPTConfig, Settings, UserError

GPT2 = dict(norm="layernorm", positions="learned", mlp="gelu", mlp_ratio=4.0, tie_embeddings=True)
GPT2_SIZES = {
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}
ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM", "smollm3": "SmolLM3ForCausalLM",
}  # fmt: skip
# The setting that each family adds to Llama. No stock architecture has two of them.
ADDITIONS = {"qwen3": "qk_norm", "qwen2": "qkv_bias", "mistral": "sliding_window", "smollm3": "layers_without_rope"}
ROPE_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# Our layer -> theirs. GPT-2 keeps q, k and v side by side in one matrix, and stores a block's matrices transposed.
GPT2_LAYERS = {
    "embed": "transformer.wte", "pe": "transformer.wpe", "final_norm": "transformer.ln_f", "head": "lm_head",
    "attn_norm": "ln_1", "attn.q": "attn.c_attn", "attn.k": "attn.c_attn", "attn.v": "attn.c_attn",
    "attn.out": "attn.c_proj", "mlp_norm": "ln_2", "mlp.up": "mlp.c_fc", "mlp.out": "mlp.c_proj",
}  # fmt: skip
LLAMA_LAYERS = {
    "embed": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head", "attn_norm": "input_layernorm",
    "attn.q": "self_attn.q_proj", "attn.k": "self_attn.k_proj", "attn.v": "self_attn.v_proj",
    "attn.out": "self_attn.o_proj", "attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm", "mlp.gate": "mlp.gate_proj", "mlp.up": "mlp.up_proj",
    "mlp.out": "mlp.down_proj",
}  # fmt: skip

# Our field -> their key, and what transformers takes when the key is absent.
GPT2_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 50257), "block_size": ("n_positions", 1024), "n_layer": ("n_layer", 12),
    "n_head": ("n_head", 12), "n_embed": ("n_embd", 768), "mlp_size": ("n_inner", None),
    "norm_eps": ("layer_norm_epsilon", 1e-5), "tie_embeddings": ("tie_word_embeddings", True),
}  # fmt: skip
LLAMA_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000), "block_size": ("max_position_embeddings", 2048),
    "n_layer": ("num_hidden_layers", 32), "n_head": ("num_attention_heads", 32), "n_embed": ("hidden_size", 4096),
    "n_kv_head": ("num_key_value_heads", None), "head_size": ("head_dim", None),
    "mlp_size": ("intermediate_size", 11008),
    "norm_eps": ("rms_norm_eps", 1e-6), "rope_base": ("rope_theta", 10_000.0),
    "tie_embeddings": ("tie_word_embeddings", False), "bias": ("attention_bias", False),
}  # fmt: skip
# Where a family's defaults in transformers differ from Llama's.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": dict(
        vocab_size=151_936, max_position_embeddings=32_768, num_key_value_heads=32, head_dim=128,
        intermediate_size=22_016,
    ),
    "qwen2": dict(vocab_size=151_936, max_position_embeddings=32_768, num_key_value_heads=32, intermediate_size=22_016),
    "mistral": dict(
        max_position_embeddings=131_072, num_key_value_heads=8, intermediate_size=14_336, sliding_window=4096,
    ),
    "smollm3": dict(
        vocab_size=128_256, max_position_embeddings=32_768, num_key_value_heads=4, hidden_size=2048,
        num_hidden_layers=36, num_attention_heads=16, rope_theta=2e6, tie_word_embeddings=True,
    ),
}  # fmt: skip
# Our MLP -> their activation. ReLU² is a gated ReLU whose gate is its own up projection.
GPT2_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
LLAMA_ACTIVATIONS = {"swiglu": "silu", "relu2": "relu"}
# How others' models are, in whatever their configs do not say. config.py's defaults must not reach them.
IMPORTED: Settings = dict(
    init="gpt2", bf16_stream=False, dropout=0.0, n_kv_head=None, head_size=None, mlp_ratio=None, mlp_size=None,
    norm_eps=1e-5, rope_base=10_000.0,
)  # fmt: skip


class NotOurs(Exception):
    """model.py cannot express this model, so transformers must run it."""


def is_stock_tensor(name: str) -> bool:
    """Whether the unedited model.py can have a tensor of this name."""
    in_block = r"blocks\.\d+\.(attn_norm|mlp_norm|attn\.(q|k|v|out|q_norm|k_norm)|mlp\.(gate|up|out))"
    return name == "head.weight" or bool(re.fullmatch(rf"(embed|pe|final_norm|{in_block})\.(weight|bias)", name))


def has_name(name: str, family: str) -> bool:
    """Whether the family has a place for this tensor of ours."""
    layer = re.sub(r"^blocks\.\d+\.|\.(weight|bias)$", "", name)
    return is_stock_tensor(name) and layer in (GPT2_LAYERS if family == "gpt2" else LLAMA_LAYERS)


def their_name(name: str, family: str) -> str:
    block, layer, kind = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name).groups()  # type: ignore[union-attr]
    layers, stack = (GPT2_LAYERS, "transformer.h") if family == "gpt2" else (LLAMA_LAYERS, "model.layers")
    return f"{stack}.{block}.{layers[layer]}.{kind}" if block else f"{layers[layer]}.{kind}"


def layers_without_rope(hf: dict[str, Any]) -> tuple[int, ...]:
    """In SmolLM3's `no_rope_layers`, 1 means that the layer does have RoPE."""
    if listed := hf.get("no_rope_layers"):
        return tuple(layer for layer, has_rope in enumerate(listed) if not has_rope)
    interval = hf.get("no_rope_layer_interval", 4)
    return tuple(range(interval - 1, min(hf["num_hidden_layers"], 1000), interval))


def settings_from(hf: dict[str, Any]) -> Settings:
    """Converts a transformers config to our settings, unless it has an option that model.py lacks."""
    family = hf.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise NotOurs(f"model_type {family!r}")
    if family == "gpt2":
        keys, activations, activation_key = GPT2_KEYS, GPT2_ACTIVATIONS, "activation_function"
        settings: Settings = {"norm": "layernorm", "positions": "learned", "qk_norm": False, "bias": True}
        needed: dict[str, Any] = {
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        }
        hf = {activation_key: "gelu_new"} | hf
    else:
        keys, activations, activation_key = LLAMA_KEYS, LLAMA_ACTIVATIONS, "hidden_act"
        settings = {"norm": "rmsnorm", "positions": "rope", "qk_norm": family == "qwen3"}
        rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
        rope_type = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
        if rope_type not in ("default", "llama3"):
            raise NotOurs(f"rope_scaling {rope!r}")
        hf = {activation_key: "silu", "mlp_bias": False} | FAMILY_DEFAULTS.get(family, {}) | hf | rope
        if family in ("qwen2", "mistral"):  # these have no setting for their biases
            hf |= {"attention_bias": False, "mlp_bias": False}
        settings |= {
            "qkv_bias": family == "qwen2",
            "sliding_window": hf["sliding_window"] if family == "mistral" else None,
            "rope_scaling": [rope.get(key) for key in ROPE_SCALING_KEYS] if rope_type == "llama3" else None,
            "layers_without_rope": layers_without_rope(hf) if family == "smollm3" else (),
        }
        needed = {
            "use_sliding_window": False,
            "partial_rotary_factor": 1.0,
            "mlp_bias": hf.get("attention_bias", False),
        } | ({"layer_types": None} if family == "mistral" else {})  # with these, transformers loads a Ministral
    for key, value in (needed | {"quantization_config": None}).items():
        if hf.get(key, value) != value:
            raise NotOurs(f"{key} {hf[key]!r}")
    activation = "gelu_new" if hf[activation_key] == "gelu_pytorch_tanh" else hf[activation_key]
    if not (mlp := next((ours for ours, theirs in activations.items() if theirs == activation), None)):
        raise NotOurs(f"{activation_key} {activation!r}")
    return settings | {"mlp": mlp} | IMPORTED | {ours: hf.get(*theirs) for ours, theirs in keys.items()}


def family_of(c: GPTConfig) -> str:
    """Returns the transformers architecture that computes exactly this model, or raises an error if none does."""
    if c.positions == "learned":
        family = "gpt2"
        allowed: dict[str, Any] = {"norm": ["layernorm"], "mlp": GPT2_ACTIVATIONS, "qk_norm": [False]}
        allowed |= {"n_kv_head": [None, c.n_head], "head_size": [None, c.n_embed / c.n_head]}
    else:
        family = next((family for family, name in ADDITIONS.items() if getattr(c, name)), "llama")
        allowed = {"norm": ["rmsnorm"], "mlp": LLAMA_ACTIVATIONS}
        allowed |= {"bias": [False]} if family in ("qwen3", "qwen2", "mistral") else {}
    allowed |= {name: [False, None, ()] for other, name in ADDITIONS.items() if other != family}
    if in_the_way := [f"{name}={getattr(c, name)}" for name in allowed if getattr(c, name) not in allowed[name]]:
        raise UserError(
            f"no stock architecture has positions={c.positions} with {' and '.join(in_the_way)}, "
            f"so this model cannot be exported. The nearest is {ARCHITECTURES[family]}."
        )
    return family


def config_for(c: GPTConfig) -> dict[str, Any]:
    """Converts our config to the content of a transformers config.json."""
    family = family_of(c)
    ours = vars(c) | {"n_kv_head": c.kv_heads, "head_size": c.head_width, "mlp_size": c.mlp_width}
    hf: dict[str, Any] = {"architectures": [ARCHITECTURES[family]], "model_type": family, "dtype": "float32"}
    if family == "gpt2":
        hf |= {"activation_function": GPT2_ACTIVATIONS[c.mlp], "attn_pdrop": c.attention_drop_rate}
        hf |= {"embd_pdrop": c.dropout, "resid_pdrop": c.dropout}
    else:
        hf |= {"hidden_act": LLAMA_ACTIVATIONS[c.mlp], "mlp_bias": c.bias}
        if c.rope_scaling:
            hf["rope_scaling"] = {"rope_type": "llama3"} | dict(zip(ROPE_SCALING_KEYS, c.rope_scaling, strict=True))
        if c.sliding_window:
            hf["sliding_window"] = c.sliding_window
        if c.layers_without_rope:
            hf["no_rope_layers"] = [int(layer not in c.layers_without_rope) for layer in range(c.n_layer)]
    return hf | {key: ours[name] for name, (key, _) in (GPT2_KEYS if family == "gpt2" else LLAMA_KEYS).items()}
