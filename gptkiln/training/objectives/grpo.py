"""Reinforcement learning from a reward, by GRPO (Shao et al., arXiv 2402.03300).

Each step samples a group of replies to each prompt of a batch, and scores the replies. A reply's advantage is how far
its reward lies from the mean of its group, in standard deviations. The update raises each token's log-probability in
proportion to its reply's advantage, averaged over the tokens of all the replies. Each batch is used for only one
update, so there is no probability ratio to clip. There is no KL penalty, and so no reference model.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dataset
from config import TrainingConfig, UserError
from dataset import SPLITS, Batch
from gptkiln.common import storage
from gptkiln.common.messages import say
from gptkiln.common.options import Sampling
from gptkiln.corpus.load import Data
from gptkiln.corpus.prompts import Prompt, Prompts
from gptkiln.device import runtime, shipped
from gptkiln.device.interface import LanguageModel, capabilities
from gptkiln.inference import generate, scorer, scoring
from gptkiln.inference.kept_decoders import KeptDecoders
from gptkiln.planning import fitting, request
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import OPEN, SettingsTable
from gptkiln.training.logged import log
from gptkiln.training.objectives.base import Objective
from gptkiln.training.rewards import Rewards, reward_specs
from gptkiln.training.state import LossFunction, State, StepFailed
from gptkiln.training.trackers import LogRow
from model import IGNORE

DEFAULTS = dict(learning_rate=1e-5, weight_decay=0.0, schedule="wsd")
DEFAULTS_WITH_LORA = DEFAULTS | dict(learning_rate=2e-4)
# A model that uses Muon was pretrained with this project and is small, so a step can afford more prompts.
DEFAULTS_WITH_MUON = DEFAULTS | dict(learning_rate=1e-4, batch_size=64)
DEFAULT_STEPS = 1000
DEFAULT_REPLY_TOKENS = 256  # `set_lengths` raises this for long answers, and may lower it for --reward exact
MAX_DEFAULT_REPLY_TOKENS = 512  # however long the expected answers are
# A packed sequence may always have this many tokens, so that several short replies can share one copy of their prompt.
SHARED_LENGTH = 256
PATIENCE_STEPS = 10  # the user is told after this many consecutive steps with no gradient
SAVED_GROUPS = 4  # the number of a step's groups of replies that are written to samples/


@dataclass
class Group:
    """A prompt's ids, the ids of each reply to it, and each reply's advantage."""

    prompt: list[int]
    replies: list[list[int]]
    advantages: Tensor


class GRPO(Objective):
    """Trains on replies that the model generates itself, and that the functions named by --reward score."""

    generates_batches = True
    scores = ("val_reward",)

    # Planning

    @classmethod
    def accept_data(cls, cfg: TrainingConfig, data: Data, resumed: Resumed | None) -> None:
        if cfg.mix:
            raise UserError("--reward takes the prompts of one dataset; give it as --data, not --mix")
        if not data.masks:  # plain text has no masks
            raise UserError(
                f"--reward needs conversations or prompts, and {data.path} has neither; try --format prompts"
            )

    @classmethod
    def configure(cls, table: SettingsTable, plan: Plan) -> None:
        specs = reward_specs(table.cfg)
        if any(spec.file for spec in specs):
            # A Python file runs only if the user names it, and never because a checkpoint holds its path.
            request.require_named_by_user(table, "reward")
        if not plan.checkpoint:  # there is no checkpoint to start from
            raise UserError("--reward improves a model that sometimes gets it right; name one with --init_from")
        if table.cfg.samples_per_prompt < 2:
            raise UserError("--reward compares the replies to a prompt, so it needs 2 or more --samples_per_prompt")
        if table.cfg.optimizer == "muon":
            defaults = DEFAULTS_WITH_MUON
        else:
            defaults = DEFAULTS_WITH_LORA if table.cfg.lora_rank else DEFAULTS
        overridable_sources = (*OPEN, "preset")  # defaults, automatic values and presets, but not the user's own
        table.fill("for a reward", overridable_sources, **defaults)
        # The default number of steps ignores the dataset's size, since a repeated prompt gets new replies.
        if not table.has_run_length():
            table.fill("for a reward", max_iters=min(DEFAULT_STEPS, table.cfg.iters_cap or DEFAULT_STEPS))
        if not plan.data:
            return
        if not all(spec.file for spec in specs) and not Prompts(plan.data, "train").longest_answer:
            raise UserError(
                f"the records of {plan.data.path} have no answers to compare with; name theirs with --reply_field"
            )
        cls.set_lengths(table, plan, plan.data, is_exact=[spec.name for spec in specs] == ["exact"])

    @classmethod
    def set_lengths(cls, table: SettingsTable, plan: Plan, data: Data, is_exact: bool) -> None:
        """Sets the default --reply_tokens, and a context length that holds the longest prompt plus such a reply.

        `is_exact` says that the only reward is an exact match with the expected answer.
        """
        assert plan.checkpoint
        splits = [Prompts(data, split) for split in SPLITS]
        longest_prompt = max(int((prompts.reply_starts - prompts.starts).max()) for prompts in splits)
        reply_tokens = min(MAX_DEFAULT_REPLY_TOKENS, 2 * max(prompts.longest_answer for prompts in splits))
        if not is_exact:  # a good reply may reason before it answers
            reply_tokens = max(DEFAULT_REPLY_TOKENS, reply_tokens)
        context = plan.checkpoint.config.block_size
        room = max(context - longest_prompt, context // 4)
        table.fill("to suit the answers and the context", reply_tokens=max(1, min(reply_tokens, room)))

        # The extra 16 tokens leave room for an empty <think></think> block, which a reasoning model's template may add.
        longest_sequence = longest_prompt + (table.cfg.reply_tokens or 0) + 16
        fitting.set_context(table, plan, max(SHARED_LENGTH, 64 * math.ceil(longest_sequence / 64)))
        if not all(len(prompts_of(table, data, split)) for split in SPLITS):
            context = table.model_config.block_size
            raise UserError(f"no prompt leaves room for a reply in {context:,} tokens; lower --reply_tokens")

    @classmethod
    def epoch_size(cls, table: SettingsTable, data: Data) -> int:
        return len(prompts_of(table, data, "train"))

    @classmethod
    def report_skipped(cls, table: SettingsTable, data: Data) -> None:
        skipped = prompts_of(table, data, "train").skipped
        if skipped:
            room = f"no room for {table.cfg.reply_tokens:,} tokens of reply"
            say(f"{skipped:,} prompt(s) are skipped, since they leave {room}")

    @classmethod
    def describe_steps(cls, plan: Plan) -> str:
        cfg = plan.cfg
        text = f"{cfg.global_batch:,} prompts, with {cfg.samples_per_prompt} replies of up to {cfg.reply_tokens} tokens"
        if not plan.data:
            return text
        prompts = len(plan.data.ends["train"])
        epochs = cfg.steps * cfg.global_batch / prompts
        return f"{text}: {epochs:.2f} epochs over the {prompts:,} prompts of {plan.data.path}"

    # Training

    def __init__(self, state: State, next_token_loss: LossFunction) -> None:
        super().__init__(state, next_token_loss)
        self.rewards = Rewards(state)
        self.replies_to_save: list[dict[str, Any]] = []  # some of the last step's replies, for samples/
        self.steps_with_equal_rewards = 0  # consecutive steps in which no group had different rewards
        self.steps_without_rewards = 0  # consecutive steps in which every reward was NaN
        self.has_warned_of_truncation = False
        # A decoder holds a KV cache and a CUDA graph for generation, which are slow to set up again at every step.
        self.decoders = KeptDecoders(state.model) if can_reuse_decoders(state) else None

    def generate(self, prompts: list[Prompt], temperature: float) -> list[list[int]]:
        """Returns the token ids of one reply per prompt. There is no top-k: the loss assumes the full distribution."""
        state = self.state
        assert state.cfg.reply_tokens
        sampling = Sampling(max_new_tokens=state.cfg.reply_tokens, temperature=temperature, top_k=0)
        seed = dataset.derive_seed(state.cfg.seed, state.progress.step, state.ranks.rank, 1)
        generator = torch.Generator(state.device).manual_seed(seed)
        ids = [prompt.ids for prompt in prompts]
        tokenizer = state.data.tokenizer
        stops = self.rewards.stops
        with runtime.evaluating(state.model), state.runtime.autocast():
            return generate.generate_ids(state.model, tokenizer, ids, sampling, generator, stops, kept=self.decoders)

    def batches(self, from_data: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            yield self.next_batch()

    def next_prompts(self) -> list[Prompt]:
        """Returns this rank's prompts for the current step, from an order that is shuffled anew in each epoch."""
        state = self.state
        per_rank = state.cfg.global_batch // state.ranks.size
        # The training loop has already added this step's prompts to `progress.sequences`.
        prompts_seen = max(0, state.progress.sequences - state.cfg.global_batch)
        prompts = self.rewards.prompts["train"]
        order = dataset.epoch_order(len(prompts), state.cfg.seed, prompts_seen + state.ranks.rank * per_rank, per_rank)
        return [prompts[index] for indices, _ in order for index in indices.tolist()]

    def next_batch(self) -> Batch:
        """Generates and scores this step's replies. They depend only on the weights, the seed and the step."""
        state = self.state
        group_size = state.cfg.samples_per_prompt
        prompts = self.next_prompts()
        repeated_prompts = [prompt for prompt in prompts for _ in range(group_size)]
        replies = self.generate(repeated_prompts, state.cfg.reply_temperature)
        rewards, means = self.rewards.score(repeated_prompts, replies)
        advantages = advantages_of(rewards.view(-1, group_size))

        # A group whose rewards are all equal has no gradient, so it is left out of the batch. The advantages are scaled
        # by kept_tokens / tokens below, so that the loss is still a mean over the tokens of all the groups.
        has_gradient = advantages.any(1)
        kept_groups = has_gradient.nonzero()[:, 0].tolist() or [0]  # a batch needs at least one group
        lengths = torch.tensor([len(reply) for reply in replies]).view(-1, group_size)
        counts = torch.stack([lengths.sum(), lengths[kept_groups].sum(), has_gradient.sum()])
        tokens, kept_tokens, groups_with_gradient = state.ranks.sum(counts).tolist()
        self.check_progress(means, groups_with_gradient)

        state.progress.tokens += tokens
        self.replies_to_save = self.rewards.latest_records(SAVED_GROUPS * group_size)
        for name, mean in means.items():
            log(name, mean)
        groups = [
            Group(prompts[n].ids, replies[n * group_size : (n + 1) * group_size], advantages[n] * kept_tokens / tokens)
            for n in kept_groups
        ]
        # If the model cannot mask attention within a packed sequence, each reply gets its own sequence with the prompt.
        can_share_prompt = capabilities(state.model.config).masks_packed_sequences
        return pack_groups(groups, max(SHARED_LENGTH, state.block_size) if can_share_prompt else 0, state.device)

    def check_progress(self, means: dict[str, float], groups_with_gradient: int) -> None:
        """Warns if most replies are truncated, or the rewards give no gradient. Stops if no reply gets a reward."""
        self.steps_without_rewards = self.steps_without_rewards + 1 if math.isnan(means["reward"]) else 0
        if self.steps_without_rewards == PATIENCE_STEPS:
            raise StepFailed(f"for {PATIENCE_STEPS} steps, every reply's reward has been None or NaN")
        self.steps_with_equal_rewards = (
            0 if groups_with_gradient or self.steps_without_rewards else self.steps_with_equal_rewards + 1
        )
        if self.state.ranks.rank:
            return
        if means["reply_cut_off"] > 0.5 and not self.has_warned_of_truncation:
            self.has_warned_of_truncation = True
            share = f"{means['reply_cut_off']:.0%} of the replies"
            say(
                f"warning: {share} were cut off at {self.state.cfg.reply_tokens} tokens; --reply_tokens sets that limit"
            )
        if self.steps_with_equal_rewards == PATIENCE_STEPS:
            say(
                f"warning: for {PATIENCE_STEPS} steps, all the replies to a prompt have had the same reward, "
                "which teaches nothing. "
                "If that reward is low, give partial credit, more --reply_tokens or --samples_per_prompt."
            )

    def loss(self, model: LanguageModel, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.advantages is None:  # a batch from the dataset, as used by the checks before training and saving
            return self.next_token_loss(model, batch)
        temperature = self.state.cfg.reply_temperature

        def policy_loss(log_probs: Tensor, targets: Tensor, advantages: Tensor) -> Tensor:
            tempered = log_probs if temperature == 1 else (log_probs / temperature).log_softmax(-1)
            log_prob = scoring.log_prob_of(tempered, targets)
            # The probability ratio has the value 1, and the same gradient as `log_prob`.
            return -advantages * (log_prob - log_prob.detach()).exp()

        # This applies `policy_loss` to the log-probabilities at each target token, a chunk of tokens at a time.
        chunked_loss = self.state.route  # a ChunkedLoss: it computes the logits of a few tokens at a time
        token_losses, *_ = scoring.map_over_targets(model, batch, chunked_loss, policy_loss, batch.advantages)
        return token_losses.sum(), batch.count()

    # Validation

    def validate(self) -> LogRow:
        """Scores a greedy reply to each held-out prompt. `val_loss` is the reward's negative, so lower is better."""
        state = self.state
        held_out = self.rewards.prompts["val"]
        indices = dataset.evenly(len(held_out), state.cfg.eval_sequences or 1)[state.ranks.rank :: state.ranks.size]
        prompts = [held_out[index] for index in indices]
        _, means = self.rewards.score(prompts, self.generate(prompts, temperature=0))
        return {"val_loss": 0.0 - means["reward"]} | {f"val_{name}": mean for name, mean in means.items()}

    def is_better(self, val_loss: float, best: float | None) -> bool:
        return not math.isnan(val_loss) and super().is_better(val_loss, best)  # it is NaN if no reply had a reward

    def describe(self, val_loss: float) -> str:
        return f"reward {0.0 - val_loss:.4f}"

    def sample(self) -> str:
        """Returns a few validation replies as text, and writes some of the last step's replies to samples/."""
        path = Path(self.state.cfg.out_dir, "samples", f"{self.state.progress.step:06d}.jsonl")
        with storage.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps(record) + "\n" for record in self.replies_to_save), encoding="utf-8")
        return self.rewards.examples

    def warnings(self, log_rows: list[LogRow]) -> list[str | None]:
        start = self.state.initial_val_loss  # each of these "losses" is a negated reward
        best = self.state.progress.best_val_loss
        if best is None:
            return ["no held-out reply ever had a reward, so there is no ckpt.pt. The final model is latest.pt."]
        if start is not None and best >= start:
            return [f"the held-out reward never rose above its first {0.0 - start:.4f}. Read the replies in samples/."]
        final = log_rows[-1]["val_loss"]
        if start is not None and final > start:
            return [
                f"the held-out reward ended at {0.0 - final:.4f}, below its first {0.0 - start:.4f}. "
                "Lower --learning_rate or --max_iters."
            ]
        return []

    # Saving and resuming

    def to_save(self) -> dict[str, Any]:
        """Returns hashes of the user's reward files and the built-in rewards' version, to detect later changes."""
        return {"rewards": self.rewards.scorer.hashes, "scoring_rules": scorer.RULES_VERSION}

    def write_files(self, folder: Path) -> None:
        self.rewards.scorer.keep_sources(folder / "code" / "rewards")

    def scores_changed(self, resumed: Resumed) -> bool:
        has_other_code = any(resumed.training.get(name) != value for name, value in self.to_save().items())
        cfg = self.state.cfg
        return has_other_code or any(
            resumed.settings[name] != getattr(cfg, name) for name in ("reward", "reply_tokens")
        )

    def resume_flags(self) -> list[str]:
        return request.repeated_flag("reward", self.state.cfg.reward) if self.rewards.scorer.files else []


