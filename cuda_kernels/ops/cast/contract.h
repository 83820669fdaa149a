#pragma once

#include "ck/rows.h"

namespace ck {

/// Copy an array, converting its elements.
///
/// Floats round to nearest even, and saturate when they become 8-bit floats. A float that becomes
/// an integer loses its fraction and saturates, with NaN giving 0. Integers wrap. A 64-bit or
/// 32-bit number that becomes a float of 16 bits or fewer is rounded to float32 on the way.
struct CK_OP(name="cast", error=0, of="element") Cast {
  Rows rows;
  /// The array to convert.
  In x CK(shape="...", dtype="any");
  /// The dtype of the result.
  DType dtype CK(choices="any", keyword=False);
  /// The converted copy.
  Out y CK(shape="...", dtype="dtype", may_be="x");
};

}  // namespace ck
