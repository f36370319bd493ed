// For mainloop_from_registers: looks int4 codes up in their group's table of e4m3 magnitudes. folding.py makes both.
#pragma once
#include "mainloop_from_registers.cuh"

// A nibble of `codes` picks a byte of the table. One whose sign bit is set gets that byte's top bit instead, which is 0.
DEVICE u32 look_up(const u32* table, u32 codes) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(codes) : "r"(table[0]), "r"(table[1]));
  return codes;
}

class FoldedCodes {
  static constexpr int WORDS = FRAGMENT_WGMMAS * 2, CODE_BYTES = 16 * TILE_K / 2;
  u32 words[WORDS], tables[4];

 public:
  DEVICE void load(u32 record, int first_wgmma) {
#pragma unroll
    for (int i = 0; i < WORDS; i += 4) load_words4(words + i, record + (first_wgmma / 2 + i / 4) * 512 + lane() * 16);
    if (first_wgmma == 0) load_words4(tables, record + CODE_BYTES + lane() / 4 * 16);
  }

  // Register i % 4 of wgmma i / 4; the odd ones are of the lower row. Each byte starts as 0x7F, and one lookup gives 0.
  // The other takes away 0x7F less a positive code's magnitude, or adds a negative one's plus 1, which sets the sign.
  DEVICE u32 upconverted(int i) const {
    const u32 *magnitudes = tables + i % 2 * 2, word = words[i / 2], shift = i % 2 * 16;
    const u32 positive[] = {magnitudes[0] ^ 0x7F7F7F7F, (magnitudes[1] & 0x00FFFFFF) ^ 0x7F7F7F7F};
    const u32 negative[] = {magnitudes[0] + 0x01010101, magnitudes[1] + 0x01010101};
    return 0x7F7F7F7F - look_up(positive, word >> shift) + look_up(negative, (word ^ 0x88888888) >> shift);
  }

  DEVICE static u64 tokens(const Stage& stage, int wgmma) { return b_descriptor(stage, 0, wgmma); }
};
