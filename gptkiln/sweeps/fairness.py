"""Collects a sweep's results, and sees to it that every run is scored on the same targets."""

import zlib
from pathlib import Path

import numpy as np

import dataset
from config import Settings, UserError
from gptkiln.common.storage import read_json_if_there
from gptkiln.corpus.load import Data
from gptkiln.device import runtime
from gptkiln.inference import scoring
from gptkiln.planning import lineage
from gptkiln.sweeps import comparison
from gptkiln.sweeps.trials import Trial, validation_sets
from gptkiln.weights import loading


def validation_text(data: Data, context: int) -> tuple[int, int]:
    """Identifies the text of the targets that a model with this context is scored on, whatever the tokenizer."""
    digest = 0
    for start in range(0, len(tokens := data.splits["val"]), 2**20):
        ids = tokens.read(np.array([start]), min(2**20, len(tokens) - start))[0]
        ids = ids[data.masks["val"][start : start + len(ids)]] if data.masks else ids
        pieces = data.tokenizer.tokens
        digest = zlib.crc32(b"".join(pieces[i] for i in ids.tolist()), digest)
    if not data.masks:
        return digest, 0
    packed = dataset.pack(data, "val", context)
    return digest, sum(length for row in packed.rows for _, length in row) if packed.cut or packed.skipped else 0


def common_weights(trials: list[Trial]) -> dict[tuple[int, int], float]:
    """Refuses runs that cannot be scored on the same targets.

    Returns nothing if their own validation losses compare. Otherwise they are to be scored again, on the whole of each
    validation text, and this returns the weight of each text: the mean of its weights in the runs' mixtures.
    """
    plans = {comparison.label(trial.varied): trial.plan for trial in trials if trial.plan}
    own = set()  # what each run's own validation loss depends on
    for trial in trials:
        if plan := trial.plan:
            sets = [(data.fingerprint, weight) for data, weight in validation_sets(plan)]
            sequences = trial.settings.get("eval_sequences", plan.cfg.eval_sequences)
            own.add((plan.shape.block_size, sequences, plan.cfg.dpo_beta, *sets))
    if rewarded := [plan for plan in plans.values() if plan.cfg.reward]:
        judged_by = {(repr(x.cfg.reward), x.data and x.data.fingerprint) for x in rewarded}
        if len(rewarded) < len(plans) or len(judged_by) > 1 or len({sequences for _, sequences, *_ in own}) > 1:
            raise UserError(
                "runs compare only on the same --reward and prompts; compare these with eval.py --questions"
            )
        return {}
    has_pairs = any(plan.data and plan.data.is_pairs for plan in plans.values())
    is_plain = all(config.get("about", {}).get("has_plain_loss", True) for config in read_configs(trials))
    if len(own) == 1 and (has_pairs or is_plain):
        return {}
    if has_pairs:
        raise UserError(
            "DPO's loss depends on dpo_beta and on which pairs are scored, so it cannot rank these runs.\n"
            "Train each with train.py, and compare them with eval.py --data."
        )
    weights: dict[tuple[int, int], float] = {}
    for name, plan in plans.items():
        texts = [(validation_text(data, plan.shape.block_size), weight) for data, weight in validation_sets(plan)]
        if weights and weights.keys() != dict(texts).keys():
            advice = "their validation text differs, so prepare each dataset with the same --val"
            if {text for text, _ in weights} == {text for text, _ in dict(texts)}:
                advice = "they hold other conversations whole, so raise the smaller --block_size"
            raise UserError(f"{name} and {next(iter(plans))} would not be scored on the same targets: {advice}")
        for text, weight in texts:
            weights[text] = weights.get(text, 0) + weight / len(plans)
    return weights


def scored_again(trial: Trial, weights: dict[tuple[int, int], float]) -> Settings:
    """Returns the plain cross-entropy of a run's best checkpoint, on every target of the validation texts."""
    assert trial.plan
    saved, context = loading.load(trial.folder / "ckpt.pt"), trial.plan.shape.block_size
    model, loss, bits, total = saved.model(runtime.pick_device(trial.plan.cfg.device)), 0.0, 0.0, 0.0
    for data, _ in validation_sets(trial.plan):
        weight = weights[validation_text(data, context)]
        score = scoring.validation_loss(model, data, saved.tokenizer.token_bytes, context)
        loss, bits, total = loss + weight * score["loss"], bits + weight * (score["bits_per_byte"] or 0), total + weight
    return {"val_loss": loss / total, "bits_per_byte": bits / total or None}


def read_configs(trials: list[Trial]) -> list[Settings]:
    """Returns each run's config.json, if it has begun. It must have stood on the data and the base as they are now."""
    configs = [read_json_if_there(trial.folder / "config.json") for trial in trials]
    for trial, config in zip(trials, configs, strict=True):
        data, about = trial.plan and trial.plan.data, config.get("about")
        if data and isinstance(about, dict) and about.get("data_fingerprint") != data.fingerprint:
            raise UserError(
                f"{data.path} has been prepared again since the sweep began, so {trial.folder} trained on other data.\n"
                "Prepare the old text again, or choose another --out_dir."
            )
        if trial.plan and isinstance(about, dict) and lineage.has_other_base(about, trial.plan):
            raise UserError(
                f"{trial.plan.cfg.init_from} has changed since the sweep began, so {trial.folder} started from other "
                "weights.\nPut the old model back, or choose another --out_dir."
            )
    first_of: dict[str, object] = {}  # what the first run that named a teacher or a reward found there
    for trial, config in zip(trials, configs, strict=True):
        for flag, key in (("teacher", "teacher"), ("reward", "rewards")) if config else ():
            found = config.get("about", {}).get(key)
            if found and first_of.setdefault(repr(config.get(flag)), found) != found:
                raise UserError(f"--{flag} changed during the sweep, before {trial.folder}; choose another --out_dir")
    return configs


def results(trials: list[Trial], statuses: dict[Path, str], weights: dict[tuple[int, int], float]) -> list[Settings]:
    named = [*trials[0].varied, *(name for trial in trials for name in trial.in_arm)]
    rows, differing = [], comparison.differing_settings(read_configs(trials), named)
    for trial, others in zip(trials, differing, strict=True):
        result = comparison.read_result(trial.folder, statuses.get(trial.folder, "stopped"))
        result |= scored_again(trial, weights) if weights and result["status"] == "finished" else {}
        rows.append(trial.varied | {"seed": trial.settings["seed"]} | result | others)
    # Every row has every column, even that of a run which has not ended.
    names = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    return [{name: row.get(name) for name in names} for row in rows]
