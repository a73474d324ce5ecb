"""Distillation (Hinton et al., arXiv 1503.02531): the model learns a teacher's probabilities for each next token."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import UserError
from dataset import Batch
from gptkiln.common.messages import say
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import fused_ops, model_checks, runtime
from gptkiln.device.chunks import sum_in_chunks
from gptkiln.device.interface import LanguageModel
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import run_of
from gptkiln.planning.table import OPEN, SettingsTable
from gptkiln.training.objectives.base import Objective
from gptkiln.training.state import LossFunction, State
from gptkiln.weights import dtype_trial, loading, precision
from gptkiln.weights.checkpoint import Checkpoint
from model import IGNORE


class Distill(Objective):
    """Trains the model, the student, to match the next-token distribution of the frozen model that --teacher names."""

    loads_second_model = True

    @classmethod
    def configure(cls, table: SettingsTable, plan: Plan) -> None:
        super().configure(table, plan)
        table.make_absolute("teacher")  # so that the run can be resumed from any working directory

    def __init__(self, state: State, next_token_loss: LossFunction) -> None:
        super().__init__(state, next_token_loss)
        name = state.cfg.teacher or ""
        teacher_checkpoint = loading.load(name)
        # A hash of the weights, by which a resumed run notices that the teacher has changed.
        self.fingerprint = precision.fingerprint(teacher_checkpoint.weights)
        self.check_teacher(teacher_checkpoint, name)
        self.needs_float32 = self.is_inaccurate_under_autocast(teacher_checkpoint)
        dtype = torch.float32 if self.needs_float32 else runtime.frozen_dtype(state.device, state.runtime.dtype)
        self.teacher = teacher_checkpoint.model(state.device, dtype)
        model_checks.check_logits(self.teacher)
        fused_ops.make_constant(self.teacher)  # freezes the weights, and lets their casts be cached

    def check_teacher(self, checkpoint: Checkpoint, name: str) -> None:
        """Raises UserError if the teacher does not suit this run, or has changed since the run was saved."""
        state = self.state
        teacher_path = Path(checkpoint.origin[0]).resolve()
        teacher_run_folder = run_of(teacher_path)
        if teacher_run_folder == Path(state.cfg.out_dir).resolve():
            raise UserError(f"this run would move its teacher, {name}, aside; choose another --out_dir")
        self.check_tokenizer(checkpoint.tokenizer, name)
        if checkpoint.config.block_size < state.block_size:
            raise UserError(
                f"the teacher's context is {checkpoint.config.block_size:,} tokens; give that as --block_size"
            )

        resumed = state.plan.resumed
        if not resumed or (state.sources["teacher"] != "saved" and not resumed.is_restart):
            return  # the user chose this teacher just now, so it need not match a saved hash
        if resumed.training.get("teacher") not in (None, self.fingerprint):
            raise UserError(
                f"{name} has changed since it taught this run; to go on with it, pass --resume and --teacher"
            )

    def check_tokenizer(self, tokenizer: Tokenizer, name: str) -> None:
        """Raises UserError unless the teacher's vocabulary starts with the data's vocabulary.

        The teacher may have further tokens. The student then learns the teacher's distribution over the shared tokens.
        """
        data = self.state.data
        if tokenizer.tokens[: data.tokenizer.vocab_size] == data.tokenizer.tokens:
            return
        # A pretrained student is bound to its own tokenizer, so tokenizing the data again would not help.
        if self.state.plan.checkpoint and not data.tokenizer.extends(tokenizer):
            raise UserError(
                f"the teacher, {name}, has another tokenizer than the student; choose one whose vocabulary starts "
                f"with the student's {data.tokenizer.vocab_size:,} tokens"
            )
        data.check_tokenizer(tokenizer, name)

    def is_inaccurate_under_autocast(self, teacher_checkpoint: Checkpoint) -> bool:
        """Whether the teacher fails a trial in the student's 16-bit dtype. An explicit --dtype is not tested."""
        state = self.state
        is_users_choice = state.sources["dtype"] not in OPEN  # neither a default nor an automatic value
        if state.runtime.dtype == torch.float32 or is_users_choice:
            return False
        problem = dtype_trial.problem_in_training(teacher_checkpoint, state.device, state.runtime.dtype, is_frozen=True)
        if problem and state.ranks.rank == 0:
            say(f"the teacher runs in float32, since it {problem}")
        return bool(problem)

    def teacher_autocast(self) -> contextlib.AbstractContextManager:
        """Returns the context to run the teacher in, which turns autocast off if the teacher needs float32."""
        return runtime.without_autocast(self.state.device) if self.needs_float32 else contextlib.nullcontext()

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the summed KL divergence from the teacher. Validation uses cross-entropy, as other runs do."""
        if not model.training:
            return self.next_token_loss(model, batch)
        chunked_loss = self.state.route  # a ChunkedLoss: it computes the logits of a few tokens at a time
        vocab_size = chunked_loss.known_ids  # the tokenizer's size; logits beyond it are padding

        def divergence(hidden: Tensor, targets: Tensor, teacher_hidden: Tensor) -> Tensor:
            log_probs = model.logits(hidden)[..., :vocab_size].float().log_softmax(-1)
            with self.teacher_autocast():
                teacher_log_probs = self.teacher.logits(teacher_hidden)[..., :vocab_size].float().log_softmax(-1)
            return ((teacher_log_probs.exp() * (teacher_log_probs - log_probs)).sum(-1) * (targets != IGNORE)).sum()

        hidden = model.hidden(batch.inputs, batch.positions)
        with self.teacher_autocast():
            teacher_hidden = self.teacher.hidden(batch.inputs, batch.positions)
        # The number of tokens per chunk when no fused kernel computes the loss.
        chunk_size = chunked_loss.unfused_chunk_size(chunked_loss.eval_chunk_size)
        total = sum_in_chunks(divergence, hidden, batch.targets, chunk_size, model.parameters(), teacher_hidden)
        return total, batch.count()

    def to_save(self) -> dict[str, Any]:
        return {"teacher": self.fingerprint}
