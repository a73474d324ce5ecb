"""How right the scorers are, on published data. Give the inputs of the parts that you want.

--gsm8k FOLDER   grade_school_math/data in openai/grade-school-math: agreement with its solutions' own labels
--math500 FILE   MATH-500 as JSONL: whether an answer is paid after one sign, operator or bracket is changed
--trl            two weighted reward functions, here and in TRL's GRPOTrainer, which you install yourself
"""

import argparse
import json
import re
import runpy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import heading
from gptkiln.inference.scorer import BUILT_IN, Reply, Scorer, parse_specs

SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
SWAPS = {
    "+": ["-", "*", ""], "-": ["+", ""], "*": ["/"], "/": ["*"], "^": ["_", ""], "=": ["<"], "<": [">"], ">": ["<"],
    "(": ["["], ")": ["]"], "[": ["("], "]": [")"], "!": [""], r"\sqrt": [""], r"\pm": ["+"], r"\cup": [r"\cap"],
    r"\cdot": ["/"], r"\le": [r"\ge"], r"\ge": [r"\le"],
}  # fmt: skip
FUNCTIONS = """
import re

def format_reward(completions, **kwargs):
    pattern = r"<think>.*</think>\\s*<answer>.*</answer>"
    return [float(bool(re.fullmatch(pattern, completion[0]["content"], re.DOTALL))) for completion in completions]

def correctness_reward(completions, solution, task, **kwargs):
    rewards = []
    for completion, right, kind in zip(completions, solution, task):
        match = re.search(r"<answer>(.*?)</answer>", completion[0]["content"])
        rewards.append(float(bool(match) and match[1] == right) if kind == "math" else None)
    return rewards
"""


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def gsm8k(folder: Path) -> None:
    heading("GSM8K's published model solutions, scored against the answers in test.jsonl")
    expected = {record["question"]: record["answer"] for record in read_jsonl(folder / "test.jsonl")}
    replies = []
    labels = []
    for record in read_jsonl(folder / "example_model_solutions.jsonl"):
        for solver in SOLVERS:
            replies.append(Reply(record[solver]["solution"], [expected[record["question"]]]))
            labels.append(record[solver]["is_correct"])

    all_scores = Scorer(parse_specs(list(BUILT_IN), "--metric")).score(replies)
    for name, scores in all_scores.items():
        pairs = list(zip(scores, labels, strict=True))
        agreement = sum(score == label for score, label in pairs) / len(pairs)
        right = f"{pairs.count((1, True)):,} of {labels.count(True):,} right"
        wrong = f"{pairs.count((1, False)):,} of {labels.count(False):,} wrong"
        print(f"  {name}: agrees on {agreement:.2%}; pays {right} solutions and {wrong} ones")
    for reply, score, label in zip(replies, all_scores["math"], labels, strict=True):
        if score != label:
            print(f"  math gives {score:g} to ...{reply.answer[-50:]!r} for {reply.accepted[0].splitlines()[-1]}")


def changed_answers(answer: str) -> Iterator[str]:
    """Yields the answer with a minus sign before it, and with each of its signs, operators and brackets changed."""
    yield f"-{answer}"
    for symbol, replacements in SWAPS.items():
        end_of_command = "(?![a-z])" if symbol.startswith("\\") else ""
        for match in re.finditer(re.escape(symbol) + end_of_command, answer):
            for replacement in replacements:
                yield answer[: match.start()] + replacement + answer[match.end() :]


def math500(path: Path) -> None:
    records = read_jsonl(path)
    heading(f"MATH-500's {len(records)} answers")
    scorer = Scorer(parse_specs(["exact", "math"], "--metric"))
    changed = [Reply(text, [record["answer"]]) for record in records for text in changed_answers(record["answer"])]
    cases = {
        "the published solutions": [Reply(record["solution"], [record["answer"]]) for record in records],
        "changed answers": changed,
    }
    for case, replies in cases.items():
        for name, scores in scorer.score(replies).items():
            print(f"  {name} pays {sum(scores):,.0f} of {len(replies):,}: {case}")
            for reply, score in zip(replies, scores, strict=True):
                if bool(score) == (replies is changed):
                    print(f"    it gives {score:g} to {reply.answer[-50:]!r} for {reply.accepted[0]!r}")


