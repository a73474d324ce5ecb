"""Streams one file, compressed or not: its text, or its records in JSON or Parquet. tables.py reads CSV.

A record is one entry of a dataset: a JSON value, or a row of a table.
"""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from config import UserError
from gptkiln.common.messages import first_line, import_extra
from gptkiln.common.options import ReadOptions
from gptkiln.corpus import fields
from gptkiln.corpus.fields import NotRecords

MAX_RECORD = 2**26  # the most characters in one JSON record or CSV row. A text file has no limit.
BLOCK = 2**18  # characters that are read at a time
FORMATS = {".parquet": "parquet", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
NEXT_RECORD_START = re.compile(r"\n[{\[]")
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")  # files that were concatenated have byte-order marks inside
BETWEEN_ITEMS = re.compile(r"[\s,]*")
IsTurn = Callable[[Any], bool]  # tells whether a JSON value is one message of a conversation


class CountedFile(io.FileIO):
    """A file that counts the bytes read from the disk, before any decompression, for the progress bar."""

    bytes_read = 0  # the total over all files

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        CountedFile.bytes_read += count
        return count


class Zstd(io.RawIOBase):
    """Decompresses zstd frame by frame, because `zstandard.open` reports no error for a truncated file."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.zstandard = import_extra("zstandard")
        self.decompressed = io.BytesIO()  # what has not been read yet
        self.frame: Any = None  # the current frame's decompressor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            count = self.decompressed.readinto(buffer)
            if count:
                return count
            between_frames = not self.frame or self.frame.eof
            # The reads are small, since compressed data may expand 30,000-fold.
            data = (self.frame and self.frame.unused_data) or self.file.read(4096)
            if not data and between_frames:
                return 0
            if not data:
                raise EOFError("the compressed data is cut short")
            if between_frames:
                self.frame = self.zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            try:
                self.decompressed = io.BytesIO(self.frame.decompress(data))
            except self.zstandard.ZstdError as error:
                raise OSError(str(error)) from None


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: io.BufferedReader(Zstd(file)),
}


def suffix(name: str) -> str:
    """Returns the file's extension, ignoring that of any compression: .jsonl for a.jsonl.gz."""
    path = Path(name.lower())
    return path.with_suffix("").suffix if path.suffix in DECOMPRESSORS else path.suffix


def check_encoding(read_options: ReadOptions) -> None:
    """Checks --encoding and --template before any file is read."""
    try:
        "a".encode(read_options.encoding)
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding {read_options.encoding!r} is unknown; try utf-8, cp1252, latin-1 or utf-16"
        ) from None
    if read_options.template is not None and (read_options.text_field or not fields.wanted_names(read_options)):
        raise UserError('--template takes the place of --text_field, and names fields in braces: "{title}\\n{body}"')


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for reading bytes, and decompresses it if its extension says so."""
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    try:
        with io.BufferedReader(CountedFile(path)) as file:
            yield decompress(file) if decompress else file
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def decoded(path: Path, read_options: ReadOptions, by_line: bool = False) -> Iterator[str]:
    """Yields a file's text in blocks or lines, with no byte-order mark and with every line end as \\n."""
    try:
        with (
            opened(path) as stream,
            io.TextIOWrapper(stream, read_options.encoding, read_options.encoding_errors) as file,
        ):
            read = file.readline if by_line else file.read
            size = MAX_RECORD + 1 if by_line else BLOCK
            first = read(size).removeprefix("\ufeff")
            if first.count("\0") > len(first) / 8:
                raise UserError(f"{path} is full of NUL characters: it is binary, or needs --encoding utf-16-le")
            yield first
            yield from iter(lambda: read(size), "")
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {read_options.encoding} text ({getattr(error, 'reason', error)}).\n"
            "Name its encoding, as in --encoding cp1252 or utf-16, or pass --encoding_errors replace."
        ) from None


def parse_int(digits: str) -> int | float:
    return int(digits) if len(digits) < 99 else float(digits)  # Python refuses to make a very long int


