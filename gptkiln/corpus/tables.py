"""Reads CSV and TSV files as spreadsheets and pandas save them: with any usual delimiter, and perhaps below a title."""

import csv
import itertools
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from config import UserError
from gptkiln.common.messages import say_once
from gptkiln.common.options import Reading
from gptkiln.corpus import fields, records

TITLE_LINES = 10  # the most lines that may stand above a table's header
EMPTY_LINE = re.compile(r"[\s,;]*|sep=.\s*")  # Excel may put its `sep=;` above the table


class BrokenTable(UserError):
    """A table whose rows do not fit its header."""


class Line(NamedTuple):
    """One of a table's first lines, any of which may be its header."""

    number: int
    text: str
    delimiter: str
    cells: list[str]


def split_line(number: int, text: str, wanted: list[str], path: Path) -> Line:
    """Splits a line at the delimiter that shows a wanted column name, or else at the one that gives the most cells."""
    delimiters = "\t,;|" if records.suffix(path.name) == ".tsv" else ",;\t|"
    candidates = []
    for delimiter in delimiters:
        cells = next(csv.reader([text], delimiter=delimiter), [])
        candidates.append(Line(number, text, delimiter, cells))
    return max(candidates, key=lambda line: (bool(fields.wanted_columns(line.cells, wanted)), len(line.cells)))


def find_header(lines: Iterator[str], wanted: list[str], path: Path) -> tuple[Line, list[str]]:
    """Returns a table's header, and any lines below it that were read in the search.

    The header is the first line that has a wanted name, below any title. If none has, it is the first line with a cell.
    """
    above: list[Line] = []
    for number, text in enumerate(lines, 1):
        if EMPTY_LINE.fullmatch(text):
            continue
        line = split_line(number, text, wanted, path)
        # A title fills fewer cells than the header does.
        is_below_titles = all(sum(map(bool, title.cells)) < max(2, len(line.cells)) for title in above)
        if fields.wanted_columns(line.cells, wanted) and is_below_titles:
            if above:
                say_once(f"{path}: the header is on line {number}, so what stands above it is left out")
            return line, []
        above.append(line)
        if len(above) > TITLE_LINES:
            break
    if not above:
        return Line(0, "", ",", []), []
    return above[0], [line.text for line in above[1:]]


def table_rows(
    path: Path, reading: Reading, wanted: list[str], quoted: bool, may_trim: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row with its line. With `may_trim`, spaces after a delimiter are dropped if the header has them."""
    csv.field_size_limit(records.MAX_RECORD)
    lines = records.decoded(path, reading, by_line=True)
    rows: Any = csv.reader([])
    header_number = 0
    try:
        header, read_ahead = find_header(lines, wanted, path)
        header_number = header.number
        names = header.cells
        for name in wanted:
            same = fields.matching(names, name)
            if len(same) > 1:
                raise UserError(f"{path} has {len(same)} fields named {same[0]!r}; rename all but one")

        # A row may lack its last cells, as long as it has the wanted ones.
        columns = fields.wanted_columns(names, wanted)
        fewest_cells = max((names.index(column) + 1 for column in columns), default=0) if quoted else len(names)
        has_spaces = all(name.startswith(" ") for name in names[1:] or names)  # as in `question, answer`
        rows = csv.reader(
            itertools.chain(read_ahead, lines),
            delimiter=header.delimiter,
            strict=bool(columns),
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=may_trim and has_spaces,
        )
        for row in rows:
            is_too_long = any(row[len(names) :])
            is_too_short = len(row) < fewest_cells and any(map(str.strip, row))
            if columns and (is_too_long or is_too_short):
                raise csv.Error(f"{len(row)} cells under a header of {len(names)}")
            record = dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
            yield f"line {header_number + rows.line_num}", record
    except csv.Error as error:
        place = f"{path}, line {header_number + rows.line_num}"
        if "field limit" in str(error):
            limit = records.MAX_RECORD
            raise UserError(f"{place}: a cell is over {limit:,} characters; split it, or close its quotes") from None
        raise BrokenTable(
            f"{place}: {error}.\n"
            "A cell that holds the delimiter, a quote or a line end must be in quotes, with its own quotes doubled."
        ) from None


@lru_cache(maxsize=4096)
def tsv_has_quotes(path: Path, stamp: tuple[int, int], encoding: str, errors: Any, wanted: tuple[str, ...]) -> bool:
    """Whether quotes in a TSV file enclose cells, as a spreadsheet writes them, or are just text.

    `stamp` is the file's size and time, so that the cached answer is not used for a changed file.
    """
    reading = Reading(encoding=encoding, encoding_errors=errors)

    def row_count(quoted: bool) -> int | None:
        try:
            return sum(1 for _ in table_rows(path, reading, list(wanted), quoted))
        except BrokenTable:
            return None

    header, _ = find_header(records.decoded(path, reading, by_line=True), list(wanted), path)
    if not fields.wanted_columns(header.cells, list(wanted)):  # only its first row will be read, for a message
        return True
    if not any('"' in block for block in records.decoded(path, reading)):
        return True

    rows_as_text = row_count(quoted=False)
    if rows_as_text is None:
        return True
    rows_as_quoted = row_count(quoted=True)
    if rows_as_quoted not in (None, rows_as_text):
        raise UserError(
            f"{path} has {rows_as_text:,} rows if its quotes are text, and {rows_as_quoted:,} if they enclose cells.\n"
            "Pass --tsv_quotes False for the first reading, or True for the second."
        )
    return rows_as_quoted is not None


def csv_records(path: Path, reading: Reading, wanted: list[str], may_trim: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields each row of a CSV or TSV file as a dict, with its line. The header is found by the `wanted` names."""
    quoted = reading.tsv_quotes if records.suffix(path.name) == ".tsv" else True
    if quoted is None:
        read_before = records.CountedFile.bytes_read
        stamp = (path.stat().st_size, path.stat().st_mtime_ns)
        quoted = tsv_has_quotes(path.resolve(), stamp, reading.encoding, reading.encoding_errors, tuple(wanted))
        records.CountedFile.bytes_read = read_before  # that reading must not move the progress bar
    return table_rows(path, reading, wanted, quoted, may_trim)
