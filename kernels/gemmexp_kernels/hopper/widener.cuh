// Widens int4 tokens in shared memory, between TMA and the consumers. The low nibbles go to the first of b's boxes
// and the high ones stay in the second, which reorders the sum just as sums.cuh reorders the weights'.
#pragma once
#include "pipeline.cuh"

static_assert(!WIDENERS || THREADS == 32 * (CONSUMER_WARPS + 1 + WIDENERS));

// Each 16-byte piece keeps its place in its box, so the swizzle does not matter.
DEVICE void widen_stage(const Ring& ring, int pieces) {
  constexpr int STRIDE = 32 * WIDENERS, BOX_BYTES = TILE_N * 128, AT_ONCE = 4;
#pragma unroll 1
  for (int first = threadIdx.x - 32 * (CONSUMER_WARPS + 1); first < pieces; first += AT_ONCE * STRIDE) {
    u32 words[AT_ONCE][4];
    const u32 start = ring.b() + first * 16;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + i * STRIDE < pieces) load_words4(words[i], start + i * STRIDE * 16 + BOX_BYTES);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if (first + i * STRIDE >= pieces) break;
#pragma unroll
      for (int box = 0; box < 2; box++) {
        u32 wide[4];
#pragma unroll
        for (int j = 0; j < 4; j++) wide[j] = nibbles(words[i][j], box);
        store_words4(start + i * STRIDE * 16 + box * BOX_BYTES, wide);
      }
    }
  }
  publish_writes();
}

DEVICE void widen_tokens() {
  Ring ring;
  TileQueue tiles;
  Tile tile;
  do {
    ring.wait_landed();
    tile = tiles.pop();
#pragma unroll 1
    for (int step = 0; step < max(tile.steps, 1); step++, ring.advance()) {
      ring.wait_landed();
      widen_stage(ring, tile.steps > 0 ? min(tile.columns, TILE_N) * 8 : 0);
      barrier_arrive(ring.full());
    }
  } while (tile.steps >= 0);
}
