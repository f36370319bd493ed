// For mainloop_from_registers: turns packed weights into the tokens' type. packed.py has the records' layout.
#pragma once
#include "mainloop_from_registers.cuh"

constexpr bool IN_BF16 = TOKENS == Type::BF16;

// Placing a code's bits in a bf16 gives 2^-126 of an e2m1's value, and 2^-133 of an int4's. A scale has no room for all of
// that, so this much is left for the accumulator. Scales from 2^-77 to 2^49 are exact, or for int4 to 2^42.
// An int4 code in an e4m3 is 2^-8 of its value.
constexpr bool IN_BYTES = WGMMA_K == 32;
constexpr float ACCUMULATOR_SCALE = IN_BYTES && !FOLDED ? 0x1p8f : WEIGHT_BITS == 4 && IN_BF16 ? 0x1p48f : 1;

DEVICE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (IN_BF16) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 subtract_pairs(u32 a, u32 b) {
  if constexpr (IN_BF16) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 multiply_add_bf16_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE constexpr u32 bf16_power_of_2(int exponent) { return 127 + exponent << 7; }

// One half of a pair in both. ptxas folds this into the instruction that uses it.
DEVICE u32 twice(u32 pair, bool high) {
  if (high) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
  else asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
  return pair;
}

DEVICE float2 from_fp16(u32 pair) { return {half_of<Type::FP16>(pair, false), half_of<Type::FP16>(pair, true)}; }

template <Type FP8> DEVICE u32 fp8_to_fp16(u32 word, bool high) {
  const unsigned short codes = high ? word >> 16 : word;
  if constexpr (FP8 == Type::E5M2) return __byte_perm(word, 0, high ? 0x3424 : 0x1404);
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(codes));
  return word;
}

// In a number whose last place is 1, the mantissa's bits are an integer: this is 128 in bf16, and 1024 in fp16.
constexpr u32 MAGIC = IN_BF16 ? 0x43004300 : 0x64006400;

template <u32 MASK> DEVICE u32 plus_magic(u32 word) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "n"(MASK), "n"(MAGIC));
  return word;
}

DEVICE u32 spread_bytes(u32 word, bool high) { return __byte_perm(word, 0, high ? 0x4342 : 0x4140); }

// Two int8, exactly: the low seven bits less the sign bit.
DEVICE u32 from_int8(u32 word, bool high) {
  const u32 bytes = spread_bytes(word, high);
  return subtract_pairs(plus_magic<0x007F007F>(bytes), plus_magic<0x00800080>(bytes));
}

// The e4m3 numbers up to 16 x 2^-9 are their own bits times 2^-9. A zigzag code's low bit is its sign, and adding that
// bit to the code gives twice its magnitude.
DEVICE u32 zigzag_to_e4m3(u32 word) { return (word & 0x0E0E0E0E) + (word & 0x01010101) * 0x82; }

class PackedCodes {
  static constexpr int WGMMA_BYTES = WGMMA_K * WEIGHT_BITS / 16;  // a thread's codes for one wgmma
  static constexpr int WORDS = FRAGMENT_WGMMAS * WGMMA_BYTES / 4, CODE_BYTES = 16 * TILE_K * WEIGHT_BITS / 8;
  static constexpr int SCALE_SIZE = WEIGHT_SCALES == Type::FP32 ? 4 : WEIGHT_SCALES == Type::BF16 || WEIGHT_SCALES == Type::FP16 ? 2 : 1;
  static constexpr int GROUP = TILE_K / (RECORD_GROUPS ? RECORD_GROUPS : 1), GROUPS = (FRAGMENT_WGMMAS * WGMMA_K + GROUP - 1) / GROUP;
  u32 words[WORDS], scales[2], zeros;

  // Of the thread's two rows, in the tokens' type.
  DEVICE u32 both_scales(int group, float boost = 1) const {
    if constexpr (WEIGHT_SCALES == Type::E8M0 && IN_BF16)  // Its bits are a bf16's exponent already.
      return multiply_pairs(spread_bytes(scales[group / 2], group % 2) << 7, (__float_as_uint(boost) >> 16) * 0x10001);
    const float2 wide = scales_in_fp32(group);
    return WEIGHT_SCALES == TOKENS ? scales[group % 2] : to_pair<TOKENS>(wide.x * boost, wide.y * boost);
  }

  DEVICE u32 scaled(u32 pair, int group, bool lower_row, float boost = 1) const {
    return RECORD_GROUPS && !PROMOTE ? multiply_pairs(pair, twice(both_scales(group, boost), lower_row)) : pair;
  }

  // A nibble needs no shift within its byte, which as a bf16 is 2^-133 of its value. One multiply-add then takes off the
  // offset and applies the scale, with a single rounding. A zero point times a scale would not be exact, so those take two.
  DEVICE u32 int4_to_bf16(u32 word, int group, bool lower_row) const {
    constexpr u32 STEPS = bf16_power_of_2(133 - 48) | bf16_power_of_2(133 - 48 - 4) << 16, NEGATIVE = 0x80008000;
    const u32 codes = word & 0x000F000F << lower_row * 4;
    u32 steps = STEPS, offsets = NEGATIVE | bf16_power_of_2(3 - 48) * 0x10001;
    if constexpr (ZERO_POINTS) offsets = multiply_pairs(spread_bytes(zeros, group % 2), NEGATIVE | twice(STEPS, false));
    else if constexpr (RECORD_GROUPS && !PROMOTE) steps = multiply_pairs(steps, both_scales(group)), offsets = multiply_pairs(offsets, both_scales(group));
    const u32 values = multiply_add_bf16_pairs(codes, twice(steps, lower_row), twice(offsets, lower_row));
    return ZERO_POINTS ? scaled(values, group, lower_row) : values;
  }

