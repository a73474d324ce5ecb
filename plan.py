"""Turns what the user asked for into a complete plan: the data, the model's size, the batch and the number of steps.

train.py and sweep.py call `make_plan`, which finds most mistakes before any weights are allocated. It gets the user's
request from settings.py and never changes it: each `with_...` function returns new settings, with more worked out.
state.py then builds the model that the plan describes.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

import budget
import dataset
import estimate
import flags
import lora
import memory
import packing
import pretrained
import runtime
import settings
import shards
import stock
from budget import MAX_PASSES, run_length
from checkpoint import Saved
from config import LR_GROUPS, GPTConfig, Settings, TrainingConfig, check_ranges, check_shape
from messages import UserError, say
from model import GPT, skeleton
from optim import rate_scale
from options import TrainOptions
from ranks import Ranks
from settings import Request, Resumed, read_request, run_of
from token_data import Data
from tokenizer import from_size

SET_UP_SECONDS = 4  # of --train_minutes, for starting Python, timing the machine and the first evaluation
LONGEST_CHAT_CONTEXT = 2048  # unless --block_size asks for more
FEWEST_CHAT_STEPS = 100
FEW_STEPS = 30
EVALUATIONS = 4  # the fewest in a run, unless eval_interval is given


@dataclass
class Plan:
    """What will be run. Only the hardware's settings, and the length of a timed run, are settled later."""

    shape: GPTConfig  # the model's settings
    cfg: TrainingConfig
    data: Data | None  # None only in a dry run
    start: Saved | None  # the checkpoint to resume or to fine-tune; None when training from scratch
    resumed: Resumed | None
    derived: list[str]  # the settings that were worked out, not given
    asked: Mapping[str, Any] = field(default_factory=dict)  # the settings that were given, as they were given
    minutes: float | None = None  # the budget of a new run that was given one
    adapter: lora.Adapter | None = None


def data_path(cfg: TrainingConfig, given: Settings, resumed: Resumed | None, dry_run: bool) -> Path | None:
    if resumed and "data" not in given:
        # Look where it was, then where it would be if it moved along with the run, then under data/ by its name.
        was = Path(resumed.settings["data"] or "")
        places = (was, run_of(resumed.path) / str(resumed.training.get("data_from_run")), Path("data") / was.name)
        if found := next((place for place in places if place.exists()), None):
            return found
        raise UserError(f"the run's data is no longer at {was}; say where it is with --data")
    if cfg.data:
        return shards.find_data(cfg.data)
    return shards.last_prepared() if dry_run else dataset.default_data()


def open_dataset(
    path: Path, cfg: TrainingConfig, given: Settings, start: Saved | None, resumed: Resumed | None
) -> Data:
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
        raise UserError("--mix names a dataset twice; give each once, with its whole weight")
    return weights


def with_data(cfg: TrainingConfig, request: Request, dry_run: bool, ranks: Ranks) -> tuple[TrainingConfig, Data | None]:
    """Opens the data, and returns it with settings that hold its full path. Only a dry run may have no data."""
    given, start, resumed = request.given, request.start, request.resumed
    if cfg.mix:
        weights = read_mix(cfg.mix)
        sets = [open_dataset(path, cfg, given, start, resumed) for path in weights]
        data: Data = dataset.mixture(sets, list(weights.values()))
        cfg = replace(cfg, mix=[f"{path}={weight}" for path, weight in weights.items()])
    else:
        with ranks.leader_first():
            path = data_path(cfg, given, resumed, dry_run)
        if not path:
            return cfg, None
        data = open_dataset(path, cfg, given, start, resumed)
        cfg = replace(cfg, data=os.path.abspath(data.path))
    if start and start.tokenizer.chat_template and not data.chat_datasets and start.tokenizer.extends(data.tokenizer):
        data.tokenizer = start.tokenizer  # so that the model keeps its chat template and special tokens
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
    """Returns the micro-batch sizes that divide each rank's part of the global batch, largest first."""
    share = cfg.global_batch // ranks
    return [size for size in range(min(share, at_most), 0, -1) if share % size == 0]


