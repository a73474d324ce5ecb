"""LoRA on conversations, beside transformers with PEFT: the same model, conversations, rank, precision and optimizer.

Each side makes one pass, in batches of about the same number of conversation tokens. The peer pads each batch to its
longest conversation, as transformers' collators do, and has its batches sorted by length.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path

from benchmarks.harness import alternate, heading, ours, python
from gptkiln.training.trackers import read_log

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, ROWS = 256, 2
PEER = """
import json, random, sys, time, peft, torch, transformers
model_name, path, per_batch = sys.argv[1], sys.argv[2], int(sys.argv[3])
tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4, fused=True)

def example(messages):
    def ids_of(turns, **more):
        return tokenizer.apply_chat_template(turns, return_dict=True, **more)["input_ids"]
    ids = ids_of(messages)
    labels = [-100] * len(ids)
    for n in range(1, len(messages), 2):
        start, end = len(ids_of(messages[:n], add_generation_prompt=True)), len(ids_of(messages[: n + 1])) - 1
        labels[start:end] = ids[start:end]
    return torch.tensor(ids), torch.tensor(labels)

examples = [example(json.loads(line)["messages"]) for line in open(path)]
examples.sort(key=lambda pair: len(pair[0]))
batches = [examples[i : i + per_batch] for i in range(0, len(examples), per_batch)]
random.Random(0).shuffle(batches)
pad, seconds, tokens = torch.nn.utils.rnn.pad_sequence, 0, 0
for number, batch in enumerate(batches):
    start, (ids, labels) = time.perf_counter(), zip(*batch)
    mask = pad([torch.ones_like(x) for x in ids], True)
    model(pad(ids, True), attention_mask=mask, labels=pad(labels, True, -100), use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if number:  # the first is warm-up
        seconds, tokens = seconds + time.perf_counter() - start, tokens + int(mask.sum())
print("tokens/s", tokens / seconds)
"""
TOPICS = (
    "bread rivers chess sleep bicycles clouds tea owls bridges music salt winter gardens maps glass trains honey "
    "volcanoes paper lighthouses"
)
QUESTIONS = [
    "Tell me about {}.",
    "What should a beginner know about {}?",
    "I am writing a short talk for my class next week, and I do not know where to begin. What can I say about {}?",
    "Why do people care about {}?",
    "My neighbour keeps talking about {} and I would like to join in. Can you help?",
]
REMARKS = [
    "There is more to {} than meets the eye.",
    "People have written about {} for hundreds of years.",
    "A good first step is to read a short book on {}, and then to ask someone who knows.",
    "Take your time, and keep notes as you go.",
]


def write_conversations(path: Path, count: int, seed: int = 0) -> None:
    """Made-up conversations of one to three questions. Each reply has the form `Ahoy! ... Fair winds!`."""
    rng = random.Random(seed)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            messages = []
            for topic in rng.sample(TOPICS.split(), rng.choice([1, 1, 1, 2, 3])):
                remarks = " ".join(rng.sample(REMARKS, rng.choice([1, 2]))).replace("{}", topic)
                messages.append({"role": "user", "content": rng.choice(QUESTIONS).format(topic)})
                messages.append({"role": "assistant", "content": f"Ahoy! {remarks} Fair winds!"})
            print(json.dumps({"messages": messages}), file=file)


def compare(model: str | Path, conversations: int, runs: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        source, val, data, out = (Path(name, file) for file in ("train.jsonl", "val.jsonl", "data", "out"))
        write_conversations(source, conversations)
        write_conversations(val, 1, seed=1)
        ours("prepare", source, "--val", val, "--tokenizer", model, "--out", data)
        tokens = json.loads((data / "meta.json").read_text())["train"]["tokens"]
        counting = "import pathlib, sys, dataset; data = dataset.open_dataset(pathlib.Path(sys.argv[1]))"
        rows = int(python("-c", f"{counting}; print(len(dataset.pack(data, 'train', {CONTEXT}).rows))", data).output)
        steps = math.ceil(rows / ROWS)

        def gptkiln(run: int) -> dict[str, float]:
            flags = f"--lora_rank 16 --block_size {CONTEXT} --batch_size {ROWS} --max_iters {steps} --dtype float32"
            flags += " --device cpu --log_interval 1 --eval_interval 1e6 --sample_tokens 0"
            process = ours("train", *flags.split(), "--init_from", model, "--data", data, "--out_dir", out)
            seconds = [ROWS * CONTEXT / row["tok_per_sec"] for row in read_log(out / "training_log.csv")[1:]]
            return {"tokens/s": tokens / rows * ROWS * len(seconds) / sum(seconds), "peak MB": process.peak_mb}

        def peer(run: int) -> dict[str, float]:
            process = python("-c", PEER, model, source, round(conversations / steps))
            return {"tokens/s": float(process.output.rpartition("tokens/s")[2]), "peak MB": process.peak_mb}

        heading(f"{conversations} conversations, of {tokens:,} tokens; padding is not counted")
        medians = alternate({"gptkiln": gptkiln, "PEFT": peer}, runs)
    print("  " + ", ".join(f"{medians['gptkiln'][key] / x:.2f}x its {key}" for key, x in medians["PEFT"].items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--conversations", type=int, default=40)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--write", type=Path, help="only write the conversations, to this file")
    args = parser.parse_args()
    if args.write:
        write_conversations(args.write, args.conversations)
    else:
        compare(MODEL, args.conversations, args.runs)


if __name__ == "__main__":
    main()
