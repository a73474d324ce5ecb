"""Each fast path computes what the plain model does, or falls back."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import every_architecture, random_model, some_ids, write

from dataset import Batch
from gptkiln.device import chunks, cpu, fused_ops, model_checks, routes
from gptkiln.device.chunks import ChunkedLoss
from gptkiln.training.objectives import next_token_loss
from model import GPT, IGNORE


def mean_loss(model, x, y, chunk):
    total, count = next_token_loss(model, Batch(x, y), ChunkedLoss(chunk, chunk))
    return total / count.clamp(min=1)


@pytest.mark.parametrize("architecture", ["default", "gpt2"])
@pytest.mark.parametrize(("chunk", "recompute"), [(7, False), (1000, False), (0, True)])
def test_saving_memory_changes_neither_loss_nor_gradients(architecture, chunk, recompute):
    def with_gradients(loss_of):
        torch.manual_seed(0)
        loss = loss_of(ids[:, :-1], ids[:, 1:])
        return loss, torch.autograd.grad(3 * loss, list(model.parameters()))

    model, ids = random_model(architecture, dropout=0.1).train(), some_ids(3, 17)
    expected = with_gradients(lambda x, y: model(x, y)[1])
    routes.wrap_blocks(model, compiled=False, recompute=recompute)
    torch.testing.assert_close(with_gradients(lambda x, y: mean_loss(model, x, y, chunk)), expected)


class RunningScale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        return x * self.scale.add_(x.detach().abs().mean()).clone()


def test_recomputing_updates_a_buffer_once_and_keeps_the_gradients():
    found, ids = [], some_ids(3, 17)
    for recompute in (False, True):
        torch.manual_seed(0)
        model = random_model("default").train()
        model.blocks[0].mlp = torch.nn.Sequential(RunningScale(), model.blocks[0].mlp)
        routes.wrap_blocks(model, compiled=False, recompute=recompute)
        gradients = torch.autograd.grad(model(ids[:, :-1], ids[:, 1:])[1], list(model.parameters()))
        found.append((gradients, model.blocks[0].mlp[0].scale))
    torch.testing.assert_close(*found)


def test_the_fast_rms_norm_has_the_stock_ones_values_and_gradients():
    x, weight, grad = torch.randn(2, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(2, 3, 8)
    ours, stock = cpu.FastRMSNorm.apply(x, weight, 0.1), F.rms_norm(x, (8,), weight, 0.1)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (x, weight), grad)] for y in (ours, stock)))


@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_one_token_times_a_matrix_equals_the_stock_matmul(threads, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "IS_AMD", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = (torch.randint(-4, 5, shape).to(dtype) for shape in ((1, 1, 8), (10, 8), (10,)))
    torch.testing.assert_close(cpu.linear(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("outputs", [1, 5, 12])
@pytest.mark.parametrize(
    "laid_out", [torch.clone, lambda t: t.mT.contiguous().mT, lambda t: t.repeat_interleave(2, -1)[..., ::2]]
)
def test_onednns_matmul_has_the_same_values_and_gradients(outputs, laid_out, monkeypatch):
    monkeypatch.setattr(cpu, "HAS_SLOW_BLAS", True)
    shapes = ((2, 300, 8), (outputs, 8), (2, 300, outputs))
    x, weight, grad = (laid_out(torch.randint(-4, 5, shape).float()).requires_grad_() for shape in shapes)
    inputs = x, weight, torch.arange(2.0 * outputs)[::2].requires_grad_()
    for upstream in (grad, torch.ones(()).expand_as(grad)):
        found = ([y := f(*inputs).mul_(2), *torch.autograd.grad(y, inputs, upstream)] for f in (cpu.linear, F.linear))
        torch.testing.assert_close(*found)


def test_repeating_shared_heads_equals_sharing_them(monkeypatch):
    model, ids = random_model("llama"), some_ids(2, 16)
    expected, asked = model(ids)[0], []
    monkeypatch.setattr(fused_ops, "has_fused_gqa", lambda q, masked: asked.append(masked))
    with fused_ops.ReplaceTorchFunction(F.scaled_dot_product_attention, fused_ops.attention):
        torch.testing.assert_close(model(ids)[0], expected)
    assert asked == [False, False]


@pytest.mark.parametrize(
    ("vendor", "instructions", "fast_paths"),
    [
        ("GenuineIntel", "AVX512", []),
        ("AuthenticAMD", "AVX2", ["single_token_linear"]),
        ("AuthenticAMD", "AVX512", ["single_token_linear", "onednn_linear"]),
    ],
)
@torch.no_grad()
def test_a_cpu_gets_only_the_fast_paths_that_were_measured_to_win_on_its_kind(
    vendor, instructions, fast_paths, monkeypatch
):
    taken, info = [], write("cpuinfo", f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(cpu, "Path", lambda name: info)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    monkeypatch.setattr(cpu, "IS_AMD", cpu.is_amd()), monkeypatch.setattr(cpu, "HAS_SLOW_BLAS", cpu.has_slow_blas())
    for name in ("single_token_linear", "onednn_linear"):
        monkeypatch.setattr(cpu, name, lambda x, *_, name=name: taken.append(name) or x + 0)
    for rows in (1, 600):
        cpu.linear(torch.ones(rows, 4), torch.ones(3, 4), None)
    assert taken == fast_paths


@pytest.mark.parametrize("chunk", [0, 5])
def test_ignored_targets_add_nothing_and_a_batch_of_them_has_no_loss(chunk):
    model, x, y = random_model(), some_ids(2, 16), some_ids(2, 16).flip(0)
    y[:, :9] = IGNORE
    expected = F.cross_entropy(model(x)[0][:, 9:].flatten(0, 1), y[:, 9:].flatten())
    both = (mean_loss(model, x, y, chunk), expected)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in both))
    nothing = mean_loss(model, x, torch.full_like(y, IGNORE), chunk)
    assert nothing == 0 and not any(grad.any() for grad in torch.autograd.grad(nothing, list(model.parameters())))


def test_the_cpus_cross_entropy_matches_pytorchs_even_where_a_probability_rounds_to_zero():
    torch.manual_seed(0)
    logits = (torch.randn(6, 9) * torch.tensor([1, 1, 10, 300, 300, 0])[:, None]).requires_grad_()
    targets, weights = torch.tensor([3, IGNORE, 0, logits[3].argmin(), logits[4].argmax(), 8]), torch.rand(6)
    found = cpu.FastCrossEntropy.apply(logits, targets)
    expected = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="none")
    assert expected[3] > 200
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, logits)[0] for losses in (found, expected)))


def loss_and_gradients(model, ids):
    loss = model(ids[:, :-1], ids[:, 1:])[1]
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@every_architecture
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_a_model_that_is_sped_up_has_the_plain_ones_loss_and_gradients(architecture, dtype, tolerance):
    plain, ids = random_model(architecture).train(), some_ids(3, 17)
    fast = routes.speed_up(copy.deepcopy(plain), dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        (expected, gradients), (found, ours) = loss_and_gradients(plain, ids), loss_and_gradients(fast, ids)
    assert found.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    assert not model_checks.differs(*(torch.cat([x.flatten() for x in each]) for each in (ours, gradients)), tolerance)
    assert fast(ids[:, :4], ids[:, :4])[0] is None and fast(ids[:, :4])[0].shape == (3, 4, 64)


def test_logits_that_were_left_out_are_computed_if_a_hook_on_the_model_uses_them():
    model, ids = random_model().train(), some_ids(3, 17)
    model.register_forward_hook(lambda _, inputs, out: (out[0], out[1] + 0.1 * out[0][:, -1].square().mean()))
    expected = loss_and_gradients(model, ids)
    loss = mean_loss(model, ids[:, :-1], ids[:, 1:], 7)
    torch.testing.assert_close((loss, torch.autograd.grad(loss, list(model.parameters()))), expected)
    assert "head_and_loss" not in vars(model)


def test_a_plain_call_takes_the_innermost_chunked_loss_and_the_model_is_left_as_it_was():
    model = random_model().train()
    ids = some_ids(3, 17)
    expected = loss_and_gradients(model, ids)
    batch = Batch(ids[:, :-1], ids[:, 1:])
    chunk_sizes = []
    model.head.register_forward_hook(lambda _, inputs, logits: chunk_sizes.append(logits.shape[:-1].numel()))

    with ChunkedLoss(rows=7).applied(model, batch):
        with ChunkedLoss(rows=20).applied(model, batch):
            torch.testing.assert_close(loss_and_gradients(model, ids), expected)
        torch.testing.assert_close(loss_and_gradients(model, ids), expected)
    model(batch.inputs, batch.targets)
    assert chunk_sizes == [20, 20, 8, *[7] * 6, 6, 48]


def test_a_tensor_is_cast_once_unless_it_has_changed_or_gradients_are_now_wanted():
    x = torch.ones(3, requires_grad=True) * 2
    with torch.no_grad():
        fused_ops.cast_once(x, torch.bfloat16)
    first = fused_ops.cast_once(x, torch.bfloat16)
    assert first.requires_grad and fused_ops.cast_once(x, torch.bfloat16) is first
    assert fused_ops.cast_once(x.add_(1), torch.bfloat16).tolist() == [3, 3, 3]


def keeping(self, hidden):
    self.kept = self.head(hidden)
    return self.kept


@pytest.mark.parametrize(
    ("method", "edit", "is_plain"),
    [
        ("logits", lambda self, hidden: F.linear(hidden, self.head.weight, None), True),
        ("logits", lambda self, hidden: self.head(hidden).clamp(max=1e30), False),
        ("logits", lambda self, hidden: self.head(hidden) * 1.0, False),
        ("logits", lambda self, hidden: F.linear(hidden, self.head.weight, torch.zeros(64)), False),
        ("logits", keeping, False),
        ("token_losses", lambda self, x, y: F.cross_entropy(x, y, reduction="none", ignore_index=-1), True),
        ("token_losses", lambda self, x, y: F.cross_entropy(x, y, reduction="none", ignore_index=0), False),
        ("token_losses", lambda self, x, y: F.cross_entropy(x, y, None, None, -1, None, "none", 1e-9), False),
    ],
)
def test_the_losss_kernel_replaces_only_operations_that_were_seen_to_run(method, edit, is_plain, monkeypatch):
    model = fused_ops.swap(random_model())
    assert chunks.plain_head_weight(model) is model.head.weight
    monkeypatch.setattr(GPT, method, edit)
    assert (chunks.plain_head_weight(model) is not None) == is_plain


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_on_the_head_rules_the_losss_kernel_out(kind):
    model = random_model()
    getattr(model.head, f"register_{kind}")(lambda *_: None)
    assert chunks.plain_head_weight(model) is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_that_was_sped_up_has_its_own_head(duplicate):
    model, ids = routes.speed_up(random_model().train()), some_ids(2, 16)
    twin = duplicate(model)
    twin(ids, ids)[1].backward()
    assert twin.head.weight.grad.any() and model.head.weight.grad is None


def test_speeding_a_model_up_leaves_its_modes_its_gradients_and_the_random_numbers_alone(monkeypatch):
    model, ids = random_model().train(), some_ids(2, 16)
    model.head.register_forward_hook(lambda *_: None)  # so that it is tried in chunks
    model.blocks[0].eval()
    model(ids, ids)[1].backward()
    before = torch.get_rng_state()
    routes.speed_up(model)
    assert [block.training for block in model.blocks] == [False, True] and model.head.weight.grad is not None
    assert torch.equal(torch.get_rng_state(), before)


def test_a_hook_on_the_heads_gradient_fires_once():
    plain, ids = random_model().train(), some_ids(3, 17)
    fast = routes.speed_up(copy.deepcopy(plain))
    for model in (plain, fast):
        model.head.weight.register_hook(lambda grad: grad / 2)
    torch.testing.assert_close(loss_and_gradients(fast, ids), loss_and_gradients(plain, ids))


def test_a_second_derivative_is_refused_rather_than_wrong():
    model, ids = routes.speed_up(random_model().train()), some_ids(2, 16)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(ids, ids)[1], model.embed.weight, create_graph=True)
