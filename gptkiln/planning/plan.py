"""A run's plan: its complete settings, its data, and the checkpoint that it starts from. planner.py makes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from config import GPTConfig, TrainingConfig
from gptkiln.corpus.load import Data
from gptkiln.device import meta_model, runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.planning import budget, estimate
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import Setting
from gptkiln.weights import lora
from gptkiln.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from gptkiln.training.objectives.base import Objective


@dataclass(frozen=True)
class Plan:
    """Everything that is decided before training starts. It is immutable: `rules.apply_rules` returns a new plan."""

    model_config: GPTConfig
    cfg: TrainingConfig
    objective: type["Objective"]  # the training objective, such as next-token prediction or DPO
    data: Data | None  # None only in a dry run
    checkpoint: Checkpoint | None  # the one to resume or to fine-tune; None when training from scratch
    resumed: Resumed | None  # the saved settings and progress of the run that --resume continues
    derived: list[str] = field(default_factory=list)  # the names of the settings computed from other settings
    user_settings: Mapping[str, Any] = field(default_factory=dict)  # the settings from flags and --config, unmodified
    minutes: float | None = None  # --train_minutes, if this command gave it
    adapter: lora.Adapter | None = None  # the LoRA configuration, if only an adapter is trained
    table: Mapping[str, Setting] = field(default_factory=dict)  # each setting with its source and reason
    requested: Mapping[str, Setting] = field(default_factory=dict)  # the table before any rule was applied
    ranks: int = 1  # the number of processes (the world size)
    speed: float | None = None  # the measured FLOPs per second over all ranks; None until it is measured
    watched: dict[str, Data] = field(default_factory=dict)  # the extra validation datasets of --watch, by name
    # Metadata of the starting checkpoint, which is copied into every checkpoint that this run saves.
    inherited: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Any] = field(default_factory=dict)  # the run's provenance; see lineage.py

    @property
    def first_step(self) -> int:
        return self.resumed.progress.step if self.resumed else 0

    @property
    def has_static_shapes(self) -> bool:
        """Whether every batch has the same shape, as compilation and a CUDA graph need."""
        context = self.model_config.block_size
        # A few very long conversations get batches of their own, which are longer than the usual batch.
        has_long_examples = self.data and self.data.usual_length(context) < context
        return not (self.objective.generates_batches or has_long_examples)

    def meta_model(self) -> LanguageModel:
        return trained_meta_model(self.model_config, self.cfg, self.adapter)

    def step_flops(self) -> float:
        """Returns the FLOPs of one step, over all the ranks."""
        return estimate.flops_per_token(self.meta_model()) * self.model_config.block_size * self.cfg.global_batch

    def flops_in_time(self, device: str) -> float:
        """Returns the FLOPs that --train_minutes allows, or 0 if it was not given."""
        if not self.minutes:
            return 0
        speed = self.speed or self.ranks * budget.assumed_speed(device)
        return speed * budget.training_seconds(self.minutes)


def trained_meta_model(config: GPTConfig, cfg: TrainingConfig, adapter: lora.Adapter | None) -> LanguageModel:
    """Returns the model as it will be trained, with any LoRA adapter, on the meta device, to estimate its costs."""
    model = meta_model.build_on_meta(config)
    if not adapter:
        return model
    has_16_bit_base = runtime.device_for(cfg.device).startswith("cuda") and cfg.dtype != "float32"
    return lora.adapt(model.to(torch.bfloat16 if has_16_bit_base else torch.float32), adapter)
