// What a graph tells a kernel of its neighbours; see runtime/lookahead.py. Elsewhere it is zero.
#pragma once

namespace ck {

// Parts of an array to prefetch: `count` strips of `bytes`, `pitch` apart. A block asks for one of
// them every `cycles`.
struct Strips {
  long long first;
  int count, bytes, pitch, cycles;
};

struct Lookahead {
  int settled;       // no kernel that may still be running writes the plan's `early` operands
  int stale;         // but an older one may have, and the L1 cache may hold what they were
  int blocks;        // that share the strips out
  Strips strips[2];  // to prefetch while the kernel ahead leaves memory idle
};

}  // namespace ck
