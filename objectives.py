"""What training minimises. An objective takes the model and a batch, and returns a summed loss and its count.

train.py chooses one in `make_objective`: the next token's loss, which is the model's own `GPT.token_losses`, or DPO on
preference pairs. An anchor may be added to either. DPO and the anchor compare the model with the one that the run began
from, whose few numbers are computed once, as the run's `references`, so that no second model is ever held.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import chat
import dataset
import generate
import stock
from config import TrainingConfig
from dataset import Batch
from messages import UserError, say
from model import GPT
from ops import IGNORE, sum_in_chunks, targets_first
from options import Sampling
from ranks import Ranks
from token_data import SPLITS, Data
from tokenizer import Tokenizer

Objective = Callable[[GPT, Batch], tuple[Tensor, Tensor]]
FEWEST_QUESTIONS, MOST_QUESTIONS = 96, 512  # in an anchor
QUESTION_TOKENS = 20  # the longest that the model may write
ANSWER_TOKENS = 16  # an answer's start is what a fine-tune changes most
ANSWER_ROW = 160  # tokens in a row of questions and answers. A step's anchor is one row.
LIKELIEST = 32  # the tokens whose probabilities are kept at each place; all the others count as one
# Every tune of a chat model is measured on these. No anchor is made from them, though it may hold one by chance.
GENERAL_QUESTIONS = (
    "What is the capital of Portugal?", "Who wrote Oliver Twist?", "How many sides does a hexagon have?",
    "Why is the sky blue?", "Where do kangaroos live?", "When did the Berlin Wall fall?", "Which metal is a liquid?",
    "Give me a word that rhymes with light.", "Translate 'good night' into German.", "How do I boil an egg?",
    "Can you explain what a noun is?", "Write a Python function that adds two numbers.",
)  # fmt: skip


@dataclass(frozen=True)
class Route:
    """How the head and the loss are run. state.py chooses it for the model and the device; the result is the same."""

    rows: int = 0  # tokens whose logits are in memory at a time; 0 means all
    evaluation_rows: int = 0  # the same for evaluation, which is eager even if training is compiled
    kernel: Callable[..., Tensor] | None = None  # stands in for an unedited head and loss
    most_targets: int | None = None  # in any row, where that lets the head skip the other tokens
    known_ids: int | None = None  # the rest are padding, and get no probability in evaluation


def has_stock_head(model: GPT) -> bool:
    return stock.is_unedited(model.logits, model.token_losses, type(model).head_and_loss, model.forward)


def next_token_loss(model: GPT, batch: Batch, route: Route) -> tuple[Tensor, Tensor]:
    """The loss that `GPT.forward` gives, as a sum, without holding all the logits at once."""
    rows, known_ids = (route.rows, None) if model.training else (route.evaluation_rows, route.known_ids)
    count = batch.count()
    if not stock.is_unedited(model.forward):  # then only `forward` knows the loss
        _, mean = model(batch.inputs, batch.targets, vocab_size=known_ids, positions=batch.positions)
        return mean * count, count

    def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
        return model.head_and_loss(hidden, targets, known_ids)[1]

    hidden, targets = model.hidden(batch.inputs, batch.positions), batch.targets
    if route.most_targets:
        hidden, targets = targets_first(hidden, targets, route.most_targets)
    if not rows:
        return loss_of(hidden, targets), count
    if route.kernel:
        return route.kernel(hidden, model.head_weight, targets, rows, known_ids), count
    return sum_in_chunks(loss_of, hidden, targets, rows, model.parameters()), count


def at_targets(
    model: GPT, batch: Batch, route: Route, function: Callable[..., Tensor], *more: Tensor
) -> tuple[Tensor, ...]:
    """Applies `function(log_probs, targets, *more)` a chunk of tokens at a time, skipping what tokens it can.

    Returns its result for each of the N tokens, which is 0 unless it is a target, and those N rows of `more`.
    """

    def on_chunk(hidden: Tensor, targets: Tensor, *rest: Tensor) -> Tensor:
        log_probs = model.logits(hidden[None])[0, :, : route.known_ids].float().log_softmax(-1)
        return torch.where(targets != IGNORE, function(log_probs, targets.clamp(min=0), *rest), 0)

    by_token = [model.hidden(batch.inputs, batch.positions), batch.targets, *more]
    if batch.targets.is_cpu:  # on a GPU, this would force a synchronisation
        by_token = [t[batch.targets != IGNORE] for t in by_token]
    else:
        by_token = [t.flatten(0, 1) for t in by_token]
    rows = route.evaluation_rows // (8 if route.kernel else 1)  # that kernel's logits take an eighth of the memory
    chunks = list(zip(*(t.split(rows or batch.targets.numel()) for t in by_token), strict=True))
    if len(chunks) > 1 and torch.is_grad_enabled():  # their logits are computed again, rather than all kept
        results = [checkpoint(on_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    else:
        results = [on_chunk(*chunk) for chunk in chunks]
    return torch.cat(results), *by_token[2:]


def log_prob_of(log_probs: Tensor, targets: Tensor, *_: Tensor) -> Tensor:
    return log_probs.gather(1, targets[:, None])[:, 0]


def margins(model: GPT, batch: Batch, route: Route, pairs: int) -> tuple[Tensor, Tensor]:
    """For each of the data's pairs: the chosen reply's log-probability less the rejected one's, and if it is here."""
    assert batch.examples is not None
    log_probs, examples = at_targets(model, batch, route, log_prob_of, batch.examples)
    found = log_probs.new_zeros(pairs).index_add(0, examples // 2, log_probs * (1 - 2 * (examples % 2)))
    every = batch.examples.flatten()  # padding counts as the first chosen reply, so a pair shows by its rejected one
    return found, every.new_zeros(pairs).index_add(0, every // 2, every % 2) > 0


@torch.no_grad()
def split_margins(model: GPT, rows: dataset.TextRows, batch_size: int, route: Route, ranks: Ranks) -> Tensor:
    """The margins of all the data's pairs, which are 0 for those that are not in these rows."""
    found = torch.zeros(sum(map(len, rows.data.ends.values())) // 2, device=model.head_weight.device)
    mine = rows.spread(len(rows))[ranks.rank :: ranks.size]
    count = math.ceil(len(mine) / batch_size)
    for stacked in tqdm(rows.in_batches(mine, batch_size), "scoring the pairs", count, leave=False, disable=None):
        found += margins(model, dataset.on_device(stacked, found.device), route, len(found))[0]
    return ranks.sum(found)


def dpo_loss(model: GPT, batch: Batch, route: Route, reference: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Direct preference optimisation (Rafailov et al., arXiv 2305.18290). `reference` has the first model's margins."""
    found, is_here = margins(model, batch, route, len(reference))
    return torch.where(is_here, -F.logsigmoid(beta * (found - reference)), 0).sum(), is_here.sum()


def reward_accuracy(model: GPT, batch: Batch, route: Route, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Counts the pairs in which the chosen reply has gained on the rejected one."""
    found, is_here = margins(model, batch, route, len(reference))
    return (is_here & (found > reference)).sum(), is_here.sum()


def recalled(model: GPT, batch: Batch, route: Route) -> tuple[Tensor, Tensor]:
    """Counts the conversations whose every target is the likeliest token, so that greedy decoding writes them."""
    assert batch.positions is not None
    numbers = (batch.positions == 0).flatten().cumsum(0).view_as(batch.positions) - 1
    misses, owners = at_targets(model, batch, route, lambda x, y, _: (x.argmax(-1) != y).float(), numbers)
    blank = misses.new_zeros(numbers.numel())
    is_here = blank.index_add(0, numbers.flatten(), (batch.targets != IGNORE).flatten().float()) > 0
    return (is_here & (blank.index_add(0, owners, misses) == 0)).sum(), is_here.sum()


def divergence(model: GPT, route: Route, rows: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
    """The mean KL divergence from the first model to this one, over the answers in rows that `base_answers` made."""

    def of_tokens(log_probs: Tensor, _: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        kept = log_probs.gather(1, ids)
        ours = torch.cat([kept, (1 - kept.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)
        theirs = torch.cat([probs, (1 - probs.sum(1, keepdim=True)).clamp(min=0)], 1)
        return (theirs.xlogy(theirs) - theirs * ours).sum(1)

    batch = Batch(*rows.unbind(1))
    return at_targets(model, batch, route, of_tokens, ids, probs)[0].sum() / batch.count().clamp(min=1)


def chosen_objective(cfg: TrainingConfig, references: dict[str, Tensor], route: Callable[[], Route]) -> Objective:
    """The objective that the data and the settings call for."""

    def objective(model: GPT, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.examples is None:
            total, count = next_token_loss(model, batch, route())
        else:
            total, count = dpo_loss(model, batch, route(), references["margins"], cfg.dpo_beta)
        if cfg.anchor and model.training:
            row = torch.randint(len(references["anchor rows"]), (1,), device=count.device)  # seeded, as dropout is
            anchors = (references[f"anchor {part}"][row] for part in ("rows", "ids", "probs"))
            total = total + count * cfg.anchor * divergence(model, route(), *anchors)
        return total, count

    return objective


@torch.no_grad()
def base_answers(model: GPT, template: chat.Template, prompts: list[list[int]], name: str) -> dict[str, Tensor]:
    """Answers the prompts greedily, and keeps the likeliest tokens along each answer."""
    tokenizer, device = template.tokenizer, model.head_weight.device
    prompts = sorted(ids for ids in prompts if len(ids) + ANSWER_TOKENS <= model.config.block_size)
    if not prompts:
        return {}
    sampling, answers = Sampling(temperature=0, max_new_tokens=ANSWER_TOKENS), [list[int]() for _ in prompts]
    for decoder, numbers, batch in generate.batches_of(model, prompts, sampling):
        for ids in generate.new_tokens(decoder, batch, tokenizer.vocab_size, sampling, torch.Generator(device)):
            for number, i in zip(numbers, ids, strict=False):
                if not answers[number] or answers[number][-1] not in tokenizer.stops:
                    answers[number].append(i)

    rows = answer_rows(prompts, answers)
    kept_ids = torch.zeros(
        len(rows), rows.size(2), min(LIKELIEST, tokenizer.vocab_size), dtype=torch.long, device=device
    )
    kept_probs = torch.zeros(kept_ids.shape, device=device)
    for number, (inputs, targets, positions) in enumerate(rows):
        places = (targets != IGNORE).nonzero()[:, 0].to(device)
        hidden = model.hidden(inputs[None].to(device), positions[None].to(device))[:, places]
        probs = model.logits(hidden)[0, :, : tokenizer.vocab_size].float().softmax(-1)
        kept_probs[number, places], kept_ids[number, places] = probs.topk(kept_ids.size(2))
    return {f"{name} rows": rows.to(device), f"{name} ids": kept_ids, f"{name} probs": kept_probs}


def answer_rows(prompts: list[list[int]], answers: list[list[int]]) -> Tensor:
    """Packs them as (rows, 3, T) inputs, targets and positions. Neighbours share the start of their prompts."""
    rows, before = [list[tuple[int, int, int]]()], list[int]()
    for number in np.random.default_rng(0).permutation(len(prompts)).tolist():
        ids, start = prompts[number] + answers[number], len(prompts[number]) - 1
        tokens = [(ids[at], ids[at + 1] if at >= start else IGNORE, at) for at in range(len(ids) - 1)]
        shared = next(at for at in range(start + 1) if at == start or before[at : at + 1] != [ids[at]])
        if rows[-1] and len(rows[-1]) + len(tokens) - shared > ANSWER_ROW:
            rows, shared = [*rows, []], 0
        rows[-1], before = rows[-1] + tokens[shared:], ids[:start]
    longest = max(map(len, rows))
    return torch.tensor([row + [(0, IGNORE, 0)] * (longest - len(row)) for row in rows]).mT.contiguous()


def general_answers(model: GPT, tokenizer: Tokenizer) -> dict[str, Tensor]:
    prompts = []
    with contextlib.suppress(UserError):  # a tune on plain text must not fail because the template does
        template = chat.Template(chat.ready_for_chat(tokenizer))
        for question in GENERAL_QUESTIONS:
            with contextlib.suppress(UserError):  # a vocabulary of characters may lack some
                prompts.append(template.prompt_ids([{"role": "user", "content": question}], may_think=False))
    if answers := prompts and base_answers(model, template, prompts, "general"):
        return answers
    say("no general question suits this context and tokenizer, so the run cannot measure how its answers change")
    return {}


def nearby_prompts(model: GPT, template: chat.Template, data: Data, seed: int) -> list[list[int]]:
    """Has the model write questions of its own, each from the first word of one of the data's, in that one's place."""
    before, _, after = template.render([{"role": "user", "content": "THE QUESTION"}], True).partition("THE QUESTION")
    header = before[max([0, *(found.start() for found in template.special_token_pattern.finditer(before))]) :]
    starts, asked = [], set()
    for chat_data in data.chat_datasets:
        ends = [0, *chat_data.ends["train"].tolist()]
        for number in np.random.default_rng(seed).permutation(len(ends) - 1)[:1000].tolist():
            length = max(1, int(chat_data.masks["train"][ends[number] : ends[number + 1]].argmax()))
            ids = chat_data.splits["train"].read(np.array([ends[number]]), length)[0].tolist()
            text = b"".join(template.spellings[i] for i in ids).decode(errors="ignore").removesuffix(after)
            question = text.rpartition(header)[2] if header else text
            asked.add(text)
            starts.append(
                text.removesuffix(question) + (question.partition(" ")[0] if " " in question[:20] else question[:1])
            )
    starts = starts or [before + word for word in ("What", "Who", "How", "Why")]  # for plain text, which asks nothing
    # More facts take more steps to learn, so the anchor grows too, and each of its questions is repeated less.
    count = min(max(FEWEST_QUESTIONS, 3 * len(starts)), MOST_QUESTIONS)
    starts = [starts[number % len(starts)] for number in range(count)]
    sampling = Sampling(temperature=0.9, max_new_tokens=QUESTION_TOKENS, stop=["\n"])
    generator = generate.seeded_generator(model.head_weight.device, seed)
    begun = [template.ids_of(text).tolist() for text in starts]
    rests = generate.completions(model, template.tokenizer, begun, sampling, generator)
    written = {x + template.escaped("".join(rest.partition("?")[:2])) for x, rest in zip(starts, rests, strict=True)}
    return [template.ids_of(text + after + template.no_thinking).tolist() for text in written - asked]


def add_references(
    references: dict[str, Tensor], model: GPT, data: Data, cfg: TrainingConfig, route: Route, ranks: Ranks
) -> None:
    """Computes what the objective needs of the model as it is now, unless a resumed run has that already."""
    if data.is_pairs and "margins" not in references:
        by_split = (dataset.rows_of(data, split, model.config.block_size) for split in SPLITS)
        train, val = (split_margins(model, rows, cfg.batch_size, route, ranks) for rows in by_split)
        references["margins"] = train + val
    if cfg.anchor and "anchor rows" not in references:
        say("the model is writing the questions and answers that anchor it")
        template = chat.Template(chat.ready_for_chat(data.tokenizer))
        references |= base_answers(model, template, nearby_prompts(model, template, data, cfg.seed), "anchor")
        if "anchor rows" not in references:
            raise UserError(
                "the model wrote no new question that fits the context; raise --block_size, or pass --anchor 0"
            )


class WithObjective(nn.Module):
    """DDP syncs the gradients of what runs inside a module's `forward`, so this makes the objective one."""

    def __init__(self, model: GPT, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Any, *more: Any, **named: Any) -> tuple[Tensor, Tensor]:
        if isinstance(batch, Batch):
            return self.objective(self.model, batch)
        return self.model(batch, *more, **named)  # older programs call it as they would the model
