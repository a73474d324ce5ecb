"""Chat files of every shape: which replies become the targets, and what is said about the rest."""

import copy
import csv
import io
import json
import random
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chat_support import turns, write_chats
from support import documents_in, ids_in, prose, refused, run, write

import dataset
import prepare
from gptkiln.common.options import PrepareOptions
from gptkiln.common.project import ROOT
from gptkiln.corpus import chat, conversations, encoders, holdout, load, records, sandbox, shards, sources

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")]
)
EARLIER = turns("q", "a")
SIDES = [("chosen", "A"), ("rejected", "B")]


def jsonl(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def examples_in(folder, split="train"):
    """Each example as "role: text" for each turn, with its targets in brackets."""
    data, found = load.open_data(Path(folder)), []
    names = {i: name for name, i in data.tokenizer.markers.items()}
    ids, ends = np.array(ids_in(folder, split)), data.ends[split].tolist()
    for start, end in zip([0, *ends], ends, strict=False):
        edges = np.flatnonzero(np.diff(data.masks[split][start:end], prepend=False, append=False))
        runs = ["".join(names.get(i) or data.tokenizer.decode([i]) for i in x) for x in np.split(ids[start:end], edges)]
        text = "".join(f"[{run}]" if number % 2 else run for number, run in enumerate(runs))
        text = text.replace(f"{chat.END}]\n", "]|").replace(f"{chat.END}\n", "|").replace(chat.START, "")
        found.append("|".join(turn.replace("\n", ": ", 1) for turn in text.split("|")[:-1]))
    return found


def read(content, *flags, name="a.jsonl"):
    """Returns the examples that a file gives, and all that prepare.py says."""
    result = run("prepare", write(name, content), "--tokenizer", "char", "--val_fraction", 0, "--out", "d", *flags)
    return examples_in("d"), result.stdout + result.stderr


PLAIN = "user: Q|assistant: [A]"
WITH_CONTEXT = "user: q|assistant: a|user: Q|assistant: [A]"


@pytest.mark.parametrize(
    ("record", "example"),
    [
        ([USER, GOOD], PLAIN),
        ({"input": "Q", "output": "A"}, PLAIN),
        ({"instruction": "Q", "context": "C", "response": "A"}, "user: Q\n\nC|assistant: [A]"),
        ({"System Prompt": "S", "question": "Q", "passage": "P", "answer": 4}, "system: S|user: Q\n\nP|assistant: [4]"),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, PLAIN),
        ({"question": "Q", "thinking": "T", "answer": "A"}, "user: Q|assistant: [<think>\nT\n</think>\n\nA]"),
        ({"question": "Q", "answers": {"text": ["A", "A"], "answer_start": [1, 9]}}, PLAIN),
        ([{"role": "developer", "content": "S"}, USER, {"role": "Model", "content": "A"}], "system: S|" + PLAIN),
        ({"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in (USER, GOOD)]}, PLAIN),
        (
            {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
            PLAIN,
        ),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, PLAIN),
        ({"messages": [USER], "response": "A"}, PLAIN),
        ({"prompt": [*EARLIER, USER], "completion": [GOOD]}, WITH_CONTEXT),
        ({"prompt": [*EARLIER, USER], "completion": "A"}, WITH_CONTEXT),
        ({"messages": [*EARLIER, USER, GOOD], "label": True}, WITH_CONTEXT),
        ({"prompt": "Human: hi\n\nAssistant:", "completion": "[1]"}, "user: Human: hi\n\nAssistant:|assistant: [[1]]"),
    ],
)
def test_each_shape_is_read_whole(record, example):
    examples, _ = read(jsonl(record, record))
    assert examples == [example] * 2 and shards.read_meta(Path("d"))["skipped"] == {}
    assert conversations.conversation_in(record).unused == []


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"train": False}, {"training": False}]
)
def test_a_reply_that_is_marked_as_not_for_training_is_context(mark):
    examples, said = read(jsonl([EARLIER[0], EARLIER[1] | mark, USER, GOOD], [USER, BAD | mark]))
    assert examples == [WITH_CONTEXT] and "no reply that is marked for training: 1, first at a.jsonl, line 2" in said


