// How a launch plan describes its work to the row engine.
#pragma once

#include "ck/contract.h"

namespace ck {

// Each row is cut into segments, and each segment goes to one team of threads.
struct Rows {
  unsigned long long teams;  // that have work
  long long width;
  float inverse_width;
  int span;        // columns in a segment
  int lanes;       // threads in a team, for kernels that leave it open
  int phase_mask;  // ragged rows: vectors start where an element's address, in elements, has these
                   // bits clear
  int axes;        // leading axes
  int half;        // paired slots: columns from one slot to its partner
  int rest;        // the same for the columns from 2 · half on
  int ahead;       // prefetching: rows from a block's own to the one that it asks for
  Divisor segments;
  Divisor sizes[kMaxAxes - 1];  // of all leading axes but the outermost, innermost first
  long long count;              // of rows
  long long inner;              // transposing: the innermost leading axis, which is cut into bands
  Divisor bands;                // of that axis
  int down_first;               // blocks go through those bands before they go on along the rows
  Divisor helpers;              // sweeping: the blocks that share a row, or a band of rows
  int run;                      // segments that a sweeping block takes at once, or tiny rows
  int runs;                     // sweeping: such runs in a row
  char *counters, *parts;       // sweeping: the workspaces
};

}  // namespace ck
