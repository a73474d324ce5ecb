"""The planner's rules, which decide every setting that the user left open, such as the size, the batch and the steps.

Each rule is a function of `table`, the settings so far with the source of each, and of `plan`. `table.fill(reason,
...)` sets only open settings, which config.py marks with auto() or None. `table.adapt` changes a setting whatever its
source. `plan.checkpoint` is the checkpoint that the run fine-tunes or resumes, or None when it trains from scratch.
`plan.minutes` is the value of --train_minutes.

The RULES are applied in order. A rule depends on the values of other settings, not on whether the user gave them, so
passing a value that the planner would have chosen anyway changes nothing. Each training objective adds its own
defaults: see training/objectives/.
"""

import math
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from config import LR_GROUPS, TrainingConfig, UserError
from gptkiln.common.limits import check_ranges, check_shape
from gptkiln.corpus import load
from gptkiln.device import runtime
from gptkiln.device.interface import capabilities
from gptkiln.inference import scorer
from gptkiln.planning import budget, fitting, request
from gptkiln.planning.plan import Plan, trained_meta_model
from gptkiln.planning.table import (
    BUDGETS,
    DERIVED,
    HEAD_START_SETTINGS,
    OPEN,
    REGULARISATION,
    USER_SOURCES,
    Setting,
    SettingsTable,
)
from gptkiln.weights import head_start

MIN_CHAT_CONTEXT = 128  # tokens
# With fewer validation conversations than this, noise may make a checkpoint from the middle of fine-tuning look best.
MIN_VAL_CONVERSATIONS = 10
MIN_EVALUATIONS = 4  # in a run that has the time for them, unless eval_interval is given
HOW_TO_CONTINUE = "a larger --max_iters or --epochs, or --train_minutes, continues it"
MANY_EPOCHS_REASON = "for this many epochs, the regularisation is raised"
OVERFITS_REASON = "for this many epochs, parts of the preset would overfit, and are left out"
# The reasons for choices that the user might not expect, which are printed as a run starts
ANNOUNCED_REASONS = (fitting.FITS_CHATS_REASON, MANY_EPOCHS_REASON, OVERFITS_REASON, fitting.FITS_MEMORY_REASON)


def vocabulary(table: SettingsTable, plan: Plan) -> None:
    """Sets vocab_size from the data's tokenizer, and refuses a value that is too small for it."""
    if not plan.data:
        return
    needed = plan.data.tokenizer.vocab_size
    if not plan.checkpoint:
        table.fill("the data's", (*OPEN, "preset"), vocab_size=needed)
        table.adapt("the data's, padded to a multiple of 64", vocab_size=request.padded(table["vocab_size"].value))
    elif table["vocab_size"].value < needed and plan.data.tokenizer.extends(plan.checkpoint.tokenizer):
        table.fill("with the chat tokens", ("saved",), vocab_size=needed)
    if table["vocab_size"].value < needed and not (plan.checkpoint or plan.data.origin):  # .bin files name no tokenizer
        raise UserError(
            f"--vocab_size is below the {needed:,} of the tokenizer that {plan.data.path} is read with.\n"
            "If its ids are from a tokenizer of your own, pass --tokenizer none."
        )
    if table["vocab_size"].value < needed:
        raise UserError(f"--vocab_size is below the {needed:,} of {plan.data.path}; leave it out")


def ngram_buckets(table: SettingsTable, plan: Plan) -> None:
    if table.model_config.ngram_embeddings and not plan.checkpoint:
        table.fill("from the vocabulary", ngram_buckets=budget.ngram_buckets(table["vocab_size"].value))


def size_for_the_time(table: SettingsTable, plan: Plan) -> None:
    """Under --train_minutes, chooses the width from the time and the amount of text, and the rest from the width."""
    if not plan.minutes:
        return
    if not plan.data:
        raise UserError("--train_minutes plans for your data; prepare some first")
    # Compiling the CPU kernels pays off unless the run is very short. The steps are not yet known, so use the time.
    if runtime.device_for(table.cfg.device) == "cpu":
        table.fill("the CPU kernels take a second to compile", cpu_kernels=plan.minutes > 0.1)
    if plan.checkpoint:
        return
    reason = f"for {plan.minutes:g} min"
    tokens = {split: len(ids) for split, ids in plan.data.splits.items()}
    given = table.of("preset", *USER_SOURCES)
    flops = plan.flops_in_time(table.cfg.device)
    table.fill(reason, **budget.choose_size(table.model_config, table.cfg, given, flops, tokens))
    table.fill(reason, schedule="wsd", decay_fraction=0.7, min_lr=0.0)


