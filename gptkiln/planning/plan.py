"""Turns what the user asked for into a complete plan: the data, the model's size, the batch and the number of steps."""

from dataclasses import replace
from types import MappingProxyType

from config import Settings, TrainingConfig, UserError
from gptkiln.common.limits import check_shape
from gptkiln.common.messages import say
from gptkiln.common.options import TrainOptions
from gptkiln.corpus import load
from gptkiln.device import memory, meta_model, runtime
from gptkiln.device.distributed import Ranks
from gptkiln.planning import estimate, inputs, lineage, request, rewarded, rules
from gptkiln.planning.rules import Plan, decided, micro_batches, trained_meta_model, with_micro_batch
from gptkiln.planning.table import MACHINE, POSITIONS, Table
from gptkiln.weights import inheritance

FEW_STEPS = 30


def memory_advice(cfg: TrainingConfig, ranks: int) -> str:
    if cfg.batch_size == 1:
        return "try --recompute, a smaller --loss_chunk or --block_size, or a smaller model"
    half = with_micro_batch(cfg, ranks, micro_batches(cfg, ranks, cfg.batch_size // 2)[0])
    smaller = f"--batch_size {half.batch_size} --gradient_accumulation_steps {half.gradient_accumulation_steps}"
    return f"the same global batch fits in less with {smaller}, or use --batch_size auto"


def check_memory(plan: Plan) -> None:
    """Refuses a run that is sure not to fit in memory, before anything is allocated."""
    cfg, model = plan.cfg, trained_meta_model(plan.shape, plan.cfg, plan.adapter)
    needed, total = estimate.state_bytes(model, cfg), memory.total_memory(runtime.pick_device(cfg.device))
    if needed > total:
        sizes = f"{needed / 1e9:,.0f} GB, and {cfg.device} has {total / 1e9:.0f}"
        raise UserError(f"the weights and optimizer need {sizes}; make the model smaller")
    if not cfg.fit_batch and estimate.activation_bytes(model, cfg, cfg.batch_size) > 3 * total:
        raise UserError(f"a micro-batch is far beyond the memory of {cfg.device}; {memory_advice(cfg, plan.ranks)}")


def shown(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def announce(plan: Plan) -> None:
    """Tells the user about the results of planning that they might not expect."""
    shape, cfg, now = plan.shape, plan.cfg, vars(plan.shape) | vars(plan.cfg)
    if plan.minutes and not plan.start:
        machine = "on this machine" if plan.speed else "at a guessed speed, since a dry run times nothing"
        size = f"depth {shape.n_layer}, width {shape.n_embed}, context {shape.block_size}, batch {cfg.global_batch}"
        say(f"for a run of {plan.minutes:g} min {machine}: {size}, and as many steps as fit")
    for reason in (request.CPU_PRESET, *rules.SAID_ALOUD):
        if chosen := [f"{name}={shown(entry.value)}" for name, entry in plan.table.items() if entry.reason == reason]:
            say(f"{reason}: {', '.join(chosen)}")
    for chat_data in plan.data.chat_datasets if plan.data else []:
        if not cfg.reward:
            load.say_what_was_cut(chat_data, "train", shape.block_size)
        elif skipped := rewarded.prompts_of(Table(plan.table), chat_data).skipped:
            say(f"{skipped:,} prompt(s) are skipped, since they leave no room for {cfg.reply_tokens:,} tokens of reply")
    if plan.resumed:
        was, names = plan.resumed.settings, lineage.changed_settings(plan, plan.resumed)
        names = [name for name in names if name not in ("out_dir", "eval_interval", *MACHINE)]
        if changes := [f"{name} {shown(was[name])} -> {shown(now[name])}" for name in names]:
            say(f"changed from the saved run: {', '.join(changes)}")
        if plan.resumed.is_new_task:
            say("the data or the context is new, so this is a new run, from the saved weights and optimizer")
    elif plan.start:
        was = vars(plan.start.config)
        changed = [x for x in POSITIONS if now[x] != was[x] and (x != "block_size" or now[x] > was[x])]
        if changes := [f"{name} {was[name]} -> {now[name]}" for name in changed]:
            say(f"the model will have to learn new positions: {', '.join(changes)}")
    elif "max_iters" in plan.derived and cfg.steps < FEW_STEPS:
        advice = "give more text, a smaller --batch_size, or --max_iters"
        say(f"warning: {cfg.steps} step(s) will teach it little; {advice}")


def dry_run_report(plan: Plan) -> str:
    changed = {name: entry for name, entry in plan.table.items() if entry.source not in ("default", "config")}
    for name in meta_model.internal_settings(plan.table):
        changed.pop(name, None)
    lines = [f"{name:28} {shown(x.value)!s:16} {x.source:10} {x.reason}".rstrip() for name, x in changed.items()]
    report = estimate.report(trained_meta_model(plan.shape, plan.cfg, plan.adapter), plan.cfg, plan.data)
    return "\n".join([f"{'setting':28} {'value':16} {'source':10} reason", *lines, "", report])


def make_plan(options: TrainOptions, flagged: Settings, ranks: Ranks) -> Plan:
    """Turns the command line into a complete plan. `flagged` holds the settings that were passed as flags."""
    if options.switch_iters is not None:
        say("warning: --switch_iters does nothing")
    table, start, resumed = request.read_request(options, flagged)
    asked, minutes = MappingProxyType(table.of("file", "flag")), table.cfg.train_minutes
    if not table.is_users("device") and (why := runtime.why_gpu_is_unusable()):
        say(f"warning: {why}")
    if not options.dry_run:
        runtime.pick_device(table.cfg.device)
    if not minutes:  # which would choose a size that suits the rest
        check_shape(table.shape)
    with ranks.rank_0_first():  # it may have to prepare the built-in corpus
        data = inputs.open_data(table, start, resumed, options.dry_run)
    adapter = start.adapter if start and resumed else inheritance.new_adapter(table.cfg, start, data)
    watched = inputs.open_watched(table, data)
    plan = Plan(table.shape, table.cfg, data, start, resumed, asked=asked, minutes=minutes, adapter=adapter)
    plan = decided(replace(plan, requested=table, ranks=ranks.size, watched=watched))
    inherited = inheritance.inherited(start, plan.shape, adapter, is_resumed=bool(resumed))
    plan = replace(plan, inherited=inherited, origins=lineage.origins(plan))
    lineage.check_repeat(options.config, flagged, plan)
    if not options.dry_run:
        check_memory(plan)
    if options.dry_run or not minutes:  # a timed run is announced once it has been timed
        announce(plan)
    return plan
