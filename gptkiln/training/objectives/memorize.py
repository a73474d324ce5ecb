"""--memorize: teaches a model facts, by training on conversations until it can reproduce every reply word for word."""

import math
from typing import Any

import torch
from torch import Tensor

import dataset
from config import TrainingConfig, UserError
from dataset import Batch
from gptkiln.corpus.load import Data
from gptkiln.device.interface import LanguageModel
from gptkiln.inference.scoring import map_over_targets
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import SettingsTable
from gptkiln.training import evaluation, verdict
from gptkiln.training.objectives.base import require_model
from gptkiln.training.objectives.next_token import NextToken
from gptkiln.training.trackers import LogRow
from model import IGNORE

MAX_EPOCHS = 40
# The weight of the KL penalty in anchor.py. Without it, new facts leak into the answers to unrelated questions.
DEFAULT_ANCHOR_WEIGHT = 2.0
LORA_LEARNING_RATE = 1e-3
STEPS_PER_EPOCH = 12  # the batch size is lowered so that an epoch has about this many steps


class Memorize(NextToken):
    """Next-token training that validates on the training data, and stops once every reply is reproduced exactly."""

    @classmethod
    def accept_data(cls, cfg: TrainingConfig, data: Data, resumed: Resumed | None) -> None:
        data.refuse_prompts()  # prompts without replies have nothing to memorize
        if cfg.mix or not data.masks:  # only conversations have masks
            raise UserError("--memorize is for one dataset of conversations, such as questions with their answers")
        # Files that the user named for validation are left out, unless a resumed run was already training on them.
        # A checkpoint that lacks this key is from a version that always trained on them.
        trains_on_val_files = bool(resumed and resumed.training.get("memorizes_given_validation", True))
        data.train_and_validate_on_all(include_validation_files=trains_on_val_files)

    @classmethod
    def configure(cls, table: SettingsTable, plan: Plan) -> None:
        """Fills in the settings that the user left unset. `plan` has the run's data and its starting checkpoint."""
        require_model(plan, "--memorize")
        if not (plan.data and plan.checkpoint):
            return
        reason = "to memorize"  # `table.fill` sets defaults, and shows the user this reason for them
        sequences = cls.epoch_size(table, plan.data)
        smallest_batch = 2 if table.model_config.block_size <= 256 else 1
        table.fill(reason, batch_size=min(table.cfg.batch_size, max(smallest_batch, sequences // STEPS_PER_EPOCH)))
        table.fill(reason, schedule="constant", eval_sequences=sequences)
        if plan.checkpoint.tokenizer.chat_template:  # the checkpoint to fine-tune is a chat model
            table.fill(reason, anchor=DEFAULT_ANCHOR_WEIGHT)
        if table.cfg.lora_rank and table.cfg.optimizer == "adamw":
            table.fill(reason, learning_rate=LORA_LEARNING_RATE)

        cfg = table.cfg
        global_batch = cfg.target_batch or cfg.batch_size * cfg.gradient_accumulation_steps * plan.ranks
        table.fill("every two epochs", eval_interval=math.ceil(2 * sequences / global_batch))
        if not table.has_run_length():
            table.fill(f"at most {MAX_EPOCHS} epochs", max_iters=math.ceil(MAX_EPOCHS * sequences / global_batch))

    def recalled(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns how many of the batch's conversations are recalled, and how many conversations the batch has.

        A conversation is recalled if each of its target tokens is the model's top prediction, so that greedy decoding
        would reproduce its replies.
        """

        def is_missed(log_probs: Tensor, targets: Tensor, _: Tensor) -> Tensor:
            return (log_probs.argmax(-1) != targets).float()

        assert batch.positions is not None
        # Label every token with the index of its conversation. Each packed conversation starts at position 0.
        conversation_ids = (batch.positions == 0).flatten().cumsum(0).view_as(batch.positions) - 1
        chunked_loss = self.state.route  # a ChunkedLoss: it computes the logits of a few tokens at a time
        # Each of these two has one element for each target token.
        missed, target_conversation_ids = map_over_targets(model, batch, chunked_loss, is_missed, conversation_ids)
        zeros = torch.zeros(conversation_ids.numel(), device=missed.device)
        has_targets = zeros.index_add(0, conversation_ids.flatten(), (batch.targets != IGNORE).flatten().float()) > 0
        has_misses = zeros.index_add(0, target_conversation_ids, missed) > 0
        return (has_targets & ~has_misses).sum(), has_targets.sum()

    def validate(self) -> LogRow:
        sequences = self.state.sequences("val")
        recalled = evaluation.mean_of(self.recalled, self.state, sequences, len(sequences))
        return super().validate() | {"recalled": recalled}

    def is_better(self, val_loss: float, best: float | None) -> bool:
        return True  # nothing is held out, so the latest model is the one to keep

    def is_done(self, row: LogRow) -> bool:
        return row.get("recalled") == 1

    def summary(self, best: LogRow) -> list[str]:
        if "recalled" not in best:
            return []
        count = len(self.state.data.ends["val"])  # `ends` has one entry per conversation
        count_within_context = count - dataset.pack(self.state.data, "val", self.state.block_size).skipped
        return [
            f"recalled {round(best['recalled'] * count_within_context):,} of {count:,} conversations, word for word"
        ]

    def warnings(self, log_rows: list[LogRow]) -> list[str | None]:
        warnings = [verdict.worse_than_the_start(self.state, log_rows)]
        if not self.is_done(log_rows[-1]):
            warnings.append(
                "some conversations are not recalled. Look for a question that appears with two different answers, "
                "or resume with more --epochs."
            )
        return warnings

    def to_save(self) -> dict[str, Any]:
        return {"memorizes_given_validation": self.state.data.trains_on_val_files}
