"""The formulas for what to train on a given amount of text and time: model size, batch, steps and regularisation.

plan.py calls these for whatever the user left unset. docs/training.md says what the constants were fitted on.
"""

import contextlib
import math
import time
from dataclasses import replace

import torch

import runtime
from config import GPTConfig, Settings, TrainingConfig
from model import GPT, skeleton
from optim import make_optimizer
from ranks import Ranks
from token_data import Data

MAX_PASSES = 4  # repeated text is about as good as new for this many epochs: Muennighoff et al., arXiv 2305.16264
MAX_REGULARISED_EPOCHS = 24  # with matching weight decay and dropout, a short run gains from this many epochs
SHORT_RUN_STEPS = 750
TOKENS_PER_PARAMETER = 20  # the compute-optimal ratio of Hoffmann et al., arXiv 2203.15556
# For --train_minutes. These count the parameters in the blocks alone.
TIMED_TOKENS_PER_PARAMETER = 4.0  # the fewest training tokens for each parameter, in a run of one epoch or less
PARAMETERS_PER_TOKEN = 30.0  # the most parameters for each token of the text
WIDTHS = (64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
TIMED_SECONDS = 0.25  # how long a candidate model is timed for


def run_length(cfg: TrainingConfig, model: GPT, data: Data | None, is_regularised: bool = False) -> int:
    """Returns the number of steps: from a budget or --max_iters if there is one, or else from the model and data."""
    per_step = cfg.global_batch * model.config.block_size
    if tokens := cfg.train_tokens or (cfg.train_flops or 0) / model.flops_per_token():
        return max(1, int(tokens // per_step))
    tokens = TOKENS_PER_PARAMETER * model.parameter_count()
    if data:
        text = len(data.splits["train"])
        short_run = min(MAX_REGULARISED_EPOCHS * text, SHORT_RUN_STEPS * per_step) if is_regularised else 0
        tokens = min(tokens, max(MAX_PASSES * text, short_run))
    return cfg.max_iters or max(1, min(int(tokens // per_step), cfg.iters_cap or int(tokens)))


def regularisation(epochs: float) -> Settings:
    """More epochs need more weight decay and dropout. Above eight, the head also shares the embedding's weights."""
    if epochs <= 1:
        return {}
    is_tied = epochs > 8
    weight_decay = min(3.0, 0.1 * epochs)
    # A tied embedding has a much lower learning rate, so it needs a larger decay to shrink as fast.
    embed_weight_decay = 0.6 * weight_decay if is_tied else 0.04 * (epochs - 1)
    dropout = min(0.2, max(0.0, 0.06 * math.log2(epochs / 4)))
    return {
        "weight_decay": round(weight_decay, 2),
        "embed_weight_decay": round(embed_weight_decay, 2),
        "dropout": round(dropout, 2),
        "attention_dropout": 0.0 if dropout else None,  # this kind gave a worse loss, and halves a CPU's speed
        "tie_embeddings": is_tied,
    }


def shape_of_width(width: int) -> Settings:
    """Depth and context grow with the width, so that one number sets the model's size."""
    head_size = 32 if width < 256 else 64
    context = 64 if width < 96 else 128 if width < 256 else 256 if width < 512 else 512
    depth = max(1, round((width / 32) ** 0.75))
    return dict(n_embed=width, n_head=max(1, width // head_size), n_layer=depth, block_size=context)


def batch_tokens(tokens: float) -> float:
    """The best batch grows as the run's tokens to the power 0.38, as nanochat found for Muon."""
    return 1536 * (tokens / 1e6) ** 0.38


def step_seconds(shape: GPTConfig, cfg: TrainingConfig) -> float:
    """Times a micro-batch on a throwaway model, and multiplies that by the gradient accumulation steps."""
    device = runtime.pick_device(cfg.device)
    dtype = runtime.training_dtype(cfg.dtype, device)
    hardware = runtime.Runtime(device, dtype, False, False, runtime.loss_rows(device, shape.vocab_size), Ranks())
    with device:
        model = GPT(shape)
    model.loss_chunk, model.recompute = hardware.loss_chunk, cfg.recompute
    optimizer = make_optimizer(model, cfg, hardware.muon_dtype)
    ids = torch.randint(shape.vocab_size, (cfg.batch_size, shape.block_size), device=device)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < TIMED_SECONDS:  # the first step is a warm-up
        start = time.perf_counter()
        with hardware.autocast():
            _, loss = model(ids, ids, loss_only=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        runtime.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:]) * cfg.gradient_accumulation_steps


def block_parameters(shape: GPTConfig) -> int:
    return sum(p.numel() for p in skeleton(shape).blocks.parameters())


def most_parameters(training_tokens: float, text_tokens: int) -> float:
    """How large the blocks should be. Once the text repeats, time is better spent on size than on more epochs."""
    epochs = training_tokens / text_tokens
    return min(training_tokens * max(1, epochs) / TIMED_TOKENS_PER_PARAMETER, PARAMETERS_PER_TOKEN * text_tokens)


def choose_shape(
    shape: GPTConfig, cfg: TrainingConfig, given: Settings, flops: float, text: dict[str, int]
) -> Settings:
    """Returns the size and batch of the largest model that `flops` and the text allow, apart from `given` fields.

    `text` has the number of tokens in each split.
    """
    chosen: Settings = {}
    for width in WIDTHS:
        free = shape_of_width(given.get("n_embed", width))
        free["block_size"] = min(free["block_size"], max(1, min(text.values()) - 1))
        free = {name: value for name, value in free.items() if name not in given}
        if "n_embed" in free and not shape.head_size:  # RoPE needs heads of an even width
            pair = 2 * given.get("n_head", 1)
            free["n_embed"] = pair * math.ceil(width / pair)
        if "n_head" in free and "n_kv_head" in given:
            free["n_head"] = math.lcm(max(1, free["n_head"]), given["n_kv_head"])
        candidate = replace(shape, **free)
        if not candidate.head_size and (not candidate.n_head or candidate.n_embed % (2 * candidate.n_head)):
            continue
        tokens, parameters = flops / skeleton(candidate).flops_per_token(), block_parameters(candidate)
        if chosen and parameters > most_parameters(tokens, text["train"]):
            break
        chosen = free
        if not given.keys() & {"batch_size", "target_batch", "gradient_accumulation_steps"}:
            chosen["batch_size"] = 4 * max(1, round(batch_tokens(tokens) / candidate.block_size / 4))
    return chosen


def flops_per_second(shape: GPTConfig, cfg: TrainingConfig) -> float:
    """Measures this machine's speed on a model of this shape. A batch that does not fit in memory is halved."""
    while True:
        with contextlib.suppress(torch.OutOfMemoryError) if cfg.batch_size > 1 else contextlib.nullcontext():
            seconds = step_seconds(shape, replace(cfg, gradient_accumulation_steps=1))
            return skeleton(shape).flops_per_token() * shape.block_size * cfg.batch_size / seconds
        cfg = replace(cfg, batch_size=cfg.batch_size // 2)


def fit_to_time(
    shape: GPTConfig, cfg: TrainingConfig, given: Settings, seconds: float, text: dict[str, int], ranks: Ranks
) -> tuple[Settings, float]:
    """Returns what `choose_shape` gives for this machine, and the FLOPs that each rank does in a second.

    Larger models use a machine better, so it times the model that it chose and then chooses once more.
    """
    speed, chosen = 5e10 if runtime.device_for(cfg.device) == "cpu" else 2e13, None
    for _ in range(2):
        before, chosen = chosen, choose_shape(shape, cfg, given, speed * seconds * ranks.size, text)
        if chosen != before:
            timed_shape = replace(shape, **{name: value for name, value in chosen.items() if name != "batch_size"})
            measured = flops_per_second(timed_shape, replace(cfg, batch_size=chosen.get("batch_size", cfg.batch_size)))
            speed = ranks.minimum(int(measured))[0]
    return chosen or {}, speed
