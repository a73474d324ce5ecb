"""Text as people have it, and a validation split that can be believed."""

import hashlib
import itertools
import json
import os
import random
import re
import resource
import shlex
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from forked import fork
from support import TINY, command_line, documents_in, ids_in, prose, refused, run, spawn, stored, train, write

import dataset
from gptkiln.common import flags
from gptkiln.common.options import PrepareOptions
from gptkiln.corpus import encoders, load, shards, sources, tokenizer, vocabulary


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read_as(*arguments):
    """The documents that prepare.py finds with these arguments, before any is cut for validation."""
    options = PrepareOptions(**flags.parse([*map(str, arguments)], "", PrepareOptions))
    skipped = Counter()
    files = sources.find(options.sources, options, skipped)
    return [first + "".join(rest) for _, first, rest in sources.documents(files, options, skipped)]


def val_share(*arguments):
    run("prepare", *arguments, "--tokenizer", "char", "--out", "d")
    return len(ids_in("d", "val")) / len(ids_in("d", "train") + ids_in("d", "val"))


def test_a_books_validation_text_comes_from_all_over_it_and_not_from_its_licence():
    lines = [f"{number:05d} {line}\n" for number, line in enumerate(prose(2700).splitlines())]
    assert val_share(write("book.txt", "".join(lines) + "LICENCE. " * 1700)) == pytest.approx(0.1, rel=0.1)
    training, (validation,) = "".join(documents_in("d", "train")), documents_in("d", "val")
    numbers = [int(line[:5]) for line in validation.splitlines() if line[:5].isdigit()]
    assert len({number // 450 for number in numbers}) == 6 and validation.count("LICENCE") * 9 < len(validation) / 5
    assert all((line in training) != (line in validation) for line in lines)


def test_val_from_end_and_tiny_shakespeare_keep_the_last_tenth(monkeypatch):
    text = prose(30_000).encode("ascii", "ignore")[:1_115_394]
    monkeypatch.setattr(sources, "SHAKESPEARE_SHA256", hashlib.sha256(text).hexdigest())
    for arguments in ([write("input.txt", text)], [write("other.txt", text[:-4]), "--val_from", "end"]):
        val_share(*arguments)
        assert text.decode()[1_003_854:-4] in documents_in("d", "val")[0]


@pytest.mark.parametrize("fraction", [0.01, 0.1])
@pytest.mark.parametrize("case", ["two files", "three short files", "many copies", "one giant"])
def test_the_validation_share_is_near_what_was_asked(case, fraction):
    texts = {
        "two files": [prose(900, 1), prose(700, 2)],
        "three short files": [prose(9, seed) for seed in range(3)],
        "many copies": [prose(1, seed) for seed in range(600)] + ["The same row, again and again, every time."] * 400,
        "one giant": [prose(9000), *(prose(2, seed) for seed in range(500))],
    }[case]
    assert 0.5 < val_share(write("a.json", json.dumps(texts)), "--val_fraction", fraction) / fraction < 2


def test_a_folders_own_splits_are_kept_and_its_test_split_is_left_out():
    for name in ("train", "validation", "test"):
        write(f"f/{name}.jsonl", jsonl({"text": f"{name} one"}, {"text": f"{name} two"}))
    write("f/README.md", "About this set")
    assert "skipped files of a test split: 1" in run("prepare", "f", "--tokenizer", "char").stdout
    assert [documents_in("data/f", split) for split in dataset.SPLITS] == [
        ["train one", "train two"],
        ["validation one", "validation two"],
    ]
    write("code/train.py", prose(30)), write("code/test_train.py", prose(30, 1))
    run("prepare", "code", "--tokenizer", "char", "--val_fraction", 0)
    assert sorted(documents_in("data/code", "train")) == sorted([prose(30), prose(30, 1)])


def test_val_names_the_validation_text_even_inside_a_source():
    write("f/a.txt", "for training"), write("f/b.txt", "for validation"), write("c.txt", "and this")
    run("prepare", "f", "--val", "f/b.txt", "--val", "c.txt", "--tokenizer", "char")
    assert [documents_in("data/f", split) for split in dataset.SPLITS] == [
        ["for training"],
        ["for validation", "and this"],
    ]
    assert "--val f/b.txt --val c.txt" in shards.prepare_command(load.open_data(Path("data/f")).origin)


def test_max_tokens_says_what_share_of_the_text_it_took():
    path = write("a.jsonl", jsonl(*({"text": prose(1, seed)[:20], "id": "x" * 99} for seed in range(5000))))
    assert "took about 10% of the text" in run("prepare", path, "--tokenizer", "char", "--max_tokens", 10_500).stderr


@pytest.mark.parametrize(
    ("record", "documents"),
    [
        ({"title": "Rain", "lines": ["one", "two"]}, ["one\ntwo"]),
        ({"doc": {"text": "hi"}, "n": 3}, ["hi"]),
        ({"data": [{"text": "hi"}, {"text": "ho"}]}, ["hi", "ho"]),
        ({"a.b": "dots", "a": {"b": "x"}}, None),
    ],
)
@pytest.mark.parametrize("name", ["my file.jsonl", "a.parquet"])
def test_when_the_text_is_not_found_the_message_has_a_command_that_finds_it(record, documents, name):
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), name)
    else:
        write(name, jsonl(record))
    command = shlex.split(refused("prepare", name).partition("Try: ")[2], comments=True)
    assert command[:3] == ["python", "prepare.py", name] and read_as(*command[2:]) == (documents or ["dots"])


