"""Exports of models that no stock architecture computes, which carry their own code."""

import importlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from editing import among_imports, as_field, at_end, edited, in_place_of_return
from safetensors.torch import load_file
from support import refused, run, train, write

from gptkiln.weights import export_code, loading, model_sources

PROMPTS = ["The cat", "Our neighbour painted the long road home in"]
SHAPE = ["--n_layer", 2, "--block_size", 32, "--max_iters", 30, "--learning_rate", 1e-2, "--sample_tokens", 0]
GATE = """\
import torch
from torch import nn

from .functions import squash


class Gate(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("order", torch.randperm(config.n_embed))
        self.register_buffer("ramp", torch.linspace(1, 2, config.n_embed), persistent=False)
        self.offset = torch.ones(config.n_embed)
        assert isinstance(config.limits, tuple)

    def forward(self, x):
        return self.gain * squash(x + x[..., self.order] * self.ramp + self.offset)
"""
SEVERAL_FILES = (
    ("layers/gate.py", lambda _: GATE),
    ("layers/functions.py", lambda _: "import squash as other\n\nsquash = other.tanh\n"),
    ("squash.py", lambda _: "def tanh(x):\n    return 3 * (x / 3).tanh()\n"),
    as_field("config.py", "GPTConfig", "limits: tuple[int, ...] = (1, 2)"),
    among_imports("model.py", "import layers.gate"),
    at_end("model.py", "GPT.__init__", "self.gate = layers.gate.Gate(config)\nself.blocks[1].mlp = self.blocks[0].mlp"),
    in_place_of_return("model.py", "GPT.hidden", "return self.gate(RESULT)"),
)
RUNNING_SUM = in_place_of_return("model.py", "GPT.hidden", "x = RESULT\nreturn x + 0.1 * x.cumsum(1)")
DOUBLED = in_place_of_return("model.py", "GPT.logits", "return 2 * RESULT")


def exported(name, data, *flags, uses_kv_cache=True):
    """Trains and exports a model, and stores what run_in_transformers.py should find."""
    train(data, f"{name}-run", *SHAPE, *flags)
    assert "trust_remote_code=True" in run("convert", f"{name}-run", "--to", "hf", "--out", name).stderr
    lm = importlib.import_module("pretrained").load(f"{name}-run", "cpu")
    ids = torch.arange(300, 268, -1)[None]
    expected = {
        "ids": ids,
        "logits": lm.model()(ids)[0][..., : lm.tokenizer.vocab_size].detach(),
        "prompts": PROMPTS,
        "texts": [lm.generate(prompt, temperature=0, max_new_tokens=10) for prompt in PROMPTS],
        "parameters": lm.model().parameter_count(),
        "uses_kv_cache": uses_kv_cache,
    }
    torch.save(expected, f"{name}.expected")
    return name


