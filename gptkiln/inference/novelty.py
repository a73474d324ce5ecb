"""For sample.py's --novelty: how much of what a model wrote is copied from the data that it was trained on."""

from collections.abc import Iterator

import numpy as np

from gptkiln.corpus.load import Data

RUN = 48  # bytes, or about ten words. A stretch this long that is also in the training text is taken to be copied.
TOKENS_AT_A_TIME = 2**19


def training_text(data: Data) -> Iterator[bytes]:
    """Yields it in pieces. A special token, such as the one between two documents, becomes a line end."""
    tokens, spelled = data.splits["train"], [token or b"\n" for token in data.tokenizer.tokens]
    for start in range(0, len(tokens), TOKENS_AT_A_TIME):
        ids = data.check_ids(tokens.read(np.array([start]), min(TOKENS_AT_A_TIME, len(tokens) - start))[0])
        yield b"".join(map(spelled.__getitem__, ids.tolist()))


def run_hashes(text: bytes) -> np.ndarray:
    """A 64-bit hash of the RUN bytes from each place on."""
    hashes = np.zeros(max(0, len(text) - RUN + 1), np.uint64)
    for offset in range(0, RUN, 8) if len(hashes) else ():
        hashes = (hashes ^ np.ndarray(len(hashes), "<u8", text, offset, (1,))) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def report(data: Data, samples: list[str]) -> str:
    texts = [sample.encode() for sample in samples]
    lines = [line.strip() for text in texts for line in text.split(b"\n") if line.strip()]
    hashes = [run_hashes(text) for text in texts]
    wanted, new_lines = np.unique(np.concatenate([*hashes, np.zeros(1, np.uint64)])), set(lines)
    is_copied, longest = np.zeros(len(wanted), bool), max(map(len, lines), default=0)
    overlap = unfinished_line = b""
    for piece in training_text(data):
        theirs, overlap = run_hashes(overlap + piece), (overlap + piece)[1 - RUN :]
        places = np.searchsorted(wanted, theirs).clip(max=len(wanted) - 1)
        is_copied[places[wanted[places] == theirs]] = True
        *whole_lines, unfinished_line = (unfinished_line + piece).split(b"\n")
        unfinished_line = unfinished_line[: longest + 1000]  # a longer one can match none
        new_lines.difference_update(map(bytes.strip, whole_lines))
    new_lines.discard(unfinished_line.strip())

    starts = (is_copied[np.searchsorted(wanted, own)] for own in hashes if len(own))
    copied = sum(np.count_nonzero(np.convolve(start, np.ones(RUN))) for start in starts)
    new = sum(line in new_lines for line in lines)
    summary = f"{new:,} of {len(lines):,} lines are new; the others stand whole in the training text of {data.path}"
    if any(map(len, hashes)):
        summary += f"\n{copied / sum(map(len, texts)):.0%} of the text is copied from it in runs of {RUN} bytes or more"
    return summary
