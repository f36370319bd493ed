// One warp schedules, and fills the pipeline by TMA. Those of copiers.cuh add what TMA cannot load.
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
  if constexpr (GATHER_WARPS || QUANTIZER_WARPS) {
    return fill_stages(stage, tile.k_blocks, [&](int k_block) {
      barrier_arrive_expecting(stage.landed(), WEIGHT_BYTES);
      if (GATHER_WARPS || k_block >= started) load_weights<ONCE>(stage, maps, args, tile, k_block);
    });
  }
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

// Hands a tile to the copying warps.
DEVICE void meet() {
  if constexpr (COPYING_WARPS) named_barrier<32 + 32 * COPYING_WARPS>(PRODUCERS);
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
  let_next_kernel_start();
  // The other CTA still arrives on this one's barriers: outlive those arrivals.
  if constexpr (MULTICAST > 1)
    for (int i = 1; i < STAGES; i++, stage.advance()) stage.wait_empty();
}
