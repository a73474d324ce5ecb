"""Estimates a run's parameters, memory and FLOPs from its shapes alone, without allocating anything.

`python train.py --dry_run` prints the report, and plan.py uses the estimates to choose a micro-batch that fits.
"""

import copy
import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import dataset
import runtime
import stock
from config import TrainingConfig
from messages import first_line, say_once
from model import GPT
from objectives import has_stock_head
from optim import make_optimizer
from token_data import Data


def stand_in(model: GPT, device: str) -> GPT:
    """A copy of the model that needs no memory for its weights. On the CPU they are all one and the same zero."""
    zero = torch.zeros((), device=device)
    weights = {
        id(p): nn.Parameter(zero.to(p.dtype if zero.is_meta else None).expand(p.shape), p.requires_grad)
        for p in model.parameters()
    }
    kept = (value for module in model.modules() for value in tree_leaves(vars(module)))  # such as an auxiliary loss
    return copy.deepcopy(model, weights | {id(x): x.detach() for x in kept if getattr(x, "grad_fn", None)})


def state_bytes(model: GPT, cfg: TrainingConfig) -> int:
    """The bytes of the weights, the gradients, and whatever state the user's optimizer keeps."""
    model = stand_in(model, "meta")
    optimizer, trained = make_optimizer(model, cfg, torch.float32), [p for p in model.parameters() if p.requires_grad]
    kept = tree_leaves(dict(optimizer.state))
    if not kept:  # PyTorch's optimizers make their state in the first step
        for p in trained:
            p.grad = torch.empty_like(p)
        try:
            optimizer.step()
            kept = tree_leaves(dict(optimizer.state))
        except Exception:  # its step needs real values, so it is taken to keep as much as AdamW
            kept = trained * 2
    return sum(t.numel() * t.itemsize for t in [*model.parameters(), *trained, *kept] if isinstance(t, torch.Tensor))


def flops_per_token(model: GPT) -> int:
    """The model's own figure. If the blocks have been edited, as into a mixture of experts, torch counts theirs."""
    own = [type(module) for module in model.blocks[0].modules() if type(module).__module__ == GPT.__module__]
    if stock.is_unedited(model.hidden, *(kind.forward for kind in own)) or not stock.is_unedited(model.flops_per_token):
        return model.flops_per_token()
    from torch.utils.flop_counter import FlopCounterMode  # here, since it imports the compiler

    config, ids = model.config, torch.zeros(1, min(8, model.config.block_size), dtype=torch.long)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            stand_in(model, "cpu").cpu().eval().hidden(ids)
    except Exception as error:  # as for a kernel that needs a GPU
        say_once(f"the edited blocks' FLOPs are taken from their weights, since counting failed: {first_line(error)}")
        return model.flops_per_token()
    # That attended over a few tokens, and not the whole context. A backward pass costs twice the forward one.
    attended = 4 * config.n_layer * config.n_head * config.head_width * (config.block_size - ids.size(1))
    forward = counter.get_total_flops() // ids.size(1) + attended + 2 * model.head_weight.numel()
    frozen = [p for p in [*model.blocks.parameters(), model.head_weight] if not p.requires_grad]
    return 3 * forward - 2 * sum(p.numel() for p in frozen)


def activation_bytes(model: GPT, cfg: TrainingConfig, batch_size: int) -> int:
    """The bytes of the activations that are kept for the backward pass. A compiled model keeps fewer."""
    config, name = model.config, runtime.device_for(cfg.device)
    device = torch.device(name if name == "mps" or runtime.is_available(name) else "cuda")
    is_cuda, on_mps = device.type == "cuda", name == "mps"
    is_float32 = cfg.dtype == "float32" or (cfg.dtype == "auto" and not is_cuda)
    lacks_bf16 = cfg.dtype == "float16" or (
        is_cuda and runtime.is_available(name) and not runtime.has_native_bf16(device)
    )
    tokens, width, has_kernels = batch_size * config.block_size, 4 if is_float32 else 2, is_cuda and cfg.gpu_kernels
    in_mlp = 3 if has_kernels and config.mlp == "swiglu" else 4 if config.gated else 2
    in_block = width * ((10 if config.qk_norm else 8) * config.n_embed + in_mlp * config.mlp_width)
    if not is_float32 and (lacks_bf16 or not config.bf16_stream):
        in_block += (4 if is_cuda else 7) * config.n_embed  # a float32 residual stream, and its 16-bit copies
    if on_mps:  # it has no fused attention for training, so each head stores its scores for the whole context
        in_block += width * config.n_head * config.block_size
    blocks = in_block + 4 * config.n_embed * config.n_layer if cfg.recompute else in_block * config.n_layer
    logit_bytes = width if has_kernels and has_stock_head(model) else runtime.PLAIN_LOGIT_BYTES
    chunk = runtime.loss_rows(device, config.vocab_size, logit_bytes)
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
    # Rows are counted, as by --epochs, because a row of conversations also holds padding.
    epochs = cfg.steps * cfg.global_batch / len(dataset.rows_of(data, "train", model.config.block_size))
    return f"{text}: {epochs:.2f} epochs over the {len(data.splits['train']):,} tokens of {data.path}"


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
        f"work: {tokens:,} tokens, {tokens * flops_per_token(model):.3g} FLOPs",
        f"memory: roughly {state + activations:.2f} GB, of which activations are {activations:.2f}",
        f"loss by the Chinchilla fit: {predicted:.2f}{beyond}. "
        "The fit holds only for its own corpus and tokenizer; use it to compare plans.",
    ]
    return "\n".join(lines)
