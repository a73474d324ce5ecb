"""Compares a model's answer with the expected one, for the built-in scorers `exact` and `contains`."""

import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from gptkiln.corpus.chat import END_THINK, THINK, with_think_markers
from gptkiln.corpus.tokenizer import Tokenizer

# GSM8K's `#### 5`. Markdown's headings begin the same way, so anything but a number counts only on the last line.
AFTER_HASHES = re.compile(r"(?<!#)####(?!#)\s*(?:([-\u2212$]*[\d.,/]+)[^\S\n]*$|(\S.*)\s*\Z)", re.MULTILINE)
IN_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)

QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019", "\u00ab\u00bb", "\u300c\u300d")
FULL_STOP = re.compile(r"(?<!\.)[.\u3002]\Z")
# The full-width forms of ASCII's characters, the typeset minus sign and the typeset apostrophe
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-"), 0x2019: ord("'")}
WITH_THOUSANDS = re.compile(r"(?<![\d.,(\[{])(?<![(\[{]-)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")  # but (1,200) is a pair
UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, which have no spaces between words
TOKEN = re.compile(rf"\d+(?:\.\d+)*|[^\W\d{UNSPACED}]+|\S")  # a number, a word, or any other one character


# Finding the answer in a reply


def after_thinking(text: str) -> str:
    """Returns what follows finished thinking. Thinking that never ends is no answer."""
    return text.rpartition(END_THINK)[2].partition(THINK)[0]


def reply_after_thinking(tokenizer: Tokenizer, prompt: list[int], reply: list[int]) -> str:
    """Does the same for a reply's ids. A chat template may have opened the thinking at the end of the prompt."""
    end_of_prompt = with_think_markers(tokenizer, prompt[-16:])
    opening = THINK if end_of_prompt.rstrip().endswith(THINK) else ""
    return after_thinking(opening + with_think_markers(tokenizer, reply))


def boxed_answers(text: str) -> Iterator[tuple[int, str]]:
    """Yields the position and the content of each \\boxed{...} whose braces close."""
    for opening in re.finditer(r"\\boxed\s*\{", text):
        depth = 1
        rest = text[opening.end() :]
        for match in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is matched too, so that it is not counted
            depth += (match[0] == "{") - (match[0] == "}")
            if depth == 0:
                yield opening.start(), rest[: match.start()]
                break


def marked_answer(text: str) -> str | None:
    """Returns the last answer that is marked by `####`, `\\boxed{}` or `<answer>`, if there is one."""
    if as_json(text) is not None:  # a marker inside one of its strings marks nothing
        return None
    marked = list(boxed_answers(text))
    marked += [(match.start(), match[1] or match[2]) for match in AFTER_HASHES.finditer(text)]
    marked += [(match.start(), match[1]) for match in IN_ANSWER_TAGS.finditer(text)]
    return max(marked)[1] if marked else None


def final_answer(text: str) -> str:
    """Returns the marked answer, or else the whole text, without quotes around it or a closing full stop."""
    marked = marked_answer(text)
    answer = without_full_stop(text if marked is None else marked)
    if len(answer) > 2 and answer[0] + answer[-1] in QUOTES:
        return without_full_stop(answer[1:-1])
    return answer


def without_full_stop(text: str) -> str:
    return FULL_STOP.sub("", text.strip()).strip() or text.strip()


# Comparing two answers


def as_json(text: str) -> Any:
    """Returns the JSON object or array that a text is, or None if it is not one."""

    def number(digits: str) -> tuple[str, Decimal]:  # a plain 1 would equal true
        return "number", Decimal(digits)

    try:
        value = json.loads(text, parse_int=number, parse_float=number)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def normalized(text: str) -> str:
    """Gives each number one spelling: 1,200 becomes 1200, .5 becomes 0.5, and 18.00 becomes 18."""
    text = unicodedata.normalize("NFC", text).translate(TO_ASCII)
    text = WITH_THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", text)
    return re.sub(r"(?<![\d.])(\d+)\.0+(?!\.?\d)", r"\1", text)


def tokens(text: str) -> list[str]:
    """Splits a text into numbers, words and symbols, without its spacing or letter case."""
    return TOKEN.findall(normalized(text).casefold())


def is_same(answer: str, expected: str) -> bool:
    answer_json = as_json(answer)
    expected_json = as_json(expected)
    if answer_json is not None and expected_json is not None:
        return answer_json == expected_json
    return tokens(answer) == tokens(expected)


def exact(reply: str, accepted: list[str]) -> bool:
    """Whether the reply's final answer equals that of any accepted reply."""
    answer = final_answer(reply)
    return bool(answer) and any(is_same(answer, final_answer(expected)) for expected in accepted)


def occurrences(text: str, phrase: str) -> list[range]:
    """Returns each place where the phrase's tokens occur in the text's, unless an attached sign changes their meaning.

    So 12 is not found in 120, nor 4 in -4, nor 2 in 1/2, nor C in C++.
    """
    text = normalized(text).casefold()
    matches = list(TOKEN.finditer(text))
    words = [match[0] for match in matches]
    wanted = tokens(phrase)

    places = []
    for first in range(len(words) - len(wanted) + 1):
        if not wanted or words[first : first + len(wanted)] != wanted:
            continue
        start = matches[first].start()
        end = matches[first + len(wanted) - 1].end()
        before = text[start - 1] if start else " "
        after = text[end] if end < len(text) else " "
        is_inside_word = any(unicodedata.category(char).startswith("M") for char in (before, after))  # as in Hindi
        if before not in "-\u221a/^" and after not in "-+#/^" and not is_inside_word:
            places.append(range(start, end))
    return places


def names_only(answer: str, right: str, choices: dict[str, str]) -> bool:
    """Whether an answer names the right choice, by its label or its text, and names no other."""
    named = set()
    taken: set[int] = set()  # positions in the answer, so that York is not found again in New York
    for label, text in sorted(choices.items(), key=lambda choice: -len(choice[1])):
        for place in occurrences(answer, text):
            if taken.isdisjoint(place):
                named.add(label)
                taken.update(place)

    for label in filter(str.isalpha, choices):
        # "A" and "I" are words too, so they count for the right choice only if no word follows them.
        no_word_follows = r"(?! *\w)" if label == right and label in ("A", "I") else ""
        if re.search(rf"(?<![\w']){re.escape(label)}(?![\w'+#]){no_word_follows}", answer):
            named.add(label)
    return named == {right}


def contains(reply: str, accepted: list[str], choices: dict[str, str]) -> bool:
    """Whether the reply's final answer includes any accepted one. Of choices, it must name the right one alone."""
    if exact(reply, accepted):
        return True
    answer = final_answer(reply)
    expected = [final_answer(text) for text in accepted]

    right_labels = [text for text in accepted if text in choices]
    if right_labels:
        return names_only(answer, right_labels[0], choices)
    if re.fullmatch("[A-J]", expected[0]):  # a choice's letter, where the choices are only in the question's text
        return names_only(answer, expected[0], dict.fromkeys("ABCDEFGH" + expected[0], ""))
    return any(occurrences(answer, text) for text in expected)
