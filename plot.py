"""Draw the curves of one run or several. A run that is still training is drawn as far as it has come.

python plot.py out
python plot.py out/muon out/adamw --x time --out compare.svg
python plot.py out/rates                  # a sweep's folder
python plot.py out/sizes --x flops --out scaling.pdf
"""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from config import TrainingConfig, UserError
from gptkiln.common import flags, storage
from gptkiln.common.messages import command, import_extra
from gptkiln.common.options import PlotOptions
from gptkiln.sweeps import comparison, results
from gptkiln.sweeps.comparison import Combination
from gptkiln.training.trackers import LogRow, read_log

X_COLUMNS = {"steps": "step", "tokens": "tokens", "time": "seconds"}  # the log's column for each value of --x
SCALING_LABELS = {  # the axis labels of a scaling plot, by column
    "parameters": "parameters",
    "tokens": "training tokens",
    "flops": "training FLOPs",
    "val_loss": "validation loss",
    "bits_per_byte": "bits per byte",
}
PANEL_TITLES = {  # by column of the log; any other panel is titled with its column's name
    "loss": "loss (faint: training, dots: validation)",
    "val_exact": "share of --questions that are answered exactly",
    "lr": "learning rate",
    "norm": "gradient norm",
    "tok_per_sec": "tokens/s",
}
PANELS_FROM_ZERO = ("val_exact", "lr", "norm", "tok_per_sec")  # their y axes start at 0


def curve(rows: list[LogRow], x: str, y: str) -> tuple[list[float], list[float]]:
    """Returns two columns of a log, from the rows that have both."""
    rows = [row for row in rows if x in row and math.isfinite(row.get(y, math.nan))]
    return [row[x] for row in rows], [row[y] for row in rows]


def new_figure(width: float, height: float) -> Any:
    return import_extra("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")


def add_legend(axes: Any, lines: list[Any], labels: Iterable[str], **style: Any) -> None:
    for text in axes.legend(lines, labels, **style).get_texts():
        text.set_parse_math(False)  # a $ in a folder's name does not begin a formula


def scores_to_draw(logs: Iterable[list[LogRow]]) -> list[str]:
    """Returns the columns that get a panel below the loss.

    They are `val_exact`, the exact-match accuracy on --questions, and any score that a run maximized, such as a reward.
    """
    names = set()
    for rows in logs:
        if any("val_exact" in row for row in rows):
            names.add("val_exact")
        if maximized := results.maximized_score(rows):
            names.add(maximized)
    return sorted(names)


def draw(logs: dict[str, list[LogRow]], axis: str) -> Any:
    """Plots each run's log: the loss and any scores on the left, and the optimizer and the speed on the right."""
    scores = scores_to_draw(logs.values())
    below_loss = scores or ["loss"]  # without scores, the loss panel spans all three rows of the layout
    layout = [["loss", "lr"], [below_loss[0], "norm"], [below_loss[-1], "tok_per_sec"]]
    figure = new_figure(11, 6)
    panels = figure.subplot_mosaic(layout, width_ratios=[3, 2], sharex=True)

    x = X_COLUMNS[axis]
    legend_lines = []
    for number, rows in enumerate(logs.values()):
        colour = f"C{number}"
        # The loss at step 0 is left out. It is so high that the rest of the curve would look flat.
        loss_rows = [row for row in rows if row["step"]]
        if results.maximized_score(rows):  # a run that maximizes a reward has no cross-entropy to plot
            loss_rows = []
        legend_lines += panels["loss"].plot(*curve(loss_rows, x, "val_loss"), "o-", color=colour, markersize=4)
        for name, panel in panels.items():
            if name == "loss":
                panel.plot(*curve(loss_rows, x, name), color=colour, linewidth=1, alpha=0.4)
            else:
                marker = "o" if name in scores else None
                panel.plot(*curve(rows, x, name), color=colour, linewidth=1, marker=marker, markersize=4)

    for name, panel in panels.items():
        panel.set_title(PANEL_TITLES.get(name, name), loc="left", fontsize=10)
        panel.grid(alpha=0.25)
        panel.locator_params("x", integer=True)
        if name in PANELS_FROM_ZERO:
            panel.set_ylim(bottom=0)
    for name in layout[-1]:
        panels[name].set_xlabel(x)
    add_legend(panels["loss"], legend_lines, logs)
    return figure


