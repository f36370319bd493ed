"""What several providers need of a machine or of a case, in the words of a row."""

import torch

from gemmexp.spec.case import Case
from gemmexp_kernels import Format, backends


def needs(missing: list[str]) -> str | None:
    return "needs " + ", and ".join(missing) if missing else None


def why_no_triton(device: torch.device, format: Format) -> str | None:
    """Triton's interpreter can run on a CPU, but its times mean nothing."""
    return "needs an NVIDIA GPU" if device.type != "cuda" else backends.why_not("triton", device, format)


def why_not_alike(case: Case, library: str) -> str | None:
    x, w = case.recipe.x, case.recipe.w
    return None if x.scheme == w.scheme else f"the {library} adapter does not multiply {x.name} by {w.name}"


def cublas_scales_blocks() -> bool:
    """Block-scaled FP8 came with CUDA 12.9."""
    return tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
