// The loops that scale each step's product into an fp32 sum. While one warpgroup scales, the other has the tensor cores.
#pragma once
#include "sums.cuh"

// One thread's scales for one step.
class StepScales {
  // A tile of b that does not divide 128 can lie in two blocks, which then meet at a multiple of RUN columns.
  static constexpr bool STRADDLES = B_SCALING == Scaling::BLOCK && 128 % TILE_N != 0;
  static constexpr int RUN = TILE_N % 128 ? TILE_N & -TILE_N : 128;
  float a[2], b[B_SCALING == Scaling::ROW ? TILE_N / 4 : 2];
  int in_first_block;

  DEVICE bool in_second_block(int column) const { return STRADDLES && column >= RUN && column / RUN * RUN >= in_first_block; }

 public:
  DEVICE explicit StepScales(int column) : in_first_block(128 - column % 128) {}

  // Shared-memory bandwidth is short, so b's scales are read once for all parts.
  DEVICE void load(const Ring& ring, int warp, int part) {
    if constexpr (A_SCALING == Scaling::ROW) load_floats2(a, ring.a_scales() + (warp_row(warp, part) + lane() / 4 * 2) * 4);
    else if constexpr (A_SCALING == Scaling::BLOCK) a[0] = a[1] = load_float(ring.a_scales() + part * 4);
    if (part > 0) return;
    if constexpr (B_SCALING == Scaling::ROW) {
#pragma unroll
      for (int i = 0; i < TILE_N / 16; i++) load_words4(b + i * 4, ring.b_scales() + i * 64 + lane() % 4 * 16);
    } else if constexpr (B_SCALING == Scaling::BLOCK) {
      load_floats2(b, ring.b_scales());
    }
  }

  // The scales are multiplied with each other first, since that need not wait for the product.
  DEVICE void add(float (&total)[TILE_N / 2], const float (&partial)[TILE_N / 2]) const {
#pragma unroll
    for (int i = 0; i < TILE_N / 2; i++) {
      const float by_a = a[i / 2 % 2];
      if constexpr (!SCALED) total[i] += partial[i];
      else if constexpr (B_SCALING == Scaling::BLOCK) total[i] += (in_second_block(i * 2) ? by_a * b[1] : by_a * b[0]) * partial[i];
      else total[i] += by_a * b[i / 4 * 2 + i % 2] * partial[i];
    }
  }
};

template <class D> DEVICE void start_partial(D& partial, const Ring& ring, int row) {
  pin(partial);
  wgmma_begin();
  multiply_stage(partial, ring, row, false);
  wgmma_commit();
}

// Waits for one part's product and adds it. After the last part the stage is free.
template <class D> DEVICE void finish_partial(D (&total)[PARTS], D& partial, const StepScales& scales, const Ring& ring, int part) {
  wgmma_wait<0>();
  pin(partial);
  if (part == PARTS - 1) ring.release();
  scales.add(total[part], partial);
}

template <class D> DEVICE void add_step(D (&total)[PARTS], D& partial, StepScales& scales, Ring& ring, int warp) {
  ring.wait_full();
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    scales.load(ring, warp, part);
    start_partial(partial, ring, part_row(warp, part));
    finish_partial(total, partial, scales, ring, part);
  }
  ring.advance();
}

// The second step's product is under way while the first is added.
template <class D> DEVICE void add_two_steps(D (&total)[PARTS], D& partial, StepScales& scales, Ring& ring, int warp) {
  const Ring next = ring.next();
  D second;
  ring.wait_full();
  scales.load(ring, warp, 0);
  start_partial(partial, ring, part_row(warp, 0));
  next.wait_full();
  start_partial(second, next, part_row(warp, 0));
  wgmma_wait<1>();
  pin(partial);
  ring.release();
  scales.add(total[0], partial);
  scales.load(next, warp, 0);
  finish_partial(total, second, scales, next, 0);
  ring = next.next();
}

// Finishes a step whose first product is under way, and starts the next step's. All else happens under a product.
template <bool LAST, class D> DEVICE void add_started_step(D (&total)[PARTS], D& partial, StepScales& scales, Ring& ring, int warp) {
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    scales.load(ring, warp, part);
    if (part == PARTS - 1 && !LAST) ring.next().wait_full();
    finish_partial(total, partial, scales, ring, part);
    if (part < PARTS - 1) start_partial(partial, ring, part_row(warp, part + 1));
    else if (!LAST) start_partial(partial, ring.next(), part_row(warp, 0));
  }
  ring.advance();
}

template <class D> DEVICE void sum_promoted(D (&total)[PARTS], Ring& ring, int warp, int steps, int column) {
  StepScales scales(column);
  D partial;
  if constexpr (LOOKS_AHEAD) {
    start_partial(partial, ring, part_row(warp, 0));
    // Two is faster, but with no scales ptxas then spills and serializes the wgmmas.
#pragma unroll(SCALED ? 2 : 4)
    for (; steps > 1; steps--) add_started_step<false>(total, partial, scales, ring, warp);
    add_started_step<true>(total, partial, scales, ring, warp);
  } else {
    // Two warpgroups with wide products keep the tensor cores busy, if unrolling shortens the gaps between them.
    // A scale for each row of b leaves no registers for that.
    if constexpr (CONSUMER_WARPS > 4 && TILE_N >= 96 && B_SCALING != Scaling::ROW) {
#pragma unroll 1
      for (; steps >= 8; steps -= 8) {
#pragma unroll
        for (int i = 0; i < 8; i++) add_step(total, partial, scales, ring, warp);
      }
    }
    if constexpr (PARTS == 1 && TILE_N <= 128) {
#pragma unroll 1
      for (; steps >= 2; steps -= 2) add_two_steps(total, partial, scales, ring, warp);
    }
#pragma unroll 1
    for (; steps > 0; steps--) add_step(total, partial, scales, ring, warp);
  }
}
