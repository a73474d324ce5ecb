"""Measures whether rounding to a smaller dtype would undo fine-tuning, whose changes may be smaller than its error.

A fine-tuned checkpoint stores a small sample of the weights that it began from. That shows how far fine-tuning moved
them, and the rounding error is measured against that distance.
"""

import hashlib
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

MAX_ERROR = 0.1  # of that distance. Its square, 1%, is about the share of the fine-tuning that rounding can undo.
SAMPLE_SIZE = 256  # weights from each tensor
Cast = Callable[[Tensor], Tensor]  # gives a matrix as it would be read back from a file


def sample_of(weight: Tensor) -> Tensor:
    """Returns a few of a tensor's values, always from the same indices. Striding by a large prime spreads them out."""
    indices = torch.arange(SAMPLE_SIZE) * 2_654_435_761 % max(1, weight.numel())
    return weight.detach().flatten()[indices[: weight.numel()]].float()


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Returns a hash that any training changes. It reads only a sample, so it is quick for a model of any size."""
    samples = (sample_of(weights[name]).numpy().tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def sampled_matrices(weights: Mapping[str, Tensor]) -> list[str]:
    """Names up to 32 matrices, spread evenly over the blocks. LoRA changes nothing outside the blocks."""
    names = sorted(name for name in weights if name.startswith("blocks.") and name.endswith(".weight"))
    names = [name for name in names if "norm" not in name]
    if not names:
        return []
    return sorted({names[number * len(names) // 32] for number in range(32)})


def sample_before_tuning(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: sample_of(weights[name]) for name in sampled_matrices(weights)}


def rounding_error(
    weights: Mapping[str, Tensor], before: dict[str, Tensor], published: torch.dtype, cast: Cast
) -> float:
    """Returns how far `cast` moves the weights, relative to how far fine-tuning moved them from `before`.

    Where `before` has no sample, each weight is taken to have begun at the nearest value in the `published` dtype.
    """
    squared_error = 0.0
    squared_distance = 0.0
    for name in sampled_matrices(weights):
        weight = weights[name]
        now = sample_of(weight)
        was = before[name] if name in before and before[name].shape == now.shape else now.to(published).float()
        squared_error += (sample_of(cast(weight)) - now).square().sum().item()
        squared_distance += (now - was).square().sum().item()
    return math.sqrt(squared_error / squared_distance) if squared_distance else 0.0
