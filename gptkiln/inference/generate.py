"""The generation loop: sampling filters, batches of prompts, and streaming the text."""

import codecs
import itertools
import math
import numbers
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from config import UserError
from gptkiln.common.limits import check_ranges
from gptkiln.common.messages import say
from gptkiln.common.options import Sampling
from gptkiln.corpus.tokenizer import Tokenizer
from gptkiln.device import memory, runtime
from gptkiln.inference.decoder import Decoder, decoder_for
from model import GPT

MAX_SAMPLES = 4096
MAX_ROWS = 256  # of different prompts in one batch
STILL_GOING = 0.75  # of a batch, at which the samples that have ended leave it. That copies the cache.


def check_sampling(sampling: Sampling) -> None:
    check_ranges(vars(sampling))
    if sampling.top_p > 1 or sampling.min_p > 1:
        raise UserError("--top_p and --min_p are probabilities, from 0 to 1")
    if not 1 <= sampling.num_samples <= MAX_SAMPLES:
        raise UserError(f"--num_samples must be from 1 to {MAX_SAMPLES}")
    if sampling.repetition_penalty == 0:
        raise UserError("--repetition_penalty must be above 0; 1 turns it off")
    if "" in sampling.stop:
        raise UserError("--stop needs some text")


def seeded_generator(device: torch.device, seed: int | None) -> torch.Generator:
    return torch.Generator(device).manual_seed(secrets.randbits(63) if seed is None else seed)


def filtered(logits: Tensor, s: Sampling) -> Tensor:
    """Applies the temperature to (B, V) logits, then top-k, top-p and min-p, which set dropped tokens to -inf."""
    logits = (logits - logits.amax(-1, keepdim=True)) / max(s.temperature, 1e-30)
    if 0 < s.top_k < logits.size(-1):
        logits = logits.masked_fill(logits < logits.topk(s.top_k).values[:, -1:], -math.inf)
    if s.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= max(s.top_p, 1e-30)  # the likelier ones already add up to top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -math.inf)
    if s.min_p > 0:
        logits = logits.masked_fill(logits < math.log(s.min_p), -math.inf)  # the likeliest is at 0
    return logits


def draw(logits: Tensor, s: Sampling, chance: Tensor) -> Tensor:
    """`chance` is (B, 1), and uniform from 0 to 1."""
    if s.temperature == 0:
        return logits.argmax(-1)
    # Inverse transform sampling takes one random number for each row, where multinomial takes one for each token.
    cumulative = filtered(logits.float(), s).softmax(-1).cumsum(-1)
    point = (1 - chance) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point)[:, 0].clamp(max=logits.size(-1) - 1)


def penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """The repetition penalty of Keskar et al. (arXiv 1909.05858), in the form that transformers has."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def for_each_row(ids: list[Any], decoder: Decoder) -> list[Any]:
    return [ids] * decoder.batch if isinstance(ids[0], numbers.Integral) else ids


@torch.no_grad()
def new_tokens(
    decoder: Decoder, prompt: list[Any], vocab_size: int, s: Sampling, generator: torch.Generator,
    first_from: list[Any] | None = None, stops: Collection[int] = (),
) -> Iterator[list[int]]:  # fmt: skip
    """Yields the next id of every sample, step by step. Ids from `vocab_size` on are padding, and are never drawn.

    With `first_from`, the first id is drawn from among those. It and the prompt are a list, or one for each row. A
    sample ends with one of the `stops`, and its later ids mean nothing.
    """

    def prefill() -> Tensor:
        """Equal prompts are computed once, unless the decoder's shapes are fixed."""
        wanted = [tuple(rows[number]) for number in live]
        distinct = wanted if decoder.fixed_shapes else list(dict.fromkeys(wanted))
        lengths = [len(row) for row in distinct]
        padded = torch.tensor([row + (0,) * (max(lengths) - len(row)) for row in distinct], device=device)
        alike = sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*distinct, strict=False)))
        logits = decoder.prefill(padded, lengths, min(alike, min(lengths) - 1))
        if len(distinct) == len(wanted):
            return logits
        places = {row: place for place, row in enumerate(distinct)}
        decoder.select(copies := torch.tensor([places[row] for row in wanted], device=device))
        return logits[copies]

    def marked(ids_by_row: list[Any]) -> Tensor:
        marks = torch.zeros(logits.shape, dtype=torch.bool)
        for row, ids in zip(marks, ids_by_row, strict=True):
            row[ids or slice(None)] = True
        return marks.to(device)

    device, prompts = decoder.model.device, for_each_row(prompt, decoder)
    rows = [ids[-decoder.length :] for ids in prompts]
    live, ended = list(range(len(rows))), set[int]()  # the samples that are in the batch, and those that are over
    logits, numbers = prefill(), torch.arange(len(rows), device=device)
    if first_from and any(allowed := for_each_row(first_from, decoder)):
        logits = logits.masked_fill(~marked(allowed), -math.inf)
    seen = marked(prompts) if s.repetition_penalty != 1 else None
    for left in range(s.max_new_tokens, 0, -1):
        chance = torch.rand(len(rows), 1, generator=generator, device=device)[numbers]
        if seen is None:
            token = draw(logits[:, :vocab_size], s, chance)
        else:
            token = draw(penalised(logits.float(), seen[numbers], s.repetition_penalty)[:, :vocab_size], s, chance)
            seen[numbers, token] = True
        for number, i in zip(live, token.tolist(), strict=True):
            rows[number].append(i)
            if i in stops:
                ended.add(number)
        yield [row[-1] for row in rows]
        going_on = [place for place, number in enumerate(live) if number not in ended]
        if left == 1 or not going_on:
            return
        if len(going_on) <= STILL_GOING * len(live) and not decoder.fixed_shapes:
            decoder.select(kept := torch.tensor(going_on, device=device))
            live, numbers, token = [live[place] for place in going_on], numbers[kept], token[kept]
        if decoder.filled < decoder.length:
            logits = decoder.advance(token)
        else:  # the context is full, so prefill its last half again; on average that doubles each token's work
            rows = [row[-max(1, decoder.length // 2) :] if len(row) > decoder.length else row for row in rows]
            logits = prefill()


class Text:
    """Turns one sample's ids into text. It holds back partial characters, and what may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, s: Sampling) -> None:
        self.tokenizer, self.stops = tokenizer, s.stop
        self.end_ids = tokenizer.stops if s.stop_at_eot else []
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.held, self.ended = "", False
        self.repeats_space = False  # the first token brings the space that the prompt ended in

    def add(self, token: int) -> str:
        if token in self.end_ids:
            return self.end()
        text = self.held + self.utf8.decode(b"\n" if token in self.tokenizer.stops else self.tokenizer.tokens[token])
        if self.repeats_space:
            text, self.repeats_space = text.removeprefix(" "), False
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.ended = True
            return text[: min(found)]
        safe = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops)), len(text))
        self.held = text[safe:]
        return text[:safe]

    def end(self) -> str:
        rest, self.ended = "" if self.ended else self.held, True
        return rest


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encodes a prompt. An empty one becomes the start-of-document token, or a newline if the tokenizer has none."""
    if ids := tokenizer.prefix + tokenizer.encode(prompt):
        return ids
    if tokenizer.eot is not None:
        return [tokenizer.eot]
    return [tokenizer.tokens.index(b"\n") if b"\n" in tokenizer.tokens else 0]


def without_last_space(tokenizer: Tokenizer, prompt: list[int]) -> tuple[list[int], list[int] | None]:
    """Token healing: a word's token begins with its space, so a model has rarely seen a prompt that ends in one.

    If the prompt does, this returns it without the space, together with the ids that begin with a space.
    """
    last = tokenizer.tokens[prompt[-1]]
    if not (tokenizer.heals_prompts and last.isspace() and last.endswith(b" ")):
        return prompt, None
    spaced = [i for i, token in enumerate(tokenizer.tokens) if token.startswith(b" ")]
    if len(spaced) == 1:  # its tokens are characters
        return prompt, None
    return prompt[:-1] + tokenizer.encode(last[:-1].decode()) or prompt_ids(tokenizer, ""), spaced


def generate(
    decoder: Decoder, tokenizer: Tokenizer, prompt: list[Any], s: Sampling, generator: torch.Generator
) -> Iterator[tuple[int, str, bool]]:
    """For each token that is drawn, yields its sample's number, the new text, and whether that sample has ended."""
    prompts = for_each_row(prompt, decoder)
    healed = {ids: without_last_space(tokenizer, list(ids)) for ids in set(map(tuple, prompts))}
    prompts, first_from = ([healed[tuple(ids)][part] for ids in prompts] for part in (0, 1))
    texts = [Text(tokenizer, s) for _ in prompts]
    for text, allowed in zip(texts, first_from, strict=True):
        text.repeats_space = bool(allowed)
    drawn = new_tokens(decoder, prompts, tokenizer.vocab_size, s, generator, first_from, texts[0].end_ids)
    for step, ids in enumerate(drawn, 1):
        for number, (text, i) in enumerate(zip(texts, ids, strict=True)):
            if not text.ended:
                yield number, text.add(i) + (text.end() if step == s.max_new_tokens else ""), text.ended
        if all(text.ended for text in texts):
            return


def batches_of(
    model: GPT, prompts: list[list[int]], s: Sampling
) -> Iterator[tuple[Decoder, list[int], list[list[int]]]]:
    """Divides prompts into batches of like length that fit in memory. Yields a decoder, their numbers, and its rows."""
    config, device, groups = model.config, model.device, defaultdict(list)
    for number in sorted(range(len(prompts)), key=lambda number: len(prompts[number])):
        length = min(len(prompts[number]), config.block_size) + s.max_new_tokens
        # Rows that outgrow the context are prefilled again when they do, so those of a batch must do it together.
        groups[-length if length > config.block_size + 1 else max(256, length).bit_length()].append(number)
    compiled = s.compile and runtime.can_compile(device)
    for group in groups.values():
        length = min(config.block_size, len(prompts[group[-1]]) + s.max_new_tokens)
        in_cache = 2 * config.n_layer * config.kv_heads * config.head_width
        row_bytes = 4 * (length * (in_cache + 4 * config.mlp_width) + 6 * config.vocab_size)
        most = int(max(1, min(MAX_ROWS, memory.total_memory(device) / 8 // row_bytes)))
        size = math.ceil(len(group) / math.ceil(len(group) / most))  # even, so that the last is hardly padded
        decoder = decoder_for(model, size, length, runtime.has_graphs(device), compiled, ragged=size > 1)
        for first in range(0, len(group), size):
            batch = group[first : first + size]
            yield decoder, batch, [prompts[number] for number in batch + batch[:1] * (size - len(batch))]


def drawn_ids(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], s: Sampling, generator: torch.Generator,
    stops: Collection[int],
) -> list[list[int]]:  # fmt: skip
    """Returns the ids that follow each prompt, with the stop that ends them if one came in time."""
    replies = [list[int]() for _ in prompts]
    for decoder, batch, rows in batches_of(model, prompts, s):
        for ids in new_tokens(decoder, rows, tokenizer.vocab_size, s, generator, stops=stops):
            for number, i in zip(batch, ids, strict=False):
                if not replies[number] or replies[number][-1] not in stops:
                    replies[number].append(i)
    return replies


def as_completed(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], s: Sampling, generator: torch.Generator
) -> Iterator[tuple[int, str]]:
    """Decodes the prompts together. Yields each one's number and the text that follows it, as soon as that ends."""
    if cut := sum(len(ids) > model.config.block_size for ids in prompts):
        say(f"{cut:,} prompt(s) are too long, so the model sees their last {model.config.block_size:,} tokens")
    if not s.max_new_tokens:
        yield from enumerate([""] * len(prompts))
        return
    with tqdm(total=len(prompts), unit=" prompts", leave=False, delay=1, disable=None) as bar:
        for decoder, batch, rows in batches_of(model, prompts, s):
            texts = [""] * len(rows)
            for row, text, has_ended in generate(decoder, tokenizer, rows, s, generator):
                texts[row] += text
                if has_ended and row < len(batch):
                    bar.update()
                    yield batch[row], texts[row]


def completions(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], s: Sampling, generator: torch.Generator
) -> list[str]:
    return [text for _, text in sorted(as_completed(model, tokenizer, prompts, s, generator))]
