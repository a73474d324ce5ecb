"""Reads the plain texts in one file: a text file, a notebook, or a file of records that have a text field.

A record is one JSON object, or one row of a CSV or Parquet file. A block is as much of a long text as is read at once.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gptkiln.common.options import ReadOptions
from gptkiln.corpus import fields, records, tables, tokenizer


def records_in(path: Path, read_options: ReadOptions, wanted_fields: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields (location, record) for each record of a JSON, CSV or Parquet file.

    The location, such as "line 3" or "row 3", is for messages. Fields other than `wanted_fields` may be left out.
    """
    file_format = records.FORMATS[records.suffix(path.name)]
    if file_format == "json":
        return records.json_values(path, read_options)
    if file_format == "csv":
        return tables.csv_records(path, read_options, wanted_fields)
    return records.parquet_records(path, read_options, wanted_fields)


def notebook_text(path: Path, read_options: ReadOptions) -> str:
    """Returns the source of a Jupyter notebook's cells, without their outputs or the pictures pasted into them."""
    _, notebook = next(records.json_values(path, read_options), ("", None))
    cells = [fields.as_text(source) for source in fields.values_at(notebook, "cells.source")]
    if not cells or None in cells:
        raise fields.NotRecords(f"{path} has no cells with a source; save it again from Jupyter")
    return re.sub(r"data:[\w/+.-]+;base64,[\w+/=]+", "", "\n\n".join(filter(None, cells)))


def texts(path: Path, read_options: ReadOptions) -> Iterator[Iterable[str]]:
    """Yields each text in the file, in blocks. A plain file or a notebook is one text, and so is each record."""
    suffix = records.suffix(path.name)
    if suffix == ".ipynb":
        yield [tokenizer.without_surrogates(notebook_text(path, read_options))]
    elif suffix not in records.FORMATS:
        yield records.decoded(path, read_options)
    else:
        for location, record in records_in(path, read_options, fields.wanted_names(read_options)):
            for text in fields.texts_in(record, read_options, path, location):
                yield [tokenizer.without_surrogates(text)]


def separated(blocks: Iterable[str], separator: str) -> Iterator[Iterator[str]]:
    """Does `text.split(separator)` on a text that arrives in blocks. Each part is yielded in blocks too."""

    def numbered_blocks() -> Iterator[tuple[int, str]]:
        number = 0  # of the part that has not ended yet
        tail = ""
        for block in blocks:
            *ended, tail = (tail + block).split(separator)
            yield from enumerate(ended, number)
            number += len(ended)
            yield number, tail[: -len(separator)]
            tail = tail[-len(separator) :]  # it may be the start of a separator
        yield number, tail

    for _, group in itertools.groupby(numbered_blocks(), lambda numbered: numbered[0]):
        yield (text for _, text in group)
