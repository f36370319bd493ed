// The loops that sum a tile: in the tensor cores, promoted to fp32 at each step, or from packed int4 weights.
//
// A thread's accumulator holds, for every 8 columns, the columns 2 (lane % 4) and the next,
// first of row lane / 4 and then of the row 8 below.
#pragma once
#include "pipeline.cuh"

using Accumulator = Sum[TILE_N / 2];

// The first row, within the tile, of a warpgroup's share of a part, and of one warp's.
DEVICE int part_row(int warp, int part) { return part * PART_ROWS + warp / 4 * 64; }
DEVICE int warp_row(int warp, int part) { return part * PART_ROWS + warp * 16; }

// The wgmma descriptor of one quarter of a box, under the 128-byte swizzle, where 8 rows take 1024 bytes.
// A transposed operand is a series of 64 x 64 boxes of 8192 bytes, whose rows run along the sum.
template <bool TRANSPOSED> DEVICE u64 descriptor(int region, u32 offset, int quarter) {
  constexpr u32 SWIZZLE_128B = 1u << 30, HIGH = SWIZZLE_128B | 1024 >> 4, LEADING = TRANSPOSED ? (8192 >> 4) << 16 : 0;
  // In a cluster, an address carries its CTA's rank above bit 18.
  const u32 start = ((Shared::at(region) & 0x3FFFF) >> 4) + LEADING;
  return (u64)HIGH << 32 | start + offset + quarter * (TRANSPOSED ? 2048 >> 4 : 32 >> 4);
}

DEVICE u64 b_descriptor(const Ring& ring, int box, int quarter) {
  return descriptor<B_TRANSPOSED>(Shared::B, ring.stage * (B_BYTES >> 4) + box * TILE_N * 8, quarter);
}

template <class D> DEVICE void multiply_stage(D& d, const Ring& ring, int row, bool add) {
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++)
    wgmma(&d[0], descriptor<A_TRANSPOSED>(Shared::A, ring.stage * (A_BYTES >> 4) + row * 8, quarter), b_descriptor(ring, 0, quarter), add || quarter > 0);
}

template <class D> DEVICE void finish_sum(D (&total)[PARTS], const Ring& last) {
  wgmma_wait<0>();
  pin(total);
  last.release();
}

// The tensor cores keep the whole sum, and one step's wgmmas stay in flight under the next.
template <class D> DEVICE void sum_in_place(D (&total)[PARTS], Ring& ring, int warp, int steps) {
  Ring previous;
#pragma unroll 1
  for (int step = 0; step < steps; step++, previous = ring, ring.advance()) {
    ring.wait_full();
    wgmma_begin();
#pragma unroll
    for (int part = 0; part < PARTS; part++) multiply_stage(total[part], ring, part_row(warp, part), true);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) previous.release();
  }
  finish_sum(total, previous);
}

// Hopper has no int4 product. A nibble in the top half of a byte is an int8 of 16 times its value, so the weights
// go to wgmma through registers. A thread needs, of every 32 codes in two rows, 4 (lane % 4) to 3 more, and those + 16.
DEVICE void widen_nibbles(u32 (&fragment)[16], u32 box, int row, int half) {
  constexpr u32 TOP = 0xF0F0F0F0;
  const u32 start = box + (row + lane() / 4) * 128 + lane() % 4 / 2 * 4, mine = lane() % 2 ? 0x7632 : 0x5410;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const u32 at = start + i % 2 * 8 * 128 + (half * 4 + i / 2 ^ lane() / 4) * 16;
    const u32 codes = __byte_perm(load_word(at), load_word(at + 8), mine), even = codes << 4 & TOP, odd = codes & TOP;
    fragment[i / 2 * 4 + i % 2] = __byte_perm(even, odd, 0x5140);
    fragment[i / 2 * 4 + i % 2 + 2] = __byte_perm(even, odd, 0x7362);
  }
}

// One fragment is widened while the tensor cores read the other.
template <class D> DEVICE void sum_nibbles(D (&total)[PARTS], Ring& ring, int warp, int steps) {
  Ring previous;
  u32 fragments[2][16];
#pragma unroll 1
  for (int step = 0; step < steps; step++, previous = ring, ring.advance()) {
    ring.wait_full();
#pragma unroll
    for (int i = 0; i < 2 * PARTS; i++) {
      widen_nibbles(fragments[i % 2], ring.a(), warp_row(warp, i % PARTS), i / PARTS);
      pin(fragments[i % 2]);
      wgmma_begin();
#pragma unroll
      for (int quarter = 0; quarter < 4; quarter++)
        wgmma(&total[i % PARTS][0], fragments[i % 2] + quarter * 4, b_descriptor(ring, i / PARTS, quarter), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (i == 0 && step > 0) previous.release();
    }
  }
  finish_sum(total, previous);
}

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

  DEVICE void add(float (&total)[TILE_N / 2], const float (&partial)[TILE_N / 2]) const {
#pragma unroll
    for (int i = 0; i < TILE_N / 2; i++) {
      const float by_a = a[i / 2 % 2];
      if constexpr (!SCALED) total[i] += partial[i];
      else if constexpr (B_SCALING == Scaling::BLOCK) total[i] += (in_second_block(i * 2) ? by_a * b[1] : by_a * b[0]) * partial[i];
      else if constexpr (A_SCALING == Scaling::BLOCK) total[i] += by_a * b[i / 4 * 2 + i % 2] * partial[i];
      else total[i] += by_a * (partial[i] * b[i / 4 * 2 + i % 2]);
    }
  }
};

template <class D> DEVICE void start_partial(D& partial, const Ring& ring, int row) {
  pin(partial);
  wgmma_begin();
  multiply_stage(partial, ring, row, false);
  wgmma_commit();
}

// Each step's product is scaled into an fp32 sum. While one warpgroup does that, the other has the tensor cores.
template <class D> DEVICE void sum_promoted(D (&total)[PARTS], Ring& ring, int warp, int steps, int column) {
  StepScales scales(column);
  D partial;
  // Where registers allow, a second step's product is under way meanwhile.
  constexpr bool TWO = PARTS == 1 && TILE_N <= 128;
  if constexpr (TWO) {
    D second;
#pragma unroll 1
    for (; steps >= 2; steps -= 2) {
      const Ring next = ring.next();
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
      wgmma_wait<0>();
      pin(second);
      next.release();
      scales.add(total[0], second);
      ring = next.next();
    }
  }
  // Waiting for the next stage under this one's product shortens the gap between products, as unrolling does.
  // Tall tiles with a scale for each row of b have no registers to unroll with; the other tall ones gain more by it.
  constexpr bool EARLY = PARTS == 1 || B_SCALING == Scaling::ROW;
  constexpr int UNROLL = !EARLY ? 8 : TWO || PARTS > 1 ? 1 : 4;
  if (EARLY && steps > 0) ring.wait_full();
#pragma unroll UNROLL
  for (; steps > 0; steps--, ring.advance()) {
    if (!EARLY) ring.wait_full();
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      scales.load(ring, warp, part);
      start_partial(partial, ring, part_row(warp, part));
      if (EARLY && part == PARTS - 1 && steps > 1) ring.next().wait_full();
      wgmma_wait<0>();
      pin(partial);
      if (part == PARTS - 1) ring.release();
      scales.add(total[part], partial);
    }
  }
}
