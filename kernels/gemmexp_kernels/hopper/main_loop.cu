// The one Hopper GEMM: persistent CTAs, each with one or two consumer warpgroups and two producer warps.
#include "consumer.cuh"
#include "producer.cuh"

// Three warpgroups share 504 registers a thread. A scale for each of b's rows needs the most that can be had.
constexpr bool SHARES_REGISTERS = THREADS == 384;
constexpr int CONSUMER_REGISTERS = B_SCALING == Scaling::ROW && TILE_N >= 128 ? 240 : 232;

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
            const __grid_constant__ TensorMap out, const __grid_constant__ Arguments args) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    if (warp == 0 && elected()) init_barriers();
    if (warp == 1 && elected()) tma_prefetch_map(a), tma_prefetch_map(b), tma_prefetch_map(out);
    await_barriers();
    if constexpr (SHARES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
    consume(warp, out, args);
  } else {
    if constexpr (SHARES_REGISTERS) give_up_registers<504 - 2 * CONSUMER_REGISTERS>();
    if (warp == CONSUMER_WARPS) {
      produce_operands(a, b, args);
    } else {
      await_barriers();
      if (SCALED && warp == CONSUMER_WARPS + 1) produce_scales(args);
    }
  }
}
