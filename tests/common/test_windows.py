"""Windows's rules for files and quotes, imitated on Linux."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, assert_same_run, refused, run, stored, train

import pretrained
from config import UserError
from gptkiln.common import messages, storage
from gptkiln.device import hf_model


@pytest.fixture(autouse=True)
def on_windows(monkeypatch):
    monkeypatch.setattr(messages, "IS_WINDOWS", True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_checkpoint_can_be_saved_over_while_its_model_is_in_use(data, monkeypatch):
    real = Path.replace

    def replace(new, path):
        if str(path.resolve()) in Path("/proc/self/maps").read_text():
            raise PermissionError(13, "Access is denied")
        return real(new, path)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(storage, "READER_SECONDS", 0)
    train(data, "out", "--max_iters", 2)
    lm = pretrained.load("out")
    lm.generate("The", max_new_tokens=2)
    run("train", "--resume", "--max_iters", 8)
    assert stored("out/ckpt.pt")["figures"]["step"] > 2
    lm.save("out/ckpt.pt")
    assert stored("out/ckpt.pt")["figures"] == {}


def test_a_save_waits_for_another_program_to_close_the_file(data, monkeypatch):
    train(data, "undisturbed", "--max_iters", 2)
    refusals = [PermissionError(13, "Access is denied")] * 2
    real = Path.replace

    def replace(new, path):
        if path.name == "ckpt.pt" and refusals:
            raise refusals.pop()
        return real(new, path)

    monkeypatch.setattr(Path, "replace", replace)
    train(data, "out", "--max_iters", 2)
    assert not refusals
    assert_same_run("out", "undisturbed")


def test_a_printed_command_has_double_quotes(data):
    assert 'python sample.py --model "my run"' in train(data, "my run", "--max_iters", 1).stderr
    Path("a b.csv").write_text("first,second\n" + "some words,more words\n" * 9)
    assert 'prepare.py "a b.csv" --template "{first}\\n{second}"' in refused("prepare", "a b.csv")


def test_the_command_that_installs_transformers_has_double_quotes(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r'pip install "transformers>=[^"]+"$'):
        hf_model.import_transformers()


@pytest.mark.parametrize("word", ["", "C:\\data\\book", "C:\\my data\\", 'say "hi" \\"', "it's here"])
def test_a_word_is_quoted_as_python_quotes_it_for_windows(word):
    assert messages.shell_quote(word) == subprocess.list2cmdline([word])


def test_an_arm_of_a_sweep_keeps_the_backslashes_of_a_path():
    assert messages.shell_split('--data data\\book --out_dir "a b"') == ["--data", "data\\book", "--out_dir", "a b"]


def test_no_message_is_quoted_for_posix_alone():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("gptkiln/**/*.py")]
    using_shlex = [path.name for path in sources if re.search(r"shlex\.(join|quote)", path.read_text())]
    assert using_shlex == ["messages.py"]
