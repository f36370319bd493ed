"""Experts' rows in a peer's own layout, and the launches that fill it: as few as for our own, however many experts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmexp_kernels import Quantized, backends
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantizers.api import quantize_into

ALIGNMENT = 16
"""Of every row of codes. A row of a transposed part also has room up to a multiple of this."""


@dataclass(frozen=True)
class Staged:
    """An operand in a peer's layout: what the peer is passed, and a view of each group's real values within it.

    The parts' codes lie in one allocation, and so do their scales.
    """

    whole: Any
    parts: Sequence[Quantized]

    def copy_rows(self, x: Quantized) -> None:
        """From x [m, columns], whose rows are those of the parts."""
        (codes, rows), words = self._rows, x.codes.contiguous().view(torch.int64)
        codes.index_copy_(0, rows, words)
        if x.scales is not None:
            scales, places = self._scales
            scales.put_(places, x.scales)

    @functools.cached_property
    def _rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All the codes, in long words since those are copied faster, and where each real row is among them."""
        first, width = self.parts[0].codes, self.parts[0].codes.shape[1]
        rows = [torch.arange(len(part.codes)) + part.codes.storage_offset() // width for part in self.parts]
        return _allocation(first).view(-1, width).view(torch.int64), torch.cat(rows).to(first.device)

    @functools.cached_property
    def _scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        parts = [part.scales for part in self.parts if part.scales is not None]
        scales = _allocation(parts[0])
        places = torch.arange(len(scales), device=scales.device)
        return scales, torch.cat(
            [places.as_strided(each.shape, each.stride(), each.storage_offset()) for each in parts]
        )


def _allocation(view: torch.Tensor) -> torch.Tensor:
    return view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0)


class BlockQuantizer:
    """Quantizes x [m, columns] in blocks of 128 into the parts of `rows`, and its transpose into those of `columns`."""

    def __init__(self, x: torch.Tensor, rows: Staged, columns: Staged | None, backend: Any = "auto") -> None:
        self._x, self._rows, self._columns = x, rows.parts, columns and columns.parts
        self._splits = [len(part.codes) for part in rows.parts]
        in_triton = backends.choose_memory_bound(backend, x.device, rows.parts[0].format) == "triton"
        self._tiles = torch.tensor(self._table(), device=x.device) if in_triton and len(x) else None

    def __call__(self) -> None:
        if self._tiles is None:
            for group, x in enumerate(self._x.split(self._splits)):
                quantize_into(x, self._rows[group], self._columns[group] if self._columns else None, "reference")
            return
        from gemmexp.providers.staging_kernel import launch

        launch(self._x, self._tiles, self._rows[0].format, *self._destinations)

    @functools.cached_property
    def _destinations(self) -> list[torch.Tensor | None]:
        firsts = (self._rows[0], self._columns[0] if self._columns else None)
        views = (getattr(part, name, None) for part in firsts for name in ("codes", "scales"))
        return [None if view is None else _allocation(view) for view in views]

    def _table(self) -> list[list[int]]:
        """For each run of up to 128 rows of one group, what the kernel's docstring lists."""
        tiles, first = [], 0
        for group, part in enumerate(self._rows):
            for done in range(0, len(part.codes), BLOCK):
                tile = [first + done, len(part.codes) - done, *_place(part, done, transposed=False)]
                tiles.append(tile + (_place(self._columns[group], done, transposed=True) if self._columns else [0] * 4))
            first += len(part.codes)
        return tiles


def _place(part: Quantized, done: int, transposed: bool) -> list[int]:
    codes, scales = part.codes, part.scales
    assert scales is not None and scales.stride(0) == 1
    start = int(codes.storage_offset()) + done * codes.stride(int(transposed))
    assert start % ALIGNMENT == codes.stride(0) % ALIGNMENT == 0
    first_scale = int(scales.storage_offset()) + (done // BLOCK * scales.stride(1) if transposed else done)
    return [start // ALIGNMENT, codes.stride(0) // ALIGNMENT, first_scale, scales.stride(1)]
