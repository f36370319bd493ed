// For the epilogues of an MoE layer: the activation of moe/activation.py, on tiles whose warps each have 16 rows.
// n is a multiple of the 128 bytes that a chunk is wide, so a chunk's columns all exist or none does.
#pragma once
#include "epilogue_vectors.cuh"
#include "store.cuh"

static_assert(SCHEDULE == Schedule::M_GROUPED && !SWAPPED && PARTS == 1 && SPLIT_K == 1 && OUT_BYTES == 2);
constexpr bool SKIPS_EMPTY_GROUPS = false;

struct Activated { float value, by_gate, by_up; };

// With its derivatives. An ungated activation has only a gate. The comparisons let a NaN through.
DEVICE Activated activated(float gate, float up) {
  if constexpr (!GATED) return {gate < 0 ? 0 : gate * gate, gate < 0 ? 0 : 2 * gate};
  const bool gate_clamped = CLAMPED && gate > LIMIT, up_clamped = CLAMPED && fabsf(up) > LIMIT;
  if (gate_clamped) gate = LIMIT;
  if (up_clamped) up = copysignf(LIMIT, up);
  if (OFFSET != 0) up += OFFSET;
  const float square = CUBIC * gate * gate, argument = CUBIC != 0 ? gate * (1 + square) : gate;
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(-1.442695041f * SLOPE * argument));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + sigmoid));
  const float by_up = gate * sigmoid, slope = CUBIC != 0 ? SLOPE * (1 + 3 * square) : SLOPE;
  return {by_up * up, gate_clamped ? 0 : up * sigmoid * (1 + (gate - by_up) * slope), up_clamped ? 0 : by_up};
}

// A chunk is read in four passes, of which each gives a thread one piece of this row.
DEVICE int row_in_pass(int pass) { return pass * 4 + lane() / 8; }

// A warp's rows of a contiguous matrix, from the tile's first column on.
class WarpRows {
  char* first;
  u32 row_bytes;

 public:
  DEVICE WarpRows(char* matrix, int columns, int element_bytes, int warp, const Tile& tile) : row_bytes(columns * element_bytes) {
    first = matrix + (u64)(u32)(tile.row + warp * 16 + lane() / 8) * row_bytes + tile.column * element_bytes + lane() % 8 * 16;
  }

  DEVICE char* piece(int pass, int byte) const { return first + (u64)row_bytes * (pass * 4) + byte; }
  DEVICE void store(int pass, int byte, const u32* v) const { *(uint4*)piece(pass, byte) = {v[0], v[1], v[2], v[3]}; }
};
