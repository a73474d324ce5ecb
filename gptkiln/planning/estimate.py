"""Estimates a run's memory and FLOPs from its shapes alone, without allocating anything."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from config import TrainingConfig
from gptkiln.device import chunks, meta_model, runtime
from gptkiln.device.interface import LanguageModel, capabilities
from optim import make_optimizer

OTHER_MATMULS = re.compile(r"mm_?$|matmul|einsum|tensordot|conv\w*\dd|linear$")  # by the names of torch's functions


def state_bytes(model: LanguageModel, cfg: TrainingConfig) -> int:
    """Returns the bytes of the weights, the gradients, and whatever state the user's optimizer keeps."""
    weightless: Any = meta_model.weightless_copy(model, "meta")
    optimizer = make_optimizer(weightless, cfg, torch.float32)
    trained = [p for p in weightless.parameters() if p.requires_grad]
    optimizer_state = tree_leaves(dict(optimizer.state))
    if not optimizer_state:  # PyTorch's optimizers make their state in the first step
        for p in trained:
            p.grad = torch.empty_like(p)
        try:
            optimizer.step()
            optimizer_state = tree_leaves(dict(optimizer.state))
        except Exception:  # its step needs real values, so it is taken to keep as much as AdamW
            optimizer_state = trained * 2
    tensors = [*weightless.parameters(), *trained, *optimizer_state]
    return sum(t.numel() * t.itemsize for t in tensors if isinstance(t, Tensor))


def embedding_parameters(module: Any) -> int:
    return sum(each.weight.numel() for each in module.modules() if isinstance(each, nn.Embedding))


class FlopCounter(TorchFunctionMode):
    """Adds up the FLOPs of a forward and a backward pass from the matmuls that it sees in the forward one."""

    flops = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is F.linear and len(arguments) > 1:  # it is not computed, since only its shape matters
            x, weight = arguments[:2]
            self.flops += flops_of(weight) * x.shape[:-1].numel()
            return x.new_zeros(*x.shape[:-1], len(weight))
        if not OTHER_MATMULS.search(getattr(function, "__name__", "")):
            return function(*arguments, **named or {})
        from torch.utils.flop_counter import FlopCounterMode  # only here, since it imports the compiler

        with FlopCounterMode(display=False) as counter:
            result = function(*arguments, **named or {})
        self.flops += 3 * counter.get_total_flops()
        return result


def flops_of(weight: Tensor) -> int:
    """Returns the FLOPs that this weight costs for each token. A frozen one needs no gradient, which saves a third."""
    return (6 if weight.requires_grad else 4) * weight.numel()


def flops_per_token(model: LanguageModel) -> int:
    """Returns the FLOPs of the forward and backward passes, counted as in appendix B of the PaLM paper.

    A few tokens are run through the model as in training, so a mixture of experts pays only for those that a token is
    routed to, and a layer that only training uses is counted.
    """
    config = model.config
    ids = torch.zeros(1, min(8, config.block_size), dtype=torch.long)
    in_attention = 12 * config.n_layer * config.n_head * config.head_width * config.block_size
    in_vectors = sum(flops_of(p) for block in model.blocks for p in block.parameters() if p.dim() <= 1)
    try:
        weightless = meta_model.weightless_copy(model, "cpu").cpu().train()
        with torch.enable_grad(), torch.random.fork_rng([]), FlopCounter() as counter:
            weightless(ids, ids)
        in_matmuls = counter.flops // ids.size(1)
    except Exception:  # it needs real weights or a GPU, so each linear layer is taken to run once for each token
        in_matmuls = sum(flops_of(each.weight) for each in model.modules() if isinstance(each, nn.Linear))
    return in_attention + in_vectors + in_matmuls


def activation_bytes(model: LanguageModel, cfg: TrainingConfig, batch_size: int, is_packed: bool = False) -> int:
    """Returns the bytes of the activations that are kept for the backward pass. A compiled model keeps fewer."""
    config = model.config
    name = runtime.device_for(cfg.device)
    device = torch.device(name if name == "mps" or runtime.is_available(name) else "cuda")
    is_cuda = device.type == "cuda"
    is_float32 = cfg.dtype == "float32" or (cfg.dtype == "auto" and not is_cuda)
    is_old_gpu = is_cuda and runtime.is_available(name) and not runtime.has_native_bf16(device)
    is_float16 = cfg.dtype == "float16" or is_old_gpu
    itemsize = 4 if is_float32 else 2
    is_elsewhere = not runtime.is_available(name)  # a dry run for another machine's GPU, which will have Triton
    has_kernels = is_cuda and cfg.gpu_kernels and (is_elsewhere or runtime.has_triton())

    # What one block keeps for each token
    mlp_tensors = 4 if config.gated else 2
    if has_kernels and config.mlp == "swiglu":
        mlp_tensors = 3
    stream_tensors = 10 if config.qk_norm else 8
    in_block = itemsize * (stream_tensors * config.n_embed + mlp_tensors * config.mlp_width)
    if not is_float32 and (is_float16 or not config.bf16_stream):
        in_block += (4 if is_cuda else 7) * config.n_embed  # a float32 residual stream, and its 16-bit copies
    if config.dropout:
        in_block += 2 * config.n_embed  # its two masks
    if config.key_shift:  # every second layer keeps two more tensors of the keys' size
        in_block += itemsize * config.kv_heads * config.head_width
    if not capabilities(config).has_fused_blocks:
        in_block *= 2
    if name == "mps":  # it has no fused attention for training, so each head stores its scores for the whole context
        in_block += itemsize * config.n_head * config.block_size
    in_blocks = in_block + 4 * config.n_embed * config.n_layer if cfg.recompute else in_block * config.n_layer
    in_mask = (itemsize + 4) * config.block_size if is_packed else 0  # with the boolean masks that it is made from
    in_embeddings = 16 * config.n_embed if is_cuda else 0  # with the final norm, and the first gradients
    if config.value_embeddings:
        in_embeddings += itemsize * config.kv_heads * config.head_width
    in_casts = 0  # autocast's 16-bit copies of the weights
    if is_cuda and not is_float32:
        weights = [each.weight for each in model.modules() if isinstance(each, nn.Linear)]
        in_casts = sum(itemsize * weight.numel() for weight in weights if weight.dtype == torch.float32)

    tokens = batch_size * config.block_size
    has_fused_loss = has_kernels and chunks.plain_head_weight(model) is not None
    logit_bytes = itemsize if has_fused_loss else runtime.PLAIN_LOGIT_BYTES
    chunk = runtime.loss_rows(device, config.vocab_size, logit_bytes) if cfg.loss_chunk is None else cfg.loss_chunk
    in_logits = min(tokens, chunk or tokens) * config.vocab_size * logit_bytes
    return tokens * (in_blocks + in_mask + in_embeddings) + in_logits + in_casts
