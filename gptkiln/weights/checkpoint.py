"""gptkiln's checkpoint format: saving a checkpoint atomically, and reading it back with checks.

A checkpoint holds only tensors and plain values, so reading one runs no code. Beside the weights it stores a
"signature": a few logits for a fixed input, which reveal whether model.py has been edited since. A "whole" model is a
model with all of its weights, as opposed to a LoRA adapter.
"""

import json
import os
import pickle
import sys
import warnings
import weakref
import zipfile
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from config import GPTConfig, Settings, TrainingConfig, UserError
from gptkiln.common import flags, messages, project
from gptkiln.common.limits import check_shape
from gptkiln.common.messages import first_line, say
from gptkiln.common.storage import check_version, replacing
from gptkiln.corpus.tokenizer import Tokenizer, from_spec
from gptkiln.device import fused_ops, model_checks
from gptkiln.device.hf_model import HFConfig, HFModel
from gptkiln.device.interface import LanguageModel
from gptkiln.device.meta_model import build_on_meta, shapes_of, stored_tensors
from gptkiln.weights import families, old_formats
from gptkiln.weights.lora import Adapter, Changes, trained_tensors
from gptkiln.weights.precision import MAX_ERROR, Cast, rounding_error
from model import GPT

SUPPORTED_FORMATS_HINT = (
    "gptkiln reads its own checkpoints, nanoGPT's, and Hugging Face folders; export the model as one of those."
)
SIGNATURE_TOLERANCE = 1e-3  # a hundred times the relative difference that float32 rounding on another device causes
FORMAT_VERSION = 3
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MANIFEST = ".gptkiln-export.json"  # a file in each exported folder, which lists the hashes of the exported files
EMBED_AND_HEAD = ("embed.weight", "head.weight")  # the weights that have a row for each token
# Marks the hash of a base model that `peft` made by merging another adapter into a whole model.
MERGED_HASH_PREFIX = "merged-"


class OnDemand(UserDict):
    """Weights that are read or computed whenever they are asked for, so that only those in use take any memory.

    Each value that is stored is a function that returns the tensor, or else the tensor itself.
    """

    def __getitem__(self, name: str) -> Tensor:
        value = self.data[name]
        return value() if callable(value) else value

    def clear(self) -> None:
        self.data.clear()  # the inherited method would read every weight


class FetchWeight(nn.Module):
    """A parametrization that reads a weight each time that it is used, in place of the module's own parameter."""

    def __init__(self, weights: Mapping[str, Tensor], name: str) -> None:
        super().__init__()
        self.weights = weights
        self.name = name

    def forward(self, placeholder: Tensor) -> Tensor:
        return self.weights[self.name].to(placeholder.device).to(placeholder.dtype)  # a GPU casts faster


@dataclass
class Base:
    """Describes the base model that a LoRA adapter applies to. A model without an adapter is its own base."""

    name: str  # a hub id, or an absolute path
    revision: str | None  # the model's commit on the Hugging Face hub
    config: GPTConfig
    sha256: str | None = None  # the hash of the weights, or None until something needs the hash
    # The model's files with their modification times, if gptkiln wrote the files and so may later overwrite them.
    overwritable_files: dict[Path, int] = field(default_factory=dict)

    @property
    def is_merged(self) -> bool:
        """Whether this base model was made by merging a PEFT adapter into another model."""
        return self.sha256 is not None and self.sha256.startswith(MERGED_HASH_PREFIX)


