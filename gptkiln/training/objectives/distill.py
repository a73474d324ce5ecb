"""Distillation (Hinton et al., arXiv 1503.02531): the model learns a teacher's probabilities for each next token."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import UserError
from dataset import Batch
from gptkiln.device import fused_ops, model_checks
from gptkiln.device.chunks import sum_in_chunks
from gptkiln.device.interface import LanguageModel, capabilities
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import run_of
from gptkiln.planning.table import Table
from gptkiln.training.objectives.base import Objective
from gptkiln.training.state import LossFunction, State
from gptkiln.weights import loading, precision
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
        self.teacher = saved.model(state.device, state.runtime.dtype if state.device.type == "cuda" else torch.float32)
        model_checks.check_logits(self.teacher)
        fused_ops.make_constant(self.teacher)

    def check_teacher(self, saved: Checkpoint, name: str) -> None:
        state = self.state
        if run_of(Path(saved.origin[0]).resolve()) == Path(state.cfg.out_dir).resolve():
            raise UserError(f"this run would move its teacher, {name}, aside; choose another --out_dir")
        state.data.check_tokenizer(saved.tokenizer, name)
        if saved.config.block_size < state.block_size:
            raise UserError(f"the teacher's context is {saved.config.block_size:,} tokens; give that as --block_size")
        may_overflow = saved.precision == "bfloat16" and not capabilities(saved.config).has_float32_residual
        if state.runtime.dtype == torch.float16 and may_overflow:
            raise UserError(f"{name} was trained in bfloat16, and may overflow in float16; pass --dtype float32")

        resumed = state.plan.resumed
        if not resumed or (state.sources["teacher"] != "saved" and not resumed.is_restart):
            return  # the user has just named this teacher
        if resumed.training.get("teacher") not in (None, self.fingerprint):
            raise UserError(
                f"{name} has changed since it taught this run; to go on with it, pass --resume and --teacher"
            )

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """The KL divergence from the teacher. Validation keeps the plain loss, so that it compares with other runs'."""
        if not model.training:
            return self.next_token_loss(model, batch)
        route = self.state.route

        def divergence(hidden: Tensor, targets: Tensor, teacher_hidden: Tensor) -> Tensor:
            ours = model.logits(hidden)[..., : route.known_ids].float().log_softmax(-1)
            theirs = self.teacher.logits(teacher_hidden)[..., : route.known_ids].float().log_softmax(-1)
            return ((theirs.exp() * (theirs - ours)).sum(-1) * (targets != IGNORE)).sum()

        hidden = model.hidden(batch.inputs, batch.positions)
        teacher_hidden = self.teacher.hidden(batch.inputs, batch.positions)
        chunk = route.plain_rows(route.evaluation_rows)
        total = sum_in_chunks(divergence, hidden, batch.targets, chunk, model.parameters(), teacher_hidden)
        return total, batch.count()

    def to_save(self) -> dict[str, Any]:
        return {"teacher": self.fingerprint}
