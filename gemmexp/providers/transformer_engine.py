"""Transformer Engine's GroupedLinear, with its own quantizers."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gemmexp.ops.grouped import LayerFwdInputs, LayerStepInputs
from gemmexp.providers.base import Prepared
from gemmexp.providers.requirements import (
    Peer,
    cublas_scales_blocks,
    lacks_gpu,
    why_not_alike,
    why_not_multiples,
)
from gemmexp.providers.transformer_engine_recipes import NEEDS, matching_recipe, why_no_recipe
from gemmexp.spec.case import Case
from gemmexp_kernels import backends
from gemmexp_kernels.formats import BLOCK
from gemmexp_kernels.splits import row_ranges

_INSTALL = 'pip install --no-build-isolation "transformer_engine[pytorch]"'


class TransformerEngine(Peer):
    module, cure = "transformer_engine", f"Transformer Engine: {_INSTALL}"
    _has_layers = False

    def missing_gpu(self, case: Case, device: torch.device) -> str | None:
        format, capability = case.recipe.x, backends.capability(device) or (0, 0)
        if lacking := lacks_gpu(device, NEEDS.get(format.scheme, NEEDS["wide"]).capability):
            return lacking
        if format.scheme == "mx" and capability >= (12, 0):
            return "a GPU of compute capability below 12.0 for MXFP8"
        if format.scheme == "block" and format.scale == "fp32" and capability >= (10, 0):
            return "a GPU of compute capability 9.0 for block scales that are not powers of two"
        too_old = format.scheme == "block" and not cublas_scales_blocks()
        return "a PyTorch built for CUDA 12.9 or later" if too_old else None

    def missing_library(self, case: Case) -> str | None:
        try:
            has_autocast = hasattr(_library(), "autocast")
        except (ImportError, OSError, RuntimeError) as error:
            # It loads shared libraries and checks its own installation as it is imported.
            return f"{self.cure} ({error})"
        return None if has_autocast else f"Transformer Engine 2.10 or later: {_INSTALL} --upgrade"

    def why_not(self, case: Case) -> str | None:
        if reason := why_not_alike(case, "Transformer Engine"):
            return reason
        recipe = case.recipe.formats
        if reason := why_no_recipe(recipe):
            return reason
        if recipe.x.bits == 16 and recipe.x.element != case.out_dtype:
            return "16-bit GEMMs have their operands' type"
        if recipe.hadamard and case.out_dtype != "bf16":
            return "Transformer Engine's Hadamard transform takes only bf16"
        if case.variant == "layer_step" and case.grad_dtype not in (None, "fp32", case.out_dtype):
            return "Transformer Engine's gradients are fp32 or of the layer's own type"
        multiple = NEEDS[recipe.x.scheme].size_multiple
        return why_not_multiples(case, "Transformer Engine", multiple, multiple)

    def grouped_layer_fwd(self, case: Case, inputs: LayerFwdInputs) -> dict[str, Prepared]:
        return self._each_way(case, inputs, _layer_fwd)

    def grouped_layer_step(self, case: Case, inputs: LayerStepInputs) -> dict[str, Prepared]:
        return self._each_way(case, inputs, _layer_step)

    def _each_way(self, case: Case, inputs: LayerFwdInputs, prepare: Callable[..., Prepared]) -> dict[str, Prepared]:
        if not self._has_layers:
            # Each step updates the delayed scales of every layer that has ever run, those of earlier cases included.
            importlib.import_module("transformer_engine.pytorch.quantization").FP8GlobalStateManager.reset()
            self._has_layers = True
        recipe, scheme = matching_recipe(inputs.recipe), inputs.recipe.x.scheme
        layers = {"per_expert": _Layer(inputs, recipe, one_launch=False)}
        can_group = getattr(_library().module, "is_module_grouped_tensor_path_supported", None)
        if can_group and can_group(recipe, inputs.x.dtype) and case.n % BLOCK == case.k % BLOCK == 0:
            layers["grouped_tensor"] = _Layer(inputs, recipe, one_launch=True)
        as_mxfp8 = scheme == "block" and (backends.capability(inputs.x.device) or (0, 0)) >= (10, 0)
        return {
            name: replace(prepare(layer, inputs), own_quantizer=recipe is not None, emulated=as_mxfp8)
            for name, layer in layers.items()
        }


def _library() -> Any:
    return importlib.import_module("transformer_engine.pytorch")


class _Layer:
    """A GroupedLinear whose parameters are views of the inputs, and the padding that its recipe needs."""

    def __init__(self, inputs: LayerFwdInputs, recipe: Any, one_launch: bool) -> None:
        library, needs, (groups, n, k) = _library(), NEEDS[inputs.recipe.x.scheme], inputs.w.shape
        options = {"bias": inputs.bias is not None, "params_dtype": inputs.w.dtype, "device": inputs.w.device}
        if one_launch:
            options["use_grouped_tensor"] = True
        self.module = library.GroupedLinear(groups, k, n, **options)
        self.weights = self._share("weight", inputs.w)
        self.biases = [] if inputs.bias is None else self._share("bias", inputs.bias)
        self._autocast = partial(library.autocast, enabled=recipe is not None, recipe=recipe)

        multiple = needs.grouped_row_multiple if one_launch else needs.row_multiple
        self._splits, self._padding = list(inputs.splits), library.Fp8Padding(groups, multiple)
        padded = [rows + -rows % multiple for rows in inputs.splits]
        self._slots = row_ranges(padded)
        # A GEMM for each expert would wait for splits that are on the device.
        self._padded = torch.tensor(padded, device=inputs.x.device) if one_launch else padded

    def __call__(self, padded_x: torch.Tensor, is_first: bool) -> torch.Tensor:
        with self._autocast():
            return self.module(padded_x, self._padded, is_first_microbatch=is_first)

    def pad(self, rows: torch.Tensor) -> torch.Tensor:
        return self._padding(rows, self._splits)[0]

    def unpad(self, padded: torch.Tensor) -> torch.Tensor:
        return torch.cat([padded[slot][:rows] for slot, rows in zip(self._slots, self._splits, strict=True)])

    def _share(self, name: str, values: torch.Tensor) -> list[Any]:
        parameters = [getattr(self.module, f"{name}{group}") for group in range(len(values))]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        return parameters


def _layer_fwd(layer: _Layer, inputs: LayerFwdInputs) -> Prepared:
    # Not under `no_grad`, where delayed scales are never updated.
    layer.module.requires_grad_(False)
    return Prepared(lambda is_first: layer(layer.pad(inputs.x), is_first), unpack=layer.unpad)


def _layer_step(layer: _Layer, inputs: LayerStepInputs) -> Prepared:
    fused = layer.module.fuse_wgrad_accumulation = inputs.grad_dtype != inputs.w.dtype
    dw = torch.empty_like(inputs.w, dtype=inputs.grad_dtype) if fused else None
    db = torch.empty_like(inputs.bias, dtype=inputs.grad_dtype) if fused and inputs.bias is not None else None
    if dw is not None:
        for weight, main_grad in zip(layer.weights, dw, strict=True):
            weight.main_grad = main_grad

    def step(is_first: bool) -> tuple[Any, ...]:
        if is_first or db is not None:
            layer.module.zero_grad()
        x = layer.pad(inputs.x).detach().requires_grad_()
        y = layer(x, is_first)
        y.backward(layer.pad(inputs.dy))
        weight_grads, bias_grads = ([each.grad for each in parameters] for parameters in (layer.weights, layer.biases))
        if db is not None:
            # Only the weights' gradients are fused.
            (db.copy_ if is_first else db.add_)(torch.stack(bias_grads))
        return y.detach(), x.grad, *((dw, db) if fused else (weight_grads, bias_grads or None))

    def unpack(returned: tuple[Any, ...]) -> tuple[Any, ...]:
        y, dx, *gradients = returned
        stacked = (torch.stack(each) if isinstance(each, list) else each for each in gradients)
        return layer.unpad(y), layer.unpad(dx), *stacked

    return Prepared(step, unpack=unpack)
