// The persistent tile schedulers for when one of the three matrices is block-sparse. The topology is read on the device.
//
// SDD:      out is sparse. A tile is one or two stored blocks of one block row, and its `group` is the first's number.
// DSD, DDS: a, or b, is sparse. A tile's K is the stored blocks of one of its block rows.
//
// The two CTAs of a cluster have the same block row, and whatever the topology share that operand's loads. Or they are
// PAIRED: they have neighbouring block rows, and share the dense operand's loads wherever their blocks' columns agree.
// The whole warp calls these functions: each lane reads one entry of the indices, and shuffles pass them round.
#pragma once
#include "scheduler.cuh"

static_assert(!SPARSE || (TILE_K == 64 && !SWAPPED && SPLIT_K == 1 && !SCALED));
constexpr bool PAIRED = SPARSE && (SCHEDULE == Schedule::DDS ? CLUSTER_N : CLUSTER_M) == 2;
static_assert(!SPARSE || (SCHEDULE == Schedule::DDS ? TILE_N : TILE_M) == BLOCK);
static_assert(!PAIRED || SCHEDULE != Schedule::SDD);

// An operand's rows from `row` on, and K from `at` on, in matrix `outer` of its tensor map.
struct Box { int row, at, outer; };

struct SparseBoxes {
  Box a, b;
  int second_row;  // in SDD, b's second block of rows need not follow its first
  bool apart;      // the CTAs of a pair need different parts of the dense operand
};

// A cluster takes RUN consecutive stored blocks at a time, and makes a tile for each block row that they lie in.
class OutputBlockScheduler {
  static constexpr int HELD = TILE_N / BLOCK, RUN = HELD * CLUSTER;
  struct Entry { int block, row, column; };
  u32 index = blockIdx.x / CLUSTER, waiting = 0;  // a bit for each lane whose block has no tile yet
  Entry entry, ahead;
  int second_row;

  // The runs are swizzled as if all block rows were equally long, as a mixture of experts' are. Any order is correct.
  DEVICE u32 runs_across(const Arguments& args) const { return (args.topology.mean_row_blocks + RUN - 1) / RUN; }
  DEVICE u32 runs(const Arguments& args) const { return args.m / BLOCK * runs_across(args); }

  DEVICE void read_ahead(const Arguments& args) {
    ahead.row = -1;
    if (index >= runs(args)) return;
    const Place place = swizzled(index, args.m / BLOCK, runs_across(args));
    ahead.block = (place.down * runs_across(args) + place.right) * RUN + lane();
    if (lane() < RUN && ahead.block < args.topology.blocks)
      ahead.row = __ldg(args.topology.row_indices + ahead.block), ahead.column = __ldg(args.topology.column_indices + ahead.block);
  }

 public:
  DEVICE explicit OutputBlockScheduler(const Arguments& args) : ahead{} { read_ahead(args); }

  DEVICE Tile next(const Arguments& args) {
    while (waiting == 0) {
      if (index >= runs(args)) return {-1};
      entry = ahead;
      index += gridDim.x / CLUSTER;
      read_ahead(args);
      waiting = __ballot_sync(~0u, entry.row >= 0);  // spare blocks have the row -1
    }
    const int lead = __ffs(waiting) - 1, row = __shfl_sync(~0u, entry.row, lead);
    const u32 in_row = __ballot_sync(~0u, entry.row == row);
    waiting &= ~in_row;
    // Where this CTA's blocks run out it multiplies the last one again, and does not store that.
    const int first = lead + blockIdx.x % CLUSTER * HELD, end = lead + __popc(in_row);
    const int column = __shfl_sync(~0u, entry.column, min(first, end - 1)) * BLOCK;
    second_row = __shfl_sync(~0u, entry.column, min(first + 1, end - 1)) * BLOCK;
    return {(args.k + TILE_K - 1) / TILE_K, uniform(entry.block) + first, row * BLOCK, BLOCK, column, (end - first) * BLOCK};
  }

  DEVICE SparseBoxes locate(const Tile& tile, int k_block, const Arguments&) const {
    return {{tile.row, k_block * TILE_K, 0}, {tile.column, k_block * TILE_K, 0}, second_row};
  }
};

