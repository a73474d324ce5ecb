"""The ways of training, one class to a file. base.py says what such a class provides, and `choose` picks one."""

from torch import Tensor

from config import TrainingConfig, UserError
from dataset import Batch
from gptkiln.corpus.load import Data
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.device.interface import LanguageModel
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import SettingsTable
from gptkiln.training.objectives.base import Objective
from gptkiln.training.objectives.distill import Distill
from gptkiln.training.objectives.dpo import DPO
from gptkiln.training.objectives.grpo import GRPO
from gptkiln.training.objectives.memorize import Memorize
from gptkiln.training.objectives.next_token import NextToken
from gptkiln.training.state import LossFunction

__all__ = ["LossFunction", "Objective", "choose", "next_token_loss"]


def choose(table: SettingsTable, data: Data | None, resumed: Resumed | None) -> type[Objective]:
    """Returns the way of training that the flags and the data ask for."""
    cfg = table.cfg
    is_pairs = bool(data and data.is_pairs)
    refuse_conflicts(cfg, is_pairs, resumed)
    if cfg.reward:
        return GRPO
    if is_pairs:
        return DPO
    if cfg.teacher:
        return Distill
    if cfg.memorize:
        return Memorize
    return NextToken


def refuse_conflicts(cfg: TrainingConfig, is_pairs: bool, resumed: Resumed | None) -> None:
    """Only one way of training is used, so a flag for another would be ignored."""
    ways = {"--reward": cfg.reward, "--teacher": cfg.teacher, "--memorize": cfg.memorize, "preference pairs": is_pairs}
    asked = [name for name, value in ways.items() if value]
    if len(asked) > 1:
        raise UserError(f"{asked[0]} and {asked[1]} ask for different ways of training; leave one out")
    if cfg.dpo_beta != TrainingConfig.dpo_beta and not is_pairs:
        raise UserError("--dpo_beta is for preference pairs, and this data has none; leave it out")
    for name in ("reward", "memorize"):
        if resumed and bool(getattr(cfg, name)) != bool(resumed.settings[name]):
            raise UserError(f"a run has --{name} throughout or not at all; start a new one with --init_from")


def next_token_loss(model: LanguageModel, batch: Batch, route: ChunkedLoss) -> tuple[Tensor, Tensor]:
    """For a loss function of your own: the model's summed loss, computed in chunks. `route` is `state.route`."""
    count = batch.count()
    return route.loss(model, batch) * count, count
