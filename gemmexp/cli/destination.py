"""Where a report goes. A file is replaced whole or not at all, and results are never written over."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from gemmexp.spec.errors import InputError
from gemmexp_kernels.drafts import replacing


def check_destination(path: Path, sources: Sequence[Path], is_folder: bool) -> None:
    """Refuse `path` before any work is done."""
    target = Path(os.path.realpath(path))
    if path.suffix.lower() == ".parquet" or any(target == source.resolve() for source in sources):
        raise InputError(f"--output {path} names Parquet results; choose another file")
    folders = {source.parent for source in sources}
    if any(folder.name == "results" and target.is_relative_to(folder.resolve()) for folder in folders):
        raise InputError(f"--output {path} is in the results folder, which other readers need to hold Parquet alone")
    if os.path.exists(path) and path.is_dir() != is_folder:  # noqa: PTH110 (`Path.exists` raises on a name too long)
        raise InputError(f"--output {path} is {'not ' if is_folder else ''}a folder")


@contextlib.contextmanager
def writing(path: Path | None) -> Iterator[BinaryIO]:
    """None is stdout. Missing folders are made."""
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        return
    try:
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        with replacing(target) as draft, draft.open("wb") as file:
            yield file
            if target.exists():
                shutil.copymode(target, draft)
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise InputError(f"cannot write {path}: {cause}") from None