def against_trl(folder: Path) -> None:
    """Gives the same replies to our Rewards and to a GRPOTrainer, and compares each score and each advantage."""
    import datasets
    import torch
    import transformers
    import trl

    import convert
    import prepare
    import train
    from gptkiln.common.flags import parse
    from gptkiln.device.distributed import Ranks
    from gptkiln.planning import train_flags
    from gptkiln.planning.planner import plan_run
    from gptkiln.training.rewards import Rewards

    records = [
        {"prompt": [{"role": "user", "content": f"{n}+{n}?"}], "solution": str(2 * n), "task": task}
        for n, task in enumerate(["math", "math", "essay", "math"])
    ]
    chats = [{"question": f"{n}+{n}?", "answer": f"<answer>{2 * n}</answer>"} for n in range(40)]
    for name, content in {"prompts": records, "chats": chats}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in content))
    file = folder / "functions.py"
    file.write_text(FUNCTIONS)
    prepare.main(f"{folder}/chats.jsonl --vocab_size 270 --out {folder}/chats".split())
    train.fit(data=folder / "chats", out_dir=folder / "run", n_layer=1, n_head=1, n_embed=16, max_iters=1, device="cpu")
    convert.main(f"{folder}/run --to hf --out {folder}/hf".split())
    flags = f"--format prompts --tokenizer {folder}/run --val_fraction 0 --out {folder}/prompts"
    prepare.main([str(folder / "prompts.jsonl"), *flags.split()])

    weights = {"format_reward": 0.25, "correctness_reward": 2.0}
    line = f"--init_from {folder}/run --data {folder}/prompts --block_size 256 --reply_tokens 64 --device cpu".split()
    line += [f"--reward={file}:{name}={weight}" for name, weight in weights.items()]
    state = train.set_up(plan_run(parse(line, "", *train_flags.CLASSES), Ranks()), Ranks())
    data = state.data
    rewards = Rewards(state)
    forms = [
        "<think>Double it.</think>\n<answer>{}</answer>",
        "<think>No.</think><answer>1</answer>",
        "<answer>{}</answer>",
        "{}",
    ]
    prompts = [rewards.prompts["train"][index] for index in range(len(records)) for _ in forms]
    inputs = [json.loads(prompt.record) for prompt in prompts]
    texts = [form.format(record["solution"]) for form, record in zip(forms * len(records), inputs, strict=True)]
    replies = [data.tokenizer.encode(text) + data.tokenizer.stops[-1:] for text in texts]
    totals, means = rewards.score(prompts, replies)
    groups = totals.view(-1, len(forms)).float()
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)

    functions = runpy.run_path(str(file))
    config = trl.GRPOConfig(
        str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        report_to=[],
        num_generations=len(forms),
        per_device_train_batch_size=len(prompts),
        reward_weights=list(weights.values()),
    )
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "hf"),
        [functions[name] for name in weights],
        config,
        datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "hf"),
        rollout_func=lambda *_: dict(prompt_ids=[each.ids for each in prompts], completion_ids=replies, logprobs=None),
    )
    trainer.model.train()
    their_advantages = trainer._generate_and_score_completions(inputs)["advantages"]
    logged = trainer._metrics["train"]

    heading(f"{len(replies)} replies, here and in TRL {trl.__version__}")
    print(f"  mean reward: {means['reward']:.6f} and {logged['reward'][0]:.6f}")
    for name in weights:
        ours = torch.tensor([scores[name] for _, _, scores, _ in rewards.latest])
        are_equal = torch.allclose(ours, torch.tensor(list(trainer._logs["rewards"][name])), 0, 0, equal_nan=True)
        both_means = f"{means[f'reward_{name}']:.6f} and {logged[f'rewards/{name}/mean'][0]:.6f}"
        print(f"  {name}: means {both_means}; {int(ours.isnan().sum())} are None; all are equal: {are_equal}")
    print(f"  the advantages differ by at most {(advantages.flatten() - their_advantages).abs().max():.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--math500", type=Path)
    parser.add_argument("--trl", action="store_true")
    args = parser.parse_args()
    if args.gsm8k:
        gsm8k(args.gsm8k)
    if args.math500:
        math500(args.math500)
    if args.trl:
        with tempfile.TemporaryDirectory() as folder:
            against_trl(Path(folder))


if __name__ == "__main__":
    main()
