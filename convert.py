"""Export a model.

python convert.py out --to hf --out my-model          # a folder for transformers
python convert.py out --to gguf --out my-model.gguf   # a file for llama.cpp
"""

import flags
from options import ConvertOptions, Sampling

if __name__ == "__main__":
    flags.answer_early(__doc__, ConvertOptions)

import hashlib
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import families
import pretrained
import probes
import reference
import runtime
from checkpoint import Saved
from config import GPTConfig
from messages import UserError, command, import_extra
from model import skeleton
from storage import read_json, replacing, sync, write_json
from tokenizer_export import token_names, tokenizer_json

MANIFEST = ".gptkiln-export.json"  # the hashes of the files that an export wrote
# llama.cpp has each way of cutting text into words built in, under a name. Ours are given by their steps.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_CPP_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}


def their_weights(saved: Saved, family: str, transposed: bool) -> dict[str, Tensor]:
    """Under transformers' names, without the vocabulary's padding. Empties `saved`, so that no weight is held twice."""
    c, grouped, seen = saved.config, dict[str, list[Tensor]](), set[int]()
    for name, outline in skeleton(replace(c, bias=c.bias or family == "gpt2")).state_dict().items():
        if not families.has_name(name, family):
            continue
        weight = saved.weights.pop(name) if name in saved.weights else torch.zeros(outline.shape)  # GPT-2 has biases
        if weight.data_ptr() in seen:  # layers that share a weight each get a copy
            weight = weight.clone()
        seen.add(weight.data_ptr())
        if name.startswith(("embed", "head")):
            weight = weight[: saved.tokenizer.vocab_size]
        grouped.setdefault(families.their_name(name, family), []).append(weight)
        if family != "gpt2" and c.mlp == "relu2" and ".up." in name:
            grouped[families.their_name(name.replace(".up.", ".gate."), family)] = [weight.clone()]
    weights = {}
    for name in list(grouped):
        parts = grouped.pop(name)
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        weights[name] = (weight.T if transposed and is_transposed(name, weight) else weight).contiguous()
    return weights


def is_transposed(their_name: str, weight: Tensor) -> bool:
    """transformers stores the matrices of GPT-2's blocks as (inputs, outputs)."""
    return their_name.startswith("transformer.h.") and weight.dim() == 2


@torch.no_grad()
def checked_weights(saved: Saved, config: dict[str, Any], transposed: bool) -> dict[str, Tensor]:
    """`their_weights`, once the stock architecture has given this model's logits with them."""
    model, family, vocab_size = saved.model(torch.device("cpu")), config["model_type"], saved.tokenizer.vocab_size
    probes.check_logits(model)
    length = saved.config.block_size if saved.config.block_size <= 2048 else 512  # a longer one would take minutes
    ids, positions = probes.fixed_ids(model, length) % vocab_size, slice((length - 1) % 16, None, 16)
    expected = model.logits(model.hidden(ids)[:, positions])[0, :, :vocab_size]
    del model
    added = [name for name in saved.weights if not families.has_name(name, family)]
    weights = their_weights(saved, family, transposed)
    plain = {name: w.T if transposed and is_transposed(name, w) else w for name, w in weights.items()}
    try:
        is_same = not probes.differs(reference.Export(config, plain).logits(ids[0], positions), expected, 1e-4)
    except (KeyError, RuntimeError) as error:  # a layer is missing, or has another shape
        if runtime.is_out_of_memory(error):
            raise
        is_same = False
    if not is_same:
        no_place = f", and has no place for {added[0]}" if added else ""
        raise UserError(
            f"model.py has been edited: a stock {config['architectures'][0]} gives other logits with these weights"
            f"{no_place}.\nThe model cannot be exported; sample.py and eval.py still run it."
        )
    return weights


