"""What a run shows in the terminal: its progress, each evaluation, and its final report."""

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
from gptkiln.training.trackers import LogRow
from gptkiln.training.verdict import Result

QUIET_SECONDS = 5  # if nothing has been shown for this long, the progress is shown after the next step
SHOWN_CHARACTERS = 400  # how much of the last generated text sample the final report shows
# Log columns that the terminal either omits or shows in a format of their own.
NOT_SHOWN_AS_NAME_AND_VALUE = ("step", "tokens", "seconds", "loss", "norm", "val_loss", "bits_per_byte")


def format_metrics(row: LogRow, names: list[str]) -> list[str]:
    """Returns "name value" for each of these columns of a log row, apart from the omitted or specially shown ones."""
    return [
        f"{name} {row[name]:.4g}"
        for name in names
        if name not in NOT_SHOWN_AS_NAME_AND_VALUE and not name.startswith("sharpness_")
    ]


class Display:
    """Prints a run's progress, as a progress bar in a terminal or else as plain lines. Only rank 0 has a Display."""

    def __init__(self, state: State, clock: Clock) -> None:
        self.state = state
        self.clock = clock
        self.last_output_time = time.perf_counter()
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
        if time.perf_counter() - self.last_output_time > QUIET_SECONDS:
            self.progress([], seconds)

    def logged(self, row: LogRow, columns: list[str]) -> None:
        """Shows a row of the log. `columns` names the training metrics, then `val_loss` and the validation metrics."""
        validation_start = columns.index("val_loss") if "val_loss" in columns else len(columns)
        parts = format_metrics(row, columns[:validation_start])
        # An objective that generates its own batches is GRPO, whose policy-gradient loss is always about 0.
        if "loss" in row and not self.state.objective.generates_batches:
            parts.insert(0, f"loss {row['loss']:.4f}")
        if self.state.cfg.learning_rate:
            parts.append(f"lr {row['lr'] / self.state.cfg.learning_rate:.0%} of peak")
        parts.append(f"{row['tok_per_sec']:,.0f} tokens/s")
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.0%}")
        self.progress(parts, row["tokens"] / row["step"] / (row["tok_per_sec"] or 1))
        if "val_loss" in row:
            self.validation(row, columns[validation_start:])

    def progress(self, parts: list[str], step_seconds: float) -> None:
        """Shows the step number, these formatted metrics, and the estimated time left."""
        step = self.state.progress.step
        last_step = self.state.last_step
        seconds_left = self.clock.seconds_to_finish(step, last_step, step_seconds)
        text = ", ".join([*parts, f"{tqdm.format_interval(seconds_left)} left"])
        self.last_output_time = time.perf_counter()
        if self.bar:
            self.bar.total = last_step
            self.bar.n = step
            self.bar.set_description_str(text)
        else:
            say(f"step {step}/{last_step}: {text}")

    def validation(self, row: LogRow, columns: list[str]) -> None:
        """Prints one line with an evaluation's results, which are these columns of the log row."""
        parts = [f"val {self.state.objective.describe(row['val_loss'])}"]
        if "bits_per_byte" in row:
            parts.append(f"{row['bits_per_byte']:.4f} bits per byte")
        # The objective's own scores are already in the text from `describe`.
        others = [name for name in columns if name not in self.state.objective.scores]
        say(f"step {row['step']}: {', '.join(parts + format_metrics(row, others))}")
        self.last_output_time = time.perf_counter()

    def final_report(self, result: Result, summary: list[str], sample: str | None) -> None:
        """Prints the best loss, the summary, the end of the last generated sample, the next command, and warnings."""
        state = self.state
        best = f"best val {state.objective.describe(result.best_val_loss or 0)} at step {result.best_step:,}"
        peak_bytes = memory.peak_memory(state.device)
        peak = f"; peak memory {peak_bytes / 1e9:.2f} GB" if peak_bytes else ""
        print(f"{best}, in {Path(result.out_dir, 'ckpt.pt')}{peak}", flush=True)
        for line in summary:
            say(line)
        if sample and sample.strip():
            sample_end = sample.strip()[-SHOWN_CHARACTERS:]
            printable = "".join(
                x if x.isprintable() or x in "\n\t" else "\N{REPLACEMENT CHARACTER}" for x in sample_end
            )
            say(f"a sample from the last step:\n{textwrap.indent(printable, '  | ', lambda line: True)}")
        say(f"done in {tqdm.format_interval(time.perf_counter() - self.clock.started)}. Next: {self.sample_command()}")
        for warning in result.warnings:
            say(f"warning: {warning}")
        if self.is_short_default_cpu_run():
            say("a run this short ends with a lower loss if you add --head_start, or --preset speedrun")

    def sample_command(self) -> str:
        """Returns the shell command that generates text from this run's model."""
        state = self.state
        argv = program("sample")
        if Path(state.cfg.out_dir) != Path(TrainingConfig.out_dir):
            argv += ["--model", state.cfg.out_dir]
        if state.data.chat_datasets and state.data.tokenizer.chat_template:
            argv += ["--chat", "--interactive"]
        return shell_join(argv)

    def is_short_default_cpu_run(self) -> bool:
        """Whether the run trained from scratch with the default settings for a CPU, for at most one epoch."""
        plan = self.state.plan
        starts_from_checkpoint = bool(plan.checkpoint)
        other_user_settings = plan.user_settings.keys() - {"data", "out_dir", "device"}
        if starts_from_checkpoint or other_user_settings or plan.cfg.head_start:
            return False
        is_within_one_epoch = self.state.progress.sequences <= len(self.state.sequences("train"))
        has_cpu_default_size = plan.table["n_embed"].reason == request.CPU_VALUES  # why that setting has its value
        return is_within_one_epoch and has_cpu_default_size
