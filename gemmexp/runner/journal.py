"""A run's finished rows, one line of JSON per case. The Parquet file is made from it, and a resume reads it."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gemmexp.results.schema import Row
from gemmexp.results.store import publish
from gemmexp.results.work_ids import stored_work_id
from gemmexp.spec.errors import InputError


class Journal:
    """Open for appending, and locked against other processes until it is closed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"run {path.parent.name} is still being measured by another process") from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def recover(self) -> set[str]:
        """The case ids and work ids of what is finished. A torn last line and placeholders are cut off."""
        finished, size = set(), 0
        for entry, length in self._entries():
            if entry["placeholder"]:
                break
            finished |= {entry["rows"][0]["case_id"], stored_work_id(entry["rows"][0])}
            size += length
        self._file.truncate(size)
        return finished

    def append(self, rows: Sequence[Row], placeholder: bool = False) -> None:
        """Placeholders stand for cases that no device was left to measure, so they always come last."""
        entry = json.dumps({"placeholder": placeholder, "rows": rows}, ensure_ascii=False, separators=(",", ":"))
        data = entry.encode(errors="replace") + b"\n"
        while data:
            data = data[self._file.write(data) :]
        if not placeholder:
            os.fsync(self._file.fileno())

    def publish(self, results_file: Path) -> None:
        rows = (row for entry, _ in self._entries() for row in entry["rows"])
        publish(rows, results_file, draft=self._path.with_name("results.partial"))

    def close(self) -> None:
        self._file.close()

    def _entries(self) -> Iterator[tuple[dict[str, Any], int]]:
        with self._path.open("rb") as file:
            for line in file:
                try:
                    entry = json.loads(line)
                except ValueError:
                    return
                if line.endswith(b"\n"):
                    yield entry, len(line)
