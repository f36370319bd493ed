"""The grouped variants for a peer that has GEMMs but no layer.

A peer says how it lays out its operands and how it multiplies them. In the layer variants our quantizer writes
straight into that layout, so the peer pays for no extra launch, no extra pass over memory and no slower quantizer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from gemmexp.ops.grouped import DgradInputs, FwdInputs, LayerFwdInputs, LayerStepInputs, WgradInputs
from gemmexp.providers.base import Prepared, Provider
from gemmexp.providers.staging import BlockQuantizer, Staged
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized, quantize, quantize_dual, split_columnwise
from gemmexp_kernels.gradients import bias_gradient
from gemmexp_kernels.quantized import copy_into
from gemmexp_kernels.splits import row_ranges


class GroupedGemms(ABC):
    """One way to run the GEMMs on groups of the given sizes."""

    def __init__(self, splits: tuple[int, ...], device: torch.device) -> None:
        self.splits, self.device, self.ranges = splits, device, row_ranges(splits)
        self.real = self.ranges
        """Where each group's rows are in a result."""
        self._bias_tiles: torch.Tensor | None = None

    def first_rows(self, slots: list[slice]) -> list[slice]:
        """Of each group's slot, those that are not padding."""
        return [slice(slot.start, slot.start + rows) for slot, rows in zip(slots, self.splits, strict=True)]

    def add_bias(self, y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """In place, for a GEMM that takes no bias. On a GPU it is one launch for all groups."""
        if bias is not None and y.is_cuda:
            from gemmexp.providers import bias_kernel

            if self._bias_tiles is None:
                self._bias_tiles = bias_kernel.tiles_of(self.real, y.device)
            bias_kernel.launch(y, bias, self._bias_tiles)
        elif bias is not None:
            for own, rows in zip(bias, self.real, strict=True):
                y[rows] += own
        return y

    def stage_rows(self, columns: int, format: Format) -> Staged | None:
        """A staging buffer [m, columns], in parts [rows, columns]. None if a `Quantized` will do as it is."""
        return None

    def stage_columns(self, columns: int, format: Format) -> Staged | None:
        """The same for an operand of wgrad. FP8 parts are [columns, rows]; 16-bit ones stay [rows, columns]."""
        return None

    def weights(self, w: Quantized) -> Any:
        return w

    @abstractmethod
    def gemm(self, x: Any, w: Any, bias: torch.Tensor | None, out_dtype: torch.dtype) -> Any:
        """Anything that `unpack` turns into [m, n]."""

    def wgrad(self, dy: Any, x: Any, grad: torch.Tensor, accumulate: bool) -> None:
        """A way that is offered only for the forward variants needs none."""
        raise NotImplementedError

    def unpack(self, result: Any) -> torch.Tensor:
        return result


class _Activation:
    """Takes a 16-bit activation into the layouts of a peer's GEMMs."""

    def __init__(self, gemms: GroupedGemms, x: torch.Tensor, format: Format, columnwise: bool) -> None:
        self.x, self.format = x, format
        self.rows = gemms.stage_rows(x.shape[1], format)
        shared = format.bits == 16 or not columnwise
        self.columns = None if shared else gemms.stage_columns(x.shape[1], format)
        self.quantizer = BlockQuantizer(x, self.rows, self.columns) if self.rows and format.bits < 16 else None

    def __call__(self) -> tuple[Any, Any]:
        if self.rows is None:
            plain = quantize(self.x, self.format)
            return plain, plain
        if self.quantizer is None:
            self.rows.copy_rows(quantize(self.x, self.format))
        else:
            self.quantizer()
        return self.rows.whole, (self.columns or self.rows).whole


class PeerLayer(Provider, ABC):
    @abstractmethod
    def grouped_gemms(self, case: Case, device: torch.device) -> dict[str, GroupedGemms]:
        """The ways worth trying, by name."""

    def grouped_fwd(self, case: Case, inputs: FwdInputs) -> dict[str, Prepared]:
        return self._each_way(case, inputs.x.device, _fwd, inputs)

    def grouped_dgrad(self, case: Case, inputs: DgradInputs) -> dict[str, Prepared]:
        return self.grouped_fwd(case, FwdInputs(inputs.dy, inputs.w_t, None, inputs.splits, inputs.out_dtype))

    def grouped_wgrad(self, case: Case, inputs: WgradInputs) -> dict[str, Prepared]:
        return self._each_way(case, inputs.x.device, _wgrad, inputs)

    def grouped_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> dict[str, Prepared]:
        return self._each_way(case, inputs.x.device, _layer_fwd, inputs)

    def grouped_layer_step(self, case: Case, inputs: LayerStepInputs) -> dict[str, Prepared]:
        return self._each_way(case, inputs.x.device, _layer_step, inputs)

    def _each_way(
        self, case: Case, device: torch.device, prepare: Callable[[GroupedGemms, Any], Prepared], inputs: Any
    ) -> dict[str, Prepared]:
        return {name: prepare(gemms, inputs) for name, gemms in self.grouped_gemms(case, device).items()}


def _fwd(gemms: GroupedGemms, inputs: FwdInputs) -> Prepared:
    staged, w = gemms.stage_rows(inputs.x.shape[1], inputs.x.format), gemms.weights(inputs.w)
    x = inputs.x if staged is None else staged.whole
    return Prepared(
        lambda: gemms.gemm(x, w, inputs.bias, inputs.out_dtype),
        reload=None if staged is None else lambda: staged.copy_rows(inputs.x),
        unpack=gemms.unpack,
    )


def _wgrad(gemms: GroupedGemms, inputs: WgradInputs) -> Prepared:
    pairs = [(each, gemms.stage_columns(each.shape[1], each.format)) for each in (inputs.dy, inputs.x)]
    dy, x = (operand if staged is None else staged.whole for operand, staged in pairs)

    def reload() -> None:
        for operand, staged in pairs:
            if staged is not None and operand.format.bits == 16:
                staged.copy_rows(operand)
            elif staged is not None:
                for source, part in zip(split_columnwise(operand, inputs.splits), staged.parts, strict=True):
                    copy_into(source, part)

    return Prepared(lambda: gemms.wgrad(dy, x, inputs.grad, True), reload if any(s for _, s in pairs) else None)


def _layer_fwd(gemms: GroupedGemms, inputs: LayerFwdInputs) -> Prepared:
    take_x, w = _Activation(gemms, inputs.x, inputs.recipe.x, columnwise=False), None

    def step(is_first: bool) -> Any:
        nonlocal w
        if is_first:
            w = gemms.weights(quantize(inputs.w, inputs.recipe.w))
        return gemms.gemm(take_x()[0], w, inputs.bias, inputs.x.dtype)

    return Prepared(step, unpack=gemms.unpack)


def _layer_step(gemms: GroupedGemms, inputs: LayerStepInputs) -> Prepared:
    recipe, dtype = inputs.recipe, inputs.x.dtype
    weights: list[Any] = []
    take_x, take_dy = (
        _Activation(gemms, inputs.x, recipe.x, True),
        _Activation(gemms, inputs.dy, recipe.dy or recipe.x, True),
    )
    counts = torch.tensor(gemms.splits, dtype=torch.int32, device=inputs.x.device)
    dw = torch.empty_like(inputs.w, dtype=inputs.grad_dtype)
    db = None if inputs.bias is None else torch.empty_like(inputs.bias, dtype=inputs.grad_dtype)

    def step(is_first: bool) -> tuple[Any, ...]:
        if is_first:
            weights[:] = map(gemms.weights, quantize_dual(inputs.w, recipe.w))
        x_rows, x_columns = take_x()
        y = gemms.gemm(x_rows, weights[0], inputs.bias, dtype)
        dy_rows, dy_columns = take_dy()
        dx = gemms.gemm(dy_rows, weights[1], None, dtype)
        gemms.wgrad(dy_columns, x_columns, dw, not is_first)
        if db is not None:
            sums = bias_gradient(inputs.dy, counts, recipe.x, "auto")
            (db.copy_ if is_first else db.add_)(sums)
        return y, dx, dw, db

    return Prepared(step, unpack=lambda out: (gemms.unpack(out[0]), gemms.unpack(out[1]), *out[2:]))
