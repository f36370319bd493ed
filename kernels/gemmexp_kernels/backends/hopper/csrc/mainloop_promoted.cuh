// The mainloops that promote: each k-block's partial result is scaled into an fp32 accumulator on the CUDA cores.
// While one warpgroup does that, the other has the tensor cores.
#pragma once
#include "mainloop.cuh"

// A tile that is too wide for a second accumulator is multiplied in two slices of its columns, as a tall one is in parts.
constexpr int SLICES = TILE_N / WGMMA_N, STEPS = PARTS * SLICES;
static_assert(PARTS == 1 || SLICES == 1);

// One thread's scales for one k-block.
class BlockScales {
  // A tile of b that does not divide 128 can lie in two blocks.
  static constexpr bool STRADDLES = B_SCALING == Scaling::BLOCK && 128 % WGMMA_N != 0;
  float a[2], b[B_SCALING == Scaling::ROW ? TILE_N / 4 : 2];
  int in_first_block;

  DEVICE bool in_second_block(int column) const { return STRADDLES ? column >= COLUMN_STEP && column / COLUMN_STEP * COLUMN_STEP >= in_first_block : column >= 128; }

 public:
  DEVICE explicit BlockScales(int column) : in_first_block(128 - column % 128) {}

  // Shared-memory bandwidth is short, so b's scales are read once for all steps.
  DEVICE void load(const Stage& stage, int warp, int step) {
    if (step >= PARTS) return;
    if constexpr (A_SCALING == Scaling::ROW) load_floats2(a, stage.a_scales() + (warp_row(warp, step) + lane() / 4 * 2) * 4);
    else if constexpr (A_SCALING == Scaling::BLOCK) a[0] = a[1] = load_float(stage.a_scales() + step * 4);
    if (step > 0) return;
    if constexpr (B_SCALING == Scaling::ROW) {
#pragma unroll
      for (int i = 0; i < TILE_N / 16; i++) load_words4(b + i * 4, stage.b_scales() + i * 64 + lane() % 4 * 16);
    } else if constexpr (B_SCALING == Scaling::BLOCK) {
      load_floats2(b, stage.b_scales());
    }
  }

  // The scales are multiplied with each other first, since that need not wait for the wgmmas.
  DEVICE void add(Values& accumulators, const float (&partial)[WGMMA_N / 2], int step) const {
    const int column = step / PARTS * WGMMA_N;
    float* const acc = accumulators[step % PARTS] + column / 2;
#pragma unroll
    for (int i = 0; i < WGMMA_N / 2; i++) {
      const float by_a = a[i / 2 % 2];
      if constexpr (!SCALED) acc[i] += partial[i];
      else if constexpr (B_SCALING == Scaling::BLOCK) acc[i] += (in_second_block(column + i * 2) ? by_a * b[1] : by_a * b[0]) * partial[i];
      else acc[i] += by_a * b[i / 4 * 2 + i % 2] * partial[i];
    }
  }
};

template <class D> DEVICE void start_partial(D& partial, const Stage& stage, int warp, int step) {
  pin(partial);
  wgmma_begin();
  multiply_stage(partial, stage, part_row(warp, step % PARTS), step / PARTS * WGMMA_N, false);
  wgmma_commit();
}

// Waits for one step's wgmmas and promotes their result. After the last step the stage is free.
template <class D> DEVICE void finish_partial(Values& acc, D& partial, const BlockScales& scales, const Stage& stage, int step) {
  wgmma_wait<0>();
  pin(partial);
  if (step == STEPS - 1) stage.release();
  scales.add(acc, partial, step);
}

template <class D> DEVICE void promote_k_block(Values& acc, D& partial, BlockScales& scales, Stage& stage, int warp) {
  stage.wait_full();
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    scales.load(stage, warp, step);
    start_partial(partial, stage, warp, step);
    finish_partial(acc, partial, scales, stage, step);
  }
  stage.advance();
}

// The second k-block's wgmmas are in flight while the first is promoted. Unlike promote_under_next, this loads the
// first's scales before its wgmmas start, which is worth up to 8% where b has one for each row.
template <class D> DEVICE void promote_two_k_blocks(Values& acc, D& partial, BlockScales& scales, Stage& stage, int warp) {
  const Stage next = stage.next();
  D second;
  stage.wait_full();
  scales.load(stage, warp, 0);
  start_partial(partial, stage, warp, 0);
  next.wait_full();
  start_partial(second, next, warp, 0);
  wgmma_wait<1>();
  pin(partial);
  stage.release();
  scales.add(acc, partial, 0);
  scales.load(next, warp, 0);
  finish_partial(acc, second, scales, next, 0);
  stage = next.next();
}

