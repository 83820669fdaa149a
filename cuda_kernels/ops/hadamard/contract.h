#pragma once

#include "ck/rows.h"

namespace ck {

/// Multiply each row, or each block of it, by a Hadamard matrix.
///
/// The matrix's order `m` is 2^k (Sylvester's), or 12, 20 or 28 times 2^k, up to 32768. The latter
/// are `P ⊗ H(2^k)`, where `P = C ⊗ [[1, 1], [1, -1]] + I ⊗ [[1, -1], [-1, -1]]` is Paley's second
/// construction over the field of 5, 9 or 13 elements. Every matrix is symmetric, so with the
/// default scale the transform is its own inverse.
struct CK_OP(name="hadamard", error=2e-6, of="row") Hadamard {
  Rows rows;
  /// The rows to transform.
  In x CK(shape="... n", dtype="floats");
  /// Multiplies the result. By default `1 / sqrt(m)`.
  float scale CK(default=None);
  /// The order `m`, which must divide `n`. By default `n`.
  Size block CK(default=None);
  /// The transformed rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

}  // namespace ck
