"""What eval.py asks a model: the user's own questions, and the LAMBADA and HellaSwag benchmarks.

The benchmarks have lm-evaluation-harness's prompts and scoring.
"""

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import chat
import conversations
import hub
import records
import runtime
import sources
from conversations import Conversation
from generate import completions, prompt_ids
from messages import UserError, first_line, import_extra, say
from model import GPT
from options import PrepareOptions, Reading, Sampling
from scoring import IGNORE, batches_loss, token_losses
from tokenizer import Tokenizer

UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, where each character counts as a word
SPARE_TOKENS = 48  # that an answer may have beyond the longest expected one
ON_HUB = {
    "lambada": ("EleutherAI/lambada_openai", "data/lambada_test.jsonl"),
    "hellaswag": ("Rowan/hellaswag", "data/validation-00000-of-00001.parquet"),
}


@dataclass
class Example:
    context: str
    endings: list[str]  # each follows the context after a space
    answer: int = 0


def lambada(record: dict[str, Any]) -> Example:
    context, _, word = record["text"].rpartition(" ")
    return Example(context, [word])


def hellaswag(record: dict[str, Any]) -> Example:
    def tidy(text: str) -> str:  # of WikiHow's [header] and [step] marks
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    context = tidy(f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}")
    endings, answer = [tidy(ending) for ending in record["endings"]], int(record["label"])
    if not 0 <= answer < len(endings):
        raise ValueError(f"no ending {answer}")
    return Example(context, endings, answer)


def read_examples(task: str, file: str | None, reading: Reading, limit: int | None) -> list[Example]:
    path = Path(file) if file else hub.download(*ON_HUB[task], kind="dataset")
    found: Iterator[tuple[str, Any]] = records.json_values(path, reading)
    if path.suffix == ".parquet":
        rows = import_extra("pyarrow.parquet").read_table(path).to_pylist()
        found = ((f"row {number}", row) for number, row in enumerate(rows, 1))
    examples = []
    for place, record in itertools.islice(found, limit):
        try:
            examples.append({"lambada": lambada, "hellaswag": hellaswag}[task](record))
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            problem = f"it has no field {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{path}, {place} is not a labelled {task} example ({problem})") from None
    if not examples:
        raise UserError(f"{path} holds no examples")
    return examples


