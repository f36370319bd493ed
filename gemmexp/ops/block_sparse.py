"""The block-sparse op: a mixture of experts' two layers, as GEMMs with one block-diagonal hidden matrix s.

Expert g has `case.splits[g]` tokens, which zeros pad to whole blocks: `rows` rows in all. s is [rows, groups * n], and
expert g has its columns from g * n on. Both layers' weights are [groups * n, k].
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from gemmexp.ops.workload import Decode, Draw, Result, Signs, Tensors, Workload, Wrong
from gemmexp.spec.case import Case
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.sparse import Matrix, Topology


@dataclass(frozen=True)
class HiddenInputs:
    """For `up_fwd` and `down_dgrad`: x [rows, k] and w. The call returns the topology's blocks of x w^T."""

    x: torch.Tensor
    w: torch.Tensor
    topology: Topology


@dataclass(frozen=True)
class TokensInputs:
    """For `down_fwd` and `up_dgrad`. The call returns s w, [rows, k]."""

    s: Matrix
    w: torch.Tensor


@dataclass(frozen=True)
class WeightsInputs:
    """For `up_wgrad` and `down_wgrad`: s and x [rows, k]. The call returns s^T x, [groups * n, k]."""

    s: Matrix
    x: torch.Tensor


@dataclass(frozen=True)
class RouteInputs:
    """x [m, k] in no order, each token's expert in int32 `ids` [m], and the router's fp32 `weights` [m].

    The call returns x sorted and padded, that scattered back with the weights, and the six arrays of s's `Indices`.
    Spare rows and entries may follow the real ones.
    """

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def padded(splits: Sequence[int]) -> list[int]:
    return [count + -count % BLOCK for count in splits]


def token_rows(splits: Sequence[int], capacity: Sequence[int], device: torch.device) -> torch.Tensor:
    """The row of each token, in order of experts, when expert g has `capacity[g]` rows."""
    counts = torch.tensor(splits)
    gaps = torch.tensor(capacity) - counts
    return (torch.arange(sum(splits)) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)).to(device)


