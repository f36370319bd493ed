// A dense product asks for its first weights before it does anything else, which saves about half a microsecond.
// The gain shrinks with every instruction and jump before the loads, so the host works out all that it can.
#pragma once
#include "loads.cuh"

// How many steps of its first tile's weights this CTA loads here. The producer loads those steps' tokens.
DEVICE int head_steps(const Arguments& args) { return blockIdx.x / CLUSTER < args.head_start.clusters ? HEAD_STEPS : 0; }

// Called by one thread. The other CTA of a multicast is not ready to receive, so each loads all that it needs.
DEVICE void start_ahead(const Maps& maps, const Arguments& args) {
  init_landed(0, HEAD_STEPS);
  publish_barriers();
  if (!head_steps(args)) return;
  const Place place = {0, blockIdx.x / CLUSTER * args.head_start.per_band_row >> 16};
  const Tile tile = {0, 0, first_of_a(place), 0, first_of_b(place), 0, first_step(args, blockIdx.x % SPLIT)};
#pragma unroll
  for (int step = 0; step < HEAD_STEPS; step++) load_weights<STREAMS, true>(Ring{(u32)step}, maps, tile, step);
}
