"""Edits of train.py: what they log, what they cost, and whether they resume."""

import ast
import json
import re
from pathlib import Path

import pytest
from editing import at_end, at_start, before_return, edit, edited, in_place_of, in_place_of_return
from forked import fork
from support import TINY, assert_same_run, losses, refused, rows, run, stored, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train as script
from gptkiln.training.logged import log


def in_the_loop(lines):
    """Puts these lines just before the update."""

    def change(function):
        (update,) = [x for x in ast.walk(function) if isinstance(x, ast.Assign) and "fast_update(" in ast.unparse(x)]
        indented = "".join(f"    {line}\n" for line in [*lines.splitlines(), ast.unparse(update)])
        return in_place_of(update, f"# edited\n{indented}")

    return edit("train.py", "train", change)


def result(out):
    return json.loads(Path(out, "result.json").read_text())


def test_the_forward_pass_in_train_py_is_the_one_that_trains_and_validates(data):
    train(data, "stock", "--max_iters", 2)
    with edited(before_return("train.py", "next_token_loss", "loss = loss + 3")):
        train(data, "out", "--max_iters", 2)
    for column in ("loss", "val_loss"):
        assert rows("out")[-1][column] == pytest.approx(rows("stock")[-1][column] + 3)


def test_one_line_logs_a_number_from_training_and_validation_everywhere(data):
    edits = [
        before_return("train.py", "next_token_loss", 'log("own", loss + 0 * logits.max())'),
        before_return("train.py", "estimate_loss", 'log("targets", count)'),
    ]
    with edited(*edits):
        notices = train(data, "out", "--max_iters", 4, "--gradient_accumulation_steps", 2, "--eval_train").stderr
    last = rows("out")[-1]
    assert [row["own"] for row in rows("out")] == pytest.approx([row["loss"] for row in rows("out")])
    assert last["val_own"] == pytest.approx(last["val_loss"]) and last["val_targets"] == 8 * 16
    assert f"own {last['own']:.4g}" in notices and f"val_own {last['val_own']:.4g}" in notices
    board = EventAccumulator("out/logs").Reload()
    assert [board.Scalars(name)[-1].value for name in ("own", "val_own")] == pytest.approx(
        [last["own"], last["val_own"]]
    )


def test_a_logged_number_is_the_mean_over_the_ranks_that_logged_it(data):
    lines = 'log("rank", state.ranks.rank)\nif state.ranks.rank:\n    log("second", 7)'
    with edited(at_start("train.py", "update", lines)):
        assert fork("mine/train.py", *TINY, "--data", data, "--max_iters", 2, ranks=2).returncode == 0
    assert [(row["rank"], row["second"]) for row in rows("out")] == [(0.5, 7)] * 2


def test_a_tensor_in_a_row_is_written_as_a_number_and_survives_a_resume(data):
    with edited(
        before_return("gptkiln/training/metrics.py", "compute_step_metrics", 'row["own"] = torch.tensor([0.25])')
    ):
        train(data, "out", "--max_iters", 2)
        run("train", "--resume", "--max_iters", 3)
    assert [row["own"] for row in rows("out")] == [0.25] * 3
    with edited(before_return("train.py", "next_token_loss", 'log("all", x)')):
        assert "takes one number" in refused("train", *TINY, "--data", data)


@pytest.mark.parametrize("name", ["loss", "norm"])
def test_a_number_of_ones_own_is_never_averaged_into_the_loops(data, name):
    with edited(before_return("train.py", "next_token_loss", f'log("{name}", 0.0)')):
        assert "choose another name" in refused("train", *TINY, "--data", data, "--max_iters", 2)


def test_cropped_batches_and_a_head_that_only_training_uses_are_counted(data):
    train(data, "stock", "--max_iters", 4)
    edits = [
        in_the_loop("batch = Batch(batch.inputs[:, :8], batch.targets[:, :8]) if progress.step < 3 else batch"),
        at_end("model.py", "GPT.__init__", "self.second_head = nn.Linear(config.n_embed, 100, bias=False)"),
        in_place_of_return(
            "model.py",
            "GPT.forward",
            "return logits, (loss + self.second_head(hidden).mean() if self.training else loss)",
        ),
    ]
    with edited(*edits):
        train(data, "out", "--max_iters", 4)
    stock, found = result("stock"), result("out")
    assert (stock["tokens"], found["tokens"]) == (4 * 64, 3 * 64)
    assert found["flops"] / found["tokens"] == stock["flops"] / stock["tokens"] + 6 * 16 * 100


