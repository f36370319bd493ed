"""The compile-time choices of the main loop, and the header that carries them into CUDA."""

from dataclasses import dataclass
from typing import Literal

from gemmexp_kernels.formats import Float

SHARED_LIMIT_BYTES = 227 * 1024
THREADS = 384

Operand = Literal["bf16", "fp16", "e4m3", "e5m2"]


@dataclass(frozen=True)
class Tiling:
    """How the work is cut. It changes the speed, never the result."""

    tile_m: int
    tile_n: int
    stages: int
    chunk_slots: int
    """2 KiB buffers through which each consumer warp stores its output."""
    cluster_m: int = 1
    cluster_n: int = 1
    band: int = 8
    unroll: int = 1
    prefetch: bool = True

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n


@dataclass(frozen=True)
class KernelConfig:
    """out[m, n] = a[m, k] b[n, k]^T. All sizes are run-time values, so one kernel serves every shape."""

    a: Operand
    b: Operand
    out: Float
    schedule: Literal["group_rows", "group_sum"]
    scaling: Literal["none", "row_by_block", "row_by_row"]
    """Scales for every 128 of the sum: one for each row of a, and one for each 128 rows or each row of b."""
    tiling: Tiling
    a_transposed: bool = False
    b_transposed: bool = False
    """Stored with the sum as the slower axis, which wgmma allows for 16-bit operands only."""
    bias: Float | None = None
    accumulate: bool = False

    @property
    def name(self) -> str:
        return f"gemmexp_hopper_{self.schedule}_{self.a}_{self.tiling.tile_m}x{self.tiling.tile_n}"

    @property
    def operand_bytes(self) -> int:
        return 2 if self.a in ("bf16", "fp16") else 1

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared` in pipeline.cuh, which asserts that they agree."""
        tile_m, tile_n = self.tiling.tile_m, self.tiling.tile_n
        scales = {"none": 0, "row_by_block": 4 * tile_m + 16, "row_by_row": 4 * (tile_m + tile_n)}[self.scaling]
        stage, barriers, queue = 128 * (tile_m + tile_n) + scales, 16, 512
        return self.tiling.stages * (stage + barriers) + 8 * self.tiling.chunk_slots * 2048 + queue

    def header(self) -> str:
        """The text of config.cuh."""
        numbers = vars(self.tiling) | {"operand_bytes": self.operand_bytes, "shared_bytes": self.shared_bytes}
        flags = {"a_transposed": self.a_transposed, "b_transposed": self.b_transposed, "accumulate": self.accumulate}
        lines = [
            '#pragma once\n#include "ptx.cuh"',
            f"#define KERNEL_NAME {self.name}",
            "enum class Type { NONE, BF16, FP16, FP32 };",
            "enum class Schedule { GROUP_ROWS, GROUP_SUM };",
            "enum class Scaling { NONE, ROW_BY_BLOCK, ROW_BY_ROW };",
            f"constexpr Type OUT = Type::{self.out.upper()}, BIAS = Type::{str(self.bias).upper()};",
            f"constexpr Schedule SCHEDULE = Schedule::{self.schedule.upper()};",
            f"constexpr Scaling SCALING = Scaling::{self.scaling.upper()};",
            *(f"constexpr int {name.upper()} = {value:d};" for name, value in numbers.items()),
            *(f"constexpr bool {name.upper()} = {value:d};" for name, value in flags.items()),
            self._wgmma(),
        ]
        return "\n".join(lines) + "\n"

    def _wgmma(self) -> str:
        """Inline PTX names each accumulator register, so this one function is generated."""
        count = self.tiling.tile_n // 2
        types = f"{self.a}.{self.b}".replace("fp16", "f16")
        shape = f"m64n{self.tiling.tile_n}k{32 // self.operand_bytes}"
        transposes = f", {self.a_transposed:d}, {self.b_transposed:d}" if self.operand_bytes == 2 else ""
        registers = ", ".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        return (
            "DEVICE void wgmma(float* d, u64 a, u64 b, int add) {\n"
            f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; "\n'
            f'    "wgmma.mma_async.sync.aligned.{shape}.f32.{types} "\n'
            f'    "{{{registers}}}, %{count}, %{count + 1}, p, 1, 1{transposes};}}"\n'
            f'    : {outputs} : "l"(a), "l"(b), "r"(add));\n'
            "}"
        )
