"""--train_minutes, what small data gets by default, and --mix."""

import json
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import TINY, assert_same_run, call, losses, prose, refused, rows, run, spawn, stored, train, write

import budget
import dataset
import flags
import shards
import train as script
from config import GPTConfig, TrainingConfig


def resolved(out="out"):
    return json.loads(Path(out, "config.json").read_text())


class Machine:
    """Stands in for the clock. Only an update takes time, and `step_seconds` says how much."""

    def __init__(self, monkeypatch, step_seconds):
        self.now, real = 0.0, script.update

        def update(state, *batch):
            self.now += step_seconds(self.now)
            return real(state, *batch)

        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(script, "update", update)
        monkeypatch.setattr(budget, "step_seconds", lambda shape, cfg: step_seconds(0))


@pytest.mark.parametrize("later", [0.3, 1.2, 0.15], ids=["steady", "slows down", "speeds up"])
def test_a_timed_run_ends_on_time_and_fully_decayed(data, later, monkeypatch):
    machine = Machine(monkeypatch, lambda now: 0.3 if now < 30 else later)
    notices = train(data, "out", "--train_minutes", 1).stderr
    assert 0.95 * 60 < machine.now <= 60
    assert notices.count("for a run of 1 min on this machine: depth 1, width 16") == 1
    assert rows("out")[-1]["lr"] == 0 and rows("out")[-2]["lr"] < 0.1 * resolved()["learning_rate"]
    assert resolved()["max_iters"] == rows("out")[-1]["step"] and resolved()["about"]["asked"]["train_minutes"] == 1


@pytest.mark.parametrize("preset", [[], ["--preset", "shakespeare-cpu", "--batch_size", 2]])
def test_a_resumed_run_holds_to_its_shape_and_to_what_is_left_of_its_time(data, preset, monkeypatch):
    def step_seconds(now):
        if 20 < now < 20.6:
            signal.raise_signal(signal.SIGTERM)
        return 0.5

    machine = Machine(monkeypatch, step_seconds)
    line = ["--device", "cpu", "--data", data, "--train_minutes", 1, "--resume", "auto", "--eval_iters", 1, *preset]
    assert call("train", *line).returncode == 75
    first, machine.now = resolved(), machine.now + 1000
    run("train", *line)
    assert 0.95 * 60 < machine.now - 1000 <= 60 and rows("out")[-1]["lr"] == 0
    assert all(resolved()[name] == first[name] for name in ("n_embed", "batch_size", "weight_decay", "rate_scale"))


def test_a_fine_tune_keeps_to_a_budget_too(data, trained, monkeypatch):
    machine = Machine(monkeypatch, lambda now: 1.0)
    run("train", "--device", "cpu", "--data", data, "--init_from", trained, "--train_minutes", 0.5, "--batch_size", 2)
    assert 27 < machine.now <= 30 and rows("out")[-1]["lr"] == resolved()["min_lr"]


def test_the_model_grows_with_time_until_the_text_is_the_limit_and_what_was_given_stays():
    def chosen(flops, tokens, **given):
        return budget.choose_shape(
            flags.build(GPTConfig, given), TrainingConfig(), given, flops, {"train": tokens, "val": 999}
        )

    widths = [chosen(flops, 10**10)["n_embed"] for flops in (1e12, 1e14, 1e16)]
    assert widths == sorted(set(widths))
    assert chosen(1e16, 50_000)["n_embed"] == chosen(1e18, 50_000)["n_embed"] < widths[2]
    assert chosen(1e14, 10**10, n_embed=90, batch_size=3, n_head=3).keys() == {"n_layer", "block_size"}
    assert chosen(1e14, 10**10, n_head=7)["n_embed"] % 14 == 0


def test_small_text_gets_more_epochs_and_more_regularisation_unless_either_was_given(data):
    line = ["--device", "cpu", "--data", data, "--n_layer", 1, "--n_embed", 64, "--dry_run"]
    result = run("train", *line)
    assert float(result.stdout.split(" epochs")[0].split()[-1]) > 20 and "regularisation is raised" in result.stderr
    result = run("train", *line, "--dropout", 0)
    assert float(result.stdout.split(" epochs")[0].split()[-1]) <= 4 and "weight decay" not in result.stderr
    assert not budget.regularisation(1)
    for name in ("weight_decay", "embed_weight_decay", "dropout", "tie_embeddings"):
        few, more, many = (budget.regularisation(epochs)[name] for epochs in (2, 8, 30))
        assert few <= more <= many and few < many


