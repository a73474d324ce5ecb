"""One run of nanochat's own model and optimizer on our tokens. versus_nanochat.py starts it, with nanochat on the path.

The schedules have the values that are the defaults of nanochat's base_train.py. It writes a result.json like ours.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from nanochat.gpt import GPT, GPTConfig

import dataset

RATES = dict(matrix_lr=0.02, embedding_lr=0.3, unembedding_lr=0.008, scalar_lr=0.5)
WEIGHT_DECAY = 0.28
# Those values are for its model of depth 12, which has this batch and this length, in tokens.
REFERENCE_BATCH = 2**19
REFERENCE_TOKENS = 1.32e9
WARMUP_STEPS = 40
DECAY_FRACTION = 0.65


def set_schedules(optimizer: torch.optim.Optimizer, step: int, steps: int, weight_decay: float) -> None:
    decay_start = steps - round(DECAY_FRACTION * steps)
    rate = (step + 1) / WARMUP_STEPS if step < WARMUP_STEPS else np.interp(step, [decay_start, steps], [1, 0.05])
    if step < 400:
        momentum = np.interp(step, [0, 400], [0.85, 0.97])
    else:
        momentum = np.interp(step, [decay_start, steps], [0.97, 0.90])
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * float(rate)
        if group["kind"] == "muon":
            group["momentum"] = float(momentum)
            group["weight_decay"] = weight_decay * (1 + math.cos(math.pi * step / steps)) / 2


@torch.no_grad()
def validation_loss(model: GPT, rows: dataset.TextRows, sequences: int, device: str) -> float:
    """The mean loss on the same sequences that train.py validates on."""
    total = 0.0
    places = rows.evenly_spaced(sequences)
    for stacked in rows.in_batches(places, 16):
        x, y = torch.from_numpy(stacked).to(device)
        total += model(x, y).item() * len(x)
    return total / len(places)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("n_layer", "n_head", "n_embed", "block_size", "batch_size", "max_iters", "seed", "eval_sequences"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--rate", type=float, required=True, help="multiplies all of its learning rates")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out_dir", type=Path, required=True)
    parser.add_argument("--device", required=True)
    args = parser.parse_args()

    data = dataset.open_dataset(args.data)
    torch.manual_seed(args.seed)
    config = GPTConfig(args.block_size, data.vocab_size, args.n_layer, args.n_head, args.n_head, args.n_embed, "L")
    model = GPT(config).to(args.device)
    model.init_weights()
    compiled = torch.compile(model, dynamic=False)

    # Its rule keeps the product of the rate and the weight decay, summed over the run, the same at any batch or length.
    batch_tokens = args.batch_size * args.block_size
    weight_decay = WEIGHT_DECAY / args.rate * (REFERENCE_TOKENS / REFERENCE_BATCH) / args.max_iters
    rates = {name: args.rate * rate for name, rate in RATES.items()}
    optimizer = model.setup_optimizer(weight_decay=weight_decay, **rates)

    times = []
    batches = dataset.batches(data.rows("train", args.block_size), args.seed, args.batch_size)
    for step, stacked in zip(range(args.max_iters), batches, strict=False):
        start = time.perf_counter()
        set_schedules(optimizer, step, args.max_iters, weight_decay)
        loss = compiled(*torch.from_numpy(stacked).to(args.device))
        loss.backward()
        optimizer.step()
        model.zero_grad(set_to_none=True)
        loss.item()  # as its own loop does, which syncs with the GPU
        times.append(time.perf_counter() - start)

    result = {
        "best_val_loss": validation_loss(model, data.rows("val", args.block_size), args.eval_sequences, args.device),
        "step_seconds": statistics.median(times[len(times) // 3 :]),
        "tokens": args.max_iters * batch_tokens,
    }
    args.out_dir.mkdir(parents=True, exist_ok=True)
    (args.out_dir / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
