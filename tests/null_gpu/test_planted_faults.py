"""Six faults that a CPU never shows. If the null GPU missed one, the other tests here would prove less."""

import subprocess
import sys

import pytest
import torch
from torch.optim.adamw import adamw

from gptkiln.device import cuda_graph


@pytest.fixture
def x():
    return torch.ones(4, 8, device="cuda")


def test_tensors_on_two_devices_are_caught(x):
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)


def test_a_hidden_sync_is_caught(x):
    with pytest.raises(RuntimeError, match="synchronizing"), cuda_graph.forbidding_syncs(x.device):
        torch.tensor([1.0], device="cuda")


def test_a_generator_on_the_host_is_caught():
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())


def test_fused_adamw_on_mixed_layouts_is_caught(x):
    weight, (grad, mean, square, count) = torch.zeros(8, 4, device="cuda").T, (torch.zeros_like(x) for _ in range(4))
    settings = dict(lr=1, beta1=0.9, beta2=0.9, eps=1, weight_decay=0, amsgrad=False, maximize=False)
    with pytest.raises(RuntimeError, match="layout"):
        adamw([weight], [grad], [mean], [square], [], [count[0, 0]], fused=True, **settings)


@pytest.mark.one_capability
def test_an_output_that_a_replay_overwrote_is_caught(x):
    step = torch.compile(lambda t: t.sin() + 1, mode="reduce-overhead")
    first = step(x)
    step(x), step(x)
    with pytest.raises(RuntimeError, match="overwritten"):
        first + 1


@pytest.mark.one_capability
def test_a_read_during_capture_is_caught():
    """In a process of its own, since a broken capture leaves CUDA unusable."""
    code = "import torch\nx = torch.ones(4).cuda()\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): x.sum().item()"
    assert "capture" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
