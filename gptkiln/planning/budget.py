"""Formulas that choose a run's length, model size, batch size and regularisation from its data and its time budget.

A "timed run" is a run with --train_minutes. A "head start" (--head_start) initialises a new model so that it already
predicts the training text's bigrams and copies from its context. docs/training.md lists the experiments that the
constants were fitted on.
"""

import math
from dataclasses import replace

import torch

from config import GPTConfig, Settings, TrainingConfig
from gptkiln.corpus.load import Data
from gptkiln.device import memory, meta_model, runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.planning import estimate

MAX_EPOCHS = 4  # repeated text is about as good as new for this many epochs: Muennighoff et al., arXiv 2305.16264
MAX_REGULARISED_EPOCHS = 24  # with matching weight decay and dropout, a short run gains from this many epochs
MANY_EPOCHS = 24  # beyond this many epochs, the amount of text limits a run more than its time does
SHORT_RUN_STEPS = 750  # a run is extended beyond MAX_EPOCHS epochs only up to this many steps
MAX_NGRAM_EPOCHS = 1.25  # with more epochs than these, an n-gram embedding overfits
MIN_DROPOUT = 0.03  # a lower dropout does not change the loss, but slows training as much as a higher one
LARGE_MODEL_DROPOUT = 0.1  # the least dropout of a large model on a small text that repeats
MAX_RATE_SCALE = 2.0  # the highest automatic rate_scale, which is the top of the range that it was fitted on
TOKENS_PER_PARAMETER = 20  # the compute-optimal ratio of Hoffmann et al., arXiv 2203.15556
# Limits on the model size of a timed run. They count only the parameters in the transformer blocks.
TIMED_TOKENS_PER_PARAMETER = 4.0  # the fewest training tokens for each parameter, in a run of one epoch or less
MAX_PARAMETERS_PER_TOKEN = 15.0  # the most parameters for each token of the text
SMALL_TEXT_TOKENS = 100_000  # tokens
SMALL_TEXT_CONTEXT = 64
# FLOPs per second. The value for "mps" is low, since most Macs have a small GPU, which trains in float32.
ASSUMED_FLOPS = {"cpu": 5e10, "mps": 1e12, "cuda": 5e13}
WIDTHS = (64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
# Each entry is (width limit, context length). A model gets the context of the first limit that its width is below.
CONTEXT_BY_WIDTH = ((96, 64), (256, 128), (512, 256), (math.inf, 512))


def assumed_speed(device: str) -> float:
    """FLOPs per second, for planning before anything has been timed."""
    return ASSUMED_FLOPS.get(runtime.device_for(device), ASSUMED_FLOPS["cuda"])


def training_seconds(minutes: float) -> float:
    """Returns the seconds of a time budget that remain after starting Python, measuring the speed and evaluating."""
    return max(1.0, 60 * minutes * 0.95 - 4)


def run_length(cfg: TrainingConfig, model: LanguageModel, data: Data | None, is_regularised: bool = False) -> int:
    """Returns the number of training steps.

    It comes from --train_tokens, --train_flops or --max_iters if one is set, and otherwise from the sizes of the model
    and the data. `is_regularised` says that weight decay and dropout will be raised to match the number of epochs,
    which allows more epochs.
    """
    context = model.config.block_size
    # `usual_length` is the sequence length of most batches. It is below the context if only a few conversations are
    # long.
    tokens_per_step = cfg.global_batch * (data.usual_length(context) if data else context)
    if cfg.train_tokens:
        return max(1, cfg.train_tokens // tokens_per_step)
    if cfg.train_flops:
        return max(1, int(cfg.train_flops / estimate.flops_per_token(model) // tokens_per_step))
    if cfg.max_iters:
        return cfg.max_iters

    # Count only the token and position (`pe`) embeddings. Extra tables, such as n-gram embeddings, are only looked up,
    # so they do not call for a longer run.
    standard_embeddings = sum(each.weight.numel() for each in (model.embed, model.pe) if each is not None)
    parameters = model.parameter_count() - estimate.embedding_parameters(model) + standard_embeddings
    tokens = TOKENS_PER_PARAMETER * parameters
    if data:
        epoch_tokens = data.training_tokens(context)
        tokens = min(tokens, MAX_EPOCHS * epoch_tokens)
    if data and is_regularised:
        # Count a tied head as if it were untied, since `regularisation` decides on tying from the run's length.
        if model.config.tie_embeddings:
            parameters += model.embed.weight.numel()
        short_run = min(
            TOKENS_PER_PARAMETER * parameters, MAX_REGULARISED_EPOCHS * epoch_tokens, SHORT_RUN_STEPS * tokens_per_step
        )
        tokens = max(tokens, short_run)
    steps = max(1, tokens // tokens_per_step)
    return min(steps, cfg.iters_cap or steps)


def needs_early_dropout(config: GPTConfig, data: Data | None, epochs: float) -> bool:
    """Whether the model is so large for its text that it would begin to learn it by heart in this many epochs."""
    if not data or epochs <= 3 or config.n_embed < 512:
        return False
    blocks = meta_model.build_on_meta(config).blocks
    return sum(p.numel() for p in blocks.parameters()) > 4 * data.training_tokens(config.block_size)


def regularisation(epochs: float, early_dropout: bool = False) -> Settings:
    """Returns the regularisation settings for a run of this many epochs.

    Weight decay and dropout grow with the epochs. Above 8 epochs, the LM head is tied to the token embedding. Above 80,
    some input tokens are replaced with random ones (`token_noise`). `early_dropout` raises the dropout to at least
    LARGE_MODEL_DROPOUT.
    """
    if epochs <= 1:
        return {}
    is_tied = epochs > 8
    weight_decay = min(6.0, 0.1 * epochs)
    # A tied embedding has a much lower learning rate, so it needs a larger decay to shrink as fast.
    embed_weight_decay = min(1.5, 0.6 * weight_decay) if is_tied else 0.04 * (epochs - 1)
    dropout = min(0.2, 0.06 * math.log2(epochs / 4))
    if early_dropout:
        dropout = max(dropout, LARGE_MODEL_DROPOUT)
    if dropout < MIN_DROPOUT:
        dropout = 0.0
    return {
        "weight_decay": round(weight_decay, 2),
        "embed_weight_decay": round(embed_weight_decay, 2),
        "dropout": round(dropout, 2),
        # Attention dropout stays off: it gives a worse loss, and halves the training speed on a CPU.
        "attention_dropout": 0.0 if dropout else None,
        "token_noise": round(min(0.25, max(0.0, 0.2 * math.log2(epochs / 80))), 2),
        "tie_embeddings": is_tied,
    }


def rate_for_epochs(epochs: float) -> float:
    """Returns a learning-rate multiplier, which is below 1 for a run of very many epochs."""
    return max(0.6, min(1.0, MANY_EPOCHS / epochs))


def rate_for_width(width: int, steps: int, epochs: float) -> float:
    """Returns a learning-rate multiplier, from 1 to 2, which is above 1 for a model narrower than 384.

    A narrow model learns best at a higher rate, but only in a run of over 500 steps and under 2 epochs. A shorter run
    gains nothing from it. On repeated text it is worse, since the regularisation was fitted at the usual rate.
    """
    return max(1.0, min(2.0, math.sqrt(384 / width), steps / 500, 2 / epochs))


def rate_for_head_start(steps: int) -> float:
    """Returns a learning-rate multiplier for a run with --head_start.

    Large updates erase what the initial weights already predict, and a short run has no time to learn it again.
    """
    return min(1.0, (steps / 100) ** 2)


def ngram_buckets(vocab_size: int) -> int:
    """Returns the number of rows in the hashed n-gram embedding.

    More rows lower the loss, since fewer n-grams then share one. They cost memory and disk space, and also time if
    the gradient is dense.
    """
    return min(128 * vocab_size, 2**18)


def size_for_width(width: int, head_size: int | None = None, kv_heads: int = 1) -> Settings:
    """Returns the depth, the number of heads and the context length that go with a model width."""
    ideal_heads = width / (32 if width < 256 else 64)
    valid_heads = [n for n in range(kv_heads, width + 1, kv_heads) if head_size or width % (2 * n) == 0] or [kv_heads]
    context = next(tokens for width_limit, tokens in CONTEXT_BY_WIDTH if width < width_limit)
    depth = max(1, round((width / 32) ** 0.75))
    return dict(
        n_embed=width, n_head=min(valid_heads, key=lambda n: abs(n - ideal_heads)), n_layer=depth, block_size=context
    )


def batch_sequences(config: GPTConfig, flops: float) -> int:
    """Returns the global batch size, in sequences, for a run that has this many FLOPs to spend.

    The best batch size grows as the run's tokens to the power 0.38, as nanochat found for Muon.
    """
    tokens = flops / estimate.flops_per_token(meta_model.build_on_meta(config))
    return 4 * max(1, round(1536 * (tokens / 1e6) ** 0.38 / config.block_size / 4))


def most_parameters(training_tokens: float, text_tokens: int, has_head_start: bool = False) -> float:
    """Returns the most parameters that the transformer blocks of a timed run should have.

    Repeated text is worth less than new text, so a run of several epochs is better spent on a model up to twice as
    large. --head_start also doubles the limit, since it is worth about as much as training on twice the tokens.
    """
    size_factor = 2 if has_head_start else min(2, max(1, training_tokens / text_tokens))
    return min(training_tokens * size_factor / TIMED_TOKENS_PER_PARAMETER, MAX_PARAMETERS_PER_TOKEN * text_tokens)


def widest_model(config: GPTConfig, cfg: TrainingConfig, flops: float, text_tokens: int) -> int:
    """Returns the largest of WIDTHS that `flops`, the text and the memory allow."""
    device = runtime.device_for(cfg.device)
    available = memory.memory_for_training(torch.device(device)) if runtime.is_available(device) else math.inf
    widest = WIDTHS[0]
    for width in WIDTHS[1:]:
        model = meta_model.build_on_meta(replace(config, **size_for_width(width), n_kv_head=None, head_size=None))
        tokens = flops / estimate.flops_per_token(model)
        block_parameters = sum(p.numel() for p in model.blocks.parameters())
        block_parameters -= estimate.embedding_parameters(model.blocks)
        # Weights, gradients and moments take up to 16 bytes a parameter, and activations need as much again.
        if (
            block_parameters > most_parameters(tokens, text_tokens, cfg.head_start)
            or 32 * model.parameter_count() > available
        ):
            break
        widest = width
    return widest


def choose_size(
    config: GPTConfig, cfg: TrainingConfig, given: Settings, flops: float, split_tokens: dict[str, int]
) -> Settings:
    """Returns the size settings for a timed run, except those that the user or a preset has already set in `given`.

    `split_tokens` is the number of tokens in each split of the data.
    """
    multiple = 2 * (given.get("n_head") or config.n_kv_head or 1)  # RoPE needs heads of an even width
    width = multiple * math.ceil(widest_model(config, cfg, flops, split_tokens["train"]) / multiple)
    chosen = size_for_width(given.get("n_embed", width), config.head_size, config.n_kv_head or 1)
    # A small text teaches little about distant words, and a batch of more, shorter sequences is more varied.
    longest = SMALL_TEXT_CONTEXT if split_tokens["train"] < SMALL_TEXT_TOKENS else chosen["block_size"]
    chosen["block_size"] = min(longest, max(1, min(split_tokens.values()) - 1))
    return {name: value for name, value in chosen.items() if name not in given}


def rate_scale(tokens_per_step: int, steps: int) -> float:
    """Returns a learning-rate multiplier that rises with the batch size and falls with the number of steps.

    The batch's factor is capped, so that it stays within the range that the formula was fitted on.
    """
    return min(2.0, (tokens_per_step / 1536) ** 0.3) * (500 / steps) ** 0.3
