"""Measures whether rounding to a smaller dtype would undo fine-tuning, whose update may be below the rounding error.

A fine-tuned checkpoint stores a small sample of the weights from before fine-tuning. The sample shows how far
fine-tuning moved the weights, and the rounding error is measured relative to that distance.
"""

import hashlib
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

# The largest acceptable rounding error, relative to the fine-tuning update. Its square, 1%, is roughly the fraction of
# the fine-tuning that rounding can undo.
MAX_ERROR = 0.1
SAMPLE_SIZE = 256  # the number of values that are sampled from each tensor
Cast = Callable[[Tensor], Tensor]  # returns a matrix as it would be read back from a file of lower precision


def sample_of(weight: Tensor) -> Tensor:
    """Returns a few of a tensor's values, always from the same indices. Striding by a large prime spreads them out."""
    indices = torch.arange(SAMPLE_SIZE) * 2_654_435_761 % max(1, weight.numel())
    return weight.detach().flatten()[indices[: weight.numel()]].float()


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Returns a hash of the weights that changes with any training. It reads only a sample, so it is always quick."""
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
    weights: Mapping[str, Tensor], initial_samples: dict[str, Tensor], published_dtype: torch.dtype, cast: Cast
) -> float:
    """Returns how far `cast` moves the weights, relative to how far fine-tuning moved them from `initial_samples`.

    For a matrix without a sample, each weight is assumed to have begun at the nearest value in `published_dtype`, the
    dtype of the pretrained model.
    """
    squared_error = 0.0
    squared_distance = 0.0
    for name in sampled_matrices(weights):
        weight = weights[name]
        current = sample_of(weight)
        initial = (
            initial_samples[name]
            if name in initial_samples and initial_samples[name].shape == current.shape
            else current.to(published_dtype).float()
        )
        squared_error += (sample_of(cast(weight)) - current).square().sum().item()
        squared_distance += (current - initial).square().sum().item()
    return math.sqrt(squared_error / squared_distance) if squared_distance else 0.0
