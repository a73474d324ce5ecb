"""Turns the scores that --reward names into one reward for each reply, and into the figures that a run logs."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import TrainingConfig, UserError
from dataset import SPLITS
from gptkiln.common.messages import MISTAKE, STOPPED
from gptkiln.corpus.load import Data
from gptkiln.corpus.prompts import Prompt, Prompts
from gptkiln.device.distributed import Ranks
from gptkiln.inference import answers
from gptkiln.inference.scorer import Reply, Scorer, Spec, parse_specs
from gptkiln.inference.user_functions import ScoringFailed

SHOWN_REPLIES = 4


class RewardFailed(ScoringFailed):
    """Raised on every rank at once. The run is then saved, so that it can go on once the function is fixed."""


def reward_specs(cfg: TrainingConfig) -> list[Spec]:
    return parse_specs(cfg.reward or [], "--reward", has_weights=True)


class Rewards:
    def __init__(self, cfg: TrainingConfig, data: Data, context: int, ranks: Ranks) -> None:
        self.cfg = cfg
        self.tokenizer = data.tokenizer
        self.ranks = ranks
        self.prompts = {split: Prompts(data, split, context, cfg.reply_tokens or 0) for split in SPLITS}
        self.scorer = Scorer(reward_specs(cfg))
        self.stops = self.stop_tokens()

        # What this rank scored last: each reply with its prompt, its scores by name, and its reward
        self.latest: list[tuple[Prompt, Reply, dict[str, float], float]] = []

    def stop_tokens(self) -> set[int]:
        """Without a chat template, a reply ends with its line if it is compared with answers of one line each."""
        stops = set(self.tokenizer.stops)
        if self.tokenizer.chat_template or all(spec.file for spec in self.scorer.specs):
            return stops
        prompts = self.prompts["train"]
        if any("\n" in answer.strip() for index in range(len(prompts)) for answer in prompts[index].answers):
            return stops
        return stops | {i for i, token in enumerate(self.tokenizer.tokens) if b"\n" in token}

    @property
    def hashes(self) -> dict[str, str]:
        return self.scorer.hashes

    def keep_sources(self, folder: Path) -> None:
        self.scorer.keep_sources(folder)

    def make_reply(self, prompt: Prompt, ids: list[int]) -> Reply:
        answer = answers.reply_after_thinking(self.tokenizer, prompt.ids, ids)
        choices = prompt.expected.choices if prompt.answers else {}
        reply = Reply(answer, prompt.answers, choices, self.tokenizer.decode(ids), ids)
        if self.scorer.files:  # as in a table, a field that this record lacks is None
            reply.record = dict.fromkeys(self.prompts["train"].columns) | json.loads(prompt.record)
        return reply

    def score_on_all_ranks(
        self, prompts: list[Prompt], all_ids: list[list[int]], step: int
    ) -> tuple[list[Reply], Tensor]:
        """Returns this rank's replies, and their (scorers, replies) scores. If any rank fails, every rank raises."""
        failure = None
        try:
            replies = [self.make_reply(prompt, ids) for prompt, ids in zip(prompts, all_ids, strict=True)]
            scores = self.scorer.score(replies, global_step=max(0, step - 1), max_steps=self.cfg.steps)
        except UserError as error:
            failure = error

        has_failed, is_stopped = self.ranks.any(bool(failure), bool(failure and failure.status == STOPPED))
        if has_failed:
            raise RewardFailed(str(failure or "scoring ended on another rank"), STOPPED if is_stopped else MISTAKE)
        return replies, torch.tensor(list(scores.values()), dtype=torch.float64)

    def judge(self, prompts: list[Prompt], all_ids: list[list[int]], step: int) -> tuple[Tensor, dict[str, float]]:
        """Returns each reply's reward, and the means over all ranks that are logged.

        A reward is the weighted sum of those scores that the reply has, or NaN if it has none. A mean leaves NaNs out,
        and is NaN itself if that leaves nothing.
        """
        replies, scores = self.score_on_all_ranks(prompts, all_ids, step)
        names = [spec.name for spec in self.scorer.specs]
        weights = torch.tensor([spec.weight for spec in self.scorer.specs], dtype=torch.float64)
        rewards = (weights[:, None] * scores).nansum(0)
        rewards[scores.isnan().all(0)] = math.nan

        by_reply = [dict(zip(names, column, strict=True)) for column in scores.T.tolist()]
        self.latest = list(zip(prompts, replies, by_reply, rewards.tolist(), strict=True))

        columns = {"reward": rewards}
        columns |= {f"reward_{name}": row for name, row in zip(names, scores, strict=True)}
        columns["reply_length"] = torch.tensor([len(ids) for ids in all_ids], dtype=torch.float64)
        columns["reply_cut_off"] = torch.tensor([ids[-1] not in self.stops for ids in all_ids], dtype=torch.float64)
        table = torch.stack(list(columns.values()))
        sums, counts = self.ranks.sum(torch.stack([table.nansum(1), table.isfinite().sum(1).double()]))
        return rewards, dict(zip(columns, (sums / counts).tolist(), strict=True))

    @property
    def examples(self) -> str:
        """A few of the replies that were scored last, one to a line."""
        lines = []
        for prompt, reply, _, reward in self.latest[:SHOWN_REPLIES]:
            lines.append(f"{prompt.question(self.tokenizer)!r:.200} -> {reply.text!r}: {reward:g}")
        return "\n".join(lines)

    def latest_records(self, count: int) -> list[dict[str, Any]]:
        """Returns the first `count` of the replies that were scored last, as records for a JSONL file."""
        records = []
        for prompt, reply, scores, reward in self.latest[:count]:
            figures = {"reward": reward} | {f"reward_{name}": score for name, score in scores.items()}
            record = {
                "prompt": reply.record.get("prompt") or prompt.question(self.tokenizer),
                "expected": reply.accepted[0] if reply.accepted else None,
                "reply": reply.text,
                "cut_off": reply.ids[-1] not in self.stops,
            }
            records.append(record | {name: None if math.isnan(value) else value for name, value in figures.items()})
        return records
