"""Learning from a reward, by GRPO (Shao et al., arXiv 2402.03300).

Each step draws several replies to each of some prompts, and scores them. A reply's advantage is how far its reward lies
from the mean of its group, in standard deviations. The update raises each token's log-probability in proportion to its
reply's advantage, averaged over all the replies' tokens. Each batch is used for one update, so there is no ratio to
clip and no reference model to hold.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import dataset
from dataset import Batch
from gptkiln.common.messages import say
from gptkiln.common.options import Sampling
from gptkiln.corpus.prompts import Prompt
from gptkiln.device import runtime
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.device.interface import capabilities
from gptkiln.inference import generate, scoring
from gptkiln.planning.rewarded import SHARED_ROW
from gptkiln.training.state import State
from model import GPT, IGNORE

IDLE_STEPS = 10  # in a row that taught nothing, after which the user is told


def batches(state: State) -> Iterator[Batch]:
    """Takes the place of the data's batches. A batch depends only on the weights, the seed and the step."""
    assert state.rewards
    cfg, ranks, progress, prompts = state.cfg, state.ranks, state.progress, state.rewards.prompts["train"]
    per_rank, size, idle = cfg.global_batch // ranks.size, cfg.samples_per_prompt, 0
    while True:
        first = max(0, progress.sequences - cfg.global_batch) + ranks.rank * per_rank  # the loop has counted this step
        order = dataset.epoch_order(len(prompts), cfg.seed, first, per_rank)
        asked = [prompts[number] for numbers, _ in order for number in numbers.tolist()]
        repeated = [prompt for prompt in asked for _ in range(size)]
        replies = drawn(state, repeated, cfg.reply_temperature)
        rewards, state.logged = state.rewards.judge(repeated, replies, progress.step)
        advantages = advantages_of(rewards.view(-1, size))

        # A group whose rewards are all equal has no gradient, and is left out. Its tokens still count in the mean.
        teaches = advantages.any(1)
        kept = teaches.nonzero()[:, 0].tolist() or [0]
        lengths = torch.tensor([len(reply) for reply in replies]).view(-1, size)
        counts = torch.stack([lengths.sum(), lengths[kept].sum(), teaches.sum()])
        tokens, kept_tokens, teaching = ranks.sum(counts).tolist()
        progress.drawn_tokens += tokens
        if (idle := 0 if teaching else idle + 1) == IDLE_STEPS and ranks.rank == 0:
            say(
                f"warning: for {idle} steps, all the replies to a prompt have had the same reward, which teaches "
                "nothing. If that reward is low, give partial credit, more --reply_tokens or --samples_per_prompt."
            )
        groups = [
            (asked[n].ids, replies[n * size : (n + 1) * size], advantages[n] * kept_tokens / tokens) for n in kept
        ]
        can_share = capabilities(state.model.config).masks_packed_sequences  # or each reply gets a copy of its prompt
        yield packed(groups, max(SHARED_ROW, state.row_length) * can_share, state.device)


def drawn(state: State, prompts: list[Prompt], temperature: float) -> list[list[int]]:
    """From the whole distribution, with no top-k, since the gradient is that of the probabilities that drew them."""
    assert state.rewards and state.cfg.reply_tokens
    sampling = Sampling(max_new_tokens=state.cfg.reply_tokens, temperature=temperature, top_k=0)
    seed = dataset.derive_seed(state.cfg.seed, state.progress.step, state.ranks.rank, 1)
    generator, ids = torch.Generator(state.device).manual_seed(seed), [prompt.ids for prompt in prompts]
    with runtime.evaluating(state.model), state.runtime.autocast():
        return generate.drawn_ids(state.model, state.data.tokenizer, ids, sampling, generator, state.rewards.stops)


def advantages_of(rewards: Tensor) -> Tensor:
    """For (groups, replies) rewards. A reply that no function could score has NaN, and gets no advantage."""
    gaps = rewards - rewards.nanmean(1, keepdim=True)
    deviation = (gaps.square().nansum(1, keepdim=True) / (rewards.isfinite().sum(1, keepdim=True) - 1)).sqrt()
    differs = rewards.nan_to_num(-torch.inf).amax(1) > rewards.nan_to_num(torch.inf).amin(1)  # a mean is rounded
    return torch.where(differs[:, None], gaps / (deviation + 1e-4), 0).nan_to_num(0).float()


def packed(groups: list[tuple[list[int], list[list[int]], Tensor]], limit: int, device: torch.device) -> Batch:
    """Puts each prompt in a row with its replies after it. Their positions go back to its end, so none sees another."""
    rows: list[list[tuple[int, int, int, float]]] = []  # each token's input, target, position and advantage
    for prompt, replies, advantages in groups:
        start = [(token, IGNORE, position, 0.0) for position, token in enumerate(prompt[:-1])]
        rows.append(list(start))
        for reply, advantage in zip(replies, advantages.tolist(), strict=True):
            if len(rows[-1]) > len(start) and len(rows[-1]) + len(reply) > limit:
                rows.append(list(start))
            inputs = [prompt[-1], *reply]
            rows[-1] += [(inputs[at], target, len(start) + at, advantage) for at, target in enumerate(reply)]
    longest = max(map(len, rows))
    table = torch.from_numpy(np.array([row + [(0, IGNORE, 0, 0.0)] * (longest - len(row)) for row in rows]))
    ids, targets, positions = runtime.to_device(table[..., :3].movedim(-1, 0).long().contiguous(), device)
    return Batch(ids, targets, positions, advantages=runtime.to_device(table[..., 3].float(), device))


def policy_loss(model: GPT, batch: Batch, route: ChunkedLoss, temperature: float) -> tuple[Tensor, Tensor]:
    def weighted(log_probs: Tensor, targets: Tensor, advantages: Tensor) -> Tensor:
        tempered = log_probs if temperature == 1 else (log_probs / temperature).log_softmax(-1)
        log_prob = scoring.log_prob_of(tempered, targets)
        return -advantages * (log_prob - log_prob.detach()).exp()  # a ratio of 1, with the gradient of `log_prob`

    assert batch.advantages is not None
    return scoring.at_targets(model, batch, route, weighted, batch.advantages)[0].sum(), batch.count()


def validation(state: State) -> dict[str, float]:
    """The reward of a greedy reply to each held-out prompt. `val_loss` is its negative, so lower is better as ever."""
    assert state.rewards
    prompts, ranks = state.rewards.prompts["val"], state.ranks
    asked = [prompts[n] for n in dataset.evenly(len(prompts), state.cfg.eval_sequences or 1)[ranks.rank :: ranks.size]]
    means = state.rewards.judge(asked, drawn(state, asked, temperature=0), state.progress.step)[1]
    return {"val_loss": 0.0 - means["reward"]} | {f"val_{name}": value for name, value in means.items()}
