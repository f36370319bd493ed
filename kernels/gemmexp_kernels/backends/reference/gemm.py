"""The dense and grouped GEMMs in plain PyTorch: decode, then multiply in fp32."""

import torch

from gemmexp_kernels.backends.interface import Operands
from gemmexp_kernels.columnwise import split_columnwise
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import Quantized, decode
from gemmexp_kernels.spec import Accumulate, GemmSpec
from gemmexp_kernels.splits import row_ranges


def m_grouped(spec: GemmSpec, operands: Operands) -> None:
    x, w, out, splits, bias, _ = operands
    if not out.numel():
        return
    if splits is None:
        w, splits, bias = w[None], [len(out)], None if bias is None else bias[None]
    for group, rows in enumerate(row_ranges(splits)):
        if len(out[rows]):
            y = _matmul(x[rows], w[group])
            out[rows] = y if bias is None else y + bias[group]


def _matmul(x: Quantized, w: Quantized) -> torch.Tensor:
    w = w.unpack() if isinstance(w, Packed) else w
    if x.format.scheme != "integer" or x.scales is None or w.scales is None:
        return x.dequantize() @ w.dequantize().T
    exact = decode(x.codes, x.format).double() @ decode(w.codes, w.format).double().T
    return exact.float() * x.scales * w.scales.T


def k_grouped(spec: GemmSpec, operands: Operands) -> None:
    dy, x, out, splits, *_ = operands
    assert splits is not None
    if not isinstance(spec.epilogue, Accumulate):
        out.zero_()
    if not (x.shape[0] and out.numel()):
        return
    for dw, dy_t, x_t in zip(out, split_columnwise(dy, splits), split_columnwise(x, splits), strict=True):
        if x_t.shape[1]:
            dw.add_(dy_t.dequantize() @ x_t.dequantize().T)
