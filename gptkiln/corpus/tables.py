"""Reads CSV and TSV files as spreadsheets and pandas save them: with any usual delimiter, and perhaps below a title.

Throughout, `wanted` lists the names of the columns that the caller is looking for. They identify the header line.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from config import UserError
from gptkiln.common.messages import say_once
from gptkiln.common.options import ReadOptions
from gptkiln.corpus import fields, records

MAX_TITLE_LINES = 10  # the most lines that may stand above a table's header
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
    """Splits a line at the delimiter that yields a wanted column name, or else at the one that gives the most cells."""
    delimiters = "\t,;|" if records.suffix(path.name) == ".tsv" else ",;\t|"
    candidates = []
    for delimiter in delimiters:
        cells = next(csv.reader([text], delimiter=delimiter), [])
        candidates.append(Line(number, text, delimiter, cells))
    return max(candidates, key=lambda line: (bool(fields.wanted_columns(line.cells, wanted)), len(line.cells)))


def find_header(lines: Iterator[str], wanted: list[str], path: Path) -> tuple[Line, list[str]]:
    """Returns a table's header, and any lines below it that were read in the search.

    The header is the first line that has a wanted column name and has only titles above it. If there is no such line,
    the header is the first line that is not empty.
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
        if len(above) > MAX_TITLE_LINES:
            break
    if not above:
        return Line(0, "", ",", []), []
    return above[0], [line.text for line in above[1:]]


def table_rows(
    path: Path, read_options: ReadOptions, wanted: list[str], quoted: bool, strip_leading_spaces: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields ("line N", row as a dict) for each row below the header.

    `quoted` says whether quotes enclose cells, or are ordinary characters. With `strip_leading_spaces`, spaces after
    a delimiter are dropped if the header has such spaces too.
    """
    csv.field_size_limit(records.MAX_RECORD)
    lines = records.decoded(path, read_options, by_line=True)
    rows: Any = csv.reader([])
    header_number = 0
    try:
        header, read_ahead = find_header(lines, wanted, path)
        header_number = header.number
        names = header.cells
        for name in wanted:
            matches = fields.matching(names, name)
            if len(matches) > 1:
                raise UserError(f"{path} has {len(matches)} fields named {matches[0]!r}; rename all but one")

        # A row may lack its last cells, as long as it has the wanted ones.
        columns = fields.wanted_columns(names, wanted)
        fewest_cells = max((names.index(column) + 1 for column in columns), default=0) if quoted else len(names)
        has_spaces = all(name.startswith(" ") for name in names[1:] or names)  # as in `question, answer`
        rows = csv.reader(
            itertools.chain(read_ahead, lines),
            delimiter=header.delimiter,
            strict=bool(columns),
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=strip_leading_spaces and has_spaces,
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

    `stamp` is the file's size and modification time, so that the cached answer is not used for a changed file.
    """
    read_options = ReadOptions(encoding=encoding, encoding_errors=errors)

    def row_count(quoted: bool) -> int | None:
        try:
            return sum(1 for _ in table_rows(path, read_options, list(wanted), quoted))
        except BrokenTable:
            return None

    header, _ = find_header(records.decoded(path, read_options, by_line=True), list(wanted), path)
    # No wanted column exists, so only the first row will be read, for an error message.
    if not fields.wanted_columns(header.cells, list(wanted)):
        return True
    if not any('"' in block for block in records.decoded(path, read_options)):
        return True

    unquoted_rows = row_count(quoted=False)
    if unquoted_rows is None:
        return True
    quoted_rows = row_count(quoted=True)
    if quoted_rows not in (None, unquoted_rows):
        raise UserError(
            f"{path} has {unquoted_rows:,} rows if its quotes are text, and {quoted_rows:,} if they enclose cells.\n"
            "Pass --tsv_quotes False for the first reading, or True for the second."
        )
    return quoted_rows is not None


def csv_records(
    path: Path, read_options: ReadOptions, wanted: list[str], strip_leading_spaces: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yields ("line N", row as a dict) for each row of a CSV or TSV file. `table_rows` explains the options."""
    quoted = read_options.tsv_quotes if records.suffix(path.name) == ".tsv" else True
    if quoted is None:
        read_before = records.CountedFile.bytes_read
        stamp = (path.stat().st_size, path.stat().st_mtime_ns)
        quoted = tsv_has_quotes(
            path.resolve(), stamp, read_options.encoding, read_options.encoding_errors, tuple(wanted)
        )
        records.CountedFile.bytes_read = read_before  # this extra pass over the file must not move the progress bar
    return table_rows(path, read_options, wanted, quoted, strip_leading_spaces)
