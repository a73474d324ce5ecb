"""Estimates a run's memory and FLOPs from its shapes alone, without allocating anything."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from config import TrainingConfig
from gptkiln.device import chunks, meta_model, runtime, sparse_gradients
from gptkiln.device.interface import LanguageModel, capabilities
from optim import make_optimizer

# Matches the names of the torch functions that multiply matrices.
OTHER_MATMULS = re.compile(r"mm_?$|matmul|einsum|tensordot|conv\w*\dd|linear$")


def state_bytes(model: LanguageModel, cfg: TrainingConfig, on_disk: bool = False) -> int:
    """Returns the bytes of the weights, the gradients, and whatever state the user's optimizer keeps.

    `on_disk` counts what a save writes: no gradients, but a second copy of the trained weights, in the best checkpoint.
    """
    meta_copy: Any = meta_model.weightless_copy(model, "meta")
    optimizer = make_optimizer(meta_copy, cfg, torch.float32)
    trainable = [p for p in meta_copy.parameters() if p.requires_grad]
    optimizer_state = tree_leaves(dict(optimizer.state))
    if not optimizer_state:  # PyTorch's optimizers make their state in the first step
        for p in trainable:
            p.grad = torch.empty_like(p)
        try:
            optimizer.step()
            optimizer_state = tree_leaves(dict(optimizer.state))
        except Exception:  # this optimizer cannot step on the meta device, so assume AdamW's two moments
            optimizer_state = trainable * 2
    tables = sparse_gradients.rmsprop_tables(optimizer)
    block_size = model.config.block_size
    gradients = [p[: sparse_gradients.gradient_rows(p, cfg, block_size)] if p in tables else p for p in trainable]
    tensors = [*meta_copy.parameters(), *(trainable if on_disk else gradients), *optimizer_state]
    return sum(t.numel() * t.itemsize for t in tensors if isinstance(t, Tensor))


def embedding_parameters(module: Any) -> int:
    return sum(each.weight.numel() for each in module.modules() if isinstance(each, nn.Embedding))


class FlopCounter(TorchFunctionMode):
    """Counts the FLOPs of a forward and a backward pass, from the matmuls that run in the forward pass."""

    flops = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) > 1:  # skip the matmul: only the output's shape matters
            x, weight = args[:2]
            self.flops += flops_of(weight) * x.shape[:-1].numel()
            return x.new_zeros(*x.shape[:-1], len(weight))
        if not OTHER_MATMULS.search(getattr(function, "__name__", "")):
            return function(*args, **kwargs or {})
        # Imported late, since flop_counter imports the compiler, which is slow.
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False) as counter:
            result = function(*args, **kwargs or {})
        self.flops += 3 * counter.get_total_flops()
        return result


def flops_of(weight: Tensor) -> int:
    """Returns the FLOPs that this weight costs for each token. A frozen weight has no gradient, which saves a third."""
    return (6 if weight.requires_grad else 4) * weight.numel()


def flops_per_token(model: LanguageModel) -> int:
    """Returns the FLOPs per token of the forward and backward passes, counted as in appendix B of the PaLM paper.

    A few tokens are run through the model in training mode. So a mixture of experts is charged only for the experts
    that a token is routed to, and a layer that runs only in training is counted.
    """
    config = model.config
    ids = torch.zeros(1, min(8, config.block_size), dtype=torch.long)
    attention_flops = 12 * config.n_layer * config.n_head * config.head_width * config.block_size
    if config.copy_attention:
        attention_flops += 12 * config.n_embed * config.block_size
    norm_and_bias_flops = sum(flops_of(p) for block in model.blocks for p in block.parameters() if p.dim() <= 1)
    try:
        zero_weight_copy = meta_model.weightless_copy(model, "cpu").cpu().train()
        with torch.enable_grad(), torch.random.fork_rng([]), FlopCounter() as counter:
            zero_weight_copy(ids, ids)
        matmul_flops = counter.flops // ids.size(1)
    except Exception:  # the model needs real weights or a GPU, so assume that each linear layer runs once per token
        matmul_flops = sum(flops_of(each.weight) for each in model.modules() if isinstance(each, nn.Linear))
    return attention_flops + norm_and_bias_flops + matmul_flops


def activation_bytes(model: LanguageModel, cfg: TrainingConfig, batch_size: int, is_packed: bool = False) -> int:
    """Returns the bytes of the activations that are kept for the backward pass. A compiled model keeps fewer.

    `is_packed` says that several conversations are packed into each sequence, which needs an attention mask.
    """
    config = model.config
    device_name = runtime.device_for(cfg.device)
    device = torch.device(device_name if device_name == "mps" or runtime.is_available(device_name) else "cuda")
    is_cuda = device.type == "cuda"
    is_float32 = cfg.dtype == "float32" or (cfg.dtype == "auto" and not is_cuda)
    is_old_gpu = is_cuda and runtime.is_available(device_name) and not runtime.has_native_bf16(device)
    is_float16 = cfg.dtype == "float16" or is_old_gpu
    itemsize = 4 if is_float32 else 2
    # A --dry_run may plan for another machine's GPU. That machine is assumed to have Triton.
    is_for_other_machine = not runtime.is_available(device_name)
    has_triton_kernels = is_cuda and cfg.gpu_kernels and (is_for_other_machine or runtime.has_triton())

    # The bytes that one transformer block keeps for each token
    mlp_tensors = 4 if config.gated else 2
    if has_triton_kernels and config.mlp == "swiglu":
        mlp_tensors = 3
    model_width_tensors = 10 if config.qk_norm else 8
    block_bytes = itemsize * (model_width_tensors * config.n_embed + mlp_tensors * config.mlp_width)
    if not is_float32 and (is_float16 or not config.bf16_stream):
        block_bytes += (4 if is_cuda else 7) * config.n_embed  # a float32 residual stream, and its 16-bit copies
    if config.dropout:
        block_bytes += 2 * config.n_embed  # the block's two dropout masks
    if not capabilities(config).has_fused_blocks:  # unfused norms and activations keep float32 copies
        block_bytes *= 2
    if device_name == "mps":  # MPS has no fused attention for training, so each head keeps all its attention scores
        block_bytes += itemsize * config.n_head * config.block_size
    if cfg.recompute:  # activation checkpointing keeps each block's input, and one block's activations at a time
        all_blocks_bytes = block_bytes + 4 * config.n_embed * config.n_layer
    else:
        all_blocks_bytes = block_bytes * config.n_layer
    # Each token's row of the attention mask, and of the boolean masks that it is built from.
    mask_bytes = (itemsize + 4) * config.block_size if is_packed else 0
    # This includes the final norm's activations and the first gradients of the backward pass.
    embedding_bytes = 16 * config.n_embed if is_cuda else 0
    if config.copy_attention:  # its input, queries, keys and output, and its values before and after their norm
        embedding_bytes += 6 * itemsize * config.n_embed
    autocast_bytes = 0  # autocast's 16-bit copies of the weights
    if is_cuda and not is_float32:
        weights = [each.weight for each in model.modules() if isinstance(each, nn.Linear)]
        autocast_bytes = sum(itemsize * weight.numel() for weight in weights if weight.dtype == torch.float32)

    tokens = batch_size * config.block_size
    # The fused cross-entropy kernel works only with an LM head that is an unmodified linear layer.
    has_fused_loss = has_triton_kernels and chunks.plain_head_weight(model) is not None
    bytes_per_logit = itemsize if has_fused_loss else runtime.PLAIN_LOGIT_BYTES
    chunk_tokens = cfg.loss_chunk  # the loss is computed on this many tokens at a time; 0 means the whole micro-batch
    if chunk_tokens is None:
        chunk_tokens = runtime.default_loss_chunk(device, config.vocab_size, bytes_per_logit)
    all_logits_bytes = min(tokens, chunk_tokens or tokens) * config.vocab_size * bytes_per_logit
    return tokens * (all_blocks_bytes + mask_bytes + embedding_bytes) + all_logits_bytes + autocast_bytes
