"""Sorts tokens by expert, pads each expert's to whole blocks, and describes the block-diagonal matrix that results.

`ids` has the expert of each choice, in int32 or int64; -1 is a choice of none. Ids on the CPU are checked. Those on a
GPU are not read, which would wait for it, and there any id that names no expert counts as -1.
"""

import operator
from dataclasses import dataclass
from types import ModuleType

import torch

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend
from gemmexp_kernels.formats import BLOCK, NAMED
from gemmexp_kernels.quantized import FLOAT_NAMES, describe
from gemmexp_kernels.sparse import routing_reference
from gemmexp_kernels.sparse_matrix import Indices, Topology
from gemmexp_kernels.splits import most_tiles


@dataclass(frozen=True, eq=False)
class Routes:
    """Where `route` sends each choice, in int32. Choice j of token t has the number t * top_k + j."""

    counts: torch.Tensor
    """[experts]: the choices of each."""
    destinations: torch.Tensor
    """[tokens, top_k]: each choice's padded row, or -1."""
    sources: torch.Tensor
    """[rows]: each padded row's choice, or -1."""

    @property
    def rows(self) -> int:
        """The most padded rows that any ids of this shape can need. The experts' come first, and the rest are spare."""
        return len(self.sources)


def histogram(ids: torch.Tensor, experts: int, *, backend: Backend = "auto") -> torch.Tensor:
    """How often each expert is chosen, in int32."""
    flat = _checked_ids(ids, experts)
    with backends.on(ids.device):
        return _implementation(backend, flat).histogram(flat, experts)


def sort(ids: torch.Tensor, experts: int, *, backend: Backend = "auto") -> tuple[torch.Tensor, torch.Tensor]:
    """The flattened ids in ascending order, and where each came from, in int32. Equal ones keep their order.

    Choices of no expert leave -1 at the end of both.
    """
    flat = _checked_ids(ids, experts)
    with backends.on(ids.device):
        _, _, sources = _implementation(backend, flat).place(flat, experts, 1, len(flat))
    return torch.where(sources < 0, -1, flat[sources]).int(), sources


def route(ids: torch.Tensor, experts: int, *, backend: Backend = "auto") -> Routes:
    """The histogram and the stable sort of ids [tokens] or [tokens, top_k], with each expert starting a new block."""
    flat = _checked_ids(ids, experts)
    rows = most_tiles(len(flat), experts, BLOCK) * BLOCK
    with backends.on(ids.device):
        counts, destinations, sources = _implementation(backend, flat).place(flat, experts, BLOCK, rows)
    return Routes(counts, destinations.view(len(ids), ids.shape[1] if ids.ndim == 2 else 1), sources)


def topology(routes: Routes, width: int, *, backend: Backend = "auto") -> Topology:
    """The [routes.rows, experts * width] matrix in which each expert's rows have its own `width` columns.

    Spare rows have no blocks, and the blocks that they could have had are spare.
    """
    _check_routes(routes)
    if operator.index(width) < 1 or width % BLOCK:
        raise ValueError(f"width must be a positive multiple of {BLOCK}, not {width}")
    with backends.on(routes.counts.device):
        implementation = _implementation(backend, routes.sources)
        return Topology(Indices(*implementation.topology(routes.counts, routes.rows // BLOCK, width // BLOCK)))


def padded_gather(
    x: torch.Tensor, routes: Routes, weights: torch.Tensor | None = None, *, backend: Backend = "auto"
) -> torch.Tensor:
    """From x [tokens, hidden] to [routes.rows, hidden]: each choice's token times its weight, and zeros between.

    `weights` has the ids' shape. With the same weights, this and `padded_scatter` are each other's backward.
    """
    _check_routes(routes)
    weights = _checked_rows(x, "x", len(routes.destinations), routes, weights)
    with backends.on(x.device):
        return _implementation(backend, x).gather(x.detach(), routes.sources, weights, routes.destinations.shape[1])


def padded_scatter(
    y: torch.Tensor, routes: Routes, weights: torch.Tensor | None = None, *, backend: Backend = "auto"
) -> torch.Tensor:
    """From y [routes.rows, hidden] to [tokens, hidden]: the sum over a token's choices of their rows times weights.

    Each product is rounded to y's type, and the sum is in fp32.
    """
    _check_routes(routes)
    weights = _checked_rows(y, "y", routes.rows, routes, weights)
    with backends.on(y.device):
        return _implementation(backend, y).scatter(y.detach(), routes.destinations, weights)


def _implementation(backend: Backend, work: torch.Tensor) -> ModuleType:
    if backends.choose_memory_bound(backend, work.device, NAMED["fp16"]) == "reference" or not work.numel():
        return routing_reference
    from gemmexp_kernels.sparse import routing_kernels

    return routing_kernels


def _checked_ids(ids: torch.Tensor, experts: int) -> torch.Tensor:
    is_integer = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64)
    if not is_integer or ids.ndim not in (1, 2) or 0 in ids.shape[1:]:
        raise ValueError(f"ids must be int32 or int64 [tokens] or [tokens, top_k], not {describe(ids)}")
    if operator.index(experts) < 1:
        raise ValueError(f"experts must be 1 or more, not {experts}")
    if ids.numel() + experts * BLOCK >= 2**31:
        raise ValueError(f"{ids.numel()} choices among {experts} experts could need 2^31 rows or more")
    if ids.device.type == "cpu" and len(wrong := ids[(ids < -1) | (ids >= experts)]):
        raise ValueError(f"ids must be from 0 to {experts - 1}, or -1 for no expert, not {int(wrong[0])}")
    return ids.contiguous().view(-1)


def _check_routes(routes: Routes) -> None:
    if not isinstance(routes, Routes):
        raise TypeError(f"routes must be Routes, as `route` returns, not {describe(routes)}")


def _checked_rows(
    x: torch.Tensor, name: str, rows: int, routes: Routes, weights: torch.Tensor | None
) -> torch.Tensor | None:
    """Returns the weights, flattened."""
    device, (tokens, top_k) = routes.counts.device, routes.destinations.shape
    if not _is_float(x, device) or x.ndim != 2 or len(x) != rows:
        raise ValueError(f"{name} must be bf16, fp16 or fp32 [{rows}, hidden] on {device}, not {describe(x)}")
    if weights is None:
        return None
    if not _is_float(weights, device) or weights.shape not in ((tokens, top_k), (tokens * top_k,)):
        raise ValueError(f"weights must be bf16, fp16 or fp32 {[tokens, top_k]} on {device}, not {describe(weights)}")
    return weights.detach().contiguous().view(-1)


def _is_float(tensor: torch.Tensor, device: torch.device) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype in FLOAT_NAMES and tensor.device == device
