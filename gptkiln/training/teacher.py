"""Distillation (Hinton et al., arXiv 1503.02531): the model learns a teacher's probabilities for each next token."""

from pathlib import Path

import torch
from torch import Tensor

from config import UserError
from dataset import Batch
from gptkiln.device import fused_ops, model_checks
from gptkiln.device.chunks import ChunkedLoss, sum_in_chunks
from gptkiln.device.interface import capabilities
from gptkiln.planning.resumed import run_of
from gptkiln.training.state import State
from gptkiln.weights import loading, precision
from model import GPT, IGNORE


def load_teacher(state: State) -> GPT:
    """Opens --teacher, and checks that its ids mean the same text as the data's, and that it has not changed."""
    name, resumed = state.cfg.teacher or "", state.plan.resumed
    saved = loading.load(name)
    if run_of(Path(saved.origin[0]).resolve()) == Path(state.cfg.out_dir).resolve():
        raise UserError(f"this run would move its teacher, {name}, aside; choose another --out_dir")
    state.data.check_tokenizer(saved.tokenizer, name)
    if saved.config.block_size < state.row_length:
        raise UserError(f"the teacher's context is {saved.config.block_size:,} tokens; give that as --block_size")
    state.teacher_fingerprint = precision.fingerprint(saved.weights)
    was = (
        resumed.training.get("teacher")
        if resumed and (resumed.is_restart or state.sources["teacher"] == "saved")
        else None
    )
    if was not in (None, state.teacher_fingerprint):
        raise UserError(f"{name} has changed since it taught this run; to go on with it, pass --resume and --teacher")
    may_overflow = saved.precision == "bfloat16" and not capabilities(saved.config).has_float32_residual
    if state.runtime.dtype == torch.float16 and may_overflow:
        raise UserError(f"{name} was trained in bfloat16, and may overflow in float16; pass --dtype float32")
    dtype = state.runtime.dtype if state.device.type == "cuda" else torch.float32
    model_checks.check_logits(teacher := saved.model(state.device, dtype))
    fused_ops.make_constant(teacher)
    return teacher


def distillation_loss(model: GPT, teacher: GPT, batch: Batch, route: ChunkedLoss) -> tuple[Tensor, Tensor]:
    """The KL divergence from the teacher, summed over the targets. One chunk's logits are in memory at a time."""

    def divergence(hidden: Tensor, targets: Tensor, teachers: Tensor) -> Tensor:
        ours = model.logits(hidden)[..., : route.known_ids].float().log_softmax(-1)
        theirs = teacher.logits(teachers)[..., : route.known_ids].float().log_softmax(-1)
        return ((theirs.exp() * (theirs - ours)).sum(-1) * (targets != IGNORE)).sum()

    hidden, teachers = (each.hidden(batch.inputs, batch.positions) for each in (model, teacher))
    rows = route.plain_rows(route.evaluation_rows)
    return sum_in_chunks(divergence, hidden, batch.targets, rows, model.parameters(), teachers), batch.count()