def json_values(path: Path, read_options: ReadOptions, is_turn: IsTurn | None = None) -> Iterator[tuple[str, Any]]:
    """Yields ("line N", value) for each value of a JSON Lines file, or for each item of a JSON array.

    A caller that reads conversations passes `is_turn`, which tells whether a value is a chat message. An array of
    messages is then yielded as one value. Also, for a broken line of a JSON Lines file, the JSONDecodeError is then
    yielded in place of a value, so that the caller can skip the line.
    """
    blocks = decoded(path, read_options)
    decoder = json.JSONDecoder(parse_int=parse_int)
    text = ""  # the part of the file that is in memory
    start = 0  # where the next value starts in that text
    line = 1  # the line of the file on which the next value starts
    in_array = False
    has_more = True  # whether the file may go on after `text`

    def skip_separators(separators: re.Pattern[str], position: int) -> int:
        found = separators.match(text, position)
        assert found  # the patterns also match the empty string
        return found.end()

    def opens_a_conversation() -> bool:
        if not is_turn or in_array:
            return False
        first_item = skip_separators(BETWEEN_VALUES, start + 1)
        return not text.startswith("]", first_item) and is_turn(decoder.raw_decode(text, first_item)[0])

    while has_more or start < len(text):
        end = skip_separators(BETWEEN_ITEMS if in_array else BETWEEN_VALUES, start)
        line += text.count("\n", start, end)
        start = end
        try:
            if text.startswith("]" if in_array else "[", start) and not opens_a_conversation():
                in_array = not in_array
                start += 1
                continue
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise UserError(f"{path}, line {line}: a record is nested deeper than the limit of 500 levels") from None
        except json.JSONDecodeError as error:
            # Either the value is broken, or it goes on in a block that has not been read yet.
            fails_at_the_end = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            is_broken = start < len(text) and not (fails_at_the_end and has_more)
            if is_broken and (not is_turn or in_array or suffix(path.name) == ".json"):
                raise broken_json_error(path, line, error) from None
            next_record = NEXT_RECORD_START.search(text, start) if is_broken else None
            if is_broken and (next_record or not has_more):
                value = error
                end = next_record.start() if next_record else len(text)
            elif len(text) - start > MAX_RECORD:
                end = len(text)  # so that the check below raises its error for an overlong record
            else:
                # Doubling the text in memory keeps the time to parse a long record linear.
                new_text = "".join(itertools.islice(blocks, 1 + (len(text) - start) // BLOCK))
                text = text[start:] + new_text
                start = 0
                has_more = bool(new_text)
                continue

        if end - start > MAX_RECORD:
            raise UserError(f"{path}, line {line}: a record is over {MAX_RECORD:,} characters; split it")
        yield f"line {line}", value
        line += text.count("\n", start, end)
        start = end
    if in_array:
        raise UserError(f"{path}, line {line}: the JSON array never closes, so the file is cut short")


def broken_json_error(path: Path, line: int, error: json.JSONDecodeError) -> UserError:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    message = f"{path}, line {line}: broken JSON ({reason}); mend or remove that record"
    # In a folder, such a file may be a program's settings and not data at all. NotRecords lets it be skipped.
    return NotRecords(message) if suffix(path.name) in (".json", ".ipynb") else UserError(message)


def parquet_records(
    path: Path, read_options: ReadOptions, wanted_fields: list[str], whole: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yields ("row N", row as a dict) for each row of a Parquet file.

    Only the columns in `wanted_fields` are read, unless `whole` is true. If none of those columns exists, all are read,
    so that the error message can suggest one.
    """
    arrow = import_extra("pyarrow")
    parquet = import_extra("pyarrow.parquet")
    try:
        with opened(path) as stream:
            file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            columns = list(dict.fromkeys(fields.wanted_columns(file.schema_arrow.names, wanted_fields)))
            batches = file.iter_batches(256, columns=columns if columns and not whole else None, use_threads=False)
            rows = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(rows, 1):
                for name, value in record.items():
                    if isinstance(value, bytes) and name in columns:  # some programs store strings in binary columns
                        record[name] = value.decode(read_options.encoding, read_options.encoding_errors)
                yield f"row {number}", record
    except (arrow.ArrowException, UnicodeError) as error:
        raise UserError(f"cannot read {path} as Parquet: {first_line(error)}") from None
