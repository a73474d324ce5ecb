"""Tries a loaded model in a 16-bit dtype beside float32, to see whether it is still the same model.

Most models are. But one whose attention scores are in the thousands attends to other tokens once they are rounded, and
one that was trained in bfloat16 may overflow in float16. Nothing in a config says so.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from gptkiln.device import fused_ops, model_checks, runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.device.meta_model import shapes_of
from gptkiln.weights.checkpoint import Checkpoint
from model import GPT

MAX_LOGIT_ERROR = 0.15  # which adds about half its square, 0.01, to the loss. docs/models.md has measurements.
LIKELIEST = 16  # the tokens whose logits are compared at each position
TOKENS = 128
TEXT = (
    "The ferry left the harbour at seven, an hour before the storm. Maria had counted 42 passengers, most of them on "
    "their way to the market in the next town, and she wrote the number in the log. When the wind rose, the captain "
    "asked her how much fuel they had left.\n\n"
    '"Enough for three hours," she said, "if we stay close to the coast."\n\n'
    "Question: Why do ships slow down in bad weather?\n"
    "Answer: High waves put a great strain on the hull, and a lower speed makes each blow weaker.\n\n"
    "def hours_left(fuel, rate):\n    return fuel / rate\n"
)


def trial_ids(saved: Checkpoint, model: LanguageModel) -> Tensor:
    """Returns the (1, T) ids of TEXT, or arbitrary ones if the model's tokenizer cannot encode it."""
    try:
        ids = [*saved.tokenizer.prefix, *saved.tokenizer.encode(TEXT)]
    except UserError:
        return model_checks.fixed_ids(model, TOKENS) % saved.tokenizer.vocab_size
    return runtime.to_device(torch.tensor([ids[: min(TOKENS, saved.config.block_size)]]), model.device)


def with_every_weight(saved: Checkpoint) -> Checkpoint:
    """Gives its initial value to any parameter that model.py has gained since the model was saved."""
    if shapes_of(saved.config).keys() <= saved.weights.keys():
        return saved
    return replace(saved, weights=GPT(saved.config).state_dict() | dict(saved.weights))


@torch.no_grad()
def logits_of(saved: Checkpoint, model: LanguageModel) -> Tensor:
    """Returns the model's (T, V) logits for the trial's text."""
    with runtime.full_float32(), model_checks.repeatable(model):
        logits = model(trial_ids(saved, model))[0][0]
    return logits[:, : saved.tokenizer.vocab_size].float()


def in_float32(saved: Checkpoint, device: torch.device) -> Tensor:
    """Returns the logits to compare with. The device holds only a small part of the model at a time."""
    return logits_of(saved, saved.streaming_model(device))


def logit_error(found: Tensor, expected: Tensor) -> float:
    """Returns how far the logits of the likeliest tokens have moved relative to each other, on average.

    A loss or a KL divergence would hide the error of a fine-tuned model that is sure of its next token on this text.
    """
    likeliest, ids = expected.topk(min(LIKELIEST, expected.size(-1)))
    errors = torch.where(likeliest.isneginf(), 0, found.gather(-1, ids) - likeliest)  # an edit may forbid tokens
    return errors.std(-1, correction=0).mean().item()


def difference(found: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """Says how a model's logits in this dtype differ from float32's, or returns None if they hardly do."""
    error = logit_error(found, expected)
    if not math.isfinite(error):
        return f"overflows in {runtime.dtype_name(dtype)}"
    if error > MAX_LOGIT_ERROR:
        return f"predicts differently in {runtime.dtype_name(dtype)} (its logits are off by {error:.2f})"
    return None


def problem_in_training(saved: Checkpoint, device: torch.device, dtype: torch.dtype, is_frozen: bool) -> str | None:
    """Tries the model under autocast. On a GPU, the weights of a frozen model are held in that dtype too."""
    saved = with_every_weight(saved)
    model = saved.streaming_model(device, runtime.frozen_dtype(device, dtype) if is_frozen else torch.float32)
    with torch.autocast(device.type, dtype, cache_enabled=False):  # its cache would keep a copy of each weight
        found = logits_of(saved, model)
    return difference(found, in_float32(saved, device), dtype)


def linear_through_float32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes what a 16-bit matmul does, which sums in float32. Most CPUs are far slower at the real one."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def problem_in_export(saved: Checkpoint, dtype: torch.dtype) -> str | None:
    """Tries the model as transformers runs an export: wholly in the dtype of its weights."""
    cpu = torch.device("cpu")
    model = saved.streaming_model(cpu, dtype)
    with fused_ops.Replacing(F.linear, linear_through_float32):
        found = logits_of(saved, model)
    return difference(found, in_float32(saved, cpu), dtype)
