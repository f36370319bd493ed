"""Launches csrc/quantizer.cu, which writes both orientations of a matrix in FP8 blocks of 128."""

import ctypes
import functools
from ctypes import Structure, c_int, c_int64, c_uint, c_void_p
from dataclasses import dataclass

from torch import Tensor

from gemmexp_kernels.backends.hopper.function import Function, Shape
from gemmexp_kernels.backends.hopper.header import header_of
from gemmexp_kernels.formats import BLOCK, Float, Format
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, batch_strides

_THREADS = 256
_STRIP_TILES, _LARGE = 2, 1 << 25
"""With so many values that all SMs stay busy, a CTA finds its rows once for several tiles."""
_Strides = c_int64 * 3


@dataclass(frozen=True)
class Quantizer:
    source: Float
    format: Format

    @property
    def name(self) -> str:
        return f"gemmexp_hopper_quantize_{self.source}_{self.format.name.replace('/', '_')}"

    @property
    def files(self) -> dict[str, str]:
        return {"main.cu": "quantizer.cu"}

    def header(self) -> str:
        flags = {"pow2": self.format.scale == "pow2", "square": self.format.block == (BLOCK, BLOCK)}
        return header_of(self.name, {"source": self.source, "codes": self.format.element, **flags})


class _Copy(Structure):
    _fields_ = (("codes", c_void_p), ("scales", c_void_p), ("codes_strides", _Strides), ("scales_strides", _Strides))


class Arguments(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("x", "splits", "tokens")),
        ("x_batch_bytes", c_int64),
        ("x_row_bytes", c_uint),
        *((name, c_int) for name in ("groups", "rows", "columns", "strip")),
        ("rowwise", _Copy),
        ("columnwise", _Copy),
    )


def fill(
    x: Tensor,
    rowwise: Quantized | None,
    columnwise: Quantized,
    splits: Tensor | None = None,
    tokens: Tensor | None = None,
) -> None:
    """`columnwise` is x's transpose or, with int32 `splits`, its columnwise copy. `tokens` picks the rows from x."""
    rows, columns = x.shape[-2] if tokens is None else len(tokens), x.shape[-1]
    arguments = Arguments(x.data_ptr(), *(None if each is None else each.data_ptr() for each in (splits, tokens)))
    arguments.x_batch_bytes, arguments.x_row_bytes = (stride * x.itemsize for stride in batch_strides(x)[:2])
    arguments.groups, arguments.rows, arguments.columns = 1 if splits is None else len(splits), rows, columns
    arguments.columnwise = _copy(columnwise, by_block=splits is not None)
    if rowwise is not None:
        arguments.rowwise = _copy(rowwise, by_block=False)
    tiles_down = -(-rows // BLOCK) if splits is None else len(columnwise.codes)
    arguments.strip = BLOCK * (_STRIP_TILES if splits is not None and rows * columns >= _LARGE else 1)
    shape = Shape(tiles_down * -(-columns // arguments.strip), _THREADS, batch=len(x) if x.ndim == 3 else 1)
    function = _load(Quantizer(FLOAT_NAMES[x.dtype], columnwise.format), x.device.index)
    function.launch(shape, (c_void_p * 1)(ctypes.addressof(arguments)))


def _copy(to: Quantized, by_block: bool) -> _Copy:
    """In a columnwise copy `by_block`, the tiles along a row are a batch of matrices."""
    assert to.scales is not None
    (batch, row, _), scales = batch_strides(to.codes), batch_strides(to.scales)
    strides = ((0, row, batch), (0, scales[1], scales[0])) if by_block else ((batch, row, BLOCK), scales)
    return _Copy(to.codes.data_ptr(), to.scales.data_ptr(), _Strides(*strides[0]), _Strides(*strides[1]))


_load = functools.cache(Function)
