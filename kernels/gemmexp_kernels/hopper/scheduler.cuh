// Which tiles this CTA computes. Group sizes are read on the device, so the host never needs them.
//
// ROWS: the groups divide the m tokens, and each has its own weights of n rows. A tile's `first` is a step.
// SUM:  the groups divide the sum, and each has its own out[m, n]. `first` and `length` are the group's rows.
#pragma once
#include "pipeline.cuh"

// The 8-bit operands of a grouped sum come as one [m or n, STEP] block per step, each group's last padded with zeros.
// There `first` is a block.
constexpr bool BLOCKED = SCHEDULE == Schedule::SUM && !A_TRANSPOSED;

struct Place { u32 down, right; };

// Tiles go down bands of BAND rows, so that those in flight form a square and share their operands in L2.
DEVICE Place in_bands(u32 index, u32 down, u32 across) {
  constexpr u32 BAND = 8;
  const u32 band = index / (BAND * across) * BAND, within = index - band * across;
  const u32 height = min(BAND, down - band);
  return {band + within % height, within / height};
}

// Clusters take the tiles of all groups in turn. A cursor follows them through the groups.
class GroupScheduler {
  static constexpr u32 SPAN_A = TILE_M * CLUSTER_M, SPAN_B = TILE_N * CLUSTER_N;
  static constexpr u32 SPAN_DOWN = SWAPPED ? SPAN_B : SPAN_A, SPAN_ACROSS = SWAPPED ? SPAN_A : SPAN_B;
  u32 index = blockIdx.x / CLUSTER;  // counted from the current group's first tile
  int group = -1, first = 0, size = 0;

  DEVICE u32 tiles_down(const Arguments& args) const {
    if (SCHEDULE == Schedule::ROWS) return (size + SPAN_DOWN - 1) / SPAN_DOWN;
    return group < 0 || (ACCUMULATE && size == 0) ? 0 : (args.m + SPAN_DOWN - 1) / SPAN_DOWN;
  }

  // Sizes are clamped to the rows that exist, so that wrong splits cannot reach outside the tensors.
  DEVICE void enter_next_group(const Arguments& args) {
    first += BLOCKED ? (size + STEP - 1) / STEP : size;
    const int left = SCHEDULE == Schedule::ROWS ? args.m - first : args.k - first * (BLOCKED ? STEP : 1);
    size = args.splits ? min(max(__ldg(args.splits + group), 0), left) : left;
  }

 public:
  DEVICE Tile next(const Arguments& args) {
    const u32 across = (args.n + SPAN_ACROSS - 1) / SPAN_ACROSS;
    while (index >= tiles_down(args) * across) {
      index -= tiles_down(args) * across;
      if (++group >= args.groups) return {-1};
      enter_next_group(args);
    }
    u32 down = 0, right = index;
    if (tiles_down(args) > 1) {
      const Place place = in_bands(index, tiles_down(args), across);
      down = place.down, right = place.right;
    }
    index += gridDim.x / CLUSTER;
    const u32 rank = blockIdx.x % CLUSTER;
    const int row = (SWAPPED ? right : down) * SPAN_A + rank % CLUSTER_M * TILE_M;
    const int column = (SWAPPED ? down : right) * SPAN_B + rank / CLUSTER_M % CLUSTER_N * TILE_N;
    if (SCHEDULE == Schedule::SUM) return {(size + STEP - 1) / STEP, group, row, args.m - row, column, args.n - column, first, size};
    const u32 all = (args.k + STEP - 1) / STEP;
    const int from = rank % SPLIT * all / SPLIT, steps = (rank % SPLIT + 1) * all / SPLIT - from;
    const bool alone = tiles_down(args) == 1;
    if (SWAPPED) return {steps, group, row, args.n - row, first + column, size - column, from, 0, alone};
    return {steps, group, first + row, size - row, column, args.n - column, from, 0, alone};
  }
};
