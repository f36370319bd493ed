// pre = accumulator + bias, which is stored if it is KEPT. out = the activation of pre, in 16 bits or as CODES with a
// scale for each 128 columns. Both are rounded to 16 bits on the way, as they are between separate kernels.
#pragma once
#include "activation.cuh"

class Epilogue : ScalesAndBias<BIAS> {
  DEVICE static void round(float* v, int count) {
#pragma unroll
    for (int i = 0; i < count; i += 2) {
      const u32 pair = to_16_bits(v + i);
      v[i] = half_of(pair, false), v[i + 1] = half_of(pair, true);
    }
  }

  template <class StageChunk> DEVICE static void store(const WarpRows& to, int byte, int warp, const Tile& tile, StageChunk stage) {
    const u32 chunk = chunk_of(warp, 0);
    u32 words[4][4];
    __syncwarp();
    stage(chunk);
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < 4; pass++) load_words4(words[pass], piece_at(chunk, row_in_pass(pass), lane() % 8));
#pragma unroll
    for (int pass = 0; pass < 4; pass++)
      if (warp * 16 + row_in_pass(pass) < tile.rows) to.store(pass, byte, words[pass]);
  }

  DEVICE static void store_16_bits(const float* v, const WarpRows& to, int skipped, int warp, const Tile& tile) {
#pragma unroll
    for (int column = 0; column < TILE_COLUMNS; column += 64)
      if (column < tile.columns) store(to, (skipped + column) * 2, warp, tile, [&](u32 chunk) { stage_chunk(chunk, v + column / 2, 64, warp); });
  }

  DEVICE static float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }

  // Of the row that has v[0] and v[1], by the rule of quantizers/arithmetic.py.
  DEVICE static float multiplier_of(const float* v) {
    const float infinity = __uint_as_float(0x7F800000), ceiling = OUT == Type::BF16 ? 0x1.FEp127f : 65504;
    float amax = 0;
#pragma unroll
    for (int i = 0; i < 32; i++) amax = larger(amax, fabsf(v[i / 2 * 4 + i % 2]));
    amax = larger(amax, __shfl_xor_sync(~0u, amax, 1));
    amax = larger(amax, __shfl_xor_sync(~0u, amax, 2));
    float multiplier = __fdiv_rn(CODES == Type::E4M3 ? 448 : 57344, amax);
    if (multiplier == infinity) multiplier = ceiling;
    if (POW2) multiplier = __uint_as_float(__float_as_uint(multiplier) & 0x7F800000);
    return amax > 0 && amax < infinity ? multiplier : 1;
  }

  DEVICE static void store_codes(const float* v, int column, int warp, const Tile& tile, const Arguments& args) {
    const float multipliers[] = {multiplier_of(v), multiplier_of(v + 2)};
    store(WarpRows(args.out, args.n, 1, warp, tile), column, warp, tile, [&](u32 chunk) {
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const float low = v[i * 2] * multipliers[i % 2], high = v[i * 2 + 1] * multipliers[i % 2];
        unsigned short pair;
        if constexpr (CODES == Type::E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
        store_half_word(piece_at(chunk, lane() / 4, i / 4) + i % 2 * 8 * 128 + i / 2 % 2 * 8 + lane() % 4 * 2, pair);
      }
    });
    const int row = warp * 16 + lane() / 4 + lane() % 2 * 8;
    float* const scales = args.experts.by_block + (tile.column + column) / 128 * args.experts.by_block_stride + tile.row;
    if (lane() % 4 < 2 && row < tile.rows) scales[row] = __frcp_rn(lane() % 2 ? multipliers[1] : multipliers[0]);
  }

 public:
  using ScalesAndBias::ScalesAndBias;

  DEVICE void finish(Values& values, int warp, const Tile& tile, const TensorMap&, const Arguments& args) const {
    constexpr int COUNT = TILE_COLUMNS / 2;
    float* const v = values[0];
    apply(values);
#pragma unroll
    for (int half = 0; half < KEPT * HALVES; half++)
      store_16_bits(v + half * COUNT, WarpRows(args.experts.pre, HALVES * args.n, 2, warp, tile), half * args.n, warp, tile);
    round(v, HALVES * COUNT);
#pragma unroll
    for (int i = 0; i < COUNT; i++) v[i] = activated(v[i], v[i + GATED * COUNT]).value;
    if constexpr (CODES == Type::NONE) return store_16_bits(v, WarpRows(args.out, args.n, 2, warp, tile), 0, warp, tile);
    round(v, COUNT);
#pragma unroll
    for (int column = 0; column < TILE_COLUMNS; column += 128)
      if (column < tile.columns) store_codes(v + column / 2, column, warp, tile, args);
  }
};
