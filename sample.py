"""Write text with a trained model.

python sample.py --prompt "def parse(" --num_samples 3
python sample.py --model gpt2 --interactive
python sample.py --chat --interactive      # with a model that was tuned on conversations
python sample.py --prompts questions.csv --chat > answers.jsonl
"""

import sys

from gptkiln.common import flags
from gptkiln.common.options import ModelOptions, SampleOptions, Sampling, unescaped

if __name__ == "__main__":
    flags.answer_early(__doc__, SampleOptions, Sampling, ModelOptions)

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import pretrained
from config import UserError
from gptkiln.common.messages import command, say, say_once
from gptkiln.corpus import chat, load, records
from gptkiln.corpus.chat_files import Prompt, read_prompts
from gptkiln.corpus.fields import header_advice
from gptkiln.corpus.tokenizer import Tokenizer, without_surrogates
from gptkiln.device import memory, runtime
from gptkiln.inference import novelty
from gptkiln.inference.decoder import Decoder, decoder_for
from gptkiln.inference.generate import as_completed, check_sampling, generate, prompt_ids, seeded_generator
from gptkiln.inference.lm import LM

PROMPTS_AT_A_TIME = 2048
BETWEEN_SAMPLES = "\n" + "-" * 40 + "\n"


def write_samples(
    decoder: Decoder, tokenizer: Tokenizer, ids: list[int], shown: str, sampling: Sampling, generator: torch.Generator
) -> list[str]:
    """Decodes the samples together, prints each after `shown`, and returns them. The first is streamed."""
    if len(ids) > decoder.model.config.block_size:
        say(f"the prompt has {len(ids):,} tokens; the model sees its last {decoder.length:,}")
    print(shown, end="", flush=True)
    start, samples = time.perf_counter(), [list[str]() for _ in range(sampling.num_samples)]
    for number, text, _ in generate(decoder, tokenizer, ids, sampling, generator):
        samples[number].append(text)
        if number == 0:
            print(text, end="", flush=True)
    seconds, count = time.perf_counter() - start, sum(map(len, samples))
    texts = ["".join(sample) for sample in samples]
    between = BETWEEN_SAMPLES if any("\n" in shown + text for text in texts) else "\n"
    print("".join(between + shown + text for text in texts[1:]), flush=True)
    say(f"{count:,} tokens, {count / seconds:,.1f} tokens/s")
    return texts


class Conversation:
    """For --chat: the messages so far, and the prompt that they make."""

    def __init__(self, template: chat.Template, system: str | None) -> None:
        self.template, self.system = template, [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []

    def prompt_ids(self, question: str, room: int) -> list[int]:
        """Returns the prompt for a new question. It forgets the oldest turns until that fits in `room` tokens."""
        while True:
            ids = self.template.prompt_ids([*self.system, *self.turns, {"role": "user", "content": question}])
            if len(ids) <= room or not self.turns:
                return ids
            self.turns = self.turns[2:]
            say_once("the context is full, so the model forgets the start of the conversation")

    def remember(self, question: str, reply: str) -> None:
        self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply.strip()}]


def encoded(lm: LM, prompt: Prompt, options: SampleOptions) -> list[int]:
    if prompt.problem:
        raise UserError(prompt.problem)
    if options.chat:
        return lm.chat_prompt(prompt.messages, options.system, prompt.tools)
    if len(prompt.messages) > 1 or prompt.tools:
        raise UserError("it is a conversation, which needs --chat")
    return prompt_ids(lm.tokenizer, prompt.messages[0]["content"])


