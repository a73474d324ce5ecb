"""Reads a Hugging Face folder into the weights of an `HFModel`, and writes them back as transformers stores them.

An `HFModel` wraps a transformers model whose architecture model.py cannot express, and gives it GPT's interface. Its
config is an `HFConfig`, and its attribute `whole` is the wrapped model.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import UserError
from gptkiln.common.messages import first_line, say_once
from gptkiln.device import hf_model, memory, meta_model
from gptkiln.device.hf_model import HFConfig, HFModel
from gptkiln.weights import checkpoint, families
from gptkiln.weights.checkpoint import Checkpoint

DEFAULT_CONTEXT = 2**15  # for a model whose config gives no context length, such as a recurrent model


def config_from(content: dict[str, Any], origin: object) -> HFConfig:
    """Converts the content of a config.json to an HFConfig.

    transformers builds the model from the original JSON. Most of the other fields only serve to estimate time and
    memory.
    """
    _, hf_config = hf_model.class_and_config(content, origin)
    text_config = hf_config.get_text_config()

    def size(name: str, default: int) -> int:
        # A size that differs from layer to layer cannot be read.
        with contextlib.suppress(AttributeError, RuntimeError):
            value = getattr(text_config, name)
            if type(value) is int and value > 0:
                return value
        return default

    width = size("hidden_size", 1024)
    heads = size("num_attention_heads", 1)
    settings = families.IMPORTED | dict(
        transformers=json.dumps(hf_model.without_code_keys(content)),
        tie_embeddings=bool(getattr(hf_config, "tie_word_embeddings", False)),
        vocab_size=size("vocab_size", 0),
        block_size=min(2**24, size("max_position_embeddings", DEFAULT_CONTEXT)),
        n_layer=size("num_hidden_layers", 1),
        n_embed=width,
        n_head=heads,
        n_kv_head=size("num_key_value_heads", heads),
        head_size=2 * max(1, size("head_dim", width // heads) // 2),
        mlp_size=size("intermediate_size", 4 * width),
        norm="rmsnorm",
        positions="rope",
        mlp="swiglu",
        qk_norm=True,
        bias=False,
    )
    config = checkpoint.checked_config(settings, origin)
    assert isinstance(config, HFConfig)
    return config


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' progress bars and loading reports. The callers check for loading problems themselves."""
    logging = hf_model.import_transformers().logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(hide_progress_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def hide_progress_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@torch.no_grad()
def read(config: HFConfig, stored: Mapping[str, Tensor], folder: Path) -> tuple[HFConfig, dict[str, Tensor]]:
    """Lets transformers rename and fuse a folder's stored tensors, and returns the HFModel's config and weights.

    transformers is given only the tensors, and never sees the folder. `folder` is used in error messages.
    """
    model_class, hf_config = hf_model.hf_class_and_config(config)
    try:
        with quietly():
            transformers_model, loading_info = model_class.from_pretrained(
                None, config=hf_config, state_dict=dict(stored), dtype="auto", output_loading_info=True
            )
        model = HFModel(config, transformers_model)
    except Exception as error:  # transformers raises many kinds of exception
        if memory.is_out_of_memory(error):
            raise
        raise UserError(f"transformers cannot load {folder} ({first_line(error)})") from None

    if loading_info["missing_keys"]:
        raise UserError(f"{folder} lacks tensor {min(loading_info['missing_keys'])}")
    unused = sorted(loading_info["unexpected_keys"])
    if unused:
        say_once(f"transformers has no use for {len(unused)} of the model's tensors, such as {unused[0]}")
    return replace(config, tie_embeddings=model.head.weight is model.embed.weight), meta_model.stored_tensors(model)


def config_to_export(saved: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the content of config.json."""
    assert isinstance(saved.config, HFConfig)
    model_class, hf_config = hf_model.hf_class_and_config(saved.config)
    hf_config.architectures = [model_class.__name__]
    for part in (hf_config, *(getattr(hf_config, name) for name in hf_config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    return json.loads(hf_config.to_json_string())


def write_weights(saved: Checkpoint, dtype: torch.dtype, path: Path) -> None:
    """Writes the weights with the names and the layout of the published files, which other programs expect."""
    model: Any = meta_model.build_on_meta(saved.config)
    hf_names = model.hf_tensor_names()
    transposed = model.transposed_names()
    tensors = {}
    for name, weight in saved.weights.items():
        weight = weight.to(dtype) if weight.is_floating_point() else weight
        tensors[hf_names[name]] = weight.T.contiguous() if name in transposed else weight
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, quietly():
        model.whole.save_pretrained(folder, state_dict=tensors, max_shard_size=2**60)
        Path(folder, path.name).replace(path)
