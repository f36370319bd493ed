// The two consumer warpgroups multiply what the ring holds, each its own rows of the tile.
#pragma once
#include "epilogue.cuh"

// The wgmma descriptor of one quarter of a stage, under the 128-byte swizzle, where 8 rows take 1024 bytes.
// A transposed operand is a series of 64 x 64 boxes of 8192 bytes, whose rows run along the sum.
template <bool TRANSPOSED> DEVICE u64 descriptor(u32 tile, int quarter) {
  constexpr u32 SWIZZLE_128B = 1u << 30, HIGH = SWIZZLE_128B | 1024 >> 4, LEADING = TRANSPOSED ? (8192 >> 4) << 16 : 0;
  // In a cluster, an address carries its CTA's rank above bit 18.
  return (u64)HIGH << 32 | ((tile & 0x3FFFF) >> 4) + LEADING + quarter * (TRANSPOSED ? 2048 >> 4 : 32 >> 4);
}

DEVICE void multiply_stage(Accumulator& d, const Ring& ring, int row, bool add) {
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++)
    wgmma(d, descriptor<A_TRANSPOSED>(ring.a() + row * 128, quarter), descriptor<B_TRANSPOSED>(ring.b(), quarter), add || quarter > 0);
}

// Without scales the tensor cores keep the whole sum, and one step's wgmmas stay in flight under the next.
DEVICE void sum_unscaled(Accumulator (&total)[PARTS], Ring& ring, int warp, int steps) {
  Ring previous;
#pragma unroll 1
  for (int step = 0; step < steps; step++, ring.advance()) {
    ring.wait_full();
    wgmma_begin();
#pragma unroll
    for (int part = 0; part < PARTS; part++) multiply_stage(total[part], ring, part_row(warp, part), true);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) previous.release();
    previous = ring;
  }
  wgmma_wait<0>();
#pragma unroll
  for (int part = 0; part < PARTS; part++) pin(total[part]);
  if (steps > 0) previous.release();
}

// Each step's product is scaled into an fp32 sum. While one warpgroup does that, the other has the tensor cores.
DEVICE void sum_scaled(Accumulator (&total)[PARTS], Ring& ring, int warp, int steps) {
  constexpr bool BY_ROW = SCALING == Scaling::ROW_BY_ROW;
  const int lane = threadIdx.x % 32;
  Accumulator partial;
#pragma unroll UNROLL
  for (int step = 0; step < steps; step++, ring.advance()) {
    float a_scales[2], b_scales[BY_ROW ? TILE_N / 4 : 1];
    ring.wait_full();
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      pin(partial);
      wgmma_begin();
      multiply_stage(partial, ring, part_row(warp, part), false);
      wgmma_commit();
      load_floats2(a_scales, ring.a_scales() + (part_row(warp, part) + warp % 4 * 16 + lane / 4 * 2) * 4);
      // Shared-memory bandwidth bounds this loop, so b's scales are read once for all parts.
      if (part == 0) {
        if constexpr (BY_ROW) {
#pragma unroll
          for (int i = 0; i < TILE_N / 16; i++) load_floats4(b_scales + i * 4, ring.b_scales() + i * 64 + lane % 4 * 16);
        } else {
          b_scales[0] = load_float(ring.b_scales());
        }
      }
      if constexpr (!BY_ROW) a_scales[0] *= b_scales[0], a_scales[1] *= b_scales[0];
      wgmma_wait<0>();
      pin(partial);
      if (part == PARTS - 1) ring.release();
#pragma unroll
      for (int i = 0; i < TILE_N / 2; i++) {
        if constexpr (BY_ROW) total[part][i] += a_scales[i / 2 % 2] * (partial[i] * b_scales[i / 4 * 2 + i % 2]);
        else total[part][i] += a_scales[i / 2 % 2] * partial[i];
      }
    }
  }
}

DEVICE void consume(int warp, const TensorMap& out, const Arguments& args) {
  Ring ring;
  TileQueue tiles;
  ring.wait_full();
  for (int steps; (steps = tiles.next_steps()) >= 0; ring.wait_full()) {
    if (steps == 0) ring.release(), ring.advance();
    Accumulator total[PARTS] = {};
    if constexpr (SCALING == Scaling::NONE) sum_unscaled(total, ring, warp, steps);
    else sum_scaled(total, ring, warp, steps);
    store_tile(total, warp, tiles.pop(), out, args);
  }
  tma_store_wait<0>();
}
