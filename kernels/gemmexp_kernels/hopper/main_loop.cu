// The one Hopper GEMM: a persistent CTA per SM, with two consumer warpgroups and one of producers.
#include "consumer.cuh"
#include "producer.cuh"

// The three warpgroups share 504 registers a thread. A scale for each of b's rows needs the most that can be had.
constexpr int CONSUMER_REGISTERS = SCALING == Scaling::ROW_BY_ROW && PARTS > 1 ? 240 : 232;

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
            const __grid_constant__ TensorMap out, const __grid_constant__ Arguments args) {
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 32) tma_prefetch_map(a), tma_prefetch_map(b), tma_prefetch_map(out);
  init_barriers();

  if (warp < CONSUMER_WARPS) {
    take_registers<CONSUMER_REGISTERS>();
    consume(warp, out, args);
  } else {
    give_up_registers<504 - 2 * CONSUMER_REGISTERS>();
    if (warp == CONSUMER_WARPS) {
      produce_operands(a, b, out, args);
    } else if (SCALING != Scaling::NONE && warp == CONSUMER_WARPS + 1) {
      produce_scales(args);
    }
  }
}
