"""Score a model.

python eval.py --data data/stdlib         # the whole validation split
python eval.py --text book.txt            # any text, with a sliding window
python eval.py --model gpt2 --task lambada
python eval.py --questions quiz.jsonl --against HuggingFaceTB/SmolLM2-135M-Instruct
"""

from gptkiln.common import flags
from gptkiln.common.options import EvalOptions, ModelOptions, Reading

if __name__ == "__main__":
    flags.answer_early(__doc__, EvalOptions, ModelOptions)

import json
import os
from pathlib import Path

import pretrained
from config import UserError
from gptkiln.common.messages import command
from gptkiln.common.storage import replacing
from gptkiln.corpus import records
from gptkiln.device import memory, runtime
from gptkiln.inference import questions, scoring, tasks
from gptkiln.inference.lm import LM
from gptkiln.weights import loading


def load(name: str, source: ModelOptions) -> LM:
    """A score is for comparing, so it is float32 on every device unless --dtype says otherwise."""
    return pretrained.load(name, str(runtime.pick_device(source.device)), source.dtype.replace("auto", "float32"))


def ask_questions(options: EvalOptions, source: ModelOptions, reading: Reading) -> None:
    quiz = questions.read_questions(options.questions or "", reading, options.limit)
    if options.answers and os.path.realpath(options.answers) == os.path.realpath(options.questions or ""):
        raise UserError("--answers would overwrite the questions; name another file")
    names = [source.model, *filter(None, [options.against])]
    for name in names:  # so that a mistyped name shows before any slow work
        loading.locate(name, with_weights=False)
    results = []
    for name in names:
        lm = load(name, source)
        results.append(questions.answer_questions(lm.model(), lm.tokenizer, quiz))
        del lm  # one model at a time is in memory
    (score, answers), *others = results
    if options.answers:
        for _, theirs in others:
            answers = [x | {"against": y} for x, y in zip(answers, theirs, strict=True)]
        asked = [{"question": x.messages[-2]["content"], "expected": x.messages[-1]["content"]} for x in quiz]
        with replacing(Path(options.answers)) as partial:
            lines = (json.dumps(x | y, ensure_ascii=False) + "\n" for x, y in zip(asked, answers, strict=True))
            partial.write_text("".join(lines), encoding="utf-8")
    if options.json:
        print(json.dumps(score | ({"against": others[0][0]} if others else {})))
        return
    shared = [key for key in score if all(key in found for found, _ in results)]
    table = [["", *names], *([key, *(f"{round(found[key], 4):,}" for found, _ in results)] for key in shared)]
    print("\n".join(f"{row[0]:14} {row[1]:{max(8, len(names[0]))}}  {''.join(row[2:])}".rstrip() for row in table))


def main(argv: list[str] | None = None) -> None:
    with command(), memory.out_of_memory(lambda: "pass --dtype bfloat16, or --device cpu"):
        given = flags.parse(argv, __doc__, EvalOptions, ModelOptions)
        options, source, reading = (flags.build(cls, given) for cls in (EvalOptions, ModelOptions, Reading))
        kinds = (options.data, options.text, options.task, options.questions)
        if sum(map(bool, kinds)) != 1 or (options.task_file and not options.task):
            raise UserError("give one of --data DIR, --text FILE, --task NAME and --questions FILE")
        if (options.against or options.answers) and not options.questions:
            raise UserError("--against and --answers are for --questions FILE")
        counts = (options.limit, options.stride, options.block_size)
        if any(count is not None and not 0 < count < 2**62 for count in counts):
            raise UserError("--limit, --stride and --block_size must be above 0")
        records.check_encoding(reading)
        if options.questions:
            return ask_questions(options, source, reading)
        examples = tasks.read_examples(options.task, options.task_file, reading, options.limit) if options.task else []

        lm = load(source.model, source)
        if options.data:
            result = scoring.score_data(lm.model(), lm.tokenizer, options, source.model)
        elif options.task:
            window = scoring.window_for(lm.config.block_size, options)
            result = tasks.evaluate(options.task, lm.model(), lm.tokenizer, examples, window)
        else:
            result = scoring.score_text(lm.model(), lm.tokenizer, options, reading)
        lines = (f"{name:14} {round(value, 4):,}" for name, value in result.items() if value is not None)
        print(json.dumps(result) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
