"""The time of a speedrun's step over that of the default's. Any flags of train.py apply to both.

python -m benchmarks.step_ratio --data data/book --n_layer 3 --n_head 3 --n_embed 96 --block_size 128 --batch_size 12

The two take turns of a few steps in one process. A shared machine's speed drifts over seconds, which swamps a small
difference between separate processes, but is nearly the same in two neighbouring turns.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import train
from benchmarks.step_bytes import eager_state
from gptkiln.device import cpu, runtime

TURNS = 40
STEPS_IN_A_TURN = 5


def turn_timer(preset: str, folder: str) -> Callable[[], float]:
    """Sets up a run, and returns a function that trains it for one turn and gives the median seconds of a step."""
    last_step = 1 + (TURNS + 1) * STEPS_IN_A_TURN
    state = eager_state(["--preset", preset, *sys.argv[1:], "--max_iters", str(last_step)], Path(folder))
    batches = train.training_batches(state)

    def turn() -> float:
        seconds = []
        for _ in range(STEPS_IN_A_TURN):
            state.progress.step += 1
            batch = next(batches)
            start = time.perf_counter()
            train.update(state, batch)
            runtime.synchronize(state.device)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[1:])  # the first step finds the other model's weights in the CPU's cache

    turn()  # a warm-up
    return turn


def main() -> None:
    cpu.reuse_freed_memory()  # as train.py does
    with tempfile.TemporaryDirectory() as speedrun_folder, tempfile.TemporaryDirectory() as default_folder:
        speedrun_turn = turn_timer("speedrun", speedrun_folder)
        default_turn = turn_timer("none", default_folder)
        ratios = [speedrun_turn() / default_turn() for _ in range(TURNS)]
    low, median, high = statistics.quantiles(ratios, n=4)
    print(f"a speedrun's step takes {median:.2f}x the default's time; the quartiles are {low:.2f} and {high:.2f}")


if __name__ == "__main__":
    main()
