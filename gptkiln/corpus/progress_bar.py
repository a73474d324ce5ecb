"""The progress bar that prepare.py shows while it reads the files."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm import tqdm

from gptkiln.corpus import records
from gptkiln.corpus.sources import File


@contextlib.contextmanager
def progress(description: str, files: list[File]) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar over the files' bytes. Its callback takes the fraction of --max_tokens that is done."""
    size = sum(file.size for file in files)
    read_before = records.CountedFile.bytes_read
    with tqdm(desc=description, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def report(fraction_done: float) -> None:
            done = records.CountedFile.bytes_read - read_before
            if done > bar.n:
                expected = min(size, done / fraction_done) if fraction_done else size
                bar.total = max(done, expected)
                bar.update(done - bar.n)

        yield report
