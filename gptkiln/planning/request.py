"""Fills the table of settings from config.py, presets, a saved run, a --config file and flags, weakest first."""

import math
import tomllib
from collections import defaultdict
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import config
from config import GPTConfig, Settings, TrainingConfig, UserError, best_device
from gptkiln.common import flags
from gptkiln.common.messages import first_line, program, say, shell_join
from gptkiln.common.options import TrainOptions
from gptkiln.common.storage import check_version, read_json
from gptkiln.device import meta_model, runtime
from gptkiln.device.interface import capabilities
from gptkiln.planning import presets
from gptkiln.planning.resumed import Resumed, read_resumed, resume_point, run_of
from gptkiln.planning.table import ALTERNATIVES, OPEN, POSITIONS, REGULARISATION, Setting, Table
from gptkiln.weights import loading, old_formats
from gptkiln.weights.checkpoint import Checkpoint

FORMAT_VERSION = 2  # the newest format of config.json that can be read
# The settings that describe a model's weights, and so cannot change once it has some
ARCHITECTURE = (
    "n_layer", "n_head", "n_embed", "block_size", "vocab_size", "n_kv_head", "head_size", "mlp_ratio", "mlp_size",
    "norm", "norm_eps", "positions", "rope_base", "mlp", "qk_norm", "bias", "qkv_bias", "sliding_window",
    "rope_scaling", "layers_without_rope", "tie_embeddings", "value_embeddings", "key_shift", "bigram_embeddings",
    "bigram_buckets",
)  # fmt: skip
# A run's values of these may differ from its preset's.
ADAPTED_TO_THE_DATA = ("vocab_size", "block_size", "value_embeddings", "bigram_embeddings")
CPU_VALUES = "config.py's cpu values, since no CUDA GPU is in use"
OF_THE_BASE = "the model to fine-tune"


def read_config(path: Path) -> Settings:
    """Reads the file that --config names."""
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} is Python, which is never run as a config; write its settings as JSON or TOML")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig")) if path.suffix.lower() == ".toml" else read_json(path)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8 ({first_line(error)})") from None
    about = values.pop("about", None)
    if isinstance(about, dict):  # it is a run's config.json
        check_version(path, about.get("format_version"), FORMAT_VERSION)
        values = settings_to_repeat(values, about)
    return flags.checked(values, str(path), GPTConfig, TrainingConfig)


def settings_to_repeat(values: Settings, about: dict[str, Any]) -> Settings:
    """Leaves out what a run derived, unless it was edited since, so that it follows whatever a flag now changes."""
    derived = about["derived"] if isinstance(about.get("derived"), dict) else {}
    derived = {name: value for name, value in derived.items() if name not in old_formats.changed_rules(about)}
    lacking = {
        name: old_formats.SETTINGS[name] for name in old_formats.SETTINGS.keys() & {*REGULARISATION, "head_start"}
    }
    values = {name: x for name, x in (lacking | values).items() if name not in derived or derived[name] != x}
    if values.get("target_batch"):
        values.pop("gradient_accumulation_steps", None)
    return values


def from_user(config_file: str | None, flagged: Settings) -> Settings:
    return (read_config(Path(config_file)) if config_file else {}) | flagged


def config_table(of_model: Settings | None = None) -> Table:
    """Returns the settings as config.py has them. What it marks with auto() or None is open; the rest is the user's."""
    table = Table()
    plain = Settings()
    for field in (*fields(GPTConfig), *fields(TrainingConfig)):
        value = field.default
        if field.default_factory is not MISSING:
            value = None if field.default_factory is best_device else field.default_factory()
        if value is MISSING:
            raise UserError(f"in config.py, {field.name} has no default; give it one")
        if value is not None:
            value = flags.checked({field.name: value}, "config.py", GPTConfig, TrainingConfig).get(field.name)
        table[field.name] = Setting(value)
        if value is not None and not field.metadata.get("auto"):
            plain[field.name] = value
    table.put(plain, "config", "")
    if of_model:
        for name in meta_model.internal_settings(of_model):
            table[name] = Setting(of_model[name], "saved")
    return table


