"""The Hopper GEMMs that gather in their loads, and have the activation or its gradient in their epilogue.

Their twin is a plain grouped GEMM between the kernels of portable.py, or of reference.py.
"""

import dataclasses
import math

import torch
from torch import Tensor

from gemmexp_kernels import backends
from gemmexp_kernels.backends import Backend, hopper
from gemmexp_kernels.backends.interface import ExpertOperands, Operands
from gemmexp_kernels.formats import BLOCK, Format
from gemmexp_kernels.matmul import describe, layer, plan
from gemmexp_kernels.moe.activation import Activation
from gemmexp_kernels.moe.routing import Routing
from gemmexp_kernels.packed import Packed
from gemmexp_kernels.quantized import FLOAT_NAMES, Quantized, allocate
from gemmexp_kernels.quantizers.api import quantize, quantize_into
from gemmexp_kernels.spec import Activate, ActivationGradient, Epilogue

LEAST_ROWS = {16: 2048, 8: 4096}
"""Sorted rows, by the codes' bits; one of several ranks must also expect the lesser number to be its own. With fewer,
small tiles read the weights faster."""
WIDE_FP8 = 3072
"""Every tile across gathers its tokens anew, which slows an FP8 GEMM by up to a tenth. From so many rows of weights
on, gathering once beforehand costs less."""


def applies(
    backend: Backend, format: Format, w: Quantized, width: int, routing: Routing, activation: Activation, ranks: int = 1
) -> bool:
    """Whether rows in `format` times `w`, for an activation of `width` columns, have such a GEMM, and gain by it."""
    if backends.choose(backend, w.device, format) != "hopper" or hopper.why_no_nvrtc():
        return False
    plain = format.scheme in ("wide", "block") and w.format.scheme == format.scheme and not isinstance(w, Packed)
    aligned = width * format.bits % (8 * BLOCK) == 0 and w.shape[2] % 16 == 0 and w.codes.data_ptr() % 16 == 0
    dense = w.codes.is_contiguous() or (format.bits == 16 and w.codes.mT.is_contiguous())
    gains = plain and len(routing.tokens) >= max(LEAST_ROWS[format.bits], LEAST_ROWS[16] * ranks)
    countable = len(routing.rows) * w.shape[2] < 2**35  # The gather counts pieces of 16 bytes in 32 bits.
    return gains and aligned and dense and countable and not activation.interleaved


def up(
    x: Tensor,
    format: Format,
    w: Quantized,
    bias: Tensor | None,
    routing: Routing,
    activation: Activation,
    pre: Tensor | None,
    dtype: torch.dtype,
) -> Quantized:
    """The activation of x's sorted rows times w, in `format`. Fills `pre`, whose 16-bit type is `dtype`."""
    shape, is_fp8 = (len(routing.tokens), w.shape[1] // activation.halves), format.bits < 16
    out = layer.unfilled(format, *shape, device=x.device)
    options = None if bias is None else FLOAT_NAMES[bias.dtype], format.element if is_fp8 else None
    epilogue = Activate(*_constants(activation), *options, format.scale == "pow2", pre is not None)
    bias, scales = None if bias is None else bias.contiguous(), None if out.scales is None else out.scales.T
    if _gathers_beforehand(w, shape[0]):
        from gemmexp_kernels.moe.portable import gather

        rows, tokens = layer.unfilled(format, shape[0], x.shape[1], device=x.device), None
        gather(x, routing, rows if is_fp8 else rows.codes)
    else:
        rows, tokens = _tokens(x, format), routing.tokens
    _launch(ExpertOperands(rows, w, out.codes, routing.counts, bias, tokens, pre, scales), epilogue, dtype)
    return out


def activation_gradient(
    dy: Quantized,
    w_t: Quantized,
    pre: Tensor,
    weights: Tensor,
    routing: Routing,
    activation: Activation,
    dpre: Tensor,
    weighted: Tensor | None,
) -> Tensor:
    """As the twin in reference.py, of da = dy w_t^T."""
    dots = weights.new_zeros(-(-w_t.shape[1] // BLOCK), *weights.shape, dtype=torch.float32)
    operands = ExpertOperands(dy, w_t, dpre, routing.counts, None, None, pre, dots, routing.choices, weights, weighted)
    _launch(operands, ActivationGradient(*_constants(activation), FLOAT_NAMES[weights.dtype]), pre.dtype)
    return dots.sum(0)


def _gathers_beforehand(w: Quantized, rows: int) -> bool:
    """In 16 bits the gather in the loads is the faster, unless several tiles read an expert that overflows L2."""
    experts, n, k = w.shape
    if w.format.bits < 16:
        return n >= WIDE_FP8
    return rows >= BLOCK * experts and 2 * n * k > (backends.l2_bytes(w.device) or math.inf)


def _tokens(x: Tensor, format: Format) -> Quantized:
    """Each is quantized once. Its scales lie side by side, so that gathering the first brings the rest into L1."""
    if format.bits == 16:
        return quantize(x.clone() if x.data_ptr() % 16 else x, format)
    tokens = allocate(x.shape, format, x.device)
    assert tokens.scales is not None
    tokens = dataclasses.replace(tokens, scales=tokens.scales.new_empty(tokens.scales.shape))
    quantize_into(x, tokens, None, "hopper")
    return tokens


def _constants(activation: Activation) -> tuple[bool, float, float, bool, float, float]:
    limit, offset = activation.limit, float(activation.offset)
    return activation.halves == 2, *activation.sigmoid, limit is not None, float(limit or 0), offset


def _launch(operands: ExpertOperands, epilogue: Epilogue, dtype: torch.dtype) -> None:
    a, w, out, splits, *_ = operands
    key = plan.operand_key(a), plan.operand_key(w), len(out), operands.tokens is None, epilogue, dtype
    if (found := plan.cached(key)) is None:
        product = torch.empty(len(out), w.shape[1], dtype=dtype, device="meta")
        spec, problem = describe.m_grouped(Operands(a, w, product, splits), False)
        spec = dataclasses.replace(spec, epilogue=epilogue, gathers=operands.tokens is not None)
        found = plan.make(key, (spec, problem), operands, "hopper", None, 0)
    found.launch(operands)
