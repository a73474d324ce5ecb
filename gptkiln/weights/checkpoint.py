"""Our checkpoint format: saving it atomically, and reading it back with checks. It holds no pickled objects."""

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

READABLE = "gptkiln reads its own checkpoints, nanoGPT's, and Hugging Face folders; export the model as one of those."
SIGNATURE_TOLERANCE = 1e-3  # a hundred times what another device's float32 rounding comes to
FORMAT_VERSION = 3
PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MANIFEST = ".gptkiln-export.json"  # in a folder that convert.py wrote: the hashes of its files
EMBED_AND_HEAD = ("embed.weight", "head.weight")  # the weights that have a row for each token
MERGED = "merged-"  # starts the hash of a base that is itself an adapter, which `peft` has merged into a whole model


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
    """The whole model that an adapter applies to, and where it was found. A whole model is its own base."""

    name: str  # a hub id, or an absolute path
    revision: str | None  # its commit on the hub
    config: GPTConfig
    sha256: str | None = None  # of its weights, if that has been needed
    # If gptkiln wrote it, and so may write over it: its files, and when each was last modified
    own_files: dict[Path, int] = field(default_factory=dict)

    @property
    def is_merged(self) -> bool:
        return self.sha256 is not None and self.sha256.startswith(MERGED)


@dataclass
class Checkpoint:
    """What a checkpoint or another format's files hold: a config, weights on the CPU, and a tokenizer."""

    config: GPTConfig
    weights: MutableMapping[str, Tensor]
    tokenizer: Tokenizer
    figures: dict[str, Any] = field(default_factory=dict)  # of the run that made it: step, tokens, val_loss
    recipe: Settings = field(default_factory=dict)  # that run's optimizer and learning_rate, if they are known
    origin: tuple[str, str | None] = ("", None)  # where it was loaded from: a path, or a hub id and its revision
    adapter: Adapter | None = None  # for a LoRA run
    adapter_weights: dict[str, Tensor] = field(default_factory=dict)
    context: int | None = None  # the model's full context, if it was fine-tuned on shorter sequences
    later_positions: Tensor | None = None  # the learned position embeddings that those sequences did not reach
    precision: str | None = None  # of the published model that it is, or was fine-tuned from; one of PRECISIONS
    sampling: dict[str, Any] | None = None  # that model's generation_config.json
    base: Base | None = None
    changes: Changes = field(default_factory=dict)  # what adapters have done to the base, to give `weights`
    before_tuning: dict[str, Tensor] = field(default_factory=dict)  # a sample of the weights; see precision.py
    code: Path | None = None  # its run's copy of the scripts that trained it
    code_differs: bool = False  # the running model.py gives other logits than were stored with the weights

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the published model that this is or was fine-tuned from, or else of its own weights."""
        return PRECISIONS[self.precision] if self.precision else self.weights["embed.weight"].dtype

    def rounding_error(self, cast: Cast) -> float:
        """Returns how much a cast changes the weights, relative to how much fine-tuning did, or 0 if it did not."""
        return rounding_error(self.weights, self.before_tuning, self.dtype, cast)

    def keeps_tune(self, dtype: torch.dtype) -> bool:
        """Whether rounding to this dtype keeps nearly all that fine-tuning changed."""
        return dtype == torch.float32 or self.rounding_error(lambda weight: weight.to(dtype)) <= MAX_ERROR

    def model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> GPT:
        """Builds a GPT around the weights, without copying them if they already have this device and dtype."""
        model = self.build(device, dtype, lambda name, p: self.weights[name])
        if isinstance(model, HFModel):
            model.try_head()
        return model

    def build(self, device: torch.device, dtype: torch.dtype, value_of: Callable[[str, Tensor], Tensor]) -> GPT:
        """Builds the model in eval mode. `value_of` is given each parameter's name and meta tensor."""
        model = build_on_meta(self.config)
        for name, p in model.named_parameters():  # swapped, so that a parameter which two modules share stays shared
            weight = value_of(name, p).to(device, dtype if p.is_floating_point() else None)
            torch.utils.swap_tensors(p, nn.Parameter(weight, p.requires_grad))
        buffers = {name: self.weights[name] for name, _ in model.named_buffers() if name in self.weights}
        model.load_state_dict(buffers, strict=False, assign=True)
        keeps_buffer_dtypes = isinstance(model, HFModel)  # RoPE's frequencies need float32
        model.to(device, None if keeps_buffer_dtypes else dtype)
        return fused_ops.swap(model).eval()

    def streaming_model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> GPT:
        """Builds a model for a forward pass or two, which has a weight on the device only while it is in use."""

        def placeholder(name: str, p: Tensor) -> Tensor:
            """A single zero that is expanded to the parameter's shape takes no memory."""
            return torch.zeros((), device=device, dtype=dtype if p.is_floating_point() else p.dtype).expand(p.shape)

        model = self.build(device, dtype, placeholder)
        fetchers = {id(p): FetchWeight(self.weights, name) for name, p in model.named_parameters()}
        for module in list(model.modules()):
            for attribute, p in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                parametrize.register_parametrization(module, attribute, fetchers[id(p)], unsafe=True)

        if isinstance(model, HFModel):
            model.head_is = "inseparable"  # which is right for any model, and takes no passes to find out
            for block in model.blocks:  # a mixture reads its stacked experts once for each expert
                block.forward = parametrize.cached()(block.forward)
        return model

    def checking_model(self) -> GPT:
        """Builds a float32 GPT on the CPU for a forward pass or two. It holds `OnDemand` weights one at a time."""
        cpu = torch.device("cpu")
        if not isinstance(self.weights, OnDemand) or isinstance(self.config, HFConfig):
            return self.model(cpu)
        return self.streaming_model(cpu)


