"""Compares the runs of a sweep: the rows of results.csv, and the table that tells differences from noise."""

import csv
import hashlib
import itertools
import math
import os
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config import UserError
from gptkiln.common.storage import read_json_if_there, replacing
from gptkiln.training.trackers import SCORES
from gptkiln.weights import old_formats

Result = dict[str, Any]  # one run: its varied fields, these columns, and the other settings that differ between runs
COLUMNS = ("seed", "val_loss", "bits_per_byte", "seconds", "status")
COSTS = ("parameters", "tokens", "flops")
ARM, BASELINE = "arm", "baseline"  # the column for --arm, and its value where nothing is changed
# Student's t at 95%, two-sided, by degrees of freedom. Between two entries, the more cautious one is used.
T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 14: 2.14, 20: 2.09, 60: 2.00}


def folder_name(varied: dict[str, str], seed: int) -> str:
    """Returns a name such as `dropout=0.1,seed=1337`. If it must be shortened or cleaned, a hash keeps it unique."""
    name = "".join(f"{field}={text}," for field, text in varied.items())
    safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:180]
    if safe != name:
        safe += hashlib.sha256(os.fsencode(name)).hexdigest()[:8] + ","
    return f"{safe}seed={seed}"


def read_result(run: Path, status_without_one: str) -> Result:
    """Returns the figures that train.py left in a run's folder, which are those of its best checkpoint."""
    result = read_json_if_there(run / "result.json")
    return (
        {
            "val_loss": result.get("best_val_loss"),
            "bits_per_byte": result.get("bits_per_byte"),
            "seconds": result.get("seconds"),
            "status": result.get("status", status_without_one),
        }
        | {name: result.get(name) for name in COSTS}
        | result.get("scores", {})
    )


def differing_settings(configs: list[dict[str, Any]], varied: Iterable[str]) -> list[dict[str, Any]]:
    """Returns, for each run's config.json, the settings that differ between the runs although they were not varied."""
    complete = [config and old_formats.SETTINGS | config for config in configs]  # a run that never began has none
    names = [name for name in max(complete, key=len) if name not in (*varied, *COLUMNS, *COSTS, "out_dir", "about")]
    if len({config.get("about", {}).get("data_fingerprint") for config in configs if config}) == 1:
        names = [name for name in names if name != "data"]  # it has only been moved
    names = [name for name in names if len({repr(config.get(name)) for config in complete if config}) > 1]
    return [{name: config.get(name) for name in names} for config in complete]


def as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def write_results(path: Path, rows: list[Result]) -> None:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) and as_number(value) is None
        return f"'{value}" if is_formula else value  # a spreadsheet would run it

    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([list(rows[0]), *([cell(value) for value in row.values()] for row in rows)])


def read_results(path: Path) -> list[Result]:
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = list(csv.DictReader(file, restval=""))
    if not rows or not set(COLUMNS) <= rows[0].keys() or any(None in row for row in rows):
        raise UserError(f"{path} is not as sweep.py wrote it; the sweep's own command writes it again")
    figures = ("val_loss", "bits_per_byte", "seconds", *COSTS, *SCORES)
    return [{name: as_number(x) if name in figures else x.removeprefix("'") for name, x in row.items()} for row in rows]


