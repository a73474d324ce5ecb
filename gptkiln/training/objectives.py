"""What training minimises. An objective takes the model and a batch, and returns a summed loss and its count.

DPO and the anchor compare the model with the one that the run began from. The few numbers that they need of it are
computed once, as the run's `references`, so that no second model is ever held.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import UserError
from dataset import Batch
from gptkiln.common.messages import said_if_slow, say
from gptkiln.corpus import chat
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.inference.scoring import at_targets, margins
from gptkiln.training import anchor, grpo, preferences, rehearsal
from gptkiln.training.state import State
from gptkiln.training.teacher import distillation_loss, load_teacher
from gptkiln.weights import lora
from model import GPT, IGNORE

Objective = Callable[[GPT, Batch], tuple[Tensor, Tensor]]


def next_token_loss(model: GPT, batch: Batch, route: ChunkedLoss) -> tuple[Tensor, Tensor]:
    """The loss that `GPT.forward` gives, as a sum, without holding all the logits at once."""
    count = batch.count()
    return route.loss(model, batch) * count, count


def dpo_loss(model: GPT, batch: Batch, route: ChunkedLoss, reference: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Direct preference optimisation (Rafailov et al., arXiv 2305.18290). `reference` has the first model's margins."""
    found, is_here = margins(model, batch, route, len(reference))
    return torch.where(is_here, -F.logsigmoid(beta * (found - reference)), 0).sum(), is_here.sum()


def reward_accuracy(model: GPT, batch: Batch, route: ChunkedLoss, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Counts the pairs in which the chosen reply has gained on the rejected one."""
    found, is_here = margins(model, batch, route, len(reference))
    return (is_here & (found > reference)).sum(), is_here.sum()


def recalled(model: GPT, batch: Batch, route: ChunkedLoss) -> tuple[Tensor, Tensor]:
    """Counts the conversations whose every target is the likeliest token, so that greedy decoding writes them."""
    assert batch.positions is not None
    numbers = (batch.positions == 0).flatten().cumsum(0).view_as(batch.positions) - 1
    misses, owners = at_targets(model, batch, route, lambda x, y, _: (x.argmax(-1) != y).float(), numbers)
    blank = misses.new_zeros(numbers.numel())
    is_here = blank.index_add(0, numbers.flatten(), (batch.targets != IGNORE).flatten().float()) > 0
    return (is_here & (blank.index_add(0, owners, misses) == 0)).sum(), is_here.sum()


def chosen_objective(state: State) -> Objective:
    """The objective that the data and the settings call for."""
    teacher = load_teacher(state) if state.cfg.teacher else None

    def objective(model: GPT, batch: Batch) -> tuple[Tensor, Tensor]:
        cfg, route, references = state.cfg, state.route, state.references
        if batch.advantages is not None:
            total, count = grpo.policy_loss(model, batch, route, cfg.reply_temperature)
        elif teacher and model.training:  # validation keeps the plain loss, so that it compares with other runs'
            total, count = distillation_loss(model, teacher, batch, route)
        elif batch.examples is None:
            total, count = next_token_loss(model, batch, route)
        else:
            total, count = dpo_loss(model, batch, route, references["margins"], cfg.dpo_beta)
        if cfg.anchor and model.training and "anchor rows" in references:
            row = torch.randint(len(references["anchor rows"]), (1,), device=count.device)  # seeded, as dropout is
            anchors = (references[f"anchor {part}"][row] for part in ("rows", "ids", "probs"))
            total = total + count * cfg.anchor * anchor.divergence(model, route, *anchors)
        return total, count

    return objective


def add_anchor(state: State) -> None:
    """Has the model write the questions and answers that anchor it, and those that its drift is measured on."""
    model, data, cfg = state.model, state.data, state.cfg
    manner, prompts, problem = None, [], "the model wrote no new question that fits the context"
    if cfg.anchor:
        say("the model is writing the questions and answers that anchor it; --anchor 0 skips that")
        try:
            template = chat.Template(chat.ready_for_chat(data.tokenizer))
            if cfg.memorize:
                prompts = rehearsal.nearby_prompts(model, template, data, cfg.seed)
            else:
                manner = rehearsal.Manner(template, data, cfg.seed)
                prompts = rehearsal.factual_prompts(model, template, cfg.steps, cfg.seed)
        except UserError as error:  # a vocabulary of characters may lack those of a question
            problem = str(error)
    questions = anchor.general_prompts(data.tokenizer)
    with said_if_slow("the model is answering general questions, to measure later how far it has moved"):
        tokenizer = chat.ready_for_chat(data.tokenizer) if prompts or questions else data.tokenizer
        anchors, general = anchor.answered(model, tokenizer, [prompts, questions], manner)
        # A change of manner is what was asked for, and so is no drift.
        for name, exchanges, with_manner in (("anchor", anchors, True), ("general", general, False)):
            kept = anchor.likeliest_tokens(model, tokenizer, exchanges, with_manner) if exchanges else {}
            state.references |= {f"{name} {part}": tensor for part, tensor in kept.items()}
    if cfg.anchor and not anchors and (cfg.memorize or state.sources["anchor"] != "automatic"):
        raise UserError(f"{problem}; raise --block_size, or pass --anchor 0")
    if not general:
        say("no general question suits this context and tokenizer, so the run cannot measure how its answers change")


def add_references(state: State) -> None:
    """Computes what the objective needs of the model as it is now, unless a resumed run has that already."""
    if state.data.is_pairs:
        preferences.add_margins(state)
    if (start := state.plan.start) and start.tokenizer.chat_template and not state.progress.step:
        with lora.switched_off(state.model):
            add_anchor(state)


class WithObjective(nn.Module):
    """DDP syncs the gradients of what runs inside a module's `forward`, so this makes the objective one."""

    def __init__(self, model: GPT, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.objective(self.model, batch)
