"""--train_minutes, what small data gets by default, and --mix."""

import json
import re
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from forked import fork
from support import (
    TINY,
    assert_same_run,
    call,
    losses,
    prose,
    random_model,
    refused,
    rows,
    run,
    stored,
    train,
    write,
)

import dataset
import train as script
from config import GPTConfig, TrainingConfig
from gptkiln.common import flags
from gptkiln.corpus import load, mixing
from gptkiln.device.distributed import Ranks
from gptkiln.planning import budget, estimate
from gptkiln.training import metrics
from gptkiln.training.driver import plan_run
from gptkiln.training.saving import Saver


def resolved(out="out"):
    return json.loads(Path(out, "config.json").read_text())


class Machine:
    """Stands in for the clock. Only an update takes time, and `step_seconds` says how much."""

    def __init__(self, monkeypatch, step_seconds):
        self.now, real = 0.0, script.update

        def update(state, batch):
            self.now += step_seconds(self.now)
            return real(state, batch)

        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(script, "update", update)


@pytest.mark.parametrize("at", [0, 0.8, 1.2, 5, 22], ids=["timing", "timing again", "first step", "early", "late"])
def test_a_timed_run_that_is_paused_uses_the_rest_of_its_time(data, at, monkeypatch):
    machine = Machine(monkeypatch, lambda now: 11.3 if at - 0.01 <= now < at + 0.29 else 0.3)
    train(data, "out", "--train_minutes", 0.6)
    assert 34.5 < machine.now <= 36 and rows("out")[-1]["step"] > 70 and rows("out")[-1]["lr"] == 0


def test_minutes_given_to_a_finished_run_or_its_branch_are_more_training_but_a_restart_gets_no_more(data, monkeypatch):
    train(data, "out", "--max_iters", 10)
    machine = Machine(monkeypatch, lambda now: 1.0)
    branch = ["--resume_from_checkpoint", "out", "--out_dir", "branch"]
    assert "--train_minutes" in refused("train", *branch) and not Path("branch").exists()
    for out, line in [("branch", branch), ("out", ["--resume"]), ("out", ["--resume"])]:
        machine.now, before = 0.0, len(rows(out)) or 10
        run("train", *line, "--train_minutes", 0.5)
        assert 27 < machine.now <= 30 and len(rows(out)) > before + 20 and Path(out, "ckpt.pt").exists()
        assert rows(out)[-1]["lr"] == resolved(out)["min_lr"] < rows(out)[before]["lr"] / 5
    assert "finished at step" in run("train", *branch, "--train_minutes", 0.5, "--resume", "auto").stderr


def test_a_timed_run_keeps_the_end_of_the_decay_that_it_was_given(data, monkeypatch):
    Machine(monkeypatch, lambda now: 0.5)
    train(data, "out", "--train_minutes", 0.5, "--lr_decay_iters", 20)
    rates = [row["lr"] for row in rows("out")]
    assert resolved()["lr_decay_iters"] == 20 and rates[18] > 0 and rates[19:] == [0] * (len(rates) - 19) != []


def test_a_timed_run_that_turns_out_shorter_than_its_warm_up_still_ends_decayed_and_resumes(data, monkeypatch):
    Machine(monkeypatch, lambda now: 0.01 if now < 0.6 else 3)
    train(data, "out", "--train_minutes", 0.5)
    rates = [row["lr"] for row in rows("out")]
    assert len(rates) < TrainingConfig.learning_rate / rates[0], "the planned warm-up had more steps than the run"
    assert rates[-1] == 0 and "finished" in run("train", "--resume").stderr


def test_a_dry_run_of_any_budget_builds_no_model(data, monkeypatch):
    monkeypatch.setattr("train.set_up", None)
    line = ["--data", data, "--dry_run", "--train_minutes"]
    assert "times nothing" in run("train", *line, 500_000).stderr
    assert all("at most" in refused("train", *line, minutes) for minutes in (1e9, 1e18))
    assert "builds and times no model" in " ".join(run("train", "--help").stdout.split())


@pytest.mark.parametrize("later", [0.3, 1.2, 0.15], ids=["steady", "slows down", "speeds up"])
def test_a_timed_run_ends_on_time_and_fully_decayed(data, later, monkeypatch):
    machine = Machine(monkeypatch, lambda now: 0.3 if now < 30 else later)
    notices = train(data, "out", "--train_minutes", 1).stderr
    assert 0.95 * 60 < machine.now <= 60
    assert notices.count("for a run of 1 min on this machine: depth 1, width 16") == 1
    assert rows("out")[-1]["lr"] == 0 and rows("out")[-2]["lr"] < 0.1 * resolved()["learning_rate"]
    assert resolved()["max_iters"] == rows("out")[-1]["step"] and resolved()["about"]["asked"]["train_minutes"] == 1


