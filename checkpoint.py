"""Our checkpoint format: saving it atomically, and reading it back with checks. It holds no pickled objects.

run.py saves through this file. To open a model, call `pretrained.load`, which also reads other formats, and returns the
`Saved` class that is defined here.
"""

import json
import os
import pickle
import warnings
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import flags
import probes
import provenance
import runtime
import stock
from config import GPTConfig, Settings, TrainingConfig, check_shape
from generate import Decoder, check_sampling, generate, prompt_ids, seeded_generator
from lora import Adapter, trained_tensors
from messages import UserError, first_line, say
from model import GPT, skeleton
from options import Sampling
from scoring import log_probabilities
from storage import check_version, replacing
from tokenizer import Tokenizer, from_spec

READABLE = "gptkiln reads its own checkpoints, nanoGPT's, and Hugging Face folders; export the model as one of those."
SIGNATURE_TOLERANCE = 1e-3  # a hundred times what another device's float32 rounding comes to
FORMAT_VERSION = 2  # the newest format that can be read


@dataclass
class Saved:
    """A loaded model: its config, its weights on the CPU, and its tokenizer."""

    config: GPTConfig
    weights: dict[str, Tensor]
    tokenizer: Tokenizer
    figures: dict[str, Any] = field(default_factory=dict)  # of the run that made it: step, tokens, val_loss
    recipe: Settings = field(default_factory=dict)  # that run's optimizer and learning_rate, if they are known
    origin: tuple[str, str | None] = ("", None)  # where it was loaded from: a path, or a hub id and its revision
    adapter: Adapter | None = None  # for a LoRA run
    adapter_weights: dict[str, Tensor] = field(default_factory=dict)
    context: int | None = None  # the model's full context, if it was tuned on shorter rows

    def model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> GPT:
        """Builds a GPT around the weights, without copying them if they already have this device and dtype."""
        model = skeleton(self.config)
        for name, p in model.named_parameters():  # swapped, so that a parameter which two modules share stays shared
            torch.utils.swap_tensors(p, nn.Parameter(self.weights[name].to(device, dtype), p.requires_grad))
        buffers = {name: self.weights[name] for name, _ in model.named_buffers() if name in self.weights}
        model.load_state_dict(buffers, strict=False, assign=True)
        return model.to(device, dtype).eval()

    @cached_property
    def float32_model(self) -> GPT:
        """The model on the best device here, for `generate` and `logprobs`."""
        model = self.model(runtime.pick_device(None))
        probes.check_logits(model)
        return model

    def generate(self, prompt: str = "", **options: Any) -> str:
        """Returns the text that follows the prompt. The keywords are sample.py's flags, such as `temperature=0`."""
        sampling = Sampling(**flags.checked(options, "generate()", Sampling))
        check_sampling(sampling)
        if sampling.num_samples != 1:
            raise UserError("generate() returns one sample; call it again for another")
        ids, device = prompt_ids(self.tokenizer, prompt), self.float32_model.head_weight.device
        decoder = Decoder(
            self.float32_model, 1, len(ids) + sampling.max_new_tokens, runtime.has_graphs(device), sampling.compile
        )
        generator = seeded_generator(device, sampling.seed)
        return "".join(text for _, text in generate(decoder, self.tokenizer, ids, sampling, generator))

    def logprobs(self, text: str) -> list[float]:
        """Returns the natural logarithm of each token's probability. The first is scored as a document's start."""
        ids = self.tokenizer.encode(text)
        start = prompt_ids(self.tokenizer, "")[-1:]
        return log_probabilities(self.float32_model, start + ids, self.tokenizer.vocab_size) if ids else []


