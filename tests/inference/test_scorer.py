"""Scoring by the user's own functions: in eval.py's --metric, and in training's --reward."""

import asyncio
import json
import math
import os
import re
import signal
from pathlib import Path

import pytest
from chat_support import turns, write_chats
from forked import Forked, fork
from support import TINY, refused, rows, run, state_for, stored, train, wait_for, write

from gptkiln.inference.scorer import Reply, Scorer, parse_specs
from gptkiln.inference.user_functions import ScoringFailed

SUMS = [{"question": f"{n}+1?", "answer": f"Add one.\n#### {n + 1}", "level": n % 2} for n in range(20)]
CONTEXT = ["--block_size", 96]


@pytest.fixture(scope="module")
def chatbot(tmp_path_factory):
    """A model that has hardly been trained, and the folder of its conversations."""
    folder = tmp_path_factory.mktemp("chatbot")
    source = write(folder / "sums.jsonl", "".join(json.dumps(record) + "\n" for record in SUMS))
    run("prepare", source, "--vocab_size", 270, "--out", folder / "data")
    train(folder / "data", folder / "model", *CONTEXT, "--max_iters", 1)
    return folder


def training_line(chatbot, function):
    line = [*TINY, *CONTEXT, "--init_from", chatbot / "model", "--data", chatbot / "data", "--reward", function]
    return [*line, "--reply_tokens", 2, "--samples_per_prompt", 2, "--max_iters", 4, "--eval_interval", 4]


def scorer_for(source):
    write("mine.py", source)
    scorer = Scorer(parse_specs(["mine.py:f"], "--metric"))
    return lambda: scorer.score([Reply("", [], text="Hi", record={"prompt": "Say hi.", "level": 3})])["f"]


def test_a_missing_argument_is_named_with_those_that_exist():
    assert scorer_for("def f(level, log_metric=None):\n    return level")() == [3]
    with pytest.raises(ScoringFailed, match=r"takes `levle`.*it can take level, prompts, completions, completion_ids"):
        scorer_for("def f(completions, levle, **kwargs):\n    return levle")()


def test_an_async_function_keeps_its_client_between_calls_and_works_in_a_notebook():
    score = scorer_for(
        "import asyncio\nloops = []\nasync def f(completions):\n"
        "    loops.append(asyncio.get_running_loop())\n    return [len(loops) * (loops[0] is loops[-1])]"
    )

    async def notebook_cell():
        return score()

    assert [score(), score(), asyncio.run(notebook_cell())] == [[1], [2], [3]]


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("error", ["asyncio.CancelledError", "SystemExit"])
def test_a_function_that_is_cancelled_or_exits_has_failed_and_the_next_call_works(kind, error):
    with pytest.raises(ScoringFailed, match=f"mine.py, line 3: {error.rpartition('.')[2]}"):
        scorer_for(f"import asyncio\n{kind} f(completions):\n    raise {error}")()
    assert scorer_for(f"{kind} f(completions):\n    return [1]")() == [1]


def test_a_function_that_changes_directory_does_not_move_the_run(chatbot):
    Path("a/b").mkdir(parents=True)
    write(
        "mine.py", "import os\nos.chdir('a')\ndef f(completions):\n    os.chdir('b')\n    return [0] * len(completions)"
    )
    here = Path.cwd()
    run("train", *training_line(chatbot, "mine.py:f"))
    assert Path.cwd() == here and stored("out/latest.pt")["figures"]["step"] == 4
    assert list(Path("a").rglob("*")) == [Path("a/b")]


ENDS_ITS_CHILDREN = """
import multiprocessing, time

def f(completions):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join(20)
    exit_code = child.exitcode
    child.kill()
    with context.Pool(1) as pool:
        pool.apply_async(time.sleep, (30,))
    return [exit_code] * len(completions)
"""


def test_the_children_of_a_function_die_when_it_terminates_them(chatbot):
    write("mine.py", ENDS_ITS_CHILDREN)
    result = fork("train", *training_line(chatbot, "mine.py:f"))
    assert result.returncode == 0, result.stderr
    assert [row["reward"] for row in rows("out")] == [-signal.SIGTERM] * 4


HANGS = """
import time

def f(completions, trainer_state):
    if trainer_state.global_step == 2:
        try:
            open("hanging", "w").close()
            time.sleep(600)
        except {caught}:
            return [-1] * len(completions)
    return [len(str(completion)) for completion in completions]
"""


@pytest.mark.parametrize(("number", "caught"), [(signal.SIGTERM, "Exception"), (signal.SIGINT, "BaseException")])
def test_a_signal_ends_a_function_that_hangs_and_the_last_finished_step_is_saved(chatbot, number, caught):
    write("mine.py", HANGS.format(caught=caught))
    with Forked("train", *training_line(chatbot, "mine.py:f")) as process:
        wait_for(Path("hanging").exists)
        os.kill(process.pid, number)
        assert process.wait(60) == 75
    assert stored("out/latest.pt")["figures"]["step"] == 2 and [row["step"] for row in rows("out")] == [1, 2]


