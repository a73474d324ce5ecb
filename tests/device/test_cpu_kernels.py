"""Our C kernels against plain PyTorch in float64, and the runs that use them."""

import contextlib
import itertools
import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_run, every_architecture, losses, random_model, run, some_ids, train, wait_for

from gptkiln.device import cpu_kernels, cpu_threads, fused_ops, model_checks, routes
from model import GPT, IGNORE, Attention

pytestmark = pytest.mark.skipif(os.uname().sysname != "Linux" or not shutil.which("gcc"), reason="needs gcc")
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 6e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE)


@pytest.fixture(scope="module", params=["this CPU", "narrow vectors"])
def builds(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "narrow vectors" and os.uname().machine == "x86_64":
            patch.setenv("CC", "gcc -mno-avx512f")
        cpu_kernels.library.cache_clear()
        yield
    cpu_kernels.library.cache_clear()


def assert_agrees(kernel, plain, shapes, dtype, scale=1.0):
    inputs = [(scale * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = kernel(*inputs), plain(*exact)
    weights = torch.randn(found.shape).to(found.dtype)
    ours = [found, *torch.autograd.grad(found, inputs, weights)]
    for x, y in zip(ours, [expected, *torch.autograd.grad(expected, exact, weights.double())], strict=True):
        assert x.shape == y.shape and (x.double() - y).norm() <= TOLERANCE[dtype] * (scale**2 * y.norm() + 1), shapes


@every_dtype
def test_attention_is_the_plain_one_at_any_size(builds, dtype):
    rng, _ = random.Random(0), torch.manual_seed(0)
    for length, width in itertools.product((1, 31, 32, 33, 100), (2, 24, 32, 80)):
        shared, group = rng.choice([1, 2]), rng.choice([1, 3])
        shapes = [(2, heads, length, width) for heads in (shared * group, shared, shared)]

        def plain(q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        assert_agrees(cpu_kernels.CausalAttention.apply, plain, shapes, dtype, scale=rng.choice([1, 6]))


@every_dtype
@pytest.mark.parametrize("width", [2, 16, 38, 200])
def test_the_norm_rope_and_swiglu_are_the_plain_ones(builds, width, dtype):
    torch.manual_seed(0)
    shape, norm = (2, 5, 3, width), cpu_kernels.RMSNorm.apply
    assert_agrees(lambda x, w: norm(x, w, 0.1), lambda x, w: F.rms_norm(x, w.shape, w, 0.1), [shape, [width]], dtype)
    assert_agrees(cpu_kernels.SwiGLU.apply, fused_ops.swiglu, [shape, shape], dtype, scale=width)
    for tables in (torch.randn(2, 5, 1, width), torch.randn(2, 2, 5, 1, width)):
        rotations = (lambda x, f=f, t=tables: f(x, *t) for f in (cpu_kernels.Rotate.apply, fused_ops.rotate_pairs))
        assert_agrees(*rotations, [shape], dtype)


@pytest.mark.parametrize(("tokens", "width", "known"), [(14, 3, 3), (14, 64, 50), (1100, 131, 131), (0, 9, 9)])
def test_the_loss_is_the_plain_one(builds, tokens, width, known):
    torch.manual_seed(0)
    targets = torch.cat([torch.randint(known, (tokens,)), torch.tensor([IGNORE] * 3)])

    def plain(x, weight):
        return F.cross_entropy((x @ weight.T)[:, :known], targets, ignore_index=IGNORE, reduction="sum")

    def kernel(x, weight):
        return cpu_kernels.head_loss(x, weight, targets, 512 if tokens > 512 else 4, known)

    assert_agrees(kernel, plain, [(len(targets), 8), (width, 8)], torch.float32, scale=3)
    with pytest.raises(IndexError):
        cpu_kernels.head_loss(torch.ones(1, 8), torch.ones(width, 8), torch.tensor([width]), 4)


@every_dtype
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_comes_through_so_that_the_step_is_skipped(bad, dtype):
    x = torch.ones(1, 1, 4, 8, dtype=dtype).index_fill(2, torch.tensor([1]), bad)
    results = [
        cpu_kernels.CausalAttention.apply(x, x, x),
        cpu_kernels.RMSNorm.apply(x, torch.ones(8), 0.1),
        cpu_kernels.SwiGLU.apply(x, x),
        cpu_kernels.head_loss(x[0], torch.ones(5, 8, dtype=dtype), torch.zeros(1, 4, dtype=torch.long), 4),
    ]
    assert not any(result.isfinite().all() for result in results)


def gradients_of(model):
    loss = model.train()(some_ids(3, 16), some_ids(3, 16).flip(1))[1]
    return torch.cat([x.flatten() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))])


@every_architecture
def test_a_model_has_the_same_gradients_with_the_kernels(architecture, monkeypatch):
    fast, called, real = routes.speed_up(random_model(architecture)), set(), cpu_kernels.call
    monkeypatch.setattr(cpu_kernels, "call", lambda name, *more: (called.add(name), real(name, *more)))
    assert not model_checks.differs(gradients_of(fast), gradients_of(random_model(architecture)), 1e-5)
    assert "cross_entropy" in called and ("attention_backward" in called) == (architecture != "mistral")


@pytest.mark.parametrize(
    "edit", [{"scale": 1.0}, {"is_causal": False}, {"attn_mask": torch.eye(16), "is_causal": False}]
)
def test_an_edited_call_of_attention_is_made_as_it_is_written(edit, monkeypatch):
    def forward(self, x, *_):
        q = self.q(x).view(*x.shape[:2], 4, -1).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, self.k(x).view_as(q), self.v(x).view_as(q), **{"is_causal": True} | edit)
        return self.out(y.transpose(1, 2).flatten(2))

    monkeypatch.setattr(Attention, "forward", forward)
    fast, plain = routes.speed_up(random_model(qk_norm=False)), random_model(qk_norm=False)
    assert not model_checks.differs(gradients_of(fast), gradients_of(plain), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_with_the_kernels_resumes_to_the_bit(data, dtype):
    line = ["--cpu_kernels", "--dtype", dtype, "--max_iters", 8, "--dropout", 0.1, "--attention_dropout", 0]
    assert "with custom kernels" in train(data, "whole", *line, "--save_interval", 3, "--keep_checkpoints", 9).stderr
    train(data, "out", *line, "--resume_from_checkpoint", "whole/checkpoints/step_00000003.pt")
    assert_same_run("out", "whole")


def test_with_no_compiler_a_run_is_the_plain_one_and_says_so(data, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    cpu_kernels.library.cache_clear()
    assert train(data, "out", "--max_iters", 3, "--cpu_kernels").stderr.count("without our CPU kernels") == 1
    train(data, "plain", "--max_iters", 3, "--cpu_kernels", "False")
    assert losses("out") == losses("plain") and not json.loads(Path("out/config.json").read_text())["cpu_kernels"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_idle_threads_are_held_only_while_another_program_takes_the_cores(monkeypatch):
    taken, rate = [0.0], [0.0]
    monkeypatch.setattr(cpu_threads, "others_seconds", lambda cores: (taken.append(taken[-1] + rate[0]), taken[-1])[1])
    monkeypatch.setattr(cpu_threads, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    before = set(os.listdir("/proc/self/task"))

    def openmp_threads():
        return set(os.listdir("/proc/self/task")) - before - {str(x.native_id) for x in threading.enumerate()}

    with cpu_threads.sharing_cores("cpu"):
        rate[0] = 1e6
        wait_for(lambda: len(openmp_threads()) + 2 > len(os.sched_getaffinity(0)), 20)
        rate[0] = 0.0
        wait_for(lambda: not openmp_threads(), 20)


@pytest.mark.parametrize("script", ["sample", "eval"])
def test_sampling_and_scoring_share_the_cores_as_training_does(script, data, trained, monkeypatch):
    events = []

    @contextlib.contextmanager
    def sharing_cores(device):
        events.append(device)
        yield
        events.append("end")

    real = GPT.hidden
    monkeypatch.setattr(cpu_threads, "sharing_cores", sharing_cores)
    monkeypatch.setattr(GPT, "hidden", lambda *given: (events.append("forward"), real(*given))[1])
    more = ["--max_new_tokens", 2] if script == "sample" else ["--data", data, "--limit", 20]
    run(script, "--model", trained, "--device", "cpu", *more)
    assert (events[0], set(events[1:-1]), events[-1]) == ("cpu", {"forward"}, "end")
