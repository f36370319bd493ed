// From sums to memory. Each warp stages and stores its own rows, so no warp waits for another, unless POOLED.
#pragma once
#include "row_numbers.cuh"

constexpr int OUT_BYTES = OUT == Type::FP32 ? 4 : 2, CHUNK_COLUMNS = 128 / OUT_BYTES;
static_assert(!SWAPPED || OUT_BYTES == 2);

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

// A warp that finishes a split sum has emptied its inbox, which takes a chunk's place and leaves more room for stages.
DEVICE u32 chunk_of(int warp, int slot) {
  static_assert(SPLIT == 1 || (SHARE_BYTES % 1024 == 0 && (SWAPPED || SHARE_BYTES >= CHUNK_BYTES)));
  return SPLIT > 1 ? inbox_of(warp) : Shared::at(Shared::CHUNKS) + (warp * CHUNK_SLOTS + slot) * CHUNK_BYTES;
}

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
      const u32 chunk = chunk_of(warp, (part * CHUNKS + i) % CHUNK_SLOTS);
      const int skipped = i * CHUNK_COLUMNS, width = min(CHUNK_COLUMNS, TILE_N - skipped);
      const int column = tile.column + skipped, columns = min(width, tile.columns - skipped);
      if constexpr (!NARROW_CHUNKS) tma_store_wait<CHUNK_SLOTS - 1>();
      meet_chunk_writers(warp);
      stage_chunk(chunk, values[part] + skipped / 2, width, warp);
      if constexpr (!NARROW_CHUNKS) publish_writes();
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

DEVICE void finish_tile(const Accumulator (&total)[PARTS], const FactorsAndBias& numbers, int warp, const Tile& tile,
                        const TensorMap& out, const Arguments& args) {
  Values values;
#pragma unroll
  for (int i = 0; i < PARTS * TILE_N / 2; i++) {
    const Sum sum = total[i / (TILE_N / 2)][i % (TILE_N / 2)];
    values[i / (TILE_N / 2)][i % (TILE_N / 2)] = NIBBLES ? (int)sum >> (WIDENERS ? 8 : 4) : sum;
  }
  numbers.apply(values);
  store_tile(values, warp, tile, out, args);
}
