"""The kernel's compile-time choices, and the sizes that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmexp_kernels.backends.hopper.header import INTEGERS, header_of, wgmma
from gemmexp_kernels.formats import BLOCK, Element, Float, Format
from gemmexp_kernels.spec import (
    FOLDED,
    FOR_16_BITS,
    RECORD_ROWS,
    Activate,
    Epilogue,
    Linear,
    Problem,
    Record,
    Source,
    file_of,
)
from gemmexp_kernels.splits import most_tiles

SHARED_LIMIT_BYTES = 227 * 1024
EDGE_ROWS = 16
"""A group's last tokens are loaded this many at a time."""
SWIZZLE_GROUP = 8
"""The scheduler goes down this many rows of tiles before it moves across."""
Scaling = Literal["none", "block", "row"]
Scheduler = Literal["m_grouped", "k_grouped", "sdd", "dsd", "dds"]
"""A dense GEMM is an M-grouped one with one group."""

_CHUNK_BYTES, _QUEUE_BYTES, _MOST_STAGES = 2048, 512, 14
_QUANTIZER_WARPS = 8


@dataclass(frozen=True)
class Tiling:
    """How the work is cut. m counts the rows of wgmma's operand a, and n those of b."""

    tile_m: int
    tile_n: int
    swapped: bool = False
    """a is the weights and b the tokens, so that a few tokens need not fill 64 rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Neighbouring tiles whose CTAs share the loads of b, or of a, by multicast."""
    split_k: int = 1
    ctas_per_sm: int = 1
    in_turns: bool = False
    """Asks for `promote_in_turns` of mainloop_promoted.cuh, for a tile that by default promotes in pairs."""

    @property
    def name(self) -> str:
        options = {
            "_swapped": self.swapped,
            f"_cluster{self.cluster_m}x{self.cluster_n}": self.cluster_m * self.cluster_n > 1,
            f"_splitk{self.split_k}": self.split_k > 1,
            f"_{self.ctas_per_sm}ctas": self.ctas_per_sm > 1,
            "_in_turns": self.in_turns,
        }
        return f"{self.tile_m}x{self.tile_n}" + "".join(word for word, holds in options.items() if holds)

    @property
    def spans(self) -> tuple[int, int]:
        """The rows and the columns of the output that one cluster covers."""
        of_a, of_b = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        return (of_b, of_a) if self.swapped else (of_a, of_b)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def warpgroup_store(self) -> bool:
        """The warps of a swapped tile put their few columns of the output together, so that TMA can store it."""
        return self.swapped and self.split_k == 1 and self.tile_n >= 64

    @property
    def consumer_warps(self) -> int:
        return 8 if self.tile_m == 256 else self.tile_m // 16


