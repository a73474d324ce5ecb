"""Reads one file, a block at a time: plain text, a notebook, or records in JSON, CSV or Parquet, compressed or not."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from config import UserError
from gptkiln.common.messages import first_line, import_extra, say_once
from gptkiln.common.options import Reading
from gptkiln.corpus import fields, tokenizer
from gptkiln.corpus.fields import NotRecords

MAX_RECORD = 2**26  # characters in one JSON record or CSV row. A text file has no limit.
BLOCK = 2**18
FORMATS = {".parquet": "parquet", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
TITLE_LINES = 10  # the most lines that may stand above a table's header
NEXT_RECORD = re.compile(r"\n[{\[]")
IsTurn = Callable[[Any], bool]


class CountedFile(io.FileIO):
    """Counts bytes as they leave the disk, beneath any decompressor, so that a progress bar can tell the time left."""

    bytes_read = 0

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        CountedFile.bytes_read += count
        return count


class Zstd(io.RawIOBase):
    """Decompresses zstd frame by frame, because `zstandard.open` reports no error for a truncated file."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.library, self.ready = file, import_extra("zstandard"), io.BytesIO()
        self.frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self.ready.readinto(buffer)):
            between_frames = not self.frame or self.frame.eof
            data = (self.frame and self.frame.unused_data) or self.file.read(4096)  # it may expand 30,000-fold
            if not data and between_frames:
                break
            if not data:
                raise EOFError("the compressed data is cut short")
            if between_frames:
                self.frame = self.library.ZstdDecompressor(max_window_size=2**31).decompressobj()
            try:
                self.ready = io.BytesIO(self.frame.decompress(data))
            except self.library.ZstdError as error:
                raise OSError(str(error)) from None
        return count


COMPRESSIONS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: io.BufferedReader(Zstd(file)),
}


def suffix(name: str) -> str:
    """Returns the file's extension, ignoring that of any compression: .jsonl for a.jsonl.gz."""
    path = Path(name.lower())
    return path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix


def check_encoding(reading: Reading) -> None:
    try:
        "a".encode(reading.encoding)
    except (LookupError, ValueError):
        raise UserError(f"--encoding {reading.encoding!r} is unknown; try utf-8, cp1252, latin-1 or utf-16") from None
    if reading.template is not None and (reading.text_field or not fields.wanted_names(reading)):
        raise UserError('--template takes the place of --text_field, and names fields in braces: "{title}\\n{body}"')


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with io.BufferedReader(CountedFile(path)) as file:
            yield COMPRESSIONS.get(path.suffix.lower(), lambda plain: plain)(file)
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def decoded(path: Path, reading: Reading, by_line: bool = False) -> Iterator[str]:
    """Yields a file's text in blocks or lines, with no byte-order mark and with every line end as \\n."""
    try:
        with opened(path) as stream, io.TextIOWrapper(stream, reading.encoding, reading.encoding_errors) as file:
            read, size = (file.readline, MAX_RECORD + 1) if by_line else (file.read, BLOCK)
            first = read(size).removeprefix("\ufeff")
            if first.count("\0") > len(first) / 8:
                raise UserError(f"{path} is full of NUL characters: it is binary, or needs --encoding utf-16-le")
            yield first
            yield from iter(lambda: read(size), "")
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {reading.encoding} text ({getattr(error, 'reason', error)}).\n"
            "Name its encoding, as in --encoding cp1252 or utf-16, or pass --encoding_errors replace."
        ) from None


