#pragma once

#include "ck/contract.h"

namespace ck {

/// Combine attention over two sets of keys into attention over both.
///
/// Each part is weighted by `exp(lse)`. One whose `lse` is `-inf` saw no key, and is not read.
/// Before its one rounding, `y` is within 1e-5 of the weighted sum of the parts' sizes, and
/// `lse` within 1e-5 of its size, or of 1 if that is larger.
struct CK_OP(name="merge_attention") MergeAttention {
  Leading leading;
  /// The result over the first keys.
  In out_a CK(shape="... d", dtype="floats");
  /// Its log-sum-exp.
  In lse_a CK(shape="...", dtype="float32");
  /// The result over the other keys.
  In out_b CK(shape="... d", dtype="out_a");
  /// Its log-sum-exp.
  In lse_b CK(shape="...", dtype="float32");
  /// The result over both.
  Out y CK(shape="... d", dtype="out_a", may_be="out_a out_b");
  /// Its log-sum-exp.
  Out lse CK(shape="...", dtype="float32", may_be="lse_a lse_b");
};

}  // namespace ck
