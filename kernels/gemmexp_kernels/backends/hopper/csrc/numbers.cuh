// The number types, and the conversions that the epilogues and the quantizer share.
#pragma once
#include "ptx.cuh"

enum class Type { NONE, BF16, FP16, FP32, E4M3, E5M2, E2M1, E8M0, INT8, INT4 };

template <Type TYPE> DEVICE float to_float(u32 bits) {
  if constexpr (TYPE != Type::FP16) return __uint_as_float(TYPE == Type::BF16 ? bits << 16 : bits);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

template <Type TYPE> DEVICE float half_of(u32 pair, bool high) {
  return TYPE == Type::BF16 && high ? __uint_as_float(pair & 0xFFFF0000) : to_float<TYPE>(high ? pair >> 16 : pair);
}

template <Type TYPE> DEVICE u32 to_pair(float low, float high) {
  u32 pair;
  if constexpr (TYPE == Type::BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// In each half, the larger magnitude or a NaN, with any sign.
template <Type TYPE> DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  if constexpr (TYPE == Type::BF16) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four neighbouring threads hold two blocks of 128 values, as pairs. Gives the two blocks' amax as one pair, with any signs.
template <Type TYPE> DEVICE u32 amax_of_blocks(const u32 (&pairs)[2][16]) {
  u32 first = pairs[0][0], second = pairs[1][0];
#pragma unroll
  for (int i = 1; i < 16; i++) first = larger_magnitudes<TYPE>(first, pairs[0][i]), second = larger_magnitudes<TYPE>(second, pairs[1][i]);
  u32 both = larger_magnitudes<TYPE>(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
  both = larger_magnitudes<TYPE>(both, __shfl_xor_sync(~0u, both, 1));
  return larger_magnitudes<TYPE>(both, __shfl_xor_sync(~0u, both, 2));
}

// The rule of quantizers/arithmetic.py.
template <Type SOURCE, Type CODES, bool POW2> DEVICE float multiplier_for(u32 amaxes, bool second) {
  const float amax = fabsf(half_of<SOURCE>(amaxes, second)), infinity = __uint_as_float(0x7F800000);
  float multiplier = __fdiv_rn(CODES == Type::E4M3 ? 448 : 57344, amax);
  if (multiplier == infinity) multiplier = SOURCE == Type::BF16 ? 0x1.FEp127f : 65504;
  if (POW2) multiplier = __uint_as_float(__float_as_uint(multiplier) & 0x7F800000);
  return amax > 0 && amax < infinity ? multiplier : 1;
}

template <Type SOURCE, Type CODES> DEVICE unsigned short to_codes(u32 pair, float multiplier) {
  const float low = half_of<SOURCE>(pair, false) * multiplier, high = half_of<SOURCE>(pair, true) * multiplier;
  unsigned short codes;
  if constexpr (CODES == Type::E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low), "f"(high));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low), "f"(high));
  return codes;
}
