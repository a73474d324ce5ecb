"""Learning from a reward or a teacher. The parts with TRL's GRPOTrainer need TRL, which you install yourself.

agreement   the loss and gradients of the same samples, here and in TRL, on a tiny model in float32
sums        a small model that gets about a fifth of two-digit sums right learns the rest, with default settings
speed       steps a second and peak memory on those sums, beside TRL
format      SmolLM2 learns with LoRA to answer in JSON
teacher     a student with --teacher and without, at equal steps
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from benchmarks.chat_tuning import MODEL
from benchmarks.harness import alternate, evaluated, heading, ours, python
from gptkiln.training.trackers import read_log

SMALL = "--n_layer 2 --n_head 4 --n_embed 64 --block_size 128 --batch_size 16 --sample_tokens 0"
TRAINER = """
import json, sys, time, datasets, torch, transformers, trl
def trainer_for(name, path, reward, prompts, samples, rollout_func=None, **settings):
    records = [json.loads(line) for line in open(path)]
    rows = [{"prompt": [{"role": "user", "content": x["question"]}], "answer": x["answer"]} for x in records]
    config = trl.GRPOConfig(
        "trl", use_cpu=True, report_to=[], save_strategy="no", gradient_checkpointing=False, beta=0.0, loss_type="dapo",
        num_generations=samples, per_device_train_batch_size=prompts * samples, disable_tqdm=True, **settings,
    )
    return trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), reward, config,
        datasets.Dataset.from_list(rows), processing_class=transformers.AutoTokenizer.from_pretrained(name),
        rollout_func=rollout_func,
    )
"""
SPEED = """
name, path, prompts, steps, reply_tokens, dtype = sys.argv[1:]
times = []
def exact(completions, answer, **_):
    times.append(time.perf_counter())
    return [float(reply[0]["content"].strip() == right) for reply, right in zip(completions, answer)]
settings = dict(max_steps=int(steps), max_completion_length=int(reply_tokens), bf16=dtype == "bfloat16")
trainer_for(name, path, exact, int(prompts), 8, learning_rate=1e-4, **settings).train()
print("steps/s", (len(times) - 3) / (times[-1] - times[2]))
"""
UNEVEN = """
def uneven(completions, answer, **_):
    texts = [reply[0]["content"] for reply in completions]
    scores = [1.0 if right[-1] in "012" else sum(text.encode()) % 5 for text, right in zip(texts, answer)]
    return [None if "7" in text else score for text, score in zip(texts, scores)]
"""
AGREEMENT = """
import train
from gptkiln.device import distributed
from gptkiln.training.driver import plan_run
from gptkiln.weights import families
name, data, path, reward = sys.argv[1:]
exec(open(reward).read())
for temperature, size in ((1.0, 8), (1.6, 2)):
    given = dict(init_from=name, data=data, device="cpu", dtype="float32", batch_size=size, target_batch=8, grad_clip=0)
    given |= dict(reward=[reward + ":uneven"], reply_tokens=4, reply_temperature=temperature)
    run = train.set_up(plan_run(given, distributed.Ranks()), distributed.Ranks())
    seen, judge, gradients, run.progress.step = [], run.objective.rewards.score, {}, 1
    run.objective.rewards.score = lambda *inputs: (seen.extend(inputs), judge(*inputs))[1]
    named = {families.to_hf_name(key, "qwen3"): p for key, p in run.model.named_parameters()}
    run.optimizer.step = lambda **_: gradients.update({key: p.grad for key, p in named.items()})
    loss = train.update(run, run.objective.next_batch())[0]
    prompts, replies = seen
    samples = dict(prompt_ids=[x.ids for x in prompts], completion_ids=replies, logprobs=None)
    trainer = trainer_for(name, path, uneven, 8, 8, lambda *_: dict(samples), bf16=False, temperature=temperature)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([json.loads(x.record) for x in prompts])
    theirs = trainer.compute_loss(trainer.model, inputs)
    theirs.backward()
    gap = max(((gradients[key] - p.grad).norm() / p.grad.norm()).item() for key, p in trainer.model.named_parameters())
    idle = int((inputs["advantages"].view(8, 8) == 0).all(1).sum())
    print(f"RESULT temperature {temperature}: loss {loss:.7f}, {theirs:.7f}; gradients within {gap:.1e}; {idle} idle")
