// The shared memory through which a row kernel exchanges a row, in floats.
// The generator gives plans the same functions, so each is one plain expression.
#pragma once

namespace ck {

// Where lanes of a warp take a row, each has its own floats and 4 of padding.
constexpr int lane_floats(int floats) { return floats + 4; }

// Where a block does, one unit of padding follows every 32, against bank conflicts.
constexpr unsigned padded_place(unsigned unit) { return unit + unit / 32; }

}  // namespace ck
