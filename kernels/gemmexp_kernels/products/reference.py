"""The products in plain PyTorch: decode, then multiply in fp32."""

import torch

from gemmexp_kernels.quantized import Quantized, decode
from gemmexp_kernels.quantizers.columnwise import split_columnwise
from gemmexp_kernels.splits import Splits, row_ranges


def gemm(x: Quantized, w: Quantized, splits: Splits | None, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    if splits is None:
        w, splits, bias = w[None], [len(out)], None if bias is None else bias[None]
    with torch.autocast(out.device.type, enabled=False):
        for group, rows in enumerate(row_ranges(splits)):
            if len(out[rows]):
                product = _product(x[rows], w[group])
                out[rows] = product if bias is None else product + bias[group]


def _product(x: Quantized, w: Quantized) -> torch.Tensor:
    if x.format.scheme != "integer" or x.scales is None or w.scales is None:
        return x.dequantize() @ w.dequantize().T
    exact = decode(x.codes, x.format).double() @ decode(w.codes, w.format).double().T
    return exact.float() * x.scales * w.scales.T


def wgrad(dy: Quantized, x: Quantized, splits: Splits, out: torch.Tensor, accumulate: bool) -> None:
    with torch.autocast(out.device.type, enabled=False):
        for total, dy_t, x_t in zip(out, split_columnwise(dy, splits), split_columnwise(x, splits), strict=True):
            if not accumulate:
                total.zero_()
            if x_t.shape[1]:
                total.add_(dy_t.dequantize() @ x_t.dequantize().T)
