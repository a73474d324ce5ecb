"""Runs a loaded model in a 16-bit dtype and in float32 on a short text, to see whether its predictions agree.

For most models they do. But a model whose attention scores are in the thousands attends to different tokens once the
scores are rounded, and a model that was trained in bfloat16 may overflow in float16. A config reveals neither problem.

Shapes: T is the number of tokens, and V is the size of the vocabulary.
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

# A logit error adds about half its square to the loss, here 0.01. docs/models.md has measurements.
MAX_LOGIT_ERROR = 0.15
TOP_K = 16  # how many of the likeliest tokens have their logits compared at each position
MAX_TOKENS = 128
TEXT = (
    "The ferry left the harbour at seven, an hour before the storm. Maria had counted 42 passengers, most of them on "
    "their way to the market in the next town, and she wrote the number in the log. When the wind rose, the captain "
    "asked her how much fuel they had left.\n\n"
    '"Enough for three hours," she said, "if we stay close to the coast."\n\n'
    "Question: Why do ships slow down in bad weather?\n"
    "Answer: High waves put a great strain on the hull, and a lower speed makes each blow weaker.\n\n"
    "def hours_left(fuel, rate):\n    return fuel / rate\n"
)


def probe_ids(saved: Checkpoint, model: LanguageModel) -> Tensor:
    """Returns the (1, T) ids of TEXT after any BOS token, or arbitrary ids if the tokenizer cannot encode TEXT."""
    try:
        ids = [*saved.tokenizer.prefix, *saved.tokenizer.encode(TEXT)]
    except UserError:
        return model_checks.fixed_ids(model, MAX_TOKENS) % saved.tokenizer.vocab_size
    return runtime.to_device(torch.tensor([ids[: min(MAX_TOKENS, saved.config.block_size)]]), model.device)


def with_every_weight(saved: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with initial values for any parameters that model.py has gained since it was saved."""
    if shapes_of(saved.config).keys() <= saved.weights.keys():
        return saved
    return replace(saved, weights=GPT(saved.config).state_dict() | dict(saved.weights))


@torch.no_grad()
def logits_of(saved: Checkpoint, model: LanguageModel) -> Tensor:
    """Returns the model's (T, V) logits for TEXT."""
    with runtime.full_float32(), model_checks.repeatable(model):
        logits = model(probe_ids(saved, model))[0][0]  # the model returns (logits, loss), for a batch of one
    return logits[:, : saved.tokenizer.vocab_size].float()


def float32_logits(saved: Checkpoint, device: torch.device) -> Tensor:
    """Returns the float32 reference logits for TEXT. The device holds only a small part of the model at a time."""
    return logits_of(saved, saved.streaming_model(device))


def logit_error(actual: Tensor, expected: Tensor) -> float:
    """Returns how far the logits of the likeliest tokens have moved relative to each other, on average.

    A loss or a KL divergence would hide the error of a fine-tuned model that is sure of its next token on this text.
    """
    top_logits, ids = expected.topk(min(TOP_K, expected.size(-1)))
    # An edited model.py may forbid tokens with a logit of -inf.
    errors = torch.where(top_logits.isneginf(), 0, actual.gather(-1, ids) - top_logits)
    return errors.std(-1, correction=0).mean().item()


def difference(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """Describes how the logits in this dtype differ from the float32 logits, or returns None if they are close."""
    error = logit_error(actual, expected)
    if not math.isfinite(error):
        return f"overflows in {runtime.dtype_name(dtype)}"
    if error > MAX_LOGIT_ERROR:
        return f"predicts differently in {runtime.dtype_name(dtype)} (its logits are off by {error:.2f})"
    return None


def problem_in_training(saved: Checkpoint, device: torch.device, dtype: torch.dtype, is_frozen: bool) -> str | None:
    """Runs the model under autocast, and describes what goes wrong in this dtype, or returns None if nothing does.

    On a GPU, a frozen model's weights are also stored in this dtype, as they would be in training.
    """
    saved = with_every_weight(saved)
    model = saved.streaming_model(device, runtime.frozen_dtype(device, dtype) if is_frozen else torch.float32)
    with torch.autocast(device.type, dtype, cache_enabled=False):  # autocast's cache would keep a copy of each weight
        actual = logits_of(saved, model)
    return difference(actual, float32_logits(saved, device), dtype)


def linear_through_float32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Emulates a 16-bit matmul, which accumulates in float32. Most CPUs are far slower at a real 16-bit matmul."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def problem_in_export(saved: Checkpoint, dtype: torch.dtype) -> str | None:
    """Runs the model wholly in this dtype, as transformers would, and describes what goes wrong, or returns None."""
    cpu = torch.device("cpu")
    model = saved.streaming_model(cpu, dtype)
    with fused_ops.ReplaceTorchFunction(F.linear, linear_through_float32):
        actual = logits_of(saved, model)
    return difference(actual, float32_logits(saved, cpu), dtype)
