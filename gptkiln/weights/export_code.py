"""Exports a model together with its code, for transformers' `trust_remote_code=True`.

This is for a model that no stock architecture (one built into transformers, such as Llama) can compute. The export has
model.py, the files that it imports, and "the wrapper": hf_wrapper.py, which makes a transformers model of the GPT.

A training run keeps a copy of its scripts in the folder `Checkpoint.code`. That copy is only compared with the running
code, and is never run or exported, because a folder that gptkiln opens may have come from anyone.
"""

import contextlib
import importlib
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from config import UserError
from gptkiln.common import project
from gptkiln.common.messages import first_line
from gptkiln.device import hf_model, memory, model_checks
from gptkiln.device.meta_model import build_on_meta
from gptkiln.weights import hf_weights, model_sources
from gptkiln.weights.checkpoint import Checkpoint, OnDemand
from gptkiln.weights.families import OWN_CODE_MODEL_TYPE
from gptkiln.weights.stock import TOLERANCE, probe_logits

ARCHITECTURE = "GPTKilnForCausalLM"


class CodeHasChanged(Exception):
    """The running model.py is not the one that trained the model. convert.py catches this and advises the user."""


def supports_code_export(code: Path) -> bool:
    """Whether a run's copy of the scripts is from a version of gptkiln that can export a model with its code."""
    return (code / model_sources.WRAPPER).exists()


def check_logits_are_as_saved(saved: Checkpoint) -> None:
    """Raises CodeHasChanged if the running model.py does not reproduce the logits that were stored with the weights."""
    if not saved.code_differs or isinstance(saved.config, hf_model.HFConfig):
        return
    if saved.code and project.is_copy(saved.code):  # the running code is the run's own, so no better code exists
        return
    raise CodeHasChanged


def check_sources_are_as_saved(saved: Checkpoint) -> None:
    """Raises CodeHasChanged if the source files to be exported differ from the training run's copies.

    The few stored logits cannot reveal every edit, so an export with code compares the source text as well.
    """
    if saved.code is None or not supports_code_export(saved.code):
        return
    saved_files = project.contents(project.find_files(saved.code, saved.code / project.PACKAGE.name))
    try:
        saved_modules = model_sources.model_modules(saved_files)
    # The run's files cannot be exported, so the user must be free to export corrected files.
    except (UserError, SyntaxError):
        return
    running_modules = model_sources.model_modules(project.CONTENTS)  # CONTENTS has the running source files
    if saved_modules != running_modules:
        raise CodeHasChanged


def config_json(saved: Checkpoint) -> dict[str, Any]:
    """Returns the content of config.json, which tells transformers where the wrapper's classes are."""
    config = saved.config
    tensors = build_on_meta(config).state_dict(keep_vars=True)
    return {
        "architectures": [ARCHITECTURE],
        "model_type": OWN_CODE_MODEL_TYPE,
        "auto_map": {
            "AutoConfig": f"{model_sources.WRAPPER_MODULE}.GPTKilnConfig",
            "AutoModelForCausalLM": f"{model_sources.WRAPPER_MODULE}.{ARCHITECTURE}",
        },
        "gpt_config": vars(config),
        "uses_kv_cache": True,
        # transformers ties no tensors at all without this.
        "tie_word_embeddings": len({id(tensor) for tensor in tensors.values()}) < len(tensors),
        # The wrapper does not read these, but other programs do.
        "vocab_size": saved.tokenizer.vocab_size,
        "hidden_size": config.n_embed,
        "num_hidden_layers": config.n_layer,
        "max_position_embeddings": config.block_size,
    }


def wrapper_weights(saved: Checkpoint) -> OnDemand:
    """Returns the weights under the wrapper's names. A tied tensor appears only once, under its first name."""
    first_names: dict[int, str] = {}
    for name, tensor in build_on_meta(saved.config).state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    return OnDemand({f"gpt.{name}": partial(saved.weights.__getitem__, name) for name in first_names.values()})


@contextlib.contextmanager
def imported_wrapper(files: dict[str, str]) -> Iterator[ModuleType]:
    """Imports an export's files as a package of their own, as transformers will, and yields the wrapper's module."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        package = ModuleType("checked_export")
        package.__path__ = [folder]
        sys.modules[package.__name__] = package
        try:
            yield importlib.import_module(f"{package.__name__}.{model_sources.WRAPPER_MODULE}")
        finally:
            for name in list(sys.modules):
                if name.partition(".")[0] == package.__name__:
                    del sys.modules[name]


def kv_cache_is_right(wrapped: Any, ids: Tensor) -> bool:
    """Whether decoding a left-padded batch with the KV cache gives the logits of a pass without it."""
    ids = ids[:, :12].expand(2, -1)
    prompt_length = ids.size(1) // 2 + 1
    mask = torch.ones_like(ids)
    mask[0, : prompt_length // 2] = 0
    expected = wrapped(ids, mask).logits[:, prompt_length - 1 :]
    try:
        output = wrapped(ids[:, :prompt_length], mask[:, :prompt_length], use_cache=True)
        cached_logits = [output.logits[:, -1]]
        for end in range(prompt_length + 1, ids.size(1) + 1):
            output = wrapped(ids[:, end - 1 : end], mask[:, :end], cache=output.cache, use_cache=True)
            cached_logits.append(output.logits[:, -1])
    # For example, an edited model.py may assume that its input is the whole sequence.
    except (RuntimeError, IndexError) as error:
        if memory.is_out_of_memory(error):
            raise
        return False
    return not model_checks.differs(torch.stack(cached_logits, dim=1), expected, TOLERANCE)


@torch.no_grad()
def checked_config(saved: Checkpoint, files: dict[str, str], weights: OnDemand) -> dict[str, Any]:
    """Returns the content of config.json, after checking that transformers reproduces the model's logits."""
    hf_model.import_transformers()  # imports transformers, or tells the user how to install it
    ids, positions, expected = probe_logits(saved)
    config = config_json(saved)
    try:
        with imported_wrapper(files) as wrapper, hf_weights.quietly():
            hf_config = wrapper.GPTKilnConfig(**json.loads(json.dumps(config)))
            wrapped = wrapper.GPTKilnForCausalLM.from_pretrained(
                None, config=hf_config, state_dict=dict(weights), dtype=torch.float32
            )
            actual = wrapped(ids).logits[0, positions]
            config["uses_kv_cache"] = kv_cache_is_right(wrapped, ids)
    except Exception as error:  # the user's code may raise anything
        if memory.is_out_of_memory(error):
            raise
        raise UserError(
            f"model.py fails in transformers, so nothing was written ({first_line(error)}).\n"
            "An export has only the checkpoint's tensors, and the Python files that model.py imports."
        ) from None

    if model_checks.differs(actual, expected, TOLERANCE) or actual.isnan().any():
        raise UserError(
            "model.py gives other logits in transformers, so nothing was written.\n"
            "Keep any random or changing state of the model in a parameter or a buffer, so that it is saved."
        )
    return config
