"""Compares a model's answer with the expected one, for the built-in scorers `exact` and `contains`."""

import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from gptkiln.corpus.chat import END_THINK, THINK, with_think_markers
from gptkiln.corpus.tokenizer import Tokenizer

# Matches GSM8K's answer marker, as in `#### 5`. A Markdown heading begins the same way, so text that is not a number
# counts as an answer only on the last line.
AFTER_HASHES = re.compile(r"(?<!#)####(?!#)\s*(?:([-\u2212$]*[\d.,/]+)[^\S\n]*$|(\S.*)\s*\Z)", re.MULTILINE)
IN_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)

QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019", "\u00ab\u00bb", "\u300c\u300d")
FULL_STOP = re.compile(r"(?<!\.)[.\u3002]\Z")
# The full-width forms of ASCII's characters, the typeset minus sign and the typeset apostrophe
TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-"), 0x2019: ord("'")}
# Matches a number with thousands separators, such as 1,200. After a bracket, as in (1,200), the comma separates two
# numbers.
WITH_THOUSANDS = re.compile(r"(?<![\d.,(\[{])(?<![(\[{]-)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
SCRIPTS_WITHOUT_SPACES = (
    "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese, which have no spaces between words
)
TOKEN = re.compile(
    rf"\d+(?:\.\d+)*|[^\W\d{SCRIPTS_WITHOUT_SPACES}]+|\S"
)  # a number, a word, or any other one character


# Finding the answer in a reply


def after_thinking(text: str) -> str:
    """Returns the text after a reasoning model's thinking block. A block that is never closed is dropped."""
    return text.rpartition(END_THINK)[2].partition(THINK)[0]


def reply_after_thinking(tokenizer: Tokenizer, prompt: list[int], reply: list[int]) -> str:
    """Decodes a reply's token ids, and returns the text after its thinking block.

    A chat template may open the thinking block at the end of the prompt, so the prompt is checked too.
    """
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
    if as_json(text) is not None:  # in a JSON answer, a marker inside a string is only data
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

    def number(digits: str) -> tuple[str, Decimal]:  # tagged, since in Python the number 1 equals True
        return "number", Decimal(digits)

    try:
        value = json.loads(text, parse_int=number, parse_float=number)
    except (ValueError, ArithmeticError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def normalized(text: str) -> str:
    """Writes each number in a canonical way: 1,200 becomes 1200, .5 becomes 0.5, and 18.00 becomes 18."""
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
    """Whether the reply's final answer equals the final answer of any of the accepted replies."""
    answer = final_answer(reply)
    return bool(answer) and any(is_same(answer, final_answer(expected)) for expected in accepted)


def occurrences(text: str, phrase: str) -> list[range]:
    """Returns the character ranges at which the phrase occurs in the normalized text, as whole tokens.

    A match does not count if an adjacent symbol changes its meaning. So 12 is not found in 120, nor 4 in -4, nor 2 in
    1/2, nor C in C++.
    """
    text = normalized(text).casefold()
    matches = list(TOKEN.finditer(text))
    words = [match[0] for match in matches]
    phrase_words = tokens(phrase)

    ranges = []
    for first in range(len(words) - len(phrase_words) + 1):
        if not phrase_words or words[first : first + len(phrase_words)] != phrase_words:
            continue
        start = matches[first].start()
        end = matches[first + len(phrase_words) - 1].end()
        before = text[start - 1] if start else " "
        after = text[end] if end < len(text) else " "
        # A combining mark, such as a vowel sign in Hindi, continues the word.
        is_inside_word = any(unicodedata.category(char).startswith("M") for char in (before, after))
        if before not in "-\u221a/^" and after not in "-+#/^" and not is_inside_word:
            ranges.append(range(start, end))
    return ranges


def mentions_only_correct_choice(answer: str, correct_label: str, choices: dict[str, str]) -> bool:
    """Whether an answer mentions the correct choice, by its label or its text, and mentions no other choice.

    `choices` maps each label of a multiple-choice question, such as "A", to the text of that choice.
    """
    mentioned = set()
    matched_positions: set[int] = set()  # so that "York" is not found again inside "New York"
    for label, text in sorted(choices.items(), key=lambda choice: -len(choice[1])):
        for match_range in occurrences(answer, text):
            if matched_positions.isdisjoint(match_range):
                mentioned.add(label)
                matched_positions.update(match_range)

    for label in filter(str.isalpha, choices):
        # "A" and "I" are words too, so they count for the right choice only if no word follows them.
        no_word_follows = r"(?! *\w)" if label == correct_label and label in ("A", "I") else ""
        if re.search(rf"(?<![\w']){re.escape(label)}(?![\w'+#]){no_word_follows}", answer):
            mentioned.add(label)
    return mentioned == {correct_label}


def contains(reply: str, accepted: list[str], choices: dict[str, str]) -> bool:
    """Whether the reply's final answer includes any accepted answer.

    For a multiple-choice question, the reply must mention the correct choice and no other.
    """
    if exact(reply, accepted):
        return True
    answer = final_answer(reply)
    expected = [final_answer(text) for text in accepted]

    right_labels = [text for text in accepted if text in choices]
    if right_labels:
        return mentions_only_correct_choice(answer, right_labels[0], choices)
    if re.fullmatch("[A-J]", expected[0]):  # the answer is a letter, and the choices are listed only in the question
        return mentions_only_correct_choice(answer, expected[0], dict.fromkeys("ABCDEFGH" + expected[0], ""))
    return any(occurrences(answer, text) for text in expected)
