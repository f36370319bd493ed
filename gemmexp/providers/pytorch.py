"""PyTorch itself. Its grouped products are cuBLAS for each group, its grouped kernel, and cuBLASLt's block scaling."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from gemmexp.planning.ops import OPS
from gemmexp.providers.base import Prepared
from gemmexp.providers.blackwell import why_not_native
from gemmexp.providers.dense_peer import DensePeer, Product
from gemmexp.providers.eager_quantizers import EagerQuantizers
from gemmexp.providers.peer_layer import PeerLayer, Products, Staged
from gemmexp.providers.pytorch_dense import PRODUCTS, block_product, block_weights, column_scaled_zeros, why_not_int4
from gemmexp.providers.pytorch_experts import TorchBlockSparse, has_grouped_kernel
from gemmexp.providers.requirements import cublas_scales_blocks, why_not_alike
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized, backends

_ANY = (99, 0)
_CAPABILITIES = {
    "wide": ((8, 0), _ANY),  # against int4 weights
    "integer": ((8, 0), _ANY),
    "tensor": ((8, 9), _ANY),
    "row": ((8, 9), _ANY),
    "block": ((9, 0), (9, 0)),
    "mx": ((10, 0), _ANY),
    "nvfp4": ((10, 0), _ANY),
}


class Torch(PeerLayer, DensePeer, EagerQuantizers, TorchBlockSparse):
    def version(self) -> str:
        return torch.__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        scheme, capability = case.recipe.x.scheme, backends.capability(device) or (0, 0)
        if OPS[case.op].quantizer or (scheme == "wide" and case.recipe.w.scheme != "group"):
            return None
        least, most = _CAPABILITIES[scheme]
        if not least <= capability <= most:
            wanted = "{}.{}".format(*least) + ("" if least == most else " or more")
            return f"PyTorch's product in this format needs a GPU of compute capability {wanted}"
        if scheme == "block" and not cublas_scales_blocks():
            return "PyTorch's block-scaled FP8 product needs a build for CUDA 12.9 or later"
        return None

    def why_not(self, case: Case) -> str | None:
        recipe, scheme = case.recipe, case.recipe.x.scheme
        if OPS[case.op].quantizer:
            return None
        if recipe.w.scheme == "group":
            return why_not_int4(case)
        if reason := why_not_alike(case, "PyTorch"):
            return reason
        if scheme == "wide":
            return None if recipe.x.element == case.out_dtype else "16-bit products have their operands' type"
        if case.groups and scheme != "block":
            return "this provider's grouped products are 16-bit or block-scaled FP8"
        if scheme in ("mx", "nvfp4"):
            return why_not_native(case)
        used = (recipe.x, recipe.w, recipe.dy) if case.groups else (recipe.x, recipe.w)
        if sum(format is not None and format.element == "e5m2" for format in used) > 1:
            return "cuBLASLt does not multiply e5m2 by e5m2"
        return "cuBLASLt needs N and K to be multiples of 16" if case.n % 16 or case.k % 16 else None

    def dense_products(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, Product]:
        return {"": PRODUCTS[w.format.scheme](case, w, bias, out_dtype)}

    def products(self, case: Case, device: torch.device) -> dict[str, Products]:
        if case.recipe.x.bits == 8:
            return {"scaled_mm": _BlockScaled(case.splits, device)}
        ways: dict[str, Products] = {"mm": _EachGroup(case.splits, device)}
        if has_grouped_kernel(case, device):
            ways["grouped_mm"] = _Grouped(case.splits, device)
        return ways


class Baseline(Torch):
    """The usual yardsticks, even where PyTorch has a faster way."""

    only_bmm = True

    def quantize_plain(self, case: Case, inputs: Any) -> Prepared:
        return Prepared(lambda: inputs.x.to(inputs.dtype))

    quantize_ring = quantize_dual = quantize_plain


class _EachGroup(Products):
    def weights(self, w: Quantized) -> Quantized:
        # On a CPU with no 16-bit arithmetic, PyTorch takes ten times as long on a transposed view.
        return w if self.device.type != "cpu" else Quantized(w.codes.contiguous(), w.scales, w.format)

    def gemm(self, x: Quantized, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        y = x.codes.new_empty(x.shape[0], w.shape[1])
        for group, rows in enumerate(self.ranges):
            if bias is not None:
                torch.addmm(bias[group], x.codes[rows], w.codes[group].T, out=y[rows])
            elif self.splits[group]:
                torch.mm(x.codes[rows], w.codes[group].T, out=y[rows])
        return y

    def wgrad(self, dy: Quantized, x: Quantized, grad: torch.Tensor, accumulate: bool) -> None:
        for total, rows in zip(grad, self.ranges, strict=True):
            a, b = dy.codes[rows].T, x.codes[rows]
            if not len(b):
                _add(total, None, accumulate)
            elif grad.dtype == b.dtype:
                total.addmm_(a, b, beta=int(accumulate))
            elif grad.is_cuda and grad.dtype == torch.float32:
                torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(accumulate), out=total)
            else:
                # fp16 would overflow on a sum over many rows.
                _add(total, a.float() @ b.float(), accumulate)


class _Grouped(Products):
    def __init__(self, splits: tuple[int, ...], device: torch.device) -> None:
        super().__init__(splits, device)
        self.ends = torch.tensor(list(accumulate(splits)), dtype=torch.int32, device=device)

    def gemm(self, x: Quantized, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        return add_bias(F.grouped_mm(x.codes, w.codes.mT, offs=self.ends), bias, self.ranges)

    def wgrad(self, dy: Quantized, x: Quantized, grad: torch.Tensor, accumulate: bool) -> None:
        _add(grad, F.grouped_mm(dy.codes.T, x.codes, offs=self.ends), accumulate)


class _BlockScaled(Products):
    """One call for each group. cuBLASLt wants a multiple of 4 rows, and of 16 along the sum."""

    def stage_rows(self, columns: int, format: Format) -> Staged:
        whole = [column_scaled_zeros(rows + -rows % 4, columns, format, self.device) for rows in self.splits]
        return Staged(whole, [padded[:rows] for padded, rows in zip(whole, self.splits, strict=True)])

    def stage_columns(self, columns: int, format: Format) -> Staged:
        whole = [column_scaled_zeros(columns, rows + -rows % 16, format, self.device) for rows in self.splits]
        parts = [Quantized(q.codes[:, :rows], q.scales, format) for q, rows in zip(whole, self.splits, strict=True)]
        return Staged(whole, parts)

    def weights(self, w: Quantized) -> Any:
        return block_weights(w)

    def gemm(self, x: list[Any], w: Any, bias: torch.Tensor | None, out_dtype: torch.dtype) -> list[torch.Tensor]:
        products = []
        for group, a in enumerate(x):
            if self.splits[group]:
                y = block_product(a, w[0][group], w[1][group], out_dtype)
                products.append((y if bias is None else y.add_(bias[group]))[: self.splits[group]])
        return products

    def wgrad(self, dy: list[Any], x: list[Any], grad: torch.Tensor, accumulate: bool) -> None:
        rows = F.ScalingType.BlockWise1x128
        for total, a, b in zip(grad, dy, x, strict=True):
            product = None
            if a.shape[1]:
                product = F.scaled_mm(a.codes, b.codes.T, a.scales, rows, b.scales, rows, output_dtype=grad.dtype)
            _add(total, product, accumulate)

    def unpack(self, product: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(product)


def add_bias(y: torch.Tensor, bias: torch.Tensor | None, ranges: list[slice]) -> torch.Tensor:
    """For a product that takes no bias."""
    if bias is not None:
        for row, rows in zip(bias, ranges, strict=True):
            y[rows] += row
    return y


def _add(total: torch.Tensor, product: torch.Tensor | None, accumulate: bool) -> None:
    if product is not None:
        (total.add_ if accumulate else total.copy_)(product)
    elif not accumulate:
        total.zero_()
