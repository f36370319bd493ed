// From accumulators to memory. Each warp stages and stores its own rows, so no warp waits for another.
//
// A thread's accumulator holds, for every 8 columns, the columns 2 (lane % 4) and the next,
// first of row lane / 4 and then of the row 8 below.
#pragma once
#include "pipeline.cuh"

using Accumulator = float[TILE_N / 2];

// The first row, within the tile, of one of a warpgroup's 64-row parts.
DEVICE int part_row(int warp, int part) { return part * 128 + warp / 4 * 64; }

DEVICE float load_bias(const void* bias, i64 index) {
  if constexpr (BIAS == Type::FP32) return __ldg((const float*)bias + index);
  const unsigned short bits = __ldg((const unsigned short*)bias + index);
  if constexpr (BIAS == Type::BF16) return __uint_as_float((u32)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE void add_bias(Accumulator (&total)[PARTS], const Tile& tile, const Arguments& args) {
  const int first = tile.column + threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < TILE_N / 4; i++) {
    const int column = first + i / 2 * 8 + i % 2;
    const float bias = column < args.n ? load_bias(args.bias, (i64)tile.group * args.n + column) : 0.f;
#pragma unroll
    for (int part = 0; part < PARTS; part++) total[part][i / 2 * 4 + i % 2] += bias, total[part][i / 2 * 4 + i % 2 + 2] += bias;
  }
}

DEVICE u32 narrow(const float* v) {
  u32 pair;
  if constexpr (OUT == Type::BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(v[0]), "f"(v[1]));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(v[0]), "f"(v[1]));
  return pair;
}

// The address of the 16 bytes numbered `piece` in a row, under TMA's 128-byte swizzle.
DEVICE u32 swizzled(u32 chunk, int row, int piece) { return chunk + row * 128 + (piece ^ row % 8) * 16; }

DEVICE void stage_chunk(u32 chunk, const float* v) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (OUT == Type::FP32) {
      const u32 at = swizzled(chunk, lane / 4, i * 2 + lane % 4 / 2) + lane % 2 * 8;
      store_floats2(at, v + i * 4);
      store_floats2(at + 8 * 128, v + i * 4 + 2);
    } else {
      const float* u = v + i * 8;
      store_matrices4(swizzled(chunk, lane % 16, i * 2 + lane / 16), narrow(u), narrow(u + 2), narrow(u + 4), narrow(u + 6));
    }
  }
}

DEVICE void store_tile(Accumulator (&total)[PARTS], int warp, const Tile& tile, const TensorMap& out, const Arguments& args) {
  constexpr int CHUNKS = TILE_N / CHUNK_COLUMNS;
  // Slots are taken in turn, starting over with each tile; a skipped store would break the count, so none is skipped.
  static_assert(PARTS * CHUNKS % CHUNK_SLOTS == 0);
  if constexpr (BIAS != Type::NONE) add_bias(total, tile, args);
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const int row = part_row(warp, part) + warp % 4 * 16, valid = max(0, min(16, tile.rows - row));
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      const u32 chunk = Shared::at(Shared::CHUNKS) + (warp * CHUNK_SLOTS + (part * CHUNKS + i) % CHUNK_SLOTS) * CHUNK_BYTES;
      tma_store_wait<CHUNK_SLOTS - 1>();
      __syncwarp();
      stage_chunk(chunk, total[part] + i * CHUNK_COLUMNS / 2);
      publish_to_tma();
      __syncwarp();
      if (elected()) tma_store<ACCUMULATE>(out, window<16>(tile.column + i * CHUNK_COLUMNS, tile.out_row(args) + row, valid), chunk);
    }
  }
}
