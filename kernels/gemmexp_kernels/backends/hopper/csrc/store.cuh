// For epilogues: from registers to memory. Each warp stages and stores its own rows, so no warp waits for another,
// except in a WARPGROUP_STORE.
#pragma once
#include "mainloop.cuh"

enum class Write { STORE, ADD };

constexpr int OUT_BYTES = OUT == Type::FP32 ? 4 : 2, CHUNK_COLUMNS = 128 / OUT_BYTES;
static_assert(!SWAPPED || OUT_BYTES == 2);

DEVICE u32 to_16_bits(const float* v) { return to_pair<OUT>(v[0], v[1]); }

// A chunk is rows of the output in 16-byte pieces: 16 rows of 8, under TMA's swizzle. A warp of a swapped tile has only
// 2 pieces of each row. In a WARPGROUP_STORE, the four of a warpgroup fill each other's chunks; otherwise a chunk is 64 rows of 2.
constexpr bool NARROW_CHUNKS = SWAPPED && !WARPGROUP_STORE;
constexpr int PIECES = NARROW_CHUNKS ? 2 : 8, CHUNK_ROWS = !NARROW_CHUNKS ? 16 : TILE_N < 64 ? TILE_N : 64;
// TMA stores under the next tile's mainloop. Split-K and 64-row tiles seldom have a next one, and plain stores end sooner.
constexpr bool TMA_STORES = !NARROW_CHUNKS && (LARGEST_TILE || (SPLIT_K == 1 && TILE_M > 64));
DEVICE u32 piece_at(u32 chunk, int row, int piece) { return chunk + (row * PIECES + (piece ^ row * PIECES / 8 % PIECES)) * 16; }

// A warp that finishes a split-K tile has emptied its reduction buffer, which takes a chunk's place and leaves more room for stages.
DEVICE u32 chunk_of(int warp, int slot) {
  static_assert(SPLIT_K == 1 || (PARTIAL_BYTES % 1024 == 0 && (SWAPPED || PARTIAL_BYTES >= CHUNK_BYTES)));
  return SPLIT_K > 1 ? reduction_buffer(warp) : Shared::at(Shared::CHUNKS) + (warp * CHUNK_SLOTS + slot) * CHUNK_BYTES;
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
      const u32 at = WARPGROUP_STORE ? piece_at(chunk + (i - warp % 4) * CHUNK_SLOTS * CHUNK_BYTES, token, warp % 4 * 2 + half)
                     : SWAPPED       ? piece_at(chunk, i * 16 + token, half)
                                     : piece_at(chunk, lane() % 16, i * 2 + lane() / 16);
      store_matrices4<SWAPPED>(at, to_16_bits(u), to_16_bits(u + 2), to_16_bits(u + 4), to_16_bits(u + 6));
    }
  }
}

template <Write WRITE> DEVICE void write_element(char* to, u32 from) {
  if constexpr (OUT == Type::FP32) {
    if constexpr (WRITE == Write::ADD) atomicAdd((float*)to, load_float(from));
    else *(float*)to = load_float(from);
  } else {
    const unsigned short bits = load_word(from & ~3) >> from % 4 * 8;
    if constexpr (WRITE == Write::STORE) *(unsigned short*)to = bits;
    else if constexpr (OUT == Type::BF16) asm volatile("red.global.add.noftz.bf16 [%0], %1;" :: "l"(to), "h"(bits) : "memory");
    else asm volatile("red.global.add.noftz.f16 [%0], %1;" :: "l"(to), "h"(bits) : "memory");
  }
}

