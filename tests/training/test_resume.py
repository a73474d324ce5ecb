"""A run is never lost: with real processes, signals and limits."""

import json
import os
import resource
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from forked import Forked, fork
from support import (
    TINY,
    assert_same_run,
    call,
    losses,
    message_of,
    prose,
    refused,
    rows,
    run,
    stored,
    train,
    wait_for,
    write,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train as script
from benchmarks import kill_drill
from benchmarks.harness import free_port

LONG = [*TINY, "--max_iters", "120", "--dropout", "0.2", "--eval_interval", "30"]
ENDLESS = [*TINY, "--max_iters", "1000000", "--log_interval", "20"]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run("train", *LONG, "--data", data, "--out_dir", out)
    return out


def board_steps(out):
    return [event.step for event in EventAccumulator(f"{out}/logs").Reload().Scalars("train_loss")]


def stop_at(step, monkeypatch, *arguments):
    real = script.update

    def update(state, batch):
        if state.progress.step == step:
            signal.raise_signal(signal.SIGTERM)
        return real(state, batch)

    with monkeypatch.context() as patch:
        patch.setattr(script, "update", update)
        assert call("train", *arguments).returncode == 75


def resume_with_no_setting_changed(*line):
    words = "changed from the saved run"
    assert words in run("train", *line, "--grad_clip", 2, "--dry_run").stderr
    assert words not in run("train", *line).stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_saves_and_the_printed_command_continues_exactly(data, unbroken, sent):
    with Forked("train", *LONG, "--data", data, "--out_dir", "my run") as process:
        wait_for(lambda: len(rows("my run")) > 3)
        process.send_signal(sent)
        notices = process.communicate()[1]
    assert process.returncode == 75 and notices.endswith("python train.py --out_dir 'my run' --resume\n")
    assert stored("my run/latest.pt")["figures"]["step"] == rows("my run")[-1]["step"] < 120
    resume_with_no_setting_changed("--out_dir", "my run", "--resume")
    assert_same_run("my run", unbroken)
    assert board_steps("my run") == list(range(1, 121))


@pytest.mark.parametrize(
    "more",
    [
        ["--preset", "blockwise", "--optimizer", "lion"],
        ["--preset", "gpt2"],
        ["--dtype", "float16"],
        ["--dtype", "bfloat16"],
    ],
)
def test_every_recipe_resumes_exactly_from_an_unchanged_command(data, more, monkeypatch):
    line = [
        *TINY,
        "--data",
        data,
        *shlex.split("--max_iters 9 --dropout 0.2 --gradient_accumulation_steps 2 --learning_rate 1e-3"),
        *more,
        "--resume",
        "auto",
    ]
    run("train", *line, "--out_dir", "whole")
    stop_at(4, monkeypatch, *line)
    resume_with_no_setting_changed(*line)
    assert_same_run("out", "whole")


def test_a_second_ctrl_c_exits_at_once(data):
    slow = [*ENDLESS, "--gradient_accumulation_steps", "10000", "--data", data]
    with Forked("train", *slow) as process:
        next(line for line in process.stderr if line.startswith("training on"))
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if "Ctrl-C again" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert not Path("out/latest.pt").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_is_killed_at_random_moments_resumes_exactly(data, ranks):
    assert "bit-identical" in kill_drill.drill(partial(Forked, "train", ranks=ranks), data, kills=4 // ranks)


def test_resuming_removes_what_a_crash_left_after_the_checkpoint(data, unbroken, monkeypatch):
    stop_at(60, monkeypatch, *LONG, "--data", data)
    shutil.copy("out/latest.pt", "at60.pt")
    stop_at(95, monkeypatch, "--resume")
    shutil.copy("at60.pt", "out/latest.pt")  # as if the logs and ckpt.pt had got ahead
    with open("out/training_log.csv", "a") as log:
        log.write("9")
    torn = write("out/latest.pt.gptkiln-partial", "torn")
    stop_at(61, monkeypatch, "--resume")
    assert stored("out/ckpt.pt")["figures"]["step"] == 60 and not Path("out/samples/000090.txt").exists()
    run("train", "--resume")
    assert_same_run("out", unbroken)
    assert board_steps("out") == list(range(1, 121)) and not torn.exists()


def test_a_checkpoint_is_on_the_disk_before_it_replaces_the_last(data, monkeypatch):
    events, sync, replace = [], os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: (events.append(os.fstat(descriptor).st_ino), sync(descriptor)))
    monkeypatch.setattr(Path, "replace", lambda path, target: (events.append(target.name), replace(path, target)))
    train(data, "out", "--max_iters", 1)
    at = events.index("latest.pt")
    assert events[at - 1 : at + 2] == [os.stat("out/latest.pt").st_ino, "latest.pt", os.stat("out").st_ino]
    assert os.stat("out/training_log.csv").st_ino in events[:at]


def test_a_full_disk_is_named_and_the_last_checkpoint_is_intact(data):
    train(data, "out", "--max_iters", 2)
    before = Path("out/latest.pt").read_bytes()
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
    result = fork("train", "--resume", "--max_iters", 4, before=limit)
    assert "latest.pt: File too large" in message_of(result)
    assert Path("out/latest.pt").read_bytes() == before and not [*Path("out").glob("*partial")]


def test_training_again_moves_the_old_run_aside(data):
    train(data, "out", "--max_iters", 2)
    old, notes = Path("out/ckpt.pt").read_bytes(), write("out/notes.txt", "mine")
    notices = train(data, "out", "--max_iters", 3).stderr
    (previous,) = Path("out/previous").iterdir()
    assert str(previous) in notices and (previous / "ckpt.pt").read_bytes() == old and notes.exists()
    assert (len(rows("out")), len(rows(previous))) == (3, 2)


def test_a_second_run_in_a_live_folder_is_refused_and_saves_come_by_time(data):
    by_time = shlex.split("--save_minutes 0.002 --eval_interval 1e6 --save_interval 1e6")
    with Forked("train", *ENDLESS, "--data", data, *by_time):
        wait_for(Path("out/latest.pt").exists)
        assert "another train.py" in refused("train", *TINY, "--data", data)
        assert "another train.py" in refused("train", "--resume")


def test_max_minutes_stops_and_saves(data):
    assert call("train", *ENDLESS, "--data", data, "--max_minutes", 0.08).returncode == 75
    assert stored("out/latest.pt")["figures"]["step"] >= 1


def test_a_run_whose_data_was_replaced_gives_the_command_that_brings_it_back(monkeypatch):
    run("prepare", write("book.txt", prose(300)), "--vocab_size", 300, "--val_fraction", 0.2)
    run("train", *TINY, "--max_iters", 6, "--out_dir", "whole")
    stop_at(3, monkeypatch, *TINY, "--max_iters", 6)
    run("prepare", "book.txt", "--tokenizer", "char")
    words = shlex.split(refused("train", "--resume").partition("python prepare.py")[2])
    run("prepare", *words)
    run("train", "--resume", "--data", words[-1])
    assert_same_run("out", "whole")


def test_resuming_refuses_a_new_shape_and_reports_other_changes(data):
    assert "--resume auto" in refused("train", "--resume")
    train(data, "out", "--max_iters", 4, "--warmup_iters", 2, "--resume", "auto")
    assert "finished at step 4" in run("train", "--resume").stderr
    assert "--n_embed is 32, but the saved run has 16" in refused("train", "--resume", "--n_embed", 32)
    assert "optimizer is muon" in refused("train", "--resume", "--optimizer", "adamw")
    run("prepare", write("b.txt", prose(300, seed=1)), "--tokenizer", "char")
    assert "another tokenizer" in refused("train", "--resume", "--data", "b", "--max_iters", 8)
    assert "--init_from" in refused("train", "--resume_from_checkpoint", "out/ckpt.pt")
    notices = run("train", "--init_from", "resume", "--max_iters", 8, "--grad_clip", 0.5).stderr
    assert "max_iters 4 -> 8, grad_clip 1.0 -> 0.5, lr_decay_iters 4 -> 8\n" in notices
    assert [step for step, _ in losses("out")] == list(range(1, 9))


def test_a_run_resumes_with_another_micro_batch_after_a_move_from_another_device(data, monkeypatch):
    shutil.copytree(data, "here/tokens")
    line = [*TINY, "--data", "here/tokens", "--max_iters", 9]
    run("train", *line, "--out_dir", "whole")
    stop_at(4, monkeypatch, *line, "--out_dir", "here/out")
    Path("here").rename("there")
    content = stored("there/out/latest.pt")
    content["training"]["settings"]["device"] = "cuda:77"
    torch.save(content, "there/out/latest.pt")
    assert "cuda:77, which is not here" in run("train", "--out_dir", "there/out", "--resume", "--batch_size", 1).stderr
    assert dict(losses("there/out")) == pytest.approx(dict(losses("whole")), rel=1e-4)
    assert rows("there/out")[-1]["val_loss"] == pytest.approx(rows("whole")[-1]["val_loss"], rel=1e-4)


def test_going_back_to_a_numbered_checkpoint_keeps_the_later_run(data):
    train(data, "out", "--max_iters", 6, "--save_interval", 2, "--keep_checkpoints", 9, "--dropout", 0.1)
    run("train", "--resume_from_checkpoint", "out/checkpoints/step_00000002.pt")
    assert_same_run("out", next(Path("out/previous").iterdir()))


def test_two_ranks_equal_one_stop_on_a_signal_and_resume_on_one(data):
    line = [
        *TINY,
        "--data",
        data,
        *shlex.split("--max_iters 100 --target_batch 8 --batch_size 2 --eval_interval 4 --optimizer adamw"),
    ]
    run("train", *line, "--out_dir", "one")
    with Forked("train", *line, ranks=2) as launcher:
        wait_for(lambda: len(rows("out")) >= 8)
        psutil.Process(launcher.pid).children()[-1].send_signal(signal.SIGUSR1)  # one rank is enough
        notices = launcher.communicate()[1]
    assert notices.count("torchrun --nproc_per_node=2 train.py --out_dir out --resume") == 1, notices
    assert json.loads(Path("out/config.json").read_text())["gradient_accumulation_steps"] == 2
    with Forked("train", "--resume", ranks=2) as launcher:
        done = len(rows("out"))
        wait_for(lambda: len(rows("out")) > done)
        launcher.terminate()
        assert "stopped and saved" in launcher.communicate()[1]
    run("train", "--resume")
    for column in ("loss", "val_loss"):
        assert [row.get(column, 0) for row in rows("out")] == pytest.approx(
            [row.get(column, 0) for row in rows("one")], rel=1e-3
        )


COUNT_SYNCS = """
import sys, math, train
from gptkiln.device import runtime
from model import GPT
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
wrap, forward, syncs, calls = runtime.Runtime.wrap, GPT.forward, [], iter(range(99))
def counted(rt, model):
    wrapped = wrap(rt, model)
    wrapped.register_comm_hook(None, lambda group, bucket: (syncs.append(1), allreduce_hook(group, bucket))[1])
    def spoiled(model, *a, **k):
        logits, loss = forward(model, *a, **k)
        return logits, loss * math.nan if model.training and rt.ranks.rank and next(calls) == 4 else loss
    GPT.forward = spoiled
    return wrapped
runtime.Runtime.wrap = counted
train.main(sys.argv[1:])
print("syncs", len(syncs))
"""


def test_two_nodes_sync_once_an_update_and_skip_one_ranks_bad_gradient_alike(data):
    launch = ["--nnodes=2", f"--master_port={free_port()}"]
    job = [write("job.py", COUNT_SYNCS), *TINY, "--data", data, "--max_iters", 5, "--gradient_accumulation_steps", 3]
    with (
        Forked(*job, launch=[*launch, "--node_rank=0"]) as first,
        Forked(*job, launch=[*launch, "--node_rank=1"]) as second,
    ):
        outputs = [node.communicate(timeout=200) for node in (first, second)]
    assert all(out.endswith("syncs 5\n") for out, _ in outputs), outputs
    assert ["step" in notices for _, notices in outputs] == [True, False]
    assert stored("out/latest.pt")["training"]["optimizer"]["embed.weight.count"] == 4
    assert rows("out")[-1]["tokens"] == 5 * 2 * 3 * 4 * 16


@pytest.mark.parametrize("case", ["budget", "fine-tune", "branch", "auto batch"])
def test_an_unchanged_command_goes_on_from_its_own_last_save(data, trained, case, monkeypatch):
    line = {
        "budget": [*TINY, "--preset", "shakespeare-cpu", "--head_start", False, "--train_tokens", 400],
        "fine-tune": ["--device", "cpu", "--preset", "cpu", "--init_from", trained, "--max_iters", 6],
        "branch": ["--resume_from_checkpoint", trained, "--max_iters", 126],
        "auto batch": [*TINY, "--batch_size", "auto", "--max_iters", 6],
    }[case] + ["--data", data, "--out_dir", "out", "--resume", "auto"]
    stop_at(step := 123 if case == "branch" else 3, monkeypatch, *line)
    assert f"resuming after step {step} " in run("train", *line).stderr
    assert not Path("out/previous").exists()


def test_a_micro_batch_given_on_resuming_replaces_auto(data):
    train(data, "out", "--max_iters", 1, "--target_batch", 8, "--batch_size", "auto")
    run("train", "--resume", "--max_iters", 2, "--batch_size", 2)
    assert json.loads(Path("out/config.json").read_text())["gradient_accumulation_steps"] == 4
    assert "init_from is None" in refused("train", "--resume", "auto", "--init_from", "other")


def test_files_that_are_not_a_runs_are_never_moved(data):
    mine = write("out/config.json", "{}")
    assert "is not a run's" in refused("train", *TINY, "--data", data)
    assert mine.exists()


@pytest.mark.parametrize("saved_as", ["semicolons", "quotes", "notes"])
def test_a_log_that_a_spreadsheet_saved_is_kept_on_resuming(data, saved_as):
    train(data, "out", "--max_iters", 3)
    before, text = losses("out"), Path("out/training_log.csv").read_text()
    text = {
        "semicolons": "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "quotes": '"' + text.strip().replace(",", '","').replace("\n", '"\n"') + '"',
        "notes": text + "my notes\n",
    }[saved_as]
    write("out/training_log.csv", text)
    run("train", "--resume", "--max_iters", 4)
    assert losses("out")[:3] == before
    assert [path.read_text() for path in Path("out").glob("training_log_*.csv")] == [text] * (saved_as == "notes")


def test_data_that_changed_anywhere_is_refused_and_a_copy_is_not():
    ids = np.random.default_rng(0).integers(1, 50, 5_000_000, dtype=np.uint16)
    ids.tofile("a.bin")
    train("a.bin", "out", "--max_iters", 1, "--token_dtype", "uint16", "--tokenizer", "none", "--vocab_size", 50)
    run("train", "--resume", "--max_iters", 2, "--data", shutil.copy("a.bin", "b.bin"))
    ids[50_000] = 0  # between two of the pieces that the quick fingerprint reads
    ids.tofile("b.bin")
    assert "not the data" in refused("train", "--resume", "--max_iters", 3)


def test_on_other_validation_windows_the_best_loss_is_measured_again(data, monkeypatch):
    line = [*TINY, "--data", data, "--max_iters", 12, "--eval_interval", 4]
    run("train", *line, "--eval_sequences", 50, "--out_dir", "wide")
    stop_at(6, monkeypatch, *line, "--eval_sequences", 1)
    stop_at(7, monkeypatch, "--resume", "--eval_sequences", 50)
    assert stored("out/latest.pt")["training"]["progress"]["best_val_loss"] == rows("wide")[3]["val_loss"]
    run("train", "--resume")
    assert_same_run("out", "wide")


def test_a_checkpoint_of_the_users_own_is_moved_aside_with_its_run(data):
    train(data, "out", "--max_iters", 1)
    write("out/average.pt", "mine")
    train(data, "out", "--max_iters", 1)
    assert [path.read_text() for path in Path("out").glob("previous/*/average.pt")] == ["mine"]
