"""What a new model can do before any training, and when a head start is refused."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chat_support import turns, write_chats
from forked import fork
from support import ROOT, TINY, assert_same_run, refused, rows, run, state_for, stored, train, write

import dataset
from config import GPTConfig, UserError
from gptkiln.weights import bigrams, head_start
from model import GPT

SIZE = ["--n_layer", 2, "--n_head", 2, "--n_embed", 64, "--block_size", 32]
ROOMY = [*SIZE, "--head_start"]
SHAPES = {
    "default": {},
    "tied": dict(tie_embeddings=True),
    "grouped": dict(n_kv_head=1),
    "narrow": dict(n_embed=64, n_head=2),
    "wide heads": dict(n_embed=256, block_size=512),
    "biases and a window": dict(bias=True, sliding_window=64),
}


def rows_of(train_ids, vocab_size, length, val_ids=(0, 0)):
    splits = {name: dataset.Tokens([np.array(ids)]) for name, ids in (("train", train_ids), ("val", val_ids))}
    return dataset.Dataset(path=Path(), vocab_size=vocab_size, splits=splits).rows("train", length)


def started(rows=None, **shape):
    """The text repeats phrases of random tokens, and has no bigram that is likelier than the others."""
    torch.manual_seed(0)
    config = GPTConfig(**dict(vocab_size=256, n_layer=2, n_head=4, n_embed=128, block_size=128) | shape)
    ids = np.random.default_rng(0).integers(256, size=(2000, 16)).repeat(2, 0).flatten()
    model = GPT(config).eval()
    head_start.initialize(model, rows or rows_of(ids, 256, config.block_size))
    return model


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@torch.no_grad()
def test_the_first_head_looks_one_token_back(shape, monkeypatch):
    model, seen, attend = started(**shape), [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, k, *a, **b: seen.append((q, k)) or attend(q, k, *a, **b)
    )
    length = model.config.block_size
    model(torch.randint(256, (1, length)))
    q, k = (x[0, 0] for x in seen[0])
    later = torch.ones(length, length, dtype=torch.bool).triu(1)
    weights = (q @ k.T / math.sqrt(q.size(1))).masked_fill(later, -math.inf).softmax(-1)
    assert weights.diagonal(-1).min() > 0.85


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@torch.no_grad()
def test_a_run_of_random_tokens_is_predicted_better_the_second_time(shape):
    model = started(**shape)
    ids = torch.randint(256, (16, 24)).repeat(1, 2)
    losses = F.cross_entropy(model(ids[:, :-1])[0].mT, ids[:, 1:], reduction="none")
    assert losses[:, 24:].mean() < losses[:, :23].mean() - 2


@pytest.mark.parametrize("kinds", [bigrams.MAX_TOKEN_CLASSES, 40])
@torch.no_grad()
def test_the_counts_are_those_of_the_training_split_alone(kinds, monkeypatch):
    """Each of the first 16 tokens is followed by one token in training, and by another in validation."""
    monkeypatch.setattr(bigrams, "MAX_TOKEN_CLASSES", kinds)
    rng = random.Random(0)
    text = [x for _ in range(8000) for a in [rng.randrange(16)] for x in (a, 16 + a, rng.randrange(32, 256))]
    models = [started(rows_of(text, 256, 128, val)) for val in ([0, 0], [3, 99] * 9999)]
    probabilities = models[0](torch.arange(16)[:, None])[0][:, 0].softmax(-1)
    assert probabilities[:, 16:32].diagonal().min() > 0.5
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


def test_no_more_than_a_fixed_number_of_tokens_is_counted(monkeypatch):
    monkeypatch.setattr(bigrams, "MAX_COUNTED_TOKENS", 1000)
    assert len(bigrams.token_pairs(rows_of(np.arange(10**5) % 7, 7, 10))[0]) == 1000


def test_of_conversations_only_the_replies_are_counted_and_a_mixture_has_its_proportions():
    chats = [turns("q" * 30 + str(number), "ab" * 15) for number in range(50)]
    run("prepare", write_chats("c.jsonl", chats), "--tokenizer", "char")
    run("prepare", write("t.txt", "q1" * 3000), "--tokenizer", "data/c", "--out", "data/t")
    state = state_for("c", *ROOMY, "--block_size", 128)
    assert state.cfg.head_start and state.model.head.weight.any()
    assert set(state.data.tokenizer.decode(bigrams.token_pairs(state.sequences("train"))[1].tolist())) == {"a", "b"}
    train_line = [*TINY, *ROOMY, "--block_size", 128, "--max_iters", 2, "--mix", "c=1", "--mix", "t=9"]
    run("train", *train_line)
    assert rows_at_start("out")["val_loss_t"] < 1


def rows_at_start(out):
    lines = Path(out, "training_log.csv").read_text().splitlines()
    return {name: float(x) for name, x in zip(*(line.split(",") for line in lines[:2]), strict=True) if x}


def test_it_is_given_only_when_a_flag_or_a_preset_asks(data):
    train(data, "on", *ROOMY, "--max_iters", 2)
    train(data, "preset", *SIZE, "--max_iters", 2, "--preset", "shakespeare-cpu")
    train(data, "off", *SIZE, "--max_iters", 2, "--preset", "cpu")
    guessing = math.log(350)
    assert rows_at_start("off")["val_loss"] == pytest.approx(guessing)
    assert rows_at_start("on")["val_loss"] < guessing / 2 and rows_at_start("preset")["val_loss"] < guessing / 2


@pytest.mark.parametrize(
    "flags", [["--n_layer", 1], ["--n_head", 8], ["--qk_norm", False], ["--preset", "gpt2", "--target_batch", 4]]
)
def test_where_it_has_no_room_a_message_says_how_to_train_without_it(data, flags):
    line = [*TINY, *ROOMY, "--data", data, *flags, "--max_iters", 1]
    assert "--head_start False" in refused("train", *line)
    run("train", *line, "--head_start", False)


def test_a_model_that_has_its_weights_gets_none(data, trained):
    line = ["--device", "cpu", "--data", data, "--init_from", trained, "--max_iters", 1]
    assert "leave it out" in refused("train", *line, "--head_start")


def test_a_very_short_run_does_not_undo_it(data):
    train(data, "out", *ROOMY, "--max_iters", 8, "--eval_iters", 8)
    assert rows("out")[-1]["val_loss"] < rows_at_start("out")["val_loss"]


def test_a_run_that_ends_above_its_start_says_so(data):
    notices = train(data, "out", *ROOMY, "--max_iters", 2, "--rate_scale", 8).stderr
    assert rows("out")[-1]["val_loss"] > rows_at_start("out")["val_loss"] and "made the model worse" in notices


def edit_start(model):
    model.blocks[1].attn.out.weight.data.normal_(std=0.02)


def edit_layers(model):
    model.blocks[0].attn.v = torch.nn.Sequential(model.blocks[0].attn.v)


def edit_forward(model):
    model.embed.register_forward_hook(lambda module, inputs, x: x.roll(7, -1))


def interleave_rope(model):
    """The same model, but for the order of the channels in a head."""
    for block in model.blocks:
        block.attn.rope.register_forward_pre_hook(
            lambda _, x: (torch.cat([x[0][..., ::2], x[0][..., 1::2]], -1), *x[1:])
        )


@pytest.mark.parametrize("edit", [edit_start, edit_layers, edit_forward, interleave_rope])
def test_it_is_refused_for_an_edit_that_it_does_not_suit(data, edit):
    model = GPT(GPTConfig(vocab_size=384, n_layer=2, n_head=2, n_embed=64, block_size=32))
    edit(model)
    with pytest.raises(UserError, match="cannot have a head start"):
        head_start.initialize(model, dataset.open_dataset(data).rows("train", 32))


def test_a_resumed_run_counts_nothing_and_two_ranks_start_as_one_does(data, monkeypatch):
    line = [*TINY, *ROOMY, "--data", data, "--max_iters", 6, "--target_batch", 8]
    run("train", *line, "--save_interval", 3, "--keep_checkpoints", 2)
    assert fork("train", *line, "--out_dir", "ranks", ranks=2).returncode == 0
    assert rows_at_start("ranks")["val_loss"] == pytest.approx(rows_at_start("out")["val_loss"], abs=1e-5)
    monkeypatch.setattr(head_start, "initialize", None)
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000003.pt", "--out_dir", "again")
    assert_same_run("again", "out")


def test_a_stored_run_that_lacks_the_setting_has_it_off(data):
    settings = json.loads((ROOT / "tests/stored/format_3/tied/config.json").read_text())
    assert "head_start" not in settings
    config = write("config.json", json.dumps(settings))
    run("train", "--config", config, *SIZE, "--data", data, "--max_iters", 1, "--vocab_size", 384, "--out_dir", "out")
    assert stored("out/latest.pt")["training"]["settings"]["head_start"] is False
