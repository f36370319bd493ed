// out += accumulator * a's row scale * b's row scale
#pragma once
#include "epilogue_vectors.cuh"
#include "store.cuh"

constexpr bool SKIPS_EMPTY_GROUPS = true;

class Epilogue {
  RowScales scales;

 public:
  DEVICE Epilogue(int warp, const TileQueue& tiles, const Arguments& args) {
    if constexpr (ROW_SCALED) scales.load(warp, tiles.front(), args);
  }

  DEVICE void finish(Values& values, int warp, const Tile& tile, const TensorMap& out, const Arguments& args) const {
    scales.apply(values);
    store_tile<Write::ADD>(values, warp, tile, out, args);
  }
};