def content_of(model: LanguageModel, tokenizer: Tokenizer, figures: dict[str, Any], **more: Any) -> dict[str, Any]:
    """Returns what a checkpoint holds. If `more` has an `adapter`, only the adapter's tensors are included."""
    return {
        "format_version": FORMAT_VERSION,
        "model": trained_tensors(model) if "adapter" in more else stored_tensors(model),
        "config": old_formats.without_unused_parts(vars(model.config)),
        "tokenizer": json.dumps(tokenizer.spec),  # one string unpickles far faster than 50,000
        "figures": figures,
        "signature": model_checks.signature(model),
    } | more


def save(path: Path, model: LanguageModel, tokenizer: Tokenizer, figures: dict[str, Any], **more: Any) -> None:
    write(path, content_of(model, tokenizer, figures, **more))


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
    """Reads a checkpoint file. Its tensors are memory-mapped, except on Windows, which could not then save over it."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise ValueError("it claims more than it holds")
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        with warnings.catch_warnings(action="ignore"):  # of the pickle's protocol, which says nothing to a user
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=not messages.IS_WINDOWS)
    except pickle.UnpicklingError as error:
        if "GPTConfig" in str(error):
            raise UserError(f"{path} looks like build-nanogpt's, whose config is pickled.\n{READABLE}") from None
        raise UserError(f"{path} holds objects other than tensors and plain values; nothing in it was run") from None
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a damaged archive can raise almost anything
        if path.suffix == ".bin":
            raise UserError(f"{path} may be a raw model file of llama2.c or llm.c.\n{READABLE}") from None
        raise UserError(f"{path} is cut short or not a checkpoint ({first_line(error)}); use another copy") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a checkpoint of gptkiln or nanoGPT")
    return content


def make_weights_on_demand(content: dict[str, Any], path: Path, modified: int) -> None:
    """Replaces the weights that `read` gave with `OnDemand` ones, unless the file has changed since `modified`.

    The pages of a mapped file stay in memory once they are read, so the file is mapped anew every so often.
    """
    descriptor = os.open(path, os.O_RDONLY)  # this stays the same file, even if its run saves another in its place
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


def check_tensors(found: Any, expected: dict[str, Tensor], origin: object) -> None:
    """Checks that what a file holds has the expected names and shapes. `origin` names the file in a message."""
    if not isinstance(found, Mapping):
        raise UserError(f"{origin} is damaged: it has no table of tensors")
    for name in sorted({*found, *expected}, key=str):
        tensor = found.get(name)
        if name not in expected:
            raise UserError(f"{origin} has an unexpected tensor {name}")
        if not isinstance(tensor, Tensor):
            raise UserError(f"{origin} lacks tensor {name}")

        is_same_kind = tensor.is_floating_point() == expected[name].is_floating_point()
        if tensor.shape != expected[name].shape or not is_same_kind or tensor.layout != torch.strided:
            raise UserError(
                f"{origin}: {name} is {tensor.dtype} {[*tensor.shape]}, and its config says {[*expected[name].shape]}"
            )
        if tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise UserError(f"{origin} is damaged: {name} claims more numbers than it holds")


def check_weights(saved: Checkpoint, origin: object, may_lack: bool = False) -> None:
    """Checks the weights against the config. With `may_lack`, model.py may have gained tensors since the save."""
    expected = shapes_of(saved.config)
    if may_lack and isinstance(saved.weights, Mapping):
        for name in list(expected):
            if name not in saved.weights and not families.is_stock_tensor(name):
                del expected[name]
    check_tensors(saved.weights, expected, origin)

    embeddings = saved.config.vocab_size
    if saved.tokenizer.vocab_size > embeddings:
        raise UserError(f"{origin} has {embeddings:,} embeddings for {saved.tokenizer.vocab_size:,} tokens")


def checked_config(values: Any, origin: object) -> GPTConfig:
    """Builds a model's config from stored values, after checking their types and that they make a possible model."""
    config_class = HFConfig if isinstance(values, dict) and "transformers" in values else GPTConfig
    config = config_class(**old_formats.MODEL_SETTINGS | flags.checked(values, str(origin), config_class))
    try:
        check_shape(config)
    except UserError as error:
        raise UserError(f"{origin} describes an impossible model: {str(error).removeprefix('--')}") from None
    return config


