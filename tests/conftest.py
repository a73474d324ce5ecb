import compileall
import gc
import os

# Before anything imports torch or a tracker: one thread a process, and no service but those that the tests start.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}

import pytest
from support import ROOT, prose, run, train, write

from config import UserError
from gptkiln.corpus import tokenizer


def pytest_collection_finish():
    for folder, levels in ((ROOT, 0), (ROOT / "gptkiln", 2)):  # once, for every process and every edited copy
        compileall.compile_dir(folder, maxlevels=levels, quiet=2)
    gc.freeze()  # or each collection of garbage goes through all of torch and transformers again
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    run("prepare", write(folder / "text.txt", prose(1500)), "--vocab_size", 350, "--out", folder / "data")
    return folder / "data"


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "out"
    train(data, out, "--max_iters", 120, "--n_embed", 32, "--block_size", 32, "--batch_size", 8)
    return out


@pytest.fixture(scope="session")
def gpt2():
    try:
        return tokenizer.gpt2()
    except UserError as error:
        pytest.skip(str(error))
