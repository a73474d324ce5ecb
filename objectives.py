"""What training minimises. An objective takes the model and a batch, and returns a summed loss and its count.

train.py chooses one in `make_objective`. The loss of each token is the model's own: see `GPT.token_losses`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import stock
from dataset import Batch
from model import GPT
from ops import sum_in_chunks, targets_first

Objective = Callable[[GPT, Batch], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Route:
    """How the head and the loss are run. state.py chooses it for the model and the device; the result is the same."""

    rows: int = 0  # tokens whose logits are in memory at a time; 0 means all
    evaluation_rows: int = 0  # the same for evaluation, which is eager even if training is compiled
    kernel: Callable[..., Tensor] | None = None  # stands in for an unedited head and loss
    most_targets: int | None = None  # in any row, where that lets the head skip the other tokens
    known_ids: int | None = None  # the rest are padding, and get no probability in evaluation


def has_stock_head(model: GPT) -> bool:
    return stock.is_unedited(model.logits, model.token_losses, type(model).head_and_loss, model.forward)


def next_token_loss(model: GPT, batch: Batch, route: Route) -> tuple[Tensor, Tensor]:
    """The loss that `GPT.forward` gives, as a sum, without holding all the logits at once."""
    rows, known_ids = (route.rows, None) if model.training else (route.evaluation_rows, route.known_ids)
    count = batch.count()
    if not stock.is_unedited(model.forward):  # then only `forward` knows the loss
        _, mean = model(batch.inputs, batch.targets, vocab_size=known_ids, positions=batch.positions)
        return mean * count, count

    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        return model.head_and_loss(hidden, targets, known_ids)[1]

    hidden, targets = model.hidden(batch.inputs, batch.positions), batch.targets
    if route.most_targets:
        hidden, targets = targets_first(hidden, targets, route.most_targets)
    if not rows:
        return loss_of(hidden, targets), count
    if route.kernel:
        return route.kernel(hidden, model.head_weight, targets, rows, known_ids), count
    return sum_in_chunks(loss_of, hidden, targets, rows, model.parameters()), count


class WithObjective(nn.Module):
    """DDP syncs the gradients of what runs inside a module's `forward`, so this makes the objective one."""

    def __init__(self, model: GPT, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Any, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        if isinstance(batch, Batch):
            return self.objective(self.model, batch)
        return self.model(batch, *more, **named)  # older programs call it as they would the model
