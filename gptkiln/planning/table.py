"""The table of settings: each one's value, its source, and the reason for it."""

from dataclasses import dataclass, field, replace
from typing import Any

from config import GPTConfig, Settings, TrainingConfig
from gptkiln.common import flags, limits
from gptkiln.device import meta_model

# The sources. A rule replaces only an open value: one that config.py marks with auto() or None, or another rule's.
# It may adapt one from a "preset" or a "saved" run. The user's own are flags, files and config.py's plain values.
OPEN, USERS = ("default", "automatic"), ("config", "file", "flag")
BUDGETS = ("train_tokens", "train_flops", "train_minutes", "epochs")
REGULARISATION = ("weight_decay", "embed_weight_decay", "dropout", "attention_dropout", "token_noise", "tie_embeddings")
OF_THE_START = ("head_start", "beta1", "muon_momentum")
MACHINE = ("device", "dtype", "compile", "cuda_graphs", "cpu_kernels", "loss_chunk")
# For these, None or "auto" leaves the choice to us.
UNDECIDED = ("max_iters", "target_batch", "rate_scale", "warmup_iters", "lr_decay_iters", "min_lr", "eval_sequences")
# These follow from other settings.
DERIVED = ("vocab_size", "eval_interval", *OF_THE_START, *UNDECIDED, *MACHINE, *REGULARISATION)
RIVALS = {  # changing one of these resets the other ways of saying the same thing, in weaker sources
    "gradient_accumulation_steps": ["target_batch"], "target_batch": ["gradient_accumulation_steps"],
    "batch_size": ["fit_batch"], "eval_iters": ["eval_sequences"], "data": ["mix"], "mix": ["data"],
    "mlp_ratio": ["mlp_size"], **{length: ["max_iters", *BUDGETS] for length in ("max_iters", *BUDGETS)},
}  # fmt: skip
UNSET = {"gradient_accumulation_steps": 1, "fit_batch": False}  # what a rival is reset to, if not to None
POSITIONS = ("block_size", "rope_base", "rope_scaling")  # under RoPE, no weight depends on these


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
        return flags.build(meta_model.config_class(self), self.of())

    @property
    def cfg(self) -> TrainingConfig:
        return flags.build(TrainingConfig, self.of())

    def is_users(self, name: str) -> bool:
        return self[name].source in USERS

    def put(self, layer: Settings, source: str, reason: str) -> None:
        """Lays one source's values over the weaker ones."""
        limits.check_ranges(layer)
        changed = [x for x in layer if layer[x] and (self[x].source in OPEN or self[x].value != layer[x])]
        changed += [name for name in layer if name == "gradient_accumulation_steps"]  # batch_size may have changed
        self.update({rival: Setting(UNSET.get(rival)) for name in changed for rival in RIVALS.get(name, [])})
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
