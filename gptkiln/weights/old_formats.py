"""The settings that an earlier release did not store, with the values that its runs had.

They are written out here, so that editing config.py cannot change an old model or an old run. When you add a field to
config.py whose default is not how things were before, add its old value here.
"""

from typing import Any

from config import Settings

OPTIONAL_PARTS: Settings = dict(value_embeddings=False, key_shift=False, bigram_embeddings=False, bigram_buckets=16384)
MODEL_SETTINGS: Settings = dict(
    qkv_bias=False, sliding_window=None, rope_scaling=None, layers_without_rope=(), attention_dropout=None,
    token_noise=0.0,
) | OPTIONAL_PARTS  # fmt: skip
TRAINING_SETTINGS: Settings = dict(
    mix=None, train_minutes=None, epochs=None, lora_rank=None, lora_alpha=None, embed_weight_decay=0.0,
    gpu_kernels=True, memorize=False, anchor=0.0, dpo_beta=0.1, watch=None, allow_lookahead=False,
    head_start=False, cpu_kernels=False, reward=None, samples_per_prompt=8, reply_tokens=None, reply_temperature=1.0,
    teacher=None, questions=None, metric=None,
)  # fmt: skip
SETTINGS = MODEL_SETTINGS | TRAINING_SETTINGS


def progress_with_tokens(progress: Any, block_size: int) -> Any:
    """Up to version 0.4, a run's tokens were worked out from other counts. Damaged values are left for the caller."""
    if not isinstance(progress, dict) or "tokens" in progress:
        return progress
    kept = {name: value for name, value in progress.items() if name not in ("earlier_tokens", "drawn_tokens")}
    counts = [progress.get(name, 0) for name in ("sequences", "earlier_tokens", "drawn_tokens")]
    if not all(isinstance(count, int) for count in counts):
        return progress
    sequences, before_new_data, generated = counts
    return kept | {"tokens": generated or before_new_data + sequences * block_size}


def changed_rules(about: dict[str, Any]) -> set[str]:
    """Returns the settings of a run's config.json that the planner would no longer work out as that run did."""
    changed = {"head_start"}  # up to version 0.4, a rule turned it on
    version = about["versions"].get("gptkiln") if isinstance(about.get("versions"), dict) else None
    if version is None or str(version).startswith(("0.1.", "0.2.", "0.3.", "0.4.")):
        changed |= {"rate_scale", "dropout", "attention_dropout"}
    if "sources" not in about:  # before version 0.4
        changed |= {"max_iters", "weight_decay", "embed_weight_decay", "token_noise", "tie_embeddings"}
    return changed


def without_unused_parts(config: Settings) -> Settings:
    """A model without the speedrun's parts is stored as format 3 always was, so that its run's code/ still opens it."""
    return {
        name: value for name, value in config.items() if name not in OPTIONAL_PARTS or value != OPTIONAL_PARTS[name]
    }
