"""Combines the sources of settings into one `Request`: defaults, then presets, a --config file, and flags.

Later sources override earlier ones, and a resumed run starts from its saved settings. An edit to config.py beats the
automatic presets, but loses to --preset, --config and flags. plan.py calls `read_request`, and then works out the
settings that nobody gave.
"""

import math
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkpoint
import flags
import presets
import pretrained
import runtime
import stock
from checkpoint import Saved
from config import GPTConfig, Settings, TrainingConfig, best_device, check_ranges
from messages import UserError, first_line, say
from options import TrainOptions
from storage import check_version, read_json

FORMAT_VERSION = 2  # the newest format of config.json that can be read
BUDGETS = ("train_tokens", "train_flops", "train_minutes")
# What budget.py chooses for a new model, from the number of epochs.
REGULARISATION = ("weight_decay", "embed_weight_decay", "dropout", "attention_dropout", "tie_embeddings")
# Settings that plan.py works out, unless the user gives them.
DERIVED = (
    "vocab_size", "max_iters", "target_batch", "rate_scale", "warmup_iters", "lr_decay_iters", "min_lr",
    "eval_interval", "eval_sequences", "device", "dtype", "compile", "cuda_graphs", "loss_chunk",
    *REGULARISATION,
)  # fmt: skip
# A layer that gives one of these replaces the other ways of saying the same thing in the layers below.
REPLACES: dict[str, Settings] = {
    "gradient_accumulation_steps": {"target_batch": None},
    "batch_size": {"fit_batch": False},
    "eval_iters": {"eval_sequences": None},
    "data": {"mix": None},
    "mix": {"data": None},
    "mlp_ratio": {"mlp_size": None},
    **{length: dict.fromkeys(BUDGETS) for length in ("max_iters", *BUDGETS)},
}


@dataclass
class Resumed:
    """The checkpoint that a run continues from."""

    path: Path
    modified: int
    settings: Settings
    training: dict[str, Any]  # the checkpoint's progress, optimizer and scaler


@dataclass(frozen=True)
class Request:
    """What the user asked for, before plan.py works anything out."""

    given: Settings  # the user's edits to config.py, config file and flags
    chosen: Settings  # `given`, applied on top of the presets or of the saved run's settings
    derived: list[str]  # the names of the settings that plan.py must work out
    start: Saved | None
    resumed: Resumed | None

    @property
    def settings(self) -> Settings:
        return stock.DEFAULTS | {"device": best_device()} | self.chosen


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
        values = {name: value for name, value in values.items() if name not in derived or derived[name] != value}
    return flags.checked(values, str(path), GPTConfig, TrainingConfig)


def from_user(config_file: str | None, flagged: Settings) -> Settings:
    """Returns the settings of the --config file, overridden by the flags."""
    layers = [read_config(Path(config_file)) if config_file else {}, flagged]
    if any(sum(bool(layer.get(name)) for name in ("max_iters", *BUDGETS)) > 1 for layer in layers):
        raise UserError("give only one of --max_iters, --train_tokens, --train_flops and --train_minutes")
    if any(layer.get("data") and layer.get("mix") for layer in layers):
        raise UserError("--mix takes the place of --data; give each dataset as --mix DATA=WEIGHT")
    return stack(*layers)


def edits() -> Settings:
    """Returns the defaults in config.py that the user has changed from the shipped ones in stock.py."""
    defaults = {
        name: getattr(cls, name, None) for cls in (GPTConfig, TrainingConfig) for name in flags.field_types(cls)
    }
    edited = {name: value for name, value in defaults.items() if value != stock.DEFAULTS.get(name, value)}
    return flags.checked(edited, "config.py", GPTConfig, TrainingConfig)


def surviving_edits(flagged: Settings, layers: dict[str, Settings]) -> Settings:
    """Returns the edits to config.py that no layer overrides, and tells the user about the others."""
    left = edits()
    for origin, layer in layers.items():
        lost = [
            f"{name}={left[name]}" for name in left if layer.get(name, left[name]) != left[name] and name not in flagged
        ]
        if lost:
            say(f"{origin} overrides your edit of config.py: {', '.join(lost)} (a flag would override it)")
        left = {name: value for name, value in left.items() if name not in layer}
    return left


def overlay(below: Settings, above: Settings) -> Settings:
    """Returns `below | above`, except that the schedule is rescaled if the length or the learning rate changes."""
    check_ranges(above)
    below = dict(below)
    for name, replaced in REPLACES.items():
        if above.get(name) is not None:
            below |= {other: value for other, value in replaced.items() if other in below}
    if above.get("max_iters") and below.get("max_iters"):
        if below.get("lr_decay_iters") == below["max_iters"]:
            below["lr_decay_iters"] = None
        if below.get("warmup_iters"):
            below["warmup_iters"] = below["warmup_iters"] * above["max_iters"] // below["max_iters"]
    if "learning_rate" in above and below.get("learning_rate") and below.get("min_lr"):
        below["min_lr"] *= above["learning_rate"] / below["learning_rate"]
    return below | above


