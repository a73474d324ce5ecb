"""A run's last lines say how it went."""

import json
import math
import shutil
from pathlib import Path

import pytest
from support import TINY, call, message_of, prose, rows, run, state_for, train, write

from gptkiln.training import verdict
from gptkiln.training.trackers import read_log


def test_a_short_run_is_evaluated_at_step_0_and_four_more_times_in_bits_per_byte_too(data):
    train(data, "out", "--max_iters", 20, "--batch_size", 64, "--eval_sequences", 9999)
    evaluated = [row for row in read_log(Path("out/training_log.csv"), from_step=0) if "val_loss" in row]
    assert [row["step"] for row in evaluated] == [0, 5, 10, 15, 20]
    assert json.loads(Path("out/result.json").read_text())["warnings"] == []
    assert evaluated[0]["val_loss"] == pytest.approx(math.log(350))
    scored = json.loads(run("eval", "--data", data, "--json").stdout)
    assert evaluated[-1]["bits_per_byte"] == pytest.approx(scored["bits_per_byte"], rel=2e-3)
    run("train", "--resume", "--max_iters", 40)
    assert [row["step"] for row in rows("out") if "val_loss" in row][4:] == [30, 40]


def test_a_collapse_ends_with_status_3_and_no_best_loss(data):
    for line in ([*TINY, "--data", data, "--max_iters", 8, "--learning_rate", 1], ["--resume"]):
        result = call("train", *line)
        assert result.returncode == 3 and not result.stdout
        assert "collapsed" in message_of(result) and "--learning_rate" in message_of(result)


def test_a_loss_that_falls_and_then_jumps_for_good_is_a_collapse(data):
    state = state_for(data)
    state.progress.step, state.progress.best_step, state.progress.best_val_loss = 9, 4, 2.0
    log = [{"step": 4, "loss": 2.0, "val_loss": 2.0}, {"step": 9, "loss": 5.0, "val_loss": 5.0}]
    assert "rose from 2.00 at step 4" in verdict.collapse(state, log)
    assert not verdict.collapse(state, [log[0], log[1] | {"loss": 0.5}])


def test_overfitting_is_named_with_the_settings_to_change():
    run("prepare", write("a.txt", prose(12)), "--tokenizer", "char", "--val_fraction", 0.3)
    unregularised = ["--dropout", 0, "--weight_decay", 0, "--embed_weight_decay", 0, "--tie_embeddings", False]
    last = train(
        "a", "out", "--max_iters", 300, "--n_embed", 32, "--token_noise", 0, *unregularised
    ).stderr.splitlines()[-1]
    assert last.startswith("warning: overfitting") and "--dropout" in last
    assert json.loads(Path("out/result.json").read_text())["warnings"] == [last.removeprefix("warning: ")]


def test_a_fine_tune_that_ends_worse_than_it_began_says_so(data, trained):
    line = ["--device", "cpu", "--init_from", trained, "--data", data, "--max_iters", 3, "--learning_rate", 8e-3]
    last = run("train", *line, "--decay_lr", "False").stderr.splitlines()[-1]
    assert "made the model worse" in last and "--learning_rate" in last


def test_a_model_that_muon_trained_is_fine_tuned_with_muon(trained):
    run("prepare", write("b.txt", prose(600).upper()), "--tokenizer", trained)
    line = ["--device", "cpu", "--init_from", trained, "--max_iters", 30, "--batch_size", 8, "--sample_tokens", 0]
    run("train", *line), run("train", *line, "--optimizer", "adamw", "--out_dir", "adamw")
    assert [json.loads(Path(out, "config.json").read_text())["learning_rate"] for out in ("out", "adamw")] == [
        1e-3,
        1e-4,
    ]
    assert rows("out")[-1]["val_loss"] < rows("adamw")[-1]["val_loss"] - 2


@pytest.mark.parametrize("name", ["logs", "samples", "training_log.csv", "."])
def test_a_log_that_is_deleted_mid_run_blocks_no_save(data, name, monkeypatch):
    import train as script

    def update(state, batch):
        if state.progress.step == 3:
            Path("out", name).unlink() if name.endswith("csv") else shutil.rmtree(Path("out", name))
        return real(state, batch)

    real = script.update
    monkeypatch.setattr(script, "update", update)
    notices = train(data, "out", "--max_iters", 8).stderr
    assert notices.count("warning") == {"logs": 1, ".": 3}.get(name, 0)
    assert "finished at step 8" in run("train", "--resume").stderr and rows("out")[-1]["step"] == 8
