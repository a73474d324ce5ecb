"""SmolLM2-135M-Instruct's greedy float32 replies to unequal prompts: together, alone, and by transformers."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

import pretrained
from benchmarks.chat_tuning import MODEL, QUESTIONS, TOPICS
from benchmarks.harness import alternate, heading
from gptkiln.device import cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--runs", type=int, default=3)
    args, rng = parser.parse_args(), random.Random(0)
    cpu.reuse_freed_memory()  # as our commands do, and here for both sides
    questions = rng.sample([question.format(topic) for question in QUESTIONS for topic in TOPICS.split()], args.prompts)
    lm, greedy = pretrained.load(MODEL, device="cpu"), dict(temperature=0, max_new_tokens=args.tokens)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def theirs() -> list[str]:
        chats = [[{"role": "user", "content": question}] for question in questions]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=args.tokens, do_sample=False)
        return tokenizer.batch_decode(ids[:, batch["input_ids"].size(1) :], skip_special_tokens=True)

    replies: dict[str, list[str]] = {}

    def rate(name: str, answer: Callable[[], list[str]], run: int) -> dict[str, float]:
        start = time.perf_counter()
        replies[name] = answer()
        return {"prompts/s": args.prompts / (time.perf_counter() - start)}

    heading(f"{args.prompts} prompts, and up to {args.tokens} tokens for each")
    lm.chat(questions[0], **greedy)  # builds the model
    together = {"together": lambda: lm.chat(questions, **greedy), "transformers": theirs}
    alternate({name: partial(rate, name, answer) for name, answer in together.items()}, args.runs)
    alternate({"alone, once": partial(rate, "alone", lambda: [lm.chat(x, **greedy) for x in questions])}, 1)
    for name in ("alone", "transformers"):
        print(f"  {sum(map(str.__eq__, replies['together'], replies[name]))} replies are the same as {name}")


if __name__ == "__main__":
    main()
