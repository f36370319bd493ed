"""DeepGEMM: its dense GEMM, and its grouped ones in the contiguous layout and, for decoding, the masked one."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.moe import LayerFwdInputs
from gemmexp.planning.ops import OPS
from gemmexp.providers.deepgemm_moe import contiguous_gemm, moe_layers, operand
from gemmexp.providers.dense_peer import DensePeer, PeerGemm, biased, column_scaled_zeros
from gemmexp.providers.peer_layer import GroupedGemms, PeerLayer
from gemmexp.providers.peer_moe import why_not_served
from gemmexp.providers.requirements import Peer, why_not_alike, why_not_multiples
from gemmexp.providers.staging import Staged
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.quantized import DTYPES, allocate
from gemmexp_kernels.splits import row_ranges

_SHORT_TILE = 64
"""The rows of the shorter tile that only the masked layout can have."""
_MOST_MEAN_ROWS = 4 * _SHORT_TILE
"""Of a group. Beyond this a short tile saves too little padding to make up for its slower main loop."""
_MOST_MASKED_ROWS = 1 << 16
"""Of all groups, each of which gets room for the fullest."""


class DeepGemm(Peer, PeerLayer, DensePeer):
    module, cure = "deep_gemm", 'DeepGEMM: in the gemmexp folder, pip install ".[deepgemm]"'

    def why_not(self, case: Case) -> str | None:
        if reason := why_not_alike(case, "DeepGEMM"):
            return reason
        if OPS[case.op].whole_layers and (reason := why_not_served(case, "DeepGEMM")):
            return reason
        formats = [format for format in (case.recipe.x, case.recipe.w, case.recipe.dy) if format is not None]
        elements = {format.element for format in formats}
        if (
            not elements <= {"e4m3", "bf16"}
            or case.recipe.x.scheme not in ("block", "wide")
            or case.out_dtype != "bf16"
        ):
            return "DeepGEMM multiplies bf16, or e4m3 in blocks of 128, into bf16"
        multiple = 64 if "bf16" in elements else 16
        return why_not_multiples(case, "DeepGEMM", multiple, multiple)

    def moe_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> dict[str, Callable[[bool], torch.Tensor]]:
        return moe_layers(_launching_early(), case, inputs)

    def dense_gemms(
        self, case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
    ) -> dict[str, PeerGemm]:
        library = _launching_early()

        def multiply(x: Quantized) -> torch.Tensor:
            y = torch.empty(case.m, case.n, dtype=out_dtype, device=w.device)
            gemm = library.bf16_gemm_nt if w.scales is None else library.fp8_gemm_nt
            gemm(operand(x), operand(w), y, compiled_dims="nk")
            return biased(y, bias)

        # Scales in any layout but that of `allocate` would be converted in each call.
        return {
            "": PeerGemm(multiply, None if w.scales is None else allocate((case.m, case.k), case.recipe.x, w.device))
        }

    def grouped_gemms(self, case: Case, device: torch.device) -> dict[str, GroupedGemms]:
        ways: dict[str, GroupedGemms] = {"contiguous": _Contiguous(case.splits, device)}
        decoding = case.variant in ("fwd", "layer_fwd") and case.m <= _MOST_MEAN_ROWS * case.groups
        if decoding and case.groups * _capacity(case.splits) <= _MOST_MASKED_ROWS:
            ways["masked"] = _Masked(case.splits, device)
        return ways


def _launching_early() -> Any:
    """With programmatic dependent launch, as SGLang calls it: a kernel's prologue overlaps the one before it."""
    library: Any = importlib.import_module("deep_gemm")
    if hasattr(library, "set_pdl"):
        library.set_pdl(True)
    return library


def _capacity(splits: tuple[int, ...]) -> int:
    """The masked kernel stores whole tiles, so with less room a group would overwrite the next one's results."""
    return max(splits) + -max(splits) % BLOCK


