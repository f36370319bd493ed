// Upconverts int4 tokens in shared memory, between TMA and the consumers. The low nibbles go to the first of b's boxes
// and the high ones stay in the second, which permutes K just as CodesByNibble permutes the weights'.
#pragma once
#include "pipeline.cuh"

static_assert(!CONVERTER_WARPS || THREADS == 32 * (CONSUMER_WARPS + 1 + CONVERTER_WARPS));

// Each 16-byte piece keeps its place in its box, so the swizzle does not matter.
DEVICE void upconvert_stage(const Stage& stage, int pieces) {
  constexpr int STRIDE = 32 * CONVERTER_WARPS, BOX_BYTES = TILE_N * 128, AT_ONCE = 4;
#pragma unroll 1
  for (int first = threadIdx.x - 32 * (CONSUMER_WARPS + 1); first < pieces; first += AT_ONCE * STRIDE) {
    u32 words[AT_ONCE][4];
    const u32 start = stage.b() + first * 16;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + i * STRIDE < pieces) load_words4(words[i], start + i * STRIDE * 16 + BOX_BYTES);
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      if (first + i * STRIDE >= pieces) break;
#pragma unroll
      for (int box = 0; box < 2; box++) {
        u32 bytes[4];
#pragma unroll
        for (int j = 0; j < 4; j++) bytes[j] = nibbles(words[i][j], box);
        store_words4(start + i * STRIDE * 16 + box * BOX_BYTES, bytes);
      }
    }
  }
  publish_writes();
}

DEVICE void upconvert_tokens() {
  Stage stage;
  TileQueue tiles;
  Tile tile;
  do {
    stage.wait_landed();
    tile = tiles.pop();
#pragma unroll 1
    for (int k_block = 0; k_block < max(tile.k_blocks, 1); k_block++, stage.advance()) {
      stage.wait_landed();
      upconvert_stage(stage, tile.k_blocks > 0 ? min(tile.columns, TILE_N) * 8 : 0);
      barrier_arrive(stage.full());
    }
  } while (tile.k_blocks >= 0);
}
