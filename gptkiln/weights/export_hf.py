"""Writes a model as a folder for transformers.

The model is written as a stock architecture (one built into transformers, such as Llama) if one reproduces its logits.
Otherwise the export includes the model's code. A model with an `HFConfig` already runs in transformers, and keeps its
architecture.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptkiln.common import project
from gptkiln.common.messages import say
from gptkiln.device.hf_model import HFConfig
from gptkiln.device.meta_model import build_on_meta
from gptkiln.weights import dtype_trial, export_code, export_files, families, hf_weights, model_sources, stock
from gptkiln.weights.checkpoint import Checkpoint, OnDemand
from gptkiln.weights.export_files import DTYPES, FileContents, write_safetensors
from gptkiln.weights.families import NotStock


def model_card(saved: Checkpoint, hf_config: dict[str, Any]) -> str:
    """Returns the text of the export's README.md."""
    config = saved.config
    has_own_code = hf_config["model_type"] == families.OWN_CODE_MODEL_TYPE
    exported_config = config if has_own_code else replace(config, vocab_size=saved.tokenizer.vocab_size)
    table = {
        "Architecture": hf_config["architectures"][0],
        "Parameters": f"{build_on_meta(exported_config).parameter_count():,}",
        "Layers, heads, width": f"{config.n_layer}, {config.n_head}, {config.n_embed}",
        "Context": f"{config.block_size:,} tokens",
        "Vocabulary": f"{saved.tokenizer.vocab_size:,}",
    }
    training_stats = [
        ("Updates", "step", ","),
        ("Training tokens", "tokens", ","),
        ("Validation loss", "val_loss", ".4f"),
    ]
    for title, key, number_format in training_stats:
        if saved.figures.get(key):
            table[title] = format(saved.figures[key], number_format)

    rows = "".join(f"| {title} | {value} |\n" for title, value in table.items())
    trust_argument = ", trust_remote_code=True" if has_own_code else ""
    return (
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n\n"
        "# A language model exported by gptkiln\n\n"
        f"| | |\n|---|---|\n{rows}\n"
        "```python\nfrom transformers import pipeline\n\n"
        f'print(pipeline("text-generation", "PATH_TO_THIS_FOLDER"{trust_argument})("The"))\n```\n'
    )


def write_model(
    saved: Checkpoint, out: Path, hf_config: dict[str, Any], write_weights: Callable[[Path], None], code: FileContents
) -> None:
    """Writes the folder. `code` has the text of any Python files to include, by file name."""
    small_files = export_files.tokenizer_files(saved) | code
    small_files["README.md"] = model_card(saved, hf_config)
    small_files["config.json"] = hf_config
    small_files["generation_config.json"] = export_files.generation_settings(saved)
    export_files.write_folder(out, small_files, "model.safetensors", write_weights)


def vocabulary_and_dtype(saved: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the keys of config.json that do not depend on the architecture."""
    generation = export_files.generation_settings(saved)
    return {
        "vocab_size": saved.tokenizer.vocab_size,
        "bos_token_id": generation["bos_token_id"],
        "eos_token_id": generation["eos_token_id"],
        "pad_token_id": None,  # if a pad token were set, its embedding would get no gradient in later fine-tuning
        "dtype": str(dtype).removeprefix("torch."),
    }


def with_gpt2_transposed(weights: OnDemand) -> OnDemand:
    """Returns the weights as transformers stores them: the matrices of GPT-2's blocks are (inputs, outputs)."""

    def in_hf_layout(name: str) -> Tensor:
        return weights[name].t() if name.startswith("transformer.h.") else weights[name]

    return OnDemand({name: partial(in_hf_layout, name) for name in weights})


def write_stock_model(saved: Checkpoint, out: Path, dtype: torch.dtype) -> None:
    """Raises NotStock, before it writes anything, if no stock architecture gives the model's logits."""
    hf_config = families.config_for(saved.config) | vocabulary_and_dtype(saved, dtype)
    if hf_config["model_type"] == "llama" and saved.config.n_embed % saved.config.n_head:
        raise NotStock("transformers refuses a Llama whose n_embed is not a multiple of n_head")
    weights = with_gpt2_transposed(stock.checked_weights(saved, hf_config))
    write_model(saved, out, hf_config, partial(write_safetensors, weights, dtype), code={})

    if hf_config["model_type"] == "qwen2":
        pre_tokenizer = export_files.tokenizer_files(saved)["tokenizer.json"]["pre_tokenizer"]
        if r"|\\p{N}|" not in json.dumps(pre_tokenizer):  # Qwen's regex makes each digit a separate word
            say(
                "warning: for a Qwen2, AutoTokenizer splits words as Qwen does; "
                "load this one as a PreTrainedTokenizerFast"
            )


def write_model_with_code(saved: Checkpoint, out: Path, dtype: torch.dtype, reason: str) -> None:
    """Writes the model with its code. `reason` tells the user why no stock architecture could be used."""
    export_code.check_sources_are_as_saved(saved)
    files = model_sources.exported_files(project.CONTENTS)
    weights = export_code.wrapper_weights(saved)
    hf_config = export_code.checked_config(saved, files, weights) | vocabulary_and_dtype(saved, dtype)
    write_model(saved, out, hf_config, partial(write_safetensors, weights, dtype), files)

    say(f"{reason}, so the export has its own code: {', '.join(files)}.\nLoad it with trust_remote_code=True.")
    if not hf_config["uses_kv_cache"]:
        say("with a KV cache this model gives other logits, so the export generates without one, which is slower")


def export_dtype(saved: Checkpoint, quantize: str | None) -> torch.dtype:
    """Returns the dtype that --quantize names.

    Without that flag, returns the dtype that the model was published in, or float32 if the published dtype would lose
    the fine-tuning update or change the predictions.
    """
    # transformers runs a model in the dtype of its weights, and float16 could overflow where bfloat16 did not.
    published = next((name for name, dtype in DTYPES.items() if dtype == saved.dtype), "f32")
    chosen = export_files.choose_precision(saved, quantize, published, lambda weight, name: weight.to(DTYPES[name]))
    if quantize or chosen == "f32":
        return DTYPES[chosen]
    problem = dtype_trial.problem_in_export(saved, DTYPES[chosen])
    if problem:
        say(f"writing f32, since this model {problem}")
    return torch.float32 if problem else DTYPES[chosen]


def to_hf(saved: Checkpoint, out: Path, quantize: str | None = None) -> None:
    dtype = export_dtype(saved, quantize)
    if isinstance(saved.config, HFConfig):
        hf_config = hf_weights.config_to_export(saved, dtype)
        write_model(saved, out, hf_config, partial(hf_weights.write_weights, saved, dtype), code={})
        return
    try:
        write_stock_model(saved, out, dtype)
    except NotStock as reason:
        write_model_with_code(saved, out, dtype, str(reason))