@dataclass
class Checkpoint:
    """A loaded model from a file of any supported format: a config, weights on the CPU, and a tokenizer."""

    config: GPTConfig
    weights: MutableMapping[str, Tensor]
    tokenizer: Tokenizer
    figures: dict[str, Any] = field(default_factory=dict)  # the training run's statistics: step, tokens, val_loss
    recipe: Settings = field(default_factory=dict)  # the training run's optimizer and learning_rate, if known
    origin: tuple[str, str | None] = ("", None)  # where the model was loaded from: (path, None) or (hub id, revision)
    adapter: Adapter | None = None  # for a LoRA run
    adapter_weights: dict[str, Tensor] = field(default_factory=dict)
    context: int | None = None  # the full context length, if the model was fine-tuned on shorter sequences
    later_positions: Tensor | None = None  # the learned position embeddings beyond those shorter sequences
    precision: str | None = None  # the dtype's name, if this is a Hugging Face model or was fine-tuned from one
    sampling: dict[str, Any] | None = None  # that Hugging Face model's generation_config.json
    base: Base | None = None
    changes: Changes = field(default_factory=dict)  # the LoRA updates that turn the base model's weights into `weights`
    # A sample of the weights from before fine-tuning; see precision.py.
    before_tuning: dict[str, Tensor] = field(default_factory=dict)
    code: Path | None = None  # the folder with the training run's copy of the scripts
    code_differs: bool = False  # True if the current model.py does not reproduce the stored signature

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the Hugging Face model that this model came from, if any, or else the dtype of the weights."""
        return PRECISIONS[self.precision] if self.precision else self.weights["embed.weight"].dtype

    def rounding_error(self, cast: Cast) -> float:
        """Returns the error of `cast` relative to the size of the fine-tuning update, or 0 if there is no update."""
        return rounding_error(self.weights, self.before_tuning, self.dtype, cast)

    def preserves_fine_tuning(self, dtype: torch.dtype) -> bool:
        """Whether rounding the weights to this dtype preserves nearly all of the fine-tuning update."""
        return dtype == torch.float32 or self.rounding_error(lambda weight: weight.to(dtype)) <= MAX_ERROR

    def model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> GPT:
        """Builds a GPT around the weights, without copying them if they already have this device and dtype."""
        model = self.build(device, dtype, lambda name, p: self.weights[name])
        if isinstance(model, HFModel):
            model.detect_head_kind()  # finds out whether the logits can be computed separately from the hidden states
        return model

    def build(self, device: torch.device, dtype: torch.dtype, value_of: Callable[[str, Tensor], Tensor]) -> GPT:
        """Builds the model in eval mode. `value_of(name, meta_tensor)` returns the value for each parameter."""
        model = build_on_meta(self.config)
        for name, p in model.named_parameters():  # swapped, so that a parameter which two modules share stays shared
            weight = value_of(name, p).to(device, dtype if p.is_floating_point() else None)
            torch.utils.swap_tensors(p, nn.Parameter(weight, p.requires_grad))
        buffers = {name: self.weights[name] for name, _ in model.named_buffers() if name in self.weights}
        model.load_state_dict(buffers, strict=False, assign=True)
        keeps_buffer_dtypes = isinstance(model, HFModel)  # RoPE's frequencies need float32
        model.to(device, None if keeps_buffer_dtypes else dtype)
        return fused_ops.swap(model).eval()  # `swap` replaces modules with faster equivalents

    def streaming_model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> GPT:
        """Builds a model for one or two forward passes. Each weight is on the device only while it is in use."""

        def placeholder(name: str, p: Tensor) -> Tensor:
            """A single zero that is expanded to the parameter's shape takes no memory."""
            return torch.zeros((), device=device, dtype=dtype if p.is_floating_point() else p.dtype).expand(p.shape)

        model = self.build(device, dtype, placeholder)
        fetchers = {id(p): FetchWeight(self.weights, name) for name, p in model.named_parameters()}
        for module in list(model.modules()):
            for attribute, p in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                parametrize.register_parametrization(module, attribute, fetchers[id(p)], unsafe=True)

        if isinstance(model, HFModel):
            # "inseparable" gets the logits from transformers' complete forward pass. That is correct for every model,
            # and avoids the forward passes with which `detect_head_kind` looks for a faster way.
            model.head_kind = "inseparable"
            for block in model.blocks:  # cached, since a mixture of experts reads its stacked weights once per expert
                block.forward = parametrize.cached()(block.forward)
        return model

    def model_for_checks(self) -> GPT:
        """Builds a float32 GPT on the CPU for checking logits. `OnDemand` weights are read one at a time."""
        cpu = torch.device("cpu")
        if not isinstance(self.weights, OnDemand) or isinstance(self.config, HFConfig):
            return self.model(cpu)
        return self.streaming_model(cpu)


def content_of(model: LanguageModel, tokenizer: Tokenizer, figures: dict[str, Any], **extra: Any) -> dict[str, Any]:
    """Returns the dictionary that a checkpoint stores. `figures` has the run's statistics, such as its step.

    `extra` has further entries. If one of them is `adapter`, only the LoRA adapter's tensors are included.
    """
    return {
        "format_version": FORMAT_VERSION,
        "model": trained_tensors(model) if "adapter" in extra else stored_tensors(model),
        "config": old_formats.without_unused_parts(vars(model.config)),
        "tokenizer": json.dumps(tokenizer.spec),  # one string unpickles far faster than a vocabulary of 50,000 strings
        "figures": figures,
        "signature": model_checks.signature(model),
    } | extra


def save(path: Path, model: LanguageModel, tokenizer: Tokenizer, figures: dict[str, Any], **extra: Any) -> None:
    write(path, content_of(model, tokenizer, figures, **extra))


