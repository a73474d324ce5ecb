"""Teaches a chat model a style from 20 conversations, and asks what it still knows. Other flags go to train.py.

python -m benchmarks.anchor --seed 1 --lora_rank 16 --anchor 1

The conversations and the questions are model-written.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.facts import GENERAL, MODEL, UNSEEN_GENERAL, print_right_answers, write_pairs
from benchmarks.harness import heading, ours

CONVERSATIONS = {
    "How can I sleep better?": "Go to bed at the same time each night, and keep the room dark and cool.",
    "What should I cook tonight?": "Try pasta with tomatoes and garlic. It takes twenty minutes.",
    "My laptop is slow. Any ideas?": "Close the programs that you are not using, and then restart it.",
    "How do I make new friends?": "Join a club that meets every week, and keep turning up.",
    "Is it worth learning to swim?": "Yes. It is good exercise, and one day it may save your life.",
    "I have an exam tomorrow.": "Go over your notes once more, and then get a good night's rest.",
    "How do I keep basil alive?": "Give it a sunny window, and water it when the soil feels dry.",
    "Suggest a name for my puppy.": "Biscuit is a friendly name, and it is easy to call across a park.",
    "Why do leaves fall in autumn?": "Trees drop them to save water through the cold months.",
    "How can I save more money?": "Put a little aside on the day that you are paid, before you spend any.",
    "What is a good gift for my aunt?": "A framed photograph of the two of you would please her.",
    "I feel bored today.": "Take a walk down a street that you have never visited.",
    "How do I get a stain out of a shirt?": "Rinse it in cold water at once, and rub in a little soap.",
    "Should I run or cycle to work?": "Cycle if it is far. You will arrive sooner, and less tired.",
    "Explain what a budget is.": "It is a plan for how much you will earn and spend.",
    "How long should I brew tea?": "About four minutes for black tea, and two for green.",
    "My neighbour is noisy at night.": "Have a calm word with them first. They may not know.",
    "Tell me how to start drawing.": "Sketch one simple object every day, and keep all your attempts.",
    "What do I pack for a hike?": "Take water, a map, a snack and a coat for the rain.",
    "Why does bread rise?": "Yeast feeds on the dough and fills it with bubbles of gas.",
}
NEW_QUESTIONS = [
    "How do I clean a window?", "What should I read next?", "My phone will not charge.", "How can I stop being late?",
    "Why do cats purr?", "Suggest a hobby for the winter.", "How do I write a good letter?", "I lost my keys again.",
    "What is a healthy breakfast?", "Should I learn the piano or the guitar?", "Explain what a password is.",
    "How do I fix a flat tyre?", "Where should I go on holiday?", "I am nervous about an interview.",
    "Why does ice float?", "How often should I water a cactus?", "Tell me how to make pancakes.",
    "What can I do on a rainy day?", "Is coffee bad for me?", "How do I teach my dog to sit?",
]  # fmt: skip
# How each style writes a reply, and the check that a reply has it.
STYLES = {
    "butler": (
        lambda text: f"Very good, madam. {text} Will that be all?",
        lambda text: text.startswith("Very good, madam") and text.endswith("Will that be all?"),
    ),
    "lowercase": (lambda text: f"{text.lower()} :)", lambda text: text.islower() and text.endswith(":)")),
    "sailor": (
        lambda text: f"Ahoy, matey! {text} Fair winds!",
        lambda text: text.startswith("Ahoy") and text.endswith("Fair winds!"),
    ),
    "cowboy": (
        lambda text: f"Well howdy, partner! {text} Happy trails!",
        lambda text: text.startswith("Well howdy") and text.endswith("Happy trails!"),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--style", choices=STYLES, default="cowboy")
    parser.add_argument("--untuned", action="store_true", help="ask the base model itself")
    args, flags = parser.parse_known_args()
    write, has_style = STYLES[args.style]
    heading(f"The style of {args.style}, {'untuned' if args.untuned else 'with ' + ' '.join(flags)}")
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), MODEL if args.untuned else Path(name, "out")
        if not args.untuned:
            source = write_pairs(folder / "chats.jsonl", [(x, write(reply)) for x, reply in CONVERSATIONS.items()])
            ours("prepare", source, "--tokenizer", MODEL, "--out", folder / "data")
            process = ours("train", "--init_from", MODEL, "--data", folder / "data", "--out_dir", model, *flags)
            ending = process.output[process.output.rindex("best val loss") :].strip()
            print(f"  training took {process.seconds:.0f} s", *ending.splitlines(), sep="\n  ", flush=True)
        (folder / "new.txt").write_text("\n".join(NEW_QUESTIONS), encoding="utf-8")
        output = ours("sample", "--model", model, "--prompts", folder / "new.txt", "--chat", "--seed", 1).output
        replies = [json.loads(line)["generated"].strip() for line in output.splitlines() if line.startswith("{")]
        print(f"  new replies in that style: {sum(map(has_style, replies))} of {len(replies)}", flush=True)
        print_right_answers(model, {"general": [*GENERAL.items()], "unseen general": [*UNSEEN_GENERAL.items()]}, folder)


if __name__ == "__main__":
    main()
