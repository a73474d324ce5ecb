"""The questions and answers of an anchor. The model writes both before it is tuned, so they need no data of ours.

Tuned on a few conversations, a small model learns their wording along with their manner, and stops answering what it
knew. So a tune rehearses the model's own answers to factual questions, put in the manner that is being taught.
`--memorize` rehearses questions like the data's own instead, since new facts spill over into those.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from gptkiln.common.options import Sampling
from gptkiln.corpus import chat, load
from gptkiln.inference import generate
from model import GPT

QUESTION_TOKENS, SHORT_QUESTION_TOKENS = 20, 10  # the most that the model may add to a question's start
MOST_QUESTIONS = 512
FACTUAL_STARTS = ("What is the", "Who", "When", "Where is", "Which", "How many", "Who was the", "What")


@dataclass
class Exchange:
    prompt: list[int]
    answer: list[int]
    own: range  # the places in the answer that are the model's own words; the manner has put the others there
    plain_start: list[int] = field(default_factory=list)  # what stood before those words when the model wrote them

    def as_written(self) -> "Exchange":
        """The model's own words, with no manner around them. A greeting would change what it finds likely."""
        return Exchange(self.prompt + self.plain_start, [self.answer[at] for at in self.own], range(len(self.own)))


def first_exchanges(data: load.Data, seed: int) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of the first prompt and reply of up to 1,000 conversations from each dataset."""
    for chat_data in data.chat_datasets:
        ends = [0, *chat_data.ends["train"].tolist()]
        for number in np.random.default_rng(seed).permutation(len(ends) - 1)[:1000].tolist():
            is_target = np.append(chat_data.masks["train"][ends[number] : ends[number + 1]], False)
            start = max(1, int(is_target.argmax()))
            end = start + int(is_target[start:].argmin())
            ids = chat_data.splits["train"].read(np.array([ends[number]]), end)[0].tolist()
            yield ids[:start], ids[start:]


def around_a_question(template: chat.Template) -> tuple[str, str]:
    before, _, after = template.render([{"role": "user", "content": "THE QUESTION"}], True).partition("THE QUESTION")
    return before, after


def written_prompts(
    model: GPT, template: chat.Template, starts: list[str], count: int, seed: int, tokens: int
) -> set[str]:
    """Has the model finish questions that begin so. Each text runs from the template's start to the question's end."""
    starts = [starts[number % len(starts)] for number in range(min(count, MOST_QUESTIONS))]
    sampling = Sampling(temperature=0.9, max_new_tokens=tokens, stop=["\n"])
    generator = generate.seeded_generator(model.device, seed)
    begun = [template.ids_of(text).tolist() for text in starts]
    rests = generate.completions(model, template.tokenizer, begun, sampling, generator)
    return {x + template.escaped("".join(rest.partition("?")[:2])) for x, rest in zip(starts, rests, strict=True)}


def as_ids(template: chat.Template, written: set[str]) -> list[list[int]]:
    ending = around_a_question(template)[1] + template.no_thinking
    return [template.ids_of(text + ending).tolist() for text in written]


def factual_prompts(model: GPT, template: chat.Template, steps: int, seed: int) -> list[list[int]]:
    """A longer run gets more, so that each is repeated less."""
    starts = [around_a_question(template)[0] + words for words in FACTUAL_STARTS]
    written = written_prompts(model, template, starts, max(16, 4 * steps), seed, SHORT_QUESTION_TOKENS)
    # One that ends so soon mostly asks for a fact, and has a short answer.
    return as_ids(template, {text for text in written if text.endswith("?")} or written)


def nearby_prompts(model: GPT, template: chat.Template, data: load.Data, seed: int) -> list[list[int]]:
    """Questions that each begin with the first word of one of the data's, and stand in that one's place."""
    before, after = around_a_question(template)
    header = before[max([0, *(found.start() for found in template.special_token_pattern.finditer(before))]) :]
    starts, asked = [], set()
    for ids, _ in first_exchanges(data, seed):
        text = b"".join(template.spellings[i] for i in ids).decode(errors="ignore").removesuffix(after)
        question = text.rpartition(header)[2] if header else text
        first_word = question.partition(" ")[0] if " " in question[:20] else question[:1]
        asked.add(text)
        starts.append(text.removesuffix(question) + first_word)
    # More facts take more steps to learn, so the anchor grows too.
    return as_ids(
        template, written_prompts(model, template, starts, max(96, 3 * len(starts)), seed, QUESTION_TOKENS) - asked
    )


def shared_start(texts: list[str]) -> str:
    """The longest start that more than half of the texts have."""
    start = ""
    while following := Counter(x[len(start)] for x in texts if x.startswith(start) and x != start).most_common(1):
        if 2 * following[0][1] <= len(texts) or len(start) == 200:
            break
        start += following[0][0]
    return start


class Manner:
    """What most of the data's replies begin and end with, such as a greeting and a farewell. Either may be empty."""

    def __init__(self, template: chat.Template, data: load.Data, seed: int) -> None:
        self.tokenizer, self.end = template.tokenizer, template.tokenizer.markers[template.end_marker]
        replies = [
            self.tokenizer.decode(ids).rpartition(chat.END_THINK)[2].strip() for _, ids in first_exchanges(data, seed)
        ]
        replies = replies if len(set(replies)) > 2 else []  # or what they share would be all of their content
        # Each is cut at punctuation, so that a first word such as "The" is no greeting.
        self.opening = re.sub(r"[\w ]+\Z", lambda rest: " " * rest[0].startswith(" "), shared_start(replies)).lstrip()
        ending = shared_start([reply[::-1] for reply in replies])[::-1]
        self.closing = (
            found[1]
            if (found := re.search(r"[.!?](\s+\S.*)", f".{ending}" if ending[:1].isspace() else ending, re.DOTALL))
            else ""
        )

    def applied(self, prompt: list[int], answer: list[int]) -> Exchange:
        """Puts an answer in this manner. One that is unfinished gets no closing, lest the model learn to say less."""
        encode, is_finished = self.tokenizer.encode_later_chunk, answer[-1] in self.tokenizer.stops
        text = self.tokenizer.decode(answer).strip()
        plain, ids = encode(text).tolist(), encode(self.opening + text).tolist()
        closing = [*encode(self.closing).tolist(), self.end] if is_finished else []
        # After an opening the first word is taught too, since its tokens differ once a space stands before it.
        alike = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids[::-1], plain[::-1], strict=False)))
        return Exchange(prompt, ids + closing, range(len(ids) - alike, len(ids)), plain[: len(plain) - alike])
