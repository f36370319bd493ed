// The TMA loads that fill one stage with operands, for each schedule. One thread issues them.
#pragma once
#include "sparse_scheduler.cuh"

// Loads ROWS rows of one k-block, from a map whose boxes have BOX rows. CTAS CTAs need the same rows, and each fetches its
// share for all of them.
template <bool TRANSPOSED, int ROWS, int CTAS, int BOX = ROWS / CTAS>
DEVICE void load_operand(u32 to, const TensorMap& map, Box box, u32 barrier) {
  constexpr int SHARE = ROWS / CTAS;
  const int skipped = blockIdx.x % CTAS * SHARE;
#pragma unroll
  for (int i = 0; i < SHARE; i += TRANSPOSED ? 64 : BOX) {
    const int row = box.row + skipped + i;
    tma_load<CTAS>(to + (skipped + i) * 128, map, TRANSPOSED ? Coordinates{row, box.at, box.outer} : Coordinates{box.at, row, box.outer}, barrier);
  }
}

constexpr int TOKEN_CTAS = SWAPPED ? CLUSTER_M : CLUSTER_N, WEIGHT_BYTES = SWAPPED ? A_BYTES : B_BYTES;

// The tokens of a tile in the M_GROUPED schedule. TMA is several times slower over rows that do not exist than over those
// that do, so a partial tile is loaded through the edge map. Its other rows stay stale, and reach no stored output.
// The edge's box has just the rows that whole boxes leave over or, where groups end anywhere, EDGE_ROWS.
class TokenBoxes {
  static constexpr int ROWS = SWAPPED ? TILE_N : TILE_M, SHARE = ROWS / TOKEN_CTAS;
  static constexpr int ACROSS = CONVERTER_WARPS ? 1 : B_BOXES;  // packed tokens land in the last of b's boxes
  static_assert(SCHEDULE != Schedule::M_GROUPED || SHARE % EDGE_ROWS == 0);
  const TensorMap* map;
  int first, skipped, loaded, boxes;

 public:
  DEVICE TokenBoxes(const Maps& maps, const Tile& tile, bool grouped) : skipped(blockIdx.x % TOKEN_CTAS * SHARE) {
    first = (SWAPPED ? tile.column : tile.row) + skipped;
    loaded = min(max(SWAPPED ? tile.columns : tile.rows, 0), ROWS);
    if (grouped) loaded = (loaded + EDGE_ROWS - 1) & -EDGE_ROWS;
    const int mine = loaded - skipped;
    map = mine < SHARE ? &maps.edge : SWAPPED ? &maps.b : &maps.a;
    boxes = mine <= 0 ? 0 : grouped && mine < SHARE ? mine / EDGE_ROWS : 1;
  }

  DEVICE int bytes() const { return loaded * ACROSS * 128; }
  DEVICE bool in_one_box() const { return boxes == 1; }

  template <bool ONE_BOX> DEVICE void load(const Stage& stage, const Tile& tile, int k_block) const {
    const u32 to = (SWAPPED ? stage.b() : stage.a()) + ((B_BOXES - ACROSS) * ROWS + skipped) * 128;
    const int at = (tile.first + k_block) * (CONVERTER_WARPS ? TILE_K / 2 : TILE_K);
#pragma unroll 1
    for (int row = 0; row < (ONE_BOX ? 1 : boxes) * EDGE_ROWS; row += EDGE_ROWS) {
#pragma unroll
      for (int i = 0; i < ACROSS; i++)
        tma_load<TOKEN_CTAS>(to + (i * ROWS + row) * 128, *map, {at + i * TILE_K / B_BOXES, first + row, 0}, stage.landed());
    }
  }
};

// Tiles of 64 rows, and narrow packed ones, are for few tokens, where reading the weights is all the work. Only they gain by a cache hint.
constexpr bool EVICTS_FIRST = (PACKED ? TILE_N <= 64 : TILE_M == 64) && MULTICAST == 1 && !B_TRANSPOSED;

