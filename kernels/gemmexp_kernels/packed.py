"""Weights in the order in which the Hopper kernel dequantizes them: codes, scales and zero points side by side.

Each *record* holds 16 rows of one k-block, which is one warp's share. A k-block's records are adjacent, so
one bulk copy fetches a tile of any height. csrc/packed_codes.cuh reads them.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmexp_kernels import folding
from gemmexp_kernels.formats import FP8, NAMED, ROW_SCALED, Format, why_not_multiplied
from gemmexp_kernels.quantized import DTYPES, Quantized, describe, nibbles_of
from gemmexp_kernels.spec import FOLDED, FOR_8_BITS, FOR_16_BITS, LAYOUTS, RECORD_ROWS, Record, layout_for

# wgmma's register operand: thread (g, t) holds the rows g + 8 h and, of each wgmma's half j, the t-th run of columns e.
# A thread's 16-byte chunk c serves the wgmmas w.
_CODES = "r h g k c w j t e"
_CODE_ORDERS = {
    (FOR_16_BITS, 4): "k r c g t w e j h",
    (FOR_16_BITS, 8): "k r c g t w j h e",
    (FOR_8_BITS, 4): "k r c g t w j e h",
    (FOLDED, 8): "k r c g t w j h e",
}
_SCALES, _SCALE_ORDER = "r h g k s b", "k r g s h b"
_INT4_OFFSET = 8
_FOLDED_GROUPS = NAMED["int4/1x128/bf16"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Packed(Quantized):
    """What `prepack` returns. `codes` is [..., k-blocks, rows / 16, bytes of a record] in uint8.

    Only scales that hold for a whole row or tensor are still in `scales` and `tensor_scale`.
    """

    size: tuple[int, int]
    """The rows and the columns of each matrix."""
    layout: int = FOR_16_BITS

    def __post_init__(self) -> None:
        codes, format, (rows, columns) = self.codes, self.format, self.size
        if (self.layout, format.bits) not in _CODE_ORDERS:
            known = " and ".join(str(each) for each in LAYOUTS if (each, format.bits) in _CODE_ORDERS)
            raise ValueError(f"these weights are packed in layout {self.layout}, and this version reads {known}")
        if self.layout == FOLDED and format != folding.FORMAT:
            raise ValueError(f"weights with folded scales are in {folding.FORMAT.name}, not in {format.name}")
        record, batch = Record.of(format, self.layout), list(codes.shape[:-3])
        wanted = [-(-columns // record.columns), -(-rows // RECORD_ROWS), record.nbytes]
        if codes.dtype != torch.uint8 or list(codes.shape[-3:]) != wanted or not codes.is_contiguous():
            what = f"{rows} x {columns} packed weights in {format.name}"
            raise ValueError(f"{what} are contiguous uint8 {wanted}, not {describe(codes)}")
        scales_shape = [*batch, *format.scales_shape(rows, columns)]
        self._expect("scales", format.scheme in ROW_SCALED, torch.float32, scales_shape)
        self._expect("tensor_scale", format.scheme == "nvfp4", torch.float32, batch)
        self._expect("zeros", False, torch.int8, [])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-3], *self.size)

    def __getitem__(self, index: int | slice | None) -> "Packed":
        """A view of part of a batch. None makes a batch of one."""
        if self.codes.ndim == 3 and index is not None:
            raise ValueError("packed rows cannot be sliced: slice the weights, then prepack them")
        parts: dict[str, Any] = {name: tensor[index] for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **parts)

    def dequantize(self) -> Tensor:
        return self.unpack().dequantize()

    def unpack(self) -> Quantized:
        """The weights as they were before `prepack`, or with folded scales the e4m3 numbers that they became."""
        format, record, (*batch, rows, columns) = self.format, Record.of(self.format, self.layout), self.shape
        codes, scales, zeros = self.codes.split([record.code_bytes, record.scale_bytes, record.zero_bytes], -1)
        if format.bits == 4 or self.layout == FOLDED:
            codes = nibbles_of(codes)
        sizes = _sizes(format, self.layout, rows, columns)
        codes = _reordered(codes, _CODE_ORDERS[self.layout, format.bits], _CODES, sizes)
        codes = codes.reshape(*batch, sizes["r"] * RECORD_ROWS, sizes["k"] * record.columns)[..., :rows, :columns]
        if format.bits == 4:
            codes = _bytes(_recoded(codes, format, self.layout, back=True))

        def by_block(part: Tensor, dtype: torch.dtype, blocks: Format = format) -> Tensor:
            plain = _reordered(part, _SCALE_ORDER, _SCALES, sizes | {"b": dtype.itemsize})
            plain = plain.reshape(*batch, sizes["r"] * RECORD_ROWS, sizes["k"] * sizes["s"] * dtype.itemsize)
            height, across = blocks.block_shape(rows, columns)[0], blocks.scales_shape(rows, columns)[1]
            return _viewed(plain, dtype)[..., :rows:height, :across].contiguous()

        if self.layout == FOLDED:
            codes = folding.unfold(codes, by_block(scales, torch.int64, _FOLDED_GROUPS))
        return Quantized(
            codes.contiguous().view(DTYPES[format.element]),
            self.scales if format.scheme in ROW_SCALED else by_block(scales, DTYPES[format.scale]),
            format,
            self.tensor_scale,
            by_block(zeros, torch.int8) - _zero_offset(format) if format.zero_point else None,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Only tensors, for `torch.save` or safetensors."""
        name = torch.tensor(list(self.format.name.encode()), dtype=torch.uint8)
        return self._tensors() | {"format": name, "size": torch.tensor(self.size), "layout": torch.tensor(self.layout)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "Packed":
        if missing := [name for name in ("codes", "format", "size", "layout") if name not in state]:
            raise ValueError(f"this is no state_dict of packed weights: it lacks {', '.join(missing)}")
        name, (rows, columns) = bytes(state["format"].tolist()).decode(errors="replace"), state["size"].tolist()
        if name not in NAMED:
            raise ValueError(f"these weights are packed in the format {name!r}, which this version does not have")
        fields = state["codes"], state.get("scales"), NAMED[name], state.get("tensor_scale")
        return cls(*fields, size=(rows, columns), layout=int(state["layout"]))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a pickle's layout is checked too."""
        return self.from_state_dict, (self.state_dict(),)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: each for name in ("codes", "scales", "tensor_scale") if (each := getattr(self, name)) is not None}


