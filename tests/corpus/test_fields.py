"""Every field of a record is used, stored or named, and every flag that names one works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from chat_support import QWEN_3, turns
from support import ROOT, documents_in, refused, run, write
from test_conversations import PLAIN, USER, as_table, examples_in, jsonl, read

from gptkiln.common.options import ReadOptions
from gptkiln.corpus import chat, chat_files, load, shards
from gptkiln.corpus.prompts import Prompts
from gptkiln.corpus.tokenizer import from_chars

CHATML = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


def chat_tokenizer(template=None):
    """Writes a prepared folder whose tokenizer has every ASCII character and a chat template, and returns its name."""
    text = "".join(map(chr, range(32, 127)))
    source = write("alphabet.jsonl", jsonl(turns(text, text)))
    run("prepare", source, "--tokenizer", "char", "--val_fraction", 0, "--out", "model")
    if template:
        spec = json.loads(Path("model/tokenizer.json").read_text())
        write("model/tokenizer.json", json.dumps(spec | {"chat_template": template}))
    return "model"


def prompts_in(folder, reply_tokens=0):
    prompts = Prompts(load.open_data(Path(folder), may_be_prompts=True), "train", 9999, reply_tokens)
    return [prompts[number] for number in range(len(prompts))]


def prompts_from(content, *flags, name="a.jsonl", kind="prompts", template=None, reply_tokens=0):
    """Returns the prompts that a file gives, and prepare.py's notices."""
    line = ["--format", kind, "--tokenizer", chat_tokenizer(template), "--val_fraction", 0, "--out", "d"]
    notices = run("prepare", write(name, content), *line, *flags).stderr
    return prompts_in("d", reply_tokens), notices


def shown(prompt):
    return b"".join(prompt.source.template.token_texts[i] for i in prompt.ids).decode()


@pytest.mark.parametrize(("kind", "prompt"), [("chat", [USER]), ("prompts", "Q")])
def test_every_field_is_kept_under_its_own_name(kind, prompt):
    records = [
        {"question": "Q", "answer": "A", "level": 3},
        {"question": "Q", "solution": "S", "tests": [{"in": 1}]},
        {"question": "Q", "response": "R", "answer": 7},
    ]
    prompts, _ = prompts_from(jsonl(*records), kind=kind)
    expected = [record | {"prompt": prompt} for record in records]
    expected[1]["answer"] = "S"
    assert [json.loads(prompt.record) for prompt in prompts] == expected
    assert set(prompts[0].source.columns) == {"prompt", "question", "answer", "level", "solution", "tests", "response"}


def test_each_example_of_one_conversation_has_its_fields():
    record = {"messages": turns("q", "a", "Q", "A"), "level": 3}
    prompts, _ = prompts_from(jsonl(record), kind="chat", template=QWEN_3)
    assert [(prompt.stored["record"]["level"], prompt.answers) for prompt in prompts] == [(3, ["a"]), (3, ["A"])]


@pytest.mark.parametrize(
    ("version", "record"),
    [
        (3, {"prompt": [USER], "answer": "A"}),
        (4, {"prompt": "Q", "answer": "A", "level": 3}),
        (5, {"prompt": [USER], "question": "Q", "answer": "A", "level": 3}),
    ],
)
def test_stored_data_gives_the_fields_that_it_has(version, record):
    """Each was made from {"question": "Q", "answer": "A", "level": 3}; versions 3 and 4 by release 0.4.0."""
    shutil.copytree(ROOT / "tests" / "stored" / "records" / f"version_{version}", "d")
    assert shards.read_meta(Path("d"))["format_version"] == version
    (prompt,) = prompts_in("d")
    assert json.loads(prompt.record) == record and set(prompt.source.columns) == set(record)
    assert shown(prompt) == CHATML


def test_a_worked_solution_is_kept_whole_and_the_test_file_is_not_trained_on():
    solution = "Half of 48 is 48/2 = <<48/2=24>>24.\n#### 24"
    write("set/train.jsonl", jsonl(*({"question": f"Q{number}", "answer": solution} for number in range(20))))
    write("set/test.jsonl", jsonl({"question": "T", "answer": "#### 1"}))
    for kind in ("auto", "prompts"):
        run("prepare", "set", "--tokenizer", chat_tokenizer(), "--format", kind)
        assert [prompt.answers for prompt in prompts_in("data/set")] == [[solution]] * 18


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_label_of_0_or_1_is_a_class_and_not_a_verdict(name):
    records = [{"prompt": "Q", "completion": "A", "label": label} for label in (0, 1)]
    content = jsonl(*records) if name == "a.jsonl" else as_table([records[0], *(x.values() for x in records)])
    examples, said = read(content, name=name)
    assert examples == [PLAIN] * 2 and "not used: label" in said


