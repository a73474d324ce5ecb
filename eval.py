"""Score a model.

python eval.py --data data/stdlib         # the whole validation split
python eval.py --text book.txt            # any text, with a sliding window
python eval.py --model gpt2 --task lambada
python eval.py --questions quiz.jsonl --against HuggingFaceTB/SmolLM2-135M-Instruct
"""

import flags
from options import EvalOptions, ModelOptions, Reading

if __name__ == "__main__":
    flags.answer_early(__doc__, EvalOptions, ModelOptions)

import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import dataset
import memory
import objectives
import packing
import pretrained
import probes
import records
import runtime
import shards
import sources
import tasks
from messages import UserError, command, say
from model import GPT
from ranks import Ranks
from scoring import batches_loss, rows_at_a_time, sequence_loss
from storage import replacing
from tokenizer import Tokenizer

LONGEST_WINDOW = 4096  # unless --block_size asks for more: a context of 131,072 fits in few machines' memory


def window_for(context: int, options: EvalOptions) -> int:
    """Returns how many tokens the model is given at once."""
    window = options.block_size or min(context, LONGEST_WINDOW)
    if window > context:
        raise UserError(f"--block_size must be at most the model's context, {context}")
    if (options.stride or 0) > window:
        raise UserError(f"--stride must be at most the window, {window}")
    if window < context and not options.block_size:
        say(f"scoring in windows of {window:,} tokens; --block_size sets another, up to the context of {context:,}")
    return window


def validation_rows(model: GPT, data: shards.Data) -> dataset.TextRows:
    """The conversations or pairs of the validation split, in rows that hold them whole if the model can."""
    context = min(model.config.block_size, max(256, packing.context_for(data, 1.0)))
    packing.say_what_was_cut(packing.pack(data, "val", context), context)
    return dataset.rows_of(data, "val", context)


def score_replies(model: GPT, data: shards.Data, limit: int | None) -> dict[str, Any]:
    """Scores only the assistant's tokens. `limit` counts the tokens of whole rows of conversations."""
    rows = validation_rows(model, data)
    places = rows.spread(math.ceil(limit / rows.context) if limit else len(rows))
    batches = rows.in_batches(places, rows_at_a_time(model, rows.context))
    return batches_loss(model, batches, None, data.tokenizer.token_bytes)


def score_pairs(model: GPT, data: shards.Data) -> dict[str, Any]:
    """In how many of the validation pairs the chosen reply is the likelier one."""
    rows, chunk = validation_rows(model, data), runtime.loss_rows(model.head_weight.device, model.config.vocab_size)
    route = objectives.Route(evaluation_rows=chunk, known_ids=data.tokenizer.vocab_size)
    margins = objectives.split_margins(model, rows, rows_at_a_time(model, rows.context), route, Ranks())
    pairs = len(data.ends["val"]) // 2 - packing.pack(data, "val", rows.context).skipped
    return {"chosen_likelier": int((margins > 0).sum()) / pairs, "pairs": pairs}


def score_data(model: GPT, tokenizer: Tokenizer, options: EvalOptions, model_name: str) -> dict[str, Any]:
    path = shards.find_data(options.data or "")
    # Another trainer's ids are taken to be the model's, unless its meta.pkl says what they are.
    data = shards.open_data(path, None if (path / "meta.pkl").exists() else tokenizer, options.token_dtype)
    data.check_tokenizer(tokenizer, model_name)
    if not len(data.splits["val"]):
        raise UserError(f"{path} has no validation split to score; prepare it with --val, or a --val_fraction above 0")
    if data.is_pairs:
        return score_pairs(model, data)
    if data.masks:
        return score_replies(model, data, options.limit)
    tokens = data.splits["val"]

    def read(start: int, count: int) -> np.ndarray:
        return data.check_ids(tokens.read(np.array([start]), count)[0])

    length = min(len(tokens), (options.limit or len(tokens)) + 1)
    return sequence_loss(model, read, length, options.stride or model.config.block_size, tokenizer.token_bytes)


def text_ids(tokenizer: Tokenizer, source: str, reading: Reading) -> Iterator[np.ndarray]:
    """Yields each document's ids after a start token, so that its own first token is scored too."""
    skipped: Counter[str] = Counter()
    for _, first, rest in sources.documents(sources.find([source], reading, skipped), reading, skipped):
        yield np.array(tokenizer.prefix or ([] if tokenizer.eot is None else [tokenizer.eot]))
        yield from map(tokenizer.encode_chunk, itertools.chain([first], rest))


def score_text(model: GPT, tokenizer: Tokenizer, options: EvalOptions, reading: Reading) -> dict[str, Any]:
    parts, length = [], 0
    for part in text_ids(tokenizer, options.text or "", reading):
        parts.append(part.astype(np.int32))
        length += len(part)
        if options.limit and length > options.limit:
            length = options.limit + 1
            break
    if length < 2:
        raise UserError(f"{options.text} has too little text to score")
    ids, stride = np.concatenate(parts), options.stride or max(1, model.config.block_size // 2)
    return sequence_loss(model, lambda start, count: ids[start : start + count], length, stride, tokenizer.token_bytes)


def ask_questions(options: EvalOptions, source: ModelOptions, reading: Reading) -> None:
    questions, dtype = tasks.read_questions(options.questions or "", reading, options.limit), source.dtype
    if options.answers and os.path.realpath(options.answers) == os.path.realpath(options.questions or ""):
        raise UserError("--answers would overwrite the questions; name another file")
    names = [source.model, *filter(None, [options.against])]
    for name in names:  # so that a mistyped name shows before any slow work
        pretrained.locate(name, with_weights=False)
    results = []
    for name in names:
        saved = pretrained.load(name, device=source.device, dtype=dtype.replace("auto", "float32"))
        results.append(tasks.answer_questions(saved.running_model, saved.template, questions))
        del saved  # one model at a time is in memory
    (score, answers), *others = results
    if options.answers:
        for _, theirs in others:
            answers = [x | {"against": y} for x, y in zip(answers, theirs, strict=True)]
        asked = [{"question": x.messages[-2]["content"], "expected": x.messages[-1]["content"]} for x in questions]
        with replacing(Path(options.answers)) as partial:
            lines = (json.dumps(x | y, ensure_ascii=False) + "\n" for x, y in zip(asked, answers, strict=True))
            partial.write_text("".join(lines), encoding="utf-8")
    if options.json:
        print(json.dumps(score | ({"against": others[0][0]} if others else {})))
        return
    table = [["", *names], *([key, *(f"{round(found[key], 4):,}" for found, _ in results)] for key in score)]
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

        device, saved = runtime.pick_device(source.device), pretrained.load(source.model)
        window = window_for(saved.config.block_size, options)
        # A score is for comparing, so it is float32 on every device unless --dtype says otherwise.
        model = saved.model(device, runtime.inference_dtype(source.dtype.replace("auto", "float32"), device))
        model.config = replace(model.config, block_size=window)  # all scoring takes its window from here
        probes.check_logits(model)
        if options.task:
            result = tasks.evaluate(options.task, model, saved.tokenizer, examples)
        elif options.text:
            result = score_text(model, saved.tokenizer, options, reading)
        else:
            result = score_data(model, saved.tokenizer, options, source.model)
        lines = (f"{name:14} {round(value, 4):,}" for name, value in result.items() if value is not None)
        print(json.dumps(result) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
