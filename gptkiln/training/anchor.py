"""--anchor: a KL penalty that keeps fine-tuning from changing a chat model's answers to unrelated questions.

Before training, the model generates new questions, the "anchor questions", and the first few tokens of an answer to
each. During training, the penalty is the KL divergence between the original model and the current model on those
answers. Only the original model's top-k probabilities at each position are stored, so no second model stays in memory.

The same divergence is measured on a fixed list of general-knowledge questions, with or without --anchor. That
measurement is never trained on, and is logged in the column `drift`.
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
from gptkiln.common.messages import say, say_if_slow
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

MAX_QUESTION_TOKENS = 20  # the most tokens that the model may generate after a question's first word
MIN_QUESTIONS = 96  # the number of anchor questions to generate is kept between these two limits
MAX_QUESTIONS = 512
ANSWER_TOKENS = 16  # tokens generated for each answer; fine-tuning changes the start of an answer the most
PACKED_LENGTH = 160  # tokens in a packed sequence of questions and answers. Each micro-batch adds one such sequence.
# The number of tokens whose probabilities are stored at each position. The rest of the vocabulary is lumped together.
TOP_K = 32
# Generated questions begin with these words if the training data is plain text, and so has no questions to imitate.
DEFAULT_FIRST_WORDS = ("What", "Who", "When", "Where", "Which", "How")
# The questions on which `drift` is measured. They are not added to the anchor questions, although the model may happen
# to generate an identical question.
GENERAL_QUESTIONS = (
    "What is the capital of Portugal?", "Who wrote Oliver Twist?", "How many sides does a hexagon have?",
    "Why is the sky blue?", "Where do kangaroos live?", "When did the Berlin Wall fall?", "Which metal is a liquid?",
    "Give me a word that rhymes with light.", "Translate 'good night' into German.", "How do I boil an egg?",
    "Can you explain what a noun is?", "Write a Python function that adds two numbers.",
)  # fmt: skip
# The three tensors that are stored for each set of questions: the packed sequences ("rows"), and the original model's
# top-k token ids and probabilities at each position.
PARTS = ("rows", "ids", "probs")


@dataclass
class PromptAndAnswer:
    """The token ids of a question in the chat template, and of the answer that the original model generated."""

    prompt: list[int]
    answer: list[int]


class Anchor:
    """Stores the original model's predictions, and computes the KL penalty and the drift from them.

    There are two sets of questions, named "anchor" and "general". A key of `tensors` is the name of a set followed by
    one of PARTS, as in `tensors["anchor ids"]`. The tensors are saved with the run.
    """

    PREFIXES = ("anchor ", "general ")  # how restoring.py recognises this class's keys among the saved tensors

    def __init__(self, state: "State") -> None:
        self.state = state
        self.tensors: dict[str, Tensor] = {}

    def prepare(self) -> None:
        """Generates the questions and answers, if this run is about to start fine-tuning a chat model."""
        state = self.state
        base_checkpoint = state.plan.checkpoint
        if not (base_checkpoint and base_checkpoint.tokenizer.chat_template) or state.progress.step:
            return
        with lora.switched_off(state.model):  # an untrained LoRA adapter changes nothing, so skipping it saves time
            anchor_prompts = []
            if state.cfg.anchor:
                say("the model is writing the questions and answers that anchor it; --anchor 0 skips that")
                anchor_prompts = generate_anchor_prompts(state.model, state.data, state.cfg.seed)
            with say_if_slow("the model is answering general questions, to measure later how far it has moved"):
                self.record_answers({"anchor": anchor_prompts, "general": general_prompts(state.data.tokenizer)})
        if state.cfg.anchor and "anchor rows" not in self.tensors:
            raise UserError(
                "the model wrote no new question that fits the context; raise --block_size, or pass --anchor 0"
            )

    def record_answers(self, prompts: dict[str, list[list[int]]]) -> None:
        """Answers each named set of prompts greedily, and stores the top-k predictions at each token of the answers."""
        model = self.state.model
        max_prompt_length = model.config.block_size - ANSWER_TOKENS
        prompts = {
            name: sorted(ids for ids in group if len(ids) <= max_prompt_length) for name, group in prompts.items()
        }
        all_prompts = [ids for group in prompts.values() for ids in group]
        if not all_prompts:
            return
        tokenizer = chat.ready_for_chat(self.state.data.tokenizer)
        greedy = Sampling(temperature=0, max_new_tokens=ANSWER_TOKENS)
        generator = torch.Generator(model.device)
        # All the prompts are answered in one batch. Each answer is a list of generated token ids.
        answers = iter(generate.generate_ids(model, tokenizer, all_prompts, greedy, generator, tokenizer.stops))
        for name, group in prompts.items():
            if group:
                examples = [PromptAndAnswer(prompt, next(answers)) for prompt in group]
                sequences = pack_sequences(examples).to(model.device)
                ids, probs = top_k_predictions(model, sequences, tokenizer.vocab_size)
                self.tensors |= {f"{name} rows": sequences, f"{name} ids": ids, f"{name} probs": probs}

    def divergence(self, name: str, indices: Tensor | slice = slice(None)) -> Tensor:
        """Returns the mean KL divergence from the original model, per token of the answers.

        `name` is the set of questions, "anchor" or "general". `indices` selects among that set's packed sequences.
        """

        def kl_per_token(log_probs: Tensor, _targets: Tensor, top_ids: Tensor, ref_top_probs: Tensor) -> Tensor:
            top_log_probs = log_probs.gather(1, top_ids)
            # Both distributions have k + 1 buckets: one for each top-k token, and one for the rest of the vocabulary.
            rest_log_prob = (1 - top_log_probs.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()
            bucket_log_probs = torch.cat([top_log_probs, rest_log_prob], 1)
            ref_bucket_probs = torch.cat([ref_top_probs, (1 - ref_top_probs.sum(1, keepdim=True)).clamp(min=0)], 1)
            return (ref_bucket_probs.xlogy(ref_bucket_probs) - ref_bucket_probs * bucket_log_probs).sum(1)

        sequences, top_ids, ref_top_probs = (self.tensors[f"{name} {part}"][indices] for part in PARTS)
        batch = Batch(*sequences.unbind(1))
        chunked_loss = self.state.route  # a ChunkedLoss: it computes the logits of a few tokens at a time
        # This applies the function to the log-probabilities at each target token, a chunk of tokens at a time.
        divergences, *_ = scoring.map_over_targets(
            self.state.model, batch, chunked_loss, kl_per_token, top_ids, ref_top_probs
        )
        return divergences.sum() / batch.count().clamp(min=1)

    def add_penalty(self, total: Tensor, count: Tensor) -> Tensor:
        """Adds the KL penalty on one random packed sequence to `total`, a training loss summed over `count` terms."""
        if not (self.state.cfg.anchor and "anchor rows" in self.tensors):
            return total
        # The device's random generator is seeded at each step, for dropout, so a resumed run picks the same sequence.
        index = torch.randint(len(self.tensors["anchor rows"]), (1,), device=count.device)
        return total + count * self.state.cfg.anchor * self.divergence("anchor", index)

    @torch.no_grad()
    def drift(self) -> dict[str, float]:
        """Returns {"drift": the KL divergence on the general questions}, or {} if this run does not measure drift."""
        if "general rows" not in self.tensors:
            return {}
        if not self.state.progress.step:
            return {"drift": 0.0}
        with runtime.evaluating(self.state.model), self.state.runtime.autocast():
            return {"drift": max(self.divergence("general").item(), 0.0)}  # rounding can make it negative


def training_prompts(data: Data, seed: int) -> Iterator[list[int]]:
    """Yields the token ids before the assistant's first reply, for up to 1,000 training conversations per dataset."""
    for conversations in data.chat_datasets:
        boundaries = [0, *conversations.ends["train"].tolist()]
        for index in np.random.default_rng(seed).permutation(len(boundaries) - 1)[:1000].tolist():
            # The mask is true at the tokens of replies, so its argmax is where the first reply starts.
            length = max(1, int(conversations.masks["train"][boundaries[index] : boundaries[index + 1]].argmax()))
            yield conversations.splits["train"].read(np.array([boundaries[index]]), length)[0].tolist()


