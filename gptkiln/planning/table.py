"""The table of settings: each one's value, its source, and the reason for it."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from config import GPTConfig, Settings, TrainingConfig
from gptkiln.common import flags, limits
from gptkiln.device import meta_model

# Where a setting's value can come from. The planner's rules (rules.py) are free to replace an "open" value, which is a
# default that config.py marks with auto() or None, or a value that another rule chose. A rule may also adjust a value
# whose source is a "preset" or a "saved" run. The user's own values come from flags, from a --config file, or from
# config.py's other defaults, which the user may have edited.
OPEN = ("default", "automatic")
USER_SOURCES = ("config", "file", "flag")

# Groups of settings
BUDGETS = ("train_tokens", "train_flops", "train_minutes", "epochs")
REGULARISATION = ("weight_decay", "embed_weight_decay", "dropout", "attention_dropout", "token_noise", "tie_embeddings")
HEAD_START_SETTINGS = (
    "head_start",
    "beta1",
    "muon_momentum",
)  # the --head_start initialisation, and the momenta tuned for it
MACHINE_SETTINGS = (
    "device",
    "dtype",
    "compile",
    "cuda_graphs",
    "cpu_kernels",
    "loss_chunk",
)  # these depend on the hardware
POSITION_SETTINGS = ("block_size", "rope_base", "rope_scaling")  # under RoPE, no weight depends on these
# For these settings, None or "auto" leaves the choice to the planner.
OPEN_IF_NONE = ("max_iters", "target_batch", "rate_scale", "warmup_iters", "lr_decay_iters", "min_lr", "eval_sequences")
# The planner can derive these settings from other settings.
DERIVED = ("vocab_size", "eval_interval", *HEAD_START_SETTINGS, *OPEN_IF_NONE, *MACHINE_SETTINGS, *REGULARISATION)

# Settings that express the same choice in different ways. When a source gives a setting, the values that earlier
# sources gave to its alternatives are reset.
ALTERNATIVES = {
    "gradient_accumulation_steps": ["target_batch"],
    "target_batch": ["gradient_accumulation_steps"],
    "batch_size": ["fit_batch"],
    "eval_iters": ["eval_sequences"],
    "data": ["mix"],
    "mix": ["data"],
    "mlp_ratio": ["mlp_size"],
    **{length: ["max_iters", *BUDGETS] for length in ("max_iters", *BUDGETS)},
}
RESET_VALUES = {"gradient_accumulation_steps": 1, "fit_batch": False}  # any other setting is reset to None


@dataclass(frozen=True)
class Setting:
    """One setting's value, with its source and the reason that is shown to the user."""

    value: Any
    source: str = "default"
    reason: str = ""
    given_with: Settings = field(default_factory=dict)  # all the values that came from the same preset, file or rule


class SettingsTable(dict[str, Setting]):
    """All of a run's settings, by name. It is filled from the user's sources first, and then by the planner's rules."""

    def of(self, *sources: str) -> Settings:
        """Returns the values that came from these sources, or all of them."""
        return {name: entry.value for name, entry in self.items() if entry.source in sources or not sources}

    @property
    def model_config(self) -> GPTConfig:
        return flags.build(meta_model.config_class(self), self.of())

    @property
    def cfg(self) -> TrainingConfig:
        return flags.build(TrainingConfig, self.of())

    def is_set_by_user(self, name: str) -> bool:
        """Whether the user set this setting, with a flag, in a --config file or in config.py."""
        return self[name].source in USER_SOURCES

    def has_run_length(self) -> bool:
        """Whether max_iters or a budget, such as --epochs, has been set."""
        return any(self[name].value for name in ("max_iters", *BUDGETS))

    def put(self, values: Settings, source: str, reason: str) -> None:
        """Sets these values, overriding those from earlier sources, and resets their ALTERNATIVES."""
        limits.check_ranges(values)
        changed = [x for x in values if values[x] and (self[x].source in OPEN or self[x].value != values[x])]
        # Even the same accumulation gives a new global batch if batch_size differs.
        if "gradient_accumulation_steps" in values:
            changed.append("gradient_accumulation_steps")
        for name in changed:
            for alternative in ALTERNATIVES.get(name, []):
                self[alternative] = Setting(RESET_VALUES.get(alternative))
        for name, value in values.items():
            is_open = name in (*OPEN_IF_NONE, *MACHINE_SETTINGS) and value in (None, "auto")
            self[name] = Setting(value) if is_open else Setting(value, source, reason, values)

    def fill(self, reason: str, over: tuple[str, ...] = OPEN, **values: Any) -> None:
        """Sets each of the values, but only if the setting's current source is one of `over`."""
        for name, value in values.items():
            if self[name].source in over and self[name].value != value:
                self[name] = Setting(value, "automatic", reason, values)

    def adapt(self, reason: str, **values: Any) -> None:
        """Sets each of the values, whatever its current source. A setting that is not open keeps its source."""
        self.fill(reason, **values)
        for name, value in values.items():
            entry = self[name]
            if entry.value != value:
                self[name] = replace(entry, value=value, reason=f"{entry.reason}; {reason}".lstrip("; "))

    def make_absolute(self, name: str) -> None:
        """If this setting names a file, makes its path absolute, so that the run can be resumed from any folder."""
        entry = self[name]
        if entry.value and os.path.exists(entry.value):
            self[name] = replace(entry, value=os.path.abspath(entry.value))
