"""The GEMMs that PyTorch's TunableOp lists, tuned or not."""

import re
import reprlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from gemmexp.models.catalog import DerivedCatalog, Layer
from gemmexp.spec.errors import InputError, explain

_OP = re.compile(r"\W*\w*Gemm\w*TunableOp_", re.IGNORECASE)
_VALIDATOR = re.compile(r"\W*Validator\W+PT_VERSION", re.IGNORECASE)
_SIZES = re.compile(r"\b([nt]{2})_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?=_[a-z]|\W|$)", re.IGNORECASE)


def is_tunableop(lines: Sequence[str]) -> bool:
    return any(_OP.match(line) or _VALIDATOR.match(line) for line in lines)


def read_tunableop(path: Path, lines: Sequence[str], name: str) -> DerivedCatalog:
    """The list has each GEMM once, however often it ran, so its layers are part of no sum."""
    found: dict[tuple[int, int, int], dict[int, None]] = {}
    layouts = set()
    for number, line in enumerate(lines, start=1):
        if not _OP.match(line) or line.lstrip().startswith("#"):
            continue
        if not (sizes := _SIZES.search(line)):
            raise InputError(f"{path}, line {number}: {reprlib.repr(line)} has no sizes such as tn_768_24_256")
        # BLAS is column-major, so its m is a linear layer's N, and its n the tokens.
        n, m, k, batch = (int(size or 1) for size in sizes.groups()[1:])
        if n * m * k * batch:
            found.setdefault((n, k, batch), {})[m] = None
            layouts.add(sizes[1].lower())
    if not found:
        raise InputError(f"{path} is a TunableOp list, but has no GEMMs")
    try:
        layers = {
            f"{n}x{k}" + f" batch {batch}" * (batch > 1): Layer(n=n, k=k, count=None, m=tuple(m), batch=batch)
            for (n, k, batch), m in found.items()
        }
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error, Layer)[1]}") from None
    others = " and ".join(sorted(layouts - {"tn"}))
    warnings = [f"the list's {others} GEMMs are measured in a linear layer's layout, tn"] if others else []
    return DerivedCatalog(name=name, layers=layers, warnings=tuple(warnings))
