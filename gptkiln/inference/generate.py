"""The generation loop: sampling filters, batches of prompts, and streaming the text.

A "sample" is one generated sequence. B is the batch size and V the vocabulary size.
"""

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
from gptkiln.device.interface import LanguageModel
from gptkiln.inference.decoder import Decoder, decoder_for
from gptkiln.inference.kept_decoders import KeptDecoders

MAX_NUM_SAMPLES = 4096
MAX_BATCH_SIZE = 256  # when different prompts are decoded together
# Dropping finished samples from a batch copies the KV cache, so it is done only once the fraction of unfinished samples
# has fallen to this value.
SHRINK_BATCH_AT = 0.75


def check_sampling(sampling: Sampling) -> None:
    check_ranges(vars(sampling))
    if sampling.top_p > 1 or sampling.min_p > 1:
        raise UserError("--top_p and --min_p are probabilities, from 0 to 1")
    if not 1 <= sampling.num_samples <= MAX_NUM_SAMPLES:
        raise UserError(f"--num_samples must be from 1 to {MAX_NUM_SAMPLES}")
    if sampling.repetition_penalty == 0:
        raise UserError("--repetition_penalty must be above 0; 1 turns it off")
    if "" in sampling.stop:
        raise UserError("--stop needs some text")


def seeded_generator(device: torch.device, seed: int | None) -> torch.Generator:
    return torch.Generator(device).manual_seed(secrets.randbits(63) if seed is None else seed)


def filtered(logits: Tensor, sampling: Sampling) -> Tensor:
    """Applies the temperature to (B, V) logits, then top-k, top-p and min-p, which set dropped tokens to -inf."""
    logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    if 0 < sampling.top_k < logits.size(-1):
        kth_largest = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < kth_largest, -math.inf)
    if sampling.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        # True for a token if the likelier tokens already add up to top_p.
        outside_nucleus = probs.cumsum(-1) - probs >= max(sampling.top_p, 1e-30)
        logits = logits.masked_fill(outside_nucleus.scatter(1, order, outside_nucleus), -math.inf)
    if sampling.min_p > 0:
        logits = logits.masked_fill(logits < math.log(sampling.min_p), -math.inf)  # the largest logit is now 0
    return logits


