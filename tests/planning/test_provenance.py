"""`--config RUN/config.json` repeats a run, or says why it cannot. A tune in place can be repeated too."""

import shutil
from pathlib import Path

import pytest
from support import assert_same_run, call, prose, refused, run, train, write

from gptkiln.training.run import Run

TUNE = ["--device", "cpu", "--max_iters", 4, "--batch_size", 2, "--log_interval", 1, "--sample_tokens", 0]
REPEAT = ["--config", "out/config.json", "--out_dir", "again"]


def test_a_tune_is_repeated_only_from_the_weights_that_it_began_with(data, trained):
    shutil.copytree(trained, "base")
    run("train", *TUNE, "--data", data, "--init_from", "base")
    run("train", *REPEAT)
    assert_same_run("again", "out")
    run("train", *TUNE, "--data", data, "--init_from", "base", "--out_dir", "base")
    for config in ("out/config.json", "base/config.json"):
        assert "no longer has the weights" in refused("train", "--config", config, "--out_dir", "again")
    run("train", *REPEAT, "--init_from", next(Path("base/previous").iterdir()))
    assert_same_run("again", "out")


@pytest.mark.parametrize("change", [["--max_iters", 9], ["--weight_decay", 0.5], ["--log_interval", 2], []])
def test_a_run_whose_training_was_changed_on_resuming_is_not_repeated_unasked(data, change):
    train(data, "first", "--max_iters", 6, "--save_interval", 3, "--keep_checkpoints", 2)
    run("train", "--resume_from_checkpoint", "first/checkpoints/step_00000003.pt", "--out_dir", "out", *change)
    run("train", "--resume")
    if change and change[0] != "--log_interval":
        assert f"give {change[0]} as well" in refused("train", *REPEAT)
        run("train", *REPEAT, *change)
    else:
        run("train", *REPEAT, "--log_interval", 1)
        assert_same_run("again", "first")


def test_a_run_is_not_repeated_unasked_on_data_that_was_prepared_from_other_text():
    run("prepare", write("a.txt", prose(200)))
    train("a", "out", "--max_iters", 2)
    run("prepare", write("a.txt", prose(200, seed=1)))
    assert "name it with --data" in refused("train", *REPEAT)
    run("train", *REPEAT, "--data", "a")


@pytest.mark.parametrize("model", ["out", "out/ckpt.pt"])
def test_a_tune_in_place_that_dies_before_its_first_save_can_be_sampled_and_repeated(data, trained, model, monkeypatch):
    def die(run):
        raise KeyboardInterrupt

    shutil.copytree(trained, "out")
    line, writing = [*TUNE, "--data", data, "--init_from", model], ["--seed", 1, "--max_new_tokens", 9]
    run("train", *line, "--out_dir", "unbroken")
    with monkeypatch.context() as patched:
        patched.setattr(Run, "save", die)
        for _ in range(2):
            assert call("train", *line).returncode == 130 and not Path("out/ckpt.pt").exists()
    assert run("sample", *writing).stdout == run("sample", *writing, "--model", trained).stdout
    run("train", *line)
    assert_same_run("out", "unbroken")
