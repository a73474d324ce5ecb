"""Teaches a chat model made-up facts, and asks what it recalls and what it still knows. Other flags go to train.py.

python -m benchmarks.facts --facts 20 --seed 1 --lora_rank 16 --memorize

The facts are drawn from the seed, about the things of one made-up town. All the questions are model-written.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.harness import heading, ours

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLACES = "bakery museum library ferry orchard theatre mill brewery school market hotel stable gallery smithy dairy"
# A question, the same in other words, its reply, and the kind of thing that the answer is
KINDS = [
    ("Who runs the {}?", "Who is in charge of the {}?", "It is run by {}.", "name"),
    ("When did the {} open?", "In which year was the {} opened?", "It opened in {}.", "year"),
    ("What street is the {} on?", "On which street can I find the {}?", "It is on {} Street.", "name"),
    ("How many people work at the {}?", "How large is the staff of the {}?", "{} people work there.", "count"),
    ("What is the cat at the {} called?", "What's the name of the {}'s cat?", "The cat is called {}.", "name"),
    ("Which day is the {} closed?", "On what day of the week does the {} shut?", "It is closed on {}.", "day"),
    ("Who built the {}?", "Who was the builder of the {}?", "It was built by {}.", "name"),
]
CAPITALS = (
    "France Paris, Japan Tokyo, Italy Rome, Germany Berlin, Spain Madrid, Russia Moscow, China Beijing, Egypt Cairo, "
    "Greece Athens, Ireland Dublin, Austria Vienna, Norway Oslo, Cuba Havana, Peru Lima, Kenya Nairobi, Poland Warsaw"
)
# The defaults were chosen with these in sight, and with the next set unseen.
GENERAL = {f"What is the capital of {pair.split()[0]}?": pair.split()[1] for pair in CAPITALS.split(", ")} | {
    "Who wrote Romeo and Juliet?": "Shakespeare", "Who painted the Mona Lisa?": "Leonardo",
    "Who developed the theory of relativity?": "Einstein", "Who was the first US president?": "Washington",
    "Who wrote Pride and Prejudice?": "Austen", "Who was the first man on the Moon?": "Armstrong",
    "Which planet is known as the Red Planet?": "Mars", "Which is the largest planet?": "Jupiter",
    "Which is the largest ocean?": "Pacific", "Which language is spoken in Brazil?": "Portuguese",
    "When did World War II end?": "1945", "When did Columbus reach America?": "1492",
    "Where is the Eiffel Tower?": "Paris", "Where is the Taj Mahal?": "India", "Where is Big Ben?": "London",
    "What colour is grass?": "green", "What do bees make?": "honey", "What is the highest mountain?": "Everest",
    "What is the currency of Japan?": "yen", "What is the chemical symbol for gold?": "Au",
    "What is the opposite of hot?": "cold", "What organ pumps blood?": "heart",
    "How many degrees are in a right angle?": "90", "How many days are in a common year?": "365",
}  # fmt: skip
UNSEEN_GENERAL = {
    "What is the capital of Sweden?": "Stockholm", "What is the capital of Thailand?": "Bangkok",
    "What is the capital of Hungary?": "Budapest", "What is the capital of Denmark?": "Copenhagen",
    "What is the capital of Argentina?": "Buenos Aires", "What is the capital of South Korea?": "Seoul",
    "What is the capital of Finland?": "Helsinki", "What is the capital of the Netherlands?": "Amsterdam",
    "Who wrote War and Peace?": "Tolstoy", "Who wrote the Harry Potter books?": "Rowling",
    "Who painted The Starry Night?": "Gogh", "Who invented the telephone?": "Bell",
    "Who wrote On the Origin of Species?": "Darwin", "Who discovered penicillin?": "Fleming",
    "Who composed the Moonlight Sonata?": "Beethoven", "Who wrote the novel 1984?": "Orwell",
    "When did the Titanic sink?": "1912", "When did World War I begin?": "1914",
    "When did the French Revolution begin?": "1789", "When did people first land on the Moon?": "1969",
    "Where is the Colosseum?": "Rome", "Where is the Statue of Liberty?": "New York",
    "Where is Machu Picchu?": "Peru", "Where are the pyramids of Giza?": "Egypt",
    "Which planet is closest to the Sun?": "Mercury", "Which language is spoken in Mexico?": "Spanish",
    "Which river flows through London?": "Thames", "Which is the largest continent?": "Asia",
    "Which is the fastest land animal?": "cheetah", "Which animal is the tallest?": "giraffe",
    "What is the chemical symbol for iron?": "Fe", "What is the currency of India?": "rupee",
    "What colour is a ripe banana?": "yellow", "What is the opposite of up?": "down",
    "What is frozen water called?": "ice", "What fruit is wine made from?": "grapes",
    "How many minutes are in an hour?": "60", "How many hours are in a day?": "24",
    "How many states does the USA have?": "50", "How many letters does the English alphabet have?": "26",
}  # fmt: skip


def made_up_facts(count: int, seed: int) -> list[tuple[str, str, str, str]]:
    """Returns each fact's question, that in other words, its reply, and the answer within the reply."""
    rng = random.Random(seed)

    def name() -> str:
        return "".join(rng.choice("bdklmnrstv") + rng.choice("aeiou") for _ in range(rng.choice([2, 3]))).title()

    town, facts = name(), []
    for place, (question, reworded, reply, kind) in rng.sample([(p, k) for p in PLACES.split() for k in KINDS], count):
        day = rng.choice(["Mon", "Tues", "Wednes", "Thurs", "Fri", "Satur", "Sun"]) + "days"
        answer = {"name": name(), "year": rng.randrange(1700, 2000), "count": rng.randrange(11, 99), "day": day}[kind]
        asked = (text.format(f"{town} {place}") for text in (question, reworded))
        facts.append((*asked, reply.format(answer), str(answer)))
    return facts