def test_rewards_are_weighted_and_no_score_is_not_a_score(chatbot):
    write("mine.py", "def f(completions):\n    return [2, None, None]\ndef g(completions):\n    return [-1, -4, None]")
    write("none.py", "def h(completions):\n    return [None, float('nan'), None]")
    line = [*CONTEXT, "--init_from", chatbot / "model", "--reply_tokens", 2, "--reward", "none.py:h"]

    def judged(*more):
        rewards = state_for(chatbot / "data", *line, *more).objective.rewards
        stop = min(rewards.stops)
        (a,) = rewards.tokenizer.encode("a")
        return rewards, *rewards.score([rewards.prompts["train"][0]] * 3, [[a, stop], [stop], [a, a]])

    rewards, totals, means = judged("--reward", "mine.py:f=3", "--reward", "mine.py:g=0.5")
    assert totals[:2].tolist() == [5.5, -2] and totals[2].isnan()
    assert (means["reward"], means["reward_f"], means["reward_g"]) == (1.75, 2, -2.5) and math.isnan(means["reward_h"])
    assert means["reply_cut_off"] == pytest.approx(1 / 3)
    first = rewards.latest_records(1)[0]
    assert (first["reply"], first["reward"], first["reward_h"]) == ("a", 5.5, None) and "####" in first["expected"]
    assert math.isnan(judged()[2]["reward"])


def test_eval_reports_each_metric_and_leaves_out_the_replies_that_have_no_score(chatbot):
    source = "def first(prompts, answer):\n    return [7 if p[0]['content'] == '0+1?' else None for p in prompts]\n"
    write("mine.py", source + "def never(completions):\n    return [None for c in completions if c[0]['role']]")
    line = ["--model", chatbot / "model", "--questions", chatbot / "sums.jsonl", "--limit", 3, "--max_new_tokens", 2]
    line += ["--metric", "mine.py:first", "--metric", "mine.py:never", "--metric", "exact"]
    result = run("eval", *line, "--json", "--answers", "answers.jsonl")
    scores = json.loads(result.stdout)
    assert list(scores) == ["exact", "contains", "first", "never", "loss", "questions"]
    assert (scores["first"], scores["never"]) == (7, None) and "first scored only 1 of the 3" in result.stderr
    assert [json.loads(text)["first"] for text in Path("answers.jsonl").read_text().splitlines()] == [7, None, None]
    assert re.search(r"^never +-$", run("eval", *line).stdout, re.MULTILINE)


@pytest.mark.parametrize("field", ["question", "prompt"])
def test_a_metric_gets_every_field_of_a_question_under_its_own_name(chatbot, field):
    write("quiz.csv", f"{field},output,level\n1+1?,2,easy\n")
    write(
        "mine.py",
        "import json\ndef f(trainer_state, **given):\n    json.dump(given, open('given', 'w'))\n    return [1]",
    )
    run("eval", "--model", chatbot / "model", "--questions", "quiz.csv", "--metric", "mine.py:f", "--max_new_tokens", 1)
    given = json.loads(Path("given").read_text())
    assert (given["prompts"], given["answer"], given["output"], given["level"]) == (
        [turns("1+1?")],
        ["2"],
        ["2"],
        ["easy"],
    )
    assert given["completions"][0][0]["role"] == "assistant"
    assert given.get("question") == (["1+1?"] if field == "question" else None)


def test_a_reply_has_room_to_reason_if_only_its_final_answer_is_compared(chatbot, monkeypatch):
    def never_ending(model, tokenizer, prompts, sampling, *_, **__):
        return [[ord("a")] * sampling.max_new_tokens for _ in prompts]

    def limit(expected, *more):
        quiz = write_chats("quiz.jsonl", [turns("1+1?", expected)])
        notices = run("eval", "--model", "long", "--questions", quiz, *more).stderr
        return int(re.search(r"1 of 1 replies were cut off at (\d+) tokens; --max_new_tokens", notices)[1])

    train(chatbot / "data", "long", "--block_size", 1024, "--batch_size", 1, "--max_iters", 1)
    monkeypatch.setattr("gptkiln.inference.generate.generate_ids", never_ending)
    write("mine.py", "def f(completions):\n    return [0]")
    assert limit("2") < 64 and limit("2", "--max_new_tokens", 9) == 9
    assert limit("Add.\n#### 2") == limit("2", "--metric", "mine.py:f") == 512


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("maths", "exact, contains, math or FILE.py:FUNCTION"),
        ("math=2", "takes no weight"),
        ("mine.py:exact", "same name"),
        ("mine.py:loss", "rename it in mine.py"),
        ("mine.py:missing", "no function missing"),
    ],
)
def test_a_mistake_in_a_metric_is_a_message_before_any_model_is_opened(chatbot, metric, words):
    write("mine.py", "exact = loss = len")
    assert words in refused("eval", "--model", "nowhere", "--questions", chatbot / "sums.jsonl", "--metric", metric)


@pytest.mark.parametrize("weight", ["", "much", "nan"])
def test_a_weight_must_be_a_number(chatbot, weight):
    assert "as in exact=0.5" in refused("train", *training_line(chatbot, f"exact={weight}"))
