"""Asks a model the user's own questions, and scores its replies. This is --questions, in eval.py and in train.py."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import Reading, Sampling
from gptkiln.corpus import chat, chat_files, sources, turns
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.inference import answers, generate, scoring
from gptkiln.inference.scorer import Reply, Scorer, parse_specs
from model import GPT

ALWAYS_REPORTED = ("exact", "contains")
OTHER_KEYS = ("loss", "questions", "question", "expected", "answer", "against")  # in what eval.py prints and writes
SPARE_TOKENS = 48  # that a reply may have beyond the longest expected one
REASONING_TOKENS = 512  # that a reply may have where it can reason before it answers


@dataclass
class Quiz:
    """Questions, whose last replies are the expected ones, and how to score a model's replies to them."""

    questions: list[Conversation]
    scorer: Scorer

    @property
    def metric_names(self) -> list[str]:
        return [spec.name for spec in self.scorer.specs]

    @property
    def allows_reasoning(self) -> bool:
        """Whether a right reply may be far longer than the expected one, since only its final answer is compared."""
        has_other_metrics = len(self.scorer.specs) > len(ALWAYS_REPORTED)
        return has_other_metrics or any(answers.marked_answer(expected_text(each)) for each in self.questions)


def expected_text(question: Conversation) -> str:
    return question.messages[-1]["content"]


def read_questions(name: str, reading: Reading, limit: int | None) -> list[Conversation]:
    skipped: Counter[str] = Counter()
    files = sources.find([name], reading, skipped)
    conversations = chat_files.read_conversations(files, reading, skipped, is_quiz=True)
    questions = [conversation for _, conversation in itertools.islice(conversations, limit)]
    for line in sources.what_was_skipped(skipped):
        say(line)

    if not questions:
        raise UserError(f"{name} has no questions with their answers")
    for question in questions:
        if not answers.after_thinking(expected_text(question)).strip():
            raise UserError(f"{question.place} has no text to compare an answer with; remove it")
    return questions


def read_quiz(name: str, reading: Reading, metrics: list[str] | None = None, limit: int | None = None) -> Quiz:
    """Reads the file that --questions names, and loads what --metric names."""
    added = [text for text in metrics or [] if text not in ALWAYS_REPORTED]
    specs = parse_specs([*ALWAYS_REPORTED, *added], "--metric")
    for spec in specs:
        if spec.name in OTHER_KEYS:
            raise UserError(f"`{spec.name}` already names something else in the results; rename it in {spec.file}")
    return Quiz(read_questions(name, reading, limit), Scorer(specs))


def check_length(model: GPT, question: Conversation, tokens: int) -> None:
    if tokens > model.config.block_size + 1:
        raise UserError(f"{question.place} is longer than the context of {model.config.block_size:,}; remove it")


def expected_replies(model: GPT, template: chat.Template, questions: list[Conversation]) -> list[chat.Example]:
    """Tokenizes each question with its expected reply, which has the only targets."""
    examples = []
    for question in questions:
        *history, reply = question.messages
        try:
            example = template.examples([*turns.as_context(history), reply], question.tools)[-1]
        except chat.Unusable as reason:
            raise UserError(f"{question.place} is one of the {reason}; fix or remove it") from None
        check_length(model, question, len(example.ids))
        examples.append(example)
    return examples


def default_max_new_tokens(model: GPT, quiz: Quiz, prompts: list[list[int]], expected_lengths: list[int]) -> int:
    tokens = max(expected_lengths) + SPARE_TOKENS
    if quiz.allows_reasoning:
        room = model.config.block_size - max(map(len, prompts))
        tokens = max(tokens, min(REASONING_TOKENS, room))
    return tokens


def make_reply(question: Conversation, answer: str, text: str, ids: list[int]) -> Reply:
    """A function gets the messages as `prompt`, and the expected reply as `answer` unless a field has that name."""
    record = {"answer": expected_text(question)} | (question.record or {}) | {"prompt": question.messages[:-1]}
    return Reply(answer, [expected_text(question), *question.accepted], question.choices, text, ids, record)


