import os
import re

import pytest
import torch
from chat_support import turns, write_chats
from support import TINY, refused, run, spawn, train, write
from torch.nn.attention import SDPBackend, sdpa_kernel

import config
from config import GPTConfig, TrainingConfig
from gptkiln.device import distributed, fused_ops, runtime
from gptkiln.planning import estimate
from gptkiln.training.autotune import compile_repays
from model import GPT

CUDA, CPU, MPS = map(torch.device, ("cuda", "cpu", "mps"))


@pytest.mark.parametrize(
    ("capability", "asked", "expected"),
    [
        ((9, 0), "auto", torch.bfloat16),
        ((8, 6), "float32", torch.float32),
        ((7, 5), "auto", torch.float16),
        ((7, 0), "bfloat16", torch.float16),
    ],
)
def test_a_gpu_without_native_bf16_gets_float16(monkeypatch, capability, asked, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert runtime.training_dtype(asked, CUDA) == expected


def set_up_on(device, monkeypatch, step_flops=1e9, **settings):
    monkeypatch.setattr(runtime, "pick_device", lambda name: device)
    monkeypatch.setattr(runtime, "can_compile", lambda device: True)
    monkeypatch.setattr(runtime.shipped, "why_code_may_differ", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return runtime.set_up(TrainingConfig(device="any", max_iters=1000, **settings), step_flops, distributed.Ranks())


def test_mps_trains_eagerly_in_float32(monkeypatch):
    rt = set_up_on(MPS, monkeypatch, step_flops=1e15)
    assert (rt.compiled, rt.dtype, rt.muon_dtype) == (False, torch.float32, torch.float32)
    assert runtime.default_loss_chunk(MPS, 4096) > 0


def test_compiling_and_graphs_are_chosen_where_they_pay(monkeypatch):
    def choices(*arguments, **settings):
        rt = set_up_on(*arguments, **settings)
        return rt.compiled, rt.cuda_graphs

    assert choices(CUDA, monkeypatch) == (False, True)
    assert choices(CUDA, monkeypatch, step_flops=1e14) == (False, False)
    assert choices(CUDA, monkeypatch, step_flops=1e14, gradient_accumulation_steps=10, compile=True) == (True, True)
    assert not compile_repays(0.02, 762) and compile_repays(0.02, 10_000)
    assert choices(CPU, monkeypatch) == (False, False)
    assert choices(CPU, monkeypatch, step_flops=1e13) == (False, False)
    assert choices(CPU, monkeypatch, step_flops=1e13, cpu_kernels=False) == (True, False)
    assert [set_up_on(CPU, monkeypatch, step_flops=x).cpu_kernels for x in (1e6, 1e9)] == [False, True]


def test_with_no_compiler_it_trains_eagerly_and_says_so_once(data):
    broken = {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("cache")}
    result = spawn("train", *TINY, "--data", data, "--max_iters", 2, "--compile", env=os.environ | broken)
    assert result.returncode == 0 and result.stderr.count("torch.compile does not work here") == 1, result.stderr


def test_only_a_known_gpu_in_sixteen_bits_has_a_peak():
    assert runtime.peak_flops("NVIDIA A100-SXM4-80GB", torch.bfloat16) == 312e12
    assert runtime.peak_flops("NVIDIA A100-SXM4-80GB", torch.float32) is None
    for name in ("NVIDIA L40", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", "cpu"):
        assert runtime.peak_flops(name, torch.bfloat16) is None


def test_each_rank_takes_its_own_gpu_whichever_was_named(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4"), monkeypatch.setenv("LOCAL_RANK", "3")
    assert [runtime.device_for(name) for name in ("cuda", "cuda:0", "0", "cpu")] == ["cuda:3"] * 3 + ["cpu"]


@pytest.mark.skipif(config.best_device() != "cpu", reason="needs a torch that finds no GPU")
@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "without CUDA"), ("13.0", "CUDA 13.0 and cannot start on driver 470.1")]
)
def test_a_card_that_this_torch_cannot_use_is_named_with_the_cause(cuda, cause, monkeypatch):
    write("bin/nvidia-smi", "#!/bin/sh\necho 'NVIDIA GeForce RTX 3060, 470.1'\n").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for notice in (run("train", "--dry_run").stderr, refused("train", "--device", "cuda")):
        assert all(words in notice for words in ("RTX 3060", cause, "pytorch.org"))
    assert "RTX" not in run("train", "--dry_run", "--device", "cpu").stderr


def test_on_mps_the_estimate_counts_attention_scores_and_the_default_fits_8_gb(monkeypatch):
    """MPS trains with PyTorch's unfused attention, which a CPU can be made to use too."""
    model, ids, kept = fused_ops.swap(GPT(GPTConfig(n_layer=2))), torch.zeros(1, 512, dtype=torch.long), {}
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with sdpa_kernel(SDPBackend.MATH), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = model.hidden(ids)
    measured = sum(size for address, size in kept.items() if address not in weights)
    estimated = estimate.activation_bytes(model, TrainingConfig(device="mps", loss_chunk=1), len(hidden))
    assert estimated == pytest.approx(measured, rel=0.1)

    monkeypatch.setattr(runtime, "is_available", lambda name: True)
    monkeypatch.setattr("gptkiln.device.memory.total_memory", lambda device: 8 * 2**30)
    report = run("train", "--dry_run", "--device", "mps", "--preset", "none").stdout
    assert "32 sequences, as 4 x 8" in report and float(re.search(r"roughly ([\d.]+) GB", report)[1]) < 4.3


def test_a_fine_tune_whose_weights_cannot_fit_is_told_so_and_keeps_its_context(data, monkeypatch):
    train(data, "base", "--max_iters", 1, "--n_embed", 64, "--block_size", 1024, "--batch_size", 1)
    chats = [turns(f"Question {number}", "xyz " * 150) for number in range(20)]
    run("prepare", write_chats("chats.jsonl", chats), "--tokenizer", "base")
    monkeypatch.setattr("gptkiln.device.memory.total_memory", lambda device: 10**6)
    message = refused("train", "--init_from", "base", "--data", "chats", "--device", "cpu")
    assert "the weights and optimizer need" in message and "--lora_rank 16" in message
