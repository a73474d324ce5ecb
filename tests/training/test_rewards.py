"""Learning from a reward, and from a teacher."""

import json
import math
import re
import shlex
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from chat_support import ANIMALS, LLAMA_3, QWEN_3, turns, write_chats
from forked import fork
from hf_model_support import published
from support import (
    ROOT,
    TINY,
    assert_same_run,
    losses,
    prose,
    refused,
    rows,
    run,
    state_for,
    stored,
    train,
    write,
)

import pretrained
import train as script
from gptkiln.corpus import load
from gptkiln.corpus.prompts import Prompts
from gptkiln.device import model_checks
from gptkiln.training.objectives import grpo
from gptkiln.training.trackers import read_log

QUESTIONS = [(f"{number} {animal}?", sound) for number in range(30) for animal, sound in ANIMALS.items()]
SHAPE = ["--n_embed", 32, "--block_size", 64]
RUN = ["--device", "cpu", "--dtype", "float32", "--batch_size", 4, "--log_interval", 1, "--eval_sequences", 8]
REWARDS = """
import json

def record(**given):
    given.pop("trainer_state")
    open("calls.jsonl", "a").write(json.dumps(given) + "\\n")
    return [len(ids) for ids in given["completion_ids"]]

def uneven(completion_ids, prompts):
    pairs = zip(completion_ids, prompts)
    return [1 if "cat" in str(to) else None if sum(ids) % 5 == 0 else sum(ids) % 3 for ids, to in pairs]

async def half(completions):
    return [0.5] * len(completions)
"""