def chat_replies(model: GPT, tokenizer: Tokenizer, quiz: Quiz, share: slice, max_new_tokens: int | None) -> list[Reply]:
    """Replies through the chat template. The model may think only where the expected reply does."""
    tokenizer = chat.ready_for_chat(tokenizer)
    template = chat.Template(tokenizer)
    questions = quiz.questions[share]
    lengths = [int(example.is_target.sum()) for example in expected_replies(model, template, questions)]
    prompts = []
    for question in questions:
        thinking, _ = chat.thinking_and_answer(question.messages[-1])
        prompts.append(template.prompt_ids(question.messages[:-1], question.tools, may_think=bool(thinking)))

    max_new_tokens = max_new_tokens or default_max_new_tokens(model, quiz, prompts, lengths)
    sampling = Sampling(temperature=0, max_new_tokens=max_new_tokens)
    generator = torch.Generator(model.device)
    all_ids = generate.drawn_ids(model, tokenizer, prompts, sampling, generator, tokenizer.stops, show_progress=True)

    replies = []
    for question, prompt, ids in zip(questions, prompts, all_ids, strict=True):
        content = ids[:-1] if ids[-1] in tokenizer.stops else ids
        answer = answers.reply_after_thinking(tokenizer, prompt, content)
        replies.append(make_reply(question, answer, tokenizer.decode(content), ids))
    return replies


def plain_replies(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, share: slice, max_new_tokens: int | None
) -> list[Reply]:
    """Continues each question as plain text, to the end of the line unless an expected reply has several."""
    questions = quiz.questions[share]
    prompt_texts = [turns.as_plain_text(question.messages[:-1]) for question in questions]
    prompts = [generate.prompt_ids(tokenizer, text) for text in prompt_texts]
    for question, prompt in zip(questions, prompts, strict=True):
        check_length(model, question, len(prompt) + 1)

    lengths = [len(expected_text(question).encode()) for question in questions]  # no token is shorter than a byte
    max_new_tokens = max_new_tokens or default_max_new_tokens(model, quiz, prompts, lengths)
    has_several_lines = any("\n" in expected_text(question).strip() for question in quiz.questions)
    sampling = Sampling(temperature=0, max_new_tokens=max_new_tokens, stop=[] if has_several_lines else ["\n"])
    texts = generate.completions(model, tokenizer, prompts, sampling, torch.Generator(model.device))

    replies = []
    for question, prompt_text, text in zip(questions, prompt_texts, texts, strict=True):
        opening = chat.THINK if prompt_text.rstrip().endswith(chat.THINK) else ""
        replies.append(make_reply(question, answers.after_thinking(opening + text), text, tokenizer.encode(text)))
    return replies


def write_replies(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, share: slice = slice(None), max_new_tokens: int | None = None
) -> list[Reply]:
    """Generates the model's greedy reply to each question, or to one rank's `share` of them."""
    if not quiz.questions[share]:
        return []
    write = chat_replies if tokenizer.chat_template else plain_replies
    return write(model, tokenizer, quiz, share, max_new_tokens)


def expected_loss(model: GPT, tokenizer: Tokenizer, questions: list[Conversation]) -> float:
    """Returns a chat model's mean loss on the expected replies."""
    examples = expected_replies(model, chat.Template(chat.ready_for_chat(tokenizer)), questions)
    batches = (batch for _, batch in scoring.padded_batches(model, examples))
    return scoring.batches_loss(model, batches, None, tokenizer.token_bytes)["loss"] or 0.0


def say_if_cut_off(tokenizer: Tokenizer, replies: list[Reply]) -> None:
    stops = chat.ready_for_chat(tokenizer).stops
    cut_off = [reply for reply in replies if reply.ids[-1] not in stops]
    if cut_off:
        share = f"{len(cut_off):,} of {len(replies):,}"
        say(f"{share} replies were cut off at {len(cut_off[0].ids):,} tokens; --max_new_tokens raises that limit")


def evaluate(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, max_new_tokens: int | None = None
) -> tuple[dict[str, float | None], list[dict[str, Any]]]:
    """Returns the mean of each metric, and a row for each question with the reply and its scores.

    A reply that has no score is left out of that metric's mean.
    """
    replies = write_replies(model, tokenizer, quiz, max_new_tokens=max_new_tokens)
    scores = quiz.scorer.score(replies)

    means: dict[str, float | None] = {}
    rows: list[dict[str, Any]] = [{"answer": reply.text} for reply in replies]
    for spec in quiz.scorer.specs:
        scored = []
        for row, score in zip(rows, scores[spec.name], strict=True):
            if math.isnan(score):
                row[spec.name] = None
            else:
                row[spec.name] = score if spec.file else bool(score)
                scored.append(score)
        means[spec.name] = sum(scored) / len(scored) if scored else None
        if len(scored) < len(rows):
            say(f"{spec.name} scored only {len(scored):,} of the {len(rows):,} replies")

    if tokenizer.chat_template:
        say_if_cut_off(tokenizer, replies)
        means["loss"] = expected_loss(model, tokenizer, quiz.questions)
    return means | {"questions": len(rows)}, rows
