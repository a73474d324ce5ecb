"""Loss for a given number of tokens, through sweep.py. Nothing here is a timing, so runs go one to a core.

tokens     how few tokens the defaults need to match GPT-2 with AdamW at its best learning rate
blockwise  the claim of arXiv 2502.19002, that Blockwise LR matches AdamW in about half of the steps
ablation   the default recipe with one thing changed at a time, on the built-in corpus
"""

import argparse
import csv
import math
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import ROOT, heading, ours

ABLATIONS = [
    "optimizer=muon,adamw",
    "positions=rope,learned",
    "init=zero,gpt2",
    "tie_embeddings=False,True",
    "qk_norm=True,False",
    "mlp=swiglu,relu2",
    "schedule=cosine,linear",
]


def sweep(folder: Path, name: str, flags: str, vary: str, seeds: int = 1) -> dict[str, float]:
    """The mean loss on the whole validation split, for each value of one field. A second call continues the sweep."""
    heading(f"sweep.py --vary {vary} --seeds {seeds} {flags}")
    line = f"{flags} --vary {vary} --seeds {seeds} --seed 1 --jobs {os.cpu_count()} --device cpu --compile False"
    line += " --eval_interval 1e9 --eval_sequences 1e6 --eval_train False --sample_tokens 0"
    places = ["--data", folder / "data", "--out_dir", folder / name]
    subprocess.run([sys.executable, ROOT / "sweep.py", *line.split(), *places], check=True)
    losses = defaultdict(list)
    with (folder / name / "results.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            losses[row[vary.partition("=")[0]]].append(float(row["val_loss"]) if row["status"] == "finished" else 99)
    return {value: statistics.mean(found) for value, found in losses.items()}


def best_rate(folder: Path, name: str, flags: str, rates: str) -> tuple[str, float]:
    """Picks the rate on one seed. Returns it with its mean loss over three."""
    found = sweep(folder, name, flags, f"learning_rate={rates}")
    rate = min(found, key=found.__getitem__)
    return rate, sweep(folder, name, flags, f"learning_rate={rate}", seeds=3)[rate]


def steps_to_reach(target: float, losses: dict[str, float]) -> float:
    """From whole runs of two lengths, taking the loss to be linear in the logarithm of the steps."""
    (short, short_loss), (long, long_loss) = ((int(steps), loss) for steps, loss in losses.items())
    if not long_loss <= target <= short_loss:
        print("  the next figure is extrapolated")
    return short * math.exp(math.log(long / short) * (short_loss - target) / (short_loss - long_loss))


def tokens(folder: Path, steps: int) -> None:
    shape = "--n_layer 3 --n_head 3 --n_embed 96 --block_size 96 --batch_size 16 --gradient_accumulation_steps 1"
    baseline = f"--preset gpt2 {shape} --max_iters {steps} --warmup_iters {steps // 10}"
    _, target = best_rate(folder, "adamw", baseline, "1e-3,2e-3,4e-3,8e-3,16e-3,32e-3")
    losses = sweep(folder, "defaults", f"--preset none {shape}", f"max_iters={steps // 5},{steps // 3}", seeds=3)
    print(f"  the defaults need {steps_to_reach(target, losses) / steps:.2f} of AdamW's tokens")


def blockwise(folder: Path, steps: int) -> None:
    """As in the paper: a warm-up of 2%, cosine decay to a twentieth, and AdamW's tuned rate as the base rate.

    Lower base rates are tried as well, so that neither side is judged at a rate that does not suit it.
    """
    shape = "--preset blockwise --n_layer 4 --n_head 4 --n_embed 128 --block_size 128 --batch_size 16"
    shape += " --gradient_accumulation_steps 1"
    adamw = shape + "".join(f" --{block}_alpha 1" for block in ("embed", "pe", "qk", "vo", "mlp"))
    rate, adamw_loss = best_rate(folder, "adamw", f"{adamw} --max_iters {steps}", "1e-3,2e-3,4e-3,8e-3")
    base_rates = ",".join(f"{float(rate) / divisor:g}" for divisor in (8, 4, 2, 1))
    _, target = best_rate(folder, "blockwise", f"{shape} --max_iters {steps}", base_rates)
    longer = sweep(folder, "adamw-longer", f"{adamw} --learning_rate {rate}", f"max_iters={2 * steps}", seeds=2)
    needed = steps_to_reach(target, {str(steps): adamw_loss} | longer)
    print(f"  AdamW needs {needed / steps:.2f}x the steps to reach Blockwise LR's best loss")


def ablation(folder: Path, steps: int) -> None:
    shape = f"--preset none --n_layer 4 --n_head 2 --n_embed 128 --block_size 128 --batch_size 12 --max_iters {steps}"
    for vary in ABLATIONS:
        sweep(folder, vary.partition("=")[0], shape, vary)
    sweep(folder, "adamw-rate", f"{shape} --optimizer adamw", "learning_rate=6e-3")


def main() -> None:
    parts = {"tokens": (tokens, 1500), "blockwise": (blockwise, 1200), "ablation": (ablation, 500)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--text", type=Path, help="for tokens and blockwise: a corpus that nothing was tuned on")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="the same folder continues a part")
    args = parser.parse_args()
    folder = args.out.resolve() / args.part
    if args.part == "ablation":
        corpus = ["stdlib", "--vocab_size", 2048, "--val_fraction", 0.03]
    else:
        text = args.text.resolve() if args.text else parser.error(f"{args.part} needs --text")
        corpus = [text, "--vocab_size", 1024, "--val_fraction", 0.01, "--encoding_errors", "replace"]
    ours("prepare", *corpus, "--out", folder / "data")
    run_part, steps = parts[args.part]
    run_part(folder, args.steps or steps)


if __name__ == "__main__":
    main()
