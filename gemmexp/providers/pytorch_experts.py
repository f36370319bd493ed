"""The block-sparse op in PyTorch, whose GEMMs are dense. Its operands are laid out for them before the timing."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from gemmexp.ops.block_sparse import (
    HiddenInputs,
    RouteInputs,
    TokensInputs,
    WeightsInputs,
    from_blocks,
    padded,
    to_blocks,
    token_rows,
)
from gemmexp.providers.base import Prepared
from gemmexp.providers.block_sparse import routing
from gemmexp.spec.case import Case
from gemmexp_kernels import backends
from gemmexp_kernels.quantized import DTYPES

_MOST_PADDING = 2
"""With more rows than this for each token, `torch.bmm` cannot be the fastest way."""


class _EachExpert:
    """Expert g has `capacity[g]` rows of each matrix of tokens, and one call of `torch.mm`."""

    def __init__(self, case: Case, capacity: Sequence[int], device: torch.device) -> None:
        self.case, self.capacity, self.device = case, capacity, device
        # Few CPUs multiply in 16 bits, and on the others PyTorch takes up to 70 times as long as in fp32.
        self._dtype = torch.float32 if device.type == "cpu" else DTYPES[case.out_dtype]
        self._ours, self._theirs = (token_rows(case.splits, each, device) for each in (capacity, padded(case.splits)))

    def to_hidden(self, inputs: HiddenInputs) -> Prepared:
        x, w_t = self._zeros(self.case.k), self._weights(inputs.w).mT
        return self._prepared(
            lambda: self.times_weights(x, w_t), lambda: self._load(x, inputs.x), lambda s: to_blocks(self._unload(s))
        )

    def to_tokens(self, inputs: TokensInputs) -> Prepared:
        s, w = self._zeros(self.case.n), self._weights(inputs.w)
        return self._prepared(
            lambda: self.times_weights(s, w),
            lambda: self._load(s, from_blocks(inputs.s.data, self.case.n)),
            self._unload,
        )

    def to_weights(self, inputs: WeightsInputs) -> Prepared:
        s, x = self._zeros(self.case.n), self._zeros(self.case.k)

        def reload() -> None:
            self._load(s, from_blocks(inputs.s.data, self.case.n))
            self._load(x, inputs.x)

        return self._prepared(lambda: self.summed_over_rows(s, x), reload, lambda dw: dw.flatten(0, 1))

    def times_weights(self, a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        out = a.new_empty(len(a), w.shape[2])
        for rows, weights, part in zip(a.split(self.capacity), w, out.split(self.capacity), strict=True):
            torch.mm(rows, weights, out=part)
        return out

    def summed_over_rows(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        out = a.new_empty(len(self.capacity), a.shape[1], b.shape[1])
        for left, right, part in zip(a.split(self.capacity), b.split(self.capacity), out, strict=True):
            torch.mm(left.T, right, out=part)
        return out

    def _prepared(self, call: Callable[[], Any], reload: Callable[[], None], unpack: Callable[[Any], Any]) -> Prepared:
        out_dtype = DTYPES[self.case.out_dtype]
        return Prepared(call, reload, lambda out: unpack(out.to(out_dtype)), emulated=self._dtype != out_dtype)

    def _zeros(self, columns: int) -> torch.Tensor:
        return torch.zeros(sum(self.capacity), columns, dtype=self._dtype, device=self.device)

    def _weights(self, w: torch.Tensor) -> torch.Tensor:
        return w.unflatten(0, (self.case.groups, self.case.n)).to(self._dtype)

    def _load(self, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        ours.index_copy_(0, self._ours, theirs[self._theirs].to(self._dtype))

    def _unload(self, ours: torch.Tensor) -> torch.Tensor:
        theirs = ours.new_zeros(sum(padded(self.case.splits)), ours.shape[1])
        return theirs.index_copy_(0, self._theirs, ours[self._ours])


class _Batched(_EachExpert):
    """Every expert is padded to the fullest."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, [max(case.splits)] * case.groups, device)

    def times_weights(self, a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.bmm(self._batches(a), w).flatten(0, 1)

    def summed_over_rows(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.bmm(self._batches(a).mT, self._batches(b))

    def _batches(self, a: torch.Tensor) -> torch.Tensor:
        return a.unflatten(0, (self.case.groups, -1))


class _Grouped(_EachExpert):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, case.splits, device)
        self._ends = torch.tensor(list(accumulate(case.splits)), dtype=torch.int32, device=device)

    def times_weights(self, a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return F.grouped_mm(a, w, offs=self._ends)

    def summed_over_rows(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return F.grouped_mm(a.T, b, offs=self._ends)


def has_grouped_kernel(case: Case, device: torch.device) -> bool:
    """Otherwise `grouped_mm` loops over the groups, and reads their sizes on the host."""
    built = (backends.capability(device) or (0, 0))[0] in (9, 10) and case.recipe.x.element == "bf16"
    return built and 1 < case.groups < 1024 and case.n % 8 == case.k % 8 == 0


class TorchBlockSparse:
    only_bmm = False

    def block_sparse_up_fwd(self, case: Case, inputs: HiddenInputs) -> dict[str, Prepared]:
        return {name: way.to_hidden(inputs) for name, way in self._ways(case, inputs.x.device).items()}

    def block_sparse_down_fwd(self, case: Case, inputs: TokensInputs) -> dict[str, Prepared]:
        return {name: way.to_tokens(inputs) for name, way in self._ways(case, inputs.w.device).items()}

    def block_sparse_up_wgrad(self, case: Case, inputs: WeightsInputs) -> dict[str, Prepared]:
        return {name: way.to_weights(inputs) for name, way in self._ways(case, inputs.x.device).items()}

    def block_sparse_route(self, case: Case, inputs: RouteInputs) -> Callable[[], Any]:
        return routing(case, inputs, "reference")

    block_sparse_down_dgrad = block_sparse_up_fwd
    block_sparse_up_dgrad = block_sparse_down_fwd
    block_sparse_down_wgrad = block_sparse_up_wgrad

    def _ways(self, case: Case, device: torch.device) -> dict[str, _EachExpert]:
        if self.only_bmm:
            return {"bmm": _Batched(case, device)}
        ways = {"mm": _EachExpert(case, case.splits, device)}
        if max(case.splits) * case.groups <= _MOST_PADDING * case.m:
            ways["bmm"] = _Batched(case, device)
        if has_grouped_kernel(case, device):
            ways["grouped_mm"] = _Grouped(case, device)
        return ways
