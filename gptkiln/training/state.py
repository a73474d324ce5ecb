"""All that a run holds in memory: the model, the optimizer, the loss scaler and the progress. train.py builds it."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

import dataset
from config import LR_GROUPS, Settings, UserError
from dataset import Batch
from gptkiln.common.messages import without_password
from gptkiln.common.options import Reading
from gptkiln.device import chunks, meta_model, runtime
from gptkiln.device.runtime import Runtime
from gptkiln.inference import questions
from gptkiln.planning import estimate, request
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Progress
from gptkiln.training.anchor import Anchor
from gptkiln.training.signals import Interrupted, StopSignals
from model import GPT

if TYPE_CHECKING:
    from gptkiln.training.objectives.base import Objective

T = TypeVar("T")
LossFunction = Callable[[Any, Batch], tuple[Tensor, Tensor]]  # from the model and a batch to a sum and its count
EstimateLoss = Callable[["State", Iterable[Batch], LossFunction], float]


class StepFailed(UserError):
    """The user's own code has failed between two updates. The run is saved, so it can go on once that is mended."""


class State:
    objective: "Objective"  # the way of training
    loss_function: LossFunction  # from train.make_objective
    forward: nn.Module  # calls `loss_function` on a batch, inside DDP if there are several ranks

    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        model: GPT,
        optimizer: Any,
        extra: dict[str, Tensor],
        estimate_loss: EstimateLoss,
    ) -> None:
        assert plan.data
        self.plan = plan
        self.cfg = plan.cfg
        self.data = plan.data
        self.sources = {name: entry.source for name, entry in plan.table.items()}  # of each setting
        self.questions = (
            questions.read_quiz(self.cfg.questions, Reading(), self.cfg.metric) if self.cfg.questions else None
        )
        self.estimate_loss = estimate_loss  # train.py's

        self.runtime = runtime
        self.device = runtime.device
        self.ranks = runtime.ranks
        self.route = chunks.ChunkedLoss()  # how the head and the loss are computed; autotune.py chooses it
        self.signals = StopSignals()

        self.model = model
        self.block_size = model.config.block_size
        self.flops_per_token = estimate.flops_per_token(model)
        as_on_resuming: Any = model if plan.start else plan.meta_model()  # which does not call train.new_model
        self.frozen_when_built = {name for name, p in as_on_resuming.named_parameters() if not p.requires_grad}
        self.use_optimizer(optimizer)
        self.scaler = runtime.scaler()  # a GradScaler, which does nothing except in float16
        self.extra = extra  # the user's own tensors: see train.extra_state
        self.anchor = Anchor(self)

        self.progress = Progress()
        self.learning_rate = 0.0  # the base rate of the last update
        self.skipped = torch.zeros((), device=self.device)  # consecutive updates whose gradient was not finite
        self.skipped_total = torch.zeros((), device=self.device)
        self.initial_val_loss: float | None = None  # before the first update
        self.has_plain_loss = True  # whether the validation loss is the cross-entropy, which an edit may change
        self.seconds_left = plan.minutes and 60.0 * plan.minutes  # of --train_minutes, when this process began
        self.step_seconds = 0.0  # as timed before training, for --train_minutes
        self.data.checksum.start()

    def use_optimizer(self, optimizer: Any) -> None:
        """Takes optim.Optimizer or any other of PyTorch's. In one of your own, each group's `lr` is its peak."""
        for group in optimizer.param_groups:
            group.setdefault("gain", group["lr"] / (self.cfg.learning_rate or 1))
            group.setdefault("lr_group", None)
        self.optimizer = optimizer

    def prepare_objective(self) -> None:
        """Has the objective and the anchor measure the model as it is before training, as DPO's reference needs."""
        with runtime.evaluating(self.model), self.runtime.autocast(), self.ranks.only_rank_0_prints():
            self.objective.prepare()
            self.anchor.prepare()

    def wrap_in_ddp(self) -> None:
        self.forward = self.runtime.wrap(TrainingForward(self))

    def resume_flags(self) -> list[str]:
        """Returns the flags that name the user's own Python files, which --resume runs only if they are given."""
        has_metric_files = self.questions and self.questions.scorer.files
        metrics = request.repeated_flag("metric", self.cfg.metric) if has_metric_files else []
        return self.objective.resume_flags() + metrics

    def run_users_code(self, function: Callable[[], T]) -> T:
        """Calls a function that may fail or hang. If it fails or is interrupted on any rank, every rank raises."""
        failure = None
        is_interrupted = False
        try:
            with self.signals.interruptible():
                result = function()
        except Interrupted:
            is_interrupted = True
        except UserError as error:
            failure = error
        is_interrupted, has_failed = self.ranks.any(is_interrupted, failure is not None)
        if is_interrupted:
            raise Interrupted
        if has_failed:
            raise StepFailed(str(failure or "scoring failed on another rank"))
        return result

    @property
    def question_columns(self) -> list[str]:
        return [f"val_{name}" for name in self.questions.metric_names] if self.questions else []

    @property
    def last_step(self) -> int:
        return self.progress.last_step or self.cfg.steps

    @property
    def decay_end(self) -> int:
        """A decay that was to end on the last step follows it when it moves."""
        if self.cfg.lr_decay_iters == self.cfg.max_iters:
            return self.last_step
        return self.cfg.lr_decay_iters or 0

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
        if self.plan.objective.generates_batches and self.cfg.cuda_graphs:  # only its updates are eager
            settings["cuda_graphs"] = runtime.has_graphs(self.device)
        internal = meta_model.internal_settings(settings)
        return {name: without_password(value) for name, value in settings.items() if name not in internal}

    def rows(self, split: str) -> dataset.TextRows:
        return self.data.rows(split, self.block_size)

    def on_device(self, stacked: Any) -> Batch:
        """Makes a batch of what the data loader gives, with one copy to the device."""
        return runtime.on_device(stacked, self.device)

    def trial_batch(self, number: int = 0, sequences: int | None = None) -> Batch:
        """Returns a batch like training's, for a check or a timing."""
        sequences = sequences or self.cfg.global_batch // self.ranks.size
        return self.on_device(self.rows("train").shuffled(0, number * sequences, sequences))

    def seed_dropout(self) -> None:
        """Seeds the device's random generator from the step's number, so that a resumed run repeats its dropout."""
        runtime.seed_dropout(self.device, dataset.derive_seed(self.cfg.seed, self.progress.step, self.ranks.rank))

    def training_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        total, count = self.loss_function(self.model, batch)
        return self.anchor.added_to(total, count), count

    def count_skipped(self, finite: Tensor) -> None:
        """Counts a step whose gradient was not finite. It works in place, so that a CUDA graph's replays count too."""
        is_skipped = ~finite
        self.skipped.add_(1).mul_(is_skipped)
        self.skipped_total.add_(is_skipped)

    def frozen_or_thawed(self) -> dict[str, bool]:
        """Returns `requires_grad` for each parameter for which an edit has changed it since the model was built."""
        parameters = self.model.named_parameters()
        return {name: p.requires_grad for name, p in parameters if p.requires_grad == (name in self.frozen_when_built)}


class TrainingForward(nn.Module):
    """The forward pass of training. It is a module because DDP syncs the gradients of what runs inside a `forward`."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.model = state.model
        self.state = state

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        state = self.state
        if not state.objective.generates_batches:  # which counts its tokens as it generates them
            state.progress.tokens += batch.inputs.numel() * state.ranks.size
        return state.training_loss(batch)
