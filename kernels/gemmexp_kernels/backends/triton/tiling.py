"""The portable kernels' tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.tile_m}x{self.tile_n}_{self.stages}stages"

    @property
    def needs_large_shared_memory(self) -> bool:
        """More than the 99 KiB that GPUs outside the data centre give a program. A k-block has 128 bytes a row."""
        return self.stages * (self.tile_m + self.tile_n) * 128 > 99 * 1024


def tilings(tile_k: int, few_rows: bool) -> list[Tiling]:
    """`few_rows` adds those for outputs of up to 64 rows."""
    small = [Tiling(rows, 64, tile_k, 4, 5) for rows in (16, 64)]
    return small * few_rows + [Tiling(128, 128, tile_k, 8, stages) for stages in (4, 3)]
