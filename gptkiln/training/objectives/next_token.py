"""The usual way of training, on text or on the replies of conversations: predict each next token."""

from torch import Tensor

from dataset import Batch
from gptkiln.device.interface import LanguageModel
from gptkiln.training.objectives.base import Objective


class NextToken(Objective):
    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.next_token_loss(model, batch)
