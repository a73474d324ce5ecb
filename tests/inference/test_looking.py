"""Seeing whether training worked: several samples, their novelty, and a loop of one's own that ends in a checkpoint."""

import io
import json

import pytest
import torch
from chat_support import animal_chats, write_chats
from support import TINY, assert_only_its_speed_is_said, prose, random_model, refused, rows, run, train, write

import pretrained
from gptkiln.common.options import Sampling
from gptkiln.corpus import load
from gptkiln.inference import generate, novelty


def test_each_prompt_gets_several_samples_in_the_files_order(trained):
    line = ["--model", trained, "--prompts", write("a.txt", "The\nOur\n"), "--num_samples", 3, "--seed", 0]
    records = [json.loads(x) for x in run("sample", *line, "--max_new_tokens", 20).stdout.splitlines()]
    assert [x["prompt"] for x in records] == ["The"] * 3 + ["Our"] * 3 and len({x["generated"] for x in records}) == 6


def test_samples_of_one_line_come_one_to_a_line(trained):
    line = ["--model", trained, "--prompt", "The", "--num_samples", 4, "--seed", 0, "--max_new_tokens", 60]
    assert [x[:3] for x in run("sample", *line, "--stop", r"\n").stdout.splitlines()] == ["The"] * 4
    assert run("sample", *line).stdout.count("-" * 40) == 3


@pytest.mark.parametrize("piece", [2**19, 7])
def test_novelty_counts_new_lines_and_copied_runs_whatever_the_pieces(piece, monkeypatch):
    monkeypatch.setattr(novelty, "TOKENS_AT_A_TIME", piece)
    run("prepare", write("a.txt", text := prose(60)), "--val", write("b.txt", "Held out.\n" * 9), "--vocab_size", 300)
    data, lines = load.open_data(load.find_data("a")), text.splitlines()
    found = novelty.report(data, [lines[3], lines[-1], "Held out.", lines[3][:-3]])
    assert found.startswith("2 of 4 lines are new")
    copied = text[100:400].encode()
    assert "\n75% of the text is copied" in novelty.report(data, [copied.decode() + "#" * (len(copied) // 3)])


def test_sample_reports_novelty_beside_its_text(trained, data):
    for prompts in (["--num_samples", 3], ["--prompts", write("a.txt", "The\n")]):
        result = run("sample", "--model", trained, *prompts, "--novelty", data, "--max_new_tokens", 40)
        assert "lines are new" in result.stderr and "lines are new" not in result.stdout
    assert "no data" in refused("sample", "--model", trained, "--novelty", "nowhere")


def test_a_chat_model_gives_a_hint_without_chat_and_forgets_on_reset(data, monkeypatch):
    run("prepare", write_chats("a.jsonl", animal_chats(30)), "--tokenizer", data)
    train("a", "out", "--max_iters", 1, "--block_size", 128)
    assert "add --chat" in run("sample", "--prompt", "Hi", "--max_new_tokens", 1).stderr
    lengths, real = [], generate.new_tokens
    monkeypatch.setattr(generate, "new_tokens", lambda *x: (lengths.append(len(x[1][0])), real(*x))[1])
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nHi\n/reset\nHi\n"))
    assert "add --chat" not in run("sample", "--chat", "--interactive", "--max_new_tokens", 2).stderr
    assert lengths[0] == lengths[2] < lengths[1] and len(lengths) == 3


def test_samples_that_leave_the_batch_change_no_other_and_equal_prompts_are_computed_once():
    model, prompts, sizes = random_model(block_size=12), [[1, 2, 3]] * 6 + [[4, 5, 6]] * 6, []
    model.final_norm.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    sampling, stops = Sampling(max_new_tokens=20, temperature=1.0, repetition_penalty=1.1), set(range(8))

    def drawn(fixed):
        decoder = generate.Decoder(model, 12, 12, graphed=fixed, ragged=True)
        sizes.clear()
        ids = generate.new_tokens(decoder, prompts, 64, sampling, torch.Generator().manual_seed(0), stops=stops)
        columns = [list(column) for column in zip(*ids, strict=True)]
        return [x[: next((n + 1 for n, i in enumerate(x) if i in stops), 99)] for x in columns]

    expected = drawn(fixed=True)
    assert set(sizes) == {12} and len({*map(len, expected)}) > 3
    assert drawn(fixed=False) == expected and sizes[:2] == [2, 12] and sizes[-1] < 6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loop_of_ones_own_changes_what_is_written_and_saves_a_model_that_every_command_opens(trained, data, dtype):
    lm, text = pretrained.load(trained, dtype=dtype), "The zebra zebra zebra"
    assert lm.logprobs([text, "Once"]) == [lm.logprobs(text), lm.logprobs("Once")]
    ids, optimizer = torch.tensor([lm.tokenizer.encode(text)]), torch.optim.AdamW(lm.model().head.parameters(), 0.1)
    for _ in range(20):
        lm.model()(ids[:, :-1], ids[:, 1:])[1].backward()
        optimizer.step(), optimizer.zero_grad()
    assert lm.generate("The", temperature=0, max_new_tokens=4).startswith(" z")
    lm.save("mine/model.pt")
    result = run("sample", "--model", "mine/model.pt", "--prompt", "The", "--temperature", 0, "--max_new_tokens", 4)
    assert result.stdout.startswith("The z")
    assert_only_its_speed_is_said(result)
    (
        run("eval", "--model", "mine/model.pt", "--data", data),
        run("convert", "mine/model.pt", "--to", "hf", "--out", "hf"),
    )
    run("train", *TINY, "--n_embed", 32, "--init_from", "mine/model.pt", "--data", data, "--max_iters", 1)
    assert rows("out") and not pretrained.load(trained).generate("The", temperature=0).startswith(" z")
