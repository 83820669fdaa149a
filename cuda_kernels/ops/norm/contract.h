#pragma once

#include "ck/rows.h"

namespace ck {

/// Scale each row to a root mean square of one, then by a weight.
///
/// `y = x / sqrt(mean(x²) + eps) · (weight + weight_offset)`. Rows whose squares would overflow
/// or vanish in float32 are rescaled first, so any finite row gives the right result.
struct CK_OP(name="rms_norm", error=2e-6, of="element") RmsNorm {
  Rows rows;
  /// The rows to normalise.
  In x CK(shape="... n", dtype="floats");
  /// A factor for each channel. Without it nothing is multiplied, and `weight_offset` is unused.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to the mean square.
  float eps CK(default=1e-6, min=0.0);
  /// Added to the weight; Gemma's checkpoints want 1.
  float weight_offset CK(default=0.0);
  /// The normalised rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

/// Add a residual and normalise the sum, returning both.
///
/// `h = x + residual` and `y = rms_norm(h)`. The norm sees `h` before it is rounded.
struct CK_OP(name="add_rms_norm", error=2e-6, of="element") AddRmsNorm {
  Rows rows;
  /// The rows to add to the residual.
  In x CK(shape="... n", dtype="floats");
  /// The residual stream.
  In residual CK(shape="... n", dtype="x float32", broadcast=True);
  /// A factor for each channel. Without it nothing is multiplied, and `weight_offset` is unused.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to the mean square.
  float eps CK(default=1e-6, min=0.0);
  /// Added to the weight.
  float weight_offset CK(default=0.0);
  /// The normalised sum.
  Out y CK(shape="... n", dtype="x", may_be="x");
  /// The sum.
  Out h CK(shape="... n", dtype="residual", may_be="residual");
};

}  // namespace ck
