"""Translates settings and weight names between model.py's GPT and the stock architectures.

A stock architecture is one that is built into transformers: GPT-2, Llama, Qwen and others. A family is transformers'
`model_type` for such an architecture. In this folder, a name that starts with `hf` holds something in transformers'
format.
"""

import re
from typing import Any

from config import GPTConfig, Settings, UserError

GPT2 = dict(norm="layernorm", positions="learned", mlp="gelu", mlp_ratio=4.0, tie_embeddings=True)
GPT2_SIZES = {  # layers, heads, width
    "gpt2": (12, 12, 768),
    "gpt2-medium": (24, 16, 1024),
    "gpt2-large": (36, 20, 1280),
    "gpt2-xl": (48, 25, 1600),
}
ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM", "smollm3": "SmolLM3ForCausalLM",
}  # fmt: skip
OWN_CODE_MODEL_TYPE = "gptkiln"  # the `model_type` of an export that includes its own model.py
# The setting that each family adds to Llama. No stock architecture has two of them.
ADDITION_TO_LLAMA = {
    "qwen3": "qk_norm",
    "qwen2": "qkv_bias",
    "mistral": "sliding_window",
    "smollm3": "layers_without_rope",
}
ROPE_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# A layer's name in model.py -> its name in transformers. GPT-2 keeps q, k and v side by side in one matrix, and stores
# a block's matrices transposed.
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

# A field of GPTConfig -> its key in config.json, and transformers' default for that key.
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
# GPTConfig.mlp -> transformers' activation. A Llama computes ReLU² as a gated ReLU whose gate equals its up projection.
GPT2_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
LLAMA_ACTIVATIONS = {"swiglu": "silu", "relu2": "relu"}
# Values for the settings that an imported model's config.json does not give. They are written out here, so that editing
# the defaults in config.py cannot change an imported model.
IMPORTED: Settings = dict(
    init="gpt2", bf16_stream=False, dropout=0.0, n_kv_head=None, head_size=None, mlp_ratio=None, mlp_size=None,
    norm_eps=1e-5, rope_base=10_000.0,
)  # fmt: skip


class NeedsTransformers(Exception):
    """model.py cannot express this model, so transformers must run it."""


class NotStock(UserError):
    """No stock architecture computes this model. The message gives the reason, and the caller adds advice to it."""


def hub_id(name: str) -> str:
    """Expands GPT-2's short names, and leaves any other name as it is."""
    return f"openai-community/{name}" if name in GPT2_SIZES else name


def is_stock_tensor(name: str) -> bool:
    """Whether a tensor of this name belongs to any stock architecture."""
    in_block = r"blocks\.\d+\.(attn_norm|mlp_norm|attn\.(q|k|v|out|q_norm|k_norm)|mlp\.(gate|up|out))"
    return name == "head.weight" or bool(re.fullmatch(rf"(embed|pe|final_norm|{in_block})\.(weight|bias)", name))


def has_hf_name(name: str, family: str) -> bool:
    """Whether the family's architecture has a counterpart of this tensor of model.py."""
    layer = re.sub(r"^blocks\.\d+\.|\.(weight|bias)$", "", name)
    return is_stock_tensor(name) and layer in (GPT2_LAYERS if family == "gpt2" else LLAMA_LAYERS)


def to_hf_name(name: str, family: str) -> str:
    """Returns transformers' name for a tensor of model.py."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name)
    assert match
    block, layer, weight_or_bias = match.groups()
    if family == "gpt2":
        prefix = f"transformer.h.{block}." if block else ""
        return f"{prefix}{GPT2_LAYERS[layer]}.{weight_or_bias}"
    prefix = f"model.layers.{block}." if block else ""
    return f"{prefix}{LLAMA_LAYERS[layer]}.{weight_or_bias}"


def is_also_gate(name: str, config: GPTConfig, family: str) -> bool:
    """Whether this tensor is both the up projection and the gate in transformers, which is how a Llama gets ReLU²."""
    return family != "gpt2" and config.mlp == "relu2" and ".up." in name


# From transformers to gptkiln


def require_values(hf_config: dict[str, Any], **supported: Any) -> None:
    """Raises NeedsTransformers if the config gives any of these keys a value that model.py does not support."""
    for key, value in supported.items():
        if hf_config.get(key, value) != value:
            raise NeedsTransformers(f"{key} {hf_config[key]!r}")


def mlp_for(activation: Any, activations: dict[str, str]) -> str:
    """Returns the value of GPTConfig.mlp for one of transformers' activations."""
    if activation == "gelu_pytorch_tanh":
        activation = "gelu_new"  # the same function
    for mlp, hf_activation in activations.items():
        if hf_activation == activation:
            return mlp
    raise NeedsTransformers(f"activation {activation!r}")


def layers_without_rope(hf_config: dict[str, Any]) -> tuple[int, ...]:
    """Reads SmolLM3's `no_rope_layers`, in which 1 means that the layer does have RoPE."""
    if hf_config.get("no_rope_layers"):
        return tuple(layer for layer, has_rope in enumerate(hf_config["no_rope_layers"]) if not has_rope)
    interval = hf_config.get("no_rope_layer_interval", 4)
    return tuple(range(interval - 1, min(hf_config["num_hidden_layers"], 1000), interval))


