// Which tiles this CTA computes. Group sizes are read on the device, so the host never needs them.
//
// GROUP_ROWS: the groups divide a's rows and out's, and each has its own b.
// GROUP_SUM:  the groups divide the sum, and each has its own out[m, n].
#pragma once
#include "pipeline.cuh"

// Scaled operands of a grouped sum come as one [m or n, STEP] block per step, each group's last padded with zeros.
constexpr bool BLOCKED = SCHEDULE == Schedule::GROUP_SUM && SCALING != Scaling::NONE;

// Clusters take the tiles of all groups in turn. A cursor follows them through the groups.
class Scheduler {
  static constexpr u32 SPAN_M = TILE_M * CLUSTER_M, SPAN_N = TILE_N * CLUSTER_N;
  u32 index = blockIdx.x / CLUSTER;  // counted from the current group's first tile
  int group = -1, first = 0, size = 0;

  DEVICE u32 tiles_down(const Arguments& args) const {
    if (SCHEDULE == Schedule::GROUP_ROWS) return (size + SPAN_M - 1) / SPAN_M;
    return group < 0 || (ACCUMULATE && size == 0) ? 0 : (args.m + SPAN_M - 1) / SPAN_M;
  }

  // Sizes are clamped to the rows that exist, so that wrong splits cannot reach outside the tensors.
  DEVICE void enter_next_group(const Arguments& args) {
    first += BLOCKED ? (size + STEP - 1) / STEP : size;
    const int left = SCHEDULE == Schedule::GROUP_ROWS ? args.m - first : args.k - first * (BLOCKED ? STEP : 1);
    size = min(max(__ldg(args.splits + group), 0), left);
  }

 public:
  DEVICE Tile next(const Arguments& args) {
    const u32 across = (args.n + SPAN_N - 1) / SPAN_N;
    while (index >= tiles_down(args) * across) {
      index -= tiles_down(args) * across;
      if (++group == args.groups) return {-1};
      enter_next_group(args);
    }
    // Tiles go down bands of BAND rows, so that those in flight form a square and share their operands in L2.
    const u32 band = index / (BAND * across) * BAND, within = index - band * across;
    const u32 height = min(BAND, tiles_down(args) - band), rank = blockIdx.x % CLUSTER;
    const int row = (band + within % height) * SPAN_M + rank % CLUSTER_M * TILE_M;
    const int column = within / height * SPAN_N + rank / CLUSTER_M * TILE_N;
    index += gridDim.x / CLUSTER;
    if (SCHEDULE == Schedule::GROUP_ROWS) return {(args.k + STEP - 1) / STEP, group, first + row, size - row, column, 0, args.k};
    return {(size + STEP - 1) / STEP, group, row, args.m - row, column, first, size};
  }
};
