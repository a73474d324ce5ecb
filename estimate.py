"""Estimates a run's parameters, memory and FLOPs from its shapes alone, without allocating anything.

`python train.py --dry_run` prints the report, and plan.py uses the estimates to choose a micro-batch that fits.
"""

import math
from collections.abc import Iterator

import torch
from torch import nn

import runtime
import stock
from config import TrainingConfig
from model import GPT
from optim import MOMENTS, parameter_roles, recipe
from token_data import Data


def state_bytes(model: GPT, cfg: TrainingConfig) -> int:
    """The bytes of the weights and, for those that are not frozen, of the gradients and the optimizer's moments."""
    roles, total = parameter_roles(model), 0
    for name, p in model.named_parameters():
        rule, _, _ = recipe(cfg, model, roles[name][1])
        total += p.itemsize * p.numel() * (2 + len(MOMENTS[rule]) if p.requires_grad else 1)
    return total


def activation_bytes(model: GPT, cfg: TrainingConfig, batch_size: int) -> int:
    """The bytes of the activations that are kept for the backward pass. A compiled model keeps fewer."""
    config, on_mps = model.config, cfg.device.startswith("mps")
    is_float32 = cfg.dtype == "float32" or (cfg.dtype == "auto" and (on_mps or cfg.device == "cpu"))
    tokens, width = batch_size * config.block_size, 4 if is_float32 else 2
    has_kernels = cfg.gpu_kernels and cfg.device.startswith("cuda")
    in_mlp = 3 if has_kernels and config.mlp == "swiglu" else 4 if config.gated else 2
    in_block = width * ((10 if config.qk_norm else 8) * config.n_embed + in_mlp * config.mlp_width)
    if not is_float32 and not (config.bf16_stream and cfg.dtype != "float16"):
        in_block += (2 if cfg.device.startswith("cuda") else 7) * config.n_embed  # a float32 stream, and its copies
    if on_mps:  # it has no fused attention for training, so each head stores its scores for the whole context
        in_block += width * config.n_head * config.block_size
    blocks = in_block + 4 * config.n_embed * config.n_layer if cfg.recompute else in_block * config.n_layer
    logit_bytes = width if has_kernels and stock.is_unedited(model, *stock.METHODS) else runtime.PLAIN_LOGIT_BYTES
    chunk = runtime.loss_rows(
        torch.device(cfg.device.partition(":")[0].replace("auto", "cpu")), config.vocab_size, logit_bytes
    )
    logit_rows = min(tokens, (chunk if cfg.loss_chunk is None else cfg.loss_chunk) or tokens)
    return tokens * blocks + logit_rows * config.vocab_size * logit_bytes


def chinchilla_loss(parameters: int, tokens: int) -> float:
    """The loss that Chinchilla's scaling law predicts, as corrected by Besiroglu et al., arXiv 2404.10102."""
    return 1.8172 + 482.01 / parameters**0.3478 + 2085.43 / tokens**0.3658


def tree(module: nn.Module, name: str, depth: int = 0) -> Iterator[str]:
    if count := sum(p.numel() for p in module.parameters()):
        weight = getattr(module, "weight", None)
        shape = " x ".join(map(str, weight.shape)) if weight is not None else ""
        yield f"{'  ' * depth + name:24}{shape:>16}{count:>16,}{4 * count:>18,}"
        if isinstance(module, nn.ModuleList):
            yield from tree(module[0], f"each of {len(module)}", depth + 1)
        else:
            for child_name, child in module.named_children():
                yield from tree(child, child_name, depth + 1)


def headline(model: GPT, cfg: TrainingConfig, data: Data | None) -> str:
    per_step = cfg.global_batch * model.config.block_size
    text = f"{model.parameter_count():,} parameters, {cfg.steps:,} steps of {per_step:,} tokens"
    if (trained := sum(p.numel() for p in model.parameters() if p.requires_grad)) < model.parameter_count():
        text = text.replace(" parameters,", f" parameters, of which {trained:,} learn;")
    if not data:
        return f"{text}; no data yet, so a vocabulary of {model.config.vocab_size:,} is assumed"
    train = len(data.splits["train"])
    return f"{text}: {cfg.steps * per_step / train:.2f} epochs over the {train:,} tokens of {data.path}"


def report(model: GPT, cfg: TrainingConfig, data: Data | None) -> str:
    tokens = cfg.steps * cfg.global_batch * model.config.block_size
    state, activations = state_bytes(model, cfg) / 1e9, activation_bytes(model, cfg, cfg.batch_size) / 1e9
    predicted = chinchilla_loss(model.parameter_count(), tokens)
    beyond = " (worse than a guess: this run is too small for it)" * (predicted > math.log(model.config.vocab_size))
    lines = [
        f"{'':24}{'shape':>16}{'parameters':>16}{'bytes':>18}",
        *tree(model, "GPT"),
        "",
        headline(model, cfg, data),
        f"batch: {cfg.target_batch} sequences, as {cfg.gradient_accumulation_steps} x {cfg.batch_size} on each rank",
        f"work: {tokens:,} tokens, {tokens * model.flops_per_token():.3g} FLOPs",
        f"memory: roughly {state + activations:.2f} GB, of which activations are {activations:.2f}",
        f"loss by the Chinchilla fit: {predicted:.2f}{beyond}. "
        "The fit holds only for its own corpus and tokenizer; use it to compare plans.",
    ]
    return "\n".join(lines)
