// The mainloop for narrow weights, which are upconverted in registers.
#pragma once
#include "mainloop.cuh"

// Narrow weights go to wgmma through registers, in fragments of a few wgmmas each. The parts of a tile take turns, a
// fragment at a time. Issuing a wgmma waits for the one before, so where those are long, shorter fragments overlap more
// of the upconversion.
constexpr int FRAGMENT_WGMMAS = FOLDED || (CONSUMER_WARPS > 4 && TILE_N > 64 && !(PROMOTE && PARTS == 1)) ? 2 : 4;
constexpr int K_BLOCK_WGMMAS = 4 * B_BOXES, FRAGMENTS = PARTS * K_BLOCK_WGMMAS / FRAGMENT_WGMMAS;
using Fragment = u32[FRAGMENT_WGMMAS * 4];

// With PROMOTE the codes are multiplied as they are, and each 128 of K are scaled into the accumulator on the CUDA cores.
// A part's turn then lasts for all of those, as it does where they share a table of FOLDED scales.
constexpr int WGMMA_K = TILE_K / K_BLOCK_WGMMAS, TURN = (PROMOTE && PACKED) || FOLDED ? 128 / WGMMA_K / FRAGMENT_WGMMAS : 1;
DEVICE constexpr int part_of(int fragment) { return fragment / TURN % PARTS; }
DEVICE constexpr int first_wgmma_of(int fragment) { return (fragment / (TURN * PARTS) * TURN + fragment % TURN) * FRAGMENT_WGMMAS; }

// Left alone, two warpgroups would interleave their FP8 wgmmas, and then both promote while the tensor cores idle.
constexpr bool PINGPONG = PROMOTE && PACKED && WGMMA_K == 32 && CONSUMER_WARPS == 8;

DEVICE void wait_for_turn(int warp) {
  if constexpr (PINGPONG) named_barrier<256>(FIRST_TURN + warp / 4);
}

DEVICE void pass_turn(int warp) {
  if constexpr (PINGPONG) named_barrier_arrive<256>(FIRST_TURN + 1 - warp / 4);
}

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
  DEVICE static u64 tokens(const Stage& stage, int wgmma) { return b_descriptor(stage, wgmma / 4 * TILE_N, wgmma % 4); }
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
  DEVICE static u64 tokens(const Stage& stage, int wgmma) { return b_descriptor(stage, wgmma % 2 * TILE_N, wgmma / 2); }
};

// While the tensor cores read one fragment, the next is upconverted and the one after it is loaded.
template <class Codes, int TOKEN_ROWS = TILE_N, class D>
DEVICE void mainloop_from_registers(D (&acc)[PARTS], Stage& stage, int warp, int k_blocks) {
  Stage previous;
  Codes codes;
  Fragment upconverted[2];
  Acc partial[TOKEN_ROWS / 2] = {};
  float2 scales = {};
  const auto load = [&](const Stage& from, int fragment) {
    codes.load(from.a() + warp_row(warp, part_of(fragment)) * A_ROW_BYTES, first_wgmma_of(fragment));
  };
  const auto promote = [&](D& to) {
    wgmma_wait<0>();
    pin(partial);
#pragma unroll
    for (int i = 0; i < TOKEN_ROWS / 2; i++) to[i] += (i / 2 % 2 ? scales.y : scales.x) * partial[i];
    pin(partial);
  };
  load(stage, 0);
  // Where issue slots are the limit, the loop's own instructions count.
#pragma unroll(PROMOTE && WGMMA_K == 16 ? 2 : 1)
  for (int k_block = 0; k_block < k_blocks; k_block++, previous = stage, stage.advance()) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      Fragment& a = upconverted[fragment % 2];
#pragma unroll
      for (int i = 0; i < FRAGMENT_WGMMAS * 4; i++) a[i] = codes.upconverted(i);
      pin(a);
      const bool last = fragment == FRAGMENTS - 1, promotes = PROMOTE && fragment % TURN == 0;
      if constexpr (PROMOTE) {
        if (promotes) promote(acc[part_of(fragment + FRAGMENTS - 1)]), scales = codes.scales_in_fp32(0);
      }
      if (last && k_block + 1 < k_blocks) stage.next().wait_full();
      load(last ? stage.next() : stage, (fragment + 1) % FRAGMENTS);
      if (promotes) wait_for_turn(warp);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < FRAGMENT_WGMMAS; i++)
        wgmma<TOKEN_ROWS>(PROMOTE ? partial : acc[part_of(fragment)], a + i * 4, Codes::tokens(stage, first_wgmma_of(fragment) + i), !promotes || i > 0);
      wgmma_commit();
      if (fragment % TURN == TURN - 1) pass_turn(warp);
      if (!promotes) wgmma_wait<1>();
      if (fragment == 0 && k_block > 0) previous.release();
    }
  }
  if constexpr (PROMOTE) promote(acc[PARTS - 1]);
  finish_mainloop(acc, previous);
}
