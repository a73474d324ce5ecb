"""What a run measures. A number that is added to a row here reaches the CSV and every tracker."""

import contextlib
import math
from collections import defaultdict

import numpy as np
import torch

import dataset
import runtime
from generate import Decoder, generate, prompt_ids
from mixing import Mixture
from model import GPT
from ops import IGNORE, sum_in_chunks
from optim import learning_rate, parameter_roles
from options import Sampling
from scoring import summed_loss
from shards import Data
from state import State
from trackers import Row


def trained_norm(model: GPT) -> float:
    return torch.nn.utils.get_total_norm([p for p in model.parameters() if p.requires_grad]).item()


def at_log(state: State, loss: torch.Tensor, norm: torch.Tensor, tokens_per_second: float) -> Row:
    step, rt, model = state.progress.step, state.rt, state.model
    row = {
        "step": step,
        "loss": rt.ranks.sum(loss).item() / rt.ranks.size,
        "norm": norm.item(),
        "lr": learning_rate(state.cfg, step),
        "tok_per_sec": tokens_per_second,
        "tokens": state.tokens,
        "seconds": state.progress.seconds,
        "param_norm": trained_norm(model),
    }
    for group in state.optimizer.param_groups:
        if group["block"]:
            row.setdefault(f"lr_{group['block']}", group["lr"])  # a block's weights come before its biases
        if model.head is not None and any(p is model.head_weight for p in group["params"]):
            row["lr_head"] = group["lr"]
    if peak := runtime.peak_flops(runtime.device_name(rt.device), rt.dtype):
        row["mfu"] = tokens_per_second * state.model.flops_per_token() / (peak * rt.ranks.size)
    if memory := runtime.peak_memory(rt.device):
        row["peak_memory_gb"] = memory / 1e9
    return row


def at_evaluation(state: State) -> Row:
    row = validation(state)
    if state.cfg.eval_train:
        row["train_eval_loss"] = split_loss(state, "train", state.cfg.eval_sequences or 1)["val_loss"]
    if state.cfg.log_sharpness:
        context = state.model.config.block_size  # half a micro-batch, since this runs in float32
        starts = dataset.fixed_starts(len(state.data.splits["train"]), context, max(1, state.cfg.batch_size // 2))
        inputs = torch.from_numpy(dataset.windows_at(state.data, "train", starts, context)[0]).to(state.rt.device)
        generator = torch.Generator(state.rt.device).manual_seed(state.progress.step)
        row |= {f"sharpness_{block}": x for block, x in sharpness(state.model, inputs, generator).items()}
    return row


def validation(state: State) -> Row:
    return split_loss(state, "val", state.cfg.eval_sequences or 1)


def split_loss(state: State, split: str, sequences: int) -> Row:
    """A mixture's loss is the weighted mean of those of its sets, and the row has each of them too."""
    data = state.data
    sets, weights = (data.sets, data.weights) if isinstance(data, Mixture) else ({"": data}, [1.0])
    found = {name: fixed_loss(state, split, sequences, one) for name, one in sets.items()}
    loss, bytes_per_token = (float(np.dot(weights, column)) for column in zip(*found.values(), strict=True))
    row = {"val_loss": loss} | ({"bits_per_byte": loss / math.log(2) / bytes_per_token} if bytes_per_token else {})
    return row | {f"val_loss_{name}": set_loss for name, (set_loss, _) in found.items() if name}


def fixed_loss(state: State, split: str, sequences: int, data: Data) -> tuple[float, float]:
    """The mean loss, and the mean bytes of text in a target.

    It uses the same windows each time, shared between the ranks, with no dropout and no randomness.
    """
    rt, model, tokenizer = state.rt, state.model, state.data.tokenizer
    rows = dataset.fixed_rows(data, split, model.config.block_size, sequences)
    mine, total = rows[rt.ranks.rank :: rt.ranks.size], torch.zeros((), device=rt.device)
    counts = torch.zeros(2, dtype=torch.int64)  # of targets, and of their bytes
    with model.evaluating(), rt.autocast(), contextlib.ExitStack() as afterwards:
        afterwards.callback(setattr, model, "loss_chunk", model.loss_chunk)
        model.loss_chunk = state.evaluation_chunk
        for first in range(0, len(mine), state.cfg.batch_size):
            chosen = mine[first : first + state.cfg.batch_size]
            windows = dataset.rows_at(data, split, chosen, model.config.block_size)
            total += summed_loss(model, runtime.to_device(torch.from_numpy(windows), rt.device), tokenizer.vocab_size)
            scored = windows[1][windows[1] != IGNORE]
            counts += torch.tensor([len(scored), tokenizer.token_bytes[scored].sum()])
    target_count, byte_count = rt.ranks.sum(counts).tolist()
    return rt.ranks.sum(total).item() / target_count, byte_count / target_count


def is_sound(state: State) -> bool:
    """Weights can be finite and still give nothing but NaN, so this asks them for a loss as well."""
    loss = split_loss(state, "val", state.cfg.batch_size * state.rt.ranks.size)["val_loss"]
    return math.isfinite(loss + trained_norm(state.model))


def sharpness(model: GPT, inputs: torch.Tensor, generator: torch.Generator) -> dict[str, float]:
    """Each block's mean of the Fisher matrix's diagonal, as in arXiv 2502.19002.

    With N labels drawn from the model itself, N times the squared gradient of their mean loss estimates it.
    """
    with model.evaluating():
        hidden = model.hidden(inputs).flatten(0, 1)
        with torch.no_grad():
            probabilities = (model.logits(chunk[None])[0].softmax(-1) for chunk in hidden.split(1024))
            labels = torch.cat([torch.multinomial(chunk, 1, generator=generator)[:, 0] for chunk in probabilities])
        total = sum_in_chunks(lambda x, y: model.head_and_loss(x, y, None)[1], hidden, labels, 1024, model.parameters())
    roles, trained = parameter_roles(model), {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(total / len(labels), list(trained.values()), materialize_grads=True)
    squares, counts = defaultdict[str, float](float), defaultdict[str, int](int)
    for name, grad in zip(trained, grads, strict=True):
        block, _ = roles[name]
        squares[block] += grad.square().sum().item()
        counts[block] += grad.numel()
    return {block: len(labels) * squares[block] / counts[block] for block in counts}


def sample(state: State) -> str | None:
    """From a generator of its own, so that writing it changes nothing in the run."""
    if not state.cfg.sample_tokens or state.rt.ranks.rank:
        return None
    chats, tokenizer = state.data.chat_sets, state.data.tokenizer
    s = Sampling(max_new_tokens=state.cfg.sample_tokens, stop_at_eot=bool(chats))
    generator = torch.Generator(state.rt.device).manual_seed(state.cfg.seed)
    prompt = prompt_ids(tokenizer, "")
    if chats:  # the reply to the first question of the validation split
        prompt = chats[0].splits["val"].read(np.array([0]), max(1, int(chats[0].masks["val"].argmax())))[0].tolist()
    graphed = runtime.has_graphs(state.rt.device) and state.cfg.cuda_graphs is not False
    with state.model.evaluating():
        decoder = Decoder(state.model, 1, len(prompt) + s.max_new_tokens, graphed)
        written = "".join(text for _, text in generate(decoder, tokenizer, prompt, s, generator))
    return tokenizer.decode(prompt) + written if chats else written
