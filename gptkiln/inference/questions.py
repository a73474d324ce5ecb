"""Asks a model the user's own questions, and scores its replies. This is --questions, in eval.py and in train.py."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import ReadOptions, Sampling
from gptkiln.corpus import chat, chat_files, sources, turns
from gptkiln.corpus.conversations import Conversation
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.inference import answers, generate, scoring
from gptkiln.inference.scorer import Reply, Scorer, parse_specs
from model import GPT

ALWAYS_REPORTED = ("exact", "contains")
# Keys that eval.py's output already uses, so a user's metric cannot have one of these names.
RESERVED_NAMES = ("loss", "questions", "question", "expected", "answer", "against")
SPARE_TOKENS = 48  # how many tokens longer than the longest expected reply a generated reply may be
REASONING_TOKENS = 512  # the token limit for a reply that may reason before it gives its answer


@dataclass
class Quiz:
    """The questions, and the scorer for a model's replies.

    Each question is a conversation whose last message is the expected reply.
    """

    questions: list[Conversation]
    scorer: Scorer

    @property
    def metric_names(self) -> list[str]:
        return [spec.name for spec in self.scorer.specs]

    @property
    def allows_reasoning(self) -> bool:
        """Whether a correct reply may be far longer than the expected one, since only final answers are compared."""
        has_other_metrics = len(self.scorer.specs) > len(ALWAYS_REPORTED)
        return has_other_metrics or any(answers.marked_answer(expected_text(each)) for each in self.questions)


def expected_text(question: Conversation) -> str:
    return question.messages[-1]["content"]


def read_questions(name: str, read_options: ReadOptions, limit: int | None) -> list[Conversation]:
    """Reads up to `limit` questions. `read_options` says how to read the files, such as their encoding."""
    skipped: Counter[str] = Counter()
    files = sources.find([name], read_options, skipped)
    conversations = chat_files.read_conversations(files, read_options, skipped, is_quiz=True)
    questions = [conversation for _, conversation in itertools.islice(conversations, limit)]
    for line in sources.what_was_skipped(skipped):
        say(line)

    if not questions:
        raise UserError(f"{name} has no questions with their answers")
    for question in questions:
        if not answers.after_thinking(expected_text(question)).strip():
            raise UserError(f"{question.place} has no text to compare an answer with; remove it")
    return questions


def read_quiz(name: str, read_options: ReadOptions, metrics: list[str] | None = None, limit: int | None = None) -> Quiz:
    """Reads the file that --questions names, and loads what --metric names."""
    extra_metrics = [text for text in metrics or [] if text not in ALWAYS_REPORTED]
    specs = parse_specs([*ALWAYS_REPORTED, *extra_metrics], "--metric")
    for spec in specs:
        if spec.name in RESERVED_NAMES:
            raise UserError(f"`{spec.name}` already names something else in the results; rename it in {spec.file}")
    return Quiz(read_questions(name, read_options, limit), Scorer(specs))


def check_length(model: GPT, question: Conversation, tokens: int) -> None:
    """Refuses a question that does not fit in the context. `question.place` is its location in its file."""
    if tokens > model.config.block_size + 1:
        raise UserError(f"{question.place} is longer than the context of {model.config.block_size:,}; remove it")


def expected_replies(model: GPT, template: chat.Template, questions: list[Conversation]) -> list[chat.Example]:
    """Tokenizes each question with its expected reply. Only the tokens of that reply are targets of the loss."""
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
    """Bundles a generated reply with what the scorers need to know about its question.

    A user's scoring function gets the fields of the question's line in the file (`question.record`), and the messages
    as `prompt`. It gets the expected reply as `answer`, unless the file has a field of that name.
    """
    fields = {"answer": expected_text(question)} | (question.record or {}) | {"prompt": question.messages[:-1]}
    return Reply(answer, [expected_text(question), *question.accepted], question.choices, text, ids, fields)


def chat_replies(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, rank_slice: slice, max_new_tokens: int | None
) -> list[Reply]:
    """Generates replies through the chat template. Thinking is enabled only if the expected reply has thinking."""
    tokenizer = chat.ready_for_chat(tokenizer)
    template = chat.Template(tokenizer)
    questions = quiz.questions[rank_slice]
    lengths = [int(example.is_target.sum()) for example in expected_replies(model, template, questions)]
    prompts = []
    for question in questions:
        thinking, _ = chat.thinking_and_answer(question.messages[-1])
        prompts.append(template.prompt_ids(question.messages[:-1], question.tools, may_think=bool(thinking)))

    max_new_tokens = max_new_tokens or default_max_new_tokens(model, quiz, prompts, lengths)
    sampling = Sampling(temperature=0, max_new_tokens=max_new_tokens)
    generator = torch.Generator(model.device)
    all_ids = generate.generate_ids(model, tokenizer, prompts, sampling, generator, tokenizer.stops, show_progress=True)

    replies = []
    for question, prompt, ids in zip(questions, prompts, all_ids, strict=True):
        content = ids[:-1] if ids[-1] in tokenizer.stops else ids
        answer = answers.reply_after_thinking(tokenizer, prompt, content)
        replies.append(make_reply(question, answer, tokenizer.decode(content), ids))
    return replies


def plain_replies(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, rank_slice: slice, max_new_tokens: int | None
) -> list[Reply]:
    """Continues each question as plain text. A reply ends at a newline, unless any expected reply has several lines."""
    questions = quiz.questions[rank_slice]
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


def generate_replies(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, rank_slice: slice = slice(None), max_new_tokens: int | None = None
) -> list[Reply]:
    """Generates the model's greedy reply to each question. `rank_slice` selects the questions of this rank."""
    if not quiz.questions[rank_slice]:
        return []
    reply_function = chat_replies if tokenizer.chat_template else plain_replies
    return reply_function(model, tokenizer, quiz, rank_slice, max_new_tokens)


