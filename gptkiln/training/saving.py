"""Writes a run's checkpoints. On a GPU, the state is copied to the host and then written while training goes on.

latest.pt has the model and all the training state. ckpt.pt has only the model, from the step with the best validation
loss. With --keep_checkpoints, "numbered" copies of latest.pt are kept as checkpoints/step_N.pt.
"""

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

MAX_HOST_COPY_BYTES = 4e9  # a cluster job may be allowed far less host memory than the machine has


def writes_in_background(device: torch.device, content: dict[str, Any]) -> bool:
    """Whether to copy the checkpoint to host memory, and write it on a background thread.

    A run on a CPU does not, since the copy would double its memory and no core is idle to do the writing.
    """
    size = sum(leaf.nbytes for leaf in tree_leaves(content) if isinstance(leaf, Tensor))
    return device.type == "cuda" and size < min(MAX_HOST_COPY_BYTES, memory.total_memory(torch.device("cpu")) / 4)


def training_content(state: State) -> dict[str, Any]:
    """Returns what latest.pt holds besides the model. restoring.py reads it."""
    optimizer = state.optimizer
    mixture_paths = [item.rpartition("=")[0] for item in state.cfg.mix or []]
    return {
        "settings": {name: value for name, value in state.settings.items() if name in vars(state.cfg)},
        "derived": state.plan.derived,  # the names of the settings that were computed from other settings
        "fastest_dtype": runtime.dtype_name(runtime.training_dtype("auto", state.device)),
        "progress": {name: value for name, value in vars(state.progress).items() if name != "last_step"},
        "skipped_total": int(state.skipped_total),
        "initial_val_loss": state.initial_val_loss,
        "optimizer": optimizer.named_state() if isinstance(optimizer, Optimizer) else optimizer.state_dict(),
        "optimizer_class": type(optimizer).__name__,
        "requires_grad": state.changed_requires_grad(),
        "scaler": state.scaler.state_dict(),
        "extra": state.extra,
        # Computed from the model before fine-tuning, such as DPO's reference margins and the targets of --anchor.
        "references": state.objective.tensors | state.anchor.tensors,
        f"{state.device.type}_loss_chunk": state.route.eval_chunk_size,  # the tokens per chunk of the loss
        "stood_on": state.plan.origins,  # the base model and the data that the run started from
        "data_fingerprint": state.data.fingerprint,
        "data_checksum": state.data.checksum.to_store(),
        # Whether very long conversations get sequences of their own; see corpus/long_examples.py.
        "packs_long_examples_apart": state.data.packs_long_examples_apart,
        "data_origin": state.data.origin,
        # Paths relative to the run's folder, which find the data if the two are moved together.
        "data_from_run": os.path.relpath(state.data.path, state.cfg.out_dir),
        "mix_from_run": {path: os.path.relpath(path, state.cfg.out_dir) for path in mixture_paths} or None,
        **state.objective.to_save(),
    }


class Saver:
    """Writes latest.pt, ckpt.pt and the numbered checkpoints, with at most one save in progress at a time."""

    def __init__(self, state: State, folder: Path, code_folder: Path) -> None:
        self.state = state
        self.folder = folder.absolute()  # the user's code may change directory while a save is being written
        self.code_folder = code_folder
        self.thread = ThreadPoolExecutor(1)
        self.pending_writes: list[Future] = []

    def model_content(self) -> dict[str, Any]:
        """Returns what ckpt.pt holds."""
        state = self.state
        progress = state.progress
        has_loss = progress.best_step == progress.step and not state.objective.generates_batches
        stats = {
            "step": progress.step,
            "tokens": progress.tokens,
            "val_loss": progress.best_val_loss if has_loss else None,
        }
        optimizer_settings = {"optimizer": state.cfg.optimizer, "learning_rate": state.cfg.learning_rate}
        # `plan.inherited` is the metadata of the model that was fine-tuned, which every checkpoint passes on.
        metadata: dict[str, Any] = {
            "code": self.code_folder.as_posix(),
            "recipe": optimizer_settings,
        } | state.plan.inherited
        if state.plan.adapter:
            metadata["adapter"] = asdict(state.plan.adapter)
        return checkpoint.content_of(state.model, state.data.tokenizer, stats, **metadata)

    def save(self, more_training_state: dict[str, Any]) -> None:
        """Saves the current step. `more_training_state` is stored in latest.pt beside `training_content`."""
        self.wait()
        content = self.model_content() | {"training": training_content(self.state) | more_training_state}
        is_best = self.state.progress.best_step == self.state.progress.step
        if writes_in_background(self.state.device, content):
            on_host = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), content)
            self.pending_writes.append(
                self.thread.submit(self.write, on_host, self.numbered_checkpoint_path(), is_best)
            )
        else:
            self.write(content, self.numbered_checkpoint_path(), is_best)

    def write(self, content: dict[str, Any], numbered_copy: Path | None, is_best: bool) -> None:
        """Writes latest.pt first, because the other files can be recreated from it if the process is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)  # it may have been deleted
        checkpoint.write(self.folder / "latest.pt", content)
        self.copy_to_numbered_checkpoint(numbered_copy)
        if is_best:
            checkpoint.write(self.folder / "ckpt.pt", {name: x for name, x in content.items() if name != "training"})

    def wait(self) -> None:
        """Blocks until every pending write is on the disk. If a write failed, raises its error."""
        while self.pending_writes:
            # Wait before popping, so that the write stays in the list if Ctrl-C interrupts the wait.
            self.pending_writes[-1].exception()
            self.pending_writes.pop().result()

    def check(self) -> None:
        """Raises the error of a background write that has failed. It does not wait for a write in progress."""
        if all(future.done() for future in self.pending_writes):
            self.wait()

    def finish_interrupted_save(self) -> None:
        """After resuming, rewrites the files that are saved after latest.pt, in case the process died before them."""
        self.copy_to_numbered_checkpoint(self.numbered_checkpoint_path())
        if self.state.progress.best_step == self.state.progress.step:
            checkpoint.write(self.folder / "ckpt.pt", self.model_content())

    def numbered_checkpoint_path(self) -> Path | None:
        """Returns the path of this step's numbered checkpoint, or None if this step gets none."""
        cfg = self.state.cfg
        step = self.state.progress.step
        is_kept = cfg.keep_checkpoints and (step % cfg.save_interval == 0 or step == self.state.last_step)
        return self.folder / "checkpoints" / f"step_{step:08d}.pt" if is_kept else None

    def copy_to_numbered_checkpoint(self, path: Path | None) -> None:
        """Copies latest.pt to `path`, and deletes all but the newest --keep_checkpoints numbered checkpoints."""
        if path:
            path.parent.mkdir(exist_ok=True)
            with storage.replacing(path) as partial:
                shutil.copyfile(self.folder / "latest.pt", partial)
            for old in sorted(path.parent.glob(f"step_{'[0-9]' * 8}.pt"))[: -self.state.cfg.keep_checkpoints]:
                old.unlink()
