"""A head start: initial weights that already do the two things on which a new model spends its first hundreds of steps.

**Which token follows which** is counted in the training split. The embedding and the head start as a low-rank model of
those counts, so the logits are a bigram model's.

**Copying** takes two attention heads, an induction circuit (Olsson et al., arXiv 2209.11895). In "Mr Darcy ... Mr":

1. In layer 0, one head looks one token back, and notes at "Darcy" that the previous token was "Mr".
2. In layer 1, one head at the second "Mr" looks for a place whose previous token is "Mr", and copies its "Darcy".
3. The output head raises the logit of whichever token was copied.

The parts communicate through ranges of channels in the residual stream, which `Channels` names. Everything else keeps
model.py's initial values, the architecture does not change, and every weight then trains as usual.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from config import GPTConfig, UserError
from dataset import Batch, TextRows
from gptkiln.device import runtime
from gptkiln.weights.bigrams import Bigrams, count_bigrams
from model import GPT, IGNORE, rope_frequencies

CONSTANT = 0.7  # the constant channel, over the root of the width. The others have a standard deviation of about 1.
STREAM_SCALE = 3.0  # of the whole residual stream. A large one keeps the first updates from erasing what it holds.
TIED_STREAM_SCALE = 0.3  # the same when the embedding is also the head
PROJECTION_SCALE = 2.0  # of the two heads' queries, keys and values, which is large for the same reason
LOOK_BACK_SCORE = 23.0  # the first head's attention score for the previous token
MATCH_SCORE = 9.6  # the second head's score for a token that follows the same token
COPY_LOGITS = (1.5, 3.0, 5.0)  # what a copied token may gain. The text chooses: code repeats itself more than prose.
MIN_COPY_STRENGTH = 0.5  # a working circuit copies 0.85 of the tokens or more, and a broken one almost none
MAX_BIGRAM_CHANNELS = 96
TRIAL_TOKENS = 1024  # on which COPY_LOGITS are tried


class Channels:
    """What each channel of the residual stream holds at the start. Channel 0 is the same constant for every token.

    A token's "code" is a short vector that tells it from the other tokens.
    """

    def __init__(self, config: GPTConfig) -> None:
        key = config.head_width // 2
        code = max(key, min(config.head_width, config.n_embed // 4))
        self.own = torch.arange(1, 1 + code)  # this token's code
        self.previous = torch.arange(1 + code, 1 + code + key)  # the first channels of the previous token's code
        self.copied = torch.arange(1 + code + key, 1 + 2 * code + key)  # the code of the token that was copied
        first_free = 1 + 2 * code + key
        self.bigrams = torch.arange(first_free, max(first_free, config.n_embed))[:MAX_BIGRAM_CHANNELS]


def refusal(reason: str) -> UserError:
    return UserError(f"this model cannot have a head start, since {reason}.\nTrain it with --head_start False.")


def check_config(config: GPTConfig) -> None:
    """Raises a UserError unless this is the default architecture, and large enough to hold the circuit."""
    for name, needed in {"init": "zero", "norm": "rmsnorm", "positions": "rope", "qk_norm": True}.items():
        if getattr(config, name) != needed:
            raise refusal(f"that needs --{name} {needed}")
    if config.n_layer < 2 or 0 in config.layers_without_rope:
        raise refusal("that needs two layers, with RoPE in the first")
    if config.head_width < 16 or config.head_width % 4:
        raise refusal("that needs heads whose width is a multiple of 4, and at least 16")
    if len(Channels(config).bigrams) < 4:
        raise refusal(f"--n_embed {config.n_embed} is too narrow for heads of width {config.head_width}")
    if min(config.block_size, config.sliding_window or 16) < 16:
        raise refusal("that needs a context of at least 16 tokens")


def check_initial_weights(model: GPT) -> None:
    """Raises a UserError if an edit has changed a weight that the head start would overwrite."""
    config = model.config
    width = config.n_embed
    std = 0.5 / math.sqrt(width)
    query_width = config.n_head * config.head_width
    key_width = config.kv_heads * config.head_width
    # Each weight's shape, and its root mean square
    expected: dict[str, tuple[tuple[int, ...], float]] = {
        "embed.weight": ((config.vocab_size, width), 0.02 if config.tie_embeddings else 1),
        "head.weight": ((config.vocab_size, width), 0.02 if config.tie_embeddings else 0),
        "final_norm.weight": ((width,), 1),
    }
    for layer in (0, 1):
        expected |= {
            f"blocks.{layer}.attn.q.weight": ((query_width, width), std),
            f"blocks.{layer}.attn.k.weight": ((key_width, width), std),
            f"blocks.{layer}.attn.v.weight": ((key_width, width), std),
            f"blocks.{layer}.attn.out.weight": ((width, query_width), 0),
            f"blocks.{layer}.attn.q_norm.weight": ((config.head_width,), 1),
            f"blocks.{layer}.attn.k_norm.weight": ((config.head_width,), 1),
        }
    weights = model.state_dict()
    for name, (shape, size) in expected.items():
        if name not in weights or weights[name].shape != shape or abs(rms(weights[name]) - size) > 0.2 * size:
            raise refusal(f"model.py has changed {name}, which it would overwrite")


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
    attention.v.weight[torch.arange(len(source)), source] = PROJECTION_SCALE
    attention.out.weight[target, torch.arange(len(source))] = gain / PROJECTION_SCALE
    channels = torch.cat([pairs, pairs + width // 2])
    for norm in (attention.q_norm, attention.k_norm):  # each gives a vector of length gain x sqrt(width)
        norm.weight[channels] = math.sqrt(score / math.sqrt(width))
    return channels


def write_circuit(model: Any, channels: Channels, stream_sizes: list[float], copy_gain: float) -> None:
    """`stream_sizes` has the stream's root mean square before each of the two layers, which their norms divide by."""
    first = model.blocks[0].attn
    second = model.blocks[1].attn
    width = model.config.head_width
    key = channels.own[: len(channels.previous)]

    # Looking back needs positions alone. The query and the key read the constant, so RoPE is all that tells keys apart.
    # The key starts rotated one position ahead, and so agrees with the query when it is one position behind.
    fast = torch.arange(max(4, width // 8))
    write_head(first, fast, LOOK_BACK_SCORE, key, channels.previous, stream_sizes[0])
    angles = rope_frequencies(model.config, torch.device("cpu"))[fast]
    first.q.weight[fast, 0] = PROJECTION_SCALE / 2
    first.k.weight[fast, 0] = PROJECTION_SCALE / 2 * angles.cos()
    first.k.weight[fast + width // 2, 0] = PROJECTION_SCALE / 2 * angles.sin()

    # Matching needs no positions, so it uses the pairs that RoPE rotates most slowly.
    slow_pairs = torch.arange(width // 4, width // 2)
    slow = write_head(second, slow_pairs, MATCH_SCORE, channels.own, channels.copied, stream_sizes[1] * copy_gain)
    second.q.weight[slow, key] = PROJECTION_SCALE
    second.k.weight[slow, channels.previous] = PROJECTION_SCALE


def token_codes(random: Tensor, bigrams: Bigrams, key_width: int) -> Tensor:
    """Half of a code is random, and half says what tends to follow the token, so that similar tokens partly match."""
    width = random.size(1)
    similar = F.pad(bigrams.inputs, (0, width))[:, :width]
    code = random + F.normalize(similar / (bigrams.shares @ similar.square() + 1e-9).sqrt()) * width**0.5
    parts = (code - bigrams.shares @ code).tensor_split([key_width], dim=1)
    return torch.cat([F.normalize(part) * part.size(1) ** 0.5 for part in parts], 1)


def write_weights(model: Any, channels: Channels, bigrams: Bigrams) -> tuple[Tensor, Any]:
    """Returns the weight that reads the copied channels, and its values that raise a copied token by one logit."""
    config = model.config
    is_tied = config.tie_embeddings
    constant = CONSTANT * config.n_embed**0.5
    scale = TIED_STREAM_SCALE if is_tied else STREAM_SCALE

    embedding = model.embed.weight / rms(model.embed.weight)
    code = token_codes(embedding[:, channels.own], bigrams, len(channels.previous))
    embedding[:, 0] = constant
    embedding[:, channels.own] = code
    embedding[:, channels.previous] = 0
    embedding[:, channels.copied] = code if is_tied else 0
    embedding[:, channels.bigrams] = bigrams.inputs
    model.embed.weight.copy_(scale * embedding)

    # For a tied head to read a copied code, the embedding has the code there too. The copy must outweigh that.
    copy_gain = 4.0 if is_tied else 1.0
    # What each head adds to the stream's squared length. The second writes an average of codes, which is shorter.
    from_first = len(channels.previous)
    from_second = 0.4 * len(channels.copied) * copy_gain**2
    at_start = bigrams.shares @ embedding.square().sum(1)
    stream_sizes = [
        scale * math.sqrt((at_start + added) / config.n_embed) for added in (0, from_first, from_first + from_second)
    ]
    write_circuit(model, channels, stream_sizes, copy_gain)

    undo_norm = stream_sizes[2] / scale
    if is_tied:  # one matrix cannot say both what follows a token and what it follows, so the head only copies
        model.final_norm.weight.zero_()
        return model.final_norm.weight, undo_norm / (scale * copy_gain * len(channels.own))
    model.head.weight[:, 0] = bigrams.bias * undo_norm / constant
    model.head.weight[:, channels.bigrams] = bigrams.outputs * undo_norm
    return model.head.weight, code * undo_norm / len(channels.own)


def copy_strength(model: GPT, channels: Channels, bigrams: Bigrams) -> float:
    """Runs the model on some tokens and then on the same again, and measures how well the circuit copies them.

    It returns the share of the repeated tokens at which the copied channels are nearest to the right token's code.
    """
    config = model.config
    length = min(config.block_size, config.sliding_window or config.block_size, 64) // 2
    ids = bigrams.shares.argsort(descending=True, stable=True)[:length]  # the commonest tokens, each once
    stream = []
    with model.blocks[1].register_forward_hook(lambda block, inputs, output: stream.append(output)):
        model.hidden(ids.repeat(2)[None])
    embedded = model.embed.weight[ids]
    copied = stream[0][0, len(ids) : -1, channels.copied] - embedded[:-1, channels.copied]
    nearest = (copied @ embedded[:, channels.own].T).argmax(1)
    return (nearest == torch.arange(1, len(ids))).float().mean().item()


@torch.no_grad()
def give(model: GPT, rows: TextRows) -> None:
    """Writes the head start into a new model on the CPU. Raises a UserError if it does not work in this model."""
    check_config(model.config)
    check_initial_weights(model)
    channels = Channels(model.config)
    bigrams = count_bigrams(rows, model.config.vocab_size, len(channels.bigrams))
    weight, one_logit = write_weights(model, channels, bigrams)

    batch = Batch(*torch.from_numpy(rows.shuffled(0, 0, max(1, TRIAL_TOKENS // rows.length)))[..., :TRIAL_TOKENS])
    is_target = batch.targets != IGNORE
    with runtime.evaluating(model):
        if copy_strength(model, channels, bigrams) < MIN_COPY_STRENGTH:
            raise refusal("its attention does not copy tokens with those weights, as the unedited model.py does")
        losses = {}
        hidden = None
        for logits in COPY_LOGITS:
            weight[..., channels.copied] = logits * one_logit
            if hidden is None or weight is not model.head.weight:  # one pass is enough if only the head changes
                hidden = model.hidden(batch.inputs, batch.positions)
            losses[logits] = F.cross_entropy(model.logits(hidden[is_target][None])[0], batch.targets[is_target]).item()
    best = min(losses, key=losses.__getitem__)
    weight[..., channels.copied] = best * one_logit
    if not losses[best] < math.log(model.config.vocab_size):
        raise refusal("it then predicts this text no better than a random guess")