def test_a_run_of_many_epochs_decays_its_embedding_and_its_config_file_repeats_it(data):
    line = ["--max_iters", 8, "--batch_size", 1024, "--eval_iters", 1]
    train(data, "out", *line)
    assert resolved()["embed_weight_decay"] > 0 and resolved()["dropout"] > resolved()["attention_dropout"] == 0
    run("train", "--config", "out/config.json", "--out_dir", "again")
    assert_same_run("again", "out")

    chosen = flags.to_arguments({name: resolved()[name] for name in ("weight_decay", "dropout", "tie_embeddings")})
    train(data, "undecayed", *line, *chosen, "--attention_dropout", 0)
    decayed, undecayed = (stored(f"{out}/latest.pt")["model"]["embed.weight"].norm() for out in ("out", "undecayed"))
    assert decayed < undecayed


def test_attention_has_the_models_dropout_unless_it_is_given_its_own(data):
    for out, more in {"unset": [], "same": ["--attention_dropout", 0.3], "off": ["--attention_dropout", 0]}.items():
        train(data, out, "--max_iters", 5, "--dropout", 0.3, *more)
    assert losses("unset") == losses("same") != losses("off")


def test_repeated_text_buys_a_larger_model_than_fresh_text_does():
    assert (
        budget.most_parameters(2e6, 500_000) > budget.most_parameters(2e6, 10**7) == budget.most_parameters(2e6, 10**9)
    )


def test_a_mixture_gives_each_set_its_share_in_its_own_order_however_the_batch_is_divided(data):
    sets = [shards.open_data(data) for _ in range(3)]
    for number, one in enumerate(sets):
        one.splits["train"] = shards.Tokens([np.arange(100 * number, 100 * number + 100)])
    mixed = dataset.mixture(sets, [5, 3, 2])
    whole = dataset.rows_from(mixed, "train", 1, 7, 0, 190)[0, :, 0]
    assert Counter(whole // 100) == pytest.approx({0: 95, 1: 57, 2: 38}, abs=1) and len(set(whole)) == 190
    assert Counter(whole[:20] // 100) == pytest.approx({0: 10, 1: 6, 2: 4}, abs=1)
    pieces = [dataset.rows_from(mixed, "train", 1, 7, first, 2)[0, :, 0] for first in range(0, 190, 2)]
    assert np.concatenate(pieces).tolist() == whole.tolist()


def test_a_mixed_run_logs_each_sets_loss_and_is_exact_on_resuming_and_on_two_ranks(data):
    shutil.copytree(data, "data/a")
    run("prepare", write("b.txt", prose(300).upper()), "--tokenizer", data)
    line = [*TINY, "--mix", "a=3", "--mix", "data/b=1", "--max_iters", 6, "--target_batch", 8]
    run("train", *line, "--save_interval", 2, "--keep_checkpoints", 9)
    last = rows("out")[-1]
    assert last["val_loss"] == pytest.approx(0.75 * last["val_loss_a"] + 0.25 * last["val_loss_b"])
    assert last["val_loss_a"] != last["val_loss_b"] and stored("out/latest.pt")["format_version"] == 2
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000002.pt", "--out_dir", "again")
    assert_same_run("again", "out")
    two_ranks = spawn("train", *line, "--out_dir", "ranks", ranks=2)
    assert two_ranks.returncode == 0 and two_ranks.stderr.count("the cpu preset overrides") == 1
    assert dict(losses("ranks")) == pytest.approx(dict(losses("out")), rel=1e-4)


def test_mistakes_in_a_mixture_are_messages(data):
    run("prepare", write("b.txt", prose(300)), "--tokenizer", "char")
    assert "--tokenizer" in refused("train", *TINY, "--mix", f"{data}=1", "--mix", "b=1")
    assert "needs a weight" in refused("train", *TINY, "--mix", "b")
    assert "takes the place of --data" in refused("train", *TINY, "--mix", "b=1", "--data", "b")
    assert "--mix DATA=WEIGHT" in run("train", *TINY, "--data", data, "--data", "b", "--dry_run").stderr
