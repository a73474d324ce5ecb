"""Turns the command line into a complete `Plan`, and tells the user which settings were chosen for them.

`start` is the checkpoint that the run fine-tunes or resumes, or None when it trains from scratch. A "timed run" is a
run with --train_minutes, which is planned a second time once the machine's speed has been measured.
"""

from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch

from config import Settings
from gptkiln.common.limits import check_shape
from gptkiln.common.messages import say
from gptkiln.common.options import TrainOptions
from gptkiln.corpus.load import Data
from gptkiln.device import meta_model, runtime
from gptkiln.device.distributed import Ranks
from gptkiln.planning import fitting, inputs, lineage, precision, report, request, rules
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import MACHINE_SETTINGS, POSITION_SETTINGS, SettingsTable
from gptkiln.weights import inheritance
from optim import make_optimizer

FEW_STEPS = 30  # an automatically chosen run length below this gets a warning
ChooseObjective = Callable[[SettingsTable, Data | None, Resumed | None], Any]  # the type of training.objectives.choose


def make_plan(options: TrainOptions, from_flags: Settings, ranks: Ranks, choose_objective: ChooseObjective) -> Plan:
    """Turns the command line into a complete plan. `from_flags` holds the settings that were passed as flags."""
    if options.switch_iters is not None:
        say("warning: --switch_iters does nothing")
    table, start, resumed = request.read_request(options, from_flags)
    user_settings = MappingProxyType(table.of("file", "flag"))
    minutes = table.cfg.train_minutes
    if not table.is_set_by_user("device") and (why := runtime.why_gpu_is_unusable()):
        say(f"warning: {why}")
    if not options.dry_run:
        runtime.pick_device(table.cfg.device)  # raises an error if this machine lacks the device
    if not minutes:  # a timed run will choose a size that suits the other settings
        check_shape(table.model_config)

    with ranks.rank_0_first():  # rank 0 may have to prepare the built-in corpus
        datasets = inputs.open_datasets(table, start, resumed, options.dry_run)
    objective = choose_objective(table, datasets[0][0] if datasets else None, resumed)
    for dataset, _ in datasets:
        objective.accept_data(table.cfg, dataset, resumed)
    data = inputs.training_data(datasets, table, start, resumed) if datasets else None
    if start and not options.dry_run:
        precision.choose_dtype(table, start, resumed, ranks)

    plan = Plan(
        table.model_config,
        table.cfg,
        objective,
        data,
        start,
        resumed,
        user_settings=user_settings,
        minutes=minutes,
        adapter=start.adapter if start and resumed else inheritance.new_adapter(table.cfg, start, data),
        requested=table,
        ranks=ranks.size,
        watched=inputs.open_watched(table, data) if data else {},
    )
    plan = rules.apply_rules(plan)
    inherited = inheritance.inherited(start, plan.model_config, plan.adapter, is_resumed=bool(resumed))
    plan = replace(plan, inherited=inherited, origins=lineage.origins(plan))
    lineage.check_repeat(options.config, from_flags, plan)
    if not options.dry_run:
        fitting.check_memory(plan)
    if options.dry_run or not minutes:  # a timed run is announced later, once the speed has been measured
        announce(plan)
    return plan


def shown(value: object) -> object:
    """Rounds a float to six significant digits for display. Any other value is returned unchanged."""
    return float(f"{value:.6g}") if isinstance(value, float) else value


def announce(plan: Plan) -> None:
    """Tells the user about the results of planning that they might not expect."""
    config = plan.model_config
    size = f"depth {config.n_layer}, width {config.n_embed}, context {config.block_size}, batch {plan.cfg.global_batch}"
    if plan.minutes and not plan.checkpoint:
        machine = "on this machine" if plan.speed else "at a guessed speed, since a dry run times nothing"
        say(f"for a run of {plan.minutes:g} min {machine}: {size}, and as many steps as fit")
    elif not plan.checkpoint and plan.table["n_embed"].reason == request.CPU_VALUES:
        say(f"no CUDA GPU in use, so the model is small: {size}")
    is_capped = plan.table["iters_cap"].reason == request.CPU_VALUES and plan.cfg.steps == plan.cfg.iters_cap
    if is_capped and "max_iters" in plan.derived:
        advice = "--max_iters or --train_minutes makes it longer"
        say(f"without a CUDA GPU a run stops after {plan.cfg.steps} steps; {advice}")
    for reason in rules.ANNOUNCED_REASONS:
        chosen = [f"{name}={shown(entry.value)}" for name, entry in plan.table.items() if entry.reason == reason]
        if chosen:
            say(f"{reason}: {', '.join(chosen)}")
    if plan.data:
        plan.objective.report_skipped(SettingsTable(plan.table), plan.data)

    if plan.resumed:
        announce_changes(plan, plan.resumed)
    elif plan.checkpoint:
        announce_new_positions(vars(plan.checkpoint.config), vars(config))
    elif "max_iters" in plan.derived and plan.cfg.steps < FEW_STEPS:
        advice = "give more text, a smaller --batch_size, or --max_iters"
        say(f"warning: {plan.cfg.steps} step(s) will teach it little; {advice}")


def announce_changes(plan: Plan, resumed: Resumed) -> None:
    """Tells the user which settings of a resumed run differ from the saved ones."""
    now = vars(plan.model_config) | vars(plan.cfg)
    changes = [
        f"{name} {shown(resumed.settings[name])} -> {shown(now[name])}"
        for name in lineage.changed_settings(plan, resumed)
        if name not in ("out_dir", "eval_interval", *MACHINE_SETTINGS)
    ]
    if changes:
        say(f"changed from the saved run: {', '.join(changes)}")
    if resumed.is_new_task:
        say("the data or the context is new, so this is a new run, from the saved weights and optimizer")


def announce_new_positions(before: Settings, now: Settings) -> None:
    """Tells the user if fine-tuning lengthens the context or changes RoPE, which the model must adapt to."""
    changed = [name for name in POSITION_SETTINGS if now[name] != before[name]]
    if now["block_size"] < before["block_size"]:  # a shorter context has no new positions
        changed.remove("block_size")
    if changed:
        changes = ", ".join(f"{name} {before[name]} -> {now[name]}" for name in changed)
        say(f"the model will have to learn new positions: {changes}")


def headline(plan: Plan, model: Any) -> str:
    """Returns the line that says how large the model and the run are."""
    total = model.parameter_count()
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    size = f"{total:,} parameters," if trained == total else f"{total:,} parameters, of which {trained:,} learn;"
    return f"{size} {plan.cfg.steps:,} steps of {plan.objective.describe_steps(plan)}"


def dry_run_report(plan: Plan) -> str:
    """Returns what --dry_run prints: the chosen settings, the model's layers, the learning rates and the costs."""
    hidden = meta_model.internal_settings(plan.table)
    lines = [f"{'setting':28} {'value':16} {'source':10} reason"]
    for name, entry in plan.table.items():
        if entry.source not in ("default", "config") and name not in hidden:
            lines.append(f"{name:28} {shown(entry.value)!s:16} {entry.source:10} {entry.reason}".rstrip())
    model: Any = plan.meta_model()
    optimizer = make_optimizer(model, plan.cfg, torch.float32)
    lines += [
        "",
        *report.model_tree(model),
        "",
        headline(plan, model),
        report.learning_rates(model, optimizer, plan.cfg),
    ]
    return "\n".join([*lines, *report.costs(model, plan.cfg, plan.data)])
