"""Write text with a trained model.

python sample.py --prompt "def parse(" --num_samples 3
python sample.py --model gpt2 --interactive
"""

import sys

import flags
from options import ModelOptions, Reading, SampleOptions, Sampling, unescaped

if __name__ == "__main__":
    flags.answer_early(__doc__, SampleOptions, Sampling, ModelOptions)

import contextlib
import time
from pathlib import Path

import torch

import pretrained
import probes
import records
import runtime
from generate import Decoder, check_sampling, generate, prompt_ids, seeded_generator
from messages import UserError, command, say
from tokenizer import Tokenizer, without_surrogates

BETWEEN_SAMPLES = "\n" + "-" * 40 + "\n"


def write_samples(decoder: Decoder, tokenizer: Tokenizer, prompt: str, s: Sampling, generator: torch.Generator) -> None:
    """The samples are decoded together. The first is printed as it comes, and the others after it."""
    ids = prompt_ids(tokenizer, prompt)
    if len(ids) > decoder.model.config.block_size:
        say(f"the prompt has {len(ids):,} tokens; the model sees its last {decoder.length:,}")
    prompt = without_surrogates(prompt)
    print(prompt, end="", flush=True)
    start, samples = time.perf_counter(), [list[str]() for _ in range(s.num_samples)]
    for number, text in generate(decoder, tokenizer, ids, s, generator):
        samples[number].append(text)
        if number == 0:
            print(text, end="", flush=True)
    seconds, count = time.perf_counter() - start, sum(map(len, samples))
    print("".join(BETWEEN_SAMPLES + prompt + "".join(sample) for sample in samples[1:]), flush=True)
    say(f"{count:,} tokens, {count / seconds:,.1f} tokens/s")


def converse(decoder: Decoder, tokenizer: Tokenizer, s: Sampling, generator: torch.Generator) -> None:
    say("Type a prompt. Ctrl-C ends a reply, and Ctrl-D the program.")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and a history)
    while True:
        try:
            write_samples(decoder, tokenizer, input("> " if sys.stdin.isatty() else ""), s, generator)
        except KeyboardInterrupt:
            print(flush=True)
        except UserError as error:
            say(f"error: {error}")
        except EOFError:
            return


def main(argv: list[str] | None = None) -> None:
    with command(), runtime.out_of_memory(lambda: "lower --num_samples or --max_new_tokens, or pass --dtype bfloat16"):
        given = flags.parse(argv, __doc__, SampleOptions, Sampling, ModelOptions)
        options, s, source = (flags.build(cls, given) for cls in (SampleOptions, Sampling, ModelOptions))
        s.stop = [unescaped(text) for text in s.stop]
        check_sampling(s)
        prompt = options.prompt
        if prompt.startswith("FILE:"):
            prompt = "".join(records.decoded(Path(prompt.removeprefix("FILE:")), Reading()))

        device = runtime.pick_device(source.device)
        saved = pretrained.load(source.model if options.init_from in (None, "resume") else options.init_from)
        model, tokenizer = saved.model(device, runtime.inference_dtype(source.dtype, device)), saved.tokenizer
        probes.check_logits(model)
        del saved  # its float32 weights, if the model has others
        length = s.max_new_tokens + (4096 if options.interactive else len(prompt_ids(tokenizer, prompt)))
        compiled = s.compile and runtime.can_compile(device)
        if compiled:
            say("compiling the decoding step")
        decoder = Decoder(model, s.num_samples, length, runtime.has_graphs(device), compiled)
        generator = seeded_generator(device, s.seed)

        if options.interactive:
            converse(decoder, tokenizer, s, generator)
        else:
            write_samples(decoder, tokenizer, prompt, s, generator)


if __name__ == "__main__":
    main()
