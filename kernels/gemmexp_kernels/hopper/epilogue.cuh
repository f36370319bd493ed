// From sums to memory. Each warp stages and stores its own rows, so no warp waits for another, unless POOLED.
#pragma once
#include "sums.cuh"

using Values = float[PARTS][TILE_N / 2];
constexpr int OUT_BYTES = OUT == Type::FP32 ? 4 : 2, CHUNK_COLUMNS = 128 / OUT_BYTES;
static_assert(!SWAPPED || OUT_BYTES == 2);

DEVICE const float* factor_at(const Scales& scales, const Tile& tile, int row) {
  return scales.first + tile.group * scales.group_stride + (i64)row * scales.row_stride;
}

DEVICE void prefetch_factors(const Tile& tile, const Arguments& args) {
  const int i = threadIdx.x;
  if (i < min(TILE_M, tile.rows)) prefetch(factor_at(args.a_scales, tile, tile.row + i));
  if (i * 2 < min(TILE_N, tile.columns)) prefetch(factor_at(args.b_scales, tile, tile.column + i * 2));
}

DEVICE float load_bias(const void* bias, i64 index) {
  if constexpr (BIAS == Type::FP32) return __ldg((const float*)bias + index);
  const unsigned short bits = __ldg((const unsigned short*)bias + index);
  if constexpr (BIAS == Type::BF16) return __uint_as_float((u32)bits << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Combines each value with a number that belongs to its row of a, or to its row of b.
template <bool OF_A, class Load, class Combine>
DEVICE void apply(Values& values, int warp, const Tile& tile, Load load, Combine combine) {
  const auto number_of = [&](int row) { return row < (OF_A ? tile.rows : tile.columns) ? load((OF_A ? tile.row : tile.column) + row) : 0.f; };
  // A thread needs a quarter of b's numbers, too many to load at once. The warp loads each once and passes them round.
  float held[(TILE_N + 31) / 32];
  if constexpr (!OF_A) {
#pragma unroll
    for (int i = 0; i < TILE_N; i += 32) held[i / 32] = number_of(i + lane());
  }
#pragma unroll
  for (int i = 0; i < (OF_A ? PARTS * 2 : TILE_N / 4); i++) {
    float number;
    if constexpr (OF_A) number = number_of(warp_row(warp, i / 2) + lane() / 4 + i % 2 * 8);
    else number = __shfl_sync(~0u, held[i / 8], i % 8 / 2 * 8 + lane() % 4 * 2 + i % 2);
#pragma unroll
    for (int j = 0; j < (OF_A ? TILE_N / 4 : PARTS * 2); j++) {
      const int down = OF_A ? i : j, across = OF_A ? j : i;
      float& value = values[down / 2][across / 2 * 4 + down % 2 * 2 + across % 2];
      value = combine(value, number);
    }
  }
}

template <bool OF_A> DEVICE void apply_factors(Values& values, int warp, const Tile& tile, const Arguments& args) {
  const auto load = [&](int row) { return __ldg(factor_at(OF_A ? args.a_scales : args.b_scales, tile, row)); };
  apply<OF_A>(values, warp, tile, load, [](float value, float factor) { return __fmul_rn(value, factor); });
}

DEVICE u32 narrow(const float* v) {
  u32 pair;
  if constexpr (OUT == Type::BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(v[0]), "f"(v[1]));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(v[0]), "f"(v[1]));
  return pair;
}

// A chunk is rows of the output in 16-byte pieces: 16 rows of 8, under TMA's swizzle. A warp of a swapped tile has only
// 2 pieces of each row. POOLED, the four of a warpgroup fill each other's chunks; otherwise a chunk is 64 rows of 2.
constexpr bool NARROW_CHUNKS = SWAPPED && !POOLED;
constexpr int PIECES = NARROW_CHUNKS ? 2 : 8;
DEVICE u32 piece_at(u32 chunk, int row, int piece) { return chunk + (row * PIECES + (piece ^ row * PIECES / 8 % PIECES)) * 16; }

DEVICE void stage_chunk(u32 chunk, const float* v, int columns, int warp) {
#pragma unroll
  for (int i = 0; i < columns * 4 / CHUNK_COLUMNS; i++) {
    if constexpr (OUT == Type::FP32) {
      const u32 at = piece_at(chunk, lane() / 4, i * 2 + lane() % 4 / 2) + lane() % 2 * 8;
      store_floats2(at, v + i * 4);
      store_floats2(at + 8 * 128, v + i * 4 + 2);
    } else {
      const float* u = v + i * 8;
      const int token = lane() / 16 * 8 + lane() % 8, half = lane() / 8 % 2;
      const u32 at = POOLED    ? piece_at(chunk + (i - warp % 4) * CHUNK_SLOTS * CHUNK_BYTES, token, warp % 4 * 2 + half)
                     : SWAPPED ? piece_at(chunk, i * 16 + token, half)
                               : piece_at(chunk, lane() % 16, i * 2 + lane() / 16);
      store_matrices4<SWAPPED>(at, narrow(u), narrow(u + 2), narrow(u + 4), narrow(u + 6));
    }
  }
}

// For what TMA cannot store: it would not stop at the end of a group, or of a tile narrower than its box.
DEVICE void copy_chunk(u32 chunk, int row, int rows, int column, int columns, const Arguments& args) {
  const int piece = lane() % PIECES;
  char* const to = args.out + ((i64)row * args.n + column) * OUT_BYTES + piece * 16;
  if (piece * 16 >= columns * OUT_BYTES) return;
#pragma unroll 1
  for (int i = lane() / PIECES; i < rows; i += 32 / PIECES) {
    uint4 words;
    load_words4(&words.x, piece_at(chunk, i, piece));
    *(uint4*)(to + (i64)i * args.n * OUT_BYTES) = words;
  }
}

// A chunk of up to 16 rows and `width` columns, of which `columns` exist.
DEVICE void store_chunk(u32 chunk, Coordinates at, int rows, int width, int columns, const TensorMap& out, const Arguments& args) {
  const bool whole = SCHEDULE != Schedule::ROWS || (rows >= 16 && width == CHUNK_COLUMNS);
  if (!whole) copy_chunk(chunk, at.middle, min(16, rows), at.inner, columns, args);
  else if (elected()) tma_store<ACCUMULATE>(out, at, chunk);
}

DEVICE void meet_chunk_writers(int warp) {
  if constexpr (POOLED) named_barrier<128>(FIRST_WARPGROUP + warp / 4);
  else __syncwarp();
}

DEVICE void store_tile(const Values& values, int warp, const Tile& tile, const TensorMap& out, const Arguments& args) {
  constexpr int CHUNKS = (TILE_N + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS;
  // Slots are taken in turn, starting over with each tile. Each use commits one group of stores, even an empty one.
  static_assert(PARTS * CHUNKS % CHUNK_SLOTS == 0);
  static_assert(SCHEDULE == Schedule::ROWS || TILE_N % CHUNK_COLUMNS == 0);
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const int row = tile.row + warp_row(warp, part), rows = min(16, tile.rows - warp_row(warp, part));
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      const u32 chunk = Shared::at(Shared::CHUNKS) + (warp * CHUNK_SLOTS + (part * CHUNKS + i) % CHUNK_SLOTS) * CHUNK_BYTES;
      const int skipped = i * CHUNK_COLUMNS, width = min(CHUNK_COLUMNS, TILE_N - skipped);
      const int column = tile.column + skipped, columns = min(width, tile.columns - skipped);
      if constexpr (!NARROW_CHUNKS) tma_store_wait<CHUNK_SLOTS - 1>();
      meet_chunk_writers(warp);
      stage_chunk(chunk, values[part] + skipped / 2, width, warp);
      if constexpr (!NARROW_CHUNKS) publish_to_tma();
      meet_chunk_writers(warp);
      if constexpr (NARROW_CHUNKS) {
        copy_chunk(chunk, column, columns, row, rows, args);
      } else if constexpr (POOLED) {
        const int first = part_row(warp, part), others = warp % 4 * 16;
        store_chunk(chunk, {tile.row + first, column + others, 0}, columns - others, CHUNK_COLUMNS, tile.rows - first, out, args);
      } else if constexpr (SCHEDULE == Schedule::SDD) {
        if (columns > 0 && elected()) tma_store<false>(out, {skipped % BLOCK, warp_row(warp, part), tile.group + skipped / BLOCK}, chunk);
      } else {
        store_chunk(chunk, {column, row, SCHEDULE == Schedule::SUM ? tile.group : 0}, rows, width, columns, out, args);
      }
      if constexpr (!NARROW_CHUNKS) tma_store_commit();
    }
  }
}

// out = (sum * the token's factor) * the weight row's factor + bias
DEVICE void finish_tile(const Accumulator (&total)[PARTS], int warp, const Tile& tile, const TensorMap& out, const Arguments& args) {
  Values values;
#pragma unroll
  for (int i = 0; i < PARTS * TILE_N / 2; i++) {
    const Sum sum = total[i / (TILE_N / 2)][i % (TILE_N / 2)];
    values[i / (TILE_N / 2)][i % (TILE_N / 2)] = NIBBLES ? (int)sum >> 4 : sum;
  }
  if constexpr (FACTORS) {
    apply_factors<!SWAPPED>(values, warp, tile, args);
    apply_factors<SWAPPED>(values, warp, tile, args);
  }
  if constexpr (BIAS != Type::NONE) {
    const auto load = [&](int row) { return load_bias(args.bias, (i64)tile.group * args.n + row); };
    apply<SWAPPED>(values, warp, tile, load, [](float value, float bias) { return value + bias; });
  }
  store_tile(values, warp, tile, out, args);
}
