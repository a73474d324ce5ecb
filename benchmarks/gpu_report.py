"""All that a few minutes on a GPU can tell, with no network, as one Markdown file that grows as the results come.

Each part is a process of its own with a share of the time. One that fails or runs over is recorded, and the rest go on.
"""

import argparse
import contextlib
import gc
import io
import itertools
import json
import os
import platform
import random
import re
import signal
import statistics
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import prepare
import train
from benchmarks import step_bytes
from benchmarks.harness import ROOT, evaluated, ours, python
from config import GPTConfig
from gptkiln.common import project
from gptkiln.common.messages import command
from gptkiln.corpus import chat
from gptkiln.corpus.tokenizer import from_chars
from gptkiln.device import runtime
from gptkiln.inference.decoder import Decoder
from gptkiln.training.trackers import read_log
from gptkiln.weights import checkpoint, families
from model import GPT

TINY = "--n_layer=1 --n_head=2 --n_embd=32 --block_size=64 --batch_size=4"
GPT2 = "--n_layer=12 --n_head=12 --n_embd=768 --block_size=1024 --batch_size=32"
QWEN3_600M = dict(vocab_size=151_936, n_layer=28, n_embed=1024, n_head=16, n_kv_head=8, head_size=128, mlp_size=3072)
NEEDS_VALUES = "needs real values"
# How `python train.py --preset none` ended on a CPU: see "The default run" in docs/performance.md.
CPU_DEFAULT_RUN = dict(
    steps=750, val_loss=2.3686, bits_per_byte=0.9584, python="3.11.7", data_fingerprint="18e0c0980478e7aa"
)
# Runs nanoGPT's train.py unedited, and then prints the peak that it does not report itself.
WITH_PEAK = """
import runpy, sys, torch
sys.argv = sys.argv[1:]
sys.path[0] = sys.argv[0].rpartition("/")[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print("peak bytes", torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0)
"""


