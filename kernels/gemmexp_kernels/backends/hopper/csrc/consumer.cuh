// The consumer warpgroups multiply what the pipeline holds, each its own rows of the tile, and hand them to the epilogue.
//
// An epilogue is a file in epilogues/, which compiler.py supplies as epilogue.cuh. It defines `Epilogue`, whose
// constructor runs before a tile's mainloop, so that its loads are hidden, and whose `finish` gets the accumulators in
// fp32. It also says whether a K-grouped GEMM SKIPS_EMPTY_GROUPS, or finishes their tiles with zeros.
#pragma once
#include "epilogue.cuh"
#include "folded_codes.cuh"
#include "mainloop_promoted.cuh"
#include "packed_codes.cuh"
#include "scheduler.cuh"

// Adds up the CTAs' partial results of a split-K tile, in a fixed order. False if another CTA finishes this warp's rows.
// The launch gives each such cluster a single tile, so the reduction buffer is used once.
DEVICE bool reduce_split_k(Accumulator (&acc)[PARTS], int warp) {
  const int rank = blockIdx.x % SPLIT_K, owner = owner_of(warp);
  const u32 buffer = reduction_buffer(warp) + lane() * 16;
  const u32 delivered = Shared::at(Shared::DELIVERED);
  Acc* const flat = &acc[0][0];
  cluster_wait();
  if (rank != owner) {
    const u32 to = in_cta(buffer + (rank - (rank > owner)) * PARTIAL_BYTES, owner), barrier = in_cta(delivered, owner);
#pragma unroll
    for (int i = 0; i < PARTS * TILE_N / 2; i += 4) send_words4(to + i * 128, flat + i, barrier);
    return false;
  }
  barrier_wait(delivered, 0);
#pragma unroll(TILE_N <= 96 ? SPLIT_K : 1)
  for (int sender = 0; sender < SPLIT_K - 1; sender++) {
#pragma unroll
    for (int i = 0; i < PARTS * TILE_N / 2; i += 4) {
      Acc partial[4];
      load_words4(partial, buffer + sender * PARTIAL_BYTES + i * 128);
#pragma unroll
      for (int j = 0; j < 4; j++) flat[i + j] += partial[j];
    }
  }
  return true;
}

DEVICE void finish_tile(const Accumulator (&acc)[PARTS], const Epilogue& epilogue, int warp, const Tile& tile,
                        const TensorMap& out, const Arguments& args) {
  Values values;
#pragma unroll
  for (int i = 0; i < PARTS * TILE_N / 2; i++) {
    const Acc value = acc[i / (TILE_N / 2)][i % (TILE_N / 2)];
    values[i / (TILE_N / 2)][i % (TILE_N / 2)] = INT4_A ? (int)value >> (CONVERTER_WARPS ? 8 : 4) : PACKED ? value * ACCUMULATOR_SCALE : value;
  }
  epilogue.finish(values, warp, tile, out, args);
}

// The last tiles of a dense GEMM may have no rows for a warpgroup, whose wgmmas would only take time and power.
// Among groups, tiles that share their weights would drift apart and read them twice. Split-K tiles, and promoted ones of
// middle width, gain little, and the test itself costs them up to 3% where K is short.
DEVICE bool is_idle(int warp, const TileQueue& tiles, const Arguments& args) {
  constexpr bool GAINS = SPLIT_K == 1 && (!PROMOTE || TILE_N <= 80 || TILE_N == 256);
  constexpr bool CAN_BE = SCHEDULE == Schedule::M_GROUPED && !SWAPPED && CONSUMER_WARPS > 4 && MAY_BE_DENSE && GAINS;
  return CAN_BE && !args.splits && args.m % SPAN_A && tiles.field(3) <= part_row(warp, 0);
}

DEVICE void pass_stages(Stage& stage, int k_blocks) {
#pragma unroll 1
  for (; k_blocks > 0; k_blocks--, stage.advance()) stage.wait_full(), stage.release();
}

// A template, so that the loops for other operand types are not compiled.
template <class D = Accumulator> DEVICE void consume(int warp, const TensorMap& out, const Arguments& args) {
  Stage stage;
  TileQueue tiles;
  if (warp >= 4) pass_turn(warp);
  // With the wait at the head of this loop, ptxas takes the warp to diverge and gives up the uniform registers.
  stage.wait_full();
  for (int k_blocks; (k_blocks = tiles.field(0)) >= 0; stage.wait_full()) {
    const Epilogue epilogue(warp, tiles, args);
    D acc[PARTS] = {};
    if (k_blocks == 0) stage.release(), stage.advance();
    else if (is_idle(warp, tiles, args)) pass_stages(stage, k_blocks);
    else if constexpr (FOLDED) mainloop_from_registers<FoldedCodes>(acc, stage, warp, k_blocks);
    else if constexpr (PACKED) mainloop_packed(acc, stage, warp, k_blocks, tiles);
    else if constexpr (PROMOTE) mainloop_promoted(acc, stage, warp, k_blocks, B_SCALING == Scaling::BLOCK ? tiles.field(4) : 0);
    else if constexpr (CONVERTER_WARPS) mainloop_from_registers<CodesByNibble>(acc, stage, warp, k_blocks);
    else if constexpr (INT4_A) mainloop_from_registers<CodesInOrder>(acc, stage, warp, k_blocks);
    else mainloop(acc, stage, warp, k_blocks);
    if constexpr (SPLIT_K > 1) {
      if (reduce_split_k(acc, warp)) finish_tile(acc, epilogue, warp, tiles.pop(), out, args);
      break;
    }
    finish_tile(acc, epilogue, warp, tiles.pop(), out, args);
  }
  if constexpr (TMA_STORES) tma_store_wait<0>();
}
