"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290), on pairs of a chosen and a rejected reply.

A pair's margin is the log-probability of its chosen reply less that of its rejected one. DPO compares each margin with
the reference model's, which is the model that the run began from. Those are computed once, before training, so that no
second model stays in memory.

A run with a budget of time may never reach most pairs, so it scores only those that it has time to train on. If it is
later given more time, the reference model is loaded again for the rest.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from config import UserError
from dataset import SPLITS, Batch
from gptkiln.device import runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.inference.scoring import margins
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import OPEN, Table
from gptkiln.training import evaluation, restoring
from gptkiln.training.objectives.base import Objective, require_model
from gptkiln.training.trackers import Row
from gptkiln.weights import loading, precision

DEFAULTS = dict(learning_rate=5e-6, dropout=0.0)
DEFAULTS_WITH_LORA = DEFAULTS | dict(learning_rate=1e-4)
SHARE_OF_TIME = 0.3  # of --train_minutes. A pair is scored in about a third of the time that it takes to train on.
Score = Callable[[np.ndarray], None]  # computes the reference margins of the pairs in a batch


class DPO(Objective):
    """`tensors` has the reference's "margins" and, in a timed run, whether each pair "is scored" yet."""

    @classmethod
    def configure(cls, table: Table, plan: Plan) -> None:
        require_model(plan, "preference data")
        super().configure(table, plan)
        table.fill("for DPO", (*OPEN, "preset"), **DEFAULTS_WITH_LORA if table.cfg.lora_rank else DEFAULTS)
        config = table.model_config
        if config.dropout or config.attention_drop_rate or config.token_noise:
            raise UserError("DPO compares the model with itself, so leave out --dropout and --token_noise")

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        reference = self.tensors["margins"]
        margin, is_in_batch = margins(model, batch, self.state.route, len(reference))
        losses = -F.logsigmoid(self.state.cfg.dpo_beta * (margin - reference))
        return torch.where(is_in_batch, losses, 0).sum(), is_in_batch.sum()

    def accuracy(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Counts the pairs in which the chosen reply has gained on the rejected one."""
        reference = self.tensors["margins"]
        margin, is_in_batch = margins(model, batch, self.state.route, len(reference))
        return (is_in_batch & (margin > reference)).sum(), is_in_batch.sum()

    def validate(self) -> Row:
        accuracy = evaluation.mean_of(self.accuracy, self.state, self.state.rows("val"))
        return super().validate() | {"val_reward_accuracy": accuracy}

    def summary(self, best: Row) -> list[str]:
        if "val_reward_accuracy" not in best:
            return []
        return [f"the chosen reply has gained in {best['val_reward_accuracy']:.0%} of the validation pairs"]

    def scores_changed(self, resumed: Resumed) -> bool:
        return resumed.settings["dpo_beta"] != self.state.cfg.dpo_beta

    @cached_property
    def reference_model(self) -> LanguageModel:
        """The model as it is now if no margin has been computed yet, or else the one that the run began from."""
        state = self.state
        if "margins" not in self.tensors:
            return state.model
        moved_aside = sorted(Path(state.cfg.out_dir).glob("previous/*/*.pt"), reverse=True)  # by a tune in place
        for name in (state.plan.origins.get("found_at"), state.cfg.init_from, *moved_aside):
            with contextlib.suppress(UserError, OSError), runtime.without_autocast(state.device):
                start = loading.load(str(name), may_lack=True)
                if precision.fingerprint(start.weights) == state.plan.origins.get("base"):
                    plan = replace(state.plan, start=start, adapter=None)
                    return restoring.starting_model(plan, state.runtime).eval()
        raise UserError(
            f"this run has not yet scored the pairs that come next, and {state.cfg.init_from} is no longer the model "
            "that it began from.\nPut that model back, or start a new run from this one with --init_from."
        )

    @torch.no_grad()
    def prepare(self) -> None:
        """Computes the reference margins of the pairs that the run will reach."""
        state = self.state
        tensors = self.tensors
        if "margins" in tensors and ("is scored" not in tensors or state.progress.step >= state.cfg.steps):
            return  # all of them are scored, or the run has finished
        pairs = sum(map(len, state.data.ends.values())) // 2
        was_scored = tensors.get("is scored", torch.zeros(pairs, dtype=torch.bool)).cpu()
        sums = torch.zeros(pairs, device=state.device)
        counts = torch.zeros(pairs, device=state.device)

        def score(stacked: np.ndarray) -> None:
            examples = stacked[3]
            if not was_scored[examples[examples % 2 == 1] // 2].all():
                batch = runtime.on_device(stacked, state.device)
                margin, is_in_batch = margins(self.reference_model, batch, state.route, pairs)
                sums.add_(margin)
                counts.add_(is_in_batch)

        # A resumed run on new data has itself as the reference, which could not be loaded again later.
        is_timed = state.seconds_left is not None and not (state.plan.resumed and "margins" not in tensors)
        if is_timed:
            self.score_in_time(score)
        else:
            self.score_all(score)
        vars(self).pop("reference_model", None)  # which frees its memory

        new = state.ranks.sum(sums) / state.ranks.sum(counts).clamp(min=1)
        was_scored = was_scored.to(state.device)
        tensors["margins"] = torch.where(was_scored, tensors.get("margins", new), new)
        tensors.pop("is scored", None)
        if is_timed:
            tensors["is scored"] = was_scored | (counts > 0)

    def score_all(self, score: Score) -> None:
        ranks = self.state.ranks
        batch_size = self.state.cfg.batch_size
        for rows in map(self.state.rows, SPLITS):
            mine = rows.spread(len(rows))[ranks.rank :: ranks.size]
            batches = rows.in_batches(mine, batch_size)
            count = math.ceil(len(mine) / batch_size)
            for stacked in tqdm(batches, "scoring the pairs", count, leave=False, disable=None):
                score(stacked)

    def score_in_time(self, score: Score) -> None:
        """Scores the pairs in the order of training. If time runs out, the run will end where the scored pairs do."""
        state = self.state
        cfg = state.cfg
        deadline = time.perf_counter() + SHARE_OF_TIME * (state.seconds_left or 0)
        for split in ("val", "train") if cfg.eval_train else ("val",):
            for stacked in evaluation.fixed_batches(state, state.rows(split)):
                score(stacked)

        rows = state.rows("train")
        per_rank = cfg.global_batch // state.ranks.size
        steps = math.ceil(len(rows) / cfg.global_batch)
        if state.progress.sequences % len(rows):  # from the middle of an epoch, it takes two to meet every pair
            steps *= 2
        for step in tqdm(range(steps), "scoring the pairs", leave=False, disable=None):
            first = state.progress.sequences + step * cfg.global_batch + state.ranks.rank * per_rank
            for position in range(first, first + per_rank, cfg.batch_size):
                score(rows.shuffled(cfg.seed, position, cfg.batch_size))
            if step + 1 < steps and state.ranks.any(time.perf_counter() > deadline)[0]:
                self.last_possible_step = state.progress.step + step + 1
                state.progress.last_step = self.last_possible_step
                return
