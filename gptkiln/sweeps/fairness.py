"""Makes a sweep's runs comparable.

Before training, this module plans every run and pins the settings that must be the same in all of them. Afterwards it
collects the results, and evaluates the runs again if their validation losses were not measured on the same tokens.

A `Trial` is one run, and a `Plan` is its complete settings and data. `sweep_state` is the content of sweep.json, which
stores the choices that all the runs share. `about` is the metadata section of a run's config.json.
"""

import contextlib
import io
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import dataset
from config import Settings, UserError
from gptkiln.common.storage import read_json_if_there
from gptkiln.corpus.load import Data
from gptkiln.device import distributed, runtime
from gptkiln.inference import scoring
from gptkiln.planning import lineage, request, table
from gptkiln.planning.plan import Plan
from gptkiln.planning.rules import apply_rules
from gptkiln.sweeps import comparison, results
from gptkiln.sweeps.trials import Trial
from gptkiln.training.driver import plan_run
from gptkiln.weights import loading

# Under --train_minutes, these settings depend on the machine's measured speed, as does the number of steps.
DEPEND_ON_SPEED = (
    *("n_embed", "n_head", "n_layer", "block_size", "target_batch", "rate_scale", "warmup_iters", "eval_interval"),
    *table.HEAD_START_SETTINGS,
    *table.REGULARISATION,
)
# Identifies the tokens that a validation loss is measured on, whatever the tokenizer. The first item is a checksum of
# their text. The second is 0, unless some conversations exceed the context; it is then the number of tokens that fit.
TextKey = tuple[int, int]


def validation_sets(plan: Plan) -> list[tuple[Data, float]]:
    """Returns each dataset that a run is validated on, with its weight in the mixture."""
    return list(plan.data.weighted_datasets.values()) if plan.data else []


# Before training


def plan_trial(trial: Trial, sweep_state: Settings, dry_run: bool, measure_speed: Callable[[Plan], float]) -> Plan:
    """Plans a run as train.py would, but with the data and the machine's speed that the sweep's first run had."""
    given = trial.settings
    user_settings = request.from_user(given.get("config"), given)
    if sweep_state.get("data") and not (user_settings.get("data") or user_settings.get("mix")):
        given = {"data": sweep_state["data"]} | given

    try:
        with contextlib.redirect_stderr(io.StringIO()):  # each run's own output will have these notices
            plan = plan_run(given | {"dry_run": dry_run}, distributed.Ranks())
            if plan.minutes and not dry_run:
                sweep_state["speed"] = sweep_state.get("speed") or measure_speed(plan)
                plan = apply_rules(plan, sweep_state["speed"])
    except UserError as error:
        raise UserError(f"with {comparison.label(trial.varied)}: {error}") from None

    if any(data.splits["val"] is data.splits["train"] for data, _ in validation_sets(plan)):
        raise UserError("a sweep compares runs on held-out data; prepare it with a --val_fraction above 0")
    sweep_state.setdefault("data", plan.cfg.data)
    return plan


