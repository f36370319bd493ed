"""A cache on disk that any number of processes and hosts can share without locks.

An entry is published by rename and starts with its own checksum, so a reader gets all of it or nothing.
"""

import contextlib
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from gemmexp_kernels.drafts import replacing

_CHECKSUM_BYTES = 32


def cache_dir() -> Path:
    """GEMMEXP_CACHE_DIR or the user's cache folder; if that cannot be written, a private temporary one."""
    chosen = os.environ.get("GEMMEXP_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gemmexp"
    folder = Path(chosen).expanduser()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    spare = Path(tempfile.gettempdir()) / f"gemmexp-{os.getuid()}"
    with contextlib.suppress(OSError):
        spare.mkdir(mode=0o700, exist_ok=True)
        # Entries are machine code, so the folder must not be one that another user put there.
        if (status := spare.lstat()).st_uid == os.getuid() and not status.st_mode & 0o022:
            warnings.warn(f"{folder} cannot be written, so {spare} is the cache; set GEMMEXP_CACHE_DIR", stacklevel=1)
            return spare
    return folder


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (cache_dir() / name).read_bytes()
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    return None


def write(name: str, content: bytes) -> None:
    """A cache that cannot be written only costs time."""
    path = cache_dir() / name
    try:
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(f"nothing can be cached in {path.parent} ({error.strerror}); set GEMMEXP_CACHE_DIR", stacklevel=1)


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """The entry `name`, made and stored first if need be."""
    if (content := read(name)) is None:
        write(name, content := make())
    return content
