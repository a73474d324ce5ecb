"""What a run shows in the terminal: its progress, each evaluation, and its last lines."""

import shlex
import sys
import textwrap
import time
from pathlib import Path

from tqdm import tqdm

from config import TrainingConfig
from gptkiln.common.messages import program, say
from gptkiln.training import verdict
from gptkiln.training.clock import Clock
from gptkiln.training.state import State
from gptkiln.training.trackers import Row

QUIET_SECONDS = 5  # the longest that slow steps go on without a line
SHOWN_CHARACTERS = 400  # of the last sample


class Display:
    """Only rank 0 has one."""

    def __init__(self, state: State, clock: Clock) -> None:
        self.state, self.clock, self.last_line = state, clock, time.perf_counter()
        self.bar: tqdm | None = None

    def open_bar(self) -> None:
        if sys.stderr.isatty():
            steps, layout = (self.state.last_step, self.state.progress.step), "{n_fmt}/{total_fmt} {bar} {desc}"
            self.bar = tqdm(total=steps[0], initial=steps[1], bar_format=layout, dynamic_ncols=True)

    def close(self) -> None:
        if self.bar:
            self.bar.close()

    def after_step(self, seconds: float) -> None:
        if time.perf_counter() - self.last_line > QUIET_SECONDS:
            self.progress([], seconds)

    def logged(self, row: Row) -> None:
        figures = [
            f"reward {row['reward']:.4f}" if "reward" in row else f"loss {row['loss']:.4f}",
            f"lr {row['lr']:.2e}",
            f"{row['tok_per_sec']:,.0f} tokens/s",
        ]
        figures += [f"MFU {row['mfu']:.0%}"] if "mfu" in row else []
        self.progress(figures, row["tokens"] / row["step"] / row["tok_per_sec"])
        self.validation(row)

    def progress(self, figures: list[str], step_seconds: float) -> None:
        step, last_step = self.state.progress.step, self.state.last_step
        left = self.clock.seconds_to_finish(step, last_step, step_seconds)
        text, self.last_line = ", ".join([*figures, f"{tqdm.format_interval(left)} left"]), time.perf_counter()
        if self.bar:
            self.bar.total, self.bar.n = last_step, step
            self.bar.set_description_str(text)
        else:
            say(f"step {step}/{last_step}: {text}")

    def validation(self, row: Row) -> None:
        if "val_loss" in row:
            more = f", {row['bits_per_byte']:.4f} bits per byte" if "bits_per_byte" in row else ""
            more += f", {row['recalled']:.0%} recalled" if "recalled" in row else ""
            more += f", {row['val_exact']:.1%} exact, {row['val_contains']:.1%} contains" if "val_exact" in row else ""
            say(f"step {row['step']}: val {verdict.measure(self.state, row['val_loss'])}{more}")
            self.last_line = time.perf_counter()

    def last_lines(self, sample: str | None) -> None:
        if sample and sample.strip():
            end = sample.strip()[-SHOWN_CHARACTERS:]
            harmless = "".join(x if x.isprintable() or x in "\n\t" else "\N{REPLACEMENT CHARACTER}" for x in end)
            say(f"at the last step it wrote:\n{textwrap.indent(harmless, '  | ', lambda line: True)}")
        words, folder = program("sample"), self.state.cfg.out_dir
        words += [] if Path(folder) == Path(TrainingConfig.out_dir) else ["--model", folder]
        words += (
            ["--chat", "--interactive"]
            if self.state.data.chat_datasets and self.state.data.tokenizer.chat_template
            else []
        )
        say(f"done in {tqdm.format_interval(time.perf_counter() - self.clock.started)}. Next: {shlex.join(words)}")
