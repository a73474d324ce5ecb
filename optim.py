"""Parameter groups, learning-rate schedules, and the optimizer, which has three update rules: Muon, AdamW and Lion.

train.py calls these. To train with an optimizer of your own, return it from `make_optimizer`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from config import TrainingConfig
from messages import UserError
from ops import RMSNorm, scaled
from runtime import must_skip_on_host, to_device

ParamGroup = dict[str, Any]
NORMS = (RMSNorm, nn.RMSNorm, nn.LayerNorm, nn.GroupNorm)

# Each maps the fraction of the decay that is done to the learning rate, on a scale from min_lr (0) to the peak (1).
SCHEDULES: dict[str, Callable[[float, TrainingConfig], float]] = {
    "cosine": lambda done, cfg: (1 + math.cos(math.pi * done)) / 2,  # train.py spells this one out
    "linear": lambda done, cfg: 1 - done,
    "constant": lambda done, cfg: 1.0,
    "wsd": lambda done, cfg: min(1.0, (1 - done) / cfg.decay_fraction),
}
# What each rule stores for a parameter. "mean" and "square" are PyTorch's `exp_avg` and `exp_avg_sq`.
MOMENTS = {"muon": ("momentum",), "lion": ("momentum",), "adamw": ("mean", "square")}


def peak_learning_rate(cfg: TrainingConfig, lr_group: str | None) -> float:
    own_peak, alpha = (getattr(cfg, f"max_{lr_group}_lr"), getattr(cfg, f"{lr_group}_alpha")) if lr_group else (None, 1)
    return alpha * (cfg.learning_rate if own_peak is None else own_peak)


def warmup_steps(cfg: TrainingConfig, lr_group: str | None) -> float:
    return (cfg.warmup_iters or 0) * (getattr(cfg, f"{lr_group}_alpha") if lr_group else 1)


def learning_rate(cfg: TrainingConfig, step: int, block: str | None = None) -> float:
    """For a loop of your own: what `train.learning_rate` gives at update `step`, counted from 1.

    `block` is one of the LR_GROUPS, which the Blockwise LR paper calls blocks. It is not a transformer block.
    """
    assert cfg.lr_decay_iters is not None and cfg.min_lr is not None
    peak, warmup = peak_learning_rate(cfg, block), warmup_steps(cfg, block)
    if not cfg.decay_lr:
        return peak
    if step <= warmup:
        return peak * step / warmup
    done = 1.0 if step >= cfg.lr_decay_iters else (step - warmup) / (cfg.lr_decay_iters - warmup)
    floor = min(cfg.min_lr, peak)
    return floor + (peak - floor) * SCHEDULES[cfg.schedule](done, cfg)


def parameter_roles(model: Any) -> dict[str, tuple[str, str]]:
    """Returns each parameter's learning-rate group, and its kind: "table", "matrix", "vector" or "head".

    Both follow from the module that holds it. A table is an embedding's weight, and a matrix is the weight of a linear
    layer inside a transformer block. Whatever else has two or more dimensions is treated as the head is.
    """

    def walk(module: nn.Module, lr_group: str) -> Iterator[tuple[Tensor, tuple[str, str]]]:
        lr_group = "ln" if isinstance(module, NORMS) else getattr(module, "lr_group", None) or lr_group
        for p in module.parameters(recurse=False):
            if isinstance(module, nn.Embedding):
                yield p, ("pe" if module is model.pe else "embed", "table")
            elif p.dim() <= 1:
                yield p, (lr_group, "vector")
            else:
                yield p, (lr_group, "matrix" if isinstance(module, nn.Linear) and lr_group != "embed" else "head")
        for child in module.children():
            yield from walk(child, lr_group)

    roles = dict(walk(model, "embed"))
    return {name: roles[p] for name, p in model.named_parameters()}


def recipe(cfg: TrainingConfig, model: Any, kind: str) -> tuple[str, float, float]:
    """Returns the update rule, the multiple of the learning rate, and the weight decay for a kind of parameter."""
    if cfg.optimizer != "muon":
        return cfg.optimizer, 1.0, 0.0 if kind == "vector" else cfg.weight_decay
    config, scale = model.config, 1.0 if cfg.rate_scale is None else cfg.rate_scale
    if kind == "vector":
        return "adamw", scale * cfg.vector_gain, 0.0
    if kind == "matrix":
        return "muon", scale * cfg.matrix_gain, cfg.weight_decay / 5  # less, as its learning rate is high
    if kind == "table" and config.init == "zero" and not config.tie_embeddings:  # initialised with std 1
        return "adamw", scale * cfg.table_gain, cfg.embed_weight_decay
    return "adamw", scale * cfg.head_gain * math.sqrt(128 / config.n_embed), cfg.embed_weight_decay


def parameter_groups(model: Any, cfg: TrainingConfig) -> list[ParamGroup]:
    """Returns `param_groups` for any PyTorch optimizer. train.py sets each `lr` from its `lr_group` and `gain`."""
    groups: dict[tuple, ParamGroup] = {}
    for (name, p), (lr_group, kind) in zip(model.named_parameters(), parameter_roles(model).values(), strict=True):
        rule, gain, decay = recipe(cfg, model, kind)
        settings = dict(
            lr_group=lr_group, rule=rule, gain=gain, weight_decay=decay, lr=gain * peak_learning_rate(cfg, lr_group)
        )
        group = groups.setdefault(tuple(settings.values()), settings | {"params": [], "param_names": []})
        group["params"].append(p)
        group["param_names"].append(name)
    return list(groups.values())


def make_optimizer(model: Any, cfg: TrainingConfig, muon_dtype: torch.dtype) -> Any:
    """Any `torch.optim.Optimizer` works here, such as `torch.optim.SGD(parameter_groups(model, cfg), momentum=0.9)`.

    Add a name for it to `optimizer` in config.py, and return it for that name. It runs without CUDA graphs.
    """
    if cfg.optimizer not in MOMENTS:
        raise UserError(f"optim.py has no optimizer {cfg.optimizer!r}; return one from its make_optimizer")
    return Optimizer(model, cfg, muon_dtype)


def step_if_finite(optimizer: torch.optim.Optimizer, finite: Tensor) -> None:
    if isinstance(optimizer, Optimizer):
        optimizer.step(None, finite)
    elif finite:  # this waits for the device, which our own optimizer need not do
        optimizer.step()


def rate_scale(tokens_per_step: int, steps: int) -> float:
    """The best learning rate rises with the batch size and falls with the run's length, within the range we swept."""
    return min(2.0, min(2.0, (tokens_per_step / 1536) ** 0.3) * (500 / steps) ** 0.3)


