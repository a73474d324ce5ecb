"""Takes a run from its settings to its result: plans it, locks its folder, and calls the functions of train.py."""

import contextlib
import gc
import io
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from config import Settings, UserError
from gptkiln.common import flags
from gptkiln.common.messages import STOPPED, command, said_if_slow
from gptkiln.common.options import TrainOptions
from gptkiln.device import cpu, cpu_threads, memory, runtime
from gptkiln.device.distributed import Ranks, joined_ranks
from gptkiln.inference import decoder
from gptkiln.planning import fitting, planner, rules, train_flags
from gptkiln.planning.plan import Plan
from gptkiln.training import graphs, objectives, run_folder
from gptkiln.training.run import Run
from gptkiln.training.state import State
from gptkiln.training.verdict import Result
from optim import make_optimizer

# What a timed run keeps when it is planned again, once its model has been built and timed
BUILT_WITH = ("batch_size", "gradient_accumulation_steps", "target_batch", "eval_sequences", "recompute", "head_start")


def plan_run(given: Settings, ranks: Ranks) -> Plan:
    """Returns the plan for these flags of train.py."""
    return planner.make_plan(flags.build(TrainOptions, given), given, ranks, objectives.choose)


@dataclass
class Driver:
    """Its fields are train.py's functions of the same names."""

    set_up: Callable[[Plan, Ranks], State]
    set_learning_rates: Callable[[State], None]
    update: graphs.Update
    train: Callable[[State, Run], None]

    def run_command(self, argv: list[str] | None, description: str | None, started: float) -> None:
        """Runs train.py as a command, whose mistakes are messages and whose result is its exit status."""
        cpu.reuse_freed_memory()
        with command():
            result = self.run(train_flags.parse(argv, description), started, on_second_ctrl_c=signal.SIG_DFL)
        if result and result.status == "stopped":
            sys.exit(STOPPED)

    def run_from_python(self, keywords: Settings, started: float) -> Result:
        given = train_flags.from_keywords(keywords)
        if given.get("dry_run"):
            raise UserError("a dry run has no result for fit() to return; call train.main(['--dry_run', ...])")
        result = self.run(given, started, on_second_ctrl_c=signal.default_int_handler)
        assert result
        return result

    def run(self, given: Settings, started: float, on_second_ctrl_c: Any) -> Result | None:
        """Plans the run, builds the model and trains it. A dry run prints the plan and returns None."""
        with joined_ranks() as ranks:
            with ranks.only_rank_0_prints(), said_if_slow("opening the model and the data"):
                plan = plan_run(given, ranks)
            if given.get("dry_run"):
                print(planner.dry_run_report(plan))
                return None
            with (
                run_folder.locked(plan.cfg, ranks),
                memory.out_of_memory(lambda: fitting.memory_advice(plan.cfg, ranks.size)),
                memory.limited_to_free_memory(runtime.pick_device(plan.cfg.device), plan.cfg.fit_batch),
                cpu_threads.sharing_cores(plan.cfg.device),
                decoder.allowing_graphs(plan.cfg.cuda_graphs is not False),
            ):
                state = self.set_up_timed_run(plan, ranks) if plan.minutes else self.set_up(plan, ranks)
                run = Run(state, started)
                with state.signals.catching(on_second_ctrl_c), run:
                    with run.saving_if_interrupted():
                        self.train(state, run)
                    return run.conclude()

    # For --train_minutes

    def measure_speed(self, state: State) -> float:
        """Times real updates, and returns the FLOPs per second over all the ranks. The state is left as it was."""

        def generate_and_update(state: State, _: Any) -> Any:  # generating the batch takes most of the time
            return self.update(state, next(state.objective.batches(iter(()))))

        update = generate_and_update if state.objective.generates_batches else self.update
        state.step_seconds = graphs.step_seconds(update, self.set_learning_rates, state)
        step_flops = state.flops_per_token * state.block_size * state.cfg.global_batch
        return state.ranks.minimum(int(step_flops / state.step_seconds))[0]

    def measure_machine(self, plan: Plan, ranks: Ranks) -> float:
        """Times a run that is then thrown away, to choose the size by. Compiling it would cost more than it tells."""
        quick = replace(plan, cfg=replace(plan.cfg, compile=False, head_start=False))
        with said_if_slow("timing this machine"), contextlib.redirect_stderr(io.StringIO()):  # the real run's will do
            speed = self.measure_speed(self.set_up(quick, ranks))
        gc.collect()  # a state and its objective refer to each other, so it holds its memory until then
        return speed

    def set_up_timed_run(self, plan: Plan, ranks: Ranks) -> State:
        """Chooses the model's size by the machine's speed, and then the number of steps by that model's speed."""
        if not plan.start:
            plan = rules.apply_rules(plan, self.measure_machine(plan, ranks))
            fitting.check_memory(plan)
        state = self.set_up(plan, ranks)
        plan = rules.apply_rules(plan, self.measure_speed(state), keep=(*vars(plan.model_config), *BUILT_WITH))
        state.cfg = fitting.with_micro_batch(plan.cfg, ranks.size, state.cfg.batch_size)
        state.sources |= {name: entry.source for name, entry in plan.table.items() if entry.source != "default"}
        if not plan.resumed:  # its learning rates and weight decays follow the length
            state.use_optimizer(make_optimizer(state.model, state.cfg, state.runtime.muon_dtype))
        with ranks.only_rank_0_prints():
            planner.announce(plan)
        return state
