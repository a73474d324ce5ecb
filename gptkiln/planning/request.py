"""Fills the table of settings from config.py, presets, a saved run, a --config file and flags, in rising rank."""

import math
import os
import tomllib
from collections import defaultdict
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from config import GPTConfig, Settings, TrainingConfig, UserError, best_device
from gptkiln.common import flags
from gptkiln.common.messages import first_line, say
from gptkiln.common.options import TrainOptions
from gptkiln.common.storage import check_version, read_json
from gptkiln.device import meta_model, runtime
from gptkiln.device.interface import capabilities
from gptkiln.planning import presets
from gptkiln.planning.resumed import Resumed, read_resumed, resume_point, run_of
from gptkiln.planning.table import OPEN, POSITIONS, REGULARISATION, RIVALS, Setting, Table
from gptkiln.weights import checkpoint, loading, old_formats

FORMAT_VERSION = 2  # the newest format of config.json that can be read
# The settings that describe a model's weights, and so cannot change once it has some
SHAPE = (
    "n_layer", "n_head", "n_embed", "block_size", "vocab_size", "n_kv_head", "head_size", "mlp_ratio", "mlp_size",
    "norm", "norm_eps", "positions", "rope_base", "mlp", "qk_norm", "bias", "qkv_bias", "sliding_window",
    "rope_scaling", "layers_without_rope", "tie_embeddings",
)  # fmt: skip
CPU_PRESET = "no GPU in use, so taking config.py's cpu values (--preset none takes the gpu ones)"


def read_config(path: Path) -> Settings:
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} is Python, which is never run as a config; write its settings as JSON or TOML")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig")) if path.suffix.lower() == ".toml" else read_json(path)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8 ({first_line(error)})") from None
    if isinstance(about := values.pop("about", None), dict):  # a run's config.json
        check_version(path, about.get("format_version"), FORMAT_VERSION)
        # What was derived, and not edited since, is derived again, so that it follows whatever a flag changes.
        derived = about["derived"] if isinstance(about.get("derived"), dict) else {}
        kept = () if "sources" in about else ("max_iters", "rate_scale", *REGULARISATION)  # their rules have changed
        values = {
            name: x for name, x in old_formats.SETTINGS.items() if name in (*REGULARISATION, "head_start")
        } | values
        values = {name: x for name, x in values.items() if name in kept or name not in derived or derived[name] != x}
        if values.get("target_batch"):
            values.pop("gradient_accumulation_steps", None)
    return flags.checked(values, str(path), GPTConfig, TrainingConfig)


def from_user(config_file: str | None, flagged: Settings) -> Settings:
    return (read_config(Path(config_file)) if config_file else {}) | flagged


def config_table(of_model: Settings | None = None) -> Table:
    """The settings as config.py has them. What it marks with auto() or None is open, and the rest is the user's."""
    table, plain = Table(), Settings()
    for field in (*fields(GPTConfig), *fields(TrainingConfig)):
        factory = field.default_factory
        value = field.default if factory is MISSING else None if factory is best_device else factory()
        if value is MISSING:
            raise UserError(f"in config.py, {field.name} has no default; give it one")
        if value is not None:
            value = flags.checked({field.name: value}, "config.py", GPTConfig, TrainingConfig).get(field.name)
        table[field.name] = Setting(value)
        plain |= {} if value is None or field.metadata.get("auto") else {field.name: value}
    table.put(plain, "config", "")
    if of_model:
        for name in meta_model.internal_settings(of_model):
            table[name] = Setting(of_model[name], "saved")
    return table


def say_what_outranks_config(table: Table) -> None:
    outranked = defaultdict(list)
    unused = {} if capabilities(table.shape).follows_config else vars(table.shape)
    for name, value in config_table().of("config").items():
        is_unused = name in unused
        if (entry := table[name]).value != value and entry.source != "flag" and name != "out_dir" and not is_unused:
            outranked[entry.reason].append(f"{name}={entry.value}")
    for reason, values in outranked.items():
        if reason:  # there is none if a flag has reset it
            say(f"{reason} overrides config.py: {', '.join(values)}")


