#pragma once

#include "ck/contract.h"

namespace ck {

/// A language model's loss from its last hidden states, without holding all the logits.
///
/// `loss = cross_entropy(linear(x, weight), targets)`, with logits in float32. On Hopper they
/// mostly stay in the GEMM's registers. Otherwise they are made a part of the vocabulary at a time.
/// The workspace has about 256 MiB at most, and the error is that of the logits.
struct CK_OP(name="linear_cross_entropy") LinearCrossEntropy {
  /// The hidden states.
  In x CK(shape="... k", dtype="floats");
  /// A row for each token of the vocabulary.
  In weight CK(shape="n k", dtype="x float32");
  /// The right token of each row. One out of range gives NaN.
  In targets CK(shape="...", dtype="indices");
  /// Rows with this target have a loss of zero.
  In ignore_index CK(shape="", dtype="indices", keyword=True, number=True, default=-100, min=-16777216, max=16777216);
  /// Logits become `softcap · tanh(logit / softcap)`.
  In softcap CK(shape="", dtype="float32", optional=True, keyword=True, number=True, min=1e-6);
  /// Return `(loss, lse)`.
  bool return_lse CK(default=False);
  /// The losses.
  Out loss CK(shape="...", dtype="float32");
  /// The natural logarithm of each row's sum of `exp(logit)`.
  Out lse CK(shape="...", dtype="float32", when="return_lse");
};

/// The gradients of `linear_cross_entropy`, which recomputes the logits.
///
/// [`vjp`, JAX and torch](gradients.md) call this. The logits' gradients are rounded to the dtype
/// of `x`. In float16 they are scaled first, so that those of a mean loss do not vanish.
struct CK_OP(name="linear_cross_entropy_backward") LinearCrossEntropyBackward {
  /// The hidden states.
  In x CK(shape="... k", dtype="floats");
  /// A row for each token of the vocabulary.
  In weight CK(shape="n k", dtype="x float32");
  /// The right token of each row.
  In targets CK(shape="...", dtype="indices");
  /// The forward pass's log-sum-exp.
  In lse CK(shape="...", dtype="float32");
  /// The gradient of the losses.
  In dloss CK(shape="...", dtype="float32");
  /// The gradient of `lse`.
  In dlse CK(shape="...", dtype="float32", optional=True);
  /// As in the forward pass.
  In ignore_index CK(shape="", dtype="indices", keyword=True, number=True, default=-100, min=-16777216, max=16777216);
  /// As in the forward pass.
  In softcap CK(shape="", dtype="float32", optional=True, keyword=True, number=True, min=1e-6);
  /// Return `dweight` too.
  bool weight_gradient CK(default=True);
  /// The gradient of the hidden states.
  Out dx CK(shape="... k", dtype="x");
  /// The gradient of the weight.
  Out dweight CK(shape="n k", dtype="weight", when="weight_gradient");
};

}  // namespace ck
