"""What the folder `runs`, beside `results`, says of results that are not all there. Readers work without it."""

import contextlib
import json
from collections.abc import Container, Iterable
from datetime import datetime
from pathlib import Path

LAST = ("last", "latest")
"""In place of an id, in any case: the latest command."""
MANIFEST = "run.json"
UNFINISHED = "unfinished"
"""An empty file, which is removed once the run's Parquet file has every case."""


def unfinished(files: Iterable[Path]) -> list[str]:
    """The ids of those of these results files that lack cases."""
    return [file.stem for file in files if (file.parent / ".." / "runs" / file.stem / UNFINISHED).exists()]


def begun_after(timestamp_us: int, output: Path, with_rows: Container[str]) -> str | None:
    """The id of a later command that has no rows, for which an earlier one must not pass."""
    for manifest in output.glob(f"runs/*/{MANIFEST}"):
        if manifest.parent.name not in with_rows:
            with contextlib.suppress(OSError, ValueError, LookupError):
                record = json.loads(manifest.read_bytes())
                name: str = record["sweep_id"] or record["run_id"]
                if name not in with_rows and datetime.fromisoformat(record["started"]).timestamp() > timestamp_us / 1e6:
                    return name
    return None
