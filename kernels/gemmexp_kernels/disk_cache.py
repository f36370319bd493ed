"""A cache of compiled kernels that any number of processes and hosts can share without locks.

An entry is published by rename and starts with its own checksum, so a reader gets all of it or makes it again.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = 32


def cache_dir() -> Path:
    if chosen := os.environ.get("GEMMEXP_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gemmexp"


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """The entry `name`, made and stored first if need be. A cache that cannot be written only costs time."""
    path = cache_dir() / "kernels" / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    content = make()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        advice = "set GEMMEXP_CACHE_DIR to a writable folder"
        warnings.warn(f"kernels cannot be cached in {path.parent} ({error.strerror}); {advice}", stacklevel=2)
    return content