def json_values(path: Path, reading: Reading, is_turn: IsTurn | None = None) -> Iterator[tuple[str, Any]]:
    """Yields the values of a JSON Lines file, or the items of a JSON array, each with its line number.

    `is_turn` is for conversations. An array of turns is then one value, and a broken line yields its error.
    """
    blocks = decoded(path, reading)
    decoder = json.JSONDecoder(parse_int=lambda digits: (int if len(digits) < 99 else float)(digits))
    text, start, line, in_array, more = "", 0, 1, False, True
    gaps = {False: re.compile(r"[\s\ufeff]*"), True: re.compile(r"[\s,]*")}  # concatenated files have BOMs

    def opens_turns() -> bool:
        if not is_turn or in_array:
            return False
        first = gaps[False].match(text, start + 1).end()  # type: ignore[union-attr]
        return not text.startswith("]", first) and is_turn(decoder.raw_decode(text, first)[0])

    while more or start < len(text):
        end = gaps[in_array].match(text, start).end()  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, end), end
        try:
            if text.startswith("]" if in_array else "[", start) and not opens_turns():
                in_array, start = not in_array, start + 1
                continue
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{path}, line {line}: a record is nested deeper than the limit of 500 levels") from None
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            is_broken = start < len(text) and not (cut_short and more)
            if is_broken and (not is_turn or in_array or suffix(path.name) == ".json"):
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                fault = NotRecords if suffix(path.name) in (".json", ".ipynb") else UserError  # it may be no data
                raise fault(f"{path}, line {line}: broken JSON ({reason}); mend or remove that record") from None
            if is_broken and ((following := NEXT_RECORD.search(text, start)) or not more):
                value, end = error, following.start() if following else len(text)
            elif len(text) - start > MAX_RECORD:
                end = len(text)
            else:
                # Doubling what is held keeps the parsing of a long record linear.
                fresh = "".join(itertools.islice(blocks, 1 + (len(text) - start) // BLOCK))
                text, start, more = text[start:] + fresh, 0, bool(fresh)
                continue
        if end - start > MAX_RECORD:
            raise UserError(f"{path}, line {line}: a record is over {MAX_RECORD:,} characters; split it")
        yield f"line {line}", value
        line, start = line + text.count("\n", start, end), end
    if in_array:
        raise UserError(f"{path}, line {line}: the JSON array never closes, so the file is cut short")


def find_header(
    lines: Iterator[tuple[int, str]], wanted: list[str], path: Path
) -> tuple[int, str, list[str], list[str]]:
    """Returns a table's header line number, delimiter and column names, and any further lines that were read.

    The header is the first line that has a wanted name, below any title. If none has, it is the first line with a cell.
    """

    def split(line: str) -> tuple[bool, int, str, list[str]]:
        delimiters = "\t,;|" if suffix(path.name) == ".tsv" else ",;\t|"
        readings = [(d, next(csv.reader([line], delimiter=d), [])) for d in delimiters]
        scored = [(bool(wanted_columns(names, wanted)), len(names), d, names) for d, names in readings]
        return max(scored, key=lambda reading: reading[:2])

    top: list[tuple[int, str]] = []
    for number, line in lines:
        if not re.fullmatch(r"[\s,;]*|sep=.\s*", line):  # Excel may put its `sep=;` above
            is_header, _, delimiter, names = split(line)
            if is_header and all(sum(map(bool, split(title)[3])) < max(2, len(names)) for _, title in top):
                if top:
                    say_once(f"{path}: the header is on line {number}, so what stands above it is left out")
                return number, delimiter, names, []
            top.append((number, line))
            if len(top) > TITLE_LINES:
                break
    _, _, delimiter, names = split(top[0][1]) if top else (False, 0, ",", [])
    return top[0][0] if top else 0, delimiter, names, [line for _, line in top[1:]]


def wanted_columns(names: list[str], wanted: list[str]) -> list[str]:
    """The columns that have a wanted name, or that a wanted dotted path starts with."""
    found = (fields.matching(names, name) or fields.matching(names, name.partition(".")[0]) for name in wanted)
    return list(itertools.chain(*found))


def table_rows(
    path: Path, reading: Reading, wanted: list[str], quoted: bool, may_trim: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(MAX_RECORD)
    lines = enumerate(decoded(path, reading, by_line=True), 1)
    rows: Any = csv.reader([])
    above = 0
    try:
        above, delimiter, names, read_ahead = find_header(lines, wanted, path)
        columns = wanted_columns(names, wanted)
        if same := next((found for name in wanted if len(found := fields.matching(names, name)) > 1), None):
            raise UserError(f"{path} has {len(same)} fields named {same[0]!r}; rename all but one")
        needed = max((names.index(column) + 1 for column in columns), default=0) if quoted else len(names)
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        rest = itertools.chain(read_ahead, (text for _, text in lines))
        trims = may_trim and all(name.startswith(" ") for name in names[1:] or names)  # as in `question, answer`
        rows = csv.reader(rest, delimiter=delimiter, strict=bool(columns), quoting=quoting, skipinitialspace=trims)
        for row in rows:
            if columns and (any(row[len(names) :]) or (any(map(str.strip, row)) and len(row) < needed)):
                raise csv.Error(f"{len(row)} cells under a header of {len(names)}")
            yield f"line {above + rows.line_num}", dict(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
    except csv.Error as error:
        if "field limit" in str(error):
            size = f"a cell is over {MAX_RECORD:,} characters; split it, or close its quotes"
            raise UserError(f"{path}, line {above + rows.line_num}: {size}") from None
        raise BrokenTable(
            f"{path}, line {above + rows.line_num}: {error}.\n"
            "A cell that holds the delimiter, a quote or a line end must be in quotes, with its own quotes doubled."
        ) from None


class BrokenTable(UserError):
    """A table whose rows do not fit its header."""


@lru_cache(maxsize=4096)
def tsv_has_quotes(path: Path, stamp: tuple[int, int], encoding: str, errors: Any, wanted: tuple[str, ...]) -> bool:
    """Whether quotes in a TSV file enclose cells, as a spreadsheet writes them, or are just text."""
    reading = Reading(encoding=encoding, encoding_errors=errors)

    def row_count(quoted: bool) -> int | None:
        with contextlib.suppress(BrokenTable):
            return sum(1 for _ in table_rows(path, reading, list(wanted), quoted))
        return None

    _, _, names, _ = find_header(enumerate(decoded(path, reading, by_line=True), 1), list(wanted), path)
    if not wanted_columns(names, list(wanted)):  # only its first row will be read, for a message
        return True
    if not any('"' in block for block in decoded(path, reading)) or (as_text := row_count(quoted=False)) is None:
        return True
    if (as_quoted := row_count(quoted=True)) not in (None, as_text):
        raise UserError(
            f"{path} has {as_text:,} rows if its quotes are text, and {as_quoted:,} if they enclose cells.\n"
            "Pass --tsv_quotes False for the first reading, or True for the second."
        )
    return as_quoted is not None


def csv_records(path: Path, reading: Reading, wanted: list[str], may_trim: bool = False) -> Iterator[tuple[str, Any]]:
    quoted = reading.tsv_quotes if suffix(path.name) == ".tsv" else True
    if quoted is None:
        stamp, counted = (path.stat().st_size, path.stat().st_mtime_ns), CountedFile.bytes_read
        quoted = tsv_has_quotes(path.resolve(), stamp, reading.encoding, reading.encoding_errors, tuple(wanted))
        CountedFile.bytes_read = counted  # that was no progress through the file
    return table_rows(path, reading, wanted, quoted, may_trim)


def parquet_records(path: Path, reading: Reading, wanted: list[str], whole: bool = False) -> Iterator[tuple[str, Any]]:
    """Reads only the wanted columns, unless `whole`. If none exists it reads all, so that the error can suggest one."""
    arrow, parquet = import_extra("pyarrow"), import_extra("pyarrow.parquet")
    try:
        with opened(path) as stream:
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            columns = list(dict.fromkeys(wanted_columns(file.schema_arrow.names, wanted))) or None
            batches = file.iter_batches(256, columns=None if whole else columns, use_threads=False)
            for row, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
                for name, value in record.items():
                    if isinstance(value, bytes) and name in (columns or ()):  # some writers do not mark it as text
                        record[name] = value.decode(reading.encoding, reading.encoding_errors)
                yield f"row {row}", record
    except (arrow.ArrowException, UnicodeError) as error:
        raise UserError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def records_in(path: Path, reading: Reading, wanted: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields each record of a JSON, CSV or Parquet file, with its line or row, and at least the `wanted` fields."""
    kind = FORMATS[suffix(path.name)]
    if kind == "json":
        return json_values(path, reading)
    return (csv_records if kind == "csv" else parquet_records)(path, reading, wanted)


def whole_records(path: Path, reading: Reading, wanted: list[str], is_turn: IsTurn) -> Iterator[tuple[str, Any]]:
    """Like `records_in`, but for conversations: with every field, and as the record would be in a JSON file."""

    def from_cell(cell: str) -> Any:
        value = fields.parsed(cell)
        return value if is_turn(value[0] if isinstance(value, list) and value else value) else cell

    kind = FORMATS[suffix(path.name)]
    if kind == "json":
        return json_values(path, reading, is_turn)
    if kind == "parquet":
        return ((place, as_json(row)) for place, row in parquet_records(path, reading, wanted, whole=True))
    rows = csv_records(path, reading, wanted, may_trim=True)
    return (
        (place, {name.strip(): from_cell(x) for name, x in row.items() if name.strip() or x}) for place, row in rows
    )


def as_json(row: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every object in a column the same keys, so a tool call would have the other tools' arguments."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [without_nulls(item) for item in value]
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value if isinstance(value, str | int | float | None) else str(value)  # such as a date

    return {name: without_nulls(value) for name, value in row.items()}


def notebook_text(path: Path, reading: Reading) -> str:
    """The source of a Jupyter notebook's cells, without their outputs or the pictures that are pasted into them."""
    _, notebook = next(json_values(path, reading), ("", None))
    sources = fields.values_at(notebook, "cells.source")
    if not sources or None in (cells := [fields.as_text(source) for source in sources]):
        raise NotRecords(f"{path} has no cells with a source; save it again from Jupyter")
    return re.sub(r"data:[\w/+.-]+;base64,[\w+/=]+", "", "\n\n".join(filter(None, cells)))


def texts(path: Path, reading: Reading) -> Iterator[Iterable[str]]:
    """Yields each text in the file, in blocks. A plain file or a notebook is one text; otherwise each record is."""
    if suffix(path.name) == ".ipynb":
        yield [tokenizer.without_surrogates(notebook_text(path, reading))]
    elif suffix(path.name) not in FORMATS:
        yield decoded(path, reading)
    else:
        for place, record in records_in(path, reading, fields.wanted_names(reading)):
            for text in fields.texts_in(record, reading, path, place):
                yield [tokenizer.without_surrogates(text)]
