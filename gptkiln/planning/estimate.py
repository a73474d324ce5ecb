"""Estimates a run's parameters, memory and FLOPs from its shapes alone, without allocating anything."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from config import TrainingConfig
from gptkiln.common.messages import first_line, say_once
from gptkiln.corpus.load import Data
from gptkiln.device import chunks, meta_model, runtime
from gptkiln.device.interface import capabilities, unwrapped
from model import GPT
from optim import make_optimizer

OTHER_PRODUCTS = re.compile(r"mm_?$|matmul|einsum|tensordot|conv\w*\dd|linear$")  # by the names of torch's functions


def state_bytes(model: GPT, cfg: TrainingConfig) -> int:
    """The bytes of the weights, the gradients, and whatever state the user's optimizer keeps."""
    model = meta_model.weightless_copy(model, "meta")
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


class Counting(TorchFunctionMode):
    """Adds up the FLOPs of a forward and a backward pass from the products that it sees in the forward one."""

    flops = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is F.linear and len(arguments) > 1:  # it is not computed, since only its shape matters
            x, weight = arguments[:2]
            self.flops += cost_of(weight) * x.shape[:-1].numel()
            return x.new_zeros(*x.shape[:-1], len(weight))
        if not OTHER_PRODUCTS.search(getattr(function, "__name__", "")):
            return function(*arguments, **named or {})
        from torch.utils.flop_counter import FlopCounterMode  # only here, since it imports the compiler

        with FlopCounterMode(display=False) as counter:
            result = function(*arguments, **named or {})
        self.flops += 3 * counter.get_total_flops()
        return result


def cost_of(weight: Tensor) -> int:
    """The FLOPs of one token's meeting this weight. A frozen one needs no gradient, which saves a third of them."""
    return (6 if weight.requires_grad else 4) * weight.numel()


def flops_per_token(model: GPT) -> int:
    """FLOPs of the forward and backward passes, counted as in appendix B of the PaLM paper.

    A few tokens are run through the model, so that a mixture of experts, say, pays only for those that a token meets.
    """
    config, ids = model.config, torch.zeros(1, min(8, model.config.block_size), dtype=torch.long)
    in_attention = 12 * config.n_layer * config.n_head * config.head_width * config.block_size
    in_vectors = sum(cost_of(p) for block in model.blocks for p in block.parameters() if p.dim() <= 1)
    try:
        empty = meta_model.weightless_copy(model, "cpu").cpu().eval()
        with torch.enable_grad(), Counting() as counting:
            empty.logits(empty.hidden(ids))
    except Exception as error:  # as for a kernel that needs a GPU
        say_once(f"the model's FLOPs are taken from its weights, since counting them failed: {first_line(error)}")
        return in_attention + in_vectors + sum(cost_of(x.weight) for x in model.modules() if isinstance(x, nn.Linear))
    return in_attention + in_vectors + counting.flops // ids.size(1)


def activation_bytes(model: GPT, cfg: TrainingConfig, batch_size: int, is_packed: bool = False) -> int:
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
    if not capabilities(config).has_fused_blocks:
        in_block *= 2
    if on_mps:  # it has no fused attention for training, so each head stores its scores for the whole context
        in_block += width * config.n_head * config.block_size
    blocks = in_block + 4 * config.n_embed * config.n_layer if cfg.recompute else in_block * config.n_layer
    logit_bytes = width if has_kernels and chunks.plain_head_weight(model) is not None else runtime.PLAIN_LOGIT_BYTES
    chunk = runtime.loss_rows(device, config.vocab_size, logit_bytes)
    logit_rows = min(tokens, (chunk if cfg.loss_chunk is None else cfg.loss_chunk) or tokens)
    in_mask = (width + 4) * config.block_size if is_packed else 0  # with the tables of booleans that it is made from
    return tokens * (blocks + in_mask) + logit_rows * config.vocab_size * logit_bytes


