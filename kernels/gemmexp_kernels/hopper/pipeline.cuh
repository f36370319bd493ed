// What the producers and the consumers share: the kernel's arguments, shared memory, and the ring of stages.
// out[m, n] = a[m, k] b[n, k]^T. The constants in capitals that are not defined here come from config.py.
#pragma once
#include "config.cuh"

// The same fields as Arguments in launch.py. Strides count floats.
struct Arguments {
  const int* splits;
  const float *a_scales, *b_scales;
  const void* bias;
  int m, n, k, groups;
  int a_scale_step_stride, b_scale_step_stride, b_scale_block_stride, b_scale_group_stride;
};

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int CONSUMER_WARPS = 8;
constexpr int PARTS = TILE_M / 128;        // 64-row accumulators in each of the two consumer warpgroups
constexpr int STEP = 128 / OPERAND_BYTES;  // a stage holds one 128-byte swizzle span of the sum
constexpr int A_BYTES = TILE_M * 128, B_BYTES = TILE_N * 128;
constexpr int CHUNK_BYTES = 16 * 128;      // the epilogue's unit: one warp's 16 rows, one swizzle span wide
constexpr int CHUNK_COLUMNS = 128 / (OUT == Type::FP32 ? 4 : 2);

struct Tile {
  int steps;  // a tile with none stores zeros; fewer than none ends the kernel
  int group;
  int row, rows;  // the first of a's rows, and how many from there on belong to the group
  int column;
  int first, length;  // the tile's part of the sum; blocked operands count `first` in steps

  DEVICE int out_row(const Arguments& args) const { return SCHEDULE == Schedule::GROUP_SUM ? group * args.m + row : row; }
};

// The producer runs at most STAGES tiles ahead of the one whose epilogue is running.
constexpr int QUEUE = 16, QUEUE_ENTRY_BYTES = 32;
static_assert(STAGES + 2 <= QUEUE);

struct Shared {
  static constexpr int SCALE_BYTES = SCALING == Scaling::NONE ? 0 : TILE_M * 4 + (SCALING == Scaling::ROW_BY_ROW ? TILE_N * 4 : 16);
  static constexpr int A = 0, B = A + STAGES * A_BYTES, CHUNKS = B + STAGES * B_BYTES;
  static constexpr int SCALES = CHUNKS + CONSUMER_WARPS * CHUNK_SLOTS * CHUNK_BYTES, TILES = SCALES + STAGES * SCALE_BYTES;
  static constexpr int FULL = TILES + QUEUE * QUEUE_ENTRY_BYTES, EMPTY = FULL + STAGES * 8, END = EMPTY + STAGES * 8;
  static_assert(END == SHARED_BYTES, "config.py and pipeline.cuh disagree about shared memory");

  DEVICE static u32 at(int offset) {
    extern __shared__ __align__(1024) char memory[];
    return (u32)__cvta_generic_to_shared(memory) + offset;
  }
};

// A position in the ring. Every warp walks the same sequence of stages with a Ring of its own.
struct Ring {
  u32 stage = 0, phase = 0;

  DEVICE u32 a() const { return Shared::at(Shared::A) + stage * A_BYTES; }
  DEVICE u32 b() const { return Shared::at(Shared::B) + stage * B_BYTES; }
  DEVICE u32 a_scales() const { return Shared::at(Shared::SCALES) + stage * Shared::SCALE_BYTES; }
  DEVICE u32 b_scales() const { return a_scales() + TILE_M * 4; }
  DEVICE u32 full() const { return Shared::at(Shared::FULL) + stage * 8; }
  DEVICE u32 empty() const { return Shared::at(Shared::EMPTY) + stage * 8; }

  DEVICE void wait_empty() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void wait_full() const { barrier_wait(full(), phase); }

  // Called by each consumer warp. Both CTAs of a cluster write into a stage, so both must hear that it is free.
  DEVICE void release() const {
    const u32 lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) barrier_arrive_in(empty(), lane);
    else barrier_arrive(empty());
  }

  DEVICE void advance() {
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    phase ^= stage == 0;
  }
};

// Only one warp schedules, which leaves the others' registers free. Its tiles go through this queue, and become
// visible to the consumers with their first stage.
struct TileQueue {
  u32 count = 0;

  DEVICE u32 entry() const { return Shared::at(Shared::TILES) + count % QUEUE * QUEUE_ENTRY_BYTES; }
  DEVICE int field(int index) const { return uniform(load_int(entry() + index * 4)); }

  DEVICE void push(const Tile& tile) {
    const int fields[] = {tile.steps, tile.group, tile.row, tile.rows, tile.column, tile.first};
#pragma unroll
    for (int i = 0; i < 6; i++) store_int(entry() + i * 4, fields[i]);
    count++;
  }

  DEVICE int next_steps() const { return field(0); }

  DEVICE Tile pop() {
    const Tile tile = {field(0), field(1), field(2), field(3), field(4), field(5)};
    count++;
    return tile;
  }
};

DEVICE void init_barriers() {
  if (threadIdx.x == 0) {
    for (Ring ring; ring.phase == 0; ring.advance()) {
      barrier_init(ring.full(), SCALING == Scaling::NONE ? 1 : 1 + 32);
      barrier_init(ring.empty(), CONSUMER_WARPS * CLUSTER);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  else __syncthreads();
}
