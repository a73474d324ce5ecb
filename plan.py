"""From the command line to a run that is known to make sense: its data, starting point, batch and length.

The request is never changed. Each step of planning returns new settings, with more of what was unset worked out.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import budget
import dataset
import estimate
import flags
import lora
import packing
import pretrained
import runtime
import settings
import shards
import stock
from budget import MAX_PASSES
from checkpoint import Saved
from config import BLOCKS, GPTConfig, Settings, TrainingConfig, check_ranges, check_shape
from messages import UserError, say
from mixing import mixture
from model import GPT
from optim import rate_scale
from options import TrainOptions
from plan_tuning import new_adapter, outline, with_conversations
from request import Request, Resumed, read_request, run_of
from runtime import Ranks
from shards import Data
from tokenizer import from_size

TOKENS_PER_PARAMETER = 20  # the compute-optimal ratio of Hoffmann et al., arXiv 2203.15556
REGULARISED_PASSES = 24  # with weight decay and dropout to match, a short run gains from as many as this
SHORT_RUN_STEPS = 750
SET_UP_SECONDS = 4  # of --train_minutes, for starting Python, timing the machine and the first evaluation
FEW_STEPS = 30
EVALUATIONS = 4  # the fewest in a run, unless eval_interval is given


@dataclass
class Plan:
    """What will be run. Every setting has its value, and nothing changes them."""

    shape: GPTConfig
    cfg: TrainingConfig
    data: Data | None  # only a dry run does without
    start: Saved | None  # weights to resume or to fine-tune
    resumed: Resumed | None
    derived: list[str]  # the settings that were worked out, not given
    asked: Mapping[str, Any] = field(default_factory=dict)  # the settings that were given, as they were given
    minutes: float | None = None  # the budget of a new run that was given one
    adapter: lora.Adapter | None = None


def data_path(cfg: TrainingConfig, given: Settings, resumed: Resumed | None, dry_run: bool) -> Path | None:
    if resumed and "data" not in given:
        # Where it was; else where it is if it moved along with the run; else under data/ by the same name.
        was = Path(resumed.settings["data"] or "")
        places = (was, run_of(resumed.path) / str(resumed.training.get("data_from_run")), Path("data") / was.name)
        if found := next((place for place in places if place.exists()), None):
            return found
        raise UserError(f"the run's data is no longer at {was}; say where it is with --data")
    if cfg.data:
        return shards.find_data(cfg.data)
    return shards.last_prepared() if dry_run else dataset.default_data()


def open_set(path: Path, cfg: TrainingConfig, given: Settings, start: Saved | None, resumed: Resumed | None) -> Data:
    tokenizer = None
    if resumed and start:
        tokenizer = start.tokenizer
    elif cfg.tokenizer == "none":
        if "vocab_size" not in given:
            raise UserError("--tokenizer none needs --vocab_size, to say how many ids there are")
        tokenizer = from_size(given["vocab_size"])
    elif cfg.tokenizer and not shards.is_prepared(path):
        tokenizer = shards.known_tokenizer(cfg.tokenizer) or pretrained.load_tokenizer(cfg.tokenizer)
    elif cfg.tokenizer:
        raise UserError(f"{path} has its own tokenizer; give --tokenizer to prepare.py instead")
    data = shards.open_data(path, tokenizer if not shards.is_prepared(path) else None, cfg.token_dtype)
    if start and cfg.init_from and not resumed:
        data.check_tokenizer(start.tokenizer, cfg.init_from, may_grow=True)
    return data


def read_mix(items: list[str]) -> dict[Path, float]:
    weights = {}
    for item in items:
        name, equals, weight = item.rpartition("=")
        if not equals or not 0 < flags.convert("mix", float, weight) < 1e12:
            raise UserError(f"--mix {item} needs a weight above 0, as in --mix data/books=3 --mix data/code=1")
        weights[Path(os.path.abspath(shards.find_data(name)))] = float(weight)
    if len(weights) < len(items):
        raise UserError("--mix names a set twice; give each once, with its whole weight")
    return weights


def with_data(cfg: TrainingConfig, request: Request, dry_run: bool, ranks: Ranks) -> tuple[TrainingConfig, Data | None]:
    """The settings with the data's full path, and the data. Only a dry run may have none."""
    given, start, resumed = request.given, request.start, request.resumed
    if cfg.mix:
        weights = read_mix(cfg.mix)
        sets = [open_set(path, cfg, given, start, resumed) for path in weights]
        data: Data = mixture(sets, list(weights.values()))
        cfg = replace(cfg, mix=[f"{path}={weight}" for path, weight in weights.items()])
    else:
        with ranks.leader_first():
            path = data_path(cfg, given, resumed, dry_run)
        if not path:
            return cfg, None
        data = open_set(path, cfg, given, start, resumed)
        cfg = replace(cfg, data=os.path.abspath(data.path))
    if start and start.tokenizer.chat_template and not data.chat_sets and start.tokenizer.extends(data.tokenizer):
        data.tokenizer = start.tokenizer  # so that plain text does not take the model's template and markers away
    if resumed and not (
        data.fingerprint == resumed.training.get("data_fingerprint")
        and data.checksum.matches(resumed.training.get("data_checksum"))
    ):
        again = ""
        if origin := resumed.training.get("data_origin"):
            again = f"\nThe same text gives it again, with: {shards.prepare_command(origin, out=f'{data.path}-old')}"
        raise UserError(
            f"{data.path} is not the data that this run trained on; "
            f"correct --data, or start anew with --init_from{again}"
        )
    return cfg, data