class _Contiguous(GroupedGemms):
    """Each group's rows are padded to a multiple of 128."""

    def __init__(self, splits: tuple[int, ...], device: torch.device) -> None:
        super().__init__(splits, device)
        self.library = _launching_early()
        self.padded = [rows + -rows % BLOCK for rows in splits]
        self.padded_on_device = torch.tensor(self.padded, dtype=torch.int32, device=device)
        self.slots = row_ranges(self.padded)
        self.real = self.first_rows(self.slots)
        self.group_of_row = torch.full((sum(self.padded),), -1, dtype=torch.int32, device=device)
        for group, rows in enumerate(self.real):
            self.group_of_row[rows] = group

    def stage_rows(self, columns: int, format: Format) -> Staged | None:
        rows = sum(self.padded)
        if format.bits == 16 and rows == sum(self.splits):
            return None
        whole = column_scaled_zeros(rows, columns, format, self.device)
        return Staged(whole, [whole[real] for real in self.real])

    def stage_columns(self, columns: int, format: Format) -> Staged | None:
        """FP8 codes are flat: each group's matrix [columns, padded rows] after the one before."""
        if format.bits == 16:
            return self.stage_rows(columns, format)
        codes = torch.zeros(sum(self.padded) * columns, dtype=DTYPES[format.element], device=self.device)
        scales, parts = torch.ones(sum(self.padded) // BLOCK, columns, device=self.device).T, []
        for slot, rows in zip(self.slots, self.splits, strict=True):
            matrix = codes[slot.start * columns : slot.stop * columns].view(columns, slot.stop - slot.start)
            parts.append(Quantized(matrix[:, :rows], scales[:, slot.start // BLOCK : slot.stop // BLOCK], format))
        return Staged((codes, scales), parts)

    def gemm(self, x: Quantized, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        y = torch.empty(x.shape[0], w.shape[1], dtype=out_dtype, device=self.device)
        if x.format.bits == 16 and not w.codes.is_contiguous():
            gemm, b = self.library.m_grouped_bf16_gemm_nn_contiguous, w.codes.mT
        else:
            gemm, b = contiguous_gemm(self.library, w), operand(w)
        gemm(operand(x), b, y, self.group_of_row, compiled_dims="nk")
        return self.add_bias(y, bias)

    def wgrad(self, dy: Any, x: Any, grad: torch.Tensor, accumulate: bool) -> None:
        """DeepGEMM only adds, and only into fp32."""
        total = grad if grad.dtype == torch.float32 else torch.empty_like(grad, dtype=torch.float32)
        if total is not grad or not accumulate:
            total.zero_()
        if isinstance(x, Quantized):
            gemm, dy, x = self.library.k_grouped_bf16_gemm_tn_contiguous, dy.codes, x.codes
        else:
            gemm = self.library.k_grouped_fp8_gemm_nt_contiguous
        gemm(dy, x, total, self.padded, self.padded_on_device, total)
        if total is not grad:
            (grad.add_ if accumulate else grad.copy_)(total)

    def unpack(self, result: torch.Tensor) -> torch.Tensor:
        return result if len(result) == sum(self.splits) else torch.cat([result[rows] for rows in self.real])


class _Masked(GroupedGemms):
    """Operands are [groups, capacity, columns], and the kernel reads how many rows of each group are real."""

    def __init__(self, splits: tuple[int, ...], device: torch.device) -> None:
        super().__init__(splits, device)
        self.library, self.capacity = _launching_early(), _capacity(splits)
        self.counts = torch.tensor(splits, dtype=torch.int32, device=device)
        self.real = self.first_rows(row_ranges([self.capacity] * len(splits)))
        # This only chooses the tile. A larger number would choose that of the contiguous layout, which is tried anyway.
        self.expected_m = min(-(-sum(splits) // len(splits)), _SHORT_TILE)

    def stage_rows(self, columns: int, format: Format) -> Staged:
        groups, capacity = len(self.splits), self.capacity
        codes = torch.zeros(groups, capacity, columns, dtype=DTYPES[format.element], device=self.device)
        scales = (
            None if format.bits == 16 else torch.ones(groups, -(-columns // BLOCK), capacity, device=self.device).mT
        )
        whole = Quantized(codes, scales, format)
        return Staged(whole, [whole[group][:rows] for group, rows in enumerate(self.splits)])

    def gemm(self, x: Quantized, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        y = torch.empty(*x.shape[:2], w.shape[1], dtype=out_dtype, device=self.device)
        # Of the FP8 function's names, the one that SGLang's build and DeepSeek's have in common.
        name = "m_grouped_bf16_gemm_nt_masked" if w.scales is None else "fp8_m_grouped_gemm_nt_masked"
        getattr(self.library, name)(operand(x), operand(w), y, self.counts, self.expected_m, compiled_dims="nk")
        return self.add_bias(y.flatten(0, 1), bias)

    def unpack(self, result: torch.Tensor) -> torch.Tensor:
        return torch.cat([result[rows] for rows in self.real])
