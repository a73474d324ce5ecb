"""The "head start": an initialisation that gives a new model two skills that otherwise take hundreds of steps.

**Bigram statistics** are counted in the training split. The embedding and the output head are initialised as a low-rank
model of those counts, so the initial logits are a bigram model's.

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

# The constant channel's value is this times sqrt(n_embed). The other channels have a standard deviation of about 1.
CONSTANT_CHANNEL_SCALE = 0.7
# Multiplies the whole residual stream. A large scale keeps the first updates from erasing the stream's contents.
STREAM_SCALE = 3.0
TIED_STREAM_SCALE = 0.3  # replaces STREAM_SCALE when the embedding is tied to the output head
# The size of the two heads' query, key and value weights, which is also large in order to survive the first updates.
PROJECTION_SCALE = 2.0
LOOK_BACK_SCORE = 23.0  # the first head's attention score for the previous token
MATCH_SCORE = 9.6  # the second head's attention score for a position whose previous token is the current token
# Candidates for how much a copied token's logit rises. The candidate with the lowest loss on the training text is used,
# since code repeats itself more than prose does.
COPY_LOGIT_BOOSTS = (1.5, 3.0, 5.0)
MIN_COPY_ACCURACY = 0.5  # a working circuit copies 0.85 of the tokens or more, and a broken one almost none
MAX_BIGRAM_CHANNELS = 96
CALIBRATION_TOKENS = 1024  # the number of training tokens on which COPY_LOGIT_BOOSTS are compared


class Channels:
    """What each channel of the residual stream holds at the start. Channel 0 is the same constant for every token.

    A token's "code" is a short vector that identifies the token. Each attribute is a tensor of channel indices.
    """

    def __init__(self, config: GPTConfig) -> None:
        key_width = config.head_width // 2
        code_width = max(key_width, min(config.head_width, config.n_embed // 4))
        self.current = torch.arange(1, 1 + code_width)  # the current token's code
        self.previous = torch.arange(
            1 + code_width, 1 + code_width + key_width
        )  # the first channels of the previous token's code
        self.copied = torch.arange(
            1 + code_width + key_width, 1 + 2 * code_width + key_width
        )  # the code of the token that was copied
        first_free = 1 + 2 * code_width + key_width
        self.bigrams = torch.arange(first_free, max(first_free, config.n_embed))[:MAX_BIGRAM_CHANNELS]


def unsupported_model(reason: str) -> UserError:
    return UserError(f"this model cannot have a head start, since {reason}.\nTrain it with --head_start False.")


def check_config(config: GPTConfig) -> None:
    """Raises a UserError unless this is the default architecture, and large enough to hold the circuit."""
    for name, needed in {"init": "zero", "norm": "rmsnorm", "positions": "rope", "qk_norm": True}.items():
        if getattr(config, name) != needed:
            raise unsupported_model(f"that needs --{name} {needed}")
    if config.n_layer < 2 or 0 in config.layers_without_rope:
        raise unsupported_model("that needs two layers, with RoPE in the first")
    if config.head_width < 16 or config.head_width % 4:
        raise unsupported_model("that needs heads whose width is a multiple of 4, and at least 16")
    if len(Channels(config).bigrams) < 4:
        raise unsupported_model(f"--n_embed {config.n_embed} is too narrow for heads of width {config.head_width}")
    if min(config.block_size, config.sliding_window or 16) < 16:
        raise unsupported_model("that needs a context of at least 16 tokens")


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
    for name, (shape, expected_rms) in expected.items():
        if (
            name not in weights
            or weights[name].shape != shape
            or abs(rms(weights[name]) - expected_rms) > 0.2 * expected_rms
        ):
            raise unsupported_model(f"model.py has changed {name}, which it would overwrite")


def rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def init_attention_head(
    attention: Any, rope_pairs: Tensor, score: float, source: Tensor, target: Tensor, gain: float
) -> Tensor:
    """Makes a layer's first head copy the attended token's `source` channels to the `target` channels, times `gain`.

    The head's query and key weights are zeroed, for the caller to fill in. `rope_pairs` has the indices of the channel
    pairs, each rotated together by RoPE, that the queries and keys will use. The QK norms are set so that a query and a
    key that are parallel get the attention score `score`. Returns the indices of both channels of all those pairs.
    """
    width = attention.q_norm.weight.numel()
    for projection in (attention.q, attention.k, attention.v):
        projection.weight[:width] = 0
    attention.v.weight[torch.arange(len(source)), source] = PROJECTION_SCALE
    attention.out.weight[target, torch.arange(len(source))] = gain / PROJECTION_SCALE
    channels = torch.cat([rope_pairs, rope_pairs + width // 2])
    # Each norm outputs a vector whose length is its weight x sqrt(width).
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight[channels] = math.sqrt(score / math.sqrt(width))
    return channels


def init_induction_circuit(model: Any, channels: Channels, stream_rms: list[float], copy_gain: float) -> None:
    """Initialises the previous-token head in layer 0 and the copying head in layer 1.

    `stream_rms` has the residual stream's root mean square before each layer, which the layer's norm divides by.
    """
    look_back = model.blocks[0].attn
    copying = model.blocks[1].attn
    width = model.config.head_width
    key_channels = channels.current[: len(channels.previous)]

    # Attending to the previous token depends only on position. The query and the key both read the constant channel, so
    # only RoPE tells keys apart. The key is rotated one position ahead in advance, so it is parallel to the query when
    # its token is one position behind the query's.
    fast_pairs = torch.arange(max(4, width // 8))
    init_attention_head(look_back, fast_pairs, LOOK_BACK_SCORE, key_channels, channels.previous, stream_rms[0])
    angles = rope_frequencies(model.config, torch.device("cpu"))[fast_pairs]
    look_back.q.weight[fast_pairs, 0] = PROJECTION_SCALE / 2
    look_back.k.weight[fast_pairs, 0] = PROJECTION_SCALE / 2 * angles.cos()
    look_back.k.weight[fast_pairs + width // 2, 0] = PROJECTION_SCALE / 2 * angles.sin()

    # Matching tokens must not depend on position, so it uses the channel pairs that RoPE rotates most slowly.
    slow_pairs = torch.arange(width // 4, width // 2)
    slow_channels = init_attention_head(
        copying, slow_pairs, MATCH_SCORE, channels.current, channels.copied, stream_rms[1] * copy_gain
    )
    copying.q.weight[slow_channels, key_channels] = PROJECTION_SCALE
    copying.k.weight[slow_channels, channels.previous] = PROJECTION_SCALE


def token_codes(random_vectors: Tensor, bigrams: Bigrams, key_width: int) -> Tensor:
    """Returns a code for each token, whose first `key_width` channels are normalised separately from the rest.

    A code is the sum of a random vector and the token's bigram features, so that similar tokens partly match.
    """
    width = random_vectors.size(1)
    bigram_features = F.pad(bigrams.inputs, (0, width))[:, :width]
    code = (
        random_vectors
        + F.normalize(bigram_features / (bigrams.frequencies @ bigram_features.square() + 1e-9).sqrt()) * width**0.5
    )
    parts = (code - bigrams.frequencies @ code).tensor_split([key_width], dim=1)
    return torch.cat([F.normalize(part) * part.size(1) ** 0.5 for part in parts], 1)


def init_weights(model: Any, channels: Channels, bigrams: Bigrams) -> tuple[Tensor, Any]:
    """Initialises the embedding, the induction circuit and the output head, apart from the strength of copying.

    Returns the weight that turns the `copied` channels into logits, and the values for those channels of that weight
    which raise a copied token's logit by 1.
    """
    config = model.config
    is_tied = config.tie_embeddings
    constant = CONSTANT_CHANNEL_SCALE * config.n_embed**0.5
    scale = TIED_STREAM_SCALE if is_tied else STREAM_SCALE

    embedding = model.embed.weight / rms(model.embed.weight)
    code = token_codes(embedding[:, channels.current], bigrams, len(channels.previous))
    embedding[:, 0] = constant
    embedding[:, channels.current] = code
    embedding[:, channels.previous] = 0
    embedding[:, channels.copied] = code if is_tied else 0
    embedding[:, channels.bigrams] = bigrams.inputs
    model.embed.weight.copy_(scale * embedding)

    # A tied output head can read the `copied` channels only if the embedding has each token's code in those channels
    # too. The copied code must then outweigh the current token's code.
    copy_gain = 4.0 if is_tied else 1.0
    # These are what each attention head adds to the stream's squared norm. The copying head writes an average of codes,
    # which is shorter than a single code.
    from_look_back = len(channels.previous)
    from_copying = 0.4 * len(channels.copied) * copy_gain**2
    from_embedding = bigrams.frequencies @ embedding.square().sum(1)
    stream_rms = [
        scale * math.sqrt((from_embedding + added) / config.n_embed)
        for added in (0, from_look_back, from_look_back + from_copying)
    ]
    init_induction_circuit(model, channels, stream_rms, copy_gain)

    undo_norm = stream_rms[2] / scale
    # A tied matrix cannot hold both the input and the output factors of the bigram model, so the output head only
    # copies.
    if is_tied:
        model.final_norm.weight.zero_()
        return model.final_norm.weight, undo_norm / (scale * copy_gain * len(channels.current))
    model.head.weight[:, 0] = bigrams.bias * undo_norm / constant
    model.head.weight[:, channels.bigrams] = bigrams.outputs * undo_norm
    return model.head.weight, code * undo_norm / len(channels.current)


def copy_accuracy(model: GPT, channels: Channels, bigrams: Bigrams) -> float:
    """Runs the model on a sequence that is repeated twice, and measures how well the circuit copies.

    Returns the fraction of the repeat's positions at which the `copied` channels are nearest to the next token's code.
    """
    config = model.config
    length = min(config.block_size, config.sliding_window or config.block_size, 64) // 2
    ids = bigrams.frequencies.argsort(descending=True, stable=True)[:length]  # the commonest tokens, each once
    stream = []
    with model.blocks[1].register_forward_hook(lambda block, inputs, output: stream.append(output)):
        model.hidden(ids.repeat(2)[None])
    embedded = model.embed.weight[ids]
    copied = stream[0][0, len(ids) : -1, channels.copied] - embedded[:-1, channels.copied]
    nearest = (copied @ embedded[:, channels.current].T).argmax(1)
    return (nearest == torch.arange(1, len(ids))).float().mean().item()


@torch.no_grad()
def initialize(model: GPT, sequences: TextRows) -> None:
    """Applies the head start to a new model on the CPU. Raises a UserError if it does not work in this model."""
    check_config(model.config)
    check_initial_weights(model)
    channels = Channels(model.config)
    bigrams = count_bigrams(sequences, model.config.vocab_size, len(channels.bigrams))
    copy_readout, unit_boost = init_weights(model, channels, bigrams)
    copy_attention = getattr(model, "copy_attn", None)
    if copy_attention is not None:  # it starts with no effect, or a copied token's logit would be raised twice
        copy_attention.value_norm.weight.zero_()

    sample = sequences.shuffled(0, 0, max(1, CALIBRATION_TOKENS // sequences.length))  # with seed 0, from the start
    batch = Batch(*torch.from_numpy(sample)[..., :CALIBRATION_TOKENS])
    is_target = batch.targets != IGNORE
    with runtime.evaluating(model):
        if copy_accuracy(model, channels, bigrams) < MIN_COPY_ACCURACY:
            raise unsupported_model(
                "its attention does not copy tokens with those weights, as the unedited model.py does"
            )
        losses = {}
        hidden = None
        for boost in COPY_LOGIT_BOOSTS:
            copy_readout[..., channels.copied] = boost * unit_boost
            # The hidden states can be reused if only the output head changes.
            if hidden is None or copy_readout is not model.head.weight:
                hidden = model.hidden(batch.inputs, batch.positions)
            losses[boost] = F.cross_entropy(model.logits(hidden[is_target][None])[0], batch.targets[is_target]).item()
    best_boost = min(losses, key=losses.__getitem__)
    copy_readout[..., channels.copied] = best_boost * unit_boost
    if not losses[best_boost] < math.log(model.config.vocab_size):
        raise unsupported_model("it then predicts this text no better than a random guess")
