"""Keeps old checkpoints and runs loadable: the settings that earlier releases did not store, and their old values.

The values are written out here, so that editing config.py cannot change an old model or an old run. When you add a
field to config.py whose default changes the earlier behaviour, add the value that gives the earlier behaviour here.
"""

from typing import Any

from config import Settings

# The settings of the architecture's optional features, with the values that they have when the features are off.
FEATURES_OFF: Settings = dict(copy_attention=False, ngram_embeddings=False, ngram_buckets=16384)
MODEL_SETTINGS: Settings = dict(
    qkv_bias=False, sliding_window=None, rope_scaling=None, layers_without_rope=(), attention_dropout=None,
    token_noise=0.0,
) | FEATURES_OFF  # fmt: skip
TRAINING_SETTINGS: Settings = dict(
    mix=None, train_minutes=None, epochs=None, lora_rank=None, lora_alpha=None, embed_weight_decay=0.0,
    gpu_kernels=True, memorize=False, anchor=0.0, dpo_beta=0.1, watch=None, allow_lookahead=False,
    head_start=False, cpu_kernels=False, reward=None, samples_per_prompt=8, reply_tokens=None, reply_temperature=1.0,
    teacher=None, questions=None, metric=None,
)  # fmt: skip
SETTINGS = MODEL_SETTINGS | TRAINING_SETTINGS


def progress_with_tokens(progress: Any, block_size: int) -> Any:
    """Returns a checkpoint's progress counters with `tokens`, the number of tokens that the run has trained on.

    Up to version 0.4, checkpoints stored other counts instead: `drawn_tokens` for generated tokens, and
    `earlier_tokens` for tokens from before the run changed its data. Damaged values are returned unchanged, for the
    caller to report.
    """
    if not isinstance(progress, dict) or "tokens" in progress:
        return progress
    kept = {name: value for name, value in progress.items() if name not in ("earlier_tokens", "drawn_tokens")}
    counts = [progress.get(name, 0) for name in ("sequences", "earlier_tokens", "drawn_tokens")]
    if not all(isinstance(count, int) for count in counts):
        return progress
    sequences, before_new_data, generated = counts
    return kept | {"tokens": generated or before_new_data + sequences * block_size}


def changed_rules(run_metadata: dict[str, Any]) -> set[str]:
    """Returns the names of the settings whose automatic values are chosen differently now than in an old run.

    `run_metadata` is the part of the run's config.json that describes the run, including its version of gptkiln.
    """
    changed = {"head_start"}  # up to version 0.4, this setting was turned on automatically
    version = run_metadata["versions"].get("gptkiln") if isinstance(run_metadata.get("versions"), dict) else None
    if version is None or str(version).startswith(("0.1.", "0.2.", "0.3.", "0.4.")):
        changed |= {"rate_scale", "dropout", "attention_dropout"}
    if "sources" not in run_metadata:  # before version 0.4
        changed |= {"max_iters", "weight_decay", "embed_weight_decay", "token_noise", "tie_embeddings"}
    return changed


def without_unused_parts(config: Settings) -> Settings:
    """Returns a model's config without the settings of the optional features that it does not use.

    A run's folder keeps a copy of the scripts that trained it. If that copy is older than these settings, it can open
    the run's checkpoints only as long as they do not mention the settings.
    """
    return {name: value for name, value in config.items() if name not in FEATURES_OFF or value != FEATURES_OFF[name]}