def with_micro_batch(cfg: TrainingConfig, ranks: int, size: int) -> TrainingConfig:
    return replace(cfg, batch_size=size, gradient_accumulation_steps=cfg.global_batch // ranks // size)


def split_batch(cfg: TrainingConfig, ranks: int, size: int) -> None:
    """For code written against version 0.1: `with_micro_batch`, in place."""
    vars(cfg).update(vars(with_micro_batch(cfg, ranks, size)))


def with_batch(cfg: TrainingConfig, ranks: int, fixed: Settings) -> TrainingConfig:
    """Fits the micro-batch and the gradient accumulation to the global batch, unless they are `fixed`."""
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
    """On a GPU, shrinks the micro-batch and accumulates more gradients if the planned one would not fit.

    If not even one sequence would fit, it turns on activation checkpointing. It changes nothing that the user gave.
    """
    name = runtime.device_for(cfg.device)
    if name == "cpu" or cfg.fit_batch or not runtime.is_available(name):
        return cfg
    device = runtime.pick_device(name)
    dtype: Any = (
        str(runtime.training_dtype("auto", device)).removeprefix("torch.") if cfg.dtype == "auto" else cfg.dtype
    )
    room = memory.memory_for_training(device) - estimate.state_bytes(model, cfg)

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


def with_fields(shape: GPTConfig, cfg: TrainingConfig, values: Settings) -> tuple[GPTConfig, TrainingConfig]:
    return flags.build(GPTConfig, vars(shape) | values), flags.build(TrainingConfig, vars(cfg) | values)


def with_time_budget(
    shape: GPTConfig, cfg: TrainingConfig, request: Request, data: Data, ranks: Ranks
) -> tuple[GPTConfig, TrainingConfig]:
    """Turns --train_minutes into a model size, a batch and a FLOP budget. run.py corrects the length as it trains."""
    seconds = max(1.0, 60 * (cfg.train_minutes or 0) * 0.95 - SET_UP_SECONDS)
    text = {split: len(tokens) for split, tokens in data.splits.items()}
    if request.start:  # the model may be too large to build twice, so only one block is timed
        speed = budget.flops_per_second(
            replace(shape, n_layer=1, vocab_size=64), replace(cfg, batch_size=min(cfg.batch_size, 4))
        )
        return shape, replace(cfg, train_minutes=None, train_flops=ranks.minimum(int(speed))[0] * seconds * ranks.size)
    fixed = request.chosen | ({"block_size": shape.block_size} if data.chat_datasets else {})
    automatic, speed = budget.fit_to_time(shape, cfg, fixed, seconds, text, ranks)
    if cfg.optimizer == "muon":
        decay_to_zero = {"schedule": "wsd", "decay_fraction": 0.7, "min_lr": 0.0}
        automatic |= {name: value for name, value in decay_to_zero.items() if name not in request.chosen}
    automatic |= {"train_minutes": None, "train_flops": speed * seconds * ranks.size}
    shape, cfg = with_fields(shape, cfg, automatic)
    if "batch_size" in automatic:
        cfg = replace(cfg, batch_size=math.ceil(cfg.batch_size / ranks.size))
    check_shape(shape)
    return shape, cfg


def with_schedule(cfg: TrainingConfig, steps: int, warmup_is_fixed: bool) -> TrainingConfig:
    """Sets the run's length, and the warm-up, the end of the decay and the final learning rate that go with it."""
    warmup = cfg.warmup_iters
    if warmup and cfg.max_iters and not warmup_is_fixed:
        warmup = warmup * steps // cfg.max_iters  # a budget has replaced a preset's length
    decay_end = steps if cfg.lr_decay_iters is None or cfg.lr_decay_iters == cfg.max_iters else cfg.lr_decay_iters
    min_lr = cfg.learning_rate / 20 if cfg.min_lr is None else cfg.min_lr
    if min_lr > cfg.learning_rate:
        raise UserError(f"--min_lr {min_lr:g} is above --learning_rate {cfg.learning_rate:g}; lower it")

    end = min(steps, decay_end)
    lr_group = max(LR_GROUPS, key=lambda lr_group: getattr(cfg, f"{lr_group}_alpha"))
    alpha = max(1.0, getattr(cfg, f"{lr_group}_alpha"))
    if warmup is None:
        warmup = int(min(0.02, 0.5 / alpha) * end)
    elif not warmup_is_fixed:
        warmup = min(warmup, int(0.5 / alpha * end))
    if cfg.decay_lr and warmup * alpha > end:
        times = f" times --{lr_group}_alpha {alpha:g}" if alpha > 1 else ""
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
    """Refuses a run that is sure not to fit in memory, before anything is allocated."""
    needed, total = estimate.state_bytes(model, cfg), memory.total_memory(runtime.pick_device(cfg.device))
    if needed > total:
        sizes = f"{needed / 1e9:,.0f} GB, and {cfg.device} has {total / 1e9:.0f}"
        raise UserError(f"the weights and optimizer need {sizes}; make the model smaller")
    if not cfg.fit_batch and estimate.activation_bytes(model, cfg, cfg.batch_size) > 3 * total:
        raise UserError(f"a micro-batch is far beyond the memory of {cfg.device}; {memory_advice(cfg, ranks)}")


def with_conversations(
    shape: GPTConfig, cfg: TrainingConfig, request: Request, data: Data
) -> tuple[GPTConfig, TrainingConfig]:
    """Chooses a context that holds nearly every conversation, and a batch that gives a small dataset enough steps."""
    given, start = request.given, request.start
    if "block_size" not in given:
        needed = min(
            max(128, *(packing.context_for(chat_data, 0.99) for chat_data in data.chat_datasets)), LONGEST_CHAT_CONTEXT
        )
        if not start:
            shape = replace(shape, block_size=max(needed, shape.block_size))
        elif shape.positions == "rope" or cfg.lora_rank:
            shape = replace(shape, block_size=min(needed, start.config.block_size))
        else:  # a shorter context would cut off the rest of its position embeddings
            shape = replace(shape, block_size=start.config.block_size)
        if shape.block_size != request.settings["block_size"]:
            say(f"for these conversations, the context is {shape.block_size:,} tokens")
    if start and not given.keys() & {"batch_size", "target_batch"} and not cfg.target_batch:
        rows = MAX_PASSES * len(data.splits["train"]) // (shape.block_size * FEWEST_CHAT_STEPS)
        cfg = replace(cfg, batch_size=max(1, min(cfg.batch_size, rows)))
    return shape, cfg


def new_adapter(cfg: TrainingConfig, start: Saved | None, data: Data | None) -> lora.Adapter | None:
    """Describes the LoRA adapter of a new run, or returns None without --lora_rank."""
    if not cfg.lora_rank:
        return None
    if not start or start.adapter:
        raise UserError(
            "--lora_rank adapts a whole model; name one with --init_from, or export a LoRA run as one first"
        )
    name, revision = start.origin
    if not revision and Path(name).resolve().parent in (
        Path(cfg.out_dir).resolve(),
        Path(cfg.out_dir, "checkpoints").resolve(),
    ):
        raise UserError(f"an adapter needs its base, and this run would move {name} aside; choose another --out_dir")
    rows: set[int] = set()
    for chat_data in data.chat_datasets if data else []:
        # A model that does not stop at the end-of-reply token has not learnt any of the template's special tokens.
        if not set(chat_data.tokenizer.stops) <= set(start.tokenizer.stops) or not start.tokenizer.chat_template:
            rows |= chat_data.tokenizer.added_ids & set(np.unique(chat_data.splits["train"].sample()).tolist())
    alpha = cfg.lora_alpha or 2.0 * cfg.lora_rank
    from_run = None if revision else os.path.relpath(name, cfg.out_dir)
    return lora.Adapter(cfg.lora_rank, alpha, name, lora.weights_hash(start.weights), revision, from_run, sorted(rows))


def outline(shape: GPTConfig, cfg: TrainingConfig, adapter: lora.Adapter | None) -> GPT:
    """Returns the model as it will be trained, but with no memory for its weights, in order to measure it."""
    if not adapter:
        return skeleton(shape)
    frozen_in_16_bits = runtime.device_for(cfg.device).startswith("cuda") and cfg.dtype != "float32"
    return lora.adapt(skeleton(shape).to(torch.bfloat16 if frozen_in_16_bits else torch.float32), adapter)


def with_vocabulary(shape: GPTConfig, data: Data, vocab_size: int | None, start: Saved | None) -> GPTConfig:
    data.check_sample()
    if not start:
        shape = replace(shape, vocab_size=settings.padded(vocab_size or data.tokenizer.vocab_size))
    elif shape.vocab_size < data.tokenizer.vocab_size and data.tokenizer.extends(start.tokenizer):
        shape = replace(shape, vocab_size=data.tokenizer.vocab_size)  # for the chat tokens
    if shape.vocab_size < data.tokenizer.vocab_size:
        raise UserError(f"--vocab_size is below the {data.tokenizer.vocab_size:,} of {data.path}; leave it out")
    return shape


def say_changes(saved: Settings, now: Settings) -> None:
    def shown(value: object) -> object:
        return float(f"{value:.6g}") if isinstance(value, float) else value

    names = [name for name in saved if saved[name] != now[name] and name not in ("out_dir", "eval_interval")]
    if changes := [f"{name} {shown(saved[name])} -> {shown(now[name])}" for name in names]:
        say(f"changed from the saved run: {', '.join(changes)}")


def describe_choices(shape: GPTConfig, cfg: TrainingConfig, minutes: float | None) -> str:
    regularisation = (
        f"weight decay {cfg.weight_decay:g}, dropout {shape.dropout:g}" + ", tied embeddings" * shape.tie_embeddings
    )
    if not minutes:
        return f"for this many epochs, the regularisation is raised: {regularisation}"
    return (
        f"for a run of {minutes:g} min on this machine: depth {shape.n_layer}, width {shape.n_embed}, "
        f"context {shape.block_size}, batch {cfg.global_batch}, {regularisation}, "
        f"and as many steps as fit, on the {cfg.schedule} schedule"
    )


def with_shape_for_data(
    shape: GPTConfig, cfg: TrainingConfig, request: Request, data: Data, ranks: Ranks
) -> tuple[GPTConfig, TrainingConfig]:
    """Sets what depends on the data: the vocabulary, the context for conversations, and the model of a timed run."""
    shape = with_vocabulary(shape, data, request.given.get("vocab_size"), request.start)
    if data.chat_datasets and not request.resumed:
        shape, cfg = with_conversations(shape, cfg, request, data)
    if cfg.train_minutes:
        shape, cfg = with_time_budget(shape, cfg, request, data, ranks)
    data.check_length(shape.block_size)
    for chat_data in data.chat_datasets:
        packing.pack(chat_data, "val", shape.block_size)
        if ranks.rank == 0:
            packing.say_what_was_cut(packing.pack(chat_data, "train", shape.block_size), shape.block_size)
    return shape, cfg


def with_eval_interval(cfg: TrainingConfig, request: Request) -> tuple[TrainingConfig, list[str]]:
    """Shortens the interval so that a short run is evaluated several times. Also returns the derived settings."""
    derived, resumed, interval = request.derived, request.resumed, math.ceil(cfg.steps / EVALUATIONS)
    if "eval_interval" in derived and not (resumed and cfg.steps == resumed.settings["max_iters"]):
        return replace(cfg, eval_interval=min(stock.DEFAULTS["eval_interval"], interval)), derived
    if "eval_interval" not in request.given and not resumed and interval < cfg.eval_interval:  # a preset set it
        return replace(cfg, eval_interval=interval), [*derived, "eval_interval"]
    return cfg, derived


def say_decisions(plan: Plan, request: Request, is_regularised: bool) -> None:
    """Tells the user about the results of planning that they might not expect."""
    shape, cfg = plan.shape, plan.cfg
    if plan.resumed:
        say_changes(plan.resumed.settings, vars(shape) | vars(cfg))
    elif "max_iters" in request.derived and cfg.steps < FEW_STEPS and not plan.start:
        say(
            f"warning: {cfg.steps} step(s) will teach it little; give more text, a smaller --batch_size, or --max_iters"
        )
    if plan.minutes or (is_regularised and cfg.weight_decay != request.settings["weight_decay"]):
        say(describe_choices(shape, cfg, plan.minutes))


def make_plan(options: TrainOptions, flagged: Settings, ranks: Ranks) -> Plan:
    """Turns the command line into a complete plan. `flagged` holds the settings that were passed as flags."""
    flagged = {name: value for name, value in flagged.items() if name not in vars(options)}
    if options.switch_iters is not None:
        say("warning: --switch_iters does nothing")
    request = read_request(options, flagged)
    given, start, resumed = request.given, request.start, request.resumed
    if given.get("device", "auto") == "auto" and (why := runtime.why_gpu_is_unusable()):
        say(f"warning: {why}")
    shape, cfg = flags.build(GPTConfig, request.settings), flags.build(TrainingConfig, request.settings)
    check_shape(shape)
    if not options.dry_run:
        runtime.pick_device(cfg.device)

    # The data, the model and the batch
    cfg, data = with_data(cfg, request, options.dry_run, ranks)
    if data:
        shape, cfg = with_shape_for_data(shape, cfg, request, data, ranks)
    elif cfg.train_minutes:
        raise UserError("--train_minutes plans for your data; prepare some first")
    cfg = with_batch(cfg, ranks.size, {} if resumed and options.resume == "auto" else flagged)
    adapter = start.adapter if start and resumed else new_adapter(cfg, start, data)
    model = outline(shape, cfg, adapter)

    # The number of steps, and the regularisation and learning rates that follow from it
    is_hand_tuned = request.chosen.keys() & {"weight_decay", "embed_weight_decay", "dropout", "attention_dropout"}
    is_regularised = not start and cfg.optimizer == "muon" and not is_hand_tuned
    steps = run_length(cfg, model, data, is_regularised)
    if data and is_regularised:
        epochs = steps * cfg.global_batch * shape.block_size / len(data.splits["train"])
        unset = {name: value for name, value in budget.regularisation(epochs).items() if name not in request.chosen}
        shape, cfg = with_fields(shape, cfg, unset)
    cfg = with_schedule(cfg, steps, warmup_is_fixed=bool(resumed) or "warmup_iters" in given)
    if cfg.optimizer == "muon" and cfg.rate_scale is None:
        cfg = replace(cfg, rate_scale=rate_scale(cfg.global_batch * shape.block_size, steps))
    cfg, derived = with_eval_interval(cfg, request)

    # The device's memory
    if not resumed:
        cfg = within_memory(cfg, model, ranks.size, given)
    if not options.dry_run:
        check_memory(model, cfg, ranks.size)

    minutes = None if resumed else request.settings["train_minutes"]
    plan = Plan(shape, cfg, data, start, resumed, derived, MappingProxyType(given), minutes, adapter)
    say_decisions(plan, request, is_regularised)
    return plan
