"""The table of settings: each one's value, its source, and the reason for it.

`read_request` fills the table from config.py, presets, a saved run, a --config file and flags. plan.py's rules then
work out what is still open.
"""

import math
import re
import tomllib
import uuid
from dataclasses import dataclass, field, replace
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
# The sources, weakest first. A rule replaces only an open value, and may adapt one from a preset or a saved run.
OPEN, USERS = ("default", "automatic"), ("edit", "file", "flag")
BUDGETS = ("train_tokens", "train_flops", "train_minutes", "epochs")
REGULARISATION = ("weight_decay", "embed_weight_decay", "dropout", "attention_dropout", "token_noise", "tie_embeddings")
MACHINE = ("device", "dtype", "compile", "cuda_graphs", "loss_chunk")
# For these, None or "auto" leaves the choice to us.
UNDECIDED = ("max_iters", "target_batch", "rate_scale", "warmup_iters", "lr_decay_iters", "min_lr", "eval_sequences")
DERIVED = ("vocab_size", "eval_interval", *UNDECIDED, *MACHINE, *REGULARISATION)  # they follow from other settings
RIVALS = {  # changing one of these resets the other ways of saying the same thing, in weaker sources
    "gradient_accumulation_steps": ["target_batch"], "target_batch": ["gradient_accumulation_steps"],
    "batch_size": ["fit_batch"], "eval_iters": ["eval_sequences"], "data": ["mix"], "mix": ["data"],
    "mlp_ratio": ["mlp_size"], **{length: ["max_iters", *BUDGETS] for length in ("max_iters", *BUDGETS)},
}  # fmt: skip
POSITIONS = ("block_size", "rope_base", "rope_scaling")  # under RoPE, no weight depends on these
CPU_PRESET = "no GPU in use, so the cpu preset overrides config.py (--preset none stops that)"


@dataclass(frozen=True)
class Setting:
    value: Any
    source: str = "default"
    reason: str = ""
    layer: Settings = field(default_factory=dict)  # all that its source gave


class Table(dict[str, Setting]):
    def of(self, *sources: str) -> Settings:
        """The values that came from these sources, or all of them."""
        return {name: entry.value for name, entry in self.items() if entry.source in sources or not sources}

    @property
    def shape(self) -> GPTConfig:
        return flags.build(GPTConfig, self.of())

    @property
    def cfg(self) -> TrainingConfig:
        return flags.build(TrainingConfig, self.of())

    def is_users(self, name: str) -> bool:
        return self[name].source in USERS

    def put(self, layer: Settings, source: str, reason: str) -> None:
        """Lays one source's values over the weaker ones."""
        check_ranges(layer)
        changed = [x for x in layer if layer[x] and (self[x].source in OPEN or self[x].value != layer[x])]
        changed += [name for name in layer if name == "gradient_accumulation_steps"]  # batch_size may have changed
        self.update({rival: Setting(stock.DEFAULTS[rival]) for name in changed for rival in RIVALS.get(name, [])})
        for name, value in layer.items():
            is_open = name in (*UNDECIDED, *MACHINE) and value in (None, "auto")
            self[name] = Setting(value) if is_open else Setting(value, source, reason, layer)

    def fill(self, reason: str, over: tuple[str, ...] = OPEN, **values: Any) -> None:
        """For a rule: sets those of the values whose present source is among `over`."""
        for name, value in values.items():
            if self[name].source in over and self[name].value != value:
                self[name] = Setting(value, "automatic", reason, values)

    def adapt(self, reason: str, **values: Any) -> None:
        """For a rule: changes values, whatever their source. One that was given keeps its source."""
        self.fill(reason, **values)
        for name, value in values.items():
            if (entry := self[name]).value != value:
                self[name] = replace(entry, value=value, reason=f"{entry.reason}; {reason}".lstrip("; "))


@dataclass
class Progress:
    """All that moves during a run, apart from tensors."""

    step: int = 0  # finished updates
    sequences: int = 0  # training sequences seen, which is the position in the data order
    seconds: float = 0.0  # of training, added up over every time that the run was resumed
    best_step: int = 0
    best_val_loss: float | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # lets a tracker continue its own run
    last_step: int = 0  # where --train_minutes now expects the run to end
    earlier_tokens: int = 0  # seen before the data or the context changed
    branch_step: int = 0  # where the run was given a new end
    branch_end: float = 0.0  # and where its decay was heading until then

    def decay_done(self, warmup: float, end: int) -> float:
        """The fraction of the decay that is done. If its end was brought forward, it goes on from where it was."""
        if self.step >= end:
            return 1.0
        start = max(warmup, self.branch_step) if self.branch_end > end else warmup
        before = (start - warmup) / (self.branch_end - warmup) if start > warmup else 0.0
        return before + (1 - before) * (self.step - start) / (end - start)


