"""Reads a Hugging Face folder into a `HFModel` model's weights, and writes them back as transformers stores them."""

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
    theirs = hf_model.class_and_config(content, origin)[1]
    text = theirs.get_text_config()

    def size(name: str, default: int) -> int:
        with contextlib.suppress(AttributeError, RuntimeError):  # it may differ from layer to layer
            if type(value := getattr(text, name)) is int and value > 0:
                return value
        return default

    width, heads = size("hidden_size", 1024), size("num_attention_heads", 1)
    settings = families.IMPORTED | dict(
        transformers=json.dumps(hf_model.cleaned(content)),
        tie_embeddings=bool(getattr(theirs, "tie_word_embeddings", False)),
        vocab_size=size("vocab_size", 0), block_size=min(2**24, size("max_position_embeddings", UNLIMITED_CONTEXT)),
        n_layer=size("num_hidden_layers", 1), n_embed=width, n_head=heads, n_kv_head=size("num_key_value_heads", heads),
        head_size=2 * max(1, size("head_dim", width // heads) // 2), mlp_size=size("intermediate_size", 4 * width),
        norm="rmsnorm", positions="rope", mlp="swiglu", qk_norm=True, bias=False,
    )  # fmt: skip
    config = checkpoint.checked_config(settings, origin)
    assert isinstance(config, HFConfig)
    return config


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and reports. What they would tell is checked here."""
    logging = hf_model.library().logging
    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(without_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def without_bar(factory: Any, arguments: Any, named: dict[str, Any]) -> Any:
    return factory(*arguments, **named | {"disable": True})


@torch.no_grad()
def read(config: HFConfig, stored: Mapping[str, Tensor], folder: Path) -> tuple[HFConfig, dict[str, Tensor]]:
    """transformers renames and joins the stored tensors. It is given only those, and never sees the folder."""
    cls, theirs = hf_model.their_model(config)
    try:
        with quietly():
            whole, report = cls.from_pretrained(
                None, config=theirs, state_dict=dict(stored), dtype="auto", output_loading_info=True
            )
        model = HFModel(config, whole)
    except Exception as error:  # it raises many kinds
        if memory.is_out_of_memory(error):
            raise
        raise UserError(f"transformers cannot load {folder} ({first_line(error)})") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{folder} lacks tensor {missing[0]}")
    if unused := sorted(report["unexpected_keys"]):
        say_once(f"transformers has no use for {len(unused)} of the model's tensors, such as {unused[0]}")
    return replace(config, tie_embeddings=model.head.weight is model.embed.weight), meta_model.stored_tensors(model)


def config_to_export(saved: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    assert isinstance(saved.config, HFConfig)
    cls, theirs = hf_model.their_model(saved.config)
    theirs.architectures = [cls.__name__]
    for part in (theirs, *(getattr(theirs, name) for name in theirs.sub_configs)):
        if part is not None:
            part.dtype = dtype
    return json.loads(theirs.to_json_string())


def write_weights(saved: Checkpoint, dtype: torch.dtype, path: Path) -> None:
    """Under the names and in the layout of the published files, which other programs expect."""
    model: Any = meta_model.build_on_meta(saved.config)
    names, transposed, tensors = model.their_names(), model.transposed_names(), {}
    for name, weight in saved.weights.items():
        weight = weight.to(dtype) if weight.is_floating_point() else weight
        tensors[names[name]] = weight.T.contiguous() if name in transposed else weight
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, quietly():
        model.whole.save_pretrained(folder, state_dict=tensors, max_shard_size=2**60)
        Path(folder, path.name).replace(path)
