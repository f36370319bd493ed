"""What the dense and grouped GEMMs ask of their arguments."""

import torch

from gemmexp_kernels import splits as split_rules
from gemmexp_kernels.columnwise import checked_splits
from gemmexp_kernels.formats import FP8, WEIGHTS_ONLY, Format, is_packable, why_no_fast_accumulation, why_not_multiplied
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, describe
from gemmexp_kernels.spec import FOLDED, FOR_16_BITS, LONGEST_INTEGER_K, layout_for
from gemmexp_kernels.splits import Splits


def check_gemm(
    x: Quantized,
    w: Quantized,
    splits: Splits | None,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    fast_accumulation: bool,
) -> Splits | None:
    """Dense if there are no splits. Returns them as a list, unless they are on a GPU."""
    _check_operands(x, w, "x and w")
    x_shape, w_shape = x.shape, w.shape
    if len(x_shape) != 2 or len(w_shape) != (2 if splits is None else 3) or x_shape[1] != w_shape[-1]:
        wanted = "[n, k]" if splits is None else "[groups, n, k]"
        raise ValueError(f"x and w must be [m, k] and {wanted}, not {list(x_shape)} and {list(w_shape)}")
    if out_dtype is not None and out_dtype not in FLOAT_NAMES:
        raise ValueError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {out_dtype!r}")
    if fast_accumulation and (reason := why_no_fast_accumulation(x.format, w.format)):
        raise ValueError(reason)
    if x.format.scheme == "integer" and (k := x_shape[1]) > LONGEST_INTEGER_K:
        raise ValueError(f"a sum of {k} integer products could overflow 32 bits; the limit is {LONGEST_INTEGER_K}")
    if reason := why_not_multiplied(x.format, w.format):
        raise ValueError(reason)
    if isinstance(x, Packed):
        raise ValueError("x is prepacked, which is for weights only")
    if isinstance(w, Packed) and not _is_packed_for(x.format, w):
        bits = 16 if w.layout == FOR_16_BITS else 8
        raise ValueError(f"w was prepacked for {bits}-bit activations; pass prepack(w, x.format)")
    counts = None if splits is None else split_rules.checked(splits, w_shape[0], x_shape[0])
    if bias is not None:
        _check_float(bias, "bias", w_shape[:-1], x.device)
    if out is not None:
        check_out(out, (x_shape[0], w_shape[-2]), x.device, out_dtype)
    return counts


def check_wgrad(dy: Quantized, x: Quantized, splits: Splits, out: torch.Tensor) -> Splits:
    """Returns the splits as a list, unless they are on a GPU."""
    _check_operands(dy, x, "dy and x")
    if isinstance(dy, Packed) or isinstance(x, Packed):
        raise ValueError("dy and x must be columnwise copies from quantize_grouped, not prepacked weights")
    if reason := _why_not_columnwise(dy.format, x.format):
        raise ValueError(reason)
    splits = checked_splits(x, checked_splits(dy, splits))
    if dy.shape[0] != x.shape[0]:
        raise ValueError(f"dy and x must come from the same rows, but are {list(dy.shape)} and {list(x.shape)}")
    check_out(out, (len(splits), dy.shape[1], x.shape[1]), x.device)
    return splits


def check_out(
    out: torch.Tensor, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype | None = None
) -> None:
    _check_float(out, "out", shape, device)
    if dtype not in (None, out.dtype):
        raise ValueError(f"the result is to be {dtype}, but out is {out.dtype}")
    if out.numel() and any(stride == 0 and size > 1 for size, stride in zip(shape, out.stride(), strict=True)):
        raise ValueError("out is an expanded tensor, whose elements share memory")


def check_not_in_place(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    if (address := out.data_ptr()) and address in (a.data_ptr(), b.data_ptr()):
        raise ValueError("out is also an operand, which a GEMM would overwrite before it has read all of it")


def _is_packed_for(x: Format, w: Packed) -> bool:
    """Narrower activations than the layout's are upconverted."""
    if w.layout == FOR_16_BITS:
        return is_packable(x, w.format)
    if w.layout == FOLDED:
        return x.element in FP8
    return x.scheme == "integer" or layout_for(x, w.format) == w.layout


def _check_operands(a: Quantized, b: Quantized, names: str) -> None:
    if not (isinstance(a, Quantized) and isinstance(b, Quantized)):
        raise TypeError(f"{names} must be Quantized, as `quantize` returns, not {describe(a)} and {describe(b)}")
    if a.device != b.device:
        raise ValueError(f"{names} must be on one device, not on {a.device} and {b.device}")


def _check_float(tensor: torch.Tensor, name: str, shape: tuple[int, ...], device: torch.device) -> None:
    is_float = isinstance(tensor, torch.Tensor) and tensor.dtype in FLOAT_NAMES
    if not is_float or tensor.shape != shape or tensor.device != device:
        raise ValueError(f"{name} must be bf16, fp16 or fp32 {list(shape)} on {device}, not {describe(tensor)}")


def _why_not_columnwise(dy: Format, x: Format) -> str | None:
    if dy.block != x.block or (x.bits == 16 and dy != x):
        return f"dy and x need one 16-bit type or the same blocks, not {dy.name} and {x.name}"
    if {dy.scheme, x.scheme} & {"integer", *WEIGHTS_ONLY} or (isinstance(x.block, tuple) and x.block[0] > 1):
        return f"{dy.name} and {x.name} are not formats of a columnwise copy from quantize_grouped"
    return None
