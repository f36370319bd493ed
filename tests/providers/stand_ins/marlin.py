"""vLLM 0.26's weight-only GEMMs. A repacked weight is the matrix of its unsigned codes."""

import sys
from types import SimpleNamespace

import torch

from tests.providers.stand_ins.humming import E2M1
from tests.providers.stand_ins.operands import E4M3, dense, fields, finish, install_module

BITS = {"uint4": 4, "uint4b8": 4, "uint8": 8, "uint8b128": 8, "float4_e2m1f": 4, "float8_e4m3fn": 8}
OF_GROUPS = [i + 8 * j for i in range(8) for j in range(8)]
OF_OUTPUTS = [2 * i + j for i in range(4) for j in (0, 1, 8, 9, 16, 17, 24, 25)]


def restored(values, order):
    """Undoes values[:, order] on each run of len(order)."""
    return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(values.shape)


def integers(codes, kind):
    return codes.float() - {"uint4b8": 8, "uint8b128": 128}.get(kind, 0)


def spread(of_groups, k):
    return of_groups.T.repeat_interleave(k // len(of_groups), 1)


def gptq_marlin_repack(b_q_weight, perm, size_k, size_n, num_bits):
    assert size_n % 64 == size_k % 128 == len(perm) == 0
    return fields(dense(b_q_weight, torch.int32, size_k * num_bits // 32, size_n).T, num_bits)


def marlin_gemm(a, c, codes, bias, scales, a_scales, whole, zeros, g_idx, perm, locks, kind, m, n, k, use_fp32_reduce):
    assert c is a_scales is g_idx is perm is None and use_fp32_reduce and not locks.any() and scales.is_contiguous()
    assert (zeros is not None) == (kind == "uint4") and kind != "uint8"
    exponent_bias = 127 if a.dtype == torch.bfloat16 else 15
    if kind == "float4_e2m1f":
        values, stored = torch.cat((E2M1, -E2M1))[codes], restored(scales.view(torch.uint8), [0, 2, 1, 3])
        if whole is None:
            scales = dense(stored.view(scales.dtype), torch.float8_e8m0fnu, k // 32, n).float()
        else:
            dense(scales, E4M3, k // 16, n)
            factor = dense(whole, torch.float32, 1).double() * 2.0 ** (1 - exponent_bias)
            scales = ((stored.short() << 7).view(torch.float16) * factor).float()
    elif kind == "float8_e4m3fn":
        values = codes.to(torch.uint8).view(E4M3).float()
        scales = dense(scales, a.dtype, 1, n).float() * 2.0 ** (7 - exponent_bias)
    else:
        values, scales = integers(codes, kind), dense(scales, a.dtype, len(scales), n).float()
    if zeros is not None:
        nibbles = fields(dense(zeros, torch.int32, len(scales), n // 8), 4)
        values -= spread(restored(restored(nibbles, [0, 2, 4, 6, 1, 3, 5, 7]), OF_GROUPS), k)
    values *= spread(restored(scales, OF_OUTPUTS if len(scales) == 1 else OF_GROUPS), k)
    y = dense(a, a.dtype, m, k).float() @ values.T
    return finish(y, None if bias is None else restored(bias, OF_OUTPUTS), a.dtype)


def machete_prepack_B(b_q_weight, a_type, b_type, group_scales_type):
    assert a_type == group_scales_type and b_q_weight.shape[1] % 128 == 0
    return fields(dense(b_q_weight.T, torch.int32, *b_q_weight.T.shape), BITS[b_type])


def machete_mm(a, b_q, b_type, b_group_scales, b_group_zeros, b_group_size):
    (n, k), has_zeros = b_q.shape, b_type in ("uint4", "uint8")
    assert b_group_size in (-1, 64, 128) and has_zeros == (b_group_zeros is not None)
    shape = 1 if b_group_size == -1 else k // b_group_size, n
    values = integers(b_q, b_type) * spread(dense(b_group_scales, a.dtype, *shape), k)
    if has_zeros:
        values += spread(dense(b_group_zeros, a.dtype, *shape), k)
    return finish(a.float() @ values.T, None, a.dtype)


def cutlass_encode_and_reorder_int4b(b):
    return (fields(dense(b.T, torch.int32, *b.T.shape), 4) ^ 8) - 8


def cutlass_w4a8_mm(a, b_q, b_group_scales, b_group_size, b_channel_scales, a_token_scales):
    n, k = b_q.shape
    assert b_group_size == 128 and n % 128 == 0
    values = (b_q * spread(dense(b_group_scales, E4M3, k // 128, n).float(), k)).to(E4M3).float()
    y = dense(a, E4M3, len(a), k).float() @ values.T * dense(b_channel_scales, torch.float32, n, 1).T
    return finish(y * dense(a_token_scales, torch.float32, len(a), 1), None, torch.bfloat16)


def install(monkeypatch):
    ops = gptq_marlin_repack, marlin_gemm, machete_prepack_B, machete_mm, cutlass_encode_and_reorder_int4b
    vars(sys.modules["vllm._custom_ops"]).update(
        {op.__name__: op for op in (*ops, cutlass_w4a8_mm)}, cutlass_pack_scale_fp8=lambda scales: scales
    )
    install_module(monkeypatch, "vllm.scalar_type", scalar_types=SimpleNamespace(**{name: name for name in BITS}))
