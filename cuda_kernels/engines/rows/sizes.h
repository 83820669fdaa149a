// The shared memory of the row kernels.
// The generator gives plans the same functions, so each is one plain expression.
#pragma once

namespace ck {

// Where lanes of a warp exchange a row, each has its own floats and 4 of padding.
constexpr int lane_floats(int floats) { return floats + 4; }

// Where a block does, one unit of padding follows every 32, against bank conflicts.
constexpr unsigned padded_place(unsigned unit) { return unit + unit / 32; }

// A band's column takes the aligned 16-byte chunks around its elements of `size` bytes. An odd
// number of chunks spreads neighbouring lanes over the banks.
constexpr int column_pitch(int height, int size) {
  return ((height * size + 16) / 32 * 2 + 1) * 16;
}

// One more vector than its lanes hold covers the different starts of ragged rows.
constexpr int band_bytes(int height, int size, int vectors, int vector) {
  return (vectors + 1) * vector * column_pitch(height, size);
}

}  // namespace ck
