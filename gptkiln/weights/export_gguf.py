"""Writes a GGUF file for llama.cpp, and beside it a Modelfile for Ollama. convert.py calls this.

A GGUF can hold only a stock architecture: a standard one such as GPT-2 or Llama. `family` is transformers' `model_type`
for that architecture. Of a gptkiln tokenizer's attributes, `markers` maps the names of special tokens to their ids,
`stops` has the ids that end generation, and `prefix` has the ids that start every prompt, such as BOS.
"""

import contextlib
import functools
import hashlib
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import GPTConfig, UserError
from gptkiln.common.messages import import_extra, say, shell_join
from gptkiln.common.options import Sampling
from gptkiln.common.storage import exporting_to, replacing
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device.hf_model import HFConfig
from gptkiln.weights import families, ollama_template, stock, tokenizer_export
from gptkiln.weights.checkpoint import Checkpoint, OnDemand
from gptkiln.weights.export_files import DTYPES, as_bytes, bos_id, choose_precision
from model import rope_frequencies

# The regex with which Qwen2 and Llama 3 split text into words. They differ only in what replaces DIGITS.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has a fixed list of pre-tokenizers. This maps the steps of a tokenizer.json's pre-tokenizer to its name.
LLAMA_CPP_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORD_PATTERN.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}
# The sampling settings: their name in transformers and sample.py -> their name in a GGUF, and in a Modelfile
SAMPLING_NAMES = {
    "temperature": ("temp", "temperature"),
    "top_k": ("top_k", "top_k"),
    "top_p": ("top_p", "top_p"),
    "min_p": ("min_p", "min_p"),
    "repetition_penalty": ("penalty_repeat", "repeat_penalty"),
}
# The context lengths for which a Modelfile sets num_ctx. Ollama's default is enough for a shorter context. A longer
# context is not requested, because Ollama allocates the whole KV cache at once.
EXPLICIT_CONTEXT_LENGTHS = range(4097, 8193)
# A Modelfile's first line is this header, followed by a hash of the rest of the file.
MODELFILE_HEADER = "# Written by gptkiln, which replaces this file unless you have edited it: "


def pre_tokenizer_name(content: dict[str, Any], tokenizer: Tokenizer) -> str:
    """Returns llama.cpp's name for the way in which a tokenizer.json cuts text into words."""
    split = content["pre_tokenizer"] or {"type": None}
    pre_tokenizers = split.get("pretokenizers", [split])
    steps = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in pre_tokenizers)
    if steps not in LLAMA_CPP_SPLITS:
        raise UserError(
            f"llama.cpp has no match for this {tokenizer.name} tokenizer; use bpe or gpt2, or export --to hf"
        )
    return LLAMA_CPP_SPLITS[steps]


def chat_format(tokenizer: Tokenizer) -> tuple[Tokenizer, bool, str | None]:
    """Returns the tokenizer that `sample.py --chat` uses, whether BOS goes before a prompt, and Ollama's template."""
    if not tokenizer.chat_template:
        return tokenizer, bool(tokenizer.prefix), "{{ .Prompt }}"

    adds_bos = bool(tokenizer.prefix)
    template = None
    with contextlib.suppress(UserError):  # llama.cpp may be able to run a template that we cannot
        tokenizer = chat.ready_for_chat(tokenizer)  # the token that ends a reply becomes a stop token
        bos = next((name for name, i in tokenizer.markers.items() if tokenizer.prefix == [i]), "")
        if not chat.Template(tokenizer).render([{"role": "user", "content": "A question."}]).startswith(bos):
            say(f"the chat template does not begin with {bos}, so llama.cpp will not put that before a prompt")
            bos = ""
        template = ollama_template.go_template(tokenizer, bos)
        adds_bos = bool(bos)

    if not template:
        say("warning: the chat template cannot be translated, so write a TEMPLATE for Ollama, or use llama-server")
    elif "/no_think" in (tokenizer.chat_template or ""):
        say("warning: the Modelfile does not obey /think or /no_think in a system message; llama-server does")
    return tokenizer, adds_bos, template


def token_types(tokenizer: Tokenizer, content: dict[str, Any]) -> list[Any]:
    TokenType = import_extra("gguf").TokenType
    added_ids = {token["id"] for token in content["added_tokens"]}
    types = []
    for i, text in enumerate(tokenizer.tokens):
        if not text:  # a special token decodes to nothing
            types.append(TokenType.CONTROL)
        elif i in added_ids:
            types.append(TokenType.USER_DEFINED)
        else:
            types.append(TokenType.NORMAL)
    return types