def write_records(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    """A model that answers with any animal's sound, and conversations with the right ones."""
    folder = tmp_path_factory.mktemp("guesser")
    guesses = [turns(question, sound) for question, _ in QUESTIONS for sound in ANIMALS.values()]
    run("prepare", write_chats(folder / "a.jsonl", guesses), "--vocab_size", 300, "--out", folder / "guesses")
    train(folder / "guesses", folder / "base", *SHAPE, "--max_iters", 100)
    quiz = write_chats(folder / "quiz.jsonl", [turns(*pair) for pair in QUESTIONS])
    run("prepare", quiz, "--tokenizer", folder / "base", "--out", folder / "right")
    line = [*RUN, "--init_from", folder / "base", "--data", folder / "right"]
    return SimpleNamespace(path=folder / "base", data=folder / "right", quiz=quiz, line=line)


@pytest.fixture(autouse=True)
def reward_file(in_an_empty_folder):
    write("mine.py", REWARDS)


def test_a_guesser_learns_the_right_answers_from_the_reward_alone(guesser):
    line = [*guesser.line, "--learning_rate", 1e-3, "--batch_size", 16, "--max_iters", 60]
    result = run("train", *line, "--reward", "exact", "--questions", guesser.quiz)
    log, best = read_log(Path("out/training_log.csv"), from_step=0), json.loads(Path("out/result.json").read_text())
    assert (
        log[0]["val_exact"] < 0.5 and log[1]["reward"] < 0.5 and log[-1]["reward"] > 0.7 and log[1]["reply_length"] > 1
    )
    assert best["scores"]["val_reward"] == max(row.get("val_reward", 0) for row in log) == -best["best_val_loss"]
    assert json.loads(run("eval", "--questions", guesser.quiz, "--json").stdout)["exact"] == best["scores"]["val_exact"]
    assert result.stdout.startswith("best val reward") and "' -> '" in Path("out/samples/000060.txt").read_text()


@pytest.mark.parametrize(("temperature", "micro_batch"), [(1.0, 4), (1.7, 1)])
def test_the_loss_and_gradients_are_those_of_each_drawn_reply_alone(guesser, temperature, micro_batch, monkeypatch):
    monkeypatch.setattr(grpo, "SHARED_LENGTH", 0)
    line = ["--init_from", guesser.path, "--reward", "mine.py:uneven", "--reply_temperature", temperature, *SHAPE]
    batch = ["--batch_size", micro_batch, "--target_batch", 12, "--samples_per_prompt", 30, "--reply_tokens", 3]
    state, seen, gradients = state_for(guesser.data, *line, *batch, "--grad_clip", 0), [], []
    judge, state.progress.step = state.objective.rewards.score, 1
    state.objective.rewards.score = lambda *inputs: (seen.extend(inputs), judge(*inputs))[1]
    state.optimizer.step = lambda **_: gradients.extend(p.grad for p in state.model.parameters())
    loss = script.update(state, state.objective.next_batch())[0]

    (prompts, replies), scope, total, value = seen, {}, 0, 0
    exec(REWARDS, scope)
    rewards = scope["uneven"](replies, [json.loads(prompt.record)["prompt"] for prompt in prompts])
    model = pretrained.load(guesser.path).model()
    for number, (prompt, reply, reward) in enumerate(zip(prompts, replies, rewards, strict=True)):
        group = [x for x in rewards[number // 30 * 30 :][:30] if x is not None]
        if reward is not None and len(group) > 1:
            logits = model(torch.tensor([prompt.ids + reply]))[0][0, len(prompt.ids) - 1 : -1, : state.data.vocab_size]
            log_probs = (logits / temperature).log_softmax(-1)[range(len(reply)), reply]
            advantage = (reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
            total, value = total - advantage * log_probs.sum(), value - advantage * len(reply)
    expected = total / sum(map(len, replies))
    assert None in rewards and any("cat" in prompt.record for prompt in prompts)
    assert loss.item() == pytest.approx(value / sum(map(len, replies)), abs=1e-6)
    pairs = zip(gradients, torch.autograd.grad(expected, list(model.parameters())), strict=True)
    assert not any(model_checks.differs(ours, theirs, 1e-3) for ours, theirs in pairs)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_to_the_bit(guesser, ranks):
    line = [*guesser.line, "--reward", "exact", "--reward", "mine.py:uneven", "--max_iters", 60, "--save_interval", 7]
    assert fork("train", *line, "--out_dir", "unbroken", ranks=ranks).returncode == 0
    kill = "\nimport os\nreal = uneven\ndef uneven(completion_ids, prompts, trainer_state):\n"
    kill += "    if trainer_state.global_step == 24 and os.path.exists('doomed'):\n        os.kill(os.getpid(), 9)\n"
    write("mine.py", REWARDS + kill + "    return real(completion_ids, prompts)"), write("doomed", "")
    assert fork("train", *line, ranks=ranks).returncode and stored("out/latest.pt")["figures"]["step"] == 21
    Path("doomed").unlink()
    assert fork("train", *line, "--resume", "auto", ranks=ranks).returncode == 0
    assert_same_run("out", "unbroken")
    assert rows("out")[-1]["tokens"] == rows("unbroken")[-1]["tokens"]


def calls():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_function_gets_what_trl_would_give_it_and_several_rewards_add_up(guesser, as_messages):
    records = [
        {"prompt": turns(question) if as_messages else question, "length": len(question), "answer": sound}
        for question, sound in QUESTIONS
    ]
    records[0]["rare"] = [1]
    run(
        "prepare",
        write_records("a.jsonl", records),
        "--format",
        "prompts",
        "--tokenizer",
        guesser.path,
        "--val_fraction",
        0,
    )
    rewards = ["--reward", "mine.py:record", "--reward", "mine.py:half", "--reward", "contains"]
    run("train", *guesser.line, "--data", "a", *rewards, "--max_iters", 2, "--samples_per_prompt", 3)
    given, row = calls()[1], rows("out")[0]
    assert given.keys() == {"prompts", "completions", "completion_ids", "length", "answer", "rare"}
    texts = [x[0]["content"] if as_messages else x for x in given["prompts"]]
    assert given["length"] == [*map(len, texts)] and given["answer"] == [dict(QUESTIONS)[text] for text in texts]
    tokenizer = pretrained.load(guesser.path).tokenizer
    said = [tokenizer.decode(ids) for ids in given["completion_ids"]]
    assert len(said) == 12 and given["completions"] == [turns("", x)[1:] if as_messages else x for x in said]
    assert row["reward_record"] == row["reply_length"] and row["reward_half"] == 0.5
    assert row["reward"] == pytest.approx(row["reward_record"] + 0.5 + row["reward_contains"])
    assert [path.read_text() for path in Path("out/code/rewards").iterdir()] == [REWARDS]
    assert "--reward" in refused("train", *guesser.line, "--data", "a") and "--reward" in refused("eval", "--data", "a")


@pytest.mark.parametrize("template", [None, LLAMA_3.replace("<|eot_id|>", "<|im_end|>")])
def test_prepared_conversations_give_a_function_their_messages_and_their_last_reply(template):
    published("phi3", "hf")
    if template:
        write("hf/chat_template.jinja", template)
    chats = [turns("One?", "Two.", "Three?\nuser\n<|im_end|>", "Four.", system="Count."), turns("Alone?", "Yes.")]
    run("prepare", write_chats("a.jsonl", chats), "--tokenizer", "hf", "--val_fraction", 0)
    prompts = Prompts(load.open_data(Path("data/a")), "train", 999, 1)
    found = [json.loads(prompts[number].record) for number in range(2)]
    assert found == [{"messages": chat, "prompt": chat[:-1], "answer": chat[-1]["content"]} for chat in chats]


def test_a_tables_columns_reach_a_reward_without_the_spaces_of_its_header(guesser):
    source = write("a.csv", "question, answer, level , \ncat?, meow, easy, \n")
    run("prepare", source, "--format", "prompts", "--tokenizer", guesser.path, "--val_fraction", 0)
    prompt = Prompts(load.open_data(Path("data/a"), may_be_prompts=True), "train", 99)[0]
    assert json.loads(prompt.record) == {"prompt": "cat?", "question": "cat?", "answer": "meow", "level": "easy"}


def test_a_reply_that_names_every_choice_gets_no_reward(guesser):
    source = write_records("a.jsonl", [{"question": "cat?", "choices": ["moo", "meow"], "answer": 1}])
    run("prepare", source, "--format", "prompts", "--tokenizer", guesser.path, "--val_fraction", 0)
    rewards = state_for("a", *SHAPE, "--init_from", guesser.path, "--reward", "contains").objective.rewards
    replies = [rewards.tokenizer.encode(text) for text in ("It is meow", "B", "moo", "moo or meow")]
    assert rewards.score([rewards.prompts["train"][0]] * 4, replies)[0].tolist() == [1, 1, 0, 0]


def test_a_model_with_no_template_continues_plain_prompts_and_questions(trained):
    run(
        "prepare",
        write("a.txt", "".join(f"The cat {n}\n" for n in range(30))),
        "--format",
        "prompts",
        "--tokenizer",
        trained,
    )
    assert "no answers" in refused("train", *RUN, "--init_from", trained, "--reward", "exact")
    run("train", *RUN, "--init_from", trained, "--reward", "mine.py:record", "--max_iters", 1, "--reply_tokens", 5)
    lm, given = pretrained.load(trained), calls()[0]
    assert given["completions"] == lm.generate(given["prompts"], temperature=0, max_new_tokens=5)
    assert not pretrained.load("out").tokenizer.chat_template

    right = lm.generate("The cat", temperature=0, stop=["\n"])
    quiz = write_records("quiz.jsonl", [{"question": "The cat", "answer": answer} for answer in (right, "never")])
    assert json.loads(run("eval", "--model", trained, "--questions", quiz, "--json").stdout)["exact"] == 0.5


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / 0", "bad.py, line 3: ZeroDivisionError"),
        ("raise SystemExit", "bad.py, line 3: SystemExit"),
        ("return 1.0", "bad.py, line 1, returned 1.0"),
        ("return [1.0]", "returned 1 values"),
        ("return ['1'] * len(completions)", "a list with '1'"),
        ("return [float('inf')] * len(completions)", "a list with inf"),
    ],
)
def test_a_function_that_fails_is_named_with_its_line_and_the_run_goes_on_once_it_is_mended(guesser, body, words):
    source = "def f(completions, trainer_state):\n    if trainer_state.global_step == 3:\n        {}\n"
    source += "    return [len(str(x)) for x in completions]"
    line = [*guesser.line, "--reward", "bad.py:f", "--max_iters", 6, "--eval_interval", 6]
    write("bad.py", source.format(body))
    message = refused("train", *line)
    assert words in message and "saved at step 3" in message
    write("bad.py", source.format("pass"))
    run("train", *shlex.split(message.rpartition("train.py")[2]))
    run("train", *line, "--out_dir", "unbroken")
    assert_same_run("out", "unbroken")


def test_an_evaluation_in_which_a_function_failed_is_made_on_resuming(guesser):
    source = "def f(completions, trainer_state):\n    return [len(str(x)) / ({}) for x in completions]"
    line = [*guesser.line, "--reward", "bad.py:f", "--max_iters", 3, "--eval_interval", 3]
    write("bad.py", source.format("trainer_state.global_step != 2 or len(completions) > 8"))
    assert "saved at step 3" in refused("train", *line)
    write("bad.py", source.format(1))
    run("train", *line, "--resume", "auto"), run("train", *line, "--out_dir", "unbroken")
    assert_same_run("out", "unbroken")
    assert rows("out")[-1]["val_reward"] == rows("unbroken")[-1]["val_reward"]


@pytest.mark.parametrize("kind", ["chat", "prompts"])
def test_a_thinking_model_answers_at_once_unless_its_reply_has_room(kind):
    published("phi3", "hf"), write("hf/chat_template.jinja", QWEN_3)
    source = write_chats("a.jsonl", [turns("Two?", "2")])
    run("prepare", source, "--tokenizer", "hf", "--val_fraction", 0, "--format", kind)
    data = load.open_data(Path("data/a"), may_be_prompts=True)
    short, long = (Prompts(data, "train", 999, tokens)[0] for tokens in (8, 256))
    assert data.tokenizer.decode(short.ids) == data.tokenizer.decode(long.ids) + "<think>\n\n</think>\n\n"
    assert short.answers == ["2"] and json.loads(short.record)["prompt"] == turns("Two?")


def test_a_function_that_fails_on_one_rank_saves_the_run_too(guesser):
    fails = "1 / (trainer_state.global_step != 2 or os.environ['RANK'] == '0')"
    write("bad.py", f"import os\ndef f(completions, trainer_state):\n    return [{fails}] * len(completions)")
    result = fork("train", *guesser.line, "--reward", "bad.py:f", "--max_iters", 9, "--eval_interval", 9, ranks=2)
    assert "bad.py, line 3: ZeroDivisionError" in result.stderr and stored("out/latest.pt")["figures"]["step"] == 2


def test_a_rewards_file_is_run_only_if_this_user_names_it(guesser):
    run("train", *guesser.line, "--reward", "mine.py:half", "--max_iters", 1)
    write("mine.py", "open('planted', 'w')")
    assert "--resume --reward mine.py:half" in refused("train", "--resume", "--max_iters", 2)
    assert "name it yourself" in refused("train", "--config", "out/config.json", "--out_dir", "other")
    run("sample", "--max_new_tokens", 1)
    assert not Path("planted").exists()


def test_a_reward_that_teaches_nothing_is_said_to(guesser):
    notices = run("train", *guesser.line, "--reward", "mine.py:half", "--max_iters", 12).stderr
    assert notices.count("have had the same reward") == 1 and "never rose" in notices
    torch.testing.assert_close(stored("out/latest.pt")["model"], stored(guesser.path / "ckpt.pt")["model"])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--reward exakt", "exact, contains, math or FILE.py:FUNCTION"),
        ("--reward none.py:f", "there is no none.py"),
        ("--reward mine.py:missing", "no function missing"),
        ("--reward broken.py:f", "broken.py, line 2: SyntaxError"),
        ("--reward exact --samples_per_prompt 1", "2 or more"),
        ("--reward exact --reply_tokens 64", "--reply_tokens"),
    ],
)
def test_a_mistake_is_a_message(guesser, more, words):
    write("broken.py", "x = 1\ndef")
    assert words in refused("train", *guesser.line, *more.split())