def stack(*layers: Settings) -> Settings:
    merged: Settings = {}
    for layer in layers:
        merged = overlay(merged, layer)
    return merged


def shape_of(settings: Settings) -> Settings:
    """Returns the settings that cannot change once a model has weights."""
    names = stock.MODEL_DEFAULTS.keys() - {"dropout", "attention_dropout", "init", "bf16_stream"}
    return {name: value for name, value in settings.items() if name in names}


def check_same_shape(stored: GPTConfig, asked: Settings, what: str) -> None:
    in_effect = {"n_kv_head": stored.kv_heads, "head_size": stored.head_width, "mlp_size": stored.mlp_width}
    for name, value in shape_of(asked).items():
        has = in_effect.get(name, getattr(stored, name))
        if value not in (has, getattr(stored, name)) and not (name == "vocab_size" and padded(value) == has):
            raise UserError(f"--{name} is {value}, but {what} has {has}; leave it out, or start a new run")


def fine_tuning_defaults(inherited: GPTConfig, recipe: Settings) -> Settings:
    """A model that Muon trained has large weights, which AdamW's small fine-tuning rate would hardly move."""
    if recipe.get("optimizer", "muon" if inherited.init == "zero" else None) != "muon":
        return presets.FINE_TUNING
    return presets.FINE_TUNING_WITH_MUON


def for_new_run(
    options: TrainOptions, given: Settings, inherited: GPTConfig | None, recipe: Settings | None = None
) -> Settings:
    """Stacks the presets beneath the user's settings. `inherited` and `recipe` describe a model to fine-tune."""
    chosen = [presets.find(name) for name in options.preset]
    device = given.get("device", "auto").lower()
    on_cpu = (best_device() if device == "auto" else device) == "cpu"
    is_timed = given.get("train_minutes") and not inherited
    small = presets.find("cpu").settings if on_cpu and not chosen and not is_timed else {}
    tuning = fine_tuning_defaults(inherited, recipe or {}) if inherited else {}
    if inherited and (given.get("optimizer", "muon") != "muon" or any("optimizer" in p.base for p in chosen)):
        tuning = presets.FINE_TUNING
    if given.get("lora_rank") and given.get("optimizer", "adamw") == "adamw":
        tuning = presets.LORA
    settings = stack(
        small,
        *(preset.base for preset in chosen),
        tuning,
        presets.LION if given.get("optimizer") == "lion" else {},
        *(preset.settings for preset in chosen),
        given,
    )
    if inherited:
        context = min(inherited.block_size, settings.get("block_size", GPTConfig.block_size))
        if inherited.positions == "rope" and given.get("block_size", 0) > context:
            context = given["block_size"]
            say(
                f"the model has seen a context of {inherited.block_size:,}, so it will have to learn one of {context:,}"
            )
        check_same_shape(replace(inherited, block_size=context), given, "the model to fine-tune")
        carried = {
            name: value for name, value in vars(inherited).items() if name not in ("dropout", "attention_dropout")
        }
        settings = carried | settings | shape_of(carried) | {"block_size": context}
        small = {name: value for name, value in small.items() if name not in shape_of(small) or name == "block_size"}
    if changes := [f"{name}={value}" for name, value in small.items() if name not in given and settings[name] == value]:
        say(f"no GPU in use, so the cpu preset overrides config.py: {', '.join(changes)} (--preset none stops that)")
    return settings


def for_resumed_run(options: TrainOptions, given: Settings, saved: Settings) -> Settings:
    """Applies the user's settings to the saved ones, and refuses those that cannot change during a run."""
    from_presets = stack(*(presets.find(name).settings for name in options.preset))
    # A preset's vocabulary gave way to the data's, and its whole shape to that of a model being fine-tuned.
    overruled = [*shape_of(from_presets)] if saved["init_from"] else ["vocab_size"]
    if options.resume == "auto":  # these were fitted to the device and to the run's length
        overruled += ["batch_size", "gradient_accumulation_steps", "eval_interval"]
    asked = stack({name: value for name, value in from_presets.items() if name not in overruled}, given)
    check_same_shape(flags.build(GPTConfig, saved), asked, "the saved run")
    for name in ("optimizer", "init_from", "lora_rank", "lora_alpha"):
        if name in asked and asked[name] != saved[name]:
            raise UserError(f"the saved run's {name} is {saved[name]}; to change it, start anew in another --out_dir")
    if asked.pop("train_minutes", None):  # the saved run holds to its own budget, which had replaced a preset's length
        asked.pop("max_iters", None)
    settings = overlay(saved, asked) | shape_of(saved)
    settings["warmup_iters"] = given.get("warmup_iters", saved["warmup_iters"])
    if asked.get("eval_iters", saved["eval_iters"]) == saved["eval_iters"] and not asked.get("eval_sequences"):
        settings["eval_sequences"] = saved["eval_sequences"]  # so that validation losses stay comparable
    # The global batch stays the same, even if the run is resumed on another number of GPUs.
    if not given.get("target_batch") and (options.resume == "auto" or "gradient_accumulation_steps" not in given):
        settings["target_batch"] = saved["target_batch"]
    return settings


