import math
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from support import command_line, prose, random_model, refused, run, running, stored, train, write

from gptkiln.common.options import Sampling
from gptkiln.corpus import tokenizer as tokenizers
from gptkiln.inference.decoder import Decoder
from gptkiln.inference.generate import TextStream, draw, filtered, generate, new_tokens

PROBABILITIES = torch.tensor([[0.05, 0.5, 0.15, 0.3]])
BYTES = tokenizers.train_bpe(["ab"], 257)


def plain(**more):
    return Sampling(**dict(temperature=1.0, top_k=0) | more)


@pytest.mark.parametrize(
    ("more", "kept"),
    [
        (dict(top_k=2), [1, 3]),
        (dict(top_k=99), [0, 1, 2, 3]),
        (dict(top_p=1.0), [0, 1, 2, 3]),
        (dict(top_p=0.81), [1, 2, 3]),
        (dict(top_p=0.79), [1, 3]),
        (dict(top_p=0.0), [1]),
        (dict(min_p=0.31), [1, 3]),
        (dict(min_p=0.29), [1, 2, 3]),
        (dict(min_p=1.0), [1]),
        (dict(top_k=2, top_p=0.6), [1]),
        (dict(temperature=0.5, min_p=0.29), [1, 3]),
    ],
)
def test_each_filter_keeps_the_right_tokens(more, kept):
    assert filtered(PROBABILITIES.log() + 7, plain(**more))[0].isfinite().nonzero().flatten().tolist() == kept


def test_tokens_are_drawn_by_their_probabilities():
    drawn = draw(
        PROBABILITIES.log().expand(20_000, 4),
        plain(top_k=3),
        torch.rand(20_000, 1, generator=torch.Generator().manual_seed(0)),
    )
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0, 0.5 / 0.95, 0.15 / 0.95, 0.3 / 0.95], abs=0.01)
    assert drawn.min() == 1


def test_padding_is_never_drawn():
    drawn = new_tokens(
        Decoder(random_model(), 8, 16), [0], 10, plain(max_new_tokens=50, temperature=9.0), torch.Generator()
    )
    assert {i for ids in drawn for i in ids} == set(range(10))


def test_greedy_follows_the_uncached_model_and_past_the_context_the_work_stays_bounded(monkeypatch):
    model, read = random_model(), []
    expected = [5, 9]
    while len(expected) < 17:
        expected.append(model(torch.tensor([expected]))[0][0, -1].argmax().item())
    real = model.hidden
    monkeypatch.setattr(model, "hidden", lambda ids, *more: (read.append(ids.size(1)), real(ids, *more))[1])
    drawn = [
        ids[0] for ids in new_tokens(Decoder(model, 1, 999), [5, 9], 64, plain(max_new_tokens=400, temperature=0), None)
    ]
    assert drawn[:15] == expected[2:] and len(drawn) == 400
    assert max(read) <= 16 and sum(read) <= 2 * 400
    assert drawn[15] == model(torch.tensor([expected[-8:]]))[0][0, -1].argmax()


@pytest.mark.parametrize("prompt", ["", "a=b", "-x y", prose(30)], ids=["empty", "equals", "dash", "long"])
def test_any_prompt_is_printed_and_continued(trained, prompt):
    result = run("sample", "--model", trained, f"--prompt={prompt}", "--max_new_tokens", 80, "--seed", 1)
    assert result.stdout.startswith(prompt) and len(result.stdout) > len(prompt) + 80 and "tokens/s" in result.stderr


def test_a_seed_repeats_the_samples_and_they_differ_from_one_another(trained):
    first, again, other = (
        run("sample", "--model", trained, "--num_samples", 3, "--max_new_tokens", 30, "--seed", seed).stdout
        for seed in (1, 1, 2)
    )
    assert first == again != other and len(set(first.strip().split("\n" + "-" * 40 + "\n"))) == 3


def test_a_prompt_can_come_from_a_file(trained):
    write("p.txt", "\ufeffThe cat\r\nsold")
    assert run("sample", "--model_dir", trained, "--start", "FILE:p.txt").stdout.startswith("The cat\nsold")


@pytest.mark.parametrize(
    "flag", ["--temperature -1", "--top_k -1", "--top_p 1.5", "--min_p -0.1", "--num_samples 0", "--max_new_tokens -3"]
)
def test_a_senseless_value_is_a_message(flag):
    assert flag.split()[0] in refused("sample", *flag.split())