def expected_loss(model: GPT, tokenizer: Tokenizer, questions: list[Conversation]) -> float:
    """Returns a chat model's mean loss on the expected replies."""
    examples = expected_replies(model, chat.Template(chat.ready_for_chat(tokenizer)), questions)
    batches = (batch for _, batch in scoring.padded_batches(model, examples))
    return scoring.batches_loss(model, batches, None, tokenizer.token_bytes)["loss"] or 0.0


def say_if_cut_off(tokenizer: Tokenizer, replies: list[Reply]) -> None:
    stops = chat.ready_for_chat(tokenizer).stops
    cut_off = [reply for reply in replies if reply.ids[-1] not in stops]
    if cut_off:
        how_many = f"{len(cut_off):,} of {len(replies):,}"
        say(f"{how_many} replies were cut off at {len(cut_off[0].ids):,} tokens; --max_new_tokens raises that limit")


def evaluate(
    model: GPT, tokenizer: Tokenizer, quiz: Quiz, max_new_tokens: int | None = None
) -> tuple[dict[str, float | None], list[dict[str, Any]]]:
    """Returns the mean of each metric, and a dict for each question with the model's reply and its scores.

    A reply that a metric did not score is left out of that metric's mean.
    """
    replies = generate_replies(model, tokenizer, quiz, max_new_tokens=max_new_tokens)
    scores = quiz.scorer.score(replies)

    means: dict[str, float | None] = {}
    results: list[dict[str, Any]] = [{"answer": reply.text} for reply in replies]
    for spec in quiz.scorer.specs:
        scored = []
        for result, score in zip(results, scores[spec.name], strict=True):
            if math.isnan(score):
                result[spec.name] = None
            else:
                result[spec.name] = score if spec.file else bool(score)
                scored.append(score)
        means[spec.name] = sum(scored) / len(scored) if scored else None
        if len(scored) < len(results):
            say(f"{spec.name} scored only {len(scored):,} of the {len(results):,} replies")

    if tokenizer.chat_template:
        say_if_cut_off(tokenizer, replies)
        means["loss"] = expected_loss(model, tokenizer, quiz.questions)
    return means | {"questions": len(results)}, results