def score_endings(model: GPT, tokenizer: Tokenizer, examples: list[Example]) -> list[list[tuple[float, bool]]]:
    """Returns, for each ending of each example, its loss and whether greedy decoding would write it."""
    rows = []  # (example, ending, ids, how many of them are the ending's)
    for number, example in enumerate(examples):
        context = prompt_ids(tokenizer, example.context.rstrip())
        own = len(tokenizer.encode(example.context.rstrip()))
        for choice, ending in enumerate(example.endings):
            ids = tokenizer.encode(f"{example.context} {ending}")[own:]  # encoded together, as the model would see them
            if len(ids) > model.config.block_size:
                raise UserError(f"an ending of example {number + 1} has {len(ids)} tokens, more than the window holds")
            rows.append((number, choice, (context + ids)[-model.config.block_size - 1 :], len(ids)))
    rows.sort(key=lambda row: -len(row[2]))  # so that a batch has next to no padding

    device = model.head_weight.device
    scores = [[(0.0, False)] * len(example.endings) for example in examples]
    with tqdm(total=len(rows), unit=" endings", leave=False, disable=None) as bar:
        while rows:
            width = len(rows[0][2]) - 1
            count = max(1, runtime.scoring_tokens(device) // max(1, width))
            batch, rows = rows[:count], rows[count:]
            inputs, targets = torch.zeros(len(batch), width, dtype=torch.long), torch.full((len(batch), width), IGNORE)
            for row, (_, _, ids, scored) in enumerate(batch):
                inputs[row, : len(ids) - 1] = torch.tensor(ids[:-1])
                targets[row, len(ids) - 1 - scored : len(ids) - 1] = torch.tensor(ids[len(ids) - scored :])
            losses, hits = token_losses(model, inputs.to(device), targets.to(device), tokenizer.vocab_size)
            for (number, choice, _, _), loss, hit in zip(
                batch, losses.sum(1).tolist(), hits.all(1).tolist(), strict=True
            ):
                scores[number][choice] = (loss, hit)
            bar.update(len(batch))
    return scores


def judge(task: str, example: Example, scores: list[tuple[float, bool]]) -> dict[str, float]:
    if task == "lambada":
        return {"acc": scores[0][1], "loss": scores[0][0]}
    losses = [loss for loss, _ in scores]
    per_char = [
        loss / len(ending) if ending else math.inf for loss, ending in zip(losses, example.endings, strict=True)
    ]
    return {name: x.index(min(x)) == example.answer for name, x in (("acc", losses), ("acc_norm", per_char))}


def evaluate(task: str, model: GPT, tokenizer: Tokenizer, examples: list[Example]) -> dict[str, Any]:
    judged = [judge(task, *pair) for pair in zip(examples, score_endings(model, tokenizer, examples), strict=True)]
    result = {name: sum(scores[name] for scores in judged) / len(judged) for name in judged[0]}
    if "loss" in result:
        result["perplexity"] = math.exp(min(result.pop("loss"), 700))
    return result | {"examples": len(examples)}


def read_questions(name: str, reading: Reading, limit: int | None) -> list[Conversation]:
    options, skipped = PrepareOptions(**vars(reading), format="chat"), Counter[str]()
    found = conversations.read_conversations(sources.find([name], reading, skipped), options, skipped)
    questions = [conversation for _, conversation in itertools.islice(found, limit)]
    for line in sources.what_was_skipped(skipped):
        say(line)
    if not questions:
        raise UserError(f"{name} has no questions with their answers")
    return questions


def plain_words(text: str) -> str:
    """An answer's words, without thinking, letter case or punctuation. A number keeps its sign and decimal point."""
    answer = text.rpartition(chat.END_THINK)[2].partition(chat.THINK)[0]  # thinking that never ended is no answer
    answer = unicodedata.normalize("NFKC", answer).casefold()
    marks = "".join({char for char in answer if unicodedata.category(char).startswith("M")})  # such as Hindi's vowels
    word = rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[{UNSPACED}]|(?:[^\W\d{UNSPACED}]|[\0{marks}])+"
    return " ".join(re.findall(word, answer)) or answer.strip()


def judged(answer: str, expected: str) -> dict[str, Any]:
    """The expected words must stand whole, so that 12 is not found in 120."""
    said, wanted = plain_words(answer), plain_words(expected)
    return {"answer": answer, "exact": said == wanted, "contains": f" {wanted} " in f" {said} "}


def answer_questions(
    model: GPT, template: chat.Template, questions: list[Conversation]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Writes each last reply greedily. Returns the scores, with the expected replies' loss, and each answer."""
    examples, prompts, tokenizer = [], [], template.tokenizer
    for question in questions:
        *history, reply = question.messages
        if not plain_words(reply["content"]):
            raise UserError(f"{question.place} has no text to compare an answer with; remove it")
        try:
            examples.append(template.examples([*conversations.as_context(history), reply], question.tools)[-1])
        except chat.Unusable as reason:
            raise UserError(f"{question.place} is one of the {reason}; mend or remove it") from None
        if len(examples[-1].ids) > model.config.block_size + 1:
            raise UserError(f"{question.place} is longer than the context of {model.config.block_size:,}; remove it")
        opening = "" if chat.thinking_and_answer(reply)[0] else template.no_thinking
        prompts.append(template.ids_of(template.render(history, True, question.tools) + opening).tolist())
    longest = max(int(example.is_target.sum()) for example in examples)
    sampling = Sampling(temperature=0, max_new_tokens=longest + SPARE_TOKENS)
    written = completions(model, tokenizer, prompts, sampling, torch.Generator(model.head_weight.device))
    answers = [judged(text, x.messages[-1]["content"]) for text, x in zip(written, questions, strict=True)]

    def batches() -> Iterator[np.ndarray]:
        by_length = sorted(examples, key=lambda example: -len(example.ids))
        while by_length:
            length = len(by_length[0].ids) - 1
            size = max(1, runtime.scoring_tokens(model.head_weight.device) // length)
            group, by_length = by_length[:size], by_length[size:]
            batch = np.stack([np.zeros((len(group), length), np.int64), np.full((len(group), length), IGNORE)])
            for inputs, targets, example in zip(*batch, group, strict=True):
                inputs[: len(example.ids) - 1] = example.ids[:-1]
                targets[: len(example.ids) - 1] = np.where(example.is_target[1:], example.ids[1:].astype(int), IGNORE)
            yield batch

    scores = {kind: sum(answer[kind] for answer in answers) / len(answers) for kind in ("exact", "contains")}
    loss = batches_loss(model, batches(), None, tokenizer.token_bytes)["loss"] or 0.0
    return scores | {"loss": loss, "questions": len(answers)}, answers