def chinchilla_loss(parameters: int, tokens: int) -> float:
    """The loss that Chinchilla's scaling law predicts, as corrected by Besiroglu et al., arXiv 2404.10102."""
    return 1.8172 + 482.01 / parameters**0.3478 + 2085.43 / tokens**0.3658


def tree(module: nn.Module, name: str, depth: int = 0) -> Iterator[str]:
    """Yields a line for each module and each parameter. Neighbours in a list share their lines if they are alike."""

    def line(label: str, count: int, shape: Sequence[int] = ()) -> str:
        return f"{'  ' * depth + label:24}{' x '.join(map(str, shape)):>16}{count:>16,}{4 * count:>18,}"

    own = dict(module.named_parameters(recurse=False))
    if count := sum(p.numel() for p in module.parameters()):
        yield line(name, count, own.pop("weight").shape if "weight" in own else ())
    yield from (line(f"  {label}", p.numel(), p.shape) for label, p in own.items())
    if not isinstance(module, nn.ModuleList):
        for child_name, child in module.named_children():
            yield from tree(child, child_name, depth + 1)
        return
    for _, alike in itertools.groupby(range(len(module)), lambda number: list(tree(module[number], ""))):
        first, *others = alike
        yield from tree(module[first], f"each of {first} to {others[-1]}" if others else str(first), depth + 1)


def headline(model: GPT, cfg: TrainingConfig, data: Data | None) -> str:
    per_step = cfg.global_batch * (data.usual_length(model.config.block_size) if data else model.config.block_size)
    text = f"{model.parameter_count():,} parameters, {cfg.steps:,} steps of "
    replies = f"{cfg.global_batch:,} prompts, with {cfg.samples_per_prompt} replies of up to {cfg.reply_tokens} tokens"
    text += replies if cfg.reward else f"{per_step:,} tokens"
    if (trained := sum(p.numel() for p in model.parameters() if p.requires_grad)) < model.parameter_count():
        text = text.replace(" parameters,", f" parameters, of which {trained:,} learn;")
    if not data:
        return f"{text}; no data yet, so a vocabulary of {model.config.vocab_size:,} is assumed"
    if cfg.reward:
        prompts = len(data.ends["train"])
        return (
            f"{text}: {cfg.steps * cfg.global_batch / prompts:.2f} epochs over the {prompts:,} prompts of {data.path}"
        )
    # Rows are counted, as by --epochs, because a row of conversations also holds padding.
    epochs = cfg.steps * cfg.global_batch / len(data.rows("train", model.config.block_size))
    return f"{text}: {epochs:.2f} epochs over the {len(data.splits['train']):,} tokens of {data.path}"


def report(model: GPT, cfg: TrainingConfig, data: Data | None) -> str:
    tokens = cfg.steps * cfg.global_batch * model.config.block_size
    state, activations = state_bytes(model, cfg) / 1e9, activation_bytes(model, cfg, cfg.batch_size) / 1e9
    predicted = chinchilla_loss(model.parameter_count(), tokens)
    beyond = " (worse than a guess: this run is too small for it)" * (predicted > math.log(model.config.vocab_size))
    lines = [
        f"{'':24}{'shape':>16}{'parameters':>16}{'bytes':>18}",
        *tree(unwrapped(model), type(unwrapped(model)).__name__),
        *(["The head's weight is the embedding's, and is counted once."] if model.config.tie_embeddings else []),
        "",
        headline(model, cfg, data),
        f"batch: {cfg.target_batch} sequences, as {cfg.gradient_accumulation_steps} x {cfg.batch_size} on each rank",
        f"work: {tokens:,} tokens, {tokens * flops_per_token(model):.3g} FLOPs",
        f"memory: roughly {state + activations:.2f} GB, of which activations are {activations:.2f}",
    ]
    if not cfg.init_from:  # the fit is for a model that starts from nothing
        advice = "The fit holds only for its own corpus and tokenizer; use it to compare plans."
        lines.append(f"loss by the Chinchilla fit: {predicted:.2f}{beyond}. {advice}")
    return "\n".join(lines)
