"""Write text with a trained model.

python sample.py --prompt "def parse(" --num_samples 3
python sample.py --model gpt2 --interactive
python sample.py --chat --interactive      # with a model that was fine-tuned on conversations
python sample.py --prompts questions.csv --chat > answers.jsonl
"""

import sys

from gptkiln.common import flags
from gptkiln.common.options import ModelOptions, SampleOptions, Sampling, unescaped

if __name__ == "__main__":
    flags.handle_help_early(__doc__, SampleOptions, Sampling, ModelOptions)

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
from gptkiln.device import cpu_threads, memory, runtime
from gptkiln.inference import novelty
from gptkiln.inference.decoder import Decoder, decoder_for
from gptkiln.inference.generate import as_completed, check_sampling, generate, prompt_ids, seeded_generator
from gptkiln.inference.lm import LM
from model import GPT

PROMPTS_AT_A_TIME = 2048
INTERACTIVE_PROMPT_TOKENS = 4096  # the room in the KV cache for prompts that have not been typed yet
BETWEEN_SAMPLES = "\n" + "-" * 40 + "\n"


def print_samples(
    decoder: Decoder, tokenizer: Tokenizer, ids: list[int], prefix: str, sampling: Sampling, generator: torch.Generator
) -> list[str]:
    """Generates the samples as one batch, prints each after `prefix`, and returns them. The first one is streamed."""
    if len(ids) > decoder.model.config.block_size:
        say(f"the prompt has {len(ids):,} tokens; the model sees its last {decoder.length:,}")
    print(prefix, end="", flush=True)

    start = time.perf_counter()
    samples: list[list[str]] = [[] for _ in range(sampling.num_samples)]  # the text of each token
    for index, text, _ in generate(decoder, tokenizer, ids, sampling, generator):
        samples[index].append(text)
        if index == 0:
            print(text, end="", flush=True)
    seconds = time.perf_counter() - start
    count = sum(map(len, samples))

    texts = ["".join(sample) for sample in samples]
    separator = BETWEEN_SAMPLES if any("\n" in prefix + text for text in texts) else "\n"
    print("".join(separator + prefix + text for text in texts[1:]), flush=True)
    say(f"{count:,} tokens, {count / seconds:,.1f} tokens/s")
    return texts


class Conversation:
    """For --chat: the messages so far, and the prompt that they make."""

    def __init__(self, template: chat.Template, system: str | None) -> None:
        self.template = template
        self.system = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []

    def prompt_ids(self, question: str, room: int) -> list[int]:
        """Returns the prompt for a new question, dropping the oldest turns until it fits in `room` tokens."""
        while True:
            ids = self.template.prompt_ids([*self.system, *self.turns, {"role": "user", "content": question}])
            if len(ids) <= room or not self.turns:
                return ids
            self.turns = self.turns[2:]
            say_once("the context is full, so the model forgets the start of the conversation")

    def remember(self, question: str, reply: str) -> None:
        self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply.strip()}]


def encode_prompt(lm: LM, prompt: Prompt, options: SampleOptions) -> list[int]:
    """Returns the token ids of one prompt from the --prompts file."""
    if prompt.problem:  # the reason why this entry of the file could not be read as a prompt
        raise UserError(prompt.problem)
    if options.chat:
        return lm.chat_prompt(prompt.messages, options.system, prompt.tools)
    if len(prompt.messages) > 1 or prompt.tools:
        raise UserError("it is a conversation, which needs --chat")
    return prompt_ids(lm.tokenizer, prompt.messages[0]["content"])


def print_record(record: dict[str, Any], name: str, text: str) -> None:
    """Prints an entry of the --prompts file as a JSON line, with `text` added under the key `name`.

    If the entry already has that key, a numbered key such as `generated_2` is used.
    """
    key = name
    number = 1
    while key in record:
        number += 1
        key = f"{name}_{number}"
    print(json.dumps(record | {key: text}, ensure_ascii=False, default=str), flush=True)


def encode_group(lm: LM, group: list[Prompt], options: SampleOptions) -> tuple[dict[int, list[int]], dict[int, str]]:
    """Returns two dicts by index: the token ids of each valid prompt, and an error message for each invalid one."""
    ids = {}
    errors = {}
    for index, prompt in enumerate(group):
        try:
            ids[index] = encode_prompt(lm, prompt, options)
        except UserError as error:
            errors[index] = f"{options.prompts}, {prompt.place} is not answered: {error}"
    return ids, errors


def print_group(group: list[Prompt], answers: dict[int, str], errors: dict[int, str]) -> None:
    for index, prompt in enumerate(group):
        if index in answers:
            print_record(prompt.record, "generated", answers[index])
        elif index in errors:
            say_once(errors[index])
            print_record(prompt.record, "error", errors[index])


def last_line(text: str) -> str:
    """Returns a prompt's last line. --novelty compares whole lines, so it needs the start of a sample's first line."""
    return text.rpartition("\n")[2]


