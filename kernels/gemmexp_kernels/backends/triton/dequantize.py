"""For the Triton GEMM: loads a tile of narrow weights, in their plain layout, as 16-bit values."""

import triton
import triton.language as tl


@triton.jit
def load_dequantized(
    codes: tl.tensor,  # [TILE_N, 1] pointers to the rows
    stride: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    scales_strides: tl.tuple,
    zeros_strides: tl.tuple,
    group: tl.tensor,
    row: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    ELEMENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,  # of the blocks that share a scale
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """[TILE_N, TILE_K] in fp32, from column `first` on. Without `scales`, the epilogue has them."""
    PER_BYTE: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
    byte, real = (first // PER_BYTE + tl.arange(0, TILE_K // PER_BYTE)).to(tl.int64)[None, :], (row < n)[:, None]
    values = tl.load(codes + byte * stride, real & (byte < k // PER_BYTE), other=0.0)
    if ELEMENT == "int4":
        pairs = values.to(tl.int8, bitcast=True)
        values = tl.interleave(pairs << 4 >> 4, pairs >> 4).to(tl.float32)
    elif ELEMENT == "e2m1":
        nibbles = tl.interleave(values & 15, values >> 4).to(tl.uint16)
        # An E2M1 code's bits, moved into an fp16, give 2^-14 of its value.
        values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    else:
        values = values.to(tl.float32)
    if scales is not None:
        RUN: tl.constexpr = min(WIDTH, TILE_K)
        start = (first + tl.arange(0, TILE_K // RUN) * RUN)[None, :]
        down, across, real = row[:, None] // HEIGHT, (start // WIDTH).to(tl.int64), real & (start < k)
        scales += group * scales_strides[0] + down * scales_strides[1] + across * scales_strides[2]
        scale = tl.load(scales, real, other=0.0)
        if scale.dtype == tl.uint8:
            bits = tl.where(scale == 0, 0x00400000, tl.where(scale == 255, 0x7FC00000, scale.to(tl.int32) << 23))
            scale = bits.to(tl.float32, bitcast=True)
        runs = values.reshape(values.shape[0], TILE_K // RUN, RUN)
        if zeros is not None:
            zeros += group * zeros_strides[0] + down * zeros_strides[1] + across * zeros_strides[2]
            runs -= tl.load(zeros, real, other=0).to(tl.float32)[:, :, None]
        values = (runs * scale.to(tl.float32)[:, :, None]).reshape(values.shape[0], TILE_K)
    return values
