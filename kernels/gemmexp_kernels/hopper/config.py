"""The compile-time choices of the main loop, and the header that carries them into CUDA."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmexp_kernels.formats import Element, Float

SHARED_LIMIT_BYTES = 227 * 1024
EDGE_ROWS = 16
"""A group's last tokens are loaded this many at a time."""
BAND = 8
"""Tiles are taken in bands of this many rows of them."""
Scaling = Literal["none", "block", "row"]
Schedule = Literal["rows", "sum", "sdd", "dsd", "dds"]
"""What groups divide (scheduler.cuh), or which of out, a and b is sparse (sparse_scheduler.cuh)."""

_CHUNK_BYTES, _QUEUE_BYTES, _MOST_STAGES = 2048, 512, 14
_INTEGERS = ("int8", "int4")
_PTX_TYPES = {"fp16": "f16", "int8": "s8", "int4": "s8"}


@dataclass(frozen=True)
class Tiling:
    """How the work is cut. m counts the rows of wgmma's operand a, and n those of b."""

    tile_m: int
    tile_n: int
    swapped: bool = False
    """a is the weights and b the tokens, so that a few tokens need not fill 64 rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Neighbouring tiles whose CTAs share the loads of b, or of a."""
    split: int = 1
    """CTAs that share one tile's sum."""
    ctas_per_sm: int = 1

    @property
    def spans(self) -> tuple[int, int]:
        """The tokens, and the rows of the weights, that one cluster covers."""
        of_a, of_b = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        return (of_b, of_a) if self.swapped else (of_a, of_b)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split

    @property
    def pooled(self) -> bool:
        """The warps of a swapped tile put their few columns of the output together, so that TMA can store it."""
        return self.swapped and self.split == 1 and self.tile_n >= 64

    @property
    def consumer_warps(self) -> int:
        return 8 if self.tile_m == 256 else self.tile_m // 16


