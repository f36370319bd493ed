// What the producers and the consumers share: the kernel's arguments, shared memory, and the ring of stages.
// out = a[m, k] b[n, k]^T. The constants in capitals that are not defined here come from config.py.
#pragma once
#include "config.cuh"

// Strides count floats. `row_stride` goes from one row's scale to the next, or from one block of rows to the next.
struct Scales {
  const float* first;
  int step_stride, row_stride;
  i64 group_stride;
};

// A block-sparse matrix's indices, by the block rows of the matrix as it is multiplied. The same as TOPOLOGY in launch.py.
struct Topology {
  const int *offsets, *row_indices, *column_indices;
  const int* block_numbers;     // where each entry's block is stored, if the matrix is transposed
  int blocks, mean_row_blocks;  // spare ones included; the mean is rounded up
};

// The same as HeadStart in launch.py.
struct HeadStart { u32 clusters, per_band_row; };

// The same fields as ARGUMENTS in launch.py, and then the topology. Without splits there is one group.
struct Arguments {
  const int* splits;
  HeadStart head_start;
  int m, n, k, groups;
  const void* bias;
  char* out;
  Scales a_scales, b_scales;
  Topology topology;
};
static_assert(sizeof(Arguments) == 136);

// Only the ROWS schedule has an edge: see TokenBoxes in loads.cuh.
struct Maps { TensorMap a, b, out, edge; };

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N * SPLIT, MULTICAST = CLUSTER_M * CLUSTER_N;
static_assert(SPLIT == 1 || MULTICAST == 1);
constexpr bool SCALED = A_SCALING != Scaling::NONE, SPARSE = SCHEDULE != Schedule::ROWS && SCHEDULE != Schedule::SUM;
constexpr int BLOCK = 128;  // the side of a sparse matrix's blocks
constexpr int PART_ROWS = CONSUMER_WARPS * 16, PARTS = TILE_M / PART_ROWS;  // each warpgroup has 64 rows of each part
constexpr int A_BYTES = TILE_M * 128, B_BOXES = NIBBLES ? 2 : 1, B_BYTES = B_BOXES * TILE_N * 128;
constexpr int CHUNK_BYTES = 16 * 128;  // the epilogue's unit: one warp's 16 rows, one swizzle span wide

struct Tile {
  int steps;  // a tile with none stores zeros; fewer than none ends the kernel
  int group;
  int row, rows;        // the first of a's rows, and how many from there on belong to the group
  int column, columns;  // the same for b's rows
  int first, length;    // the tile's part of the sum: see the schedulers
  bool alone;           // no other tile reads its weights
};

// The producer runs at most STAGES tiles ahead of the one whose epilogue is running.
constexpr int QUEUE = 16, QUEUE_ENTRY_BYTES = 32;
static_assert(STAGES >= 2 && STAGES + 2 <= QUEUE);

struct Shared {
  static constexpr int SCALE_BYTES = A_SCALE_BYTES + B_SCALE_BYTES;
  static constexpr int A = 0, B = A + STAGES * A_BYTES, CHUNKS = B + STAGES * B_BYTES;
  static constexpr int INBOX = CHUNKS + (SPLIT > 1 ? 0 : CONSUMER_WARPS * CHUNK_SLOTS * CHUNK_BYTES), SCALES = INBOX + INBOX_BYTES;
  static constexpr int TILES = SCALES + STAGES * SCALE_BYTES, FULL = TILES + QUEUE * QUEUE_ENTRY_BYTES;
  static constexpr int EMPTY = FULL + STAGES * 8, LANDED = EMPTY + STAGES * 8;
  static constexpr int DELIVERED = LANDED + (WIDENERS ? STAGES * 8 : 0), END = DELIVERED + 8;
  static_assert(END == SHARED_BYTES, "config.py and pipeline.cuh disagree about shared memory");

  DEVICE static u32 at(int offset) {
    extern __shared__ __align__(1024) char memory[];
    return (u32)__cvta_generic_to_shared(memory) + offset;
  }
};

enum NamedBarrier { EVERYONE, PRODUCERS, FIRST_WARPGROUP };

DEVICE int lane() { return threadIdx.x % 32; }

// Hopper has no int4 product, but a nibble in the top half of a byte is an int8 of 16 times its value.
DEVICE u32 nibbles(u32 packed, bool high) { return (high ? packed : packed << 4) & 0xF0F0F0F0; }