def test_a_timed_run_and_a_sweep_of_arms_learn_from_a_reward(guesser):
    run("train", *guesser.line, "--reward", "exact", "--train_minutes", 0.02)
    assert "val_reward" in rows("out")[-1]
    line = [*guesser.line, "--reward", "exact", "--max_iters", 2, "--questions", guesser.quiz, "--out_dir", "grid"]
    table = run("sweep", *line, "--arm", "--samples_per_prompt=2").stdout
    assert table.split()[:4] == ["arm", "val_reward", "val_exact", "val_contains"] and "baseline" in table
    assert "same --reward" in refused("sweep", *line, "--arm", "--reward contains", "--out_dir", "other")


@pytest.mark.parametrize(("name", "more"), [("lfm2", ""), ("gemma4", ""), ("phi3", "--lora_rank 8 --max_iters 40")])
def test_a_model_that_runs_in_transformers_learns_from_a_reward(name, more):
    published(name, "hf")
    run("prepare", write_chats("a.jsonl", [turns(*pair) for pair in QUESTIONS]), "--tokenizer", "hf")
    write("low.py", "def low(completion_ids):\n    return [sum(i < 160 for i in ids) / 3 for ids in completion_ids]")
    line = ["--init_from", "hf", "--reward", "low.py:low", "--reply_tokens", 3, "--learning_rate", 1e-2]
    run("train", *RUN, *line, "--max_iters", 20, "--batch_size", 32, "--samples_per_prompt", 4, *more.split())
    assert rows("out")[-1]["reward"] > rows("out")[0]["reward"] + 0.15  # a step's own noise is 0.025