def pinned_settings(plan: Plan, sweep_state: Settings, pins_evaluation: bool) -> Settings:
    """Returns the settings that train.py must be given, so that it does not decide them anew."""
    pins: Settings = {}
    if plan.cfg.data:
        pins["data"] = plan.cfg.data
    if plan.minutes:
        pins |= {name: plan.table[name].value for name in DEPEND_ON_SPEED}
        if not plan.cfg.fit_batch:
            pins["batch_size"] = plan.cfg.batch_size
    if pins_evaluation:
        # With --reward (GRPO), eval_sequences counts prompts, so it does not depend on the context length.
        tokens_per_sequence = 1 if plan.cfg.reward else plan.model_config.block_size
        sweep_state.setdefault("eval_tokens", (plan.cfg.eval_sequences or 1) * tokens_per_sequence)
        pins["eval_sequences"] = max(1, sweep_state["eval_tokens"] // tokens_per_sequence)
    return pins


def plan_trials(
    trials: list[Trial], sweep_state: Settings, dry_run: bool, measure_speed: Callable[[Plan], float]
) -> None:
    """Plans every combination, so that a mistake shows before any training, and pins the shared settings.

    Otherwise each run would use whichever dataset was prepared most recently, would evaluate on a number of tokens that
    depends on its batch size, and would measure the machine's speed again. `sweep_state` stores the first run's
    choices, which all the other runs then use.
    """
    evaluation_sizes = {(trial.settings.get("eval_iters"), trial.settings.get("eval_sequences")) for trial in trials}
    pins_evaluation = len(evaluation_sizes) == 1  # otherwise the user is varying the evaluation size

    planned: dict[tuple[str, ...], tuple[Settings, Plan]] = {}
    for trial in trials:
        combination = tuple(trial.varied.values())
        if combination not in planned:
            plan = plan_trial(trial, sweep_state, dry_run, measure_speed)
            pins = pinned_settings(plan, sweep_state, pins_evaluation)
            # Dropping the starting checkpoint frees the base model's weights.
            planned[combination] = (pins, replace(plan, checkpoint=None))
        pins, trial.plan = planned[combination]
        trial.settings |= pins


# Scoring every run on the same targets


def validation_text(data: Data, context: int) -> TextKey:
    """Returns the TextKey of the validation tokens that a model with this context length is scored on."""
    tokens = data.splits["val"]
    token_texts = data.tokenizer.tokens
    checksum = 0
    for start in range(0, len(tokens), 2**20):
        ids = tokens.read(np.array([start]), min(2**20, len(tokens) - start))[0]
        if data.masks:  # in conversations, only the tokens under the loss mask are scored
            ids = ids[data.masks["val"][start : start + len(ids)]]
        checksum = zlib.crc32(b"".join(token_texts[i] for i in ids.tolist()), checksum)

    if data.masks:
        packed = dataset.pack(data, "val", context)
        if packed.cut or packed.skipped:  # some conversations were truncated or dropped to fit the context
            return checksum, sum(length for row in packed.rows for _, length in row)
    return checksum, 0


def check_same_rewards(plans: list[Plan], evaluation_sizes: set[int | None]) -> None:
    """Refuses runs with --reward that differ in their reward functions, their prompts or their evaluation size."""
    rewards_and_prompts = {(repr(plan.cfg.reward), plan.data and plan.data.fingerprint) for plan in plans}
    if len(rewards_and_prompts) > 1 or len(evaluation_sizes) > 1:
        raise UserError("runs compare only on the same --reward and prompts; compare these with eval.py --questions")


def mean_weights(plans: dict[str, Plan]) -> dict[TextKey, float]:
    """Returns each validation text's mean weight in the runs' mixtures. All runs must have the same texts."""
    weights: dict[TextKey, float] = {}
    for name, plan in plans.items():
        texts = [
            (validation_text(data, plan.model_config.block_size), weight) for data, weight in validation_sets(plan)
        ]
        keys = {key for key, _ in texts}
        if weights and weights.keys() != keys:
            if {checksum for checksum, _ in weights} == {checksum for checksum, _ in keys}:
                advice = "different conversations fit their contexts, so raise the smaller --block_size"
            else:
                advice = "their validation text differs, so prepare each dataset with the same --val"
            raise UserError(f"{name} and {next(iter(plans))} would not be scored on the same targets: {advice}")
        for key, weight in texts:
            weights[key] = weights.get(key, 0) + weight / len(plans)
    return weights


def rescoring_weights(trials: list[Trial]) -> dict[TextKey, float]:
    """Returns the weight of each validation text on which the runs must be scored again.

    The result is empty if the runs' own validation losses are comparable. It raises an error if the runs cannot be
    compared at all.
    """
    plans: dict[str, Plan] = {}
    evaluation_sizes = set()
    evaluation_setups = set()  # everything that a run's own validation loss depends on
    for trial in trials:
        plan = trial.plan
        assert plan
        plans[comparison.label(trial.varied)] = plan
        size = trial.settings.get("eval_sequences", plan.cfg.eval_sequences)
        mixture = [(data.fingerprint, weight) for data, weight in validation_sets(plan)]
        evaluation_sizes.add(size)
        evaluation_setups.add((plan.model_config.block_size, size, plan.cfg.dpo_beta, *mixture))

    if any(plan.cfg.reward for plan in plans.values()):
        check_same_rewards(list(plans.values()), evaluation_sizes)
        return {}

    has_preference_pairs = any(plan.data and plan.data.is_pairs for plan in plans.values())
    # A "plain" loss is the cross-entropy alone, without any term that the user has added.
    has_plain_loss = all(config.get("about", {}).get("has_plain_loss", True) for config in read_configs(trials))
    if len(evaluation_setups) == 1 and (has_preference_pairs or has_plain_loss):
        return {}
    if has_preference_pairs:
        raise UserError(
            "DPO's loss depends on dpo_beta and on which pairs are scored, so it cannot rank these runs.\n"
            "Train each with train.py, and compare them with eval.py --data."
        )
    return mean_weights(plans)


def rescore(trial: Trial, weights: dict[TextKey, float]) -> results.Row:
    """Returns the plain cross-entropy of a run's best checkpoint, on every target of the validation texts."""
    assert trial.plan
    checkpoint = loading.load(trial.folder / "ckpt.pt")
    model = checkpoint.model(runtime.pick_device(trial.plan.cfg.device))
    context = trial.plan.model_config.block_size

    loss = bits_per_byte = total_weight = 0.0
    for data, _ in validation_sets(trial.plan):
        weight = weights[validation_text(data, context)]
        score = scoring.validation_loss(model, data, checkpoint.tokenizer.token_bytes, context)
        loss += weight * score["loss"]
        bits_per_byte += weight * (score["bits_per_byte"] or 0)
        total_weight += weight
    return {"val_loss": loss / total_weight, "bits_per_byte": bits_per_byte / total_weight or None}


# After training


def check_data_and_base(trial: Trial, about: Settings) -> None:
    """Checks that a run which has begun had the data and the base model that a new run would get."""
    plan = trial.plan
    assert plan
    if plan.data and about.get("data_fingerprint") != plan.data.fingerprint:
        raise UserError(
            f"{plan.data.path} has been prepared again since the sweep began, so {trial.folder} trained on other data."
            "\nPrepare the old text again, or choose another --out_dir."
        )
    if lineage.has_other_base(about, plan):
        raise UserError(
            f"{plan.cfg.init_from} has changed since the sweep began, so {trial.folder} started from other weights.\n"
            "Put the old model back, or choose another --out_dir."
        )


def fingerprints_in(config: Settings) -> dict[str, object]:
    """Returns, for each setting that names a model or a code file, the hash of what the run loaded from there.

    config.json stores each hash in `about`, under the setting's name. The hashes for --reward are under `rewards`.
    """
    about = config.get("about", {})
    fingerprints = {name: about[name] for name in config if isinstance(about.get(name), str)}
    if about.get("rewards"):
        fingerprints["reward"] = about["rewards"]
    return fingerprints


def read_configs(trials: list[Trial]) -> list[Settings]:
    """Returns each run's config.json, or {} for a run that has not begun.

    It refuses a sweep whose data, base model or reward code changed between its runs.
    """
    configs = []
    first_fingerprints: dict[tuple[str, str], object] = {}  # by a setting's name and value
    for trial in trials:
        config = read_json_if_there(trial.folder / "config.json")
        configs.append(config)
        if not isinstance(config.get("about"), dict):
            continue
        check_data_and_base(trial, config["about"])
        for name, fingerprint in fingerprints_in(config).items():
            if first_fingerprints.setdefault((name, repr(config.get(name))), fingerprint) != fingerprint:
                raise UserError(f"--{name} changed during the sweep, before {trial.folder}; choose another --out_dir")
    return configs


def collect_results(trials: list[Trial], statuses: dict[Path, str], weights: dict[TextKey, float]) -> list[results.Row]:
    """Returns the rows of results.csv. If there are `weights`, each finished run is scored again."""
    varied = set(trials[0].varied)
    for trial in trials:
        varied.update(trial.arm_settings)
    differing = results.differing_settings(read_configs(trials), varied)

    rows = []
    for trial, other_settings in zip(trials, differing, strict=True):
        metrics = results.read_run(trial.folder, statuses.get(trial.folder, "stopped"))
        if weights and metrics["status"] == "finished":
            metrics |= rescore(trial, weights)
        rows.append(trial.varied | {"seed": trial.settings["seed"]} | metrics | other_settings)

    # Every row gets every column, in the order of the row with the most columns. An unfinished run lacks the scores.
    columns: results.Row = {}
    for row in sorted(rows, key=len, reverse=True):
        columns |= dict.fromkeys(row)
    return [columns | row for row in rows]