@pytest.mark.parametrize("block", [7, records.BLOCK])
def test_bare_lists_are_conversations_however_the_json_is_laid_out(block, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", block)
    assert read(json.dumps([[USER, GOOD]] * 2, indent=1), name="a.json")[0] == [PLAIN] * 2
    assert read(json.dumps([USER, GOOD], indent=1), name="b.json")[0] == [PLAIN]
    examples, said = read("[]\n" + jsonl([USER, BAD])[:-2] + ",\n" + jsonl([USER, GOOD]) * 2 + '[{"role": "us')
    assert examples == [PLAIN] * 2 and "broken JSON: 2, first at a.jsonl, line 2" in said


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "Q", "completion": "B", "label": False}, "label marks the reply as bad"),
        ({"instruction": "Q", "output": float("nan")}, "an empty reply"),
        ({"question": "Q", "answer": ["A", "B"]}, "several answers"),
        ({"question": None, "choices": ["x", "y"], "answer": 0}, "an empty question"),
        ({"prompt": "Q", "completion": "<|im_start|>assistant\n<|im_end|>\n"}, "an empty reply"),
        ([{"role": "Narrator", "content": "x"}, USER, GOOD], "('Narrator')"),
        ([USER | {"content": [{"type": "image_url", "image_url": {}}]}, BAD], "('image_url')"),
        ({"messages": [USER | {"content": "<audio>What is it?"}, BAD], "audios": ["a.mp3"]}, "(it has audios)"),
        ({"title": "x"}, "not conversations"),
        ({"messages": [USER, BAD], "tools": json.loads('[{"a": ' * 300 + "1" + "}]" * 300)}, "skipped"),
    ],
)
def test_a_bad_record_is_counted_with_its_line_and_a_file_of_them_leaves_the_old_data(record, words):
    examples, said = read(jsonl(record, {"messages": [USER, GOOD]}, record))
    assert examples == [PLAIN] and ": 2, first at a.jsonl, line 1" in said and words in said
    assert words in refused("prepare", write("a.jsonl", jsonl(record)), "--format", "chat", "--out", "d")
    assert examples_in("d") == [PLAIN]


def test_whatever_is_not_used_is_named_once():
    first = {"id": 1, "question": "Q", "tags": ["A", "B"], "answer": "A", "audios": ["a.mp3"], "note": None}
    examples, said = read(jsonl(first, first, [USER | {"name": "Ann"}, GOOD | {"weight": 0.5}, USER]))
    (line,) = [line for line in said.splitlines() if "not used" in line]
    assert examples == [PLAIN] * 3
    assert line.partition("not used: ")[2].split("; ") == [
        "id",
        "tags",
        "audios",
        "a message's name",
        "weights, other than 0 or 1 on a reply",
        "the turns after the last reply",
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([first]), "b.parquet")
    assert "not used: id; tags; audios" in read(Path("b.parquet").read_bytes(), name="b.parquet")[1]


def hh(reply):
    return f"\n\nHuman: q\n\nAssistant: a\n\nHuman: Q\n\nAssistant: {reply}"


