// The mainloops that promote: each k-block's partial result is scaled into an fp32 accumulator on the CUDA cores.
// While one warpgroup does that, the other has the tensor cores.
#pragma once
#include "mainloop.cuh"

// One thread's scales for one k-block.
class BlockScales {
  // A tile of b that does not divide 128 can lie in two blocks, which then meet at a multiple of RUN columns.
  static constexpr bool STRADDLES = B_SCALING == Scaling::BLOCK && 128 % TILE_N != 0;
  static constexpr int RUN = TILE_N % 128 ? TILE_N & -TILE_N : 128;
  float a[2], b[B_SCALING == Scaling::ROW ? TILE_N / 4 : 2];
  int in_first_block;

  DEVICE bool in_second_block(int column) const { return STRADDLES && column >= RUN && column / RUN * RUN >= in_first_block; }

 public:
  DEVICE explicit BlockScales(int column) : in_first_block(128 - column % 128) {}

  // Shared-memory bandwidth is short, so b's scales are read once for all parts.
  DEVICE void load(const Stage& stage, int warp, int part) {
    if constexpr (A_SCALING == Scaling::ROW) load_floats2(a, stage.a_scales() + (warp_row(warp, part) + lane() / 4 * 2) * 4);
    else if constexpr (A_SCALING == Scaling::BLOCK) a[0] = a[1] = load_float(stage.a_scales() + part * 4);
    if (part > 0) return;
    if constexpr (B_SCALING == Scaling::ROW) {
#pragma unroll
      for (int i = 0; i < TILE_N / 16; i++) load_words4(b + i * 4, stage.b_scales() + i * 64 + lane() % 4 * 16);
    } else if constexpr (B_SCALING == Scaling::BLOCK) {
      load_floats2(b, stage.b_scales());
    }
  }

  // The scales are multiplied with each other first, since that need not wait for the wgmmas.
  DEVICE void add(float (&acc)[TILE_N / 2], const float (&partial)[TILE_N / 2]) const {
#pragma unroll
    for (int i = 0; i < TILE_N / 2; i++) {
      const float by_a = a[i / 2 % 2];
      if constexpr (!SCALED) acc[i] += partial[i];
      else if constexpr (B_SCALING == Scaling::BLOCK) acc[i] += (in_second_block(i * 2) ? by_a * b[1] : by_a * b[0]) * partial[i];
      else acc[i] += by_a * b[i / 4 * 2 + i % 2] * partial[i];
    }
  }
};

template <class D> DEVICE void start_partial(D& partial, const Stage& stage, int row) {
  pin(partial);
  wgmma_begin();
  multiply_stage(partial, stage, row, false);
  wgmma_commit();
}

// Waits for one part's wgmmas and promotes their result. After the last part the stage is free.
template <class D> DEVICE void finish_partial(D (&acc)[PARTS], D& partial, const BlockScales& scales, const Stage& stage, int part) {
  wgmma_wait<0>();
  pin(partial);
  if (part == PARTS - 1) stage.release();
  scales.add(acc[part], partial);
}

template <class D> DEVICE void promote_k_block(D (&acc)[PARTS], D& partial, BlockScales& scales, Stage& stage, int warp) {
  stage.wait_full();
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    scales.load(stage, warp, part);
    start_partial(partial, stage, part_row(warp, part));
    finish_partial(acc, partial, scales, stage, part);
  }
  stage.advance();
}

// The second k-block's wgmmas are in flight while the first is promoted.
template <class D> DEVICE void promote_two_k_blocks(D (&acc)[PARTS], D& partial, BlockScales& scales, Stage& stage, int warp) {
  const Stage next = stage.next();
  D second;
  stage.wait_full();
  scales.load(stage, warp, 0);
  start_partial(partial, stage, part_row(warp, 0));
  next.wait_full();
  start_partial(second, next, part_row(warp, 0));
  wgmma_wait<1>();
  pin(partial);
  stage.release();
  scales.add(acc[0], partial);
  scales.load(next, warp, 0);
  finish_partial(acc, second, scales, next, 0);
  stage = next.next();
}

// Finishes a k-block whose first wgmmas are in flight, and starts the next k-block's. All else overlaps them.
template <bool LAST, class D> DEVICE void promote_started_k_block(D (&acc)[PARTS], D& partial, BlockScales& scales, Stage& stage, int warp) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    scales.load(stage, warp, part);
    if (part == PARTS - 1 && !LAST) stage.next().wait_full();
    finish_partial(acc, partial, scales, stage, part);
    if (part < PARTS - 1) start_partial(partial, stage, part_row(warp, part + 1));
    else if (!LAST) start_partial(partial, stage.next(), part_row(warp, 0));
  }
  stage.advance();
}

template <class D> DEVICE void mainloop_promoted(D (&acc)[PARTS], Stage& stage, int warp, int k_blocks, int column) {
  BlockScales scales(column);
  D partial;
  if constexpr (LOOKS_AHEAD) {
    start_partial(partial, stage, part_row(warp, 0));
    // Two is faster, but with no scales ptxas then spills and serializes the wgmmas.
#pragma unroll(SCALED ? 2 : 4)
    for (; k_blocks > 1; k_blocks--) promote_started_k_block<false>(acc, partial, scales, stage, warp);
    promote_started_k_block<true>(acc, partial, scales, stage, warp);
  } else {
    // Two warpgroups with wide wgmmas keep the tensor cores busy, if unrolling shortens the gaps between them.
    // A scale for each row of b leaves no registers for that.
    if constexpr (CONSUMER_WARPS > 4 && TILE_N >= 96 && B_SCALING != Scaling::ROW) {
#pragma unroll 1
      for (; k_blocks >= 8; k_blocks -= 8) {
#pragma unroll
        for (int i = 0; i < 8; i++) promote_k_block(acc, partial, scales, stage, warp);
      }
    }
    if constexpr (PARTS == 1 && TILE_N <= 128) {
#pragma unroll 1
      for (; k_blocks >= 2; k_blocks -= 2) promote_two_k_blocks(acc, partial, scales, stage, warp);
    }
#pragma unroll 1
    for (; k_blocks > 0; k_blocks--) promote_k_block(acc, partial, scales, stage, warp);
  }
}
