"""Reads the plain texts in one file, whether it is a text file, a notebook, or records with a text field."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gptkiln.common.options import Reading
from gptkiln.corpus import fields, records, tables, tokenizer


def records_in(path: Path, reading: Reading, wanted: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields each record of a JSON, CSV or Parquet file, with its line or row, and at least the `wanted` fields."""
    kind = records.FORMATS[records.suffix(path.name)]
    if kind == "json":
        return records.json_values(path, reading)
    if kind == "csv":
        return tables.csv_records(path, reading, wanted)
    return records.parquet_records(path, reading, wanted)


def notebook_text(path: Path, reading: Reading) -> str:
    """Returns the source of a Jupyter notebook's cells, without their outputs or the pictures pasted into them."""
    _, notebook = next(records.json_values(path, reading), ("", None))
    cells = [fields.as_text(source) for source in fields.values_at(notebook, "cells.source")]
    if not cells or None in cells:
        raise fields.NotRecords(f"{path} has no cells with a source; save it again from Jupyter")
    return re.sub(r"data:[\w/+.-]+;base64,[\w+/=]+", "", "\n\n".join(filter(None, cells)))


def texts(path: Path, reading: Reading) -> Iterator[Iterable[str]]:
    """Yields each text in the file, in blocks. A plain file or a notebook is one text; otherwise each record is."""
    kind = records.suffix(path.name)
    if kind == ".ipynb":
        yield [tokenizer.without_surrogates(notebook_text(path, reading))]
    elif kind not in records.FORMATS:
        yield records.decoded(path, reading)
    else:
        for place, record in records_in(path, reading, fields.wanted_names(reading)):
            for text in fields.texts_in(record, reading, path, place):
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
