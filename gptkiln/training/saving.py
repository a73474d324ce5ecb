"""Writes a run's checkpoints. On a GPU the state is copied to the host once, and written while training goes on."""

import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gptkiln.common import storage
from gptkiln.device import memory, runtime
from gptkiln.training.state import State
from gptkiln.weights import checkpoint
from optim import Optimizer

LARGEST_COPY = 4e9  # bytes. A job may be allowed far less of the host's memory than the machine has.


def writes_in_background(device: torch.device, content: dict[str, Any]) -> bool:
    """On a CPU the copy would be an extra one, and there is no idle core to write it."""
    size = sum(leaf.nbytes for leaf in tree_leaves(content) if isinstance(leaf, Tensor))
    return device.type == "cuda" and size < min(LARGEST_COPY, memory.total_memory(torch.device("cpu")) / 4)


def training_content(state: State) -> dict[str, Any]:
    """Returns what latest.pt holds besides the model. restoring.py reads it."""
    optimizer = state.optimizer
    mixed = [item.rpartition("=")[0] for item in state.cfg.mix or []]
    return {
        "settings": {name: value for name, value in state.settings.items() if name in vars(state.cfg)},
        "derived": state.plan.derived,
        "fastest_dtype": runtime.dtype_name(runtime.training_dtype("auto", state.device)),
        "progress": {name: value for name, value in vars(state.progress).items() if name != "last_step"},
        "skipped_total": int(state.skipped_total),
        "initial_val_loss": state.initial_val_loss,
        "optimizer": optimizer.named_state() if isinstance(optimizer, Optimizer) else optimizer.state_dict(),
        "optimizer_class": type(optimizer).__name__,
        "requires_grad": state.frozen_or_thawed(),
        "scaler": state.scaler.state_dict(),
        "extra": state.extra,
        "references": state.objective.tensors | state.anchor.tensors,
        f"{state.device.type}_loss_chunk": state.route.evaluation_rows,
        "stood_on": state.plan.origins,
        "data_fingerprint": state.data.fingerprint,
        "data_checksum": state.data.checksum.to_store(),
        "packs_long_examples_apart": state.data.packs_long_examples_apart,
        "data_origin": state.data.origin,
        "data_from_run": os.path.relpath(state.data.path, state.cfg.out_dir),
        "mix_from_run": {path: os.path.relpath(path, state.cfg.out_dir) for path in mixed} or None,
        **state.objective.to_save(),
    }


class Saver:
    def __init__(self, state: State, folder: Path, code_folder: Path) -> None:
        self.state = state
        self.folder = folder.absolute()  # the user's code may change directory while a save is being written
        self.code_folder = code_folder
        self.thread = ThreadPoolExecutor(1)
        self.under_way: list[Future] = []

    def model_content(self) -> dict[str, Any]:
        """Returns what ckpt.pt holds."""
        state = self.state
        progress = state.progress
        has_loss = progress.best_step == progress.step and not state.objective.generates_batches
        figures = {
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": progress.best_val_loss if has_loss else None,
        }
        recipe = {"optimizer": state.cfg.optimizer, "learning_rate": state.cfg.learning_rate}
        more: dict[str, Any] = {"code": self.code_folder.as_posix(), "recipe": recipe} | state.plan.inherited
        if state.plan.adapter:
            more["adapter"] = asdict(state.plan.adapter)
        return checkpoint.content_of(state.model, state.data.tokenizer, figures, **more)

    def save(self, from_the_run: dict[str, Any]) -> None:
        self.wait()
        content = self.model_content() | {"training": training_content(self.state) | from_the_run}
        is_best = self.state.progress.best_step == self.state.progress.step
        if writes_in_background(self.state.device, content):
            on_host = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), content)
            self.under_way.append(self.thread.submit(self.write, on_host, self.numbered_path(), is_best))
        else:
            self.write(content, self.numbered_path(), is_best)

    def write(self, content: dict[str, Any], numbered: Path | None, is_best: bool) -> None:
        """latest.pt comes first, since after a kill the other files can be made again from it."""
        self.folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted
        checkpoint.write(self.folder / "latest.pt", content)
        self.keep_numbered(numbered)
        if is_best:
            checkpoint.write(self.folder / "ckpt.pt", {name: x for name, x in content.items() if name != "training"})

    def wait(self) -> None:
        """Returns once all is on the disk, or raises the error that writing met."""
        while self.under_way:
            self.under_way[-1].exception()  # it stays listed if Ctrl-C ends this wait
            self.under_way.pop().result()

    def check(self) -> None:
        """Raises that error as soon as there is one, and never waits."""
        if all(writing.done() for writing in self.under_way):
            self.wait()

    def finish_interrupted_save(self) -> None:
        self.keep_numbered(self.numbered_path())
        if self.state.progress.best_step == self.state.progress.step:
            checkpoint.write(self.folder / "ckpt.pt", self.model_content())

    def numbered_path(self) -> Path | None:
        cfg = self.state.cfg
        step = self.state.progress.step
        is_kept = cfg.keep_checkpoints and (step % cfg.save_interval == 0 or step == self.state.last_step)
        return self.folder / "checkpoints" / f"step_{step:08d}.pt" if is_kept else None

    def keep_numbered(self, path: Path | None) -> None:
        if path:
            path.parent.mkdir(exist_ok=True)
            with storage.replacing(path) as partial:
                shutil.copyfile(self.folder / "latest.pt", partial)
            for old in sorted(path.parent.glob(f"step_{'[0-9]' * 8}.pt"))[: -self.state.cfg.keep_checkpoints]:
                old.unlink()