@pytest.mark.parametrize("slow", ["evaluation", "save"])
def test_a_timed_run_leaves_time_for_its_only_evaluation_and_save(data, slow, monkeypatch):
    machine = Machine(monkeypatch, lambda now: 0.3)
    owner, name = (metrics, "validation") if slow == "evaluation" else (Saver, "save")
    real = getattr(owner, name)

    def for_five_seconds(*arguments):
        machine.now += 5
        return real(*arguments)

    monkeypatch.setattr(owner, name, for_five_seconds)
    if slow == "save":  # no save has been timed, so its size must say how long it takes
        monkeypatch.setattr(estimate, "state_bytes", lambda *_, on_disk=False: 500_000_000 if on_disk else 1)
    train(data, "out", "--train_minutes", 0.5, "--eval_interval", 1000)
    assert 25 < machine.now <= 30


@pytest.mark.parametrize("preset", [[], ["--preset", "shakespeare-cpu", "--batch_size", 2]])
def test_a_resumed_run_holds_to_its_shape_and_to_what_is_left_of_its_time(data, preset, monkeypatch):
    def step_seconds(now):
        if 20 < now < 21.1:
            signal.raise_signal(signal.SIGTERM)
        return 1.0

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
        return budget.choose_size(
            flags.build(GPTConfig, given), TrainingConfig(), given, flops, {"train": tokens, "val": 999}
        )

    widths = [chosen(flops, 10**10)["n_embed"] for flops in (1e12, 1e14, 1e16)]
    assert widths == sorted(set(widths))
    assert chosen(1e16, 50_000)["n_embed"] == chosen(1e18, 50_000)["n_embed"] < widths[2]
    assert chosen(1e14, 10**10, n_embed=90, batch_size=3, n_head=3).keys() == {"n_layer", "block_size"}
    assert chosen(1e14, 10**10, n_head=7)["n_embed"] % 14 == 0


def test_small_text_gets_more_epochs_and_more_regularisation(data):
    result = run("train", "--device", "cpu", "--data", data, "--n_layer", 1, "--n_embed", 64, "--dry_run")
    assert float(re.search(r"([\d.]+) epochs over", result.stdout)[1]) > 20 and "is raised" in result.stderr
    assert not budget.regularisation(1)
    assert "is raised" not in run("train", *TINY, "--data", data, "--max_iters", 2, "--dry_run").stderr
    for name in ("weight_decay", "embed_weight_decay", "dropout", "token_noise", "tie_embeddings"):
        few, more, many = (budget.regularisation(epochs)[name] for epochs in (2, 8, 200))
        assert few <= more <= many and few < many


@pytest.mark.parametrize(
    ("width", "tokens", "epochs", "dropout"),
    [(512, 2_600_000, 4.7, 0.1), (512, 2_600_000, 2, 0), (512, 20_000_000, 4, 0), (192, 300_000, 4.7, 0)],
    ids=["the default run", "few epochs", "more text", "a narrow model"],
)
def test_only_a_large_model_on_a_small_text_gets_dropout_in_under_five_epochs(width, tokens, epochs, dropout):
    Path("ids").mkdir()
    for split, count in {"train": tokens, "val": 10_000}.items():
        np.ones(count, np.uint16).tofile(f"ids/{split}.bin")
    settings = dict(data="ids", tokenizer="none", vocab_size=4096, n_embed=width, epochs=epochs)
    plan = plan_run(settings | dict(preset=["none"], device="cpu", dry_run=True), Ranks())
    assert plan.model_config.dropout == dropout


def test_a_run_of_many_epochs_decays_its_embedding_and_its_config_file_repeats_it(data):
    line = ["--max_iters", 8, "--batch_size", 1024, "--eval_iters", 1]
    train(data, "out", *line)
    assert resolved()["embed_weight_decay"] > 0 and resolved()["dropout"] > resolved()["attention_dropout"] == 0
    run("train", "--config", "out/config.json", "--out_dir", "again")
    assert_same_run("again", "out")

    train(data, "undecayed", *line, "--embed_weight_decay", 0)
    decayed, undecayed = (stored(f"{out}/latest.pt")["model"]["embed.weight"].norm() for out in ("out", "undecayed"))
    assert decayed < undecayed


