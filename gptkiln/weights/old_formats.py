"""The settings that an earlier release did not store, with the values that its runs had.

They are written out here, so that editing config.py cannot change an old model or an old run. When you add a field to
config.py whose default is not how things were before, add its old value here.
"""

from config import Settings

MODEL_SETTINGS: Settings = dict(
    qkv_bias=False, sliding_window=None, rope_scaling=None, layers_without_rope=(), attention_dropout=None,
    token_noise=0.0,
)  # fmt: skip
TRAINING_SETTINGS: Settings = dict(
    mix=None, train_minutes=None, epochs=None, lora_rank=None, lora_alpha=None, embed_weight_decay=0.0,
    gpu_kernels=True, memorize=False, anchor=0.0, dpo_beta=0.1, watch=None, allow_lookahead=False,
    head_start=False, cpu_kernels=False, reward=None, samples_per_prompt=8, reply_tokens=None, reply_temperature=1.0,
    teacher=None, questions=None,
)  # fmt: skip
SETTINGS = MODEL_SETTINGS | TRAINING_SETTINGS
