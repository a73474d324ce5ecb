"""--anchor: a penalty that keeps a chat model's answers to other questions as they were before it was fine-tuned.

Before training, the model writes questions that begin as the data's do, and begins to answer them. The penalty is the
KL divergence from the original model on those answers. Only the likeliest tokens at each position are kept, so no
second model stays in memory. The same divergence on a few general questions is logged as `drift`, anchored or not.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from config import UserError
from dataset import Batch
from gptkiln.common.messages import said_if_slow, say
from gptkiln.common.options import Sampling
from gptkiln.corpus import chat
from gptkiln.corpus.load import Data
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import runtime
from gptkiln.device.interface import LanguageModel
from gptkiln.inference import generate, scoring
from gptkiln.weights import lora
from model import IGNORE

if TYPE_CHECKING:
    from gptkiln.training.state import State

QUESTION_TOKENS = 20  # the most that the model may add to a question's first word
MIN_QUESTIONS = 96
MAX_QUESTIONS = 512
ANSWER_TOKENS = 16  # an answer's start is what a fine-tune changes most
PACKED_LENGTH = 160  # tokens in a packed sequence of questions and answers. Each micro-batch adds one such sequence.
TOP_K = 32  # the tokens whose probabilities are kept at each position; all the others count as one
FIRST_WORDS = ("What", "Who", "When", "Where", "Which", "How")  # for data that is plain text, and has no questions
# Every fine-tune of a chat model is measured on these. No anchor is made from them, though it may hold one by chance.
GENERAL_QUESTIONS = (
    "What is the capital of Portugal?", "Who wrote Oliver Twist?", "How many sides does a hexagon have?",
    "Why is the sky blue?", "Where do kangaroos live?", "When did the Berlin Wall fall?", "Which metal is a liquid?",
    "Give me a word that rhymes with light.", "Translate 'good night' into German.", "How do I boil an egg?",
    "Can you explain what a noun is?", "Write a Python function that adds two numbers.",
)  # fmt: skip
PARTS = ("rows", "ids", "probs")  # the packed sequences, and the top-k ids and probabilities at each position


@dataclass
class Exchange:
    prompt: list[int]
    answer: list[int]


class Anchor:
    """`tensors` has the PARTS for the "anchor" questions and for the "general" ones, as in `tensors["anchor ids"]`."""

    PREFIXES = ("anchor ", "general ")

    def __init__(self, state: "State") -> None:
        self.state = state
        self.tensors: dict[str, Tensor] = {}

    def prepare(self) -> None:
        """Has the model write its questions and answers, if this run begins to fine-tune a chat model."""
        state = self.state
        start = state.plan.start
        if not (start and start.tokenizer.chat_template) or state.progress.step:
            return
        with lora.switched_off(state.model):
            written = []
            if state.cfg.anchor:
                say("the model is writing the questions and answers that anchor it; --anchor 0 skips that")
                written = written_prompts(state.model, state.data, state.cfg.seed)
            with said_if_slow("the model is answering general questions, to measure later how far it has moved"):
                self.record_answers({"anchor": written, "general": general_prompts(state.data.tokenizer)})
        if state.cfg.anchor and "anchor rows" not in self.tensors:
            raise UserError(
                "the model wrote no new question that fits the context; raise --block_size, or pass --anchor 0"
            )

    def record_answers(self, prompts: dict[str, list[list[int]]]) -> None:
        """Answers all the prompts greedily, in one batch, and keeps the likeliest tokens along each answer."""
        model = self.state.model
        longest = model.config.block_size - ANSWER_TOKENS
        prompts = {name: sorted(ids for ids in group if len(ids) <= longest) for name, group in prompts.items()}
        together = [ids for group in prompts.values() for ids in group]
        if not together:
            return
        tokenizer = chat.ready_for_chat(self.state.data.tokenizer)
        greedy = Sampling(temperature=0, max_new_tokens=ANSWER_TOKENS)
        generator = torch.Generator(model.device)
        answers = iter(generate.drawn_ids(model, tokenizer, together, greedy, generator, tokenizer.stops))
        for name, group in prompts.items():
            if group:
                sequences = packed([Exchange(prompt, next(answers)) for prompt in group]).to(model.device)
                ids, probs = likeliest_tokens(model, sequences, tokenizer.vocab_size)
                self.tensors |= {f"{name} rows": sequences, f"{name} ids": ids, f"{name} probs": probs}

    def divergence(self, name: str, which: Tensor | slice = slice(None)) -> Tensor:
        """Returns the mean KL divergence from the original model, over the answers in some of the packed sequences."""

        def of_tokens(log_probs: Tensor, _: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
            kept = log_probs.gather(1, ids)
            ours = torch.cat([kept, (1 - kept.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)
            theirs = torch.cat([probs, (1 - probs.sum(1, keepdim=True)).clamp(min=0)], 1)
            return (theirs.xlogy(theirs) - theirs * ours).sum(1)

        sequences, ids, probs = (self.tensors[f"{name} {part}"][which] for part in PARTS)
        batch = Batch(*sequences.unbind(1))
        divergences = scoring.at_targets(self.state.model, batch, self.state.route, of_tokens, ids, probs)[0]
        return divergences.sum() / batch.count().clamp(min=1)

    def added_to(self, total: Tensor, count: Tensor) -> Tensor:
        """Adds the penalty, if there is one, to a training loss that is a sum of `count` terms."""
        if not (self.state.cfg.anchor and "anchor rows" in self.tensors):
            return total
        which = torch.randint(len(self.tensors["anchor rows"]), (1,), device=count.device)  # seeded, as dropout is
        return total + count * self.state.cfg.anchor * self.divergence("anchor", which)

    @torch.no_grad()
    def drift(self) -> dict[str, float]:
        """Returns the log's column for how far the answers to general questions have moved, if that is measured."""
        if "general rows" not in self.tensors:
            return {}
        if not self.state.progress.step:
            return {"drift": 0.0}
        with runtime.evaluating(self.state.model), self.state.runtime.autocast():
            return {"drift": self.divergence("general").item()}