def answer_file(lm: LM, options: SampleOptions, sampling: Sampling) -> Iterator[str]:
    """For --prompts: prints and yields each answer. Prompts are read in groups, so the file may be of any length."""
    path = Path(options.prompts or "")
    prompts = (prompt for prompt in read_prompts(path, options, options.chat) for _ in range(sampling.num_samples))
    tokenizer = lm.template.tokenizer if options.chat else lm.tokenizer
    generator = seeded_generator(lm.model().device, sampling.seed)

    answered = 0
    while group := list(itertools.islice(prompts, PROMPTS_AT_A_TIME)):
        ids, errors = encode_group(lm, group, options)
        if not (ids or answered):
            advice = header_advice(group[0].record, path)
            raise UserError(f"{errors[0]}.\n{advice or 'Nor is any other; --prompt_field names the field to answer.'}")

        indices = list(ids)
        answers = {}
        try:
            for position, text in as_completed(lm.model(), tokenizer, list(ids.values()), sampling, generator):
                answers[indices[position]] = text
        finally:  # after Ctrl-C too
            print_group(group, answers, errors)
        answered += len(answers)
        say(f"{answered // sampling.num_samples:,} prompts are answered")

        for index, text in answers.items():
            yield text if options.chat else last_line(group[index].messages[0]["content"]) + text
    if not answered:
        raise UserError(f"{options.prompts} has no prompts")


def interact(respond: Callable[[str], None], conversation: Conversation | None) -> None:
    """For --interactive: reads prompts from the terminal, and responds to each."""
    reset_hint = "/reset the conversation, " if conversation else ""
    say(f"Type a prompt. Ctrl-C ends a reply, {reset_hint}and Ctrl-D the program.")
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


def check_options(options: SampleOptions) -> None:
    records.check_encoding(options)
    has_prompt = options.prompt or options.interactive or options.prompts
    if (options.system and not options.chat) or (options.chat and not has_prompt):
        raise UserError("--system needs --chat, and --chat needs --prompt, --prompts or --interactive")
    if options.prompts and (options.prompt or options.interactive):
        raise UserError("--prompts takes its prompts from the file; leave out --prompt and --interactive")


def make_decoder(model: GPT, prompt_length: int, sampling: Sampling) -> Decoder:
    """Returns a decoder whose KV cache has room for the prompt and the samples."""
    compiled = sampling.compile and runtime.can_compile(model.device)
    if compiled:
        say("compiling the decoding step")
    length = prompt_length + sampling.max_new_tokens
    return decoder_for(model, sampling.num_samples, length, runtime.has_graphs(model.device), compiled)


def main(argv: list[str] | None = None) -> None:
    memory_advice = "lower --num_samples or --max_new_tokens, or pass --dtype bfloat16"
    with command(), memory.out_of_memory(lambda: memory_advice), contextlib.ExitStack() as stack:
        given = flags.parse(argv, __doc__, SampleOptions, Sampling, ModelOptions)
        options = flags.build(SampleOptions, given)
        sampling = flags.build(Sampling, given)
        model_options = flags.build(ModelOptions, given)
        sampling.stop = [unescaped(text) for text in sampling.stop]
        check_sampling(sampling)
        check_options(options)

        prompt = options.prompt
        if prompt.startswith("FILE:"):
            prompt = "".join(records.decoded(Path(prompt.removeprefix("FILE:")), options))
        training_data = load.open_data(load.find_data(options.novelty)) if options.novelty else None

        device = runtime.pick_device(model_options.device)
        stack.enter_context(cpu_threads.sharing_cores(device.type))
        name = model_options.model if options.init_from in (None, "resume") else options.init_from
        lm = pretrained.load(name, device=str(device), dtype=model_options.dtype)
        has_prompt = options.prompt or options.interactive or options.prompts
        if lm.tokenizer.chat_template and not options.chat and has_prompt:
            say("this model can chat; to have it reply, and not continue the text, add --chat")

        if options.prompts:
            answers = [text for text in answer_file(lm, options, sampling) if training_data]  # kept only for --novelty
            if training_data:
                say(novelty.report(training_data, answers))
            return

        model = lm.model()
        tokenizer = lm.template.tokenizer if options.chat else lm.tokenizer
        conversation = Conversation(lm.template, options.system) if options.chat else None
        del lm  # this frees the checkpoint's float32 weights, if the model has another dtype
        first_ids = conversation.prompt_ids(prompt, 0) if conversation else prompt_ids(tokenizer, prompt)
        decoder = make_decoder(model, INTERACTIVE_PROMPT_TOKENS if options.interactive else len(first_ids), sampling)
        generator = seeded_generator(device, sampling.seed)

        def respond(text: str) -> None:
            if conversation:
                reply_room = min(sampling.max_new_tokens, decoder.length // 2)
                ids = conversation.prompt_ids(text, decoder.length - reply_room)
                samples = print_samples(decoder, tokenizer, ids, "", sampling, generator)
                conversation.remember(text, samples[0])
            else:
                ids = prompt_ids(tokenizer, text)
                printable_prompt = without_surrogates(text)
                samples = print_samples(decoder, tokenizer, ids, printable_prompt, sampling, generator)
                samples = [last_line(printable_prompt) + sample for sample in samples]
            if training_data:
                say(novelty.report(training_data, samples))

        if options.interactive:
            interact(respond, conversation)
        else:
            respond(prompt)


if __name__ == "__main__":
    main()
