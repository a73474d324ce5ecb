"""The bookkeeping around the training loop: logging, evaluating and saving.

Files are written in an order that leaves the run resumable whenever the process is killed. latest.pt is the checkpoint
to resume from, and ckpt.pt is the model with the best validation loss. A "branch" is a run that resumes from a
checkpoint but does not simply continue it: it has another folder, other data or another context length.
"""

import contextlib
import math
import os
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common import project, storage
from gptkiln.common.messages import DIVERGED, program, say, say_if_slow, shell_join
from gptkiln.device import meta_model, runtime
from gptkiln.planning import estimate, planner, report, rules
from gptkiln.planning.resumed import Progress, run_of
from gptkiln.training import logged, metrics, run_folder, trackers, verdict
from gptkiln.training.clock import Clock
from gptkiln.training.display import Display
from gptkiln.training.saving import Saver
from gptkiln.training.signals import Interrupted
from gptkiln.training.state import State, StepFailed
from gptkiln.training.trackers import LogRow
from gptkiln.weights import checkpoint, lora


class Run:
    """Logs, evaluates and saves for train.py's loop. Every rank computes the metrics, and only rank 0 writes files."""

    def __init__(self, state: State, started: float) -> None:
        resumed = state.plan.resumed
        self.state = state
        self.folder = Path(state.cfg.out_dir)
        self.writes = state.ranks.rank == 0
        self.resumes_in_same_folder = bool(resumed and resumed.continues_in(self.folder))  # and so is not a branch
        # The subfolder in which the run keeps a copy of the scripts.
        self.code_folder = project.code_folder(self.folder) if self.resumes_in_same_folder else Path("code")

        save_bytes = estimate.state_bytes(state.model, state.cfg, on_disk=True)
        self.clock = Clock(state.cfg, started, save_bytes, state.seconds_left, state.step_seconds)
        self.saver = Saver(state, self.folder, self.code_folder)
        self.display = Display(state, self.clock) if self.writes else None
        self.trackers: list[trackers.Guarded] = []
        self.has_opened_logs = False
        self.was_interrupted = False

        self.first_step = state.progress.step
        self.saved_step = self.first_step if self.resumes_in_same_folder else 0
        self.finished_step = self.first_step  # the last step whose update is complete
        self.finished_tokens = state.progress.tokens  # the tokens trained on up to that step
        self.logged_tokens = state.progress.tokens  # the tokens trained on up to the latest row of the log
        self.trainable_at_start = {p for p in state.model.parameters() if p.requires_grad}
        self.sample: str | None = None  # the text that the model generated at the latest evaluation
        self.best_bits_per_byte = None
        self.history: list[LogRow] = []  # the log's evaluations, and the training losses between them

        if resumed:
            rows = trackers.read_log(run_of(resumed.path) / "training_log.csv", from_step=0)
            self.history = [row for row in rows if row["step"] <= self.first_step]
        if resumed and self.resumes_in_same_folder:
            self.best_bits_per_byte = resumed.training.get("best_bits_per_byte")
            if self.history and state.objective.is_done(self.history[-1]):
                state.progress.last_step = self.first_step
        else:  # a branch from another run's checkpoint is a new run, with no best model yet
            state.progress = replace(state.progress, best_step=0, best_val_loss=None, run_id=Progress().run_id)

    # Starting and ending

    def __enter__(self) -> "Run":
        state = self.state
        if not self.writes:
            return self
        self.finish_interrupted_save()
        if self.first_step >= state.last_step:
            say(f"this run finished at step {self.first_step:,}; {rules.HOW_TO_CONTINUE}")
            return self
        say(planner.headline(replace(state.plan, cfg=state.cfg), state.model))
        say(report.learning_rates(state.model, state.optimizer, state.cfg))
        say(f"{f'resuming after step {self.first_step:,}' if state.plan.resumed else 'training'} on {state.runtime}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.display:
            self.display.close()
        try:
            if isinstance(error, StepFailed) and self.has_progress:
                self.save_finished_step()
                saved = f"The run is saved at step {self.saved_step:,}. Fix the error, and run: {self.resume_command()}"
                error.args = (f"{error}\n{saved}",)
            self.saver.wait()
        finally:
            self.call_trackers("close")

    @property
    def has_progress(self) -> bool:
        """Whether this process has completed at least one step."""
        return self.finished_step > self.first_step

    @contextlib.contextmanager
    def saving_if_interrupted(self) -> Any:
        """If a signal interrupts a step in this block, saves the last completed step and swallows the exception."""
        try:
            yield
        except Interrupted:
            self.was_interrupted = True
            if self.has_progress:
                self.save_finished_step()

    def save_finished_step(self) -> None:
        """Saves the run as it was after its last update."""
        progress = self.state.progress
        if progress.step > self.finished_step:  # the loop counted a step whose batch then failed; undo that
            progress.step = self.finished_step
            progress.sequences -= self.state.cfg.global_batch
            progress.tokens = self.finished_tokens
        self.save()
        self.saver.wait()
        self.state.ranks.barrier()

    def finish_interrupted_save(self) -> None:
        """Deletes half-written files, and completes any save during which the previous process was killed."""
        for pattern in (f"*{storage.PARTIAL}", f"checkpoints/*{storage.PARTIAL}"):
            for path in self.folder.glob(pattern):
                path.unlink()
        resumed = self.state.plan.resumed
        if resumed and self.resumes_in_same_folder:
            if resumed.path.stat().st_mtime_ns != resumed.modified:
                raise UserError(f"another process saved to {self.folder} while this one started; run the command again")
            self.saver.finish_interrupted_save()

    def open_logs(self) -> None:
        """Prepares the run's folder, and opens the trackers.

        It is called only after the first step, so that a run that fails to start leaves any earlier run's files
        untouched.
        """
        self.has_opened_logs = True
        if not self.writes:
            return
        state = self.state
        if not self.resumes_in_same_folder:
            run_folder.move_aside(self.folder)
        (self.folder / "result.json").unlink(missing_ok=True)
        for path in self.folder.glob("samples/*"):
            if path.stem.isdigit() and int(path.stem) > self.first_step:
                path.unlink()

        settings = run_folder.write_config(state, self.folder)
        if not (self.folder / self.code_folder).exists():
            with storage.writing(self.folder / self.code_folder):
                project.write_copy(self.folder / self.code_folder)
        state.objective.write_files(self.folder)
        self.trackers = trackers.open_trackers(
            state.cfg, settings, state.progress.run_id, self.first_step, self.history
        )
        if self.display:
            self.display.open_bar()

    def evaluate_start(self) -> None:
        """Runs the evaluation that later validation losses are compared with.

        A new run evaluates its initial model. A resumed run evaluates its best model again if the settings of the
        evaluation have changed.
        """
        state = self.state
        resumed = state.plan.resumed
        if not resumed:
            with self.clock.paused(self.clock.evaluation_times), self.announce_if_slow("evaluating"):
                self.history = [{"step": 0, "tokens": 0, "seconds": 0.0} | trackers.numbers(metrics.validation(state))]
            state.initial_val_loss = self.history[0]["val_loss"]
            if self.display:
                self.display.validation(self.history[0], list(self.history[0]))
        elif resumed.settings["eval_sequences"] != state.cfg.eval_sequences or state.objective.scores_changed(resumed):
            state.initial_val_loss = None
            if state.progress.best_val_loss is not None:
                self.evaluate_best_again()
        if self.has_missed_evaluation():
            self.run_missed_evaluation()
        logged.stack[-1].take_means(state.ranks)  # discards what was logged during the checks before training
        self.clock.start()

    def has_missed_evaluation(self) -> bool:
        """Whether the resumed step was due an evaluation, but was saved without one after a failure or an interrupt."""
        if not (self.resumes_in_same_folder and self.history):
            return False
        resumed = self.state.plan.resumed
        interval = resumed.settings["eval_interval"] if resumed else self.state.cfg.eval_interval
        was_due = self.first_step % interval == 0 or self.first_step == self.state.last_step
        return was_due and self.history[-1]["step"] == self.first_step and "val_loss" not in self.history[-1]

    def run_missed_evaluation(self) -> None:
        """Evaluates the resumed step, adds the results to that step's row of the log, and saves."""
        progress = self.state.progress
        eval_metrics = metrics.compute_eval_metrics(self.state)
        row = self.history.pop() | eval_metrics
        if self.state.objective.is_done(eval_metrics):
            progress.last_step = progress.step
        self.open_logs()
        self.write_row(row, list(eval_metrics))
        if self.state.objective.is_better(row["val_loss"], progress.best_val_loss):
            progress.best_val_loss = row["val_loss"]
            progress.best_step = progress.step
        self.save()

    def evaluate_best_again(self) -> None:
        """Evaluates ckpt.pt with the current settings, since its old loss cannot be compared with new losses."""
        state = self.state
        path = self.folder / "ckpt.pt"
        state.ranks.barrier()  # rank 0 may still be rewriting ckpt.pt, to finish an interrupted save
        if not path.exists():
            state.progress.best_val_loss = None
            state.progress.best_step = 0
            return
        model_tensors = (
            lora.trained_tensors(state.model) if state.plan.adapter else meta_model.stored_tensors(state.model)
        )
        current_weights = {name: tensor.to("cpu", copy=True) for name, tensor in model_tensors.items()}
        best_weights = checkpoint.read(path)["model"]
        checkpoint.check_tensors(best_weights, model_tensors, path)
        state.model.load_state_dict(best_weights, strict=False)
        row = metrics.validation(state)
        state.model.load_state_dict(current_weights, strict=False)
        # No loss compares as lower than NaN, so a NaN must not be kept as the best loss.
        state.progress.best_val_loss = None if math.isnan(row["val_loss"]) else row["val_loss"]
        self.best_bits_per_byte = row.get("bits_per_byte")
        if self.writes:
            say(f"with the new settings, the best model so far has val {state.objective.describe(row['val_loss'])}")

    # In the loop

    def count_step(self) -> None:
        """Notes that an update is done, and how long it took."""
        progress = self.state.progress
        progress.seconds += self.clock.tick(is_first=not self.has_progress)
        self.finished_step = progress.step
        self.finished_tokens = progress.tokens
        logged.stack[-1].end_step()
        if not self.has_opened_logs:
            with self.clock.paused():
                self.open_logs()
        if self.display:
            self.display.after_step(self.clock.last_step_seconds)

    def keep_to_time_budget(self) -> None:
        """Under --train_minutes, adjusts the run's last step to the measured speed, so that the run ends on time."""
        state = self.state
        if state.progress.step >= state.last_step:
            return
        remaining_steps = self.clock.steps_left(state.device, state.ranks)
        if remaining_steps:
            last_step = state.progress.step + remaining_steps
            state.progress.last_step = min(last_step, state.objective.last_possible_step or last_step)

    def training_metrics(self) -> tuple[LogRow, list[str]]:
        """Returns the latest step's row of the log, and the names that were passed to `log`. Syncs with the device."""
        state = self.state
        skipped = int(state.consecutive_skipped)
        if skipped >= min(state.cfg.max_skipped, state.last_step):
            raise self.diverged(f"the last {skipped} gradients were not finite")
        tokens_per_second = (state.progress.tokens - self.logged_tokens) / self.clock.lap()
        self.logged_tokens = state.progress.tokens
        user_metrics = logged.stack[-1].take_means(state.ranks)
        row = {"step": state.progress.step} | metrics.compute_step_metrics(state, tokens_per_second)
        for name in user_metrics:
            if name in row or name == "val_loss":
                raise UserError(f"log({name!r}, ...) would replace a column of the run's own; choose another name")
        return row | user_metrics, list(user_metrics)

    def write_log(self) -> None:
        """Writes a row to the log, with whatever `log` was given in the last step."""
        self.write_row(*self.training_metrics())

    def evaluate(self) -> float:
        """Writes a row to the log, with an evaluation and perhaps a sample. Returns the validation loss."""
        state = self.state
        row, shown_columns = self.training_metrics()
        with self.clock.paused(self.clock.evaluation_times), self.announce_if_slow("evaluating"):
            try:
                eval_metrics = trackers.numbers(metrics.compute_eval_metrics(state))
            except (StepFailed, Interrupted):
                self.write_row(row, shown_columns)  # a resumed run adds the evaluation
                raise
            if not math.isfinite(eval_metrics["val_loss"]) and not state.objective.generates_batches:
                raise self.diverged("the validation loss is not finite")
            if state.objective.is_done(eval_metrics):
                state.progress.last_step = state.progress.step
            self.write_sample()
            self.write_row(row | eval_metrics, [*shown_columns, *eval_metrics])
        return eval_metrics["val_loss"]

    def write_sample(self) -> None:
        """Generates a text sample if one is due, and sends it to the trackers."""
        state = self.state
        is_due = state.cfg.sample_tokens is not None or self.clock.sample_is_due()
        self.sample = None
        if self.writes and state.cfg.sample_tokens != 0 and (is_due or state.progress.step == state.last_step):
            self.sample = state.objective.sample()
            self.call_trackers("text", state.progress.step, self.sample)

    def write_row(self, row: LogRow, shown_columns: list[str]) -> None:
        """Sends a row to the trackers and the terminal. The terminal shows its usual columns and `shown_columns`."""
        row = trackers.numbers(row)
        self.history.append(row if "val_loss" in row else {name: row[name] for name in ("step", "loss") if name in row})
        if self.display:
            self.call_trackers("log", row)
            self.display.logged(row, shown_columns)

    def call_trackers(self, method: str, *arguments: Any) -> None:
        for tracker in self.trackers:
            tracker.send(method, *arguments)

    def must_stop_or_save(self) -> list[bool]:
        """Returns whether a signal or --max_minutes ends the run, and whether a save is due. All ranks agree."""
        self.saver.check()
        must_stop = self.state.signals.received or self.clock.is_out_of_time()
        # The checkpoint that a branch started from may just have been moved into previous/. So a branch saves at once,
        # to give a restarted job a latest.pt to resume from.
        is_unsaved_branch = bool(self.state.plan.resumed) and not self.saved_step
        return self.state.ranks.any(must_stop, self.clock.save_is_due() or is_unsaved_branch)

    def save(self) -> None:
        """Saves latest.pt, after the logs are flushed, and ckpt.pt too if this step is the best."""
        state = self.state
        latest = self.history[-1] if self.history else {}
        is_evaluated = latest.get("step") == state.progress.step and "val_loss" in latest
        runtime.synchronize(state.device)
        self.check_no_unfreezing_under_ddp()
        with self.clock.paused(self.clock.save_times), self.announce_if_slow("saving"):
            if not (math.isfinite(latest["param_norm"]) if is_evaluated else metrics.is_model_finite(state)):
                raise self.diverged("the weights no longer give a finite loss")
            if state.progress.best_step == state.progress.step:
                self.best_bits_per_byte = latest.get("bits_per_byte")
            if self.writes:
                self.call_trackers("flush")
                seconds_left = self.clock.seconds_left()
                self.saver.save({"best_bits_per_byte": self.best_bits_per_byte, "seconds_left": seconds_left})
                if seconds_left is not None:  # under --train_minutes, max_iters changes as the run goes on
                    run_folder.write_config(state, self.folder)
        self.saved_step = state.progress.step
        self.clock.last_save = time.perf_counter()

    def check_no_unfreezing_under_ddp(self) -> None:
        """Refuses a parameter that was unfrozen during a run on several ranks, since the ranks' weights would diverge.

        DDP averages only the gradients of the parameters that were trainable when DDP was set up.
        """
        for name, p in self.state.model.named_parameters():
            if self.state.ranks.size > 1 and p.requires_grad and p not in self.trainable_at_start:
                raise UserError(
                    f"{name} was thawed during the run, and DDP does not average its gradient between the ranks.\n"
                    "Leave requires_grad on, and set the parameter's .grad to None for as long as it is to be frozen."
                )

    def write_checkpoint(self, name: str) -> None:
        """Saves the current model in the run's folder. An edit of train.py may use this to keep averaged weights."""
        checkpoint.write(self.folder / name, self.saver.model_content())

    def announce_if_slow(self, what: str) -> contextlib.AbstractContextManager:
        """On rank 0, prints `what` if the block takes more than a few seconds."""
        return say_if_slow(what) if self.writes else contextlib.nullcontext()

    # The result

    def result(self, status: Any, warnings: list[str]) -> verdict.Result:
        """Returns the run's result. If the run has ended, also writes result.json, which sweep.py looks for."""
        self.saver.wait()
        state = self.state
        result = verdict.Result(
            status=status,
            out_dir=str(self.folder),
            step=state.progress.step,
            seconds=round(state.progress.seconds, 2),
            best_step=state.progress.best_step,
            best_val_loss=state.progress.best_val_loss,
            bits_per_byte=self.best_bits_per_byte,
            warnings=warnings,
            parameters=state.model.parameter_count(),
            tokens=state.progress.tokens,
            flops=float(state.progress.tokens * state.flops_per_token),
            scores=verdict.best_scores(state, self.history),
        )
        if self.writes and status != "stopped":
            storage.write_json(self.folder / "result.json", asdict(result))
        return result

    def diverged(self, why: str) -> UserError:
        """Records in result.json that the run diverged, and returns the error for the caller to raise."""
        last = f"{self.folder / 'latest.pt'}, of step {self.saved_step}" if self.saved_step else "none"
        text = f"training diverged at step {self.state.progress.step}: {why}."
        self.result("diverged", [text])
        return UserError(f"{text}\nThe last good checkpoint is {last}. Try a lower --learning_rate.", DIVERGED)

    def conclude(self) -> verdict.Result:
        """Prints the best loss and any warnings, and returns the result. Raises an error if the loss has blown up."""
        state = self.state
        if self.display:
            self.display.close()
        is_stopped = self.was_interrupted or state.progress.step < state.last_step
        is_evaluated = not is_stopped and bool(self.history) and "val_loss" in self.history[-1]
        collapse = verdict.collapse(state, self.history) if is_evaluated else None
        if collapse:
            result = self.result("diverged", [f"training collapsed: {collapse}."])
        elif is_stopped:
            result = self.result("stopped", [])
        else:
            result = self.result("finished", verdict.find_warnings(state, self.history) if is_evaluated else [])
        state.ranks.barrier()  # torchrun ends every rank when one exits, so none may leave before all is written

        if collapse:
            raise UserError(f"{result.warnings[0]}\nTry a lower --learning_rate or a longer --warmup_iters.", DIVERGED)
        if self.display and is_stopped and not self.saved_step:
            say("stopped before the first step was done")
        elif self.display and is_stopped:
            say(f"stopped and saved at step {self.saved_step:,}. To continue:\n{self.resume_command()}")
        elif self.display and result.best_val_loss is not None:
            self.display.final_report(result, verdict.summary(state, self.history) if is_evaluated else [], self.sample)
        elif self.display:
            for warning in result.warnings:
                say(f"warning: {warning}")
        return result

    def resume_command(self) -> str:
        """Returns the shell command that resumes this run."""
        argv = program("train")
        if self.state.ranks.size > 1:
            script = ["-m", "gptkiln.launch", "train"] if argv[0] == "gptkiln" else ["train.py"]
            argv = ["torchrun", f"--nproc_per_node={os.environ.get('LOCAL_WORLD_SIZE', 1)}", *script]
        return shell_join([*argv, "--out_dir", str(self.folder), "--resume", *self.state.resume_flags()])