def micro_batches(cfg: TrainingConfig, ranks: int, at_most: int) -> list[int]:
    """The micro-batch sizes that keep the global batch, largest first."""
    share = cfg.global_batch // ranks
    return [size for size in range(min(share, at_most), 0, -1) if share % size == 0]


def with_micro_batch(cfg: TrainingConfig, ranks: int, size: int) -> TrainingConfig:
    return replace(cfg, batch_size=size, gradient_accumulation_steps=cfg.global_batch // ranks // size)


def split_batch(cfg: TrainingConfig, ranks: int, size: int) -> None:
    """`with_micro_batch`, in place."""
    vars(cfg).update(vars(with_micro_batch(cfg, ranks, size)))


def with_batch(cfg: TrainingConfig, ranks: int, fixed: Settings) -> TrainingConfig:
    """The micro-batch and the accumulation give way to the global batch, unless they are among the `fixed` settings."""
    product = cfg.batch_size * cfg.gradient_accumulation_steps * ranks
    cfg = replace(cfg, target_batch=cfg.target_batch or product)
    if cfg.global_batch % (ranks * fixed.get("batch_size", 1)):
        raise UserError(
            f"a global batch of {cfg.target_batch} does not divide into micro-batches of {cfg.batch_size} "
            f"on {ranks} rank(s); change --batch_size or --target_batch"
        )
    if "gradient_accumulation_steps" in fixed and cfg.target_batch != product:
        raise UserError(
            f"--target_batch is {cfg.target_batch}, but --gradient_accumulation_steps makes it {product}; give one"
        )
    check_ranges(vars(cfg))
    cfg = with_micro_batch(cfg, ranks, micro_batches(cfg, ranks, cfg.batch_size)[0])
    return replace(cfg, eval_sequences=cfg.eval_sequences or cfg.eval_iters * cfg.batch_size)


def within_memory(cfg: TrainingConfig, model: GPT, ranks: int, given: Settings) -> TrainingConfig:
    """On an accelerator, if by the estimate the planned micro-batch would not fit, accumulates smaller ones.

    If not even one sequence would, it turns on activation checkpointing. Whatever the user gave stays as it is.
    """
    name = runtime.device_for(cfg.device)
    if name == "cpu" or cfg.fit_batch or not runtime.is_available(name):
        return cfg
    device = runtime.pick_device(name)
    dtype: Any = (
        str(runtime.training_dtype("auto", device)).removeprefix("torch.") if cfg.dtype == "auto" else cfg.dtype
    )
    room = runtime.memory_for_training(device) - estimate.state_bytes(model, cfg)

    def fits(cfg: TrainingConfig, size: int) -> bool:
        return estimate.activation_bytes(model, replace(cfg, device=name, dtype=dtype), size) <= room

    if not fits(cfg, 1) and "recompute" not in given and room > 0:
        say(f"to fit the memory of {name}, activations are recomputed in the backward pass")
        cfg = replace(cfg, recompute=True)
    if given.keys() & {"batch_size", "gradient_accumulation_steps"}:
        return cfg
    if (size := next((n for n in micro_batches(cfg, ranks, cfg.batch_size) if fits(cfg, n)), 1)) < cfg.batch_size:
        say(f"to fit the memory of {name}, each micro-batch is {size} sequence(s); the global batch is unchanged")
    return with_micro_batch(cfg, ranks, size)


def run_length(cfg: TrainingConfig, model: GPT, data: Data | None, is_regularised: bool = False) -> int:
    per_step = cfg.global_batch * model.config.block_size
    if tokens := cfg.train_tokens or (cfg.train_flops or 0) / model.flops_per_token():
        return max(1, int(tokens // per_step))
    tokens = TOKENS_PER_PARAMETER * model.parameter_count()
    if data:
        text = len(data.splits["train"])
        short_run = min(REGULARISED_PASSES * text, SHORT_RUN_STEPS * per_step) if is_regularised else 0
        tokens = min(tokens, max(MAX_PASSES * text, short_run))
    return cfg.max_iters or max(1, min(int(tokens // per_step), cfg.iters_cap or int(tokens)))


def with_fields(shape: GPTConfig, cfg: TrainingConfig, values: Settings) -> tuple[GPTConfig, TrainingConfig]:
    return flags.build(GPTConfig, vars(shape) | values), flags.build(TrainingConfig, vars(cfg) | values)


def with_time_budget(
    shape: GPTConfig, cfg: TrainingConfig, request: Request, data: Data, ranks: Ranks
) -> tuple[GPTConfig, TrainingConfig]:
    """Turns --train_minutes into a shape, a batch and a budget of FLOPs. The clock corrects the length as it runs."""
    seconds = max(1.0, 60 * (cfg.train_minutes or 0) * 0.95 - SET_UP_SECONDS)
    text = {split: len(tokens) for split, tokens in data.splits.items()}
    if request.start:  # its shape is settled, and may be too large to build a second time, so one block is timed
        speed = budget.flops_per_second(
            replace(shape, n_layer=1, vocab_size=64), replace(cfg, batch_size=min(cfg.batch_size, 4))
        )
        return shape, replace(cfg, train_minutes=None, train_flops=ranks.minimum(int(speed))[0] * seconds * ranks.size)
    fixed = request.chosen | ({"block_size": shape.block_size} if data.chat_sets else {})
    chosen, speed = budget.fit_to_time(shape, cfg, fixed, seconds, text, ranks)
    if cfg.optimizer == "muon":
        decay_to_zero = {"schedule": "wsd", "decay_fraction": 0.7, "min_lr": 0.0}
        chosen |= {name: value for name, value in decay_to_zero.items() if name not in request.chosen}
    shape, cfg = with_fields(shape, cfg, chosen | {"train_minutes": None, "train_flops": speed * seconds * ranks.size})
    if "batch_size" in chosen:
        cfg = replace(cfg, batch_size=math.ceil(cfg.batch_size / ranks.size))
    check_shape(shape)
    return shape, cfg


def with_schedule(cfg: TrainingConfig, steps: int, warmup_is_fixed: bool) -> TrainingConfig:
    warmup = cfg.warmup_iters
    if warmup and cfg.max_iters and not warmup_is_fixed:
        warmup = warmup * steps // cfg.max_iters  # a budget has replaced a preset's length
    decay_end = steps if cfg.lr_decay_iters is None or cfg.lr_decay_iters == cfg.max_iters else cfg.lr_decay_iters
    min_lr = cfg.learning_rate / 20 if cfg.min_lr is None else cfg.min_lr
    if min_lr > cfg.learning_rate:
        raise UserError(f"--min_lr {min_lr:g} is above --learning_rate {cfg.learning_rate:g}; lower it")

    end = min(steps, decay_end)
    block = max(BLOCKS, key=lambda block: getattr(cfg, f"{block}_alpha"))
    alpha = max(1.0, getattr(cfg, f"{block}_alpha"))
    if warmup is None:
        warmup = int(min(0.02, 0.5 / alpha) * end)
    elif not warmup_is_fixed:
        warmup = min(warmup, int(0.5 / alpha * end))
    if cfg.decay_lr and warmup * alpha > end:
        times = f" times --{block}_alpha {alpha:g}" if alpha > 1 else ""
        ending = "--max_iters" if end == steps else "--lr_decay_iters"
        raise UserError(f"--warmup_iters {warmup}{times} passes the end at {ending} {end}; shorten the warm-up")
    cfg = replace(cfg, max_iters=steps, train_tokens=None, train_flops=None, train_minutes=None)
    return replace(cfg, warmup_iters=warmup, lr_decay_iters=decay_end, min_lr=min_lr)


def memory_advice(cfg: TrainingConfig, ranks: int) -> str:
    if cfg.batch_size == 1:
        return "try --recompute, a smaller --loss_chunk or --block_size, or a smaller model"
    half = with_micro_batch(cfg, ranks, micro_batches(cfg, ranks, cfg.batch_size // 2)[0])
    smaller = f"--batch_size {half.batch_size} --gradient_accumulation_steps {half.gradient_accumulation_steps}"
    return f"the same global batch fits in less with {smaller}, or use --batch_size auto"


def check_memory(model: GPT, cfg: TrainingConfig, ranks: int) -> None:
    """Refuses only what is sure not to fit, before any of it is allocated."""
    needed, total = estimate.state_bytes(model, cfg), runtime.total_memory(runtime.pick_device(cfg.device))
    if needed > total:
        sizes = f"{needed / 1e9:,.0f} GB, and {cfg.device} has {total / 1e9:.0f}"
        raise UserError(f"the weights and optimizer need {sizes}; make the model smaller")
    if not cfg.fit_batch and estimate.activation_bytes(model, cfg, cfg.batch_size) > 3 * total:
        raise UserError(f"a micro-batch is far beyond the memory of {cfg.device}; {memory_advice(cfg, ranks)}")


def with_vocabulary(shape: GPTConfig, data: Data, vocab_size: int | None, start: Saved | None) -> GPTConfig:
    data.check_sample()
    if not start:
        shape = replace(shape, vocab_size=settings.padded(vocab_size or data.tokenizer.vocab_size))
    elif shape.vocab_size < data.tokenizer.vocab_size and data.tokenizer.extends(start.tokenizer):
        shape = replace(shape, vocab_size=data.tokenizer.vocab_size)  # for the chat markers
    if shape.vocab_size < data.tokenizer.vocab_size:
        raise UserError(f"--vocab_size is below the {data.tokenizer.vocab_size:,} of {data.path}; leave it out")
    return shape


def say_changes(saved: Settings, now: Settings) -> None:
    def shown(value: object) -> object:
        return float(f"{value:.6g}") if isinstance(value, float) else value

    names = [name for name in saved if saved[name] != now[name] and name not in ("out_dir", "eval_interval")]
    if changes := [f"{name} {shown(saved[name])} -> {shown(now[name])}" for name in names]:
        say(f"changed from the saved run: {', '.join(changes)}")


def choices(shape: GPTConfig, cfg: TrainingConfig, minutes: float | None) -> str:
    regularisation = (
        f"weight decay {cfg.weight_decay:g}, dropout {shape.dropout:g}" + ", tied tables" * shape.tie_embeddings
    )
    if not minutes:
        return f"for so many passes over the text: {regularisation}"
    return (
        f"for {minutes:g} minutes on this machine: {shape.n_layer} layers, width {shape.n_embed}, "
        f"context {shape.block_size}, batch {cfg.global_batch}, {regularisation}, and as many steps as fit"
    )


def make_plan(options: TrainOptions, flagged: Settings, ranks: Ranks) -> Plan:
    flagged = {name: value for name, value in flagged.items() if name not in vars(options)}
    if options.switch_iters is not None:
        say("warning: --switch_iters does nothing")
    request = read_request(options, flagged)
    given, start, resumed = request.given, request.start, request.resumed
    if given.get("device", "auto") == "auto" and ranks.rank == 0 and (why := runtime.why_gpu_is_unusable()):
        say(f"warning: {why}")

    shape, cfg = flags.build(GPTConfig, request.settings), flags.build(TrainingConfig, request.settings)
    check_shape(shape)
    if not options.dry_run:
        runtime.pick_device(cfg.device)

    # What follows from the data, and from a budget of time
    cfg, data = with_data(cfg, request, options.dry_run, ranks)
    if data:
        shape = with_vocabulary(shape, data, given.get("vocab_size"), start)
        if data.chat_sets and not resumed:
            shape, cfg = with_conversations(shape, cfg, request, data)
        if cfg.train_minutes:
            shape, cfg = with_time_budget(shape, cfg, request, data, ranks)
        data.check_length(shape.block_size)
        for one in data.chat_sets:
            packing.pack(one, "val", shape.block_size)
            if ranks.rank == 0:
                packing.say_losses(packing.pack(one, "train", shape.block_size), shape.block_size)
    elif cfg.train_minutes:
        raise UserError("--train_minutes plans for your data; prepare some first")
    cfg = with_batch(cfg, ranks.size, {} if resumed and options.resume == "auto" else flagged)
    is_regularised = not start and cfg.optimizer == "muon" and not request.chosen.keys() & {"weight_decay", "dropout"}
    adapter = start.adapter if start and resumed else new_adapter(cfg, start, data)
    model = outline(shape, cfg, adapter)
    steps = run_length(cfg, model, data, is_regularised)
    if data and is_regularised:
        passes = steps * cfg.global_batch * shape.block_size / len(data.splits["train"])
        unset = {name: x for name, x in budget.regularisation(passes).items() if name not in request.chosen}
        shape, cfg = with_fields(shape, cfg, unset)
    cfg = with_schedule(cfg, steps, warmup_is_fixed=bool(resumed) or "warmup_iters" in given)
    if cfg.optimizer == "muon" and cfg.rate_scale is None:
        cfg = replace(cfg, rate_scale=rate_scale(cfg.global_batch * shape.block_size, steps))
    derived, interval = request.derived, math.ceil(steps / EVALUATIONS)
    if "eval_interval" in derived and not (resumed and steps == resumed.settings["max_iters"]):
        cfg = replace(cfg, eval_interval=min(stock.DEFAULTS["eval_interval"], interval))
    elif "eval_interval" not in given and not resumed and interval < cfg.eval_interval:  # it is a preset's
        cfg, derived = replace(cfg, eval_interval=interval), [*derived, "eval_interval"]

    # What follows from the machine
    if not resumed:
        cfg = within_memory(cfg, model, ranks.size, given)
    if not options.dry_run:
        check_memory(model, cfg, ranks.size)
    if resumed and ranks.rank == 0:
        say_changes(resumed.settings, vars(shape) | vars(cfg))
    elif "max_iters" in request.derived and steps < FEW_STEPS and not start and ranks.rank == 0:
        say(f"warning: {steps} step(s) will teach it little; give more text, a smaller --batch_size, or --max_iters")
    minutes = None if resumed else request.settings["train_minutes"]
    if ranks.rank == 0 and (minutes or (is_regularised and cfg.weight_decay != request.settings["weight_decay"])):
        say(choices(shape, cfg, minutes))
    return Plan(shape, cfg, data, start, resumed, derived, MappingProxyType(given), minutes, adapter)
