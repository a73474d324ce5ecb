"""Describes a planned run in words: its model, its optimizers and its cost. Most of it is printed by --dry_run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from config import TrainingConfig
from gptkiln.corpus.load import Data
from gptkiln.device.interface import LanguageModel, unwrapped
from gptkiln.planning import estimate
from optim import parameter_roles, peak_learning_rate

OPTIMIZER_NAMES = {"muon": "Muon", "adamw": "AdamW", "lion": "Lion", "rmsprop": "RMSprop"}
KIND_NAMES = {"matrix": "matrices", "embedding": "embeddings", "head": "head", "vector": "norms and biases"}


def module_lines(module: nn.Module, name: str, depth: int = 0) -> Iterator[str]:
    """Yields a line for each module and parameter. Consecutive identical modules of a ModuleList are listed once."""

    def line(label: str, count: int, shape: Sequence[int] = ()) -> str:
        return f"{'  ' * depth + label:24}{' x '.join(map(str, shape)):>16}{count:>16,}{4 * count:>18,}"

    own_parameters = dict(module.named_parameters(recurse=False))
    count = sum(p.numel() for p in module.parameters())
    if count:
        yield line(name, count, own_parameters.pop("weight").shape if "weight" in own_parameters else ())
    for label, p in own_parameters.items():
        yield line(f"  {label}", p.numel(), p.shape)
    if not isinstance(module, nn.ModuleList):
        for child_name, child in module.named_children():
            yield from module_lines(child, child_name, depth + 1)
        return
    for _, identical in itertools.groupby(range(len(module)), lambda number: list(module_lines(module[number], ""))):
        first, *others = identical
        yield from module_lines(module[first], f"each of {first} to {others[-1]}" if others else str(first), depth + 1)


def model_tree(model: LanguageModel) -> Iterator[str]:
    yield f"{'':24}{'shape':>16}{'parameters':>16}{'bytes':>18}"
    yield from module_lines(unwrapped(model), type(unwrapped(model)).__name__)
    if model.config.tie_embeddings:
        yield "The head's weight is the embedding's, and is counted once."


def learning_rates(model: Any, optimizer: Any, cfg: TrainingConfig) -> str:
    """Returns a line that gives the optimizer and the actual peak learning rate for each kind of parameter."""
    roles = parameter_roles(model)  # the second item of each role is its kind, and a user may have added kinds
    kinds = {p: roles[name][1] for name, p in model.named_parameters() if p.requires_grad}
    rates: dict[str, dict[str, set[float]]] = defaultdict(lambda: defaultdict(set))  # by optimizer, and then by kind
    for group in optimizer.param_groups:
        # optim.py's optimizer, which has `named_state`, stores each group's algorithm under "rule" and its
        # learning-rate multiplier under "gain".
        name = (
            OPTIMIZER_NAMES.get(group.get("rule"), "")
            if hasattr(optimizer, "named_state")
            else type(optimizer).__name__
        )
        peak = group["gain"] * peak_learning_rate(cfg, group.get("lr_group")) if "gain" in group else group["lr"]
        for p in group["params"]:
            if p in kinds:
                rates[name][KIND_NAMES.get(kinds[p], kinds[p])].add(float(peak))

    def format_range(values: set[float]) -> str:
        return f"{min(values):.3g}" if len(values) == 1 else f"{min(values):.3g} to {max(values):.3g}"

    parts = []
    for name, by_kind in sorted(rates.items(), reverse=True):
        parts.append(f"{name} for " + ", ".join(f"{kind} {format_range(values)}" for kind, values in by_kind.items()))
    return "peak learning rates: " + "; ".join(parts)


def chinchilla_loss(parameters: int, tokens: int) -> float:
    """The loss that Chinchilla's scaling law predicts, as corrected by Besiroglu et al., arXiv 2404.10102."""
    return 1.8172 + 482.01 / parameters**0.3478 + 2085.43 / tokens**0.3658


def costs(model: LanguageModel, cfg: TrainingConfig, data: Data | None) -> Iterator[str]:
    """Yields the lines about the batch, the FLOPs, the memory and the predicted loss."""
    tokens = cfg.steps * cfg.global_batch * model.config.block_size
    state_gb = estimate.state_bytes(model, cfg) / 1e9
    activations_gb = estimate.activation_bytes(model, cfg, cfg.batch_size) / 1e9
    yield f"batch: {cfg.target_batch} sequences, as {cfg.gradient_accumulation_steps} x {cfg.batch_size} on each rank"
    yield f"work: {tokens:,} tokens, {tokens * estimate.flops_per_token(model):.3g} FLOPs"
    yield f"memory: roughly {state_gb + activations_gb:.2f} GB, of which activations are {activations_gb:.2f}"

    # The scaling law holds for a new model that sees each token once. For a very small run it predicts a loss worse
    # than that of a uniform guess, and then it is not shown.
    predicted = chinchilla_loss(model.parameter_count(), tokens)
    repeats_data = data is not None and tokens > len(data.splits["train"])
    if not (cfg.init_from or repeats_data) and predicted < math.log(model.config.vocab_size):
        advice = "The fit holds only for its own corpus and tokenizer; use it to compare plans."
        yield f"loss by the Chinchilla fit: {predicted:.2f}. {advice}"
