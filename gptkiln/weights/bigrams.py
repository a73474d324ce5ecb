"""Fits a low-rank bigram model, which predicts each token from the token before it, to the training data.

head_start.py initialises a new model's embedding and output head from this bigram model. The cost is bounded for any
corpus: only a sample of the tokens is counted, and in a large vocabulary the rarest tokens share one class.

Shapes: V is the size of the vocabulary, and N is the number of token classes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dataset import TextRows
from model import IGNORE

MAX_COUNTED_TOKENS = 2**21  # the maximum number of training tokens that are counted
MAX_TOKEN_CLASSES = 4096  # the maximum number of token classes; each frequent token has its own, and the rest share one
DISCOUNT = 0.75  # subtracted from each bigram's count and given to unseen bigrams, as in Kneser-Ney smoothing
ADAM_STEPS = 10
ADAM_LR = 0.2
ADAM_BETAS = (0.5, 0.8)


@dataclass
class Bigrams:
    """A low-rank bigram model, in which the logits after token `a` are `outputs @ inputs[a] + bias`.

    Over the tokens of the text, the columns of `inputs` have a mean of 0 and, on average, a standard deviation of 1.
    """

    inputs: Tensor  # (V, rank)
    outputs: Tensor  # (V, rank)
    bias: Tensor  # (V,)
    frequencies: Tensor  # (V,): each token's relative frequency in the text


def token_pairs(sequences: TextRows) -> tuple[Tensor, Tensor]:
    """Returns a sample of bigrams as two tensors: the input tokens, and the target token that follows each of them.

    The sequences are sampled as in training, so that the datasets of a mixture keep their proportions.
    """
    sequence_count = max(1, min(len(sequences), MAX_COUNTED_TOKENS // sequences.length))
    inputs, targets = sequences.shuffled(0, 0, sequence_count)[:2]  # with seed 0, from the first sequence on
    return torch.from_numpy(inputs[targets != IGNORE]), torch.from_numpy(targets[targets != IGNORE].astype(np.int64))


def fit(counts: Tensor, rank: int) -> list[Tensor]:
    """Fits the `inputs`, `outputs` and `bias` of a bigram model to (N, N) counts, and overwrites `counts`.

    `counts[a, b]` is the number of times that class `b` follows class `a`.
    """
    seen = counts.clamp(max=1)
    # Kneser-Ney's continuation probability is a token's probability after a token that it has never followed.
    continuation_probs = (seen.sum(0) + 0.5) / (seen.sum() + 0.5 * len(seen))
    discounted_mass = DISCOUNT * seen.sum(1, keepdim=True) + 1e-3
    counts.sub_(seen, alpha=DISCOUNT).addcmul_(discounted_mass, continuation_probs)
    totals = counts.sum(1, keepdim=True)

    # The initial values come from an SVD of log(smoothed count / count that smoothing alone would give). The SVD is
    # weighted, so that frequent tokens matter more.
    row_weights, column_weights = ((x / totals.mean()) ** 0.35 for x in (totals, counts.sum(0)[:, None]))
    log_ratios = (
        torch.div(counts, discounted_mass, out=seen)
        .div_(continuation_probs)
        .log_()
        .mul_(row_weights)
        .mul_(column_weights.T)
    )
    left, singular_values, right = torch.svd_lowrank(log_ratios, min(rank, len(counts)), niter=1)
    params = [
        left * singular_values.sqrt() / row_weights,
        right * singular_values.sqrt() / column_weights,
        continuation_probs.log(),
    ]

    # Then Adam lowers the cross-entropy itself. Each step sees the whole table, and so the whole text.
    inputs, outputs, bias = params
    exp_avgs, exp_avg_sqs = ([torch.zeros_like(param) for param in params] for _ in range(2))
    for step in range(1, ADAM_STEPS + 1):
        grads = [torch.zeros_like(param) for param in params]
        # 128 rows of the table fit a CPU's cache.
        for chunk in (slice(start, start + 128) for start in range(0, len(counts), 128)):
            logit_grads = (
                torch.addmm(bias, inputs[chunk], outputs.T).softmax(-1).mul_(totals[chunk]).sub_(counts[chunk])
            )
            grads[0][chunk] = logit_grads @ outputs
            grads[1].addmm_(logit_grads.T, inputs[chunk])
            grads[2] += logit_grads.sum(0)
        lr = ADAM_LR * min(1, 2 * (1 - (step - 1) / ADAM_STEPS))  # constant, and then decaying linearly
        step_size = lr * (1 - ADAM_BETAS[1] ** step) ** 0.5 / (1 - ADAM_BETAS[0] ** step)
        for param, grad, exp_avg, exp_avg_sq in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
            exp_avg.lerp_(grad, 1 - ADAM_BETAS[0])
            param.addcdiv_(exp_avg, exp_avg_sq.lerp_(grad.square(), 1 - ADAM_BETAS[1]).sqrt() + 1e-8, value=-step_size)
    return params


def count_bigrams(sequences: TextRows, vocab_size: int, rank: int) -> Bigrams:
    """Counts the bigrams in a sample of the training sequences, and returns a model of this rank that fits them."""
    input_ids, target_ids = token_pairs(sequences)
    input_counts, target_counts = (torch.bincount(ids, minlength=vocab_size) + 0.5 for ids in (input_ids, target_ids))
    class_count = min(vocab_size, MAX_TOKEN_CLASSES)
    class_of = (input_counts + target_counts).argsort(descending=True, stable=True).argsort().clamp(max=class_count - 1)
    flat_indices = class_of[input_ids] * class_count + class_of[target_ids]
    counts = torch.zeros(class_count * class_count).index_add_(0, flat_indices, torch.ones(len(input_ids)))
    inputs, outputs, bias = (param[class_of] for param in fit(counts.view(class_count, class_count), rank))
    inputs, outputs = (torch.nn.functional.pad(param, (0, rank - param.size(1))) for param in (inputs, outputs))
    # The rare tokens divide the probability of their shared class in proportion to their counts.
    bias = bias + (target_counts / torch.zeros(class_count).index_add(0, class_of, target_counts)[class_of]).log()

    frequencies = input_counts / input_counts.sum()
    mean = frequencies @ inputs
    std = (frequencies @ (inputs - mean).square()).sqrt().mean().clamp(min=1e-3)
    bias = bias + outputs @ mean
    return Bigrams((inputs - mean) / std, outputs * std, bias - bias.mean(), frequencies)
