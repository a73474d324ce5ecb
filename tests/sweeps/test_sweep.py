import csv
import itertools
import json
import shlex
import shutil
import signal
import statistics
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from chat_support import turns, write_chats
from forked import Forked
from support import TINY, assert_same_run, call, prose, refused, rows, run, wait_for, write

import plot
import sweep
from gptkiln.common import flags, project
from gptkiln.device import runtime
from gptkiln.sweeps import comparison, runner, trials
from gptkiln.sweeps.results import COLUMNS, COSTS, folder_name, read_csv, write_csv


def results(folder="s"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_sweep_ranks_its_settings_survives_divergence_and_repeats_no_run(data, in_this_process):
    line = [*TINY, "--data", data, "--max_iters", 12, "--out_dir", "s", "--vary", "learning_rate=1e-4,2e-3,9e18"]
    table = run("sweep", *line).stdout.splitlines()
    assert [row.split()[0] for row in table[1:4]] == ["2e-3", "1e-4", "9e18"] and "1 diverged" in table[3]
    assert (
        " ".join(results()[0])
        == "learning_rate seed val_loss bits_per_byte seconds status parameters tokens flops min_lr"
    )
    assert [row["status"] for row in results()] == ["finished", "finished", "diverged"]
    last = rows("s/learning_rate=2e-3,seed=1337")[-1]
    assert [float(results()[1][name]) for name in ("val_loss", "bits_per_byte")] == [
        last["val_loss"],
        last["bits_per_byte"],
    ]

    assert "3 runs, of which 3 have ended" in run("sweep", *line).stderr
    assert "other flags" in refused("sweep", *line, "--dropout", 0.1)
    assert plot.draw_sweep(Path("s"), "steps").axes[1].lines[0].get_xdata() == [last["val_loss"]]
    assert Path(run("plot", "s").stdout.strip()).stat().st_size
    with open("s/code/model.py", "a") as file:
        file.write("# edited\n")
    assert "the scripts have changed" in refused("sweep", *line)


def test_after_a_kill_a_sweep_waits_for_its_live_run_and_after_a_stop_it_resumes(data):
    line = [*TINY, "--data", data, "--max_iters", 120, "--dropout", 0.1]
    grid, first, second = (
        [*line, "--vary", "n_embed=16,32", "--out_dir", "s"],
        "s/n_embed=16,seed=1337",
        "s/n_embed=32,seed=1337",
    )
    with Forked("sweep", *grid) as process:
        wait_for(lambda: rows(first))
        (orphan,) = psutil.Process(process.pid).children()
        process.kill()
        orphan.suspend()
    try:
        with Forked("sweep", *grid) as process:
            wait_for(lambda: rows(second))
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 75 and results()[1]["status"] == "stopped"
    finally:
        orphan.resume()
    run("sweep", *grid)
    assert Path(first, "output.txt").read_text().count("parameters") == 1
    assert "resuming after step" in Path(second, "output.txt").read_text()
    run("train", *line, "--n_embed", 32)
    assert_same_run(second, "out")


def test_a_dry_run_prints_commands_whose_results_the_sweep_then_collects(data):
    line = [*TINY, "--data", data, "--max_iters", 2, "--out_dir", "my s", "--seeds", 2, "--seed", 5]
    line += ["--vary", "preset=none,gpt2+cpu", "--vary", "batch-size=2,4", "--target_batch", 4]
    commands = [shlex.split(command) for command in run("sweep", *line, "--dry_run").stdout.splitlines()]
    assert len(commands) == 8 and not any(Path().iterdir())
    for command in commands:
        assert command[:2] == ["python", "train.py"]
        run("train", *command[2:])
    assert "of which 8 have ended" in run("sweep", *line).stderr
    configs = [json.loads(path.read_text()) for path in Path("my s").glob("*/config.json")]
    assert len({(c["optimizer"], c["batch_size"], c["seed"]) for c in configs}) == 8
    assert {c["seed"] for c in configs} == {5, 6} and {c["eval_sequences"] for c in configs} == {4}


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ("n_head=2,3", "with n_head=3: --n_embed 16 is not divisible"),
        ("learning_rat=1", "did you mean learning_rate"),
        ("dropout=0.1,x", "a number"),
        ("dropout=0.1,0.10", "twice"),
        ("dropout", "no values"),
        ("seed=1,2", "--seeds"),
        ("preset=cpu,gtp2", "no preset"),
    ],
)
def test_a_mistake_in_any_combination_is_found_before_the_first_run(data, vary, words):
    assert words in refused("sweep", *TINY, "--data", data, "--vary", vary, "--out_dir", "s")
    assert not Path("s").exists()


