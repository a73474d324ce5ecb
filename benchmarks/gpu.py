"""The GPU's figures, offline, in parts of under ten minutes each. They are written to a folder as well as printed."""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

from benchmarks.harness import evaluated, heading, ours, python
from gptkiln.training.trackers import read_log

TINY = "--n_layer 1 --n_head 2 --n_embed 32 --block_size 16 --batch_size 4 --max_iters 12 --eval_iters 1"
SIZE = "--n_layer 8 --n_head 8 --n_embed 512 --block_size 512 --batch_size 32 --gradient_accumulation_steps 1"
PROFILE = """
import sys, torch, train
out, update = sys.argv[1], train.update
with torch.profiler.profile(schedule=torch.profiler.schedule(wait=6, warmup=1, active=3, repeat=1)) as profile:
    train.update = lambda *batch: (update(*batch), profile.step())[0]
    train.main(sys.argv[2:])
profile.export_chrome_trace(f"{out}/trace.json.gz")
print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=30))
"""


def versus_nanogpt(args: argparse.Namespace, part: str, runs: int) -> None:
    if not (args.nanogpt and args.shakespeare):
        raise SystemExit(f"{part} needs --nanogpt CHECKOUT and --shakespeare FILE")
    flags = ["--parts", part, "--device", args.device, "--runs", runs, *["--rehearsal"] * args.rehearsal]
    print(python("-m", "benchmarks.versus_nanogpt", args.nanogpt.resolve(), args.shakespeare.resolve(), *flags).output)


def training(args: argparse.Namespace, folder: Path, name: str, flags: str) -> tuple[float, float]:
    """Trains on the corpus, and reports the whole process, the time outside the loop, and the loss."""
    if not (folder / "data").exists():
        ours("prepare", args.corpus, "--out", folder / "data")
    line = [*f"{flags} {TINY * args.rehearsal}".split(), "--data", folder / "data", "--out_dir", folder / name]
    process = python(
        "train.py", *line, "--device", args.device, env={"TORCHINDUCTOR_CACHE_DIR": str(folder / f"{name}.cache")}
    )
    rows = read_log(folder / name / "training_log.csv")
    loss = evaluated("--model", folder / name, "--data", folder / "data")["loss"]
    print(
        f"  {name}: loss {loss:.4f} after {rows[-1]['step']} steps, {process.seconds:.1f} s, "
        f"of which {process.seconds - rows[-1]['seconds']:.1f} starting and compiling; "
        f"{rows[-1]['tok_per_sec']:,.0f} tokens/s; "
        f"peak {rows[-1].get('peak_memory_gb', 0):.2f} GB"
    )
    return loss, process.seconds


def run_part(part: str, args: argparse.Namespace, folder: Path) -> None:
    if part in ("throughput", "time-to-loss"):
        versus_nanogpt(args, part, args.runs)
    elif part == "decoding":
        print(python("-m", "benchmarks.decoding", "--device", args.device, *["--rehearsal"] * args.rehearsal).output)
    elif part == "default":
        heading("The default run by each fast path, and the profile of an eager step")
        training(args, folder, "default", "--preset none")
        training(args, folder, "without-graphs", "--preset none --cuda_graphs False")
        training(args, folder, "compiled", "--preset none --compile")
        flags = (
            f"--preset none --max_iters 12 --cuda_graphs False {TINY * args.rehearsal} --device {args.device}".split()
        )
        profile = python(
            "-c", PROFILE, args.out.resolve(), *flags, "--data", folder / "data", "--out_dir", folder / "p"
        )
        (args.out / "profile.txt").write_text(profile.output, encoding="utf-8")
    else:
        heading("The defaults against the gpt2 preset at its best of three rates, at equal size")
        steps = 800
        target, seconds = min(
            training(args, folder, f"gpt2-{rate}", f"--preset gpt2 {SIZE} --max_iters {steps} --learning_rate {rate}")
            for rate in (6e-4, 1.5e-3, 4e-3)
        )
        for share in (6, 4, 3, 2):
            loss, took = training(
                args, folder, f"default-{steps // share}", f"--preset none --max_iters {steps // share}"
            )
            if loss <= target:
                print(f"  matched in {took / seconds:.2f} of the time")
                return
        print("  not matched in half of the steps")


def main() -> None:
    parts = ["default", "throughput", "decoding", "time-to-loss", "recipe"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--nanogpt", type=Path, help="its checkout")
    parser.add_argument("--shakespeare", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--corpus", default="stdlib", help="a source for prepare.py")
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    parser.add_argument("--runs", type=int, default=3, help="turns beside nanoGPT")
    parser.add_argument("--rehearsal", action="store_true", help="a tiny size on the CPU, to see that everything runs")
    args = parser.parse_args()
    args.device = "cpu" if args.rehearsal else "cuda"
    args.out.mkdir(parents=True, exist_ok=True)
    name = python(
        "-c", f"from gptkiln.device import runtime as r; print(r.device_name(r.pick_device({args.device!r})))"
    ).output
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            report = io.StringIO()
            try:
                with contextlib.redirect_stdout(report):
                    run_part(part, args, Path(folder))
            finally:  # what was measured before a failure is worth having
                (args.out / f"{part}.txt").write_text(name + report.getvalue(), encoding="utf-8")
                print(report.getvalue(), flush=True)


if __name__ == "__main__":
    main()