def add_vocabulary(writer: Any, tokenizer: Tokenizer, content: dict[str, Any]) -> None:
    """Adds the tokenizer to the GGUF. `content` is the content of its tokenizer.json."""
    names = tokenizer_export.token_names(content)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(content, tokenizer))
    writer.add_token_list([names.get(i, f"<|unused {i}|>") for i in range(tokenizer.vocab_size)])
    writer.add_token_types(token_types(tokenizer, content))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in content["model"]["merges"]]
    # llama.cpp needs at least one merge, and this dummy merge can never apply.
    writer.add_token_merges(merges or ["\u0100 \u0100\u0100"])
    if bos_id(tokenizer) is not None:
        writer.add_bos_token_id(bos_id(tokenizer))

    # A GGUF can name three stop tokens. The first is also what a chat template gets as `eos_token`.
    eos = tokenizer.markers.get(tokenizer.named_tokens.get("eos_token", ""))
    stops = sorted(tokenizer.stops, key=lambda i: i != eos)
    stop_token_setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add_stop, i in zip(stop_token_setters, stops, strict=False):
        add_stop(i)
    if stops:
        # Ollama's own engine reads this list instead of the three stop tokens above.
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)
    if stops[3:]:
        say(f"warning: GGUF has room for three stop tokens, so llama.cpp may not stop at {stops[3:]}")
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def add_hyperparameters(writer: Any, config: GPTConfig) -> None:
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
    """Whether gptkiln wrote this file, judging by the description that `add_tensor_infos` puts in it.

    A copy that someone has quantised keeps the description, but is smaller than the size that the description states.
    """
    with path.open("rb") as file:
        size_match = re.search(rb"exported by gptkiln with (\d+) bytes", file.read(4096))
    return bool(size_match and int(size_match[1]) < path.stat().st_size)


def sampling_settings(saved: Checkpoint) -> dict[str, float]:
    """Returns the sampling settings that came with a Hugging Face model, with sample.py's defaults for missing ones."""
    inherited = saved.sampling or {}
    values = {}
    for name in SAMPLING_NAMES:
        default = getattr(Sampling, name)
        is_number = type(inherited.get(name)) in (int, float)
        values[name] = type(default)(inherited[name]) if is_number else default
    if inherited.get("do_sample") is False:
        values["temperature"] = 0.0
    return values


def modelfile(saved: Checkpoint, tokenizer: Tokenizer, template: str | None, gguf_name: str) -> str:
    lines = [f"FROM ./{gguf_name}"]
    # Every setting is written, because Ollama's defaults differ from sample.py's. For example, Ollama applies a
    # repetition penalty even in greedy decoding.
    lines += [f"PARAMETER {SAMPLING_NAMES[name][1]} {value}" for name, value in sampling_settings(saved).items()]
    if saved.config.block_size in EXPLICIT_CONTEXT_LENGTHS:
        lines.append(f"PARAMETER num_ctx {saved.config.block_size}")
    # A Modelfile has no escapes, so a name that would need one is left to the GGUF's own list of stop tokens.
    stops = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
    lines += [f'PARAMETER stop "{name}"' for name in stops if name.isprintable() and '"' not in name]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    return "\n".join(lines) + "\n"


def write_modelfile(path: Path, text: str, model_name: str) -> None:
    """Writes the Modelfile, unless the user wrote or edited the Modelfile that is already there."""

    def header_for(text: str) -> str:
        return MODELFILE_HEADER + hashlib.sha256(text.encode()).hexdigest()[:16]

    if path.exists():
        header, _, old_text = path.read_text("utf-8", "replace").partition("\n")
        if header != header_for(old_text):
            say(f"warning: {path} is your own or was edited, so it is left as it is; remove it to get a new one")
            return
    with replacing(path) as unfinished:
        unfinished.write_text(f"{header_for(text)}\n{text}", encoding="utf-8")
    say(f"for Ollama: {shell_join(['ollama', 'create', model_name, '-f', str(path)])}")


def ggml_type(name: str, shape: torch.Size, quantize: str, gguf: Any) -> Any:
    """Returns the type to store a tensor in. As in llama.cpp, vectors and position embeddings stay float32."""
    if len(shape) == 1 or name.startswith("position_embd"):
        return gguf.GGMLQuantizationType.F32
    if quantize == "q8_0" and shape[-1] % 32:  # q8_0 quantises each row in groups of 32 values
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[quantize.upper()]


def stored_bytes(weight: Tensor, tensor_type: Any, gguf: Any) -> Any:
    if tensor_type.name.lower() in DTYPES:
        return as_bytes(weight, DTYPES[tensor_type.name.lower()])
    # Quantising a few rows at a time saves memory, since the rows are first converted to float32.
    return np.concatenate(
        [gguf.quants.quantize(rows.float().numpy(), tensor_type) for rows in weight.detach().split(1024)]
    )


def read_back(weight: Tensor, quantize: str) -> Tensor:
    """Returns a matrix as llama.cpp would read it from a file of this precision."""
    gguf = import_extra("gguf")
    tensor_type = ggml_type("", weight.shape, quantize, gguf)
    return torch.tensor(gguf.quants.dequantize(stored_bytes(weight, tensor_type, gguf), tensor_type))


