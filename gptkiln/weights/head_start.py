"""A head start: initial weights that already do the two things on which a new model spends its first hundreds of steps.

**Which token follows which** is counted in the training split. The embedding and the head start as a low-rank model of
those counts, so the logits are a bigram model's.

**Copying** takes two attention heads, an induction circuit (Olsson et al., arXiv 2209.11895). In "Mr Darcy ... Mr":

1. In layer 0, one head looks one token back, and notes at "Darcy" that the previous token was "Mr".
2. In layer 1, one head at the second "Mr" looks for a place whose previous token is "Mr", and copies its "Darcy".
3. The head raises the logit of whichever token was copied.

The parts talk through runs of channels in the residual stream, which `Channels` names. All else keeps model.py's
initial values, the model stays a stock Qwen3, and every weight then trains as usual.
"""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from config import GPTConfig
from dataset import Batch, TextRows
from gptkiln.common.messages import say
from gptkiln.device import runtime
from gptkiln.weights.bigrams import Bigrams, count_bigrams
from model import GPT, IGNORE, rope_frequencies

CONSTANT = 0.7  # the constant channel, over the root of the width. The others have a standard deviation of about 1.
STREAM, TIED_STREAM = 3.0, 0.3  # the scale of the whole stream. A large one keeps the first updates from erasing it.
READING = 2.0  # the scale of the two heads' queries, keys and values, for the same reason
LOOKING_SCORE, MATCHING_SCORE = 23.0, 9.6  # attention's score for the very token that each head looks for
COPY_LOGITS = (1.5, 3.0, 5.0)  # what a copied token may gain. The text chooses: code repeats itself more than prose.
MOST_COUNT_CHANNELS = 96


