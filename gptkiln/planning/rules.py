"""The planner's rules, which work out every setting that config.py leaves open: the size, the batch and the steps.

The RULES are applied in order. A rule reads values and never asks whether another setting was given, so passing a value
that the plan had anyway changes nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from config import LR_GROUPS, GPTConfig, TrainingConfig, UserError
from dataset import SPLITS
from gptkiln.common.limits import check_ranges, check_shape
from gptkiln.corpus import load
from gptkiln.device import memory, meta_model, runtime
from gptkiln.device.interface import capabilities
from gptkiln.planning import budget, estimate, presets, request, rewarded
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import BUDGETS, DERIVED, OF_THE_START, OPEN, REGULARISATION, USERS, Setting, Table
from gptkiln.weights import checkpoint, head_start, lora
from model import GPT

ALWAYS_FITS = 512  # a row of conversations is never shortened below this to save memory
FEWEST_CHAT_STEPS = 100
FEW_CONVERSATIONS = 1000  # so few cover too little for a model to keep what it knows without an anchor
FEW_HELD_OUT = range(1, 10)  # conversations. By chance, their loss would prefer a checkpoint from the middle of a tune.
MEMORIZING_EPOCHS = 40  # the most
EVALUATIONS = 4  # the fewest in a run that has the time, unless eval_interval is given
TO_GO_ON = "a larger --max_iters or --epochs, or --train_minutes, continues it"
REPEATS = "for this many epochs, the regularisation is raised"
FITS_CHATS = "to suit these conversations"
FITS_MEMORY = "to fit the device's memory, with the same global batch"
KEEPS_ANSWERS = "so that the model keeps what it knows"
MAY_OVERFLOW = "this GPU has no bfloat16, and a model that was trained in it may overflow in float16"
# The reasons for choices that the user might not expect
SAID_ALOUD = (FITS_CHATS, KEEPS_ANSWERS, REPEATS, FITS_MEMORY, MAY_OVERFLOW)


@dataclass(frozen=True)
class Plan:
    """What will be run. Nothing changes it: `decided` makes a new one."""

    shape: GPTConfig  # the model's settings
    cfg: TrainingConfig
    data: load.Data | None  # None only in a dry run
    start: checkpoint.Checkpoint | None  # the checkpoint to resume or to fine-tune; None when training from scratch
    resumed: Resumed | None
    derived: list[str] = field(default_factory=list)  # the settings that follow from others
    asked: Mapping[str, Any] = field(default_factory=dict)  # the settings that the user gave, as they were given
    minutes: float | None = None  # a new budget of time
    adapter: lora.Adapter | None = None
    table: Mapping[str, Setting] = field(default_factory=dict)  # each setting with its source and reason
    requested: Mapping[str, Setting] = field(default_factory=dict)  # the table before any rule
    ranks: int = 1
    speed: float | None = None  # FLOPs a second over all ranks, once they have been timed
    watched: dict[str, load.Data] = field(default_factory=dict)
    inherited: dict[str, Any] = field(default_factory=dict)  # from the starting model, for every checkpoint to keep
    origins: dict[str, Any] = field(default_factory=dict)  # see lineage.py

    @property
    def first_step(self) -> int:
        return self.resumed.progress.step if self.resumed else 0

    @property
    def has_static_shapes(self) -> bool:
        """Whether every batch has the same shape, as compilation and a CUDA graph need."""
        has_long_examples = self.data and self.data.usual_length(self.shape.block_size) < self.shape.block_size
        return not (self.cfg.reward or has_long_examples)

    def step_flops(self) -> float:
        """Of one step, over all the ranks."""
        per_token = estimate.flops_per_token(trained_meta_model(self.shape, self.cfg, self.adapter))
        return per_token * self.shape.block_size * self.cfg.global_batch

    def rows_in_an_epoch(self, table: Table) -> int:
        assert self.data
        if table.cfg.reward:
            return len(rewarded.prompts_of(table, self.data))
        return len(self.data.rows("train", table.shape.block_size))

    def epochs(self, table: Table) -> float:
        if not self.data:
            return 1
        tokens = table.cfg.steps * table.cfg.global_batch * self.data.usual_length(table.shape.block_size)
        return tokens / self.data.training_tokens(table.shape.block_size)

    def flops(self, table: Table) -> float:
        """What the budget of time buys, or 0 if there is none."""
        speed = self.speed or self.ranks * budget.assumed_speed(table.cfg.device)
        return speed * budget.training_seconds(self.minutes) if self.minutes else 0


def micro_batches(cfg: TrainingConfig, ranks: int, at_most: int) -> list[int]:
    """Returns the micro-batch sizes that divide each rank's part of the global batch, largest first."""
    share = cfg.global_batch // ranks
    return [size for size in range(min(share, at_most), 0, -1) if share % size == 0]


