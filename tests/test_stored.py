"""The data, half-finished runs and sweeps that each release stored still open, and go on as they would have.

Each stored/format_N was made in /tmp/fixture/format_N by the scripts of that release, taken with `git archive`:

    data/          `prose(60)`, prepared with `--tokenizer char`
    tied/          a run with tied embeddings and dropout, stopped by SIGTERM at step 28 of 40
    own_fields/    the same with `--logit_cap 2 --note capped`, after edits like OWN_FIELDS; it has no ckpt.pt yet
    sweep/         stopped by SIGTERM with one run finished, one at step 6 of 12 and one not begun; not in format 1
    expected.json  the samples and scores that the release gave for these, and its losses when it went on to the end

Format 1's own_fields also had `--loss_chunk 0`, because the chunked loss of that release did not call GPT.logits.
Left out are logs/, the lock files, the finished sweep run's latest.pt, and code/, which `restore_code` writes again.
stored/other_kinds has an untied run of format 1, conversations and LoRA runs of formats 2 and 3, and pairs.
stored/records has one record as prepared data of versions 3 to 5; tests/corpus/test_fields.py opens those.
stored/format_4 has a run for each way of training, stopped by SIGTERM at step 4 of 8, with their data and their base.
Its anchors were made with 3 questions and the 2 likeliest tokens, to keep them small.
Add a folder for each new release; never change those that are there.
"""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from editing import as_field, edited, in_place_of_return
from support import ROOT, assert_only_its_speed_is_said, call, losses, message_of, refused, rows, run

RELEASES = {
    1: "dba1f4c4a65d73ba983084940b2247cbd957f3fa",
    2: "aad7480c6260fa1905aba1595cbe7aa1a41e1206",
    3: "49ca0548ff4a8e7721e0daca51469dfb4a22c397",
}
OTHER_KINDS = ROOT / "tests" / "stored" / "other_kinds"
GREEDY = ["--prompt", "The cat", "--temperature", "0", "--max_new_tokens", "16", "--device", "cpu"]
CAPPED = """\
uncapped, cap = RESULT, self.config.logit_cap
return cap * (uncapped / cap).tanh() if cap else uncapped
"""
OWN_FIELDS = (
    as_field("config.py", "GPTConfig", "logit_cap: float = 0.0"),
    as_field("config.py", "TrainingConfig", 'note: str = ""'),
    in_place_of_return("model.py", "GPT.logits", CAPPED),
)

every_format = pytest.mark.parametrize("version", RELEASES)


def read_json(path):
    return json.loads(Path(path).read_text())


def unpack(version):
    """Copies what a release stored into the current folder, and returns what is expected of it."""
    shutil.copytree(ROOT / "tests" / "stored" / f"format_{version}", ".", dirs_exist_ok=True)
    return read_json("expected.json")


