"""Chooses a number type that keeps a tune. A gentle one moves each weight by less than bfloat16 can tell.

A tuned checkpoint has a small sample of the weights that it began from, which gives the size of the tune. Rounding is
judged against that size.
"""

import hashlib
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

MOST_ERROR = 0.1  # of the tune's size. Its square, 1%, is about the share of the tune that rounding can undo.
SAMPLED = 256  # weights from each tensor
Cast = Callable[[Tensor], Tensor]  # gives a matrix as it would be read back from a file


def sample_of(weight: Tensor) -> Tensor:
    places = torch.arange(SAMPLED) * 2_654_435_761 % max(1, weight.numel())  # a prime, so that they fall all over it
    return weight.detach().flatten()[places[: weight.numel()]].float()


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A hash that any training changes. It takes a sample, so that it is quick for a model of any size."""
    samples = (sample_of(weights[name]).numpy().tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def judged_by(weights: Mapping[str, Tensor]) -> list[str]:
    """Up to 32 of the blocks' matrices, from all over the model. LoRA changes nothing else."""
    names = sorted(name for name in weights if name.startswith("blocks.") and name.endswith(".weight"))
    names = [name for name in names if "norm" not in name]
    return sorted({names[number * len(names) // 32] for number in range(32) if names})


def sample_before_tuning(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: sample_of(weights[name]) for name in judged_by(weights)}


def rounding_error(
    weights: Mapping[str, Tensor], before: dict[str, Tensor], published: torch.dtype, cast: Cast
) -> float:
    """Returns what `cast` changes, as a multiple of what the tune did.

    Without a sample from `before` the tune, that is taken to be as small as it can be: each weight began at the nearest
    value of the type that its base was `published` in.
    """
    error = tune = 0.0
    for name in judged_by(weights):
        weight = weights[name]
        now = sample_of(weight)
        was = before[name] if name in before and before[name].shape == now.shape else now.to(published).float()
        error += (sample_of(cast(weight)) - now).square().sum().item()
        tune += (now - was).square().sum().item()
    return math.sqrt(error / tune) if tune else 0.0