def padded(vocab_size: int) -> int:
    """Rounds the vocabulary up to a multiple of 64, at which a GPU multiplies by the head much faster."""
    return 64 * math.ceil(vocab_size / 64)


def resume_point(options: TrainOptions, given: Settings) -> Path | None:
    """Returns the checkpoint to continue from, or None for a new run."""
    if options.resume_from_checkpoint:
        path = Path(options.resume_from_checkpoint)
        path = path / "latest.pt" if path.is_dir() else path
        own = Path(given.get("out_dir", run_of(path))) / "latest.pt"
        if options.resume == "auto" and own.exists():  # the new run has saved its own checkpoint by now
            return own
    elif options.resume in (None, "false", "False"):
        return None
    elif options.resume not in ("true", "True", "auto"):
        raise UserError(f"--resume takes nothing or `auto`; to name a run, write --out_dir {options.resume} --resume")
    else:
        path = Path(given.get("out_dir", TrainingConfig.out_dir)) / "latest.pt"
    if not path.exists() and options.resume != "auto":
        raise UserError(f"there is no {path} to resume; correct --out_dir, or use --resume auto to start afresh")
    return path if path.exists() else None


def run_of(checkpoint_path: Path) -> Path:
    """Returns the folder of the run that a checkpoint belongs to."""
    return checkpoint_path.parent.parent if checkpoint_path.parent.name == "checkpoints" else checkpoint_path.parent


def read_resumed(path: Path) -> tuple[Saved, Resumed]:
    modified, content = path.stat().st_mtime_ns, checkpoint.read(path)
    if not isinstance(training := content.get("training"), dict):
        raise UserError(f"{path} has no optimizer state of ours; resume from a latest.pt, or use --init_from {path}")
    saved = (
        pretrained.from_adapter(content, path, merge=False)
        if "adapter" in content
        else checkpoint.unpack(content, path)
    )
    stored = flags.checked(training.get("settings"), str(path), TrainingConfig)
    check_ranges(stored)
    derived = training.get("derived")
    training["derived"] = [name for name in DERIVED if isinstance(derived, list) and name in derived]
    if "device" in training["derived"]:  # it was chosen automatically, so choose it again
        stored.pop("device", None)
    elif not runtime.is_available(runtime.device_for(stored.get("device"))):
        say(f"the run was on {stored.pop('device')}, which is not here")
    if not (stored.get("data") or stored.get("mix")) or not (stored.get("max_iters") and stored.get("target_batch")):
        raise UserError(f"{path} is damaged: it lacks its run's settings")
    shipped = vars(TrainingConfig()) | {name: x for name, x in stock.TRAINING_DEFAULTS.items() if name != "device"}
    return saved, Resumed(path, modified, shipped | vars(saved.config) | stored, training)


def read_request(options: TrainOptions, flagged: Settings) -> Request:
    given = from_user(options.config, flagged)
    if given.get("init_from") in ("resume", "scratch") and given.pop("init_from") == "resume":  # nanoGPT's words
        options = replace(options, resume="true")

    if path := resume_point(options, given):
        start, resumed = read_resumed(path)
        saved = {name: value for name, value in resumed.settings.items() if name != "out_dir"}
        surviving_edits(given, {"the saved run": saved})
        asked = for_resumed_run(options, given, resumed.settings)
        asked["out_dir"] = given.get("out_dir", str(run_of(path)))
        derived = [name for name in resumed.training["derived"] if name not in given]
        return Request(given, asked, derived, start, resumed)

    if options.resume_from_checkpoint:  # with `--resume auto`, and nothing there yet
        named = Path(options.resume_from_checkpoint)
        given = {"out_dir": str(named if named.is_dir() else run_of(named))} | given
    init_from = given.get("init_from", TrainingConfig.init_from)
    inherited = pretrained.load(init_from, may_lack=True) if init_from else None
    layers = {f"--config {options.config}": given} if options.config else {}
    layers |= {f"--preset {name}": presets.find(name).base | presets.find(name).settings for name in options.preset}
    if inherited:
        fixed_shape = shape_of(vars(inherited.config))
        layers["the model to fine-tune"] = {name: x for name, x in fixed_shape.items() if name != "block_size"}
    given = stack(surviving_edits(flagged, layers), given)
    asked = for_new_run(options, given, *((inherited.config, inherited.recipe) if inherited else (None, None)))
    derived = [name for name in DERIVED if asked.get(name) in (None, "auto")]
    if any(map(asked.get, BUDGETS)):
        derived = [name for name in derived if name != "max_iters"]  # config.json repeats the budget as max_iters
    if asked.get("train_minutes"):  # config.json then repeats what was chosen for this machine
        for_this_machine = ("min_lr", "rate_scale", *REGULARISATION)
        derived = [name for name in derived if name not in for_this_machine]
    return Request(given, asked, derived, inherited, None)
