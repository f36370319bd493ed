// The one Hopper GEMM: persistent CTAs, each with one to three consumer warpgroups and a few producer warps.
#include "consumer.cuh"
#include "converter.cuh"
#include "copiers.cuh"
#if QUANTIZES_TOKENS
#include "token_quantizer.cuh"
#endif

// Three warpgroups that have an SM to themselves share 504 registers a thread; a CTA that asked for more than it owns
// would wait for ever. A scale for each of b's rows needs the most that can be had, as do promoted packed weights.
constexpr bool SHARES_REGISTERS = THREADS == 384 && CTAS_PER_SM == 1;
constexpr int CONSUMER_REGISTERS = (B_SCALING == Scaling::ROW || (PACKED && PROMOTE)) && TILE_N >= 128 ? 240 : 232;

DEVICE void prefetch_maps(const Maps& maps) {
  if constexpr (!PACKED) tma_prefetch_map(maps.a);
  if constexpr (!QUANTIZER_WARPS) tma_prefetch_map(maps.b);
  if constexpr (SCHEDULE == Schedule::M_GROUPED && !QUANTIZER_WARPS) tma_prefetch_map(maps.edge);
  if constexpr (TMA_STORES) tma_prefetch_map(maps.out);
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
  const int warp = uniform(threadIdx.x / 32);
  if (PREFETCHED && warp == 0 && elected()) prefetch_weights(maps, args);
  if (warp < CONSUMER_WARPS) {
    if (warp == 1 && elected()) prefetch_maps(maps);
    if (warp == 2 && elected()) init_barriers();
    if (PREFETCHES_TOKENS && warp == 3) prefetch_tokens(args);
    await_barriers();
    wait_for_earlier_kernel();
    if constexpr (SHARES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
    consume(warp, maps.out, args);
  } else {
    if constexpr (SHARES_REGISTERS) give_up_registers<504 - 2 * CONSUMER_REGISTERS>();
    wait_for_earlier_kernel();
    if (warp == CONSUMER_WARPS) {
      produce_operands(maps, args);
#if QUANTIZES_TOKENS
    } else if (warp > CONSUMER_WARPS + 1) {
      quantize_tokens(args, warp - CONSUMER_WARPS - 2);
#endif
    } else {
      await_barriers();
      if (SCALED && warp == CONSUMER_WARPS + 1) produce_scales(args);
      if (GATHER_WARPS && warp >= THREADS / 32 - GATHER_WARPS) gather_tokens(args, THREADS / 32 - 1 - warp);
      if constexpr (CONVERTER_WARPS) upconvert_tokens();
    }
  }
}