def draw(logits: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """Samples a token from each row of (B, V) logits. `uniform` is (B, 1) random numbers from 0 to 1."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    # Inverse transform sampling needs one random number per sample, whereas torch.multinomial needs one per vocabulary
    # entry.
    cumulative = filtered(logits.float(), sampling).softmax(-1).cumsum(-1)
    point = (1 - uniform) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point)[:, 0].clamp(max=logits.size(-1) - 1)


def penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Applies the repetition penalty of Keskar et al. (arXiv 1909.05858) to the `seen` tokens, as transformers does."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def for_each_sample(ids: list[Any], decoder: Decoder) -> list[Any]:
    """Returns a list of ids for each sample in the batch. A single flat list of ids is repeated for every sample."""
    return [ids] * decoder.batch if isinstance(ids[0], numbers.Integral) else ids


def shared_prefix_length(sequences: list[tuple[int, ...]]) -> int:
    length = 0
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length


def prefill(decoder: Decoder, sequences: list[list[int]]) -> Tensor:
    """Fills the KV cache, and returns the (B, V) logits that follow the sequences.

    Equal sequences are computed only once, unless the decoder's shapes are fixed.
    """
    device = decoder.model.device
    all_sequences = [tuple(ids) for ids in sequences]
    distinct = all_sequences if decoder.fixed_shapes else list(dict.fromkeys(all_sequences))
    lengths = [len(ids) for ids in distinct]
    padded = torch.tensor([ids + (0,) * (max(lengths) - len(ids)) for ids in distinct], device=device)
    logits = decoder.prefill(padded, lengths, min(shared_prefix_length(distinct), min(lengths) - 1))
    if len(distinct) == len(all_sequences):
        return logits

    index_of = {ids: index for index, ids in enumerate(distinct)}
    source_indices = torch.tensor([index_of[ids] for ids in all_sequences], device=device)
    decoder.select(source_indices)
    return logits[source_indices]


def vocabulary_mask(ids_by_sample: list[Any], logits: Tensor) -> Tensor:
    """Returns a (B, V) mask that is True at each sample's ids. A sample with no ids gets True everywhere."""
    mask = torch.zeros(logits.shape, dtype=torch.bool)
    for row, ids in zip(mask, ids_by_sample, strict=True):
        row[ids or slice(None)] = True
    return mask.to(logits.device)


@torch.no_grad()
def new_tokens(
    decoder: Decoder,
    prompt: list[Any],
    vocab_size: int,
    sampling: Sampling,
    generator: torch.Generator,
    allowed_first: list[Any] | None = None,
    stops: Collection[int] = (),
) -> Iterator[list[int]]:
    """Yields, at each step, a list with the next token id of every sample.

    `prompt` is one list of ids for all the samples, or a list of ids for each. `allowed_first` has the same layout, and
    restricts the first generated token to those ids. Ids from `vocab_size` on only pad the vocabulary, and are never
    generated. A sample ends at any id in `stops`; the ids that are yielded for it after that must be ignored.
    """
    device = decoder.model.device
    prompts = for_each_sample(prompt, decoder)
    sequences = [ids[-decoder.length :] for ids in prompts]
    logits = prefill(decoder, sequences)  # (B, V)
    if allowed_first and any(allowed_first):
        logits = logits.masked_fill(~vocabulary_mask(for_each_sample(allowed_first, decoder), logits), -math.inf)
    seen = vocabulary_mask(prompts, logits) if sampling.repetition_penalty != 1 else None

    active = list(range(len(sequences)))  # the sample in each row of the batch, which shrinks as samples end
    active_on_device = torch.arange(len(sequences), device=device)
    ended: set[int] = set()
    for step in range(1, sampling.max_new_tokens + 1):
        # Finished samples get a random number too, so that dropping them from the batch does not change the others.
        uniform = torch.rand(len(sequences), 1, generator=generator, device=device)[active_on_device]
        if seen is not None:
            logits = penalised(logits.float(), seen[active_on_device], sampling.repetition_penalty)
        tokens = draw(logits[:, :vocab_size], sampling, uniform)
        if seen is not None:
            seen[active_on_device, tokens] = True

        for sample, token in zip(active, tokens.tolist(), strict=True):
            sequences[sample].append(token)
            if token in stops:
                ended.add(sample)
        yield [ids[-1] for ids in sequences]

        unfinished_rows = [row for row, sample in enumerate(active) if sample not in ended]
        if step == sampling.max_new_tokens or not unfinished_rows:
            return
        if len(unfinished_rows) <= SHRINK_BATCH_AT * len(active) and not decoder.fixed_shapes:
            kept_rows = torch.tensor(unfinished_rows, device=device)
            decoder.select(kept_rows)
            active = [active[row] for row in unfinished_rows]
            active_on_device = active_on_device[kept_rows]
            tokens = tokens[kept_rows]

        if decoder.filled < decoder.length:
            logits = decoder.advance(tokens)
        # The context is full, so start again from its last half. On average, that doubles the work per token.
        else:
            half = max(1, decoder.length // 2)
            sequences = [ids[-half:] if len(ids) > decoder.length else ids for ids in sequences]
            logits = prefill(decoder, [sequences[sample] for sample in active])


class TextStream:
    """Turns one sample's ids into text. It holds back partial characters, and what may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, drops_first_space: bool = False) -> None:
        self.tokenizer = tokenizer
        self.stop_strings = sampling.stop
        self.stop_ids = tokenizer.stops if sampling.stop_at_eot else []
        self.drops_first_space = drops_first_space  # token healing moved the prompt's last space here
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.held_back = ""
        self.ended = False

    def add(self, token: int) -> str:
        """Takes the next id, and returns the text that can now be shown."""
        if token in self.stop_ids:
            return self.end()
        token_bytes = b"\n" if token in self.tokenizer.stops else self.tokenizer.tokens[token]
        text = self.held_back + self.utf8.decode(token_bytes)
        if self.drops_first_space:
            text = text.removeprefix(" ")
            self.drops_first_space = False

        stop_positions = [text.index(stop) for stop in self.stop_strings if stop in text]
        if stop_positions:
            self.ended = True
            return text[: min(stop_positions)]
        safe_length = 0
        while safe_length < len(text) and not any(stop.startswith(text[safe_length:]) for stop in self.stop_strings):
            safe_length += 1
        self.held_back = text[safe_length:]
        return text[:safe_length]

    def end(self) -> str:
        """Ends the sample, and returns any text that was held back."""
        rest = "" if self.ended else self.held_back
        self.ended = True
        return rest


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encodes a prompt. An empty one becomes the start-of-document token, or a newline if the tokenizer has none."""
    ids = tokenizer.prefix + tokenizer.encode(prompt)
    if ids:
        return ids
    if tokenizer.eot is not None:
        return [tokenizer.eot]
    return [tokenizer.tokens.index(b"\n") if b"\n" in tokenizer.tokens else 0]


def without_last_space(tokenizer: Tokenizer, prompt: list[int]) -> tuple[list[int], list[int] | None]:
    """Token healing: removes a trailing space from the prompt, so that the model generates it as part of a word.

    A word's token begins with its space, so a model has rarely seen a space as a token of its own. Returns the
    shortened prompt and the ids of all tokens that begin with a space, or the unchanged prompt and None.
    """
    last = tokenizer.tokens[prompt[-1]]
    if not (tokenizer.heals_prompts and last.isspace() and last.endswith(b" ")):
        return prompt, None
    space_ids = [i for i, token in enumerate(tokenizer.tokens) if token.startswith(b" ")]
    if len(space_ids) == 1:  # a character-level tokenizer needs no healing
        return prompt, None
    shortened = prompt[:-1] + tokenizer.encode(last[:-1].decode())
    return shortened or prompt_ids(tokenizer, ""), space_ids


def generate(
    decoder: Decoder, tokenizer: Tokenizer, prompt: list[Any], sampling: Sampling, generator: torch.Generator
) -> Iterator[tuple[int, str, bool]]:
    """For each generated token, yields its sample's index, the new text, and whether that sample has ended."""
    given = [tuple(ids) for ids in for_each_sample(prompt, decoder)]
    healed = {ids: without_last_space(tokenizer, list(ids)) for ids in set(given)}
    prompts = [healed[ids][0] for ids in given]
    allowed_first = [healed[ids][1] for ids in given]
    streams = [TextStream(tokenizer, sampling, drops_first_space=bool(allowed)) for allowed in allowed_first]

    steps = new_tokens(decoder, prompts, tokenizer.vocab_size, sampling, generator, allowed_first, streams[0].stop_ids)
    for step, tokens in enumerate(steps, 1):
        for sample, (stream, token) in enumerate(zip(streams, tokens, strict=True)):
            if stream.ended:
                continue
            text = stream.add(token)
            if step == sampling.max_new_tokens:
                text += stream.end()
            yield sample, text, stream.ended
        if all(stream.ended for stream in streams):
            return


def group_by_length(prompts: list[list[int]], context: int, max_new_tokens: int) -> list[list[int]]:
    """Returns groups of the prompts' indices, shortest first. The prompts of a group may share a batch."""
    groups = defaultdict(list)
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        final_length = min(len(prompts[index]), context) + max_new_tokens
        if final_length > context + 1:
            # A sequence is prefilled again when it outgrows the context, and a whole batch must do that at once.
            groups["exactly", final_length].append(index)
        else:
            groups["within a factor of 2", max(256, final_length).bit_length()].append(index)
    return list(groups.values())


def largest_batch_size(model: LanguageModel, length: int) -> int:
    """Returns how many sequences of this length fit in an eighth of the device's memory."""
    config = model.config
    cache_width = 2 * config.n_layer * config.kv_heads * config.head_width
    if config.copy_attention:  # it stores its keys both before and after their shift, and its values
        cache_width += 3 * config.n_embed
    floats_per_sequence = length * (cache_width + 4 * config.mlp_width) + 6 * config.vocab_size
    sequences_that_fit = memory.total_memory(model.device) / 8 // (4 * floats_per_sequence)
    return int(max(1, min(MAX_BATCH_SIZE, sequences_that_fit)))


def batches_of(
    model: LanguageModel, prompts: list[list[int]], sampling: Sampling, kept: KeptDecoders | None = None
) -> Iterator[tuple[Decoder, list[int], list[list[int]]]]:
    """Divides prompts into batches. For each batch, yields its decoder, the indices of its prompts, and the prompts.

    A batch that is smaller than its decoder is padded with copies of its first prompt. `kept` is a cache of decoders
    whose CUDA graphs are reused across calls.
    """
    context = model.config.block_size
    graphed = runtime.has_graphs(model.device)
    compiled = sampling.compile and runtime.can_compile(model.device)
    groups = group_by_length(prompts, context, sampling.max_new_tokens)
    if kept and prompts and max(map(len, prompts)) + sampling.max_new_tokens <= context:
        # Use a single group, since each new group size would need a new CUDA graph.
        groups = [list(itertools.chain(*groups))]

    for group in groups:
        length = min(context, len(prompts[group[-1]]) + sampling.max_new_tokens)
        batch_count = math.ceil(len(group) / largest_batch_size(model, length))
        batch_size = math.ceil(len(group) / batch_count)  # equal sizes, so the last batch needs little padding
        if kept:
            decoder = kept.get(batch_size, length)
        else:
            decoder = decoder_for(model, batch_size, length, graphed, compiled, ragged=batch_size > 1)
        for first in range(0, len(group), batch_size):
            indices = group[first : first + batch_size]
            padding = indices[:1] * (batch_size - len(indices))
            yield decoder, indices, [prompts[index] for index in indices + padding]


def generate_ids(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    generator: torch.Generator,
    stops: Collection[int],
    show_progress: bool = False,
    kept: KeptDecoders | None = None,
) -> list[list[int]]:
    """Generates a reply to each prompt, and returns its token ids, including the stop token if one was generated."""
    replies: list[list[int]] = [[] for _ in prompts]
    with tqdm(
        total=len(prompts), unit=" prompts", leave=False, delay=1, disable=None if show_progress else True
    ) as bar:
        for decoder, indices, batch in batches_of(model, prompts, sampling, kept):
            for tokens in new_tokens(decoder, batch, tokenizer.vocab_size, sampling, generator, stops=stops):
                for index, token in zip(indices, tokens, strict=False):
                    reply = replies[index]
                    if reply and reply[-1] in stops:
                        continue
                    reply.append(token)
                    if token in stops or len(reply) == sampling.max_new_tokens:
                        bar.update()
    return replies


def as_completed(
    model: LanguageModel, tokenizer: Tokenizer, prompts: list[list[int]], sampling: Sampling, generator: torch.Generator
) -> Iterator[tuple[int, str]]:
    """Generates in batches. Yields each prompt's index and its completion, as soon as that completion is finished."""
    context = model.config.block_size
    too_long = sum(len(ids) > context for ids in prompts)
    if too_long:
        say(f"{too_long:,} prompt(s) are too long, so the model sees their last {context:,} tokens")
    if not sampling.max_new_tokens:
        yield from enumerate([""] * len(prompts))
        return

    with tqdm(total=len(prompts), unit=" prompts", leave=False, delay=1, disable=None) as bar:
        for decoder, indices, batch in batches_of(model, prompts, sampling):
            texts = [""] * len(batch)
            for row, text, has_ended in generate(decoder, tokenizer, batch, sampling, generator):
                texts[row] += text
                if has_ended and row < len(indices):  # any later row is padding
                    bar.update()
                    yield indices[row], texts[row]


def completions(
    model: LanguageModel, tokenizer: Tokenizer, prompts: list[list[int]], sampling: Sampling, generator: torch.Generator
) -> list[str]:
    """Returns the text that follows each prompt, in the prompts' order."""
    return [text for _, text in sorted(as_completed(model, tokenizer, prompts, sampling, generator))]
