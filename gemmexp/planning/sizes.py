"""A case's sizes, and the fixed rule that shrinks them for a machine with no GPU."""

import math
from collections.abc import Collection, Set
from dataclasses import dataclass, replace
from typing import Any

from gemmexp.spec.values import LARGEST_SIZE
from gemmexp_kernels.formats import BLOCK

SHRUNK = "no GPU in use, so sizes were shrunk"
"""How the warning on a shrunk row begins."""

_MOST_M, _MOST_N, _MOST_K = 1024, 512, 1024
_MOST_MOE_TOKENS = 128
_MOST_MICROBATCHES = 2
_MOST_GROUPS = 8

# The command-line keys that fix each size.
_SET_BY = {
    "m": ("m", "splits"),
    "n": ("shapes", "model.layers"),
    "k": ("shapes", "model.layers"),
    "microbatches": ("microbatches",),
    "groups": ("groups", "ep", "splits"),
}


@dataclass(frozen=True)
class Sizes:
    m: int
    n: int
    k: int
    groups: int
    microbatches: int | None


def typed_sizes(typed: Set[str]) -> frozenset[str]:
    """The sizes that these command-line keys fix."""
    keys = {".".join(key.split(".")[:2]) for key in typed}
    return frozenset(size for size, setters in _SET_BY.items() if keys.intersection(setters))


def shrink_m(values: Collection[int], whole_layers: bool = False) -> dict[int, int]:
    """What each of a job's values of m shrinks to. They stay distinct and in order, so that each keeps its rows."""
    shrunk: dict[int, int] = {}
    above, most = LARGEST_SIZE, _MOST_MOE_TOKENS if whole_layers else _MOST_M
    for rank, m in reversed(list(enumerate(sorted(values), start=1))):
        alignment = math.gcd(m, BLOCK)
        above = shrunk[m] = max(min(_halved(m, most), (above - 1) // alignment * alignment), min(rank, m))
    return shrunk


def shrink(sizes: Sizes, keep: Set[str]) -> Sizes:
    """Halve each size but m and those in `keep` to within its limit. All of a model's layers get the same experts."""
    smaller = {
        "n": _halved(sizes.n, _MOST_N),
        "k": _halved(sizes.k, _MOST_K),
        "microbatches": sizes.microbatches and min(sizes.microbatches, _MOST_MICROBATCHES),
    }
    changes: dict[str, Any] = {name: value for name, value in smaller.items() if name not in keep}
    sizes = replace(sizes, **changes)
    while "groups" not in keep and sizes.groups > _MOST_GROUPS:
        sizes = replace(sizes, groups=(sizes.groups + 1) // 2)
    return sizes


def _halved(size: int, limit: int) -> int:
    """The result is as aligned as `size` was, up to a block, so that the same kernels take it."""
    alignment = math.gcd(size, BLOCK)
    while size > limit:
        size = math.ceil(size / 2 / alignment) * alignment
    return size
