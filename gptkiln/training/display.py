"""What a run shows in the terminal: its progress, each evaluation, and its last lines."""

import sys
import textwrap
import time
from pathlib import Path

from tqdm import tqdm

from config import TrainingConfig
from gptkiln.common.messages import program, say, shell_join
from gptkiln.device import memory
from gptkiln.planning import request
from gptkiln.training.clock import Clock
from gptkiln.training.state import State
from gptkiln.training.trackers import Row
from gptkiln.training.verdict import Result

QUIET_SECONDS = 5  # the longest that slow steps go on without a line
SHOWN_CHARACTERS = 400  # of the last sample
NOT_LISTED = ("step", "tokens", "seconds", "loss", "norm", "val_loss", "bits_per_byte")  # or shown in their own way


def listed(row: Row, names: list[str]) -> list[str]:
    return [f"{name} {row[name]:.4g}" for name in names if name not in NOT_LISTED and not name.startswith("sharpness_")]


class Display:
    """Only rank 0 has one."""

    def __init__(self, state: State, clock: Clock) -> None:
        self.state = state
        self.clock = clock
        self.last_line = time.perf_counter()
        self.bar: tqdm | None = None

    def open_bar(self) -> None:
        if sys.stderr.isatty():
            layout = "{n_fmt}/{total_fmt} {bar} {desc}"
            self.bar = tqdm(
                total=self.state.last_step, initial=self.state.progress.step, bar_format=layout, dynamic_ncols=True
            )

    def close(self) -> None:
        if self.bar:
            self.bar.close()

    def after_step(self, seconds: float) -> None:
        if time.perf_counter() - self.last_line > QUIET_SECONDS:
            self.progress([], seconds)

    def logged(self, row: Row, shown: list[str]) -> None:
        """Shows a row of the log. Of `shown`, the columns that an evaluation added come from `val_loss` on."""
        first_evaluated = shown.index("val_loss") if "val_loss" in shown else len(shown)
        figures = listed(row, shown[:first_evaluated])
        if "loss" in row and not self.state.objective.generates_batches:  # a policy gradient's loss is always about 0
            figures.insert(0, f"loss {row['loss']:.4f}")
        if self.state.cfg.learning_rate:
            figures.append(f"lr {row['lr'] / self.state.cfg.learning_rate:.0%} of peak")
        figures.append(f"{row['tok_per_sec']:,.0f} tokens/s")
        if "mfu" in row:
            figures.append(f"MFU {row['mfu']:.0%}")
        self.progress(figures, row["tokens"] / row["step"] / (row["tok_per_sec"] or 1))
        if "val_loss" in row:
            self.validation(row, shown[first_evaluated:])

    def progress(self, figures: list[str], step_seconds: float) -> None:
        step = self.state.progress.step
        last_step = self.state.last_step
        left = self.clock.seconds_to_finish(step, last_step, step_seconds)
        text = ", ".join([*figures, f"{tqdm.format_interval(left)} left"])
        self.last_line = time.perf_counter()
        if self.bar:
            self.bar.total = last_step
            self.bar.n = step
            self.bar.set_description_str(text)
        else:
            say(f"step {step}/{last_step}: {text}")

    def validation(self, row: Row, shown: list[str]) -> None:
        figures = [f"val {self.state.objective.describe(row['val_loss'])}"]
        if "bits_per_byte" in row:
            figures.append(f"{row['bits_per_byte']:.4f} bits per byte")
        others = [name for name in shown if name not in self.state.objective.scores]  # `describe` has given those
        say(f"step {row['step']}: {', '.join(figures + listed(row, others))}")
        self.last_line = time.perf_counter()

    def last_lines(self, result: Result, summary: list[str], sample: str | None) -> None:
        state = self.state
        best = f"best val {state.objective.describe(result.best_val_loss or 0)} at step {result.best_step:,}"
        peak_bytes = memory.peak_memory(state.device)
        peak = f"; peak memory {peak_bytes / 1e9:.2f} GB" if peak_bytes else ""
        print(f"{best}, in {Path(result.out_dir, 'ckpt.pt')}{peak}", flush=True)
        for line in summary:
            say(line)
        if sample and sample.strip():
            end = sample.strip()[-SHOWN_CHARACTERS:]
            printable = "".join(x if x.isprintable() or x in "\n\t" else "\N{REPLACEMENT CHARACTER}" for x in end)
            say(f"at the last step it wrote:\n{textwrap.indent(printable, '  | ', lambda line: True)}")
        say(f"done in {tqdm.format_interval(time.perf_counter() - self.clock.started)}. Next: {self.sample_command()}")
        for warning in result.warnings:
            say(f"warning: {warning}")
        if self.is_default_cpu_run():
            say("a run this short ends with a lower loss if you add --head_start, or --preset speedrun")

    def sample_command(self) -> str:
        state = self.state
        words = program("sample")
        if Path(state.cfg.out_dir) != Path(TrainingConfig.out_dir):
            words += ["--model", state.cfg.out_dir]
        if state.data.chat_datasets and state.data.tokenizer.chat_template:
            words += ["--chat", "--interactive"]
        return shell_join(words)

    def is_default_cpu_run(self) -> bool:
        """Whether this is a run with no settings but its paths, on a machine with no GPU, that saw its text once."""
        plan = self.state.plan
        if plan.start or plan.asked.keys() - {"data", "out_dir", "device"} or plan.cfg.head_start:
            return False
        sees_text_once = self.state.progress.sequences <= len(self.state.rows("train"))
        return sees_text_once and plan.table["n_embed"].reason == request.CPU_VALUES
