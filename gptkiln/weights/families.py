"""Translates settings and weight names between our GPT and the stock architectures: GPT-2, Llama, Qwen and others.

A family is transformers' `model_type`. In this folder, a name that starts with `hf` is in transformers' terms.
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
OWN_CODE_MODEL_TYPE = "gptkiln"  # of an export that has its own model.py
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
# The settings of an imported model that its config does not give. Edits to config.py's defaults must not change them.
IMPORTED: Settings = dict(
    init="gpt2", bf16_stream=False, dropout=0.0, n_kv_head=None, head_size=None, mlp_ratio=None, mlp_size=None,
    norm_eps=1e-5, rope_base=10_000.0,
)  # fmt: skip


class NotOurs(Exception):
    """model.py cannot express this model, so transformers must run it."""


class NotStock(UserError):
    """No stock architecture computes this model. The text says why, and each kind of export adds what follows."""


def hub_id(name: str) -> str:
    """Expands GPT-2's short names, and leaves any other name as it is."""
    return f"openai-community/{name}" if name in GPT2_SIZES else name


def is_stock_tensor(name: str) -> bool:
    """Whether a tensor of this name belongs to any stock architecture."""
    in_block = r"blocks\.\d+\.(attn_norm|mlp_norm|attn\.(q|k|v|out|q_norm|k_norm)|mlp\.(gate|up|out))"
    return name == "head.weight" or bool(re.fullmatch(rf"(embed|pe|final_norm|{in_block})\.(weight|bias)", name))


def has_name(name: str, family: str) -> bool:
    """Whether the family has a place for this tensor of ours."""
    layer = re.sub(r"^blocks\.\d+\.|\.(weight|bias)$", "", name)
    return is_stock_tensor(name) and layer in (GPT2_LAYERS if family == "gpt2" else LLAMA_LAYERS)


def their_name(name: str, family: str) -> str:
    """Returns transformers' name for a tensor of ours."""
    found = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name)
    assert found
    block, layer, kind = found.groups()
    if family == "gpt2":
        prefix = f"transformer.h.{block}." if block else ""
        return f"{prefix}{GPT2_LAYERS[layer]}.{kind}"
    prefix = f"model.layers.{block}." if block else ""
    return f"{prefix}{LLAMA_LAYERS[layer]}.{kind}"


def is_also_gate(name: str, config: GPTConfig, family: str) -> bool:
    """Whether this tensor is both the up projection and the gate in transformers, which is how a Llama gets ReLU²."""
    return family != "gpt2" and config.mlp == "relu2" and ".up." in name


# From transformers to ours


def require(hf: dict[str, Any], **supported: Any) -> None:
    """Raises NotOurs if one of these keys has another value than the one that model.py supports."""
    for key, value in supported.items():
        if hf.get(key, value) != value:
            raise NotOurs(f"{key} {hf[key]!r}")


def mlp_for(activation: Any, activations: dict[str, str]) -> str:
    if activation == "gelu_pytorch_tanh":
        activation = "gelu_new"  # the same function
    for mlp, hf_activation in activations.items():
        if hf_activation == activation:
            return mlp
    raise NotOurs(f"activation {activation!r}")


def layers_without_rope(hf: dict[str, Any]) -> tuple[int, ...]:
    """Reads SmolLM3's `no_rope_layers`, in which 1 means that the layer does have RoPE."""
    if hf.get("no_rope_layers"):
        return tuple(layer for layer, has_rope in enumerate(hf["no_rope_layers"]) if not has_rope)
    interval = hf.get("no_rope_layer_interval", 4)
    return tuple(range(interval - 1, min(hf["num_hidden_layers"], 1000), interval))