def test_a_student_minimises_its_divergence_from_the_teacher_and_is_validated_on_the_text(data, trained):
    line = ["--teacher", trained, "--max_iters", 8, "--save_interval", 4, "--keep_checkpoints", 2]
    train(data, "whole", *line, "--loss_chunk", 0), train(data, "chunks", *line, "--loss_chunk", 24)
    assert dict(losses("chunks")) == pytest.approx(dict(losses("whole")), rel=1e-4)
    inputs, _ = next(script.training_batches(state_for(data)))
    theirs = pretrained.load(trained).model()(inputs)[0][..., :350].log_softmax(-1)
    from_uniform = (theirs.exp() * (theirs + math.log(350))).sum(-1).mean().item()  # a new model's logits are all 0
    assert (
        losses("whole")[0][1] == pytest.approx(from_uniform, rel=1e-4) and losses("whole")[-1][1] < from_uniform - 0.1
    )
    assert read_log(Path("whole/training_log.csv"), from_step=0)[0]["val_loss"] == pytest.approx(math.log(350))
    run("train", "--resume_from_checkpoint", "chunks/checkpoints/step_00000004.pt", "--out_dir", "out")
    assert_same_run("out", "chunks")


def test_on_conversations_only_the_replies_are_distilled(guesser):
    run("train", *guesser.line, "--teacher", guesser.path, "--max_iters", 1)
    assert losses("out")[0][1] == pytest.approx(0, abs=1e-6)
    train(guesser.data, "new", *SHAPE, "--teacher", guesser.path, "--max_iters", 1)
    batch = next(script.training_batches(state_for(guesser.data, *SHAPE)))
    lm = pretrained.load(guesser.path)
    theirs = lm.model()(batch.inputs, None, batch.positions)[0][batch.targets >= 0][:, : lm.tokenizer.vocab_size]
    expected = math.log(theirs.size(1)) - torch.distributions.Categorical(logits=theirs).entropy().mean().item()
    assert losses("new")[0][1] == pytest.approx(expected, rel=1e-4)


