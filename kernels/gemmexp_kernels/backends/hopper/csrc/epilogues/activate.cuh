// pre = accumulator + bias, which is stored if it is KEPT. out = the activation of pre, in 16 bits or as CODES with a
// scale for each 128 columns. Both are rounded to 16 bits on the way, as they are between separate kernels.
#pragma once
#include "activation.cuh"

class Epilogue : ScalesAndBias<BIAS> {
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

  DEVICE static void store_codes(const float* v, int column, int warp, const Tile& tile, const Arguments& args) {
    u32 pairs[2][16];
#pragma unroll
    for (int i = 0; i < 32; i++) pairs[i % 2][i / 2] = to_16_bits(v + i * 2);
    const u32 amaxes = amax_of_blocks<OUT>(pairs);
    const float own = multiplier_for<OUT, CODES, POW2>(amaxes, lane() % 2);
    const float multipliers[] = {__shfl_sync(~0u, own, 0, 2), __shfl_sync(~0u, own, 1, 2)};
    store(WarpRows(args.out, args.n, 1, warp, tile), column, warp, tile, [&](u32 chunk) {
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const u32 at = piece_at(chunk, lane() / 4, i / 4) + i % 2 * 8 * 128 + i / 2 % 2 * 8 + lane() % 4 * 2;
        store_half_word(at, to_codes<OUT, CODES>(pairs[i % 2][i / 2], multipliers[i % 2]));
      }
    });
    const int row = warp * 16 + lane() / 4 + lane() % 2 * 8;
    float* const scales = args.experts.by_block + (tile.column + column) / 128 * args.experts.by_block_stride + tile.row;
    if (lane() % 4 < 2 && row < tile.rows) scales[row] = __frcp_rn(own);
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
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const u32 gates = to_16_bits(v + i), ups = to_16_bits(v + i + GATED * COUNT);
#pragma unroll
      for (int j = 0; j < 2; j++) v[i + j] = activated(half_of<OUT>(gates, j), half_of<OUT>(ups, j)).value;
    }
    if constexpr (CODES == Type::NONE) return store_16_bits(v, WarpRows(args.out, args.n, 2, warp, tile), 0, warp, tile);
#pragma unroll
    for (int column = 0; column < TILE_COLUMNS; column += 128)
      if (column < tile.columns) store_codes(v + column / 2, column, warp, tile, args);
  }
};
