// The mainloops that accumulate in the tensor cores, from operands as they are or from weights that are upconverted in registers.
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

DEVICE u64 b_descriptor(const Stage& stage, int box, int quarter) {
  return descriptor<B_TRANSPOSED>(Shared::B, stage.index * (B_BYTES >> 4) + box * TILE_N * 8, quarter);
}

template <class D> DEVICE void multiply_stage(D& d, const Stage& stage, int row, bool add) {
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++)
    wgmma(&d[0], descriptor<A_TRANSPOSED>(Shared::A, stage.index * (A_BYTES >> 4) + row * 8, quarter), b_descriptor(stage, 0, quarter), add || quarter > 0);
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
    for (int part = 0; part < PARTS; part++) multiply_stage(acc[part], stage, part_row(warp, part), true);
    wgmma_commit();
    wgmma_wait<1>();
    if (k_block > 0) previous.release();
  }
  finish_mainloop(acc, previous);
}

// Narrow weights go to wgmma through registers, in fragments of a few wgmmas each. The parts of a tile take turns, a
// fragment at a time. Issuing a wgmma waits for the one before, so where those are long, shorter fragments overlap more
// of the upconversion.
constexpr int FRAGMENT_WGMMAS = CONSUMER_WARPS > 4 && TILE_N > 64 ? 2 : 4, FRAGMENTS = PARTS * 8 / FRAGMENT_WGMMAS;
using Fragment = u32[FRAGMENT_WGMMAS * 4];

// Against int8 tokens, a thread needs, of every 32 codes in two rows, 4 (lane % 4) to 3 more, and those + 16: half of
// each of the words that it loads.
class CodesInOrder {
  u32 words[FRAGMENT_WGMMAS * 4];

 public:
  DEVICE void load(u32 rows, int first_wgmma) {
    const u32 start = rows + lane() / 4 * 128 + lane() % 4 / 2 * 4;
#pragma unroll
    for (int i = 0; i < FRAGMENT_WGMMAS * 4; i++)
      words[i] = load_word(start + i % 2 * 8 * 128 + i / 2 % 2 * 8 + (first_wgmma + i / 4 ^ lane() / 4) * 16);
  }

  DEVICE u32 upconverted(int i) const { return __byte_perm(words[i] << 4, words[i], lane() % 2 ? 0x7362 : 0x5140) & 0xF0F0F0F0; }
  DEVICE static u64 tokens(const Stage& stage, int wgmma) { return b_descriptor(stage, wgmma / 4, wgmma % 4); }
};

// Against int4 tokens, one wgmma takes the low nibbles of 32 bytes and the next the high ones.
class CodesByNibble {
  u32 words[FRAGMENT_WGMMAS * 2];

 public:
  DEVICE void load(u32 rows, int first_wgmma) {
#pragma unroll
    for (int i = 0; i < FRAGMENT_WGMMAS; i += 2)
      load_matrices4(words + i * 2, rows + lane() % 16 * 128 + (first_wgmma + i ^ lane() / 16 ^ lane() % 8) * 16);
  }

  DEVICE u32 upconverted(int i) const { return nibbles(words[i / 8 * 4 + i % 4], i / 4 % 2); }
  DEVICE static u64 tokens(const Stage& stage, int wgmma) { return b_descriptor(stage, wgmma % 2, wgmma / 2); }
};

// While the tensor cores read one fragment, the next is upconverted and the one after it is loaded.
template <class Codes, class D> DEVICE void mainloop_from_registers(D (&acc)[PARTS], Stage& stage, int warp, int k_blocks) {
  Stage previous;
  Codes codes;
  Fragment upconverted[2];
  const auto load = [&](const Stage& from, int fragment) {
    codes.load(from.a() + warp_row(warp, fragment % PARTS) * A_ROW_BYTES, fragment / PARTS * FRAGMENT_WGMMAS);
  };
  load(stage, 0);
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; k_block++, previous = stage, stage.advance()) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      Fragment& a = upconverted[fragment % 2];
#pragma unroll
      for (int i = 0; i < FRAGMENT_WGMMAS * 4; i++) a[i] = codes.upconverted(i);
      pin(a);
      const bool last = fragment == FRAGMENTS - 1;
      if (last && k_block + 1 < k_blocks) stage.next().wait_full();
      load(last ? stage.next() : stage, (fragment + 1) % FRAGMENTS);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < FRAGMENT_WGMMAS; i++)
        wgmma(&acc[fragment % PARTS][0], a + i * 4, Codes::tokens(stage, fragment / PARTS * FRAGMENT_WGMMAS + i), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (fragment == 0 && k_block > 0) previous.release();
    }
  }
  finish_mainloop(acc, previous);
}
