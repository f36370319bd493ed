// A dense GEMM asks for its first operands before it does anything else, which saves about half a microsecond.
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

// Prefetching tokens gains 1-2% for 64-row tiles, and where their loads wait for a multicast's other CTA. Others gain nothing.
constexpr bool PREFETCHES_TOKENS = PREFETCHED && !SWAPPED && SPLIT_K == 1 && !LARGEST_TILE && (MULTICAST > 1 || TILE_M == 64);

// In a GEMM of one swizzle group all CTAs wait for the same tokens, so together they fetch the first of them into L2.
// Called by one warp, whose threads each take a k-block of one row.
DEVICE void prefetch_tokens(const Arguments& args) {
  if (!args.prefetch.clusters || args.m > SWIZZLE_GROUP * SPAN_A) return;
  const int index = blockIdx.x * 32 + lane(), row_bits = 32 - __clz(args.m - 1);
  const int row = index & (1 << row_bits) - 1, k_block = index >> row_bits;
  wait_for_earlier_kernel();
  if (row >= args.m || k_block >= args.k / TILE_K) return;
  prefetch_line_to_l2(args.x + row * args.x_row_bytes + k_block * 128);
  if (SCALED && row % 8 == 0) prefetch_line_to_l2(args.a_scales.first + (i64)k_block * args.a_scales.k_stride + row);
}