@dataclass(frozen=True)
class KernelConfig:
    """out = a[m, k] b[n, k]^T. All sizes are run-time values, so one kernel serves every shape."""

    a: Element
    b: Element
    out: Float
    schedule: Schedule
    tiling: Tiling
    a_scaling: Scaling = "none"
    b_scaling: Scaling = "none"
    """For every 128 of the sum, a scale for each row of the operand or for each 128 rows."""
    promote: bool = False
    """Every 128 of the sum are added in fp32, since the FP8 tensor cores keep only about 14 bits."""
    factors: bool = False
    """Each row of a and of b has a scale for the whole sum."""
    a_transposed: bool = False
    b_transposed: bool = False
    """Stored with the sum as the slower axis, which wgmma allows for 16-bit operands only."""
    bias: Float | None = None
    accumulate: bool = False

    @cached_property
    def name(self) -> str:
        tiling = self.tiling
        shape = f"{tiling.tile_m}x{tiling.tile_n}" + ("_swapped" if tiling.swapped else "")
        cluster = f"{tiling.cluster_m}x{tiling.cluster_n}x{tiling.split}"
        return f"gemmexp_hopper_{self.schedule}_{self.a}_{shape}_cluster{cluster}"

    @property
    def step(self) -> int:
        """The part of the sum in one stage: 128 bytes of a row of a."""
        return {"bf16": 64, "fp16": 64, "int4": 256}.get(self.a, 128)

    @property
    def wideners(self) -> int:
        """The warps that widen int4 tokens."""
        return 3 if self.b == "int4" else 0

    @property
    def threads(self) -> int:
        """The producer warps must be a whole warpgroup where they give their registers to the consumers."""
        consumers = self.tiling.consumer_warps
        return 384 if consumers == 8 and self.tiling.ctas_per_sm == 1 else 32 * (consumers + 1 + max(1, self.wideners))

    @property
    def head_steps(self) -> int:
        """The steps whose weights head_start.cuh loads. The other warps wait for it, so larger tiles get fewer."""
        if self.schedule != "rows":
            return 0
        area = self.tiling.tile_m * self.tiling.tile_n
        return min(4 if area <= 64 * 32 else 2 if area <= 64 * 64 else 1, self.shared["stages"])

    @property
    def looks_ahead(self) -> bool:
        """The largest promoted tile waits for each stage a step early, which pays only with a fourth stage."""
        return self.promote and (self.tiling.tile_m, self.tiling.tile_n) == (256, 128) and self.b_scaling != "row"

    @cached_property
    def shared(self) -> dict[str, int]:
        """The sizes from which `Shared` in pipeline.cuh lays out shared memory, and the total that it must reach."""
        t, warps = self.tiling, self.tiling.consumer_warps
        a_scales, b_scales = (
            {"none": 0, "block": 16, "row": 4 * rows}[scaling]
            for scaling, rows in ((self.a_scaling, t.tile_m), (self.b_scaling, t.tile_n))
        )
        barriers = 24 if self.wideners else 16
        stage = 128 * (t.tile_m + t.tile_n * (2 if self.a == "int4" else 1)) + a_scales + b_scales + barriers
        inbox = -(-warps // t.split) * (t.split - 1) * 4 * t.tile_m * t.tile_n // warps
        room = (SHARED_LIMIT_BYTES + 1024) // t.ctas_per_sm - 1024 - inbox - _QUEUE_BYTES - 8
        # More slots let more of the output leave under the next tile, but not at the price of a short pipeline.
        chunks = t.tile_m // (16 * warps) * -(-t.tile_n // (32 if self.out == "fp32" else 64))
        enough = 3 if t.tile_m > 128 and (self.promote or t.swapped) and not self.looks_ahead else 4
        slots = max(
            count
            for count in range(1, 2 if (t.swapped and not t.pooled) or t.split > 1 else 5)
            if count == 1 or (chunks % count == 0 and room - warps * count * _CHUNK_BYTES >= enough * stage)
        )
        staging = 0 if t.split > 1 else warps * slots * _CHUNK_BYTES
        stages = min(_MOST_STAGES, (room - staging) // stage)
        total = stages * stage + staging + inbox + _QUEUE_BYTES + 8
        sizes = {"a_scale_bytes": a_scales, "b_scale_bytes": b_scales, "inbox_bytes": inbox, "shared_bytes": total}
        return sizes | {"stages": stages, "chunk_slots": slots}

    def header(self) -> str:
        """The text of config.cuh."""
        tiling = self.tiling
        derived = {name: getattr(tiling, name) for name in ("consumer_warps", "pooled")}
        derived |= {"step": self.step, "edge_rows": EDGE_ROWS, "band": BAND}
        derived |= {"threads": self.threads, "wideners": self.wideners, "head_steps": self.head_steps}
        flags = ("promote", "looks_ahead", "factors", "a_transposed", "b_transposed", "accumulate")
        numbers = vars(tiling) | derived | self.shared | {name: getattr(self, name) for name in flags}
        lines = [
            '#pragma once\n#include "ptx.cuh"',
            f"#define KERNEL_NAME {self.name}",
            "enum class Type { NONE, BF16, FP16, FP32 };",
            "enum class Schedule { ROWS, SUM, SDD, DSD, DDS };",
            "enum class Scaling { NONE, BLOCK, ROW };",
            f"using Sum = {'int' if self.b in _INTEGERS else 'float'};",
            f"constexpr bool NIBBLES = {self.a == 'int4':d};",
            f"constexpr Type OUT = Type::{self.out.upper()}, BIAS = Type::{str(self.bias).upper()};",
            f"constexpr Schedule SCHEDULE = Schedule::{self.schedule.upper()};",
            f"constexpr Scaling A_SCALING = Scaling::{self.a_scaling.upper()};",
            f"constexpr Scaling B_SCALING = Scaling::{self.b_scaling.upper()};",
            *(f"constexpr {type(value).__name__} {name.upper()} = {value:d};" for name, value in numbers.items()),
            self._wgmma(),
        ]
        return "\n".join(lines) + "\n"

    def _wgmma(self) -> str:
        """Inline PTX names each accumulator register, so this one function is generated."""
        count, integer, wide = self.tiling.tile_n // 2, self.b in _INTEGERS, self.step == 64
        types = ".".join(("s32" if integer else "f32", *(_PTX_TYPES.get(name, name) for name in (self.a, self.b))))
        options = "" if integer else ", 1, 1" + (f", {self.a_transposed:d}, {self.b_transposed:d}" if wide else "")
        sums = ", ".join(f'"+{"r" if integer else "f"}"(d[{i}])' for i in range(count))
        a_type, a_operand, a_inputs = "u64", f"%{count + 2}", '"l"(a)'
        if self.a == "int4":
            a_type, a_operand = "const u32*", _registers(count + 2, 4)
            a_inputs = ", ".join(f'"r"(a[{i}])' for i in range(4))
        return (
            f"DEVICE void wgmma(Sum* d, {a_type} a, u64 b, int add) {{\n"
            f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 1}, 0; "\n'
            f'    "wgmma.mma_async.sync.aligned.m64n{self.tiling.tile_n}k{16 if wide else 32}.{types} "\n'
            f'    "{_registers(0, count)}, {a_operand}, %{count}, p{options};}}"\n'
            f'    : {sums} : "l"(b), "r"(add), {a_inputs});\n'
            "}"
        )


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, first + count)) + "}"