"""
IS_JSON = '''
import json

def is_json(completions, **_):
    """A tenth for an opening brace, and the rest for an object with the one key."""
    def score(text):
        try:
            value = json.loads(text)
        except ValueError:
            value = None
        return 0.1 * text.startswith("{") + 0.9 * (isinstance(value, dict) and list(value) == ["answer"])
    return [score(text.strip()) for text in completions]
'''


def write_records(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def undertrained(folder: Path, seed: int) -> Path:
    """Trains on sums until a fifth of some held-out ones are right. The 500 of quiz.jsonl are never looked at."""
    sums = [{"question": f"{a}+{b}=", "answer": str(a + b)} for a, b in itertools.product(range(10, 100), repeat=2)]
    random.Random(0).shuffle(sums)
    write_records(folder / "quiz.jsonl", sums[:500])
    files = (
        write_records(folder / "sums.jsonl", sums[800:]),
        "--val",
        write_records(folder / "val.jsonl", sums[500:800]),
    )
    ours("prepare", *files, "--vocab_size", 272, "--out", folder / "sums")
    out, schedule = folder / f"base-{seed}", ["--schedule", "constant", "--learning_rate", 5e-4, "--max_iters", 400]
    if not out.exists():
        saving = ["--eval_interval", 10, "--eval_iters", 1, "--save_interval", 10, "--keep_checkpoints", 99]
        line = [*SMALL.split(), *schedule, *saving, "--questions", folder / "val.jsonl", "--seed", seed]
        ours("train", *line, "--data", folder / "sums", "--out_dir", out)
    rows = (row for row in read_log(out / "training_log.csv") if "val_exact" in row)
    return out / "checkpoints" / f"step_{next(row['step'] for row in rows if row['val_exact'] >= 0.17):08d}.pt"


def exported(folder: Path) -> Path:
    ours("convert", undertrained(folder, 1), "--to", "hf", "--out", folder / "hf")
    return folder / "hf"


def agreement(folder: Path, runs: int) -> None:
    heading("One step on the same samples. Some are cut off, some have no score, and some groups are all alike")
    (reward := folder / "uneven.py").write_text(UNEVEN)
    output = python("-c", TRAINER + AGREEMENT, exported(folder), folder / "sums", folder / "sums.jsonl", reward).output
    print("\n".join(line.replace("RESULT", " ") for line in output.splitlines() if line.startswith("RESULT")))


def sums(folder: Path, runs: int) -> None:
    heading("--reward exact with default settings: the share of 500 unseen sums that are right")
    for seed in range(1, runs + 1):
        base, out = undertrained(folder, seed), folder / f"rewarded-{seed}"
        line = ["--init_from", base, "--data", folder / "sums", "--reward", "exact", "--seed", seed, "--out_dir", out]
        seconds = ours("train", *line).seconds
        before, after = (evaluated("--model", x, "--questions", folder / "quiz.jsonl")["exact"] for x in (base, out))
        print(f"  seed {seed}: from {before:.1%} to {after:.1%}, in {seconds:.0f} s", flush=True)


def speed(folder: Path, runs: int) -> None:
    model, prompts, steps, reply_tokens = exported(folder), 32, 20, 6

    def gptkiln(run: int) -> dict[str, float]:
        flags = f"--batch_size {prompts} --max_iters {steps} --reply_tokens {reply_tokens} --eval_interval {steps}"
        line = [*flags.split(), "--learning_rate", 1e-4, "--log_interval", 1, "--dtype", "float32", "--reward", "exact"]
        process = ours("train", *line, "--init_from", model, "--data", folder / "sums", "--out_dir", folder / "out")
        times = [row["seconds"] for row in read_log(folder / "out" / "training_log.csv")]
        return {"steps/s": (len(times) - 3) / (times[-1] - times[2]), "peak MB": process.peak_mb}

    def peer(run: int) -> dict[str, float]:
        settings = (prompts, steps, reply_tokens, "float32")
        process = python("-c", TRAINER + SPEED, model, folder / "sums.jsonl", *settings, cwd=folder)
        return {"steps/s": float(process.output.rpartition("steps/s")[2]), "peak MB": process.peak_mb}

    heading(f"{prompts} prompts and 8 replies a step, with AdamW in float32")
    medians = alternate({"gptkiln": gptkiln, "TRL": peer}, runs)
    print("  " + ", ".join(f"{medians['gptkiln'][key] / x:.2f}x its {key}" for key, x in medians["TRL"].items()))


def json_format(folder: Path, runs: int) -> None:
    things = ["grass", "snow", "coal", "blood", "bananas", "lemons", "the sky", "the sea"]
    things += ["milk", "gold", "carrots", "frogs", "crows", "roses", "chalk", "limes"]
    forms = ("What colour is {}?", "Name something as bright as {}.", "Where would I find {}?", "Is {} heavy?")
    questions = [form.format(x) for form in forms for x in things]
    questions += [f"What is {a} plus {b}?" for a in range(2, 14) for b in range(2, 10)]
    random.Random(0).shuffle(questions)
    records = [{"prompt": f'{question} Reply in JSON, with the one key "answer".'} for question in questions]
    unseen = write_records(folder / "unseen.jsonl", records[:40])
    (reward := folder / "reward.py").write_text(IS_JSON)
    source, data, out = write_records(folder / "asked.jsonl", records[40:]), folder / "asked", folder / "json"
    ours("prepare", source, "--format", "prompts", "--tokenizer", MODEL, "--out", data)
    flags = "--lora_rank 16 --reply_tokens 20 --batch_size 4 --max_iters 20"
    heading(f"{flags}: the share of greedy replies to 40 unseen prompts that are such an object")
    line = [*flags.split(), "--init_from", MODEL, "--data", data, "--reward", f"{reward}:is_json", "--out_dir", out]
    seconds, scope = ours("train", *line).seconds, dict[str, object]()
    exec(IS_JSON, scope)
    for model in (MODEL, out):
        output = ours(
            "sample", "--model", model, "--prompts", unseen, "--chat", "--temperature", 0, "--max_new_tokens", 20
        )
        replies = [json.loads(line)["generated"] for line in output.output.splitlines() if line.startswith("{")]
        share = sum(score == 1 for score in scope["is_json"](replies)) / len(replies)
        print(f"  {'after' if model is out else 'before'}: {share:.0%}, as in {replies[:3]}")
    print(f"  training took {seconds:.0f} s")


def teacher(folder: Path, runs: int) -> None:
    heading("On the built-in corpus: a teacher of 4 x 128 and 1,000 steps, and students of 2 x 64 and 200")
    ours("prepare", "stdlib", "--vocab_size", 1024, "--out", data := folder / "stdlib")
    print(ours("train", "--data", data, "--max_iters", 1000, "--out_dir", folder / "teacher").output.splitlines()[-1])
    line = ["--n_layer", 2, "--n_embed", 64, "--max_iters", 200, "--data", data, "--seeds", runs, "--jobs", 2]
    print(ours("sweep", *line, "--arm", f"--teacher {folder / 'teacher'}", "--out_dir", folder / "students").output)


def main() -> None:
    parts = {"agreement": agreement, "sums": sums, "speed": speed, "format": json_format, "teacher": teacher}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3, help="or seeds")
    parser.add_argument("--folder", type=Path, help="to keep the data and the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (args.folder or Path(temporary)).resolve()).mkdir(exist_ok=True)
        for part in args.parts:
            parts[part](folder, args.runs)


if __name__ == "__main__":
    main()
