"""What to train for a given amount of text and time: the model's shape, the batch, and the regularisation.

plan.py asks this for whatever the user left unset. docs/training.md says where these first estimates come from.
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
from shards import Data

MAX_PASSES = 4  # repeated text is about as good as new up to here: Muennighoff et al., arXiv 2305.16264
REGULARISED_PASSES = 24  # with matching weight decay and dropout, a short run gains from this many epochs
SHORT_RUN_STEPS = 750
TOKENS_PER_PARAMETER = 20  # the compute-optimal ratio of Hoffmann et al., arXiv 2203.15556
TIMED_TOKENS_PER_PARAMETER = 3.0  # in the blocks of a model that is as large as its time allows
PARAMETERS_PER_TOKEN = 20.0  # of the text: in the blocks of a model that is as large as its text allows
WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
TIMED_SECONDS = 0.25


def run_length(cfg: TrainingConfig, model: GPT, data: Data | None, is_regularised: bool = False) -> int:
    """Returns the number of steps: from a budget or --max_iters if there is one, or else from the model and data."""
    per_step = cfg.global_batch * model.config.block_size
    if tokens := cfg.train_tokens or (cfg.train_flops or 0) / model.flops_per_token():
        return max(1, int(tokens // per_step))
    tokens = TOKENS_PER_PARAMETER * model.parameter_count()
    if data:
        text = len(data.splits["train"])
        short_run = min(REGULARISED_PASSES * text, SHORT_RUN_STEPS * per_step) if is_regularised else 0
        tokens = min(tokens, max(MAX_PASSES * text, short_run))
    return cfg.max_iters or max(1, min(int(tokens // per_step), cfg.iters_cap or int(tokens)))


def regularisation(passes: float) -> Settings:
    """More passes need more weight decay and dropout. Above eight, the head also shares the embedding table."""
    if passes <= 1:
        return {}
    weight_decay = min(3.0, 0.1 + 0.1 * (passes - 1))
    dropout = min(0.2, max(0.0, 0.07 * math.log2(passes / 4)))
    return {"weight_decay": round(weight_decay, 2), "dropout": round(dropout, 2), "tie_embeddings": passes > 8}


def shape_of_width(width: int) -> Settings:
    """Depth and context grow with the width, so that one number sets the model's size."""
    head_size = 16 if width < 64 else 32 if width < 256 else 64
    context = 64 if width < 96 else 128 if width < 256 else 256 if width < 512 else 512
    return dict(n_embed=width, n_head=width // head_size, n_layer=round(width**0.55 / 4.2), block_size=context)


def batch_tokens(tokens: float) -> float:
    """The best batch grows as the run's tokens to the power 0.38, as nanochat found for Muon."""
    return 1536 * (tokens / 1e6) ** 0.38


def step_seconds(shape: GPTConfig, cfg: TrainingConfig) -> float:
    """Times eager steps of a model that is then thrown away. It runs one micro-batch, and multiplies."""
    device = runtime.pick_device(cfg.device)
    dtype = runtime.training_dtype(cfg.dtype, device)
    hardware = runtime.Runtime(device, dtype, False, False, runtime.loss_rows(device, shape.vocab_size), Ranks())
    with device:
        model = GPT(shape)
    model.loss_chunk, model.recompute = hardware.loss_chunk, cfg.recompute
    optimizer = make_optimizer(model, cfg, hardware.muon_dtype)
    ids = torch.randint(shape.vocab_size, (cfg.batch_size, shape.block_size), device=device)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < TIMED_SECONDS:  # in the first, the libraries set themselves up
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


def choose_shape(
    shape: GPTConfig, cfg: TrainingConfig, given: Settings, flops: float, text: dict[str, int]
) -> Settings:
    """The unset fields of the largest model that `flops` can train and that the text, in tokens by split, can fill."""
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
        if chosen and parameters > min(tokens / TIMED_TOKENS_PER_PARAMETER, PARAMETERS_PER_TOKEN * text["train"]):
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
    """The settings that `choose_shape` gives for this machine, and the FLOPs that each rank does in a second.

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
