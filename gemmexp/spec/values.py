"""Field types that read values as people write them, and refuse what could mean two things."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from gemmexp.spec.errors import choose, fold
from gemmexp_kernels.moe.activation import ACTIVATIONS

T = TypeVar("T")

LARGEST_SIZE = 2**31 - 1
MOST_GROUPS = 4096
MOST_CASES = 100_000
SYNTHETIC_DATA = ("normal", "uniform", "outliers", "zeros")
SYNTHETIC_ROUTINGS = ("uniform", "random", "zipf")
CHECKPOINT = "checkpoint"
"""As `recipe`, `data` or `routing`: the model's own."""


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    # 096 is more often the tail of "4,096" than a way to write 96, and YAML 1.1 would call 010 eight.
    if isinstance(value, str) and re.fullmatch(r"0\d+", value.strip()):
        raise ValueError(f"{value} is ambiguous; write numbers without leading zeros or thousands separators")
    return value


def _below_limit(value: int) -> int:
    if value > LARGEST_SIZE:
        raise ValueError(f"{value} is too large; sizes must be below 2^31")
    return value


def _text(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a name, but yes, no, on, off, true and false are booleans unless quoted")
    return str(value) if isinstance(value, int) else value


def is_printable(text: str) -> bool:
    return text.isprintable() or not any(unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") for char in text)


def _printable(value: str) -> str:
    if not value.strip() or not is_printable(value):
        raise ValueError(f"should be a name of printable characters, not {value!r}")
    return value


def _listed(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    if not value:
        raise ValueError("needs at least one value")
    return value


def one_of(*choices: str) -> BeforeValidator:
    """Accept these names, in any case."""
    return BeforeValidator(lambda value: choose("value", str(value), choices))


Activation = Annotated[str, one_of(*ACTIVATIONS)]


def fold_keys(value: Any) -> Any:
    """Read `N` as `n` and `output-dir` as `output_dir`."""
    if not isinstance(value, Mapping):
        return value
    folded: dict[str, Any] = {}
    for key, item in value.items():
        if fold(str(key)) in folded:
            raise ValueError(f"{key!r} is given twice, in different spellings")
        folded[fold(str(key))] = item
    return folded


Count = Annotated[int, Field(ge=0), BeforeValidator(_number), AfterValidator(_below_limit)]
Size = Annotated[int, Field(ge=1), BeforeValidator(_number), AfterValidator(_below_limit)]
Groups = Annotated[int, Field(ge=1, le=MOST_GROUPS), BeforeValidator(_number)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Name = Annotated[str, BeforeValidator(_text), AfterValidator(_printable)]
Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Axis = Annotated[tuple[T, ...], BeforeValidator(_listed), AfterValidator(lambda values: tuple(dict.fromkeys(values)))]
"""One value or a list, without repeats."""
