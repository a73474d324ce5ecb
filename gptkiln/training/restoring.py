"""Loads saved state into a run: the weights to fine-tune or resume, and the training state in latest.pt.

`resumed.training` is the dict of training state that saving.py's `training_content` wrote into latest.pt.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from config import UserError
from gptkiln.common.messages import say
from gptkiln.device import chunks, runtime
from gptkiln.device.meta_model import shapes_of
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed
from gptkiln.training.state import State
from gptkiln.weights import checkpoint, inheritance, lora
from model import GPT
from optim import Optimizer


def restore(resumed: Resumed, state: State) -> None:
    """Restores the training state. Tensors are popped from `resumed`, so the memory-mapped file can be closed."""
    restore_requires_grad(resumed, state)
    restore_optimizer(resumed, state.optimizer)
    restore_scaler(resumed, state)
    restore_tensors(resumed, state)
    restore_progress(resumed, state)


def damaged_file_error(resumed: Resumed, what: str) -> UserError:
    return UserError(f"{resumed.path} is damaged: its {what} makes no sense")


def restore_requires_grad(resumed: Resumed, state: State) -> None:
    """Freezes or unfreezes each parameter that the user's edit of train.py had frozen or unfrozen before the save."""
    changed = resumed.training.get("requires_grad", {})
    if not isinstance(changed, dict):
        raise damaged_file_error(resumed, "list of frozen parameters")
    for name, p in state.model.named_parameters():
        if name in changed:
            p.requires_grad_(bool(changed[name]))


def restore_optimizer(resumed: Resumed, optimizer: Any) -> None:
    stored = resumed.training.pop("optimizer", None)
    stored_class = resumed.training.get("optimizer_class", "Optimizer")
    if stored_class != type(optimizer).__name__:
        raise UserError(f"the saved run's optimizer is {stored_class!r:.40}; to change it, start anew with --init_from")
    if not isinstance(optimizer, Optimizer):
        # The learning-rate multipliers ("gain") come from the current settings, so loading must not overwrite them.
        lr_multipliers = [group["gain"] for group in optimizer.param_groups]
        optimizer.load_state_dict(copy.deepcopy(stored))
        for group, lr_multiplier in zip(optimizer.param_groups, lr_multipliers, strict=True):
            group["gain"] = lr_multiplier
        return

    # A parameter that was frozen at the start has stored moments only if it was unfrozen later. Make the optimizer hold
    # moments for the same parameters as the file does.
    names_with_moments = {str(name).rpartition(".")[0] for name in stored} if isinstance(stored, dict) else set()
    for group in optimizer.param_groups:
        for name, p in zip(group["param_names"], group["params"], strict=True):
            if name in names_with_moments:
                optimizer.moments(p, group["rule"])  # allocates the moments if they do not exist yet
            elif not p.requires_grad:
                optimizer.state.pop(p, None)
    current_state = optimizer.named_state()
    checkpoint.check_tensors(stored, current_state, resumed.path)
    for name, tensor in current_state.items():
        tensor.copy_(stored[name])  # in place, so that resuming needs no more device memory than a new run


def restore_scaler(resumed: Resumed, state: State) -> None:
    stored = resumed.training.get("scaler")
    if not (stored and state.scaler.is_enabled()):
        return
    for key, default in state.scaler.state_dict().items():
        value: Any = stored.get(key) if isinstance(stored, dict) else None
        if type(value) is not type(default) or not 0 <= value < (2**31 if type(value) is int else 1e38):
            raise damaged_file_error(resumed, "loss scale")
    state.scaler.load_state_dict(stored)


def restore_tensors(resumed: Resumed, state: State) -> None:
    """Restores the tensors of train.py's `extra_state`, of the KL penalty in anchor.py, and of the objective."""
    extra = resumed.training.pop("extra", None)
    if extra:
        checkpoint.check_tensors(extra, state.extra, f"the extra state in {resumed.path}")
        torch._foreach_copy_([state.extra[name] for name in extra], list(extra.values()))
    elif state.extra:
        say("the run was saved with no extra state, so that starts afresh")

    # "references" holds what was computed from the model before fine-tuning, such as DPO's reference margins.
    stored = resumed.training.pop("references", {})
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise UserError(f"{resumed.path} is damaged: its references make no sense")
    for name, tensor in stored.items():
        if str(name).startswith(state.anchor.PREFIXES):
            state.anchor.tensors[name] = tensor.to(state.device, copy=True)
        # The objective's tensors describe the old data, so they are dropped if the data or the context has changed.
        elif not resumed.is_new_task:
            state.objective.tensors[name] = tensor.to(state.device, copy=True)


