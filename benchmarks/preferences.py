"""DPO with LoRA on SmolLM2-135M-Instruct, beside TRL's DPOTrainer, which you install yourself.

agreement   the loss and gradients of the same pairs, at the same changed weights, in float32, on a tiny model
learning    unseen pairs, before and after a default run
export      the share of a default run's gain in margin that each default export keeps, with LoRA and without
speed       pairs a second and peak memory, for one pass at the same precision
"""

import argparse
import json
import random
import re
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.chat_tuning import MODEL, QUESTIONS, REMARKS, TOPICS
from benchmarks.harness import alternate, evaluated, heading, ours, python
from gptkiln.training.trackers import read_log

TRAINER = """
import json, sys, time, datasets, peft, torch, transformers, trl
def trainer_for(name, path, out, lora, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    settings |= dict(use_cpu=True, report_to=[], save_strategy="no", gradient_checkpointing=False)
    config = trl.DPOConfig(out, **settings)
    return trl.DPOTrainer(
        model, args=config, train_dataset=datasets.Dataset.from_list([json.loads(line) for line in open(path)]),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if lora else None,
    )
"""
# TRL at its best: no activation checkpointing, and the reference's log-probabilities computed once, which is timed.
SPEED = """
name, path, out, per_batch, dtype = sys.argv[1:]
start = time.perf_counter()
trainer = trainer_for(name, path, out, True, per_device_train_batch_size=int(per_batch), num_train_epochs=1,
                      bf16=dtype == "bfloat16", precompute_ref_log_probs=True)
trainer.train()
print("seconds", time.perf_counter() - start)
"""
OUR_SPEED = """
import sys, time, train
from gptkiln.device import cpu
cpu.reuse_freed_memory()
start = time.perf_counter()
train.main(sys.argv[1:])
print("seconds", time.perf_counter() - start)
"""
# TRL also scores the line end that ChatML puts after a reply's end token, so it is given our tokens.
AGREEMENT = """
import numpy, train
from gptkiln.device import distributed
from gptkiln.training.driver import plan_run
from gptkiln.weights import families
name, data, path, out = sys.argv[1:]
trainer = trainer_for(name, path, out, False, bf16=False)
torch.manual_seed(0)
theirs = dict(trainer.model.named_parameters())
for p in theirs.values():
    p.data += 0.01 * torch.randn_like(p)
for size in (1, 2, 4):
    given = dict(init_from=name, data=data, device="cpu", dtype="float32", batch_size=size, target_batch=4, grad_clip=0)
    run = train.set_up(plan_run(given, distributed.Ranks()), distributed.Ranks())
    named = {families.to_hf_name(key, "llama"): p for key, p in run.model.named_parameters()}
    for key, p in named.items():
        p.data.copy_(theirs[key])
    batch, gradients, run.progress.step = run.sample_batch(), {}, 1
    run.optimizer.step = lambda **_: gradients.update({key: p.grad for key, p in named.items()})
    loss = train.update(run, batch)[0]
    stored = run.data.splits["train"].parts[0], run.data.masks["train"]
    ids, mask = (numpy.split(x, run.data.ends["train"]) for x in stored)
    pairs = [
        dict(prompt_ids=ids[n][: mask[n].argmax()].tolist(), chosen_ids=ids[n - 1][mask[n - 1]].tolist(),
             rejected_ids=ids[n][mask[n]].tolist())
        for n in batch.examples.unique().tolist() if n % 2
    ]
    trainer.model.zero_grad()
    (expected := trainer.compute_loss(trainer.model, trainer.data_collator(pairs))).backward()
    gap = max(((gradients[key] - theirs[key].grad).norm() / theirs[key].grad.norm()).item() for key in named)
    print(f"  {len(pairs)} pairs in micro-batches of {size} rows: loss {loss:.6f} against {expected:.6f}; "
          f"the gradients differ by at most {gap:.1e} of a tensor's norm")
"""
# transformers reads the GGUF's weights. The tokenizer is that of the export for transformers.
FROM_GGUF = """
import pathlib, shutil, sys, safetensors.torch, torch, transformers
path, out, exported = map(pathlib.Path, sys.argv[1:])
model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
shutil.copytree(exported, out, dirs_exist_ok=True)
safetensors.torch.save_model(model, out / "model.safetensors")
"""
TINY_MODEL = """
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
config.update(dict(num_hidden_layers=2, hidden_size=96, intermediate_size=128, head_dim=32, num_attention_heads=3))
config.pad_token_id = None  # transformers gives that token's embedding no gradient, and here it also ends each turn
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def write_pairs(path: Path, count: int, topics: list[str], seed: int) -> Path:
    """The chosen reply is a sailor's, and the rejected one an ordinary assistant's. Either may be the longer."""
    rng, lines = random.Random(seed), []
    for _ in range(count):
        topic = rng.choice(topics)
        chosen, rejected = (rng.choice(REMARKS).format(topic) for _ in range(2))
        said = {
            "prompt": rng.choice(QUESTIONS).format(topic),
            "chosen": f"Ahoy! {chosen}",
            "rejected": f"Sure! {rejected}",
        }
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        lines.append(json.dumps({key: [{"role": roles[key], "content": text}] for key, text in said.items()}))
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def prepared(folder: Path, pairs: int, unseen: int) -> tuple[Path, Path]:
    """The unseen pairs are on other topics."""
    source = write_pairs(folder / "train.jsonl", pairs, TOPICS.split()[:15], 0)
    val = write_pairs(folder / "val.jsonl", unseen, TOPICS.split()[15:], 1)
    ours("prepare", source, "--val", val, "--tokenizer", MODEL, "--out", folder / "data")
    return source, folder / "data"


def agreement(folder: Path, args: argparse.Namespace) -> None:
    source, data = prepared(folder, 16, 1)
    python("-c", TINY_MODEL, MODEL, folder / "tiny")
    output = python("-c", TRAINER + AGREEMENT, folder / "tiny", data, source, folder / "theirs").output
    print(*(line for line in output.splitlines() if "micro-batches of" in line), sep="\n")


def learning(folder: Path, args: argparse.Namespace) -> None:
    _, data = prepared(folder, 64, 50)
    process = ours(
        "train", "--init_from", MODEL, "--lora_rank", 16, "--data", data, "--out_dir", folder / "out", *args.flags
    )
    last = read_log(folder / "out" / "training_log.csv")[-1]
    print(f"  {last['step']:.0f} steps in {process.seconds:.0f} s: reward accuracy {last['val_reward_accuracy']:.0%}")
    for name, model in {"untuned": MODEL, "tuned": folder / "out"}.items():
        score = evaluated("--model", model, "--data", data)
        print(f"  {name}: the chosen reply is likelier in {score['chosen_likelier']:.0%} of {score['pairs']} pairs")


def margin_in_gguf(path: Path, folder: Path, data: Path) -> float:
    python("-c", FROM_GGUF, path, folder / "from-gguf", folder / "hf")
    return evaluated("--model", folder / "from-gguf", "--data", data)["margin"]


def export(folder: Path, args: argparse.Namespace) -> None:
    """Each export is read back and scored in float32, so that only what the file holds counts."""
    _, data = prepared(folder, 64, 50)
    before = evaluated("--model", MODEL, "--data", data)["margin"]
    for name, how in {"LoRA": ["--lora_rank", 16], "every weight": []}.items():
        ours("train", "--init_from", MODEL, *how, "--data", data, "--out_dir", folder / "out", *args.flags)
        gain = evaluated("--model", folder / "out", "--data", data)["margin"] - before
        print(f"  {name}: the margin gains {gain:.3f}", flush=True)
        for to, more in (("hf", []), ("gguf", []), ("hf", ["--quantize", "bf16"])):
            ours("convert", folder / "out", "--to", to, "--out", out := folder / to.replace("gguf", "m.gguf"), *more)
            found = (
                margin_in_gguf(out, folder, data)
                if to == "gguf"
                else evaluated("--model", out, "--data", data)["margin"]
            )
            size = (out if out.is_file() else out / "model.safetensors").stat().st_size / 1e6
            print(
                f"    --to {' '.join([to, *more])}: {(found - before) / gain:.1%} of it, in {size:.0f} MB", flush=True
            )


def speed(folder: Path, args: argparse.Namespace) -> None:
    """Both are timed from loading the model to the end of training, with the reference's pass and without imports."""
    source, data = prepared(folder, args.pairs, 1)
    flags = f"--init_from {MODEL} --lora_rank 16 --epochs 1 --block_size 256 --batch_size 2 --eval_interval 1e6"
    flags += f" --device cpu --dtype {args.dtype} --sample_tokens 0 --data {data} --out_dir {folder / 'out'}"
    steps = int(re.findall(r"^max_iters +(\d+)", ours("train", *flags.split(), "--dry_run").output, re.MULTILINE)[0])

    def measured(arguments: list[object], run: int) -> dict[str, float]:
        process = python("-c", *arguments)
        return {"pairs/s": args.pairs / float(process.output.rpartition("seconds")[2]), "peak MB": process.peak_mb}

    theirs = [TRAINER + SPEED, MODEL, source, folder / "theirs", round(args.pairs / steps), args.dtype]
    alternate({"gptkiln": partial(measured, [OUR_SPEED, *flags.split()]), "TRL": partial(measured, theirs)}, args.runs)


def main() -> None:
    parts = {part.__name__: part for part in (agreement, learning, export, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--pairs", type=int, default=96, help="for the speed")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for the speed")
    parser.add_argument("--runs", type=int, default=3)
    args, flags = parser.parse_known_args()
    args.flags = flags
    for part in args.parts:
        heading(f"DPO: {part}")
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), args)


if __name__ == "__main__":
    main()
