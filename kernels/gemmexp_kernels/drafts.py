"""Write a file whole or not at all."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """A draft to write, by default beside `path`, which then takes its place. Missing folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
