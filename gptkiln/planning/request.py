"""Collects the settings that the user requested into a `SettingsTable`, before rules.py decides the remaining ones.

The sources are config.py, a saved run, presets, a --config file and flags. Later sources override earlier ones.
Throughout, `from_file` holds the settings of the --config file, and `from_flags` those of the command line. A setting
is "open" if the planner is free to choose its value.
"""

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
from gptkiln.planning.table import ALTERNATIVES, OPEN, POSITION_SETTINGS, REGULARISATION, Setting, SettingsTable
from gptkiln.weights import loading, old_formats
from gptkiln.weights.checkpoint import Checkpoint

FORMAT_VERSION = 2  # the newest format of config.json that can be read
# The settings that define a model's architecture, which cannot change once the model has been trained
ARCHITECTURE = (
    "n_layer", "n_head", "n_embed", "block_size", "vocab_size", "n_kv_head", "head_size", "mlp_ratio", "mlp_size",
    "norm", "norm_eps", "positions", "rope_base", "mlp", "qk_norm", "bias", "qkv_bias", "sliding_window",
    "rope_scaling", "layers_without_rope", "tie_embeddings", "copy_attention", "ngram_embeddings", "ngram_buckets",
)  # fmt: skip
# The planner may change a preset's values for these to suit the data, so a resumed run keeps the saved ones.
ADAPTED_TO_THE_DATA = ("vocab_size", "block_size", "ngram_embeddings", "matrix_gain")
# The reasons that are shown to the user beside a setting's value.
CPU_VALUES = "config.py's cpu values, since no CUDA GPU is in use"
BASE_MODEL_REASON = "the model to fine-tune"


