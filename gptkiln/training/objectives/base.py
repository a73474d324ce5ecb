"""The base class of the training objectives, such as next-token prediction, DPO and GRPO.

A subclass must define `loss`, and may override any other method. The class methods are called while the run is planned,
that is, while its settings are worked out and before there is a model. The training loop calls the other methods, on an
instance.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from config import TrainingConfig, UserError
from dataset import Batch
from gptkiln.corpus import load
from gptkiln.corpus.load import Data
from gptkiln.device.interface import LanguageModel
from gptkiln.planning import budget, fitting
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import OPEN, SettingsTable
from gptkiln.training import evaluation, verdict
from gptkiln.training.state import LossFunction, State
from gptkiln.training.trackers import LogRow

MIN_CHAT_STEPS = 100  # a fine-tune on conversations lowers its default batch size to get at least this many steps


class Objective:
    """A training method: its loss, its default settings, its validation, and the state that it saves."""

    # True if the model generates its own training batches, as in GRPO. Their shapes then differ from step to step.
    generates_batches = False
    loads_second_model = False  # whether another model shares the device's memory
    # The metrics from `validate` that result.json reports as scores. Higher must be better for each.
    scores: tuple[str, ...] = ()

    # Planning

    @classmethod
    def accept_data(cls, cfg: TrainingConfig, data: Data, resumed: Resumed | None) -> None:
        """Raises UserError if this objective cannot train on this kind of dataset. It may also rearrange the splits."""
        data.refuse_prompts()  # prompts without replies have no targets to train on

    @classmethod
    def configure(cls, table: SettingsTable, plan: Plan) -> None:
        """Sets this objective's default settings, and raises UserError for settings that do not suit the objective.

        `table` holds each setting's value and where the value came from. `table.fill(reason, name=value)` sets a value
        only if the user has not chosen one; an optional second argument lists the sources that may be overridden.

        This base version lowers the batch size of a fine-tune on few conversations, so that the run has enough steps.
        """
        is_new_fine_tune = (
            plan.checkpoint and not plan.resumed
        )  # `plan.checkpoint` is the checkpoint that the run starts from
        if is_new_fine_tune and plan.data and plan.data.chat_datasets and not table.cfg.target_batch:
            context = table.model_config.block_size
            # MAX_EPOCHS is the most epochs that a run trains for by default.
            max_training_tokens = budget.MAX_EPOCHS * plan.data.training_tokens(context)
            max_batch_size = max(1, max_training_tokens // (plan.data.usual_length(context) * MIN_CHAT_STEPS))
            reason = fitting.FITS_CHATS_REASON
            overridable_sources = (*OPEN, "preset")  # defaults, automatic values and presets
            table.fill(reason, overridable_sources, batch_size=min(table.cfg.batch_size, max_batch_size))

    @classmethod
    def epoch_size(cls, table: SettingsTable, data: Data) -> int:
        """Returns the number of batch items in an epoch. The items are sequences here, and prompts in GRPO."""
        return len(data.rows("train", table.model_config.block_size))

    @classmethod
    def report_skipped(cls, table: SettingsTable, data: Data) -> None:
        """Tells the user about training examples that do not fit the context."""
        for conversations in data.chat_datasets:
            load.say_what_was_cut(conversations, "train", table.model_config.block_size)

    @classmethod
    def describe_steps(cls, plan: Plan) -> str:
        """Describes one step's size and the number of epochs. A run prints this after "400 steps of ", as it starts."""
        context = plan.model_config.block_size
        per_step = f"{plan.cfg.global_batch * (plan.data.usual_length(context) if plan.data else context):,} tokens"
        if not plan.data:
            return f"{per_step}; no data yet, so a vocabulary of {plan.model_config.vocab_size:,} is assumed"
        epochs = plan.cfg.steps * plan.cfg.global_batch / cls.epoch_size(SettingsTable(plan.table), plan.data)
        return f"{per_step}: {epochs:.2f} epochs over the {len(plan.data.splits['train']):,} tokens of {plan.data.path}"

    # Training

    def __init__(self, state: State, next_token_loss: LossFunction) -> None:
        self.state = state
        self.unchunked_next_token_loss = next_token_loss  # the function in train.py
        # Tensors to save in latest.pt. On resuming, they are restored before `prepare` is called.
        self.tensors: dict[str, Tensor] = {}
        self.last_possible_step: int | None = None  # a limit on how far --train_minutes may extend the run

    def prepare(self) -> None:
        """Does any work that is needed before the first step. The model is in eval mode, under autocast."""

    def batches(self, from_data: Iterator[Batch]) -> Iterator[Batch]:
        """Returns the batches to train on. `from_data` yields the data loader's batches."""
        return from_data

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a summed loss and the count of its terms. `model.training` tells training from validation."""
        raise NotImplementedError

    def next_token_loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Calls train.py's function, in such a way that the logits of the whole batch are never all in memory."""
        with self.state.route.applied(model, batch):  # the ChunkedLoss patches the model's head inside this block
            return self.unchunked_next_token_loss(model, batch)

    # Validation

    def validate(self) -> LogRow:
        """Returns `val_loss`, and any other columns that an evaluation logs."""
        row = evaluation.split_loss(self.state, "val")
        if self.state.data.is_pairs:  # a loss on preference pairs is no cross-entropy, so it has no bits per byte
            row.pop("bits_per_byte", None)
        return row

    def is_better(self, val_loss: float, best: float | None) -> bool:
        """Whether this evaluation's model should replace ckpt.pt."""
        return best is None or val_loss < best

    def is_done(self, row: LogRow) -> bool:
        """Whether training should end early, after this evaluation."""
        return False

    def describe(self, val_loss: float) -> str:
        """Formats a validation loss for the terminal."""
        return f"loss {val_loss:.4f}"

    def sample(self) -> str:
        """Returns the text that an evaluation writes to samples/."""
        return evaluation.sample(self.state)

    def summary(self, best: LogRow) -> list[str]:
        """Returns lines to print at the end of the run. `best` is the log's row for the best checkpoint."""
        return []

    def warnings(self, log_rows: list[LogRow]) -> list[str | None]:
        """Checks the whole log at the end of the run. Returns a warning, or None, for each check."""
        return [verdict.worse_than_the_start(self.state, log_rows), verdict.overfitting(self.state, log_rows)]

    # Saving and resuming

    def to_save(self) -> dict[str, Any]:
        """Returns plain values for latest.pt and config.json. A resumed run has them in `plan.resumed.training`."""
        return {}

    def write_files(self, folder: Path) -> None:
        """Writes any files that this objective keeps in the run's folder, as the run starts."""

    def scores_changed(self, resumed: Resumed) -> bool:
        """Whether `val_loss` is defined differently than before resuming. If so, the best model is evaluated again."""
        return False

    def resume_flags(self) -> list[str]:
        """Returns the flags that name Python files. --resume runs such a file only if its flag is given again."""
        return []


def require_model(plan: Plan, what: str) -> None:
    """Raises UserError unless the run starts from a checkpoint. `what` names the flag or the data that needs one."""
    if not plan.checkpoint:
        raise UserError(f"{what} tunes a model; name it with --init_from")
