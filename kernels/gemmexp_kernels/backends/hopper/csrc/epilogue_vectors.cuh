// For epilogues: vectors with one value for each row of a, or of b, such as per-token and per-channel scales and the bias.
#pragma once
#include "mainloop.cuh"

template <Type TYPE> DEVICE u32 load_element(const void* array, i64 index) { return load_global<TYPE == Type::FP32 ? 4 : 2>(array, index); }

// A thread needs a quarter of b's values, too many to hold. The warp loads each once and passes them round.
template <bool OF_A> class EpilogueVector {
  static constexpr int HELD = OF_A ? PARTS * 2 : (TILE_N + 31) / 32;
  u32 held[HELD];

 public:
  template <class Load> DEVICE void load(int warp, const Tile& tile, const Arguments& args, Load load_row) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int row = OF_A ? warp_row(warp, i / 2) + lane() / 4 + i % 2 * 8 : i * 32 % TILE_COLUMNS + lane();
      if (row < (OF_A ? tile.rows : tile.columns)) held[i] = load_row((OF_A ? tile.row : tile.column + i * 32 / TILE_COLUMNS * args.n) + row);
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

// The scales that hold for all of K, if the operands have any. Against packed weights, only one of them may.
class RowScales {
  EpilogueVector<!SWAPPED> per_token = {};
  EpilogueVector<SWAPPED> per_channel = {};

 public:
  DEVICE void load(int warp, const Tile& tile, const Arguments& args) {
    const auto from = [&](const Scales& scales) {
      return [&](int row) {
        if (PACKED && !scales.first) return __float_as_uint(1);
        return load_global<4>(scales.first, tile.group * scales.group_stride + (i64)row * scales.row_stride);
      };
    };
    if constexpr (ROW_SCALED) {
      per_token.load(warp, tile, args, from(SWAPPED ? args.b_scales : args.a_scales));
      per_channel.load(warp, tile, args, from(SWAPPED ? args.a_scales : args.b_scales));
    }
  }

  DEVICE void apply(Values& values) const {
    const auto scale = [](float value, u32 bits) { return __fmul_rn(value, __uint_as_float(bits)); };
    if constexpr (ROW_SCALED) per_token.apply(values, scale), per_channel.apply(values, scale);
  }
};

// Those scales, and then a bias of this type.
template <Type TYPE> class ScalesAndBias {
  RowScales scales;
  EpilogueVector<SWAPPED> bias = {};

 public:
  DEVICE ScalesAndBias(int warp, const TileQueue& tiles, const Arguments& args) {
    if constexpr (ROW_SCALED || TYPE != Type::NONE) {
      const Tile tile = tiles.front();
      scales.load(warp, tile, args);
      if constexpr (TYPE != Type::NONE)
        bias.load(warp, tile, args, [&](int row) { return load_element<TYPE>(args.bias, (i64)tile.group * HALVES * args.n + row); });
    }
  }

  DEVICE void apply(Values& values) const {
    scales.apply(values);
    if constexpr (TYPE != Type::NONE) bias.apply(values, [](float value, u32 bits) { return value + to_float<TYPE>(bits); });
  }
};
