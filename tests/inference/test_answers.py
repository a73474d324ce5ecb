"""The built-in scorers: `exact`, `contains` and `math`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from chat_support import turns, write_chats
from support import ids_in, random_model, run, write

from config import UserError
from gptkiln.common.options import ReadOptions
from gptkiln.corpus import chat, load, tokenizer
from gptkiln.corpus.prompts import Prompts
from gptkiln.inference import answers, math_verifier, questions
from gptkiln.inference.scorer import Reply, Scorer, parse_specs
from gptkiln.weights import checkpoint

WORKED = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nShe makes 9 * 2 = $<<9*2=18>>18.\n#### 18"


def scores(reply, expected):
    found = Scorer(parse_specs(["exact", "contains"], "--metric")).score([Reply(reply, [expected])])
    return found["exact"][0], found["contains"][0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("y > 3", "y < 3"), ("a / b", "a * b"), ("53", "−53"), ("53", "√53"), ("−53", "53"), ("√53", "53"),
        ("(1,6)", "(1,6]"), ("who: Ana }}", '{"who": "Ana"}'), ("x2", "x²"), ("5", "5!"), ("50", "50%"),
        ("120", "12"), ("3.5", "5"), ("-4", "4"), (".5", "5"), ("18.05", "18"), ("3.10", "3.1"), ("1,2", "12"),
        ("1 2", "12"), ("1/2", "2"), ("(1200)", "(1,200)"), ("0.333", "0.333..."), ("Comparison", "Paris"),
        ("Anything", "?"), ("", "Paris"), ("когда", "да"), ("दिन", "दान"), ("दिन", "द"), ("C#", "C++"), ("C++", "C"),
        ("O+", "O-"), ("I have a feeling it is D", "A"), ("A or B", "A"), ("A or B", "B"),
        ('{"sure": 1}', '{"sure": true}'), ("[2, 1]", "[1, 2]"),
        ('{"a": "\\\\boxed{1}", "b": 2}', '{"a": "\\\\boxed{1}"}'),
    ],
)  # fmt: skip
def test_another_sign_operator_bracket_or_word_is_wrong(reply, expected):
    assert scores(reply, expected) == (0, 0)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("paris.", "Paris"), (' "Paris." ', "Paris"), ("“Paris”.", "Paris"), ("y<3", "y < 3"),
        ("new\n york", "New York"), ("１２", "12"),
        (".5", "0.5"), ("1,200", "1200"), ("18.00", "18"), ("$1,250,000.00", "$1250000"), ("−53", "-53"),
        ("(1, 200)", "(1,200)"), ("巴黎。", "巴黎"), ("it’s", "It's"), ('{"b":2.0,\n"a":[1]}', '{"a": [1], "b": 2}'),
    ],
)  # fmt: skip
def test_case_spacing_quotes_a_full_stop_and_a_numbers_spelling_are_ignored(reply, expected):
    assert scores(reply, expected) == (1, 1)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("It is Paris, of course", "Paris"), ("It is 4.", "4"), ("首都是巴黎。", "巴黎"), ("In C++.", "c++"),
        ("Type O-", "O-"), ("Wait...5", "5"), ("$18.00", "18"), ("**18**", "18"), ("I have a feeling it is D", "D"),
        ("A)", "A"), ('Here: {"who":"Ana"}', '{"who": "Ana"}'),
    ],
)  # fmt: skip
def test_an_answer_among_other_words_is_contained_but_not_exact(reply, expected):
    assert scores(reply, expected) == (0, 1)


@pytest.mark.parametrize("expected", [WORKED, "18", r"So it is $\boxed{18}$.", "9 * 2\n<answer>18</answer>"])
def test_on_both_sides_the_last_marked_answer_is_what_is_compared(expected):
    right = [
        "18",
        "#### 18",
        "9 * 2\n#### 18\nThat is all.",
        r"Not \boxed{9}, but \boxed{18}.",
        "<answer>\n18\n</answer>",
    ]
    right += ["#### Step 1\nDouble 9.\n#### Result\n$\\boxed{18}$", r"<answer>\boxed{18}</answer>"]
    assert [scores(reply, expected) for reply in right] == [(1, 1)] * len(right)
    wrong = ["9", "18 - 9\n#### 9", r"\boxed{18} or rather \boxed{9}", "18 <answer>9</answer>"]
    assert [scores(reply, expected) for reply in wrong] == [(0, 0)] * len(wrong)


def test_a_box_may_hold_braces_and_a_markdown_heading_marks_nothing():
    assert scores(r"so \boxed{\frac{1}{2} \{}, done", r"\frac{1}{2} \{") == (1, 1)
    assert scores("#### Notes\nIt is blue.", "#### Notes\nIt is red.") == (0, 0)


@pytest.mark.parametrize("markers_are_special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "reply", "answer"),
    [
        ("Sum?", "<think>maybe 12 </think>7", "7"),
        ("Sum?", "<think>maybe 12", ""),
        ("Sum?<think>\n", "maybe 12 </think>7", "7"),
        ("Sum?<think>\n", "maybe 12", ""),
        ("Sum?<think>\n</think>\n", "7", "7"),
    ],
)
def test_only_what_follows_finished_thinking_counts(markers_are_special, prompt, reply, answer):
    letters = tokenizer.from_ranks("bytes", {bytes([i]): i for i in range(256)}, 256, 257)
    special = [chat.THINK, chat.END_THINK] if markers_are_special else []
    template = chat.Template(chat.ready_for_chat(chat.with_markers(letters, special)))
    prompt_ids, reply_ids = (template.ids_of(text).tolist() for text in (prompt, reply))
    assert ("think>" in template.tokenizer.decode(prompt_ids + reply_ids)) != markers_are_special
    assert answers.reply_after_thinking(template.tokenizer, prompt_ids, reply_ids) == answer


def test_an_expected_reply_loses_its_thinking_where_the_markers_are_special_tokens():
    source = write_chats("a.jsonl", [turns("Sum?", "<think>maybe 12 </think>7")])
    run("prepare", source, "--tokenizer", "char", "--val_fraction", 0)
    letters = load.open_data(load.find_data("a")).tokenizer
    thinker = chat.with_markers(letters, [chat.THINK, chat.END_THINK])
    checkpoint.save(Path("thinker.pt"), random_model(vocab_size=thinker.vocab_size), thinker, {})
    run("prepare", source, "--tokenizer", "thinker.pt", "--val_fraction", 0, "--out", "data/b")
    data = load.open_data(load.find_data("b"))
    assert thinker.markers[chat.END_THINK] in ids_in("data/b", "train")
    assert Prompts(data, "train", 99)[0].answers == ["7"]


CITIES = {"question": "Where?", "choices": ["York", "New York", "Rome"], "answer": 1}


@pytest.mark.parametrize(
    ("record", "answer", "exact", "contains"),
    [
        (CITIES, "B", True, True), (CITIES, "B. New York", True, True), (CITIES, "It is New York.", False, True),
        (CITIES, "York", False, False), (CITIES, "A. York\nB. New York\nC. Rome", False, False),
        (CITIES, "C. New York", False, False), (CITIES | {"answer": "A"}, "In New York", False, False),
        (CITIES, "The answer is C, New York", False, False), (CITIES, "B is right", False, True),
        (CITIES | {"answer": 0}, "A good guess is Oslo", False, False),
        ({"question": "?", "options": [*"qrstuvwxyz"], "answer": "I"}, "I do not know", False, False),
        ({"question": "?", "options": [*"qrstuvwxyz"], "answer": "I"}, "I think it is I.", False, True),
        ({"question": "Sum?", "choices": ["1", "0", "7"], "answer": 0}, "1", True, True),
        ({"question": "Who?", "answer": ["Twain", "Clemens"]}, "Clemens", True, True),
        ({"question": "Who?", "answers": {"text": ["Twain", "Clemens"]}}, "Mr Clemens", False, True),
        ({"question": "Who?", "answer": {"value": "Twain", "aliases": ["Clemens"]}}, "Clemens", True, True),
        ({"question": "Who?", "answer": "['Twain', 'Clemens']"}, "Twain", True, True),
        ({"question": "Sort?", "answer": "[1, 2]"}, "2", False, False),
        ({"question": "Who?", "answer": ["Twain", "Clemens"]}, "Poe", False, False),
        ({"question": "Sum?", "answer": "<think>12?</think>7"}, "7", True, True),
    ],
)  # fmt: skip
def test_a_quiz_takes_any_accepted_answer_and_a_choice_by_its_letter_or_its_text(record, answer, exact, contains):
    quiz = questions.read_quiz(str(write("q.jsonl", json.dumps(record))), ReadOptions())
    reply = questions.make_reply(quiz.questions[0], answer, answer, [])
    assert quiz.scorer.score([reply]) == {"exact": [exact], "contains": [contains]}


@pytest.fixture(scope="module")
def verifier():
    return math_verifier.MathVerifier()


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        ("She sells 9 eggs at $2, so she makes $18", WORKED, True),
        ("She could make 18, but in the end she makes $16.", WORKED, False),
        ("0.5", r"\frac{1}{2}", True), (r"\frac{1}{2}", "0.5", True), (r"It is $\boxed{\dfrac12}$.", "0.50", True),
        ("1 + x", "x+1", True), ("1", "x + 1", False), ("y > 3", "y < 3", False), ("53", "-53", False),
        ("(1,6)", "(1,6]", False), ("The total is 1,200 eggs.", "1200", True), ("18", "18 eggs", True),
        ("18 is too few.\n#### 20", "20", True), ("Evelyn", "evelyn", True), ("", "0", False),
    ],
)  # fmt: skip
def test_math_finds_an_answer_in_prose_and_compares_its_value(verifier, reply, expected, is_right):
    assert verifier.is_right(reply, [expected]) == is_right


def test_math_works_outside_the_main_thread_and_after_an_answer_that_takes_forever(verifier, monkeypatch):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(verifier.is_right, "2/4", ["0.5"]).result()
    with monkeypatch.context() as patch:
        patch.setattr(math_verifier, "TIMEOUT_SECONDS", 0.5)
        assert not verifier.is_right(r"\boxed{5^{5^{5^{5^5}}}}", ["1"])
    assert verifier.is_right("2/4", ["0.5"])


def test_without_math_verify_the_message_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="pip install math-verify"):
        Scorer(parse_specs(["math"], "--metric"))