def save(path: Path, model: GPT, tokenizer: Tokenizer, figures: dict[str, Any], **more: Any) -> None:
    """Writes a checkpoint. If `more` describes an `adapter`, its tensors are saved in place of the model's."""
    settings = vars(model.config) | more.get("training", {}).get("settings", {})
    content = {
        "format_version": 2 if "adapter" in more or "markers" in tokenizer.spec else stock.format_version(settings),
        "model": trained_tensors(model) if "adapter" in more else dict(model.state_dict()),
        "config": stock.to_store(vars(model.config)),
        "tokenizer": json.dumps(tokenizer.spec),  # one string unpickles far faster than 50,000
        "figures": figures,
        "signature": probes.signature(model),
    }
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content | more, file)
        except RuntimeError as error:  # torch reports a full disk as a fault in closing its archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read(path: Path) -> dict[str, Any]:
    """Reads a checkpoint file. Tensors are memory-mapped, so one that claims an absurd size allocates nothing."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise ValueError("it claims more than it holds")
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        with warnings.catch_warnings(action="ignore"):  # of the pickle's protocol, which says nothing to a user
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        if "GPTConfig" in str(error):
            raise UserError(
                f"{path} looks like build-nanogpt's, whose config is a pickled object.\n{READABLE}"
            ) from None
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


def check_tensors(found: Any, expected: dict[str, Tensor], origin: object) -> None:
    if not isinstance(found, dict):
        raise UserError(f"{origin} is damaged: it has no table of tensors")
    for name in sorted({*found, *expected}, key=str):
        tensor = found.get(name)
        if name not in expected or not isinstance(tensor, Tensor):
            raise UserError(f"{origin} {'lacks' if name in expected else 'has an unexpected'} tensor {name}")
        same_kind = tensor.is_floating_point() == expected[name].is_floating_point()
        if tensor.shape != expected[name].shape or not same_kind or tensor.layout != torch.strided:
            raise UserError(
                f"{origin}: {name} is {tensor.dtype} {[*tensor.shape]}, and its config says {[*expected[name].shape]}"
            )
        if tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise UserError(f"{origin} is damaged: {name} claims more numbers than it holds")


def checked(saved: Saved, origin: object, may_lack: bool = False) -> Saved:
    """Checks the weights against the config. With `may_lack`, model.py may have gained tensors since the save."""
    expected = skeleton(saved.config).state_dict()
    if may_lack and isinstance(saved.weights, dict):
        expected = {
            name: tensor for name, tensor in expected.items() if name in saved.weights or stock.has_tensor(name)
        }
    check_tensors(saved.weights, expected, origin)
    if saved.tokenizer.vocab_size > saved.config.vocab_size:
        raise UserError(
            f"{origin} has {saved.config.vocab_size:,} embeddings for {saved.tokenizer.vocab_size:,} tokens"
        )
    return saved


def resized(weights: dict[str, Tensor], config: GPTConfig, known_ids: int) -> dict[str, Tensor]:
    """Fits the weights to a shorter context or a larger vocabulary. Ids from `known_ids` on start at the mean."""
    weights = dict(weights)
    if "pe.weight" in weights:
        weights["pe.weight"] = weights["pe.weight"][: config.block_size]
    for name in weights.keys() & {"embed.weight", "head.weight"} if known_ids < config.vocab_size else ():
        known = weights[name][:known_ids]
        mean = known.mean(0, dtype=torch.float32).to(known.dtype)
        weights[name] = torch.cat([known, mean.expand(config.vocab_size - known_ids, -1)])
    return weights


def checked_config(values: Any, origin: object) -> GPTConfig:
    config = GPTConfig(**stock.MODEL_DEFAULTS | flags.checked(values, str(origin), GPTConfig))
    try:
        check_shape(config)
    except UserError as error:
        raise UserError(f"{origin} describes an impossible model: {str(error).removeprefix('--')}") from None
    return config


def own_code(content: dict[str, Any], path: Path) -> Path | None:
    """Returns the copy of the scripts that a checkpoint was trained with, if it is still in its run's folder."""
    places = (folder / str(content.get("code", "code")) for folder in (path.parent, path.parent.parent))
    return next((place for place in places if os.path.exists(place / "model.py")), None)


def check_signature(saved: Saved, content: dict[str, Any], path: Path) -> None:
    """Warns if model.py now gives other logits for these weights than it did when they were saved."""
    stored = content.get("signature")
    if (
        not isinstance(stored, Tensor)
        or stored.dim() != 2
        or saved.weights.keys() != skeleton(saved.config).state_dict().keys()
    ):
        return
    tolerance = SIGNATURE_TOLERANCE if stored.dtype == torch.float32 else 0.1  # LoRA's base is in 16 bits on a GPU
    if probes.differs(probes.signature(saved.model(torch.device("cpu")), len(stored)), stored, tolerance):
        code = own_code(content, path)
        where = f"the run's own code is in {code}" if code else "its run's folder has the code that trained it"
        say(f"warning: model.py now computes something else than when {path} was saved; {where}")


def unpack(content: dict[str, Any], path: Path, may_lack: bool = False) -> Saved:
    check_version(path, content.get("format_version"), FORMAT_VERSION)
    if "adapter" in content:
        raise UserError(f"{path} holds a LoRA adapter, which pretrained.load joins to its base")
    tokenizer = from_spec(content.get("tokenizer"), path)
    figures = content.get("figures")
    if not isinstance(figures, dict) or not all(isinstance(value, int | float | None) for value in figures.values()):
        raise UserError(f"{path} is damaged: its figures are not numbers")
    recipe = flags.checked(content.get("recipe", {}), str(path), TrainingConfig)
    try:
        config = checked_config(content.get("config"), path)
        saved = checked(Saved(config, content.get("model"), tokenizer, figures, recipe), path, may_lack)  # type: ignore[arg-type]
    except UserError as error:
        if (code := own_code(content, path)) and provenance.read_scripts(code) != provenance.SCRIPTS:
            raise UserError(f"{error}\nThe scripts have changed since; the run's own code is in {code}") from None
        raise
    check_signature(saved, content, path)
    saved.context = flags.checked({"block_size": content.get("context", 0)}, str(path), GPTConfig)["block_size"] or None
    return saved
