"""Writes a GGUF file for llama.cpp and the programs that are built on it. convert.py calls this."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import families
from checkpoint import Saved
from config import GPTConfig
from export_hf import checked_weights, start_id
from messages import UserError, import_extra, say
from model import rope_frequencies
from storage import replacing
from tokenizer_export import token_names, tokenizer_json

# llama.cpp has a fixed list of pre-tokenizers. This maps the steps of a tokenizer.json's pre-tokenizer to its name.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_CPP_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}


def add_vocabulary(writer: Any, saved: Saved) -> None:
    tokenizer, content = saved.tokenizer, tokenizer_json(saved.tokenizer)
    split = content["pre_tokenizer"] or {"type": None}
    steps = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in split.get("pretokenizers", [split]))
    if steps not in LLAMA_CPP_SPLITS:
        raise UserError(
            f"llama.cpp has no match for this {tokenizer.name} tokenizer; use bpe or gpt2, or export --to hf"
        )
    names, kinds = token_names(content), import_extra("gguf").TokenType
    added = {token["id"] for token in content["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(LLAMA_CPP_SPLITS[steps])
    writer.add_token_list([names.get(i, f"<|unused {i}|>") for i in range(tokenizer.vocab_size)])
    writer.add_token_types(
        [
            kinds.CONTROL if not t else kinds.USER_DEFINED if i in added else kinds.NORMAL
            for i, t in enumerate(tokenizer.tokens)
        ]
    )
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in content["model"]["merges"]]
    writer.add_token_merges(merges or ["\u0100 \u0100\u0100"])  # it needs one; this one can never apply
    writer.add_add_bos_token(bool(tokenizer.prefix))
    if (start := start_id(tokenizer)) is not None:
        writer.add_bos_token_id(start)
    # A template's `eos_token` is the first of these. llama.cpp stops at any of the three.
    eos = tokenizer.markers.get(tokenizer.named_tokens.get("eos_token", ""))
    stops = sorted(tokenizer.stops, key=lambda i: i != eos)
    for add_stop, i in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add_stop(i)
    if stops[3:]:
        say(f"warning: GGUF has room for three stop tokens, so llama.cpp may not stop at {stops[3:]}")
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def add_shape(writer: Any, config: GPTConfig) -> None:
    writer.add_context_length(min(config.block_size, config.sliding_window or config.block_size))
    writer.add_embedding_length(config.n_embed)
    writer.add_block_count(config.n_layer)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.n_head)
    if config.positions == "learned":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_base)


def is_our_gguf(path: Path) -> bool:
    """Whether we wrote this file. A copy that someone has quantised keeps our mark, but is smaller than it says."""
    with path.open("rb") as file:
        mark = re.search(rb"exported by gptkiln with (\d+) bytes", file.read(4096))
    return bool(mark and int(mark[1]) < path.stat().st_size)


def stored_tensor(weight: Tensor, quantize: str | None, gguf: Any) -> tuple[Any, Any]:
    """Returns a tensor's bytes and type. As in llama.cpp, vectors stay float32, and q8_0 needs rows of 32n values."""
    kind = gguf.GGMLQuantizationType[(quantize or "f32").upper() if weight.dim() > 1 else "F32"]
    if kind == gguf.GGMLQuantizationType.Q8_0 and weight.size(-1) % 32:
        kind = gguf.GGMLQuantizationType.F16
    return gguf.quants.quantize(weight.float().numpy(), kind), kind


def to_gguf(saved: Saved, out: Path, quantize: str | None = None) -> None:
    gguf, config = import_extra("gguf"), saved.config
    family = families.family_of(config).replace("mistral", "llama")
    if config.mlp == "relu2":
        raise UserError("llama.cpp fixes each architecture's activation, so mlp=relu2 exports only --to hf")
    if config.layers_without_rope not in ((), tuple(range(3, config.n_layer, 4))):
        raise UserError("llama.cpp leaves RoPE out of every fourth layer or of none, so this exports only --to hf")
    if config.rope_scaling and family != "llama":
        raise UserError("llama.cpp has this rope_scaling for Llama alone, so this exports only --to hf")
    if family == "qwen2" and config.head_width * config.n_head != config.n_embed:
        raise UserError("llama.cpp's Qwen2 has heads of n_embed / n_head, so this exports only --to hf")
    if config.sliding_window and config.sliding_window < config.block_size:
        say(f"llama.cpp has no sliding window for Mistral, so the file's context is {config.sliding_window:,} tokens")
    if out.is_dir():
        raise UserError(f"{out} is a folder; give --out a file's name, such as {out / 'model.gguf'}")
    if out.exists() and not (out.is_file() and is_our_gguf(out)):
        raise UserError(f"{out} is there, and was not written by an export; choose another --out")
    weights = checked_weights(saved, families.config_for(config), transposed=False)
    writer = gguf.GGUFWriter(None, family)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.n_layer), {}
    for name in list(weights):
        weight = weights.pop(name)
        if family in ("llama", "smollm3") and re.search(r"\.[qk]_proj", name):
            # llama.cpp's RoPE pairs neighbouring channels for these, and ours pairs the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.head_width // 2)).transpose(1, 2).reshape(weight.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = stored_tensor(
            weight, None if ".wpe" in name else quantize, gguf
        )
    if config.rope_scaling:  # llama.cpp divides each speed by one of these
        cpu = torch.device("cpu")
        slowing = rope_frequencies(replace(config, rope_scaling=None), cpu) / rope_frequencies(config, cpu)
        tensors["rope_freqs.weight"] = stored_tensor(slowing, None, gguf)
    writer.add_description(f"exported by gptkiln with {sum(x.nbytes for x, _ in tensors.values())} bytes of weights")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantize.upper()}" if quantize else "ALL_F32"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, config)
    add_vocabulary(writer, saved)
    for name, (values, kind) in tensors.items():
        writer.add_tensor(name, values, raw_dtype=kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