 public:
  // Of the thread's two rows.
  DEVICE float2 scales_in_fp32(int group) const {
    const u32 word = scales[group * SCALE_SIZE / 2 % 2];
    if constexpr (WEIGHT_SCALES == Type::FP32) return {__uint_as_float(scales[0]), __uint_as_float(scales[1])};
    if constexpr (WEIGHT_SCALES == Type::BF16) return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
    if constexpr (WEIGHT_SCALES == Type::FP16) return from_fp16(word);
    if constexpr (WEIGHT_SCALES == Type::E4M3) return from_fp16(fp8_to_fp16<Type::E4M3>(word, group % 2));
    const u32 exponents = spread_bytes(word, group % 2);
    return {__uint_as_float(exponents << 23), __uint_as_float(exponents << 7 & 0x7F800000)};
  }

  DEVICE void load(u32 record, int first_wgmma) {
    const int byte = first_wgmma * WGMMA_BYTES, group = lane() / 4 * RECORD_GROUPS + first_wgmma * WGMMA_K / GROUP;
#pragma unroll
    for (int i = 0; i < WORDS; i += 4) load_bytes<WORDS < 4 ? WORDS * 4 : 16>(words + i, record + (byte / 16 + i / 4) * 512 + lane() * 16 + byte % 16);
    if constexpr (RECORD_GROUPS > 0) load_bytes<GROUPS * 2 * SCALE_SIZE>(scales, record + CODE_BYTES + group * 2 * SCALE_SIZE);
    if constexpr (ZERO_POINTS) load_bytes<GROUPS * 2>(&zeros, record + CODE_BYTES + 16 * RECORD_GROUPS * SCALE_SIZE + group * 2);
  }

  // Register i % 4 of wgmma i / 4. The odd ones are of the lower row.
  DEVICE u32 upconverted(int i) const {
    const int group = i / 4 * WGMMA_K / GROUP;
    const u32 word = words[i * WGMMA_BYTES / 16];
    if constexpr (IN_BYTES) {
      return INT4_A ? nibbles(word, i % 2) : zigzag_to_e4m3(word >> i % 2 * 4);
    } else if constexpr (WEIGHTS == Type::INT4 && IN_BF16) {
      return int4_to_bf16(word >> i % 4 / 2 * 8, group, i % 2);
    } else if constexpr (WEIGHTS == Type::INT4) {
      const u32 zero = ZERO_POINTS ? twice(__byte_perm(zeros, MAGIC, group % 2 ? 0x5352 : 0x5150), i % 2) : MAGIC + 0x00080008;
      return scaled(subtract_pairs(plus_magic<0x000F000F>(word >> i % 4 * 4), zero), group, i % 2);
    } else if constexpr (WEIGHTS == Type::INT8) {
      const u32 codes = from_int8(word, i % 2);
      return scaled(ZERO_POINTS ? subtract_pairs(codes, twice(from_int8(zeros, group % 2), i % 2)) : codes, group, i % 2);
    } else if constexpr (WEIGHTS == Type::E2M1) {
      // Two shifted copies, which in bf16 do not overlap, put the sign and the other three bits in their places.
      const int low = i % 2 * 4;
      const u32 codes = word >> i % 4 / 2 * 8 & 0x000F000F << low;
      if constexpr (IN_BF16) return scaled(codes * (0x1040 >> low) & 0x81C081C0, group, i % 2, 0x1p78f);
      return scaled(multiply_pairs((codes << 12 - low & 0x80008000) | (codes << 9 - low & 0x0E000E00), 0x74007400), group, i % 2);
    } else {
      const u32 codes = fp8_to_fp16<WEIGHTS>(word, i % 2);
      if constexpr (!IN_BF16 && !RECORD_GROUPS) return codes;
      const float2 values = from_fp16(codes), both = RECORD_GROUPS ? scales_in_fp32(group) : float2{1, 1};
      const float scale = i % 2 ? both.y : both.x;
      return to_pair<TOKENS>(values.x * scale, values.y * scale);
    }
  }

  DEVICE static u64 tokens(const Stage& stage, int wgmma) { return b_descriptor(stage, wgmma / 4 * TILE_N, wgmma % 4); }
};

// With few tokens, 16-bit wgmmas and their operands' conversion fill the issue slots. One of half the width takes fewer.
template <class D> DEVICE void mainloop_packed(D (&acc)[PARTS], Stage& stage, int warp, int k_blocks, const TileQueue& tiles) {
  if constexpr (HAS_HALF_WGMMA) {
    if (tiles.field(5) <= TILE_N / 2) return mainloop_from_registers<PackedCodes, TILE_N / 2>(acc, stage, warp, k_blocks);
  }
  mainloop_from_registers<PackedCodes>(acc, stage, warp, k_blocks);
}
