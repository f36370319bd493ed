// The producer warps that quantize a few 16-bit tokens on their way into the stages, which saves the quantizer's launch.
// One tile holds all the tokens, so every tile of a CTA needs the same ones, and these warps need not follow the scheduler.
// The first k-block waits for every instruction here, and for each one's fetch, so each size of batch has its own kernel.
#pragma once
#include "copiers.cuh"

// Teams of warps take the k-blocks in turn. So many lanes share a token, and each has 8 values from each of its runs.
constexpr int TEAMS = QUANTIZER_WARPS / TEAM_WARPS, WARP_TOKENS = SOURCE_TOKENS / TEAM_WARPS, LANES = 32 / WARP_TOKENS, RUNS = 16 / LANES;
// A barrier tells only neighbouring phases apart, so a team must not pass over a whole round of the stages.
static_assert(SWAPPED && MULTICAST == 1 && TEAMS <= STAGES);

struct Share {
  u32 pairs[RUNS * 4];

  DEVICE void load(const char* from) {
#pragma unroll
    for (int i = 0; i < RUNS; i++) load_cached_words4(pairs + i * 4, from + i * LANES * 16);
  }

  DEVICE float multiplier() const {
    u32 amaxes[4];
#pragma unroll
    for (int i = 0; i < RUNS * 4; i++) amaxes[i % 4] = i < 4 ? pairs[i] : larger_magnitudes<SOURCE>(amaxes[i % 4], pairs[i]);
    u32 amax = larger_magnitudes<SOURCE>(larger_magnitudes<SOURCE>(amaxes[0], amaxes[1]), larger_magnitudes<SOURCE>(amaxes[2], amaxes[3]));
#pragma unroll
    for (int i = 1; i < LANES; i *= 2) amax = larger_magnitudes<SOURCE>(amax, __shfl_xor_sync(~0u, amax, i));
    return multiplier_for<SOURCE, TOKENS, SOURCE_POW2>(larger_magnitudes<SOURCE>(amax, amax >> 16), false);
  }

  DEVICE void quantize(const Stage& stage, int token) const {
    const float by = multiplier(), scale = __frcp_rn(by);
    u32 codes[RUNS * 2];
#pragma unroll
    for (int i = 0; i < RUNS * 2; i++) codes[i] = to_codes<SOURCE, TOKENS>(pairs[2 * i], by) | to_codes<SOURCE, TOKENS>(pairs[2 * i + 1], by) << 16;
    stage.wait_empty();
#pragma unroll
    for (int i = 0; i < RUNS; i++) store_words2(stage.b() + token * 128 + ((i * LANES + lane() % LANES) * 8 ^ token % 8 * 16), codes + i * 2);
    store_word(stage.b_scales() + slot_of_b_scale(token) * 4, __float_as_uint(scale));
    publish_writes();
  }
};

// A step is one k-block of one of this CTA's tiles. The one after the last is the stage that ends the work.
DEVICE void quantize_tokens(const Arguments& args, u32 warp) {
  const u32 first = first_k_block(args, blockIdx.x % SPLIT_K), k_blocks = first_k_block(args, blockIdx.x % SPLIT_K + 1) - first;
  const int token = warp % TEAM_WARPS * WARP_TOKENS + lane() / LANES;
  // Threads that have no token repeat the last one's work.
  const char* const x = args.x + ((i64)min(token, args.m - 1) * args.k + first * TILE_K + lane() % LANES * 8) * 2;
  u32 k_block = warp / TEAM_WARPS;
  const auto load_next = [&](Share& share) {
    while (k_block >= k_blocks) k_block -= k_blocks;
    share.load(x + k_block * TILE_K * 2);
    k_block += TEAMS;
  };
  // Two loads stay in flight.
  Share even, odd;
  load_next(even), load_next(odd);
  await_barriers();

  const int tiles = SPLIT_K > 1 ? 1 : ((args.n + TILE_M - 1) / TILE_M - blockIdx.x + gridDim.x - 1) / gridDim.x;
  int steps_left = tiles * k_blocks - warp / TEAM_WARPS;
  Stage stage{warp / TEAM_WARPS};
  const auto fill_next = [&](Share& share) {
    share.quantize(stage, token);
    __syncwarp();
    if (elected()) barrier_arrive(stage.landed());
    load_next(share);  // only now, since the fence would wait for it
    steps_left -= TEAMS, stage.index += TEAMS;
    if (stage.index >= STAGES) stage = {stage.index - STAGES, stage.phase ^ 1};
  };
#pragma unroll 1
  while (steps_left > 0) {
    fill_next(even);
    if (steps_left > 0) fill_next(odd);
  }
  if (steps_left < 0) return;
  stage.wait_empty();
  if (elected()) barrier_arrive(stage.landed());
}
