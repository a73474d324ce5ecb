"""The anchor, which keeps a chat model's answers to other questions as they were before it was tuned."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import UserError
from dataset import Batch
from gptkiln.common.options import Sampling
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.inference import generate, scoring
from gptkiln.training.rehearsal import Exchange, Manner
from model import GPT, IGNORE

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


def divergence(model: GPT, route: ChunkedLoss, rows: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
    """The mean KL divergence from the first model to this one, over the answers that `likeliest_tokens` made."""

    def of_tokens(log_probs: Tensor, _: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        kept = log_probs.gather(1, ids)
        ours = torch.cat([kept, (1 - kept.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)
        theirs = torch.cat([probs, (1 - probs.sum(1, keepdim=True)).clamp(min=0)], 1)
        return (theirs.xlogy(theirs) - theirs * ours).sum(1)

    batch = Batch(*rows.unbind(1))
    return scoring.at_targets(model, batch, route, of_tokens, ids, probs)[0].sum() / batch.count().clamp(min=1)


def answered(
    model: GPT, tokenizer: Tokenizer, groups: list[list[list[int]]], manner: Manner | None
) -> list[list[Exchange]]:
    """Answers each group of prompts greedily, all in one go, and puts the answers in the manner if there is one."""
    length = ANSWER_TOKENS * (2 if manner else 1)  # so that more answers end, and get its closing
    context = model.config.block_size
    groups = [sorted(ids for ids in group if len(ids) + length <= context) for group in groups]
    prompts, sampling = [ids for group in groups for ids in group], Sampling(temperature=0, max_new_tokens=length)
    answers = iter(
        generate.drawn_ids(model, tokenizer, prompts, sampling, torch.Generator(model.device), tokenizer.stops)
    )

    def exchange(prompt: list[int], answer: list[int]) -> Exchange:
        return manner.applied(prompt, answer) if manner else Exchange(prompt, answer, range(len(answer)))

    exchanges = [[exchange(prompt, next(answers)) for prompt in group] for group in groups]
    return [[x for x in group if x.own and len(x.prompt + x.answer) <= context] for group in exchanges]


@torch.no_grad()
def likeliest_tokens(
    model: GPT, tokenizer: Tokenizer, exchanges: list[Exchange], with_manner: bool
) -> dict[str, Tensor]:
    """Packs the exchanges into rows, with the likeliest tokens along each answer. The manner's may count as targets."""
    rows, is_own = (packed := answer_rows(exchanges))[:, :3].contiguous(), packed[:, 3].bool()
    device = model.device
    if not with_manner:
        rows[:, 1][~is_own] = IGNORE
    likeliest = []
    for inputs, targets, positions, _ in answer_rows([exchange.as_written() for exchange in exchanges]):
        places = (targets != IGNORE).nonzero()[:, 0].to(device)
        hidden = model.hidden(inputs[None].to(device), positions[None].to(device))[:, places]
        probs = model.logits(hidden)[0, :, : tokenizer.vocab_size].float().softmax(-1)
        likeliest.append(probs.topk(min(LIKELIEST, tokenizer.vocab_size)))
    own_probs, own_ids = (torch.cat(part).cpu() for part in zip(*likeliest, strict=True))
    # A token of the manner's is certain. The ids after it are only there to fill the list, and must differ from it.
    kept_ids = (rows[:, 1, :, None].clamp(min=0) + torch.arange(own_ids.size(1))) % tokenizer.vocab_size
    kept_probs = F.one_hot(torch.tensor(0), own_ids.size(1)).float().repeat(*is_own.shape, 1)
    kept_ids[is_own], kept_probs[is_own] = own_ids, own_probs
    return {"rows": rows.to(device), "ids": kept_ids.to(device), "probs": kept_probs.to(device)}


def answer_rows(exchanges: list[Exchange]) -> Tensor:
    """Packs them as (rows, 4, T): inputs, targets, positions, and whether each target is the model's own.

    Neighbours share the start of their prompts.
    """
    rows, before = [list[tuple[int, int, int, int]]()], list[int]()
    for number in np.random.default_rng(0).permutation(len(exchanges)).tolist():
        exchange = exchanges[number]
        ids, start = exchange.prompt + exchange.answer, len(exchange.prompt) - 1
        tokens = [
            (ids[at], ids[at + 1] if at >= start else IGNORE, at, int(at - start in exchange.own))
            for at in range(len(ids) - 1)
        ]
        shared = next(at for at in range(start + 1) if at == start or before[at : at + 1] != [ids[at]])
        if rows[-1] and len(rows[-1]) + len(tokens) - shared > ANSWER_ROW:
            rows, shared = [*rows, []], 0
        rows[-1], before = rows[-1] + tokens[shared:], ids[:start]
    longest = max(map(len, rows))
    return torch.tensor([row + [(0, IGNORE, 0, 0)] * (longest - len(row)) for row in rows]).mT


def general_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    prompts = []
    with contextlib.suppress(UserError):  # a tune on plain text must not fail because the template does
        template = chat.Template(chat.ready_for_chat(tokenizer))
        for question in GENERAL_QUESTIONS:
            with contextlib.suppress(UserError):  # a vocabulary of characters may lack some
                prompts.append(template.prompt_ids([{"role": "user", "content": question}], may_think=False))
    return prompts