// Plain stores. TMA would not stop at the end of a group, or of a tile narrower than its box. It also writes whole
// pieces, and so would pass the end of a RAGGED row: one whose length is no multiple of 16 bytes.
template <Write WRITE> DEVICE void copy_chunk(u32 chunk, Coordinates first, int rows, int columns, const Arguments& args) {
  const int piece = lane() % PIECES, bytes = columns * OUT_BYTES - piece * 16;
  char* const to = args.out + first.outer * args.out_group_bytes + first.middle * args.out_row_bytes + (i64)first.inner * OUT_BYTES + piece * 16;
  if constexpr (!RAGGED && TILE_M * TILE_N <= 128 * 160) {
    // With no branch the loads overlap, which a small GEMM notices. Larger tiles spill, or lose 1-8% in their mainloop.
#pragma unroll
    for (int i = 0; i < CHUNK_ROWS; i += 32 / PIECES) {
      const int row = i + lane() / PIECES;
      uint4 words;
      load_words4(&words.x, piece_at(chunk, row, piece));
      if (bytes > 0 && row < rows) *(uint4*)(to + row * args.out_row_bytes) = words;
    }
    return;
  }
  if (bytes <= 0) return;
#pragma unroll 1
  for (int i = lane() / PIECES; i < rows; i += 32 / PIECES) {
    if (RAGGED && (WRITE == Write::ADD || bytes < 16)) {
#pragma unroll 1
      for (int at = 0; at < min(bytes, 16); at += OUT_BYTES) write_element<WRITE>(to + i * args.out_row_bytes + at, piece_at(chunk, i, piece) + at);
    } else {
      uint4 words;
      load_words4(&words.x, piece_at(chunk, i, piece));
      *(uint4*)(to + i * args.out_row_bytes) = words;
    }
  }
}

// A chunk of up to 16 rows and `width` columns, of which `columns` exist.
template <Write WRITE>
DEVICE void store_chunk(u32 chunk, Coordinates at, int rows, int width, int columns, const TensorMap& out, const Arguments& args) {
  const bool whole = SCHEDULE != Schedule::M_GROUPED || (rows >= 16 && width == CHUNK_COLUMNS);
  if (!TMA_STORES || !whole || (RAGGED && columns < CHUNK_COLUMNS)) copy_chunk<WRITE>(chunk, at, min(16, rows), columns, args);
  else if (elected()) tma_store<WRITE == Write::ADD>(out, at, chunk);
}

DEVICE void meet_chunk_writers(int warp) {
  if constexpr (WARPGROUP_STORE) named_barrier<128>(FIRST_WARPGROUP + warp / 4);
  else __syncwarp();
}

template <Write WRITE> DEVICE void store_tile(const Values& values, int warp, const Tile& tile, const TensorMap& out, const Arguments& args) {
  constexpr int CHUNKS = (TILE_N + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS;
  // Slots are taken in turn, starting over with each tile. Each use commits one group of stores, even an empty one.
  static_assert(PARTS * CHUNKS % CHUNK_SLOTS == 0);
  static_assert(WRITE == Write::STORE || SCHEDULE == Schedule::K_GROUPED);
  static_assert(TMA_STORES || SCHEDULE == Schedule::M_GROUPED);
  static_assert(SCHEDULE == Schedule::M_GROUPED || TILE_N % CHUNK_COLUMNS == 0);
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const int row = tile.row + warp_row(warp, part), rows = min(16, tile.rows - warp_row(warp, part));
#pragma unroll
    for (int i = 0; i < CHUNKS; i++) {
      const u32 chunk = chunk_of(warp, (part * CHUNKS + i) % CHUNK_SLOTS);
      const int skipped = i * CHUNK_COLUMNS, width = min(CHUNK_COLUMNS, TILE_N - skipped);
      const int column = tile.column + skipped, columns = min(width, tile.columns - skipped);
      if constexpr (TMA_STORES) tma_store_wait<CHUNK_SLOTS - 1>();
      meet_chunk_writers(warp);
      stage_chunk(chunk, values[part] + skipped / 2, width, warp);
      if constexpr (TMA_STORES) publish_writes();
      meet_chunk_writers(warp);
      if constexpr (NARROW_CHUNKS) {
        copy_chunk<WRITE>(chunk, {row, column, 0}, columns, rows, args);
      } else if constexpr (WARPGROUP_STORE) {
        const int first = part_row(warp, part), others = warp % 4 * 16;
        store_chunk<WRITE>(chunk, {tile.row + first, column + others, 0}, columns - others, CHUNK_COLUMNS, tile.rows - first, out, args);
      } else if constexpr (SCHEDULE == Schedule::SDD) {
        if (columns > 0 && elected()) tma_store<WRITE == Write::ADD>(out, {skipped % BLOCK, warp_row(warp, part), tile.group + skipped / BLOCK}, chunk);
      } else {
        store_chunk<WRITE>(chunk, {column, row, SCHEDULE == Schedule::K_GROUPED ? tile.group : 0}, rows, width, columns, out, args);
      }
      if constexpr (TMA_STORES) tma_store_commit();
    }
  }
}
