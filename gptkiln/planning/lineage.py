"""What a run stood on besides its settings: its base's weights, its data, and whatever was changed on resuming.

A name such as `--init_from out` may mean other weights tomorrow. So a run keeps these, and `--config` and a sweep check
them before they repeat it.
"""

import os
from pathlib import Path
from typing import Any

from config import Settings, UserError
from gptkiln.common.storage import read_json
from gptkiln.planning.resumed import Resumed, run_of
from gptkiln.planning.rules import Plan
from gptkiln.planning.table import DERIVED, MACHINE
from gptkiln.weights import precision

# These change what is logged or saved, and no weight.
BOOKKEEPING = (
    "out_dir", "watch", "eval_interval", "eval_iters", "eval_sequences", "eval_train", "sample_tokens", "log_interval",
    "log_sharpness", "wandb_log", "wandb_project", "wandb_run_name", "mlflow_tracking_uri", "mlflow_experiment",
    "save_interval", "save_minutes", "keep_checkpoints", "max_minutes", "max_skipped", "questions",
)  # fmt: skip
# These change only the rounding, or say where the same data is.
IMMATERIAL = (
    *MACHINE,
    "gpu_kernels",
    "recompute",
    "batch_size",
    "gradient_accumulation_steps",
    "fit_batch",
    "data",
    "mix",
)


def changed_settings(plan: Plan, resumed: Resumed) -> list[str]:
    now = vars(plan.shape) | vars(plan.cfg)
    was = {name: x for name, x in resumed.settings.items() if x is not None or name not in DERIVED}
    return [name for name in was if was[name] != now[name]]


def origins(plan: Plan) -> dict[str, Any]:
    if not plan.resumed:
        base = plan.start and precision.fingerprint(plan.start.weights)
        found_at = plan.start and plan.start.origin[0]
        return {
            "base": base,
            "found_at": found_at,
            "init_from": plan.cfg.init_from,
            "data": plan.cfg.mix or plan.cfg.data,
            "changed": [],
        }
    stored = plan.resumed.training.get("stood_on")
    stored = stored if isinstance(stored, dict) and isinstance(stored.get("changed"), list) else {"changed": []}
    changed = [x for x in changed_settings(plan, plan.resumed) if x not in (*BOOKKEEPING, *IMMATERIAL)]
    changed += ["data"] * (plan.resumed.is_new_task and not changed)
    if "max_iters" in changed:  # what follows from the length has changed with it
        changed = [name for name in changed if name == "max_iters" or name not in plan.derived]
    return stored | {"data": plan.cfg.mix or plan.cfg.data, "changed": sorted({*map(str, stored["changed"]), *changed})}


def has_other_base(about: dict[str, Any], plan: Plan) -> bool:
    """Whether the run of this config.json began from other weights than the plan does. Before 0.4 none says."""
    recorded = about.get("stood_on")
    return isinstance(recorded, dict) and recorded.get("base") not in (None, plan.origins.get("base"))


def check_repeat(config: str | None, flagged: Settings, plan: Plan) -> None:
    """Refuses `--config RUN/config.json` if that would not repeat the run. What a flag replaces is not checked."""
    settings = read_json(Path(config)) if config and config.lower().endswith(".json") and not plan.resumed else {}
    if not isinstance(about := settings.get("about"), dict):
        return
    recorded = about["stood_on"] if isinstance(about.get("stood_on"), dict) else {}
    if changed := [name for name in recorded.get("changed") or [] if name not in flagged]:
        flags = " and ".join(f"--{name}" for name in changed)
        raise UserError(
            f"the run of {config} was resumed with another {flags}, so one run with its last settings would not "
            f"repeat it.\nTo start such a run anyway, give {flags} as well."
        )
    init_from, folder = plan.cfg.init_from, Path(config or "").resolve().parent
    if plan.start and "init_from" not in flagged and recorded.get("init_from", init_from) == init_from:
        is_its_own_result = run_of(Path(os.path.realpath(plan.start.origin[0]))) == folder
        if has_other_base(about, plan) or is_its_own_result:
            raise UserError(
                f"{init_from} no longer has the weights that the run of {config} began from.\n"
                "Name the model that you mean with --init_from. A run that was replaced is in its folder's previous/."
            )
    named = plan.cfg.mix or plan.cfg.data
    is_as_it_was = (
        not flagged.keys() & {"data", "mix", "memorize", "tokenizer"} and recorded.get("data", named) == named
    )
    if plan.data and is_as_it_was and about.get("data_fingerprint") not in (None, plan.data.fingerprint):
        raise UserError(
            f"{plan.data.path} no longer gives the training and validation tokens of the run of {config}.\n"
            f"To train on it as it is now, name it with --{'mix' if plan.cfg.mix else 'data'}."
        )
