"""The range that each setting must lie in. A field that you add to config.py is checked only if you list it here."""

from config import LR_GROUPS, GPTConfig, Settings, UserError

POSITIVE = {
    *("block_size", "vocab_size", "n_layer", "n_head", "n_embed", "n_kv_head", "head_size", "mlp_ratio", "mlp_size"),
    *("norm_eps", "rope_base", "max_iters", "train_tokens", "train_flops", "batch_size", "target_batch", "adam_eps"),
    *("gradient_accumulation_steps", "eval_interval", "eval_iters", "eval_sequences", "log_interval"),
    *("save_interval", "max_minutes", "iters_cap", "max_skipped", "decay_fraction", "train_minutes"),
    *("lora_rank", "lora_alpha", "sliding_window", "ngram_buckets", "epochs", "dpo_beta"),
    *("samples_per_prompt", "reply_tokens", "reply_temperature"),
}
BELOW_ONE = {"dropout", "token_noise", "attention_dropout", "beta1", "beta2", "muon_momentum"}
AT_MOST = {
    "n_layer": 1000,
    "mlp_ratio": 1000,
    "decay_fraction": 1,
    "train_flops": 1e30,
    "train_minutes": 365 * 24 * 60,
    "epochs": 10**6,
    "samples_per_prompt": 4096,
    "reply_temperature": 100,
    **dict.fromkeys(("n_head", "n_embed", "n_kv_head", "head_size", "sample_tokens", "lora_rank"), 2**16),
    **dict.fromkeys(("block_size", "vocab_size", "mlp_size", "batch_size", "target_batch", "ngram_buckets"), 2**24),
    **dict.fromkeys(("gradient_accumulation_steps", "eval_iters", "reply_tokens"), 2**24),
}
NOT_NEGATIVE = {
    *("learning_rate", "min_lr", "warmup_iters", "lr_decay_iters", "weight_decay", "embed_weight_decay", "grad_clip"),
    *("rate_scale", "matrix_gain", "table_gain", "head_gain", "vector_gain", "anchor", "seed", "loss_chunk"),
    *(name for group in LR_GROUPS for name in (f"max_{group}_lr", f"{group}_alpha")),
    *("save_minutes", "keep_checkpoints", "max_new_tokens", "num_samples", "temperature", "top_k", "top_p", "min_p"),
    "repetition_penalty",
}
SETTINGS_WITH_LIMITS = {*POSITIVE, *BELOW_ONE, *AT_MOST, *NOT_NEGATIVE}


def check_ranges(settings: Settings) -> None:
    """Raises a UserError for the first number that is outside its limits."""
    for name, value in settings.items():
        if not (isinstance(value, int | float) and name in SETTINGS_WITH_LIMITS):
            continue
        if name in POSITIVE and value <= 0:
            raise UserError(f"--{name} is {value}; it must be above 0")
        if value < 0:
            raise UserError(f"--{name} is {value}; it must be 0 or more")
        if name in BELOW_ONE and value >= 1:
            raise UserError(f"--{name} is {value}; it must be below 1")
        highest = AT_MOST.get(name, 2**63 - 1)
        if value > highest:
            raise UserError(f"--{name} is {value}; it must be at most {highest}")


def check_shape(config: GPTConfig) -> None:
    """Raises a UserError if no model can be built from these settings."""
    check_ranges(vars(config))
    if not config.head_size and config.n_embed % config.n_head:
        raise UserError(f"--n_embed {config.n_embed} is not divisible by --n_head {config.n_head}; change one of them")
    if config.n_head % config.kv_heads:
        raise UserError(
            f"--n_head {config.n_head} is not divisible by --n_kv_head {config.kv_heads}; change one of them"
        )
    if config.positions == "rope" and config.head_width % 2:
        raise UserError(
            f"RoPE rotates pairs of channels, and a head is {config.head_width} wide; make n_embed / n_head even"
        )
    if config.rope_scaling and not (min(config.rope_scaling) > 0 and config.rope_scaling[1] < config.rope_scaling[2]):
        raise UserError("--rope_scaling needs numbers above 0, with its low factor below its high one")
