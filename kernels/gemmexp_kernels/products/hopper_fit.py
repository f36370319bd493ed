"""Whether TMA can address a call's tensors. What it cannot goes to the portable kernels, which take any strides."""

import torch

from gemmexp_kernels.quantized import Quantized


def is_transposed(operand: Quantized) -> bool:
    """Stored with the summed axis as the slower one, which only 16-bit wgmma can read."""
    return operand.format.bits == 16 and operand.codes.stride(-1) != 1


def why_not_gemm(x: Quantized, w: Quantized, out: torch.Tensor) -> str | None:
    if w.format.element == "int4" and out.dtype == torch.float32:
        return "the int4 kernel stores only 16-bit results"
    return _why_not(x=x.codes, w=w.codes.mT if is_transposed(w) else w.codes, y=out)


def why_not_wgrad(dy: Quantized, x: Quantized, out: torch.Tensor) -> str | None:
    if len(out) > 1 and out.stride(0) != out.shape[1] * out.stride(1):
        return "the groups of out must follow one another in memory"
    return _why_not(dy=dy.codes, x=x.codes, out=out)


def _why_not(**tensors: torch.Tensor) -> str | None:
    for name, tensor in tensors.items():
        *outer, inner = tensor.stride()
        if inner != 1 or tensor.data_ptr() % 16 or any(stride * tensor.itemsize % 16 or not stride for stride in outer):
            return f"each row of {name} must be contiguous and start at a multiple of 16 bytes"
    return None
