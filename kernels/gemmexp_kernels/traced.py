"""Arguments in the forms that a PyTorch operator can take. torch.compile sees each public function as one.

A Quantized travels as a list of its tensors and its format's name.
"""

from typing import Any

from torch import Tensor

from gemmexp_kernels.formats import Format
from gemmexp_kernels.quantized import Quantized
from gemmexp_kernels.splits import Splits


def flat(*operands: Quantized) -> list[Tensor]:
    return [
        t.detach() if t.requires_grad else t
        for q in operands
        for t in (q.codes, q.scales, q.tensor_scale)
        if t is not None
    ]


def whole(tensors: list[Tensor], format: Format) -> Quantized:
    return Quantized(tensors[0], tensors[1] if len(tensors) > 1 else None, format, *tensors[2:])


def pair(tensors: list[Tensor], format: Format) -> tuple[Quantized, Quantized]:
    half = len(tensors) // 2
    return whole(tensors[:half], format), whole(tensors[half:], format)


def two_ways(splits: Splits | None) -> tuple[Any, Any]:
    """An operator's argument is either a tensor or a list."""
    return (splits, None) if splits is None or isinstance(splits, Tensor) else (None, list(splits))


def one_way(splits: Tensor | None, counts: list[int] | None) -> Any:
    return counts if splits is None else splits