@dataclass
class Resumed:
    """The checkpoint that a run continues from."""

    path: Path
    modified: int
    settings: Settings
    training: dict[str, Any]  # the checkpoint's progress, optimizer and scaler
    progress: Progress = field(default_factory=Progress)
    is_restart: bool = False  # `--resume auto` repeats the command that began the run
    is_new_task: bool = False  # the data or the context has changed, so its losses compare with no earlier ones

    def continues_in(self, folder: Path) -> bool:
        """Whether this is the same run in the same folder, and not a branch from it."""
        return self.path.resolve() == (folder / "latest.pt").resolve() and not self.is_new_task


@dataclass(frozen=True)
class Request:
    """What the user asked for, before plan.py works anything out."""

    table: Table
    start: Saved | None
    resumed: Resumed | None

    # Kept for older programs
    given = property(lambda self: self.table.of(*USERS))
    chosen = property(lambda self: self.table.of("automatic", "preset", "saved", *USERS))
    derived = property(lambda self: [name for name in DERIVED if name in self.table.of(*OPEN)])
    settings = property(lambda self: self.table.of())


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
        values = {name: stock.DEFAULTS[name] for name in REGULARISATION} | values
        values = {name: x for name, x in values.items() if name in kept or name not in derived or derived[name] != x}
        if values.get("target_batch"):
            values.pop("gradient_accumulation_steps", None)
    return flags.checked(values, str(path), GPTConfig, TrainingConfig)


def edits() -> Settings:
    """Returns the defaults in config.py that the user has changed from the shipped ones in stock.py."""
    now = {name: getattr(cls, name, None) for cls in (GPTConfig, TrainingConfig) for name in flags.field_types(cls)}
    edited = {name: value for name, value in now.items() if value != stock.DEFAULTS.get(name, value)}
    return flags.checked(edited, "config.py", GPTConfig, TrainingConfig)


def shape_of(settings: Settings) -> Settings:
    """Returns the settings that describe a model's weights."""
    names = stock.MODEL_DEFAULTS.keys() - {"dropout", "attention_dropout", "token_noise", "init", "bf16_stream"}
    return {name: value for name, value in settings.items() if name in names}


def padded(vocab_size: int) -> int:
    """Rounds the vocabulary up to a multiple of 64, at which a GPU multiplies by the head much faster."""
    return 64 * math.ceil(vocab_size / 64)


def keep_shape(table: Table, stored: GPTConfig, what: str, free: tuple[str, ...]) -> None:
    """A model with weights has its shape, apart from the `free` settings. The user's must agree with it."""
    in_effect = {"n_kv_head": stored.kv_heads, "head_size": stored.head_width, "mlp_size": stored.mlp_width}
    for name, value in shape_of(vars(stored)).items():
        asked, has = table[name].value, in_effect.get(name, value)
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


def edited_defaults() -> Table:
    defaults = vars(GPTConfig()) | vars(TrainingConfig()) | stock.DEFAULTS
    table = Table({name: Setting(value) for name, value in defaults.items()})
    table.put(edits(), "edit", "config.py")
    return table


