"""Fits the context length and the micro-batch to the device's memory, by estimate, before anything is allocated."""

from dataclasses import replace

from config import TrainingConfig, UserError
from gptkiln.corpus import load
from gptkiln.device import memory, runtime
from gptkiln.inference import kept_decoders
from gptkiln.planning import estimate
from gptkiln.planning.plan import Plan, trained_meta_model
from gptkiln.planning.table import OPEN, Table

ALWAYS_FITS = 512  # tokens. The context is never made shorter than this to save memory.
FITS_CHATS = "to suit these conversations"
FITS_MEMORY = "to fit the device's memory, with the same global batch"


def micro_batches(cfg: TrainingConfig, ranks: int, at_most: int) -> list[int]:
    """Returns the micro-batch sizes that divide each rank's part of the global batch, largest first."""
    per_rank = cfg.global_batch // ranks
    return [size for size in range(min(per_rank, at_most), 0, -1) if per_rank % size == 0]


def with_micro_batch(cfg: TrainingConfig, ranks: int, size: int) -> TrainingConfig:
    return replace(cfg, batch_size=size, gradient_accumulation_steps=cfg.global_batch // ranks // size)


def longest_that_fits(table: Table, plan: Plan, length: int) -> int:
    """Shortens `length` until one sequence fits in memory, with activation checkpointing if need be."""
    device = runtime.device_for(table.cfg.device)
    if not runtime.is_available(device):
        return length
    cfg = replace(table.cfg, recompute=True)
    total = memory.memory_for_training(runtime.pick_device(device))
    while length > ALWAYS_FITS:
        model = trained_meta_model(replace(table.model_config, block_size=length), cfg, plan.adapter)
        state_bytes = estimate.state_bytes(model, cfg)
        if state_bytes > memory.total_memory(runtime.pick_device(device)):  # `check_memory` will say so
            break
        # If the weights and the optimizer take nearly all of the memory, no shorter sequence would help.
        free = max(total - state_bytes, total / 5)
        if estimate.activation_bytes(model, cfg, 1, is_packed=True) <= free:
            break
        length = max(ALWAYS_FITS, length * 3 // 4 // 64 * 64)
    return length


def set_context(table: Table, plan: Plan, wanted: int) -> None:
    """Sets block_size for conversations, as near to `wanted` as the model and the memory allow."""

    def fitted(limit: int) -> int:
        limit = longest_that_fits(table, plan, limit)
        if not plan.data or plan.objective.generates_batches:
            return limit
        return load.context_within(plan.data, limit)  # an example that is skipped anyway does not lengthen it

    if plan.resumed:
        return
    if not plan.start:
        length = max(fitted(wanted), table.model_config.block_size)
    elif table.model_config.positions == "rope" or table.cfg.lora_rank:
        length = fitted(min(wanted, plan.start.config.block_size))
    else:  # a shorter context would cut off the rest of the position embeddings
        length = plan.start.config.block_size
    table.fill(FITS_CHATS, (*OPEN, "preset", "saved"), block_size=length)


def fit_micro_batch(table: Table, plan: Plan) -> None:
    """Shrinks the micro-batch until it fits. If one sequence is too much, it turns on activation checkpointing.

    On a CPU it does so only for conversations, whose sequences are as long as the data makes them.
    """
    name = runtime.device_for(table.cfg.device)
    is_packed = bool(plan.data and plan.data.chat_datasets)
    if (name == "cpu" and not is_packed) or table.cfg.fit_batch or plan.resumed or not runtime.is_available(name):
        return
    model = trained_meta_model(table.model_config, table.cfg, plan.adapter)
    device = runtime.pick_device(name)
    free = memory.memory_for_training(device) - estimate.state_bytes(model, table.cfg)
    if plan.objective.generates_batches and runtime.has_graphs(device):
        free -= kept_decoders.most_kept_bytes(model, device)
    if free <= 0 and not is_packed:
        return

    def fits(size: int) -> bool:
        return estimate.activation_bytes(model, replace(table.cfg, device=name), size, is_packed) <= free

    table.fill(FITS_MEMORY, recompute=not fits(1))
    if table.is_users("batch_size") or table.is_users("gradient_accumulation_steps"):
        return
    size = next(filter(fits, micro_batches(table.cfg, plan.ranks, table.cfg.batch_size)), 1)
    accumulation = table.cfg.global_batch // plan.ranks // size
    table.fill(FITS_MEMORY, (*OPEN, "preset"), batch_size=size, gradient_accumulation_steps=accumulation)
    if plan.objective.loads_second_model and device.type == "cuda":
        table.fill("the estimate leaves out the second model", fit_batch=True)


def memory_advice(cfg: TrainingConfig, ranks: int) -> str:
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
        can_adapt = plan.start and not (plan.resumed or plan.adapter)
        advice = "add --lora_rank 16, or choose a smaller model" if can_adapt else "make the model smaller"
        raise UserError(f"the weights and optimizer need {sizes}; {advice}")
    if not cfg.fit_batch and estimate.activation_bytes(model, cfg, cfg.batch_size) > 3 * total:
        raise UserError(f"a micro-batch is far beyond the memory of {cfg.device}; {memory_advice(cfg, plan.ranks)}")
