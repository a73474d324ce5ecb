"""The optimizer, with its update rules (Muon, AdamW, Lion and RMSprop), and the groups that parameters are put in.

To train with an optimizer of your own, return it from `make_optimizer`. The learning rate's schedule is in train.py.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from config import TrainingConfig, UserError
from model import GPT, Attention

ParamGroup = dict[str, Any]
NORMS = (nn.RMSNorm, nn.LayerNorm, nn.GroupNorm)

# What each rule stores for a parameter. "mean" and "square" are PyTorch's `exp_avg` and `exp_avg_sq`.
MOMENTS = {"muon": ("momentum",), "lion": ("momentum",), "adamw": ("mean", "square")}
RMSPROP_BETA = 0.9  # the decay rate of a row's mean squared gradient, for each step that uses the row


def peak_learning_rate(cfg: TrainingConfig, lr_group: str | None) -> float:
    own_peak = getattr(cfg, f"max_{lr_group}_lr", None)
    alpha = getattr(cfg, f"{lr_group}_alpha", 1)
    return alpha * (cfg.learning_rate if own_peak is None else own_peak)


def parameter_roles(model: GPT) -> dict[str, tuple[str, str]]:
    """Returns each parameter's learning-rate group, and its kind: "embedding", "matrix", "vector" or "head".

    Both follow from the module that holds it, whose `lr_group` attribute may name its group. A matrix is the weight of
    a linear layer inside a block. Whatever is neither that, an embedding nor a vector is treated as the head.
    """

    def walk(module: nn.Module, lr_group: str) -> Iterator[tuple[Tensor, tuple[str, str]]]:
        if isinstance(module, NORMS):
            lr_group = "ln"
        elif isinstance(module, Attention):
            lr_group = "vo"
        lr_group = getattr(module, "lr_group", lr_group)
        for p in module.parameters(recurse=False):
            if isinstance(module, nn.Embedding):
                yield p, ("pe" if module is model.pe else "embed", "embedding")
            elif p.dim() <= 1:
                yield p, (lr_group, "vector")
            else:
                yield p, (lr_group, "matrix" if isinstance(module, nn.Linear) and lr_group != "embed" else "head")
        for name, child in module.named_children():
            yield from walk(child, "qk" if isinstance(module, Attention) and name in ("q", "k") else lr_group)

    roles = dict(walk(model, "embed")) | dict(walk(model.blocks, "mlp"))
    return {name: roles[p] for name, p in model.named_parameters()}


def recipe(cfg: TrainingConfig, model: GPT, kind: str) -> tuple[str, float, float]:
    """Returns the update rule, the learning-rate multiplier, and the weight decay for a kind of parameter."""
    if cfg.optimizer != "muon":
        return cfg.optimizer, 1.0, 0.0 if kind == "vector" else cfg.weight_decay
    config = model.config
    scale = 1.0 if cfg.rate_scale is None else cfg.rate_scale
    if kind == "vector":
        return "adamw", scale * cfg.vector_gain, 0.0
    if kind == "matrix":
        return "muon", scale * cfg.matrix_gain, cfg.weight_decay / 5  # less, as its learning rate is high
    if kind == "embedding" and config.init == "zero" and not config.tie_embeddings:  # initialised with std 1
        return "adamw", scale * cfg.table_gain, cfg.embed_weight_decay
    return "adamw", scale * cfg.head_gain * math.sqrt(128 / config.n_embed), cfg.embed_weight_decay


def parameter_groups(model: GPT, cfg: TrainingConfig) -> list[ParamGroup]:
    """Returns `param_groups` for any PyTorch optimizer. train.py sets each `lr` from its `lr_group` and `gain`.

    A module's `lr_multiplier` attribute multiplies the gain of the parameters that it holds itself. With muon, an
    embedding whose `update_rule` attribute is "rmsprop" gets that rule, and no weight decay.
    """
    owners = {p: module for module in model.modules() for p in module.parameters(recurse=False)}
    roles = parameter_roles(model)
    groups: dict[tuple, ParamGroup] = {}
    for name, p in model.named_parameters():
        lr_group, kind = roles[name]
        rule, gain, decay = recipe(cfg, model, kind)
        gain *= getattr(owners[p], "lr_multiplier", 1)
        if cfg.optimizer == "muon" and getattr(owners[p], "update_rule", None) == "rmsprop":
            rule = "rmsprop"
            decay = 0.0
        lr = gain * peak_learning_rate(cfg, lr_group)
        settings = dict(lr_group=lr_group, rule=rule, gain=gain, weight_decay=decay, lr=lr)
        group = groups.setdefault(tuple(settings.values()), settings | {"params": [], "param_names": []})
        group["params"].append(p)
        group["param_names"].append(name)
    return list(groups.values())


def make_optimizer(model: GPT, cfg: TrainingConfig, muon_dtype: torch.dtype) -> Any:
    """Any `torch.optim.Optimizer` works here, such as `torch.optim.SGD(parameter_groups(model, cfg), momentum=0.9)`.

    Add a name for it to `optimizer` in config.py, and return it for that name. It runs without CUDA graphs.
    """
    if cfg.optimizer not in MOMENTS:
        raise UserError(f"optim.py has no optimizer {cfg.optimizer!r}; return one from its make_optimizer")
    return Optimizer(model, cfg, muon_dtype)


def step_if_finite(optimizer: torch.optim.Optimizer, finite: Tensor) -> None:
    if isinstance(optimizer, Optimizer):
        optimizer.step(finite=finite)
    elif finite:  # this syncs with the device, which our own optimizer need not do
        optimizer.step()


def orthogonalise(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Pushes the singular values of (N, rows, columns) matrices toward 1, by Muon's Newton-Schulz iteration."""
    tall = stack.size(1) > stack.size(2)
    x = stack.mT if tall else stack  # wide, so that the Gram matrix is the smaller one
    if dtype != torch.float16:  # in float16 a small gradient would round to zero, so it is scaled up first
        x = x.to(dtype)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):  # x = a x + (b G + c G G) x, where G is the Gram matrix
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


def scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`(x.float() * factor).to(dtype).contiguous()` in one pass, for a float32 `factor` of one element."""
    return torch.mul(x, factor.view([1] * x.dim()), out=x.new_empty(x.shape, dtype=dtype))


def muon(grad: Tensor, momentum: Tensor, finite: Tensor, beta: float, dtype: torch.dtype) -> Tensor:
    """Muon's update for a stack of matrices: the Nesterov momentum, orthogonalised. `finite` is 0 or 1."""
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


def summed_by_row(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the row numbers and the values of an embedding's sparse gradient, in which a row may occur many times.

    One occurrence of each row gets the row's sum, and the others get zeros. Dropping those, as `coalesce` does, would
    make the shapes depend on the data, which a CUDA graph does not allow.
    """
    rows = grad._indices()[0]
    values = grad._values()
    sorted_rows = rows.sort().values
    first_occurrences = torch.searchsorted(sorted_rows, rows)
    return sorted_rows, torch.zeros_like(values).index_add_(0, first_occurrences, values)


class Optimizer(torch.optim.Optimizer):
    """Updates each parameter group by its `rule`. It also works in a loop of your own, like any PyTorch optimizer.

    The learning rates and moments stay in the same tensors, and a step reads nothing back from the GPU, so a CUDA graph
    can record it.
    """

    def __init__(self, model: GPT, cfg: TrainingConfig, muon_dtype: torch.dtype = torch.float32) -> None:
        self.muon_dtype = muon_dtype
        defaults = dict(lr=cfg.learning_rate, weight_decay=0.0, rule="adamw", lr_group=None, gain=1.0)
        defaults |= dict(betas=(cfg.beta1, cfg.beta2), eps=cfg.adam_eps, momentum=cfg.muon_momentum)
        groups: list[ParamGroup] = [defaults | group for group in parameter_groups(model, cfg)]
        # Set up as unpickling does it. The base constructor imports the compiler, a second of every run's start-up.
        self.__setstate__({"defaults": defaults, "state": defaultdict(dict), "param_groups": groups})
        for group in groups:
            for p in group["params"]:
                if p.requires_grad:
                    self.moments(p, group["rule"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"muon_dtype": self.muon_dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.sent_rates: list[float] = []
        self.device_rates = torch.zeros(0, device=self.param_groups[0]["params"][0].device)

    def named_state(self) -> dict[str, Tensor]:
        """Returns the moments by parameter name, so that a checkpoint does not depend on how they are grouped."""
        named = (
            pair for group in self.param_groups for pair in zip(group["param_names"], group["params"], strict=True)
        )
        return {f"{name}.{moment}": tensor for name, p in named for moment, tensor in self.state.get(p, {}).items()}

    def moments(self, p: Tensor, rule: str) -> dict[str, Tensor]:
        if self.state[p]:
            return self.state[p]
        if rule == "rmsprop":
            self.state[p] = {"row_square": p.new_zeros(len(p))}
        else:
            # For a model that is only being measured, zeros_like would take half a second to import its meta version.
            self.state[p] = {name: p.new_empty(p.shape) if p.is_meta else torch.zeros_like(p) for name in MOMENTS[rule]}
            if rule == "adamw":
                self.state[p]["count"] = torch.zeros((), device=p.device)
        return self.state[p]

    def send_learning_rates(self) -> None:
        """Copies each group's `lr` to the tensor that the kernels read, if any has changed."""
        rates = [float(group["lr"]) for group in self.param_groups]
        device = self.param_groups[0]["params"][0].device
        if len(rates) != len(self.device_rates):
            self.device_rates = torch.zeros(len(rates), device=device)
        if rates != self.sent_rates:
            is_cuda = device.type == "cuda"  # from pinned memory, the copy does not wait for the GPU
            self.device_rates.copy_(torch.tensor(rates, pin_memory=is_cuda), non_blocking=is_cuda)
            self.sent_rates = rates

    @torch.no_grad()
    def step(self, closure: Any = None, finite: Tensor | None = None) -> Any:
        """Updates each parameter that has a gradient.

        If `finite` is false, the step is skipped. It is a tensor on the device, which avoids a synchronisation.
        """
        loss = torch.enable_grad()(closure)() if closure else None
        self.send_learning_rates()
        finite = self.device_rates.new_ones(()) if finite is None else finite.float()
        if finite.is_mps and not finite:  # before torch 2.13, fused AdamW on MPS ignores the flag that tells it to skip
            return loss
        skip = 1 - finite
        rates = self.device_rates * finite  # a skipped step has learning rates of zero
        for group, rate in zip(self.param_groups, rates.unbind(), strict=True):
            params = [p for p in group["params"] if p.grad is not None]
            if group["rule"] == "rmsprop":
                for p in params:
                    self.step_rmsprop(group, p, rate, finite)
            elif group["rule"] != "adamw":
                for shape in dict.fromkeys(p.shape for p in params):
                    self.step_stack(group, [p for p in params if p.shape == shape], rate, finite)
            elif params:
                self.step_adamw(group, params, rate, skip)
        return loss

    def step_adamw(self, group: ParamGroup, params: list[Any], rate: Tensor, skip: Tensor) -> None:
        mean, square, count = ([self.moments(p, "adamw")[name] for p in params] for name in ("mean", "square", "count"))
        beta1, beta2 = group["betas"]
        adamw(
            params, [p.grad for p in params], mean, square, [], count, fused=True, found_inf=skip, lr=rate,
            beta1=beta1, beta2=beta2, eps=group["eps"], weight_decay=group["weight_decay"],
            amsgrad=False, maximize=False,
        )  # fmt: skip

    def step_rmsprop(self, group: ParamGroup, table: Any, rate: Tensor, finite: Tensor) -> None:
        """RMSprop for a large embedding, with one mean square for each row. A row with no gradient is left as it is.

        So a sparse gradient gives the same update as a dense one, at a cost that does not grow with the table.
        """
        if table.grad.is_sparse:
            rows, grad = summed_by_row(table.grad)
        else:
            rows, grad = torch.arange(len(table), device=table.device), table.grad
        grad.nan_to_num_(0, 0, 0)
        new_square = (grad.norm(dim=1).square() / grad.size(1)).where(finite > 0, 0)
        square = self.moments(table, "rmsprop")["row_square"]
        square.index_add_(0, rows, (new_square - square[rows]) * (new_square > 0), alpha=1 - RMSPROP_BETA)
        step_sizes = -rate / (square[rows, None].sqrt() + group["eps"])
        if table.grad.is_sparse:
            table.index_add_(0, rows, grad.mul_(step_sizes))
        else:
            table.addcmul_(grad, step_sizes)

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
        for group in self.param_groups:
            for p in group["params"]:
                p.grad = None