def new_table(options: TrainOptions, file: Settings, flagged: Settings, base: Any, recipe: Settings) -> Table:
    """The settings of a new run. `base` is the config of a model to fine-tune, and `recipe` how it was trained."""
    table, chosen = edited_defaults(), [(f"--preset {name}", presets.find(name)) for name in options.preset]
    layers = [edits(), *(p.base for _, p in chosen), *(p.settings for _, p in chosen), file, flagged]
    wanted = {name: value for layer in layers for name, value in layer.items()}
    if runtime.device_for(wanted.get("device")) == "cpu" and not chosen and (base or not wanted.get("train_minutes")):
        table.fill(CPU_PRESET, **presets.find("cpu").settings)
    if base:
        carried = {name: value for name, value in vars(base).items() if name not in (*REGULARISATION, "block_size")}
        table.fill("as in the model to fine-tune", **carried)
    for reason, preset in chosen:
        table.put(preset.base, "preset", reason)
    if base:
        table.fill("for fine-tuning", (*OPEN, "preset"), **tuning_defaults(wanted, base, recipe))
    if wanted.get("optimizer") == "lion":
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
    table, saved = edited_defaults(), resumed.settings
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
    for name, value in shape_of({} if saved["init_from"] else from_presets).items():
        if name not in ("vocab_size", "block_size", *file, *flagged):  # the data may have overruled the first two
            table[name] = Setting(value, "flag")  # so that it must agree
    keep_shape(table, flags.build(GPTConfig, saved), "the saved run", POSITIONS if saved["positions"] == "rope" else ())
    for name in ("optimizer", "init_from", "lora_rank", "lora_alpha"):
        if table[name].value != saved[name]:
            raise UserError(f"the saved run's {name} is {saved[name]}; to change it, start anew in another --out_dir")
    return table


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
    is_lora = "adapter" in content
    saved = pretrained.from_adapter(content, path, merge=False) if is_lora else checkpoint.unpack(content, path)
    stored = flags.checked(training.get("settings"), str(path), TrainingConfig)
    derived = training.get("derived")
    training["derived"] = [name for name in DERIVED if isinstance(derived, list) and name in derived]
    stored = {name: x for name, x in stored.items() if name not in MACHINE or name not in training["derived"]}
    if stored.get("device") and not runtime.is_available(runtime.device_for(stored["device"])):
        say(f"the run was on {stored.pop('device')}, which is not here")
    needed = ("max_iters", "target_batch", "warmup_iters", "lr_decay_iters")
    if not (stored.get("data") or stored.get("mix")) or None in map(stored.get, needed):
        raise UserError(f"{path} is damaged: it lacks its run's settings")
    progress = Progress(**flags.checked(training.get("progress"), str(path), Progress))
    counts = (progress.sequences, progress.earlier_tokens, progress.step - 1, progress.step - progress.branch_step)
    if not re.fullmatch(r"[0-9a-f]{32}", progress.run_id) or not all(0 <= count < 2**62 for count in counts):
        raise UserError(f"{path} is damaged: its progress makes no sense")
    values = vars(TrainingConfig()) | stock.TRAINING_DEFAULTS | vars(saved.config) | stored | dict.fromkeys(BUDGETS)
    return saved, Resumed(path, modified, values | {"out_dir": str(run_of(path))}, training, progress)


def read_request(options: TrainOptions, flagged: Settings) -> Request:
    flagged = {name: value for name, value in flagged.items() if name not in vars(options)}
    file = read_config(Path(options.config)) if options.config else {}
    file = {name: value for name, value in file.items() if name != "init_from" or name not in flagged}
    for layer in (file, flagged):
        if layer.get("init_from") in ("resume", "scratch") and layer.pop("init_from") == "resume":  # nanoGPT's words
            options = replace(options, resume="true")
    given, resumed = file | flagged, None
    start: Saved | None
    if path := resume_point(options, given):
        start, resumed = read_resumed(path)
        resumed.is_restart = options.resume == "auto" and resumed.continues_in(Path(given.get("out_dir", run_of(path))))
        table = resumed_table(options, file, flagged, resumed)
    else:
        if named := options.resume_from_checkpoint:  # with `--resume auto`, and nothing there yet
            flagged["out_dir"] = given.get("out_dir", named if Path(named).is_dir() else str(run_of(Path(named))))
        init_from = given.get("init_from", TrainingConfig.init_from)
        start = pretrained.load(init_from, may_lack=True) if init_from else None
        table = new_table(options, file, flagged, start and start.config, start.recipe if start else {})
    table.fill("the best one here", device=best_device())
    for name, value in edits().items():
        if (entry := table[name]).value != value and entry.reason and name != "out_dir":
            say(f"{entry.reason} overrides your edit of config.py: {name}={value} (a flag would override it)")
    return Request(table, start, resumed)


# Kept for programs that were written against an earlier version.


def from_user(config_file: str | None, flagged: Settings) -> Settings:
    return (read_config(Path(config_file)) if config_file else {}) | flagged


def for_new_run(
    options: TrainOptions, given: Settings, inherited: GPTConfig | None, recipe: Settings | None = None
) -> Settings:
    return Request(new_table(options, {}, given, inherited, recipe or {}), None, None).chosen


def for_resumed_run(options: TrainOptions, given: Settings, saved: Settings) -> Settings:
    return resumed_table(options, {}, given, Resumed(Path(), 0, saved, {}, is_restart=options.resume == "auto")).of()
