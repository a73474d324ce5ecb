import math

import pytest
import torch
import torch.nn.functional as F
from support import every_architecture, random_model, write

import cpu
import ops
from dataset import Batch
from generate import Decoder
from model import rope_frequencies, rotation
from objectives import Route, next_token_loss


def some_ids(*shape):
    return torch.randint(64, shape, generator=torch.Generator().manual_seed(1))


def plain_attention(layer, x, c):
    """One head and one position at a time, with RoPE as a product of complex numbers."""

    def head(linear, norm, t, h):
        vector = linear(x[t])[h * c.head_width : (h + 1) * c.head_width]
        if norm is None:
            return vector
        if c.qk_norm:
            vector = vector / (vector.square().mean() + c.norm_eps).sqrt() * norm.weight
        if c.positions == "rope":
            half = c.head_width // 2
            speeds = rope_frequencies(c, x.device) if c.rope_scaling else c.rope_base ** (-torch.arange(half) / half)
            turned = torch.complex(vector[:half], vector[half:]) * torch.exp(1j * t * speeds)
            vector = torch.cat([turned.real, turned.imag])
        return vector

    outputs = []
    for t in range(len(x)):
        heads, seen = [], range(t + 1)[-(c.sliding_window or 99) :]
        for h in range(c.n_head):
            shared = h // (c.n_head // c.kv_heads)
            keys = torch.stack([head(layer.k, layer.k_norm, s, shared) for s in seen])
            values = torch.stack([head(layer.v, None, s, shared) for s in seen])
            heads.append((keys @ head(layer.q, layer.q_norm, t, h) / math.sqrt(c.head_width)).softmax(0) @ values)
        outputs.append(layer.out(torch.cat(heads)))
    return torch.stack(outputs)


@every_architecture
def test_attention_equals_a_plain_reference(architecture):
    model = random_model(architecture)
    c, layer, x, positions = model.config, model.blocks[0].attn, torch.randn(6, 32), torch.arange(6)
    turn = rotation(c, positions) if c.positions == "rope" else None
    torch.testing.assert_close(layer(x[None], positions, turn, None)[0], plain_attention(layer, x, c))


@every_architecture
def test_no_token_sees_ahead(architecture):
    model, ids = random_model(architecture), some_ids(2, 16)
    changed = torch.cat([ids[:, :9], (ids[:, 9:] + 1) % 64], 1)
    before, after = model(ids)[0], model(changed)[0]
    assert torch.equal(before[:, :9], after[:, :9])
    assert not torch.allclose(before[:, 9], after[:, 9])


@every_architecture
@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
@torch.no_grad()
def test_cached_logits_equal_uncached(architecture, fixed_shapes, batch):
    model, ids = random_model(architecture), some_ids(batch, 16)
    decoder = Decoder(model, batch, 16, graphed=fixed_shapes)
    decoder.prefill(some_ids(batch, 12).flip(1))  # what an earlier prompt left in the cache must not show
    cached = [decoder.prefill(ids[:, :5])] + [decoder.advance(ids[:, t]) for t in range(5, 16)]
    torch.testing.assert_close(torch.stack(cached, 1), model(ids)[0][:, 4:])


def mean_loss(model, x, y, chunk):
    total, count = next_token_loss(model, Batch(x, y), Route(chunk, chunk))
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
    model.recompute = recompute
    torch.testing.assert_close(with_gradients(lambda x, y: mean_loss(model, x, y, chunk)), expected)


def test_the_short_rms_norm_has_the_stock_ones_values_and_gradients():
    x, weight, grad = torch.randn(2, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(2, 3, 8)
    ours, stock = ops.ShortRMSNorm.apply(x, weight, 0.1), F.rms_norm(x, (8,), weight, 0.1)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (x, weight), grad)] for y in (ours, stock)))


@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_one_row_times_a_matrix_equals_the_stock_product(threads, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "is_amd", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = (torch.randint(-4, 5, shape).to(dtype) for shape in ((1, 1, 8), (10, 8), (10,)))
    torch.testing.assert_close(ops.linear(x, weight, bias), F.linear(x, weight, bias))


def test_a_product_run_as_a_convolution_has_the_same_values_and_gradients(monkeypatch):
    monkeypatch.setattr(cpu, "has_slow_blas", lambda: True)
    *inputs, grad = (
        torch.randint(-4, 5, shape).float().requires_grad_() for shape in ((2, 300, 8), (5, 8), (5,), (2, 300, 5))
    )
    torch.testing.assert_close(
        *([y := f(*inputs), *torch.autograd.grad(y, inputs, grad)] for f in (ops.linear, F.linear))
    )


def test_repeating_shared_heads_equals_sharing_them(monkeypatch):
    model, ids = random_model("llama"), some_ids(2, 16)
    expected = model(ids)[0]
    monkeypatch.setattr(ops, "fuses_shared_heads", lambda q, masked: False)
    torch.testing.assert_close(model(ids)[0], expected)


def test_the_loss_covers_every_position():
    model, x, y = random_model(), some_ids(2, 16), some_ids(2, 16).flip(0)
    logits, loss = model(x, y)
    torch.testing.assert_close(loss, -F.log_softmax(logits, -1).gather(2, y[..., None]).mean())


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="block_size"):
        random_model()(some_ids(1, 17))


@pytest.mark.parametrize(
    ("vendor", "instructions", "routes"),
    [
        ("GenuineIntel", "AVX512", []),
        ("AuthenticAMD", "AVX2", ["one_row"]),
        ("AuthenticAMD", "AVX512", ["one_row", "as_convolution"]),
    ],
)
@torch.no_grad()
def test_a_cpu_gets_only_the_routes_that_were_measured_to_win_on_its_kind(vendor, instructions, routes, monkeypatch):
    taken, info = [], write("cpuinfo", f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(cpu, "Path", lambda name: info)
    monkeypatch.setattr(cpu, "is_amd", cpu.is_amd.__wrapped__)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    for name in ("one_row", "as_convolution"):
        monkeypatch.setattr(cpu, name, lambda *_, name=name: taken.append(name))
    for rows in (1, 600):
        ops.linear(torch.ones(rows, 4), torch.ones(3, 4))
    assert taken == routes


@pytest.mark.parametrize("chunk", [0, 5])
def test_ignored_targets_add_nothing_and_a_batch_of_them_has_no_loss(chunk):
    model, x, y = random_model(), some_ids(2, 16), some_ids(2, 16).flip(0)
    y[:, :9] = ops.IGNORE
    expected = F.cross_entropy(model(x)[0][:, 9:].flatten(0, 1), y[:, 9:].flatten())
    both = (mean_loss(model, x, y, chunk), expected)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in both))
    nothing = mean_loss(model, x, torch.full_like(y, ops.IGNORE), chunk)
    assert nothing == 0 and not any(grad.any() for grad in torch.autograd.grad(nothing, list(model.parameters())))


def test_the_cpus_cross_entropy_matches_pytorchs_even_where_a_probability_rounds_to_zero():
    torch.manual_seed(0)
    logits = (torch.randn(6, 9) * torch.tensor([1, 1, 10, 300, 300, 0])[:, None]).requires_grad_()
    targets, weights = torch.tensor([3, ops.IGNORE, 0, logits[3].argmin(), logits[4].argmax(), 8]), torch.rand(6)
    found = ops.cross_entropy(logits, targets)
    expected = F.cross_entropy(logits, targets, ignore_index=ops.IGNORE, reduction="none")
    assert expected[3] > 200
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses @ weights, logits)[0] for losses in (found, expected)))
