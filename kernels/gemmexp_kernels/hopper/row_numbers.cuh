// The factors and the bias of a tile: numbers that belong to a row of a, or to a row of b.
#pragma once
#include "sums.cuh"

using Values = float[PARTS][TILE_N / 2];

// A thread needs a quarter of b's numbers, too many to hold. The warp loads each once and passes them round.
template <bool OF_A> class RowNumbers {
  static constexpr int HELD = OF_A ? PARTS * 2 : (TILE_N + 31) / 32;
  u32 held[HELD];

 public:
  template <class Load> DEVICE void load(int warp, const Tile& tile, Load load_row) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int row = OF_A ? warp_row(warp, i / 2) + lane() / 4 + i % 2 * 8 : i * 32 + lane();
      if (row < (OF_A ? tile.rows : tile.columns)) held[i] = load_row((OF_A ? tile.row : tile.column) + row);
    }
  }

  template <class Combine> DEVICE void apply(Values& values, Combine combine) const {
#pragma unroll
    for (int i = 0; i < (OF_A ? PARTS * 2 : TILE_N / 4); i++) {
      const u32 bits = OF_A ? held[i % HELD] : __shfl_sync(~0u, held[i / 8], i % 8 / 2 * 8 + lane() % 4 * 2 + i % 2);
#pragma unroll
      for (int j = 0; j < (OF_A ? TILE_N / 4 : PARTS * 2); j++) {
        const int down = OF_A ? i : j, across = OF_A ? j : i;
        float& value = values[down / 2][across / 2 * 4 + down % 2 * 2 + across % 2];
        value = combine(value, bits);
      }
    }
  }
};

// Made before the tile's sum, so that the epilogue does not wait for memory.
class FactorsAndBias {
  RowNumbers<!SWAPPED> of_tokens = {};
  RowNumbers<SWAPPED> of_weights = {}, bias = {};

  DEVICE static float bias_from(u32 bits) {
    if constexpr (BIAS != Type::FP16) return __uint_as_float(BIAS == Type::BF16 ? bits << 16 : bits);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
  }

 public:
  DEVICE FactorsAndBias(int warp, const TileQueue& tiles, const Arguments& args) {
    if constexpr (FACTORS || BIAS != Type::NONE) {
      const Tile tile = tiles.front();
      const auto from = [&](const Scales& scales) {
        return [&](int row) { return load_global<4>(scales.first, tile.group * scales.group_stride + (i64)row * scales.row_stride); };
      };
      if constexpr (FACTORS) {
        of_tokens.load(warp, tile, from(SWAPPED ? args.b_scales : args.a_scales));
        of_weights.load(warp, tile, from(SWAPPED ? args.a_scales : args.b_scales));
      }
      if constexpr (BIAS != Type::NONE)
        bias.load(warp, tile, [&](int row) { return load_global<BIAS == Type::FP32 ? 4 : 2>(args.bias, (i64)tile.group * args.n + row); });
    }
  }

  // out = (sum * the token's factor) * the weight row's factor + bias
  DEVICE void apply(Values& values) const {
    const auto scale = [](float value, u32 bits) { return __fmul_rn(value, __uint_as_float(bits)); };
    if constexpr (FACTORS) of_tokens.apply(values, scale), of_weights.apply(values, scale);
    if constexpr (BIAS != Type::NONE) bias.apply(values, [](float value, u32 bits) { return value + bias_from(bits); });
  }
};