def generate_anchor_prompts(model: LanguageModel, data: Data, seed: int) -> list[list[int]]:
    """Generates the anchor questions, and returns each as the token ids of a complete chat prompt.

    It takes a prompt from the training data, cuts the prompt off after the first word of the user's question, and lets
    the model continue from there. The new question thus keeps the prompt's system message. Generated prompts that
    duplicate a training prompt are dropped.
    """
    template = chat.Template(chat.ready_for_chat(data.tokenizer))
    rendered = template.render([{"role": "user", "content": "THE QUESTION"}], add_generation_prompt=True)
    before_question, _, after_question = rendered.partition("THE QUESTION")
    header_start = max([0, *(match.start() for match in template.special_token_pattern.finditer(before_question))])
    user_header = before_question[header_start:]  # such as "<|im_start|>user\n"

    # A prefix is the text of a prompt from the start of the chat template to the end of the question's first word.
    prefixes = []
    training_texts = set()
    for ids in training_prompts(data, seed):
        prompt_bytes = b"".join(template.token_texts[i] for i in ids)  # the bytes of every token, special ones included
        text = prompt_bytes.decode(errors="ignore").removesuffix(after_question)
        question = text.rpartition(user_header)[2] if user_header else text
        # In a language that is written without spaces, the first character serves as the first word.
        first_word = question.partition(" ")[0] if " " in question[:20] else question[:1]
        training_texts.add(text)
        prefixes.append(text.removesuffix(question) + first_word)
    prefixes = prefixes or [before_question + word for word in DEFAULT_FIRST_WORDS]
    # More data means more training steps, which need more anchor questions.
    count = min(MAX_QUESTIONS, max(MIN_QUESTIONS, 3 * len(prefixes)))
    prefixes = [prefixes[index % len(prefixes)] for index in range(count)]

    sampling = Sampling(temperature=0.9, max_new_tokens=MAX_QUESTION_TOKENS, stop=["\n"])
    generator = generate.seeded_generator(model.device, seed)
    prefix_ids = [template.ids_of(text).tolist() for text in prefixes]
    continuations = generate.completions(model, template.tokenizer, prefix_ids, sampling, generator)
    generated_texts = set()
    for prefix, continuation in zip(prefixes, continuations, strict=True):
        question, question_mark, _ = continuation.partition("?")
        generated_texts.add(prefix + template.escaped(question + question_mark))
    suffix = after_question + template.empty_think_block  # an empty think block makes a reasoning model answer at once
    return [template.ids_of(text + suffix).tolist() for text in generated_texts - training_texts]


