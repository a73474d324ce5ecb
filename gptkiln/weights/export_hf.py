"""Writes a folder for transformers, or a LoRA adapter for PEFT. convert.py calls this.

`checked_weights`, which export_gguf.py also uses, refuses to export a model whose edits the export would lose.
Weights are read, merged, checked and written one at a time.
"""

import hashlib
import json
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from gptkiln.common.messages import program, say
from gptkiln.common.options import Sampling
from gptkiln.common.storage import PARTIAL, exporting_to, read_json_if_there, sync, write_json, writing
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import memory, model_checks
from gptkiln.device.hf_model import HFConfig, their_model
from gptkiln.device.meta_model import build_on_meta, shapes_of
from gptkiln.weights import families, hf_weights, import_hf, lora, precision, reference
from gptkiln.weights.checkpoint import MANIFEST, Base, Checkpoint, OnDemand
from gptkiln.weights.tokenizer_export import token_names, tokenizer_json

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}  # by their names in --quantize
TABLES = ("embed.weight", "head.weight")


def their_weights(saved: Checkpoint, family: str) -> OnDemand:
    """Returns the weights under transformers' names, without padding. Every matrix is (outputs, inputs)."""
    config, parts = saved.config, defaultdict[str, list[str]](list)
    outline = shapes_of(replace(config, bias=config.bias or family == "gpt2"))  # GPT-2 has biases
    for name in outline:
        if families.has_name(name, family):
            parts[families.their_name(name, family)].append(name)
        if family != "gpt2" and config.mlp == "relu2" and families.has_name(name, family) and ".up." in name:
            parts[families.their_name(name.replace(".up.", ".gate."), family)] = [name]

    def part(name: str) -> Tensor:
        weight = saved.weights[name] if name in saved.weights else torch.zeros(outline[name].shape)
        return weight[: saved.tokenizer.vocab_size] if name in TABLES else weight

    def joined(names: list[str]) -> Tensor:
        return torch.cat([part(name) for name in names]) if len(names) > 1 else part(names[0])

    return OnDemand({theirs: partial(joined, ours) for theirs, ours in parts.items()})


def as_stored(weights: OnDemand) -> OnDemand:
    """transformers stores the matrices of GPT-2's blocks as (inputs, outputs)."""

    def stored(name: str) -> Tensor:
        return weights[name].t() if name.startswith("transformer.h.") else weights[name]

    return OnDemand({name: partial(stored, name) for name in weights})


@torch.no_grad()
def checked_weights(saved: Checkpoint, config: dict[str, Any], transposed: bool) -> OnDemand:
    """Returns `their_weights`, after checking that the stock architecture gives this model's logits with them."""
    model, family, vocab_size = saved.checking_model(), config["model_type"], saved.tokenizer.vocab_size
    model_checks.check_logits(model)
    length = saved.config.block_size if saved.config.block_size <= 2048 else 512  # a longer one would take minutes
    ids, positions = model_checks.fixed_ids(model, length) % vocab_size, slice((length - 1) % 16, None, 16)
    expected = model.logits(model.hidden(ids)[:, positions])[0, :, :vocab_size]
    del model
    added = [name for name in saved.weights if not families.has_name(name, family)]
    weights = their_weights(saved, family)
    try:
        is_same = not model_checks.differs(reference.Export(config, weights).logits(ids[0], positions), expected, 1e-4)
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
    return as_stored(weights) if transposed else weights


