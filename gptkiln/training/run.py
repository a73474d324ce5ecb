"""The bookkeeping around the training loop: logs, evaluations and saves, in an order that survives any kill."""

import contextlib
import math
import os
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common import project, storage
from gptkiln.common.messages import DIVERGED, program, said_if_slow, say, shell_join
from gptkiln.device import meta_model, runtime
from gptkiln.planning import estimate, planner, report, rules
from gptkiln.planning.resumed import Progress, run_of
from gptkiln.training import logged, metrics, run_folder, trackers, verdict
from gptkiln.training.clock import Clock
from gptkiln.training.display import Display
from gptkiln.training.saving import Saver
from gptkiln.training.signals import Interrupted
from gptkiln.training.state import State, StepFailed
from gptkiln.training.trackers import Row
from gptkiln.weights import checkpoint, lora


class Run:
    """The bookkeeping of one training run. Every rank measures, and only rank 0 writes."""

    def __init__(self, state: State, started: float) -> None:
        resumed = state.plan.resumed
        self.state = state
        self.folder = Path(state.cfg.out_dir)
        self.writes = state.ranks.rank == 0
        self.in_place = bool(resumed and resumed.continues_in(self.folder))  # the same run goes on in the same folder
        self.code_folder = project.code_folder(self.folder) if self.in_place else Path("code")

        save_bytes = estimate.state_bytes(state.model, state.cfg)
        self.clock = Clock(state.cfg, started, save_bytes, state.seconds_left, state.step_seconds)
        self.saver = Saver(state, self.folder, self.code_folder)
        self.display = Display(state, self.clock) if self.writes else None
        self.trackers: list[trackers.Guarded] = []
        self.has_opened_logs = False
        self.was_interrupted = False

        self.first_step = state.progress.step
        self.saved_step = self.first_step if self.in_place else 0
        self.finished_step = self.first_step  # the last whose update is done, and the tokens up to there
        self.finished_tokens = state.progress.tokens
        self.logged_tokens = state.progress.tokens
        self.trained_at_start = {p for p in state.model.parameters() if p.requires_grad}
        self.sample: str | None = None  # the latest that was written
        self.best_bits_per_byte = None
        self.history: list[Row] = []  # the log's evaluations, and the training losses between them

        if resumed:
            rows = trackers.read_log(run_of(resumed.path) / "training_log.csv", from_step=0)
            self.history = [row for row in rows if row["step"] <= self.first_step]
        if resumed and self.in_place:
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
        self.repair()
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
                saved = f"The run is saved at step {self.saved_step:,}. Mend it, and run: {self.resume_command()}"
                error.args = (f"{error}\n{saved}",)
            self.saver.wait()
        finally:
            self.tell_trackers("close")

    @property
    def has_progress(self) -> bool:
        return self.finished_step > self.first_step

    @contextlib.contextmanager
    def saving_if_interrupted(self) -> Any:
        """Ends the block quietly, with the last finished step saved, if a signal cuts a step short."""
        try:
            yield
        except Interrupted:
            self.was_interrupted = True
            if self.has_progress:
                self.save_finished_step()

    def save_finished_step(self) -> None:
        """Saves the run as it was after its last update."""
        progress = self.state.progress
        if progress.step > self.finished_step:  # the loop had counted a step, and then its batch failed
            progress.step = self.finished_step
            progress.sequences -= self.state.cfg.global_batch
            progress.tokens = self.finished_tokens
        self.save()
        self.saver.wait()
        self.state.ranks.barrier()

    def repair(self) -> None:
        """Finishes any save that a kill interrupted."""
        for pattern in (f"*{storage.PARTIAL}", f"checkpoints/*{storage.PARTIAL}"):
            for path in self.folder.glob(pattern):
                path.unlink()
        resumed = self.state.plan.resumed
        if resumed and self.in_place:
            if resumed.path.stat().st_mtime_ns != resumed.modified:
                raise UserError(f"another process saved to {self.folder} while this one started; run the command again")
            self.saver.finish_interrupted_save()

    def open_logs(self) -> None:
        """Called after the first step, so that a run which cannot start leaves the old one in place."""
        self.has_opened_logs = True
        if not self.writes:
            return
        state = self.state
        if not self.in_place:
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
        """Evaluates the model that later losses are compared with: a new run's initial one, or a resumed run's best."""
        state = self.state
        resumed = state.plan.resumed
        if not resumed:
            with self.clock.paused(self.clock.evaluation_times), self.waiting("evaluating"):
                self.history = [{"step": 0, "tokens": 0, "seconds": 0.0} | trackers.numbers(metrics.validation(state))]
            state.initial_val_loss = self.history[0]["val_loss"]
            if self.display:
                self.display.validation(self.history[0], list(self.history[0]))
        elif resumed.settings["eval_sequences"] != state.cfg.eval_sequences or state.objective.scores_changed(resumed):
            state.initial_val_loss = None
            if state.progress.best_val_loss is not None:
                self.evaluate_best_again()
        if self.lacks_evaluation():
            self.make_up_evaluation()
        logged.stack[-1].take_means(state.ranks)  # what the checks before training have logged is dropped
        self.clock.start()

    def lacks_evaluation(self) -> bool:
        """Whether the run was saved because the evaluation of this step failed or was interrupted."""
        if not (self.in_place and self.history):
            return False
        resumed = self.state.plan.resumed
        interval = resumed.settings["eval_interval"] if resumed else self.state.cfg.eval_interval
        was_due = self.first_step % interval == 0 or self.first_step == self.state.last_step
        return was_due and self.history[-1]["step"] == self.first_step and "val_loss" not in self.history[-1]

    def make_up_evaluation(self) -> None:
        progress = self.state.progress
        evaluated = metrics.at_evaluation(self.state)
        row = self.history.pop() | evaluated
        if self.state.objective.is_done(evaluated):
            progress.last_step = progress.step
        self.open_logs()
        self.write_row(row, list(evaluated))
        if self.state.objective.is_better(row["val_loss"], progress.best_val_loss):
            progress.best_val_loss = row["val_loss"]
            progress.best_step = progress.step
        self.save()

    def evaluate_best_again(self) -> None:
        """After a change of the settings, the best checkpoint's old loss can no longer be compared with new ones."""
        state = self.state
        path = self.folder / "ckpt.pt"
        state.ranks.barrier()  # rank 0 may be writing it again
        if not path.exists():
            state.progress.best_val_loss = None
            state.progress.best_step = 0
            return
        live = lora.trained_tensors(state.model) if state.plan.adapter else meta_model.stored_tensors(state.model)
        latest = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}
        best = checkpoint.read(path)["model"]
        checkpoint.check_tensors(best, live, path)
        state.model.load_state_dict(best, strict=False)
        row = metrics.validation(state)
        state.model.load_state_dict(latest, strict=False)
        state.progress.best_val_loss = None if math.isnan(row["val_loss"]) else row["val_loss"]  # nothing beats a NaN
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
        """Under --train_minutes, moves the last step to follow the machine's speed."""
        state = self.state
        if state.progress.step >= state.last_step:
            return
        more = self.clock.steps_left(state.device, state.ranks)
        if more:
            last_step = state.progress.step + more
            state.progress.last_step = min(last_step, state.objective.last_possible_step or last_step)

    def measure(self) -> tuple[Row, list[str]]:
        """Returns the log's row for the last step, and the names that `log` gave. This syncs with the device."""
        state = self.state
        skipped = int(state.skipped)
        if skipped >= min(state.cfg.max_skipped, state.last_step):
            raise self.diverged(f"the last {skipped} gradients were not finite")
        tokens_per_second = (state.progress.tokens - self.logged_tokens) / self.clock.lap()
        self.logged_tokens = state.progress.tokens
        given = logged.stack[-1].take_means(state.ranks)
        row = {"step": state.progress.step} | metrics.at_log(state, tokens_per_second)
        for name in given:
            if name in row or name == "val_loss":
                raise UserError(f"log({name!r}, ...) would replace a column of the run's own; choose another name")
        return row | given, list(given)

    def write_log(self) -> None:
        """Writes a row to the log, with whatever `log` was given in the last step."""
        self.write_row(*self.measure())

    def evaluate(self) -> float:
        """Writes a row to the log, with an evaluation and perhaps a sample. Returns the validation loss."""
        state = self.state
        row, shown = self.measure()
        with self.clock.paused(self.clock.evaluation_times), self.waiting("evaluating"):
            try:
                evaluated = trackers.numbers(metrics.at_evaluation(state))
            except (StepFailed, Interrupted):
                self.write_row(row, shown)  # a resumed run adds the evaluation
                raise
            if not math.isfinite(evaluated["val_loss"]) and not state.objective.generates_batches:
                raise self.diverged("the validation loss is not finite")
            if state.objective.is_done(evaluated):
                state.progress.last_step = state.progress.step
            self.write_sample()
            self.write_row(row | evaluated, [*shown, *evaluated])
        return evaluated["val_loss"]

    def write_sample(self) -> None:
        state = self.state
        is_due = state.cfg.sample_tokens is not None or self.clock.sample_is_due()
        self.sample = None
        if self.writes and state.cfg.sample_tokens != 0 and (is_due or state.progress.step == state.last_step):
            self.sample = state.objective.sample()
            self.tell_trackers("text", state.progress.step, self.sample)

    def write_row(self, row: Row, shown: list[str]) -> None:
        """`shown` has the columns that the terminal may show, besides those that it always does."""
        row = trackers.numbers(row)
        self.history.append(row if "val_loss" in row else {name: row[name] for name in ("step", "loss") if name in row})
        if self.display:
            self.tell_trackers("log", row)
            self.display.logged(row, shown)

    def tell_trackers(self, method: str, *arguments: Any) -> None:
        for tracker in self.trackers:
            tracker.send(method, *arguments)

    def must_stop_or_save(self) -> list[bool]:
        """Returns whether a signal or --max_minutes ends the run, and whether a save is due. All ranks agree."""
        self.saver.check()
        must_stop = self.state.signals.received or self.clock.is_out_of_time()
        # A branch's checkpoint may have been moved aside, so it is saved at once, for a restart to find.
        is_unsaved_branch = bool(self.state.plan.resumed) and not self.saved_step
        return self.state.ranks.any(must_stop, self.clock.save_is_due() or is_unsaved_branch)

    def save(self) -> None:
        """Saves latest.pt, after the logs are flushed, and ckpt.pt too if this step is the best."""
        state = self.state
        latest = self.history[-1] if self.history else {}
        is_evaluated = latest.get("step") == state.progress.step and "val_loss" in latest
        runtime.synchronize(state.device)
        self.check_ranks_agree()
        with self.clock.paused(self.clock.save_times), self.waiting("saving"):
            if not (math.isfinite(latest["param_norm"]) if is_evaluated else metrics.is_sound(state)):
                raise self.diverged("the weights no longer give a finite loss")
            if state.progress.best_step == state.progress.step:
                self.best_bits_per_byte = latest.get("bits_per_byte")
            if self.writes:
                self.tell_trackers("flush")
                seconds_left = self.clock.seconds_left()
                self.saver.save({"best_bits_per_byte": self.best_bits_per_byte, "seconds_left": seconds_left})
                if seconds_left is not None:  # max_iters has moved
                    run_folder.write_config(state, self.folder)
        self.saved_step = state.progress.step
        self.clock.last_save = time.perf_counter()

    def check_ranks_agree(self) -> None:
        """DDP averages only the gradients of parameters that were trainable when it was set up."""
        for name, p in self.state.model.named_parameters():
            if self.state.ranks.size > 1 and p.requires_grad and p not in self.trained_at_start:
                raise UserError(
                    f"{name} was thawed during the run, and DDP does not average its gradient between the ranks.\n"
                    "Leave requires_grad on, and set the parameter's .grad to None for as long as it is to be frozen."
                )

    def write_checkpoint(self, name: str) -> None:
        """For an edit that keeps another model in the run's folder, such as an average of the weights."""
        checkpoint.write(self.folder / name, self.saver.model_content())

    def waiting(self, what: str) -> contextlib.AbstractContextManager:
        return said_if_slow(what) if self.writes else contextlib.nullcontext()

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
        last = f"{self.folder / 'latest.pt'}, of step {self.saved_step}" if self.saved_step else "none"
        text = f"training diverged at step {self.state.progress.step}: {why}."
        self.result("diverged", [text])
        return UserError(f"{text}\nThe last good checkpoint is {last}. Try a lower --learning_rate.", DIVERGED)

    def conclude(self) -> verdict.Result:
        """Prints the best loss and any warnings. If training collapsed, it raises an error."""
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
            self.display.last_lines(result, verdict.summary(state, self.history) if is_evaluated else [], self.sample)
        elif self.display:
            for warning in result.warnings:
                say(f"warning: {warning}")
        return result

    def resume_command(self) -> str:
        words = program("train")
        if self.state.ranks.size > 1:
            script = ["-m", "gptkiln.launch", "train"] if words[0] == "gptkiln" else ["train.py"]
            words = ["torchrun", f"--nproc_per_node={os.environ.get('LOCAL_WORLD_SIZE', 1)}", *script]
        return shell_join([*words, "--out_dir", str(self.folder), "--resume", *self.state.resume_flags()])
