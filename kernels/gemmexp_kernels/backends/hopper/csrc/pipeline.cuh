// What the producers and the consumers share: the kernel's arguments, shared memory, and the circular buffer of stages.
// out = a[m, k] b[n, k]^T. The constants in capitals that are not defined here come from config.py.
#pragma once
#include "config.cuh"

// Strides count floats. `row_stride` goes from one row's scale to the next, or from one block of rows to the next.
struct Scales {
  const float* first;
  int k_stride, row_stride;
  i64 group_stride;
};

// A block-sparse matrix's indices, by the block rows of the matrix as it is multiplied.
struct Topology {
  const int *offsets, *row_indices, *column_indices;
  const int* block_numbers;     // where each entry's block is stored, if the matrix is transposed
  int blocks, mean_row_blocks;  // spare ones included; the mean is rounded up
};

// See prologue.cuh.
struct Prefetch { u32 clusters, reciprocal_height; };

// What the GEMMs of an MoE layer have besides. All matrices are contiguous, and have a row for each of out's.
struct Experts {
  const int *tokens, *choices;  // each row's place in x, and among the router's weights
  const void* router;
  char *pre, *weighted;
  float* by_block;  // out's scales, or the router's gradient: a vector for each block of out's columns
  i64 by_block_stride;
};

// arguments.py mirrors this struct and its members. Without splits there is one group.
struct Arguments {
  const int* splits;
  Prefetch prefetch;
  int m, n, k, groups;
  char* out;
  i64 out_row_bytes, out_group_bytes;
  Scales a_scales, b_scales;
  const void* bias;
  Topology topology;
  const char* packed;
  const char* x;  // the tokens, for all but TMA; contiguous if they are gathered or quantized on their way in
  Experts experts;
  i64 x_row_bytes;  // for prologue.cuh
};
static_assert(sizeof(Arguments) == 232);

// Only the M_GROUPED schedule has an edge: see TokenBoxes in loads.cuh.
struct Maps { TensorMap a, b, out, edge; };

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N * SPLIT_K, MULTICAST = CLUSTER_M * CLUSTER_N;
static_assert(SPLIT_K == 1 || MULTICAST == 1);
constexpr bool SCALED = A_SCALING != Scaling::NONE, SPARSE = SCHEDULE != Schedule::M_GROUPED && SCHEDULE != Schedule::K_GROUPED;
constexpr int BLOCK = 128;  // the side of a sparse matrix's blocks
constexpr int PART_ROWS = CONSUMER_WARPS * 16, PARTS = TILE_M / PART_ROWS;  // each warpgroup has 64 rows of each part
constexpr bool LARGEST_TILE = TILE_M * TILE_N >= 128 * 256;  // for GEMMs so long that their first and last microsecond do not matter
constexpr int A_BYTES = TILE_M * A_ROW_BYTES, B_BYTES = B_BOXES * TILE_N * 128;
// Under a gated activation b has 2 n rows, and a tile takes as many from each half.
constexpr int TILE_COLUMNS = TILE_N / HALVES;
// A tile starts at a multiple of so many of b's rows, so only there can two of its blocks of scales meet.
constexpr int COLUMN_STEP = TILE_N % 128 ? TILE_N & -TILE_N : 128;
constexpr int COPYING_WARPS = SCALED + GATHER_WARPS;  // they fill stages by cp.async
constexpr int CHUNK_BYTES = 16 * 128;  // the epilogue's unit: one warp's 16 rows, one swizzle span wide

struct Tile {
  int k_blocks;  // a tile with none stores zeros; fewer than none ends the kernel
  int group;
  int row, rows;        // the first of a's rows, and how many from there on belong to the group
  int column, columns;  // the same for b's rows
  int first, length;    // the tile's part of K: see the schedulers
  bool alone;           // no other tile reads its weights
};

// The producer runs at most STAGES tiles ahead of the one whose epilogue is running.
constexpr int QUEUE = 16, QUEUE_ENTRY_BYTES = 32;
static_assert(STAGES >= 2 && STAGES + 2 <= QUEUE);

struct Shared {
  static constexpr int SCALE_BYTES = A_SCALE_BYTES + B_SCALE_BYTES;
  static constexpr int A = 0, B = (A + STAGES * A_BYTES + 1023) / 1024 * 1024, CHUNKS = B + STAGES * B_BYTES;
  static constexpr int REDUCTION = CHUNKS + (SPLIT_K > 1 ? 0 : CONSUMER_WARPS * CHUNK_SLOTS * CHUNK_BYTES), SCALES = REDUCTION + REDUCTION_BYTES;
  static constexpr int TILES = SCALES + STAGES * SCALE_BYTES, FULL = TILES + QUEUE * QUEUE_ENTRY_BYTES;
  static constexpr int EMPTY = FULL + STAGES * 8, LANDED = EMPTY + STAGES * 8;
  static constexpr int DELIVERED = LANDED + (CONVERTER_WARPS ? STAGES * 8 : 0), END = DELIVERED + 8;
  static_assert(END == SHARED_BYTES, "config.py and pipeline.cuh disagree about shared memory");

