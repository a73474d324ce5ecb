import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiktoken
import zstandard
from support import command_line, documents_in, ids_in, prose, refused, run, running, spawn, train, wait_for, write

import dataset
from gptkiln.corpus import encoders, holdout, load, records, shards, sources, vocabulary

TEXT = prose(200)
DOCUMENTS = [prose(3, seed) + 'She said, "no; never".' for seed in range(30)]
JSONL = "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(DOCUMENTS))
COMPRESS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
folders = (f"data/{number}" for number in itertools.count())


def prepared(*arguments):
    """The documents of both splits, as they come back from the shards."""
    run("prepare", "--tokenizer", "char", *arguments, "--out", out := next(folders))
    return documents_in(out, "train"), documents_in(out, "val")


def all_of(*arguments):
    return sorted(itertools.chain(*prepared(*arguments)))


def as_csv(header=("id", "text"), **dialect):
    table = io.StringIO()
    csv.writer(table, **dialect).writerows([header, *enumerate(DOCUMENTS)])
    return table.getvalue()


def test_a_single_file_gives_its_last_part_to_validation_and_char_adds_nothing():
    cut = int(len(TEXT) * 0.75)
    assert prepared(write("a.txt", TEXT), "--val_fraction", 0.25) == ([TEXT[:cut]], [TEXT[cut:]])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.txt", "\ufeff" + TEXT),
        ("crlf.txt", TEXT.replace("\n", "\r\n")),
        ("mixed.txt", TEXT.replace("\n", "\r\n", 9).replace(".\n", ".\r", 9)),
        ("my книга [1].TXT", TEXT),
    ],
)
def test_text_as_people_save_it_gives_the_same_tokens(name, content):
    assert prepared(write(name, content)) == prepared(write("clean.txt", TEXT))


def test_an_ascii_locale_changes_nothing():
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = spawn("prepare", write("книга.txt", TEXT), "--tokenizer", "char", env=os.environ | locale)
    assert result.returncode == 0, result.stderr
    assert "".join(documents_in("data/книга", "train") + documents_in("data/книга", "val")) == TEXT


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_then_works(encoding):
    path = write("folder/old.txt", TEXT.encode(encoding))
    assert all(word in refused("prepare", "folder") for word in ("old.txt", "--encoding ", "--encoding_errors replace"))
    assert prepared(path, "--encoding", encoding) == prepared(write("clean.txt", TEXT))


def test_a_few_bad_bytes_can_be_replaced():
    path = write("a.txt", TEXT.encode() * 40 + b"\x92" + TEXT.encode())
    assert "a.txt" in refused("prepare", path)
    assert not Path("data/a").exists()
    assert "".join(all_of(path, "--encoding_errors", "replace")).count("\ufffd") == 1


def test_utf16_without_a_mark_is_not_read_as_utf8():
    assert "utf-16" in refused("prepare", write("a.txt", ("plain words " * 50).encode("utf-16-le")))


