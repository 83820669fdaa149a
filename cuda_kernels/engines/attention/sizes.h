// The attention kernels' shared memory, in bytes. `size` is that of an element.
// The generator gives plans the same functions, so each is one plain expression.
#pragma once

namespace ck::attention {

// Without TMA, rows are padded, so that the same chunk of eight of them takes all the banks.
constexpr int row_pitch(int dim, int size) { return dim * size + 16; }

// Where cp.async puts a row. One that will be upcast lands apart, as its 8-bit elements.
constexpr int landing_pitch(int dim, int size, int upcasts) {
  return upcasts * dim + (1 - upcasts) * row_pitch(dim, size);
}

// Queries, keys and values, then a landing for each of the last two if they are upcast.
constexpr int tiled_bytes(int rows, int keys, int dim, int v_dim, int size, int upcasts) {
  return (rows + keys) * row_pitch(dim, size) + keys * row_pitch(v_dim, size) +
         upcasts * keys * (dim + v_dim);
}

constexpr int decode_stage_bytes(int keys, int dim, int k_upcasts, int v_upcasts) {
  return keys * (landing_pitch(dim, 2, k_upcasts) + landing_pitch(dim, 2, v_upcasts));
}

// A warp's share of two pipeline stages and of a tile to upcast into, with room for its part in all
// but the first.
constexpr int decode_ring_bytes(int keys, int dim, int k_upcasts, int v_upcasts) {
  return 2 * decode_stage_bytes(keys, dim, k_upcasts, v_upcasts) +
         (k_upcasts + v_upcasts + 1) / 2 * (keys * row_pitch(dim, 2) + 256);
}

// A warp's sums over some keys; see parts.cuh.
constexpr int decode_part_bytes(int dim) { return (dim / 8 + 1) * 512; }

// Split-KV keeps this many floats for each row of each part, in global memory.
constexpr int part_floats(int dim) { return (dim + 7) / 8 * 8 + 4; }

// With TMA, rows are cut into panels of 128 bytes.
constexpr int panels(int dim, int size) { return (dim * size + 127) / 128; }

// 8-bit values are kept twice: as they were loaded, and transposed.
constexpr int value_tiles(int stages, int size) { return stages * (1 + (size == 1)); }

// The barriers take 48 bytes for each pipeline stage. The others, and the work, take 152.
constexpr int hopper_attention_bytes(int rows, int keys, int stages, int dim, int v_dim, int size) {
  return (rows + stages * keys) * panels(dim, size) * 128 +
         value_tiles(stages, size) * keys * panels(v_dim, size) * 128 + 152 + 48 * stages;
}

// Wide heads: the queries and two pipeline stages, 64 rows each. Then a step's weights, a float for
// each row, and the barriers.
constexpr int wide_attention_bytes(int dim) { return 3 * 64 * 2 * dim + 64 * 128 + 256 + 64; }

// The backward pass keeps `lse` and `delta` for whole cells of this many queries.
constexpr int backward_cell() { return 128; }

// Two streamed tiles, with their `lse` and `delta`.
constexpr int backward_stage_bytes(int step, int dim, int size) {
  return 2 * step * (row_pitch(dim, size) + 4);
}

constexpr int backward_tiled_bytes(int rows, int step, int stages, int dim, int size) {
  return 2 * rows * row_pitch(dim, size) + stages * backward_stage_bytes(step, dim, size);
}

constexpr int backward_hopper_bytes(int rows, int step, int stages, int dim) {
  return 4 * (rows + stages * step) * dim + stages * (8 * step + 16) + 128;
}

}  // namespace ck::attention
