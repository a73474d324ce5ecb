"""Ranks the runs of a sweep, and prints the table that tells real differences from the noise between seeds.

A `Row` is one run's line of results.csv. An "arm" is a set of flags given with --arm, which is compared with the
baseline, the run without those flags. A "gap" is the difference in the ranked metric between two combinations.
"""

import math
import statistics
from dataclasses import dataclass

from gptkiln.sweeps.results import COLUMNS, COSTS, Row, as_number, maximized_score, score_columns, varied_fields

ARM = "arm"  # the column for --arm
BASELINE = "baseline"  # the value in that column for the runs that no --arm changes
# Critical values of Student's t at 95%, two-sided, by degrees of freedom. Between two entries, the larger t is used.
T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 14: 2.14, 20: 2.09, 60: 2.00}


def label(varied: dict[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in varied.items())


@dataclass
class Combination:
    """One combination of the varied fields' values, with its run for each seed."""

    varied: dict[str, str]
    runs: list[Row]

    def by_seed(self, column: str) -> dict[int, float]:
        """Returns a column's value for each seed whose run finished."""
        finished = [run for run in self.runs if run["status"] == "finished"]
        return {run["seed"]: run[column] for run in finished if run.get(column) is not None}

    def values(self, column: str) -> list[float]:
        return list(self.by_seed(column).values())

    def mean(self, column: str) -> float:
        """Returns the mean over the finished runs, or infinity if there are none."""
        return statistics.mean(self.values(column) or [math.inf])

    def mean_and_stdev(self, column: str) -> str:
        values = self.values(column)
        if not values:
            return "-"
        if len(values) == 1:
            return f"{values[0]:.4f}"
        return f"{self.mean(column):.4f} ± {statistics.stdev(values):.4f}"

    def other_settings(self) -> str:
        """Lists the settings that differ between combinations although the user did not vary them.

        A number that also differs between seeds, as the step count does under --train_minutes, is shown as a range.
        """
        first = self.runs[0]
        shown_elsewhere = (*self.varied, *COLUMNS, *COSTS, *score_columns(first))
        items = []
        for name in first:
            if name in shown_elsewhere:
                continue
            values = [run[name] for run in self.runs if run[name] is not None]
            if values and all(type(value) in (int, float) for value in values):
                extremes = sorted({min(values), max(values)})
                items.append(f"{name}=" + "..".join(f"{extreme:.6g}" for extreme in extremes))
            else:
                items.append(f"{name}={first[name]}")
        return " ".join(items)


def loss_column(rows: list[Row]) -> str:
    """Returns the loss to compare: `bits_per_byte` if the runs' tokenizers differ in bytes per token, or `val_loss`."""
    finished = [row for row in rows if row["status"] == "finished"]
    if not finished or not all(row["val_loss"] and row["bits_per_byte"] for row in finished):
        return "val_loss"
    ratios = [row["val_loss"] / row["bits_per_byte"] for row in finished]  # in proportion to the bytes in a token
    return "bits_per_byte" if max(ratios) > 1.0001 * min(ratios) else "val_loss"


def ranking_column(rows: list[Row]) -> str:
    """Returns the column that the runs are ranked by: the score that they maximize, or else a loss."""
    return maximized_score(rows) or loss_column(rows)


def ranked(rows: list[Row]) -> list[Combination]:
    """Groups the runs by combination, best first. Combinations that diverged on any seed come last."""
    combinations: dict[tuple[str, ...], Combination] = {}
    for row in rows:
        varied = varied_fields(row)
        combinations.setdefault(tuple(varied.values()), Combination(varied, [])).runs.append(row)
    # A run that maximizes a score stores the score's negative as `val_loss`, so lower is always better.
    loss = loss_column(rows)

    def rank(combination: Combination) -> tuple[bool, float]:
        has_diverged = any(run["status"] == "diverged" for run in combination.runs)
        return has_diverged, combination.mean(loss)

    return sorted(combinations.values(), key=rank)


def paired_gap(combination: Combination, reference: Combination, column: str) -> tuple[float, float] | None:
    """Returns the mean gap to the reference, and half the width of its 95% confidence interval.

    Only the seeds that both combinations finished are used, and with fewer than two the result is None. A seed sets the
    order of the data, which shifts every combination's loss alike. Pairing by seed removes that noise.
    """
    values = combination.by_seed(column)
    reference_values = reference.by_seed(column)
    gaps = [values[seed] - reference_values[seed] for seed in values.keys() & reference_values.keys()]
    if len(gaps) < 2:
        return None
    t = T_95[max(degrees for degrees in T_95 if degrees < len(gaps))]
    return statistics.mean(gaps), t * statistics.stdev(gaps) / math.sqrt(len(gaps))


def describe_gap(combination: Combination, reference: Combination, column: str) -> str:
    """Describes a combination's gap to the reference, or returns "" if there are too few results."""
    has_arms = ARM in reference.varied
    if not (combination.values(column) and reference.values(column)):
        return ""
    if combination is reference:
        return "" if has_arms else "best"
    if paired := paired_gap(combination, reference, column):
        gap, margin = paired
        verdict = ", within the seeds' noise" if abs(gap) <= margin else ""
        return f"{gap:+.4f} ({gap - margin:+.4f} to {gap + margin:+.4f}){verdict}"
    return f"{combination.mean(column) - reference.mean(column):+.4f}" if has_arms else ""


def remarks(combination: Combination, reference: Combination, column: str) -> str:
    """Returns the table's cell that gives the gap, and counts the runs that did not finish."""
    statuses = [run["status"] for run in combination.runs]
    parts = [describe_gap(combination, reference, column)]
    parts += [f"{statuses.count(status)} {status}" for status in sorted(set(statuses) - {"finished"})]
    return "; ".join(filter(None, parts))


def edge_notices(combinations: list[Combination]) -> list[str]:
    """Returns a sentence for each field whose best value is the lowest or highest that was tried, unless it is 0."""
    sentences = []
    for name, text in combinations[0].varied.items():
        best = as_number(text)
        tried = {as_number(combination.varied[name]) for combination in combinations}
        numbers = sorted(number for number in tried if number is not None)
        if best and len(numbers) > 1 and best in (numbers[0], numbers[-1]):
            direction = "lower" if best == numbers[0] else "higher"
            sentences.append(f"The best {name}, {text}, is at the edge of the grid; try a {direction} one too.")
    return sentences


def reference_for(combination: Combination, combinations: list[Combination]) -> Combination:
    """Returns the combination to compare with: in a sweep with arms, the matching baseline, and otherwise the best."""
    for other in combinations:
        if other.varied == combination.varied | {ARM: BASELINE}:
            return other
    return combinations[0]


def aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def report(rows: list[Row]) -> str:
    """Returns the table that sweep.py prints, with a line for each combination, and the notes below it."""
    combinations = ranked(rows)
    best = combinations[0]
    column = ranking_column(rows)
    metrics = score_columns(rows[0])
    # When the runs are ranked by a score, val_loss is only that score's negative, so it is not shown.
    if column not in metrics:
        metrics = ["val_loss", "bits_per_byte", *metrics]

    table = [[*best.varied, *metrics, "seconds", "seeds", "", "also differs" if best.other_settings() else ""]]
    for combination in combinations:
        seed_count = len(combination.values("val_loss"))
        cells = list(combination.varied.values())
        cells += [combination.mean_and_stdev(name) for name in metrics]
        cells.append(f"{combination.mean('seconds'):,.0f}" if seed_count else "-")
        cells.append(str(seed_count))
        cells.append(remarks(combination, reference_for(combination, combinations), column))
        cells.append(combination.other_settings())
        table.append(cells)
    lines = aligned(table)

    if len(best.values(column)) > 1:
        reference = BASELINE if ARM in best.varied else "best"
        lines += ["", f"Ranked by {column}. Each figure is the mean ± the standard deviation over seeds."]
        lines += [f"A gap to the {reference} is a paired difference, with its 95% confidence interval in brackets."]
    elif best.values(column):
        lines += ["", f"Ranked by {column}. One seed cannot tell a difference from noise; add --seeds 3."]
    if best.values(column):
        lines += edge_notices(combinations)
    return "\n".join(lines)
