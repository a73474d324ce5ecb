"""The parts that --preset speedrun adds to the model, and what the planner makes of the preset."""

import copy
import json
import math
import random
from pathlib import Path

import pytest
import torch
from chat_support import animal_chats, write_chats
from forked import fork
from support import TINY, assert_same_run, losses, random_model, refused, run, some_ids, stored, train

import pretrained
from config import GPTConfig, TrainingConfig, UserError
from gptkiln.device import model_checks
from gptkiln.device.distributed import Ranks
from gptkiln.inference.decoder import Decoder
from gptkiln.training.driver import plan_run
from gptkiln.training.trackers import read_log
from model import GPT, NgramEmbedding, previous_token
from optim import RMSPROP_BETA, Optimizer

SPEEDRUN = ["--preset", "speedrun", "--n_layer", 3]
PARTS = ("copy_attention", "ngram_embeddings")


def test_in_any_packed_sequence_the_previous_token_is_the_one_before_it_in_its_own_conversation():
    rng = random.Random(0)
    for _ in range(50):
        positions, expected, conversation = [], [], []
        for slot in range(24):
            if rng.random() < 0.3:  # a new conversation, or another reply to a part of this one
                conversation = conversation[: rng.randint(0, len(conversation))]
            positions.append(len(conversation))
            expected.append(conversation[-1] if conversation else 0)
            conversation.append(1 + slot)
        found = previous_token(torch.arange(1, 25)[None, :, None], torch.tensor([positions]), None)
        assert found.flatten().tolist() == expected


@pytest.mark.parametrize("part", PARTS)
def test_each_part_changes_the_logits(part):
    model, ids = random_model("speedrun"), some_ids(2, 16)
    without = random_model("speedrun", **{part: False})
    without.load_state_dict(model.state_dict(), strict=False)
    assert (model(ids)[0] - without(ids)[0]).abs().max() > 0.01


@torch.no_grad()
def test_copy_attention_alone_predicts_what_followed_the_same_token_before():
    config = GPTConfig(n_layer=1, n_head=2, n_embed=192, vocab_size=64, block_size=32, copy_attention=True)
    torch.manual_seed(0)
    model = GPT(config)  # its block is the identity, so each hidden state depends on its own token alone
    model.head.weight.normal_(std=0.05)
    model.copy_attn.query_scale.fill_(2)
    model.copy_attn.value_norm.weight.fill_(2)
    once = torch.randperm(64)[:16]
    predictions = model(once.repeat(2)[None])[0][0].argmax(-1)
    assert predictions[16:-1].tolist() == once[1:].tolist()


def test_an_ngram_embedding_depends_on_the_last_three_tokens_and_on_no_others():
    table = random_model("speedrun", ngram_buckets=10_007).ngram_embed

    def last(*ids):
        return table.of_ngrams(torch.tensor([ids]), torch.arange(len(ids)), None)[0, -1]

    assert torch.equal(last(1, 2, 3, 4), last(9, 2, 3, 4))
    for other in [(1, 9, 3, 4), (1, 2, 9, 4), (1, 2, 3, 9), (1, 3, 2, 4)]:
        assert not torch.equal(last(1, 2, 3, 4), last(*other))


@pytest.mark.parametrize("rows", [10_000, 100_000, 128 * 1024, 250_000, 2**18, 10**6])
def test_ngrams_spread_over_a_table_of_a_round_size_as_if_at_random(rows):
    table = NgramEmbedding(rows, 1)
    ids = torch.randint(1024, (1, 10_000), generator=torch.Generator().manual_seed(0))
    table.of_ngrams(ids, torch.arange(10_000), None).sum().backward()
    expected = rows * (1 - math.exp(-2 * 10_000 / rows))
    assert table.weight.grad.count_nonzero() > 0.95 * expected


@pytest.mark.parametrize(("width", "heads"), [(96, 1), (192, 2), (768, 6), (1600, 20), (130, 5)])
def test_copy_attention_has_the_widest_heads_that_suit_a_gpu(width, heads):
    assert GPTConfig(n_embed=width).copy_heads == heads


def test_a_table_of_no_rows_is_refused(data):
    assert "above 0" in refused("train", *TINY, *SPEEDRUN, "--data", data, "--ngram_buckets", 0)


