"""Sets a run up under --train_minutes, where its size and then its length follow from timing it on this machine."""

import contextlib
import gc
import io
from collections.abc import Callable
from dataclasses import replace

from gptkiln.device.ranks import Ranks
from gptkiln.planning.plan import announce, check_memory
from gptkiln.planning.rules import Plan, decided, with_micro_batch
from gptkiln.training.state import State
from optim import make_optimizer

SetUp = Callable[[Plan, Ranks], State]  # train.set_up
StepSeconds = Callable[[State], float]  # train.step_seconds


def measured_speed(state: State, step_seconds: StepSeconds) -> float:
    """FLOPs a second over all the ranks, in real updates."""
    state.step_seconds = step_seconds(state)
    step_flops = state.flops_per_token * state.row_length * state.cfg.global_batch
    return state.ranks.minimum(int(step_flops / state.step_seconds))[0]


def first_speed(plan: Plan, ranks: Ranks, set_up: SetUp, step_seconds: StepSeconds) -> float:
    """Times a run that is then thrown away, to choose the size by. Compiling it would cost more than it tells."""
    with contextlib.redirect_stderr(io.StringIO()):  # the real run gives the same notices
        speed = measured_speed(set_up(replace(plan, cfg=replace(plan.cfg, compile=False)), ranks), step_seconds)
    gc.collect()  # a state and its objective refer to each other, so it holds its memory until then
    return speed


def set_up_in_time(plan: Plan, ranks: Ranks, set_up: SetUp, step_seconds: StepSeconds) -> State:
    if not plan.start:
        plan = decided(plan, first_speed(plan, ranks, set_up, step_seconds))
        check_memory(plan)
    state = set_up(plan, ranks)
    batch = ("batch_size", "gradient_accumulation_steps", "target_batch", "eval_sequences", "recompute")
    plan = decided(plan, measured_speed(state, step_seconds), keep=(*vars(plan.shape), *batch))
    state.cfg = with_micro_batch(plan.cfg, ranks.size, state.cfg.batch_size)
    state.sources |= {name: entry.source for name, entry in plan.table.items() if entry.source != "default"}
    if not plan.resumed:  # its rates and decays follow the length
        state.use_optimizer(make_optimizer(state.model, state.cfg, state.runtime.muon_dtype))
    with ranks.leader_speaks():
        announce(plan)
    return state
