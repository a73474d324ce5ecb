"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290), on pairs of a chosen and a rejected reply.

A preference pair's "margin" is the log-probability of its chosen reply minus that of its rejected reply. DPO compares
each margin with the margin under the reference model, which is the model that the run began from. To "score" a pair is
to compute that reference margin. The pairs are scored before training, so that no second model stays in memory.

A run with --train_minutes may never reach most pairs, so it scores only the pairs that it has time to train on. If the
run is later resumed with more time, the reference model is loaded again to score the remaining pairs.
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
from gptkiln.planning.table import OPEN, SettingsTable
from gptkiln.training import evaluation, restoring
from gptkiln.training.objectives.base import Objective, require_model
from gptkiln.training.trackers import LogRow
from gptkiln.weights import loading, precision

DEFAULTS = dict(learning_rate=5e-6, dropout=0.0)
DEFAULTS_WITH_LORA = DEFAULTS | dict(learning_rate=1e-4)
# The fraction of --train_minutes that scoring may take. Scoring a pair takes about a third as long as training on it.
SHARE_OF_TIME = 0.3
Score = Callable[[np.ndarray], None]  # computes the reference margins of the pairs in a batch


class DPO(Objective):
    """Trains on preference pairs.

    `tensors["margins"]` has each pair's reference margin. Under --train_minutes, `tensors["is scored"]` says for each
    pair whether that margin has been computed yet.
    """

    @classmethod
    def configure(cls, table: SettingsTable, plan: Plan) -> None:
        require_model(plan, "preference data")
        super().configure(table, plan)
        overridable_sources = (*OPEN, "preset")  # defaults, automatic values and presets, but not the user's own
        table.fill("for DPO", overridable_sources, **DEFAULTS_WITH_LORA if table.cfg.lora_rank else DEFAULTS)
        config = table.model_config
        if config.dropout or config.attention_drop_rate or config.token_noise:
            raise UserError("DPO compares the model with itself, so leave out --dropout and --token_noise")

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        ref_margins = self.tensors["margins"]
        chunked_loss = self.state.route  # a ChunkedLoss: it computes the logits of a few tokens at a time
        margin, is_in_batch = margins(model, batch, chunked_loss, len(ref_margins))
        # These tensors have an entry for every pair in the dataset, and `is_in_batch` selects this batch's pairs.
        losses = -F.logsigmoid(self.state.cfg.dpo_beta * (margin - ref_margins))
        return torch.where(is_in_batch, losses, 0).sum(), is_in_batch.sum()

    def accuracy(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the number of pairs whose margin exceeds the reference margin, and the batch's number of pairs."""
        ref_margins = self.tensors["margins"]
        chunked_loss = self.state.route  # a ChunkedLoss: it computes the logits of a few tokens at a time
        margin, is_in_batch = margins(model, batch, chunked_loss, len(ref_margins))
        return (is_in_batch & (margin > ref_margins)).sum(), is_in_batch.sum()

    def validate(self) -> LogRow:
        accuracy = evaluation.mean_of(self.accuracy, self.state, self.state.sequences("val"))
        return super().validate() | {"val_reward_accuracy": accuracy}

    def summary(self, best: LogRow) -> list[str]:
        if "val_reward_accuracy" not in best:
            return []
        return [f"the chosen reply has gained in {best['val_reward_accuracy']:.0%} of the validation pairs"]

    def scores_changed(self, resumed: Resumed) -> bool:
        return resumed.settings["dpo_beta"] != self.state.cfg.dpo_beta

    @cached_property
    def reference_model(self) -> LanguageModel:
        """The model that the run began from: the current model before any training, or else loaded from disk again."""
        state = self.state
        if "margins" not in self.tensors:
            return state.model
        # If the base model was in this run's own out_dir, it was moved into previous/ when the run began.
        moved_aside = sorted(Path(state.cfg.out_dir).glob("previous/*/*.pt"), reverse=True)
        # `origins` has the base model's path ("found_at") and the hash of its weights ("base").
        for name in (state.plan.origins.get("found_at"), state.cfg.init_from, *moved_aside):
            with contextlib.suppress(UserError, OSError), runtime.without_autocast(state.device):
                candidate = loading.load(str(name), allow_missing=True)
                if precision.fingerprint(candidate.weights) == state.plan.origins.get("base"):
                    plan = replace(state.plan, checkpoint=candidate, adapter=None)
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
            return  # every pair is scored already, or the run has finished
        pair_count = sum(map(len, state.data.ends.values())) // 2  # `ends` has one entry per reply, in each split
        was_scored = tensors.get("is scored", torch.zeros(pair_count, dtype=torch.bool)).cpu()
        sums = torch.zeros(pair_count, device=state.device)
        counts = torch.zeros(pair_count, device=state.device)

        def score(arrays: np.ndarray) -> None:
            # For each token, the index of its reply: 2n for pair n's chosen reply, and 2n + 1 for its rejected reply.
            reply_indices = arrays[3]
            pair_indices = reply_indices[reply_indices % 2 == 1] // 2
            if not was_scored[pair_indices].all():
                batch = runtime.on_device(arrays, state.device)
                margin, is_in_batch = margins(self.reference_model, batch, state.route, pair_count)
                sums.add_(margin)
                counts.add_(is_in_batch)

        # A run that is resumed on new data uses its current weights as the reference model. Those weights cannot be
        # loaded again later, so such a run scores every pair now, even if it has a time budget.
        is_timed = state.seconds_left is not None and not (state.plan.resumed and "margins" not in tensors)
        if is_timed:
            self.score_within_time_budget(score)
        else:
            self.score_all(score)
        vars(self).pop("reference_model", None)  # clears the cached property, to free the model's memory

        new_margins = state.ranks.sum(sums) / state.ranks.sum(counts).clamp(min=1)
        was_scored = was_scored.to(state.device)
        tensors["margins"] = torch.where(was_scored, tensors.get("margins", new_margins), new_margins)
        tensors.pop("is scored", None)
        if is_timed:
            tensors["is scored"] = was_scored | (counts > 0)

    def score_all(self, score: Score) -> None:
        """Scores every pair of both splits, dividing the sequences among the ranks."""
        ranks = self.state.ranks
        batch_size = self.state.cfg.batch_size
        for sequences in map(self.state.sequences, SPLITS):
            all_indices = sequences.evenly_spaced(
                len(sequences)
            )  # as many evenly spaced indices as there are sequences
            this_rank_indices = all_indices[ranks.rank :: ranks.size]
            batches = sequences.in_batches(this_rank_indices, batch_size)
            batch_count = math.ceil(len(this_rank_indices) / batch_size)
            for arrays in tqdm(batches, "scoring the pairs", batch_count, leave=False, disable=None):
                score(arrays)

    def score_within_time_budget(self, score: Score) -> None:
        """Scores the pairs in training order. If time runs out, the run is shortened to the steps that were scored."""
        state = self.state
        cfg = state.cfg
        deadline = time.perf_counter() + SHARE_OF_TIME * (state.seconds_left or 0)
        for split in ("val", "train") if cfg.eval_train else ("val",):
            for arrays in evaluation.fixed_batches(state, state.sequences(split)):
                score(arrays)

        sequences = state.sequences("train")
        per_rank = cfg.global_batch // state.ranks.size
        steps = math.ceil(len(sequences) / cfg.global_batch)
        # Each epoch has its own order. Starting mid-epoch, it takes up to two epochs' steps to see every pair.
        if state.progress.sequences % len(sequences):
            steps *= 2
        for step in tqdm(range(steps), "scoring the pairs", leave=False, disable=None):
            first = state.progress.sequences + step * cfg.global_batch + state.ranks.rank * per_rank
            for position in range(first, first + per_rank, cfg.batch_size):
                score(sequences.shuffled(cfg.seed, position, cfg.batch_size))
            if step + 1 < steps and state.ranks.any(time.perf_counter() > deadline)[0]:
                self.last_possible_step = state.progress.step + step + 1
                state.progress.last_step = self.last_possible_step
                return
