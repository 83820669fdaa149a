#pragma once

#include "ck/contract.h"

namespace ck {

// The sizes of a stack of weights. In each array, the strides of a matrix's own axes come first.
struct Packing {
  Leading matrices;
  int n, k, groups;
};

/// Round a weight to 4 bits, giving the arrays of a `QuantizedWeight`, whose `from_float` calls
/// this.
///
/// Each weight goes to the nearest value that its group's scale allows, and on a tie to the even
/// one. A group with a NaN or an infinity gets a scale of NaN.
struct CK_OP(name="quantize_weight", error=0, of="element", derived="bytes groups") QuantizeWeight {
  Packing sizes;
  /// The matrices. `k` is a multiple of the group.
  In weight CK(shape="... n k", dtype="floats");
  /// Integers with a scale and a zero point, or E2M1 floats with a power of two.
  Choice format CK(choices="int4 mxfp4", keyword=False);
  /// The columns that share a scale, a multiple of 32. By default 128, and MXFP4 takes only 32.
  Size group CK(default=None);
  /// For int4: every zero point is 8.
  bool symmetric CK(default=False);
  /// For int4, by default float16 if the weight is, and else bfloat16. MXFP4 takes only uint8.
  DType scale_dtype CK(choices="floats uint8", default=None);
  /// The codes, two to a byte, in the kernels' order.
  Out packed CK(shape="... n bytes", dtype="uint8");
  /// The scales.
  Out scale CK(shape="... groups n", dtype="scale_dtype");
  /// The zero points. They are 8 where the format has none.
  Out zero CK(shape="... groups n", dtype="uint8");
};

/// Put a checkpoint's 4-bit tensors in the kernels' order, as the arrays of a `QuantizedWeight`.
///
/// Its `from_gptq` and the like call this. [Quantised weights](weights.md) has each format's
/// shapes.
struct CK_OP(name="pack_weight", error=0, of="element", derived="n bytes groups") PackWeight {
  Packing sizes;
  /// The packed codes.
  In codes CK(shape="... rows words", dtype="int32 uint8");
  /// The scales.
  In scales CK(shape="... scale_rows scale_columns", dtype="floats uint8");
  /// The packed zero points.
  In zeros CK(shape="... zero_rows zero_words", dtype="int32", optional=True);
  /// Whose tensors they are.
  Choice format CK(choices="gptq awq compressed-tensors mxfp4");
  /// For each column of the result, the checkpoint's column. One out of range gives the code 0.
  In order CK(shape="k", dtype="int32", optional=True, keyword=True);
  /// The codes, two to a byte, in the kernels' order.
  Out packed CK(shape="... n bytes", dtype="uint8");
  /// The scales.
  Out scale CK(shape="... groups n", dtype="scales");
  /// The zero points. They are 8 where the format has none.
  Out zero CK(shape="... groups n", dtype="uint8");
};

/// The values of a `QuantizedWeight`, or of 8-bit weights with scales for blocks or groups.
///
/// They are those that `linear` multiplies by: each is the product in float32, rounded to `dtype`.
struct CK_OP(name="dequantize_weight", error=0, of="element", derived="k") DequantizeWeight {
  /// The weight, as `linear` takes it, with any leading axes.
  In weight CK(shape="... n stored", dtype="quantized uint8", packed=True);
  /// That of the result.
  DType dtype CK(choices="floats", keyword=False);
  /// As in `linear`.
  In weight_scale CK(shape="... scale_rows scale_columns", dtype="floats uint8", optional=True, keyword=True);
  /// As in `linear`.
  In weight_zero CK(shape="... scale_rows scale_columns", dtype="uint8", optional=True, keyword=True);
  /// As in `linear`.
  In weight_order CK(shape="k", dtype="int32", optional=True, keyword=True);
  /// The values.
  Out y CK(shape="... n k", dtype="dtype");
};

}  // namespace ck