// A position in the ring. Every warp walks the same sequence of stages with a Ring of its own.
struct Ring {
  u32 stage = 0, phase = 0;

  DEVICE u32 a() const { return Shared::at(Shared::A) + stage * A_BYTES; }
  DEVICE u32 b() const { return Shared::at(Shared::B) + stage * B_BYTES; }
  DEVICE u32 a_scales() const { return Shared::at(Shared::SCALES) + stage * Shared::SCALE_BYTES; }
  DEVICE u32 b_scales() const { return a_scales() + A_SCALE_BYTES; }
  DEVICE u32 full() const { return Shared::at(Shared::FULL) + stage * 8; }
  DEVICE u32 landed() const { return WIDENERS ? Shared::at(Shared::LANDED) + stage * 8 : full(); }  // what TMA completes
  DEVICE u32 empty() const { return Shared::at(Shared::EMPTY) + stage * 8; }

  DEVICE void wait_empty() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void wait_landed() const { barrier_wait(landed(), phase); }
  DEVICE void wait_full() const { barrier_wait(full(), phase); }

  // Called by each consumer warp. Both CTAs of a multicast write into a stage, so both must hear that it is free.
  DEVICE void release() const {
    if (lane() >= MULTICAST) return;
    if constexpr (MULTICAST > 1) barrier_arrive_in(empty(), lane());
    else barrier_arrive(empty());
  }

  DEVICE Ring next() const { return stage == STAGES - 1 ? Ring{0, phase ^ 1} : Ring{stage + 1, phase}; }
  DEVICE void advance() { *this = next(); }
};

// Only one warp schedules, which leaves the others' registers free. Its tiles go through this queue, and become
// visible to the consumers with their first stage.
struct TileQueue {
  u32 count = 0;

  DEVICE u32 entry() const { return Shared::at(Shared::TILES) + count % QUEUE * QUEUE_ENTRY_BYTES; }
  DEVICE int field(int index) const { return uniform(load_word(entry() + index * 4)); }

  DEVICE void push(const Tile& tile) {
    const int fields[] = {tile.steps, tile.group, tile.row, tile.rows, tile.column, tile.columns, tile.first};
#pragma unroll
    for (int i = 0; i < 7; i++) store_word(entry() + i * 4, fields[i]);
    count++;
  }

  DEVICE Tile front() const { return {field(0), field(1), field(2), field(3), field(4), field(5), field(6)}; }

  DEVICE Tile pop() {
    const Tile tile = front();
    count++;
    return tile;
  }
};

// The CTAs that share a sum deal out the consumer warps, and each finishes the rows of those it is dealt.
DEVICE int owner_of(int warp) { return warp % SPLIT; }
constexpr int SHARE_BYTES = PARTS * 16 * TILE_N * 4;
DEVICE u32 inbox_of(int warp) { return Shared::at(Shared::INBOX) + warp / SPLIT * (SPLIT - 1) * SHARE_BYTES; }

DEVICE void init_landed(u32 from, u32 to) {
#pragma unroll
  for (u32 stage = from; stage < to; stage++) barrier_init(Ring{stage}.landed(), SCALED ? 1 + 32 : 1);
}

// All but those that the head start needs first.
DEVICE void init_barriers() {
  init_landed(HEAD_STEPS, STAGES);
#pragma unroll
  for (u32 stage = 0; stage < STAGES; stage++) {
    if constexpr (WIDENERS) barrier_init(Ring{stage}.full(), 32 * WIDENERS);
    barrier_init(Ring{stage}.empty(), CONSUMER_WARPS * MULTICAST);
  }
  if constexpr (SPLIT > 1) {
    const int owned = (CONSUMER_WARPS + SPLIT - 1 - blockIdx.x % SPLIT) / SPLIT;
    barrier_init(Shared::at(Shared::DELIVERED), 1);
    barrier_arrive_expecting(Shared::at(Shared::DELIVERED), owned * (SPLIT - 1) * SHARE_BYTES);
  }
  publish_barriers();
}

// Every warp calls this once, before it uses a barrier. A split sum waits for the other CTAs only at its end.
DEVICE void await_barriers() {
  __syncwarp();
  if constexpr (CLUSTER > 1) cluster_arrive();
  named_barrier<THREADS>(EVERYONE);
  if constexpr (MULTICAST > 1) cluster_wait();
}
