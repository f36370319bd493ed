// Quantizes 16-bit matrices to FP8 in blocks of 128, along the rows and along the columns, from one read.
// A CTA takes a few tiles of 128 x 128, side by side. Each warp quantizes 16 of a tile's rows, and then, through ldmatrix, 16 of its columns.
#include "config.cuh"

constexpr int TILE = 128, WARPS = 8;

// Strides count elements. The scales' `row` is that of a block of rows, if the blocks are SQUARE.
struct Strides { i64 batch, row, tile; };

// Row r of the tile at (down, across) goes to row `first + r`, and tile `across`, of the rowwise copy.
// Its column c goes to row 128 across + c, and tile `down`, of the columnwise one.
struct Copy {
  char* codes;
  float* scales;
  Strides codes_strides, scales_strides;
};

// quantizer.py mirrors this. With splits, each group starts a new tile, and the columnwise copy is padded with zeros.
struct Arguments {
  const char* x;
  const int *splits, *tokens;  // `tokens` picks each row from x
  i64 x_batch_bytes;
  u32 x_row_bytes;
  int groups, rows, columns, strip;  // `strip` is a CTA's columns
  Copy rowwise, columnwise;  // the first may be missing
};

struct Rows { int first, count; };

// As in locate.py, sizes are clamped to the rows that exist.
DEVICE Rows rows_of(u32 down, const Arguments& args) {
  if (!args.splits) return {(int)down * TILE, args.rows - (int)down * TILE};
  u32 first = 0;
  for (int group = 0; group < args.groups; group += 32) {
    const u32 left = args.rows - first;
    const u32 asked = group + lane() < args.groups ? min((u32)max((int)load_global<4>(args.splits, group + lane()), 0), left) : 0;
    const u32 end = running_sum(asked), start = min(end - asked, left), size = min(asked, left - start);
    const u32 tiles = (size + TILE - 1) / TILE, last = running_sum(tiles), before = (down - (last - tiles)) * TILE;
    if (const u32 after = __ballot_sync(~0u, down < last))
      return {(int)__shfl_sync(~0u, first + start + before, __ffs(after) - 1), (int)__shfl_sync(~0u, size - before, __ffs(after) - 1)};
    first += __shfl_sync(~0u, start + size, 31), down -= __shfl_sync(~0u, last, 31);
  }
  return {0, 0};
}

// Of 16 bytes. The swizzle keeps apart the rows that either orientation reads together.
DEVICE u32 piece_at(u32 tile, int row, int piece) { return tile + row * 256 + (piece ^ (row & 1 | row >> 3 & 6)) * 16; }

// A thread has, of each 64 values of its two lines, the 16 from 16 (lane % 4) on. `lines` and `length` of the tile's exist.
DEVICE void quantize(const u32 (&pairs)[2][16], u32 amaxes, const Copy& to, int first, int tile, int lines, int length) {
  const int line = threadIdx.x / 32 * 16 + lane() / 4, own_line = line + lane() % 2 * 8;
  const float own = multiplier_for<SOURCE, CODES, POW2>(amaxes, lane() % 2);
  float* const scales = to.scales + blockIdx.y * to.scales_strides.batch + tile * to.scales_strides.tile;
  if (SQUARE ? threadIdx.x == 0 : lane() % 4 < 2 && own_line < lines)
    scales[(SQUARE ? first / TILE : first + own_line) * to.scales_strides.row] = __frcp_rn(own);
  char* const codes = to.codes + blockIdx.y * to.codes_strides.batch + tile * to.codes_strides.tile + lane() % 4 * 16;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float multiplier = __shfl_sync(~0u, own, i, 2);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const u32* const v = pairs[i] + half * 8 + j * 2;
        words[j] = to_codes<SOURCE, CODES>(v[0], multiplier) | to_codes<SOURCE, CODES>(v[1], multiplier) << 16;
      }
      if (line + i * 8 < lines && half * 64 + lane() % 4 * 16 < length)
        *(uint4*)(codes + (first + line + i * 8) * to.codes_strides.row + half * 64) = {words[0], words[1], words[2], words[3]};
    }
  }
}

