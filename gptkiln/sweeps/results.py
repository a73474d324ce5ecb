"""A sweep's results.csv, which has a row for each run, and the run folders that the rows come from.

A row has, in this order: the varied fields, COLUMNS, COSTS, the scores that the run's result.json lists, and any other
settings that differ between the runs.
"""

import csv
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from config import Settings, UserError
from gptkiln.common.storage import read_json_if_there, replacing
from gptkiln.weights import old_formats

Row = dict[str, Any]
COLUMNS = ("seed", "val_loss", "bits_per_byte", "seconds", "status")
COSTS = ("parameters", "tokens", "flops")


def folder_name(varied: dict[str, str], seed: int) -> str:
    """Returns a name such as `dropout=0.1,seed=1337`. If it must be shortened or cleaned, a hash keeps it unique."""
    name = "".join(f"{field}={text}," for field, text in varied.items())
    safe = re.sub(r"[^\w=,.+-]", "_", name, flags=re.ASCII)[:180]
    if safe != name:
        safe += hashlib.sha256(os.fsencode(name)).hexdigest()[:8] + ","
    return f"{safe}seed={seed}"


def read_run(folder: Path, default_status: str) -> Row:
    """Returns the metrics, the status and the costs in a run's result.json. The metrics are of its best checkpoint."""
    result = read_json_if_there(folder / "result.json")
    row = {
        "val_loss": result.get("best_val_loss"),
        "bits_per_byte": result.get("bits_per_byte"),
        "seconds": result.get("seconds"),
        "status": result.get("status", default_status),
    }
    costs = {name: result.get(name) for name in COSTS}
    return row | costs | result.get("scores", {})


def varied_fields(row: Row) -> dict[str, str]:
    """Returns the settings that the sweep varies, which are the columns before COLUMNS."""
    return dict(itertools.takewhile(lambda item: item[0] not in COLUMNS, row.items()))


def score_columns(row: Row) -> list[str]:
    """Returns the names of a row's scores, such as `val_exact`. For a score, higher is better."""
    varied = varied_fields(row)
    return [name for name in row if name.startswith("val_") and name not in COLUMNS and name not in varied]


def maximized_score(rows: list[Row]) -> str | None:
    """Returns the name of the score that these runs maximize, such as val_exact, or None if they minimize a loss.

    A run that maximizes a score reports the score's negative as its `val_loss`, which is how the score is recognized.
    `rows` may also be the rows of one run's training log.
    """
    evaluated = [row for row in rows if row.get("val_loss") is not None and math.isfinite(row["val_loss"])]
    if not evaluated:
        return None
    for name in evaluated[0]:
        is_score = name.startswith("val_") and name != "val_loss"
        if is_score and all(row.get(name) == -row["val_loss"] for row in evaluated):
            return name
    return None


def differing_settings(configs: list[Settings], varied: Iterable[str]) -> list[Settings]:
    """Returns, for each run's config.json, the settings that differ between the runs although they were not varied.

    The config of a run that never began is empty.
    """
    # Settings that an older config.json lacks get the values that older versions trained with.
    configs = [old_formats.SETTINGS | config if config else {} for config in configs]
    begun = [config for config in configs if config]

    ignored = {*varied, *COLUMNS, *COSTS, "out_dir", "about"}
    fingerprints = {config.get("about", {}).get("data_fingerprint") for config in begun}
    if len(fingerprints) == 1:  # the data's path can then differ only because the folder was moved
        ignored.add("data")

    names = []
    for name in max(configs, key=len):
        values = {repr(config.get(name)) for config in begun}
        if name not in ignored and len(values) > 1:
            names.append(name)
    return [{name: config.get(name) for name in names} for config in configs]


def as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def as_cell(value: Any) -> Any:
    """Puts an apostrophe before any text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and as_number(value) is None:
        return f"'{value}"
    return value


def write_csv(path: Path, rows: list[Row]) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(map(as_cell, row.values()))


def read_csv(path: Path) -> list[Row]:
    """Reads a results.csv from any version of gptkiln. Metrics and costs become numbers, and settings stay strings."""
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows: list[Row] = list(csv.DictReader(file, restval=""))
    has_extra_cells = any(None in row for row in rows)
    if not rows or has_extra_cells or not set(COLUMNS) <= rows[0].keys():
        raise UserError(f"{path} is not as sweep.py wrote it; the sweep's own command writes it again")

    numeric_columns = ("val_loss", "bits_per_byte", "seconds", *COSTS, *score_columns(rows[0]))
    for row in rows:
        for name, cell in row.items():
            row[name] = as_number(cell) if name in numeric_columns else cell.removeprefix("'")
    return rows