def test_transformers_gives_the_logits_and_the_text_of_any_model_without_gptkiln(data):
    folders = [exported("tinystories", data, "--preset", "tinystories", "--target_batch", 4, "--n_kv_head", 2)]
    folders.append(exported("speedrun", data, "--preset", "speedrun"))
    with edited(*SEVERAL_FILES, folder="a"):
        folders.append(exported("several-files", data))
    with edited(RUNNING_SUM, folder="b"):
        folders.append(exported("running-sum", data, uses_kv_cache=False))

    line = [sys.executable, "-I", Path(__file__).with_name("run_in_transformers.py"), *folders]
    environment = os.environ | {"HF_MODULES_CACHE": os.path.abspath("modules"), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        line, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert result.stdout.count("checking") == len(folders)


def test_a_lora_run_on_such_a_model_is_merged_and_can_be_written_in_16_bits(data):
    train(data, "base", "--positions", "learned", "--max_iters", 10)
    run("train", "--init_from", "base", "--data", data, "--lora_rank", 2, "--max_iters", 2, "--learning_rate", 0.1)
    assert "--to hf" in refused("convert", "out", "--to", "peft", "--out", "adapter")
    run("convert", "out", "--to", "hf", "--out", "hf", "--quantize", "bf16")
    merged = {f"gpt.{name}": weight.bfloat16() for name, weight in loading.load("out").weights.items()}
    torch.testing.assert_close(load_file("hf/model.safetensors"), merged, rtol=0, atol=0)


def test_our_commands_take_only_the_tokenizer_of_such_an_export_and_never_run_its_code(data):
    train(data, "out", "--positions", "learned", "--max_iters", 2)
    assert "--to hf" in refused("convert", "out", "--to", "gguf", "--out", "m.gguf")
    run("convert", "out", "--to", "hf", "--out", "hf")
    for path in Path("hf").glob("*.py"):
        write(path, "open('planted', 'w')")
    assert "Name the run" in refused("sample", "--model", "hf")
    assert "Name the run" in refused("train", "--init_from", "hf", "--data", data)
    run("prepare", write("a.txt", "The cat sold some bread.\n" * 200), "--tokenizer", "hf")
    assert not Path("planted").exists()


def test_a_run_whose_code_has_changed_is_exported_by_its_own_code(data):
    with edited(DOUBLED):
        train(data, "out", "--max_iters", 4)
    assert "out/code/convert.py" in refused("convert", "out", "--to", "gguf", "--out", "m.gguf")
    advice = refused("convert", "out", "--to", "hf", "--out", "hf")
    assert not Path("hf").exists()
    subprocess.run([sys.executable, *shlex.split(advice.partition("code: python")[2])], check=True, timeout=600)
    assert "return 2 * " in Path("hf/model.py").read_text()

    # This edit leaves the stored logits as they are, but it is not the run's.
    with edited(DOUBLED, among_imports("model.py", "import heapq"), folder="later"):
        assert "out/code/convert.py" in refused("convert", "out", "--to", "hf", "--out", "x")
    shutil.rmtree("out/code")
    assert "Put back the model.py" in refused("convert", "out", "--to", "hf", "--out", "x")


@pytest.mark.parametrize(
    ("line", "words"),
    [("from gptkiln.common import messages", "must run without gptkiln"), ("", "gives other logits in transformers")],
)
def test_a_model_that_would_not_work_outside_is_not_exported(data, line, words):
    by_name = in_place_of_return("model.py", "GPT.logits", "return len(__name__) * RESULT")
    with edited(by_name, at_end("model.py", "GPT.__init__", f"if False:\n    {line or 'pass'}")):
        train(data, "out", "--max_iters", 2)
        assert words in refused("convert", "out", "--to", "hf", "--out", "hf")
    assert not Path("hf").exists()


@pytest.mark.parametrize("is_used", [True, False])
def test_an_added_tensor_is_left_out_only_if_the_logits_cannot_depend_on_it(data, is_used):
    edits = [at_end("model.py", "GPT.__init__", "self.register_buffer('shift', torch.zeros(config.vocab_size))")]
    if is_used:
        edits.append(in_place_of_return("model.py", "GPT.logits", "return RESULT + self.shift"))
    with edited(*edits):
        train(data, "out", "--max_iters", 2)
        assert "shift" in run("convert", "out", "--to", "hf", "--out", "hf").stderr
    assert json.loads(Path("hf/config.json").read_text())["model_type"] == ("gptkiln" if is_used else "qwen3")


@pytest.mark.parametrize(
    "source",
    [
        "import math, parts.inner.a\nvalue = parts.inner.a.value",
        "import parts.inner.a as a\nvalue = a.value",
        "from parts.inner import (\n    a as first,\n)\nvalue = first.value",
        "é = 1; from parts import inner, value",
        "def f():\n    from parts.inner.a import value\n    return value\nvalue = f()",
        "import importlib\nvalue = importlib.import_module('parts.inner.a').value",
    ],
)
def test_each_form_of_import_works_inside_an_export(source):
    files = {
        "model.py": source,
        "config.py": "seven = 7",
        "parts/__init__.py": "from .inner.a import value",
        "parts/inner/a.py": "from ..b import value",
        "parts/b.py": "import config\nvalue = config.seven",
        "unrelated.py": "",
        model_sources.WRAPPER: "from model import value",
    }
    exported_files = model_sources.exported_files({name: text.encode() for name, text in files.items()})
    assert "unrelated.py" not in exported_files
    with export_code.imported_wrapper(exported_files) as wrapper:
        assert wrapper.value == 7
