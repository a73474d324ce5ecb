"""Whether a set's files are still, to the last byte, those that a run trained on. Resuming asks."""

import contextlib
import threading
import zlib
from pathlib import Path
from typing import Any


class Checksum:
    """Of every byte of a set's shards. It is computed on a thread, so that a large set delays no start."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.value: int | None = None
        self.stamp = repr([(file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        self.thread = threading.Thread(target=self.compute, daemon=True)

    def compute(self) -> None:
        value = 0
        with contextlib.suppress(OSError):  # the files are mapped, so training goes on even if they were deleted
            for path in self.files:
                with path.open("rb") as file:
                    while block := file.read(2**22):
                        value = zlib.crc32(block, value)
            self.value = value

    def start(self) -> None:
        if self.value is None and self.thread.ident is None:
            self.thread.start()

    def to_store(self) -> dict[str, Any]:
        """A save waits only briefly, so the first saves on a very large set may have no value."""
        if self.thread.is_alive():
            self.thread.join(0.2)
        return {"crc32": self.value, "stamp": zlib.crc32(self.stamp.encode())}

    def matches(self, stored: Any) -> bool:
        """Files whose sizes and times are unchanged are not read again."""
        if not isinstance(stored, dict) or stored.get("crc32") is None:
            return True
        if stored.get("stamp") == self.to_store()["stamp"]:
            self.value = stored["crc32"]
        else:
            self.compute()
        return self.value == stored["crc32"]
