"""The built-in metrics of a run. Each function named `at_...` returns a row of the log: a dict of numbers by name.

A number that you add to such a row reaches training_log.csv and every tracker, such as TensorBoard.
"""

import math
from collections import defaultdict

import torch

import dataset
from gptkiln.device import memory, runtime
from gptkiln.device.chunks import sum_in_chunks
from gptkiln.training import evaluation, logged
from gptkiln.training.state import State
from gptkiln.training.trackers import LogRow
from model import GPT
from optim import parameter_roles

SHARPNESS_CHUNK = 1024  # tokens whose logits are in memory at a time


def trainable_param_norm(model: GPT) -> float:
    return torch.nn.utils.get_total_norm([p for p in model.parameters() if p.requires_grad]).item()


def compute_step_metrics(state: State, tokens_per_second: float) -> LogRow:
    """Returns the numbers that are logged every --log_interval steps, besides those given to `log`."""
    model = state.model
    row = {
        "lr": state.learning_rate,
        "tok_per_sec": tokens_per_second,
        "tokens": state.progress.tokens,
        "seconds": state.progress.seconds,
        "param_norm": trainable_param_norm(model),
    }
    head = None if model.config.tie_embeddings else getattr(model.head, "weight", None)
    for group in state.optimizer.param_groups:
        if group["lr_group"]:
            # The group of a layer's weights comes before the group of its biases, so the weights' rate is logged.
            row.setdefault(f"lr_{group['lr_group']}", group["lr"])
        if any(p is head for p in group["params"]):
            row["lr_head"] = group["lr"]

    peak_flops = runtime.peak_flops(runtime.device_name(state.device), state.runtime.dtype)
    if peak_flops and not state.objective.generates_batches:
        row["mfu"] = tokens_per_second * state.flops_per_token / (peak_flops * state.ranks.size)
    peak_bytes = memory.peak_memory(state.device)
    if peak_bytes:
        row["peak_memory_gb"] = peak_bytes / 1e9
    return row


def validation(state: State) -> LogRow:
    """Returns the validation loss, and the other validation metrics that this run's objective and flags call for."""
    with logged.collecting() as user_metrics:
        row = state.objective.validate()
    for name, value in user_metrics.take_means(state.ranks).items():
        row.setdefault(name if name.startswith("val_") else f"val_{name}", value)
    # Add the losses on --watch, the KL divergence from the model before fine-tuning, and the scores on --questions.
    return row | evaluation.watched_losses(state) | state.anchor.drift() | evaluation.question_scores(state)


def compute_eval_metrics(state: State) -> LogRow:
    """Returns the further numbers that are logged every --eval_interval steps."""
    row = validation(state)
    if state.cfg.eval_train:
        with logged.collecting():
            row["train_eval_loss"] = evaluation.split_loss(state, "train")["val_loss"]
    if state.cfg.log_sharpness:
        train_sequences = dataset.TextRows(state.data, "train", state.block_size)
        count = max(1, state.cfg.batch_size // 2)  # half a micro-batch, since sharpness is computed in float32
        arrays = train_sequences.at(train_sequences.evenly_spaced(count))  # sequences evenly spaced across the split
        generator = torch.Generator(state.device).manual_seed(state.progress.step)
        by_group = sharpness(state.model, runtime.on_device(arrays, state.device).inputs, generator)
        row |= {f"sharpness_{lr_group}": value for lr_group, value in by_group.items()}
    return row


def is_model_finite(state: State) -> bool:
    """Whether the weights and a small batch's loss are finite. Finite weights alone could still give a NaN loss."""
    with logged.collecting():
        loss = evaluation.split_loss(state, "val", state.cfg.batch_size * state.ranks.size)["val_loss"]
    return math.isfinite(loss + trainable_param_norm(state.model))


def sharpness(model: GPT, inputs: torch.Tensor, generator: torch.Generator) -> dict[str, float]:
    """Returns each learning-rate group's sharpness: its mean of the Fisher matrix's diagonal (arXiv 2502.19002).

    The diagonal is estimated by sampling N labels from the model's own predictions, and taking N times the squared
    gradient of the mean loss on those labels.
    """
    with runtime.evaluating(model):
        hidden = model.hidden(inputs).flatten(0, 1)
        with torch.no_grad():
            probabilities = (model.logits(chunk[None])[0].softmax(-1) for chunk in hidden.split(SHARPNESS_CHUNK))
            labels = torch.cat([torch.multinomial(chunk, 1, generator=generator)[:, 0] for chunk in probabilities])
        total = sum_in_chunks(
            lambda x, y: model.head_and_loss(x, y)[1], hidden, labels, SHARPNESS_CHUNK, model.parameters()
        )
    roles = parameter_roles(model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(total / len(labels), list(trained.values()), materialize_grads=True)

    squares: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for name, grad in zip(trained, grads, strict=True):
        lr_group, _ = roles[name]
        squares[lr_group] += grad.to_dense().square().sum().item()
        counts[lr_group] += grad.numel()
    return {lr_group: len(labels) * squares[lr_group] / counts[lr_group] for lr_group in counts}
