// A dense GEMM asks for its first weights before it does anything else, which saves about half a microsecond.
// The gain shrinks with every instruction and jump before the loads, so the host works out all that it can.
#pragma once
#include "loads.cuh"

// How many k-blocks of its first tile's weights this CTA loads here. The producer loads those k-blocks' tokens.
DEVICE int prefetched_k_blocks(const Arguments& args) { return blockIdx.x / CLUSTER < args.prefetch.clusters ? PREFETCHED : 0; }

DEVICE Tile first_tile(const Arguments& args) {
  const Place place = {0, blockIdx.x / CLUSTER * args.prefetch.reciprocal_height >> 16};
  return {0, 0, first_of_a(place), 0, first_of_b(place), 0, first_k_block(args, blockIdx.x % SPLIT_K)};
}

// A spare word of the tile queue gets this value when the earlier kernel has finished. It is only a hint, so nothing
// sets it up: kernel.cu clears it for the next launch.
constexpr u32 FINISHED = 0xF1215ED1, PATIENCE_CYCLES = 300;
DEVICE u32 finished_word() { return Shared::at(Shared::TILES) + 28; }

// Called by one thread. The earlier kernel, most often x's quantizer, may yet write the weights, so they can come no
// further than L2. Where nothing is running, that detour would only delay them.
DEVICE void prefetch_weights_while_waiting(const Maps& maps, const Arguments& args) {
  if (B_TRANSPOSED || !prefetched_k_blocks(args)) return;
  const u32 start = clock();
  while (load_word(finished_word()) != FINISHED && (u32)clock() - start < PATIENCE_CYCLES);
  if (load_word(finished_word()) != FINISHED) {
    const Tile tile = first_tile(args);
#pragma unroll 1
    for (int k_block = 0; k_block < PREFETCHED; k_block++) {
      const Box box = weights_box(tile, k_block);
      if constexpr (PACKED) bulk_prefetch(records_of(args, tile, k_block), weight_bytes(tile, args));
      else tma_prefetch(SWAPPED ? maps.a : maps.b, {box.at, box.row + (int)(blockIdx.x % WEIGHT_CTAS) * WEIGHT_ROWS / WEIGHT_CTAS, 0});
    }
  }
}

// Called by one thread. The other CTA of a multicast is not ready to receive, so each loads all that it needs.
DEVICE void prefetch_weights(const Maps& maps, const Arguments& args) {
  init_landed(0, PREFETCHED);
  publish_barriers();
  if (!prefetched_k_blocks(args)) return;
  const Tile tile = first_tile(args);
  wait_for_earlier_kernel();
  store_word(finished_word(), FINISHED);
#pragma unroll
  for (int k_block = 0; k_block < PREFETCHED; k_block++) load_weights<EVICTS_FIRST, true>(Stage{(u32)k_block}, maps, args, tile, k_block);
}
