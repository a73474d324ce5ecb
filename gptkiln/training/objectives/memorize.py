"""--memorize: trains on every conversation until the model can write each reply word for word, to teach it facts."""

import math
from typing import Any

import torch
from torch import Tensor

import dataset
from config import TrainingConfig, UserError
from dataset import Batch
from gptkiln.corpus.load import Data
from gptkiln.device.interface import LanguageModel
from gptkiln.inference.scoring import at_targets
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import Table
from gptkiln.training import evaluation, verdict
from gptkiln.training.objectives.base import require_model
from gptkiln.training.objectives.next_token import NextToken
from gptkiln.training.trackers import Row
from model import IGNORE

MAX_EPOCHS = 40
ANCHOR = 2.0  # new facts spill over into the answers to other questions, unless an anchor holds those
LORA_LEARNING_RATE = 1e-3
STEPS_PER_EPOCH = 12  # the batch is made small enough for about this many


class Memorize(NextToken):
    @classmethod
    def accept_data(cls, cfg: TrainingConfig, data: Data, resumed: Resumed | None) -> None:
        data.refuse_prompts()
        if cfg.mix or not data.masks:
            raise UserError("--memorize is for one dataset of conversations, such as questions with their answers")
        # Up to version 0.3, a run also trained on the files that were given for validation, and it goes on doing so.
        data.train_and_validate_on_all(bool(resumed and resumed.training.get("memorizes_given_validation", True)))

    @classmethod
    def configure(cls, table: Table, plan: Plan) -> None:
        require_model(plan, "--memorize")
        if not (plan.data and plan.start):
            return
        reason = "to memorize"
        sequences = cls.epoch_size(table, plan.data)
        smallest_batch = 2 if table.model_config.block_size <= 256 else 1
        table.fill(reason, batch_size=min(table.cfg.batch_size, max(smallest_batch, sequences // STEPS_PER_EPOCH)))
        table.fill(reason, schedule="constant", eval_sequences=sequences)
        if plan.start.tokenizer.chat_template:
            table.fill(reason, anchor=ANCHOR)
        if table.cfg.lora_rank and table.cfg.optimizer == "adamw":
            table.fill(reason, learning_rate=LORA_LEARNING_RATE)

        cfg = table.cfg
        global_batch = cfg.target_batch or cfg.batch_size * cfg.gradient_accumulation_steps * plan.ranks
        table.fill("every two epochs", eval_interval=math.ceil(2 * sequences / global_batch))
        if not table.has_length():
            table.fill(f"at most {MAX_EPOCHS} epochs", max_iters=math.ceil(MAX_EPOCHS * sequences / global_batch))

    def recalled(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Counts the conversations whose every target is the likeliest token, so that greedy decoding writes them."""

        def is_missed(log_probs: Tensor, targets: Tensor, _: Tensor) -> Tensor:
            return (log_probs.argmax(-1) != targets).float()

        assert batch.positions is not None
        numbers = (batch.positions == 0).flatten().cumsum(0).view_as(batch.positions) - 1  # each token's conversation
        missed, numbers_of_targets = at_targets(model, batch, self.state.route, is_missed, numbers)
        zeros = torch.zeros(numbers.numel(), device=missed.device)
        has_targets = zeros.index_add(0, numbers.flatten(), (batch.targets != IGNORE).flatten().float()) > 0
        has_misses = zeros.index_add(0, numbers_of_targets, missed) > 0
        return (has_targets & ~has_misses).sum(), has_targets.sum()

    def validate(self) -> Row:
        rows = self.state.rows("val")
        return super().validate() | {"recalled": evaluation.mean_of(self.recalled, self.state, rows, len(rows))}

    def is_better(self, val_loss: float, best: float | None) -> bool:
        return True  # nothing is held out, so the latest model is the one to keep

    def is_done(self, row: Row) -> bool:
        return row.get("recalled") == 1

    def summary(self, best: Row) -> list[str]:
        if "recalled" not in best:
            return []
        count = len(self.state.data.ends["val"])
        fitting = count - dataset.pack(self.state.data, "val", self.state.block_size).skipped
        return [f"recalled {round(best['recalled'] * fitting):,} of {count:,} conversations, word for word"]

    def warnings(self, rows: list[Row]) -> list[str | None]:
        warnings = [verdict.worse_than_the_start(self.state, rows)]
        if not self.is_done(rows[-1]):
            warnings.append(
                "some are not recalled. Look for a question with two answers, or resume with more --epochs."
            )
        return warnings

    def to_save(self) -> dict[str, Any]:
        return {"memorizes_given_validation": self.state.data.trains_on_given_validation}
