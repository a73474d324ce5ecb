import copy

import pytest
import torch
from lion_pytorch import Lion
from support import every_architecture, random_model

import train as script
from config import LR_GROUPS, TrainingConfig
from gptkiln.planning.resumed import Progress
from gptkiln.training import metrics
from gptkiln.training.state import State
from optim import Optimizer, orthogonalise, parameter_roles


def config(**more):
    return TrainingConfig(
        **dict(device="cpu", learning_rate=1.0, min_lr=0.1, warmup_iters=10, lr_decay_iters=110) | more
    )


def learning_rate(cfg, step, group=None):
    """What train.py gives at this step of a run with these settings."""
    state = State.__new__(State)
    state.cfg, state.progress = cfg, Progress(step)
    return script.learning_rate(state, group)


def block_of(name):
    """The paper's block for a parameter, from its name alone."""
    layer = name.rpartition(".")[0]
    if layer.endswith("norm"):
        return "ln"
    if ".attn." in layer:
        return "qk" if layer.endswith((".q", ".k")) else "vo"
    return "mlp" if ".mlp." in layer else "pe" if layer == "pe" else "embed"


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (dict(), {1: 0.1, 5: 0.5, 10: 1.0, 35: 0.8681981, 60: 0.55, 110: 0.1, 500: 0.1}),
        (dict(schedule="linear"), {10: 1.0, 35: 0.775, 110: 0.1}),
        (dict(schedule="constant"), {5: 0.5, 60: 1.0, 110: 1.0}),
        (dict(schedule="wsd", decay_fraction=0.2), {5: 0.5, 90: 1.0, 100: 0.55, 110: 0.1}),
        (dict(decay_lr=False), {1: 1.0, 110: 1.0}),
        (dict(warmup_iters=0, lr_decay_iters=2), {1: 0.55, 2: 0.1}),
        (dict(warmup_iters=110), {55: 0.5, 110: 1.0}),
    ],
)
def test_schedules_have_the_values_worked_out_on_paper(more, expected):
    assert {step: learning_rate(config(**more), step) for step in expected} == pytest.approx(expected)


def test_blocks_climb_at_one_slope_and_end_on_one_floor():
    cfg = config(qk_alpha=8, vo_alpha=4, max_mlp_lr=0.5, max_pe_lr=0.0)
    assert [learning_rate(cfg, 7, block) for block in ("qk", "vo", "ln")] == pytest.approx([0.7] * 3)
    assert [learning_rate(cfg, 80, "qk"), learning_rate(cfg, 40, "vo"), learning_rate(cfg, 10, "mlp")] == [8, 4, 0.5]
    assert learning_rate(cfg, 95, "qk") == pytest.approx(4.05)
    assert [learning_rate(cfg, 110, block) for block in LR_GROUPS] == pytest.approx([0.1, 0, 0.1, 0.1, 0.1, 0.1])


@every_architecture
@pytest.mark.parametrize("rule", ["muon", "adamw", "lion"])
def test_every_parameter_is_in_exactly_one_group(architecture, rule):
    model = random_model(architecture)
    groups = Optimizer(model, config(optimizer=rule), torch.float32).param_groups
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    assert all(group["weight_decay"] == 0 for group in groups if group["lr_group"] == "ln")


@every_architecture
def test_embed_weight_decay_shrinks_the_embeddings_and_the_head_and_nothing_else(architecture):
    model = random_model(architecture)
    before = copy.deepcopy(model.state_dict())
    optimizer = Optimizer(model, config(optimizer="muon", weight_decay=0.0, embed_weight_decay=1e-3), torch.float32)
    for p in model.parameters():
        p.grad = torch.zeros_like(p)  # so that weight decay is all that moves a weight
    optimizer.step()
    for name, p in model.named_parameters():
        decays = p.dim() == 2 and not name.startswith(("blocks.", "ngram_embed."))
        assert p.norm() < before[name].norm() if decays else torch.equal(p, before[name]), name