def test_a_prompts_answer_is_kept_or_counted():
    records = [
        {"question": "Q", "answer": "A", "image": "a.png"},
        {"text": "Q", "answer": 0},
        {"question": "Q", "answer": ""},
        {"question": "Q", "answer": "B", "label": False},
    ]
    prompts, notices = prompts_from(jsonl(*records))
    assert [prompt.answers for prompt in prompts] == [["A"], ["0"], [], []]
    assert "2 prompt(s) have no expected answer" in notices and "a.jsonl, line 3" in notices
    assert "not shown to the model: image" in notices


@pytest.mark.parametrize(("kind", "flags"), [("prompts", []), ("chat", ["--reply_field", "output"])])
def test_an_input_still_follows_its_instruction(kind, flags):
    (prompt,), _ = prompts_from(jsonl({"instruction": "Q", "input": "C", "output": "A"}), *flags, kind=kind)
    assert shown(prompt) == CHATML.replace("Q", "Q\n\nC")


@pytest.mark.parametrize("kind", ["chat", "prompts"])
def test_a_cell_of_messages_that_is_broken_is_counted_as_that(kind):
    cell = json.dumps(turns("Q", "A"))
    prompts, _ = prompts_from(as_table([["messages"], [cell[:-9]], [cell]]), name="a.csv", kind=kind)
    (reason,) = shards.read_meta(Path("d"))["skipped"]
    assert len(prompts) == 1 and "not a list in valid JSON, first at a.csv, line 2" in reason


def test_columns_a_and_b_are_choices_only_if_the_answers_name_them():
    rows = [["question", "A", "B", "answer"], ["Sum?", 3, 2, 5], ["Sum?", 1, 0, 1], ["Sum?", 4, 4, 8]]
    examples, said = read(as_table(rows), name="a.csv")
    assert examples == [f"user: Sum?|assistant: [{total}]" for total in (5, 1, 8)] and "not used: A; B" in said
    examples, _ = read(as_table(rows), "--template", "{question} {A} {B}", "--format", "chat", name="a.csv")
    assert examples[0] == "user: Sum? 3 2|assistant: [5]"


@pytest.mark.parametrize("labels", [("good", "bad"), (0, 1), ("TRUE", "FALSE")])
def test_texts_with_labels_become_a_classifiers_conversations_by_the_printed_command(labels):
    rows = [(number, f'[Review {number}], "so-so"', labels[number % 2]) for number in range(40)]
    source = write("my reviews.csv", as_table([("id", "text", "label"), *rows]))
    notices = run("prepare", source, "--tokenizer", chat_tokenizer()).stderr
    assert "not used: id; label" in notices
    (command,) = [line for line in notices.splitlines() if line.startswith("python prepare.py")]
    run("prepare", *shlex.split(command)[2:])
    examples = examples_in("data/my reviews") + examples_in("data/my reviews", "val")
    assert sorted(examples) == sorted(f"user: {text}|assistant: [{label}]" for _, text, label in rows)
    assert load.open_data(Path("data/my reviews")).tokenizer.spec == load.open_data(Path("model")).tokenizer.spec


def test_plain_text_is_offered_a_template_for_its_other_fields():
    source = write("a.jsonl", jsonl({"doc": {"text": "T", "title": "H"}}))
    line = [source, "--tokenizer", "char", "--val_fraction", 0]
    notices = run("prepare", *line, "--text_field", "doc.text").stderr
    assert "not used: doc.title" in notices
    run("prepare", *line, *shlex.split(re.search(r"--template '.*?'", notices)[0]))
    assert documents_in("data/a", "train") == ["T\nH"]


@pytest.mark.parametrize("kind", ["chat", "prompts"])
def test_a_body_beside_a_question_joins_the_prompt_by_the_printed_flags(kind):
    content = as_table([["Id", "Question", "Body", "Answer"], [1, "Q", "The body.", "A"]])
    _, notices = prompts_from(content, name="a.csv", kind=kind)
    assert ": Id; Body" in notices
    flags = shlex.split(re.search(r"--format \w+ --template '.*?'", notices)[0])
    (prompt,), _ = prompts_from(content, *flags, name="a.csv", kind=kind)
    assert shown(prompt) == CHATML.replace("Q", "Q\n\nThe body.") and prompt.answers == ["A"]


@pytest.mark.parametrize("kind", ["chat", "prompts"])
@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"prompt": [USER], "grading": {"truth": "A"}}, "--reply_field grading.truth"),
        ({"prompt": "Q", "grading": '{"truth": "A"}'}, "--reply_field grading.truth"),
        ({"text": "Q", "label": "A"}, "--reply_field label"),
        ({"messages": turns("Q", "B"), "gold": "A"}, "--reply_field gold"),
        ({"item": {"ask": "Q"}, "answer": "A"}, "--prompt_field item.ask"),
        ({"ask": "Q", "answer": "A"}, "--text_field ask"),
        ({"ask": "Q", "note": None, "gold": "A"}, "--template {ask}{note} --reply_field gold"),
        ({"data": [{"ask": "Q", "gold": "A"}]}, "--prompt_field ask --reply_field gold"),
    ],
)
def test_each_flag_that_names_a_field_works(record, flags, kind):
    (prompt,), _ = prompts_from(jsonl(record), *flags.split(), kind=kind)
    assert (shown(prompt), prompt.answers) == (CHATML, ["A"])


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("a.jsonl", "--reply_field anwser", "no field 'anwser'; it has question, answer; did you mean answer?"),
        ("a.jsonl", "--template {question}{bdy}", "no field 'bdy'"),
        ("a.jsonl", "--template {question} --prompt_field question", "give only one"),
        ("a.jsonl", "--separator x", "--separator splits plain text"),
        ("a.txt", "--reply_field answer", "no fields at all"),
    ],
)
def test_a_flag_that_cannot_work_is_a_message(name, flags, words):
    source = write(name, jsonl({"question": "Q", "answer": "A"}))
    assert words in refused("prepare", source, "--format", "prompts", "--tokenizer", chat_tokenizer(), *flags.split())


