"""The dense products of vLLM, SGLang, FlashInfer, torchao and Blackwell's PyTorch."""

import sys

import pytest
import torch
import torch.nn.functional as F

from gemmexp_kernels import Format, quantize
from tests.providers.stand_ins.operands import E4M3, blocks, dense, fields, finish, install_module

REAL_SCALED_GROUPED_MM = torch._scaled_grouped_mm
REAL_SCALED_MM = F.scaled_mm
NEW_SGLANG, OLD_SGLANG = "sglang.kernels.ops.gemm.fp8_kernel", "sglang.srt.layers.quantization.fp8_kernel"


def cutlass_blocks(a, b, scale_a, scale_b, out_dtype):
    (m, k), n = a.shape, b.shape[1]
    x = blocks(dense(a, E4M3, m, k), dense(scale_a.T, torch.float32, k // 128, m).T, 1)
    w = blocks(dense(b.T, E4M3, n, k), dense(scale_b.T, torch.float32, -(-n // 128), k // 128), 128)
    return finish(x @ w.T, None, out_dtype)


def cutlass_rows(a, b, scale_a, scale_b, out_dtype, bias, dtype):
    (m, k), n = a.shape, b.shape[1]
    assert k % 16 == n % 8 == 0
    assert all(scales.dtype == torch.float32 and scales.is_contiguous() for scales in (scale_a, scale_b))
    y = dense(a, dtype, m, k).float() @ dense(b.T, dtype, n, k).float().T
    return finish(y * scale_a.view(-1, 1) * scale_b.view(-1), bias, out_dtype)


def cutlass_scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    assert a.dtype in (E4M3, torch.int8) and b.shape[0] % 16 == b.shape[1] % 16 == 0
    if scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1]):
        return cutlass_rows(a, b, scale_a, scale_b, out_dtype, bias, a.dtype)
    assert bias is None
    assert len(a) % 4 == 0 or sys.modules["vllm"].__version__ == "0.35.0"
    return cutlass_blocks(a, b, scale_a, scale_b, out_dtype)


def fp8_blockwise_scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype):
    assert len(mat_a) % 4 == mat_b.shape[1] % 128 == 0
    return cutlass_blocks(mat_a, mat_b, scales_a, scales_b, out_dtype)


def sgl_rows(dtype):
    def scaled_mm(mat_a, mat_b, scales_a, scales_b, out_dtype, bias=None):
        assert (scales_a.numel(), scales_b.numel()) == (len(mat_a), mat_b.shape[1])
        return cutlass_rows(mat_a, mat_b, scales_a, scales_b, out_dtype, bias, dtype)

    return scaled_mm


def w8a8_block_fp8_matmul_triton(A, B, As, Bs, block_size, output_dtype=torch.float16):
    assert block_size == [128, 128]
    x, w = dense(A, E4M3, *A.shape), dense(B, E4M3, len(B), A.shape[1])
    return finish(blocks(x, As, 1) @ blocks(w, Bs, 128).T, None, output_dtype)


def fp8_blockscale_gemm_sm90(input, weight, input_scale=None, weight_scale=None, *, backend="auto"):
    (m, k), n = input.shape, len(weight)
    assert n % 64 == k % 128 == 0 and (backend != "specialized" or (m <= 24 and input_scale is None))
    if input_scale is None:
        x = quantize(dense(input, torch.bfloat16, m, k), Format("e4m3", (1, 128))).dequantize()
    else:
        x = blocks(dense(input, E4M3, m, k), input_scale.as_strided((m, k // 128), (1, m + -m % 4)), 1)
    w = blocks(dense(weight, E4M3, n, k), dense(weight_scale, torch.float32, -(-n // 128), k // 128), 128)
    return finish(x @ w.T, None, torch.bfloat16)


def torchao_linear(bits):
    def values(codes, scales, bits):
        unsigned = fields(dense(codes, torch.int8, *codes.shape), bits)
        return (unsigned - (unsigned >> bits - 1 << bits)) * dense(scales, torch.float32, len(codes))[:, None]

    def linear(input, input_scale, weight, weight_scale, bias=None, out_dtype=None):
        assert len(weight) % 8 == weight.shape[1] % 16 == 0
        return finish(values(input, input_scale, bits) @ values(weight, weight_scale, 4).T, bias, out_dtype)

    return linear


def scaled_mm(a, b, scale_a, recipe_a, scale_b, recipe_b, swizzle_a=None, swizzle_b=None, bias=None, output_dtype=None):
    """PyTorch's own checks of a call, then the product. The scales are found by cuBLASLt's formula for offsets.

    From torch 2.14, those checks leave out the scales.
    """
    a_only, b_only = (torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (a, b))
    of_a, of_b = ([each.to("meta") for each in scales] for scales in (scale_a, scale_b))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._meta_registrations, "device_hint", lambda tensor: "cuda")
        rest = swizzle_a, swizzle_b, None if bias is None else bias.to("meta"), output_dtype
        REAL_SCALED_MM(a_only, b_only, of_a, recipe_a, of_b, recipe_b, *rest)

    def values(codes, scales):
        if codes.dtype == torch.float4_e2m1fn_x2:
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            codes, width = torch.cat([sizes, -sizes])[fields(codes.view(torch.uint8), 4)] * scales[1], 16
        else:
            codes, width = dense(codes, E4M3, *codes.shape).float(), 32
        row, column = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]) // width
        tile = row // 128 * -(-codes.shape[1] // (4 * width)) + column // 4
        assert scales[0].is_contiguous()
        return codes * scales[0].float().view(-1)[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4]

    return finish(values(a, scale_a) @ values(b.T, scale_b).T, bias, output_dtype)


def scaled_grouped_mm(a, b, scale_a, scale_b, offs, *, out_dtype, use_fast_accum):
    """PyTorch's own checks of a call, then the product."""
    tensors = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (a, b, scale_a, scale_b)]
    REAL_SCALED_GROUPED_MM(*tensors, offs.to("meta"), out_dtype=out_dtype)
    parts = [slice(*ends) for ends in zip([0, *offs.tolist()], offs.tolist(), strict=False)]
    if b.ndim == 3:
        products = (a[rows].float() @ b[g].float() * scale_a[rows, None] * scale_b[g] for g, rows in enumerate(parts))
        return torch.cat([*products]).to(out_dtype)
    assert all(part.stop > part.start and part.stop % 16 == 0 for part in parts)
    scales = scale_a.view(len(parts), -1, 1) * scale_b.view(len(parts), 1, -1)
    return (torch.stack([a[:, part].float() @ b[part].float() for part in parts]) * scales).to(out_dtype)


def install(monkeypatch):
    install_module(monkeypatch, "vllm._custom_ops", cutlass_scaled_mm=cutlass_scaled_mm)
    vars(sys.modules["sgl_kernel"]).update(
        fp8_blockwise_scaled_mm=fp8_blockwise_scaled_mm,
        fp8_scaled_mm=sgl_rows(E4M3),
        int8_scaled_mm=sgl_rows(torch.int8),
    )
    install_module(monkeypatch, NEW_SGLANG, w8a8_block_fp8_matmul_triton=w8a8_block_fp8_matmul_triton)
    install_module(monkeypatch, "flashinfer.gemm", fp8_blockscale_gemm_sm90=fp8_blockscale_gemm_sm90)
    linears = {f"rowwise_scaled_linear_cutlass_s{bits}s4": torchao_linear(bits) for bits in (8, 4)}
    install_module(monkeypatch, "torchao.ops", **linears)
    monkeypatch.setattr(F, "scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
