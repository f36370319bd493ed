// The consumer warpgroups multiply what the ring holds, each its own rows of the tile.
#pragma once
#include "epilogue.cuh"
#include "promoted_sums.cuh"

// Adds up the CTAs' shares of a split sum, in a fixed order. False if another CTA finishes this warp's rows.
// The launch gives each such cluster a single tile, so the inbox is used once.
DEVICE bool gather_split_sum(Accumulator (&total)[PARTS], int warp) {
  const int rank = blockIdx.x % SPLIT, owner = owner_of(warp);
  const u32 inbox = inbox_of(warp) + lane() * 16;
  const u32 delivered = Shared::at(Shared::DELIVERED);
  Sum* const sums = &total[0][0];
  cluster_wait();
  if (rank != owner) {
    const u32 to = in_cta(inbox + (rank - (rank > owner)) * SHARE_BYTES, owner), barrier = in_cta(delivered, owner);
#pragma unroll
    for (int i = 0; i < PARTS * TILE_N / 2; i += 4) send_words4(to + i * 128, sums + i, barrier);
    return false;
  }
  barrier_wait(delivered, 0);
#pragma unroll(TILE_N <= 32 ? SPLIT : 1)
  for (int sender = 0; sender < SPLIT - 1; sender++) {
#pragma unroll
    for (int i = 0; i < PARTS * TILE_N / 2; i += 4) {
      Sum share[4];
      load_words4(share, inbox + sender * SHARE_BYTES + i * 128);
#pragma unroll
      for (int j = 0; j < 4; j++) sums[i + j] += share[j];
    }
  }
  return true;
}

// A template, so that the loops for other operand types are not compiled.
template <class D = Accumulator> DEVICE void consume(int warp, const TensorMap& out, const Arguments& args) {
  Ring ring;
  TileQueue tiles;
  // With the wait at the head of this loop, ptxas takes the warp to diverge and gives up the uniform registers.
  ring.wait_full();
  for (int steps; (steps = tiles.field(0)) >= 0; ring.wait_full()) {
    const FactorsAndBias numbers(warp, tiles, args);
    D total[PARTS] = {};
    if (steps == 0) ring.release(), ring.advance();
    else if constexpr (PROMOTE) sum_promoted(total, ring, warp, steps, B_SCALING == Scaling::BLOCK ? tiles.field(4) : 0);
    else if constexpr (WIDENERS) sum_nibbles<CodesByNibble>(total, ring, warp, steps);
    else if constexpr (NIBBLES) sum_nibbles<CodesInOrder>(total, ring, warp, steps);
    else sum_in_place(total, ring, warp, steps);
    if constexpr (SPLIT > 1) {
      if (gather_split_sum(total, warp)) finish_tile(total, numbers, warp, tiles.pop(), out, args);
      break;
    }
    finish_tile(total, numbers, warp, tiles.pop(), out, args);
  }
  tma_store_wait<0>();
}
