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
    flags.answer_early(__doc__, *FLAG_CLASSES)

import shlex
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

import train
from gptkiln.common import project, storage
from gptkiln.common.messages import MISTAKE, STOPPED, command, program, say
from gptkiln.device.distributed import Ranks
from gptkiln.planning.rules import Plan
from gptkiln.sweeps import comparison, fairness
from gptkiln.sweeps.trials import check_trials, list_trials, read_record, run_trials, worker_environments
from gptkiln.training import autotune


def timed_speed(plan: Plan, jobs: int | None) -> float:
    """Times the machine once for all the runs, so that noise in a timing gives no two of them different plans."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // max(1, jobs or 1)))
    try:
        with tempfile.TemporaryDirectory() as folder:
            plan = replace(plan, cfg=replace(plan.cfg, out_dir=folder))
            return autotune.first_speed(plan, Ranks(), train.set_up, train.step_seconds)
    finally:
        torch.set_num_threads(threads)
        torch.cuda.empty_cache()


def main(argv: list[str] | None = None) -> None:
    with command():
        given = flags.parse(argv, __doc__, *FLAG_CLASSES)
        options = flags.build(SweepOptions, given)
        if not (options.vary or options.arm) or "out_dir" not in given:
            raise UserError("say what to vary and where to write, as in: --vary dropout=0,0.1 --out_dir out/dropout")
        if "resume_from_checkpoint" in given:
            raise UserError("a sweep's runs start anew; to start them all from one model, use --init_from")
        folder, dry_run = Path(given["out_dir"]), given.get("dry_run", False)
        own_flags = (*vars(options), "out_dir", "dry_run", "resume")
        shared = {name: value for name, value in given.items() if name not in own_flags}
        trials = list_trials(options, shared, folder)
        record = read_record(folder, shared, list(trials[0].varied))
        check_trials(trials, record, dry_run, lambda plan: timed_speed(plan, options.jobs))
        fairness.common_weights(trials)  # which refuses runs that could not be compared
        if dry_run:
            print("\n".join(shlex.join([*program("train"), *trial.arguments]) for trial in trials))
            return

        environments = worker_environments(options.jobs, shared.get("device"))
        with storage.locked(folder, f"another sweep is running in {folder}; stop it, or choose another --out_dir"):
            storage.write_json(folder / "sweep.json", record)
            if not (code := folder / project.code_folder(folder)).exists():
                with storage.writing(code):
                    project.write_copy(code)
            # The runs use a private copy. Editing the scripts then spoils none, and nothing in the folder is ever run.
            with tempfile.TemporaryDirectory() as private, storage.writing(folder):
                project.write_copy(Path(private, "code"))
                statuses = run_trials(trials, Path(private, "code", "train.py"), environments)
            weights = fairness.common_weights(trials)  # only now is it known whether model.py has another loss
            rows = fairness.results(trials, statuses, weights)
            comparison.write_results(folder / "results.csv", rows)
        print(comparison.report(rows))
        if weights:
            print("The runs' own losses would not compare, so each was scored on the whole validation split.")
        if failed := [trial for trial, row in zip(trials, rows, strict=True) if row["status"] == "failed"]:
            raise UserError(f"{len(failed)} run(s) failed; {failed[0].folder / 'output.txt'} says why", MISTAKE)
        if any(row["status"] == "stopped" for row in rows):
            say("the sweep is not finished; the same command continues it")
            sys.exit(STOPPED)


if __name__ == "__main__":
    main()