def padded(vocab_size: int) -> int:
    """Rounds the vocabulary up to a multiple of 64, at which a GPU multiplies by the head much faster."""
    return 64 * math.ceil(vocab_size / 64)


def keep_shape(table: Table, stored: GPTConfig, what: str, free: tuple[str, ...]) -> None:
    """A model with weights has its shape, apart from the `free` settings. The user's must agree with it."""
    in_effect = {"n_kv_head": stored.kv_heads, "head_size": stored.head_width, "mlp_size": stored.mlp_width}
    for name in SHAPE:
        asked, has = table[name].value, in_effect.get(name, value := getattr(stored, name))
        if table[name].source in ("file", "flag"):
            if name in free:
                continue
            if asked not in (value, has) and not (name == "vocab_size" and padded(asked) == has):
                raise UserError(f"--{name} is {asked}, but {what} has {has}; leave it out, or start a new run")
        table[name] = Setting(value, "saved", what)


def tuning_defaults(wanted: Settings, base: GPTConfig, recipe: Settings) -> Settings:
    """A model that Muon trained has large weights, which AdamW's small fine-tuning rate would hardly move."""
    had_muon = recipe.get("optimizer", "muon" if base.init == "zero" else None) == "muon"
    optimizer = wanted.get("optimizer", "muon" if had_muon and not wanted.get("lora_rank") else "adamw")
    if optimizer == "muon" and had_muon:
        return presets.FINE_TUNING_WITH_MUON
    return presets.LORA if wanted.get("lora_rank") and optimizer == "adamw" else presets.FINE_TUNING


def new_table(options: TrainOptions, file: Settings, flagged: Settings, base: Any, recipe: Settings) -> Table:
    """The settings of a new run. `base` is the config of a model to fine-tune, and `recipe` how it was trained."""
    table, chosen = (
        config_table(base and vars(base)),
        [(f"--preset {name}", presets.find(name)) for name in options.preset],
    )
    layers = [table.of("config"), *(p.base for _, p in chosen), *(p.settings for _, p in chosen), file, flagged]
    wanted = {name: value for layer in layers for name, value in layer.items()}
    if runtime.device_for(wanted.get("device")) == "cpu" and not chosen and (base or not wanted.get("train_minutes")):
        table.fill(CPU_PRESET, **presets.find("cpu").settings)
    if base:
        carried = {name: value for name, value in vars(base).items() if name not in (*REGULARISATION, "block_size")}
        table.fill("the model to fine-tune", (*OPEN, "config"), **carried)
    for reason, preset in chosen:
        table.put(preset.base, "preset", reason)
    if base:
        table.fill("for fine-tuning", (*OPEN, "preset"), **tuning_defaults(wanted, base, recipe))
    if wanted.get("optimizer", table["optimizer"].value) == "lion":
        table.fill("for Lion", (*OPEN, "preset"), **presets.LION)
    for reason, preset in chosen:
        table.put(preset.settings, "preset", reason)
    table.put(file, "file", f"--config {options.config}")
    table.put(flagged, "flag", "")
    if base:  # the context may always be shorter, and under RoPE it may be longer
        context, is_rope = table["block_size"], base.positions == "rope"
        if context.value > base.block_size and not table.is_users("block_size"):
            context = Setting(base.block_size, "saved", "the model to fine-tune")
        may_differ = is_rope or context.value <= base.block_size
        keep_shape(table, base, "the model to fine-tune", POSITIONS if may_differ else ())
        table["block_size"] = context if may_differ else table["block_size"]
    return table