def own_code(content: dict[str, Any], path: Path) -> Path | None:
    """Returns the copy of the scripts that a checkpoint was trained with, if it is still in its run's folder."""
    for run_folder in (path.parent, path.parent.parent):  # a numbered checkpoint is in a folder of its own
        code = run_folder / str(content.get("code", "code"))
        if os.path.exists(code / "model.py"):
            return code
    return None


def matches_signature(saved: Checkpoint, signature: Any) -> bool:
    """Whether model.py gives the few logits that were stored with these weights. True if they cannot be compared."""
    has_every_weight = saved.weights.keys() == shapes_of(saved.config).keys()
    if not (isinstance(signature, Tensor) and signature.dim() == 2 and has_every_weight):
        return True
    tolerance = SIGNATURE_TOLERANCE if signature.dtype == torch.float32 else 0.1  # LoRA's base has 16 bits on a GPU
    found = model_checks.signature(saved.checking_model(), len(signature))
    return not model_checks.differs(found, signature, tolerance)


def warn_that_code_differs(saved: Checkpoint, path: Path) -> None:
    change = f"now computes something else than when {path} was saved"
    if isinstance(saved.config, HFConfig):
        say(f"warning: transformers {change}; it may be another version")
    elif saved.code:
        say(f"warning: model.py {change}; the run's own code is in {saved.code}")
    else:
        say(f"warning: model.py {change}; its run's folder has the code that trained it")


def unpack(content: dict[str, Any], path: Path, may_lack: bool = False) -> Checkpoint:
    """Checks what `read` returned for a whole model, and converts it to a Checkpoint."""
    check_version(path, content.get("format_version"), FORMAT_VERSION)
    if "adapter" in content:
        raise UserError(f"{path} holds a LoRA adapter, which pretrained.load joins to its base")
    tokenizer = from_spec(content.get("tokenizer"), path)
    figures = content.get("figures")
    if not isinstance(figures, dict) or not all(isinstance(value, int | float | None) for value in figures.values()):
        raise UserError(f"{path} is damaged: its figures are not numbers")
    recipe = flags.checked(content.get("recipe", {}), str(path), TrainingConfig)

    code = own_code(content, path)
    weights: Any = content.get("model")
    try:
        saved = Checkpoint(checked_config(content.get("config"), path), weights, tokenizer, figures, recipe, code=code)
        check_weights(saved, path, may_lack)
    except UserError as error:
        if code and not project.is_copy(code):
            raise UserError(f"{error}\nThe scripts have changed since; the run's own code is in {code}") from None
        raise

    saved.code_differs = not matches_signature(saved, content.get("signature"))
    if saved.code_differs:
        warn_that_code_differs(saved, path)
    read_inherited(saved, content, path)
    return saved


def read_inherited(saved: Checkpoint, content: dict[str, Any], path: Path) -> None:
    """Fills in what a fine-tuned model took over from its base, which `inheritance.inherited` wrote."""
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
    before = content.get("before_tuning", {})
    if not isinstance(before, dict) or not all(isinstance(sample, Tensor) for sample in before.values()):
        raise UserError(f"{path} is damaged: its sample of the weights before fine-tuning makes no sense")
    saved.before_tuning = {name: sample.clone() for name, sample in before.items()}

    later = content.get("later_positions")
    if later is not None:
        count = max(0, context - saved.config.block_size)
        expected = torch.empty(min(count, 2**31), saved.config.n_embed, device="meta")
        check_tensors({"later_positions": later}, {"later_positions": expected}, path)
        saved.later_positions = later.clone()