def gpt2_settings(hf_config: dict[str, Any]) -> Settings:
    require_values(hf_config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    settings = {field: hf_config.get(key, default) for field, (key, default) in GPT2_KEYS.items()}
    mlp = mlp_for(hf_config.get("activation_function", "gelu_new"), GPT2_ACTIVATIONS)
    return settings | {"norm": "layernorm", "positions": "learned", "qk_norm": False, "bias": True, "mlp": mlp}


def llama_settings(hf_config: dict[str, Any], family: str) -> Settings:
    """Converts the config of a Llama, or of a family that is a Llama with one addition."""
    rope = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if rope_type not in ("default", "llama3"):
        raise NeedsTransformers(f"rope_scaling {rope!r}")

    hf_config = {"hidden_act": "silu", "mlp_bias": False} | FAMILY_DEFAULTS.get(family, {}) | hf_config | rope
    if family in ("qwen2", "mistral"):  # these two families ignore the config's bias settings
        hf_config |= {"attention_bias": False, "mlp_bias": False}
    require_values(
        hf_config, use_sliding_window=False, partial_rotary_factor=1.0, mlp_bias=hf_config.get("attention_bias", False)
    )
    if family == "mistral":
        # With `layer_types`, transformers loads the model as Ministral, another architecture.
        require_values(hf_config, layer_types=None)

    settings = {field: hf_config.get(key, default) for field, (key, default) in LLAMA_KEYS.items()}
    return settings | {
        "norm": "rmsnorm",
        "positions": "rope",
        "mlp": mlp_for(hf_config["hidden_act"], LLAMA_ACTIVATIONS),
        "qk_norm": family == "qwen3",
        "qkv_bias": family == "qwen2",
        "sliding_window": hf_config["sliding_window"] if family == "mistral" else None,
        "rope_scaling": [rope.get(key) for key in ROPE_SCALING_KEYS] if rope_type == "llama3" else None,
        "layers_without_rope": layers_without_rope(hf_config) if family == "smollm3" else (),
    }


def settings_from(hf_config: dict[str, Any]) -> Settings:
    """Converts a transformers config to GPTConfig's fields. Raises NeedsTransformers if model.py lacks an option."""
    family = hf_config.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise NeedsTransformers(f"model_type {family!r}")
    require_values(hf_config, quantization_config=None)
    return IMPORTED | (gpt2_settings(hf_config) if family == "gpt2" else llama_settings(hf_config, family))


# From gptkiln to transformers


def family_of(config: GPTConfig) -> str:
    """Returns the only family that may compute this model, or raises NotStock if its settings rule out every one.

    An edit to model.py or a new field of config.py cannot be detected here, so `stock.checked_weights` also
    compares the logits.
    """
    allowed: dict[str, Any]  # a field of GPTConfig -> the values that the family supports for it
    if config.positions == "learned":
        family = "gpt2"
        allowed = {
            "norm": ["layernorm"],
            "mlp": GPT2_ACTIVATIONS,
            "qk_norm": [False],
            "n_kv_head": [None, config.n_head],
            "head_size": [None, config.n_embed / config.n_head],
        }
    else:
        family = next((family for family, field in ADDITION_TO_LLAMA.items() if getattr(config, field)), "llama")
        allowed = {"norm": ["rmsnorm"], "mlp": LLAMA_ACTIVATIONS}
        if family in ("qwen3", "qwen2", "mistral"):
            allowed["bias"] = [False]
    allowed |= {field: [False, None, ()] for other, field in ADDITION_TO_LLAMA.items() if other != family}

    values = vars(config)
    conflicts = [f"{field}={values[field]}" for field in allowed if values[field] not in allowed[field]]
    if conflicts:
        raise NotStock(f"no stock architecture has positions={config.positions} with {' and '.join(conflicts)}")
    return family


def config_for(config: GPTConfig) -> dict[str, Any]:
    """Converts a GPTConfig to the content of a transformers config.json."""
    family = family_of(config)
    hf_config: dict[str, Any] = {"architectures": [ARCHITECTURES[family]], "model_type": family, "dtype": "float32"}
    if family == "gpt2":
        hf_config["activation_function"] = GPT2_ACTIVATIONS[config.mlp]
        hf_config |= {
            "attn_pdrop": config.attention_drop_rate,
            "embd_pdrop": config.dropout,
            "resid_pdrop": config.dropout,
        }
    else:
        hf_config |= {"hidden_act": LLAMA_ACTIVATIONS[config.mlp], "mlp_bias": config.bias}
        if config.rope_scaling:
            scaling = dict(zip(ROPE_SCALING_KEYS, config.rope_scaling, strict=True))
            hf_config["rope_scaling"] = {"rope_type": "llama3"} | scaling
        if config.sliding_window:
            hf_config["sliding_window"] = config.sliding_window
        if config.layers_without_rope:
            hf_config["no_rope_layers"] = [
                int(layer not in config.layers_without_rope) for layer in range(config.n_layer)
            ]

    values = vars(config) | {"n_kv_head": config.kv_heads, "head_size": config.head_width, "mlp_size": config.mlp_width}
    for field, (key, _) in (GPT2_KEYS if family == "gpt2" else LLAMA_KEYS).items():
        hf_config[key] = values[field]
    return hf_config
