"""A run of version 0.4.0, which read rsLoRA itself, goes on as it would have now that `peft` merges such an adapter.

stored/rslora_base was made in /tmp/fixture/rslora_base by the scripts of that release:

    data/          `prose(60)`, prepared with `--tokenizer char`
    base/          an export of a tiny run
    adapter/       an rsLoRA adapter for that, with random weights, which PEFT saved
    run/           a LoRA run with `--init_from adapter`, which died after its save at step 3 of 6
    expected.json  the release's validation losses for the adapter and the run, and its losses when it went on
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, losses, run


@pytest.fixture
def expected():
    shutil.copytree(ROOT / "tests" / "stored" / "rslora_base", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def val_loss(model):
    return json.loads(run("eval", "--model", model, "--data", "data", "--json").stdout)["loss"]


def test_a_run_on_top_of_an_rslora_adapter_resumes_without_peft(expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert val_loss("run/latest.pt") == pytest.approx(expected["val_loss"], rel=1e-4)
    assert "resuming after step 3" in run("train", "--out_dir", "run", "--resume").stderr
    assert [loss for _, loss in losses("run")] == pytest.approx(expected["losses"], rel=1e-4)


def test_the_adapter_itself_scores_as_it_did(expected):
    assert val_loss("adapter") == pytest.approx(expected["adapter_val_loss"], rel=1e-4)
