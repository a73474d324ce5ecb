"""For sample.py's --novelty: measures how much of the generated text is copied from the training data."""

from collections.abc import Iterator

import numpy as np

from gptkiln.corpus.load import Data

SPAN_BYTES = 48  # bytes, or about ten words. A span this long that is also in the training text counts as copied.
TOKENS_AT_A_TIME = 2**19


def training_text(data: Data) -> Iterator[bytes]:
    """Yields the training split's text in pieces. A special token, as between two documents, becomes a newline."""
    tokens = data.splits["train"]
    # `tokenizer.tokens` holds each token's bytes, which are empty for a special token.
    token_texts = [token or b"\n" for token in data.tokenizer.tokens]
    for start in range(0, len(tokens), TOKENS_AT_A_TIME):
        count = min(TOKENS_AT_A_TIME, len(tokens) - start)
        ids = data.check_ids(tokens.read(np.array([start]), count)[0])
        yield b"".join(map(token_texts.__getitem__, ids.tolist()))


def span_hashes(text: bytes) -> np.ndarray:
    """Returns a 64-bit hash of the span that starts at each byte."""
    count = max(0, len(text) - SPAN_BYTES + 1)
    hashes = np.zeros(count, np.uint64)
    if not count:
        return hashes
    for offset in range(0, SPAN_BYTES, 8):
        # Overlapping views: element i is the 8 bytes from i + offset on.
        words = np.ndarray(count, "<u8", buffer=text, offset=offset, strides=(1,))
        hashes = (hashes ^ words) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def search(data: Data, sorted_hashes: np.ndarray, lines: list[bytes]) -> tuple[np.ndarray, set[bytes]]:
    """Scans the training text once. Returns whether each hash occurs in it, and those `lines` that do not occur."""
    is_copied = np.zeros(len(sorted_hashes), bool)
    new_lines = set(lines)
    longest_line = max(map(len, lines), default=0)

    overlap = b""  # the end of the previous piece, since a span may cross the boundary between two pieces
    unfinished_line = b""
    for piece in training_text(data):
        text = overlap + piece
        overlap = text[1 - SPAN_BYTES :]
        hashes = span_hashes(text)
        nearest = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
        is_copied[nearest[sorted_hashes[nearest] == hashes]] = True

        *whole_lines, unfinished_line = (unfinished_line + piece).split(b"\n")
        unfinished_line = unfinished_line[: longest_line + 1000]  # a longer line cannot match any of `lines`
        new_lines.difference_update(map(bytes.strip, whole_lines))
    new_lines.discard(unfinished_line.strip())
    return is_copied, new_lines


def report(data: Data, samples: list[str]) -> str:
    """Says how many of the samples' lines are new, and what share of their text is copied."""
    texts = [sample.encode() for sample in samples]
    lines = [line.strip() for text in texts for line in text.split(b"\n") if line.strip()]
    hashes_by_sample = [span_hashes(text) for text in texts if len(text) >= SPAN_BYTES]
    sorted_hashes = np.unique(np.concatenate([*hashes_by_sample, np.zeros(1, np.uint64)]))  # never empty
    is_copied, new_lines = search(data, sorted_hashes, lines)

    new_line_count = sum(line in new_lines for line in lines)
    summary = f"{new_line_count:,} of {len(lines):,} lines are new; the others are in the training text of {data.path}"
    if not hashes_by_sample:
        return summary

    copied_bytes = 0
    for hashes in hashes_by_sample:
        starts_copied_span = is_copied[np.searchsorted(sorted_hashes, hashes)]
        # The convolution is nonzero at every byte that a copied span covers.
        copied_bytes += int(np.count_nonzero(np.convolve(starts_copied_span, np.ones(SPAN_BYTES))))
    copied_fraction = copied_bytes / sum(map(len, texts))
    return f"{summary}\n{copied_fraction:.0%} of the text is copied from it in spans of {SPAN_BYTES} bytes or more"