def say_what_overrides_config(table: Table) -> None:
    ignored = {"out_dir"}
    if not capabilities(table.model_config).follows_config:
        ignored |= vars(table.model_config).keys()
    overridden = defaultdict(list)
    for name, value in config_table().of("config").items():
        entry = table[name]
        # It has no reason if a flag has reset it.
        if entry.value != value and entry.source != "flag" and entry.reason and name not in ignored:
            overridden[entry.reason].append(f"{name}={entry.value}")
    for reason, values in overridden.items():
        say(f"{reason} overrides config.py: {', '.join(values)}")


def repeated_flag(name: str, values: list[str] | None) -> list[str]:
    return [word for value in values or [] for word in (f"--{name}", value)]


def require_named_by_user(table: Table, name: str) -> None:
    """For a setting that names Python files. A checkpoint or a config.json from someone else must not run code."""
    if table[name].source in ("flag", "config"):
        return
    words = ["--out_dir", table.cfg.out_dir, "--resume"] if table[name].source == "saved" else ["..."]
    command = shell_join([*program("train"), *words, *repeated_flag(name, table[name].value)])
    raise UserError(f"a file of --{name} is code, so it runs only if you name it yourself. If you trust it:\n{command}")


def padded(vocab_size: int) -> int:
    """Rounds the vocabulary up to a multiple of 64, at which a GPU multiplies by the head much faster."""
    return 64 * math.ceil(vocab_size / 64)


def keep_architecture(table: Table, stored: GPTConfig, what: str, free: tuple[str, ...]) -> None:
    """A model with weights keeps its architecture, apart from the `free` settings. The user's must agree with it."""
    in_effect = {"n_kv_head": stored.kv_heads, "head_size": stored.head_width, "mlp_size": stored.mlp_width}
    for name in ARCHITECTURE:
        value = getattr(stored, name)
        if table[name].source in ("file", "flag"):
            if name in free:
                continue
            asked = table[name].value
            actual = in_effect.get(name, value)
            if asked not in (value, actual) and not (name == "vocab_size" and padded(asked) == actual):
                raise UserError(f"--{name} is {asked}, but {what} has {actual}; leave it out, or start a new run")
        table[name] = Setting(value, "saved", what)


def keep_base_architecture(table: Table, base: GPTConfig) -> None:
    """The same for a fine-tune, whose context may always be shorter, and under RoPE may be longer."""
    context = table["block_size"]
    if context.value > base.block_size and not table.is_users("block_size"):
        context = Setting(base.block_size, "saved", OF_THE_BASE)
    may_differ = base.positions == "rope" or context.value <= base.block_size
    keep_architecture(table, base, OF_THE_BASE, POSITIONS if may_differ else ())
    if may_differ:
        table["block_size"] = context


def fine_tuning_defaults(wanted: Settings, base: Checkpoint) -> Settings:
    had_muon = base.recipe.get("optimizer", "muon" if base.config.init == "zero" else None) == "muon"
    optimizer = wanted.get("optimizer", "muon" if had_muon and not wanted.get("lora_rank") else "adamw")
    if optimizer == "muon" and had_muon:
        return config.FINE_TUNING_WITH_MUON
    return config.LORA if wanted.get("lora_rank") and optimizer == "adamw" else config.FINE_TUNING


def new_table(options: TrainOptions, file: Settings, flagged: Settings, base: Checkpoint | None) -> Table:
    """Returns the settings of a new run. `base` is the model to fine-tune, if there is one."""
    table = config_table(vars(base.config) if base else None)
    chosen = presets.find_all(options.preset)
    wanted = table.of("config")
    for values in (*(preset.base for _, preset in chosen), *(preset.settings for _, preset in chosen), file, flagged):
        wanted |= values

    has_size = any(not preset.is_recipe for _, preset in chosen) or (wanted.get("train_minutes") and not base)
    if runtime.device_for(wanted.get("device")) in ("cpu", "mps") and not has_size:
        table.fill(CPU_VALUES, **presets.find("cpu").settings)
    if base:
        carried = {
            name: value for name, value in vars(base.config).items() if name not in (*REGULARISATION, "block_size")
        }
        table.fill(OF_THE_BASE, (*OPEN, "config"), **carried)
    for reason, preset in chosen:
        table.put(preset.base, "preset", reason)
    if base:
        table.fill("for fine-tuning", (*OPEN, "preset"), **fine_tuning_defaults(wanted, base))
    if wanted.get("optimizer", table["optimizer"].value) == "lion":
        table.fill("for Lion", (*OPEN, "preset"), **config.LION)
    for reason, preset in chosen:
        table.put(preset.settings, "preset", reason)
    table.put(file, "file", f"--config {options.config}")
    table.put(flagged, "flag", "")
    if base:
        keep_base_architecture(table, base.config)
    return table


