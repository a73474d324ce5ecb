"""Takes a run from its settings to its result: plans it, locks its folder, and calls the functions of train.py.

Planning resolves the user's flags into a `Plan`: the value of every setting, the data, and any checkpoint to start
from. A "timed run" is one with --train_minutes, whose model size and number of steps depend on the measured speed.
"""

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
from gptkiln.common.messages import STOPPED, command, say_if_slow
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

# A timed run is planned again after its model has been built and timed. These settings must not change then, because
# the model or its batches have already been set up with them.
FIXED_SETTINGS = (
    "batch_size",
    "gradient_accumulation_steps",
    "target_batch",
    "eval_sequences",
    "recompute",
    "head_start",
)


def plan_run(user_settings: Settings, ranks: Ranks) -> Plan:
    """Returns the plan for the settings that the user gave to train.py."""
    return planner.make_plan(flags.build(TrainOptions, user_settings), user_settings, ranks, objectives.choose)


@dataclass
class Driver:
    """Runs training from the command line or from Python. Its fields are train.py's functions of the same names."""

    set_up: Callable[[Plan, Ranks], State]
    set_learning_rates: Callable[[State], None]
    update: graphs.Update
    train: Callable[[State, Run], None]

    def run_command(self, argv: list[str] | None, description: str | None, started: float) -> None:
        """Runs train.py as a command. A UserError is printed without a traceback, and sets the exit status."""
        cpu.reuse_freed_memory()
        with command():
            result = self.run(train_flags.parse(argv, description), started, on_second_ctrl_c=signal.SIG_DFL)
        if result and result.status == "stopped":
            sys.exit(STOPPED)

    def run_from_python(self, keywords: Settings, started: float) -> Result:
        """Implements `train.fit`. `started` is the `time.perf_counter()` from which time limits are counted."""
        user_settings = train_flags.from_keywords(keywords)
        if user_settings.get("dry_run"):
            raise UserError("a dry run has no result for fit() to return; call train.main(['--dry_run', ...])")
        result = self.run(user_settings, started, on_second_ctrl_c=signal.default_int_handler)
        assert result
        return result

    def run(self, user_settings: Settings, started: float, on_second_ctrl_c: Any) -> Result | None:
        """Plans the run, builds the model and trains it. A dry run prints the plan and returns None."""
        with joined_ranks() as ranks:
            with ranks.only_rank_0_prints(), say_if_slow("opening the model and the data"):
                plan = plan_run(user_settings, ranks)
            if user_settings.get("dry_run"):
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
        """Returns the FLOPs per second of a throwaway model, from which the real model's size is chosen."""
        # Compiling, and initialising from the data's statistics (--head_start), take too long for a throwaway model.
        trial_plan = replace(plan, cfg=replace(plan.cfg, compile=False, head_start=False))
        # The trial's messages are hidden, since setting up the real run prints them again.
        with say_if_slow("timing this machine"), contextlib.redirect_stderr(io.StringIO()):
            speed = self.measure_speed(self.set_up(trial_plan, ranks))
        gc.collect()  # the state and its objective form a reference cycle, which holds the model's memory
        return speed

    def set_up_timed_run(self, plan: Plan, ranks: Ranks) -> State:
        """Chooses the model's size by the machine's speed, and then the number of steps by that model's speed."""
        if not plan.checkpoint:  # without a starting checkpoint, the model's size is still free to choose
            plan = rules.apply_rules(plan, self.measure_machine(plan, ranks))
            fitting.check_memory(plan)
        state = self.set_up(plan, ranks)
        plan = rules.apply_rules(plan, self.measure_speed(state), keep=(*vars(plan.model_config), *FIXED_SETTINGS))
        state.cfg = fitting.with_micro_batch(plan.cfg, ranks.size, state.cfg.batch_size)
        # Record where each setting's value came from in the new plan, for config.json.
        state.sources |= {name: entry.source for name, entry in plan.table.items() if entry.source != "default"}
        if not plan.resumed:  # the learning rates and weight decays depend on the new number of steps
            state.use_optimizer(make_optimizer(state.model, state.cfg, state.runtime.muon_dtype))
        with ranks.only_rank_0_prints():
            planner.announce(plan)
        return state
