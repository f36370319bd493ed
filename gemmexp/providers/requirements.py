"""What several providers need of a machine, in the words of an `unavailable` row."""

import torch

from gemmexp_kernels import Format, backends


def needs(missing: list[str]) -> str | None:
    return "needs " + ", and ".join(missing) if missing else None


def why_no_triton(device: torch.device, format: Format) -> str | None:
    """Triton's interpreter can run on a CPU, but its times mean nothing."""
    return "needs an NVIDIA GPU" if device.type != "cuda" else backends.why_not("triton", device, format)


def cublas_scales_blocks() -> bool:
    """Block-scaled FP8 came with CUDA 12.9."""
    return tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