def model_card(saved: Checkpoint, architecture: str) -> str:
    config, known = saved.config, saved.figures
    table = {
        "Architecture": architecture,
        "Parameters": f"{build_on_meta(replace(config, vocab_size=saved.tokenizer.vocab_size)).parameter_count():,}",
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


def tokenizer_documents(saved: Checkpoint) -> dict[str, Any]:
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


def generation_settings(saved: Checkpoint) -> dict[str, Any]:
    """Returns generation_config.json: the settings of the published model that this was tuned from, or sample.py's."""
    tokenizer = chat.with_every_stop(saved.tokenizer)
    ours = {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    sampling = {"pad_token_id": tokenizer.eot} | (ours if saved.sampling is None else saved.sampling)
    sampling.pop("_from_model_config", None)  # with it, transformers may make the settings anew from config.json
    stops = tokenizer.stops if len(tokenizer.stops) > 1 else next(iter(tokenizer.stops), None)
    return sampling | {"bos_token_id": start_id(tokenizer), "eos_token_id": stops}


def as_bytes(weight: Tensor, dtype: torch.dtype) -> np.ndarray:
    cast = weight.detach().to(dtype).contiguous()
    if dtype == torch.float16 and any(extreme.isinf() for extreme in cast.aminmax()):
        raise UserError("a weight is too large for float16; pass --quantize bf16")
    return cast.view(torch.uint8).numpy()


def type_to_write(saved: Checkpoint, asked: str | None, smaller: str, cast: Callable[[Tensor, str], Tensor]) -> str:
    """Returns what --quantize asked for, or else `smaller` if that keeps the tune, or else float32.

    `cast` gives a matrix as it would be read back from the bytes that are written for a type.
    """
    name = asked or smaller
    error = 0.0 if name == "f32" else saved.rounding_error(lambda weight: cast(weight, name))
    if error <= precision.MOST_ERROR:
        return name
    rounding = f"in {name}, rounding would change the weights by {error:.0%} of what the tune did"
    say(f"warning: {rounding}; without --quantize, all of it is kept" if asked else f"writing f32, since {rounding}")
    return asked or "f32"


def write_safetensors(path: Path, weights: Mapping[str, Tensor], dtype: torch.dtype, notes: dict[str, str]) -> None:
    """Writes the header's length, the header and then each tensor. The library's writer needs all of them at once."""
    kind = next(name.upper() for name in DTYPES if DTYPES[name] == dtype)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | notes}
    end = 0
    for name in weights:
        shape = weights[name].shape
        start, end = end, end + shape.numel() * dtype.itemsize
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in weights:
            file.write(as_bytes(weights[name], dtype).data)


def write_folder(
    out: Path, documents: dict[str, Any], weights_name: str, write_weights: Callable[[Path], None]
) -> None:
    """Writes an export. It overwrites only files that an earlier export wrote and that nobody has edited since."""
    names, staging = [weights_name, *documents], out / PARTIAL
    with exporting_to(out / MANIFEST, shown_as=out), writing(out):
        ours = read_json_if_there(out / MANIFEST)
        for name in names:
            if (out / name).exists() and digest(out / name) not in ours:
                raise UserError(f"{out / name} was not written by an export, or was edited since; choose another --out")
        if other := next((name for name in ours.values() if name not in names and (out / name).exists()), None):
            raise UserError(f"{out} holds {other}, from an export of another kind; choose another --out")

        for left_by_a_kill in (path for path in out.glob(".gptkiln-*") if path.is_dir()):
            shutil.rmtree(left_by_a_kill)
        staging.mkdir()
        try:
            for name, document in documents.items():
                text = document if isinstance(document, str) else json.dumps(document, indent=1, ensure_ascii=False)
                (staging / name).write_text(text, encoding="utf-8")
            write_weights(staging / weights_name)
            write_json(out / MANIFEST, ours | {digest(staging / name): name for name in names})
            for name in names:
                sync(staging / name)
                (staging / name).replace(out / name)
        finally:
            shutil.rmtree(staging)


def model_documents(saved: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    return tokenizer_documents(saved) | {
        "README.md": model_card(saved, config["architectures"][0]),
        "config.json": config,
        "generation_config.json": generation_settings(saved),
    }


def to_hf(saved: Checkpoint, out: Path, quantize: str | None = None) -> None:
    # transformers runs a model in the type of its weights, and float16 could overflow where bfloat16 did not.
    published = next((name for name in DTYPES if DTYPES[name] == saved.dtype), "f32")
    dtype = DTYPES[type_to_write(saved, quantize, published, lambda weight, name: weight.to(DTYPES[name]))]
    if isinstance(saved.config, HFConfig):
        config = hf_weights.config_to_export(saved, dtype)
        documents = model_documents(saved, config)
        return write_folder(out, documents, "model.safetensors", partial(hf_weights.write_weights, saved, dtype))
    tokenizer, config = saved.tokenizer, families.config_for(saved.config)
    if config["model_type"] == "llama" and saved.config.n_embed % saved.config.n_head:
        raise UserError("transformers refuses a Llama whose n_embed is not a multiple of n_head; export it --to gguf")
    generation = generation_settings(saved)
    ends = {name: generation[name] for name in ("bos_token_id", "eos_token_id")}
    # The padding id is left unset in the model, where it would keep that row of the embedding from learning.
    sizes = {"vocab_size": tokenizer.vocab_size, "dtype": str(dtype).removeprefix("torch."), "pad_token_id": None}
    documents = model_documents(saved, config | ends | sizes)
    weights = checked_weights(saved, config, transposed=True)
    if config["model_type"] == "qwen2" and r"|\\p{N}|" not in json.dumps(documents["tokenizer.json"]["pre_tokenizer"]):
        say("warning: for a Qwen2, AutoTokenizer splits words as Qwen does; load this one as a PreTrainedTokenizerFast")
    write_folder(out, documents, "model.safetensors", lambda path: write_safetensors(path, weights, dtype, {}))


def check_fits_peft(saved: Checkpoint, base: Base) -> None:
    config, changes = saved.config, saved.changes
    if config.mlp == "relu2" and config.positions == "rope":
        raise UserError("with mlp=relu2 an export has one matrix twice, so merge the adapter with --to hf")
    for name in ("rope_base", "rope_scaling", "tie_embeddings"):
        if getattr(config, name) != getattr(base.config, name):
            raise UserError(f"this model's {name} is not its base's, and an adapter cannot say so; use --to hf")
    for name, change in changes.items():
        is_plain = "A" not in change if name in TABLES else name.startswith("blocks.") and "ids" not in change
        if not is_plain:
            raise UserError(f"an adapter from another trainer has changed {name} here, so merge it with --to hf")


def say_how_to_load(saved: Checkpoint, base: Base, out: Path) -> None:
    """Says what other programs need in order to use an adapter that is out of the ordinary."""
    merge = shlex.join([*program("convert"), saved.origin[0], "--to", "hf", "--out", f"{out}-merged"])
    if Path(base.name).is_file():
        export = shlex.join([*program("convert"), base.name, "--to", "hf", "--out", f"{out}-base"])
        say(
            "PEFT cannot read this adapter's base, which is a checkpoint. Export the base too, load that, "
            f"and pass it to PeftModel.from_pretrained:\n{export}"
        )
    if isinstance(saved.config, HFConfig):
        say(f"this adapter's layers are those of transformers' {their_model(saved.config)[0].__name__}")
    if saved.changes.keys() & TABLES:
        rows, stops = saved.config.vocab_size, saved.tokenizer.stops
        say(
            f"this adapter has new chat tokens: give its base resize_token_embeddings({rows}), and eos_token_id={stops}"
        )
        say(f"vLLM refuses an adapter with trained tokens, so give it the merged model:\n{merge}")


def to_peft(saved: Checkpoint, out: Path) -> None:
    base, changes, (names, transposed) = saved.base, saved.changes, import_hf.their_names(saved.config)
    updated, is_hf_model = [name for name in changes if "A" in changes[name]], isinstance(saved.config, HFConfig)
    if not (base and base.sha256 and updated):
        raise UserError("--to peft writes the adapter of a run that was trained with --lora_rank; use --to hf")
    check_fits_peft(saved, base)
    if not is_hf_model:
        checked_weights(saved, families.config_for(saved.config), transposed=False)

    def their_layer(ours: str) -> str:
        return names[ours].removesuffix(".weight")

    # Stacked adapters are one whose rank is the sum of theirs. Where a layer's rank is lower, zeros fill it up.
    rank = max(len(changes[name]["A"]) for name in updated)
    scale = (saved.adapter and saved.adapter.alpha / saved.adapter.rank) or 1.0
    layers = defaultdict[str, list[lora.Change]](list)
    for name in updated:
        A, B = changes[name]["A"], changes[name]["B"] / scale
        layers[their_layer(name)].append({"A": F.pad(A, (0, 0, 0, rank - len(A))), "B": F.pad(B, (0, rank - len(A)))})
    weights = {}
    for theirs, parts in layers.items():  # GPT-2's q, k and v are one layer there, whose rank is that of all three
        weights[f"{theirs}.lora_A.weight"] = torch.cat([part["A"] for part in parts])
        weights[f"{theirs}.lora_B.weight"] = torch.block_diag(*(part["B"] for part in parts))
    tables = {their_layer(name): changes[name] for name in TABLES if name in changes}
    weights |= {f"{table}.token_adapter.trainable_tokens_delta": change["rows"] for table, change in tables.items()}
    token_ids = {table.rpartition(".")[2]: change["ids"].tolist() for table, change in tables.items()}

    is_joined = any(len(parts) > 1 for parts in layers.values())
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": f"openai-community/{base.name}" if base.name in families.GPT2_SIZES else base.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": scale * rank,
        # A vision tower may have layers with the same last name as the text model's.
        "target_modules": sorted(layers if is_hf_model else {name.rpartition(".")[2] for name in layers}),
        "fan_in_fan_out": bool(transposed),
        "rank_pattern": {"c_attn": 3 * rank} if is_joined else {},
        "alpha_pattern": {"c_attn": 3 * scale * rank} if is_joined else {},
        "trainable_token_indices": token_ids or None,
    }
    documents = tokenizer_documents(saved)
    documents |= {"adapter_config.json": settings, "generation_config.json": generation_settings(saved)}
    weights = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    notes = {"base_sha256": base.sha256}
    write_folder(
        out, documents, "adapter_model.safetensors", lambda path: write_safetensors(path, weights, torch.float32, notes)
    )
    say_how_to_load(saved, base, out)