def test_sampling_needs_only_the_checkpoint_and_names_an_unknown_character():
    run("prepare", write("a.txt", prose(100)), "--tokenizer", "char")
    train("a", "out", "--max_iters", 1)
    Path("out/ckpt.pt").rename("alone.pt"), shutil.rmtree("data"), shutil.rmtree("out")
    assert len(run("sample", "--model", "alone.pt", "--prompt", "The", "--max_new_tokens", 20).stdout) == 24
    assert "'Ω' (U+03A9)" in refused("sample", "--model", "alone.pt", "--prompt", "The Ω")


def test_a_character_that_spans_tokens_is_printed_whole():
    text = TextStream(BYTES, Sampling())
    assert [text.add(i) for i in BYTES.encode("é😀")] == ["", "é", "", "", "", "😀"]


def test_each_sample_stops_by_itself(monkeypatch):
    rows = [
        BYTES.encode("aENbENDc"),
        [*BYTES.encode("xE"), BYTES.eot, *BYTES.encode("yyyyy")],
        BYTES.encode("123456EN"),
    ]
    monkeypatch.setattr("gptkiln.inference.generate.new_tokens", lambda *_: zip(*rows, strict=True))
    steps = list(generate(Decoder(random_model(), 3, 16), BYTES, [0], Sampling(stop=["END"], max_new_tokens=8), None))
    assert ["".join(text for n, text, _ in steps if n == number) for number in range(3)] == ["aENb", "xE", "123456EN"]
    assert len(steps) == 7 + 3 + 8


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda c: c.update(format_version=99), "upgrade gptkiln"),
        (lambda c: c["config"].update(n_layer=10**9), "impossible model"),
        (lambda c: c["config"].update(n_embed=2**16), "its config says"),
        (lambda c: c["config"].update(n_head="many"), "whole number"),
        (lambda c: c["model"].pop("head.weight"), "lacks tensor head.weight"),
        (
            lambda c: c["model"].update({"head.weight": torch.zeros(1).expand_as(c["model"]["head.weight"])}),
            "claims more",
        ),
        (lambda c: c.update(tokenizer="{}"), "tokenizer"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_a_message(trained, damage, words):
    content = stored(trained / "ckpt.pt")
    damage(content)
    torch.save(content, "bad.pt")
    assert words in refused("sample", "--model", "bad.pt")


def test_a_truncated_or_altered_checkpoint_is_a_message(trained):
    whole = (trained / "ckpt.pt").read_bytes()
    middle = math.floor(len(whole) * 0.8)
    for content in (b"", whole[:middle], whole[:middle] + bytes(100) + whole[middle + 100 :]):
        assert "cut short" in refused("sample", "--model", write("bad.pt", content))
    assert "no model at out" in refused("sample")


def test_interactive_streams_replies_and_ctrl_c_ends_only_the_reply(trained):
    line = command_line(
        "sample", "--model", trained, "--interactive", "--max_new_tokens", "5e4", "--stop_at_eot", "False"
    )
    with running(line, stdin=subprocess.PIPE) as process:
        for prompt in ("FIRST", "SECOND"):
            print(prompt, file=process.stdin, flush=True)
            next(line for line in process.stdout if prompt in line)
            process.send_signal(signal.SIGINT)
        process.stdin.close()
        process.stdout.read()
        assert process.wait() == 0
        (notice,) = process.stderr.read().strip().splitlines()  # no speed: neither reply ended, so both were streamed
        assert notice.startswith("Type a prompt")


def test_a_prompt_that_ends_in_a_space_goes_on_with_a_word_that_begins_with_it(trained):
    line = ["--model", trained, "--temperature", 0, "--max_new_tokens", 12]
    assert run("sample", *line, "--prompt", "The cat ").stdout == run("sample", *line, "--prompt", "The cat").stdout
    samples = run("sample", "--model", trained, "--prompt", "sold some br ", "--num_samples", 20, "--seed", 1).stdout
    assert samples.count("sold some br ") == 20 and "br  " not in samples and "br ead" not in samples


def test_a_stop_string_may_be_a_line_end(trained):
    assert run("sample", "--model", trained, "--prompt", "The", "--stop", r"\n", "--seed", 1).stdout.count("\n") == 1
