#pragma once

#include "ck/rows.h"

namespace ck {

/// Gate `up` with the SiLU of `gate`.
///
/// `y = gate · sigmoid(gate) · up`. The two may be halves of one array.
struct CK_OP(name="swiglu", error=1e-6, of="element") SwiGlu {
  Rows rows;
  /// The argument of the activation.
  In gate CK(shape="...", dtype="floats");
  /// The factor.
  In up CK(shape="...", dtype="gate");
  /// The product.
  Out y CK(shape="...", dtype="gate", may_be="gate up");
};

}  // namespace ck
