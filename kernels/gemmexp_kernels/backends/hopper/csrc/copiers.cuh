// The producer warps that use cp.async: one copies the operands' scales, and the others gather tokens.
#pragma once
#include "producer.cuh"

// Follows the scheduling warp. `copier_of(tile)` gives what fills a stage with this thread's part of the next k-block.
template <class CopierOf> DEVICE void copy_tiles(CopierOf copier_of) {
  Stage stage;
  TileQueue tiles;
  const auto finish_stage = [&] {
    barrier_arrive_after_copies(stage.landed());
    stage.advance();
  };

  while (true) {
    meet();
    const Tile tile = tiles.pop();
    if (tile.k_blocks <= 0) stage.wait_empty(), finish_stage();
    if (tile.k_blocks < 0) break;
    auto copy = copier_of(tile);
#pragma unroll 1
    for (int left = tile.k_blocks; left > 0; left--) {
      stage.wait_empty();
      copy(stage);
      finish_stage();
    }
  }
  wait_for_copies();
}

// One lane's part in copying an operand's scales for a tile of ROWS rows.
// Scales of rows that do not exist stay stale: they only reach outputs that are never stored.
template <Scaling SCALING, int ROWS, bool GATHERED = false> struct ScaleCopier {
  static constexpr int COPIES = SCALING == Scaling::ROW ? (ROWS + 31) / 32 : 1;
  const float* from;
  int left;
  u32 gathered[GATHERED ? COPIES : 1];

  DEVICE ScaleCopier(const Scales& scales, const Tile& tile, int row, int rows, const Arguments& args) {
    from = scales.first + (i64)tile.first * scales.k_stride + tile.group * scales.group_stride;
    if constexpr (SCALING == Scaling::ROW) from += GATHERED ? 0 : row + lane(), left = min(rows, ROWS) - lane();
    else if constexpr (HALVES > 1) from += (i64)((row + lane() * args.n) / 128) * scales.row_stride, left = rows > 0 && lane() < HALVES;
    else from += (i64)(row / 128 + lane()) * scales.row_stride, left = rows > 0 ? row % 128 + min(rows, ROWS) - lane() * 128 : 0;
#pragma unroll
    for (int i = 0; i < GATHERED * COPIES; i++)
      gathered[i] = i * 32 < left ? load_global<4>(args.experts.tokens, row + lane() + i * 32) * scales.row_stride : 0;
  }

  DEVICE void copy(u32 to, int slot, const Scales& scales) {
    to += (SCALING == Scaling::ROW ? slot : lane()) * 4;
    pin(to);  // or each copy's offset gets one of this warp's few registers
#pragma unroll
    for (int i = 0; i < COPIES; i++)
      if (i * 32 < left) copy_float(to + i * 128, from + (GATHERED ? gathered[i * GATHERED] : i * 32));
    from += scales.k_stride;
  }
};

// Unlike TMA, 4-byte copies can start at any row, and can put side by side the scales that one consumer thread
// needs: rows r and r + 8 of a, and rows c, c + 1, c + 8 and c + 9 of b.
DEVICE int slot_of_b_scale(int row) { return row & ~14 | (row & 6) * 2 | (row & 8) / 4; }

DEVICE void produce_scales(const Arguments& args) {
  const int a_slot = lane() & 16 | lane() % 8 * 2 | lane() / 8 % 2;
  const int b_slot = slot_of_b_scale(lane());
  copy_tiles([&](const Tile& tile) {
    ScaleCopier<A_SCALING, TILE_M, SCALED && GATHER_WARPS> a(args.a_scales, tile, tile.row, tile.rows, args);
    ScaleCopier<B_SCALING, TILE_N> b(args.b_scales, tile, tile.column, tile.columns, args);
    return [=, &args](const Stage& stage) mutable {
      a.copy(stage.a_scales(), a_slot, args.a_scales);
      if constexpr (!QUANTIZER_WARPS) b.copy(stage.b_scales(), b_slot, args.b_scales);
    };
  });
}

// Hopper's TMA cannot gather. The warps take runs of 4 rows in turn, and a thread the same 16-byte piece of each of its
// rows. They barely keep up with the tensor cores, so each copy must cost few instructions. Rows that do not exist
// stay stale, and the end of K is filled with zeros.
DEVICE void gather_tokens(const Arguments& args, int warp) {
  static_assert(!GATHER_WARPS || (!SWAPPED && SPLIT_K == 1 && CLUSTER_N == 1));
  constexpr int STRIDE = 4 * (GATHER_WARPS ? GATHER_WARPS : 1), RUNS = (TILE_M + STRIDE - 1) / STRIDE;
  const int piece = lane() % 8, first = warp * 4 + lane() / 8;
  const u32 row_bytes = args.k * (128 / TILE_K);
  copy_tiles([&](const Tile& tile) {
    const int left = min(tile.rows, TILE_M) - first;
    u32 starts[RUNS];
#pragma unroll
    for (int i = 0; i < RUNS; i++) starts[i] = i * STRIDE < left ? load_global<4>(args.experts.tokens + tile.row + first, i * STRIDE) : 0;
#pragma unroll
    for (int i = 0; i < RUNS; i++) starts[i] *= row_bytes / 16;
    return [=, &args, at = piece * 16u](const Stage& stage) mutable {
      u32 to = stage.a() + first * 128 + (piece ^ first % 8) * 16;
      const char* from = args.x + at;
      pin(to), pin(from);
#pragma unroll
      for (int i = 0; i < RUNS; i++)
        copy_piece((to ^ i * STRIDE % 8 * 16) + i * STRIDE * 128, from, starts[i], at < row_bytes, i * STRIDE < left);
      at += 128;
    };
  });
}