def context(table: SettingsTable, plan: Plan) -> None:
    """For conversations, sets a context that holds the longest one, as far as the model and the memory allow."""
    if plan.data and plan.data.chat_datasets:
        fitting.set_context(table, plan, max(MIN_CHAT_CONTEXT, *map(load.context_for, plan.data.chat_datasets)))


def objective_defaults(table: SettingsTable, plan: Plan) -> None:
    """Lets the training objective, such as DPO, set its own defaults."""
    check_shape(table.model_config)
    plan.objective.configure(table, plan)


def data_fits_context(table: SettingsTable, plan: Plan) -> None:
    """Refuses training or validation data that cannot supply a sequence of the context length."""
    length = table.model_config.block_size
    if plan.data:
        plan.data.check_length(length)
    for data in filter(None, (plan.data, *plan.watched.values())):
        data.check_length(length, ("val",))
        len(data.rows("val", length))  # building the sequences raises an error if no conversation fits


def anchor(table: SettingsTable, plan: Plan) -> None:
    """Checks --anchor, a penalty that keeps a chat model's other answers from changing during fine-tuning."""
    if not table.cfg.anchor:
        return
    if not (plan.checkpoint and plan.checkpoint.tokenizer.chat_template):
        raise UserError("--anchor keeps a chat model's answers, so it needs --init_from with a model that can chat")
    if plan.resumed and not plan.resumed.settings["anchor"]:
        raise UserError("--anchor keeps the answers that a model had before it was tuned; start anew with --init_from")


def question_metrics(table: SettingsTable, plan: Plan) -> None:
    """Checks --metric, which names the functions that score the model's replies to --questions."""
    cfg = table.cfg
    if cfg.metric and not cfg.questions:
        raise UserError("--metric scores the replies to --questions; name a file of those too")
    if any(spec.file for spec in scorer.parse_specs(cfg.metric or [], "--metric")):
        request.require_named_by_user(table, "metric")


def fixed_architecture(table: SettingsTable, plan: Plan) -> None:
    """Refuses settings that would have no effect, since the model runs in transformers and not in model.py."""
    if not plan.checkpoint or capabilities(plan.checkpoint.config).follows_config:
        return
    for name in ("dropout", "attention_dropout", "token_noise", "rope_base", "rope_scaling"):
        if (table[name].value or None) != (getattr(plan.checkpoint.config, name) or None):
            raise UserError(f"{name} is a setting of model.py, and this model runs in transformers; leave it out")
    longest = plan.checkpoint.context or plan.checkpoint.config.block_size
    if table.model_config.block_size > longest:
        raise UserError(f"--block_size must be at most this model's context, {longest:,}")


