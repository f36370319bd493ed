"""Predicts each candidate's time from the problem's sizes and the GPU's, for shapes that are in no table."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gemmexp_kernels.backends.hopper.config import KernelConfig
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.spec import FOLDED, FOR_16_BITS, Config, Problem

COSTS_FILE = Path(__file__).with_name("costs.json")


class Gpu(NamedTuple):
    sms: int
    bytes_per_us: float

    @classmethod
    def with_peak(cls, sms: int, gb_per_s: float) -> "Gpu":
        """A stream of reads gets about 95% of the memory's peak."""
        return cls(sms, 0.95 * gb_per_s * 1e3)


@dataclass(frozen=True)
class Costs:
    """In microseconds, for dense and M-grouped GEMMs. benchmarks/fit_cost_model.py fits them to measured rows.

    The terms stand in for each other, so none is a time by itself.
    """

    mma: float
    """Of one multiplication of 8-bit numbers in one SM."""
    k_block: float
    shared_byte: float
    latency: float
    """Of a k-block that nothing overlaps."""
    l2_byte: float
    sm_byte: float
    round_trip: float
    """From a stage's release until it is full again."""
    reread: float
    """What each further CTA adds to the cost of weights that are still on their way from DRAM, as a share."""
    tile: float
    output: float
    partial_store: float
    """Of the columns that TMA cannot store."""
    swapped: float
    """What swapping adds to the wgmmas of a wide tile, as a share. Ragged groups make up for it."""
    tall_tile: float
    tall_k_block: float
    exposed: float
    """The share of a tile's epilogue that is left for each further CTA on its SM."""
    split_k: float
    split_k_output: float
    relaunch: float
    """Of each round of split-K CTAs that starts only when the one before has left the SMs."""
    multicast: float
    token_multicast: float
    """What sharing the tokens adds to a single wave, as a share."""
    converted_byte: float
    """Of int4 tokens."""
    sharpness: float
    """Limits that are close to each other overlap imperfectly: the time is their norm of this order."""


COSTS = {name: Costs(**fitted) for name, fitted in json.loads(COSTS_FILE.read_text()).items()}
"""By `mainloop_of`."""

_FEW_TOKENS = 128
"""With more of them in a group, upconverting int4 activations once beats doing so in each tile."""
_WAVE_COSTS = {(1, False): (0.5, 0.8), (1, True): (0.42, 0.8), (2, False): (0.82, 2.3), (2, True): (0.72, 2.3)}
"""Microseconds on an H100 for a k-block and for an epilogue, by a tile's area in blocks and whether it multicasts."""
_PAIRED_K_BLOCK = 0.01
"""What a k-block costs more where two CTAs have different block rows of a sparse operand."""
_ELEVENTHS_OF_SMS = {1: 11, 2: 11, 3: 9, 4: 10, 8: 10}
"""That clusters of each size can use. The larger ones leave some SMs of each GPC unused."""
_FAST_BYTES_PER_US = 4e6
"""Promoting in turns streams weights up to 4% faster from an H200's memory, and up to 2% slower from an H100's."""
_IDLE_CTA = 0.0025
"""Split-K launches CTAs for every tile that there could be. Each that finds none adds this to the GEMM."""


def cost(config: Config[KernelConfig], problem: Problem, gpu: Gpu) -> float:
    kernel, gpu = config.kernel, gpu._replace(sms=gpu.sms - problem.sm_margin)
    if kernel.scheduler != "m_grouped":
        return _in_waves(kernel, problem, gpu)
    if kernel.tiling.in_turns and gpu.bytes_per_us < _FAST_BYTES_PER_US:
        return math.inf
    int4_tokens = kernel.a == "int4" and not kernel.packed and (config.upconverts or kernel.b == "int4")
    if int4_tokens and config.upconverts != (problem.m > _FEW_TOKENS * problem.groups):
        return math.inf
    costs = COSTS[mainloop_of(kernel)]
    if not problem.expected_m:
        return predicted_us(work_of(kernel, problem, gpu), costs)
    expected = problem._replace(m=problem.expected_m)
    idle = (kernel.tiling.split_k > 1) * (kernel.most_tiles(problem) - kernel.most_tiles(expected))
    return predicted_us(work_of(kernel, expected, gpu), costs) + idle * kernel.tiling.split_k * _IDLE_CTA


def mainloop_of(kernel: KernelConfig) -> str:
    if kernel.layout in (FOR_16_BITS, FOLDED):
        return "folded" if kernel.layout == FOLDED else "packed"
    if kernel.from_registers:
        return "int4_promoted" if kernel.promote else "int4"
    return "promoted" if kernel.promote else "plain"


class Work(NamedTuple):
    """What a dense or M-grouped GEMM has to do with one config. To fit the costs, each field is an array of many."""

    waves: int
    rounds: int
    """Of as many CTAs as are resident at once."""
    resident: int
    k_blocks: int
    """Of one tile, as are the fields down to `split_output`."""
    stages: int
    products: int
    shared_bytes: int
    fetched_bytes: float
    converted_bytes: float
    area: int
    split_output: float
    ctas: float
    weights_us: float
    """At the memory's speed, as is the next."""
    tokens_us: float
    rereads: float
    swapped: bool
    tall: bool
    alone: bool
    partial_store: bool
    split: bool
    multicast: bool
    token_multicast: bool