def resumed_table(options: TrainOptions, file: Settings, flagged: Settings, resumed: Resumed) -> Table:
    """Returns the settings of a resumed run. Those that cannot change during a run are refused."""
    saved = resumed.settings
    table = config_table(saved)
    table.put(saved, "saved", "the saved run")

    chosen = presets.find_all(options.preset)
    kept = []
    if resumed.is_restart:  # it keeps its global batch on any number of GPUs, and its first budget of time
        kept.append("gradient_accumulation_steps")
        if resumed.training.get("seconds_left") is not None:
            kept.append("train_minutes")
    else:  # a restart's presets are in the saved settings already
        for reason, preset in chosen:
            table.put(preset.settings, "preset", reason)
    overridden = {other for name in flagged.keys() & kept for other in ALTERNATIVES[name]}
    file = {name: value for name, value in file.items() if name not in overridden}
    for values, source, reason in ((file, "file", f"--config {options.config}"), (flagged, "flag", "")):
        table.put({name: value for name, value in values.items() if name not in kept}, source, reason)
    if not table.is_users("warmup_iters"):  # it is over, or under way, whatever the run's new length
        table["warmup_iters"] = Setting(saved["warmup_iters"], "saved", "the saved run")
    if resumed.is_restart:  # so that it may be adapted to another number of GPUs
        table["batch_size"] = Setting(table["batch_size"].value, "saved", "the saved run")

    if not saved["init_from"]:  # a preset's architecture must agree with the saved one, as a flag's must
        from_presets = {name: value for _, preset in chosen for name, value in preset.settings.items()}
        for name in from_presets.keys() & ARCHITECTURE:
            if name not in (*ADAPTED_TO_THE_DATA, *file, *flagged):
                table[name] = Setting(from_presets[name], "flag")
    free = POSITIONS if saved["positions"] == "rope" else ()
    keep_architecture(table, flags.build(GPTConfig, saved), "the saved run", free)
    for name in ("optimizer", "init_from", "lora_rank", "lora_alpha"):
        if table[name].value != saved[name]:
            raise UserError(f"the saved run's {name} is {saved[name]}; to change it, start anew in another --out_dir")
    return table


def read_request(options: TrainOptions, flagged: Settings) -> tuple[Table, Checkpoint | None, Resumed | None]:
    """Returns the settings that were asked for, the model to start from, and the run to resume."""
    flagged = {name: value for name, value in flagged.items() if name not in vars(options)}
    file = read_config(Path(options.config)) if options.config else {}
    if "init_from" in flagged:
        file.pop("init_from", None)
    for values in (file, flagged):  # nanoGPT's --init_from also takes these two words
        if values.get("init_from") == "resume":
            options = replace(options, resume="true")
        if values.get("init_from") in ("resume", "scratch"):
            del values["init_from"]

    given = file | flagged
    start: Checkpoint | None
    resumed = None
    path = resume_point(options, given)
    if path:
        start, resumed = read_resumed(path)
        resumed.is_restart = options.resume == "auto" and resumed.continues_in(Path(given.get("out_dir", run_of(path))))
        table = resumed_table(options, file, flagged, resumed)
    else:
        named = options.resume_from_checkpoint
        if named:  # with `--resume auto`, and nothing there yet
            flagged["out_dir"] = given.get("out_dir", named if Path(named).is_dir() else str(run_of(Path(named))))
        init_from = given.get("init_from", TrainingConfig.init_from)
        start = loading.load_to_fine_tune(init_from) if init_from else None
        table = new_table(options, file, flagged, start)
    table.fill("the best one here", device=best_device())
    say_what_overrides_config(table)
    table.make_absolute("questions")
    return table, start, resumed
