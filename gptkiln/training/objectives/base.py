"""What a way of training provides. A subclass must have a `loss`, and overrides whatever else is particular to it.

The planner calls the class methods, before there is a model. The training loop then calls the rest on an instance.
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
from gptkiln.planning.table import OPEN, Table
from gptkiln.training import evaluation, verdict
from gptkiln.training.state import LossFunction, State
from gptkiln.training.trackers import Row

MIN_CHAT_STEPS = 100


class Objective:
    generates_batches = False  # whether the model writes its own batches, whose shapes then differ from step to step
    loads_second_model = False  # whether another model shares the device's memory
    scores: tuple[str, ...] = ()  # the columns of `validate` that result.json reports. Higher must be better.

    # Planning

    @classmethod
    def accept_data(cls, cfg: TrainingConfig, data: Data, resumed: Resumed | None) -> None:
        """Refuses a dataset of the wrong kind. It may also rearrange the splits."""
        data.refuse_prompts()

    @classmethod
    def configure(cls, table: Table, plan: Plan) -> None:
        """Fills in this method's defaults, and refuses settings that do not suit it.

        Here, a fine-tune on few conversations gets a smaller batch, so that it has enough steps.
        """
        if plan.start and not plan.resumed and plan.data and plan.data.chat_datasets and not table.cfg.target_batch:
            context = table.model_config.block_size
            tokens = budget.MAX_PASSES * plan.data.training_tokens(context)
            largest = max(1, tokens // (plan.data.usual_length(context) * MIN_CHAT_STEPS))
            table.fill(fitting.FITS_CHATS, (*OPEN, "preset"), batch_size=min(table.cfg.batch_size, largest))

    @classmethod
    def epoch_size(cls, table: Table, data: Data) -> int:
        """Returns the length of an epoch, in the unit that a batch is counted in."""
        return len(data.rows("train", table.model_config.block_size))

    @classmethod
    def report_skipped(cls, table: Table, data: Data) -> None:
        """Tells the user about training examples that do not fit the context."""
        for conversations in data.chat_datasets:
            load.say_what_was_cut(conversations, "train", table.model_config.block_size)

    @classmethod
    def describe_steps(cls, plan: Plan) -> str:
        """Returns the end of the line "..., 400 steps of ", which a run prints as it starts."""
        context = plan.model_config.block_size
        per_step = f"{plan.cfg.global_batch * (plan.data.usual_length(context) if plan.data else context):,} tokens"
        if not plan.data:
            return f"{per_step}; no data yet, so a vocabulary of {plan.model_config.vocab_size:,} is assumed"
        epochs = plan.cfg.steps * plan.cfg.global_batch / cls.epoch_size(Table(plan.table), plan.data)
        return f"{per_step}: {epochs:.2f} epochs over the {len(plan.data.splits['train']):,} tokens of {plan.data.path}"

    # Training

    def __init__(self, state: State, next_token_loss: LossFunction) -> None:
        self.state = state
        self.unchunked_next_token_loss = next_token_loss  # the function in train.py
        self.tensors: dict[str, Tensor] = {}  # these are saved in latest.pt, and are back by the time of `prepare`
        self.last_possible_step: int | None = None  # a limit on how far --train_minutes may extend the run

    def prepare(self) -> None:
        """Does any work that is needed before the first step. The model is in eval mode, under autocast."""

    def batches(self, from_data: Iterator[Batch]) -> Iterator[Batch]:
        """Returns the batches to train on, given those of the data."""
        return from_data

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns a summed loss and the count of its terms. `model.training` tells training from validation."""
        raise NotImplementedError

    def next_token_loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Calls train.py's function, in such a way that the logits of the whole batch are never all in memory."""
        with self.state.route.applied(model, batch):
            return self.unchunked_next_token_loss(model, batch)

    # Validation

    def validate(self) -> Row:
        """Returns `val_loss`, and any other columns that an evaluation logs."""
        row = evaluation.split_loss(self.state, "val")
        if self.state.data.is_pairs:  # a loss on pairs is not that of any text
            row.pop("bits_per_byte", None)
        return row

    def is_better(self, val_loss: float, best: float | None) -> bool:
        """Whether this evaluation's model should replace ckpt.pt."""
        return best is None or val_loss < best

    def is_done(self, row: Row) -> bool:
        """Whether training should end early, after this evaluation."""
        return False

    def describe(self, val_loss: float) -> str:
        return f"loss {val_loss:.4f}"

    def sample(self) -> str:
        """Returns the text that an evaluation writes to samples/."""
        return evaluation.sample(self.state)

    def summary(self, best: Row) -> list[str]:
        """Returns lines for the end of the run, about the evaluation of the best checkpoint."""
        return []

    def warnings(self, rows: list[Row]) -> list[str | None]:
        """Returns what went wrong, judged by the whole log. None stands for a check that found nothing."""
        return [verdict.worse_than_the_start(self.state, rows), verdict.overfitting(self.state, rows)]

    # Saving and resuming

    def to_save(self) -> dict[str, Any]:
        """Returns plain values for latest.pt and config.json. A resumed run has them in `plan.resumed.training`."""
        return {}

    def write_files(self, folder: Path) -> None:
        """Writes any files of its own into the run's folder, as the run starts."""

    def scores_changed(self, resumed: Resumed) -> bool:
        """Whether `val_loss` now means something else than before, so that the best checkpoint is evaluated again."""
        return False

    def resume_flags(self) -> list[str]:
        """Returns the flags that --resume needs, because the saved values alone are not trusted."""
        return []


def require_model(plan: Plan, what: str) -> None:
    if not plan.start:
        raise UserError(f"{what} tunes a model; name it with --init_from")
