"""All that a run holds in memory: the model, the optimizer, the loss scaler and the progress. train.py builds it."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

import dataset
from config import LR_GROUPS, Settings, UserError
from dataset import Batch
from gptkiln.common.messages import without_password
from gptkiln.common.options import ReadOptions
from gptkiln.device import chunks, meta_model, runtime, sparse_gradients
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
LossFunction = Callable[[Any, Batch], tuple[Tensor, Tensor]]  # (model, batch) -> (summed loss, number of terms)
EstimateLoss = Callable[["State", Iterable[Batch], LossFunction], float]


class StepFailed(UserError):
    """The user's code, such as a scoring function, failed between two updates. The run is saved, and can resume."""


class State:
    """The objects and counters of a training run, which train.py passes to each of its functions.

    `plan` holds the resolved settings, the data, and the checkpoint to start from. `runtime` holds the device, the
    dtype and the distributed processes (`ranks`).
    """

    # the training method: next-token prediction, DPO, GRPO, ...
    objective: "Objective"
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
        # Where each setting's value came from: a flag, a preset, a default, ...
        self.sources = {name: entry.source for name, entry in plan.table.items()}
        # The questions of --questions, which the model answers at each evaluation, with the metrics that score them
        default_file_options = ReadOptions()
        self.questions = (
            questions.read_quiz(self.cfg.questions, default_file_options, self.cfg.metric)
            if self.cfg.questions
            else None
        )
        self.estimate_loss = estimate_loss  # the function of that name in train.py

        self.runtime = runtime
        self.device = runtime.device
        self.ranks = runtime.ranks
        # How the output head and the loss are computed, a chunk of tokens at a time. autotune.py sets the real value.
        self.route = chunks.ChunkedLoss()
        self.signals = StopSignals()

        self.model = model
        self.block_size = model.config.block_size
        self.flops_per_token = estimate.flops_per_token(model)
        # Resuming builds the model without calling train.new_model, so anything that the user's `new_model` freezes
        # must be saved as a change. For a new model, the baseline is therefore a fresh model on the meta device.
        # (`plan.checkpoint` is the checkpoint to resume or fine-tune, if there is one.)
        model_as_resumed: Any = model if plan.checkpoint else plan.meta_model()
        self.frozen_when_built = {name for name, p in model_as_resumed.named_parameters() if not p.requires_grad}
        self.use_optimizer(optimizer)
        self.scaler = runtime.scaler()  # a GradScaler, which does nothing except in float16
        self.extra = extra  # the user's own tensors: see train.extra_state
        self.anchor = Anchor(self)  # the KL penalty of --anchor, which keeps a chat model close to its original

        self.progress = Progress()
        self.learning_rate = 0.0  # of the last update, before any parameter group's multiplier
        self.consecutive_skipped = torch.zeros(
            (), device=self.device
        )  # consecutive updates whose gradient was not finite
        self.skipped_total = torch.zeros((), device=self.device)
        self.initial_val_loss: float | None = None  # before the first update
        self.has_plain_loss = True  # whether val_loss is the ordinary cross-entropy; an edit may change the loss
        # The seconds of --train_minutes that were left when this process began, or None without that flag.
        self.seconds_left = plan.minutes and 60.0 * plan.minutes
        self.step_seconds = 0.0  # as timed before training, for --train_minutes
        self.data.checksum.start()  # computed in the background, and stored in checkpoints

    def use_optimizer(self, optimizer: Any) -> None:
        """Sets the optimizer, which may be optim.Optimizer or any other torch.optim.Optimizer.

        The schedule needs two keys in each parameter group: "gain", a multiplier of the learning rate, and "lr_group",
        one of config.py's LR_GROUPS or None. If a group has no "gain", its initial `lr` is taken as its peak rate.
        """
        for group in optimizer.param_groups:
            group.setdefault("gain", group["lr"] / (self.cfg.learning_rate or 1))
            group.setdefault("lr_group", None)
        self.optimizer = optimizer

    def prepare_objective(self) -> None:
        """Lets the objective and the KL penalty record the starting model's outputs, such as DPO's reference."""
        with runtime.evaluating(self.model), self.runtime.autocast(), self.ranks.only_rank_0_prints():
            self.objective.prepare()
            self.anchor.prepare()

    def wrap_in_ddp(self) -> None:
        self.forward = self.runtime.wrap(TrainingForward(self))

    def resume_flags(self) -> list[str]:
        """Returns the flags that name the user's Python files. They must be repeated with --resume.

        A checkpoint may come from someone else, so a path that is saved in it is never enough to run a file.
        """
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
        """The names of the log's columns for the metrics of --questions."""
        return [f"val_{name}" for name in self.questions.metric_names] if self.questions else []

    @property
    def last_step(self) -> int:
        """The step at which training ends. --train_minutes or an early finish can move it from the planned step."""
        return self.progress.last_step or self.cfg.steps

    @property
    def decay_end(self) -> int:
        """The step at which the learning rate's decay ends. A decay planned to end with the run follows `last_step`."""
        if self.cfg.lr_decay_iters == self.cfg.max_iters:
            return self.last_step
        return self.cfg.lr_decay_iters or 0

    def warmup(self, lr_group: str | None = None) -> float:
        """Returns the number of warm-up steps of a learning-rate group, or of the base rate for None.

        If --train_minutes leaves fewer steps than planned, all warm-ups shrink so that the longest takes half of the
        run.
        """
        # A group's setting, such as `embed_alpha`, multiplies both its learning rate and its warm-up.
        steps = {
            group: (self.cfg.warmup_iters or 0) * getattr(self.cfg, f"{group}_alpha", 1) for group in (None, *LR_GROUPS)
        }
        longest = max(steps.values())
        is_short = 0 < self.progress.last_step == self.decay_end < 2 * longest
        return steps[lr_group] * (self.decay_end / 2 / longest if is_short else 1)

    @property
    def settings(self) -> Settings:
        """The value in effect of every setting, by name, with any password in a URL removed."""
        schedule_steps = {
            "max_iters": self.last_step,
            "lr_decay_iters": self.decay_end,
            "warmup_iters": int(self.warmup()),
        }
        settings = vars(self.model.config) | vars(self.cfg) | self.runtime.settings | schedule_steps
        # GRPO runs its updates eagerly, but still uses CUDA graphs to generate, so the setting stays on.
        if self.plan.objective.generates_batches and self.cfg.cuda_graphs:
            settings["cuda_graphs"] = runtime.has_graphs(self.device)
        internal = meta_model.internal_settings(settings)  # the model's fields that no flag can set
        return {name: without_password(value) for name, value in settings.items() if name not in internal}

    def sequences(self, split: str) -> dataset.TextRows:
        """Returns the "train" or "val" split as sequences of the model's context length. A "row" is one sequence."""
        return self.data.rows(split, self.block_size)

    def on_device(self, stacked: Any) -> Batch:
        """Turns the data loader's array, in which inputs, targets and so on are stacked, into a Batch on the device."""
        return runtime.on_device(stacked, self.device)

    def sample_batch(self, number: int = 0, sequences: int | None = None) -> Batch:
        """Returns the `number`th batch of a fixed order of the training data, for a check or a timing."""
        sequences = sequences or self.cfg.global_batch // self.ranks.size
        return self.on_device(self.sequences("train").shuffled(0, number * sequences, sequences))

    def seed_dropout(self) -> None:
        """Seeds the device's random generator from the step's number, so that a resumed run repeats its dropout."""
        runtime.seed_dropout(self.device, dataset.derive_seed(self.cfg.seed, self.progress.step, self.ranks.rank))

    def training_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the summed loss, including any KL penalty of --anchor, and the number of its terms."""
        total, count = self.loss_function(self.model, batch)
        return self.anchor.add_penalty(total, count), count

    def parameters_to_clip(self) -> list[Tensor]:
        """Returns all but RMSprop's tables. PyTorch cannot clip a sparse gradient, and RMSprop bounds its own steps."""
        tables = sparse_gradients.rmsprop_tables(self.optimizer)
        return [p for p in self.model.parameters() if p not in tables]

    def count_skipped(self, finite: Tensor) -> None:
        """Counts a step if its gradient was not finite. It works in place, so that a CUDA graph's replays count too."""
        is_skipped = ~finite
        self.consecutive_skipped.add_(1).mul_(is_skipped)
        self.skipped_total.add_(is_skipped)

    def changed_requires_grad(self) -> dict[str, bool]:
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
        if not state.objective.generates_batches:  # an objective that generates batches counts the tokens itself
            state.progress.tokens += batch.inputs.numel() * state.ranks.size
        return state.training_loss(batch)
