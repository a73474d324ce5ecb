"""Greedy decoding of one sample at GPT-2 124M's shape, with random weights, beside transformers."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import alternate, heading
from config import GPTConfig
from gptkiln.common.options import Sampling
from gptkiln.device import runtime
from gptkiln.inference.decoder import Decoder
from gptkiln.inference.generate import new_tokens
from gptkiln.planning import presets
from gptkiln.weights.families import GPT2
from model import GPT

PROMPT = list(range(16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--rehearsal", action="store_true", help="a tiny size, to see that everything runs")
    args = parser.parse_args()
    device, (layers, heads, width) = runtime.pick_device(args.device), (1, 2, 32) if args.rehearsal else (12, 12, 768)
    settings = GPT2 | presets.size(
        layers, heads, width, vocab_size=50257, block_size=1024, bias=True, qk_norm=False, mlp="gelu_tanh"
    )

    def ours(dtype: torch.dtype, compiled: bool = False) -> Callable[[], object]:
        model = GPT(GPTConfig(**settings)).to(device, dtype).eval()
        decoder = Decoder(model, 1, len(PROMPT) + args.tokens, runtime.has_graphs(device), compiled)
        s = Sampling(max_new_tokens=args.tokens, temperature=0)
        return lambda: list(new_tokens(decoder, PROMPT, 50257, s, torch.Generator(device)))

    sides = {"gptkiln, float32": ours(torch.float32), "gptkiln, bfloat16": ours(torch.bfloat16)}
    if device.type == "cuda":
        sides["gptkiln, bfloat16, --compile"] = ours(torch.bfloat16, compiled=True)
    else:
        from transformers import GPT2Config, GPT2LMHeadModel

        theirs = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_head=heads, n_embd=width, eos_token_id=None)).eval()
        sides["transformers, float32"] = partial(
            theirs.generate, torch.tensor([PROMPT]), max_new_tokens=args.tokens, do_sample=False
        )

    def speed(decode: Callable[[], object], run: int) -> dict[str, float]:
        start = time.perf_counter()
        decode()  # it reads every token back, and so waits for the device
        return {"tokens/s": args.tokens / (time.perf_counter() - start)}

    heading(f"Decoding {args.tokens} tokens on {runtime.device_name(device)}")
    for decode in sides.values():
        decode()
    alternate({name: partial(speed, decode) for name, decode in sides.items()}, args.runs)


if __name__ == "__main__":
    main()