def test_parameters_are_in_the_blocks_that_the_paper_gives_them():
    expected = {
        "embed.weight": "embed", "head.weight": "embed", "pe.weight": "pe", "final_norm.bias": "ln",
        "blocks.0.attn.q_norm.weight": "ln", "blocks.0.mlp_norm.weight": "ln", "blocks.0.attn.q.bias": "qk",
        "blocks.0.attn.k.weight": "qk", "blocks.0.attn.v.weight": "vo", "blocks.0.attn.out.weight": "vo",
        "blocks.0.mlp.gate.weight": "mlp", "blocks.0.mlp.out.bias": "mlp",
    }  # fmt: skip
    roles = parameter_roles(random_model(positions="learned", norm="layernorm", bias=True))
    assert {name: roles[name][0] for name in expected} == expected


def set_gradients(step, *models):
    for model in models:
        torch.manual_seed(step)
        for p in model.parameters():
            p.grad = torch.randn_like(p)


@pytest.mark.parametrize(("rule", "reference"), [("adamw", torch.optim.AdamW), ("lion", Lion)])
def test_adamw_and_lion_match_their_references_step_for_step(rule, reference):
    ours = random_model("gpt2")
    theirs = copy.deepcopy(ours)
    cfg = config(optimizer=rule, learning_rate=0.01, decay_lr=False, qk_alpha=3, weight_decay=0.3, beta1=0.8, beta2=0.9)
    groups = [
        {"params": [p], "lr": 0.03 if ".q." in name or ".k." in name else 0.01, "weight_decay": 0.3 * (p.dim() == 2)}
        for name, p in theirs.named_parameters()
    ]
    optimizer, reference = Optimizer(ours, cfg, torch.float32), reference(groups, betas=(0.8, 0.9))
    for step in range(1, 8):
        set_gradients(step, ours, theirs)
        optimizer.step(finite=torch.tensor(True))
        reference.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_matches_torch():
    ours = random_model("qwen3")
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    optimizer = Optimizer(ours, config(learning_rate=0.002, decay_lr=False, weight_decay=50.0), torch.bfloat16)
    named = dict(theirs.named_parameters())
    groups = [
        {"params": [named[name] for name in x["param_names"]], "lr": x["lr"], "weight_decay": x["weight_decay"]}
        for x in optimizer.param_groups
        if x["rule"] == "muon"
    ]
    reference = torch.optim.Muon(groups, momentum=TrainingConfig.muon_momentum)
    for step in range(1, 6):
        set_gradients(step, ours, theirs)
        optimizer.step(finite=torch.tensor(True))
        reference.step()
    matrices = [name for name, p in named.items() if name.startswith("blocks") and p.dim() == 2]
    assert len(matrices) == 14
    for name in matrices:  # both round to bfloat16 at each iteration, in products of different shapes
        assert (ours.state_dict()[name] - named[name]).norm() < 0.02 * (named[name] - before[name]).norm()


@pytest.mark.parametrize("rule", ["muon", "adamw", "lion"])
def test_a_non_finite_update_changes_nothing(rule):
    model = random_model()
    optimizer = Optimizer(model, config(optimizer=rule), torch.float32)
    set_gradients(1, model)
    optimizer.step(finite=torch.tensor(True))
    before = copy.deepcopy((model.state_dict(), optimizer.named_state()))
    for p in model.parameters():
        p.grad.view(-1)[:2] = torch.tensor([torch.nan, torch.inf])
    optimizer.step(finite=torch.tensor(False))
    torch.testing.assert_close((model.state_dict(), optimizer.named_state()), before, rtol=0, atol=0)


