"""Turns the scores that --reward names into one reward for each reply, and into the figures that a run logs."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from config import TrainingConfig
from dataset import SPLITS
from gptkiln.corpus.prompts import Prompt, Prompts
from gptkiln.inference import answers
from gptkiln.inference.scorer import Reply, Scorer, Spec, parse_specs
from gptkiln.training.evaluation import means_over_ranks
from gptkiln.training.state import State

SHOWN_REPLIES = 4


def reward_specs(cfg: TrainingConfig) -> list[Spec]:
    return parse_specs(cfg.reward or [], "--reward", has_weights=True)


class Rewards:
    def __init__(self, state: State) -> None:
        self.state = state
        self.tokenizer = state.data.tokenizer
        reply_tokens = state.cfg.reply_tokens or 0
        self.prompts = {split: Prompts(state.data, split, state.block_size, reply_tokens) for split in SPLITS}
        self.scorer = Scorer(reward_specs(state.cfg))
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

    def make_reply(self, prompt: Prompt, ids: list[int]) -> Reply:
        answer = answers.reply_after_thinking(self.tokenizer, prompt.ids, ids)
        choices = prompt.expected.choices if prompt.answers else {}
        reply = Reply(answer, prompt.answers, choices, self.tokenizer.decode(ids), ids)
        if self.scorer.files:  # as in a table, a field that this record lacks is None
            reply.record = dict.fromkeys(self.prompts["train"].columns) | json.loads(prompt.record)
        return reply

    def judge(self, prompts: list[Prompt], all_ids: list[list[int]]) -> tuple[Tensor, dict[str, float]]:
        """Returns each reply's reward, and the means over all ranks that are logged.

        A reward is the weighted sum of those scores that the reply has, or NaN if it has none. A mean leaves NaNs out,
        and is NaN itself if that leaves nothing.
        """
        state = self.state

        def score() -> tuple[list[Reply], dict[str, list[float]]]:
            replies = [self.make_reply(prompt, ids) for prompt, ids in zip(prompts, all_ids, strict=True)]
            return replies, self.scorer.score(replies, max(0, state.progress.step - 1), state.cfg.steps)

        replies, by_name = state.run_users_code(score)
        scores = torch.tensor(list(by_name.values()), dtype=torch.float64)  # (scorers, replies)
        names = [spec.name for spec in self.scorer.specs]
        weights = torch.tensor([spec.weight for spec in self.scorer.specs], dtype=torch.float64)
        rewards = (weights[:, None] * scores).nansum(0)
        rewards[scores.isnan().all(0)] = math.nan

        by_reply = [dict(zip(names, column, strict=True)) for column in scores.T.tolist()]
        self.latest = list(zip(prompts, replies, by_reply, rewards.tolist(), strict=True))

        columns = {"reward": rewards.tolist()} | {f"reward_{name}": values for name, values in by_name.items()}
        columns["reply_length"] = [len(ids) for ids in all_ids]
        columns["reply_cut_off"] = [ids[-1] not in self.stops for ids in all_ids]
        return rewards, means_over_ranks(state, columns)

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
