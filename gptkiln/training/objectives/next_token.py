"""The default objective: predict each next token of a text, or of the assistant's replies in conversations."""

from torch import Tensor

from dataset import Batch
from gptkiln.device.interface import LanguageModel
from gptkiln.training.objectives.base import Objective


class NextToken(Objective):
    """Trains with the cross-entropy that train.py's `next_token_loss` computes."""

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.next_token_loss(model, batch)
