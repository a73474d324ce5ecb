"""Draw the curves of one run or several. A run that is still training is drawn as far as it has come.

python plot.py out
python plot.py out/muon out/adamw --x time --out compare.svg
python plot.py out/rates                  # a sweep's folder
python plot.py out/sizes --x flops --out scaling.pdf
"""

from pathlib import Path
from typing import Any

from config import TrainingConfig, UserError
from gptkiln.common import flags
from gptkiln.common.messages import command
from gptkiln.common.options import PlotOptions
from gptkiln.common.storage import replacing
from gptkiln.sweeps import comparison
from gptkiln.sweeps.drawing import AXES, draw, draw_scaling, draw_sweep, scaling_lines
from gptkiln.training.trackers import Row, read_log


def draw_folder(runs: list[str], axis: str) -> Any:
    """A sweep whose runs differ in the cost that the axis names gets a scaling plot."""
    is_sweep = len(runs) == 1 and Path(runs[0], "results.csv").exists()
    if is_sweep and axis in comparison.COSTS:
        results = comparison.read_results(Path(runs[0], "results.csv"))
        column = comparison.ranking_column(results)
        finished = [x for x in comparison.ranked(results) if x.values(axis) and x.values(column)]
        if lines := scaling_lines(finished, axis):
            return draw_scaling(lines, axis, column)
    if axis not in AXES:
        raise UserError(f"--x {axis} is for one sweep whose finished runs differ in their {axis}")
    return draw_sweep(Path(runs[0]), axis) if is_sweep else draw(read_logs(runs), axis)


def read_logs(runs: list[str]) -> dict[str, list[Row]]:
    logs = {run: read_log(Path(run) / "training_log.csv") for run in runs}
    for run, rows in logs.items():
        if not rows:
            raise UserError(
                f"{run} has no training_log.csv with rows of comma-separated numbers; "
                "name a run that has reached its first log line, or one sweep that has written its results.csv"
            )
    return logs


def main(argv: list[str] | None = None) -> None:
    with command():
        options = PlotOptions(**flags.parse(argv, __doc__, PlotOptions))
        runs = options.runs or [TrainingConfig.out_dir]
        out = Path(options.out or Path(runs[0]) / "plot.png")
        if out.suffix.lower() not in (".pdf", ".png", ".svg"):
            raise UserError(f"--out is {out}; it must end in .pdf, .png or .svg")
        figure = draw_folder(runs, options.x)
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            figure.savefig(partial, format=out.suffix[1:].lower(), dpi=150)
        print(out)


if __name__ == "__main__":
    main()