@pytest.mark.parametrize(("separator", "flag"), [("<|endoftext|>", "<|endoftext|>"), ("\n\n\n", r"\n\n\n")])
def test_a_separator_splits_documents_even_across_blocks(separator, flag, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", 7)
    path = write("a.txt", separator.join(DOCUMENTS) + separator)
    assert all_of(path, "--separator", flag) == sorted(DOCUMENTS)
    assert "".join(itertools.chain(*prepared(path))).count(separator) == len(DOCUMENTS)


@pytest.mark.parametrize("text", [" " * 1_000_000 + "x", "a" * 10_000_000], ids=["spaces", "letters"])
def test_a_long_run_is_tokenized(text):
    run("prepare", write("a.txt", text), "--val_from", "end")
    assert "".join(documents_in("data/a", "train") + documents_in("data/a", "val")) == text


def test_a_large_vocabulary_gets_uint32_shards(monkeypatch):
    """Through the path that cl100k_base takes, with a made-up encoding that has a gap in its ids as that one does."""
    filler = [bytes([200 + i // 65536, i // 256 % 256, i % 256]) for i in range(70_000)]
    ranks = {token: i for i, token in enumerate([*(bytes([b]) for b in range(256)), *filler, b"in"])}
    large = tiktoken.Encoding(
        "large", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 70_260}
    )
    monkeypatch.setattr("tiktoken.get_encoding", lambda name: large)
    run("prepare", write("a.txt", TEXT), "--tokenizer", "cl100k_base")
    assert np.fromfile("data/a/train_000000.bin", "<i4", 2).tolist() == [20240801, 7]
    assert ids_in("data/a", "train")[:200] == [70_260, *large.encode(TEXT)[:199]]
    assert 70_256 in ids_in("data/a", "val")
    train("data/a", "out", "--max_iters", 1)
    assert run("sample", "--prompt", "in", "--max_new_tokens", 2).stdout.startswith("in")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.json", JSONL.replace('"text"', '"content"')),
        ("a.json", json.dumps([{"text": text, "n": [{"text": 1}]} for text in DOCUMENTS], indent=2)),
        ("a.jsonl", json.dumps(DOCUMENTS, ensure_ascii=False)),
        ("a.csv", as_csv()),
        ("a.csv", "\ufeffsep=;\n" + as_csv(("ID", " Text"), delimiter=";", quoting=csv.QUOTE_ALL) + ";\n\n"),
        ("a.csv", as_csv(delimiter="\t")),
        ("a.TSV", as_csv(delimiter="\t", lineterminator="\n").replace("\n", "\r\n")),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("block", [5, records.BLOCK])
def test_every_form_of_records_gives_the_same_documents(name, content, block, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", block)
    assert all_of(write(name, content)) == sorted(DOCUMENTS)


def test_null_and_empty_texts_are_counted_and_a_lone_surrogate_is_replaced():
    path = write("a.jsonl", JSONL + '{"text": null}\n{"text": ""}\n{"text": "half \\ud83d, whole \\ud83d\\ude00"}\n')
    assert "skipped empty texts: 2" in run("prepare", path).stdout
    assert "half \ufffd, whole 😀" in all_of(path)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", JSONL + '\n{"text": "cut\n' + JSONL, ["a.jsonl", "line 32"]),
        ("a.jsonl", JSONL[:-20], ["line 30"]),
        ("a.json", json.dumps(DOCUMENTS)[:-1], ["never closes"]),
        ("a.jsonl", '{"body": "x", "id": 1}', ["'body', 'id'", "--text_field"]),
        ("a.jsonl", JSONL + '{"text": [1]}', ["line 31", "not text"]),
        ("a.jsonl", '{"text": "x", "y": ' + "[" * 100_000, ["nested"]),
        ("a.csv", as_csv(("id", "story")), ["'id', 'story'", "--text_field story"]),
        ("a.csv", "id,text\n1,one, two\n", ["line 2", "quotes"]),
        ("a.csv", 'id,text\n1,"never closed\n2,x\n', ["line 3"]),
        ("a.csv", "text,text\na,b\n", ["2 fields"]),
        ("a.parquet", "not parquet", ["a.parquet"]),
    ],
    ids=range(11),
)
def test_a_broken_file_is_a_message_with_the_place_and_the_cause(name, content, words):
    message = refused("prepare", write(name, content))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", '{"text": "%s"}'), ("a.csv", 'text\n"%s"\n')])
def test_a_large_record_is_read_and_one_past_the_limit_is_refused(name, layout, monkeypatch):
    path = write(name, layout % ("word " * 200_000))
    assert sum(map(len, all_of(path))) == 1_000_000
    monkeypatch.setattr(records, "MAX_RECORD", 100_000)
    assert "line" in refused("prepare", path)


def test_parquet_is_read_by_its_named_column():
    pyarrow.parquet.write_table(pyarrow.table({"story": [*DOCUMENTS, None]}), "a.parquet", row_group_size=7)
    assert "'story'" in refused("prepare", "a.parquet")
    assert all_of("a.parquet", "--text_field", "story") == sorted(DOCUMENTS)


@pytest.mark.parametrize("ending", COMPRESS)
def test_compressed_files_are_read_to_their_end_or_refused(ending):
    first, second = COMPRESS[ending](JSONL[:1000].encode()), COMPRESS[ending](JSONL[1000:].encode())
    assert all_of(write(f"a.jsonl{ending}", first + second)) == sorted(DOCUMENTS)
    assert "cannot read" in refused("prepare", write(f"b.txt{ending}", COMPRESS[ending](TEXT.encode())[:-9]))
    assert "cannot read" in refused("prepare", write(f"c.txt{ending}", TEXT))


def test_a_folder_is_read_in_order_and_what_is_skipped_is_counted():
    names = ["a.md", "b/Makefile", "b/c.py", "d.txt"]
    for name, text in reversed(list(zip(names, DOCUMENTS, strict=False))):
        write(f"f/{name}", text)
    write("f/.git/config", "x"), write("f/p.png", b"\x89PNG"), write("f/a.out", b"\x7fELF\0"), write("f/empty.txt", "")
    write("f/package.json", '{"name": "x"}')
    Path("f/b/loop").symlink_to(Path("f").resolve())
    summary = run("prepare", "f").stdout
    for line in ("hidden files and folders: 1", "not text: 2", "empty texts: 1", "lead nowhere: 1", "package.json"):
        assert line in summary
    training, validation = prepared("f", "--val_fraction", 0.3, "--shuffle", False)
    assert training == [text for text in DOCUMENTS[:4] if text not in validation]


def test_globs_and_several_sources_name_each_file_once():
    for number, text in enumerate(DOCUMENTS):
        write(f"f/{number % 3}/{number}.txt", text)
    assert all_of("f/**/*.txt", "f/0", "f/1/1.txt") == sorted(DOCUMENTS)


def test_no_text_a_missing_path_and_too_little_text_are_each_a_message():
    write("f/p.png", b"\x89PNG")
    assert "no text" in refused("prepare", "f")
    assert "'nowhere.txt' is not a file" in refused("prepare", "nowhere.txt")
    assert "did you mean tinystories" in refused("prepare", "tinystory")
    assert "too small for a vocabulary of 5,000" in run("prepare", write("a.txt", TEXT), "--vocab_size", 5000).stderr


def test_preparing_again_leaves_no_stale_shard_and_touches_nothing_else(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 1000)
    notes = write("data/a/notes.bin", "mine")
    run("prepare", write("a.txt", TEXT), "--tokenizer", "char")
    assert len([*Path("data/a").glob("train_*.bin")]) > 5
    assert "up to date" in run("prepare", "a.txt", "--tokenizer", "char", "--workers", 1).stderr
    run("prepare", write("a.txt", TEXT[:900]), "--tokenizer", "char")
    assert sorted(path.name for path in Path("data/a").glob("*.bin")) == [
        "notes.bin",
        "train_000000.bin",
        "val_000000.bin",
    ]
    assert notes.read_text() == "mine"
    for name in ("train_000000.bin", "meta.json", "tokenizer.json"):
        theirs = write(f"{name}.d/{name}", "{}")
        assert name in refused("prepare", "a.txt", "--out", theirs.parent)
        assert theirs.read_text() == "{}"


def test_a_kill_half_way_leaves_the_old_set():
    run("prepare", write("a.txt", TEXT))
    old = ids_in("data/a", "train")
    with running(command_line("prepare", write("a.txt", TEXT * 3000), "--tokenizer", "data/a")) as process:
        wait_for(Path("data/a", shards.BUILDING, "train_000000.bin").exists)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert ids_in("data/a", "train") == old
    run("prepare", write("a.txt", TEXT * 2))
    assert not Path("data/a", shards.BUILDING).exists()


@pytest.mark.parametrize("moves", range(4))
def test_a_kill_while_the_new_data_moves_in_leaves_the_new_data(moves, monkeypatch):
    run("prepare", write("a.txt", TEXT), "--tokenizer", "char")
    real, left = Path.replace, iter(range(moves))

    def replace_until_the_end(path, target):
        if path.parent.name == shards.BUILT and next(left, None) is None:
            raise OSError("the end")
        return real(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_the_end)
        refused("prepare", write("a.txt", TEXT.upper()), "--tokenizer", "char")
    assert "".join(documents_in("data/a", "train") + documents_in("data/a", "val")) == TEXT.upper()


@pytest.mark.parametrize("survey", [holdout.SURVEY_DOCUMENTS, 4])
@pytest.mark.parametrize("texts", [DOCUMENTS[:2], DOCUMENTS[:3], DOCUMENTS[:3] * 4, DOCUMENTS * 3], ids=len)
def test_both_splits_have_documents_and_share_none(texts, survey, monkeypatch):
    monkeypatch.setattr(holdout, "SURVEY_DOCUMENTS", survey)
    training, validation = prepared(write("a.json", json.dumps(texts)), "--val_fraction", 0.55)
    assert training and validation and not set(training) & set(validation)
    assert sorted(training + validation) == sorted(texts)


def test_the_vocabulary_comes_from_across_the_training_split_alone(monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARS", 100_000)
    run("prepare", write("a.txt", " early" * 60_000 + " later" * 60_000 + " zzzzz" * 9000), "--val_from", "end")
    tokens = load.open_data(Path("data/a")).tokenizer.tokens
    assert b" early" in tokens and b" later" in tokens and b"zz" not in tokens


@pytest.mark.parametrize("limit", [[], ["--max_tokens", "3e3"]])
def test_the_result_does_not_depend_on_the_workers(limit, monkeypatch):
    monkeypatch.setattr(encoders, "JOB_CHARS", 500)
    monkeypatch.setattr(holdout, "SURVEY_DOCUMENTS", 20)
    path = write("a.json", json.dumps([prose(4, seed) for seed in range(400)]))
    for workers in (1, 5):
        run("prepare", path, "--workers", workers, "--out", f"w{workers}", *limit)
    assert all(ids_in("w1", split) == ids_in("w5", split) for split in dataset.SPLITS)
    assert not limit or 2700 < len(ids_in("w1", "train") + ids_in("w1", "val")) <= 3000


def test_max_tokens_on_one_file_fills_both_splits():
    training, validation = prepared(write("a.txt", TEXT), "--max_tokens", 1000)
    assert (training, len(validation[0])) == ([TEXT[:900]], 100)


def test_a_tokenizer_is_reused_from_a_prepared_folder_or_a_run(data, trained):
    for source in (data, trained):
        run("prepare", write("a.txt", TEXT), "--tokenizer", source, "--out", out := next(folders))
        assert load.open_data(Path(out)).tokenizer.spec == load.open_data(data).tokenizer.spec


def test_the_built_in_corpus_is_the_standard_library_without_its_tests():
    names = [Path(file.name) for file in sources.in_stdlib()]
    assert Path(json.__file__) in names
    assert not any({"test", "site-packages"} & set(name.parts[-3:]) for name in names)


def test_another_source_of_the_same_name_gets_a_folder_of_its_own():
    for source, folder in (("x/a.txt", "data/a:"), ("y/a.txt", "data/a-2:"), ("./x/a.txt", "data/a:")):
        assert run("prepare", write(source, TEXT), "--tokenizer", "char").stdout.startswith(folder)


def test_a_broken_first_line_is_a_message_in_a_folder_too():
    write("f/a.txt", TEXT), write("f/b.jsonl", "{oops}\n" + JSONL)
    assert "b.jsonl, line 1" in refused("prepare", "f")


def test_text_may_share_a_folder_with_its_shards():
    write("p/corpus/a.txt", TEXT)
    run("prepare", "p/corpus", "--out", "p/corpus")
    assert "up to date" in run("prepare", "p/corpus", "--out", "p/corpus").stderr
    assert sum(map(len, all_of("p"))) == len(TEXT)
    assert load.open_data(Path("p/corpus/train_000000.bin")).tokenizer.name == "bpe"


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_an_archive_is_never_taken_for_text(kind):
    archive = shutil.make_archive("notes", kind, write("notes/a.txt", prose(300)).parent)
    assert "unpack it" in refused("prepare", archive, "--encoding_errors", "replace")