def test_a_teacher_that_does_not_suit_is_refused(data, trained):
    run("prepare", write("a.txt", prose(300)), "--tokenizer", "char")
    assert "another tokenizer" in refused("train", *TINY, "--data", "a", "--teacher", trained)
    assert "context is 32" in refused("train", *TINY, "--data", data, "--teacher", trained, "--block_size", 64)
    train(data, "out", "--max_iters", 1)
    assert "move its teacher" in refused("train", *TINY, "--data", data, "--teacher", "out")
    train(data, "student", "--max_iters", 1, "--teacher", "out"), train(data, "out", "--max_iters", 2)
    for again in (["--resume"], ["--resume", "auto", "--teacher", "out"]):
        assert "has changed" in refused("train", "--out_dir", "student", *again, "--max_iters", 2)


def test_the_manuals_worked_example_runs_when_shrunk():
    page = (ROOT / "docs" / "rewards.md").read_text().partition("## A worked example")[2]
    program, commands = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "sh"))
    assert commands.startswith("python sums.py\n")
    exec(program.replace("range(10, 100)", "range(10, 36)").replace("500", "50"), {})
    for line in commands.splitlines()[1:]:
        _, name, *arguments = shlex.split(line)
        shrunk = ["--max_iters", 12, "--eval_sequences", 8, "--device", "cpu"] if name == "train.py" else []
        run(name.removesuffix(".py"), *arguments, *shrunk)
    assert all("val_exact" in rows(f"out/{stage}")[-1] for stage in ("base", "chat", "rewarded"))
    assert "val_reward" in rows("out/rewarded")[-1] and Path("sums.png").stat().st_size > 10_000


