#pragma once

#include "ck/rows.h"

namespace ck {

/// Turn each row into probabilities.
///
/// `y = exp(x · scale) / sum(exp(x · scale))`. A row of only `-inf` gives zeros. The error nears
/// its bound only for probabilities far below 1e-10.
struct CK_OP(name="softmax", error=2e-5, of="element") Softmax {
  Rows rows;
  /// The logits.
  In x CK(shape="... n", dtype="floats");
  /// Multiplies the logits; the inverse of a temperature.
  float scale CK(default=1.0);
  /// The probabilities.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

/// Turn each row into logarithms of probabilities.
///
/// `y = log(softmax(x, scale=scale))`. A row of only `-inf` stays `-inf`.
struct CK_OP(name="log_softmax", error=2e-6, of="unit") LogSoftmax {
  Rows rows;
  /// The logits.
  In x CK(shape="... n", dtype="floats");
  /// Multiplies the logits.
  float scale CK(default=1.0);
  /// The logarithms.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

/// The loss of each row of logits against its target.
///
/// `loss = -log_softmax(logits)[target]`. A target out of range gives NaN.
struct CK_OP(name="cross_entropy", error=2e-6, of="unit") CrossEntropy {
  Rows rows;
  /// The logits.
  In logits CK(shape="... n", dtype="floats");
  /// The right column of each row.
  In targets CK(shape="...", dtype="indices");
  /// Rows with this target have a loss of zero.
  long long ignore_index CK(default=-100);
  /// The losses.
  Out loss CK(shape="...", dtype="float32");
};

}  // namespace ck
