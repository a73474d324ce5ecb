"""Seeded random damage to files and flags. Each case must work properly or give a message, and never a traceback."""

import copy
import json
import random
import resource
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_support import animal_chats, write_chats
from forked import fork
from support import TINY, call, message_of, prose, stored, train, write

from config import GPTConfig, TrainingConfig
from gptkiln.common import flags, options
from gptkiln.corpus import load
from gptkiln.weights import loading

VALUES = [None, True, -1, 0, 1, 3, 0.5, 1e300, 10**30, float("nan"), "", "x", "../x", "a\0b", "auto", [], [1], {}]
VALUES += [{"a": 1}]
WORDS = ["", *shlex.split("-1 0 1 3 0.5 1e99 1e999"), "9" * 30, *shlex.split("nan inf x auto none True é -- = .")]
NO_SERVICES = ["--compile=False", "--wandb_log=False", "--mlflow_tracking_uri="]


def works_or_says_why(script, *arguments):
    result = call(script, *arguments)
    if result.returncode not in (0, 75):
        message_of(result)
    return result.returncode == 0


def places(value):
    keys = value.keys() if isinstance(value, dict) else range(min(2, len(value))) if isinstance(value, list) else []
    for key in list(keys):
        yield value, key
        yield from places(value[key]) if key not in ("model", "optimizer") else []


def mutated(document, rng):
    document = copy.deepcopy(document)
    holder, key = rng.choice(list(places(document)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(VALUES)
    return document


def assert_many_are_accepted_and_many_refused(outcomes):
    """Otherwise the cases would all fail for one reason, such as a broken fixture, and would test nothing."""
    assert 0.05 < sum(outcomes) / len(outcomes) < 0.95


def assert_holds_a_finite_model(path):
    assert all(weight.isfinite().all() for weight in loading.load(path).weights.values())


def all_tokens(folder):
    return [np.concatenate(tokens.parts).tolist() for tokens in load.open_data(Path(folder)).splits.values()]


def test_a_shard_is_refused_exactly_when_its_header_or_its_length_is_wrong(data):
    rng, shard = random.Random(0), shutil.copytree(data, Path("d")) / "val_000000.bin"
    whole = shard.read_bytes()
    for _ in range(60):
        content = bytearray(whole[: rng.choice([None, None, None, rng.randrange(1100)])])
        if content:
            content[rng.randrange(min(16, len(content)))] = rng.randrange(256)
        write(shard, content)
        is_intact = content[:12] == whole[:12] and len(content) == len(whole)  # the rest of the header is unused
        assert works_or_says_why("train", *TINY, "--data", "d", "--dry_run") == is_intact


@pytest.mark.parametrize("name", ["meta.json", "tokenizer.json"])
def test_a_prepared_folder_with_damaged_json_is_refused_or_gives_the_same_tokens(data, name):
    rng, path = random.Random(1), shutil.copytree(data, Path("d")) / name
    whole, outcomes = path.read_text(), []
    for _ in range(100):
        write(path, json.dumps(mutated(json.loads(whole), rng)) if rng.random() < 0.9 else whole[: rng.randrange(99)])
        outcomes.append(works_or_says_why("train", *TINY, "--data", "d", "--dry_run"))
        if outcomes[-1]:
            assert all_tokens("d") == all_tokens(data)
    assert_many_are_accepted_and_many_refused(outcomes)


def test_a_damaged_config_file_is_refused_or_trains_a_model(trained):
    brief = {"max_iters": 2, "warmup_iters": 0, "eval_interval": 2, "eval_sequences": 2, "sample_tokens": 1}
    config = json.loads((trained / "config.json").read_text()) | brief
    rng, outcomes = random.Random(2), []
    for _ in range(200):
        shutil.rmtree("out", ignore_errors=True)
        file = write("c.json", json.dumps(mutated(config, rng)))
        outcomes.append(works_or_says_why("train", "--config", file, "--max_iters", 2, "--out_dir=out", *NO_SERVICES))
        if outcomes[-1]:
            assert_holds_a_finite_model("out/latest.pt")
    assert_many_are_accepted_and_many_refused(outcomes)


def test_a_damaged_checkpoint_resumes_or_is_refused_and_left_as_it_was(data):
    train(data, "first", "--max_iters", 2, "--dtype", "float16", "--eval_iters", 1, "--sample_tokens", 1)
    rng, content, outcomes, path = random.Random(3), stored("first/latest.pt"), [], Path("out/latest.pt")
    for _ in range(200):
        shutil.rmtree("out", ignore_errors=True)
        torch.save(mutated(content, rng), write(path, ""))
        before = path.read_bytes()
        outcomes.append(works_or_says_why("train", "--resume", "--max_iters", 3, *NO_SERVICES))
        if outcomes[-1]:
            assert_holds_a_finite_model(path)
        else:
            assert path.read_bytes() == before
    assert_many_are_accepted_and_many_refused(outcomes)


# These reach a service or the compiler, or ask for a job that is rightly long.
LEFT_OUT = {"wandb_log", "mlflow_tracking_uri", "compile", "interactive", "task", "max_iters", "sources", "runs"}


@pytest.mark.parametrize("script", ["train", "sample", "eval", "prepare"])
def test_any_value_of_any_flag_works_or_is_a_message(script, data, trained):
    briefly = ["--max_iters", 2, "--eval_interval", 2]
    classes, base = {
        "train": ((options.TrainOptions, GPTConfig, TrainingConfig), [*TINY, "--data", data, *briefly]),
        "sample": (
            (options.SampleOptions, options.Sampling, options.ModelOptions),
            ["--model", trained, "--max_new_tokens", 3],
        ),
        "eval": ((options.EvalOptions, options.ModelOptions), ["--model", trained, "--data", data, "--limit", 50]),
        "prepare": ((options.PrepareOptions,), [write("a.txt", "some words " * 30)]),
    }[script]
    rng, names, outcomes = random.Random(4), sorted(flags.field_types(*classes).keys() - LEFT_OUT), []
    for _ in range(300 if script == "train" else 100):
        extra = [word for _ in range(rng.choice([1, 1, 2])) for word in (f"--{rng.choice(names)}", rng.choice(WORDS))]
        outcomes.append(works_or_says_why(script, *base, *extra))
    assert_many_are_accepted_and_many_refused(outcomes)


def small_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


@pytest.mark.parametrize(
    "line",
    [
        "prepare a.txt --out place",
        "prepare a.jsonl --tokenizer char --out place",
        "train --device cpu --n_layer 1 --max_iters 1 --data DATA --out_dir place",
        "sweep --device cpu --vary n_layer=1,2 --data DATA --out_dir place",
        "convert MODEL --to hf --out place",
        "convert MODEL --to gguf --out place",
        "plot MODEL --out place.png",
    ],
)
def test_when_the_disk_is_full_the_message_names_the_file(line, data, trained):
    write("a.txt", prose(300)), write_chats("a.jsonl", animal_chats(99))
    words = [{"DATA": data, "MODEL": trained}.get(word, word) for word in line.split()]
    assert "cannot write place" in message_of(fork(*words, before=small_disk))


def test_results_that_find_the_disk_full_are_a_message(trained):
    line = ["--model", trained, "--prompt", "x" * 3000, "--max_new_tokens", 1]
    assert "cannot write to standard output" in message_of(fork("sample", *line, before=small_disk))