PAIRS = {
    "explicit": {"prompt": [*EARLIER, USER], "chosen": [GOOD], "rejected": [BAD]},
    "strings": {"history": [["q", "a"]], "question": "Q", "chosen": "A", "rejected": "B"},
    "implicit": {"chosen": [*EARLIER, USER, GOOD], "rejected": [*EARLIER, USER, BAD]},
    "repeated": {"prompt": "q", "chosen": [*EARLIER, USER, GOOD], "rejected": [*EARLIER, USER, BAD]},
    "llamafactory": {"conversations": [*EARLIER, USER], "chosen": {"from": "gpt", "value": "A"}, "rejected": BAD},
    "hh-rlhf": {"chosen": hh("A"), "rejected": hh("B")},
    "openai": {"input": {"messages": [*EARLIER, USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}


@pytest.mark.parametrize("shape", PAIRS)
def test_a_pair_gives_two_examples_or_as_chat_its_chosen_reply_alone(shape):
    examples, said = read(jsonl(PAIRS[shape]) * 2)
    assert examples == [WITH_CONTEXT, WITH_CONTEXT.replace("A", "B")] * 2 and "train 2 pairs" in said
    assert load.open_data(Path("d")).is_pairs
    assert read(jsonl(PAIRS[shape]), "--format", "chat")[0] == [WITH_CONTEXT]
    assert not load.open_data(Path("d")).is_pairs


def test_a_pair_stays_in_one_split_and_must_differ_in_its_last_reply_alone():
    good = [{"prompt": f"Q{number}", "chosen": "A", "rejected": "B"} for number in range(20)]
    bad = [{"chosen": [USER, GOOD], "rejected": EARLIER}, {"prompt": "Q", "chosen": "A", "rejected": "A"}]
    summary = run("prepare", write("a.jsonl", jsonl(*good, *bad)), "--tokenizer", "char").stdout
    assert "last reply alone: 2, first at a.jsonl, line 21" in summary
    held_out = examples_in("data/a", "val")
    assert len(held_out) == 4 and [text.replace("[A]", "[B]") for text in held_out[::2]] == held_out[1::2]
    assert shards.read_meta(Path("data/a"))["format_version"] == 3  # which earlier releases refuse
    assert "--format chat" in refused("prepare", "a.jsonl", write_chats("b.jsonl", [EARLIER]))


def test_a_damaged_record_is_read_or_skipped_and_never_crashes():
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    parts = {"role": "assistant", "content": [{"type": "reasoning", "value": "T"}, {"type": "text", "text": "A"}]}
    with_tools = {"messages": [USER, call, {"role": "tool", "content": "R"}, parts], "tools": [{"name": "f"}]}
    shapes = [*PAIRS.values(), with_tools, {"system": "S", "instruction": "Q", "input": "C", "output": ["A"]}]
    values = [None, True, 0, float("nan"), "", "x", "[", "Human:", [], [1], [[]], {}, {"text": []}, USER, [GOOD, 1]]

    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
            yield value, key
            yield from places(value[key])

    rng, outcomes = random.Random(0), []
    for _ in range(3000):
        record = json.loads(json.dumps(rng.choice(shapes)))
        holder, key = rng.choice(list(places(record)))
        holder[key] = copy.deepcopy(rng.choice(values))
        try:
            outcomes.append(bool(conversations.conversation_in(record, as_pair=rng.random() < 0.4).text))
        except chat.Unusable:
            outcomes.append(False)
    assert 0.05 < sum(outcomes) / len(outcomes) < 0.95


def test_pairs_in_format_3_keep_opening():
    shutil.copytree(ROOT / "tests/stored/other_kinds/format_3", ".", dirs_exist_ok=True)
    assert load.open_data(Path("data")).is_pairs
    assert (examples_in("data"), examples_in("data", "val")) == ([PLAIN, PLAIN.replace("A", "B")], [])


def as_table(rows, **dialect):
    csv.writer(table := io.StringIO(), **dialect).writerows(rows)
    return table.getvalue()


def test_a_table_is_read_as_spreadsheets_and_pandas_save_it():
    rows = [["My export"], ["Questions", "ANSWERS", "Label"], ["", "", ""], ["Q", "A", "TRUE"], ["Q", "B", "FALSE"]]
    assert read("\ufeff" + as_table(rows, delimiter=";"), name="a.csv")[0] == [PLAIN]
    assert read('question, answer\nQ, "A"\n', name="c.csv")[0] == [PLAIN]
    rows = [["chosen", "rejected"], [str([USER, GOOD]), str(np.array([USER, BAD]))]]
    assert read(as_table(rows), name="b.csv")[0] == [PLAIN, PLAIN.replace("A", "B")]


def test_any_two_columns_can_be_named_and_the_advice_never_takes_the_questions_alone():
    table = as_table([["Frage", "Antwort", "input"], ["Wie geht es dir?", "Sehr gut.", "web"]])
    advice = shlex.split(refused("prepare", write("a.csv", table)).partition("Try: ")[2])
    assert advice[3:5] == ["--template", r"{Frage}\n{Antwort}"] and "--prompt_field" in advice
    examples, said = read(table, "--prompt_field", "frage", "--reply_field", "Antwort", name="a.csv")
    assert examples == ["user: Wie geht es dir?|assistant: [Sehr gut.]"] and "not used: input" in said
    write("b.jsonl", jsonl({"question": "What is the sum?", "rejected": "It is five.", "result": "4"}))
    assert refused("prepare", "b.jsonl").endswith("--prompt_field question --reply_field result")
    assert "it has Frage, Antwort" in refused("prepare", "a.csv", "--prompt_field", "Frage", "--reply_field", "Nope")


def test_text_that_is_a_conversation_in_disguise_gets_one_line():
    rendered = [{"text": f"{chat.START}user\nQ{number}{chat.END}\n"} for number in range(9)]
    assert run("prepare", write("a.jsonl", jsonl(*rendered)), "--format", "text").stderr.count("only letters") == 1
    assert "messages in a list" in run("prepare", write("b.jsonl", jsonl(*turns(prose(9), prose(9, 1))))).stderr


def test_conversations_that_open_alike_are_split_and_copies_are_not():
    chats = [turns("Hi", "Hello", f"Q{number % 20}", "A") for number in range(40)]
    write("f/a.jsonl", "{}\n" + write_chats("a.jsonl", chats).read_text())
    run("prepare", "f", "--tokenizer", "char")
    training, validation = (examples_in("data/f", split) for split in dataset.SPLITS)
    assert (len(training), len(validation)) == (36, 4) and not set(training) & set(validation)


def test_with_no_fraction_nothing_is_held_out():
    assert "--val_fraction 0" in refused("prepare", write_chats("a.jsonl", [EARLIER]))
    examples, said = read(jsonl(EARLIER))
    data = load.open_data(Path("d"))
    assert len(examples) == 1 and "nothing is held out" in said
    assert len(data.splits["val"]) == len(data.masks["val"]) == len(data.ends["val"]) == 0
    run("prepare", write("b.txt", text := prose(99)), "--tokenizer", "char", "--val_fraction", 0)
    assert documents_in("data/b", "train") == [text] and not ids_in("data/b", "val")


@pytest.mark.parametrize("training", ["train", "chats"])
def test_a_folders_held_out_files_are_never_trained_on(training):
    for name in (training, "test", "validation"):
        write(f"f/{name}.jsonl", jsonl(turns("Q", name), turns("Q", name)))
    for flags in ([], ["--val", write_chats("v.jsonl", [EARLIER])], ["--val_fraction", 0]):
        assert "files of a test split: 1" in run("prepare", "f", "--tokenizer", "char", *flags).stdout
        assert examples_in("data/f") == [f"user: Q|assistant: [{training}]"] * 2


def test_two_training_splits_in_a_folder_are_a_message_whose_advice_works():
    for name in ("train_gen", "train_sft"):
        write(f"f/{name}.jsonl", jsonl(turns("Q", name)))
    advice = shlex.split(refused("prepare", "f"))[-1]
    run("prepare", advice, "--tokenizer", "char", "--val_fraction", 0, "--out", "d")
    assert examples_in("d") == ["user: Q|assistant: [train_sft]"]


def test_the_examples_do_not_depend_on_the_workers_and_every_worker_is_used(monkeypatch):
    monkeypatch.setattr(encoders, "JOB_CHARS", 2000)
    monkeypatch.setattr(sandbox, "idle_workers", [])
    chats = [turns(f"Q{number}", prose(1, number)) for number in range(200)]
    for workers in (1, 2):
        examples, _ = read(jsonl(*chats), "--workers", workers, name=f"{workers}.jsonl")
        assert examples == [f"user: {asked['content']}|assistant: [{reply['content']}]" for asked, reply in chats]
        assert len(sandbox.idle_workers) == workers
    for worker, _ in sandbox.idle_workers:
        worker.communicate()  # a worker ends when its pipe does
        assert worker.returncode == 0


def test_a_reply_of_a_megabyte_is_whole_in_the_data_and_short_on_the_screen():
    result = run(
        "prepare", write_chats("a.jsonl", [turns("Q", "word " * 200_000)]), "--tokenizer", "char", "--val_fraction", 0
    )
    assert load.open_data(Path("data/a")).masks["train"].sum() == 1_000_001 and len(result.stderr) < 2000


def test_what_an_earlier_release_made_of_a_chat_file_is_neither_reused_nor_replaced():
    path = write("a.jsonl", jsonl(turns("Q", prose(9)), turns("q", prose(9, 1))))
    run("prepare", path, "--format", "text", "--tokenizer", "char")
    options = PrepareOptions(sources=["a.jsonl"], tokenizer="char")
    as_it_was = {"fingerprint": prepare.input_fingerprint([sources.local(path)], options, None, "text")}
    meta = {key: value for key, value in shards.read_meta(Path("data/a")).items() if key != "format"}
    meta |= as_it_was | {"gptkiln": "0.2.0"}
    write("data/a/meta.json", json.dumps(meta))
    assert "data/a-2: char" in run("prepare", path, "--tokenizer", "char").stdout
    assert "data/a-2 is up to date" in run("prepare", path, "--tokenizer", "char").stderr


def pair(prompt, chosen="A", rejected="B"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def questions_in(folder, split):
    return {example.partition("|")[0].casefold() for example in examples_in(folder, split)}


@pytest.mark.parametrize("survey", [7, 10_000])
@pytest.mark.parametrize(
    "record",
    [
        lambda question, n: pair(question, rejected=f"B{n}"),
        lambda question, n: {"question": question.upper() if n else question, "answer": f"A{n}"},
    ],
    ids=["pairs", "several answers"],
)
def test_records_that_ask_the_same_thing_are_in_one_split(record, survey, monkeypatch):
    monkeypatch.setattr(holdout, "SURVEY_DOCUMENTS", survey)
    found = [record(f"q{number}", n) for n in range(3) for number in range(60)]
    run("prepare", write("a.jsonl", jsonl(*found)), "--tokenizer", "char")
    training, validation = (questions_in("data/a", split) for split in dataset.SPLITS)
    assert validation and not training & validation and len(training | validation) == 60


@pytest.mark.parametrize("prompts", [["Write a poem"], ["Write a poem", "Tell a joke"]])
def test_a_prompt_that_most_records_share_is_a_task_and_is_trained_on(prompts):
    found = [{"question": prompts[number % len(prompts)], "answer": f"A{number}"} for number in range(100)]
    run("prepare", write("a.jsonl", jsonl(*found)), "--tokenizer", "char")
    assert (len(questions_in("data/a", "train")), len(examples_in("data/a", "val"))) == (len(prompts), 10)


@pytest.mark.parametrize(
    ("record", "rejected"),
    [
        ({"messages": [USER, GOOD], "rejected_response": "B"}, "B"),
        ({"messages": [USER, GOOD], "rejected_response": ["B"]}, "B"),
        ({"messages": [USER, GOOD], "rejected_response": ["B", "C"]}, "BC"),
        ({"messages": [USER, GOOD], "rejected_messages": [USER, BAD]}, "B"),
        ({"query": "Q", "response": "A", "rejected_response": "B"}, "B"),
        ({"question": "Q", "response_chosen": "A", "response_rejected": "B"}, "B"),
        (pair("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "A<|im_end|>\n", "B<|im_end|>"), "B"),
        ({side: f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{x}<|im_end|>\n" for side, x in SIDES}, "B"),
    ],
)
def test_other_shapes_of_pairs_are_pairs(record, rejected):
    examples, said = read(jsonl(record))
    assert examples == [x for worse in rejected for x in (PLAIN, f"user: Q|assistant: [{worse}]")] and "pair" in said


def test_a_rejected_flag_does_not_make_a_pair():
    assert read(jsonl({"messages": [USER, GOOD], "rejected": False}))[0] == [PLAIN]


def test_chatml_is_read_as_the_conversation_that_it_is_and_another_template_is_a_message():
    text = "".join(f"<|im_start|>{x['role']}\r\n{x['content']}<|im_end|>\r\n" for x in turns("Q", "A", system="S"))
    assert read(jsonl({"text": text}))[0] == ["system: S|" + PLAIN]
    for record in (
        {"text": "<s>[INST] Q [/INST] A</s>"},
        {"prompt": "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>", "completion": "A"},
        {"messages": turns("<|im_start|>user\nQ<|im_end|>", "A")},
    ):
        assert "list of `messages`" in refused("prepare", write("b.jsonl", jsonl(record)), "--tokenizer", "char")


@pytest.mark.parametrize(
    ("record", "reply"),
    [
        ({"choices": ["x", "y"], "answer": 1}, "B. y"),
        ({"options": {"A": "x", "B": "y"}, "answer": "y"}, "y"),
        ({"choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "B"}, "B"),
        ({"options": ["A) x", "B) y"], "answer": "B"}, "B"),
        ({"option_a": "x", "option_b": "y", "answer": "1"}, "B. y"),
        ({"A": "x", "B": "y", "answer": "b"}, "b"),
        ({"a": "x", "b": "y", "answer": "y"}, "y"),
    ],
)
def test_a_questions_choices_are_in_its_prompt(record, reply):
    assert read(jsonl({"question": "Q"} | record))[0] == [f"user: Q\n\nA. x\nB. y|assistant: [{reply}]"]


def test_records_under_one_key_are_read():
    content = json.dumps({"name": "set", "tags": ["a"], "data": [{"question": "Q", "answer": "A"}] * 2})
    assert read(content, name="a.json")[0] == [PLAIN] * 2
    write("b.jsonl", jsonl(*({"text": prose(2, n), "qa": [{"question": "Q", "answer": "A"}]} for n in range(20))))
    assert "18 documents" in run("prepare", "b.jsonl").stdout


def test_a_number_is_taken_for_an_index_only_where_it_is_one():
    sums = [{"question": "1+1?", "choices": [1, 2, 3], "answer": 2}, {"question": "Q", "a": 3, "b": 2, "answer": 1}]
    assert [example[-3:] for example in read(jsonl(*sums))[0]] == ["[2]", "[1]"]
    for choices, answer in ((["x", "y"], 2), (["O", "A"], "A")):
        path = write("b.jsonl", jsonl(sums[0], {"question": "Q", "choices": choices, "answer": answer}))
        assert "b.jsonl, line 2: the answer" in refused("prepare", path)


@pytest.mark.parametrize(
    ("name", "content", "flags", "words"),
    [
        ("a.tsv", "How many legs has a cat?\t4\nAnd a bird?\t2\n", [], "first row seems to be data"),
        ("a.csv", "cats,4\nbirds,2\n", ["--format", "chat"], "first row seems to be data"),
        ("a.jsonl", "", ["--format", "chat"], "has no records"),
        ("a.jsonl", "{}\n", ["--format", "chat"], "has no records"),
        ("a.jsonl", jsonl([USER, GOOD], turns("Q", "x" * 3000)), [], "line 2: a record is over 2,000"),
        ("a.csv", 'question,answer\nQ,A\nQ,"' + "x\n" * 1500 + '"', [], "a cell is over 2,000"),
    ],
    ids=["no header", "no header for chat", "empty", "blank", "large record", "large cell"],
)
def test_a_message_about_a_file_names_the_true_cause(name, content, flags, words, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 2000)
    assert words in refused("prepare", write(name, content), "--tokenizer", "char", *flags)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_an_empty_file_for_either_split_is_named(name):
    full, empty = write(name, jsonl([USER, GOOD])), write(f"empty-{name}", "")
    for training, validation in ((full, empty), (empty, full)):
        message = refused("prepare", training, "--val", validation, "--tokenizer", "char")
        assert message.startswith(f"error: {empty} has no ") and message.endswith("give another file")
