"""How long an eager `gemm` keeps Python busy. Needs an NVIDIA GPU.

python benchmarks/host_time.py
"""

import statistics
import time

import torch

from gemmexp_kernels import Format, Quantized, gemm, quantize

_M, _N, _K = 16, 576, 7168
_CALLS, _ROUNDS = 200, 25
"""Few enough calls that the launch queue never fills, which would time the GPU."""


def _host_us(x: Quantized, w: Quantized) -> float:
    times_us = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start_s = time.perf_counter()
        for _ in range(_CALLS):
            gemm(x, w)
        times_us.append((time.perf_counter() - start_s) / _CALLS * 1e6)
    return statistics.median(times_us)


def main() -> None:
    x = quantize(torch.randn(_M, _K, device="cuda"), Format("e4m3", (1, 128)))
    w = quantize(torch.randn(_N, _K, device="cuda"), Format("e4m3", (128, 128)))
    print(f"{_host_us(x, w):.1f} us a call")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True):
        gemm(x, w)
    print(f"{_host_us(x, w):.1f} us once the process has used CUPTI")


if __name__ == "__main__":
    main()
