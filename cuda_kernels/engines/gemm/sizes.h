// The GEMM kernels' shared memory, in bytes.
// The generator gives plans the same functions, so each is one plain expression.
#pragma once

namespace ck::linear {

// One pipeline stage: 128 bytes of k for each row of x and of the weight.
constexpr int stage_bytes(int rows, int columns) { return (rows + columns) * 128; }

// 8-bit weights of one pipeline stage, before they are upcast.
constexpr int narrow_bytes(int columns) { return columns * 64; }

// Or two sets of block scales: one for each row, and up to 16 of the weight.
constexpr int factor_bytes(int rows) { return (8 * rows + 128 + 1023) / 1024 * 1024; }

// A warp's 16 rows by 64 results, on their way out.
constexpr int buffer_bytes() { return 16 * 128; }

// That multiply: two warpgroups, or three for 192 rows.
constexpr int hopper_warps(int rows) { return 8 + 4 * (rows == 192); }

// `extra` is one of those two, or 0.
constexpr int hopper_rest_bytes(int rows, int stages, int buffers, int extra) {
  return stages * extra + hopper_warps(rows) * buffers * buffer_bytes() + 1024 * (buffers == 0);
}

// Tiles in progress. The warpgroups share a tile, unless it has only 64 rows.
constexpr int hopper_turns(int rows) { return 1 + (rows == 64); }

// Each pipeline stage and each turn has 32 bytes of barriers. A turn has its scales and biases too,
// or a fused function's words for each row and column.
constexpr int hopper_gemm_bytes(int rows, int columns, int stages, int buffers, int extra,
                                int row_words, int column_words) {
  return stages * (stage_bytes(rows, columns) + 32) +
         hopper_rest_bytes(rows, stages, buffers, extra) +
         hopper_turns(rows) * (4 * column_words * columns + 4 * row_words * rows + 32);
}

// With 4-bit weights a pipeline stage has 128 of k for each team, `groups` scales of `size` bytes
// and as many zero points for each row of the weight, padding for those, a spot and two barriers.
constexpr int packed_stage_bytes(int rows, int columns, int teams, int groups, int size) {
  return teams * (256 * rows + 64 * columns) + groups * (size + 1) * columns + 256 + 32;
}

// The second team's accumulators, on their way to the first.
constexpr int packed_handed_bytes(int rows, int columns, int teams) {
  return 4 * (teams - 1) * rows * columns + 1024;
}

// Split-K within a block: a warp's partial accumulators, in rows padded against bank conflicts.
constexpr int partial_row_bytes(int columns) { return 4 * (columns + 4); }

}  // namespace ck::linear
