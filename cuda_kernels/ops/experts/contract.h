#pragma once

#include "ck/contract.h"

namespace ck {

/// Multiply each group of rows by its own weight: a grouped GEMM.
///
/// Rows `offsets[e]:offsets[e + 1]` of `y` are `linear` of those rows of `x` with `weight[e]`, and
/// rows outside all groups get zeros. Offsets are read on the device, and must not decrease. The
/// dtypes and the errors are those of [`linear`](linear.md).
struct CK_OP(name="grouped_linear", error=2e-5, of="terms", derived="p") GroupedLinear {
  /// The rows, sorted by group.
  In x CK(shape="m k", dtype="floats quantized");
  /// A matrix for each group.
  In weight CK(shape="experts n k", dtype="floats quantized uint8", packed=True);
  /// Where each group starts, and then where the last one ends.
  In offsets CK(shape="bounds", dtype="indices");
  /// Added after the scales.
  In bias CK(shape="experts n", dtype="floats", broadcast=True, optional=True);
  /// As in `linear`. A gated one makes `p` half of `n`.
  Choice activation CK(choices="relu silu gelu gelu_tanh swiglu geglu geglu_tanh", default=None);
  /// As in `linear`.
  In x_scale CK(shape="m 1", dtype="floats", broadcast=True, optional=True, keyword=True, number=True);
  /// As in `linear`, for each matrix.
  In weight_scale CK(shape="experts n 1", dtype="floats uint8", broadcast=True, optional=True, keyword=True, number=True);
  /// As in `linear`, for each matrix.
  In weight_zero CK(shape="experts groups n", dtype="uint8", optional=True, keyword=True);
  /// By default that of `x`, or bfloat16 if `x` has 8 bits.
  DType out_dtype CK(choices="floats float8_e4m3fn float8_e5m2 int32", default=None);
  /// Trade accuracy for speed, as in `linear`.
  bool fast CK(default=False);
  /// The result.
  Out y CK(shape="m p", dtype="out_dtype");
};

/// For each group of rows, the sum of their outer products: the weight gradient of a grouped GEMM.
///
/// `y[e] = a[rows]ᵀ · b[rows]`, where `rows` is `offsets[e]:offsets[e + 1]`. An empty group gets
/// zeros.
struct CK_OP(name="grouped_outer", error=2e-5, of="terms", derived="experts") GroupedOuter {
  /// The left rows, sorted by group.
  In a CK(shape="m n", dtype="floats");
  /// The right rows.
  In b CK(shape="m k", dtype="a");
  /// Where each group starts, and then where the last one ends.
  In offsets CK(shape="bounds", dtype="indices");
  /// By default that of `a`.
  DType out_dtype CK(choices="floats", default=None);
  /// For float32: round the operands to TF32.
  bool fast CK(default=False);
  /// The sums.
  Out y CK(shape="experts n k", dtype="out_dtype");
};

/// The gradients of `grouped_linear`.
///
/// [`vjp`, JAX and torch](gradients.md) call this. An activation's argument is computed again.
struct CK_OP(name="grouped_linear_backward", derived="biases") GroupedLinearBackward {
  /// The rows.
  In x CK(shape="m k", dtype="floats");
  /// A matrix for each group.
  In weight CK(shape="experts n k", dtype="x");
  /// Where each group starts, and then where the last one ends.
  In offsets CK(shape="bounds", dtype="indices");
  /// The gradient of the result.
  In dy CK(shape="m p", dtype="floats");
  /// As in the forward pass.
  In bias CK(shape="experts n", dtype="floats", broadcast=True, optional=True);
  /// As in the forward pass.
  Choice activation CK(choices="relu silu gelu gelu_tanh swiglu geglu geglu_tanh", default=None);
  /// As in the forward pass.
  bool fast CK(default=False);
  /// Return `dweight` too.
  bool weight_gradient CK(default=True);
  /// The gradient of the rows.
  Out dx CK(shape="m k", dtype="x");
  /// The gradient of the bias. Without one it has no columns.
  Out dbias CK(shape="experts biases", dtype="float32");
  /// The gradient of the weight.
  Out dweight CK(shape="experts n k", dtype="x", when="weight_gradient");
};

/// Sort the tokens' choices by expert, for `grouped_linear`.
///
/// The sort is stable. An id out of range gets no row, so the last rows may be unused. There may be
/// up to 2^16 experts, and under 2^30 choices.
struct CK_OP(name="sort_by_expert", derived="bounds rows") SortByExpert {
  Leading leading;  // of all choices
  int k;
  /// Each token's experts.
  In ids CK(shape="... k", dtype="indices");
  /// How many there are.
  Size experts CK(keyword=False);
  /// Where each expert's rows start, and then where the last one's end.
  Out offsets CK(shape="bounds", dtype="int32");
  /// For each row, its token's index among all. -1 if the row is unused.
  Out tokens CK(shape="rows", dtype="int32");
  /// For each row, its choice's index in the flattened `ids`. -1 if the row is unused.
  Out choices CK(shape="rows", dtype="int32");
  /// For each choice, its row. That is -1 for an id of -1, and -2 for another out of range.
  Out places CK(shape="... k", dtype="int32");
};

/// Sum some rows of a table, each times a weight.
///
/// `y = Σ weights[..., j] · table[ids[..., j]]`, in that order. An id of -1 adds nothing, and
/// another out of range gives a row of NaN.
struct CK_OP(name="embedding_bag", error=2e-5, of="terms") EmbeddingBag {
  Leading leading;
  Divisor vectors;  // in a row
  /// The rows to choose from.
  In table CK(shape="v n", dtype="floats");
  /// The row numbers.
  In ids CK(shape="... k", dtype="indices");
  /// By default ones.
  In weights CK(shape="... k", dtype="floats", optional=True);
  /// The sums.
  Out y CK(shape="... n", dtype="table");
};

/// A mixture of experts: each token through the MLPs of its chosen experts.
///
/// `y = Σ weights · down[id] · activation(gate_up[id] · x)`. An id of -1 adds nothing, and another
/// out of range gives a row of NaN. The host never reads the routing. [Experts](experts.md) says
/// more.
struct CK_OP(name="moe") Moe {
  /// The tokens.
  In x CK(shape="... hidden", dtype="floats");
  /// Each expert's first matrix. For a gated activation it is stacked as gate then up.
  In gate_up CK(shape="experts n hidden", dtype="floats quantized uint8", packed=True);
  /// Each expert's second matrix.
  In down CK(shape="experts hidden inner", dtype="floats quantized uint8", packed=True);
  /// The weight of each choice.
  In weights CK(shape="... k", dtype="floats");
  /// The chosen experts.
  In ids CK(shape="... k", dtype="indices");
  /// As in `linear`, or a function for `fuse` from rows of `n` to rows of `inner`.
  Choice activation CK(choices="swiglu geglu geglu_tanh relu silu gelu gelu_tanh", default="swiglu", function=True);
  /// Added before the activation.
  In gate_up_bias CK(shape="experts n", dtype="floats", optional=True, keyword=True);
  /// Added to each expert's result.
  In down_bias CK(shape="experts hidden", dtype="floats", optional=True, keyword=True);
  /// As `weight_scale` in `grouped_linear`.
  In gate_up_scale CK(shape="experts n 1", dtype="floats uint8", broadcast=True, optional=True, keyword=True, number=True);
  /// The same for `down`.
  In down_scale CK(shape="experts hidden 1", dtype="floats uint8", broadcast=True, optional=True, keyword=True, number=True);
  /// As `weight_zero` in `grouped_linear`.
  In gate_up_zero CK(shape="experts groups n", dtype="uint8", optional=True, keyword=True);
  /// The same for `down`.
  In down_zero CK(shape="experts inner_groups hidden", dtype="uint8", optional=True, keyword=True);
  /// The result.
  Out y CK(shape="... hidden", dtype="x", may_be="x");
};

/// The gradients of `moe`, which sorts again and recomputes the activations.
///
/// [`vjp`, JAX and torch](gradients.md) call this.
struct CK_OP(name="moe_backward", derived="biases down_biases") MoeBackward {
  /// The tokens.
  In x CK(shape="... hidden", dtype="floats");
  /// Each expert's first matrix.
  In gate_up CK(shape="experts n hidden", dtype="x");
  /// Each expert's second matrix.
  In down CK(shape="experts hidden inner", dtype="x");
  /// The weight of each choice.
  In weights CK(shape="... k", dtype="floats");
  /// The chosen experts.
  In ids CK(shape="... k", dtype="indices");
  /// The gradient of the result.
  In dy CK(shape="... hidden", dtype="x");
  /// As in the forward pass.
  Choice activation CK(choices="swiglu geglu geglu_tanh relu silu gelu gelu_tanh", default="swiglu", function=True);
  /// As in the forward pass.
  In gate_up_bias CK(shape="experts n", dtype="floats", optional=True, keyword=True);
  /// As in the forward pass.
  In down_bias CK(shape="experts hidden", dtype="floats", optional=True, keyword=True);
  /// Return `dgate_up` and `ddown` too.
  bool weight_gradient CK(default=True);
  /// The gradient of the tokens.
  Out dx CK(shape="... hidden", dtype="x");
  /// The gradient of the choices' weights.
  Out dweights CK(shape="... k", dtype="weights");
  /// The gradient of the first bias. Without one it has no columns.
  Out dgate_up_bias CK(shape="experts biases", dtype="float32");
  /// The same for the second.
  Out ddown_bias CK(shape="experts down_biases", dtype="float32");
  /// The gradient of the first matrices.
  Out dgate_up CK(shape="experts n hidden", dtype="x", when="weight_gradient");
  /// The gradient of the second matrices.
  Out ddown CK(shape="experts hidden inner", dtype="x", when="weight_gradient");
};

}  // namespace ck
