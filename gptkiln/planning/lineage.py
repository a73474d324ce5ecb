"""Records a run's provenance: the base model's weights, the data, and the settings that were changed on resuming.

A name such as `--init_from out` may refer to other weights tomorrow. So a run stores its provenance, and `--config` and
sweep.py check it before they repeat or continue the run. The provenance is stored under the key `stood_on`, in
latest.pt and in the `about` section of config.json, which holds the run's metadata.

`plan.checkpoint` is the checkpoint that the run fine-tunes or resumes, or None when it trains from scratch.
"""

import os
from pathlib import Path
from typing import Any

from config import Settings, UserError
from gptkiln.common.storage import read_json
from gptkiln.planning.plan import Plan
from gptkiln.planning.resumed import Resumed, run_of
from gptkiln.planning.table import DERIVED, MACHINE_SETTINGS
from gptkiln.weights import precision

# These settings change what is logged or saved, but not the trained weights.
LOGGING_AND_SAVING = (
    "out_dir", "watch", "eval_interval", "eval_iters", "eval_sequences", "eval_train", "sample_tokens", "log_interval",
    "log_sharpness", "wandb_log", "wandb_project", "wandb_run_name", "mlflow_tracking_uri", "mlflow_experiment",
    "save_interval", "save_minutes", "keep_checkpoints", "max_minutes", "max_skipped", "questions", "metric",
)  # fmt: skip
# These settings change only floating-point rounding, or the path of the same data.
SAME_RESULT_SETTINGS = (
    *MACHINE_SETTINGS,
    "gpu_kernels",
    "recompute",
    "batch_size",
    "gradient_accumulation_steps",
    "fit_batch",
    "data",
    "mix",
)


def changed_settings(plan: Plan, resumed: Resumed) -> list[str]:
    """Returns the names of the settings that differ from those of the saved run."""
    now = vars(plan.model_config) | vars(plan.cfg)
    before = {name: value for name, value in resumed.settings.items() if value is not None or name not in DERIVED}
    return [name for name in before if before[name] != now[name]]


def origins(plan: Plan) -> dict[str, Any]:
    """Returns the run's provenance, which config.json and latest.pt store under the key `stood_on`."""
    data = plan.cfg.mix or plan.cfg.data
    if not plan.resumed:
        return {
            "base": plan.checkpoint and precision.fingerprint(plan.checkpoint.weights),
            "found_at": plan.checkpoint and plan.checkpoint.origin[0],  # the base model's path or hub id
            "init_from": plan.cfg.init_from,
            "data": data,
            "changed": [],
        }
    stored = plan.resumed.training.get("stood_on")
    if not (isinstance(stored, dict) and isinstance(stored.get("changed"), list)):
        stored = {"changed": []}
    changed = [
        name
        for name in changed_settings(plan, plan.resumed)
        if name not in (*LOGGING_AND_SAVING, *SAME_RESULT_SETTINGS)
    ]
    if plan.resumed.is_new_task and not changed:
        changed = ["data"]
    if "max_iters" in changed:  # do not list the settings that changed only because they are derived from max_iters
        changed = [name for name in changed if name == "max_iters" or name not in plan.derived]
    return stored | {"data": data, "changed": sorted({*map(str, stored["changed"]), *changed})}


def has_other_base(about: dict[str, Any], plan: Plan) -> bool:
    """Whether a run started from other weights than the plan does. `about` is the metadata in its config.json.

    A run from before gptkiln 0.4 has no provenance, so the result is False.
    """
    recorded = about.get("stood_on")
    return isinstance(recorded, dict) and recorded.get("base") not in (None, plan.origins.get("base"))


def check_repeat(config: str | None, from_flags: Settings, plan: Plan) -> None:
    """Refuses `--config RUN/config.json` if training with it would not reproduce that run.

    `from_flags` holds the settings given on the command line. A setting that a flag overrides is not checked.
    """
    if plan.resumed or not (config and config.lower().endswith(".json")):
        return
    about = read_json(Path(config)).get("about")
    if not isinstance(about, dict):
        return
    recorded = about["stood_on"] if isinstance(about.get("stood_on"), dict) else {}

    changed = " and ".join(f"--{name}" for name in recorded.get("changed") or [] if name not in from_flags)
    if changed:
        raise UserError(
            f"the run of {config} was resumed with another {changed}, so one run with its last settings would not "
            f"repeat it.\nTo start such a run anyway, give {changed} as well."
        )

    init_from = plan.cfg.init_from
    if plan.checkpoint and "init_from" not in from_flags and recorded.get("init_from", init_from) == init_from:
        starts_from_own_output = (
            run_of(Path(os.path.realpath(plan.checkpoint.origin[0]))) == Path(config).resolve().parent
        )
        if has_other_base(about, plan) or starts_from_own_output:
            raise UserError(
                f"{init_from} no longer has the weights that the run of {config} began from.\n"
                "Name the model that you mean with --init_from. A run that was replaced is in its folder's previous/."
            )

    data_setting = plan.cfg.mix or plan.cfg.data
    is_data_overridden = (
        bool(from_flags.keys() & {"data", "mix", "memorize", "tokenizer"})
        or recorded.get("data", data_setting) != data_setting
    )
    if plan.data and not is_data_overridden and about.get("data_fingerprint") not in (None, plan.data.fingerprint):
        raise UserError(
            f"{plan.data.path} no longer gives the training and validation tokens of the run of {config}.\n"
            f"To train on it as it is now, name it with --{'mix' if plan.cfg.mix else 'data'}."
        )
