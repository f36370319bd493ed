"""A dense GEMM of activations that are not quantized yet. On Hopper, a few tokens in block FP8 take a single launch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend, hopper
from gemmexp_kernels.backends.interface import QuantizingOperands
from gemmexp_kernels.formats import BLOCK, NAMED, Format
from gemmexp_kernels.matmul import layer, plan, select
from gemmexp_kernels.matmul.api import gemm
from gemmexp_kernels.matmul.checks import check_gemm
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized
from gemmexp_kernels.quantizers.api import quantize
from gemmexp_kernels.spec import GemmSpec, Linear, Problem, Source
from gemmexp_kernels.traced import flat, whole

BATCHES = (4, 8, 16)
"""Each has a kernel. Every CTA quantizes all the tokens for itself, which with more would cost more than a launch."""
_SMALL_WEIGHTS = 32 << 20
"""In the largest batch, quantizing barely keeps up with reading the weights. Only with so few does it still gain."""


def quantize_and_multiply(
    x: Tensor,
    format: Format,
    w: Quantized,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`gemm(quantize(x, format), w)`, bit for bit."""
    if format.block == (1, BLOCK) and format.scheme == w.format.scheme == "block" and not isinstance(w, Packed):
        if torch.compiler.is_compiling():
            bias = None if bias is None else bias.detach()
            return _operator(x.detach(), format.name, flat(w), w.format.name, bias, out_dtype, fast, backend)
        fits = not fast and _fits_one_launch(x, format, w, bias, out_dtype, backend)
        if fits and (out := in_one_launch(x, format, w, bias, out_dtype)) is not None:
            return out
    tokens = quantize(x, format, backend=backend)
    return gemm(tokens, w, bias=bias, out_dtype=out_dtype, fast_accumulation=fast, backend=backend)


def in_one_launch(
    x: Tensor, format: Format, w: Quantized, bias: Tensor | None, out_dtype: torch.dtype, config: str | None = None
) -> Tensor | None:
    """None if no tile that can quantize is like `config`, by default that of the same GEMM on quantized tokens."""
    key = plan.tensor_key(x), format.name, plan.operand_key(w), plan.tensor_key(bias), out_dtype, config
    if found := plan.cached(key):
        found.launch(QuantizingOperands(x, w, out := found.allocate(), bias))
        return out
    plain = GemmSpec("dense", format, w.format, FLOAT_NAMES[out_dtype])
    problem, most = Problem(len(x), len(w.codes), x.shape[1]), next(each for each in BATCHES if each >= len(x))
    like = replace(select.select(plain, problem, x.device, "hopper", config).config.kernel.tiling, tile_n=BATCHES[-1])
    spec = replace(plain, source=Source(FLOAT_NAMES[x.dtype], most, format.scale == "pow2"))
    twin = next((each for each in hopper.candidates(spec) if each.kernel.tiling == like), None)
    if twin is None or hopper.why_not(spec, twin, problem, x.device):
        return None
    check_gemm(layer.unfilled(format, *x.shape, device=x.device), w, None, bias, None, out_dtype, False)
    spec = replace(spec, epilogue=Linear(None if bias is None else FLOAT_NAMES[bias.dtype]))
    operands = QuantizingOperands(x, w, x.new_empty(problem[:2], dtype=out_dtype), bias)
    plan.make(key, (spec, problem), operands, "hopper", twin.id, 0).launch(operands)
    return operands.out


def _fits_one_launch(
    x: Tensor, format: Format, w: Quantized, bias: Tensor | None, out_dtype: torch.dtype, backend: Backend
) -> bool:
    (m, k), codes = x.shape, w.codes
    most = BATCHES[-1 if codes.numel() <= _SMALL_WEIGHTS else -2]
    if not (0 < m <= most and x.itemsize == out_dtype.itemsize == 2 and x.numel() and codes.numel()):
        return False
    aligned = k % BLOCK == len(codes) % 8 == x.data_ptr() % 16 == codes.data_ptr() % 16 == 0
    contiguous = x.is_contiguous() and codes.is_contiguous() and (bias is None or bias.is_contiguous())
    on_hopper = backends.choose(backend, x.device, format) == "hopper" and not hopper.why_no_nvrtc()
    return aligned and contiguous and on_hopper


@torch.library.custom_op("gemmexp::quantize_and_multiply", mutates_args=())
def _operator(
    x: Tensor,
    format: str,
    w: list[Tensor],
    w_format: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
    backend: str,
) -> Tensor:
    """The number of tokens decides inside, so that one compiled graph serves any."""
    options: Any = out_dtype, fast, backend
    return quantize_and_multiply(x, NAMED[format], whole(w, NAMED[w_format]), bias, *options)


@_operator.register_fake
def _(x: Tensor, format: str, w: list[Tensor], *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], w[0].shape[0]), dtype=rest[2])
