"""Chooses the dtype for a run that starts from a checkpoint: the fastest one in which its logits stay accurate.

`start` is the checkpoint that the run fine-tunes or resumes.
"""

import torch

from gptkiln.common.messages import say
from gptkiln.device import memory, runtime
from gptkiln.device.distributed import Ranks
from gptkiln.planning.resumed import Resumed
from gptkiln.planning.table import SettingsTable
from gptkiln.weights import dtype_trial
from gptkiln.weights.checkpoint import PRECISIONS, Checkpoint


def fast_dtypes(device: torch.device) -> list[torch.dtype]:
    """Returns the 16-bit dtypes that are fast on this device. float16 is more precise, but last, as it may overflow."""
    dtypes = [torch.bfloat16] if runtime.has_native_bf16(device) else []
    return [*dtypes, torch.float16] if device.type == "cuda" else dtypes


def dtype_to_keep(resumed: Resumed, fastest: torch.dtype) -> torch.dtype | None:
    """Returns the dtype that was chosen automatically for the saved run, or None if it must be chosen again.

    It is chosen again if the saved run was on a machine with a different fastest dtype.
    """
    saved_dtype = resumed.training["settings"].get("dtype")
    is_same_machine = resumed.training.get("fastest_dtype", saved_dtype) == runtime.dtype_name(fastest)
    return PRECISIONS.get(saved_dtype) if is_same_machine and "dtype" in resumed.training["derived"] else None


def dtype_by_trial(start: Checkpoint, device: torch.device, is_frozen: bool, ranks: Ranks) -> torch.dtype:
    """Returns the first fast dtype in which the model's logits are close to its float32 logits, or else float32.

    It tells the user why any dtype was rejected. `is_frozen` says that the weights are frozen, as under LoRA.
    """
    chosen = torch.float32
    problems = []
    for dtype in fast_dtypes(device):
        with memory.out_of_memory(lambda: "free some of it, or use a smaller model"):
            problem = dtype_trial.problem_in_training(start, device, dtype, is_frozen)
        problem = next(filter(None, ranks.gather(problem)), None)  # so that all ranks choose the same dtype
        if not problem:
            chosen = dtype
            break
        problems.append(problem)
    torch.cuda.empty_cache()  # the batch size is chosen next, from the memory that is free

    if problems:
        say(f"training in {runtime.dtype_name(chosen)}, since this model {' and '.join(problems)}")
    return chosen


def choose_dtype(table: SettingsTable, start: Checkpoint, resumed: Resumed | None, ranks: Ranks) -> None:
    """Resolves `--dtype auto` to a slower dtype if the model is inaccurate in the fastest one.

    This must run before the rules of rules.py, since their memory estimates depend on the dtype.
    """
    if table.cfg.dtype != "auto":
        return
    device = runtime.pick_device(table.cfg.device)
    fastest = runtime.training_dtype("auto", device)
    kept = dtype_to_keep(resumed, fastest) if resumed else None
    chosen = kept or dtype_by_trial(start, device, bool(table.cfg.lora_rank), ranks)
    if chosen != fastest:
        table.fill(f"the model is not the same in {runtime.dtype_name(fastest)}", dtype=runtime.dtype_name(chosen))
