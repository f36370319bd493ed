// out = accumulator * per-token scale * per-channel scale + bias
#pragma once
#include "epilogue_vectors.cuh"
#include "store.cuh"

constexpr bool SKIPS_EMPTY_GROUPS = false;

struct Epilogue : ScalesAndBias<BIAS> {
  using ScalesAndBias::ScalesAndBias;

  DEVICE void finish(Values& values, int warp, const Tile& tile, const TensorMap& out, const Arguments& args) const {
    apply(values);
    store_tile<Write::STORE>(values, warp, tile, out, args);
  }
};
