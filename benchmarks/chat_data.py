"""Preparing conversations: its speed beside transformers' `apply_chat_template`, its memory, and its ids.

python -m benchmarks.chat_data speed TEXT [--before OTHER_CHECKOUT]
python -m benchmarks.chat_data ids --templates *.jinja --files *.jsonl
"""

import argparse
import contextlib
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import ROOT, alternate, heading, python
from gptkiln.weights import loading

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In batches, its tokenizer uses every core of its one process.
PEER = """
import json, sys, time, transformers
tokenizer, size = transformers.AutoTokenizer.from_pretrained(sys.argv[1]), int(sys.argv[3])
chats = [json.loads(line)["messages"] for line in open(sys.argv[2])]
start = time.perf_counter()
for at in range(0, len(chats), size):
    tokenizer.apply_chat_template(chats[at : at + size], return_dict=False)
print(time.perf_counter() - start)
"""


def write_chats(path: Path, text: str, count: int) -> Path:
    """One to three exchanges each. Every message is another passage of the text."""
    rng = random.Random(0)

    def message(role: str, longest: int) -> dict[str, str]:
        start = rng.randrange(len(text) - longest)
        return {"role": role, "content": text[start : start + rng.randrange(30, longest)].strip()}

    with path.open("w") as file:
        for _ in range(count):
            exchanges = [(message("user", 200), message("assistant", 600)) for _ in range(rng.randint(1, 3))]
            file.write(json.dumps({"messages": [turn for exchange in exchanges for turn in exchange]}) + "\n")
    return path


def prepare(checkout: Path, path: Path, model: str, run: int) -> dict[str, float]:
    """The whole command. Its memory is the sum over all of its processes."""
    out, peak, start = path.with_name("out"), 0, time.perf_counter()
    line = [sys.executable, checkout / "prepare.py", path, "--tokenizer", model, "--out", out]
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children()]))
        with contextlib.suppress(psutil.TimeoutExpired):
            assert process.wait(0.5) == 0, f"{line} failed"
            break
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return {"seconds": seconds, "peak MB": peak / 2**20}


def peer(path: Path, model: str, batch: int, run: int) -> dict[str, float]:
    process = python("-c", PEER, model, path, batch, env={"TOKENIZERS_PARALLELISM": "true"})
    return {"seconds": process.seconds, "seconds in the calls alone": float(process.output.split()[-1])}


def speed(args: argparse.Namespace, folder: Path) -> None:
    text = args.text.read_text("utf-8")
    path = write_chats(folder / "chats.jsonl", text, args.conversations)
    heading(f"{args.conversations:,} conversations, {path.stat().st_size / 1e6:.0f} MB, for {args.model}")
    sides = {"prepare.py": partial(prepare, ROOT, path, args.model)}
    sides |= {f"transformers, {size:,} a call": partial(peer, path, args.model, size) for size in args.batches}
    alternate(sides, args.runs)
    once = {"prepare.py, before": partial(prepare, args.before, path, args.model)} if args.before else {}
    if args.times > 1:
        larger = write_chats(folder / "more.jsonl", text, args.times * args.conversations)
        once[f"prepare.py, {args.times} times as many"] = partial(prepare, ROOT, larger, args.model)
    alternate(once, 1)


def ids(args: argparse.Namespace, folder: Path) -> None:
    """Compares each reply's prompt, and the conversation up to it, with transformers', in the model's vocabulary."""
    import transformers

    from gptkiln.common.options import PrepareOptions
    from gptkiln.corpus import chat, chat_files, sources

    options = PrepareOptions(format="chat")
    for path in args.templates:
        theirs = transformers.AutoTokenizer.from_pretrained(args.model)
        theirs.chat_template = source = path.read_text("utf-8")
        theirs.add_tokens(sorted(set(re.findall(r"<[|\uff5c][^<>'\" ]+[|\uff5c]>", source))), special_tokens=True)
        theirs.add_tokens([chat.THINK, chat.END_THINK])
        theirs.save_pretrained(folder)
        template, counts = chat.Template(chat.ready_for_chat(loading.load_tokenizer(str(folder)))), Counter[str]()
        for file in sources.find(args.files, options, Counter()):
            found = chat_files.read_conversations([file], options, Counter())
            for _, (_, conversation) in zip(range(args.conversations), found, strict=False):
                counts.update(compared(conversation.messages, conversation.tools, template, theirs))
        print(f"{path.stem}: {dict(sorted(counts.items()))}", flush=True)


def compared(messages: list, tools: list | None, template: Any, theirs: Any) -> list[str]:
    from gptkiln.corpus import chat

    their_ids = partial(theirs.apply_chat_template, tools=tools, return_dict=False)
    try:
        examples = template.examples(messages, tools)
    except chat.Unusable as reason:
        return [f"skipped: {reason}"]
    if template.takes_thinking_as_text:  # transformers would drop the field
        messages = [chat.with_thinking_as_text(message) for message in messages]
    replies = [n for n, m in enumerate(messages) if n and m["role"] == "assistant" and m.get("is_target", True)]
    runs = [  # where each run of targets starts, with its example's ids
        (example.ids.tolist(), start)
        for example in examples
        for start in range(1, len(example.ids))
        if example.is_target[start] and not example.is_target[start - 1]
    ]
    outcomes = []
    for number, (ours, start) in zip(replies, runs, strict=True):
        prompt, whole = their_ids(messages[:number], add_generation_prompt=True), their_ids(messages[: number + 1])
        thought = chat.thinking_and_answer(messages[number])[0].removeprefix(chat.THINK).strip()
        thought = thought.removesuffix(chat.END_THINK).strip()
        if ours[:start] != prompt:
            outcomes.append("PROMPT DIFFERS")
        elif ours[: len(whole)] == whole:
            outcomes.append("equal")
        elif theirs.decode(ours) == theirs.decode(whole):
            outcomes.append("split at the prompt's end")
        elif thought not in theirs.decode(whole[start:]) or theirs.decode(prompt).rstrip().endswith(chat.THINK):
            outcomes.append("think block restored" if thought in theirs.decode(ours[start:]) else "THINKING LOST")
        else:
            outcomes.append("CONVERSATION DIFFERS")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="whose tokenizer is used")
    parts = parser.add_subparsers(required=True)
    timing = parts.add_parser("speed")
    timing.add_argument("text", type=Path, help="a text whose passages become the messages")
    timing.add_argument("--conversations", type=int, default=50_000)
    timing.add_argument(
        "--batches", type=int, nargs="*", default=[1000], help="conversations in each of the peer's calls"
    )
    timing.add_argument("--times", type=int, default=10, help="memory is measured again at so many times the size")
    timing.add_argument("--before", type=Path, help="another checkout, which is timed once")
    timing.add_argument("--runs", type=int, default=3)
    timing.set_defaults(part=speed)
    parity = parts.add_parser("ids")
    parity.add_argument("--templates", type=Path, nargs="+", required=True)
    parity.add_argument("--files", nargs="+", required=True)
    parity.add_argument("--conversations", type=int, default=100, help="from each file")
    parity.set_defaults(part=ids)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.part(args, Path(folder))


if __name__ == "__main__":
    main()
