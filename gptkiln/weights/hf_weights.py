"""Reads a Hugging Face folder into the weights of an `HFModel`, and writes them back as transformers stores them."""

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

UNLIMITED_CONTEXT = 2**15  # for a model that names none, such as a recurrent one


def config_from(content: dict[str, Any], origin: object) -> HFConfig:
    """Converts a config.json. Most of the sizes that it finds there serve only for estimates of time and memory."""
    hf_config = hf_model.class_and_config(content, origin)[1]
    text_config = hf_config.get_text_config()

    def size(name: str, default: int) -> int:
        with contextlib.suppress(AttributeError, RuntimeError):  # it may differ from layer to layer
            value = getattr(text_config, name)
            if type(value) is int and value > 0:
                return value
        return default

    width = size("hidden_size", 1024)
    heads = size("num_attention_heads", 1)
    settings = families.IMPORTED | dict(
        transformers=json.dumps(hf_model.cleaned(content)),
        tie_embeddings=bool(getattr(hf_config, "tie_word_embeddings", False)),
        vocab_size=size("vocab_size", 0),
        block_size=min(2**24, size("max_position_embeddings", UNLIMITED_CONTEXT)),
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
    """Hides transformers' progress bars and loading reports. The callers check what those would show."""
    logging = hf_model.library().logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(without_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def without_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs | {"disable": True})


@torch.no_grad()
def read(config: HFConfig, stored: Mapping[str, Tensor], folder: Path) -> tuple[HFConfig, dict[str, Tensor]]:
    """Has transformers rename and join the stored tensors. It is given only those, and never sees the folder."""
    model_class, hf_config = hf_model.their_model(config)
    try:
        with quietly():
            whole, report = model_class.from_pretrained(
                None, config=hf_config, state_dict=dict(stored), dtype="auto", output_loading_info=True
            )
        model = HFModel(config, whole)
    except Exception as error:  # it raises many kinds
        if memory.is_out_of_memory(error):
            raise
        raise UserError(f"transformers cannot load {folder} ({first_line(error)})") from None

    if report["missing_keys"]:
        raise UserError(f"{folder} lacks tensor {min(report['missing_keys'])}")
    unused = sorted(report["unexpected_keys"])
    if unused:
        say_once(f"transformers has no use for {len(unused)} of the model's tensors, such as {unused[0]}")
    return replace(config, tie_embeddings=model.head.weight is model.embed.weight), meta_model.stored_tensors(model)


def config_to_export(saved: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """Returns the content of config.json."""
    assert isinstance(saved.config, HFConfig)
    model_class, hf_config = hf_model.their_model(saved.config)
    hf_config.architectures = [model_class.__name__]
    for part in (hf_config, *(getattr(hf_config, name) for name in hf_config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    return json.loads(hf_config.to_json_string())


def write_weights(saved: Checkpoint, dtype: torch.dtype, path: Path) -> None:
    """Writes the weights with the names and the layout of the published files, which other programs expect."""
    model: Any = meta_model.build_on_meta(saved.config)
    names = model.their_names()
    transposed = model.transposed_names()
    tensors = {}
    for name, weight in saved.weights.items():
        weight = weight.to(dtype) if weight.is_floating_point() else weight
        tensors[names[name]] = weight.T.contiguous() if name in transposed else weight
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, quietly():
        model.whole.save_pretrained(folder, state_dict=tensors, max_shard_size=2**60)
        Path(folder, path.name).replace(path)
