"""The kernels of `gemmexp_kernels`, through its public functions and the one that `Linear` calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gemmexp.ops.gemm import LayerInputs, MatmulInputs
from gemmexp.ops.grouped import DgradInputs, FwdInputs, LayerFwdInputs, LayerStepInputs, WgradInputs
from gemmexp.ops.quantize import QuantizeInputs, RingInputs
from gemmexp.providers.base import Prepared
from gemmexp.providers.block_sparse import OwnBlockSparse
from gemmexp.providers.dense_peer import activation_quantizer
from gemmexp.providers.own_configs import can_fold
from gemmexp.providers.own_moe import OwnMoe
from gemmexp.providers.requirements import why_no_triton
from gemmexp.spec.case import Case
from gemmexp_kernels import (
    DelayedScaling,
    GroupedLinear,
    Quantized,
    backends,
    gemm,
    grouped_gemm,
    grouped_wgrad,
    prepack,
    quantize,
    quantize_dual,
    quantize_scaled,
)
from gemmexp_kernels.quantizing_gemm import quantize_and_multiply

_Ways = Prepared | dict[str, Prepared]


class Gemmexp(OwnBlockSparse, OwnMoe):
    """The fastest of our kernels for the case."""

    def why_not(self, case: Case) -> str | None:
        # `GroupedLinear` is built to train where the recipe can, and its input gradient has N as its K.
        can_train = case.variant == "layer_fwd" and case.recipe.dy is not None
        return (case.recipe.w.why_not(case.n) if can_train else None) or super().why_not(case)

    def gemm_matmul(self, case: Case, inputs: MatmulInputs) -> _Ways:
        options = self._options(case, inputs.bias, inputs.out_dtype)
        return self._ways(case, inputs.w, lambda w: lambda: gemm(inputs.x, w, **options))

    def gemm_layer(self, case: Case, inputs: LayerInputs) -> Prepared:
        x, recipe, w = inputs.x, inputs.recipe, self._weights(case, inputs.w)
        if self.config or recipe.amax_history:
            quantizer = activation_quantizer(recipe, x.device, self.backend)
            options = self._options(case, inputs.bias, x.dtype)
            return self._prepared(case, x.device, lambda: gemm(quantizer(x), w, **options))
        arguments = x, recipe.x, w, inputs.bias, x.dtype, recipe.fast_accumulation, self.backend
        return self._prepared(case, x.device, lambda: quantize_and_multiply(*arguments))

    def quantize_plain(self, case: Case, inputs: QuantizeInputs) -> Callable[[], Any]:
        x, format, multiplier, amax = inputs.x, inputs.format, inputs.multiplier, inputs.amax
        if multiplier is None or amax is None:
            return lambda: quantize(x, format, backend=self.backend)
        return lambda: quantize_scaled(x, format, multiplier, amax, backend=self.backend)

    def quantize_dual(self, case: Case, inputs: QuantizeInputs) -> Callable[[], Any]:
        x, format, multiplier, amax = inputs.x, inputs.format, inputs.multiplier, inputs.amax
        if multiplier is None or amax is None:
            return lambda: quantize_dual(x, format, hadamard=inputs.hadamard, backend=self.backend)
        return lambda: quantize_scaled(x, format, multiplier, amax, dual=True, backend=self.backend)

    def quantize_ring(self, case: Case, inputs: RingInputs) -> Callable[[], Any]:
        options: dict[str, Any] = {"amax_history": len(inputs.history), "margin": inputs.margin}
        scaling = DelayedScaling(inputs.format, **options, backend=self.backend, device=inputs.x.device)
        scaling.multiplier, scaling.history, scaling.position = inputs.multiplier, inputs.history, inputs.position
        return lambda: scaling(inputs.x)

    def grouped_fwd(self, case: Case, inputs: FwdInputs) -> _Ways:
        splits, options = self._splits(case, inputs.x.device), self._options(case, inputs.bias, inputs.out_dtype)
        return self._ways(case, inputs.w, lambda w: lambda: grouped_gemm(inputs.x, w, splits, **options))

    def grouped_dgrad(self, case: Case, inputs: DgradInputs) -> _Ways:
        return self.grouped_fwd(case, FwdInputs(inputs.dy, inputs.w_t, None, inputs.splits, inputs.out_dtype))

    def grouped_wgrad(self, case: Case, inputs: WgradInputs) -> Prepared:
        dy, x, grad, splits = inputs.dy, inputs.x, inputs.grad, self._splits(case, inputs.x.device)
        choice = self._choice
        return self._prepared(case, x.device, lambda: grouped_wgrad(dy, x, splits, grad, **choice))

    def grouped_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> Prepared:
        layer, splits = self._layer(case, inputs).requires_grad_(False), self._splits(case, inputs.x.device)
        return self._prepared(case, inputs.x.device, lambda is_first: layer(inputs.x, splits, is_first))

    def grouped_layer_step(self, case: Case, inputs: LayerStepInputs) -> Prepared:
        layer, splits = self._layer(case, inputs), self._splits(case, inputs.x.device)
        weight: Any = layer.weight
        layer.seed = inputs.seed
        layer.fuse_wgrad_accumulation = inputs.grad_dtype != weight.dtype
        if layer.fuse_wgrad_accumulation:
            weight.main_grad = torch.empty_like(weight, dtype=inputs.grad_dtype)
        if inputs.bias is not None:
            # Autograd gives a gradient its parameter's type.
            layer.bias = torch.nn.Parameter(inputs.bias.to(inputs.grad_dtype))

        def step(is_first: bool) -> tuple[torch.Tensor | None, ...]:
            if is_first:
                layer.zero_grad()
            x = inputs.x.detach().requires_grad_()
            y = layer(x, splits, is_first)
            y.backward(inputs.dy)
            dw = weight.main_grad if layer.fuse_wgrad_accumulation else weight.grad
            return y.detach(), x.grad, dw, None if layer.bias is None else layer.bias.grad

        return self._prepared(case, inputs.x.device, step)

    def _layer(self, case: Case, inputs: LayerFwdInputs) -> GroupedLinear:
        options: dict[str, Any] = {"backend": self.backend, "device": inputs.w.device, "dtype": inputs.w.dtype}
        layer = GroupedLinear(case.groups, case.k, case.n, recipe=inputs.recipe, bias=case.bias, **options)
        layer.weight = torch.nn.Parameter(inputs.w)
        if inputs.bias is not None:
            layer.bias = torch.nn.Parameter(inputs.bias)
        return layer

    def _ways(self, case: Case, w: Quantized, call_with: Callable[[Quantized], Callable[[], Any]]) -> _Ways:
        """Folded scales are a second way, which rounds again. A config belongs to one of the two."""
        folds = can_fold(case) and self._packs(case, w) and (not self.config or self.config.endswith("_folded"))
        ways = {}
        if not (folds and self.config):
            ways["exact"] = self._prepared(case, w.device, call_with(self._weights(case, w)))
        if not folds:
            return ways["exact"]
        folded = self._prepared(case, w.device, call_with(prepack(w, case.recipe.x, fold_scales=True)))
        return ways | {"folded": replace(folded, own_quantizer=True)}

    def _weights(self, case: Case, w: Quantized) -> Quantized:
        return prepack(w, case.recipe.x) if self._packs(case, w) else w

    def _packs(self, case: Case, w: Quantized) -> bool:
        """For the Hopper kernel, as a server does. In training the weights change at every step."""
        backend = (self.config or self.backend).split("_")[0]
        return backends.capability(w.device) == (9, 0) and backend in ("auto", "hopper") and case.variant != "dgrad"

    def _options(self, case: Case, bias: torch.Tensor | None, out_dtype: torch.dtype) -> dict[str, Any]:
        fast = case.recipe.fast_accumulation
        return {"bias": bias, "out_dtype": out_dtype, "fast_accumulation": fast, **self._choice}

    def _splits(self, case: Case, device: torch.device) -> tuple[int, ...] | torch.Tensor:
        """On the device, where a router leaves them, unless PyTorch is to loop over them."""
        return (
            case.splits if self._decodes(case, device) else torch.tensor(case.splits, dtype=torch.int32, device=device)
        )


class Triton(Gemmexp):
    """Only our portable kernels."""

    backend = "triton"

    def why_unavailable(self, case: Case, device: torch.device) -> str | None:
        return why_no_triton(device, case.recipe.x)


class Reference(Gemmexp):
    """Decodes the operands and multiplies them in fp32. Runs anywhere."""

    backend = "reference"