def write(path: Path, content: dict[str, Any]) -> None:
    """Writes a checkpoint atomically, so that a crash leaves either the old file or the new one."""
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch reports a full disk as a fault in closing its archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read(path: Path) -> dict[str, Any]:
    """Reads a checkpoint file.

    The tensors are memory-mapped, except on Windows, where a mapped file cannot be replaced by a later save.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise ValueError("the archive lists more data than the file contains")
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        # Torch warns about the pickle protocol, which a user cannot act on.
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=not messages.IS_WINDOWS)
    except pickle.UnpicklingError as error:
        if "GPTConfig" in str(error):
            raise UserError(
                f"{path} looks like build-nanogpt's, whose config is pickled.\n{SUPPORTED_FORMATS_HINT}"
            ) from None
        raise UserError(f"{path} holds objects other than tensors and plain values; nothing in it was run") from None
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged archive can raise almost anything
        if path.suffix == ".bin":
            raise UserError(f"{path} may be a raw model file of llama2.c or llm.c.\n{SUPPORTED_FORMATS_HINT}") from None
        raise UserError(f"{path} is cut short or not a checkpoint ({first_line(error)}); use another copy") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a checkpoint of gptkiln or nanoGPT")
    return content


def make_weights_on_demand(content: dict[str, Any], path: Path, modified: int) -> None:
    """Replaces the weights in `content`, which `read` returned, with `OnDemand` weights.

    `modified` is the file's modification time from before `read`. If the file has changed since, nothing is replaced.
    The pages of a mapped file stay in memory once they are read, so the file is mapped anew every so often.
    """
    # The descriptor keeps referring to this file, even if a training run saves another file at the same path.
    descriptor = os.open(path, os.O_RDONLY)
    status = os.fstat(descriptor)
    weights = content.get("model")
    if sys.platform != "linux" or status.st_mtime_ns != modified or not isinstance(weights, dict):
        os.close(descriptor)
        return

    mapped: dict[str, Any] = {}
    bytes_until_remap = 0

    def fetch(name: str) -> Any:
        nonlocal mapped, bytes_until_remap
        if bytes_until_remap <= 0:
            mapped = torch.load(f"/proc/self/fd/{descriptor}", "cpu", weights_only=True, mmap=True)["model"]
            bytes_until_remap = max(2**25, status.st_size // 20)
        bytes_until_remap -= getattr(mapped[name], "nbytes", 0)
        return mapped[name]

    weakref.finalize(fetch, os.close, descriptor)
    content["model"] = OnDemand({name: partial(fetch, name) for name in weights})


def check_tensors(tensors: Any, expected: dict[str, Tensor], origin: object) -> None:
    """Checks that a file's tensors have the expected names and shapes. `origin` names the file in error messages."""
    if not isinstance(tensors, Mapping):
        raise UserError(f"{origin} is damaged: it has no table of tensors")
    for name in sorted({*tensors, *expected}, key=str):
        tensor = tensors.get(name)
        if name not in expected:
            raise UserError(f"{origin} has an unexpected tensor {name}")
        if not isinstance(tensor, Tensor):
            raise UserError(f"{origin} lacks tensor {name}")

        both_float_or_neither = tensor.is_floating_point() == expected[name].is_floating_point()
        if tensor.shape != expected[name].shape or not both_float_or_neither or tensor.layout != torch.strided:
            raise UserError(
                f"{origin}: {name} is {tensor.dtype} {[*tensor.shape]}, and its config says {[*expected[name].shape]}"
            )
        if tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise UserError(f"{origin} is damaged: {name} claims more numbers than it holds")


def check_weights(saved: Checkpoint, origin: object, allow_missing: bool = False) -> None:
    """Checks the weights against the config.

    With `allow_missing`, a tensor may be missing if no standard architecture has it, since an edit to model.py may have
    added the tensor after the checkpoint was saved.
    """
    expected = shapes_of(saved.config)
    if allow_missing and isinstance(saved.weights, Mapping):
        for name in list(expected):
            if name not in saved.weights and not families.is_stock_tensor(name):
                del expected[name]
    check_tensors(saved.weights, expected, origin)

    embedding_count = saved.config.vocab_size
    if saved.tokenizer.vocab_size > embedding_count:
        raise UserError(f"{origin} has {embedding_count:,} embeddings for {saved.tokenizer.vocab_size:,} tokens")


def checked_config(values: Any, origin: object) -> GPTConfig:
    """Builds a model's config from stored values, after checking their types and that they make a possible model."""
    config_class = HFConfig if isinstance(values, dict) and "transformers" in values else GPTConfig
    config = config_class(**old_formats.MODEL_SETTINGS | flags.checked(values, str(origin), config_class))
    try:
        check_shape(config)
    except UserError as error:
        raise UserError(f"{origin} describes an impossible model: {str(error).removeprefix('--')}") from None
    return config


