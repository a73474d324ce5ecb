"""Writes a run's folder: its logs, samples and checkpoints, in an order that survives a kill at any instant."""

import contextlib
import math
import os
import platform
import shlex
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from config import Settings, TrainingConfig, UserError
from gptkiln import VERSION
from gptkiln.common import project, storage
from gptkiln.common.messages import DIVERGED, program, said_if_slow, say, without_password
from gptkiln.device import memory, meta_model, runtime
from gptkiln.device.distributed import Ranks
from gptkiln.planning import estimate, request, rules
from gptkiln.planning.resumed import Progress, Resumed, run_of
from gptkiln.training import clock, metrics, trackers, verdict
from gptkiln.training.display import Display
from gptkiln.training.rewards import RewardFailed
from gptkiln.training.saving import Saver
from gptkiln.training.state import State
from gptkiln.weights import checkpoint, lora

# `move_aside` moves these in order. If it is killed, the rest is still recognisably a run, but cannot be resumed.
RUN_FILES = (
    "result.json", "latest.pt", "ckpt.pt", "checkpoints", "logs", "samples", "code", "training_log.csv", "config.json",
)  # fmt: skip


class Run:
    """The bookkeeping of one training run. Every rank measures, and only rank 0 writes."""

    def __init__(self, state: State, started: float) -> None:
        resumed, save_bytes = state.plan.resumed, estimate.state_bytes(state.model, state.cfg)
        self.state, self.folder, self.resumed = state, Path(state.cfg.out_dir), resumed
        self.clock = clock.Clock(state.cfg, started, save_bytes, state.seconds_left, state.step_seconds)
        self.writes = state.ranks.rank == 0
        self.trackers: list[trackers.Guarded] = []
        self.display = Display(state, self.clock) if self.writes else None
        self.sample: str | None = None  # the latest that was written
        self.in_place = bool(resumed and resumed.continues_in(self.folder))
        self.first_step, self.logged_tokens = state.progress.step, state.tokens
        self.saved_step = self.first_step if self.in_place else 0
        self.has_begun, self.updated_step = False, self.first_step
        self.code_folder = project.code_folder(self.folder) if self.in_place else Path("code")
        self.saver = Saver(state, self.folder, self.code_folder)
        self.history = trackers.read_log(run_of(resumed.path) / "training_log.csv", from_step=0) if resumed else []
        self.history = [row for row in self.history if row["step"] <= self.first_step]
        self.best_bits_per_byte = resumed.training.get("best_bits_per_byte") if resumed and self.in_place else None
        if self.in_place and self.history and self.history[-1].get("recalled") == 1:  # --memorize has done its work
            state.progress.last_step = self.first_step
        if not self.in_place:  # a branch from another run's checkpoint is a new run, with no best model yet
            state.progress = replace(state.progress, best_step=0, best_val_loss=None, run_id=Progress().run_id)

    @property
    def is_unsaved_branch(self) -> bool:
        """Its checkpoint may have been moved aside, so it is saved at once, for a restart to find."""
        return bool(self.resumed) and not self.saved_step

    def repair(self) -> None:
        """Finishes any save that a kill interrupted."""
        for pattern in (f"*{storage.PARTIAL}", f"checkpoints/*{storage.PARTIAL}"):
            for path in self.folder.glob(pattern):
                path.unlink()
        if self.resumed and self.in_place:
            if self.resumed.path.stat().st_mtime_ns != self.resumed.modified:
                raise UserError(f"another process saved to {self.folder} while this one started; run the command again")
            self.saver.finish_interrupted_save()

    def __enter__(self) -> "Run":
        if self.writes:
            self.repair()
        if self.writes and self.first_step >= self.state.last_step:
            say(f"this run finished at step {self.first_step:,}; {rules.TO_GO_ON}")
        elif self.writes:
            say(estimate.headline(self.state.model, self.state.cfg, self.state.data))
            say(f"{f'resuming after step {self.first_step:,}' if self.resumed else 'training'} on {self.state.runtime}")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.display:
            self.display.close()
        try:
            if isinstance(error, RewardFailed) and self.has_begun:
                self.save_before(error)
            self.saver.wait()
        finally:
            self.tell_trackers("close")

    def save_before(self, error: RewardFailed) -> None:
        """Saves the run as it was after its last update, and adds that to the error's message."""
        progress = self.state.progress
        if progress.step > self.updated_step:  # the loop had counted a step whose batch then failed
            progress.step, progress.sequences = self.updated_step, progress.sequences - self.state.cfg.global_batch
        self.save()
        self.saver.wait()
        self.state.ranks.barrier()
        error.args = (
            f"{error}\nThe run is saved at step {progress.step:,}. Mend it, and run: {self.resume_command()}",
        )

    def tell_trackers(self, method: str, *arguments: Any) -> None:
        for tracker in self.trackers:
            tracker.send(method, *arguments)

    def evaluate_start(self) -> None:
        """Evaluates the model that later losses are compared with: a new run's initial one, or a resumed run's best."""
        state = self.state
        if not self.resumed:
            with self.clock.paused(self.clock.evaluation_times), self.waiting("evaluating"):
                self.history = [{"step": 0, "tokens": 0, "seconds": 0.0} | metrics.validation(state)]
            state.initial_val_loss = self.history[0]["val_loss"]
            if self.display:
                self.display.validation(self.history[0])
        elif self.is_judged_otherwise(self.resumed):
            state.initial_val_loss = None
            if state.progress.best_val_loss is not None:
                self.measure_best_again()
        if self.lacks_evaluation():
            self.evaluate_late()
        self.clock.start()

    def lacks_evaluation(self) -> bool:
        """Whether the run was saved because a reward failed in the evaluation of this step."""
        if not (self.state.rewards and self.in_place and self.history):
            return False
        is_due = self.first_step % self.state.cfg.eval_interval == 0 or self.first_step == self.state.last_step
        return is_due and self.history[-1]["step"] == self.first_step and "val_loss" not in self.history[-1]

    def evaluate_late(self) -> None:
        progress, row = self.state.progress, self.history.pop() | metrics.at_evaluation(self.state)
        self.begin()
        self.log(row)
        if progress.best_val_loss is None or row["val_loss"] < progress.best_val_loss:
            progress.best_val_loss, progress.best_step = row["val_loss"], progress.step
        self.save()

    def is_judged_otherwise(self, resumed: Resumed) -> bool:
        names, rewards = ("eval_sequences", "dpo_beta", "reward", "reply_tokens"), self.state.rewards
        is_edited = rewards and rewards.hashes != resumed.training.get("rewards")
        return bool(is_edited) or any(resumed.settings[name] != getattr(self.state.cfg, name) for name in names)

    def measure_best_again(self) -> None:
        """Evaluates the best checkpoint again, since its old loss is not comparable after a change of the settings."""
        model, progress, path = self.state.model, self.state.progress, self.folder / "ckpt.pt"
        self.state.ranks.barrier()  # rank 0 may be writing it again
        if not path.exists():
            progress.best_val_loss, progress.best_step = None, 0
            return
        live = lora.trained_tensors(model) if self.state.plan.adapter else meta_model.stored_tensors(model)
        latest = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}
        best = checkpoint.read(path)["model"]
        checkpoint.check_tensors(best, live, path)
        model.load_state_dict(best, strict=False)
        row = metrics.validation(self.state)
        model.load_state_dict(latest, strict=False)
        progress.best_val_loss, self.best_bits_per_byte = row["val_loss"], row.get("bits_per_byte")
        if self.writes:
            say(f"with the new settings, the best model so far has val {verdict.measure(self.state, row['val_loss'])}")

    def time_step(self) -> None:
        self.state.progress.seconds += self.clock.tick(is_first=not self.has_begun)
        self.updated_step = self.state.progress.step
        self.saver.check()
        if not self.has_begun:
            with self.clock.paused():
                self.begin()
        self.keep_to_budget()
        if self.display:
            self.display.after_step(self.clock.last_step_seconds)

    def keep_to_budget(self) -> None:
        state = self.state
        if state.progress.step < state.last_step and (more := self.clock.steps_left(state.device, state.ranks)):
            state.progress.last_step = min(state.progress.step + more, state.step_limit)

    def begin(self) -> None:
        """Opens the logs after the first step, so that a run which cannot start leaves the old one in place."""
        self.has_begun = True
        if not self.writes:
            return
        state, cfg = self.state, self.state.cfg
        if not self.in_place:
            move_aside(self.folder)
        (self.folder / "result.json").unlink(missing_ok=True)
        for path in self.folder.glob("samples/*.txt"):
            if path.stem.isdigit() and int(path.stem) > self.first_step:
                path.unlink()

        resolved = self.write_config()
        if not (self.folder / self.code_folder).exists():
            with storage.writing(self.folder / self.code_folder):
                project.write_copy(self.folder / self.code_folder)
        if state.rewards:
            state.rewards.keep_sources(self.folder / "code" / "rewards")
        self.trackers = trackers.open_trackers(cfg, resolved, state.progress.run_id, self.first_step, self.history)
        if self.display:
            self.display.open_bar()

    def write_config(self) -> Settings:
        state = self.state
        resolved, libraries = state.settings, {module.__name__: module.__version__ for module in (torch, numpy)}
        derived = {name: state.settings[name] for name in state.plan.derived}
        if state.cfg.eval_sequences != state.cfg.eval_iters * state.cfg.batch_size:  # the micro-batch has been fitted
            derived.pop("eval_sequences", None)
        about = {
            "format_version": request.FORMAT_VERSION,
            "asked": {name: without_password(value) for name, value in state.plan.asked.items()},
            "sources": state.sources,
            "derived": derived,
            "data_fingerprint": state.data.fingerprint,
            "stood_on": state.plan.origins,
            "has_plain_loss": state.has_plain_loss,
            "ranks": state.ranks.size,
            "rewards": state.rewards and state.rewards.hashes,
            "teacher": state.teacher_fingerprint,
            "git": project.git_origin(),
            "versions": {"gptkiln": VERSION, "python": platform.python_version()} | libraries,
        }
        storage.write_json(self.folder / "config.json", resolved | {"about": about})
        return resolved

    def measure(self, loss: Tensor, norm: Tensor) -> trackers.Row:
        """Returns the log's row for the step that was just made. This synchronises with the device."""
        state = self.state
        if (skipped := int(state.skipped)) >= min(state.cfg.max_skipped, state.last_step):
            raise self.diverged(f"the last {skipped} gradients were not finite")
        tokens, self.logged_tokens = state.tokens - self.logged_tokens, state.tokens
        return metrics.at_log(state, loss, norm, tokens / self.clock.lap())

    def evaluate_and_log(self, loss: Tensor, norm: Tensor) -> float:
        """Logs the update together with an evaluation and a sample, and returns the validation loss."""
        row = self.measure(loss, norm)
        with self.clock.paused(self.clock.evaluation_times), self.waiting("evaluating"):
            try:
                row |= metrics.at_evaluation(self.state)
            except RewardFailed:
                self.log(row)  # a resumed run adds the evaluation
                raise
            if not math.isfinite(row["val_loss"]):
                raise self.diverged("the validation loss is not finite")
            is_last = row["step"] == self.state.last_step or row.get("recalled") == 1
            is_due = self.state.cfg.sample_tokens is not None or self.clock.sample_is_due() or is_last
            self.sample = metrics.sample(self.state) if is_due else None
            self.log(row, self.sample)
        if "recalled" in row:  # the latest model is the one to keep, and the run is over once it recalls everything
            self.state.progress.best_val_loss = None
            if row["recalled"] == 1:
                self.state.progress.last_step = self.state.progress.step
        return row["val_loss"]

    def log(self, row: trackers.Row, sample: str | None = None) -> None:
        self.history.append({name: row[name] for name in ("step", "loss")} | (row if "val_loss" in row else {}))
        if not self.writes:
            return
        if sample is not None:
            self.tell_trackers("text", row["step"], sample)
        self.tell_trackers("log", row)

        if self.display:
            self.display.logged(row)

    def save(self) -> None:
        """Saves latest.pt, after the logs are flushed, and ckpt.pt too if this step is the best."""
        state, latest = self.state, self.history[-1] if self.history else {}
        is_evaluated = latest.get("step") == state.progress.step and "val_loss" in latest
        runtime.synchronize(state.device)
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
                    self.write_config()
        self.saved_step, self.clock.last_save = state.progress.step, time.perf_counter()

    def write_checkpoint(self, name: str) -> None:
        """For an edit that keeps another model in the run's folder, such as an average of the weights."""
        checkpoint.write(self.folder / name, self.saver.model_content())

    def waiting(self, what: str) -> contextlib.AbstractContextManager:
        return said_if_slow(what) if self.writes else contextlib.nullcontext()

    def result(self, status: Any, warnings: list[str]) -> verdict.Result:
        """Returns the run's result. If the run has ended, also writes result.json, which sweep.py looks for."""
        self.saver.wait()
        state, progress = self.state, self.state.progress
        best = (progress.best_step, progress.best_val_loss, self.best_bits_per_byte, warnings)
        cost = (state.model.parameter_count(), state.tokens, float(state.tokens * state.flops_per_token))
        result = verdict.Result(status, str(self.folder), progress.step, round(progress.seconds, 2), *best, *cost)
        result.scores = {
            name: x for name, x in verdict.best_row(state, self.history).items() if name in trackers.SCORES
        }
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
        state, progress = self.state, self.state.progress
        if self.display:
            self.display.close()
        is_judged = progress.step >= state.last_step and self.history and "val_loss" in self.history[-1]
        collapse = verdict.collapse(state, self.history) if is_judged else None
        if collapse:
            result = self.result("diverged", [f"training collapsed: {collapse}."])
        elif progress.step < state.last_step:
            result = self.result("stopped", [])
        else:
            result = self.result("finished", verdict.find_warnings(state, self.history) if is_judged else [])
        state.ranks.barrier()  # torchrun ends every rank when one exits, so none may leave before all is written

        if collapse:
            raise UserError(f"{result.warnings[0]}\nTry a lower --learning_rate or a longer --warmup_iters.", DIVERGED)
        if self.writes and result.status == "stopped":
            say(f"stopped and saved at step {progress.step:,}. To continue:\n{self.resume_command()}")
        elif self.display and progress.best_val_loss is not None:
            peak_bytes = memory.peak_memory(state.device)
            peak = f"; peak memory {peak_bytes / 1e9:.2f} GB" if peak_bytes else ""
            best = f"best val {verdict.measure(state, progress.best_val_loss)} at step {progress.best_step:,}"
            print(f"{best}, in {self.folder / 'ckpt.pt'}{peak}", flush=True)
            for line in verdict.summary(state, self.history) if is_judged else []:
                say(line)
            self.display.last_lines(self.sample)
            for warning in result.warnings:
                say(f"warning: {warning}")
        return result

    def resume_command(self) -> str:
        words = program("train")
        if self.state.ranks.size > 1:
            script = ["-m", "gptkiln.launch", "train"] if words[0] == "gptkiln" else ["train.py"]
            words = ["torchrun", f"--nproc_per_node={os.environ.get('LOCAL_WORLD_SIZE', 1)}", *script]
        rewards = self.state.cfg.reward if self.state.rewards and self.state.rewards.hashes else None
        named = [
            word for spec in rewards or [] for word in ("--reward", spec)
        ]  # a file is never run unless it is named
        return shlex.join([*words, "--out_dir", str(self.folder), "--resume", *named])


