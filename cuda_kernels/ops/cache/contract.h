#pragma once

#include "ck/contract.h"
#include "ck/lookahead.h"

namespace ck {

struct CacheSizes {
  long long tokens;
  unsigned long long slots;
  Divisor page_size;
};

/// Write new tokens' keys and values into a paged cache.
///
/// A slot is `page · page_size + offset`. One that is negative or past the cache is skipped. If two
/// tokens name one slot, each of its elements comes from either.
struct CK_OP(name="append_kv", error=2e-7, of="element") AppendKv {
  CacheSizes sizes;
  /// The keys.
  In k CK(shape="tokens kv_heads dim", dtype="floats");
  /// The values.
  In v CK(shape="tokens kv_heads dim", dtype="k");
  /// The cache of keys, with any outer strides.
  InOut k_cache CK(shape="pages page_size kv_heads dim", dtype="floats float8_e4m3fn float8_e5m2");
  /// The cache of values.
  InOut v_cache CK(shape="pages page_size kv_heads dim", dtype="k_cache");
  /// Where each token goes.
  In slots CK(shape="tokens", dtype="indices");
  /// The cache holds the keys divided by this. fp8 saturates.
  In k_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The same for the values.
  In v_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
};

/// Apply `rope` to queries and keys, and `append_kv`, in one launch.
///
/// The rotated keys go only to the cache. A position out of range gives NaN in its token's queries
/// and keys.
struct CK_OP(name="rope_append_kv", error=1e-6, of="row") RopeAppendKv {
  CacheSizes sizes;
  Lookahead lookahead;
  /// The queries.
  In q CK(shape="tokens heads dim", dtype="floats");
  /// The keys.
  In k CK(shape="tokens kv_heads dim", dtype="q");
  /// The values.
  In v CK(shape="tokens kv_heads dim", dtype="q");
  /// A row for each position. The first `2 · pairs` channels of each head are rotated.
  In cos CK(shape="places pairs", dtype="q float32");
  /// The sines.
  In sin CK(shape="places pairs", dtype="q float32");
  /// Each token's row of the tables.
  In positions CK(shape="tokens", dtype="indices");
  /// The cache of keys, with any outer strides.
  InOut k_cache CK(shape="pages page_size kv_heads dim", dtype="floats float8_e4m3fn float8_e5m2");
  /// The cache of values.
  InOut v_cache CK(shape="pages page_size kv_heads dim", dtype="k_cache");
  /// Where each token goes.
  In slots CK(shape="tokens", dtype="indices");
  /// Pair neighbouring channels, instead of the two halves of the rotated ones.
  bool interleaved CK(default=False);
  /// The cache holds the keys divided by this. fp8 saturates.
  In k_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The same for the values.
  In v_scale CK(shape="kv_heads 1", dtype="float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The rotated queries.
  Out y CK(shape="tokens heads dim", dtype="q", may_be="q");
};

}  // namespace ck