def prepack(w: Quantized, activations: Format | None = None, *, fold_scales: bool = False) -> Quantized:
    """Weights [n, k] or [groups, n, k] in the layout that the kernel for `activations` reads fastest.

    That is w itself where the tensor cores take its codes as they are, and on GPUs other than Hopper. Unless
    `activations` says otherwise, FP8 is taken to meet its own kind, row-scaled integers int8, and the rest 16 bits.
    Weights that were packed for other activations are packed anew.

    `fold_scales` rounds int4 codes times their group's scale to e4m3, which is faster against many FP8 tokens. Those
    numbers are then the weights: the result's format is e4m3 with row scales, though a weight still takes 4 bits.
    """
    if not isinstance(w, Quantized) or len(w.shape) > 3:
        raise TypeError(f"w must be a Quantized matrix or a batch of them, as `quantize` returns, not {describe(w)}")
    if activations is not None and not isinstance(activations, Format):
        raise TypeError(f"activations must be a Format, such as a recipe's x, not {describe(activations)}")
    if activations and (reason := why_not_multiplied(activations, w.format)):
        raise ValueError(reason)
    if isinstance(w, Packed) and w.layout == FOLDED and (activations is None or activations.element in FP8):
        return w
    if fold_scales and (reason := folding.why_not_folded(activations, w.format)):
        raise ValueError(reason)
    usual = NAMED["int8/row/fp32"] if w.format.scheme == "integer" else w.format
    layout = FOLDED if fold_scales else layout_for(activations or usual, w.format)
    if isinstance(w, Packed):
        anew = (activations or fold_scales) and layout != w.layout
        return prepack(w.unpack(), activations, fold_scales=fold_scales) if anew else w
    if not (layout and w.shape[-1]) or (w.codes.is_cuda and torch.cuda.get_device_capability(w.device) != (9, 0)):
        return w
    return _packed(w, layout)


