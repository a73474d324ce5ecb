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
from gptkiln.planning.table import OPEN, Table
from gptkiln.training.objectives.base import Objective
from gptkiln.training.state import LossFunction, State
from gptkiln.weights import dtype_trial, loading, precision
from gptkiln.weights.checkpoint import Checkpoint
from model import IGNORE


class Distill(Objective):
    loads_second_model = True

    @classmethod
    def configure(cls, table: Table, plan: Plan) -> None:
        super().configure(table, plan)
        table.make_absolute("teacher")

    def __init__(self, state: State, next_token_loss: LossFunction) -> None:
        super().__init__(state, next_token_loss)
        name = state.cfg.teacher or ""
        saved = loading.load(name)
        self.fingerprint = precision.fingerprint(saved.weights)
        self.check_teacher(saved, name)
        self.needs_float32 = self.is_changed_by_autocast(saved)
        dtype = torch.float32 if self.needs_float32 else runtime.frozen_dtype(state.device, state.runtime.dtype)
        self.teacher = saved.model(state.device, dtype)
        model_checks.check_logits(self.teacher)
        fused_ops.make_constant(self.teacher)

    def check_teacher(self, saved: Checkpoint, name: str) -> None:
        state = self.state
        if run_of(Path(saved.origin[0]).resolve()) == Path(state.cfg.out_dir).resolve():
            raise UserError(f"this run would move its teacher, {name}, aside; choose another --out_dir")
        self.check_tokenizer(saved.tokenizer, name)
        if saved.config.block_size < state.block_size:
            raise UserError(f"the teacher's context is {saved.config.block_size:,} tokens; give that as --block_size")

        resumed = state.plan.resumed
        if not resumed or (state.sources["teacher"] != "saved" and not resumed.is_restart):
            return  # the user has just named this teacher
        if resumed.training.get("teacher") not in (None, self.fingerprint):
            raise UserError(
                f"{name} has changed since it taught this run; to go on with it, pass --resume and --teacher"
            )

    def check_tokenizer(self, tokenizer: Tokenizer, name: str) -> None:
        """The teacher may have more tokens than the data. The student learns its probabilities among the others."""
        data = self.state.data
        if tokenizer.tokens[: data.tokenizer.vocab_size] == data.tokenizer.tokens:
            return
        if self.state.plan.start and not data.tokenizer.extends(tokenizer):  # the data must keep the student's
            raise UserError(
                f"the teacher, {name}, has another tokenizer than the student; choose one whose vocabulary starts "
                f"with the student's {data.tokenizer.vocab_size:,} tokens"
            )
        data.check_tokenizer(tokenizer, name)

    def is_changed_by_autocast(self, saved: Checkpoint) -> bool:
        """Tries the teacher in the student's dtype, unless the user has chosen that."""
        state = self.state
        if state.runtime.dtype == torch.float32 or state.sources["dtype"] not in OPEN:
            return False
        problem = dtype_trial.problem_in_training(saved, state.device, state.runtime.dtype, is_frozen=True)
        if problem and state.ranks.rank == 0:
            say(f"the teacher runs in float32, since it {problem}")
        return bool(problem)

    def teachers_precision(self) -> contextlib.AbstractContextManager:
        return runtime.without_autocast(self.state.device) if self.needs_float32 else contextlib.nullcontext()

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """The KL divergence from the teacher. Validation keeps the plain loss, so that it compares with other runs'."""
        if not model.training:
            return self.next_token_loss(model, batch)
        route = self.state.route

        def divergence(hidden: Tensor, targets: Tensor, teacher_hidden: Tensor) -> Tensor:
            ours = model.logits(hidden)[..., : route.known_ids].float().log_softmax(-1)
            with self.teachers_precision():
                theirs = self.teacher.logits(teacher_hidden)[..., : route.known_ids].float().log_softmax(-1)
            return ((theirs.exp() * (theirs - ours)).sum(-1) * (targets != IGNORE)).sum()

        hidden = model.hidden(batch.inputs, batch.positions)
        with self.teachers_precision():
            teacher_hidden = self.teacher.hidden(batch.inputs, batch.positions)
        chunk = route.plain_rows(route.evaluation_rows)
        total = sum_in_chunks(divergence, hidden, batch.targets, chunk, model.parameters(), teacher_hidden)
        return total, batch.count()

    def to_save(self) -> dict[str, Any]:
        return {"teacher": self.fingerprint}