class Channels:
    """What each channel of the residual stream holds at the start. Channel 0 is the same constant for every token."""

    def __init__(self, config: GPTConfig) -> None:
        key = config.head_width // 2
        code = max(key, min(config.head_width, config.n_embed // 4))
        self.own = torch.arange(1, 1 + code)  # a code that tells this token from the others
        self.previous = torch.arange(1 + code, 1 + code + key)  # the start of the previous token's code
        self.copied = torch.arange(1 + code + key, 1 + 2 * code + key)  # the code of the token that was copied
        self.first_free = 1 + 2 * code + key
        self.counts = torch.arange(self.first_free, max(self.first_free, config.n_embed))[:MOST_COUNT_CHANNELS]


def has_room(config: GPTConfig) -> bool:
    """Whether this is the default architecture, and large enough."""
    is_default = (config.init, config.norm, config.positions, config.qk_norm) == ("zero", "rmsnorm", "rope", True)
    has_two_layers = config.n_layer >= 2 and 0 not in config.layers_without_rope
    is_wide = config.head_width >= 16 and config.head_width % 4 == 0 and len(Channels(config).counts) >= 4
    return is_default and has_two_layers and is_wide and min(config.block_size, config.sliding_window or 16) >= 16


def is_as_drawn(model: GPT) -> bool:
    """Whether the weights that would be replaced are those of the unedited model.py. An edit of their start holds."""
    config, weights = model.config, model.state_dict()
    width, head, std = config.n_embed, config.head_width, 0.5 / math.sqrt(config.n_embed)
    table, queries, keys = (config.vocab_size, width), (config.n_head * head, width), (config.kv_heads * head, width)
    # Each one's shape, and the root of its mean square
    expected: dict[str, tuple[tuple[int, ...], float]] = {"final_norm.weight": ((width,), 1)}
    expected["embed.weight"] = table, 0.02 if config.tie_embeddings else 1
    expected["head.weight"] = table, 0.02 if config.tie_embeddings else 0
    in_attention = dict(q=(queries, std), k=(keys, std), v=(keys, std), out=(queries[::-1], 0))
    for name, drawn in (in_attention | dict.fromkeys(["q_norm", "k_norm"], ((head,), 1))).items():
        expected |= {f"blocks.{layer}.attn.{name}.weight": drawn for layer in (0, 1)}
    return all(
        name in weights and weights[name].shape == shape and abs(rms(weights[name]) - size) <= 0.2 * size
        for name, (shape, size) in expected.items()
    )


def rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def write_head(attention: Any, pairs: Tensor, score: float, source: Tensor, target: Tensor, gain: float) -> Tensor:
    """Clears a layer's first head, and has it carry the `source` channels of the token that it attends to to `target`.

    Its queries and keys are to use these of RoPE's `pairs` of channels, and to give `score` where they agree. Returns
    the channels of those pairs.
    """
    width = attention.q_norm.weight.numel()
    for projection in (attention.q, attention.k, attention.v):
        projection.weight[:width] = 0
    attention.v.weight[torch.arange(len(source)), source] = READING
    attention.out.weight[target, torch.arange(len(source))] = gain / READING
    channels = torch.cat([pairs, pairs + width // 2])
    for norm in (attention.q_norm, attention.k_norm):  # each gives a vector of length gain x sqrt(width)
        norm.weight[channels] = math.sqrt(score / math.sqrt(width))
    return channels


def write_circuit(model: Any, at: Channels, sizes: list[float], copy_gain: float) -> None:
    """`sizes` has the stream's root mean square before each of the two layers, which their norms divide it by."""
    first, second = (block.attn for block in list(model.blocks)[:2])
    width, key = model.config.head_width, at.own[: len(at.previous)]

    # Looking back needs positions alone. The query and the key read the constant, so RoPE is all that tells keys apart.
    # The key starts turned one position ahead, and so agrees with the query when it is one position behind.
    fast = torch.arange(max(4, width // 8))
    write_head(first, fast, LOOKING_SCORE, key, at.previous, sizes[0])
    turn = rope_frequencies(model.config, torch.device("cpu"))[fast]
    first.q.weight[fast, 0] = READING / 2
    first.k.weight[fast, 0], first.k.weight[fast + width // 2, 0] = READING / 2 * turn.cos(), READING / 2 * turn.sin()

    # Matching needs no positions, so it uses the pairs that RoPE turns most slowly.
    slow = write_head(
        second, torch.arange(width // 4, width // 2), MATCHING_SCORE, at.own, at.copied, sizes[1] * copy_gain
    )
    second.q.weight[slow, key] = second.k.weight[slow, at.previous] = READING


def write_weights(model: Any, at: Channels, bigrams: Bigrams) -> tuple[Tensor, Any]:
    """Returns the weight through which a copied token gains, and the values there that make its gain one logit."""
    config, is_tied = model.config, model.config.tie_embeddings
    table, shares = model.embed.weight / rms(model.embed.weight), bigrams.shares
    # Half of a code is random, and half says what tends to follow the token, so that similar tokens partly match.
    similar = F.pad(bigrams.inputs, (0, len(at.own)))[:, : len(at.own)]
    code = table[:, at.own] + F.normalize(similar / (shares @ similar.square() + 1e-9).sqrt()) * len(at.own) ** 0.5
    parts = (code - shares @ code).tensor_split([len(at.previous)], dim=1)
    code = torch.cat([F.normalize(part) * part.size(1) ** 0.5 for part in parts], 1)

    constant, scale = CONSTANT * config.n_embed**0.5, TIED_STREAM if is_tied else STREAM
    table[:, 0], table[:, at.own], table[:, at.previous] = constant, code, 0
    table[:, at.copied], table[:, at.counts] = code * is_tied, bigrams.inputs
    model.embed.weight.copy_(scale * table)
    # For a tied head to read a copied code, the table has the code there too. The copy must outweigh that.
    copy_gain = 4.0 if is_tied else 1.0
    added = [
        0,
        len(at.previous),
        len(at.previous) + 0.4 * len(at.copied) * copy_gain**2,
    ]  # an average of codes is shorter
    sizes = [scale * math.sqrt((shares @ table.square().sum(1) + energy) / config.n_embed) for energy in added]
    write_circuit(model, at, sizes, copy_gain)

    unnormed = sizes[2] / scale  # undoes the final norm
    if is_tied:  # one table cannot say both what follows a token and what it follows, so the head only copies
        model.final_norm.weight.zero_()
        return model.final_norm.weight, unnormed / (scale * copy_gain * len(at.own))
    model.head.weight[:, 0] = bigrams.bias * unnormed / constant
    model.head.weight[:, at.counts] = bigrams.outputs * unnormed
    return model.head.weight, code * unnormed / len(at.own)


@torch.no_grad()
def give(model: GPT, rows: TextRows) -> bool:
    """Writes the head start into a new model on the CPU. Returns False, and changes nothing, if it does not suit it."""
    if not (has_room(model.config) and is_as_drawn(model)):
        say("no head start, since model.py or the settings give this model other layers or initial weights")
        return False
    at, later_block = Channels(model.config), re.compile(r"blocks\.(?![01]\.)")
    drawn = {name: x.clone() for name, x in model.state_dict().items() if not later_block.match(name)}
    batch = Batch(*torch.from_numpy(rows.shuffled(0, 0, max(1, 1024 // rows.length)))[..., :1024])

    def loss(hidden: Tensor) -> float:
        scored = batch.targets != IGNORE
        return F.cross_entropy(model.logits(hidden[scored][None])[0], batch.targets[scored]).item()

    weight, one_logit = write_weights(model, at, count_bigrams(rows, model.config.vocab_size, len(at.counts)))
    with runtime.evaluating(model):
        losses, hidden = {}, None
        for logits in COPY_LOGITS:
            weight[..., at.copied] = logits * one_logit
            if hidden is None or weight is not model.head.weight:  # one pass serves, if only the head changes
                hidden = model.hidden(batch.inputs, batch.positions)
            losses[logits] = loss(hidden)
        best = min(losses, key=losses.__getitem__)
        weight[..., at.copied] = best * one_logit
    if not losses[best] < math.log(model.config.vocab_size):
        say("no head start, since this model predicts the text no better with one")
        model.load_state_dict(drawn, strict=False)
        return False
    return True
