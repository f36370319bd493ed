"""Check a safetensors file of real activations and weights, and name it by its contents, without loading torch."""

import functools
import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from gemmexp.spec.errors import InputError, unknown

_FLOATS = ("BF16", "F16", "F32", "F64")
_CHUNK_BYTES = 2**22


def data_name(path: Path) -> str:
    """`PATH#HASH`. The hash covers `x` and `w` alone."""
    try:
        status = path.stat()
        return f"{path}#{_digest(path, status.st_size, status.st_mtime_ns)}"
    except OSError as error:
        raise InputError(f"data: cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise InputError(
            f"data: {path} is not a safetensors file, or was not copied whole ({error}); "
            "write one with safetensors.torch.save_file"
        ) from None
    except ValueError as error:
        raise InputError(f"data: {path}: {error}") from None


@functools.lru_cache(maxsize=64)
def _digest(path: Path, size: int, _modified_ns: int) -> str:
    """Cached, since each job of a sweep asks. NumPy has no bf16, so the tensors' bytes are hashed from the file."""
    digest = hashlib.sha256()
    with path.open("rb") as file, safe_open(path, framework="numpy") as header:
        tensors = {name: header.get_slice(name) for name in header.offset_keys()}
        _check(tensors)
        sizes = list(map(_nbytes, tensors.values()))
        for name in ("x", "w"):
            tensor, index = tensors[name], list(tensors).index(name)
            digest.update(json.dumps([tensor.get_dtype(), tensor.get_shape()]).encode())
            # The format packs the tensors without gaps, up to the end of the file.
            file.seek(size - sum(sizes[index:]))
            for offset in range(0, sizes[index], _CHUNK_BYTES):
                digest.update(file.read(min(_CHUNK_BYTES, sizes[index] - offset)))
    return digest.hexdigest()[:12]


def _nbytes(tensor: Any) -> int:
    """Every type but BOOL has its bits in its name."""
    bits = re.search(r"\d+", tensor.get_dtype())
    return math.prod(tensor.get_shape()) * (int(bits[0]) if bits else 8) // 8


def _check(tensors: dict[str, Any]) -> None:
    for name in ("x", "w"):
        if name not in tensors:
            raise ValueError(f"it should hold activations x and weights w: {unknown('tensor', name, tensors)}")
        dtype, shape = tensors[name].get_dtype(), tensors[name].get_shape()
        if dtype not in _FLOATS:
            raise ValueError(f"{name} is {dtype!r}; save it unquantized, as {', '.join(_FLOATS)}")
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"{name} is {shape}; it should be a matrix with rows, as {name}.flatten(0, -2) is")
    x, w = tensors["x"].get_shape(), tensors["w"].get_shape()
    if x[1] != w[1]:
        raise ValueError(f"x is {x} and w is {w}; they should be [M, K] and [N, K] with one K")