def print_with(record: dict[str, Any], name: str, text: str) -> None:
    """Prints a record with one more field, which is numbered if the record has a field of that name already."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    free = next(name for name in names if name not in record)
    print(json.dumps(record | {free: text}, ensure_ascii=False, default=str), flush=True)


def answer_all(lm: LM, options: SampleOptions, sampling: Sampling) -> Iterator[str]:
    """For --prompts: prints and yields each answer. Only so many are held at a time, so the file may be any length."""
    prompts, done = read_prompts(Path(options.prompts or ""), options, options.chat), 0
    coming = (prompt for prompt in prompts for _ in range(sampling.num_samples))
    tokenizer = lm.template.tokenizer if options.chat else lm.tokenizer
    generator = seeded_generator(lm.model().device, sampling.seed)
    while group := list(itertools.islice(coming, PROMPTS_AT_A_TIME)):
        ids, problems, texts = {}, {}, {}  # each by the prompt's number
        for number, prompt in enumerate(group):
            try:
                ids[number] = encoded(lm, prompt, options)
            except UserError as error:
                problems[number] = f"{options.prompts}, {prompt.place} is not answered: {error}"
        if not (ids or done):
            advice = header_advice(group[0].record, Path(options.prompts or ""))
            raise UserError(
                f"{problems[0]}.\n{advice or 'Nor is any other; --prompt_field names the field to answer.'}"
            )
        numbers = list(ids)
        try:
            for at, text in as_completed(lm.model(), tokenizer, list(ids.values()), sampling, generator):
                texts[numbers[at]] = text
        finally:  # after Ctrl-C too
            for number in sorted(texts | problems):
                if number in problems:
                    say_once(problems[number])
                print_with(
                    group[number].record,
                    *("generated", texts[number]) if number in texts else ("error", problems[number]),
                )
        say(f"{(done := done + len(texts)) // sampling.num_samples:,} prompts are answered")
        for number, text in texts.items():  # with the start of its first line
            yield text if options.chat else group[number].messages[0]["content"].rpartition("\n")[2] + text
    if not done:
        raise UserError(f"{options.prompts} has no prompts")


def converse(respond: Callable[[str], None], conversation: Conversation | None) -> None:
    """The loop of --interactive."""
    say(
        f"Type a prompt. Ctrl-C ends a reply, {'/reset the conversation, ' * bool(conversation)}and Ctrl-D the program."
    )
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and a history)
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "")
            if conversation and text.strip() == "/reset":
                conversation.turns.clear()
                say("the conversation is forgotten")
            else:
                respond(text)
        except KeyboardInterrupt:
            print(flush=True)
        except UserError as error:
            say(f"error: {error}")
        except EOFError:
            return


def main(argv: list[str] | None = None) -> None:
    with command(), memory.out_of_memory(lambda: "lower --num_samples or --max_new_tokens, or pass --dtype bfloat16"):
        given = flags.parse(argv, __doc__, SampleOptions, Sampling, ModelOptions)
        options, sampling, source = (flags.build(cls, given) for cls in (SampleOptions, Sampling, ModelOptions))
        sampling.stop = [unescaped(text) for text in sampling.stop]
        check_sampling(sampling)
        records.check_encoding(options)
        has_prompt = options.prompt or options.interactive or options.prompts
        if (options.system and not options.chat) or (options.chat and not has_prompt):
            raise UserError("--system needs --chat, and --chat needs --prompt, --prompts or --interactive")
        if options.prompts and (options.prompt or options.interactive):
            raise UserError("--prompts takes its prompts from the file; leave out --prompt and --interactive")
        prompt = options.prompt
        if prompt.startswith("FILE:"):
            prompt = "".join(records.decoded(Path(prompt.removeprefix("FILE:")), options))
        data = load.open_data(load.find_data(options.novelty)) if options.novelty else None

        device = runtime.pick_device(source.device)
        name = source.model if options.init_from in (None, "resume") else options.init_from
        lm = pretrained.load(name, device=str(device), dtype=source.dtype)
        if lm.tokenizer.chat_template and has_prompt and not options.chat:
            say("this model can chat; to have it reply, and not continue the text, add --chat")
        if options.prompts:
            kept = [text for text in answer_all(lm, options, sampling) if data]
            return say(novelty.report(data, kept)) if data else None
        model, tokenizer = lm.model(), lm.template.tokenizer if options.chat else lm.tokenizer
        conversation = Conversation(lm.template, options.system) if options.chat else None
        del lm  # its float32 weights, if the model has others
        first = conversation.prompt_ids(prompt, 0) if conversation else prompt_ids(tokenizer, prompt)
        length = sampling.max_new_tokens + (4096 if options.interactive else len(first))
        compiled = sampling.compile and runtime.can_compile(device)
        if compiled:
            say("compiling the decoding step")
        decoder = decoder_for(model, sampling.num_samples, length, runtime.has_graphs(device), compiled)
        generator = seeded_generator(device, sampling.seed)

        def respond(text: str) -> None:
            if conversation:
                ids = conversation.prompt_ids(text, decoder.length - min(sampling.max_new_tokens, decoder.length // 2))
                samples = write_samples(decoder, tokenizer, ids, "", sampling, generator)
                conversation.remember(text, samples[0])
            else:
                ids, shown = prompt_ids(tokenizer, text), without_surrogates(text)
                samples = write_samples(decoder, tokenizer, ids, shown, sampling, generator)
                samples = [shown.rpartition("\n")[2] + sample for sample in samples]  # which completes the first line
            if data:
                say(novelty.report(data, samples))

        if options.interactive:
            converse(respond, conversation)
        else:
            respond(prompt)


if __name__ == "__main__":
    main()
