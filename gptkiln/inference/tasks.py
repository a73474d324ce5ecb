"""The LAMBADA and HellaSwag benchmarks, scored as lm-evaluation-harness scores them."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from config import UserError
from gptkiln.common import hub
from gptkiln.common.messages import first_line
from gptkiln.common.options import ReadOptions
from gptkiln.corpus import chat, records
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device.interface import LanguageModel
from gptkiln.inference import generate, scoring

HUB_FILES = {
    "lambada": ("EleutherAI/lambada_openai", "data/lambada_test.jsonl"),
    "hellaswag": ("Rowan/hellaswag", "data/validation-00000-of-00001.parquet"),
}
EndingScore = tuple[float, bool]  # an ending's summed loss, and whether greedy decoding would generate it


@dataclass
class Example:
    """A benchmark item: a context and its candidate endings. In LAMBADA, the only ending is the last word."""

    context: str
    endings: list[str]  # each follows the context after a space
    answer: int = 0  # the index of the right ending


def lambada_example(record: dict[str, Any]) -> Example:
    context, _, last_word = record["text"].rpartition(" ")
    return Example(context, [last_word])


def without_wikihow_tags(text: str) -> str:
    """Removes tags such as [header] and [step], which HellaSwag kept from WikiHow."""
    text = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[.*?\]", "", text).replace("  ", " ")


def hellaswag_example(record: dict[str, Any]) -> Example:
    context = without_wikihow_tags(f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}")
    endings = [without_wikihow_tags(ending) for ending in record["endings"]]
    answer = int(record["label"])
    if not 0 <= answer < len(endings):
        raise ValueError(f"no ending {answer}")
    return Example(context, endings, answer)


def read_examples(task: str, file: str | None, read_options: ReadOptions, limit: int | None) -> list[Example]:
    """Reads a benchmark's examples from `file`, or downloads them from the Hugging Face Hub if no file is given."""
    path = Path(file) if file else hub.download(*HUB_FILES[task], kind="dataset")
    if path.suffix == ".parquet":
        located_records = records.parquet_records(path, read_options, [])
    else:
        located_records = records.json_values(path, read_options)
    make_example = lambada_example if task == "lambada" else hellaswag_example

    examples = []
    for location, record in itertools.islice(located_records, limit):
        try:
            examples.append(make_example(record))
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            problem = f"it has no field {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"{path}, {location} is not a labelled {task} example ({problem})") from None
    if not examples:
        raise UserError(f"{path} holds no examples")
    return examples


def tokenize_endings(tokenizer: Tokenizer, examples: list[Example], window: int) -> list[chat.Example]:
    """Returns a sequence for each ending of each example: the context, and then the ending as its targets."""
    sequences = []
    for number, example in enumerate(examples, 1):
        context_ids = generate.prompt_ids(tokenizer, example.context.rstrip())
        context_length = len(tokenizer.encode(example.context.rstrip()))  # without a start token
        for ending in example.endings:
            # The context and the ending are encoded together, as the model would see them in running text.
            ending_ids = tokenizer.encode(f"{example.context} {ending}")[context_length:]
            if len(ending_ids) > window:
                raise UserError(
                    f"an ending of example {number} has {len(ending_ids)} tokens, more than the window holds"
                )
            ids = np.array((context_ids + ending_ids)[-window - 1 :])
            is_target = np.arange(len(ids)) >= len(ids) - len(ending_ids)
            sequences.append(chat.Example(ids, is_target))
    return sequences


def score_endings(
    model: LanguageModel, tokenizer: Tokenizer, examples: list[Example], window: int
) -> list[list[EndingScore]]:
    """Returns the score of each ending of each example."""
    sequences = tokenize_endings(tokenizer, examples, window)
    scores = [(0.0, False)] * len(sequences)
    with tqdm(total=len(sequences), unit=" endings", leave=False, disable=None) as bar:
        for indices, batch in scoring.padded_batches(model, sequences):
            token_losses, token_misses = scoring.token_scores(model, batch, tokenizer.vocab_size)
            losses = token_losses.sum(1).tolist()
            misses = token_misses.sum(1).tolist()
            for index, loss, miss_count in zip(indices, losses, misses, strict=True):
                scores[index] = (loss, miss_count == 0)
            bar.update(len(indices))

    remaining = iter(scores)
    return [list(itertools.islice(remaining, len(example.endings))) for example in examples]


def example_metrics(task: str, example: Example, scores: list[EndingScore]) -> dict[str, float]:
    """Returns one example's metrics, under the names that lm-evaluation-harness gives them."""
    if task == "lambada":
        loss, is_greedy = scores[0]
        return {"acc": is_greedy, "loss": loss}

    losses = [loss for loss, _ in scores]
    losses_per_char = []
    for loss, ending in zip(losses, example.endings, strict=True):
        losses_per_char.append(loss / len(ending) if ending else math.inf)
    return {
        "acc": losses.index(min(losses)) == example.answer,
        "acc_norm": losses_per_char.index(min(losses_per_char)) == example.answer,
    }


def evaluate(
    task: str, model: LanguageModel, tokenizer: Tokenizer, examples: list[Example], window: int
) -> dict[str, Any]:
    """Returns the mean of each of the benchmark's metrics, and the number of examples."""
    all_scores = score_endings(model, tokenizer, examples, window)
    per_example = [example_metrics(task, example, scores) for example, scores in zip(examples, all_scores, strict=True)]
    result = {name: sum(metrics[name] for metrics in per_example) / len(per_example) for name in per_example[0]}
    if "loss" in result:
        result["perplexity"] = scoring.perplexity(result.pop("loss"))
    return result | {"examples": len(examples)}
