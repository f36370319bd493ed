"""The most that this very GPU can read and multiply, measured once and cached."""

import contextlib
import functools
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch

from gemmexp.measure.launcher import Launcher, NotCapturable
from gemmexp.measure.sampling import Sampler, Timed
from gemmexp.measure.timers import Events
from gemmexp.planning.ops import flops, nbytes, result_elements
from gemmexp.spec.case import Case
from gemmexp.spec.identity import digest
from gemmexp.spec.messages import Machine
from gemmexp.spec.timing import TimingPolicy
from gemmexp_kernels import backends, disk_cache

IMPLAUSIBLE = 1.15
"""Ceilings are measured too, so a good kernel can pass one by a few percent, but not by this factor."""

_BANDWIDTH_HEADROOM, _ARITHMETIC_HEADROOM = 1.5, 2.0
"""cuBLAS is measured at the power cap, on dense data and with fp32 accumulators, and a kernel may be spared those."""
_SIDE, _READ_BYTES = 8192, 2**31
_POLICY = TimingPolicy(name="ceilings", timer="events", min_samples=5, max_samples=5)


@dataclass(frozen=True)
class Ceilings:
    read_gb_per_s: float
    tflops_16_bit: float
    tflops_8_bit: float

    def floor_us(self, case: Case, is_baseline: bool) -> float:
        """The least time that the case's bytes, or its arithmetic, can take."""
        tflops = self.tflops_16_bit if is_baseline or case.recipe.x.bits == 16 else self.tflops_8_bit
        return max(nbytes(case, is_baseline) / self.read_gb_per_s / 1e3, flops(case) / tflops / 1e6)

    def least_us(self, case: Case, is_baseline: bool, policy: TimingPolicy, cache_bytes: int) -> float:
        """Clearly less than any kernel that does the work can take."""
        x, emptied = case.recipe.x, policy.cache in ("cold", "dirty") and (case.microbatches or 1) == 1
        # Results can wait in L2 until after the sample. Unless it was emptied, operands can be there too.
        cached = min(cache_bytes, 4 * result_elements(case)) if emptied else cache_bytes
        read_us = (nbytes(case, is_baseline) - cached) / self.read_gb_per_s / 1e3
        # Some GPUs multiply integers at twice the rate of FP8, and 4 bits at twice that of 8.
        narrow = self.tflops_8_bit * (2 if x.scheme == "integer" else 1) * (2 if x.bits == 4 else 1)
        arithmetic_us = flops(case) / (self.tflops_16_bit if is_baseline or x.bits == 16 else narrow) / 1e6
        return max(read_us / _BANDWIDTH_HEADROOM, arithmetic_us / _ARITHMETIC_HEADROOM)


class _Disturbed(Ceilings):
    """Measured beside another process, so they may be far too low to fail a row by."""

    def least_us(self, case: Case, is_baseline: bool, policy: TimingPolicy, cache_bytes: int) -> float:
        return 0.0


def load_ceilings(sampler: Sampler, machine: Machine) -> Ceilings | None:
    """None on a CPU, or without the memory to measure them. Those measured beside another process are not kept."""
    if not machine.on_gpu:
        return None
    gpu = (machine.device, machine.device_uuid or machine.host, machine.power_limit_w, machine.torch_version)
    name = f"ceilings/{digest([*gpu, machine.driver_version, _POLICY.launch])}"
    if stored := disk_cache.read(name):
        return Ceilings(**json.loads(stored))
    try:
        ceilings, alone = _measure(sampler)
    except torch.OutOfMemoryError:
        return None
    if not alone:
        return _Disturbed(**asdict(ceilings))
    disk_cache.write(name, json.dumps(asdict(ceilings)).encode())
    return ceilings


def _measure(sampler: Sampler) -> tuple[Ceilings, bool]:
    device, generator = sampler.device, torch.Generator(sampler.device).manual_seed(0)
    data = torch.ones(_READ_BYTES // 4, dtype=torch.int32, device=device)
    x, w = torch.randn(2, _SIDE, _SIDE, device=device, generator=generator).half()
    calls: list[Callable[[], object]] = [data.amax, functools.partial(torch.mm, x, w.T)]
    if (backends.capability(device) or (0, 0)) >= (8, 9):
        x8, w8, one = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), torch.ones((), device=device)
        calls.append(lambda: torch._scaled_mm(x8, w8.T, one, one, out_dtype=torch.float16, use_fast_accum=True))
    else:
        calls.append(functools.partial(torch._int_mm, (x * 30).to(torch.int8), (w * 30).to(torch.int8).T))
    candidates = [Timed(Launcher([call], 1), contextlib.nullcontext) for call in calls]
    for candidate, call in zip(candidates, calls, strict=True):
        # Launched eagerly, the host's time lowers each ceiling by about a tenth.
        with contextlib.suppress(NotCapturable):
            candidate.launcher.capture(call)
    samples = sampler.sample(candidates, _POLICY, Events(device))
    read_us, wide_us, narrow_us = (statistics.median(each.times_us) for each in samples)
    work = 2 * _SIDE**3 / 1e6
    ceilings = Ceilings(_READ_BYTES / read_us / 1e3, work / wide_us, work / min(wide_us, narrow_us))
    return ceilings, not any(each.shared_gpu for each in samples)
