// The producers fill the ring: one warp schedules and loads the operands by TMA, and another copies their scales.
// A tile with no steps, and the end of the work, each take one stage that carries no data.
#pragma once
#include "scheduler.cuh"

// Loads ROWS rows of one step. CTAS CTAs need the same rows, and each fetches its share for all of them.
// `at` and `outer` place the step within the tensor map.
template <bool TRANSPOSED, int ROWS, int CTAS>
DEVICE void load_operand(u32 to, const TensorMap& map, int row, int at, int outer, u32 barrier) {
  constexpr int SHARE = ROWS / CTAS, BOX = TRANSPOSED ? 64 : SHARE;
  const int skipped = blockIdx.x % CTAS * SHARE;
#pragma unroll
  for (int i = 0; i < SHARE; i += BOX) {
    const int first = row + skipped + i;
    tma_load<CTAS>(to + (skipped + i) * 128, map, TRANSPOSED ? Coordinates{first, at, outer} : Coordinates{at, first, outer}, barrier);
  }
}

// Adding to a tile that is not in L2 would stall all SMs on DRAM at once, so the last steps fetch it.
DEVICE void prefetch_output(const TensorMap& out, const Tile& tile, int steps_left, const Arguments& args) {
  const int row = steps_left * 16;
  if (row >= min(TILE_M, tile.rows)) return;
#pragma unroll 1
  for (int column = 0; column < TILE_N; column += CHUNK_COLUMNS)
    tma_prefetch(out, window<16>(tile.column + column, tile.out_row(args) + row, min(16, tile.rows - row)));
}

// Hands a tile from the operands' warp to the scales'.
DEVICE void meet() {
  if constexpr (SCALING != Scaling::NONE) named_barrier<1, 64>();
}

DEVICE void produce_operands(const TensorMap& a, const TensorMap& b, const TensorMap& out, const Arguments& args) {
  Ring ring;
  TileQueue tiles;
  Scheduler scheduler;
  while (true) {
    const Tile tile = scheduler.next(args);
    tiles.push(tile);
    __syncwarp();
    meet();
    if (tile.steps <= 0) {
      ring.wait_empty();
      if (elected()) barrier_arrive(ring.full());
      ring.advance();
      if (tile.steps < 0) break;
    }
#pragma unroll 1
    for (int step = 0; step < tile.steps; step++, ring.advance()) {
      int at = step * STEP, a_outer = 0, b_outer = tile.group;
      if constexpr (BLOCKED) {
        at = 0, a_outer = b_outer = tile.first + step;
      } else if constexpr (SCHEDULE == Schedule::GROUP_SUM) {
        const Coordinates rows = window<STEP>(0, tile.first + at, min(STEP, tile.length - at));
        at = rows.middle, a_outer = b_outer = rows.outer;
      }
      ring.wait_empty();
      if (!elected()) continue;
      barrier_arrive_expecting(ring.full(), A_BYTES + B_BYTES);
      load_operand<A_TRANSPOSED, TILE_M, CLUSTER_N>(ring.a(), a, tile.row, at, a_outer, ring.full());
      load_operand<B_TRANSPOSED, TILE_N, CLUSTER_M>(ring.b(), b, tile.column, at, b_outer, ring.full());
      if constexpr (ACCUMULATE && PREFETCH) prefetch_output(out, tile, tile.steps - 1 - step, args);
    }
  }
  // The other CTA still arrives on this one's barriers: outlive those arrivals.
  if constexpr (CLUSTER > 1)
    for (int i = 1; i < STAGES; i++, ring.advance()) ring.wait_empty();
}

// Copies a lane's every 32nd scale. Those past `left` stay stale: they only scale outputs that are never stored.
template <int COUNT> DEVICE void copy_scales(u32 to, const float* from, int left) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 32)
    if (i < left) copy_float(to + i * 4, from + i);
}

// Unlike TMA, 4-byte copies can start at any row, and can put side by side the scales that one consumer thread
// needs: rows r and r + 8 of a, and rows c, c + 1, c + 8 and c + 9 of b.
DEVICE void produce_scales(const Arguments& args) {
  const int lane = threadIdx.x % 32;
  const u32 a_slot = (lane & 16 | lane % 8 * 2 | lane / 8 % 2) * 4;
  const u32 b_slot = (lane & 17 | (lane & 6) * 2 | (lane & 8) / 4) * 4;
  Ring ring;
  TileQueue tiles;
  const auto finish_stage = [&] {
    barrier_arrive_after_copies(ring.full());
    ring.advance();
  };

  while (true) {
    meet();
    const Tile tile = tiles.pop();
    if (tile.steps <= 0) ring.wait_empty(), finish_stage();
    if (tile.steps < 0) break;
    const float* a = args.a_scales + (i64)tile.first * args.a_scale_step_stride + tile.row + lane;
    const float* b = args.b_scales + (i64)tile.first * args.b_scale_step_stride;
    if constexpr (SCALING == Scaling::ROW_BY_ROW) b += tile.column + lane;
    else b += (i64)tile.group * args.b_scale_group_stride + (i64)(tile.column / 128) * args.b_scale_block_stride;
    const int a_left = tile.rows - lane, b_left = args.n - tile.column - lane;
#pragma unroll 1
    for (int left = tile.steps; left > 0; left--, a += args.a_scale_step_stride, b += args.b_scale_step_stride) {
      ring.wait_empty();
      copy_scales<TILE_M>(ring.a_scales() + a_slot, a, a_left);
      if constexpr (SCALING == Scaling::ROW_BY_ROW) copy_scales<TILE_N>(ring.b_scales() + b_slot, b, b_left);
      else if (lane == 0 && b_left > 0) copy_float(ring.b_scales(), b);
      finish_stage();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