def draw_sweep(folder: Path, axis: str) -> Any:
    """Plots a sweep: every run's validation curve on the left, and each seed's result on the right, best at the top."""
    rows = results.read_csv(folder / "results.csv")
    # A combination is one choice of values for the settings that the sweep varies. It has one run for each seed.
    combinations = comparison.ranked(rows)
    column = comparison.ranking_column(rows)
    height = min(max(4.5, 0.3 * len(combinations)), 40)
    figure = new_figure(12, height)
    curves, ranking = figure.subplots(1, 2, width_ratios=[3, 2])

    x = X_COLUMNS[axis]
    labels = []
    for number, combination in enumerate(combinations):
        colour = f"C{number}"
        for run in combination.runs:
            if run["status"] != "diverged":  # its huge losses would make the other curves look flat
                log = read_log(folder / results.folder_name(combination.varied, run["seed"]) / "training_log.csv")
                curves.plot(*curve(log, x, column), "o-", color=colour, markersize=3, linewidth=1)
        values = combination.values(column)
        ranking.plot(values, [number] * len(values), "o", color=colour, alpha=0.7)
        status = "" if values else f" ({combination.runs[0]['status']})"
        labels.append(comparison.label(combination.varied) + status)

    ranking.set_yticks(range(len(combinations)), labels, parse_math=False)
    ranking.set(xlabel=f"best {column} of each seed", ylim=(len(combinations) - 0.5, -0.5))
    curves.set(xlabel=x, ylabel=column)
    add_legend(curves, ranking.lines[:10], labels[:10], fontsize="small")  # after ten, the colours repeat
    for panel in (curves, ranking):
        panel.locator_params("x", nbins=5)  # more labels would overlap
        panel.grid(alpha=0.25)
    return figure


def lines_along(field: str, combinations: list[Combination], cost: str) -> dict[str, list[Combination]]:
    """Groups the combinations of a sweep's settings into the lines of a scaling plot, keyed by legend label.

    The combinations on one line differ only in the setting `field`. They are sorted by `cost`, which is the column on
    the x axis: "parameters", "tokens" or "flops".
    """
    lines: dict[str, list[Combination]] = {}
    for combination in sorted(combinations, key=lambda combination: combination.mean(cost)):
        others = {name: text for name, text in combination.varied.items() if name != field}
        lines.setdefault(comparison.label(others) or f"varying {field}", []).append(combination)
    return lines


def scaling_lines(combinations: list[Combination], cost: str) -> dict[str, list[Combination]]:
    """Returns the lines of a scaling plot, along whichever varied setting changes `cost` by the largest factor.

    Returns {} if no setting changes the cost.
    """
    if not combinations:
        return {}
    widest_lines = {}
    # Runs with the same compute budget differ in cost by less than this factor, from rounding to whole steps.
    widest_ratio = 1.05
    for field in combinations[0].varied:
        lines = lines_along(field, combinations, cost)
        ratio = max(line[-1].mean(cost) / line[0].mean(cost) for line in lines.values())
        if ratio > widest_ratio:
            widest_lines = lines
            widest_ratio = ratio
    return widest_lines


def draw_scaling(lines: dict[str, list[Combination]], cost: str, column: str) -> Any:
    """Plots the mean of `column` against `cost`, with a band from the best seed to the worst.

    The figure is sized for one column of a paper.
    """
    figure = new_figure(5, 3.6)
    axes = figure.subplots()
    legend_lines = []
    for line, marker in zip(lines.values(), itertools.cycle("osD^v"), strict=False):
        costs = [combination.mean(cost) for combination in line]
        means = [combination.mean(column) for combination in line]
        lows = [min(combination.values(column)) for combination in line]
        highs = [max(combination.values(column)) for combination in line]
        legend_lines += axes.plot(costs, means, marker=marker, markersize=4)
        axes.fill_between(costs, lows, highs, color=legend_lines[-1].get_color(), alpha=0.2, linewidth=0)

    axes.set(xscale="log", xlabel=SCALING_LABELS[cost], ylabel=SCALING_LABELS.get(column, column))
    ticker = import_extra("matplotlib.ticker")
    is_narrow = axes.dataLim.x1 < 300 * axes.dataLim.x0
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    add_legend(axes, legend_lines, lines, frameon=False, fontsize="small")
    return figure


def draw_folder(runs: list[str], axis: str) -> Any:
    """Plots the given run folders, or one sweep's folder.

    A sweep gets a scaling plot if `axis` is parameters, tokens or flops, and its runs differ in that quantity.
    """
    results_path = Path(runs[0], "results.csv")
    is_sweep = len(runs) == 1 and results_path.exists()
    if is_sweep and axis in results.COSTS:
        rows = results.read_csv(results_path)
        column = comparison.ranking_column(rows)
        finished = [each for each in comparison.ranked(rows) if each.values(axis) and each.values(column)]
        if lines := scaling_lines(finished, axis):
            return draw_scaling(lines, axis, column)
    if axis not in X_COLUMNS:
        raise UserError(f"--x {axis} is for one sweep whose finished runs differ in their {axis}")
    if is_sweep:
        return draw_sweep(Path(runs[0]), axis)
    return draw(read_logs(runs), axis)


def read_logs(runs: list[str]) -> dict[str, list[LogRow]]:
    logs = {run: read_log(Path(run) / "training_log.csv", from_step=0) for run in runs}
    for run, rows in logs.items():
        if not any(row["step"] for row in rows):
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
        with storage.replacing(out) as partial:
            figure.savefig(partial, format=out.suffix[1:].lower(), dpi=150)
        print(out)


if __name__ == "__main__":
    main()