  DEVICE static u32 at(int offset) {
    extern __shared__ __align__(1024) char memory[];
    return (u32)__cvta_generic_to_shared(memory) + offset;
  }
};

enum NamedBarrier { EVERYONE, PRODUCERS, FIRST_TURN, FIRST_WARPGROUP = FIRST_TURN + 2 };

// Hopper has no int4 wgmma, but a nibble in the top half of a byte is an int8 of 16 times its value.
DEVICE u32 nibbles(u32 packed, bool high) { return (high ? packed : packed << 4) & 0xF0F0F0F0; }

// A stage of the pipeline and its phase, as in CUTLASS's PipelineState. Every warp walks the same sequence with its own.
struct Stage {
  u32 index = 0, phase = 0;

  DEVICE u32 a() const { return Shared::at(Shared::A) + index * A_BYTES; }
  DEVICE u32 b() const { return Shared::at(Shared::B) + index * B_BYTES; }
  DEVICE u32 a_scales() const { return Shared::at(Shared::SCALES) + index * Shared::SCALE_BYTES; }
  DEVICE u32 b_scales() const { return a_scales() + A_SCALE_BYTES; }
  DEVICE u32 full() const { return Shared::at(Shared::FULL) + index * 8; }
  DEVICE u32 landed() const { return CONVERTER_WARPS ? Shared::at(Shared::LANDED) + index * 8 : full(); }  // what TMA completes
  DEVICE u32 empty() const { return Shared::at(Shared::EMPTY) + index * 8; }

  DEVICE void wait_empty() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void wait_landed() const { barrier_wait(landed(), phase); }
  DEVICE void wait_full() const { barrier_wait(full(), phase); }

  // Called by each consumer warp. Both CTAs of a multicast write into a stage, so both must hear that it is free.
  DEVICE void release() const {
    if (lane() >= MULTICAST) return;
    if constexpr (MULTICAST > 1) barrier_arrive_in(empty(), lane());
    else barrier_arrive(empty());
  }

  DEVICE Stage next() const { return index == STAGES - 1 ? Stage{0, phase ^ 1} : Stage{index + 1, phase}; }
  DEVICE void advance() { *this = next(); }
};

// Only one warp schedules, which leaves the others' registers free. Its tiles go through this queue, and become
// visible to the consumers with their first stage.
struct TileQueue {
  u32 count = 0;

  DEVICE u32 entry() const { return Shared::at(Shared::TILES) + count % QUEUE * QUEUE_ENTRY_BYTES; }
  DEVICE int field(int index) const { return uniform(load_word(entry() + index * 4)); }

  DEVICE void push(const Tile& tile) {
    const int fields[] = {tile.k_blocks, tile.group, tile.row, tile.rows, tile.column, tile.columns, tile.first};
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

// Under split-K each consumer warp has an owner among the CTAs, which reduces and stores that warp's rows.
DEVICE int owner_of(int warp) { return warp % SPLIT_K; }
constexpr int PARTIAL_BYTES = PARTS * 16 * TILE_N * 4;
DEVICE u32 reduction_buffer(int warp) { return Shared::at(Shared::REDUCTION) + warp / SPLIT_K * (SPLIT_K - 1) * PARTIAL_BYTES; }

DEVICE void init_landed(u32 from, u32 to) {
#pragma unroll
  for (u32 index = from; index < to; index++) barrier_init(Stage{index}.landed(), 1 + 32 * COPYING_WARPS + TEAM_WARPS);
}

// All but those that the prologue prefetch needs first.
DEVICE void init_barriers() {
  init_landed(PREFETCHED, STAGES);
#pragma unroll
  for (u32 index = 0; index < STAGES; index++) {
    if constexpr (CONVERTER_WARPS) barrier_init(Stage{index}.full(), 32 * CONVERTER_WARPS);
    barrier_init(Stage{index}.empty(), CONSUMER_WARPS * MULTICAST);
  }
  if constexpr (SPLIT_K > 1) {
    const int owned = (CONSUMER_WARPS + SPLIT_K - 1 - blockIdx.x % SPLIT_K) / SPLIT_K;
    barrier_init(Shared::at(Shared::DELIVERED), 1);
    barrier_arrive_expecting(Shared::at(Shared::DELIVERED), owned * (SPLIT_K - 1) * PARTIAL_BYTES);
  }
  publish_barriers();
}

// Every warp calls this once, before it uses a barrier. A split-K tile waits for the other CTAs only at its end.
DEVICE void await_barriers() {
  __syncwarp();
  if constexpr (CLUSTER > 1) cluster_arrive();
  named_barrier<THREADS>(EVERYONE);
  if constexpr (MULTICAST > 1) cluster_wait();
}