def test_a_template_joins_fields_and_two_text_fields_get_a_notice():
    write("a.jsonl", jsonl({"q": "2+2?", "a": 4, "m": {"by": None}}))
    assert read_as("a.jsonl", "--template", r"{q}\n{{{a}}}{m.by}") == ["2+2?\n{4}"]
    assert read_as(write("a.csv", "Q;A\n2+2?;{q}\n"), "--template", "{q} {a}") == ["2+2? {q}"]
    assert "no field 'answer'" in refused("prepare", "a.csv", "--template", "{q} {answer}")
    assert "braces" in refused("prepare", "a.csv", "--template", "q a")
    write("b.jsonl", jsonl(*({"q": "why?", "a": prose(1, seed)} for seed in range(30))))
    notices = spawn("prepare", "b.jsonl", "--text_field", "q", "--text_field", "a").stderr
    assert notices.count("only a counts; --template") == 1


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hello," she said.\n2\tplain\n', ['"Hello," she said.', "plain"]),
        ("a.tsv", 'id\ttext\n1\t"never closed\n2\tplain\n', ['"never closed', "plain"]),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"']),
        ("a.csv", "My export,\n\nid,text\n1,one\n", ["one"]),
    ],
)
def test_each_row_of_a_table_is_a_document(name, content, documents):
    assert read_as(write(name, content)) == documents


def test_a_tsv_whose_quotes_could_join_rows_is_a_message_with_both_readings():
    write("a.tsv", 'id\ttext\n1\t"He began\n2\tand went on\n3\tand ended."\n')
    assert "3 rows if its quotes are text, and 1" in refused("prepare", "a.tsv")
    assert [len(read_as("a.tsv", "--tsv_quotes", quoted)) for quoted in (False, True)] == [3, 1]


