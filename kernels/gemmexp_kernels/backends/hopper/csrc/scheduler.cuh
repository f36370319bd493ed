// The persistent tile scheduler for dense and grouped GEMMs. Group sizes are read on the device, so the host never needs them.
//
// M_GROUPED: the groups divide the m tokens, and each has its own weights of n rows. A tile's `first` is a k-block.
// K_GROUPED: the groups divide K, and each has its own out[m, n]. `first` and `length` are the group's rows.
#pragma once
#include "epilogue.cuh"

// The 8-bit operands of a K-grouped GEMM come as one [m or n, TILE_K] block per k-block, each group's last padded with zeros.
// There `first` is a block.
constexpr bool BLOCKED = SCHEDULE == Schedule::K_GROUPED && !A_TRANSPOSED;

constexpr u32 SPAN_A = TILE_M * CLUSTER_M, SPAN_B = TILE_COLUMNS * CLUSTER_N;

// Of a cluster's tile, within its group.
struct Place { u32 down, right; };

// This CTA's first row of a, and of b.
DEVICE int first_of_a(Place place) { return (SWAPPED ? place.right : place.down) * SPAN_A + blockIdx.x % CLUSTER_M * TILE_M; }

// TMA is slow over rows that do not exist, and in a single wave the tile that has them holds up the GEMM. So the last
// tile across moves back onto the weights, by steps that keep its place among the block scales. Where it overlaps its
// neighbour, both store the same bits.
DEVICE int first_of_b(Place place, const Arguments& args) {
  constexpr bool MOVES_BACK = SCHEDULE == Schedule::M_GROUPED && !SWAPPED && MAY_BE_DENSE && SPAN_B > COLUMN_STEP;
  const int first = (SWAPPED ? place.down : place.right) * SPAN_B + blockIdx.x / CLUSTER_M % CLUSTER_N * TILE_COLUMNS;
  return MOVES_BACK ? min(first, max((args.n + COLUMN_STEP - 1 & -COLUMN_STEP) - TILE_N, 0)) : first;
}

DEVICE int first_k_block(const Arguments& args, u32 share) { return share * ((args.k + TILE_K - 1) / TILE_K) / SPLIT_K; }

// Tiles go down swizzle groups of SWIZZLE_GROUP rows, so that those in flight form a square and share their operands in L2.
DEVICE Place swizzled(u32 index, u32 down, u32 across) {
  const u32 first = index / (SWIZZLE_GROUP * across) * SWIZZLE_GROUP, within = index - first * across;
  const u32 height = min((u32)SWIZZLE_GROUP, down - first);
  return {first + within % height, within / height};
}

// Clusters take the tiles of all groups in turn. A cursor follows them through the groups.
class GroupScheduler {
  static constexpr u32 SPAN_DOWN = SWAPPED ? SPAN_B : SPAN_A, SPAN_ACROSS = SWAPPED ? SPAN_A : SPAN_B;
  static constexpr int FEW_GROUPS = 8;
  u32 index = blockIdx.x / CLUSTER;  // counted from the current group's first tile
  int group = -1, first = 0, size = 0;

  DEVICE u32 tiles_down(const Arguments& args) const {
    if (SCHEDULE == Schedule::M_GROUPED) return (size + SPAN_DOWN - 1) / SPAN_DOWN;
    return group < 0 || (SKIPS_EMPTY_GROUPS && size == 0) ? 0 : (args.m + SPAN_DOWN - 1) / SPAN_DOWN;
  }

  // Sizes are clamped to the rows that exist, so that wrong splits cannot reach outside the tensors.
  DEVICE void enter_next_group(const Arguments& args) {
    first += BLOCKED ? (size + TILE_K - 1) / TILE_K : size;
    const int left = SCHEDULE == Schedule::M_GROUPED ? args.m - first : args.k - first * (BLOCKED ? TILE_K : 1);
    size = args.splits ? min(max(__ldg(args.splits + group), 0), left) : left;
  }

  // Passes over the groups before the one that has this cluster's next tile, 32 at a time. Where most of hundreds of
  // groups are empty, entering each would take longer than the GEMM.
  DEVICE void skip_groups(const Arguments& args, u32 across) {
    if (group == 0 && lane() * 32 < args.groups) prefetch_line(args.splits + lane() * 32);
    for (int skipped = 32; skipped == 32; group += skipped) {
      const bool exists = group + lane() < args.groups - 1;  // the last group is always entered
      const u32 left = args.m - first - size, rows = exists ? min((u32)max(__ldg(args.splits + group + lane()), 0), left) : 0;
      const u32 tiles = (rows + SPAN_DOWN - 1) / SPAN_DOWN * across;
      const u32 end = running_sum(tiles);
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
      if (SCHEDULE == Schedule::M_GROUPED && args.groups - group > FEW_GROUPS) skip_groups(args, across);
      enter_next_group(args);
    }
    const bool alone = tiles_down(args) == 1;
    const Place place = alone ? Place{0, index} : swizzled(index, tiles_down(args), across);
    index += gridDim.x / CLUSTER;
    const int row = first_of_a(place), column = first_of_b(place, args);
    if (SCHEDULE == Schedule::K_GROUPED) return {(size + TILE_K - 1) / TILE_K, group, row, args.m - row, column, args.n - column, first, size};
    const int from = first_k_block(args, blockIdx.x % SPLIT_K), k_blocks = first_k_block(args, blockIdx.x % SPLIT_K + 1) - from;
    if (SWAPPED) return {k_blocks, group, row, args.n - row, first + column, size - column, from, 0, alone};
    return {k_blocks, group, first + row, size - row, column, args.n - column, from, 0, alone};
  }
};