def can_reuse_decoders(state: State) -> bool:
    """Whether the CUDA graphs that generate replies may be recorded once and reused in later steps.

    By default they are not if the user has edited the scripts, since a replay would not run the edit's Python code.
    """
    if not (runtime.has_graphs(state.device) and capabilities(state.model.config).takes_kv_cache):
        return False
    return shipped.why_code_may_differ() is None if state.cfg.cuda_graphs is None else state.cfg.cuda_graphs


def prompts_of(table: SettingsTable, data: Data, split: str) -> Prompts:
    """Returns the split's prompts that leave room in the context for a reply."""
    return Prompts(data, split, table.model_config.block_size, table.cfg.reply_tokens or 0)


def advantages_of(rewards: Tensor) -> Tensor:
    """Normalises (groups, replies) rewards within each group. A reply whose reward is NaN gets an advantage of 0."""
    centered = rewards - rewards.nanmean(1, keepdim=True)
    std = (centered.square().nansum(1, keepdim=True) / (rewards.isfinite().sum(1, keepdim=True) - 1)).sqrt()
    # Compare the maximum with the minimum, because rounding in the mean can make `centered` nonzero for equal rewards.
    has_different_rewards = rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)
    return torch.where(has_different_rewards[:, None], centered / (std + 1e-4), 0).nan_to_num(0).float()