def test_attention_has_the_models_dropout_unless_it_is_given_its_own(data):
    for out, more in {"unset": [], "same": ["--attention_dropout", 0.3], "off": ["--attention_dropout", 0]}.items():
        train(data, out, "--max_iters", 5, "--dropout", 0.3, *more)
    assert losses("unset") == losses("same") != losses("off")


def test_spare_time_on_a_small_text_buys_epochs_and_not_size():
    assert (
        budget.most_parameters(2e6, 200_000) == budget.most_parameters(2e6, 10**6) > budget.most_parameters(2e6, 10**9)
    )
    assert budget.most_parameters(2e7, 50_000) == budget.most_parameters(2e9, 50_000)


def test_token_noise_swaps_that_share_of_the_inputs_for_others_in_the_batch_and_only_in_training():
    model, seen = random_model(token_noise=0.25), []
    model.embed.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ids = torch.randint(10, 30, (500, 16))
    model.hidden(ids), model.train().hidden(ids)
    assert seen[0].equal(ids) and set(seen[1].unique().tolist()) == set(range(10, 30))
    assert (seen[1] != ids).float().mean().item() == pytest.approx(0.25 * 19 / 20, abs=0.015)


def test_a_mixture_gives_each_set_its_share_in_its_own_order_however_the_batch_is_divided(data):
    sets = [load.open_data(data) for _ in range(3)]
    for number, one in enumerate(sets):
        one.splits["train"] = dataset.Tokens([np.arange(100 * number, 100 * number + 100)])
    mixed = mixing.mixture(sets, [5, 3, 2])
    whole = mixed.rows("train", 1).shuffled(7, 0, 190)[0, :, 0]
    assert Counter(whole // 100) == pytest.approx({0: 95, 1: 57, 2: 38}, abs=1) and len(set(whole)) == 190
    assert Counter(whole[:20] // 100) == pytest.approx({0: 10, 1: 6, 2: 4}, abs=1)
    pieces = [mixed.rows("train", 1).shuffled(7, first, 2)[0, :, 0] for first in range(0, 190, 2)]
    assert np.concatenate(pieces).tolist() == whole.tolist()


def test_a_mixed_run_logs_each_sets_loss_and_is_exact_on_resuming_and_on_two_ranks(data):
    shutil.copytree(data, "data/a")
    run("prepare", write("b.txt", prose(300).upper()), "--tokenizer", data)
    line = [*TINY, "--mix", "a=3", "--mix", "data/b=1", "--max_iters", 6, "--target_batch", 8]
    run("train", *line, "--save_interval", 2, "--keep_checkpoints", 9)
    last = rows("out")[-1]
    assert last["val_loss"] == pytest.approx(0.75 * last["val_loss_a"] + 0.25 * last["val_loss_b"])
    assert last["val_loss_a"] != last["val_loss_b"]
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000002.pt", "--out_dir", "again")
    assert_same_run("again", "out")
    two_ranks = fork("train", *line, "--out_dir", "ranks", ranks=2)
    assert two_ranks.returncode == 0 and two_ranks.stderr.count("peak learning rates") == 1
    assert dict(losses("ranks")) == pytest.approx(dict(losses("out")), rel=1e-4)


def test_a_mixed_run_finds_its_datasets_after_the_project_has_moved(data):
    mix = [f"--mix={shutil.copytree(data, f'here/tokens/{name}')}=1" for name in "ab"]
    run("train", *TINY, *mix, "--max_iters", 2, "--out_dir", "here/out")
    Path("here").rename("there")
    assert "resuming after step 2" in run("train", "--out_dir", "there/out", "--resume", "--max_iters", 3).stderr
    assert not Path("there/out/previous").exists()
    shutil.rmtree("there/tokens/b")
    assert "with --mix" in refused("train", "--out_dir", "there/out", "--resume")


def test_mistakes_in_a_mixture_are_messages(data):
    run("prepare", write("b.txt", prose(300)), "--tokenizer", "char")
    assert "--tokenizer" in refused("train", *TINY, "--mix", f"{data}=1", "--mix", "b=1")
    assert "needs a weight" in refused("train", *TINY, "--mix", "b")
    assert "takes the place of --data" in refused("train", *TINY, "--mix", "b=1", "--data", "b")
    assert "--mix DATA=WEIGHT" in run("train", *TINY, "--data", data, "--data", "b", "--dry_run").stderr