@dataclass(frozen=True)
class KernelConfig:
    """out = a[m, k] b[n, k]^T. All sizes are run-time values, so one kernel serves every shape."""

    a: Element
    b: Element
    out: Float
    scheduler: Scheduler
    tiling: Tiling
    epilogue: Epilogue = Linear()  # noqa: RUF009
    """Its class names a file in csrc/epilogues/, to which its fields are constants."""
    a_scaling: Scaling = "none"
    b_scaling: Scaling = "none"
    """For every k-block, a scale for each row of the operand or for each 128 rows."""
    promote: bool = False
    row_scaled: bool = False
    a_transposed: bool = False
    b_transposed: bool = False
    ragged: bool = False
    gathers: bool = False
    source: Source | None = None
    """These seven mean what they do in `GemmSpec`."""
    packed: Format | None = None
    """The weights' format, if they are prepacked and become operand a in registers."""
    layout: int = 0

    @cached_property
    def name(self) -> str:
        """No two configurations share one."""
        flags = {
            "blockscaled": self.a_scaling != "none",
            "rowscaled": self.row_scaled,
            "promoted": self.promote and self.a_scaling == "none",
            "ta": self.a_transposed,
            "tb": self.b_transposed,
            "ragged": self.ragged,
            "gather": self.gathers,
            "folded": self.layout == FOLDED,
            f"from_{self.source and self.source.name}": self.source is not None,
        }
        operation = "gemm" if self.scheduler == "m_grouped" else self.scheduler
        a = f"{self.packed.name}/packed".replace("/", "_") if self.packed else self.a
        words = (operation, a, self.b, *(word for word, holds in flags.items() if holds), self.out)
        return "_".join(("gemmexp_hopper", *words, self.epilogue.name, self.tiling.name))

    @cached_property
    def record(self) -> Record | None:
        return Record.of(self.packed, self.layout) if self.packed else None

    @property
    def files(self) -> dict[str, str]:
        return {"main.cu": "kernel.cu", "epilogue.cuh": f"epilogues/{file_of(self.epilogue)}.cuh"}

    @property
    def halves(self) -> int:
        """Rows of b for each column of the output: a gate's and an up-projection's, or just one."""
        return 2 if isinstance(self.epilogue, Activate) and self.epilogue.gated else 1

    @property
    def wgmma_n(self) -> int:
        """A promoted tile of 256 columns is multiplied in two slices."""
        return BLOCK if self.promote and self.tiling.tile_n == 2 * BLOCK else self.tiling.tile_n

    @property
    def has_half_wgmma(self) -> bool:
        return self.layout == FOR_16_BITS and self.tiling.tile_n == 16

    @property
    def takes_two_steps(self) -> bool:
        """Each warpgroup has two accumulators, which its wgmmas fill in turn."""
        return self.tiling.tile_m == 256 or self.wgmma_n < self.tiling.tile_n

    @property
    def tile_k(self) -> int:
        """A k-block, which fills one stage, is 128 bytes of a row of a, or one packed record."""
        return self.record.columns if self.record else {"bf16": 64, "fp16": 64, "int4": 256}.get(self.a, 128)

    @property
    def from_registers(self) -> bool:
        """Of wgmma's operand a."""
        return self.a == "int4" or self.packed is not None

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of a and of b, in one stage."""
        two_boxes = self.from_registers and self.layout != FOLDED
        return self.record.nbytes // RECORD_ROWS if self.record else 128, 256 if two_boxes else 128

    @property
    def converter_warps(self) -> int:
        """They upconvert int4 tokens in shared memory."""
        return 3 if self.b == "int4" else 0

    @property
    def gather_warps(self) -> int:
        """All the producer warps that have nothing else to do."""
        return self.gathers * (3 if self.a_scaling == "none" else 2)

    @property
    def quantizer_warps(self) -> int:
        return _QUANTIZER_WARPS if self.source else 0

    @property
    def threads(self) -> int:
        """The producer warps must be a whole warpgroup where they give their registers to the consumers."""
        consumers, others = self.tiling.consumer_warps, 1 + max(1, self.converter_warps) + self.quantizer_warps
        return 384 if consumers == 8 and self.tiling.ctas_per_sm == 1 else 32 * (consumers + others)

    @property
    def prefetched(self) -> int:
        """The k-blocks whose weights prologue.cuh loads. The other warps wait for it, so larger tiles get fewer."""
        if self.scheduler != "m_grouped":
            return 0
        area = (64 if self.packed else self.tiling.tile_m) * self.tiling.tile_n
        return min(4 if area <= 64 * 32 else 2 if area <= 64 * 64 else 1, self.shared["stages"])

    @property
    def looks_ahead(self) -> bool:
        """The largest promoted tile waits for each stage a k-block early, which pays only with a fourth stage."""
        return (
            self.promote
            and self.takes_two_steps
            and self.wgmma_n == BLOCK
            and self.b_scaling != "row"
            and not self.packed
        )

    def most_tiles(self, problem: Problem) -> int:
        """A bound on the tiles that clusters take, whatever the splits or the topology on the device are."""
        down, across = self.tiling.spans
        if self.scheduler == "m_grouped":
            return most_tiles(problem.m, problem.groups, down) * -(-problem.n // across)
        if self.scheduler != "sdd":
            return problem.groups * -(-problem.m // down) * -(-problem.n // across)
        # A run of blocks that passes the end of a block row takes a second tile.
        blocks, rows, run = problem.blocks, problem.m // BLOCK, across // BLOCK
        alignment = 1 if blocks % rows else math.gcd(blocks // rows, run)
        return -(-blocks // run) + min(rows, blocks) * (run - alignment) // run

    @cached_property
    def shared(self) -> dict[str, int]:
        """The sizes from which `Shared` in pipeline.cuh lays out shared memory, and the total that it must reach."""
        t, warps = self.tiling, self.tiling.consumer_warps
        a_scales, b_scales = (
            {"none": 0, "block": 16, "row": 4 * rows}[scaling]
            for scaling, rows in ((self.a_scaling, t.tile_m), (self.b_scaling, t.tile_n))
        )
        barriers = 24 if self.converter_warps else 16
        a_bytes, b_bytes = t.tile_m * self.row_bytes[0], t.tile_n * self.row_bytes[1]
        stage = a_bytes + b_bytes + a_scales + b_scales + barriers
        reduction = -(-warps // t.split_k) * (t.split_k - 1) * 4 * t.tile_m * t.tile_n // warps
        free = (SHARED_LIMIT_BYTES + 1024) // t.ctas_per_sm - 1024 - reduction - _QUEUE_BYTES - 8
        free -= 1024 * bool(a_bytes % 1024)
        # More slots let more of the output leave under the next tile, but not at the price of a short pipeline.
        chunks = t.tile_m // (16 * warps) * -(-t.tile_n // (32 if self.out == "fp32" else 64))
        enough = 3 if t.tile_m > 128 and (self.promote or t.swapped) and not self.looks_ahead else 4
        slots = max(
            count
            for count in range(1, 2 if (t.swapped and not t.warpgroup_store) or t.split_k > 1 else 5)
            if count == 1 or (chunks % count == 0 and free - warps * count * _CHUNK_BYTES >= enough * stage)
        )
        staging = 0 if t.split_k > 1 else warps * slots * _CHUNK_BYTES
        stages = min(_MOST_STAGES, (free - staging) // stage)
        total = stages * stage + -stages * a_bytes % 1024 + staging + reduction + _QUEUE_BYTES + 8
        sizes = {"a_scale_bytes": a_scales, "b_scale_bytes": b_scales, "reduction_bytes": reduction}
        return sizes | {"shared_bytes": total, "stages": stages, "chunk_slots": slots}

    def header(self) -> str:
        """The text of config.cuh."""
        own = ("tile_k", "threads", "converter_warps", "prefetched", "promote", "looks_ahead", "row_scaled")
        constants = {name: getattr(self, name) for name in (*own, "a_transposed", "b_transposed", "ragged", "out")}
        constants |= {name: getattr(self.tiling, name) for name in ("consumer_warps", "warpgroup_store")}
        constants |= {"edge_rows": EDGE_ROWS, "swizzle_group": SWIZZLE_GROUP, "int4_a": self.a == "int4"}
        constants |= {"gather_warps": self.gather_warps, "halves": self.halves, "wgmma_n": self.wgmma_n}
        constants |= {"has_half_wgmma": self.has_half_wgmma, "may_be_dense": isinstance(self.epilogue, Linear)}
        constants |= self._source_constants()
        constants |= vars(self.tiling) | self.shared | vars(self.epilogue) | self._packed_constants()
        widths = (self.wgmma_n, self.wgmma_n // 2)[: 1 + self.has_half_wgmma]
        lines = [
            header_of(self.name, constants),
            f"#define QUANTIZES_TOKENS {self.source is not None:d}",
            "enum class Schedule { M_GROUPED, K_GROUPED, SDD, DSD, DDS };",
            "enum class Scaling { NONE, BLOCK, ROW };",
            f"using Acc = {'int' if self.b in INTEGERS else 'float'};",
            f"constexpr Schedule SCHEDULE = Schedule::{self.scheduler.upper()};",
            f"constexpr Scaling A_SCALING = Scaling::{self.a_scaling.upper()};",
            f"constexpr Scaling B_SCALING = Scaling::{self.b_scaling.upper()};",
            "template <int N, class A> DEVICE void wgmma(Acc* d, A a, u64 b, int add);",
            *(wgmma(n, self.a, self.b, (self.a_transposed, self.b_transposed), self.from_registers) for n in widths),
        ]
        return "\n".join(lines) + "\n"

    def _source_constants(self) -> dict[str, int | str]:
        if self.source is None:
            return {"quantizer_warps": 0, "team_warps": 0}
        type, tokens, pow2 = self.source
        warps = {"quantizer_warps": self.quantizer_warps, "team_warps": -(-tokens // 8)}
        return {"source": type, "source_tokens": tokens, "source_pow2": pow2, **warps}

    def _packed_constants(self) -> dict[str, int | str | None]:
        packed = self.packed
        return {
            "packed": packed is not None,
            "folded": self.layout == FOLDED,
            "a_row_bytes": self.row_bytes[0],
            "b_boxes": self.row_bytes[1] // 128,
            "tokens": self.b,
            "weights": packed.element if packed else None,
            "weight_bits": packed.bits if packed else 8,
            "weight_scales": packed.scale.replace("pow2", "fp32") if packed else None,
            "record_groups": self.record.groups if self.record else 0,
            "zero_points": bool(packed and packed.zero_point),
        }
