"""What a short run spends its time on, and what it says meanwhile."""

import re
import time
from pathlib import Path

from support import TINY, rows, run, train

from config import TrainingConfig
from gptkiln.common import messages
from gptkiln.training import display, evaluation, metrics
from gptkiln.training.clock import DISK_BYTES_PER_SECOND, Clock


def test_by_default_the_one_sample_of_a_short_run_is_shown_with_the_time_and_the_next_command(data):
    line = [*TINY, "--sample_tokens", "None", "--data", data, "--max_iters", 8, "--out_dir", "my run"]
    notices = run("train", *line).stderr
    (sample,) = Path("my run/samples").iterdir()
    assert sample.stem == "000008" and re.search(r"a sample from the last step:\n  \| ", notices)
    assert re.search(r"done in \d\d:\d\d\. Next: python sample.py --model 'my run'\n$", notices)


def test_a_sample_cannot_steer_the_terminal(data, monkeypatch):
    monkeypatch.setattr(evaluation, "sample", lambda state: "one\x1b[2J\rtwo")
    notices = train(data, "out", "--max_iters", 1).stderr
    assert "two" in notices and not {"\x1b", "\r"} & set(notices)


def test_a_step_is_validated_once_and_a_very_short_run_only_at_its_ends(data, monkeypatch):
    steps, real = [], evaluation.split_loss
    monkeypatch.setattr(evaluation, "split_loss", lambda s, *more: (steps.append(s.progress.step), real(s, *more))[1])
    train(data, "out", "--max_iters", 8)
    assert steps == [0, 2, 4, 6, 8]
    train(data, "out", "--max_iters", 8, "--eval_iters", 20)
    assert [row["step"] for row in rows("out") if "val_loss" in row] == [8]


def test_a_slow_evaluation_and_slow_steps_are_not_silent(data, monkeypatch):
    real = metrics.validation
    monkeypatch.setattr(messages, "SLOW_SECONDS", 0)
    monkeypatch.setattr(display, "QUIET_SECONDS", 0)
    monkeypatch.setattr(metrics, "validation", lambda state: (time.sleep(0.3), real(state))[1])
    notices = train(data, "out", "--max_iters", 3, "--log_interval", 10, "--eval_interval", 10).stderr
    assert "evaluating..." in notices and re.search(r"step 2/3: \d\d:\d\d left", notices)


def test_the_time_left_includes_the_evaluations_and_saves_to_come():
    clock = Clock(TrainingConfig(eval_interval=100), 0, 9 * DISK_BYTES_PER_SECOND, None, 0)
    clock.evaluation_times.append(7)
    clock.save_times.append(3)  # faster than the 9 seconds that its size suggested
    assert [clock.seconds_to_finish(step, 250, 1.0) for step in (50, 200, 250)] == [230, 60, 0]
