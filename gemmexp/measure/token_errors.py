"""The format error of single tokens. One token can hold nearly all of a layer's output, and so hide all the others."""

from collections.abc import Mapping

import torch

_CHUNK_ELEMENTS = 1 << 25


def token_errors(quantized: Mapping[str, torch.Tensor], ideal: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """For a row's `extra`, from a case's first result. A row of it is a token, or in a weight gradient a channel."""
    name = next(iter(ideal))
    return quantiles(row_errors(quantized[name], ideal[name]))


def row_errors(actual: torch.Tensor, ideal: torch.Tensor) -> torch.Tensor:
    """The relative L2 error of each row of [..., columns]. Rows that should be zero, such as padding, are left out."""
    height = max(1, _CHUNK_ELEMENTS // ideal.shape[-1])
    pairs = zip(actual.flatten(0, -2).split(height), ideal.flatten(0, -2).split(height), strict=True)
    ratios = []
    for some, wanted in pairs:
        # Dividing by the largest value first keeps the squares within fp32.
        largest = wanted.abs().amax(-1, keepdim=True)
        error, size = (((some - wanted) / largest).norm(dim=-1), (wanted / largest).norm(dim=-1))
        ratios.append((error / size)[largest[:, 0] != 0])
    return torch.cat(ratios).nan_to_num(torch.inf, torch.inf)


def quantiles(errors: torch.Tensor) -> dict[str, float]:
    """By nearest rank, so each is some token's error. With fewer than 100 tokens, the 99th percentile is the worst."""
    ranked = errors.sort().values if len(errors) else errors.new_zeros(1)
    percents = {"format_token_median": 50, "format_token_p99": 99}
    return {name: float(ranked[-(-len(ranked) * percent // 100) - 1]) for name, percent in percents.items()}