def read_config(path: Path) -> Settings:
    """Reads the file that --config names."""
    if path.suffix.lower() == ".py":
        raise UserError(f"{path} is Python, which is never run as a config; write its settings as JSON or TOML")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig")) if path.suffix.lower() == ".toml" else read_json(path)
    except (tomllib.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8 ({first_line(error)})") from None
    about = values.pop("about", None)
    if isinstance(about, dict):  # only a run's config.json has this section, which holds the run's metadata
        check_version(path, about.get("format_version"), FORMAT_VERSION)
        values = settings_to_repeat(values, about)
    return flags.checked(values, str(path), GPTConfig, TrainingConfig)


def settings_to_repeat(values: Settings, about: dict[str, Any]) -> Settings:
    """Returns the settings of a run's config.json, without those that the planner derived from other settings.

    The planner derives those again, so they respond to any flag that is given now. A derived setting is kept if the
    user has edited it in the file, or if this version of gptkiln would derive it differently.
    """
    derived = about["derived"] if isinstance(about.get("derived"), dict) else {}
    derived = {name: value for name, value in derived.items() if name not in old_formats.changed_rules(about)}
    # An older config.json may lack these settings. They then get the values that older versions trained with.
    old_defaults = {
        name: old_formats.SETTINGS[name] for name in old_formats.SETTINGS.keys() & {*REGULARISATION, "head_start"}
    }
    values = {
        name: value for name, value in (old_defaults | values).items() if name not in derived or derived[name] != value
    }
    if values.get("target_batch"):
        values.pop("gradient_accumulation_steps", None)
    return values


def from_user(config_file: str | None, from_flags: Settings) -> Settings:
    """Returns the settings of the --config file, overridden by those of the flags."""
    return (read_config(Path(config_file)) if config_file else {}) | from_flags


def config_table(model_settings: Settings | None = None) -> SettingsTable:
    """Returns a table of config.py's defaults.

    A default of auto() or None is open. Any other default counts as set by the user, who may have edited config.py.
    `model_settings` is the config of a loaded model, whose fields that config.py lacks are added to the table.
    """
    table = SettingsTable()
    fixed_defaults = Settings()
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
            fixed_defaults[field.name] = value
    table.put(fixed_defaults, "config", "")
    if model_settings:
        for name in meta_model.internal_settings(model_settings):
            table[name] = Setting(model_settings[name], "saved")
    return table


def say_what_overrides_config(table: SettingsTable) -> None:
    """Tells the user which fixed defaults of config.py were overridden by something other than a flag."""
    ignored = {"out_dir"}
    if not capabilities(table.model_config).follows_config:  # the model runs in transformers, not in model.py
        ignored |= vars(table.model_config).keys()
    overridden = defaultdict(list)
    for name, value in config_table().of("config").items():
        entry = table[name]
        # An entry has no reason if it was reset because a flag gave an alternative setting.
        if entry.value != value and entry.source != "flag" and entry.reason and name not in ignored:
            overridden[entry.reason].append(f"{name}={entry.value}")
    for reason, values in overridden.items():
        say(f"{reason} overrides config.py: {', '.join(values)}")


def repeated_flag(name: str, values: list[str] | None) -> list[str]:
    return [word for value in values or [] for word in (f"--{name}", value)]


def require_named_by_user(table: SettingsTable, name: str) -> None:
    """Refuses a setting that names Python files, unless it comes from a flag or from config.py.

    Otherwise, someone else's checkpoint or config.json could run code on this machine.
    """
    if table[name].source in ("flag", "config"):
        return
    words = ["--out_dir", table.cfg.out_dir, "--resume"] if table[name].source == "saved" else ["..."]
    command = shell_join([*program("train"), *words, *repeated_flag(name, table[name].value)])
    raise UserError(f"a file of --{name} is code, so it runs only if you name it yourself. If you trust it:\n{command}")


def padded(vocab_size: int) -> int:
    """Rounds the vocabulary size up to a multiple of 64, which makes the LM head's matmul much faster on a GPU."""
    return 64 * math.ceil(vocab_size / 64)


def keep_architecture(table: SettingsTable, stored: GPTConfig, description: str, changeable: tuple[str, ...]) -> None:
    """Copies a trained model's architecture into the table, and refuses a user's setting that contradicts it.

    The user may change the settings in `changeable`. `description` names the model in messages.
    """
    in_effect = {"n_kv_head": stored.kv_heads, "head_size": stored.head_width, "mlp_size": stored.mlp_width}
    for name in ARCHITECTURE:
        value = getattr(stored, name)
        if table[name].source in ("file", "flag"):
            if name in changeable:
                continue
            requested = table[name].value
            actual = in_effect.get(name, value)
            if requested not in (value, actual) and not (name == "vocab_size" and padded(requested) == actual):
                raise UserError(
                    f"--{name} is {requested}, but {description} has {actual}; leave it out, or start a new run"
                )
        table[name] = Setting(value, "saved", description)


def keep_base_architecture(table: SettingsTable, base: GPTConfig) -> None:
    """Applies `keep_architecture` for fine-tuning. The context may always be shorter, and with RoPE also longer."""
    context = table["block_size"]
    if context.value > base.block_size and not table.is_set_by_user("block_size"):
        context = Setting(base.block_size, "saved", BASE_MODEL_REASON)
    may_differ = base.positions == "rope" or context.value <= base.block_size
    keep_architecture(table, base, BASE_MODEL_REASON, POSITION_SETTINGS if may_differ else ())
    if may_differ:
        table["block_size"] = context


def fine_tuning_defaults(requested: Settings, base: Checkpoint) -> Settings:
    """Returns config.py's fine-tuning defaults that suit the requested settings and the base model's optimizer."""
    base_used_muon = base.recipe.get("optimizer", "muon" if base.config.init == "zero" else None) == "muon"
    optimizer = requested.get("optimizer", "muon" if base_used_muon and not requested.get("lora_rank") else "adamw")
    if optimizer == "muon" and base_used_muon:
        return config.FINE_TUNING_WITH_MUON
    return config.LORA if requested.get("lora_rank") and optimizer == "adamw" else config.FINE_TUNING


def new_table(
    options: TrainOptions, from_file: Settings, from_flags: Settings, base: Checkpoint | None
) -> SettingsTable:
    """Returns the settings of a new run. `base` is the model to fine-tune, if there is one."""
    table = config_table(vars(base.config) if base else None)
    chosen_presets = presets.find_all(options.preset)
    requested = table.of("config")
    for values in (
        *(preset.base for _, preset in chosen_presets),
        *(preset.settings for _, preset in chosen_presets),
        from_file,
        from_flags,
    ):
        requested |= values

    has_size = any(not preset.is_recipe for _, preset in chosen_presets) or (
        requested.get("train_minutes") and not base
    )
    if runtime.device_for(requested.get("device")) in ("cpu", "mps") and not has_size:
        table.fill(CPU_VALUES, **presets.find("cpu").settings)
    if base:
        from_base_model = {
            name: value for name, value in vars(base.config).items() if name not in (*REGULARISATION, "block_size")
        }
        table.fill(BASE_MODEL_REASON, (*OPEN, "config"), **from_base_model)
    for reason, preset in chosen_presets:
        table.put(preset.base, "preset", reason)
    if base:
        table.fill("for fine-tuning", (*OPEN, "preset"), **fine_tuning_defaults(requested, base))
    if requested.get("optimizer", table["optimizer"].value) == "lion":
        table.fill("for Lion", (*OPEN, "preset"), **config.LION)
    for reason, preset in chosen_presets:
        table.put(preset.settings, "preset", reason)
    table.put(from_file, "file", f"--config {options.config}")
    table.put(from_flags, "flag", "")
    if base:
        keep_base_architecture(table, base.config)
    return table


def resumed_table(options: TrainOptions, from_file: Settings, from_flags: Settings, resumed: Resumed) -> SettingsTable:
    """Returns the settings of a resumed run. It refuses a change to a setting that must stay fixed during a run.

    A "restart" is `--resume auto` repeating the command that began the run, as a job scheduler does.
    """
    saved = resumed.settings
    table = config_table(saved)
    table.put(saved, "saved", "the saved run")

    from_presets = [
        (reason, {name: value for name, value in preset.settings.items() if name not in ADAPTED_TO_THE_DATA})
        for reason, preset in presets.find_all(options.preset)
    ]
    keeps_saved_value = []
    # A restart keeps the saved global batch on any number of GPUs, and continues the original time budget.
    if resumed.is_restart:
        keeps_saved_value.append("gradient_accumulation_steps")
        if resumed.training.get("seconds_left") is not None:
            keeps_saved_value.append("train_minutes")
    else:  # a restart's presets are in the saved settings already
        for reason, values in from_presets:
            table.put(values, "preset", reason)
    overridden = {other for name in from_flags.keys() & keeps_saved_value for other in ALTERNATIVES[name]}
    from_file = {name: value for name, value in from_file.items() if name not in overridden}
    for values, source, reason in ((from_file, "file", f"--config {options.config}"), (from_flags, "flag", "")):
        table.put({name: value for name, value in values.items() if name not in keeps_saved_value}, source, reason)
    if not table.is_set_by_user("warmup_iters"):  # the warm-up has begun, so a new run length must not change it
        table["warmup_iters"] = Setting(saved["warmup_iters"], "saved", "the saved run")
    # Mark batch_size as saved, not as the user's, so that the planner may adapt it to another number of GPUs.
    if resumed.is_restart:
        table["batch_size"] = Setting(table["batch_size"].value, "saved", "the saved run")

    if not saved["init_from"]:  # a preset's architecture must agree with the saved one, as a flag's must
        for _, values in from_presets:
            for name in (values.keys() & ARCHITECTURE) - {*from_file, *from_flags}:
                table[name] = Setting(values[name], "flag")
    changeable = POSITION_SETTINGS if saved["positions"] == "rope" else ()
    keep_architecture(table, flags.build(GPTConfig, saved), "the saved run", changeable)
    for name in ("optimizer", "init_from", "lora_rank", "lora_alpha"):
        if table[name].value != saved[name]:
            raise UserError(f"the saved run's {name} is {saved[name]}; to change it, start anew in another --out_dir")
    return table


def read_request(
    options: TrainOptions, from_flags: Settings
) -> tuple[SettingsTable, Checkpoint | None, Resumed | None]:
    """Returns the requested settings, the checkpoint to fine-tune or resume, and the state of the resumed run."""
    from_flags = {name: value for name, value in from_flags.items() if name not in vars(options)}
    from_file = read_config(Path(options.config)) if options.config else {}
    if "init_from" in from_flags:
        from_file.pop("init_from", None)
    for values in (from_file, from_flags):  # as in nanoGPT, --init_from may be "resume" or "scratch"
        if values.get("init_from") == "resume":
            options = replace(options, resume="true")
        if values.get("init_from") in ("resume", "scratch"):
            del values["init_from"]

    given = from_file | from_flags
    start: Checkpoint | None
    resumed = None
    path = resume_point(options, given)
    if path:
        start, resumed = read_resumed(path)
        resumed.is_restart = options.resume == "auto" and resumed.continues_in(Path(given.get("out_dir", run_of(path))))
        table = resumed_table(options, from_file, from_flags, resumed)
    else:
        resume_path = options.resume_from_checkpoint
        if resume_path:  # `--resume auto` names a checkpoint that does not exist yet
            from_flags["out_dir"] = given.get(
                "out_dir", resume_path if Path(resume_path).is_dir() else str(run_of(Path(resume_path)))
            )
        init_from = given.get("init_from", TrainingConfig.init_from)
        start = loading.load_to_fine_tune(init_from) if init_from else None
        table = new_table(options, from_file, from_flags, start)
    table.fill("the best one here", device=best_device())
    say_what_overrides_config(table)
    table.make_absolute("questions")
    return table, start, resumed
