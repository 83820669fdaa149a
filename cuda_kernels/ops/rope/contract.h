#pragma once

#include "ck/rows.h"

namespace ck {

/// Rotate pairs of channels by their position's angles.
///
/// A pair `(a, b)` becomes `(a · cos - b · sin, b · cos + a · sin)`. Tables of width `r/2` rotate
/// the first `r` channels and leave the others. Tables as wide as `x` hold a value for each
/// channel. For `x` of `[tokens, heads, dim]`, pass tables of `[tokens, 1, dim/2]`, or 2-D tables
/// and `positions` of `[tokens, 1]`. Half-split rows may be up to 2^26 wide.
struct CK_OP(name="rope", error=1e-6, of="row") Rope {
  Rows rows;
  /// The rows to rotate.
  In x CK(shape="... n", dtype="floats");
  /// The cosines: one for each pair, or one for each channel. With `positions`, a 2-D table.
  In cos CK(shape="... t", dtype="x float32");
  /// The sines, as wide as `cos`.
  In sin CK(shape="... t", dtype="x float32");
  /// Pair neighbouring channels, instead of the two halves of the rotated ones.
  bool interleaved CK(default=False);
  /// The row of the tables for each row of `x`. One out of range gives a row of NaN.
  In positions CK(shape="...", dtype="indices", optional=True, keyword=True);
  /// The rotated rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

/// Apply `rms_norm` and then `rope`, in one pass.
struct CK_OP(name="rms_norm_rope", error=3e-6, of="row") RmsNormRope {
  Rows rows;
  /// The rows to normalise and rotate.
  In x CK(shape="... n", dtype="floats");
  /// A factor for each channel, or None.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, nullable=True);
  /// The cosines: one for each pair, or one for each channel. With `positions`, a 2-D table.
  In cos CK(shape="... t", dtype="x float32");
  /// The sines, as wide as `cos`.
  In sin CK(shape="... t", dtype="x float32");
  /// Added to the mean square.
  float eps CK(default=1e-6, min=0.0);
  /// Added to the weight; Gemma's checkpoints want 1.
  float weight_offset CK(default=0.0, needs="weight");
  /// Pair neighbouring channels, instead of the two halves of the rotated ones.
  bool interleaved CK(default=False);
  /// The row of the tables for each row of `x`. One out of range gives a row of NaN.
  In positions CK(shape="...", dtype="indices", optional=True, keyword=True);
  /// The rotated rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

}  // namespace ck
