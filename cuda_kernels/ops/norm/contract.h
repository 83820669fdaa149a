#pragma once

#include "ck/rows.h"

namespace ck {

/// Scale each row to a root mean square of one, then by a weight.
///
/// `y = x / sqrt(mean(x²) + eps) · (weight + weight_offset)`. Rows whose squares would overflow
/// or vanish in float32 are rescaled first, so any finite row gives the right result.
struct CK_OP(name="rms_norm", error=2e-6, of="element") RmsNorm {
  Rows rows;
  /// The rows to normalise.
  In x CK(shape="... n", dtype="floats");
  /// A factor for each channel. Without it nothing is multiplied.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to the mean square.
  float eps CK(default=1e-6, min=0.0);
  /// Added to the weight; Gemma's checkpoints want 1.
  float weight_offset CK(default=0.0, needs="weight", warns=True);
  /// The normalised rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

/// Add a residual and normalise the sum, returning both.
///
/// `h = x + residual` and `y = rms_norm(h)`. The norm sees `h` before it is rounded.
struct CK_OP(name="add_rms_norm", error=2e-6, of="element") AddRmsNorm {
  Rows rows;
  /// The rows to add to the residual.
  In x CK(shape="... n", dtype="floats");
  /// The residual stream.
  In residual CK(shape="... n", dtype="x float32", broadcast=True);
  /// A factor for each channel. Without it nothing is multiplied.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to the mean square.
  float eps CK(default=1e-6, min=0.0);
  /// Added to the weight.
  float weight_offset CK(default=0.0, needs="weight", warns=True);
  /// The normalised sum.
  Out y CK(shape="... n", dtype="x", may_be="x");
  /// The sum.
  Out h CK(shape="... n", dtype="residual", may_be="residual");
};

/// Give each row a mean of zero and a variance of one, then apply a weight and a bias.
///
/// `y = (x - mean(x)) / sqrt(var(x) + eps) · weight + bias`. The variance is taken about the mean,
/// so a large mean costs no accuracy, and any finite row gives the right result.
struct CK_OP(name="layer_norm", error=2e-6, of="row") LayerNorm {
  Rows rows;
  /// The rows to normalise.
  In x CK(shape="... n", dtype="floats");
  /// A factor for each channel.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to each channel.
  In bias CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to the variance.
  float eps CK(default=1e-5, min=0.0);
  /// The normalised rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

/// Add a residual and apply `layer_norm` to the sum, returning both.
///
/// `h = x + residual` and `y = layer_norm(h)`. The norm sees `h` in float32.
struct CK_OP(name="add_layer_norm", error=2e-6, of="row") AddLayerNorm {
  Rows rows;
  /// The rows to add to the residual.
  In x CK(shape="... n", dtype="floats");
  /// The residual stream.
  In residual CK(shape="... n", dtype="x float32", broadcast=True);
  /// A factor for each channel.
  In weight CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to each channel.
  In bias CK(shape="... n", dtype="x float32", broadcast=True, optional=True);
  /// Added to the variance.
  float eps CK(default=1e-5, min=0.0);
  /// The normalised sum.
  Out y CK(shape="... n", dtype="x", may_be="x");
  /// The sum.
  Out h CK(shape="... n", dtype="residual", may_be="residual");
};

/// Normalise each row and modulate it, as diffusion transformers do.
///
/// `y = norm(x) · (1 + scale) + shift`, where the norm has no weight.
struct CK_OP(name="adaln", error=2e-6, of="row") AdaLn {
  Rows rows;
  /// The rows to normalise.
  In x CK(shape="... n", dtype="floats");
  /// One less than the factor, for each batch or each token.
  In scale CK(shape="... n", dtype="x float32", broadcast=True);
  /// Added last.
  In shift CK(shape="... n", dtype="x float32", broadcast=True);
  /// Which norm to apply.
  Choice norm CK(default="rms", choices="rms layer");
  /// Added to the mean square or the variance.
  float eps CK(default=1e-6, min=0.0);
  /// The modulated rows.
  Out y CK(shape="... n", dtype="x", may_be="x");
};

}  // namespace ck
