"""Asks a model the user's own questions, for eval.py and train.py."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from config import UserError
from gptkiln.common.messages import say
from gptkiln.common.options import Reading, Sampling
from gptkiln.corpus import chat, chat_files, conversations, sources, turns
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.inference import generate, scoring
from model import GPT

UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, where each character counts as a word
# Spellings of one number: .5 is 0.5, 18.00 is 18, and 1,200 is 1200
PLAIN_NUMBERS = [(r"(?<![\w.])\.(?=\d)", "0."), (r"(?<![\d.])(\d+)\.0+(?!\.?\d)", r"\1"), (r"(?<=\d),(?=\d{3}\b)", "")]
SPARE_TOKENS = 48  # that an answer may have beyond the longest expected one


def read_questions(name: str, reading: Reading, limit: int | None) -> list[conversations.Conversation]:
    skipped = Counter[str]()
    found = chat_files.read_conversations(sources.find([name], reading, skipped), reading, skipped, is_quiz=True)
    questions = [conversation for _, conversation in itertools.islice(found, limit)]
    for line in sources.what_was_skipped(skipped):
        say(line)
    if not questions:
        raise UserError(f"{name} has no questions with their answers")
    if blank := next((x for x in questions if not plain_words(x.messages[-1]["content"])), None):
        raise UserError(f"{blank.place} has no text to compare an answer with; remove it")
    return questions


def without_thinking(text: str) -> str:
    return text.rpartition(chat.END_THINK)[2].partition(chat.THINK)[0]  # thinking that never ended is no answer


def plain_words(text: str) -> str:
    """An answer's words, without letter case or punctuation. A number keeps its sign, and `C++` or `O-` its ending."""
    answer = unicodedata.normalize("NFKC", without_thinking(text)).casefold()
    for pattern, plain in PLAIN_NUMBERS:
        answer = re.sub(pattern, plain, answer)
    marks = "".join({char for char in answer if unicodedata.category(char).startswith("M")})  # such as Hindi's vowels
    word = rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[{UNSPACED}]|(?:[^\W\d{UNSPACED}]|[\0{marks}])+(?:[+#]+|-(?![\w-]))?"
    return " ".join(re.findall(word, answer)) or answer.strip()


def judged(answer: str, expected: str) -> dict[str, Any]:
    """The expected words must stand whole, so that 12 is not found in 120."""
    said, wanted = plain_words(answer), plain_words(expected)
    contains = f" {wanted} " in f" {said} "
    if re.fullmatch("[a-j]", wanted):  # a choice's letter must be the only one named, and `a` in a sentence is none
        contains = said == wanted or labels_in(answer, "ABCDEFGHIJ") == {wanted.upper()}
    return {"answer": answer, "exact": said == wanted, "contains": contains}


def labels_in(answer: str, labels: Iterable[str]) -> set[str]:
    """The labels of choices that an answer names. `A` or `I` before a plain word is a word itself."""
    text = without_thinking(answer)
    is_word = r"(?! (?!is\b|or\b|and\b)[a-z]|'\w)"
    return {x for x in labels if re.search(rf"(?<![\w']){re.escape(x)}(?![\w+#]){is_word * (x in 'AI')}", text)}


def judged_against_all(answer: str, question: conversations.Conversation) -> dict[str, Any]:
    """Any accepted answer is right. Of choices, it must name the right one, by its label or its text, and no other."""
    accepted = [text for text in (question.messages[-1]["content"], *question.accepted) if plain_words(text)]
    verdicts = [judged(answer, expected) for expected in accepted]
    exact, contains = (any(verdict[kind] for verdict in verdicts) for kind in ("exact", "contains"))
    if question.choices and question.accepted:
        named, rest = set[str](), f" {plain_words(answer)} "
        for label, text in sorted(question.choices.items(), key=lambda x: -len(x[1])):  # New York before York
            if f" {plain_words(text)} " in rest and not re.fullmatch("[A-J]", text):
                named, rest = named | {label}, rest.replace(f" {plain_words(text)} ", "  ")
        letters = labels_in(answer, filter(str.isalpha, question.choices))
        contains = exact or named | letters == {question.accepted[0]}
    return {"answer": answer, "exact": exact, "contains": contains}


def expected_replies(
    model: GPT, template: chat.Template, questions: list[conversations.Conversation]
) -> list[chat.Example]:
    examples = []
    for question in questions:
        *history, reply = question.messages
        try:
            examples.append(template.examples([*turns.as_context(history), reply], question.tools)[-1])
        except chat.Unusable as reason:
            raise UserError(f"{question.place} is one of the {reason}; mend or remove it") from None
        check_length(model, question, len(examples[-1].ids))
    return examples


def check_length(model: GPT, question: conversations.Conversation, tokens: int) -> None:
    if tokens > model.config.block_size + 1:
        raise UserError(f"{question.place} is longer than the context of {model.config.block_size:,}; remove it")


def answers_to(model: GPT, tokenizer: Tokenizer, questions: list[conversations.Conversation]) -> list[dict[str, Any]]:
    """Writes each last reply greedily, and judges it. A model with no chat template continues the question as text."""
    expected, stop = [question.messages[-1]["content"] for question in questions], []
    if tokenizer.chat_template:
        template = chat.Template(tokenizer := chat.ready_for_chat(tokenizer))
        lengths = [int(example.is_target.sum()) for example in expected_replies(model, template, questions)]
        thinks = [bool(chat.thinking_and_answer(question.messages[-1])[0]) for question in questions]
        prompts = [template.prompt_ids(x.messages[:-1], x.tools, may) for x, may in zip(questions, thinks, strict=True)]
    else:
        lengths = [len(text.encode()) for text in expected]  # no token is shorter than a byte
        prompts = [generate.prompt_ids(tokenizer, turns.as_plain_text(x.messages[:-1])) for x in questions]
        stop = [] if any("\n" in text.strip() for text in expected) else ["\n"]
        for question, prompt in zip(questions, prompts, strict=True):
            check_length(model, question, len(prompt) + 1)
    sampling = Sampling(temperature=0, max_new_tokens=max(lengths, default=0) + SPARE_TOKENS, stop=stop)
    written = generate.completions(model, tokenizer, prompts, sampling, torch.Generator(model.device))
    return [judged_against_all(text, question) for text, question in zip(written, questions, strict=True)]


def answer_questions(
    model: GPT, tokenizer: Tokenizer, questions: list[conversations.Conversation]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Returns the scores and each answer. For a chat model, the scores include the expected replies' loss."""
    answers = answers_to(model, tokenizer, questions)
    scores = {kind: sum(answer[kind] for answer in answers) / len(answers) for kind in ("exact", "contains")}
    if tokenizer.chat_template:
        examples = expected_replies(model, chat.Template(chat.ready_for_chat(tokenizer)), questions)
        batches = (batch for _, batch in scoring.padded_batches(model, examples))
        scores["loss"] = scoring.batches_loss(model, batches, None, tokenizer.token_bytes)["loss"] or 0.0
    return scores | {"questions": len(answers)}, answers
