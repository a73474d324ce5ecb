"""What a release stored, and what was written against it, keeps working. Add to these; never change what is there."""

import importlib
import inspect
import json
import operator
import re
import shutil
from pathlib import Path

import pytest
from support import losses, run

import presets
from config import GPTConfig, TrainingConfig
from dataset import Task
from model import GPT

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "released.json").read_text())


def test_format_1_opens_samples_scores_and_resumes():
    shutil.copytree(HERE / "format_1", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    greedy = ["--prompt", "The cat", "--temperature", 0, "--max_new_tokens", 8, "--device", "cpu"]
    assert run("sample", "--model", "run", *greedy).stdout == expected["sample"]
    scored = json.loads(run("eval", "--model", "run", "--data", "data", "--json").stdout)
    assert scored["loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    run("train", "--config", "run/config.json", "--data", "data", "--out_dir", "again")
    assert "resuming after step 6" in run("train", "--out_dir", "run", "--resume").stderr
    for out in ("run", "again"):
        assert [loss for _, loss in losses(out)] == pytest.approx(expected["losses"], rel=1e-4)


def test_format_2_opens_chats_scores_and_resumes():
    """Conversations, and a LoRA run on the model of format 1, which is found where it lies beside the run."""
    for version in ("format_1", "format_2"):
        shutil.copytree(HERE / version, version)
    expected = json.loads(Path("format_2/expected.json").read_text())
    greedy = ["--chat", "--prompt", "a", "--temperature", 0, "--max_new_tokens", 8, "--device", "cpu"]
    result = run("sample", "--model", "format_2/run", *greedy)
    assert result.stdout == expected["sample"] and "warning" not in result.stderr
    scored = json.loads(run("eval", "--model", "format_2/run", "--data", "format_2/data", "--json").stdout)
    assert scored["loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    assert "resuming after step 3" in run("train", "--out_dir", "format_2/run", "--resume").stderr
    assert [loss for _, loss in losses("format_2/run")] == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_every_released_flag_is_there(script):
    assert set(RELEASED["flags"][script].split()) <= set(re.findall(r"--(\w+)", run(script, "--help").stdout))


def test_every_released_module_has_the_names_that_it_offered():
    for module, names in RELEASED["names"].items():
        assert set(names.split()) <= vars(importlib.import_module(module)).keys(), module


def test_every_released_preset_and_field_is_there():
    assert set(RELEASED["presets"].split()) <= presets.PRESETS.keys()
    for cls in (GPTConfig, TrainingConfig):
        assert set(RELEASED[cls.__name__].split()) <= vars(cls()).keys()
        assert all(hasattr(cls, name) for name in vars(cls()) if name != "device")


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (GPT, "config"),
        (GPT.forward, "self ids targets loss_only"),
        (GPT.configure_optimizers, "self weight_decay learning_rate betas device"),
        (Task.iter_batches, "split batch_size max_seq_len device num_workers"),
    ],
)
def test_the_public_functions_keep_their_parameters(function, parameters):
    found = list(inspect.signature(function).parameters.values())
    assert [parameter.name for parameter in found[: len(parameters.split())]] == parameters.split()
    assert all(parameter.default is not parameter.empty for parameter in found[len(parameters.split()) :])


def test_every_name_that_the_manual_offers_is_there():
    table = (HERE.parent / "docs" / "experiments.md").read_text().partition("## What programs may rely on")[2]
    rows = re.findall(r"^\| (`.*) \| (`.*) \|$", table, re.MULTILINE)
    assert len(rows) > 10
    for modules, names in ([re.findall(r"`([\w.]+)`", cell) for cell in row] for row in rows):
        for module in modules:
            operator.attrgetter(*names)(importlib.import_module(module))
