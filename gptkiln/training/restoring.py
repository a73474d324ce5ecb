"""Puts saved tensors into a run: the weights to tune or resume, and the rest of latest.pt."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from config import UserError
from gptkiln.common.messages import say
from gptkiln.device import chunks, runtime
from gptkiln.device.meta_model import shapes_of
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.rules import Plan
from gptkiln.training.state import State
from gptkiln.weights import checkpoint, inheritance, lora
from model import GPT
from optim import Optimizer


def restore_optimizer(resumed: Resumed, optimizer: Any) -> None:
    stored = resumed.training.pop("optimizer", None)  # popped, so that the memory-mapped file can close
    if (was := resumed.training.get("optimizer_class", "Optimizer")) != type(optimizer).__name__:
        raise UserError(f"the saved run's optimizer is {was!r:.40}; to change it, start anew with --init_from")
    if isinstance(optimizer, Optimizer):
        live = optimizer.named_state()
        checkpoint.check_tensors(stored, live, resumed.path)
        for name, tensor in live.items():
            tensor.copy_(stored[name])  # in place: resuming needs no more of the device's memory than starting
    else:
        gains = [group["gain"] for group in optimizer.param_groups]  # these follow this run's settings
        optimizer.load_state_dict(copy.deepcopy(stored))
        for group, gain in zip(optimizer.param_groups, gains, strict=True):
            group["gain"] = gain


def restore(resumed: Resumed, state: State) -> None:
    restore_optimizer(resumed, state.optimizer)
    if state.scaler.is_enabled() and (scaling := resumed.training.get("scaler")):
        fresh = state.scaler.state_dict()
        if not isinstance(scaling, dict) or not all(
            type(scaling.get(k)) is type(x) and 0 <= scaling[k] < (2**31 if type(x) is int else 1e38)
            for k, x in fresh.items()
        ):
            raise UserError(f"{resumed.path} is damaged: its loss scale makes no sense")
        state.scaler.load_state_dict(scaling)
    skipped, initial = resumed.training.get("skipped_total", 0), resumed.training.get("initial_val_loss")
    state.route = chunks.ChunkedLoss(rows := resumed.training.get(f"{state.device.type}_loss_chunk", 0))
    if not (type(skipped) is type(rows) is int and 0 <= skipped < 2**62 and isinstance(initial, float | None)):
        raise UserError(f"{resumed.path} is damaged: its progress makes no sense")
    state.skipped_total.fill_(skipped)
    if extra := resumed.training.pop("extra", None):
        checkpoint.check_tensors(extra, state.extra, f"the extra state in {resumed.path}")
        torch._foreach_copy_([state.extra[name] for name in extra], list(extra.values()))
    elif state.extra:
        say("the run was saved with no extra state, so that starts afresh")

    stored = resumed.training.pop("references", {})
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise UserError(f"{resumed.path} is damaged: its references make no sense")
    state.references.update({name: tensor.to(state.device, copy=True) for name, tensor in stored.items()})
    if resumed.is_new_task:
        state.references = {name: x for name, x in state.references.items() if name not in ("margins", "is scored")}

    was, progress, left = resumed.settings, replace(resumed.progress), resumed.training.get("seconds_left")
    state.progress, state.initial_val_loss = progress, None if resumed.is_new_task else initial
    if resumed.is_new_task:
        progress.earlier_tokens += progress.sequences * was["block_size"]
        progress.sequences = 0
    if state.seconds_left or state.cfg.lr_decay_iters != was["lr_decay_iters"]:
        warmup, end = was["warmup_iters"], was["lr_decay_iters"]
        done = progress.decay_done(warmup, end) if progress.step > warmup else 0
        progress.branch_step = progress.step
        progress.branch_end = warmup + (progress.step - warmup) / done if done else 0
    elif isinstance(left, float) and abs(left) < 1e9 and state.cfg.max_iters == was["max_iters"]:
        state.seconds_left, state.step_seconds = left, max(0, progress.seconds) / progress.step


def starting_model(plan: Plan, hardware: runtime.Runtime) -> GPT:
    """Returns the model on the device, with the weights to resume or fine-tune."""
    assert plan.data and plan.start
    device = hardware.device
    if hardware.ranks.rank == 0:
        inheritance.keep_base(plan.start, plan.adapter, plan.cfg.out_dir)
    weights, expected = inheritance.weights_for(plan.start, plan.shape, plan.data.tokenizer), shapes_of(plan.shape)
    if added := [name for name in expected if name not in weights]:
        names = ", ".join(added[:4]) + ", ..." * (len(added) > 4)
        say(f"{plan.cfg.init_from} was saved without these, which keep their initial values: {names}")
        weights |= {name: tensor for name, tensor in GPT(plan.shape).state_dict().items() if name in added}
    checkpoint.check_tensors(weights, expected, plan.cfg.init_from)
    dtype = hardware.dtype if plan.adapter and device.type == "cuda" else torch.float32  # LoRA's frozen base is 16-bit
    # The weights are copied, since the originals may be memory-mapped from a file that is about to be replaced.
    for name, weight in weights.items():
        weights[name] = weight.to(device, dtype if weight.is_floating_point() else None, copy=True)
    model = replace(plan.start, config=plan.shape, weights=weights).model(device, dtype).train()
    if plan.adapter:
        if (left_out := lora.left_out(model)) and hardware.ranks.rank == 0:
            say(f"LoRA leaves these as they are, since they are not linear layers of a block: {', '.join(left_out)}")
        lora.adapt(model, plan.adapter).load_state_dict(plan.start.adapter_weights, strict=False)
        plan.start.adapter_weights = {}
    return model
