// Which tiles this CTA computes. Group sizes are read on the device, so the host never needs them.
//
// ROWS: the groups divide the m tokens, and each has its own weights of n rows. A tile's `first` is a step.
// SUM:  the groups divide the sum, and each has its own out[m, n]. `first` and `length` are the group's rows.
#pragma once
#include "pipeline.cuh"

// The 8-bit operands of a grouped sum come as one [m or n, STEP] block per step, each group's last padded with zeros.
// There `first` is a block.
constexpr bool BLOCKED = SCHEDULE == Schedule::SUM && !A_TRANSPOSED;

constexpr u32 SPAN_A = TILE_M * CLUSTER_M, SPAN_B = TILE_N * CLUSTER_N;

// Of a cluster's tile, within its group.
struct Place { u32 down, right; };

// This CTA's first row of a, and of b.
DEVICE int first_of_a(Place place) { return (SWAPPED ? place.right : place.down) * SPAN_A + blockIdx.x % CLUSTER_M * TILE_M; }
DEVICE int first_of_b(Place place) { return (SWAPPED ? place.down : place.right) * SPAN_B + blockIdx.x / CLUSTER_M % CLUSTER_N * TILE_N; }

DEVICE int first_step(const Arguments& args, u32 share) { return share * ((args.k + STEP - 1) / STEP) / SPLIT; }

// Tiles go down bands of BAND rows, so that those in flight form a square and share their operands in L2.
DEVICE Place in_bands(u32 index, u32 down, u32 across) {
  const u32 band = index / (BAND * across) * BAND, within = index - band * across;
  const u32 height = min((u32)BAND, down - band);
  return {band + within % height, within / height};
}

// Clusters take the tiles of all groups in turn. A cursor follows them through the groups.
class GroupScheduler {
  static constexpr u32 SPAN_DOWN = SWAPPED ? SPAN_B : SPAN_A, SPAN_ACROSS = SWAPPED ? SPAN_A : SPAN_B;
  static constexpr int FEW_GROUPS = 8;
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

  // Passes over the groups before the one that has this cluster's next tile, 32 at a time. Where most of hundreds of
  // groups are empty, entering each would take longer than the product.
  DEVICE void skip_groups(const Arguments& args, u32 across) {
    if (group == 0 && lane() * 32 < args.groups) prefetch(args.splits + lane() * 32);
    for (int skipped = 32; skipped == 32; group += skipped) {
      const bool exists = group + lane() < args.groups - 1;  // the last group is always entered
      const u32 left = args.m - first - size, rows = exists ? min((u32)max(__ldg(args.splits + group + lane()), 0), left) : 0;
      const u32 tiles = (rows + SPAN_DOWN - 1) / SPAN_DOWN * across;
      u32 end = tiles;
#pragma unroll
      for (int i = 1; i < 32; i *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, end, i);
        if (lane() >= i) end += earlier;
      }
      const bool passed = exists && end <= index;
      skipped = __popc(__ballot_sync(~0u, passed));
      index -= __reduce_add_sync(~0u, passed ? tiles : 0);
      first += min(__reduce_add_sync(~0u, passed ? rows : 0), left);
    }
  }

 public:
  DEVICE Tile next(const Arguments& args) {
    const u32 across = (args.n + SPAN_ACROSS - 1) / SPAN_ACROSS;
    while (index >= tiles_down(args) * across) {
      index -= tiles_down(args) * across;
      if (++group >= args.groups) return {-1};
      if (SCHEDULE == Schedule::ROWS && args.groups - group > FEW_GROUPS) skip_groups(args, across);
      enter_next_group(args);
    }
    const bool alone = tiles_down(args) == 1;
    const Place place = alone ? Place{0, index} : in_bands(index, tiles_down(args), across);
    index += gridDim.x / CLUSTER;
    const int row = first_of_a(place), column = first_of_b(place);
    if (SCHEDULE == Schedule::SUM) return {(size + STEP - 1) / STEP, group, row, args.m - row, column, args.n - column, first, size};
    const int from = first_step(args, blockIdx.x % SPLIT), steps = first_step(args, blockIdx.x % SPLIT + 1) - from;
    if (SWAPPED) return {steps, group, row, args.n - row, first + column, size - column, from, 0, alone};
    return {steps, group, first + row, size - row, column, args.n - column, from, 0, alone};
  }
};
