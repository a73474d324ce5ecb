"""All that a run holds in memory: the model, the optimizer, the loss scaler and the progress. train.py builds it."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import dataset
from config import LR_GROUPS, Settings
from dataset import Batch
from gptkiln.common.messages import without_password
from gptkiln.common.options import Reading
from gptkiln.device import chunks, meta_model, runtime
from gptkiln.device.runtime import Runtime
from gptkiln.inference import questions
from gptkiln.planning import estimate, resumed, rules
from gptkiln.training.rewards import Rewards
from model import GPT
from optim import Optimizer


class State:
    objective: Callable[[GPT, Batch], tuple[Tensor, Tensor]]  # from train.make_objective
    wrapped: nn.Module  # calls the objective on the model, inside DDP if there are several ranks

    def __init__(
        self, plan: rules.Plan, runtime: Runtime, model: GPT, optimizer: Any, scaler: torch.amp.GradScaler,
        extra: dict[str, Tensor],
    ) -> None:  # fmt: skip
        assert plan.data
        self.plan, self.cfg, self.data, self.runtime = plan, plan.cfg, plan.data, runtime
        self.model, self.scaler, self.device, self.ranks = model, scaler, runtime.device, runtime.ranks
        self.row_length = model.config.block_size  # of a batch; a model that is tuned may have had a longer context
        self.use_optimizer(optimizer)
        self.extra = extra  # the user's own tensors: see train.extra_state
        self.progress = resumed.Progress()
        self.route = chunks.ChunkedLoss()  # how the loss is taken; autotune.py chooses it
        self.references: dict[str, Tensor] = {}  # what objectives.py keeps of the first model
        self.sources = {name: entry.source for name, entry in plan.table.items()}  # of each setting
        self.skipped = torch.zeros((), device=self.device)  # non-finite updates in a row
        self.skipped_total = torch.zeros((), device=self.device)
        self.initial_val_loss: float | None = None  # before the first update
        self.has_plain_loss = True  # whether the validation loss is the cross-entropy, which an edit may change
        self.learning_rate = 0.0  # the base rate of the last update
        self.flops_per_token = estimate.flops_per_token(model)
        self.seconds_left = plan.minutes and 60.0 * plan.minutes  # of --train_minutes, when this process began
        self.step_seconds = 0.0  # as timed before training, for --train_minutes
        self.step_limit = sys.maxsize  # for a timed run on pairs: the last step whose pairs have been scored
        self.rewards = Rewards(self.cfg, self.data, self.row_length, self.ranks) if self.cfg.reward else None
        self.logged: dict[str, float] = {}  # further numbers for the log, from the latest step
        self.teacher_fingerprint: str | None = None
        self.questions = questions.read_quiz(self.cfg.questions, Reading()) if self.cfg.questions else None
        self.data.checksum.start()

    def use_optimizer(self, optimizer: Any) -> None:
        """Takes optim.Optimizer or any other of PyTorch's. In one of your own, each group's `lr` is its peak."""
        for group in optimizer.param_groups:
            group.setdefault("gain", group["lr"] / (self.cfg.learning_rate or 1))
            group.setdefault("lr_group", None)
        self.optimizer = optimizer

    @property
    def tokens(self) -> int:
        if self.rewards:
            return self.progress.drawn_tokens
        return self.progress.earlier_tokens + self.progress.sequences * self.row_length

    @property
    def last_step(self) -> int:
        return self.progress.last_step or self.cfg.steps

    @property
    def decay_end(self) -> int:
        """A decay that was to end on the last step follows it when it moves."""
        return self.last_step if self.cfg.lr_decay_iters == self.cfg.max_iters else self.cfg.lr_decay_iters or 0

    def warmup(self, lr_group: str | None = None) -> float:
        """A group's steps of warm-up. If a timed run turns out short, they shrink to leave half of it for the decay."""
        steps = {x: (self.cfg.warmup_iters or 0) * getattr(self.cfg, f"{x}_alpha", 1) for x in (None, *LR_GROUPS)}
        longest = max(steps.values())
        is_short = 0 < self.progress.last_step == self.decay_end < 2 * longest
        return steps[lr_group] * (self.decay_end / 2 / longest if is_short else 1)

    @property
    def settings(self) -> Settings:
        """Every setting as it is in effect."""
        ends = {"max_iters": self.last_step, "lr_decay_iters": self.decay_end, "warmup_iters": int(self.warmup())}
        settings = vars(self.model.config) | vars(self.cfg) | self.runtime.settings | ends
        internal = meta_model.internal_settings(settings)
        return {name: without_password(value) for name, value in settings.items() if name not in internal}

    def rows(self, split: str) -> dataset.TextRows:
        return self.data.rows(split, self.row_length)

    def trial_batch(self, number: int = 0, rows: int | None = None) -> Batch:
        """A batch like training's, for a check or a timing."""
        rows = rows or self.cfg.global_batch // self.ranks.size
        return runtime.on_device(self.rows("train").shuffled(0, number * rows, rows), self.device)

    def count_skipped(self, finite: Tensor) -> None:
        """Counts a step whose gradient was not finite. It works in place, so that a CUDA graph's replays count too."""
        is_skipped = ~finite
        self.skipped.add_(1).mul_(is_skipped)
        self.skipped_total.add_(is_skipped)

    def for_resuming(self) -> dict[str, Any]:
        """Returns what latest.pt holds besides the model."""
        is_ours, paths = isinstance(self.optimizer, Optimizer), [x.rpartition("=")[0] for x in self.cfg.mix or []]
        return {
            "settings": {name: x for name, x in self.settings.items() if name in vars(self.cfg)},
            "derived": self.plan.derived,
            "progress": {name: x for name, x in vars(self.progress).items() if name != "last_step"},
            "skipped_total": int(self.skipped_total),
            "initial_val_loss": self.initial_val_loss,
            "optimizer": self.optimizer.named_state() if is_ours else self.optimizer.state_dict(),
            "optimizer_class": type(self.optimizer).__name__,
            "scaler": self.scaler.state_dict(),
            "extra": self.extra,
            "references": self.references,
            "rewards": self.rewards.hashes if self.rewards else None,
            "teacher": self.teacher_fingerprint,
            f"{self.device.type}_loss_chunk": self.route.evaluation_rows,
            "data_fingerprint": self.data.fingerprint,
            "data_checksum": self.data.checksum.to_store(),
            "memorizes_given_validation": self.data.trains_on_given_validation,
            "packs_long_examples_apart": self.data.packs_long_examples_apart,
            "stood_on": self.plan.origins,
            "data_origin": self.data.origin,
            "data_from_run": os.path.relpath(self.data.path, self.cfg.out_dir),
            "mix_from_run": {path: os.path.relpath(path, self.cfg.out_dir) for path in paths} or None,
        }
