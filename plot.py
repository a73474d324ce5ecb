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
from gptkiln.sweeps import comparison
from gptkiln.training.trackers import Row, read_log

AXES = {"steps": ("step", "step"), "tokens": ("tokens", "tokens"), "time": ("seconds", "seconds")}  # column, label
SCALING_LABELS = {
    "parameters": "parameters", "tokens": "training tokens", "flops": "training FLOPs",
    "val_loss": "validation loss", "bits_per_byte": "bits per byte",
}  # fmt: skip
PANELS = {
    "loss": "loss (faint: training, dots: validation)",
    "val_exact": "share of --questions that are answered exactly",
    "val_reward": "reward on held-out prompts",
    "lr": "learning rate",
    "norm": "gradient norm",
    "tok_per_sec": "tokens/s",
}


def curve(rows: list[Row], x: str, y: str) -> tuple[list[float], list[float]]:
    rows = [row for row in rows if x in row and math.isfinite(row.get(y, math.nan))]
    return [row[x] for row in rows], [row[y] for row in rows]


def new_figure(width: float, height: float) -> Any:
    return import_extra("matplotlib.figure").Figure(figsize=(width, height), layout="constrained")


def add_legend(axes: Any, lines: list[Any], labels: Iterable[str], **style: Any) -> None:
    for text in axes.legend(lines, labels, **style).get_texts():
        text.set_parse_math(False)  # a $ in a folder's name is no formula


def draw(logs: dict[str, list[Row]], axis: str) -> Any:
    figure = new_figure(11, 6)
    scores = [
        name for name in ("val_exact", "val_reward") if any(name in row for rows in logs.values() for row in rows)
    ]
    left = ["loss", *(scores or ["loss"])]
    layout = [[left[0], "lr"], [left[1], "norm"], [left[-1], "tok_per_sec"]]
    panels = figure.subplot_mosaic(layout, width_ratios=[3, 2], sharex=True)
    (x, label), lines = AXES[axis], []
    for number, rows in enumerate(logs.values()):
        colour = f"C{number}"
        # A loss before the first step would flatten the others, and a rewarded run's losses say nothing.
        of_text = [row for row in rows if row["step"] and "reward" not in row]
        lines += panels["loss"].plot(*curve(of_text, x, "val_loss"), "o-", color=colour, markersize=4)
        for name, panel in panels.items():
            style = dict(marker="o", markersize=4) if name in scores else dict(alpha=0.4 if name == "loss" else 1)
            panel.plot(*curve(of_text if name == "loss" else rows, x, name), color=colour, linewidth=1, **style)
    for name, panel in panels.items():
        panel.set_title(PANELS[name], loc="left", fontsize=10)
        panel.grid(alpha=0.25)
        panel.locator_params("x", integer=True)
        if name not in ("loss", "val_reward"):
            panel.set_ylim(bottom=0)
    for name in layout[-1]:
        panels[name].set_xlabel(label)
    add_legend(panels["loss"], lines, logs)
    return figure


def draw_sweep(folder: Path, axis: str) -> Any:
    """On the left, every run's validation curve. On the right, each seed's result, with the best setting at the top."""
    results = comparison.read_results(folder / "results.csv")
    settings, column = comparison.ranked(results), comparison.ranking_column(results)
    figure = new_figure(12, min(max(4.5, 0.3 * len(settings)), 40))
    curves, ranking = figure.subplots(1, 2, width_ratios=[3, 2])
    x, x_label = AXES[axis]
    for number, setting in enumerate(settings):
        colour, values = f"C{number}", setting.values(column)
        for run in setting.runs:
            if run["status"] != "diverged":  # its losses would flatten all the others
                log = read_log(folder / comparison.folder_name(setting.varied, run["seed"]) / "training_log.csv")
                curves.plot(*curve(log, x, column), "o-", color=colour, markersize=3, linewidth=1)
        ranking.plot(values, [number] * len(values), "o", color=colour, alpha=0.7)
    labels = [
        comparison.label(setting.varied) + ("" if setting.values(column) else f" ({setting.runs[0]['status']})")
        for setting in settings
    ]
    ranking.set_yticks(range(len(settings)), labels, parse_math=False)
    ranking.set(xlabel=f"best {column} of each seed", ylim=(len(settings) - 0.5, -0.5))
    curves.set(xlabel=x_label, ylabel=column)
    add_legend(curves, ranking.lines[:10], labels[:10], fontsize="small")  # after ten, the colours repeat
    for panel in (curves, ranking):
        panel.locator_params("x", nbins=5)  # more would run together
        panel.grid(alpha=0.25)
    return figure


def scaling_lines(settings: list[comparison.Setting], cost: str) -> dict[str, list[comparison.Setting]]:
    """Groups the settings into lines, which run along the varied field that moves the cost the most."""
    widest, span = {}, 1.05  # runs with the same budget differ by less, through rounding to whole steps
    for along in settings[0].varied if settings else ():
        lines: dict[str, list[comparison.Setting]] = {}
        for setting in sorted(settings, key=lambda setting: setting.mean(cost)):
            others = {name: text for name, text in setting.varied.items() if name != along}
            lines.setdefault(comparison.label(others) or f"varying {along}", []).append(setting)
        if (ratio := max(line[-1].mean(cost) / line[0].mean(cost) for line in lines.values())) > span:
            widest, span = lines, ratio
    return widest


def draw_scaling(lines: dict[str, list[comparison.Setting]], cost: str, column: str) -> Any:
    """The mean loss against a cost, in a band from the best seed to the worst. It has the size of a paper's column."""
    figure = new_figure(5, 3.6)
    axes, drawn, ticker = figure.subplots(), [], import_extra("matplotlib.ticker")
    for line, marker in zip(lines.values(), itertools.cycle("osD^v"), strict=False):
        costs = [setting.mean(cost) for setting in line]
        drawn += axes.plot(costs, [setting.mean(column) for setting in line], marker=marker, markersize=4)
        low, high = ([edge(setting.values(column)) for setting in line] for edge in (min, max))
        axes.fill_between(costs, low, high, color=drawn[-1].get_color(), alpha=0.2, linewidth=0)
    axes.set(xscale="log", xlabel=SCALING_LABELS[cost], ylabel=SCALING_LABELS[column])
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if axes.dataLim.x1 < 300 * axes.dataLim.x0 else (1,)))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    add_legend(axes, drawn, lines, frameon=False, fontsize="small")
    return figure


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
