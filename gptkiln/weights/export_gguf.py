"""Writes a GGUF file for llama.cpp, and beside it a Modelfile for Ollama. convert.py calls this."""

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
# The sampling settings: their name in transformers and sample.py -> their name in a GGUF, and in a Modelfile
SAMPLING_NAMES = {
    "temperature": ("temp", "temperature"),
    "top_k": ("top_k", "top_k"),
    "top_p": ("top_p", "top_p"),
    "min_p": ("min_p", "min_p"),
    "repetition_penalty": ("penalty_repeat", "repeat_penalty"),
}
# The contexts that a Modelfile asks for. Ollama's default holds a shorter one, and a longer one is left to Ollama,
# because it allocates the whole KV cache at once.
OLLAMA_CONTEXTS = range(4097, 8193)
MODELFILE_MARK = "# Written by gptkiln, which replaces this file unless you have edited it: "  # and then its hash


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
    """Adds the tokenizer, whose tokenizer.json has this content."""
    names = tokenizer_export.token_names(content)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer_name(content, tokenizer))
    writer.add_token_list([names.get(i, f"<|unused {i}|>") for i in range(tokenizer.vocab_size)])
    writer.add_token_types(token_types(tokenizer, content))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in content["model"]["merges"]]
    writer.add_token_merges(merges or ["\u0100 \u0100\u0100"])  # it needs one; this one can never apply
    if bos_id(tokenizer) is not None:
        writer.add_bos_token_id(bos_id(tokenizer))

    # llama.cpp stops at any of three tokens. The first is also what a chat template gets as `eos_token`.
    eos = tokenizer.markers.get(tokenizer.named_tokens.get("eos_token", ""))
    stops = sorted(tokenizer.stops, key=lambda i: i != eos)
    ways_to_stop = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add_stop, i in zip(ways_to_stop, stops, strict=False):
        add_stop(i)
    if stops:
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama's own engine reads this, and not those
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


def sampling_of(saved: Checkpoint) -> dict[str, float]:
    """Returns the sampling settings of the model that this was fine-tuned from, with sample.py's where it has none."""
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
    # All are given, because Ollama's own defaults are others: it has a repetition penalty, even when it is greedy.
    lines += [f"PARAMETER {SAMPLING_NAMES[name][1]} {value}" for name, value in sampling_of(saved).items()]
    if saved.config.block_size in OLLAMA_CONTEXTS:
        lines.append(f"PARAMETER num_ctx {saved.config.block_size}")
    # A Modelfile has no escapes, so a name that would need one is left to the GGUF's own list of stop tokens.
    stops = [name for name, i in tokenizer.markers.items() if i in tokenizer.stops]
    lines += [f'PARAMETER stop "{name}"' for name in stops if name.isprintable() and '"' not in name]
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    return "\n".join(lines) + "\n"


def write_modelfile(path: Path, text: str, model_name: str) -> None:
    """Writes the Modelfile, unless the one that is there holds something of the user's."""

    def mark_of(text: str) -> str:
        return MODELFILE_MARK + hashlib.sha256(text.encode()).hexdigest()[:16]

    if path.exists():
        mark, _, old_text = path.read_text("utf-8", "replace").partition("\n")
        if mark != mark_of(old_text):
            say(f"warning: {path} is your own or was edited, so it is left as it is; remove it to get a new one")
            return
    with replacing(path) as unfinished:
        unfinished.write_text(f"{mark_of(text)}\n{text}", encoding="utf-8")
    say(f"for Ollama: {shell_join(['ollama', 'create', model_name, '-f', str(path)])}")


def ggml_type(name: str, shape: torch.Size, quantize: str, gguf: Any) -> Any:
    """Returns the type to store a tensor in. As in llama.cpp, vectors and position embeddings stay float32."""
    if len(shape) == 1 or name.startswith("position_embd"):
        return gguf.GGMLQuantizationType.F32
    if quantize == "q8_0" and shape[-1] % 32:  # it quantises each row in groups of 32
        return gguf.GGMLQuantizationType.F16
    return gguf.GGMLQuantizationType[quantize.upper()]


def stored_bytes(weight: Tensor, kind: Any, gguf: Any) -> Any:
    if kind.name.lower() in DTYPES:
        return as_bytes(weight, DTYPES[kind.name.lower()])
    # A few rows at a time, since they pass through float32.
    return np.concatenate([gguf.quants.quantize(rows.float().numpy(), kind) for rows in weight.detach().split(1024)])


def read_back(weight: Tensor, quantize: str) -> Tensor:
    """Returns a matrix as llama.cpp would read it from a file of this precision."""
    gguf = import_extra("gguf")
    kind = ggml_type("", weight.shape, quantize, gguf)
    return torch.tensor(gguf.quants.dequantize(stored_bytes(weight, kind, gguf), kind))


def gguf_weights(weights: OnDemand, config: GPTConfig, family: str) -> OnDemand:
    """Rearranges transformers' weights for llama.cpp, and adds the one that only it has."""

    def rearranged(name: str) -> Tensor:
        weight = weights[name]
        if family in ("llama", "smollm3") and re.search(r"\.[qk]_proj", name):
            # llama.cpp's RoPE pairs neighbouring channels for these, and ours pairs the two halves of a head.
            return weight.unflatten(0, (-1, 2, config.head_width // 2)).transpose(1, 2).reshape(weight.shape)
        return weight

    def rope_factors() -> Tensor:  # llama.cpp divides each of RoPE's frequencies by one of these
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
    """Adds each tensor's shape and type, and the mark that `is_our_gguf` looks for. Returns the types."""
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
    for name, value in sampling_of(saved).items():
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
    # float16 holds a bfloat16 weight to within 3e-8. Given bfloat16, llama.cpp would round the activations to it too.
    quantize = choose_precision(saved, quantize, "f16" if saved.dtype.itemsize == 2 else "f32", read_back)

    writer = gguf.GGUFWriter(None, family)
    types = add_tensor_infos(writer, weights, quantize)
    add_sampling(writer, saved)
    writer.add_add_bos_token(adds_bos)
    add_shape(writer, config)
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