@pytest.mark.parametrize(("part", "module"), [("ngram_embeddings", "ngram_embed"), ("copy_attention", "copy_attn")])
def test_a_model_that_ignores_a_part_is_refused(part, module):
    model = random_model("speedrun")
    setattr(model, module, None)
    with pytest.raises(UserError, match=f"{part} is on"):
        model_checks.check_model(model, allow_lookahead=False)


def test_with_a_head_start_it_begins_at_the_default_models_loss(data):
    line = ["--head_start", "--n_embed", 64, "--n_layer", 2, "--block_size", 32, "--max_iters", 1]
    first_losses = []
    for more in ([], ["--copy_attention"]):
        train(data, f"out{len(more)}", *line, *more)
        first_losses.append(read_log(Path(f"out{len(more)}/training_log.csv"))[0]["val_loss"])
    assert first_losses[1] == pytest.approx(first_losses[0], abs=0.03)


def table_and_optimizer(is_sparse):
    model = random_model("speedrun")
    model.ngram_embed.sparse = is_sparse
    optimizer = Optimizer(model, TrainingConfig(device="cpu"))
    (group,) = [group for group in optimizer.param_groups if group["rule"] == "rmsprop"]
    return model.ngram_embed, optimizer, group["lr"]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_each_row_of_the_table_follows_pytorchs_rmsprop_over_the_steps_that_use_it(is_sparse):
    table, optimizer, rate = table_and_optimizer(is_sparse)
    rows = [row.clone().requires_grad_() for row in table.weight.detach()]
    reference = torch.optim.RMSprop(rows, rate, alpha=RMSPROP_BETA)
    generator = torch.Generator().manual_seed(0)
    # A row's channels get gradients of one size, so that their mean square is also each one's own.
    signs = torch.randn(table.embedding_dim, generator=generator).sign()
    for _ in range(12):
        used = torch.randint(len(rows) // 2, (40,), generator=generator)
        weights = torch.randn(40, 1, generator=generator) * signs
        (table(used) * weights).sum().backward()
        (torch.stack([rows[number] for number in used]) * weights).sum().backward()
        assert table.weight.grad.is_sparse == is_sparse
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(table.weight, torch.stack(rows), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_skipped_step_leaves_the_table_and_its_mean_squares_as_they_were(is_sparse):
    table, optimizer, _ = table_and_optimizer(is_sparse)
    table(torch.tensor([1, 2, 3])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    before = copy.deepcopy((table.weight, optimizer.named_state()))
    (table(torch.tensor([1, 2, 3, 4, 4])) * torch.tensor([[math.nan], [math.inf], [1e38], [1], [1]])).sum().backward()
    optimizer.step(finite=torch.tensor(False))
    torch.testing.assert_close((table.weight, optimizer.named_state()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("more", "is_sparse"),
    [([], True), (["--log_sharpness"], True), (["--ngram_buckets", 64], False), (["--optimizer", "adamw"], False)],
)
def test_the_gradient_is_sparse_where_that_saves_work_and_the_optimizer_takes_it(data, monkeypatch, more, is_sparse):
    seen = []
    step = Optimizer.step

    def spy(optimizer, **arguments):
        seen.append(any(p.grad.is_sparse for group in optimizer.param_groups for p in group["params"]))
        step(optimizer, **arguments)

    monkeypatch.setattr(Optimizer, "step", spy)
    train(data, "out", *SPEEDRUN, "--max_iters", 3, "--gradient_accumulation_steps", 2, *more)
    assert seen == [is_sparse] * 3


@torch.no_grad()
def test_a_16_bit_cache_keeps_large_token_ids_exactly():
    model = random_model("speedrun", vocab_size=5000)
    ids = torch.tensor([[4999, 1025, 4097, 3001]])
    with torch.autocast("cpu", torch.bfloat16):
        decoder = Decoder(model, 1, 8)
        decoder.cache.dtype, decoder.cache.stores = torch.bfloat16, []
        decoder.prefill(ids)
    assert decoder.uses_cache and decoder.cache.stores[0][0].flatten()[:4].tolist() == ids[0].tolist()


def test_it_resumes_exactly_and_two_ranks_train_as_one_does(data):
    line = [*TINY, *SPEEDRUN, "--data", data, "--max_iters", 8, "--target_batch", 8]
    run("train", *line, "--save_interval", 4, "--keep_checkpoints", 2)
    assert stored("out/latest.pt")["model"]["ngram_embed.weight"].any()
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000004.pt", "--out_dir", "again")
    assert_same_run("again", "out")
    assert fork("train", *line, "--out_dir", "ranks", ranks=2).returncode == 0
    assert dict(losses("ranks")) == pytest.approx(dict(losses("out")), abs=1e-3)
    assert "--to hf" in refused("convert", "out", "--to", "gguf", "--out", "a.gguf")


@pytest.mark.parametrize("more", [[], ["--lora_rank", 4]])
def test_its_model_can_be_tuned_to_chat_with_new_tokens(data, more):
    train(data, "base", *SPEEDRUN, "--max_iters", 4, "--block_size", 64, "--vocab_size", 350)
    run("prepare", write_chats("chats.jsonl", animal_chats(40)), "--tokenizer", "base")
    run("train", "--init_from", "base", "--device", "cpu", "--max_iters", 4, *more)
    assert json.loads(Path("out/config.json").read_text())["ngram_embeddings"]
    assert isinstance(pretrained.load("out").chat("1950: cow?", max_new_tokens=2), str)


def planned(*presets, **settings):
    plan = plan_run({"preset": list(presets), "dry_run": True, "device": "cpu"} | settings, Ranks())
    return vars(plan.model_config) | vars(plan.cfg)


@pytest.mark.parametrize("presets", [("gpt2", "speedrun"), ("speedrun", "gpt2")])
def test_it_takes_only_the_size_from_another_preset(presets):
    settings = planned(*presets)
    assert [settings[name] for name in ("n_layer", "n_embed", "block_size", "vocab_size")] == [12, 768, 1024, 50304]
    assert (settings["optimizer"], settings["positions"], settings["ngram_buckets"]) == ("muon", "rope", 2**18)
    assert all(settings[part] for part in PARTS)


def test_by_itself_it_has_the_size_and_the_length_of_the_default_run():
    default, speedrun = planned(iters_cap=10**6), planned("speedrun", iters_cap=10**6)
    assert not any(default[part] for part in PARTS)
    assert [speedrun[name] for name in ("n_layer", "n_embed")] == [default[name] for name in ("n_layer", "n_embed")]
    assert speedrun["max_iters"] == pytest.approx(default["max_iters"], rel=0.001)


def test_several_samples_of_one_prompt_share_its_cache(data):
    train(data, "out", *SPEEDRUN, "--max_iters", 4)
    lm = pretrained.load("out")
    greedy = dict(temperature=0, max_new_tokens=6)
    assert lm.generate(["The cat"] * 2, **greedy) == [lm.generate("The cat", **greedy)] * 2


def test_on_a_text_that_repeats_it_has_no_ngram_embedding_unless_a_flag_asks(data):
    def has_ngrams(**settings):
        return planned("speedrun", data=str(data), block_size=16, **settings)["ngram_embeddings"]

    assert has_ngrams(epochs=1)
    assert not has_ngrams(epochs=1.5)
    assert not has_ngrams(epochs=8)
    assert has_ngrams(epochs=8, ngram_embeddings=True)


def test_on_a_text_that_repeats_its_matrices_have_the_default_rate_also_after_resuming(data):
    assert planned("speedrun", data=str(data), block_size=16, epochs=1)["matrix_gain"] == 12
    line = [*TINY, *SPEEDRUN, "--data", data, "--batch_size", 1024]
    assert "overrides config.py" not in run("train", *line, "--max_iters", 8).stderr
    run("train", *line, "--max_iters", 9, "--resume")
    assert json.loads(Path("out/config.json").read_text())["matrix_gain"] == 20


def test_the_same_command_restarts_a_run_whose_ngram_embedding_was_left_out(data):
    line = [*TINY, *SPEEDRUN, "--data", data, "--batch_size", 1024, "--resume", "auto"]
    assert "ngram_embeddings=False" in run("train", *line, "--max_iters", 8).stderr
    run("train", *line, "--max_iters", 9)
    assert losses("out")[-1][0] == 9
