"""From a call's tensors to the kernel's tensor maps and arguments.

Encoding those takes longer than a small GEMM runs, so a launcher keeps them by the tensors' addresses. It keeps no
tensor alive.
"""

from typing import Any

import torch

from gemmexp_kernels.backends.hopper.arguments import Arguments, Experts, Scales, Topology, prefetch
from gemmexp_kernels.backends.hopper.config import EDGE_ROWS
from gemmexp_kernels.backends.hopper.launch import Kernel, Launch, bound
from gemmexp_kernels.backends.hopper.tensor_maps import OUT_BOX, TRANSPOSED_BOX, TensorMap, batched_map, window_map
from gemmexp_kernels.backends.interface import ExpertOperands, Operands, QuantizingOperands, SparseOperands
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.sparse_matrix import Matrix, stored
from gemmexp_kernels.spec import Problem

_MOST_LAUNCHES = 512
_Addresses = tuple[int, ...]


class _Launcher:
    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self._kernel, self._config, self._problem = kernel, kernel.config, problem
        self._shape, tiling = kernel.shape(problem), kernel.config.tiling
        self._boxes = tiling.tile_m // tiling.cluster_n, tiling.tile_n // tiling.cluster_m // kernel.config.halves
        """The rows of wgmma's a, and of its b, that each CTA of a multicast loads."""
        self._launches: dict[_Addresses, Launch] = {}

    def _keep(
        self, addresses: _Addresses, a: TensorMap, b: TensorMap, edge: TensorMap, out: torch.Tensor, **fields: Any
    ) -> Launch:
        if len(self._launches) >= _MOST_LAUNCHES:
            self._launches.clear()
        m, n, k, groups, *_ = self._problem
        to = batched_map(out, OUT_BOX)
        arguments = Arguments(m=m, n=n // self._config.halves, k=k, groups=groups, out=to.address, **fields)
        arguments.out_row_bytes, arguments.out_group_bytes = to.strides_bytes
        launch = bound(self._kernel, (a, b, to, edge), arguments, self._shape)
        return self._launches.setdefault(addresses, launch)

    def _edge(self, tokens: TensorMap, splits: Any) -> TensorMap:
        """See TokenBoxes in loads.cuh."""
        left_over = self._problem.m % tokens.box_rows or tokens.box_rows
        return tokens._replace(box_rows=left_over if splits is None else EDGE_ROWS)


class GemmLauncher(_Launcher):
    """For dense and grouped GEMMs."""

    _scales_fit = False
    """Whether the kernel can read the block scales as they lie. One call tells for all."""

    def launch(self, operands: Operands) -> None:
        a, b, out, splits, bias, gathered = operands
        a_scales, b_scales = gathered or (a.scales, b.scales)
        if not self._scales_fit:
            a_scales, b_scales = self._fitted(a_scales, b_scales)
        addresses = (
            a.codes.data_ptr(),
            b.codes.data_ptr(),
            out.data_ptr(),
            0 if a_scales is None else a_scales.data_ptr(),
            0 if b_scales is None else b_scales.data_ptr(),
            0 if splits is None else _address(splits),
            0 if bias is None else bias.data_ptr(),
        )
        (self._launches.get(addresses) or self._bind(addresses, operands, a_scales, b_scales))()

    def _fitted(self, a_scales: Any, b_scales: Any) -> tuple[Any, Any]:
        scaled = self._config.a_scaling != "none"
        of_a = _by_row(a_scales) if scaled else a_scales
        of_b = _by_row(b_scales) if scaled and self._config.scheduler == "k_grouped" else b_scales
        self._scales_fit = of_a is a_scales and of_b is b_scales
        return of_a, of_b

    def _bind(self, addresses: _Addresses, operands: Operands, *block_scales: Any, **fields: Any) -> Launch:
        config, (a, b, out, splits, bias, _) = self._config, operands
        scales = [Scales(), Scales()]
        if config.row_scaled:
            scales = [_row_scales(each) for each in operands.row_scales()]
        if config.scheduler == "k_grouped":
            if config.a_scaling != "none":
                scales = [Scales(each.data_ptr(), k_stride=each.stride(0)) for each in block_scales]
            maps = [
                window_map(each.codes, TRANSPOSED_BOX) if config.a_transposed else batched_map(each.codes, box)
                for each, box in zip((a, b), self._boxes, strict=True)
            ]
            edge = maps[0]
        else:
            if config.a_scaling != "none":
                x_scales, w_scales = block_scales
                *group, row, k_block = w_scales.stride()
                scales[0] = Scales(x_scales.data_ptr(), x_scales.stride(1), x_scales.stride(0))
                scales[1] = Scales(w_scales.data_ptr(), k_block, row, *group)
            x_box, w_box = self._boxes[::-1] if config.tiling.swapped else self._boxes
            w_map = batched_map(b.codes.mT, TRANSPOSED_BOX) if config.b_transposed else batched_map(b.codes, w_box)
            maps = [batched_map(a.codes, x_box), w_map]
            edge = self._edge(maps[0], splits)
            fields |= {"x": edge.address, "x_row_bytes": edge.strides_bytes[0]}
            if config.tiling.swapped:
                maps, scales = maps[::-1], scales[::-1]
        fields |= {"splits": _address(splits), "bias": _address(bias), "a_scales": scales[0], "b_scales": scales[1]}
        if splits is None:
            fields["prefetch"] = prefetch(config, self._problem)
        return self._keep(addresses, maps[0], maps[1], edge, out, **fields)


class ExpertsLauncher(GemmLauncher):
    def launch(self, operands: ExpertOperands) -> None:  # type: ignore[override]
        a, b, out, splits, bias, tokens, pre, by_block, choices, router, weighted = operands
        own = a.codes, tokens, choices, router, pre, weighted, by_block
        addresses = tuple(map(_address, (*own, b.codes, out, splits, bias, a.scales, b.scales)))
        if (launch := self._launches.get(addresses)) is None:
            experts = Experts(*addresses[1 : len(own)], 0 if by_block is None else by_block.stride(0))
            plain = Operands(a, b, out, splits, bias)
            launch = self._bind(addresses, plain, a.scales, b.scales, experts=experts)
        launch()


class QuantizingLauncher(_Launcher):
    """The tokens need no tensor map."""

    def launch(self, operands: QuantizingOperands) -> None:
        x, w, out, bias = operands
        addresses = x.data_ptr(), w.codes.data_ptr(), out.data_ptr(), _address(w.scales), _address(bias)
        if (launch := self._launches.get(addresses)) is None:
            assert w.scales is not None
            weights, scales = batched_map(w.codes, self._boxes[0]), Scales(addresses[3], *w.scales.stride()[::-1])
            fields = {"x": addresses[0], "bias": addresses[4], "prefetch": prefetch(self._config, self._problem)}
            launch = self._keep(addresses, weights, weights, weights, out, a_scales=scales, **fields)
        launch()


class PackedLauncher(_Launcher):
    """For dense and M-grouped GEMMs on prepacked weights, which need no tensor map."""

    def launch(self, operands: Operands) -> None:
        x, w, out, splits, bias, gathered = operands
        scales = gathered or (x.scales, w.scales, w.tensor_scale)
        addresses = tuple(map(_address, (x.codes, w.codes, out, splits, bias, *scales)))
        if (launch := self._launches.get(addresses)) is None:
            tokens, (x_scales, w_scales) = batched_map(x.codes, self._boxes[1]), map(_row_scales, operands.row_scales())
            fields: dict[str, Any] = {"packed": addresses[1], "splits": addresses[3], "bias": addresses[4]}
            fields |= {"a_scales": w_scales, "b_scales": x_scales}
            if splits is None:
                fields["prefetch"] = prefetch(self._config, self._problem)
            launch = self._keep(addresses, tokens, tokens, self._edge(tokens, splits), out, **fields)
        launch()


class SparseLauncher(_Launcher):
    def launch(self, operands: SparseOperands) -> None:
        a, b, out = map(stored, operands)
        topology = next(each.topology for each in operands if isinstance(each, Matrix))
        # The kernel multiplies by b^T, so there it walks the block columns.
        offsets, columns, numbers = (topology.T if self._config.scheduler == "dds" else topology).block_rows
        indices = (offsets, topology.indices.row_indices, columns, numbers)
        addresses = tuple(map(_address, (a, b, out, *indices)))
        if (launch := self._launches.get(addresses)) is None:
            config, blocks = self._config, self._problem.blocks
            a_map = _map(a, config.a_transposed, self._boxes[0])
            b_box = BLOCK if config.scheduler == "sdd" else self._boxes[1]
            b_map = _map(b if b.ndim == 3 else b.T, config.b_transposed, b_box)
            arrays = Topology(*addresses[3:], blocks, -(-blocks // (len(offsets) - 1)))
            launch = self._keep(addresses, a_map, b_map, a_map, out, topology=arrays)
        launch()


def _map(operand: torch.Tensor, transposed: bool, box_rows: int) -> TensorMap:
    """Of a dense operand [rows, k], or of a sparse one's blocks, which are a batch as they are stored."""
    in_memory = operand.T if transposed and operand.ndim == 2 else operand
    return batched_map(in_memory, TRANSPOSED_BOX if transposed else box_rows)


def _row_scales(scales: torch.Tensor | None) -> Scales:
    if scales is None:
        return Scales()
    group_stride = scales.stride(0) if scales.ndim > 1 else 0
    return Scales(scales.data_ptr(), row_stride=scales.stride(-1), group_stride=group_stride)


def _by_row(scales: Any) -> torch.Tensor:
    """Block scales with those of consecutive rows adjacent, as our quantizers write them."""
    return scales if scales.stride(-2) == 1 else scales.mT.contiguous().mT


def _address(tensor: Any) -> int:
    return 0 if tensor is None else tensor.data_ptr()
