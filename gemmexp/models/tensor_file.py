"""Check a safetensors file of real activations and weights, and name it by its contents, without loading torch."""

import functools
import hashlib
import json
import math
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, NonNegativeInt, ValidationError

from gemmexp.spec.errors import InputError, unknown

_FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 2**22


class _Tensor(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def data_name(path: Path) -> str:
    """`PATH#HASH`. The hash covers `x` and `w` alone."""
    try:
        status = path.stat()
        return f"{path}#{_digest(path, status.st_size, status.st_mtime_ns)}"
    except OSError as error:
        raise InputError(f"data: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"data: {path}: {error}") from None


@functools.lru_cache(maxsize=64)
def _digest(path: Path, size: int, _modified_ns: int) -> str:
    """Cached, since each job of a sweep asks."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        tensors = _read_header(file, size)
        start = file.tell()
        for tensor in tensors:
            digest.update(json.dumps([tensor.dtype, tensor.shape]).encode())
            first, end = tensor.data_offsets
            if start + end > size:
                raise ValueError("the file ends before its tensors do; was it copied whole?")
            file.seek(start + first)
            for offset in range(first, end, _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, end - offset)))
    return digest.hexdigest()[:12]


def _read_header(file: BinaryIO, size: int) -> tuple[_Tensor, _Tensor]:
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length)) if length <= min(size - 8, _MOST_HEADER_BYTES) else None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError("this is not a safetensors file; write one with safetensors.torch.save_file")
    header.pop("__metadata__", None)
    x, w = _matrix(header, "x"), _matrix(header, "w")
    if x.shape[1] != w.shape[1]:
        raise ValueError(f"x is {list(x.shape)} and w is {list(w.shape)}; they should be [M, K] and [N, K] with one K")
    return x, w


def _matrix(header: dict[str, object], name: str) -> _Tensor:
    if name not in header:
        raise ValueError(f"it should hold activations x and weights w: {unknown('tensor', name, header)}")
    try:
        tensor = _Tensor.model_validate(header[name])
    except ValidationError:
        raise ValueError(f"the header's entry for {name} is damaged") from None
    if tensor.dtype not in _FLOAT_BYTES:
        raise ValueError(f"{name} is {tensor.dtype!r}; save it unquantized, as {', '.join(_FLOAT_BYTES)}")
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise ValueError(
            f"{name} is {list(tensor.shape)}; it should be a matrix with rows, as {name}.flatten(0, -2) is"
        )
    first, end = tensor.data_offsets
    if end - first != math.prod(tensor.shape) * _FLOAT_BYTES[tensor.dtype]:
        raise ValueError(f"the header's entry for {name} is damaged: its bytes do not match its shape")
    return tensor