def general_prompts(tokenizer: Tokenizer) -> list[list[int]]:
    """Returns the token ids of a chat prompt for each of GENERAL_QUESTIONS that this tokenizer can encode."""
    prompts = []
    with contextlib.suppress(UserError):  # a broken chat template must not stop a fine-tune on plain text
        template = chat.Template(chat.ready_for_chat(tokenizer))
        for question in GENERAL_QUESTIONS:
            with contextlib.suppress(UserError):  # a character-level vocabulary may lack a question's characters
                prompts.append(template.prompt_ids([{"role": "user", "content": question}], may_think=False))
    return prompts


def pack_sequences(examples: list[PromptAndAnswer]) -> Tensor:
    """Packs the examples into sequences, and returns their (sequences, 3, T) inputs, targets and positions.

    Only the tokens of answers are targets. If a prompt begins with the same tokens as the previous prompt in its
    sequence, such as a system message, those tokens are stored only once, and the positions restart just after them.
    """
    sequences: list[list[tuple[int, int, int]]] = [[]]
    previous_prompt: list[int] = []
    for index in np.random.default_rng(0).permutation(len(examples)).tolist():
        ids = examples[index].prompt + examples[index].answer
        first_target = len(examples[index].prompt) - 1
        tokens = [(ids[i], ids[i + 1] if i >= first_target else IGNORE, i) for i in range(len(ids) - 1)]
        shared = 0
        while shared < min(first_target, len(previous_prompt)) and previous_prompt[shared] == ids[shared]:
            shared += 1
        if sequences[-1] and len(sequences[-1]) + len(tokens) - shared > PACKED_LENGTH:
            sequences.append([])
            shared = 0
        sequences[-1] += tokens[shared:]
        previous_prompt = ids[:first_target]
    longest = max(map(len, sequences))
    return torch.tensor([tokens + [(0, IGNORE, 0)] * (longest - len(tokens)) for tokens in sequences]).mT.contiguous()


@torch.no_grad()
def top_k_predictions(model: LanguageModel, sequences: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Returns the (sequences, T, k) ids and probabilities of the top-k next tokens, with 0 where there is no target."""
    shape = (len(sequences), sequences.size(2), min(TOP_K, vocab_size))
    ids = torch.zeros(shape, dtype=torch.long, device=sequences.device)
    probs = torch.zeros(shape, device=sequences.device)
    for index, (inputs, targets, positions) in enumerate(sequences.cpu()):
        target_indices = (targets != IGNORE).nonzero()[:, 0].to(sequences.device)
        hidden = model.hidden(inputs[None].to(sequences.device), positions[None].to(sequences.device))
        hidden = hidden[:, target_indices]
        top = model.logits(hidden)[0, :, :vocab_size].float().softmax(-1).topk(shape[2])
        ids[index, target_indices] = top.indices
        probs[index, target_indices] = top.values
    return ids, probs