def resumed_table(options: TrainOptions, file: Settings, flagged: Settings, resumed: Resumed) -> Table:
    """The settings of a resumed run. Those that cannot change during a run are refused."""
    table, saved = config_table(resumed.settings), resumed.settings
    table.put(saved, "saved", "the saved run")
    for name in [] if resumed.is_restart else options.preset:  # in a restart, the saved run has applied them already
        table.put(presets.find(name).settings, "preset", f"--preset {name}")
    # A restart keeps its global batch on any number of GPUs, and its first budget of time.
    kept = ["gradient_accumulation_steps"] if resumed.is_restart else []
    kept += ["train_minutes"] if resumed.is_restart and resumed.training.get("seconds_left") is not None else []
    overridden = {rival for name in flagged.keys() & kept for rival in RIVALS[name]}
    file = {name: value for name, value in file.items() if name not in overridden}
    for layer, source, reason in ((file, "file", f"--config {options.config}"), (flagged, "flag", "")):
        table.put({name: value for name, value in layer.items() if name not in kept}, source, reason)
    if not table.is_users("warmup_iters"):  # it is over, or under way, whatever the run's new length
        table["warmup_iters"] = Setting(saved["warmup_iters"], "saved", "the saved run")
    if resumed.is_restart:  # so that it may be adapted to another number of GPUs
        table["batch_size"] = Setting(table["batch_size"].value, "saved", "the saved run")
    from_presets = {name: value for each in options.preset for name, value in presets.find(each).settings.items()}
    for name in [] if saved["init_from"] else from_presets.keys() & SHAPE:
        if name not in ("vocab_size", "block_size", *file, *flagged):  # the data may have overruled the first two
            table[name] = Setting(from_presets[name], "flag")  # so that it must agree
    keep_shape(table, flags.build(GPTConfig, saved), "the saved run", POSITIONS if saved["positions"] == "rope" else ())
    for name in ("optimizer", "init_from", "lora_rank", "lora_alpha", "memorize"):
        if table[name].value != saved[name]:
            raise UserError(f"the saved run's {name} is {saved[name]}; to change it, start anew in another --out_dir")
    if bool(table["reward"].value) != bool(saved["reward"]):
        raise UserError("a run learns from a reward throughout or not at all; start a new one with --init_from")
    return table


def read_request(
    options: TrainOptions, flagged: Settings
) -> tuple[Table, checkpoint.Checkpoint | None, Resumed | None]:
    """Returns the settings that were asked for, the model to start from, and the run to resume."""
    flagged = {name: value for name, value in flagged.items() if name not in vars(options)}
    file = read_config(Path(options.config)) if options.config else {}
    file = {name: value for name, value in file.items() if name != "init_from" or name not in flagged}
    for layer in (file, flagged):
        if layer.get("init_from") in ("resume", "scratch") and layer.pop("init_from") == "resume":  # nanoGPT's words
            options = replace(options, resume="true")
    given, resumed = file | flagged, None
    start: checkpoint.Checkpoint | None
    if path := resume_point(options, given):
        start, resumed = read_resumed(path)
        resumed.is_restart = options.resume == "auto" and resumed.continues_in(Path(given.get("out_dir", run_of(path))))
        table = resumed_table(options, file, flagged, resumed)
    else:
        if named := options.resume_from_checkpoint:  # with `--resume auto`, and nothing there yet
            flagged["out_dir"] = given.get("out_dir", named if Path(named).is_dir() else str(run_of(Path(named))))
        init_from = given.get("init_from", TrainingConfig.init_from)
        start = loading.load_to_fine_tune(init_from) if init_from else None
        table = new_table(options, file, flagged, start and start.config, start.recipe if start else {})
    table.fill("the best one here", device=best_device())
    say_what_outranks_config(table)
    for name in ("teacher", "questions"):  # so that the run can be resumed from another folder
        if (value := table[name].value) and Path(value).exists():
            table[name] = replace(table[name], value=os.path.abspath(value))
    return table, start, resumed
