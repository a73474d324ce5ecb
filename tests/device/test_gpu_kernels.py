"""Our Triton kernels against plain PyTorch: on a GPU, or with TRITON_INTERPRET=1 in Triton's interpreter on a CPU."""

import os

import pytest
import torch
import torch.nn.functional as F
from support import losses, random_model, run, state_for, steps_of

import train as script
from gptkiln.device import fused_ops, kernel_checks, model_checks, routes, runtime
from model import GPT, IGNORE, Activation, RoPE

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
if not runtime.is_available(DEVICE):
    pytest.skip("needs a GPU, or Triton's interpreter", allow_module_level=True)

from gptkiln.device import gpu_kernels  # noqa: E402

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
every_dtype = pytest.mark.parametrize(
    "dtype", [x for x in TOLERANCE if x != torch.bfloat16 or DEVICE == "cpu" or torch.cuda.is_bf16_supported(False)]
)
PLAIN = ["--gpu_kernels", "False", "--cpu_kernels", "False"]
STEP = []  # the last is the step that is being made
RUN = ["--device", DEVICE, "--compile", "False", "--cuda_graphs", "False", "--block_size", 8, "--batch_size", 2]


@pytest.fixture(autouse=True)
def kernels_on_this_device(monkeypatch):
    with runtime.full_float32():
        if DEVICE == "cpu":  # which lacks the matmul of 16-bit matrices into a float32 one
            real = torch.addmm
            monkeypatch.setattr(runtime, "has_kernels", lambda device, dtype: True)
            monkeypatch.setattr(kernel_checks, "kernel_module", lambda device: gpu_kernels)
            monkeypatch.setattr(runtime, "CPU_KERNEL_FLOPS", 0)
            monkeypatch.setattr(
                torch, "addmm", lambda total, a, b, out_dtype=None, **named: real(total, a.float(), b.float(), **named)
            )
        yield


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def with_gradients(value, inputs, weights=3.0):
    return [value, *torch.autograd.grad((value * weights).sum(), [x for x in inputs if x.requires_grad])]