def test_a_run_that_fails_is_named_and_the_others_go_on(data, in_this_process):
    Path("s/n_embed=16,seed=1337/logs").mkdir(parents=True)
    result = call(
        "sweep", *TINY, "--data", data, "--max_iters", 1, "--vary", "n_embed=16,32", "--out_dir", "s", "--jobs", 2
    )
    assert result.returncode == 1 and "n_embed=16,seed=1337/output.txt says why" in result.stderr
    assert [row["status"] for row in results()] == ["failed", "finished"]


def test_each_gpu_gets_one_run_at_a_time(monkeypatch):
    monkeypatch.setattr(runtime, "best_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    Path("train.py").write_text(
        "import os, pathlib, time\n"
        "gpu = pathlib.Path(os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "gpu.mkdir(); time.sleep(0.2); gpu.rmdir(); print(gpu)\n"
    )
    runs = [trials.Trial({}, {}, Path(f"run{number}")) for number in range(5)]
    runner.run_trials(runs, Path("train.py"), runner.worker_environments(None, None))
    assert {(trial.folder / "output.txt").read_text() for trial in runs} == {"3\n", "5\n"}


def test_the_table_tells_noise_from_a_difference_and_names_the_grids_edge():
    def report(losses):
        return comparison.report(
            [
                dict(rate=rate, seed=seed, val_loss=loss, bits_per_byte=None, seconds=1, status="finished")
                for rate, by_seed in losses.items()
                for seed, loss in enumerate(by_seed)
            ]
        )

    # The gaps to the best have a standard deviation of 0.1, so by a table of Student's t one of up to 0.248 is noise.
    lines = report({"1": [3.05, 3.25, 3.45], "2": [3.04, 3.24, 3.44], "4": [2.9, 3.0, 3.1]}).splitlines()
    assert "+0.2500 (+0.0017 to +0.4983)" in lines[3]
    assert "noise" not in report({"1": [3.022, 3.124, 3.226], "2": [3.0, 3.1, 3.2]})
    assert "3.0000 ± 0.1000" in lines[1] and ["noise" in line for line in lines[1:4]] == [False, True, False]
    assert lines[-1] == "The best rate, 4, is at the edge of the grid; try a higher one too."
    assert "edge" not in report({"1": [3], "2": [2], "4": [3]}) and "edge" not in report({"0": [2], "1": [3]})


def test_a_value_that_looks_like_a_formula_stays_text():
    row = dict(name="=1+1", rate="-1e-3", seed=1, val_loss=1.0, bits_per_byte=None, seconds=1, status="finished")
    write_csv(Path("results.csv"), [row])
    assert (results(".")[0]["name"], results(".")[0]["rate"]) == ("'=1+1", "-1e-3")
    assert "/" not in folder_name({"data": "../a"}, 1) != folder_name({"data": ".._a"}, 1)


def test_config_files_that_name_their_own_data_keep_it(data):
    for name in "ab":
        Path(f"{name}.toml").write_text(f"data = '{shutil.copytree(data, name)}'")
    commands = run("sweep", *TINY, "--vary", "config=a.toml,b.toml", "--out_dir", "s", "--dry_run").stdout.splitlines()
    assert all(f"--data={Path(name).resolve()} " in command for name, command in zip("ab", commands, strict=True))


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs a sweep's trials with no new process, which saves seconds for each."""

    def start(trial, script, environment):
        status = call("train", *trial.arguments).returncode
        return SimpleNamespace(poll=lambda: status)

    monkeypatch.setattr(runner, "start", start)


def test_runs_with_other_contexts_are_scored_on_the_same_targets(data, in_this_process):
    printed = run(
        "sweep", *TINY, "--data", data, "--max_iters", 3, "--vary", "block_size=8,32", "--out_dir", "s"
    ).stdout
    assert "scored on the whole validation split" in printed
    for row in results():
        model = f"s/block_size={row['block_size']},seed=1337"
        scored = json.loads(run("eval", "--model", model, "--data", data, "--json").stdout)
        assert float(row["val_loss"]) == pytest.approx(scored["loss"], rel=1e-6)


