"""What the exports share: the files for the tokenizer and for sampling, the choice of dtype, and writing a folder."""

import hashlib
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import Sampling
from gptkiln.common.storage import PARTIAL, exporting_to, read_json_if_there, sync, write_json, writing
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.weights import precision
from gptkiln.weights.checkpoint import MANIFEST, Checkpoint
from gptkiln.weights.tokenizer_export import token_names, tokenizer_json

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}  # by their names in --quantize
SAFETENSORS_DTYPES = {
    torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL", torch.uint8: "U8",
    torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64", torch.complex64: "C64",
}  # fmt: skip
Documents = dict[str, Any]  # a file's name -> its text, or the value to write in it as JSON


def bos_id(tokenizer: Tokenizer) -> int | None:
    """Returns the BOS token: an imported model's own, or else the one that documents start with."""
    own = tokenizer.spec.get("bos")
    if isinstance(own, int) and 0 <= own < tokenizer.vocab_size:
        return own
    return tokenizer.prefix[0] if tokenizer.prefix else tokenizer.eot


def tokenizer_documents(saved: Checkpoint) -> Documents:
    tokenizer = saved.tokenizer
    content = tokenizer_json(tokenizer)
    names = token_names(content)
    special_ids = {"bos_token": bos_id(tokenizer), "eos_token": tokenizer.eot, "pad_token": tokenizer.eot}

    settings: dict[str, Any] = {role: names[i] for role, i in special_ids.items() if i is not None}
    settings |= tokenizer.named_tokens
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": saved.config.block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        # A literal <|endoftext|> is text, as it was in training. But a chat template needs its special tokens.
        "split_special_tokens": not tokenizer.chat_template,
        "clean_up_tokenization_spaces": False,
    }
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template
    return {"tokenizer.json": content, "tokenizer_config.json": settings}


def generation_settings(saved: Checkpoint) -> dict[str, Any]:
    """Returns generation_config.json: the settings of the model that this was fine-tuned from, or else sample.py's."""
    tokenizer = chat.with_every_stop(saved.tokenizer)
    settings: dict[str, Any] = {"pad_token_id": tokenizer.eot}
    if saved.sampling is None:
        settings |= {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    else:
        settings |= saved.sampling
    settings.pop("_from_model_config", None)  # with it, transformers may make the settings anew from config.json

    stops = tokenizer.stops if len(tokenizer.stops) > 1 else next(iter(tokenizer.stops), None)
    return settings | {"bos_token_id": bos_id(tokenizer), "eos_token_id": stops}


def choose_precision(
    saved: Checkpoint, asked: str | None, default: str, round_to: Callable[[Tensor, str], Tensor]
) -> str:
    """Returns what --quantize asked for. Without it, returns `default`, or f32 if rounding would undo the fine-tuning.

    `round_to(weight, name)` gives a matrix as it would be read back from a file of that precision.
    """
    name = asked or default
    error = 0.0 if name == "f32" else saved.rounding_error(lambda weight: round_to(weight, name))
    if error <= precision.MAX_ERROR:
        return name

    problem = f"in {name}, rounding would change the weights by {error:.0%} of what fine-tuning changed"
    if asked:
        say(f"warning: {problem}; without --quantize, all of it is kept")
        return asked
    say(f"writing f32, since {problem}")
    return "f32"


def as_bytes(weight: Tensor, dtype: torch.dtype) -> np.ndarray:
    cast = torch.atleast_1d(weight.detach().to(dtype)).contiguous()
    if dtype == torch.float16 and any(extreme.isinf() for extreme in cast.aminmax()):
        raise UserError("a weight is too large for float16; pass --quantize bf16")
    return cast.view(torch.uint8).numpy()


def write_safetensors(
    weights: Mapping[str, Tensor], dtype: torch.dtype, path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes one tensor at a time, where the library's writer needs them all in memory. Only floats are cast."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | (metadata or {})}
    dtypes = {}
    start = 0
    for name, weight in weights.items():
        dtypes[name] = dtype if weight.is_floating_point() else weight.dtype
        end = start + weight.numel() * dtypes[name].itemsize
        header[name] = {
            "dtype": SAFETENSORS_DTYPES[dtypes[name]],
            "shape": list(weight.shape),
            "data_offsets": [start, end],
        }
        start = end
        del weight  # before the next one is read

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in weights:
            file.write(as_bytes(weights[name], dtypes[name]).data)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_may_overwrite(out: Path, names: list[str], manifest: dict[str, str]) -> None:
    """An export replaces only files that an earlier export wrote, and that nobody has edited since."""
    for name in names:
        if (out / name).exists() and file_hash(out / name) not in manifest:
            raise UserError(f"{out / name} was not written by an export, or was edited since; choose another --out")
    for name in manifest.values():
        if name not in names and (out / name).exists():
            raise UserError(f"{out} holds {name}, from an export of another kind; choose another --out")


def write_folder(out: Path, documents: Documents, weights_name: str, write_weights: Callable[[Path], None]) -> None:
    """Writes an export's files into a staging folder, and moves them into `out` once all of them are complete."""
    names = [weights_name, *documents]
    staging = out / PARTIAL
    with exporting_to(out / MANIFEST, shown_as=out), writing(out):
        manifest = read_json_if_there(out / MANIFEST)  # a file's hash -> its name
        check_may_overwrite(out, names, manifest)
        for path in out.glob(".gptkiln-*"):
            if path.is_dir():  # the staging folder of an export that was killed
                shutil.rmtree(path)

        staging.mkdir()
        try:
            for name, document in documents.items():
                text = document if isinstance(document, str) else json.dumps(document, indent=1, ensure_ascii=False)
                (staging / name).write_text(text, encoding="utf-8")
            write_weights(staging / weights_name)

            write_json(out / MANIFEST, manifest | {file_hash(staging / name): name for name in names})
            for name in names:
                sync(staging / name)
                (staging / name).replace(out / name)
        finally:
            shutil.rmtree(staging)