// A bulk copy has no bounds of its own, so it takes only the records that exist. A cluster's second CTA may have none.
DEVICE int weight_bytes(const Tile& tile, const Arguments& args) {
  return PACKED ? min(TILE_M, (MULTICAST > 1 ? max(args.n - tile.row, 0) : args.n - tile.row) + 15 & -16) * A_ROW_BYTES : WEIGHT_BYTES;
}

constexpr int WEIGHT_ROWS = WEIGHT_BYTES / 128 / HALVES, WEIGHT_CTAS = MULTICAST / TOKEN_CTAS;

template <bool ONCE, bool APART = false>
DEVICE void load_weights(const Stage& stage, const Maps& maps, const Arguments& args, const Tile& tile, int k_block) {
  if constexpr (PACKED) {
    const int block = tile.group * ((args.k + TILE_K - 1) / TILE_K) + tile.first + k_block;
    const char* const from = args.packed + ((i64)block * (args.n + 15 & -16) + tile.row) * A_ROW_BYTES;
    if (MULTICAST == 1 || tile.row < args.n) bulk_load<ONCE>(stage.a(), from, weight_bytes(tile, args), stage.landed());
    return;
  }
  const TensorMap& map = SWAPPED ? maps.a : maps.b;
  Box box = {SWAPPED ? tile.row : tile.column, (tile.first + k_block) * (INT4_A ? TILE_K / 2 : TILE_K), tile.group};
#pragma unroll
  for (int half = 0; half < HALVES; half++, box.row += args.n) {
    const u32 to = (SWAPPED ? stage.a() : stage.b()) + half * WEIGHT_ROWS * 128;
    if constexpr (ONCE) tma_load_once(to, map, {box.at, box.row, box.outer}, stage.landed());
    else load_operand<B_TRANSPOSED, WEIGHT_ROWS, APART ? 1 : WEIGHT_CTAS, WEIGHT_ROWS / WEIGHT_CTAS>(to, map, box, stage.landed());
  }
}

// A window map (tensor_maps.py) reads zeros before its first row. Starting early ends the box with the group.
DEVICE void load_k_grouped(const Stage& stage, const Maps& maps, const Tile& tile, int k_block) {
  const int at = BLOCKED ? 0 : min(0, tile.length - (k_block + 1) * TILE_K), outer = tile.first + k_block * (BLOCKED ? 1 : TILE_K);
  barrier_arrive_expecting(stage.landed(), A_BYTES + B_BYTES);
  load_operand<A_TRANSPOSED, TILE_M, CLUSTER_N>(stage.a(), maps.a, {tile.row, at, outer}, stage.landed());
  load_operand<B_TRANSPOSED, TILE_N, CLUSTER_M>(stage.b(), maps.b, {tile.column, at, outer}, stage.landed());
}

DEVICE void load_sparse(const Stage& stage, const Maps& maps, const SparseBoxes& k_block) {
  barrier_arrive_expecting(stage.landed(), A_BYTES + B_BYTES);
  if (PAIRED && k_block.apart) {
    load_operand<A_TRANSPOSED, TILE_M, 1, TILE_M / CLUSTER_N>(stage.a(), maps.a, k_block.a, stage.landed());
    load_operand<B_TRANSPOSED, TILE_N, 1, TILE_N / CLUSTER_M>(stage.b(), maps.b, k_block.b, stage.landed());
    return;
  }
  constexpr int B_ROWS = SCHEDULE == Schedule::SDD ? BLOCK : TILE_N;
  load_operand<A_TRANSPOSED, TILE_M, CLUSTER_N>(stage.a(), maps.a, k_block.a, stage.landed());
#pragma unroll
  for (int i = 0; i < TILE_N; i += B_ROWS)
    load_operand<B_TRANSPOSED, B_ROWS, CLUSTER_M>(stage.b() + i * 128, maps.b, {i ? k_block.second_row : k_block.b.row, k_block.b.at, k_block.b.outer}, stage.landed());
}
