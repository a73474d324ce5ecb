"""Fits the context length and the micro-batch to the device's memory, by estimate, before anything is allocated.

`table` holds the settings that are being decided, and `table.fill(reason, ...)` sets those that the user did not set.
`plan.checkpoint` is the checkpoint that the run fine-tunes or resumes, or None when it trains from scratch.
"""

from dataclasses import replace

from config import TrainingConfig, UserError
from gptkiln.corpus import load
from gptkiln.device import memory, runtime
from gptkiln.inference import kept_decoders
from gptkiln.planning import estimate
from gptkiln.planning.plan import Plan, trained_meta_model
from gptkiln.planning.table import OPEN, SettingsTable

MIN_FITTED_CONTEXT = 512  # tokens. The context is never made shorter than this to save memory.
# The reasons that are shown to the user beside the settings that this module chooses.
FITS_CHATS_REASON = "to suit these conversations"
FITS_MEMORY_REASON = "to fit the device's memory, with the same global batch"


def micro_batches(cfg: TrainingConfig, ranks: int, at_most: int) -> list[int]:
    """Returns the micro-batch sizes that divide each rank's part of the global batch, largest first."""
    per_rank = cfg.global_batch // ranks
    return [size for size in range(min(per_rank, at_most), 0, -1) if per_rank % size == 0]


def with_micro_batch(cfg: TrainingConfig, ranks: int, size: int) -> TrainingConfig:
    return replace(cfg, batch_size=size, gradient_accumulation_steps=cfg.global_batch // ranks // size)


def longest_that_fits(table: SettingsTable, plan: Plan, length: int) -> int:
    """Shortens `length` until one sequence fits in memory, assuming that activation checkpointing is on."""
    device = runtime.device_for(table.cfg.device)
    if not runtime.is_available(device):
        return length
    cfg = replace(table.cfg, recompute=True)
    total = memory.memory_for_training(runtime.pick_device(device))
    while length > MIN_FITTED_CONTEXT:
        model = trained_meta_model(replace(table.model_config, block_size=length), cfg, plan.adapter)
        state_bytes = estimate.state_bytes(model, cfg)
        if state_bytes > memory.total_memory(runtime.pick_device(device)):  # `check_memory` will refuse this run
            break
        # Allow activations at least a fifth of the memory. With less than that left, a shorter context would not help.
        free = max(total - state_bytes, total / 5)
        if estimate.activation_bytes(model, cfg, 1, is_packed=True) <= free:
            break
        length = max(MIN_FITTED_CONTEXT, length * 3 // 4 // 64 * 64)
    return length


def set_context(table: SettingsTable, plan: Plan, wanted: int) -> None:
    """Sets block_size for conversations, as near to `wanted` as the model and the memory allow."""

    def fitted_context(limit: int) -> int:
        limit = longest_that_fits(table, plan, limit)
        if not plan.data or plan.objective.generates_batches:
            return limit
        # Shrink to the longest conversation within the limit. Longer ones are skipped, so they need no room.
        return load.context_within(plan.data, limit)

    if plan.resumed:
        return
    if not plan.checkpoint:
        length = max(fitted_context(wanted), table.model_config.block_size)
    elif table.model_config.positions == "rope" or table.cfg.lora_rank:
        length = fitted_context(min(wanted, plan.checkpoint.config.block_size))
    else:  # a shorter context would cut off the rest of the position embeddings
        length = plan.checkpoint.config.block_size
    table.fill(FITS_CHATS_REASON, (*OPEN, "preset", "saved"), block_size=length)


def fit_micro_batch(table: SettingsTable, plan: Plan) -> None:
    """Shrinks the micro-batch until it fits. If even one sequence does not fit, turns on activation checkpointing.

    On a CPU, this is done only when training on conversations, since there the data decides the sequence length.
    """
    device_name = runtime.device_for(table.cfg.device)
    is_packed = bool(plan.data and plan.data.chat_datasets)
    is_plain_text_on_cpu = device_name == "cpu" and not is_packed
    if is_plain_text_on_cpu or table.cfg.fit_batch or plan.resumed or not runtime.is_available(device_name):
        return
    model = trained_meta_model(table.model_config, table.cfg, plan.adapter)
    device = runtime.pick_device(device_name)
    free = memory.memory_for_training(device) - estimate.state_bytes(model, table.cfg)
    # An objective that generates its own batches, such as GRPO, keeps KV caches for its CUDA graphs.
    if plan.objective.generates_batches and runtime.has_graphs(device):
        free -= kept_decoders.max_kept_bytes(model, device)
    if free <= 0 and not is_packed:
        return

    def fits(size: int) -> bool:
        return estimate.activation_bytes(model, replace(table.cfg, device=device_name), size, is_packed) <= free

    table.fill(FITS_MEMORY_REASON, recompute=not fits(1))
    if table.is_set_by_user("batch_size") or table.is_set_by_user("gradient_accumulation_steps"):
        return
    size = next(filter(fits, micro_batches(table.cfg, plan.ranks, table.cfg.batch_size)), 1)
    accumulation = table.cfg.global_batch // plan.ranks // size
    table.fill(FITS_MEMORY_REASON, (*OPEN, "preset"), batch_size=size, gradient_accumulation_steps=accumulation)
    # The estimate leaves out a second model, as in distillation. `fit_batch` measures what fits by trying it.
    if plan.objective.loads_second_model and device.type == "cuda":
        table.fill("the estimate leaves out the second model", fit_batch=True)


def memory_advice(cfg: TrainingConfig, ranks: int) -> str:
    """Returns the advice for an error message about running out of memory."""
    if cfg.batch_size == 1:
        return "try --recompute, a smaller --loss_chunk or --block_size, or a smaller model"
    half = with_micro_batch(cfg, ranks, micro_batches(cfg, ranks, cfg.batch_size // 2)[0])
    smaller = f"--batch_size {half.batch_size} --gradient_accumulation_steps {half.gradient_accumulation_steps}"
    return f"the same global batch fits in less with {smaller}, or use --batch_size auto"


def check_memory(plan: Plan) -> None:
    """Refuses a run that is sure not to fit in memory."""
    cfg = plan.cfg
    model = plan.meta_model()
    needed = estimate.state_bytes(model, cfg)
    total = memory.total_memory(runtime.pick_device(cfg.device))
    if needed > total:
        sizes = f"{needed / 1e9:,.0f} GB, and {cfg.device} has {total / 1e9:.0f}"
        can_use_lora = plan.checkpoint and not (plan.resumed or plan.adapter)
        advice = "add --lora_rank 16, or choose a smaller model" if can_use_lora else "make the model smaller"
        raise UserError(f"the weights and optimizer need {sizes}; {advice}")
    if not cfg.fit_batch and estimate.activation_bytes(model, cfg, cfg.batch_size) > 3 * total:
        raise UserError(f"a micro-batch is far beyond the memory of {cfg.device}; {memory_advice(cfg, plan.ranks)}")
