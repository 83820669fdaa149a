#pragma once

#include "ck/contract.h"
#include "ck/lookahead.h"

namespace ck {

// The sizes of a GEMM, and how a plan shares it out.
struct Product {
  Leading leading;    // the rows
  Leading batches;    // of matrices, under `matmul`. Their strides follow that of an array's rows
  long long m, n, k;  // `n` counts the result's columns, which a gated activation halves
  long long row_tiles, column_tiles;
  // Split-K: the first `whole` tiles have a block each, and the `shared` others `splits` blocks.
  long long whole;
  int shared, splits;
  int band;   // tiles go down this many rows of tiles before they go across
  int ahead;  // bytes of each weight row to prefetch while the kernel ahead is ending
  int once;   // no two blocks read the same weights
  // A weight scale serves 2^`block_bits` rows, and `group` columns of k.
  int block_bits;
  Divisor group;
};

/// Multiply by a weight matrix: a GEMM with a fused epilogue.
///
/// `y = residual + gate · activation(x · weightᵀ · x_scale · weight_scale + bias)`. A gated
/// activation takes `weight`, `bias` and `weight_scale` stacked as gate then up, and `p` is `n /
/// 2`; otherwise it is `n`. [GEMM](linear.md) lists the pairs of dtypes, and the larger
/// errors of fp8 and TF32.
struct CK_OP(name="linear", error=2e-5, of="terms", derived="p") Linear {
  TensorMap x_map, weight_map, gate_map, residual_map;
  TensorMap y_map, y_rest_map;
  TensorMap x_rest_map, weight_rest_map;  // for boxes of 64 columns, and for what remains of a tile
  Product product;
  Lookahead lookahead;
  char *partials, *counters;  // the workspaces of split-K
  Array offsets;              // of a grouped GEMM; see groups.cuh
  /// The rows to multiply.
  In x CK(shape="... k", dtype="floats quantized");
  /// A row for each column of the product. uint8 is for the codes of a `QuantizedWeight`.
  In weight CK(shape="n k", dtype="floats quantized uint8", packed=True);
  /// Added after the scales.
  In bias CK(shape="n", dtype="floats", broadcast=True, optional=True);
  /// The last three are gated. `gelu` and `geglu` use the exact form.
  Choice activation CK(choices="relu silu gelu gelu_tanh swiglu geglu geglu_tanh", default=None);
  /// One scale, or one for each row of `x`, as `quantize` returns them. For fp8 also `(..., k /
  /// 128)`, with one for each 128 of a row.
  In x_scale CK(shape="... 1", dtype="floats", broadcast=True, optional=True, keyword=True, number=True);
  /// One scale, or one for each row of `weight`; shape `(n,)` is taken too. For 8 bits also
  /// `(n / 128, k / 128)` or `(n, k / 128)`, rounded up, with one for each block or group.
  In weight_scale CK(shape="n 1", dtype="floats uint8", broadcast=True, optional=True, keyword=True, number=True);
  /// The zero points that a `QuantizedWeight` passes, with its scales of the same shape.
  In weight_zero CK(shape="groups n", dtype="uint8", optional=True, keyword=True);
  /// What a `QuantizedWeight` with shuffled columns passes: the column of `x` for each of its own.
  In weight_order CK(shape="k", dtype="int32", optional=True, keyword=True);
  /// Multiplies the activation's result.
  In gate CK(shape="... p", dtype="floats", broadcast=True, optional=True, keyword=True);
  /// Added last.
  In residual CK(shape="... p", dtype="floats", broadcast=True, optional=True, keyword=True);
  /// By default that of `x`, or bfloat16 if `x` has 8 bits. int32 is for a bare int8 GEMM.
  DType out_dtype CK(choices="floats float8_e4m3fn float8_e5m2 int32", default=None);
  /// Trade accuracy for speed: TF32 for float32, and fp8 accumulated only in the tensor cores.
  bool fast CK(default=False);
  /// Divide each row of `x` by `sqrt(mean(x²) + eps)`, as `rms_norm` does. For floats only.
  bool normalize CK(default=False);
  /// Added to the mean square.
  float eps CK(default=1e-6, min=1e-30, needs="normalize");
  /// The result.
  Out y CK(shape="... p", dtype="out_dtype", may_be="residual");
};

/// Multiply matrices, or batches of them, as `numpy.matmul` does.
///
/// Leading axes broadcast. A 1-D `a` is one row and a 1-D `b` one column, and the result lacks that
/// axis. [GEMM](linear.md) gives the larger errors of fp8 and TF32.
struct CK_OP(name="matmul", error=2e-5, of="terms") Matmul {
  /// The left matrices.
  In a CK(shape="... m k", dtype="floats quantized");
  /// The right matrices. They have `a`'s dtype, though the two kinds of fp8 may mix.
  In b CK(shape="... k n", dtype="floats quantized");
  /// By default that of `a`, but bfloat16 for fp8 and int32 for int8.
  DType out_dtype CK(choices="floats float8_e4m3fn float8_e5m2 int32", default=None);
  /// Trade accuracy for speed, as in `linear`.
  bool fast CK(default=False);
  /// The products.
  Out y CK(shape="... m n", dtype="out_dtype");
};

}  // namespace ck
