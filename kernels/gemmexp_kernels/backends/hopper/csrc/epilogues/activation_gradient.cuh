// The accumulator is da, the activation's gradient without the router's weight p, as in moe/backward.py.
// out = the pre-activation's gradient; `weighted` = p a, if there is such a matrix; `by_block` = this tile's part of <da, a>.
// da passes through shared memory, so that each thread has the same 16-byte pieces of every matrix.
#pragma once
#include "activation.cuh"

class Epilogue {
  static constexpr int INPUTS = 1 + GATED, CHUNKS = TILE_N / 64;
  using Pieces = u32[4][INPUTS][4];
  u32 choice = 0;  // of the row lane % 16

  DEVICE static bool exists(int pass, int chunk, int warp, const Tile& tile) {
    return warp * 16 + row_in_pass(pass) < tile.rows && chunk * 64 < tile.columns;
  }

  DEVICE static void load(Pieces& to, int chunk, int warp, const Tile& tile, const Arguments& args) {
    const WarpRows pre(args.experts.pre, INPUTS * args.n, 2, warp, tile);
#pragma unroll
    for (int i = 0; i < 4 * INPUTS; i++) {
      u32* const words = to[i / INPUTS][i % INPUTS];
      words[0] = words[1] = words[2] = words[3] = 0;
      if (exists(i / INPUTS, chunk, warp, tile)) load_global_words4(words, pre.piece(i / INPUTS, chunk * 128 + i % INPUTS * args.n * 2));
    }
  }

 public:
  DEVICE Epilogue(int warp, const TileQueue& tiles, const Arguments& args) {
    const Tile tile = tiles.front();
    const int row = warp * 16 + lane() % 16;
    if (row >= tile.rows) return;
    choice = load_global<4>(args.experts.choices, tile.row + row);
    const char* const pre = args.experts.pre + (((i64)(tile.row + row) * INPUTS + lane() / 16 % INPUTS) * args.n + tile.column) * 2;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
      if (chunk * 64 < tile.columns) prefetch_line_to_l2(pre + chunk * 128);
  }

  DEVICE void finish(Values& values, int warp, const Tile& tile, const TensorMap&, const Arguments& args) const {
    const WarpRows out(args.out, INPUTS * args.n, 2, warp, tile), weighted(args.experts.weighted, args.n, 2, warp, tile);
    const u32 buffer = chunk_of(warp, 0), own_weight = load_element<ROUTER>(args.experts.router, choice);
    Pieces pre[2];
    u32 da[TILE_N / 4];
    float dots[4] = {};
    load(pre[0], 0, warp, tile, args);
#pragma unroll
    for (int i = 0; i < TILE_N / 4; i++) da[i] = to_16_bits(values[0] + i * 2);
    pin(da);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      if (chunk * 64 >= tile.columns) break;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32* const v = da + chunk * 16 + i * 4;
        store_matrices4<false>(piece_at(buffer, lane() % 16, i * 2 + lane() / 16), v[0], v[1], v[2], v[3]);
      }
      __syncwarp();
      if (chunk + 1 < CHUNKS) load(pre[(chunk + 1) % 2], chunk + 1, warp, tile, args);
#pragma unroll
      for (int pass = 0; pass < 4; pass++) {
        const auto& inputs = pre[chunk % 2][pass];
        const float weight = to_float<ROUTER>(__shfl_sync(~0u, own_weight, row_in_pass(pass)));
        if (!exists(pass, chunk, warp, tile)) continue;
        u32 gradients[4], results[3][4];
        load_words4(gradients, piece_at(buffer, row_in_pass(pass), lane() % 8));
#pragma unroll
        for (int word = 0; word < 4; word++) {
          float pairs[3][2];
#pragma unroll
          for (int i = 0; i < 2; i++) {
            const Activated a = activated(half_of<OUT>(inputs[0][word], i), half_of<OUT>(inputs[GATED][word], i));
            const float gradient = half_of<OUT>(gradients[word], i);
            dots[pass] += gradient * a.value;
            pairs[0][i] = gradient * weight * a.by_gate, pairs[1][i] = gradient * weight * a.by_up, pairs[2][i] = a.value * weight;
          }
#pragma unroll
          for (int i = 0; i < 3; i++) results[i][word] = to_16_bits(pairs[i]);
        }
#pragma unroll
        for (int i = 0; i < INPUTS; i++) out.store(pass, chunk * 128 + i * args.n * 2, results[i]);
        if (args.experts.weighted) weighted.store(pass, chunk * 128, results[2]);
      }
    }
    float* const to = args.experts.by_block + tile.column / TILE_N * args.experts.by_block_stride;
#pragma unroll
    for (int pass = 0; pass < 4; pass++) {
#pragma unroll
      for (int i = 1; i < 8; i *= 2) dots[pass] += __shfl_xor_sync(~0u, dots[pass], i);
      const u32 at = __shfl_sync(~0u, choice, row_in_pass(pass));
      if (lane() % 8 == 0 && exists(pass, 0, warp, tile)) to[at] = dots[pass];
    }
  }
};
