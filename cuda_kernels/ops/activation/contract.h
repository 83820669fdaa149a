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

/// Gate `up` with the GELU of `gate`.
///
/// `y = gelu(gate) · up`. The two may be halves of one array.
struct CK_OP(name="geglu", error=3e-5, of="element") GeGlu {
  Rows rows;
  /// The argument of the activation.
  In gate CK(shape="...", dtype="floats");
  /// The factor.
  In up CK(shape="...", dtype="gate");
  /// Use the tanh form.
  bool approximate CK(default=False);
  /// The product.
  Out y CK(shape="...", dtype="gate", may_be="gate up");
};

/// Apply SiLU to each element.
///
/// `y = x · sigmoid(x)`.
struct CK_OP(name="silu", error=1e-6, of="element") Silu {
  Rows rows;
  /// The argument.
  In x CK(shape="...", dtype="floats");
  /// The activation.
  Out y CK(shape="...", dtype="x", may_be="x");
};

/// Apply GELU to each element.
///
/// `y = x · Φ(x)`, where Φ is the normal distribution function, or its tanh form
/// `(1 + tanh(sqrt(2/π) · (x + 0.044715 x³))) / 2`. The error nears its bound only far out in the
/// negative tail.
struct CK_OP(name="gelu", error=3e-5, of="element") Gelu {
  Rows rows;
  /// The argument.
  In x CK(shape="...", dtype="floats");
  /// Use the tanh form.
  bool approximate CK(default=False);
  /// The activation.
  Out y CK(shape="...", dtype="x", may_be="x");
};

}  // namespace ck