def pack_groups(groups: list[Group], max_length: int, device: torch.device) -> Batch:
    """Builds a batch whose sequences each hold one prompt followed by as many of its replies as fit in `max_length`.

    Each reply's positions restart at the end of the prompt. The model derives its attention mask from the positions, so
    a reply attends to the prompt but not to the other replies.
    """
    sequences: list[list[tuple[int, int, int, float]]] = []  # each token's input, target, position and advantage
    for group in groups:
        prompt = [(token, IGNORE, position, 0.0) for position, token in enumerate(group.prompt[:-1])]
        sequences.append(list(prompt))
        for reply, advantage in zip(group.replies, group.advantages.tolist(), strict=True):
            if len(sequences[-1]) > len(prompt) and len(sequences[-1]) + len(reply) > max_length:
                sequences.append(list(prompt))
            inputs = [group.prompt[-1], *reply]
            sequences[-1] += [(inputs[i], target, len(prompt) + i, advantage) for i, target in enumerate(reply)]

    longest = max(map(len, sequences))
    padded = [tokens + [(0, IGNORE, 0, 0.0)] * (longest - len(tokens)) for tokens in sequences]
    columns = torch.from_numpy(np.array(padded))  # (B, T, 4)
    ids, targets, positions = runtime.to_device(columns[..., :3].movedim(-1, 0).long().contiguous(), device)
    return Batch(ids, targets, positions, advantages=runtime.to_device(columns[..., 3].float(), device))