def move_aside(folder: Path) -> None:
    """Moves an earlier run's files into previous/, so that a new run overwrites nothing."""
    if old := [name for name in RUN_FILES if (folder / name).exists()]:
        old[:0] = [path.name for path in folder.glob("*.pt") if path.name not in old]  # such as an average of weights
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        taken = len([*folder.glob(f"previous/{stamp}*")])
        previous = folder / "previous" / (f"{stamp}_{taken}" if taken else stamp)
        previous.mkdir(parents=True)
        for name in old:
            (folder / name).rename(previous / name)
        say(f"{folder} held a run, which is now in {previous}")


def lock_run_folder(cfg: TrainingConfig, ranks: Ranks) -> contextlib.AbstractContextManager:
    """Locks the folder against a second train.py, before anything is put on a GPU that the first may be using."""
    if ranks.rank > 0:
        return contextlib.nullcontext()
    trackers.check_installed(cfg)
    folder = Path(cfg.out_dir)
    there = {name for name in RUN_FILES if (folder / name).exists()}
    if there and not there & {"latest.pt", "ckpt.pt", "training_log.csv"}:
        config = (folder / "config.json").read_bytes() if "config.json" in there else b""
        if b'"data_fingerprint"' not in config:
            raise UserError(f"{folder / min(there)} is not a run's, and is in the way; choose another --out_dir")
    return storage.locked(folder, f"another train.py is running in {folder}; stop it, or choose another --out_dir")
