"""Writes a folder for transformers, or a LoRA adapter for PEFT. convert.py calls this.

`checked_weights`, which export_gguf.py also uses, refuses to export a model whose edits the export would lose.
"""

import hashlib
import json
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import families
import lora
import memory
import probes
import reference
from checkpoint import Saved
from messages import UserError, import_extra, say
from model import skeleton
from options import Sampling
from presets import GPT2_SIZES
from storage import read_json, sync, write_json
from tokenizer import Tokenizer
from tokenizer_export import token_names, tokenizer_json

MANIFEST = ".gptkiln-export.json"  # the hashes of the files that an export wrote
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def their_weights(saved: Saved, family: str, transposed: bool) -> dict[str, Tensor]:
    """Returns the weights under transformers' names, without padding. Empties `saved`, to save memory."""
    config, grouped, seen = saved.config, dict[str, list[Tensor]](), set[int]()
    for name, outline in skeleton(replace(config, bias=config.bias or family == "gpt2")).state_dict().items():
        if not families.has_name(name, family):
            continue
        weight = saved.weights.pop(name) if name in saved.weights else torch.zeros(outline.shape)  # GPT-2 has biases
        if weight.data_ptr() in seen:  # layers that share a weight each get a copy
            weight = weight.clone()
        seen.add(weight.data_ptr())
        if name.startswith(("embed", "head")):
            weight = weight[: saved.tokenizer.vocab_size]
        grouped.setdefault(families.their_name(name, family), []).append(weight)
        if family != "gpt2" and config.mlp == "relu2" and ".up." in name:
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
    """Returns `their_weights`, after checking that the stock architecture gives this model's logits with them."""
    model, family, vocab_size = saved.model(torch.device("cpu")), config["model_type"], saved.tokenizer.vocab_size
    probes.check_logits(model)
    length = saved.config.block_size if saved.config.block_size <= 2048 else 512  # a longer one would take minutes
    ids, positions = probes.fixed_ids(model, length) % vocab_size, slice((length - 1) % 16, None, 16)
    expected = model.logits(model.hidden(ids)[:, positions])[0, :, :vocab_size]
    del model
    added = [name for name in saved.weights if not families.has_name(name, family)]
    weights = their_weights(saved, family, transposed)
    plain = {
        name: weight.T if transposed and is_transposed(name, weight) else weight for name, weight in weights.items()
    }
    try:
        is_same = not probes.differs(reference.Export(config, plain).logits(ids[0], positions), expected, 1e-4)
    except (KeyError, RuntimeError) as error:  # a layer is missing, or has another shape
        if memory.is_out_of_memory(error):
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
    config, known = saved.config, saved.figures
    table = {
        "Architecture": architecture,
        "Parameters": f"{skeleton(replace(config, vocab_size=saved.tokenizer.vocab_size)).parameter_count():,}",
        "Layers, heads, width": f"{config.n_layer}, {config.n_head}, {config.n_embed}",
        "Context": f"{config.block_size:,} tokens",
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


def start_id(tokenizer: Tokenizer) -> int | None:
    """The BOS token: an imported model's own, or else the one that documents start with."""
    own = tokenizer.spec.get("bos")
    if isinstance(own, int) and 0 <= own < tokenizer.vocab_size:
        return own
    return tokenizer.prefix[0] if tokenizer.prefix else tokenizer.eot


def tokenizer_documents(saved: Saved) -> dict[str, Any]:
    tokenizer, content = saved.tokenizer, tokenizer_json(saved.tokenizer)
    ids = {"bos_token": start_id(tokenizer), "eos_token": tokenizer.eot, "pad_token": tokenizer.eot}
    named = {name: token_names(content)[i] for name, i in ids.items() if i is not None} | tokenizer.named_tokens
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": saved.config.block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        # A literal <|endoftext|> is text, as it was in training. But a chat template needs its special tokens.
        "split_special_tokens": not tokenizer.chat_template,
        "clean_up_tokenization_spaces": False,
    }
    settings |= {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    return {"tokenizer.json": content, "tokenizer_config.json": named | settings}


def write_folder(out: Path, documents: dict[str, Any], weights_name: str, weights: dict[str, Tensor]) -> None:
    """Writes an export. It overwrites only files that an earlier export wrote and that nobody has edited since."""
    save_file, names = import_extra("safetensors.torch").save_file, [weights_name, *documents]
    ours = read_json(out / MANIFEST) if (out / MANIFEST).exists() else {}
    for name in names:
        if (out / name).exists() and digest(out / name) not in ours:
            raise UserError(f"{out / name} was not written by an export, or was edited since; choose another --out")
    if other := next((name for name in ours.values() if name not in names and (out / name).exists()), None):
        raise UserError(f"{out} holds {other}, from an export of another kind; choose another --out")

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gptkiln-", dir=out) as name:
        staging = Path(name)
        for name, document in documents.items():
            text = document if isinstance(document, str) else json.dumps(document, indent=1, ensure_ascii=False)
            (staging / name).write_text(text, encoding="utf-8")
        try:
            save_file(weights, staging / weights_name, {"format": "pt"})
        except import_extra("safetensors").SafetensorError as error:
            raise UserError(f"cannot write {out / weights_name}: {error}") from None
        (staging / weights_name).chmod((staging / names[1]).stat().st_mode)  # safetensors makes it private
        write_json(out / MANIFEST, ours | {digest(staging / name): name for name in names})
        for name in names:
            sync(staging / name)
            (staging / name).replace(out / name)


def to_hf(saved: Saved, out: Path, quantize: str | None = None) -> None:
    tokenizer, config = saved.tokenizer, families.config_for(saved.config)
    if config["model_type"] == "llama" and saved.config.n_embed % saved.config.n_head:
        raise UserError("transformers refuses a Llama whose n_embed is not a multiple of n_head; export it --to gguf")
    import_extra("safetensors")
    dtype = DTYPES[quantize] if quantize else saved.weights["embed.weight"].dtype
    stops = tokenizer.stops if len(tokenizer.stops) > 1 else next(iter(tokenizer.stops), None)
    ends = {"bos_token_id": start_id(tokenizer), "eos_token_id": stops}
    sampling = {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    # The padding id is left unset in the model, where it would keep that row of the embedding from learning.
    sizes = {"vocab_size": tokenizer.vocab_size, "dtype": str(dtype).removeprefix("torch."), "pad_token_id": None}
    documents: dict[str, Any] = tokenizer_documents(saved) | {
        "README.md": model_card(saved, config["architectures"][0]),
        "config.json": config | ends | sizes,
        "generation_config.json": ends | sampling | {"pad_token_id": tokenizer.eot},
    }
    weights = checked_weights(saved, config, transposed=True)
    if config["model_type"] == "qwen2" and r"|\\p{N}|" not in json.dumps(documents["tokenizer.json"]["pre_tokenizer"]):
        say("warning: for a Qwen2, AutoTokenizer splits words as Qwen does; load this one as a PreTrainedTokenizerFast")
    write_folder(out, documents, "model.safetensors", {name: weights.pop(name).to(dtype) for name in list(weights)})


def to_peft(saved: Saved, out: Path) -> None:
    adapter, tensors, config = saved.adapter, saved.adapter_weights, families.config_for(saved.config)
    family = config["model_type"]
    if not adapter:
        raise UserError("--to peft writes the adapter of a run that was trained with --lora_rank; use --to hf")
    if family != "gpt2" and saved.config.mlp == "relu2":
        raise UserError("with mlp=relu2 an export has one matrix twice, so merge the adapter with --to hf")
    documents = tokenizer_documents(saved)
    checked_weights(saved, config, transposed=False)

    def their_layer(ours: str) -> str:
        return families.their_name(f"{ours}.weight", family).removesuffix(".weight")

    layers = defaultdict[str, list[str]](list)
    for name in tensors:
        if name.endswith(".lora_A"):
            layers[their_layer(name.removesuffix(".lora_A"))].append(name.removesuffix(".lora_A"))
    weights = {}
    for theirs, ours in layers.items():  # GPT-2's q, k and v are one layer there, whose rank is that of all three
        weights[f"{theirs}.lora_A.weight"] = torch.cat([tensors[f"{name}.lora_A"] for name in ours])
        weights[f"{theirs}.lora_B.weight"] = torch.block_diag(*(tensors[f"{name}.lora_B"] for name in ours))
    tables = {
        their_layer(name.removesuffix(lora.ROWS)): rows for name, rows in tensors.items() if name.endswith(lora.ROWS)
    }
    weights |= {f"{table}.token_adapter.trainable_tokens_delta": rows.clone() for table, rows in tables.items()}

    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": f"openai-community/{adapter.base}" if adapter.base in GPT2_SIZES else adapter.base,
        "revision": adapter.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        "fan_in_fan_out": family == "gpt2",
        "rank_pattern": {"c_attn": 3 * adapter.rank} if family == "gpt2" else {},
        "alpha_pattern": {"c_attn": 3 * adapter.alpha} if family == "gpt2" else {},
        "trainable_token_indices": {name.rpartition(".")[2]: adapter.trained_rows for name in tables} or None,
    }
    weights = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    write_folder(out, documents | {"adapter_config.json": settings}, "adapter_model.safetensors", weights)
    if tables:
        rows, stops = saved.config.vocab_size, saved.tokenizer.stops
        say(
            f"this adapter has new chat tokens: give its base resize_token_embeddings({rows}), and eos_token_id={stops}"
        )
