import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ids_in, prose, random_model, refused, run, write

import pretrained
from gptkiln.common.options import ReadOptions
from gptkiln.inference import scoring, tasks
from gptkiln.weights import checkpoint


def scored(*arguments):
    return json.loads(run("eval", "--device", "cpu", "--json", *arguments).stdout)


@pytest.fixture(scope="module")
def loaded(trained):
    saved = pretrained.load(str(trained))
    return saved.model(torch.device("cpu")), saved.tokenizer


def total_loss(model, ids, context_starts):
    """One token at a time, each from the context that starts where `context_starts` says. 350 ids are real."""
    with torch.no_grad():
        logits = [model(torch.tensor([ids[context_starts(t) : t]]))[0][0, -1, :350] for t in range(1, len(ids))]
    return F.cross_entropy(torch.stack(logits), torch.tensor(ids[1:]), reduction="sum").item()


def test_data_is_scored_whole_in_windows_of_the_context(trained, data, loaded):
    ids = ids_in(data, "val")
    assert scored("--model", trained, "--data", data)["tokens"] == len(ids) - 1
    total = total_loss(loaded[0], ids[:101], lambda t: (t - 1) // 32 * 32)
    size = len(loaded[1].decode(ids[1:101]).encode())
    expected = {
        "loss": total / 100,
        "perplexity": math.exp(total / 100),
        "bits_per_byte": total / size / math.log(2),
        "tokens": 100,
    }
    assert scored("--model", trained, "--data", data, "--limit", 100) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("sentences", "stride"), [(1, 16), (9, 16), (9, 1), (9, 5)])
def test_text_is_scored_through_a_sliding_window(trained, loaded, sentences, stride):
    text = prose(sentences, seed=4) + "<|endoftext|>"
    ids = [loaded[1].eot, *loaded[1].encode(text)]
    total = total_loss(loaded[0], ids, lambda t: math.ceil(max(0, t - 32) / stride) * stride)
    result = scored(
        "--model", trained, "--text", write("t.txt", "\ufeff" + text.replace("\n", "\r\n")), "--stride", stride
    )
    assert result["tokens"] == len(ids) - 1
    assert result["bits_per_byte"] == pytest.approx(total / len(text.encode()) / math.log(2), rel=1e-5)


def test_a_long_context_is_scored_in_a_window_that_fits_and_a_flag_sets_another(loaded):
    model, tokenizer = random_model(vocab_size=350, block_size=131_072, n_layer=1), loaded[1]
    checkpoint.save(Path("long.pt"), model, tokenizer, {})
    line = ["--model", "long.pt", "--text", write("t.txt", prose(600))]
    result = run("eval", *line, "--limit", 4400, "--json")
    assert "windows of 4,096" in result.stderr
    assert json.loads(result.stdout) == scored(*line, "--limit", 4400, "--block_size", 4096)
    assert json.loads(result.stdout) != scored(*line, "--limit", 4400, "--block_size", 8192)
    ids = [tokenizer.eot, *tokenizer.encode(prose(600))][:41]
    total = total_loss(model, ids, lambda t: math.ceil(max(0, t - 8) / 4) * 4)
    assert scored(*line, "--limit", 40, "--block_size", 8)["loss"] == pytest.approx(total / 40, rel=1e-5)
    assert "context, 131072" in refused("eval", *line, "--block_size", 200_000)
    assert "window, 8" in refused("eval", *line, "--block_size", 8, "--stride", 9)


def made_up(task, count):
    rng = random.Random(0)
    for seed in range(count):
        lines = prose(rng.randrange(1, 6), seed).replace("\n", " ")
        if task == "lambada":
            yield {"text": lines.rsplit(" ", rng.choice([1, 2, 3]))[0]}
        else:
            endings = [" ".join(prose(1, seed + i).split()[2 : rng.randrange(4, 9)]) + " [step] x" for i in range(4)]
            yield {
                "activity_label": "Tale",
                "ctx_a": f"[header] {lines}[title] Go",
                "ctx_b": rng.choice(["", "the CAT"]),
                "endings": endings,
                "label": seed % 4,
            }


@pytest.mark.parametrize("task", ["lambada", "hellaswag"])
def test_each_prediction_agrees_with_lm_eval(trained, loaded, task):
    from benchmarks.lm_eval_peer import their_judgements

    path = write("task.jsonl", "".join(json.dumps(record) + "\n" for record in made_up(task, 40)))
    run("convert", trained, "--to", "hf", "--out", "hf")
    examples = tasks.read_examples(task, path, ReadOptions(), None)
    ours = [
        tasks.example_metrics(task, *pair)
        for pair in zip(examples, tasks.score_endings(*loaded, examples, loaded[0].config.block_size), strict=True)
    ]
    theirs = their_judgements("hf", task, path, 40, batch_size=8)
    assert ours == [pytest.approx(one, rel=1e-4, abs=1e-4) for one in theirs]
    result = scored("--model", trained, "--task", task, "--task_file", path)
    assert 0 < result["acc"] == sum(one["acc"] for one in theirs) / 40 < 1 and result["examples"] == 40


def test_mistakes_are_messages(trained):
    assert "one of --data" in refused("eval", "--model", trained)
    assert "line 1" in refused("eval", "--task", "hellaswag", "--task_file", write("t.jsonl", '{"text": "a b"}'))
    assert "too little" in refused("eval", "--model", trained, "--text", write("empty.txt", ""))
    run("prepare", write("a.txt", prose(50)), "--tokenizer", "char")
    assert "another tokenizer" in refused("eval", "--model", trained, "--data", "a")


def test_a_model_whose_logits_are_not_numbers_gets_nothing_right(trained):
    lm = pretrained.load(trained)
    lm.model().head.weight.data = torch.full_like(lm.model().head.weight, torch.nan)
    assert tasks.evaluate("lambada", lm.model(), lm.tokenizer, [tasks.Example("The cat", ["sold"])], 32)["acc"] == 0


def test_of_two_tokens_that_tie_only_the_one_that_would_be_written_is_a_hit():
    model = random_model()
    model.head.weight.data.zero_()
    misses = scoring.token_scores(model, np.array([[[5, 5]], [[0, 1]]]), 64)[1]
    assert misses.tolist() == [[0, 1]]