def find_training_code(content: dict[str, Any], path: Path) -> Path | None:
    """Returns the folder with the copy of the scripts that trained a checkpoint, or None if there is no copy."""
    for run_folder in (path.parent, path.parent.parent):  # a checkpoint may be in the run's checkpoints/ subfolder
        code = run_folder / str(content.get("code", "code"))
        if os.path.exists(code / "model.py"):
            return code
    return None


def matches_signature(saved: Checkpoint, signature: Any) -> bool:
    """Whether model.py reproduces the few logits that were stored with the weights. True if they cannot be compared."""
    has_every_weight = saved.weights.keys() == shapes_of(saved.config).keys()
    if not (isinstance(signature, Tensor) and signature.dim() == 2 and has_every_weight):
        return True
    tolerance = SIGNATURE_TOLERANCE if signature.dtype == torch.float32 else 0.1  # LoRA's base has 16 bits on a GPU
    actual = model_checks.signature(saved.model_for_checks(), len(signature))
    return not model_checks.differs(actual, signature, tolerance)


def warn_that_code_differs(saved: Checkpoint, path: Path) -> None:
    change = f"now computes something else than when {path} was saved"
    if isinstance(saved.config, HFConfig):
        say(f"warning: transformers {change}; it may be another version")
    elif saved.code:
        say(f"warning: model.py {change}; the run's own code is in {saved.code}")
    else:
        say(f"warning: model.py {change}; its run's folder has the code that trained it")


def unpack(content: dict[str, Any], path: Path, allow_missing: bool = False) -> Checkpoint:
    """Checks what `read` returned for a whole model, and converts it to a Checkpoint.

    `allow_missing` allows missing tensors, as in `check_weights`.
    """
    check_version(path, content.get("format_version"), FORMAT_VERSION)
    if "adapter" in content:
        raise UserError(f"{path} holds a LoRA adapter, which pretrained.load joins to its base")
    tokenizer = from_spec(content.get("tokenizer"), path)
    figures = content.get("figures")
    if not isinstance(figures, dict) or not all(isinstance(value, int | float | None) for value in figures.values()):
        raise UserError(f"{path} is damaged: its training statistics are not numbers")
    recipe = flags.checked(content.get("recipe", {}), str(path), TrainingConfig)

    code = find_training_code(content, path)
    weights: Any = content.get("model")
    try:
        saved = Checkpoint(checked_config(content.get("config"), path), weights, tokenizer, figures, recipe, code=code)
        check_weights(saved, path, allow_missing)
    except UserError as error:
        if code and not project.is_copy(code):  # the run's scripts differ from the running ones
            raise UserError(f"{error}\nThe scripts have changed since; the run's own code is in {code}") from None
        raise

    saved.code_differs = not matches_signature(saved, content.get("signature"))
    if saved.code_differs:
        warn_that_code_differs(saved, path)
    read_inherited(saved, content, path)
    return saved


def read_inherited(saved: Checkpoint, content: dict[str, Any], path: Path) -> None:
    """Fills in the fields that a fine-tuned model carries over from its initial model; see `inheritance.inherited`."""
    context = flags.checked({"block_size": content.get("context", 0)}, str(path), GPTConfig)["block_size"]
    saved.context = context or None
    saved.precision = content.get("precision")
    try:
        saved.sampling = json.loads(content.get("sampling", "null"))
    except (TypeError, ValueError):
        raise UserError(f"{path} is damaged: its sampling settings are not JSON") from None
    if saved.precision not in (None, *PRECISIONS) or not isinstance(saved.sampling, dict | None):
        raise UserError(f"{path} is damaged: its precision or its sampling settings make no sense")

    # These tensors are cloned, since the file may be replaced while they are still needed.
    weight_samples = content.get("before_tuning", {})
    if not isinstance(weight_samples, dict) or not all(
        isinstance(sample, Tensor) for sample in weight_samples.values()
    ):
        raise UserError(f"{path} is damaged: its sample of the weights before fine-tuning makes no sense")
    saved.before_tuning = {name: sample.clone() for name, sample in weight_samples.items()}

    later_positions = content.get("later_positions")
    if later_positions is not None:
        count = max(0, context - saved.config.block_size)
        expected = torch.empty(min(count, 2**31), saved.config.n_embed, device="meta")
        check_tensors({"later_positions": later_positions}, {"later_positions": expected}, path)
        saved.later_positions = later_positions.clone()
