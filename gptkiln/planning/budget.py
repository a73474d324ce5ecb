"""The formulas that fit a run to its text and its time. docs/training.md says what their constants were fitted on."""

import math
from dataclasses import replace

import torch

from config import GPTConfig, Settings, TrainingConfig
from gptkiln.corpus.load import Data
from gptkiln.device import memory, meta_model, runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.planning import estimate

MAX_PASSES = 4  # repeated text is about as good as new for this many epochs: Muennighoff et al., arXiv 2305.16264
MAX_REGULARISED_EPOCHS = 24  # with matching weight decay and dropout, a short run gains from this many epochs
MANY_EPOCHS = 24  # beyond these, a run is limited by its text and not by its time
SHORT_RUN_STEPS = 750
MIN_DROPOUT = 0.03  # any less makes no difference to the loss, and takes as much time as more would
TOKENS_PER_PARAMETER = 20  # the compute-optimal ratio of Hoffmann et al., arXiv 2203.15556
# For --train_minutes. These count the parameters in the blocks alone.
TIMED_TOKENS_PER_PARAMETER = 4.0  # the fewest training tokens for each parameter, in a run of one epoch or less
PARAMETERS_PER_TOKEN = 15.0  # the most parameters for each token of the text
SMALL_TEXT = 100_000  # tokens
SMALL_TEXT_CONTEXT = 64
ASSUMED_FLOPS = {"cpu": 5e10, "mps": 1e12, "cuda": 5e13}  # a second. Most Macs have a small GPU, and it uses float32.
WIDTHS = (64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
CONTEXTS = ((96, 64), (256, 128), (512, 256), (math.inf, 512))  # the context for a model that is below each width


def assumed_speed(device: str) -> float:
    """FLOPs per second, for planning before anything has been timed."""
    return ASSUMED_FLOPS.get(runtime.device_for(device), ASSUMED_FLOPS["cuda"])


def training_seconds(minutes: float) -> float:
    """What is left of a budget after starting Python, timing the machine, and evaluating."""
    return max(1.0, 60 * minutes * 0.95 - 4)


def run_length(cfg: TrainingConfig, model: LanguageModel, data: Data | None, is_regularised: bool = False) -> int:
    """Returns the number of steps: from a budget or --max_iters if there is one, or else from the model and data."""
    context = model.config.block_size
    per_step = cfg.global_batch * (data.usual_length(context) if data else context)
    if cfg.train_tokens:
        return max(1, cfg.train_tokens // per_step)
    if cfg.train_flops:
        return max(1, int(cfg.train_flops / estimate.flops_per_token(model) // per_step))
    if cfg.max_iters:
        return cfg.max_iters

    # Further embeddings, such as those of n-grams, are only looked up, so they do not call for a longer run.
    usual_embeddings = sum(each.weight.numel() for each in (model.embed, model.pe) if each is not None)
    parameters = model.parameter_count() - estimate.embedding_parameters(model) + usual_embeddings
    tokens = TOKENS_PER_PARAMETER * parameters
    if data:
        text = data.training_tokens(context)
        tokens = min(tokens, MAX_PASSES * text)
    if data and is_regularised:
        if model.config.tie_embeddings:  # the head counts even so, since tying follows from the length
            parameters += model.embed.weight.numel()
        short_run = min(TOKENS_PER_PARAMETER * parameters, MAX_REGULARISED_EPOCHS * text, SHORT_RUN_STEPS * per_step)
        tokens = max(tokens, short_run)
    steps = max(1, tokens // per_step)
    return min(steps, cfg.iters_cap or steps)


def regularisation(epochs: float) -> Settings:
    """More epochs need more weight decay and dropout. Above eight the head is tied, and above 80 the input is noisy."""
    if epochs <= 1:
        return {}
    is_tied = epochs > 8
    weight_decay = min(6.0, 0.1 * epochs)
    # A tied embedding has a much lower learning rate, so it needs a larger decay to shrink as fast.
    embed_weight_decay = min(1.5, 0.6 * weight_decay) if is_tied else 0.04 * (epochs - 1)
    dropout = min(0.2, 0.06 * math.log2(epochs / 4))
    if dropout < MIN_DROPOUT:
        dropout = 0.0
    return {
        "weight_decay": round(weight_decay, 2),
        "embed_weight_decay": round(embed_weight_decay, 2),
        "dropout": round(dropout, 2),
        "attention_dropout": 0.0 if dropout else None,  # this kind gave a worse loss, and halves a CPU's speed
        "token_noise": round(min(0.25, max(0.0, 0.2 * math.log2(epochs / 80))), 2),
        "tie_embeddings": is_tied,
    }


def rate_for_epochs(epochs: float) -> float:
    """A factor on the learning rate, which is best lower when the text is seen very many times."""
    return max(0.6, min(1.0, MANY_EPOCHS / epochs))


def rate_for_head_start(steps: int) -> float:
    """A factor on the learning rate. A short run has no time to win back what large steps erase of a head start."""
    return min(1.0, (steps / 100) ** 2)


def bigram_buckets(vocab_size: int) -> int:
    """More would hardly lower the loss, and the optimizer updates every row in every step."""
    return min(8 * vocab_size, 65536)


def size_for_width(width: int, head_size: int | None = None, kv_heads: int = 1) -> Settings:
    """Depth, heads and context follow the width, so that one number sets the model's size."""
    wanted = width / (32 if width < 256 else 64)
    heads = [n for n in range(kv_heads, width + 1, kv_heads) if head_size or width % (2 * n) == 0] or [kv_heads]
    context = next(tokens for below, tokens in CONTEXTS if width < below)
    depth = max(1, round((width / 32) ** 0.75))
    return dict(n_embed=width, n_head=min(heads, key=lambda n: abs(n - wanted)), n_layer=depth, block_size=context)


def batch_sequences(config: GPTConfig, flops: float) -> int:
    """The best batch grows as the run's tokens to the power 0.38, as nanochat found for Muon."""
    tokens = flops / estimate.flops_per_token(meta_model.build_on_meta(config))
    return 4 * max(1, round(1536 * (tokens / 1e6) ** 0.38 / config.block_size / 4))


def most_parameters(training_tokens: float, text_tokens: int, has_head_start: bool = False) -> float:
    """How large the blocks should be. Repeated text is worth less, which favours size, but by no more than twice.

    So does a head start, which is worth about as much as twice the tokens.
    """
    repeats = 2 if has_head_start else min(2, max(1, training_tokens / text_tokens))
    return min(training_tokens * repeats / TIMED_TOKENS_PER_PARAMETER, PARAMETERS_PER_TOKEN * text_tokens)


def widest_model(config: GPTConfig, cfg: TrainingConfig, flops: float, text_tokens: int) -> int:
    """Returns the largest of WIDTHS that `flops`, the text and the memory allow."""
    device = runtime.device_for(cfg.device)
    available = memory.memory_for_training(torch.device(device)) if runtime.is_available(device) else math.inf
    widest = WIDTHS[0]
    for width in WIDTHS[1:]:
        model = meta_model.build_on_meta(replace(config, **size_for_width(width), n_kv_head=None, head_size=None))
        tokens = flops / estimate.flops_per_token(model)
        in_blocks = sum(p.numel() for p in model.blocks.parameters()) - estimate.embedding_parameters(model.blocks)
        # Weights, gradients and moments take up to 16 bytes a parameter, and activations need as much again.
        if in_blocks > most_parameters(tokens, text_tokens, cfg.head_start) or 32 * model.parameter_count() > available:
            break
        widest = width
    return widest


def choose_size(
    config: GPTConfig, cfg: TrainingConfig, given: Settings, flops: float, text: dict[str, int]
) -> Settings:
    """Returns the model's size for a timed run, apart from the `given` fields. `text` has each split's tokens."""
    multiple = 2 * (given.get("n_head") or config.n_kv_head or 1)  # RoPE needs heads of an even width
    width = multiple * math.ceil(widest_model(config, cfg, flops, text["train"]) / multiple)
    chosen = size_for_width(given.get("n_embed", width), config.head_size, config.n_kv_head or 1)
    # A small text teaches little about distant words, and a batch of more, shorter sequences is more varied.
    longest = SMALL_TEXT_CONTEXT if text["train"] < SMALL_TEXT else chosen["block_size"]
    chosen["block_size"] = min(longest, max(1, min(text.values()) - 1))
    return {name: value for name, value in chosen.items() if name not in given}


def rate_scale(tokens_per_step: int, steps: int) -> float:
    """The best learning rate rises with the batch size and falls with the run's length, within the range we swept."""
    return min(2.0, min(2.0, (tokens_per_step / 1536) ** 0.3) * (500 / steps) ** 0.3)
