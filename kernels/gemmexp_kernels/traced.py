"""Arguments in the forms that a PyTorch operator can take. torch.compile sees each public function as one.

A Quantized travels as a list of its tensors and its format's name.
"""

from typing import Any

from torch import Tensor

from gemmexp_kernels.formats import Format
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


def flat(*operands: Quantized) -> list[Tensor]:
    return [
        t.detach() if t.requires_grad else t
        for q in operands
        for t in (q.codes, q.scales, q.tensor_scale, q.zeros)
        if t is not None
    ]


def whole(tensors: list[Tensor], format: Format) -> Quantized:
    codes, scales, last = (*tensors, None, None)[:3]
    assert codes is not None
    return Quantized(codes, scales, format, *((None, last) if format.zero_point else (last,)))


def packed_size(w: Quantized) -> list[int] | None:
    """With the layout."""
    return [*w.size, w.layout] if isinstance(w, Packed) else None


def weights(tensors: list[Tensor], format: Format, size: list[int] | None) -> Quantized:
    """`size` is what `packed_size` returned."""
    if size is None:
        return whole(tensors, format)
    codes, last = tensors[0], tensors[1] if len(tensors) > 1 else None
    scales, tensor_scale = (None, last) if format.scheme == "nvfp4" else (last, None)
    return Packed(codes, scales, format, tensor_scale, size=(size[0], size[1]), layout=size[2])


def pair(tensors: list[Tensor], format: Format) -> tuple[Quantized, Quantized]:
    half = len(tensors) // 2
    return whole(tensors[:half], format), whole(tensors[half:], format)


def two_ways(splits: Splits | None) -> tuple[Any, Any]:
    """An operator's argument is either a tensor or a list."""
    return (splits, None) if splits is None or isinstance(splits, Tensor) else (None, list(splits))


def one_way(splits: Tensor | None, counts: list[int] | None) -> Any:
    return counts if splits is None else splits
