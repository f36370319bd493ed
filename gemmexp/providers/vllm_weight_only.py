"""vLLM's GEMMs for narrow weights: Marlin and Machete for 16-bit activations, and CUTLASS for int4 times FP8."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gemmexp.providers.dense_peer import PeerGemm, biased
from gemmexp.providers.packing import offset_binary_words, packed_words
from gemmexp.providers.requirements import why_not_multiples
from gemmexp.spec.case import Case
from gemmexp_kernels import Format, Quantized, backends, quantize

_TYPES = {"int4": "uint4b8", "int8": "uint8b128", "e2m1": "float4_e2m1f", "e4m3": "float8_e4m3fn"}
_EXPONENT_BIASES = {torch.bfloat16: 127, torch.float16: 15}
_K_MULTIPLE = 128
_NOT_BUILT = ("no kernel image", "invalid device function")


def why_not_weight_only(case: Case) -> str | None:
    fitting = [kernel for kernel in _KERNELS.values() if kernel.takes(case)]
    if not fitting:
        return f"vLLM has no weight-only kernel for {case.recipe.x.name} by {case.recipe.w.name} into {case.out_dtype}"
    n = min(kernel.n_multiple for kernel in fitting)
    return why_not_multiples(case, "vLLM's GEMM for these weights", n, _K_MULTIPLE)


def weight_only_gemms(
    case: Case, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> dict[str, PeerGemm]:
    ops = importlib.import_module("vllm._custom_ops")
    kernels = {name: kernel for name, kernel in _KERNELS.items() if kernel.takes(case) and kernel.fits(case)}
    ways = {name: kernel.gemm(ops, w, bias, out_dtype) for name, kernel in kernels.items()}
    x = quantize(torch.zeros(case.m, case.k, dtype=out_dtype, device=w.device), case.recipe.x)
    return {name: way for name, way in ways.items() if _is_built(way, x)} or ways


def _is_built(gemm: PeerGemm, x: Quantized) -> bool:
    """A build of vLLM may lack a kernel for this GPU. Marlin leaves that error for the next launch to find."""
    try:
        gemm.multiply(x).zero_()
    except RuntimeError as error:
        if not any(words in str(error) for words in _NOT_BUILT):
            raise
        return False
    return True


def _marlin(ops: Any, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    (n, k), bits, weight_type = w.shape, w.format.bits, _weight_type(w.format)
    no_reordering = torch.empty(0, dtype=torch.int32, device=w.device)
    packed = ops.gptq_marlin_repack(offset_binary_words(w).T.contiguous(), no_reordering, k, n, bits)
    scales, whole = _marlin_scales(w, out_dtype)
    zeros = None if w.zeros is None else packed_words(_transposed(_transposed(w.zeros.T, 8, 8), 4, 2), bits)
    operands = packed, None if bias is None else _in_output_order(bias), scales, None, whole, zeros, None, None
    locks = torch.zeros(backends.sm_count(w.device) or 1, dtype=torch.int32, device=w.device)
    return PeerGemm(
        lambda x: ops.marlin_gemm(
            x.codes, None, *operands, locks, weight_type, len(x.codes), n, k, use_fp32_reduce=True
        )
    )


def _marlin_scales(w: Quantized, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Those of the groups, [groups, n], and that of the whole tensor.

    Marlin dequantizes a float by moving its bits, and leaves the difference of the exponents' biases to a scale.
    """
    assert w.scales is not None
    scales = _in_output_order(w.scales.T) if w.scales.shape[1] == 1 else _transposed(w.scales.T, 8, 8)
    if w.format.scheme == "mxfp4":
        return _transposed(scales, 2, 2).view(torch.float8_e8m0fnu), None
    if w.tensor_scale is not None:
        # An unsigned byte: the five exponent bits and first three mantissa bits of 2^7 times the scale, in fp16.
        halves = (_transposed(scales, 2, 2).half() * 2**7).view(torch.int16)
        unsigned = torch.where(halves < 0x4000, 0, halves >> 7).to(torch.uint8)
        return unsigned.view(torch.float8_e4m3fn), w.tensor_scale.view(1) * 2.0 ** (_EXPONENT_BIASES[dtype] - 1 - 7)
    return scales.to(dtype) * (2.0 ** (_EXPONENT_BIASES[dtype] - 7) if w.format.element == "e4m3" else 1), None