def work_of(kernel: KernelConfig, problem: Problem, gpu: Gpu) -> Work:
    t, (m, n, k, groups, *_), (a_row_bytes, b_row_bytes) = kernel.tiling, problem, kernel.row_bytes
    down, across = t.spans
    tiles_down = math.ceil(m / down) if groups == 1 else min(m, groups * _tiles_in_a_group(m / groups / down))
    ctas, resident = tiles_down * math.ceil(n / across) * t.cluster, 1 if problem.sm_margin else t.ctas_per_sm
    waves = math.ceil(ctas / (gpu.sms * _ELEVENTHS_OF_SMS[t.cluster] // 11))
    a_bytes, b_bytes, area = a_row_bytes * t.tile_m, b_row_bytes * t.tile_n, t.tile_m * t.tile_n
    # Rows past the last token are not fetched.
    used = min(1, m / (tiles_down * down))
    fetched = a_bytes / t.cluster_n * (1 if t.swapped else used) + b_bytes / t.cluster_m * (used if t.swapped else 1)
    return Work(
        waves=waves,
        rounds=math.ceil(waves / resident),
        resident=resident,
        k_blocks=math.ceil(math.ceil(k / kernel.tile_k) / t.split_k),
        stages=kernel.shared["stages"],
        products=area * b_row_bytes,
        shared_bytes=a_bytes + b_bytes,
        fetched_bytes=fetched,
        converted_bytes=bool(kernel.converter_warps) * b_bytes * used,
        area=area,
        split_output=area * (t.split_k - 1) / t.split_k,
        ctas=ctas,
        weights_us=min(groups, m) * n * k * a_row_bytes / kernel.tile_k / gpu.bytes_per_us,
        tokens_us=m * (k + 2 * n) / gpu.bytes_per_us,
        rereads=min(3, tiles_down / min(groups, m) - 1),
        swapped=t.warpgroup_store and groups == 1,
        tall=kernel.takes_two_steps,
        alone=t.tile_m == 64 and (waves == 1 or resident == 1),
        partial_store=t.tile_n % 64 > 0,
        split=t.split_k > 1,
        multicast=t.cluster > t.split_k,
        token_multicast=t.cluster_n > 1 and waves == 1 and not kernel.takes_two_steps,
    )


def predicted_us(w: Work, costs: Costs) -> float:
    """Leaves out what all tilings pay alike."""
    k_block = w.products * costs.mma * (1 + w.swapped * costs.swapped) + costs.k_block
    k_block += w.shared_bytes * costs.shared_byte + w.alone * costs.latency + w.tall * costs.tall_k_block
    k_block = _slowest(costs, k_block, w.fetched_bytes * costs.sm_byte, w.converted_bytes * costs.converted_byte)
    epilogue = costs.tile + w.area * costs.output + w.tall * costs.tall_tile + w.partial_store * costs.partial_store
    epilogue += w.split * costs.split_k + w.split_output * costs.split_k_output
    # Split-K CTAs take one tile each, so every wave fills its pipelines anew.
    refill = w.split * (w.resident == 1) * 2 * costs.round_trip
    limits = (
        w.waves * w.k_blocks * k_block + (w.waves - 1) * (epilogue * costs.exposed ** (w.resident - 1) + refill),
        w.ctas * w.k_blocks * w.fetched_bytes * costs.l2_byte,
        w.weights_us * (1 + costs.reread * w.rereads) + w.tokens_us,
        w.rounds * w.k_blocks * costs.round_trip / w.stages,
    )
    clusters = w.multicast * costs.multicast + w.split * (w.rounds - 1) * costs.relaunch
    return _slowest(costs, *limits) * (1 + w.token_multicast * costs.token_multicast) + epilogue + clusters


def _in_waves(kernel: KernelConfig, problem: Problem, gpu: Gpu) -> float:
    """K-grouped and sparse GEMMs have only large tiles, which the tensor cores bound."""
    t = kernel.tiling
    k_block, epilogue = _WAVE_COSTS[t.tile_m * t.tile_n // BLOCK**2, t.cluster > 1]
    k = problem.k / problem.groups
    if kernel.scheduler in ("dsd", "dds"):
        rows, paired = (problem.m, t.cluster_m) if kernel.scheduler == "dsd" else (problem.n, t.cluster_n)
        k, k_block = math.ceil(problem.blocks * BLOCK / rows) * BLOCK, k_block + (paired - 1) * _PAIRED_K_BLOCK
    return math.ceil(kernel.most_tiles(problem) / (gpu.sms // t.cluster)) * (k / kernel.tile_k * k_block + epilogue)


def _tiles_in_a_group(mean: float) -> float:
    """The splits are on the device, so suppose that they are spread evenly from half their mean to one and a half."""

    def integral_of_ceiling(x: float) -> float:
        return math.ceil(x) * (x - (math.ceil(x) - 1) / 2)

    return (integral_of_ceiling(1.5 * mean) - integral_of_ceiling(0.5 * mean)) / mean


def _slowest(costs: Costs, *times: float) -> float:
    return sum(time**costs.sharpness for time in times) ** (1 / costs.sharpness)