def first_prompts(data: Data, seed: int) -> Iterator[list[int]]:
    """Yields the ids that stand before the first reply, for up to 1,000 conversations of each dataset."""
    for conversations in data.chat_datasets:
        ends = [0, *conversations.ends["train"].tolist()]
        for number in np.random.default_rng(seed).permutation(len(ends) - 1)[:1000].tolist():
            length = max(1, int(conversations.masks["train"][ends[number] : ends[number + 1]].argmax()))
            yield conversations.splits["train"].read(np.array([ends[number]]), length)[0].tolist()


def written_prompts(model: LanguageModel, data: Data, seed: int) -> list[list[int]]:
    """Has the model write new questions. Each begins with the first word of one of the data's, and takes its place."""
    template = chat.Template(chat.ready_for_chat(data.tokenizer))
    rendered = template.render([{"role": "user", "content": "THE QUESTION"}], True)
    before, _, after = rendered.partition("THE QUESTION")
    last_marker = max([0, *(found.start() for found in template.special_token_pattern.finditer(before))])
    header = before[last_marker:]  # such as "<|im_start|>user\n"

    # Each of these texts runs from the start of the template to somewhere in the question.
    starts = []
    in_the_data = set()
    for ids in first_prompts(data, seed):
        text = b"".join(template.spellings[i] for i in ids).decode(errors="ignore").removesuffix(after)
        question = text.rpartition(header)[2] if header else text
        first_word = question.partition(" ")[0] if " " in question[:20] else question[:1]
        in_the_data.add(text)
        starts.append(text.removesuffix(question) + first_word)
    starts = starts or [before + word for word in FIRST_WORDS]
    count = min(MAX_QUESTIONS, max(MIN_QUESTIONS, 3 * len(starts)))  # more data takes more steps, so the anchor grows
    starts = [starts[number % len(starts)] for number in range(count)]

    sampling = Sampling(temperature=0.9, max_new_tokens=QUESTION_TOKENS, stop=["\n"])
    generator = generate.seeded_generator(model.device, seed)
    start_ids = [template.ids_of(text).tolist() for text in starts]
    rests = generate.completions(model, template.tokenizer, start_ids, sampling, generator)
    written = set()
    for start, rest in zip(starts, rests, strict=True):
        question, mark, _ = rest.partition("?")
        written.add(start + template.escaped(question + mark))
    return [template.ids_of(text + after + template.no_thinking).tolist() for text in written - in_the_data]


def general_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    prompts = []
    with contextlib.suppress(UserError):  # a fine-tune on plain text must not fail because the template does
        template = chat.Template(chat.ready_for_chat(tokenizer))
        for question in GENERAL_QUESTIONS:
            with contextlib.suppress(UserError):  # a vocabulary of characters may lack some
                prompts.append(template.prompt_ids([{"role": "user", "content": question}], may_think=False))
    return prompts


def packed(exchanges: list[Exchange]) -> Tensor:
    """Returns (sequences, 3, T) inputs, targets and positions. Neighbours share the common start of their prompts."""
    sequences: list[list[tuple[int, int, int]]] = [[]]
    previous: list[int] = []
    for number in np.random.default_rng(0).permutation(len(exchanges)).tolist():
        ids = exchanges[number].prompt + exchanges[number].answer
        first_target = len(exchanges[number].prompt) - 1
        tokens = [(ids[at], ids[at + 1] if at >= first_target else IGNORE, at) for at in range(len(ids) - 1)]
        shared = 0
        while shared < min(first_target, len(previous)) and previous[shared] == ids[shared]:
            shared += 1
        if sequences[-1] and len(sequences[-1]) + len(tokens) - shared > PACKED_LENGTH:
            sequences.append([])
            shared = 0
        sequences[-1] += tokens[shared:]
        previous = ids[:first_target]
    longest = max(map(len, sequences))
    return torch.tensor([tokens + [(0, IGNORE, 0)] * (longest - len(tokens)) for tokens in sequences]).mT.contiguous()


@torch.no_grad()
def likeliest_tokens(model: LanguageModel, sequences: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Returns the (sequences, T, k) ids and probabilities of the top tokens. They are 0 where there is no target."""
    shape = (len(sequences), sequences.size(2), min(TOP_K, vocab_size))
    ids = torch.zeros(shape, dtype=torch.long, device=sequences.device)
    probs = torch.zeros(shape, device=sequences.device)
    for number, (inputs, targets, positions) in enumerate(sequences.cpu()):
        places = (targets != IGNORE).nonzero()[:, 0].to(sequences.device)
        hidden = model.hidden(inputs[None].to(sequences.device), positions[None].to(sequences.device))[:, places]
        top = model.logits(hidden)[0, :, :vocab_size].float().softmax(-1).topk(shape[2])
        ids[number, places] = top.indices
        probs[number, places] = top.values
    return ids, probs