def test_contexts_that_hold_other_conversations_whole_are_refused(in_this_process):
    chats = [turns(f"Q{number}", "Yes." * (1 + 9 * (number % 2))) for number in range(100)]
    run("prepare", write_chats("chats.jsonl", chats), "--tokenizer", "char")
    line = [*TINY, "--max_iters", 1, "--out_dir", "s", "--vary"]
    assert "raise the smaller --block_size" in refused("sweep", *line, "block_size=32,128") and not Path("s").exists()
    run("sweep", *line, "block_size=96,128")
    assert [row["status"] for row in results()] == ["finished"] * 2


def test_a_sweep_does_not_go_on_with_data_that_was_prepared_again(in_this_process):
    line = [*TINY, "--max_iters", 1, "--out_dir", "s", "--vary"]
    run("prepare", write("a.txt", prose(100)), "--tokenizer", "char")
    run("sweep", *line, "n_embed=16")
    run("prepare", write("a.txt", prose(100, seed=1)), "--tokenizer", "char")
    assert "prepared again" in refused("sweep", *line, "n_embed=16,32") and len(results()) == 1


def test_other_tokenizers_are_ranked_by_bits_per_byte_and_other_text_is_refused(data, in_this_process):
    run("prepare", data.parent / "text.txt", "--tokenizer", "char", "--out", "chars")
    run("prepare", write("other.txt", prose(100, seed=1)), "--tokenizer", data, "--out", "other")
    line = [*TINY, "--max_iters", 3, "--out_dir", "s", "--vary"]
    assert "validation text differs" in refused("sweep", *line, f"data={data},other")
    table = run("sweep", *line, f"mix=chars=1,{data}=1").stdout
    chars, words = ({name: float(row[name]) for name in ("val_loss", "bits_per_byte")} for row in results())
    assert chars["val_loss"] < words["val_loss"] and chars["bits_per_byte"] > words["bits_per_byte"]
    assert table.splitlines()[1].startswith(str(data)) and "Ranked by bits_per_byte" in table


def test_a_scaling_study_shows_what_else_differs_and_its_costs_and_draws_them(data, in_this_process):
    line = [*TINY, "--data", data, "--train_flops", 6e7, "--seeds", 2, "--out_dir", "s"]
    table = run("sweep", *line, "--vary", "mlp=gelu,swiglu", "--vary", "n_embed=16,32").stdout
    for row in results():
        assert f"max_iters={row['max_iters']} " in table and int(row["tokens"]) == 64 * int(row["max_iters"])
        assert 4.5e7 < float(row["flops"]) <= 6e7
    assert len({row["max_iters"] for row in results()}) > 1
    axes = plot.draw_folder(["s"], "parameters").axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["mlp=gelu", "mlp=swiglu"]
    gelu = [row for row in results() if row["mlp"] == "gelu"]
    assert list(axes.lines[0].get_xdata()) == sorted({float(row["parameters"]) for row in gelu})
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {float(row["val_loss"]) for row in gelu}
    run("plot", "s", "--x", "tokens", "--out", "scaling.pdf")
    assert Path("scaling.pdf").read_bytes().startswith(b"%PDF")


def test_the_seeds_of_a_timed_sweep_share_one_plan_however_the_timings_vary(data, in_this_process, monkeypatch):
    timings = itertools.cycle([0.02, 0.002, 0.005])
    monkeypatch.setattr("gptkiln.training.graphs.step_seconds", lambda *_: next(timings))
    monkeypatch.setattr("gptkiln.training.clock.Clock.steps_left", lambda *_: None)
    monkeypatch.setattr("gptkiln.training.state.State.last_step", 1)  # only the plans matter
    line = ["--device", "cpu", "--data", data, "--train_minutes", 0.1, "--eval_iters", 1, "--sample_tokens", 0]
    run("sweep", *line, "--vary", "beta1=0.8,0.9", "--seeds", 2, "--out_dir", "s")
    assert len(results()) == 4 and {*results()[0]} <= {
        "beta1",
        "lr_decay_iters",
        *COLUMNS,
        *COSTS,
    }