def model_card(saved: Saved, architecture: str) -> str:
    c, known = saved.config, saved.figures
    table = {
        "Architecture": architecture,
        "Parameters": f"{skeleton(replace(c, vocab_size=saved.tokenizer.vocab_size)).parameter_count():,}",
        "Layers, heads, width": f"{c.n_layer}, {c.n_head}, {c.n_embed}",
        "Context": f"{c.block_size:,} tokens",
        "Vocabulary": f"{saved.tokenizer.vocab_size:,}",
        "Updates": known.get("step") and f"{known['step']:,}",
        "Training tokens": known.get("tokens") and f"{known['tokens']:,}",
        "Validation loss": known.get("val_loss") and f"{known['val_loss']:.4f}",
    }
    rows = "".join(f"| {name} | {value} |\n" for name, value in table.items() if value)
    return (
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n\n"
        "# A language model exported by gptkiln\n\n"
        f"| | |\n|---|---|\n{rows}\n"
        "```python\nfrom transformers import pipeline\n\n"
        'print(pipeline("text-generation", "PATH_TO_THIS_FOLDER")("The"))\n```\n'
    )


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def to_hf(saved: Saved, out: Path) -> None:
    tokenizer, config = saved.tokenizer, families.config_for(saved.config)
    save_file, content = import_extra("safetensors.torch").save_file, tokenizer_json(tokenizer)
    start = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.eot
    ends = {"bos_token_id": start, "eos_token_id": tokenizer.stops if len(tokenizer.stops) > 1 else tokenizer.eot}
    specials = {"bos_token": start, "eos_token": tokenizer.eot, "pad_token": tokenizer.eot}
    sampling = {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    if config["model_type"] == "llama" and saved.config.n_embed % saved.config.n_head:
        raise UserError("transformers refuses a Llama whose n_embed is not a multiple of n_head; export it --to gguf")
    config["dtype"] = str(saved.weights["embed.weight"].dtype).removeprefix("torch.")
    documents: dict[str, Any] = {
        "config.json": config | ends | {"vocab_size": tokenizer.vocab_size},
        "generation_config.json": ends | sampling | {"pad_token_id": tokenizer.eot},
        "tokenizer.json": content,
        "tokenizer_config.json": {name: token_names(content)[i] for name, i in specials.items() if i is not None} | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": saved.config.block_size,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,  # a literal <|endoftext|> is text, as it was in training
            "clean_up_tokenization_spaces": False,
        },
    }  # fmt: skip
    names = ["model.safetensors", "README.md", *documents]
    ours = read_json(out / MANIFEST) if (out / MANIFEST).exists() else {}
    for name in names:
        if (out / name).exists() and digest(out / name) not in ours:
            raise UserError(f"{out / name} was not written by an export, or was edited since; choose another --out")

    weights = checked_weights(saved, config, transposed=True)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gptkiln-", dir=out) as name:
        staging = Path(name)
        (staging / "README.md").write_text(model_card(saved, config["architectures"][0]), encoding="utf-8")
        for name, document in documents.items():
            (staging / name).write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")
        try:
            save_file(weights, staging / names[0], {"format": "pt"})
        except import_extra("safetensors").SafetensorError as error:
            raise UserError(f"cannot write {out / names[0]}: {error}") from None
        (staging / names[0]).chmod((staging / "README.md").stat().st_mode)  # safetensors makes it private
        write_json(out / MANIFEST, ours | {digest(staging / name): name for name in names})
        for name in names:
            sync(staging / name)
            (staging / name).replace(out / name)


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
    if tokenizer.eot is not None:
        writer.add_bos_token_id(tokenizer.prefix[0] if tokenizer.prefix else tokenizer.eot)
        writer.add_eos_token_id(tokenizer.eot)


def add_shape(writer: Any, c: GPTConfig) -> None:
    writer.add_context_length(c.block_size)
    writer.add_embedding_length(c.n_embed)
    writer.add_block_count(c.n_layer)
    writer.add_feed_forward_length(c.mlp_width)
    writer.add_head_count(c.n_head)
    if c.positions == "learned":
        writer.add_layer_norm_eps(c.norm_eps)
        return
    writer.add_head_count_kv(c.kv_heads)
    writer.add_key_length(c.head_width)
    writer.add_value_length(c.head_width)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_rope_dimension_count(c.head_width)
    writer.add_rope_freq_base(c.rope_base)


def is_our_gguf(path: Path) -> bool:
    """A quantised copy keeps our mark, but is smaller than the mark says."""
    with path.open("rb") as file:
        mark = re.search(rb"exported by gptkiln with (\d+) bytes", file.read(4096))
    return bool(mark and int(mark[1]) < path.stat().st_size)


def to_gguf(saved: Saved, out: Path) -> None:
    gguf, c, family = import_extra("gguf"), saved.config, families.family_of(saved.config)
    if c.mlp == "relu2":
        raise UserError("llama.cpp fixes each architecture's activation, so mlp=relu2 exports only --to hf")
    if out.is_dir():
        raise UserError(f"{out} is a folder; give --out a file's name, such as {out / 'model.gguf'}")
    if out.exists() and not (out.is_file() and is_our_gguf(out)):
        raise UserError(f"{out} is there, and was not written by an export; choose another --out")
    weights = checked_weights(saved, families.config_for(c), transposed=False)
    writer = gguf.GGUFWriter(None, family)
    writer.add_description(f"exported by gptkiln with {sum(4 * w.numel() for w in weights.values())} bytes of weights")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    add_shape(writer, c)
    add_vocabulary(writer, saved)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], c.n_layer)
    for name in list(weights):
        weight = weights.pop(name).float()
        if family == "llama" and re.search(r"\.[qk]_proj", name):  # its Llama turns neighbours, where we turn halves
            weight = weight.unflatten(0, (-1, 2, c.head_width // 2)).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.numpy())
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def main(argv: list[str] | None = None) -> None:
    with command():
        options = ConvertOptions(**flags.parse(argv, __doc__, ConvertOptions))
        if not (options.to and options.out):
            raise UserError("say what to write, as in: --to hf --out my-model, or --to gguf --out my-model.gguf")
        {"hf": to_hf, "gguf": to_gguf}[options.to](pretrained.load(options.model), Path(options.out))
        print(options.out)


if __name__ == "__main__":
    main()
