"""What training minimises. An objective takes the model and a batch, and returns a summed loss and its count.

DPO and the anchor compare the model with the one that the run began from. The few numbers that they need of it are
computed once, as the run's `references`, so that no second model is ever held.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import UserError
from dataset import SPLITS, Batch
from gptkiln.common.messages import say
from gptkiln.corpus import chat
from gptkiln.device.chunks import Route
from gptkiln.inference.scoring import at_targets, margins, split_margins
from gptkiln.training.anchor import base_answers, divergence, general_answers, nearby_prompts
from gptkiln.training.state import State
from model import GPT, IGNORE

Objective = Callable[[GPT, Batch], tuple[Tensor, Tensor]]


def next_token_loss(model: GPT, batch: Batch, route: Route) -> tuple[Tensor, Tensor]:
    """The loss that `GPT.forward` gives, as a sum, without holding all the logits at once."""
    count = batch.count()
    return route.loss(model, batch) * count, count


def dpo_loss(model: GPT, batch: Batch, route: Route, reference: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Direct preference optimisation (Rafailov et al., arXiv 2305.18290). `reference` has the first model's margins."""
    found, is_here = margins(model, batch, route, len(reference))
    return torch.where(is_here, -F.logsigmoid(beta * (found - reference)), 0).sum(), is_here.sum()


def reward_accuracy(model: GPT, batch: Batch, route: Route, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Counts the pairs in which the chosen reply has gained on the rejected one."""
    found, is_here = margins(model, batch, route, len(reference))
    return (is_here & (found > reference)).sum(), is_here.sum()


def recalled(model: GPT, batch: Batch, route: Route) -> tuple[Tensor, Tensor]:
    """Counts the conversations whose every target is the likeliest token, so that greedy decoding writes them."""
    assert batch.positions is not None
    numbers = (batch.positions == 0).flatten().cumsum(0).view_as(batch.positions) - 1
    misses, owners = at_targets(model, batch, route, lambda x, y, _: (x.argmax(-1) != y).float(), numbers)
    blank = misses.new_zeros(numbers.numel())
    is_here = blank.index_add(0, numbers.flatten(), (batch.targets != IGNORE).flatten().float()) > 0
    return (is_here & (blank.index_add(0, owners, misses) == 0)).sum(), is_here.sum()


def chosen_objective(state: State) -> Objective:
    """The objective that the data and the settings call for."""

    def objective(model: GPT, batch: Batch) -> tuple[Tensor, Tensor]:
        cfg, route, references = state.cfg, state.route, state.references
        if batch.examples is None:
            total, count = next_token_loss(model, batch, route)
        else:
            total, count = dpo_loss(model, batch, route, references["margins"], cfg.dpo_beta)
        if cfg.anchor and model.training:
            row = torch.randint(len(references["anchor rows"]), (1,), device=count.device)  # seeded, as dropout is
            anchors = (references[f"anchor {part}"][row] for part in ("rows", "ids", "probs"))
            total = total + count * cfg.anchor * divergence(model, route, *anchors)
        return total, count

    return objective


def add_references(state: State) -> None:
    """Computes what the objective needs of the model as it is now, unless a resumed run has that already."""
    references, model, data, cfg = state.references, state.model, state.data, state.cfg
    if data.is_pairs and "margins" not in references:
        train, val = (split_margins(model, state.rows(x), cfg.batch_size, state.route, state.ranks) for x in SPLITS)
        references["margins"] = train + val
    if cfg.anchor and "anchor rows" not in references:
        say("the model is writing the questions and answers that anchor it")
        template = chat.Template(chat.ready_for_chat(data.tokenizer))
        references |= base_answers(model, template, nearby_prompts(model, template, data, cfg.seed), "anchor")
        if "anchor rows" not in references:
            raise UserError(
                "the model wrote no new question that fits the context; raise --block_size, or pass --anchor 0"
            )
    if (start := state.plan.start) and start.tokenizer.chat_template and not state.progress.step:
        references |= general_answers(model, data.tokenizer)


class WithObjective(nn.Module):
    """DDP syncs the gradients of what runs inside a module's `forward`, so this makes the objective one."""

    def __init__(self, model: GPT, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.objective(self.model, batch)
