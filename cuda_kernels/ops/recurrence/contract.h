#pragma once

#include "ck/contract.h"

namespace ck {

// The sizes of a call. The plan gives every array the strides of its token, head and sequence, in
// that order. A state's rows stand for tokens.
struct Scan {
  int batch, pieces;  // the second counts what lies before and after packed sequences too
  int tokens;         // of each sequence; of all where they are packed
  int runs;           // of tokens that are taken together: in each sequence, or in all where packed
  int heads, group, k_dim, v_dim;
};

/// Attention with a state of fixed size: the gated delta rule, or without `beta`, Mamba-2's scan.
///
/// For each token, `S *= exp(log_decay)`, then `S += k ⊗ u`, and `y = scale · Sᵀq`. `u` is `v`, or
/// with `beta` it is `beta · (v - Sᵀk)`. With fewer `qk_heads`, each serves `heads / qk_heads`
/// neighbouring heads. `k_dim` may be up to 256. [Recurrences](recurrences.md) gives the errors.
struct CK_OP(name="linear_attention", derived="sequences") LinearAttention {
  Scan sizes;
  char* chunks;  // the workspace of the chunked regime
  /// The queries.
  In q CK(shape="batch tokens qk_heads k_dim", dtype="floats");
  /// The keys.
  In k CK(shape="batch tokens qk_heads k_dim", dtype="q");
  /// The values.
  In v CK(shape="batch tokens heads v_dim", dtype="q");
  /// The logarithm of what the state keeps at each token: 0 or less, and `-inf` clears it.
  In log_decay CK(shape="batch tokens heads", dtype="floats");
  /// The delta rule's rate.
  In beta CK(shape="batch tokens heads", dtype="floats", optional=True);
  /// What an earlier call returned. By default zeros.
  In state CK(shape="sequences heads k_dim v_dim", dtype="float32", optional=True, keyword=True);
  /// Multiplies the result. By default `1 / sqrt(k_dim)`.
  float scale CK(default=None);
  /// Where each packed sequence starts, and then where the last one ends. `batch` is then 1, or the
  /// arrays lack that axis.
  In query_start CK(shape="offsets", dtype="indices", optional=True, keyword=True);
  /// The results. Tokens outside all sequences get zeros.
  Out y CK(shape="batch tokens heads v_dim", dtype="q");
  /// The state after each sequence's last token.
  Out new_state CK(shape="sequences heads k_dim v_dim", dtype="float32", may_be="state");
};

/// Convolve each channel with its own few taps, over the present token and those before it.
///
/// `y[t] = activation(Σ weight[:, j] · x[t - (width - 1) + j] + bias)`. `width` may be up to 16.
/// Before its one rounding, `y` is within 1e-5 of the sum of its terms' sizes.
struct CK_OP(name="causal_conv1d", derived="sequences past") CausalConv1d {
  Scan sizes;
  /// The tokens.
  In x CK(shape="batch tokens channels", dtype="floats");
  /// Each channel's taps, with the newest last.
  In weight CK(shape="channels width", dtype="x float32");
  /// Added before the activation.
  In bias CK(shape="channels", dtype="x float32", optional=True);
  /// Applied last.
  Choice activation CK(choices="silu", default=None);
  /// The `width - 1` tokens before each sequence, oldest first. By default zeros.
  In state CK(shape="sequences past channels", dtype="x", optional=True, keyword=True);
  /// Where each packed sequence starts, and then where the last one ends. `batch` is then 1, or `x`
  /// lacks that axis.
  In query_start CK(shape="offsets", dtype="indices", optional=True, keyword=True);
  /// The results. Tokens outside all sequences get zeros.
  Out y CK(shape="batch tokens channels", dtype="x");
  /// The last `width - 1` tokens of each sequence, counting those of `state`.
  Out new_state CK(shape="sequences past channels", dtype="x", may_be="state");
};

}  // namespace ck