def restore_progress(resumed: Resumed, state: State) -> None:
    """Restores the step counters, the loss's chunk size, and the position in the learning-rate schedule."""
    skipped = resumed.training.get("skipped_total", 0)
    initial_val_loss = resumed.training.get("initial_val_loss")
    loss_chunk = resumed.training.get(f"{state.device.type}_loss_chunk", 0)
    are_valid_counts = type(skipped) is int and type(loss_chunk) is int and 0 <= skipped < 2**62
    if not (are_valid_counts and isinstance(initial_val_loss, float | None)):
        raise damaged_file_error(resumed, "progress")
    state.skipped_total.fill_(skipped)
    state.route = chunks.ChunkedLoss(loss_chunk)  # autotune.py reuses this chunk size if it can

    progress = replace(resumed.progress)
    state.progress = progress
    if resumed.is_new_task:  # the data or the context has changed, so the data order starts over
        progress.sequences = 0
    else:
        state.initial_val_loss = initial_val_loss

    saved_settings = resumed.settings
    seconds_left = resumed.training.get("seconds_left")
    # If the run was given a new length or time budget, record the current step, and the step at which the old decay
    # would have ended. `Progress.decay_done` uses the two to continue from the current learning rate.
    if state.seconds_left or state.cfg.lr_decay_iters != saved_settings["lr_decay_iters"]:
        warmup = saved_settings["warmup_iters"]
        decay_done = progress.decay_done(warmup, saved_settings["lr_decay_iters"]) if progress.step > warmup else 0
        progress.branch_step = progress.step
        progress.branch_end = warmup + (progress.step - warmup) / decay_done if decay_done else 0
    elif (
        isinstance(seconds_left, float)
        and abs(seconds_left) < 1e9
        and state.cfg.max_iters == saved_settings["max_iters"]
    ):
        state.seconds_left = seconds_left  # a run with --train_minutes continues with the time that it had left
        state.step_seconds = max(0, progress.seconds) / progress.step


def starting_model(plan: Plan, hardware: runtime.Runtime) -> GPT:
    """Returns the model on the device, with the weights of `plan.checkpoint`: the checkpoint to resume or fine-tune.

    If the run uses LoRA, which `plan.adapter` describes, the base weights are frozen and the adapter is attached.
    """
    assert plan.data and plan.checkpoint
    device = hardware.device
    if hardware.ranks.rank == 0:  # a LoRA run keeps a copy of a base model that might later be overwritten
        inheritance.keep_base(plan.checkpoint, plan.adapter, plan.cfg.out_dir)
    weights = inheritance.weights_for(plan.checkpoint, plan.model_config, plan.data.tokenizer)
    expected = shapes_of(plan.model_config)
    missing = [name for name in expected if name not in weights]
    if missing:
        names = ", ".join(missing[:4] + (["..."] if len(missing) > 4 else []))
        say(f"{plan.cfg.init_from} was saved without these, which keep their initial values: {names}")
        weights |= {name: tensor for name, tensor in GPT(plan.model_config).state_dict().items() if name in missing}
    checkpoint.check_tensors(weights, expected, plan.cfg.init_from)

    dtype = runtime.frozen_dtype(device, hardware.dtype) if plan.adapter else torch.float32
    # The weights are copied, since the originals may be memory-mapped from a file that is about to be replaced.
    for name, weight in weights.items():
        weights[name] = weight.to(device, dtype if weight.is_floating_point() else None, copy=True)
    model: Any = replace(plan.checkpoint, config=plan.model_config, weights=weights).model(device, dtype).train()
    if plan.adapter:
        if not plan.resumed:
            plan.adapter.left_out = lora.layers_without_gradient(model)
        left_out = lora.left_out(model, plan.adapter.left_out)
        if left_out and hardware.ranks.rank == 0:
            say(f"LoRA leaves these as they are, since no block runs them as linear layers: {', '.join(left_out)}")
        lora.adapt(model, plan.adapter).load_state_dict(plan.checkpoint.adapter_weights, strict=False)
        plan.checkpoint.adapter_weights = {}
    return model