def restore_code(version, *folders):
    """Writes each folder's code/ as the release did. Format 1 wrote none."""
    line = ["git", "archive", RELEASES[version], ":(glob)*.py"]
    if not shutil.which("git") or (archive := subprocess.run(line, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip(f"needs git, and a clone that has the release of format {version}, commit {RELEASES[version]}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    files["origin.json"] = json.dumps({"commit": None, "edited": None}).encode()
    for folder in folders:
        Path(folder, "code").mkdir()
        for name, content in files.items():
            Path(folder, "code", name).write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_samples_and_scores(model, expected):
    sampled = run("sample", "--model", model, *GREEDY)
    assert sampled.stdout == expected["sample"]
    assert_only_its_speed_is_said(sampled)
    scored = json.loads(run("eval", "--model", model, "--data", "data", "--json").stdout)
    assert scored["loss"] == pytest.approx(expected["val_loss"], rel=1e-4)


def assert_losses(out, expected):
    assert dict(losses(out)) == pytest.approx(dict(expected["losses"]), rel=1e-4)


def assert_resumes(out, expected):
    assert f"resuming after step {expected['stopped_at']}" in run("train", "--out_dir", out, "--resume").stderr
    assert_losses(out, expected)


def sample_with_own_code(out):
    line = [sys.executable, f"{out}/code/sample.py", "--model", out, *GREEDY]
    result = subprocess.run(line, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


@every_format
def test_a_run_with_tied_embeddings_samples_scores_and_resumes(version):
    expected = unpack(version)["tied"]
    assert_samples_and_scores("tied", expected)
    assert_resumes("tied", expected)


@every_format
def test_a_run_with_a_users_own_fields_samples_scores_and_resumes_after_the_same_edits(version):
    expected = unpack(version)["own_fields"]
    with edited(*OWN_FIELDS):
        assert_samples_and_scores("own_fields/latest.pt", expected)
        assert_resumes("own_fields", expected)
    config = read_json("own_fields/config.json")
    assert (config["logit_cap"], config["note"]) == (2, "capped")


@every_format
def test_without_the_edits_a_users_own_field_is_named_and_the_run_is_left_alone(version):
    unpack(version)
    before = contents("own_fields")
    assert "logit_cap" in refused("sample", "--model", "own_fields/latest.pt", *GREEDY)
    assert "logit_cap" in refused("eval", "--model", "own_fields/latest.pt", "--data", "data")
    assert "logit_cap" in refused("train", "--out_dir", "own_fields", "--resume")
    assert contents("own_fields") == before


@pytest.mark.parametrize("version", [2, 3])
def test_a_sweep_that_a_release_began_shows_its_results_and_gets_no_new_runs(version):
    expected = unpack(version)["sweep"]
    runs = {Path("sweep", name): figures for name, figures in expected["runs"].items()}
    finished, half_way, _ = runs
    before = contents("sweep")

    result = call("sweep", *expected["command"].split())
    assert f"{runs[finished]['val_loss']:.4f}" in result.stdout
    assert "another version of gptkiln began" in message_of(result) and "sweep/code/sweep.py" in result.stderr
    only_the_finished_run = expected["command"].replace("0,0.1,0.2", "0")
    assert run("sweep", *only_the_finished_run.split()).stdout == result.stdout
    assert contents("sweep") == before

    assert Path(run("plot", "sweep").stdout.strip()).stat().st_size
    assert "resuming after step 6" in run("train", "--out_dir", half_way, "--resume").stderr
    assert_losses(half_way, runs[half_way])


def test_an_old_runs_own_code_still_writes_its_sample():
    expected = unpack(2)["tied"]
    restore_code(2, "tied")
    assert sample_with_own_code("tied") == expected["sample"]


def test_an_old_runs_own_code_still_samples_after_todays_scripts_have_finished_the_run():
    expected = unpack(3)["tied"]
    restore_code(3, "tied")
    before = contents("tied/code")
    assert_resumes("tied", expected)
    assert before.items() <= contents("tied/code").items()
    assert sample_with_own_code("tied").startswith("The cat")


def test_an_untied_run_of_format_1_samples_scores_resumes_and_is_repeated_from_its_config():
    shutil.copytree(OTHER_KINDS / "format_1", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    greedy = ["--prompt", "The cat", "--temperature", 0, "--max_new_tokens", 8, "--device", "cpu"]
    assert run("sample", "--model", "run", *greedy).stdout == expected["sample"]
    scored = json.loads(run("eval", "--model", "run", "--data", "data", "--json").stdout)
    assert scored["loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    run("train", "--config", "run/config.json", "--data", "data", "--out_dir", "again")
    assert "resuming after step 6" in run("train", "--out_dir", "run", "--resume").stderr
    assert [loss for _, loss in losses("run")] == pytest.approx(expected["losses"], rel=1e-4)
    # A seed now draws other initial weights, so the repeated run has the same settings, but other losses.
    first, again = (read_json(f"{out}/config.json") for out in ("run", "again"))
    assert {name for name in first if first[name] != again[name]} <= {"out_dir", "about", "iters_cap"}


def test_a_lora_run_of_format_2_chats_scores_and_resumes():
    """Conversations, and a LoRA run on the model of format 1, which is found where it lies beside the run."""
    for version in ("format_1", "format_2"):
        shutil.copytree(OTHER_KINDS / version, version)
    expected = json.loads(Path("format_2/expected.json").read_text())
    greedy = ["--chat", "--prompt", "a", "--temperature", 0, "--max_new_tokens", 8, "--device", "cpu"]
    result = run("sample", "--model", "format_2/run", *greedy)
    assert result.stdout == expected["sample"]
    assert_only_its_speed_is_said(result)
    scored = json.loads(run("eval", "--model", "format_2/run", "--data", "format_2/data", "--json").stdout)
    assert scored["loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    assert "resuming after step 3" in run("train", "--out_dir", "format_2/run", "--resume").stderr
    assert [loss for _, loss in losses("format_2/run")] == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("kind", ["anchor", "memorize", "dpo", "reward", "teacher", "head_start"])
def test_each_kind_of_run_that_the_last_release_left_half_finished_goes_on_as_it_would_have(kind):
    expected = unpack(4)[kind]
    # The teacher was stored by its absolute path, and a reward's file runs only if it is named.
    again = {"reward": ["--reward", "reward.py:uneven"], "teacher": ["--teacher", "base"]}.get(kind, [])
    assert "resuming after step 4" in run("train", "--out_dir", kind, "--resume", *again).stderr
    assert dict(losses(kind)) == pytest.approx(dict(expected["losses"]), rel=1e-4, abs=1e-6)
    assert rows(kind)[-1]["tokens"] == expected["tokens"]
    assert rows(kind)[-1]["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)


def test_the_config_of_a_run_that_had_the_head_start_by_default_repeats_it():
    expected = unpack(4)["head_start"]
    run("train", "--config", "head_start/config.json", "--data", "data/text", "--out_dir", "again")
    assert_losses("again", expected)
