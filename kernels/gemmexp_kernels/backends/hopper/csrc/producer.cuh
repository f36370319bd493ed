// The producers fill the pipeline: one warp schedules and loads the operands by TMA, and another copies their scales.
// A tile with no k-blocks, and the end of the work, each take one stage that carries no data.
#pragma once
#include "prologue.cuh"

template <class Load> DEVICE void fill_stages(Stage& stage, int k_blocks, Load load) {
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; k_block++, stage.advance()) {
    stage.wait_empty();
    if (elected()) load(k_block);
  }
}

// With small tiles the pace of this warp is the kernel's, so the common cases get loops with little to decide.
// The weights of the first `started` k-blocks are on their way already.
template <bool ONCE> DEVICE void fill_m_grouped(Stage& stage, const Maps& maps, const Arguments& args, const Tile& tile, int started) {
  const TokenBoxes tokens(maps, tile, args.splits);
  const auto load_weights_of = [&](int k_block) {
    barrier_arrive_expecting(stage.landed(), weight_bytes(tile, args) + tokens.bytes());
    if (k_block >= started) load_weights<ONCE>(stage, maps, args, tile, k_block);
  };
  if (tokens.in_one_box()) fill_stages(stage, tile.k_blocks, [&](int k_block) { load_weights_of(k_block), tokens.load<true>(stage, tile, k_block); });
  else fill_stages(stage, tile.k_blocks, [&](int k_block) { load_weights_of(k_block), tokens.load<false>(stage, tile, k_block); });
}

DEVICE auto make_scheduler(const Arguments& args) {
  if constexpr (SCHEDULE == Schedule::SDD) return OutputBlockScheduler(args);
  else if constexpr (SPARSE) return OperandBlockScheduler(args);
  else return GroupScheduler();
}

// Hands a tile from the operands' warp to the scales'.
DEVICE void meet() {
  if constexpr (SCALED) named_barrier<64>(PRODUCERS);
}

// A template, so that only a sparse scheduler is asked to locate its k-blocks.
template <class Scheduler = decltype(make_scheduler({}))>
DEVICE void produce_operands(const Maps& maps, const Arguments& args) {
  Stage stage;
  TileQueue tiles;
  Scheduler scheduler = make_scheduler(args);
  while (true) {
    const Tile tile = scheduler.next(args);
    if (tiles.count == 0) await_barriers();
    tiles.push(tile);
    __syncwarp();
    meet();
    if (tile.k_blocks <= 0) {
      stage.wait_empty();
      if (elected()) barrier_arrive(stage.landed());
      stage.advance();
      if (tile.k_blocks < 0) break;
    }
    if constexpr (SCHEDULE == Schedule::M_GROUPED) {
      const int started = tiles.count == 1 ? prefetched_k_blocks(args) : 0;
      if (EVICTS_FIRST && tile.alone) fill_m_grouped<EVICTS_FIRST>(stage, maps, args, tile, started);
      else fill_m_grouped<false>(stage, maps, args, tile, started);
    } else if constexpr (SCHEDULE == Schedule::K_GROUPED) {
      fill_stages(stage, tile.k_blocks, [&](int k_block) { load_k_grouped(stage, maps, tile, k_block); });
    } else {
#pragma unroll 1
      for (int k_block = 0; k_block < tile.k_blocks; k_block++, stage.advance()) {
        const SparseBoxes located = scheduler.locate(tile, k_block, args);
        stage.wait_empty();
        if (elected()) load_sparse(stage, maps, located);
      }
    }
  }
  // The other CTA still arrives on this one's barriers: outlive those arrivals.
  if constexpr (MULTICAST > 1)
    for (int i = 1; i < STAGES; i++, stage.advance()) stage.wait_empty();
}

// One lane's part in copying an operand's scales for a tile of ROWS rows.
// Scales of rows that do not exist stay stale: they only reach outputs that are never stored.
template <Scaling SCALING, int ROWS> struct ScaleCopier {
  const float* from;
  int left;

  DEVICE ScaleCopier(const Scales& scales, const Tile& tile, int row, int rows) {
    from = scales.first + (i64)tile.first * scales.k_stride + tile.group * scales.group_stride;
    if constexpr (SCALING == Scaling::ROW) from += row + lane(), left = min(rows, ROWS) - lane();
    else from += (i64)(row / 128 + lane()) * scales.row_stride, left = rows > 0 ? row % 128 + min(rows, ROWS) - lane() * 128 : 0;
  }

  DEVICE void copy(u32 to, int slot, const Scales& scales) {
    to += (SCALING == Scaling::ROW ? slot : lane()) * 4;
    pin(to);  // or each copy's offset gets one of this warp's few registers
#pragma unroll
    for (int i = 0; i < (SCALING == Scaling::ROW ? ROWS : 1); i += 32)
      if (i < left) copy_float(to + i * 4, from + i);
    from += scales.k_stride;
  }
};

// Unlike TMA, 4-byte copies can start at any row, and can put side by side the scales that one consumer thread
// needs: rows r and r + 8 of a, and rows c, c + 1, c + 8 and c + 9 of b.
DEVICE void produce_scales(const Arguments& args) {
  const int a_slot = lane() & 16 | lane() % 8 * 2 | lane() / 8 % 2;
  const int b_slot = lane() & 17 | (lane() & 6) * 2 | (lane() & 8) / 4;
  Stage stage;
  TileQueue tiles;
  const auto finish_stage = [&] {
    barrier_arrive_after_copies(stage.landed());
    stage.advance();
  };

  while (true) {
    meet();
    const Tile tile = tiles.pop();
    if (tile.k_blocks <= 0) stage.wait_empty(), finish_stage();
    if (tile.k_blocks < 0) break;
    ScaleCopier<A_SCALING, TILE_M> a(args.a_scales, tile, tile.row, tile.rows);
    ScaleCopier<B_SCALING, TILE_N> b(args.b_scales, tile, tile.column, tile.columns);
#pragma unroll 1
    for (int left = tile.k_blocks; left > 0; left--) {
      stage.wait_empty();
      a.copy(stage.a_scales(), a_slot, args.a_scales);
      b.copy(stage.b_scales(), b_slot, args.b_scales);
      finish_stage();
    }
  }
  wait_for_copies();
}