def gpt2_settings(hf: dict[str, Any]) -> Settings:
    require(hf, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    settings = {field: hf.get(key, default) for field, (key, default) in GPT2_KEYS.items()}
    mlp = mlp_for(hf.get("activation_function", "gelu_new"), GPT2_ACTIVATIONS)
    return settings | {"norm": "layernorm", "positions": "learned", "qk_norm": False, "bias": True, "mlp": mlp}


def llama_settings(hf: dict[str, Any], family: str) -> Settings:
    """Converts the config of a Llama, or of a family that is a Llama with one addition."""
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if rope_type not in ("default", "llama3"):
        raise NotOurs(f"rope_scaling {rope!r}")

    hf = {"hidden_act": "silu", "mlp_bias": False} | FAMILY_DEFAULTS.get(family, {}) | hf | rope
    if family in ("qwen2", "mistral"):  # these have no setting for their biases
        hf |= {"attention_bias": False, "mlp_bias": False}
    require(hf, use_sliding_window=False, partial_rotary_factor=1.0, mlp_bias=hf.get("attention_bias", False))
    if family == "mistral":
        require(hf, layer_types=None)  # with these, transformers loads a Ministral

    settings = {field: hf.get(key, default) for field, (key, default) in LLAMA_KEYS.items()}
    return settings | {
        "norm": "rmsnorm",
        "positions": "rope",
        "mlp": mlp_for(hf["hidden_act"], LLAMA_ACTIVATIONS),
        "qk_norm": family == "qwen3",
        "qkv_bias": family == "qwen2",
        "sliding_window": hf["sliding_window"] if family == "mistral" else None,
        "rope_scaling": [rope.get(key) for key in ROPE_SCALING_KEYS] if rope_type == "llama3" else None,
        "layers_without_rope": layers_without_rope(hf) if family == "smollm3" else (),
    }


def settings_from(hf: dict[str, Any]) -> Settings:
    """Converts a transformers config to our settings. Raises NotOurs if it has an option that model.py lacks."""
    family = hf.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise NotOurs(f"model_type {family!r}")
    require(hf, quantization_config=None)
    return IMPORTED | (gpt2_settings(hf) if family == "gpt2" else llama_settings(hf, family))


# From ours to transformers


def family_of(config: GPTConfig) -> str:
    """Returns the only family that may compute this model, or raises NotStock if its settings rule out every one.

    An edit to model.py or a new field of config.py does not show here, so `stock.checked_weights` has the last word.
    """
    allowed: dict[str, Any]  # a field -> the values that the family has for it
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
        family = next((family for family, field in ADDITIONS.items() if getattr(config, field)), "llama")
        allowed = {"norm": ["rmsnorm"], "mlp": LLAMA_ACTIVATIONS}
        if family in ("qwen3", "qwen2", "mistral"):
            allowed["bias"] = [False]
    allowed |= {field: [False, None, ()] for other, field in ADDITIONS.items() if other != family}

    values = vars(config)
    conflicts = [f"{field}={values[field]}" for field in allowed if values[field] not in allowed[field]]
    if conflicts:
        raise NotStock(f"no stock architecture has positions={config.positions} with {' and '.join(conflicts)}")
    return family


def config_for(config: GPTConfig) -> dict[str, Any]:
    """Converts our config to the content of a transformers config.json."""
    family = family_of(config)
    hf: dict[str, Any] = {"architectures": [ARCHITECTURES[family]], "model_type": family, "dtype": "float32"}
    if family == "gpt2":
        hf["activation_function"] = GPT2_ACTIVATIONS[config.mlp]
        hf |= {"attn_pdrop": config.attention_drop_rate, "embd_pdrop": config.dropout, "resid_pdrop": config.dropout}
    else:
        hf |= {"hidden_act": LLAMA_ACTIVATIONS[config.mlp], "mlp_bias": config.bias}
        if config.rope_scaling:
            scaling = dict(zip(ROPE_SCALING_KEYS, config.rope_scaling, strict=True))
            hf["rope_scaling"] = {"rope_type": "llama3"} | scaling
        if config.sliding_window:
            hf["sliding_window"] = config.sliding_window
        if config.layers_without_rope:
            hf["no_rope_layers"] = [int(layer not in config.layers_without_rope) for layer in range(config.n_layer)]

    values = vars(config) | {"n_kv_head": config.kv_heads, "head_size": config.head_width, "mlp_size": config.mlp_width}
    for field, (key, _) in (GPT2_KEYS if family == "gpt2" else LLAMA_KEYS).items():
        hf[key] = values[field]
    return hf
