"""Gives a large embedding a sparse gradient, so that a step's cost does not grow with the embedding's size.

This applies to the tables that optim.py updates with RMSprop, which makes the same update from either kind of gradient.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from config import TrainingConfig
from gptkiln.device import runtime
from gptkiln.device.interface import LanguageModel
from optim import Optimizer

ROWS_PER_TOKEN = 4  # a token looks up two rows, and the optimizer makes one copy of their gradients


def rmsprop_tables(optimizer: torch.optim.Optimizer) -> set[Tensor]:
    groups = optimizer.param_groups if isinstance(optimizer, Optimizer) else []
    return {p for group in groups if group["rule"] == "rmsprop" for p in group["params"]}


def gradient_rows(table: Tensor, cfg: TrainingConfig, block_size: int) -> int:
    """Returns the rows of memory that a table's gradient takes. That is all of them, unless it can be sparse."""
    # NCCL cannot average sparse gradients, and MPS lacks operations on them.
    if (dist.is_available() and dist.is_initialized()) or runtime.device_for(cfg.device) == "mps":
        return len(table)
    if cfg.target_batch is None:  # the planner has not chosen the batch yet
        return len(table)
    return min(len(table), ROWS_PER_TOKEN * cfg.target_batch * block_size)


def turn_on(model: LanguageModel, optimizer: torch.optim.Optimizer, cfg: TrainingConfig) -> None:
    """Makes each table's gradient sparse if it is then smaller."""
    tables = rmsprop_tables(optimizer)
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight in tables:
            module.sparse = gradient_rows(module.weight, cfg, model.config.block_size) < module.num_embeddings
