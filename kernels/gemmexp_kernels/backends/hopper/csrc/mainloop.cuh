// The mainloop that accumulates in the tensor cores, and what all mainloops share.
//
// A thread's accumulator holds, for every 8 columns, the columns 2 (lane % 4) and the next,
// first of row lane / 4 and then of the row 8 below.
#pragma once
#include "pipeline.cuh"

using Accumulator = Acc[TILE_N / 2];
using Values = float[PARTS][TILE_N / 2];  // a tile's accumulators, as the epilogue gets them

// The first row, within the tile, of a warpgroup's share of a part, and of one warp's.
DEVICE int part_row(int warp, int part) { return part * PART_ROWS + warp / 4 * 64; }
DEVICE int warp_row(int warp, int part) { return part * PART_ROWS + warp * 16; }

// The wgmma descriptor of one quarter of a box, under the 128-byte swizzle, where 8 rows take 1024 bytes.
// A transposed operand is a series of 64 x 64 boxes of 8192 bytes, whose rows run along K.
template <bool TRANSPOSED> DEVICE u64 descriptor(int region, u32 offset, int quarter) {
  constexpr u32 SWIZZLE_128B = 1u << 30, HIGH = SWIZZLE_128B | 1024 >> 4, LEADING = TRANSPOSED ? (8192 >> 4) << 16 : 0;
  // In a cluster, an address carries its CTA's rank above bit 18.
  const u32 start = ((Shared::at(region) & 0x3FFFF) >> 4) + LEADING;
  return (u64)HIGH << 32 | start + offset + quarter * (TRANSPOSED ? 2048 >> 4 : 32 >> 4);
}

DEVICE u64 b_descriptor(const Stage& stage, int row, int quarter) {
  return descriptor<B_TRANSPOSED>(Shared::B, stage.index * (B_BYTES >> 4) + row * 8, quarter);
}

template <class D> DEVICE void multiply_stage(D& d, const Stage& stage, int row, int column, bool add) {
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++)
    wgmma<WGMMA_N>(&d[0], descriptor<A_TRANSPOSED>(Shared::A, stage.index * (A_BYTES >> 4) + row * 8, quarter), b_descriptor(stage, column, quarter), add || quarter > 0);
}

template <class D> DEVICE void finish_mainloop(D (&acc)[PARTS], const Stage& last) {
  wgmma_wait<0>();
  pin(acc);
  last.release();
}

// The tensor cores accumulate all of K, and one k-block's wgmmas stay in flight under the next.
template <class D> DEVICE void mainloop(D (&acc)[PARTS], Stage& stage, int warp, int k_blocks) {
  Stage previous;
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; k_block++, previous = stage, stage.advance()) {
    stage.wait_full();
    wgmma_begin();
#pragma unroll
    for (int part = 0; part < PARTS; part++) multiply_stage(acc[part], stage, part_row(warp, part), 0, true);
    wgmma_commit();
    wgmma_wait<1>();
    if (k_block > 0) previous.release();
  }
  finish_mainloop(acc, previous);
}