def _packed(w: Quantized, layout: int) -> Packed:
    format, record, (*batch, rows, columns) = w.format, Record.of(w.format, layout), w.shape
    sizes = _sizes(format, layout, rows, columns)
    codes, result = w.codes.view(torch.uint8), folding.FORMAT if layout == FOLDED else format
    in_records, scales = (w.scales, None) if record.groups else (None, w.scales)
    if layout == FOLDED and in_records is not None:
        codes, in_records, scales = folding.fold(nibbles_of(codes), in_records)
    elif format.bits == 4:
        codes = _recoded(nibbles_of(codes), format, layout)
    codes = F.pad(codes, (0, -columns % record.columns, 0, -rows % RECORD_ROWS))
    records = *batch, sizes["k"], sizes["r"]
    codes = _reordered(codes, _CODES, _CODE_ORDERS[layout, result.bits], sizes, 2)
    codes = codes.reshape(*records, RECORD_ROWS * record.columns)
    parts = [_bytes(codes) if format.bits == 4 else codes]

    def by_record(values: Tensor) -> Tensor:
        across, itemsize = sizes["k"] * sizes["s"], values.itemsize
        values = values.expand(*batch, rows, across) if format.block == "row" else values
        values = _viewed(values, torch.uint8).repeat_interleave(format.block_shape(rows, columns)[0], -2)
        values = F.pad(values[..., :rows, :], (0, across * itemsize - values.shape[-1], 0, -rows % RECORD_ROWS))
        values = _reordered(values, _SCALES, _SCALE_ORDER, sizes | {"b": itemsize}, 2)
        return values.reshape(*records, RECORD_ROWS * sizes["s"] * itemsize)

    if in_records is not None:
        parts.append(by_record(in_records))
    if w.zeros is not None:
        parts.append(by_record(w.zeros + _zero_offset(format)))
    return Packed(torch.cat(parts, -1), scales, result, w.tensor_scale, size=(rows, columns), layout=layout)


def _recoded(nibbles: Tensor, format: Format, layout: int, back: bool = False) -> Tensor:
    """int4 codes become 16-bit numbers from an offset form, e4m3 from zigzag, and int8 from two's complement."""
    if format.element != "int4" or (layout == FOR_8_BITS and format.scheme == "integer"):
        return nibbles
    if layout == FOR_16_BITS:
        return nibbles ^ _INT4_OFFSET
    return nibbles >> 1 ^ (nibbles & 1) * 15 if back else (nibbles << 1 ^ (nibbles >> 3) * 15) & 15


def _zero_offset(format: Format) -> int:
    return _INT4_OFFSET if format.bits == 4 else 0


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`contiguous` would leave any stride on a dimension of one."""
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _bytes(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _sizes(format: Format, layout: int, rows: int, columns: int) -> dict[str, int]:
    record = Record.of(format, layout)
    run, chunks = 2 if layout == FOR_16_BITS else 4, record.code_bytes // 512
    of_records = {"r": -(-rows // RECORD_ROWS), "k": -(-columns // record.columns), "s": record.groups}
    return of_records | {
        "h": 2,
        "g": 8,
        "c": chunks,
        "w": record.columns // (8 * run * chunks),
        "j": 2,
        "t": 4,
        "e": run,
    }


def _reordered(tensor: Tensor, source: str, to: str, sizes: Mapping[str, int], dimensions: int = 3) -> Tensor:
    """Cuts the last `dimensions` into the axes that `source` names, and puts those in the order of `to`."""
    axes, batch = source.split(), tensor.shape[:-dimensions]
    order = (len(batch) + axes.index(axis) for axis in to.split())
    return tensor.reshape(*batch, *(sizes[axis] for axis in axes)).permute(*range(len(batch)), *order)