def batch(table: SettingsTable, plan: Plan) -> None:
    """Sets the batch sizes, so that target_batch = batch_size x gradient_accumulation_steps x ranks.

    `target_batch` is the global batch, in sequences, and `batch_size` is the micro-batch.
    """
    if plan.minutes and not plan.checkpoint:
        sequences = budget.batch_sequences(table.model_config, plan.flops_in_time(table.cfg.device))
        table.fill(f"for {plan.minutes:g} min", batch_size=math.ceil(sequences / plan.ranks))
    size = table.cfg.batch_size
    accumulation = table.cfg.gradient_accumulation_steps
    product = size * accumulation * plan.ranks
    table.fill("batch_size x gradient_accumulation_steps x ranks", target_batch=product)
    check_ranges(table.of())

    target = table.cfg.global_batch
    is_accumulation_given = table.is_set_by_user("gradient_accumulation_steps")
    if not table.is_set_by_user("batch_size"):
        largest = target // plan.ranks // accumulation if is_accumulation_given else size
        size = next(iter(fitting.micro_batches(table.cfg, plan.ranks, largest)), size)
    if target % (plan.ranks * size):
        raise UserError(
            f"a global batch of {target} does not divide into micro-batches of {size} "
            f"on {plan.ranks} rank(s); change --batch_size or --target_batch"
        )
    if is_accumulation_given and target != size * accumulation * plan.ranks:
        raise UserError(f"--target_batch is {target}, but --gradient_accumulation_steps makes it {product}; give one")
    table.adapt("to make target_batch", batch_size=size, gradient_accumulation_steps=target // plan.ranks // size)
    table.fill("eval_iters x batch_size", eval_sequences=table.cfg.eval_sequences or table.cfg.eval_iters * size)


def steps_for_epochs(table: SettingsTable, plan: Plan, epochs: float) -> int:
    """Returns the step at which --epochs ends. The epochs are counted from where the run began on this data."""
    if not plan.data:
        raise UserError("--epochs counts passes over your data; prepare some first")
    sequences_done = plan.resumed.progress.sequences if plan.resumed and not plan.resumed.is_new_task else 0
    sequences_left = epochs * plan.objective.epoch_size(table, plan.data) - sequences_done
    return plan.first_step + max(0, math.ceil(sequences_left / table.cfg.global_batch))


def length(table: SettingsTable, plan: Plan) -> None:
    """Sets max_iters from the budget that was given, or else from the sizes of the model and the data."""
    cfg = table.cfg
    model = trained_meta_model(table.model_config, cfg, plan.adapter)
    budgets = [name for name in BUDGETS if table[name].value]
    if cfg.epochs:
        steps = steps_for_epochs(table, plan, cfg.epochs)
    elif plan.minutes:
        with_flops_budget = replace(cfg, train_flops=plan.flops_in_time(cfg.device))
        steps = plan.first_step + budget.run_length(with_flops_budget, model, None)
    else:
        steps = budget.run_length(cfg, model, plan.data, is_regularised=not plan.checkpoint)
    if len(budgets) > 1 or cfg.max_iters not in (None, steps):
        raise UserError("give only one of --max_iters, --epochs, --train_tokens, --train_flops and --train_minutes")
    table.fill(f"from {budgets[0]}" if budgets else "from the sizes of the model and the data", max_iters=steps)
    if plan.resumed and steps <= plan.first_step and not plan.resumed.continues_in(Path(cfg.out_dir)):
        where = f"{plan.resumed.path} is at step {plan.first_step:,}"
        raise UserError(f"{where}, so there is nothing to do; {HOW_TO_CONTINUE}")


def epochs_from_scratch(table: SettingsTable, plan: Plan) -> float:
    """Returns the number of epochs that a new model will train for.

    For fine-tuning it returns 1, so that the regularisation and the learning rate are not adjusted for repeated text.
    """
    if plan.checkpoint or not plan.data:
        return 1
    context = table.model_config.block_size
    tokens = table.cfg.steps * table.cfg.global_batch * plan.data.usual_length(context)
    return tokens / plan.data.training_tokens(context)


def rate_scale(table: SettingsTable, plan: Plan) -> None:
    """Sets the learning-rate multiplier from the batch size, the width, and the numbers of steps and of epochs."""
    cfg = table.cfg
    epochs = epochs_from_scratch(table, plan)
    scale = budget.rate_scale(cfg.global_batch * table.model_config.block_size, cfg.steps)
    if not plan.checkpoint:
        scale *= budget.rate_for_width(table.model_config.n_embed, cfg.steps, epochs)
    scale = min(scale, budget.MAX_RATE_SCALE) * budget.rate_for_epochs(epochs)
    if cfg.head_start and not plan.checkpoint:
        scale *= budget.rate_for_head_start(cfg.steps)
    table.fill("from the batch, the width and the length", rate_scale=scale)


def regularisation(table: SettingsTable, plan: Plan) -> None:
    """Raises weight decay and dropout for a run of several epochs."""
    epochs = epochs_from_scratch(table, plan)
    raised = budget.regularisation(epochs, budget.needs_early_dropout(table.model_config, plan.data, epochs))
    if raised:
        raised["weight_decay"] = max(table.cfg.weight_decay, raised["weight_decay"])
        table.fill(MANY_EPOCHS_REASON, OPEN, **raised)


def speedrun_on_repeated_text(table: SettingsTable, plan: Plan) -> None:
    """Leaves out the parts of the speedrun preset that overfit a text that repeats.

    Its n-gram embedding would learn the text by heart. Its lower rate for the matrices would weaken their weight decay,
    which is multiplied by that rate.
    """
    if epochs_from_scratch(table, plan) > budget.MAX_NGRAM_EPOCHS:
        table.fill(OVERFITS_REASON, ("preset",), ngram_embeddings=False, matrix_gain=TrainingConfig.matrix_gain)


def initial_weights(table: SettingsTable, plan: Plan) -> None:
    """Checks --head_start, which initialises a new model to predict the text's bigrams and to copy from its context.

    If the user asks for it where it cannot work, that is an error. Ignoring it would bias a comparison of runs.
    """
    if not table.cfg.head_start or plan.resumed:
        return
    if plan.checkpoint and table.is_set_by_user("head_start"):
        raise UserError("--head_start writes a new model's initial weights; leave it out when you give --init_from")
    if plan.checkpoint:
        table.fill("the model is already trained", (*OPEN, "preset"), head_start=False)
        return
    head_start.check_config(table.model_config)
    if table.cfg.optimizer == "muon" and table.cfg.steps <= 500:
        table.fill("for a short run with a head start", beta1=0.7, muon_momentum=0.85)


def decay(table: SettingsTable, plan: Plan) -> None:
    """Sets where the learning-rate decay ends (lr_decay_iters) and its final value (min_lr).

    If a preset or a file gave lr_decay_iters equal to its own max_iters, the decay ends at this run's last step. If it
    gave min_lr together with a learning_rate, min_lr is scaled in proportion to this run's learning rate.
    """
    cfg = table.cfg
    if cfg.lr_decay_iters in (None, table["lr_decay_iters"].given_with.get("max_iters")):
        table.adapt("the last step", lr_decay_iters=cfg.steps)
    original_learning_rate = table["min_lr"].given_with.get("learning_rate")
    if cfg.min_lr and original_learning_rate:
        table.adapt("in proportion to learning_rate", min_lr=cfg.min_lr * (cfg.learning_rate / original_learning_rate))
    elif cfg.min_lr is None:
        table.fill("a twentieth of learning_rate", min_lr=cfg.learning_rate / 20)
    min_lr = table["min_lr"].value
    if min_lr > cfg.learning_rate:
        raise UserError(f"--min_lr {min_lr:g} is above --learning_rate {cfg.learning_rate:g}; lower it")


def warmup(table: SettingsTable, plan: Plan) -> None:
    """Sets warmup_iters, and refuses a warm-up that would outlast the learning-rate schedule."""
    cfg = table.cfg
    end = min(cfg.steps, table["lr_decay_iters"].value)
    # A parameter group's alpha, such as --qk_alpha, multiplies its warm-up, so the largest alpha limits the warm-up.
    alpha, group = max((getattr(cfg, f"{group}_alpha"), group) for group in LR_GROUPS)
    alpha = max(1.0, alpha)
    original_max_iters = table["warmup_iters"].given_with.get("max_iters")
    if cfg.warmup_iters and original_max_iters:
        table.adapt("in proportion to max_iters", warmup_iters=cfg.warmup_iters * cfg.steps // original_max_iters)
    if table["warmup_iters"].source == "preset":
        table.adapt("at most half of the run", warmup_iters=min(table["warmup_iters"].value, int(0.5 / alpha * end)))
    table.fill("2% of the run", warmup_iters=int(min(0.02, 0.5 / alpha) * end))

    steps = table["warmup_iters"].value
    is_length_a_guess = plan.minutes and not plan.speed
    if cfg.decay_lr and steps * alpha > end and not is_length_a_guess:
        times = f" times --{group}_alpha {alpha:g}" if alpha > 1 else ""
        flag = "--max_iters" if end == cfg.steps else "--lr_decay_iters"
        raise UserError(f"--warmup_iters {steps}{times} passes the end at {flag} {end}; shorten the warm-up")


def has_too_few_val_conversations(plan: Plan) -> bool:
    """Whether this fine-tunes a published model, with too few validation conversations to choose a checkpoint by."""
    # Only a published model, or one fine-tuned from it, has a `precision`. `is_pairs` means preference pairs.
    if not (plan.data and plan.checkpoint and plan.checkpoint.precision) or plan.resumed or plan.data.is_pairs:
        return False
    held_out = [data for data in plan.data.chat_datasets if data.splits["val"] is not data.splits["train"]]
    # `ends` has one entry for each conversation.
    return 0 < sum(len(data.ends["val"]) for data in held_out) < MIN_VAL_CONVERSATIONS


def evaluation(table: SettingsTable, plan: Plan) -> None:
    """Sets eval_interval, so that a short run is still evaluated several times."""
    cfg = table.cfg
    if has_too_few_val_conversations(plan):
        table.fill("too few validation conversations to choose a checkpoint", eval_interval=cfg.steps)
        return
    eval_sequence_count = 1
    if plan.data:
        val_sequences = plan.data.rows("val", table.model_config.block_size)
        eval_sequence_count = len(val_sequences.evenly_spaced(cfg.eval_sequences or 1))
    # Evaluate no more sequences in total than are trained on. Evaluating a sequence takes a third as long as training
    # on it, so evaluation takes at most about a quarter of the run's time.
    evaluations = max(1, min(MIN_EVALUATIONS, cfg.steps * cfg.global_batch // max(1, eval_sequence_count)))
    interval = math.ceil(cfg.steps / evaluations)
    reason = "so that a short run is evaluated up to four times"
    if not plan.resumed:
        table.fill(reason, (*OPEN, "preset"), eval_interval=min(cfg.eval_interval, interval))
        return
    steps_before = plan.resumed.settings["max_iters"]
    was_derived = "eval_interval" in plan.resumed.training["derived"]
    was_set_from_length = cfg.eval_interval >= min(TrainingConfig.eval_interval, steps_before / MIN_EVALUATIONS)
    if was_derived and was_set_from_length and cfg.steps != steps_before:
        table.fill(reason, ("saved",), eval_interval=min(TrainingConfig.eval_interval, interval))
    else:
        table.fill(reason, (*OPEN, "preset"), eval_interval=min(cfg.eval_interval, interval))


RULES = (
    vocabulary,
    ngram_buckets,
    size_for_the_time,
    context,
    objective_defaults,
    data_fits_context,
    anchor,
    question_metrics,
    fixed_architecture,
    batch,
    length,
    rate_scale,
    regularisation,
    speedrun_on_repeated_text,
    initial_weights,
    decay,
    warmup,
    evaluation,
    fitting.fit_micro_batch,
)


def derived_settings(table: SettingsTable, plan: Plan) -> list[str]:
    """Returns the settings that should be derived again when the run is repeated from its config.json."""
    was_derived = plan.resumed.training["derived"] if plan.resumed else []
    derived = [x for x in DERIVED if table[x].source in OPEN or (x in was_derived and not table.is_set_by_user(x))]
    # config.json does not store a budget such as --train_minutes, so the settings that were computed from a budget
    # cannot be derived again. A repeat uses their stored values.
    from_budget: tuple[str, ...] = ()
    if plan.minutes:
        from_budget = ("max_iters", "min_lr", "rate_scale", *HEAD_START_SETTINGS, *REGULARISATION)
    elif any(table[name].value for name in BUDGETS):
        from_budget = ("max_iters",)
    return [name for name in derived if name not in from_budget]


def apply_rules(plan: Plan, speed: float | None = None, keep: tuple[str, ...] = ()) -> Plan:
    """Applies all the rules, and returns the complete plan.

    A run with --train_minutes is planned a second time, with its measured `speed` in FLOPs per second. The settings
    named in `keep` then keep the values that they have in `plan`.
    """
    plan = replace(plan, speed=speed)
    kept = {name: plan.table[name] for name in keep}
    table = SettingsTable(dict(plan.requested) | {name: Setting(entry.value, "flag") for name, entry in kept.items()})
    for rule in RULES:
        rule(table, plan)
    table.update(kept)
    return replace(
        plan,
        model_config=table.model_config,
        cfg=replace(table.cfg, train_tokens=None, train_flops=None, train_minutes=None, epochs=None),
        derived=derived_settings(table, plan),
        table=MappingProxyType(table),
    )
