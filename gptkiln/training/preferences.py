"""DPO's reference: the margin that the run's first model gave each pair, computed once so that no second model is held.

A run with a budget of time may never reach most pairs, so it scores only those that it has time to train on. If it is
later given more, the first model is loaded again for the rest.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from config import UserError
from gptkiln.device import runtime
from gptkiln.inference.scoring import margins
from gptkiln.training import restoring
from gptkiln.training.state import State
from gptkiln.weights import loading, precision
from model import GPT

SHARE_OF_TIME = 0.3  # a pair is scored in about a third of the time that it takes to train on


def first_model(state: State) -> GPT:
    """The model that the margins are measured on. That is the present one if none has been measured yet."""
    plan = state.plan
    if not (plan.resumed and "margins" in state.references):
        return state.model
    moved_aside = sorted(Path(state.cfg.out_dir).glob("previous/*/*.pt"), reverse=True)  # by a tune in place
    for name in (plan.origins.get("found_at"), state.cfg.init_from, *moved_aside):
        with contextlib.suppress(UserError, OSError), runtime.without_autocast(state.device):
            start = loading.load(str(name), may_lack=True)
            if precision.fingerprint(start.weights) == plan.origins.get("base"):
                return restoring.starting_model(replace(plan, start=start, adapter=None), state.runtime).eval()
    raise UserError(
        f"this run has not yet scored the pairs that come next, and {state.cfg.init_from} is no longer the model "
        "that it began from.\nPut that model back, or start a new run from this one with --init_from."
    )


def rows_to_evaluate(state: State) -> Iterator[np.ndarray]:
    for split in ("val", "train") if state.cfg.eval_train else ("val",):
        rows, ranks = state.rows(split), state.ranks
        yield from rows.in_batches(
            rows.spread(state.cfg.eval_sequences or 1)[ranks.rank :: ranks.size], state.cfg.batch_size
        )


@torch.no_grad()
def add_margins(state: State) -> None:
    """Scores the pairs that the run will meet. If time ends that first, the run ends where the scored pairs do."""
    cfg, ranks, references, device = state.cfg, state.ranks, state.references, state.device
    pairs, model = sum(map(len, state.data.ends.values())) // 2, cache(lambda: first_model(state))
    if "margins" in references and ("is scored" not in references or state.progress.step >= cfg.steps):
        return  # all of them are scored, or the run has finished
    # On new data the reference is the resumed model, which could not be loaded again later.
    is_timed = state.seconds_left is not None and not (state.plan.resumed and "margins" not in references)
    was_scored = references.get("is scored", torch.zeros(pairs, dtype=torch.bool)).cpu().numpy()
    found, times = torch.zeros(pairs, device=device), torch.zeros(pairs, device=device)

    def score(stacked: np.ndarray) -> None:
        examples = stacked[3]
        if not was_scored[examples[examples % 2 == 1] // 2].all():
            here, is_here = margins(model(), runtime.on_device(stacked, device), state.route, pairs)
            found.add_(here)
            times.add_(is_here)

    rows, per_rank = state.rows("train"), cfg.global_batch // ranks.size
    steps = math.ceil(len(rows) / cfg.global_batch)
    if not is_timed:
        for split in map(state.rows, ("train", "val")):
            mine = split.spread(len(split))[ranks.rank :: ranks.size]
            batches, count = split.in_batches(mine, cfg.batch_size), math.ceil(len(mine) / cfg.batch_size)
            for stacked in tqdm(batches, "scoring the pairs", count, leave=False, disable=None):
                score(stacked)
    else:
        deadline = time.perf_counter() + SHARE_OF_TIME * (state.seconds_left or 0)
        for stacked in rows_to_evaluate(state):
            score(stacked)
        # Two epochs' worth of steps has every row, wherever in an epoch the run stands.
        steps *= 2 if state.progress.sequences % len(rows) else 1
        for step in tqdm(range(steps), "scoring the pairs", leave=False, disable=None):
            first = state.progress.sequences + step * cfg.global_batch + ranks.rank * per_rank
            for at in range(first, first + per_rank, cfg.batch_size):
                score(rows.shuffled(cfg.seed, at, cfg.batch_size))
            if step + 1 < steps and ranks.any(time.perf_counter() > deadline)[0]:
                state.step_limit = state.progress.last_step = state.progress.step + step + 1
                break

    found, times, was = ranks.sum(found), ranks.sum(times), torch.from_numpy(was_scored).to(device)
    references["margins"] = torch.where(was, references.get("margins", found), found / times.clamp(min=1))
    references.pop("is scored", None)
    if is_timed:
        references["is scored"] = was | (times > 0)
