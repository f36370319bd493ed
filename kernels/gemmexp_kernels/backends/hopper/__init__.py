"""One CUDA kernel for compute capability 9.0, specialised by policies. CUDA's bindings are imported when it is used."""

import functools
import warnings

import torch

from gemmexp_kernels.backends.hopper import cost_model
from gemmexp_kernels.backends.hopper.config import KernelConfig
from gemmexp_kernels.backends.hopper.tilings import candidates
from gemmexp_kernels.backends.interface import Launcher
from gemmexp_kernels.spec import SPARSE, ActivationEpilogue, Config, GemmSpec, Problem

__all__ = ["build", "candidates", "cost", "why_no_nvrtc", "why_not"]

_NAMES = {"dense": ("x", "w"), "m_grouped": ("x", "w"), "k_grouped": ("dy", "x")}


def why_not(spec: GemmSpec, config: Config[KernelConfig], problem: Problem, device: torch.device) -> str | None:
    if reason := why_no_nvrtc():
        return reason
    if spec.dequantizes and not spec.packed:
        return f"weights in {spec.b.name} must be prepacked: pass prepack(w, x.format)"
    kernel, names = config.kernel, dict(zip("ab", _NAMES.get(spec.schedule, "ab"), strict=True))
    upconverted = ("a", "b") if spec.emulated else ("a",) * config.upconverts
    if unaligned := [names.get(each, each) for each in spec.unaligned if each not in upconverted]:
        rows = "row or each column" if spec.schedule in SPARSE and unaligned[0] != "out" else "row"
        return f"each {rows} of {unaligned[0]} must be contiguous and start at a multiple of 16 bytes"
    if kernel.tiling.swapped and spec.out == "fp32":
        return "tiles with swapped operands, which int4 and packed weights need, store only 16-bit results"
    if spec.source and problem.k < kernel.tiling.split_k * kernel.tile_k:
        return "to quantize the tokens, each split of K must have a k-block"
    if problem.sm_margin:
        # Split-K is not persistent: all its CTAs are launched at once.
        clusters = kernel.most_tiles(problem) if kernel.tiling.split_k > 1 else 1
        if clusters * kernel.tiling.cluster > _gpu(device).sms - problem.sm_margin:
            return f"it needs more SMs than sm_margin={problem.sm_margin} leaves"
    return None


def cost(spec: GemmSpec, config: Config[KernelConfig], problem: Problem, device: torch.device) -> float:
    return cost_model.cost(config, problem, _gpu(device))


def build(spec: GemmSpec, config: Config[KernelConfig], problem: Problem, device: torch.device) -> Launcher:
    from gemmexp_kernels.backends.hopper import binding, launch

    dense = binding.PackedLauncher if spec.packed else binding.GemmLauncher
    dense = binding.ExpertsLauncher if isinstance(spec.epilogue, ActivationEpilogue) else dense
    not_sparse = binding.QuantizingLauncher if spec.source else dense
    launcher = binding.SparseLauncher if spec.schedule in SPARSE else not_sparse
    return launcher(launch.load(config.kernel, device.index), problem).launch


def _gpu(device: torch.device) -> cost_model.Gpu:
    from gemmexp_kernels.backends.hopper import launch

    return launch.gpu(device.index)


@functools.cache
def why_no_nvrtc() -> str | None:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"NVRTC cannot be loaded ({error}); install cuda-bindings and nvidia-cuda-nvrtc"
        warnings.warn(f"the slower Triton kernels take the place of the Hopper ones: {reason}", stacklevel=1)
        return reason
    return None
