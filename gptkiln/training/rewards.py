"""Scores generated replies with the functions that --reward names, and combines the scores into rewards for GRPO."""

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

SHOWN_REPLIES = 4  # in the text sample that is logged at each evaluation


def reward_specs(cfg: TrainingConfig) -> list[Spec]:
    """Parses --reward into one Spec per reward function: its name, its weight, and its file unless it is built in."""
    return parse_specs(cfg.reward or [], "--reward", has_weights=True)


class Rewards:
    """Holds a GRPO run's prompts and reward functions, scores replies, and keeps the latest replies for the logs."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.tokenizer = state.data.tokenizer
        reply_tokens = state.cfg.reply_tokens or 0
        self.prompts = {split: Prompts(state.data, split, state.block_size, reply_tokens) for split in SPLITS}
        self.scorer = Scorer(reward_specs(state.cfg))
        self.stops = self.stop_tokens()

        # The replies that this rank scored most recently, as (prompt, reply, score by reward function, total reward)
        self.latest: list[tuple[Prompt, Reply, dict[str, float], float]] = []

    def stop_tokens(self) -> set[int]:
        """Returns the ids of the tokens that end a reply.

        A model without a chat template may never generate an end token. So a newline also ends its reply, provided that
        a built-in reward compares the reply with an expected answer, and every expected answer is a single line.
        """
        stops = set(self.tokenizer.stops)
        if self.tokenizer.chat_template or all(spec.file for spec in self.scorer.specs):
            return stops
        prompts = self.prompts["train"]
        if any("\n" in answer.strip() for index in range(len(prompts)) for answer in prompts[index].answers):
            return stops
        return stops | {i for i, token in enumerate(self.tokenizer.tokens) if b"\n" in token}

    def make_reply(self, prompt: Prompt, ids: list[int]) -> Reply:
        """Decodes generated ids into a Reply, which also holds all that the reward functions need from the prompt."""
        answer = answers.reply_after_thinking(self.tokenizer, prompt.ids, ids)
        choices = prompt.expected.choices if prompt.answers else {}  # the options of a multiple-choice question
        reply = Reply(answer, prompt.answers, choices, self.tokenizer.decode(ids), ids)
        # The user's reward functions also get the prompt's record from the dataset, with None for any missing column.
        if self.scorer.files:
            reply.record = dict.fromkeys(self.prompts["train"].columns) | json.loads(prompt.record)
        return reply

    def score(self, prompts: list[Prompt], reply_ids: list[list[int]]) -> tuple[Tensor, dict[str, float]]:
        """Scores the replies. Returns each reply's reward, and the metrics to log, which are means over all ranks.

        A reward function may give a reply no score, which becomes NaN. A reply's reward is the weighted sum of its
        other scores, or NaN if all its scores are NaN. Each logged mean ignores NaNs, and is NaN only if every value
        is.
        """
        state = self.state

        def call_functions() -> tuple[list[Reply], dict[str, list[float]]]:
            replies = [self.make_reply(prompt, ids) for prompt, ids in zip(prompts, reply_ids, strict=True)]
            return replies, self.scorer.score(replies, max(0, state.progress.step - 1), state.cfg.steps)

        replies, scores_by_function = state.run_users_code(call_functions)
        # The shape of `scores` is (reward functions, replies).
        scores = torch.tensor(list(scores_by_function.values()), dtype=torch.float64)
        names = [spec.name for spec in self.scorer.specs]
        weights = torch.tensor([spec.weight for spec in self.scorer.specs], dtype=torch.float64)
        rewards = (weights[:, None] * scores).nansum(0)
        rewards[scores.isnan().all(0)] = math.nan

        scores_by_reply = [dict(zip(names, column, strict=True)) for column in scores.T.tolist()]
        self.latest = list(zip(prompts, replies, scores_by_reply, rewards.tolist(), strict=True))

        columns = {"reward": rewards.tolist()} | {
            f"reward_{name}": values for name, values in scores_by_function.items()
        }
        columns["reply_length"] = [len(ids) for ids in reply_ids]
        columns["reply_cut_off"] = [ids[-1] not in self.stops for ids in reply_ids]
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
            rewards = {"reward": reward} | {f"reward_{name}": score for name, score in scores.items()}
            record = {
                "prompt": reply.record.get("prompt") or prompt.question(self.tokenizer),
                "expected": reply.accepted[0] if reply.accepted else None,
                "reply": reply.text,
                "cut_off": reply.ids[-1] not in self.stops,
            }
            records.append(record | {name: None if math.isnan(value) else value for name, value in rewards.items()})
        return records
