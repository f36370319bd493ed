// out = accumulator * per-token scale * per-channel scale + bias
#pragma once
#include "epilogue_vectors.cuh"
#include "store.cuh"

constexpr bool SKIPS_EMPTY_GROUPS = false;

class Epilogue {
  RowScales scales;
  EpilogueVector<SWAPPED> bias = {};

  DEVICE static float bias_from(u32 bits) {
    if constexpr (BIAS != Type::FP16) return __uint_as_float(BIAS == Type::BF16 ? bits << 16 : bits);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
  }

 public:
  DEVICE Epilogue(int warp, const TileQueue& tiles, const Arguments& args) {
    if constexpr (ROW_SCALED || BIAS != Type::NONE) {
      const Tile tile = tiles.front();
      scales.load(warp, tile, args);
      if constexpr (BIAS != Type::NONE)
        bias.load(warp, tile, [&](int row) { return load_global<BIAS == Type::FP32 ? 4 : 2>(args.bias, (i64)tile.group * args.n + row); });
    }
  }

  DEVICE void finish(Values& values, int warp, const Tile& tile, const TensorMap& out, const Arguments& args) const {
    scales.apply(values);
    if constexpr (BIAS != Type::NONE) bias.apply(values, [](float value, u32 bits) { return value + bias_from(bits); });
    store_tile<Write::STORE>(values, warp, tile, out, args);
  }
};
