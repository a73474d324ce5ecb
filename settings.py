"""The table of settings: each one's value, its source, and the reason for it.

`read_request` fills the table from config.py, presets, a saved run, a --config file and flags, and the model and the
data that it names are opened here. plan.py's rules then work out what is still open.
"""

import math
import os
import re
import tomllib
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import checkpoint
import dataset
import flags
import presets
import pretrained
import runtime
import shards
import stock
from checkpoint import Saved
from config import GPTConfig, Settings, TrainingConfig, best_device, check_ranges
from messages import UserError, first_line, say
from options import TrainOptions
from storage import check_version, read_json
from token_data import Data
from tokenizer import from_size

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


def from_user(config_file: str | None, flagged: Settings) -> Settings:
    return (read_config(Path(config_file)) if config_file else {}) | flagged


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
    for name in ("optimizer", "init_from", "lora_rank", "lora_alpha", "memorize"):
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


def datasets_named(table: Table, resumed: Resumed | None, dry_run: bool) -> dict[Path, float]:
    """Returns each dataset's path and weight. A resumed run's are looked for wherever they may have moved."""
    cfg, weights = table.cfg, {}
    if cfg.data and cfg.mix:
        raise UserError("--mix takes the place of --data; give each dataset as --mix DATA=WEIGHT")
    if not cfg.data and not cfg.mix:
        path = shards.last_prepared() if dry_run else dataset.default_data()
        return {path: 1.0} if path else {}
    for item in cfg.mix or [f"{cfg.data}=1"]:
        name, equals, weight = item.rpartition("=")
        if not equals or not 0 < flags.convert("mix", float, weight) < 1e12:
            raise UserError(f"--mix {item} needs a weight above 0, as in --mix data/books=3 --mix data/code=1")
        if resumed and table[flag := "mix" if cfg.mix else "data"].source == "saved":
            # Where it was, where it would be if it moved along with the run, or under data/ by its name.
            moved = resumed.training.get("mix_from_run")
            moved = moved.get(name) if isinstance(moved, dict) else resumed.training.get("data_from_run")
            places = (name, f"{run_of(resumed.path)}/{moved}", f"data/{Path(name).name}")
            if not any(map(os.path.exists, places)):
                raise UserError(f"the run's data is no longer at {name}; say where it is with --{flag}")
            name = next(filter(os.path.exists, places))
        weights[shards.find_data(name)] = float(weight)
    if len({path.resolve() for path in weights}) < len(cfg.mix or []):
        raise UserError("--mix names a dataset twice; give each once, with its whole weight")
    return weights


def open_dataset(path: Path, table: Table, start: Saved | None, resumed: Resumed | None) -> Data:
    cfg, tokenizer = table.cfg, None
    if shards.is_prepared(path):
        if cfg.tokenizer and not resumed:
            raise UserError(f"{path} has its own tokenizer; give --tokenizer to prepare.py instead")
    elif resumed and start:
        tokenizer = start.tokenizer
    elif cfg.tokenizer == "none":
        if not table.is_users("vocab_size"):
            raise UserError("--tokenizer none needs --vocab_size, to say how many ids there are")
        tokenizer = from_size(table.shape.vocab_size)
    elif cfg.tokenizer:
        tokenizer = shards.known_tokenizer(cfg.tokenizer) or pretrained.load_tokenizer(cfg.tokenizer)
    data = shards.open_data(path, tokenizer, cfg.token_dtype)
    if start and cfg.init_from and not resumed:
        data.check_tokenizer(start.tokenizer, cfg.init_from, may_grow=True)
    if cfg.memorize and (cfg.mix or data.is_pairs or not data.masks):
        raise UserError("--memorize is for one dataset of conversations, such as questions with their answers")
    if cfg.memorize:
        data.join_splits()
    data.validate_on_training_data_if_need_be()
    data.check_sample()
    return data


def open_data(table: Table, start: Saved | None, resumed: Resumed | None, dry_run: bool) -> Data | None:
    """Opens the data, and puts its full path in the table. A resumed run's must be the same, unless it is named."""
    if not (weights := datasets_named(table, resumed, dry_run)):
        return None
    sets, mix = [open_dataset(path, table, start, resumed) for path in weights], table.cfg.mix
    data = dataset.mixture(sets, list(weights.values())) if mix else sets[0]
    found = [f"{os.path.abspath(one.path)}={weight}" for one, weight in zip(sets, weights.values(), strict=True)]
    name, value = ("mix", found) if mix else ("data", os.path.abspath(data.path))
    table.fill("prepared last", OPEN, **{name: value})
    table[name] = replace(table[name], value=value)
    if start and start.tokenizer.chat_template and not data.chat_datasets and start.tokenizer.extends(data.tokenizer):
        data.tokenizer = start.tokenizer  # so that the model keeps its chat template and special tokens
    if not (resumed and start):
        return data
    stored, was = resumed.training, resumed.settings
    is_same = data.fingerprint == stored.get("data_fingerprint") and data.checksum.matches(stored.get("data_checksum"))
    if not is_same and (value == was[name] or not table.is_users(name)):
        again = shards.prepare_command(origin := stored.get("data_origin"), out=f"{data.path}-old")
        is_repeatable = (
            isinstance(origin, dict) and bool(origin) and not (data.chat_datasets and origin.get("gptkiln") == "0.2.0")
        )
        raise UserError(
            f"{data.path} is not the data that this run trained on; to go on with other data, give it another path"
            + f"\nThe same text gives it again, with: {again}" * is_repeatable  # 0.2 split conversations otherwise
        )
    if not is_same:
        data.check_tokenizer(start.tokenizer, str(run_of(resumed.path)))
    shares = [[item.rpartition("=")[2] for item in items or []] for items in (table.cfg.mix, was["mix"])]
    resumed.is_new_task = not is_same or shares[0] != shares[1] or any(table[x].value != was[x] for x in POSITIONS)
    return data


def open_watched(table: Table, data: Data | None) -> dict[str, Data]:
    watched: dict[str, Data] = {}
    for name in table.cfg.watch or [] if data else []:
        assert data
        path = shards.find_data(name if os.path.exists(name) or table.is_users("watch") else Path(name).name)
        one = shards.open_data(path, None if shards.is_prepared(path) else data.tokenizer, table.cfg.token_dtype)
        one.check_tokenizer(data.tokenizer, table.cfg.init_from or str(data.path))
        if one.is_pairs:
            raise UserError(f"--watch takes text or conversations, and {path} holds preference pairs")
        one.validate_on_training_data_if_need_be()
        watched[dataset.log_name(one, [*getattr(data, "sets", ()), *watched])] = one
    if watched:
        table["watch"] = replace(table["watch"], value=[os.path.abspath(one.path) for one in watched.values()])
    return watched


# Kept for programs that were written against an earlier version.


def for_new_run(
    options: TrainOptions, given: Settings, inherited: GPTConfig | None, recipe: Settings | None = None
) -> Settings:
    return Request(new_table(options, {}, given, inherited, recipe or {}), None, None).chosen


def for_resumed_run(options: TrainOptions, given: Settings, saved: Settings) -> Settings:
    return resumed_table(options, {}, given, Resumed(Path(), 0, saved, {}, is_restart=options.resume == "auto")).of()
