#pragma once

#include "ck/rows.h"

namespace ck {

/// Convert rows to 8 bits, with a scale for each row or group.
///
/// `x ≈ q · scale`. The scale is `absmax / qmax`, but at least 2^-126, where `qmax` is 127, 448 or
/// 57344. `x / scale` is rounded to nearest even and saturates at `±qmax`. A row or group that
/// holds a NaN or an infinity gets the scale NaN; in int8 a NaN becomes 0.
struct CK_OP(name="quantize", error=2e-7, of="element", derived="g") Quantize {
  Rows rows;
  /// The rows to convert.
  In x CK(shape="... n", dtype="floats");
  /// The dtype of `q`.
  DType dtype CK(choices="quantized", keyword=False);
  /// A scale to use instead, with a value for each of `g` equal groups of a row.
  In scale CK(shape="... g", dtype="x float32", broadcast=True, optional=True, keyword=True, number=True);
  /// The number of columns that share a scale, which must divide `n`. By default all do.
  Size group CK(default=None);
  /// The converted rows.
  Out q CK(shape="... n", dtype="dtype");
  /// The scales; `g` is 1 or `n / group`. If `scale` is given, it is returned as it is.
  Out scales CK(shape="... g", dtype="float32", given="scale");
};

/// Convert 8-bit rows back.
///
/// `y = q · scale`. The last axis of `scale` says how many equal groups a row has.
struct CK_OP(name="dequantize", error=2e-7, of="element", derived="g") Dequantize {
  Rows rows;
  /// The rows to convert.
  In q CK(shape="... n", dtype="quantized");
  /// The scales, as `quantize` returns them.
  In scale CK(shape="... g", dtype="floats", broadcast=True, number=True);
  /// The dtype of the result.
  DType dtype CK(choices="floats", keyword=False);
  /// The converted rows.
  Out y CK(shape="... n", dtype="dtype");
};

}  // namespace ck