def test_sharpness_averages_to_the_fisher_diagonal_from_per_example_gradients():
    model = random_model("gpt2-untied", vocab_size=5, n_layer=1, n_embed=8, n_head=2)
    inputs = torch.tensor([[0, 3, 1], [4, 2, 2]])
    names, params = zip(*model.named_parameters(), strict=True)
    exact = {
        block: [0.0, sum(p.numel() for n, p in model.named_parameters() if block_of(n) == block)] for block in LR_GROUPS
    }
    for log_prob in model(inputs)[0].log_softmax(-1).flatten():  # every label at every place, by its probability
        for name, grad in zip(names, torch.autograd.grad(log_prob, params, retain_graph=True), strict=True):
            exact[block_of(name)][0] += (log_prob.exp() * grad.square().sum()).item() / inputs.numel()
    generator = torch.Generator().manual_seed(0)
    estimates = [metrics.sharpness(model, inputs, generator) for _ in range(600)]
    for block, (total, count) in exact.items():
        assert sum(one[block] for one in estimates) / 600 == pytest.approx(total / count, rel=0.12)


@every_architecture
def test_the_modules_put_each_stock_parameter_in_the_block_that_its_name_says(architecture):
    roles = parameter_roles(random_model(architecture))
    assert all(block == block_of(name) for name, (block, _) in roles.items())


@pytest.mark.parametrize("shape", [(128, 128), (344, 128), (64, 512)])
@pytest.mark.parametrize("size", [1e-7, 1e-3, 1.0])
def test_float16_iterations_are_at_least_as_accurate_as_bfloat16s(shape, size):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(1, *shape), full_matrices=False)
    gradient = size * left * torch.arange(1, min(shape) + 1) ** -1.0 @ right  # real ones are near low rank too
    exact = orthogonalise(gradient, torch.float64)
    errors = [(orthogonalise(gradient, dtype) - exact).norm() for dtype in (torch.float16, torch.bfloat16)]
    assert errors[0] < errors[1] and errors[0] < 0.02 * exact.norm()


@pytest.mark.parametrize("rule", ["muon", "adamw", "lion"])
def test_the_optimizer_works_in_a_loop_of_ones_own_with_a_scheduler_and_a_state_dict(rule):
    def start(model):
        optimizer = Optimizer(model, TrainingConfig(optimizer=rule))
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def steps(model, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            loss = optimizer.step(lambda: (found := model(ids, ids)[1], found.backward())[0])
            scheduler.step()
        return loss

    model, ids = random_model(), torch.arange(16)[None]
    model.embed.weight.requires_grad_(False)
    optimizer, scheduler = start(model)
    first, table = steps(model, optimizer, scheduler), model.embed.weight.clone()
    twin = copy.deepcopy(model)
    twin_optimizer, twin_scheduler = start(twin)
    twin_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert steps(model, optimizer, scheduler) == steps(twin, twin_optimizer, twin_scheduler) < first
    assert optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["initial_lr"] / 16
    assert torch.equal(model.embed.weight, table) and model.embed.weight not in optimizer.state
    extra = torch.ones(3, requires_grad=True)
    optimizer.add_param_group({"params": [("extra", extra)], "lr": 0.5})
    extra.sum().backward(), optimizer.step()
    assert extra.tolist() == pytest.approx([0.5] * 3)


def test_muons_momenta_are_stacked_once_and_again_when_other_parameters_have_gradients():
    model = random_model()
    optimizer, (first, second) = Optimizer(model, config()), (block.mlp.out.weight for block in model.blocks)
    addresses = []
    for step in (1, 2):
        set_gradients(step, model)
        optimizer.step()
        addresses.append([optimizer.state[p]["momentum"].untyped_storage().data_ptr() for p in (first, second)])
    assert len({*addresses[0], *addresses[1]}) == 1
    before = [optimizer.state[p]["momentum"].clone() for p in (first, second)]
    first.grad = None
    optimizer.step()
    assert torch.equal(optimizer.state[first]["momentum"], before[0])
    torch.testing.assert_close(optimizer.state[second]["momentum"], before[1].lerp(second.grad, 0.1))