def orthogonalise(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes the singular values of (N, rows, columns) matrices toward 1, by Muon's Newton-Schulz iteration."""
    tall = stack.size(1) > stack.size(2)
    x = stack.mT if tall else stack  # wide, so that the Gram matrix is the smaller one
    if dtype != torch.float16:  # in float16 a small gradient would round to zero, so it is scaled up first
        x = x.to(dtype)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def muon(grad: Tensor, momentum: Tensor, finite: Tensor, beta: float, dtype: torch.dtype) -> Tensor:
    """Returns Muon's update for a stack of matrices: the Nesterov momentum, orthogonalised."""
    momentum.lerp_(grad, (1 - beta) * finite)
    _, rows, columns = grad.shape
    nesterov = torch.empty_like(grad, dtype=dtype) if dtype == torch.bfloat16 else grad  # rounded as it is written
    update = orthogonalise(torch.lerp(grad, momentum, beta, out=nesterov), dtype)
    if rows <= columns:
        return update
    return scaled(update, finite.new_full((), (rows / columns) ** 0.5, dtype=torch.float32), torch.float32)


def lion(grad: Tensor, momentum: Tensor, finite: Tensor, beta1: float, beta2: float) -> Tensor:
    direction = grad.lerp(momentum, beta1).sign_()
    momentum.lerp_(grad, (1 - beta2) * finite)
    return direction


@dataclass
class Group:
    """For code written against version 0.1: one of the optimizer's `param_groups`, with its parameters by name."""

    block: str
    rule: str
    gain: float
    weight_decay: float
    params: dict[str, Tensor]


class OptimizerState(defaultdict):
    """PyTorch's `optimizer.state`. It can also be called, as in version 0.1, to get the moments by name."""

    groups: list[ParamGroup]

    def __call__(self) -> dict[str, Tensor]:
        named = (pair for group in self.groups for pair in zip(group["param_names"], group["params"], strict=True))
        return {f"{name}.{moment}": tensor for name, p in named for moment, tensor in self.get(p, {}).items()}


class Optimizer(torch.optim.Optimizer):
    """Updates each parameter group by its `rule`. It also works in a loop of your own, like any PyTorch optimizer.

    The learning rates and moments stay in the same tensors, and a step reads nothing back from the GPU, so a CUDA graph
    can record it. `compiled` has no effect: compiling these few large operations takes a minute and saves little.
    """

    state: Any

    def __init__(
        self, model: Any, cfg: TrainingConfig, muon_dtype: torch.dtype = torch.float32, compiled: bool = False
    ) -> None:
        self.cfg, self.muon_dtype = cfg, muon_dtype
        defaults = dict(lr=cfg.learning_rate, weight_decay=0.0, rule="adamw", lr_group=None, gain=1.0)
        defaults |= dict(betas=(cfg.beta1, cfg.beta2), eps=cfg.adam_eps, momentum=cfg.muon_momentum)
        groups: list[ParamGroup] = [defaults | group for group in parameter_groups(model, cfg)]
        # Set up as unpickling does it. The base constructor imports the compiler, a second of every run's start-up.
        self.__setstate__({"defaults": defaults, "state": {}, "param_groups": groups})
        for group in groups:
            for p in group["params"]:
                if p.requires_grad:
                    self.moments(p, group["rule"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"cfg": self.cfg, "muon_dtype": self.muon_dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"state": OptimizerState(dict, state["state"])})
        self.state.groups = self.param_groups
        self.sent_rates: list[float] = []
        self.device_rates = torch.zeros(0)

    @property
    def params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    @property
    def groups(self) -> list[Group]:
        return [
            Group(
                group["lr_group"],
                group["rule"],
                group["gain"],
                group["weight_decay"],
                dict(zip(group["param_names"], group["params"], strict=True)),
            )
            for group in self.param_groups
        ]

    def named_state(self) -> dict[str, Tensor]:
        """Returns the moments by parameter name, so that a checkpoint does not depend on how they are grouped."""
        return self.state()

    def moments(self, p: Tensor, rule: str) -> dict[str, Tensor]:
        if not self.state[p]:
            self.state[p] = {name: torch.zeros_like(p) for name in MOMENTS[rule]}
            if rule == "adamw":
                self.state[p]["count"] = torch.zeros((), device=p.device)
        return self.state[p]

    def rates(self, step: int) -> list[float]:
        """For a loop of your own: returns each group's learning rate at this step of the schedule."""
        return [group["gain"] * learning_rate(self.cfg, step, group["lr_group"]) for group in self.param_groups]

    def send_learning_rates(self) -> None:
        """Copies each group's `lr` to the tensor that the kernels read, if any has changed."""
        rates, device = [float(group["lr"]) for group in self.param_groups], self.param_groups[0]["params"][0].device
        if len(rates) != len(self.device_rates):
            self.device_rates = torch.zeros(len(rates), device=device)
        if rates != self.sent_rates:
            self.device_rates.copy_(to_device(torch.tensor(rates), device))
            self.sent_rates = rates

    @torch.no_grad()
    def step(self, rates: Any = None, finite: Tensor | None = None, closure: Any = None) -> Any:  # type: ignore[override]
        """Updates each parameter that has a gradient. `rates`, if given, first replaces each group's `lr`.

        If `finite` is false, the step is skipped. It is a tensor on the device, which avoids a synchronisation.
        """
        if callable(rates):  # PyTorch's first argument is the closure
            rates, closure = None, rates
        loss = torch.enable_grad()(closure)() if closure else None
        if rates is not None:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate
        self.send_learning_rates()
        finite = self.device_rates.new_ones(()) if finite is None else finite.float()
        if must_skip_on_host(finite):
            return loss
        for group, rate in zip(self.param_groups, self.device_rates.unbind(), strict=True):
            params = [p for p in group["params"] if p.grad is not None]
            if group["rule"] != "adamw":
                for shape in dict.fromkeys(p.shape for p in params):
                    self.step_stack(group, [p for p in params if p.shape == shape], rate * finite, finite)
            elif params:
                self.step_adamw(group, params, rate, finite)
        return loss

    def step_adamw(self, group: ParamGroup, params: list[Any], rate: Tensor, finite: Tensor) -> None:
        mean, square, count = ([self.moments(p, "adamw")[name] for p in params] for name in ("mean", "square", "count"))
        beta1, beta2 = group["betas"]
        adamw(
            params, [p.grad for p in params], mean, square, [], count, fused=True, found_inf=1 - finite, lr=rate,
            beta1=beta1, beta2=beta2, eps=group["eps"], weight_decay=group["weight_decay"],
            amsgrad=False, maximize=False,
        )  # fmt: skip

    def stacked_momentum(self, params: list[Any], rule: str) -> Tensor:
        """Returns the momenta as one tensor. Each parameter's own is a view of it, so it is stacked only once."""
        states = [self.moments(p, rule) for p in params]
        stack = states[0]["momentum"]._base
        if stack is None or len(stack) != len(states) or any(state["momentum"]._base is not stack for state in states):
            stack = torch.stack([state["momentum"] for state in states])
            for number, state in enumerate(states):
                state["momentum"] = stack[number]
        return stack

    def step_stack(self, group: ParamGroup, params: list[Any], rate: Tensor, finite: Tensor) -> None:
        """Applies Muon or Lion to parameters of one shape, stacked so that one kernel serves them all."""
        grad = torch.stack([p.grad for p in params]).nan_to_num_(0, 0, 0)
        momentum = self.stacked_momentum(params, group["rule"])
        if group["rule"] == "muon":
            direction = muon(grad, momentum, finite, group["momentum"], self.muon_dtype)
        else:
            direction = lion(grad, momentum, finite, *group["betas"])
        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(params, scaled(direction, rate, params[0].dtype).unbind())

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:  # the base class's method imports the compiler too
            return super().zero_grad(set_to_none=False)
        for p in self.params:
            p.grad = None


def block_of(name: str) -> str:
    """For code written against version 0.1: a parameter's learning-rate group, from its name. See `parameter_roles`."""
    layer = name.rpartition(".")[0]
    if layer.endswith("norm"):
        return "ln"
    if ".attn." in layer:
        return "qk" if layer.endswith((".q", ".k")) else "vo"
    return "mlp" if ".mlp." in layer else "pe" if layer == "pe" else "embed"
