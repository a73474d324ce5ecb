import json
import os
import socket
import struct
import time
from pathlib import Path
from unittest import mock

import pytest
from forked import fork
from support import TINY, losses, message_of, rows, run, train, write
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import harness
from gptkiln.sweeps import trials
from gptkiln.training import trackers

MARKUP = "<script>alert(1)</script>\n# **bold** [link](http://example.invalid)\r```\n![i](x)"


@pytest.fixture
def samples_with_markup(monkeypatch):
    monkeypatch.setattr("gptkiln.training.evaluation.sample", lambda state: MARKUP)
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_SECONDS", 120)


def crash_and_resume(data, *more):
    """Logs steps 1 to 4, loses the save of step 4, and resumes from step 2 up to 6."""
    train(data, "out", "--max_iters", 4, "--save_interval", 2, "--keep_checkpoints", 2, "--decay_lr", "False", *more)
    Path("out/checkpoints/step_00000002.pt").replace("out/latest.pt")
    with mock.patch.object(trackers.Guarded, "warn") as warn:
        run("train", "--resume", "--max_iters", 6)
    warn.assert_not_called()


def test_tensorboard_has_the_csvs_numbers_and_shows_samples_as_text(data, samples_with_markup):
    train(data, "out", "--max_iters", 3)
    events = EventAccumulator("out/logs").Reload()
    assert [event.value for event in events.Scalars("train_loss")] == pytest.approx([loss for _, loss in losses("out")])
    assert {"val_loss", "lr", "norm", "tok_per_sec"} <= set(events.Tags()["scalars"])
    page = plugin_util.markdown_to_safe_html(events.Tensors("sample/text_summary")[0].tensor_proto.string_val[0])
    assert "**bold**" in page and not any(tag in page for tag in ("<script", "<a ", "<img", "<h1"))


def test_a_new_metric_gets_a_column_and_a_torn_line_is_no_row():
    log = trackers.Csv(Path("log.csv"), [{"step": 1, "loss": 0.1 + 0.2}])
    log.log({"step": 2, "loss": 1.5, "new": 7.0})
    write("log.csv", Path("log.csv").read_text() + "3,1.2")
    assert trackers.read_log(Path("log.csv")) == [{"step": 1, "loss": 0.1 + 0.2}, {"step": 2, "loss": 1.5, "new": 7.0}]


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KB, with seven bytes before each part of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, held = path.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        held, at = held + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(held)
            held = b""


def test_wandb_gets_the_config_the_metrics_and_escaped_samples_in_one_run(data, samples_with_markup):
    crash_and_resume(data, "--wandb_log", "--wandb_project", "p", "--wandb_run_name", "n")
    files = sorted(Path("out/wandb").glob("offline-run-*/run-*.wandb"))
    assert len({file.name for file in files}) == 1
    records = list(wandb_records(files[-1]))
    (started,) = [record.run for record in records if record.HasField("run")]
    assert (started.project, started.display_name) == ("p", "n")
    assert "n_embed" in {item.key for item in started.config.update}
    history = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["_step"], row.get("loss")) for row in history] == [(0, None), *losses("out")]
    assert {"val_loss", "lr_qk", "norm", "param_norm", "tok_per_sec"} <= history[-1].keys()
    page = next(files[-1].parent.rglob("*.html")).read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page


@pytest.fixture
def mlflow_server(tmp_path):
    with harness.mlflow_server(tmp_path) as uri:
        yield uri


def test_mlflow_continues_one_run_with_each_step_once(data, mlflow_server, samples_with_markup, monkeypatch):
    import mlflow

    client, close = mlflow.MlflowClient(mlflow_server), trackers.Mlflow.close

    def close_after_a_system_sample(self):
        """MLflow drops the interval in which a run ends, and these runs can end in their first."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and not any("system/" in key for key in client.get_run(self.id).data.metrics):
            time.sleep(0.1)
        close(self)

    monkeypatch.setattr(trackers.Mlflow, "close", close_after_a_system_sample)
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")
    crash_and_resume(data, "--mlflow_tracking_uri", mlflow_server, "--mlflow_experiment", "e")
    (found,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    run_id = found.info.run_id
    assert sorted((m.step, m.value) for m in client.get_metric_history(run_id, "loss")) == losses("out")
    assert (found.info.status, found.data.params["n_embed"]) == ("FINISHED", "16")
    assert {"val_loss", "lr", "system/cpu_utilization_percentage"} <= found.data.metrics.keys()
    assert Path(client.download_artifacts(run_id, "generated/6.txt", ".")).read_bytes().decode() == MARKUP


@pytest.mark.parametrize("listening", [False, True], ids=["down", "silent"])
def test_a_server_that_is_down_or_silent_costs_one_warning(data, listening, monkeypatch):
    monkeypatch.setattr(trackers, "CLOSE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # so that the thread ends with the test
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        notices = train(
            data, "out", "--max_iters", 20, "--mlflow_tracking_uri", f"http://127.0.0.1:{server.getsockname()[1]}"
        ).stderr
    assert notices.count("warning: MLflow") == 1 and len(rows("out")) == 20


def test_wandb_without_a_login_is_a_message_before_training(data, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "NETRC"))}
    env |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    env["WANDB_BASE_URL"] = f"http://127.0.0.1:{harness.free_port()}"
    result = fork("train", *TINY, "--data", data, "--wandb_log", env=env)
    assert "wandb login" in message_of(result) and not Path("out").exists()


def test_a_password_in_the_mlflow_uri_reaches_the_tracker_and_no_file(data, monkeypatch):
    uris, uri = [], "http://me:s3cr@t@127.0.0.1:9/x"
    monkeypatch.setattr(trackers, "Mlflow", lambda cfg, *_: uris.append(cfg.mlflow_tracking_uri))
    write("given/c.toml", f"mlflow_tracking_uri = '{uri}'")
    notices = train(data, "runs/a", "--max_iters", 2, "--config", "given/c.toml").stderr
    notices += run("train", "--out_dir", "runs/a", "--resume", "--max_iters", 3, "--mlflow_tracking_uri", uri).stderr
    record = trials.read_sweep_state(Path("new"), {"mlflow_tracking_uri": uri, "config": "given/c.toml"}, [])
    saved = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    assert uris == [uri, uri] and b"http://127.0.0.1:9/x" in saved
    assert b"s3cr" not in saved and "s3cr" not in notices + json.dumps(record)
