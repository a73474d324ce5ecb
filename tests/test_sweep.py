import csv
import json
import shlex
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from support import TINY, assert_same_run, call, command_line, refused, rows, run, running, wait_for

import comparison
import plot
import runtime
import sweep


def results(folder="s"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_sweep_ranks_its_settings_survives_divergence_and_repeats_no_run(data):
    line = [*TINY, "--data", data, "--max_iters", 12, "--out_dir", "s", "--vary", "learning_rate=1e-4,2e-3,9e18"]
    table = run("sweep", *line).stdout.splitlines()
    assert [row.split()[0] for row in table[1:4]] == ["2e-3", "1e-4", "9e18"] and table[3].endswith("1 diverged")
    assert list(results()[0]) == ["learning_rate", "seed", "val_loss", "bits_per_byte", "seconds", "status"]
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
    line = [*TINY, "--data", data, "--max_iters", 300, "--dropout", 0.1]
    grid, first, second = (
        [*line, "--vary", "n_embed=16,32", "--out_dir", "s"],
        "s/n_embed=16,seed=1337",
        "s/n_embed=32,seed=1337",
    )
    with running(command_line("sweep", *grid)) as process:
        wait_for(lambda: rows(first))
        (orphan,) = psutil.Process(process.pid).children()
        process.kill()
        orphan.suspend()
    try:
        with running(command_line("sweep", *grid)) as process:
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


def test_a_run_that_fails_is_named_and_the_others_go_on(data):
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
    trials = [sweep.Trial({}, {}, Path(f"run{number}")) for number in range(5)]
    sweep.run_trials(trials, Path("train.py"), sweep.worker_environments(None, None))
    assert {(trial.folder / "output.txt").read_text() for trial in trials} == {"3\n", "5\n"}


def test_the_table_tells_noise_from_a_difference_and_names_the_grids_edge():
    def report(losses):
        return comparison.report(
            [
                dict(rate=rate, seed=seed, val_loss=loss, bits_per_byte=None, seconds=1, status="finished")
                for rate, by_seed in losses.items()
                for seed, loss in enumerate(by_seed)
            ]
        )

    # Each has a standard deviation of 0.1, so by a table of Student's t a gap of up to 0.227 is noise.
    lines = report({"1": [3.13, 3.23, 3.33], "2": [3.12, 3.22, 3.32], "4": [2.9, 3.0, 3.1]}).splitlines()
    assert "3.0000 ± 0.1000" in lines[1] and ["noise" in line for line in lines[1:4]] == [False, True, False]
    assert lines[-1] == "The best rate, 4, is at the edge of the grid; try a higher one too."
    assert "edge" not in report({"1": [3], "2": [2], "4": [3]}) and "edge" not in report({"0": [2], "1": [3]})


def test_a_value_that_looks_like_a_formula_stays_text():
    row = dict(name="=1+1", rate="-1e-3", seed=1, val_loss=1.0, bits_per_byte=None, seconds=1, status="finished")
    comparison.write_results(Path("results.csv"), [row])
    assert (results(".")[0]["name"], results(".")[0]["rate"]) == ("'=1+1", "-1e-3")
    assert "/" not in comparison.folder_name({"data": "../a"}, 1) != comparison.folder_name({"data": ".._a"}, 1)


def test_config_files_that_name_their_own_data_keep_it(data):
    for name in "ab":
        Path(f"{name}.toml").write_text(f"data = '{shutil.copytree(data, name)}'")
    commands = run("sweep", *TINY, "--vary", "config=a.toml,b.toml", "--out_dir", "s", "--dry_run").stdout.splitlines()
    assert all(f"--data={Path(name).resolve()} " in command for name, command in zip("ab", commands, strict=True))