@pytest.mark.parametrize(
    "record",
    [{"prompt": turns("Q", "Let me ")}, {"prompt": CHATML + "Let me "}, {"text": CHATML + "Let me "}],
    ids=["messages", "ChatML", "ChatML as text"],
)
def test_a_reply_continues_the_first_words_that_its_prompt_ends_with(record):
    content = jsonl(record | {"answer": "A"})
    (prompt,), _ = prompts_from(content, template=QWEN_3, reply_tokens=8)  # too few for thinking
    assert (shown(prompt), prompt.answers) == (CHATML + "Let me ", ["A"])
    assert json.loads(prompt.record)["prompt"] == turns("Q", "Let me ")
    (to_sample,) = chat_files.read_prompts(Path("a.jsonl"), ReadOptions(), is_chat=True)
    assert prompt.source.template.prompt_ids(to_sample.messages) == prompt.ids


def test_in_a_conversation_those_first_words_are_no_targets():
    examples, _ = read(jsonl({"prompt": turns("Q", "Let me "), "completion": "see."}))
    assert examples == ["user: Q|assistant: Let me [see.]"]


def test_those_first_words_do_not_open_a_think_block_twice():
    opens_thinking = chat.SIMPLE_TEMPLATE.replace("assistant\\n", "assistant\\n<think>\\n")
    tokenizer = chat.ready_for_chat(from_chars([chr(code) for code in range(128)], with_eot=True))
    tokenizer.chat_template = opens_thinking
    prefill = {"role": "assistant", "content": "<think>\nHm", "is_prefill": True}
    assert chat.Template(tokenizer).prompt_text([USER, prefill]) == CHATML + "<think>\nHm"


def test_chatml_in_a_prompt_is_read_as_the_chat_format_reads_it():
    records = [{"prompt": CHATML, "answer": "A"}, {"prompt": turns(CHATML), "answer": "A"}]
    for kind in ("chat", "prompts"):
        (prompt,), _ = prompts_from(jsonl(*records), kind=kind)
        assert shown(prompt) == CHATML
        (reason,) = shards.read_meta(Path("d"))["skipped"]
        assert "already written out, first at a.jsonl, line 2" in reason
    (prompt,), _ = prompts_from(jsonl(CHATML))
    assert shown(prompt) == CHATML


@pytest.mark.parametrize(
    "reply", [{"who": "Nïa"}, {"type": "person", "value": 5}, {"author": "Al", "text": "x"}, [{"who": "Nia"}, {}]]
)
def test_a_reply_that_is_an_object_is_its_json(reply):
    expected = f"user: Q|assistant: [{json.dumps(reply, ensure_ascii=False)}]"
    assert read(jsonl({"input": "Q", "output": reply}))[0] == [expected]
    assert read(as_table([["input", "output"], ["Q", json.dumps(reply, ensure_ascii=False)]]), name="a.csv")[0] == [
        expected
    ]
    if isinstance(reply, dict):
        assert read(jsonl({"messages": turns("Q", reply)}))[0] == [expected]


def test_system_is_given_to_each_conversation_pair_or_prompt_that_has_none():
    records = [{"question": "Q", "answer": "A"}, {"system": "Own", "question": "Q", "answer": "A"}]
    records.append({"messages": turns("Q", "A", system="Own")})
    examples, _ = read(jsonl(*records), "--system", "S")
    assert examples == [f"system: {system}|{PLAIN}" for system in ("S", "Own", "Own")]
    examples, _ = read(jsonl({"prompt": "Q", "chosen": "A", "rejected": "B"}), "--system", "S")
    assert examples == [f"system: S|user: Q|assistant: [{reply}]" for reply in "AB"]

    prompts, _ = prompts_from(jsonl(*records), "--system", "S")
    expected = [turns("Q", system=system) for system in ("S", "Own", "Own")]
    assert [json.loads(prompt.record)["prompt"] for prompt in prompts] == expected
    assert shown(prompts[0]) == "<|im_start|>system\nS<|im_end|>\n" + CHATML
    assert "--system is for conversations" in refused("prepare", write("a.txt", "words"), "--system", "S")