DEVICE u32 amax_of_tile(u32 amaxes) {
  __shared__ u32 of_warps[WARPS];
  const u32 bits = __reduce_max_sync(~0u, max(amaxes & 0x7FFF, amaxes >> 16 & 0x7FFF));  // a NaN's bits are the largest
  of_warps[threadIdx.x / 32] = bits;
  __syncthreads();
  return __reduce_max_sync(~0u, of_warps[lane() % WARPS]) * 0x10001;
}

DEVICE void load_tile(u32 tile, const u32* sources, int across, Rows rows, const Arguments& args) {
  const int piece = threadIdx.x % 16, column = across * TILE + piece * 8;
  const char* const x = args.x + blockIdx.y * args.x_batch_bytes + (i64)column * 2;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int row = i * 16 + threadIdx.x / 16;
    copy_piece(piece_at(tile, row, piece), x, sources[row], row < rows.count && column < args.columns);
  }
  wait_for_copies();
}

DEVICE void quantize_tile(u32 tile, int down, int across, Rows rows, const Arguments& args) {
  const int warp = threadIdx.x / 32, columns = args.columns - across * TILE;
  u32 pairs[2][16], amaxes = 0;
  if (SQUARE || args.rowwise.codes) {
#pragma unroll
    for (int i = 0; i < 8; i++)
      load_words4(pairs[i / 4] + i % 4 * 4, piece_at(tile, warp * 16 + i / 4 * 8 + lane() / 4, i % 4 / 2 * 8 + lane() % 4 * 2 + i % 2));
    amaxes = amax_of_blocks<SOURCE>(pairs);
    if constexpr (SQUARE) amaxes = amax_of_tile(amaxes);
    quantize(pairs, amaxes, args.rowwise, rows.first, across, rows.count, columns);
  }
  // ldmatrix gives a thread two rows of each of its matrices. These matrices' rows are picked so that its pairs are adjacent.
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int pair = i % 4 * 4 + lane() / 8, row = pair / 8 * 64 + lane() % 8 / 2 * 16 + pair % 8 * 2 + lane() % 2;
    load_matrices4<true>(pairs[i / 4] + i % 4 * 4, piece_at(tile, row, warp * 2 + i / 4));
  }
  if constexpr (!SQUARE) amaxes = amax_of_blocks<SOURCE>(pairs);
  quantize(pairs, amaxes, args.columnwise, across * TILE, down, columns, args.splits ? TILE : rows.count);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 4) KERNEL_NAME(const __grid_constant__ Arguments args) {
  __shared__ __align__(128) char memory[TILE * TILE * 2];
  __shared__ u32 sources[TILE];  // where each row starts in x, in pieces
  __shared__ struct { Rows rows; int down, right; } strip;  // kept here, since registers are short
  const u32 tile = __cvta_generic_to_shared(memory), strips = (args.columns + args.strip - 1) / args.strip;
  const int down = blockIdx.x / strips, left = blockIdx.x % strips * args.strip;
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (threadIdx.x < TILE) {
    const Rows rows = rows_of(down, args);
    if (threadIdx.x == 0) strip = {rows, down, min(left + args.strip, args.columns)};
    const int row = rows.first + min((int)threadIdx.x, rows.count - 1);
    sources[threadIdx.x] = (args.tokens && rows.count > 0 ? load_global<4>(args.tokens, row) : row) * (args.x_row_bytes / 16);
  }
  __syncthreads();
  if (strip.rows.count <= 0) return;
#pragma unroll 1
  for (int across = left / TILE; across * TILE < strip.right; across++) {
    load_tile(tile, sources, across, strip.rows, args);
    __syncthreads();
    quantize_tile(tile, strip.down, across, strip.rows, args);
    if constexpr (SQUARE) break;  // Only groups come in strips.
    __syncthreads();
  }
}
