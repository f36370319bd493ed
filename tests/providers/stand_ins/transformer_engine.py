"""Transformer Engine 2.21's GroupedLinear, autocast and recipes. It rounds as the recipe that it is given says."""

import contextlib
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import gemmexp_kernels
from gemmexp_kernels.quantized import DTYPES
from gemmexp_kernels.quantizers.reference import hadamard
from tests.providers.stand_ins.operands import dense, install_module

Format = Enum("Format", ["E4M3", "HYBRID"])
state = SimpleNamespace(recipe=None, delayed=[], layers=[])


@dataclass(frozen=True)
class MMParams:
    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    power_2_scale: bool = False


@dataclass
class DelayedScaling:
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024


@dataclass
class Float8CurrentScaling:
    fp8_format: Format = Format.HYBRID


@dataclass
class Float8BlockScaling:
    """As in 2.10, where `use_f32_scales` changes nothing."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    fp8_quant_fwd_inp = fp8_quant_fwd_weight = fp8_quant_bwd_grad = QParams(power_2_scale=True)


@dataclass
class MXFP8BlockScaling:
    fp8_format: Format = Format.E4M3


@dataclass
class NVFP4BlockScaling:
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False


def format_of(recipe, role):
    if isinstance(recipe, NVFP4BlockScaling):
        square = role == "fwd_weight" and not recipe.disable_2d_quantization
        return gemmexp_kernels.Format("e2m1", (16 if square else 1, 16), "e4m3")
    element = "e5m2" if role == "bwd_grad" and recipe.fp8_format is Format.HYBRID else "e4m3"
    if isinstance(recipe, MXFP8BlockScaling):
        return gemmexp_kernels.Format(element, (1, 32), "e8m0")
    if isinstance(recipe, Float8BlockScaling):
        scale = "pow2" if getattr(recipe, f"fp8_quant_{role}").power_2_scale else "fp32"
        return gemmexp_kernels.Format(element, (128 if role == "fwd_weight" else 1, 128), scale)
    return gemmexp_kernels.Format(element, "tensor")


def row_multiple(recipe, one_launch):
    if recipe is None:
        return 1
    if isinstance(recipe, DelayedScaling | Float8CurrentScaling):
        return 16
    return 128 if one_launch else {Float8BlockScaling: 16, MXFP8BlockScaling: 32, NVFP4BlockScaling: 128}[type(recipe)]


@contextlib.contextmanager
def autocast(enabled=True, calibrating=False, recipe=None):
    assert recipe is not None or not enabled
    state.recipe = recipe if enabled else None
    yield
    state.recipe = None
    if enabled and torch.is_grad_enabled():
        update_scales("fwd")


def update_scales(direction):
    for layer in state.delayed:
        for (role, group), amax in layer.amax.items():
            if role.startswith(direction) and amax:
                largest = format_of(layer.recipe, role).largest
                layer.multipliers[role, group] = largest / 2**layer.recipe.margin / amax


class Fp8Padding:
    def __init__(self, num_gemms, align_size=None):
        self.num_gemms, self.align_size = num_gemms, align_size

    def __call__(self, inp, m_splits):
        assert isinstance(m_splits, list) and len(m_splits) == self.num_gemms
        parts = [F.pad(part, (0, 0, 0, -len(part) % self.align_size)) for part in inp.split(m_splits)]
        padded = [len(part) for part in parts]
        return (inp if padded == m_splits else torch.cat(parts)), padded


class GroupedLinear(torch.nn.Module):
    def __init__(self, num_gemms, in_features, out_features, *, bias, params_dtype, device, use_grouped_tensor=False):
        super().__init__()
        self.groups, self.use_bias, self.use_grouped_tensor = range(num_gemms), bias, use_grouped_tensor
        self.shape, self.fuse_wgrad_accumulation = (out_features, in_features), False
        self.amax, self.multipliers = {}, {}
        for name, shape in {"weight": self.shape, **({"bias": self.shape[:1]} if bias else {})}.items():
            for group in self.groups:
                unset = torch.full(shape, torch.nan, dtype=params_dtype, device=device)
                self.register_parameter(f"{name}{group}", torch.nn.Parameter(unset))
        state.layers.append(self)

    def forward(self, inp, m_splits, is_first_microbatch=None):
        self.recipe = state.recipe
        if isinstance(self.recipe, DelayedScaling) and not self.amax:
            state.delayed.append(self)
        assert isinstance(m_splits, torch.Tensor) == self.use_grouped_tensor and is_first_microbatch is not None
        splits = dense(m_splits, torch.int64, len(self.groups)).tolist() if self.use_grouped_tensor else m_splits
        assert not any(rows % row_multiple(self.recipe, self.use_grouped_tensor) for rows in splits)
        weights = [dense(getattr(self, f"weight{group}"), inp.dtype, *self.shape) for group in self.groups]
        biases = [
            dense(getattr(self, f"bias{group}"), inp.dtype, self.shape[0]) for group in self.groups if self.use_bias
        ]
        if is_first_microbatch:
            self.cache = [[self.round(w, "fwd_weight", g) for w in (each, each.T)] for g, each in enumerate(weights)]
        return Products.apply(inp, self, splits, is_first_microbatch, *weights, *biases)

    def round(self, x, role, group, along_rows=False):
        recipe, x = self.recipe, x.detach()
        if recipe is None or not x.numel():
            return x.float()
        format, seed = format_of(recipe, role), None
        if isinstance(recipe, DelayedScaling):
            self.amax[role, group] = max(self.amax.get((role, group), 0), float(x.abs().amax()))
            multiplier = self.multipliers.get((role, group), 1)
            codes = (x.float() * multiplier).clamp(-format.largest, format.largest)
            return codes.to(DTYPES[format.element]).float() / multiplier
        if isinstance(recipe, NVFP4BlockScaling):
            x = hadamard(x) if along_rows and not recipe.disable_rht else x
            if role == "bwd_grad" and not recipe.disable_stochastic_rounding:
                seed = ~group if along_rows else group
        return gemmexp_kernels.quantize(x, format, seed=seed, backend="reference").dequantize()


class Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inp, layer, splits, is_first, *parameters):
        ctx.layer, ctx.splits, ctx.is_first, ctx.parts = layer, splits, is_first, inp.detach().split(splits)
        biases = parameters[len(splits) :] or [0] * len(splits)
        y = [layer.round(x, "fwd_inp", g) @ layer.cache[g][0].T + biases[g] for g, x in enumerate(ctx.parts)]
        return torch.cat(y).to(inp.dtype)

    @staticmethod
    def backward(ctx, grad_output):
        layer, dtype, dx, dw, db = ctx.layer, grad_output.dtype, [], [], []
        for g, (x, dy) in enumerate(zip(ctx.parts, grad_output.split(ctx.splits), strict=True)):
            dx.append(layer.round(dy, "bwd_grad", g) @ layer.cache[g][1].T)
            product = layer.round(dy.T, "bwd_grad", g, True) @ layer.round(x.T, "fwd_inp", g, True).T
            if layer.fuse_wgrad_accumulation:
                main_grad = dense(getattr(layer, f"weight{g}").main_grad, torch.float32, *layer.shape)
                (main_grad.copy_ if ctx.is_first else main_grad.add_)(product)
            dw.append(None if layer.fuse_wgrad_accumulation else product.to(dtype))
            db += [dy.float().sum(0).to(dtype)] * layer.use_bias
        update_scales("bwd")
        return torch.cat(dx).to(dtype), None, None, None, *dw, *db


def install(monkeypatch):
    state.delayed, state.layers = [], []
    module = SimpleNamespace(
        is_module_grouped_tensor_path_supported=lambda recipe, dtype: not isinstance(recipe, DelayedScaling)
    )
    layer = {"GroupedLinear": GroupedLinear, "Fp8Padding": Fp8Padding, "autocast": autocast}
    install_module(monkeypatch, "transformer_engine.pytorch", module=module, **layer)
    manager = SimpleNamespace(reset=state.delayed.clear)
    install_module(monkeypatch, "transformer_engine.pytorch.quantization", FP8GlobalStateManager=manager)
    recipes = (DelayedScaling, Float8CurrentScaling, Float8BlockScaling, MXFP8BlockScaling, NVFP4BlockScaling)
    classes = {each.__name__: each for each in (Format, MMParams, QParams, *recipes)}
    install_module(monkeypatch, "transformer_engine.common.recipe", **classes)