def test_no_code_in_a_sweeps_folder_is_ever_run(data):
    line = [*TINY, "--data", data, "--max_iters", 1, "--out_dir", "s", "--vary"]
    project.write_copy(Path("s/code"))
    write("s/code/selectors.py", "open('planted', 'w')")
    record = trials.read_sweep_state(
        Path("new"), flags.parse([*map(str, line[:-3])], "", *sweep.FLAG_CLASSES), ["n_embed"]
    )
    write("s/sweep.json", json.dumps(record))
    run("sweep", *line, "n_embed=16")
    assert results()[0]["status"] == "finished" and not Path("planted").exists()


def test_a_run_that_dies_of_a_signal_has_failed_and_its_output_says_why():
    write("train.py", "import os; os.kill(os.getpid(), 9)")
    assert runner.run_trials([trials.Trial({}, {}, Path("a"))], Path("train.py"), [{}]) == {Path("a"): "failed"}
    assert "signal 9" in Path("a/output.txt").read_text()


def test_a_sweep_does_not_go_on_from_a_base_that_was_trained_further(data, trained, in_this_process):
    shutil.copytree(trained, "base")
    line = ["--device", "cpu", "--data", data, "--init_from", "base", "--max_iters", 2, "--batch_size", 2]
    run("sweep", *line, "--out_dir", "s", "--vary", "learning_rate=1e-4")
    run("sweep", *line, "--out_dir", "s", "--vary", "learning_rate=1e-4,2e-4")
    run("train", *line, "--out_dir", "base")
    assert "base has changed" in refused("sweep", *line, "--out_dir", "s", "--vary", "learning_rate=1e-4,2e-4,3e-4")
    assert len(list(Path("s").glob("*/ckpt.pt"))) == 2


def test_runs_that_maximize_a_score_are_ranked_by_it_and_every_score_is_shown():
    def row(rate, score, other):
        figures = dict(val_loss=-score, bits_per_byte=None, seconds=1, status="finished")
        return dict(val_weight=rate, seed=1) | figures | dict(val_mine=score, val_math=other)

    write_csv(Path("results.csv"), [row("1", 0.25, 0.5), row("2", 0.75, 0.125)])
    header, first, second, _, note, *_ = comparison.report(read_csv(Path("results.csv"))).splitlines()
    assert header.split() == ["val_weight", "val_mine", "val_math", "seconds", "seeds"]
    assert first.split() == ["2", "0.7500", "0.1250", "1", "1", "best"]
    assert second.split()[:3] == ["1", "0.2500", "0.5000"]
    assert note.startswith("Ranked by val_mine.")


def test_a_sweep_does_not_rank_students_whose_teacher_changed_between_them(data, trained, in_this_process):
    shutil.copytree(trained, "large")
    line = [*TINY, "--data", data, "--max_iters", 1, "--teacher", "large", "--out_dir", "s", "--vary"]
    run("sweep", *line, "beta1=0.8")
    run("train", *TINY, "--data", data, "--max_iters", 1, "--out_dir", "large")
    assert "--teacher changed during the sweep" in refused("sweep", *line, "beta1=0.8,0.9")


def test_arms_are_measured_against_the_baseline_and_not_the_best(data, in_this_process):
    line = [*TINY, "--data", data, "--max_iters", 6, "--seeds", 2, "--out_dir", "s", "--learning_rate", 5e-4]
    arms = ["--arm", "--learning_rate 4e-3", "--arm", "--learning_rate=1e-5"]
    table = {row.split("  ")[0]: row for row in run("sweep", *line, *arms).stdout.splitlines()}
    means = {
        x: statistics.mean(float(row["val_loss"]) for row in results() if row["arm"].lstrip("'") == x)
        for x in [*table][1:4]
    }
    assert [*means] == ["--learning_rate 4e-3", "baseline", "--learning_rate=1e-5"] and "(" not in table["baseline"]
    assert all(f"{means[arm] - means['baseline']:+.4f} (" in table[arm] for arm in arms[1::2])
    run("plot", "s")
    for arm, words in {"--seed 3": "cannot change seed", "--dropot 1": "--dropout", "": "same as the baseline"}.items():
        assert words in refused("sweep", *line, "--arm", arm)
