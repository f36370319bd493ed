// A dense GEMM asks for its first weights before it does anything else, which saves about half a microsecond.
// The gain shrinks with every instruction and jump before the loads, so the host works out all that it can.
#pragma once
#include "loads.cuh"

// How many k-blocks of its first tile's weights this CTA loads here. The producer loads those k-blocks' tokens.
DEVICE int prefetched_k_blocks(const Arguments& args) { return blockIdx.x / CLUSTER < args.prefetch.clusters ? PREFETCHED : 0; }

// Called by one thread. The other CTA of a multicast is not ready to receive, so each loads all that it needs.
DEVICE void prefetch_weights(const Maps& maps, const Arguments& args) {
  init_landed(0, PREFETCHED);
  publish_barriers();
  if (!prefetched_k_blocks(args)) return;
  const Place place = {0, blockIdx.x / CLUSTER * args.prefetch.reciprocal_height >> 16};
  const Tile tile = {0, 0, first_of_a(place), 0, first_of_b(place, args), 0, first_k_block(args, blockIdx.x % SPLIT_K)};
  wait_for_earlier_kernel();
#pragma unroll
  for (int k_block = 0; k_block < PREFETCHED; k_block++) load_weights<EVICTS_FIRST, true>(Stage{(u32)k_block}, maps, args, tile, k_block);
}
