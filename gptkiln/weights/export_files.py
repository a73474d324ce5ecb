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
FileContents = dict[
    str, Any
]  # maps the name of each small file of an export to its text, or to a value to write as JSON


def bos_id(tokenizer: Tokenizer) -> int | None:
    """Returns the BOS token's id: an imported model's own BOS, or else the token that starts a prompt or a document."""
    imported_bos = tokenizer.spec.get("bos")
    if isinstance(imported_bos, int) and 0 <= imported_bos < tokenizer.vocab_size:
        return imported_bos
    return tokenizer.prefix[0] if tokenizer.prefix else tokenizer.eot


def tokenizer_files(saved: Checkpoint) -> FileContents:
    """Returns the contents of tokenizer.json and tokenizer_config.json. `eot` is the end-of-text token's id."""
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
        # Without a chat template, a literal <|endoftext|> in the input is encoded as plain text, as it was in training.
        # With a chat template, special tokens must be recognised, because the template writes them.
        "split_special_tokens": not tokenizer.chat_template,
        "clean_up_tokenization_spaces": False,
    }
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template
    return {"tokenizer.json": content, "tokenizer_config.json": settings}


def generation_settings(saved: Checkpoint) -> dict[str, Any]:
    """Returns the content of generation_config.json.

    A model that came from Hugging Face keeps its sampling settings. Any other model gets sample.py's defaults.
    """
    tokenizer = chat.with_end_of_reply_as_stop(
        saved.tokenizer
    )  # adds the token that ends a chat reply to the stop tokens
    settings: dict[str, Any] = {"pad_token_id": tokenizer.eot}
    if saved.sampling is None:
        settings |= {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    else:
        settings |= saved.sampling
    settings.pop("_from_model_config", None)  # with this key, transformers may rebuild the settings from config.json

    eos_token_id = tokenizer.stops if len(tokenizer.stops) > 1 else next(iter(tokenizer.stops), None)
    return settings | {"bos_token_id": bos_id(tokenizer), "eos_token_id": eos_token_id}


def choose_precision(
    saved: Checkpoint, requested: str | None, default: str, round_to: Callable[[Tensor, str], Tensor]
) -> str:
    """Returns the name of the precision to export in. `requested` is the value of --quantize, and wins if it is given.

    Otherwise the result is `default`, or f32 if rounding to `default` would lose too much of the fine-tuning update.
    `round_to(weight, name)` returns a matrix as it would be read back from a file of that precision.
    """
    name = requested or default
    error = 0.0 if name == "f32" else saved.rounding_error(lambda weight: round_to(weight, name))
    if error <= precision.MAX_ERROR:
        return name

    problem = f"in {name}, rounding would change the weights by {error:.0%} of what fine-tuning changed"
    if requested:
        say(f"warning: {problem}; without --quantize, the whole update is kept")
        return requested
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
    """Writes a safetensors file one tensor at a time. Only floating-point tensors are cast to `dtype`.

    The safetensors library's own writer would need all the tensors in memory at once.
    """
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
        del weight  # frees this tensor before the next tensor is read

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
    """Refuses to overwrite any file unless an earlier export wrote the file and nobody has edited it since.

    `manifest` maps the hash of each file that earlier exports wrote in `out` to the file's name.
    """
    for name in names:
        if (out / name).exists() and file_hash(out / name) not in manifest:
            raise UserError(f"{out / name} was not written by an export, or was edited since; choose another --out")
    for name in manifest.values():
        if name not in names and (out / name).exists():
            raise UserError(f"{out} holds {name}, from an export of another kind; choose another --out")


def write_folder(
    out: Path, small_files: FileContents, weights_name: str, write_weights: Callable[[Path], None]
) -> None:
    """Writes an export's files into a staging folder, and moves them into `out` once all of them are complete."""
    names = [weights_name, *small_files]
    staging = out / PARTIAL
    # `exporting_to` locks out a second export, and `writing` turns a failed write into a message for the user.
    with exporting_to(out / MANIFEST, shown_as=out), writing(out):
        manifest = read_json_if_there(out / MANIFEST)  # the hash of each file of earlier exports -> its name
        check_may_overwrite(out, names, manifest)
        for path in out.glob(".gptkiln-*"):
            if path.is_dir():  # the staging folder of an export that was killed
                shutil.rmtree(path)

        staging.mkdir()
        try:
            for name, content in small_files.items():
                text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
                (staging / name).write_text(text, encoding="utf-8")
            write_weights(staging / weights_name)

            write_json(out / MANIFEST, manifest | {file_hash(staging / name): name for name in names})
            for name in names:
                sync(staging / name)
                (staging / name).replace(out / name)
        finally:
            shutil.rmtree(staging)