def label(varied: dict[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in varied.items())


@dataclass
class Setting:
    """One combination of the varied fields, with its run for each seed."""

    varied: dict[str, str]
    runs: list[Result]

    def scored(self, column: str) -> list[Result]:
        return [run for run in self.runs if run["status"] == "finished" and run.get(column) is not None]

    def values(self, column: str) -> list[float]:
        return [run[column] for run in self.scored(column)]

    def mean(self, column: str) -> float:
        return statistics.mean(self.values(column) or [math.inf])

    def shown(self, column: str) -> str:
        values = self.values(column)
        spread = f" ± {statistics.stdev(values):.4f}" if len(values) > 1 else ""
        return f"{self.mean(column):.4f}{spread}" if values else "-"

    def others(self) -> str:
        """The settings that differ from other rows' without having been varied. What follows a clock is a range."""
        found = []
        for name in (name for name in self.runs[0] if name not in (*self.varied, *COLUMNS, *COSTS, *SCORES)):
            values = [run[name] for run in self.runs if run[name] is not None]
            if values and all(type(value) in (int, float) for value in values):
                found.append(f"{name}=" + "..".join(f"{x:.6g}" for x in sorted({min(values), max(values)})))
            else:
                found.append(f"{name}={self.runs[0][name]}")
        return " ".join(found)


def ranking_column(rows: list[Result]) -> str:
    """Ranks by bits per byte if the runs' tokens hold different amounts of text, as two tokenizers' do."""
    finished = [row for row in rows if row["status"] == "finished"]
    ratios = [row["val_loss"] / row["bits_per_byte"] for row in finished if row["bits_per_byte"] and row["val_loss"]]
    is_known = ratios and len(ratios) == len(finished)
    return "bits_per_byte" if is_known and max(ratios) > 1.0001 * min(ratios) else "val_loss"


def ranked(rows: list[Result]) -> list[Setting]:
    """Returns the settings, best first. One that diverged on any seed comes after all that did not."""
    settings: dict[tuple[str, ...], Setting] = {}
    for row in rows:
        varied = dict(itertools.takewhile(lambda item: item[0] not in COLUMNS, row.items()))
        settings.setdefault(tuple(varied.values()), Setting(varied, [])).runs.append(row)
    column = ranking_column(rows)
    return sorted(settings.values(), key=lambda x: (any(run["status"] == "diverged" for run in x.runs), x.mean(column)))


def paired_gap(setting: Setting, best: Setting, column: str) -> tuple[float, float] | None:
    """The mean gap to the best over the seeds that both finished, and half the width of its 95% confidence interval.

    A seed sets the order of the data, which moves every setting's loss alike. Pairing by seed takes that noise out.
    """
    ours, theirs = ({run["seed"]: run[column] for run in x.scored(column)} for x in (setting, best))
    gaps = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
    if len(gaps) < 2:
        return None
    t = T_95[max(freedom for freedom in T_95 if freedom < len(gaps))]
    return statistics.mean(gaps), t * statistics.stdev(gaps) / math.sqrt(len(gaps))


def remarks(setting: Setting, best: Setting, column: str) -> str:
    statuses = [run["status"] for run in setting.runs]
    found = [f"{statuses.count(status)} {status}" for status in sorted(set(statuses) - {"finished"})]
    if setting is best and best.values(column):
        found[:0] = [] if ARM in best.varied else ["best"]
    elif paired := paired_gap(setting, best, column):
        gap, margin = paired
        verdict = ", within the seeds' noise" if abs(gap) <= margin else ""
        found.insert(0, f"{gap:+.4f} ({gap - margin:+.4f} to {gap + margin:+.4f}){verdict}")
    elif ARM in best.varied and setting.values(column) and best.values(column):
        found.insert(0, f"{setting.mean(column) - best.mean(column):+.4f}")
    return "; ".join(found)


def edges(settings: list[Setting]) -> list[str]:
    """Returns a sentence for each field whose best value is the lowest or highest that was tried, unless it is 0."""
    sentences = []
    for name, text in settings[0].varied.items():
        best, tried = as_number(text), {as_number(setting.varied[name]) for setting in settings}
        numbers = sorted(number for number in tried if number is not None)
        if best and len(numbers) > 1 and best in (numbers[0], numbers[-1]):
            direction = "lower" if best == numbers[0] else "higher"
            sentences.append(f"The best {name}, {text}, is at the edge of the grid; try a {direction} one too.")
    return sentences


def reference_for(setting: Setting, settings: list[Setting]) -> Setting:
    """What a setting's gap is measured to: the baseline with the same varied fields if there are arms, or the best."""
    return next((x for x in settings if x.varied == setting.varied | {ARM: BASELINE}), settings[0])


def report(rows: list[Result]) -> str:
    settings, column = ranked(rows), ranking_column(rows)
    best, scores = settings[0], [name for name in SCORES if name in rows[0]]
    column, losses = ("val_reward", []) if "val_reward" in scores else (column, ["val_loss", "bits_per_byte"])
    table = [[*best.varied, *losses, *scores, "seconds", "seeds", "", "also differs" * bool(best.others())]]
    for setting in settings:
        count, reference = len(setting.values("val_loss")), reference_for(setting, settings)
        seconds = f"{setting.mean('seconds'):,.0f}" if count else "-"
        figures = [*map(setting.shown, losses + scores), seconds, str(count)]
        table.append([*setting.varied.values(), *figures, remarks(setting, reference, column), setting.others()])
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]

    if len(best.values(column)) > 1:
        to = BASELINE if ARM in best.varied else "best"
        lines += ["", f"Ranked by {column}. Each figure is the mean ± the standard deviation over seeds."]
        lines += [f"A gap to the {to} is taken seed by seed, and has its 95% confidence interval in brackets."]
    elif best.values(column):
        lines += ["", f"Ranked by {column}. One seed cannot tell a difference from noise; add --seeds 3."]
    return "\n".join(lines + (edges(settings) if best.values(column) else []))