def test_text_without_spaces_gives_the_trainer_a_smaller_sample(monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARS", 600_000)
    rng = random.Random(0)
    notices = run("prepare", write("a.txt", "".join(chr(0x4E00 + rng.randrange(999)) for _ in range(200_000)))).stderr
    assert int(notices.split(" on ")[1].split()[0].replace(",", "")) <= 600_000 / 15


def test_the_default_vocabulary_shrinks_with_the_text():
    assert [tokenizer.default_vocabulary(size) for size in (0, 1.5e5, 1e6, 1e7, 1e12)] == [512, 512, 1024, 4096, 4096]


def test_a_set_that_was_prepared_elsewhere_gets_a_line_from_both_commands():
    run("prepare", write("old.txt", prose(100)))
    assert "train.py --data 'else where'" in run("prepare", write("a.txt", prose(99)), "--out", "else where").stderr
    assert "using data/old, the newest dataset under data/" in run("train", *TINY, "--max_iters", 1).stderr


def test_a_notebook_gives_its_cells_source_and_eval_reads_files_as_prepare_does(trained):
    picture = "iVBORw0KGgo" * 50
    cells = [
        {"cell_type": "markdown", "source": ["The cat\n", f"sold ![](data:image/png;base64,{picture})"]},
        {"cell_type": "code", "source": "some bread", "outputs": [{"data": {"image/png": picture}}]},
    ]
    text = "The cat\nsold ![]()\n\nsome bread"
    assert read_as(write("f/a.ipynb", json.dumps({"cells": cells}, indent=1)).parent) == [text]
    paths = ("f", write("a.txt", text), write("a.jsonl", jsonl({"id": 1, "text": text})))
    assert len({run("eval", "--model", trained, "--text", path).stdout for path in paths}) == 1


def test_more_shards_than_a_process_may_open(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 40)
    run("prepare", write("a.txt", text := prose(330)), "--tokenizer", "char")
    assert len([*Path("data/a").glob("train_*.bin")]) > 256 and text.startswith(documents_in("data/a", "train")[0])
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    result = fork("train", *TINY, "--max_iters", 2, before=limit)
    assert result.returncode == 0, result.stderr
    tokens = load.open_data(Path("data/a")).splits["train"]
    assert tokens.read(np.array([9995]), 30)[0].tolist() == ids_in("data/a", "train")[9995:10025]


def test_the_built_in_corpus_has_no_encoding_tables_and_no_empty_files_to_report():
    files = sources.in_stdlib()
    assert not any("cp1252" in file.name for file in files)
    assert all(file.fetch().read_bytes().strip() for file in files)


def test_a_printed_command_can_be_pasted_and_with_standard_error_closed_there_are_only_results(data):
    assert "python prepare.py 'my text.txt'" in refused("train", "--data", write("my text.txt", "words"))
    line = command_line("train", *TINY, "--data", data, "--max_iters", 2)
    result = subprocess.run(line, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: os.close(2), check=True)
    assert result.stdout.startswith("best val loss") and result.stdout.count("\n") == 1


def test_after_many_documents_a_prompt_starts_as_they_did():
    """`em` begins a name here, and also ends one."""
    rng = random.Random(0)
    names = [rng.choice(["emma", "harlem", "salem", "totem"]) + "\n" for _ in range(600)]
    run(
        "prepare",
        write("a.txt", "".join(names)),
        "--separator",
        r"\n",
        "--tokenizer",
        "char",
        "--val",
        write("v.txt", "".join(names[:30])),
    )
    train("a", "out", "--max_iters", 200, "--n_embed", 32, "--n_layer", 2, "--batch_size", 8)
    samples = run("sample", "--prompt", "em", "--num_samples", 40, "--seed", 1).stdout.split()
    assert samples.count("emma") >= 38


def test_a_set_from_version_0_1_is_never_replaced_unasked():
    run("prepare", write("a.txt", prose(100)))
    meta = shards.read_meta(Path("data/a"))
    write("data/a/meta.json", json.dumps({key: value for key, value in meta.items() if key != "gptkiln"}))
    assert "data/a is up to date" in run("prepare", "a.txt").stderr
    assert run("prepare", write("a.txt", prose(101))).stdout.startswith("data/a-2:")


def test_a_folders_stray_tables_and_damaged_notebooks_are_skipped_and_counted():
    write("f/a.txt", prose(50)), write("f/m.tsv", 'note\n"two\nlines"\n'), write("f/b.ipynb", "<<<<<<< HEAD\n{}" * 9)
    write("f/c.csv", "text,answer,answer\nwords\n")
    assert re.search(r"skipped files without texts .*: 2", run("prepare", "f").stdout)


def rows_of(name):
    return jsonl(*({"text": f"{name} {number}"} for number in range(30)))


def origins(folder, split):
    return {text.split()[0] for text in documents_in(folder, split)}


@pytest.mark.parametrize(
    ("training", "validation", "left_out"),
    [
        (["train.jsonl"], [], ["test.jsonl", "load.py"]),
        (["train.jsonl"], ["dev.jsonl"], ["test.jsonl", "dataset.yaml", "README.md"]),
        (["corpus.txt"], ["validation.txt"], []),
        (["train.jsonl"], [], ["eval.jsonl", "quiz.jsonl", "train_socratic.jsonl", "dev_diary.jsonl"]),
        (["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"], [], ["quiz.jsonl"]),
        (["train/a.txt", "train/dev_diary.jsonl"], ["val/a.txt"], ["quiz.txt"]),
        (["faq_train.jsonl"], ["faq_dev.jsonl"], ["quiz.jsonl"]),
        (["a_train.jsonl", "b_train.jsonl"], [], ["test.jsonl"]),
        (["faq.jsonl", "more.jsonl"], [], ["faq_test.jsonl"]),
        (["training.md", "validation.md", "usage.md"], [], []),
        (["wiki.txt"], ["wiki-valid.txt"], ["wiki.test.txt"]),
        (["a/pos/1.txt"], [], ["test/pos/1.txt"]),
        (["data/part-00000-of-00002-ab1c.jsonl"], [], ["data/test-00000-of-00001-9f2e.jsonl"]),
        (["The_Acid_Test.txt", "Val_de_Loire.txt", "Emma.txt"], [], []),
        (["main.py", "test_main.py", "tests/test_b.py", "requirements.txt", "requirements-dev.txt"], [], []),
        (["a.py", "b.py", "c.py", "docs/validation.md"], [], ["tests/val.txt"]),
    ],
)
def test_files_that_a_set_holds_out_are_never_trained_on(training, validation, left_out):
    for name in (*training, *validation, *left_out):
        write(f"f/{name}", rows_of(name) if name.endswith("jsonl") else f"{name} " * 40)
    notices = run("prepare", "f", "--tokenizer", "char", *([] if validation else ["--val_fraction", 0])).stderr
    assert [origins("data/f", split) for split in dataset.SPLITS] == [set(training), set(validation)]
    assert all(f"f/{name}" in notices for name in (*validation, *left_out))


@pytest.mark.parametrize("name", ["blood_test.jsonl", "dev_diary.jsonl"])
def test_a_name_that_may_mean_a_split_is_a_message_with_both_readings(name):
    write("f/a.jsonl", rows_of("a.jsonl"))
    write(f"f/{name}", rows_of(name))
    advice = refused("prepare", "f").splitlines()[1]
    train_on_all, hold_out = (shlex.split(flags) for flags in re.findall(r"add (--[^;]+)", advice))
    run("prepare", "f", "--tokenizer", "char", *train_on_all)
    assert origins("data/f", "train") == {"a.jsonl", name}
    run("prepare", "f", "--tokenizer", "char", *hold_out)
    assert [origins("data/f", split) for split in dataset.SPLITS] == [{"a.jsonl"}, {name}]


def test_a_name_that_may_mean_a_training_split_is_a_message_too():
    line = [write(name, rows_of(name)) for name in ("faq_train.jsonl", "quiz.jsonl")]
    assert refused("prepare", *line).endswith("give only faq_train.jsonl")
    run("prepare", line[0], "--val", line[1], "--tokenizer", "char")
    assert origins("data/faq_train", "train") == {"faq_train.jsonl"}


def test_ids_of_your_own_are_pointed_to_a_command_that_trains_on_them():
    ids = np.arange(4000) % 12
    np.save("ids.npy", ids)
    write("ids.jsonl", jsonl({"input_ids": ids.tolist()}))
    messages = [refused("prepare", "ids.npy"), refused("prepare", "ids.jsonl"), refused("train", "--data", "ids.npy")]
    (advice,) = {message.splitlines()[1] for message in messages}
    eval(re.search(r"np\.array\S+ \S+\)", advice)[0])
    run("train", *TINY, "--max_iters", 1, *shlex.split(advice.partition("train.py")[2].replace(" N", " 12")))


def test_a_small_vocab_size_for_a_bin_file_is_offered_no_tokenizer(gpt2):
    Path("mine").mkdir()
    (np.arange(4000) % 12).astype("uint16").tofile("mine/train.bin")
    line = [*TINY, "--data", "mine", "--vocab_size", 12, "--max_iters", 1]
    assert "--tokenizer none" in refused("train", *line)
    run("train", *line, "--tokenizer", "none")
    assert stored("out/ckpt.pt")["model"]["embed.weight"].shape[0] <= 64


def test_a_script_beside_conversations_does_not_make_them_text():
    for name in ("train", "test"):
        write(f"f/{name}.jsonl", jsonl(*({"question": f"{name} {n}", "answer": "A"} for n in range(20))))
    write("f/load.py", "import json")
    assert "18 conversations" in run("prepare", "f", "--tokenizer", "char").stdout


@pytest.mark.parametrize("pool", [500, encoders.POOL_TOKENS])
def test_a_sorted_list_is_offered_a_separator_and_then_shuffled_by_the_seed(pool, monkeypatch):
    monkeypatch.setattr(encoders, "POOL_TOKENS", pool)
    names = [f"n{number:03}" for number in range(1000)]
    line = [write("a.txt", "\n".join(names)), "--tokenizer", "char"]
    assert "--separator '\\n'" in run("prepare", *line).stderr
    assert run("prepare", write("b.txt", prose(300)), "--tokenizer", "char").stderr == ""

    def prepared(out, *more):
        run("prepare", *line, "--separator", r"\n", "--out", out, *more)
        return [documents_in(out, split) for split in dataset.SPLITS]

    first = prepared("first")
    assert sorted(first[0] + first[1]) == names and first == prepared("again") != prepared("other", "--seed", 1)
    assert all(0.3 < sum(a < b for a, b in itertools.pairwise(split)) / len(split) < 0.7 for split in first)
    assert prepared("in-order", "--shuffle", False) == [sorted(split) for split in first]