def with_micro_batch(cfg: TrainingConfig, ranks: int, size: int) -> TrainingConfig:
    return replace(cfg, batch_size=size, gradient_accumulation_steps=cfg.global_batch // ranks // size)


def trained_meta_model(shape: GPTConfig, cfg: TrainingConfig, adapter: lora.Adapter | None) -> GPT:
    """Returns the model as it will be trained, but with no memory for its weights, in order to measure it."""
    if not adapter:
        return meta_model.build_on_meta(shape)
    frozen_in_16_bits = runtime.device_for(cfg.device).startswith("cuda") and cfg.dtype != "float32"
    return lora.adapt(
        meta_model.build_on_meta(shape).to(torch.bfloat16 if frozen_in_16_bits else torch.float32), adapter
    )


def vocabulary(table: Table, plan: Plan) -> None:
    if not plan.data:
        return
    needed, has = plan.data.tokenizer.vocab_size, table.shape.vocab_size
    if not plan.start:
        table.fill("the data's", (*OPEN, "preset"), vocab_size=needed)
        table.adapt("the data's, padded to a multiple of 64", vocab_size=request.padded(table.shape.vocab_size))
    elif has < needed and plan.data.tokenizer.extends(plan.start.tokenizer):
        table.fill("with the chat tokens", ("saved",), vocab_size=needed)
    if table.shape.vocab_size < needed and not (plan.start or plan.data.origin):  # .bin files do not name a tokenizer
        raise UserError(
            f"--vocab_size is below the {needed:,} of the tokenizer that {plan.data.path} is read with.\n"
            "If its ids are from a tokenizer of your own, pass --tokenizer none."
        )
    if table.shape.vocab_size < needed:
        raise UserError(f"--vocab_size is below the {needed:,} of {plan.data.path}; leave it out")


def size_for_the_time(table: Table, plan: Plan) -> None:
    """The time and the text choose a width, and the rest of the size follows from the width."""
    if plan.minutes and not plan.data:
        raise UserError("--train_minutes plans for your data; prepare some first")
    if plan.minutes and runtime.device_for(table.cfg.device) == "cpu":  # not by the steps, which follow a timing
        table.fill("they take a second to build", cpu_kernels=plan.minutes > 0.1)
    if plan.minutes and plan.data and not plan.start:
        reason, text = f"for {plan.minutes:g} min", {split: len(tokens) for split, tokens in plan.data.splits.items()}
        given = table.of("preset", *USERS)
        table.fill(reason, **budget.choose_shape(table.shape, table.cfg, given, plan.flops(table), text))
        table.fill(reason, schedule="wsd", decay_fraction=0.7, min_lr=0.0)


def reward(table: Table, plan: Plan) -> None:
    if table.cfg.reward:
        rewarded.check(table, plan.data, bool(plan.start))
    if table.cfg.reward and plan.data and plan.start:
        rewarded.fill(table, plan.data, plan.start.config.block_size)


def longest_row_that_fits(table: Table, plan: Plan, wanted: int) -> int:
    """Shortens a row until one fits in memory, with its activations recomputed if need be."""
    name = runtime.device_for(table.cfg.device)
    if not runtime.is_available(name):
        return wanted
    cfg, total = replace(table.cfg, recompute=True), memory.memory_for_training(runtime.pick_device(name))
    while wanted > ALWAYS_FITS:
        model = trained_meta_model(replace(table.shape, block_size=wanted), cfg, plan.adapter)
        # If the weights and the optimizer take nearly all, no shorter row would help.
        free = max(total - estimate.state_bytes(model, cfg), total / 5)
        if estimate.activation_bytes(model, cfg, 1, is_packed=True) <= free:
            break
        wanted = max(ALWAYS_FITS, wanted * 3 // 4 // 64 * 64)
    return wanted


def context_up_to(table: Table, plan: Plan, limit: int) -> int:
    limit = longest_row_that_fits(table, plan, limit)
    return load.context_within(plan.data, limit) if plan.data and not table.cfg.reward else limit


def context(table: Table, plan: Plan) -> None:
    """Conversations get a context that holds every one of them, as far as the model and the memory allow."""
    if plan.data and plan.data.chat_datasets and not plan.resumed:
        length = max(128, *map(load.context_for, plan.data.chat_datasets))
        if table.cfg.reward:
            length = max(rewarded.SHARED_ROW, length + (table.cfg.reply_tokens or 0))
        if not plan.start:
            length = max(context_up_to(table, plan, length), table.shape.block_size)
        elif table.shape.positions == "rope" or table.cfg.lora_rank:
            length = context_up_to(table, plan, min(length, plan.start.config.block_size))
        else:  # a shorter context would cut off the rest of its position embeddings
            length = plan.start.config.block_size
        table.fill(FITS_CHATS, (*OPEN, "preset", "saved"), block_size=length)
    check_shape(table.shape)
    for data in filter(None, (plan.data, *plan.watched.values())):
        data.check_length(table.shape.block_size, SPLITS if data is plan.data else ("val",))
        len(data.rows("val", table.shape.block_size))  # which refuses conversations that do not fit
    if table.cfg.reward and plan.data and not all(len(rewarded.prompts_of(table, plan.data, x)) for x in SPLITS):
        raise UserError(f"no prompt leaves room for a reply in {table.shape.block_size:,} tokens; lower --reply_tokens")


def purpose(table: Table, plan: Plan) -> None:
    """Memorising and preference tuning have settings of their own, and suit only some data and models."""
    cfg, is_pairs = table.cfg, bool(plan.data and plan.data.is_pairs)
    can_chat = bool(plan.start and plan.start.tokenizer.chat_template)
    if (cfg.memorize or is_pairs) and not plan.start:
        raise UserError(
            f"{'--memorize' if cfg.memorize else 'preference data'} tunes a model; name it with --init_from"
        )
    if cfg.anchor and not can_chat:
        raise UserError("--anchor keeps a chat model's answers, so it needs --init_from with a model that can chat")
    if cfg.anchor and plan.resumed and not plan.resumed.settings["anchor"]:
        raise UserError("--anchor keeps the answers that a model had before it was tuned; start anew with --init_from")
    if cfg.dpo_beta != TrainingConfig.dpo_beta and not is_pairs:
        raise UserError("--dpo_beta is for preference pairs, and this data has none; leave it out")
    if cfg.teacher and (is_pairs or cfg.memorize):
        raise UserError("--teacher is for text or conversations, without --memorize")
    if is_pairs:
        table.fill("for DPO", (*OPEN, "preset"), **presets.DPO_WITH_LORA if cfg.lora_rank else presets.DPO)
        if table.shape.dropout or table.shape.attention_drop_rate or table.shape.token_noise:
            raise UserError("DPO compares the model with itself, so leave out --dropout and --token_noise")
    is_published = bool(plan.start and plan.start.precision)  # one that was trained here knows little to forget
    if can_chat and is_published and plan.data and not (is_pairs or cfg.memorize or cfg.reward):
        conversations = sum(len(data.ends["train"]) for data in plan.data.chat_datasets)
        table.fill(KEEPS_ANSWERS, anchor=float(0 < conversations <= FEW_CONVERSATIONS))
    if cfg.memorize and plan.data:
        rows, fewest = plan.rows_in_an_epoch(table), 2 if table.shape.block_size <= 256 else 1
        table.fill("to memorize", anchor=2.0 * can_chat, schedule="constant", eval_sequences=rows)
        if cfg.lora_rank and cfg.optimizer == "adamw":
            table.fill("to memorize", learning_rate=1e-3)
        table.fill("to memorize", batch_size=min(cfg.batch_size, max(fewest, rows // 12)))


def fixed_architecture(table: Table, plan: Plan) -> None:
    """Refuses the settings that would have no effect on a model that is not built from GPTConfig's fields."""
    if not plan.start or capabilities(plan.start.config).follows_config:
        return
    for name in ("dropout", "attention_dropout", "token_noise", "rope_base", "rope_scaling"):
        if (table[name].value or None) != (getattr(plan.start.config, name) or None):
            raise UserError(f"{name} is a setting of model.py, and this model runs in transformers; leave it out")
    if table.shape.block_size > (context := plan.start.context or plan.start.config.block_size):
        raise UserError(f"--block_size must be at most this model's context, {context:,}")


def float16_overflow(table: Table, plan: Plan) -> None:
    """A GPU without bfloat16 would use float16, in which a model that was trained in bfloat16 may overflow."""
    if not plan.start or capabilities(plan.start.config).has_float32_residual:
        return
    name = runtime.device_for(table.cfg.device)
    is_old_gpu = (
        name.startswith("cuda") and runtime.is_available(name) and not runtime.has_native_bf16(torch.device(name))
    )
    if is_old_gpu and plan.start.precision == "bfloat16":
        table.fill(MAY_OVERFLOW, dtype="float32")


def batch(table: Table, plan: Plan) -> None:
    """The global batch is the micro-batch times the accumulation and the ranks. Any two give the third."""
    cfg, row, is_new_tune = table.cfg, table.shape.block_size, plan.start and not plan.resumed
    if plan.minutes and not plan.start:
        rows = budget.batch_rows(table.shape, plan.flops(table))
        table.fill(f"for {plan.minutes:g} min", batch_size=math.ceil(rows / plan.ranks))
    elif is_new_tune and plan.data and plan.data.chat_datasets and not (cfg.target_batch or cfg.memorize or cfg.reward):
        rows = budget.MAX_PASSES * plan.data.training_tokens(row) // (plan.data.usual_length(row) * FEWEST_CHAT_STEPS)
        table.fill(FITS_CHATS, (*OPEN, "preset"), batch_size=max(1, min(cfg.batch_size, rows)))
    size, count = table.cfg.batch_size, cfg.gradient_accumulation_steps
    table.fill("batch_size x gradient_accumulation_steps x ranks", target_batch=(product := size * count * plan.ranks))
    check_ranges(table.of())
    target = table.cfg.global_batch
    if not table.is_users("batch_size"):
        most = target // plan.ranks // count if table.is_users("gradient_accumulation_steps") else size
        size = next(iter(micro_batches(table.cfg, plan.ranks, most)), size)
    if target % (plan.ranks * size):
        raise UserError(
            f"a global batch of {target} does not divide into micro-batches of {size} "
            f"on {plan.ranks} rank(s); change --batch_size or --target_batch"
        )
    if table.is_users("gradient_accumulation_steps") and target != size * count * plan.ranks:
        raise UserError(f"--target_batch is {target}, but --gradient_accumulation_steps makes it {product}; give one")
    table.adapt("to make target_batch", batch_size=size, gradient_accumulation_steps=target // plan.ranks // size)
    table.fill("eval_iters x batch_size", eval_sequences=cfg.eval_sequences or cfg.eval_iters * size)


def length(table: Table, plan: Plan) -> None:
    cfg, shape = table.cfg, table.shape
    model, budgets = trained_meta_model(shape, cfg, plan.adapter), [name for name in BUDGETS if table[name].value]
    if cfg.epochs and plan.data:  # counted from where the run began on this data
        done = plan.resumed.progress.sequences if plan.resumed and not plan.resumed.is_new_task else 0
        rows = cfg.epochs * plan.rows_in_an_epoch(table) - done
        steps = plan.first_step + max(0, math.ceil(rows / cfg.global_batch))
    elif cfg.epochs:
        raise UserError("--epochs counts passes over your data; prepare some first")
    elif cfg.memorize and plan.data and not (budgets or cfg.max_iters):  # it ends as soon as all is recalled
        steps = math.ceil(MEMORIZING_EPOCHS * plan.rows_in_an_epoch(table) / cfg.global_batch)
    elif cfg.reward and not (budgets or cfg.max_iters):  # a prompt gives new replies each time, so no data is too small
        steps = min(rewarded.STEPS, cfg.iters_cap or rewarded.STEPS)
    elif plan.minutes:
        steps = plan.first_step + budget.run_length(replace(cfg, train_flops=plan.flops(table)), model, None)
    else:
        steps = budget.run_length(cfg, model, plan.data, is_regularised=not plan.start)
    if len(budgets) > 1 or cfg.max_iters not in (None, steps):
        raise UserError("give only one of --max_iters, --epochs, --train_tokens, --train_flops and --train_minutes")
    table.fill(f"from {budgets[0]}" if budgets else "from the sizes of the model and the data", max_iters=steps)
    if plan.resumed and steps <= plan.first_step and not plan.resumed.continues_in(Path(cfg.out_dir)):
        raise UserError(f"{plan.resumed.path} is at step {plan.first_step:,}, so there is nothing to do; {TO_GO_ON}")


def regularisation(table: Table, plan: Plan) -> None:
    """Also the scale of Muon's rates, which follows the same things."""
    cfg, per_step = table.cfg, table.cfg.global_batch * table.shape.block_size
    epochs = 1 if plan.start else plan.epochs(table)
    scale = budget.rate_scale(per_step, cfg.steps) * budget.rate_for_epochs(epochs)
    table.fill("from the batch and the length", rate_scale=scale)
    if raised := budget.regularisation(epochs):
        table.fill(REPEATS, OPEN, **raised | {"weight_decay": max(cfg.weight_decay, raised["weight_decay"])})


def start(table: Table, plan: Plan) -> None:
    """The head start is for a new model that has room for it, and a text that is not small for its run."""
    if plan.start:
        table.fill("the model has its weights", head_start=False)
    elif not head_start.has_room(table.shape):
        table.fill("it needs the default architecture, with 2 layers and heads of 16 or more", head_start=False)
    elif plan.epochs(table) > budget.HEAD_START_EPOCHS:
        table.fill("with so many epochs, it would gain nothing", head_start=False)
    if table.cfg.head_start and not plan.start and table.cfg.optimizer == "muon" and table.cfg.steps <= 500:
        table.fill("for a short run with a head start", beta1=0.7, muon_momentum=0.85)


def schedule(table: Table, plan: Plan) -> None:
    """A source that gave a length or a rate too meant its warm-up, its decay and its floor in proportion to those."""
    cfg, steps = table.cfg, table.cfg.steps
    if cfg.lr_decay_iters in (None, table["lr_decay_iters"].layer.get("max_iters")):
        table.adapt("the last step", lr_decay_iters=steps)
    if cfg.min_lr and (meant_for := table["min_lr"].layer.get("learning_rate")):
        table.adapt("in proportion to learning_rate", min_lr=cfg.min_lr * (cfg.learning_rate / meant_for))
    elif cfg.min_lr is None:
        table.fill("a twentieth of learning_rate", min_lr=cfg.learning_rate / 20)
    if (floor := table["min_lr"].value) > cfg.learning_rate:
        raise UserError(f"--min_lr {floor:g} is above --learning_rate {cfg.learning_rate:g}; lower it")

    end = min(steps, table["lr_decay_iters"].value)
    alpha, group = max((getattr(cfg, f"{group}_alpha"), group) for group in LR_GROUPS)  # it lengthens a warm-up
    alpha = max(1.0, alpha)
    if cfg.warmup_iters and (meant_for := table["warmup_iters"].layer.get("max_iters")):
        table.adapt("in proportion to max_iters", warmup_iters=cfg.warmup_iters * steps // meant_for)
    if table["warmup_iters"].source == "preset":
        table.adapt("at most half of the run", warmup_iters=min(table["warmup_iters"].value, int(0.5 / alpha * end)))
    table.fill("2% of the run", warmup_iters=int(min(0.02, 0.5 / alpha) * end))
    is_guess = plan.minutes and not plan.speed
    if cfg.decay_lr and (warmup := table["warmup_iters"].value) * alpha > end and not is_guess:
        times = f" times --{group}_alpha {alpha:g}" if alpha > 1 else ""
        ending = "--max_iters" if end == steps else "--lr_decay_iters"
        raise UserError(f"--warmup_iters {warmup}{times} passes the end at {ending} {end}; shorten the warm-up")


def evaluation(table: Table, plan: Plan) -> None:
    cfg, resumed = table.cfg, plan.resumed
    # A row is evaluated in a third of the time that it is trained on, so evaluations take at most about a quarter.
    scored = len(plan.data.rows("val", table.shape.block_size).spread(cfg.eval_sequences or 1)) if plan.data else 1
    evaluations = max(1, min(EVALUATIONS, cfg.steps * cfg.global_batch // max(1, scored)))
    reason, interval = "so that a short run is evaluated up to four times", math.ceil(cfg.steps / evaluations)
    if cfg.memorize and plan.data:
        table.fill("every two epochs", eval_interval=math.ceil(2 * plan.rows_in_an_epoch(table) / cfg.global_batch))
    elif (
        cfg.anchor
        and plan.data
        and not resumed
        and sum(len(x.ends["val"]) for x in plan.data.chat_datasets) in FEW_HELD_OUT
    ):
        table.fill("too few are held out to choose a checkpoint by", eval_interval=cfg.steps)
    elif resumed and "eval_interval" in resumed.training["derived"] and cfg.steps != resumed.settings["max_iters"]:
        table.fill(reason, ("saved",), eval_interval=min(TrainingConfig.eval_interval, interval))
    else:
        table.fill(reason, (*OPEN, "preset"), eval_interval=min(cfg.eval_interval, interval))


def room(table: Table, plan: Plan) -> None:
    """Shrinks the micro-batch to fit the memory by the estimate. If one row is too much, it recomputes activations.

    On a CPU that is only for conversations, whose rows are as long as the data makes them.
    """
    name, is_packed = runtime.device_for(table.cfg.device), bool(plan.data and plan.data.chat_datasets)
    if (name == "cpu" and not is_packed) or table.cfg.fit_batch or plan.resumed or not runtime.is_available(name):
        return
    model, device = trained_meta_model(table.shape, table.cfg, plan.adapter), runtime.pick_device(name)
    free = memory.memory_for_training(device) - estimate.state_bytes(model, table.cfg)

    def fits(size: int) -> bool:
        return estimate.activation_bytes(model, replace(table.cfg, device=name), size, is_packed) <= free

    if free > 0 or is_packed:
        table.fill(FITS_MEMORY, recompute=not fits(1))
        if not (table.is_users("batch_size") or table.is_users("gradient_accumulation_steps")):
            size = next(filter(fits, micro_batches(table.cfg, plan.ranks, table.cfg.batch_size)), 1)
            count = table.cfg.global_batch // plan.ranks // size
            table.fill(FITS_MEMORY, (*OPEN, "preset"), batch_size=size, gradient_accumulation_steps=count)
            table.fill(
                "the estimate leaves out the teacher", fit_batch=bool(table.cfg.teacher) and device.type == "cuda"
            )


RULES = (
    vocabulary,
    size_for_the_time,
    reward,
    context,
    purpose,
    fixed_architecture,
    float16_overflow,
    batch,
    length,
    regularisation,
    start,
    schedule,
    evaluation,
    room,
)


def decided(plan: Plan, speed: float | None = None, keep: tuple[str, ...] = ()) -> Plan:
    """Applies the rules. A timed run is decided again at its measured `speed`, apart from the settings to `keep`."""
    plan, kept = replace(plan, speed=speed), {name: plan.table[name] for name in keep}
    table = Table(dict(plan.requested) | {name: Setting(entry.value, "flag") for name, entry in kept.items()})
    for rule in RULES:
        rule(table, plan)
    table.update(kept)
    was_derived = plan.resumed.training["derived"] if plan.resumed else []
    derived = [x for x in DERIVED if table[x].source in OPEN or (x in was_derived and not table.is_users(x))]
    if any(table[name].value for name in BUDGETS):  # config.json repeats what a budget bought
        bought = (
            ("max_iters", "min_lr", "rate_scale", *OF_THE_START, *REGULARISATION) if plan.minutes else ("max_iters",)
        )
        derived = [name for name in derived if name not in bought]
    cfg = replace(table.cfg, train_tokens=None, train_flops=None, train_minutes=None, epochs=None)
    return replace(plan, shape=table.shape, cfg=cfg, derived=derived, table=MappingProxyType(table))
