"""Score a model.

python eval.py --data data/stdlib         # the whole validation split
python eval.py --text book.txt            # any text, with a sliding window
python eval.py --model gpt2 --task lambada
python eval.py --questions quiz.jsonl --against HuggingFaceTB/SmolLM2-135M-Instruct
python eval.py --questions gsm8k/test.jsonl --metric math
"""

from gptkiln.common import flags
from gptkiln.common.options import EvalOptions, ModelOptions, ReadOptions

if __name__ == "__main__":
    flags.handle_help_early(__doc__, EvalOptions, ModelOptions)

import json
import os
from pathlib import Path
from typing import Any

import pretrained
from config import UserError
from gptkiln.common.messages import command
from gptkiln.common.storage import replacing
from gptkiln.corpus import records
from gptkiln.device import cpu_threads, memory, runtime
from gptkiln.inference import questions, scoring, tasks
from gptkiln.inference.lm import LM
from gptkiln.weights import loading

Scores = dict[str, Any]


def load(name: str, model_options: ModelOptions) -> LM:
    """Loads a model in float32 unless --dtype says otherwise, so that its scores are the same on every device."""
    device = runtime.pick_device(model_options.device)
    return pretrained.load(name, str(device), model_options.dtype.replace("auto", "float32"))


def write_answers(path: Path, quiz: questions.Quiz, results: list[Scores]) -> None:
    """For --answers: writes a JSON line per question, with the expected reply, the model's reply and its scores."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for question, result in zip(quiz.questions, results, strict=True):
            question_fields = {
                "question": question.messages[-2]["content"],
                "expected": question.messages[-1]["content"],
            }
            print(json.dumps(question_fields | result, ensure_ascii=False), file=file)


def print_side_by_side(names: list[str], all_scores: list[Scores]) -> None:
    """Prints a column for each model, with the scores that all of them have."""
    table = [["", *names]]
    for key in all_scores[0]:
        if all(key in scores for scores in all_scores):
            values = [scores[key] for scores in all_scores]
            table.append([key, *("-" if value is None else f"{round(value, 4):,}" for value in values)])
    key_width = max(14, *(len(row[0]) for row in table))
    first_width = max(8, len(names[0]))
    for key, first, *second in table:
        print(f"{key:{key_width}} {first:{first_width}}  {''.join(second)}".rstrip())


def ask_questions(options: EvalOptions, model_options: ModelOptions, read_options: ReadOptions) -> None:
    """For --questions: generates and scores the model's replies, and those of the --against model if one is given."""
    assert options.questions
    if options.answers and os.path.realpath(options.answers) == os.path.realpath(options.questions):
        raise UserError("--answers would overwrite the questions; name another file")
    quiz = questions.read_quiz(options.questions, read_options, options.metric, options.limit)
    names = [model_options.model, options.against] if options.against else [model_options.model]
    for name in names:  # so that a mistyped name shows before any slow work
        loading.locate(name, with_weights=False)

    def evaluate(name: str) -> tuple[Scores, list[Scores]]:  # only one model at a time is in memory
        lm = load(name, model_options)
        return questions.evaluate(lm.model(), lm.tokenizer, quiz, options.max_new_tokens)

    scores, results = evaluate(model_options.model)
    all_scores = [scores]
    if options.against:
        other_scores, other_results = evaluate(options.against)
        all_scores.append(other_scores)
        scores = scores | {"against": other_scores}
        results = [result | {"against": other} for result, other in zip(results, other_results, strict=True)]

    if options.json:
        print(json.dumps(scores))
    else:
        print_side_by_side(names, all_scores)
    if options.answers:
        write_answers(Path(options.answers), quiz, results)


def score_likelihood(options: EvalOptions, model_options: ModelOptions, read_options: ReadOptions) -> Scores:
    """Returns the scores for --data, --text or --task, none of which generates any text."""
    if options.task:
        examples = tasks.read_examples(options.task, options.task_file, read_options, options.limit)
        lm = load(model_options.model, model_options)
        window = scoring.window_for(lm.config.block_size, options)
        return tasks.evaluate(options.task, lm.model(), lm.tokenizer, examples, window)

    lm = load(model_options.model, model_options)
    if options.data:
        return scoring.score_data(lm.model(), lm.tokenizer, options, model_options.model)
    return scoring.score_text(lm.model(), lm.tokenizer, options, read_options)


def check_options(options: EvalOptions) -> None:
    kinds = (options.data, options.text, options.task, options.questions)
    if sum(map(bool, kinds)) != 1 or (options.task_file and not options.task):
        raise UserError("give one of --data DIR, --text FILE, --task NAME and --questions FILE")
    if (options.against or options.answers or options.metric or options.max_new_tokens) and not options.questions:
        raise UserError("--metric, --max_new_tokens, --against and --answers are for --questions FILE")
    counts = (options.limit, options.stride, options.block_size, options.max_new_tokens)
    if any(count is not None and not 0 < count < 2**62 for count in counts):
        raise UserError("--limit, --stride, --block_size and --max_new_tokens must be above 0")


def main(argv: list[str] | None = None) -> None:
    with command(), memory.out_of_memory(lambda: "pass --dtype bfloat16, or --device cpu"):
        given = flags.parse(argv, __doc__, EvalOptions, ModelOptions)
        options = flags.build(EvalOptions, given)
        model_options = flags.build(ModelOptions, given)
        read_options = flags.build(ReadOptions, given)  # how to read the input files, such as their encoding
        check_options(options)
        records.check_encoding(read_options)
        with cpu_threads.sharing_cores(runtime.device_for(model_options.device)):
            if options.questions:
                ask_questions(options, model_options, read_options)
                return
            scores = score_likelihood(options, model_options, read_options)

        if options.json:
            print(json.dumps(scores))
            return
        for name, value in scores.items():
            if value is not None:
                print(f"{name:14} {round(value, 4):,}")


if __name__ == "__main__":
    main()