def assert_agree(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert (
            ours.dtype == theirs.dtype and ours.isfinite().all() and not model_checks.differs(ours, theirs, tolerance)
        )


@every_dtype
@pytest.mark.parametrize("case", ["plain", "masked", "all masked", "padded", "frozen head", "wide", "large logits"])
def test_the_loss_and_its_gradients_are_the_plain_ones(case, dtype):
    torch.manual_seed(0)
    width, known = (9000, None) if case == "wide" else (64, 50 if case == "padded" else None)
    hidden, weight = random(2, 7, 16, dtype=dtype), random(width, 16).detach() * (50 if case == "large logits" else 1)
    weight.requires_grad_(case != "frozen head")
    targets = torch.randint(known or width, (2, 7), device=DEVICE)
    targets[:, : {"masked": 4, "all masked": 7}.get(case, 0)] = IGNORE
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        logits = F.linear(hidden, weight)[..., :known].flatten(0, 1).float()
        expected = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")
        found = gpu_kernels.head_loss(hidden, weight, targets, 4, known)
        with torch.no_grad():
            assert gpu_kernels.head_loss(hidden, weight, targets, 99, known).item() == pytest.approx(found.item(), 1e-4)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    assert_agree(*(with_gradients(loss, [hidden, weight]) for loss in (found, expected)), TOLERANCE[dtype])


def test_a_logit_that_overflows_shows_in_the_loss_and_the_gradients():
    hidden, weight = random(1, 3, 16), (1e5 * random(64, 16)).detach().requires_grad_()
    with torch.autocast(DEVICE, torch.float16):
        loss = gpu_kernels.head_loss(hidden, weight, torch.ones(1, 3, dtype=torch.long, device=DEVICE), 4)
    assert not any(x.isfinite().all() for x in with_gradients(loss, [hidden, weight]))


@every_dtype
@pytest.mark.parametrize("table", [(5, 1, 12), (2, 5, 1, 12)], ids=["shared positions", "packed"])
def test_rope_and_swiglu_and_their_gradients_are_the_plain_ones(table, dtype):
    x, up, weights = (random(2, 3, 5, 12, dtype=dtype).transpose(1, 2) for _ in range(3))
    cos, sin = random(2, *table).detach()
    for kernel, plain, inputs in [
        (gpu_kernels.Rotate, fused_ops.rotate_pairs, (x, cos, sin)),
        (gpu_kernels.SwiGLU, lambda gate, up: F.silu(gate) * up, (x, up)),
    ]:
        assert_agree(*(with_gradients(f(*inputs), inputs, weights) for f in (kernel.apply, plain)), TOLERANCE[dtype])


def test_rope_with_learned_tables_and_other_activations_are_left_to_pytorch():
    stock, gelu = (routes.speed_up(random_model(mlp=mlp).to(DEVICE)).blocks[0] for mlp in ("swiglu", "gelu"))
    x, (cos, sin) = random(2, 5, 3, 12), random(2, 5, 1, 12)
    assert "Rotate" in stock.attn.rope(x, cos.detach(), sin.detach()).grad_fn.name()
    assert "Rotate" not in stock.attn.rope(x, cos, sin).grad_fn.name()
    assert "SwiGLU" in stock.mlp.activation(x, x).grad_fn.name()
    assert torch.equal(gelu.mlp.activation(x, x), F.gelu(x) * x)


def from_step_3(function, change):
    """An edit that changes nothing until the third step."""
    return lambda self, *inputs: change(function(self, *inputs)) if STEP[-1] >= 3 else function(self, *inputs)


@pytest.mark.parametrize(
    ("owner", "method", "change"),
    [
        (GPT, "token_losses", lambda losses: losses * 2),
        (GPT, "logits", lambda logits: 30 * torch.tanh(logits)),
        (RoPE, "forward", lambda x: -x.flip(1)),
        (Activation, "forward", lambda x: 30 * x),
    ],
)
def test_an_edit_that_starts_at_a_later_step_takes_effect_with_the_kernels_on(
    data, owner, method, change, fused_calls, monkeypatch
):
    def losses_of(*more):
        STEP.append(0)
        state, found = state_for(data, *RUN, "--n_embed", 32, *more), []
        state.model.load_state_dict(random_model(**vars(state.model.config)).state_dict())
        for step, batch in zip(range(1, 5), steps_of(state), strict=False):
            STEP.append(step)
            found.append(script.update(state, batch)[0].item())
        return found

    stock = losses_of(*PLAIN)
    monkeypatch.setattr(owner, method, from_step_3(getattr(owner, method), change))
    with_kernels = losses_of()
    assert len(fused_calls) == (2 if owner is GPT else 4)
    assert with_kernels == pytest.approx(losses_of(*PLAIN), rel=1e-3)
    assert with_kernels[:2] == pytest.approx(stock[:2], rel=1e-3) and with_kernels[2] != pytest.approx(
        stock[2], rel=3e-3
    )


def first_update(data, *more):
    """The loss and the gradients of a run's first update, on a model with every weight random."""
    state, gradients = state_for(data, *RUN, *more), []
    state.model.load_state_dict(random_model(**vars(state.model.config)).state_dict())
    if state.scaler.is_enabled():
        state.scaler.load_state_dict(state.scaler.state_dict() | {"scale": 1024.0})
    state.optimizer.step = lambda **_: gradients.extend(p.grad for p in state.model.parameters())
    return [script.update(state, next(steps_of(state)))[0], *gradients]


@pytest.fixture
def fused_calls(monkeypatch):
    """The calls of the loss's kernel on the model's own head, which the start-up check makes narrower."""
    calls, real = [], gpu_kernels.head_loss
    monkeypatch.setattr(
        gpu_kernels, "head_loss", lambda x, *more: (calls.extend([1] * (x.size(-1) == 32)), real(x, *more))[1]
    )
    return calls


@pytest.mark.parametrize(
    ("more", "tolerance"),
    [("", 2e-3), ("--tie_embeddings --loss_chunk 5", 2e-3), ("--dtype float16 --n_kv_head 1", 1e-2)],
)
def test_an_update_is_the_one_without_kernels(data, more, tolerance, fused_calls):
    line = ["--n_embed", 32, *more.split()]
    expected = first_update(data, *line, *PLAIN)
    assert not fused_calls
    assert_agree(first_update(data, *line), expected, tolerance)
    assert fused_calls


def test_with_a_soft_cap_edited_in_the_loss_takes_the_plain_path(data, fused_calls, monkeypatch):
    stock = first_update(data, "--n_embed", 32, *PLAIN)
    monkeypatch.setattr(GPT, "logits", lambda model, hidden: torch.tanh(F.linear(hidden, model.head.weight)))
    capped = first_update(data, "--n_embed", 32)
    assert not fused_calls and abs(capped[0] - stock[0]) > 0.05
    assert_agree(capped, first_update(data, "--n_embed", 32, *PLAIN), 2e-3)


@pytest.mark.parametrize("fault", ["a wrong gradient", "a wrong rotation", "no compiler"])
def test_a_kernel_that_fails_its_check_is_named_once_and_the_run_is_the_plain_one(data, fault, monkeypatch):
    if fault == "a wrong gradient":
        monkeypatch.setattr(gpu_kernels, "add_matmul", lambda total, a, b, is_first: total.copy_(a @ b))
    elif fault == "a wrong rotation":
        real = gpu_kernels.rotated
        monkeypatch.setattr(gpu_kernels, "rotated", lambda *inputs, is_backward: real(*inputs, False))
    else:
        monkeypatch.setattr(gpu_kernels, "swiglu_kernel", {})
    line = ["--preset", "cpu", *RUN, "--data", data, "--max_iters", 3, "--eval_iters", 1, "--sample_tokens", 0]
    assert run("train", *line, "--log_interval", 1).stderr.count("training without our") == 1
    run("train", *line, "--log_interval", 1, *PLAIN, "--out_dir", "plain")
    assert dict(losses("out")) == pytest.approx(dict(losses("plain")), rel=1e-4)