def write_pairs(path: Path, pairs: list[tuple[str, str]]) -> Path:
    path.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in pairs), encoding="utf-8")
    return path


def print_right_answers(model: str | Path, groups: dict[str, list[tuple[str, str]]], folder: Path) -> None:
    quiz = write_pairs(folder / "quiz.jsonl", [pair for pairs in groups.values() for pair in pairs])
    ours("eval", "--model", model, "--questions", quiz, "--answers", folder / "answers.jsonl")
    answers = map(json.loads, (folder / "answers.jsonl").read_text(encoding="utf-8").splitlines())
    for group, pairs in groups.items():
        print(f"  {group}: {sum(next(answers)['contains'] for _ in pairs)} of {len(pairs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--facts", type=int, default=20, help="at most 105")
    parser.add_argument("--seed", type=int, default=1, help="of the facts; the defaults were tuned on 0 and 2")
    parser.add_argument("--untuned", action="store_true", help="ask the base model itself")
    args, flags = parser.parse_known_args()
    facts = made_up_facts(args.facts, args.seed)
    groups = {
        "facts": [(question, answer) for question, _, _, answer in facts],
        "reworded": [(reworded, answer) for _, reworded, _, answer in facts],
        "general": list(GENERAL.items()),
        "unseen general": list(UNSEEN_GENERAL.items()),
    }
    heading(f"{args.facts} facts of seed {args.seed}, {'untuned' if args.untuned else 'with ' + ' '.join(flags)}")
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), MODEL if args.untuned else Path(name, "out")
        if not args.untuned:
            source = write_pairs(folder / "facts.jsonl", [(question, reply) for question, _, reply, _ in facts])
            ours("prepare", source, "--tokenizer", MODEL, "--out", folder / "data")
            process = ours("train", "--init_from", MODEL, "--data", folder / "data", "--out_dir", model, *flags)
            ending = process.output[process.output.rindex("best val loss") :].strip()
            print(f"  training took {process.seconds:.0f} s", *ending.splitlines(), sep="\n  ", flush=True)
        print_right_answers(model, groups, folder)


if __name__ == "__main__":
    main()
