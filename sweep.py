"""Train once for each combination of settings and each seed, then say which did best.

python sweep.py --vary learning_rate=1e-3,2e-3,4e-3 --seeds 3 --out_dir out/rates
python sweep.py --vary preset=cpu,gpt2+cpu --vary dropout=0,0.1 --max_iters 200 --out_dir out/grid
python sweep.py --arm "--dropout 0.1" --arm "--n_layer 6 --n_embed 96" --seeds 3 --out_dir out/ideas

Every other flag goes to train.py. After a stop or a kill, the same command continues the sweep.
"""

from config import GPTConfig, TrainingConfig, UserError
from gptkiln.common import flags
from gptkiln.common.options import SweepOptions, TrainOptions

FLAG_CLASSES = (SweepOptions, TrainOptions, GPTConfig, TrainingConfig)
if __name__ == "__main__":
    flags.handle_help_early(__doc__, *FLAG_CLASSES)

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import train
from gptkiln import VERSION
from gptkiln.common import project, storage
from gptkiln.common.messages import STOPPED, command, program, say, shell_join
from gptkiln.device.distributed import Ranks
from gptkiln.planning.plan import Plan
from gptkiln.sweeps import comparison, fairness, results, runner
from gptkiln.sweeps.trials import Trial, check_same_code, how_to_continue, list_trials, read_sweep_state


def measure_speed(plan: Plan, jobs: int | None) -> float:
    """Measures the FLOPs per second once for all the runs, so that timing noise cannot give them different plans."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // max(1, jobs or 1)))
    try:
        with tempfile.TemporaryDirectory() as folder:
            plan = replace(plan, cfg=replace(plan.cfg, out_dir=folder))
            return train.driver().measure_machine(plan, Ranks())
    finally:
        torch.set_num_threads(threads)
        torch.cuda.empty_cache()


def show_old_sweep(folder: Path, trials: list[Trial]) -> None:
    """Prints the results of a sweep that another version of gptkiln began. New runs would not be comparable."""
    table = folder / "results.csv"
    if table.exists():
        print(comparison.report(results.read_csv(table)))
    if not table.exists() or not all(trial.has_ended for trial in trials):
        raise UserError(
            f"another version of gptkiln began the sweep in {folder}, and new runs would not compare with its own.\n"
            + how_to_continue(folder)
        )


def train_all(folder: Path, trials: list[Trial], environments: list[dict[str, str]]) -> dict[Path, str]:
    """Keeps a copy of the code in the sweep's folder, and trains every run that has not ended."""
    code = folder / project.code_folder(folder)
    if not code.exists():
        with storage.writing(code):
            project.write_copy(code)
    # The runs execute a temporary copy of the code. So editing the scripts during the sweep affects no run, and the
    # copy in the sweep's folder, which someone else may have written, is never executed.
    with tempfile.TemporaryDirectory() as private, storage.writing(folder):
        project.write_copy(Path(private, "code"))
        return runner.run_trials(trials, Path(private, "code", "train.py"), environments)


def exit_if_unfinished(trials: list[Trial], rows: list[results.Row]) -> None:
    failed = [trial for trial, row in zip(trials, rows, strict=True) if row["status"] == "failed"]
    if failed:
        raise UserError(f"{len(failed)} run(s) failed; {failed[0].folder / 'output.txt'} says why")
    if any(row["status"] == "stopped" for row in rows):
        say("the sweep is not finished; the same command continues it")
        sys.exit(STOPPED)


def main(argv: list[str] | None = None) -> None:
    with command():
        given = flags.parse(argv, __doc__, *FLAG_CLASSES)
        options = flags.build(SweepOptions, given)
        if not (options.vary or options.arm) or "out_dir" not in given:
            raise UserError("say what to vary and where to write, as in: --vary dropout=0,0.1 --out_dir out/dropout")
        if "resume_from_checkpoint" in given:
            raise UserError("a sweep's runs start anew; to start them all from one model, use --init_from")
        folder = Path(given["out_dir"])
        dry_run = given.get("dry_run", False)
        sweep_only_flags = (*vars(options), "out_dir", "dry_run", "resume")
        shared = {name: value for name, value in given.items() if name not in sweep_only_flags}  # these go to every run

        trials = list_trials(options, shared, folder)
        sweep_state = read_sweep_state(folder, shared, list(trials[0].varied))
        if sweep_state.get("gptkiln") != VERSION:
            show_old_sweep(folder, trials)
            return
        check_same_code(folder)

        fairness.plan_trials(trials, sweep_state, dry_run, lambda plan: measure_speed(plan, options.jobs))
        fairness.rescoring_weights(trials)  # this refuses runs that could not be compared, before any is trained
        if dry_run:
            for trial in trials:
                print(shell_join([*program("train"), *trial.arguments]))
            return

        environments = runner.worker_environments(options.jobs, shared.get("device"))
        with storage.locked(folder, f"another sweep is running in {folder}; stop it, or choose another --out_dir"):
            storage.write_json(folder / "sweep.json", sweep_state)
            statuses = train_all(folder, trials, environments)
            # Checked again, since only a run that has started reports whether the user's code changes the loss.
            weights = fairness.rescoring_weights(trials)
            rows = fairness.collect_results(trials, statuses, weights)
            results.write_csv(folder / "results.csv", rows)

        print(comparison.report(rows))
        if weights:
            print("The runs' own losses would not compare, so each was scored on the whole validation split.")
        exit_if_unfinished(trials, rows)


if __name__ == "__main__":
    main()
