"""For the head start: a low-rank model of which token follows which. Its cost is bounded for any corpus."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dataset import TextRows
from model import IGNORE

MOST_TOKENS = 2**21  # that are counted
MOST_KINDS = 4096  # of token. Those that are rarer than so many others count as one.
DISCOUNT = 0.75  # of each count, which goes to pairs that were never seen, as in Kneser-Ney smoothing
STEPS, RATE, BETAS = 10, 0.2, (0.5, 0.8)  # of the fit


@dataclass
class Bigrams:
    """The logits after token `a` are `outputs @ inputs[a] + bias`. Over the text, `inputs` has mean 0 and size 1."""

    inputs: Tensor  # (V, rank)
    outputs: Tensor  # (V, rank)
    bias: Tensor  # (V,)
    shares: Tensor  # (V,): each token's share of the text


def token_pairs(rows: TextRows) -> tuple[Tensor, Tensor]:
    """Each target with the token before it, in rows drawn as training's are, so that a mixture has its proportions."""
    inputs, targets = rows.shuffled(0, 0, max(1, min(len(rows), MOST_TOKENS // rows.length)))[:2]
    return torch.from_numpy(inputs[targets != IGNORE]), torch.from_numpy(targets[targets != IGNORE].astype(np.int64))


def fit(counts: Tensor, rank: int) -> list[Tensor]:
    """Returns the inputs, outputs and bias that make these (N, N) counts likely. It overwrites them."""
    seen = counts.clamp(max=1)
    novel = (seen.sum(0) + 0.5) / (seen.sum() + 0.5 * len(seen))  # how likely each token is after one that is new to it
    spare = DISCOUNT * seen.sum(1, keepdim=True) + 1e-3
    counts.sub_(seen, alpha=DISCOUNT).addcmul_(spare, novel)
    totals = counts.sum(1, keepdim=True)

    # A first guess factorises the logarithms, and weighs frequent tokens more.
    before, after = ((x / totals.mean()) ** 0.35 for x in (totals, counts.sum(0)[:, None]))
    surprise = torch.div(counts, spare, out=seen).div_(novel).log_().mul_(before).mul_(after.T)
    left, sizes, right = torch.svd_lowrank(surprise, min(rank, len(counts)), niter=1)
    parts = [left * sizes.sqrt() / before, right * sizes.sqrt() / after, novel.log()]

    # Then Adam lowers the cross-entropy itself. Each step sees the whole table, and so the whole text.
    inputs, outputs, bias = parts
    means, squares = ([torch.zeros_like(part) for part in parts] for _ in range(2))
    for step in range(1, STEPS + 1):
        grads = [torch.zeros_like(part) for part in parts]
        for some in (slice(start, start + 128) for start in range(0, len(counts), 128)):  # so many fit a CPU's cache
            error = torch.addmm(bias, inputs[some], outputs.T).softmax(-1).mul_(totals[some]).sub_(counts[some])
            grads[0][some] = error @ outputs
            grads[1].addmm_(error.T, inputs[some])
            grads[2] += error.sum(0)
        rate = RATE * min(1, 2 * (1 - (step - 1) / STEPS)) * (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step)
        for part, grad, mean, square in zip(parts, grads, means, squares, strict=True):
            mean.lerp_(grad, 1 - BETAS[0])
            part.addcdiv_(mean, square.lerp_(grad.square(), 1 - BETAS[1]).sqrt() + 1e-8, value=-rate)
    return parts


def count_bigrams(rows: TextRows, vocab_size: int, rank: int) -> Bigrams:
    first, second = token_pairs(rows)
    as_input, as_target = (torch.bincount(ids, minlength=vocab_size) + 0.5 for ids in (first, second))
    kinds = min(vocab_size, MOST_KINDS)
    kind = (as_input + as_target).argsort(descending=True, stable=True).argsort().clamp(max=kinds - 1)
    counts = torch.zeros(kinds * kinds).index_add_(0, kind[first] * kinds + kind[second], torch.ones(len(first)))
    inputs, outputs, bias = (part[kind] for part in fit(counts.view(kinds, kinds), rank))
    inputs, outputs = (torch.nn.functional.pad(part, (0, rank - part.size(1))) for part in (inputs, outputs))
    bias = bias + (as_target / torch.zeros(kinds).index_add(0, kind, as_target)[kind]).log()  # the rare share one

    shares = as_input / as_input.sum()
    mean = shares @ inputs
    size = (shares @ (inputs - mean).square()).sqrt().mean().clamp(min=1e-3)
    bias = bias + outputs @ mean
    return Bigrams((inputs - mean) / size, outputs * size, bias - bias.mean(), shares)