FREEZE = in_place_of_return("train.py", "new_model", "model.blocks[0].requires_grad_(False)\nreturn model")
THAW = in_the_loop("if progress.step == 3:\n    state.model.blocks[0].requires_grad_(True)")


def test_a_block_that_is_thawed_during_the_run_resumes_exactly(data):
    freeze_always = at_end("model.py", "GPT.__init__", "self.blocks[0].requires_grad_(False)")
    for number, freeze in enumerate((FREEZE, freeze_always)):
        with edited(freeze, THAW):
            train(data, "out", "--max_iters", 8, "--save_interval", 5, "--keep_checkpoints", 2)
            run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000005.pt", "--out_dir", f"again{number}")
        assert_same_run("out", f"again{number}")
        assert stored("out/latest.pt")["model"]["blocks.0.mlp.out.weight"].any() and len(losses("out")) == 8


def test_thawing_on_two_ranks_is_refused_since_they_would_drift_apart(data):
    with edited(FREEZE, THAW):
        failed = fork("mine/train.py", *TINY, "--data", data, "--max_iters", 4, ranks=2)
    assert failed.returncode and "DDP does not average its gradient" in failed.stderr


@pytest.mark.parametrize("more", [[], ["--optimizer", "adamw", "--qk_alpha", 2]])
def test_a_run_and_its_dry_run_say_the_rates_that_the_parameters_really_have(data, more):
    line = [*TINY, "--data", data, "--max_iters", 2, "--decay_lr", False, *more]
    (said,) = re.findall("peak learning rates: .*", run("train", *line).stderr)
    assert said in run("train", *line, "--dry_run").stdout
    used = {name: f"{rate:.3g}" for name, rate in rows("out")[0].items() if name.startswith("lr_")}
    if more:
        assert said.startswith("peak learning rates: AdamW for embeddings 0.002, head 0.002, norms and biases")
        assert f"matrices {used['lr_mlp']} to {used['lr_qk']}" in said
    else:
        assert f"Muon for matrices {used['lr_mlp']}; AdamW for embeddings {used['lr_embed']}," in said
        assert f"head {used['lr_head']}" in said


def test_a_block_that_a_new_model_froze_is_still_frozen_on_resuming(data):
    with edited(FREEZE, THAW):
        train(data, "out", "--max_iters", 4, "--save_interval", 1, "--keep_checkpoints", 4)
        run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000001.pt", "--out_dir", "again")
    assert_same_run("out", "again")


def test_a_module_that_an_edit_keeps_in_eval_mode_stays_so_after_an_evaluation(data):
    lines = 'if progress.step == 1:\n    state.model.blocks[0].eval()\nlog("mode", state.model.blocks[0].training)'
    with edited(in_the_loop(lines)):
        train(data, "out", "--max_iters", 3, "--eval_interval", 1)
    assert [row["mode"] for row in rows("out")] == [0, 0, 0]


@pytest.mark.parametrize("name", ["step", "tokens", "val_loss"])
def test_a_logged_number_cannot_replace_a_column_of_the_runs_own(data, name, monkeypatch):
    real = script.next_token_loss
    monkeypatch.setattr(script, "next_token_loss", lambda *given: (log(name, 7), real(*given))[1])
    assert "choose another name" in refused("train", *TINY, "--data", data, "--max_iters", 2)


@pytest.mark.parametrize(("condition", "is_plain"), [("True", False), ("model.training", True)])
def test_a_term_that_the_script_adds_to_the_validation_loss_is_noticed(data, condition, is_plain):
    term = f"if {condition}:\n    loss = loss + 0.1 * logits.square().mean()"
    with edited(before_return("train.py", "next_token_loss", term)):
        notices = run("train", *TINY, "--data", data, "--max_iters", 1).stderr
    assert ("train.py changes the loss in evaluation too" in notices) is not is_plain
    assert json.loads(Path("out/config.json").read_text())["about"]["has_plain_loss"] is is_plain
