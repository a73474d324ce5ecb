"""Real GPT-2 and SmolLM2, from the hub, against transformers and lm-evaluation-harness."""

import argparse
import itertools
import json
import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import alternate, heading, ours, python

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PARITY = """
import sys, torch, transformers, pretrained
from gptkiln.common import options
from gptkiln.inference import generate
name, text = sys.argv[1], "In 1984, the café's owner wrote:\\n\\n    def f(x): return x  # 漢字 😀\\nAnd then she"
saved, theirs = pretrained.load(name), transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
model = saved.model(torch.device("cpu"))
assert generate.prompt_ids(saved.tokenizer, text) == ids[0].tolist()
with torch.no_grad():
    gap = (model(ids)[0] - theirs(ids).logits).abs().max().item()
greedy = theirs.generate(ids, max_new_tokens=50, do_sample=False, eos_token_id=None)[0, ids.size(1):].tolist()
s = options.Sampling(max_new_tokens=len(greedy), temperature=0)
decoder = generate.Decoder(model, 1, 200)
mine = [i for (i,) in generate.new_tokens(decoder, ids[0].tolist(), saved.tokenizer.vocab_size, s, None)]
assert mine == greedy and gap < 1e-3, gap
print(f"the same ids, logits within {gap:.1e}, the same {len(greedy)} greedy tokens")
"""
JUDGEMENTS = """
import sys, json, torch, pretrained
from gptkiln.common import options
from gptkiln.inference import tasks
saved = pretrained.load(sys.argv[1])
examples = tasks.read_examples(sys.argv[2], sys.argv[3], options.ReadOptions(), int(sys.argv[4]))
scores = tasks.score_endings(saved.model(torch.device("cpu")), saved.tokenizer, examples, saved.config.block_size)
print(json.dumps([tasks.example_metrics(sys.argv[2], *pair) for pair in zip(examples, scores)]))
"""


def last_line(*arguments: object) -> str:
    return python(*arguments).output.splitlines()[-1]


def memory(folder: Path) -> None:
    heading("Peak memory above a process that has only imported convert.py; GPT-2 is 498 MB")
    bare = python("-c", "import convert").peak_mb
    for name, line in {
        "load and sample": ["sample", "--model", GPT2, "--max_new_tokens", 2],
        "to hf": ["convert", GPT2, "--to", "hf", "--out", folder / "hf"],
        "to gguf": ["convert", GPT2, "--to", "gguf", "--out", folder / "m.gguf"],
    }.items():
        above = (ours(*line).peak_mb - bare) * 2**20 / 1e6
        print(f"  {name}: {above:.0f} MB, {above / 498:.2f}x")


def in_hellaswags_format(lambada: Path, path: Path) -> Path:
    """LAMBADA's passages, each with its own last words and those of three others."""
    rng, lines = random.Random(0), itertools.islice(lambada.open(encoding="utf-8"), 400)
    passages = [json.loads(line)["text"].split(" ")[-36:] for line in lines]
    with path.open("w", encoding="utf-8") as file:
        for words in passages:
            endings, label = (
                [" ".join(rng.choice(passages)[-rng.randrange(6, 12) :]) for _ in range(4)],
                rng.randrange(4),
            )
            endings[label] = " ".join(words[-8:])
            record = {"activity_label": "Story", "ctx_a": " ".join(words[:-8]), "ctx_b": "", "endings": endings}
            print(json.dumps(record | {"label": label}), file=file)
    return path


def against_lm_eval(task: str, file: Path, limit: int, runs: int) -> None:
    heading(f"{limit} examples of {task}, GPT-2, float32, whole process")
    judged = {}

    def side(name: str, line: list[object], run: int) -> dict[str, float]:
        process = python(*line)
        judged[name] = json.loads(process.output.splitlines()[-1])
        return {"seconds": process.seconds}

    lines: dict[str, list[object]] = {
        "lm-eval": ["-m", "benchmarks.lm_eval_peer", GPT2, task, file, limit, 8],
        "gptkiln": ["-c", JUDGEMENTS, GPT2, task, file, limit],
    }
    alternate({name: partial(side, name, line) for name, line in lines.items()}, runs)
    agree = sum(all(a[key] == b[key] for key in a if key != "loss") for a, b in zip(*judged.values(), strict=True))
    print(f"  {agree} of {limit} predictions agree; {sum(one['acc'] for one in judged['gptkiln'])} are right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lambada", type=Path, help="lambada_test.jsonl")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    heading("Against transformers, in float32")
    for name in (GPT2, LLAMA):
        print(f"  {name}: {last_line('-c', PARITY, name)}")
    with tempfile.TemporaryDirectory() as folder:
        memory(Path(folder))
        against_lm_eval("lambada", args.lambada.resolve(), 200, args.runs)
        against_lm_eval("hellaswag", in_hellaswags_format(args.lambada, Path(folder, "h.jsonl")), 50, args.runs)


if __name__ == "__main__":
    main()