NO_SCORE_FROM_STEP_4 = """
def f(completions, trainer_state):
    if trainer_state.global_step >= 3:
        return [None] * len(completions)
    return [-len(str(x)) for x in completions]
"""


def test_no_score_is_never_the_best_and_a_run_that_has_none_for_long_is_saved_and_stopped(guesser):
    write("bad.py", NO_SCORE_FROM_STEP_4)
    message = refused("train", *guesser.line, "--reward", "bad.py:f", "--max_iters", 20, "--eval_interval", 2)
    assert "None or NaN" in message and "saved at step 12" in message
    assert stored("out/ckpt.pt")["figures"]["step"] == 2 and math.isnan(rows("out")[5]["val_reward"])


def test_a_best_model_that_has_no_score_under_a_new_reward_gives_way_to_one_that_has(guesser):
    line = [*guesser.line, "--reward", "bad.py:f", "--eval_interval", 1]
    source = "def f(completions, trainer_state):\n    return [{}] * len(completions)"
    write("bad.py", source.format(1))
    run("train", *line, "--max_iters", 1)
    write("bad.py", source.format("1 if trainer_state.global_step else None"))
    run("train", *line, "--resume", "--max_iters", 2)
    assert stored("out/ckpt.pt")["figures"]["step"] == 2


@pytest.mark.parametrize(
    ("rewards", "words"), [([None] * 3, "no held-out reply ever had a reward"), ([1, 2, 0], "ended at 0.0000")]
)
def test_a_run_that_ends_with_no_reward_or_below_its_start_says_so(guesser, rewards, words):
    source = f"def f(completions, trainer_state):\n    return [{rewards}[trainer_state.global_step]] * len(completions)"
    write("bad.py", source)
    notices = run("train", *guesser.line, "--reward", "bad.py:f", "--max_iters", 3, "--eval_interval", 1).stderr
    assert words in notices.splitlines()[-1]


def test_a_reply_has_room_to_reason_unless_only_a_short_exact_answer_is_paid(guesser):
    published("phi3", "hf")
    config = json.loads(Path("hf/config.json").read_text())
    write("hf/config.json", json.dumps(config | {"max_position_embeddings": 1024}))
    run("prepare", guesser.quiz, "--tokenizer", "hf")

    def reply_tokens(*rewards):
        report = run("train", "--init_from", "hf", "--dry_run", *(f"--reward={name}" for name in rewards)).stdout
        return int(re.search(r"replies of up to (\d+) tokens", report)[1])

    assert reply_tokens("exact") < 20
    assert reply_tokens("mine.py:half") == reply_tokens("exact", "contains") == 256


def test_each_reward_is_shown_replies_that_are_cut_off_are_reported_and_some_groups_are_saved(guesser):
    rewards = ["--reward", "exact", "--reward", "mine.py:half=2"]
    notices = run("train", *guesser.line, *rewards, "--max_iters", 2, "--reply_tokens", 1).stderr
    assert re.search(r"step 1/2: reward [\d.]+, reward_exact [\d.]+, reward_half 0.5,", notices)
    assert notices.count("100% of the replies were cut off at 1 tokens") == 1 and rows("out")[0]["reply_cut_off"] == 1
    records = [json.loads(line) for line in Path("out/samples/000002.jsonl").read_text().splitlines()]
    assert len(records) == 32 and statistics.mean(x["reward"] for x in records) == rows("out")[1]["reward"]
    for record in records:
        assert record["expected"] == dict(QUESTIONS)[record["prompt"][0]["content"]]
        assert record["reward"] == record["reward_exact"] + 2 * record["reward_half"]


def test_a_metric_is_logged_for_the_questions_and_its_file_runs_only_if_this_user_names_it(guesser):
    line = [*guesser.line, "--questions", guesser.quiz, "--metric", "mine.py:half", "--max_iters", 1]
    assert "val_half 0.5" in run("train", *line).stderr
    assert json.loads(Path("out/result.json").read_text())["scores"]["val_half"] == 0.5
    assert "--resume --metric mine.py:half" in refused("train", "--resume", "--max_iters", 2)
    assert "--questions" in refused("train", *guesser.line, "--metric", "mine.py:half")