// The tiles are block rows of the sparse operand (down) by spans of the dense one (across).
class OperandBlockScheduler {
  static constexpr bool OF_A = SCHEDULE == Schedule::DSD, TRANSPOSED = OF_A ? A_TRANSPOSED : B_TRANSPOSED;
  static constexpr int DENSE_ROWS = OF_A ? TILE_N : TILE_M, K_BLOCKS_PER_BLOCK = BLOCK / 64;
  static constexpr int CTAS_DOWN = PAIRED ? 2 : 1, CTAS_ACROSS = CLUSTER / CTAS_DOWN;
  struct Entries { int begin, end; };
  u32 index = blockIdx.x / CLUSTER;
  Place ahead = {};
  // The first lanes hold where the block rows ahead begin and end. Had all lanes the same values, ptxas would move them
  // to uniform registers at once, and so wait for the loads.
  int bound = 0;
  Entries mine = {}, partners = {};
  int block = 0, column = 0;  // this lane's entry, of the 32 that are being multiplied
  u32 apart = 0;              // a bit for each of those

  DEVICE u32 block_rows(const Arguments& args) const { return (OF_A ? args.m : args.n) / BLOCK; }
  DEVICE u32 down(const Arguments& args) const { return (block_rows(args) + CTAS_DOWN - 1) / CTAS_DOWN; }
  DEVICE u32 across(const Arguments& args) const { return ((OF_A ? args.n : args.m) - 1) / (DENSE_ROWS * CTAS_ACROSS) + 1; }

  DEVICE void read_ahead(const Arguments& args) {
    if (index >= down(args) * across(args)) return;
    ahead = swizzled(index, down(args), across(args));
    bound = __ldg(args.topology.offsets + min(ahead.down * CTAS_DOWN + lane() % 4, block_rows(args)));
  }

  DEVICE Entries entries_of(int rank) const { return {__shfl_sync(~0u, bound, rank), __shfl_sync(~0u, bound, rank + 1)}; }

  // The shorter row of a pair goes on with blocks outside both operands, which TMA reads as zeros.
  DEVICE int column_of(const Entries& row, int number, const Arguments& args) const {
    return row.begin + number < row.end ? __ldg(args.topology.column_indices + row.begin + number) : args.k / BLOCK;
  }

 public:
  DEVICE explicit OperandBlockScheduler(const Arguments& args) { read_ahead(args); }

  DEVICE Tile next(const Arguments& args) {
    if (index >= down(args) * across(args)) return {-1};
    const int rank = blockIdx.x % CTAS_DOWN, sparse = (ahead.down * CTAS_DOWN + rank) * BLOCK;
    const int dense = (ahead.right * CTAS_ACROSS + blockIdx.x % CTAS_ACROSS) * DENSE_ROWS;
    const int row = OF_A ? sparse : dense, column = OF_A ? dense : sparse;
    mine = entries_of(rank);
    partners = PAIRED ? entries_of(1 - rank) : mine;
    index += gridDim.x / CLUSTER;
    read_ahead(args);
    const int blocks = max(mine.end - mine.begin, partners.end - partners.begin);
    return {blocks * K_BLOCKS_PER_BLOCK, 0, row, args.m - row, column, args.n - column};
  }

  DEVICE SparseBoxes locate(const Tile& tile, int k_block, const Arguments& args) {
    const int done = k_block / K_BLOCKS_PER_BLOCK, within = k_block % K_BLOCKS_PER_BLOCK * TILE_K;
    if (k_block % (32 * K_BLOCKS_PER_BLOCK) == 0) {
      const int entry = mine.begin + done + lane();
      column = column_of(mine, done + lane(), args);
      block = entry >= mine.end ? args.topology.blocks : TRANSPOSED ? __ldg(args.topology.block_numbers + entry) : entry;
      if constexpr (PAIRED) apart = __ballot_sync(~0u, column != column_of(partners, done + lane(), args));
    }
    const Box sparse = {0, within, __shfl_sync(~0u, block, done % 32)};
    const Box dense = {OF_A ? tile.column : tile.row, __shfl_sync(~0u, column, done % 32) * BLOCK + within, 0};
    return {OF_A ? sparse : dense, OF_A ? dense : sparse, 0, bool(apart >> done % 32 & 1)};
  }
};
