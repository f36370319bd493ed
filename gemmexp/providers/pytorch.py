"""PyTorch itself. Its grouped GEMMs are cuBLAS for each group, its grouped kernels, and cuBLASLt's block scaling."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from gemmexp.planning.ops import OPS
from gemmexp.providers.base import Prepared
from gemmexp.providers.blackwell import why_not_native
from gemmexp.providers.dense_peer import DensePeer, PeerGemm
from gemmexp.providers.eager_quantizers import EagerQuantizers
from gemmexp.providers.peer_layer import GroupedGemms, PeerLayer
from gemmexp.providers.pytorch_dense import GEMMS, block_gemm, block_gemm_into, block_weights, why_not_int4
from gemmexp.providers.pytorch_experts import TorchBlockSparse, has_grouped_kernel
from gemmexp.providers.pytorch_moe import TorchMoe
from gemmexp.providers.requirements import cublas_scales_blocks, lacks_gpu, why_not_alike, why_not_multiples
from gemmexp.providers.staging import Staged
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import DTYPES
from gemmexp_kernels.splits import row_ranges

_BY_ROWS = ("row", "tensor")
_LEAST_CAPABILITY = {
    **dict.fromkeys(("wide", "integer"), (8, 0)),  # 16 bits need a GPU only against int4 weights
    **dict.fromkeys(_BY_ROWS, (8, 9)),
    "block": (9, 0),
    **dict.fromkeys(("mx", "nvfp4"), (10, 0)),
}


class Torch(PeerLayer, DensePeer, EagerQuantizers, TorchBlockSparse, TorchMoe):
    def version(self) -> str:
        return torch.__version__

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        scheme, op = case.recipe.x.scheme, OPS[case.op]
        if op.quantizer or op.whole_layers or (scheme == "wide" and case.recipe.w.scheme != "group"):
            return None
        needed = "block" if case.groups and scheme in _BY_ROWS else scheme
        if lacking := lacks_gpu(device, _LEAST_CAPABILITY[needed], or_more=needed != "block"):
            return f"PyTorch's GEMM in this format needs {lacking}"
        if scheme == "block" and not cublas_scales_blocks():
            return "PyTorch's block-scaled FP8 GEMM needs a build for CUDA 12.9 or later"
        return None

    def why_not(self, case: Case) -> str | None:
        recipe, scheme = case.recipe, case.recipe.x.scheme
        if OPS[case.op].quantizer:
            return None
        if OPS[case.op].whole_layers and recipe.w.bits < 16:
            return "this provider's MoE layer is 16-bit"
        if recipe.w.scheme == "group":
            return why_not_int4(case)
        if reason := why_not_alike(case, "PyTorch"):
            return reason
        if scheme == "wide":
            return None if recipe.x.element == case.out_dtype else "16-bit GEMMs have their operands' type"
        if case.groups and scheme not in ("block", *_BY_ROWS):
            return "this provider's grouped GEMMs are 16-bit, or FP8 with fp32 scales"
        if case.groups and scheme in _BY_ROWS:
            return _why_not_row_scaled(case)
        if scheme in ("mx", "nvfp4"):
            return why_not_native(case)
        used = (recipe.x, recipe.w, recipe.dy) if case.groups else (recipe.x, recipe.w)
        if sum(format is not None and format.element == "e5m2" for format in used) > 1:
            return "cuBLASLt does not multiply e5m2 by e5m2"
        return why_not_multiples(case, "cuBLASLt", 16, 16)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        return {"": GEMMS[w.format.scheme](case, w, bias, out_dtype)}

    def grouped_gemms(self, case: Case, device: torch.device) -> dict[str, GroupedGemms]:
        if case.recipe.x.scheme in _BY_ROWS:
            return {"scaled_grouped_mm": _RowScaled(case.splits, device, case.recipe.fast_accumulation)}
        if case.recipe.x.bits == 8:
            return {"scaled_mm": _BlockScaled(case.splits, device)}
        ways: dict[str, GroupedGemms] = {"mm": _EachGroup(case.splits, device)}
        if has_grouped_kernel(case, device):
            ways["grouped_mm"] = _Grouped(case.splits, device)
        return ways


class Baseline(Torch):
    """The usual yardsticks, even where PyTorch has a faster way."""

    only_bmm = True

    def quantize_plain(self, case: Case, inputs: Any) -> Prepared:
        return Prepared(lambda: inputs.x.to(inputs.dtype))

    quantize_ring = quantize_dual = quantize_plain


class _EachGroup(GroupedGemms):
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


class _Grouped(GroupedGemms):
    def __init__(self, splits: tuple[int, ...], device: torch.device) -> None:
        super().__init__(splits, device)
        self.ends = torch.tensor(list(accumulate(splits)), dtype=torch.int32, device=device)

    def gemm(self, x: Quantized, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        return self.add_bias(F.grouped_mm(x.codes, w.codes.mT, offs=self.ends), bias)

    def wgrad(self, dy: Quantized, x: Quantized, grad: torch.Tensor, accumulate: bool) -> None:
        _add(grad, F.grouped_mm(dy.codes.T, x.codes, offs=self.ends), accumulate)


class _BlockScaled(GroupedGemms):
    """One call for each group. cuBLASLt wants a multiple of 4 rows, and of 16 along the sum."""

    def __init__(self, splits: tuple[int, ...], device: torch.device) -> None:
        super().__init__(splits, device)
        self.padded = [rows + -rows % 4 for rows in splits]
        self.real = self.first_rows(row_ranges(self.padded))

    def stage_rows(self, columns: int, format: Format) -> Staged:
        whole = self._zeros([(rows, columns) for rows in self.padded], format)
        return Staged(whole, [padded[:rows] for padded, rows in zip(whole, self.splits, strict=True)])

    def stage_columns(self, columns: int, format: Format) -> Staged:
        whole = self._zeros([(columns, rows + -rows % 16) for rows in self.splits], format)
        parts = [Quantized(q.codes[:, :rows], q.scales, format) for q, rows in zip(whole, self.splits, strict=True)]
        return Staged(whole, parts)

    def _zeros(self, shapes: list[tuple[int, int]], format: Format) -> list[Quantized]:
        """One matrix after another, each with scales that are column-major and not padded."""
        sizes, blocks = [rows * columns for rows, columns in shapes], [-(-columns // BLOCK) for _, columns in shapes]
        counts = [rows * across for (rows, _), across in zip(shapes, blocks, strict=True)]
        codes = torch.zeros(sum(sizes), dtype=DTYPES[format.element], device=self.device).split(sizes)
        scales = torch.ones(sum(counts), device=self.device).split(counts)
        return [
            Quantized(own.view(shape), own_scales.view(across, shape[0]).T, format)
            for own, own_scales, shape, across in zip(codes, scales, shapes, blocks, strict=True)
        ]

    def weights(self, w: Quantized) -> Any:
        return block_weights(w)

    def gemm(self, x: list[Any], w: Any, bias: torch.Tensor | None, out_dtype: torch.dtype) -> list[torch.Tensor]:
        busy = [group for group, rows in enumerate(self.splits) if rows]
        if bias is None:
            return [block_gemm(x[g], w[0][g], w[1][g], out_dtype)[: self.splits[g]] for g in busy]
        y = bias.new_empty(sum(self.padded), bias.shape[1], dtype=out_dtype)
        parts = y.split(self.padded)
        for group in busy:
            block_gemm_into(x[group], w[0][group], w[1][group], parts[group])
        self.add_bias(y, bias)
        return [y[self.real[group]] for group in busy]

    def wgrad(self, dy: list[Any], x: list[Any], grad: torch.Tensor, accumulate: bool) -> None:
        rows = F.ScalingType.BlockWise1x128
        for total, a, b in zip(grad, dy, x, strict=True):
            result = None
            if a.shape[1]:
                result = F.scaled_mm(a.codes, b.codes.T, a.scales, rows, b.scales, rows, output_dtype=grad.dtype)
            _add(total, result, accumulate)

    def unpack(self, result: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(result)


class _RowScaled(_Grouped):
    """The grouped FP8 kernel, which takes a scale for each row. One for a whole tensor is repeated."""

    def __init__(self, splits: tuple[int, ...], device: torch.device, fast_accumulation: bool) -> None:
        super().__init__(splits, device)
        self.options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": fast_accumulation}
        # In wgrad each group's K begins on 16 bytes, and is never empty.
        self.slots = row_ranges([max(16, rows + -rows % 16) for rows in splits])
        self.slot_ends = torch.tensor([slot.stop for slot in self.slots], dtype=torch.int32, device=device)

    def stage_columns(self, columns: int, format: Format) -> Staged:
        codes = torch.zeros(columns, self.slots[-1].stop, dtype=DTYPES[format.element], device=self.device)
        scales = torch.ones(len(self.splits), columns, 1, device=self.device)
        parts = zip(self.slots, self.splits, scales, strict=True)
        return Staged((codes, scales.view(-1)), [Quantized(codes[:, at][:, :rows], s, format) for at, rows, s in parts])

    def weights(self, w: Any) -> Any:
        return w.codes.mT, w.scales[..., 0].expand(w.shape[:2]).contiguous()

    def gemm(self, x: Any, w: Any, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        y = torch._scaled_grouped_mm(x.codes, w[0], x.scales.view(-1), w[1], self.ends, **self.options)
        return self.add_bias(y, bias)

    def wgrad(self, dy: Any, x: Any, grad: torch.Tensor, accumulate: bool) -> None:
        _add(grad, torch._scaled_grouped_mm(dy[0], x[0].T, dy[1], x[1], self.slot_ends, **self.options), accumulate)


def _why_not_row_scaled(case: Case) -> str | None:
    recipe = case.recipe
    gradients = () if case.variant in ("fwd", "layer_fwd") else (recipe.dy,)
    if any(each and each.element != "e4m3" for each in (recipe.x, recipe.w, *gradients)) or case.out_dtype != "bf16":
        return "PyTorch's grouped FP8 kernel multiplies e4m3 into bf16"
    if case.variant == "layer_step" or (case.variant == "layer_fwd" and recipe.x.scheme == "tensor"):
        return "no quantizer here writes this layer's operands for PyTorch's grouped FP8 kernel in one launch"
    if case.groups >= 1024:
        return "PyTorch's grouped FP8 kernel takes under 1024 groups"
    return why_not_multiples(case, "PyTorch's grouped FP8 kernel", 16, 16)


def _add(total: torch.Tensor, result: torch.Tensor | None, accumulate: bool) -> None:
    if result is not None:
        (total.add_ if accumulate else total.copy_)(result)
    elif not accumulate:
        total.zero_()