def gguf_weights(weights: OnDemand, config: GPTConfig, family: str) -> OnDemand:
    """Renames and rearranges transformers' weights for llama.cpp, and adds its tensor of RoPE scaling factors."""

    def rearranged(name: str) -> Tensor:
        weight = weights[name]
        if family in ("llama", "smollm3") and re.search(r"\.[qk]_proj", name):
            # For these families, llama.cpp's RoPE rotates neighbouring channels together, whereas model.py pairs each
            # channel in the first half of a head with a channel in the second half.
            return weight.unflatten(0, (-1, 2, config.head_width // 2)).transpose(1, 2).reshape(weight.shape)
        return weight

    def rope_factors() -> Tensor:  # llama.cpp divides each RoPE frequency by its factor
        cpu = torch.device("cpu")
        return rope_frequencies(replace(config, rope_scaling=None), cpu) / rope_frequencies(config, cpu)

    gguf = import_extra("gguf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.n_layer)
    renamed = {names.get_name(name, (".weight", ".bias")): functools.partial(rearranged, name) for name in weights}
    result = OnDemand(renamed)
    if config.rope_scaling:
        result["rope_freqs.weight"] = rope_factors
    return result


def check_fits_gguf(config: GPTConfig, family: str) -> None:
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


def check_out_file(out: Path) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder; give --out a file's name, such as {out / 'model.gguf'}")
    if out.exists() and not (out.is_file() and is_our_gguf(out)):
        raise UserError(f"{out} is there, and was not written by an export; choose another --out")
    if not out.name.isprintable() or out.name != out.name.rstrip():
        raise UserError(f"a Modelfile cannot name the file {out.name!r}; choose a plainer --out")


def add_tensor_infos(writer: Any, weights: OnDemand, quantize: str) -> dict[str, Any]:
    """Adds each tensor's shape and type, and the description that `is_our_gguf` looks for. Returns the types."""
    gguf = import_extra("gguf")
    types = {}
    total_bytes = 0
    for name in weights:
        shape = weights[name].shape
        types[name] = ggml_type(name, shape, quantize, gguf)
        byte_shape = gguf.quant_shape_to_byte_shape(shape, types[name])
        writer.add_tensor_info(name, byte_shape, np.uint8, math.prod(byte_shape), types[name])
        total_bytes += math.prod(byte_shape)

    writer.add_description(f"exported by gptkiln with {total_bytes} bytes of weights")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quantize == "f32" else f"MOSTLY_{quantize.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    return types


def add_sampling(writer: Any, saved: Checkpoint) -> None:
    for name, value in sampling_settings(saved).items():
        add_number = writer.add_int32 if isinstance(value, int) else writer.add_float32
        add_number(f"general.sampling.{SAMPLING_NAMES[name][0]}", value)


def to_gguf(saved: Checkpoint, out: Path, quantize: str | None = None) -> None:
    """Writes the GGUF and its Modelfile. Raises NotStock if no stock architecture gives the model's logits."""
    config = saved.config
    if isinstance(config, HFConfig):
        raise UserError("for this model, export it --to hf, and run llama.cpp's convert_hf_to_gguf.py on that")
    gguf = import_extra("gguf")
    family = families.family_of(config).replace("mistral", "llama")
    check_fits_gguf(config, family)
    check_out_file(out)
    weights = gguf_weights(stock.checked_weights(saved, families.config_for(config)), config, family)

    tokenizer, adds_bos, template = chat_format(saved.tokenizer)
    content = tokenizer_export.tokenizer_json(tokenizer)
    pre_tokenizer = pre_tokenizer_name(content, tokenizer)
    # A 16-bit model is written as float16, which holds a bfloat16 weight to within 3e-8. With bfloat16 weights,
    # llama.cpp would round the activations to bfloat16 too.
    quantize = choose_precision(saved, quantize, "f16" if saved.dtype.itemsize == 2 else "f32", read_back)

    writer = gguf.GGUFWriter(None, family)
    types = add_tensor_infos(writer, weights, quantize)
    add_sampling(writer, saved)
    writer.add_add_bos_token(adds_bos)
    add_hyperparameters(writer, config)
    add_vocabulary(writer, tokenizer, content)
    with exporting_to(out), replacing(out) as unfinished, contextlib.closing(writer):
        writer.write_header_to_file(unfinished)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in weights:
            writer.write_tensor_data(stored_bytes(weights[name], types[name], gguf))

    stem = out.name.removesuffix(".gguf")
    model_name = "-".join(re.findall("[a-z0-9]+", stem.lower()))[:80] or "my-model"  # Ollama allows few characters
    write_modelfile(out.with_name(f"{stem}.Modelfile"), modelfile(saved, tokenizer, template, out.name), model_name)
    if family == "qwen3" and pre_tokenizer != "qwen2":
        say(
            "warning: Ollama 0.24 cuts a Qwen3's text into words as Qwen does, so numbers and punctuation may get "
            "other ids there.\nllama.cpp is exact, and so is Ollama with the BPE that prepare.py now makes by default."
        )