def to_blocks(rows: torch.Tensor) -> torch.Tensor:
    """From s with only each row's own n columns, [rows, n], to its stored blocks."""
    return rows.view(len(rows) // BLOCK, BLOCK, -1, BLOCK).transpose(1, 2).reshape(-1, BLOCK, BLOCK)


def from_blocks(blocks: torch.Tensor, n: int) -> torch.Tensor:
    return blocks.view(-1, n // BLOCK, BLOCK, BLOCK).transpose(1, 2).reshape(-1, n)


class _BlockSparse(Workload):
    result: ClassVar[str]

    @classmethod
    def why_not(cls, case: Case) -> str | None:
        if not case.recipe.x.element == case.recipe.w.element == case.out_dtype:
            return "the block-sparse op is 16-bit: set recipe=fp16 or recipe=bf16"
        return f"an expert's width n must be a multiple of {BLOCK}, the side of a block" if case.n % BLOCK else None

    @functools.cached_property
    def topology(self) -> Topology:
        owners = torch.eye(self.case.groups, dtype=torch.bool, device=self.device)
        heights = torch.tensor(padded(self.case.splits), device=self.device) // BLOCK
        return Topology.from_mask(owners.repeat_interleave(heights, 0).repeat_interleave(self.case.n // BLOCK, 1))

    def pad(self, tokens: torch.Tensor) -> torch.Tensor:
        capacity = padded(self.case.splits)
        rows = tokens.new_zeros(sum(capacity), tokens.shape[1])
        return rows.index_copy_(0, token_rows(self.case.splits, capacity, self.device), tokens)

    def x(self) -> torch.Tensor:
        return self.source.draw("x", self.case.m, self.case.k)

    def w(self, summed: int) -> torch.Tensor:
        return self.source.draw("w", self.case.groups, self.case.n, self.case.k, size=summed**-0.5)

    def s(self, size: float = 1.0) -> torch.Tensor:
        """Each token's own n columns."""
        return self.source.draw("s", self.case.m, self.case.n, size=size)

    def sparse(self, s: torch.Tensor) -> Matrix:
        return Matrix(to_blocks(self.pad(s)), self.topology)

    def by_expert(self, tokens: torch.Tensor) -> Sequence[torch.Tensor]:
        return tokens.split(self.case.splits)

    def _by_block(self, signs: torch.Tensor) -> torch.Tensor:
        """From a sign for each row of s to one for each row of its stored blocks."""
        return signs.view(-1, BLOCK, 1).repeat_interleave(self.case.n // BLOCK, 0)

    def _each(self, gemm: Callable[..., torch.Tensor], *operands: Any) -> torch.Tensor:
        """The experts' fp32 products, one under another. 16-bit operands need no decoding."""
        return torch.cat([gemm(a.float(), b.float()) for a, b in zip(*operands, strict=True)])


class ToHidden(_BlockSparse):
    result = "s"

    def make_inputs(self, factor: float = 1.0) -> HiddenInputs:
        return HiddenInputs(self.pad(self.x().mul_(factor)), self.w(self.case.k).flatten(0, 1), self.topology)

    def exact(self, decode: Decode) -> Tensors:
        s = self._each(lambda x, w: x @ w.T, self.by_expert(self.x()), self.w(self.case.k))
        return {self.result: to_blocks(self.pad(s))}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        signs = draw(len(inputs.x))
        return Signs([(inputs.x, signs)], {self.result: self._by_block(signs)})


class ToTokens(_BlockSparse):
    result = "y"

    def make_inputs(self, factor: float = 1.0) -> TokensInputs:
        return TokensInputs(self.sparse(self.s().mul_(factor)), self.w(self.case.n).flatten(0, 1))

    def exact(self, decode: Decode) -> Tensors:
        return {self.result: self.pad(self._each(torch.mm, self.by_expert(self.s()), self.w(self.case.n)))}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        signs = draw(sum(padded(self.case.splits)))
        return Signs([(inputs.s.data, self._by_block(signs))], {self.result: signs})


class ToWeights(_BlockSparse):
    result = "dw"

    def make_inputs(self, factor: float = 1.0) -> WeightsInputs:
        return WeightsInputs(self.sparse(self._small_s().mul_(factor)), self.pad(self.x().mul_(factor)))

    def exact(self, decode: Decode) -> Tensors:
        dw = self._each(lambda s, x: s.T @ x, self.by_expert(self._small_s()), self.by_expert(self.x()))
        return {self.result: dw}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        signs = draw(self.case.k).T
        return Signs([(inputs.x, signs)], {self.result: signs})

    def _small_s(self) -> torch.Tensor:
        """Or the sum over many tokens would overflow fp16."""
        return self.s(max(self.case.splits) ** -0.5)


class Route(_BlockSparse):
    def make_inputs(self, factor: float = 1.0) -> RouteInputs:
        # The perturbed tokens go to other experts, so that a sort done while preparing shows.
        ids = self._ids() if factor == 1 else (self._ids().roll(1) + 1) % self.case.groups
        return RouteInputs(self.x().mul_(factor), ids, self._weights().mul_(factor))

    def exact(self, decode: Decode) -> Tensors:
        x, ids = self.x().float(), self._ids()
        in_order = torch.cat([x[ids == expert] for expert in range(self.case.groups)])
        return {"gathered": self.pad(in_order), "scattered": x * self._weights()[:, None]}

    def results(self, inputs: Any, returned: Any, steps: int, expected: Tensors) -> Mapping[str, Result]:
        wanted = self.topology.indices
        if not (_has(returned, 3) and _has(returned[2], len(wanted))):
            raise Wrong(f"the call should return the gathered rows, the scattered ones, and {len(wanted)} index arrays")
        gathered, scattered, indices = returned
        for name, actual, exact in zip(wanted._fields, indices, wanted, strict=True):
            if not torch.equal(
                torch.as_tensor(actual, device=self.device).flatten()[: len(exact)].long(), exact.long()
            ):
                raise Wrong(f"the topology's {name} are not those of the tokens' experts")
        if isinstance(gathered, torch.Tensor) and gathered.ndim:
            gathered = gathered[: len(expected["gathered"])]
        return {"gathered": Result(gathered, self.out_dtype), "scattered": Result(scattered, self.out_dtype)}

    def signs(self, inputs: Any, draw: Draw) -> Signs:
        signs = draw(self.case.k).T
        return Signs([(inputs.x, signs)], {"gathered": signs, "scattered": signs})

    def _ids(self) -> torch.Tensor:
        in_order = torch.arange(self.case.groups, dtype=torch.int32).repeat_interleave(torch.tensor(self.case.splits))
        shuffle = torch.randperm(self.case.m, generator=torch.Generator().manual_seed(self.case.seed))
        return in_order[shuffle].to(self.device)

    def _weights(self) -> torch.Tensor:
        return self.source.draw("weights", 1, self.case.m)[0].float().sigmoid()


def _has(value: Any, items: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == items


WORKLOADS: Mapping[str, type[Workload]] = {
    "up_fwd": ToHidden,
    "up_dgrad": ToTokens,
    "up_wgrad": ToWeights,
    "down_fwd": ToTokens,
    "down_dgrad": ToHidden,
    "down_wgrad": ToWeights,
    "route": Route,
}