def _transposed(values: torch.Tensor, *tile: int) -> torch.Tensor:
    """Each run of values is taken as a tile of this shape, whose first two dimensions change places."""
    return values.reshape(-1, *tile).transpose(1, 2).reshape(values.shape).contiguous()


def _in_output_order(values: torch.Tensor) -> torch.Tensor:
    """For what Marlin applies to the accumulators."""
    return _transposed(values, 4, 4, 2)


def _machete(ops: Any, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    assert w.scales is not None
    weight_type, scales = _weight_type(w.format), w.scales.T.to(out_dtype).contiguous()
    packed = ops.machete_prepack_B(offset_binary_words(w).T, out_dtype, weight_type, out_dtype)
    # It adds the zero point after it scales.
    zeros = None if w.zeros is None else (-scales * (w.zeros.T.float() + 2 ** (w.format.bits - 1))).to(out_dtype)
    options = {
        "b_group_scales": scales,
        "b_group_zeros": None if zeros is None else zeros.contiguous(),
        "b_group_size": _group(w.format) or -1,
    }
    return PeerGemm(lambda x: biased(ops.machete_mm(x.codes, packed, weight_type, **options), bias))


def _w4a8(ops: Any, w: Quantized, bias: torch.Tensor | None, out_dtype: torch.dtype) -> PeerGemm:
    """It rounds each group's scale to e4m3, and then each code times that. A scale for each row keeps both in range."""
    assert w.scales is not None
    of_rows = w.scales.float().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny) / (448 / 8)
    scales = ops.cutlass_pack_scale_fp8((w.scales / of_rows).T.contiguous().to(torch.float8_e4m3fn))
    packed = ops.cutlass_encode_and_reorder_int4b(w.codes.contiguous().view(torch.int32).T)
    return PeerGemm(
        lambda x: biased(ops.cutlass_w4a8_mm(x.codes, packed, scales, 128, of_rows, x.scales), bias),
        own_quantizer=True,
    )


def _weight_type(format: Format) -> Any:
    name = f"uint{format.bits}" if format.zero_point else _TYPES[format.element]
    return getattr(importlib.import_module("vllm.scalar_type").scalar_types, name)


def _group(format: Any) -> int | None:
    """None if a scale holds for a whole row."""
    return format.block[1] if isinstance(format.block, tuple) else None


def _has_16_bit_scales(case: Case) -> bool:
    w = case.recipe.w
    return case.recipe.x.bits == 16 and (w.scheme == "integer" or (w.scheme == "group" and w.scale == case.out_dtype))


def _marlin_takes(case: Case) -> bool:
    x, w = case.recipe.x, case.recipe.w
    if w.element in ("int4", "int8"):
        return _has_16_bit_scales(case) and not (w.zero_point and w.bits == 8)
    if w.scheme == "mxfp4":
        return x.element == "bf16"
    return x.bits == 16 and (w.element, w.block) in (("e2m1", (1, 16)), ("e4m3", "row"))


def _w4a8_takes(case: Case) -> bool:
    x, w = case.recipe.x, case.recipe.w
    is_int4 = (w.element, _group(w), w.zero_point) == ("int4", 128, False)
    return is_int4 and (x.element, x.block, case.out_dtype) == ("e4m3", "row", "bf16")


@dataclass(frozen=True)
class _Kernel:
    gemm: Callable[[Any, Quantized, torch.Tensor | None, torch.dtype], PeerGemm]
    takes: Callable[[Case], bool]
    n_multiple: int

    def fits(self, case: Case) -> bool:
        return case.n % self.n_multiple == case.k % _K_MULTIPLE == 0


_KERNELS = {
    "marlin": _Kernel(_marlin, _marlin_takes, 64),
    "machete": _Kernel(_machete, lambda case: _has_16_bit_scales(case) and _group(case.recipe.w) != 32, 128),
    "cutlass_w4a8": _Kernel(_w4a8, _w4a8_takes, 128),
}