@dataclass
class Visit:
    device: str
    folder: Path  # for data and runs, shared by the parts
    small: bool
    nanogpt: Path | None
    shakespeare: Path | None

    @cached_property
    def is_real(self) -> bool:
        """Whether the device computes. The null GPU reads back zeros, and takes no time."""
        return torch.ones(1, device=self.device).item() == 1

    def figure(self, text: str) -> str:
        return text if self.is_real else NEEDS_VALUES

    def chats(self, tokenizer: str) -> Path:
        """Prepares made-up conversations of uneven length."""
        rng, words, path = random.Random(0), re.findall(r"[a-z]+", random.__doc__ or ""), self.folder / "chats.jsonl"
        longest = 5 if self.small else 40
        texts = [" ".join(rng.choices(words, k=rng.randint(2, longest))) for _ in range(4000)]
        records = [{"question": question, "answer": answer} for question, answer in itertools.pairwise(texts)]
        path.write_text("\n".join(map(json.dumps, records[: 200 if self.small else None])))
        out = self.folder / f"chats-{Path(tokenizer).stem}"
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            prepare.main([str(path), "--tokenizer", tokenizer, "--out", str(out)])
        return out

    def train(self, flags: str) -> tuple[list[dict[str, float]], str]:
        """Trains in this process. Returns the log, and whatever it said about a fast path that it gave up."""
        out, notices = tempfile.mkdtemp(dir=self.folder), io.StringIO()
        if self.device != "cpu":
            gc.collect()  # or the last run would count toward this one's peak
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        line = [*flags.split(), "--device", self.device, "--out_dir", out, "--sample_tokens", "0", "--eval_iters", "1"]
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(notices):
                train.main(line)
        except SystemExit:
            sys.exit(notices.getvalue()[-1000:])
        given_up = [line for line in notices.getvalue().splitlines() if " without " in line]
        return read_log(Path(out, "training_log.csv")), "".join(f"; **{line}**" for line in given_up)

    def speed(self, rows: list[dict[str, float]]) -> str:
        rate = statistics.median(row["tok_per_sec"] for row in rows[len(rows) // 3 :])
        return f"{self.figure(f'{rate:,.0f}')} | {rows[-1].get('peak_memory_gb', 0):.2f}"


def agreement(visit: Visit) -> Iterator[str]:
    """Each fast path against the plain, eager one"""
    text = visit.folder / "text"
    ours("prepare", random.__file__, argparse.__file__, "--vocab_size", 1000, "--out", text)
    size = TINY if visit.small else "--n_layer=2 --n_head=4 --n_embd=256 --block_size=512 --batch_size=8"
    shared = f"--preset none {size} --n_kv_head 2 --max_iters 30 --log_interval 1 --compile False --cuda_graphs False"
    cases = {"text": f"--data {text}", "packed conversations": f"--data {visit.chats('char')} --block_size 512"}
    routes = {"the loss in chunks": "--gpu_kernels False --loss_chunk 100"}
    if visit.device != "cpu":
        cases["text in float16"] = f"--data {text} --dtype float16"
        routes |= {"our kernels": "", "our kernels in a CUDA graph": "--cuda_graphs"}
    yield "The largest relative gap in the loss over 30 steps. Rounding alone should stay under 1%.\n"
    yield "| Data | Path | Gap |\n|---|---|---|"
    runs = [(case, route, flags) for case in cases for route, flags in routes.items()]
    runs += [("text", "compiled, in a CUDA graph", "--compile --cuda_graphs")] * (visit.device != "cpu")
    plain = {}
    for case, route, flags in runs:
        if case not in plain:
            plain[case] = visit.train(f"{shared} {cases[case]} --gpu_kernels False --loss_chunk 0")[0]
        rows, given_up = visit.train(f"{shared} {cases[case]} {flags}")
        gap = max(abs(a["loss"] / (b["loss"] or 1) - 1) for a, b in zip(rows, plain[case], strict=True))
        yield f"| {case} | {route} | {visit.figure(f'{gap:.1e}' + ' **disagrees**' * (not gap < 0.01))}{given_up} |"

    model = GPT(GPTConfig(n_layer=2, init="gpt2")).to(visit.device).eval()
    ids = torch.randint(4096, (2, 16), device=visit.device)
    with torch.no_grad(), runtime.full_float32():
        decoder, expected = Decoder(model, 2, 16, graphed=visit.device != "cpu"), model(ids)[0][:, 4:]
        found = [decoder.prefill(ids[:, :5]), *(decoder.advance(token).clone() for token in ids.T[5:])]
    gap = ((torch.stack(found, 1) - expected).norm() / expected.norm()).item()
    yield f"| random ids | decoding with the cache, in its logits | {visit.figure(f'{gap:.1e}')} |"
    if visit.device == "cpu":
        yield "\nOur kernels and CUDA graphs need a GPU."


def bare_run(visit: Visit) -> Iterator[str]:
    """A bare `python train.py`, with preparing its corpus"""
    flags = f"{TINY} --max_iters 12 --device {visit.device}".split() if visit.small else []
    process = python(ROOT / "train.py", *flags, cwd=visit.folder)
    rows = read_log(visit.folder / "out" / "training_log.csv")
    last = rows[-1]
    seconds = visit.figure(f"{process.seconds:.1f}")
    loss = visit.figure(f"{last['val_loss']:.3f}")
    bits = visit.figure(f"{last['bits_per_byte']:.3f}")
    yield "| Run | Steps | Seconds | Validation loss | Bits per byte | Tokens/s | Peak GB |"
    yield "|---|---|---|---|---|---|---|"
    yield f"| This one | {last['step']:.0f} | {seconds} | {loss} | {bits} | {visit.speed(rows)} |"
    reference = CPU_DEFAULT_RUN
    figures = f"{reference['steps']} | | {reference['val_loss']:.3f} | {reference['bits_per_byte']:.3f}"
    yield f"| The GPU's plan, trained on a CPU | {figures} | | |\n"

    about = json.loads((visit.folder / "out" / "config.json").read_text())["about"]
    if about["data_fingerprint"] == reference["data_fingerprint"]:
        yield "Both runs had the same tokens.\n"
    else:
        yield (
            "**The text differs,** so the two compare only roughly. The corpus is Python's standard library, "
            f"which here is that of {platform.python_version()}, and there was that of {reference['python']}.\n"
        )
    yield from (f"    {line}" for line in process.output.splitlines() if line.startswith("training "))


def recipes(visit: Visit) -> Iterator[str]:
    """The default, the head start and the speedrun, at equal steps"""
    ours("prepare", "stdlib", "--out", data := visit.folder / "stdlib")
    sizes = {"the default": ("--max_iters=300", 300), "124M": (f"{GPT2} --batch_size=8 --max_iters=100", 100)}
    sizes = {"small": (f"{TINY} --n_layer=2 --max_iters=20", 20)} if visit.small else sizes
    yield "| Size | Steps | Validation loss: default | `--head_start` | `--preset speedrun` |\n|---|---|---|---|---|"
    for name, (size, steps) in sizes.items():
        flags = f"--preset none {size} --data {data} --compile False --eval_sequences 64 --eval_interval 1e6"
        found = (
            visit.train(f"{flags} {more}")[0][-1]["val_loss"] for more in ("", "--head_start", "--preset speedrun")
        )
        yield f"| {name} | {steps} | " + " | ".join(visit.figure(f"{loss:.3f}") for loss in found) + " |"


def throughput(visit: Visit) -> Iterator[str]:
    """Tokens/s and peak memory at GPT-2 124M's size"""
    data = visit.folder / "data" / "random"  # speed does not depend on what the ids are
    data.mkdir(parents=True)
    for name in ("train.bin", "val.bin"):
        np.random.default_rng(0).integers(50257, size=10**7, dtype=np.uint16).tofile(data / name)
    size, compiled = TINY if visit.small else GPT2, visit.device != "cpu" and not visit.small
    shared = f"{size} --gradient_accumulation_steps=4 --max_iters={6 if visit.small else 18} --log_interval=1"
    flags = f"{shared} --eval_interval 99 --data {data} --tokenizer none --vocab_size 50257"
    yield f"`{shared}`. The median step, after the first third.\n\n| Trainer | Tokens/s | Peak GB |\n|---|---|---|"

    def our_row(name: str, more: str) -> str:
        rows, given_up = visit.train(f"{flags} {more}")
        return f"| gptkiln: {name}{given_up} | {visit.speed(rows)} |"

    yield our_row("the default model, eager", "--preset none --compile False")
    yield our_row("the same without our kernels", "--preset none --compile False --gpu_kernels False")
    yield our_row("GPT-2 with AdamW" + ", compiled" * compiled, f"--preset gpt2 --compile {compiled}")
    if visit.nanogpt:
        (visit.folder / "configurator.py").symlink_to(visit.nanogpt / "configurator.py")
        machine = f"--device={visit.device} --compile={compiled} --out_dir=theirs --eval_iters=1 --dataset=random"
        line = ["-c", WITH_PEAK, visit.nanogpt / "train.py", *shared.split(), *machine.split()]
        output = python(*line, cwd=visit.folder).output
        tokens = 4 * np.prod([int(n) for n in re.findall(r"_size=(\d+)", size)])
        rates = [1000 * tokens / float(ms) for ms in re.findall(r"time ([\d.]+)ms", output)]
        peak = int(re.findall(r"peak bytes (\d+)", output)[0])
        rate = visit.figure(f"{statistics.median(rates[len(rates) // 3 :]):,.0f}")
        yield f"| nanoGPT{', compiled' * compiled} | {rate} | {f'{peak / 1e9:.2f}' if peak else 'not measured'} |"
    else:
        yield "| nanoGPT | needs its checkout: give NANOGPT=PATH | |"
    if compiled:
        yield our_row("the default model, compiled", "--preset none --compile")


def time_to_loss(visit: Visit) -> Iterator[str]:
    """Time to nanoGPT's loss of 1.4697 on Tiny Shakespeare"""
    if not visit.shakespeare:
        yield "This needs the text: give SHAKESPEARE=PATH."
        return
    data, out = visit.folder / "shakespeare", visit.folder / "shakespeare-run"
    ours("prepare", visit.shakespeare, "--tokenizer", "char", "--out", data)
    flags = f"--preset shakespeare --device {visit.device}" + f" {TINY} --max_iters 12" * visit.small
    process = ours("train", *flags.split(), "--data", data, "--out_dir", out)
    loss = evaluated("--model", out, "--data", data, "--device", visit.device)["loss"]
    verdict = f"{loss:.4f} after {process.seconds:.1f} s: {'reached' if loss <= 1.4697 else '**not reached**'}"
    yield f"`{flags}`, the whole process, scored on the whole validation split: {visit.figure(verdict)}."
    if visit.is_real:
        rows = [row for row in read_log(out / "training_log.csv") if "val_loss" in row]
        yield "\n| Step | Seconds of training | Validation loss |\n|---|---|---|"
        yield from (f"| {row['step']:.0f} | {row['seconds']:.1f} | {row['val_loss']:.4f} |" for row in rows)


def lora(visit: Visit) -> Iterator[str]:
    """LoRA on conversations"""
    shape = dict(vocab_size=256, n_layer=1, n_embed=32, n_head=2) if visit.small else QWEN3_600M
    with torch.device(visit.device):
        model = GPT(GPTConfig(**shape | families.IMPORTED, block_size=1024, tie_embeddings=True)).bfloat16()
    base, context = visit.folder / "base.pt", 128 if visit.small else 1024
    checkpoint.save(base, model, chat.ready_for_chat(from_chars(sorted(set(string.printable)), with_eot=True)), {})
    yield f"Rank 16 on {model.parameter_count():,} random weights, in 4 rows of {context:,} tokens.\n"
    del model
    flags = f"--init_from {base} --data {visit.chats(str(base))} --lora_rank 16 --block_size {context} --batch_size 4"
    yield "| Path | Tokens/s | Peak GB |\n|---|---|---|"
    for route, more in {"the default": "", "without our kernels": "--gpu_kernels False"}.items():
        rows, given_up = visit.train(f"{flags} --max_iters 50 --log_interval 5 --compile False {more}")
        yield f"| {route}{given_up} | {visit.speed(rows)} |"


def decoding(visit: Visit) -> Iterator[str]:
    """Decoding one sample at GPT-2 124M's size"""
    flags = ["--device", visit.device, "--runs", 3, *["--rehearsal"] * visit.small]
    output = python("-m", "benchmarks.decoding", *flags).output
    for side, figures in re.findall(r"^  (.*): (tokens/s .*)", output, re.MULTILINE):
        yield f"- {side}: {visit.figure(figures)}"


def costliest(visit: Visit) -> Iterator[str]:
    """The ten costliest kernels of an eager step at GPT-2 124M's size"""
    flags = f"{TINY if visit.small else GPT2} --vocab_size 50257 --device {visit.device}"
    state = step_bytes.eager_state(flags.split(), Path(tempfile.mkdtemp(dir=visit.folder)))
    yield f"It moves {step_bytes.count(state).outside_arithmetic() / 1e9:.1f} GB outside matmuls and attention.\n"
    if not visit.is_real:
        yield f"The profile {NEEDS_VALUES}."
        return
    batch = next(train.training_batches(state))
    with torch.profiler.profile() as profile:
        train.update(state, batch)
        runtime.synchronize(state.device)
    on_device = [event for event in profile.key_averages() if event.device_type.name.lower() == state.device.type]
    costs = [(event.self_device_time_total or event.self_cpu_time_total, event.count, event.key) for event in on_device]
    total = sum(cost for cost, _, _ in costs)
    yield f"| Kernel | Calls | ms, of {total / 1000:.1f} |\n|---|---|---|"
    for cost, calls, name in sorted(costs, reverse=True)[:10]:
        yield f"| `{name[:100].replace('|', '/')}` | {calls} | {cost / 1000:.2f} |"


# The most important first, each with its share of the time. What one leaves over goes to those after it.
PARTS = {
    agreement: 75, bare_run: 40, recipes: 60, throughput: 150, time_to_loss: 40, lora: 45, decoding: 45,
    costliest: 25,
}  # fmt: skip


def run_part(name: str, folder: str, seconds: float, report: io.TextIOBase) -> bool:
    """Copies a part's lines to the report as they come. Returns whether it ran to its end."""
    line = [sys.executable, "-m", "benchmarks.gpu_report", *sys.argv[1:], "--inside", name, folder]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(
            line, cwd=ROOT, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
        ) as process:
            alarm = threading.Timer(seconds, os.killpg, (process.pid, signal.SIGKILL))  # with its own children
            alarm.start()
            try:
                for text in process.stdout or []:
                    write(report, text.rstrip("\n"))
                process.wait()
            finally:
                alarm.cancel()
                if process.poll() is None:  # after Ctrl-C, which does not reach its session
                    os.killpg(process.pid, signal.SIGKILL)
        errors.seek(0)
        if process.returncode == -signal.SIGKILL:
            write(report, f"\n**Failed:** it was killed, having had {seconds:.0f} s.")
        elif process.returncode:
            write(report, "\n**Failed:**\n\n" + "\n".join(f"    {x}" for x in errors.read().splitlines()[-15:]))
    return not process.returncode


def write(report: io.TextIOBase, text: str) -> None:
    print(text, file=report, flush=True)
    print(text, flush=True)


def main() -> None:
    started, by_name = time.perf_counter(), {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nanogpt", type=Path, help="its checkout")
    parser.add_argument("--shakespeare", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--out", type=Path, default=Path("bench-results/gpu-report.md"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, as a CPU always has")
    parser.add_argument("--minutes", type=float, default=7.75, help="for all the parts")
    parser.add_argument("--parts", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    inputs = (path and path.resolve() for path in (args.nanogpt, args.shakespeare))
    visit = Visit(
        args.device, Path(args.inside[1] if args.inside else "."), args.small or args.device == "cpu", *inputs
    )
    if args.inside:
        for text in by_name[args.inside[0]](visit):
            print(text, flush=True)
        return

    with command():
        name = runtime.device_name(runtime.pick_device(args.device)) + ", at tiny sizes" * visit.small
    args.out.parent.mkdir(parents=True, exist_ok=True)
    shares, failed = {part: PARTS[by_name[part]] for part in args.parts}, []
    with args.out.open("w", encoding="utf-8") as report, tempfile.TemporaryDirectory() as folder:
        commit = project.git_origin()["commit"]
        write(report, f"# gptkiln on {name}\n\nCommit {commit}; torch {torch.__version__}; {os.cpu_count()} cores.")
        if not visit.is_real:
            write(report, "\nThis device computes nothing, so only the figures for memory and bytes hold.")
        deadline = started
        for part, share in shares.items():
            deadline += 60 * args.minutes * share / sum(shares.values())
            write(report, f"\n## {by_name[part].__doc__}, on {name}\n")
            if not run_part(part, folder, deadline - time.perf_counter(), report):
                failed.append(part)
        write(report, f"\nIt took {time.perf_counter() - started:.0f} s. Failed parts: {', '.join(failed) or 'none'}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