// Starts the next k-block's wgmmas, and under them promotes the k-block that was in flight. With DRAINS, that one is
// waited for first: ptxas serializes a loop's wgmmas unless its head does so.
template <bool DRAINS, class D> DEVICE void promote_under_next(Values& acc, D& partial, D& next, BlockScales& scales, Stage& stage, int warp) {
  scales.load(stage, warp, 0);
  stage.next().wait_full();
  if constexpr (DRAINS) wgmma_wait<0>(), pin(partial);
  start_partial(next, stage.next(), warp, 0);
  if constexpr (!DRAINS) wgmma_wait<1>(), pin(partial);
  stage.release();
  scales.add(acc, partial, 0);
  stage.advance();
}

// For tiles with registers for two partial results, which the k-blocks fill in turn. The plainest loop is the fastest
// for the small tiles that share an SM.
template <class D> DEVICE void promote_in_turns(Values& acc, D& partial, BlockScales& scales, Stage& stage, int warp, int k_blocks) {
  constexpr bool PLAIN = CTAS_PER_SM > 1;
  D second;
  if (k_blocks % 2) promote_k_block(acc, partial, scales, stage, warp);
  if (k_blocks < 2) return;
  stage.wait_full();
  start_partial(partial, stage, warp, 0);
#pragma unroll(PLAIN ? 1 : 3)
  for (int pairs = k_blocks / 2; pairs > 1; pairs--) {
    promote_under_next<true>(acc, partial, second, scales, stage, warp);
    promote_under_next<PLAIN>(acc, second, partial, scales, stage, warp);
  }
  promote_under_next<true>(acc, partial, second, scales, stage, warp);
  scales.load(stage, warp, 0);
  finish_partial(acc, second, scales, stage, 0);
  stage.advance();
}

// Finishes a k-block whose first wgmmas are in flight, and starts the next k-block's. All else overlaps them.
template <bool LAST, class D> DEVICE void promote_started_k_block(Values& acc, D& partial, BlockScales& scales, Stage& stage, int warp) {
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    scales.load(stage, warp, step);
    if (step == STEPS - 1 && !LAST) stage.next().wait_full();
    finish_partial(acc, partial, scales, stage, step);
    if (step < STEPS - 1) start_partial(partial, stage, warp, step + 1);
    else if (!LAST) start_partial(partial, stage.next(), warp, 0);
  }
  stage.advance();
}

constexpr bool TWO_PARTIALS = STEPS == 1 && TILE_N <= 128;
// These tiles are up to 7% faster with separate pairs of k-blocks than in turns.
constexpr bool IN_PAIRS = TILE_M == 64 ? TILE_N <= 64 && !IN_TURNS : TILE_N == 112 || (TILE_N == 128 && B_SCALING == Scaling::ROW);

template <class D> DEVICE void mainloop_promoted(D (&acc)[PARTS], Stage& stage, int warp, int k_blocks, int column) {
  BlockScales scales(column);
  float partial[WGMMA_N / 2];
  if constexpr (LOOKS_AHEAD) {
    start_partial(partial, stage, warp, 0);
    // Two is faster, but with no scales ptxas then spills and serializes the wgmmas.
#pragma unroll(SCALED ? 2 : 4)
    for (; k_blocks > 1; k_blocks--) promote_started_k_block<false>(acc, partial, scales, stage, warp);
    promote_started_k_block<true>(acc, partial, scales, stage, warp);
  } else if constexpr (TWO_PARTIALS && !IN_PAIRS) {
    promote_in_turns(acc, partial, scales, stage, warp, k_blocks);
  } else {
    // Two warpgroups with wide wgmmas keep the tensor cores busy, if unrolling shortens the gaps between them.
    // A scale for each row of b leaves no registers for that.
    if constexpr (CONSUMER_WARPS > 4 && B_SCALING != Scaling::ROW) {
#pragma unroll 1
      for (; k_blocks >= 8; k_blocks -= 8) {
#pragma unroll
        for (int i = 0; i < 8; i++) promote_k_block(acc, partial, scales, stage, warp);
      }
    }
    if constexpr (TWO_PARTIALS) {
#pragma unroll 1
      for (; k_blocks >= 2; k_blocks -= 2) promote_two_k_blocks(acc, partial, scales, stage, warp);
    }
#pragma unroll 1
    for (; k_blocks > 0; k_blocks--) promote_k_block(acc, partial, scales, stage, warp);
  }
}
