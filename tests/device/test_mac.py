"""What can be known without a Mac: that torch has an MPS kernel for each operation, and that the plan suits one."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from chat_support import animal_chats, write_chats
from support import run, train, write
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from config import TrainingConfig
from gptkiln.device import chunks, cpu, runtime, sparse_gradients
from gptkiln.device.distributed import Ranks
from gptkiln.training import anchor
from gptkiln.training.driver import plan_run


@functools.cache
def torchs_table():
    """Returns the entries of native_functions.yaml, from which torch generates its dispatcher, by name."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    """A composite operation is made of others, and a structured one has its kernels under its `out` form."""
    entry = torchs_table()[name]
    backends = ", ".join(entry.get("dispatch", {})).split(", ")
    if any(backend == "MPS" or (backend.startswith("Composite") and "Nested" not in backend) for backend in backends):
        return True
    if "structured_delegate" in entry:
        return runs_on_mps(entry["structured_delegate"])
    return "dispatch" not in entry and "ufunc_inner_loop" not in entry


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function.namespace == "aten":
            self.names.add(function.__name__.removesuffix(".default"))
        return function(*arguments, **named or {})


@pytest.fixture
def operations(monkeypatch):
    """Collects the operations of a CPU that has no fast paths, sparse gradients or fused attention, like a Mac."""
    monkeypatch.setattr(cpu, "has_fast_paths", lambda x: False)
    monkeypatch.setattr(sparse_gradients, "turn_on", lambda *arguments: None)
    with sdpa_kernel(SDPBackend.MATH), Operations() as recorded:
        yield recorded.names


def without_a_kernel(names):
    return sorted(name for name in names if not runs_on_mps(name))


def test_the_table_tells_an_operation_that_a_mac_lacks():
    names = {"add.Tensor", "gather", "_scaled_dot_product_efficient_attention"}
    assert without_a_kernel(names) == ["_scaled_dot_product_efficient_attention"]


@pytest.mark.parametrize("more", ["", "--preset speedrun", "--preset gpt2"])
def test_training_on_a_small_text_and_sampling_have_mps_kernels(data, more, operations):
    train(data, "out", "--max_iters", 2, "--token_noise", 0.1, "--dropout", 0.1, *more.split())
    filters = ["--top_k", 9, "--top_p", 0.9, "--min_p", 0.01, "--repetition_penalty", 1.1]
    run("sample", "--num_samples", 2, "--max_new_tokens", 20, *filters)
    run("eval", "--data", data, "--limit", 50)
    assert "_fused_adamw_.tensor_lr" in operations and without_a_kernel(operations) == []


def test_a_mac_gets_dense_gradients():
    table = torch.empty(10_000, 4)
    cfg = TrainingConfig(target_batch=2, device="cpu")
    assert sparse_gradients.gradient_rows(table, cfg, block_size=16) < len(table)
    assert sparse_gradients.gradient_rows(table, replace(cfg, device="mps"), block_size=16) == len(table)


def test_tuning_a_speedrun_on_packed_conversations_has_mps_kernels(data, operations):
    train(data, "base", "--preset", "speedrun", "--n_kv_head", 1, "--block_size", 128, "--max_iters", 1)
    run("prepare", write_chats("chats.jsonl", animal_chats(20)), "--tokenizer", "base")
    pairs = [{"prompt": f"Question {number}", "chosen": "Yes.", "rejected": "No."} for number in range(20)]
    run("prepare", write("pairs.jsonl", "\n".join(map(json.dumps, pairs))), "--tokenizer", "base")
    line = ["--device", "cpu", "--dtype", "float32", "--max_iters", 1, "--batch_size", 2, "--eval_iters", 1]
    run("train", *line, "--init_from", "base", "--data", "chats", "--out_dir", "chat")
    run("train", *line, "--init_from", "chat", "--data", "pairs", "--lora_rank", 2, "--out_dir", "dpo")
    run("train", *line, "--init_from", "chat", "--data", "chats", "--reward", "exact", "--reply_tokens", 4)
    run("sample", "--chat", "--prompts", "chats.jsonl", "--max_new_tokens", 4)
    chunks.gather_targets(torch.zeros(1, 4, 2), torch.zeros(1, 4).long(), 2)  # which a CPU does not call
    assert "searchsorted.Tensor" in operations and without_a_kernel(operations) == []


def test_memorizing_with_an_anchor_and_distilling_have_mps_kernels(data, operations, monkeypatch):
    monkeypatch.setattr(anchor, "MIN_QUESTIONS", 4)
    monkeypatch.setattr(anchor, "MAX_QUESTIONS", 4)
    run("prepare", write_chats("chats.jsonl", animal_chats(20)), "--tokenizer", data)
    train("chats", "base", "--block_size", 128, "--max_iters", 1, "--sample_tokens", 0)
    line = ["--device", "cpu", "--dtype", "float32", "--max_iters", 1, "--eval_sequences", 2, "--sample_tokens", 0]
    run("train", *line, "--init_from", "base", "--data", "chats", "--memorize")
    run("train", *line, "--init_from", "base", "--data", "chats", "--teacher", "base", "--log_sharpness")
    assert "xlogy.Tensor" in operations and without_a_kernel(operations) == []


def test_a_mac_is_planned_for_as_a_small_machine(data, monkeypatch):
    monkeypatch.setattr(runtime, "is_available", lambda name: name != "cuda")

    def planned(device, **settings):
        return plan_run({"data": str(data), "device": device, "dry_run": True} | settings, Ranks())

    assert planned("mps").model_config == planned("cpu").model_config != planned("cuda").model_config
    flops = {device: planned(device, train_minutes=2).flops_in_time(device) for device in ("cpu", "mps", "cuda")}
    assert flops["cpu"] < flops["mps"] < flops["cuda"] / 10
