"""Programmatic dependent launch for the Triton kernels: one is set up while the one before it finishes."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gemmexp_kernels import backends


def chained(device: torch.device) -> dict[str, Any]:
    """Launch options for programmatic dependent launch, where the GPU has it. The kernel must begin with `follow`."""
    return {"PDL": True, "launch_pdl": True} if (backends.capability(device) or (0, 0)) >= (9, 0) else {"PDL": False}


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """Waits for the kernel before, and only then lets the next one start: that may rely on all but this one."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
